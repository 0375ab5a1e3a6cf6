"""Exact weighted quantiles of groups of rows that are spread over shards.

Each group has a bracket of sortable keys that holds its quantile. A pass cuts the brackets into 512 buckets, and each
shrinks to the least and greatest key of one bucket. Four or five passes are usual, and eight always suffice.
"""

from typing import NamedTuple

import numpy as np

from dmlx.data.sketch import from_keys
from dmlx.intrinsics import bit_length
from dmlx.jit import kernel, unsigned

_BUCKET_BITS = 9
_LEAST, _GREATEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


class Buckets(NamedTuple):
    """int64 (groups, buckets) each."""

    weight: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def merged(self, other: "Buckets") -> "Buckets":
        return Buckets(self.weight + other.weight, np.minimum(self.low, other.low), np.maximum(self.high, other.high))


class Brackets(NamedTuple):
    level: float
    low: np.ndarray  # int64 (groups,)
    high: np.ndarray
    rank: np.ndarray | None  # the weight from `low` up to the quantile, once the groups' weights are known

    @classmethod
    def around_all(cls, level: float, n_groups: int) -> "Brackets":
        return cls(level, np.full(n_groups, _LEAST), np.full(n_groups, _GREATEST), None)

    @property
    def quantiles(self) -> np.ndarray | None:
        """Each group's least value that reaches the level, or 0 if it has no weight. None until all are known."""
        return from_keys(self.low, False) if (self.low == self.high).all() else None

    def narrowed(self, buckets: Buckets) -> "Brackets":
        reached, groups = np.cumsum(buckets.weight, axis=1), np.arange(len(self.low))
        rank = np.ceil(self.level * reached[:, -1]).astype(np.int64) if self.rank is None else self.rank
        chosen = groups, np.argmax(reached >= rank[:, None], axis=1)
        low, high = (np.where(rank > 0, ends[chosen], 0) for ends in (buckets.low, buckets.high))
        return Brackets(self.level, low, high, rank - reached[chosen] + buckets.weight[chosen])

    def buckets(self, keys: np.ndarray, weights: np.ndarray, order: np.ndarray, ranges: np.ndarray) -> Buckets:
        """Group g has the rows ``order[ranges[g, 0] : ranges[g, 1]]``. `weights` are int64."""
        shape = (len(ranges), 2**_BUCKET_BITS)
        buckets = Buckets(np.zeros(shape, np.int64), np.full(shape, _GREATEST), np.full(shape, _LEAST))
        _count(self.low, self.high, keys, weights, order, ranges, buckets)
        return buckets


@kernel(writes=("out",))
def _count(
    lows: np.ndarray,
    highs: np.ndarray,
    keys: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    ranges: np.ndarray,
    out: Buckets,
) -> None:
    for group in range(len(ranges)):
        low, high, rows = lows[group], highs[group], order[ranges[group, 0] : ranges[group, 1]]
        shift = unsigned(max(0, bit_length(unsigned(high) - unsigned(low)) - _BUCKET_BITS))
        for at in range(len(rows)):
            key = keys[rows[at]]
            if low <= key <= high and weights[rows[at]]:
                bucket = (unsigned(key) - unsigned(low)) >> shift
                out.weight[group, bucket] += weights[rows[at]]
                out.low[group, bucket] = min(out.low[group, bucket], key)
                out.high[group, bucket] = max(out.high[group, bucket], key)
