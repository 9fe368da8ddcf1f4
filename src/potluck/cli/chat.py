"""`potluck chat`: hold a conversation."""

import contextlib
import importlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from potluck.cli import options
from potluck.cli.display import complain, console, note, show_answer, show_download, show_placement
from potluck.cli.pooling import meet
from potluck.cli.running import running
from potluck.data.text import decode_text
from potluck.errors import UsageError
from potluck.options import Resources


def chat(
    model: options.ModelName,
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
    """Hold a conversation, one line a turn."""
    with running(debug) as (progress, interrupts):
        resources = Resources.parse(ram, vram, device, threads, own_process=True)
        settings: dict[str, Any] = {"system": system, "max_tokens": max_tokens, "ignore_eos": ignore_eos}
        settings |= {"temperature": temperature, "top_p": top_p, "top_k": top_k, "stop": stop or (), "seed": seed}
        interactive = sys.stdin.isatty()

        progress("Starting", 0, 0)
        connection = meet(pool, model, progress)
        from potluck import api

        loader = api.open_loader(model, resources, quant, draft, trust_remote_code, progress, adapter, connection)
        api.make_request(loader, [{"role": "user", "content": "Hello"}], **settings)  # fails before the download
        show_download(loader, progress)
        with api.Model(loader, api.Workload(), progress) as loaded:
            show_placement(loaded._loaded)
            if interactive:
                note("Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves.")
            messages: list[dict[str, str]] = []
            numbers = itertools.count()
            for line in _typed_lines() if interactive else _piped_lines():
                if line.strip() == "/exit":
                    break
                if line.strip() == "/clear":
                    messages = []
                elif line.strip():
                    asked = [*messages, {"role": "user", "content": line}]
                    try:
                        answer = show_answer(loaded.stream(asked, **settings), next(numbers), as_json)
                        messages = [*asked, {"role": "assistant", "content": answer.text}]
                    except (UsageError, KeyboardInterrupt) as error:
                        if not interactive:
                            raise
                        interrupts.handled()
                        progress.close()
                        if isinstance(error, UsageError):
                            complain("error", f"{error} /clear starts a new conversation.")
                        else:
                            note("Stopped. That turn is left out of the conversation.")


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives input() line editing and history
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:
                console.print("> ", end="")
                yield input()
        except EOFError:
            console.print()
            return


def _piped_lines() -> Iterator[str]:
    """Lines as they arrive, so that another program can hold the conversation."""
    for number, data in enumerate(sys.stdin.buffer, 1):
        if number == 1 and data.startswith((b"\xff\xfe", b"\xfe\xff")):  # a saved file, whose lines are not split here
            data += sys.stdin.buffer.read()
        yield from decode_text(data, "the input", number).split("\n")
