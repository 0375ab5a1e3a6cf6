"""The hour, weekday, day and month of a time column, in its own time zone.

One pass sums the target by each part of each time column. A part is kept if the target plainly depends on it, or if the
table has so many rows that a useless part would cost nothing. Trees get a number, and linear models a category.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data.columns import Column, holds
from dmlx.data.dataset import Inputs, Roles, load_roles
from dmlx.data.plan import Block
from dmlx.data.records import has_form, stored
from dmlx.errors import DmlxError
from dmlx.models.features.evidence import ROWS_PER_FREE_LEVEL, LevelSums
from dmlx.models.features.generated import Generator, SourceValues, number_field
from dmlx.models.features.request import Addition, FeatureRequest

Part = Literal["hour", "weekday", "day", "month"]

PARTS: list[Part] = ["hour", "weekday", "day", "month"]  # Monday is 0, and days and months count from 1
HOUR = 3600
DAY = 24 * HOUR
MAX_SECONDS = 2.0**52  # later and earlier times count as missing
THURSDAY = 3  # 1970-01-01
CYCLE_DAYS = 146_097  # in 400 years, after which the calendar repeats

_MAX_LEVELS = 32
_SIGNIFICANCE = 0.01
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


def add_calendar_parts(inputs: Inputs, fields: list[pa.Field], request: FeatureRequest) -> Addition:
    """Add the useful parts of the time columns among `fields`."""
    table = inputs.table
    times = [field for field in fields if field.name not in request.categorical]
    candidates = [parts for field in times if (parts := _all_parts(field, request)) is not None]
    if not candidates:
        return Addition([], table, {})
    roles = request.roles(inputs)
    centre = load_roles(inputs, request.target_use).columns[0].moments.mean
    needs = [*(parts.sources[0].name for parts in candidates), *inputs.role_columns]
    summing = engine.Reduction("calendar-sums", _sum_by_parts, engine.add)
    sums = iter(table.blocks(needs).aggregate(summing, candidates, roles, centre))
    generators: list[Generator] = []
    for candidate in candidates:
        useful = [part for part in candidate.parts if _is_useful(next(sums), request)]
        names = [table.unused_name(f"{candidate.sources[0].name} ({part})") for part in useful]
        if useful:
            generators.append(replace(candidate, names=names, parts=useful))
            table = generators[-1].add_to_table(table)
    return Addition(generators, table, {})


def _all_parts(field: pa.Field, request: FeatureRequest) -> CalendarParts | None:
    """Return every part that the column has. Trees can cut a time of day as it is."""
    is_linear = request.family == "linear"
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


def _sum_by_parts(block: Block, candidates: list[CalendarParts], roles: Roles, centre: float) -> tuple[LevelSums, ...]:
    return tuple(
        LevelSums.of(block, roles, np.nan_to_num(values, nan=-1).astype(np.intp), _MAX_LEVELS, centre)
        for candidate in candidates
        for values in candidate.values(candidate.read(block.rows)).T
    )


def _is_useful(sums: LevelSums, request: FeatureRequest) -> bool:
    has_classes = request.target_use == "classes"
    weights = sums.level_weights(has_classes)
    n_levels = np.count_nonzero(weights)
    # A forest tries few features in a node, so a useless one costs it accuracy on any number of rows.
    is_free = request.family != "trees" and weights.sum() >= ROWS_PER_FREE_LEVEL * n_levels
    return n_levels > 1 and (is_free or sums.p_value(has_classes) < _SIGNIFICANCE)
