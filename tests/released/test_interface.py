"""Every name, parameter and flag of a release keeps working."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch
import typer.main
from typer.testing import CliRunner

import warpsmith as ws
from warpsmith.cli import app

INTERFACE = json.loads((Path(__file__).with_name("0.1.0") / "interface.json").read_text())
NAMES = [name for name in INTERFACE if ":" in name]
OPERATORS = [name for name in INTERFACE if name.startswith("torch.ops.")]
COMMANDS = [name for name in INTERFACE if name.startswith("warpsmith ")]
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def assert_still_takes(function, released):
    """In `released`, a name that ends in = is given by keyword, and the others by position."""
    signature = inspect.signature(function)
    parameters = signature.parameters
    positional = [name for name in released if not name.endswith("=")]
    keywords = [name[:-1] for name in released if name.endswith("=")]
    assert list(parameters)[: len(positional)] == positional
    assert set(keywords) <= set(parameters)
    # This raises if a parameter has changed its kind, or a new one has no default.
    signature.bind(*positional, **{n: n for n in keywords if parameters[n].kind not in VARIADIC})


def test_every_entry_is_of_a_kind_that_is_tested():
    assert sorted(NAMES + OPERATORS + COMMANDS) == sorted(INTERFACE)


@pytest.mark.parametrize("name", NAMES)
def test_a_python_name_keeps_its_parameters(name):
    found = pkgutil.resolve_name(name)
    if INTERFACE[name]:
        assert_still_takes(found, INTERFACE[name])
    else:
        assert found


@pytest.mark.parametrize(
    "changed",
    [
        lambda x, *, eps=0: None,
        lambda x, dim: None,
        lambda dim, x, *, eps=0: None,
        lambda x, *, dim, eps=0: None,
        lambda x, dim, *, new, eps=0: None,
    ],
)
def test_a_broken_signature_is_noticed(changed):
    assert_still_takes(lambda x, dim, new=0, *, eps=0: None, ["x", "dim", "eps="])
    with pytest.raises((AssertionError, TypeError)):
        assert_still_takes(changed, ["x", "dim", "eps="])


@pytest.mark.parametrize("entry", OPERATORS)
def test_an_operator_keeps_the_schema_that_exported_programs_name(entry):
    name, _, results, _ = entry.removeprefix("torch.ops.warpsmith.").split()
    assert getattr(ws, name)
    schema = getattr(torch.ops.warpsmith, name).default._schema
    released = INTERFACE[entry]
    assert [argument.name for argument in schema.arguments[: len(released)]] == released
    assert all(argument.has_default_value() for argument in schema.arguments[len(released) :])
    assert len(schema.returns) == int(results)


@pytest.mark.parametrize("entry", COMMANDS)
def test_a_command_keeps_its_flags(entry):
    command = typer.main.get_command(app).commands[entry.removeprefix("warpsmith ")]
    flags = {
        f"{flag}=" for option in command.params for flag in option.opts + option.secondary_opts
    }
    assert set(INTERFACE[entry]) <= flags


def test_the_command_line_gives_its_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"warpsmith {ws.__version__}\n")
