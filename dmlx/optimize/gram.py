"""Worker code: the Gram matrix Σᵢ wᵢ xᵢ xᵢᵀ of some rows, which is nearly all the cost of a Hessian.

With d dense terms and e sparse entries, a row costs d² / 2 + e d + e² / 2 multiplications.
"""

import numpy as np

from dmlx.jit import kernel, unsigned
from dmlx.optimize.problem import Design
from dmlx.optimize.products import add_inner_products
from dmlx.optimize.rows import ProblemRows, SparseTerms, dense_terms, entry_value
from dmlx.sampling.streams import uniforms

_MAX_TILED_TERMS = 300  # for more dense terms, BLAS is faster
_TILED_CELLS = 2**16  # as float64, half of a core's second cache
_MIN_TILED_ROWS = 256
_BLAS_ROWS = 2048
_MAX_COPIED_SHARE = 0.6  # of the rows: if more have weight, copying them out costs more than the others do


def gram(rows: ProblemRows, design: Design, weights: np.ndarray, terms: np.ndarray, n_terms: int) -> np.ndarray:
    """Return the Gram matrix of the ascending `terms`, out of `n_terms`. Only its lower triangle is meaningful."""
    if np.count_nonzero(weights) <= _MAX_COPIED_SHARE * len(weights):
        chosen = np.flatnonzero(weights)
        rows = rows.take(chosen)
        weights = weights[chosen]
    n_dense = int(np.searchsorted(terms, 1 + rows.tiles.shape[1]))
    has_sparse = n_dense < len(terms)
    positions = np.full(n_terms if has_sparse else 0, -1, np.int32)
    if has_sparse:
        positions[terms] = np.arange(len(terms))
    roots = np.sqrt(weights)
    sums = np.zeros((len(terms), len(terms)))
    is_tiled = n_dense <= _MAX_TILED_TERMS
    for place, chunk in rows.split(max(_MIN_TILED_ROWS, _TILED_CELLS // (1 + n_dense)) if is_tiled else _BLAS_ROWS):
        dense = dense_terms(chunk, design, terms[:n_dense], roots[place])
        if is_tiled:
            _add_dense_products(dense, sums)
        else:
            sums[:n_dense, :n_dense] += dense @ dense.T
        if has_sparse:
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
    add_inner_products(dense, dense, dense.shape[1], True, sums)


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
