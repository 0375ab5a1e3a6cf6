import json

import pandas as pd
import pytest

import dmlx
from tests.cli import calling

PIPELINES = {
    "ratings": ("target: rating", "{type: ALSRecommender, max_iter: 2}", "rmse", "rmse (biases)"),
    "events": ("drop: rating", "{type: ItemBasedRecommender}", "recall@5", "recall@5 (popularity)"),
    "clusters": ("features: [item, rating]", "{type: KMeans, n_clusters: 2, elbow: [3]}", "silhouette", "silhouette"),
    "neighbours": ("drop: user", "{type: NearestNeighbors}", "neighbor_distance", "neighbor_distance"),
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dmlx.datasets.make_ratings(300, 60, 1800).to_parquet("ratings")
    dmlx.save(model := dmlx.ItemBasedRecommender().fit("ratings", "rating"), "model.dmlx")
    return model


def invoke(line):
    return calling.invoke(*line.split())


def test_lists_for_all_users_or_those_of_a_table(model, shared_scheduler):
    assert invoke(f"recommend model.dmlx -n 3 --out all --scheduler {shared_scheduler}").exit_code == 0
    assert pd.read_parquet("all").equals(model.recommend(n=3).to_pandas())
    pd.DataFrame({"user": [9, 4, 9, 5000]}).to_parquet("some.parquet")
    line = f"recommend model.dmlx --users some.parquet --include-seen --out all --scheduler {shared_scheduler}"
    assert "not empty" in invoke(line).output
    assert invoke(f"{line} --overwrite").exit_code == 0
    assert pd.read_parquet("all").equals(model.recommend([9, 4, 5000], exclude_seen=False).to_pandas())


def test_lists_for_named_users_are_printed(model):
    rows = [line.split() for line in invoke("recommend model.dmlx --user 7 --user 2 -n 2").stdout.splitlines()]
    assert rows[1] == ["user", "item", "score", "rank"]
    assert [int(row[1]) for row in rows[3:-1]] == model.recommend([7, 2], 2).to_pandas()["item"].tolist()
    listed = calling.as_json("recommend", "model.dmlx", "--user", "7")
    assert listed == model.recommend([7]).to_pandas().to_dict("records")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("model.dmlx", "Give --out"),
        ("model.dmlx --user 1 --users ratings", "not both"),
        ("model.dmlx --user seven", "user ids are int64"),
        ("model.dmlx --users ratings --out ratings --overwrite", "the input data is there"),
        ("other.dmlx --user 1", "no recommender"),
    ],
)
def test_mistakes_get_one_message(model, line, words):
    dmlx.save(dmlx.NearestNeighbors().fit("ratings"), "other.dmlx")
    result = invoke(f"recommend {line}")
    assert result.exit_code == 1
    assert words in " ".join(result.output.split())


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_of_models_that_are_scored_by_user_or_row(name, model, shared_scheduler, tmp_path):
    data, entry, metric, reported = PIPELINES[name]
    text = f"data: {{path: ratings, {data}}}\nmodels: {{m: {entry}}}\nevaluate: {{cv: 2, metrics: [{metric}]}}"
    (tmp_path / "pipeline.yaml").write_text(text)
    result = invoke(f"run pipeline.yaml --out run --scheduler {shared_scheduler}")
    assert result.exit_code == 0, result.output
    assert f'"{reported}"' in json.dumps(json.loads((tmp_path / "run" / "metrics.json").read_text()))
    assert len(dmlx.predict(dmlx.load("run/models/m.dmlx"), "ratings").to_arrow()) == 1800
