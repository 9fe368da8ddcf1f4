"""The share of the model that a volunteer trains, from its disk, uplink and RAM."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from potluck.errors import UsageError
from potluck.planner.step_cost import DAY_S
from potluck.planner.train_plan import TrainPlan
from potluck.units import format_size
from potluck.updates.codec import BLOCK, block_bytes
from potluck.volunteer.dealing import LEEWAY, cover_of, slices_for
from potluck.volunteer.messages import Brief
from potluck.volunteer.pacing import HOME_UP_RATE
from potluck.volunteer.replica import UP_BITS
from potluck.volunteer.slices import Slice

MOST_DAILY_WRITES = 500 * 10**9  # more wears an SSD
_PARTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)  # few, so that many volunteers have the same slices
_SHORT_UPLOAD_S = 60.0
_SLOWER = 2  # an upload may take this many times what rounds are planned for


@dataclass(frozen=True)
class Share:
    fraction: float = 1.0
    reason: str = ""  # why it is no more
    is_fixed: bool = False  # whether no measurement may lower it

    @property
    def is_whole(self) -> bool:
        return self.fraction >= 1

    def allows(self, sizes: Sequence[int], slice: Slice | None) -> bool:
        if self.is_whole or slice is None:
            return self.is_whole and slice is None
        is_inside = 0 <= slice.first < slice.stop <= len(sizes)
        return is_inside and sum(sizes[slice.first : slice.stop]) <= LEEWAY * self.fraction * sum(sizes)

    def __str__(self) -> str:
        ratio = Fraction(self.fraction).limit_denominator(100)
        return str(ratio) if ratio.numerator == 1 else f"{100 * self.fraction:.3g}%"


def largest_slice(sizes: Sequence[int], fraction: float) -> Slice | None:
    if fraction >= 1:
        return None
    return max(slices_for(sizes, fraction), key=lambda slice: sum(sizes[slice.first : slice.stop]))


def check_share(brief: Brief, fraction: float) -> Share:
    """The share that --share gives, if this run can deal it."""
    share = Share(fraction, "as --share says", is_fixed=True)
    if share.is_whole:
        return share
    if not brief.options.full:
        raise UsageError("--share is for full training, and this run trains only a small adapter. Leave it out.")
    if len(brief.units) < 2:
        raise UsageError("--share needs a model that can be cut into slices, and this run's cannot. Leave it out.")
    if not slices_for(brief.units, fraction):
        least = min(brief.units) / sum(brief.units) / LEEWAY
        raise UsageError(
            f"--share {share} is less than any slice of this model, which is cut only between layers and between "
            f"groups of experts. Give {math.ceil(1000 * least) / 10:g}% or more."
        )
    return share


def largest_share(brief: Brief, reason: str) -> Share:
    """Short of the whole model, if this run has slices."""
    return _lowered(Share(), _smaller(brief, Share()), lambda fraction: fraction < 1, reason)


def fit_disk(brief: Brief, share: Share, disk_bytes: Callable[[float], int], free_bytes: int) -> Share:
    reason = f"as its disk has only {format_size(free_bytes)} for the run"
    return _lowered(share, _smaller(brief, share), lambda fraction: disk_bytes(fraction) <= free_bytes, reason)


def fit_uplink(brief: Brief, share: Share, up_rate: float, cycle_s: float = 0.0) -> Share:
    """`cycle_s` is what a cycle's steps take, if that is known."""
    allowed_s = max(_SHORT_UPLOAD_S, cycle_s, _SLOWER * coded_size(sum(brief.units), UP_BITS) / HOME_UP_RATE)

    def fits(fraction: float) -> bool:
        return coded_size(most_values(brief.units, fraction), UP_BITS) / up_rate <= allowed_s

    return _lowered(share, _smaller(brief, share), fits, f"as it uploads only {8 * up_rate / 1e6:.2g} Mbit/s")


def fit_memory(brief: Brief, share: Share, plan_for: Callable[[float], TrainPlan]) -> Share:
    """A state that does not fit in memory is rewritten at each step, so a share is too large if steps are also quick.

    Any share can be paged, so this one never becomes too small for a unit, such as a large embedding.
    """

    def fits(fraction: float) -> bool:
        plan = plan_for(fraction)
        paged_bytes = max(0, plan.job.state_bytes - plan.step.resident_bytes)
        return paged_bytes * DAY_S / plan.step.cost.seconds <= MOST_DAILY_WRITES

    count = len(brief.units)
    covering = (one for one in _smaller(brief, share) if all(cover_of(count, slices_for(brief.units, one))))
    return _lowered(share, covering, fits, "as a larger one would not fit in its memory, and would wear its disk")


def _smaller(brief: Brief, share: Share) -> Iterator[float]:
    fractions = (1 / parts for parts in _PARTS if len(brief.units) > 1 and not share.is_fixed)
    return (one for one in fractions if one < share.fraction and slices_for(brief.units, one))


def _lowered(share: Share, smaller: Iterator[float], fits: Callable[[float], bool], reason: str) -> Share:
    """The first that fits, or else the last."""
    for fraction in smaller:
        if fits(share.fraction):
            break
        share = Share(fraction, reason)
    return share


def most_values(sizes: Sequence[int], fraction: float) -> int:
    first, stop = largest_slice(sizes, fraction) or (0, len(sizes))
    return sum(sizes[first:stop])


def coded_size(values: int, bits: int) -> int:
    return values * block_bytes(bits) // BLOCK
