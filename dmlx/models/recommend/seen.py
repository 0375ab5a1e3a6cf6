"""What every user has seen, where that is too much for one process.

It is cut into parts by user, which stay on the workers and stream into the model file. A job that needs some users'
rows gets them by one shuffle, of 12 bytes an entry, from the parts that hold them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.groups import Groups
from dmlx.data.plan import Block
from dmlx.data.records import stored
from dmlx.data.sources import offsets_of, overlaps
from dmlx.engine.caching import reserve
from dmlx.errors import DmlxError
from dmlx.models.parts import Part, Parts
from dmlx.models.recommend.ids import UNKNOWN, Ids
from dmlx.models.recommend.ratings import BYTES_AN_ENTRY, BYTES_TO_COLLECT, Shards, even_edges, require_room
from dmlx.models.recommend.sparse import Sparse, row_starts, stacked

_PART_ENTRIES = 2**22


@stored
@dataclass(frozen=True)
class SpreadMatrix:
    """A `Sparse` whose rows [edges[p], edges[p + 1]) have their columns and values in part p."""

    starts: np.ndarray
    edges: np.ndarray
    parts: Parts
    n_columns: int
    has_values: bool

    @classmethod
    def of(cls, shards: Shards, counts: np.ndarray, n_columns: int, has_values: bool) -> "SpreadMatrix":
        """`counts` are the rows' numbers of entries. Unlike the shards, the parts follow from them alone."""
        starts = offsets_of(counts)
        edges, runs = even_edges(counts, -(-int(starts[-1]) // _PART_ENTRIES)), []
        for number, ends in enumerate(pairwise(edges)):
            pieces = [(shards.nodes[at], *rows) for at, *rows in overlaps(np.array(shards.edges), *ends)]
            runs.append(engine.Partition(number, iter, ([pieces],)))
        parts = engine.Blocks(runs).map(_cut, has_values).map(reserve(starts[-1] * BYTES_AN_ENTRY))
        held = Parts.computed("recommend-seen", parts, n_bytes=0)  # all, since making one again takes a whole shuffle
        return cls(starts, np.array(edges), held, n_columns, has_values)

    def is_sound(self, n_rows: int, n_columns: int, has_values: bool = True) -> bool:
        """A part is checked when it is read."""
        forms = [(array.dtype, array.shape) for array in (self.starts, self.edges)]
        return (
            forms == [(np.int64, (n_rows + 1,)), (np.int64, (self.parts.count + 1,))]
            and (self.edges[0], self.edges[-1], self.parts.width) == (0, n_rows, 2)
            and bool((np.diff(self.edges) > 0).all())
            and (self.n_columns, self.has_values) == (n_columns, has_values)
        )

    @cached_property
    def whole(self) -> Sparse:
        """In this process."""
        require_room(BYTES_TO_COLLECT * int(self.starts[-1]), "This needs what every user has seen")
        return stacked([_checked(part, number, *self._shape) for number, part in enumerate(self.parts)])

    def beside(self, blocks: engine.Blocks, rows_of: Callable[..., np.ndarray], *args: Any) -> engine.Blocks:
        """(block, a `Sparse` that is empty but for the rows ``rows_of(block, *args)``). This reads `blocks` twice."""
        runs = engine.compute(blocks.map(rows_of, *args).map(_distinct).per_partition("recommend-users"))
        wanted = list(chain.from_iterable(runs))
        rows, askers = np.concatenate(wanted), np.repeat(np.arange(len(wanted)), list(map(len, wanted)))
        order = np.argsort(rows, kind="stable")
        requests = engine.broadcast("recommend-requests", (rows[order], askers[order], *self._shape))
        needed = np.unique(np.searchsorted(self.edges, rows, "right") - 1).tolist() or [0]
        dealt = (
            engine.Blocks([self.parts.blocks.partitions[number] for number in needed]).numbered().map(_deal, requests)
        )
        targets = [range(run.first, run.first + len(own)) for run, own in zip(blocks.partitions, runs, strict=True)]
        spill = reserve(int(np.diff(self.starts)[rows].sum()) * BYTES_AN_ENTRY)
        return blocks.zip(dealt.shuffle_rows("recommend-seen", targets, spill).map(_as_matrix, len(self.starts) - 1))

    @property
    def _shape(self) -> tuple[Any, ...]:
        return self.starts, self.edges, self.n_columns, self.has_values

    def __reduce__(self) -> tuple[Any, ...]:
        return SpreadMatrix, (self.starts, self.edges, self.parts, self.n_columns, self.has_values)


def _cut(pieces: list[tuple[Sparse, int, int]], has_values: bool) -> Part:
    _, columns, values = stacked([shard.rows(skip, skip + take) for shard, skip, take in pieces])
    return columns, values if has_values else np.empty(0, np.float32)


def _checked(part: Part, number: int, starts: np.ndarray, edges: np.ndarray, *form: Any) -> Sparse:
    own = starts[edges[number] : edges[number + 1] + 1]
    if not (matrix := Sparse(own - own[0], *part)).is_sound(len(own) - 1, *form):
        raise DmlxError("The model's file is damaged: its ratings do not match its ids.")
    return matrix


def _distinct(rows: np.ndarray) -> np.ndarray:
    return np.unique(rows[rows >= 0])


def _deal(numbered: tuple[int, Part], requests: tuple[Any, ...]) -> engine.Addressed:
    (number, part), (rows, askers, starts, edges, *form) = numbered, requests
    matrix, own = (
        _checked(part, number, starts, edges, *form),
        slice(*np.searchsorted(rows, edges[number : number + 2])),
    )
    firsts, sizes = (of_rows[rows[own] - edges[number]] for of_rows in (matrix.starts, np.diff(matrix.starts)))
    entries = np.arange(sizes.sum()) + np.repeat(firsts - offsets_of(sizes)[:-1], sizes)
    values = (matrix.values[entries],) if len(matrix.values) else ()
    return engine.Addressed(
        np.repeat(askers[own], sizes), (np.repeat(rows[own], sizes), matrix.columns[entries], *values)
    )


def _as_matrix(entries: tuple[np.ndarray, ...], n_rows: int) -> Sparse:
    """The entries come in order."""
    rows, columns, *values = entries
    return Sparse(row_starts(rows, n_rows), columns, values[0] if values else np.empty(0, np.float32))


def users_of(groups: Groups, users: Ids, column: str) -> np.ndarray:
    return users.codes(Block(0, groups.rows), column, "user")


def coded(rows: pa.Table, ids: tuple[Ids, Ids]) -> list[np.ndarray]:
    """Unknown users get many negative codes, so that they make no single huge group."""
    sides = zip(ids, rows.column_names, ("user", "item"), strict=True)
    users, items = (own.codes(Block(0, rows), name, role) for own, name, role in sides)
    return [np.where(users == UNKNOWN, UNKNOWN - np.arange(len(users), dtype=np.int32), users), items]


def coded_users(groups: Groups) -> np.ndarray:
    return np.maximum(groups.rows["user"].to_numpy(), UNKNOWN)


def scored(paired: tuple[Groups, Callable[..., np.ndarray]]) -> tuple[pa.Table, np.ndarray]:
    groups, predict = paired
    return pa.table({"score": predict(coded_users(groups), groups.rows["item"].to_numpy())}), groups.row_numbers


def only_column(block: Block) -> np.ndarray:
    return block.rows.column(0).to_numpy()
