import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn import model_selection as peer
from sklearn.metrics import confusion_matrix

import dmlx
from tests.helpers import FEATURES, mixed_table, model_bytes

FOREST = dmlx.RandomForestClassifier(5, max_depth=5)


@pytest.mark.parametrize(
    ("model", "target", "splitter", "scoring"),
    [
        (FOREST, "flag", dmlx.StratifiedKFold(3), ["roc_auc", "f1", "neg_log_loss"]),
        (FOREST, "label", dmlx.StratifiedKFold(3), ["accuracy", "f1_macro", "roc_auc_ovr"]),
        (dmlx.DecisionTreeRegressor(max_depth=4), "amount", dmlx.KFold(3), ["r2", "neg_mean_absolute_error"]),
    ],
)
def test_scores_are_means_of_scikit_learns_on_the_same_folds(model, target, splitter, scoring):
    frame = mixed_table(900).to_pandas()
    ours = dmlx.cross_validate(model, frame[FEATURES], frame[target], cv=3, scoring=scoring)
    theirs = peer.cross_validate(model, frame[FEATURES], frame[target], cv=splitter, scoring=scoring)
    for name in scoring:
        assert_allclose(ours.scores[name], theirs[f"test_{name}"])
        assert ours.summary.loc[name, "mean"] == pytest.approx(theirs[f"test_{name}"].mean())


@pytest.mark.parametrize("small_cells", [0, 10**9], ids=["as graphs", "inside tasks"])
def test_a_folds_model_equals_one_fitted_on_its_rows_alone(small_cells, tune, cluster):
    tune(max_small_job_cells=small_cells)
    rows = mixed_table(3000).select([*FEATURES, "label"]).append_column("w", pa.array(np.arange(3000) % 3 + 0.5))
    result = dmlx.cross_validate(FOREST, dmlx.as_table(rows), "label", cv=3, sample_weight="w")
    predictions = result.predictions.to_pandas()
    for fold, (train, test) in enumerate(dmlx.StratifiedKFold(3).split(rows, "label")):
        alone = dmlx.RandomForestClassifier(5, max_depth=5).fit(rows.take(train), "label", "w")
        assert model_bytes(result.estimators[fold]) == model_bytes(alone)
        assert (predictions["fold"][test] == fold + 1).all()
        assert_allclose(predictions.filter(like="proba_").iloc[test], alone.predict_proba(rows.take(test)))
    expected = confusion_matrix(predictions["label"], predictions["prediction"], sample_weight=predictions["w"])
    assert_allclose(result.confusion_matrix, expected)


def test_every_output_names_the_class():
    table = dmlx.as_table(mixed_table(600)).assign(answer="IF(flag, 'yes', 'no')").select([*FEATURES, "answer"])
    each = dmlx.cross_validate(FOREST, table, "answer", scoring=["recall", "accuracy"]).summary
    one = dmlx.cross_validate(FOREST, table, "answer", scoring="recall", pos_label="no").summary
    assert each["class"].to_dict() == {"recall[no]": "no", "recall[yes]": "yes", "accuracy": None}
    assert one.loc["recall"].tolist() == each.loc["recall[no]"].tolist()


def test_a_class_that_a_fold_never_saw_has_probability_zero():
    result = dmlx.cross_validate(FOREST, np.c_[:30], np.repeat(["a", "b", "c"], 10), cv=dmlx.KFold(3, shuffle=False))
    assert result.summary.loc["accuracy", "mean"] == 0
    assert result.predictions["proba_a"][:10].tolist() == [0] * 10


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scoring": "roc_acu"}, "Did you mean 'roc_auc'"),
        ({"scoring": "rmse"}, "for regressors"),
        ({"cv": 1}, "cv must be"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.cross_validate(FOREST, np.c_[:30], np.arange(30) % 2, **options)
