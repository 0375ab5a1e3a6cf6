import operator
import threading
import time

import dask
import numpy as np
import psutil
import pytest
from dask.utils import key_split
from distributed import get_task_stream
from threadpoolctl import threadpool_info

import dmlx
from dmlx import engine
from dmlx.cluster.clients import local_cluster
from tests.helpers import FEATURES, mixed_table


def numbered(n_blocks, ends):
    return engine.Blocks(
        [engine.Partition(a, range, (a, b)) for a, b in zip([0, *ends], [*ends, n_blocks], strict=True)]
    )


def bracket(earlier, later):
    return f"({earlier} {later})"


@pytest.mark.parametrize("n_blocks", [1, 2, 7, 64, 301])
def test_the_merge_tree_is_the_same_for_any_partitions(n_blocks):
    rng = np.random.default_rng(0)
    cuts = [sorted(rng.permutation(np.arange(1, n_blocks))[:size].tolist()) for size in (0, 1, 3, 40, n_blocks)]
    (tree,) = {engine.compute_one(numbered(n_blocks, ends).reduce("test", bracket)) for ends in cuts}
    assert str(tree).replace("(", "").replace(")", "").split() == [str(block) for block in range(n_blocks)]


def test_a_shuffle_gives_each_bucket_its_parts_in_block_order():
    shuffled = numbered(5, [2]).map(lambda block: [(block, bucket) for bucket in range(3)]).shuffle("test", 3)
    buckets = [bucket for partition in engine.compute(shuffled.per_partition("test")) for bucket in partition]
    assert buckets == [[(block, bucket) for block in range(5)] for bucket in range(3)]


def test_tasks_inside_lists_and_tuples_arrive_as_results(cluster):
    make = engine.stage("test")
    three = make(operator.add, 1, engine.broadcast("test", 2))
    assert engine.compute_one(make(repr, [three, ("text", [three])])) == "[3, ('text', [3])]"


def test_persisted_blocks_are_computed_once():
    calls = []
    kept = numbered(4, [2]).map(lambda block: calls.append(block) or block).persist("test")
    pairs = kept.zip(kept.map(operator.mul, 10)).map(sum)
    assert engine.compute([kept.reduce("test", engine.add), pairs.reduce("test", engine.add)]) == [6, 66]
    assert sorted(calls) == [0, 1, 2, 3]


def test_the_first_failure_stops_the_other_jobs():
    started, rounds = threading.Event(), []

    def long_job():
        for _ in range(2000):
            started.set()
            rounds.append(engine.compute_one(engine.stage("test")(time.sleep, 0.005)))

    def failing_job():
        started.wait()
        raise KeyError("first")

    with pytest.raises(KeyError, match="first"):
        engine.run_concurrently([long_job, failing_job])
    assert len(rounds) < 2000


def test_blas_has_one_thread_inside_a_task():
    pools = engine.compute_one(engine.stage("test")(threadpool_info))
    assert {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"} == {1}


def test_progress_events_name_their_spans():
    events = []
    with engine.listening(events.append), engine.span("outer"), engine.span("inner"):
        make = engine.stage("some-work")
        engine.compute([make(abs, number) for number in range(3)])
    assert [event for event in events if not event.is_span] == [
        engine.Progress(("outer", "inner"), "some-work", done, 3) for done in range(4)
    ]


def test_the_dashboard_sees_readable_tasks_and_spans(cluster, tune):
    tune(min_profile_task_cells=1000)  # The driver profiles a tiny table in memory by itself.
    with get_task_stream() as stream, engine.span("my pipeline"):
        dmlx.RandomForestClassifier(4).fit(mixed_table(2000).select([*FEATURES, "flag"]), "flag")
    assert {"table-profile", "tree-bin", "tree-grow", "tree-out-of-bag"} <= {key_split(t["key"]) for t in stream.data}
    spans = cluster.run_on_scheduler(
        lambda dask_scheduler: list(dask_scheduler.extensions["spans"].spans_search_by_name)
    )
    assert ("my pipeline", "RandomForestClassifier") in spans


def test_a_model_reaches_each_worker_once(cluster):
    rows = mixed_table(300_000).select([*FEATURES, "flag"])
    model = dmlx.DecisionTreeClassifier(max_depth=3).fit(rows.slice(0, 1000), "flag")
    since = time.time()
    assert len(dmlx.predict(model, rows).to_arrow()) == len(rows)
    logs = cluster.run(
        lambda dask_worker: [entry for entry in dask_worker.transfer_incoming_log if entry["start"] > since]
    )
    arrivals = [sum(key_split(key) == "model" for entry in log for key in entry["keys"]) for log in logs.values()]
    assert sorted(arrivals) == [0, 1]  # one worker got it from the scheduler, and the other from that one


def test_a_configured_scheduler_wins_over_a_client(cluster):
    with dask.config.set(scheduler="synchronous"):
        assert engine.compute_one(engine.stage("test")(threading.get_ident)) == threading.get_ident()


def test_a_local_cluster_has_the_size_asked_for_and_listens_on_loopback_only():
    def memory_settings(dask_worker):
        return dask_worker.data.n, dask_worker.periodic_callbacks["dmlx-trim"].is_running()

    with local_cluster(workers=1, threads=2, memory_limit="1GB") as client:
        assert (engine.cores(), engine.worker_memory()) == (2, 10**9)
        assert list(client.run(memory_settings).values()) == [(250e6, True)]
        processes = [psutil.Process(), *map(psutil.Process, client.run(lambda: psutil.Process().pid).values())]
        listening = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(listening) >= 4
    assert set(listening) == {"127.0.0.1"}
