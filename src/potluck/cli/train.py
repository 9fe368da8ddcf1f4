"""`potluck train`: train an adapter, or every weight."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from potluck.cli import options
from potluck.cli.display import command, harmless, note
from potluck.cli.listening import open_page
from potluck.cli.meter import Meter
from potluck.cli.pooling import meet
from potluck.cli.running import running
from potluck.cli.volunteers import VolunteerOptions
from potluck.data.columns import parse_columns
from potluck.options import Resources
from potluck.training.options import Options
from potluck.units import format_size

if TYPE_CHECKING:
    from potluck.server.pages import Page
    from potluck.training.run import Trainer


def _option(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text, rich_help_panel=panel)


_WHAT, _DATA, _STEPS, _CROWD = "What is trained", "The data", "The steps", "With volunteers"


def train(
    model: options.ModelName,
    data: Annotated[
        Path,
        Option(
            metavar="FILE", help="Text, JSON Lines, JSON, CSV, Parquet, Excel, or a folder of them.", show_default=False
        ),
    ],
    out: Annotated[
        Path, Option(metavar="DIR", help="A new folder, or that of a run to go on with.", show_default=False)
    ],
    method: Annotated[
        Literal["lora", "full"] | None, _option(_WHAT, None, "An adapter, or every weight. Default: lora.")
    ] = None,
    from_scratch: Annotated[
        bool, _option(_WHAT, None, "Start from MODEL's config with fresh weights.", "--from-scratch")
    ] = False,
    rank: Annotated[int | None, _option(_WHAT, "N", "The adapter's rank. Default: 8.")] = None,
    alpha: Annotated[
        float | None, _option(_WHAT, "X", "Its alpha. Default: twice the rank.", "--alpha", "--lora-alpha")
    ] = None,
    target_modules: Annotated[
        list[str] | None, _option(_WHAT, "A,B", "Such as q_proj,v_proj. Default: the layers' linear modules.")
    ] = None,
    lora_dropout: Annotated[float | None, _option(_WHAT, "P", "Dropout before the adapter. Default: none.")] = None,
    dtype: options.Dtype = "float32",
    columns: options.Columns = "",
    seq_len: Annotated[
        int | None, _option(_DATA, "N", "The most tokens in an example. Default: 512 of text, 1024 of a chat.")
    ] = None,
    holdout: Annotated[
        float | None, _option(_DATA, "SHARE", "Examples kept aside to measure. Default: up to 0.05.")
    ] = None,
    no_shuffle: Annotated[bool, _option(_DATA, None, "Take the examples in their order.", "--no-shuffle")] = False,
    steps: Annotated[
        int | None, _option(_STEPS, "N", "The run's length. Default: an epoch, or more of little data.")
    ] = None,
    epochs: Annotated[float | None, _option(_STEPS, "N", "Or its length in passes over the data.")] = None,
    tokens: Annotated[int | None, _option(_STEPS, "N", "Or in tokens.")] = None,
    batch_size: Annotated[
        int | None, _option(_STEPS, "N", "Examples in a step; any fits. Default: 8, or more for full.")
    ] = None,
    lr: Annotated[float | None, _option(_STEPS, "X", "The peak learning rate. Default: by method and model.")] = None,
    lr_scheduler: Annotated[
        Literal["cosine", "linear", "constant"], _option(_STEPS, None, "How the rate falls.")
    ] = "cosine",
    warmup_steps: Annotated[int | None, _option(_STEPS, "N", "Steps in which it rises. Default: a twentieth.")] = None,
    optimizer: Annotated[
        Literal["adamw", "muon"] | None, _option(_STEPS, None, "Default: adamw, or muon for volunteers from scratch.")
    ] = None,
    weight_decay: Annotated[float, _option(_STEPS, "X", "For matrices.")] = 0.0,
    clip: Annotated[float, _option(_STEPS, "X", "The largest gradient norm; 0 is any.")] = 1.0,
    seed: Annotated[int, _option(_STEPS, "N", "For the order, new weights and dropout.")] = 0,
    save_every: Annotated[
        int | None, _option(_STEPS, "N", "Steps between saves. Default: as often as is cheap.")
    ] = None,
    recompute: Annotated[
        bool, _option(_STEPS, None, "Spare the disk: compute activations again.", "--recompute")
    ] = False,
    volunteers: Annotated[
        bool, _option(_CROWD, None, "Print an invite, and let those who join take the steps.", "--volunteers")
    ] = False,
    listen: Annotated[
        str | None, _option(_CROWD, "HOST:PORT", "Default: 0.0.0.0:7685. Port 0 picks a free one.")
    ] = None,
    announce: Annotated[str | None, _option(_CROWD, "HOST:PORT", "The name that others dial, behind a router.")] = None,
    wait_for: Annotated[int | None, _option(_CROWD, "N", "Volunteers to begin with. Default: 1.")] = None,
    sync_every: Annotated[int | None, _option(_CROWD, "H", "Steps in a round. Default: by link and crowd.")] = None,
    max_up: Annotated[str | None, _option(_CROWD, "RATE", "The most to upload, such as 50Mbit/s.")] = None,
    pool: options.Pool = None,
    quant: options.Quant = None,
    ram: options.Ram = None,
    vram: options.Vram = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    web: options.Web = False,
    web_listen: options.WebListen = None,
    api_key: options.ApiKey = None,
    allow_host: options.AllowHost = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the counts, an example and the disk needed, and stop.")
    ] = False,
    as_json: options.Json = False,
    trust_remote_code: options.TrustRemoteCode = False,
    debug: options.Debug = False,
) -> None:
    """Train an adapter, or every weight. The same command goes on after a stop."""
    with running(debug) as (progress, interrupts), contextlib.closing(Meter(progress, interrupts.handled)) as meter:
        resources = Resources.parse(ram, vram, device, threads, own_process=True)
        rule = optimizer or ("muon" if volunteers and from_scratch else "adamw")
        chosen = Options(
            method=method, from_scratch=from_scratch, rank=rank, alpha=alpha, lora_dropout=lora_dropout, quant=quant,
            target_modules=",".join(target_modules) if target_modules else None, steps=steps, epochs=epochs,
            tokens=tokens, seq_len=seq_len, batch_size=batch_size, lr=lr, lr_scheduler=lr_scheduler,
            warmup_steps=warmup_steps, weight_decay=weight_decay, optimizer=rule, clip=clip, holdout=holdout,
            shuffle=not no_shuffle, seed=seed, columns=parse_columns(columns), dtype=dtype, save_every=save_every,
            recompute=recompute,
        )  # fmt: skip
        progress("Starting", 0, 0)
        crowd = VolunteerOptions(listen, announce, wait_for, sync_every, max_up)
        crowd.check(volunteers, {"--pool": pool, "--save-every": save_every, "--trust-remote-code": trust_remote_code})
        page = (
            open_page("train", model, web_listen, api_key, allow_host) if (web or web_listen) and not dry_run else None
        )
        trainer: Trainer
        if volunteers:
            trainer = crowd.open_trainer(model, data, out, chosen, resources, meter, progress)
        else:
            connection = meet(pool, model, progress)
            from potluck.api import open_trainer

            trainer = open_trainer(model, data, out, chosen, resources, trust_remote_code, meter, connection)
        if dry_run:
            summary, example = trainer.preview()
            progress.close()
            marked = "".join(f"⟦{text}⟧" if trained else text for text, trained in example)
            shown = "\n".join(
                [*summary.lines(), "", "The first example, with what is trained in ⟦ ⟧:", harmless(marked)]
            )
            print(json.dumps(summary.figures() | {"example": marked}) if as_json else shown, flush=True)
            return
        with _shown_on(page, trainer, meter):
            result = trainer.train()
        meter.close()
        progress.close()
        words = [str(out)] if chosen.full else [model, "--adapter", str(out)]
        words += [
            word
            for name, value in (
                ("--pool", None if chosen.full else pool),
                ("--quant", None if pool else quant),
                ("--ram", ram),
            )
            if value
            for word in (name, value)
        ]
        words += ["--trust-remote-code"] * trust_remote_code
        trial = (
            ["chat", *words]
            if trainer.folder.record["chats"]
            else ["run", *words, "--raw", "--max-tokens", "100", "The"]
        )
        speed = f"{len(result.losses):,} {'rounds' if volunteers else 'steps'} at {result.tokens_per_s:,.1f} tokens/s"
        note(f"{speed}. Peak RAM: {format_size(result.peak_ram_bytes)}.")
        (note if as_json else print)(f"Wrote {out}. Try it:\n  {command('potluck', *trial)}")
        print(json.dumps(dataclasses.asdict(result)) if as_json else "", end="\n" * as_json, flush=True)


@contextlib.contextmanager
def _shown_on(page: "Page | None", trainer: "Trainer", meter: Meter) -> Iterator[None]:
    if not page:
        yield
        return
    from potluck.server.curves import Curves
    from potluck.training.folder import METRICS_FILE

    curves, finished = Curves(trainer.folder.path / METRICS_FILE), False
    page.state = lambda: {**curves.view(), "steps": meter.steps, **meter.company(), "finished": finished}
    yield
    finished = True
    page.show_last()
