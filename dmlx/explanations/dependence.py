"""Partial dependence: a model's mean prediction when one column is set to the same value in every row.

A column costs one pass, in which each row is predicted once for each value of the grid. The grid's values are taken
from the data itself, so they have the column's own type. The intervals come from resampling the rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine, rules
from dmlx.data.columns import holds
from dmlx.data.dataset import Inputs, Roles, load_roles, named_features
from dmlx.data.identity import comparable, label_texts
from dmlx.data.plan import Block, block_rows
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError
from dmlx.evaluation.bootstrap.intervals import percentile
from dmlx.evaluation.bootstrap.sums import SummandBlock, Summands, resampled_sums
from dmlx.evaluation.diagnostics import only_needed_columns
from dmlx.evaluation.results import Result
from dmlx.evaluation.scorer import Resampling, with_evaluation_parameters
from dmlx.explanations.outputs import explained_class
from dmlx.models.base import Classifier, Supervised
from dmlx.models.pipeline import as_fitted
from dmlx.models.rank.base import Ranker
from dmlx.plots.specs import ChartSpec, Intervals, Lines
from dmlx.sampling.sampling_units import number_units
from dmlx.sampling.streams import stream_key, uniforms

MAX_GRID = 1000
_GRID_ROWS = 100_000  # of which the quantiles and the commonest categories are found
_CELLS_PER_BLOCK = 2**22  # rows × values of the grid × classes
_PERCENTILES = rules.Rule(
    "two ascending numbers from 0 to 1",
    lambda value: np.shape(value) == (2,) and all(map(rules.number(0, 1).accepts, value)) and value[0] < value[1],
)


@with_evaluation_parameters
def partial_dependence(
    model: Any,
    X: Any,
    features: str | int | Sequence[str | int] | None = None,
    *,
    grid_resolution: int = 20,
    percentiles: tuple[float, float] = (0.05, 0.95),
    custom_values: Mapping[Any, Any] | None = None,
    pos_label: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    max_rows: int | None = 100_000,
    n_resamples: int = 1000,
    confidence_level: float = 0.95,
    random_state: int | None = 0,
) -> "PartialDependence":
    """Show how a model's mean prediction changes with a column, while the other columns stay as they are.

    For a classifier it is the mean probability or, without probabilities, the mean score. The intervals say how well
    the rows of `X` determine that mean. They do not cover the uncertainty of the fit.

    Parameters
    ----------
    $model
    $X
    features : str, int or list of them, optional
        The names or positions of the model's columns. Each gets a curve of its own. By default, all that have values.
    grid_resolution : int, default 20
        The most values on a curve: evenly spaced quantiles of a number or a time, or the commonest categories.
    percentiles : (float, float), default (0.05, 0.95)
        The first and the last of those quantiles. A column with no more values than `grid_resolution` takes them all.
    custom_values : dict, optional
        For some of the `features`, the values to use instead.
    pos_label : label, optional
        The class to show. Of two, it is by default the positive one or else the second. More get a curve each.
    $sample_weight
    $groups
    max_rows : int or None, default 100000
        A longer table is sampled at random down to about this many rows. None takes all the rows.
    $n_resamples
    $confidence_level
    $random_state

    Returns
    -------
    PartialDependence
        Has `curves`, `summary` and `plot`.

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> homes = pd.DataFrame({"rooms": [1, 3, 1, 3], "garden": [0, 0, 1, 1], "price": [100, 300, 140, 340]})
    >>> model = dmlx.DecisionTreeRegressor().fit(homes, "price")
    >>> dmlx.partial_dependence(model, homes, "rooms").curves["rooms"]["average"].to_dict()
    {1: 120.0, 3: 320.0}
    """
    rules.whole(2, MAX_GRID).check("grid_resolution", grid_resolution)
    _PERCENTILES.check("percentiles", percentiles)
    (rules.whole(1) | rules.NONE).check("max_rows", max_rows)
    resampling = Resampling(n_resamples, confidence_level, random_state)
    inputs = Inputs.to_score(X, None, sample_weight, groups)
    model = as_fitted(model, inputs).delegate()
    if not isinstance(getattr(model, "final", model), Supervised | Ranker):
        name = type(getattr(model, "final", model)).__name__
        raise DmlxError(f"partial_dependence needs a classifier, a regressor or a ranker, not a {name}.")
    output = explained_class(model, pos_label)
    names = _feature_names(model, features, "features")
    if not isinstance(custom_values, Mapping | None):
        raise ParameterError("custom_values must be a dict of each column's values.", "custom_values")
    custom = {_feature_names(model, key, "custom_values")[0]: values for key, values in (custom_values or {}).items()}
    inputs = only_needed_columns(model, inputs)

    def seconds(n_rows: int, _: int) -> float:
        return len(names) * grid_resolution * model._seconds_to_predict(n_rows)

    curves = {}
    with engine.span("partial dependence"), inputs.table.in_driver_if_short(seconds):
        if inputs.weight is not None:
            load_roles(inputs, None)  # which refuses bad weights
        table = _sample(inputs.table, max_rows, stream_key(random_state, "dependence")).cached()
        units = number_units(table, groups=inputs.groups)
        roles = Roles(None, None, inputs.weight, inputs.weight, units.column)
        draws = resampling.draws(int(units.sizes[0]))
        grid_rows = _sample(table, _GRID_ROWS, stream_key(random_state, "grid"))
        shared_model = engine.broadcast("model", model)
        categorical = [name for name in names if is_categorical(model, table.schema.field(name))]
        for name in names:
            if name in custom:
                grid = _custom_grid(name, custom[name], table.schema.field(name).type)
            else:
                grid = _grid(grid_rows.select(name).to_arrow()[0], name in categorical, grid_resolution, percentiles)
            if not len(grid):
                if features is None:
                    continue
                raise DmlxError(f"Column {name!r} has no values in X. Give some in custom_values.")
            n_curves = len(model.labels_) if output is None else 1
            size = min(block_rows(len(table.columns)), max(1, _CELLS_PER_BLOCK // (len(grid) * n_curves)))
            blocks = units.table.blocks(rows_per_block=size).map(_summands, shared_model, name, grid, output, roles)
            (sums,) = engine.compute_one(resampled_sums(blocks, draws))
            classes = model.labels_ if output is None else None
            curves[name] = _curve(sums[:, 0, 0], grid, classes, confidence_level)
        if not curves:
            raise DmlxError("None of the model's columns has a value in X.")
        return PartialDependence(curves, _response_name(model, output), len(table), categorical)


def _feature_names(model: Any, features: Any, parameter: str) -> list[str]:
    if features is None:
        return model.input_columns
    entries: list[Any] = [features] if np.isscalar(features) else list(features)
    if not entries or not all(isinstance(entry, str | int | np.integer) for entry in entries):
        message = f"{parameter} must name or number one or more columns, each for a curve of its own, not {features!r}."
        raise ParameterError(message, parameter)
    return list(dict.fromkeys(named_features(entries, model.input_columns, parameter)))


def _sample(table: Table, max_rows: int | None, key: int) -> Table:
    """Return the rows of `table`, each with the same chance, which makes about `max_rows` of them."""
    if max_rows is None or len(table) <= max_rows:
        return table
    offsets = table.source_batch_offsets()
    return table.keep_rows(_is_sampled, table.columns[:1], key, max_rows / len(table), per_source_batch=offsets)


def _is_sampled(rows: pa.Table, start: int, key: int, share: float) -> np.ndarray:
    return uniforms(key, start, start + rows.num_rows) < share


def is_categorical(model: Any, field: pa.Field) -> bool:
    has_levels = any(column.name == field.name and column.levels is not None for column in model.columns_)
    return has_levels or holds(field.type) == "text" or pa.types.is_boolean(field.type)


def _grid(column: pa.ChunkedArray, is_categorical: bool, size: int, percentiles: tuple[float, float]) -> pa.Array:
    """Return at most `size` of the column's values, in ascending order."""
    if holds(column.type) is None:
        return pa.array([])
    values = comparable(column.cast(getattr(column.type, "value_type", column.type))).drop_null()  # no dictionary
    if pa.types.is_floating(values.type):
        values = values.filter(pc.is_finite(values))
    if not len(values):
        return pa.array([])
    distinct, counts = pc.value_counts(values.sort()).flatten()
    counts = counts.to_numpy()
    if len(distinct) <= size:
        return distinct
    if is_categorical:
        return distinct.take(np.sort(np.argsort(-counts, stable=True)[:size]))
    ranks = np.linspace(*percentiles, size) * (len(values) - 1)
    return distinct.take(np.unique(np.searchsorted(counts.cumsum(), ranks, "right")))


def _custom_grid(name: str, values: Any, stored: pa.DataType) -> pa.Array:
    try:
        grid = pa.array(values, from_pandas=True) if np.ndim(values) == 1 else None
        if grid is not None and pa.types.is_temporal(stored) and not pa.types.is_null(grid.type):
            grid = grid.cast(stored) if holds(grid.type) != "numbers" else None
    except pa.ArrowException:
        grid = None
    if grid is None or not 0 < len(grid) <= MAX_GRID:
        message = f"custom_values needs a list of 1 to {MAX_GRID:,} values that the column {name!r} could hold."
        raise ParameterError(message, "custom_values")
    return grid


def _summands(block: Block, model: Any, name: str, grid: pa.Array, output: int | None, roles: Roles) -> SummandBlock:
    """Return the rows' weights, and their weighted predictions for each value of the grid and each class."""
    weights = roles.weights(block)
    weights = np.ones(block.rows.num_rows) if weights is None else weights
    rows = block.rows.select(model.input_columns)
    summands = [weights]
    for value in grid:
        changed = rows.set_column(rows.column_names.index(name), name, pa.repeat(value, len(rows)))
        scores = model._class_scores(changed).T if isinstance(model, Classifier) else [model._predict(changed)]
        summands += [weights * score for score in (scores if output is None else [scores[output]])]
    return SummandBlock(block.rows[roles.groups].to_numpy(), [Summands(summands)])


def _curve(sums: np.ndarray, grid: pa.Array, classes: pa.Array | None, level: float) -> pd.DataFrame:
    """Return a column's curve from the sums of `_summands`, (replicates, sums), of which the first is the sample's."""
    with np.errstate(invalid="ignore"):
        averages, *resampled = sums[:, 1:] / sums[:, :1]
    index = pd.Index(grid.to_pandas(date_as_object=False), name="value")
    if classes is not None:
        index = pd.MultiIndex.from_product([index, classes.to_pylist()], names=["value", "class"])
    curve = pd.DataFrame({"average": averages}, index)
    if resampled:
        curve[["low", "high"]] = [percentile(values, level) for values in np.transpose(resampled)]
    return curve


def _response_name(model: Any, output: int | None) -> str:
    if not isinstance(model, Classifier):
        return "mean prediction"
    name = "mean probability" if model.has_probabilities else "mean score"
    return name if output is None else f"{name} of {label_texts(model.labels_)[output]}"


@dataclass(frozen=True, repr=False, eq=False)
class PartialDependence(Result):
    """The result of `partial_dependence`.

    Attributes
    ----------
    curves : dict of str to DataFrame
        For each column, the `average` prediction with its interval, by value and, if there are several, by class.
    summary : DataFrame
        All the curves in one table.
    response : str
        What was averaged, such as "mean prediction".
    n_rows : int
        The number of rows that it was averaged over.
    """

    curves: dict[str, pd.DataFrame]
    response: str
    n_rows: int
    _categorical: list[str]

    @property
    def title(self) -> str:
        return f"Partial dependence: the {self.response} over {self.n_rows:,} rows"

    @property
    def summary(self) -> pd.DataFrame:
        """Each column's `average` prediction at each value, with its interval."""
        # As objects, one column's whole numbers do not become floats beside another's.
        frames = [
            curve.reset_index().astype({"value": object}).assign(column=name) for name, curve in self.curves.items()
        ]
        return pd.concat(frames).set_index(["column", *next(iter(self.curves.values())).index.names])

    def report_items(self) -> list[ChartSpec]:
        return [self._chart(name, curve) for name, curve in self.curves.items()]

    def _chart(self, name: str, curve: pd.DataFrame) -> ChartSpec:
        title = f"Partial dependence on {name}"
        if name in self._categorical:
            with_ends = curve if "low" in curve else curve.assign(low=curve["average"], high=curve["average"])
            return Intervals.of(title, self.response, with_ends, "average")
        parts = curve.groupby("class", sort=False) if curve.index.nlevels > 1 else [("", curve)]
        lines = {str(label): (_axis(part.index.get_level_values(0)), *part.to_numpy().T) for label, part in parts}
        is_duration = curve.index.get_level_values(0).dtype.kind == "m"
        return Lines(title, f"{name}, in seconds" if is_duration else name, self.response, lines)


def _axis(values: pd.Index) -> np.ndarray:
    """Return a grid's values as a chart takes them."""
    if isinstance(values, pd.DatetimeIndex):
        return values.tz_localize(None).to_numpy()
    if isinstance(values, pd.TimedeltaIndex):
        return values.total_seconds().to_numpy()
    return values.to_numpy(np.float64 if values.inferred_type == "decimal" else None)
