"""Every command's arguments and flags, hidden ones too."""

import pytest
import typer
from typer.testing import CliRunner

from potluck.cli.main import app
from released.stored import SAMPLES, read_json

COMMANDS = read_json(SAMPLES / "commands.json")  # "" is potluck itself
each_command = pytest.mark.parametrize("name", COMMANDS, ids=lambda name: name or "potluck")


def command_named(name):
    group = typer.main.get_command(app)
    if not name:
        return group
    context = typer.Context(group)
    assert name in group.list_commands(context)
    return group.get_command(context, name)


def parameters_of(command):
    """Arguments by their places, and options by each of their flags."""
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    options = {flag: one for one in command.params if one not in arguments for flag in one.opts}
    return {f"argument {place}": one for place, one in enumerate(arguments, 1)} | options


def repeats(parameter):
    return parameter.multiple or parameter.nargs == -1


@each_command
def test_each_parameter_is_as_it_was(name):
    parameters = parameters_of(command_named(name))
    for key, released in COMMANDS[name].items():
        assert key in parameters, f"{key} is gone"
        parameter = parameters[key]
        assert repeats(parameter) == released["repeats"], key
        if not released["required"]:
            assert parameter.default == released["default"], key
        if "switch" in released:
            assert parameter.is_flag == released["switch"], key
        if released.get("variable"):
            variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or []
            assert released["variable"] in variables, key


@each_command
def test_nothing_more_is_required(name):
    parameters = parameters_of(command_named(name))
    were_required = [parameters.get(key) for key, released in COMMANDS[name].items() if released["required"]]
    assert [key for key, one in parameters.items() if one.required and one not in were_required] == []


@each_command
def test_the_same_choices_and_types_are_accepted(name):
    command = command_named(name)
    parameters = parameters_of(command)
    for key, released in COMMANDS[name].items():
        for value in released["accepts"]:
            given = [value] if released["repeats"] else value
            assert parameters[key].process_value(typer.Context(command), given) is not None, (key, value)


@pytest.mark.parametrize(
    ("name", "flag", "alias"), [("train", "--alpha", "--lora-alpha"), ("plan", "--context", "--seq-len")]
)
def test_aliases_are_one_option(name, flag, alias):
    parameters = parameters_of(command_named(name))
    assert parameters[flag] is parameters[alias]


@each_command
@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_help(name, flag):
    result = CliRunner().invoke(app, [*name.split(), flag], prog_name="potluck")
    assert result.exit_code == 0
    assert f"potluck {name}".strip() in result.output
