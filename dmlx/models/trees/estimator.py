"""What the tree models share: parameters, growth rules, prediction and importances."""

import math
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dmlx import rules
from dmlx.errors import ParameterError
from dmlx.models.base import Classifier, Estimator, Regressor
from dmlx.models.dataset import Dataset
from dmlx.models.trees.binning import Binner, fit_binner
from dmlx.models.trees.grower import BEST_FIRST, DEPTH_FIRST, GrowthRules
from dmlx.models.trees.growing import Bootstrap, Grown, Recipe
from dmlx.models.trees.layout import MOST_BINS
from dmlx.models.trees.plans import Plan, grow_trees, make_plan
from dmlx.models.trees.predictor import sum_trees
from dmlx.models.trees.splitting import ENTROPY, GINI, SQUARED_ERROR, SplitRules
from dmlx.models.trees.training import Scales, choose_scales
from dmlx.models.trees.tree import Tree, is_sound
from dmlx.plots.exhibits import Bars, Exhibit

_CRITERIA = {"gini": GINI, "entropy": ENTROPY, "log_loss": ENTROPY, "squared_error": SQUARED_ERROR}
_UNLIMITED = 2**31


class BinnedModel(Estimator):
    """A model made of frozen trees over binned columns."""

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "max_depth": rules.whole(1) | rules.NONE,
        "max_leaf_nodes": rules.whole(2) | rules.NONE,
        "min_samples_leaf": rules.whole(1) | rules.FRACTION,
        "max_features": rules.one_of("sqrt", "log2") | rules.whole(1) | rules.FRACTION | rules.NONE,
        "max_bins": rules.whole(2, MOST_BINS),
        "categorical_features": rules.COLUMNS,
        "random_state": rules.SEED,
    }

    max_depth: int | None
    max_leaf_nodes: int | None
    min_samples_leaf: int | float
    max_features: Any
    max_bins: int
    random_state: int

    edges_: list[np.ndarray]
    trees_: list[Tree]
    feature_importances_: np.ndarray

    @property
    def _binner(self) -> Binner:
        return Binner(self.columns_, self.edges_)

    @property
    def _n_outputs(self) -> int:
        return len(self.labels_) if isinstance(self, Classifier) else 1

    def _size_limits(self) -> tuple[int, int]:
        """The greatest depth and number of leaves."""
        return int(min(self.max_depth or _UNLIMITED, _UNLIMITED)), int(
            min(self.max_leaf_nodes or _UNLIMITED, _UNLIMITED)
        )

    def _min_leaf(self, data: Dataset) -> int:
        leaf = self.min_samples_leaf
        return int(min(leaf, _UNLIMITED)) if isinstance(leaf, Integral) else math.ceil(leaf * data.weights.n_positive)

    def _n_tried(self, n_features: int) -> int:
        asked = self.max_features
        if asked is None or isinstance(asked, str):
            return max(1, int({None: n_features, "sqrt": math.sqrt(n_features), "log2": math.log2(n_features)}[asked]))
        if asked > n_features:
            raise ParameterError(f"max_features is {asked}, but there are only {n_features} features.", "max_features")
        return int(asked) if isinstance(asked, Integral) else max(1, int(asked * n_features))

    def _sum_trees(self, rows: pa.Table, hard: bool = False) -> np.ndarray:
        binner = self._binner
        return sum_trees(self.trees_, binner.layout, binner(rows), self._n_outputs, hard)

    def _check_state(self) -> None:
        binner = self._binner
        if not self.trees_ or not self.columns_ or not binner.is_sound():
            raise ValueError("its trees, columns or bin edges are missing or malformed")
        if not all(is_sound(tree, binner.layout, self._n_outputs) for tree in self.trees_):
            raise ValueError("one of its trees is malformed")

    def exhibits(self) -> list[Exhibit]:
        title, label = "Feature importance", "share of the fall in impurity"
        return [Bars(title, label, self.input_columns, self.feature_importances_)]


class TreeModel(BinnedModel):
    """Trees that are grown independently, and averaged."""

    _random_cuts: ClassVar[bool] = False

    criterion: str

    def _fit_one_tree(self, data: Dataset) -> None:
        plan, _ = self._prepare(data, n_trees=1, n_draws=None)
        self._keep_trees(grow_trees(plan)[0])

    def _prepare(self, data: Dataset, n_trees: int, n_draws: int | None) -> tuple[Plan, Scales]:
        """Bin the table, and say how to grow trees on it."""
        binner, scales = fit_binner(data.features, self.max_bins), choose_scales(data)
        self.edges_ = binner.edges
        growth = GrowthRules(
            self._split_rules(data, scales, samples_rows=n_draws is not None),
            self._n_tried(len(data.features)),
            *self._size_limits(),
            order=DEPTH_FIRST if self.max_leaf_nodes is None else BEST_FIRST,
        )
        n_classes = 0 if data.roles.classes is None else len(data.roles.classes)
        bootstrap = Bootstrap(self.random_state, len(data.table), n_draws)
        recipe = Recipe(binner.layout, growth, scales.of_leaves, n_classes, bootstrap, int(n_trees))
        return make_plan(data, binner, scales, self.max_bins, recipe), scales

    def _split_rules(self, data: Dataset, scales: Scales, samples_rows: bool) -> SplitRules:
        weights, min_leaf = data.weights, self._min_leaf(data)
        if samples_rows or min_leaf > 1 or weights.n_fractional:
            # Kish's effective sample size: uneven weights hold less evidence than their rows suggest.
            row_worth, weight_worth = weights.total / weights.squares * weights.total / weights.n_positive, 0.0
        else:
            row_worth, weight_worth = 0.0, 1 / scales.weight  # whole weights are repeated rows
        criterion = _CRITERIA[self.criterion]
        return SplitRules(criterion, min_leaf, self._random_cuts, row_worth, weight_worth, scales.gain_to_squares)

    def _keep_trees(self, grown: list[Grown]) -> None:
        self.trees_ = [entry.tree for entry in grown]
        self.feature_importances_ = shares(sum(shares(entry.gains) for entry in grown))


def shares(amounts: Any) -> np.ndarray:
    return amounts / (amounts.sum() or 1.0)


class TreeClassifier(Classifier, TreeModel):
    _rules: ClassVar[dict[str, rules.Rule]] = TreeModel._rules | {
        "criterion": rules.one_of("gini", "entropy", "log_loss"),
        "class_weight": rules.CLASS_WEIGHT,
    }

    @property
    def _votes_hard(self) -> bool:
        return False

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        return self._sum_trees(rows, self._votes_hard) / len(self.trees_)


class TreeRegressor(Regressor, TreeModel):
    _rules: ClassVar[dict[str, rules.Rule]] = TreeModel._rules | {"criterion": rules.one_of("squared_error")}

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._sum_trees(rows)[:, 0] / len(self.trees_)
