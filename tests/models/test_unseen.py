import warnings

import pyarrow as pa
import pytest
from sklearn.pipeline import make_pipeline

import dmlx
from dmlx.errors import UnseenCategoryWarning
from dmlx.models.predict import unseen_categories

SEEN = pa.table({"city": ["a", "b", None, "b"], "zip": [1, 2, 1, 2], "x": [0.0, 1, 2, 3], "y": [0, 1, 0, 1]})
NEW = pa.table({"x": [9.0] * 5, "zip": [1, 1, 7, None, 2], "city": ["z", "c", "z", None, "a"]})


@pytest.mark.parametrize(
    "model",
    [
        dmlx.DecisionTreeClassifier(categorical_features=["zip"]),
        make_pipeline(dmlx.OneHotEncoder(categorical_features=["zip"]), dmlx.LogisticRegression()),
        make_pipeline(
            dmlx.StandardScaler(categorical_features=["zip"]), dmlx.LogisticRegression(categorical_features=["zip"])
        ),
    ],
)
def test_new_categories_are_counted_across_blocks(model):
    counts = unseen_categories(model.fit(SEEN, "y"), pa.concat_tables([NEW] * 20).take([0, 1, 2, 3, 4] * 20_000))
    assert counts.to_dict("index") == {
        "city": {"rows": 60_000, "share": 0.6, "examples": ["c", "z"]},
        "zip": {"rows": 20_000, "share": 0.2, "examples": [7]},
    }
    assert unseen_categories(model, SEEN).empty


def test_predicting_in_memory_warns_of_them():
    model = dmlx.DecisionTreeClassifier().fit(SEEN, "y")
    with pytest.warns(UnseenCategoryWarning, match=r"'city' has new categories in 3 rows \(60%\), such as 'c', 'z'"):
        model.predict(NEW)
    with warnings.catch_warnings(action="error"):
        model.predict(SEEN)
