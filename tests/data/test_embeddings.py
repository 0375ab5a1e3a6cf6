import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

import dmlx
from tests.contract.cases import for_cases
from tests.helpers import model_bytes

VECTORS = np.random.default_rng(0).standard_normal((400, 3)).astype(np.float32)
LABELS = VECTORS[:, 1] > 0
FLAT = pa.table({f"e[{at}]": VECTORS[:, at] for at in range(3)} | {"y": LABELS})
LISTS = pa.table({"e": VECTORS.tolist(), "y": LABELS})


def fit(data):
    return dmlx.DecisionTreeClassifier(max_depth=3).fit(data, "y")


# Derive hands lists on whole, since its expressions may index them.
@for_cases(lambda case: "Recommender" not in case.name and case.name != "Derive" and not case.variant)
def test_every_model_takes_a_list_as_its_elements(case, tmp_path):
    rows = case.rows(len(VECTORS))
    flat, lists = rows, rows.append_column("e", LISTS["e"])
    for name in FLAT.column_names[:3]:
        flat = flat.append_column(name, FLAT[name].cast(pa.float64()))
    model = case.fitted(lists)
    assert model_bytes(model) == model_bytes(case.fitted(flat))
    dmlx.save(model, tmp_path / "model.dmlx")
    assert_array_equal(case.outputs(dmlx.load(tmp_path / "model.dmlx"), lists), case.outputs(model, flat))


def test_each_file_may_type_its_lists_in_its_own_way(tmp_path):
    parts = [LISTS.slice(start, 100) for start in range(0, 400, 100)]
    pl.from_arrow(parts[0]).cast({"e": pl.Array(pl.Float32, 3)}).write_parquet(tmp_path / "0")
    pl.from_arrow(parts[1]).write_parquet(tmp_path / "1")
    pd.DataFrame({"e": list(VECTORS[200:300]), "y": LABELS[200:300]}).to_parquet(tmp_path / "2")
    pq.write_table(parts[3], tmp_path / "3")
    model = fit(tmp_path)
    assert model_bytes(model) == model_bytes(fit(FLAT))
    scored = dmlx.predict(model, tmp_path, keep="e").to_arrow()
    assert scored.select(["e", "prediction"]).rename_columns(["e", "y"]).equals(LISTS)


@pytest.mark.parametrize("kind", [pl.List(pl.Int64), pl.Array(pl.Int64, 2)])
def test_missing_lists_and_elements_are_missing_values(tmp_path, kind):
    labels = [True, False, False, True]
    pl.DataFrame({"e": pl.Series([None, [1, None], [3, 4], None], dtype=kind), "y": labels}).write_parquet(
        tmp_path / "p"
    )
    flat = pa.table({"e[0]": [None, 1, 3, None], "e[1]": [None, None, 4, None], "y": labels})
    assert model_bytes(fit(tmp_path)) == model_bytes(fit(flat))


def test_evaluation_and_pipelines_take_lists():
    chain = make_pipeline(dmlx.StandardScaler(), dmlx.LogisticRegression())
    found = [dmlx.cross_validate(chain, rows, "y", cv=2).summary for rows in (LISTS, FLAT)]
    pd.testing.assert_frame_equal(*found)
    assert_array_equal(chain.fit(LISTS, "y").predict(LISTS), chain.predict(FLAT))
    assert dmlx.predict(chain, LISTS, keep="e").to_arrow()["e"] == LISTS["e"]
    assert dmlx.permutation_importance(fit(LISTS), LISTS, "y", n_repeats=1).summary.index[0] == "e[1]"


@pytest.mark.parametrize("kind", [pa.list_(pa.float64()), pa.list_(pa.float64(), 4)])
def test_lists_of_another_length_are_refused_when_scoring(kind):
    model, longer = fit(LISTS), pa.table({"e": pa.array([[1.0] * 4] * 2, kind), "y": [True, False]})
    for score in (lambda: model.predict(longer), lambda: model.score(longer, "y")):
        with pytest.raises(dmlx.DmlxError, match="'e' holds a list of 4 numbers, but the model takes lists of 3"):
            score()
    with pytest.raises(dmlx.DmlxError, match="needs the column 'e',"):
        model.predict(longer.drop_columns("e"))


def test_ragged_lists_are_refused_only_as_features():
    ragged = LISTS.append_column("tags", pa.array([[1], [1, 2]] * 200))
    assert fit(LISTS).score(ragged, "y") == 1
    with pytest.raises(dmlx.DmlxError, match=r"'tags' is list.*differ in length"):
        fit(ragged)
    with pytest.raises(dmlx.DmlxError, match="'e' holds a list of 2 numbers"):
        fit(pa.table({"e": [[1]] * 2000 + [[1, 2]], "y": [True] * 2000 + [False]}))
