"""potluck's own rows, through its public interface. Each gives its figures as it has them, as it may be cut short."""

import itertools
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import potluck
from bench import routing
from bench.gpu.meters import Figures, Peaks, profile
from bench.gpu.setting import Row, Setting
from bench.shapes import stored_tensors, token_bytes
from bench.tools import sample_text
from potluck.backends.cuda.backend import Cuda
from potluck.cache import cache_folder
from potluck.checkpoint.locate import Checkpoint
from potluck.model.files import ModelFiles

PROMPT_TOKENS, TRAINING_STEPS = 128, 5
_PROFILED_TOKENS = 4
# Greedy decoding of random weights soon repeats itself, and would then use the same few experts.
_SAMPLING = {"temperature": 1.0, "top_k": 40, "raw": True, "ignore_eos": True}


def decode(setting: Setting, row: Row) -> Iterator[Figures]:
    peaks, text = Peaks(setting), sample_text(None).lstrip()
    yield _sizes(setting, row)
    with potluck.load(row.path(setting.folder), draft="none", **setting.resources(row)) as model:
        yield {"placement": dict(model.placement)}
        first = model.generate(text[:PROMPT_TOKENS], max_tokens=row.tokens, seed=0, **_SAMPLING)
        yield {"load_s": first.load_s, "first_tokens_per_s": first.decode_tokens_per_s}
        timed = model.generate(text[-PROMPT_TOKENS:], max_tokens=row.tokens, seed=1, **_SAMPLING)
        yield {"tokens_per_s": timed.decode_tokens_per_s, "prompt_s": timed.first_token_s} | peaks.figures()

        # Nearly every token is a piece of its own, but a byte may wait for the rest of its character.
        pieces = model.stream(text[-PROMPT_TOKENS:], seed=2, **_SAMPLING)
        list(itertools.islice(pieces, 2))
        yield {"profile": profile(setting, pieces.__next__, _PROFILED_TOKENS)}
        pieces.close()


def quantise(setting: Setting, row: Row) -> None:
    """Make the int4 copy that `train` uses."""
    files = ModelFiles(Checkpoint(str(row.path(setting.folder))))
    files.fetch()
    files.sources("int4")


class _Enough(Exception):
    """Saving the adapter is no part of the speed."""


def train(setting: Setting, row: Row) -> Iterator[Figures]:
    peaks, lines = Peaks(setting), []
    yield _sizes(setting, row)

    def on_step(line: Mapping) -> None:
        lines.append(line)
        if len(lines) == TRAINING_STEPS:
            raise _Enough

    examples, tokens = setting.batch
    options = {"batch_size": examples, "seq_len": tokens, "holdout": 0, "shuffle": False, "quant": "int4"}
    options |= {"steps": TRAINING_STEPS + 1, "on_step": on_step, **setting.resources(row)}
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        data = Path(scratch, "data.txt")
        data.write_text(sample_text(None))
        try:
            potluck.train(row.path(setting.folder), data, Path(scratch, "run"), **options)
        except _Enough:
            yield training_figures(lines) | peaks.figures()


def training_figures(lines: list[Mapping]) -> Figures:
    rate = statistics.median(line["tokens"] / line["seconds"] for line in lines[1:])
    return {"tokens_per_s": rate, "losses": [line["loss"] for line in lines]}


def _sizes(setting: Setting, row: Row) -> Figures:
    """What the physical limits follow from. At best the card holds what every token reads, then the busiest experts."""
    path, shape = row.path(setting.folder), row.shape
    tensors = stored_tensors(path) if row.is_gguf else list(Checkpoint(str(path)).tensors().values())
    read_bytes = token_bytes(tensors, shape)
    room_bytes = row.vram_bytes - Cuda.runtime_bytes if row.vram_bytes else read_bytes
    absent_bytes = max(0, read_bytes - room_bytes)
    if shape.experts:
        experts_bytes = sum(one.size_bytes for one in tensors if "_exps" in one.name)
        chosen_bytes = experts_bytes * shape.top_k // shape.experts
        held = min(1.0, (room_bytes - read_bytes + chosen_bytes) / experts_bytes)
        absent_bytes = chosen_bytes * (1 - routing.expected_share(shape.experts, shape.top_k, held))
    budgets = {"vram_bytes": row.vram_bytes, "ram_bytes": row.ram_bytes}
    return {"token_bytes": read_bytes, "absent_bytes": absent_bytes} | budgets
