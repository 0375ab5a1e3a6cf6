"""The gradient-boosted classifier and regressor."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from dmlx import rules
from dmlx.data.dataset import Dataset, Inputs, load_roles
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.base import Classifier, Regressor
from dmlx.models.features.offset import OFFSET
from dmlx.models.features.request import FeatureRequest
from dmlx.models.inference import per_row
from dmlx.models.trees.boosting.constraints import CONSTRAINT_RULES, Constraints, constraints_for, monotonic_columns
from dmlx.models.trees.boosting.model import BoostedModel
from dmlx.models.trees.docs import fill_boosting_docstring
from dmlx.models.trees.estimator import MIN_SAMPLES_SPLIT
from dmlx.optimize.losses import Absolute, Huber, Logistic, Loss, Quantile, Softmax, Squared, Tweedie


class _GradientBoosting(BoostedModel):
    _rules: ClassVar[dict[str, rules.Rule]] = BoostedModel._rules | {
        **CONSTRAINT_RULES,
        "min_samples_split": MIN_SAMPLES_SPLIT,
        "offset": OFFSET,
    }
    monotonic_cst: Any
    interaction_cst: Any

    def _feature_request(self, inputs: Inputs) -> FeatureRequest:
        constrained = monotonic_columns(self.monotonic_cst, inputs.feature_names)
        return super()._feature_request(inputs)._replace(monotonic=tuple(constrained))

    def _constraints(self) -> Constraints:
        constraints = constraints_for(self.monotonic_cst, self.interaction_cst, self.columns_, self._generated)
        if len(constraints.directions) and (n_classes := self._expected_outputs()) > 1:
            raise ParameterError(f"monotonic_cst needs two classes, but there are {n_classes}.", "monotonic_cst")
        return constraints

    @fill_boosting_docstring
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
        $X
        $y
        $sample_weight
        groups : str or array-like, optional
            Says which rows belong together. Early stopping holds out whole groups.
        $X_val
        y_val, sample_weight_val : str or array-like, optional
            The target and the weights of `X_val`, if they are not in the same columns as in `X`.

        Returns
        -------
        self
        """
        return self._fit_with_validation(Inputs.of(X, y, sample_weight, groups), X_val, y_val, sample_weight_val, None)


@fill_boosting_docstring
class GradientBoostingClassifier(Classifier, _GradientBoosting):
    """Gradient-boosted trees for classification.

    By default the fit chooses its number of rounds by early stopping, and then trains on all the rows.

    Parameters
    ----------
    $n_estimators
    loss : {"log_loss"}, default "log_loss"
        The logistic loss for two classes, and the softmax loss for more.
    multi_strategy : {"auto", "one_output_per_tree", "multi_output_tree"}, default "auto"
        For three or more classes: whether a round fits a tree for each class, or one tree whose leaves have a value for
        each. The second makes a round much faster if the classes are many, but needs more rounds or larger trees.
        "auto" is the first if `n_estimators` is given, and otherwise the second.
    $learning_rate
    $max_depth
    $max_leaf_nodes
    $min_samples_split
    $min_samples_leaf
    $l2_regularization
    $subsample
    $max_features
    $vary_trees
    $early_stopping
    $max_bins
    $constraints
    $offset
    $class_weight
    $categorical_features
    $generated_features
    $random_state

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> X = [[x] for x in range(100)]
    >>> y = ['low'] * 50 + ['high'] * 50
    >>> model = dmlx.GradientBoostingClassifier(10).fit(X, y)
    >>> model.predict([[10], [90]]).tolist()
    ['low', 'high']
    """

    _rules: ClassVar[dict[str, rules.Rule]] = _GradientBoosting._rules | {
        "loss": rules.one_of("log_loss"),
        "multi_strategy": rules.one_of("auto", "one_output_per_tree", "multi_output_tree"),
        "class_weight": rules.CLASS_WEIGHT,
    }
    fit = _GradientBoosting.fit
    multi_strategy: str

    def __init__(
        self,
        n_estimators: int | None = None,
        *,
        loss: str = "log_loss",
        multi_strategy: str = "auto",
        learning_rate: float | str = "auto",
        max_depth: int | str | None = "auto",
        max_leaf_nodes: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float | str = "auto",
        l2_regularization: float | str = "auto",
        subsample: float | str = "auto",
        max_features: int | float | str | None = "auto",
        max_features_per_tree: int | float | str | None = None,
        vary_trees: bool | str = "auto",
        n_iter_no_change: int | None = None,
        validation_fraction: float | str = "auto",
        tol: float = 1e-4,
        max_bins: int = 255,
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        offset: str | int | None = None,
        class_weight: Any = None,
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = True,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    @property
    def _loss(self) -> Loss:
        return Logistic() if len(self.labels_) == 2 else Softmax()

    def _load(self, inputs: Inputs) -> Dataset:
        data = super()._load(inputs)
        if len(self.labels_) > 2 and data.roles.offset is not None:
            raise ParameterError(f"offset needs two classes, but there are {len(self.labels_)}.", "offset")
        return data

    def _expected_outputs(self) -> int:
        return 1 if len(self.labels_) == 2 else len(self.labels_)

    def _planned_trees_per_round(self) -> int:
        return 1 if self.multi_strategy == "multi_output_tree" else self._expected_outputs()

    def _check_validation(self, inputs: Inputs) -> None:
        known = set(self.labels_.to_pylist())
        levels = load_roles(inputs, "classes").columns[0].levels
        assert levels
        unknown = [label for label in levels.values.to_pylist() if label not in known]
        if unknown:
            raise DmlxError(f"The class {unknown[0]!r} is not among the training rows.")

    def decision_function(self, X: Any) -> Any:
        """Return the raw scores: for two classes the log-odds of the second, and otherwise a column for each class."""
        return per_row(self, "_decisions", X)

    def staged_decision_function(self, X: Any) -> Iterator[Any]:
        """Yield the result of `decision_function` after each round."""
        return self._staged("_decisions", self._as_decisions, X)

    def staged_predict_proba(self, X: Any) -> Iterator[Any]:
        """Yield the result of `predict_proba` after each round."""
        return self._staged("_class_scores", lambda scores: self._loss.outputs(scores), X)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """Yield the result of `predict` after each round."""
        return self._staged("_predict", lambda scores: self.classes_[self._choose(self._loss.outputs(scores))], X)

    def _decisions(self, rows: pa.Table) -> np.ndarray:
        return self._as_decisions(self._raw_scores(rows))

    def _as_decisions(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0] if len(self.labels_) == 2 else scores

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        return self._loss.outputs(self._raw_scores(rows))


@fill_boosting_docstring
class GradientBoostingRegressor(Regressor, _GradientBoosting):
    """Gradient-boosted trees for regression.

    By default the fit chooses its number of rounds by early stopping, and then trains on all the rows.

    Parameters
    ----------
    $n_estimators
    loss : str, default "squared_error"
        "squared_error", "absolute_error", "huber" or "quantile". Under a log link: "poisson" for counts, "gamma" for
        amounts above 0, or "tweedie" for amounts that are often 0.
    alpha : float, default 0.9
        The quantile to predict or, for "huber", that of the absolute residuals at which the loss turns linear.
    power : float, default 1.5
        For "tweedie": the power of the mean to which the variance is proportional, from 1 (Poisson) to 2 (Gamma).
    $learning_rate
    $max_depth
    $max_leaf_nodes
    $min_samples_split
    $min_samples_leaf
    $l2_regularization
    $subsample
    $max_features
    $vary_trees
    $early_stopping
    $max_bins
    $constraints
    $offset
    $categorical_features
    $generated_features
    $random_state

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> X = [[x] for x in range(100)]
    >>> y = [0.0] * 50 + [10.0] * 50
    >>> model = dmlx.GradientBoostingRegressor(10, learning_rate=0.5).fit(X, y)
    >>> model.predict([[10], [90]]).round().tolist()
    [0.0, 10.0]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = _GradientBoosting._rules | {
        "loss": rules.one_of("squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie"),
        "power": rules.number(1, 2),
        "alpha": rules.number(0, 1, strict=True),
    }
    fit = _GradientBoosting.fit
    loss: str
    alpha: float
    power: float

    def __init__(
        self,
        n_estimators: int | None = None,
        *,
        loss: str = "squared_error",
        alpha: float = 0.9,
        power: float = 1.5,
        learning_rate: float | str = "auto",
        max_depth: int | str | None = "auto",
        max_leaf_nodes: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float | str = "auto",
        l2_regularization: float | str = "auto",
        subsample: float | str = "auto",
        max_features: int | float | str | None = "auto",
        max_features_per_tree: int | float | str | None = None,
        vary_trees: bool | str = "auto",
        n_iter_no_change: int | None = None,
        validation_fraction: float | str = "auto",
        tol: float = 1e-4,
        max_bins: int = 255,
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        offset: str | int | None = None,
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = True,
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
            "poisson": Tweedie(1.0),
            "gamma": Tweedie(2.0),
            "tweedie": Tweedie(float(self.power)),
        }[self.loss]

    @property
    def _has_log_link(self) -> bool:
        return self._loss.has_log_link

    def check_params(self) -> None:
        super().check_params()
        if self.power != 1.5 and self.loss != "tweedie":
            raise ParameterError("power needs loss='tweedie'.", "power")

    def check_roles(self, inputs: Inputs) -> None:
        """Check the weights, and that the target is in the loss's domain."""
        super().check_roles(inputs)
        self._loss.check_target(load_roles(inputs, "response").columns[0])

    def _load(self, inputs: Inputs) -> Dataset:
        data = super()._load(inputs)
        assert data.target
        self._loss.check_target(data.target)
        return data

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """Yield the result of `predict` after each round."""
        return self._staged("_predict", self._loss.outputs, X)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._loss.outputs(self._raw_scores(rows))
