"""The statistics that the bootstrap can compute, each for all the replicates at once.

Functions of sums take one pass (`sums`), and quantiles and areas a sort (`rank_statistics`). A model's coefficients
take a weighted fit for each replicate. Only a Python function needs each resample to be built.

As in SQL, a row in which one of a statistic's numeric columns is missing takes no part in it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import clone

from dmlx import engine
from dmlx.data.columns import Column, holds
from dmlx.data.dataset import Inputs
from dmlx.data.groups import Groups, grouped_blocks, key_hashes
from dmlx.data.identity import array_of, position_of
from dmlx.data.output import concatenate, to_pandas
from dmlx.data.plan import Block
from dmlx.data.profile import profile
from dmlx.data.roles import finite_numbers, weights_of
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError, suggestion
from dmlx.evaluation.bootstrap.draws import Draws, counts_in, replicate_counts, window_of
from dmlx.evaluation.bootstrap.rank_statistics import BYTES_PER_ROW, Ranked, resampled_ranks, scan_quantiles
from dmlx.evaluation.bootstrap.scores import sorted_scores, summed_scores
from dmlx.evaluation.bootstrap.sums import SummandBlock, Summands, centred_squares, resampled_sums
from dmlx.metrics.arguments import arguments_for
from dmlx.metrics.catalogue import metric_named
from dmlx.metrics.ranking import QueryRoles
from dmlx.metrics.ranking_queries import RankMetric, query_sums
from dmlx.models.base import Estimator
from dmlx.models.jobs import run_jobs


class ResampleDesign(NamedTuple):
    """The columns that shape the resamples."""

    strata: Sequence[str]
    groups: str | None


class Replicates(NamedTuple):
    """A statistic's results in every replicate."""

    names: Sequence[str]
    values: np.ndarray  # (replicates, cells, names), with NaN where undefined
    trials: np.ndarray | None = None  # (cells, names), for proportions: the rows behind each

    @classmethod
    def of_named(cls, by_replicate: Sequence[Sequence[Mapping[str, float]]]) -> "Replicates":
        """Collect values by name for each replicate and cell. The sample gives the names. An absent one is NaN."""
        names = list(dict.fromkeys(name for cell in by_replicate[0] for name in cell))
        values = pd.DataFrame(
            [cell for replicate in by_replicate for cell in replicate], columns=names, dtype=np.float64
        )
        return cls(names, values.to_numpy().reshape(len(by_replicate), -1, len(names)))


class Statistic:
    """A statistic for `dmlx.bootstrap`. The functions of `dmlx.stats` make them."""

    name: str
    needs_single_groups = False  # as a sum does: pooling groups into larger units would change its spread
    n_results = 1  # for each replicate and cell, as far as that is known beforehand
    max_values = 2**26  # resamples times cells times results
    seconds_per_draw = math.inf  # roughly, for one row in one resample, if that is known

    def check(self, table: Table) -> None:
        """Raise a `DmlxError` if `table` does not suit. No rows are read."""

    def replicates(self, table: Table, unit: str, draws: Draws, design: ResampleDesign) -> Replicates:
        """Compute the statistic for every replicate. `unit` is the column of sampling units' numbers."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name


def _require_numbers(table: Table, names: Sequence[str]) -> None:
    for field in table.schema_of(list(dict.fromkeys(names))):
        if holds(field.type) != "numbers":
            raise DmlxError(f"The column {field.name!r} must hold numbers, but it is {field.type}.")


def _numbers(block: Block, name: str) -> np.ndarray:
    values = Column(name, "numbers").numbers(block.rows).astype(np.float64, copy=False)
    if (infinite := np.isinf(values)).any():
        raise DmlxError(f"The column {name!r} is infinite in row {block.start + int(infinite.argmax()):,}.")
    return values


@dataclass(frozen=True, repr=False)
class OfSums(Statistic):
    """The statistic ``finish(*sums of terms(weights, *columns))``. A row with a missing value has weight 0."""

    name: str
    columns: Sequence[str]
    terms: Callable[..., Sequence[np.ndarray]]
    finish: Callable[..., np.ndarray]
    weight: str | None = None
    is_anchored: bool = False  # as in `Summands`
    needs_single_groups: bool = False
    seconds_per_draw = 5e-10

    @property
    def _input_columns(self) -> list[str]:
        return list(dict.fromkeys(name for name in (*self.columns, self.weight) if name is not None))

    def check(self, table: Table) -> None:
        _require_numbers(table, self._input_columns)

    def replicates(self, table: Table, unit: str, draws: Draws, design: ResampleDesign) -> Replicates:
        blocks = table.blocks([*self._input_columns, unit])
        (sums,) = engine.compute_one(resampled_sums(blocks.map(self._summands, unit), draws))
        with np.errstate(invalid="ignore", divide="ignore"):
            values = self.finish(*np.moveaxis(sums, -1, 0))
        is_share = self.finish is mean_of and pa.types.is_boolean(table.schema.field(self.columns[0]).type)
        return Replicates([self.name], values, sums[0, ..., 0] if is_share and self.weight is None else None)

    def _summands(self, block: Block, unit: str) -> SummandBlock:
        units = block.rows[unit].to_numpy()
        values = np.array([_numbers(block, name) for name in self.columns])
        is_missing = np.isnan(values).any(axis=0)
        weights = weights_of(block, self.weight)
        values[:, is_missing] = 0.0
        terms = self.terms(~is_missing * (1.0 if weights is None else weights), *values)
        return SummandBlock(units, [Summands(terms, is_anchored=self.is_anchored)])


def first_moments(weights: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    """Return the columns whose sums are the total weight and each column's weighted total."""
    return [weights, *(weights * column for column in values)]


def second_moments(weights: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    """Return the columns from which an anchored `Summands` makes first and second moments."""
    return [weights, *values]


def mean_of(weight: np.ndarray, total: np.ndarray) -> np.ndarray:
    return total / weight


def sum_of(weight: np.ndarray, total: np.ndarray) -> np.ndarray:
    return total


def ratio_of(weight: np.ndarray, numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / denominator


def spread_of(count: np.ndarray, total: np.ndarray, squares: np.ndarray, ddof: int, power: float) -> np.ndarray:
    return (centred_squares(count, total, squares) / np.where(count > ddof, count - ddof, np.nan)) ** power


def correlation_of(*sums: np.ndarray) -> np.ndarray:
    weight, x, y, xx, xy, yy = sums
    scale = np.sqrt(centred_squares(weight, x, xx)) * np.sqrt(centred_squares(weight, y, yy))
    return np.clip((xy - x * y / weight) / np.where(scale > 0, scale, np.nan), -1, 1)


@dataclass(frozen=True, repr=False)
class DifferenceOfMeans(Statistic):
    """The difference between the means of `column` at two levels of `between`."""

    column: str
    between: str
    levels: tuple[Any, Any] | None
    seconds_per_draw = 1e-9

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"difference of mean({self.column}) by {self.between}"

    def check(self, table: Table) -> None:
        _require_numbers(table, [self.column])
        table.schema_of([self.between])

    def replicates(self, table: Table, unit: str, draws: Draws, design: ResampleDesign) -> Replicates:
        between = profile(table, {self.between: "categorical"}).columns[0].column
        codes = self._codes(between.level_values())
        side = table.unused_name("side")
        table = table.derive([(side, pa.float64())], _sides, [self.between], between, codes)
        shown = bool if pa.types.is_boolean(table.schema.field(self.between).type) else str
        first, second = (shown(between.level_values()[code]) for code in codes)
        name = f"mean({self.column}), {self.between} {first} less {second}"
        return OfSums(name, [self.column, side], _by_side, _difference_of).replicates(table, unit, draws, design)

    def _codes(self, present: list[Any]) -> tuple[int, int]:
        if self.levels is None:
            if len(present) != 2:
                raise DmlxError(
                    f"{self.between!r} has {len(present):,} values. Name the two to compare: first, second."
                )
            return 1, 0
        first, second = (position_of(level, array_of(present)) for level in self.levels)
        for level, code in zip(self.levels, (first, second), strict=True):
            if code < 0:
                raise DmlxError(f"{self.between!r} is never {level!r}. {suggestion(level, map(str, present))}")
        return first, second


def _sides(rows: pa.Table, between: Column, codes: tuple[int, int]) -> list[np.ndarray]:
    row_codes = between.codes(rows)
    return [np.select([row_codes == codes[0], row_codes == codes[1]], [1.0, 0.0], np.nan)]


def _by_side(weights: np.ndarray, values: np.ndarray, is_first: np.ndarray) -> list[np.ndarray]:
    return [*first_moments(weights * is_first, values), *first_moments(weights * (1 - is_first), values)]


def _difference_of(*sums: np.ndarray) -> np.ndarray:
    return mean_of(*sums[:2]) - mean_of(*sums[2:])


@dataclass(frozen=True, repr=False)
class Quantiles(Statistic):
    """One or more exact quantiles of a column."""

    name: str
    column: str
    shares: dict[str, float]  # by the name of each result, ascending
    seconds_per_draw = 2e-9

    @property
    def n_results(self) -> int:  # type: ignore[override]
        return len(self.shares)

    def check(self, table: Table) -> None:
        _require_numbers(table, [self.column])

    def replicates(self, table: Table, unit: str, draws: Draws, design: ResampleDesign) -> Replicates:
        blocks = table.blocks([self.column, unit], kept_bytes_per_row=BYTES_PER_ROW).map(_ranked, self.column, unit)
        scan = partial(scan_quantiles, shares=list(self.shares.values()))
        return Replicates(list(self.shares), resampled_ranks(blocks, draws, scan, len(table))[:, :, 0])


def _ranked(block: Block, column: str, unit: str) -> Ranked:
    values = _numbers(block, column)[None]
    return Ranked(block.rows[unit].to_numpy(), values, values)


_CELLS_PER_TASK = 2**26


@dataclass(frozen=True, repr=False)
class OfPredictions(Statistic):
    """A metric of a classifier or a regressor, from columns of predictions."""

    name: str
    truth: str
    predictions: Sequence[str]
    weight: str | None
    pos_label: Any
    seconds_per_draw = 3e-9

    def check(self, table: Table) -> None:
        table.schema_of([name for name in dict.fromkeys([self.truth, *self.predictions, self.weight]) if name])

    def replicates(self, table: Table, unit: str, draws: Draws, design: ResampleDesign) -> Replicates:
        arguments = arguments_for(self.name)(self.truth, list(self.predictions), self.weight, table)
        task = arguments.task(self.name, self.pos_label)
        blocks = arguments.blocks(task, unit)
        if metric_named(self.name).summary == "score_counts":
            values = sorted_scores(blocks, task, draws, len(table))
        else:
            values = summed_scores(blocks, task, draws, [])
        labels = [] if task.classes is None else task.classes.to_pylist()
        return Replicates(
            [name if position is None else f"{name}[{labels[position]}]" for name, position in task.outputs], values
        )


@dataclass(frozen=True, repr=False)
class OfQueries(OfPredictions):
    """A ranking metric. The bootstrap's groups are the queries, so a query that is drawn twice counts twice."""

    @property
    def needs_single_groups(self) -> bool:  # type: ignore[override]
        return RankMetric.named(self.name).is_count

    def replicates(self, table: Table, unit: str, draws: Draws, design: ResampleDesign) -> Replicates:
        if design.groups is None:
            raise DmlxError(f"{self.name} is scored by query. Name the column of queries as the bootstrap's groups.")
        roles = QueryRoles(self.truth, design.groups, self.weight)
        metric = RankMetric.named(self.name)
        roles.check(table, *self.predictions)
        key = table.unused_name("query")
        table = table.derive([(key, pa.int64())], _query_keys, [design.groups, unit])
        queries = grouped_blocks(table, key, [*roles.columns, *self.predictions, unit])
        (sums,) = engine.compute_one(resampled_sums(queries.map(self._summands, metric, roles, unit), draws))
        numerator, denominator = np.moveaxis(sums, -1, 0)
        return Replicates(
            [self.name], numerator if metric.is_count else numerator / np.where(denominator > 0, denominator, np.nan)
        )

    def _summands(self, queries: Groups, metric: RankMetric, roles: QueryRoles, unit: str) -> SummandBlock:
        scores = finite_numbers(Block(0, queries.rows), self.predictions[0], "score")
        sums = query_sums(metric, roles.labels(queries), scores, queries.starts)
        weights = roles.weights(queries)
        return SummandBlock(
            queries.rows[unit].to_numpy()[queries.starts[:-1]], [Summands([part * weights for part in sums])]
        )


def _query_keys(rows: pa.Table) -> list[np.ndarray]:
    """Return a key for each pair of query and unit. A unit may pool queries, and a query may span cells."""
    return [key_hashes(Block(0, rows), rows.column_names[0]).view(np.int64) + rows.column(1).to_numpy()]


@dataclass(frozen=True, repr=False)
class Coefficients(Statistic):
    """A linear model's coefficients. By default the features are all the columns that have no other role."""

    model: Estimator
    target: str
    weight: str | None
    features: Sequence[str] | None

    name = "coefficients"
    max_values = 2**20  # each is a fit

    def check(self, table: Table) -> None:
        table.schema_of([name for name in (self.target, self.weight, *(self.features or ())) if name is not None])

    def replicates(self, table: Table, unit: str, draws: Draws, design: ResampleDesign) -> Replicates:
        roles = [name for name in (self.target, self.weight, unit) if name is not None]
        features = self.features or [
            name for name in table.columns if name not in (*roles, *design.strata, design.groups)
        ]
        inputs = Inputs(table.select([*features, *roles]), self.target, self.weight)
        # Generated features are chosen from the rows, so the resamples would not have the same terms.
        switches = [
            key
            for key in self.model.get_params()
            if key.rpartition("__")[2] in ("generate_features", "standard_errors")
        ]
        fit = partial(_coefficients, clone(self.model).set_params(**dict.fromkeys(switches, False)))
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
    by_class = fitted.summary[fitted._score_names]
    suffixes = [f"[{label}]" for label in by_class] if by_class.shape[1] > 1 else [""]
    return {
        f"{term}{end}": value for term, row in by_class.iterrows() for end, value in zip(suffixes, row, strict=True)
    }


@dataclass(frozen=True, repr=False)
class OfFrames(Statistic):
    """A Python function of a DataFrame. Each worker holds the table, and makes one resample of it at a time."""

    function: Callable[[pd.DataFrame], Any]

    needs_single_groups = True
    max_values = 2**24  # each is a call

    @property
    def name(self) -> str:  # type: ignore[override]
        name = getattr(self.function, "__name__", "")
        return name if name.isidentifier() else "statistic"

    def replicates(self, table: Table, unit: str, draws: Draws, design: ResampleDesign) -> Replicates:
        n_cells = len(table) * (len(table.columns) - 1)
        max_cells = engine.tuning.max_function_cells
        if n_cells > max_cells:
            raise DmlxError(
                f"A Python function needs each resample whole in one task, and this table has {n_cells:,} cells; the "
                f"limit is {max_cells:,}. Select only the columns that the function reads, filter the rows, or use "
                "a statistic from dmlx.stats, which makes no resample."
            )
        parts = table.blocks().per_partition("table-read", concatenate)
        make = engine.stage("bootstrap-function")
        rows = engine.stage("table-join", broadcast=True)(pa.concat_tables, parts)
        batches = engine.split_into_partitions(draws.n_replicates, min(100, max(1, _CELLS_PER_TASK // max(1, n_cells))))
        results = engine.compute([make(self._on_batch, rows, unit, draws, batch) for batch in batches])
        return Replicates.of_named([replicate for batch in results for replicate in batch])

    def _on_batch(self, rows: pa.Table, unit: str, draws: Draws, batch: range) -> list[list[dict[str, float]]]:
        units = rows[unit].to_numpy()
        frame = to_pandas(rows.drop_columns(unit))
        window, positions = window_of(units, draws)
        cells = draws.cells_of(units)
        members = np.split(np.argsort(cells, kind="stable"), offsets_of(np.bincount(cells))[1:-1])
        return [
            [self._on_resample(frame, np.repeat(cell_rows, counts[positions[cell_rows]])) for cell_rows in members]
            for batch_counts in counts_in(window, draws, batch)
            for counts in batch_counts
        ]

    def _on_resample(self, frame: pd.DataFrame, drawn: np.ndarray) -> dict[str, float]:
        if not len(drawn):  # the jackknife of a group with one row
            return {}
        with np.errstate(all="ignore"):
            result = self.function(frame.take(drawn).reset_index(drop=True))
        if isinstance(result, Mapping | pd.Series):
            named = {str(name): value for name, value in result.items()}
        else:
            named = (
                {f"{self.name}[{position}]": value for position, value in enumerate(result)}
                if np.ndim(result)
                else {self.name: result}
            )
        try:
            return {name: np.nan if pd.isna(value) else float(value) for name, value in named.items()}
        except (TypeError, ValueError) as error:
            raise DmlxError(
                f"The statistic must give a number, or a list, dict or Series of them, not {repr(result)[:80]}."
            ) from error


def fit_replicates(
    inputs: Inputs, unit: str, draws: Draws, replicates: range, fit: Callable[[Inputs, int], Any]
) -> list[list[Any]]:
    """Return ``fit(weighted inputs, replicate)`` for each replicate and cell. The column `unit` is hidden.

    A replicate is a column of weights over the same table, so no row is copied.
    """
    roles = partial(
        Inputs,
        target=inputs.target,
        groups=inputs.groups,
        has_names=inputs.has_names,
        in_time=inputs.in_time,
        time=inputs.time,
        gap=inputs.gap,
    )
    jobs = [(replicate, cell) for replicate in replicates for cell in range(draws.n_cells)]
    results = run_jobs("bootstrap-fit", inputs.table, partial(_fit, fit, roles, unit, inputs.weight, draws), jobs)
    return [results[start : start + draws.n_cells] for start in range(0, len(results), draws.n_cells)]


def _fit(fit: Callable, roles: Callable, unit: str, weight: str | None, draws: Draws, table: Table, job: Any) -> Any:
    replicate, cell = job
    if draws.n_cells > 1:
        table = table.keep_rows(_in_cell, [unit], draws, cell)
    given = [] if weight is None else [weight]
    table = table.derive([(unit, pa.float64())], _weights, [unit, *given], weight, draws, replicate).drop(given)
    return fit(roles(table, weight=unit), replicate)


def _in_cell(rows: pa.Table, draws: Draws, cell: int) -> np.ndarray:
    return draws.cells_of(rows.column(0).to_numpy()) == cell


def _weights(rows: pa.Table, weight: str | None, draws: Draws, replicate: int) -> list[np.ndarray]:
    counts = replicate_counts(rows.column(0).to_numpy(), draws, replicate)
    weights = weights_of(Block(0, rows), weight)
    return [counts * (1.0 if weights is None else weights)]
