from functools import partial

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import cluster as peers
from sklearn.datasets import make_blobs
from sklearn.metrics import silhouette_score

import dmlx
from dmlx import engine
from dmlx.data.dataset import Inputs
from dmlx.models.cluster.assignment import Centres, label_squares, nearest_centres
from dmlx.models.cluster.rows import KMeansRows
from tests.helpers import interrupted, mixed_table, model_bytes


def blobs(n_rows=3000, k=6, spread=2.0, seed=0):
    return make_blobs(n_rows, 5, centers=k, cluster_std=spread, random_state=seed)[0]


def assert_same_fit(ours, theirs):
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-9)
    assert_array_equal(ours.labels_, theirs.labels_)
    assert ours.inertia_ == pytest.approx(theirs.inertia_)
    assert ours.n_iter_ == theirs.n_iter_


@pytest.mark.parametrize("options", [{}, {"tol": 0}, {"tol": 0.01}, {"max_iter": 3}])
def test_the_same_start_gives_scikit_learns_centres(options):
    rows = blobs(spread=4)
    assert_same_fit(*(m.KMeans(8, init=rows[:8], n_init=1, **options).fit(rows) for m in (dmlx, peers)))


@pytest.mark.slow
def test_weights_over_several_blocks_on_a_cluster(cluster):
    rows, weights = blobs(140_000), np.random.default_rng(0).integers(0, 4, 140_000)
    models = [m.KMeans(6, init=rows[:6], n_init=1, max_iter=4).fit(rows, sample_weight=weights) for m in (dmlx, peers)]
    assert_same_fit(*models)
    assert_array_equal(models[0].cluster_sizes_, np.bincount(models[1].labels_[weights > 0]))
    assert_allclose(models[0].cluster_weights_, np.bincount(models[1].labels_, weights))


def test_an_empty_cluster_takes_the_furthest_row():
    rows = blobs()
    start = np.vstack([rows[:5], np.full(5, 1e6)])
    ours, theirs = (m.KMeans(6, init=start, n_init=1).fit(rows) for m in (dmlx, peers))
    assert_same_fit(ours, theirs)
    assert ours.cluster_sizes_.all()


@pytest.mark.parametrize(("k", "spread"), [(5, 3.0), (30, 0.5), (30, 3.0)])
def test_the_default_start_is_as_good_as_scikit_learns(k, spread):
    rows = blobs(5000, k, spread)
    rows = rows[np.argsort(rows[:, 0])]
    assert dmlx.KMeans(k).fit(rows).inertia_ <= 1.02 * peers.KMeans(k, random_state=0).fit(rows).inertia_


@pytest.mark.slow
def test_letters(reference_data):
    rows = dmlx.read_parquet(reference_data / "letters").drop("lettr").to_pandas()
    ours, theirs = ([m.KMeans(26, random_state=s).fit(rows).inertia_ for s in range(3)] for m in (dmlx, peers))
    assert np.mean(ours) <= 1.02 * np.mean(theirs)


def test_more_starts_do_better_in_the_same_passes(tune):
    tune(max_block_rows=4096)
    rows, inertias, n_tasks = blobs(5000, k=12, spread=0.5), [], []
    for options in [{}, {"n_init": 8}, {"random_state": 1}]:
        tasks, model = [], dmlx.KMeans(12, init="random", max_iter=2, **options)
        get = partial(recording_get, tasks)
        with dask.config.set({"dmlx.plan": "spread"}, scheduler=get, num_workers=2):
            inertias.append(model.fit(rows).inertia_)
        n_tasks.append(sum(name.startswith(("kmeans-start", "kmeans-round")) for name, _ in tasks))
    assert inertias[1] < inertias[0] != inertias[2]
    assert n_tasks[0] == n_tasks[1] > 0


@pytest.mark.parametrize(("init", "meant", "n_init"), [("k-means++", "k-means||", 1), ("random", "random", 10)])
def test_scikit_learns_names_for_the_starts(init, meant, n_init):
    rows = blobs(500, k=12, spread=0.5)
    model = dmlx.KMeans(12, init=init, n_init="auto", random_state=None).fit(rows)
    assert_array_equal(model.cluster_centers_, dmlx.KMeans(12, init=meant, n_init=n_init).fit(rows).cluster_centers_)


@pytest.mark.parametrize(
    ("plan", "driver_bytes"),
    [("auto", 0), ("auto", 10**9), ("spread", 0)],
    ids=["in-a-task", "in-the-driver", "spread"],
)
def test_a_resumed_fit_skips_the_seeding_and_reports_the_whole_curve(plan, driver_bytes, tune):
    tune(max_block_rows=4096, max_steps_per_task=2, max_driver_shard_bytes=driver_bytes)
    fit = partial(dmlx.KMeans(6, elbow=[2], max_iter=5, tol=0, silhouette_size=50).fit, blobs(5000, spread=4))
    events = []

    def resume():
        with engine.listening(events.append):
            return fit()

    with dask.config.set({"dmlx.plan": plan}, num_workers=2):
        expected = model_bytes(fit())
        model = interrupted(fit, after=2, again=resume)
    assert model_bytes(model) == expected
    assert not any(event.stage.startswith("kmeans-start") for event in events if isinstance(event, engine.Progress))
    points = [(event.step, event.value) for event in events if isinstance(event, engine.Point)]
    assert points == list(enumerate(model.inertia_curve_))


def recording_get(tasks, graph, keys, **options):
    tasks += graph
    return dask.get(graph, keys, **options)


@pytest.mark.parametrize("init", ["k-means||", "random"])
def test_as_many_clusters_as_distinct_rows(init):
    rows = np.repeat(0.1 * np.arange(12.0) ** 2, [3000, 2000, *[1] * 10])[:, None]
    model = dmlx.KMeans(12, init=init).fit(rows)
    assert_allclose(np.sort(model.cluster_centers_, axis=0), np.unique(rows, axis=0), atol=1e-9)
    with pytest.raises(dmlx.DmlxError, match=r"n_clusters asks for 13 clusters.* only 12 distinct rows"):
        dmlx.KMeans(13, init=init).fit(rows)


@pytest.mark.parametrize("scale", [1e-40, 1e-22, 1.0, 1e19, 1e60])
@pytest.mark.parametrize(("k", "n_columns"), [(9, 4), (70, 35)])
def test_float32_never_decides(scale, k, n_columns):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((870 + k, n_columns)) + 1e6 * rng.integers(-1, 2, (870 + k, 1))
    rows, centres = np.split(scale * points, [870])
    centres[7] = centres[3]
    encoded = KMeansRows(rows, np.empty((870, 0), np.int32), np.empty(0), np.zeros(n_columns), np.ones(n_columns))
    prepared = Centres.of(centres, n_columns, 0)
    labels, _ = nearest_centres(encoded, prepared)
    squares = label_squares(encoded, prepared, labels)
    assert_array_equal(labels, cdist(rows, centres).argmin(axis=1))
    assert_allclose(squares, cdist(rows, centres, "sqeuclidean").min(axis=1))


def test_raw_columns_act_as_imputed_scaled_and_one_hot():
    frame = mixed_table(2000).select(["size", "age", "colour", "member"]).to_pandas()
    numbers = frame[["size", "age"]]
    mean, deviation = numbers.mean().to_numpy(), numbers.std(ddof=0).to_numpy()
    levels = [pd.get_dummies(frame[name]) for name in ("colour", "member")]
    matrix = np.hstack([((numbers - mean) / deviation).fillna(0), *levels]).astype(float)

    def in_column_units(terms):
        return np.hstack([terms[:, :2] * deviation + mean, terms[:, 2:]])

    options = {"standardize": True, "categorical_features": ["member"]}
    ours = dmlx.KMeans(5, init=in_column_units(matrix[:5]), **options).fit(frame)
    theirs = peers.KMeans(5, init=matrix[:5], n_init=1).fit(matrix)
    assert_allclose(ours.cluster_centers_, in_column_units(theirs.cluster_centers_), atol=1e-9)
    assert_allclose(ours.transform(frame), theirs.transform(matrix), atol=1e-6)
    assert ours.term_names_[:4] == ["size", "age", "colour=", "colour=blue"]


def test_categories_alone():
    model = dmlx.KMeans(3).fit(pd.DataFrame({"a": ["x", "y", None] * 9, "b": ["p", "q", "q"] * 9}))
    assert sorted(model.cluster_centers_.tolist()) == [[0, 0, 0, 1], [0, 1, 0, 1], [1, 0, 1, 0]]
    assert model.inertia_ == 0


def test_an_offset_changes_nothing():
    rows = np.round(blobs() * 8)
    plain, shifted = (dmlx.KMeans(6).fit(rows + offset) for offset in (0, 1.7e12))
    assert_array_equal(plain.labels_, shifted.labels_)
    assert shifted.inertia_ == pytest.approx(plain.inertia_)


def test_silhouettes_equal_scikit_learns():
    rows = np.vstack([blobs(600), np.full(5, 90.0)])
    model = dmlx.KMeans(5).fit(rows)
    assert 1 in model.cluster_sizes_
    assert model.silhouette_ == pytest.approx(silhouette_score(rows, model.labels_))
    sampled = dmlx.KMeans(5, silhouette_size=300).fit(rows).silhouette_
    assert 0 < abs(sampled - model.silhouette_) < 0.05
    assert np.isnan(dmlx.KMeans(1).fit(rows).silhouette_)


def test_held_out_scores():
    rows, unseen = np.split(blobs(1500), [1000])
    model = dmlx.KMeans(6).fit(rows)
    sums = model.unit_scores(Inputs.of(unseen), ["inertia", "silhouette"]).table.to_pandas().sum()
    inertia = cdist(unseen, model.cluster_centers_, "sqeuclidean").min(axis=1).sum()
    assert (sums["square"], sums["weight"], model.score(unseen)) == pytest.approx((inertia, 500, -inertia))
    assert sums["silhouette"] / sums["sampled"] == pytest.approx(silhouette_score(unseen, model.predict(unseen)))


def test_the_elbow_shows_the_true_number():
    rows = blobs(k=4, spread=0.5)
    model = dmlx.KMeans(3, elbow=[2, 4, 5, 6]).fit(rows)
    assert model.elbow_["silhouette"].idxmax() == 4
    assert model.elbow_["inertia"].is_monotonic_decreasing
    assert_array_equal(model.cluster_centers_, dmlx.KMeans(3).fit(rows).cluster_centers_)
    assert_array_equal(model.plot_elbow().axes[0].lines[0].get_ydata(), model.elbow_["inertia"])


def test_outputs_follow_the_input():
    frame = pd.DataFrame(blobs(300), range(7, 307), list("abcde")).assign(name="x")
    model = dmlx.KMeans(3).fit(dmlx.as_table(frame), "name")
    distances = model.transform(frame)
    assert isinstance(model.labels_, da.Array)
    assert distances.index.equals(frame.index)
    assert list(distances) == ["kmeans0", "kmeans1", "kmeans2", "name"]
    assert model.transform(dmlx.as_table(frame)).to_pandas().equals(distances.reset_index(drop=True))
    distances = model.transform(frame.drop(columns="name"))
    assert_array_equal(model.labels_, distances.to_numpy().argmin(axis=1))
    assert_allclose(dmlx.predict(model, frame).to_pandas()["distance"], distances.min(axis=1))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"init": np.zeros((3, 5))}, "init has 3 centres"),
        ({"init": np.zeros((2, 4))}, "init has 4 columns"),
        ({"init": np.full((2, 5), np.nan)}, "finite"),
        ({"init": np.zeros((2, 5)), "n_init": 2}, "n_init asks for several starts"),
        ({"elbow": [3, 99]}, "elbow asks for 99 clusters"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.KMeans(2, **options).fit(blobs(50))
