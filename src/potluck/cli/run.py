"""`potluck run`: answer one prompt."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

from potluck.cli import options
from potluck.cli.display import show_answer, show_placement
from potluck.cli.running import running
from potluck.data.text import decode_text
from potluck.errors import UsageError
from potluck.resources import Resources
from potluck.units import MIB, format_size

_MAX_PROMPT_BYTES = 8 * MIB


def run(
    model: options.ModelName,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="Default: standard input.", show_default=False)
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    ignore_eos: options.IgnoreEos = False,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    stop: options.Stop = None,
    seed: options.Seed = None,
    ram: options.Ram = None,
    vram: options.Vram = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
    trust_remote_code: options.TrustRemoteCode = False,
    debug: options.Debug = False,
) -> None:
    """Answer a prompt."""
    with running(debug) as (progress, _):
        resources = Resources.parse(ram, vram, device, threads)
        text = _read_prompt() if prompt in (None, "-") else prompt
        if not text or not (raw or text.strip()):
            raise UsageError("the prompt is empty. Give it after MODEL, or on standard input.")
        settings: dict[str, Any] = {"system": system, "raw": raw, "max_tokens": max_tokens, "ignore_eos": ignore_eos}
        settings |= {"temperature": temperature, "top_p": top_p, "top_k": top_k, "stop": stop or (), "seed": seed}

        progress("Starting", 0, 0)
        from potluck import api

        loader = api.Loader(model, resources, trust_remote_code, progress)
        request = api.make_request(loader, text, **settings)  # a bad prompt is refused before the download
        workload = api.Workload(len(request.tokens), max_tokens or api.Workload.new_tokens)
        with api.Model(loader, workload, progress) as loaded:
            show_placement(loaded.placement)
            show_answer(loaded.stream(text, **settings), 0, as_json)


def _read_prompt() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("there is no prompt. Give it after MODEL or on standard input, or use `potluck chat`.")
    data = sys.stdin.buffer.read(_MAX_PROMPT_BYTES + 1)
    if len(data) > _MAX_PROMPT_BYTES:
        raise UsageError(f"the prompt is larger than the limit of {format_size(_MAX_PROMPT_BYTES)}. Shorten it.")
    return decode_text(data, "the prompt")
