"""Boosting's narrow sums, sparse columns, column samples and trees for many classes, against exact or naive ones."""

import pickle

import dask
import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn import ensemble as peer
from sklearn.metrics import log_loss

import dmlx
from dmlx.models.trees.boosting import bins, grower, passes
from dmlx.models.trees.boosting.packing import Packing
from dmlx.models.trees.boosting.transport import NodeHistograms
from dmlx.models.trees.tree import LEAF, fields_of
from tests.helpers import model_bytes

Classifier, Regressor = dmlx.GradientBoostingClassifier, dmlx.GradientBoostingRegressor
# Cells are one word below 65,536 rows. Above that they are wider than the rows, which must be moved in time.
for_sizes = pytest.mark.parametrize("n_rows", [12_000, 90_000])


def problem(n_rows, n_features=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 40, (n_rows, n_features)).astype(float)
    return X, np.sin(X[:, 0] / 5) + X[:, 1] / 20 + 0.2 * rng.standard_normal(n_rows)


def split_features(tree):
    kinds, features, _, _ = fields_of(tree.nodes)
    return set(features[kinds != LEAF].tolist())


@pytest.fixture
def planes(monkeypatch):
    """The numbers of words in a row and in a cell, for each tree."""
    seen = []
    fit_tree = grower.TreeGrower.fit_tree

    def recording_fit_tree(self, number, root, previous):
        seen.append((root.rounding.rows.n_planes, root.rounding.cells.n_planes))
        return fit_tree(self, number, root, previous)

    monkeypatch.setattr(grower.TreeGrower, "fit_tree", recording_fit_tree)
    return seen


@for_sizes
def test_narrow_rows_give_exact_leaves_and_the_loss_of_exact_splits(n_rows, planes):
    X, y = problem(n_rows)
    X[:, 2] = X[:, 0] > 0  # nearly all the rows are in one cell
    tree = Regressor(1, learning_rate=1, max_depth=4).fit(X, y).predict(X)
    _, leaves = np.unique(tree, return_inverse=True)
    assert_allclose(tree, (np.bincount(leaves, y) / np.bincount(leaves))[leaves], atol=1e-12)
    options = {"max_depth": 4, "learning_rate": 0.5}
    exact = peer.HistGradientBoostingRegressor(max_iter=4, early_stopping=False, **options).fit(X, y)
    assert Regressor(4, **options).fit(X, y).history_[-1] == pytest.approx(np.mean((exact.predict(X) - y) ** 2), 1e-3)
    assert set(planes) == {(1, 1) if n_rows < 2**16 else (1, 2)}


@for_sizes
def test_whole_weights_equal_repeated_rows_when_rows_are_narrow(n_rows, planes):
    X, y = problem(n_rows // 3)
    weights = np.random.default_rng(0).integers(0, 7, len(y))
    model = Classifier(3, max_depth=7, min_samples_leaf=1)
    repeated = model.fit(X.repeat(weights, axis=0), (y > 1).repeat(weights)).decision_function(X)
    assert_allclose(model.fit(X, y > 1, weights).decision_function(X), repeated, atol=1e-9)
    assert {rows for rows, _ in planes} == {1}


@for_sizes
@pytest.mark.parametrize("dwarfing", ["a target", "a weight", "most weights"])
def test_rows_that_dwarf_the_rest_leave_them_their_splits(n_rows, dwarfing):
    X, y = problem(n_rows)
    is_large = np.arange(n_rows) < (0.95 * n_rows if dwarfing == "most weights" else 1)
    X[:, 3] = is_large
    targets = np.where(is_large, 1e9 if dwarfing == "a target" else -5, y)
    weights = np.where(is_large, 1 if dwarfing == "a target" else 1e7, 1)
    model = Regressor(1, learning_rate=1, max_depth=7, min_samples_leaf=1).fit(X, targets, weights)
    assert np.mean((model.predict(X) - y)[~is_large] ** 2) < 0.2 * y.var()


def test_a_huge_effect_leaves_the_small_ones_their_splits():
    X, y = problem(12_000)
    model = Regressor(12, learning_rate=0.2, max_depth=7).fit(X, y + 1e6 * (X[:, 3] < 20))
    is_low = X[:, 3] >= 20
    assert np.var((model.predict(X) - y)[is_low]) < 0.1 * y.var()


def test_huge_poisson_rates_leave_the_small_ones_their_hessians(monkeypatch):
    X, y = problem(70_000)
    X[:, 3] = X[:, 3] < 20
    counts = np.random.default_rng(0).poisson(np.where(X[:, 3], 1e10, np.exp(2 * y - 2)))
    model = Regressor(40, loss="poisson", learning_rate=0.7, max_depth=3)
    fitted = model.fit(X, counts).predict(X[:1000])
    # Now each field has a word of its own.
    monkeypatch.setattr("dmlx.models.trees.boosting.packing._SHARED_COUNT_BITS", 0)
    monkeypatch.setattr(grower, "_MAX_UNROUNDED_BINS", X.size)
    assert_allclose(fitted, model.fit(X, counts).predict(X[:1000]), rtol=1e-3)


@pytest.mark.parametrize("n_rows", [12_000, pytest.param(90_000, marks=pytest.mark.slow)])
def test_narrow_rows_give_one_answer_on_any_shards_and_threads(n_rows, tune):
    tune(max_block_rows=4096, min_thread_job_seconds=1e-9)
    X, y = problem(n_rows, 70)
    X[:, 50:] *= X[:, 50:] < 3
    model = Classifier(2, max_depth=None, max_leaf_nodes=40, subsample=0.9, max_features_per_tree=69)
    with dask.config.set(scheduler="sync"):
        expected = model_bytes(model.fit(X, y > 1))
    for plan in ("replicated", "spread"):
        with dask.config.set({"dmlx.plan": plan, "num_workers": 3}):
            assert model_bytes(model.fit(X, y > 1)) == expected


@pytest.mark.parametrize("packing", [Packing.narrow(14), Packing.wide(20, 1), Packing.wide(30, 1), Packing.wide(9, 3)])
def test_histograms_travel_in_few_bytes_and_arrive_whole(packing):
    rng = np.random.default_rng(0)
    sent = NodeHistograms(4, 3000, packing)
    sent.sums[:] = 0  # the first node stays empty
    for sums, (count_bits, bits) in zip(sent.sums[1:], [(1, 1), (5, 12), (9, 61)], strict=True):
        sums[0] += rng.integers(0, 2**count_bits, 3000)
        hessians = rng.integers(0, 2 ** min(bits, packing.hessian_bits), 3000)
        sums[packing.hessian_plane] += hessians << packing.hessian_shift
        largest = 2 ** min(bits, packing.gradient_bits) - 1
        sums[packing.gradient_plane :] += rng.integers(-largest, largest + 1, 3000) << packing.gradient_shift
    content = pickle.dumps(sent)
    received = pickle.loads(content)
    assert_array_equal(received.expanded().sums, sent.sums)
    forwarded = pickle.loads(pickle.dumps(received))
    assert_array_equal((received + forwarded).expanded().sums, 2 * sent.sums)
    assert_array_equal((received + sent + forwarded).sums, 3 * sent.sums)
    if packing.n_planes == packing.gradient_plane + 1:
        assert len(content) < 3000 * (1 + 4 + 8 * packing.n_planes) + 1000


def test_best_first_growth_counts_few_nodes_that_it_does_not_use(monkeypatch, tune):
    tune(max_small_level_seconds=0)
    n_counted = []
    build = passes.build_histograms
    monkeypatch.setattr(passes, "build_histograms", lambda *args: n_counted.append(len(args[1].nodes)) or build(*args))
    X, y = problem(4000)
    options = {"max_depth": None, "max_leaf_nodes": 60, "min_samples_leaf": 10}
    model = Regressor(6, **options).fit(X, y)
    assert_allclose(
        model.predict(X), peer.HistGradientBoostingRegressor(max_iter=6, **options).fit(X, y).predict(X), 0, 1e-6
    )
    assert sum(n_counted) < 1.15 * 6 * 60 and len(n_counted) < 6 * 20


@pytest.mark.parametrize(("n_rows", "n_dense"), [(1500, 0), (1500, 2), pytest.param(70_000, 2, marks=pytest.mark.slow)])
def test_sparse_columns_give_the_model_of_dense_ones(n_rows, n_dense, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.choice([0, -2, -1, 1, 3, np.nan], (n_rows, 20), p=[0.93, 0.02, 0.01, 0.02, 0.01, 0.01])
    X[:, 20 - n_dense :] = rng.integers(0, 9, (n_rows, n_dense))
    X[3:, 5] = 0  # too few values for any split
    y = np.nan_to_num(X, nan=2) @ rng.standard_normal(20) + rng.standard_normal(n_rows)
    model = Regressor(3, max_depth=7, min_samples_leaf=5, subsample=0.8, max_features_per_tree=0.9)
    monkeypatch.setattr(bins, "_MIN_SPARSE_FEATURES", 1000)
    dense = model.fit(X, y).predict(X)
    monkeypatch.undo()
    assert_allclose(model.fit(X, y).predict(X), dense, atol=1e-12)
    assert model.history_[-1] == pytest.approx(np.mean((dense - y) ** 2))


def test_a_sparse_column_has_a_bin_for_about_each_leafs_worth_of_rows():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((4000, 16)) * (rng.random((4000, 16)) < 0.05)
    model = Regressor(1, learning_rate=1, max_depth=2).fit(X, np.sign(X[:, 0]))
    assert max(map(len, model.edges_)) < 15
    assert_allclose(model.predict(X), np.sign(X[:, 0]), atol=1e-12)


def test_each_tree_draws_its_own_features_and_splits_as_if_it_had_no_others():
    X, y = problem(1000, 12)
    model = Regressor(12, max_features_per_tree=0.25).fit(X, y)
    used = list(map(split_features, model.trees_))
    assert max(map(len, used)) == 3 and len(set().union(*used)) > 8
    columns = sorted(used[0])
    assert_allclose(next(model.staged_predict(X)), Regressor(1).fit(X[:, columns], y).predict(X[:, columns]))
    with pytest.raises(dmlx.DmlxError, match="max_features_per_tree is 13"):
        Regressor(max_features_per_tree=13).fit(X, y)


@pytest.mark.parametrize("n_classes", [3, 9])
def test_one_tree_for_all_classes_takes_each_classs_newton_step(n_classes, tmp_path):
    X, y = problem(2000)
    labels = np.digitize(y, np.quantile(y, np.linspace(0, 1, n_classes + 1)[1:-1]))
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    model = Classifier(8, multi_strategy="multi_output_tree", max_depth=4, l2_regularization=1).fit(X, labels, weights)
    assert len(model.trees_) == model.n_estimators_ == 8

    before, after = list(model.staged_decision_function(X))[2:4]
    probabilities = softmax(before, axis=1)
    _, leaves = np.unique((after - before).round(9), axis=0, return_inverse=True)
    gradients = (probabilities - np.eye(n_classes)[labels]) * weights[:, None]
    hessians = probabilities * (1 - probabilities) * weights[:, None]
    members = np.eye(leaves.max() + 1)[leaves.ravel()]
    assert_allclose(after - before, -0.1 * members @ (members.T @ gradients / (members.T @ hessians + 1)), atol=1e-12)

    assert model.history_[-1] == pytest.approx(log_loss(labels, model.predict_proba(X), sample_weight=weights))
    assert model.history_[-1] < 1.1 * Classifier(8, max_depth=4).fit(X, labels, weights).history_[-1]
    dmlx.save(model, tmp_path / "model.dmlx")
    assert_array_equal(dmlx.load(tmp_path / "model.dmlx").predict_proba(X), model.predict_proba(X))
    assert dmlx.export_text(model, max_depth=None).count(" for ") == 3 * model.trees_[0].n_leaves


def test_one_tree_for_all_classes_groups_categories_that_tell_nothing_of_the_first_class():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 40, 3000)
    labels = np.where(rng.random(len(codes)) < 0.2, 0, 1 + rng.integers(0, 2, 40)[codes])
    table = pa.table({"code": codes.astype(str), "label": labels})
    model = Classifier(1, multi_strategy="multi_output_tree", max_depth=1, learning_rate=1).fit(table, "label")
    assert_array_equal(model.predict(table)[labels > 0], labels[labels > 0])
