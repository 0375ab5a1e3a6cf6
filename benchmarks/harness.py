"""Running contenders in turn, each in a fresh process, and judging them against targets."""

import multiprocessing
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil

from benchmarks.workloads import source_at

CORES = 2
RELEASE = "3dede15"
_SAMPLING_SECONDS = 0.05


class Job(NamedTuple):
    """`run` is timed. `score`, which is not, gets its result."""

    run: Callable[[], Any]
    score: Callable[[Any], float]


# An importable function, or a partial of one, whose context sets up and warms what it needs and gives the job.
Contender = Callable[[], AbstractContextManager[Job]]


class _OnOtherCode(NamedTuple):
    contender: Contender
    source: Path  # the folder that holds the package dmlx

    def __call__(self) -> AbstractContextManager[Job]:
        import dmlx

        if not Path(dmlx.__file__).is_relative_to(self.source):
            raise RuntimeError(f"dmlx was imported from {dmlx.__file__}, not from {self.source}")
        return self.contender()


def at_commit(contender: Contender, commit: str = RELEASE) -> Contender:
    """Return `contender` with the dmlx of another commit, in its own process and in all that it starts.

    The benchmark's code is still today's, so its module may import only what that commit has too.
    """
    return _OnOtherCode(contender, source_at(commit))


class Result(NamedTuple):
    seconds: float
    peak_bytes: float  # over the contender's process and all its children
    idle_bytes: float  # the same, before the job
    own_bytes: float  # the peak of the contender's process alone, which on a cluster is the client and the scheduler
    score: float


class Target(NamedTuple):
    """``figure(results by contender)`` must be at least `least`, or at most `most`."""

    words: str
    figure: Callable[[dict[str, Result]], float]
    least: float | None = None
    most: float | None = None

    def is_met(self, value: float) -> bool:
        return (self.least is None or value >= self.least) and (self.most is None or value <= self.most)


def faster_than(peer: str, times: float, ours: str = "dmlx") -> Target:
    return Target(f"speed against {peer}", lambda found: found[peer].seconds / found[ours].seconds, least=times)


def as_good_as(peer: str, within: float, ours: str = "dmlx") -> Target:
    return Target(f"score less {peer}'s", lambda found: found[ours].score - found[peer].score, least=-within)


class Benchmark(NamedTuple):
    title: str
    score_name: str
    contenders: dict[str, Contender]
    targets: list[Target]


@contextmanager
def warm_cluster(warm_up: Callable[[], Any], workers: int = CORES, memory_limit: str = "auto") -> Iterator[Any]:
    """Worker processes that have run `warm_up`, so that their imports and kernels are loaded."""
    try:
        from dmlx.cluster.clients import local_cluster
    except ModuleNotFoundError:  # under `at_commit`
        from dmlx.engine.cluster import local_cluster

    with local_cluster(workers, 1, memory_limit) as client:
        warm_up()
        warm_up()
        yield client


def start_workers_quickly() -> None:
    """Have new workers forked from a process that has made dmlx's imports, for benchmarks that start many."""
    import dask
    from distributed.utils import get_mp_context

    from dmlx import names

    if "forkserver" in multiprocessing.get_all_start_methods():
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
        get_mp_context().set_forkserver_preload(["dmlx.cluster.clients", *sorted(set(names.PUBLIC.values()))])


def run_benchmark(benchmark: Benchmark, repeats: int) -> dict[str, Result]:
    """Each contender's median. They take turns, so that a noisy spell falls on all of them."""
    rounds = [{name: _in_new_process(entry) for name, entry in benchmark.contenders.items()} for _ in range(repeats)]
    return {
        name: Result(*map(statistics.median, zip(*(results[name] for results in rounds), strict=True)))
        for name in benchmark.contenders
    }


def _in_new_process(contender: Contender) -> Result:
    code = _first_on_path(contender.source) if isinstance(contender, _OnOtherCode) else nullcontext()
    with code, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, contender).result()


@contextmanager
def _first_on_path(folder: Path) -> Iterator[None]:
    """Make new processes import from `folder` first. Spawned ones copy `sys.path`, and commands read the variables."""
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    with (
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
        mock.patch.dict(os.environ, PYTHONPATH=search_path, PYTHONSAFEPATH="1"),
    ):
        yield


def _measure(contender: Contender) -> Result:
    with contender() as job:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sizes, finished = [_resident_bytes(processes)], threading.Event()

        def watch() -> None:
            while not finished.wait(_SAMPLING_SECONDS):
                sizes.append(_resident_bytes(processes))

        threading.Thread(target=watch, daemon=True).start()
        start = time.perf_counter()
        result = job.run()
        seconds = time.perf_counter() - start
        finished.set()
        totals, own = zip(*sizes, _resident_bytes(processes), strict=True)
        return Result(seconds, max(totals), totals[0], max(own), float(job.score(result)))


def _resident_bytes(processes: list[psutil.Process]) -> tuple[int, int]:
    """Of all of them, and of the first."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total, processes[0].memory_info().rss
