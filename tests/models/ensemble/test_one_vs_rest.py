import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import dmlx
from tests.helpers import FEATURES, mixed_table

ROWS = mixed_table(900)
X, LABELS = ROWS.select(FEATURES), ROWS["label"].to_numpy()
TREE = dmlx.DecisionTreeClassifier(max_depth=3, min_samples_leaf=20)


def test_probabilities_are_those_of_separate_fits_scaled_to_one():
    model = dmlx.OneVsRestClassifier(TREE, class_weight={"mid": 2}).fit(X, LABELS)
    separate = (clone(TREE).fit(X, label == LABELS, 1 + (LABELS == "mid")) for label in model.classes_)
    shares = np.column_stack([fit.predict_proba(X)[:, 1] for fit in separate])
    assert_allclose(model.predict_proba(X), shares / shares.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("member", [None, dmlx.LinearSVC()], ids=["logistic", "svm"])
def test_decisions_are_those_of_separate_fits(member):
    model, binary = dmlx.OneVsRestClassifier(member).fit(X, LABELS), member or dmlx.LogisticRegression()
    expected = np.column_stack([clone(binary).fit(X, c == LABELS).decision_function(X) for c in model.classes_])
    assert_allclose(model.decision_function(X), expected)
    assert_array_equal(model.predict(X), model.classes_[expected.argmax(axis=1)])
    assert hasattr(model, "predict_proba") == (member is None)


def test_between_two_classes_the_members_threshold_decides():
    model = dmlx.OneVsRestClassifier(dmlx.LogisticRegression(threshold=0.2)).fit(X, ROWS["flag"])
    assert_array_equal(model.predict(X), model.predict_proba(X)[:, 1] > 0.2)


def test_two_classes_need_one_member():
    model = dmlx.OneVsRestClassifier(TREE).fit(X, y := np.where(ROWS["flag"], "yes", "no"))
    assert len(model.estimators_) == 1
    assert_array_equal(model.predict_proba(X), clone(TREE).fit(X, y).predict_proba(X))


def test_a_row_that_no_member_claims_gets_equal_shares():
    model = dmlx.OneVsRestClassifier(dmlx.DecisionTreeClassifier()).fit(np.eye(3), ["a", "b", "c"])
    assert_allclose(model.predict_proba([[0, 0, 0], [0, 1, 0]]), [[1 / 3] * 3, [0, 1, 0]])


@pytest.mark.parametrize("member", [TREE, dmlx.LogisticRegression(), dmlx.LinearSVC()], ids=["tree", "logistic", "svm"])
def test_a_class_of_weight_zero_is_never_predicted(member):
    model = dmlx.OneVsRestClassifier(member, class_weight={"mid": 0}).fit(X, LABELS)
    assert set(model.predict(X)) == {"low", "high"}
    assert member is TREE or np.isneginf(model.decision_function(X)[:, 2]).all()


def test_the_seed_reaches_the_members():
    forest = dmlx.RandomForestClassifier(2, max_depth=3)
    first, second = (dmlx.OneVsRestClassifier(forest, random_state=seed).fit(X, LABELS) for seed in (0, 1))
    assert not np.allclose(first.predict_proba(X), second.predict_proba(X))


def test_a_file_that_lacks_a_member_is_refused(tmp_path):
    model = dmlx.OneVsRestClassifier(TREE).fit(X, LABELS)
    model.estimators_.pop()
    dmlx.save(model, tmp_path / "model.dmlx")
    with pytest.raises(dmlx.DmlxError, match="do not match its classes"):
        dmlx.load(tmp_path / "model.dmlx")
