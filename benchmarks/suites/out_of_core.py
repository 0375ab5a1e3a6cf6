"""Tables of three times the cluster's memory, against the same jobs with ample memory and against the release.

The time counts the disk's speed only if the machine's page cache is too small for the files that the workers write.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import distributed
from sklearn.exceptions import ConvergenceWarning

import dmlx
from benchmarks import workloads
from benchmarks.harness import CORES, RELEASE, Benchmark, Job, Result, Target, at_commit, faster_than
from benchmarks.suites.scale import BRIEF, JOBS, MILLION, Effort, job, ratio

SMALL = "700MB"  # for each of two workers, against 113 bytes a row
AMPLE = "11GB"
EFFORT = Effort(n_trees=8, depth=8, n_rounds=10, boosting_depth=6, n_epochs=3, n_iterations=5)
FITS = ("boosting", "forest", "SGD", "k-means")


@contextmanager
def on_plain_workers(name: str, n_rows: int, effort: Effort, memory_limit: str) -> Iterator[Job]:
    """Workers with Dask's defaults, and so with no preload or allocator setting. The score is how many were lost."""

    def run(folder: Path, effort: Effort) -> Any:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return JOBS[name](dmlx.read_parquet(folder), effort)

    data = workloads.dense(n_rows)
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=CORES, threads_per_worker=1, memory_limit=memory_limit, **addresses
        ) as workers,
        distributed.Client(workers) as client,
    ):
        run(data.test, BRIEF)
        before = set(client.nthreads())
        yield Job(lambda: run(data.train, effort), lambda _: len(before - set(client.nthreads())))


def _workers_lost(found: dict[str, Result]) -> float:
    return sum(result.score for result in found.values())


def against_ample_memory(n_rows: int = 40 * MILLION) -> Benchmark:
    workloads.dense(n_rows)
    contenders = {}
    targets = [Target("workers lost", _workers_lost, most=0)]
    for name in FITS:
        small = f"{name}, {SMALL}"
        ample = f"{name}, {AMPLE}"
        contenders[small] = partial(on_plain_workers, name, n_rows, EFFORT, SMALL)
        contenders[ample] = partial(on_plain_workers, name, n_rows, EFFORT, AMPLE)
        targets.append(Target(f"time of {name} against ample memory", partial(ratio, small, ample), most=2))
    return Benchmark(f"{n_rows:,} dense rows on two workers ({EFFORT})", "Workers lost", contenders, targets)


def against_release(n_rows: int = 10 * MILLION) -> Benchmark:
    """The release is too slow for the larger table. Its workers get the preload and the settings that it needs."""
    workloads.dense(n_rows)
    contenders = {
        "dmlx": partial(on_plain_workers, "boosting", n_rows, BRIEF, SMALL),
        RELEASE: at_commit(partial(job, "boosting", n_rows, BRIEF, memory_limit=SMALL)),
    }
    title = f"{BRIEF.n_rounds} boosting rounds on {n_rows:,} dense rows and two workers of {SMALL}"
    return Benchmark(title, "Workers lost", contenders, [faster_than(RELEASE, 1)])


def capped(n_rows: int = 40 * MILLION) -> Benchmark:
    workloads.dense(n_rows)
    contenders = {name: partial(on_plain_workers, name, n_rows, BRIEF, SMALL) for name in JOBS if name not in FITS}
    targets = [
        Target("workers lost", _workers_lost, most=0),
        Target("GB in the client", lambda found: max(result.own_bytes for result in found.values()) / 1e9, most=1),
    ]
    return Benchmark(
        f"statistics of {n_rows:,} dense rows on two workers of {SMALL}", "Workers lost", contenders, targets
    )


BENCHMARKS = {"out-of-core": against_ample_memory, "out-of-core-release": against_release, "scale-capped": capped}
