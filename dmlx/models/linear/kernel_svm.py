"""A kernel SVM: a linear SVM on the features of Nyström's approximation, which `nystroem` describes."""

from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dmlx import rules
from dmlx.data.dataset import Dataset
from dmlx.models.linear.docs import fill_linear_docstring
from dmlx.models.linear.estimator import INVERSE_PENALTY
from dmlx.models.linear.nystroem import KernelModel
from dmlx.models.linear.svm import MARGIN_LOSSES, MarginClassifier
from dmlx.optimize.losses import Logistic, Loss, Softmax


@fill_linear_docstring
class KernelSVC(KernelModel, MarginClassifier):
    """A support vector classifier with an RBF or polynomial kernel, approximated by Nyström's method.

    It draws `n_components` training rows as landmarks, and fits a linear SVM on the features that they span. With more
    than two classes, each is set against the rest. It gives `decision_function` and, with a hinge, no probabilities.

    Parameters
    ----------
    $C
    $kernel_options
    loss : {"squared_hinge", "hinge", "log_loss"}, default "squared_hinge"
        The loss of a row. The hinge takes about ten times as many passes. "log_loss" makes the model a kernel logistic
        regression, with a softmax for more than two classes, which has `predict_proba`.
    $kernel_standardize
    $class_weight
    $categorical_features
    solver : {"auto", "newton", "lbfgs", "gd"}, default "auto"
        The solver of the linear SVM. "auto" takes Newton's method for few landmarks, and otherwise L-BFGS.
    $kernel_stopping
    $random_state

    Attributes
    ----------
    $classes_
    dual_coef_ : ndarray of shape (1, n_landmarks) or (n_classes, n_landmarks)
        The weight of each landmark's kernel value in the decision function.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts.
    gamma_ : float
        The value of `gamma` that was used.
    $solver_record

    Examples
    --------
    No single threshold separates these classes.

    >>> import dmlx
    >>> X = [[-3.0], [-2.5], [-0.5], [0.5], [2.5], [3.0]]
    >>> model = dmlx.KernelSVC().fit(X, [1, 1, 0, 0, 1, 1])
    >>> model.predict([[-2.8], [0.0], [2.8]]).tolist()
    [1, 0, 1]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = KernelModel._rules | {
        "C": INVERSE_PENALTY,
        "loss": rules.one_of(*MARGIN_LOSSES, "log_loss"),
        "class_weight": rules.CLASS_WEIGHT,
        "solver": rules.one_of("auto", "newton", "lbfgs", "gd"),
    }
    C: float
    loss: str

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: str = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 1.0,
        n_components: int = 1000,
        loss: str = "squared_hinge",
        standardize: bool = True,
        class_weight: Any = None,
        categorical_features: Any = None,
        solver: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    @property
    def has_probabilities(self) -> bool:
        """Whether the model has `predict_proba`, which only the log loss gives it."""
        return self.loss == "log_loss"

    @property
    def _loss(self) -> Loss:
        if self.has_probabilities:
            return Softmax() if self._n_scores > 1 else Logistic()
        return MARGIN_LOSSES[self.loss]

    def _fit(self, data: Dataset) -> None:
        self._fit_kernel(data, self._loss, 1 / self.C)

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        if not self.has_probabilities:
            return super()._class_scores(rows)
        return self._loss.outputs(self._scores(rows)) if len(self.labels_) > 1 else np.ones((len(rows), 1))
