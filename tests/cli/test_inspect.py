import pytest
from sklearn.pipeline import make_pipeline

import dmlx
from tests.cli.calling import as_json, invoke
from tests.helpers import FEATURES, mixed_table

ROWS = mixed_table(300).select([*FEATURES, "label"])


@pytest.fixture
def saved(tmp_path):
    def save(model):
        dmlx.save(model, path := str(tmp_path / "model.dmlx"))
        return path

    return save


def test_a_tree_is_printed_with_its_columns_and_importances(saved):
    path = saved(tree := dmlx.DecisionTreeClassifier(max_depth=5).fit(ROWS, "label"))
    printed = as_json("inspect", path, "--depth", "2")
    assert (printed["model"]["max_depth"], printed["classes"]) == (5, ["high", "low", "mid"])
    assert printed["columns"][2] == {"column": "colour", "holds": "text", "kind": "categorical", "levels": 5}
    assert printed["details"]["Feature importance"][0]["name"] == FEATURES[tree.feature_importances_.argmax()]
    assert printed["tree"] == dmlx.export_text(tree, max_depth=2)
    printed = invoke("inspect", path).stdout
    assert "DecisionTreeClassifier(max_depth=5)" in printed
    assert dmlx.export_text(tree, max_depth=4) in printed


def test_one_tree_of_many_is_printed_if_it_is_asked_for(saved):
    path = saved(chain := make_pipeline(dmlx.SimpleImputer(), dmlx.RandomForestClassifier(3)).fit(ROWS, "label"))
    assert as_json("inspect", path)["tree"] is None
    assert as_json("inspect", path, "--tree", "2")["tree"] == dmlx.export_text(chain[-1], tree=2, max_depth=4)
    assert "tree must be a whole number from 0 to 2" in invoke("inspect", path, "--tree", "3").stderr


@pytest.mark.parametrize(
    ("fit", "words"),
    [
        (lambda: dmlx.LogisticRegression().fit(ROWS, "label"), "colour=red"),
        (lambda: dmlx.KMeans(2).fit(ROWS.select(["age"])), "KMeans(n_clusters=2)"),
        (lambda: dmlx.OneHotEncoder().fit(ROWS), "categorical"),
        (lambda: dmlx.ItemBasedRecommender().fit(dmlx.datasets.make_ratings(60, 40, 200), "rating"), "user"),
    ],
)
def test_other_families(saved, fit, words):
    path = saved(model := fit())
    printed = as_json("inspect", path)
    assert [column["column"] for column in printed["columns"]] == model.input_columns
    assert (printed["classes"] is None) == (not hasattr(model, "classes_"))
    assert words in invoke("inspect", path).stdout
    assert "no trees" in invoke("inspect", path, "--tree", "0").stderr


def test_a_file_that_lacks_what_describes_its_model_is_called_damaged(saved):
    model = dmlx.LogisticRegression().fit(ROWS, "label")
    del model.history_
    assert "is damaged" in invoke("inspect", saved(model)).stderr
