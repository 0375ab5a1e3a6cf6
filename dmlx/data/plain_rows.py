"""In-memory rows of ordinary values, read for prediction without Arrow.

Making an Arrow table costs tens of microseconds a column, which is far more than predicting a row. `PlainReader` reads
the common cases directly: arrays of numbers, and a few rows of Python numbers and strings. It raises no error and gives
no warning. It declines whatever could need one, such as a missing column, a wrong type or an unseen category, and the
caller then goes through a `Table`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dmlx.data.columns import Column
from dmlx.data.schemas import LARGEST_EXACT_FLOAT, MAX_COLUMNS

_MAX_PYTHON_ROWS = 128  # Arrow converts more rows of Python values faster
_MAX_FRAME_ROWS = 8192  # and it reads a longer DataFrame without a copy
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_NONE = type(None)
_INTEGERS = {int, np.int64}
_NUMBERS = {float, np.float64, *_INTEGERS, _NONE}
_SCALARS = {*_NUMBERS, bool, np.bool_, np.float32}


class PlainRows:
    """A model's columns as two matrices, each in the order of the columns."""

    __slots__ = ("codes", "numbers")

    def __init__(self, numbers: np.ndarray, codes: np.ndarray) -> None:
        self.numbers = numbers  # (rows, ordered columns), with NaN for missing
        self.codes = codes  # int32 (rows, categorical columns), with -1 for missing. No category is unseen.

    def __len__(self) -> int:
        return len(self.numbers)

    def slice(self, start: int, length: int) -> "PlainRows":
        """Return some of the rows, with the numbers as C-ordered float32 or float64, which is what models take."""
        numbers = self.numbers[start : start + length]
        if not (numbers.dtype in _FLOATS and numbers.flags.c_contiguous and numbers.flags.aligned):
            numbers = np.array(numbers, np.result_type(np.float32, numbers.dtype), order="C")
        return PlainRows(numbers, self.codes[start : start + length])


class PlainReader:
    """Reads the columns of one fitted model."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._is_usable = bool(columns) and all(map(_is_plain, columns))
        self._names = [column.name for column in columns]
        self._ordered = [position for position, column in enumerate(columns) if column.levels is None]
        self._categorical = [
            (position, _codes_by_level(column))
            for position, column in enumerate(columns)
            if column.levels is not None and self._is_usable
        ]

    def read(self, X: Any) -> PlainRows | None:
        """Return the rows of `X`, or None if they need a `Table`."""
        if not self._is_usable:
            return None
        kind = type(X)
        if kind is np.ndarray:
            return self._from_array(X) if X.ndim == 2 and X.shape[1] == len(self._names) else None
        if kind is dict:
            return self._from_records([X])
        if kind is pd.DataFrame:
            return self._from_frame(X)
        if kind is not list or not 0 < len(X) <= _MAX_PYTHON_ROWS:
            return None
        row_kinds = set(map(type, X))
        if row_kinds == {list} and set(map(len, X)) == {len(self._names)}:
            return self._from_lists(X)
        return self._from_records(X) if row_kinds == {dict} else None

    def _from_array(self, array: np.ndarray) -> PlainRows | None:
        if _holds_numbers(array.dtype) and not self._categorical and len(array):
            return PlainRows(array, np.empty((len(array), 0), np.int32))
        is_readable = _holds_numbers(array.dtype) or array.dtype == object
        return self._from_lists(array.tolist()) if is_readable and 0 < len(array) <= _MAX_PYTHON_ROWS else None

    def _from_frame(self, frame: pd.DataFrame) -> PlainRows | None:
        n_rows = len(frame)
        if n_rows > (_MAX_PYTHON_ROWS if self._categorical else _MAX_FRAME_ROWS):
            return None
        names = frame.columns.tolist()
        if names != self._names and not self._are_among(names):
            return None
        if n_rows > _MAX_PYTHON_ROWS and not all(map(_holds_numbers, set(frame.dtypes))):
            return None
        try:
            array = frame.to_numpy()
        except (TypeError, ValueError):  # some of pandas' types have no common one
            return None
        if names == self._names:
            return self._from_array(array)
        if not _holds_numbers(array.dtype) and not (array.dtype == object and all(map(_are_plain, array.T.tolist()))):
            return None
        position_of = {name: position for position, name in enumerate(names)}
        return self._from_array(array[:, [position_of[name] for name in self._names]])

    def _from_records(self, records: list[dict]) -> PlainRows | None:
        keys = records[0].keys()
        if any(record.keys() != keys for record in records[1:]):
            return None
        if len(keys) > len(self._names):
            # A table would refuse odd values even in a column that the model ignores.
            others = keys - self._names
            if not self._are_among(list(keys)) or not all(_are_plain([row[key] for row in records]) for key in others):
                return None
        try:
            return self._from_lists([[record[name] for name in self._names] for record in records])
        except KeyError:
            return None

    def _are_among(self, names: list[Any]) -> bool:
        """Return whether `names` are those of a valid table that has the model's columns."""
        if len(names) > MAX_COLUMNS or not all(type(name) is str and name.isascii() for name in names):
            return False
        distinct = set(names)
        return len(distinct) == len(names) and distinct.issuperset(self._names)

    def _from_lists(self, rows: list[list[Any]]) -> PlainRows | None:
        """Read rows that have a Python value for each of the model's columns."""
        if len(rows) > 1 and not all(map(_have_one_type, zip(*rows, strict=True))):
            return None
        numbers = [row[position] for row in rows for position in self._ordered]
        if not _are_exact_floats(numbers):
            return None
        codes = []
        for row in rows:
            for position, codes_by_level in self._categorical:
                value = row[position]
                if type(value) is not str and type(value) not in _SCALARS:
                    return None
                code = codes_by_level.get(value) if value == value else -1
                if code is None:
                    return None
                codes.append(code)
        return PlainRows(
            np.array(numbers, np.float64).reshape(len(rows), len(self._ordered)),
            np.array(codes, np.int32).reshape(len(rows), len(self._categorical)),
        )


def _is_plain(column: Column) -> bool:
    """Return whether a column holds floats, or categories that are text or floats."""
    if column.wide or column.exact or column.ranks is not None:
        return False
    return column.holds == "numbers" or (column.holds == "text" and column.levels is not None)


def _codes_by_level(column: Column) -> dict[Any, int]:
    """Fractions and huge numbers are left out, since which of those are equal depends on the types that store them."""
    assert column.levels is not None
    return {None: -1} | {
        level: code
        for code, level in enumerate(column.levels.to_pylist())
        if type(level) is str or (type(level) is float and level.is_integer() and abs(level) < LARGEST_EXACT_FLOAT)
    }


def _holds_numbers(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiub" and dtype.itemsize <= 8


def _are_exact_floats(values: Sequence[Any]) -> bool:
    """Return whether each value is missing, or a number that float64 holds."""
    kinds = set(map(type, values))
    if not kinds <= _SCALARS:
        return False
    return kinds.isdisjoint(_INTEGERS) or all(
        -LARGEST_EXACT_FLOAT <= value <= LARGEST_EXACT_FLOAT for value in values if type(value) in _INTEGERS
    )


def _have_one_type(values: Sequence[Any]) -> bool:
    """Return whether Arrow finds one type for a column of these values, and changes none of them."""
    kinds = set(map(type, values))
    if kinds <= _NUMBERS:
        return True
    return len({type(value) for value in values if value is not None and not _is_nan(value)}) == 1


def _is_nan(value: Any) -> bool:
    return type(value) is float and value != value


def _are_plain(values: Sequence[Any]) -> bool:
    """Return whether a table is sure to take a column of these values."""
    others = [value for value in values if not (type(value) is str and value.isascii())]
    return _are_exact_floats(others) and _have_one_type(values)
