"""Ranking metrics against scikit-learn, and against the mean over every order of the tied rows."""

from itertools import combinations, permutations

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as peer

import dmlx
from dmlx.metrics import ranking
from dmlx.metrics.ranking_queries import RankMetric, query_sums
from tests.helpers import write_parts


def textbook(kind, labels, k):
    """One query whose labels are in ranked order."""
    hits, discounts = labels[:k] > 0, 1 / np.log2(np.arange(len(labels[:k])) + 2)
    precisions, n_relevant = np.cumsum(hits) / np.arange(1, len(hits) + 1), np.sum(labels > 0)
    return {
        "ndcg": (2 ** labels[:k] - 1) @ discounts / ((2 ** np.sort(labels)[::-1][:k] - 1) @ discounts),
        "map": precisions[hits].sum() / min(k, n_relevant),
        "mrr": hits.any() / (hits.argmax() + 1),
        "precision": hits.sum() / k,
        "recall": hits.sum() / n_relevant,
    }[kind]


queries = st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), max_size=5), min_size=1, max_size=3)


def flat(lists):
    labels, scores = np.array([row for rows in lists for row in rows], float).reshape(-1, 2).T
    return labels, scores, np.cumsum([0, *map(len, lists)])


@pytest.mark.parametrize("kind", ["ndcg", "map", "mrr", "precision", "recall"])
@given(lists=queries, k=st.integers(1, 6))
def test_ties_count_as_the_mean_over_their_orders(kind, lists, k):
    for rows, value, count in zip(lists, *query_sums(RankMetric(kind, k), *flat(lists)), strict=True):
        if not any(label for label, _ in rows):
            assert (value, count) == (0, 0)
            continue
        orders = [np.array(sorted(order, key=lambda row: -row[1]), float)[:, 0] for order in permutations(rows)]
        assert (value, count) == pytest.approx((np.mean([textbook(kind, labels, k) for labels in orders]), 1))


@given(st.lists(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 6)), max_size=30), min_size=1, max_size=3))
def test_inverted_pairs_equal_a_count_of_all_pairs(lists):
    for rows, wrong, count in zip(lists, *query_sums(RankMetric("inverted_share"), *flat(lists)), strict=True):
        signs = [np.sign((a[0] - b[0]) * (a[1] - b[1])) for a, b in combinations(rows, 2) if a[0] != b[0]]
        assert (wrong, count) == (sum((1 - sign) / 2 for sign in signs), len(signs))


def test_rows_that_were_not_retrieved_count_only_towards_the_ideal():
    labels, scores, starts = np.array([0.0, 1, 1]), np.array([2, 1, -np.inf]), np.array([0, 3])
    assert query_sums(RankMetric.named("recall@10"), labels, scores, starts)[0] == [0.5]


@pytest.mark.parametrize("k", [None, 1, 5])
def test_ndcg_equals_scikit_learns(k):
    rng = np.random.default_rng(0)
    labels, scores, weights = rng.integers(0, 5, (40, 12)), rng.integers(0, 8, (40, 12)), rng.random(40)
    options = {"k": k, "sample_weight": weights}
    expected = peer.ndcg_score(labels, scores, **options)
    assert ranking.ndcg_score(labels, scores, gain="linear", **options) == pytest.approx(expected)
    expected = peer.ndcg_score(2**labels - 1, scores, **options)
    assert ranking.ndcg_score(labels, scores, **options) == pytest.approx(expected)


def test_the_functions_on_a_small_example():
    labels, scores, groups = [0, 0, 1, 0, 2, 0], [9, 3, 2, 1, 1, 0], list("abbabb")
    assert ranking.mean_average_precision(labels, scores, groups=groups) == pytest.approx((1 / 2 + 2 / 3) / 2)
    assert ranking.mean_reciprocal_rank(labels, scores, groups=groups) == 0.5
    assert ranking.precision_at_k(labels, scores, groups=groups, k=3) == pytest.approx(2 / 3)
    assert ranking.recall_at_k(labels, scores, groups=groups, k=2) == 0.5
    assert ranking.inverted_pairs(labels, scores, groups=groups) == 3
    assert ranking.inverted_pairs(labels, scores, groups=groups, normalize=True) == 3 / 5
    assert ranking.ndcg_score([[5000, 0]], [[0, 1]]) == pytest.approx(1 / np.log2(3))


def test_queries_may_be_scattered_over_files(cluster, tmp_path):
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(1, 4, (7000, 10)), rng.random((7000, 10))
    rows = pa.table({"y": labels.T.ravel(), "s": scores.T.ravel(), "q": np.tile(np.arange(7000), 10)})
    found = ranking.ndcg_score("y", "s", groups="q", k=3, data=write_parts(rows, tmp_path / "rows", 7))
    assert found == pytest.approx(peer.ndcg_score(2**labels - 1, scores, k=3))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"y_true": [1, -1]}, "negative in row 1"),
        ({"y_true": [0, 0]}, "no query .* has a relevant row"),
        ({"y_score": [1, None]}, "score column .* missing"),
        ({"groups": ["a", None]}, "query column .* missing"),
        ({"groups": None}, "Give groups="),
        ({"groups": "qid"}, "together with data="),
        ({"sample_weight": [1, 2]}, "varies within query 'a'"),
        ({"k": 0}, "k must be"),
    ],
)
def test_bad_input_is_named(changes, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        ranking.ndcg_score(**{"y_true": [1, 0], "y_score": [1, 2], "groups": ["a", "a"]} | changes)


@pytest.mark.parametrize("name", ["precision", "ndcg@0", "roc_auc", 3])
def test_unknown_metric_names_are_refused(name):
    with pytest.raises(dmlx.DmlxError, match="Unknown ranking metric"):
        RankMetric.named(name)
