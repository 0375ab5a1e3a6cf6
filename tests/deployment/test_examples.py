"""The programs that the deployment examples name are installed, and take the options that they are given."""

import re
import shlex
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace

import pytest
from ruamel.yaml import YAML
from typer.main import get_command

from dmlx.cli.main import app

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "clusters.md").read_text(encoding="utf-8")


def commands():
    scripts = "".join(re.findall(r"^```sh\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL))
    services = YAML(typ="safe").load(ROOT / "docker-compose.yml")["services"]
    lines = [scripts, (ROOT / "Dockerfile").read_text(), *(service["command"] for service in services.values())]
    return re.findall(r"(?:^|^RUN |\$\(|^\w+=\w+ )((?:dask|dmlx)[ -][^)\n]*)", "\n".join(lines), re.MULTILINE)


def assert_can_run(program, subcommand, *arguments):
    assert program in entry_points(group="console_scripts").names
    if program == "dask":
        command = entry_points(group="dask_cli")[subcommand].load()
    else:
        command = get_command(app).commands[subcommand]
    options = {option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)}
    assert {argument for argument in arguments if argument.startswith("--")} <= options


@pytest.mark.parametrize("line", commands())
def test_a_command_line(line):
    assert_can_run(*shlex.split(line, comments=True))


def test_the_kubernetes_pods(monkeypatch):
    def make_cluster_spec(name, worker_command="dask-worker", **_):
        """The commands that dask-kubernetes 2026.3 gives its pods."""
        worker = [*worker_command.split(" "), "--name", "NAME", "--dashboard", "--dashboard-address", "8788"]
        arguments = {"scheduler": ["dask-scheduler", "--host", "0.0.0.0"], "worker": worker}
        return {"spec": {role: {"spec": {"containers": [{"args": args}]}} for role, args in arguments.items()}}

    specs = []
    operator = SimpleNamespace(
        make_cluster_spec=make_cluster_spec,
        KubeCluster=lambda custom_cluster_spec, **_: specs.append(custom_cluster_spec),
    )
    monkeypatch.setitem(sys.modules, "dask_kubernetes.operator", operator)
    exec(re.search(r"(from dask_kubernetes.*?)```", MANUAL, re.DOTALL)[1], {})
    for role in ("scheduler", "worker"):
        assert_can_run(*specs[0]["spec"][role]["spec"]["containers"][0]["args"])
