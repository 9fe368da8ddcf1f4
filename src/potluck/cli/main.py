"""The `potluck` command. Nothing imported here may import torch, so that --help answers at once."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from potluck.cli import cache, chat, checkup, eval, export, host, join, members, merge, run, serve, status, train
from potluck.cli.plan import command as plan
from potluck.cli.running import as_command


class _PlainSwitches:
    """typer would show a switch as if it took a <bool>."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_PlainSwitches, TyperCommand): ...


class _Commands(_PlainSwitches, TyperGroup): ...


_SETTINGS = {"help_option_names": ["-h", "--help"]}
app = typer.Typer(cls=_Commands, add_completion=False, no_args_is_help=True, context_settings=_SETTINGS)
for module in (run, chat, serve, train, eval, plan, merge, export, host, join, status, members, cache):
    app.command(module.__name__.split(".")[2], cls=_Command)(as_command(module.main))
app.command("doctor", cls=_Command)(as_command(checkup.main))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"potluck {version('potluck')}")
        raise typer.Exit


_VERSION = typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)


@app.callback()
def _top(_: Annotated[bool, _VERSION] = False) -> None:
    """Run and train language models that do not fit in your computer's memory."""
