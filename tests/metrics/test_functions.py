import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import metrics as peer
from sklearn.calibration import calibration_curve

import dmlx
from dmlx import engine, metrics
from dmlx.metrics.catalogue import METRICS, Scored
from dmlx.metrics.measure import ScoringTask, measure

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@st.composite
def problems(draw, fewest=2, most=4):
    """(truth, probabilities with many ties, weights or None). Every class occurs, with weight."""
    size, n_rows, rng = (
        draw(st.integers(fewest, most)),
        draw(st.integers(5, 60)),
        np.random.default_rng(draw(st.integers(0, 1000))),
    )
    truth = np.append(np.arange(size), rng.integers(0, size, n_rows - size))
    votes = rng.integers(0, 4, (n_rows, size)) + np.eye(size)[rng.integers(0, size, n_rows)]
    weights = np.append(np.ones(size), rng.choice([0, 0.3, 1, 7], n_rows - size))
    return truth, votes / votes.sum(1, keepdims=True), weights if draw(st.booleans()) else None


def agree(name, *args, theirs=(), **options):
    expected = getattr(peer, name)(*args, **options, **dict(theirs))
    assert_allclose(getattr(metrics, name)(*args, **options), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.slow
@given(problems(), st.sampled_from([None, "macro", "micro", "weighted"]))
def test_label_metrics_equal_scikit_learns(problem, average):
    truth, shares, weights = problem
    for name in ("accuracy_score", "balanced_accuracy_score", "matthews_corrcoef", "confusion_matrix"):
        agree(name, truth, shares.argmax(1), sample_weight=weights)
    for name in ("precision_score", "recall_score", "f1_score"):
        agree(name, truth, shares.argmax(1), sample_weight=weights, average=average)
    cells = peer.multilabel_confusion_matrix(truth, shares.argmax(1), sample_weight=weights)
    negatives, specificity = cells[:, 0].sum(1), cells[:, 0, 0] / cells[:, 0].sum(1)
    mix = {"macro": None, "micro": negatives, "weighted": cells[:, 1].sum(1)}
    expected = np.average(specificity, weights=mix[average]) if average else specificity
    options = {"sample_weight": weights, "average": average}
    assert_allclose(metrics.specificity_score(truth, shares.argmax(1), **options), expected, atol=1e-12)
    assert_allclose(metrics.false_positive_rate(truth, shares.argmax(1), **options), 1 - expected, atol=1e-12)


@given(problems(most=2))
def test_binary_metrics_equal_scikit_learns(problem):
    truth, shares, weights = problem
    for name in ("roc_auc_score", "average_precision_score", "log_loss", "brier_score_loss"):
        agree(name, truth, shares[:, 1], sample_weight=weights)
    for label in (0, 1):
        agree("f1_score", truth, shares.argmax(1), sample_weight=weights, pos_label=label)
        agree(
            "roc_curve",
            truth,
            shares[:, label],
            sample_weight=weights,
            pos_label=label,
            theirs={"drop_intermediate": False},
        )


@given(problems(fewest=3), st.sampled_from(["macro", "weighted"]))
def test_metrics_of_many_classes_equal_scikit_learns(problem, average):
    truth, shares, weights = problem
    agree("roc_auc_score", truth, shares, sample_weight=weights, average=average, theirs={"multi_class": "ovr"})
    agree("average_precision_score", truth, shares, sample_weight=weights, average=average)
    for name in ("log_loss", "brier_score_loss"):
        agree(name, truth, shares, sample_weight=weights)


@given(problems(most=2), st.integers(0, 1))
def test_scores_by_threshold_equal_scikit_learns(problem, label):
    truth, shares, weights = problem
    options = {"sample_weight": weights, "pos_label": label}
    ours, theirs = (module.precision_recall_curve(truth, shares[:, label], **options) for module in (metrics, peer))
    assert_allclose(np.concatenate(ours), np.concatenate(theirs), rtol=1e-9)
    row = metrics.threshold_table(truth, shares[:, label], thresholds=[0.25, 0.5], **options).loc[0.5]
    flagged = np.where(shares[:, label] == 0.5, 0, np.where(shares[:, label] > 0.5, label, 1 - label))
    for name in ("precision", "recall", "f1"):
        assert row[name] == pytest.approx(getattr(peer, f"{name}_score")(truth, flagged, **options), abs=1e-9)


@given(problems(most=2), st.integers(1, 7), st.sampled_from(["uniform", "quantile"]))
def test_calibration_equals_scikit_learns_and_weights_repeat_rows(problem, n_bins, strategy):
    (truth, shares, _), options = problem, {"n_bins": n_bins, "strategy": strategy}
    times = 1 + np.arange(len(truth)) % 3
    ours = metrics.calibration_curve(truth, shares[:, 1], sample_weight=times, **options)
    assert_allclose(ours, calibration_curve(truth.repeat(times), shares[:, 1].repeat(times), **options), atol=1e-9)


@given(problems(most=2), st.lists(st.integers(0, 60), max_size=4))
def test_empty_blocks_change_no_metric(problem, cuts):
    truth, shares, weights = problem
    rows, parts = (
        Scored(truth, shares.argmax(1), shares, weights),
        np.split(np.arange(len(truth)), [0, *sorted(cuts), 60]),
    )
    for for_classes, classes in ((True, pa.array([0, 1])), (False, None)):
        if not for_classes:
            # The deviances need positive numbers. A target of 0 would also give a MAPE whose last bit is 0.25.
            rows = rows._replace(truth=rows.truth + 1, predicted=rows.predicted + 1, intervals=np.sort(2 * shares))
        pieces = [Scored(*(None if field is None else field[part] for field in rows)) for part in parts]
        task = ScoringTask(
            tuple(name for name, metric in METRICS.items() if metric.is_for_classes == for_classes), classes
        )
        whole, cut = (
            engine.compute_one(measure(engine.Blocks([engine.Partition(0, iter, (blocks,))]), task)).scores
            for blocks in ([rows], pieces)
        )
        assert [score.value for score in cut] == pytest.approx([score.value for score in whole], abs=1e-9)


@given(problems(), st.sampled_from([0, 1e6]))
def test_regression_metrics_equal_scikit_learns(problem, offset):
    truth, shares, weights = problem
    for name in ("mean_squared_error", "root_mean_squared_error", "mean_absolute_error", "r2_score"):
        agree(name, truth + offset, shares[:, 0] + offset, sample_weight=weights)


def test_a_table_of_many_blocks_on_a_cluster(cluster):
    rng = np.random.default_rng(0)
    truth = np.sort(rng.random(200_000) < 0.2)  # most blocks hold one class
    score, weights = (
        np.round(truth + rng.standard_normal(200_000), 2),
        rng.random(200_000) * (np.arange(200_000) > 70_000),
    )
    table = dmlx.as_table(pa.table({"y": truth, "score": score, "w": weights})).assign(guess="score > 0.5")
    options = {"sample_weight": "w", "data": table}
    assert metrics.roc_auc_score("y", "score", **options) == pytest.approx(
        peer.roc_auc_score(truth, score, sample_weight=weights)
    )
    assert metrics.f1_score("y", "guess", **options) == pytest.approx(
        peer.f1_score(truth, score > 0.5, sample_weight=weights)
    )


def test_other_labels_need_pos_label_or_get_a_score_each():
    truth, predicted = ["no", "no", "yes"], ["no", "yes", "yes"]
    assert metrics.recall_score(truth, predicted).to_dict() == {"no": 0.5, "yes": 1}
    assert metrics.recall_score(truth, predicted, pos_label="no") == 0.5
    assert metrics.confusion_matrix(truth, predicted).loc["no", "yes"] == 1
    with pytest.raises(dmlx.DmlxError, match="pos_label is 'Yes'"):
        metrics.recall_score(truth, predicted, pos_label="Yes")


def test_auc_is_undefined_for_one_class():
    assert np.isnan(metrics.roc_auc_score([1, 1], [0.2, 0.4]))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: metrics.accuracy_score([], []), "no rows"),
        (lambda: metrics.accuracy_score([1, 0], [1]), "has 1 values"),
        (lambda: metrics.accuracy_score(["a"], [1]), "string on one side"),
        (lambda: metrics.accuracy_score("y", "guess"), "data="),
        (lambda: metrics.roc_auc_score([0, 1], [0.5, np.nan]), "missing"),
        (lambda: metrics.roc_auc_score([0, 1, 2], [0.1, 0.2, 0.3]), "3 column"),
        (lambda: metrics.log_loss([0, 1], [0.5, 1.5]), "outside"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        call()


@pytest.mark.parametrize("weight", [1e15, 1e30])
def test_a_huge_weight_does_not_round_the_other_class_away(weight):
    truth, predicted = [1, 1, 0, 0, 0, 0], [1, 0, 0, 0, 0, 1]
    weights = [weight, 0.1, 0.1, 0.1, 0.1, 0.1]
    assert metrics.specificity_score(truth, predicted, sample_weight=weights) == pytest.approx(0.75)
    assert metrics.false_positive_rate(truth, predicted, sample_weight=weights) == pytest.approx(0.25)
    assert metrics.matthews_corrcoef(truth, predicted, sample_weight=weights) == pytest.approx(0.75)


def test_a_huge_target_of_weight_zero_spoils_no_score():
    x = np.random.default_rng(0).normal(size=(50, 2))
    model = dmlx.LinearRegression().fit(x[:, :1], x[:, 1])
    weights, scoring = np.arange(50) % 5, ["rmse", "mae", "r2", "pinball_loss"]
    plain, spoiled = (
        dmlx.evaluate(model, x[:, :1], y, sample_weight=weights, scoring=scoring, n_resamples=20).summary
        for y in (x[:, 1], np.where(weights > 0, x[:, 1], 1e300))
    )
    assert_allclose(spoiled, plain)
