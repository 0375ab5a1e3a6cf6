"""The bootstrap's speed, memory and coverage, and what cross-validation costs beside one fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.stats
from sklearn.metrics import roc_auc_score

import dmlx
from benchmarks import workloads
from benchmarks.harness import Benchmark, Job, Target, faster_than, warm_cluster
from dmlx import engine

RESAMPLES = 1000
SCIPY_BATCH = 10  # without batches, SciPy would hold every resample at once: 16 GB for a million rows
SIMULATED_ROWS = 500
TRUE_AUC = scipy.stats.norm.cdf(2**-0.5)  # of two unit normals that are one apart


def statistic_of(kind: str) -> Any:
    return dmlx.stats.mean("x20") if kind == "mean" else dmlx.stats.metric("roc_auc", "y", "x3")


@contextmanager
def dmlx_bootstrap(kind: str, data: workloads.Split, n_resamples: int) -> Iterator[Job]:
    with warm_cluster(lambda: dmlx.bootstrap(data.test, statistic_of(kind), n_resamples=10)):
        yield Job(
            lambda: dmlx.bootstrap(data.train, statistic_of(kind), n_resamples=n_resamples),
            lambda found: 1000 * found.standard_error,
        )


def column(folder: Path, name: str) -> np.ndarray:
    return pq.read_table(folder, columns=[name])[name].to_numpy()


@contextmanager
def scipy_mean(data: workloads.Split, n_resamples: int) -> Iterator[Job]:
    def run(folder: Path, count: int) -> Any:
        options = {"n_resamples": count, "batch": SCIPY_BATCH, "method": "percentile", "rng": 0}
        return scipy.stats.bootstrap((column(folder, "x20"),), np.mean, **options)

    run(data.test, 10)
    yield Job(lambda: run(data.train, n_resamples), lambda found: 1000 * found.standard_error)


@contextmanager
def looped_auc(data: workloads.Split, n_resamples: int) -> Iterator[Job]:
    def run(folder: Path, count: int) -> list[float]:
        truth, score, random = column(folder, "y"), column(folder, "x3"), np.random.default_rng(0)
        drawn = (random.integers(0, len(truth), len(truth)) for _ in range(count))
        return [roc_auc_score(truth[rows], score[rows]) for rows in drawn]

    run(data.test, 1)
    yield Job(lambda: run(data.train, n_resamples), lambda areas: 1000 * np.std(areas, ddof=1))


def exact_standard_error(kind: str, folder: Path) -> float:
    """σ/√n for the mean, and DeLong's for the AUC."""
    if kind == "mean":
        return float(scipy.stats.sem(column(folder, "x20").astype(np.float64)))
    is_positive, score = column(folder, "y") == 1, column(folder, "x3")
    ranks = scipy.stats.rankdata(score)
    placements = [(ranks[own] - scipy.stats.rankdata(score[own])) / (~own).sum() for own in (is_positive, ~is_positive)]
    return float(np.sqrt(sum(side.var() / len(side) for side in placements)))


def speed(kind: str, n_rows: int, peer_name: str, peer: Callable, times: float, count: int = RESAMPLES) -> Benchmark:
    data = workloads.dense(n_rows)
    contenders = {"dmlx": partial(dmlx_bootstrap, kind, data, count), peer_name: partial(peer, data, count)}
    # 1,000 resamples give a standard error to 2.2 %, so these bounds are three times its own error.
    expected = 1000 * exact_standard_error(kind, data.train)
    agree = Target("standard error over the formula's", lambda found: found["dmlx"].score / expected, 0.933, 1.067)
    title = f"{count:,} resamples of the {kind} of {n_rows:,} rows, from Parquet"
    return Benchmark(title, "1000 × standard error", contenders, [faster_than(peer_name, times), agree])


def memory(n_rows: int = 1_000_000, count: int = RESAMPLES) -> Benchmark:
    data, contenders, targets = workloads.dense(n_rows), {}, []
    for kind in ("mean", "AUC"):
        few, many = (f"dmlx, {kind}, {n:,} resamples" for n in (count, 10 * count))
        contenders |= {
            few: partial(dmlx_bootstrap, kind, data, count),
            many: partial(dmlx_bootstrap, kind, data, 10 * count),
        }
        growth = partial(lambda few, many, found: found[many].peak_bytes / found[few].peak_bytes, few, many)
        targets.append(Target(f"memory for the {kind} with ten times the resamples", growth, most=1.1))
    return Benchmark(f"peak memory of the bootstrap of {n_rows:,} rows", "1000 × standard error", contenders, targets)


def covers(kind: str, seed: int) -> bool:
    """Whether one simulated sample's default interval holds the truth. The values behind the mean are skewed."""
    random = np.random.default_rng(seed)
    label = random.random(SIMULATED_ROWS) < 0.3
    columns = {"x20": random.exponential(size=len(label)), "y": label, "x3": label + random.standard_normal(len(label))}
    low, high = dmlx.bootstrap(pa.table(columns), statistic_of(kind), random_state=seed).confidence_interval
    return low <= (1.0 if kind == "mean" else TRUE_AUC) <= high


@contextmanager
def simulation(kind: str, count: int) -> Iterator[Job]:
    with engine.inline():
        yield Job(lambda: [covers(kind, seed) for seed in range(count)], np.mean)


def coverage(count: int = 2000) -> Benchmark:
    contenders = {kind: partial(simulation, kind, count) for kind in ("mean", "AUC")}
    share = lambda kind, found: found[kind].score  # noqa: E731
    targets = [Target(f"coverage of the {kind}", partial(share, kind), 0.93, 0.97) for kind in contenders]
    return Benchmark(
        f"95 % intervals in {count:,} simulations of {SIMULATED_ROWS} rows", "Coverage", contenders, targets
    )


@contextmanager
def forest_job(data: workloads.Split, n_trees: int, validates: bool) -> Iterator[Job]:
    """Both use the defaults, so cross-validation includes its intervals."""

    def validate(folder: Path, size: int, folds: int) -> Any:
        return dmlx.cross_validate(dmlx.RandomForestClassifier(size), folder, "y", cv=folds)

    with warm_cluster(lambda: validate(data.test, 2, 2)):
        if validates:
            yield Job(lambda: validate(data.train, n_trees, 5), lambda found: found.estimates["accuracy"])
        else:
            fit = partial(dmlx.RandomForestClassifier(n_trees).fit, data.train, "y")
            yield Job(fit, lambda model: model.score(data.test, "y"))


def cross_validation(n_rows: int = 1_000_000, n_trees: int = 20) -> Benchmark:
    data = workloads.dense(n_rows)
    contenders = {
        "one fit": partial(forest_job, data, n_trees, False),
        "five folds": partial(forest_job, data, n_trees, True),
    }
    cost = Target(
        "five folds over one fit", lambda found: found["five folds"].seconds / found["one fit"].seconds, most=5
    )
    return Benchmark(f"cross-validate {n_trees} trees on {n_rows:,} dense rows", "Accuracy", contenders, [cost])


BENCHMARKS = {
    "bootstrap-mean": lambda: speed("mean", 1_000_000, "SciPy", scipy_mean, 25),
    "bootstrap-auc": lambda: speed("AUC", 200_000, "scikit-learn", looped_auc, 30),
    "bootstrap-memory": memory,
    "bootstrap-coverage": coverage,
    "cross-validation": cross_validation,
}
