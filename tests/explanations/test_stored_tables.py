"""Explanations of stored tables: on a cluster that loses a worker, and from the command line."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.pipeline import make_pipeline

import dmlx
from dmlx.cluster.clients import local_cluster
from tests.cli.calling import as_json
from tests.contract.test_one_answer import Saboteur
from tests.helpers import FEATURES, mixed_table, write_parts

TRAIN = mixed_table(500).select([*FEATURES, "label"])


@pytest.mark.slow
def test_the_same_bits_from_files_when_a_worker_is_killed(tmp_path):
    members = [("trees", dmlx.GradientBoostingClassifier(2, max_depth=3)), ("linear", dmlx.LogisticRegression())]
    model = dmlx.VotingClassifier(members, voting="soft").fit(TRAIN, "label")
    rows = mixed_table(140_000, seed=1)
    expected = dmlx.explain(model, rows, keep="group").to_arrow()
    lazy = dmlx.explain(model, write_parts(rows, tmp_path / "rows", 7), keep="group")
    with local_cluster(workers=2, threads=1) as client:
        client.register_plugin(Saboteur(tmp_path, fatal=3))
        lazy.to_parquet(tmp_path / "out")
    assert (tmp_path / "killed").exists()
    assert dmlx.read_parquet(tmp_path / "out").to_arrow().equals(expected)


@pytest.mark.slow
def test_predict_adds_the_strongest_reasons(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(TRAIN, "rows.parquet")
    model = make_pipeline(dmlx.Derive({"age": "age + 1"}), dmlx.DecisionTreeClassifier(max_leaf_nodes=3))
    dmlx.save(model.fit(TRAIN, "label"), "model.dmlx")
    as_json("predict", "model.dmlx", "rows.parquet", "--out", "out", "--reasons", "3", "--keep", "age")

    scored = pd.read_parquet("out")
    predictions = dmlx.predict(model, TRAIN, keep="age").to_pandas()
    pd.testing.assert_frame_equal(scored.iloc[:, :-6], predictions)
    values = dmlx.explain(model, TRAIN).to_pandas().filter(like="shap_")
    assert ("shap_" + scored["reason_1"]).tolist() == values.abs().idxmax(axis=1).tolist()
    strongest = [sorted(row, key=abs, reverse=True)[:3] for row in values.to_numpy()]
    np.testing.assert_array_equal(scored.filter(like="_shap").fillna(0), strongest)
    assert scored["reason_3"].isna().all()  # two splits read at most two columns


@pytest.mark.slow
def test_reasons_of_a_model_with_a_join_and_a_derived_column(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    shops = pd.DataFrame({"shop": range(10), "size": random.normal(size=10)})
    sales = pd.DataFrame({"shop": np.arange(100) % 10, "price": random.normal(size=100)})
    shops.to_parquet("shops.parquet")
    sales.assign(y=sales["price"] + sales.merge(shops, how="left")["size"]).to_parquet("sales.parquet")
    (tmp_path / "p.yaml").write_text(
        """
        tables: {shops: shops.parquet}
        data:
          path: sales.parquet
          steps: [{join: shops, on: shop}]
          derive: {twice: 2 * price}
          target: y
          features: [twice, size]
        models: {linear: {type: LinearRegression}}
        evaluate: {cv: 2, n_resamples: 0}
        """
    )
    as_json("run", "p.yaml", "--out", "run")
    options = ["--table", "shops=shops.parquet", "--pipeline", "p.yaml", "--keep", "twice", "--reasons", "2"]
    as_json("predict", "run/models/linear.dmlx", "sales.parquet", "--out", "out", *options)

    scored = pd.read_parquet("out")
    np.testing.assert_allclose(scored["twice"], 2 * sales["price"])
    assert set(scored["reason_1"]) == {"price", "size"}
    moved = scored["prediction"] - scored["prediction"].mean()
    np.testing.assert_allclose(scored["reason_1_shap"] + scored["reason_2_shap"], moved, atol=1e-9)
