"""The rankers' derivatives against their definitions, and the fitted rankers against peers and published figures."""

from functools import partial
from itertools import combinations

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from lightgbm import LGBMRanker
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import approx_fprime
from scipy.special import expit, rel_entr, softmax
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

import dmlx
from dmlx import engine
from dmlx.data.dataset import Inputs
from dmlx.data.encoding import Terms
from dmlx.metrics.ranking import inverted_pairs, ndcg_score
from dmlx.models.rank.networks import EncodedQueries, NetworkObjective, NetworkParams
from dmlx.models.rank.queries import Queries, lambdarank_derivatives, listnet_derivatives, ranknet_derivatives
from dmlx.optimize.losses import BlockDerivatives, BlockScores, BlockTargets
from tests.helpers import interrupted, model_bytes, write_parts
from tests.models.rank.tables import ranking_table

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ROLES = {"y": "relevance", "groups": "query"}
RANKERS = [
    dmlx.PointwiseRanker(dmlx.LinearRegression()),
    dmlx.RankNet(),
    dmlx.RankNet(hidden_units=4, max_iter=30),
    dmlx.LambdaRank(max_iter=25),
    dmlx.ListNet(),
    dmlx.LambdaMART(20, learning_rate=0.3, max_depth=3),
]
for_rankers = pytest.mark.parametrize("ranker", RANKERS, ids=repr)


def one_query(n_rows=9):
    rng = np.random.default_rng(0)
    return Queries(rng.integers(0, 4, n_rows).astype(float), np.array([0, n_rows]), np.ones(1)), rng.normal(size=n_rows)


def assert_pair_derivatives(derivatives, scores, labels, weights):
    """`weights` maps each pair to its weight."""
    loss, gradients = 0, np.zeros(len(scores))
    for pair, weight in weights.items():
        pair = sorted(pair, key=lambda row: -labels[row])
        wrong = expit(scores[pair[1]] - scores[pair[0]])
        loss -= weight * np.log(1 - wrong)
        gradients[pair] += weight * wrong * np.array([-1, 1])
    assert_allclose(np.concatenate(derivatives), [loss, *gradients], atol=1e-12)


@pytest.mark.parametrize("truncation", [2, 30])
def test_ranknet_pairs_each_row_with_the_next_few(truncation):
    queries, scores = one_query()
    labels = queries.labels
    pairs = [(a, b) for a, b in combinations(range(9), 2) if labels[a] != labels[b] and b - a <= truncation]
    assert_pair_derivatives(
        ranknet_derivatives(queries, scores, truncation), scores, labels, dict.fromkeys(pairs, 1 / len(pairs))
    )


@pytest.mark.parametrize("truncation", [2, 30])
def test_lambdas_weigh_a_pair_by_the_change_in_ndcg(truncation):
    queries, scores = one_query()
    labels, ranked = queries.labels, np.argsort(-scores)

    def dcg(order):
        return (2 ** labels[order] - 1) @ (1 / np.log2(np.arange(len(order)) + 2))

    weights, ideal = {}, dcg(np.argsort(-labels)[:truncation])
    for upper, lower in (pair for pair in combinations(range(9), 2) if pair[0] < truncation):
        swapped = ranked.copy()
        swapped[[upper, lower]] = ranked[[lower, upper]]
        weights[ranked[upper], ranked[lower]] = abs(dcg(swapped) - dcg(ranked)) / ideal
    assert_pair_derivatives(lambdarank_derivatives(queries, scores, scores, truncation), scores, labels, weights)


def test_listnet_is_the_divergence_between_two_softmaxes():
    queries, scores = one_query()
    assert_allclose(
        listnet_derivatives(queries, scores).losses, rel_entr(softmax(queries.labels), softmax(scores)).sum()
    )


@pytest.mark.parametrize("derivatives", [ranknet_derivatives, lambdarank_derivatives, listnet_derivatives])
@pytest.mark.parametrize("shape", [(1, 6), (3, 7)], ids=["linear", "hidden"])
def test_gradients_equal_finite_differences(derivatives, shape):
    rng = np.random.default_rng(0)
    terms = Terms(rng.normal(size=(20, 2)), rng.choice([-1, 2, 3, 4], (20, 1)).astype(np.int32))
    queries = Queries(rng.integers(0, 3, 20).astype(float), np.array([0, 1, 8, 20]), rng.random(3))
    weights = rng.normal(size=shape)
    ranked_by = weights if derivatives is lambdarank_derivatives else None
    if derivatives is not listnet_derivatives:
        derivatives = partial(derivatives, truncation=30)
    params = NetworkParams(derivatives, has_hidden=shape[0] > 1, alpha=0.5, max_iter=1, tol=0)
    objective = NetworkObjective(engine.Blocks.of([EncodedQueries(terms, queries)]), params)
    expected = approx_fprime(weights.ravel(), lambda flat: objective(flat.reshape(shape), ranked_by)[0])
    assert_allclose(objective(weights, ranked_by)[1].ravel(), expected, atol=1e-6)


def test_ranknet_on_pairs_is_logistic_regression_on_their_differences():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    first_wins = (X[::2] - X[1::2]) @ [1, -2, 0] + rng.logistic(size=200) > 0
    labels = np.column_stack([first_wins, ~first_wins]).ravel()
    ours = dmlx.RankNet(alpha=4, tol=1e-12).fit(X, labels, groups=np.arange(400) // 2)
    theirs = LogisticRegression(C=1 / 4, fit_intercept=False, tol=1e-10).fit(X[::2] - X[1::2], first_wins)
    assert ours.converged_
    assert_allclose(ours.predict(X), theirs.decision_function(X), atol=1e-4)


@for_rankers
def test_it_learns_the_order_and_predicts_in_row_order(ranker):
    model, unseen = clone(ranker).fit(ranking_table(3000).sort_by("relevance"), **ROLES), ranking_table(2000, 1)
    scores = model.predict(unseen)
    assert inverted_pairs(unseen["relevance"], scores, groups=unseen["query"], normalize=True) < 0.12
    assert model.score(unseen, **ROLES) == ndcg_score(unseen["relevance"], scores, groups=unseen["query"], k=10)
    assert_array_equal(model.predict(unseen.take([7, 3])), scores[[7, 3]])
    assert_array_equal(dmlx.predict(model, unseen, keep="query").to_arrow()["prediction"], scores)


@pytest.mark.parametrize("kind", [dmlx.RankNet, dmlx.LambdaRank, dmlx.ListNet])
def test_a_hidden_layer_learns_what_a_line_cannot(kind):
    X = np.random.default_rng(0).uniform(-2, 2, (1000, 1))
    labels, groups = (np.abs(X[:, 0]) < 0.7) * 2, np.arange(1000) // 10
    line, curve = (kind(hidden_units=units, alpha=0.01).fit(X, labels, groups=groups) for units in (0, 4))
    assert line.score(X, labels, groups=groups) < 0.8 and curve.score(X, labels, groups=groups) > 0.97


@pytest.mark.parametrize(
    "change",
    [{"alpha": 30}, {"tol": 0.1}, {"max_iter": 2}, {"truncation": 2}, {"categorical_features": ["age"]}],
    ids=str,
)
@pytest.mark.parametrize("kind", [dmlx.RankNet, dmlx.LambdaRank])
def test_parameters_have_an_effect(kind, change):
    rows = ranking_table(500)
    usual, changed = (kind(**{"max_iter": 15} | options).fit(rows, **ROLES) for options in ({}, change))
    assert not np.allclose(usual.predict(rows), changed.predict(rows))
    assert len(changed.history_) == changed.n_iter_ <= changed.max_iter


@pytest.mark.parametrize("ranker", [dmlx.ListNet(tol=1e-12), dmlx.RankNet(tol=1e-12, truncation=99)], ids=repr)
def test_a_whole_weight_repeats_the_query(ranker):
    frame = ranking_table(600).to_pandas()
    frame["w"] = frame["query"] % 3
    repeated = pd.concat([frame[frame.w > 0], frame[frame.w > 1].assign(query=frame["query"] + 1000)]).drop(columns="w")
    weighted = clone(ranker).fit(frame, sample_weight="w", **ROLES)
    assert_allclose(weighted.predict(frame), clone(ranker).fit(repeated, **ROLES).predict(frame), atol=1e-3)


@pytest.mark.parametrize("truncation", [2, 30])
def test_lambdamarts_gradients_are_those_of_its_normalised_pairs(truncation):
    (labels, starts, _), scores = one_query()
    ranks = np.argsort(np.argsort(-scores))
    discounts = 1 / np.log2(np.arange(len(scores)) + 2)
    gains = (2**labels - 1) / (np.sort(2**labels - 1)[::-1] * discounts)[:truncation].sum()
    gaps = scores[:, None] - scores
    is_pair = (labels[:, None] > labels) & (np.minimum(ranks[:, None], ranks) < truncation)
    changes = is_pair * (gains[:, None] - gains) * np.abs(discounts[ranks][:, None] - discounts[ranks])
    pulls = changes / (0.01 + np.abs(gaps)) / (1 + np.exp(gaps))
    pulls *= np.log2(1 + 2 * pulls.sum()) / (2 * pulls.sum())
    curvatures = pulls / (1 + np.exp(-gaps))

    block = BlockTargets(0, gains, np.ones(len(gains)), False, starts, np.ones(1))
    out = BlockDerivatives(*np.empty((2, len(gains))))
    dmlx.LambdaMART(truncation=truncation)._loss.fill_derivatives(block, BlockScores(scores[None], np.empty(0)), 0, out)
    assert_allclose(out, [pulls.sum(0) - pulls.sum(1), curvatures.sum(0) + curvatures.sum(1)], atol=1e-14)


def test_lambdamart_follows_the_heavier_queries():
    x, queries = np.random.default_rng(0).random((800, 1)), np.arange(800) // 10
    labels = (x[:, 0] > 0.5) == queries % 2
    for favoured in (0, 1):
        model = dmlx.LambdaMART(3, max_depth=1).fit(x, labels, np.where(queries % 2 == favoured, 9, 1), groups=queries)
        assert model.predict([[0.1], [0.9]]).argmax() == favoured


@pytest.mark.parametrize(
    "ranker", [dmlx.RankNet(max_iter=2), dmlx.ListNet(max_iter=2), dmlx.LambdaMART(3, truncation=10)], ids=repr
)
def test_a_long_sorted_query_is_truncated_and_still_teaches(ranker):
    x = np.sort(np.random.default_rng(0).random(100_000))[:, None]
    with dask.config.set({"dmlx.plan": "spread"}):  # which leaves one shard empty
        model = clone(ranker).fit(x, x[:, 0] > 0.9, groups=np.zeros(len(x)))
    assert model.predict([[0.2], [0.97]]).argmax() == 1


@pytest.mark.slow
def test_lambdamart_is_the_same_on_every_plan_and_stops_early(cluster, tmp_path):
    rows, model = ranking_table(80_000), dmlx.LambdaMART(40, learning_rate=1, max_depth=2, n_iter_no_change=1, tol=0.05)
    with dask.config.set({"dmlx.plan": "spread"}):
        spread = clone(model).fit(write_parts(rows, tmp_path / "rows", 7), **ROLES)
    with dask.config.set(scheduler="synchronous"):
        assert model_bytes(model.fit(rows, **ROLES)) == model_bytes(spread)
    assert model.n_estimators_ + 1 == len(model.validation_history_) < 40


def test_lambdamart_records_the_ndcg_of_each_round():
    rows, held = ranking_table(1000), ranking_table(500, 1)
    model = dmlx.LambdaMART(4).fit(rows, X_val=held, **ROLES)
    staged = [
        ndcg_score(held["relevance"], scores, groups=held["query"], k=10) for scores in model.staged_predict(held)
    ]
    assert_allclose(1 - model.validation_history_, staged)
    assert_allclose(model.fit(rows, X_val=rows, **ROLES).history_, model.validation_history_)


def test_a_pointwise_ranker_is_its_regressor():
    rows = ranking_table(500)
    plain, forest = rows.drop_columns("query"), dmlx.RandomForestRegressor(3)
    ranker = dmlx.PointwiseRanker(forest, categorical_features=["age"], random_state=5).fit(rows, **ROLES)
    forest = clone(forest).set_params(categorical_features=["age"], random_state=5).fit(rows, **ROLES)
    assert_array_equal(ranker.predict(rows), forest.predict(rows))
    chained = make_pipeline(dmlx.StandardScaler(), dmlx.LinearRegression())
    assert_allclose(
        *(
            m.fit(d, **r).predict(rows)
            for m, d, r in [(dmlx.PointwiseRanker(chained), rows, ROLES), (chained, plain, {"y": "relevance"})]
        )
    )
    X, y = rows["age"].to_numpy()[:, None], rows["relevance"].to_numpy()
    assert_allclose(dmlx.PointwiseRanker(Ridge()).fit(X, y, groups=y * 0).predict(X), Ridge().fit(X, y).predict(X))
    with pytest.raises(dmlx.DmlxError, match="estimator must be a regressor"):
        dmlx.PointwiseRanker(dmlx.RandomForestClassifier()).fit(rows, **ROLES)


def test_a_pointwise_ranker_keeps_the_best_model_of_a_search():
    search = dmlx.GridSearchCV(dmlx.LinearRegression(), {"alpha": [1e6, 0.0]}, cv=2)
    assert dmlx.PointwiseRanker(search).fit(ranking_table(600), **ROLES).estimator_.alpha == 0
    with pytest.raises(dmlx.DmlxError, match="refit=False"):
        dmlx.PointwiseRanker(search.set_params(refit=False)).check_params()


def test_scores_by_query_add_up_to_the_metrics():
    rows = ranking_table(2000)
    model = dmlx.ListNet().fit(rows, **ROLES)
    found = model.unit_scores(Inputs.of(rows, **ROLES), ["ndcg@3", "inverted_pairs"])
    sums, (ndcg, inverted) = found.table.to_pandas().sum(), found.metrics
    scored = {"y_true": rows["relevance"], "y_score": model.predict(rows), "groups": rows["query"]}
    assert sums[ndcg.numerator] / sums[ndcg.denominator] == pytest.approx(ndcg_score(**scored, k=3))
    assert (sums[inverted.numerator], inverted.denominator) == (inverted_pairs(**scored), None)
    assert len(found.table) == found.counts["queries"] == 100


@for_rankers
@pytest.mark.parametrize(
    ("column", "values", "words"),
    [
        ("query", [1, 1, None, 2], "query column 'query' is missing .* row 2"),
        ("query", [1, 2, 3, 4], "no order to learn"),
        ("relevance", [0, 1, 0, -1], "'relevance' is negative in row 3"),
        ("relevance", [0, None, 0, 1], "'relevance' is missing"),
        ("relevance", list("abab"), "must hold numbers"),
        ("w", [1, 1, 1, 2], "varies within query 2"),
    ],
)
def test_bad_input_is_named(ranker, column, values, words):
    rows = {"x": [1, 2, 3, 4], "relevance": [0, 1, 0, 1], "query": [1, 1, 2, 2], "w": [1] * 4}
    with pytest.raises(dmlx.DmlxError, match=words):
        clone(ranker).fit(pa.table(rows | {column: values}), sample_weight="w", **ROLES)
    with pytest.raises(dmlx.DmlxError, match="needs groups"):
        clone(ranker).fit(pa.table(rows), "relevance")


@pytest.mark.slow
def test_lambdamart_is_level_with_lightgbm_after_equal_rounds():
    random = np.random.default_rng(0)
    X = random.normal(size=(40_000, 12))
    merit = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + 0.8 * X[:, 3] + 0.3 * X[:, 5:].sum(axis=1)
    labels = np.digitize(merit + 0.7 * random.normal(size=len(X)), [0, 1, 2, 3])
    queries = np.arange(len(X)) // 50
    train, test = slice(20_000), slice(20_000, None)
    ours = dmlx.LambdaMART(40).fit(X[train], labels[train], groups=queries[train])
    theirs = LGBMRanker(n_estimators=40, n_jobs=1, verbose=-1).fit(X[train], labels[train], group=[50] * 400)
    scores = [ndcg_score(labels[test], model.predict(X[test]), groups=queries[test], k=10) for model in (ours, theirs)]
    assert scores[0] > scores[1] - 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "least"),
    [
        (dmlx.LambdaMART, 0.72),
        *((kind, 0.67) for kind in (dmlx.PointwiseRanker, dmlx.RankNet, dmlx.LambdaRank, dmlx.ListNet)),
    ],
)
def test_lightgbms_ranking_example(reference_data, kind, least):
    train, test = (pd.read_parquet(reference_data / "lightgbm_rank" / f"{part}.parquet") for part in ("train", "test"))
    at_random = ndcg_score(test["label"], np.zeros(len(test)), groups=test["qid"], k=10)
    assert kind().fit(train, "label", groups="qid").score(test, "label", groups="qid") >= least > at_random + 0.05


@pytest.mark.parametrize("model", [dmlx.LambdaRank(max_iter=25), dmlx.ListNet(hidden_units=2, max_iter=15)], ids=repr)
def test_an_interrupted_fit_repeats_no_pass_and_gives_the_same_bytes(model, tune):
    rows = ranking_table(600)
    in_one_task = model_bytes(clone(model).fit(rows, **ROLES))
    tune(max_solver_task_bytes=0, direct_calls=False)  # each pass is then a graph, which reports its progress
    events = []

    def n_passes():
        return sum(isinstance(e, engine.Progress) and e.stage == "rank-pass-merge" and not e.done for e in events)

    with engine.listening(events.append):
        assert model_bytes(clone(model).fit(rows, **ROLES)) == in_one_task
        n_uninterrupted = n_passes()
        with dask.config.set({"dmlx.memory-for-rows": 0}):
            assert model_bytes(interrupted(lambda: clone(model).fit(rows, **ROLES), after=12)) == in_one_task
    assert n_passes() == 2 * n_uninterrupted > 24
