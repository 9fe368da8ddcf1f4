"""A recurrent state as plain data and tensors, so that it can be stored without pickle.

The state is transformers' own cache. Its objects are never made from the data, only filled in.
"""

from collections.abc import Callable
from typing import Any

import torch

from potluck.backends.backend import in_ram
from potluck.errors import UnsupportedError

Fill = Callable[[int, torch.Tensor], None]  # puts the bytes of the tensor with that number into a buffer


def describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    """What JSON can hold of a value. The bytes of its tensors are added to `tensors`."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case torch.Tensor():
            tensors.append(value.contiguous().view(-1).view(torch.uint8))
            return ["tensor", len(tensors) - 1, list(value.shape), dtype_name(value.dtype), in_ram(value.device)]
        case torch.dtype():
            return ["dtype", dtype_name(value)]
        case torch.device():
            return ["device", in_ram(value)]
        case list() | tuple():
            return ["list" if isinstance(value, list) else "tuple", [describe(item, tensors) for item in value]]
        case dict():
            return ["dict", [[describe(part, tensors) for part in item] for item in value.items()]]
        case type():
            return ["class"]
        case object(__dict__=fields) if not callable(value):
            return ["object", {name: describe(field, tensors) for name, field in fields.items()}]
    raise UnsupportedError(f"its recurrent state holds a {type(value).__name__}")


def rebuild(record: Any, device: torch.device, fill: Fill, empty: Any) -> Any:
    """The value that `describe` was given. `empty` is the same part of a new state, if that has one."""
    match record:
        case ["tensor", number, shape, dtype, is_in_ram]:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            fill(number, tensor.view(-1).view(torch.uint8))
            return tensor if is_in_ram else tensor.to(device)
        case ["dtype", name]:
            return getattr(torch, name)
        case ["device", is_in_ram]:
            return torch.device("cpu") if is_in_ram else device
        case ["list" | "tuple" as kind, items]:
            known = dict(enumerate(empty)) if isinstance(empty, list | tuple) else {}
            values = [rebuild(item, device, fill, known.get(index)) for index, item in enumerate(items)]
            return values if kind == "list" else tuple(values)
        case ["dict", items]:
            return {rebuild(key, device, fill, None): rebuild(item, device, fill, None) for key, item in items}
        case ["class"] if isinstance(empty, type):
            return empty
        case ["object", fields] if empty is not None:
            known_fields = vars(empty)
            known_fields |= {name: rebuild(one, device, fill, known_fields.get(name)) for name, one in fields.items()}
            return empty
        case list():
            raise UnsupportedError("its recurrent state has objects that a new one lacks")
    return record


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
