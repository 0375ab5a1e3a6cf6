"""`bootstrap`: draw N of N with replacement many times, and see how a statistic varies."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine, rules
from dmlx.data.identity import array_of
from dmlx.data.inputs import as_table
from dmlx.data.schemas import LARGEST_EXACT_FLOAT
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError
from dmlx.evaluation.bootstrap import intervals, samples
from dmlx.evaluation.bootstrap.draws import Draws
from dmlx.evaluation.bootstrap.intervals import Interval
from dmlx.evaluation.bootstrap.statistic import OfFrames, Replicates, ResampleDesign, Statistic
from dmlx.evaluation.results import Result, percent
from dmlx.plots.specs import ChartSpec, HistogramChart, Intervals
from dmlx.sampling.sampling_units import Units, number_units
from dmlx.sampling.streams import stream_key

METHODS = {"percentile": "percentile", "basic": "basic", "bca": "BCa"}
_JACKKNIFE_SLOTS = 128
_MAX_CHARTS = 4


def bootstrap(
    data: Any,
    statistic: Statistic | Callable[..., Any],
    *,
    n_resamples: int = 1000,
    by: str | Sequence[str] = (),
    groups: str | None = None,
    stratify: str | Sequence[str] = (),
    paired: bool = False,
    method: str = "percentile",
    confidence_level: float = 0.95,
    random_state: int | None = 0,
) -> "Bootstrap":
    """Estimate a statistic's standard error, bias and confidence interval, by resampling rows with replacement.

    Parameters
    ----------
    data : table, array-like or tuple of samples
        A lone array or list is a table with the column x0. A tuple holds 1-d samples, as in `scipy.stats.bootstrap`.
    statistic : Statistic or callable
        A function takes a DataFrame or, if `data` is a tuple, an array for each sample. A statistic from `dmlx.stats`
        knows a tuple's samples as the paired columns x0, x1 and so on.
    n_resamples : int, default 1000
        How many resamples to draw.
    by : str or list of str, optional
        Gives a result for each group, from resamples of its own rows.
    groups : str, optional
        Draws whole clusters of rows instead of single ones.
    stratify : str or list of str, optional
        Keeps each stratum's size.
    paired : bool, default False
        Whether a function gets the same positions of every sample. Otherwise each sample is resampled on its own.
    method : {"percentile", "basic", "BCa"}, default "percentile"
        How the interval is made.
    confidence_level : float, default 0.95
        The level of the interval.
    random_state : int or None, default 0
        Seeds the resamples. None means 0.

    Returns
    -------
    Bootstrap
        Has `estimate`, `standard_error`, `bias`, `confidence_interval`, `distribution`, `summary` and `plot`.

    Examples
    --------
    >>> import dmlx
    >>> import numpy as np
    >>> dmlx.bootstrap(([1.0, 2.0, 6.0],), np.mean).estimate
    3.0
    """
    rules.whole(2, intervals.MAX_RESAMPLES).check("n_resamples", n_resamples)
    intervals.CONFIDENCE_LEVEL.check("confidence_level", confidence_level)
    rules.SEED.check("random_state", random_state)
    method = method.lower() if isinstance(method, str) else method
    rules.one_of(*METHODS).check("method", method)
    rules.BOOLEAN.check("paired", paired)
    if not isinstance(groups, str | None):
        raise ParameterError(f"groups must be a column's name, not a {type(groups).__name__}.", "groups")
    table, statistic, sample_strata = _tabulated(data, statistic, paired)
    by = _names(by, "by")
    stratify = [*_names(stratify, "stratify"), *sample_strata]
    statistic.check(table)
    with table.in_driver_if_short(lambda n_rows, _: n_rows * n_resamples * statistic.seconds_per_draw):
        units = number_units(table, groups=groups, stratify=stratify, by=by)
        if units.is_pooled and statistic.needs_single_groups:
            limit = engine.tuning.max_listed_groups
            raise DmlxError(f"{statistic} can be resampled over at most {limit:,} groups. Aggregate them first.")
        _check_size(statistic, n_resamples, len(units.labels))
        key = stream_key(random_state, "resamples")
        largest_cell = int(np.bincount(units.cells, units.sizes).max())
        n_slots = min(largest_cell, _JACKKNIFE_SLOTS) if method == "bca" else 0
        draws = Draws(key, int(n_resamples), units.sizes, units.cells, n_slots)
        replicates = statistic.replicates(units.table, units.column, draws, ResampleDesign([*by, *stratify], groups))
    result = _summarise(
        replicates, draws, _index(units, by, replicates.names), statistic.name, method, confidence_level
    )
    if n_undefined := int(np.max(result.n_undefined)):
        message = (
            f"{statistic} is undefined in {'up to ' * (len(result.summary) > 1)}{n_undefined:,} of {n_resamples:,}"
        )
        warnings.warn(f"{message} resamples. The figures describe the others.", RuntimeWarning, stacklevel=2)
    return result


def _tabulated(data: Any, statistic: Any, paired: bool) -> tuple[Table, Statistic, list[str]]:
    """Return the table to resample, the statistic of that table, and the strata that keep independent samples apart."""
    is_function = not isinstance(statistic, Statistic)
    if is_function and (not callable(statistic) or getattr(statistic, "__module__", "") == "dmlx.stats"):
        raise DmlxError(
            f'statistic must be like dmlx.stats.mean("x"), or a function of a DataFrame, not {statistic!r}.'
        )
    if not samples.is_samples(data):
        return as_table(samples.as_rows(data)), OfFrames(statistic) if is_function else statistic, []
    if not is_function:
        return as_table(samples.paired_table(data)), statistic, []
    of_frames = OfFrames(samples.as_frame_function(statistic, len(data)))
    if paired or len(data) == 1:
        return as_table(samples.paired_table(data)), of_frames, []
    return as_table(samples.stacked_table(data)), of_frames, [samples.SAMPLE_NUMBER]


def _check_size(statistic: Statistic, n_resamples: int, n_cells: int) -> None:
    if (n_values := int(n_resamples) * n_cells * statistic.n_results) > statistic.max_values:
        raise ParameterError(
            f"{n_resamples:,} resamples of {statistic} in {n_cells:,} group(s) make {n_values:,} values, and the limit "
            f"is {statistic.max_values:,}. Ask for fewer resamples, or have fewer groups.",
            "n_resamples",
        )


def _names(columns: Any, argument: str) -> list[str]:
    names = [columns] if isinstance(columns, str) else [] if columns is None else columns
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ParameterError(f"{argument} must be a column's name or a list of them.", argument)
    return list(dict.fromkeys(names))


def _index(units: Units, by: list[str], names: Sequence[str]) -> pd.Index:
    """Return a label for each cell and result: the values of `by`, and the result's name if that is needed."""
    is_named = len(names) > 1 or not by
    labels = [(*cell, name) if is_named else cell for cell in units.labels for name in names]
    levels = [*by, "statistic"] if is_named else by
    columns = [_index_level(list(values)) for values in zip(*labels, strict=True)]
    return columns[0].rename(levels[0]) if len(levels) == 1 else pd.MultiIndex.from_arrays(columns, names=levels)


def _index_level(labels: list[Any]) -> pd.Index:
    """Return an index of `labels`. Beside a missing one, pandas would round large integers to floats."""
    present = [label for label in labels if label is not None]
    has_large = any(isinstance(label, int) and abs(label) > LARGEST_EXACT_FLOAT for label in present)
    if len(present) == len(labels) or not has_large:
        return pd.Index(labels)
    kind = array_of(present).type
    return pd.Index(labels, {pa.int64(): "Int64", pa.uint64(): "UInt64"}.get(kind, object))


def _summarise(
    replicates: Replicates, draws: Draws, index: pd.Index, name: str, method: str, level: float
) -> "Bootstrap":
    """Return the estimates, errors and intervals that follow from the replicates."""
    values = np.where(np.isfinite(replicates.values), replicates.values, np.nan)
    estimates = values[0]
    resampled = values[1 : 1 + draws.n_resamples]
    by_result = resampled.reshape(len(resampled), -1)
    distribution = pd.DataFrame(by_result, pd.RangeIndex(len(resampled), name="resample"), index)
    n_units = np.diff(draws.cell_offsets)
    ends = []
    for cell, column in np.ndindex(estimates.shape):
        interval = (
            _interval(values[:, cell, column], draws, cell, method, level)
            if n_units[cell] > 1
            else Interval(np.nan, np.nan)
        )
        trials = np.nan if replicates.trials is None else float(min(replicates.trials[cell, column], n_units[cell]))
        ends.append(intervals.wilson_if_extreme(interval, estimates[cell, column], trials, level))
    low, high = np.array(ends, np.float64).T
    n_units = np.repeat(n_units, len(replicates.names))
    columns = {
        "estimate": estimates.ravel(),
        "low": low,
        "high": high,
        # Every resample of a single unit is that unit, which says nothing of its error.
        "standard_error": np.where(n_units > 1, distribution.std(), np.nan),
        "bias": distribution.mean().to_numpy() - estimates.ravel(),
        "n": n_units,
        "undefined": np.isnan(by_result).sum(axis=0),
    }
    summary = pd.DataFrame(columns, index)
    name = replicates.names[0] if len(replicates.names) == 1 else name
    return Bootstrap(
        name, METHODS[method], level, summary, distribution, is_single=index.names == ["statistic"] and len(index) == 1
    )


def _interval(replicates: np.ndarray, draws: Draws, cell: int, method: str, level: float) -> Interval:
    estimate = replicates[0]
    resampled, jackknife = np.split(replicates[1:], [draws.n_resamples])
    if method == "percentile":
        return intervals.percentile(resampled, level)
    if method == "basic":
        return intervals.basic(estimate, resampled, level)
    strata = draws.slot_strata(cell)
    return intervals.bca(estimate, resampled, level, intervals.acceleration_of(jackknife[: len(strata)], strata))


@dataclass(frozen=True, repr=False, eq=False)
class Bootstrap(Result):
    """The result of `bootstrap`.

    Each figure is a number or, with `by` or a statistic of several numbers, a Series.

    Attributes
    ----------
    estimate : float or Series
        The statistic of the data itself.
    standard_error, bias : float or Series
        The resamples' standard deviation, and their mean minus the estimate.
    confidence_interval : Interval
        Its ends are `low` and `high`.
    n_undefined : int or Series
        The number of resamples in which the statistic is NaN or infinite.
    distribution : ndarray or DataFrame
        The statistic of each resample.
    summary : DataFrame
        All the figures, with a row for each result.
    name, method : str
        The names of the statistic, and of the kind of interval.
    confidence_level : float
        The level of the interval.
    is_single : bool
        Whether the figures are numbers.
    """

    name: str
    method: str
    confidence_level: float
    _summary: pd.DataFrame
    _distribution: pd.DataFrame
    is_single: bool

    @property
    def title(self) -> str:
        count = len(self._distribution)
        level = percent(self.confidence_level)
        return f"{self.name}: {level} {self.method} interval{'s' * (not self.is_single)} from {count:,} resamples"

    @property
    def summary(self) -> pd.DataFrame:
        """All the figures. `n` counts the rows or groups, and `undefined` the resamples without a finite value."""
        return self._summary.copy()

    def _summary_column(self, name: str) -> Any:
        return self._summary[name].item() if self.is_single else self._summary[name]

    @property
    def estimate(self) -> Any:
        """The statistic of the data itself."""
        return self._summary_column("estimate")

    @property
    def standard_error(self) -> Any:
        """The standard deviation of the resamples."""
        return self._summary_column("standard_error")

    @property
    def bias(self) -> Any:
        """The mean of the resamples, minus the estimate."""
        return self._summary_column("bias")

    @property
    def confidence_interval(self) -> Interval:
        """The `low` and `high` ends of the interval."""
        return Interval(self._summary_column("low"), self._summary_column("high"))

    @property
    def n_undefined(self) -> Any:
        """The number of resamples in which the statistic is NaN or infinite."""
        return self._summary_column("undefined")

    @property
    def distribution(self) -> np.ndarray | pd.DataFrame:
        """The statistic of each resample, with NaN where it is undefined."""
        return self._distribution.to_numpy()[:, 0] if self.is_single else self._distribution

    def report_items(self) -> list[ChartSpec]:
        summary = self._summary
        if self.is_single:
            values = self._distribution.iloc[:, 0].dropna().to_numpy()
            return [HistogramChart(self.name, self.name, "resamples", values, self.estimate, self.confidence_interval)]
        if summary.index.nlevels == 1 or summary.index.names[-1] != "statistic":
            by = "" if summary.index.name == "statistic" else f" by {', '.join(map(str, summary.index.names))}"
            return [Intervals.of(f"{self.name}{by}", self.name, summary, "estimate")]
        parts = list(summary.groupby(level=-1, sort=False))[:_MAX_CHARTS]
        return [Intervals.of(str(name), str(name), rows.droplevel(-1), "estimate") for name, rows in parts]
