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
    """A score that is the sum of the column `numerator`, divided by that of `denominator` if there is one.

    With `root`, the score is the square root of that.
    """

    name: str
    numerator: str
    denominator: str | None
    greater_is_better: bool = True
    root: bool = False


class UnitScores(NamedTuple):
    """A table with a row for each unit, and the metrics that its columns give.

    For the same rows and metrics, every model of a family lists the same units in the same order.
    """

    table: Table  # float64 columns, none missing
    metrics: list[UnitMetric]  # those asked for, and any baselines beside them
    counts: Mapping[str, int]  # to be reported with the scores, such as {"unknown users": 12}


class ScoredByUnit(Estimator):
    """A model that is scored by units, which are queries, users or rows."""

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
    """A model without a target, whose `_metrics` are sums over rows."""

    unit = "row"
    takes_target = False
    _metrics: ClassVar[Sequence[UnitMetric]]

    def check_metrics(self, metrics: Sequence[Any]) -> None:
        """Raise a `DmlxError` for a metric that this model cannot give. No data is needed."""
        self._chosen(metrics)

    def check_roles(self, inputs: Inputs) -> None:
        """Raise what `fit` would for a bad weight, without reading the features."""
        load_roles(inputs, None)

    def _chosen(self, metrics: Sequence[Any]) -> list[UnitMetric]:
        """Return the metrics of these names, and refuse an unknown name."""
        known = {metric.name: metric for metric in self._metrics}
        for name in metrics:
            if not isinstance(name, str) or name not in known:
                raise unknown(f"{type(self).__name__} metric", name, known)
        return [known[name] for name in metrics]

    @staticmethod
    def _without_target(data: Dataset) -> Dataset:
        """Return `data` without its target and groups. Such columns are no features, and are not read."""
        return replace(data, roles=data.roles._replace(target=None, groups=None))

    def _scored_table(self, inputs: Inputs) -> Table:
        """Return a table of the features and the weight."""
        role_columns = [name for name in (inputs.target, inputs.weight, inputs.groups) if name is not None]
        table = feature_table(self, inputs.table, inputs.has_names, ignore=role_columns)
        weight = [inputs.weight] if inputs.weight else []
        return table.select(list(dict.fromkeys([*self.input_columns, *weight])))


def positive_rows(block: Block, weight: str | None) -> tuple[pa.Table, np.ndarray, np.ndarray]:
    """Return the rows whose weight is not 0, their positions in the block, and their weights."""
    if (weights := weights_of(block, weight)) is None:
        return block.rows, np.arange(block.rows.num_rows), np.ones(block.rows.num_rows)
    kept = np.flatnonzero(weights)
    rows = block.rows if weights.all() else block.rows.take(kept)
    return rows, kept, weights[kept]
