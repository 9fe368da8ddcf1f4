"""The `potluck` command. Nothing imported here may import torch, so that --help answers at once."""

from importlib.metadata import version
from typing import Annotated

import typer

from potluck.cli.cache import cache
from potluck.cli.chat import chat
from potluck.cli.doctor import doctor
from potluck.cli.eval import evaluate
from potluck.cli.export import export
from potluck.cli.host import host
from potluck.cli.join import join
from potluck.cli.members import members
from potluck.cli.merge import merge
from potluck.cli.plan.command import plan
from potluck.cli.run import run
from potluck.cli.serve import serve
from potluck.cli.status import status
from potluck.cli.train import train

app = typer.Typer(add_completion=False, no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(run)
app.command()(chat)
app.command()(serve)
app.command()(train)
app.command("eval")(evaluate)
app.command()(plan)
app.command()(merge)
app.command()(export)
app.command()(host)
app.command()(join)
app.command()(status)
app.command()(members)
app.command()(cache)
app.command()(doctor)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"potluck {version('potluck')}")
        raise typer.Exit


@app.callback()
def _top(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Run and train language models that do not fit in your computer's memory."""
