"""Metrics that users give as functions of predictions, or as *scorers*, which are called as ``f(estimator, X, y)``.

Both need all the rows at once. A scorer gets stand-ins for the estimator and for `X`, which answer with predictions
that were made already. So the features are never gathered, and no resample costs a prediction.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from dmlx.errors import DmlxError

_SCORE_PARAMETERS = ("y_score", "y_proba", "y_prob")  # scikit-learn's names for probabilities and decision values


class MetricFunction(str):
    """The name of a metric, which carries the function that computes it. It goes wherever a metric's name does."""

    function: Callable[..., Any]
    has_probabilities: bool
    is_scorer: bool
    needs_decisions: bool  # whether it may ask for decision values that the model's scores are not

    @classmethod
    def of(cls, name: str, function: Callable[..., Any], has_probabilities: bool) -> "MetricFunction":
        """Return the metric `name`, for a model whose scores are probabilities or not."""
        metric = cls(name)
        metric.function = function
        metric.has_probabilities = has_probabilities
        metric.is_scorer = _is_from_make_scorer(function) or _takes_estimator(function)
        may_ask = "decision_function" in repr(function) if _is_from_make_scorer(function) else metric.is_scorer
        metric.needs_decisions = has_probabilities and may_ask
        return metric

    def value(
        self, truth: np.ndarray, predicted: np.ndarray, scores: Any, decisions: Any, weights: Any, classes: Any
    ) -> float:
        """Return the metric of the arrays of a `Scored`. `classes` has the labels of a classifier's codes."""
        if weights is not None and not _is_from_make_scorer(self.function) and not _takes_weights(self.function):
            raise DmlxError(f"The rows have weights, but the metric {self!r} has no parameter sample_weight.")
        options = {} if weights is None else {"sample_weight": weights}
        if classes is not None:
            truth = classes[truth]
            predicted = classes[predicted]
        if self.is_scorer:
            kind = _StoredRegressor if classes is None else _StoredClassifier
            if scores is not None and not self.has_probabilities:
                decisions = _one_for_two(scores)
            estimator = kind(predicted, scores if self.has_probabilities else None, decisions, classes)
            try:
                result = self.function(estimator, _AbsentFeatures(), truth, **options)
            except (AttributeError, TypeError, ValueError) as error:
                reason = re.sub(f"'?{kind.__name__}(' object)?", "The stand-in for the model", str(error))
                raise DmlxError(f"The scorer {self!r} cannot score this model: {reason}") from error
        else:
            result = self.function(truth, _one_for_two(scores) if self._takes_scores(scores) else predicted, **options)
        if np.ndim(result) or np.asarray(result).dtype.kind not in "biuf":
            raise DmlxError(f"The metric {self!r} must return one number, not a {type(result).__name__}.")
        return float(result)

    def _takes_scores(self, scores: np.ndarray | None) -> bool:
        return scores is not None and any(name in _SCORE_PARAMETERS for name in list(_parameters(self.function))[1:2])

    def is_greater_better(self, truth: np.ndarray, classes: Any) -> bool:
        """Return whether perfect predictions get a higher value than wrong ones. A scorer's always do."""
        if self.is_scorer:
            return True
        # Wrong numbers are positive, too large, and in the opposite order.
        wrong = 3 * np.abs(truth).max() + 1 - truth if classes is None else (truth + 1) % len(classes)
        values = []
        for predicted in (truth, wrong):
            scores = None if classes is None else np.eye(len(classes))[predicted]
            weights = np.ones(len(truth)) if _takes_weights(self.function) else None
            try:
                values.append(self.value(truth, predicted, scores, None, weights, classes))
            except (ValueError, ArithmeticError):
                values.append(np.nan)
        if not (values[0] < values[1] or values[0] > values[1]):
            raise DmlxError(
                f"Cannot tell whether a higher {self!r} is better, since perfect predictions get {values[0]:g} and "
                f"wrong ones {values[1]:g}. Say which, with sklearn.metrics.make_scorer(f, greater_is_better=...)."
            )
        return values[0] > values[1]


def named_metrics(scoring: Any, has_probabilities: bool, is_built_in: Callable[[str], bool]) -> list[Any]:
    """Return `scoring` as a list of names. A function becomes a `MetricFunction`, named by its key or by itself.

    So does a name that is not built in, but is that of one of scikit-learn's scorers.
    """
    if isinstance(scoring, Mapping):
        pairs: Iterable[tuple[str | None, Any]] = scoring.items()
    elif isinstance(scoring, list | tuple):
        pairs = [(None, entry) for entry in scoring]
    elif isinstance(scoring, str) or callable(scoring):
        pairs = [(None, scoring)]
    else:
        raise DmlxError(f"scoring must be a metric's name or function, or a list or dict of them, not {scoring!r}.")
    taken = {entry for _, entry in pairs if isinstance(entry, str)}
    names = []
    for key, entry in pairs:
        is_renamed = isinstance(entry, str) and key not in (None, entry)
        if is_renamed or (isinstance(entry, str) and not is_built_in(entry)):
            key = key or entry
            entry = _scikit_learn_scorer(entry) or entry
        if is_renamed and isinstance(entry, str):
            raise DmlxError(f"A dict in scoring can rename only scikit-learn's scorers, and {entry!r} is none.")
        if callable(entry):
            name = _name_of(entry) if key is None else str(key)
            while key is None and name in taken:
                name += "_"
            taken.add(name)
            entry = MetricFunction.of(name, entry, has_probabilities)
        names.append(entry)
    return names


def _scikit_learn_scorer(name: str) -> Callable[..., Any] | None:
    from sklearn.metrics import get_scorer, get_scorer_names

    return get_scorer(name) if name in get_scorer_names() else None


def _is_from_make_scorer(function: Any) -> bool:
    return type(function).__module__.startswith("sklearn.metrics")


def _takes_estimator(function: Any) -> bool:
    """Return whether the function is written as ``f(estimator, X, y)``, and not as ``f(y_true, y_pred)``."""
    parameters = _parameters(function)
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    return "estimator" in parameters or len(set(required) - {"sample_weight", "*", "**"}) == 3


def _name_of(function: Any) -> str:
    if _is_from_make_scorer(function):  # its text is the only public record of its function and its sign
        text = repr(function)
        return "neg_" * ("greater_is_better=False" in text) + [*re.findall(r"make_scorer\(<?(\w+)", text), "score"][0]
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    """Return the function's parameters by name, with "*" and "**" for any further arguments and keywords."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # some built-in functions have no signature
        return {}
    stars: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return {stars.get(parameter.kind, parameter.name): parameter for parameter in parameters}


def _takes_weights(function: Any) -> bool:
    return not {"sample_weight", "**"}.isdisjoint(_parameters(function))


def _one_for_two(scores: np.ndarray) -> np.ndarray:
    """Return the scores as scikit-learn's functions take them: of two classes, only those of the second."""
    return scores[:, 1] if scores.shape[1] == 2 else scores


class _AbsentFeatures:
    """What a scorer gets in place of `X`. It can only be passed to the estimator."""

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise AttributeError("It reads X, but may only pass that to predict, predict_proba or decision_function.")

    __getattr__ = __getitem__ = __len__ = __array__ = _refuse


class _StoredPredictions(BaseEstimator):
    """What a scorer gets in place of the model: an estimator that answers with predictions that were made already."""

    def __init__(self, predicted: np.ndarray, probabilities: Any, decisions: Any, classes: Any) -> None:
        self.predicted = predicted
        self.probabilities = probabilities
        self.decisions = decisions
        self.classes = classes

    def predict(self, X: Any) -> np.ndarray:
        return _answer(X, self.predicted)


def _answer(X: Any, stored: np.ndarray) -> np.ndarray:
    if not isinstance(X, _AbsentFeatures):
        raise ValueError("It asks for predictions of other rows than the X that it was given.")
    return stored


class _StoredRegressor(RegressorMixin, _StoredPredictions):
    pass


class _StoredClassifier(ClassifierMixin, _StoredPredictions):
    @property
    def classes_(self) -> np.ndarray:
        return self.classes

    @available_if(lambda self: self.probabilities is not None)
    def predict_proba(self, X: Any) -> np.ndarray:
        return _answer(X, self.probabilities)

    @available_if(lambda self: self.decisions is not None)
    def decision_function(self, X: Any) -> np.ndarray:
        return _answer(X, self.decisions)
