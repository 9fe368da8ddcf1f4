"""The kinds of field that the dialects' bodies share."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Stops = Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=16)]
TopScores = Annotated[int, Field(ge=0, le=20)]


class Closed(BaseModel):
    """A JSON object in which an unknown field is refused by name. A null is the same as no field."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    ignored: ClassVar[Collection[str]] = ()  # fields that cannot change an answer
    neutral: ClassVar[Mapping[str, Collection[Any]]] = {}  # for other fields, the values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        idle = {name for name, value in fields.items() if value is None or value in cls.neutral.get(name, ())}
        return {name: value for name, value in fields.items() if name not in idle and name not in cls.ignored}


def of_type(*supported: str, default: str | None = None) -> BeforeValidator:
    """Refuses by name an object of any other `type`. It takes `default` if it has none."""
    return BeforeValidator(partial(_check_type, supported, default))


def text_as(kind: str) -> BeforeValidator:
    """Lets a string stand for a list of one text part, whose `type` is `kind`."""
    return BeforeValidator(lambda value: [{"type": kind, "text": value}] if isinstance(value, str) else value)


def _check_type(supported: tuple[str, ...], default: str | None, fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    kind = fields.get("type") or default
    if kind is not None and kind not in supported:
        raise ValueError(f"potluck does not support the type {str(kind)[:100]!r} here, only {', '.join(supported)}")
    return fields | {"type": kind}
