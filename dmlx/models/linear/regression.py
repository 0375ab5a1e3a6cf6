"""Linear regression: least squares or Huber's robust loss, with or without a penalty.

The solvers see a centred target of unit size. Huber's loss takes further passes: for the target's median and median
distance, since the mean and the variance follow a single huge target, and for the loss's width after each solve.
"""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dmlx import engine, rules
from dmlx.data.columns import Column
from dmlx.data.dataset import Dataset
from dmlx.data.plan import Block
from dmlx.data.quantiles import middle_values
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.base import Regressor
from dmlx.models.features.offset import OFFSET
from dmlx.models.linear.docs import fill_linear_docstring
from dmlx.models.linear.estimator import POSITIVE, SOLVER
from dmlx.models.linear.likelihood import LikelihoodModel
from dmlx.models.linear.terms import TermPlan, problem_blocks
from dmlx.optimize.gradients import residuals_at
from dmlx.optimize.losses import Huber, Squared, far_target
from dmlx.optimize.path import SolutionPath
from dmlx.optimize.problem import Design, Problem
from dmlx.optimize.rows import ProblemRows, RowReader

_MAX_REFITS = 10
_SETTLED = 0.8  # Huber's width has settled once a refit changes it by less than this factor
# 1.345 standard deviations keep 95 % of least squares' efficiency on normal noise, whose median size is 0.6745.
_WIDTH_IN_MEDIANS = 1.345 / 0.6745
_RESIDUAL_SIZES = 2.0 ** np.arange(-30, 10, 1 / 16)  # the edges of a histogram, in units of the target's scale


class LinearRegressor(Regressor, LikelihoodModel):
    """A linear model that minimises the weighted mean loss + alpha × penalty."""

    _rules: ClassVar[dict[str, rules.Rule]] = LikelihoodModel._rules | {
        "alpha": rules.number(0),
        "offset": OFFSET,
        "n_jobs": rules.N_JOBS,
    }
    _strength_parameter = "alpha"
    alpha: float

    def _fit_least_squares(self, data: Dataset) -> None:
        problem, plan = self._problem(data, Squared().compiled(), self.alpha)
        problem, reader = self._with_unit_target(data, problem, plan, *mean_and_deviation(data, self.fit_intercept))
        self._keep(*self._solve(data, problem, reader), problem, plan, reader)

    def _with_unit_target(
        self, data: Dataset, problem: Problem, plan: TermPlan, centre: float, scale: float
    ) -> tuple[Problem, RowReader]:
        require_squarable(data, scale)
        reader = RowReader(self.encoding_, data.roles, centre, scale, plan.sparse_columns, plan.texts)
        return problem.with_target_scale(scale), reader

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._scores(rows)[:, 0]

    @property
    def coef_(self) -> np.ndarray:
        """The coefficient of each term, in the columns' own units."""
        return self._coefficients()[0]

    @property
    def intercept_(self) -> float:
        """The raw score where all terms are 0."""
        return float(self.intercepts_[0])


@fill_linear_docstring
class LinearRegression(LinearRegressor):
    """Linear regression: least squares, ridge, the lasso, the elastic net or Huber's robust regression.

    It minimises the weighted mean loss + alpha × penalty, which by default is ordinary least squares. Missing numbers
    count as their column's mean, and each level of a categorical column has a coefficient. The solver names "svd",
    "cholesky", "lsqr", "sparse_cg", "sag" and "saga" of scikit-learn mean "auto".

    Parameters
    ----------
    loss : {"squared_error", "huber"}, default "squared_error"
        Half the squared error, or Huber's loss, which grows only linearly for outliers.
    epsilon : float, optional
        The residual at which Huber's loss turns linear, in the target's units. By default the model is refitted until
        that settles near twice the median absolute residual.
    $penalty
    alpha : float, default 0.0
        The strength of the penalty. scikit-learn's ``Ridge(alpha=a)`` corresponds to a divided by the total weight.
    $l1_ratio
    $fit_intercept
    $standardize
    $offset
    $standard_errors
    $categorical_features
    $generated_features
    $solver
    $max_iter
    $tol_and_steps
    $n_jobs
    $random_state

    Attributes
    ----------
    coef_ : ndarray of shape (n_terms,)
        The coefficients, in the columns' own units.
    intercept_ : float
        The intercept.
    $terms
    $inference
    epsilon_ : float
        Only for Huber's loss: the residual at which it turns linear.
    $solver_record

    Examples
    --------
    >>> import dmlx
    >>> model = dmlx.LinearRegression().fit([[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0])
    >>> model.coef_.round(2).tolist(), round(model.intercept_, 2)
    ([2.0], 1.0)
    """

    _rules: ClassVar[dict[str, rules.Rule]] = LinearRegressor._rules | {
        "loss": rules.one_of("squared_error", "huber"),
        "epsilon": POSITIVE | rules.NONE,
        "solver": SOLVER | rules.one_of("svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga"),
    }
    _has_dispersion = True
    _uses_t = True
    loss: str
    epsilon: float | None

    def __init__(
        self,
        *,
        loss: str = "squared_error",
        epsilon: float | None = None,
        penalty: str | None = "l2",
        alpha: float = 0.0,
        l1_ratio: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = True,
        offset: str | int | None = None,
        standard_errors: bool | str = "auto",
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = True,
        solver: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        learning_rate: str = "adaptive",
        eta0: float | None = None,
        batch_size: int = 32,
        n_replicas: int = 8,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def check_params(self) -> None:
        super().check_params()
        if self.epsilon is not None and self.loss != "huber":
            raise ParameterError("epsilon needs loss='huber'.", "epsilon")
        if self.alpha and self.penalty is None:
            raise ParameterError("alpha is the strength of a penalty, but penalty is None.", "alpha")

    def _fit(self, data: Dataset) -> None:
        if self.loss == "huber":
            self._fit_huber(data)
        else:
            self._fit_least_squares(data)

    def _fit_huber(self, data: Dataset) -> None:
        """Solve once or, without `epsilon`, refit until the width agrees with the median residual."""
        problem, plan = self._problem(data, Huber().compiled(), self.alpha)
        centre, scale = _robust_centre_and_scale(data, self.fit_intercept)
        problem, reader = self._with_unit_target(data, problem, plan, centre, scale)
        width = self.epsilon / reader.scale if self.epsilon else _WIDTH_IN_MEDIANS
        if self.epsilon is None:
            self._path = self._path or SolutionPath()  # each refit starts from the last, on the same cached rows
        for _ in range(_MAX_REFITS):
            self.epsilon_ = self.epsilon or width * reader.scale
            loss = Huber(delta=width).compiled()
            problem = replace(problem, loss=loss, omitted_loss=_omitted_loss(data, reader, width))
            solution, settings = self._solve(data, problem, reader)
            if self.epsilon:
                break
            rows = (self._path and self._path.rows) or problem_blocks(data, problem, reader)
            next_width, largest_residual = _width_at(solution.point, rows, problem)
            if largest_residual <= min(width, next_width):
                # No row is in a linear tail, so a refit would change nothing.
                self.epsilon_ = next_width * reader.scale
                break
            if _SETTLED * width < next_width < width / _SETTLED:
                break
            width = next_width
        self._keep(solution, settings, problem, plan, reader)


def require_squarable(data: Dataset, scale: float) -> None:
    """Refuse a target whose spread, `scale`, would overflow a sum of squares."""
    if not scale < 1e150:
        raise DmlxError(f"The target column {data.roles.target!r} holds values too large to square. Rescale it.")


def mean_and_deviation(data: Dataset, is_centred: bool) -> tuple[float, float]:
    """Return the target's mean, or 0, and its root-mean-square distance from that."""
    assert data.target is not None
    moments = data.target.moments
    centre = moments.mean if is_centred else 0.0
    return centre, float(np.hypot(moments.variance**0.5, moments.mean - centre)) or 1.0


def _robust_centre_and_scale(data: Dataset, is_centred: bool) -> tuple[float, float]:
    """Return the target's weighted median, or 0, and the median distance from that of the targets that differ."""
    assert data.target is not None
    target = str(data.roles.target)
    moments = data.target.moments
    centre = _median(data.table, target, data.roles.weight) if is_centred else 0.0
    if moments.low == moments.high == centre:
        return centre, 1.0
    name = data.table.unused_name("distance")
    table = data.table.derive([(name, pa.float64())], _distances, [target], target, centre)
    return centre, _median(table, name, data.roles.weight)


def _median(table: Table, name: str, weight: str | None) -> float:
    return float(middle_values(table, [Column(name, "numbers")], weight)[name][0])


def _distances(rows: pa.Table, target: str, centre: float) -> list[np.ndarray]:
    distances = np.abs(Column(target, "numbers").numbers(rows).astype(np.float64) - centre)
    return [np.where(distances > 0, distances, np.nan)]


def _omitted_loss(data: Dataset, reader: RowReader, width: float) -> float:
    """Return the constant that Huber's loss leaves out of the objective. It takes a pass only if a target is far."""
    assert data.target is not None
    moments = data.target.moments
    far = far_target.py_func(width)  # type: ignore[attr-defined]
    if max(moments.high - reader.centre, reader.centre - moments.low) <= far * reader.scale:
        return 0.0
    names = [name for name in (data.roles.target, data.roles.weight) if name is not None]
    sums = data.table.blocks(names).map(_sum_excess, reader, far)
    return width * engine.compute_one(sums.reduce("linear-far-targets", engine.add)) / data.weights.total


def _sum_excess(block: Block, reader: RowReader, far: float) -> float:
    _, targets, weights = reader.weighted_rows(block)
    excess = np.maximum(np.abs(targets) - far, 0)
    with np.errstate(over="ignore"):
        return float((excess * weights if len(weights) else excess).sum())


def _width_at(point: np.ndarray, rows: engine.Blocks, problem: Problem) -> tuple[float, float]:
    """Return the width that suits the median residual at `point`, and a bound on the largest residual.

    Rows of huge weight are fitted exactly and say nothing of the noise, so where they dominate every row counts once.
    """
    reduction = engine.Reduction("linear-residuals", _count_residuals)
    totals = rows.aggregate(reduction, problem.design, point, problem.weight_ratio == 1)
    cumulative = np.cumsum(totals)
    median = _RESIDUAL_SIZES[np.searchsorted(cumulative, cumulative[-1] / 2)]
    largest = np.inf if totals[-1] else _RESIDUAL_SIZES[np.flatnonzero(totals)[-1]]
    return float(_WIDTH_IN_MEDIANS * median), float(largest)


def _count_residuals(rows: ProblemRows, design: Design, point: np.ndarray, is_weighted: bool) -> np.ndarray:
    """Return the weight of the rows whose residual rounds up to each of `_RESIDUAL_SIZES`."""
    residuals = np.abs(residuals_at(rows, point, design))
    weights = rows.weights if is_weighted and len(rows.weights) else None
    sizes = np.searchsorted(_RESIDUAL_SIZES[:-1], residuals)
    return np.bincount(sizes, weights, len(_RESIDUAL_SIZES)).astype(np.float64)
