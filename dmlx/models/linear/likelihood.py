"""The linear models that maximise a likelihood, and so have standard errors when they have no penalty."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from dmlx import rules
from dmlx.data.dataset import Dataset
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.linear.estimator import LinearModel
from dmlx.models.linear.standard_errors import CoefficientEstimates, TermLayout, estimate_coefficients
from dmlx.models.linear.terms import TermPlan
from dmlx.optimize.line_search import Solution
from dmlx.optimize.losses import HUBER, CompiledLoss
from dmlx.optimize.problem import Problem
from dmlx.optimize.rows import RowReader
from dmlx.optimize.solvers import STOCHASTIC, SolverSettings

_MAX_COEFFICIENTS = 5000
_MAX_AUTO_COEFFICIENTS = 1000
_MAX_AUTO_DENSE = 300  # numeric columns, times the classes if those are many. With more, solvers avoid a Hessian
_MIN_WEIGHT_RATIO = 1e-6  # below this, the rows of huge weight round the others out of the information


class NoStandardErrors(DmlxError, AttributeError):
    """The fit computed no standard errors."""


class LikelihoodModel(LinearModel):
    """A linear model that may have standard errors."""

    _rules: ClassVar[dict[str, rules.Rule]] = LinearModel._rules | {
        "standard_errors": rules.BOOLEAN | rules.one_of("auto")
    }
    standard_errors: bool | str
    estimates_: CoefficientEstimates  # only with standard errors

    _has_dispersion: ClassVar[bool] = False  # whether it is estimated, and not 1
    _uses_t: ClassVar[bool] = False  # whether intervals come from Student's t

    def _problem(self, data: Dataset, loss: CompiledLoss, strength: float) -> tuple[Problem, TermPlan]:
        problem, plan = super()._problem(data, loss, strength)
        if self.standard_errors == "auto":
            is_small = problem.n_terms * loss.n_scores <= _MAX_AUTO_COEFFICIENTS
            is_cheap = is_small and problem.n_dense * loss.n_scores <= _MAX_AUTO_DENSE + 1
            is_wanted = is_cheap and not self._shares_profile and not self._obstacle(problem)
        elif (is_wanted := bool(self.standard_errors)) and (obstacle := self._obstacle(problem)):
            raise ParameterError(f"Standard errors cannot be computed {obstacle}.", "standard_errors")
        return replace(problem, wants_information=is_wanted), plan

    def _obstacle(self, problem: Problem) -> str | None:
        """Return what keeps the problem from having standard errors, if anything does."""
        obstacles = {
            "with a penalty": problem.has_l1 or problem.l2.any(),
            "with free text, whose terms always have a penalty": problem.n_text_terms,
            "for Huber's loss": problem.loss.kind == HUBER,
            "with class_weight": getattr(self, "class_weight", None) is not None,
            f"by solver={self.solver!r}, which is not exact": self.solver in ("gd", *STOCHASTIC),
            "where a few rows have nearly all the weight": problem.weight_ratio < _MIN_WEIGHT_RATIO,
            f"for over {_MAX_COEFFICIENTS:,} coefficients": problem.n_terms * problem.loss.n_scores > _MAX_COEFFICIENTS,
        }
        return next((words for words, applies in obstacles.items() if applies), None)

    def _keep(
        self, solution: Solution, settings: SolverSettings, problem: Problem, plan: TermPlan, reader: RowReader
    ) -> None:
        super()._keep(solution, settings, problem, plan, reader)
        if solution.information is None:
            return
        n_ordered = len(plan.order)
        by_encoding = np.append(np.argsort(plan.order), np.arange(n_ordered, problem.n_terms - 1))
        factors = np.ones(problem.n_terms)
        factors[1 : 1 + n_ordered] = 1 / self.encoding_.scales[plan.order]
        at_origin = np.append(1.0, np.zeros(problem.n_terms - 1))
        at_origin[1 : 1 + n_ordered] = plan.shifts - self.encoding_.centres[plan.order] * factors[1 : 1 + n_ordered]
        # Without an intercept, the levels of the first category take its place.
        categories = self._complete_levels()[0 if self.fit_intercept else 1 :]
        order = np.append(0, 1 + by_encoding[self._term_order()])
        layout = TermLayout(order, factors * reader.scale, at_origin * reader.scale, categories)
        arguments = (solution.information, problem, layout, self._has_dispersion, self._uses_t)
        self.estimates_ = estimate_coefficients(solution.point, *arguments)
        self.estimates_.estimates[:, 0] += reader.centre

    @property
    def _estimates(self) -> CoefficientEstimates:
        check_is_fitted(self)
        if "estimates_" not in vars(self):
            raise NoStandardErrors(
                f"This {type(self).__name__} has no standard errors. They need a fit without a penalty that has "
                "converged. Fit it with standard_errors=True, which computes them or says what prevents that."
            )
        return self.estimates_

    def coefficient_table(self, confidence_level: float = 0.95) -> pd.DataFrame:
        """Return the estimates of an unpenalised model, with their standard errors, intervals and p-values.

        A level is compared with its category's first level, whose estimate is 0. A term that earlier ones determine
        gets NaN. Three or more classes are each compared with the first.

        Parameters
        ----------
        confidence_level : float, default 0.95
            The chance that an interval holds the true coefficient.

        Returns
        -------
        DataFrame
            The columns estimate, std_error, low, high and p_value, by term or by class and term.

        Examples
        --------
        >>> import dmlx
        >>> model = dmlx.LinearRegression().fit({"x": [0, 1, 2, 3]}, [1.0, 3.0, 4.0, 7.0])
        >>> model.coefficient_table().loc["x", ["estimate", "std_error"]].round(2).tolist()
        [1.9, 0.26]
        """
        rules.number(0, 1, strict=True).check("confidence_level", confidence_level)
        estimates = self._estimates
        index = super().summary.index
        if len(self._score_names) > 1:
            index = pd.MultiIndex.from_product([self._score_names[1:], index], names=["class", "term"])
        return estimates.frame(index, confidence_level)

    @property
    def summary(self) -> pd.DataFrame:
        """The intercept and each term's coefficient, beside the `coefficient_table` if the model has one score."""
        if "estimates_" not in vars(self) or len(self._score_names) > 1:
            return super().summary
        return pd.concat([super().summary, self.coefficient_table()], axis=1)

    def _like_coefficients(self, values: np.ndarray) -> Any:
        """Give an array with a first axis for the estimated scores that of `coef_`. A first class gets NaN."""
        if len(self._score_names) > 1:
            return np.concatenate([np.full_like(values[:1], np.nan), values])
        return values[0] if self._target_use == "response" else values

    @property
    def std_errors_(self) -> np.ndarray:
        """The standard errors of the `coefficient_table`, in the shape of `coef_`."""
        return self._like_coefficients(self._estimates.std_errors[:, 1:])

    @property
    def intercept_std_error_(self) -> Any:
        """The standard error of the estimated intercept, in the shape of `intercept_`."""
        return self._like_coefficients(self._estimates.std_errors[:, 0])

    @property
    def confidence_intervals_(self) -> np.ndarray:
        """The 95 % intervals of the `coefficient_table`, in the shape of `coef_` with a last axis for low and high."""
        bounds = self.coefficient_table()[["low", "high"]].to_numpy().reshape(*self._estimates.estimates.shape, 2)
        return self._like_coefficients(bounds[:, 1:])

    @property
    def dispersion_(self) -> float:
        """Pearson's χ² over the residual degrees of freedom, or 1 for the logistic and the Poisson model."""
        return self._estimates.dispersion

    def _check_state(self) -> None:
        super()._check_state()
        shape = (max(1, len(self.weights_) - 1), self.weights_.shape[1])
        if (estimates := vars(self).get("estimates_")) is not None:
            arrays = (estimates.estimates, estimates.std_errors)
            if any(values.shape != shape or values.dtype != np.float64 for values in arrays):
                raise ValueError("the standard errors do not fit the coefficients")
