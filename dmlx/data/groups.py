"""Bringing the rows of each group together, wherever in the table they are, and putting results back in place.

Rows go to buckets by a hash of their key. The number of buckets follows from the number of rows, and a bucket is sorted
by key and then by row number, so the result depends on no file, worker or storage type. A group must fit one task.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.identity import comparable, hashes_of
from dmlx.data.plan import Block, block_rows
from dmlx.data.roles import labels_of
from dmlx.data.table import Table
from dmlx.engine.caching import reserve

_RUN_BYTES = 2**26


class Groups(NamedTuple):
    """Whole groups. Group g has the rows [starts[g], starts[g + 1])."""

    rows: pa.Table
    row_numbers: np.ndarray  # int64 (rows,): where each row is in the table
    starts: np.ndarray  # int64 (groups + 1,)


def grouped_blocks(
    table: Table, key: str, columns: Sequence[str], role: str = "group", *, singly: bool = False
) -> engine.Blocks:
    """`Groups` of `key` and `columns`, some perhaps empty. A missing key is an error that names its `role`.

    With `singly`, each is a run of its own: for tasks that need much more than the rows.
    """
    names = list(dict.fromkeys([key, *columns]))
    n_buckets, size = max(1, -(-len(table) // block_rows(len(names)))), row_bytes(len(names))
    dealt = table.blocks(names, kept_bytes_per_row=size).map(_deal, key, role, n_buckets)
    runs = engine.split_into_partitions(n_buckets, 1 if singly else _max_blocks(block_rows(len(names)), size))
    return dealt.shuffle_rows("table-group", runs, reserve(len(table) * size)).map(_gather, key)


def with_placed(table: Table, schema: pa.Schema, blocks: engine.Blocks) -> Table:
    """`table` with the columns of `schema`, from blocks of (Arrow rows, the number in `table` that each is to have).

    The new columns are computed now and kept on the workers. The others are read where they are.
    """
    offsets, size = table.source_batch_offsets(), row_bytes(len(schema))
    runs = engine.split_into_partitions(len(offsets) - 1, _max_blocks(table.plan.source_batch_rows, size))
    dealt, spill = blocks.map(_address, engine.broadcast("table-pieces", offsets)), reserve(len(table) * size)
    held = engine.persist(
        dealt.shuffle_rows("table-place", runs, spill).map(_in_place).map(spill).per_partition("table-place")
    )
    pieces = [(node, at) for node, run in zip(held, runs, strict=True) for at in range(len(run))]
    return table.derive(zip(schema.names, schema.types, strict=True), _placed_columns, [], per_source_batch=pieces)


def row_bytes(n_columns: int) -> int:
    """About what a row takes in a shuffle, with its number."""
    return 8 * (n_columns + 1)


def _max_blocks(n_rows: int, size: int) -> int:
    """A task holds its whole run of shuffled blocks at once."""
    return max(1, _RUN_BYTES // (n_rows * size))


def key_hashes(block: Block, key: str, role: str = "group") -> np.ndarray:
    """uint64 hashes that are the same in every process, and equal for 7 and 7.0."""
    Column.of(block.rows.schema.field(key))  # This refuses a type that cannot be a key.
    return hashes_of(labels_of(block, key, role))


def _deal(block: Block, key: str, role: str, n_buckets: int) -> engine.Addressed:
    buckets = (key_hashes(block, key, role) % np.uint64(n_buckets)).astype(np.intp)
    return engine.Addressed(buckets, (block.rows, np.arange(block.start, block.start + len(buckets))))


def _gather(bucket: tuple[pa.Table, np.ndarray], key: str) -> Groups:
    rows, numbers = bucket
    keys = comparable(rows[key])
    order = pc.sort_indices(keys).to_numpy()  # stable, and the rows come in order
    rows = rows.take(order)
    keys = comparable(rows[key])
    changes = np.flatnonzero(np.asarray(pc.not_equal(keys[1:], keys[:-1]))) + 1
    return Groups(rows, numbers[order], np.unique([0, *changes, len(rows)]).astype(np.int64))


def _address(block: tuple[pa.Table, np.ndarray], offsets: np.ndarray) -> engine.Addressed:
    return engine.Addressed(np.searchsorted(offsets, block[1], "right") - 1, block)


def _in_place(piece: tuple[pa.Table, np.ndarray]) -> pa.Table:
    return piece[0].take(np.argsort(piece[1]))


def _placed_columns(rows: pa.Table, piece: tuple[list[pa.Table], int]) -> list[pa.ChunkedArray]:
    run, at = piece
    return run[at].columns
