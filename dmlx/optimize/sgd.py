"""Stochastic gradient descent: by single rows, by small batches, and by replicas in parallel.

The rows are cached in `buckets`. In a round, each replica starts from the common weights and steps through one bucket,
and then the replicas are averaged, so a round is one pass over those buckets. An epoch is the rounds that use every
bucket. The serial solvers are the case of one replica.

An epoch's result is the mean of the points that the replicas passed in it (Polyak averaging). The next epoch measures
that mean's loss while it has the rows at hand, so the history costs only one extra pass, at the end.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.profile import Weights
from dmlx.optimize.buckets import Bucket, as_problem_rows, cache_buckets, plan_visits, shuffled
from dmlx.optimize.descent import expected_gain
from dmlx.optimize.line_search import Solution, is_negligible
from dmlx.optimize.losses import CompiledLoss
from dmlx.optimize.objective import DIAGONAL, Objective
from dmlx.optimize.problem import Design, Problem
from dmlx.optimize.rows import RowReader
from dmlx.optimize.sgd_steps import StepParams, take_steps, total_loss
from dmlx.optimize.solvers import SolverSettings
from dmlx.sampling.streams import stream_key

_MAX_STEP = 0.5  # of the step that would fit a typical row exactly
_STEP_SCALE = 2.0  # of a step that shrinks with the root of the number of steps
_MAX_LEVEL_SPEED = 30.0
_PENALTY_INTERVAL = 16  # rows, where all terms are dense

_PATIENCE = 4  # epochs
_MAX_FINAL_GAIN = 0.01  # the share of the objective that a converged fit may leave to one step of gradient descent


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


class _Orders(NamedTuple):
    """The random orders in which one epoch visits the rows of the buckets."""

    seed: int | None
    first: int  # the number of the epoch's first order

    def key(self, bucket: Bucket) -> int:
        return stream_key(self.seed, "sgd order", self.first + bucket.number)


class _RoundSums(NamedTuple):
    """Sums over the rows that some replicas visited."""

    n_rows: int
    last_points: np.ndarray | float  # the point at which the row's replica ended
    passed_points: np.ndarray | float  # the point at which the row was visited
    loss: float  # at the point that is being measured


def minimize(
    problem: Problem, data: Dataset, reader: RowReader, settings: SolverSettings, params: SGDParams
) -> Solution:
    """Minimise until a few epochs in a row each gain less than `settings.tol` of the objective."""
    weights, visit_weight = plan_visits(data)
    n_rows = weights.n_positive
    params = params._replace(n_replicas=min(params.n_replicas, n_rows), batch_size=min(params.batch_size, n_rows))
    buckets = cache_buckets(problem, data, reader, params.n_replicas, (weights, visit_weight), params.seed)
    trainer = _SGDTrainer(problem, settings, params, weights)
    (state,) = engine.iterate(
        "sgd-epoch", _epochs, buckets, trainer, total=settings.max_iter, count=_count_epochs, keep_all=False
    )
    history = list(state.history)
    settings.schedule.check([history[0], *np.minimum.accumulate(history[1:])], is_final=True)

    zeros = np.zeros(problem.n_dense - 1)
    as_stored = replace(problem, design=Design(problem.design.constant, zeros, zeros + 1, zeros))
    objective = Objective(as_stored, buckets.map(as_problem_rows))
    point = problem.balanced(state.best)
    if problem.has_l1:
        point = _with_exact_zeros(point, objective, settings.tol)
    has_converged = state.n_stalls == _PATIENCE
    if has_converged and settings.schedule.eta0 is not None:
        # A user's steps may be too short to gain anything, so the gradient must agree that little is left.
        gain = expected_gain(problem, point, objective(point).gradient)
        has_converged = is_negligible(gain, history, max(settings.tol, _MAX_FINAL_GAIN), problem.weight_ratio)
    return Solution(point, history, has_converged)


def _epochs(buckets: engine.Blocks, finished: list[SGDState], trainer: "_SGDTrainer") -> Iterator[SGDState]:
    """Yield the state after each further epoch."""
    origin = trainer.problem.origin()
    state = finished[-1] if finished else SGDState(origin, origin, origin)
    rounds = _rounds(buckets, trainer.params.n_replicas)
    while not state.is_done:
        state = trainer.next_state(rounds, state)
        engine.report_point("training loss", len(state.history) - 1, trainer.problem.reported(state.history[-1]))
        yield state


def _count_epochs(finished: list[SGDState]) -> int:
    """Return how many epochs are done. The history also has the starting point's loss."""
    return len(finished[-1].history) - 1 if finished else 0


def _with_exact_zeros(point: np.ndarray, objective: Objective, tol: float) -> np.ndarray:
    """An average is never exactly 0. So zero the terms that belong at 0 given the others, unless the loss suffers."""
    problem = objective.problem
    value, gradient, diagonal, _ = objective(point, DIAGONAL)
    sparse = np.where(np.abs(diagonal * point - gradient) < problem.l1, 0.0, point)
    before = value + problem.lasso(point)
    after = objective(sparse).value + problem.lasso(sparse)
    return sparse if is_negligible(after - before, [before], tol) else point


@dataclass(frozen=True)
class _SGDTrainer:
    """The driver's side of an epoch."""

    problem: Problem
    settings: SolverSettings
    params: SGDParams
    weights: Weights  # of the visits to rows in one epoch

    def next_state(self, rounds: list[engine.Blocks], state: SGDState) -> SGDState:
        """Run one epoch, and adapt the step size to what it measured. The last epoch only measures."""
        _, max_iter, tol, schedule, _ = self.settings
        epoch = len(state.history)
        is_last = epoch == max_iter or state.n_stalls == _PATIENCE
        step_size = schedule.step(self._automatic_step(), epoch, state.n_halvings)
        step = None if is_last else self._step_params(step_size)
        value, point, average = self._run_epoch(rounds, step, state)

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

    def _run_epoch(
        self, rounds: list[engine.Blocks], step: StepParams | None, state: SGDState
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the objective at `state.average`, the next point and the next average."""
        problem = self.problem
        epoch = len(state.history)
        reduction = engine.Reduction("sgd-round", _run_replica, _add_sums)
        orders = _Orders(self.params.seed, epoch * len(rounds) * self.params.n_replicas)
        point = state.point
        total = _RoundSums(0, 0.0, 0.0, 0.0)
        with np.errstate(over="ignore", invalid="ignore"):
            for number in shuffled(stream_key(self.params.seed, "sgd rounds", epoch), len(rounds)).tolist():
                sums = rounds[number].aggregate(reduction, orders, step, point, problem.loss, state.average)
                point = sums.last_points / sums.n_rows if sums.n_rows else point
                total = _add_sums(total, sums)
            value = total.loss / problem.total_weight + problem.ridge(state.average) + problem.lasso(state.average)
            return value, point, np.asarray(total.passed_points / total.n_rows)

    def _speeds(self) -> np.ndarray:
        """Return each term's relative step size. A rare term takes longer steps, as it would under AdaGrad."""
        shares = self.problem.nonzero_shares
        # The second factor treats a term as if it were 1 wherever it is not 0, as a level is.
        speeds = np.minimum(shares**-0.5, _MAX_LEVEL_SPEED) * (shares / self.problem.mean_squares)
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


def _rounds(buckets: engine.Blocks, n_replicas: int) -> list[engine.Blocks]:
    """Return the buckets of each round. They are far apart, since neighbours share a worker."""
    n_rounds = len(buckets.partitions) // n_replicas
    if n_rounds <= 1:  # only then can a partition have several buckets
        return [buckets]
    groups = (buckets.partitions[first::n_rounds] for first in range(n_rounds))
    return [engine.Blocks([part._replace(first=number) for number, part in enumerate(group)]) for group in groups]


def _run_replica(
    bucket: Bucket,
    orders: _Orders,
    step: StepParams | None,
    start: np.ndarray,
    loss: CompiledLoss,
    measured: np.ndarray,
) -> _RoundSums:
    """Worker code: sum the loss at `measured` over one bucket and, given `step`, step through it from `start`."""
    n_rows = len(bucket.rows.targets)
    measured_loss = total_loss(bucket.rows, loss, measured)
    if step is None:
        return _RoundSums(n_rows, 0.0, 0.0, measured_loss)
    point, point_sum = take_steps(bucket.rows, orders.key(bucket), step, start)
    with np.errstate(over="ignore", invalid="ignore"):
        return _RoundSums(n_rows, point * n_rows, point_sum, measured_loss)


def _add_sums(earlier: _RoundSums, later: _RoundSums) -> _RoundSums:
    with np.errstate(over="ignore", invalid="ignore"):  # a step size that diverges is reported from the loss
        return engine.add(earlier, later)
