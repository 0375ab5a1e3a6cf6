"""From a table to the rating matrix, in shards of users and again in shards of items.

One pass finds the ids. A second codes the rows and shuffles them to their users' shards, and one more shuffle turns
those into shards of items. Each moves 12 bytes a rating. Shards follow the cluster's size, so whatever is computed from
them must be computed row by row.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.plan import Block
from dmlx.data.roles import finite_numbers
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.models.recommend.ids import Ids, ids_in, merge_tallies, sort_tally, tally
from dmlx.models.recommend.sparse import Sparse, by_row, stacked, without_repeats

_SHARD_RATINGS, _LARGEST_RATING = 4_000_000, 1e15
_BYTES_A_RATING = 32  # 8 in the matrix, and room for copies of it in transit

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]  # rows within a shard, columns, values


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

    nodes: list[engine.Node]
    edges: list[int]

    def map(self, name: str, function: Callable[..., Any], *args: Any) -> list[engine.Node]:
        """``function(shard, the number of its first row, *args)``"""
        make = engine.stage(name)
        return [make(function, node, first, *args) for node, first in zip(self.nodes, self.edges, strict=False)]


class Ratings(NamedTuple):
    users: Ids
    items: Ids
    by_user: Shards
    by_item: Shards
    matrix: Sparse  # (users, items), in this process


def find_ids(table: Table, columns: Columns) -> list[tuple[Ids, np.ndarray]]:
    """The users and the items, each with their numbers of rows. This checks every value that a fit reads."""
    if not len(table):
        raise DmlxError("The table has no rows: found 0 sample(s) to fit on.")
    runs = table.blocks(columns.names).per_run("ratings-ids", _tally_run, columns)
    merge = engine.stage("ratings-ids-merge")
    found = engine.compute([merge(_sorted_ids, runs, side) for side in range(2)])
    if not len(found[0][0]):
        raise DmlxError(f"Every amount in {columns.value!r} is zero, so there is nothing to fit on.")
    return found


def load_ratings(table: Table, columns: Columns) -> Ratings:
    if (needed := _BYTES_A_RATING * len(table)) > (memory := engine.worker_memory()):
        raise DmlxError(
            f"A recommender holds what every user has seen. {len(table):,} rows need {needed / 1e9:.1f} GB in each "
            f"worker, but the smallest has {memory / 1e9:.1f} GB. Use fewer, larger workers."
        )
    (users, user_counts), (items, item_counts) = find_ids(table, columns)
    n_shards = engine.cores() * -(-len(table) // (_SHARD_RATINGS * engine.cores()))
    user_edges, item_edges = _edges(user_counts, n_shards), _edges(item_counts, n_shards)
    dealt = table.blocks(columns.names).map(_deal, columns, engine.constant("ratings-ids", (users, items)), user_edges)
    by_user = _gather("ratings-by-user", dealt, user_edges, _user_shard, len(items), not columns.is_implicit)
    turned = by_user.map("ratings-turn", _turn, item_edges)
    blocks = engine.Blocks([engine.Run(at, iter, ([node],)) for at, node in enumerate(turned)])
    by_item = _gather("ratings-by-item", blocks, item_edges, by_row)
    return Ratings(users, items, by_user, by_item, stacked(engine.compute(by_user.nodes)))


def _tally_run(blocks: Iterable[Block], columns: Columns) -> list[tuple[pa.Array, np.ndarray]]:
    tallies: tuple[list, list] = [], []
    for block in blocks:
        counted = columns.counted(block)[0]
        for own, name, role in zip(tallies, columns, ("user", "item"), strict=False):
            own.append(ids_in(counted, str(name), role))
    return [tally(pa.chunked_array([chunk for ids in own for chunk in ids.chunks], own[0].type)) for own in tallies]


def _sorted_ids(runs: list[list[tuple[pa.Array, np.ndarray]]], side: int) -> tuple[Ids, np.ndarray]:
    return sort_tally(*merge_tallies([run[side] for run in runs]))


def _edges(counts: np.ndarray, n_shards: int) -> list[int]:
    """Shards of about equally many ratings, none empty."""
    ends = offsets_of(counts.astype(np.int64))
    return np.unique(np.searchsorted(ends, np.linspace(0, ends[-1], n_shards + 1))).tolist()


def _deal(block: Block, columns: Columns, ids: tuple[Ids, Ids], edges: list[int]) -> list[Entries]:
    block, values = columns.counted(block)
    users, items = ids[0].codes(block, columns.user, "user"), ids[1].codes(block, columns.item, "item")
    if min(users.min(initial=0), items.min(initial=0)) < 0:
        raise DmlxError("The table gave other rows when it was read again.")
    shards = np.searchsorted(np.array(edges[1:], np.int32), users, "right").astype(np.int32)
    order = by_row(shards, np.arange(len(users), dtype=np.int32), values.astype(np.float32), len(edges) - 1)
    parts = (order.rows(shard, shard + 1) for shard in range(order.n_rows))
    return [(users[p.columns] - first, items[p.columns], p.values) for p, first in zip(parts, edges, strict=False)]


def _turn(shard: Sparse, first: int, edges: list[int]) -> list[Entries]:
    by_item = by_row(shard.columns, shard.row_of_entries(first), shard.values, edges[-1])
    return [(part.row_of_entries(), *part[1:]) for part in (by_item.rows(*ends) for ends in pairwise(edges))]


def _gather(name: str, dealt: engine.Blocks, edges: list[int], build: Callable[..., Sparse], *args: Any) -> Shards:
    """Each shard is ``build(its rows, columns, values, number of rows, *args)``."""
    runs, make = dealt.shuffle(name, len(edges) - 1, most_per_run=1).runs, engine.stage(name)
    sizes = np.diff(edges).tolist()
    nodes = [make(_build, run.produce, run.args, build, size, args) for run, size in zip(runs, sizes, strict=True)]
    return Shards(engine.persist(nodes), edges)


def _build(
    receive: Callable[..., Any], parcels: tuple, build: Callable[..., Sparse], n_rows: int, args: tuple
) -> Sparse:
    (parts,) = receive(*parcels)
    return build(*map(np.concatenate, zip(*parts, strict=True)), n_rows, *args)


def _user_shard(
    users: np.ndarray, items: np.ndarray, values: np.ndarray, n_users: int, n_items: int, average: bool
) -> Sparse:
    return without_repeats(by_row(items, users, values, n_items).transposed(n_users), average)
