import multiprocessing
import os
from contextlib import ExitStack
from pathlib import Path

import dask
import pytest
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context
from hypothesis import settings

from dmlx import engine, names
from dmlx.cluster.clients import local_workers
from tests.s3 import s3  # noqa: F401

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = os.environ["DO_NOT_TRACK"] = "true"

# The tests start and kill many workers. Forked from a process that has made the imports, each is ready at once.
if "forkserver" in multiprocessing.get_all_start_methods():
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    get_mp_context().set_forkserver_preload(["dmlx.cluster.clients", *sorted(set(names.PUBLIC.values()))])

# The tests' tables are small, and a test on a cluster is meant to reach its workers.
engine.tuning.short_jobs_leave_cluster = False

settings.register_profile("dmlx", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("dmlx")


@pytest.fixture(scope="session", autouse=True)
def _csv_folder(tmp_path_factory):
    """Keep converted CSV files out of the user's cache."""
    os.environ["DMLX_CSV_DIR"] = str(tmp_path_factory.mktemp("converted"))


@pytest.fixture
def tune():
    """Call it with thresholds of `engine.tuning` to replace them for the rest of the test."""
    with ExitStack() as overrides:
        yield lambda **changes: overrides.enter_context(engine.tuning.override(**changes))


@pytest.fixture(scope="session")
def reference_data():
    if not (folder := os.environ.get("DMLX_REFERENCE_DATA")):
        pytest.skip("DMLX_REFERENCE_DATA does not name the folder of reference data")
    return Path(folder)


@pytest.fixture(scope="session")
def shared_scheduler():
    """The address of a cluster of two worker processes. Nothing runs on it unless a test asks."""
    with local_workers(workers=2, threads=1) as workers:
        yield workers.scheduler_address


@pytest.fixture
def cluster(shared_scheduler):
    """A client of that cluster, which is the current one for the length of the test."""
    with Client(shared_scheduler) as client:
        yield client


@pytest.fixture
def empty():
    """The current client, of a scheduler of its own. Scaling its `workers` adds some, as threads."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=0, processes=False, protocol="tcp://", memory_limit=0, **options) as workers,
        Client(workers.scheduler_address) as client,
    ):
        client.workers = workers
        yield client
