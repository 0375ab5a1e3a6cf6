"""Summarising a model's input columns: what kind each is, and which bins describe it.

Numbers get bins of about equal counts, with one for zero alone. Categories get a bin for each common level. Times are
expected to move on, so they get one wide range of plausible values. Of ids and free text, no value is kept.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data import identifiers
from dmlx.data.columns import Column, holds
from dmlx.data.embeddings import embeddings_among
from dmlx.data.free_text import free_text_columns
from dmlx.data.identity import label_texts
from dmlx.data.schemas import LARGEST_EXACT_FLOAT
from dmlx.data.table import Table
from dmlx.models.training_record import InputSummary, steps_of
from dmlx.monitoring.tallies import Tally, TallyRequest, tally_columns

ZERO_CUTS = (-1e-300, 0.0)  # the ends of the bin that holds only zero

_N_BINS = 32
_MAX_LEVELS = 32
_MIN_LEVEL_ROWS = 10
_MIN_LEVEL_SHARE = 0.005
_MAX_LEVEL_BYTES = 100
_MIN_COVERED_SHARE = 0.2  # If the common levels hold fewer of the values, the column is taken for an id.
_MIN_SERIAL_VALUES = 100
_SECONDS_PER_YEAR = 365.25 * 86_400
_CALENDAR_LIMITS = {"quarter": 4, "season": 4, "weekday": 7, "dow": 7, "dayofweek": 7, "month": 12, "mo": 12}
_CALENDAR_LIMITS |= {"hour": 24, "week": 53, "day": 366, "doy": 366}
_PERIOD_WORDS = {"per", "last", "next", "past", "previous", "this"}  # as in the amount `visits_last_month`
_DATE_TEXT = re.compile(r"\d{4}[-/.]\d\d?\b|\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}\b|\d{4}-?[QW]\d")


def summarise(model: Any, table: Table, max_columns: int | None = None) -> list[InputSummary]:
    """Summarise the model's input columns in one pass over `table`, which has them under the model's names.

    With `max_columns`, only the first are summarised, and the elements of embeddings come last.
    """
    chosen = set(sorted(model.input_columns, key=lambda name: bool(embeddings_among([name])))[:max_columns])
    names = [name for name in model.input_columns if name in chosen]
    declared = {name: kind for name, kind in _declared_kinds(model).items() if name in chosen}

    def compute() -> list[InputSummary]:
        with table.in_driver_if_short(lambda n_rows, _: 3e-8 * n_rows * len(names)):
            fields = list(table.schema_of(names))
            texts = dict.fromkeys(free_text_columns(table.plan, table.source_batch_offsets, fields), "text")
            blanks = [_blank_summary(field, (texts | declared).get(field.name), len(table)) for field in fields]
            tallies, _ = tally_columns(table, list(map(request_for, blanks)))
        return list(map(_filled, blanks, tallies))

    return table.memo.keep(("column summaries", tuple(names), tuple(declared.items())), compute)


def request_for(summary: InputSummary) -> TallyRequest:
    """Return what has to be counted of a column of this kind."""
    is_ordered = summary.kind in ("numbers", "time") and summary.holds != "text"
    use = "ordered" if is_ordered else "categorical" if summary.kind == "categories" else None
    return TallyRequest(Column(summary.name, summary.holds), use, summary.cuts or ())


def _declared_kinds(model: Any) -> dict[str, str]:
    """Return the columns that the model reads as free text, as a recommender's ids, or as categorical numbers."""
    kinds: dict[str, str] = {}
    for step in steps_of(model):
        for column, kind in zip(step.columns_, step.feature_kinds_, strict=False):
            if kind == "text" or (kind == "categorical" and column.holds == "numbers"):
                kinds[column.name] = kind
        params = step.get_params(deep=False)
        kinds |= {params[role]: "id" for role in ("user", "item") if role in params}
    return kinds


def _blank_summary(field: pa.Field, declared: str | None, n_rows: int) -> InputSummary:
    """Return a summary without counts, of the kind that the column's type and name suggest."""
    family = holds(field.type)
    kind: Any = "numbers"
    if family is None:
        kind = "other"
    elif family in ("timestamps", "times of day"):
        kind = "time"
    elif declared in ("text", "id"):
        kind = declared
    elif _calendar_limit(field.name) and (family == "text" or declared):
        kind = "time"
    elif family == "text" or declared:
        kind = "id" if identifiers.is_named_as_entity(field.name) else "categories"
    return InputSummary(field.name, family or "nested values", kind, n_rows, 0)


def _filled(blank: InputSummary, tally: Tally) -> InputSummary:
    summary = replace(blank, n_missing=tally.n_missing)
    if summary.n_missing == summary.n_rows:
        return summary
    if tally.profile is not None:
        return _with_levels(summary, tally)
    if tally.sketch is None:
        return summary
    low, _, counts = tally.cells
    if bounds := _time_bounds(summary, tally):
        summary = replace(summary, kind="time")
    elif summary.holds == "numbers" and _are_ids(summary.name, tally):
        return replace(summary, kind="id")
    cuts = bounds or _cuts(*tally.cells)
    bin_counts = np.bincount(np.searchsorted(cuts, low), counts, len(cuts) + 1)
    return replace(summary, counts=list(map(int, bin_counts)), cuts=cuts, median=tally.quantile(0.5))


def _with_levels(summary: InputSummary, tally: Tally) -> InputSummary:
    values, counts = tally.levels
    if summary.holds == "text":
        n_dates = sum(bool(_DATE_TEXT.match(text)) for text in label_texts(values[:_MAX_LEVELS]))
        is_time = 2 * n_dates > len(values[:_MAX_LEVELS])
    else:
        is_time = identifiers.are_times(summary.name, values.cast(pa.float64(), safe=False).to_numpy())
    if is_time:
        return replace(summary, kind="time")
    n_values = summary.n_rows - summary.n_missing
    is_kept = counts >= max(_MIN_LEVEL_ROWS, _MIN_LEVEL_SHARE * n_values)
    if summary.holds == "text":
        is_kept &= pc.binary_length(values).to_numpy() <= _MAX_LEVEL_BYTES
    kept = np.flatnonzero(is_kept)[:_MAX_LEVELS]
    n_covered = int(counts[kept].sum())
    if n_covered < _MIN_COVERED_SHARE * n_values:
        return replace(summary, kind="id")
    levels = Column(summary.name, summary.holds).with_levels(values.take(kept)).levels
    return replace(summary, counts=[*map(int, counts[kept]), n_values - n_covered], levels=levels)


def _calendar_limit(name: str) -> int | None:
    """Return the largest value of a column that is named like ``month``, ``week_number`` or ``day_of_year``."""
    words = [word for word in identifiers.words_of(name) if word not in ("no", "nr", "num", "number", "name")]
    if not words or _PERIOD_WORDS.intersection(words):
        return None
    return _CALENDAR_LIMITS.get(words[-3] if words[-2:-1] == ["of"] and len(words) > 2 else words[-1])


def _time_bounds(summary: InputSummary, tally: Tally) -> list[float] | None:
    """Return the range of the plausible values of a time, or None if the column holds no times."""
    lows, highs, _ = tally.cells
    low = float(lows[0])
    high = float(highs[-1])
    if summary.holds == "timestamps":
        return [low - max(high - low, 10 * _SECONDS_PER_YEAR), high + 100 * _SECONDS_PER_YEAR]
    if summary.holds == "times of day":
        return [-1.0, 86_400.0]
    if summary.holds != "numbers":
        return None
    if identifiers.are_times(summary.name, np.array([low, high])):
        ten_years = low * (0.2 if low > 1e8 else 0.005)  # roughly, in ticks since 1970, or in years or days as 20240131
        return [low - max(high - low, ten_years), 1.5 * high]
    if (limit := _calendar_limit(summary.name)) and not tally.has_fractions and low >= 0:
        if high <= limit:
            is_day_of_month = limit == _CALENDAR_LIMITS["day"] and 28 <= high <= 31
            return [-0.5, (31 if is_day_of_month else limit) + 0.5]
        if len(identifiers.words_of(summary.name)) == 1:  # a running count, such as week 120
            return [-0.5, 10 * high]
    return [-0.5, 10 * high + 1] if summary.kind == "time" and low >= 0 else None


def _are_ids(name: str, tally: Tally) -> bool:
    """Return whether whole numbers are named as ids, are too large for amounts, or number the rows evenly."""
    if tally.has_fractions:
        return False
    low, high, counts = tally.cells
    if identifiers.is_named_as_entity(name) or LARGEST_EXACT_FLOAT < abs(tally.quantile(0.5)) < 2.0**64:
        return True
    n_values = counts.sum()
    is_dense = _MIN_SERIAL_VALUES <= n_values <= high[-1] - low[0] + 1 <= 2 * n_values
    return bool(is_dense and (counts <= high - low + 1).all())  # no cell has more rows than different values


def _cuts(low: np.ndarray, high: np.ndarray, counts: np.ndarray) -> list[float]:
    """Return the ends of bins with about equal counts of the values other than zero. A common value has its own bin.

    Each cut lies between two cells of the sketch, so the bins' counts are exact, and storing a value as float32 does
    not move it to another bin.
    """
    margins = np.maximum(np.abs([low[0], high[-1]]) * 1e-6, 1e-12)
    edges = np.concatenate([[low[0] - margins[0]], (high[:-1] + low[1:]) / 2, [high[-1] + margins[1]]])
    edges[1:-1] = np.where(edges[1:-1] < low[1:], edges[1:-1], high[:-1])  # adjacent floats have none between them
    counts = np.where((low == 0) & (high == 0), 0, counts)
    step = max(1.0, counts.sum() / _N_BINS)
    ends = np.flatnonzero(np.diff(counts.cumsum() // step, prepend=0)) + 1
    starts = np.flatnonzero(counts >= step)
    return np.unique([*edges[[0, *starts, *ends, -1]], *ZERO_CUTS]).tolist()
