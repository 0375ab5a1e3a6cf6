"""Scoring a recommender on held-out rows, user by user.

The rows are shuffled so that each user's come together. Errors are summed over a user's rows. Ranking metrics compare
the user's top k, among all the items not seen in training, with the held-out items. Each metric is also computed for a
baseline: the biases alone for errors, and the most popular items for rankings.

Coverage is the share of the known items that some user's top k holds. Each listed item is shared equally among the
users who list it, so that coverage too is a sum over users.
"""

import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data.groups import Groups
from dmlx.data.plan import Block
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError, suggestion
from dmlx.metrics.ranking_queries import RankMetric, query_of_rows, query_sums, sum_by_query
from dmlx.models.group_scores import UnitMetric, UnitScores
from dmlx.models.neighbors.top_k import NO_LABEL
from dmlx.models.recommend.ids import UNKNOWN, IdCounts, Ids, count_ids, id_column, merge_id_counts
from dmlx.models.recommend.lists import ListMaker
from dmlx.models.recommend.ratings import RatingColumns
from dmlx.models.recommend.sparse import Sparse, has_entries

ERROR_METRICS = ("rmse", "mae")
_SUGGESTED_METRICS = (*ERROR_METRICS, "precision@10", "recall@10", "ndcg@10", "map@10", "mrr@10", "coverage@10")


class ModelAndBaseline(NamedTuple):
    """What scoring needs of a recommender. `predictors` and `list_makers` are the model's and then its baseline's."""

    users: Ids
    items: Ids
    seen: Sparse
    predictors: tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], ...]
    list_makers: tuple[ListMaker, ...]
    min_relevant: float | None


class _UnknownIds(NamedTuple):
    """How much of the held-out data has ids that the model does not know."""

    n_users: int
    n_rows: int
    items: IdCounts

    def merge(self, later: "_UnknownIds") -> "_UnknownIds":
        items = merge_id_counts(self.items, later.items)
        return _UnknownIds(self.n_users + later.n_users, self.n_rows + later.n_rows, items)


class _ScoredUsers(NamedTuple):
    sums: dict[str, np.ndarray]  # each user's part of each metric's numerator and denominator
    unknown: _UnknownIds
    lists: dict[str, np.ndarray]  # for each coverage metric, each user's items, padded with NO_LABEL
    n_items: int


def check_metric(name: Any) -> None:
    """Raise a `DmlxError` unless `name` is a metric for recommenders."""
    try:
        is_known = name in ERROR_METRICS or bool(_coverage_length(name)) or RankMetric.named(name).k is not None
    except DmlxError:
        is_known = False
    if not is_known:
        raise DmlxError(f"Unknown recommender metric {name!r}. {suggestion(name, _SUGGESTED_METRICS)}")


def _coverage_length(name: Any) -> int:
    """Return k for the name "coverage@k", and otherwise 0."""
    match = re.fullmatch(r"coverage@([1-9][0-9]{0,6})", name) if isinstance(name, str) else None
    return int(match[1]) if match else 0


def score_by_user(paired: engine.Blocks, columns: RatingColumns, names: Sequence[str]) -> UnitScores:
    """Return each user's scores. Each block of `paired` is the pair of `Groups` by user and a `ModelAndBaseline`."""
    metrics = [metric for name in names for metric in _with_baseline(name)]
    sum_names = [name for metric in metrics for name in (metric.numerator, metric.denominator) if name is not None]
    schema = pa.schema([(name, pa.float64()) for name in sum_names])
    scored = paired.map(_score_users, columns, list(names)).persist("recommend-score")
    has_coverage = any(map(_coverage_length, names))
    listings = scored.map(_count_listings).reduce("recommend-coverage", engine.add) if has_coverage else ()
    unknown = engine.compute_one(scored.map(attrgetter("unknown")).reduce("recommend-count", _UnknownIds.merge))
    counts = {
        "unknown users": unknown.n_users,
        "unknown items": len(unknown.items.ids),
        "rows with an unknown user or item": unknown.n_rows,
    }
    units = scored.map(_unit_rows, listings, schema)
    return UnitScores(Table.from_blocks("recommend-units", units, schema), metrics, counts)


def _count_listings(scored: _ScoredUsers) -> tuple[np.ndarray, ...]:
    """Return how many lists hold each item, for each coverage metric."""
    return tuple(np.bincount(lists[lists != NO_LABEL], minlength=scored.n_items) for lists in scored.lists.values())


def _unit_rows(scored: _ScoredUsers, listings: tuple[np.ndarray, ...], schema: pa.Schema) -> pa.Table:
    sums = dict(scored.sums)
    for (name, lists), counts in zip(scored.lists.items(), listings, strict=True):
        shares = np.append(1 / np.maximum(counts, 1), 0.0)  # NO_LABEL picks the appended 0
        sums[name] = shares[lists].sum(axis=1) / scored.n_items
    return pa.table(sums, schema)


def _with_baseline(name: str) -> list[UnitMetric]:
    is_error = name in ERROR_METRICS
    labels = (name, f"{name} ({'biases' if is_error else 'popularity'})")
    if _coverage_length(name):
        return [UnitMetric(label, label, None) for label in labels]
    return [
        UnitMetric(label, f"{label} sum", f"{label} count", greater_is_better=not is_error, root=name == "rmse")
        for label in labels
    ]


def _score_users(paired: tuple[Groups, ModelAndBaseline], columns: RatingColumns, names: list[str]) -> _ScoredUsers:
    groups, model = paired
    block = Block(0, groups.rows)
    starts = groups.starts
    users = model.users.codes(block, columns.user, "user")
    items = model.items.codes(block, columns.item, "item")
    values = columns.values(block)
    item_ids = id_column(block, columns.item, "item")
    distinct_users = users[starts[:-1]]
    sums = {}  # for each metric, the model's and the baseline's (numerators, denominators)
    if error_names := [name for name in names if name in ERROR_METRICS]:
        all_errors = [np.abs(predict(users, items) - values) for predict in model.predictors]
        for name in error_names:
            power = 2 if name == "rmse" else 1
            sums[name] = [(sum_by_query(errors**power, starts), np.diff(starts)) for errors in all_errors]
    coverages = {name: length for name in names if (length := _coverage_length(name))}
    rank_metrics = {name: RankMetric.named(name) for name in names if name not in (*ERROR_METRICS, *coverages)}
    longest = max([0, *coverages.values(), *(metric.k or 0 for metric in rank_metrics.values())])
    all_lists = [maker(distinct_users, longest)[0] for maker in model.list_makers]
    if rank_metrics:
        is_relevant = ~has_entries(model.seen, users, items)
        if columns.is_implicit:
            is_relevant &= values > 0
        if model.min_relevant is not None:
            is_relevant &= values >= model.min_relevant
        relevant = _RelevantItems.of(starts, items, item_ids, is_relevant, len(model.items))
        all_queries = list(map(relevant.as_queries, all_lists))
        for name, metric in rank_metrics.items():
            sums[name] = [query_sums(metric, *queries) for queries in all_queries]
    arrays = {
        str(column): np.asarray(array, np.float64)
        for name, pairs in sums.items()
        for metric, pair in zip(_with_baseline(name), pairs, strict=True)
        for column, array in zip((metric.numerator, metric.denominator), pair, strict=True)
    }
    covering = {
        metric.name: lists[:, :length]
        for name, length in coverages.items()
        for metric, lists in zip(_with_baseline(name), all_lists, strict=True)
    }
    unknown = _UnknownIds(
        n_users=int(np.sum(distinct_users == UNKNOWN)),
        n_rows=int(np.sum((users == UNKNOWN) | (items == UNKNOWN))),
        items=count_ids(pc.filter(item_ids, items == UNKNOWN)),
    )
    return _ScoredUsers(arrays, unknown, covering, len(model.items))


class _RelevantItems(NamedTuple):
    """Each user's distinct relevant items. The users are numbered within the block."""

    pairs: np.ndarray  # user × n_items + item, for the items that the model knows
    counts: np.ndarray  # (users,), with unknown items included
    n_items: int

    @classmethod
    def of(
        cls, starts: np.ndarray, items: np.ndarray, item_ids: pa.ChunkedArray, is_relevant: np.ndarray, n_items: int
    ) -> "_RelevantItems":
        users = query_of_rows(starts)
        n_rows = len(users)
        # Unknown items all have the same code, so the ids are coded again within the block to tell them apart.
        local_items = item_ids.combine_chunks().dictionary_encode().indices.to_numpy()
        distinct_pairs = np.unique((users * n_rows + local_items)[is_relevant])
        counts = np.bincount(distinct_pairs // max(1, n_rows), minlength=len(starts) - 1)
        return cls((users * n_items + items)[is_relevant & (items != UNKNOWN)], counts, n_items)

    def as_queries(self, listed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return (labels, scores, starts) of a query for each user: the list, then the relevant items that it lacks."""
        listed_pairs = np.arange(len(listed))[:, None] * self.n_items + listed
        is_hit = (listed != NO_LABEL) & np.isin(listed_pairs, self.pairs)
        starts = offsets_of(listed.shape[1] + self.counts - is_hit.sum(axis=1))
        labels = np.ones(starts[-1])
        scores = np.full(starts[-1], -np.inf)
        ranks = np.arange(listed.shape[1])
        labels[starts[:-1, None] + ranks] = is_hit
        scores[starts[:-1, None] + ranks] = -ranks
        return labels, scores, starts
