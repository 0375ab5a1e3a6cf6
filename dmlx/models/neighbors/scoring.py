"""What the distance models without a target share: they are scored row by row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dmlx.data.dataset import Dataset, Inputs, load_roles
from dmlx.data.plan import Block
from dmlx.data.roles import weights_of
from dmlx.data.table import Table
from dmlx.errors import unknown
from dmlx.models.group_scores import ScoredByUnit, UnitMetric
from dmlx.models.inference import feature_table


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
