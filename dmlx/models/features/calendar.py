"""The hour, weekday, day and month of a time column, in its own time zone.

Trees get each part as a number, and linear models as a category. `times` chooses the parts.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.columns import Column, holds
from dmlx.data.records import has_form, stored
from dmlx.errors import DmlxError
from dmlx.models.features.generated import Generator, SourceValues, number_field

Part = Literal["hour", "weekday", "day", "month"]

PARTS: list[Part] = ["hour", "weekday", "day", "month"]  # Monday is 0, and days and months count from 1
HOUR = 3600
DAY = 24 * HOUR
MAX_SECONDS = 2.0**52  # later and earlier times count as missing
THURSDAY = 3  # 1970-01-01
CYCLE_DAYS = 146_097  # in 400 years, after which the calendar repeats

_ZONE_YEARS = ("1900-01-01", "2100-01-01")  # outside them, a zone keeps the nearest offset


@stored
@dataclass(frozen=True)
class CalendarParts(Generator):
    """Some calendar parts of one column. It holds the zone's rules, so that every machine computes the same parts."""

    sources: list[Column]
    names: list[str]
    parts: list[Part]
    are_categories: bool
    changes: np.ndarray  # float64 (changes,): the seconds since 1970 at which the zone's offset from UTC changes
    offsets: np.ndarray  # float64 (changes + 1,): the offset in seconds before, between and after them

    description = "calendar parts"

    @property
    def fields(self) -> list[pa.Field]:
        return [number_field(name, is_category=self.are_categories) for name in self.names]

    def values(self, source: SourceValues) -> np.ndarray:
        seconds = source.numbers[:, 0].astype(np.float64, copy=False)
        is_known = np.abs(seconds) < MAX_SECONDS
        local = np.floor(np.where(is_known, seconds, 0.0) + self.offsets[self.changes.searchsorted(seconds, "right")])
        days, time_of_day = np.divmod(local.astype(np.int64), DAY)
        values = np.empty((len(self.parts), len(seconds)), np.float32)
        for out, part in zip(values, self.parts, strict=True):
            if part == "hour":
                out[:] = time_of_day // HOUR
            else:
                out[:] = (days + THURSDAY) % 7 if part == "weekday" else by_day_of_cycle(part)[days % CYCLE_DAYS]
        values[:, ~is_known] = np.nan
        return values.T

    def is_sound(self) -> bool:
        n_changes = self.changes.size
        return (
            [(column.levels, column.holds == "text") for column in self.sources] == [(None, False)]
            and len(self.names) == len(self.parts)
            and has_form(self.changes, np.float64, n_changes)
            and has_form(self.offsets, np.float64, n_changes + 1)
            and bool((np.abs(self.offsets) <= DAY).all())
        )


@lru_cache
def by_day_of_cycle(part: Part) -> np.ndarray:
    """Return the day of the month, or the month, of each day in the 400 years from 1970, as uint8."""
    starts = np.arange(400 * 12 + 1).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
    months = np.repeat(np.arange(400 * 12), np.diff(starts))
    return (1 + (months % 12 if part == "month" else np.arange(CYCLE_DAYS) - starts[months])).astype(np.uint8)


def all_parts(field: pa.Field, is_linear: bool) -> CalendarParts | None:
    """Return every part that the column has. Trees can cut a time of day as it is."""
    if holds(field.type) == "timestamps":
        parts = PARTS[1:] if pa.types.is_date(field.type) else PARTS
    elif holds(field.type) == "times of day" and is_linear:
        parts = PARTS[:1]
    else:
        return None
    try:
        changes, offsets = _zone_rules(getattr(field.type, "tz", None))
    except pa.ArrowInvalid as error:
        raise DmlxError(f"Column {field.name!r} has the unknown time zone {field.type.tz!r}.") from error
    return CalendarParts([Column.of(field)], list(parts), parts, is_linear, changes, offsets)


def without_parts(field: pa.Field) -> CalendarParts:
    """Return a generator that only reads the column."""
    return CalendarParts([Column.of(field)], [], [], False, *_zone_rules(None))


@lru_cache
def _zone_rules(zone: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return `CalendarParts.changes` and `offsets`. Each change is found to the day, and then by bisection."""
    if zone in (None, "UTC"):
        return np.empty(0), np.zeros(1)

    def offsets_at(seconds: np.ndarray) -> np.ndarray:
        return np.asarray(pc.local_timestamp(pa.array(seconds, pa.timestamp("s", zone))).cast(pa.int64())) - seconds

    days = np.arange(*_ZONE_YEARS, dtype="datetime64[D]").astype(np.int64) * DAY
    daily = offsets_at(days)
    changed = np.flatnonzero(np.diff(daily))
    last_unchanged = days[changed]
    for step in 2 ** np.arange(DAY.bit_length())[::-1]:
        trial = np.minimum(last_unchanged + step, days[changed + 1])
        last_unchanged = np.where(offsets_at(trial) == daily[changed], trial, last_unchanged)
    return last_unchanged + 1.0, np.append(daily[0], daily[changed + 1]).astype(np.float64)
