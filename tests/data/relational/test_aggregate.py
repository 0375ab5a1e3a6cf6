from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import dmlx
from dmlx import DmlxError

MERGEABLE = {
    "rows": "count(*)",
    "known": "COUNT(X)",
    "total": "sum(x * n) FILTER (WHERE n > 0)",
    "whole": "sum(n)",
    "mean": "avg(n) + avg(x)",
    "latest": "max(t)",
    "least": "min(s)",
    "opening": "first(x)",
    "closing": "last(s) FILTER (WHERE n < 3)",
    "some": "any_value(n)",
    "positive": "bool_or(n > 4)",
}
OTHERS = {
    "kinds": "count(DISTINCT n)",
    "middle": "quantile_cont(x, 0.25)",
    "spread": "stddev(x)",
    "names": "string_agg(s, ''';')",
    "dearest": "first(id ORDER BY x DESC NULLS LAST, id)",
    "ids": "list(id)",
}


@pytest.mark.parametrize("by", [["k"], ["s"], pytest.param(["s", "t"], marks=pytest.mark.slow), []])
@pytest.mark.parametrize("aggregates", [MERGEABLE, pytest.param(MERGEABLE | OTHERS, marks=pytest.mark.slow)])
@pytest.mark.parametrize("n_rows", [300, pytest.param(0, marks=pytest.mark.slow)])
def test_an_aggregate_equals_duckdbs(plan, random_rows, assert_like_sql, by, aggregates, n_rows):
    rows = random_rows(n_rows, 0, n_keys=60)
    terms = ", ".join([*by, *(f'{text} AS "{name}"' for name, text in aggregates.items())])
    query = f"SELECT {terms} FROM a GROUP BY ALL ORDER BY min(id)"
    assert_like_sql(dmlx.as_table(rows).aggregate(by, **aggregates), query, a=rows)


@pytest.mark.parametrize(
    "values",
    [
        pa.array([True, None]),
        pa.array([2**64 - 1, 0], pa.uint64()),
        pa.array([0.1, None], pa.float32()),
        pa.array([Decimal("1.50"), Decimal("-0.00000001")]),
        pa.array([date(2024, 2, 29), None]),
        pa.array([1, 10**18], pa.timestamp("ns", "Asia/Tokyo")),
        pa.array([timedelta(days=3), None], pa.duration("s")),
        pa.array([b"\xff", b""]),
    ],
    ids=lambda values: str(values.type),
)
def test_keys_and_chosen_values_keep_their_types(values):
    table = dmlx.as_table(pa.table({"k": values.take([0, 1, 0])}))
    groups = table.aggregate(by="k", n="count(*)", same="last(k)").to_arrow()
    assert groups == pa.table({"k": values, "n": [2, 1], "same": values})


def test_nan_is_missing_and_zero_has_no_sign():
    table = dmlx.as_table(pa.table({"k": [np.nan, 0.0, None, -0.0], "x": [1.0, np.nan, 2.0, 3.0]}))
    assert table.aggregate(by="k", x="sum(x)").to_arrow().to_pydict() == {"k": [None, 0.0], "x": [3.0, 3.0]}


def test_odd_names_stay_names():
    table = dmlx.as_table({'a "b"; --': [1, 1], "#0": [2, 3], "key0": [4, 5], "self": [0, 0]})
    groups = table.aggregate('a "b"; --', row_number='sum("#0") + "a ""b""; --"', self="max(key0)")
    assert groups.to_arrow().to_pydict() == {'a "b"; --': [1], "row_number": [6], "self": [5]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x", "no aggregate function"),
        ("sum(x) + x", "'x' outside an aggregate"),
        ("sum(xx)", "Did you mean 'x'"),
        ("sum(max(x))", "uses max"),
        ("sum(random())", "uses random"),
        ("sum(x) + random()", "uses random"),
        ("quantile_cont(x, random())", "uses random"),
        ("sum(x) FILTER (WHERE now() IS NULL)", "uses now"),
        ("sum((SELECT 1 FROM 'table.csv'))", "subquery"),
        ("sum(x) + (SELECT count(*) FROM 'table.csv')", "subquery"),
        ("sum(x) FROM 'table.csv'", "one SQL expression"),
        ("sum(x) + sum(x) OVER ()", "window|outside"),
        ("reservoir_quantile(x, 0.5)", "not supported"),
        ("sum('a' || x)", "failed"),
        (3, "SQL text"),
    ],
)
def test_bad_aggregates_are_refused_at_once(text, message):
    with pytest.raises(DmlxError, match=f"In the aggregate 'result': .*({message})"):
        dmlx.as_table({"k": [1], "x": [2.0]}).aggregate(by="k", result=text)


def test_a_sum_that_overflows_is_an_error():
    with pytest.raises(DmlxError, match="aggregate failed"):
        dmlx.as_table({"x": [2**62] * 3}).aggregate(total="sum(x)").to_arrow()
