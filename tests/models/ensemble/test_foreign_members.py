from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import compose, linear_model, multiclass, neighbors, pipeline, preprocessing, svm, tree
from sklearn.base import clone
from sklearn.svm import SVC

import dmlx
from dmlx import engine
from dmlx.sampling.bootstrap import Resample, bootstrap_counts
from dmlx.sampling.streams import stream_key
from tests.helpers import FEATURES, mixed_table

ROWS = mixed_table(500)
CLASSES, NUMBERS = (ROWS.select([*FEATURES, target]) for target in ("label", "amount"))
X = np.random.default_rng(0).standard_normal((300, 3))
Y = X @ [1, -2, 0.5] + np.random.default_rng(1).standard_normal(300)


@pytest.mark.parametrize("member", [linear_model.Ridge(30), neighbors.KNeighborsRegressor()], ids=["weights", "rows"])
def test_a_member_equals_a_fit_on_its_resample(member):
    model = dmlx.BaggingRegressor(member, 2, max_samples=200).fit(X, Y)
    for number, fitted in enumerate(model.estimators_):
        drawn = np.repeat(
            np.arange(300), bootstrap_counts(Resample(stream_key(0, "bootstrap", number), 300, 200), 0, 300)
        )
        assert_allclose(fitted.predict(X), clone(member).fit(X[drawn], Y[drawn]).predict(X))


def test_raw_tables_work_on_a_cluster_by_either_plan(cluster, tune):
    model = dmlx.BaggingClassifier(tree.ExtraTreeClassifier(min_samples_leaf=3), 6)
    in_tasks = model.fit(CLASSES, "label").predict_proba(CLASSES)
    assert len({member.model_.random_state for member in model.estimators_}) == 6 and model.oob_score_ > 0.5
    tune(max_small_job_cells=0)
    assert_array_equal(model.fit(CLASSES, "label").predict_proba(CLASSES), in_tasks)
    assert model.predict_proba(CLASSES.slice(0, 0)).shape == (0, 3)


def test_gaps_are_filled_and_a_pipeline_may_take_the_raw_columns():
    assert dmlx.BaggingRegressor(linear_model.Ridge()).fit(NUMBERS.drop_columns("day"), "amount").oob_score_ > 0.7
    by_name = compose.make_column_transformer((preprocessing.OneHotEncoder(), ["colour"]), ("passthrough", ["age"]))
    member = pipeline.make_pipeline(by_name, linear_model.Ridge())
    assert dmlx.BaggingRegressor(member, 3).fit(NUMBERS, "amount").score(NUMBERS, "amount") > 0.25


def test_members_without_probabilities_vote_and_may_draw_only_one_class():
    y = np.array(["a", "b", "c"])[np.digitize(Y, [-1, 1])]
    model = dmlx.BaggingClassifier(svm.SVC(), 20, max_samples=3).fit(X, y)
    assert {len(member.classes_) for member in model.estimators_} == {1, 2, 3}
    votes = [m.model_.predict(X) if m.model_ else m.classes_.repeat(300) for m in model.estimators_]
    assert_allclose(model.predict_proba(X), (np.array(votes)[..., None] == model.classes_).mean(axis=0))


@pytest.mark.parametrize("cuts", [[0], [-1, 1]])
def test_one_vs_rest_equals_scikit_learns(cuts):
    y = np.digitize(Y, cuts)
    for member, method in [(svm.SVC(), "decision_function"), (linear_model.LogisticRegression(), "predict_proba")]:
        ours, theirs = dmlx.OneVsRestClassifier(member).fit(X, y), multiclass.OneVsRestClassifier(member).fit(X, y)
        assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-12)
        assert_array_equal(ours.predict(X), theirs.predict(X))


def test_a_member_without_weights_is_boosted_by_resampling_only():
    model = dmlx.AdaBoostClassifier(neighbors.KNeighborsClassifier(25), n_estimators=3)
    with pytest.raises(dmlx.DmlxError, match=r"takes no sample_weight.*resample=True"):
        model.fit(X, Y > 0)
    assert model.set_params(resample=True).fit(X, Y > 0).score(X, Y > 0) > 0.8


def test_a_resample_must_fit_a_worker(tune):
    tune(scikit_learn_memory_share=7000 / engine.worker_memory())
    with pytest.raises(dmlx.DmlxError, match=r"Ridge is fitted in one task.*max_samples"):
        dmlx.BaggingRegressor(linear_model.Ridge()).fit(X, Y)
    assert dmlx.BaggingRegressor(linear_model.Ridge(), max_samples=50).fit(X, Y).oob_score_ > 0.7


def test_saving_is_refused_with_the_reason(tmp_path):
    with pytest.raises(dmlx.DmlxError, match=r"Cannot save a sklearn.*Ridge: .*only dmlx's own types"):
        dmlx.save(dmlx.BaggingRegressor(linear_model.Ridge(), 2).fit(X, Y), tmp_path / "model.dmlx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "labels", [[b"\xfe", b"\xff", b"\x00"], [Decimal(10**30 + n) for n in range(3)]], ids=["bytes", "decimals"]
)
def test_a_member_learns_labels_that_scikit_learn_cannot_take(labels):
    rows = pa.table({"x": np.arange(60) % 3, "y": labels * 20})
    assert dmlx.BaggingClassifier(SVC(), 2).fit(rows, "y").predict(rows).tolist() == labels * 20
