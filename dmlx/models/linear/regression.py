"""Linear regression: least squares or Huber's robust loss, with or without a penalty."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dmlx import rules
from dmlx.data.dataset import Dataset
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.base import Regressor
from dmlx.models.linear.estimator import POSITIVE, SOLVER, LinearModel
from dmlx.models.linear.huber import WIDTH_IN_MEDIANS, omitted_loss, robust_centre_and_scale, width_at
from dmlx.optimize.losses import Huber, Squared
from dmlx.optimize.problem import Problem, Reader

_MOST_REFITS, _SETTLED = 10, 0.8


class LinearRegression(Regressor, LinearModel):
    """Minimises the weighted mean of half the squared error, or of Huber's loss, plus alpha × penalty.

    By default that is ordinary least squares. docs/linear-models.md describes the parameters.
    """

    _rules: ClassVar[dict[str, rules.Rule]] = LinearModel._rules | {
        "loss": rules.one_of("squared_error", "huber"),
        "epsilon": POSITIVE | rules.NONE,
        "alpha": rules.number(0),
        "solver": SOLVER | rules.one_of("svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga"),
        "n_jobs": rules.N_JOBS,
    }
    loss: str
    epsilon: float | None
    alpha: float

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
        categorical_features: Any = None,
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
        is_huber = self.loss == "huber"
        problem = self._problem(data, (Huber() if is_huber else Squared()).compiled(), self.alpha)
        centre, scale = (robust_centre_and_scale if is_huber else _mean_and_deviation)(data, self.fit_intercept)
        if not scale < 1e150:
            raise DmlxError(f"The target column {data.roles.target!r} holds values too large to square. Rescale it.")
        problem = problem.with_target_scale(scale)
        reader = Reader(self.encoding_, data.roles, centre, scale)
        if is_huber:
            self._fit_huber(data, problem, reader)
        else:
            self._keep(*self._solve(data, problem, reader), problem, reader)

    def _fit_huber(self, data: Dataset, problem: Problem, reader: Reader) -> None:
        """Without `epsilon`, the width follows the median residual: fit, measure and fit again, until it settles."""
        width = self.epsilon / reader.scale if self.epsilon else WIDTH_IN_MEDIANS
        for _ in range(_MOST_REFITS):
            self.epsilon_ = self.epsilon or width * reader.scale
            problem = replace(
                problem, loss=Huber(delta=width).compiled(), omitted_loss=omitted_loss(data, reader, width)
            )
            solution, settings = self._solve(data, problem, reader)
            if self.epsilon:
                break
            suited, largest_residual = width_at(solution.point, data, problem, reader)
            if largest_residual <= min(width, suited):  # no row is on a straight arm, so a refit would change nothing
                self.epsilon_ = suited * reader.scale
                break
            if _SETTLED * width < suited < width / _SETTLED:
                break
            width = suited
        self._keep(solution, settings, problem, reader)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._scores(rows)[:, 0]

    @property
    def coef_(self) -> np.ndarray:
        """(terms,), in the columns' own units."""
        return self._coefficients()[0]

    @property
    def intercept_(self) -> float:
        return float(self.intercepts_[0])


def _mean_and_deviation(data: Dataset, is_centred: bool) -> tuple[float, float]:
    assert data.target is not None
    moments = data.target.moments
    centre = moments.mean if is_centred else 0.0
    return centre, float(np.hypot(moments.variance**0.5, moments.mean - centre)) or 1.0
