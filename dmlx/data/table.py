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
from dmlx.data import expressions, output, writing
from dmlx.data.describe import describe
from dmlx.data.files import PathLike
from dmlx.data.memo import Memo
from dmlx.data.origins import UnknownOrigin, note_origins
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.plan import Plan, Step, block_rows, read_blocks, read_source_batches
from dmlx.data.schemas import check_unique
from dmlx.data.sources import ComputedSource, Source, offsets_of, overlaps
from dmlx.errors import DmlxError, unknown
from dmlx.rules import whole

_RUN_CELLS = 2**25
_MOST_BLOCKS_A_RUN = 64
_KEPT_BYTES_A_RUN = 2**26
_ROOM_A_HELD_CELL = 128  # bytes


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
    def from_source(cls, source: Source, foreign_origins: tuple[Any, ...] = ()) -> "Table":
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
        return self.memo.keep("description", lambda: describe(self)).copy()

    def to_arrow(self) -> pa.Table:
        """All rows, in this process."""
        return pa.concat_tables(engine.compute(self.blocks().per_partition("table-read", output.concatenate)))

    def to_pandas(self) -> pd.DataFrame:
        """All rows, in this process. Integers and booleans with nulls get pandas' nullable types."""
        return output.with_categories(output.to_pandas(self.to_arrow()), self.schema)

    def to_dask(self) -> Any:
        """A lazy Dask DataFrame. Integers and booleans get pandas' nullable types."""
        frame = output.to_dask(self.blocks(), self.schema)
        note_origins(frame, self._origins)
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
        writing.to_parquet(self, path, overwrite, storage_options)

    def __len__(self) -> int:
        return int(self.source_batch_offsets()[-1])

    def __repr__(self) -> str:
        size = "filtered" if self._is_filtered else f"{len(self):,} rows"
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
        source = self.plan.source
        if isinstance(origin := getattr(source, "origin", None), Table):
            return origin.stored
        return source if isinstance(source, ParquetSource) else None

    @property
    def _origins(self) -> tuple[Any, ...]:
        """The sets of files that the rows are known to come from, whichever library read them."""
        if isinstance(origin := getattr(self.plan.source, "origin", None), Table):
            return origin._origins
        return (*self.plan.scored_sources, *self.plan.foreign_origins, *([] if self.stored is None else [self.stored]))

    def as_outputs_for(self, scored: "Table", needed: Sequence[str] = ()) -> "Table":
        """The same table, marked as a model's outputs for `scored`, so that it is never written over those files.

        If the files are not known, they are recognised by their number of rows and the model's `needed` columns.
        """
        origins, unknowns = scored._origins, scored.plan.scored_unknown
        if needed and not origins:
            unknowns += (UnknownOrigin(scored.plan.source.n_rows, tuple(needed)),)
        return Table(replace(self.plan, scored_sources=origins, scored_unknown=unknowns), self.schema, self._row_memo)

    def place_of(self, column: str | None = None) -> str:
        """For messages: " in " and the first file that has `column`, or else all the files. Empty without files."""
        return "" if self.stored is None else f" in {self.stored.place_of(column)}"

    def held(self) -> "Table":
        """The same rows, read now and kept on the workers. Its pieces are its blocks."""
        source = ComputedSource(
            self.blocks().map(attrgetter("rows")).per_partition("table-hold", _concatenate), self.schema
        )
        source.origin = self
        return Table.from_source(source)

    def held_if_small(self) -> "Table":
        """For a table that many passes will read: `held`, if that takes only a small part of a worker's memory."""
        return self.held() if len(self) * len(self.schema) * _ROOM_A_HELD_CELL < engine.worker_memory() else self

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
        kept_a_row: int = 0,
        aligned: bool = False,
    ) -> engine.Blocks:
        """The `Block`s of `columns`. They depend on the rows and on the number of columns, and on nothing else.

        Runs are shorter if the task that consumes one keeps much: `kept_a_row` bytes for each row. `aligned` runs
        are whole subtrees of a reduction, so each gives one partial, but they share the work less evenly.
        """
        schema = self.schema if columns is None else self.schema_of(columns)
        size, offsets, runs = block_rows(len(schema)), self.source_batch_offsets(), []
        most = min(max_blocks or _max_blocks(size, len(schema)), _KEPT_BYTES_A_RUN // max(1, size * kept_a_row))
        cuts = engine.split_into_partitions(max(1, -(-len(self) // size)), max(1, most))
        for run in _aligned(cuts) if aligned else cuts:
            rows = range(run.start * size, min(len(self), run.stop * size))
            parts = list(overlaps(offsets, rows.start, rows.stop)) or [(0, 0, 0)]
            pieces = self.plan.read(range(parts[0][0], parts[-1][0] + 1), schema.names)
            runs.append(engine.Partition(run.start, read_blocks, (pieces, parts[0][1], rows, size, schema)))
        return engine.Blocks(runs)

    def source_batches(self, columns: Sequence[str]) -> engine.Blocks:
        """Arrow tables of `columns`. Unlike blocks they need no counting pass, and are shorter where lists are long."""
        runs = engine.split_into_partitions(
            max(1, self.plan.n_source_batches), _max_blocks(self.plan.source_batch_rows, len(columns))
        )
        return engine.Blocks(
            [engine.Partition(run.start, read_source_batches, self.plan.read(run, columns)) for run in runs]
        )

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
        if self._is_filtered:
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

    @property
    def _is_filtered(self) -> bool:
        return any(step.makes is None for step in self.plan.steps)


def _as_list(columns: str | Sequence[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns)


def _as_entries(per_source_batch: Sequence[Any] | np.ndarray | None) -> Sequence[Any] | None:
    return per_source_batch.tolist() if isinstance(per_source_batch, np.ndarray) else per_source_batch


def _max_blocks(rows: int, n_columns: int) -> int:
    return min(_MOST_BLOCKS_A_RUN, max(1, _RUN_CELLS // (rows * max(1, n_columns))))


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
