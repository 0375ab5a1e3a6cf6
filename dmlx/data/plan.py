"""The plan behind a table, and the task code that turns it into blocks.

A plan is a source and a list of steps, each of which derives columns or filters rows. A task reads the source in
*source batches* of a fixed number of rows, and a batch of long values in several pieces. It runs the steps on one piece
at a time, and skips the columns and steps that the result does not need. The rows that pass the filters are then cut
into blocks by their new row numbers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, starmap
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.memo import Deferred
from dmlx.data.origins import ForeignFiles, UnknownOrigin
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.pieces import (
    as_dictionaries,
    cache_pieces,
    compacted,
    gathered,
    joined,
    kept_tables,
    long_texts,
    value_sizes,
    variable_columns,
)
from dmlx.data.sources import DeferredSource, Names, Source, Stream, offsets_of, overlaps, selected, window
from dmlx.engine import tuning
from dmlx.errors import DmlxError

_BLOCK_CELLS = 2**24
_WIDE_BLOCK_ROWS = 4096  # Wide blocks keep this many rows, which spread each column's cost, up to a partition.
_MAX_PARTITION_CELLS = 2**25
_MAX_PARTITION_BYTES = 2**28
_PLAIN_TEXT_COPIES = 2  # A pass copies a block's text together, unless it is a dictionary.

FileSet = ParquetSource | ForeignFiles


class Block(NamedTuple):
    """Consecutive rows of a table. `start` is the number of the first."""

    start: int
    rows: pa.Table


def block_rows(n_columns: int) -> int:
    """Return the number of rows in a block of this width, which is a power of two.

    Changing this function changes the last bits of floating-point models.
    """
    n_columns = max(1, n_columns)
    n_rows = max(_BLOCK_CELLS // n_columns, min(_WIDE_BLOCK_ROWS, _MAX_PARTITION_CELLS // n_columns))
    return min(tuning.max_block_rows, _power_of_two_within(n_rows))


def _power_of_two_within(limit: float) -> int:
    return 1 << (max(1, int(limit)).bit_length() - 1)


def max_partition_blocks(rows_per_block: int, n_columns: int) -> int:
    """Return how many blocks of this shape one task should read at most."""
    n_blocks = _MAX_PARTITION_CELLS // (rows_per_block * max(1, n_columns))
    return min(tuning.max_blocks_per_read, max(1, n_blocks))


def partition_rows(
    n_rows: int,
    n_columns: int,
    max_blocks: int | None = None,
    kept_bytes_per_row: int = 0,
    aligned: bool = False,
    size: int | None = None,
    n_partitions: int | None = None,
) -> list[range]:
    """Return the numbers of the rows in each partition of blocks of `size` rows. `Table.blocks` has the arguments."""
    size = size or block_rows(n_columns)
    max_blocks = max_blocks or max_partition_blocks(size, n_columns)
    max_blocks = min(max_blocks, engine.blocks_per_task(size * kept_bytes_per_row))
    ranges = engine.split_into_partitions(max(1, -(-n_rows // size)), max_blocks, n_partitions)
    ranges = _aligned(ranges) if aligned else ranges
    return [range(numbers.start * size, min(n_rows, numbers.stop * size)) for numbers in ranges]


def _aligned(partitions: list[range]) -> list[range]:
    """Return partitions of the same blocks whose length is a power of two."""
    length = 1 << (len(partitions[0]).bit_length() - 1)
    stop = partitions[-1].stop
    return [range(start, min(stop, start + length)) for start in range(0, stop, length)]


@dataclass(frozen=True)
class Step:
    """The call ``function(the columns in needs, [this batch's entry of per_source_batch], *args)``.

    It returns an array for each field of `makes`. If `makes` is None, it returns a mask of the rows to keep.
    If `function` is `Deferred`, it may make passes over other tables. Its result takes the names of the columns that
    are needed of this step, and returns the step to run.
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
    joined_origins: tuple[FileSet, ...] = ()  # the files behind the tables that were joined or aggregated
    joins: tuple[Deferred[Any], ...] = ()  # for each join behind the rows, the count of those that found no match

    @property
    def source_batch_rows(self) -> int:
        """The number of rows in a source batch. It is smaller than a block's if files hold long texts or lists."""
        n_rows = block_rows(len(self.source.schema))
        return min(n_rows, self.source.max_batch_rows) if isinstance(self.source, ParquetSource) else n_rows

    def row_bytes(self, schema: pa.Schema) -> float:
        """Return roughly the decoded size of a row of `schema`."""
        return sum(value_sizes(schema, {} if self.stored is None else self.stored.value_bytes))

    @property
    def n_source_batches(self) -> int:
        """The number of source batches, which is 0 for a source without rows."""
        return -(-self.source.n_rows // self.source_batch_rows)

    @property
    def is_filtered(self) -> bool:
        """Whether a step drops rows, so that only a pass can count them."""
        return any(step.makes is None for step in self.steps)

    @property
    def is_deferred(self) -> bool:
        """Whether the rows come from a join or an aggregate, whose first use starts passes over other tables."""
        return isinstance(self.source, DeferredSource) or any(
            isinstance(step.function, Deferred) for step in self.steps
        )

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
        stored = [] if self.stored is None else [self.stored]
        return (*self.scored_sources, *self.foreign_origins, *self.joined_origins, *stored)

    def then(self, step: Step) -> "Plan":
        """Return the plan with one more step."""
        return replace(self, steps=(*self.steps, step))

    def source_batches(self, columns: Sequence[str]) -> engine.Blocks:
        """Return an Arrow table of `columns` for each source batch, after the steps."""
        return self.pieces(columns).map(joined)

    def pieces(self, columns: Sequence[str], row_bytes: float = 0) -> engine.Blocks:
        """Return for each source batch an iterator of at least one piece, which together are its rows after the steps.

        Each iterator must be used before the next is asked for. Give `row_bytes` if a task will keep all its rows.
        """
        max_batches = max_partition_blocks(self.source_batch_rows, len(columns))
        n_fitting = max(1, int(_MAX_PARTITION_BYTES / max(1, row_bytes * self.source_batch_rows)))
        parts = engine.split_into_partitions(max(1, self.n_source_batches), min(max_batches, n_fitting))
        return engine.Blocks([engine.Partition(part.start, read_pieces, self.read(part, columns)) for part in parts])

    def source_schema(self, columns: Sequence[str]) -> pa.Schema:
        """Return the schema of the source's columns that it takes to compute `columns`."""
        return self._fields(self._calls(range(0), columns)[1])

    def _fields(self, names: list[str]) -> pa.Schema:
        schema = self.source.schema
        return schema if len(names) == len(schema) and names == schema.names else pa.schema(map(schema.field, names))

    def _calls(self, batches: range, columns: Sequence[str]) -> tuple[list[tuple[Any, ...]], list[str]]:
        """Return the steps that `columns` need, as calls for the source batches `batches`, and the columns to read."""
        # Going backwards through the steps shows which columns each must pass on. The calls are plain tuples, since
        # the engine looks for tasks in those.
        needed = list(columns)
        calls: list[tuple[Any, ...]] = []
        for step in reversed(self.steps):
            made = set(() if step.makes is None else step.makes.names)
            if step.makes is None or not made.isdisjoint(needed):
                if isinstance(step.function, Deferred):
                    step = step.function()(made.intersection(needed))
                entries = step.per_source_batch
                entries = None if entries is None else list(entries[batches.start : batches.stop])
                calls.insert(0, (step.function, Names(step.needs), step.makes, step.args, entries, Names(needed)))
                passed_through = [name for name in needed if name not in made]
                needed = list(dict.fromkeys([*passed_through, *step.needs]))
        return calls, needed

    def read(self, batches: range, columns: Sequence[str]) -> tuple[Any, ...]:
        """Return the arguments with which `read_pieces` yields `columns` of the source batches `batches`."""
        calls, needed = self._calls(batches, columns)
        rows = self.source_rows(batches)
        stream = self.source.stream(rows.start, rows.stop, self._fields(needed)) if needed else None
        return (*(stream or (_no_columns, (len(rows),))), self.source_batch_rows, calls)

    def source_rows(self, batches: range) -> range:
        """Return the numbers of the source's rows in the source batches `batches`."""
        size = self.source_batch_rows
        return range(min(batches.start * size, self.source.n_rows), min(batches.stop * size, self.source.n_rows))

    def read_rows(self, rows: range, offsets: np.ndarray, columns: Sequence[str]) -> tuple[tuple[Any, ...], int]:
        """Return `read` for the source batches that contain `rows`, and how many rows in them come before `rows`.

        Rows are numbered after the filters, and `offsets` has the number of each source batch's first row.
        """
        batches = batches_with(rows, offsets)
        return self.read(batches, columns), rows.start - int(offsets[batches.start])


def batches_with(rows: range, offsets: np.ndarray) -> range:
    """Return the numbers of the source batches that contain `rows`, given the number of each batch's first row."""
    parts = list(overlaps(offsets, rows.start, rows.stop)) or [(0, 0, 0)]
    return range(parts[0][0], parts[-1][0] + 1)


class CachedSource:
    """The result of another plan, as a source. `Table.cached` makes it.

    Until `keep` has cached that result, each task runs the plan again for its rows.
    """

    def __init__(self, plan: Plan, schema: pa.Schema, offsets: np.ndarray) -> None:
        self.plan = plan
        self.schema = schema
        self.n_rows = int(offsets[-1])
        self._batch_offsets = offsets
        self._kept: engine.Blocks | None = None
        self._partition_offsets = np.array([0, self.n_rows])

    @property
    def is_kept(self) -> bool:
        """Whether the rows are cached."""
        return self._kept is not None

    def keep(self, n_bytes: float) -> None:
        """Cache the rows, unless they prove to be far larger than `n_bytes`."""
        ranges = partition_rows(self.n_rows, len(self.schema))
        streams = [self.stream(rows.start, rows.stop, self.schema) for rows in ranges]
        pieces = engine.Blocks([engine.Partition(number, *stream) for number, stream in enumerate(streams)])
        self._partition_offsets = offsets_of(list(map(len, ranges)))
        self._kept = cache_pieces(pieces, "table-cache", n_bytes, is_guess=bool(variable_columns(self.schema)))

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        """Return the call with which a task reads rows [start, stop) of the columns in `schema`."""
        if self._kept is None:
            read_args, skip = self.plan.read_rows(range(start, stop), self._batch_offsets, schema.names)
            return _read_parts, ([(read_rows, read_args, skip, stop - start)], Names(schema.names))
        parts = [
            (kept_tables, tuple(self._kept.partitions[number][1:]), skip, take)
            for number, skip, take in overlaps(self._partition_offsets, start, stop)
        ]
        return _read_parts, (parts, Names(schema.names))


def _read_parts(parts: list[tuple[Callable[..., Any], tuple, int, int]], names: Names) -> Iterator[pa.Table]:
    for produce, args, skip, take in parts:
        for rows in window(produce(*args), skip, take):
            yield selected(rows, names)


def read_pieces(
    stream: Callable[..., Any], args: tuple, source_batch_rows: int, calls: list[tuple]
) -> Iterator[Iterator[pa.Table]]:
    """Yield the pieces of each source batch after the steps. `Plan.read` gives the arguments."""
    for number, batch in groupby(gathered(stream(*args), source_batch_rows, tuning.max_piece_bytes), itemgetter(0)):
        pieces: Iterator[pa.Table] = map(itemgetter(1), batch)
        for function, needs, makes, step_args, entries, outputs in calls:
            results: Iterator[tuple[pa.Table, Any]]
            if entries is None:
                results = map(partial(_with_result, function, needs, makes, step_args), pieces)
            else:
                results = _with_batch_results(function, needs, makes, (entries[number], *step_args), pieces)
            pieces = starmap(partial(_after_step, outputs), results)
        yield pieces


def _with_result(
    function: Callable[..., Any], needs: list[str], makes: pa.Schema | None, args: tuple, rows: pa.Table
) -> tuple[pa.Table, Any]:
    """Return `rows`, and a step's result for them: a table of new columns, or a mask."""
    result = function(_select(rows, needs), *args)
    return rows, result if makes is None else pa.Table.from_arrays(list(result), schema=makes)


def _with_batch_results(
    function: Callable[..., Any], needs: list[str], makes: pa.Schema | None, args: tuple, pieces: Iterator[pa.Table]
) -> Iterator[tuple[pa.Table, Any]]:
    """Yield `_with_result` for each piece, of a step that has to see a whole source batch at once.

    The pieces after the first wait with their long texts as dictionaries, since those are what footers understate.
    """
    first = next(pieces)
    waiting = [first, *(as_dictionaries(rows, long_texts(rows)) for rows in pieces)]
    if len(waiting) == 1:
        yield _with_result(function, needs, makes, args, first)
        return
    inputs = joined(_select(rows, needs).cast(_select(first, needs).schema) for rows in waiting)
    _, result = _with_result(function, needs, makes, args, inputs)
    start = 0
    for rows in waiting:
        yield rows.cast(first.schema), result[start : start + rows.num_rows]
        start += rows.num_rows


def _after_step(outputs: list[str], rows: pa.Table, result: Any) -> pa.Table:
    if not isinstance(result, pa.Table):
        return _select(rows, outputs).filter(result)
    made = dict(zip(result.schema.names, result.columns, strict=True))
    return pa.Table.from_arrays([made[name] if name in made else rows[name] for name in outputs], outputs)


def read_rows(
    stream: Callable[..., Any], args: tuple, source_batch_rows: int, calls: list[tuple]
) -> Iterator[pa.Table]:
    """Yield the rows after the steps, in pieces that need not end where source batches do."""
    return chain.from_iterable(read_pieces(stream, args, source_batch_rows, calls)) if calls else stream(*args)


def read_blocks(
    read_args: tuple, skip: int, rows: range, size: int, schema: pa.Schema | None, max_bytes: float
) -> Iterator[Block]:
    """Yield `rows` in blocks of `size` rows. `Plan.read_rows` gives the first two arguments.

    If a block's texts and lists come near `max_bytes`, its long texts become dictionaries. If they still exceed it, the
    block is refused, before it can end the worker. `schema` is needed only if there are no rows.
    """
    if not rows:
        assert schema is not None
        yield Block(0, schema.empty_table())
        return
    tables = window(read_rows(*read_args), skip, len(rows))
    parts = map(itemgetter(1), gathered(tables, size, max_bytes / _PLAIN_TEXT_COPIES))
    for start, block in zip(rows[::size], parts, strict=False):
        if n_missing := min(size, rows.stop - start) - block.num_rows:
            block = _with_dictionaries(block, window(parts, 0, n_missing), size, max_bytes)
        yield Block(start, block)


def _with_dictionaries(first: pa.Table, others: Iterator[pa.Table], size: int, max_bytes: float) -> pa.Table:
    """Join the parts of a block of `size` rows in at most `max_bytes`, with each long text stored once."""
    if (block := compacted(chain([first], others), long_texts(first), max_bytes)) is not None:
        return block
    value_bytes = {name: first[name].nbytes // first.num_rows for name in first.column_names}
    longest = max(value_bytes, key=value_bytes.__getitem__)
    raise DmlxError(
        f"Column {longest!r} takes about {engine.format_bytes(value_bytes[longest])} a row, and a block of {size:,} "
        "such rows does not fit in a worker's memory. If it is an id or free text, drop it. Otherwise derive a shorter "
        "value from it, or give the workers more memory."
    )


def _select(rows: pa.Table, columns: list[str]) -> pa.Table:
    return selected(rows, columns) if columns else next(_no_columns(rows.num_rows))


def _no_columns(n_rows: int) -> Iterator[pa.Table]:
    """Arrow loses the length of a table without columns, so a column of nulls, which takes no memory, stands in."""
    yield pa.table({"none": pa.nulls(n_rows)})
