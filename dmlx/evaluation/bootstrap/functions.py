"""Statistics that are not plain sums or quantiles: a metric, a model's coefficients, and any Python function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import clone

from dmlx import engine
from dmlx.data.dataset import Inputs
from dmlx.data.grouping import Groups, grouped_blocks, key_hashes
from dmlx.data.output import concatenate, to_pandas
from dmlx.data.plan import Block
from dmlx.data.roles import finite_numbers
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.evaluation.bootstrap.draws import Draws, counts_in, window_of
from dmlx.evaluation.bootstrap.fits import fit_replicates
from dmlx.evaluation.bootstrap.scores import sorted_scores, tallied_scores
from dmlx.evaluation.bootstrap.statistic import Design, Replicates, Statistic
from dmlx.evaluation.bootstrap.sums import Tallies, Tally, resampled_sums
from dmlx.metrics.arguments import arguments_for
from dmlx.metrics.catalogue import metric_named
from dmlx.metrics.ranking import QueryRoles
from dmlx.metrics.ranking_queries import RankMetric, query_sums
from dmlx.models.base import Estimator

MOST_CELLS = 20_000_000
_CELLS_A_TASK = 2**26


@dataclass(frozen=True, repr=False)
class OfPredictions(Statistic):
    name: str
    truth: str
    predictions: Sequence[str]
    weight: str | None
    pos_label: Any

    def check(self, table: Table) -> None:
        table.schema_of([name for name in dict.fromkeys([self.truth, *self.predictions, self.weight]) if name])

    def replicates(self, table: Table, unit: str, draws: Draws, design: Design) -> Replicates:
        arguments = arguments_for(self.name)(self.truth, list(self.predictions), self.weight, table)
        task = arguments.task(self.name, self.pos_label)
        blocks = arguments.blocks(task, unit)
        if metric_named(self.name).summary == "score_counts":
            values = sorted_scores(blocks, task, draws, len(table))
        else:
            values = tallied_scores(blocks, task, draws, [])
        labels = [] if task.classes is None else task.classes.to_pylist()
        return Replicates([name if at is None else f"{name}[{labels[at]}]" for name, at in task.outputs], values)


@dataclass(frozen=True, repr=False)
class OfQueries(OfPredictions):
    """A ranking metric. The bootstrap's groups are the queries, so a query that is drawn twice counts twice."""

    @property
    def needs_single_groups(self) -> bool:  # type: ignore[override]
        return RankMetric.named(self.name).is_count

    def replicates(self, table: Table, unit: str, draws: Draws, design: Design) -> Replicates:
        if design.groups is None:
            raise DmlxError(f"{self.name} is scored by query. Name the column of queries as the bootstrap's groups.")
        roles, metric = QueryRoles(self.truth, design.groups, self.weight), RankMetric.named(self.name)
        roles.check(table, *self.predictions)
        key = table.unused_name("query")
        table = table.derive([(key, pa.int64())], _query_keys, [design.groups, unit])
        queries = grouped_blocks(table, key, [*roles.columns, *self.predictions, unit])
        (sums,) = engine.compute_one(resampled_sums(queries.map(self._tally, metric, roles, unit), draws))
        above, below = np.moveaxis(sums, -1, 0)
        return Replicates([self.name], above if metric.is_count else above / np.where(below > 0, below, np.nan))

    def _tally(self, queries: Groups, metric: RankMetric, roles: QueryRoles, unit: str) -> Tallies:
        scores = finite_numbers(Block(0, queries.rows), self.predictions[0], "score")
        sums, weights = query_sums(metric, roles.labels(queries), scores, queries.starts), roles.weights(queries)
        return Tallies(queries.rows[unit].to_numpy()[queries.starts[:-1]], [Tally([part * weights for part in sums])])


def _query_keys(rows: pa.Table) -> list[np.ndarray]:
    """A unit may pool several queries, and a query is another unit in each cell."""
    return [key_hashes(Block(0, rows), rows.column_names[0]).view(np.int64) + rows.column(1).to_numpy()]


@dataclass(frozen=True, repr=False)
class Coefficients(Statistic):
    """The features are all the columns but the target, the weight and those that shape the resamples."""

    model: Estimator
    target: str
    weight: str | None
    features: Sequence[str] | None

    name = "coefficients"
    most_values = 2**20  # each is a fit

    def check(self, table: Table) -> None:
        table.schema_of([name for name in (self.target, self.weight, *(self.features or ())) if name is not None])

    def replicates(self, table: Table, unit: str, draws: Draws, design: Design) -> Replicates:
        roles = [name for name in (self.target, self.weight, unit) if name is not None]
        features = self.features or [
            name for name in table.columns if name not in (*roles, *design.strata, design.groups)
        ]
        inputs = Inputs(table.select([*features, *roles]), self.target, self.weight)
        fit = partial(_coefficients, self.model)
        # The sample comes first, so that what is wrong with the table itself is an error at once.
        sample = fit_replicates(inputs, unit, draws, range(1), fit)
        return Replicates.of_named([*sample, *fit_replicates(inputs, unit, draws, range(1, draws.n_replicates), fit)])


def _coefficients(model: Estimator, inputs: Inputs, replicate: int) -> dict[str, float]:
    try:
        fitted: Any = clone(model).fit_inputs(inputs).delegate()
    except DmlxError:
        if not replicate:
            raise
        return {}  # a resample may hold a single class, say
    by_class = fitted.summary
    suffixes = [f"[{label}]" for label in by_class] if by_class.shape[1] > 1 else [""]
    return {
        f"{term}{end}": value for term, row in by_class.iterrows() for end, value in zip(suffixes, row, strict=True)
    }


@dataclass(frozen=True, repr=False)
class OfFrames(Statistic):
    """A Python function of a DataFrame. Each worker holds the table, and makes one resample of it at a time."""

    function: Callable[[pd.DataFrame], Any]

    needs_single_groups = True
    most_values = 2**24  # each is a call

    @property
    def name(self) -> str:  # type: ignore[override]
        name = getattr(self.function, "__name__", "")
        return name if name.isidentifier() else "statistic"

    def replicates(self, table: Table, unit: str, draws: Draws, design: Design) -> Replicates:
        if (n_cells := len(table) * (len(table.columns) - 1)) > MOST_CELLS:
            raise DmlxError(
                f"A Python function needs each resample whole in one task, and this table has {n_cells:,} cells; the "
                f"limit is {MOST_CELLS:,}. Select only the columns that the function reads, filter the rows, or use "
                "a statistic from dmlx.stats, which makes no resample."
            )
        parts, make = table.blocks().per_partition("table-read", concatenate), engine.stage("bootstrap-function")
        rows = engine.stage("table-join", broadcast=True)(pa.concat_tables, parts)
        batches = engine.split_into_partitions(draws.n_replicates, min(100, max(1, _CELLS_A_TASK // max(1, n_cells))))
        found = engine.compute([make(self._on_batch, rows, unit, draws, batch) for batch in batches])
        return Replicates.of_named([replicate for batch in found for replicate in batch])

    def _on_batch(self, rows: pa.Table, unit: str, draws: Draws, batch: range) -> list[list[dict[str, float]]]:
        units, frame = rows[unit].to_numpy(), to_pandas(rows.drop_columns(unit))
        (window, positions), cells = window_of(units, draws), draws.cells_of(units)
        members = np.split(np.argsort(cells, kind="stable"), offsets_of(np.bincount(cells))[1:-1])
        return [
            [self._on_resample(frame, np.repeat(own, counts[positions[own]])) for own in members]
            for several in counts_in(window, draws, batch)
            for counts in several
        ]

    def _on_resample(self, frame: pd.DataFrame, drawn: np.ndarray) -> dict[str, float]:
        if not len(drawn):  # the jackknife of a group with one row
            return {}
        with np.errstate(all="ignore"):
            result = self.function(frame.take(drawn).reset_index(drop=True))
        if isinstance(result, Mapping | pd.Series):
            named = {str(name): value for name, value in result.items()}
        else:
            named = {f"{self.name}[{at}]": v for at, v in enumerate(result)} if np.ndim(result) else {self.name: result}
        try:
            return {name: np.nan if pd.isna(value) else float(value) for name, value in named.items()}
        except (TypeError, ValueError) as error:
            raise DmlxError(
                f"The statistic must give a number, or a list, dict or Series of them, not {repr(result)[:80]}."
            ) from error
