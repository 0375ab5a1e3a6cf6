"""The rows that a model holds out for itself respect the groups and the time of the folds around it."""

import inspect

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble as peer_ensemble
from sklearn import model_selection as peer
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dmlx
from dmlx.models.trees.boosting.model import BoostedModel
from dmlx.models.validation_rows import split_for_early_stopping
from dmlx.pipeline.analyses import run_diagnostic
from dmlx.pipeline.preparation import prepare
from tests.helpers import model_bytes

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": RNG.normal(size=400), "t": RNG.permutation(400) // 4, "group": RNG.integers(0, 40, 400)})
ROWS["y"] = RNG.integers(0, 3, 400)
BOOST = dmlx.GradientBoostingClassifier(2, n_iter_no_change=1, validation_fraction=0.2)
WRAPPED = {
    "alone": BOOST,
    "one-vs-rest": dmlx.OneVsRestClassifier(BOOST),
    "adaboost": dmlx.AdaBoostClassifier(BOOST, n_estimators=2, resample=True),
    "nested": dmlx.BaggingClassifier(dmlx.OneVsRestClassifier(make_pipeline(dmlx.StandardScaler(), BOOST)), 2),
    "search": dmlx.GridSearchCV(dmlx.BaggingClassifier(BOOST, 1), {"n_estimators": [1, 2]}, cv=2, n_resamples=0),
}


@pytest.fixture
def splits(monkeypatch):
    """The training rows and the validation rows of every boosted fit."""
    seen = []

    def recording_split(*args, **kwargs):
        training, validation = split_for_early_stopping(*args, **kwargs)
        seen.append((training.table.to_pandas(), validation.table.to_pandas()))
        return training, validation

    monkeypatch.setattr(inspect.getmodule(BoostedModel), "split_for_early_stopping", recording_split)
    return seen


@pytest.mark.parametrize("name", WRAPPED)
def test_early_stopping_holds_out_whole_groups(name, splits):
    WRAPPED[name].fit(ROWS, "y", groups="group")
    assert splits
    assert not any(set(training["group"]) & set(validation["group"]) for training, validation in splits)


@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.parametrize("time", ["feature", "hidden", "row order"])
def test_early_stopping_holds_out_the_latest_rows(name, time, splits):
    rows = ROWS.sort_values("t") if time == "row order" else ROWS
    rows = rows.assign(x=np.arange(400) if time == "row order" else rows["t"])  # every model sees the time in x
    cv = dmlx.TimeSeriesSplit(2, column=None if time == "row order" else "t", as_feature=time != "hidden")
    result = dmlx.cross_validate(WRAPPED[name], rows, "y", cv=cv, n_resamples=0)
    assert splits
    assert all(training["x"].max() < validation["x"].min() for training, validation in splits)
    features = ["x", "group"] if time == "hidden" else ["x", "t", "group"]
    assert all(model.input_columns == features for model in result.estimators)


@pytest.mark.parametrize("cv", [dmlx.TimeSeriesSplit(2), peer.TimeSeriesSplit(2)], ids=["dmlx", "scikit-learn"])
def test_a_search_in_time_refits_as_if_given_the_latest_rows(cv):
    search = dmlx.GridSearchCV(BOOST, {"max_depth": [2]}, cv=cv).fit(ROWS, "y")
    expected = dmlx.GradientBoostingClassifier(**search.best_estimator_.get_params())
    assert model_bytes(search) == model_bytes(expected.fit(ROWS[:320], "y", X_val=ROWS[320:]))


def test_a_search_inside_folds_in_time_splits_by_time_too():
    tree = dmlx.DecisionTreeClassifier()
    cv = dmlx.TimeSeriesSplit(3, column="t", as_feature=False)
    inner = dmlx.cross_validate(dmlx.GridSearchCV(tree, {"max_depth": [1, 5]}, cv=3), ROWS, "y", cv=cv).estimators[-1]
    expected = dmlx.GridSearchCV(tree, {"max_depth": [1, 5]}, cv=cv).fit(ROWS[ROWS["t"] < 75], "y")
    assert inner.summary.equals(expected.summary)
    with pytest.raises(dmlx.DmlxError, match="would train on later rows"):
        dmlx.cross_validate(dmlx.GridSearchCV(tree, {"max_depth": [1]}, cv=dmlx.KFold()), ROWS, "y", cv=cv)


def test_a_run_in_time_stops_early_on_the_latest_rows_everywhere(tmp_path, splits):
    ROWS.assign(x=ROWS["t"]).to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "run.yaml").write_text(
        """
data: {path: rows.parquet, target: y, drop: [t]}
models: {boost: {type: GradientBoostingClassifier, n_estimators: 2, n_iter_no_change: 1}}
evaluate: {cv: {type: TimeSeriesSplit, n_splits: 2, column: t}, n_resamples: 10}
diagnostics:
  boost: {learning_curve: {train_sizes: [0.5]}, permutation_importance: {n_repeats: 1}, bias_variance: {n_rounds: 2}}
"""
    )
    run = prepare(tmp_path / "run.yaml")
    setup = run.models["boost"]
    assert setup.model.fit_inputs(setup.training).input_columns == ["x", "group"]
    for kind in run.file.spec.diagnostics["boost"].by_kind:
        run_diagnostic(run.file, "boost", setup, kind)
    assert len(splits) == 6
    assert all(training["x"].max() < validation["x"].min() for training, validation in splits)


def test_a_class_is_never_held_out_whole(splits):
    rows = ROWS.assign(y=np.where(np.arange(400) < 3, np.arange(400) + 3, ROWS["y"]))
    for seed in range(4):
        model = dmlx.GradientBoostingClassifier(1, n_iter_no_change=1, validation_fraction=0.5, random_state=seed)
        assert model.fit(rows, "y").classes_.tolist() == list(range(6))
        assert model.fit(rows, "y", groups="group").classes_.tolist() == list(range(6))
        assert not set(splits[-1][0]["group"]) & set(splits[-1][1]["group"])


def test_rows_of_weight_zero_do_not_change_what_is_held_out():
    rows = ROWS.assign(w=np.arange(400) % 3)
    assert model_bytes(BOOST.fit(rows, "y", "w")) == model_bytes(BOOST.fit(rows[rows["w"] > 0], "y", "w"))


def noise_by_group(n_groups, n_rows_a_group):
    """The target is noise, but a model can recognise each group by its feature."""
    rng = np.random.default_rng(0)
    groups = np.arange(n_groups).repeat(n_rows_a_group)
    return pd.DataFrame({"x": groups, "y": rng.normal(size=n_groups)[groups], "group": groups})


def test_a_scikit_learn_member_stops_early_on_whole_groups():
    final = peer_ensemble.HistGradientBoostingRegressor(max_iter=40, early_stopping=True, n_iter_no_change=3)
    bagging = dmlx.BaggingRegressor(make_pipeline(StandardScaler(), final), 1, oob_score=False)
    rows = noise_by_group(60, 40)
    assert bagging.fit(rows[["x", "y"]], "y").estimators_[0].model_[-1].n_iter_ == 40
    assert bagging.fit(rows, "y", groups="group").estimators_[0].model_[-1].n_iter_ < 20
    with pytest.raises(dmlx.DmlxError, match="cannot be told to respect groups"):
        dmlx.BaggingRegressor(peer_ensemble.GradientBoostingRegressor(n_iter_no_change=3)).fit(rows, "y", None, "group")


@pytest.mark.parametrize("n_rows_a_group", [1, 8], ids=["resampled rows", "groups"])
def test_a_scikit_learn_search_as_a_member_cannot_score_by_memory(n_rows_a_group):
    search = peer.GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1]}, cv=peer.KFold(3, shuffle=True))
    rows = noise_by_group(200, n_rows_a_group)
    groups = None if n_rows_a_group == 1 else "group"
    bagging = dmlx.BaggingRegressor(search if groups is None else search.set_params(cv=3), 1, oob_score=False)
    assert bagging.fit(rows, "y", groups=groups).estimators_[0].model_.best_score_ < -0.4


def test_an_error_names_its_fold_and_rows():
    rows = ROWS.assign(y=(np.arange(400) > 150) & (ROWS["x"] > 0))
    with pytest.raises(dmlx.DmlxError, match=r"In the training rows of fold 1: .* only one class"):
        dmlx.cross_validate(dmlx.DecisionTreeClassifier(), rows, "y", cv=dmlx.TimeSeriesSplit(4))


def test_the_source_of_a_target_is_no_feature_in_any_fold():
    result = dmlx.cross_validate(WRAPPED["search"], ROWS, ROWS["x"] > 0, cv=2, n_resamples=0)
    assert [model.input_columns for model in result.estimators] == [["t", "group", "y"]] * 2


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (
            "{type: BaggingClassifier, n_estimators: 9000, "
            "estimator: {type: RandomForestClassifier, n_estimators: 9000}}",
            "would hold 81,000,000",
        ),
        (
            "{type: RandomizedSearchCV, n_iter: 1000, estimator: {type: LinearSVC}, param_distributions: {C: [1]}}",
            "fits on folds",
        ),
        ("{type: GridSearchCV, cv: {type: KFold}, estimator: {type: LinearSVC}, param_grid: {C: [1]}}", "later rows"),
    ],
)
def test_a_pipeline_file_is_refused_before_any_row_is_read(model, words, tmp_path):
    ROWS.to_parquet(tmp_path / "rows.parquet")
    folds = "{cv: {type: TimeSeriesSplit, n_splits: 50}}"
    (tmp_path / "run.yaml").write_text(
        f"data: {{path: rows.parquet, target: y}}\nmodels: {{a: {model}}}\nevaluate: {folds}"
    )
    with pytest.raises(dmlx.DmlxError, match=words):
        prepare(tmp_path / "run.yaml")
