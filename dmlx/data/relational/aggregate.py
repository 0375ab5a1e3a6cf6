"""`Table.aggregate`: one row for each group, in the order of the groups' first rows.

The rows are shuffled by key, and DuckDB aggregates each bucket on one thread as its rows stream by, in their order.
A second shuffle sorts the groups by their first rows. If the first block has few groups, and every function can be
merged from partial results, each block is aggregated before the shuffle, which then has little to move.

Blocks, buckets and that choice all follow from the data alone, so floats are added in the same order on any cluster.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.expressions import from_duckdb, to_duckdb
from dmlx.data.groups import in_row_order, row_bytes
from dmlx.data.memo import Deferred
from dmlx.data.relational.buckets import (
    QUERY_BYTES,
    ROW,
    Side,
    bucket_partitions,
    by_key,
    relation_of,
    with_lineage,
)
from dmlx.data.relational.calls import Aggregates, Call, unused_prefix
from dmlx.data.relational.keys import Keys, own_keys
from dmlx.data.schemas import is_number
from dmlx.data.sources import DeferredSource, Names, Source, Stream, offsets_of, overlaps, recut
from dmlx.data.table import Table
from dmlx.engine import tuning
from dmlx.errors import DmlxError, ParameterError

_STREAM_ROWS = 2**16
_MIN_ROWS_PER_GROUP = 4  # in a block, for partial results to be worth computing
_BY_ROW_NUMBER = {"first": "arg_min_null", "last": "arg_max_null", "any_value": "arg_min"}
_MERGED_BY = {"count": "sum", "count_if": "sum", "sum": "sum"} | {
    function: function for function in ("min", "max", "bool_and", "bool_or")
}


class _Query(NamedTuple):
    """A GROUP BY. Its result has the encoded `keys`, the columns `terms`, and the number of each group's first row."""

    keys: list[str]
    terms: list[str]

    def run(self, parts: Iterator[pa.Table]) -> pa.Table:
        terms = ", ".join([*self.keys, *self.terms, f"min({ROW}) AS {ROW}"])
        try:
            return relation_of(parts, QUERY_BYTES).aggregate(terms, ", ".join(self.keys)).to_arrow_table()
        except duckdb.OutOfMemoryException as error:
            raise DmlxError(
                "A group has too many values for an aggregate that keeps them all, such as list() or string_agg(): "
                f"they may take {engine.format_bytes(QUERY_BYTES)}."
            ) from error
        except duckdb.Error as error:
            raise DmlxError(f"The aggregate failed: {str(error).splitlines()[0]}") from error


def aggregate(table: Table, by: list[str], texts: Mapping[str, Any]) -> Table:
    """Return what `Table.aggregate` does."""
    key_fields = table.schema_of(by)
    if not by and not texts:
        raise DmlxError('Give the keys as by, or an aggregate such as rows="count(*)".')
    if clashes := [name for name in texts if name in by]:
        raise ParameterError(f"The aggregate {clashes[0]!r} has the name of a key. Give it another.", clashes[0])
    keys = own_keys(key_fields)
    aggregates = Aggregates(texts, table.schema, key_fields, unused_prefix([*table.columns, *texts]))
    rows = Side(table, list(dict.fromkeys([*by, *aggregates.columns])), partial(_convert, keys, aggregates))
    schema = pa.schema([*key_fields, *aggregates.calls.values()])
    groups = Table.from_source(DeferredSource(schema, Deferred(_compute, rows, keys, aggregates, schema)))
    return aggregates.with_outputs(with_lineage(groups, table)).select([*by, *texts])


def _convert(keys: Keys, aggregates: Aggregates, rows: pa.Table) -> pa.Table:
    return to_duckdb(pa.table(keys.encode(rows) | aggregates.inputs_of(rows)))


def _compute(rows: Side, keys: Keys, aggregates: Aggregates, schema: pa.Schema) -> Source:
    n_rows = len(rows.table)
    blocks = rows.blocks(numbered=True)
    query, partial_query, merging_query = _queries(keys, aggregates)
    n_shuffled = n_rows
    partials = None
    if partial_query and merging_query and n_rows > tuning.max_block_rows and _has_few_groups(blocks, partial_query):
        blocks = partials = blocks.map(_aggregate_block, partial_query).persist("aggregate-partial")
        n_shuffled = partials.aggregate(engine.Reduction("aggregate-count", len))
        query = merging_query
    partitions = bucket_partitions(n_shuffled if keys.names else 0, row_bytes(max(len(schema), len(rows.columns))))
    buckets = by_key("aggregate", blocks, keys.encoded_names, partitions)
    groups = buckets.map(_aggregate_bucket, query, keys, aggregates, schema)
    # Even if every row starts a group, a range then has no more groups than a bucket has rows.
    range_rows = max(1, n_rows if n_shuffled <= tuning.bucket_rows else tuning.bucket_rows)
    offsets = np.append(np.arange(0, max(1, n_rows), range_rows), max(1, n_rows))
    source = _KeptTables(schema, in_row_order(groups, offsets, rows.table.plan.row_bytes(schema) + 8))
    if partials is not None:
        partials.release()
    return source


def _queries(keys: Keys, aggregates: Aggregates) -> tuple[_Query, _Query | None, _Query | None]:
    """Return the query over a bucket's rows and, if there are any, those over a block and over the blocks' results."""
    names = keys.encoded_names
    inputs = aggregates.input_schema
    direct = []
    partial_terms: list[str] = []
    merged = []
    for position, (call, field) in enumerate(aggregates.calls.items()):
        call = _following_row_order(call)
        template = "coalesce({}, 0)" if call.function in ("count", "count_if") else "{}"
        template = f"CAST({template} AS BIGINT)" if field.type == pa.int64() else template
        direct.append(f"{template.format(call.sql)} AS result{position}")
        if (merge := _merge_sql(call, inputs, partial_terms)) is not None:
            merged.append(f"{template.format(merge)} AS result{position}")
    if len(merged) < len(direct):
        return _Query(names, direct), None, None
    return _Query(names, direct), _Query(names, partial_terms), _Query(names, merged)


def _following_row_order(call: Call) -> Call:
    """Return the call with the table's order written out, where DuckDB would not promise one."""
    is_listing = call.function in ("list", "string_agg")
    if call.is_distinct:
        return replace(call, order=call.order or call.arguments[:1]) if is_listing else call
    if call.function in _BY_ROW_NUMBER and not call.order:
        return replace(call, function=_BY_ROW_NUMBER[call.function], arguments=(*call.arguments, ROW))
    return replace(call, order=(*call.order, ROW)) if call.order or is_listing else call


def _merge_sql(call: Call, inputs: pa.Schema, partial_terms: list[str]) -> str | None:
    """Add the call's partial results to `partial_terms`, and return the SQL that merges them, or None if none does."""

    def partial_result(partial_call: Call) -> str:
        partial_terms.append(f"{partial_call.sql} AS partial{len(partial_terms)}")
        return f"partial{len(partial_terms) - 1}"

    if call.is_distinct or call.order:
        return None
    if call.function in _MERGED_BY and len(call.arguments) <= 1:
        return f"{_MERGED_BY[call.function]}({partial_result(call)})"
    if call.function == "avg" and is_number(inputs.field(call.arguments[0]).type):
        total = partial_result(replace(call, function="sum"))
        return f"CAST(sum({total}) AS DOUBLE) / sum({partial_result(replace(call, function='count'))})"
    if call.function in _BY_ROW_NUMBER.values() and call.arguments[1:] == (ROW,):
        value = partial_result(call)
        position = Call("max" if call.function == "arg_max_null" else "min", (ROW,), call.condition)
        return f"{call.function}({value}, {partial_result(position)})"
    return None


def _has_few_groups(blocks: engine.Blocks, query: _Query) -> bool:
    first_partition = engine.Blocks(blocks.partitions[:1])
    return engine.compute_one(first_partition.per_partition("aggregate-sample", _is_first_reduced, query)[0])


def _is_first_reduced(blocks: Iterable[pa.Table], query: _Query) -> bool:
    rows = next(iter(blocks))
    return len(_aggregate_block(rows, query._replace(terms=[]))) * _MIN_ROWS_PER_GROUP <= len(rows)


def _aggregate_block(rows: pa.Table, query: _Query) -> pa.Table:
    return query.run(iter([rows.combine_chunks()]))


def _aggregate_bucket(
    parts: Iterator[pa.Table], query: _Query, keys: Keys, aggregates: Aggregates, schema: pa.Schema
) -> tuple[pa.Table, np.ndarray]:
    """Worker code: return a bucket's groups, and the numbers of their first rows."""
    first = next(parts)
    # The parts' bounds follow the cluster, so DuckDB must not see them.
    batches = (rows.combine_chunks() for rows in recut(chain([first], parts), _STREAM_ROWS))
    if not keys.names:  # without GROUP BY, there is a result even for no rows
        query = query._replace(keys=[])
    groups = query.run(chain([first.slice(0, 0)], batches))
    columns = keys.decode(groups)
    for position, (call, field) in enumerate(aggregates.calls.items()):
        columns.append(from_duckdb(groups[f"result{position}"], field.type, aggregates.texts[call]))
    return pa.Table.from_arrays(columns, schema=schema), groups[ROW].fill_null(0).to_numpy()


class _KeptTables:
    """A source of the tables that `in_row_order` keeps on the workers."""

    def __init__(self, schema: pa.Schema, tables: list[tuple[engine.Task, int]]) -> None:
        self.schema = schema
        self._tables = tables
        count = engine.stage("aggregate-count")
        sizes = engine.compute([count(_lengths, task) for task in dict.fromkeys(task for task, _ in tables)])
        self._offsets = offsets_of(list(chain.from_iterable(sizes)))
        self.n_rows = int(self._offsets[-1])

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        parts = [(*self._tables[part], skip, take) for part, skip, take in overlaps(self._offsets, start, stop)]
        return _read_kept, (parts, Names(schema.names))


def _lengths(tables: Iterable[pa.Table]) -> list[int]:
    return list(map(len, tables))


def _read_kept(parts: list[tuple[Sequence[pa.Table], int, int, int]], names: Names) -> Iterator[pa.Table]:
    return (tables[index].select(names).slice(skip, take) for tables, index, skip, take in parts)
