"""The commands on real processes: a plain ``dask scheduler`` that requires TLS, and its workers."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import dask
import psutil
import pyarrow.parquet as pq
import pytest
from distributed import Client, Security
from typer.testing import CliRunner

from dmlx.cli.main import app
from dmlx.cluster.runs import RegistryClient
from tests.helpers import mixed_table
from tests.waiting import eventually, fetch

PIPELINE = """\
name: example
data: {path: rows.parquet, target: flag, features: [size, age, colour]}
models:
  forest: {type: RandomForestClassifier, n_estimators: 5}
evaluate: {cv: 2, metrics: [accuracy], n_resamples: 50}
"""
SHORT_LIVED = """
import itertools, os, distributed

class Plugin(distributed.WorkerPlugin):
    started = itertools.count(1)

    def transition(self, key, start, finish, **_):
        if finish == "executing" and next(self.started) == 8:
            os._exit(9)

async def dask_setup(worker):
    await worker.plugin_add(Plugin())
"""


def command(*args):
    result = CliRunner().invoke(app, args, catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    pq.write_table(mixed_table(600), tmp_path / "project" / "rows.parquet")
    (tmp_path / "project" / "pipeline.yaml").write_text(PIPELINE)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start(tmp_path_factory, monkeypatch):
    """Starts a scheduler or a worker, in a folder of their own and with a certificate made for this test."""
    home, made = tmp_path_factory.mktemp("cluster"), Security.temporary()
    (cert := home / "cert.pem").write_text(made.tls_ca_file)
    (key := home / "key.pem").write_text(made.tls_client_key)
    shared = ["--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key, "--scheduler-file", home / "scheduler.json"]
    shared += ["--protocol", "tls", "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    monkeypatch.setenv("DASK_SCHEDULER_ADDRESS", str(home / "scheduler.json"))
    environment = {name: value for name, value in os.environ.items() if name != "DASK_SCHEDULER_ADDRESS"}
    settings = {"tls.ca-file": str(cert), "tls.client.cert": str(cert), "tls.client.key": str(key)}
    settings |= {"timeouts.connect": "300s"}

    with dask.config.set({f"distributed.comm.{name}": value for name, value in settings.items()}), ExitStack() as stack:

        def launch(*args):
            process = psutil.Popen([sys.executable, "-m", "dask", *args, *shared], cwd=home, env=environment)
            stack.callback(end, process)
            return process

        yield launch


def end(process):
    if process.poll() is None:
        for member in [*process.children(recursive=True), process]:
            member.kill()
        process.wait()


@pytest.mark.slow
def test_submitted_runs_share_a_cluster_and_outlive_clients_and_workers(folder, start, shared_scheduler):
    scheduler = start("scheduler", "--port", "0")
    assert command("status")[:2] == (0, "This scheduler has had no runs since it started.\n")

    status, printed, said = command("submit", "project/pipeline.yaml", "--out", "kept", "--profile")
    kept = printed.strip()
    assert (status, f"writes to {Path('kept').absolute()} on " in said, "waiting for a worker" in said) == (
        0,
        True,
        True,
    )
    dropped = json.loads(command("submit", "project/pipeline.yaml", "--out", "dropped", "--json")[1])
    assert (dropped["state"], dropped["submitted"]) == ("waiting", True)
    assert command("cancel", dropped["id"])[:2] == (0, f"Cancelled the run {dropped['id']}.\n")
    assert command("status", dropped["id"], "--wait")[0] == 4

    worker = ("worker", "--no-nanny", "--nthreads", "1")
    assert start(*worker, "--preload", SHORT_LIVED).wait() == 9
    start(*worker)
    status, printed, said = command("status", kept, "--wait")
    assert (status, "forest: done in" in said) == (0, True), said
    assert re.search(r"forest +accuracy +0\.\d+ +0\.\d+ +0\.\d+", printed)
    assert re.search(r"forest, all rows +done", command("status", kept)[1])
    assert re.search(rf"{dropped['id']} +example +cancelled.*\n.*{kept} +example +done", command("status")[1])
    assert eventually(lambda: not scheduler.children())

    assert "Plan: " not in command("status", kept)[1]
    assert "Plan: " in command("status", kept, "--verbose")[1]

    status, printed, _ = command(
        "run", "project/pipeline.yaml", "--out", "plain", "--json", "--scheduler", shared_scheduler
    )
    assert (status, json.loads(printed)["folder"]) == (0, "plain")
    for name in ("metrics.json", "models/forest.dmlx"):
        assert Path("kept", name).read_bytes() == Path("plain", name).read_bytes()
    assert "Dask Performance Report" in Path("kept/profile.html").read_text()
    assert "ended as 'cancelled'" in Path("dropped/run.log").read_text()


@pytest.mark.slow
def test_a_submitted_run_that_fails_or_is_killed_says_why(folder, shared_scheduler):
    options = ("--scheduler", shared_scheduler)
    status, _, said = command("submit", "project/pipeline.yaml", "--out", "run", "--set", "data.path=nowhere", *options)
    assert (status, "ended as 'failed'" in said, f"No such file or folder: {Path('nowhere').absolute()}" in said) == (
        3,
        True,
        True,
    )
    with Client(shared_scheduler) as client:
        earlier = psutil.Process().children()
        run_id = RegistryClient(client).submit("killed", "run", print)
        # The shared scheduler runs in this process, so the driver is one of its children.
        (driver,) = [child for child in psutil.Process().children() if child not in earlier]
        driver.kill()
    status, printed, said = command("status", run_id, "--wait", "--json", *options)
    assert (status, json.loads(printed)["state"], "killed by signal 9" in said) == (3, "lost", True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--memory-limit", "4"], "at least 800MB"),
        (["--memory-limit", "plenty"], "such as 4GB, not 'plenty'"),
        (["--memory-limit", "4GB", "--scheduler", "scheduler.json"], "cannot go with --scheduler"),
    ],
)
def test_bad_cluster_options_are_refused(folder, options, words):
    status, _, said = command("run", "project/pipeline.yaml", "--out", "run", *options)
    assert (status, words in said, os.listdir("run")) == (1, True, ["run.log"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_leaves_no_process_behind(folder, number):
    Path("project/pipeline.yaml").write_text(PIPELINE.replace("n_estimators: 5", "n_estimators: 10000"))
    arguments = ["run", "project/pipeline.yaml", "--workers", "1", "--memory-limit", "900MB"]
    process = psutil.Popen(
        [sys.executable, "-m", "dmlx", *arguments], stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        dashboard = re.search(r"(http://127.0.0.1:\d+)/dmlx", process.stderr.readline())[1]

        (worker,) = json.loads(fetch(f"{dashboard}/json/identity.json"))["workers"].values()
        assert worker["memory_limit"] == 900_000_000
        eventually(lambda: "all rows" in fetch(f"{dashboard}/dmlx"))
        children = process.children(recursive=True)
        os.killpg(process.pid, number)
        said = process.communicate()[1]
    finally:
        end(process)
    assert (process.returncode, said.splitlines()[-1], "Traceback" in said) == (128 + number, "Interrupted.", False)
    assert eventually(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
