"""Models that are scored by query, user or row, rather than by comparing one prediction with one target.

Such a model gives a table with a row for each unit. Every score is a ratio of two of its columns' sums, so evaluation
gets an interval by resampling the units, and needs to know nothing else of the model.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from dmlx.data.dataset import Inputs
from dmlx.data.table import Table
from dmlx.models.base import Estimator


class UnitMetric(NamedTuple):
    """sum(numerator) / sum(denominator), or the bare sum without a denominator; with `root`, its square root."""

    name: str
    numerator: str
    denominator: str | None
    greater_is_better: bool = True
    root: bool = False


class UnitScores(NamedTuple):
    """For the same rows and metrics, every model of a family lists the same units in the same order."""

    table: Table  # float64 columns, none missing
    metrics: list[UnitMetric]  # those asked for, and any baselines beside them
    counts: Mapping[str, int]  # to be reported with the scores, such as {"unknown users": 12}


class ScoredByUnit(Estimator):
    default_metrics: ClassVar[Sequence[str]]
    unit: ClassVar[str]  # "query", "user" or "row"
    takes_target: ClassVar[bool] = True  # if so, it may still be optional
    needs_groups: ClassVar[bool] = False  # if so, folds keep each group whole

    def check_metrics(self, metrics: Sequence[Any]) -> None:
        """Raise a `DmlxError` for a metric that this model cannot give. No data is needed."""
        raise NotImplementedError

    def check_roles(self, inputs: Inputs) -> None:
        """Raise what `fit` would for a bad target, weight, group or id, without reading the features."""
        raise NotImplementedError

    def unit_scores(self, inputs: Inputs, metrics: Sequence[str]) -> UnitScores:
        """Score the fitted model on `inputs`."""
        raise NotImplementedError
