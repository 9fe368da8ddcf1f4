"""A stand-in for a model: a bowl whose bottom is at zero, with a few parameters, and a host's outer step on it."""

from collections import defaultdict

import torch

from potluck.updates.flat_params import FlatParams, Span
from potluck.updates.update_file import Header, UpdateFile, write_update
from potluck.volunteer.jury import Entry
from potluck.volunteer.outer_rules import Nesterov
from potluck.volunteer.outer_step import BASE, OuterStep
from potluck.volunteer.update_filter import Account

SIZES = {"first": 3000, "second": 3000, "experts": 4000}
STARTS = {"first": 0, "second": 3000, "experts": 6000}
TOTAL = sum(SIZES.values())
WHOLE = {name: range(size) for name, size in SIZES.items()}


def places(ranges):
    """A slice's places among all values."""
    return torch.cat([STARTS[name] + torch.tensor(own) for name, own in (ranges or WHOLE).items()])


def write_base(path, values):
    path.parent.mkdir(parents=True)
    with FlatParams(path, SIZES, new=True) as flat:
        for name, piece in zip(SIZES, values.split([*SIZES.values()]), strict=True):
            flat.write(Span(name, 0, len(piece)), piece)


def read_base(path):
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32)


def write_slice(path, values, ranges=None, base="base", bits=2):
    """Write an update with what a slice has of `values`, and return it as it is decoded, with zeros elsewhere."""
    own = {name: values[places({name: one})] for name, one in (ranges or WHOLE).items()}
    shapes = {name: one.shape for name, one in own.items()}
    write_update(path, Header(base, {path.name: 1}), shapes, bits, lambda span: own[span.name])
    with UpdateFile(path) as update:
        decoded = torch.cat([update.read(Span(name, 0, len(one))) for name, one in own.items()])
    return torch.zeros(TOTAL).index_copy_(0, places(ranges), decoded)


class Bowl:
    sizes = moving = SIZES

    def __init__(self):
        self.values = torch.zeros(TOTAL)

    def edit(self, only=None):
        return ((span, values) for span, values in self._spans(self.values) if only is None or span.name in only)

    show = edit

    def measure(self):
        return float(self.values.square().mean()), self._spans(self.values)

    def _spans(self, values):
        return ((Span(name, 0, size), values[STARTS[name] :][:size]) for name, size in SIZES.items())


class Table:
    def __init__(self, folder):
        torch.manual_seed(0)
        write_base(folder / "0" / BASE, torch.randn(TOTAL))
        self.folder, self.version, self.ledger = folder, 0, defaultdict(Account)
        self.outer_step = OuterStep(Bowl(), folder, folder / "0", 0)
        self.decoded = {}

    def restart(self):
        """Forget all that a host does not store."""
        self.outer_step = OuterStep(Bowl(), self.folder, self.folder / str(self.version), 0, self.outer_step.state)

    def base(self, back=0):
        return read_base(self.folder / str(self.version - back) / BASE)

    def moved(self):
        return self.base() - self.base(1)

    def honest(self):
        return 0.01 * (torch.randn(TOTAL) - self.base())

    def entry(self, peer, values=None, ranges=None, tokens=100):
        self.decoded[peer] = write_slice(self.folder / peer, self.honest() if values is None else values, ranges)
        return Entry(self.folder / peer, f"{peer}-{self.version}", peer, "base", tokens, 1, 0, ranges)

    def close(self, entries, momentum=0.0, at_once=None, **named):
        """With `at_once`, no more files than that are ever there to be read."""
        for stop in range(at_once, len(entries), at_once) if at_once else ():
            self.outer_step.fold(entries[:stop], self.ledger, len(entries))
            for entry in entries[:stop]:
                entry.path.unlink(missing_ok=True)
        old, new = (self.folder / str(self.version + more) for more in (0, 1))
        self.version += 1
        self.verdicts = self.outer_step.close_round(entries, self.ledger, old, new, "base", Nesterov(momentum), **named)
        return [verdict.refusal for verdict in self.verdicts]


def assert_near(values, expected, share=0.12):
    """Four bits leave an error of a tenth."""
    assert (values - expected).norm() < share * expected.norm()
