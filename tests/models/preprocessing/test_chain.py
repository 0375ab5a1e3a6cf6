import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import preprocessing
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline, make_pipeline

import dmlx
from dmlx.data.dataset import Inputs, load_dataset
from dmlx.models.group_scores import ScoredByUnit
from dmlx.models.pipeline import as_estimator
from tests.helpers import FEATURES, mixed_table, model_bytes

ROWS = mixed_table(1200).select([*FEATURES, "label"])


def pipeline(model=None, **options):
    steps = [
        dmlx.SimpleImputer(strategy="median", **options),
        dmlx.OneHotEncoder(**options),
        dmlx.StandardScaler(**options),
    ]
    return Pipeline(
        [*zip(("fill", "encode", "scale"), steps, strict=True), ("model", model or dmlx.LogisticRegression())]
    )


def test_a_bare_pipeline_is_its_steps_one_after_another():
    fitted, table = pipeline().fit(dmlx.as_table(ROWS), "label"), ROWS
    for _, step in pipeline().steps[:-1]:
        table = step.fit(table, "label").transform(table)
    expected = dmlx.LogisticRegression().fit(table, "label").predict_proba(table)
    assert_array_equal(fitted.predict_proba(dmlx.as_table(ROWS).drop("label")).compute(), expected)
    assert_array_equal(fitted.predict_proba(ROWS.select(FEATURES)), expected)


def test_the_adapted_pipeline_is_the_same_model():
    bare, adapted = pipeline().fit(ROWS, "label"), as_estimator(pipeline()).fit(ROWS, "label")
    assert model_bytes(adapted) == model_bytes(bare)
    for method in ("predict", "predict_proba", "decision_function"):
        assert_array_equal(getattr(adapted, method)(ROWS), getattr(bare, method)(ROWS))
    assert adapted.score(ROWS, "label") == bare.score(ROWS, "label")
    assert adapted.input_columns == FEATURES


def test_the_adapted_pipeline_has_the_kind_and_the_parameters():
    adapted = as_estimator(pipeline())
    assert is_classifier(adapted)
    assert is_regressor(as_estimator(pipeline(dmlx.LinearRegression())))
    assert not hasattr(as_estimator(pipeline(dmlx.LinearSVC())), "predict_proba")
    changed = clone(adapted).set_params(model__C=0.01, scale="passthrough").fit(ROWS, "label")
    assert (changed.final.C, adapted.get_params()["model__C"], len(changed.steps_)) == (0.01, 1.0, 3)
    with pytest.raises(NotFittedError):
        adapted.predict(ROWS)


def test_saving_gives_a_pipeline_back(tmp_path):
    fitted = pipeline(dmlx.LinearSVC()).fit(ROWS, "label")
    dmlx.save(fitted, tmp_path / "model.dmlx")
    loaded = dmlx.load(tmp_path / "model.dmlx")
    assert isinstance(loaded, Pipeline)
    assert list(loaded.named_steps) == ["fill", "encode", "scale", "model"]
    assert_array_equal(loaded.decision_function(ROWS), fitted.decision_function(ROWS))
    assert model_bytes(loaded) == model_bytes(fitted)


def test_kept_columns_come_out_untransformed(cluster):
    fitted = pipeline().fit(dmlx.as_table(ROWS), "label")
    scored = dmlx.predict(fitted, ROWS, keep=["age", "colour", "label"]).to_arrow()
    assert scored.select(["age", "colour", "label"]).equals(ROWS.select(["age", "colour", "label"]))
    assert_array_equal(scored["proba_mid"], fitted.predict_proba(ROWS)[:, 2])


def test_weights_pass_through_and_weigh_every_step():
    weights = np.random.default_rng(0).integers(0, 3, len(ROWS))
    weighted = as_estimator(pipeline()).fit(ROWS.append_column("w", [weights]), "label", "w")
    repeated = pipeline().fit(ROWS.take(np.repeat(np.arange(len(ROWS)), weights)), "label")
    assert weighted.to_pipeline()["scale"].passthrough == ["w"]
    assert_allclose(weighted.predict_proba(ROWS), repeated.predict_proba(ROWS), atol=1e-7)


def test_a_passed_column_is_still_a_feature_of_the_model():
    fitted = pipeline(passthrough=["colour"]).fit(ROWS, "label")
    assert sorted(as_estimator(fitted).input_columns) == sorted(FEATURES)
    assert_array_equal(dmlx.predict(fitted, ROWS).to_arrow()["prediction"], fitted.predict(ROWS))


def test_categorical_columns_may_be_named_to_every_step():
    named = {"categorical_features": ["age"]}
    fitted = as_estimator(pipeline(dmlx.LogisticRegression(**named), **named)).fit(ROWS, "label")
    assert "age=40" in fitted.final.input_columns


def test_arrays_flow_by_position():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 3, 200), rng.standard_normal((200, 2))])
    y = X[:, 1] + (X[:, 0] == 1)
    steps = make_pipeline(dmlx.OneHotEncoder(categorical_features=[0]), dmlx.StandardScaler(), dmlx.LinearRegression())
    bare, adapted = clone(steps).fit(X, y), as_estimator(steps).fit(X, y)
    for predicted in (
        bare.predict(X),
        as_estimator(bare).predict(X),
        adapted.predict(X),
        adapted.to_pipeline().predict(X),
    ):
        assert_allclose(predicted, y, atol=1e-9)
    assert as_estimator(bare).score(X, y) == pytest.approx(1)


def test_a_target_that_is_a_column_of_the_frame_is_no_feature():
    frame = ROWS.to_pandas().astype({"label": "category"})
    assert not [name for name in pipeline().fit(frame, frame["label"])[-1].input_columns if "label" in name]


def test_a_member_may_be_dealt_one_class():
    features = load_dataset(Inputs.of(ROWS, "label"), "classes").features[:3]
    table = dmlx.as_table(ROWS).assign(w="(label = 'low')::INT")
    member = as_estimator(pipeline()).fit_inputs(Inputs(table, "label", "w", shared_features=features))
    assert (member.input_columns, set(member.predict(ROWS))) == (FEATURES[:3], {"low"})


def test_each_fold_learns_its_own_scales():
    frame = pd.DataFrame({"x": np.arange(100.0) ** 2, "y": np.arange(100.0)})
    result = dmlx.cross_validate(make_pipeline(dmlx.StandardScaler(), dmlx.LinearRegression()), frame, "y")
    folds = result.predictions["fold"]
    means = [as_estimator(model).steps_[0][1].mean_[0] for model in result.estimators]
    assert_allclose(means, [frame.x[folds != fold].mean() for fold in range(1, 6)])


def test_a_clustering_pipeline_is_scored_by_row():
    adapted, rows = as_estimator(pipeline(dmlx.KMeans(3))), ROWS.select(FEATURES)
    assert isinstance(adapted, ScoredByUnit)
    assert (adapted.unit, adapted.default_metrics) == ("row", dmlx.KMeans.default_metrics)
    table, (inertia,), _ = adapted.fit(rows).unit_scores(Inputs.of(rows), ["inertia"])
    assert table.to_pandas()[inertia.numerator].sum() == pytest.approx(adapted.final.inertia_)
    assert_array_equal(dmlx.predict(adapted, rows).to_arrow()["prediction"], adapted.final.labels_)


def test_a_pipeline_that_ends_in_a_search_stands_for_the_best_model():
    search = dmlx.GridSearchCV(dmlx.LogisticRegression(), {"C": [1e-6, 1.0]}, cv=2, scoring="log_loss")
    fitted, best = pipeline(search).fit(ROWS, "label"), pipeline().fit(ROWS, "label")
    assert model_bytes(fitted) == model_bytes(best)
    assert dmlx.predict(fitted, ROWS).to_arrow().equals(dmlx.predict(best, ROWS).to_arrow())
    assert is_classifier(as_estimator(pipeline(search)).delegate())


def test_foreign_steps_are_neither_saved_nor_exported(tmp_path):
    X, y = np.arange(20.0).reshape(10, 2), np.arange(10.0)
    mixed = make_pipeline(preprocessing.MinMaxScaler(), dmlx.LinearRegression()).fit(X, y)
    for use in (dmlx.to_onnx, lambda model: dmlx.save(model, tmp_path / "m"), lambda model: dmlx.predict(model, X)):
        with pytest.raises(dmlx.DmlxError, match=r"sklearn.*MinMaxScaler"):
            use(mixed)
