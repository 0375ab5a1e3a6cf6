import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

import dmlx
from dmlx.models.neighbors.brute_force import rough_training_rows, search_all_rows
from dmlx.models.neighbors.kd_tree import KDTree, search_tree
from dmlx.models.neighbors.points import METRICS
from dmlx.models.neighbors.top_k import empty_top_k

N_ROWS = 1500
N_QUERIES = 70


def table(kind):
    rng = np.random.default_rng(0)
    shape = (N_ROWS + N_QUERIES, 3)
    if kind == "levels":
        return pd.DataFrame({"x": rng.integers(0, 9, shape[0]), "level": rng.choice(["a", "b", None], shape[0])})
    values = {
        "float32": rng.standard_normal(shape, np.float32),
        "grid": rng.integers(0, 12, shape) + 1e12,
        "copies": rng.integers(0, 2, shape),
        "skewed": np.exp(30 * rng.standard_normal(shape)),
        "wide": rng.standard_normal((shape[0], 16)),
    }
    return pd.DataFrame(values[kind]).add_prefix("x")


def rows_and_queries(kind, metric):
    frame = table(kind)
    model = dmlx.NearestNeighbors(metric=metric, standardize=kind in ("grid", "wide")).fit(frame[:N_ROWS])
    space = model._space
    parts = [dmlx.as_table(part).to_arrow() for part in (frame[:N_ROWS], frame[N_ROWS:])]
    return [space.points(space.terms(part), space.encoding.centres) for part in parts]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["float32", "grid", "copies", "skewed", "wide", "levels"])
def test_the_tree_gives_the_brute_force_lists(kind, metric):
    rows, queries = rows_and_queries(kind, metric)
    code = METRICS.index(metric)
    for k in (1, 17, 300):
        by_tree = empty_top_k(N_QUERIES, k)
        by_force = empty_top_k(N_QUERIES, k)
        assert not len(search_tree(queries, rows, KDTree.of(rows), code, np.inf, *by_tree))
        search_all_rows(queries, np.arange(N_QUERIES), rows, rough_training_rows(rows, code, k), code, *by_force)
        assert_array_equal(by_tree, by_force)


def test_a_tree_that_skips_little_leaves_the_other_queries():
    rows, queries = rows_and_queries("wide", "euclidean")
    keys, positions = empty_top_k(N_QUERIES, 5)
    left = search_tree(queries, rows, KDTree.of(rows), 0, 3, keys, positions)
    assert 0 < len(left) < N_QUERIES
    assert_array_equal(np.sort(left), np.flatnonzero(np.isinf(keys[:, 0])))


@pytest.mark.parametrize("kept_in_model", ["1 GB", 0])
def test_ties_go_by_row_number_across_indexes(kept_in_model, tune):
    tune(max_block_rows=1024, max_index_cells=15_000)
    rows, queries = np.split(np.random.default_rng(0).integers(0, 25, (6000, 2)), [5500])
    with dask.config.set({"dmlx.rows-kept-in-model": kept_in_model}):
        numbers = dmlx.NearestNeighbors(20).fit(rows).kneighbors(queries, return_distance=False)
    assert_array_equal(numbers, np.argsort(cdist(queries, rows), axis=1, kind="stable")[:, :20])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_brute_force_keeps_the_first_copies_of_repeated_rows(metric):
    rows = 1.0 * (np.random.default_rng(0).random((2000, 20)) < 0.03)
    model = dmlx.NearestNeighbors(metric=metric).fit(rows)
    expected = np.argsort(np.abs(rows[:40, None] - rows).sum(axis=2), axis=1, kind="stable")
    for k in (3, 50, 2):  # the rows that were kept for few neighbours do not serve many
        np.testing.assert_array_equal(model.kneighbors(rows[:40], k, return_distance=False), expected[:, :k])
