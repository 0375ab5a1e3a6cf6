"""The lazy table."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from html import escape
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data import expressions, output, writer
from dmlx.data.describe import describe
from dmlx.data.files import PathLike
from dmlx.data.memo import Memo
from dmlx.data.origins import UnknownOrigin, note_origins
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.plan import (
    CachedSource,
    FileSet,
    Plan,
    Step,
    block_rows,
    max_partition_blocks,
    read_blocks,
    read_source_batches,
)
from dmlx.data.schemas import check_unique
from dmlx.data.sources import ComputedSource, Source, offsets_of
from dmlx.engine import dry_run
from dmlx.errors import DmlxError, unknown
from dmlx.rules import whole

_MAX_KEPT_PARTITION_BYTES = 2**26
_VARIABLE_WIDTH_BYTES = 16  # a guess at the size of a text or a list
_SMALL_TABLE_COPIES = 16  # A table is small if a worker's memory could take it this many times, at 8 bytes a cell.


class Table:
    """Rows in a fixed order, as a plan: nothing is read until a result is asked for.

    Make one with `dmlx.read_parquet` or `dmlx.as_table`. Every method leaves the table as it is and returns a new one.
    """

    def __init__(self, plan: Plan, schema: pa.Schema, row_memo: Memo) -> None:
        self.plan = plan
        self.schema = schema
        self.memo = Memo()
        self._row_memo = row_memo  # shared by the tables that have these very rows

    @classmethod
    def from_source(cls, source: Source, foreign_origins: tuple[FileSet, ...] = ()) -> "Table":
        return cls(Plan(source, foreign_origins=foreign_origins), source.schema, Memo())

    @classmethod
    def from_blocks(cls, name: str, blocks: engine.Blocks, schema: pa.Schema) -> "Table":
        """The Arrow tables in `blocks`, one after another. They are computed now, and kept on the workers."""
        return cls.from_source(ComputedSource(blocks.per_partition(name, _concatenate), schema))

    @property
    def columns(self) -> list[str]:
        return self.schema.names

    def select(self, columns: str | Sequence[str]) -> "Table":
        """Only `columns`, in that order."""
        return Table(self.plan, self.schema_of(_as_list(columns)), self._row_memo)

    def drop(self, columns: str | Sequence[str]) -> "Table":
        """All but `columns`."""
        dropped = set(self.schema_of(_as_list(columns)).names)
        return self.select([name for name in self.columns if name not in dropped])

    def filter(self, condition: str) -> "Table":
        """The rows for which the SQL expression `condition` is true. Null counts as false."""
        expression = expressions.parse(condition, self.schema)
        if not pa.types.is_boolean(expression.type):
            raise DmlxError(f"The filter {condition!r} gives {expression.type}, not true or false.")
        return self._without_other_files(expression).keep_rows(expression, expression.columns)

    def assign(self, /, **columns: str) -> "Table":
        """Add or replace columns by SQL expressions. Each can use the ones before it."""
        table = self
        for name, text in columns.items():
            expression = expressions.parse(text, table.schema)
            is_copy = (
                expressions.is_bare_column(text) and table.schema.field(expression.columns[0]).type == expression.type
            )
            marks = table.schema.field(expression.columns[0]).metadata if is_copy else None
            table = table.derive(
                [pa.field(name, expression.type, metadata=marks)], _one_column, expression.columns, expression
            )
        return table

    def head(self, n: int = 5) -> pd.DataFrame:
        """The first `n` rows. Only as much is read as that takes."""
        whole(0).check("n", n)
        return output.to_pandas(output.printable(self.first_rows(n)))

    def describe(self) -> pd.DataFrame:
        """One row a column: its type and kind, missing values, levels, mean, standard deviation and range."""
        return self.memo.keep("description", lambda: describe(self.plan, self.schema)).copy()

    def to_arrow(self) -> pa.Table:
        """All rows, in this process."""
        return pa.concat_tables(engine.compute(self.blocks().per_partition("table-read", output.concatenate)))

    def to_pandas(self) -> pd.DataFrame:
        """All rows, in this process. Integers and booleans with nulls get pandas' nullable types."""
        return output.with_categories(output.to_pandas(self.to_arrow()), self.schema)

    def to_dask(self) -> Any:
        """A lazy Dask DataFrame. Integers and booleans get pandas' nullable types."""
        frame = output.to_dask(self.blocks(), self.schema)
        note_origins(frame, self.plan.origins)
        return frame

    def to_parquet(
        self, path: PathLike, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None
    ) -> None:
        """Write the rows as a folder of Parquet files.

        Whatever interrupts this, the folder then reads as the whole old table or the whole new one, or it is refused
        until `dmlx.recover` has finished the write. Of two jobs that write one folder at once, only the first to finish
        succeeds.

        Parameters
        ----------
        path : str or path-like
            A new or empty folder. It may be an fsspec URL.
        overwrite : bool, default False
            Replace the Parquet files in the folder. Predictions never replace their own input.
        storage_options : dict, optional
            Options for fsspec, such as credentials.
        """
        writer.to_parquet(self.plan, self.schema, path, overwrite, storage_options)

    def __len__(self) -> int:
        return int(self.source_batch_offsets()[-1])

    def __repr__(self) -> str:
        size = "filtered" if self.plan.is_filtered else f"{len(self):,} rows"
        return f"Table({size}; {', '.join(f'{field.name}: {field.type}' for field in self.schema)})"

    def _repr_html_(self) -> str:
        types = pd.DataFrame({"type": map(str, self.schema.types)}, index=self.columns)
        return f"<p>{escape(repr(self).partition(';')[0])})</p>{types.to_html()}"

    # The rest is for algorithms.

    def schema_of(self, columns: Sequence[str]) -> pa.Schema:
        known = set(self.columns)
        for name in columns:
            if name not in known:
                raise unknown("column", name, self.columns)
        check_unique(columns, "the selection")
        return pa.schema([self.schema.field(name) for name in columns])

    def first_rows(self, n: int) -> pa.Table:
        make, found, first = engine.stage("table-head"), [self.schema.empty_table()], 0
        while first < self.plan.n_source_batches and (missing := n - sum(map(len, found))) > 0:
            pieces = range(first, min(self.plan.n_source_batches, 2 * first + 1))
            found += engine.compute_one(make(_first_rows, self.plan.read(pieces, self.columns), missing))
            first = pieces.stop
        return pa.concat_tables(found)

    @property
    def stored(self) -> ParquetSource | None:
        """The files that the rows come from, if they do."""
        return self.plan.stored

    def check_target(self, path: PathLike, overwrite: bool) -> None:
        """Raise the error with which `to_parquet` would refuse the folder `path`, before any work is done."""
        writer.check_target(path, overwrite, self.plan, self.columns)

    def as_outputs_for(self, scored: "Table", needed: Sequence[str] = ()) -> "Table":
        """The same table, marked as a model's outputs for `scored`, so that it is never written over those files.

        If the files are not known, they are recognised by their number of rows and the model's `needed` columns.
        """
        origins, unknowns = scored.plan.origins, scored.plan.scored_unknown
        if needed and not origins:
            unknowns += (UnknownOrigin(scored.plan.source.n_rows, tuple(needed)),)
        return Table(replace(self.plan, scored_sources=origins, scored_unknown=unknowns), self.schema, self._row_memo)

    def place_of(self, column: str | None = None) -> str:
        """For messages: " in " and the first file that has `column`, or else all the files. Empty without files."""
        return "" if self.stored is None else f" in {self.stored.place_of(column)}"

    def cached(self, *, only_if_small: bool = False) -> "Table":
        """Return the same rows for many passes: in the workers' memory if they fit, and otherwise read in each pass.

        Either way, the source batches of the result are its blocks, so `derive` can take one entry for each block.

        Parameters
        ----------
        only_if_small : bool, default False
            Return this very table unless it takes only a small part of one worker's memory. This leaves the memory
            budget to the fits that follow, which cache their own encoding of the rows.

        Returns
        -------
        Table
            Its memory is freed when it, and every table made from it, is dropped.
        """
        if only_if_small and engine.copies_per_worker(8 * len(self) * len(self.schema)) < _SMALL_TABLE_COPIES:
            return self
        n_bytes = len(self) * sum(map(_value_bytes, self.schema.types))
        if dry_run.is_on():  # caching would end the dry run before the fits that read this table are checked
            blocks = None
        elif engine.fits_in_cache(n_bytes):
            blocks = engine.cache(self.blocks().map(attrgetter("rows")), "table-cache", n_bytes)
        else:
            # Caching a part of the rows would leave no memory for the fits that read them.
            engine.report_note("Plan: the table does not fit in the workers' memory, so each fit reads it again.")
            blocks = None
        return Table.from_source(CachedSource(self.plan, self.schema, self.source_batch_offsets(), blocks))

    def unused_name(self, stem: str) -> str:
        """A name for a working column that hides none of the user's."""
        return stem if stem not in self.columns else self.unused_name(f"_{stem}")

    def derive(
        self,
        fields: Iterable[pa.Field | tuple[str, pa.DataType]],
        function: Callable[..., Sequence[Any]],
        needs: Sequence[str],
        *args: Any,
        per_source_batch: Sequence[Any] | np.ndarray | None = None,
    ) -> "Table":
        """Add or replace `fields`: ``function(rows with the columns in needs, *args)`` gives an array for each.

        Nodes among `args` arrive as their results. With `per_source_batch`, the piece's entry comes before `args`: pass
        ``source_batch_offsets()`` to learn the number of the first row. A row's result must not depend on other rows.
        """
        makes = pa.schema(list(fields))
        step = Step(function, tuple(self.schema_of(needs).names), makes, args, _as_entries(per_source_batch))
        merged = {field.name: field for field in [*self.schema, *makes]}
        return Table(self.plan.then(step), pa.schema(merged.values()), self._row_memo)

    def keep_rows(
        self,
        function: Callable[..., Any],
        needs: Sequence[str],
        *args: Any,
        per_source_batch: Sequence[Any] | np.ndarray | None = None,
    ) -> "Table":
        """Filter by the mask that `function` gives when it is called as in `derive`."""
        step = Step(function, tuple(self.schema_of(needs).names), None, args, _as_entries(per_source_batch))
        return Table(self.plan.then(step), self.schema, Memo())

    def blocks(
        self,
        columns: Sequence[str] | None = None,
        max_blocks: int | None = None,
        kept_bytes_per_row: int = 0,
        aligned: bool = False,
    ) -> engine.Blocks:
        """The `Block`s of `columns`. They depend on the rows and on the number of columns, and on nothing else.

        Runs are shorter if their tasks keep `kept_bytes_per_row` bytes for each row. `aligned` runs
        are whole subtrees of a reduction, so each gives one partial, but they share the work less evenly.
        """
        schema = self.schema if columns is None else self.schema_of(columns)
        size = block_rows(len(schema))
        offsets = self.source_batch_offsets()
        n_rows = int(offsets[-1])
        max_blocks = max_blocks or max_partition_blocks(size, len(schema))
        max_blocks = min(max_blocks, _MAX_KEPT_PARTITION_BYTES // max(1, size * kept_bytes_per_row))
        ranges = engine.split_into_partitions(max(1, -(-n_rows // size)), max(1, max_blocks))
        partitions = []
        for numbers in _aligned(ranges) if aligned else ranges:
            rows = range(numbers.start * size, min(n_rows, numbers.stop * size))
            read_args, skip = self.plan.read_rows(rows, offsets, schema.names)
            partitions.append(engine.Partition(numbers.start, read_blocks, (read_args, skip, rows, size, schema)))
        return engine.Blocks(partitions)

    def source_batches(self, columns: Sequence[str]) -> engine.Blocks:
        """Arrow tables of `columns`. Unlike blocks they need no counting pass, and are shorter where lists are long."""
        return self.plan.source_batches(columns)

    def per_source_batch(
        self, name: str, function: Callable[..., Any], columns: Sequence[str], *args: Any
    ) -> list[Any]:
        """``function(rows, *args)`` for each piece, computed now. The results should be small."""
        nodes = (
            self.source_batches(columns).map(function, *args).per_partition(name) if self.plan.n_source_batches else []
        )
        return [result for run in engine.compute(nodes) for result in run]

    def source_batch_offsets(self) -> np.ndarray:
        """The number of each piece's first row, and last the table's length. After a filter this costs one pass."""
        if self.plan.is_filtered:
            return self._row_memo.keep("offsets", lambda: offsets_of(self.per_source_batch("table-count", len, [])))
        return np.minimum(
            np.arange(self.plan.n_source_batches + 1) * self.plan.source_batch_rows, self.plan.source.n_rows
        )

    def _without_other_files(self, condition: expressions.Expression) -> "Table":
        """Leave out the files whose hive keys fail one of the conditions that `condition` joins with AND."""
        source, steps = self.plan.source, self.plan.steps
        if not isinstance(source, ParquetSource) or any(step.per_source_batch is not None for step in steps):
            return self  # such a step knows rows by their place in the source
        keys = set(source.keys).difference(source.conflicts, *(step.makes.names for step in steps if step.makes))
        for part in expressions.conjuncts(condition, self.schema) if keys & set(condition.columns) else ():
            if part.columns and keys.issuperset(part.columns) and pa.types.is_boolean(part.type):
                with suppress(DmlxError):  # another condition may guard this one
                    source = source.where(part.columns, part)
        return Table(replace(self.plan, source=source), self.schema, Memo())


def _as_list(columns: str | Sequence[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns)


def _as_entries(per_source_batch: Sequence[Any] | np.ndarray | None) -> Sequence[Any] | None:
    return per_source_batch.tolist() if isinstance(per_source_batch, np.ndarray) else per_source_batch


def _value_bytes(kind: pa.DataType) -> float:
    has_fixed_width = pa.types.is_primitive(kind) or pa.types.is_fixed_size_binary(kind)
    return kind.bit_width / 8 if has_fixed_width else _VARIABLE_WIDTH_BYTES


def _aligned(runs: list[range]) -> list[range]:
    length, stop = 1 << (len(runs[0]).bit_length() - 1), runs[-1].stop
    return [range(start, min(stop, start + length)) for start in range(0, stop, length)]


def _concatenate(tables: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables)


def _one_column(rows: pa.Table, expression: expressions.Expression) -> list[pa.ChunkedArray]:
    return [expression(rows)]


def _first_rows(pieces: tuple, n: int) -> list[pa.Table]:
    found = []
    for rows in read_source_batches(*pieces):
        # Unlike a slice, this does not carry the whole piece to the client.
        found.append(pc.take(rows, np.arange(min(n, rows.num_rows))))
        if not (n := n - found[-1].num_rows):
            break
    return found
