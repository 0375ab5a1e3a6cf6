"""The baseline for ratings: mean + user's bias + item's bias, by ridge regression.

Each sweep solves all items with the users fixed, and then all users. The sweeps are one graph. Only biases move.
"""

from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.records import stored
from dmlx.jit import kernel, unsigned
from dmlx.models.recommend.ratings import Ratings
from dmlx.models.recommend.sparse import Sparse, row_of

_SWEEPS = 5


@stored
class Biases(NamedTuple):
    mean: float
    users: np.ndarray  # float64 (users,)
    items: np.ndarray  # float64 (items,)

    def predict(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """An unknown user or item has no bias."""
        return self.mean + np.where(users < 0, 0, self.users[users]) + np.where(items < 0, 0, self.items[items])

    @property
    def turned(self) -> "Biases":
        """For the matrix whose rows are items."""
        return Biases(self.mean, self.items, self.users)


def no_biases(ratings: Ratings) -> Biases:
    return Biases(0.0, np.zeros(len(ratings.users)), np.zeros(len(ratings.items)))


def fit_biases(ratings: Ratings, penalty: float) -> Biases:
    mean, join = ratings.mean, engine.stage("biases-join", broadcast=True)
    users = join(np.zeros, len(ratings.users))
    for _ in range(_SWEEPS):
        items = join(np.concatenate, ratings.by_item.map("biases-items", _solve, users, mean, penalty))
        users = join(np.concatenate, ratings.by_user.map("biases-users", _solve, items, mean, penalty))
    return Biases(mean, *engine.compute([users, items]))


def residuals(shard: Sparse, first: int, biases: Biases) -> Sparse:
    """The ratings less the baseline, whose `users` are the rows from number `first` on."""
    values = np.empty_like(shard.values)
    _subtract(shard, biases.mean + biases.users[first:], biases.items, values)
    return shard._replace(values=values)


def _solve(shard: Sparse, first: int, others: np.ndarray, mean: float, penalty: float) -> np.ndarray:
    sums, counts = np.empty(shard.n_rows), np.diff(shard.starts)
    _sum_differences(shard, others, sums)
    return (sums - mean * counts) / (counts + penalty)


@kernel(writes=("sums",))
def _sum_differences(shard: Sparse, others: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(sums)):
        (columns, values), total = row_of(shard, row), 0.0
        for at in range(len(columns)):
            total += values[at] - others[unsigned(columns[at])]
        sums[row] = total


@kernel(writes=("out",))
def _subtract(shard: Sparse, own: np.ndarray, others: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(shard.starts) - 1):
        for entry in range(unsigned(shard.starts[row]), unsigned(shard.starts[row + 1])):
            out[entry] = shard.values[entry] - own[row] - others[unsigned(shard.columns[entry])]
