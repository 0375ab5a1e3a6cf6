"""Fits of every family, while workers are killed at seeded random moments."""

import hashlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import dask
import numpy as np

import dmlx
from benchmarks.harness import CORES, Benchmark, Job, Target
from dmlx.cluster.clients import local_cluster

FEATURES = ["day", "sched_dep_time", "carrier", "origin", "dest", "distance"]


def flights(*more: str) -> Any:
    table = dmlx.datasets.flights().filter("arr_delay IS NOT NULL").assign(late="arr_delay > 15")
    return table.assign(route="concat(origin, dest, month, day)", grade="late::INT").select([*FEATURES, *more])


def spread(fit: Callable[[], Any]) -> Any:
    with dask.config.set({"dmlx.plan": "spread"}):
        return fit()


FITS: dict[str, Callable[[], Any]] = {
    "forest": lambda: dmlx.RandomForestClassifier(12, min_samples_leaf=5).fit(flights("late"), "late"),
    "spread forest": partial(spread, lambda: dmlx.ExtraTreesRegressor(4).fit(flights("arr_delay"), "arr_delay")),
    "boosting": partial(spread, lambda: dmlx.GradientBoostingClassifier(8, max_depth=4).fit(flights("late"), "late")),
    "bagging": lambda: dmlx.BaggingClassifier(dmlx.DecisionTreeClassifier(max_depth=8), 4).fit(flights("late"), "late"),
    "AdaBoost": lambda: dmlx.AdaBoostClassifier(n_estimators=6).fit(flights("late"), "late"),
    "parallel SGD": lambda: dmlx.LogisticRegression(solver="parallel_sgd", tol=0.01).fit(flights("late"), "late"),
    "k-means": lambda: dmlx.KMeans(6, max_iter=10, standardize=True).fit(flights()),
    "neighbours": lambda: dmlx.KNeighborsClassifier(standardize=True).fit(flights("late"), "late"),
    "ALS": lambda: dmlx.ALSRecommender(8, max_iter=4).fit(dmlx.datasets.ratings(), "rating"),
    "ranking": lambda: dmlx.ListNet(max_iter=5).fit(flights("grade", "route"), "grade", groups="route"),
}


def digest(model: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        dmlx.save(model, path := Path(folder, "model.dmlx"))
        return hashlib.sha256(path.read_bytes()).hexdigest()


def disturbed_runs(client: Any, names: list[str], seed: int) -> list[bool]:
    """For each of the fits `names`: whether it gave the undisturbed bytes although workers died under it.

    `client` must be of a cluster that this process started. A third of the runs lose every worker at once.
    """
    random = np.random.default_rng(seed)

    @cache
    def undisturbed(name: str) -> tuple[str, float]:
        start, model = time.perf_counter(), FITS[name]()
        return digest(model), time.perf_counter() - start

    def disturbed(name: str) -> bool:
        expected, seconds = undisturbed(name)
        delay, n_victims = seconds * random.uniform(0.05, 0.9), random.choice([1, 1, CORES])
        while True:
            victims = random.permutation(living_workers(client))[:n_victims].tolist()
            (killer := threading.Timer(delay, kill, [victims, was_hit := threading.Event()])).start()
            model = FITS[name]()
            is_disturbed = was_hit.is_set()
            killer.cancel()
            killer.join()
            if is_disturbed:
                return digest(model) == expected
            delay /= 2  # the fit ended first, so this run does not count

    return [disturbed(name) for name in names]


def living_workers(client: Any) -> list[int]:
    """Their process ids, once all are back. The scheduler may still list one that has just been killed."""
    while True:
        client.wait_for_workers(CORES, timeout=120)
        if len(processes := client.run(os.getpid, on_error="ignore")) == CORES:
            return sorted(processes.values())


def kill(processes: list[int], done: threading.Event) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
    done.set()


@contextmanager
def under_fire(n_runs: int) -> Iterator[Job]:
    with local_cluster(workers=CORES, threads=1) as client:
        names = [list(FITS)[run % len(FITS)] for run in range(n_runs)]
        yield Job(lambda: disturbed_runs(client, names, seed=0), sum)


def faults(n_runs: int = 50) -> Benchmark:
    same = Target("runs with the undisturbed bytes", lambda found: found["dmlx"].score, least=n_runs)
    return Benchmark(f"{n_runs} fits that lose workers", "Same bytes", {"dmlx": partial(under_fire, n_runs)}, [same])


BENCHMARKS = {"faults": faults}
