"""`iterate`, `solve` and shards, on toy algorithms whose results can be worked out by hand."""

import copy
import time
from concurrent.futures import ProcessPoolExecutor

import dask
import numpy as np
import pytest
from distributed import get_task_stream
from distributed.utils import get_mp_context

from dmlx import engine
from dmlx.cluster.clients import local_cluster
from dmlx.engine.context import Point


class MemoryStore:
    def __init__(self):
        self.entries = {}

    def digest(self, identity):
        return "fit"

    def read(self, place):
        return list(self.entries.get(place, []))

    def write(self, place, entry, replaces):
        self.entries[place] = [*([] if replaces else self.read(place)), copy.deepcopy(entry)]
        return True


def numbers(n_partitions):
    """Twelve blocks, which hold the numbers from 0 to 119."""
    size = 12 // n_partitions
    blocks = list(np.arange(120).reshape(12, 10))
    return engine.Blocks([engine.Partition(at, iter, (blocks[at : at + size],)) for at in range(0, 12, size)])


def shifted_sum(block, shift):
    return int((block + shift).sum())


SUM = engine.Reduction("toy-sum", shifted_sum)
EXPECTED = [7140 + 120 * step for step in range(6)]


def sums(rows, finished, fails_at=None):
    step = finished[-1][0] + 1 if finished else 0
    for number in range(step, 6):
        if number == fails_at:
            raise KeyboardInterrupt
        total = rows.aggregate(SUM, number)
        engine.report_point("sum", number, total)
        yield number, total


@pytest.mark.parametrize("n_partitions", [1, 2, 12])
@pytest.mark.parametrize("keep_all", [True, False])
def test_a_loop_continues_from_its_checkpoint_and_reports_every_point_once(tune, n_partitions, keep_all):
    tune(max_steps_per_task=2)
    store, events = MemoryStore(), []
    rows = engine.cache(numbers(n_partitions), "toy-rows", 1000)
    with dask.config.set({"dmlx.checkpoint-interval": 0}):
        with engine.checkpointing(store), pytest.raises(KeyboardInterrupt):
            engine.iterate("toy", sums, rows, 4, keep_all=keep_all)
        with engine.checkpointing(store), engine.listening(events.append):
            results = engine.iterate("toy", sums, rows, 1, keep_all=keep_all)  # step 1 would fail if it ran again
    assert [total for _, total in results] == (EXPECTED if keep_all else EXPECTED[-1:])
    assert [event.value for event in events if isinstance(event, Point)] == EXPECTED


def noting_starts(rows, finished, starts):
    starts.append(len(finished))
    yield from range(len(finished), 20)


def test_a_loop_that_chains_tasks_starts_anew_at_doubling_intervals(tune):
    tune(first_restart_steps=2, max_restart_steps=6, min_restart_steps=1)
    starts = []
    assert engine.iterate("toy", noting_starts, None, starts, chained_tasks=1) == list(range(20))
    assert starts == [0, 2, 4, 8, 14, 20]


def all_sums(rows, fails_at=None):
    return [total for _, total in sums(rows, [], fails_at)]


def test_a_resumed_solver_reads_no_rows_for_the_passes_that_it_had_made():
    store, read = MemoryStore(), []
    blocks = numbers(2).map(lambda block: read.append(1) or block)
    with dask.config.set({"dmlx.checkpoint-interval": 0}):
        with engine.checkpointing(store), pytest.raises(KeyboardInterrupt):
            engine.solve("toy", all_sums, blocks, 4, n_bytes=1000, overflow=None)
        with engine.checkpointing(store):
            assert engine.solve("toy", all_sums, blocks, n_bytes=1000, overflow=None) == EXPECTED
    assert len(read) == 6 * 12


def join(blocks):
    return np.concatenate(list(blocks))


def add_one(rows, state):
    return state + 1


def state_sum(rows, state):
    return int(state.sum()), state


def counting(shards, finished, after_step=None):
    for _ in finished:
        shards.update(add_one)
    for number in range(len(finished), 6):
        total = shards.aggregate(engine.Reduction("toy-state", state_sum))
        shards.update(add_one)
        if after_step:
            after_step(number)
        yield total


def shards_of_numbers(plan):
    with dask.config.set({"dmlx.plan": plan}):
        return engine.cache_shards([numbers(2)], "toy-shard", engine.ShardSpec(join, np.copy, 120, 2000, 0.0))


@pytest.mark.parametrize("plan", ["replicated", "spread"])
@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_shards_apply_each_update_once(tune, plan, scheduler):
    """A pool of processes never brings a state back, so there every pass needs the whole log."""
    tune(max_steps_per_task=4)
    if scheduler == "processes":
        scheduler = ProcessPoolExecutor(2, get_mp_context())
    with dask.config.set(scheduler=scheduler):
        assert engine.iterate("toy", counting, shards_of_numbers(plan)) == EXPECTED
    if scheduler != "threads":
        scheduler.shutdown()


def test_passes_over_cached_partitions_skip_the_scheduler(cluster):
    shards = shards_of_numbers("spread")
    with get_task_stream() as stream:
        assert engine.iterate("toy", counting, shards) == EXPECTED
    assert not [task for task in stream.data if "toy-state" in str(task["key"])]


@pytest.mark.slow
def test_a_scheduler_with_an_idle_timeout_outlasts_a_loop_of_direct_calls(tune):
    tune(census_seconds=0.2)
    with local_cluster(2, 1) as client:
        rows = engine.cache(numbers(2), "toy-rows", 1000)
        rows.aggregate(SUM, 0)
        client.cluster.scheduler.idle_timeout = 1
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline:
            assert rows.aggregate(SUM, 0) == EXPECTED[0]
            client.cluster.scheduler.loop.add_callback(client.cluster.scheduler.check_idle)


def fail(block):
    raise ZeroDivisionError("on purpose")


def test_an_error_in_a_direct_call_reaches_the_caller(cluster):
    rows = engine.cache(numbers(2), "toy-rows", 1000)
    assert rows.aggregate(SUM, 0) == EXPECTED[0]
    with pytest.raises(ZeroDivisionError, match="on purpose"):
        rows.aggregate(engine.Reduction("toy-fail", fail))


def test_releasing_a_partly_cached_table_returns_its_share_of_the_budget():
    blocks = engine.Blocks([engine.Partition(number, range, (number, number + 1)) for number in range(4)])
    with dask.config.set({"dmlx.memory-for-rows": 10**15, "scheduler": "synchronous"}):
        cached = engine.cache(blocks, "toy", 1.6e15)
        assert not engine.fits_in_cache(0.5e15)
        cached.release()
        assert engine.fits_in_cache(0.5e15)
        assert cached.aggregate(engine.Reduction("toy", int)) == 6
