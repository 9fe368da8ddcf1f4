"""Loading a model for a command, and showing its answers."""

import dataclasses
import json
from collections.abc import Generator
from typing import TYPE_CHECKING

from potluck.cli.display import complain, harmless, note, show_reasoning
from potluck.cli.running import Terminal
from potluck.data.replies.parts import Content, Reasoning
from potluck.units import format_size

if TYPE_CHECKING:
    from potluck.inference.loader import Loaded, Loader
    from potluck.inference.request import Completion, Output
    from potluck.planner.decide import Workload


def load(terminal: Terminal, loader: "Loader", workload: "Workload | None" = None, kept: int = 1) -> "Loaded":
    """Load until the command ends. Say what a large download will give, and where the weights are."""
    from potluck.cli.plan.downloads import before_download

    for line in before_download(loader):
        terminal.note(line)
    loaded = loader.load(workload, kept)
    terminal.cleanup.enter_context(loaded.resources)
    words = {"RAM": "in RAM", "disk": "read from disk as needed"}
    places = [f"{format_size(size)} {words.get(place, f'on {place}')}" for place, size in loaded.residency.items()]
    subject = "Weights" if len(loaded.pipeline.stages[-1].layers) else "The head"  # with a pool, all that is here
    note(f"{subject}: {', '.join(places)}." + (f" Drafts from {loaded.drafts_from}." if loaded.drafts_from else ""))
    return loaded


def show_result(index: int, result: "Completion | str", as_json: bool) -> None:
    """One answer of a batch, or the reason that there is none."""
    if isinstance(result, str):
        complain("error", result)
    if as_json:
        fields = {"error": result} if isinstance(result, str) else dataclasses.asdict(result)
        print(json.dumps({"index": index, **fields}), flush=True)
    elif not isinstance(result, str):
        if result.reasoning:
            show_reasoning(f"[{index}] {result.reasoning}\n")
        print(f"[{index}] {harmless(result.content)}\n", flush=True)


def show_answer(outputs: "Generator[tuple[int, Output]]", as_json: bool) -> "Completion":
    """Print one answer as it comes, and then its speed."""
    last, is_reasoning, completion = "", False, None
    try:
        for index, output in outputs:
            completion = output.completion
            if as_json and completion:
                show_result(index, completion, as_json)
            for part in () if as_json else output.parts:
                if isinstance(part, Reasoning):
                    show_reasoning(part.text)
                elif isinstance(part, Content):
                    if is_reasoning:
                        show_reasoning("\n\n")
                    last = part.text
                    print(harmless(last), end="", flush=True)
                is_reasoning = isinstance(part, Reasoning)
    finally:
        outputs.close()
        if is_reasoning:
            show_reasoning("\n")
        if not as_json and not last.endswith("\n") and (last or completion):
            print(flush=True)
    assert completion
    if completion.reasoning and not completion.content and completion.finish_reason == "length":
        complain("warning", "the reasoning took all the tokens. Raise --max-tokens, or use --reasoning-effort none.")
    count, speed = len(completion.token_ids), "1 token"
    if rate := completion.decode_tokens_per_s:
        speed = f"{count} tokens at {rate:.3g} tokens/s and {count / completion.passes:.1f} tokens a pass, the first"
    note(f"{speed} after {completion.first_token_s:.1f} s. Peak RAM: {format_size(completion.peak_ram_bytes)}.")
    return completion
