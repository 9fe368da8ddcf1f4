"""`potluck export`: fold an adapter into its base, or write a GGUF file."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from potluck.cli import options
from potluck.cli.display import command, note
from potluck.cli.running import running
from potluck.options import Resources


def export(
    source: Annotated[
        str,
        Argument(metavar="INPUT", help="An adapter's folder, or a model to change its format.", show_default=False),
    ],
    out: Annotated[
        Path, Option(metavar="DIR|FILE.gguf", help="A new or empty folder, or a new GGUF file.", show_default=False)
    ],
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="The adapter's base. Default: the one that it names.")
    ] = None,
    dtype: options.Dtype = "float32",
    quant: Annotated[
        Literal["int8", "int4"] | None, Option(help="For a GGUF file: Q8_0, or Q4_0 with the head in Q8_0.")
    ] = None,
    ram: options.Ram = None,
    vram: options.Vram = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
    debug: options.Debug = False,
) -> None:
    """Fold an adapter into its base, which makes an ordinary transformers model or a GGUF file."""
    with running(debug) as (progress, _):
        resources = Resources.parse(ram, vram, "cpu", threads, own_process=True)  # folding is limited by the disk
        progress("Starting", 0, 0)
        from potluck.training import export as exporting

        modelfile = exporting.export(
            source, out.expanduser(), model, dtype, quant, resources, trust_remote_code, progress
        )
        progress.close()
        if dtype == "float32" and not quant:
            smaller = "--quant int8 it would take a quarter of" if modelfile else "--dtype bfloat16 it would take half"
            note(f"It is in float32, so nothing was rounded. With {smaller} the room.")
        print(f"Wrote {out}. Try it:\n  {command('potluck', 'run', str(out), 'Hello')}", flush=True)
        if modelfile:
            print(f"For Ollama:\n  {command('ollama', 'create', 'my-model', '-f', str(modelfile))}", flush=True)
