import pytest
from typer.testing import CliRunner

from dmlx.cli.main import app


@pytest.fixture
def dmlx_command(folder, shared_scheduler):
    """Runs a command in the `folder` that the test's module provides, and gives (status, output)."""

    def call(*args):
        result = CliRunner().invoke(app, [*args, "--scheduler", shared_scheduler], catch_exceptions=False)
        return result.exit_code, result.output

    return call
