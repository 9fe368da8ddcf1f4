"""A slice volunteer's only copy of the base: three bytes a parameter, and changed in place.

Each value is a bfloat16, by which the frozen layers multiply, and a byte of correction, so that small updates add up.
It has 16 bits of the base's 24. That is enough, as an update is a difference, but it rules out the base's hash: a
checksum finds damage instead.
"""

import contextlib
import json
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch

from potluck.backends.generic.adamw8bit import join, split
from potluck.cache import write_whole
from potluck.net.transport.message import LinkError
from potluck.training.backprop.layout import Layout, place_of
from potluck.updates.flat_params import FlatParams, Pieces, Read, Span, spans
from potluck.updates.update_file import UpdateFile
from potluck.volunteer.messages import Blob, Generation
from potluck.volunteer.slices import Ranges
from potluck.volunteer.store import Store, digests_of, is_name, name_of

VERSION = 1
LEAN_BYTES = 3  # for each parameter
LEAN_FILE = "lean.bin"


class DamagedError(LinkError):
    """A copy of the base is not what it should be. Another try fetches it anew."""

    def __init__(self) -> None:
        super().__init__("the base was damaged")


class LeanBase:
    """`layout` is a compact one, of which the file has the first two regions. `name` is the base's, or empty."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.name, self._checksum = layout, "", 0
        self._params = {one.names[0]: one for one in layout.trained}
        self._sizes = {name: math.prod(one.source.shape) for name, one in self._params.items()}
        self._size_bytes = LEAN_BYTES * layout.region_values
        self._record = layout.path.with_suffix(".json")
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._record.read_bytes())
            is_same = (record["version"], record["layout"]) == (VERSION, layout.digest)
            if is_same and is_name(record["base"]) and layout.path.stat().st_size == self._size_bytes:
                self.name, self._checksum = record["base"], record["checksum"]

    def reach(self, generation: Generation, store: Store) -> None:
        """Become this generation, from its base if the store has that, and else from its merged update."""
        if self.name == generation.base.name:
            return
        if store.has(generation.base):
            self._convert(_checked(store, generation.base))
        elif generation.merged and self.name:
            self._add(_checked(store, generation.merged))
        else:
            raise DamagedError
        record = {"version": VERSION, "layout": self.layout.digest, "base": generation.base.name}
        write_whole(self._record, json.dumps(record | {"checksum": self._checksum}))
        self.name = generation.base.name

    def discard(self) -> None:
        """Give its disk back. It stays the same file, which a learner may have open."""
        self._disown()
        with self.layout.path.open("wb") as file:
            file.truncate(self._size_bytes)

    def delete(self) -> None:
        self._disown()
        self.layout.path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def reading(self, ranges: Ranges) -> Iterator[Read]:
        """A reader of a slice, whose spans count from the start of its ranges."""
        with Pieces(self.layout.path) as file:

            def read(span: Span) -> torch.Tensor:
                places = self._places(span._replace(start=ranges[span.name].start + span.start))
                return torch.cat([join(*self._read(file, place, count)) for place, count in places])

            yield read

    def _convert(self, base: Path) -> None:
        """This uses the float32 file up, from its end, so that the two together take no more disk than it did."""
        self.discard()
        os.replace(base, spent := base.with_suffix(".spent"))
        self._checksum = 0
        with FlatParams(spent, self._sizes) as flat, self._writing() as file:
            for span in reversed(list(spans(self._sizes))):
                self._write(file, span, flat.read(span))
                os.truncate(spent, 4 * (flat.starts[span.name] + span.start))
        spent.unlink()

    def _add(self, merged: Path) -> None:
        self._disown()  # so that a stop halfway is noticed
        expected, found, self._checksum = self._checksum, 0, 0
        with UpdateFile(merged) as update, self._writing() as file:
            for span in spans(self._sizes):
                planes = [self._read(file, place, count) for place, count in self._places(span)]
                own = sum(_checksum_of(*pair) for pair in planes)
                found += own
                if span.name in update.tensors:
                    self._write(file, span, torch.cat([join(*pair) for pair in planes]).add_(update.read(span)))
                else:
                    self._checksum += own
        if found != expected:
            raise DamagedError

    def _disown(self) -> None:
        self.name = ""
        self._record.unlink(missing_ok=True)

    def _writing(self) -> Pieces:
        return Pieces(self.layout.path, self._size_bytes, keep=True)

    def _places(self, span: Span) -> Iterator[tuple[int, int]]:
        """Where a span's values are, and how many at each place. Every expert starts on a page of its own."""
        parts = self._params[span.name].source.parts
        size, start, stop = math.prod(parts[0].shape), span.start, span.start + span.size
        while start < stop:
            number, offset = divmod(start, size)
            count = min(stop - start, size - offset)
            yield place_of(parts[number]) + offset, count
            start += count

    def _read(self, file: Pieces, place: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        high = file.read_bytes(2 * place, 2 * count).view(torch.bfloat16)
        return high, file.read_bytes(2 * self.layout.region_values + place, count).view(torch.int8)

    def _write(self, file: Pieces, span: Span, values: torch.Tensor) -> None:
        done = 0
        for place, count in self._places(span):
            high, correction = torch.empty(count, dtype=torch.bfloat16), torch.empty(count, dtype=torch.int8)
            split(values[done : done + count], place, high, correction)
            file.write_bytes(2 * place, high)
            file.write_bytes(2 * self.layout.region_values + place, correction)
            self._checksum += _checksum_of(high, correction)
            done += count


def _checked(store: Store, blob: Blob) -> Path:
    """A file may have lain here since before a power cut, and nothing later would show what it had added."""
    path = store.folder / blob.name
    if name_of(digests_of(path)) != blob.name:
        raise DamagedError
    return path


def _checksum_of(*planes: torch.Tensor) -> int:
    return sum(zlib.crc32(plane.view(torch.uint8).numpy().data) for plane in planes)
