"""A classifier whose probabilities are another's scores, mapped so that they match how often each class occurs."""

from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from scipy.special import expit, softmax

from dmlx import names, rules
from dmlx.data.dataset import Inputs
from dmlx.decisions.base import ESTIMATOR, WrapperCV, fill_wrapper_docstring
from dmlx.decisions.calibrators import fit_isotonic, fit_sigmoid, fit_temperature
from dmlx.decisions.held_out_scores import LEAST_PROBABILITY, HeldOutScores, log_odds, require_known_classes
from dmlx.models.base import Classifier
from dmlx.plots.specs import ChartSpec, Lines

_ONE_MODEL = rules.Rule(
    "'auto' or False, since one model and one calibration are kept",
    lambda value: value is False or (isinstance(value, str) and value == "auto"),
    ({"enum": ["auto", False]},),
)


def _responses(scores: np.ndarray, kind: str, codes: list[int]) -> np.ndarray:
    """Return what is calibrated, as (rows, codes)."""
    scores = scores[:, codes]
    if kind == "log probability":
        return np.log(np.maximum(scores, LEAST_PROBABILITY))
    return log_odds(scores) if kind == "log odds" else scores


@fill_wrapper_docstring
class CalibratedClassifierCV(Classifier, WrapperCV):
    """A classifier with calibrated probabilities, which it learns from another's out-of-fold scores.

    The inner model needs no probabilities of its own. Of the rows that get a probability of 0.2, about a fifth then
    have that class.

    Parameters
    ----------
    estimator : classifier, optional
        Any classifier, Pipeline or search, by default `LinearSVC`. A copy is fitted, unless it is in scikit-learn's
        `FrozenEstimator`.
    method : {"sigmoid", "isotonic", "temperature"}, default "sigmoid"
        The map from scores to probabilities: Platt's logistic curve, any rising function, or one factor on all the
        classes' logits. The first two set each class against the rest. "isotonic" needs a thousand rows or more.
    $cv
    $n_jobs
    ensemble : "auto" or False, default "auto"
        Both keep one model that is fitted on all the rows, and one calibration from all the folds.
    $random_state

    Attributes
    ----------
    $estimator_
    response_ : str
        What is calibrated: the inner model's "score", "log odds" or "log probability".
    calibrators_ : list of ndarray
        For the second of two classes, or else for each: the slope and the intercept of the sigmoid, or the isotonic
        function's responses and probabilities. With "temperature" it holds only the factor.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(40)], [0] * 20 + [1] * 20
    >>> model = dmlx.CalibratedClassifierCV(dmlx.LinearSVC()).fit(X, y)
    >>> model.predict_proba([[0], [39]]).round(1).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = WrapperCV._rules | {
        "estimator": ESTIMATOR | rules.NONE,
        "method": rules.one_of("sigmoid", "isotonic", "temperature"),
        "ensemble": _ONE_MODEL,
    }
    method: str
    method_: str  # `method` when the model was fitted
    response_: str
    calibrators_: list[np.ndarray]

    def __init__(
        self,
        estimator: Any = None,
        *,
        method: str = "sigmoid",
        cv: Any = None,
        n_jobs: int | None = None,
        ensemble: bool | str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    @property
    def _given(self) -> Any:
        return names.resolve("LinearSVC")() if self.estimator is None else super()._given

    @property
    def _codes(self) -> list[int]:
        """The classes whose responses are calibrated."""
        return [1] if len(self.labels_) == 2 and self.method_ != "temperature" else list(range(len(self.labels_)))

    def _fit_inputs(self, inputs: Inputs) -> None:
        self.check_roles(inputs)
        scores_of = self._fit_and_hold_out(inputs)
        if self._is_prefit:
            require_known_classes(inputs, self.labels_)
        self.method_ = self.method
        self.response_ = self._choose_response()
        respond = partial(_responses, kind=self.response_, codes=self._codes)
        held_out = HeldOutScores.of(scores_of, self.labels_, self._codes, respond)
        if self.method == "temperature":
            self.calibrators_ = [fit_temperature(held_out)]
        else:
            fit_class = fit_sigmoid if self.method == "sigmoid" else fit_isotonic
            self.calibrators_ = [fit_class(held_out, position) for position in range(len(self._codes))]

    def _choose_response(self) -> str:
        """A model with both probabilities and decision values is linear in the log odds. Others' scores stay as is."""
        if not self.estimator_.has_probabilities:
            return "score"
        if self.method == "temperature":
            return "log probability"
        return "log odds" if hasattr(self.estimator_, "decision_function") else "score"

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        responses = _responses(self.estimator_._class_scores(rows), self.response_, self._codes)
        if self.method_ == "temperature":
            return softmax(self.calibrators_[0] * responses, axis=1)
        calibrated = np.column_stack(list(map(self._calibrated, responses.T, self.calibrators_)))
        if len(self.labels_) == 2:
            return np.hstack([1 - calibrated, calibrated])
        totals = calibrated.sum(axis=1, keepdims=True)
        return np.divide(calibrated, totals, out=np.full(calibrated.shape, 1 / len(self.labels_)), where=totals > 0)

    def _calibrated(self, responses: np.ndarray, calibrator: np.ndarray) -> np.ndarray:
        if self.method_ == "sigmoid":
            return expit(calibrator[0] * responses + calibrator[1])
        return np.interp(responses, *calibrator)

    def report_items(self) -> list[ChartSpec]:
        """Return the map from the inner model's probabilities of two classes, and that model's charts and tables."""
        if len(self._codes) > 1 or not self.estimator_.has_probabilities:
            return super().report_items()
        before = np.linspace(0, 1, 201)
        after = self._calibrated(_responses(before[:, None], self.response_, [0])[:, 0], self.calibrators_[0])
        title = f"The {self.method_} calibration of class {self.labels_[1].as_py()}"
        return [
            Lines(title, "probability before", "probability after", {"": (before, after)}, True),
            *super().report_items(),
        ]

    def _check_state(self) -> None:
        super()._check_state()
        n_calibrators, length, n_axes = {
            "sigmoid": (len(self._codes), 2, 1),
            "isotonic": (len(self._codes), 2, 2),
            "temperature": (1, 1, 1),
        }[self.method_]
        shapes = [(len(part), part.ndim, part.size > 0) for part in self.calibrators_]
        if shapes != [(length, n_axes, True)] * n_calibrators:
            raise ValueError("its calibration does not match its classes")
