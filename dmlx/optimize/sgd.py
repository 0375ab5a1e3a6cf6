"""Stochastic gradient descent: by single rows, by small batches, and by replicas in parallel.

A seeded shuffle deals the rows of every block evenly to buckets, which stay on the workers as float32, in
memory or spilled. In a round, each replica starts from the common weights and steps through one bucket as a task of its
own, and then the replicas are averaged. An epoch is the rounds that use every bucket, and it is one graph. The serial
solvers are the case of one replica. Under uneven weights a heavy row is dealt several times, with a share of its weight
each time, as if it had been repeated. That at most doubles the rows.

An epoch's model is the mean of the points that the replicas passed in it. The tasks of the next epoch measure its loss
while they have the rows at hand, so the history costs no passes but the last.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import getitem
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.plan import Block
from dmlx.data.profile import Weights
from dmlx.data.roles import weights_of
from dmlx.data.weighting import effective_rows
from dmlx.engine.caching import reserve
from dmlx.optimize.descent import promised_gain
from dmlx.optimize.line_search import Solution, is_negligible
from dmlx.optimize.losses import CompiledLoss, differentiate
from dmlx.optimize.objective import Objective, shipped
from dmlx.optimize.problem import ROLE_BYTES, Problem, Reader
from dmlx.optimize.schedule import Schedule
from dmlx.optimize.scores import linear_scores
from dmlx.optimize.sgd_steps import Pace, Sample, shuffled, take_steps
from dmlx.sampling.streams import stream_key

_BUCKET_SCALE = 2**12  # a bucket holds this many cells times the root of the rows, so buckets and parts both stay few
_MOST_BUCKET_CELLS, _MOST_CAPPED_BUCKETS = 2**24, 256  # small workers can spill such buckets
_SLICE_CELLS, _FEWEST_ROWS_A_PIECE = 2**21, 256
_LONGEST_STEP = 0.5  # of the step that would fit a typical row exactly
_STRIDE = 2.0
_FASTEST_LEVEL = 30.0
_SETTLE_EVERY = 16  # rows, where all terms are dense
_PATIENCE = 4
_MOST_PROMISE = 0.01  # the share of the objective that a converged fit may leave to one step of gradient descent
_MOST_UNEVENNESS, _MOST_VISITS = 2.0, 16  # the rows over their effective number; the visits to one row in an epoch


class Recipe(NamedTuple):
    n_replicas: int
    batch_size: int
    schedule: Schedule
    seed: int | None


class _Outcome(NamedTuple):
    """Of one replica's round, or of an epoch so far."""

    n_rows: int
    last: np.ndarray
    passed: np.ndarray  # the sum over the rows of the points passed
    loss: float  # the sum over the rows, for the model that is being measured


class _Course(NamedTuple):
    """All that the next epoch needs to know of those before."""

    point: np.ndarray  # where the replicas start
    model: np.ndarray  # what the epoch measures
    best: np.ndarray
    least: float = math.inf
    history: tuple[float, ...] = ()
    n_halvings: int = 0
    n_stalls: int = 0
    is_done: bool = False


@dataclass(frozen=True)
class Trainer:
    problem: Problem
    recipe: Recipe
    weights: Weights  # of the visits to rows in one epoch
    buckets: list[engine.Task]  # each gives a list of `Sample`s

    @classmethod
    def of(cls, problem: Problem, recipe: Recipe, data: Dataset, reader: Reader) -> "Trainer":
        weights, row_bytes = data.weights, 4 * problem.terms_a_row + ROLE_BYTES
        visit_weight = None
        if weights.n_positive > _MOST_UNEVENNESS * effective_rows(weights):
            visit_weight = weights.total / weights.n_positive
            name = str(data.roles.weight)
            sums = data.table.blocks([name]).map(_sum_visits, name, visit_weight)
            n_visits, squares = engine.compute_one(sums.reduce("sgd-visits", engine.add))
            weights = weights._replace(n_positive=n_visits, squares=squares)
        n_rows, replicas = weights.n_positive, min(recipe.n_replicas, weights.n_positive)
        n_buckets = replicas * _n_rounds(n_rows, problem.terms_a_row, replicas)
        keep = reserve(n_rows * row_bytes)
        # A run's rows spill as one result, and come back twice their size for a moment.
        blocks = data.table.blocks(data.column_names, kept_bytes_per_row=row_bytes if keep.spills else 0)
        dealt = blocks.map(_deal, reader, problem.design.shifts, n_buckets, recipe.seed, visit_weight).map(keep)
        dealt = engine.Blocks(
            [engine.Partition(run.first, _then_release, (run.produce, run.args)) for run in dealt.partitions]
        )
        buckets = dealt.shuffle("sgd-shuffle", n_buckets, max_blocks=1).per_partition("sgd-bucket", _only)
        return cls(problem, recipe._replace(n_replicas=replicas), weights, engine.persist(buckets))

    def minimize(self, objective: Objective, *, max_iter: int, tol: float) -> Solution:
        """It stops after a few epochs in a row that each gain less than `tol` of the objective."""
        journal, origin = engine.journal("sgd-epochs"), self.problem.origin()
        course = journal.entries[-1] if journal.entries else _Course(origin, origin, origin)
        while not course.is_done:
            course = self._advance(course, max_iter, tol)
            if journal.is_due:
                journal.replace(course)
            engine.report_point("training loss", len(course.history) - 1, self.problem.reported(course.history[-1]))
        history = list(course.history)
        self.recipe.schedule.check([history[0], *np.minimum.accumulate(history[1:])], is_final=True)
        point, has_converged = self._tidied(course.best, objective, tol), course.n_stalls == _PATIENCE
        if has_converged and self.recipe.schedule.eta0 is not None:
            # A user's steps may be too short to gain anything, so the gradient must agree that little is left.
            promise = promised_gain(self.problem, point, objective(point).gradient)
            has_converged = is_negligible(promise, history, max(tol, _MOST_PROMISE), self.problem.weight_ratio)
        return Solution(point, history, has_converged)

    def _advance(self, course: _Course, max_iter: int, tol: float) -> _Course:
        schedule, epoch = self.recipe.schedule, len(course.history)
        is_last = epoch == max_iter or course.n_stalls == _PATIENCE
        pace = None if is_last else self._pace(schedule.step(self._automatic_step(), epoch, course.n_halvings))
        value, point, model = self._epoch(epoch, pace, course.point, course.model)
        history = (*course.history, value)
        schedule.check(history)
        gains_little = is_negligible(course.least - value, history, tol, self.problem.weight_ratio)
        is_stalled = epoch > 0 and (not math.isfinite(value) or gains_little)
        best, least = (course.model, value) if value < course.least else (course.best, course.least)
        if is_last:
            return course._replace(best=best, least=least, history=history, is_done=True)
        n_halvings = course.n_halvings + is_stalled
        if schedule.eta0 is None and not value <= 2 * history[0]:
            return _Course(best, best, best, least, history, n_halvings + 2)
        return _Course(point, model, best, least, history, n_halvings, (course.n_stalls + 1) * is_stalled)

    def _speeds(self) -> np.ndarray:
        """A rare level is seen seldom, so it takes longer steps, as it would under AdaGrad."""
        speeds = np.minimum(self.problem.mean_squares**-0.5, _FASTEST_LEVEL)
        speeds[0] = self.problem.design.constant
        return speeds

    def _automatic_step(self) -> float:
        problem, weights = self.problem, self.weights
        reach = float(self._speeds() @ problem.mean_squares)
        unevenness = weights.n_positive * (weights.squares / weights.total) / weights.total
        # A step's noise biases the model, and a replica that takes many steps can afford short ones.
        n_steps = weights.n_positive / (self.recipe.n_replicas * self._batch_size * unevenness)
        share = min(
            _LONGEST_STEP * math.sqrt(self._batch_size), _STRIDE * math.sqrt(self._batch_size * reach / n_steps)
        )
        return share / (problem.loss.curvature * reach * unevenness)

    @property
    def _batch_size(self) -> int:
        return min(self.recipe.batch_size, self.weights.n_positive)

    def _pace(self, step: float) -> Pace:
        problem, size = self.problem, self._batch_size
        rows_between = min(_SETTLE_EVERY, self.weights.n_positive / 256) * problem.n_terms / problem.terms_a_row
        settle_every = size * math.ceil(rows_between / size)
        # Cutting the steps of outlying rows is part of choosing the step size. A user's own is taken as it is.
        most_reach = 2 / problem.loss.curvature if self.recipe.schedule.eta0 is None else np.finfo(np.float64).max
        per_weight = self.weights.n_positive / self.weights.total
        return Pace(
            problem.loss,
            size,
            settle_every,
            step / size,
            per_weight,
            most_reach,
            self._speeds(),
            problem.l1,
            problem.l2,
        )

    def _epoch(
        self, epoch: int, pace: Pace | None, point: np.ndarray, model: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """(the objective at `model`, the next point, the next model). Without a pace it only measures."""
        problem, replicas, seed = self.problem, self.recipe.n_replicas, self.recipe.seed
        step, mix = engine.stage("sgd-replica"), engine.stage("sgd-mix")
        start, measured = shipped(point), shipped(model)
        for turn in shuffled(stream_key(seed, "sgd rounds", epoch), len(self.buckets) // replicas).tolist():
            own = range(turn * replicas, (turn + 1) * replicas)
            keys = [stream_key(seed, "sgd order", epoch * len(self.buckets) + at) for at in own]
            outcomes = [
                step(_replica, self.buckets[at], key, pace, start, problem.loss, measured)
                for at, key in zip(own, keys, strict=True)
            ]
            start = mix(_mix, outcomes, start)
        total = engine.compute_one(cast(engine.Task, start))
        with np.errstate(over="ignore", invalid="ignore"):
            value = total.loss / problem.total_weight + problem.ridge(model) + problem.lasso(model)
        return value, total.last, total.passed / total.n_rows

    def _tidied(self, point: np.ndarray, objective: Objective, tol: float) -> np.ndarray:
        problem = self.problem
        point = problem.balanced(point)
        if not problem.l1.any():
            return point
        # An average is never exactly 0. So drop the terms that belong at 0 given the others, unless that costs.
        value, gradient, diagonal = objective(point, "diagonal")
        sparse = np.where(np.abs(diagonal * point - gradient) < problem.l1, 0.0, point)
        before, after = value + problem.lasso(point), objective(sparse).value + problem.lasso(sparse)
        return sparse if is_negligible(after - before, [before], tol) else point


def _n_rounds(n_rows: int, terms_a_row: int, n_replicas: int) -> int:
    """In an epoch. It follows from the table alone, never from the workers' memory."""
    fewest_buckets = min(_MOST_CAPPED_BUCKETS, n_rows * terms_a_row / _MOST_BUCKET_CELLS)
    balanced = round(math.sqrt(n_rows) * terms_a_row / _BUCKET_SCALE / n_replicas)
    return max(balanced, math.ceil(fewest_buckets / n_replicas))


def _n_visits(weights: np.ndarray, visit_weight: float) -> np.ndarray:
    return np.clip(np.round(weights / visit_weight), 1, _MOST_VISITS).astype(np.intp)


def _sum_visits(block: Block, name: str, visit_weight: float) -> tuple[int, float]:
    """Return the number of visits to the block's rows, and the sum of the squares of those visits' weights."""
    weights = weights_of(block, name)
    assert weights is not None
    weights = weights[weights > 0]
    n_visits = _n_visits(weights, visit_weight)
    return int(n_visits.sum()), float((np.square(weights) / n_visits).sum())


def _deal(
    block: Block, reader: Reader, shifts: np.ndarray, n_buckets: int, seed: int | None, visit_weight: float | None
) -> list[Sample]:
    """With `visit_weight`, each row is dealt as many times as brings its weight nearest to that."""
    rows, targets, weights = reader.weighted_rows(block)
    if visit_weight is not None and len(weights):
        n_visits = _n_visits(weights, visit_weight)
        visited = np.repeat(np.arange(len(weights)), n_visits)
        rows = rows.take(visited)
        targets = targets[visited]
        weights = (weights / n_visits)[visited]
    whole = Sample(*reader.encoding(rows, np.float32), targets, weights)
    if shifts.any():
        np.add(whole.dense, shifts, out=whole.dense, casting="same_kind")
    order = shuffled(stream_key(seed, "sgd shares", block.start), len(targets))
    hands = (order[bucket::n_buckets].astype(np.intp) for bucket in range(n_buckets))
    return [Sample(*(part.take(hand, axis=0) if len(part) else part for part in whole)) for hand in hands]


def _then_release(produce: Callable[..., Iterable[list[Sample]]], args: tuple) -> Iterator[list[Sample]]:
    """The reader's buffers go back to the system before the shuffle needs room for the rows in flight."""
    yield from produce(*args)
    pa.default_memory_pool().release_unused()


def _only(buckets: Iterable[list[Sample]]) -> list[Sample]:
    (parts,) = buckets
    return parts


def _replica(
    parts: list[Sample],
    key: int,
    pace: Pace | None,
    start: np.ndarray | _Outcome,
    loss: CompiledLoss,
    model: np.ndarray,
) -> _Outcome:
    point, passed, value = _point_of(start), np.zeros(model.shape), 0.0
    for number, sample in enumerate(_slices(parts)):
        value += differentiate(loss, linear_scores(sample.terms, model), sample.targets, sample.weights).value
        if pace is not None:
            point, own = take_steps(sample, key ^ number, pace, point)
            with np.errstate(over="ignore", invalid="ignore"):
                passed += own
    return _Outcome(sum(len(part.targets) for part in parts), point, passed, value)


def _slices(parts: list[Sample]) -> Iterator[Sample]:
    """The bucket, in samples that each draw evenly on all its parts.

    Joining the parts anew each time halves the memory of the shuffle. A slice fits the cache, and needs no fresh pages.
    """
    n_rows, width = sum(len(part.targets) for part in parts), parts[0].dense.shape[1] + parts[0].active.shape[1]
    n = max(1, min(n_rows * width // _SLICE_CELLS, n_rows // len(parts) // _FEWEST_ROWS_A_PIECE))
    for at in range(n):
        pieces = [slice(len(part.targets) * at // n, len(part.targets) * (at + 1) // n) for part in parts]
        sample = Sample(*(np.concatenate(list(map(getitem, field, pieces))) for field in zip(*parts, strict=True)))
        yield sample._replace(targets=sample.targets.astype(np.float64, copy=False))


def _point_of(start: np.ndarray | _Outcome) -> np.ndarray:
    return start.last if isinstance(start, _Outcome) else start


def _mix(replicas: list[_Outcome], before: np.ndarray | _Outcome) -> _Outcome:
    """The replicas' mean point, beside the sums of the epoch so far."""
    n_rows = sum(replica.n_rows for replica in replicas)
    so_far = [*replicas, before] if isinstance(before, _Outcome) else replicas
    with np.errstate(over="ignore", invalid="ignore"):
        last = sum(own.last * (own.n_rows / n_rows) for own in replicas) if n_rows else _point_of(before)
        counts, _, passed, losses = zip(*so_far, strict=True)
        return _Outcome(sum(counts), np.asarray(last), np.sum(passed, axis=0), sum(losses))
