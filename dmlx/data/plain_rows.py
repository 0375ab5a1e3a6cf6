"""In-memory rows of ordinary values, read for prediction without Arrow.

Making an Arrow table costs tens of microseconds a column, which is far more than predicting a row. `PlainReader` reads
the common cases directly: arrays of numbers, and a few rows of Python numbers, strings and dates. It raises no error.
It declines whatever could need one, such as a missing column or a wrong type, and the caller then uses a `Table`.
"""

from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx.data.columns import Column
from dmlx.data.schemas import LARGEST_EXACT_FLOAT, MAX_COLUMNS

MISSING_CODE = -1
UNSEEN_CODE = -2

_MAX_PYTHON_ROWS = 128  # Arrow converts more rows of Python values faster
_MAX_FRAME_ROWS = 8192  # and it reads a longer DataFrame without a copy
_MAX_ARROW_ROWS = 8  # more are read faster as they are than as Python values
_MAX_FLOAT32_INTEGER = 2**24
_MAX_SECONDS = 8e9  # within this many of 1970, float64 seconds keep all microseconds apart
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_ARROW_TYPES = {pa.float64(), pa.int64(), pa.int32(), pa.int8(), pa.bool_(), pa.string(), pa.large_string()}
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_NONE = type(None)
_INTEGERS = {int, np.int64}
_NUMBERS = {float, np.float64, *_INTEGERS, _NONE}
_SCALARS = {*_NUMBERS, bool, np.bool_, np.float32}


class PlainRows:
    """A model's columns as two matrices, each in the order of the columns."""

    __slots__ = ("codes", "keeps_layout", "numbers", "unseen")

    def __init__(self, numbers: np.ndarray, codes: np.ndarray, unseen: dict[str, list[Any]] | None = None) -> None:
        self.numbers = numbers  # (rows, ordered columns), with NaN for missing, and times in seconds since 1970
        self.codes = codes  # int32 (rows, categorical columns), with MISSING_CODE and UNSEEN_CODE
        self.unseen = unseen  # by column, the values that have UNSEEN_CODE. A slice leaves them out.
        self.keeps_layout = False  # whether the model takes numbers that are not C-ordered

    def __len__(self) -> int:
        return len(self.numbers)

    def slice(self, start: int, length: int) -> "PlainRows":
        """Return some of the rows, as float32 or float64 and, unless `keeps_layout`, C-ordered."""
        numbers = self.numbers[start : start + length]
        has_layout = self.keeps_layout or numbers.flags.c_contiguous
        if not (numbers.dtype in _FLOATS and has_layout and numbers.flags.aligned):
            numbers = np.array(numbers, np.result_type(np.float32, numbers.dtype), order="C")
        return PlainRows(numbers, self.codes[start : start + length])


class PlainReader:
    """Reads the columns of one fitted model."""

    def __init__(self, columns: Sequence[Column], keeps_layout: bool = False) -> None:
        self._keeps_layout = keeps_layout
        self._is_usable = bool(columns) and all(map(_is_plain, columns))
        self._names = [column.name for column in columns]
        self._ordered = [position for position, column in enumerate(columns) if column.levels is None]
        self._times = [index for index, position in enumerate(self._ordered) if columns[position].holds != "numbers"]
        self._categorical = [
            (position, _codes_by_level(column), column.holds == "text")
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
        if kind is pa.Table:
            return self._from_arrow(X)
        if kind is not list or not 0 < len(X) <= _MAX_PYTHON_ROWS:
            return None
        row_kinds = set(map(type, X))
        if row_kinds == {list} and set(map(len, X)) == {len(self._names)}:
            return self._from_lists(X)
        return self._from_records(X) if row_kinds == {dict} else None

    def _from_array(self, array: np.ndarray) -> PlainRows | None:
        if _holds_numbers(array.dtype) and not self._categorical and not self._times and len(array):
            rows = PlainRows(array, np.empty((len(array), 0), np.int32))
            rows.keeps_layout = self._keeps_layout
            return rows
        is_readable = _holds_numbers(array.dtype) or array.dtype == object
        return self._from_lists(array.tolist()) if is_readable and 0 < len(array) <= _MAX_PYTHON_ROWS else None

    def _from_frame(self, frame: pd.DataFrame) -> PlainRows | None:
        n_rows = len(frame)
        if n_rows > _MAX_PYTHON_ROWS and self._categorical:
            return None
        names = frame.columns.tolist()
        if n_rows > _MAX_FRAME_ROWS and not (self._keeps_layout and names == self._names and _is_one_array(frame)):
            return None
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

    def _from_arrow(self, table: pa.Table) -> PlainRows | None:
        """Read a few rows, such as a Pipeline's steps hand to its model."""
        if not 0 < table.num_rows <= _MAX_ARROW_ROWS:
            return None
        schema = table.schema
        if schema.metadata or not _ARROW_TYPES.issuperset(schema.types) or not self._are_among(schema.names):
            return None
        try:
            columns = [table[name].to_pylist() for name in self._names]
        except UnicodeDecodeError:
            return None
        return self._from_lists(list(zip(*columns, strict=True)))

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

    def _from_lists(self, rows: Sequence[Sequence[Any]]) -> PlainRows | None:
        """Read rows that have a Python value for each of the model's columns."""
        if len(rows) > 1 and not all(map(_have_one_type, zip(*rows, strict=True))):
            return None
        numbers = [row[position] for row in rows for position in self._ordered]
        for index in self._times:
            seconds = list(map(_seconds_of, numbers[index :: len(self._ordered)]))
            if None in seconds:
                return None
            numbers[index :: len(self._ordered)] = seconds
        if not _are_exact_floats(numbers):
            return None
        codes = []
        unseen: dict[str, list[Any]] = {}
        for row in rows:
            for position, codes_by_level, is_text in self._categorical:
                value = row[position]
                if type(value) is not str and type(value) not in _SCALARS:
                    return None
                code = codes_by_level.get(value, UNSEEN_CODE) if value == value else MISSING_CODE
                if code == UNSEEN_CODE:
                    if not (_is_ascii(value) if is_text else _is_whole(value)):
                        return None
                    unseen.setdefault(self._names[position], []).append(value if is_text else int(value))
                codes.append(code)
        return PlainRows(
            np.array(numbers, np.float64).reshape(len(rows), len(self._ordered)),
            np.array(codes, np.int32).reshape(len(rows), len(self._categorical)),
            unseen,
        )


def _is_one_array(frame: pd.DataFrame) -> bool:
    """Return whether the frame holds its columns as one array of floats, which ``to_numpy`` does not copy."""
    kinds = set(frame.dtypes)
    if len(kinds) > 1 or not all(isinstance(kind, np.dtype) and kind in _FLOATS for kind in kinds):
        return False
    head = frame.iloc[:2]
    return np.may_share_memory(head.to_numpy(), head.to_numpy())


def _is_plain(column: Column) -> bool:
    """Return whether a column holds floats or timestamps, or categories that are text or floats."""
    if column.wide or column.exact or column.ranks is not None:
        return False
    return column.holds in ("numbers", "timestamps" if column.levels is None else "text")


def _codes_by_level(column: Column) -> dict[Any, int]:
    """Fractions and huge numbers are left out, since which of those are equal depends on the types that store them."""
    assert column.levels is not None
    return {None: MISSING_CODE} | {
        level: code
        for code, level in enumerate(column.levels.to_pylist())
        if type(level) is str or (type(level) is float and level.is_integer() and abs(level) < LARGEST_EXACT_FLOAT)
    }


def _is_ascii(value: Any) -> bool:
    return type(value) is str and value.isascii()


def _is_whole(value: Any) -> bool:
    """Return whether a value is a whole number that `_codes_by_level` would list if it were a level.

    A large float may have been a float32, which a table would read by its shortest spelling.
    """
    if type(value) in _INTEGERS:
        return -LARGEST_EXACT_FLOAT < value < LARGEST_EXACT_FLOAT
    return type(value) is float and value.is_integer() and abs(value) < _MAX_FLOAT32_INTEGER


def _seconds_of(value: Any) -> float | None:
    """Return what `Column.numbers` does for a date, a timestamp or None. Otherwise return None."""
    if value is None:
        return np.nan
    if type(value) is pd.Timestamp and not value.nanosecond and date.min.year <= value.year <= date.max.year:
        value = value.to_pydatetime()
    elif type(value) is date:
        value = datetime(value.year, value.month, value.day)
    if type(value) is not datetime:
        return None
    in_zone = value.replace(tzinfo=UTC) if value.utcoffset() is None else value
    seconds = (in_zone - _EPOCH) // _MICROSECOND / 1e6
    return seconds if abs(seconds) < _MAX_SECONDS else None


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
    present = [value for value in values if value is not None and not _is_nan(value)]
    return len({(type(value), getattr(value, "tzinfo", None) is None) for value in present}) == 1


def _is_nan(value: Any) -> bool:
    return type(value) is float and value != value


def _are_plain(values: Sequence[Any]) -> bool:
    """Return whether a table is sure to take a column of these values."""
    others = [value for value in values if not _is_ascii(value) and type(value) not in (date, datetime)]
    return _are_exact_floats(others) and _have_one_type(values)
