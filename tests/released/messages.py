"""The wire's message classes, found by their shape wherever they are defined."""

import contextlib
import functools
import importlib
import pkgutil

from pydantic import BaseModel

import potluck

_PROSE = ("title", "description", "$defs")


@functools.cache
def message_classes():
    """They are all the classes that share a base with `Hello`, the first message of every stream."""
    for module in pkgutil.walk_packages(potluck.__path__, "potluck."):
        with contextlib.suppress(ModuleNotFoundError):  # a module may be for hardware whose library is not here
            importlib.import_module(module.name)
    (hello,) = (one for one in _descendants(BaseModel) if one.__name__ == "Hello" and "purpose" in one.model_fields)
    base = hello.__mro__[hello.__mro__.index(BaseModel) - 1]
    classes = {one.__name__: one for one in _descendants(base)}
    assert len(classes) == len(_descendants(base)), "two messages have the same name"
    return classes


def _descendants(kind):
    found = {one for child in kind.__subclasses__() for one in (child, *_descendants(child))}
    return {one for one in found if one.__module__.startswith("potluck.")}


def schema_of(kind):
    """Its JSON schema, without the names or the docstrings of any class."""
    whole = kind.model_json_schema()

    def plain(schema):
        if isinstance(schema, list):
            return [plain(one) for one in schema]
        if not isinstance(schema, dict):
            return schema
        result = {}
        for key, value in schema.items():
            if key == "$ref":
                result |= plain(whole["$defs"][value.rpartition("/")[2]])
            elif key == "properties":
                result[key] = {name: plain(field) for name, field in value.items()}
            elif key == "const":
                result["enum"] = [value]
            elif key not in _PROSE:
                result[key] = plain(value)
        return result

    return plain(whole)
