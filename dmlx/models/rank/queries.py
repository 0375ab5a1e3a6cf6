"""Training rows as whole queries, and the losses of their scores.

A pair in which row i has the higher label costs weight × log(1 + exp(sⱼ − sᵢ)). With truncation t, a query of n rows
has at most n × t pairs: see `ranknet_derivatives` and `lambdarank_derivatives`. The listwise loss has no pairs.
"""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.groups import Groups, grouped_blocks
from dmlx.jit import helper, kernel
from dmlx.metrics.ranking import QueryRoles
from dmlx.metrics.ranking_queries import gains, ideal_dcg, query_of_rows, rank_rows, sum_by_query
from dmlx.sampling.streams import permutation, stream_key


class Queries(NamedTuple):
    """Query q has the rows [starts[q], starts[q + 1])."""

    labels: np.ndarray  # float64 (rows,)
    starts: np.ndarray  # int64 (queries + 1,)
    weights: np.ndarray  # float64 (queries,)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, np.diff(self.starts))


class QueryBlock(NamedTuple):
    rows: pa.Table
    queries: Queries
    first_row: int  # a row number in the table, which no other block has


class QueryDerivatives(NamedTuple):
    """Before the queries' weights."""

    losses: np.ndarray  # (queries,)
    gradients: np.ndarray  # (rows,)
    hessians: np.ndarray  # (rows,)


def query_blocks(data: Dataset, seed: int) -> engine.Blocks:
    """`QueryBlock`s. A query's rows are shuffled, so that ties and truncation owe nothing to the order of the table."""
    roles = QueryRoles(str(data.roles.target), str(data.roles.groups), data.roles.weight)
    groups = grouped_blocks(data.table, roles.query, data.column_names, "query")
    return groups.map(_shuffled, roles, stream_key(seed, "queries"), len(data.table))


def _shuffled(groups: Groups, roles: QueryRoles, key: int, n_rows: int) -> QueryBlock:
    order, _ = rank_rows(permutation(key, groups.row_numbers, n_rows).astype(np.float64), groups.starts)
    weights, sizes = roles.weights(groups), np.diff(groups.starts)
    order, starts = order[np.repeat(weights > 0, sizes)], np.append(0, np.cumsum(sizes[weights > 0]))
    queries = Queries(roles.labels(groups)[order], starts, weights[weights > 0])
    return QueryBlock(groups.rows.take(order), queries, int(groups.row_numbers.min(initial=n_rows)))


def ranknet_derivatives(queries: Queries, scores: np.ndarray, truncation: int) -> QueryDerivatives:
    """Each row is paired with the `truncation` rows after it. A query's loss is the mean over its pairs."""
    found, n_pairs = _pair_slopes(queries.labels, queries.starts, scores, np.empty(0), len(scores), truncation)
    shares = 1 / np.maximum(n_pairs, 1)
    return QueryDerivatives(found.losses * shares, *(sums * queries.by_row(shares) for sums in found[1:]))


def lambdarank_derivatives(
    queries: Queries, scores: np.ndarray, ranked_by: np.ndarray, truncation: int
) -> QueryDerivatives:
    """Each of the top `truncation` rows is paired with all below it. A pair weighs what a swap would do to the NDCG."""
    labels, starts, _ = queries
    worth, order = gains(labels, starts), rank_rows(ranked_by, starts)[0]
    ideal = queries.by_row(ideal_dcg(worth, starts, truncation))
    worth = np.divide(worth, ideal, out=np.zeros(len(worth)), where=ideal > 0)
    discounts = 1 / np.log2(np.arange(np.diff(starts).max(initial=1)) + 2)
    found, _ = _pair_slopes(worth[order], starts, scores[order], discounts, truncation, len(scores))
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return QueryDerivatives(found.losses, found.gradients[places], found.hessians[places])


def _pair_slopes(
    worth: np.ndarray, starts: np.ndarray, scores: np.ndarray, discounts: np.ndarray, n_top: int, reach: int
) -> tuple[QueryDerivatives, np.ndarray]:
    out = QueryDerivatives(np.zeros(len(starts) - 1), np.zeros(len(scores)), np.zeros(len(scores)))
    n_pairs = np.zeros(len(starts) - 1)
    _add_pairs(worth, starts, scores, discounts, n_top, reach, out, n_pairs)
    return out, n_pairs


@kernel(writes=("out", "n_pairs"))
def _add_pairs(
    worth: np.ndarray,
    starts: np.ndarray,
    scores: np.ndarray,
    discounts: np.ndarray,
    n_top: int,
    reach: int,
    out: QueryDerivatives,
    n_pairs: np.ndarray,
) -> None:
    """Pair each query's first `n_top` rows with the `reach` rows after them. Without `discounts`, a pair weighs 1."""
    for query in range(len(n_pairs)):
        start, stop = starts[query], starts[query + 1]
        for upper in range(start, min(stop, start + n_top)):
            for lower in range(upper + 1, min(stop, upper + 1 + reach)):
                gap = worth[upper] - worth[lower]
                if gap != 0:
                    weight = abs(gap) * (discounts[upper - start] - discounts[lower - start]) if len(discounts) else 1.0
                    better, worse = (upper, lower) if gap > 0 else (lower, upper)
                    out.losses[query] += _add_pair(better, worse, weight, scores, out)
                    n_pairs[query] += 1


@helper
def _add_pair(better: int, worse: int, weight: float, scores: np.ndarray, out: QueryDerivatives) -> float:
    lead = scores[better] - scores[worse]
    odds = math.exp(-abs(lead))
    pull, bend = weight * (odds if lead > 0 else 1.0) / (1 + odds), weight * odds / (1 + odds) ** 2
    out.gradients[better] -= pull
    out.gradients[worse] += pull
    out.hessians[better] += bend
    out.hessians[worse] += bend
    return weight * (math.log1p(odds) + max(-lead, 0.0))


def listnet_derivatives(queries: Queries, scores: np.ndarray) -> QueryDerivatives:
    """The divergence of softmax(scores) from softmax(labels): each row's chance of coming first."""
    wanted, given = _log_softmax(queries.labels, queries.starts), _log_softmax(scores, queries.starts)
    target, chance = np.exp(wanted), np.exp(given)
    return QueryDerivatives(
        sum_by_query(target * (wanted - given), queries.starts), chance - target, chance * (1 - chance)
    )


def _log_softmax(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    queries = query_of_rows(starts)
    lowered = values - np.maximum.reduceat(values, starts[:-1])[queries]
    return lowered - np.log(sum_by_query(np.exp(lowered), starts))[queries]
