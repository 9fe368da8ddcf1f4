"""Examples on disk, so that a dataset is tokenised once and may be larger than RAM.

`tokens.bin` has a little-endian 32-bit word for each token, whose top bit says that it is trained. `ends.bin` has a
64-bit word for each example: the number of tokens up to its end.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from potluck.data.examples import Example
from potluck.errors import PotluckError

TOKENS = "tokens.bin"
ENDS = "ends.bin"
_TRAINED = 1 << 31


def size_bytes(examples: int, tokens: int) -> int:
    return 8 * examples + 4 * tokens


def write_examples(folder: Path, examples: Iterable[Example]) -> None:
    end = 0
    with (folder / TOKENS).open("wb") as tokens, (folder / ENDS).open("wb") as ends:
        for example in examples:
            words = example.tokens.astype("<u4")
            words[example.trained] |= _TRAINED
            tokens.write(words.tobytes())
            end += len(example)
            ends.write(end.to_bytes(8, "little"))
        for file in (tokens, ends):
            file.flush()
            os.fsync(file.fileno())


class TokenFile:
    """The examples in a folder. Each is mapped only while it is copied, as mapped pages count as resident."""

    def __init__(self, folder: Path, examples: int, tokens: int) -> None:
        self._tokens = folder / TOKENS
        self._ends = folder / ENDS
        self._count = examples
        sizes = [path.stat().st_size if path.exists() else 0 for path in (self._tokens, self._ends)]
        if sum(sizes) != size_bytes(examples, tokens):
            raise PotluckError(f"the token files in {folder} are damaged. Start again with another --out.")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Example:
        start, end = self._span(index)
        words = np.memmap(self._tokens, "<u4", "r", 4 * start, end - start)
        return Example(np.array(words & (_TRAINED - 1), np.int32), np.array(words >= _TRAINED))

    def length(self, index: int) -> int:
        start, end = self._span(index)
        return end - start

    def _span(self, index: int) -> tuple[int, int]:
        ends = np.fromfile(self._ends, "<u8", 2 if index else 1, offset=8 * max(0, index - 1))
        return int(ends[0]) if index else 0, int(ends[-1])
