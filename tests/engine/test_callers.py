"""Fits work from wherever users call them: their own tasks, pools and forked children."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import dask
import dask.dataframe as dd
import distributed
import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import cross_val_score

import dmlx
from dmlx import engine, jit
from dmlx.engine import caching, checkpoint, process
from dmlx.engine.backends import current_backend

PATIENCE = 120  # seconds
needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="there is no fork")


def rows(seed, n_rows=200):
    values = np.random.default_rng(seed).random((n_rows, 3))
    return pd.DataFrame(values, columns=["a", "b", "y"])


def predictions(frame):
    return dmlx.LinearRegression().fit(frame, "y").predict(rows(0))


def fit_and_validate(seed):
    frame = rows(seed, 40_000)  # large enough for the folds to run concurrently
    scores = dmlx.cross_validate(dmlx.LinearRegression(), frame, "y", cv=2, n_resamples=0).summary["mean"]
    return np.concatenate([predictions(frame), scores])


@pytest.mark.slow
def test_more_fits_than_the_cluster_has_threads(cluster):
    futures = cluster.map(fit_and_validate, range(3))
    assert_array_equal([future.result(PATIENCE) for future in futures], list(map(fit_and_validate, range(3))))


def test_a_fit_for_each_partition(cluster):
    frame = dd.from_pandas(rows(1), npartitions=4)
    fitted = frame.map_partitions(lambda part: pd.Series(predictions(part)), meta=(None, float))
    expected = np.concatenate([predictions(part.compute()) for part in frame.partitions])
    assert_array_equal(cluster.compute(fitted).result(PATIENCE), expected)


def test_tasks_fit_a_dataframe_that_lives_on_the_cluster(cluster):
    frame = dd.from_pandas(rows(2), npartitions=3).persist()
    futures = [cluster.submit(lambda: predictions(frame), pure=False) for _ in range(3)]
    assert_array_equal([future.result(PATIENCE) for future in futures], [predictions(rows(2))] * 3)


def test_a_task_can_ask_for_the_whole_cluster(cluster):
    def cores():
        inside = engine.cores()
        with distributed.worker_client():
            return (
                inside,
                engine.run_concurrently([engine.cores] * 2),
                engine.compute_one(engine.stage("test")(abs, -1)),
            )

    assert cluster.submit(cores).result(PATIENCE) == (1, [2, 2], 1)


def test_a_thread_that_a_task_starts_does_not_wait_for_the_cluster(cluster):
    def in_thread(seed):
        distributed.get_client()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(predictions, rows(seed)).result()

    results = [future.result(PATIENCE) for future in cluster.map(in_thread, range(2))]
    assert_array_equal(results, [predictions(rows(seed)) for seed in range(2)])


def test_joblibs_dask_backend(cluster):
    frame = rows(3)
    arguments = (dmlx.LinearRegression(), frame[["a", "b"]], frame["y"])
    with joblib.parallel_config(backend="dask"):
        scores = cross_val_score(*arguments, n_jobs=-1)
    assert_array_equal(scores, cross_val_score(*arguments))


@pytest.mark.parametrize("scheduler", ["sync", "threads", ThreadPoolExecutor(1)], ids=["sync", "threads", "executor"])
def test_delayed_fits_on_a_local_scheduler(scheduler):
    expected = [predictions(rows(seed)) for seed in range(3)]
    with dask.config.set(scheduler=scheduler):
        assert_array_equal(dask.compute(*(dask.delayed(predictions)(rows(seed)) for seed in range(3))), expected)


def in_forked_child(function):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    try:
        assert receiver.poll(PATIENCE), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@needs_fork
def test_a_child_forked_while_another_thread_holds_every_lock():
    expected = fit_and_validate(4)
    is_holding = threading.Event()
    may_release = threading.Event()

    def hold_locks():
        with ExitStack() as held:
            for lock in (process._blas_lock, caching._lock, checkpoint._open_places_lock, dask.threaded.pools_lock):
                held.enter_context(lock)
            with jit._compiling:
                is_holding.set()
                may_release.wait(0.3)  # a fork waits for a compilation
            may_release.wait()

    threading.Thread(target=hold_locks).start()
    assert is_holding.wait(PATIENCE)
    try:
        values, is_compiling = in_forked_child(lambda: (fit_and_validate(4), jit._compiling.locked()))
    finally:
        may_release.set()
    assert_array_equal(values, expected)
    assert not is_compiling


@needs_fork
def test_a_child_forked_after_sql_has_run():
    def filtered():
        return predictions(dmlx.as_table(rows(7)).filter("a > 0.5"))

    expected = filtered()
    assert_array_equal(in_forked_child(filtered), expected)


@needs_fork
def test_a_forked_child_leaves_its_parents_client_alone(cluster):
    expected = predictions(rows(5))
    assert_array_equal(in_forked_child(lambda: predictions(rows(5))), expected)
    assert current_backend().client is cluster


@needs_fork
def test_a_forked_child_leaves_its_parents_executor_alone():
    with ThreadPoolExecutor(1) as pool, dask.config.set(scheduler=pool):
        expected = predictions(rows(6))
        assert_array_equal(in_forked_child(lambda: predictions(rows(6))), expected)


@needs_fork
def test_a_forked_child_leaves_the_rows_on_its_parents_disk_alone():
    stored = engine.StoredList([np.ones(10_000)], engine.Budget(0))

    def drop_and_write():
        stored.items.clear()
        return engine.StoredList([np.full(10_000, 2.0)], engine.Budget(0))[0].sum()

    assert in_forked_child(drop_and_write) == 20_000
    assert stored[0].sum() == 10_000
