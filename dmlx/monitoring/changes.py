"""Whether a column has plainly changed: by much, and by more than chance.

The distance between two distributions is the largest difference between their shares of any one range of numbers
(Kuiper's statistic), or of any set of categories (the total variation). Numbers are also compared without their zeros,
which a change of units leaves alone. Missing values are compared by their share of the rows.

A difference is beyond chance if its likelihood ratio exceeds the number of ranges or sets that were tried, over the
rate of false alarms. That is a Chernoff bound with Bonferroni's correction, so it holds for a batch of any size.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import rel_entr

from dmlx.data.columns import Column
from dmlx.data.identity import codes_in
from dmlx.models.training_record import InputSummary
from dmlx.monitoring.summaries import ZERO_CUTS
from dmlx.monitoring.tallies import Tally

_MIN_DISTANCE = 0.25
# A column that spans many orders of magnitude moves little in other units. Its median then shows the change.
_MIN_MEDIAN_RATIO = 2.25
_MIN_DISTANCE_WITH_RATIO = 0.1
_FALSE_ALARM_RATE = 1e-4  # for a whole table


class ColumnChange(NamedTuple):
    """A row of the result of `dmlx.drift`."""

    kind: str
    missing_before: float
    missing_now: float
    typical_before: Any
    typical_now: Any
    distance: float
    changed: bool
    reason: str


class _Difference(NamedTuple):
    """The shares that some values had before and have now, and the words for those values."""

    before: float
    now: float
    evidence: float  # the log of the likelihood ratio, less the log of the number of comparisons
    words: str

    @classmethod
    def of(cls, before: np.ndarray, now: np.ndarray, bins: Any, n_comparisons: float, words: str) -> "_Difference":
        """Compare the shares of some `bins`, given the counts of all."""
        totals = np.array([before.sum(), now.sum()])
        inside = np.array([before[bins].sum(), now[bins].sum()])
        observed = np.array([inside, totals - inside])
        expected = np.outer(observed.sum(axis=1), totals) / totals.sum()
        evidence = rel_entr(observed, expected).sum() - math.log(n_comparisons)
        share_before, share_now = (inside / totals).tolist()
        return cls(share_before, share_now, float(evidence), words)

    @property
    def distance(self) -> float:
        return abs(self.now - self.before)

    @property
    def sentence(self) -> str:
        return f"{_percent(self.now)} of {self.words}, against {_percent(self.before)} before."


def change_of(
    summary: InputSummary, tally: Tally, n_rows: int, kind: pa.DataType | None, n_columns: int
) -> ColumnChange:
    """Compare a column's `tally` over `n_rows` with its `summary`. `kind` is its type if that no longer fits."""
    n_values = n_rows - tally.n_missing
    typical_before = _typical_before(summary)
    typical_now = _typical_now(summary, tally) if n_values else None
    shares = (summary.n_missing / summary.n_rows, tally.n_missing / n_rows if n_rows else math.nan)
    unchanged = ColumnChange(summary.kind, *shares, typical_before, typical_now, math.nan, False, "")
    if not n_rows:
        return unchanged
    if kind is not None and n_values and summary.n_missing < summary.n_rows:
        return unchanged._replace(distance=1.0, changed=True, reason=f"It held {summary.holds}, but now is {kind}.")
    rows_before = np.array([summary.n_missing, summary.n_rows - summary.n_missing], np.float64)
    missing = _Difference.of(
        rows_before, np.array([tally.n_missing, n_values], np.float64), 0, 2, "its rows are missing"
    )
    of_values = _value_differences(summary, tally, n_values) if n_values and summary.counts else []
    min_evidence = math.log(n_columns / _FALSE_ALARM_RATE)
    beyond_chance = [entry for entry in of_values if entry.evidence > min_evidence]
    min_distance = _MIN_DISTANCE_WITH_RATIO if _is_rescaled(typical_before, typical_now, summary) else _MIN_DISTANCE
    plain = [entry for entry in beyond_chance if entry.distance >= min_distance]
    sentences = []
    if missing.evidence > min_evidence and (missing.distance >= _MIN_DISTANCE or not n_values):
        sentences.append(missing.sentence)
    if plain:
        sentences.append(plain[0].sentence)
        if _text(typical_now) != _text(typical_before):
            name = "commonest value" if summary.kind == "categories" else "median"
            sentences.append(f"Its {name} is {_text(typical_now)}, and was {_text(typical_before)}.")
    # The non-zero values may be a mere handful, so their distance counts only if it is beyond chance.
    distance = max(entry.distance for entry in [missing, *of_values[:1], *beyond_chance])
    return unchanged._replace(distance=distance, changed=bool(sentences), reason=" ".join(sentences))


def _is_rescaled(median_before: Any, median_now: Any, summary: InputSummary) -> bool:
    if summary.holds != "numbers" or summary.kind != "numbers" or not (median_before and median_now):
        return False
    return max(median_before / median_now, median_now / median_before) >= _MIN_MEDIAN_RATIO


def _value_differences(summary: InputSummary, tally: Tally, n_values: int) -> list[_Difference]:
    before = np.array(summary.counts, np.float64)
    if summary.levels is not None:
        values, counts = tally.levels
        codes = codes_in(values, summary.levels)
        now = np.bincount(codes[codes >= 0], counts[codes >= 0], len(before))
        now[-1] = n_values - now.sum()
        return [_set_difference(summary, before, now)]
    assert summary.cuts is not None
    now = np.diff(tally.n_up_to_cuts, prepend=0, append=n_values).astype(np.float64)
    differences = [_range_difference(summary, before, now, "its values")]
    if summary.kind == "numbers":
        is_nonzero = np.array([*summary.cuts, math.inf]) != ZERO_CUTS[1]
        if before[is_nonzero].any() and now[is_nonzero].any():
            differences.append(_range_difference(summary, before * is_nonzero, now * is_nonzero, "its non-zero values"))
    return differences


def _range_difference(summary: InputSummary, before: np.ndarray, now: np.ndarray, subject: str) -> _Difference:
    """Return the difference in the range of bins whose share has changed most."""
    assert summary.cuts is not None
    gaps = np.cumsum([0, *(now / now.sum() - before / before.sum())])
    gaps[-1] = 0  # so that a range to the last bin is found as the one from the first
    start, stop = sorted([int(gaps.argmin()), int(gaps.argmax())])
    ends = [-math.inf, *summary.cuts, math.inf]
    low, high = (_text(_as_value(summary, 0.0 if end == ZERO_CUTS[0] else end)) for end in (ends[start], ends[stop]))
    is_inside = np.isin(np.arange(len(now)), range(start, stop))
    has_risen = gaps[stop] >= gaps[start]  # otherwise, the values outside the range are named
    if start == 0 and ends[stop] == ZERO_CUTS[0]:
        places = ("negative", "not negative")
    elif start == 0:
        places = (f"at most {high}", f"above {high}")
    elif low == high:
        places = (low, f"not {low}")
    else:
        places = (f"between {low} and {high}", f"outside {low} to {high}")
    words = f"{subject} are {places[0] if has_risen else places[1]}"
    return _Difference.of(before, now, is_inside == has_risen, len(now) ** 2, words)


def _set_difference(summary: InputSummary, before: np.ndarray, now: np.ndarray) -> _Difference:
    """Return the difference in the categories whose share has risen, named by those that have risen most."""
    gains = now / now.sum() - before / before.sum()
    risen = [position for position in np.argsort(-gains, kind="stable").tolist() if gains[position] > 0]
    names = [*map(_text, _level_values(summary, summary.levels)), "rare or new categories"]
    listed = [names[position] for position in risen[:3]] + [f"one of {len(risen) - 3} more"] * (len(risen) > 3)
    return _Difference.of(before, now, risen, 2.0 ** len(now), f"its values are {' or '.join(listed)}")


def _typical_before(summary: InputSummary) -> Any:
    if summary.levels is not None:
        return _level_values(summary, summary.levels[:1])[0]
    return None if summary.median is None else _as_value(summary, summary.median)


def _typical_now(summary: InputSummary, tally: Tally) -> Any:
    if tally.profile is not None:
        return next(iter(_level_values(summary, tally.levels[0][:1])), None)
    return None if tally.sketch is None else _as_value(summary, tally.quantile(0.5))


def _level_values(summary: InputSummary, levels: pa.Array) -> list[Any]:
    return Column(summary.name, summary.holds).with_levels(levels).level_values()


def _as_value(summary: InputSummary, number: float) -> Any:
    """Return a number as a value of the column. Times were counted in seconds."""
    if summary.holds == "numbers" or abs(number) > 2**42:
        return number
    if summary.holds == "timestamps":
        return np.datetime64(round(number), "s")
    return pd.Timedelta(np.timedelta64(round(number * 1e6), "us"))


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    return repr(value) if isinstance(value, str | bytes) else str(value).removesuffix("T00:00:00")


def _percent(share: float) -> str:
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.1%}".replace(".0%", "%")
