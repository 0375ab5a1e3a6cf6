"""Logistic regression, for two classes or many."""

from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from scipy.special import logit

from dmlx import rules
from dmlx.data.dataset import Dataset
from dmlx.errors import ParameterError
from dmlx.jit import kernel
from dmlx.models.linear.docs import fill_linear_docstring
from dmlx.models.linear.estimator import SOLVER, UNSET_L1_RATIO, LinearClassifier
from dmlx.models.linear.likelihood import LikelihoodModel
from dmlx.optimize.derivatives import sum_of
from dmlx.optimize.losses import Logistic, Softmax


@fill_linear_docstring
class LogisticRegression(LinearClassifier, LikelihoodModel):
    """Logistic regression, with a softmax for more than two classes.

    It minimises C × Σ weight × log loss + penalty. Missing numbers count as their column's mean, and each level of a
    categorical column has a coefficient. The solver names "newton-cholesky", "newton-cg", "liblinear", "sag" and "saga"
    of scikit-learn mean "auto".

    Parameters
    ----------
    $penalty
    $C
    l1_ratio : float or None, default -0.0
        The L1 share of the penalty, from 0 (ridge) to 1 (lasso). Beside the default `penalty` it alone decides the mix.
        The default and None mean that it is not set, and "elasticnet" then takes 0.5.
    threshold : float, default 0.5
        With two classes, `predict` gives the second where its probability is above this. It can be set after fitting.
    $fit_intercept
    $standardize
    $standard_errors
    $class_weight
    $categorical_features
    $generated_features
    $solver
    $max_iter
    $tol_and_steps
    $n_jobs
    $random_state

    Attributes
    ----------
    $classes_
    $class_coefficients
    $terms
    $inference
    $solver_record

    Examples
    --------
    >>> import dmlx
    >>> X = [[1.0], [2.0], [3.0], [6.0], [7.0], [8.0]]
    >>> model = dmlx.LogisticRegression().fit(X, [0, 0, 0, 1, 1, 1])
    >>> model.predict([[2.5], [6.5]]).tolist()
    [0, 1]
    >>> model.predict_proba([[4.5]]).round(2).tolist()
    [[0.5, 0.5]]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = (
        LikelihoodModel._rules
        | LinearClassifier._rules
        | {
            "threshold": rules.number(0, 1),
            "solver": SOLVER | rules.one_of("newton-cholesky", "newton-cg", "liblinear", "sag", "saga"),
            "n_jobs": rules.N_JOBS,
        }
    )
    threshold: float

    def __init__(
        self,
        penalty: str | None = "l2",
        *,
        C: float = 1.0,
        l1_ratio: float | None = UNSET_L1_RATIO,
        threshold: float = 0.5,
        fit_intercept: bool = True,
        standardize: bool = True,
        standard_errors: bool | str = "auto",
        class_weight: Any = None,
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

    def _fit(self, data: Dataset) -> None:
        self._check_threshold()
        self._fit_classes(data, Softmax() if self._n_scores > 1 else Logistic())

    def _check_threshold(self) -> None:
        self._rules["threshold"].check("threshold", self.threshold)
        if self.threshold != 0.5 and len(self.labels_) > 2:
            message = f"threshold={self.threshold} needs two classes, but there are {len(self.labels_)}."
            raise ParameterError(message, "threshold")

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        scores = self._scores(rows)
        if len(self.labels_) == 2:
            odds = np.copysign(scores[:, 0], -1.0)
            np.exp(odds, out=odds)
            probabilities = np.empty((len(scores), 2))
            _fill_two_probabilities(scores, odds, probabilities)
            return probabilities
        _subtract_largest(scores)
        _divide_by_sums(np.exp(scores, out=scores))
        return scores

    def _predict(self, rows: pa.Table) -> np.ndarray:
        self._check_threshold()
        return super()._predict(rows)

    def _boundary(self) -> float:
        return float(logit(self.threshold))

    def _choose(self, scores: np.ndarray) -> np.ndarray:
        self._check_threshold()
        return (scores[:, 1] > self.threshold).astype(np.intp) if scores.shape[1] == 2 else super()._choose(scores)


@kernel(writes=("probabilities",))
def _fill_two_probabilities(scores: np.ndarray, odds: np.ndarray, probabilities: np.ndarray) -> None:
    """`odds` are those of each row's unlikelier class, whose probability so keeps its precision however small."""
    for row in range(len(odds)):
        likelier = 1.0 / (1.0 + odds[row])
        is_second = 1.0 * (scores[row, 0] > 0)
        probabilities[row, 0] = likelier * max(odds[row], 1.0 - is_second)
        probabilities[row, 1] = likelier * max(odds[row], is_second)


@kernel(writes=("scores",))
def _subtract_largest(scores: np.ndarray) -> None:
    for row in scores:
        largest = -np.inf
        for score in row:
            largest = max(largest, score)
        for index in range(len(row)):
            row[index] -= largest


@kernel(writes=("shares",))
def _divide_by_sums(shares: np.ndarray) -> None:
    for row in shares:
        total = sum_of(row)
        for index in range(len(row)):
            row[index] /= total
