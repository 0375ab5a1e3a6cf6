"""Scoring a recommender on held-out rows, user by user.

The rows are shuffled so that each user's come together. Errors are summed over a user's rows. Ranking metrics compare
the user's top k, among all items not seen in training, with the held-out items.
"""

from collections.abc import Callable, Sequence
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
from dmlx.models.recommend.ids import UNKNOWN, Ids, ids_in, merge_tallies, tally
from dmlx.models.recommend.lists import Lister
from dmlx.models.recommend.ratings import Columns
from dmlx.models.recommend.sparse import Sparse, has_entries

ERRORS = ("rmse", "mae")
_SPELLINGS = (*ERRORS, "precision@10", "recall@10", "ndcg@10", "map@10", "mrr@10")


class Judged(NamedTuple):
    """A model, then its baseline, as functions of codes."""

    users: Ids
    items: Ids
    seen: Sparse
    predictors: tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], ...]
    listers: tuple[Lister, ...]
    min_relevant: float | None


class _Part(NamedTuple):
    units: pa.Table
    counts: np.ndarray  # unknown users, and rows with an unknown user or item
    unknown_items: tuple[pa.Array, np.ndarray]


def check_metric(name: Any) -> None:
    try:
        is_known = name in ERRORS or RankMetric.named(name).k is not None
    except DmlxError:
        is_known = False
    if not is_known:
        raise DmlxError(f"Unknown recommender metric {name!r}. {suggestion(name, _SPELLINGS)}")


def score_by_user(paired: engine.Blocks, columns: Columns, names: Sequence[str]) -> UnitScores:
    """From blocks of (`Groups` by user, `Judged`)."""
    metrics = [metric for name in names for metric in _with_baseline(name)]
    schema = pa.schema([(name, pa.float64()) for m in metrics for name in (m.numerator, m.denominator)])
    parts = paired.map(_score, columns, list(names), schema).persist("recommend-score")
    counts, unknown_items = engine.compute_one(parts.map(_counts).reduce("recommend-count", _merge_counts))
    reported = {
        "unknown users": int(counts[0]),
        "unknown items": len(unknown_items[0]),
        "rows with an unknown user or item": int(counts[1]),
    }
    return UnitScores(Table.from_blocks("recommend-units", parts.map(_units), schema), metrics, reported)


def _with_baseline(name: str) -> list[UnitMetric]:
    both = name, f"{name} ({'biases' if name in ERRORS else 'popularity'})"
    return [UnitMetric(own, f"{own} sum", f"{own} count", name not in ERRORS, name == "rmse") for own in both]


def _score(paired: tuple[Groups, Judged], columns: Columns, names: list[str], schema: pa.Schema) -> _Part:
    groups, judged = paired
    block, starts = Block(0, groups.rows), groups.starts
    users, items = judged.users.codes(block, columns.user, "user"), judged.items.codes(block, columns.item, "item")
    values, item_ids, sums = columns.values(block), ids_in(block, columns.item, "item"), {}
    if errors := [name for name in names if name in ERRORS]:
        misses = [np.abs(predict(users, items) - values) for predict in judged.predictors]
        for name in errors:
            sums[name] = [(sum_by_query(own ** (1 + (name == "rmse")), starts), np.diff(starts)) for own in misses]
    if ranked := {name: RankMetric.named(name) for name in names if name not in ERRORS}:
        is_relevant = (values > 0 if columns.is_implicit else True) & ~has_entries(judged.seen, users, items)
        if judged.min_relevant is not None:
            is_relevant &= values >= judged.min_relevant
        wanted = _Wanted.of(starts, items, item_ids, is_relevant, len(judged.items))
        longest = max(metric.k or 0 for metric in ranked.values())
        queries = [wanted.queries(lister(users[starts[:-1]], longest)[0]) for lister in judged.listers]
        sums |= {name: [query_sums(metric, *own) for own in queries] for name, metric in ranked.items()}
    arrays = [np.asarray(array, np.float64) for name in names for pair in sums[name] for array in pair]
    counts = np.array([np.sum(users[starts[:-1]] == UNKNOWN), np.sum((users == UNKNOWN) | (items == UNKNOWN))])
    return _Part(pa.Table.from_arrays(arrays, schema=schema), counts, tally(pc.filter(item_ids, items == UNKNOWN)))


class _Wanted(NamedTuple):
    """Each user's distinct relevant items."""

    pairs: np.ndarray  # user × n_items + item, for the items that the model knows
    counts: np.ndarray  # (users,), unknown items included
    n_items: int

    @classmethod
    def of(cls, starts: np.ndarray, items: np.ndarray, ids: Any, is_relevant: np.ndarray, n_items: int) -> "_Wanted":
        users, distinct = query_of_rows(starts), ids.combine_chunks().dictionary_encode().indices.to_numpy()
        owners = np.unique((users * len(users) + distinct)[is_relevant]) // max(1, len(users))
        pairs = (users * n_items + items)[is_relevant & (items != UNKNOWN)]
        return cls(pairs, np.bincount(owners, minlength=len(starts) - 1), n_items)

    def queries(self, listed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(labels, scores, starts): each user's list, followed by the relevant items that it misses."""
        hits = (listed != NO_LABEL) & np.isin(np.arange(len(listed))[:, None] * self.n_items + listed, self.pairs)
        starts = offsets_of(listed.shape[1] + self.counts - hits.sum(axis=1))
        labels, scores = np.ones(starts[-1]), np.full(starts[-1], -np.inf)
        ranks = np.arange(listed.shape[1])
        labels[starts[:-1, None] + ranks], scores[starts[:-1, None] + ranks] = hits, -ranks
        return labels, scores, starts


def _units(part: _Part) -> pa.Table:
    return part.units


def _counts(part: _Part) -> tuple[Any, ...]:
    return part[1:]


def _merge_counts(earlier: tuple[Any, ...], later: tuple[Any, ...]) -> tuple[Any, ...]:
    return earlier[0] + later[0], merge_tallies([earlier[1], later[1]])
