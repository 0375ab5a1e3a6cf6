"""Sources, from which a table's rows come. A source can stream any range of its rows, which are numbered from 0."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.identity import array_of
from dmlx.data.memo import Deferred
from dmlx.data.pieces import gathered, sliced
from dmlx.data.schemas import check_width, conform, unify, with_categorical
from dmlx.errors import DmlxError

Stream = tuple[Callable[..., Iterator[pa.Table]], tuple[Any, ...]]  # a function that yields rows, and its arguments

_MEMORY_PART_ROWS = 65_536
_SHORT_FRAME_ROWS = 16_384


class Source(Protocol):
    """What a plan reads: rows in a fixed order, whose number and types are known."""

    schema: pa.Schema

    @property
    def n_rows(self) -> int:
        """The number of rows."""

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        """Return the call with which a task reads rows [start, stop) of the columns in `schema`."""


class Names(list[str]):
    """Column names for a task. The engine would search a plain list for tasks, and a schema is slow to pickle."""


def overlaps(offsets: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield (part, rows to skip, rows to take) for each part that has rows in [start, stop).

    Part i starts at row ``offsets[i]``.
    """
    for part in range(int(np.searchsorted(offsets, start, "right")) - 1, int(np.searchsorted(offsets, stop))):
        low = max(start, int(offsets[part]))
        high = min(stop, int(offsets[part + 1]))
        if low < high:
            yield part, low - int(offsets[part]), high - low


def offsets_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the number of each part's first row, and then the total, given the parts' sizes."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def window(tables: Iterable[pa.Table], skip: int, take: int) -> Iterator[pa.Table]:
    """Yield the `take` rows that follow the first `skip`. No further table is read after the last of them."""
    if not take:
        return
    for table in tables:
        if skip >= table.num_rows:
            skip -= table.num_rows
            continue
        part = sliced(table, skip, take)
        skip = 0
        take -= part.num_rows
        yield part
        if not take:
            return


def recut(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Yield the same rows in tables of `size` rows, of which the last may be shorter. Nothing is copied."""
    return (rows for _, rows in gathered(tables, size))


class MemorySource:
    """An Arrow table in this process. Each part is sent to a cluster once, when a task first needs it.

    `owner` is kept alive with the rows. A shallow copy of the DataFrame whose buffers they share makes pandas copy
    those buffers before it changes them.
    """

    def __init__(self, rows: pa.Table, owner: object = None) -> None:
        self.schema, _ = unify([("the table", rows.schema)])
        self.rows = conform(rows, self.schema, "the table")
        self.n_rows = rows.num_rows
        starts = range(0, self.n_rows, _MEMORY_PART_ROWS)
        self._offsets = np.array([*starts, self.n_rows])
        self._parts = [
            engine.broadcast("table-in-memory", _Slice(self.rows.slice(start, starts.step), owner)) for start in starts
        ]

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        parts = [(self._parts[part], skip, take) for part, skip, take in overlaps(self._offsets, start, stop)]
        return _read_slices, (parts, Names(schema.names))

    def __reduce__(self) -> tuple[Any, ...]:
        return MemorySource, (self.rows,)


class _Slice:
    """Rows that share a larger table's buffers. Arrow's own pickle would send those buffers whole."""

    def __init__(self, rows: pa.Table, owner: object = None) -> None:
        self.rows = rows
        self._owner = owner

    def __sizeof__(self) -> int:
        return self.rows.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.rows.schema) as writer:
            writer.write_table(self.rows)
        return _slice_from_stream, (sink.getvalue(),)


def _slice_from_stream(stream: pa.Buffer) -> _Slice:
    return _Slice(pa.ipc.open_stream(stream).read_all())


def _read_slices(parts: list[tuple[_Slice, int, int]], names: Names) -> Iterator[pa.Table]:
    return (sliced(selected(part.rows, names), skip, take) for part, skip, take in parts)


def selected(rows: pa.Table, names: list[str]) -> pa.Table:
    """Return the columns `names`, at less cost than Arrow's select if those are all the columns."""
    return rows if rows.schema.names == names else rows.select(names)


class ComputedSource:
    """Arrow tables that tasks make. If their `sizes` are not known, they are computed now and kept on the workers."""

    def __init__(self, parts: Sequence[engine.Task], schema: pa.Schema, sizes: Sequence[int] | None = None) -> None:
        self.schema = schema
        self._parts = list(parts)
        if sizes is None:
            count = engine.stage("table-count")
            sizes = engine.compute([count(len, part) for part in engine.persist(parts)])
        self._offsets = offsets_of(sizes)
        self.n_rows = int(self._offsets[-1])

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        parts = [(self._parts[part], skip, take) for part, skip, take in overlaps(self._offsets, start, stop)]
        return _read_computed, (parts, schema)


def _read_computed(parts: list[tuple[pa.Table, int, int]], schema: pa.Schema) -> Iterator[pa.Table]:
    return (conform(rows.slice(skip, take), schema, "a computed table") for rows, skip, take in parts)


class DeferredSource:
    """A source whose columns are known, and which is made only when its rows or their number are first asked for."""

    def __init__(self, schema: pa.Schema, make: Deferred[Source]) -> None:
        self.schema = schema
        self._make = make

    @property
    def n_rows(self) -> int:
        return self._make().n_rows

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        return self._make().stream(start, stop, schema)


def from_pandas(frame: pd.DataFrame) -> pa.Table:
    """Return the frame's columns as an Arrow table, without its index."""
    check_width(frame.shape[1], "the DataFrame")
    names = frame.columns.tolist()
    kinds = frame.dtypes.tolist()
    rows = pa.Table.from_arrays(_frame_columns(frame, names, kinds), list(map(str, names)))
    declared = {str(name) for name, kind in zip(names, kinds, strict=True) if isinstance(kind, pd.CategoricalDtype)}
    return pa.Table.from_arrays(rows.columns, schema=with_categorical(rows.schema, declared)) if declared else rows


def _frame_columns(frame: pd.DataFrame, names: list[Any], kinds: list[Any]) -> list[pa.Array | pa.ChunkedArray]:
    """Making a Series costs as much as copying thousands of numbers, so a short frame's are taken a type at a time."""
    by_kind = defaultdict[Any, list[int]](list)
    for position, kind in enumerate(kinds):
        by_kind[kind if isinstance(kind, np.dtype) and kind.kind in "fiub" else None].append(position)
    columns: list[Any] = [None] * len(names)
    for kind, positions in by_kind.items():
        if kind is not None and len(frame) <= _SHORT_FRAME_ROWS and (len(by_kind) == 1 or len(positions) > 4):
            numbers = columns_of((frame if len(by_kind) == 1 else frame.take(positions, axis=1)).to_numpy())
            for position, values in zip(positions, numbers, strict=True):
                columns[position] = array_of(values)
    if any(column is None for column in columns):
        is_done = [column is not None for column in columns]
        rest = np.flatnonzero(np.logical_not(is_done)).tolist()
        series = (frame.iloc[:, position] for position in rest) if any(is_done) else (item for _, item in frame.items())
        for position, values in zip(rest, series, strict=True):
            is_numpy_float = isinstance(kinds[position], np.dtype) and kinds[position].kind == "f"
            columns[position] = to_arrow(values.to_numpy() if is_numpy_float else values, names[position])
    return columns


def columns_of(array: np.ndarray, band: int = 256) -> np.ndarray:
    """Return the transpose as a contiguous array. Copying bands of rows stays in cache, and is several times faster."""
    if array.flags.f_contiguous:
        return array.T
    columns = np.empty(array.shape[::-1], array.dtype)
    for start in range(0, len(array), band):
        columns[:, start : start + band] = array[start : start + band].T
    return columns


def to_arrow(values: Any, name: object) -> pa.Array | pa.ChunkedArray:
    """Return one column of Python, NumPy or pandas values as an Arrow array."""
    kind = getattr(values, "dtype", None)
    if isinstance(kind, pd.SparseDtype):
        values = np.asarray(values)
    elif isinstance(kind, pd.PeriodDtype):
        values = pd.Series(values).dt.to_timestamp()
    elif isinstance(kind, pd.CategoricalDtype):
        categorical = pd.Categorical(values)
        codes = pa.array(categorical.codes, mask=categorical.codes < 0)
        return to_arrow(categorical.categories, name).take(codes)
    elif isinstance(kind, pd.IntervalDtype) or _starts_with_interval(values):  # as `pandas.cut` makes them
        values = pd.Series(np.asarray(values, object)).map(str, na_action="ignore")
    try:
        return array_of(values)
    except pa.ArrowNotImplementedError as error:
        raise DmlxError(f"Column {name!r} has the type {kind}, which a table cannot hold.") from error
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
        raise DmlxError(f"Column {name!r} must hold values of one type: {error}") from error


def _starts_with_interval(values: Any) -> bool:
    if not isinstance(values, list) and getattr(values, "dtype", None) != np.dtype(object):
        return False
    present = (value for value in values if value is not None and not isinstance(value, float))
    return isinstance(next(present, None), pd.Interval)
