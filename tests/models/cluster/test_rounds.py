from itertools import pairwise

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import dmlx
from dmlx.models.cluster.rows import KMeansRows, Piece
from dmlx.models.cluster.shard import Request, totals_by_piece
from tests.helpers import model_bytes


def naive_lloyd(rows, weights, centres, n_rounds):
    inertias = []
    for _ in range(n_rounds):
        squares = cdist(rows, centres, "sqeuclidean")
        labels = squares.argmin(axis=1)
        inertias.append(weights @ squares.min(axis=1))
        centres = np.array([np.average(rows[labels == j], 0, weights[labels == j]) for j in range(len(centres))])
    return centres, inertias


@pytest.mark.parametrize("heavy_weight", [1, 1e15])
def test_rounds_that_skip_rows_equal_plain_rounds(heavy_weight):
    """A heavy row that leaves a cluster must leave no rounding error behind."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((3000, 3))
    weights = np.where(rng.random(3000) < 0.01, heavy_weight, rng.random(3000))
    model = dmlx.KMeans(20, init=rows[:20], tol=0, max_iter=25).fit(rows, sample_weight=weights)
    centres, inertias = naive_lloyd(rows, weights, rows[:20], model.n_iter_)
    assert_allclose(model.cluster_centers_, centres, atol=1e-10)
    assert_allclose(model.inertia_curve_[: model.n_iter_], inertias, rtol=1e-10)


def test_a_shards_state_only_saves_work():
    values = np.random.default_rng(0).integers(0, 30, (2000, 2)).astype(np.float32)
    pieces = [
        Piece(0, 0, None, KMeansRows(values, np.empty((2000, 0), np.int32), np.empty(0), np.zeros(2), np.ones(2)))
    ]
    steps = values[:9] + np.cumsum(np.random.default_rng(1).integers(-1, 2, (12, 9, 2)) / 8, axis=0)
    kept = {}
    for earlier, centres in pairwise(steps):
        requests = [Request(0, centres, earlier)]
        # The second pass with the kept state is one that was run twice.
        first, *others = (list(totals_by_piece(pieces, state, requests)[1]) for state in ({}, kept, kept))
        assert_array_equal(others, [first, first])
        assert_array_equal(kept[0].assignments[0].labels, cdist(values, centres).argmin(axis=1))
    assert (kept[0].assignments[0].gaps > 0).mean() > 0.9


def test_the_number_of_shards_changes_no_byte(tune):
    tune(max_block_rows=512)
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((5500, 4))
    weights = rng.random(5500) * (np.arange(5500) // 512 != 3)
    files = set()
    for n_shards in (1, 3, 7):
        with dask.config.set({"num_workers": n_shards, "dmlx.plan": "spread" if n_shards > 1 else "auto"}):
            files.add(model_bytes(dmlx.KMeans(7, max_iter=8, silhouette_size=50).fit(rows, sample_weight=weights)))
    assert len(files) == 1


def test_the_start_finds_small_distant_groups_of_every_scale():
    rows = np.random.default_rng(0).standard_normal((60_000, 2))
    rows[:200, 0] += 1e9
    rows[200:203, 0] += 1e6
    rows[203, 1] += 1e4
    assert sorted(dmlx.KMeans(4, max_iter=1).fit(rows).cluster_sizes_) == [1, 3, 200, 59_796]


def test_infinity_is_named_in_prediction():
    model = dmlx.KMeans(2).fit([[0.0, 1.0], [5.0, 2.0], [6.0, 1.0]])
    for method in (model.predict, model.transform, model.score):
        with pytest.raises(dmlx.DmlxError, match="'x1' holds infinity"):
            method(np.array([[1.0, 2.0], [0.0, np.inf]]))


def test_the_inertia_of_tight_distant_clusters_is_precise():
    rng = np.random.default_rng(0)
    rows = 1e-3 * rng.standard_normal((3000, 2)) + 1e9 * rng.integers(0, 4, (3000, 1))
    model = dmlx.KMeans(12, tol=0, max_iter=10).fit(rows)
    assert model.inertia_ == pytest.approx(-model.score(rows), rel=1e-9)


def test_a_random_start_has_all_its_centres_in_spite_of_tiny_weights():
    weights = np.where(np.arange(50) < 2, 1, 1e-320)
    model = dmlx.KMeans(5, init="random").fit(np.arange(50.0)[:, None], sample_weight=weights)
    assert model.cluster_centers_.shape == (5, 1)
