"""The objective and its derivatives, from one pass over the rows.

The workers sum over their blocks, and the caller adds the penalty. A partition sends back one gradient, and whatever
was asked for of the Hessian. `costs` estimates what each kind of pass takes.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.optimize.gradients import add_gradient, weighted_squares
from dmlx.optimize.gram import gram, sampled
from dmlx.optimize.losses import SOFTMAX, SQUARED, CompiledLoss
from dmlx.optimize.problem import Design, Problem
from dmlx.optimize.rows import ProblemRows

_MAX_KEPT_DERIVATIVES = 2**20  # rows × scores whose second derivatives a task holds at once


class Curvature(NamedTuple):
    """What a pass measures of the Hessian."""

    diagonal: bool = False
    # "coupled" is the Hessian itself. "by score" leaves out what softmax has between different scores, and "pooled" is
    # the mean of those blocks.
    blocks: Literal["none", "coupled", "by score", "pooled"] = "none"
    terms: np.ndarray | None = None  # the ascending terms that the blocks cover; None means all
    share: float = 1.0  # of the rows, from which the blocks are estimated; it must be 1 where scores are coupled


NO_CURVATURE = Curvature()
DIAGONAL = Curvature(diagonal=True)
HESSIAN = Curvature(blocks="coupled")


class ObjectiveValue(NamedTuple):
    """The objective at one point with its derivatives, or some rows' part of those."""

    value: float
    gradient: np.ndarray  # (scores, terms)
    diagonal: np.ndarray  # empty, or the Hessian's diagonal, like `gradient`
    blocks: np.ndarray  # empty, or (blocks, scores in a block × terms, the same), with only the lower triangles filled


@dataclass
class Objective:
    """The smooth part of a problem: its mean loss and its L2 penalty. Each call is one pass."""

    problem: Problem
    rows: engine.Blocks  # of `ProblemRows`
    reports_loss: bool = False
    gram: np.ndarray | None = None  # of least squares, once a pass has summed its whole Hessian
    _n_passes: int = 0
    _lowest: float = math.inf

    def __call__(self, point: np.ndarray, curvature: Curvature = NO_CURVATURE) -> ObjectiveValue:
        return self.with_penalty(self.sums(point, curvature), point, curvature)

    def sums(self, point: np.ndarray, curvature: Curvature) -> ObjectiveValue:
        """Make the pass, and return its sums over the rows, which no penalty has a part in."""
        reduction = engine.Reduction("linear-pass", _block_sums)
        sums = self.rows.aggregate(reduction, point, self.problem.design, self.problem.loss, curvature)
        if self.problem.loss.kind == SQUARED and curvature.share == 1 and sums.blocks.size == point.size**2:
            self.gram = sums.blocks[0]
        return sums

    def with_penalty(self, sums: ObjectiveValue, point: np.ndarray, curvature: Curvature) -> ObjectiveValue:
        """Return the objective, given the `sums` for the same arguments."""
        problem = self.problem
        gradient, diagonal, blocks = (part / problem.total_weight for part in sums[1:])
        if diagonal.size:
            diagonal += problem.l2
        if blocks.size:
            terms = slice(None) if curvature.terms is None else curvature.terms
            if curvature.share < 1:
                _allow_for_sampling(problem, terms, curvature.share, blocks)
            _add_ridge_hessian(problem, terms, blocks)
        value = sums.value / problem.total_weight + problem.ridge(point)
        if self.reports_loss:
            self._report(value + problem.lasso(point))
        return ObjectiveValue(value, gradient + problem.ridge_gradient(point), diagonal, blocks)

    def _report(self, value: float) -> None:
        """Report the lowest objective so far, since a line search also tries points that it rejects."""
        self._lowest = min(self._lowest, value)
        engine.report_point("training loss", self._n_passes, self.problem.reported(self._lowest))
        self._n_passes += 1


def _allow_for_sampling(problem: Problem, terms: np.ndarray | slice, share: float, blocks: np.ndarray) -> None:
    """Add curvature to the diagonal for what a sample may have missed, which would make steps far too long.

    That is the few rows in which a term is large, or in which it differs from another rare term.
    """
    mean_squares = problem.mean_squares[terms]
    n_sampled = np.maximum(share * problem.n_rows * problem.nonzero_shares[terms], 1.0)
    for block in blocks:
        diagonal = block.diagonal()
        expected = mean_squares * (diagonal.sum() / mean_squares.sum())
        np.fill_diagonal(block, diagonal + (1 - share) * np.maximum(expected / 4 - diagonal, expected / n_sampled))


def _add_ridge_hessian(problem: Problem, terms: np.ndarray | slice, blocks: np.ndarray) -> None:
    l2 = problem.l2[terms]
    n_coupled = blocks.shape[1] // len(l2)
    np.einsum("bii->bi", blocks)[:] += np.concatenate([l2] * n_coupled)
    if problem.rounding_directions is not None:
        directions = problem.rounding_directions[:, terms]
        blocks += np.kron(np.eye(n_coupled), directions.T @ directions)


def _block_sums(
    rows: ProblemRows, point: np.ndarray, design: Design, loss: CompiledLoss, curvature: Curvature
) -> ObjectiveValue:
    """Worker code: return the weighted sum of one block's losses, and its derivatives."""
    n_scores, n_terms = point.shape
    gradient = np.zeros(point.shape)
    nothing = np.empty(0)
    if not curvature.diagonal and curvature.blocks == "none":
        return ObjectiveValue(add_gradient(rows, point, design, loss, gradient, nothing), gradient, nothing, nothing)

    terms = np.arange(n_terms) if curvature.terms is None else curvature.terms
    n_coupled = loss.n_coupled if curvature.blocks == "coupled" else 1
    n_blocks = {"none": 0, "pooled": 1}.get(curvature.blocks, n_scores // n_coupled)
    diagonal = np.zeros(point.shape) if curvature.diagonal else nothing
    blocks = np.zeros((n_blocks, n_coupled, len(terms), n_coupled, len(terms)))
    value = 0.0
    for _, part in rows.split(_MAX_KEPT_DERIVATIVES // n_scores):
        hessians = np.empty((n_scores, part.n_rows))
        value += add_gradient(part, point, design, loss, gradient, hessians)
        by_score = hessians * (1 - hessians / hessians.sum(axis=0)) if loss.kind == SOFTMAX else hessians
        if curvature.diagonal:
            diagonal += weighted_squares(part, design, by_score, n_terms)
        if curvature.blocks == "pooled":
            by_score = by_score.mean(axis=0, keepdims=True)
        for score in range(n_blocks * n_coupled):
            block, index = divmod(score, n_coupled)
            weights = sampled(by_score[score], curvature.share)
            blocks[block, index, :, index] += gram(part, design, weights, terms, n_terms)
        if n_coupled > 1:
            _subtract_coupling(part, design, hessians, terms, n_terms, blocks[0])
    size = n_coupled * len(terms)
    return ObjectiveValue(value, gradient, diagonal, blocks.reshape(n_blocks, size, size))


def _subtract_coupling(
    rows: ProblemRows, design: Design, shares: np.ndarray, terms: np.ndarray, n_terms: int, hessian: np.ndarray
) -> None:
    """Complete softmax's Hessian below its diagonal, given each row's weight × probability of each class."""
    roots = shares / np.sqrt(shares.sum(axis=0))
    for first in range(len(shares)):
        for second in range(first):
            hessian[first, :, second] -= symmetric(gram(rows, design, roots[first] * roots[second], terms, n_terms))


def symmetric(lower: np.ndarray) -> np.ndarray:
    """Return the symmetric matrix that has this lower triangle."""
    return np.where(np.tri(len(lower), dtype=bool), lower, lower.T)
