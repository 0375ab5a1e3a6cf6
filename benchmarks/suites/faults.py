"""Fits of every family, while workers are killed, paused, added and retired at seeded random moments."""

import hashlib
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
import psutil
from sklearn.pipeline import make_pipeline

import dmlx
from benchmarks.harness import CORES, Benchmark, Job, Target, start_workers_quickly
from dmlx import engine
from dmlx.cluster.clients import local_cluster

FEATURES = ["day", "sched_dep_time", "carrier", "origin", "dest", "distance"]
HANG_SECONDS = 180
MAX_PAUSE_SECONDS = 0.5
# A small table then has many partitions and shards, and short loops still notice the workers that come and go.
LARGE_TABLE = {
    "max_block_rows": 8192,
    "max_blocks_per_read": 2,
    "movable_shard_rows": 20_000,
    "max_solver_task_bytes": 0,
    "census_seconds": 0.02,
    "direct_retry_seconds": 0.02,
}


def flights(*more: str) -> Any:
    table = dmlx.datasets.flights().filter("arr_delay IS NOT NULL AND day <= 7").assign(late="arr_delay > 15")
    return table.assign(route="concat(origin, dest, month, day)", grade="late::INT").select([*FEATURES, *more])


def fit_late(model: Any, plan: str = "auto") -> Any:
    with dask.config.set({"dmlx.plan": plan}):
        return model.fit(flights("late"), "late")


def fit_recommender(model: Any, n_rows: int) -> Any:
    with dask.config.set({"dmlx.plan": "spread"}):  # so small a fit would otherwise stay in the driver
        return model.fit(dmlx.datasets.ratings().head(n_rows), "rating")


def fit_ranker(model: Any) -> Any:
    return model.fit(flights("grade", "route"), "grade", groups="route")


FITS: dict[str, Callable[[], Any]] = {
    "forest": lambda: fit_late(dmlx.RandomForestClassifier(12, min_samples_leaf=5)),
    "spread forest": lambda: fit_late(dmlx.ExtraTreesClassifier(3), "spread"),
    "boosting": lambda: fit_late(dmlx.GradientBoostingClassifier(40, max_depth=4, n_iter_no_change=40)),
    "Huber boosting": lambda: dmlx.GradientBoostingRegressor(12, loss="huber").fit(flights("arr_delay"), "arr_delay"),
    "bagging": lambda: fit_late(dmlx.BaggingClassifier(dmlx.DecisionTreeClassifier(max_depth=8), 4)),
    "AdaBoost": lambda: fit_late(dmlx.AdaBoostClassifier(n_estimators=4)),
    "L-BFGS": lambda: fit_late(dmlx.LogisticRegression(solver="lbfgs", tol=1e-8)),
    "parallel SGD": lambda: fit_late(dmlx.LogisticRegression(solver="parallel_sgd", tol=0.01)),
    "kernel SVM": lambda: fit_late(dmlx.KernelSVC(n_components=30)),
    "k-means": lambda: dmlx.KMeans(6, max_iter=30, standardize=True).fit(flights()),
    "neighbours": lambda: fit_late(dmlx.KNeighborsClassifier(standardize=True)),
    "ALS": lambda: fit_recommender(dmlx.ALSRecommender(8, max_iter=4), 200_000),
    "user-based": lambda: fit_recommender(dmlx.UserBasedRecommender(), 40_000),
    "ListNet": lambda: fit_ranker(dmlx.ListNet(max_iter=10)),
    "LambdaMART": lambda: fit_ranker(dmlx.LambdaMART(10)),
    "search": lambda: fit_late(dmlx.GridSearchCV(dmlx.LogisticRegression(), {"C": [0.01, 1]}, cv=2)),
    "pipeline": lambda: fit_late(make_pipeline(dmlx.SimpleImputer(strategy="median"), dmlx.LinearSVC())),
}


def digest(model: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        dmlx.save(model, path := Path(folder, "model.dmlx"))
        return hashlib.sha256(path.read_bytes()).hexdigest()


class Disturbances:
    """What can happen to the workers of a local cluster that this process started."""

    KINDS = ("kill", "kill_all", "pause", "add", "retire")

    def __init__(self, client: Any, random: np.random.Generator) -> None:
        self.client = client
        self.random = random

    def processes(self) -> list[psutil.Process]:
        processes = []
        for nanny in list(self.client.cluster.workers.values()):
            with suppress(psutil.NoSuchProcess):
                processes += [psutil.Process(nanny.pid)] if nanny.pid else []
        return [processes[index] for index in self.random.permutation(len(processes))]

    def kill(self, count: int | None = 1) -> None:
        for process in self.processes()[:count]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def kill_all(self) -> None:
        self.kill(None)

    def pause(self) -> None:
        for process in self.processes()[:1]:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                time.sleep(self.random.uniform(0, MAX_PAUSE_SECONDS))
                process.resume()

    def add(self) -> None:
        self.client.cluster.scale(len(self.client.cluster.worker_spec) + 1)

    def retire(self) -> None:
        """Have the newest worker hand its results to the others, and close it."""
        cluster = self.client.cluster
        *others, newest = cluster.worker_spec
        if others:
            self.client.retire_workers([getattr(cluster.workers.get(newest), "worker_address", None) or ""])
            cluster.scale(len(others))

    def replace_closed(self) -> None:
        """Do what a cluster manager would. A nanny gives up for good if its worker is killed while it starts."""
        cluster = self.client.cluster
        n_workers = len(cluster.worker_spec)
        if closed := [
            name for name, nanny in list(cluster.workers.items()) if nanny.status.name in ("closed", "failed")
        ]:
            cluster.sync(cluster.scale_down, closed)
            cluster.scale(n_workers)

    def settle(self, n_workers: int) -> None:
        """Wait until the cluster has `n_workers` that answer. The scheduler may still list one that was killed."""
        self.client.cluster.scale(n_workers)
        deadline = time.monotonic() + HANG_SECONDS
        while time.monotonic() < deadline:
            self.replace_closed()
            if len(self.client.nthreads()) == n_workers == len(self.client.run(int, on_error="ignore")):
                return
            time.sleep(0.05)
        raise TimeoutError(f"The workers did not come back: {self.client.cluster.workers}")


def in_background(function: Callable[[], Any]) -> Future:
    """Call `function` in a thread that does not keep the process alive if it hangs."""
    future: Future = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def disturbed_runs(client: Any, fits: list[str], seed: int) -> list[bool]:
    """Return for each of the `fits` whether it gave the undisturbed bytes. One that hangs raises `TimeoutError`.

    Each run has one to three disturbances, of which at least the first comes before the fit ends.
    """
    random = np.random.default_rng(seed)
    disturbances = Disturbances(client, random)
    counts = Counter[str]()

    @cache
    def undisturbed(name: str) -> tuple[str, float]:
        expected = digest(FITS[name]())
        start = time.perf_counter()
        FITS[name]()
        return expected, time.perf_counter() - start

    def disturbed(name: str) -> bool:
        disturbances.settle(CORES)
        expected, seconds = undisturbed(name)
        kinds = random.choice(Disturbances.KINDS, random.integers(1, 4), replace=False).tolist()
        happened: list[str] = []
        while not happened:  # if the fit ends first, the run does not count
            fit = in_background(lambda: digest(FITS[name]()))
            for kind in kinds:
                if not wait([fit], seconds * random.uniform(0.05, 0.9)).done:
                    getattr(disturbances, kind)()
                    happened.append(kind)
            deadline = time.monotonic() + HANG_SECONDS
            while not wait([fit], 1).done and time.monotonic() < deadline:
                disturbances.replace_closed()
            actual = fit.result(0)
            seconds /= 2
        counts.update(happened)
        if actual != expected:
            print(f"{name} gave other bytes after {happened}.", flush=True)
        return actual == expected

    with engine.tuning.override(**LARGE_TABLE), warnings.catch_warnings(action="ignore"):
        results = [disturbed(name) for name in fits]
    print(f"Disturbances: {dict(counts)}\n", flush=True)
    return results


@contextmanager
def disturbed_cluster(n_runs: int) -> Iterator[Job]:
    start_workers_quickly()
    with engine.tuning.override(short_jobs_leave_cluster=False), local_cluster(workers=CORES, threads=1) as client:
        fits = [list(FITS)[run % len(FITS)] for run in range(n_runs)]
        yield Job(lambda: disturbed_runs(client, fits, seed=0), sum)


def faults(n_runs: int = 300) -> Benchmark:
    same = Target("runs with the undisturbed bytes", lambda found: found["dmlx"].score, least=n_runs)
    contenders = {"dmlx": partial(disturbed_cluster, n_runs)}
    return Benchmark(
        f"{n_runs} fits whose workers are killed, paused, added and retired", "Same bytes", contenders, [same]
    )


BENCHMARKS = {"faults": faults}
