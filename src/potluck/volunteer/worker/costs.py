"""What a run costs one volunteer, by the share of the model that it trains."""

from dataclasses import dataclass

from potluck.net.membership.messages import WEIGHTS_KINDS, Description
from potluck.units import format_size
from potluck.volunteer.messages import Brief
from potluck.volunteer.pacing import SNAPSHOT_EVERY
from potluck.volunteer.replica import DOWN_BITS, UP_BITS
from potluck.volunteer.worker.strength import Share, coded_size, most_values

_EDGE_CHUNKS = 3  # that a file's header, or a tensor's two ends, bring with them
_REACHABLE = (
    "With --listen it also passes files on and merges for groups. In a large crowd that takes about seven times the "
    "upload, five times the download, and up to half of the disk that is spare."
)


@dataclass(frozen=True)
class Costs:
    description: Description
    brief: Brief
    ram_bytes: int
    seeds: bool
    own_share: float | None = None  # with a pool: that of the parameters which are not in its layers

    def disk_bytes(self, fraction: float) -> int:
        """For a slice, the larger of two: while it makes its first base, and while it trains."""
        brief = self.brief
        if self.own_share is not None:
            return self._disk_bytes_with_pool(self.own_share)
        if fraction >= 1:
            return brief.disk_bytes
        total, own = sum(brief.units), most_values(brief.units, fraction)
        base_bytes = 4 * total  # a snapshot, until it has been made lean
        merged_bytes = (1 + (SNAPSHOT_EVERY if self.seeds else 1)) * coded_size(total, DOWN_BITS)
        state_bytes = (5 if brief.options.compact else 12) * own
        replica_bytes = 8 * own + coded_size(own, UP_BITS)  # the anchor, the unsent error and an update
        training_bytes = merged_bytes + state_bytes + replica_bytes
        if brief.options.layers:  # the model's files have weights that no base has
            return base_bytes + self._model_bytes + training_bytes
        return base_bytes + max(self._model_bytes, training_bytes)

    def lines(self, share: Share) -> list[str]:
        brief, name = self.brief, self.description.name
        what = name if brief.options.full else f"an adapter for {name}"
        up_bytes, asks = brief.daily_up_bytes, "It asks of this machine:"
        if not share.is_whole:
            up_bytes = up_bytes * most_values(brief.units, share.fraction) // sum(brief.units)
            asks = f"This machine trains {share} of it, {share.reason}. That takes:"
        download_bytes = brief.download_bytes
        if self.own_share is not None:
            asks = "The pool's members hold its layers. It asks of this machine:"
            download_bytes -= 0 if brief.options.full else self._layers_bytes(self.own_share)
        down, up = format_size(brief.daily_down_bytes), format_size(up_bytes)
        lines = [
            f"This run trains {what}. {asks}",
            f"  download       up to {format_size(download_bytes)} at first",
            f"  traffic a day  about {down} down and {up} up",
            f"  disk           up to {format_size(self.disk_bytes(share.fraction))}",
            f"  memory         up to {format_size(self.ram_bytes)} (--ram), at low priority",
        ]
        return [*lines, _REACHABLE] if self.seeds else lines

    def _disk_bytes_with_pool(self, own_share: float) -> int:
        brief, layers_bytes = self.brief, self._layers_bytes(own_share)
        if brief.options.layers or not brief.units:
            return brief.disk_bytes - (0 if brief.options.full else layers_bytes)
        total = sum(brief.units)
        bases_bytes = (3 if self.seeds else 2) * 4 * total  # the latest, the next, and a seeder's snapshot
        merged_bytes = (1 + (SNAPSHOT_EVERY if self.seeds else 1)) * coded_size(total, DOWN_BITS)
        replica_bytes = 8 * total + coded_size(total, UP_BITS)
        own_bytes = int(12 * own_share * total) + self._model_bytes - layers_bytes
        return bases_bytes + merged_bytes + replica_bytes + own_bytes

    def _layers_bytes(self, own_share: float) -> int:
        """About how much of the model's files is never fetched, as it is the layers'."""
        edges_bytes = _EDGE_CHUNKS * self.description.chunk_bytes
        weights = [file.size_bytes for file in self.description.files if file.name.endswith(WEIGHTS_KINDS)]
        return max(0, int((1 - own_share) * sum(weights)) - (len(weights) + 1) * edges_bytes)

    @property
    def _model_bytes(self) -> int:
        return sum(file.size_bytes for file in self.description.files)
