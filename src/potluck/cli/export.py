"""`potluck export`: fold an adapter into its base."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from potluck.cli import options
from potluck.cli.display import command, note
from potluck.cli.running import running
from potluck.resources import Resources


def export(
    source: Annotated[
        str,
        Argument(metavar="INPUT", help="An adapter's folder, or a model's to change its dtype.", show_default=False),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.", show_default=False)],
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="The adapter's base. Default: the one that it names.")
    ] = None,
    dtype: options.Dtype = "float32",
    ram: options.Ram = None,
    vram: options.Vram = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
    debug: options.Debug = False,
) -> None:
    """Fold an adapter into its base, which makes an ordinary transformers model."""
    with running(debug) as (progress, _):
        resources = Resources.parse(ram, vram, "cpu", threads, own_process=True)  # folding is limited by the disk
        progress("Starting", 0, 0)
        from potluck.loading import export as exporting

        exporting.export(source, out.expanduser(), model, dtype, resources, trust_remote_code, progress)
        progress.close()
        if dtype == "float32":
            note("It is in float32, so nothing was rounded. With --dtype bfloat16 it would take half the room.")
        print(f"Wrote {out}. Try it:\n  {command('potluck', 'run', str(out), 'Hello')}", flush=True)
