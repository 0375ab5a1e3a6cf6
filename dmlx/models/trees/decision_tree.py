"""A single decision tree (CART over binned columns). It is grown on all the rows."""

from dataclasses import replace
from typing import Any

from sklearn.utils.validation import check_is_fitted

from dmlx.data.dataset import Dataset, Inputs, load_roles
from dmlx.models.trees.display import DRAWN_DEPTH, DRAWN_LEVELS, branches_of
from dmlx.models.trees.docs import fill_tree_docstring
from dmlx.models.trees.estimator import TreeClassifier, TreeModel, TreeRegressor
from dmlx.models.trees.tree import depth_of
from dmlx.plots.specs import ChartSpec, TreeDiagram


class _SingleTree(TreeModel):
    def _fit(self, data: Dataset) -> None:
        self._fit_one_tree(data)

    def get_depth(self) -> int:
        """Return the number of splits between the root and the deepest leaf."""
        check_is_fitted(self)
        return depth_of(self.trees_[0])

    def get_n_leaves(self) -> int:
        """Return the number of leaves."""
        check_is_fitted(self)
        return self.trees_[0].n_leaves

    def report_items(self) -> list[ChartSpec]:
        """Return the charts for the report: the tree's first levels, and the features' importances."""
        title = "The tree" if self.get_depth() <= DRAWN_DEPTH else f"The tree's first {DRAWN_DEPTH} levels"
        return [TreeDiagram(title, branches_of(self, 0, DRAWN_DEPTH, DRAWN_LEVELS)), *super().report_items()]


@fill_tree_docstring
class DecisionTreeClassifier(TreeClassifier, _SingleTree):
    """A classification tree (CART), grown on all the rows.

    Ordered columns are binned, and categories and missing values split natively.

    Parameters
    ----------
    $class_criterion
    $max_depth
    $max_leaf_nodes
    $min_samples_split
    $min_samples_leaf
    $max_features
    $max_bins
    class_weight : dict or "balanced", optional
        A factor on the weight of each class's rows. "balanced" makes it inverse to the number of the class's rows.
    $categorical_features
    $generated_features
    $random_state

    Attributes
    ----------
    $classes_
    $feature_importances_

    Examples
    --------
    >>> import dmlx
    >>> X = [[x] for x in range(100)]
    >>> y = ['low'] * 50 + ['high'] * 50
    >>> model = dmlx.DecisionTreeClassifier().fit(X, y)
    >>> model.predict([[10], [90]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        max_leaf_nodes: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float = 1,
        max_features: int | float | str | None = None,
        max_bins: int = 255,
        class_weight: Any = None,
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = True,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def _class_weight(self, inputs: Inputs) -> Any:
        """As in scikit-learn, a single tree's "balanced" counts the rows of each class, and not their weights."""
        class_weight = super()._class_weight(inputs)
        if class_weight != "balanced" or inputs.weight is None:
            return class_weight
        levels = load_roles(replace(inputs, weight=None), "classes").columns[0].levels
        assert levels
        factors = levels.weight.sum() / (len(levels.weight) * levels.weight)
        return dict(zip(levels.values.to_pylist(), factors.tolist(), strict=True))


@fill_tree_docstring
class DecisionTreeRegressor(TreeRegressor, _SingleTree):
    """A regression tree (CART), grown on all the rows.

    Ordered columns are binned, and categories and missing values split natively.

    Parameters
    ----------
    $regression_criterion
    $max_depth
    $max_leaf_nodes
    $min_samples_split
    $min_samples_leaf
    $max_features
    $max_bins
    $categorical_features
    $generated_features
    $random_state

    Attributes
    ----------
    $feature_importances_

    Examples
    --------
    >>> import dmlx
    >>> X = [[x] for x in range(100)]
    >>> y = [0.0] * 50 + [10.0] * 50
    >>> model = dmlx.DecisionTreeRegressor().fit(X, y)
    >>> model.predict([[10], [90]]).round().tolist()
    [0.0, 10.0]
    """

    def __init__(
        self,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        max_leaf_nodes: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float = 1,
        max_features: int | float | str | None = None,
        max_bins: int = 255,
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = True,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())
