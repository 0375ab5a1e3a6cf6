"""Rough ridge fits on some folds of the rows, and the choice of a penalty by the loss on the other folds.

The rows are cached once, each with its fold, and a pass gives no weight to the folds that it leaves out. A fit is some
ten steps of L-BFGS. A penalty is stated against the sum of the losses of rows whose mean weight is 1, as 1 / C is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.plan import Block
from dmlx.optimize import lbfgs
from dmlx.optimize.gradients import add_gradient
from dmlx.optimize.losses import LOGISTIC, SOFTMAX, CompiledLoss
from dmlx.optimize.preconditioning import text_preconditioner
from dmlx.optimize.problem import Design, Problem
from dmlx.optimize.rows import ProblemRows, RowReader, read_rows

EXCLUDING_PENALTY = 1e9  # which leaves a coefficient at 0, for all purposes

_PENALTY_STEP = 4.0
_PENALTIES = _PENALTY_STEP ** np.arange(2, -4, -1)  # in multiples of the loss's curvature
_INTERCEPT_PENALTY = 0.1  # so that a class that some folds lack keeps a finite score
_MIN_ROWS = 20  # Fewer cannot choose a penalty.
_ENOUGH_VALIDATION_ROWS = 750
_MIN_CHI_SQUARED = 5.0  # which useless terms reach about once in a hundred
_TOL = 3e-4
_MAX_ITER = 50


class FoldedRows(NamedTuple):
    """A block of a problem's rows, with the fold of each."""

    rows: ProblemRows
    folds: np.ndarray


def read_folded_rows(block: Block, reader: RowReader, fold_column: str) -> FoldedRows:
    """Return the block's rows that have weight."""
    weights = reader.roles.weights(block)
    folds = block.rows[fold_column].to_numpy()
    return FoldedRows(read_rows(block, reader), folds if weights is None else folds[weights > 0])


class FoldFits:
    """Fits of `problem`, whose own penalties are ignored, over blocks of `FoldedRows`.

    ``learns_from[i, j]`` says whether fold i may be predicted by a fit on fold j.
    """

    def __init__(self, rows: engine.Blocks, problem: Problem, learns_from: np.ndarray) -> None:
        self._rows = rows
        self._problem = problem
        self._learns_from = learns_from
        self.counts, self.weights = rows.aggregate(engine.Reduction("fold-sizes", _fold_sizes), len(learns_from))
        # The folds that have rows, and rows to learn from. The last come first, since in time they have the most.
        self.usable = np.flatnonzero((self.counts > 0) & (learns_from @ self.counts > 0))[::-1].tolist()

    def sums(self, folds: np.ndarray, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss of the marked `folds`, and its gradient."""
        factors = folds * (self.counts.sum() / self.weights.sum())
        reduction = engine.Reduction("fold-pass", _block_sums)
        return self._rows.aggregate(reduction, factors, point, self._problem.design, self._problem.loss)

    def fit(self, folds: np.ndarray, penalties: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
        """Return the solution on the marked `folds`, with an L2 penalty for each term."""
        problem = self._problem
        curvatures = problem.loss.curvature * problem.mean_squares * self.counts[folds].sum()

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self.sums(folds, point)
            ridge_gradient = penalties * point
            return loss + float(np.vdot(ridge_gradient, point)) / 2, gradient + ridge_gradient

        start = problem.origin() if start is None else start
        precondition = text_preconditioner(problem, curvatures, penalties)
        return lbfgs.minimize(objective, start, max_iter=_MAX_ITER, tol=_TOL, precondition=precondition).point

    def penalties_without(self, groups: Sequence[np.ndarray]) -> np.ndarray:
        """Return penalties that exclude the terms in `groups`, and are 1 for the others."""
        penalties = np.ones(self._problem.n_terms)
        penalties[0] = _INTERCEPT_PENALTY
        for group in groups:
            penalties[group] = EXCLUDING_PENALTY
        return penalties

    def choose_penalties(self, groups: Sequence[np.ndarray], may_exclude: bool) -> np.ndarray:
        """Return each term's penalty. That of each group in turn is weakened for as long as the validation loss falls.

        With `may_exclude`, a group that gains no more than chance would keeps the `EXCLUDING_PENALTY`.
        """
        penalties = self.penalties_without(groups)
        curvature = self._problem.loss.curvature
        if self.counts.sum() < _MIN_ROWS or not self.usable:
            return np.where(penalties == EXCLUDING_PENALTY, curvature, penalties)
        n_folds = 1 + np.searchsorted(np.cumsum(self.counts[self.usable]), _ENOUGH_VALIDATION_ROWS)
        best = self._validate(penalties, dict.fromkeys(self.usable[:n_folds]))
        for group in groups:
            trials: list[_Trial] = []
            for penalty in curvature * _PENALTIES:
                penalties[group] = penalty
                trials.append(self._validate(penalties, (trials[-1] if trials else best).points))
                if len(trials) > 1 and trials[-1].loss >= trials[-2].loss:
                    break
            losses = np.array([trial.loss for trial in trials])
            if may_exclude and not self._is_significant(best, losses.min()):
                penalties[group] = EXCLUDING_PENALTY
            else:
                penalties[group] = curvature * _PENALTIES[0] / _PENALTY_STEP ** _position_of_minimum(losses)
                best = trials[losses.argmin()]
        return penalties

    def _validate(self, penalties: np.ndarray, starts: dict) -> "_Trial":
        points = {fold: self.fit(self._learns_from[fold], penalties, start) for fold, start in starts.items()}
        is_fold = np.eye(len(self.counts), dtype=bool)
        return _Trial(sum(self.sums(is_fold[fold], point)[0] for fold, point in points.items()), points)

    def _is_significant(self, baseline: "_Trial", loss: float) -> bool:
        """A likelihood-ratio test. A loss that is no log-likelihood is taken for a sum of squares."""
        is_likelihood = self._problem.loss.kind in (LOGISTIC, SOFTMAX)
        unit = 0.5 if is_likelihood else baseline.loss / self.counts[list(baseline.points)].sum()
        return bool(baseline.loss - loss > _MIN_CHI_SQUARED * unit)


class _Trial(NamedTuple):
    loss: float  # on the validation folds
    points: dict[int, np.ndarray]  # the fit that predicts each of them


def _position_of_minimum(losses: np.ndarray) -> float:
    """Return where the parabola through the least loss and its neighbours is lowest."""
    position = int(losses.argmin())
    if not 0 < position < len(losses) - 1:
        return position
    before, least, after = losses[position - 1 : position + 2]
    return position + (before - after) / (2 * (before - 2 * least + after))


def _fold_sizes(block: FoldedRows, n_folds: int) -> tuple[np.ndarray, np.ndarray]:
    weights = block.rows.weights if len(block.rows.weights) else None
    return np.bincount(block.folds, minlength=n_folds), np.bincount(block.folds, weights, n_folds)


def _block_sums(
    block: FoldedRows, factors: np.ndarray, point: np.ndarray, design: Design, loss: CompiledLoss
) -> tuple[float, np.ndarray]:
    rows = block.rows
    weights = factors[block.folds] * (rows.weights if len(rows.weights) else 1.0)
    gradient = np.zeros(point.shape)
    return add_gradient(rows._replace(weights=weights), point, design, loss, gradient, np.empty(0)), gradient
