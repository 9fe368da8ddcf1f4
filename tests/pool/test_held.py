import pytest

from potluck.pool.member.held import HeldState


@pytest.mark.parametrize(
    ("mark", "layout", "layers", "expected"),
    [
        ("aa", "bb", range(3, 9), range(3, 5)),
        ("cc", "bb", range(3, 9), range(0)),
        ("aa", "cc", range(3, 9), range(0)),
        ("aa", "bb", range(5, 9), range(0)),
    ],
)
def test_only_state_of_the_same_save_and_layout_is_reused(tmp_path, mark, layout, layers, expected):
    held = HeldState(tmp_path / "training")
    path, _ = held.find(None, "bb", range(2, 5))
    path.write_bytes(b"state")
    held.record("aa", "bb", range(2, 5), path)
    assert held.find(mark, layout, layers)[1] == expected
    assert path.exists() == bool(expected)
