"""The scores of user-based and item-based recommenders, from their neighbours and their ratings.

A user-based score reads the ratings of the user's neighbours. Where all the ratings are too many for memory, the users
are scored in batches, and each batch gathers only its neighbours' rows. The sums keep their order, and so their bits.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.sources import offsets_of
from dmlx.jit import helper, kernel, unsigned
from dmlx.models.recommend.ratings import Biases
from dmlx.models.recommend.seen import StoredRows
from dmlx.models.recommend.sparse import Sparse, position_of, row_of


class ScoreRule(NamedTuple):
    """How the neighbours' residuals or amounts make up a score."""

    is_user_based: bool
    is_implicit: bool
    damping: float


class UserBatch(NamedTuple):
    """Some of the users to score, and two matrices that hold all that their scores need."""

    positions: np.ndarray | slice  # among the users that were asked for
    rows: np.ndarray  # the number that each of those users has in the matrices
    left: Sparse
    right: Sparse


Batches = Callable[[np.ndarray], Iterable[UserBatch]]  # takes the codes of users


def one_batch(left: Sparse, right: Sparse, users: np.ndarray) -> list[UserBatch]:
    """Return all `users` at once, for matrices that are in memory."""
    return [UserBatch(slice(None), users, left, right)]


def gathered_batches(neighbors: Sparse, ratings: StoredRows, users: np.ndarray) -> Iterator[UserBatch]:
    """Yield batches of `users` with their own neighbours and those neighbours' ratings, both numbered anew."""
    max_entries = engine.tuning.max_gathered_ratings
    order = np.argsort(users, kind="stable")
    distinct, firsts, sorted_rows = np.unique(users[order], return_index=True, return_inverse=True)
    bounds = np.append(firsts, len(users))
    mean_neighbors = max(1, len(neighbors.columns) // neighbors.n_rows)
    group_size = max(1, max_entries // mean_neighbors)  # which bounds the copy of their lists of neighbours
    for group_start in range(0, len(distinct), group_size):
        listed = neighbors.take(distinct[group_start : group_start + group_size])
        # A neighbour of several users counts several times here, so a batch may be smaller than it could be.
        entries_before = offsets_of(ratings.lengths(listed.columns))[listed.starts[:-1]]
        batch_starts = np.unique(entries_before // max_entries, return_index=True)[1].tolist()
        for start, stop in pairwise([*batch_starts, listed.n_rows]):
            batch = listed.rows(start, stop)
            others, columns = np.unique(batch.columns, return_inverse=True)
            in_batch = slice(bounds[group_start + start], bounds[group_start + stop])
            rows = (sorted_rows[in_batch] - (group_start + start)).astype(users.dtype)
            yield UserBatch(
                order[in_batch], rows, batch._replace(columns=columns.astype(np.int32)), ratings.take(others)
            )


def add_pair_scores(
    batches: Batches, rule: ScoreRule, users: np.ndarray, items: np.ndarray, scores: np.ndarray
) -> None:
    """Add to `scores` the neighbours' part for each pair. A batch's matrices are the neighbours and the ratings."""
    for positions, rows, neighbors, seen in batches(users):
        batch_scores = scores[positions]
        _add_pair_scores(neighbors, seen, rule, rows, items[positions], batch_scores)
        scores[positions] = batch_scores


def row_scores(batches: Batches, rule: ScoreRule, biases: Biases, users: np.ndarray) -> np.ndarray:
    """Return the score of each of `users` with every item, from the product of each batch's matrices."""
    scores = (biases.mean + biases.users[users])[:, None] + biases.items
    sums = np.zeros((len(biases.items), 2))
    for positions, rows, left, right in batches(users):
        batch_scores = scores[positions]
        _add_row_scores(left, right, rule, rows, sums, batch_scores)
        scores[positions] = batch_scores
    return scores


@helper
def _score_from_sums(total: float, weight: float, rule: ScoreRule) -> float:
    return total if rule.is_implicit or weight == 0 else total / (weight + rule.damping)


@kernel(writes=("scores",))
def _add_pair_scores(
    neighbors: Sparse, seen: Sparse, rule: ScoreRule, users: np.ndarray, items: np.ndarray, scores: np.ndarray
) -> None:
    for pair in range(len(users)):
        user = users[pair]
        item = items[pair]
        total = weight = 0.0
        others, similarities = row_of(neighbors, user if rule.is_user_based else item)
        for i in range(len(others)):
            rated, values = row_of(seen, others[i] if rule.is_user_based else user)
            position = position_of(rated, item if rule.is_user_based else others[i])
            if position >= 0:
                total += np.float64(similarities[i]) * values[position]
                weight += similarities[i]
        scores[pair] += _score_from_sums(total, weight, rule)


@kernel(writes=("sums", "scores"))
def _add_row_scores(
    left: Sparse, right: Sparse, rule: ScoreRule, users: np.ndarray, sums: np.ndarray, scores: np.ndarray
) -> None:
    """Add the scores from the users' rows of left × right: similarities × residuals, or residuals × similaritiesᵀ."""
    for row in range(len(users)):
        inner, factors = row_of(left, users[row])
        for i in range(len(inner)):
            items, values = row_of(right, inner[i])
            for entry in range(len(items)):
                cell = sums[unsigned(items[entry])]
                cell[0] += np.float64(factors[i]) * values[entry]
                cell[1] += factors[i] if rule.is_user_based else values[entry]
        for i in range(len(inner)):
            for item in row_of(right, inner[i])[0]:
                cell = sums[unsigned(item)]
                scores[row, unsigned(item)] += _score_from_sums(cell[0], cell[1], rule)
                cell[0] = cell[1] = 0
