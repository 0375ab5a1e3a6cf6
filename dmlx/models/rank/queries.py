"""Training rows as whole queries, and the losses of their scores.

A pair in which row i has the higher label costs weight × log(1 + exp(sⱼ − sᵢ)). With truncation t, a query of n rows
has at most n × t pairs. The listwise loss has no pairs. All of this runs on the workers, a block of queries at a time.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.groups import Groups, grouped_blocks
from dmlx.jit import kernel, reordering_helper
from dmlx.metrics.ranking import QueryRoles
from dmlx.metrics.ranking_queries import gains, ideal_dcg, query_of_rows, rank_rows, sum_by_query
from dmlx.optimize.losses import LOGISTIC, score_loss
from dmlx.sampling.streams import permutation, stream_key


class Queries(NamedTuple):
    """Some whole queries. Query q has the rows [starts[q], starts[q + 1])."""

    labels: np.ndarray  # float64 (rows,)
    starts: np.ndarray  # int64 (queries + 1,)
    weights: np.ndarray  # float64 (queries,)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Return each query's value once for each of its rows."""
        return np.repeat(values, np.diff(self.starts))


class QueryBlock(NamedTuple):
    """A block of rows that holds whole queries."""

    rows: pa.Table
    queries: Queries
    first_row: int  # a row number in the table, which no other block has


class QueryDerivatives(NamedTuple):
    """Each query's loss, and its derivative by each row's score. The queries' weights are not applied."""

    losses: np.ndarray  # (queries,)
    gradients: np.ndarray  # (rows,)


def query_blocks(data: Dataset, seed: int) -> engine.Blocks:
    """Return `QueryBlock`s. Each query's rows are shuffled, so that the table's order decides no tie or truncation."""
    roles = QueryRoles(str(data.roles.target), str(data.roles.groups), data.roles.weight)
    groups = grouped_blocks(data.table, roles.query, data.column_names, "query")
    return groups.map(_shuffled, roles, stream_key(seed, "queries"), len(data.table))


def _shuffled(groups: Groups, roles: QueryRoles, key: int, n_rows: int) -> QueryBlock:
    """Return the queries that have weight, each with its rows in a keyed random order."""
    order, _ = rank_rows(permutation(key, groups.row_numbers, n_rows).astype(np.float64), groups.starts)
    weights = roles.weights(groups)
    sizes = np.diff(groups.starts)
    order = order[np.repeat(weights > 0, sizes)]
    starts = np.append(0, np.cumsum(sizes[weights > 0]))
    queries = Queries(roles.labels(groups)[order], starts, weights[weights > 0])
    return QueryBlock(groups.rows.take(order), queries, int(groups.row_numbers.min(initial=n_rows)))


def ranknet_derivatives(queries: Queries, scores: np.ndarray, truncation: int) -> QueryDerivatives:
    """Pair each row with the `truncation` rows after it. A query's loss is the mean over its pairs."""
    sums, n_pairs = _pair_derivatives(queries.labels, queries.starts, scores, np.empty(0), len(scores), truncation)
    shares = 1 / np.maximum(n_pairs, 1)
    return QueryDerivatives(sums.losses * shares, sums.gradients * queries.by_row(shares))


def lambdarank_derivatives(
    queries: Queries, scores: np.ndarray, ranked_by: np.ndarray, truncation: int
) -> QueryDerivatives:
    """Pair each of the top `truncation` rows with all below it. A pair weighs what a swap would do to the NDCG."""
    labels, starts, _ = queries
    order, _ = rank_rows(ranked_by, starts)
    values = gains(labels, starts)
    ideal = queries.by_row(ideal_dcg(values, starts, truncation))
    values = np.divide(values, ideal, out=np.zeros(len(values)), where=ideal > 0)
    discounts = 1 / np.log2(np.arange(np.diff(starts).max(initial=1)) + 2)
    sums, _ = _pair_derivatives(values[order], starts, scores[order], discounts, truncation, len(scores))
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return QueryDerivatives(sums.losses, sums.gradients[inverse])


def _pair_derivatives(
    values: np.ndarray, starts: np.ndarray, scores: np.ndarray, discounts: np.ndarray, n_top: int, n_following: int
) -> tuple[QueryDerivatives, np.ndarray]:
    out = QueryDerivatives(np.zeros(len(starts) - 1), np.zeros(len(scores)))
    n_pairs = np.zeros(len(starts) - 1)
    _add_pairs(values, starts, scores, discounts, n_top, n_following, out, n_pairs)
    return out, n_pairs


@kernel(writes=("out", "n_pairs"))
def _add_pairs(
    values: np.ndarray,
    starts: np.ndarray,
    scores: np.ndarray,
    discounts: np.ndarray,
    n_top: int,
    n_following: int,
    out: QueryDerivatives,
    n_pairs: np.ndarray,
) -> None:
    """Pair each query's first `n_top` rows with the `n_following` rows after them, where their `values` differ.

    A pair weighs the difference of its values times that of its `discounts`. Without discounts, it weighs 1.
    """
    for query in range(len(n_pairs)):
        start = starts[query]
        stop = starts[query + 1]
        for upper in range(start, min(stop, start + n_top)):
            end = min(stop, upper + 1 + n_following)
            own_discounts = discounts[upper - start :]
            loss, count = _add_first_rows_pairs(values[upper:end], scores[upper:], own_discounts, out.gradients[upper:])
            out.losses[query] += loss
            n_pairs[query] += count


@reordering_helper
def _add_first_rows_pairs(
    values: np.ndarray, scores: np.ndarray, discounts: np.ndarray, gradients: np.ndarray
) -> tuple[float, float]:
    """Pair the first row with the others of `values`, without a branch. Return the pairs' loss and their number."""
    first_value = values[0]
    first_score = scores[0]
    first_discount = discounts[0] if len(discounts) else 0.0
    total_loss = 0.0
    first_gradient = 0.0
    n_pairs = 0.0
    for row in range(1, len(values)):
        gap = first_value - values[row]
        is_pair = 1.0 * (gap != 0)
        weight = abs(gap) * (first_discount - discounts[row]) if len(discounts) else is_pair
        loss, gradient, _ = score_loss(LOGISTIC, 0.0, first_score - scores[row], 1.0 * (gap > 0), 1)
        total_loss += weight * loss
        first_gradient += weight * gradient
        gradients[row] -= weight * gradient
        n_pairs += is_pair
    gradients[0] += first_gradient
    return total_loss, n_pairs


def listnet_derivatives(queries: Queries, scores: np.ndarray) -> QueryDerivatives:
    """A query's loss is the divergence of softmax(scores) from softmax(labels): the chances of coming first."""
    log_target = _log_softmax(queries.labels, queries.starts)
    log_predicted = _log_softmax(scores, queries.starts)
    target = np.exp(log_target)
    predicted = np.exp(log_predicted)
    losses = sum_by_query(target * (log_target - log_predicted), queries.starts)
    return QueryDerivatives(losses, predicted - target)


def _log_softmax(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    queries = query_of_rows(starts)
    shifted = values - np.maximum.reduceat(values, starts[:-1])[queries]
    return shifted - np.log(sum_by_query(np.exp(shifted), starts))[queries]
