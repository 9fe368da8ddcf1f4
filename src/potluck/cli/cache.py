"""`potluck cache`: list or remove what potluck has cached."""

import contextlib
import errno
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

_TRIES = 5
_Action = Annotated[Literal["clear"] | None, Argument(help="Remove it all.")]
_Part = Annotated[Literal["prefixes"] | None, Argument(help="After clear: remove only the past conversations.")]


def main(terminal: Terminal, action: _Action = None, part: _Part = None) -> None:
    """List what is cached, or remove it. Downloaded models are in Hugging Face's cache, which this leaves alone."""
    # Only potluck's own folders, as POTLUCK_CACHE may name one that holds other things too.
    kinds = [part] if part else KINDS
    folders = {cache_folder() / kind: KINDS[kind] for kind in kinds if (cache_folder() / kind).is_dir()}
    total = format_size(sum(map(_size_bytes, folders)))
    if action:
        for folder in folders:
            _remove(folder)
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


def _remove(folder: Path) -> None:
    """A running model may add files meanwhile, or evict them."""
    for tries_left in reversed(range(_TRIES)):
        try:
            shutil.rmtree(folder)
            return
        except OSError as error:
            if not tries_left or error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise PotluckError(f"cannot remove {error.filename}: {error.strerror}.") from error


def _size_bytes(folder: Path) -> int:
    total_bytes = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total_bytes += disk_bytes(path) if path.is_file() else 0
    return total_bytes


def _describe(entry: Path) -> str:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((entry / MANIFEST).read_bytes())
        return f"{manifest['model']}, {manifest['quant']}{'' if manifest['stamp'] else ' (unfinished)'}"
    return f"{entry.name} (unfinished)"
