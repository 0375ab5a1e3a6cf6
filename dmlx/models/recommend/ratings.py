"""The rating matrix of a fit, in shards of users and again in shards of items, and its baseline of biases.

One pass over the table finds the ids. A second codes the rows and shuffles them to their users' shards, and one more
shuffle turns those into shards of items. Each shuffle moves 12 bytes a rating. The shards follow the cluster's size, so
whatever is computed from them must be computed row by row.

A small table is instead read once into the driver, which makes the same shards without a task graph.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.plan import Block
from dmlx.data.records import stored
from dmlx.data.roles import finite_numbers
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.jit import kernel, unsigned
from dmlx.models.recommend.ids import IdCounts, Ids, count_ids, id_column, merge_id_counts, sort_id_counts
from dmlx.models.recommend.sparse import Sparse, from_entries, merge_duplicates, row_of, stack_rows

SHUFFLED_BYTES_PER_RATING = 12
COLLECTED_BYTES_PER_RATING = 32  # 8 in the matrix, and the rest for its copies in transit
USE_LARGER_WORKERS = "Use fewer, larger workers."

_ID_BYTES_PER_ROW = 24  # while the ids are counted
_MAX_RATING = 1e15
_N_BIAS_SWEEPS = 5
_PLAIN_AMOUNTS = (1.0, 20.0)  # amounts are compressed unless the largest lies in this range


class RatingColumns(NamedTuple):
    """The columns that a recommender reads. Without a `value` column, each row is one event."""

    user: str
    item: str
    value: str | None
    is_implicit: bool

    @property
    def names(self) -> list[str]:
        return [name for name in (self.user, self.item, self.value) if name is not None]

    def values(self, block: Block) -> np.ndarray:
        """Return the float64 ratings or, for implicit feedback, the amounts. A bare event has the amount 1."""
        if self.value is None:
            return np.ones(block.rows.num_rows)
        values = finite_numbers(block, self.value, "target")
        is_bad = (values > _MAX_RATING) | (values < (0 if self.is_implicit else -_MAX_RATING))
        if is_bad.any():
            row = int(np.argmax(is_bad))
            needs = "amounts from 0 to" if self.is_implicit else "ratings no larger than"
            actual = f"{values[row]:g} in row {block.start + row:,}"
            raise DmlxError(f"The target column {self.value!r} must hold {needs} {_MAX_RATING:g}, but has {actual}.")
        return values

    def used_rows(self, block: Block) -> tuple[Block, np.ndarray]:
        """Return the rows that a fit uses, and their values. An amount of 0 is no event."""
        values = self.values(block)
        if not self.is_implicit or values.all():
            return block, values
        # The ids are checked before rows are dropped, so that an error names the row's number in the table.
        id_column(block, self.user, "user")
        id_column(block, self.item, "item")
        return Block(block.start, block.rows.filter(values > 0)), values[values > 0]


class ShardedMatrix(NamedTuple):
    """A matrix on the workers. Shard s is the `Sparse` of the rows from ``edges[s]`` up to ``edges[s + 1]``."""

    tasks: list[engine.Task]  # each gives a sequence of one shard, which may be on disk
    edges: list[int]

    @classmethod
    def of(cls, matrix: Sparse, name: str) -> "ShardedMatrix":
        """Cut a matrix that is in this process into a shard for each core."""
        edges = even_edges(np.diff(matrix.starts), engine.cores())
        return cls([engine.broadcast(name, [matrix.rows(*bounds)]) for bounds in pairwise(edges)], edges)

    def map(self, name: str, function: Callable[..., Any], *args: Any) -> list[engine.Task]:
        """Return a task for ``function(shard, the number of its first row, *args)`` for each shard."""
        make = engine.stage(name)
        return [make(_on_shard, function, *shard, args) for shard in zip(self.tasks, self.edges[:-1], strict=True)]


def _on_shard(function: Callable[..., Any], stored: Sequence[Sparse], first: int, args: tuple) -> Any:
    return function(stored[0], first, *args)


class RatingSummary(NamedTuple):
    """Statistics of the matrix, in which repeated (user, item) rows are one entry."""

    user_counts: np.ndarray  # int64 (users,): distinct items
    item_counts: np.ndarray  # int64 (items,): distinct users
    mean: float
    std: float
    range: tuple[float, float]


class Ratings(NamedTuple):
    """The training data of a recommender."""

    users: Ids
    items: Ids
    by_user: ShardedMatrix
    by_item: ShardedMatrix  # the transpose
    summary: RatingSummary
    matrix: Sparse | None  # (users, items), if it has been collected in this process

    def with_values(self, function: Callable[[np.ndarray], np.ndarray]) -> "Ratings":
        """Return the same entries with `function` of their values. The summary stays that of the given values."""
        by_user, by_item = (
            side._replace(tasks=side.map("ratings-values", _with_values, function))
            for side in (self.by_user, self.by_item)
        )
        matrix = None if self.matrix is None else _with_values(self.matrix, 0, function)[0]
        return self._replace(by_user=by_user, by_item=by_item, matrix=matrix)

    def compressed(self) -> "Ratings":
        """Return log₂(1 + amount / the amounts' geometric mean), unless the amounts are small counts already."""
        low, high = _PLAIN_AMOUNTS
        if low <= self.summary.range[1] <= high:
            return self
        log_sums = np.concatenate(engine.compute(self.by_user.map("ratings-measure", _row_log_sums)))
        return self.with_values(partial(_compress, math.exp(log_sums.sum() / self.summary.user_counts.sum())))


def _with_values(shard: Sparse, first: int, function: Callable[[np.ndarray], np.ndarray]) -> list[Sparse]:
    return [shard._replace(values=function(shard.values.astype(np.float64)).astype(np.float32))]


def _row_log_sums(shard: Sparse, first: int) -> np.ndarray:
    logs = np.log(np.maximum(shard.values, np.finfo(np.float32).tiny), dtype=np.float64)
    return np.bincount(shard.row_of_entries(), logs, shard.n_rows)


def _compress(typical: float, amounts: np.ndarray) -> np.ndarray:
    return np.log2(1 + amounts / typical)


def read_if_small(table: Table, columns: RatingColumns) -> list[Block] | None:
    """Return the table's blocks in this process, or None if they should stay on the workers."""
    max_rows = min(engine.tuning.max_driver_ratings, engine.tuning.max_collected_ratings)
    if not 0 < len(table) <= max_rows or engine.requested_plan() == "spread":
        return None
    with table.in_driver_if_short():
        by_partition = engine.compute(table.blocks(columns.names).per_partition("ratings-read"))
    return [block for blocks in by_partition for block in blocks]


def find_ids(table: Table, columns: RatingColumns, blocks: list[Block] | None = None) -> list[tuple[Ids, np.ndarray]]:
    """Return the users and the items, each with their numbers of rows. This checks every value that a fit reads.

    `blocks` are from `read_if_small`.
    """
    if not len(table):
        raise DmlxError("The table has no rows: found 0 sample(s) to fit on.")
    if blocks is None:
        lazy_blocks = table.blocks(columns.names, kept_bytes_per_row=_ID_BYTES_PER_ROW)
        counts = lazy_blocks.by_partition(_count_both_sides, columns)
        sides = engine.compute_one(counts.reduce("ratings-ids", _merge_both_sides, _sort_both_sides, fan_in=4))
    else:
        sides = _sort_both_sides(_count_both_sides(blocks, columns))
    users, _ = sides[0]
    if not len(users):
        raise DmlxError(f"Every amount in {columns.value!r} is zero, so there is nothing to fit on.")
    return sides


def _count_both_sides(blocks: Iterable[Block], columns: RatingColumns) -> list[IdCounts]:
    users = []
    items = []
    for block in blocks:
        used, _ = columns.used_rows(block)
        users.append(id_column(used, columns.user, "user"))
        items.append(id_column(used, columns.item, "item"))
    return [count_ids(_concatenated(users)), count_ids(_concatenated(items))]


def _concatenated(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks], columns[0].type)


def _merge_both_sides(earlier: list[IdCounts], later: list[IdCounts]) -> list[IdCounts]:
    return list(map(merge_id_counts, earlier, later))


def _sort_both_sides(sides: list[IdCounts]) -> list[tuple[Ids, np.ndarray]]:
    return list(map(sort_id_counts, sides))


def load_ratings(table: Table, columns: RatingColumns, ids: list[tuple[Ids, np.ndarray]], collect: bool) -> Ratings:
    """Build the shards, which stay on the workers and may spill. `ids` are from `find_ids`.

    With `collect`, the whole matrix is also brought to this process.
    """
    (users, rows_per_user), (items, rows_per_item) = ids
    n_cores = engine.cores()
    n_shards = n_cores * math.ceil(len(table) / (engine.tuning.ratings_per_shard * n_cores))
    user_edges = even_edges(rows_per_user, n_shards)
    item_edges = even_edges(rows_per_item, n_shards)
    blocks = table.blocks(columns.names, kept_bytes_per_row=SHUFFLED_BYTES_PER_RATING)

    entries = blocks.map(_address_to_users, columns, engine.broadcast("ratings-ids", (users, items)), user_edges)
    average = not columns.is_implicit
    by_user = _shuffle_to_shards("ratings-by-user", entries, user_edges, _user_shard, len(items), average)
    transposed = [
        engine.Partition(number, _address_to_items, (shard, user_edges[number], item_edges))
        for number, shard in enumerate(by_user.tasks)
    ]
    by_item = _shuffle_to_shards("ratings-by-item", engine.Blocks(transposed), item_edges, from_entries)

    statistics = by_user.map("ratings-measure", _row_statistics)
    item_counts = by_item.map("ratings-measure", _row_lengths)
    summarize = engine.stage("ratings-summary")(_summarize, statistics, item_counts)
    summary, *stored = engine.compute([summarize, *(by_user.tasks if collect else ())])
    shards = [shard for (shard,) in stored]
    return Ratings(users, items, by_user, by_item, summary, stack_rows(shards) if collect else None)


def ratings_of_blocks(blocks: list[Block], columns: RatingColumns, ids: list[tuple[Ids, np.ndarray]]) -> Ratings:
    """Return what `load_ratings` does, for `blocks` that are in this process."""
    (users, _), (items, _) = ids
    by_block = [coded_entries(block, columns, (users, items)) for block in blocks]
    user_codes, item_codes, values = map(np.concatenate, zip(*by_block, strict=True))
    matrix = _user_shard(user_codes, item_codes, values, len(users), len(items), average=not columns.is_implicit)
    transposed = matrix.transposed(len(items))
    summary = _summarize([_row_statistics(matrix, 0)], [_row_lengths(transposed, 0)])
    by_user = ShardedMatrix.of(matrix, "ratings-by-user")
    by_item = ShardedMatrix.of(transposed, "ratings-by-item")
    return Ratings(users, items, by_user, by_item, summary, matrix)


def even_edges(counts: np.ndarray, n_shards: int) -> list[int]:
    """Return the bounds of ranges of rows that have about equally many entries. No range is empty."""
    ends = offsets_of(counts.astype(np.int64))
    return np.unique(np.searchsorted(ends, np.linspace(0, ends[-1], n_shards + 1))).tolist()


def coded_entries(block: Block, columns: RatingColumns, ids: tuple[Ids, Ids]) -> tuple[np.ndarray, ...]:
    """Return the users' codes, the items' codes and the values of the rows that a fit uses."""
    block, values = columns.used_rows(block)
    users = ids[0].codes(block, columns.user, "user")
    items = ids[1].codes(block, columns.item, "item")
    if min(users.min(initial=0), items.min(initial=0)) < 0:
        raise DmlxError("The table gave other rows when it was read again.")
    return users, items, values.astype(np.float32)


def _address_to_users(block: Block, columns: RatingColumns, ids: tuple[Ids, Ids], edges: list[int]) -> engine.Addressed:
    users, items, values = coded_entries(block, columns, ids)
    return engine.Addressed(np.searchsorted(edges[1:], users, "right"), (users, items, values))


def _address_to_items(stored: Sequence[Sparse], first: int, edges: list[int]) -> Iterator[engine.Addressed]:
    (shard,) = stored
    shard_of_item = np.repeat(np.arange(len(edges) - 1, dtype=np.min_scalar_type(len(edges))), np.diff(edges))
    yield engine.Addressed(shard_of_item[shard.columns], (shard.columns, shard.row_of_entries(first), shard.values))


def _shuffle_to_shards(
    name: str, entries: engine.Blocks, edges: list[int], build: Callable, *args: Any
) -> ShardedMatrix:
    """Shuffle addressed entries, and keep ``build(rows, columns, values, number of rows, *args)`` for each shard."""
    received = entries.shuffle_rows(name, engine.split_into_partitions(len(edges) - 1, 1))
    shards = received.numbered().map(_build_shard, edges, build, args)
    return ShardedMatrix(shards.persist(name).results, edges)


def _build_shard(numbered: tuple[int, tuple], edges: list[int], build: Callable[..., Sparse], args: tuple) -> Sparse:
    shard, (rows, columns, values) = numbered
    return build(rows - edges[shard], columns, values, edges[shard + 1] - edges[shard], *args)


def _user_shard(
    users: np.ndarray, items: np.ndarray, values: np.ndarray, n_users: int, n_items: int, average: bool
) -> Sparse:
    # Grouping by item and then transposing sorts each user's entries by item, which puts duplicates side by side.
    return merge_duplicates(from_entries(items, users, values, n_items).transposed(n_users), average)


def _row_lengths(shard: Sparse, first: int) -> np.ndarray:
    return np.diff(shard.starts)


def _row_statistics(shard: Sparse, first: int) -> np.ndarray:
    """Return each row's count, sum, sum of squares about its mean, minimum and maximum, as a (5, rows) array."""
    statistics = np.empty((5, shard.n_rows))
    _fill_row_statistics(shard, statistics)
    return statistics


@kernel(writes=("statistics",))
def _fill_row_statistics(shard: Sparse, statistics: np.ndarray) -> None:
    for row in range(statistics.shape[1]):
        _, values = row_of(shard, row)
        total = squares = 0.0
        low = np.inf
        high = -np.inf
        for value in values:
            total += value
            low = min(low, value)
            high = max(high, value)
        for value in values:
            squares += (value - total / len(values)) ** 2
        statistics[0, row] = len(values)
        statistics[1, row] = total
        statistics[2, row] = squares
        statistics[3, row] = low
        statistics[4, row] = high


def _summarize(user_statistics: list[np.ndarray], item_counts: list[np.ndarray]) -> RatingSummary:
    counts, sums, squares, low, high = np.concatenate(user_statistics, axis=1)
    mean = sums.sum() / counts.sum()
    std = np.sqrt((squares + counts * (sums / counts - mean) ** 2).sum() / counts.sum())
    extremes = float(low.min()), float(high.max())
    return RatingSummary(counts.astype(np.int64), np.concatenate(item_counts), float(mean), float(std), extremes)


@stored
class Biases(NamedTuple):
    """The baseline for ratings: mean + user's bias + item's bias."""

    mean: float
    users: np.ndarray  # float64 (users,)
    items: np.ndarray  # float64 (items,)

    def predict(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the baseline of each pair of codes. An unknown user or item has no bias."""
        return self.mean + np.where(users < 0, 0, self.users[users]) + np.where(items < 0, 0, self.items[items])

    def transposed(self) -> "Biases":
        """Return the baseline of the matrix whose rows are the items."""
        return Biases(self.mean, self.items, self.users)


def zero_biases(ratings: Ratings) -> Biases:
    """Return the baseline for implicit feedback."""
    return Biases(0.0, np.zeros(len(ratings.users)), np.zeros(len(ratings.items)))


def fit_biases(ratings: Ratings, penalty: float) -> Biases:
    """Fit the baseline by ridge regression. Each sweep solves all the items with the users fixed, then all the users.

    The sweeps are one task graph, in which only the biases move between workers.
    """
    mean = ratings.summary.mean
    join = engine.stage("biases-join", broadcast=True)
    users = join(np.zeros, len(ratings.users))
    for _ in range(_N_BIAS_SWEEPS):
        items = join(np.concatenate, ratings.by_item.map("biases-items", _solve_biases, users, mean, penalty))
        users = join(np.concatenate, ratings.by_user.map("biases-users", _solve_biases, items, mean, penalty))
    return Biases(mean, *engine.compute([users, items]))


def residuals(shard: Sparse, first: int, biases: Biases) -> Sparse:
    """Return the ratings less the baseline. The shard's rows are those of `biases.users` from number `first` on."""
    values = np.empty_like(shard.values)
    _subtract_biases(shard, biases.mean + biases.users[first:], biases.items, values)
    return shard._replace(values=values)


def _solve_biases(shard: Sparse, first: int, column_biases: np.ndarray, mean: float, penalty: float) -> np.ndarray:
    sums = np.empty(shard.n_rows)
    counts = np.diff(shard.starts)
    _sum_differences(shard, column_biases, sums)
    return (sums - mean * counts) / (counts + penalty)


@kernel(writes=("sums",))
def _sum_differences(shard: Sparse, column_biases: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(sums)):
        columns, values = row_of(shard, row)
        total = 0.0
        for entry in range(len(columns)):
            total += values[entry] - column_biases[unsigned(columns[entry])]
        sums[row] = total


@kernel(writes=("out",))
def _subtract_biases(shard: Sparse, row_biases: np.ndarray, column_biases: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(shard.starts) - 1):
        for entry in range(unsigned(shard.starts[row]), unsigned(shard.starts[row + 1])):
            out[entry] = shard.values[entry] - row_biases[row] - column_biases[unsigned(shard.columns[entry])]
