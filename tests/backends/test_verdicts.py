import time

import pytest
import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.verdicts import DeviceLostError, Trial, cached_verdicts
from processes import forked


class Card(Accelerator):
    lost = False

    def __init__(self, driver=""):
        super().__init__(torch.device("cpu"))
        self.driver = driver

    def synchronize(self):
        if self.lost:
            raise RuntimeError("an illegal memory access was encountered")


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch, tmp_path):
    monkeypatch.setenv("POTLUCK_CACHE", str(tmp_path))


def right(length):
    return torch.ones(length, 4)


def slow(length):
    time.sleep(0.005)
    return right(length)


def wrong_in_row_65(length):
    return right(length) * (torch.arange(length) < 64)[:, None]


def trial(fast, plain=slow):
    return lambda: Trial(fast, plain, tolerance=0.1)


@pytest.mark.filterwarnings("ignore:potluck's")
@pytest.mark.parametrize(
    ("fast", "plain", "outcome"),
    [
        (right, slow, "passed"),
        (slow, right, "slower"),
        (wrong_in_row_65, right, "wrong"),
        (lambda length: right(length) * torch.nan, right, "wrong"),
        (lambda length: 1 / 0, right, "raised"),
    ],
)
def test_a_verdict_is_reached_once(fast, plain, outcome):
    assert Card().trusts("path", trial(fast, plain)) == (outcome == "passed")
    assert Card().trusts("path", pytest.fail) == (outcome == "passed")
    assert {key: verdict.outcome for key, verdict in cached_verdicts().items()} == {("cpu", "path"): outcome}


def test_a_new_driver_gets_a_new_trial():
    with pytest.warns(UserWarning, match="with 65 tokens.*doctor --check"):
        assert not Card("1").trusts("path", trial(wrong_in_row_65))
    assert Card("2").trusts("path", trial(right))


def test_a_full_card_gives_no_verdict():
    def full(length):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.OutOfMemoryError):
        Card().trusts("path", trial(full))
    assert not cached_verdicts()


def test_only_the_path_that_breaks_a_card_is_blamed():
    card = Card()

    def breaking(length):
        card.lost = True
        card.synchronize()

    with pytest.raises(DeviceLostError, match=r"potluck's matmul \(an illegal.*Run the command again"):
        card.trusts("layer", trial(lambda length: card.trusts("matmul", trial(breaking))))
    with pytest.raises(RuntimeError, match="illegal"):
        card.trusts("sampling", trial(right))
    assert list(cached_verdicts()) == [("cpu", "matmul")]


def test_the_cache_command_lists_and_removes_them():
    Card().trusts("path", trial(right))
    assert "checks of accelerators' fast paths" in forked("cache")[1]
    assert (forked("cache", "clear")[0], cached_verdicts()) == (0, {})
