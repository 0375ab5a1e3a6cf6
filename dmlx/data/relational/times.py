"""The times of a history join: how a row's and an event's are brought to one scale, and windows on that scale."""

import re
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import rules
from dmlx.data.durations import parse_duration
from dmlx.data.identity import comparable
from dmlx.data.schemas import decimals_as_floats, is_number
from dmlx.errors import DmlxError, ParameterError

TIME = "event_time"  # the column of a task's rows or events that has their times

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_INT64 = np.iinfo(np.int64)


class Clock(NamedTuple):
    """Reads a column of times as int64 ticks, or as float64 numbers."""

    column: str
    kind: pa.DataType  # what the column is converted to first
    is_local: bool = False  # whether a time in a zone counts as what that zone's clocks show
    whole_days: bool = False  # whether a time counts as the start of its day

    def read(self, rows: pa.Table) -> pa.ChunkedArray:
        """Return the times of `rows`."""
        times = comparable(rows[self.column])
        if self.is_local and getattr(times.type, "tz", None):
            times = pc.local_timestamp(times)
        if self.whole_days and pa.types.is_timestamp(times.type):
            times = pc.floor_temporal(times, unit="day")
        try:
            times = decimals_as_floats(times) if pa.types.is_decimal(times.type) else times.cast(self.kind)
        except pa.ArrowInvalid as error:
            raise DmlxError(f"The times in {self.column!r} cannot be compared as {self.kind}: {error}") from error
        return times.cast(pa.int64()) if pa.types.is_timestamp(self.kind) else times


def matching_clocks(time: pa.Field, event_time: pa.Field) -> tuple[Clock, Clock]:
    """Return the clocks of the rows and of the events.

    A date does not say when in the day something happened. So if either side has dates, both go by the local calendar,
    and an event is before a row only if its day is.
    """
    for field, parameter in ((time, "time"), (event_time, "event_time")):
        if not (is_number(field.type) or _is_moment(field.type) or pa.types.is_null(field.type)):
            raise ParameterError(
                f"The column {field.name!r} is {field.type}, but times must be timestamps, dates or numbers. "
                "Convert it first, such as with CAST(time AS TIMESTAMP).",
                parameter,
            )
    kinds = [field.type for field in (time, event_time) if not pa.types.is_null(field.type)]
    if all(map(_is_moment, kinds)):
        unit = min((getattr(kind, "unit", "s") for kind in kinds), key=_NANOSECONDS.__getitem__, default="s")
        has_dates = any(map(pa.types.is_date, kinds))
        clock = Clock(time.name, pa.timestamp(unit), has_dates)
        return clock._replace(whole_days=pa.types.is_date(event_time.type)), clock._replace(column=event_time.name)
    if not all(map(is_number, kinds)):
        raise ParameterError(
            f"The rows' time {time.name!r} is {time.type}, and the events' time {event_time.name!r} is "
            f"{event_time.type}, so they cannot be compared.",
            "time",
        )
    kind = pa.int64() if all(map(pa.types.is_integer, kinds)) else pa.float64()
    return Clock(time.name, kind), Clock(event_time.name, kind)


def _is_moment(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def window_lengths(window: Any, clock: Clock) -> dict[str, float | None]:
    """Return the length of each window on the clock's scale, by the ending of its columns' names."""
    return {ending: _length(entry, clock) for ending, entry in window_endings(window).items()}


def window_endings(window: Any) -> dict[str, Any]:
    """Return each window in the parameter `window`, by the ending of its columns' names."""
    if not isinstance(window, list | tuple):
        return {"": window}
    windows = {_ending(entry): entry for entry in window}
    if not window or len(windows) < len(window):
        raise ParameterError(f"A list of windows must have at least one, and no repeats, unlike {window!r}.", "window")
    return windows


def _ending(window: Any) -> str:
    if isinstance(window, timedelta | np.timedelta64):
        window = str(parse_duration(window, "window")).removesuffix(" 00:00:00")
    return "" if window is None else "_" + re.sub(r"\W+", "_", str(window).strip())


def _length(window: Any, clock: Clock) -> float | None:
    if window is None:
        return None
    if pa.types.is_timestamp(clock.kind):
        length = int(parse_duration(window, "window").as_unit("ns").value)
        if not length:
            raise ParameterError("A window of no length would have no events.", "window")
        return length // _NANOSECONDS[clock.kind.unit]
    if not isinstance(window, int | float | np.integer | np.floating):
        raise ParameterError(f"The times are numbers, so window must be a number too, not {window!r}.", "window")
    rules.number(0, strict=True).check("window", window)
    return float(window) if pa.types.is_floating(clock.kind) else min(int(window), _INT64.max)


def window_starts(times: np.ndarray, length: float | None) -> np.ndarray:
    """Return the earliest time in the window that ends at each of `times`."""
    earliest = -np.inf if times.dtype.kind == "f" else _INT64.min
    if length is None:
        return np.full_like(times, earliest)
    return np.maximum(times, earliest + length) - length
