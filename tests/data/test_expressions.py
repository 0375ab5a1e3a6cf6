from datetime import UTC, datetime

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
