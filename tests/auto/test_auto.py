"""The automatic models: their weights, their honesty, and their limits."""

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import dmlx
from dmlx.auto.blend import Blender, Truth
from dmlx.auto.portfolio import EFFORTS, TableShape, candidates_for
from dmlx.data.dataset import Inputs, Roles, load_roles
from dmlx.models.ensemble.out_of_fold import FoldedInputs
from tests.helpers import model_bytes

QUICK = {"effort": "fast", "cv": 2, "n_resamples": 50}


def rows_of(n_rows, seed=0):
    """A slope, which suits a linear model, and a step, which suits a tree."""
    rng = np.random.default_rng(seed)
    slope, step, noise = rng.normal(size=(3, n_rows))
    return pd.DataFrame({"slope": slope, "step": step, "y": slope + 2 * (np.abs(step) > 0.7) + noise / 2})


@pytest.mark.parametrize("has_classes", [False, True])
def test_the_weights_are_the_best_of_a_grid(has_classes):
    rows = rows_of(3000).assign(w=np.arange(3000) % 3 + 0.5)
    rows = rows.assign(y=rows["y"] > 1) if has_classes else rows
    inputs = Inputs.of(rows, "y", "w")
    models = [dmlx.LinearRegression(), dmlx.DecisionTreeRegressor(max_depth=2)]
    if has_classes:
        models = [dmlx.LogisticRegression(), dmlx.DecisionTreeClassifier(max_depth=2)]
    folded = FoldedInputs.of(inputs, dmlx.KFold(2), 0, by_class=False)
    classes = load_roles(inputs, "classes").columns[0].levels.values if has_classes else None
    blender = Blender(folded, folded.fit(models), Truth(Roles("y", classes, "w", "w", None), 1.0, 1.0))

    column = "proba_true" if has_classes else "prediction"
    results = [dmlx.cross_validate(m, rows, "y", sample_weight="w", cv=dmlx.KFold(2), n_resamples=0) for m in models]
    first, second = (result.predictions.rename(columns=str.lower)[column].to_numpy() for result in results)
    shares = np.linspace(0, 1, 201)[:, None]
    errors = np.abs(shares * first + (1 - shares) * second - rows["y"].to_numpy())
    losses = np.average(-np.log(np.maximum(1 - errors, 1e-7)) if has_classes else errors**2, axis=1, weights=rows["w"])
    assert_allclose(blender.losses, losses[[-1, 0]], rtol=1e-6)
    assert 0.1 < blender.weights()[0] == pytest.approx(shares[losses.argmin(), 0], abs=0.02)


@pytest.mark.slow
def test_the_blend_is_an_ordinary_vote_on_all_the_rows_and_its_interval_covers_new_rows():
    rows, unseen = rows_of(1500), rows_of(5000, seed=1)
    model = dmlx.AutoRegressor().fit(rows, "y")
    assert_array_equal(clone(model.best_estimator_).fit(rows, "y").predict(unseen), model.predict(unseen))
    _, low, high = model.held_out_scores_.loc["rmse"]
    assert low < dmlx.evaluate(model, unseen, "y", scoring="rmse").estimates["rmse"] < high < 0.7

    board = model.leaderboard_.set_index("candidate")
    assert board.loc["linear", "note"] == "dropped after the first fold"
    assert board.loc["poisson boosting", "note"] == "skipped: the Poisson loss needs targets of at least 0."
    assert board["weight"].sum() == pytest.approx(1, abs=0.005)


@pytest.mark.slow
def test_the_reported_rows_play_no_part_in_the_choice_but_do_in_the_final_fit():
    rows = rows_of(400).assign(when=np.arange(400)[::-1])
    changed = rows.assign(y=np.where(rows["when"] >= 340, rows["y"] + 3, rows["y"]))
    folds = dmlx.TimeSeriesSplit(2, column="when", as_feature=False)
    first, second = (dmlx.AutoRegressor(**QUICK | {"cv": folds}).fit(data, "y") for data in (rows, changed))
    assert (first.n_held_out_, first.input_columns) == (60, ["slope", "step"])
    pd.testing.assert_frame_equal(first.leaderboard_, second.leaderboard_, rtol=1e-6)
    assert first.held_out_scores_.loc["mae", "score"] < 1 < 2.5 < second.held_out_scores_.loc["mae", "score"]
    assert second.predict(rows).mean() > first.predict(rows).mean() + 0.3


@pytest.mark.slow
def test_remembering_groups_earns_no_score():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(100), 5)
    X, y = rng.normal(size=(100, 2))[groups], rng.normal(size=100)[groups]
    assert dmlx.AutoRegressor(**QUICK).fit(X, y).held_out_scores_.loc["r2", "score"] > 0.5
    assert dmlx.AutoRegressor(**QUICK).fit(X, y, groups=groups).held_out_scores_.loc["r2", "score"] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("time_limit", "n_candidates"), [(1e-6, 1), (1e6, 3)])
def test_a_fit_with_a_time_limit_can_be_repeated_without_one(time_limit, n_candidates):
    rows = rows_of(200)
    limited = dmlx.AutoRegressor(time_limit=time_limit, **QUICK).fit(rows, "y")
    repeated = dmlx.AutoRegressor(max_candidates=limited.n_candidates_, **QUICK).fit(rows, "y")
    assert (limited.leaderboard_["note"] == "not tried").sum() == 3 - n_candidates
    assert limited.n_candidates_ == n_candidates
    assert model_bytes(limited.best_estimator_) == model_bytes(repeated.best_estimator_)


@pytest.mark.slow
def test_a_class_of_one_row_keeps_its_probability():
    rows = rows_of(150)
    labels = np.where(rows.index == 3, "rare", np.where(rows.pop("y") > 1, "high", "low"))
    model = dmlx.AutoClassifier("fast", n_resamples=0).fit(rows, labels)
    assert not model.leaderboard_["note"].str.startswith("skipped").any()
    assert model.predict_proba(rows)[3, 2] > 0


@pytest.mark.slow
def test_a_candidate_that_refuses_the_table_is_skipped_and_says_why():
    rows = rows_of(200)
    board = dmlx.AutoRegressor(**QUICK).fit(rows.assign(slope=rows["slope"] * 1e200), "y").leaderboard_
    assert board.set_index("candidate").loc["linear", "note"].startswith("skipped: Column 'slope'")
    wide = candidates_for(TableShape(60, 5001, 0), "fast", {})
    assert [candidate.refusal is None for candidate in wide] == [True, True, False]


@pytest.mark.slow
def test_too_little_memory_is_an_error_and_no_other_model():
    with dask.config.set({"dmlx.max-model-size": "1 kB"}), pytest.raises(dmlx.DmlxError, match="trees would take"):
        dmlx.AutoRegressor(**QUICK).fit(rows_of(200), "y")


@pytest.mark.parametrize("shape", [TableShape(50, 1, 0), TableShape(10**8, 3000, 2), TableShape(5000, 20, 30)])
def test_more_effort_only_adds_candidates(shape):
    fast, default, best = (candidates_for(shape, effort, {"random_state": 1}) for effort in EFFORTS)
    assert {c.name for c in fast} < {c.name for c in default} < {c.name for c in best}
    for candidate in best:
        candidate.model.check_params()


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        (dmlx.AutoRegressor(), {"y": np.arange(9.0)}, "needs 10 rows"),
        (dmlx.AutoRegressor(), {"y": np.arange(20.0), "groups": np.arange(20) % 2}, "needs 3 groups"),
        (dmlx.AutoClassifier(), {"y": np.arange(20) < 2}, "that have 3 rows"),
        (dmlx.AutoClassifier(scoring="rmse"), {"y": np.arange(20) < 9}, "rmse"),
        (dmlx.AutoRegressor(text_features=["nope"]), {"y": np.arange(20.0)}, "text_features names 'nope'"),
    ],
)
def test_mistakes_are_named(model, arguments, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        model.fit(arguments["y"][:, None] * 1.0, **arguments)


@pytest.mark.slow
def test_scores_from_one_group_have_no_intervals():
    rows = rows_of(90).assign(group=np.arange(90) % 3)
    scores = dmlx.AutoRegressor(**QUICK, max_candidates=1).fit(rows, "y", groups="group").held_out_scores_
    assert scores["score"].notna().all()
    assert scores[["low", "high"]].isna().all(axis=None)


@pytest.mark.slow
def test_free_text_is_reported_as_text():
    rows = rows_of(100)
    rows["note"] = np.where(rows["y"] > 1, "a very high value", "a rather low value")
    model = dmlx.AutoRegressor(**QUICK, max_candidates=1, text_features=["note"]).fit(rows, "y")
    assert model.feature_kinds_.to_dict() == {"slope": "ordered", "step": "ordered", "note": "text"}
