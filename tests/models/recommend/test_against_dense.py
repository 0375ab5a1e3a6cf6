"""The sparse kernels against dense NumPy."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dmlx
from dmlx import engine


def dense_ratings(density, n_users=60, n_items=40):
    """(rows, the matrix with 0 for missing, its mask). Every user and item has a rating."""
    rng = np.random.default_rng(0)
    is_rated = (rng.random((n_users, n_items)) < density) | (
        np.arange(n_users)[:, None] % n_items == np.arange(n_items)
    )
    tastes = rng.standard_normal((n_users, 2)) @ rng.standard_normal((2, n_items))
    matrix = is_rated * (8 + tastes + rng.standard_normal(is_rated.shape)).clip(0.5).astype(np.float32).astype(float)
    users, items = np.nonzero(is_rated)
    rows = pd.DataFrame({"user": users, "item": items, "rating": matrix[users, items]})
    return rows.sample(frac=1, random_state=0), matrix, is_rated


def all_pairs(shape):
    return pd.DataFrame(np.indices(shape).reshape(2, -1).T, columns=["user", "item"])


def similarities(values, is_rated, similarity, implicit, shrinkage):
    shared = is_rated.astype(float) @ is_rated.T
    if similarity == "cosine":
        raw = values @ values.T / np.outer(*[np.linalg.norm(values, axis=1)] * 2)
    elif implicit:
        raw = np.corrcoef(values)
    else:
        squares = values**2 @ is_rated.T
        raw = values @ values.T / np.sqrt(np.where(shared, squares * squares.T, 1))
    return np.maximum(raw * shared / (shared + shrinkage), 0) * (1 - np.eye(len(raw)))


def test_biases_are_the_ridge_solution():
    rows, matrix, _ = dense_ratings(0.2)
    mean, users, items = dmlx.ItemBasedRecommender(bias_regularization=7).fit(rows, "rating").baseline_
    design = np.hstack([np.eye(size)[rows[name]] for size, name in zip(matrix.shape, ("user", "item"), strict=True)])
    expected = np.linalg.solve(design.T @ design + 7 * np.eye(100), design.T @ (rows["rating"] - mean))
    assert_allclose(np.concatenate([users, items]), expected, atol=2e-3)


@pytest.mark.parametrize("density", [0.03, 0.4])
@pytest.mark.parametrize("implicit", [False, True])
@pytest.mark.parametrize("similarity", ["cosine", "pearson"])
@pytest.mark.parametrize("kind", [dmlx.UserBasedRecommender, dmlx.ItemBasedRecommender])
def test_similarities_and_predictions(kind, similarity, implicit, density):
    rows, matrix, is_rated = dense_ratings(density)
    model = kind(7, similarity=similarity, shrinkage=4, damping=0.3, implicit=implicit).fit(rows, "rating")
    mean, users, items = model.baseline_
    baseline = mean + users[:, None] + items
    values = is_rated * (matrix - baseline)
    by_user = similarities(values, is_rated, similarity, implicit, 4)
    by_item = similarities(values.T, is_rated.T, similarity, implicit, 4)
    for lists, expected in ((model.similar_users(n=99), by_user), (model.similar_items(n=99), by_item)):
        given, listed, scores, _ = lists.to_pandas().to_numpy().T
        actual = np.zeros_like(expected)
        actual[given.astype(int), listed.astype(int)] = scores
        assert_allclose(actual, expected, atol=1e-6)

    is_user_based = kind is dmlx.UserBasedRecommender
    expected, nearest = by_user if is_user_based else by_item, model.neighbors_
    kept = np.zeros_like(expected)
    kept[nearest.row_of_entries(), nearest.columns] = nearest.values
    assert_allclose(kept, expected * (kept > 0), atol=1e-6)
    assert_allclose(np.sort(kept)[:, -7:], np.sort(expected)[:, -7:], atol=1e-6)
    assert np.diff(nearest.starts).max() <= 7
    sums, weights = (kept @ side if is_user_based else side @ kept.T for side in (values, is_rated))
    predicted = sums if implicit else (baseline + sums / (weights + 0.3)).clip(*rows["rating"].agg(["min", "max"]))
    assert_allclose(model.predict(all_pairs(matrix.shape)), predicted.ravel(), atol=1e-5)


def exact_half_round(goals, weights, factors, biases, penalties):
    """Each row's factors and bias, from its normal equations."""
    design = np.column_stack([factors, np.ones(len(factors))])
    normal = np.einsum("rc,cf,cg->rfg", weights, design, design) + np.diag(penalties)
    solved = np.linalg.solve(normal, ((weights * (goals - biases)) @ design)[..., None])[..., 0]
    return solved[:, :-1], solved[:, -1]


@pytest.mark.parametrize("implicit", [False, True])
def test_a_round_of_als_solves_the_normal_equations(implicit):
    rows, matrix, is_rated = dense_ratings(0.6, n_users=150)
    options = {"regularization": 2.0, "bias_regularization": 5.0, "alpha": 0.5, "implicit": implicit, "cg_steps": 12}
    before, after = (dmlx.ALSRecommender(3, max_iter=n, **options).fit(rows, "rating") for n in (2, 3))
    spread = 1 if implicit else rows["rating"].std(ddof=0)
    goals, weights = (is_rated, 1 + 0.5 * matrix) if implicit else (matrix - rows["rating"].mean(), 1.0 * is_rated)
    penalties = [*[2.0 * spread] * 3, 5.0]
    users = exact_half_round(goals, weights, before.item_factors_, before.item_biases_, penalties)
    items = exact_half_round(goals.T, weights.T, *users, penalties)
    assert_allclose(np.column_stack([after.user_factors_, after.user_biases_]), np.column_stack(users), atol=1e-3)
    assert_allclose(np.column_stack([after.item_factors_, after.item_biases_]), np.column_stack(items), atol=1e-3)
    scores = users[0] @ items[0].T + users[1][:, None] + items[1]
    penalty = sum(np.sum(np.column_stack(side) ** 2 @ penalties) for side in (users, items))
    assert after.loss_curve_[-1] * spread**2 == pytest.approx(np.sum(weights * (goals - scores) ** 2) + penalty, 1e-4)
    expected = scores if implicit else (rows["rating"].mean() + scores).clip(*rows["rating"].agg(["min", "max"]))
    assert_allclose(after.predict(all_pairs(matrix.shape)), expected.ravel(), atol=1e-2)


@pytest.mark.parametrize("target", ["rating", None])
def test_three_steps_descend_nearly_as_far_as_exact_solutions(target):
    rows = dmlx.datasets.make_ratings(400, 200, 8000)
    quick, exact = (dmlx.ALSRecommender(cg_steps=steps).fit(rows, target).loss_curve_ for steps in (3, 40))
    assert (np.diff(quick) < 1e-5 * quick[-1]).all()
    assert quick[-1] == pytest.approx(exact[-1], 0.01)
    assert dmlx.ALSRecommender(random_state=1).fit(rows, target).loss_curve_[0] != quick[0] != exact[0]


def test_als_finds_similar_items_by_the_cosine_of_their_factors():
    model = dmlx.ALSRecommender(4, regularization=1).fit(dense_ratings(0.4)[0], "rating")
    for lists, factors in ((model.similar_items, model.item_factors_), (model.similar_users, model.user_factors_)):
        directions = factors / np.linalg.norm(factors, axis=1, keepdims=True)
        cosines = directions @ directions.T - 9 * np.eye(len(factors))
        _, listed, scores, _ = lists(n=3).to_pandas().to_numpy().T
        assert_array_equal(listed, np.argsort(-cosines)[:, :3].ravel())
        assert_allclose(scores, -np.sort(-cosines)[:, :3].ravel(), atol=1e-5)


@pytest.mark.parametrize("model", [dmlx.UserBasedRecommender(5), dmlx.ItemBasedRecommender(5), dmlx.ALSRecommender(4)])
def test_one_popular_item_and_one_active_user_need_little_memory(model):
    """Either product of this matrix with its transpose has 25 million entries."""
    many, one = np.arange(5000), np.zeros(5000, int)
    rows = pd.DataFrame({"user": np.concatenate([many, one]), "item": np.concatenate([one, many])})
    with engine.inline():
        model.fit(rows[:9]).recommend()  # compiling is not measured
        tracemalloc.start()
        n_listed, peak = len(model.fit(rows).recommend(n=1)), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert n_listed == 4999
    assert peak < 20e6
