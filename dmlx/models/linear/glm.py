"""Generalized linear models for counts and amounts: Poisson, Gamma and Tweedie regression.

They minimise the weighted mean of half the deviance + alpha × penalty. A deviance of power p scales as
d(c y, c μ) = c ** (2 − p) d(y, μ). So under a log link, a row with the offset o is the same as one with the target
y / exp(o), the weight exp((2 − p) o) and no offset, and that is what the solvers get. The best constant score is taken
out in the same way, so that they start from it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dmlx import rules
from dmlx.data.dataset import Dataset, Inputs, load_roles
from dmlx.data.plan import Block
from dmlx.data.profile import ColumnProfile
from dmlx.errors import DmlxError, ParameterError
from dmlx.metrics.deviances import POWER
from dmlx.models.linear.docs import fill_linear_docstring
from dmlx.models.linear.regression import LinearRegressor
from dmlx.optimize.line_search import Solution
from dmlx.optimize.losses import Tweedie
from dmlx.optimize.problem import Problem
from dmlx.optimize.rows import RowReader
from dmlx.optimize.solvers import SolverSettings

# `l1_ratio` alone gives the penalty, and the fixed steps of the gradient methods do not suit an unbounded curvature.
_NO_PARAMETERS = ("penalty", "learning_rate", "eta0", "batch_size", "n_replicas")


@dataclass(frozen=True)
class _LogLinkReader(RowReader):
    """Folds the offsets, and `centre` as a common one, into the targets and the weights."""

    power: float = 1.0
    mean_exposure: float = 1.0  # as from `Tweedie.rate_and_mean_exposure`, by which the weights keep their sum

    def targets_and_weights(self, block: Block) -> tuple[np.ndarray, np.ndarray | None]:
        targets = self.roles.targets(block) * math.exp(-self.centre)
        weights = self.roles.weights(block)
        if self.roles.offset is None:
            return targets, weights
        offsets = self.roles.offsets(block)
        exposures = np.exp((2 - self.power) * offsets) / self.mean_exposure
        return targets * np.exp(-offsets), exposures if weights is None else exposures * weights


class GeneralizedLinearModel(LinearRegressor):
    """A linear model of a target whose variance is proportional to its mean to some `power`."""

    _rules: ClassVar[dict[str, rules.Rule]] = {
        name: rule for name, rule in LinearRegressor._rules.items() if name not in _NO_PARAMETERS
    } | {"solver": rules.one_of("auto", "newton", "newton-cholesky", "lbfgs")}
    power: float
    penalty = "l2"
    learning_rate = "adaptive"
    eta0 = None

    def __init__(
        self,
        *,
        offset: str | int | None = None,
        alpha: float = 0.0,
        l1_ratio: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        solver: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        standard_errors: bool | str = "auto",
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = False,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    @property
    def _has_log_link(self) -> bool:
        return True

    @property
    def _default_score(self) -> str:  # type: ignore[override]
        return f"d2_tweedie_score@{abs(self.power):g}"

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return D², the share of the deviance that the predictions for `X` explain, as scikit-learn does."""
        return super().score(X, y, sample_weight)

    def check_roles(self, inputs: Inputs) -> None:
        """Check the weights, and that the target is in the loss's domain."""
        super().check_roles(inputs)
        self._check_target(load_roles(inputs, "response").columns[0])

    def _check_target(self, target: ColumnProfile) -> None:
        Tweedie(float(self.power)).check_target(target)
        if self._has_log_link and target.moments.mean <= 0:
            raise DmlxError(
                f"A log link needs a target whose mean is above 0, but that of {target.column.name!r} is "
                f"{target.moments.mean:g}."
            )

    def _fit(self, data: Dataset) -> None:
        assert data.target is not None
        self._check_target(data.target)
        if not self._has_log_link:
            self._fit_least_squares(data)
            return
        loss = Tweedie(float(self.power))
        problem, plan = self._problem(data, loss.compiled(), self.alpha)
        rate, mean_exposure = loss.rate_and_mean_exposure(data)
        centre = math.log(rate) if self.fit_intercept and rate > 0 else 0.0
        unit = mean_exposure * math.exp((2 - loss.power) * centre)
        problem = replace(problem, l1=problem.l1 / unit, l2=problem.l2 / unit, loss_unit=unit)
        reader = _LogLinkReader(
            self.encoding_, data.roles, centre, 1.0, plan.sparse_columns, plan.texts, loss.power, mean_exposure
        )
        self._keep(*self._solve(data, problem, reader), problem, plan, reader)

    def _solve(self, data: Dataset, problem: Problem, reader: RowReader) -> tuple[Solution, SolverSettings]:
        """Without a penalty, the effect of each category's first level goes into the intercept."""
        solution, settings = super()._solve(data, problem, reader)
        point = solution.point.copy()
        for terms in [] if self.alpha else problem.redundant_levels:
            point[0, 0] += point[0, terms[0]]
            point[0, terms] -= point[0, terms[0]]
        return solution._replace(point=point), settings

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return Tweedie().outputs(self._scores(rows)) if self._has_log_link else super()._predict(rows)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self._has_log_link
        return tags


@fill_linear_docstring
class PoissonRegressor(GeneralizedLinearModel):
    """Poisson regression with a log link, for counts and rates of at least 0.

    It minimises the weighted mean of half the Poisson deviance + alpha × penalty, by default without a penalty.

    Parameters
    ----------
    $offset
    $glm_parameters
    $standard_errors
    $categorical_features
    $glm_features
    $n_jobs
    $random_state

    Attributes
    ----------
    $glm_coefficients
    $terms
    $inference
    $solver_record

    Examples
    --------
    >>> import dmlx
    >>> claims = dmlx.as_table({"area": ["city", "city", "town"], "years": [1.0, 3.0, 2.0], "n": [2, 6, 1]})
    >>> claims = claims.assign(log_years="ln(years)").drop("years")
    >>> model = dmlx.PoissonRegressor(offset="log_years").fit(claims, "n")
    >>> model.predict({"area": "town", "log_years": 0.0}).round(2).tolist()
    [0.5]
    """

    power = 1.0


@fill_linear_docstring
class GammaRegressor(GeneralizedLinearModel):
    """Gamma regression with a log link, for amounts above 0 whose noise grows in proportion to them.

    It minimises the weighted mean of half the Gamma deviance + alpha × penalty, by default without a penalty.

    Parameters
    ----------
    $offset
    $glm_parameters
    $standard_errors
    $categorical_features
    $glm_features
    $n_jobs
    $random_state

    Attributes
    ----------
    $glm_coefficients
    $terms
    $inference
    $solver_record

    Examples
    --------
    >>> import dmlx
    >>> model = dmlx.GammaRegressor().fit([[0.0], [1.0], [2.0]], [10.0, 20.0, 40.0])
    >>> model.predict([[3.0]]).round().tolist()
    [80.0]
    """

    power = 2.0
    _has_dispersion = True


@fill_linear_docstring
class TweedieRegressor(GeneralizedLinearModel):
    """Tweedie regression, for amounts that are often exactly 0, such as a policy's total claims.

    It minimises the weighted mean of half the Tweedie deviance + alpha × penalty, by default without a penalty.

    Parameters
    ----------
    power : float, default 1.5
        The power of the mean to which the variance is proportional: 0 (normal), 1 (Poisson, with an estimated
        dispersion), between 1 and 2 (zeros and amounts), 2 (Gamma), or more. scikit-learn's default is 0.
    link : {"auto", "log", "identity"}, default "auto"
        "auto" is the identity for the power 0, and otherwise the logarithm. The identity needs the power 0.
    $offset
    $glm_parameters
    $standard_errors
    $categorical_features
    $glm_features
    $n_jobs
    $random_state

    Attributes
    ----------
    $glm_coefficients
    $terms
    $inference
    $solver_record

    Examples
    --------
    >>> import dmlx
    >>> model = dmlx.TweedieRegressor().fit([[0.0], [0.0], [1.0], [1.0]], [0.0, 10.0, 0.0, 30.0])
    >>> model.predict([[0.0], [1.0]]).round().tolist()
    [5.0, 15.0]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = GeneralizedLinearModel._rules | {
        "power": POWER,
        "link": rules.one_of("auto", "log", "identity"),
    }
    _has_dispersion = True
    link: str

    def __init__(
        self,
        *,
        power: float = 1.5,
        link: str = "auto",
        offset: str | int | None = None,
        alpha: float = 0.0,
        l1_ratio: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        solver: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        standard_errors: bool | str = "auto",
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = False,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def check_params(self) -> None:
        super().check_params()
        if self.link == "identity" and self.power:
            raise ParameterError(f"link='identity' needs power=0, not {self.power}. Use 'log'.", "link")

    @property
    def _has_log_link(self) -> bool:
        return self.link == "log" or (self.link == "auto" and self.power != 0)
