"""The objective and its derivatives, from one pass over the rows.

Each block gives sums, which merge in the engine's fixed tree. With d dense terms and c categorical columns, a row costs
about 4 (d + c) operations a score for the gradient, and (d + c)² for each pair of coupled scores for the Hessian. Dense
terms go through BLAS a chunk at a time. Levels stay codes.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.jit import kernel
from dmlx.optimize.gram import gram
from dmlx.optimize.losses import SOFTMAX, CompiledLoss, Derivatives, differentiate
from dmlx.optimize.problem import Design, Problem, Rows, chunks

Curvature = Literal["none", "diagonal", "full"]

_MOST_INLINE_BYTES = 2**16


class Sums(NamedTuple):
    value: float
    gradient: np.ndarray  # (scores, terms)
    # Empty, or the Hessian's diagonal like `gradient`, or its blocks: (blocks, coupled scores × terms, the same).
    curvature: np.ndarray


@dataclass
class Objective:
    """The smooth part of a problem: its mean loss and its L2 penalty."""

    problem: Problem
    blocks: engine.Blocks  # of `Rows`

    def __call__(self, point: np.ndarray, curvature: Curvature = "none") -> Sums:
        problem = self.problem
        value, gradient, second = Sums._make(part / problem.total_weight for part in self._pass(point, curvature))
        if curvature == "diagonal":
            second += problem.l2
        elif curvature == "full":
            diagonal = np.arange(second.shape[1])
            second[:, diagonal, diagonal] += np.tile(problem.l2, problem.loss.n_coupled)
            if problem.rounding_directions is not None:
                projection = problem.rounding_directions.T @ problem.rounding_directions
                second += np.kron(np.eye(problem.loss.n_coupled), projection)
        return Sums(value + problem.ridge(point), gradient + problem.ridge_gradient(point), second)

    def _pass(self, point: np.ndarray, curvature: Curvature) -> Sums:
        sums = self.blocks.map(_block_sums, shipped(point), self.problem.design, self.problem.loss, curvature)
        return engine.compute_one(sums.reduce("linear-pass", engine.add))


def shipped(point: np.ndarray) -> np.ndarray | engine.Task:
    """`point` as an argument of many tasks."""
    return point if point.nbytes <= _MOST_INLINE_BYTES else engine.broadcast("linear-weights", point)


def chunk_scores(chunk: Rows, point: np.ndarray) -> np.ndarray:
    """(rows, scores)"""
    scores = chunk.values.T @ point[:, : len(chunk.values)].T
    if chunk.active.size:
        _gather_levels(chunk.active, point, scores)
    return scores


def _block_sums(rows: Rows, point: np.ndarray, design: Design, loss: CompiledLoss, curvature: Curvature) -> Sums:
    n_terms, n_coupled = point.shape[1], loss.n_coupled
    full = (loss.n_scores // n_coupled, n_coupled, n_terms, n_coupled, n_terms)
    value, gradient = 0.0, np.zeros(point.shape)
    second = np.zeros({"none": (0,), "diagonal": point.shape, "full": full}[curvature])
    for chunk in chunks(rows, design):
        found = differentiate(loss, chunk_scores(chunk, point), chunk.targets, chunk.weights)
        value += found.value
        _add_products(chunk, found.gradients, gradient)
        if curvature == "diagonal":
            _add_products(chunk._replace(values=np.square(chunk.values)), _own_curvatures(loss, found), second)
        elif curvature == "full":
            _add_hessian(chunk, loss, found, second)
    if curvature == "full":
        second = second.reshape(-1, n_coupled * n_terms, n_coupled * n_terms)
    return Sums(value, gradient, second)


def _add_products(chunk: Rows, by_row: np.ndarray, sums: np.ndarray) -> None:
    sums[:, : len(chunk.values)] += (chunk.values @ by_row).T
    if chunk.active.size:
        _scatter_levels(chunk.active, by_row, sums)


def _own_curvatures(loss: CompiledLoss, found: Derivatives) -> np.ndarray:
    """Each score's second derivative by itself."""
    shares = found.hessians
    return shares * (1 - shares / shares.sum(axis=1, keepdims=True)) if loss.kind == SOFTMAX else shares


def _add_hessian(chunk: Rows, loss: CompiledLoss, found: Derivatives, hessian: np.ndarray) -> None:
    """Under softmax only the blocks on and below the diagonal are filled."""
    own = np.ascontiguousarray(_own_curvatures(loss, found).T)
    for score in range(loss.n_scores):
        block, place = divmod(score, loss.n_coupled)
        hessian[block, place, :, place] += gram(chunk, own[score], hessian.shape[-1])
    if loss.kind == SOFTMAX:
        roots = np.ascontiguousarray(found.hessians.T) / np.sqrt(found.hessians.sum(axis=1))
        for first, second in zip(*np.tril_indices(loss.n_scores, -1), strict=True):
            hessian[0, first, :, second] -= gram(chunk, roots[first] * roots[second], hessian.shape[-1])


@kernel(writes=("scores",))
def _gather_levels(active: np.ndarray, point: np.ndarray, scores: np.ndarray) -> None:
    for score in range(len(point)):
        for row in range(len(active)):
            for level in active[row]:
                if level >= 0:
                    scores[row, score] += point[score, level + 1]


@kernel(writes=("sums",))
def _scatter_levels(active: np.ndarray, by_row: np.ndarray, sums: np.ndarray) -> None:
    for score in range(len(sums)):
        for row in range(len(active)):
            for level in active[row]:
                if level >= 0:
                    sums[score, level + 1] += by_row[row, score]
