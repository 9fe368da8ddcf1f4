"""`potluck cache`: list or remove what potluck has cached."""

import contextlib
import json
import shutil
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument

from potluck.cache import KINDS, MANIFEST, QUANTISED, cache_folder, disk_bytes
from potluck.cli.running import Terminal
from potluck.errors import PotluckError
from potluck.units import format_size

_Action = Annotated[Literal["clear"] | None, Argument(help="Remove it all.")]


def main(terminal: Terminal, action: _Action = None) -> None:
    """List what is cached, or remove it. Downloaded models are in Hugging Face's cache, which this leaves alone."""
    # Only potluck's own folders, as POTLUCK_CACHE may name one that holds other things too.
    folders = {cache_folder() / kind: label for kind, label in KINDS.items() if (cache_folder() / kind).is_dir()}
    total = format_size(sum(map(_size_bytes, folders)))
    if action:
        for folder in folders:
            try:
                shutil.rmtree(folder)
            except OSError as error:
                raise PotluckError(f"cannot remove {error.filename}: {error.strerror}.") from error
        print(f"Removed {total} from {cache_folder()}.")
        return
    sizes: Counter[str] = Counter()  # a pool's quantised copy has an entry for each layer
    for folder, label in folders.items():
        if folder.name == QUANTISED:
            for entry in sorted(folder.iterdir()):
                sizes[_describe(entry)] += _size_bytes(entry)
        else:
            sizes[label] = _size_bytes(folder)
    for label, size_bytes in (+sizes).items():
        print(f"{format_size(size_bytes):>10}  {label}")
    print(f"{total:>10}  in {cache_folder()}")


def _size_bytes(folder: Path) -> int:
    return sum(disk_bytes(path) for path in folder.rglob("*") if path.is_file())


def _describe(entry: Path) -> str:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((entry / MANIFEST).read_bytes())
        return f"{manifest['model']}, {manifest['quant']}{'' if manifest['stamp'] else ' (unfinished)'}"
    return f"{entry.name} (unfinished)"
