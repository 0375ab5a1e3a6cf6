"""The kinds of object that count as a table, and what their columns mean."""

import itertools

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import impute
from sklearn.pipeline import make_pipeline

import dmlx
from dmlx import engine

rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": rng.normal(size=60), "kind": ["a", "b", "c"] * 20, "y": rng.normal(size=60)})
STORES = pd.DataFrame({"store": pd.Categorical(np.arange(120) % 6 * 10), "y": np.tile([3.0, -1, 4, -1, 5, -9], 20)})


def polars():
    return pytest.importorskip("polars")


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.to_dict("series"),
        lambda frame: frame.to_dict("records"),
        lambda frame: polars().from_pandas(frame),
        lambda frame: polars().from_pandas(frame).lazy(),
        lambda frame: polars().from_pandas(frame.astype({"kind": "category"})),
        lambda frame: duckdb.from_df(frame),
        lambda frame: pyarrow.dataset.dataset(pa.table(frame)),
        lambda frame: pa.table(frame).to_reader(),
    ],
)
def test_other_tables_give_the_same_model(convert):
    expected = dmlx.LinearRegression().fit(FRAME, "y").predict(FRAME)
    assert_array_equal(dmlx.LinearRegression().fit(convert(FRAME), "y").predict(convert(FRAME)), expected)
    features = FRAME.drop(columns="y")
    assert_array_equal(dmlx.LinearRegression().fit(convert(features), FRAME["y"]).predict(FRAME), expected)


def test_one_row_and_one_column():
    model = dmlx.LinearRegression().fit(FRAME, "y")
    assert_allclose(model.predict({"kind": "b", "x": FRAME["x"][1]}), model.predict(FRAME)[1:2])
    assert dmlx.as_table({"id": 2**64 - 1, "e": [1.0, 2.0]}).to_arrow().to_pylist() == [{"id": 2**64 - 1, "e": [1, 2]}]
    assert dmlx.as_table([{"a": 1}, {"b": "x"}]).to_arrow().to_pydict() == {"a": [1, None], "b": [None, "x"]}
    series = polars().from_pandas(FRAME)
    expected = dmlx.LinearRegression().fit(FRAME[["x", "y"]], "y").coef_
    assert_array_equal(dmlx.LinearRegression().fit(series["x"], series["y"]).coef_, expected)
    assert_array_equal(dmlx.LinearRegression().fit(series[["x", "y"]], series[["y"]]).coef_, expected)


@pytest.mark.parametrize(
    "values",
    [
        [2**63 + 1, 1],
        [-(2**70), 2**70 + 1],
        [2**60 + 1, 0.5],
        np.array([b"a\0b", b"a\0c"]),
        np.array(["a\0b", "a\0c"]),
        [pd.Timestamp(1), pd.Timestamp(2)],
    ],
)
def test_python_values_are_not_rounded(values):
    assert dmlx.as_table({"id": values}).to_arrow()["id"].to_pylist() == list(values)
    assert dmlx.as_table([[value] for value in values]).to_arrow()["x0"].to_pylist() == list(values)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({}, "dict is empty"),
        ({"a": [1, 2], "b": [1]}, "'b' has 1 values, but column 'a' has 2"),
        ({"a": {0: 1.0}}, "'a' is a dict"),
        ([{"a": 1}, [1]], "Row 1 is a list"),
        ([{"a": 1}, {"a": "x"}], "'a' must hold values of one type"),
        (pd.DataFrame({"a": [1j]}), "'a' has the type complex128"),
        (scipy.sparse.coo_array(np.ones(3)), "rows and columns"),
        (None, "NoneType cannot be read as a table"),
    ],
)
def test_refusals_name_the_cause(data, cause):
    with pytest.raises(dmlx.DmlxError, match=cause):
        dmlx.as_table(data)


def test_sparse_dummies_and_intervals():
    dense, sparse = (pd.get_dummies(FRAME, sparse=is_sparse) for is_sparse in (False, True))
    assert dmlx.as_table(sparse).to_arrow().equals(dmlx.as_table(dense).to_arrow())
    thirds = pd.qcut(FRAME["x"].to_numpy(), 3)
    for labels in (thirds, np.asarray(thirds), pd.Series(thirds)):
        model = dmlx.DecisionTreeClassifier().fit(FRAME, labels)
        assert model.predict(FRAME).tolist() == [str(interval) for interval in thirds]


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("form", ["pandas", "arrow", "dask", "parquet"])
def test_a_pandas_category_is_categorical(form, ordered, tmp_path):
    frame = STORES.astype({"store": pd.CategoricalDtype(ordered=ordered)})
    frame.to_parquet(tmp_path / "a.parquet")
    forms = {"pandas": frame, "arrow": pa.table(frame), "dask": dd.from_pandas(frame, 3), "parquet": tmp_path}
    table = dmlx.as_table(forms[form])
    assert table.describe().loc["store", ["kind", "levels"]].tolist() == ["categorical", 6]
    train, test = dmlx.train_test_split(table.filter("y > -5").select(["y", "store"]))
    assert dmlx.LinearRegression().fit(train, "y").score(test, "y") == pytest.approx(1)


def test_a_category_stays_one_in_pipelines():
    pipeline = make_pipeline(dmlx.SimpleImputer(), dmlx.StandardScaler(), dmlx.LinearRegression())
    assert pipeline.fit(STORES[["store"]], STORES["y"]).score(STORES[["store"]], STORES["y"]) == pytest.approx(1)
    assert_allclose(dmlx.cross_validate(pipeline, STORES, "y", cv=2, scoring="r2").scores["r2"], 1)
    assert dmlx.OneHotEncoder().fit_transform(STORES[["store"]]).shape == (120, 6)


def test_dictionary_encoding_alone_is_not_a_category():
    rows = pa.table({"store": pa.array(np.arange(120)).dictionary_encode(), "y": STORES["y"]})
    assert dmlx.LinearRegression().fit(rows, "y").feature_kinds_["store"] == "ordered"


def test_fractions_declared_as_a_category_can_be_labels():
    doses = pd.Categorical(np.where(FRAME["x"] > 0, 0.5, 0.25))
    assert_array_equal(dmlx.DecisionTreeClassifier().fit(FRAME, doses).predict(FRAME), doses)


def test_a_cast_target_is_no_feature(recwarn):
    frame = FRAME.assign(y=FRAME["y"] > 0)
    model = dmlx.LogisticRegression().fit(frame, frame["y"].astype(int))
    assert model.input_columns == ["x", "kind"]
    assert model.classes_.dtype == np.int64
    assert not recwarn


def test_the_column_behind_the_target_is_no_feature():
    with pytest.warns(UserWarning, match="'x' is left out"):
        assert "x" not in dmlx.LinearRegression().fit(FRAME, np.exp(FRAME["x"])).input_columns


@pytest.mark.parametrize("role", ["sample_weight", "groups"])
def test_the_column_behind_weights_or_groups_stays_a_feature(role):
    values = np.exp(FRAME["x"])
    expected = dmlx.LinearRegression().fit(FRAME, "y", **{role: values.to_numpy()})
    assert_array_equal(dmlx.LinearRegression().fit(FRAME, "y", **{role: values}).coef_, expected.coef_)


@pytest.mark.parametrize("convert", [lambda frame: frame, lambda frame: frame.lazy(), pa.table])
def test_polars_text_can_be_split(convert):
    frame = polars().from_pandas(FRAME)
    train, _, labels, _ = dmlx.train_test_split(convert(frame), frame["kind"])
    assert train.to_pydict() == dmlx.train_test_split(FRAME)[0].to_dict("list")
    assert labels["kind"].equals(train["kind"])


def test_records_are_stratified_by_a_list_of_names():
    test = dmlx.train_test_split(FRAME.to_dict("records"), stratify=["kind"])[1]
    assert test == dmlx.train_test_split(FRAME, stratify="kind")[1].to_dict("records")


def test_a_query_of_changing_order_is_not_paired_by_position():
    shuffled = duckdb.from_df(FRAME).order("random()")
    for X, y in [(shuffled.select("x"), FRAME["y"]), (FRAME[["x"]], shuffled.select("y"))]:
        for call in (dmlx.LinearRegression().fit, dmlx.train_test_split):
            with pytest.raises(dmlx.DmlxError, match="another order"):
                call(X, y)
    assert_allclose(dmlx.LinearRegression().fit(shuffled, "y").coef_, dmlx.LinearRegression().fit(FRAME, "y").coef_)
    with_nan = duckdb.from_df(FRAME).select("x, 'nan'::double as gap")
    assert dmlx.LinearRegression().fit(with_nan, FRAME["y"]).input_columns == ["x", "gap"]


def test_a_reader_can_be_fitted_and_transformed():
    rows = pa.table(FRAME)
    assert dmlx.StandardScaler().fit_transform(rows.to_reader()).equals(dmlx.StandardScaler().fit_transform(rows))


@pytest.mark.parametrize(
    "values",
    [
        [pd.Timestamp("2020-01-01").date(), pd.Timestamp("2020-01-01 05:00").to_pydatetime(), None],
        [pd.Timedelta(1), pd.Timedelta(2), None],
        [2**63 + 1, 2**63 + 2, pd.NA],
    ],
)
def test_python_objects_stay_apart(values):
    column = dmlx.as_table({"id": values}).to_arrow()["id"]
    assert (len(column.drop_null().unique()), column.null_count) == (2, 1)


@pytest.mark.parametrize(
    ("target", "dropped"),
    [
        (FRAME["x"] > 0, ["x"]),
        (FRAME["x"].abs() > 1, ["x"]),
        (pd.cut(FRAME["x"], 5, labels=list("daebc")), ["x"]),
        (FRAME["kind"].map({"a": 1, "b": 0, "c": 1}), ["kind"]),
        (FRAME["x"] + FRAME["y"].to_numpy() > 0, []),
        ((FRAME["kind"] == "a") | (FRAME["y"].to_numpy() > 0), []),
    ],
)
@pytest.mark.filterwarnings("ignore:Column .* is left out")
def test_a_target_that_only_inherits_a_name_leaves_the_feature(target, dropped):
    assert dmlx.DecisionTreeClassifier().fit(FRAME, target).input_columns == list(FRAME.drop(columns=dropped))


def test_scoring_still_reads_the_column_behind_the_target():
    target = 2 * FRAME["x"]
    assert dmlx.LinearRegression().fit(FRAME, target.to_numpy()).score(FRAME, target) == pytest.approx(1)


def test_a_table_ignores_later_changes_to_its_frame():
    frame = FRAME.copy()
    table = dmlx.as_table(frame)
    frame.loc[0, "x"] = 99.0
    assert_array_equal(table.to_pandas()["x"], FRAME["x"])


def test_imputer_indicators_come_last():
    gaps = np.where(rng.random((30, 3)) < [0.3, 0, 0.3], np.nan, rng.normal(size=(30, 3)))
    imputer = dmlx.SimpleImputer(add_indicator=True).fit(gaps)
    assert_allclose(imputer.transform(gaps), impute.SimpleImputer(add_indicator=True).fit_transform(gaps))
    assert imputer.get_feature_names_out().tolist() == ["x0", "x1", "x2", "x0 is missing", "x2 is missing"]


def test_an_imputer_of_format_1_keeps_each_indicator_beside_its_column():
    imputer = dmlx.SimpleImputer(add_indicator=True, missing_values=np.nan).fit({"a": [1, None], "b": [1, 2]})
    imputer._upgrade_state(1)
    assert imputer.transform({"a": None, "b": 5}).column_names == ["a", "a is missing", "b"]


def test_a_scaler_zeroes_a_column_that_is_constant_up_to_rounding():
    shares = rng.dirichlet([1, 1, 1], 200).astype(np.float32)
    totals = shares.sum(axis=1, keepdims=True)
    assert len(np.unique(totals)) > 1
    scaler = dmlx.StandardScaler().fit(totals)
    assert (scaler.transform(totals) == 0).all()
    assert (scaler.scale_[0], scaler.var_[0]) == (1, 0)


_seeds = itertools.count()


def _in_a_new_order(partition):
    return partition.sample(frac=1, random_state=next(_seeds))


def unstable_frame():
    frame = dd.from_pandas(FRAME.assign(id=range(60)), 3)
    return frame.map_partitions(_in_a_new_order, meta=frame)


@pytest.mark.parametrize("needs_disk", [False, True])
def test_a_dask_frame_keeps_its_first_order(needs_disk):
    with dask.config.set({"dmlx.memory-for-rows": 1} if needs_disk else {}):
        table = dmlx.as_table(unstable_frame().shuffle("kind"))
        train, test = (side.to_pandas()["id"].tolist() for side in dmlx.train_test_split(table))
        assert sorted(train + test) == list(range(60))
        model = dmlx.LinearRegression().fit(table, "y")
        assert_allclose(model.predict(table).compute(), model.predict(table.to_pandas()))


def test_a_dask_frame_that_is_computed_again_must_not_change():
    with dask.config.set({"dmlx.memory-for-rows": 1}):
        assert_array_equal(dmlx.as_table(dd.from_pandas(FRAME, 3)).to_pandas(), FRAME)
        table = dmlx.as_table(unstable_frame())
        for column in ("x", "kind", "id"):
            with pytest.raises(dmlx.DmlxError, match="another order of rows"):
                table.select(column).to_arrow()


@pytest.mark.slow
def test_kept_partitions_on_a_cluster_are_checked_when_lost(cluster):
    table = dmlx.as_table(dd.from_pandas(FRAME, 3).map_partitions(lambda rows: rows.sample(frac=1), meta=FRAME))
    assert table.to_arrow().equals(table.to_arrow())
    _, (parts, _) = table.plan.source.stream(0, len(table), table.schema)
    engine.release([task for task, *_ in parts])
    with pytest.raises(dmlx.DmlxError, match="another order of rows"), engine.in_this_process():
        table.to_arrow()


def test_masked_entries_are_missing():
    masked = np.ma.masked_equal([[1.0, -999.0], [-999.0, 4.0], [5.0, 6.0]], -999.0)
    assert dmlx.as_table(masked).to_arrow().to_pydict() == {"x0": [1.0, None, 5.0], "x1": [None, 4.0, 6.0]}
    with pytest.raises(dmlx.DmlxError, match="row 1"):
        dmlx.LinearRegression().fit(np.eye(3), masked[:, 0])
