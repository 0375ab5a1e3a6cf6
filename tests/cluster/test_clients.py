"""How local workers share the machine, and what they do when it is tight."""

from types import SimpleNamespace

import dask
import pytest

from dmlx.cluster.clients import local_size, local_workers
from dmlx.engine import worker_setup
from dmlx.errors import DmlxError

GB = 10**9


@pytest.mark.parametrize(
    ("options", "machine_memory", "expected"),
    [
        ((None, None, None), 32 * GB, (2, 4, 16 * GB)),
        ((8, None, None), 32 * GB, (8, 1, 4 * GB)),
        ((None, 1, None), 32 * GB, (8, 1, 4 * GB)),
        ((None, None, GB), 32 * GB, (8, 1, GB)),
        ((2, 8, None), 32 * GB, (2, 8, 16 * GB)),
        ((1, 1, None), 32 * GB, (1, 1, 32 * GB)),
        ((None, 4, None), 32 * GB, (2, 4, 16 * GB)),
        ((None, None, 16 * GB), 32 * GB, (2, 4, 16 * GB)),
        ((None, None, None), 2 * GB, (2, 4, GB)),
        ((None, None, None), GB // 2, (1, 8, GB // 2)),
    ],
)
def test_the_workers_share_eight_cores_and_the_memory(options, machine_memory, expected):
    assert local_size(*options, cores=8, machine_memory=machine_memory) == expected


@pytest.mark.parametrize(("cores", "expected"), [(1, (1, 1)), (2, (1, 2)), (4, (1, 4)), (6, (2, 3)), (16, (4, 4))])
def test_a_worker_has_up_to_four_threads(cores, expected):
    assert local_size(None, None, None, cores, 64 * GB)[:2] == expected


def test_more_workers_than_the_memory_can_hold_are_refused():
    with pytest.raises(DmlxError, match="--workers must be at most 5 here, not 1,000,000,000"):
        local_size(10**9, None, None, machine_memory=4 * GB)


def test_a_spill_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with (
        dask.config.set(temporary_directory=str(tmp_path / "file" / "spill")),
        pytest.raises(DmlxError, match=r"spill folder .*spill: "),
        local_workers(1),
    ):
        pytest.fail("started")


@pytest.mark.parametrize(
    ("executing", "in_memory", "resumes"), [((), {}, True), (("task",), {}, False), ((), {"result": 1}, False)]
)
def test_a_worker_stays_paused_only_while_that_can_free_memory(executing, in_memory, resumes):
    worker = type("Worker", (SimpleNamespace,), {"__hash__": object.__hash__})(
        nanny=None,
        status=SimpleNamespace(name="init"),
        memory_manager=SimpleNamespace(memory_limit=GB, memory_target_fraction=False, memory_pause_fraction=0.8),
        monitor=SimpleNamespace(get_process_memory=lambda: 0.89 * GB),
        state=SimpleNamespace(executing=executing),
        data=SimpleNamespace(fast=in_memory),
        periodic_callbacks={},
    )
    worker_setup.dask_setup(worker)
    periodic = worker.periodic_callbacks["dmlx-resume"]
    periodic.callback()
    assert (worker.memory_manager.memory_pause_fraction > 0.89) == resumes
    worker.monitor.get_process_memory = lambda: 0.5 * GB
    periodic.callback()
    assert worker.memory_manager.memory_pause_fraction == pytest.approx(0.87)
