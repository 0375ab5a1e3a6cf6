"""Worker code: the Gram matrix Σᵢ wᵢ xᵢ xᵢᵀ of some rows, which is nearly all the cost of a Hessian.

With d dense terms and e sparse entries, a row costs d² / 2 + e d + e² / 2 multiplications.
"""

from typing import Any

import numpy as np

from dmlx.jit import helper, kernel, unsigned
from dmlx.optimize.lanes import N_LANES, load, multiply_add, spread, total
from dmlx.optimize.problem import Design
from dmlx.optimize.rows import ProblemRows, SparseTerms, dense_terms, entry_value
from dmlx.sampling.streams import uniforms

Four = tuple[Any, Any, Any, Any]

_MAX_TILED_TERMS = 160  # for so few dense terms, BLAS spends longer on packing than on multiplying
_TILED_CELLS = 2**16  # as float64, half of a core's second cache
_BLAS_ROWS = 2048
_MAX_COPIED_SHARE = 0.6  # of the rows: if more have weight, copying them out costs more than the others do


def gram(rows: ProblemRows, design: Design, weights: np.ndarray, terms: np.ndarray, n_terms: int) -> np.ndarray:
    """Return the Gram matrix of the ascending `terms`, out of `n_terms`. Only its lower triangle is meaningful."""
    if np.count_nonzero(weights) <= _MAX_COPIED_SHARE * len(weights):
        chosen = np.flatnonzero(weights)
        rows = rows.take(chosen)
        weights = weights[chosen]
    n_dense = int(np.searchsorted(terms, 1 + rows.tiles.shape[1]))
    positions = np.full(n_terms, -1, np.int32)
    positions[terms] = np.arange(len(terms))
    roots = np.sqrt(weights)
    sums = np.zeros((len(terms), len(terms)))
    is_tiled = n_dense <= _MAX_TILED_TERMS
    for place, chunk in rows.split(_TILED_CELLS // (1 + n_dense) if is_tiled else _BLAS_ROWS):
        dense = dense_terms(chunk, design, terms[:n_dense], roots[place])
        if is_tiled:
            _add_dense_products(dense, sums)
        else:
            sums[:n_dense, :n_dense] += dense @ dense.T
        if n_dense < len(terms):
            by_row = np.ascontiguousarray(dense.T)
            _add_sparse_products(by_row, chunk.sparse, positions, roots[place], sums)
    return sums


def sampled(weights: np.ndarray, share: float) -> np.ndarray:
    """Return weights that equal `weights` on average, with all but about this share of them set to 0.

    A row's chance follows its weight, since near an optimum a few rows can have most of the curvature.
    """
    if share >= 1 or not weights.any():
        return weights
    threshold = weights.mean() / share
    return np.maximum(weights, threshold) * (weights > threshold * uniforms(0, 0, len(weights)))


@kernel(writes=("sums",))
def _add_dense_products(dense: np.ndarray, sums: np.ndarray) -> None:
    """Add to `sums` in squares of 4 × 4 terms, whose sums stay in registers while the rows go by."""
    for top in range(0, len(dense), 4):
        for left in range(0, top + 1, 4):
            down = _four_terms(dense, top)
            across = _four_terms(dense, left)
            first = second = third = fourth = (spread(0.0), spread(0.0), spread(0.0), spread(0.0))
            for row in range(0, dense.shape[1], N_LANES):
                values = (load(across[0], row), load(across[1], row), load(across[2], row), load(across[3], row))
                first = _plus(first, load(down[0], row), values)
                second = _plus(second, load(down[1], row), values)
                third = _plus(third, load(down[2], row), values)
                fourth = _plus(fourth, load(down[3], row), values)
            totals = (_totals(first), _totals(second), _totals(third), _totals(fourth))
            for term in range(min(4, len(dense) - top)):
                for other in range(min(4, len(dense) - left)):
                    sums[top + term, left + other] += totals[term][other]


@helper
def _four_terms(dense: np.ndarray, first: int) -> tuple[np.ndarray, ...]:
    """Return four terms from `first` on. Past the end, the last term repeats."""
    last = len(dense) - 1
    return dense[first], dense[min(first + 1, last)], dense[min(first + 2, last)], dense[min(first + 3, last)]


@helper
def _plus(sums: Four, by: Any, values: Four) -> Four:
    return (
        multiply_add(by, values[0], sums[0]),
        multiply_add(by, values[1], sums[1]),
        multiply_add(by, values[2], sums[2]),
        multiply_add(by, values[3], sums[3]),
    )


@helper
def _totals(sums: Four) -> Four:
    return total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])


@kernel(writes=("sums",))
def _add_sparse_products(
    dense: np.ndarray, sparse: SparseTerms, positions: np.ndarray, roots: np.ndarray, sums: np.ndarray
) -> None:
    """Add to the sparse terms' rows of `sums`. `dense` is (rows, terms), and already times the weights' `roots`."""
    for row in range(len(roots)):
        for entry in range(sparse.starts[row], sparse.starts[row + 1]):
            position = positions[sparse.terms[unsigned(entry)]]
            if position < 0:
                continue
            out = sums[unsigned(position)]
            scaled = roots[row] * entry_value(sparse, unsigned(entry))
            for term in range(dense.shape[1]):
                out[term] += scaled * dense[row, term]
            weighted = scaled * roots[row]
            for earlier in range(sparse.starts[row], entry + 1):  # a row's terms ascend
                other = positions[sparse.terms[unsigned(earlier)]]
                if other >= 0:
                    out[unsigned(other)] += weighted * entry_value(sparse, unsigned(earlier))
