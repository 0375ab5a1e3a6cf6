"""Ranking metrics of each query in a batch. Query q has the rows [starts[q], starts[q + 1]).

Rows are ranked by falling score, and tied rows count as the mean over all their orders. A row is relevant if its label
is positive. A row whose score is -inf was not retrieved: it counts towards the ideal, but is in no top k.
Every metric is a ratio of two sums over queries, and a query that cannot be scored adds 0 to both.
"""

import math
import re
from typing import NamedTuple

import numpy as np

from dmlx.errors import DmlxError, suggestion
from dmlx.jit import helper, kernel

_TOP_METRICS = ("ndcg", "map", "mrr", "precision", "recall")
_SPELLINGS = ("ndcg", "ndcg@10", "map", "mrr", "precision@10", "recall@10", "inverted_pairs", "inverted_share")
_NAME = re.compile(r"(ndcg|map|mrr)|(ndcg|map|mrr|precision|recall)@([1-9]\d{0,8})|(inverted_pairs|inverted_share)")
_NO_CUTOFF = 2**62
_SHORT_RUN = 256  # rows that are sorted by counting, which is vectorised, before any are merged


class RankMetric(NamedTuple):
    """A ranking metric: its kind, such as "ndcg", and the number of top rows that it looks at."""

    kind: str
    k: int | None = None
    linear_gain: bool = False  # for NDCG: the label itself, rather than 2^label − 1

    @classmethod
    def named(cls, name: object) -> "RankMetric":
        """Return the metric that is spelt like "ndcg@10" or "map"."""
        match = _NAME.fullmatch(name) if isinstance(name, str) else None
        if not match:
            raise DmlxError(f"Unknown ranking metric {name!r}. {suggestion(name, _SPELLINGS)}")
        return cls(match[1] or match[2] or match[4], int(match[3]) if match[3] else None)

    @property
    def greater_is_better(self) -> bool:
        return self.kind in _TOP_METRICS

    @property
    def is_count(self) -> bool:
        """Whether the metric is its numerator alone."""
        return self.kind == "inverted_pairs"


def query_sums(
    metric: RankMetric, labels: np.ndarray, scores: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's numerator and denominator. `labels` and `scores` are float64, and `starts` is int64."""
    if metric.kind not in _TOP_METRICS:
        return _inverted_pairs(labels, scores, starts)
    k = metric.k or _NO_CUTOFF
    n_relevant = sum_by_query(labels > 0, starts)
    is_scored = n_relevant > 0
    row_gains = gains(labels, starts, metric.linear_gain) if metric.kind == "ndcg" else (labels > 0).astype(np.float64)
    achieved = _top_sums(metric.kind, row_gains, scores, starts, k)
    if metric.kind == "ndcg":
        best = ideal_dcg(row_gains, starts, k)
    else:
        best = {"map": np.minimum(n_relevant, k), "mrr": 1, "precision": k, "recall": n_relevant}[metric.kind]
    return np.divide(achieved, best, out=np.zeros(len(achieved)), where=is_scored), is_scored.astype(np.float64)


def query_of_rows(starts: np.ndarray) -> np.ndarray:
    """Return the number of each row's query."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def sum_by_query(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the sum of `values` over each query's rows."""
    return np.bincount(query_of_rows(starts), values, len(starts) - 1).astype(np.float64)


def gains(labels: np.ndarray, starts: np.ndarray, linear: bool = False) -> np.ndarray:
    """Return 2^label − 1, divided by 2^(the query's largest label) against overflow. That cancels in NDCG."""
    if linear:
        return labels
    largest = np.zeros(len(starts) - 1)
    queries = query_of_rows(starts)
    np.maximum.at(largest, queries, labels)
    return -np.exp2(labels - largest[queries]) * np.expm1(-math.log(2) * labels)


def ideal_dcg(row_gains: np.ndarray, starts: np.ndarray, k: int) -> np.ndarray:
    """Return each query's discounted cumulative gain at `k` if its rows were in the best order."""
    return _top_sums("ndcg", row_gains, row_gains, starts, k)


def rank_rows(scores: np.ndarray, starts: np.ndarray, order: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's rows by falling score, and how many of its pairs changed places. Ties keep `order`."""
    order = np.arange(len(scores)) if order is None else order.copy()
    swaps = np.zeros(len(starts) - 1)
    _merge_sort(scores, starts, order, np.empty_like(order), np.empty(_SHORT_RUN), swaps)
    return order, swaps


@kernel(writes=("order", "spare", "keys", "swaps"))
def _merge_sort(
    scores: np.ndarray, starts: np.ndarray, order: np.ndarray, spare: np.ndarray, keys: np.ndarray, swaps: np.ndarray
) -> None:
    for query in range(len(swaps)):
        rows = order[starts[query] : starts[query + 1]]
        for first in range(0, len(rows), _SHORT_RUN):
            swaps[query] += _sort_by_counting(scores, rows[first : first + _SHORT_RUN], keys, spare)
        width = _SHORT_RUN
        while width < len(rows):
            for first in range(0, len(rows) - width, 2 * width):
                swaps[query] += _merge(scores, rows[first : first + 2 * width], width, spare)
            width *= 2


@helper
def _sort_by_counting(scores: np.ndarray, rows: np.ndarray, keys: np.ndarray, spare: np.ndarray) -> int:
    """Put each row after those that beat it, and return the number of pairs that changed places."""
    for i in range(len(rows)):
        spare[i] = rows[i]
        keys[i] = -np.inf if math.isnan(scores[rows[i]]) else scores[rows[i]]
    n_swaps = 0
    for i in range(len(rows)):
        key = keys[i]
        n_passed = n_passing = 0
        for other in range(len(rows)):
            n_passed += (other < i) & (keys[other] < key)
            n_passing += (other > i) & (keys[other] > key)
        rows[i - n_passed + n_passing] = spare[i]
        n_swaps += n_passed
    return n_swaps


@helper
def _merge(scores: np.ndarray, rows: np.ndarray, middle: int, spare: np.ndarray) -> int:
    """Merge the sorted halves of `rows` in place, and return the number of pairs that changed places."""
    for i in range(middle):
        spare[i] = rows[i]
    left = 0
    right = middle
    n_swaps = 0
    while left < middle:
        if right < len(rows) and scores[rows[right]] > scores[spare[left]]:
            rows[left + right - middle] = rows[right]
            right = right + 1
            n_swaps = n_swaps + middle - left
        else:
            rows[left + right - middle] = spare[left]
            left += 1
    return n_swaps


def dcg(row_gains: np.ndarray, scores: np.ndarray, starts: np.ndarray, k: int, order: np.ndarray) -> np.ndarray:
    """Return each query's discounted cumulative gain at `k`, given the `order` that `rank_rows` found."""
    return _top_sums("ndcg", row_gains, scores, starts, k, order)


def _top_sums(
    kind: str, row_gains: np.ndarray, scores: np.ndarray, starts: np.ndarray, k: int, order: np.ndarray | None = None
) -> np.ndarray:
    order = rank_rows(scores, starts)[0] if order is None else order
    sums = np.zeros((len(starts) - 1, 4))
    _add_top_rows(row_gains[order], scores[order], starts, k, sums)
    return sums[:, min(3, _TOP_METRICS.index(kind))]


@kernel(writes=("sums",))
def _add_top_rows(row_gains: np.ndarray, scores: np.ndarray, starts: np.ndarray, k: int, sums: np.ndarray) -> None:
    """Fill in each query's DCG, sum of precisions at its hits, reciprocal rank and number of hits.

    The rows are ranked already. Each figure is the expectation over all orders of tied rows.
    """
    for query in range(len(sums)):
        start = starts[query]
        stop = starts[query + 1]
        first = start  # the first row of the current tie
        before = 0.0  # the gain above that row
        none_yet = 1.0  # the chance that no relevant row has come
        while first < stop and first - start < k and scores[first] > -np.inf:
            n_tied = 0
            total = 0.0
            while first + n_tied < stop and scores[first + n_tied] == scores[first]:
                n_tied, total = n_tied + 1, total + row_gains[first + n_tied]
            mean = total / n_tied
            others = (total - 1) / max(1, n_tied - 1)
            for i in range(min(n_tied, k - (first - start))):
                rank = first - start + i + 1
                is_first = min(1.0, total / (n_tied - i))
                sums[query, 0] += mean / math.log2(rank + 1)
                sums[query, 1] += mean * (before + 1 + i * others) / rank
                sums[query, 2] += none_yet * is_first / rank
                sums[query, 3] += mean
                none_yet *= 1 - is_first
            first = first + n_tied
            before = before + total


def _inverted_pairs(labels: np.ndarray, scores: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count each query's pairs in the wrong order, a tie counting half, and its pairs with different labels."""
    by_label = rank_rows(labels, starts, rank_rows(scores, starts)[0])[0]
    by_score, wrong = rank_rows(scores, starts, by_label)
    tied = _equal_pairs(starts, scores[by_score]) - _equal_pairs(starts, scores[by_score], labels[by_score])
    return wrong + tied / 2, _equal_pairs(starts) - _equal_pairs(starts, labels[by_label])


def _equal_pairs(starts: np.ndarray, *sorted_keys: np.ndarray) -> np.ndarray:
    """Return how many of each query's pairs agree in all the keys."""
    rows = np.arange(starts[-1])
    is_new = np.any([keys[1:] != keys[:-1] for keys in (query_of_rows(starts), *sorted_keys)], axis=0)
    return sum_by_query(rows - np.maximum.accumulate(rows * np.append(True, is_new)), starts)
