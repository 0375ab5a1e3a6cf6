"""Linear regression: least squares or Huber's robust loss, with or without a penalty."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dmlx import engine, rules
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.base import Regressor
from dmlx.models.dataset import Dataset
from dmlx.models.linear.estimator import POSITIVE, LinearModel
from dmlx.models.linear.losses import HUBER, SQUARED, Loss
from dmlx.models.linear.objective import chunk_scores
from dmlx.models.linear.problem import Design, Problem, Reader, Rows, chunks, read_rows
from dmlx.models.linear.search import Solution
from dmlx.models.linear.solving import Settings

# 1.345 standard deviations keep 95 % of least squares' efficiency on normal noise, whose median size is 0.6745.
_WIDTH_IN_MEDIANS = 1.345 / 0.6745
_MOST_REFITS, _SETTLED = 10, 0.8
_SIZES = 2.0 ** np.arange(-30, 10, 1 / 16)  # of residuals, in the target's standard deviations


class LinearRegression(Regressor, LinearModel):
    """Minimises the weighted mean of half the squared error, or of Huber's loss, plus alpha × penalty.

    By default that is ordinary least squares. docs/linear-models.md describes the parameters.
    """

    _rules: ClassVar[dict[str, rules.Rule]] = LinearModel._rules | {
        "loss": rules.one_of("squared_error", "huber"),
        "epsilon": POSITIVE | rules.NONE,
        "alpha": rules.number(0),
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
        random_state: int = 0,
    ) -> None:
        self._set_arguments(locals())

    def check_params(self) -> None:
        super().check_params()
        if self.epsilon is not None and self.loss != "huber":
            raise ParameterError("epsilon needs loss='huber'.", "epsilon")
        if self.alpha and self.penalty is None:
            raise ParameterError("alpha is the strength of a penalty, but penalty is None.", "alpha")

    def _fit(self, data: Dataset) -> None:
        assert data.target is not None
        moments = data.target.moments
        centre = moments.mean if self.fit_intercept else 0.0
        scale = float(np.hypot(moments.variance**0.5, moments.mean - centre)) or 1.0
        if not scale < 1e150:
            raise DmlxError(f"The target column {data.roles.target!r} holds values too large to square. Rescale it.")
        problem = self._problem(data, Loss(SQUARED), self.alpha, scale)
        reader = Reader(self.encoding_, data.roles, centre, scale)
        found = (self._solve_huber if self.loss == "huber" else self._solve)(data, problem, reader)
        self._keep(*found, problem, reader)

    def _solve_huber(self, data: Dataset, problem: Problem, reader: Reader) -> tuple[Solution, Settings]:
        """Without `epsilon`, the width follows the median residual: fit, measure and fit again, until it settles."""

        def width_at(point: np.ndarray) -> float:
            counts = data.blocks().map(read_rows, reader).map(_count_residuals, problem.design, point)
            below = np.cumsum(engine.compute_one(counts.reduce("linear-residuals", engine.add)))
            return float(_WIDTH_IN_MEDIANS * _SIZES[np.searchsorted(below, below[-1] / 2)])

        width = self.epsilon / reader.scale if self.epsilon else width_at(problem.origin())
        for _ in range(_MOST_REFITS):
            self.epsilon_ = self.epsilon or width * reader.scale
            solution, settings = self._solve(data, replace(problem, loss=Loss(HUBER, 1, width)), reader)
            if self.epsilon or (narrower := width_at(solution.point)) > _SETTLED * width:
                break
            width = narrower
        return solution, settings

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._scores(rows)[:, 0]

    @property
    def coef_(self) -> np.ndarray:
        """(terms,), in the columns' own units."""
        return self._coefficients()[0]

    @property
    def intercept_(self) -> float:
        return float(self.intercepts_[0])


def _count_residuals(rows: Rows, design: Design, point: np.ndarray) -> np.ndarray:
    """The weight of the rows whose residual rounds up to each of `_SIZES`."""
    counts = np.zeros(len(_SIZES))
    for chunk in chunks(rows, design):
        places = np.searchsorted(_SIZES[:-1], np.abs(chunk_scores(chunk, point)[:, 0] - chunk.targets))
        counts += np.bincount(places, chunk.weights if len(chunk.weights) else None, len(_SIZES))
    return counts
