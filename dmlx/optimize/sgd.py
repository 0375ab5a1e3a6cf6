"""Stochastic gradient descent: by single rows, by small batches, and by replicas in parallel.

A seeded shuffle spreads the rows of every block evenly over buckets, which stay on the workers as float32, in memory or
spilled. In a round, each replica starts from the common weights and steps through one bucket as a task of its own, and
then the replicas are averaged. An epoch is the rounds that use every bucket, and it is one task graph. The serial
solvers are the case of one replica. Under uneven weights a heavy row is visited several times, with a share of its
weight each time, as if it had been repeated. That at most doubles the rows.

An epoch's result is the mean of the points that the replicas passed in it (Polyak averaging). The tasks of the next
epoch measure that mean's loss while they have the rows at hand, so the history costs only one extra pass, at the end.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import getitem
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.plan import Block
from dmlx.data.profile import Weights
from dmlx.data.roles import weights_of
from dmlx.data.weighting import effective_rows
from dmlx.optimize.descent import expected_gain
from dmlx.optimize.line_search import Solution, is_negligible
from dmlx.optimize.losses import CompiledLoss, differentiate
from dmlx.optimize.objective import Objective
from dmlx.optimize.problem import TARGET_AND_WEIGHT_BYTES, Problem, RowReader, linear_scores, read_rows
from dmlx.optimize.sgd_steps import SGDRows, StepParams, shuffled, take_steps
from dmlx.optimize.solvers import SolverSettings
from dmlx.sampling.streams import stream_key

# A bucket holds this many cells times the root of the rows, so that both the buckets and their parts stay few.
_BUCKET_SCALE = 2**12
# Small workers can spill a bucket of this many cells. Buckets only grow beyond it once there are so many of them.
_MAX_BUCKET_CELLS = 2**24
_MAX_CAPPED_BUCKETS = 256
_MIN_SLICE_ROWS_PER_PART = 256

_MAX_STEP = 0.5  # of the step that would fit a typical row exactly
_STEP_SCALE = 2.0  # of a step that shrinks with the root of the number of steps
_MAX_LEVEL_SPEED = 30.0
_PENALTY_INTERVAL = 16  # rows, where all terms are dense

_PATIENCE = 4  # epochs
_MAX_FINAL_GAIN = 0.01  # the share of the objective that a converged fit may leave to one step of gradient descent
_MAX_UNEVENNESS = 2.0  # the rows over their effective number, above which heavy rows are visited repeatedly
_MAX_VISITS = 16  # to one row in an epoch


class SGDParams(NamedTuple):
    """The parameters that only the stochastic solvers have."""

    n_replicas: int
    batch_size: int
    seed: int | None


class SGDState(NamedTuple):
    """All that the next epoch needs to know of those before."""

    point: np.ndarray  # where the replicas start
    average: np.ndarray  # the last epoch's result, whose loss the next epoch measures
    best: np.ndarray  # the result with the lowest objective so far
    best_value: float = math.inf
    history: tuple[float, ...] = ()
    n_halvings: int = 0
    n_stalls: int = 0  # consecutive epochs that gained too little
    is_done: bool = False


class _RoundResult(NamedTuple):
    """The result of one replica's round, or of an epoch's rounds so far."""

    n_rows: int
    point: np.ndarray  # after the last step
    point_sum: np.ndarray  # the sum over the rows of the points passed
    loss: float  # the sum over the rows, for the point that is being measured


def minimize(
    problem: Problem, data: Dataset, reader: RowReader, settings: SolverSettings, params: SGDParams
) -> Solution:
    """Minimise until a few epochs in a row each gain less than `settings.tol` of the objective."""
    trainer = _SGDTrainer.of(problem, data, reader, settings, params)
    (state,) = engine.iterate(
        "sgd-epoch", _epochs, trainer, total=settings.max_iter, count=_count_epochs, keep_all=False
    )
    history = list(state.history)
    settings.schedule.check([history[0], *np.minimum.accumulate(history[1:])], is_final=True)

    objective = Objective(problem, data.blocks().map(read_rows, reader))
    point = problem.balanced(state.best)
    if problem.l1.any():
        point = _with_exact_zeros(point, objective, settings.tol)
    has_converged = state.n_stalls == _PATIENCE
    if has_converged and settings.schedule.eta0 is not None:
        # A user's steps may be too short to gain anything, so the gradient must agree that little is left.
        gain = expected_gain(problem, point, objective(point).gradient)
        has_converged = is_negligible(gain, history, max(settings.tol, _MAX_FINAL_GAIN), problem.weight_ratio)
    return Solution(point, history, has_converged)


def _epochs(trainer: "_SGDTrainer", finished: list[SGDState]) -> Iterator[SGDState]:
    """Yield the state after each further epoch."""
    origin = trainer.problem.origin()
    state = finished[-1] if finished else SGDState(origin, origin, origin)
    while not state.is_done:
        state = trainer.next_state(state)
        engine.report_point("training loss", len(state.history) - 1, trainer.problem.reported(state.history[-1]))
        yield state


def _count_epochs(finished: list[SGDState]) -> int:
    """Return how many epochs are done. The history also has the starting point's loss."""
    return len(finished[-1].history) - 1 if finished else 0


def _with_exact_zeros(point: np.ndarray, objective: Objective, tol: float) -> np.ndarray:
    """An average is never exactly 0. So zero the terms that belong at 0 given the others, unless the loss suffers."""
    problem = objective.problem
    value, gradient, diagonal = objective(point, "diagonal")
    sparse = np.where(np.abs(diagonal * point - gradient) < problem.l1, 0.0, point)
    before = value + problem.lasso(point)
    after = objective(sparse).value + problem.lasso(sparse)
    return sparse if is_negligible(after - before, [before], tol) else point


@dataclass(frozen=True)
class _SGDTrainer:
    """The shuffled rows, and the driver's side of an epoch."""

    problem: Problem
    settings: SolverSettings
    params: SGDParams
    weights: Weights  # of the visits to rows in one epoch
    buckets: list[engine.Task]  # each gives one block: a list of `SGDRows`, one from each of the table's blocks

    @classmethod
    def of(
        cls, problem: Problem, data: Dataset, reader: RowReader, settings: SolverSettings, params: SGDParams
    ) -> "_SGDTrainer":
        """Shuffle the rows into buckets."""
        weights, visit_weight = _plan_visits(data)
        n_rows = weights.n_positive
        params = params._replace(n_replicas=min(params.n_replicas, n_rows), batch_size=min(params.batch_size, n_rows))
        n_buckets = params.n_replicas * _n_rounds(n_rows, problem.terms_per_row, params.n_replicas)
        row_bytes = 4 * problem.terms_per_row + TARGET_AND_WEIGHT_BYTES
        spills = not engine.fits_in_cache(n_rows * row_bytes)
        # A task holds all the parts of its partition until they are grouped by bucket.
        blocks = data.table.blocks(data.column_names, kept_bytes_per_row=row_bytes if spills else 0)
        parts = blocks.map(_split_block, reader, problem.design.shifts, n_buckets, params.seed, visit_weight)
        partitions = parts.partitions
        parts = engine.Blocks([engine.Partition(first, _then_release, tuple(source)) for first, *source in partitions])
        buckets = parts.shuffle("sgd-shuffle", n_buckets, max_blocks=1)
        cached = engine.cache(buckets, "sgd-bucket", n_rows * row_bytes, overflow="spill")
        return cls(problem, settings, params, weights, cached.results)

    def next_state(self, state: SGDState) -> SGDState:
        """Run one epoch, and adapt the step size to what it measured. The last epoch only measures."""
        _, max_iter, tol, schedule = self.settings
        epoch = len(state.history)
        is_last = epoch == max_iter or state.n_stalls == _PATIENCE
        step_size = schedule.step(self._automatic_step(), epoch, state.n_halvings)
        value, point, average = self._run_epoch(epoch, None if is_last else self._step_params(step_size), state)

        history = (*state.history, value)
        schedule.check(history)
        gains_little = is_negligible(state.best_value - value, history, tol, self.problem.weight_ratio)
        is_stalled = epoch > 0 and (not math.isfinite(value) or gains_little)
        best, best_value = (state.average, value) if value < state.best_value else (state.best, state.best_value)
        if is_last:
            return state._replace(best=best, best_value=best_value, history=history, is_done=True)
        n_halvings = state.n_halvings + is_stalled
        if schedule.eta0 is None and not value <= 2 * history[0]:
            # The automatic step diverged, so go back to the best point, with a quarter of the step.
            return SGDState(best, best, best, best_value, history, n_halvings + 2)
        n_stalls = state.n_stalls + 1 if is_stalled else 0
        return SGDState(point, average, best, best_value, history, n_halvings, n_stalls)

    def _run_epoch(self, epoch: int, step: StepParams | None, state: SGDState) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the objective at `state.average`, the next point and the next average."""
        problem = self.problem
        n_replicas, _, seed = self.params
        replica_task = engine.stage("sgd-replica")
        average_task = engine.stage("sgd-mix")
        start = engine.broadcast_if_large("linear-weights", state.point)
        measured = engine.broadcast_if_large("linear-weights", state.average)
        for round_number in shuffled(stream_key(seed, "sgd rounds", epoch), len(self.buckets) // n_replicas).tolist():
            replicas = []
            for bucket in range(round_number * n_replicas, (round_number + 1) * n_replicas):
                key = stream_key(seed, "sgd order", epoch * len(self.buckets) + bucket)
                parts = self.buckets[bucket]
                replicas.append(replica_task(_run_replica, parts, key, step, start, problem.loss, measured))
            start = average_task(_average_replicas, replicas, start)
        total: _RoundResult = engine.compute_one(start)
        with np.errstate(over="ignore", invalid="ignore"):
            value = total.loss / problem.total_weight + problem.ridge(state.average) + problem.lasso(state.average)
        return value, total.point, total.point_sum / total.n_rows

    def _speeds(self) -> np.ndarray:
        """Return each term's relative step size. A rare level takes longer steps, as it would under AdaGrad."""
        speeds = np.minimum(self.problem.mean_squares**-0.5, _MAX_LEVEL_SPEED)
        speeds[0] = self.problem.design.constant
        return speeds

    def _automatic_step(self) -> float:
        """Return the first step size, where the user gives none."""
        weights = self.weights
        n_replicas, batch_size, _ = self.params
        squared_norm = float(self._speeds() @ self.problem.mean_squares)  # of a typical row
        unevenness = weights.n_positive * (weights.squares / weights.total) / weights.total
        # A step's noise biases the model, and a replica that takes many steps can afford short ones.
        n_steps = weights.n_positive / (n_replicas * batch_size * unevenness)
        share = min(_MAX_STEP * math.sqrt(batch_size), _STEP_SCALE * math.sqrt(batch_size * squared_norm / n_steps))
        return share / (self.problem.loss.curvature * squared_norm * unevenness)

    def _step_params(self, step_size: float) -> StepParams:
        problem = self.problem
        batch_size = self.params.batch_size
        n_rows = self.weights.n_positive
        penalty_rows = min(_PENALTY_INTERVAL, n_rows / 256) * problem.n_terms / problem.terms_per_row
        # Shortening the steps of outlying rows is part of choosing the step size. A user's own is taken as it is.
        is_automatic = self.settings.schedule.eta0 is None
        return StepParams(
            loss=problem.loss,
            batch_size=batch_size,
            penalty_interval=batch_size * math.ceil(penalty_rows / batch_size),
            row_step=step_size / batch_size,
            weight_scale=n_rows / self.weights.total,
            max_change=2 / problem.loss.curvature if is_automatic else np.finfo(np.float64).max,
            speeds=self._speeds(),
            l1=problem.l1,
            l2=problem.l2,
        )


def _n_rounds(n_rows: int, terms_per_row: int, n_replicas: int) -> int:
    """Return the number of rounds in an epoch. It follows from the table alone, never from the workers' memory."""
    min_buckets = min(_MAX_CAPPED_BUCKETS, n_rows * terms_per_row / _MAX_BUCKET_CELLS)
    balanced = round(math.sqrt(n_rows) * terms_per_row / _BUCKET_SCALE / n_replicas)
    return max(balanced, math.ceil(min_buckets / n_replicas))


def _plan_visits(data: Dataset) -> tuple[Weights, float | None]:
    """Return the weights of an epoch's visits to rows, and the weight to aim for if heavy rows get several visits."""
    weights = data.weights
    if weights.n_positive <= _MAX_UNEVENNESS * effective_rows(weights):
        return weights, None
    visit_weight = weights.total / weights.n_positive
    name = str(data.roles.weight)
    reduction = engine.Reduction("sgd-visits", _sum_visits)
    n_visits, squares = data.table.blocks([name]).aggregate(reduction, name, visit_weight)
    return weights._replace(n_positive=n_visits, squares=squares), visit_weight


def _n_visits(weights: np.ndarray, visit_weight: float) -> np.ndarray:
    return np.clip(np.round(weights / visit_weight), 1, _MAX_VISITS).astype(np.intp)


def _sum_visits(block: Block, name: str, visit_weight: float) -> tuple[int, float]:
    """Return the number of visits to the block's rows, and the sum of the squares of those visits' weights."""
    weights = weights_of(block, name)
    assert weights is not None
    weights = weights[weights > 0]
    n_visits = _n_visits(weights, visit_weight)
    return int(n_visits.sum()), float((np.square(weights) / n_visits).sum())


def _split_block(
    block: Block, reader: RowReader, shifts: np.ndarray, n_buckets: int, seed: int | None, visit_weight: float | None
) -> list[SGDRows]:
    """Return a random part of the block for each bucket. A row that gets several visits is repeated."""
    rows, targets, weights = reader.weighted_rows(block)
    if visit_weight is not None and len(weights):
        n_visits = _n_visits(weights, visit_weight)
        visited = np.repeat(np.arange(len(weights)), n_visits)
        rows = rows.take(visited)
        targets = targets[visited]
        weights = (weights / n_visits)[visited]
    whole = SGDRows(*reader.encoding(rows, np.float32), targets, weights)
    if shifts.any():
        np.add(whole.dense, shifts, out=whole.dense, casting="same_kind")
    order = shuffled(stream_key(seed, "sgd shares", block.start), len(targets))
    selections = (order[bucket::n_buckets].astype(np.intp) for bucket in range(n_buckets))
    return [SGDRows(*(field.take(chosen, axis=0) if len(field) else field for field in whole)) for chosen in selections]


def _then_release(produce: Callable[..., Iterable[list[SGDRows]]], args: tuple) -> Iterator[list[SGDRows]]:
    """Yield a partition's blocks, then free the reader's buffers, since the shuffle needs that memory next."""
    yield from produce(*args)
    pa.default_memory_pool().release_unused()


def _run_replica(
    bucket: Iterable[list[SGDRows]],
    key: int,
    step: StepParams | None,
    start: np.ndarray | _RoundResult,
    loss: CompiledLoss,
    measured: np.ndarray,
) -> _RoundResult:
    """Worker code: sum the loss at `measured` over one bucket and, given `step`, step through it from `start`."""
    (parts,) = bucket
    point = _point_of(start)
    point_sum = np.zeros(measured.shape)
    total_loss = 0.0
    for number, rows in enumerate(_slices(parts)):
        total_loss += differentiate(loss, linear_scores(rows.terms, measured), rows.targets, rows.weights).value
        if step is not None:
            point, slice_sum = take_steps(rows, key ^ number, step, point)
            with np.errstate(over="ignore", invalid="ignore"):
                point_sum += slice_sum
    return _RoundResult(sum(len(part.targets) for part in parts), point, point_sum, total_loss)


def _slices(parts: list[SGDRows]) -> Iterator[SGDRows]:
    """Yield a bucket in slices that each draw evenly on all its parts.

    Joining the parts anew each time halves the memory of the shuffle. A slice fits the cache, and needs no fresh pages.
    """
    sizes = [len(part.targets) for part in parts]
    n_cells = sum(sizes) * (parts[0].dense.shape[1] + parts[0].active.shape[1])
    max_slices = sum(sizes) // len(parts) // _MIN_SLICE_ROWS_PER_PART
    n_slices = max(1, min(n_cells // engine.tuning.sgd_slice_cells, max_slices))
    for number in range(n_slices):
        ranges = [slice(size * number // n_slices, size * (number + 1) // n_slices) for size in sizes]
        rows = SGDRows(*(np.concatenate(list(map(getitem, field, ranges))) for field in zip(*parts, strict=True)))
        yield rows._replace(targets=rows.targets.astype(np.float64, copy=False))


def _point_of(start: np.ndarray | _RoundResult) -> np.ndarray:
    return start.point if isinstance(start, _RoundResult) else start


def _average_replicas(replicas: list[_RoundResult], before: np.ndarray | _RoundResult) -> _RoundResult:
    """Return the replicas' mean point, beside the sums of the epoch so far."""
    n_rows = sum(replica.n_rows for replica in replicas)
    so_far = [*replicas, before] if isinstance(before, _RoundResult) else replicas
    counts, _, point_sums, losses = zip(*so_far, strict=True)
    with np.errstate(over="ignore", invalid="ignore"):
        point = sum(replica.point * (replica.n_rows / n_rows) for replica in replicas) if n_rows else _point_of(before)
        return _RoundResult(sum(counts), np.asarray(point), np.sum(point_sums, axis=0), sum(losses))
