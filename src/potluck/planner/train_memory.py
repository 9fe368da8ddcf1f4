"""How training uses a budget, as pure functions of sizes and rates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from potluck.memory.readahead import DEPTH
from potluck.planner.budget import least_tile_bytes
from potluck.planner.model_info import LayerInfo, ModelInfo
from potluck.units import KIB, MIB

LOGITS_IN_SLICE = 1 << 19
HEAD_BATCHES = 2  # the head takes this many micro-batches' tokens at once
TILES_AHEAD = 2  # of the update
QUEUED_TILES = 4  # waiting to be written
# What autograd holds for a token, in multiples of the values that enter and leave a layer's matrices. Tests measure it.
_LLAMA_COPIES, _GRAPH_COPIES, _RECURRENT_COPIES = 1.8, 2.6, 5.0
_ARGUMENT_BYTES = 2 * KIB  # for each token of a sweep: its rotary tables and its place in a step
_SCRATCH_BYTES = 8 * MIB  # widened weights
_HOLES = 0.5  # of the heap
_SWEEP_TOKENS = 16384


class StepSize(NamedTuple):
    longest: int  # tokens in a sequence
    step_tokens: int  # on average


@dataclass(frozen=True)
class Job:
    info: ModelInfo
    width: int
    full: bool
    longest: int  # tokens in a sequence
    step_tokens: int  # on average
    gradient_bytes: Sequence[int]  # of each layer, and then of what is outside them
    state_bytes: int  # masters and moments
    whole_bytes: int = 0  # what the optimiser needs for a matrix that it cannot take in tiles
    llama_shaped: bool = False


@dataclass(frozen=True)
class Chunking:
    """How the work is cut. Of all that a budget sets, only this changes how sums are rounded."""

    tile_bytes: int
    micro_tokens: int  # that go through a layer at once
    sweep_tokens: int  # that go forward before any go back


@dataclass(frozen=True)
class Allotment:
    """The use of one tier in one step."""

    working_bytes: int = 0
    store_bytes: int = 0
    holds_layer: bool = False  # whether a layer's weights and gradients stay at hand for all micro-batches
    holds_head: bool = False
    taped_share: float = 0.0  # of the layers, whose products are stored and not computed again
    pool_bytes: int = 0  # of the working memory and the step store, in buffers that are worth keeping
    holes_bytes: int = 0  # of the working memory: an allowance for freed memory that waits to be used again
    overflow_bytes: int = 0  # that the step store must put in a lower tier


def token_bytes(job: Job) -> int:
    """What going back through a layer takes for each token."""
    return 4 * max(
        int((layer.matmul_inputs + layer.matmul_outputs) * _copies(job, layer)) + 6 * job.width
        for layer in job.info.layers
    )


def taped_values(job: Job, layer: LayerInfo) -> int:
    """For each token: the results of the products and of attention."""
    return layer.matmul_outputs + job.width


def _copies(job: Job, layer: LayerInfo) -> float:
    return _RECURRENT_COPIES if layer.recurrent else _LLAMA_COPIES if job.llama_shaped else _GRAPH_COPIES


def working_bytes(job: Job, chunking: Chunking) -> int:
    """What a step needs beside the step store."""
    return _heap_bytes(job, chunking) + _transfer_bytes(job, chunking) + chunking.sweep_tokens * _ARGUMENT_BYTES


def _heap_bytes(job: Job, chunking: Chunking) -> int:
    """The most that any one of a layer, the head and the optimiser takes."""
    layer = chunking.micro_tokens * token_bytes(job) + (0 if job.full else 2 * max(job.gradient_bytes))
    return max(layer, _head_bytes(job, chunking), job.whole_bytes) + _SCRATCH_BYTES


def _transfer_bytes(job: Job, chunking: Chunking) -> int:
    """Buffers on their way to or from the disk: a layer's inputs and gradients, or the pieces of an update."""
    coming = max(4 * (TILES_AHEAD + 2) * _piece_bytes(job, chunking), 6 * chunking.micro_tokens * job.width * 4)
    return coming + 2 * QUEUED_TILES * chunking.tile_bytes


def coming_tape_bytes(job: Job, chunking: Chunking) -> int:
    """If products spill, the next micro-batch's are read while this one's are used."""
    return chunking.micro_tokens * 4 * max(taped_values(job, layer) for layer in job.info.layers)


def _head_bytes(job: Job, chunking: Chunking) -> int:
    logits = min(LOGITS_IN_SLICE, HEAD_BATCHES * chunking.micro_tokens * job.info.vocabulary)
    return 4 * (HEAD_BATCHES * chunking.micro_tokens * 14 * job.width + 8 * logits)


def _piece_bytes(job: Job, chunking: Chunking) -> int:
    return min(chunking.tile_bytes, max(job.gradient_bytes))


def needed_bytes(job: Job, chunking: Chunking) -> int:
    """The least that a tier needs beside the process and the weights that are never paged."""
    return working_bytes(job, chunking) + DEPTH * (1 + job.info.has_experts) * chunking.tile_bytes


def least_chunking(job: Job) -> Chunking:
    return Chunking(least_tile_bytes(job.info), job.longest, job.longest)


def choose_chunking(job: Job, room_bytes: int, tile_bytes: int, accelerated: bool) -> Chunking:
    """Micro-batches take up to half of the room. Past the cap, a larger one multiplies no faster."""
    chunking = least_chunking(job)
    while chunking.tile_bytes < tile_bytes:
        larger = Chunking(2 * chunking.tile_bytes, chunking.micro_tokens, chunking.sweep_tokens)
        if needed_bytes(job, larger) > room_bytes:
            break
        chunking = larger
    micro, most = chunking.micro_tokens, min(8192 if accelerated else 1024, job.step_tokens + job.longest // 2)
    while micro < most and 2 * micro * token_bytes(job) <= room_bytes // 2:
        if needed_bytes(job, Chunking(chunking.tile_bytes, 2 * micro, 2 * micro)) > room_bytes:
            break
        micro *= 2
    sweep, spare_bytes = micro, room_bytes - needed_bytes(job, Chunking(chunking.tile_bytes, micro, micro))
    while sweep < min(_SWEEP_TOKENS, 2 * job.step_tokens) and 2 * sweep * _ARGUMENT_BYTES <= spare_bytes // 4:
        sweep *= 2
    return Chunking(chunking.tile_bytes, micro, sweep)


def spilling_pays(info: ModelInfo, flops: float, disk_rate: float) -> bool:
    """Whether writing a layer's products and reading them back takes less time than computing them again."""
    layer = max(info.layers, key=lambda layer: layer.active_bytes)
    return 2 * 4 * layer.matmul_outputs / disk_rate < 2 * layer.active_bytes / info.format.value_bytes / flops


def allot(
    job: Job, chunking: Chunking, layers: Sequence[int], tokens: int, batches: int, room_bytes: int, *, spills: bool,
    weights_bytes: int, state_bytes: int = 0, guests_bytes: int = 0, value_bytes: int = 4, has_head: bool = True,
) -> Allotment:  # fmt: skip
    """Share out a tier's room for a step of `tokens` in `batches` micro-batches, where it computes `layers`.

    `weights_bytes` and `state_bytes` could be resident here. `guests_bytes` is the overflow of the tiers above.
    """
    chunking = Chunking(chunking.tile_bytes, min(tokens, chunking.micro_tokens), min(tokens, chunking.sweep_tokens))
    info, working = job.info, working_bytes(job, chunking)
    # A layer's weights count twice if they are trained, as their gradients are held too.
    layer_bytes = max((info.layers[index].paged_bytes for index in layers), default=0) * (1 + job.full)
    head_bytes = info.head.paged_bytes * (1 + job.full)
    tape_bytes = coming_tape_bytes(job, chunking)
    working += tape_bytes * spills
    holes_bytes = int(_heap_bytes(job, chunking) * _HOLES)
    holes_bytes *= working + holes_bytes <= room_bytes
    working += holes_bytes
    spare = room_bytes - working
    holds_layer = (batches > 1 or not spills) and layer_bytes <= spare * 3 // 4
    holds_head = has_head and tokens > HEAD_BATCHES * chunking.micro_tokens and head_bytes <= spare // 2
    held_bytes = max(layer_bytes * holds_layer, head_bytes * holds_head)
    working += held_bytes
    free = max(0, room_bytes - working)

    sweep = chunking.sweep_tokens
    inputs = sweep * (len(layers) + 2) * job.width * value_bytes if layers else 0
    gradients = sum(job.gradient_bytes[index] for index in layers) + job.gradient_bytes[-1] * has_head
    tape = sweep * value_bytes * (sum(taped_values(job, info.layers[i]) for i in layers) + info.vocabulary * has_head)
    # Where moving bytes costs more than computing, products get only the room that nothing else could use.
    idle = free - inputs - gradients - weights_bytes - state_bytes
    share = 1.0 if spills else min(1.0, max(0, idle) / max(1, tape))
    tape = int(tape * share)
    # In one sweep, gradients take the place of the products that they use up.
    wanted = guests_bytes + inputs + (max(tape, gradients) if spills and tokens == sweep else tape + gradients)
    # An update waits for the disk and a pass does not, so a state that is small comes first.
    free -= state_bytes if state_bytes <= free // 2 else 0
    store = min(free, max(wanted, room_bytes - working - weights_bytes - state_bytes))
    pool = _transfer_bytes(job, chunking) + tape_bytes * spills + held_bytes + holes_bytes + min(store, 2 * wanted)
    return Allotment(working, store, holds_layer, holds_head, share, pool, holes_bytes, max(0, wanted - store))
