"""What one pass of boosting costs each process on 2, 8 and 32 small workers, against the model of docs/clusters.md.

Every worker has the same number of rows on each cluster. The model's constants are measured on four workers, so
the other clusters test it. It then predicts a cluster that is not at hand.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import dask
import numpy as np

import dmlx
from benchmarks import workloads
from benchmarks.harness import Benchmark, Job, Result, Target, start_workers_quickly
from dmlx import engine
from dmlx.cluster.clients import local_cluster
from dmlx.engine import channels

CLUSTERS = (2, 8, 32)
ROWS_PER_WORKER = 2 * 65_536
FIRST_ROUND = 5  # measuring starts after it
LAST_ROUND = 35

# The cluster that is predicted
N_ROWS = 10**9
N_WORKERS = 100
BYTES_PER_SECOND = 10e9 / 8
LATENCY_SECONDS = 1e-4

_traffic = Counter[str]()


def count_traffic() -> None:
    """Count the messages of direct passes that this process sends, and their bytes."""
    if _traffic["is counting"]:
        return
    _traffic["is counting"] = 1
    send = channels._SocketChannel.send

    def counted(channel: Any, frames: Any, check: Any) -> None:
        kind = "results" if b"Subtree" in bytes(frames[0][:200]) else "requests"
        _traffic.update({kind: 1, f"bytes of {kind}": sum(memoryview(frame).nbytes for frame in frames)})
        send(channel, frames, check)

    channels._SocketChannel.send = counted


def counters() -> dict[str, float]:
    """Call this on Dask's event loop. That thread's time is left out: it goes to heartbeats and to the scheduler."""
    return {**_traffic, "cpu": time.process_time() - time.thread_time()}


class PassCost(NamedTuple):
    """One process's mean over the passes."""

    n_children: int
    messages: float
    request_bytes: float
    result_bytes: float
    cpu_seconds: float

    @property
    def figures(self) -> tuple[float, float, float]:
        """The messages and kilobytes that it sends, and its milliseconds."""
        return self.messages, (self.request_bytes + self.result_bytes) / 1e3, self.cpu_seconds * 1e3


def measure(n_workers: int, rows_per_worker: int = ROWS_PER_WORKER) -> tuple[PassCost, list[PassCost]]:
    """Return the costs of the driver, whose process also holds the scheduler, and of each worker."""
    snapshots = []

    def snapshot() -> None:
        by_worker = client.run(counters)
        snapshots.append(
            [Counter(values) for values in (client.run_on_scheduler(counters), *map(by_worker.get, sorted(by_worker)))]
        )

    def listener(event: engine.Event) -> None:
        if isinstance(event, engine.Point) and event.step in (FIRST_ROUND, LAST_ROUND):
            snapshot()

    n_files = n_workers * rows_per_worker // 65_536
    make_file = partial(workloads.dense_rows, 65_536)
    path = workloads.cached(f"dense-blocks-{n_files}", lambda: map(make_file, range(n_files)))
    with local_cluster(1, 1, "2GB") as client, dask.config.set({"dmlx.plan": "spread"}):
        client.cluster.scale(n_workers)  # these workers need less memory than a command's
        client.wait_for_workers(n_workers)
        count_traffic()
        client.run(count_traffic)
        with engine.listening(listener):
            dmlx.GradientBoostingClassifier(LAST_ROUND + 2).fit(path, "y")
    start, end = snapshots
    n_passes = (end[1] - start[1])["results"]
    costs = []
    for used in map(Counter.__sub__, end, start):
        totals = (used["requests"] + used["results"], used["bytes of requests"], used["bytes of results"], used["cpu"])
        costs.append(PassCost(round(used["requests"] / n_passes), *(total / n_passes for total in totals)))
    return costs[0], costs[1:]


class Model(NamedTuple):
    """The costs of one pass. A process pays `link_seconds` for each connection: to its parent, and to each child."""

    request_bytes: float
    result_bytes: float
    row_seconds: float  # a worker's, for each of its rows
    worker_seconds: float  # a worker's fixed cost, with the connection to its parent
    link_seconds: float
    driver_seconds: float  # the search for splits, and two connections

    def of_worker(self, n_children: int, n_rows: int = ROWS_PER_WORKER) -> PassCost:
        cpu_seconds = n_rows * self.row_seconds + self.worker_seconds + n_children * self.link_seconds
        return PassCost(n_children, 1 + n_children, n_children * self.request_bytes, self.result_bytes, cpu_seconds)

    @property
    def of_driver(self) -> PassCost:
        return PassCost(2, 2, 2 * self.request_bytes, 0, self.driver_seconds)

    def efficiency(self, n_threads: int) -> float:
        """Return the share of a pass's time in which the predicted cluster's cores work on rows."""
        work = N_ROWS * self.row_seconds / (N_WORKERS * n_threads)
        depth = math.ceil(math.log2(N_WORKERS + 2)) - 1
        network = 2 * LATENCY_SECONDS + 2 * (self.request_bytes + self.result_bytes) / BYTES_PER_SECOND
        shards_per_thread = math.ceil(N_ROWS / (N_WORKERS * n_threads) / engine.tuning.movable_shard_rows)
        overhead = shards_per_thread * self.worker_seconds + depth * (network + 2 * self.link_seconds)
        return work / (work + overhead + self.driver_seconds)


def _by_children(costs: list[PassCost]) -> list[PassCost]:
    """Return the mean costs of the workers with no child, one and two, as far as there are such workers."""
    groups = groupby(sorted(costs), attrgetter("n_children"))
    return [PassCost(n_children, *np.mean(list(alike), axis=0)[1:].tolist()) for n_children, alike in groups]


def calibrate() -> Model:
    """Derive the model from four workers, of which two have a child, at two sizes of table."""
    driver, workers = measure(4)
    leaf, parent = _by_children(workers)
    larger_leaf, _ = _by_children(measure(4, 4 * ROWS_PER_WORKER)[1])
    row_seconds = (larger_leaf.cpu_seconds - leaf.cpu_seconds) / (3 * ROWS_PER_WORKER)
    return Model(
        request_bytes=driver.request_bytes / 2,
        result_bytes=parent.result_bytes,
        row_seconds=row_seconds,
        worker_seconds=max(0, leaf.cpu_seconds - ROWS_PER_WORKER * row_seconds),
        link_seconds=parent.cpu_seconds - leaf.cpu_seconds,
        driver_seconds=driver.cpu_seconds,
    )


def compare() -> float:
    """Print the measured costs beside the model's, and return its largest relative error."""
    model = calibrate()
    lines = ["| Workers | Process | Messages | Model | kB sent | Model | CPU ms | Model |", "|--:|---|" + "--:|" * 6]
    errors = []
    for n_workers in CLUSTERS:
        driver, workers = measure(n_workers)
        rows = {"The driver": (driver, model.of_driver)}
        for cost in _by_children(workers):
            rows[f"A worker with {cost.n_children} children"] = (cost, model.of_worker(cost.n_children))
        for name, (measured, modelled) in rows.items():
            pairs = list(zip(measured.figures, modelled.figures, strict=True))
            lines.append(f"| {n_workers} | {name} | {' | '.join(f'{value:.3g}' for pair in pairs for value in pair)} |")
            errors += [abs(expected / actual - 1) for actual, expected in pairs]
    print(*lines, "", model, "", sep="\n", flush=True)
    return max(errors)


@contextmanager
def _job(run: Callable[[], float]) -> Iterator[Job]:
    start_workers_quickly()
    yield Job(run, float)


def predict(n_threads: int) -> float:
    return calibrate().efficiency(n_threads)


def _score(contender: str, results: dict[str, Result]) -> float:
    return results[contender].score


def steps() -> Benchmark:
    contenders = {"measured": partial(_job, compare)}
    targets = [Target("largest error of the model", partial(_score, "measured"), most=0.25)]
    for n_threads in (1, 4):
        name = f"{N_WORKERS} workers of {n_threads} thread(s)"
        contenders[name] = partial(_job, partial(predict, n_threads))
        targets.append(Target(f"predicted efficiency on {name}", partial(_score, name), least=0.8))
    return Benchmark("a pass of boosting on 2, 8 and 32 workers, against the cost model", "Figure", contenders, targets)


BENCHMARKS = {"steps": steps}
