"""Prediction intervals around any regressor, by conformal prediction with normalised residuals.

An interval is ŷ(x) ± q·s(x). The scale s is a small boosting model of the size of the out-of-fold residuals, and q is a
quantile of |y − ŷ(x)| / s(x), in which both ŷ and s come from models that did not see the row. The fit costs that of
the regressor on each fold and on all the rows, four small boosting fits, and about two passes for the quantile.
"""

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dmlx import engine, rules
from dmlx.data.columns import Column
from dmlx.data.dataset import Inputs
from dmlx.data.plan import Block
from dmlx.data.quantiles import lower_quantile
from dmlx.data.roles import finite_numbers, weights_of
from dmlx.decisions.base import WrapperCV, fill_wrapper_docstring
from dmlx.errors import DmlxError
from dmlx.metrics.catalogue import Scored
from dmlx.models.base import Regressor
from dmlx.models.ensemble.out_of_fold import FoldedInputs, fit_copy
from dmlx.models.inference import per_row
from dmlx.models.trees.boosting import GradientBoostingRegressor
from dmlx.plots.specs import ChartSpec, Facts
from dmlx.sampling.sampling_units import number_units

_MIN_ROWS_TO_ADAPT = 100
_MAX_SCALE_FEATURES = 500  # with more, the scale follows from the prediction alone
_SCALE_FOLDS = 3
_LEAST_SCALE = 0.05  # as a share of the mean residual, so that no ratio divides by nearly 0
_ROUNDING = 1e-9  # a residual that equals the quantile must stay inside


@fill_wrapper_docstring
class ConformalRegressor(Regressor, WrapperCV):
    """A regressor with an interval around each prediction, which is wider where errors tend to be larger.

    Over rows like the training rows, the intervals hold about `confidence_level` of the targets. That is a statement
    about all the rows together, and not about each kind of row.

    Parameters
    ----------
    estimator : regressor
        Any regressor, Pipeline or search. A copy is fitted, unless it is in scikit-learn's `FrozenEstimator`.
    confidence_level : float, default 0.9
        The share of the targets that the intervals should hold. At 0.9 it takes at least 9 held-out rows.
    adaptive : bool, default True
        Whether widths depend on the row. They never do with fewer than 100 held-out rows or only one held-out group.
    $cv
    $n_jobs
    $random_state

    Attributes
    ----------
    $estimator_
    scale_model_ : GradientBoostingRegressor or None
        The model of an error's relative size, from the features and the prediction.
    quantile_ : float
        Half of an interval's width, where that relative size is 1.
    lowest_ : float
        0 if a hundred or more held-out targets are never negative, and otherwise −∞. An interval goes below this only
        as far as its prediction does.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(50)], [row + (-1) ** row for row in range(50)]
    >>> model = dmlx.ConformalRegressor(dmlx.LinearRegression(), confidence_level=0.8).fit(X, y)
    >>> model.predict_interval([[20]]).round().tolist()
    [[19.0, 21.0]]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = WrapperCV._rules | {
        "confidence_level": rules.number(0, 1, strict=True),
        "adaptive": rules.BOOLEAN,
    }
    confidence_level: float
    adaptive: bool
    scale_model_: GradientBoostingRegressor | None
    prediction_name_: str  # the scale model's name for the prediction
    quantile_: float
    lowest_: float

    def __init__(
        self,
        estimator: Any = None,
        confidence_level: float = 0.9,
        *,
        adaptive: bool = True,
        cv: Any = None,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    @property
    def has_intervals(self) -> bool:
        """Whether the model has `predict_interval`."""
        return True

    def predict_interval(self, X: Any) -> Any:
        """Predict an interval for the target of each row of `X`.

        Parameters
        ----------
        X : table
            The rows, as for `predict`.

        Returns
        -------
        array of shape (n_rows, 2)
            The low and the high end. It is a NumPy array for in-memory `X`, and otherwise a lazy Dask array.
        """
        return per_row(self, "_intervals", X)

    def _fit_inputs(self, inputs: Inputs) -> None:
        self.check_roles(inputs)
        self._quantile_level(len(inputs.table))  # which refuses too few rows before any fit
        scores_of = self._fit_and_hold_out(inputs)
        target = str(inputs.target)
        residuals = scores_of(["residual", "prediction"], _residuals, target, keeps_features=self.adaptive)
        residual, self.prediction_name_ = residuals.table.columns[:2]
        features = [column.name for column in self._scale_columns]
        table = residuals.table.select([residual, self.prediction_name_, *features, *residuals.role_columns]).cached()
        residuals = replace(residuals, table=table)
        n_rows, mean_residual, n_negative = _summarise(residuals, residual)
        self.lowest_ = 0.0 if n_rows >= _MIN_ROWS_TO_ADAPT and not n_negative else -math.inf
        self.scale_model_ = None
        can_adapt = self.adaptive and n_rows >= _MIN_ROWS_TO_ADAPT and mean_residual > 0
        if can_adapt and (n_folds := self._n_scale_folds(residuals)) > 1:
            with engine.span("interval widths"):
                residuals = self._fit_scale(residuals, mean_residual, n_rows, n_folds)
            residual = residuals.table.columns[0]
            n_rows, *_ = _summarise(residuals, residual)  # folds in time never hold out the earliest rows
        quantile = lower_quantile(residuals.table, residual, residuals.weight, self._quantile_level(n_rows))
        self.quantile_ = quantile * (1 + _ROUNDING)

    def _quantile_level(self, n_rows: float) -> float:
        """Return k / n, where a new residual is at most the k-th smallest of n with a chance of `confidence_level`."""
        n_rows = round(n_rows)
        rank = math.ceil((n_rows + 1) * self.confidence_level - _ROUNDING)
        if rank > n_rows:
            n_needed = math.ceil(self.confidence_level / (1 - self.confidence_level) - _ROUNDING)
            raise DmlxError(
                f"confidence_level={self.confidence_level} needs at least {n_needed:,} held-out rows, but there are "
                f"{n_rows:,} (n_samples={n_rows}, where uneven weights count for less). Lower it, or use more rows."
            )
        return rank / n_rows

    @property
    def _scale_columns(self) -> list[Column]:
        """The features of the scale model, beside the prediction."""
        columns = [column for column in self.columns_ if column.holds != "nested values"]
        return columns if self.adaptive and len(columns) <= _MAX_SCALE_FEATURES else []

    def _fit_scale(self, residuals: Inputs, mean_residual: float, n_rows: float, n_folds: int) -> Inputs:
        """Fit the scale model, and return each residual divided by its out-of-fold scale."""
        residual = residuals.table.columns[0]
        table = residuals.table.derive([(residual, pa.float64())], _relative_sizes, [residual], mean_residual)
        sizes = replace(residuals, table=table, target=residual)
        if residuals.target not in sizes.role_columns:
            sizes = replace(sizes, table=table.drop(str(residuals.target)))
        model = GradientBoostingRegressor(
            min(100, max(10, round(n_rows / 60))),  # on few rows, more rounds would fit noise and widen the intervals
            loss="poisson",  # its predictions are positive, and its trees multiply
            learning_rate=0.1,
            max_depth=4,
            min_samples_leaf=max(20, round(math.sqrt(n_rows))),
            categorical_features=[column.name for column in self._scale_columns if column.levels is not None],
            random_state=self.random_state,
        )
        folds = FoldedInputs.of(sizes, n_folds, self.random_state, by_class=False)
        self.scale_model_ = engine.checkpointed(lambda: fit_copy(model, sizes), "scale")
        return folds.scores(folds.fit([model]), ["ratio"], _ratios, residual, mean_residual)

    def _n_scale_folds(self, residuals: Inputs) -> int:
        """Return the number of the scale model's folds, which is 1 if the held-out rows are all of one group."""
        n_folds = max(2, min(_SCALE_FOLDS, self._n_folds))
        if residuals.groups is None or residuals.in_time:
            return n_folds
        return min(n_folds, int(number_units(residuals.table, groups=residuals.groups).sizes[0]))

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self.estimator_._predict(rows)

    def _intervals(self, rows: pa.Table) -> np.ndarray:
        return np.column_stack(self._outputs(rows)[1:])

    def _output_fields(self, classes: pa.Array | None = None) -> list[tuple[str, pa.DataType]]:
        return [(name, pa.float64()) for name in ("prediction", "low", "high")]

    def _outputs(self, rows: pa.Table, classes: pa.Array | None = None) -> list[Any]:
        predicted = self._predict(rows)
        half_widths: Any = self.quantile_
        if self.scale_model_ is not None:
            features = rows.select(self.input_columns).append_column(self.prediction_name_, pa.array(predicted))
            half_widths = self.quantile_ * self.scale_model_._predict(features)
        low = np.maximum(predicted - half_widths, np.minimum(predicted, self.lowest_))
        return [predicted, low, predicted + half_widths]

    def _scored(self, block: Block, roles: Any) -> Scored:
        predicted, *ends = self._outputs(block.rows)
        return Scored(roles.targets(block), predicted, None, roles.weights(block), intervals=np.column_stack(ends))

    def report_items(self) -> list[ChartSpec]:
        """Return how the intervals are made, and the charts and tables of the inner model."""
        widths = "all the same" if self.scale_model_ is None else "adapted to each row"
        facts = {"confidence level": self.confidence_level, "widths": widths}
        return [Facts("Prediction intervals", facts), *super().report_items()]

    def _check_state(self) -> None:
        super()._check_state()
        needed = [] if self.scale_model_ is None else self.scale_model_.input_columns
        if not (
            {self.prediction_name_, *self.input_columns}.issuperset(needed) and self.lowest_ <= 0 <= self.quantile_
        ):
            raise ValueError("its intervals are malformed")


def _residuals(models: list[Any], rows: pa.Table, target: str) -> np.ndarray:
    """Return the size of each row's error, and its prediction."""
    predicted = models[0]._predict(rows)
    if not np.isfinite(predicted).all():
        raise DmlxError("The estimator predicts an infinite or missing value for a held-out row.")
    return np.column_stack([np.abs(finite_numbers(Block(0, rows), target, "target") - predicted), predicted])


def _relative_sizes(rows: pa.Table, mean_residual: float) -> list[np.ndarray]:
    return [rows.column(0).to_numpy() / mean_residual + _LEAST_SCALE]


def _ratios(models: list[Any], rows: pa.Table, size: str, mean_residual: float) -> np.ndarray:
    residuals = np.maximum(rows[size].to_numpy() - _LEAST_SCALE, 0) * mean_residual
    return (residuals / models[0]._predict(rows))[:, None]


def _summarise(residuals: Inputs, column: str) -> tuple[float, float, float]:
    """Return Kish's effective number of rows, the mean of `column`, and the weight of the negative targets."""
    blocks = residuals.table.blocks(list(dict.fromkeys([column, *residuals.role_columns])))
    sums = blocks.aggregate(engine.Reduction("residual-sums", _sums), column, residuals.target, residuals.weight)
    weight, squared_weights, total, negative = sums.tolist()
    return (weight / squared_weights * weight, total / weight, negative) if weight else (0.0, 0.0, 0.0)


def _sums(block: Block, column: str, target: str, weight: str | None) -> np.ndarray:
    weights = weights_of(block, weight)
    weights = np.ones(len(block.rows)) if weights is None else weights
    parts = (1, weights, block.rows[column].to_numpy(), finite_numbers(block, target, "target") < 0)
    return np.array([(weights * part).sum() for part in parts])
