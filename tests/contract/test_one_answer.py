"""Promises 1 and 3: the saved bytes depend on no cluster, file layout or lost worker."""

import os
from pathlib import Path

import dask
import pytest
from distributed import WorkerPlugin

import dmlx
from dmlx.cluster.clients import local_cluster
from tests.contract.cases import for_cases
from tests.helpers import model_bytes, write_parts


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """For a case: its table in 1, 7 and 50 files, and the bytes of a fit on threads."""
    found = {}

    def prepare(case):
        if case.name not in found:
            rows, root = case.rows(), tmp_path_factory.mktemp("layouts")
            folders = {n_files: write_parts(rows, root / str(n_files), n_files) for n_files in (1, 7, 50)}
            with dask.config.set(scheduler="threads"):
                found[case.name] = folders, model_bytes(case.fitted(folders[1]))
        return found[case.name]

    return prepare


@for_cases()
@pytest.mark.slow
def test_in_one_thread_from_memory(case, prepared):
    with dask.config.set(scheduler="synchronous"):
        assert model_bytes(case.fitted(case.rows())) == prepared(case)[1]


@pytest.mark.slow
class TestOnWorkerProcesses:
    @pytest.fixture(scope="class", params=[(1, 7), (3, 50)], ids=["1-worker-7-files", "3-workers-50-files"])
    @classmethod
    def n_files(cls, request):
        with local_cluster(workers=request.param[0], threads=1):
            yield request.param[1]

    @for_cases()
    def test_same_bytes(self, case, n_files, prepared):
        folders, expected = prepared(case)
        assert model_bytes(case.fitted(dmlx.read_parquet(folders[n_files]))) == expected


class Saboteur(WorkerPlugin):
    """Counts started tasks in a file, and ends the one worker process that starts task number `fatal`."""

    name = "saboteur"

    def __init__(self, folder, fatal=None):
        self.folder, self.fatal = Path(folder), fatal

    def transition(self, key, start, finish, **_):
        if finish == "executing":
            with open(self.folder / "tasks", "ab", buffering=0) as tasks:
                tasks.write(b".")
                if tasks.tell() == self.fatal:
                    (self.folder / "killed").touch()
                    os._exit(1)


@pytest.mark.slow
class TestOnTwoWorkers:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls):
        with local_cluster(workers=2, threads=1) as client:
            yield client

    @for_cases()
    def test_same_bytes_undisturbed_and_when_a_worker_is_killed(self, case, client, prepared, tmp_path):
        folders, expected = prepared(case)
        client.wait_for_workers(2, timeout=120)
        client.register_plugin(Saboteur(tmp_path))
        assert model_bytes(case.fitted(folders[50])) == expected

        n_tasks = (tmp_path / "tasks").stat().st_size
        client.register_plugin(Saboteur(tmp_path, fatal=n_tasks + max(1, 2 * n_tasks // 3)))
        assert model_bytes(case.fitted(folders[7])) == expected
        assert (tmp_path / "killed").exists()
