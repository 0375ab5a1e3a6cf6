from datetime import UTC, date, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import dmlx
from dmlx import DmlxError

# Each aggregate, and the same over a plain join with the events e
AGGREGATES = {
    "events": ("count(*)", "count(e.id)"),
    "known": ("count(x) + count_if(n > 0)", "count(e.x) + count(e.n) FILTER (e.n > 0)"),
    "total": ("sum(x) FILTER (WHERE n < 3)", "sum(e.x) FILTER (e.n < 3)"),
    "share": ("avg(n > 0)", "avg((e.n > 0)::INTEGER)"),
    "whole": ("sum(n)", "sum(e.n)"),
    "relative": ("x / avg(x)", "any_value(a.x) / avg(e.x)"),
    "spread": ("stddev(x)", "stddev(e.x)"),
    "variance": ("var_pop(n)", "var_pop(e.n)"),
    "least": ("min(s)", "min(e.s)"),
    "latest": ("max(t)", "max(e.t)"),
    "opening": ("first(x)", "first(e.x ORDER BY e.t, e.id)"),
    "closing": ("last(s)", "last(e.s ORDER BY e.t, e.id)"),
    "highest": ("arg_max(id, n)", "first(e.id ORDER BY e.n DESC, e.t, e.id) FILTER (e.n IS NOT NULL)"),
    "kinds": ("count(DISTINCT n) FILTER (WHERE x > 0.1)", "count(DISTINCT e.n) FILTER (e.x > 0.1)"),
    "names": ("count(DISTINCT s)", "count(DISTINCT e.s)"),
}
WHOLE_KEY = {"middle": ("median(x)", "median(e.x)"), "low": ("quantile(n, 0.2)", "quantile(e.n, 0.2)")}


def history_and_query(rows, events, on, window, aggregates):
    texts = {name: text for name, (text, _) in aggregates.items()}
    table = dmlx.as_table(rows).join_history(events, on, time="t", window=window, **texts).select(["id", *texts])
    conditions = [*(f"a.{key} = e.{key}" for key in on), "e.t < a.t", f"e.t >= a.t - INTERVAL '{window or '9 years'}'"]
    terms = ", ".join(f'{text} AS "{name}"' for name, (_, text) in aggregates.items())
    return table, f"SELECT a.id, {terms} FROM a LEFT JOIN e ON {' AND '.join(conditions)} GROUP BY a.id ORDER BY a.id"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("on", "window", "n_rows", "n_events"),
    [
        (["k"], "5 days", 150, 400),
        (["k", "s"], None, 150, 400),
        ([], "1 day", 70, 70),
        (["k"], None, 0, 9),
        (["s"], None, 9, 0),
    ],
)
def test_a_history_equals_a_plain_join(plan, random_rows, assert_like_sql, on, window, n_rows, n_events):
    rows = random_rows(n_rows, 0)
    events = random_rows(n_events, 1)
    assert_like_sql(*history_and_query(rows, events, on, window, AGGREGATES | WHOLE_KEY), a=rows, e=events)


@pytest.mark.parametrize("window", ["10 days", pytest.param(None, marks=pytest.mark.slow)])
def test_a_key_may_span_segments(tune, random_rows, assert_like_sql, window):
    tune(history_segment_rows=16)
    rows = random_rows(200, 2, n_keys=8)
    assert_like_sql(*history_and_query(rows, rows, ["k"], window, AGGREGATES), a=rows, e=rows)
    with pytest.raises(DmlxError, match="more than 16 events with k = "):
        dmlx.as_table(rows).join_history(rows, on="k", time="t", middle="median(x)").to_arrow()


@pytest.mark.slow
def test_the_future_changes_no_bit_of_an_earlier_row(plan, tune, random_rows):
    tune(history_segment_rows=32)
    rows = random_rows(200, 3)
    events = random_rows(500, 4)
    cut = pa.scalar(datetime(1970, 1, 20), pa.timestamp("s"))
    past = events.filter(pc.less(events["t"], cut))
    others = random_rows(700, 5)
    other_future = others.filter(pc.greater_equal(others["t"], cut))
    texts = {name: text for name, (text, _) in AGGREGATES.items()}
    earlier = dmlx.as_table(rows.filter(pc.less_equal(rows["t"], cut)))
    results = [
        earlier.join_history(version, on="k", time="t", window=["3 days", None], **texts).to_arrow()
        for version in (events, past, pa.concat_tables([other_future, past]))
    ]
    assert results[0] == results[1] == results[2]


def counts(times, event_times, window=None):
    table = dmlx.as_table(pa.table({"t": times}))
    history = table.join_history(pa.table({"at": event_times}), time="t", event_time="at", window=window, n="count(*)")
    return history.to_arrow()["n"].to_pylist()


def test_times_in_zones_are_compared_as_instants():
    noon = datetime(2024, 3, 10, 12, tzinfo=UTC)
    times = pa.array([noon, noon + timedelta(microseconds=1)], pa.timestamp("ns", "America/New_York"))
    events = pa.array([noon - timedelta(hours=hours) for hours in (0, 24, 25)], pa.timestamp("s", "Asia/Tokyo"))
    assert counts(times, events) == [2, 3]
    assert counts(times, events, "1 day") == [1, 1]


def test_a_date_is_before_a_row_only_once_it_is_over():
    days = pa.array([date(2024, 1, 1), date(2024, 1, 2)])
    times = pa.array([datetime(2024, 1, 1, 23), datetime(2024, 1, 2, 0), datetime(2024, 1, 2, 1)], pa.timestamp("us"))
    for clock in (times, pc.assume_timezone(times, "Asia/Tokyo")):
        assert counts(clock, days) == [0, 1, 1]
        assert counts(clock, days, "1 day") == [0, 1, 1]
        assert counts(days, clock) == [0, 1]


def test_times_may_be_numbers():
    assert counts([3, None, -(2**63), 2**63 - 1], [0, 1, 2, 3, None], window=2) == [2, 0, 0, 0]
    assert counts([3.0, np.nan, np.inf], [1, 2, 3], window=1.5) == [1, 0, 0]


def test_several_windows_name_their_columns():
    table = dmlx.as_table({"t": [date(2024, 1, day) for day in (1, 3, 4)]})
    history = table.join_history(table, time="t", window=["1 day", timedelta(days=2), None], n="count(*)").drop("t")
    assert history.to_arrow().to_pydict() == {"n_1_day": [0, 0, 1], "n_2_days": [0, 1, 1], "n": [0, 1, 2]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "t"}, "at least one aggregate"),
        ({"time": "s", "c": "count(*)"}, "times must be"),
        ({"time": "t", "event_time": "x", "c": "count(*)"}, "cannot be compared"),
        ({"time": "t", "window": 3, "c": "count(*)"}, "window must be a duration"),
        ({"time": "t", "window": "0 days", "c": "count(*)"}, "no length"),
        ({"time": "x", "window": "3 days", "c": "count(*)"}, "must be a number"),
        ({"time": "t", "window": [], "c": "count(*)"}, "at least one"),
        ({"time": "t", "x": "last(x)"}, "has a column 'x' already"),
        ({"time": "t", "c": "mode(x)"}, r"cannot compute 'mode\(x\)'"),
    ],
)
def test_bad_histories_are_refused_at_once(random_rows, options, message):
    table = dmlx.as_table(random_rows(3, 0))
    with pytest.raises(DmlxError, match=message):
        table.join_history(table, on="k", **options)


def test_a_sum_that_overflows_is_an_error():
    table = dmlx.as_table({"t": range(4), "x": [2**62] * 4})
    assert table.join_history(table, time="t", window=1, total="sum(x)").to_arrow()["total"][3].as_py() == 2**62
    with pytest.raises(DmlxError, match="too large for an integer"):
        table.join_history(table, time="t", total="sum(x)").to_arrow()
