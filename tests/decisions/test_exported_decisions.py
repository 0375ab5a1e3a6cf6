import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.pipeline import make_pipeline

import dmlx
from tests.helpers import FEATURES, mixed_table

SCALED = make_pipeline(dmlx.StandardScaler(), dmlx.LinearSVC())
BOOSTING = dmlx.GradientBoostingClassifier(10)
LOG_MODEL = dmlx.TransformedTargetRegressor(func="log1p")
MODELS = [
    (dmlx.FixedThresholdClassifier(SCALED, threshold=0.4, pos_label=False), "flag"),
    (dmlx.FixedThresholdClassifier(BOOSTING, threshold=0.4, response_method="decision_function"), "flag"),
    (dmlx.TunedThresholdClassifierCV(dmlx.CalibratedClassifierCV(SCALED, cv=2), scoring="f1", cv=2), "flag"),
    (make_pipeline(dmlx.SimpleImputer(), dmlx.CalibratedClassifierCV(BOOSTING, method="isotonic", cv=2)), "flag"),
    *(
        (dmlx.CalibratedClassifierCV(BOOSTING, method=method, cv=2), "label")
        for method in ("sigmoid", "isotonic", "temperature")
    ),
    (dmlx.ConformalRegressor(LOG_MODEL, cv=2), "amount"),
    (dmlx.ConformalRegressor(dmlx.LinearRegression(), adaptive=False, cv=2), "amount"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "target"), MODELS)
def test_the_graph_gives_the_models_outputs(model, target):
    model.fit(mixed_table(500).select([*FEATURES, target]), target)
    rows = mixed_table(500, seed=1)
    session = onnxruntime.InferenceSession(dmlx.to_onnx(model).SerializeToString())
    predicted, *others = session.run(None, dmlx.onnx_inputs(model, rows))
    if is_classifier(model):
        assert_array_equal(predicted, model.predict(rows))
        if hasattr(model, "predict_proba"):
            assert_allclose(others[0], model.predict_proba(rows), atol=1e-4)
    else:
        assert_allclose(np.column_stack([predicted, *others]), dmlx.predict(model, rows).to_pandas(), atol=1e-4)
