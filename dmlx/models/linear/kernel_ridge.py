"""Kernel ridge regression: least squares on the features of Nyström's approximation, which `nystroem` describes."""

from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dmlx import rules
from dmlx.data.dataset import Dataset
from dmlx.models.base import Regressor
from dmlx.models.linear.docs import fill_linear_docstring
from dmlx.models.linear.estimator import POSITIVE
from dmlx.models.linear.nystroem import KernelModel
from dmlx.models.linear.regression import mean_and_deviation, require_squarable
from dmlx.optimize.losses import Squared


@fill_linear_docstring
class KernelRidge(KernelModel, Regressor):
    """Ridge regression with an RBF or polynomial kernel, approximated by Nyström's method.

    It draws `n_components` training rows as landmarks, and minimises Σ weight × squared error + alpha ‖w‖² over the
    features that they span. Unlike scikit-learn's, it has an intercept, and its default kernel is the RBF.

    Parameters
    ----------
    alpha : float, default 1.0
        The strength of the penalty.
    $kernel_options
    $kernel_standardize
    $categorical_features
    solver : {"auto", "direct", "newton", "lbfgs", "gd"}, default "auto"
        The solver of the least-squares problem. "auto" takes "direct" for few landmarks, and otherwise L-BFGS.
    $kernel_stopping
    $random_state

    Attributes
    ----------
    dual_coef_ : ndarray of shape (1, n_landmarks)
        The weight of each landmark's kernel value in the prediction.
    intercept_ : ndarray of shape (1,)
        The intercept.
    gamma_ : float
        The value of `gamma` that was used.
    $solver_record

    Examples
    --------
    >>> import dmlx
    >>> X = [[x / 2] for x in range(-6, 7)]
    >>> model = dmlx.KernelRidge(alpha=1e-4).fit(X, [x * x for [x] in X])
    >>> model.predict([[-2.0], [1.0]]).round(1).tolist()
    [4.0, 1.0]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = KernelModel._rules | {
        "alpha": POSITIVE,
        "solver": rules.one_of("auto", "direct", "newton", "lbfgs", "gd"),
    }
    alpha: float
    _n_scores = 1

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        kernel: str = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 1.0,
        n_components: int = 1000,
        standardize: bool = True,
        categorical_features: Any = None,
        solver: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def _fit(self, data: Dataset) -> None:
        centre, scale = mean_and_deviation(data, is_centred=True)
        require_squarable(data, scale)
        self._fit_kernel(data, Squared(), self.alpha, centre, scale)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._scores(rows)[:, 0]
