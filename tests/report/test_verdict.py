import numpy as np
import pandas as pd
import pytest

import dmlx
from dmlx.evaluation.scorer import Assessment, Resampling, Scorer
from dmlx.evaluation.scoring import Scores
from dmlx.metrics.measure import MetricValue, ScoringTask
from dmlx.report.verdict import Standing, Verdict
from tests.helpers import mixed_table


def scores(noise=0.0, seed=0, n_resamples=400, **values):
    """One fold. All models share a large error, as they do on the same rows, and each has `noise` of its own."""
    shared, own = (np.random.default_rng(key).standard_normal((n_resamples, 1)) for key in (99, seed))
    resampled = np.array(list(values.values())) + shared + noise * own
    named, greater = (
        [MetricValue(name, None, value) for name, value in values.items()],
        [name == "r2" for name in values],
    )
    assessment = Assessment(named, greater, resampled, np.full(len(values), np.nan), {})
    return Scores(Scorer(ScoringTask(tuple(values)), Resampling(n_resamples)), [assessment], 1, False)


@pytest.mark.parametrize(("metric", "winner", "way"), [("r2", "a", "higher"), ("rmse", "b", "lower")])
def test_a_paired_lead_wins_though_the_models_own_intervals_overlap(metric, winner, way):
    standing = Standing({"a": scores(0.01, 1, **{metric: 0.6}), "b": scores(0.01, 2, **{metric: 0.5})})
    (lead,) = standing.leads
    assert (standing.winner, lead.resamples_ahead) == (winner, 400)
    assert (lead.low, lead.margin, lead.high) == pytest.approx((0.1 - 0.028, 0.1, 0.1 + 0.028), abs=0.005)
    assert standing.answer().headline == f"{winner} wins, 0.1000 ahead of {lead.over} in {metric}."
    assert f"{way} is better" in standing.answer().text


def test_a_winner_must_beat_every_rival_and_not_just_the_runner_up():
    standing = Standing({"noisy": scores(1, 1, r2=0.4), "steady": scores(r2=0.5), "best": scores(r2=0.6)})
    assert [(lead.over, lead.is_clear) for lead in standing.leads] == [("steady", True), ("noisy", False)]
    assert (standing.leader, standing.winner) == ("best", None)
    text = standing.answer().text
    assert text.startswith("No clear winner.") and "over noisy may be chance" in text and "beats steady" in text


@pytest.mark.parametrize(
    ("first", "second", "n_resamples", "words"),
    [
        (0.5, 0.5, 400, "lead of 0.0000 over b may be chance"),
        (0.6, 0.5, 0, "0 resamples cannot tell"),
        (0.6, 0.5, 38, "n_resamples of 39 or more"),
        (np.nan, 0.5, 400, "The score of a is undefined"),
        (np.nan, np.nan, 400, "No answer: r2 is undefined"),
    ],
)
def test_no_winner_without_evidence(first, second, n_resamples, words):
    standing = Standing({name: scores(n_resamples=n_resamples, r2=r2) for name, r2 in (("a", first), ("b", second))})
    assert standing.as_data()["winner"] is None
    assert words in standing.answer().text and "wins" not in standing.answer().text


def test_a_metric_that_the_winner_loses_is_named():
    standing = Standing({"a": scores(rmse=1.0, mae=0.9), "b": scores(rmse=2.0, mae=0.8)})
    assert standing.winner == "a"
    assert standing.answer().details[-1] == "b is clearly better than a in mae."


def test_a_baseline_that_is_not_beaten_is_named():
    standing = Standing({"a": scores(**{"rmse": 1.0, "rmse (biases)": 1.1, "mae": 0.9, "mae (biases)": 0.8})})
    assert standing.answer().details[-1] == "a does not clearly beat the simple baseline in mae (biases)."


def test_inertia_ranks_only_if_nothing_else_can():
    assert Standing({"few": scores(inertia=9.0, r2=0.6), "many": scores(inertia=3.0, r2=0.4)}).winner == "few"
    assert "more clusters" in Standing({"few": scores(inertia=9.0), "many": scores(inertia=3.0)}).answer().text


def test_lone_models_have_a_score_and_no_winner():
    verdict = Verdict([Standing({"a": scores(r2=0.5)}), Standing({"b": scores(rmse=2.0)})], {})
    assert [standing["winner"] for standing in verdict.as_data()["standings"]] == [None, None]
    first, second = verdict.sentence.splitlines()
    assert first.startswith("a scores 0.5000 in r2 (higher is better). Its 95 % interval runs from")
    assert second.endswith("no winner is named across kinds.")


def test_the_lead_is_the_comparisons_difference():
    models = {depth: dmlx.DecisionTreeRegressor(max_depth=int(depth)) for depth in "14"}
    compared = dmlx.compare(models, mixed_table(600).select(["size", "age", "amount"]), "amount", cv=3, scoring="rmse")
    (lead,), row = Standing(compared.results).leads, compared.summary.iloc[0]
    assert (lead.margin, lead.low, lead.high) == pytest.approx(tuple(row[["difference", "low", "high"]]))
    assert (Standing(compared.results).winner, lead.folds_ahead) == (row["better"], 3) == ("4", 3)


def test_bootstraps_are_the_answer_of_a_run_without_scores():
    rows = pd.DataFrame({"x": [1.0, 2, 3, 11, 12, 13], "shop": list("aaabbb")})
    found = {name: dmlx.bootstrap(rows, dmlx.stats.mean("x"), by=by) for name, by in (("all", None), ("each", "shop"))}
    whole, each = Verdict([], {name: (result.summary, 0.95) for name, result in found.items()}).answers
    assert (whole.headline, each.headline) == ("all is 7.0000.", "each: 2 estimates, from 2.0000 to 12.00.")
    assert each.details[1].startswith("The highest is for b, whose 95 % interval")
    assert Verdict([], {}).sentence.startswith("No model has a score.")
