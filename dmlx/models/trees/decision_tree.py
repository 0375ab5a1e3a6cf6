"""A single decision tree (CART over binned columns). It is grown on all the rows."""

from dataclasses import replace
from typing import Any

from sklearn.utils.validation import check_is_fitted

from dmlx.data.dataset import Dataset, Inputs, load_roles
from dmlx.models.trees.display import DRAWN_DEPTH, DRAWN_LEVELS, branches_of
from dmlx.models.trees.estimator import TreeClassifier, TreeModel, TreeRegressor
from dmlx.models.trees.tree import depth_of
from dmlx.plots.specs import ChartSpec, TreeDiagram


class _SingleTree(TreeModel):
    def _fit(self, data: Dataset) -> None:
        self._fit_one_tree(data)

    def get_depth(self) -> int:
        check_is_fitted(self)
        return depth_of(self.trees_[0])

    def get_n_leaves(self) -> int:
        check_is_fitted(self)
        return self.trees_[0].n_leaves

    def report_items(self) -> list[ChartSpec]:
        title = "The tree" if self.get_depth() <= DRAWN_DEPTH else f"The tree's first {DRAWN_DEPTH} levels"
        return [TreeDiagram(title, branches_of(self, 0, DRAWN_DEPTH, DRAWN_LEVELS)), *super().report_items()]


class DecisionTreeClassifier(TreeClassifier, _SingleTree):
    """A classification tree. docs/trees.md describes the parameters."""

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


class DecisionTreeRegressor(TreeRegressor, _SingleTree):
    """A regression tree. docs/trees.md describes the parameters."""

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
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())
