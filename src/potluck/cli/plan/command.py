"""`potluck plan`: will it run, and how fast?"""

import dataclasses
import json
import shutil
from collections.abc import Callable
from typing import Annotated, Any, Literal

from typer import Option

from potluck.cache import cache_folder
from potluck.cli import options
from potluck.cli.plan.question import Description, Question
from potluck.cli.plan.report import command_for, lines_of
from potluck.cli.running import running
from potluck.errors import UsageError
from potluck.options import Resources
from potluck.training.options import Options, flag
from potluck.units import parse_count, parse_rate, parse_size

_TOKENS = "1M"
_TRAINING, _OTHER = "Training", "Other hardware (--ram and --vram may describe it too)"


def _option(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text, rich_help_panel=panel)


def _passed_on(*names: str) -> Any:
    """One of run's options that changes no speed, and only goes into the command."""
    return Option(*names, hidden=True)


def plan(
    model: options.ModelName,
    context: Annotated[
        int | None,
        Option("--context", "--seq-len", metavar="N", help="Tokens in a text. Default: 256, or 512 in training."),
    ] = None,
    method: Annotated[Literal["lora", "full"] | None, _option(_TRAINING, None, "Plan training, not running.")] = None,
    tokens: Annotated[str | None, _option(_TRAINING, "N", f"The run's length, such as 2B. Default: {_TOKENS}.")] = None,
    batch_size: Annotated[int | None, _option(_TRAINING, "N", "As for train.")] = None,
    rank: Annotated[int | None, _option(_TRAINING, "N", "As for train.")] = None,
    optimizer: Annotated[Literal["adamw", "muon"] | None, _option(_TRAINING, None, "As for train.")] = None,
    recompute: Annotated[bool, _option(_TRAINING, None, "As for train.", "--recompute")] = False,
    adapter: options.Adapter = None,
    pool: options.Pool = None,
    quant: options.Quant = None,
    draft: options.Draft = "auto",
    ram: options.Ram = None,
    vram: options.Vram = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    disk_rate: Annotated[str | None, _option(_OTHER, "RATE", "Such as 3GB/s.")] = None,
    ram_rate: Annotated[str | None, _option(_OTHER, "RATE", "Such as 50GB/s.")] = None,
    cpu_gflops: Annotated[float | None, _option(_OTHER, "X", "In float32.")] = None,
    vram_rate: Annotated[str | None, _option(_OTHER, "RATE", "Default: 400GB/s.")] = None,
    pcie_rate: Annotated[str | None, _option(_OTHER, "RATE", "Default: 12GB/s.")] = None,
    gpu_tflops: Annotated[float | None, _option(_OTHER, "X", "In bf16. Default: 30.")] = None,
    machines: Annotated[int | None, _option(_OTHER, "N", "A pool of so many such machines.")] = None,
    volunteers: Annotated[int | None, _option(_OTHER, "N", "Or so many that train as volunteers.")] = None,
    member_ram: Annotated[str | None, _option(_OTHER, "SIZE", "If each of those has only this, and no GPU.")] = None,
    link: Annotated[
        str | None, _option(_OTHER, "RATE", "A pool's links, or the volunteers' host's. Default: 1Gbit/s.")
    ] = None,
    ping_ms: Annotated[float | None, _option(_OTHER, "MS", "A round trip. Default: 1, or 30 below 1Gbit/s.")] = None,
    measure: Annotated[bool, Option("--measure", help="Measure this machine again.")] = False,
    raw: Annotated[bool, _passed_on("--raw")] = False,
    system: Annotated[str | None, _passed_on()] = None,
    max_tokens: Annotated[int | None, _passed_on()] = None,
    ignore_eos: Annotated[bool, _passed_on("--ignore-eos")] = False,
    temperature: Annotated[float | None, _passed_on()] = None,
    top_p: Annotated[float | None, _passed_on()] = None,
    top_k: Annotated[int | None, _passed_on()] = None,
    stop: Annotated[list[str] | None, _passed_on()] = None,
    seed: Annotated[int | None, _passed_on()] = None,
    as_json: options.Json = False,
    trust_remote_code: options.TrustRemoteCode = False,
    debug: options.Debug = False,
) -> None:
    """Say whether a model fits and how fast it will be, before any download. MODEL may be a size, such as 70B."""
    with running(debug) as (progress, _):
        described = Description(
            _parsed(parse_rate, "--disk-rate", disk_rate), _parsed(parse_rate, "--ram-rate", ram_rate), cpu_gflops,
            _parsed(parse_rate, "--vram-rate", vram_rate), _parsed(parse_rate, "--pcie-rate", pcie_rate), gpu_tflops,
            machines, _parsed(parse_size, "--member-ram", member_ram), volunteers, _parsed(parse_rate, "--link", link),
            ping_ms,
        )  # fmt: skip
        if context is not None and context < 2:
            raise UsageError(f"--context must be 2 or more, not {context}.")
        resources = Resources.parse(ram, vram, device, threads, own_process=True)
        question = Question(model, resources, described, context, adapter, pool, trust_remote_code)
        count = _parsed(parse_count, "--tokens", tokens or _TOKENS)
        given: dict[str, Any] = {"batch_size": batch_size, "rank": rank, "optimizer": optimizer, "recompute": recompute}
        if not method and (misplaced := [name for name, value in (given | {"tokens": tokens}).items() if value]):
            raise UsageError(f"{flag(misplaced[0])} is for training. Add --method lora or --method full.")
        chosen = Options(
            method=method, quant=quant, tokens=count, batch_size=batch_size, rank=rank, optimizer=optimizer or "adamw",
            recompute=recompute,
        )  # fmt: skip
        if measure:
            shutil.rmtree(cache_folder() / "rates", ignore_errors=True)

        progress("Starting", 0, 0)
        from potluck import api  # noqa: F401  (this process must weigh what a run's does)
        from potluck.cli.plan.running import advise_running
        from potluck.cli.plan.training import advise_training

        answer = (
            advise_training(question, chosen, progress) if method else advise_running(question, quant, draft, progress)
        )
        progress.close()
        if method:
            given |= {"recompute": False, "seq_len": context, "tokens": tokens and count}
        else:
            given = {"draft": draft != "auto" and draft, "adapter": adapter}
            given |= {"raw": raw, "system": system, "max_tokens": max_tokens, "ignore_eos": ignore_eos}
            given |= {"temperature": temperature, "top_p": top_p, "top_k": top_k, "stop": stop, "seed": seed}
        given |= {"ram": ram, "vram": vram, "device": device != "auto" and device, "threads": threads}
        command = command_for(answer, given | {"pool": pool, "trust_remote_code": trust_remote_code})
        if as_json:
            fields = dataclasses.asdict(answer)
            print(json.dumps(fields.pop("asked") | fields | {"command": command}), flush=True)
        else:
            print("\n".join(lines_of(answer, command)), flush=True)


def _parsed(parse: Callable[[str], Any], option: str, text: str | None) -> Any:
    try:
        return None if text is None else parse(text)
    except UsageError as error:
        raise UsageError(f"{option}: {error}") from None
