"""The defaults against the baselines, large amounts, candidate items, coverage and the user's column names."""

import numpy as np
import pandas as pd
import pytest

import dmlx

MODELS = [dmlx.ALSRecommender, dmlx.ItemBasedRecommender, dmlx.UserBasedRecommender]


def ratings(taste, n_rows=8000):
    """Popular items are picked more often. `taste` scales the part of a rating that biases cannot explain."""
    rng = np.random.default_rng(0)
    users, items = rng.integers(0, 200, n_rows), (150 * rng.random(n_rows) ** 2.5).astype(int)
    values = np.sin(users) + np.cos(items) + taste * np.sin(3 * users) * np.sin(5 * items) + rng.normal(size=n_rows)
    rows = pd.DataFrame({"user": users, "item": items, "rating": values}).drop_duplicates(["user", "item"])
    return rows[rows.index % 5 > 0], rows[rows.index % 5 == 0]


def scores(model, test, target, *metrics):
    return dmlx.evaluate(model, test, target, scoring=list(metrics), n_resamples=0).summary["score"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_ratings_are_no_worse_than_the_biases_on_noise_and_better_with_tastes(kind):
    for taste, most in ((0, 1.001), (3, 0.9)):
        train, test = ratings(taste)
        model, biases = scores(kind().fit(train, "rating"), test, "rating", "rmse")
        assert model <= most * biases


@pytest.mark.slow
def test_als_lists_by_interest_where_ratings_make_poor_lists(tmp_path):
    train, test = ratings(1)
    model = dmlx.ALSRecommender().fit(train, "rating")
    by_rating = dmlx.ALSRecommender(rank_by="rating").fit(train, "rating")
    assert (model.rank_by_, by_rating.rank_by_) == ("interest", "rating")
    assert scores(model, test, "rating", "ndcg@10").iloc[0] > 1.5 * scores(by_rating, test, "rating", "ndcg@10").iloc[0]
    np.testing.assert_array_equal(model.predict(test), by_rating.predict(test))
    dmlx.save(model, tmp_path / "als.dmlx")
    assert dmlx.load(tmp_path / "als.dmlx").recommend([1, -5]).to_arrow() == model.recommend([1, -5]).to_arrow()


@pytest.mark.parametrize("kind", MODELS)
def test_the_unit_of_large_amounts_does_not_matter(kind):
    train, test = ratings(0, 1500)
    plays = train.assign(rating=np.exp(2 * train["rating"]))
    few, many = (kind(implicit=True).fit(plays.assign(rating=plays["rating"] * unit), "rating") for unit in (1, 2**14))
    np.testing.assert_allclose(few.predict(test), many.predict(test), atol=1e-3)


@pytest.mark.parametrize("kind", MODELS)
def test_candidates_coverage_and_names(kind):
    train, test = (rows.rename(columns={"user": "score", "item": "film"}) for rows in ratings(0, 1500))
    model = kind(user="score", item="film").fit(train)
    everything = model.recommend([3, -1], 150).to_pandas()
    allowed = model.recommend([3, -1], 2, items=[140, 7, 60, 61, -9]).to_pandas()
    expected = everything[everything["film"].isin([140, 7, 60, 61])].groupby("score").head(2)
    assert allowed.columns.tolist() == ["score", "film", "_score", "rank"]
    assert allowed["film"].tolist() == expected["film"].tolist()
    assert not len(model.recommend([3, -1], items=[]))
    assert model.similar_items(7).columns[:2] == ["film", "similar_film"]
    with pytest.raises(dmlx.DmlxError, match="knows none of the items"):
        model.recommend(3, items=[-9])
    listed = model.recommend(test["score"].unique(), 3).to_pandas()["film"].nunique()
    assert scores(model, test, None, "coverage@3", "ndcg@5")["coverage@3"] == pytest.approx(
        listed / len(model.item_ids_)
    )
