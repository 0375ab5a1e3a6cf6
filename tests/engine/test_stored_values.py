"""Values in memory and on local disk: their content, and the memory, writes and space that they take."""

import gc
import os
import pickle
import sys

import dask
import distributed
import numpy as np
import psutil
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal, assert_equal

from dmlx import engine
from dmlx.engine import disk
from dmlx.engine.shard_state import Shard
from dmlx.engine.storage import Budget, Claim, Stored, StoredList
from dmlx.errors import DmlxError

MB = 2**20
NO_MEMORY = Budget(0)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's counters.")


def bytes_written():
    return psutil.Process().io_counters().write_chars


def room_for(n_bytes):
    gc.collect()
    return Budget(Claim.total_bytes + n_bytes)


def test_values_come_back_from_disk_aligned_and_read_only(tune):
    tune(spill_file_bytes=100_000)
    small = (np.arange(3, dtype=np.int8), np.empty((0, 2)), list(range(3000)), np.arange(9000)[::2])
    values = [(np.arange(n) / 7, np.arange(2 * n).reshape(2, n).T, small) for n in (5000, 5001, 40_000)]
    stored = StoredList(values, NO_MEMORY)
    assert stored.resident_bytes == 0
    assert_equal(list(stored), values)
    assert all(array.ctypes.data % 64 == 0 and not array.flags.writeable for array, *_ in stored)


def test_lists_share_one_budget_until_they_are_dropped_or_moved():
    budget = room_for(3 * MB)
    first, second = (StoredList([np.zeros(MB, np.uint8)] * 2, budget) for _ in range(2))
    assert (first.resident_bytes, second.resident_bytes) == (2 * MB, MB)
    del first
    assert pickle.loads(pickle.dumps(second)).resident_bytes == 2 * MB
    second.move_to_disk()
    assert second.resident_bytes == 0 and budget.claim(3 * MB) and not second[0].any()


def test_a_full_disk_is_an_error_for_new_values_but_not_for_those_that_arrive(tmp_path):
    pickled = pickle.dumps(Stored(np.ones(MB), NO_MEMORY))
    with dask.config.set(temporary_directory=str(tmp_path / "absent")):
        assert pickle.loads(pickled).load().sum() == MB
        with pytest.raises(DmlxError, match=r"in .*absent:"):
            Stored(np.ones(MB), NO_MEMORY)


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="It needs a tmpfs.")
def test_a_folder_in_memory_is_no_disk():
    assert disk.free_disk_bytes("/dev/shm") == 0


@on_linux
def test_a_pass_keeps_only_its_present_block_in_memory():
    stored = StoredList((np.ones(4 * MB, np.uint8) for _ in range(8)), NO_MEMORY)
    before = psutil.Process().memory_info().shared
    growth = [psutil.Process().memory_info().shared - before for block in stored if block.all()]
    assert len(growth) == 8 and 2 * MB < max(growth) < 12 * MB


@on_linux
def test_neither_a_slices_parent_nor_a_loaded_array_is_written():
    table = pa.table({"x": np.arange(MB), "text": pa.repeat("tea", MB)}).slice(5, 10_000)
    first = Stored(np.arange(MB), NO_MEMORY)
    before = bytes_written()
    second = Stored((table, first.load()), NO_MEMORY)
    assert bytes_written() - before < MB / 4
    del first
    assert second.load()[0] == table
    assert_array_equal(second.load()[1], np.arange(MB))


@on_linux
def test_a_dropped_value_frees_its_space_but_not_its_neighbours():
    kept, dropped, last = (Stored(np.full(n, 7, np.uint8), NO_MEMORY) for n in (40_001, MB + 1, 40_001))
    descriptor = disk._File._latest().handle.fileno()
    before = os.fstat(descriptor).st_blocks
    view = dropped.load()[-5:]
    del dropped
    assert view.tolist() == [7] * 5
    del view
    assert (before - os.fstat(descriptor).st_blocks) * 512 >= MB
    assert (kept.load() == 7).all() and (last.load() == 7).all()


def new_state(rows):
    return {"total": np.zeros(len(rows)), "count": np.zeros(1)}


def add_rows(rows, state):
    engine.prepare_to_write(state["total"][3:])
    state["total"] += rows
    state["count"] += 1
    return state


def sums(rows, state):
    return (state["total"].sum(), state["count"].sum()), state


@on_linux
@pytest.mark.parametrize("starts_in_memory", [False, True])
def test_a_shard_on_disk_changes_its_state_in_place_and_can_move(starts_in_memory):
    shard = Shard(np.ones(MB // 8), new_state, 2 * MB, room_for(2 * MB) if starts_in_memory else NO_MEMORY)
    assert shard.call(sums, 0, [(add_rows, ())]) == (MB / 8, 1)
    assert shard.resident_bytes == 2 * MB * starts_in_memory
    shard.move_to_disk()
    before = bytes_written()
    for n_applied in range(1, 4):
        assert shard.call(sums, n_applied, [(add_rows, ())]) == ((n_applied + 1) * MB / 8, n_applied + 1)
    assert bytes_written() - before < MB / 4 and shard.resident_bytes == 0
    moved = pickle.loads(pickle.dumps(shard))
    assert moved.call(sums, 4, [(add_rows, ())]) == (5 * MB / 8, 5)
    assert shard.call(sums, 4, []) == (4 * MB / 8, 4)


def blocks_of_ones(n_blocks):
    return (np.ones(8 * MB, np.uint8) for _ in range(n_blocks))


def evict_all(dask_worker):
    while dask_worker.data.fast:
        dask_worker.data.evict()
    return bytes_written()


@on_linux
@pytest.mark.slow
def test_two_clients_share_a_plain_small_worker_that_writes_their_rows_once():
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    blocks = engine.Blocks([engine.Partition(8 * number, blocks_of_ones, (8,)) for number in range(6)])
    count = engine.Reduction("test-count", np.count_nonzero)
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, memory_limit="700MB", **addresses) as workers,
        distributed.Client(workers, set_as_default=False) as first,
        distributed.Client(workers, set_as_default=False) as second,
    ):
        (address,) = first.nthreads()
        cached = {}
        for client in (first, second):
            with dask.config.set(scheduler=client):
                cached[client] = engine.cache(blocks, "test-rows", 384 * MB)
                assert cached[client].aggregate(count) == 384 * MB
        assert first.run(lambda: Claim.total_bytes)[address] <= 50e6
        before = first.run(evict_all)[address]
        for client, rows in cached.items():
            with dask.config.set(scheduler=client):
                assert rows.aggregate(count) == 384 * MB
            assert first.run(evict_all)[address] - before < MB
        assert first.run(lambda dask_worker: dask_worker.periodic_callbacks["dmlx-trim"].is_running())[address]
        assert list(first.nthreads()) == [address]
