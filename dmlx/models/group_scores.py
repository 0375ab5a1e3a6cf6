"""Models that are scored by query, user or row, rather than by comparing one prediction with one target.

Such a model gives a table with a row for each unit. Every score is a ratio of two of its columns' sums, so evaluation
gets an interval by resampling the units, and needs to know nothing else of the model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.dataset import Dataset, Inputs, load_roles
from dmlx.data.plan import Block
from dmlx.data.roles import weights_of
from dmlx.data.table import Table
from dmlx.errors import unknown
from dmlx.models.base import Estimator
from dmlx.models.inference import feature_table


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


class ScoredByRow(ScoredByUnit):
    unit = "row"
    takes_target = False
    _metrics: ClassVar[Sequence[UnitMetric]]

    def check_metrics(self, metrics: Sequence[Any]) -> None:
        self._chosen(metrics)

    def check_roles(self, inputs: Inputs) -> None:
        load_roles(inputs, None)

    def _chosen(self, metrics: Sequence[Any]) -> list[UnitMetric]:
        known = {metric.name: metric for metric in self._metrics}
        for name in metrics:
            if not isinstance(name, str) or name not in known:
                raise unknown(f"{type(self).__name__} metric", name, known)
        return [known[name] for name in metrics]

    @staticmethod
    def _without_target(data: Dataset) -> Dataset:
        """A column that is named as the target is no feature, and is not read."""
        return replace(data, roles=data.roles._replace(target=None, groups=None))

    def _scored_table(self, inputs: Inputs) -> Table:
        """The features and the weight."""
        with_role = [name for name in (inputs.target, inputs.weight, inputs.groups) if name is not None]
        table = feature_table(self, inputs.table, inputs.has_names, ignore=with_role)
        return table.select(list(dict.fromkeys([*self.input_columns, *filter(None, [inputs.weight])])))


def positive_rows(block: Block, weight: str | None) -> tuple[pa.Table, np.ndarray, np.ndarray]:
    """The rows whose weight is not 0, their places in the block, and their weights."""
    if (weights := weights_of(block, weight)) is None:
        return block.rows, np.arange(block.rows.num_rows), np.ones(block.rows.num_rows)
    kept = np.flatnonzero(weights)
    return block.rows if weights.all() else block.rows.take(kept), kept, weights[kept]
