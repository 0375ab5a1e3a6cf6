"""In-memory rows, which need no graph, give what the same rows give as a lazy table: results, errors and warnings."""

import copy
import pickle
import warnings
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.pipeline import make_pipeline

import dmlx
from dmlx import engine
from dmlx.data.inputs import has_column_names
from dmlx.data.plain_rows import PlainReader
from dmlx.errors import UnseenCategoryWarning
from dmlx.models.inference import feature_table
from dmlx.models.pipeline import as_estimator
from dmlx.models.trees.tree import CATEGORY_SET, LEAF, MISSING_RIGHT, fields_of
from dmlx.models.unknown_categories import count_unseen, unseen_sentences

ODD_VALUES = [
    *(None, np.nan, np.inf, -np.inf, -0.0, 1e300, 5e-324, 0.1, 2.0, 2, 7, True, False, 2**53 + 1, 2**64, 10**400),
    *(np.float32(0.1), np.float32("nan"), np.float16(2), np.int8(2), np.int64(1), np.uint64(2), np.bool_(True)),
    *("a", "new", "2", "", "é", "\ud800", b"a", np.str_("b"), Decimal("2.0"), pd.NA, pd.NaT, datetime(2020, 1, 1)),
    *(date(2020, 1, 3), datetime(9999, 1, 1), datetime(2020, 1, 2, tzinfo=timezone(timedelta(hours=9))), 3e7, "other"),
    *(
        pd.Timestamp(1577934000000000001),
        pd.Timestamp("2020-01-02", tz="America/Lima"),
        np.datetime64(9, "s"),
    ),
    *([1.0], {"a": 1}, object(), 1j),
]
MODELS = {
    "boosting": (lambda: dmlx.GradientBoostingClassifier(4, categorical_features=["grade"]), "predict_proba"),
    "forest": (lambda: dmlx.RandomForestClassifier(2, oob_score=False), "predict"),
    "logistic": (lambda: dmlx.LogisticRegression(categorical_features=["grade"]), "predict_proba"),
    "k-means": (lambda: dmlx.KMeans(3), "predict"),
    "pipeline": (
        lambda: make_pipeline(
            dmlx.SimpleImputer(add_indicator=True),
            dmlx.StandardScaler(),
            dmlx.OneHotEncoder(),
            dmlx.LogisticRegression(),
        ),
        "predict_proba",
    ),
}


def training_rows(rng, n_rows=300):
    frame = pd.DataFrame(
        {
            "size": np.where(rng.random(n_rows) < 0.1, np.nan, rng.standard_normal(n_rows)),
            "kind": rng.choice(["a", "b", "é", "2"], n_rows),
            "grade": rng.choice([0, 1, 2, 0.1], n_rows),
            "count": rng.integers(0, 9, n_rows),
        }
    )
    return frame, frame["size"].fillna(1).to_numpy() + (frame["kind"] == "a").to_numpy() + frame["grade"].to_numpy() > 1


def odd_input(rng, frame):
    """Return a few of the rows in a random form, with a few odd values, keys or types."""
    records = frame.iloc[rng.integers(0, len(frame), rng.choice([1, 1, 2, 4]))].to_dict("records")
    if rng.random() < 0.3:
        extra = ["note", "note", 5][rng.integers(3)]
        records = [{extra: "text", **record} for record in records]
    for _ in range(rng.choice([0, 1, 1, 2])):
        record = records[rng.integers(len(records))]
        key = list(record)[rng.integers(len(record))]
        if rng.random() < 0.1:
            del record[key]
        else:
            record[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    lists = [list(record.values()) for record in records]
    forms = [
        lambda: records[0],
        lambda: records,
        lambda: lists,
        lambda: np.array(lists, object),
        lambda: np.array(lists, rng.choice(["f8", "f4", "f2", ">f8", "i8", "u1", "?"]), order=rng.choice(["C", "F"])),
        lambda: pd.DataFrame(records),
        lambda: pd.DataFrame(records, dtype=object).iloc[:, ::-1],
        lambda: pd.DataFrame(records).convert_dtypes(),
        lambda: pd.DataFrame(records).astype("category"),
        lambda: pa.Table.from_pylist(records),
    ]
    try:
        with warnings.catch_warnings(action="ignore"):
            return forms[rng.integers(len(forms))]()
    except (
        TypeError,
        ValueError,
        OverflowError,
        NotImplementedError,
    ):  # this form cannot hold these values
        return records


def outcome(predict):
    """Return the result or the error, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = predict()
            result = (result.dtype, result.shape, result.tobytes())
        except Exception as error:
            result = (type(error), str(error))
    return result, [str(warning.message) for warning in caught]


def through_a_table(model, method, X):
    """Predict as blocks of a lazy table are predicted."""
    model = as_estimator(model)
    with engine.inline():
        table = feature_table(model, dmlx.as_table(X), has_column_names(X)).select(model.input_columns)
        rows = table.to_arrow()
        for sentence in unseen_sentences(count_unseen(model, table)):
            warnings.warn(sentence, stacklevel=1)
        return getattr(model, {"predict": "_predict", "predict_proba": "_class_scores"}[method])(rows)


@pytest.mark.parametrize("n_inputs", [15, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("extra", ["text", "times", None])
@pytest.mark.parametrize("name", MODELS)
def test_odd_rows_give_the_results_errors_and_warnings_of_a_table(name, extra, n_inputs):
    rng = np.random.default_rng([len(name), len(extra or ""), n_inputs])
    frame, target = training_rows(rng)
    frame = frame if extra else frame.drop(columns="kind")
    if extra == "times":  # a microsecond apart, so that the values lie on the trees' edges
        frame["when"] = pd.Timestamp("2020-01-02") + pd.to_timedelta(rng.integers(0, 3, len(frame)) + target, "us")
    make, method = MODELS[name]
    model = as_estimator(make()).fit(frame, None if name == "k-means" else target)
    n_plain = 0
    for _ in range(n_inputs):
        X = odd_input(rng, frame)
        n_plain += PlainReader(model.columns_).read(X) is not None
        assert outcome(lambda X=X: getattr(model, method)(X)) == outcome(
            lambda X=X: through_a_table(model, method, X)
        ), X
    assert name == "pipeline" or n_inputs // 20 <= n_plain < n_inputs  # both ways are taken


@pytest.mark.parametrize(
    "step", [dmlx.StandardScaler(), dmlx.StandardScaler(with_mean=False), dmlx.SimpleImputer(strategy="median")]
)
def test_a_step_transforms_an_array_as_it_does_a_table(step):
    rng = np.random.default_rng(0)
    step.fit(training_rows(rng)[0].drop(columns="kind").to_numpy())
    for dtype, order in product(["f8", "f4", "f2", "i8", "?"], "CF"):
        values = [0, 1, 7, -3] if dtype in ("i8", "?") else [0.1, -0.0, 7, np.nan, np.inf]
        X = np.array(rng.choice(values, (20, 3)), dtype, order=order)
        expected = step.transform(dmlx.as_table(X)).to_pandas().to_numpy()
        np.testing.assert_array_equal(step.transform(X), expected, strict=True)


@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
def test_a_warning_of_unseen_categories_names_the_callers_line(kind):
    model = dmlx.LinearRegression().fit({"kind": ["a", "b", "a"]}, [1.0, 2.0, 1.0])
    rows = {"kind": "c"} if kind is dict else pd.DataFrame({"kind": ["c"] * 200})
    with pytest.warns(UnseenCategoryWarning, match="such as 'c'") as caught:
        model.predict(rows)
    assert [warning.filename for warning in caught] == [__file__]


def walked_in_python(model, frame):
    """Return the sum of the trees' outputs, by the description of the format in `dmlx.models.trees.tree`."""
    bins = np.column_stack(
        [
            np.where(frame[column.name].isna(), 0, np.searchsorted(edges, frame[column.name]) + 1)
            if column.levels is None
            else pd.Index(column.levels.to_pylist()).get_indexer(frame[column.name]) + 1
            for column, edges in zip(model.columns_, model.edges_, strict=True)
        ]
    )
    totals = np.tile(getattr(model, "baseline_", np.zeros(model._n_outputs)), (len(frame), 1))
    for tree in model.trees_:
        kinds, features, cuts, links = (field.tolist() for field in fields_of(tree.nodes))
        for row, row_bins in enumerate(bins.tolist()):
            node = 0
            while kinds[node] != LEAF:
                bin_ = row_bins[features[node]]
                right = links[node]
                goes_right = bin_ > cuts[node] if bin_ else kinds[node] == MISSING_RIGHT
                if kinds[node] == CATEGORY_SET:
                    members = tree.sets[right + 2 :]
                    n_listed = tree.sets[right + 1]
                    goes_right = bin_ in members[:n_listed] if n_listed else members[bin_ // 32] >> bin_ % 32 & 1
                    right = tree.sets[right]
                node = right if goes_right else node + 1
            entries = slice(links[node], links[node] + cuts[node])
            totals[row, tree.outputs[entries]] += tree.values[entries]
    return totals


@pytest.mark.slow
@pytest.mark.parametrize("has_categories", [True, False])
@pytest.mark.parametrize(
    "model",
    [
        dmlx.GradientBoostingClassifier(5, max_bins=600),
        dmlx.GradientBoostingClassifier(2, max_depth=None, max_leaf_nodes=400, min_samples_leaf=1),
        dmlx.RandomForestClassifier(12, oob_score=False),
        dmlx.RandomForestClassifier(3, min_samples_leaf=100, oob_score=False),
        dmlx.DecisionTreeClassifier(min_samples_leaf=15_000),
    ],
)
def test_tiles_and_single_rows_match_a_walk_in_python(model, has_categories):
    rng = np.random.default_rng(0)
    numbers = rng.standard_normal((20_000, 3)).astype(np.float32)
    frame = pd.DataFrame(np.where(rng.random(numbers.shape) < 0.1, np.nan, numbers), columns=list("abc"))
    signal = numbers.sum(axis=1) + rng.standard_normal(len(frame))
    for n_levels in (7, 200, 700) * has_categories:
        codes = rng.integers(0, n_levels, len(frame))
        frame[f"of {n_levels}"] = pd.Series(codes).astype(str).where(codes > 0)
        signal += rng.standard_normal(n_levels)[codes]
    model.set_params(generate_features=False).fit(frame, np.digitize(signal, [-1, 1]))
    is_boosted = hasattr(model, "baseline_")
    predict = model.decision_function if is_boosted else model.predict_proba
    expected = walked_in_python(model, frame[:1100]) / (1 if is_boosted else len(model.trees_))
    for n_rows in (1, 5, 1100, 100):
        np.testing.assert_array_equal(predict(frame[:n_rows]), expected[:n_rows])
    np.testing.assert_array_equal(predict(frame)[:1100], expected)
    np.testing.assert_array_equal(predict(dmlx.as_table(frame)).compute()[:1100], expected)


def test_the_compiled_form_follows_the_model_and_is_not_saved():
    frame, target = training_rows(np.random.default_rng(0))
    model = dmlx.RandomForestClassifier(3, oob_score=False).fit(frame, target)
    saved = pickle.dumps(model)
    first = model.predict_proba(frame[:100])
    assert len(pickle.dumps(model)) == len(saved)

    twin = copy.copy(model)
    renamed = frame.assign(kind=frame["kind"] + "x")
    model.set_params(n_estimators=4).fit(renamed, ~target)
    assert (model.predict(renamed[:100]) != target[:100]).mean() > 0.9
    np.testing.assert_array_equal(twin.predict_proba(frame[:100]), first)

    for change in (lambda: twin.trees_.pop(), lambda: twin.trees_.reverse(), lambda: twin.set_params(voting="hard")):
        change()
        fresh = pickle.loads(pickle.dumps(twin))
        np.testing.assert_array_equal(twin.predict_proba(frame[:100]), fresh.predict_proba(frame[:100]))
