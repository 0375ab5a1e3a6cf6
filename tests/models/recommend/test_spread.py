"""Recommenders on more ratings than a process may hold, against the same models on few."""

import dask
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.base import clone

import dmlx
from dmlx import engine
from tests.helpers import every_fifth, interrupted, model_bytes

MODELS = [dmlx.ItemBasedRecommender(10), dmlx.ALSRecommender(4, max_iter=3), dmlx.UserBasedRecommender(10)]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


@pytest.fixture(scope="module")
def split():
    train, test = every_fifth(dmlx.datasets.make_ratings(300, 120, 3500).to_pandas())
    return train, pd.concat([test, test[:5].assign(user=-7), test[:5].assign(item=-7)])


@pytest.fixture
def spread(tune):
    tune(max_collected_ratings=0, ratings_per_model_part=1000, ratings_per_shard=800, max_gathered_ratings=2000)
    with dask.config.set({"dmlx.rows-kept-in-model": 0, "dmlx.memory-for-rows": 0}):
        yield


@each_model
@pytest.mark.parametrize("target", ["rating", None])
def test_a_spread_model_answers_as_a_whole_one(model, target, split, request, tmp_path):
    train, test = split
    whole = clone(model).fit(train, target)
    request.getfixturevalue("spread")
    dmlx.save(clone(model).fit(train, target), tmp_path / "model.dmlx")
    loaded = dmlx.load(tmp_path / "model.dmlx")
    assert loaded.seen_.parts.count == 3 and loaded.seen_.parts.held is None
    assert_array_equal(loaded.predict(test), whole.predict(test))
    assert_array_equal(loaded.predict(dmlx.as_table(test)).compute(), whole.predict(test))
    for ask in (
        lambda fitted: fitted.recommend(n=3),
        lambda fitted: fitted.recommend([299, -7, 0, 299], exclude_seen=False),
        lambda fitted: fitted.recommend(-7),
        lambda fitted: fitted.recommend([5, -7], items=[100, 3, 60]),
        lambda fitted: fitted.similar_items(n=3),
        lambda fitted: fitted.similar_users(5),
        lambda fitted: dmlx.predict(fitted, test, keep="user"),
        lambda fitted: dmlx.predict(fitted, dmlx.as_table(test).filter("user < -7")),
    ):
        assert_frame_equal(ask(loaded).to_pandas(), ask(whole).to_pandas())
    scoring = ["ndcg@5", "coverage@3", *["rmse"] * bool(target)]
    assert_frame_equal(*(dmlx.evaluate(fitted, test, target, scoring=scoring).summary for fitted in (loaded, whole)))


@pytest.mark.slow
@each_model
def test_a_spread_model_has_the_same_bytes_on_a_cluster(model, split, spread, cluster):
    fitted = clone(model).fit(split[0], "rating")
    with dask.config.set(scheduler="synchronous"):
        expected = clone(model).fit(split[0], "rating")
        content, lists = model_bytes(expected), expected.recommend(n=2).to_pandas()
    assert model_bytes(fitted) == content
    assert_frame_equal(fitted.recommend(n=2).to_pandas(), lists)


@each_model
@pytest.mark.parametrize("target", ["rating", None])
@pytest.mark.parametrize("on_cluster", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_shuffled_shards_give_the_same_bytes_as_the_drivers(model, target, on_cluster, split, tune, request):
    if on_cluster:
        request.getfixturevalue("cluster")
    repeated = pd.concat([split[0], split[0][:200].assign(rating=1.3)])
    tune(max_block_rows=1024, short_jobs_leave_cluster=True)
    expected = model_bytes(clone(model).fit(repeated, target))
    tune(**{"max_short_job_seconds" if on_cluster else "max_driver_ratings": 0})
    assert model_bytes(clone(model).fit(repeated, target)) == expected


@pytest.mark.parametrize("kind", [dmlx.ItemBasedRecommender, dmlx.UserBasedRecommender])
@pytest.mark.parametrize(("similarity", "target"), [("cosine", None), ("pearson", None), ("pearson", "rating")])
def test_bands_change_no_neighbour(kind, similarity, target, split, tune):
    expected = model_bytes((model := kind(5, similarity=similarity)).fit(split[0], target))
    tune(band_bytes_per_rating=engine.worker_memory() // 1000)
    assert model_bytes(model.fit(split[0], target)) == expected


def test_a_part_with_entries_outside_the_matrix_is_refused(split, spread):
    with dask.config.set({"dmlx.rows-kept-in-model": "1 MB", "dmlx.memory-for-rows": "1 GB"}):
        model = clone(MODELS[1]).fit(split[0])
    model.seen_.parts.held[0][0][0] = len(model.item_ids_)
    with pytest.raises(dmlx.DmlxError, match="damaged"):
        model.recommend(0)


def test_als_gives_the_same_bytes_in_short_graphs_and_after_an_interruption(split, tune):
    def fit():
        return dmlx.ALSRecommender(4, max_iter=5).fit(split[0], "rating")

    events, expected = [], fit()
    tune(max_als_rounds_per_step=2)
    with engine.listening(events.append):
        assert model_bytes(interrupted(fit, after=1)) == model_bytes(expected)
    points = [event for event in events if isinstance(event, engine.Point) and event.scope == ("ALSRecommender",)]
    assert_allclose([point.value for point in points][-5:], expected.loss_curve_)
    assert model_bytes(fit()) == model_bytes(expected)
