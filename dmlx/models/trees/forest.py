"""Random forests and extremely randomised trees.

Each tree takes its own bootstrap sample of the whole table, and tries m of the p features at each node. A fit reads the
table twice, to profile it and to bin it. The trees are then grown by one of two plans, and scored out of bag in one
pass over the binned rows. The driver holds the trees, and never a row.
"""

import math
import warnings
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, Inputs
from dmlx.errors import ParameterError
from dmlx.models.trees import importance, out_of_bag
from dmlx.models.trees.binning import Binner
from dmlx.models.trees.docs import fill_tree_docstring
from dmlx.models.trees.estimator import N_ESTIMATORS, TreeClassifier, TreeModel, TreeRegressor
from dmlx.models.trees.fixed_point import RowScales
from dmlx.models.trees.out_of_bag import ForestOutOfBag, ForestVoting, OutOfBagMixin
from dmlx.models.trees.plans import grow_forest
from dmlx.models.trees.resampling import check_max_samples, count_draws, plan_bootstrap
from dmlx.models.trees.training import RowSampler, bin_block
from dmlx.models.trees.tree import Tree
from dmlx.plots.specs import Bars, ChartSpec, Lines

_FOREST_RULES = {
    "n_estimators": N_ESTIMATORS,
    "min_samples_leaf": TreeModel._rules["min_samples_leaf"] | rules.one_of("auto"),
    "bootstrap": rules.BOOLEAN,
    "max_samples": rules.whole(1) | rules.FRACTION | rules.NONE,
    "oob_score": rules.BOOLEAN,
    "oob_importance": rules.BOOLEAN,
    "n_jobs": rules.N_JOBS,
}
_CURVE_POINTS = 100
_NEEDS = "bootstrap=True and oob_score=True"


class _Forest(OutOfBagMixin, TreeModel):
    n_estimators: int
    min_samples_split: int | float
    bootstrap: bool
    max_samples: int | float | None
    oob_score: bool
    oob_importance: bool

    def check_params(self) -> None:
        """Check the parameters, and that those which need `bootstrap` have it."""
        super().check_params()
        for name in ("max_samples", "oob_importance"):
            if getattr(self, name) and not self.bootstrap:
                raise ParameterError(f"{name} needs bootstrap=True.", name)

    def _fit(self, data: Dataset) -> None:
        if self.min_samples_leaf == "auto" and (min_leaf := self._min_leaf(data)) > self._min_leaf_for_text(data):
            warnings.warn(
                f"{type(self).__name__} keeps at least {min_leaf:,} rows in each leaf, since full trees on so many "
                "rows would take much memory. Set min_samples_leaf to choose another size, or to 1 for full trees.",
                stacklevel=4,
            )
        plan, scales = self._prepare(data, self.n_estimators)
        trees, tree_tasks = grow_forest(plan)
        self._keep_trees(trees)

        params = plan.params
        voting = ForestVoting(params.layout, params.bootstrap, params.n_classes, getattr(self, "_votes_hard", False))
        analyses = {}
        if self.oob_importance:
            analyses["importance"] = importance.analyse(plan.blocks, params, plan.block_rows, tree_tasks)
        if self.oob_score and self.bootstrap:
            analyses["oob"] = out_of_bag.analyse(plan.blocks, voting, not data.is_lazy, tree_tasks)
        results = dict(zip(analyses, engine.compute(list(analyses.values())), strict=True))
        if "importance" in results:
            increases = results["importance"]
            increases = increases._replace(losses=np.array(list(map(self._by_column, increases.losses))))
            self.oob_importances_, self.oob_importances_std_ = increases.mean_and_spread()
        if "oob" in results:
            predict_blocks = partial(_predict_out_of_bag, data, self._binner, scales, self.trees_, voting)
            self._keep_out_of_bag_score(results["oob"].score, data, predict_blocks)
            self._keep_out_of_bag(results["oob"])

    def _min_leaf(self, data: Dataset) -> int:
        """With "auto", a tree that nothing else limits has at most a million leaves, whatever the table's size."""
        if self.min_samples_leaf != "auto":
            return super()._min_leaf(data)
        if self.max_depth is not None or self.max_leaf_nodes is not None or self.min_samples_split != 2:
            return 1
        n_rows = data.weights.n_positive
        n_draws = count_draws(self.max_samples, n_rows, 0.0 if data.roles.weight is None else data.weights.total)
        return max(self._min_leaf_for_text(data), math.ceil(min(n_rows, n_draws) / engine.tuning.max_auto_leaves))

    def _min_leaf_for_text(self, data: Dataset) -> int:
        """Free text alone gives few features, on which full trees would all repeat the noise of the nearest row."""
        if self._generated is None:
            return 1
        _, used, _ = self.generated_.origins(self.columns_)
        is_all_text = all(self.generated_.kinds[position] == "text" for position in used)
        return max(1, math.isqrt(data.weights.n_positive) // 4) if is_all_text else 1

    def _bootstrap(self, data: Dataset) -> RowSampler:
        if not self.bootstrap:
            return super()._bootstrap(data)
        check_max_samples(self.max_samples, data)
        return plan_bootstrap(data, self.max_samples, self.random_state, self.n_estimators)

    def _keep_out_of_bag(self, sums: ForestOutOfBag) -> None:
        self.oob_errors_ = sums.errors
        for n_trees in np.unique(np.linspace(1, self.n_estimators, _CURVE_POINTS).round().astype(int)):
            error = self.oob_errors_[n_trees - 1]
            if np.isfinite(error):
                engine.report_point("out-of-bag error", n_trees, error)

    def _oob_facts(self) -> dict[str, Any]:
        """Return the out-of-bag figures that a report shows beside the score."""
        return {}

    def report_items(self) -> list[ChartSpec]:
        """Return the charts for the report: the features' importances, and the out-of-bag figures."""
        items = super().report_items()
        error = "error rate" if isinstance(self, TreeClassifier) else "mean squared error"
        if hasattr(self, "oob_importances_"):
            label = f"rise in a tree's out-of-bag {error}"
            items.append(Bars("Permutation importance", label, self.input_columns, self.oob_importances_))
        if hasattr(self, "oob_score_"):
            curve = {"": (np.arange(1, len(self.oob_errors_) + 1), self.oob_errors_)}
            items.append(Lines("Out-of-bag error", "trees", error, curve))
            items.append(self._out_of_bag_facts(self._oob_facts()))
        return items


def _predict_out_of_bag(
    data: Dataset, binner: Binner, scales: RowScales, trees: list[Tree], voting: ForestVoting
) -> engine.Blocks:
    binned = data.blocks().map(bin_block, binner, data.roles, scales)
    return binned.map(out_of_bag.predict_block, engine.broadcast("model", trees), voting)


@fill_tree_docstring
class RandomForestClassifier(TreeClassifier, _Forest):
    """Breiman's random forest for classification.

    Each tree takes its own bootstrap sample of the whole table, however the table is partitioned.

    Parameters
    ----------
    $n_estimators
    $class_criterion
    $max_depth
    $max_leaf_nodes
    $min_samples_split
    $forest_min_samples_leaf
    $forest_class_max_features
    $bootstrap
    $max_bins
    $forest_class_weight
    $categorical_features
    $generated_features
    $voting
    $out_of_bag
    $n_jobs
    $random_state

    Attributes
    ----------
    $classes_
    $feature_importances_
    $out_of_bag_attributes
    $forest_class_attributes

    Examples
    --------
    >>> import dmlx
    >>> X = [[x] for x in range(100)]
    >>> y = ['low'] * 50 + ['high'] * 50
    >>> model = dmlx.RandomForestClassifier(10).fit(X, y)
    >>> model.predict([[10], [90]]).tolist()
    ['low', 'high']
    """

    _rules: ClassVar[dict[str, rules.Rule]] = (
        TreeClassifier._rules
        | _FOREST_RULES
        | {
            "voting": rules.one_of("soft", "hard"),
            "class_weight": rules.one_of("balanced_subsample") | rules.CLASS_WEIGHT,
        }
    )
    voting: str
    class_weight: Any

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        max_leaf_nodes: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float | str = "auto",
        max_features: int | float | str | None = "sqrt",
        bootstrap: bool = True,
        max_samples: int | float | None = None,
        max_bins: int = 255,
        class_weight: Any = None,
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = True,
        voting: str = "soft",
        oob_score: bool = True,
        oob_importance: bool = False,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def _class_weight(self, inputs: Inputs) -> Any:
        return "balanced" if self.class_weight == "balanced_subsample" else self.class_weight

    def _bootstrap(self, data: Dataset) -> RowSampler:
        """With "balanced_subsample", rows are drawn by sample weight, and the class weights multiply their counts."""
        if self.class_weight != "balanced_subsample" or not self.bootstrap:
            return super()._bootstrap(data)
        unbalanced = replace(data, roles=data.roles._replace(weight=data.roles.sample_weight))
        return super()._bootstrap(unbalanced)._replace(is_by_sample_weight=True)

    @property
    def _votes_hard(self) -> bool:
        return self.voting == "hard"

    @property
    def oob_decision_function_(self) -> Any:
        """Each training row's out-of-bag class shares, or NaN. It is a Dask array if the training data was lazy."""
        return self._get_per_row("oob", "oob_decision_function_", _NEEDS)

    @property
    def error_bound_(self) -> float:
        """Breiman's bound on the generalisation error, ρ(1 − s²)/s². It is NaN unless the strength s is positive."""
        return self.correlation_ * (1 - self.strength_**2) / self.strength_**2 if self.strength_ > 0 else np.nan

    def _keep_out_of_bag(self, sums: ForestOutOfBag) -> None:
        super()._keep_out_of_bag(sums)
        self.strength_, self.correlation_ = sums.strength_and_correlation()

    def _oob_facts(self) -> dict[str, Any]:
        return {
            "strength": self.strength_,
            "correlation": self.correlation_,
            "Breiman's bound on the error": self.error_bound_,
        }


@fill_tree_docstring
class RandomForestRegressor(TreeRegressor, _Forest):
    """Breiman's random forest for regression.

    Each tree takes its own bootstrap sample of the whole table, however the table is partitioned.

    Parameters
    ----------
    $n_estimators
    $regression_criterion
    $max_depth
    $max_leaf_nodes
    $min_samples_split
    $forest_min_samples_leaf
    $forest_regression_max_features
    $bootstrap
    $max_bins
    $categorical_features
    $generated_features
    $out_of_bag
    $n_jobs
    $random_state

    Attributes
    ----------
    $feature_importances_
    $out_of_bag_attributes
    $oob_prediction_

    Examples
    --------
    >>> import dmlx
    >>> X = [[x] for x in range(100)]
    >>> y = [0.0] * 50 + [10.0] * 50
    >>> model = dmlx.RandomForestRegressor(10).fit(X, y)
    >>> model.predict([[10], [90]]).round().tolist()
    [0.0, 10.0]
    """

    _rules: ClassVar[dict[str, rules.Rule]] = TreeRegressor._rules | _FOREST_RULES

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        max_leaf_nodes: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float | str = "auto",
        max_features: int | float | str | None = 1.0,
        bootstrap: bool = True,
        max_samples: int | float | None = None,
        max_bins: int = 255,
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = True,
        oob_score: bool = True,
        oob_importance: bool = False,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    @property
    def oob_prediction_(self) -> Any:
        """Each training row's out-of-bag prediction, or NaN. It is a Dask array if the training data was lazy."""
        return self._get_per_row("oob", "oob_prediction_", _NEEDS)


@fill_tree_docstring
class ExtraTreesClassifier(RandomForestClassifier):
    """Extremely randomised trees for classification.

    A node draws one random threshold for each feature that it tries, and keeps the best of those. Unlike
    scikit-learn's, the trees take bootstrap samples by default.

    Parameters
    ----------
    $n_estimators
    $class_criterion
    $max_depth
    $max_leaf_nodes
    $min_samples_split
    $forest_min_samples_leaf
    $forest_class_max_features
    $bootstrap
    $max_bins
    $forest_class_weight
    $categorical_features
    $generated_features
    $voting
    $out_of_bag
    $n_jobs
    $random_state

    Attributes
    ----------
    $classes_
    $feature_importances_
    $out_of_bag_attributes
    $forest_class_attributes

    Examples
    --------
    >>> import dmlx
    >>> X = [[x] for x in range(100)]
    >>> y = ['low'] * 50 + ['high'] * 50
    >>> model = dmlx.ExtraTreesClassifier(10).fit(X, y)
    >>> model.predict([[10], [90]]).tolist()
    ['low', 'high']
    """

    _random_cuts = True


@fill_tree_docstring
class ExtraTreesRegressor(RandomForestRegressor):
    """Extremely randomised trees for regression.

    A node draws one random threshold for each feature that it tries, and keeps the best of those. Unlike
    scikit-learn's, the trees take bootstrap samples by default.

    Parameters
    ----------
    $n_estimators
    $regression_criterion
    $max_depth
    $max_leaf_nodes
    $min_samples_split
    $forest_min_samples_leaf
    $forest_regression_max_features
    $bootstrap
    $max_bins
    $categorical_features
    $generated_features
    $out_of_bag
    $n_jobs
    $random_state

    Attributes
    ----------
    $feature_importances_
    $out_of_bag_attributes
    $oob_prediction_

    Examples
    --------
    >>> import dmlx
    >>> X = [[x] for x in range(100)]
    >>> y = [0.0] * 50 + [10.0] * 50
    >>> model = dmlx.ExtraTreesRegressor(10).fit(X, y)
    >>> model.predict([[10], [90]]).round().tolist()
    [0.0, 10.0]
    """

    _random_cuts = True
