"""Six jobs on tables of growing size: their time, their use of a second worker, and their memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dmlx
from benchmarks import workloads
from benchmarks.harness import CORES, Benchmark, Job, Result, Target, warm_cluster

MILLION = 1_000_000

JOBS: dict[str, Callable[[Path], Any]] = {
    "forest": lambda path: dmlx.RandomForestClassifier(10, max_depth=10).fit(path, "y"),
    "boosting": lambda path: dmlx.GradientBoostingClassifier(10, max_depth=6).fit(path, "y"),
    "parallel SGD": lambda path: dmlx.LogisticRegression(solver="parallel_sgd", max_iter=3, tol=0).fit(path, "y"),
    "k-means": lambda path: dmlx.KMeans(8, max_iter=5, tol=0).fit(dmlx.read_parquet(path).drop("y")),
    "bootstrap": lambda path: dmlx.bootstrap(path, dmlx.stats.mean("x20"), n_resamples=1000),
    "AUC": lambda path: dmlx.metrics.roc_auc_score("y", "x3", data=path),
}


@contextmanager
def job(name: str, data: workloads.Split, workers: int = CORES, memory_limit: str = "auto") -> Iterator[Job]:
    """Its score is the number of workers that were lost."""
    with warm_cluster(lambda: JOBS[name](data.test), workers, memory_limit) as client:
        before = set(client.nthreads())
        yield Job(lambda: JOBS[name](data.train), lambda _: len(before - set(client.nthreads())))


def ratio(slow: str, quick: str, found: dict[str, Result]) -> float:
    return found[slow].seconds / found[quick].seconds


def growth(small: int = MILLION) -> Benchmark:
    contenders, targets = {}, []
    for name in JOBS:
        few, many, alone = f"{name}, {small:,} rows", f"{name}, {10 * small:,} rows", f"{name}, one worker"
        contenders[few] = partial(job, name, workloads.dense(small))
        contenders[many] = partial(job, name, workloads.dense(10 * small))
        targets.append(Target(f"time of {name} for ten times the rows", partial(ratio, many, few), most=13))
        if name in ("forest", "bootstrap"):
            contenders[alone] = partial(job, name, workloads.dense(10 * small), workers=1)
            targets.append(Target(f"speed of {name} on two workers", partial(ratio, alone, many), least=1.7))
    return Benchmark("ten times the rows, and twice the workers", "Workers lost", contenders, targets)


def capped(n_rows: int = 40 * MILLION) -> Benchmark:
    contenders = {name: partial(job, name, workloads.dense(n_rows), memory_limit="1GB") for name in JOBS}
    targets = [
        Target("workers lost", lambda found: sum(result.score for result in found.values()), most=0),
        Target("GB in the client", lambda found: max(result.own_bytes for result in found.values()) / 1e9, most=1),
    ]
    return Benchmark(f"{n_rows:,} dense rows on two workers of 1 GB", "Workers lost", contenders, targets)


BENCHMARKS = {"scale-growth": growth, "scale-capped": capped}
