"""Which of the GGUF files in a folder or a repository make one model."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from potluck.errors import UsageError

SUFFIX = ".gguf"
_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z0-9])((?:UD-)?(?:[IT]?Q[0-9]\w*|B?F(?:16|32)|MXFP4\w*))", re.IGNORECASE)
_NO_MODEL = ("mmproj", "imatrix", "eagle", "mtp-")
_USUAL_TAG = "Q4_K_M"


def is_gguf(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def parts_of(file: str) -> list[str]:
    """All the files of the split set that one belongs to."""
    if not (match := _PART.fullmatch(file)) or not 0 < int(match[2]) <= int(match[3]):
        return [file]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def first_parts(files: Iterable[str]) -> list[str]:
    names = [file for file in files if is_gguf(file) and ".." not in PurePosixPath(file).parts]
    return sorted({parts_of(file)[0] for file in names if not PurePosixPath(file).name.lower().startswith(_NO_MODEL)})


def choose_in_repository(name: str, files: Collection[str], tag: str | None) -> list[str]:
    """The files of the model that `tag` selects. It is a quantisation, such as Q4_K_M, or a file's name."""
    names = {file: PurePosixPath(file).name for file in first_parts(files)}
    tags = {file: (_TAG.findall(own) or [own])[-1] for file, own in names.items()}
    wanted = (tag or _USUAL_TAG).lower()
    exact = [file for file, own in tags.items() if wanted in (own.lower(), names[file].lower())]
    found = exact or [file for file, own in tags.items() if own.lower() == f"ud-{wanted}"] or ([] if tag else [*tags])
    if len({names[file].split("-0000")[0].removesuffix(SUFFIX) for file in found}) == 1:
        parts = parts_of(found[0])  # some have one model both whole and split
        if missing := [part for part in parts if part not in files]:
            raise UsageError(f"{name} lacks {missing[0]}, one of the {len(parts)} files that its model is split into.")
        return parts
    choices = [names[file] for file in exact] or sorted(set(tags.values()))
    if not choices:
        raise UsageError(f"{name} has no GGUF files, so it takes no :{tag}.")
    problem = f"has no {tag}" if tag and not found else "has several GGUF models"
    raise UsageError(f"{name} {problem}. Give {name}:CHOICE, with one of {', '.join(choices[:40])}.")


def find_here(path: Path) -> list[Path]:
    """The files of the model that a file belongs to, or of the only one in a folder or in its folders."""
    if path.is_dir():
        found = first_parts(one.relative_to(path).as_posix() for one in (*path.glob("*"), *path.glob("*/*")))
        if len(found) > 1:
            raise UsageError(f"{path} holds several GGUF models. Give one of them, such as {path / found[0]}.")
        return find_here(path / found[0]) if found else []
    return [path.with_name(name) for name in parts_of(path.name)]
