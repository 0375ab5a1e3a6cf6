"""Cutting a table into spans of time. Time is a column, whose equal values stay together, or the rows' order."""

import numpy as np
import pyarrow as pa

from dmlx.data.columns import Column
from dmlx.data.profile import ColumnProfile, profile
from dmlx.data.sketch import to_keys
from dmlx.data.table import Table
from dmlx.errors import DmlxError

_TIME_BINS = 4096


def count_times(table: Table, time: str | None) -> int:
    """Return the number of different times. Beyond several thousand, times that are close together count as one."""
    if time is None or not len(table):
        return len(table)
    sketch = _profile_time(table, time).sketch
    assert sketch
    return len(sketch.low)


def with_spans(table: Table, name: str, time: str | None, starts: np.ndarray) -> Table:
    """Return `table` with the int32 column `name`, which holds each row's span: -1 for the earliest, then 0, 1, ...

    Span s starts after about ``starts[s]`` rows in time. There must be more different times than `starts`.
    """
    if time is None:
        return table.derive(
            [(name, pa.int32())], _span_by_row, [], starts, per_source_batch=table.source_batch_offsets()
        )
    found = _profile_time(table, time)
    assert found.sketch
    middles = np.cumsum(found.sketch.weight) - found.sketch.weight / 2
    steps = np.arange(1, len(starts) + 1)
    # However uneven the times are, every span gets at least one.
    spare = np.clip(np.searchsorted(middles, starts) - steps, 0, len(middles) - 1 - len(starts))
    first_times = found.sketch.low[np.maximum.accumulate(spare) + steps]
    return table.derive([(name, pa.int32())], _span_by_time, [time], found.column, first_times)


def _profile_time(table: Table, time: str) -> ColumnProfile:
    if Column.of(table.schema_of([time])[0]).holds == "text":
        raise DmlxError(f"The time column {time!r} is text. Cast it to a date, a timestamp or a number.")
    found = profile(table, {time: "ordered"}, bins=_TIME_BINS).columns[0]
    assert found.sketch
    if missing := len(table) - round(found.sketch.weight.sum()):
        raise DmlxError(f"The time column {time!r} is missing in {missing:,} rows. Filter them out.")
    return found


def _span_by_row(rows: pa.Table, first: int, starts: np.ndarray) -> list[np.ndarray]:
    return [np.searchsorted(starts, first + np.arange(rows.num_rows), "right").astype(np.int32) - 1]


def _span_by_time(rows: pa.Table, column: Column, first_times: np.ndarray) -> list[np.ndarray]:
    return [np.searchsorted(first_times, to_keys(column.ordered(rows)), "right").astype(np.int32) - 1]
