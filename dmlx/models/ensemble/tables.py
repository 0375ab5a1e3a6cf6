"""The table that an ensemble's members read many times."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from dmlx import engine
from dmlx.data.plan import read_blocks
from dmlx.data.sources import Stream, overlaps
from dmlx.data.table import Table
from dmlx.engine import dry_run
from dmlx.engine.caching import memory_budget

_OPEN_WIDTH = 16  # bytes, as a guess for text


def for_many_passes(table: Table) -> Table:
    """The same rows, held if they fit and otherwise read again in each pass. Either way its pieces are its blocks."""
    if not dry_run.is_on() and len(table) * sum(map(_width, table.schema.types)) <= memory_budget():
        return table.held()
    engine.report_note("Plan: the workers cannot hold the table, so each member reads it again.")
    return Table.from_source(_RowsOf(table))


def _width(kind: pa.DataType) -> float:
    return kind.bit_width / 8 if pa.types.is_primitive(kind) or pa.types.is_fixed_size_binary(kind) else _OPEN_WIDTH


class _RowsOf:
    """A table as a source, which numbers the rows that its filters leave."""

    def __init__(self, table: Table) -> None:
        self._table, self.schema, self.n_rows = table, table.schema, len(table)

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        plan, parts = self._table.plan, list(overlaps(self._table.source_batch_offsets(), start, stop))
        pieces = plan.read(range(parts[0][0], parts[-1][0] + 1), schema.names)
        return _rows, (pieces, parts[0][1], range(start, stop), plan.source_batch_rows, schema)


def _rows(*reading: Any) -> Iterator[pa.Table]:
    return (block.rows for block in read_blocks(*reading))
