"""A target Series that is computed from a column takes that column out of the features, and every fit says so."""

import numpy as np
import pandas as pd
import pytest

import dmlx

MODEL = dmlx.LinearRegression()
CALLS = {
    "fit": lambda X, y: dmlx.LinearRegression().fit(X, y),
    "cross_validate": lambda X, y: dmlx.cross_validate(MODEL, X, y, cv=2),
    "compare": lambda X, y: dmlx.compare({"one": MODEL, "other": MODEL}, X, y, cv=2),
    "search": lambda X, y: dmlx.GridSearchCV(MODEL, {"fit_intercept": [True]}, cv=2).fit(X, y),
}


@pytest.mark.parametrize("call", CALLS)
def test_one_warning_points_at_the_call(call):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["x", "delay"])
    with pytest.warns(UserWarning, match="'delay' is left out") as caught:
        CALLS[call](frame, frame["delay"] * 2)
    assert [warning.filename for warning in caught if "left out" in str(warning.message)] == [__file__]
