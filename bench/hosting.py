"""The host's time and disk for a round of a 7B model, from its real merging code on a smaller one of random weights."""

import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from bench import report
from potluck.cache import cache_folder
from potluck.updates.flat_params import SPAN_VALUES, FlatParams, Sizes, Span, spans
from potluck.updates.update_file import Header, write_update
from potluck.volunteer.chain import Chain
from potluck.volunteer.fragments import Fragments
from potluck.volunteer.host.disk import Footprint, disk_bytes
from potluck.volunteer.jury import Entry
from potluck.volunteer.outer_rules import DampedNesterov
from potluck.volunteer.outer_step import BASE, OuterStep
from potluck.volunteer.replica import DOWN_BITS, UP_BITS, SpanValues, shapes_of
from potluck.volunteer.store import Store
from potluck.volunteer.update_filter import Account, Verdict

_PARAMETERS, _VOLUNTEERS = 7 * 10**9, 200
_ACTIVATION_BYTES = 4 * 16384 * 4096 * 32  # each layer's input, for a step's tokens
_SIZES = {str(number): 1 << 22 for number in range(8)}
_ROOM, _SINCE_SNAPSHOT = 14, 4  # updates; and the mean number of cycles that the base is read through
_FRAGMENTS = (1, 4)
_NOISE = torch.randn(2 * SPAN_VALUES, generator=torch.Generator().manual_seed(0))


class _Probe:
    """Its weights and its gradient go through a file, as where memory is short. It computes nothing."""

    sizes = moving = _SIZES

    def __init__(self, path: Path) -> None:
        self._path = path

    def edit(self, only: object = None) -> SpanValues:
        with FlatParams(self._path, _SIZES, new=True) as file:
            for span in spans(_SIZES):
                values = torch.empty(span.size)
                yield span, values
                file.write(span, values)

    def show(self, only: object = None) -> SpanValues:
        with FlatParams(self._path, _SIZES) as file:
            yield from ((span, file.read(span)) for span in spans(_SIZES))

    def measure(self) -> tuple[float, SpanValues]:
        return 1.0, self.show()


def run(options: Namespace) -> None:
    cache_folder().mkdir(parents=True, exist_ok=True)
    count, sizes = _PARAMETERS, {"": _PARAMETERS}
    footprint = Footprint(sizes, sizes, 2 * count, 2 * count, 4 * count, 4 * count, 4 * count + _ACTIVATION_BYTES)
    for fragments in _FRAGMENTS:
        with tempfile.TemporaryDirectory(dir=cache_folder()) as name:
            seconds = _time_stages(Path(name), Fragments(_SIZES, fragments))
        scale = _PARAMETERS / sum(_SIZES.values())
        rows = [[stage, f"{own:.2f}", f"{own * scale / 60:.1f}"] for stage, own in seconds.items()]
        title = f"--fragments {fragments}, without the held-out gradient's passes"
        report.table(title, ["", "Seconds for 34M values", "Minutes for 7B"], rows)
        peak_bytes = disk_bytes(replace(footprint, fragments=fragments), _VOLUNTEERS)
        print(f"The disk at its peak, by the formula: {peak_bytes / 1e9:.0f} GB")


def _time_stages(folder: Path, fragments: Fragments) -> dict[str, float]:
    seconds: dict[str, float] = {}
    due, sent = fragments.sizes(0), fragments.sent(None, 0)

    def timed(stage: str, work: Callable[[], object]) -> None:
        start = time.perf_counter()
        work()
        seconds[stage] = time.perf_counter() - start

    def close(entries: list[Entry], version: int) -> None:
        old, new = folder / str(version), folder / str(version + 1)
        outer_step.close_round(entries, ledger, old, new, "base", DampedNesterov(0.5), chain=chain, fragment=due)
        store.add(new / BASE)

    (folder / "0").mkdir()
    with FlatParams(folder / "0" / BASE, _SIZES, new=True) as base:
        for span in spans(_SIZES):
            base.write(span, _NOISE[: span.size])
    merged = _write(folder / "merged", _ROOM, due, DOWN_BITS)
    chain = Chain(folder / "0" / BASE, (merged,) * (_SINCE_SNAPSHOT * fragments.count))
    outer_step, store = OuterStep(_Probe(folder / "probe"), folder, folder / "0", 0), Store(folder / "store")
    ledger: dict[str, Account] = defaultdict(Account)
    paths = [_write(folder / f"update{number}", number, due, UP_BITS) for number in range(_ROOM)]
    alone = [Entry(path, path.name, path.name, "base", 1, 1, 0, fragment=sent) for path in paths]
    groups, more = ([replace(one, id=one.id + tag, verdict=Verdict(1.0)) for one in alone] for tag in "ab")
    close(groups[:1], 0)  # so that there is momentum to read
    outer_step.fold(more[:1], ledger, _VOLUNTEERS)
    entries = [*more[:1], *alone]
    timed(f"judging and adding {_ROOM} updates", lambda: outer_step.fold(entries, ledger, _VOLUNTEERS))
    timed(f"adding {_ROOM} groups' sums", lambda: outer_step.fold([*entries, *groups], ledger, _VOLUNTEERS))
    timed(f"closing a round, with {_ROOM - 1} more sums", lambda: close([*entries, *groups, *more[1:]], 1))
    return seconds


def _write(path: Path, number: int, sizes: Sizes, bits: int) -> Path:
    def values(span: Span) -> torch.Tensor:
        return 0.001 * (_NOISE[1 + number :][: span.size] - _NOISE[: span.size])

    write_update(path, Header("base", {path.name: 1}), shapes_of(sizes), bits, values)
    return path
