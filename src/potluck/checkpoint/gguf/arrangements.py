"""The ways in which GGUF's tensors make one of transformers' parameters. Rows move whole, so any block type will do."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from potluck.checkpoint.gguf.recipes import Alternating, Given, LessOne, LogOfMinus, Unpaired
from potluck.checkpoint.gguf.settings import Config, require
from potluck.checkpoint.joined import Permutation, as_rows, join
from potluck.checkpoint.recipes import made
from potluck.checkpoint.tensors import StoredTensor
from potluck.formats import F32, Format

Shape = tuple[int, ...]


class Arrangement:
    """By itself: one tensor, with the parameter's values in the same order."""

    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        """Those of the GGUF tensors, for a parameter of this shape."""
        return [shape]

    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        return replace(stored[0], shape=shape)


class Paired(Arrangement):
    """Queries or keys, of a family that llama.cpp rotates in neighbouring pairs."""

    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        return made(stored[0], Unpaired(stored[0], config["head_dim"]))


class PlusOne(Arrangement):
    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        return made(stored[0], LessOne(_flat(stored[0])), format=F32)


@dataclass(frozen=True)
class Vector(Arrangement):
    """A value for each head of a recurrent layer."""

    is_decay: bool = False
    is_column: bool = False

    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        return [(math.prod(shape), 1) if self.is_column else shape]

    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        vector = replace(stored[0], shape=shape)
        return made(vector, LogOfMinus(_flat(vector)), format=F32) if self.is_decay else vector


class GroupedNorm(Arrangement):
    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        groups = config.get("n_groups", 1)
        return [(groups, shape[0] // groups)]


class Convolution(Arrangement):
    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        return [(shape[0], shape[-1])]


class ThreeConvolutions(Arrangement):
    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        return [(1, shape[0] // 3, 1, shape[-1])] * 3

    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        return join(shape, (as_rows(one, shape[-1]) for one in stored))


class ByHead(Arrangement):
    """A matrix for each head, one below another."""

    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        heads = config["num_attention_heads"]
        return [(heads, shape[0] // heads, shape[1])]


@dataclass(frozen=True)
class Item(Arrangement):
    """One of a stack of matrices."""

    index: int
    count: int

    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        return [(self.count, *shape)]

    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        return stored[0].item(self.index)


class RowForEveryToken(Arrangement):
    """An embedding that may be shorter than the vocabulary, which GGUF pads."""

    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        return [(config["vocab_size"], shape[1])]

    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        return stored[0].rows(0, shape[0])


@dataclass(frozen=True)
class Stacked(Arrangement):
    """The rows of `count` tensors, one below another, in a matrix or in each expert's."""

    count: int = 2
    transposed: bool = False

    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        *experts, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape
        return [(*experts, rows // self.count, columns)] * self.count

    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        stored = [replace(one, transposed=self.transposed) for one in stored]
        if len(shape) == 2:
            return join(shape, stored)
        if self.count == 1 and self.transposed:
            return stored[0]
        return join(shape, (one.item(expert) for expert in range(shape[0]) for one in stored))


class Interleaved(Arrangement):
    """gpt-oss's experts, whose gates alternate with their other outputs. Its matrices are transposed too."""

    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        return [(shape[0], shape[-1] // 2, *shape[1:-1])] * 2

    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        gate, up = stored
        require(gate.format == up.format, f"{up.name} in another type than {gate.name}")
        experts, rows, *columns = gate.shape
        even, odd = (replace(one, shape=(experts * rows, *columns)) for one in stored)
        return made(gate, Alternating(even, odd), shape=(experts, 2 * rows, *columns), transposed=bool(columns))


@dataclass(frozen=True)
class ValueHeads(Arrangement):
    """Qwen3.5 has each key head's value heads together. GGUF has the first of every key head's, then the second."""

    inner: Arrangement
    is_matrix: bool = False  # whether it belongs to a linear layer, which can use it as it lies
    of_columns: bool = False
    after_keys: bool = False  # whether the rows of queries and keys come first

    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        return self.inner.shapes(shape, config)

    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        tensor = self.inner.read(stored, shape, config)
        keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
        if keys == values:
            return tensor
        before = 2 * keys * config["linear_key_head_dim"] if self.after_keys else 0
        size = (shape[1 if self.of_columns else 0] - before) // values
        heads = [head % (values // keys) * keys + head // (values // keys) for head in range(values)]
        runs = [(0, before), *((before + head * size, size) for head in heads)]
        permutation, rows = _permutation(runs, self.of_columns), [as_rows(tensor, shape[-1] if shape[1:] else 1)]
        return join(shape, rows, permutation) if self.is_matrix else join(shape, permutation.rows_in_order(rows))


class ByKeyHead(Arrangement):
    """Qwen3-Next has each key head's queries, keys, values and gates together. GGUF has each of the four together."""

    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        gates = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        return [(shape[0] - gates, shape[1]), (gates, shape[1])]

    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        heads, key = config["linear_num_key_heads"], config["linear_key_head_dim"]
        value = stored[1].shape[0] // heads
        kinds = [(0, key), (heads * key, key), (2 * heads * key, value), (stored[0].shape[0], value)]
        runs = [(start + head * size, size) for head in range(heads) for start, size in kinds]
        return join(shape, stored, _permutation(runs, of_columns=False))


class QueriesAndKey(Arrangement):
    """An indexer's query heads, above its one key head."""

    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        size = config["indexer_head_dim"]
        return [(shape[0] - size, shape[1]), (size, shape[1])]

    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        return join(shape, stored)


@dataclass(frozen=True)
class InConfig(Arrangement):
    """Integers that GGUF has as a key, and not as a tensor."""

    name: str

    def shapes(self, shape: Shape, config: Config) -> list[Shape]:
        return []

    def read(self, stored: list[StoredTensor], shape: Shape, config: Config) -> StoredTensor:
        values = tuple(config[self.name])
        return StoredTensor(self.name, (len(values),), Format("int64", 8), Path(), 0, Given(values))


def _permutation(runs: list[tuple[int, int]], of_columns: bool) -> Permutation:
    """From the stored start and the length of each run, in the model's order."""
    size = math.gcd(*(length for _, length in runs))
    places = (place for start, length in runs for place in range(start // size, (start + length) // size))
    return Permutation(of_columns, size, tuple(places))


def _flat(stored: StoredTensor) -> StoredTensor:
    require(not stored.format.quantised, f"{stored.name} as {stored.format.name.upper()}")
    return replace(stored, shape=(math.prod(stored.shape),))
