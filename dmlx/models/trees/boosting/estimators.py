"""Gradient boosting for classes and for numbers. docs/boosting.md describes the parameters."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from dmlx import rules
from dmlx.data.dataset import Dataset, Inputs, load_roles
from dmlx.data.profile import ColumnProfile
from dmlx.errors import DmlxError
from dmlx.models.base import Classifier, Regressor
from dmlx.models.inference import per_row
from dmlx.models.trees.boosting.model import BoostedModel
from dmlx.models.trees.estimator import MIN_SAMPLES_SPLIT
from dmlx.optimize.losses import Absolute, Huber, Logistic, Loss, Poisson, Quantile, Softmax, Squared


class _Supervised(BoostedModel):
    _rules: ClassVar[dict[str, rules.Rule]] = BoostedModel._rules | {"min_samples_split": MIN_SAMPLES_SPLIT}

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Fit the model on `X`.

        Parameters
        ----------
        X : table
            Anything that `dmlx.as_table` takes. Every column that the other arguments do not name is a feature.
        y, sample_weight : str or array-like
            The target and the rows' weights: names of columns of `X`, or arrays beside in-memory `X`.
        groups : str or array-like, optional
            Says which rows belong together. Early stopping holds out whole groups.
        X_val : table, optional
            A validation table. Its columns have the same roles as those of `X`.
        y_val, sample_weight_val : str or array-like, optional
            The target and the weights of `X_val`, where they differ.

        Returns
        -------
        self
        """
        return self._fit_with_validation(Inputs.of(X, y, sample_weight, groups), X_val, y_val, sample_weight_val, None)


class GradientBoostingClassifier(Classifier, _Supervised):
    """Boosted trees on the log loss: one a round for two classes, and otherwise one for each class."""

    _rules: ClassVar[dict[str, rules.Rule]] = _Supervised._rules | {
        "loss": rules.one_of("log_loss"),
        "class_weight": rules.CLASS_WEIGHT,
    }
    fit = _Supervised.fit

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        loss: str = "log_loss",
        learning_rate: float = 0.1,
        max_depth: int | None = 6,
        max_leaf_nodes: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float = 20,
        l2_regularization: float = 0.0,
        subsample: float = 1.0,
        max_features: int | float | str | None = None,
        n_iter_no_change: int | None = None,
        validation_fraction: float = 0.1,
        tol: float = 1e-4,
        max_bins: int = 255,
        class_weight: Any = None,
        categorical_features: Any = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    @property
    def _loss(self) -> Loss:
        return Logistic() if len(self.labels_) == 2 else Softmax()

    def _expected_outputs(self) -> int:
        return 1 if len(self.labels_) == 2 else len(self.labels_)

    def _check_validation(self, inputs: Inputs) -> None:
        known, levels = set(self.labels_.to_pylist()), load_roles(inputs, "classes").columns[0].levels
        assert levels
        if strange := [label for label in levels.values.to_pylist() if label not in known]:
            raise DmlxError(f"The class {strange[0]!r} is not among the training rows.")

    def decision_function(self, X: Any) -> Any:
        """Raw scores: for two classes the log odds of the second, and otherwise a column for each class."""
        return per_row(self, "_decisions", X)

    def staged_decision_function(self, X: Any) -> Iterator[Any]:
        return self._staged("_decisions", self._as_decisions, X)

    def staged_predict_proba(self, X: Any) -> Iterator[Any]:
        return self._staged("_class_scores", lambda scores: self._loss.outputs(scores), X)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        return self._staged("_predict", lambda scores: self.classes_[self._choose(self._loss.outputs(scores))], X)

    def _decisions(self, rows: pa.Table) -> np.ndarray:
        return self._as_decisions(self._raw_scores(rows))

    def _as_decisions(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0] if len(self.labels_) == 2 else scores

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        return self._loss.outputs(self._raw_scores(rows))


class GradientBoostingRegressor(Regressor, _Supervised):
    """Boosted trees on the squared, absolute, Huber, quantile or Poisson loss."""

    _rules: ClassVar[dict[str, rules.Rule]] = _Supervised._rules | {
        "loss": rules.one_of("squared_error", "absolute_error", "huber", "quantile", "poisson"),
        "alpha": rules.number(0, 1, strict=True),
    }
    fit = _Supervised.fit
    loss: str
    alpha: float

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        loss: str = "squared_error",
        alpha: float = 0.9,
        learning_rate: float = 0.1,
        max_depth: int | None = 6,
        max_leaf_nodes: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float = 20,
        l2_regularization: float = 0.0,
        subsample: float = 1.0,
        max_features: int | float | str | None = None,
        n_iter_no_change: int | None = None,
        validation_fraction: float = 0.1,
        tol: float = 1e-4,
        max_bins: int = 255,
        categorical_features: Any = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    @property
    def _loss(self) -> Loss:
        return {
            "squared_error": Squared(),
            "absolute_error": Absolute(),
            "huber": Huber(alpha=float(self.alpha)),
            "quantile": Quantile(float(self.alpha)),
            "poisson": Poisson(),
        }[self.loss]

    def check_roles(self, inputs: Inputs) -> None:
        super().check_roles(inputs)
        self._check_target(load_roles(inputs, "response").columns[0])

    def _load(self, inputs: Inputs) -> Dataset:
        data = super()._load(inputs)
        assert data.target
        self._check_target(data.target)
        return data

    def _check_target(self, target: ColumnProfile) -> None:
        if self.loss == "poisson" and target.moments.low < 0:
            raise DmlxError(
                f"The Poisson loss needs targets of at least 0, but the target column {target.column.name!r} "
                f"holds the negative value {target.moments.low:g}."
            )

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """The predictions after each round."""
        return self._staged("_predict", self._loss.outputs, X)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._loss.outputs(self._raw_scores(rows))
