"""Intervals from `evaluate`, `cross_validate` and `compare`."""

from functools import partial

import dask
import numpy as np
import pyarrow as pa
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn import metrics as peer
from sklearn.base import clone
from sklearn.calibration import calibration_curve
from sklearn.exceptions import NotFittedError

import dmlx
from dmlx.evaluation import scorer
from dmlx.evaluation.bootstrap.draws import replicate_counts
from tests.helpers import FEATURES, mixed_table, write_parts

TREE, STUMP = dmlx.DecisionTreeClassifier(max_depth=5), dmlx.DecisionTreeClassifier(max_depth=1)


def rows_of(target, n_rows=600, seed=0):
    return mixed_table(n_rows, seed).select([*FEATURES, target])


@pytest.fixture(scope="module")
def forest():
    return dmlx.RandomForestClassifier(10, min_samples_leaf=3).fit(rows_of("flag"), "flag")


@pytest.mark.parametrize(
    ("model", "target", "scoring"),
    [
        (TREE, "flag", ["roc_auc", "f1", "average_precision", "neg_brier_score", "matthews_corrcoef"]),
        (TREE, "label", ["balanced_accuracy", "roc_auc_ovr", "precision_weighted", "neg_log_loss"]),
        (dmlx.DecisionTreeRegressor(max_depth=4), "amount", ["r2", "neg_root_mean_squared_error"]),
    ],
)
def test_each_resampled_score_equals_scikit_learns_on_the_drawn_rows(model, target, scoring):
    model, frame = clone(model).fit(rows_of(target), target), rows_of(target, seed=1).to_pandas()
    weights = np.random.default_rng(0).choice([0.5, 1, 3], 600)
    found = dmlx.evaluate(model, frame, target, scoring=scoring, sample_weight=weights, n_resamples=3)
    for replicate, ours in enumerate([found.estimates, *found.distribution.to_numpy()]):
        drawn = np.repeat(np.arange(600), replicate_counts(np.arange(600), scorer.Resampling(3).draws(600), replicate))
        rows, own = frame.iloc[drawn], weights[drawn]
        theirs = [peer.get_scorer(name)(model, rows[FEATURES], rows[target], sample_weight=own) for name in scoring]
        assert_allclose(ours, theirs, rtol=1e-9)


def test_an_accuracys_interval_is_the_binomial_one(forest):
    for level in (0.95, 0.5):
        found = dmlx.evaluate(forest, rows_of("flag", 4000, 1), "flag", n_resamples=4000, confidence_level=level)
        score, low, high = found.summary.loc["accuracy", ["score", "low", "high"]]
        expected = scipy.stats.binomtest(round(score * 4000), 4000).proportion_ci(level, "wilson")
        assert (low, high) == pytest.approx(expected, abs=0.001)


def test_streamed_areas_agree_with_sorted_ones(forest, tune):
    rows, options = rows_of("flag", 20_000, 1), {"scoring": ["roc_auc", "f1", "average_precision"], "n_resamples": 50}
    exact = dmlx.evaluate(forest, rows, "flag", **options).distribution
    tune(max_always_sorted_scores=0)
    streamed = dmlx.evaluate(forest, rows, "flag", **options).distribution
    assert ((streamed - exact).abs().max() < 0.05 * exact.std()).all()
    assert not streamed.equals(exact)


def test_a_nearly_perfect_area_is_not_coarsened(tune):
    y = np.arange(20_000) % 2
    X = (np.random.default_rng(0).standard_normal(20_000) + 6 * y)[:, None]
    model, options = dmlx.LogisticRegression().fit(X, y), {"scoring": "roc_auc", "n_resamples": 20}
    exact = dmlx.evaluate(model, X, y, **options).distribution
    tune(max_always_sorted_scores=0)
    assert_frame_equal(dmlx.evaluate(model, X, y, **options).distribution, exact, check_exact=True)


def test_intervals_are_the_same_on_any_cluster_and_files(forest, cluster, tmp_path):
    rows, options = rows_of("flag", 140_000, 1), {"scoring": ["roc_auc", "log_loss"], "n_resamples": 20}
    spread = dmlx.evaluate(forest, write_parts(rows, tmp_path / "parts", 7), "flag", **options)
    with dask.config.set(scheduler="synchronous"):
        assert_frame_equal(dmlx.evaluate(forest, rows, "flag", **options).summary, spread.summary, check_exact=True)


def test_copies_of_a_row_add_no_evidence_if_they_are_grouped(forest):
    rows = rows_of("flag", 500, 1)
    copies = rows.append_column("id", pa.array(np.arange(500))).take(np.tile(np.arange(500), 9))
    plain = dmlx.evaluate(forest, rows, "flag").distribution.std()
    assert_allclose(dmlx.evaluate(forest, copies, "flag", groups="id").distribution.std(), plain, rtol=0.1)
    assert_allclose(dmlx.evaluate(forest, copies, "flag").distribution.std(), plain / 3, rtol=0.1)


def test_rows_can_be_grouped_by_one_of_the_features(forest):
    rows = rows_of("flag", seed=1)
    for function in (dmlx.evaluate, partial(dmlx.permutation_importance, n_repeats=1)):
        copied = function(forest, rows.append_column("id", rows["age"]), "flag", groups="id")
        assert_frame_equal(function(forest, rows, "flag", groups="age").summary, copied.summary)


def test_a_proportion_of_0_or_1_gets_wilsons_interval():
    y = np.arange(100) % 5 == 0
    summary = dmlx.cross_validate(
        STUMP, y[:, None] * 1.0, y, scoring=["accuracy", "recall", "false_positive_rate"]
    ).summary
    for name, (hits, trials) in {"accuracy": (100, 100), "recall": (20, 20), "false_positive_rate": (0, 80)}.items():
        expected = scipy.stats.binomtest(hits, trials).proportion_ci(method="wilson")
        assert summary.loc[name, ["low", "high"]].tolist() == pytest.approx(expected)


def test_undefined_resamples_are_counted(forest):
    rows = rows_of("flag", seed=1).sort_by("flag")
    summary = dmlx.evaluate(forest, rows.take([*range(50), 599]), "flag").summary
    assert summary["undefined"].tolist() == pytest.approx([0, 1000 / np.e], abs=45)


def test_calibration_and_thresholds_equal_scikit_learns(forest):
    rows = rows_of("flag", seed=1)
    found, shares = dmlx.evaluate(forest, rows, "flag", n_resamples=0), forest.predict_proba(rows)[:, 1]
    assert_allclose(found.calibration, calibration_curve(rows["flag"].to_numpy(), shares, n_bins=10))
    assert found.by_threshold.loc[0.3, "f1"] == pytest.approx(peer.f1_score(rows["flag"].to_numpy(), shares > 0.3))
    assert found.summary.columns.tolist() == ["class", "score"]
    assert len(found.plot().axes) == 4


def test_repeats_do_not_narrow_an_interval():
    once, often = (dmlx.cross_validate(TREE, rows_of("flag"), "flag", cv=cv) for cv in (3, dmlx.RepeatedKFold(3, 4)))
    assert len(often.scores) == 12
    assert_allclose(often.distribution.std(), once.distribution.std(), rtol=0.2)
    assert len(often.predictions) == 600


def test_leave_one_out_scores_its_predictions_together():
    rows = rows_of("amount", 30)
    found = dmlx.cross_validate(dmlx.DecisionTreeRegressor(max_depth=2), rows, "amount", cv=dmlx.LeaveOneOut())
    mean, low, high = found.summary.loc["r2"]
    assert low < mean == pytest.approx(peer.r2_score(rows["amount"], found.predictions["prediction"])) and mean < high
    assert len(found.estimators) == 30


def test_groups_stay_out_of_the_features_and_whole_in_folds():
    rows = mixed_table(600).select([*FEATURES, "flag", "group"])
    found = dmlx.cross_validate(TREE, rows, "flag", groups="group")
    assert found.estimators[0].input_columns == FEATURES
    assert (found.predictions.groupby("group")["fold"].nunique() == 1).all()


def test_folds_in_time_predict_only_later_rows():
    cv = dmlx.TimeSeriesSplit(3, column="day", as_feature=False)
    found = dmlx.cross_validate(TREE, rows_of("flag"), "flag", cv=cv)
    assert "day" not in found.estimators[0].input_columns
    assert len(found.predictions) == pytest.approx(450, abs=3)
    assert found.predictions.sort_values("day")["fold"].is_monotonic_increasing


def test_a_comparison_is_paired():
    rows, options = rows_of("flag", 1500), {"cv": 3, "scoring": ["roc_auc", "brier_score"]}
    found = dmlx.compare({"stump": STUMP, "tree": TREE, "twin": TREE}, rows, "flag", **options)
    assert_frame_equal(found.scores.loc["tree"], dmlx.cross_validate(TREE, rows, "flag", **options).summary)
    assert (found.summary.loc[("tree", "twin"), ["difference", "low", "high"]] == 0).all(axis=None)
    assert found.summary["better"].tolist() == ["tree", "tree", "twin", "twin", None, None]
    assert found.best == "tree"
    stump, tree = found.results["stump"], found.results["tree"]
    difference, low, high = found.against("stump").loc[("tree", "stump", "roc_auc"), ["difference", "low", "high"]]
    assert difference == pytest.approx(tree.estimates["roc_auc"] - stump.estimates["roc_auc"])
    assert high - low < 3.92 * np.hypot(stump.distribution["roc_auc"].std(), tree.distribution["roc_auc"].std())
    assert len(found.plot().axes) == 2


def test_fitted_models_are_compared_on_a_test_set(forest):
    stump, test = dmlx.DecisionTreeClassifier(max_depth=1).fit(rows_of("flag"), "flag"), rows_of("flag", seed=1)
    found = dmlx.compare([forest, stump], test, "flag", cv="prefit", scoring="accuracy").summary
    assert found["difference"].item() == pytest.approx(forest.score(test, "flag") - stump.score(test, "flag"))
    assert found["better"].item() == "RandomForestClassifier"


def test_a_ranker_is_resampled_by_query():
    rows = mixed_table(4000).select(["size", "age", "flag", "group"])
    ranker = dmlx.PointwiseRanker(dmlx.DecisionTreeRegressor(max_depth=3))
    found = dmlx.cross_validate(ranker, rows, "flag", groups="group", scoring="map", cv=2)
    pooled = dmlx.bootstrap(found.predictions, dmlx.stats.metric("map", "flag", "prediction"), groups="group")
    assert found.estimates["map"] == pytest.approx(pooled.estimate, abs=0.002)
    assert found.distribution["map"].std() == pytest.approx(pooled.standard_error, rel=0.1)


def test_bad_arguments_are_named(forest):
    rows = rows_of("flag")
    with pytest.raises(NotFittedError):
        dmlx.evaluate(dmlx.DecisionTreeClassifier(), rows, "flag")
    attempts = {
        "no rows": lambda: dmlx.evaluate(forest, rows.slice(0, 0), "flag"),
        "requires y": lambda: dmlx.evaluate(forest, rows),
        "n_resamples": lambda: dmlx.evaluate(forest, rows, "flag", n_resamples=-1),
        "two or more": lambda: dmlx.compare([TREE], rows, "flag"),
        "which is a regressor": lambda: dmlx.compare([TREE, dmlx.DecisionTreeRegressor()], rows, "flag"),
        "Use GroupKFold": lambda: dmlx.cross_validate(TREE, rows, "flag", groups="age", cv=dmlx.KFold()),
        "2 groups, too few for 5": lambda: dmlx.cross_validate(TREE, rows, "flag", groups="member"),
    }
    for words, attempt in attempts.items():
        with pytest.raises(dmlx.DmlxError, match=words):
            attempt()
