"""Groups of flags that commands share. Each group reaches a command as one object."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, get_args

from typer import Option

Parameter = inspect.Parameter


@dataclass(frozen=True)
class Group:
    """In `Annotated[Result, Group(Flags, build)]`, each attribute of `Flags` is a flag, and `build` takes them all."""

    flags: type
    build: Callable[..., Any]
    without: tuple[str, ...] = ()  # flags that keep their defaults
    hidden: bool = False

    def parameters(self) -> list[Parameter]:
        return [
            Parameter(name, Parameter.KEYWORD_ONLY, default=self._default(name), annotation=self._shown(name, kind))
            for name, kind in inspect.get_annotations(self.flags).items()
            if name not in self.without
        ]

    def result(self, values: Mapping[str, Any]) -> Any:
        names = inspect.get_annotations(self.flags)
        return self.build(**{name: self._default(name) if name in self.without else values[name] for name in names})

    def _default(self, name: str) -> Any:
        return getattr(self.flags, name, Parameter.empty)

    def _shown(self, name: str, kind: Any) -> Any:
        return Annotated[get_args(kind)[0], Option(f"--{name.replace('_', '-')}", hidden=True)] if self.hidden else kind


def group_of(parameter: Parameter) -> Group | None:
    return next((one for one in get_args(parameter.annotation) if isinstance(one, Group)), None)


def option(metavar: str | None, text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, metavar=metavar, help=text, **settings)


def panel(title: str) -> Callable[..., Any]:
    """`option`, for one panel of the help."""
    return partial(option, rich_help_panel=title)
