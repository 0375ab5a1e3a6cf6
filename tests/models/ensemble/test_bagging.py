import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import dmlx
from dmlx import engine
from dmlx.models.trees.training import RowSampler
from dmlx.sampling.bootstrap import Resample, bootstrap_counts
from dmlx.sampling.streams import stream_key
from tests.helpers import FEATURES, interrupted, mixed_table, model_bytes

N = 600
CLASSES, NUMBERS = (mixed_table(N).select([*FEATURES, target]) for target in ("label", "amount"))
WEIGHTS = np.random.default_rng(0).choice([0, 0.5, 1, 3], N)
SHALLOW = dmlx.DecisionTreeClassifier(max_depth=3)


def counts_of(model, n_draws=N):
    resamples = (Resample(stream_key(0, "bootstrap", number), N, n_draws) for number in range(model.n_estimators))
    return np.array([bootstrap_counts(resample, 0, N) for resample in resamples])


@pytest.mark.parametrize(("max_samples", "n_draws"), [(None, N), (0.5, N // 2), (70, 70)])
def test_a_member_is_fitted_on_its_counts(max_samples, n_draws):
    constant, y = np.zeros((N, 1)), NUMBERS["amount"].to_numpy()
    model = dmlx.BaggingRegressor(n_estimators=4, max_samples=max_samples).fit(constant, y)
    means = [np.average(y, weights=counts) for counts in counts_of(model, n_draws)]
    assert_allclose([member.predict(constant[:1])[0] for member in model.estimators_], means)
    assert_allclose(model.predict(constant[:1]), np.mean(means))


def test_without_replacement_a_member_gets_exactly_max_samples_rows():
    x = np.arange(200.0)
    model = dmlx.BaggingRegressor(n_estimators=3, max_samples=50, bootstrap=False).fit(x[:, None], x)
    seen = [frozenset(member.predict(x[:, None])) for member in model.estimators_]
    assert [len(rows) for rows in seen] == [50] * 3 and len(set(seen)) == 3
    assert model.n_never_oob_ == len(frozenset.intersection(*seen))
    assert not hasattr(dmlx.BaggingRegressor(bootstrap=False).fit(x[:, None], x), "oob_score_")


def test_soft_voting_averages_and_hard_voting_counts():
    soft, hard = (dmlx.BaggingClassifier(SHALLOW, 7, voting=way).fit(CLASSES, "label") for way in ("soft", "hard"))
    assert_allclose(soft.predict_proba(CLASSES), np.mean([m.predict_proba(CLASSES) for m in soft.estimators_], axis=0))
    votes = np.array([member.predict(CLASSES) for member in hard.estimators_])
    assert_allclose(hard.predict_proba(CLASSES), (votes[..., None] == hard.classes_).mean(axis=0))


def test_members_without_probabilities_vote():
    model = dmlx.BaggingClassifier(dmlx.LinearSVC(), 9, max_samples=4).fit(CLASSES, "label")
    assert min(len(member.classes_) for member in model.estimators_) < 3
    votes = np.array([member.predict(CLASSES) for member in model.estimators_])
    assert_allclose(model.predict_proba(CLASSES), (votes[..., None] == model.classes_).mean(axis=0))


def test_a_members_threshold_applies_to_the_average():
    rows = mixed_table(N).select([*FEATURES, "flag"])
    model = dmlx.BaggingClassifier(dmlx.LogisticRegression(threshold=0.8), 3).fit(rows, "flag")
    assert_array_equal(model.predict(rows), model.predict_proba(rows)[:, 1] > 0.8)


@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_members_may_see_fewer_classes(voting):
    x, y = np.repeat([0.0, 1, 2], [1, 30, 30])[:, None], np.repeat(["a", "b", "c"], [1, 30, 30])
    # With a share of the rows as a limit, each tree is fitted alone, and so has only the classes that it drew.
    model = dmlx.BaggingClassifier(dmlx.DecisionTreeClassifier(min_samples_leaf=1e-9), 12, voting=voting).fit(x, y)
    knows = np.mean([len(member.classes_) == 3 for member in model.estimators_])
    assert 0 < knows < 1
    assert_allclose(model.predict_proba([[0], [2]]), [[knows, 1 - knows, 0], [0, 0, 1]])
    as_forest = dmlx.BaggingClassifier(n_estimators=12, voting=voting).fit(x, y)
    assert_allclose(as_forest.predict_proba(x), model.predict_proba(x))


@pytest.mark.parametrize("tree", [dmlx.DecisionTreeClassifier, dmlx.DecisionTreeRegressor])
def test_trees_grown_as_a_forest_are_those_fitted_alone(tree):
    x = np.random.default_rng(0).standard_normal((300, 6))
    y = np.digitize(x[:, 0] + x[:, 1], [-1, 1])
    bagging = dmlx.BaggingClassifier if tree is dmlx.DecisionTreeClassifier else dmlx.BaggingRegressor
    together, alone = (
        bagging(tree(max_depth=3, max_features=2, min_samples_leaf=limit), 3).fit(x, y) for limit in (1, 1e-9)
    )
    for first, second in zip(together.estimators_, alone.estimators_, strict=True):
        assert_allclose(first.predict(x), second.predict(x), atol=1e-6)


def test_out_of_bag_classes_match_a_naive_count():
    model = dmlx.BaggingClassifier(SHALLOW, 4, class_weight={"mid": 3}).fit(CLASSES, "label", WEIGHTS)
    weights = WEIGHTS * np.where(CLASSES["label"].to_numpy() == "mid", 3, 1)
    means = (weights * np.count_nonzero(weights) / weights.sum()).astype(np.float32)
    left_out = np.array([RowSampler(0, N, N, rate=1.0).counts(number, 0, N, means) == 0 for number in range(4)])
    shares = np.array([member.predict_proba(CLASSES) for member in model.estimators_])
    with np.errstate(invalid="ignore"):
        expected = (shares * left_out[..., None]).sum(axis=0) / left_out.sum(axis=0)[:, None]
    assert_allclose(model.oob_decision_function_, expected)
    scored, is_right = left_out.any(axis=0), model.classes_[expected.argmax(axis=1)] == CLASSES["label"].to_numpy()
    assert model.n_never_oob_ == (~scored).sum() > 0
    assert model.oob_score_ == pytest.approx(np.average(is_right[scored], weights=WEIGHTS[scored]))


def test_out_of_bag_predictions_are_lazy_for_lazy_input():
    model = dmlx.BaggingRegressor(n_estimators=5, max_features=4).fit(dmlx.as_table(NUMBERS), "amount")
    assert isinstance(model.oob_prediction_, da.Array)
    predicted, truth = model.oob_prediction_.compute(), NUMBERS["amount"].to_numpy()
    assert_array_equal(predicted, clone(model).fit(NUMBERS, "amount").oob_prediction_)
    assert_array_equal(scored := ~np.isnan(predicted), (counts_of(model) == 0).any(axis=0))
    assert model.oob_score_ == pytest.approx(metrics.r2_score(truth[scored], predicted[scored]))
    assert not hasattr(clone(model).set_params(oob_score=False).fit(NUMBERS, "amount"), "oob_prediction_")


def test_members_get_their_own_features_and_seeds():
    model = dmlx.BaggingClassifier(SHALLOW, 8, max_features=0.4).fit(CLASSES, "label")
    assert len({tuple(positions) for positions in model.estimators_features_}) > 3
    for member, positions in zip(model.estimators_, model.estimators_features_, strict=True):
        assert member.input_columns == [FEATURES[position] for position in positions] and len(positions) == 2
    assert FEATURES[model.feature_importances_.argmax()] in ("size", "colour")
    other = clone(model).set_params(random_state=1).fit(CLASSES, "label")
    assert len({member.random_state for member in model.estimators_ + other.estimators_}) == 16


def test_class_weights_are_sample_weights():
    weights = np.where(CLASSES["label"].to_numpy() == "mid", 4.0, 1.0)
    by_class = dmlx.BaggingClassifier(SHALLOW, 3, class_weight={"mid": 4}).fit(CLASSES, "label")
    by_row = dmlx.BaggingClassifier(SHALLOW, 3).fit(CLASSES, "label", weights)
    assert_array_equal(by_class.predict_proba(CLASSES), by_row.predict_proba(CLASSES))


def test_the_profile_follows_a_member_nested_at_any_depth():
    tree = dmlx.DecisionTreeClassifier(max_bins=4, categorical_features=["age"])
    model = dmlx.BaggingClassifier(dmlx.AdaBoostClassifier(tree, n_estimators=2), 2, categorical_features=[3])
    inner = model.fit(CLASSES, "label").estimators_[0].estimators_[0]
    assert inner.feature_kinds_.tolist() == ["ordered", "categorical", "categorical", "categorical", "ordered"]
    assert len(inner.edges_[0]) == 3


@pytest.mark.parametrize("kind", [dmlx.BaggingClassifier, dmlx.AdaBoostClassifier, dmlx.OneVsRestClassifier])
@pytest.mark.parametrize(
    "member",
    [
        make_pipeline(dmlx.OneHotEncoder(), dmlx.LogisticRegression()),
        dmlx.GridSearchCV(SHALLOW, {"max_depth": [1, 4]}, cv=2, n_resamples=10),
    ],
    ids=["pipeline", "search"],
)
def test_pipelines_and_searches_are_members_that_can_be_saved(kind, member, tmp_path):
    model = kind(member, **({} if kind is dmlx.OneVsRestClassifier else {"n_estimators": 2})).fit(CLASSES, "label")
    dmlx.save(model, tmp_path / "model.dmlx")
    assert_array_equal(dmlx.load(tmp_path / "model.dmlx").predict_proba(CLASSES), model.predict_proba(CLASSES))
    assert model.score(CLASSES, "label") > 0.6


@pytest.mark.slow
def test_bagging_cuts_a_deep_trees_variance_and_does_little_for_a_stump():
    random = np.random.default_rng(0)
    x = random.random((1200, 5))
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * x[:, 2] + 5 * x[:, 3] + 2 * random.standard_normal(len(x))
    deep, bagged, stump, stumps = (
        dmlx.bias_variance(model, x, y, n_rounds=12, n_resamples=1)
        for tree in (dmlx.DecisionTreeRegressor(), dmlx.DecisionTreeRegressor(max_depth=1))
        for model in (tree, dmlx.BaggingRegressor(tree, 15, oob_score=False))
    )
    assert bagged.variance < 0.5 * deep.variance and bagged.loss < 0.6 * deep.loss
    assert bagged.bias == pytest.approx(deep.bias, rel=0.15)
    # A stump's loss is nearly all bias, which bagging lowers only by blurring its one step.
    assert stump.variance < 0.1 * stump.loss and stumps.loss > 0.8 * stump.loss


def test_a_resample_without_weight_has_no_member():
    x, weights = np.arange(20.0), np.arange(20) == 3
    assert len(dmlx.BaggingRegressor(n_estimators=12).fit(x[:, None], x, weights).estimators_) == 12
    model = dmlx.BaggingRegressor(n_estimators=12, max_samples=10, bootstrap=False).fit(x[:, None], x, weights)
    assert 0 < len(model.estimators_) < 12 and model.predict([[9]]) == 3
    with pytest.raises(dmlx.DmlxError, match="only rows of weight 0"):
        dmlx.BaggingRegressor(n_estimators=1, max_samples=1, bootstrap=False).fit(x[:, None], x, weights)


def test_the_plan_changes_nothing(cluster, tune):
    model = dmlx.BaggingClassifier(SHALLOW, 3, bootstrap=False, max_samples=0.7)
    stages = set()
    with engine.listening(lambda event: stages.add(getattr(event, "stage", None))):
        in_tasks = model_bytes(model.fit(CLASSES, "label"))
        assert "member-fit" in stages and "tree-grow" not in stages
        tune(max_small_job_cells=0, job_memory_share=0)
        assert model_bytes(model.fit(CLASSES, "label")) == in_tasks
        assert "tree-grow" in stages


def test_shared_bins_change_nothing():
    """The members of a Pipeline bin the rows themselves. With few distinct values, their bins are the same too."""
    rows = CLASSES.select(["colour", "member", "label"])
    shared, separate = (
        dmlx.BaggingClassifier(member, 3).fit(rows, "label") for member in (SHALLOW, make_pipeline(SHALLOW))
    )
    assert_array_equal(shared.predict_proba(rows), separate.predict_proba(rows))


def test_members_inside_tasks_are_resumed():
    def fit():
        with dask.config.set(num_workers=1):
            return model_bytes(dmlx.BaggingClassifier(SHALLOW, 6).fit(CLASSES, "label"))

    assert interrupted(fit, after=1) == fit()


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"max_samples": N + 1}, "only 600 rows"),
        ({"estimator": dmlx.GridSearchCV(SHALLOW, {"max_depth": [1]}, refit=False)}, "refit=False"),
        ({"max_features": 6}, "only 5 features"),
        ({"estimator": dmlx.DecisionTreeRegressor()}, "must be a classifier"),
        ({"estimator": dmlx.DecisionTreeClassifier}, "estimator must be"),
        ({"estimator": dmlx.DecisionTreeClassifier(max_depth=0)}, "max_depth"),
        ({"estimator": dmlx.DecisionTreeClassifier(categorical_features=["agee"])}, "Did you mean 'age'"),
    ],
)
def test_bad_parameters_are_named(params, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.BaggingClassifier(**params).fit(CLASSES, "label")


def test_trees_that_together_pass_the_size_limit_are_refused():
    size = dmlx.BaggingClassifier(n_estimators=1).fit(CLASSES, "label").estimators_[0].trees_[0].nbytes
    with dask.config.set({"dmlx.max-model-size": 4 * size}):
        dmlx.BaggingClassifier(n_estimators=2).fit(CLASSES, "label")
        with pytest.raises(dmlx.DmlxError, match="The 8 trees would take"):
            dmlx.BaggingClassifier(n_estimators=8).fit(CLASSES, "label")


def test_a_file_whose_members_have_other_bins_is_refused(tmp_path):
    model = dmlx.BaggingClassifier(SHALLOW, 2).fit(CLASSES, "label")
    rows = dmlx.as_table(CLASSES).select([*model.estimators_[0].input_columns, "label"])
    model.estimators_[1] = dmlx.DecisionTreeClassifier(max_bins=3, generate_features=False).fit(rows, "label")
    dmlx.save(model, tmp_path / "model.dmlx")
    with pytest.raises(dmlx.DmlxError, match="bins differ"):
        dmlx.load(tmp_path / "model.dmlx")


@pytest.mark.parametrize("ensemble", [dmlx.BaggingClassifier, dmlx.AdaBoostClassifier])
@pytest.mark.parametrize(
    "wrap", [lambda tree: dmlx.GridSearchCV(tree, {"max_depth": [3]}, cv=2, n_resamples=0), dmlx.OneVsRestClassifier]
)
def test_a_member_may_be_a_pipeline_that_ends_in_a_model_of_models(ensemble, wrap):
    rows = mixed_table(N).select([*FEATURES, "flag"])
    plain, wrapped = (
        ensemble(make_pipeline(dmlx.StandardScaler(), last), n_estimators=2).fit(rows, "flag")
        for last in (SHALLOW, wrap(SHALLOW))
    )
    assert np.mean(wrapped.predict(rows) == plain.predict(rows)) > 0.99
    assert model_bytes(wrapped)
