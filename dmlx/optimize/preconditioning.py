"""The preconditioner of L-BFGS for a linear model: a rough inverse of the Hessian, which improves when that pays.

It starts as a diagonal, which is all that nearly uncorrelated terms need. If the steps gain so slowly that many passes
remain, one pass also estimates each score's block of the Hessian from a sample of the rows. That costs a few times the
passes so far at most, and in a fit that stays slow the sample grows to all the rows. Several scores at first share one
block, which holds how the terms correlate. Each choice follows from the problem's shape and the objective's values.
"""

import math

import numpy as np

from dmlx.optimize import costs
from dmlx.optimize.lbfgs import Preconditioner
from dmlx.optimize.linear_algebra import Cholesky
from dmlx.optimize.losses import HINGE, HUBER, SQUARED
from dmlx.optimize.objective import DIAGONAL, NO_CURVATURE, Curvature, Objective, ObjectiveValue
from dmlx.optimize.problem import Problem

_MAX_BLOCK_CELLS = 3000**2
_MIN_SAMPLE_ROWS_PER_TERM = 16  # in a smaller sample, the noise slows L-BFGS as much as correlations do
_MIN_PASSES_BETWEEN = 5
_PRECONDITIONED_PASSES = 8  # that remain with a good Hessian, or half of those if scores are coupled
_FIRST_OVERSPENDING = 3.0  # the first Hessian may cost this multiple of the passes before it; later ones, the same
_SMALL_GAIN = 1e-3  # while the objective falls by less than this share, its Hessian hardly changes
_DIAGONAL_INTERVAL = 4  # the diagonal is due again after this multiple of the passes so far
_MIN_CURVATURE = 1e-4  # a term whose rows are all far from the boundary shows none, until a step brings them back
# Thousands of text terms can imitate most of any other term, so moving it costs only this share of its curvature.
_DENSE_SHARE_BESIDE_TEXT = 1 / 32
_SPARSE_SHARE_BESIDE_TEXT = 1 / 4


def text_preconditioner(problem: Problem, curvatures: np.ndarray, l2: np.ndarray) -> Preconditioner:
    """Return a diagonal preconditioner of the centred terms, which halves the steps of a problem with text.

    `curvatures` is the diagonal of the loss's Hessian, and `l2` that of the penalty's.
    """
    is_sparse = np.arange(problem.n_terms) >= problem.n_dense
    factors = 1 / (l2 + curvatures * np.where(is_sparse, _SPARSE_SHARE_BESIDE_TEXT, _DENSE_SHARE_BESIDE_TEXT))
    is_centred = np.arange(problem.n_terms) >= problem.n_terms - problem.n_text_terms
    means = is_centred * problem.design.constant * np.sqrt(problem.mean_squares * problem.nonzero_shares)

    def precondition(gradient: np.ndarray) -> np.ndarray:
        step = (gradient - gradient[:, :1] * means) * factors
        step[:, 0] -= step @ means
        return step

    return precondition


class PreconditionedObjective:
    """An objective for `lbfgs.minimize` that measures its curvature in some of its passes."""

    def __init__(self, objective: Objective, tol: float) -> None:
        problem = objective.problem
        self._objective = objective
        self._problem = problem
        self._tol = max(tol, np.finfo(np.float64).eps)
        self._n_passes = 0
        self._lows: list[float] = []  # each objective that was the lowest so far
        # At the origin, most losses have the same curvature in every row, so the diagonal needs no measuring.
        typical = problem.loss.curvature * problem.mean_squares
        self._diagonal = typical + problem.l2
        self._floor = _MIN_CURVATURE * typical * problem.weight_ratio
        is_known = problem.weight_ratio == 1 and problem.loss.kind not in (HINGE, HUBER)
        self._next_diagonal = (_DIAGONAL_INTERVAL if problem.n_sparse else 2 * _DIAGONAL_INTERVAL) if is_known else 1
        # The hinge's Hessian changes with every step, and one that couples terms would undo an L1 penalty's zeros.
        is_small = problem.n_terms**2 <= _MAX_BLOCK_CELLS
        self._may_use_blocks = is_small and problem.loss.kind != HINGE and not problem.has_l1
        self._by_diagonal = self._diagonal_preconditioner()
        self._factors: list[Cholesky] = []  # one for each score, or one for all
        self._scales = np.empty(0)  # like a point: the roots of the diagonal of the one block over each score's own
        self._blocks_pass = 0  # when the blocks were measured, at what objective, and on what share of the rows
        self._blocks_value = math.inf
        self._blocks_share = 0.0

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        self._n_passes += 1
        curvature = self._curvature_due()
        sums = self._objective(point, curvature)
        value = sums.value + self._problem.lasso(point)
        # A point that the line search rejects by far says little of the curvature where the steps are.
        if not self._lows or value < max(self._lows[-_MIN_PASSES_BETWEEN:]):
            if not self._lows or value < self._lows[-1]:
                self._lows.append(value)
            self._adopt(sums, curvature)
        return sums.value, sums.gradient

    def precondition(self, gradient: np.ndarray) -> np.ndarray:
        """Return roughly the inverse Hessian times `gradient`."""
        if not self._factors:
            return self._problem.balanced(self._by_diagonal(gradient))
        if len(self._factors) < len(gradient):
            return self._problem.balanced(self._factors[0].solve((gradient * self._scales).T).T * self._scales)
        pairs = zip(self._factors, gradient, strict=True)
        return self._problem.balanced(np.array([factor.solve(by_term) for factor, by_term in pairs]))

    def _diagonal_preconditioner(self) -> Preconditioner:
        problem = self._problem
        diagonal = self._diagonal
        if problem.n_text_terms and not problem.has_l1:
            return text_preconditioner(problem, np.maximum(diagonal - problem.l2, self._floor), problem.l2)
        return lambda gradient: gradient / diagonal

    def _curvature_due(self) -> Curvature:
        if self._n_passes == self._next_diagonal == 1:
            return DIAGONAL
        loss = self._problem.loss
        spare_passes = self._passes_left() - _PRECONDITIONED_PASSES * (2 if loss.n_coupled > 1 else 1)
        if spare_passes <= 0:
            return NO_CURVATURE
        if self._may_use_blocks:
            has_room = loss.n_scores * self._problem.n_terms**2 <= _MAX_BLOCK_CELLS
            is_by_score = loss.n_scores == 1 or (self._factors and has_room)
            if is_by_score and (share := self._sample_share(spare_passes, loss.n_scores)):
                return Curvature(blocks="by score", share=share)
            if loss.n_scores > 1 and len(self._factors) <= 1 and (share := self._sample_share(spare_passes, 1)):
                return Curvature(diagonal=True, blocks="pooled", share=share)
        has_changed = loss.kind != SQUARED and not self._factors
        return DIAGONAL if has_changed and self._n_passes >= self._next_diagonal else NO_CURVATURE

    def _passes_left(self) -> float:
        """Return how many more passes the recent rate of convergence would take, or 0 if that is not yet known."""
        if len(self._lows) < _MIN_PASSES_BETWEEN:
            return 0.0
        first, second, last = -np.diff(self._lows[-4:])
        to_go = math.log(last / (self._tol * abs(self._lows[-1]) or last))
        return to_go / max(math.log(first / last) / 2, math.log(second / last), 0.01)

    def _sample_share(self, spare_passes: float, n_blocks: int) -> float:
        """Return the share of the rows from which to estimate the blocks now, or 0 if that would not pay."""
        problem = self._problem
        n_waited = self._n_passes - self._blocks_pass
        if n_waited <= max(_MIN_PASSES_BETWEEN, self._blocks_pass // 2):
            return 0.0
        n_affordable = n_waited * (1 if self._factors else _FIRST_OVERSPENDING)
        budget = max(costs.NEGLIGIBLE, min(n_affordable, spare_passes / 2) * costs.pass_cost(problem))
        n_sampled = (budget / n_blocks - costs.factor_cost(problem.n_terms)) / costs.gram_row_cost(problem)
        if n_sampled < min(problem.n_rows, _MIN_SAMPLE_ROWS_PER_TERM * problem.n_terms):
            return 0.0
        share = min(1.0, n_sampled / problem.n_rows)
        has_changed = problem.loss.kind != SQUARED and self._lows[-1] < (1 - _SMALL_GAIN) * self._blocks_value
        has_changed &= n_blocks == problem.loss.n_scores  # a shared block is too rough for that to matter
        is_better = share > self._blocks_share and share >= min(1.0, 2 * self._blocks_share)
        return share if has_changed or is_better or n_blocks > len(self._factors) else 0.0

    def _adopt(self, sums: ObjectiveValue, curvature: Curvature) -> None:
        if curvature.diagonal:
            self._diagonal = sums.diagonal + self._floor
            self._by_diagonal = self._diagonal_preconditioner()
            self._next_diagonal = _DIAGONAL_INTERVAL * self._n_passes
        if sums.blocks.size:
            for block in sums.blocks:
                np.fill_diagonal(block, np.maximum(block.diagonal(), self._floor))
            self._factors = [Cholesky(block) for block in sums.blocks]
            self._scales = np.sqrt(sums.blocks[0].diagonal() / self._diagonal)
            self._blocks_pass = self._n_passes
            self._blocks_value = self._lows[-1]
            self._blocks_share = curvature.share
