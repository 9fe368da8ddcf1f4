"""`latest`, a symlink in the output folder that always points to a complete model."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from potluck.cache import sync_folder
from potluck.errors import UsageError

LINK, _MODELS = "latest", ".latest"


def publish(out: Path, write: Callable[[Path], object]) -> None:
    """Write a model and link it. The previous one stays until the next call, as someone may be loading it."""
    link, models = out / LINK, out / _MODELS
    number = int(Path(os.readlink(link)).name) + 1 if link.is_symlink() else 0
    discard(out)
    (models / str(number)).mkdir(parents=True)
    write(models / str(number))
    sync_folder(models / str(number))
    try:
        (models / "link").symlink_to(Path(_MODELS, str(number)))
    except OSError as error:
        raise UsageError(f"the disk of {out} cannot hold a link ({error.strerror}). Give another --out.") from error
    if link.is_dir() and not link.is_symlink():  # the folder was copied, and the link followed
        shutil.rmtree(link)
    os.replace(models / "link", link)
    sync_folder(out)


def discard(out: Path) -> None:
    """Delete every model but the one that is linked."""
    for path in (out / _MODELS).glob("*"):
        if path.is_symlink():
            path.unlink()
        elif path.resolve() != (out / LINK).resolve():
            shutil.rmtree(path)
