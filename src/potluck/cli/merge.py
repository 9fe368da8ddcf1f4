"""`potluck merge`: one result from separate runs or updates, with no network."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument

from potluck import start
from potluck.cli import options
from potluck.cli.display import command, note
from potluck.cli.groups import option
from potluck.cli.running import Terminal
from potluck.errors import UsageError
from potluck.training.folder import check_free
from potluck.units import counted


def main(
    terminal: Terminal,
    resources: options.Budget,
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Runs' folders, merges, or update files.")],
    out: Annotated[Path, option("DIR", "A new folder, or NAME.safetensors for an update file.")],
    model: Annotated[str | None, option("MODEL", "The base. Default: the one that the inputs name.", "--model")] = None,
    bits: Annotated[Literal["2", "4", "32"] | None, option(None, "For an update file. Default: 32, exact.")] = None,
    dtype: options.Dtype = "float32",
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Merge runs that began from one base, weighted by their tokens."""
    to_file = out.suffix == ".safetensors"
    if bits and not to_file:
        raise UsageError("--bits is for an update file. End --out in .safetensors, or use --dtype.")
    check_free(out.expanduser(), to_file)
    paths = [path.expanduser() for path in inputs]
    if missing := [path for path in paths if not path.exists()]:
        raise UsageError(f"there is no file or folder named {missing[0]}.")
    terminal.progress("Starting", 0, 0)
    start.import_libraries(resources)
    from potluck.updates.merge import MergeOptions, merge

    wanted = MergeOptions(out.expanduser(), model, dtype, int(bits or 32), trust_remote_code)
    header, kind = merge(paths, wanted, replace(resources, device="cpu"), terminal)  # merging is limited by the disk
    terminal.close()
    note(f"It holds {counted(len(header.parts), 'update')}, of {header.tokens:,} tokens.")
    words = {
        "update": ["merge", str(out), "--out", "merged"],
        "adapter": ["run", header.model, "--adapter", str(out), "Hello"],
        "model": ["run", str(out), "Hello"],
    }
    print(f"Wrote {out}. Try it:\n  {command('potluck', *words[kind])}", flush=True)
