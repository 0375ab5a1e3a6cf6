"""What the bootstrap asks of a statistic."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from dmlx.data.table import Table
from dmlx.evaluation.bootstrap.draws import Draws


class Design(NamedTuple):
    """The columns that shape the resamples."""

    strata: Sequence[str]
    groups: str | None


class Replicates(NamedTuple):
    names: Sequence[str]
    values: np.ndarray  # (replicates, cells, names), with NaN where undefined
    trials: np.ndarray | None = None  # (cells, names), for proportions: the rows behind each

    @classmethod
    def of_named(cls, found: Sequence[Sequence[Mapping[str, float]]]) -> "Replicates":
        """From values by name for each replicate and cell. The names are the sample's; one that is absent is NaN."""
        names = list(dict.fromkeys(name for cell in found[0] for name in cell))
        values = pd.DataFrame([cell for replicate in found for cell in replicate], columns=names, dtype=np.float64)
        return cls(names, values.to_numpy().reshape(len(found), -1, len(names)))


class Statistic:
    """Made by the functions of `dmlx.stats`."""

    name: str
    needs_single_groups = False  # as a sum does: pooling groups into larger units would change its spread
    n_results = 1  # for each replicate and cell, as far as that is known beforehand
    most_values = 2**26  # resamples times cells times results

    def check(self, table: Table) -> None:
        """Raise a `DmlxError` if `table` does not suit. No rows are read."""

    def replicates(self, table: Table, unit: str, draws: Draws, design: Design) -> Replicates:
        """`unit` is the column of unit numbers."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name
