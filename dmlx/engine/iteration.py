"""The loops of iterative fits: where they run, their checkpoints and their progress.

An algorithm writes its loop as ordinary code that makes passes with ``rows.aggregate``. `iterate` takes a generator
that can continue from its earlier results, such as boosting rounds. `solve` takes a function that cannot, such as
L-BFGS with its line search, and resumes it by replaying the results of its passes.

Over one partition nothing could run in parallel, so the loop itself runs in a task beside the rows. Otherwise it runs
in the driver, which is the process that called ``fit``. Neither choice changes a result.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from dask.sizeof import sizeof

from dmlx.engine import context, dry_run, relay
from dmlx.engine.backends import compute, compute_one, cores, persist
from dmlx.engine.blocks import Blocks, Partition
from dmlx.engine.caching import Overflow, cache
from dmlx.engine.checkpoint import Checkpoint, is_checkpointing
from dmlx.engine.elasticity import Elasticity
from dmlx.engine.graph import Task, broadcast_if_large, stage
from dmlx.engine.reduction import Reduction
from dmlx.engine.shard_state import Shard
from dmlx.engine.shards import Shards
from dmlx.engine.thresholds import tuning

T = TypeVar("T")
Steps = Callable[..., Iterator[T]]


def iterate(
    name: str,
    steps: Steps[T],
    rows: Any,
    *args: Any,
    total: int | None = None,
    count: Callable[[list[T]], int] = len,
    keep_all: bool = True,
    chained_tasks: int = 0,
) -> list[T]:
    """Run a loop to its end, with checkpoints and progress, and return what its steps yielded.

    Parameters
    ----------
    name : str
        The loop's name in progress and checkpoints: words of letters, joined by hyphens.
    steps : generator function
        ``steps(rows, finished, *args)`` yields the result of each further step. `finished` lists the results so far,
        and is empty at the start. The engine may drop the generator after any step and make a new one, so all that the
        next step needs must be in `finished`. It must be importable. Points that it gives to `report_point` before a
        ``yield`` are checkpointed with that step.
    rows : Blocks, Shards, Task or any other value
        What the loop passes over, usually from `cache` or `cache_shards`. With one partition, one shard or a task, the
        loop runs in tasks beside the rows, and a task arrives as its result. Any other value is handed on as it is.
    *args
        Further arguments of `steps`.
    total : int, optional
        What `count` reaches at most, for the display of progress.
    count : callable, default `len`
        ``count(finished)`` says how far the loop is.
    keep_all : bool, default True
        If false, each result replaces those before it, so `finished` and the returned list hold only the latest.
    chained_tasks : int, default 0
        How many tasks each step persists for the next one to build on. The scheduler remembers such a chain, and redoes
        all of it after a worker fails. So the engine then starts `steps` anew at growing intervals.

    Returns
    -------
    list
        The steps' results in order, with those that an interrupted run had checkpointed.
    """
    dry_run.stop_if_training()
    history = _History[T](name, keep_all, total, count)
    is_done = False
    # If the loop reports its own progress, displays leave out that of its passes.
    loop_scope = context.scope.get() if total else context.loop_scope.get()
    with context.loop_scope.set_to(loop_scope), _current_history.set_to(history), Elasticity(name, rows) as elasticity:
        while not is_done:
            max_steps = _steps_until_restart(history.n_steps, chained_tasks) if chained_tasks else None
            location = _single_location(rows)
            if location is None:
                is_done = _run_on_driver(steps(rows, list(history.results), *args), max_steps, history, elasticity)
            else:
                # Starting a chain anew is costly, so such a loop returns only when it must.
                seconds = float("inf") if chained_tasks else tuning.seconds_per_task
                finished = broadcast_if_large(f"{name}-finished", _Finished(history.results))
                n_steps = min(max_steps or tuning.max_steps_per_task, tuning.max_steps_per_task)
                limits = (n_steps, seconds, keep_all)
                with relay.receiving() as receiver:
                    task = stage(name)(_run_in_task, receiver.address, steps, location, finished, args, *limits)
                    batch = compute_one(task)
                history.add(batch.results, batch.n_steps, _repeat(batch.events, receiver.n_recorded))
                is_done = batch.is_done
                if not is_done:
                    elasticity.adapt()
    history.report_end()
    return history.results


class _History(Generic[T]):
    """A loop's results so far. It reads them from the loop's checkpoint, adds to that, and reports the progress."""

    def __init__(self, name: str, keep_all: bool, total: int | None, count: Callable[[list[T]], int]) -> None:
        self.results: list[T] = []
        self.n_steps = 0
        self._points: list[context.Point] = []
        self._keep_all = keep_all
        self._total = total
        self._count = count
        self._n_reported = 0
        self._report = context.reporter(name, total or 0, is_loop=True)
        self._checkpoint = Checkpoint.open(name)
        for results, points, n_steps in self._checkpoint.entries:
            self.n_steps = n_steps
            self.results += results
            self._points += _repeat(points)
        self._n_results_written = len(self.results)
        self._n_points_written = len(self._points)
        self._report_progress()

    def add(self, results: list[T], n_steps: int, points: list[context.Point]) -> None:
        if self._keep_all:
            self.results += results
        elif results:
            self.results = results[-1:]
        self.n_steps += n_steps
        self._points += points
        if results and self._checkpoint.is_due:
            self._write()
        self._report_progress()

    def _write(self) -> None:
        if not self._keep_all:
            self._checkpoint.replace((self.results, self._points, self.n_steps))
            return
        results = self.results[self._n_results_written :]
        self._checkpoint.append((results, self._points[self._n_points_written :], self.n_steps))
        self._n_results_written = len(self.results)
        self._n_points_written = len(self._points)

    def _report_progress(self) -> None:
        if self._total:
            self._report_at_least(self.n_done)

    @property
    def n_done(self) -> int:
        return self._count(self.results) if self.results else 0

    def report_share(self, n_done_before: int, share: float) -> None:
        """Report that a `share` is done of what remained after `n_done_before`, though no step has yielded it yet."""
        if self._total:
            self._report_at_least(n_done_before + int(share * (self._total - n_done_before)))

    def _report_at_least(self, n_done: int) -> None:
        self._n_reported = max(self._n_reported, n_done)
        self._report(self._n_reported)

    def report_end(self) -> None:
        if self._total and self._count(self.results) < self._total:
            self._report(self._total)


_current_history = context.Setting[_History | None]("current_history", None)


def _steps_until_restart(n_finished: int, chained_tasks: int) -> int:
    """Doubling the intervals keeps the restarts a small part of the work. The limit bounds the scheduler's memory."""
    longest = min(tuning.max_restart_steps, max(tuning.min_restart_steps, tuning.max_chained_tasks // chained_tasks))
    return min(longest, max(tuning.first_restart_steps, n_finished))


def _run_on_driver(steps: Iterator[T], max_steps: int | None, history: _History[T], elasticity: Elasticity) -> bool:
    """Take steps until the generator ends or `max_steps` are taken, and return whether it ended."""
    scope = context.scope.get()
    points: list[context.Point] = []

    def collect(event: context.Event) -> None:
        if isinstance(event, context.Point) and event.scope == scope:
            points.append(event)

    n_steps = 0
    with context.listening(collect):
        for result in islice(steps, max_steps):
            n_steps += 1
            history.add([result], 1, points)
            points.clear()
            elasticity.adapt()
    return n_steps != max_steps


class _Finished(NamedTuple):
    """Keeps the graph from searching a long list of results for tasks."""

    results: list[Any]


class _Batch(NamedTuple):
    """What a task returns of the steps that it took."""

    results: list[Any]
    n_steps: int
    events: list[context.Event]
    is_done: bool


def _single_location(rows: Any) -> tuple[Any, ...] | None:
    """Return a function and its arguments that make `rows` inside one task, or None if they are in several places."""
    if isinstance(rows, Task):
        return _itself, rows
    if isinstance(rows, Shards) and len(rows.shards) == 1 and not rows.is_in_this_process:
        return _as_shards, rows.shards[0]
    if isinstance(rows, Blocks) and len(rows.partitions) == 1:
        return _as_blocks, *rows.partitions[0]
    return None


def _itself(rows: T) -> T:
    return rows


def _as_shards(shard: Shard) -> Shards:
    return Shards([shard])


def _as_blocks(first: int, produce: Callable[..., Iterable[Any]], args: tuple) -> Blocks:
    return Blocks([Partition(first, produce, args)])


def _run_in_task(
    address: str | None,
    steps: Steps,
    location: tuple,
    finished: _Finished,
    args: tuple,
    max_steps: int,
    seconds: float,
    keep_all: bool,
) -> _Batch:
    make_rows, *rows_args = location
    deadline = time.monotonic() + seconds
    results: list[Any] = []
    n_steps = 0
    with _recording(address) as events:
        for result in steps(make_rows(*rows_args), list(finished.results), *args):
            if not keep_all:
                results.clear()
            results.append(result)
            n_steps += 1
            if n_steps == max_steps or time.monotonic() > deadline:
                return _Batch(results, n_steps, events, is_done=False)
    return _Batch(results, n_steps, events, is_done=True)


@contextmanager
def _recording(address: str | None) -> Iterator[list[context.Event]]:
    """Collect the points and notes that the block itself reports, and relay its progress to `address` meanwhile."""
    events: list[context.Event] = []

    def collect(event: context.Event) -> None:
        if relay.is_recorded(event):
            events.append(event)

    with context.scope.set_to(()), context.listeners.set_to(()), relay.sending(address), context.listening(collect):
        yield events


def _repeat(events: Sequence[context.Event], n_relayed: int = 0) -> list[context.Point]:
    """Report recorded events in the present scope, but for the first `n_relayed`, and return the points among them."""
    for event in events[n_relayed:]:
        if isinstance(event, context.Point):
            context.report_point(event.curve, event.step, event.value)
        elif isinstance(event, context.Note):
            context.report_note(event.text)
    return [event for event in events if isinstance(event, context.Point)]


def solve(
    name: str, solver: Callable[..., T], blocks: Blocks, *args: Any, n_bytes: float, overflow: Overflow | None
) -> T:
    """Return ``solver(rows, *args)``, where `rows` are the cached `blocks`.

    The results of ``rows.aggregate`` are checkpointed. A resumed solver starts from its beginning and gets them again
    without reading a row, so its course must follow from those results and `args` alone.

    Parameters
    ----------
    name : str
        The solver's name in tasks and checkpoints.
    solver : callable
        An importable function.
    blocks : Blocks
        The blocks that it passes over.
    *args
        Further arguments of `solver`.
    n_bytes : float
        The size of all the blocks.
    overflow : {"recompute", "spill"} or None
        As for `cache`. None caches nothing, for a solver of one or two passes.
    """
    # The solver's points count its passes.
    context.reporter(f"{name}-passes", 0, is_loop=True)(0)
    with context.loop_scope.set_to(context.scope.get()):
        if len(blocks.partitions) == 1 and n_bytes <= tuning.max_solver_task_bytes:
            with relay.receiving() as receiver:
                (task,) = blocks.per_partition(name, _solve_in_task, receiver.address, solver, args)
                result, events = compute_one(task)
            _repeat(events, receiver.n_recorded)
            return result
        if overflow:
            blocks = cache(blocks, f"{name}-rows", n_bytes, overflow)
        with Elasticity(name, blocks) as elasticity:
            return solver(_ReplayedBlocks(blocks.partitions, blocks, _PassLog(name), elasticity), *args)


def _solve_in_task(
    blocks: Iterable[Any], address: str | None, solver: Callable[..., T], args: tuple
) -> tuple[T, list[context.Event]]:
    with _recording(address) as events:
        return solver(Blocks.of(blocks), *args), events


class _PassLog:
    """The results of a solver's passes, in its checkpoint."""

    def __init__(self, name: str) -> None:
        self._checkpoint = Checkpoint.open(name)
        self.earlier = (result for entry in self._checkpoint.entries for result in entry)
        self._unwritten: list[Any] = []
        self._n_bytes = sum(map(sizeof, self._checkpoint.entries))

    def add(self, result: Any) -> None:
        if not self._checkpoint.is_on:
            return
        self._n_bytes += sizeof(result)
        if self._n_bytes <= tuning.max_replayed_bytes:
            self._unwritten.append(result)
        if self._unwritten and self._checkpoint.is_due:
            self._checkpoint.append(self._unwritten)
            self._unwritten = []


@dataclass(frozen=True)
class _ReplayedBlocks(Blocks):
    """The `cached` blocks, with which it shares the list of partitions, as a solver sees them."""

    cached: Blocks
    log: _PassLog
    elasticity: Elasticity

    def aggregate(self, reduction: Reduction, *args: Any) -> Any:
        for result in self.log.earlier:
            return result
        self.elasticity.adapt()
        result = self.cached.aggregate(reduction, *args)
        self.log.add(result)
        return result


def compute_in_batches(tasks: Sequence[Task]) -> Iterator[list[Any]]:
    """Yield the results of independent tasks in order, a batch at a time, for a loop whose steps are those batches.

    The next batch is under way before the driver waits for one. Without checkpoints there is a single batch. The tasks
    stay persisted, so later tasks can use their results.
    """
    size = tuning.batch_tasks_per_core * cores() if is_checkpointing() else max(1, len(tasks))
    history = _current_history.get()
    n_done_before = history.n_done if history else 0
    is_single = size >= len(tasks)

    def counting_tasks(n_earlier: int) -> AbstractContextManager[None]:
        """Report each task that ends as progress of the loop, since a batch can be long."""

        def report(event: context.Event) -> None:
            if history and isinstance(event, context.Progress) and not event.is_loop and event.done:
                history.report_share(n_done_before, (n_earlier + event.done) / len(tasks))

        return context.listening(report)

    with counting_tasks(0):
        persist(tasks[:size], reports=is_single)
    for start in range(0, len(tasks), size):
        persist(tasks[start + size : start + 2 * size])
        with counting_tasks(start):
            results = compute(tasks[start : start + size])
        yield results
