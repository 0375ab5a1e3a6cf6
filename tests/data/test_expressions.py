from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import dmlx

TABLE = dmlx.as_table(
    pa.table(
        {
            "small": pa.array([100, 3], pa.int8()),
            "delay": [np.nan, 20.0],
            "a b": ["x", None],
            "when": pa.array([datetime(2020, 1, 1, 23, tzinfo=UTC)] * 2, pa.timestamp("us", "Asia/Tokyo")),
            "twin": [1, 2],
            "TWIN": [3, 4],
        }
    )
)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("delay > 15", [None, True]),
        ("delay IS NULL", [True, False]),
        ("small * small", [10_000, 9]),
        ("small * 0.1", [10.0, 0.3]),
        ("(small - 3) / (small - 3)", [1.0, None]),
        ("SMALL + 1 -- a comment", [101, 4]),
        ("coalesce(\"a b\", 'it''s')", ["x", "it's"]),
        ('hour("when")', [23, 23]),
        ("nullif(small, 3)", [100, None]),
        ("list_sum(list_transform([1, 2], lambda x: x * small))", [300, 9]),
        ("7", [7, 7]),
    ],
)
def test_values(expression, expected):
    assert TABLE.assign(result=expression).to_arrow()["result"].to_pylist() == expected


@pytest.mark.parametrize(
    "expression",
    [
        *("avg(small)", "geomean(small)", "sum(small) OVER ()", "row_number() OVER ()", "(SELECT 1)", "unnest([1, 2])"),
        *("random()", "uuid()", "now()", "current_date", "ago('1 day')", 'age("when")', "*", "current_setting('x')"),
    ],
)
def test_what_the_row_does_not_fix_is_refused(expression):
    with pytest.raises(dmlx.DmlxError, match="one row alone"):
        TABLE.assign(result=expression)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("dealy > 1", "Did you mean 'delay'"),
        ("twin > 1", "cannot tell 'twin' from 'TWIN'"),
        ("small >", "not valid SQL"),
        ("true; SELECT 1", "one SQL expression"),
        ("true FROM 'some file.csv'", "one SQL expression"),
        ("true, false", "one SQL expression"),
        ("small + 1", "not true or false"),
        ("no_such_function(small)", "no_such_function"),
    ],
)
def test_bad_filters_are_explained(expression, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        TABLE.filter(expression)


RATES = dmlx.as_table(
    pa.table(
        {
            "clicks": [0, 0, 9],
            "views": [0, 10, 10],
            "e": [[np.nan], [0.0], [0.9]],
            "s": [{"rate": np.nan}, {"rate": 0.0}, {"rate": 0.9}],
            "text": ["nan", "0", "0.9"],
            "rate": [None, 0.0, 0.9],
        }
    )
)


def values_of(table, expression):
    return table.assign(result=expression).to_arrow()["result"].to_pylist()


@pytest.mark.parametrize(
    "source",
    ["clicks / views", "e[1]", "s.rate", "list_max(e)", "CAST(text AS DOUBLE)", "(sqrt(views - 10) + clicks / 10)"],
)
@pytest.mark.parametrize(
    "use",
    [
        *("{} > 0.5", "NOT ({} <= 0.5)", "{} BETWEEN 0.5 AND 'inf'", "{} NOT IN (0, 1)", "({}) IS NULL", "sign({})"),
        *("coalesce({}, -1)", "least({}, 5)", "CASE WHEN 2 * {} + 1 > 2 THEN 'hot' ELSE 'cold' END", "pow({}, 0)"),
        *("CAST({} AS INT)", "CAST({} AS VARCHAR)", "ifnull({}, 7)", "({}) <> 'nan'::DOUBLE", "{{'x': {}}}"),
    ],
)
def test_nan_inside_an_expression_acts_as_a_stored_null(source, use):
    assert values_of(RATES, use.format(source)) == values_of(RATES, use.format("rate"))


def test_nan_can_be_asked_for_and_is_null_in_a_lambda():
    assert values_of(RATES, "isnan(clicks / views)") == values_of(RATES, "isnan(rate)") == [True, False, False]
    assert values_of(RATES, "isfinite(clicks / views)") == [False, True, True]
    assert values_of(RATES, "list_filter(e, lambda x: x > 0.5)") == [[], [], [0.9]]


def test_deep_expressions_work_up_to_duckdbs_limit():
    table = dmlx.as_table(pa.table({f"day{at}": [1.0] for at in range(1100)}))
    assert values_of(table, " + ".join(table.columns[:400]) + " > 399") == [True]
    assert values_of(table, "greatest(1 + " * 40 + "day0" + ", 0)" * 40) == [41]
    with pytest.raises(dmlx.DmlxError, match="depth") as caught:
        table.assign(total=" + ".join(table.columns))
    assert len(str(caught.value)) < 500


def test_a_difference_of_times_is_a_duration(tmp_path):
    trips = [timedelta(days=2, hours=1), -timedelta(hours=25, microseconds=3), None]
    start = datetime(2024, 1, 1)
    table = dmlx.as_table(pa.table({"start": [start] * 3, "stop": [trip and start + trip for trip in trips]}))
    table.assign(trip="stop - start").to_parquet(tmp_path / "trips")
    stored = dmlx.read_parquet(tmp_path / "trips")
    assert stored.to_arrow()["trip"].to_pylist() == values_of(stored, "trip") == trips
    for use in ("day({})", "hour({})", "epoch({})", "{} > INTERVAL 1 DAY", "start + {}"):
        assert values_of(stored, use.format("trip")) == values_of(table, use.format("(stop - start)"))
    with pytest.raises(dmlx.DmlxError, match="months, which have no fixed length"):
        values_of(table, "age(start + INTERVAL 70 DAY, start)")


def test_wide_decimal_ids_stay_distinct():
    ids = [Decimal(10**30), Decimal(10**30 + 1), None]
    table = dmlx.as_table(pa.table({"id": pa.array(ids, pa.decimal128(38, 0))}))
    assert values_of(table, "coalesce(id, 0)") == [*ids[:2], 0]


@pytest.mark.parametrize(
    "expression",
    [
        *("repeat(text, 1000000000)", "lpad(text, (10 ** 9)::INT, 'x')", "range(1000000000)", "range(5, 2e9::INT)"),
        *("list_resize(e, 1000000000)", "printf('%1000000000d', views)", "format('{:>1000000000}', views)"),
        "generate_series(DATE '2000-01-01', DATE '9000-01-01', INTERVAL 1 SECOND)",
        "list_transform(range(10000), lambda x: range(10000))",
    ],
)
def test_absurd_sizes_are_refused_before_any_row_is_read(expression):
    with pytest.raises(dmlx.DmlxError, match=r"the limit|at most four digits"):
        RATES.assign(result=expression)


@pytest.mark.parametrize(
    "expression",
    [
        "repeat(text, views * 100000000)",
        "range(views * 100000000)",
        pytest.param("repeat(repeat(repeat(text, 9000), 9000), 9)", marks=pytest.mark.slow),
    ],
)
def test_absurd_sizes_that_follow_from_the_rows_are_refused(expression):
    with pytest.raises(dmlx.DmlxError, match=r"the limit|too large"):
        values_of(RATES, expression)


def test_ordinary_sizes_are_allowed():
    assert values_of(RATES, "lpad(text, (views // 2)::INT, '0')") == ["", "00000", "000.9"]
    assert values_of(RATES, "len(range(0, views * 100000000, 100000000))") == [0, 10, 10]
    assert values_of(RATES, "printf('%05d', views)") == ["00000", "00010", "00010"]
