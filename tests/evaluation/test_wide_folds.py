"""Folds of a wide table share one matrix, and give the models that its columns give."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dmlx
from tests.helpers import model_bytes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "model",
    [
        dmlx.GradientBoostingRegressor(3),
        dmlx.DecisionTreeRegressor(max_depth=3),
        dmlx.LinearRegression(),
        dmlx.KNeighborsRegressor(),
        dmlx.KMeans(2),
    ],
)
def test_packing_changes_no_model_and_no_score(model, tune):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((300, 12))).add_prefix("größe ")
    frame = frame.assign(y=frame.sum(axis=1), weight=rng.random(300), kind=rng.choice(list("abc"), 300))
    frame.iloc[::7, 2] = np.nan
    rows = pa.Table.from_pandas(frame).append_column("nan", pa.array(np.append(rng.random(299), np.nan)))
    results = []
    for min_columns in (1, 1000):
        tune(max_small_job_cells=0, min_packed_job_columns=min_columns)
        result = dmlx.cross_validate(model, rows, "y", sample_weight="weight", cv=2, n_resamples=20)
        results.append((result.summary.to_csv(), list(map(model_bytes, result.estimators))))
    assert results[0] == results[1]
