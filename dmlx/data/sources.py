"""Where a table's rows come from. A source can stream any range of its rows, numbered from 0."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.schemas import check_width, conform, unify
from dmlx.engine.graph import ForeignNode
from dmlx.errors import DmlxError

Stream = tuple[Callable[..., Iterator[pa.Table]], tuple[Any, ...]]  # a function that yields rows, and its arguments

_MEMORY_PART_ROWS = 65_536


class Source(Protocol):
    schema: pa.Schema
    n_rows: int

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        """How a task reads rows [start, stop) of the columns in `schema`."""


def overlaps(offsets: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """(part, rows to skip, rows to take) for each part with rows in [start, stop). Part i starts at offsets[i]."""
    for part in range(int(np.searchsorted(offsets, start, "right")) - 1, int(np.searchsorted(offsets, stop))):
        low, high = max(start, int(offsets[part])), min(stop, int(offsets[part + 1]))
        if low < high:
            yield part, low - int(offsets[part]), high - low


def offsets_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


class MemorySource:
    """An Arrow table in this process. Each part is sent to a cluster once, when a task first needs it."""

    def __init__(self, rows: pa.Table) -> None:
        self.schema, _ = unify([("the table", rows.schema)])
        self.rows = conform(rows, self.schema, "the table")
        self.n_rows = rows.num_rows
        starts = range(0, self.n_rows, _MEMORY_PART_ROWS)
        self._offsets = np.array([*starts, self.n_rows])
        self._parts = [engine.constant("table-in-memory", _Slice(self.rows.slice(s, starts.step))) for s in starts]

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        parts = [(self._parts[part], skip, take) for part, skip, take in overlaps(self._offsets, start, stop)]
        return _read_slices, (parts, schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return MemorySource, (self.rows,)


class _Slice:
    """Rows that share a larger table's buffers. Arrow's own pickle would send those buffers whole."""

    def __init__(self, rows: pa.Table) -> None:
        self.rows = rows

    def __sizeof__(self) -> int:
        return self.rows.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.rows.schema) as writer:
            writer.write_table(self.rows)
        return _slice_from_stream, (sink.getvalue(),)


def _slice_from_stream(stream: pa.Buffer) -> _Slice:
    return _Slice(pa.ipc.open_stream(stream).read_all())


def _read_slices(parts: list[tuple[_Slice, int, int]], schema: pa.Schema) -> Iterator[pa.Table]:
    return (part.rows.select(schema.names).slice(skip, take) for part, skip, take in parts)


class ComputedSource:
    """Arrow tables that tasks make. If their `sizes` are not known, they are computed now and kept on the workers."""

    origin: object = None  # the table whose very rows these are, if there is one

    def __init__(self, parts: Sequence[engine.Node], schema: pa.Schema, sizes: Sequence[int] | None = None) -> None:
        self.schema, self._parts = schema, list(parts)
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


class DaskSource:
    """A Dask DataFrame. One pass finds its partitions' lengths and types; every later pass computes it again."""

    def __init__(self, frame: Any) -> None:
        partitions = frame.to_delayed()
        graph = dict(partitions[0].__dask_graph__())
        make = engine.stage("dataframe-partition")
        self._parts = [ForeignNode(make(None).key, None, (part.key,), graph=graph) for part in partitions]
        measure = engine.stage("dataframe-measure")
        sizes, schemas = zip(*engine.compute([measure(_measure, part) for part in self._parts]), strict=True)
        self.schema, conflicts = unify((f"partition {number}", schema) for number, schema in enumerate(schemas))
        if conflicts:
            raise DmlxError(next(iter(conflicts.values())))
        self._offsets = offsets_of(sizes)
        self.n_rows = int(self._offsets[-1])

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        offsets = self._offsets
        parts = [
            (self._parts[part], int(offsets[part + 1] - offsets[part]), skip, take)
            for part, skip, take in overlaps(offsets, start, stop)
        ]
        return _read_partitions, (parts, schema)


def _measure(partition: pd.DataFrame) -> tuple[int, pa.Schema]:
    return len(partition), from_pandas(partition).schema


def _read_partitions(parts: list[tuple[pd.DataFrame, int, int, int]], schema: pa.Schema) -> Iterator[pa.Table]:
    for partition, length, skip, take in parts:
        if len(partition) != length:
            raise DmlxError("The Dask DataFrame gave other rows when it was computed again. Write it to Parquet first.")
        rows = partition.iloc[skip : skip + take].rename(columns=str)
        yield conform(from_pandas(rows[schema.names]), schema, "the Dask DataFrame")


def from_pandas(frame: pd.DataFrame) -> pa.Table:
    """The frame's columns, without its index."""
    check_width(frame.shape[1], "the DataFrame")
    return pa.Table.from_arrays([to_arrow(values, name) for name, values in frame.items()], list(map(str, frame)))


def columns_of(array: np.ndarray, band: int = 256) -> np.ndarray:
    """The transpose, contiguous. Copying in bands of rows stays in cache, and is several times faster."""
    if array.flags.f_contiguous:
        return array.T
    columns = np.empty(array.shape[::-1], array.dtype)
    for start in range(0, len(array), band):
        columns[:, start : start + band] = array[start : start + band].T
    return columns


def to_arrow(values: Any, name: object) -> pa.Array | pa.ChunkedArray:
    """One column of Python, NumPy or pandas values."""
    kind = getattr(values, "dtype", None)
    if isinstance(kind, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    elif isinstance(kind, pd.CategoricalDtype) and isinstance(kind.categories, pd.IntervalIndex):
        values = values.cat.rename_categories(str)  # as `pandas.cut` makes them
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise DmlxError(f"Column {name!r} must hold values of one type: {error}") from error
