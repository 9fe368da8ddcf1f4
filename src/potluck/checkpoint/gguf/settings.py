"""A GGUF file's settings, and the form of a translation between some of them and a transformers config."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from potluck.checkpoint.gguf.header import Items
from potluck.checkpoint.tensors import StoredTensor

Config = dict[str, Any]  # by transformers' names
Fields = dict[str, Any]  # by GGUF's, without the architecture's prefix
Tensors = Mapping[str, StoredTensor]
ReadValues = Callable[[StoredTensor], list[float]]
REQUIRED = object()


class Wide(list[int]):
    """A list that is written in 64 bits."""


class Settings:
    """The keys of a file's architecture. Those that nobody asks for stay in `unread`."""

    def __init__(self, fields: Mapping[str, Any], tensors: Tensors, values: ReadValues) -> None:
        self.architecture, self.tensors, self._values = fields["general.architecture"], tensors, values
        prefix = f"{self.architecture}."
        own = {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}
        self.own = {key: value.values() if isinstance(value, Items) else value for key, value in own.items()}
        self.unread = set(own)
        # llama.cpp itself, as in llama-finetune, saves every setting that it has. No converter writes this one, RWKV's.
        self.is_saved = "rescale_every_n_layers" in own
        self.blocks = self["block_count"]
        self.layers = self.blocks - self.get("nextn_predict_layers", 0)  # the rest only draft tokens
        if self.architecture == "deepseek4" and f"blk.{self.layers}.nextn.eh_proj.weight" not in tensors:
            self.layers = self.blocks  # its first files count a draft layer that they leave out
        if not 0 < self.layers <= self.blocks <= len(tensors) or not 0 <= own.get("expert_count", 0) <= 4096:
            raise ValueError("its layers or experts are past counting")

    def __getitem__(self, key: str) -> Any:
        return self.get(key, REQUIRED)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self.own[key] if default is REQUIRED else self.own.get(key, default)

    def each(self, key: str, default: Any = REQUIRED) -> list[Any]:
        """A value for each layer."""
        value = self.get(key, default)
        if not isinstance(value, list):
            return [value] * self.layers
        if len(value) < self.layers:
            raise ValueError(f"{key} has fewer values than there are layers")
        return value[: self.layers]

    def common(self, key: str, default: Any = REQUIRED) -> Any:
        """The value of all layers, but for those where it is zero."""
        values = self.each(key, default)
        used = set(filter(None, values))
        require(len(used) <= 1, f"a different {key} for each layer")
        return used.pop() if used else values[0]

    def expect(self, key: str, *allowed: Any) -> None:
        """Refuse any other value of a key that may be left out."""
        value = self.get(key, allowed[0])
        require(value in allowed, self.quote(key))

    def ignore(self, key: str, *usual: Any) -> None:
        """Pass over a key that llama.cpp's converter writes and llama.cpp does not read."""
        if self.get(key, usual[0]) not in usual:
            warnings.warn(f"the model has {self.quote(key)}. Like llama.cpp, potluck does not use it.", stacklevel=1)

    def quote(self, key: str) -> str:
        value = self.own.get(key)
        text = f"{value:g}" if isinstance(value, float) else str(value)
        return f"{self.architecture}.{key[:200]} = {text[:60]}"

    def find(self, ending: str) -> StoredTensor | None:
        """The first layer's tensor of this name, among the layers that have one."""
        names = (f"blk.{layer}.{ending}" for layer in range(self.layers))
        return next((self.tensors[name] for name in names if name in self.tensors), None)

    def values(self, name: str) -> list[float]:
        return self._values(self.tensors[name])


def require(condition: object, otherwise: str) -> None:
    """`otherwise` is what the model then has, which cannot be followed."""
    if not condition:
        raise NotImplementedError(otherwise)


class Feature:
    """Some settings in both directions. By itself it translates none."""

    def read(self, file: Settings, config: Config) -> Config:
        """Additions to the config so far."""
        return {}

    def write(self, config: Config) -> Fields:
        return {}


class Key(NamedTuple):
    name: str
    kind: type = int
    default: Any = REQUIRED  # llama.cpp's


class Keys(Feature):
    """Settings that differ only in name, by transformers' names."""

    def __init__(self, **table: str | Key) -> None:
        self._keys = {name: Key(key) if isinstance(key, str) else key for name, key in table.items()}

    def read(self, file: Settings, config: Config) -> Config:
        values = {name: file.common(key.name, key.default) for name, key in self._keys.items()}
        return {name: None if value is None else self._keys[name].kind(value) for name, value in values.items()}

    def write(self, config: Config) -> Fields:
        return {key.name: key.kind(config[name]) for name, key in self._keys.items() if config.get(name) is not None}


class Fixed(Feature):
    """Settings that GGUF has no key for, as llama.cpp has them built in."""

    def __init__(self, **constants: Any) -> None:
        self._constants = constants

    def read(self, file: Settings, config: Config) -> Config:
        return self._constants
