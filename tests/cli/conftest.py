import pytest

from tests.cli.calling import invoke


@pytest.fixture
def dmlx_command(folder, shared_scheduler):
    """RegistryClient a command in the `folder` that the test's module provides, and gives (status, output)."""

    def call(*args):
        result = invoke(*args, "--scheduler", shared_scheduler)
        return result.exit_code, result.output

    return call
