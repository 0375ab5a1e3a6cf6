"""The plan behind a table, and the task code that turns it into blocks.

A plan is a source and a list of steps, each of which derives columns or filters rows. A task reads the source in
*source batches* of a fixed number of rows. It runs the steps on one batch at a time, and skips the columns and steps
that the result does not need. The rows that pass the filters are then cut into blocks by their new row numbers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.origins import ForeignFiles, UnknownOrigin
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.sources import Source, Stream, overlaps, recut, window
from dmlx.engine import tuning

_BLOCK_CELLS = 2**24
_MIN_BLOCK_ROWS = 4096
_MAX_PARTITION_CELLS = 2**25

FileSet = ParquetSource | ForeignFiles


class Block(NamedTuple):
    """Consecutive rows of a table. `start` is the number of the first."""

    start: int
    rows: pa.Table


def block_rows(n_columns: int) -> int:
    """Return the number of rows in a block of this width, which is a power of two.

    Changing this function changes the last bits of floating-point models.
    """
    n_rows = max(1, _BLOCK_CELLS // max(1, n_columns))
    power_of_two = 1 << (n_rows.bit_length() - 1)
    return min(tuning.max_block_rows, max(_MIN_BLOCK_ROWS, power_of_two))


def max_partition_blocks(rows_per_block: int, n_columns: int) -> int:
    """Return how many blocks of this shape one task should read at most."""
    n_blocks = _MAX_PARTITION_CELLS // (rows_per_block * max(1, n_columns))
    return min(tuning.max_blocks_per_read, max(1, n_blocks))


@dataclass(frozen=True)
class Step:
    """The call ``function(the columns in needs, [this batch's entry of per_source_batch], *args)``.

    It returns an array for each field of `makes`. If `makes` is None, it returns a mask of the rows to keep.
    """

    function: Callable[..., Any]
    needs: tuple[str, ...]
    makes: pa.Schema | None
    args: tuple[Any, ...] = ()
    per_source_batch: Sequence[Any] | None = None


@dataclass(frozen=True)
class Plan:
    """A source, the steps to run on its rows, and the files that a write of those rows must not replace."""

    source: Source
    steps: tuple[Step, ...] = ()
    scored_sources: tuple[FileSet, ...] = ()  # the files whose rows a model scored to make these rows
    scored_unknown: tuple[UnknownOrigin, ...] = ()  # scored rows whose files are not known
    foreign_origins: tuple[FileSet, ...] = ()  # the files from which another library read the source

    @property
    def source_batch_rows(self) -> int:
        """The number of rows in a source batch. It is smaller than a block's if the rows hold long lists."""
        return block_rows(getattr(self.source, "row_cells", len(self.source.schema)))

    @property
    def n_source_batches(self) -> int:
        """The number of source batches, which is 0 for a source without rows."""
        return -(-self.source.n_rows // self.source_batch_rows)

    @property
    def is_filtered(self) -> bool:
        """Whether a step drops rows, so that only a pass can count them."""
        return any(step.makes is None for step in self.steps)

    @property
    def stored(self) -> ParquetSource | None:
        """The Parquet files that dmlx reads the rows from, if there are any."""
        if isinstance(self.source, CachedSource):
            return self.source.plan.stored
        return self.source if isinstance(self.source, ParquetSource) else None

    @property
    def origins(self) -> tuple[FileSet, ...]:
        """The sets of files that the rows are known to come from, whichever library read them."""
        if isinstance(self.source, CachedSource):
            return self.source.plan.origins
        return (*self.scored_sources, *self.foreign_origins, *([] if self.stored is None else [self.stored]))

    def then(self, step: Step) -> "Plan":
        """Return the plan with one more step."""
        return replace(self, steps=(*self.steps, step))

    def source_batches(self, columns: Sequence[str]) -> engine.Blocks:
        """Return an Arrow table of `columns` for each source batch, after the steps."""
        max_batches = max_partition_blocks(self.source_batch_rows, len(columns))
        partitions = engine.split_into_partitions(max(1, self.n_source_batches), max_batches)
        return engine.Blocks(
            [engine.Partition(part.start, read_source_batches, self.read(part, columns)) for part in partitions]
        )

    def read(self, batches: range, columns: Sequence[str]) -> tuple[Any, ...]:
        """Return the arguments with which `read_source_batches` yields `columns` of the source batches `batches`."""
        # Going backwards through the steps shows which columns each must pass on. The calls are plain tuples, since
        # the engine looks for tasks in those.
        needed = list(columns)
        calls: list[tuple[Any, ...]] = []
        for step in reversed(self.steps):
            made = set(() if step.makes is None else step.makes.names)
            if step.makes is None or made & set(needed):
                entries = step.per_source_batch
                entries = None if entries is None else list(entries[batches.start : batches.stop])
                calls.insert(0, (step.function, step.needs, step.makes, step.args, entries, needed))
                passed_through = [name for name in needed if name not in made]
                needed = list(dict.fromkeys([*passed_through, *step.needs]))
        start = min(batches.start * self.source_batch_rows, self.source.n_rows)
        stop = min(batches.stop * self.source_batch_rows, self.source.n_rows)
        schema = pa.schema([self.source.schema.field(name) for name in needed])
        stream = self.source.stream(start, stop, schema) if needed else (_no_columns, (stop - start,))
        return (*stream, self.source_batch_rows, calls)

    def read_rows(self, rows: range, offsets: np.ndarray, columns: Sequence[str]) -> tuple[tuple[Any, ...], int]:
        """Return `read` for the source batches that contain `rows`, and how many rows in them come before `rows`.

        Rows are numbered after the filters, and `offsets` has the number of each source batch's first row.
        """
        parts = list(overlaps(offsets, rows.start, rows.stop)) or [(0, 0, 0)]
        first, skip, _ = parts[0]
        last = parts[-1][0]
        return self.read(range(first, last + 1), columns), skip


class CachedSource:
    """The result of another plan, as a source. `Table.cached` makes it.

    `blocks` are that result's cached blocks. If there are none, each task runs the plan again for its rows.
    """

    def __init__(self, plan: Plan, schema: pa.Schema, offsets: np.ndarray, blocks: engine.Blocks | None) -> None:
        self.plan = plan
        self.schema = schema
        self.n_rows = int(offsets[-1])
        self._batch_offsets = offsets
        self._blocks = blocks

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        """Return the call with which a task reads rows [start, stop) of the columns in `schema`."""
        if self._blocks is None:
            read_args, skip = self.plan.read_rows(range(start, stop), self._batch_offsets, schema.names)
            return _read_parts, ([(read_source_batches, read_args, skip, stop - start)], schema)
        partitions = self._blocks.partitions
        first_rows = [partition.first * block_rows(len(self.schema)) for partition in partitions]
        parts = [
            (partitions[number].produce, partitions[number].args, skip, take)
            for number, skip, take in overlaps(np.array([*first_rows, self.n_rows]), start, stop)
        ]
        return _read_parts, (parts, schema)


def _read_parts(parts: list[tuple[Callable[..., Any], tuple, int, int]], schema: pa.Schema) -> Iterator[pa.Table]:
    for produce, args, skip, take in parts:
        for rows in window(produce(*args), skip, take):
            yield rows.select(schema.names)


def read_source_batches(
    stream: Callable[..., Any], args: tuple, source_batch_rows: int, calls: list[tuple]
) -> Iterator[pa.Table]:
    """Yield each source batch after the steps. `Plan.read` gives the arguments."""
    for number, rows in enumerate(recut(stream(*args), source_batch_rows)):
        for function, needs, makes, step_args, entries, outputs in calls:
            entry = () if entries is None else (entries[number],)
            result = function(_select(rows, needs), *entry, *step_args)
            if makes is None:
                rows = _select(rows, outputs).filter(result)
            else:
                made = dict(zip(makes.names, pa.Table.from_arrays(list(result), schema=makes).columns, strict=True))
                rows = pa.table({name: made[name] if name in made else rows[name] for name in outputs})
        yield rows


def read_blocks(read_args: tuple, skip: int, rows: range, size: int, schema: pa.Schema) -> Iterator[Block]:
    """Yield `rows` in blocks of `size` rows. `Plan.read_rows` gives the first two arguments."""
    if not rows:
        yield Block(0, schema.empty_table())
        return
    tables = window(read_source_batches(*read_args), skip, len(rows))
    yield from map(Block, rows[::size], recut(tables, size))


def _select(rows: pa.Table, columns: Sequence[str]) -> pa.Table:
    return rows.select(columns) if columns else next(_no_columns(rows.num_rows))


def _no_columns(n_rows: int) -> Iterator[pa.Table]:
    """Arrow loses the length of a table without columns, so a column of nulls, which takes no memory, stands in."""
    yield pa.table({"none": pa.nulls(n_rows)})
