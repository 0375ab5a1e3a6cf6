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
_ALL = 2**62


class RankMetric(NamedTuple):
    kind: str
    k: int | None = None
    linear_gain: bool = False  # for NDCG: the label itself, rather than 2^label − 1

    @classmethod
    def named(cls, name: object) -> "RankMetric":
        """The metric that is spelt like "ndcg@10" or "map"."""
        if not (match := _NAME.fullmatch(name) if isinstance(name, str) else None):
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
    """Each query's numerator and denominator. `labels` and `scores` are float64, and `starts` is int64."""
    if metric.kind not in _TOP_METRICS:
        return _inverted_pairs(labels, scores, starts)
    k, is_scored = metric.k or _ALL, (n_relevant := sum_by_query(labels > 0, starts)) > 0
    worth = gains(labels, starts, metric.linear_gain) if metric.kind == "ndcg" else (labels > 0).astype(np.float64)
    found = _top_sums(metric.kind, worth, scores, starts, k)
    if metric.kind == "ndcg":
        best = ideal_dcg(worth, starts, k)
    else:
        best = {"map": np.minimum(n_relevant, k), "mrr": 1, "precision": k, "recall": n_relevant}[metric.kind]
    return np.divide(found, best, out=np.zeros(len(found)), where=is_scored), is_scored.astype(np.float64)


def query_of_rows(starts: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def sum_by_query(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.bincount(query_of_rows(starts), values, len(starts) - 1).astype(np.float64)


def gains(labels: np.ndarray, starts: np.ndarray, linear: bool = False) -> np.ndarray:
    """2^label − 1, divided by 2^(the query's largest label), which NDCG cannot see and which rules out overflow."""
    if linear:
        return labels
    largest, queries = np.zeros(len(starts) - 1), query_of_rows(starts)
    np.maximum.at(largest, queries, labels)
    return -np.exp2(labels - largest[queries]) * np.expm1(-math.log(2) * labels)


def ideal_dcg(worth: np.ndarray, starts: np.ndarray, k: int) -> np.ndarray:
    return _top_sums("ndcg", worth, worth, starts, k)


def rank_rows(scores: np.ndarray, starts: np.ndarray, order: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Each query's rows by falling score, ties staying as in `order`, and how many of its pairs changed places."""
    order = np.arange(len(scores)) if order is None else order.copy()
    swaps = np.zeros(len(starts) - 1)
    _merge_sort(scores, starts, order, np.empty_like(order), swaps)
    return order, swaps


@kernel(writes=("order", "spare", "swaps"))
def _merge_sort(
    scores: np.ndarray, starts: np.ndarray, order: np.ndarray, spare: np.ndarray, swaps: np.ndarray
) -> None:
    for query in range(len(swaps)):
        rows, width = order[starts[query] : starts[query + 1]], 1
        while width < len(rows):
            for first in range(0, len(rows) - width, 2 * width):
                swaps[query] += _merge(scores, rows[first : first + 2 * width], width, spare)
            width *= 2


@helper
def _merge(scores: np.ndarray, rows: np.ndarray, middle: int, spare: np.ndarray) -> int:
    for at in range(middle):
        spare[at] = rows[at]
    left, right, n_swaps = 0, middle, 0
    while left < middle:
        if right < len(rows) and scores[rows[right]] > scores[spare[left]]:
            rows[left + right - middle] = rows[right]
            right, n_swaps = right + 1, n_swaps + middle - left
        else:
            rows[left + right - middle] = spare[left]
            left += 1
    return n_swaps


def _top_sums(kind: str, worth: np.ndarray, scores: np.ndarray, starts: np.ndarray, k: int) -> np.ndarray:
    order, sums = rank_rows(scores, starts)[0], np.zeros((len(starts) - 1, 4))
    _add_top_rows(worth[order], scores[order], starts, k, sums)
    return sums[:, min(3, _TOP_METRICS.index(kind))]


@kernel(writes=("sums",))
def _add_top_rows(worth: np.ndarray, scores: np.ndarray, starts: np.ndarray, k: int, sums: np.ndarray) -> None:
    """For ranked rows, each query's expected DCG, sum of precisions at its hits, reciprocal rank and number of hits."""
    for query in range(len(sums)):
        start, stop = starts[query], starts[query + 1]
        first, before, none_yet = start, 0.0, 1.0
        while first < stop and first - start < k and scores[first] > -np.inf:
            n_tied, total = 0, 0.0
            while first + n_tied < stop and scores[first + n_tied] == scores[first]:
                n_tied, total = n_tied + 1, total + worth[first + n_tied]
            mean, others = total / n_tied, (total - 1) / max(1, n_tied - 1)
            for at in range(min(n_tied, k - (first - start))):
                rank, is_first = first - start + at + 1, min(1.0, total / (n_tied - at))
                sums[query, 0] += mean / math.log2(rank + 1)
                sums[query, 1] += mean * (before + 1 + at * others) / rank
                sums[query, 2] += none_yet * is_first / rank
                sums[query, 3] += mean
                none_yet *= 1 - is_first
            first, before = first + n_tied, before + total


def _inverted_pairs(labels: np.ndarray, scores: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the pairs with different labels: those in the wrong order, a tie counting half, and all of them."""
    by_label = rank_rows(labels, starts, rank_rows(scores, starts)[0])[0]
    by_score, wrong = rank_rows(scores, starts, by_label)
    tied = _equal_pairs(starts, scores[by_score]) - _equal_pairs(starts, scores[by_score], labels[by_score])
    return wrong + tied / 2, _equal_pairs(starts) - _equal_pairs(starts, labels[by_label])


def _equal_pairs(starts: np.ndarray, *sorted_keys: np.ndarray) -> np.ndarray:
    """How many of each query's pairs agree in all the keys."""
    rows = np.arange(starts[-1])
    is_new = np.any([keys[1:] != keys[:-1] for keys in (query_of_rows(starts), *sorted_keys)], axis=0)
    return sum_by_query(rows - np.maximum.accumulate(rows * np.append(True, is_new)), starts)
