"""Sparse matrices by row, built by counting sorts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlx.data.records import stored
from dmlx.data.sources import offsets_of
from dmlx.jit import helper, kernel, unsigned


@stored
class Sparse(NamedTuple):
    """Row r has the entries [starts[r], starts[r + 1]). A finished matrix has them by rising column."""

    starts: np.ndarray  # int64 (rows + 1,)
    columns: np.ndarray  # int32 (entries,)
    values: np.ndarray  # float32 (entries,), or empty if only the pattern matters

    @property
    def n_rows(self) -> int:
        return len(self.starts) - 1

    def row_of_entries(self, first: int = 0) -> np.ndarray:
        return np.repeat(np.arange(first, first + self.n_rows, dtype=np.int32), np.diff(self.starts))

    def rows(self, start: int, stop: int) -> "Sparse":
        entries = slice(self.starts[start], self.starts[stop])
        return Sparse(self.starts[start : stop + 1] - entries.start, self.columns[entries], self.values[entries])

    def transposed(self, n_columns: int) -> "Sparse":
        return by_row(self.columns, self.row_of_entries(), self.values, n_columns)

    def is_sound(self, n_rows: int, n_columns: int, has_values: bool = True) -> bool:
        """Whether the fields, perhaps from a file, make a matrix of this shape."""
        size = len(self.columns)
        forms = [(np.int64, (n_rows + 1,)), (np.int32, (size,)), (np.float32, (size * has_values,))]
        return (
            [(array.dtype, array.shape) for array in self] == forms
            and (self.starts[0], self.starts[-1]) == (0, size)
            and bool((self.starts[1:] >= self.starts[:-1]).all())
            and 0 <= self.columns.min(initial=0) <= self.columns.max(initial=0) < n_columns
        )


def by_row(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, n_rows: int) -> Sparse:
    """The entries grouped by row, and within a row in the order given."""
    matrix = Sparse(row_starts(rows, n_rows), np.empty_like(columns), np.empty_like(values))
    _place(rows, columns, values, matrix.starts.copy(), matrix.columns, matrix.values)
    return matrix


def stacked(parts: Sequence[Sparse]) -> Sparse:
    lengths, columns, values = zip(*((np.diff(part.starts), *part[1:]) for part in parts), strict=True)
    return Sparse(offsets_of(np.concatenate(lengths)), np.concatenate(columns), np.concatenate(values))


def without_repeats(matrix: Sparse, average: bool) -> Sparse:
    """Entries of one row and column, which must be adjacent, become their mean or their sum."""
    merged = Sparse(*map(np.copy, matrix))
    size = _merge_repeats(merged, average)
    return Sparse(merged.starts, merged.columns[:size], merged.values[:size])


def row_starts(rows: np.ndarray, n_rows: int) -> np.ndarray:
    counts = np.zeros(n_rows, np.int64)
    _count(rows, counts)
    return offsets_of(counts)


@kernel(writes=("counts",))
def _count(rows: np.ndarray, counts: np.ndarray) -> None:
    for row in rows:
        counts[unsigned(row)] += 1


@kernel(writes=("ends", "new_columns", "new_values"))
def _place(
    rows: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    ends: np.ndarray,
    new_columns: np.ndarray,
    new_values: np.ndarray,
) -> None:
    for entry in range(len(rows)):
        row = unsigned(rows[entry])
        place = unsigned(ends[row])
        ends[row] += 1
        new_columns[place], new_values[place] = columns[entry], values[entry]


@kernel(writes=("matrix",))
def _merge_repeats(matrix: Sparse, average: bool) -> int:
    starts, columns, values = matrix
    size, entry = 0, 0
    for row in range(1, len(starts)):
        while entry < starts[row]:
            first, total = entry, 0.0
            while entry < starts[row] and columns[entry] == columns[first]:
                entry, total = entry + 1, total + values[entry]
            columns[size], values[size] = columns[first], total / (entry - first) if average else total
            size += 1
        starts[row] = size
    return size


@helper
def row_of(matrix: Sparse, row: int) -> tuple[np.ndarray, np.ndarray]:
    """(columns, values)"""
    start, stop = matrix.starts[row], matrix.starts[row + 1]
    return matrix.columns[start:stop], matrix.values[start:stop]


@helper
def place_of(columns: np.ndarray, column: int) -> int:
    """Where `column` is in a row, or -1."""
    low, high = 0, len(columns)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if columns[middle] < column else (low, middle)
    return low if low < len(columns) and columns[low] == column else -1


def has_entries(matrix: Sparse, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """For each pair of a row and a column. Negative ones have none."""
    found = np.empty(len(rows), bool)
    _find(matrix, rows, columns, found)
    return found


@kernel(writes=("found",))
def _find(matrix: Sparse, rows: np.ndarray, columns: np.ndarray, found: np.ndarray) -> None:
    for at in range(len(rows)):
        found[at] = rows[at] >= 0 and place_of(row_of(matrix, rows[at])[0], columns[at]) >= 0
