"""Comparing JSON with a shape, in a way that allows new keys and nothing else."""

from dataclasses import dataclass
from types import UnionType

NUMBER = int | float


@dataclass(frozen=True)
class Each:
    """A list that is not empty, and whose items all have one shape."""

    shape: object


def assert_shape(value, shape, where="$"):
    """A shape is a dictionary of the keys that must be there, a list of as many shapes, an Each, a type or a value."""
    if isinstance(shape, dict):
        assert isinstance(value, dict), f"{where} is {value!r}, and was an object"
        for key, inner in shape.items():
            assert key in value, f"{where} has lost the key {key!r}. It has {list(value)}"
            assert_shape(value[key], inner, f"{where}.{key}")
    elif isinstance(shape, Each):
        assert isinstance(value, list) and value, f"{where} is {value!r}, and was a list with items"
        assert_shape(value, [shape.shape for _ in value], where)
    elif isinstance(shape, list):
        assert isinstance(value, list) and len(value) == len(shape), f"{where} is {value!r}, and was {shape!r}"
        for index, (item, inner) in enumerate(zip(value, shape, strict=True)):
            assert_shape(item, inner, f"{where}[{index}]")
    elif isinstance(shape, type | UnionType):
        assert isinstance(value, shape), f"{where} is {value!r}, and was of type {shape}"
    else:
        assert value == shape, f"{where} is {value!r}, and was {shape!r}"


# The shapes that several commands share.

ANSWER = {
    "index": int,
    "text": str,
    "token_ids": Each(int),
    "finish_reason": str,
    "prompt_tokens": int,
    "load_s": NUMBER,
    "first_token_s": NUMBER,
    "decode_tokens_per_s": NUMBER | None,
    "passes": int,
    "bytes_read": int,
    "peak_ram_bytes": int,
}
TRAINED = {
    "out": str,
    "method": str,
    "losses": Each(float),
    "held_out_loss": float | None,
    "tokens_per_s": NUMBER,
    "saving_s": NUMBER,
    "peak_ram_bytes": int,
}
STEP = {
    "step": int,
    "loss": float,
    "lr": NUMBER,
    "grad_norm": NUMBER,
    "tokens": int,
    "seconds": NUMBER,
    "tokens_per_s": NUMBER,
    "peak_ram_bytes": int,
}
TRAINING_PAGE = {
    "kind": "train",
    "model": "model",
    "curves": {"trained": Each([int, float]), "held": Each([int, float])},
    "done": int,
    "steps": int,
    "tokens": int,
    "tokens_per_s": NUMBER,
    "step_s": NUMBER,
    "finished": False,
}
