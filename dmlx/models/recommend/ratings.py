"""From a table to the rating matrix, in shards of users and again in shards of items.

One pass finds the ids. A second codes the rows and shuffles them to their users' shards, and one more shuffle turns
those into shards of items. Each moves 12 bytes a rating. Shards follow the cluster's size, so whatever is computed from
them must be computed row by row.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.plan import Block
from dmlx.data.records import stored
from dmlx.data.roles import finite_numbers
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.engine.caching import reserve
from dmlx.errors import DmlxError
from dmlx.jit import kernel, unsigned
from dmlx.models.recommend.ids import Ids, ids_in, merge_tallies, sort_tally, tally
from dmlx.models.recommend.sparse import Sparse, by_row, row_of, stacked, without_repeats

_SHARD_RATINGS, _LARGEST_RATING = 4_000_000, 1e15
BYTES_AN_ENTRY, _BYTES_TO_TALLY = 12, 24
BYTES_TO_COLLECT = 32  # an entry: 8 in the matrix, and room for copies of it in transit


class Columns(NamedTuple):
    user: str
    item: str
    value: str | None
    is_implicit: bool

    @property
    def names(self) -> list[str]:
        return [name for name in (self.user, self.item, self.value) if name is not None]

    def values(self, block: Block) -> np.ndarray:
        """float64 ratings or, for implicit feedback, amounts: 1 for a bare event."""
        if self.value is None:
            return np.ones(block.rows.num_rows)
        values = finite_numbers(block, self.value, "target")
        if (is_bad := (values > _LARGEST_RATING) | (values < (0 if self.is_implicit else -_LARGEST_RATING))).any():
            row = int(np.argmax(is_bad))
            needs = "amounts from 0 to" if self.is_implicit else "ratings no larger than"
            found = f"{values[row]:g} in row {block.start + row:,}"
            raise DmlxError(f"The target column {self.value!r} must hold {needs} {_LARGEST_RATING:g}, but has {found}.")
        return values

    def counted(self, block: Block) -> tuple[Block, np.ndarray]:
        """The rows that count, and their values. An amount of 0 is no event."""
        values = self.values(block)
        if not self.is_implicit or values.all():
            return block, values
        ids_in(block, self.user, "user"), ids_in(block, self.item, "item")  # while row numbers are still the table's
        return Block(block.start, block.rows.filter(values > 0)), values[values > 0]


class Shards(NamedTuple):
    """Shard s is a `Sparse` of the rows [edges[s], edges[s + 1]), on some worker."""

    nodes: list[engine.Task]
    edges: list[int]

    def map(self, name: str, function: Callable[..., Any], *args: Any) -> list[engine.Task]:
        """``function(shard, the number of its first row, *args)``"""
        make = engine.stage(name)
        return [make(function, node, first, *args) for node, first in zip(self.nodes, self.edges, strict=False)]

    def mapped(self, name: str, function: Callable[..., Sparse], *args: Any) -> "Shards":
        return Shards(self.map(name, function, *args), self.edges)


class Ratings(NamedTuple):
    users: Ids
    items: Ids
    by_user: Shards
    by_item: Shards
    user_counts: np.ndarray  # int64: distinct items
    item_counts: np.ndarray  # int64: distinct users
    mean: float
    spread: float  # the standard deviation
    range: tuple[float, float]
    matrix: Sparse | None  # (users, items), if it has been collected in this process


def find_ids(table: Table, columns: Columns) -> list[tuple[Ids, np.ndarray]]:
    """The users and the items, each with their numbers of rows. This checks every value that a fit reads."""
    if not len(table):
        raise DmlxError("The table has no rows: found 0 sample(s) to fit on.")
    runs = table.blocks(columns.names, kept_bytes_per_row=_BYTES_TO_TALLY).by_partition(_tally_run, columns)
    found = engine.compute_one(runs.reduce("ratings-ids", _merge_sides, _sorted_ids, fan_in=4))
    if not len(found[0][0]):
        raise DmlxError(f"Every amount in {columns.value!r} is zero, so there is nothing to fit on.")
    return found


def require_room(needed: int, subject: str, advice: str = "") -> None:
    if needed > (memory := engine.worker_memory()):
        raise DmlxError(
            f"{subject}: {needed / 1e9:.1f} GB in each worker, but the smallest has {memory / 1e9:.1f} GB. "
            f"Use fewer, larger workers{advice}."
        )


def load_ratings(table: Table, columns: Columns, ids: list[tuple[Ids, np.ndarray]], collects: bool) -> Ratings:
    """`ids` are from `find_ids`. The shards wait on the workers, which spill them if need be."""
    (users, user_rows), (items, item_rows) = ids
    n_shards = engine.cores() * -(-len(table) // (_SHARD_RATINGS * engine.cores()))
    user_edges, item_edges = even_edges(user_rows, n_shards), even_edges(item_rows, n_shards)
    blocks, spill = (
        table.blocks(columns.names, kept_bytes_per_row=BYTES_AN_ENTRY),
        reserve(3 * BYTES_AN_ENTRY * len(table)),
    )
    dealt = blocks.map(_deal, columns, engine.broadcast("ratings-ids", (users, items)), user_edges)
    by_user = _gather("ratings-by-user", dealt, user_edges, spill, _user_shard, len(items), not columns.is_implicit)
    runs = [engine.Partition(at, _turn, (node, user_edges[at], item_edges)) for at, node in enumerate(by_user.nodes)]
    by_item = _gather("ratings-by-item", engine.Blocks(runs), item_edges, spill, by_row)
    sides = by_user.map("ratings-measure", _measure_users), by_item.map("ratings-measure", _count_entries)
    summary, *shards = engine.compute([engine.stage("ratings-summary")(_summary, *sides), *by_user.nodes * collects])
    return Ratings(users, items, by_user, by_item, *summary, stacked(shards) if collects else None)  # type: ignore[call-arg]


def _count_entries(shard: Sparse, first: int) -> np.ndarray:
    return np.diff(shard.starts)


def _measure_users(shard: Sparse, first: int) -> np.ndarray:
    """(5, users): the count, the sum, the squared distances from the user's own mean, the lowest and the highest."""
    measures = np.empty((5, shard.n_rows))
    _fill_measures(shard, measures)
    return measures


@kernel(writes=("measures",))
def _fill_measures(shard: Sparse, measures: np.ndarray) -> None:
    for row in range(measures.shape[1]):
        values, total, squares, low, high = row_of(shard, row)[1], 0.0, 0.0, np.inf, -np.inf
        for value in values:
            total, low, high = total + value, min(low, value), max(high, value)
        for value in values:
            squares += (value - total / len(values)) ** 2
        measures[0, row], measures[1, row], measures[2, row] = len(values), total, squares
        measures[3, row], measures[4, row] = low, high


def _summary(by_user: list[np.ndarray], item_counts: list[np.ndarray]) -> tuple[Any, ...]:
    """The fields of `Ratings` from `user_counts` to `range`."""
    counts, sums, squares, low, high = np.concatenate(by_user, axis=1)
    mean = sums.sum() / counts.sum()
    spread = np.sqrt((squares + counts * (sums / counts - mean) ** 2).sum() / counts.sum())
    extremes = float(low.min()), float(high.max())
    return counts.astype(np.int64), np.concatenate(item_counts), float(mean), float(spread), extremes


def _tally_run(blocks: Iterable[Block], columns: Columns) -> list[tuple[pa.Array, np.ndarray]]:
    tallies: tuple[list, list] = [], []
    for block in blocks:
        counted = columns.counted(block)[0]
        for own, name, role in zip(tallies, columns, ("user", "item"), strict=False):
            own.append(ids_in(counted, str(name), role))
    return [tally(pa.chunked_array([chunk for ids in own for chunk in ids.chunks], own[0].type)) for own in tallies]


def _merge_sides(*runs: list[tuple[pa.Array, np.ndarray]]) -> list[tuple[pa.Array, np.ndarray]]:
    return [merge_tallies(list(side)) for side in zip(*runs, strict=True)]


def _sorted_ids(sides: list[tuple[pa.Array, np.ndarray]]) -> list[tuple[Ids, np.ndarray]]:
    return [sort_tally(*side) for side in sides]


def even_edges(counts: np.ndarray, n_shards: int) -> list[int]:
    """Ranges of rows with about equally many ratings, none empty."""
    ends = offsets_of(counts.astype(np.int64))
    return np.unique(np.searchsorted(ends, np.linspace(0, ends[-1], n_shards + 1))).tolist()


def _deal(block: Block, columns: Columns, ids: tuple[Ids, Ids], edges: list[int]) -> engine.Addressed:
    block, values = columns.counted(block)
    users, items = ids[0].codes(block, columns.user, "user"), ids[1].codes(block, columns.item, "item")
    if min(users.min(initial=0), items.min(initial=0)) < 0:
        raise DmlxError("The table gave other rows when it was read again.")
    return engine.Addressed(np.searchsorted(edges[1:], users, "right"), (users, items, values.astype(np.float32)))


def _turn(shard: Sparse, first: int, edges: list[int]) -> Iterator[engine.Addressed]:
    shard_of = np.repeat(np.arange(len(edges) - 1, dtype=np.min_scalar_type(len(edges))), np.diff(edges))
    yield engine.Addressed(shard_of[shard.columns], (shard.columns, shard.row_of_entries(first), shard.values))


def _gather(name: str, dealt: engine.Blocks, edges: list[int], spill: Callable, build: Callable, *args: Any) -> Shards:
    """Each shard is ``build(its rows, columns, values, number of rows, *args)``."""
    entries = dealt.shuffle_rows(name, engine.split_into_partitions(len(edges) - 1, 1), spill).numbered()
    return Shards(engine.persist(entries.map(_build, edges, build, args).map(spill).per_partition(name, next)), edges)


def _build(numbered: tuple[int, tuple], edges: list[int], build: Callable[..., Sparse], args: tuple) -> Sparse:
    shard, (rows, columns, values) = numbered
    return build(rows - edges[shard], columns, values, edges[shard + 1] - edges[shard], *args)


def _user_shard(
    users: np.ndarray, items: np.ndarray, values: np.ndarray, n_users: int, n_items: int, average: bool
) -> Sparse:
    return without_repeats(by_row(items, users, values, n_items).transposed(n_users), average)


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
