"""`potluck merge`: one result from separate runs or updates, with no network."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from potluck.cli import options
from potluck.cli.display import command, note
from potluck.cli.running import running
from potluck.errors import UsageError
from potluck.options import Resources
from potluck.units import counted


def merge(
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT...", help="Runs' folders, merges, or update files.", show_default=False)
    ],
    out: Annotated[
        Path, Option(metavar="DIR", help="A new folder, or NAME.safetensors for an update file.", show_default=False)
    ],
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="The base. Default: the one that the inputs name.")
    ] = None,
    bits: Annotated[
        Literal["2", "4", "32"] | None, Option(help="For each value of an update file. Default: 32, which is exact.")
    ] = None,
    dtype: options.Dtype = "float32",
    ram: options.Ram = None,
    vram: options.Vram = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
    debug: options.Debug = False,
) -> None:
    """Merge runs that began from one base, weighted by their tokens."""
    with running(debug) as (progress, _):
        resources = Resources.parse(ram, vram, "cpu", threads, own_process=True)  # merging is limited by the disk
        if bits and out.suffix != ".safetensors":
            raise UsageError("--bits is for an update file. End --out in .safetensors, or use --dtype.")
        progress("Starting", 0, 0)
        from potluck.updates import merge as merging

        wanted = merging.MergeOptions(out.expanduser(), model, dtype, int(bits or 32), trust_remote_code)
        header, kind = merging.merge([path.expanduser() for path in inputs], wanted, resources, progress, progress.note)
        progress.close()
        note(f"It holds {counted(len(header.parts), 'update')}, of {header.tokens:,} tokens.")
        words = {
            "update": ["merge", str(out), "--out", "merged"],
            "adapter": ["run", header.model, "--adapter", str(out), "Hello"],
            "model": ["run", str(out), "Hello"],
        }
        print(f"Wrote {out}. Try it:\n  {command('potluck', *words[kind])}", flush=True)
