"""The files of a dataset, and a digest of their contents."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from potluck.checkpoint.adapter import RECORD_FILE
from potluck.data.records import SUFFIXES
from potluck.data.unpacking import unpacked_name
from potluck.errors import UsageError

_ABOUT = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")  # names of what is not data


def data_files(path: Path, without: Path, warn: Callable[[str], None]) -> list[Path]:
    """A file, or those in a folder and below it, in order of their names. Runs' folders and `without` are left out."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        what = "is a pipe or a device, and the data is read more than once" if path.exists() else "does not exist"
        raise UsageError(f"{path} {what}. --data takes a file or a folder.")
    found = []
    seen = {path.resolve(), without.resolve()}
    for folder, children, names in os.walk(path, followlinks=True):
        for child in sorted(children):
            real = Path(folder, child).resolve()
            if child.startswith((".", "__")) or real in seen or (real / RECORD_FILE).exists():
                children.remove(child)
            seen.add(real)
        found += [Path(folder, name) for name in names if not name.startswith((".", "~$"))]  # the latter: Excel's locks
    # A file that is there both packed and unpacked counts once.
    named = {unpacked_name(file): file for file in sorted(found, reverse=True)}
    files = [named[one] for one in sorted(named) if one.suffix.lower() in SUFFIXES and one.stem.lower() not in _ABOUT]
    if not files:
        raise UsageError(f"{path} holds no file whose name ends in any of {' '.join(SUFFIXES)}, with or without .gz.")
    if others := sorted(set(found) - set(files)):
        warn(f"{len(others):,} of the files in {path} are not taken for data, such as {others[0].name}.")
    return files


def contents_digest(files: Iterable[Path]) -> str:
    result = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb") as file:
                result.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    return result.hexdigest()[:24]
