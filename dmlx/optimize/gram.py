"""Σ weight × x xᵀ over some rows, which is most of the cost of a Hessian."""

import numpy as np

from dmlx.jit import kernel, reordering_helper
from dmlx.optimize.problem import Rows

_MOST_TILED = 80  # for fewer dense terms than this, BLAS spends longer on packing than on multiplying

Four = tuple[float, float, float, float]


def gram(chunk: Rows, weights: np.ndarray, n_terms: int) -> np.ndarray:
    """(terms, terms)"""
    n_dense, sums = len(chunk.values), np.zeros((n_terms, n_terms))
    if n_terms > n_dense:
        _add_level_products(chunk.values, chunk.active, weights, sums)
        sums[:n_dense, n_dense:] = sums[n_dense:, :n_dense].T
    if n_dense <= _MOST_TILED:
        _fill_dense_products(chunk.values, weights, sums)
    else:
        bent = slice(None) if weights.all() else weights > 0  # under the squared hinge, only rows inside the margin
        scaled = chunk.values[:, bent] * np.sqrt(weights[bent])
        sums[:n_dense, :n_dense] = scaled @ scaled.T
    return sums


@kernel(writes=("sums",), reorder_sums=True)
def _fill_dense_products(dense: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """In tiles of 4 × 4 terms, whose sums stay in registers while the rows go by."""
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
            for term, found in enumerate((first, second, third, fourth)):
                for other in range(4):
                    one, another = min(top + term, last), min(left + other, last)
                    sums[one, another] = sums[another, one] = found[other]


@reordering_helper
def _four_terms(dense: np.ndarray, first: int) -> tuple[np.ndarray, ...]:
    """Past the end, the last term repeats."""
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
