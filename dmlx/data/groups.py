"""Shuffles that bring the rows of each group together, and that put per-row results back in the table's order.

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
from dmlx.data.pieces import without_dictionaries
from dmlx.data.plan import Block, Step, block_rows
from dmlx.data.roles import labels_of
from dmlx.data.table import Table


class Groups(NamedTuple):
    """Whole groups. Group g has the rows [starts[g], starts[g + 1])."""

    rows: pa.Table
    row_numbers: np.ndarray  # int64 (rows,): where each row is in the table
    starts: np.ndarray  # int64 (groups + 1,)


def grouped_blocks(
    table: Table, key: str, columns: Sequence[str], role: str = "group", *, singly: bool = False
) -> engine.Blocks:
    """Return the rows of `key` and `columns` as blocks of `Groups`, some of which may be empty.

    A missing key is an error, whose message calls the column by its `role`. With `singly`, each block is a partition by
    itself, which suits tasks that need much more memory than their rows take.
    """
    names = list(dict.fromkeys([key, *columns]))
    bucket_rows = block_rows(len(names))
    bytes_per_row = row_bytes(len(names))
    n_buckets = max(1, -(-len(table) // bucket_rows))
    addressed = table.blocks(names, kept_bytes_per_row=bytes_per_row).map(_address_by_key, key, role, n_buckets)
    max_buckets = 1 if singly else engine.blocks_per_task(bucket_rows * bytes_per_row)
    partitions = engine.split_into_partitions(n_buckets, max_buckets)
    return addressed.shuffle_rows("table-group", partitions).map(_sort_into_groups, key)


def with_placed(table: Table, schema: pa.Schema, blocks: engine.Blocks) -> Table:
    """Return `table` with the new columns of `schema`, whose values come from `blocks` in any order.

    Each block is a pair: an Arrow table, and the number in `table` of each of its rows. The new columns are computed
    now and kept on the workers. The table's other columns are still read from their source.
    """
    return table.with_step(placing_step(table, schema, blocks, row_bytes(len(schema))))


def placing_step(table: Table, schema: pa.Schema, blocks: engine.Blocks, bytes_per_row: float) -> Step:
    """Return the step with which `with_placed` adds its columns."""
    batches = in_row_order(blocks, table.source_batch_offsets(), bytes_per_row)
    return Step(_placed_columns, (), schema, per_source_batch=batches)


def in_row_order(blocks: engine.Blocks, offsets: np.ndarray, bytes_per_row: float) -> list[tuple[engine.Task, int]]:
    """Sort pairs of an Arrow table and its rows' numbers into the ranges that start at `offsets`, and keep them.

    Return for each range a task, and the position in that task's result of the range's table.
    """
    max_ranges = engine.blocks_per_task(int(np.diff(offsets).max() * bytes_per_row))
    partitions = engine.split_into_partitions(len(offsets) - 1, max_ranges)
    addressed = blocks.map(_address_by_row_number, engine.broadcast("table-offsets", offsets))
    tasks = addressed.shuffle_rows("table-place", partitions).map(_sorted_by_number).persist("table-place").results
    return [(task, index) for task, part in zip(tasks, partitions, strict=True) for index in range(len(part))]


def row_bytes(n_columns: int) -> int:
    """Return roughly how many bytes a row takes in a shuffle, together with its row number."""
    return 8 * (n_columns + 1)


def key_hashes(block: Block, key: str, role: str = "group") -> np.ndarray:
    """Return a uint64 hash of each row's key. It is the same in every process, and equal for 7 and 7.0."""
    Column.of(block.rows.schema.field(key))  # This refuses a type that cannot be a key.
    return hashes_of(labels_of(block, key, role))


def _address_by_key(block: Block, key: str, role: str, n_buckets: int) -> engine.Addressed:
    buckets = (key_hashes(block, key, role) % np.uint64(n_buckets)).astype(np.intp)
    row_numbers = np.arange(block.start, block.start + len(buckets))
    return engine.Addressed(buckets, (without_dictionaries(block.rows), row_numbers))


def _sort_into_groups(bucket: tuple[pa.Table, np.ndarray], key: str) -> Groups:
    rows, numbers = bucket
    keys = comparable(rows[key])
    order = pc.sort_indices(keys).to_numpy()  # stable, and the rows come in order
    rows = rows.take(order)
    keys = comparable(rows[key])
    changes = np.flatnonzero(np.asarray(pc.not_equal(keys[1:], keys[:-1]))) + 1
    return Groups(rows, numbers[order], np.unique([0, *changes, len(rows)]).astype(np.int64))


def _address_by_row_number(block: tuple[pa.Table, np.ndarray], offsets: np.ndarray) -> engine.Addressed:
    _, row_numbers = block
    return engine.Addressed(np.searchsorted(offsets, row_numbers, "right") - 1, block)


def _sorted_by_number(batch: tuple[pa.Table, np.ndarray]) -> pa.Table:
    rows, row_numbers = batch
    return rows.take(np.argsort(row_numbers))


def _placed_columns(rows: pa.Table, entry: tuple[Sequence[pa.Table], int]) -> list[pa.ChunkedArray]:
    batches, index = entry
    return batches[index].columns
