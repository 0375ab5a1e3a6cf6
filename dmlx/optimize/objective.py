"""The objective and its derivatives, from one pass over the rows.

The workers sum over their blocks, and the caller adds the penalty. With d dense terms and c categorical columns, a row
costs about 4 (d + c) operations per score for the gradient, and (d + c)² per pair of coupled scores for the Hessian.
Dense terms go through BLAS a chunk at a time, and levels stay codes. A partition sends back one gradient or Hessian.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.jit import kernel, reordering_helper
from dmlx.optimize.losses import SOFTMAX, CompiledLoss, Derivatives, differentiate
from dmlx.optimize.problem import Design, Problem, ProblemRows, chunk_scores, chunks

Curvature = Literal["none", "diagonal", "full"]
Four = tuple[float, float, float, float]

_MAX_TILED_TERMS = 80  # for so few dense terms, BLAS spends longer on packing than on multiplying


class ObjectiveValue(NamedTuple):
    """The objective at one point with its derivatives, or some rows' part of those."""

    value: float
    gradient: np.ndarray  # (scores, terms)
    # Empty, or the Hessian's diagonal like `gradient`, or its blocks: (blocks, coupled scores × terms, the same).
    curvature: np.ndarray


@dataclass
class Objective:
    """The smooth part of a problem: its mean loss and its L2 penalty. Each call is one pass."""

    problem: Problem
    rows: engine.Blocks  # of `ProblemRows`
    reports_loss: bool = False
    _n_passes: int = 0
    _lowest: float = math.inf

    def __call__(self, point: np.ndarray, curvature: Curvature = "none") -> ObjectiveValue:
        problem = self.problem
        reduction = engine.Reduction("linear-pass", _block_sums)
        sums = self.rows.aggregate(reduction, point, problem.design, problem.loss, curvature)
        mean_loss, gradient, hessian = (part / problem.total_weight for part in sums)
        if curvature == "diagonal":
            hessian += problem.l2
        elif curvature == "full":
            _add_ridge_hessian(problem, hessian)
        value = mean_loss + problem.ridge(point)
        if self.reports_loss:
            self._report(value + problem.lasso(point))
        return ObjectiveValue(value, gradient + problem.ridge_gradient(point), hessian)

    def _report(self, value: float) -> None:
        """Report the lowest objective so far, since a line search also tries points that it rejects."""
        self._lowest = min(self._lowest, value)
        engine.report_point("training loss", self._n_passes, self.problem.reported(self._lowest))
        self._n_passes += 1


def _add_ridge_hessian(problem: Problem, hessian: np.ndarray) -> None:
    diagonal = np.arange(hessian.shape[1])
    hessian[:, diagonal, diagonal] += np.tile(problem.l2, problem.loss.n_coupled)
    if problem.rounding_directions is not None:
        projection = problem.rounding_directions.T @ problem.rounding_directions
        hessian += np.kron(np.eye(problem.loss.n_coupled), projection)


def _block_sums(
    rows: ProblemRows, point: np.ndarray, design: Design, loss: CompiledLoss, curvature: Curvature
) -> ObjectiveValue:
    """Worker code: return the weighted sum of one block's losses, and its derivatives."""
    n_terms = point.shape[1]
    n_coupled = loss.n_coupled
    full_shape = (loss.n_scores // n_coupled, n_coupled, n_terms, n_coupled, n_terms)
    value = 0.0
    gradient = np.zeros(point.shape)
    hessian = np.zeros({"none": (0,), "diagonal": point.shape, "full": full_shape}[curvature])
    for chunk in chunks(rows, design):
        derivatives = differentiate(loss, chunk_scores(chunk, point), chunk.targets, chunk.weights)
        value += derivatives.value
        _add_products(chunk, derivatives.gradients, gradient)
        if curvature == "diagonal":
            squares = chunk._replace(values=np.square(chunk.values))
            _add_products(squares, _second_derivatives(loss, derivatives), hessian)
        elif curvature == "full":
            _add_hessian(chunk, loss, derivatives, hessian)
    if curvature == "full":
        hessian = hessian.reshape(-1, n_coupled * n_terms, n_coupled * n_terms)
    return ObjectiveValue(value, gradient, hessian)


def _add_products(chunk: ProblemRows, factors: np.ndarray, sums: np.ndarray) -> None:
    """Add Σᵢ factorsᵢ xᵢ to `sums`. `factors` has the shape (rows, scores)."""
    sums[:, : len(chunk.values)] += (chunk.values @ factors).T
    if chunk.active.size:
        _scatter_levels(chunk.active, factors, sums)


@kernel(writes=("sums",))
def _scatter_levels(active: np.ndarray, factors: np.ndarray, sums: np.ndarray) -> None:
    for score in range(len(sums)):
        for row in range(len(active)):
            for level in active[row]:
                if level >= 0:
                    sums[score, level + 1] += factors[row, score]


def _second_derivatives(loss: CompiledLoss, derivatives: Derivatives) -> np.ndarray:
    """Return each row's second derivative by each single score."""
    hessians = derivatives.hessians
    return hessians * (1 - hessians / hessians.sum(axis=1, keepdims=True)) if loss.kind == SOFTMAX else hessians


def _add_hessian(chunk: ProblemRows, loss: CompiledLoss, derivatives: Derivatives, hessian: np.ndarray) -> None:
    """Add the chunk's Hessian. Under softmax, only the pairs of scores on and below the diagonal are filled."""
    n_terms = hessian.shape[-1]
    by_score = np.ascontiguousarray(_second_derivatives(loss, derivatives).T)
    for score in range(loss.n_scores):
        block, index = divmod(score, loss.n_coupled)
        hessian[block, index, :, index] += _gram(chunk, by_score[score], n_terms)
    if loss.kind == SOFTMAX:
        roots = np.ascontiguousarray(derivatives.hessians.T) / np.sqrt(derivatives.hessians.sum(axis=1))
        for first, second in zip(*np.tril_indices(loss.n_scores, -1), strict=True):
            hessian[0, first, :, second] -= _gram(chunk, roots[first] * roots[second], n_terms)


def _gram(chunk: ProblemRows, weights: np.ndarray, n_terms: int) -> np.ndarray:
    """Return Σᵢ weightsᵢ xᵢ xᵢᵀ, which is most of the cost of a Hessian."""
    n_dense = len(chunk.values)
    sums = np.zeros((n_terms, n_terms))
    if n_terms > n_dense:
        _add_level_products(chunk.values, chunk.active, weights, sums)
        sums[:n_dense, n_dense:] = sums[n_dense:, :n_dense].T
    if n_dense <= _MAX_TILED_TERMS:
        _fill_dense_products(chunk.values, weights, sums)
    else:
        # Under the squared hinge, only the rows inside the margin have any curvature.
        curved = slice(None) if weights.all() else weights > 0
        scaled = chunk.values[:, curved] * np.sqrt(weights[curved])
        sums[:n_dense, :n_dense] = scaled @ scaled.T
    return sums


@kernel(writes=("sums",), reorder_sums=True)
def _fill_dense_products(dense: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Fill the dense terms' part of `sums` in tiles of 4 × 4, whose sums stay in registers while the rows go by."""
    last = len(dense) - 1
    for top in range(0, len(dense), 4):
        for left in range(0, top + 1, 4):
            down, across = _four_terms(dense, top), _four_terms(dense, left)
            first = second = third = fourth = (0.0, 0.0, 0.0, 0.0)
            for row in range(len(weights)):
                weight, values = weights[row], (across[0][row], across[1][row], across[2][row], across[3][row])
                first = _plus(first, weight * down[0][row], values)
                second = _plus(second, weight * down[1][row], values)
                third = _plus(third, weight * down[2][row], values)
                fourth = _plus(fourth, weight * down[3][row], values)
            for term, tile_row in enumerate((first, second, third, fourth)):
                for other in range(4):
                    one, another = min(top + term, last), min(left + other, last)
                    sums[one, another] = sums[another, one] = tile_row[other]


@reordering_helper
def _four_terms(dense: np.ndarray, first: int) -> tuple[np.ndarray, ...]:
    """Return four terms from `first` on. Past the end, the last term repeats."""
    last = len(dense) - 1
    return dense[first], dense[min(first + 1, last)], dense[min(first + 2, last)], dense[min(first + 3, last)]


@reordering_helper
def _plus(sums: Four, by: float, values: Four) -> Four:
    return sums[0] + by * values[0], sums[1] + by * values[1], sums[2] + by * values[2], sums[3] + by * values[3]


@kernel(writes=("sums",))
def _add_level_products(dense: np.ndarray, active: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Fill the rows of `sums` that belong to levels."""
    for row in range(len(active)):
        for level in active[row]:
            if level >= 0 and weights[row] > 0:
                out = sums[level + 1]
                for term in range(len(dense)):
                    out[term] += weights[row] * dense[term, row]
                for other in active[row]:
                    if other >= 0:
                        out[other + 1] += weights[row]
