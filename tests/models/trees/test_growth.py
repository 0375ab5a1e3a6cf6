"""Trees against scikit-learn, against brute force, and against themselves in another order."""

import warnings

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import tree as peer

import dmlx
from dmlx.models.trees import estimator, grower, sparse_columns, training
from dmlx.models.trees.tree import CATEGORY_SET
from tests.helpers import FEATURES, mixed_table, model_bytes


def numeric_problem(n_classes, n_rows=600, gaps=False):
    """Few enough distinct values for binning to lose nothing, and uneven weights, so that gains hardly ever tie."""
    rng = np.random.default_rng(1)
    X = rng.integers(0, 200, (n_rows, 5)).astype(float)
    y = np.sin(X[:, 0] / 30) + X[:, 1] / 100 + (X[:, 2] > 120) + 0.5 * rng.standard_normal(n_rows)
    if gaps:
        X[rng.random(X.shape) < 0.15] = np.nan
    y = np.digitize(y, np.quantile(y, np.linspace(0, 1, n_classes + 1)[1:-1])) if n_classes else y
    return X, y, rng.uniform(0.5, 2, n_rows)


@pytest.mark.parametrize(
    ("n_classes", "criterion"), [(2, "gini"), (4, "gini"), (2, "entropy"), (4, "entropy"), (0, "squared_error")]
)
@pytest.mark.parametrize(
    "limits",
    [
        {"max_depth": 4},
        {"min_samples_split": 90},
        {"min_samples_split": 0.2},
        {"min_samples_leaf": 25},
        {"min_samples_leaf": 0.05},
        {"max_leaf_nodes": 12},
    ],
    ids=str,
)
@pytest.mark.parametrize("gaps", [False, True])
def test_a_tree_equals_scikit_learns(n_classes, criterion, limits, gaps):
    X, y, weights = numeric_problem(n_classes, gaps=gaps)
    name, method = ("DecisionTreeClassifier", "predict_proba") if n_classes else ("DecisionTreeRegressor", "predict")
    ours, theirs = (
        getattr(m, name)(criterion=criterion, random_state=0, **limits).fit(X, y, weights) for m in (dmlx, peer)
    )
    assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-9)
    # With fractional weights, rounding makes scikit-learn split some pure nodes.
    n_real_splits = np.sum((theirs.tree_.children_left >= 0) & (theirs.tree_.impurity > 1e-9))
    assert (ours.get_depth(), ours.get_n_leaves()) == (theirs.get_depth(), n_real_splits + 1)


def test_importances_equal_scikit_learns():
    X, y, _ = numeric_problem(0)
    ours, theirs = (
        module.DecisionTreeRegressor(min_samples_leaf=20, random_state=0).fit(X, y) for module in (dmlx, peer)
    )
    assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-9)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 5, 2: 0.5}])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_class_weights_equal_scikit_learns(class_weight, is_weighted):
    X, y, weights = numeric_problem(4)
    y = np.minimum(y, 2)
    weights = weights * (1 + y) if is_weighted else None
    ours, theirs = (
        m.DecisionTreeClassifier(max_depth=3, class_weight=class_weight, random_state=0).fit(X, y, weights)
        for m in (dmlx, peer)
    )
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-9)


def test_a_misspelt_class_weight_is_refused():
    with pytest.raises(dmlx.DmlxError, match="class_weight names 'Yes'"):
        dmlx.DecisionTreeClassifier(class_weight={"Yes": 2}).fit([[0], [1]], ["no", "yes"])


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (dmlx.RandomForestClassifier(3), "label"),
        (dmlx.RandomForestRegressor(3, max_features=2, min_samples_leaf=3), "amount"),
        (dmlx.ExtraTreesClassifier(3), "flag"),
    ],
)
@pytest.mark.parametrize("order", [grower.BREADTH_FIRST, grower.BEST_FIRST])
def test_the_order_of_growth_changes_no_byte(model, target, order, monkeypatch):
    rows = mixed_table(6000).select([*FEATURES, target])
    depth_first = model_bytes(model.fit(rows, target))
    assert any((tree.nodes >> 62 == CATEGORY_SET).any() for tree in model.trees_)
    monkeypatch.setattr(estimator, "DEPTH_FIRST", order)
    assert model_bytes(model.fit(rows, target)) == depth_first


def test_running_out_of_space_for_category_sets_changes_nothing(monkeypatch):
    rows, model = mixed_table(6000).select([*FEATURES, "flag"]), dmlx.RandomForestClassifier(2)
    expected, allocate = model_bytes(model.fit(rows, "flag")), training.allocate_workspace
    monkeypatch.setattr(training, "allocate_workspace", lambda *a: allocate(*a)._replace(sets=np.empty(2, np.uint32)))
    assert model_bytes(model.fit(rows, "flag")) == expected


def test_constant_features_do_not_count_as_tried():
    X, y, _ = numeric_problem(2)
    padded = np.hstack([np.zeros((len(X), 100)), X])
    assert dmlx.DecisionTreeClassifier(max_features=1).fit(padded, y).score(padded, y) == 1


def test_each_feature_is_tried_equally_often():
    X, y, _ = numeric_problem(2)
    roots = [tree.nodes[0] & 0xFFFF for tree in dmlx.RandomForestClassifier(1000, max_features=1).fit(X, y).trees_]
    assert np.bincount(np.array(roots, int)).min() > 150


def test_a_full_tree_solves_xor_although_no_first_split_gains():
    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert dmlx.DecisionTreeClassifier().fit(X, y).predict(X).tolist() == y


def test_extra_trees_draw_their_thresholds():
    X, y = np.arange(100.0)[:, None], np.arange(100) >= 50
    ramp = dmlx.ExtraTreesClassifier(300, max_depth=1, voting="hard").fit(X, y).predict_proba(X)[:, 1]
    assert_allclose(ramp, np.linspace(0, 1, 100), atol=0.1)


def test_hard_voting_counts_the_trees_choices():
    X, y, _ = numeric_problem(3)
    soft, hard = (dmlx.RandomForestClassifier(9, max_depth=3, voting=v).fit(X, y) for v in ("soft", "hard"))
    members = []
    for tree in list(soft.trees_):
        soft.trees_ = [tree]
        members.append(soft.predict_proba(X))
    assert_allclose(hard.predict_proba(X), np.mean([np.eye(3)[shares.argmax(1)] for shares in members], axis=0))


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-12), (1e12, 1), (0, 1e15)])
@pytest.mark.parametrize("weight", [1e-9, 1e9, 1e250])
def test_fixed_point_suits_any_scale(offset, scale, weight):
    X, y, weights = numeric_problem(0)
    tree = dmlx.DecisionTreeRegressor(max_depth=3)
    expected = tree.fit(X, y, weights).predict(X)
    assert_allclose(
        (tree.fit(X, offset + scale * y, weight * weights).predict(X) - offset) / scale, expected, atol=1e-3
    )


def test_one_huge_target_does_not_blur_the_rest():
    X, y = np.arange(200.0)[:, None], np.append(np.linspace(0, 1, 199), 1e12)
    assert_allclose(dmlx.DecisionTreeRegressor().fit(X, y).predict(X), y, atol=1e-3)


class TestMissingValues:
    @pytest.mark.parametrize("side", [0, 1])
    def test_they_learn_their_side(self, side):
        X, y = np.array([*range(10), np.nan, np.nan])[:, None], [0] * 7 + [1] * 3 + [side] * 2
        assert dmlx.DecisionTreeClassifier(max_depth=1).fit(X, y).predict(X).tolist() == y

    def test_being_missing_can_be_the_whole_split(self):
        tree = dmlx.DecisionTreeClassifier(max_depth=1).fit([[1], [2], [np.nan]], [0, 0, 1])
        assert tree.predict([[-np.inf], [9], [np.nan]]).tolist() == [0, 0, 1]

    @pytest.mark.parametrize("cut", [3, 7])
    def test_without_examples_they_follow_the_heavier_side(self, cut):
        tree = dmlx.DecisionTreeClassifier().fit(np.arange(10)[:, None], np.arange(10) >= cut)
        assert tree.predict([[np.nan]])[0] == (cut < 5)


class TestCategories:
    @pytest.mark.parametrize(("n_levels", "n_chosen"), [(12, 5), (3000, 1400), (3000, 20)])
    @pytest.mark.parametrize("model", [dmlx.DecisionTreeClassifier, dmlx.DecisionTreeRegressor])
    def test_one_split_finds_any_set_of_levels(self, n_levels, n_chosen, model):
        codes = np.arange(30 * n_levels) % n_levels
        y = np.isin(codes, np.random.default_rng(0).permutation(n_levels)[:n_chosen]).astype(int)
        frame = pd.DataFrame({"level": codes.astype(str)})
        assert_allclose(model(max_depth=1).fit(frame, y).predict(frame), y, atol=1e-12)

    def test_many_classes_sort_by_the_class_that_differs(self):
        codes, rng = np.arange(4000) % 10, np.random.default_rng(0)
        y = np.where(rng.random(4000) < 0.5, 0, 1 + codes % 2)
        frame = pd.DataFrame({"level": codes.astype(str)})
        shares = dmlx.DecisionTreeClassifier(max_depth=1).fit(frame, y).predict_proba(frame)
        assert_array_equal(shares[:, 1] > 0, codes % 2 == 0)

    def test_an_unseen_level_goes_the_way_of_missing(self):
        rows = mixed_table(3000).select([*FEATURES, "flag"])
        forest, frame = dmlx.RandomForestClassifier(5).fit(rows, "flag"), rows.to_pandas()
        unseen, missing = (forest.predict_proba(frame.assign(colour=value)) for value in ("mauve", None))
        assert_array_equal(unseen, missing)

    def test_numbers_can_be_declared_categorical(self):
        frame = pd.DataFrame({"zip": np.arange(400) % 8, "y": np.arange(400) % 2})
        tree = dmlx.DecisionTreeClassifier(max_depth=1, categorical_features=["zip"]).fit(frame, "y")
        assert tree.feature_kinds_.to_dict() == {"zip": "categorical"}
        assert tree.score(frame.astype({"zip": float}), "y") == 1

    @pytest.mark.parametrize("class_weight", [None, "balanced"])
    def test_thousands_of_random_levels_are_never_sorted_by_target(self, class_weight):
        rng = np.random.default_rng(0)
        frame = pd.DataFrame({"noise": rng.integers(0, 2000, 60_000).astype(str), "y": rng.random(60_000) < 0.02})
        forest = dmlx.RandomForestClassifier(5, max_depth=2, class_weight=class_weight).fit(frame, "y")
        assert not any(len(tree.sets) for tree in forest.trees_)

    @pytest.mark.parametrize(("n_levels", "n_classes"), [(100, 2), (800, 2), (400, 4), (1000, 0)])
    def test_a_forest_uses_a_strong_category_of_many_levels(self, n_levels, n_classes):
        rng, n_rows = np.random.default_rng(0), 40 * n_levels
        codes = rng.integers(0, n_levels, n_rows)
        effects = 1.2 * rng.normal(size=(n_levels, n_classes or 1))[codes]
        noisy = effects + rng.gumbel(size=effects.shape)
        y, ideal = (values.argmax(axis=1) if n_classes else values[:, 0] for values in (noisy, effects))
        frame = pd.DataFrame({"level": codes.astype(str), "a": rng.random(n_rows), "b": rng.random(n_rows)})
        kind = dmlx.RandomForestClassifier if n_classes else dmlx.RandomForestRegressor
        half = n_rows // 2
        score = kind(20, min_samples_leaf=5).fit(frame[:half], y[:half]).score(frame[half:], y[half:])
        chance, best = (1 / n_classes, np.mean(y == ideal)) if n_classes else (0, ideal.var() / y.var())
        assert score - chance > 0.7 * (best - chance)

    def test_an_id_column_is_refused_without_generated_features(self):
        tree = dmlx.DecisionTreeRegressor(generate_features=False)
        with pytest.raises(dmlx.DmlxError, match="'id' has 70,000 categories"):
            tree.fit(pd.DataFrame({"id": np.arange(70_000).astype(str), "y": 1.0}), "y")


class TestBinning:
    rng = np.random.default_rng(0)

    def accuracy(self, values, y, **params):
        rows = pa.table({"x": values, "y": y})
        return dmlx.DecisionTreeClassifier(**params).fit(rows, "y").score(rows, "y")

    def test_few_distinct_values_each_get_a_bin(self):
        values = np.concatenate([np.zeros(100_000), np.arange(255.0)])
        assert self.accuracy(values, values % 2 == 1) == 1

    @pytest.mark.parametrize("rare", [-999.0, 1e9, np.inf])
    def test_a_rare_value_is_isolated(self, rare):
        values = np.append(self.rng.standard_normal(100_000), [rare] * 3)
        assert self.accuracy(values, values == rare) == 1

    def test_a_common_value_leaves_the_bins_to_the_rest(self):
        values = np.concatenate([np.zeros(100_000), self.rng.random(1000)])
        assert len(dmlx.DecisionTreeRegressor().fit(values[:, None], values).edges_[0]) == 254

    def test_a_heavy_tail_stays_sharp(self):
        values = np.exp(2.5 * self.rng.standard_normal((100_000, 1)))
        assert dmlx.DecisionTreeRegressor().fit(values, values[:, 0]).score(values, values[:, 0]) > 0.995

    @pytest.mark.parametrize("kind", [pa.int64(), pa.timestamp("ns")])
    def test_nanoseconds_are_kept(self, kind):
        ticks = np.arange(200)
        assert self.accuracy(pa.array(1_700_000_000_000_000_001 + ticks).cast(kind), ticks % 2 == 0) == 1

    def test_max_bins_sets_the_resolution(self):
        values = np.arange(3000.0)
        assert self.accuracy(values, values % 2 == 0, max_bins=3000) == 1
        assert dmlx.DecisionTreeRegressor(max_bins=4).fit(values[:, None], values).get_n_leaves() == 4

    def test_a_threshold_sits_in_the_middle_of_the_gap(self):
        tree = dmlx.DecisionTreeClassifier().fit([[0], [10]], [0, 1])
        assert tree.predict([[4.9], [5.1]]).tolist() == [0, 1]


def test_a_row_of_tiny_weight_keeps_its_target():
    x = np.arange(20.0)
    model = dmlx.DecisionTreeRegressor().fit(x[:, None], x, np.where(x == 3, 1e-20, 1))
    assert_allclose(model.predict(x[:, None]), x, atol=1e-2)


def test_a_default_forest_limits_its_leaves_by_the_number_of_rows(tune):
    X, y, *_ = numeric_problem(0)
    full = dmlx.RandomForestRegressor(2).fit(X, y)
    tune(max_auto_leaves=len(X) // 3)
    with pytest.warns(UserWarning, match="keeps at least 3 rows in each leaf"):
        limited = dmlx.RandomForestRegressor(2).fit(X, y)
    assert_array_equal(limited.predict(X), dmlx.RandomForestRegressor(2, min_samples_leaf=3).fit(X, y).predict(X))
    assert max(tree.n_leaves for tree in limited.trees_) <= len(X) // 3 < full.trees_[0].n_leaves
    with warnings.catch_warnings(action="error"):
        for limit in ({"min_samples_leaf": 1}, {"max_depth": 100}):
            assert_array_equal(dmlx.RandomForestRegressor(2, **limit).fit(X, y).predict(X), full.predict(X))
        dmlx.RandomForestRegressor(2, max_samples=0.3).fit(X, y)
    with pytest.warns(UserWarning, match="keeps at least 3 rows in each leaf"):  # the fraction is of the total weight
        dmlx.RandomForestRegressor(2, max_samples=0.3, oob_score=False).fit(X, y, np.full(len(X), 100.0))


@pytest.mark.slow
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("n_classes", "min_leaf"), [(0, 1), (0, 2), (2, 1), (11, 3)])
def test_shortcuts_for_sparse_columns_and_tiny_nodes_change_no_byte(n_classes, min_leaf, is_weighted, monkeypatch):
    rng = np.random.default_rng(n_classes)
    X = rng.standard_normal((1500, 150)) * (rng.random((1500, 150)) < np.where(np.arange(150) % 10, 0.03, 1))
    X[rng.random(X.shape) < 0.005] = np.nan
    amount = np.nansum(X[:, 1:40], axis=1)
    y = pd.qcut(amount, n_classes, labels=False) if n_classes else amount
    weights = rng.exponential(size=len(X)) if is_weighted else None
    forest = dmlx.RandomForestClassifier if n_classes else dmlx.RandomForestRegressor
    model = forest(2, max_features=40, min_samples_leaf=min_leaf).fit(X, y, weights)
    binner = model._binner
    lists = sparse_columns.find_sparse_columns(binner(dmlx.as_table(X).to_arrow()), binner.layout)
    assert (lists.usual_bins >= 0).sum() > 120
    with_shortcuts = model_bytes(model)
    # With a limit on the leaves, the spread plan searches every node by histograms alone, which have no shortcuts.
    limited = model_bytes(model.set_params(max_leaf_nodes=1500).fit(X, y, weights))
    with dask.config.set({"dmlx.plan": "spread"}):
        assert model_bytes(model.fit(X, y, weights)) == limited
    monkeypatch.setattr(sparse_columns, "_MAX_LISTED_SHARE", -1)
    assert model_bytes(model.set_params(max_leaf_nodes=None).fit(X, y, weights)) == with_shortcuts
