"""Commands, run in this process."""

import json

from typer.testing import CliRunner

from dmlx.cli.main import app


def invoke(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def as_json(*arguments):
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
