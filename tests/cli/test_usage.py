import re

import pytest
import typer
from typer.testing import CliRunner

from warpsmith.cli import app

USAGE = {
    "bench": "[OPERATOR]...",
    "check": "PROBLEM [SOLUTION]",
    "eval": "PROBLEM [SOLUTION]...",
    "solve": "PROBLEM...",
    "batch": "PROBLEMS SOLUTIONS",
    "report": "DIR...",
}


def help_of(*command):
    result = CliRunner().invoke(app, [*command, "--help"], prog_name="warpsmith")
    assert result.exit_code == 0
    return re.sub(r"\x1b\[[0-9;]*m", "", result.stdout)


@pytest.mark.parametrize("name", USAGE)
def test_the_usage_line_marks_each_argument_once(name):
    usage = help_of(name).strip().splitlines()[0].strip()
    assert usage == f"Usage: warpsmith {name} [OPTIONS] {USAGE[name]}"


@pytest.mark.parametrize("name", ["", *typer.main.get_command(app).commands])
def test_no_flag_seems_to_take_a_value(name):
    assert "<bool>" not in help_of(*name.split())
