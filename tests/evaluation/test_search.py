import numpy as np
import pytest
import scipy.stats
from dask.utils import key_split
from distributed import get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection as peer
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.pipeline import Pipeline

import dmlx
from tests.helpers import FEATURES, mixed_table, model_bytes

TREE = dmlx.DecisionTreeClassifier()
ROWS = mixed_table(600).select([*FEATURES, "flag"])


def test_a_grid_search_equals_scikit_learns_on_the_same_folds():
    frame, grid = ROWS.to_pandas(), [{"max_depth": [1, 3, None], "min_samples_leaf": [1, 20]}, {"max_bins": [4]}]
    options = {"cv": dmlx.StratifiedKFold(3), "scoring": ["accuracy", "roc_auc"], "refit": "roc_auc"}
    ours = dmlx.GridSearchCV(TREE, grid, **options).fit(ROWS, "flag")
    theirs = peer.GridSearchCV(TREE, grid, **options).fit(frame[FEATURES], frame["flag"])
    assert (ours.best_params_, ours.best_score_) == (theirs.best_params_, pytest.approx(theirs.best_score_))
    for key in ("mean_test_accuracy", "split1_test_roc_auc", "rank_test_roc_auc"):
        assert_allclose(ours.cv_results_[key], theirs.cv_results_[key])
    assert model_bytes(ours) == model_bytes(theirs.best_estimator_)
    assert_array_equal(dmlx.predict(ours, ROWS).to_pandas()["proba_True"], ours.predict_proba(ROWS)[:, 1])
    assert ours.score(ROWS, "flag") == pytest.approx(theirs.score(frame[FEATURES], frame["flag"]))
    best = ours.summary.iloc[0]
    assert best["low"] < best["roc_auc"] < best["high"] and "optimistic" in best["note"]


def test_a_loss_is_minimised_and_a_search_need_not_refit():
    search = dmlx.GridSearchCV(TREE, {"max_depth": [None, 2]}, scoring="log_loss", refit=False, n_resamples=0)
    assert search.fit(ROWS, "flag").best_params_ == {"max_depth": 2}
    assert "low" not in search.summary
    with pytest.raises(NotFittedError, match="refit=True"):
        search.predict(ROWS)


def test_random_candidates_follow_the_seed_and_their_ranges():
    space = {
        "max_depth": {"randint": [1, 2]},
        "max_features": {"loguniform": [0.2, 1]},
        "max_bins": scipy.stats.randint(2, 9),
    }
    first, again, other = (
        dmlx.RandomizedSearchCV(TREE, space, n_iter=18, cv=2, random_state=seed, n_resamples=0)
        .fit(ROWS, "flag")
        .cv_results_
        for seed in (0, 0, 1)
    )
    assert first["params"] == again["params"] != other["params"]
    assert set(first["param_max_depth"]) == {1, 2}
    assert all(0.2 <= share <= 1 for share in first["param_max_features"])
    last = dmlx.cross_validate(dmlx.DecisionTreeClassifier(**first["params"][17]), ROWS, "flag", cv=2)
    assert first["mean_test_score"][17] == last.estimates["accuracy"]
    assert len(dmlx.RandomizedSearchCV(TREE, {"max_depth": [1, 2]}, cv=2).fit(ROWS, "flag").summary) == 2


@pytest.mark.parametrize("small_cells", [0, 10**9], ids=["as graphs", "inside tasks"])
def test_a_failed_candidate_is_reported_once(small_cells, tune, cluster):
    tune(max_small_job_cells=small_cells)
    with pytest.warns(FitFailedWarning) as caught:
        search = dmlx.GridSearchCV(TREE, {"max_features": [99, 2, 0]}, cv=2).fit(ROWS, "flag")
    assert [str(warning.message).count("only 5 features") for warning in caught] == [1]
    assert search.best_params_ == {"max_features": 2}
    assert search.summary["note"].str.startswith("failed").tolist() == [False, True, True]
    with pytest.raises(dmlx.DmlxError, match=r"Every candidate failed.*only 5 features"):
        dmlx.GridSearchCV(TREE, {"max_features": [99]}, cv=2).fit(ROWS, "flag")


def test_candidates_share_the_reading_and_binning_of_a_fold(tune, cluster):
    tune(max_small_job_cells=0, short_jobs_leave_cluster=True, max_short_job_seconds=0.005)  # only the classes' profile
    tree = dmlx.DecisionTreeClassifier(generate_features=False)  # which would profile the target once more
    with get_task_stream() as stream:
        dmlx.GridSearchCV(tree, {"max_depth": [1, 2, 3, 4, 5, 6]}, cv=2, refit=False).fit(ROWS, "flag")
    for stage in ("table-profile", "tree-bin"):
        assert len({task["key"][0] for task in stream.data if key_split(task["key"]) == stage}) == 2


def test_a_pipelines_steps_are_searched_and_it_is_handed_back():
    pipeline = Pipeline([("impute", dmlx.SimpleImputer()), ("model", TREE)])
    search = dmlx.GridSearchCV(pipeline, {"model__max_depth": [1, 4]}, cv=2).fit(ROWS, "flag")
    assert search.best_estimator_.named_steps["model"].max_depth == 4
    assert_array_equal(dmlx.predict(search, ROWS).to_pandas()["prediction"], search.best_estimator_.predict(ROWS))
    assert isinstance(dmlx.cross_validate(pipeline, ROWS, "flag", cv=2).estimators[0], Pipeline)


@pytest.mark.slow
def test_a_nested_search_is_not_fooled_by_noise():
    rng = np.random.default_rng(0)
    X, y = rng.random((80, 8)), np.arange(80) % 2
    search = dmlx.GridSearchCV(
        dmlx.DecisionTreeClassifier(max_features=1), {"random_state": range(15)}, cv=2, n_resamples=0
    )
    nested = dmlx.cross_validate(search, X, y, cv=3, scoring="accuracy")
    assert nested.summary.loc["accuracy", "low"] < 0.5 < nested.summary.loc["accuracy", "high"]
    assert np.mean([inner.best_score_ for inner in nested.estimators]) > nested.estimates["accuracy"]
    train, _ = next(dmlx.StratifiedKFold(3).split(X, y))
    assert model_bytes(nested.estimators[0]) == model_bytes(search.fit(X[train], y[train]))


@pytest.mark.parametrize(
    ("grid", "options", "words"),
    [
        ({"max_dept": [1]}, {}, "Did you mean 'max_depth'"),
        ({"max_depth": 3}, {}, "param_grid must be"),
        ({"max_depth": [0]}, {}, "Every candidate is refused"),
        ({"max_depth": range(1, 200), "max_bins": range(2, 200)}, {}, "Use RandomizedSearchCV"),
        ({"max_depth": [1]}, {"refit": "f1"}, "not among the metrics"),
        ({"max_depth": [1]}, {"scoring": "f1"}, "given for each class"),
        ({"max_depth": [1]}, {"scoring": "f1", "pos_label": "top"}, "pos_label is 'top'"),
    ],
)
def test_bad_arguments_are_named(grid, options, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.GridSearchCV(TREE, grid, **options).fit(mixed_table(100).select([*FEATURES, "label"]), "label")


def test_a_quantile_model_is_chosen_by_its_pinball_loss():
    rng = np.random.default_rng(0)
    X = rng.random((300, 1))
    y = X[:, 0] * rng.exponential(size=300)
    grid = {"loss": ["quantile"], "alpha": [0.9], "max_depth": [1, 2]}
    search = dmlx.GridSearchCV(dmlx.GradientBoostingRegressor(5), grid, cv=2, n_resamples=0).fit(X, y)
    assert search.metric_ == "pinball_loss@0.9"
    assert dmlx.cross_validate(search, X, y, cv=2, n_resamples=0).names[0] == "pinball_loss@0.9"
    assert search.best_score_ == search.cv_results_["mean_test_score"].min()
    with pytest.raises(dmlx.DmlxError, match="no score in common"):
        search.set_params(param_grid=grid | {"alpha": [0.1, 0.9]}).fit(X, y)


def test_undefined_scores_name_no_winner():
    X = np.arange(40.0)[:, None]
    y = (np.arange(40) < 20) & (np.arange(40) % 2 == 0)
    search = dmlx.GridSearchCV(TREE, {"max_depth": [1, 2]}, scoring="roc_auc", cv=dmlx.TimeSeriesSplit(3))
    with pytest.raises(dmlx.DmlxError, match="undefined in some fold"):
        search.fit(X, y)


def test_a_few_candidates_can_be_drawn_from_more_than_can_be_numbered():
    space = dict.fromkeys(["max_depth", "max_leaf_nodes", "random_state"], range(2, 10**8))
    unseeded, seeded = (
        dmlx.RandomizedSearchCV(TREE, space, n_iter=2, cv=2, random_state=seed).fit(ROWS, "flag").cv_results_["params"]
        for seed in (None, 0)
    )
    assert unseeded == seeded
    assert seeded[0] != seeded[1]


FOREST = dmlx.RandomForestClassifier(1000)
WIDE_SEARCH = dmlx.GridSearchCV(TREE, {"max_depth": range(1, 5000)})


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (dmlx.GridSearchCV(TREE, dict.fromkeys(["max_depth", "max_bins", "random_state"], range(10**9))), "candidates"),
        (dmlx.GridSearchCV(TREE, {"max_depth": range(10**30)}), "param_grid must be"),
        (dmlx.GridSearchCV(WIDE_SEARCH, {"random_state": range(5000)}), "fits on folds"),
        (dmlx.GridSearchCV(FOREST, {"max_depth": range(1, 1000)}, cv=500), "trees or other models"),
        (dmlx.BaggingClassifier(dmlx.BaggingClassifier(FOREST, 100), 100), "would hold 10,000,000"),
        (dmlx.AdaBoostClassifier(WIDE_SEARCH, n_estimators=1000), "fits on folds"),
        (dmlx.GradientBoostingClassifier(10**9), "n_estimators must be"),
    ],
)
def test_absurd_sizes_are_refused_without_data(model, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        model.check_params()
