"""Products of matrices that have few rows and many columns, in squares whose sums stay in registers.

At these shapes BLAS spends as long on packing as on multiplying. Each matrix must have room for its columns
to be rounded up to a multiple of 32. Only compiled code can call these.
"""

from typing import Any

import numpy as np

from dmlx.jit import helper, subroutine
from dmlx.optimize.lanes import N_LANES, load, spread
from dmlx.simd import multiply_add, reduce_sum, store

Four = tuple[Any, Any, Any, Any]


@subroutine
def add_inner_products(left: np.ndarray, right: np.ndarray, n_columns: int, is_lower: bool, sums: np.ndarray) -> None:
    """Add ``left @ right.T``, over so many columns, to the corner of `sums`. `is_lower` skips the upper triangle."""
    for top in range(0, len(left), 4):
        for start in range(0, top + 1 if is_lower else len(right), 4):
            down = _four_rows(left, top)
            across = _four_rows(right, start)
            first = second = third = fourth = _zeros()
            for at in range(0, n_columns, N_LANES):
                values = (load(across[0], at), load(across[1], at), load(across[2], at), load(across[3], at))
                first = _plus(first, load(down[0], at), values)
                second = _plus(second, load(down[1], at), values)
                third = _plus(third, load(down[2], at), values)
                fourth = _plus(fourth, load(down[3], at), values)
            totals = (_totals(first), _totals(second), _totals(third), _totals(fourth))
            for row in range(min(4, len(left) - top)):
                for column in range(min(4, len(right) - start)):
                    sums[top + row, start + column] += totals[row][column]


@subroutine
def fill_combinations(weights: np.ndarray, values: np.ndarray, n_columns: int, out: np.ndarray) -> None:
    """Set `out` to ``weights[:, : len(values)] @ values``, over so many columns."""
    for at in range(0, n_columns, 4 * N_LANES):
        for top in range(0, len(out), 4):
            down = _four_rows(weights, top)
            first = second = third = fourth = _zeros()
            for row in range(len(values)):
                source = values[row]
                group = (
                    load(source, at),
                    load(source, at + N_LANES),
                    load(source, at + 2 * N_LANES),
                    load(source, at + 3 * N_LANES),
                )
                first = _plus(first, spread(down[0][row]), group)
                second = _plus(second, spread(down[1][row]), group)
                third = _plus(third, spread(down[2][row]), group)
                fourth = _plus(fourth, spread(down[3][row]), group)
            targets = _four_rows(out, top)
            _store(targets[0], at, first)
            _store(targets[1], at, second)
            _store(targets[2], at, third)
            _store(targets[3], at, fourth)


@helper
def _zeros() -> Four:
    return spread(0.0), spread(0.0), spread(0.0), spread(0.0)


@helper
def _store(target: np.ndarray, at: int, vectors: Four) -> None:
    store(target, at, vectors[0])
    store(target, at + N_LANES, vectors[1])
    store(target, at + 2 * N_LANES, vectors[2])
    store(target, at + 3 * N_LANES, vectors[3])


@helper
def _four_rows(matrix: np.ndarray, first: int) -> tuple[np.ndarray, ...]:
    """Return four rows from `first` on. Past the end, the last row repeats."""
    last = len(matrix) - 1
    return matrix[first], matrix[min(first + 1, last)], matrix[min(first + 2, last)], matrix[min(first + 3, last)]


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
    return reduce_sum(sums[0]), reduce_sum(sums[1]), reduce_sum(sums[2]), reduce_sum(sums[3])
