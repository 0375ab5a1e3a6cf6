"""Sparse matrices in compressed sparse row (CSR) form, which compiled code can take as they are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlx.data.records import stored
from dmlx.data.sources import offsets_of
from dmlx.jit import helper, kernel, unsigned


@stored
class Sparse(NamedTuple):
    """Row r has the entries from ``starts[r]`` up to ``starts[r + 1]``. A finished matrix sorts them by column."""

    starts: np.ndarray  # int64 (rows + 1,)
    columns: np.ndarray  # int32 (entries,)
    values: np.ndarray  # float32 (entries,), or empty if only the pattern matters

    @property
    def n_rows(self) -> int:
        return len(self.starts) - 1

    def row_of_entries(self, first: int = 0) -> np.ndarray:
        """Return each entry's row number, with the rows counted from `first`."""
        return np.repeat(np.arange(first, first + self.n_rows, dtype=np.int32), np.diff(self.starts))

    def rows(self, start: int, stop: int) -> "Sparse":
        entries = slice(self.starts[start], self.starts[stop])
        return Sparse(self.starts[start : stop + 1] - entries.start, self.columns[entries], self.values[entries])

    def take(self, rows: np.ndarray) -> "Sparse":
        """Return the matrix of the given rows, in that order."""
        lengths = self.starts[rows + 1] - self.starts[rows]
        starts = offsets_of(lengths)
        entries = np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], lengths)
        values = self.values[entries] if len(self.values) else np.empty(0, np.float32)
        return Sparse(starts, self.columns[entries], values)

    def transposed(self, n_columns: int) -> "Sparse":
        return from_entries(self.columns, self.row_of_entries(), self.values, n_columns)

    def is_sound(self, n_rows: int, n_columns: int, has_values: bool = True) -> bool:
        """Return whether the fields, perhaps from a file, make a matrix of this shape."""
        size = len(self.columns)
        forms = [(np.int64, (n_rows + 1,)), (np.int32, (size,)), (np.float32, (size if has_values else 0,))]
        return (
            [(array.dtype, array.shape) for array in self] == forms
            and (self.starts[0], self.starts[-1]) == (0, size)
            and bool((self.starts[1:] >= self.starts[:-1]).all())
            and 0 <= self.columns.min(initial=0) <= self.columns.max(initial=0) < n_columns
        )


def from_entries(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, n_rows: int) -> Sparse:
    """Return the matrix of these entries. Within a row, they keep the order in which they are given."""
    matrix = Sparse(row_starts(rows, n_rows), np.empty_like(columns), np.empty_like(values))
    _counting_sort(rows, columns, values, matrix.starts.copy(), matrix.columns, matrix.values)
    return matrix


def stack_rows(parts: Sequence[Sparse]) -> Sparse:
    """Return the matrix with the rows of all `parts`, in order."""
    starts, columns, values = zip(*parts, strict=True)
    lengths = np.concatenate(list(map(np.diff, starts)))
    return Sparse(offsets_of(lengths), np.concatenate(columns), np.concatenate(values))


def merge_duplicates(matrix: Sparse, average: bool) -> Sparse:
    """Replace the entries of the same row and column, which must be adjacent, with their mean or their sum."""
    merged = Sparse(*map(np.copy, matrix))
    size = _merge_duplicates(merged, average)
    return Sparse(merged.starts, merged.columns[:size], merged.values[:size])


def row_starts(rows: np.ndarray, n_rows: int) -> np.ndarray:
    """Return `Sparse.starts` for entries in these `rows`."""
    counts = np.zeros(n_rows, np.int64)
    _count_rows(rows, counts)
    return offsets_of(counts)


@kernel(writes=("counts",))
def _count_rows(rows: np.ndarray, counts: np.ndarray) -> None:
    for row in rows:
        counts[unsigned(row)] += 1


@kernel(writes=("ends", "new_columns", "new_values"))
def _counting_sort(
    rows: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    ends: np.ndarray,
    new_columns: np.ndarray,
    new_values: np.ndarray,
) -> None:
    for entry in range(len(rows)):
        row = unsigned(rows[entry])
        position = unsigned(ends[row])
        ends[row] += 1
        new_columns[position] = columns[entry]
        new_values[position] = values[entry]


@kernel(writes=("matrix",))
def _merge_duplicates(matrix: Sparse, average: bool) -> int:
    starts, columns, values = matrix
    size = entry = 0
    for row in range(1, len(starts)):
        while entry < starts[row]:
            first = entry
            total = 0.0
            while entry < starts[row] and columns[entry] == columns[first]:
                total += values[entry]
                entry += 1
            columns[size] = columns[first]
            values[size] = total / (entry - first) if average else total
            size += 1
        starts[row] = size
    return size


@helper
def row_of(matrix: Sparse, row: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns and the values of one row."""
    start = matrix.starts[row]
    stop = matrix.starts[row + 1]
    return matrix.columns[start:stop], matrix.values[start:stop]


@helper
def position_of(columns: np.ndarray, column: int) -> int:
    """Return where `column` is among a row's sorted `columns`, or -1."""
    low = 0
    high = len(columns)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if columns[middle] < column else (low, middle)
    return low if low < len(columns) and columns[low] == column else -1


def has_entries(matrix: Sparse, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return whether the matrix has an entry at each pair of a row and a column. Negative codes have none."""
    is_present = np.empty(len(rows), bool)
    _fill_has_entries(matrix, rows, columns, is_present)
    return is_present


@kernel(writes=("is_present",))
def _fill_has_entries(matrix: Sparse, rows: np.ndarray, columns: np.ndarray, is_present: np.ndarray) -> None:
    for pair in range(len(rows)):
        is_present[pair] = rows[pair] >= 0 and position_of(row_of(matrix, rows[pair])[0], columns[pair]) >= 0
