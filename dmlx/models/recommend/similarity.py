"""Each row's most similar rows, as a sparse product that keeps only the top k.

A row is multiplied by the transposed matrix into one dense accumulator, which is then reduced to k entries. So memory
is linear in the number of rows, however popular an item or active a user. The time is the sum of the squared lengths
of the columns.
"""

from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, kernel, unsigned
from dmlx.models.neighbors.shortlist import NOBODY, empty_shortlists, offer
from dmlx.models.recommend.lists import Lists
from dmlx.models.recommend.sparse import Sparse, by_row, row_of

# An accumulator's cell has the sums over the columns that two rows share. Only `over_shared` needs the last two.
_PRODUCT, _COUNT, _OWN_SQUARES, _OTHER_SQUARES = range(4)
_NOISE = 1e-9


class Compared(NamedTuple):
    """similarity(a, b) = (a·b − offsets[a] offsets[b]) / √(squares[a] squares[b]) × n / (n + shrinkage)

    n is the number of columns that a and b share. With `over_shared`, the squares are summed over only those.
    """

    transposed: Sparse
    squares: np.ndarray
    offsets: np.ndarray
    shrinkage: float
    over_shared: bool


def row_moments(rows: np.ndarray, values: np.ndarray, n_rows: int) -> np.ndarray:
    """(2, rows): the sums of each row's entries and of their squares."""
    moments = np.zeros((2, n_rows))
    _add_moments(rows, values, *moments)
    return moments


def compared(transposed: Sparse, moments: np.ndarray, similarity: str, shrinkage: float, is_implicit: bool) -> Compared:
    """A missing rating is unknown, so Pearson's correlation skips it. A missing event is a zero, and counts.

    `transposed` may hold only some of the rows, and `moments` are of all.
    """
    sums, squares = moments
    is_pearson = similarity == "pearson"
    offsets = sums / np.sqrt(transposed.n_rows) if is_pearson and is_implicit else np.zeros(len(sums))
    centred = np.where(squares - offsets**2 > _NOISE * squares, squares - offsets**2, 0)
    return Compared(transposed, centred, offsets, float(shrinkage), is_pearson and not is_implicit)


def most_similar(
    matrix: Sparse, first: int, everyone: Compared, codes: np.ndarray, k: int, so_far: Lists | None = None
) -> Lists:
    """For the rows `codes`, which `matrix` holds from number `first` on. Only positive similarities are listed.

    `so_far` are the lists from among other rows than those of `everyone`.
    """
    keys, labels = empty_shortlists(len(codes), k, limit=0.0) if so_far is None else (-so_far[1], so_far[0].copy())
    cells = np.zeros((len(everyone.squares), 4 if everyone.over_shared else 2))
    _most_similar(matrix, first, everyone, codes, cells, keys, labels)
    return labels, -keys


def as_neighbors(lists: Lists, n_columns: int) -> Sparse:
    labels, scores = lists
    rows, places = np.nonzero(labels != NOBODY)
    entries = labels[rows, places].astype(np.int32), rows.astype(np.int32), scores[rows, places].astype(np.float32)
    return by_row(*entries, n_columns).transposed(len(labels))


@kernel(writes=("sums", "squares"))
def _add_moments(rows: np.ndarray, values: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> None:
    for entry in range(len(rows)):
        sums[unsigned(rows[entry])] += values[entry]
        squares[unsigned(rows[entry])] += np.float64(values[entry]) ** 2


@kernel(writes=("cells", "keys", "labels"))
def _most_similar(
    matrix: Sparse,
    first: int,
    everyone: Compared,
    codes: np.ndarray,
    cells: np.ndarray,
    keys: np.ndarray,
    labels: np.ndarray,
) -> None:
    for at in range(len(codes)):
        code, own_keys, own_labels = codes[at], keys[at], labels[at]
        columns, values = row_of(matrix, code - first)
        n_touched = _accumulate(columns, values, everyone, cells)
        cells[code] = 0
        if 2 * n_touched > len(cells):
            for other in range(len(cells)):
                _consider(code, other, everyone, cells[other], own_keys, own_labels)
            cells[:] = 0
        else:
            for column in columns:
                for other in row_of(everyone.transposed, column)[0]:
                    _consider(code, unsigned(other), everyone, cells[unsigned(other)], own_keys, own_labels)
                    cells[unsigned(other), _COUNT] = cells[unsigned(other), _PRODUCT] = 0
                    if everyone.over_shared:
                        cells[unsigned(other), _OWN_SQUARES] = cells[unsigned(other), _OTHER_SQUARES] = 0


@helper
def _accumulate(columns: np.ndarray, values: np.ndarray, everyone: Compared, cells: np.ndarray) -> int:
    n_touched = 0
    for at in range(len(columns)):
        value, (others, other_values) = np.float64(values[at]), row_of(everyone.transposed, columns[at])
        for entry in range(len(others)):
            cell, other_value = cells[unsigned(others[entry])], np.float64(other_values[entry])
            cell[_PRODUCT] += value * other_value
            cell[_COUNT] += 1
            if everyone.over_shared:
                cell[_OWN_SQUARES] += value * value
                cell[_OTHER_SQUARES] += other_value * other_value
        n_touched += len(others)
    return n_touched


@helper
def _consider(
    code: int, other: int, everyone: Compared, cell: np.ndarray, keys: np.ndarray, labels: np.ndarray
) -> None:
    if everyone.over_shared:
        squares = cell[_OWN_SQUARES] * cell[_OTHER_SQUARES]
    else:
        squares = everyone.squares[code] * everyone.squares[other]
    above = (cell[_PRODUCT] - everyone.offsets[code] * everyone.offsets[other]) * cell[_COUNT]
    below = cell[_COUNT] + everyone.shrinkage
    # Most rows fail this one test, which needs no root or division.
    if above * abs(above) > (keys[len(keys) - 1] * below) ** 2 * squares * (1 - _NOISE) and squares > 0:
        similarity = above / (below * np.sqrt(squares))
        if similarity > _NOISE:
            offer(keys, labels, -min(similarity, 1.0), np.int64(other))
