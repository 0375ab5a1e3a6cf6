import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import compose, linear_model, model_selection
from sklearn.pipeline import make_pipeline

import dmlx
from tests.helpers import model_bytes

X = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["a", "b"])
Y = np.exp(X.to_numpy() @ [1, 0.5] + np.random.default_rng(1).normal(0, 0.2, 300))
PAIRS = [(np.log, np.exp), (np.log1p, np.expm1), (np.sqrt, np.square)]


@pytest.mark.parametrize(("func", "inverse"), PAIRS)
def test_scores_equal_scikit_learns(func, inverse):
    options = {"cv": model_selection.KFold(2), "scoring": "neg_mean_absolute_error"}
    ours = dmlx.TransformedTargetRegressor(regressor=dmlx.LinearRegression(), func=func, inverse_func=inverse)
    theirs = compose.TransformedTargetRegressor(linear_model.LinearRegression(), func=func, inverse_func=inverse)
    scores = dmlx.cross_validate(ours, X, Y, n_resamples=0, **options).scores
    assert_allclose(scores.squeeze(), model_selection.cross_val_score(theirs, X, Y, **options))


@pytest.mark.parametrize("func", [np.log, np.log1p, np.sqrt])
def test_a_file_holds_the_name_and_onnx_agrees(func):
    def fitted(func):
        inner = make_pipeline(dmlx.StandardScaler(), dmlx.LinearRegression())
        return dmlx.TransformedTargetRegressor(inner, func=func).fit(X, Y)

    model = fitted(func)
    assert model_bytes(model) == model_bytes(fitted(func.__name__))
    session = onnxruntime.InferenceSession(dmlx.to_onnx(model).SerializeToString())
    assert_allclose(session.run(None, dmlx.onnx_inputs(model, X))[0], model.predict(X), atol=1e-12)


@pytest.mark.parametrize(
    "inner",
    [
        dmlx.KNeighborsRegressor(),
        dmlx.GridSearchCV(dmlx.DecisionTreeRegressor(), {"max_depth": [5]}, cv=2, n_resamples=0),
        linear_model.Ridge(),
    ],
    ids=["neighbours", "search", "scikit-learn"],
)
@pytest.mark.slow
def test_any_regressor_works_inside_it_also_in_an_ensemble(inner):
    model = dmlx.TransformedTargetRegressor(inner, func="log")
    assert_allclose(model.fit(X, Y).predict(X), np.exp(inner.fit(X, np.log(Y)).predict(X)))
    assert dmlx.BaggingRegressor(model, 2).fit(X, Y).score(X, Y) > 0.5


@pytest.mark.parametrize(
    ("params", "bad", "words"),
    [
        ({"func": "log"}, 0, "above 0, but 'y' is 0 in row 250. Use func='log1p'"),
        ({"func": "log1p"}, -1, "above -1, but 'y' is -1 in row 250"),
        ({"func": "sqrt"}, -0.5, "at least 0"),
        ({"func": lambda y: y}, 1, "func must be 'log'"),
        ({"func": np.log, "inverse_func": np.expm1}, 1, "does not undo 'log'"),
        ({"regressor": dmlx.LogisticRegression()}, 1, "must be a regressor"),
    ],
)
def test_bad_input_is_named(params, bad, words):
    rows = X.assign(y=np.where(X.index == 250, bad, Y))
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.cross_validate(dmlx.TransformedTargetRegressor(**params), rows, "y")
