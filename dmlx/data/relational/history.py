"""`Table.join_history`: for each row, aggregates of its key's events with ``time - window <= event time < time``.

Rows and events meet as `dmlx.data.relational.buckets` describes. DuckDB sorts a bucket's events by key, time and row
number, on disk if need be. Two binary searches then give a row its range of events, and `ranges` aggregates that.

The sorted events are cut into *segments*, which are stored like cached blocks. A key is cut only after every
`tuning.history_segment_rows` of its own events, so a key of any size fits, and no cut depends on later events.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data.expressions import from_duckdb, to_duckdb
from dmlx.data.pieces import joined
from dmlx.data.relational.buckets import (
    ROW,
    Side,
    match_count,
    relation_of,
    with_found_columns,
    with_lineage,
    without_missing,
)
from dmlx.data.relational.calls import Aggregates, unused_prefix
from dmlx.data.relational.hashing import KeyIndex
from dmlx.data.relational.keys import KeyNames, Keys, fields_of, matching_keys
from dmlx.data.relational.ranges import (
    RangeAggregate,
    Ranges,
    SortedEvents,
    TimeWindow,
    WholeKeyAggregate,
    class_for,
    first_not_before,
    previous_column,
)
from dmlx.data.relational.times import TIME, Clock, matching_clocks, window_lengths, window_starts
from dmlx.data.schemas import check_unique
from dmlx.data.sql_syntax import quoted
from dmlx.data.table import Table
from dmlx.engine import tuning
from dmlx.errors import DmlxError, ParameterError

_SORT_BYTES = 2**27
_BATCH_ROWS = 2**16


class _HistorySpec(NamedTuple):
    """What the tasks of a history join compute."""

    keys: Keys  # the events'
    aggregates: Aggregates
    classes: list[type[RangeAggregate]]  # for each call
    windows: list[float | None]


def join_history(
    table: Table,
    events: Table,
    keys: KeyNames,
    time: str,
    event_time: str | None,
    window: Any,
    texts: Mapping[str, Any],
) -> Table:
    """Return what `Table.join_history` does."""
    if not texts:
        raise DmlxError('Give at least one aggregate, such as events="count(*)" or latest="last(price)".')
    event_time = time if event_time is None else event_time
    row_keys, event_keys = matching_keys(table, events, keys)
    [row_time_field] = fields_of(table, [time], "left", "time")
    [event_time_field] = fields_of(events, [event_time], "right", "event_time")
    row_clock, event_clock = matching_clocks(row_time_field, event_time_field)
    windows = window_lengths(window, row_clock)
    outputs = {name + ending: name for ending in windows for name in texts}
    if clashes := [name for name in outputs if name in table.columns]:
        raise ParameterError(
            f"The table has a column {clashes[0]!r} already. Choose another name.", outputs[clashes[0]]
        )
    check_unique([name + ending for ending in windows for name in texts], "the aggregates and their windows")
    prefix = unused_prefix([*table.columns, *events.columns, *outputs])
    aggregates = Aggregates(texts, events.schema, table.schema, prefix)
    history = _HistorySpec(event_keys, aggregates, _classes_for(aggregates, texts), list(windows.values()))

    is_matched = f"{prefix}matched"
    fields = [field.with_name(field.name + ending) for ending in windows for field in aggregates.calls.values()]
    event_columns = list(dict.fromkeys([*keys.right, event_time, *aggregates.columns]))
    result = with_found_columns(
        Side(table, list(dict.fromkeys([*keys.left, time])), partial(_convert_rows, row_keys, row_clock)),
        Side(events, event_columns, partial(_convert_events, history, event_clock)),
        row_keys.encoded_names,
        partial(_EventIndex, history),
        pa.schema([*(field.with_nullable(True) for field in fields), (is_matched, pa.bool_())]),
        max_broadcast_rows=tuning.bucket_rows,  # a broadcast index is searched again in every pass
    )
    result = with_lineage(result, joins=[match_count("join_history", keys.left, result, is_matched)])
    for ending in windows:
        result = aggregates.with_outputs(result, ending, ending)
    return result.select([*table.columns, *outputs])


def _classes_for(aggregates: Aggregates, texts: Mapping[str, Any]) -> list[type[RangeAggregate]]:
    classes = []
    for call, field in aggregates.calls.items():
        if (kind := class_for(call, aggregates.input_schema, field)) is None:
            text = aggregates.texts[call]
            raise ParameterError(
                f"A history cannot compute {quoted(text)}. It has count, count(DISTINCT), count_if, first, last, "
                "any_value, min, max, arg_min, arg_max, bool_and, bool_or, median, quantile_cont, quantile_disc and "
                "mad, and for numbers sum, avg, var_samp, var_pop, stddev_samp and stddev_pop. Each takes a FILTER, "
                "but no ORDER BY.",
                next(name for name in texts if texts[name] == text),
            )
        classes.append(kind)
    return classes


def _convert_rows(keys: Keys, clock: Clock, rows: pa.Table) -> pa.Table:
    return pa.table(keys.encode(rows) | {TIME: clock.read(rows)})


def _convert_events(history: _HistorySpec, clock: Clock, rows: pa.Table) -> pa.Table:
    events = pa.table(history.keys.encode(rows) | {TIME: clock.read(rows)} | history.aggregates.inputs_of(rows))
    return without_missing(events, [*history.keys.encoded_names, TIME])


class _Segment:
    """Sorted events, with an index of their keys and each call prepared over them."""

    def __init__(self, history: _HistorySpec, events: pa.Table) -> None:
        keys = events.select(history.keys.encoded_names)
        self._key_starts = np.append(_key_starts(keys), len(events))
        self._index = KeyIndex(keys.take(self._key_starts[:-1]))
        self._times = events[TIME].to_numpy()
        for field in history.aggregates.input_schema:
            values = from_duckdb(events[field.name], field.type, field.name)
            events = events.set_column(events.column_names.index(field.name), field.name, values)
        segment = SortedEvents(events, self._key_starts, history.windows)
        calls = zip(history.classes, history.aggregates.calls.items(), strict=True)
        self.aggregates = [kind(call, segment, field, history.aggregates.texts[call]) for kind, (call, field) in calls]

    def ranges(
        self, keys: pa.Table, times: np.ndarray, has_time: np.ndarray, windows: list[TimeWindow]
    ) -> list[Ranges]:
        """Return the range of events of each row, in each of the `windows`."""
        groups = self._index.find(keys)
        origin = self._key_starts[groups]
        end = np.where(has_time & (groups >= 0), self._key_starts[groups + 1], origin)
        stop = first_not_before(self._times, origin, end, times)
        return [Ranges(origin, first_not_before(self._times, origin, stop, window.starts), stop) for window in windows]

    def __sizeof__(self) -> int:
        parts = [self._index, *self.aggregates]
        return self._times.nbytes + self._key_starts.nbytes + sum(part.__sizeof__() for part in parts)


class _EventIndex:
    """The events of one bucket, or of a whole small table, as at least one segment."""

    def __init__(self, history: _HistorySpec, parts: Iterator[pa.Table], budget: engine.Budget) -> None:
        self._history = history
        tables = _cut_into_segments(_sorted(parts, history), history)
        self._segments = engine.StoredList((_Segment(history, events) for events in tables), budget)

    def lookup(self, rows: pa.Table, positions: Sequence[int]) -> list[Any]:
        history = self._history
        keys = rows.select(history.keys.encoded_names)
        has_time = rows[TIME].is_valid().to_numpy()
        times = rows[TIME].fill_null(0).to_numpy()
        windows = [TimeWindow(length, window_starts(times, length)) for length in history.windows]
        is_matched = np.zeros(len(rows), bool)
        states: list[list[Any]] = [[None] * len(history.classes) for _ in history.windows]
        for number, segment in enumerate(self._segments):
            for position, ranges in enumerate(segment.ranges(keys, times, has_time, windows)):
                has_events = ranges.start < ranges.stop
                is_matched |= has_events
                if not number or has_events.any():
                    pairs = zip(segment.aggregates, states[position], strict=True)
                    states[position] = [aggregate.add(state, ranges, windows[position]) for aggregate, state in pairs]
        pairs_by_window = (zip(segment.aggregates, window_states, strict=True) for window_states in states)
        columns = [*(aggregate.result(state) for pairs in pairs_by_window for aggregate, state in pairs), is_matched]
        return [columns[position] for position in positions]

    def __sizeof__(self) -> int:
        return self._segments.__sizeof__()


def _sorted(parts: Iterator[pa.Table], history: _HistorySpec) -> Iterator[pa.Table]:
    """Yield the events in order, in at least one table. Those of one key and time keep the order of their rows."""
    keys = history.keys.encoded_names
    terms = ["*"]
    for call in (call for call in history.aggregates.calls if call.is_distinct):
        alike = ", ".join(filter(None, [*keys, *call.arguments, call.condition]))
        terms.append(f"lag({TIME}) OVER (PARTITION BY {alike} ORDER BY {TIME}, {ROW}) AS {previous_column(call)}")
    try:
        relation = relation_of(_numbered(parts), _SORT_BYTES).project(", ".join(terms))
        relation = relation.order(", ".join([*keys, TIME, ROW]))
        reader = relation.project(f"* EXCLUDE ({ROW})").to_arrow_reader(_BATCH_ROWS)
        yield reader.schema.empty_table()
        yield from (pa.Table.from_batches([batch]) for batch in reader)
    except (duckdb.Error, OSError) as error:  # Arrow's reader turns DuckDB's errors into OSError
        raise DmlxError(f"The events could not be sorted: {str(error).splitlines()[0]}") from error


def _numbered(parts: Iterator[pa.Table]) -> Iterator[pa.Table]:
    n_before = 0
    for rows in parts:
        yield to_duckdb(rows).append_column(ROW, [np.arange(n_before, n_before + len(rows))])
        n_before += len(rows)


def _cut_into_segments(tables: Iterator[pa.Table], history: _HistorySpec) -> Iterator[pa.Table]:
    size = tuning.history_segment_rows
    pending = next(tables)
    for rows in tables:
        pending = joined([pending, rows])
        while len(pending) > size:
            last_key_start = _key_starts(pending.select(history.keys.encoded_names).slice(0, size + 1))[-1]
            if not last_key_start and WholeKeyAggregate in history.classes:
                key = history.keys.describe(pending.slice(0, 1))
                raise DmlxError(
                    f"There are more than {size:,} events{key and ' with '}{key}, which is the most that a quantile "
                    "can take. Aggregate the events first, such as by day."
                )
            yield pending.slice(0, last_key_start or size).combine_chunks()
            pending = pending.slice(last_key_start or size)
    yield pending.combine_chunks()


def _key_starts(keys: pa.Table) -> np.ndarray:
    """Return the first row of each run of equal keys."""
    is_first = np.arange(len(keys)) == 0
    for column in keys.columns:
        is_first[1:] |= pc.not_equal(column[1:], column[:-1]).to_numpy()
    return np.flatnonzero(is_first)
