"""Out-of-bag figures against brute force, the forest's limits, and its scores on real data."""

import copy

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import r2_score, roc_auc_score, root_mean_squared_error

import dmlx
from dmlx.models.trees.training import RowSampler
from dmlx.sampling.streams import permutation, stream_key
from tests.helpers import FEATURES, every_fifth, mixed_table

N_ROWS = 70_000  # two blocks
WEIGHTS = np.random.default_rng(0).choice([0, 0.5, 1, 3], N_ROWS)


def by_tree(forest, method, rows, weights):
    """Each tree's output, and whether it left each row out when it drew by `weights`."""
    single, outputs = copy.copy(forest), []
    for tree in forest.trees_:
        single.trees_ = [tree]
        outputs.append(getattr(single, method)(rows))
    rate = np.count_nonzero(weights) / weights.sum()
    bootstrap, means = RowSampler(forest.random_state, len(rows), len(rows), rate), (rate * weights).astype(np.float32)
    return np.array(outputs), np.array([bootstrap.counts(n, 0, len(rows), means) == 0 for n in range(len(outputs))])


@pytest.mark.parametrize("voting", ["soft", "hard"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_out_of_bag_figures_of_a_classifier_equal_brute_force(voting):
    rows = mixed_table(N_ROWS).select([*FEATURES, "label"])
    forest = dmlx.RandomForestClassifier(8, max_depth=7, voting=voting, class_weight={"low": 2})
    forest.fit(rows, "label", WEIGHTS)
    shares, is_out = by_tree(forest, "predict_proba", rows, WEIGHTS * np.where(rows["label"].to_numpy() == "low", 2, 1))
    truth, n_out = np.searchsorted(forest.classes_, rows["label"].to_numpy()), is_out.cumsum(0)
    running = (shares * is_out[..., None]).cumsum(0)
    errors = [
        np.average(sums.argmax(1) != truth, weights=WEIGHTS * (n > 0)) for sums, n in zip(running, n_out, strict=True)
    ]
    assert_allclose(forest.oob_errors_, errors)
    assert forest.oob_score_ == pytest.approx(1 - errors[-1])
    assert forest.n_never_oob_ == np.sum(n_out[-1] == 0) > 0
    assert_allclose(forest.oob_decision_function_, running[-1] / n_out[-1][:, None])

    votes, weights, is_true = np.eye(3)[shares.argmax(2)], WEIGHTS * (n_out[-1] > 0), np.eye(3, dtype=bool)[truth]
    support = np.nan_to_num((votes * is_out[..., None]).sum(0) / n_out[-1][:, None])
    is_rival = np.eye(3, dtype=bool)[np.where(is_true, -1, support).argmax(1)]
    margin = support[is_true] - support[is_rival]
    raw_margins = votes[:, is_true] - votes[:, is_rival]
    deviations = [
        np.cov(raw, aweights=WEIGHTS * out, bias=True) ** 0.5 for raw, out in zip(raw_margins, is_out, strict=True)
    ]
    strength = np.average(margin, weights=weights)
    correlation = np.cov(margin, aweights=weights, bias=True) / np.mean(deviations) ** 2
    assert (forest.strength_, forest.correlation_) == pytest.approx((strength, correlation))
    assert forest.error_bound_ == pytest.approx(correlation * (1 - strength**2) / strength**2)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_out_of_bag_figures_of_a_regressor_equal_brute_force():
    rows = mixed_table(N_ROWS).select([*FEATURES, "amount"])
    lazy = dmlx.as_table(rows.append_column("w", pa.array(WEIGHTS)))
    forest = dmlx.RandomForestRegressor(5, max_depth=7).fit(lazy, "amount", "w")
    values, is_out = by_tree(forest, "predict", rows, WEIGHTS)
    expected, seen = (values * is_out).sum(0) / is_out.sum(0), is_out.any(0)
    assert isinstance(forest.oob_prediction_, da.Array)
    assert_allclose(forest.oob_prediction_.compute(), expected)
    truth = rows["amount"].to_numpy()[seen]
    assert forest.oob_score_ == pytest.approx(r2_score(truth, expected[seen], sample_weight=WEIGHTS[seen]))
    assert forest.oob_errors_[-1] == pytest.approx(np.average((truth - expected[seen]) ** 2, weights=WEIGHTS[seen]))


def test_the_bound_is_undefined_without_strength():
    forest = dmlx.RandomForestClassifier(20).fit(np.arange(100)[:, None], np.arange(100) % 2)
    assert forest.strength_ < 0
    assert np.isnan(forest.error_bound_)


@pytest.mark.parametrize("params", [{"oob_score": False}, {"bootstrap": False}])
def test_out_of_bag_analysis_can_be_absent(params):
    forest = dmlx.RandomForestRegressor(3).fit([[0], [1], [2]], [0, 1, 2])
    forest.set_params(**params).fit([[0], [1], [2]], [0, 1, 2])
    assert not hasattr(forest, "oob_score_")
    with pytest.raises(AttributeError, match="oob_score=True"):
        _ = forest.oob_prediction_


def test_permutation_importance_equals_brute_force():
    frame, weights = mixed_table(2000).select(["size", "age", "member", "amount"]).to_pandas(), WEIGHTS[:2000]
    forest = dmlx.RandomForestRegressor(3, max_depth=5, oob_importance=True).fit(frame, "amount", weights)
    rises = []
    for number, is_out in enumerate(by_tree(forest, "predict", frame, weights)[1]):
        own = frame[is_out].reset_index(drop=True)
        donors = permutation(stream_key(0, "importance", number), own.index, len(own))
        tables = [own, *(own.assign(**{name: own[name].to_numpy()[donors]}) for name in ["size", "age", "member"])]
        squares = [
            (by_tree(forest, "predict", table, np.ones(len(table)))[0][number] - own["amount"]) ** 2 for table in tables
        ]
        errors = np.average(squares, axis=1, weights=weights[is_out])
        rises.append(errors[1:] - errors[0])
    assert_allclose(forest.oob_importances_, np.mean(rises, axis=0))
    assert_allclose(forest.oob_importances_std_, np.std(rises, axis=0))


def test_permutation_importance_shuffles_across_blocks():
    """`half` is constant within each block, so a shuffle within blocks would find it useless."""
    half = np.arange(2**17) >= 2**16
    frame = pd.DataFrame({"half": half, "noise": np.random.default_rng(0).random(2**17), "y": half})
    forest = dmlx.RandomForestClassifier(4, max_features=None, oob_importance=True).fit(frame, "y")
    assert_allclose(forest.oob_importances_, [0.5, 0], atol=0.01)


@pytest.mark.parametrize(("max_samples", "n_draws"), [(None, 1000), (0.2, 200), (50, 50)])
def test_max_samples_sets_the_draws(max_samples, n_draws):
    forest = dmlx.RandomForestRegressor(1, max_samples=max_samples, max_bins=1000).fit(np.c_[:1000], np.arange(1000))
    assert (
        forest.trees_[0].n_leaves
        == forest.n_never_oob_
        == np.count_nonzero(RowSampler(0, 1000, n_draws).counts(0, 0, 1000))
    )


def test_the_seed_changes_the_forest():
    rows = mixed_table(500).select([*FEATURES, "flag"])
    scores = {dmlx.RandomForestClassifier(5, random_state=seed).fit(rows, "flag").strength_ for seed in (0, 0, 1)}
    assert len(scores) == 2


def test_rows_of_weight_zero_are_never_drawn():
    forest = dmlx.RandomForestRegressor(30).fit(np.c_[:50], np.arange(50.0), np.arange(50) == 7)
    assert_allclose(forest.predict([[0], [49]]), 7)


def test_a_forest_too_large_for_the_client_is_refused_after_its_first_trees():
    rows = mixed_table(20_000).select([*FEATURES, "flag"])
    with dask.config.set({"dmlx.max-model-size": "100 MB"}), pytest.raises(dmlx.DmlxError, match="min_samples_leaf"):
        dmlx.RandomForestClassifier(100_000).fit(rows, "flag")


def test_labels_keep_their_type():
    for labels in (pa.array([3, 7], pa.int8()), pa.array([True, False]), pa.array(["a", "b"]), pa.array([1.0, 2.0])):
        rows = pa.table({"x": [0, 1], "y": labels})
        assert dmlx.predict(dmlx.DecisionTreeClassifier().fit(rows, "y"), rows).to_arrow()["prediction"] == rows["y"]


def auc(train, test, target, **params):
    forest = dmlx.RandomForestClassifier(oob_score=False, **params).fit(train, target)
    return roc_auc_score(test[target], forest.predict_proba(test)[:, 1])


@pytest.mark.slow
def test_flights_and_the_cost_of_tail_numbers():
    columns = ["late", "month", "day", "sched_dep_time", "sched_arr_time", "carrier", "origin", "dest", "distance"]
    flights = dmlx.datasets.flights().filter("arr_delay IS NOT NULL").assign(late="arr_delay > 15").to_pandas()
    plain = auc(*every_fifth(flights[columns]), "late", min_samples_leaf=5)
    assert plain >= 0.745
    assert auc(*every_fifth(flights[[*columns, "tailnum"]]), "late", min_samples_leaf=5) >= plain - 0.005


@pytest.mark.slow
def test_adult_and_the_cost_of_a_random_column(reference_data):
    parts = [pd.read_parquet(reference_data / "adult" / f"{part}.parquet") for part in ("train", "test")]
    plain, rng = auc(*parts, "income"), np.random.default_rng(0)
    assert plain >= 0.900
    assert (
        auc(*(part.assign(noise=rng.integers(0, 4000, len(part)).astype(str)) for part in parts), "income")
        >= plain - 0.005
    )


@pytest.mark.slow
def test_covertype(reference_data):
    train, test = every_fifth(pd.read_parquet(reference_data / "covertype"))
    assert dmlx.RandomForestClassifier().fit(train, "Cover_Type").score(test, "Cover_Type") >= 0.925


def test_letters(reference_data):
    letters = pd.read_parquet(reference_data / "letters")
    assert 1 - dmlx.RandomForestClassifier().fit(letters[:15_000], "lettr").score(letters[15_000:], "lettr") <= 0.042


def test_ames(reference_data):
    train, test = every_fifth(pd.read_parquet(reference_data / "ames"))
    predicted = dmlx.RandomForestRegressor().fit(train, "Sale_Price").predict(test)
    assert root_mean_squared_error(test["Sale_Price"], predicted) <= 31_500
