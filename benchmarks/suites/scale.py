"""How jobs scale: with ten times the rows, with a second worker, and from threads to worker processes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask
from sklearn.exceptions import ConvergenceWarning

import dmlx
from benchmarks import workloads
from benchmarks.harness import CORES, RELEASE, Benchmark, Job, Result, Target, at_commit, warm_cluster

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


BRIEF = Effort(4, 8, 2, 3, 1, 2)
USUAL = Effort(20, 10, 10, 6, 3, 5)
LONG = Effort(20, 10, 30, 6, 3, 20)

JOBS: dict[str, Callable[[Any, Effort], Any]] = {
    "forest": lambda rows, by: dmlx.RandomForestClassifier(by.n_trees, max_depth=by.depth).fit(rows, "y"),
    "boosting": lambda rows, by: dmlx.GradientBoostingClassifier(by.n_rounds, max_depth=by.boosting_depth).fit(
        rows, "y"
    ),
    "SGD": lambda rows, by: dmlx.LogisticRegression(solver="parallel_sgd", max_iter=by.n_epochs, tol=0).fit(rows, "y"),
    "logistic": lambda rows, by: dmlx.LogisticRegression().fit(rows, "y"),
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
    with warm_cluster(lambda: _on_every_worker(partial(run, data.test, BRIEF)), workers, memory_limit) as client:
        before = set(client.nthreads())
        yield Job(lambda: run(data.train, effort), lambda _: len(before - set(client.nthreads())))


def _on_every_worker(fit: Callable[[], Any]) -> None:
    """Warm up with both plans, since a small table would otherwise leave some kernels or workers unused."""
    for plan in ("spread", "auto"):
        with dask.config.set({"dmlx.plan": plan}):
            fit()


def ratio(slow: str, quick: str, found: dict[str, Result]) -> float:
    return found[slow].seconds / found[quick].seconds


def growth(small: int = MILLION) -> Benchmark:
    contenders = {}
    targets = []
    for name in JOBS:
        few = f"{name}, {small:,} rows"
        many = f"{name}, {10 * small:,} rows"
        contenders[few] = partial(job, name, small, USUAL)
        contenders[many] = partial(job, name, 10 * small, USUAL)
        targets.append(Target(f"time of {name} for ten times the rows", partial(ratio, many, few), most=13))
    return Benchmark(f"ten times the rows ({USUAL})", "Workers lost", contenders, targets)


def second_worker(name: str, n_rows: int = 10 * MILLION) -> Benchmark:
    workloads.dense(n_rows)
    contenders = {f"dmlx, {n} worker(s)": partial(job, name, n_rows, LONG, workers=n) for n in (1, 2)}
    contenders |= {key.replace("dmlx", RELEASE): at_commit(contender) for key, contender in contenders.items()}
    speed = Target("speed on two workers", partial(ratio, "dmlx, 1 worker(s)", "dmlx, 2 worker(s)"), least=1.8)
    return Benchmark(f"{name} on {n_rows:,} dense rows ({LONG})", "Workers lost", contenders, [speed])


DEFAULT_FITS: dict[str, Callable[[], Any]] = {
    "boosting": lambda: dmlx.GradientBoostingClassifier(100),
    "255-leaves": lambda: dmlx.GradientBoostingClassifier(100, max_depth=None, max_leaf_nodes=255),
    "k-means": lambda: dmlx.KMeans(),
    "L-BFGS": lambda: dmlx.LogisticRegression(solver="lbfgs"),
}


@contextmanager
def default_fit(name: str, on_processes: bool) -> Iterator[Job]:
    """The score is the fit's number of rounds or iterations."""

    def warm_up() -> None:
        brief = {"n_estimators": 3} if is_boosted else {"max_iter": 3}
        with dask.config.set({"dmlx.plan": "spread"}):
            fit(data.test, **brief)

    def fit(folder: Path, **changes: int) -> Any:
        return DEFAULT_FITS[name]().set_params(**changes).fit(dmlx.read_parquet(folder), "y")

    def n_steps(model: Any) -> float:
        return model.n_estimators_ if is_boosted else model.n_iter_

    is_boosted = "n_estimators" in DEFAULT_FITS[name]().get_params()
    data = workloads.dense(MILLION)
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        warm_cluster(warm_up) if on_processes else dask.config.set(scheduler="threads", num_workers=CORES),
    ):
        warm_up()
        yield Job(partial(fit, data.train), n_steps)


def processes_against_threads(name: str) -> Benchmark:
    contenders = {
        "dmlx, threads": partial(default_fit, name, False),
        "dmlx, processes": partial(default_fit, name, True),
    }
    contenders |= {key.replace("dmlx", RELEASE): at_commit(contender) for key, contender in contenders.items()}
    target = Target("time on processes against threads", partial(ratio, "dmlx, processes", "dmlx, threads"), most=1.2)
    return Benchmark(f"{name} with default settings on 1,000,000 dense rows", "Steps", contenders, [target])


BENCHMARKS = {
    "scale-growth": growth,
    **{f"scale-processes-{name}": partial(processes_against_threads, name) for name in DEFAULT_FITS},
    **{f"scale-workers-{name}": partial(second_worker, name) for name in ("forest", "boosting", "k-means", "logistic")},
}
