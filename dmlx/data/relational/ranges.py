"""Aggregates of ranges of sorted events, each in a time that grows only with the logarithm of the range's length.

A key's events are the leaves of a binary tree, whose nodes cover 2, 4, 8, ... events from the key's first one on. A
range is made of a few whole nodes, which are combined from left to right. No node that is used reaches past the range,
and no node's place depends on later events or on other keys. So a float sum has the same bits whatever else is in the
table.

That is why sums have kernels here: a SQL window's tree starts at the first row of its input, so other events change the
order of the additions. Minima use the same layout because it is built once and then serves every piece of the left
table, where DuckDB would build its tree again in each query. DuckDB still does the sorting and the quantiles.

The node that covers the events [i, i + n) is stored at i + n / 2, so a tree takes as much room as its leaves.
"""

from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.expressions import from_duckdb, to_duckdb
from dmlx.data.relational.buckets import QUERY_BYTES, relation_of
from dmlx.data.relational.calls import Call
from dmlx.data.relational.times import TIME, window_starts
from dmlx.data.schemas import decimals_as_floats, is_number, nan_to_null
from dmlx.data.sources import offsets_of
from dmlx.data.sql_syntax import quoted
from dmlx.errors import DmlxError
from dmlx.intrinsics import bit_length
from dmlx.jit import helper, kernel

_SPREADS = ("var_samp", "var_pop", "stddev_samp", "stddev_pop")
_LOWEST = ("min", "arg_min", "bool_and")
_HIGHEST = ("max", "arg_max", "bool_or")
_QUANTILES = ("median", "quantile_cont", "quantile_disc", "mad")
_MAX_WHOLE_SUM = 2.0**63 * (1 - 1e-6)  # as estimated in floats


class Ranges(NamedTuple):
    """For each row, the events [start, stop). Its key's events begin at `origin`."""

    origin: np.ndarray
    start: np.ndarray
    stop: np.ndarray


class TimeWindow(NamedTuple):
    """One of a history's windows, for some rows."""

    length: float | None
    starts: np.ndarray  # each row's earliest time


class SortedEvents(NamedTuple):
    """A segment's events, in the order of key and time. Those of key k begin at ``key_starts[k]``."""

    rows: pa.Table  # with `TIME`, the inputs, and the `previous_column` of each distinct count
    key_starts: np.ndarray
    window_lengths: list[float | None]


class RangeAggregate:
    """One call, prepared over the sorted events of a segment.

    The events that the call skips, for a filter or a missing value, are left out first. A *state* is a tuple of arrays
    with an entry for each row, the first of which counts the row's events. `add` gives the state that also has this
    segment's events, which must be later than those in it. This class itself only counts.
    """

    def __init__(self, call: Call, segment: SortedEvents, field: pa.Field, text: str) -> None:
        events, key_starts, self._window_lengths = segment
        self.call = call
        self.type = field.type
        self.text = text
        columns = [name for name in call.arguments if name in events.column_names]
        tests = [] if call.condition is None else [events[call.condition]]
        if call.function == "count_if":
            tests.append(events[columns[0]].cast(pa.bool_()))
        elif call.function not in ("first", "last"):
            tests += (events[name].is_valid() for name in columns if events[name].null_count)
        values = events.select([TIME, previous_column(call)] if call.is_distinct else list(dict.fromkeys(columns)))
        self._n_used_before = None
        if tests:
            is_used = np.logical_and.reduce([test.fill_null(False).to_numpy() for test in tests])
            self._n_used_before = offsets_of(is_used).astype(np.int32)
            key_starts = self._n_used_before[key_starts].astype(np.int64)
            values = values.filter(is_used) if columns else values
        self._prepare(values, key_starts)

    def add(self, state: tuple | None, ranges: Ranges, window: TimeWindow) -> tuple:
        """Return `state`, which is None at first and may be changed, with the events of `ranges`."""
        if self._n_used_before is not None:
            ranges = Ranges(*(self._n_used_before[positions].astype(np.int64) for positions in ranges))
        return self._add(state, ranges, window)

    def result(self, state: tuple) -> Any:
        """Return the call's column."""
        return state[0]

    def _prepare(self, values: pa.Table, key_starts: np.ndarray) -> None:
        pass

    def _add(self, state: tuple | None, ranges: Ranges, window: TimeWindow) -> tuple:
        return (ranges.stop - ranges.start + (state[0] if state else 0),)

    def __sizeof__(self) -> int:
        return sum(getattr(value, "nbytes", 0) for value in vars(self).values())


class _FloatMoments(RangeAggregate):
    """Sums, means and variances in floats. A state has counts, totals, and sums of squares about the mean."""

    def _prepare(self, values: pa.Table, key_starts: np.ndarray) -> None:
        column = values.column(0)
        floats = (
            decimals_as_floats(column) if pa.types.is_decimal(column.type) else column.cast(pa.float64(), safe=False)
        )
        self._values = floats.to_numpy()
        self._totals = np.zeros(len(column))
        self._squares = np.zeros(len(column) if self.call.function in _SPREADS else 0)
        _build_moments(self._values, key_starts, self._totals, self._squares)

    def _add(self, state: tuple | None, ranges: Ranges, window: TimeWindow) -> tuple:
        n_rows = len(ranges.start)
        state = state or (np.zeros(n_rows, np.int64), np.zeros(n_rows), np.zeros(n_rows))
        _add_moments(self._values, self._totals, self._squares, ranges, *state)
        return state

    def result(self, state: tuple) -> Any:
        counts, totals, squares = state
        function = self.call.function
        divisors = counts - function.endswith("_samp")
        values = totals if function == "sum" else (totals if function == "avg" else squares) / np.maximum(divisors, 1)
        return nan_to_null(pa.array(np.sqrt(values) if function.startswith("stddev") else values, mask=divisors < 1))


class _WholeSum(RangeAggregate):
    """Exact sums of integers, as differences of running totals. Float totals show if a sum has wrapped around."""

    def _prepare(self, values: pa.Table, key_starts: np.ndarray) -> None:
        numbers = values.column(0).to_numpy()
        self._totals = offsets_of(numbers)
        self._estimates = np.append(0.0, np.cumsum(numbers, dtype=np.float64))

    def _add(self, state: tuple | None, ranges: Ranges, window: TimeWindow) -> tuple:
        _, start, stop = ranges
        new = (stop - start, self._totals[stop] - self._totals[start], self._estimates[stop] - self._estimates[start])
        return tuple(map(np.add, state, new)) if state else new

    def result(self, state: tuple) -> Any:
        counts, totals, estimates = state
        if (np.abs(estimates - totals) > _MAX_WHOLE_SUM).any():
            raise DmlxError(f"A sum in {quoted(self.text)} is too large for an integer. Cast its argument to DOUBLE.")
        return pa.array(totals, mask=counts == 0)


class _ChosenEvent(RangeAggregate):
    """The value of one event: the first, the last, or the earliest of those with the lowest or the highest score.

    A state has counts, the values and the scores.
    """

    def _prepare(self, values: pa.Table, key_starts: np.ndarray) -> None:
        self._values = values.column(0).combine_chunks().cast(self.type)
        self._scores = None
        if self.call.function in _LOWEST + _HIGHEST:
            self._scores = values.columns[-1].combine_chunks()
            direction = "ascending" if self.call.function in _LOWEST else "descending"
            self._order = pc.array_sort_indices(self._scores, order=direction).to_numpy().astype(np.int32)
            self._ranks = np.empty_like(self._order)
            self._ranks[self._order] = np.arange(len(self._order), dtype=np.int32)
            self._lowest_ranks = np.zeros_like(self._ranks)
            _build_minima(self._ranks, key_starts, self._lowest_ranks)

    def _add(self, state: tuple | None, ranges: Ranges, window: TimeWindow) -> tuple:
        counts = ranges.stop - ranges.start
        function = self.call.function
        if self._scores is None:
            positions = ranges.stop - 1 if function == "last" else ranges.start
        else:
            positions = np.zeros(len(counts), np.int64)
            _find_minima(self._ranks, self._lowest_ranks, self._order, ranges, positions)
        chosen = pa.array(positions, mask=counts == 0)
        values = self._values.take(chosen)
        scores = None if self._scores is None else self._scores.take(chosen)
        if state is None:
            return counts, values, scores
        old_counts, old_values, old_scores = state
        is_new = counts > 0 if function == "last" else old_counts == 0
        if scores is not None:
            is_better = (pc.less if function in _LOWEST else pc.greater)(scores, old_scores)
            is_new |= np.asarray(is_better.fill_null(False))
            scores = pc.if_else(is_new, scores, old_scores)
        return old_counts + counts, pc.if_else(is_new, values, old_values), scores

    def result(self, state: tuple) -> Any:
        return state[1]


class _DistinctCount(RangeAggregate):
    """Counts the events whose value has not come before in the window: those whose *previous* time is before its start.

    That always holds for an event that is more than a window after its previous one. For any other, a *repeat*, it
    implies that the event is before the row. So those are counted by a search among the repeats' sorted previous times,
    less the repeats that are themselves before the window.
    """

    def _prepare(self, values: pa.Table, key_starts: np.ndarray) -> None:
        times, previous = (column.fill_null(0).to_numpy() for column in values.columns)
        has_previous = values.column(1).is_valid().to_numpy()
        keys = np.repeat(np.arange(len(key_starts) - 1), np.diff(key_starts))
        n_before = []
        sorted_previous = np.empty((len(self._window_lengths), len(times)), times.dtype)
        for length, line in zip(self._window_lengths, sorted_previous, strict=True):
            is_repeat = has_previous & (previous >= window_starts(times, length))
            n_before.append(offsets_of(is_repeat))
            line[: n_before[-1][-1]] = previous[is_repeat][np.lexsort((previous[is_repeat], keys[is_repeat]))]
        self._n_repeats_before = np.array(n_before, np.int32)
        self._previous = sorted_previous

    def _add(self, state: tuple | None, ranges: Ranges, window: TimeWindow) -> tuple:
        position = self._window_lengths.index(window.length)
        repeats = Ranges(*(self._n_repeats_before[position][bounds].astype(np.int64) for bounds in ranges))
        first_repeated = first_not_before(self._previous[position], repeats.origin, repeats.stop, window.starts)
        counts = ranges.stop - ranges.start - (repeats.stop - first_repeated)
        return (counts + (state[0] if state else 0),)


def previous_column(call: Call) -> str:
    """Name the column with the time of the event before, among those of one key and one value of a distinct count."""
    return f"previous_{call.arguments[0]}_{call.condition}"


class WholeKeyAggregate(RangeAggregate):
    """Quantiles. They cannot be merged, so all of a key's events must be in one segment.

    DuckDB computes them as a window function over the events followed by the rows, with each row's range as its frame.
    """

    def _prepare(self, values: pa.Table, key_starts: np.ndarray) -> None:
        self._values = to_duckdb(values)

    def _add(self, state: tuple | None, ranges: Ranges, window: TimeWindow) -> tuple:
        counts = ranges.stop - ranges.start
        n_events = len(self._values)
        positions = np.arange(n_events, n_events + len(counts))
        empty_frame = {"far": np.ones(n_events, np.int64), "near": np.full(n_events, 2)}
        frames = {"far": positions - ranges.start, "near": positions - ranges.stop + 1}
        [name] = self._values.column_names
        events = pa.table({name: self._values[name], **empty_frame})
        rows = pa.table({name: pa.nulls(len(counts), events[name].type), **frames})
        call = Call(self.call.function, self.call.arguments)
        sql = f"{call.sql} OVER (ROWS BETWEEN far PRECEDING AND near PRECEDING)"
        try:
            results = relation_of(iter([events, rows]), QUERY_BYTES).project(sql).to_arrow_table()
        except duckdb.Error as error:
            raise DmlxError(f"The expression {quoted(self.text)} failed: {str(error).splitlines()[0]}") from error
        values = from_duckdb(results.column(0).slice(n_events), self.type, self.text).combine_chunks()
        return (counts, values) if state is None else (state[0] + counts, pc.if_else(counts > 0, values, state[1]))

    def result(self, state: tuple) -> Any:
        return state[1]


def class_for(call: Call, inputs: pa.Schema, result: pa.Field) -> type[RangeAggregate] | None:
    """Return the class that computes `call`, or None if there is none."""
    function = call.function
    kinds = [inputs.field(name).type for name in call.arguments if name in inputs.names]
    if call.order or (call.is_distinct and function != "count"):
        return None
    if function in _QUANTILES:
        return WholeKeyAggregate
    if len(kinds) != len(call.arguments) or len(kinds) > 1 + function.startswith("arg_"):
        return None
    if function in ("count", "count_if"):
        return _DistinctCount if call.is_distinct else RangeAggregate
    if function in ("first", "last", "any_value") or (function in _LOWEST + _HIGHEST and not kinds[-1].num_fields):
        return _ChosenEvent
    if function in ("sum", "avg", *_SPREADS) and (is_number(kinds[0]) or pa.types.is_boolean(kinds[0])):
        return _WholeSum if result.type == pa.int64() else _FloatMoments
    return None


def first_not_before(times: np.ndarray, starts: np.ndarray, stops: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Find in each row's sorted ``times[start:stop]`` the position of the first time that is not below its bound."""
    positions = np.empty(len(starts), np.int64)
    _search_times(times, starts, stops, bounds, positions)
    return positions


@kernel(writes=("positions",))
def _search_times(
    times: np.ndarray, starts: np.ndarray, stops: np.ndarray, bounds: np.ndarray, positions: np.ndarray
) -> None:
    for row in range(len(positions)):
        low = starts[row]
        high = stops[row]
        if low < high and times[high - 1] < bounds[row]:
            low = high
        elif low < high and times[low] >= bounds[row]:
            high = low
        while low < high:
            middle = (low + high) // 2
            if times[middle] < bounds[row]:
                low = middle + 1
            else:
                high = middle
        positions[row] = low


@helper
def _node_size(offset: int, n_left: int) -> int:
    """Return the size of the largest node that starts `offset` events into its key, and has at most `n_left`."""
    largest = 1 << (bit_length(n_left) - 1)
    both = offset | largest
    return both & -both


@helper
def _node(leaves: np.ndarray, nodes: np.ndarray, start: int, size: int) -> Any:
    return leaves[start] if size == 1 else nodes[start + size // 2]


@helper
def _squares_between(n_first: int, first_total: float, n_second: int, second_total: float) -> float:
    """Return what the distance between two parts' means adds to their sums of squares."""
    distance = second_total / n_second - first_total / n_first
    return distance * distance * n_first * n_second / (n_first + n_second)


@kernel(writes=("totals", "squares"))
def _build_moments(values: np.ndarray, key_starts: np.ndarray, totals: np.ndarray, squares: np.ndarray) -> None:
    for key in range(len(key_starts) - 1):
        half = 1
        while 2 * half <= key_starts[key + 1] - key_starts[key]:
            for middle in range(key_starts[key] + half, key_starts[key + 1] - half + 1, 2 * half):
                first = _node(values, totals, middle - half, half)
                second = _node(values, totals, middle, half)
                totals[middle] = first + second
                if len(squares):
                    within = 0.0 if half == 1 else squares[middle - half // 2] + squares[middle + half // 2]
                    squares[middle] = within + _squares_between(half, first, half, second)
            half *= 2


@kernel(writes=("counts", "row_totals", "row_squares"))
def _add_moments(
    values: np.ndarray,
    totals: np.ndarray,
    squares: np.ndarray,
    ranges: Ranges,
    counts: np.ndarray,
    row_totals: np.ndarray,
    row_squares: np.ndarray,
) -> None:
    for row in range(len(counts)):
        start = ranges.start[row]
        while start < ranges.stop[row]:
            size = _node_size(start - ranges.origin[row], ranges.stop[row] - start)
            total = _node(values, totals, start, size)
            if len(squares) and size > 1:
                row_squares[row] += squares[start + size // 2]
            if len(squares) and counts[row]:
                row_squares[row] += _squares_between(counts[row], row_totals[row], size, total)
            row_totals[row] += total
            counts[row] += size
            start += size


@kernel(writes=("minima",))
def _build_minima(ranks: np.ndarray, key_starts: np.ndarray, minima: np.ndarray) -> None:
    for key in range(len(key_starts) - 1):
        half = 1
        while 2 * half <= key_starts[key + 1] - key_starts[key]:
            for middle in range(key_starts[key] + half, key_starts[key + 1] - half + 1, 2 * half):
                minima[middle] = min(_node(ranks, minima, middle - half, half), _node(ranks, minima, middle, half))
            half *= 2


@kernel(writes=("positions",))
def _find_minima(
    ranks: np.ndarray, minima: np.ndarray, order: np.ndarray, ranges: Ranges, positions: np.ndarray
) -> None:
    """Find the event of the lowest rank in each range that is not empty. `order` has the event of each rank."""
    for row in range(len(positions)):
        start = ranges.start[row]
        lowest = len(order)
        while start < ranges.stop[row]:
            size = _node_size(start - ranges.origin[row], ranges.stop[row] - start)
            lowest = min(lowest, _node(ranks, minima, start, size))
            start += size
        if lowest < len(order):
            positions[row] = order[lowest]
