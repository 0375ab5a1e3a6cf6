"""A table's rows in the order of their times, without sorting them.

A row's *rank* is its position in that order, and a *key* is a time as a sortable int64. Time is a column, or else the
order of the rows, in which case a key is a row number.

The column's profile has a sketch: ranges of keys, called cells, each with its number of rows. A question about a cell
that holds several times costs a pass, which replaces that cell with a sketch of its own. So every answer is exact, and
a column of a few thousand different times needs no pass but the profile's.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.plan import Block
from dmlx.data.profile import profile
from dmlx.data.sketch import Sketch, from_keys, merge_sketches, sketch_of, to_keys
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError

_CELLS = 4096


def timeline_of(table: Table, time: str | None) -> "Timeline":
    """Return the timeline of the column `time`, or else of the order of the rows."""
    return Timeline(table) if time is None or not len(table) else _ColumnTimeline(table, time)


class Timeline:
    """Time as the order of the rows. Every method takes and returns arrays."""

    def __init__(self, table: Table) -> None:
        self.table = table

    @property
    def n_times(self) -> int:
        """The number of different times. Beyond several thousand, times that are close together count as one."""
        return len(self.table)

    def keys_at(self, ranks: np.ndarray) -> np.ndarray:
        """Return the times of the rows that have these ranks."""
        return ranks

    def rows_before(self, keys: np.ndarray) -> np.ndarray:
        """Return how many rows are earlier than each time."""
        return np.clip(keys, 0, len(self.table))

    def starts_near(self, ranks: np.ndarray) -> np.ndarray:
        """Return a different time near each of the ascending `ranks`, none of them the earliest."""
        return ranks

    def ticks_in(self, duration: pd.Timedelta, name: str) -> int:
        """Return the parameter `name` as a difference between keys."""
        raise ParameterError(f"{name} is a duration, which needs column=, a column of dates or timestamps.", name)

    def values_of(self, keys: np.ndarray) -> list[Any]:
        """Return times as the column holds them."""
        return keys.tolist()

    def with_periods(self, name: str, starts: np.ndarray) -> Table:
        """Return the table with the int32 column `name`: how many of the ascending times `starts` a row has reached."""
        offsets = self.table.source_batch_offsets()
        return self.table.derive([(name, pa.int32())], _period_by_row, [], starts, per_source_batch=offsets)


class _ColumnTimeline(Timeline):
    """Time as a column, whose equal values are never parted."""

    def __init__(self, table: Table, time: str) -> None:
        super().__init__(table)
        self._type = table.schema_of([time]).types[0]
        if Column.of(table.schema.field(time)).holds == "text":
            raise DmlxError(f"The time column {time!r} is text. Cast it to a date, a timestamp or a number.")
        time_profile = profile(table, {time: "ordered"}, bins=_CELLS).columns[0]
        assert time_profile.sketch
        self._column = time_profile.column
        self._cells = time_profile.sketch
        if missing := len(table) - int(self._offsets[-1]):
            raise DmlxError(f"The time column {time!r} is missing in {missing:,} rows. Filter them out.")

    @property
    def n_times(self) -> int:
        return len(self._cells.low)

    @property
    def _offsets(self) -> np.ndarray:
        return offsets_of(self._cells.weight.round().astype(np.int64))

    def keys_at(self, ranks: np.ndarray) -> np.ndarray:
        def is_unknown(cells: np.ndarray) -> np.ndarray:
            return (self._offsets[cells] < ranks) & (ranks < self._offsets[cells + 1] - 1)

        cells = self._refined(lambda: np.searchsorted(self._offsets, ranks, "right") - 1, is_unknown)
        return np.where(ranks == self._offsets[cells], self._cells.low[cells], self._cells.high[cells])

    def rows_before(self, keys: np.ndarray) -> np.ndarray:
        def is_unknown(cells: np.ndarray) -> np.ndarray:
            return (self._cells.low[cells] < keys) & (keys <= self._cells.high[cells])

        self._refined(lambda: np.searchsorted(self._cells.high[:-1], keys), is_unknown)
        return self._offsets[np.searchsorted(self._cells.high, keys)]

    def starts_near(self, ranks: np.ndarray) -> np.ndarray:
        self._refined(lambda: np.searchsorted(self._offsets, ranks, "right") - 1, lambda cells: True)
        middles = self._offsets[1:] - self._cells.weight / 2  # equal times go to the side that has most of them
        steps = np.arange(1, len(ranks) + 1)
        spare = np.clip(np.searchsorted(middles, ranks) - steps, 0, len(middles) - 1 - len(ranks))
        return self._cells.low[np.maximum.accumulate(spare) + steps]

    def _refined(self, find_cells: Callable[[], np.ndarray], is_unknown: Callable[[np.ndarray], Any]) -> np.ndarray:
        """Return ``find_cells()``, after dividing those of them that hold several times and leave an answer unknown."""
        while True:
            cells = find_cells()
            low = self._cells.low
            high = self._cells.high
            wide = np.unique(cells[(low[cells] < high[cells]) & is_unknown(cells)])
            if not len(wide):
                return cells
            dividing = engine.Reduction("time-sketch", _sketch_ranges, _merge_ranges)
            parts = self.table.blocks([self._column.name]).aggregate(dividing, self._column, low[wide], high[wide])
            merged: dict[str, Any] = {
                name: np.concatenate([np.delete(getattr(self._cells, name), wide), *(getattr(p, name) for p in parts)])
                for name in ("low", "high", "weight")
            }
            order = np.argsort(merged["low"])
            self._cells = self._cells._replace(**{name: values[order] for name, values in merged.items()})

    def ticks_in(self, duration: pd.Timedelta, name: str) -> int:
        if self._column.holds == "numbers":
            message = f"{name} is a duration, but the time column {self._column.name!r} holds numbers."
            raise ParameterError(f"{message} Give a number of rows, or cast the column to a date.", name)
        return duration // pd.Timedelta(1, self._unit)

    @property
    def _unit(self) -> Any:
        return "ns" if self._column.exact else "us"

    def values_of(self, keys: np.ndarray) -> list[Any]:
        if self._column.holds == "numbers":
            numbers = from_keys(keys, self._column.is_integer).tolist()
            values = [self._column.ordered_value(number) for number in numbers]
            return list(map(int, values)) if pa.types.is_integer(self._type) else values
        if self._column.holds != "timestamps":
            return list(pd.to_timedelta(keys, self._unit))
        stamps = pa.array(keys, pa.timestamp(self._unit, getattr(self._type, "tz", None)))
        return list(stamps.to_pandas())

    def with_periods(self, name: str, starts: np.ndarray) -> Table:
        return self.table.derive([(name, pa.int32())], _period_by_time, [self._column.name], self._column, starts)


def _sketch_ranges(block: Block, column: Column, low: np.ndarray, high: np.ndarray) -> list[Sketch]:
    keys = np.sort(to_keys(column.ordered(block.rows)))
    bounds = zip(np.searchsorted(keys, low), np.searchsorted(keys, high, "right"), strict=True)
    return [sketch_of(keys[start:stop], None, _CELLS) for start, stop in bounds]


def _merge_ranges(first: list[Sketch], second: list[Sketch]) -> list[Sketch]:
    return [merge_sketches(*pair, _CELLS) for pair in zip(first, second, strict=True)]


def _period_by_row(rows: pa.Table, first: int, starts: np.ndarray) -> list[np.ndarray]:
    return [np.searchsorted(starts, first + np.arange(rows.num_rows), "right").astype(np.int32)]


def _period_by_time(rows: pa.Table, column: Column, starts: np.ndarray) -> list[np.ndarray]:
    return [np.searchsorted(starts, to_keys(column.ordered(rows)), "right").astype(np.int32)]
