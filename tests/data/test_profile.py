from datetime import date

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dmlx
from dmlx.data.encoding import fit_encoding
from dmlx.data.profile import profile
from dmlx.data.sketch import from_keys, merge_sketches, sketch_of, to_keys
from dmlx.models.trees.binning import fit_binner


def profiled(values, weights=None, use="ordered"):
    table = dmlx.as_table(pa.table({"x": values} | ({} if weights is None else {"w": weights})))
    return profile(table, {"x": use}, None if weights is None else "w", bins=255).columns[0]


@given(st.lists(st.floats(allow_nan=False), min_size=1))
def test_keys_sort_like_floats(values):
    values = np.sort(values)
    keys = to_keys(values)
    assert np.array_equal(keys[1:] > keys[:-1], values[1:] > values[:-1])
    assert np.array_equal(from_keys(keys, is_integer=False), values)


@given(st.lists(st.floats(), max_size=60), st.integers(0, 60), st.integers(2, 12))
def test_a_sketch_does_not_depend_on_how_the_values_are_cut(values, cut, capacity):
    values = np.array(values, np.float64)
    merged = merge_sketches(sketch_of(values[cut:], None, capacity), sketch_of(values[:cut], None, capacity), capacity)
    assert len(merged.low) <= capacity
    assert merged.weight.sum() == np.sum(~np.isnan(values))
    assert all(map(np.array_equal, merged, sketch_of(values, None, capacity)))


def test_weights_equal_repeated_rows_across_blocks():
    rng = np.random.default_rng(0)
    values, weights = 1e9 + rng.standard_normal(100_000), rng.integers(0, 4, 100_000)
    weighted, repeated = profiled(values, weights), profiled(np.repeat(values, weights))
    assert all(map(np.array_equal, weighted.sketch, repeated.sketch))
    assert weighted.moments.variance == pytest.approx(np.repeat(values, weights).var(), rel=1e-6)


def test_a_tight_cluster_among_spread_values_is_resolved():
    rng = np.random.default_rng(0)
    sketch = profiled(np.concatenate([1000 + 1e-7 * rng.random(50_000), rng.normal(0, 1e4, 50_000)])).sketch
    assert sketch.weight.sum() == 100_000
    assert sketch.weight.max() <= 100_000 / 255


def test_vocabularies_are_sorted_and_ignore_rows_of_weight_zero():
    levels = profiled(["b", "a", None, "c", "b"], [1, 2, 1, 0, 0.5], "categorical").levels
    assert (levels.values.to_pylist(), levels.weight.tolist()) == (["a", "b"], [2, 1.5])


def test_a_long_tables_vocabulary_is_merged_with_the_same_sums(tune):
    rng = np.random.default_rng(0)
    values, weights = rng.integers(0, 100_000, 400_000), rng.random(400_000)
    short = profiled(values, weights, "categorical").levels
    tune(long_profile_rows=0)
    long = profiled(values, weights, "categorical").levels
    assert np.array_equal(long.values, np.unique(values))
    assert np.array_equal(long.weight, short.weight)
    assert np.allclose(long.weight, np.bincount(values, weights)[np.unique(values)])


def test_integers_are_exact_only_where_floats_would_round():
    assert not profiled([1, 2**53]).column.exact
    assert len(profiled(pa.array([2**63 + 2**40, 2**64 - 1], pa.uint64())).sketch.low) == 2
    assert profiled([2**60, 2**60 + 1]).sketch.low.tolist() == [2**60, 2**60 + 1]
    assert profiled([2**60, 2**60 + 1], use="categorical").column.level_values() == [2**60, 2**60 + 1]


def test_far_dates_keep_their_order():
    assert len(profiled([date(1, 1, 1), date(1500, 1, 1), date(2020, 1, 1), date(9999, 12, 31)]).sketch.low) == 4


def test_a_nested_column_is_refused_by_name():
    with pytest.raises(dmlx.DmlxError, match="'x' is struct"):
        profiled([{"a": 1}])


def test_the_encoding_standardises_imputes_and_keeps_categories_sparse():
    rows = pa.table({"c": ["b", "a", None], "x": [1.0, 5.0, None]})
    encoding = fit_encoding(profile(dmlx.as_table(rows), {"c": "categorical", "x": "ordered"}).columns, True)
    assert encoding.term_names == ["x", "c=a", "c=b"]
    assert [part.tolist() for part in encoding(rows)] == [[[-1], [1], [0]], [[2], [1], [-1]]]
    with pytest.raises(dmlx.DmlxError, match="'x' holds infinity"):
        encoding(pa.table({"c": ["a"], "x": [np.inf]}))


def test_edges_do_not_depend_on_the_grouping_of_columns_or_on_keeping_sketches(tune):
    rng = np.random.default_rng(0)
    cluster = np.concatenate([1000 + 1e-7 * rng.random(10_000), rng.normal(0, 1e4, 10_000)])
    columns = {"a": rng.random(20_000), "b": cluster, "c": rng.integers(0, 2**60, 20_000), "w": rng.random(20_000)}
    edges = []
    for keeps_sketches, task_cells in [(True, 10**9), (False, 10**9), (False, 1)]:
        tune(max_block_rows=8192, min_profile_task_cells=task_cells)
        features = profile(dmlx.as_table(columns), dict.fromkeys("abc", "ordered"), "w", 255, keeps_sketches).columns
        edges.append(fit_binner(features, 255).edges)
    assert np.array_equal(edges[0], edges[1])
    assert np.array_equal(edges[0], edges[2])
    assert 80 < np.sum(np.abs(edges[0][1] - 1000) < 1e-6) < 130
