"""What the tree models share: parameters, growth rules, prediction and importances."""

import math
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dmlx import rules
from dmlx.data.dataset import Dataset, Inputs, load_dataset
from dmlx.data.records import has_form
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.base import Classifier, Regressor
from dmlx.models.compiled import compiled
from dmlx.models.features.estimator import FEATURE_RULES, GeneratingModel
from dmlx.models.trees.binning import Binner, fit_binner
from dmlx.models.trees.compiled import CompiledTrees, tree_binner
from dmlx.models.trees.fixed_point import RowScales, choose_scales
from dmlx.models.trees.grower import BEST_FIRST, DEPTH_FIRST, GrowthRules
from dmlx.models.trees.histogram import MAX_ROWS
from dmlx.models.trees.layout import MAX_BINS
from dmlx.models.trees.plans import ForestPlan, grow_one_tree, make_plan
from dmlx.models.trees.splitting import ENTROPY, GINI, SQUARED_ERROR, SplitRules
from dmlx.models.trees.training import GrownTree, RowSampler, TreeParams
from dmlx.models.trees.tree import Tree, is_sound
from dmlx.models.trees.weights import effective_share, narrow_weight_gaps, summarise_weights
from dmlx.plots.specs import Bars, ChartSpec

_CRITERIA = {
    "gini": GINI,
    "entropy": ENTROPY,
    "log_loss": ENTROPY,
    "squared_error": SQUARED_ERROR,
    "friedman_mse": SQUARED_ERROR,  # it ranks splits as the squared error does
}
_UNLIMITED = 2**31
_DISTINCT_SHARE = 1 - math.exp(-1)  # the distinct rows of a bootstrap sample, for each draw

N_ESTIMATORS = rules.whole(1, 100_000)
MIN_SAMPLES_SPLIT = rules.whole(2) | rules.FRACTION


class BinnedModel(GeneratingModel):
    """A model made of frozen trees over binned columns."""

    _rules: ClassVar[dict[str, rules.Rule]] = FEATURE_RULES | {
        "max_depth": rules.whole(1) | rules.NONE,
        "max_leaf_nodes": rules.whole(2) | rules.NONE,
        "min_samples_leaf": rules.whole(1) | rules.FRACTION,
        "max_features": rules.one_of("sqrt", "log2") | rules.whole(1) | rules.FRACTION | rules.NONE,
        "max_bins": rules.whole(2, MAX_BINS),
        "categorical_features": rules.COLUMNS,
        "random_state": rules.SEED,
    }

    max_depth: int | None
    max_leaf_nodes: int | None
    min_samples_leaf: Any
    max_features: Any
    max_bins: int
    random_state: int

    edges_: list[np.ndarray]
    trees_: list[Tree]
    feature_importances_: np.ndarray

    # For a model of more features than a node can number: those that its trees use. A node has a position in this.
    tree_features_: np.ndarray

    _reads_matrix = True

    @property
    def _binner(self) -> Binner:
        """The binner of the features as the trees number them."""
        return tree_binner(self._feature_columns, self.edges_, vars(self).get("tree_features_"))

    @property
    def _n_outputs(self) -> int:
        return len(self.labels_) if isinstance(self, Classifier) else 1

    def _load(self, inputs: Inputs) -> Dataset:
        inputs, categorical = self._feature_inputs(inputs)
        class_weight = self._class_weight(inputs)
        data = load_dataset(
            inputs,
            self._target_use,
            bins=self.max_bins,
            categorical=categorical,
            class_weight=class_weight,
            stays_sparse=self._stays_sparse,
        )
        return narrow_weight_gaps(data, inputs, self.max_bins)

    def _size_limits(self) -> tuple[int, int]:
        """Return the limits on the depth and on the leaves."""
        max_depth = min(self.max_depth or _UNLIMITED, _UNLIMITED)
        max_leaves = min(self.max_leaf_nodes or _UNLIMITED, _UNLIMITED)
        return int(max_depth), int(max_leaves)

    def _min_leaf(self, data: Dataset) -> int:
        return _as_rows(self.min_samples_leaf, data)

    def _min_split(self, data: Dataset) -> int:
        """Return the fewest rows of a node that may split."""
        return max(_as_rows(getattr(self, "min_samples_split", 2), data), 2 * self._min_leaf(data))

    def _expected_depth(self, n_rows: int) -> float:
        """Return roughly how many splits a row passes in a tree."""
        max_depth, max_leaves = self._size_limits()
        return min(max_depth, math.log2(2 + min(n_rows, max_leaves)))

    def _n_tried(self, n_features: int, parameter: str = "max_features") -> int:
        """Return how many features each node tries, or how many another such `parameter` asks for."""
        requested = getattr(self, parameter)
        if requested is None or isinstance(requested, str):
            return max(
                1, int({None: n_features, "sqrt": math.sqrt(n_features), "log2": math.log2(n_features)}[requested])
            )
        n_allowed = max(n_features, len(vars(self).get("columns_", ())))  # some columns may be left out
        if requested > n_allowed:
            raise ParameterError(f"{parameter} is {requested}, but there are only {n_allowed} features.", parameter)
        if isinstance(requested, Integral):
            return min(int(requested), n_features)
        return max(1, int(requested * n_features))

    @property
    def _compiled(self) -> CompiledTrees:
        return compiled(
            self, CompiledTrees, self._feature_columns, self.edges_, self.trees_, vars(self).get("tree_features_")
        )

    def _takes_plain_rows(self) -> bool:
        return "tree_features_" not in vars(self) and super()._takes_plain_rows()

    def _nanoseconds_per_row(self) -> float:
        return self._compiled.nanoseconds_per_row

    def _sum_trees(self, rows: pa.Table, hard: bool = False, baseline: np.ndarray | None = None) -> np.ndarray:
        """Return the trees' outputs or, if `hard`, their votes, added in order to `baseline`, as (rows, outputs)."""
        trees = self._compiled
        totals = np.zeros((len(rows), self._n_outputs)) if baseline is None else baseline[None].repeat(len(rows), 0)
        trees.add_rows(self._feature_rows(rows), hard, totals)
        return totals

    def _check_state(self) -> None:
        used = vars(self).get("tree_features_")
        if used is not None and not (
            has_form(used, np.int64, used.size)
            and used.size
            and 0 <= used.min() <= used.max() < len(self.edges_) == len(self._feature_columns)
        ):
            raise ValueError("the features of its trees are malformed")
        binner = self._binner
        if not self.trees_ or not self.columns_ or not binner.is_sound():
            raise ValueError("its trees, columns or bin edges are missing or malformed")
        if not all(is_sound(tree, binner.layout, self._n_outputs) for tree in self.trees_):
            raise ValueError("one of its trees is malformed")

    def report_items(self) -> list[ChartSpec]:
        """Return the charts for the report."""
        title = "Feature importance"
        label = "share of the fall in impurity"
        return [Bars(title, label, self.input_columns, self.feature_importances_)]


def _as_rows(amount: float, data: Dataset) -> int:
    """Return a number of rows that is given as such, or as a fraction of the rows that have weight."""
    return int(min(amount, _UNLIMITED)) if isinstance(amount, Integral) else math.ceil(amount * data.weights.n_positive)


class TreeModel(BinnedModel):
    """Trees that are grown independently, and averaged."""

    _rules: ClassVar[dict[str, rules.Rule]] = BinnedModel._rules | {"min_samples_split": MIN_SAMPLES_SPLIT}
    _random_cuts: ClassVar[bool] = False
    _family = "trees"

    criterion: str

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        is_count = isinstance(self.max_features, Integral)
        n_tried = self.max_features if is_count else self._n_tried(max(1, n_columns))
        nanoseconds_per_tree = 50_000 + n_rows * self._expected_depth(n_rows) * (12 + 2 * n_tried)
        return 1e-9 * (30 * n_rows * n_columns + getattr(self, "n_estimators", 1) * nanoseconds_per_tree)

    def _fit_one_tree(self, data: Dataset) -> None:
        plan, _ = self._prepare(data, n_trees=1)
        self._keep_trees(grow_one_tree(plan))

    def _bootstrap(self, data: Dataset) -> RowSampler:
        """Say which rows each tree takes."""
        return RowSampler(self.random_state, len(data.table), None)

    def _prepare(
        self, data: Dataset, n_trees: int, bootstrap: RowSampler | None = None
    ) -> tuple[ForestPlan, RowScales]:
        """Bin the table, and say how to grow trees on it. All refusals come before the first pass."""
        n_rows = len(data.table)
        if n_rows > MAX_ROWS:
            raise DmlxError(f"Trees take at most {MAX_ROWS:,} rows, not {n_rows:,}.")
        binner = fit_binner(data.features, self.max_bins)
        n_tried = self._n_tried(len(data.features))
        bootstrap = bootstrap or self._bootstrap(data)
        scales = choose_scales(data, bootstrap.rate)._replace(is_by_sample_weight=bootstrap.is_by_sample_weight)
        self.edges_ = binner.edges
        growth = GrowthRules(
            self._split_rules(data, scales, bootstrap),
            n_tried,
            *self._size_limits(),
            order=DEPTH_FIRST if self.max_leaf_nodes is None else BEST_FIRST,
            min_split=self._min_split(data),
            target_unit=scales.target_unit,
        )
        n_classes = 0 if data.roles.classes is None else len(data.roles.classes)
        params = TreeParams(binner.layout, growth, scales.of_leaves, n_classes, bootstrap, int(n_trees))
        return make_plan(data, binner, scales, self.max_bins, params), scales

    def _split_rules(self, data: Dataset, scales: RowScales, bootstrap: RowSampler) -> SplitRules:
        """Return the rules for splits. Evidence for sorting categories is in distinct rows of a bootstrap sample."""
        weights = data.weights
        min_leaf = self._min_leaf(data)
        has_class_weights = getattr(self, "class_weight", None) is not None
        # Larger leaves are counted in rows, which suggests that each row is one observation, however it is weighted.
        are_counts = not weights.n_fractional and min_leaf == 1
        row_worth = 0.0
        draw_worth = 0.0
        if bootstrap.rate is not None and not bootstrap.is_by_sample_weight:
            # Drawing one observation several times adds no evidence. `repeats` is how often that is expected.
            n_ordinary, total, n_effective = summarise_weights(data).ordinary()
            n_draws = bootstrap.rate * total
            is_drawn_as_counts = are_counts and not has_class_weights and round(n_draws) > n_ordinary
            repeats = bootstrap.rate if is_drawn_as_counts else n_draws / n_effective
            draw_worth = 2 * _DISTINCT_SHARE / (1 + repeats)
        elif bootstrap.n_draws is None and are_counts:
            draw_worth = _DISTINCT_SHARE  # whole weights are repeated rows, perhaps those of a bagged member
        else:
            row_worth = effective_share(data)  # uneven weights hold less evidence than their rows suggest
        criterion = _CRITERIA[self.criterion]
        weight_worth = draw_worth / scales.weight
        return SplitRules(criterion, min_leaf, self._random_cuts, row_worth, weight_worth, scales.gain_to_squares)

    def _keep_trees(self, grown: list[GrownTree]) -> None:
        self.trees_ = [entry.tree for entry in grown]
        self.feature_importances_ = shares(self._by_column(np.asarray(sum(shares(entry.gains) for entry in grown))))


def shares(amounts: Any) -> np.ndarray:
    """Return `amounts` divided by their sum, unless that is 0."""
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
    _rules: ClassVar[dict[str, rules.Rule]] = TreeModel._rules | {
        "criterion": rules.one_of("squared_error", "friedman_mse")
    }

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._sum_trees(rows)[:, 0] / len(self.trees_)
