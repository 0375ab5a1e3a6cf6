"""The estimators on raw tables and on real data."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.metrics import roc_auc_score

import dmlx
from dmlx.data.dataset import Inputs, load_dataset
from tests.helpers import FEATURES, mixed_table

ROWS = mixed_table(1500)
CLASSIFIERS = [dmlx.LogisticRegression(), dmlx.LinearSVC(), dmlx.KernelSVC(n_components=20)]


def table_for(target):
    return ROWS.select([*FEATURES, target])


def test_coefficients_are_in_the_columns_units_and_order():
    model = dmlx.LinearRegression().fit(table_for("amount"), "amount")
    colours = [f"colour={colour}" for colour in ("", "blue", "green", "grün", "red")]
    assert list(model.summary.index) == ["(intercept)", "size", "age", *colours, "member", "day"]
    frame = ROWS.to_pandas()
    seconds = pd.to_datetime(frame["day"]).astype("datetime64[s]").astype(int)
    terms = [frame["size"].fillna(frame["size"].mean()), frame["age"], pd.get_dummies(frame["colour"]), frame["member"]]
    by_hand = np.column_stack([*terms, seconds]).astype(float) @ model.coef_ + model.intercept_
    assert_allclose(model.predict(ROWS), by_hand, rtol=1e-9)


def test_the_summary_has_a_column_for_each_class():
    model = dmlx.LogisticRegression(categorical_features=["member"]).fit(table_for("label"), "label")
    assert list(model.summary.columns) == ["high", "low", "mid"]
    assert_array_equal(model.summary.loc["member=1"], model.coef_[:, list(model.term_names_).index("member=1")])


@pytest.mark.parametrize("solver", ["auto", "parallel_sgd"])
def test_4000_levels_stay_sparse(solver):
    rng = np.random.default_rng(0)
    level, effects = rng.integers(0, 4000, 60_000), rng.standard_normal(4000)
    table = dmlx.as_table(pa.table({"id": level, "y": effects[level] + 0.1 * rng.standard_normal(60_000)}))
    model = dmlx.LinearRegression(solver=solver, categorical_features=["id"]).fit(table, "y")
    tracemalloc.start()
    try:
        model.fit(table, "y")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20e6
    assert np.corrcoef(model.coef_, effects)[0, 1] > 0.995
    with pytest.raises(dmlx.DmlxError, match="4,000 of them for levels"):
        model.set_params(solver="direct").fit(table, "y")


def test_many_dense_columns_and_several_blocks():
    rng = np.random.default_rng(0)
    for n_rows, n_columns in ((400, 90), (70_000, 3)):
        X = rng.standard_normal((n_rows, n_columns))
        X[:65_536] = X[:65_536].astype(np.float32)  # so that the blocks differ in width
        y = X.sum(axis=1) + rng.standard_normal(n_rows)
        expected = np.linalg.lstsq(np.column_stack([X, np.ones(n_rows)]), y)[0][:-1]
        for solver in ("direct", "newton"):
            assert_allclose(dmlx.LinearRegression(solver=solver).fit(X, y).coef_, expected, rtol=1e-9)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_huber_shrugs_off_outliers_at_any_scale(scale):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2000, 2))
    y = scale * (X @ [3, -2] + rng.standard_normal(2000) + 1e4 * (rng.random(2000) < 0.03))
    model = dmlx.LinearRegression(loss="huber").fit(X, y)
    assert_allclose([*model.coef_, model.intercept_], np.array([3, -2, 0]) * scale, atol=0.12 * scale)
    assert model.epsilon_ == pytest.approx(1.4 * scale, rel=0.3)


def test_huber_converges_quickly_with_rare_levels():
    rng = np.random.default_rng(0)
    x, level = rng.standard_cauchy(2000).clip(-50, 50), rng.zipf(1.5, 2000) % 150
    frame = pd.DataFrame({"x": x, "level": level.astype(str), "y": x + rng.standard_t(2, 2000)})
    newton, other = (
        dmlx.LinearRegression(loss="huber", epsilon=1, solver=s).fit(frame, "y") for s in ("newton", "lbfgs")
    )
    assert newton.n_iter_ < 60
    assert newton.history_[-1] == pytest.approx(other.history_[-1], rel=1e-8)


def test_the_threshold_can_be_set_after_fitting(tmp_path):
    rows = table_for("flag")
    model = dmlx.LogisticRegression().fit(rows, "flag")
    chances = model.predict_proba(rows)[:, 1]
    assert_array_equal(model.predict(rows), chances > 0.5)
    dmlx.save(model.set_params(threshold=0.9), tmp_path / "model.dmlx")
    assert_array_equal(dmlx.predict(dmlx.load(tmp_path / "model.dmlx"), rows).to_arrow()["prediction"], chances > 0.9)
    assert model.score(rows, "flag") == pytest.approx(np.mean((chances > 0.9) == rows["flag"].to_numpy()))
    with pytest.raises(dmlx.DmlxError, match="threshold must be"):
        model.set_params(threshold=90).predict(rows)
    with pytest.raises(dmlx.DmlxError, match="needs two classes"):
        dmlx.LogisticRegression(threshold=0.3).fit(table_for("label"), "label")


@pytest.mark.parametrize("model", CLASSIFIERS)
def test_class_weights_are_sample_weights(model):
    rows = table_for("label")
    by_row = model.set_params(class_weight=None).fit(rows, "label", np.where(rows["label"].to_numpy() == "mid", 4, 1))
    expected = by_row.decision_function(rows)
    assert_allclose(model.set_params(class_weight={"mid": 4}).fit(rows, "label").decision_function(rows), expected)


@pytest.mark.parametrize("model", [*CLASSIFIERS, dmlx.LogisticRegression(solver="parallel_sgd")])
def test_a_member_may_get_one_class_or_few_rows(model):
    features = load_dataset(Inputs.of(table_for("label"), "label"), "classes").features
    table = dmlx.as_table(table_for("label")).assign(low="(label = 'low')::INT", few="(age = 20)::INT")
    model.set_params(class_weight=None).fit_inputs(Inputs(table, "label", "low", shared_features=features))
    assert set(model.predict(ROWS)) == {"low"}
    assert model._class_scores(ROWS).shape == (len(ROWS), 1)
    model.fit_inputs(Inputs(table, "label", "few", shared_features=features))
    assert np.isfinite(model.decision_function(ROWS)).all()


@pytest.mark.parametrize("model", [*CLASSIFIERS, dmlx.LinearRegression()])
def test_infinity_names_its_column(model):
    good = pd.DataFrame({"fine": [1.0, 2, 3, 4], "speed": [1.0, 3, 2, 5], "y": [0, 1, 0, 1]})
    bad = good.assign(speed=[1, -np.inf, 2, 5])
    for attempt in (lambda: model.fit(bad, "y"), lambda: model.fit(good, "y").predict(bad)):
        with pytest.raises(dmlx.DmlxError, match="'speed' holds infinity"):
            attempt()
    with pytest.raises(dmlx.DmlxError, match="'speed' holds values too large"):
        model.fit(good.assign(speed=good.speed * 1e200), "y")


def test_margin_rows_are_lazy_for_lazy_input():
    rows = table_for("label")
    model = dmlx.LinearSVC(C=10).fit(rows, "label")
    signs = np.where(rows["label"].to_numpy()[:, None] == model.classes_, 1, -1)
    margins, inside = (
        (signs * model.decision_function(rows)).min(axis=1),
        model.margin_rows(dmlx.as_table(rows), "label"),
    )
    assert inside.columns == [*rows.column_names, "row", "margin"]
    assert_array_equal(inside.to_arrow()["row"], np.flatnonzero(margins <= 1.0001))
    assert_array_equal(inside.to_arrow()["margin"], margins[margins <= 1.0001])
    with pytest.raises(dmlx.DmlxError, match="'other'"):
        model.margin_rows(dmlx.as_table(rows).assign(label="'other'"), "label").to_arrow()


@pytest.mark.parametrize(
    "options",
    [
        {"gamma": 0.4},
        {"kernel": "poly", "degree": 2, "gamma": 0.5, "coef0": 2.0},
        {"kernel": "poly", "gamma": 0.2, "coef0": 0},
    ],
)
def test_with_every_row_a_landmark_the_kernel_svm_is_exact(options):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((160, 2)) * [1, 2], columns=["a", "b"])
    frame["kind"] = rng.choice(["p", "q", None], 160)
    y, array = np.hypot(frame.a, frame.b) + (frame.kind == "p") > 2, pd.get_dummies(frame).to_numpy(float)
    ours = dmlx.KernelSVC(C=2, loss="hinge", standardize=False, tol=1e-8, **options).fit(frame[:120], y[:120])
    theirs = svm.SVC(C=2, tol=1e-8, **options).fit(array[:120], y[:120])
    assert_allclose(ours.decision_function(frame), theirs.decision_function(array), atol=2e-3)


def test_landmarks_come_from_all_of_a_sorted_table():
    angle = np.linspace(0, 4 * np.pi, 70_000)
    frame = pd.DataFrame({"angle": angle, "y": np.sin(angle) > 0})
    model = dmlx.KernelSVC(n_components=24, gamma=4.0).fit(frame, "y")
    assert model.dual_coef_.shape == (1, 24)
    assert model.score(frame, "y") > 0.98
    other = dmlx.KernelSVC(n_components=24, random_state=1).fit(frame[::50], "y")
    assert not np.array_equal(
        other.landmarks_.dense, dmlx.KernelSVC(n_components=24).fit(frame[::50], "y").landmarks_.dense
    )


def test_gamma_follows_the_data():
    X = np.random.default_rng(0).standard_normal((50, 4)) * 3
    fit = lambda **options: dmlx.KernelSVC(**options).fit(X, X[:, 0] > 0).gamma_  # noqa: E731
    assert [fit(), fit(standardize=False, gamma="auto")] == pytest.approx([0.25, 0.25])
    assert fit(standardize=False) == pytest.approx(1 / X.var(axis=0).sum())
    with pytest.raises(dmlx.DmlxError, match="overflows"):
        fit(kernel="poly", degree=20, gamma=100.0)


@pytest.mark.parametrize(
    ("model", "damaged"), [(dmlx.LinearSVC(), "weights_"), (dmlx.KernelSVC(n_components=5), "dual_coef_")]
)
def test_a_file_with_too_few_weights_is_refused(model, damaged, tmp_path):
    setattr(model, damaged, getattr(model.fit(table_for("flag"), "flag"), damaged)[:, :2])
    dmlx.save(model, tmp_path / "model.dmlx")
    with pytest.raises(dmlx.DmlxError, match="damaged"):
        dmlx.load(tmp_path / "model.dmlx")


@pytest.mark.parametrize("solver", ["newton", "lbfgs", "gd", "sgd", "minibatch", "parallel_sgd"])
def test_adult(reference_data, solver):
    train, test = (pd.read_parquet(reference_data / "adult" / f"{part}.parquet") for part in ("train", "test"))
    scores = dmlx.LogisticRegression(solver=solver).fit(train, "income").decision_function(test)
    assert roc_auc_score(test["income"], scores) >= (0.903 if solver in ("newton", "lbfgs") else 0.9)


@pytest.mark.slow
def test_letters(reference_data):
    letters = pd.read_parquet(reference_data / "letters")
    assert dmlx.KernelSVC(C=10).fit(letters[:15_000], "lettr").score(letters[15_000:], "lettr") >= 0.96


@pytest.mark.parametrize(("name", "strongest"), [("adult", "capital_gain"), ("flights", "sched_dep_time")])
@pytest.mark.slow
def test_parallel_sgd_reaches_the_optimum_in_any_row_order(reference_data, cluster, name, strongest):
    if name == "adult":
        rows = dmlx.read_parquet(reference_data / "adult" / "train.parquet").assign(y="income").drop("income")
    else:
        rows = dmlx.read_parquet(reference_data / "flights").filter("arr_delay IS NOT NULL").assign(y="arr_delay > 15")
        rows = rows.select(
            ["y", "month", "day", "sched_dep_time", "sched_arr_time", "carrier", "origin", "dest", "distance"]
        )
    rows = rows.to_arrow()
    least = dmlx.LogisticRegression().fit(rows, "y").history_[-1]
    for ordered in (rows, rows.sort_by("y"), rows.sort_by(strongest)):
        assert dmlx.LogisticRegression(solver="parallel_sgd").fit(ordered, "y").history_.min() <= 1.005 * least
