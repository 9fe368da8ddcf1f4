"""A host with the real `OuterStep` and the real audit of groups, on files. Some of its volunteers may be hostile."""

import random
import shutil
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from bench.crowd.setting import Setting
from bench.crowd.tiny_llama import POSITIONS
from potluck.updates.flat_params import Sizes, Span
from potluck.updates.update_file import Header, write_update
from potluck.volunteer.groups.audit import Audit, FalseMergerError
from potluck.volunteer.groups.leaves import Leaves, root_of
from potluck.volunteer.groups.summing import listing_of, write_openings, write_sum
from potluck.volunteer.jury import Entry
from potluck.volunteer.outer_step import BASE, OuterStep
from potluck.volunteer.replica import UP_BITS, SpanValues, shapes_of
from potluck.volunteer.slices import Ranges, sizes_in
from potluck.volunteer.update_filter import Account, UpdateStats, Verdict

ATTACKS = ("noise", "reversed", "huge", "copied")
_BASE_NAME = "base"


class FlatWeights:
    """A flat tensor as a `Probe`."""

    def __init__(self, setting: Setting, values: torch.Tensor) -> None:
        self._setting, self._values = setting, values
        self.sizes = self.moving = setting.model.sizes

    def edit(self, only: Collection[str] | None = None) -> SpanValues:
        return ((span, values) for span, values in self._spans(self._values) if only is None or span.name in only)

    show = edit

    def measure(self) -> tuple[float, SpanValues]:
        gradient = torch.empty_like(self._values)
        return self._setting.model.loss(self._values, self._setting.probed, gradient), self._spans(gradient)

    def _spans(self, flat: torch.Tensor) -> SpanValues:
        return ((Span(name, 0, len(values)), values) for name, values in self._setting.model.named(flat).items())


class RealHost:
    def __init__(self, setting: Setting, folder: Path) -> None:
        self._setting, self._folder, self._chance = setting, folder, random.Random(setting.seed)
        self._noise = torch.Generator().manual_seed(setting.seed)
        self.base = setting.model.initial(setting.seed)
        (folder / "0").mkdir()
        self.base.numpy().tofile(folder / "0" / BASE)
        probe, fragments = FlatWeights(setting, self.base.clone()), setting.timing.fragments
        self._outer_step = OuterStep(probe, folder, folder / "0", setting.seed, fragments=fragments)
        self.attacks = dict(enumerate(setting.attacks, setting.volunteers - len(setting.attacks)))
        self.ledger: dict[str, Account] = defaultdict(Account)
        self.lies = 0
        self.false_mergers: set[int | None] = set()

    def close_round(self, round: int, updates: torch.Tensor, rounded: torch.Tensor) -> None:
        entries = []
        for group in self._setting.groups(round):
            members = [n for n in group if not self.ledger[str(n)].dropped]
            own = [self._delivered(n, self._forged(n, updates), round) for n in members]
            entries += self._through_a_merger(own) if len(own) > 1 else own
        old, new = (self._folder / str(round + more) for more in (0, 1))
        setting = self._setting
        rule, due = setting.rule_for(round), setting.fragments.sizes(setting.fragment_of(round))
        self._outer_step.close_round(entries, self.ledger, old, new, _BASE_NAME, rule, setting.down_bits, fragment=due)
        self.base = torch.frombuffer(bytearray((new / BASE).read_bytes()), dtype=torch.float32)
        shutil.rmtree(old)

    def _entry(self, volunteer: int, round: int) -> Entry:
        setting, path = self._setting, self._folder / f"update-{volunteer}"
        steps, ranges, sent = setting.steps_in(round), setting.slices[volunteer], setting.cargo(round).sent[volunteer]
        work = steps * setting.batch * POSITIONS, steps
        return Entry(path, f"{round}-{volunteer}", str(volunteer), _BASE_NAME, *work, 0, ranges, fragment=sent)

    def _forged(self, volunteer: int, updates: torch.Tensor) -> torch.Tensor:
        """Hostile volunteers train too, so that their updates have the right size and the worst direction."""
        own, slices = updates[volunteer], self._setting.slices
        match self.attacks.get(volunteer):
            case "noise":
                return own * torch.randn(len(own), generator=self._noise).sign()
            case "reversed":
                return -own
            case "huge":
                return -100 * own
            case "copied":
                return 1.01 * updates[slices.index(slices[volunteer])]
        return own

    def _delivered(self, volunteer: int, values: torch.Tensor, round: int) -> Entry:
        entry, named = self._entry(volunteer, round), self._setting.cargo(round).named(values)
        shapes, header = shapes_of(self._sizes(entry.sent)), Header(_BASE_NAME, {entry.id: entry.tokens})
        write_update(entry.path, header, shapes, UP_BITS, lambda span: named[span.name])
        return entry

    def _through_a_merger(self, members: Sequence[Entry]) -> Sequence[Entry]:
        """What `Supervisor` does, without sockets. If the merger is caught lying, its members deliver to the host."""
        leaves, bits = Leaves(self._sizes(members[0].sent)), self._setting.sum_bits
        listings = [one.path.with_suffix(".listing") for one in members]
        for one, path in zip(members, listings, strict=True):
            path.write_bytes(listing_of(one.path, leaves, _BASE_NAME))
        audit = Audit(leaves, listings, [root_of(path.read_bytes()) for path in listings])
        verdicts = self._weigh(members, leaves, audit)
        total = sum(verdict.weight for verdict in verdicts)
        if not total:
            return members
        shares = [verdict.weight * verdict.clip / total for verdict in verdicts]
        summed = [one for one, share in zip(members, shares, strict=True) if share]
        merger, used, path = self._merger(), list(filter(None, shares)), members[0].path.with_suffix(".sum")
        if merger in self.attacks:
            self.lies += 1
            used[0] = -used[0]
        write_sum(path, [one.path for one in summed], used, leaves, Header(_BASE_NAME, {"sum": 1}), bits)
        try:
            gain = audit.check(path, bits, shares, *self._opened(summed, leaves))
        except FalseMergerError:
            self.false_mergers.add(merger)
            return members
        return [replace(one, path=path, verdict=own, gain=gain) for one, own in zip(members, verdicts, strict=True)]

    def _weigh(self, members: Sequence[Entry], leaves: Leaves, audit: Audit) -> list[Verdict]:
        scorer = self._outer_step.scorer
        measured = audit.measure(*self._opened(members, leaves), lambda span: scorer.gradient_at([span])[0])
        stats = [
            UpdateStats(one.peer, one.tokens, one.steps, one.late, own.norm, own.score, id=one.id, ranges=one.sent)
            for one, own in zip(members, measured, strict=True)
            if not own.is_copy
        ]
        expected = sum(not self.ledger[str(n)].dropped for n in range(self._setting.volunteers))
        judged = self._outer_step.weigh(stats, self.ledger, expected)
        verdicts = {update.id: verdict for update, verdict in zip(stats, judged, strict=True)}
        return [verdicts.get(one.id, Verdict(refusal="copied")) for one in members]

    def _merger(self) -> int | None:
        """A hostile volunteer for as long as the host would trust any of them, and then None for an honest one."""
        trusted = (n for n in self.attacks if n not in self.false_mergers and not self.ledger[str(n)].strikes)
        return next(trusted, None)

    def _opened(self, members: Sequence[Entry], leaves: Leaves) -> tuple[Path, Sequence[int]]:
        drawn, path = leaves.draw(self._chance), self._folder / "openings"
        write_openings(path, [one.path for one in members], leaves, drawn)
        return path, drawn

    def _sizes(self, ranges: Ranges | None) -> Sizes:
        return self._setting.model.sizes if ranges is None else sizes_in(ranges)
