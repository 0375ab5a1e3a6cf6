"""Timing the contenders of a case, with one long-lived process for dmlx and one for the peers.

A job that outlasts its limit is ended by a timer's signal, since compiled code cannot be interrupted. The peers'
process is forked from a server that has imported them, so it is quickly replaced.
"""

import logging
import multiprocessing
import signal
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from benchmarks.harness import CORES, Job, warm_cluster
from benchmarks.sweep.cases import Case
from benchmarks.sweep.estimators import OURS, peers_of
from benchmarks.sweep.jobs import Entry, python_job
from benchmarks.sweep.results import Outcome, Timing
from benchmarks.sweep.scripts import command_job

OUR_LIMIT = 180.0  # seconds, which include compiling
_PEER_LIMIT = 10.0  # seconds at size 1, or a multiple of our time if that is longer
_SLACK = 0.3  # seconds that a peer's first run may spend on warming up
_LONG = 1.5  # seconds beyond which a peer's first run is its only one
_REPEAT_SECONDS = 0.3
_MOST_REPEATS = 100
_PEER_MODULES = ["sklearn.ensemble", "sklearnex", "lightgbm", "xgboost", "implicit", "scipy.stats", __name__]


class Stopwatch:
    """Times jobs in this process. On one thread it counts processor time, which other work hardly disturbs."""

    def __init__(self, one_thread: bool) -> None:
        self.threads = 1 if one_thread else CORES
        self.clock = time.process_time if one_thread else time.perf_counter
        self.timer = signal.ITIMER_PROF if one_thread else signal.ITIMER_REAL
        self.cluster = ExitStack()
        self.has_cluster = False
        warnings.simplefilter("ignore")
        logging.getLogger("sklearnex").setLevel(logging.ERROR)
        pa.set_cpu_count(self.threads)
        threadpool_limits(self.threads)

    def measure(self, case: Case, name: str, folder: Path, limit: float) -> Timing:
        entry = Entry(case, name, folder, self.threads)
        interface = case.interface if self.threads > 1 else "threads"
        try:
            with self._scheduler(interface) if entry.is_ours else ExitStack():
                if interface == "command":
                    return self._time(command_job(entry, limit), 0, entry.is_ours)
                return self._time(python_job(entry), limit, entry.is_ours)
        except subprocess.TimeoutExpired:
            return Timing(limit)
        except Exception as error:
            if entry.is_ours:
                traceback.print_exc()
            return Timing(error=f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")

    @contextmanager
    def _scheduler(self, interface: str) -> Iterator[None]:
        import dask

        if interface == "cluster":
            if not self.has_cluster:
                self.cluster.enter_context(warm_cluster(lambda: None))
                self.has_cluster = True
            yield
        else:
            self.close()
            with dask.config.set(scheduler="threads" if self.threads > 1 else "sync", num_workers=self.threads):
                yield

    def _time(self, job: Job, limit: float, may_compile: bool) -> Timing:
        """The first run warms up, and ends this process after `limit` seconds unless that is 0."""
        signal.setitimer(self.timer, limit)
        try:
            start = self.clock()
            result = job.run()
            first = self.clock() - start
        finally:
            signal.setitimer(self.timer, 0)
        score = float(job.score(result))
        if not np.isfinite(score):
            raise ValueError(f"the score is {score}")
        del result
        times = [first] if first > _LONG and not may_compile else []
        while self._needs_another_run(times):
            start = self.clock()
            job.run()
            times.append(self.clock() - start)
        return Timing(statistics.median(times), score)

    def _needs_another_run(self, times: list[float]) -> bool:
        if self.has_cluster and len(times) < 3 and sum(times) < 2 * _LONG:
            return True  # the first run may have warmed up only one worker, and a median of three ignores the other
        return sum(times) < _REPEAT_SECONDS and len(times) < _MOST_REPEATS

    def close(self) -> None:
        self.cluster.close()
        self.has_cluster = False


def _serve(connection: Connection, one_thread: bool) -> None:
    stopwatch = Stopwatch(one_thread)
    if daal := sys.modules.get("daal4py"):
        daal.daalinit(stopwatch.threads)
    with stopwatch.cluster, suppress(EOFError):
        while request := connection.recv():
            connection.send(stopwatch.measure(*request))


class Side:
    """A `Stopwatch` in another process, which is started when it is needed and again if it has ended."""

    def __init__(self, start_method: str, one_thread: bool) -> None:
        self.context = multiprocessing.get_context(start_method)
        self.one_thread = one_thread
        self.process = None

    def measure(self, case: Case, name: str, folder: Path, limit: float) -> Timing:
        if self.process is None:
            self.connection, other_end = self.context.Pipe()
            self.process = self.context.Process(target=_serve, args=(other_end, self.one_thread))
            self.process.start()
            other_end.close()
        try:
            self.connection.send((case, name, folder, limit))
            return self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.close()
            was_stopped = status in (-signal.SIGALRM, -signal.SIGPROF)
            return Timing(limit) if was_stopped else Timing(error=f"its process ended with status {status}")

    def close(self) -> int | None:
        """End the process, and return its exit status."""
        process, self.process = self.process, None
        if process is None:
            return None
        self.connection.close()
        process.join(15)
        if process.is_alive():
            process.kill()
        return process.exitcode


class Contest:
    """Both sides, which take turns."""

    def __init__(self, one_thread: bool, size: float) -> None:
        multiprocessing.set_forkserver_preload(_PEER_MODULES)
        self.ours = Side("spawn", one_thread)
        self.peers = Side("forkserver", one_thread)
        self.size = max(size, 0.3)

    def run(self, case: Case, folder: Path, earlier: dict[str, Timing]) -> Outcome:
        """Time dmlx, and then each peer that has no `earlier` timing."""
        outcome = Outcome(case, {OURS: self.ours.measure(case, OURS, folder, OUR_LIMIT * max(self.size, 1))})
        if outcome.ours.score is not None:
            for name in peers_of(case):
                outcome.timings[name] = earlier.get(name) or self.peers.measure(
                    case, name, folder, self._limit(outcome)
                )
        return outcome

    def _limit(self, outcome: Outcome) -> float:
        """Return the seconds after which the next peer is stopped, since it could hardly be the fastest any more."""
        if good := outcome.peers_as_good_as(outcome.ours.score):
            return 1.3 * min(timing.seconds for timing in good.values()) + _SLACK
        return max(_PEER_LIMIT * self.size, 4 * outcome.ours.seconds)

    def close(self) -> None:
        self.ours.close()
        self.peers.close()
