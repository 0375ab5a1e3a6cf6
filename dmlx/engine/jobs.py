"""Jobs: whole fits on the same rows, such as folds or an ensemble's members. This module decides where they run.

A job is ordinary code that computes graphs, and it can run in two ways. In the driver, its graphs spread over the whole
cluster, and a few jobs overlap their waits. Inside a task, it has all the rows in one worker and makes no round trip
through the scheduler, which is faster for small jobs. The choice never changes a result.

Folds in the driver end one after another, so that their scores come early: only enough of them run at once to keep the
cores busy, and the tasks of an earlier one go first.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from dmlx.engine import context, dry_run, relay
from dmlx.engine.backends import compute, compute_one, cores, persist, run_concurrently, worker_memory
from dmlx.engine.blocks import split_into_partitions
from dmlx.engine.checkpoint import checkpointed, is_checkpointing, without_checkpoints
from dmlx.engine.graph import AlignedResult, Task, broadcast, stage, unwrap
from dmlx.engine.iteration import Steps, compute_in_batches, iterate
from dmlx.engine.thresholds import tuning

T = TypeVar("T")
JobFunction = Callable[[Any, Any], T]


class JobInput(NamedTuple):
    """The rows that all the jobs read, and how they get to a job.

    Attributes
    ----------
    rows : object
        The lazy rows, as a job in the driver takes them.
    gather : callable
        ``gather(rows)`` gives a task that collects them all in one worker.
    unpack : callable
        ``unpack(that task's result)`` gives the rows as a job takes them. It must be importable.
    cache : callable, optional
        ``cache(rows)`` gives the same rows, ready for many passes by jobs in the driver.
    """

    rows: Any
    gather: Callable[[Any], Task]
    unpack: Callable[[Any], Any]
    cache: Callable[[Any], Any] | None = None

    def for_driver(self) -> Any:
        """Return the rows for jobs that run in the driver."""
        return self.rows if self.cache is None else self.cache(self.rows)


class JobSize(NamedTuple):
    """The size of one job.

    Attributes
    ----------
    n_rows, n_columns : int
        The shape of the data.
    n_bytes : float, default 0
        The memory that the job needs if it runs in one worker.
    is_serial : bool, default False
        Whether one task does nearly all its work anyway, as with a single tree.
    """

    n_rows: int
    n_columns: int
    n_bytes: float = 0
    is_serial: bool = False

    @property
    def is_small(self) -> bool:
        """Whether the job's round trips through the scheduler would cost more than its work."""
        return self.n_rows * self.n_columns <= tuning.max_small_job_cells


def run_jobs(
    name: str, function: JobFunction[T], data: JobInput, jobs: Sequence[Any], size: JobSize, *, checkpoint: bool = False
) -> list[T]:
    """Return ``function(rows, job)`` for each of some independent jobs.

    Parameters
    ----------
    name : str
        The name of the jobs' tasks on the dashboard: words of letters, joined by hyphens.
    function : callable
        An importable function, whose results are small enough to collect.
    data : JobInput
        The rows.
    jobs : sequence
        What tells the jobs apart.
    size : JobSize
        The size of each job.
    checkpoint : bool, default False
        Checkpoint each result under a digest of the rows, the function and the job, so that a resumed run skips it.
    """
    if dry_run.is_on():
        return _try_first_jobs(function, data, jobs)

    def checkpoint_if_asked(work: Callable[[], Any], identity: Any) -> Callable[[], Any]:
        return partial(checkpointed, work, data.rows, function, identity) if checkpoint else work

    if len(jobs) <= 1 or not _runs_in_tasks(size):
        rows = data.for_driver()
        calls = [checkpoint_if_asked(partial(function, rows, job), job) for job in jobs]
        return _run_in_order(calls, max(1, min(_jobs_per_worker(size), _jobs_to_fill_cores(size))))
    gathered = data.gather(data.rows)
    batches = _split_into_batches(jobs)
    with relay.receiving() as receiver:
        tasks = _batch_tasks(name, function, gathered, data.unpack, batches, receiver.address)
        if not (checkpoint and is_checkpointing()):
            return list(chain.from_iterable(compute(tasks)))
        # Each task gets a graph of its own, so that its results are checkpointed as soon as it ends.
        persist([gathered])
        pairs = zip(tasks, batches, strict=True)
        calls = [checkpoint_if_asked(partial(compute_one, task), batch) for task, batch in pairs]
        return list(chain.from_iterable(run_concurrently(calls, 2 * cores())))


def _jobs_to_fill_cores(size: JobSize) -> int:
    """Return how many such jobs keep all the cores busy. One more than that fills their waits."""
    cores_per_job = 1 if size.is_serial else max(1, size.n_rows // tuning.job_rows_per_core)
    return math.ceil(cores() / cores_per_job) + 1


def _run_in_order(calls: Sequence[Callable[[], T]], at_once: int) -> list[T]:
    """Call `run_concurrently`, and give each call's tasks a lower priority than those of the calls before it."""
    running: set[int] = set()
    count_outer_jobs = context.jobs_ahead.get()

    def run(number: int) -> T:
        def count_jobs_ahead() -> int:
            return count_outer_jobs() + sum(other < number for other in running.copy())

        running.add(number)
        try:
            with context.jobs_ahead.set_to(count_jobs_ahead):
                return calls[number]()
        finally:
            running.remove(number)

    return run_concurrently([partial(run, number) for number in range(len(calls))], at_once)


def iterate_jobs(name: str, function: JobFunction[T], data: JobInput, jobs: Sequence[Any], size: JobSize) -> list[T]:
    """Return what `run_jobs` does, for jobs that together are the loop of one fit, such as an ensemble's members.

    They go through `iterate` in batches, so their checkpoints belong to that fit and need no digests.
    """
    if dry_run.is_on():
        return _try_first_jobs(function, data, jobs)
    steps = _batches_in_tasks if _runs_in_tasks(size) else _batches_in_driver
    # Without checkpoints there is one batch, and the tasks report their own progress.
    total = len(jobs) if is_checkpointing() else None
    batches = iterate(name, steps, data, name, function, jobs, size, total=total, count=_count_results)
    return list(chain.from_iterable(batches))


def iterate_fits(
    name: str, steps: Steps[T], data: JobInput, size: JobSize, *args: Any, total: int, chained_tasks: int
) -> list[T]:
    """Return what `iterate` does, for a loop whose steps are fits that each depend on the last, such as AdaBoost's.

    The whole loop runs inside tasks if its fits are small, and otherwise in the driver. `size` is that of one fit.
    The fits write no checkpoints of their own, since each would need a digest of all the steps before it.
    """
    is_quick = size.is_serial and size.n_rows <= tuning.max_serial_loop_rows and _jobs_per_worker(size) > 0
    if (size.is_small or is_quick) and not dry_run.is_on():
        [rows] = persist([data.gather(data.rows)])
        unpack = data.unpack
    else:
        rows = data.for_driver()
        unpack = None
    wrapped = AlignedResult(args)  # as in `_batch_tasks`
    loop = partial(iterate, name, _fit_steps, rows, unpack, steps, wrapped, total=total, chained_tasks=chained_tasks)
    return dry_run.try_first([loop])[0] if dry_run.is_on() else loop()


def _jobs_per_worker(size: JobSize) -> int:
    """Return how many such jobs may run at once. 0 means that a worker has too little memory for even one."""
    fitting = int(tuning.job_memory_share * worker_memory() / size.n_bytes) if size.n_bytes else float("inf")
    return int(min(tuning.max_concurrent_jobs, fitting))


def _runs_in_tasks(size: JobSize) -> bool:
    """A serial job gains nothing from graphs of its own, as long as the memory lets every core have one."""
    return size.is_small or (size.is_serial and _jobs_per_worker(size) >= min(cores(), tuning.max_concurrent_jobs))


def _try_first_jobs(function: JobFunction[T], data: JobInput, jobs: Sequence[Any]) -> list[T]:
    return dry_run.try_first(partial(function, data.rows, job) for job in jobs)


def _split_into_batches(jobs: Sequence[Any]) -> list[tuple[Any, ...]]:
    max_jobs = max(1, len(jobs) // (tuning.job_tasks_per_core * cores()))
    return [tuple(jobs[batch.start : batch.stop]) for batch in split_into_partitions(len(jobs), max_jobs)]


def _batch_tasks(
    name: str,
    function: JobFunction,
    gathered: Task,
    unpack: Callable[[Any], Any],
    batches: list[tuple[Any, ...]],
    address: str | None = None,
) -> list[Task]:
    make = stage(name)
    shared_function = broadcast("job", function)  # a partial may be large
    # A job may hold a user's class. If it is wrapped, a worker that cannot import it reports that, and stays open.
    return [make(_run_batch, shared_function, gathered, unpack, AlignedResult(batch), address) for batch in batches]


def _run_batch(
    function: JobFunction[T], gathered: Any, unpack: Callable[[Any], Any], jobs: AlignedResult, address: str | None
) -> list[T]:
    rows = unpack(gathered)
    with relay.sending(address):
        return [function(rows, job) for job in unwrap(jobs)]


def _count_results(batches: list[list[Any]]) -> int:
    return sum(map(len, batches))


def _batches_in_tasks(
    data: JobInput, finished: list[list[T]], name: str, function: JobFunction[T], jobs: Sequence[Any], size: JobSize
) -> Iterator[list[T]]:
    remaining = jobs[_count_results(finished) :]
    if not remaining:
        return
    gathered = data.gather(data.rows)
    if not is_checkpointing():
        tasks = _batch_tasks(name, function, gathered, data.unpack, _split_into_batches(remaining))
        yield list(chain.from_iterable(compute(tasks)))
        return
    persist([gathered])
    tasks = _batch_tasks(name, function, gathered, data.unpack, [(job,) for job in remaining])
    for results in compute_in_batches(tasks):
        yield list(chain.from_iterable(results))


def _batches_in_driver(
    data: JobInput, finished: list[list[T]], name: str, function: JobFunction[T], jobs: Sequence[Any], size: JobSize
) -> Iterator[list[T]]:
    remaining = jobs[_count_results(finished) :]
    if not remaining:
        return
    n_concurrent = max(1, _jobs_per_worker(size))
    rows = data.for_driver()
    # A batch ends with idle cores, so there are several only if checkpoints are written between them.
    batch_size = n_concurrent if is_checkpointing() else len(remaining)
    for start in range(0, len(remaining), batch_size):
        batch = remaining[start : start + batch_size]
        yield run_concurrently([partial(function, rows, job) for job in batch], n_concurrent)


def _fit_steps(
    rows: Any, finished: list[T], unpack: Callable[[Any], Any] | None, steps: Steps[T], args: AlignedResult
) -> Iterator[T]:
    results = steps(rows if unpack is None else unpack(rows), finished, *unwrap(args))
    while True:
        with without_checkpoints():  # which must not last beyond the yield
            try:
                result = next(results)
            except StopIteration:
                return
        yield result
