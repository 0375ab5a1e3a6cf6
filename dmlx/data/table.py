"""`Table`, the lazy table that every algorithm reads. `dmlx.data.plan` describes how tasks compute its rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data import expressions, output, writer
from dmlx.data.costs import equivalent_columns, seconds_to_read
from dmlx.data.describe import describe
from dmlx.data.files import PathLike
from dmlx.data.memo import Memo
from dmlx.data.origins import UnknownOrigin, note_origins
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.pieces import joined, variable_columns
from dmlx.data.plan import (
    CachedSource,
    FileSet,
    Plan,
    Step,
    batches_with,
    block_rows,
    partition_rows,
    read_blocks,
    read_rows,
)
from dmlx.data.python_step import PythonStep, is_made, mapped_columns
from dmlx.data.relational_methods import RelationalMethods
from dmlx.data.schemas import check_unique
from dmlx.data.sources import ComputedSource, DeferredSource, Source, offsets_of
from dmlx.docstrings import fill_docstring
from dmlx.engine import dry_run, tuning
from dmlx.errors import DmlxError, unknown
from dmlx.rules import whole

_SMALL_TABLE_COPIES = 16  # A table is small if a worker's memory could take it this many times, at 8 bytes a cell.


class Table(RelationalMethods):
    """A lazy table: rows in a fixed order, of which nothing is read until you ask for a result.

    Make one with `dmlx.read_parquet` or `dmlx.as_table`. No method changes a table: each returns a new one.

    Attributes
    ----------
    columns : list of str
        The names of the columns.
    schema : pyarrow.Schema
        Their names and types.

    Examples
    --------
    >>> import dmlx
    >>> table = dmlx.as_table({"carrier": ["UA", "AA", "UA"], "delay": [30, 5, None]})
    >>> table.filter("delay IS NOT NULL").assign(late="delay > 15").drop("delay").to_pandas()
      carrier   late
    0      UA   True
    1      AA  False
    """

    def __init__(self, plan: Plan, schema: pa.Schema, row_memo: Memo) -> None:
        self.plan = plan
        self.schema = schema
        self.memo = Memo()
        self._row_memo = row_memo  # shared by all tables with the same rows, whatever their columns

    @classmethod
    def from_source(cls, source: Source, foreign_origins: tuple[FileSet, ...] = ()) -> "Table":
        """Return the table of all the rows of `source`. `foreign_origins` are the files behind it, if known."""
        return cls(Plan(source, foreign_origins=foreign_origins), source.schema, Memo())

    @classmethod
    def from_blocks(cls, name: str, blocks: engine.Blocks, schema: pa.Schema) -> "Table":
        """Return the table of the Arrow tables in `blocks`, which are computed now and kept on the workers."""
        return cls.from_source(ComputedSource(blocks.per_partition(name, _concatenate), schema))

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._names)

    @cached_property
    def _names(self) -> list[str]:
        """Arrow makes these anew for each call, which takes milliseconds for a wide table."""
        return self.schema.names

    def select(self, columns: str | Sequence[str]) -> "Table":
        """Keep only some columns.

        Parameters
        ----------
        columns : str or list of str
            The columns to keep, in their new order.

        Returns
        -------
        Table
        """
        return Table(self.plan, self.schema_of(_as_list(columns)), self._row_memo)

    def drop(self, columns: str | Sequence[str]) -> "Table":
        """Leave out some columns.

        Parameters
        ----------
        columns : str or list of str
            The columns to leave out.

        Returns
        -------
        Table
        """
        dropped = set(self.schema_of(_as_list(columns)).names)
        return self.select([name for name in self.columns if name not in dropped])

    def filter(self, condition: str) -> "Table":
        """Keep the rows that meet a condition.

        Parameters
        ----------
        condition : str
            A DuckDB SQL expression over one row, such as ``"distance > 500"``. Null counts as false.

        Returns
        -------
        Table
        """
        expression = expressions.parse(condition, self.schema)
        if not pa.types.is_boolean(expression.type):
            raise DmlxError(f"The filter {condition!r} gives {expression.type}, not true or false.")
        return self._without_other_files(expression).keep_rows(expression, expression.columns)

    def assign(self, /, **columns: str) -> "Table":
        """Add or replace columns.

        Parameters
        ----------
        **columns : str
            A DuckDB SQL expression for each column, such as ``late="delay > 15"``. Each can use those before it.

        Returns
        -------
        Table
        """
        table = self
        for name, text in columns.items():
            expression = expressions.parse(text, table.schema)
            field = pa.field(name, expression.type)
            if expressions.is_bare_column(text):
                original = table.schema.field(expression.columns[0])
                if original.type == expression.type:  # a copy of a categorical column stays categorical
                    field = original.with_name(name)
            table = table.derive([field], _one_column, expression.columns, expression)
        return table

    def map_batches(
        self, function: Callable[[Any], Any], schema: Any, *, batch_format: str = "pandas", drops_rows: bool = False
    ) -> "Table":
        """Make a table with a Python function of each batch of rows.

        A batch is up to 65,536 consecutive rows, cut by the numbers of rows and columns alone. The function runs on the
        workers in every pass, so it must give the same result each time.

        Parameters
        ----------
        function : callable
            Takes a batch, which is never empty. Returns a DataFrame, an Arrow table or a dict of arrays, with exactly
            the columns of `schema` and as many rows as it got.
        schema : pyarrow.Schema or dict
            All the columns of the new table, such as ``{"id": "int64", "words": "int32"}``.
        batch_format : {"pandas", "pyarrow"}, default "pandas"
            Whether a batch is a DataFrame or an Arrow table.
        drops_rows : bool, default False
            Whether the function may return fewer rows. Counting the new table's rows then takes a pass.

        Returns
        -------
        Table
        """
        step = PythonStep.of(function, schema, batch_format, drops_rows)
        by_block = Table.from_source(CachedSource(self.plan, self.schema, self.source_batch_offsets()))
        mask = self.unused_name("_".join(["made", *step.schema.names]))
        fields = [*step.schema, (mask, pa.bool_())]
        arguments = (mapped_columns, self.columns, engine.broadcast("function", step))
        mapped = by_block.derive(fields, *arguments, per_source_batch=by_block.source_batch_offsets())
        return (mapped.keep_rows(is_made, [mask]) if drops_rows else mapped).select(step.schema.names)

    def head(self, n: int = 5) -> pd.DataFrame:
        """Return the first rows, and read no more than that takes.

        Parameters
        ----------
        n : int, default 5
            The number of rows.

        Returns
        -------
        pandas.DataFrame
        """
        whole(0).check("n", n)
        return output.to_pandas(output.printable(self.first_rows(n)))

    def describe(self) -> pd.DataFrame:
        """Summarise every column in one pass.

        Returns
        -------
        pandas.DataFrame
            A row for each column, with its ``type``, ``kind``, ``missing``, ``levels``, ``mean``, ``std``, ``min`` and
            ``max``. ``levels`` is an embedding's length or the number of categories, which is an estimate from 65,536.
            The kind is "ordered", "categorical", free "text", "embedding" or "unusable".
        """
        return self.memo.keep("description", lambda: describe(self.plan, self.schema, self.source_batch_offsets)).copy()

    def to_arrow(self) -> pa.Table:
        """Read all the rows into this process.

        Returns
        -------
        pyarrow.Table
        """
        seconds = partial(seconds_to_read, self.plan, len(self.schema), is_collected=True)
        with engine.in_driver_if_short(seconds), self._decoded_by_threads():
            tasks = self.plan.pieces(self.columns).per_partition("table-read", output.all_rows, self.schema)
            return joined(engine.compute(tasks))

    def to_pandas(self) -> pd.DataFrame:
        """Read all the rows into this process.

        Returns
        -------
        pandas.DataFrame
            Integer and boolean columns with missing values have pandas' nullable types.
        """
        return output.with_categories(output.to_pandas(self.to_arrow()), self.schema)

    def to_dask(self) -> Any:
        """Convert the table to a lazy Dask DataFrame.

        Returns
        -------
        dask.dataframe.DataFrame
            Integer and boolean columns have pandas' nullable types.
        """
        pieces = self.plan.pieces(self.columns, self.plan.row_bytes(self.schema))
        frame = output.to_dask(pieces, self.source_batch_offsets(), self.schema)
        note_origins(frame, self.plan.origins)
        return frame

    @fill_docstring()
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
        $storage_options
        """
        writer.to_parquet(self.plan, self.schema, path, overwrite, storage_options)

    def __len__(self) -> int:
        return int(self.source_batch_offsets()[-1] if self.plan.is_filtered else self.plan.source.n_rows)

    def __repr__(self) -> str:
        if self.plan.is_filtered:
            size = "filtered"
        else:
            size = "lazy" if isinstance(self.plan.source, DeferredSource) else f"{len(self):,} rows"
        return f"Table({size}; {', '.join(f'{field.name}: {field.type}' for field in self.schema)})"

    def _repr_html_(self) -> str:
        types = pd.DataFrame({"type": map(str, self.schema.types)}, index=self.columns)
        return f"<p>{escape(repr(self).partition(';')[0])})</p>{types.to_html()}"

    # The remaining methods are for those who write algorithms.

    def schema_of(self, columns: Sequence[str]) -> pa.Schema:
        """Return the schema of `columns`, in that order. An unknown or repeated name is an error."""
        if list(columns) == self.columns:
            return self.schema
        known = set(self._names)
        if not known.issuperset(columns):
            raise unknown("column", next(name for name in columns if name not in known), self.columns)
        check_unique(columns, "the selection")
        return pa.schema(map(self.schema.field, columns))

    def in_driver_if_short(
        self, seconds_of: Callable[[int, int], float] = lambda n_rows, n_columns: 0.0
    ) -> AbstractContextManager[None]:
        """Return the context for a job that reads this table, and then takes ``seconds_of(n_rows, n_columns)``.

        A short job stays in the driver, if that can read the rows itself. See `engine.in_driver_if_short`.
        """
        return engine.in_driver_if_short(partial(self.seconds_in_driver, seconds_of))

    def seconds_in_driver(self, seconds_of: Callable[[int, int], float]) -> float:
        """Return the estimate on which `in_driver_if_short` decides."""
        n_columns = equivalent_columns(self.plan, self.schema)
        seconds = seconds_of(self.plan.source.n_rows, n_columns)
        return seconds if seconds > tuning.max_short_job_seconds else seconds + seconds_to_read(self.plan, n_columns)

    def first_rows(self, n: int) -> pa.Table:
        """Return the first `n` rows as an Arrow table, and read no more source batches than that takes."""
        make = engine.stage("table-head")
        parts = [self.schema.empty_table()]
        n_missing = n
        start = 0
        while start < self.plan.n_source_batches and n_missing > 0:
            # Each attempt reads twice as many source batches, in case a filter drops most rows.
            batches = range(start, min(self.plan.n_source_batches, 2 * start + 1))
            parts += engine.compute_one(make(_first_rows, self.plan.read(batches, self.columns), n_missing))
            n_missing = n - sum(map(len, parts))
            start = batches.stop
        return pa.concat_tables(parts)

    @property
    def stored(self) -> ParquetSource | None:
        """The Parquet files that the rows are read from, if there are any."""
        return self.plan.stored

    def check_target(self, path: PathLike, overwrite: bool) -> None:
        """Raise the error with which `to_parquet` would refuse the folder `path`, before any work is done."""
        writer.check_target(path, overwrite, self.plan, self.columns)

    def as_outputs_for(self, scored: "Table", needed: Sequence[str] = ()) -> "Table":
        """Return this table marked as a model's outputs for `scored`, so that it never replaces that table's files.

        If the files are not known, they are recognised by their number of rows and the model's `needed` columns.
        """
        origins = scored.plan.origins
        unknowns = scored.plan.scored_unknown
        if needed and not origins:
            unknowns += (UnknownOrigin(scored.plan.source.n_rows, tuple(needed)),)
        return Table(replace(self.plan, scored_sources=origins, scored_unknown=unknowns), self.schema, self._row_memo)

    def place_of(self, column: str | None = None) -> str:
        """Return " in FILE" for a message, with the first file that has `column`. Without files, return ""."""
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
        if only_if_small and not getattr(self.plan.source, "packed_names", frozenset()).isdisjoint(self.columns):
            return self  # The rows are a matrix in memory already, which a copy would unpack.
        n_bytes = len(self) * self.plan.row_bytes(self.schema)
        small_bytes = max(n_bytes, 8 * len(self) * len(self.schema))
        if only_if_small and engine.copies_per_worker(small_bytes) < _SMALL_TABLE_COPIES:
            return self
        offsets = self.source_batch_offsets()
        source = CachedSource(self.plan, self.schema, offsets)
        if dry_run.is_on():  # caching would end the dry run before the fits that read this table are checked
            return Table.from_source(source)
        # Caching a part of the rows would leave no memory for the fits that read them.
        if engine.fits_in_cache(n_bytes):
            with self._decoded_by_threads():
                source.keep(n_bytes)
        if not source.is_kept:
            engine.report_note("Plan: the table does not fit in the workers' memory, so each fit reads it again.")
        return Table.from_source(source)

    def decoded_once(self, columns: Sequence[str]) -> AbstractContextManager[None]:
        """Return a context in which all passes share one decoding of the files' rows for `columns`, if there is room.

        Unlike `cached`, this changes no table, and what it keeps is freed when the context ends.
        """
        source = self.plan.source
        if not isinstance(source, ParquetSource) or dry_run.is_on():
            return nullcontext()

        def ranges_of_tasks() -> list[range]:
            offsets = self.source_batch_offsets()
            return [
                self.plan.source_rows(batches_with(rows, offsets)) for rows in partition_rows(len(self), len(columns))
            ]

        return source.decoded_once(self.plan.source_schema(columns), ranges_of_tasks)

    def _decoded_by_threads(self) -> AbstractContextManager[None]:
        """Return the context for one pass that keeps all its rows, so that threads share even a single row group."""
        is_worthwhile = self.stored is not None and engine.shares_memory() and engine.cores() > 1
        return self.decoded_once(self.columns) if is_worthwhile else nullcontext()

    def unused_name(self, stem: str) -> str:
        """Return a name for a temporary column that replaces none of the table's."""
        return stem if stem not in self.columns else self.unused_name(f"_{stem}")

    def derive(
        self,
        fields: Iterable[pa.Field | tuple[str, pa.DataType]],
        function: Callable[..., Sequence[Any]],
        needs: Sequence[str],
        *args: Any,
        per_source_batch: Sequence[Any] | np.ndarray | None = None,
    ) -> "Table":
        """Return the table with columns that a Python function computes from each source batch.

        Parameters
        ----------
        fields : iterable of pyarrow.Field or of (name, type)
            The columns to add or replace.
        function : callable
            ``function(rows, *args)`` returns an array for each field. A row's result must not depend on other rows.
        needs : list of str
            The columns of `rows`, which is an Arrow table.
        *args
            Further arguments. Tasks among them arrive as their results.
        per_source_batch : sequence, optional
            One entry for each source batch, which `function` gets before `args`. Pass `source_batch_offsets` to give it
            the number of the batch's first row.

        Returns
        -------
        Table
        """
        makes = pa.schema(list(fields))
        step = Step(function, tuple(self.schema_of(needs).names), makes, args, _as_entries(per_source_batch))
        return self.with_step(step)

    def with_step(self, step: Step) -> "Table":
        """Return the table with the columns that `step` makes."""
        merged = {field.name: field for field in [*self.schema, *(step.makes or ())]}
        return Table(self.plan.then(step), pa.schema(merged.values()), self._row_memo)

    def keep_rows(
        self,
        function: Callable[..., Any],
        needs: Sequence[str],
        *args: Any,
        per_source_batch: Sequence[Any] | np.ndarray | None = None,
    ) -> "Table":
        """Return the rows for which `function` gives true. It is called as in `derive`, and returns a mask."""
        step = Step(function, tuple(self.schema_of(needs).names), None, args, _as_entries(per_source_batch))
        return Table(self.plan.then(step), self.schema, Memo())

    def blocks(
        self,
        columns: Sequence[str] | None = None,
        max_blocks: int | None = None,
        kept_bytes_per_row: int = 0,
        aligned: bool = False,
        width: int | None = None,
        rows_per_block: int | None = None,
        n_partitions: int | None = None,
    ) -> engine.Blocks:
        """Return the rows as lazy blocks, whose bounds depend only on the numbers of rows and columns.

        Parameters
        ----------
        columns : list of str, optional
            The columns to read. By default, all.
        max_blocks : int, optional
            The most blocks in a partition. By default, this follows from the number of columns.
        kept_bytes_per_row : int, default 0
            How much a task keeps in memory for each row that it has read. More makes the partitions shorter.
        aligned : bool, default False
            Make each partition a whole subtree of a reduction. Each task then returns a single partial result, but the
            tasks share the work less evenly.
        width : int, optional
            Cut the rows as for this many columns, and not for the number that are read.
        rows_per_block : int, optional
            A smaller size of block than the usual one. It must follow from the data and the parameters alone.
        n_partitions : int, optional
            Make this many partitions, given blocks enough, whatever the cluster.

        Returns
        -------
        engine.Blocks
            Each is a `Block`: the number of its first row, and an Arrow table.
        """
        schema = self.schema if columns is None else self.schema_of(columns)
        width = width or len(schema)
        size = rows_per_block or block_rows(width)
        offsets = self.source_batch_offsets()
        has_long_values = self.stored is not None and bool(variable_columns(schema))
        max_bytes = tuning.block_memory_share * engine.worker_memory() if has_long_values else math.inf
        partitions = []
        for rows in partition_rows(len(self), width, max_blocks, kept_bytes_per_row, aligned, size, n_partitions):
            args = (*self.plan.read_rows(rows, offsets, schema.names), rows, size, None if rows else schema, max_bytes)
            partitions.append(engine.Partition(rows.start // size, read_blocks, args))
        return engine.Blocks(partitions)

    def source_batches(self, columns: Sequence[str]) -> engine.Blocks:
        """Return an Arrow table of `columns` for each source batch.

        Unlike blocks, source batches need no pass to count a filter's rows, and they are shorter where values are long.
        """
        return self.plan.source_batches(columns)

    def per_source_batch(
        self, name: str, function: Callable[..., Any], columns: Sequence[str], *args: Any
    ) -> list[Any]:
        """Compute ``function(rows, *args)`` for each source batch now, and return the results. They should be small."""
        if not self.plan.n_source_batches:
            return []
        tasks = self.source_batches(columns).map(function, *args).per_partition(name)
        return [result for results in engine.compute(tasks) for result in results]

    def source_batch_offsets(self) -> np.ndarray:
        """Return each source batch's first row number, and then the table's length. A filter makes this cost a pass."""
        if self.plan.is_filtered:
            return self._row_memo.keep("offsets", self._count_rows)
        starts = np.arange(self.plan.n_source_batches + 1) * self.plan.source_batch_rows
        return np.minimum(starts, self.plan.source.n_rows)

    def _count_rows(self) -> np.ndarray:
        with self.in_driver_if_short():
            return offsets_of(self.per_source_batch("table-count", len, []))

    def _without_other_files(self, condition: expressions.Expression) -> "Table":
        """Leave out the files whose hive keys fail one of the conditions that `condition` joins with AND."""
        source = self.plan.source
        steps = self.plan.steps
        if not isinstance(source, ParquetSource) or any(step.per_source_batch is not None for step in steps):
            return self  # leaving out files would give the source batches other entries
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


def _concatenate(tables: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables)


def _one_column(rows: pa.Table, expression: expressions.Expression) -> list[pa.ChunkedArray]:
    return [expression(rows)]


def _first_rows(read_args: tuple, n: int) -> list[pa.Table]:
    parts = []
    for rows in read_rows(*read_args):
        # Unlike a slice, this does not carry the whole source batch to the driver.
        parts.append(pc.take(rows, np.arange(min(n, rows.num_rows))))
        n -= parts[-1].num_rows
        if not n:
            break
    return parts
