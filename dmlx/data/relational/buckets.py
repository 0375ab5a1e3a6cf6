"""What joins and aggregates share: bringing rows together by key, and giving each left row the columns that it finds.

A small right table becomes one index, which is broadcast, and the left rows search it as they are read. Otherwise both
tables go through the engine's shuffle, each bucket of right rows becomes an index, and a second shuffle puts what the
left rows found back in their order. Only keys and times of the left table move. A bucket's rows arrive in parts and in
the table's order, so a key may have more rows than fit in memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import duckdb
import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.groups import placing_step
from dmlx.data.memo import Deferred
from dmlx.data.pieces import gathered, variable_columns, without_dictionaries
from dmlx.data.plan import Block, Step
from dmlx.data.relational.hashing import buckets_of
from dmlx.data.sql_syntax import spilling_connection
from dmlx.data.table import Table
from dmlx.engine import tuning
from dmlx.engine.storage import local_folder

ROW = "row_number"  # the column with each row's number in its table
QUERY_BYTES = 2**28  # It is the same on any worker, since a query that spills adds floats in another order.

_BROADCAST_COPIES = 10  # a worker's memory must be able to hold a broadcast table this many times
_INDEX_BYTES_PER_ROW = 16  # beyond a row's keys and number, which an index of one number does not keep
_LONG_BLOCK = 4  # times the usual rows, since each query of DuckDB costs as much as 50,000 narrow rows
_MAX_LONG_BLOCK_COLUMNS = 8
_MAX_BUCKET_BYTES = 2**25


class Side(NamedTuple):
    """One input of a join or an aggregate. `convert` turns rows of `columns` into encoded keys and other values."""

    table: Table
    columns: Sequence[str]
    convert: Callable[[pa.Table], pa.Table]

    @property
    def row_bytes(self) -> float:
        """Roughly the size of a converted row with its number."""
        return self.table.plan.row_bytes(self.table.schema_of(self.columns)) + 8

    def blocks(self, numbered: bool = False) -> engine.Blocks:
        """Return the converted rows as an Arrow table for each block. With `numbered`, they have the column `ROW`."""
        schema = self.table.schema_of(self.columns)
        is_narrow = len(schema) <= _MAX_LONG_BLOCK_COLUMNS and not variable_columns(schema)
        n_rows = _LONG_BLOCK * tuning.max_block_rows if is_narrow else None
        blocks = self.table.blocks(self.columns, kept_bytes_per_row=math.ceil(self.row_bytes), rows_per_block=n_rows)
        return blocks.map(_converted, self.convert, numbered)


class RightIndex(Protocol):
    """Right rows, prepared for being searched."""

    def lookup(self, rows: pa.Table, positions: Sequence[int]) -> list[Any]:
        """Return the new columns at `positions` for converted left rows. No row's values may depend on other rows."""


def _converted(block: Block, convert: Callable[[pa.Table], pa.Table], numbered: bool) -> pa.Table:
    rows = convert(without_dictionaries(block.rows))
    return rows.append_column(ROW, [np.arange(block.start, block.start + len(rows))]) if numbered else rows


def without_missing(rows: pa.Table, columns: Sequence[str]) -> pa.Table:
    """Return the rows that have a value in each of `columns`."""
    for name in columns:
        if rows[name].null_count:
            rows = rows.filter(rows[name].is_valid())
    return rows


def bucket_partitions(n_rows: int, row_bytes: float) -> list[range]:
    """Return the buckets that each task takes. Their total number follows from the two arguments alone."""
    bucket_rows = max(1, min(tuning.bucket_rows, int(_MAX_BUCKET_BYTES / row_bytes)))
    n_buckets = max(1, math.ceil(n_rows / bucket_rows))
    return engine.split_into_partitions(n_buckets, engine.blocks_per_task(int(bucket_rows * row_bytes)))


def by_key(name: str, blocks: engine.Blocks, keys: list[str], partitions: list[range]) -> engine.Blocks:
    """Shuffle Arrow tables by their encoded `keys`. Each new block is an iterator over the parts of one bucket."""
    addressed = blocks.map(_address, keys, partitions[-1].stop)
    return addressed.shuffle_rows(name, partitions, in_parts=True).map(_tables)


def _address(rows: pa.Table, keys: list[str], n_buckets: int) -> engine.Addressed:
    return engine.Addressed(buckets_of(rows.select(keys), n_buckets), (rows,))


def _tables(parts: Iterable[tuple[pa.Table]]) -> Iterator[pa.Table]:
    return (rows for (rows,) in parts)


def with_found_columns(
    left: Side,
    right: Side,
    keys: list[str],
    make_index: Callable[..., RightIndex],
    schema: pa.Schema,
    max_broadcast_rows: float = math.inf,
) -> Table:
    """Return the left table with the columns `schema`, which its rows look up in an index of the right rows.

    ``make_index(parts, budget)`` gets right rows in order, and the memory budget for what it stores. Nothing is
    computed until one of those columns is read.
    """
    prepare = Deferred(_finding_step, left, right, keys, make_index, schema, max_broadcast_rows)
    # The prepared step may have an entry for each source batch, so a later filter must not leave out files.
    return with_lineage(left.table.with_step(Step(prepare, (), schema, per_source_batch=())), right.table)


def _finding_step(
    left: Side, right: Side, keys: list[str], make_index: Callable, schema: pa.Schema, max_broadcast_rows: float
) -> Callable[[set[str]], Step]:
    n_right = len(right.table)
    make_index = partial(make_index, budget=engine.Budget.current())
    max_bytes = min(tuning.max_broadcast_bytes, engine.worker_memory() / _BROADCAST_COPIES)
    is_small = n_right <= max_broadcast_rows and n_right * (right.row_bytes + _INDEX_BYTES_PER_ROW) <= max_bytes
    if is_small or not len(left.table):
        parts = right.blocks().per_partition("join-read") if is_small else [[_no_rows(right)]]
        [index] = engine.persist([engine.stage("join-index", broadcast=True)(_index_of_all, make_index, parts)])
        return partial(_lookup_step, left, index, schema)
    found_bytes = right.table.plan.row_bytes(schema) + 8
    partitions = bucket_partitions(max(len(left.table), n_right), max(left.row_bytes, right.row_bytes, found_bytes))
    left_buckets = by_key("join-left", left.blocks(numbered=True), keys, partitions)
    right_buckets = by_key("join-right", right.blocks(), keys, partitions)
    found = left_buckets.zip(right_buckets).flat_map(_search_bucket, make_index, schema, found_bytes)
    step = placing_step(left.table, schema, found, found_bytes)
    return lambda needed: step


def _lookup_step(left: Side, index: engine.Task, schema: pa.Schema, needed: set[str]) -> Step:
    positions = [position for position, name in enumerate(schema.names) if name in needed]
    return Step(
        _look_up, tuple(left.columns), pa.schema(map(schema.field, positions)), (left.convert, index, positions)
    )


def _no_rows(side: Side) -> pa.Table:
    return side.convert(side.table.schema_of(side.columns).empty_table())


def _index_of_all(make_index: Callable[[Iterator[pa.Table]], RightIndex], parts: list[list[pa.Table]]) -> RightIndex:
    return make_index(chain.from_iterable(parts))


def _look_up(
    rows: pa.Table, convert: Callable[[pa.Table], pa.Table], index: RightIndex, positions: list[int]
) -> list[Any]:
    return index.lookup(convert(rows), positions)


def _search_bucket(
    bucket: tuple[Iterator[pa.Table], Iterator[pa.Table]], make_index: Callable, schema: pa.Schema, found_bytes: float
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Worker code: yield the new columns and the row numbers of a bucket's left rows, in parts of bounded size."""
    left_parts, right_parts = bucket
    index = make_index(right_parts)
    yield schema.empty_table(), np.empty(0, np.int64)  # a shuffle needs a block from every task
    for _, rows in gathered(left_parts, max(1, min(2 * tuning.bucket_rows, int(_MAX_BUCKET_BYTES / found_bytes)))):
        yield pa.Table.from_arrays(index.lookup(rows, range(len(schema))), schema=schema), rows[ROW].to_numpy()


def relation_of(parts: Iterator[pa.Table], max_bytes: int) -> duckdb.DuckDBPyRelation:
    """Return at least one part as a relation that can be read once, by a query that may hold `max_bytes` in memory."""
    first = next(parts)
    batches = (batch for rows in chain([first], parts) for batch in rows.to_batches())
    stream = pa.RecordBatchReader.from_batches(first.schema, batches).__arrow_c_stream__()
    return spilling_connection(max_bytes, local_folder()).from_arrow(stream)


def with_lineage(table: Table, *inputs: Table, joins: Sequence[Deferred] = ()) -> Table:
    """Return `table`, noting the files and the joins behind the `inputs` that it is made from, and further `joins`."""
    plan = table.plan
    origins = chain(plan.joined_origins, *(other.plan.origins for other in inputs))
    all_joins = chain(plan.joins, *(other.plan.joins for other in inputs), joins)
    distinct_origins = tuple({id(origin): origin for origin in origins}.values())
    plan = replace(plan, joined_origins=distinct_origins, joins=tuple(dict.fromkeys(all_joins)))
    return Table(plan, table.schema, table._row_memo)


def match_count(step: str, keys: Sequence[str], table: Table, is_matched: str) -> Deferred[dict[str, Any]]:
    """Return a join's row of `Table.join_summary`. The column `is_matched` of `table` says which rows found a match."""
    return Deferred(_count_matches, step, ", ".join(keys), table.select(is_matched))


def _count_matches(step: str, keys: str, matches: Table) -> dict[str, Any]:
    counts = matches.per_source_batch("join-count", _count_rows, matches.columns)
    n_rows, n_matched = sum(counts, np.zeros(2, np.int64)).tolist()
    n_unmatched = n_rows - n_matched
    share = n_unmatched / max(1, n_rows)
    return {"step": step, "on": keys, "rows": n_rows, "unmatched": n_unmatched, "unmatched_share": share}


def _count_rows(rows: pa.Table) -> np.ndarray:
    return np.array([len(rows), sum(chunk.true_count for chunk in rows.column(0).chunks)])
