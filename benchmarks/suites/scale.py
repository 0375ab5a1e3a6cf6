"""Six jobs on tables of growing size: their time, their use of a second worker, and their memory."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sklearn.exceptions import ConvergenceWarning

import dmlx
from benchmarks import workloads
from benchmarks.harness import CORES, Benchmark, Job, Result, Target, warm_cluster

MILLION = 1_000_000


class Effort(NamedTuple):
    """A fit's memory does not grow with these, but a table that spills makes each pass slow."""

    n_trees: int
    depth: int
    n_rounds: int
    boosting_depth: int
    n_epochs: int
    n_iterations: int

    def __str__(self) -> str:
        return (
            f"{self.n_trees} trees of depth {self.depth}, {self.n_rounds} boosting rounds of depth "
            f"{self.boosting_depth}, {self.n_epochs} epoch(s), {self.n_iterations} k-means rounds"
        )


USUAL, BRIEF = Effort(20, 10, 10, 6, 3, 5), Effort(4, 8, 2, 3, 1, 2)

JOBS: dict[str, Callable[[Any, Effort], Any]] = {
    "forest": lambda rows, by: dmlx.RandomForestClassifier(by.n_trees, max_depth=by.depth).fit(rows, "y"),
    "boosting": lambda rows, by: dmlx.GradientBoostingClassifier(by.n_rounds, max_depth=by.boosting_depth).fit(
        rows, "y"
    ),
    "SGD": lambda rows, by: dmlx.LogisticRegression(solver="parallel_sgd", max_iter=by.n_epochs, tol=0).fit(rows, "y"),
    "k-means": lambda rows, by: dmlx.KMeans(8, max_iter=by.n_iterations, tol=0).fit(rows.drop("y")),
    "bootstrap": lambda rows, by: dmlx.bootstrap(rows, dmlx.stats.mean("x20"), n_resamples=1000),
    "AUC": lambda rows, by: dmlx.metrics.roc_auc_score("y", "x3", data=rows),
}


@contextmanager
def job(name: str, n_rows: int, effort: Effort, workers: int = CORES, memory_limit: str = "auto") -> Iterator[Job]:
    """Its score is the number of workers that were lost."""

    def run(folder: Path, effort: Effort) -> Any:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return JOBS[name](dmlx.read_parquet(folder), effort)

    data = workloads.dense(n_rows)
    with warm_cluster(lambda: run(data.test, BRIEF), workers, memory_limit) as client:
        before = set(client.nthreads())
        yield Job(lambda: run(data.train, effort), lambda _: len(before - set(client.nthreads())))


def ratio(slow: str, quick: str, found: dict[str, Result]) -> float:
    return found[slow].seconds / found[quick].seconds


def growth(small: int = MILLION) -> Benchmark:
    contenders, targets = {}, []
    for name in JOBS:
        few, many, alone = f"{name}, {small:,} rows", f"{name}, {10 * small:,} rows", f"{name}, one worker"
        contenders[few] = partial(job, name, small, USUAL)
        contenders[many] = partial(job, name, 10 * small, USUAL)
        targets.append(Target(f"time of {name} for ten times the rows", partial(ratio, many, few), most=13))
        if name in ("forest", "bootstrap"):
            contenders[alone] = partial(job, name, 10 * small, USUAL, workers=1)
            targets.append(Target(f"speed of {name} on two workers", partial(ratio, alone, many), least=1.7))
    return Benchmark(f"ten times the rows, and twice the workers ({USUAL})", "Workers lost", contenders, targets)


BENCHMARKS = {"scale-growth": growth}
