"""The cost model of docs/clusters.md, against the tasks that a cluster ran and the bytes of their results."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import dask
from dask.utils import key_split
from distributed import get_task_stream

import dmlx
from benchmarks import workloads
from benchmarks.harness import Benchmark, Job, Target
from dmlx.cluster.clients import local_cluster

# A block, and so a partition, for each of six threads.
WORKERS, THREADS, BLOCK_ROWS = 2, 3, 65_536
R = WORKERS * THREADS
N = R * BLOCK_ROWS
D = 28
BY_FOURS = R + math.ceil(R / 4) + 1  # large partials are merged four at a time


class Cost(NamedTuple):
    """What the model expects of the tasks of `stages`."""

    title: str
    stages: tuple[str, ...]
    tasks: float
    result_bytes: float | None  # None where the model gives no figure


def forest(table: Any, plan: str, **params: Any) -> None:
    with dask.config.set({"dmlx.plan": plan}):
        dmlx.RandomForestClassifier(4, oob_score=False, **params).fit(table, "y")


def linear(table: Any) -> None:
    dmlx.LogisticRegression(solver="newton").fit(table, "y")


SHIPPED = 4 * 0.63 * N
CASES: list[tuple[Callable[[Any], Any], list[Cost]]] = [
    (
        partial(forest, plan="replicated", max_depth=4),
        [
            Cost("Profile", ("table-profile", "table-profile-merge"), BY_FOURS, None),
            Cost("Forest: binning", ("tree-bin",), R, N * 38),
            Cost("Forest, replicated: 4 trees", ("tree-grow",), 4, None),
        ],
    ),
    (
        partial(forest, plan="spread", max_depth=12),
        [
            Cost(
                "Forest, spread: shipping 4 trees' rows",
                ("tree-rows-send",),
                R * SHIPPED / 0.63 * 0.9 / (N / 4),
                SHIPPED * 35,
            )
        ],
    ),
    (linear, [Cost("Linear: loading", ("linear-rows",), R, N * (4 * D + 8))]),
    (
        lambda table: dmlx.bootstrap(table, dmlx.stats.mean("x20"), n_resamples=1000),
        [Cost("Bootstrap: 1,000 means", ("bootstrap-sums", "bootstrap-sums-merge"), BY_FOURS, BY_FOURS * 16_000)],
    ),
]


def compare(path: Any) -> float:
    """Print the table, and give the largest factor by which a count differs from the model's."""
    print("| Work | Tasks, model | Measured | Bytes, model | Measured |\n|---|--:|--:|--:|--:|")
    factors = []
    for fit, costs in CASES:
        with get_task_stream() as stream:
            fit(dmlx.read_parquet(path))
        tasks, sizes = Counter[str](), Counter[str]()
        for task in stream.data:
            tasks[key_split(task["key"])] += 1
            sizes[key_split(task["key"])] += task["nbytes"]
        for cost in costs:
            found = (sum(counts[stage] for stage in cost.stages) for counts in (tasks, sizes))
            pairs = list(zip((cost.tasks, cost.result_bytes), found, strict=True))
            cells = (f"{value:,.0f}" if pair[0] else "" for pair in pairs for value in pair)
            print(f"| {cost.title} | {' | '.join(cells)} |", flush=True)
            factors += [max(pair) / min(pair) if pair[1] else math.inf for pair in pairs if pair[0]]
    print(flush=True)
    return max(factors)


@contextmanager
def counting(path: Any) -> Iterator[Job]:
    with local_cluster(WORKERS, THREADS, "4GB"):
        yield Job(partial(compare, path), float)


def costs() -> Benchmark:
    path = workloads.cached(f"dense-blocks-{R}", lambda: (workloads.dense_rows(BLOCK_ROWS, seed) for seed in range(R)))
    target = Target("largest factor between the model and a count", lambda found: found["dmlx"].score, most=1.5)
    return Benchmark(
        "the cost model against counted tasks and bytes", "Factor", {"dmlx": partial(counting, path)}, [target]
    )


BENCHMARKS = {"costs": costs}
