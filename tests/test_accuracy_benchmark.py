"""The accuracy benchmark's errors and summary. Its peers and its tables are not needed for these."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import dmlx
from benchmarks.accuracy.command import summary
from benchmarks.accuracy.models import Measurement, measure
from benchmarks.accuracy.tables import MULTICLASS, REGRESSION, RealTable, TrainTest


def test_the_errors_are_scikit_learns():
    X = pd.DataFrame({"x": np.random.default_rng(0).normal(size=60)})
    labels = pd.Series(np.digitize(X["x"], [-0.5, 0.5]) * 5)  # as text, they would sort in another order
    rows = TrainTest(X[:40], labels[:40], X[40:], labels[40:])
    table = RealTable("generated", MULTICLASS, "y", "", X.copy)
    classifier = dmlx.GradientBoostingClassifier(3, min_samples_leaf=2)
    error = measure(classifier, table, rows).error
    assert error == pytest.approx(metrics.log_loss(rows.y_test, classifier.predict_proba(rows.X_test)))
    regressor = dmlx.GradientBoostingRegressor(3, min_samples_leaf=2)
    error = measure(regressor, table._replace(task=REGRESSION), rows).error
    assert error == pytest.approx(metrics.root_mean_squared_error(rows.y_test, regressor.predict(rows.X_test)))


def test_the_summary():
    ours = {"a": Measurement(1, 1, 2), "b": Measurement(8, 2, 2)}
    catboost = {"a": Measurement(4, 10, 4), "b": Measurement(4, 20, 4)}
    assert summary(ours, catboost).startswith("geometric mean 0.707, worst 2.000 (b), wins 1 of 2, 0.100 of")
