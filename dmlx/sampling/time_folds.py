"""Folds in time, and holding out the latest rows.

A fold's training rows and test rows are each a range of times, and a gap may lie between them. `timeline` finds the
ends of those ranges. A length in rows is rounded so that equal times stay together: a gap up, and a window down.
"""

from datetime import timedelta
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.dataset import Length
from dmlx.data.durations import DURATION, parse_duration
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError
from dmlx.rules import BOOLEAN, NONE, Rule, whole
from dmlx.sampling.folds import MAX_FOLDS, Fold, FoldPeriod, Folds, Splitter
from dmlx.sampling.holdout import count_to_hold
from dmlx.sampling.timeline import Timeline, timeline_of

_MAX_ROWS = 2**50
_EARLIEST = np.iinfo(np.int64).min


class TimeSeriesSplit(Splitter):
    """Split rows into folds that each train on the past and test on the period after it.

    The test periods follow one another, and the last ends with the table. Each length is a number of rows or, with a
    `column` of dates or timestamps, a duration such as "7 days".

    Parameters
    ----------
    n_splits : int, default 5
        The number of folds, from 2 to 1,000.
    column : str, optional
        The column of times. Rows with equal times stay together. By default, time is the order of the rows.
    as_feature : bool, default True
        Whether the models see `column`.
    gap : int, str or timedelta, default 0
        How much to leave out before each test period, such as the time until a row's target is known. Early stopping
        and searches inside a fold leave the same gap.
    test_size : int, str or timedelta, optional
        The length of each test period. By default it is the number of rows divided by ``n_splits + 1``.
    max_train_size : int, str or timedelta, optional
        The length of a rolling window of training rows, which ends at the gap. By default a fold trains on all the
        earlier rows.

    Examples
    --------
    >>> import dmlx
    >>> folds = dmlx.TimeSeriesSplit(2, gap=1, test_size=2, max_train_size=3).split(range(8))
    >>> [(train.tolist(), test.tolist()) for train, test in folds]
    [([0, 1, 2], [4, 5]), ([2, 3, 4], [6, 7])]
    """

    in_time = True

    def __init__(
        self,
        n_splits: int = 5,
        *,
        column: str | None = None,
        as_feature: bool = True,
        gap: int | str | timedelta = 0,
        test_size: int | str | timedelta | None = None,
        max_train_size: int | str | timedelta | None = None,
    ) -> None:
        whole(2, MAX_FOLDS).check("n_splits", n_splits)
        (Rule("a column name", lambda value: isinstance(value, str)) | NONE).check("column", column)
        BOOLEAN.check("as_feature", as_feature)
        (whole(0) | DURATION).check("gap", gap)
        (whole(1) | DURATION | NONE).check("test_size", test_size)
        (whole(1) | DURATION | NONE).check("max_train_size", max_train_size)
        self.n_splits = n_splits
        self.column = column
        self.as_feature = as_feature
        self.gap = gap
        self.test_size = test_size
        self.max_train_size = max_train_size

    @property
    def hidden(self) -> tuple[str, ...]:
        return () if self.as_feature or self.column is None else (self.column,)

    @property
    def has_lengths(self) -> bool:
        """Whether there is a gap, a test size or a rolling window."""
        return bool(self.gap) or self.test_size is not None or self.max_train_size is not None

    def describe(self, groups: str | None = None) -> str:
        time = "row order" if self.column is None else repr(self.column)
        lengths = {"tests of": self.test_size, "a gap of": self.gap, "training on at most": self.max_train_size}
        details = ", ".join(f"{words} {_in_words(length)}" for words, length in lengths.items() if length)
        folds = f"{self.n_splits:,} {'fold' if self.n_splits == 1 else 'folds'} in time by {time}"
        return f"{folds} ({details})" if details else folds

    def folds(self, table: Table, y: str | None, groups: str | None = None) -> Folds:
        if len(table) <= self.n_splits:
            raise DmlxError(f"Cannot make {self.n_splits} folds in time from {len(table)} rows.")
        timeline = timeline_of(table, self.column)
        if timeline.n_times <= self.n_splits:
            raise DmlxError(
                f"The time column {self.column!r} has {timeline.n_times} different values, too few for "
                f"{self.n_splits} folds."
            )
        test_starts = self._test_starts(timeline)
        train_stops = before_gap(timeline, test_starts, self.gap)
        train_starts = self._window_starts(timeline, train_stops)
        # The ranks at which each fold's training and test rows start and stop, as (folds, 4).
        ranks = np.column_stack([timeline.rows_before(keys) for keys in (train_starts, train_stops, test_starts)])
        ranks = np.column_stack([ranks, np.append(ranks[1:, 2], len(table))])
        return self._folds_of(timeline, self._usable(ranks))

    def _test_starts(self, timeline: Timeline) -> np.ndarray:
        n_rows = len(timeline.table)
        size = n_rows // (self.n_splits + 1) if self.test_size is None else self.test_size
        if not isinstance(size, Integral):
            after_last = timeline.keys_at(np.array([n_rows - 1])) + 1
            periods_left = range(self.n_splits, 0, -1)
            return np.concatenate([_earlier(timeline, after_last, size, "test_size", n) for n in periods_left])
        if self.n_splits * int(size) >= n_rows:
            message = f"{self.n_splits:,} tests of {_in_words(size)} leave none of the {n_rows:,} rows to train on."
            raise ParameterError(f"{message} Lower test_size or n_splits.", "test_size")
        return timeline.starts_near(n_rows - int(size) * np.arange(self.n_splits, 0, -1))

    def _window_starts(self, timeline: Timeline, stops: np.ndarray) -> np.ndarray:
        size = self.max_train_size
        if size is None:
            return np.full(len(stops), _EARLIEST)
        if not isinstance(size, Integral):
            return _earlier(timeline, stops, size, "max_train_size")
        last_left_out = timeline.rows_before(stops) - min(int(size), _MAX_ROWS) - 1
        return np.where(last_left_out < 0, _EARLIEST, timeline.keys_at(np.maximum(last_left_out, 0)) + 1)

    def _usable(self, ranks: np.ndarray) -> np.ndarray:
        """Return the folds' `ranks`, or raise if a fold has no rows on one side."""
        for number, (train_start, train_stop, test_start, test_stop) in enumerate(ranks, 1):
            if train_start >= train_stop:
                advice = "Use fewer folds, a shorter gap or test_size, or a longer max_train_size."
                raise DmlxError(f"Fold {number} of {self.describe()} has no rows to train on. {advice}")
            if test_start >= test_stop:
                raise DmlxError(f"Fold {number} of {self.describe()} has no rows to test. Use a longer test_size.")
        return ranks

    def _folds_of(self, timeline: Timeline, ranks: np.ndarray) -> Folds:
        """Cut time into periods at all of `ranks`, so that each side of each fold is a range of periods."""
        cuts = np.unique(ranks)[:-1]  # the last is the end of the table
        periods = np.searchsorted(cuts, ranks) + 1
        period_column = timeline.table.unused_name("period")
        fold_column = timeline.table.unused_name("fold")
        table = timeline.with_periods(period_column, timeline.keys_at(cuts))
        table = table.derive([(fold_column, pa.int32())], _testing_fold, [period_column], periods[:, 2].copy())
        ends = np.array(timeline.values_of(timeline.keys_at((ranks - [0, 1, 0, 1]).ravel())), object).reshape(-1, 4)
        sizes = ranks[:, 1::2] - ranks[:, ::2]
        hidden = (fold_column, period_column, *self.hidden)
        splits = [
            Fold(
                fold_column,
                fold,
                hidden,
                training=(period_column, int(periods[fold, 0]), int(periods[fold, 1])),
                period=FoldPeriod(*ends[fold], *sizes[fold].tolist()),
            )
            for fold in range(len(ranks))
        ]
        return Folds(table, splits)


class InnerTimeSplit(TimeSeriesSplit):
    """What a number of folds means inside a fold in time: as many of them as there is room for."""

    def _usable(self, ranks: np.ndarray) -> np.ndarray:
        has_training_rows = ranks[:, 0] < ranks[:, 1]
        return super()._usable(ranks[has_training_rows] if has_training_rows.any() else ranks)


def mark_latest(table: Table, size: float, time: str | None, gap: Length = 0) -> tuple[Table, str]:
    """Return `table` with a column that is true for `size` of its latest rows, and that column's name.

    The rows of the `gap` before those are left out, unless no others would remain. There must be two or more times.
    """
    periods, column = with_latest_period(table, size, time, gap)
    outside_gap = periods.keep_rows(_is_outside_gap, [column]) if gap else periods
    return outside_gap.derive([(column, pa.bool_())], _is_after_gap, [column]), column


def with_latest_period(table: Table, size: float, time: str | None, gap: Length) -> tuple[Table, str]:
    """Do as `mark_latest`, but keep all the rows. The column is 0 before the gap, 1 in it, and 2 after it."""
    timeline = timeline_of(table, time)
    start = timeline.starts_near(np.array([len(table) - count_to_hold(size, len(table), "rows", may_take_all=False)]))
    stop = before_gap(timeline, start, gap)
    if not timeline.rows_before(stop)[0]:
        engine.report_note(f"There is no room for a gap of {_in_words(gap)} before the validation rows.")
        stop = start
    column = table.unused_name("held")
    return timeline.with_periods(column, np.concatenate([stop, start])), column


def before_gap(timeline: Timeline, starts: np.ndarray, gap: Any) -> np.ndarray:
    """Return the times at which a gap begins that ends at each of `starts`."""
    if not isinstance(gap, Integral):
        return _earlier(timeline, starts, gap, "gap")
    return timeline.keys_at(np.maximum(timeline.rows_before(starts) - min(int(gap), _MAX_ROWS), 0)) if gap else starts


def _earlier(timeline: Timeline, keys: np.ndarray, duration: Any, name: str, times: int = 1) -> np.ndarray:
    """Return `keys` less a multiple of the parameter `name`. Python's integers keep that from overflowing."""
    ticks = times * timeline.ticks_in(parse_duration(duration, name), name)
    return np.array([max(key - ticks, _EARLIEST) for key in keys.tolist()], np.int64)


def _in_words(length: Any) -> str:
    if isinstance(length, Integral):
        return f"{length:,} {'row' if length == 1 else 'rows'}"
    return length if isinstance(length, str) else str(parse_duration(length, "length")).removesuffix(" 00:00:00")


def _testing_fold(rows: pa.Table, first_periods: np.ndarray) -> list[np.ndarray]:
    return [np.searchsorted(first_periods, rows.column(0).to_numpy(), "right").astype(np.int32) - 1]


def _is_outside_gap(rows: pa.Table) -> np.ndarray:
    return rows.column(0).to_numpy() != 1


def _is_after_gap(rows: pa.Table) -> list[np.ndarray]:
    return [rows.column(0).to_numpy() == 2]
