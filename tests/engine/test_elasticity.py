"""Direct passes on clusters of many workers, and on clusters that grow and shrink."""

import threading
import time
from collections import Counter
from concurrent.futures import CancelledError
from itertools import pairwise

import dask
import numpy as np
import pytest
from distributed import Client, get_task_stream, get_worker
from hypothesis import given
from hypothesis import strategies as st

from dmlx import engine
from dmlx.engine import context, placement
from dmlx.engine.context import Shares
from tests.waiting import eventually

# Their sum depends on the order of its terms.
VALUES = np.random.default_rng(0).standard_normal((24, 5)) * 10.0 ** np.arange(24)[:, None]


def blocks_of_values(n_partitions):
    starts = [len(VALUES) * number // n_partitions for number in range(n_partitions + 1)]
    return engine.Blocks([engine.Partition(a, iter, (list(VALUES[a:b]),)) for a, b in pairwise(starts)])


def resize(client, n_workers, threads=1):
    client.workers.new_spec["options"]["nthreads"] = threads
    client.workers.scale(n_workers)
    eventually(lambda: len(client.nthreads()) == n_workers)


def sum_and_place(block):
    return block, Counter([get_worker().address])


SUM_AND_PLACES = engine.Reduction("toy-sum", sum_and_place)
TOTAL = blocks_of_values(1).aggregate(engine.Reduction("toy-sum", np.copy))


@pytest.mark.parametrize("is_relayed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_tree_of_workers_gives_the_bits_of_one_thread_without_tasks(empty, is_relayed):
    empty.direct_to_workers = not is_relayed
    resize(empty, 5, threads=2)
    rows = engine.cache(blocks_of_values(20), "toy-rows", 1000)
    with get_task_stream() as stream:
        total, places = rows.aggregate(SUM_AND_PLACES)
    assert total.tobytes() == TOTAL.tobytes()
    assert len(places) == 5
    assert not [task for task in stream.data if "toy-sum" in str(task["key"])]


def large_partial(block, offsets):
    return block.sum() + offsets


def test_workers_in_the_clients_process_take_direct_passes_with_large_messages():
    addresses = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    offsets = np.arange(100_000.0)
    reduction = engine.Reduction("toy-large", large_partial)
    expected = blocks_of_values(1).aggregate(reduction, offsets)
    with Client(n_workers=3, threads_per_worker=1, processes=False, **addresses) as client:
        assert min(client.nthreads()).startswith("inproc://")
        rows = engine.cache(blocks_of_values(6), "toy-rows", 1000)
        with get_task_stream() as stream:
            assert rows.aggregate(reduction, offsets).tobytes() == expected.tobytes()
    assert not [task for task in stream.data if "toy-large" in str(task["key"])]


def join(blocks):
    return np.array(list(blocks))


def zeros(rows):
    return np.zeros(len(rows), int)


def add_one(rows, state):
    state += 1
    return state


def count_and_place(rows, state):
    return (int(state.sum()), Counter({get_worker().address: len(rows)})), state


def until_shared(rows, finished, n_workers):
    """Make passes until `n_workers` have equal shares."""
    for _ in finished if isinstance(rows, engine.Shards) else ():
        rows.update(add_one)
    for step in range(len(finished), 2000):
        if isinstance(rows, engine.Shards):
            count, places = rows.aggregate(engine.Reduction("toy-count", count_and_place))
            assert count == step * len(VALUES)
            rows.update(add_one)
        else:
            total, places = rows.aggregate(SUM_AND_PLACES)
            assert total.tobytes() == TOTAL.tobytes()
        yield places
        if list(places.values()) == [len(VALUES) // n_workers] * n_workers:
            return
        time.sleep(0.01)


def cached(kind, n_partitions):
    if kind == "blocks":
        return engine.cache(blocks_of_values(n_partitions), "toy-rows", 1000)
    with engine.tuning.override(movable_shard_rows=len(VALUES) // n_partitions):
        spec = engine.ShardSpec(join, zeros, len(VALUES), 2000, seconds_per_pass=1.0)
        return engine.cache_shards([blocks_of_values(n_partitions)], "toy-shard", spec)


def once_running(action):
    """Call `action` after the loop's first step."""
    pending = [action]

    def listener(event):
        if isinstance(event, engine.Progress) and event.stage == "toy" and event.total > 1 and event.done and pending:
            pending.pop()()

    return engine.listening(listener)


@pytest.mark.parametrize("kind", ["shards", pytest.param("blocks", marks=pytest.mark.slow)])
@pytest.mark.parametrize("n_partitions", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_workers_that_join_take_equal_shares(empty, tune, kind, n_partitions):
    tune(census_seconds=0.02, seconds_per_task=0.02)
    resize(empty, 1)
    rows = cached(kind, n_partitions)
    events = []
    with once_running(lambda: resize(empty, 3)), engine.listening(events.append):
        places = engine.iterate("toy", until_shared, rows, 3, total=2000)[-1]
    assert list(places.values()) == [8, 8, 8]
    assert [event.by_worker for event in events if isinstance(event, Shares)][-1] == dict.fromkeys(places, 1 / 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shards", "blocks"])
def test_a_retiring_worker_hands_its_share_over_and_nothing_is_read_again(empty, tune, kind):
    tune(census_seconds=0.02, direct_retry_seconds=0)
    resize(empty, 3)
    rows = cached(kind, 6)
    with get_task_stream() as stream, once_running(lambda: empty.retire_workers([min(empty.nthreads())])):
        places = engine.iterate("toy", until_shared, rows, 2, total=2000)[-1]
    assert list(places.values()) == [12, 12]
    built = Counter(task["key"] for task in stream.data if task["key"][0].startswith(("toy-rows", "toy-shard")))
    assert max(built.values(), default=1) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shards", "blocks"])
def test_an_adaptive_cluster_grows_for_a_loop_and_shrinks_after_it(empty, tune, kind):
    tune(census_seconds=0.05, seconds_per_task=0.05)
    empty.workers.new_spec["options"]["nthreads"] = 1
    empty.workers.adapt(minimum=0, maximum=3, interval="50ms")
    rows = cached(kind, 1)
    assert len(engine.iterate("toy", until_shared, rows, 3)[-1]) == 3
    del rows
    eventually(lambda: not empty.nthreads())


def test_rows_are_read_again_by_new_workers_after_all_the_old_ones_have_left(empty):
    resize(empty, 2)
    rows = engine.cache(blocks_of_values(4), "toy-rows", 1000)
    rows.aggregate(SUM_AND_PLACES)
    for worker in list(empty.workers.workers.values()):
        empty.workers.sync(worker.close)
    eventually(lambda: len(empty.workers.scheduler.unrunnable) == 4)
    empty.workers.scale(3)
    assert eventually(lambda: not empty.workers.scheduler.unrunnable)
    assert rows.aggregate(SUM_AND_PLACES)[0].tobytes() == TOTAL.tobytes()


def test_the_workers_that_a_user_names_keep_the_rows(empty):
    resize(empty, 2)
    chosen = min(empty.nthreads())
    with dask.annotate(workers=[chosen]):
        _, places = engine.cache(blocks_of_values(4), "toy-rows", 1000).aggregate(SUM_AND_PLACES)
    assert places == {chosen: len(VALUES)}


@given(st.lists(st.sampled_from("abcz"), min_size=1, max_size=30), st.lists(st.integers(1, 4), min_size=4, max_size=4))
def test_rebalancing_gives_the_shortest_pass_and_then_moves_nothing(holders, n_threads):
    threads = dict(zip("abcd", n_threads, strict=True))
    workers = placement.rebalance(holders, threads)
    longest = max(-(-count // threads[worker]) for worker, count in Counter(workers).items())
    assert longest == -(-len(holders) // sum(n_threads))
    assert placement.rebalance(workers, threads) == workers
    moves = [(old, new) for old, new in zip(holders, workers, strict=True) if old != new]
    assert {old for old, _ in moves}.isdisjoint(new for _, new in moves)


# The workers of `empty` are threads, so they share these with the tests.
STARTED = []
RELEASE = threading.Event()


def wait_for_release(value):
    STARTED.append(value)
    assert RELEASE.wait(30)
    return value


@pytest.fixture
def release():
    STARTED.clear()
    RELEASE.clear()
    yield RELEASE.set
    RELEASE.set()


def n_open_streams(servers):
    return sum(operation == "dmlx_passes" for server in servers for operation in list(server._comms.values()))


def test_a_pass_does_not_wait_for_someone_elses_long_task(empty, release):
    resize(empty, 1)
    rows = engine.cache(blocks_of_values(2), "toy-rows", 1000)
    rows.aggregate(SUM_AND_PLACES)
    long_task = empty.submit(wait_for_release, 1)
    eventually(lambda: STARTED)
    assert rows.aggregate(SUM_AND_PLACES)[0].tobytes() == TOTAL.tobytes()
    release()
    assert long_task.result() == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_relayed", [False, True])
def test_a_cancelled_pass_starts_no_further_partition(empty, release, is_relayed):
    empty.direct_to_workers = not is_relayed
    resize(empty, 2)
    rows = engine.cache(blocks_of_values(24), "toy-rows", 1000)
    stop = threading.Event()
    threading.Thread(target=lambda: eventually(lambda: len(STARTED) == 2) and stop.set()).start()
    with context.stop_signals.set_to((stop,)), pytest.raises(CancelledError):
        rows.aggregate(engine.Reduction("toy-wait", wait_for_release))
    eventually(lambda: not n_open_streams([empty.workers.scheduler]))
    release()
    eventually(lambda: not n_open_streams(empty.workers.workers.values()))
    assert rows.aggregate(SUM_AND_PLACES)[0].tobytes() == TOTAL.tobytes()
    assert len(STARTED) == 2


@pytest.mark.slow
def test_passes_leave_no_tasks_or_connections_behind(empty, tune):
    tune(census_seconds=0)
    resize(empty, 2)
    rows = engine.cache(blocks_of_values(4), "toy-rows", 1000)
    for _ in range(30):
        rows.aggregate(SUM_AND_PLACES)
    assert n_open_streams(empty.workers.workers.values()) == 2
    del rows
    eventually(lambda: not empty.workers.scheduler.tasks and not n_open_streams(empty.workers.workers.values()))
