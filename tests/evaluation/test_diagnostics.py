import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn import model_selection as peer

import dmlx
from tests.helpers import FEATURES, mixed_table

TREE = dmlx.DecisionTreeClassifier(generate_features=False)  # which keeps the useless date, and so fits every row
ROWS = mixed_table(900).select([*FEATURES, "flag"])


def test_a_validation_curve_equals_scikit_learns_on_the_same_folds():
    frame, options = ROWS.to_pandas(), {"param_name": "max_depth", "param_range": [1, 4, None], "cv": dmlx.KFold(3)}
    ours = dmlx.validation_curve(TREE, ROWS, "flag", **options)
    training, validation = peer.validation_curve(TREE, frame[FEATURES], frame["flag"], **options)
    assert_allclose(ours.summary[["training", "validation"]], np.c_[training.mean(1), validation.mean(1)])
    assert (ours.summary["low"] < ours.summary["validation"]).all()
    assert len(ours.plot().axes[0].lines) == 2


def test_a_learning_curve_rises_to_the_cross_validated_score():
    found = dmlx.learning_curve(TREE, ROWS, "flag", train_sizes=[1.0, 12, 0.25], cv=3)
    assert found.values == [12, 150, 600]
    assert (found.summary["training"] == 1).all()
    assert found.summary["validation"].iloc[0] < found.summary["low"].iloc[-1]
    assert found.summary["validation"].iloc[-1] == dmlx.cross_validate(TREE, ROWS, "flag", cv=3).estimates["accuracy"]
    with pytest.raises(dmlx.DmlxError, match="a fold trains on 600 rows"):
        dmlx.learning_curve(TREE, ROWS, "flag", train_sizes=[601], cv=3)


def test_the_bias_and_variance_of_a_mean_are_the_textbook_ones():
    y = np.random.default_rng(0).standard_normal(1000) * 3
    found = dmlx.bias_variance(dmlx.DecisionTreeRegressor(), np.zeros((1000, 1)), y, test_size=0.9, n_rounds=200)
    assert found.variance == pytest.approx(9 / 100, rel=0.35)
    assert found.bias == pytest.approx(9, rel=0.1)
    assert found.loss == pytest.approx(found.bias + found.variance)


def test_depth_trades_bias_for_variance_in_0_1_loss():
    rows = mixed_table(2000).select([*FEATURES, "label"])
    stump, deep = (
        dmlx.bias_variance(dmlx.DecisionTreeClassifier(max_depth=d), rows, "label", n_rounds=15, random_state=2)
        for d in (1, None)
    )
    assert deep.summary.loc["bias", "high"] < stump.summary.loc["bias", "low"]
    assert deep.summary.loc["variance", "low"] > stump.summary.loc["variance", "high"]
    assert deep.plot().axes[0].get_xlabel() == "0-1 loss"


def test_permutation_importance_is_the_textbook_one_even_on_sorted_blocks(cluster):
    rng = np.random.default_rng(0)
    steps = np.sort(rng.integers(0, 4, 140_000))
    frame = pd.DataFrame({"step": steps, "coin": rng.choice(["no", "yes"], 140_000), "noise": rng.random(140_000)})
    rows = dmlx.as_table(pa.table(frame.assign(y=steps + 3.0 * (frame["coin"] == "yes"))))
    model = dmlx.DecisionTreeRegressor(max_depth=3).fit(rows, "y")
    found = dmlx.permutation_importance(model, rows, "y", scoring="mse", n_repeats=2, n_resamples=20)
    # Shuffling a term of a sum costs twice its variance.
    assert found.summary["importance"].to_dict() == pytest.approx({"coin": 4.5, "step": 2.5, "noise": 0}, abs=0.04)
    assert found.importances.shape == (3, 2) and found.importances_std[0] > 0
    assert (found.summary["low"] < found.summary["high"]).tolist() == [True, True, False]


def test_permutation_importance_of_an_array_needs_one_score():
    X = np.random.default_rng(0).random((300, 2))
    model = dmlx.DecisionTreeClassifier().fit(X, y := np.digitize(X[:, 1], [0.3, 0.6]))
    found = dmlx.permutation_importance(model, X, y)
    assert found.importances_mean == pytest.approx([0, 0.66], abs=0.05)
    assert [label.get_text() for label in found.plot().axes[0].get_yticklabels()] == ["x0", "x1"]
    with pytest.raises(dmlx.DmlxError, match="needs one score"):
        dmlx.permutation_importance(model, X, y, scoring="recall")


@pytest.mark.parametrize("has_text", [False, True])
def test_importances_are_the_same_in_tasks_and_by_distributed_shuffles(tune, has_text):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.standard_normal(300), "b": rng.integers(0, 9, 300), "weight": rng.random(300)})
    frame = frame.assign(y=frame["a"] + frame["b"] / 4 + rng.standard_normal(300), group=np.arange(300) // 3)
    frame = frame.assign(b=frame["b"].astype(str)) if has_text else frame
    model = dmlx.LinearRegression().fit(frame[["a", "b", "y"]], "y")
    options = {"n_repeats": 2, "n_resamples": 20, "sample_weight": "weight", "groups": "group"}
    tune(max_block_rows=128)
    in_tasks = dmlx.permutation_importance(model, frame, "y", **options)
    tune(max_local_score_rows=100)
    assert dmlx.permutation_importance(model, frame, "y", **options).summary.equals(in_tasks.summary)
