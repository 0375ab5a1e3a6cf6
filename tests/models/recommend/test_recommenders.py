"""What all three recommenders do."""

import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import dmlx
from dmlx import engine
from dmlx.data.dataset import Inputs
from tests.helpers import every_fifth, model_bytes

MODELS = [dmlx.UserBasedRecommender(), dmlx.ItemBasedRecommender(), dmlx.ALSRecommender()]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
each_feedback = pytest.mark.parametrize("target", ["rating", None])


@pytest.fixture(scope="module")
def small():
    return dmlx.datasets.make_ratings(300, 120, 3500).to_pandas()


def scores_of(model, rows, target, metrics):
    actual = model.unit_scores(Inputs.of(rows, target), metrics)
    sums = actual.table.to_pandas().sum()
    return {m.name: (sums[m.numerator] / sums[m.denominator]) ** (0.5 if m.root else 1) for m in actual.metrics}, actual


@pytest.mark.slow
@each_model
def test_on_generated_data_it_beats_the_baselines(model):
    train, test = every_fifth(dmlx.datasets.ratings().to_pandas())
    errors, _ = scores_of(clone(model).fit(train, "rating"), test, "rating", ["rmse"])
    assert errors["rmse"] < 0.92 * errors["rmse (biases)"]
    ranking, _ = scores_of(clone(model).fit(train), test, None, ["ndcg@10"])
    assert ranking["ndcg@10"] > 1.1 * ranking["ndcg@10 (popularity)"]


@pytest.mark.parametrize(("model", "most"), list(zip(MODELS, [1.61, 1.635, 1.58], strict=True)))
def test_movietweetings(model, most, reference_data):
    train, test = every_fifth(pd.read_parquet(reference_data / "movietweetings" / "ratings.parquet"))
    model = clone(model).set_params(user="user_id", item="movie_id").fit(train, "rating")
    assert np.sqrt(np.mean((model.predict(test) - test["rating"]) ** 2)) <= most


@each_model
@each_feedback
def test_lists_hold_the_best_unseen_items(model, target, small):
    model = clone(model).fit(small, target)
    model.rating_range_ = (-np.inf, np.inf)  # lists rank by scores that are not clipped
    pairs = pd.MultiIndex.from_product([model.user_ids_, model.item_ids_], names=["user", "item"]).to_frame(index=False)
    pairs = pairs.assign(score=model.predict(pairs), count=pairs["item"].map(small["item"].value_counts()))
    ranked = pairs.sort_values(["user", "score", "count"], ascending=[True, False, False], kind="stable")
    is_seen = ranked.set_index(["user", "item"]).index.isin(small.set_index(["user", "item"]).index)
    for exclude_seen, allowed in ((True, ranked[~is_seen]), (False, ranked)):
        expected = allowed.groupby("user").head(4)
        actual = model.recommend(n=4, exclude_seen=exclude_seen).to_pandas()
        assert_array_equal(actual[["user", "item", "score"]], expected[["user", "item", "score"]])
        assert actual["rank"].tolist() == [1, 2, 3, 4] * len(model.user_ids_)


@each_model
@pytest.mark.parametrize("on_cluster", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_lists_for_all_users(model, small, on_cluster, request):
    if on_cluster:
        request.getfixturevalue("cluster")
    model = clone(model).fit(small, "rating")
    everyone = model.recommend(n=1000).to_pandas()
    assert len(everyone) == len(model.user_ids_) * len(model.item_ids_) - len(small)
    some = everyone[everyone["user"].isin([3, 7])].reset_index(drop=True)
    for users in ([3, 7], np.array([3, 7], np.int8), pd.DataFrame({"user": [3, 7, 3]})):
        assert_array_equal(model.recommend(users, 1000).to_pandas(), some)
    assert model.recommend(3, 2).to_pandas().equals(some[:2])
    assert len(model.recommend([])) == 0
    assert len(model.similar_users(n=2)) > len(model.user_ids_)


@each_model
def test_unknown_ids_get_the_fallback(model, small):
    pairs = pd.DataFrame({"user": [-5, 0, 10**12], "item": [0, 999, -1]})
    rated, counts = clone(model).fit(small, "rating"), small["item"].value_counts().sort_index()
    mean, users, items = rated.baseline_
    assert_allclose(rated.predict(pairs), [mean + items[0], mean + users[0], small["rating"].mean()])
    assert rated.recommend(-5, 1).to_pandas()["item"].item() == rated.item_ids_[items.argmax()]
    events = clone(model).fit(small)
    assert_allclose(events.predict(pairs), [counts[0] / small["user"].nunique(), 0, 0])
    popular = counts.sort_values(ascending=False, kind="stable").index[:3].tolist()
    assert events.recommend(-5, 3).to_pandas()["item"].tolist() == popular
    assert events.similar_items(999, 3).to_pandas()[["similar_item", "score"]].values.tolist() == [
        [i, 0] for i in popular
    ]


@pytest.mark.parametrize(
    "as_id",
    [
        lambda n: pa.array([f"é{i:03}" for i in n]),
        lambda n: pa.array([b"\xff" + int(i).to_bytes(2) for i in n]),
        lambda n: pa.array([uuid.UUID(int=int(i)).bytes for i in n], pa.uuid()),
        lambda n: pa.array(n.astype(np.uint64) + 2**63),
        lambda n: pa.array((n - 150) * 2**55 + 1),
        lambda n: pa.array(n / 4),
        lambda n: pa.array([Decimal(int(i)) / 10 for i in n], pa.decimal128(9, 1)),
        lambda n: pa.array(n, pa.timestamp("ns", "Europe/Oslo")),
    ],
)
def test_ids_of_any_type(as_id, small, tmp_path):
    rows = pa.table({"u": as_id(small["user"].values), "i": as_id(small["item"].values), "r": small["rating"]})
    dmlx.save(dmlx.ItemBasedRecommender(user="u", item="i").fit(rows, "r"), tmp_path / "model.dmlx")
    model, plain = dmlx.load(tmp_path / "model.dmlx"), dmlx.ItemBasedRecommender().fit(small, "rating")
    assert_array_equal(model.predict(rows), plain.predict(small))
    expected = as_id(plain.recommend().to_pandas()["item"].values)
    as_read = dmlx.as_table({"item": expected}).to_arrow()["item"].combine_chunks()
    assert model.recommend().to_arrow()["i"].combine_chunks().equals(as_read)
    assert scores_of(model, rows, "r", ["mae"])[0] == pytest.approx(scores_of(plain, small, "rating", ["mae"])[0])


def test_a_uuid_is_the_same_id_as_its_bytes(small):
    ids = pa.array([uuid.UUID(int=int(user)).bytes for user in small["user"]], pa.uuid())
    forms = [pa.table(small).set_column(0, "user", column) for column in (ids, ids.storage)]
    expected = dmlx.ItemBasedRecommender().fit(small, "rating").predict(small)
    for fitted, given in (forms, forms[::-1]):
        assert_array_equal(dmlx.ItemBasedRecommender().fit(fitted, "rating").predict(given), expected)


@each_model
def test_lists_that_are_computed_again_ignore_a_later_fit(model, small):
    fitted = clone(model).fit(small, "rating")
    lists = fitted.recommend(list(range(2000)), 2)
    expected = lists.to_arrow()
    fitted.fit(small[::2])
    engine.release(getattr(lists.plan.source, "_parts", []))
    assert lists.to_arrow().equals(expected)


def test_absurd_sizes_are_refused(small):
    for model in (
        dmlx.ALSRecommender(max_iter=10**9),
        dmlx.ALSRecommender(cg_steps=10**9),
        dmlx.UserBasedRecommender(n_neighbors=10**9),
    ):
        with pytest.raises(dmlx.DmlxError, match="must be a whole number from 1 to"):
            model.fit(small, "rating")
    with pytest.raises(dmlx.DmlxError, match="n must be"):
        dmlx.ItemBasedRecommender().fit(small, "rating").recommend(n=10**9)


@each_model
def test_repeated_ratings_are_averaged_and_events_added(model, small):
    twice = pd.concat([small.assign(rating=small["rating"] + step) for step in (-0.5, 0.5)])
    assert model_bytes(clone(model).fit(twice, "rating")) == model_bytes(clone(model).fit(small, "rating"))
    amounts = pd.concat([small.assign(rating=2), pd.DataFrame({"user": [999], "item": [999], "rating": [0]})])
    from_amounts, from_events = clone(model).set_params(implicit=True).fit(amounts, "rating"), clone(model).fit(twice)
    assert from_amounts.recommend().to_arrow().equals(from_events.recommend().to_arrow())


@each_model
@each_feedback
@pytest.mark.parametrize("n_users", [1, 3])
def test_tiny_tables_of_equal_ratings(model, target, n_users):
    rows = pd.DataFrame({"user": range(n_users), "item": 5, "rating": 4.0})
    model = clone(model).fit(rows, target)
    assert np.isfinite(model.predict(rows)).all()
    assert len(model.recommend()) == len(model.similar_items()) == 0


@pytest.mark.parametrize("min_relevant", [None, 3.5])
def test_scores_equal_a_naive_count(min_relevant, small):
    train, test = every_fifth(small)
    strangers = pd.DataFrame({"user": [900, 900, 1, 1], "item": [3, 800, 800, 801], "rating": 4.0})
    test = pd.concat([test, strangers, test[:9], train[:9]])
    model = dmlx.ItemBasedRecommender(min_relevant=min_relevant).fit(train, "rating")
    actual, units = scores_of(model, test, "rating", ["rmse", "mae", "precision@5", "recall@5", "ndcg@5"])
    misses, per_user = np.abs(model.predict(test) - test["rating"]), {"": [], " (popularity)": []}
    popular = train["item"].value_counts().sort_index().sort_values(ascending=False, kind="stable").index
    lists, discounts = model.recommend(test, 5).to_pandas().groupby("user")["item"], 1 / np.log2(np.arange(2, 7))
    for user, rows in test[test["rating"] >= (min_relevant or 0)].groupby("user"):
        seen = set(train["item"][train["user"] == user])
        if relevant := set(rows["item"]) - seen:
            for scores, listed in zip(per_user.values(), [lists.get_group(user), popular.drop(seen)[:5]], strict=True):
                hits = listed.isin(relevant)
                scores.append(
                    [hits.mean(), hits.sum() / len(relevant), hits @ discounts / discounts[: len(relevant)].sum()]
                )
    assert (actual["rmse"], actual["mae"]) == pytest.approx((np.sqrt(np.mean(misses**2)), misses.mean()))
    for suffix, scores in per_user.items():
        assert_allclose(
            [actual[f"{name}@5{suffix}"] for name in ("precision", "recall", "ndcg")], np.mean(scores, axis=0)
        )
    new_user, new_item = (~test[name].isin(train[name]) for name in ("user", "item"))
    assert len(units.table) == test["user"].nunique()
    assert units.counts == {
        "unknown users": test["user"][new_user].nunique(),
        "unknown items": test["item"][new_item].nunique(),
        "rows with an unknown user or item": (new_user | new_item).sum(),
    }


def test_bad_input_is_named(small):
    model, events = dmlx.ALSRecommender(max_iter=1), dmlx.ItemBasedRecommender().fit(small)
    gap = small.astype({"user": "Int64"})
    gap.loc[3, "user"] = None
    for call, words in [
        (lambda: model.fit(gap, "rating"), "user column 'user' is missing .* in row 3"),
        (lambda: model.fit(small.assign(item=np.nan)), "item column 'item' is missing"),
        (lambda: model.fit(small.assign(rating=np.nan), "rating"), "'rating' is missing"),
        (lambda: model.fit(small.assign(rating="good"), "rating"), "must hold numbers"),
        (lambda: model.fit(small.assign(rating=1e40), "rating"), "ratings no larger than"),
        (lambda: model.fit(small.assign(item=[["a"]] * len(small))), "Ids are numbers"),
        (lambda: model.fit(small[:0]), "no rows"),
        (lambda: model.fit(small.rename(columns={"user": "user_id"})), "user=. Did you mean 'user_id'"),
        (lambda: model.fit_inputs(Inputs.of(small, sample_weight="rating")), "no sample weights"),
        (lambda: dmlx.ALSRecommender(item="user").fit(small), "both name"),
        (lambda: dmlx.ALSRecommender(min_relevant=4).fit(small), "min_relevant needs"),
        (lambda: dmlx.ALSRecommender(implicit=True).fit(small.assign(rating=-1), "rating"), "amounts from 0"),
        (lambda: dmlx.ALSRecommender(implicit=True).fit(small.assign(rating=0), "rating"), "is zero"),
        (lambda: events.predict(gap), "'user' is missing"),
        (lambda: events.recommend(["7"]), "user ids were int64"),
        (lambda: events.recommend([7, None]), "is missing"),
        (lambda: events.recommend(7, n=0), "n must be"),
        (lambda: events.check_metrics(["ndgc@10"]), "Did you mean 'ndcg@10'"),
        (lambda: scores_of(events, small, "rating", ["rmse"]), "rmse needs explicit ratings"),
    ]:
        with pytest.raises(dmlx.DmlxError, match=words):
            call()


def test_a_model_that_no_worker_could_hold_is_refused():
    rows = pd.DataFrame({"user": 0, "item": np.arange(300_000)})
    with pytest.raises(dmlx.DmlxError, match=r"300,000 items: 2880.0 GB in each worker.* larger workers"):
        dmlx.ItemBasedRecommender(10**6).fit(rows)


@each_model
def test_a_file_with_entries_outside_the_matrix_is_refused(model, small, tmp_path):
    model = clone(model).fit(small, "rating")
    model.seen_.columns[-1] = len(model.item_ids_)
    dmlx.save(model, tmp_path / "model.dmlx")
    with pytest.raises(dmlx.DmlxError, match="damaged"):
        dmlx.load(tmp_path / "model.dmlx")
