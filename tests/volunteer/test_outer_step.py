"""A round's arithmetic, on a bowl whose bottom is at zero."""

from collections import defaultdict

import pytest
import torch

from potluck.updates.flat_params import FlatParams, Span
from potluck.updates.update_file import Header, UpdateFile, write_update
from potluck.volunteer.jury import Entry
from potluck.volunteer.outer_rules import Nesterov
from potluck.volunteer.outer_step import BASE, MERGED, OuterStep
from potluck.volunteer.replica import Replica, advance
from potluck.volunteer.update_filter import Account

SIZE = 4000
WHOLE = Span("w", 0, SIZE)


class Bowl:
    sizes = moving = {"w": SIZE}  # noqa: RUF012

    def __init__(self):
        self.w = torch.zeros(SIZE)

    def edit(self, only=None):
        yield WHOLE, self.w

    show = edit

    def measure(self):
        return float(self.w.square().mean()), self.show()


class Table:
    def __init__(self, folder):
        torch.manual_seed(0)
        (folder / "0").mkdir()
        with FlatParams(folder / "0" / BASE, Bowl.sizes, new=True) as flat:
            flat.write(WHOLE, torch.randn(SIZE))
        self.folder, self.version, self.ledger = folder, 0, defaultdict(Account)
        self.outer_step = OuterStep(Bowl(), folder, folder / "0", 0)

    def base(self, back=0):
        with FlatParams(self.folder / str(self.version - back) / BASE, Bowl.sizes) as flat:
            return flat.read(WHOLE)

    def honest(self):
        return 0.01 * (torch.randn(SIZE) - self.base())

    def entry(self, peer, values, tokens=100, late=0, base="base", bits=2):
        path = self.folder / peer
        write_update(path, Header(base, {peer: 10**9}), {"w": values.shape}, bits, lambda _: values)
        return Entry(path, peer, peer, "base", tokens, 1, late)

    def close(self, entries, momentum=0.0):
        old, new = (self.folder / str(self.version + more) for more in (0, 1))
        self.version += 1
        verdicts = self.outer_step.close_round(entries, self.ledger, old, new, "base", Nesterov(momentum))
        return [verdict.refusal for verdict in verdicts]


@pytest.fixture
def table(tmp_path):
    return Table(tmp_path)


def decoded(path):
    with UpdateFile(path) as update:
        return update.read(WHOLE)


def test_updates_count_by_tokens_and_lateness_and_are_clipped_to_the_median(table):
    cases = {"a": (1, 100, 0), "b": (1, 300, 0), "c": (1, 200, 1), "d": (5, 400, 2), "e": (1, 900, 3)}
    entries = [table.entry(peer, size * table.honest(), tokens, late) for peer, (size, tokens, late) in cases.items()]
    assert table.close(entries) == ["", "", "", "", "late"]
    a, b, c, d = (decoded(entry.path) for entry in entries[:4])
    expected = (a + 3 * b + c + d / 5) / 6
    assert (table.base() - table.base(1) - expected).norm() < 0.12 * expected.norm()  # 4 bits leave a tenth
    assert {peer: own.tokens for peer, own in table.ledger.items()} == {"a": 100, "b": 300, "c": 200, "d": 400, "e": 0}


def test_the_released_outer_step_is_nesterovs_and_loses_nothing_to_rounding(table):
    weight = table.base().requires_grad_()
    start, optimiser = table.base(), torch.optim.SGD([weight], 1, momentum=0.5, nesterov=True)
    for _ in range(20):
        table.close([entry := table.entry("a", table.honest())], 0.5)
        weight.grad = -decoded(entry.path)
        optimiser.step()
    assert (table.base() - weight).norm() < 0.011 * (start - weight).norm()


def test_bad_updates_are_named_and_those_who_keep_doing_harm_are_dropped(table):
    for _ in range(5):
        honest = {f"honest{number}": table.honest() for number in range(6)}
        bad = {"noise": 0.014 * torch.randn(SIZE), "reversed": -table.honest(), "huge": 100 * table.honest()}
        bad |= {"copy": 1.1 * honest["honest0"], "nan": table.honest() / 0, "short": table.honest()[:-200]}
        entries = [table.entry(peer, values) for peer, values in (honest | bad).items()]
        entries += [table.entry("foreign", table.honest(), base="other"), table.entry("fat", table.honest(), bits=4)]
        assert table.close(entries) == [""] * 6 + ["harmful", "harmful", "huge", "copied"] + ["malformed"] * 4
    kept = {peer for peer, own in table.ledger.items() if not own.dropped}
    assert (kept, table.ledger["copy"].tokens) == ({*honest, "copy"}, 0)


def test_a_good_update_takes_a_strike_away(table):
    table.ledger["a"].strikes = 2
    table.close([table.entry("a", table.honest())])
    assert table.ledger["a"].strikes == 1


def test_a_copy_of_last_rounds_update_is_refused(table):
    values = table.honest()
    table.close([table.entry("a", values)])
    assert table.close([table.entry("b", values)]) == ["copied"]


def test_stale_updates_get_less_momentum(table):
    entry = table.entry("a", table.honest(), late=1)
    table.close([entry], 0.8)
    expected = (1 + 0.8 / 2) * decoded(entry.path)
    assert (table.base() - table.base(1) - expected).norm() < 0.12 * expected.norm()


def test_of_two_that_disagree_neither_is_dropped(table):
    for _ in range(6):
        assert table.close([table.entry("a", table.honest()), table.entry("b", -table.honest())]) == ["", "harmful"]
    assert not table.ledger["b"].strikes


def test_a_newcomer_has_little_weight_until_it_scores(table):
    table.close([table.entry("old", table.honest())])
    entries = [table.entry("old", table.honest()), table.entry("new", 0.014 * torch.randn(SIZE))]
    table.close(entries)
    expected = (10 * decoded(entries[0].path) + decoded(entries[1].path)) / 11
    assert (table.base() - table.base(1) - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("refusals", [[], ["malformed"], ["undone"]])
def test_a_round_that_is_of_no_use_changes_nothing(table, refusals):
    before, values = table.outer_step.held_out_loss, {"malformed": torch.zeros(3), "undone": table.base()}
    assert table.close([table.entry("a", values[refusal]) for refusal in refusals]) == refusals
    assert (torch.equal(table.base(), table.base(1)), table.outer_step.held_out_loss) == (True, before)
    assert table.ledger["a"].tokens == 0
    assert table.close([table.entry("a", table.honest())]) == [""]


def test_a_replica_keeps_its_later_steps_and_its_rounding_error_over_a_new_base(table, tmp_path):
    (folder := tmp_path / "own").mkdir()
    replica = Replica(folder, bowl := Bowl())
    replica.rebase(tmp_path / "0" / BASE)
    bowl.w += (progress := table.honest())
    replica.has_progress = True
    replica.send(sent := folder / "update", Header("base", {"a": 1}))
    bowl.w += (later := table.honest())
    replica.has_progress = True
    table.close([Entry(sent, "a", "a", "base", 1, 1, 0)])
    advance(tmp_path / "0" / BASE, tmp_path / "1" / MERGED, folder / BASE, Bowl.sizes)
    assert (folder / BASE).read_bytes() == (tmp_path / "1" / BASE).read_bytes()
    replica.rebase(folder / BASE)
    torch.testing.assert_close(bowl.w, table.base() + later)
    total = decoded(sent)
    for _ in range(12):
        replica.send(sent, Header("base", {"a": 1}))
        total += decoded(sent)
    assert (total - progress - later).norm() < 0.05 * progress.norm()  # 2 bits leave a third
    replica.close()


def test_a_replica_keeps_a_share_of_its_update_until_a_base_has_it(table, tmp_path):
    (folder := tmp_path / "own").mkdir()
    replica, base = Replica(folder, bowl := Bowl()), tmp_path / "0" / BASE
    replica.rebase(base)
    bowl.w += (progress := table.honest())
    replica.send(sent := folder / "update", Header("base", {"a": 1}))
    replica.keep(sent, 0.75)
    torch.testing.assert_close(bowl.w, table.base() + progress - 0.25 * decoded(sent))
    bowl.w += (later := table.honest())
    replica.has_progress = True
    replica.rebase(base, lacks_sent=True)
    torch.testing.assert_close(bowl.w, table.base() + 0.75 * decoded(sent) + later)
    replica.rebase(base)
    torch.testing.assert_close(bowl.w, table.base() + later)
    replica.close()
