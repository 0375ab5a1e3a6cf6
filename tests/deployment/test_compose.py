"""docker-compose.yml without a Docker engine: Compose resolves the file, and its commands run in namespaces."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import dmlx
from tests.deployment.hosts import network
from tests.helpers import FEATURES, mixed_table, model_bytes, write_parts

ROOT = Path(__file__).parents[2]
HOSTS = {"scheduler": "scheduler", "worker-1": "worker", "worker-2": "worker", "submit": "submit"}
PATIENCE = 600  # seconds, in which the workers may have to compile

PIPELINE = """
name: hosts
data: {path: /srv/data/table, target: label}
models:
  forest: {type: RandomForestClassifier, n_estimators: 4, max_depth: 6}
  logistic: {type: LogisticRegression}
evaluate: {cv: 2, metrics: [accuracy]}
"""
TASKS_BY_WORKER = """
import json
from distributed import Client
with Client("tcp://scheduler:8786") as client:
    print(json.dumps(client.run(lambda dask_worker: dask_worker.state.executed_count)))
"""


def resolved(**variables):
    if not (compose := shutil.which("docker-compose")):
        pytest.skip("the standalone docker-compose is not on PATH; conda-forge has it")
    command = [compose, "--file", ROOT / "docker-compose.yml", "--env-file", os.devnull, "config", "--format", "json"]
    done = subprocess.run(command, env=variables | {"PATH": os.defpath}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_the_file_is_valid_and_publishes_only_to_this_machine():
    services = resolved()
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert not {"ports", "container_name"} & set(services["worker"])  # either would break --scale
    data, pipelines = services["scheduler"]["volumes"]
    assert all(service["volumes"] == [data, pipelines] for service in services.values())
    assert data["type"] == "volume"
    assert Path(services["submit"]["command"][2].replace(pipelines["target"], pipelines["source"])).is_file()


def test_the_image_is_built_from_files_that_reach_it_and_compiles_as_its_user():
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    copied = {source for line in lines if line.startswith("COPY ") for source in line.split()[1:-1]}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / source).exists() for source in copied)
    assert [line for line in lines if line.startswith("USER ")] == ["USER 1000"]
    assert lines.index("USER 1000") < lines.index("RUN dmlx compile")


class Deployment:
    """What ``docker compose`` would do with `services`, on `hosts`. The programs are those of this environment."""

    def __init__(self, services, hosts, running):
        self.services, self.hosts, self.running, self.processes = services, hosts, running, {}
        self.environment = os.environ | {  # which may hold settings that choose BLAS's routines, and so the last bits
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(Path(dmlx.__file__).parent.parent),
            "TMPDIR": str(hosts.folder),
        }

    def start(self, host):
        service, log = self.services[HOSTS[host]], self.running.enter_context(self._log(host).open("w"))
        command = self.hosts.command(host, service, service["command"])
        self.processes[host] = process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
        self.running.callback(process.wait)
        self.running.callback(process.kill)  # which ends all that it started

    def execute(self, host, arguments):
        command = self.hosts.command(host, self.services[HOSTS[host]], arguments)
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=PATIENCE)

    def is_healthy(self, host):
        form, *arguments = self.services[HOSTS[host]]["healthcheck"]["test"]
        assert form == "CMD"
        return self.execute(host, arguments).returncode == 0

    def wait_until_healthy(self, host):
        deadline = time.monotonic() + PATIENCE
        while not self.is_healthy(host):
            assert self.processes[host].poll() is None and time.monotonic() < deadline, self.logs()
            time.sleep(0.5)

    def logs(self):
        return "\n".join(f"--- {host}\n{self._log(host).read_text()}" for host in self.processes)

    def _log(self, host):
        return self.hosts.folder / f"{host}.log"


@pytest.mark.slow
def test_its_commands_fit_the_same_models_on_four_hosts(tmp_path):
    table = write_parts(mixed_table(70_000).select([*FEATURES, "label"]), tmp_path / "data" / "table", n_files=3)
    (tmp_path / "hosts.yaml").write_text(PIPELINE)
    services = resolved(DMLX_DATA=str(table.parent), DMLX_PIPELINES=str(tmp_path), DMLX_PIPELINE="hosts.yaml")
    with network(list(HOSTS), tmp_path) as hosts, ExitStack() as running:
        deployment = Deployment(services, hosts, running)
        for group in (["scheduler"], ["worker-1", "worker-2"]):
            for host in group:
                assert not deployment.is_healthy(host)
                deployment.start(host)
            for host in group:
                deployment.wait_until_healthy(host)
        deployment.start("submit")
        assert deployment.processes["submit"].wait(PATIENCE) == 0, deployment.logs()
        tasks = json.loads(deployment.execute("submit", ["python", "-c", TASKS_BY_WORKER]).stdout)
    assert {address.rpartition(":")[0] for address, n in tasks.items() if n} == {"tcp://192.0.2.2", "tcp://192.0.2.3"}
    run = table.parent / "runs" / "first"
    models = {"forest": dmlx.RandomForestClassifier(4, max_depth=6), "logistic": dmlx.LogisticRegression()}
    for name, model in models.items():
        saved = dmlx.load(run / "models" / f"{name}.dmlx")
        del saved.training_  # which only a run adds
        assert model_bytes(saved) == model_bytes(model.fit(table, "label"))
