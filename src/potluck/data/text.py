"""Reading text that users saved, with any line endings, in pieces or lines of bounded size."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from potluck.data.decoding import decode
from potluck.data.rows import attempt
from potluck.data.unpacking import ChunkFile, chunks_of, open_file
from potluck.errors import UsageError

PIECE_CHARACTERS = 4096
_ENDLESS = 10  # times the limit: the end of such a line is not looked for


def decode_text(data: bytes, source: str) -> str:
    """The text of a prompt, without the last line ending, which an editor or a shell may have added."""
    with text_stream(io.BytesIO(data), source) as file:
        return checked(file.read(), source).removesuffix("\n")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with open_file(path) as file:
        yield text_stream(file, str(path))


def text_stream(file: io.BufferedIOBase, source: str) -> TextIO:
    """The text of a file or a pipe in UTF-8, UTF-16 or UTF-32, as it arrives. Pass what is read through `checked`."""
    return as_file(decode(chunks_of(file, source), source, None))


def as_file(texts: Iterable[str]) -> TextIO:
    """A file of these texts, in which every line ending is a line feed."""
    chunks = (text.encode(errors="surrogatepass") for text in texts)
    return io.TextIOWrapper(io.BufferedReader(ChunkFile(chunks)), "utf-8", "surrogatepass")


def pieces(file: TextIO, source: str) -> Iterator[str]:
    line = 1
    while piece := file.read(PIECE_CHARACTERS):
        yield checked(piece, source, line)
        line += piece.count("\n")


def lines(file: TextIO, source: str, most_characters: int) -> Iterator[tuple[int, str | UsageError]]:
    """Each line that is not blank, with its number. In place of a bad one comes the error that says why."""
    for number, line in enumerate(iter(lambda: file.readline(most_characters + 1), ""), 1):
        text = line.rstrip("\n").lstrip("\ufeff")  # files that were joined keep their marks
        if len(line.rstrip("\n")) > most_characters:
            problem = f"it is longer than the limit of {most_characters:,} characters."
            rest = (file.readline(most_characters) for _ in range(_ENDLESS - 1))
            if all(part and not part.endswith("\n") for part in rest):
                raise UsageError(f"{source}, line {number}: {problem} Put each row on a line of its own.")
            yield number, UsageError(problem)
        elif text.strip():
            yield number, attempt(checked, text, "it", number)


def checked(text: str, source: str, first_line: int = 1) -> str:
    """The text, if all of its bytes could be decoded."""
    if "\0" in text:
        raise UsageError(
            f"{source} holds zero bytes, and its encoding cannot be told. It may be damaged, or not be text. "
            "Save it as UTF-8."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise UsageError(
            f"{source} is not UTF-8 text (see line {line}), and its encoding cannot be told. "
            "It may be damaged, or mix encodings. Save it as UTF-8."
        ) from error
    return text
