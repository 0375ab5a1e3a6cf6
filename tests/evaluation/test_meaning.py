"""Scores measure what a model is for, and their intervals and winners claim no more than is known."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp
from sklearn import metrics as peer
from sklearn.linear_model import QuantileRegressor
from sklearn.pipeline import make_pipeline

import dmlx
from dmlx.evaluation.scorer import predicted_quantile
from dmlx.report.verdict import Standing

RNG = np.random.default_rng(0)
X = RNG.normal(size=600)
AMOUNTS = pd.DataFrame({"x": X, "y": X + RNG.normal(size=600) * np.exp(X)})


def boosting(alpha, n_estimators=5):
    return dmlx.GradientBoostingRegressor(n_estimators, loss="quantile", alpha=alpha, max_depth=2)


@pytest.mark.parametrize("alpha", [0, 0.00001, 0.5, 0.9, 1])
def test_pinball_loss_equals_scikit_learns(alpha):
    options = {"alpha": alpha, "sample_weight": np.arange(600) % 3}
    expected = peer.mean_pinball_loss(AMOUNTS.y, X, **options)
    assert dmlx.metrics.mean_pinball_loss(AMOUNTS.y, X, **options) == pytest.approx(expected)


def test_resampled_pinball_losses_are_those_of_the_drawn_rows():
    ours = dmlx.bootstrap(AMOUNTS, dmlx.stats.metric("pinball_loss@0.8", "y", "x"), n_resamples=10)
    naive = dmlx.bootstrap(AMOUNTS, lambda rows: peer.mean_pinball_loss(rows.y, rows.x, alpha=0.8), n_resamples=10)
    assert_allclose(ours.distribution, naive.distribution)


@pytest.mark.parametrize(
    "model",
    [
        boosting(0.8),
        make_pipeline(dmlx.StandardScaler(), boosting(0.8)),
        dmlx.BaggingRegressor(boosting(0.8), 2, oob_score=False),
        dmlx.GridSearchCV(dmlx.GradientBoostingRegressor(5), {"loss": ["quantile"], "alpha": [0.8]}, cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_quantile_model_is_judged_at_its_own_level(model):
    assert predicted_quantile(model) == 0.8
    scores = dmlx.evaluate(model.fit(AMOUNTS, "y"), AMOUNTS, "y", n_resamples=0).estimates
    assert scores.index[0] == "pinball_loss@0.8"
    assert scores.iloc[0] == pytest.approx(peer.mean_pinball_loss(AMOUNTS.y, model.predict(AMOUNTS), alpha=0.8))


def test_the_level_of_a_scikit_learn_member_is_found():
    assert predicted_quantile(dmlx.BaggingRegressor(QuantileRegressor(quantile=0.2))) == 0.2
    assert predicted_quantile(dmlx.GradientBoostingRegressor(loss="huber", alpha=0.2)) is None


def test_models_of_different_things_are_ranked_only_by_a_named_metric():
    models = {"mean": dmlx.LinearRegression(), "upper": boosting(0.9, 20)}
    with pytest.raises(dmlx.DmlxError, match=r"'mean' predicts no quantile, and 'upper' predicts the 0\.9"):
        dmlx.compare(models, AMOUNTS, "y")
    with pytest.raises(dmlx.DmlxError, match="no score in common"):
        dmlx.compare([boosting(0.1), boosting(0.9)], AMOUNTS, "y", scoring="pinball_loss")
    with pytest.raises(dmlx.DmlxError, match="no score in common"):
        dmlx.validation_curve(boosting(0.5), AMOUNTS, "y", param_name="alpha", param_range=[0.1, 0.9])
    compared = dmlx.compare(models, AMOUNTS, "y", cv=2, scoring="pinball_loss", n_resamples=20)
    assert (compared.metrics, compared.best) == (["pinball_loss@0.9"], "upper")


def test_undefined_scores_name_no_best_model():
    rows = pd.DataFrame({"x": X, "y": X > 0})
    models = [dmlx.DecisionTreeClassifier(max_depth=depth).fit(rows, "y") for depth in (1, 2)]
    compared = dmlx.compare(models, rows[rows.y], "y", cv="prefit", scoring="roc_auc", n_resamples=20)
    assert compared.best is None
    assert compared.summary["better"].tolist() == [None]
    assert len(compared.report_items()) == 1


def test_a_single_row_has_no_r2():
    models = [dmlx.LinearRegression(), dmlx.DecisionTreeRegressor()]
    compared = dmlx.compare(models, AMOUNTS[:4], "y", cv=4, scoring=["r2", "mae"], n_resamples=5)
    assert compared.best is None
    assert compared.scores["mean"].isna().tolist() == [True, False, True, False]


def test_no_class_decides_the_winner_unless_it_is_named():
    rows = pd.DataFrame({"x": X, "y": np.where(AMOUNTS.y > 0, "yes", "no")})
    thresholds = {"eager": 0.2, "shy": 0.8}
    models = {name: dmlx.LogisticRegression(threshold=value).fit(rows, "y") for name, value in thresholds.items()}
    for label, best in ((None, None), ("yes", "eager"), ("no", "shy")):
        compared = dmlx.compare(models, rows, "y", cv="prefit", scoring="recall", pos_label=label, n_resamples=50)
        standing = Standing(compared.results)
        assert compared.best == standing.winner == best
        assert ("pos_label" in standing.answer().text) == (label is None)


@pytest.mark.parametrize("n_far", [200, 40_000])  # the resamples of many rows are tallied, and of few sorted
@pytest.mark.parametrize(
    "model",
    [
        dmlx.LogisticRegression(),
        make_pipeline(dmlx.StandardScaler(), dmlx.LogisticRegression()),
        dmlx.OneVsRestClassifier(),
        dmlx.BaggingClassifier(dmlx.LogisticRegression(), 2, oob_score=False),
    ],
    ids=lambda model: type(model).__name__,
)
def test_saturated_probabilities_are_ranked_by_decision_values(model, n_far):
    rng = np.random.default_rng(1)
    model.fit(pd.DataFrame({"x": X, "y": 2 * X + rng.logistic(size=600) > 0}), "y")
    far = rng.uniform(-1, 1, n_far) ** 3 * 5000
    rows = pd.DataFrame({"x": far, "y": np.abs(far) + rng.normal(size=n_far) * 500 > 1500 - far / 2})
    for label, sign in ((True, 1), (False, -1)):
        scoring = ["roc_auc", "average_precision"]
        result = dmlx.evaluate(model, rows, "y", scoring=scoring, pos_label=label, n_resamples=40)
        expected = [
            function(rows.y == label, sign * far) for function in (peer.roc_auc_score, peer.average_precision_score)
        ]
        assert_allclose(result.estimates, expected, atol=1e-6)
        assert_allclose(result.distribution.mean(), expected, atol=0.03)
    shares = dmlx.metrics.calibration_curve(rows.y, model.predict_proba(rows)[:, 0], pos_label=False, n_bins=10)
    assert_allclose(result.calibration, shares, atol=1e-8)


def test_each_of_many_saturated_classes_is_ranked_by_its_log_odds():
    rng = np.random.default_rng(2)
    points = rng.normal(size=(600, 3))
    model = dmlx.LogisticRegression().fit(points, (points + rng.gumbel(size=(600, 3))).argmax(axis=1))
    truth = (points + rng.normal(size=(600, 3))).argmax(axis=1)
    logits = model.decision_function(points * 2000)
    areas = [peer.roc_auc_score(truth == at, logits[:, at] - logsumexp(np.delete(logits, at, 1), 1)) for at in range(3)]
    result = dmlx.evaluate(model, points * 2000, truth, scoring="roc_auc", n_resamples=0)
    assert result.estimates.item() == pytest.approx(np.mean(areas))


def test_left_out_rows_are_pooled_whether_or_not_they_saturate():
    rows = pd.DataFrame({"x": [-900.0, -800, -2, -1, -0.5, 0.5, 1, 2, 800, 900], "y": [0, 0, 0, 0, 1, 0, 1, 1, 1, 1]})
    result = dmlx.cross_validate(dmlx.LogisticRegression(), rows, "y", cv=dmlx.LeaveOneOut(), n_resamples=0)
    folds = result.predictions["fold"] - 1
    decisions = [result.estimators[fold].decision_function(rows[at : at + 1]).item() for at, fold in folds.items()]
    assert result.estimates["roc_auc"] == pytest.approx(peer.roc_auc_score(rows.y, decisions))


@pytest.mark.parametrize("label", ["no", "yes"])
def test_the_threshold_table_breaks_ties_as_predict_does(label):
    rows = pd.DataFrame(
        {"x": np.repeat([0, 1, 2], 4), "y": np.array(["no", "yes"])[[0, 0, 0, 1, 0, 0, 1, 1, 0, 1, 1, 1]]}
    )
    model = dmlx.DecisionTreeClassifier().fit(rows, "y")
    expected = peer.recall_score(rows.y, model.predict(rows), pos_label=label)
    evaluated = dmlx.evaluate(model, rows, "y", pos_label=label, n_resamples=0).by_threshold
    tabled = dmlx.metrics.threshold_table("y", f"proba_{label}", data=dmlx.predict(model, rows, keep="y"))
    assert evaluated.loc[0.5, "recall"] == tabled.loc[0.5, "recall"] == pytest.approx(expected)


@pytest.mark.parametrize("cv", [3, dmlx.TimeSeriesSplit(3, column="time")])
def test_out_of_fold_predictions_keep_the_index(cv):
    rows = pd.DataFrame({"x": X, "y": 3 * X, "time": RNG.permutation(600)}, [f"row {at}" for at in range(600)])
    predictions = dmlx.cross_validate(dmlx.LinearRegression(), rows.sort_values("x"), "y", cv=cv).predictions
    assert len(predictions) == (600 if cv == 3 else 450)
    assert_allclose(predictions["prediction"], rows.y[predictions.index], atol=1e-9)


def test_intervals_in_time_reflect_the_variation_between_periods():
    rng = np.random.default_rng(3)
    rows = pd.DataFrame({"x": X, "y": X * np.repeat([1, 1, 3, 1, -2, 1], 100) + rng.normal(size=600) / 10})
    models = {"line": dmlx.LinearRegression(), "flat": dmlx.DecisionTreeRegressor(min_samples_leaf=1000)}
    compared = dmlx.compare(models, rows, "y", cv=dmlx.TimeSeriesSplit(5), scoring="mae", n_resamples=100)
    line, flat = compared.results.values()

    def t_interval(values):
        return stats.t.interval(0.95, 4, values.mean(), stats.sem(values))

    assert_allclose(line.summary.loc["mae", ["low", "high"]], np.maximum(t_interval(line.scores.mae), 0))
    assert_allclose(compared.summary[["low", "high"]].iloc[0], t_interval(line.scores.mae - flat.scores.mae))
    assert compared.summary["better"].item() is None


def test_an_interval_in_time_is_never_narrower_than_that_within_the_periods():
    period = pd.DataFrame({"x": X[:100], "y": AMOUNTS.y[:100]})
    result = dmlx.cross_validate(dmlx.LinearRegression(), pd.concat([period] * 4), "y", cv=dmlx.TimeSeriesSplit(3))
    assert_allclose(result.summary[["low", "high"]].T, result.distribution.quantile([0.025, 0.975]))


def test_no_seed_means_zero():
    model = dmlx.LinearRegression()
    options = {"n_resamples": 10}
    for run in (
        lambda **seed: dmlx.bootstrap(AMOUNTS, dmlx.stats.mean("x"), method="BCa", **options, **seed),
        lambda **seed: dmlx.cross_validate(model, AMOUNTS, "y", cv=2, n_jobs=1, **options, **seed),
        lambda **seed: dmlx.learning_curve(model, AMOUNTS, "y", cv=2, train_sizes=[0.5], **options, **seed),
        lambda **seed: dmlx.bias_variance(model, AMOUNTS, "y", n_rounds=2, **options, **seed),
        lambda **seed: dmlx.permutation_importance(model.fit(AMOUNTS, "y"), AMOUNTS, "y", **options, **seed),
    ):
        pd.testing.assert_frame_equal(run(random_state=None).summary, run().summary)


def test_absurd_sizes_are_refused():
    model = dmlx.DecisionTreeRegressor(max_depth=1).fit(AMOUNTS, "y")
    for words, call in {
        "train_sizes has more": lambda: dmlx.learning_curve(model, AMOUNTS, "y", train_sizes=np.full(10**6, 0.5)),
        "param_range has more": lambda: dmlx.validation_curve(
            model, AMOUNTS, "y", param_name="max_depth", param_range=range(1, 10**30)
        ),
        "1,000 scores": lambda: dmlx.permutation_importance(model, AMOUNTS, "y", n_repeats=1000, n_resamples=10**6),
        "1,500 scores": lambda: dmlx.cross_validate(model, AMOUNTS, "y", cv=500, n_resamples=10**6),
    }.items():
        with pytest.raises(dmlx.DmlxError, match=words):
            call()
