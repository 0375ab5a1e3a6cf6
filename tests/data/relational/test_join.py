from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dmlx
from dmlx import DmlxError, engine
from dmlx.data.costs import seconds_to_read
from dmlx.data.relational.hashing import buckets_of

SIZES = [(300, 200), pytest.param(0, 9, marks=pytest.mark.slow), (9, 0), pytest.param(1, 1, marks=pytest.mark.slow)]


@pytest.mark.parametrize(("n_left", "n_right"), SIZES)
@pytest.mark.parametrize("how", ["left", "inner"])
def test_a_join_equals_duckdbs(plan, random_rows, assert_like_sql, how, n_left, n_right):
    left = random_rows(n_left, 0)
    right = random_rows(n_right, 1)
    right = right.filter(~right.select(["k", "s"]).to_pandas().duplicated().to_numpy()).select(["s", "k", "x"])
    joined = dmlx.as_table(left).filter("id % 7 <> 3").join(right, on=["k", "s"], how=how)
    query = f"SELECT a.*, b.x AS x_right FROM a {how} JOIN b USING (k, s) WHERE id % 7 <> 3 ORDER BY id"
    assert_like_sql(joined, query, a=left, b=right)


@pytest.mark.slow
@pytest.mark.parametrize(("n_left", "n_right"), [(100, 80), (0, 9), (9, 0)])
@pytest.mark.parametrize("how", ["left", "inner"])
def test_repeated_keys_give_every_match_in_order(plan, random_rows, assert_like_sql, how, n_left, n_right):
    left = random_rows(n_left, 2)
    right = random_rows(n_right, 3).select(["k", "id"]).rename_columns(["key", "other"])
    joined = dmlx.as_table(left).join(right, left_on="k", right_on="key", how=how, allow_repeats=True)
    assert_like_sql(joined, f"SELECT a.*, other FROM a {how} JOIN b ON k = key ORDER BY id, other", a=left, b=right)
    assert joined.join_summary()["rows"].tolist() == [n_left]


@pytest.mark.parametrize("how", ["semi", "anti"])
def test_semi_and_anti_joins_only_filter(random_rows, assert_like_sql, how):
    left = random_rows(100, 4)
    right = random_rows(20, 5)
    query = f"SELECT * FROM a {how} JOIN b USING (k) ORDER BY id"
    assert_like_sql(dmlx.as_table(left).join(right, on="k", how=how), query, a=left, b=right)


def test_a_repeated_right_key_is_refused_and_shown(plan):
    right = {"shop": [None, None, "Zoë", "b", "Zoë"], "day": [date(2024, 1, 2)] * 5, "v": range(5)}
    joined = dmlx.as_table({"shop": ["b"], "day": [date(2024, 1, 2)]}).join(pd.DataFrame(right), on=["shop", "day"])
    with pytest.raises(DmlxError, match=r"several rows with shop = 'Zoë' and day = 2024-01-02.*allow_repeats"):
        joined.to_arrow()


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (pa.array([7, 300], pa.int16()), pa.array([7, 44], pa.uint8())),
        (pa.array([7, -1]), pa.array([7, 2**64 - 1], pa.uint64())),
        (pa.array([7.0, 8.5]), pa.array([7, 8])),
        (pa.array([7, 2**53 + 1]), pa.array([7.0, 2.0**53])),
        (pa.array([0.1, 0.3], pa.float32()), pa.array([0.1, 0.2])),
        (pa.array([-0.0, np.nan]), pa.array([0.0, np.nan])),
        (pa.array([Decimal("0.10"), Decimal("2.00")]), pa.array([0.1, 2.5])),
        (pa.array([Decimal("1.50"), Decimal("2.01")]), pa.array([Decimal("1.5"), Decimal("2.0")])),
        (pa.array([True, False]), pa.array([1, 2])),
        (pa.array(["é", "b"]), pa.array(["é".encode(), b"\xff"])),
        (pa.array([datetime(2024, 1, 2), datetime(2024, 1, 3, 1)]), pa.array([date(2024, 1, 2), date(2024, 1, 3)])),
        (
            pa.array([datetime(2024, 1, 2, hour, tzinfo=UTC) for hour in (0, 9)], pa.timestamp("ns", "Asia/Tokyo")),
            pa.array([datetime(2024, 1, 2, hour) for hour in (0, 18)], pa.timestamp("s", "UTC")),
        ),
    ],
)
def test_keys_of_different_types_match_by_value(left, right):
    for first, second in ((left, right), (right, left)):
        joined = dmlx.as_table(pa.table({"k": first})).join(pa.table({"k": second, "v": [1, 2]}), on="k")
        assert joined.to_arrow()["v"].to_pylist() == [1, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name the join's keys"),
        ({"on": "kk"}, "Did you mean 'k'"),
        ({"on": "k", "left_on": "k"}, "either on"),
        ({"left_on": "k"}, "equally many"),
        ({"left_on": "k", "right_on": "v"}, "int64 on the left, and 'v' is string on the right"),
        ({"on": "k", "how": "outer"}, "how must be"),
        ({"on": "k", "suffix": ""}, "Both tables have the column 'v'"),
        ({"on": "k", "indicator": "v"}, "new column"),
        ({"on": "list"}, "cannot be a key"),
    ],
)
def test_bad_joins_are_refused_at_once(options, message):
    table = dmlx.as_table(pa.table({"k": [1], "v": ["a"], "list": [[1.0]]}))
    with pytest.raises(DmlxError, match=message):
        table.join(table, **options)


def test_the_summary_counts_unmatched_rows_of_every_join():
    table = dmlx.as_table({"k": [1, 2, None, 1], "t": [1, 2, 3, 4]})
    joined = table.join({"k": [1], "v": [None]}, on="k", how="inner", indicator="found")
    joined = joined.join_history(table, on="k", time="t", n="count(*)").aggregate(by="found")
    assert joined.join_summary().to_numpy().tolist() == [["join", "k", 4, 2, 0.5], ["join_history", "k", 2, 1, 0.5]]


def test_nothing_is_computed_until_asked_and_then_only_once(tune, random_rows):
    tune(max_broadcast_bytes=0)
    n_reads = []
    rows = dmlx.as_table(random_rows(50, 6))
    counted = rows.keep_rows(lambda batch: n_reads.append(1) or np.ones(len(batch), bool), [])
    events = []
    with engine.listening(events.append):
        table = rows.join(counted.aggregate(by="k", total="sum(x)"), on="k")
        table = table.join_history(counted, on="k", time="t", earlier="count(*)").filter("total > 0").drop("s")
        repr([table, counted.aggregate(by="k")])
        assert seconds_to_read(table.plan, 1) == seconds_to_read(counted.aggregate(by="k").plan, 1) == np.inf
    assert not events
    first = table.to_arrow()
    n_reads.clear()
    assert table.to_arrow() == first
    assert not n_reads


def test_a_result_is_not_written_into_a_joined_table(tmp_path):
    dmlx.as_table({"k": [1], "v": [2]}).to_parquet(tmp_path / "right")
    joined = dmlx.as_table({"k": [1]}).join(tmp_path / "right", on="k")
    with pytest.raises(DmlxError, match="input data is there"):
        joined.to_parquet(tmp_path / "right" / "joined")


def test_keys_with_one_hash_are_told_apart():
    def first_state(number):
        product = number * 0x9E3779B97F4A7C15 % 2**64
        return product ^ (product >> 32)

    # A second column that undoes the difference between the first ones gives all these keys the same hash.
    seconds = np.array([first_state(number) for number in range(4)], np.uint64).view(np.int64)
    keys = pa.table({"a": range(4), "b": seconds})
    assert len(set(buckets_of(keys, 2**31))) == 1
    joined = dmlx.as_table(keys).join(keys.slice(1).append_column("v", [[1, 2, 3]]), on=["a", "b"])
    assert joined.to_arrow()["v"].to_pylist() == [None, 1, 2, 3]
