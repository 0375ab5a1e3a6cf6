"""Which class a column of scores is about."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics as peer

import dmlx
from dmlx import metrics

RNG = np.random.default_rng(0)
FIRST = RNG.random(80)  # the probability of the first class
IS_FIRST = RNG.random(80) < FIRST
AREAS_AND_LOSSES = ["roc_auc_score", "average_precision_score", "log_loss", "brier_score_loss"]


def labelled(labels):
    return labels.take((~IS_FIRST).astype(int))


@pytest.mark.parametrize(
    "labels",
    [
        pa.array(["churn", "stay"]),
        pa.array([False, True]),
        pa.array([1, 2]),
        pa.array([2**63, 2**63 + 1], pa.uint64()),
        pa.array([Decimal(10**30), Decimal(10**30 + 1)]),
        pa.array([b"\xfe", b"\xff"]),
        pa.array([3.0, 2.0**30], pa.float32()),
    ],
    ids=lambda labels: str(labels.type),
)
def test_a_column_of_predict_names_its_class(labels):
    rows = pa.table({"x": FIRST, "y": labelled(labels)})
    model = dmlx.DecisionTreeClassifier(max_depth=2).fit(rows, "y")
    scored = dmlx.predict(model, rows, keep="y")
    first, second = scored.columns[-2:]
    shares = model.predict_proba(rows)
    for name in AREAS_AND_LOSSES:
        assert getattr(metrics, name)("y", first, data=scored) == pytest.approx(
            getattr(peer, name)(IS_FIRST, shares[:, 0])
        )
    expected = peer.average_precision_score(~IS_FIRST, shares[:, 1])
    for columns in (first, [second, first]):
        precision = metrics.average_precision_score("y", columns, pos_label=labels[1].as_py(), data=scored)
        assert precision == pytest.approx(expected)
    evaluated = dmlx.evaluate(model, rows, "y", scoring="average_precision", n_resamples=0).summary
    assert evaluated["class"].tolist() == ([True] if labels.type == pa.bool_() else labels.to_pylist())
    assert evaluated["score"].iloc[-1] == pytest.approx(expected)


def test_a_series_names_its_class_in_curves_and_in_the_bootstrap():
    rows = pd.DataFrame({"y": np.where(IS_FIRST, "churn", "stay"), "proba_churn": FIRST})
    for name in ("roc_curve", "precision_recall_curve", "calibration_curve"):
        function = getattr(metrics, name)
        assert_allclose(np.concatenate(function(rows.y, rows.proba_churn)), np.concatenate(function(IS_FIRST, FIRST)))
    result = dmlx.bootstrap(rows, dmlx.stats.metric("roc_auc", "y", "proba_churn"), n_resamples=10)
    assert (result.name, result.estimate) == ("roc_auc[churn]", pytest.approx(peer.roc_auc_score(IS_FIRST, FIRST)))


@pytest.mark.parametrize("name", ["proba_False", "proba_0", "proba_0.0", "_proba_0"])
def test_a_name_may_spell_the_label_in_another_type(name):
    precision = metrics.average_precision_score((~IS_FIRST).astype(int), pd.Series(FIRST, name=name))
    assert precision == pytest.approx(peer.average_precision_score(IS_FIRST, FIRST))


def test_columns_are_matched_by_name_even_if_a_class_has_no_row():
    shares = pd.DataFrame(RNG.dirichlet(np.ones(3), 80), columns=["proba_a", "proba_b", "proba_c"])
    truth = np.where(IS_FIRST, "a", "c")
    expected = peer.log_loss(truth, shares, labels=list("abc"))
    assert metrics.log_loss(truth, shares.iloc[:, [2, 0, 1]]) == pytest.approx(expected)
    with pytest.raises(dmlx.DmlxError, match="'proba_c' names a class"):
        metrics.log_loss(truth, shares.iloc[:, [2, 1]])


@pytest.mark.parametrize("name", AREAS_AND_LOSSES)
def test_unnamed_scores_follow_scikit_learn_for_numbers_and_need_pos_label_for_text(name):
    function, numbers, texts = getattr(metrics, name), np.where(IS_FIRST, 1, 2), np.where(IS_FIRST, "churn", "stay")
    assert function(numbers, FIRST) == pytest.approx(getattr(peer, name)(numbers, FIRST))
    assert function(texts, FIRST, pos_label="churn") == pytest.approx(getattr(peer, name)(IS_FIRST, FIRST))
    with pytest.raises(dmlx.DmlxError, match="pos_label"):
        function(texts, FIRST)
