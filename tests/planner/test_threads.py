import pytest

from potluck.planner.threads import ThreadChooser


def choices(chooser, seconds, passes):
    made = []
    for _ in range(passes):
        made.append(chooser.choose())
        chooser.record(made[-1], seconds[made[-1]])
    return made


@pytest.mark.parametrize("best", [8, 7, 4])
def test_settles_on_the_fastest_and_notices_a_change(best):
    chooser = ThreadChooser(8)
    assert choices(chooser, {8: 2, 7: 2, 4: 2} | {best: 1}, 100).count(best) > 90
    other = 7 if best == 8 else 8
    assert choices(chooser, {8: 2, 7: 2, 4: 2} | {best: 1, other: 0.5}, 200)[100:].count(other) > 90
