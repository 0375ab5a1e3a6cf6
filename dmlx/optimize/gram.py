"""Worker code: the Gram matrix Σᵢ wᵢ xᵢ xᵢᵀ of some rows, which is nearly all the cost of a Hessian.

With d dense terms and e sparse entries, a row costs d² / 2 + e d + e² / 2 multiplications. A few sparse terms are
faster as dense ones, whose products are vectorised.
"""

import numpy as np

from dmlx.jit import kernel, unsigned
from dmlx.optimize.lanes import N_LANES, aligned_empty
from dmlx.optimize.problem import Design
from dmlx.optimize.products import add_inner_products
from dmlx.optimize.rows import TILE_ROWS, ProblemRows, SparseTerms, convert_tiles, dense_terms, entry_value
from dmlx.sampling.streams import uniforms

_MAX_TILED_TERMS = 300  # for more dense terms, BLAS is faster
_TILED_CELLS = 2**16  # as float64, half of a core's second cache
_NARROW_CELLS = 2**12  # as float64, about a core's first cache
_MIN_TILED_ROWS = 256
_BLAS_ROWS = 2048
_MAX_COPIED_SHARE = 0.6  # of the rows: if more have weight, copying them out costs more than the others do
_SPARSE_PRODUCT_COST = 15  # in dense multiplications


def gram(rows: ProblemRows, design: Design, weights: np.ndarray, terms: np.ndarray, n_terms: int) -> np.ndarray:
    """Return the Gram matrix of the ascending `terms`, out of `n_terms`. Only its lower triangle is meaningful."""
    if np.count_nonzero(weights != 0) <= _MAX_COPIED_SHARE * len(weights):
        chosen = np.flatnonzero(weights)
        rows = rows.take(chosen)
        weights = weights[chosen]
    n_dense = int(np.searchsorted(terms, 1 + rows.tiles.shape[1]))
    has_sparse = n_dense < len(terms)
    positions = np.full(n_terms if has_sparse else 0, -1, np.int32)
    if has_sparse:
        positions[terms] = np.arange(len(terms))
    sums = np.zeros((len(terms), len(terms)))
    is_tiled = n_dense <= _MAX_TILED_TERMS
    if is_tiled:
        n_tiled = len(terms) if has_sparse and _are_faster_dense(rows, n_dense, len(terms)) else n_dense
        width = min(max(1, len(rows.tiles)), _chunk_tiles(n_tiled)) * TILE_ROWS + N_LANES  # an odd number of lines
        room = aligned_empty((1 + n_tiled, width))
        _add_dense_products(rows.tiles, rows.sparse, design, terms[:n_dense], positions, weights, room, sums)
        if n_tiled == len(terms):
            return sums
    roots = np.sqrt(weights)
    for place, chunk in rows.split(max(_MIN_TILED_ROWS, _TILED_CELLS // (1 + n_dense)) if is_tiled else _BLAS_ROWS):
        dense = dense_terms(chunk, design, terms[:n_dense], roots[place])
        if not is_tiled:
            sums[:n_dense, :n_dense] += dense @ dense.T
        if has_sparse:
            by_row = np.ascontiguousarray(dense.T)
            _add_sparse_products(by_row, chunk.sparse, positions, roots[place], sums)
    return sums


def _are_faster_dense(rows: ProblemRows, n_dense: int, n_terms: int) -> bool:
    n_entries = float(rows.sparse.starts[-1] - rows.sparse.starts[0]) / max(1, rows.n_rows)
    sparse_cost = _SPARSE_PRODUCT_COST * n_entries * (min(n_dense, N_LANES) + n_dense / N_LANES + n_entries / 2)
    return n_terms <= _MAX_TILED_TERMS and (n_terms**2 - n_dense**2) / 2 <= sparse_cost


def _chunk_tiles(n_dense: int) -> int:
    """Return how many tiles are converted before they are multiplied. Those of few terms stay in the first cache."""
    n_cells = _NARROW_CELLS if n_dense * _MIN_TILED_ROWS <= _NARROW_CELLS else _TILED_CELLS
    return max(_MIN_TILED_ROWS, n_cells // (1 + n_dense)) // TILE_ROWS


def sampled(weights: np.ndarray, share: float) -> np.ndarray:
    """Return weights that equal `weights` on average, with all but about this share of them set to 0.

    A row's chance follows its weight, since near an optimum a few rows can have most of the curvature.
    """
    if share >= 1 or not weights.any():
        return weights
    threshold = weights.mean() / share
    return np.maximum(weights, threshold) * (weights > threshold * uniforms(0, 0, len(weights)))


@kernel(writes=("room", "sums"))
def _add_dense_products(
    tiles: np.ndarray,
    sparse: SparseTerms,
    design: Design,
    terms: np.ndarray,
    positions: np.ndarray,
    weights: np.ndarray,
    room: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add to the dense terms' corner of `sums`. `room` takes one chunk: the roots of its weights, then its terms.

    If it has more rows than the dense `terms` need, the sparse terms are written out there, at their `positions`.
    """
    roots = room[0]
    dense = room[1:]
    n_tiles = len(roots) // TILE_ROWS
    for first in range(0, len(tiles), n_tiles):
        chunk = tiles[first : first + n_tiles]
        n_padded = len(chunk) * TILE_ROWS
        chunk_weights = weights[first * TILE_ROWS :][:n_padded]
        for row in range(len(chunk_weights)):
            roots[row] = np.sqrt(chunk_weights[row])
        for row in range(len(chunk_weights), n_padded):
            roots[row] = 0.0
        convert_tiles(chunk, design, terms, roots, dense)
        if len(dense) > len(terms):
            for position in range(len(terms), len(dense)):
                for row in range(n_padded):
                    dense[position, row] = 0.0
            starts = sparse.starts[first * TILE_ROWS :]
            for row in range(len(chunk_weights)):
                for entry in range(starts[row], starts[row + 1]):
                    position = positions[sparse.terms[unsigned(entry)]]
                    if position >= 0:
                        dense[unsigned(position), row] = roots[row] * entry_value(sparse, unsigned(entry))
        add_inner_products(dense, dense, n_padded, True, sums)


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
