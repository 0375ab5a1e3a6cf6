"""Classifiers of two classes that predict the positive one from a given or a tuned threshold on another's scores."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from dmlx import rules
from dmlx.data.dataset import Inputs
from dmlx.decisions.base import ESTIMATOR, Wrapper, WrapperCV, fill_wrapper_docstring
from dmlx.decisions.held_out_scores import HeldOutScores, log_odds, require_known_classes
from dmlx.decisions.threshold_search import OUTCOMES, ThresholdObjective, choose_threshold
from dmlx.errors import DmlxError, ParameterError
from dmlx.metrics.catalogue import METRICS
from dmlx.metrics.measure import positive_class
from dmlx.models.base import Classifier
from dmlx.plots.specs import ChartSpec, Facts, Lines

_MAX_THRESHOLDS = 100_000
_NUMBER = rules.Rule("a number", rules.number(-math.inf).accepts, ({"type": "number"},))
_INFINITY = rules.Rule("infinity", lambda value: isinstance(value, float) and math.isinf(value), ())
_METRIC = rules.one_of(*(name for name, metric in METRICS.items() if metric.summary == "confusion"))
_SCORING = (
    rules.Rule("a metric of the predicted classes, such as 'f1',", _METRIC.accepts, _METRIC.schemas)
    | rules.Rule("a function", callable, ())
    | rules.Rule(
        f"a mapping from any of {', '.join(OUTCOMES)} to its gain",
        lambda value: (
            isinstance(value, Mapping) and {*value} <= {*OUTCOMES} and all(map(_NUMBER.accepts, value.values()))
        ),
        ({"type": "object", "properties": dict.fromkeys(OUTCOMES, _NUMBER.schemas[0]), "additionalProperties": False},),
    )
)
_NUMBERS = rules.Rule(
    "a list of numbers",
    lambda value: (
        isinstance(value, list | tuple | np.ndarray)
        and 0 < len(value) <= _MAX_THRESHOLDS
        and all(map(_NUMBER.accepts, value))
    ),
    ({"type": "array"},),
)


def _responses(scores: np.ndarray, positive: int, kind: str) -> np.ndarray:
    """Return the number that meets the threshold, as (rows, 1), from the scores of both classes."""
    if kind == "margin":  # of the scores (-d, d) this is d, and of votes it is 0 at a tie
        return (scores[:, [positive]] - scores[:, [1 - positive]]) / 2
    return log_odds(scores[:, [positive]]) if kind == "log odds" else scores[:, [positive]]


class ThresholdClassifier(Classifier, Wrapper):
    """A classifier that has the scores of `estimator`, and predicts the positive class where they reach a threshold."""

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "estimator": ESTIMATOR,
        "pos_label": rules.Rule("a class", pd.api.types.is_scalar) | rules.NONE,
        "response_method": rules.one_of("auto", "predict_proba", "decision_function"),
    }

    pos_label: Any
    response_method: str

    @property
    def threshold_(self) -> float:
        """A row is positive if its score is at least this."""
        raise NotImplementedError

    @property
    def pos_label_(self) -> Any:
        """The positive class."""
        return self.labels_[self._positive].as_py()

    @property
    def _inner(self) -> Any:
        """The inner model, fitted if this one is."""
        return self.estimator_ if "estimator_" in vars(self) else self._member.delegate()

    @property
    def has_probabilities(self) -> bool:
        """Whether the inner model gives probabilities."""
        return self._inner.has_probabilities

    @property
    def _positive(self) -> int:
        return self._positive_among(self.labels_)

    def _positive_among(self, classes: pa.Array) -> int:
        if len(classes) != 2:
            raise DmlxError(
                f"Only binary classification is supported. A threshold needs two classes, not {len(classes):,}."
            )
        position = None if self.pos_label is None else positive_class(classes, self.pos_label)
        return 1 if position is None else position

    @property
    def _response_kind(self) -> str:
        """What the threshold applies to. The decision value of a model with probabilities is their log odds."""
        if not self.has_probabilities:
            return "margin"
        return "log odds" if self.response_method == "decision_function" else "probability"

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter of this model or the inner one. No data is needed."""
        super().check_params()
        if self.response_method != "auto" and not hasattr(self._member.delegate(), self.response_method):
            message = f"response_method is {self.response_method!r}, which a {type(self._given).__name__} lacks."
            raise ParameterError(message, "response_method")

    def check_roles(self, inputs: Inputs) -> pa.Array:
        """Raise what `fit` would for a bad target or weight, without reading features. Return the classes."""
        classes = super().check_roles(inputs)
        self._positive_among(classes)
        return classes

    @available_if(lambda self: hasattr(self._inner, "decision_function"))
    def decision_function(self, X: Any) -> Any:
        """Return the inner model's decision values for `X`, which the threshold does not shift."""
        check_is_fitted(self)
        return self.estimator_.decision_function(X)

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        return self.estimator_._class_scores(rows)

    def _logits(self, rows: pa.Table) -> np.ndarray | None:
        return self.estimator_._logits(rows)

    def _choose(self, scores: np.ndarray) -> np.ndarray:
        positive = self._positive
        is_positive = _responses(scores, positive, self._response_kind)[:, 0] >= self.threshold_
        return np.where(is_positive, positive, 1 - positive)

    def _facts(self) -> dict[str, Any]:
        return {"positive class": self.pos_label_, f"threshold on its {self._response_kind}": self.threshold_}

    def _check_state(self) -> None:
        super()._check_state()
        self._choose(np.zeros((1, 2)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


@fill_wrapper_docstring
class FixedThresholdClassifier(ThresholdClassifier):
    """A classifier of two classes that predicts the positive one where another's score reaches a given threshold.

    The threshold is saved with the model, and can be changed after a fit. Around a fitted dmlx model it needs no fit.

    Parameters
    ----------
    $classifier
    threshold : float or "auto", default "auto"
        The least score of a row that is predicted positive. "auto" is 0.5 for probabilities, and otherwise 0.
    $pos_label
    $response_method

    Attributes
    ----------
    $estimator_
    threshold_ : float
        The threshold as a number.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[0], [1], [2], [3]], [0, 0, 1, 1]
    >>> model = dmlx.FixedThresholdClassifier(dmlx.LogisticRegression(), threshold=0.3).fit(X, y)
    >>> model.predict(X).tolist()
    [0, 1, 1, 1]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = ThresholdClassifier._rules | {
        "threshold": _NUMBER | _INFINITY | rules.one_of("auto")
    }
    threshold: Any

    def __init__(
        self,
        estimator: Any = None,
        *,
        threshold: float | str = "auto",
        pos_label: Any = None,
        response_method: str = "auto",
    ) -> None:
        self._set_arguments(locals())

    @property
    def threshold_(self) -> float:
        """A row is positive if its score is at least this."""
        self._rules["threshold"].check("threshold", self.threshold)
        is_probability = self._response_kind == "probability"
        if self.threshold == "auto":
            return 0.5 if is_probability else 0.0
        if is_probability and math.isfinite(self.threshold):
            rules.number(0, 1).check("threshold", self.threshold)
        return float(self.threshold)

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter of this model or the inner one. No data is needed."""
        super().check_params()
        _ = self.threshold_

    def _fit_inputs(self, inputs: Inputs) -> None:
        if not self._is_prefit:
            self.check_roles(inputs)
        self._fit_estimator(inputs)
        self._positive_among(self.labels_)

    def fitted_state(self) -> dict[str, Any]:
        """Return the attributes that are saved, which before a fit are those of a fitted `estimator`."""
        return {name: getattr(self, name) for name in _STATE if hasattr(self, name)}

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "columns_")

    def __getattr__(self, name: str) -> Any:
        """Before a fit, take the state from `estimator` if that is fitted."""
        if name in _STATE and ESTIMATOR.accepts(vars(self).get("estimator")) and hasattr(self._inner, "columns_"):
            return self._inner if name == "estimator_" else getattr(self._inner, name)
        return object.__getattribute__(self, name)

    def report_items(self) -> list[ChartSpec]:
        """Return the threshold, and the charts and tables of the inner model."""
        return [Facts("Threshold", self._facts()), *super().report_items()]


_STATE = ("columns_", "estimator_", "has_names_", "labels_")


@fill_wrapper_docstring
class TunedThresholdClassifierCV(ThresholdClassifier, WrapperCV):
    """A classifier of two classes whose threshold is the best one for another's out-of-fold scores.

    The held-out rows of all the folds are pooled, and every threshold between two of their scores is tried.

    Parameters
    ----------
    $classifier
    scoring : str, dict or callable, default "balanced_accuracy"
        A metric of the predicted classes, such as "f1". Or the gain of each outcome, under the keys "true_positive",
        "false_positive", "false_negative" and "true_negative": a cost is negative, and a key that is left out is 0. Or
        a scorer or a function ``f(y_true, y_pred)``, for which about 400 thresholds are tried.
    $pos_label
    $response_method
    thresholds : int or list of float, optional
        The thresholds to try, or a number of evenly spaced ones. By default all are tried.
    $cv
    refit : bool, default True
        Whether the inner model is fitted on all the rows. False needs a fraction or "prefit" as `cv`.
    $n_jobs
    $random_state
    store_cv_results : bool, default False
        Whether the model has `cv_results_`.

    Attributes
    ----------
    $estimator_
    best_threshold_ : float
        The least score of a row that is predicted positive. It is ∞ if no row should be, and −∞ if every row should.
    metric_ : str
        The name of the metric, or "gain per row".
    best_score_, default_score_ : float
        The held-out score at that threshold, which is slightly optimistic, and that of the inner model's own choices.
    flagged_share_, default_flagged_share_ : float
        The share of the held-out rows that each of the two predicts positive.
    cv_results_ : dict
        With `store_cv_results`, the "thresholds" that were given, or else about 400 of all, and their "scores".

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(100)], [row >= 50 and row % 3 == 0 for row in range(100)]
    >>> gains = {"true_positive": 9, "false_positive": -1}
    >>> model = dmlx.TunedThresholdClassifierCV(dmlx.LogisticRegression(), scoring=gains).fit(X, y)
    >>> model.best_threshold_ < 0.5, model.best_score_ > model.default_score_
    (True, True)
    """

    _rules: ClassVar[dict[str, rules.Rule]] = (
        ThresholdClassifier._rules
        | WrapperCV._rules
        | {
            "scoring": _SCORING,
            "thresholds": rules.whole(2, _MAX_THRESHOLDS) | _NUMBERS | rules.NONE,
            "refit": rules.BOOLEAN,
            "store_cv_results": rules.BOOLEAN,
        }
    )
    scoring: Any
    thresholds: Any
    refit: bool
    store_cv_results: bool
    best_threshold_: float
    metric_: str
    best_score_: float
    default_score_: float
    flagged_share_: float
    default_flagged_share_: float
    curve_: np.ndarray  # (2, points): some thresholds, and their scores

    def __init__(
        self,
        estimator: Any = None,
        *,
        scoring: Any = "balanced_accuracy",
        pos_label: Any = None,
        response_method: str = "auto",
        thresholds: Any = None,
        cv: Any = None,
        refit: bool = True,
        n_jobs: int | None = None,
        random_state: int | None = 0,
        store_cv_results: bool = False,
    ) -> None:
        self._set_arguments(locals())

    @property
    def threshold_(self) -> float:
        """The same as `best_threshold_`."""
        return self.best_threshold_

    @property
    def cv_results_(self) -> dict[str, np.ndarray]:
        """Thresholds and their held-out scores."""
        if not self.store_cv_results:
            raise AttributeError("cv_results_ needs store_cv_results=True.")
        return dict(zip(("thresholds", "scores"), self.curve_, strict=True))

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter of this model or the inner one. No data is needed."""
        super().check_params()
        if not (self.refit or self._is_prefit or self._holds_out_once):
            raise ParameterError(
                "refit=False needs a fraction or 'prefit' as cv, since folds give several models.", "refit"
            )
        if isinstance(self.scoring, Mapping):
            hit, false_alarm, miss, rejection = (self.scoring.get(outcome, 0) for outcome in OUTCOMES)
            if hit <= miss or rejection <= false_alarm:
                raise ParameterError(
                    "In scoring, true_positive must gain more than false_negative, and true_negative more than "
                    f"false_positive, unlike in {dict(self.scoring)}. Write a cost as a negative gain.",
                    "scoring",
                )

    def _fit_inputs(self, inputs: Inputs) -> None:
        self.check_roles(inputs)
        scores_of = self._fit_and_hold_out(inputs)
        if self._is_prefit:
            require_known_classes(inputs, self.labels_)
        respond = partial(_responses, positive=self._positive, kind=self._response_kind)
        held_out = HeldOutScores.of(scores_of, self.labels_, [self._positive], respond)
        objective = ThresholdObjective.of(self.scoring, self.labels_, self._positive)
        choice = choose_threshold(held_out, objective, self.thresholds)
        self.best_threshold_ = choice.threshold
        self.metric_ = str(objective.metric)
        self.best_score_, self.default_score_ = objective.scores(choice.cells).tolist()
        flagged_shares = choice.cells[:2].sum(axis=0) / choice.cells.sum(axis=0)
        self.flagged_share_, self.default_flagged_share_ = flagged_shares.tolist()
        self.curve_ = np.array([choice.thresholds, choice.scores])

    def report_items(self) -> list[ChartSpec]:
        """Return the threshold and what it is worth, and the charts and tables of the inner model."""
        facts = self._facts() | {
            f"{self.metric_} at this threshold": self.best_score_,
            f"{self.metric_} at the default threshold": self.default_score_,
            "share of rows flagged at this threshold": self.flagged_share_,
            "share of rows flagged at the default threshold": self.default_flagged_share_,
        }
        curve = {"": tuple(self.curve_[:, np.isfinite(self.curve_).all(axis=0)])}
        return [
            Facts("Threshold, chosen on held-out training rows", facts),
            Lines("Score by threshold", "threshold", self.metric_, curve, reference=self.default_score_),
            *super().report_items(),
        ]
