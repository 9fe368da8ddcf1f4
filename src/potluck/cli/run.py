"""`potluck run`: answer a prompt, or a file of them."""

import contextlib
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from potluck.cli import options
from potluck.cli.batch import Batch
from potluck.cli.display import complain, show_answer, show_download, show_placement
from potluck.cli.pooling import meet
from potluck.cli.running import running
from potluck.data.columns import parse_columns
from potluck.data.promptfile import open_prompts
from potluck.data.text import decode_text
from potluck.errors import UsageError
from potluck.options import Resources
from potluck.units import MIB, format_size

_MAX_PROMPT_BYTES = 8 * MIB
_LONG_ANSWER_TOKENS = 1024  # --max-tokens is a ceiling, and few answers go past this


def run(
    model: options.ModelName,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="Default: standard input.", show_default=False)
    ] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Many prompts, which share each pass: one a line, JSON, CSV or .xlsx.")
    ] = None,
    columns: options.Columns = "",
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    ignore_eos: options.IgnoreEos = False,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    stop: options.Stop = None,
    seed: options.Seed = None,
    adapter: options.Adapter = None,
    pool: options.Pool = None,
    quant: options.Quant = None,
    draft: options.Draft = "auto",
    ram: options.Ram = None,
    vram: options.Vram = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
    trust_remote_code: options.TrustRemoteCode = False,
    debug: options.Debug = False,
) -> None:
    """Answer a prompt, or a file of them."""
    with running(debug) as (progress, _), contextlib.ExitStack() as files:
        resources = Resources.parse(ram, vram, device, threads, own_process=True)
        if prompts and prompt is not None:
            raise UsageError("give either a prompt or --prompts, not both.")
        if columns and not prompts:
            raise UsageError("--columns is for a file. Give one with --prompts.")
        warn = partial(complain, "warning")
        batch = (
            Batch(files.enter_context(open_prompts(prompts, warn, parse_columns(columns))), prompts)
            if prompts
            else None
        )
        with contextlib.suppress(UnicodeError):  # in an ASCII locale, UTF-8 arrives as escaped bytes
            prompt = prompt and prompt.encode(errors="surrogateescape").decode()
        text = (
            "Hello" if batch else _read_prompt() if prompt in (None, "-") else prompt
        )  # for a batch, tries the options
        if not text or not (raw or text.strip()):
            raise UsageError("the prompt is empty. Give it after MODEL, or on standard input.")
        settings: dict[str, Any] = {"system": system, "raw": raw, "max_tokens": max_tokens, "ignore_eos": ignore_eos}
        settings |= {"temperature": temperature, "top_p": top_p, "top_k": top_k, "stop": stop or (), "seed": seed}

        progress("Starting", 0, 0)
        connection = meet(pool, model, progress)
        from potluck import api

        draft = "none" if batch and batch.several and draft == "auto" else draft  # a batch makes better use of the room
        loader = api.open_loader(model, resources, quant, draft, trust_remote_code, progress, adapter, connection)
        request = api.make_request(loader, text, **settings)  # a bad prompt is refused before the download
        workload = api.Workload(len(request.tokens), min(max_tokens or api.Workload.new_tokens, _LONG_ANSWER_TOKENS))
        show_download(loader, progress)
        with api.Model(loader, workload, progress) as loaded:
            show_placement(loaded._loaded)
            if batch:
                batch.answer(loaded, lambda one: api.make_request(loader, one, **settings), as_json)
            else:
                show_answer(loaded._stream(request), 0, as_json)


def _read_prompt() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("there is no prompt. Give it after MODEL or on standard input, or use `potluck chat`.")
    data = sys.stdin.buffer.read(_MAX_PROMPT_BYTES + 1)
    if len(data) > _MAX_PROMPT_BYTES:
        raise UsageError(f"the prompt is larger than the limit of {format_size(_MAX_PROMPT_BYTES)}. Shorten it.")
    return decode_text(data, "the prompt")
