import dataclasses

import pytest
import typer
from typer.testing import CliRunner

from warpsmith.cli import app
from warpsmith.cli.options import takes_judge_options
from warpsmith.judge import Options


@pytest.mark.parametrize("name", ["check", "eval", "profile", "solve", "mcp", "batch"])
def test_every_command_that_judges_takes_every_option(name):
    taken = {option.name for option in typer.main.get_command(app).commands[name].params}
    assert {field.name for field in dataclasses.fields(Options)} <= taken


def parse(*flags):
    seen, probe = [], typer.Typer()
    probe.command()(takes_judge_options(lambda options: seen.append(options)))
    CliRunner().invoke(probe, flags, catch_exceptions=False)
    return seen[0]


def test_the_flags_have_the_defaults_of_options():
    assert parse() == Options()


def test_flags_become_options():
    expected = Options(memory_limit=3 * 2**29, against_compile=True, seed=7)
    assert parse("--memory-limit", "1.5", "--compile", "--seed", "7") == expected


def test_a_bad_option_is_a_usage_error():
    result = CliRunner().invoke(app, ["check", "logsumexp", "--device", "tpu"])
    assert result.exit_code == 2
    assert result.stderr == "error: 'tpu' is not a device: use cpu, cuda or cuda:N\n"
