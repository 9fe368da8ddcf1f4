"""Writing a result that is not a run's, so that it arrives whole or not at all."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from potluck.cache import PARTIAL, digest
from potluck.errors import UsageError
from potluck.training.folder import move_in, others_in


def check_free(out: Path) -> None:
    if out.exists() and (taken := others_in(out)):
        raise UsageError(f"{out} {taken}, and potluck overwrites nothing. Give --out a new or empty folder.")


@contextlib.contextmanager
def staged(folder: Path, name: str = "") -> Iterator[Path]:
    """Give a place for files, and then move them into `folder`. Results that share one differ in `name`."""
    staging, made = folder / f"{digest(name)[:16]}{PARTIAL}", not folder.exists()
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}. Give another --out.") from error
    try:
        yield staging
        move_in(staging, folder)
    finally:
        shutil.rmtree(staging)
        if made and not any(folder.iterdir()):
            folder.rmdir()
