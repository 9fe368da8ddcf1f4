"""`potluck eval`: the loss and perplexity of a text."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from potluck.cli import options
from potluck.cli.display import complain, show_placement
from potluck.cli.pooling import meet
from potluck.cli.running import running
from potluck.data.columns import Columns, parse_columns
from potluck.data.records import Contents, open_contents
from potluck.data.rows import Reading
from potluck.data.text import pieces
from potluck.errors import UsageError
from potluck.options import Resources
from potluck.progress import Progress, silent

if TYPE_CHECKING:
    from potluck.data.examples import Example

_USUAL_SEQ_LEN = 1024


def evaluate(
    model: options.ModelName,
    data: Annotated[
        Path, Option(metavar="FILE", help="Text, or any data that `potluck train` takes.", show_default=False)
    ],
    seq_len: Annotated[int | None, Option(metavar="N", min=2, help="Tokens in a window. Default: 1024.")] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", min=2, help="Use only the first N tokens.")] = None,
    columns: options.Columns = "",
    adapter: options.Adapter = None,
    pool: options.Pool = None,
    quant: options.Quant = None,
    ram: options.Ram = None,
    vram: options.Vram = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
    trust_remote_code: options.TrustRemoteCode = False,
    debug: options.Debug = False,
) -> None:
    """Measure the loss and perplexity of a text, for instance to see what --quant costs."""
    with running(debug) as (progress, _), contextlib.ExitStack() as files:
        warn, meanings = partial(complain, "warning"), parse_columns(columns)
        reading = Reading(Columns(meanings).used, warn)
        file = None if data.is_dir() else files.enter_context(open_contents(data, reading))
        resources = Resources.parse(ram, vram, device, threads, own_process=True)
        progress("Starting", 0, 0)
        connection = meet(pool, model, progress)
        from potluck.api import Workload, open_loader
        from potluck.data.dataset import Dataset
        from potluck.data.files import data_files
        from potluck.inference.scoring import score, score_examples
        from potluck.memory.process import peak_resident_bytes

        loader = open_loader(model, resources, quant, "none", trust_remote_code, progress, adapter, connection)
        context = loader.prompter.context
        if seq_len and context and seq_len > context:
            raise UsageError(f"--seq-len is {seq_len:,}, and the context of {model} holds {context:,}. Lower it.")
        window = seq_len or min(_USUAL_SEQ_LEN, context or _USUAL_SEQ_LEN)
        with loader.load(Workload(window, 0)) as loaded:
            show_placement(loaded)
            if file and file.text:
                tokens = loader.prompter.encode_pieces(_pieces(file, progress if not max_tokens else None))
                tokens = _counted(tokens, max_tokens, progress) if max_tokens else tokens
                result = score(loaded.pipeline, tokens, window, loader.prompter.opening)
            else:
                progress("Scoring", 0, 0)
                examples = Dataset(
                    [file] if file else data_files(data, data, warn), meanings, loader.prompter, seq_len, warn, silent
                )
                result = score_examples(loaded.pipeline, _until(examples, max_tokens))
        progress.close()
        if as_json:
            print(json.dumps(dataclasses.asdict(result) | {"peak_ram_bytes": peak_resident_bytes()}), flush=True)
        else:
            print(
                f"loss {result.loss:.4f}, perplexity {result.perplexity:.3f}, over {result.tokens:,} tokens", flush=True
            )


def _pieces(file: Contents, progress: Progress | None) -> Iterator[str]:
    assert file.text
    done, total = 0, file.size_bytes
    for piece in pieces(file.text, str(file.path)):
        if progress:
            progress("Scoring", min(done, total - 1), total)
        yield piece
        done += len(piece)


def _counted(tokens: Iterator[int], limit: int, progress: Progress) -> Iterator[int]:
    for count, token in enumerate(itertools.islice(tokens, limit)):
        progress("Scoring", count, limit)
        yield token


def _until(examples: Iterable["Example"], most_tokens: int | None) -> Iterator["Example"]:
    count = 0
    for example in examples:
        yield example
        if most_tokens and (count := count + len(example)) >= most_tokens:
            return
