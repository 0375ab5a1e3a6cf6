"""How a task turns source rows into blocks.

The source is cut into pieces of a fixed number of rows. Steps (derived columns and filters) run on one piece at a time,
and only on the columns that are wanted in the end. What remains is cut into blocks by its own row numbers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from dmlx.data.sources import Source

_BLOCK_CELLS = 2**24
_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 4096, 65_536


class Block(NamedTuple):
    """Consecutive rows of a table. `start` is the number of the first."""

    start: int
    rows: pa.Table


def block_rows(n_columns: int) -> int:
    """Rows in a block of this width: a power of two. Changing this changes the last bits of floating-point models."""
    fitting = max(1, _BLOCK_CELLS // max(1, n_columns))
    return min(_MOST_BLOCK_ROWS, max(_FEWEST_BLOCK_ROWS, 1 << (fitting.bit_length() - 1)))


@dataclass(frozen=True)
class Step:
    """``function(the columns in needs, [this piece's entry of per_source_batch], *args)``.

    It gives an array for each field of `makes`, or, where `makes` is None, a mask of the rows to keep.
    """

    function: Callable[..., Any]
    needs: tuple[str, ...]
    makes: pa.Schema | None
    args: tuple[Any, ...] = ()
    per_source_batch: Sequence[Any] | None = None


@dataclass(frozen=True)
class Plan:
    source: Source
    steps: tuple[Step, ...] = ()
    scored_sources: tuple[Any, ...] = ()  # the sets of files whose rows a model scored to make these
    scored_unknown: tuple[Any, ...] = ()  # an `UnknownOrigin` for scored rows whose files are not known
    foreign_origins: tuple[Any, ...] = ()  # the sets of files from which another library read the source

    @property
    def source_batch_rows(self) -> int:
        return block_rows(getattr(self.source, "row_cells", len(self.source.schema)))

    @property
    def n_source_batches(self) -> int:
        return -(-self.source.n_rows // self.source_batch_rows)

    def then(self, step: Step) -> "Plan":
        return replace(self, steps=(*self.steps, step))

    def read(self, pieces: range, columns: Sequence[str]) -> tuple[Any, ...]:
        """The arguments with which `read_source_batches` gives `columns` of `pieces`."""
        wanted = list(columns)
        calls: list[tuple[Any, ...]] = []
        for step in reversed(self.steps):
            made = set(() if step.makes is None else step.makes.names)
            if step.makes is None or made & set(wanted):
                own = None if step.per_source_batch is None else list(step.per_source_batch[pieces.start : pieces.stop])
                calls.insert(0, (step.function, step.needs, step.makes, step.args, own, wanted))
                wanted = list(dict.fromkeys([*(name for name in wanted if name not in made), *step.needs]))
        start, stop = (min(end * self.source_batch_rows, self.source.n_rows) for end in (pieces.start, pieces.stop))
        schema = pa.schema([self.source.schema.field(name) for name in wanted])
        stream = self.source.stream(start, stop, schema) if wanted else (_no_columns, (stop - start,))
        return (*stream, self.source_batch_rows, calls)


def read_source_batches(
    stream: Callable[..., Any], args: tuple, source_batch_rows: int, calls: list[tuple]
) -> Iterator[pa.Table]:
    for piece, rows in enumerate(recut(stream(*args), source_batch_rows)):
        for function, needs, makes, step_args, own, wanted in calls:
            result = function(_select(rows, needs), *(() if own is None else (own[piece],)), *step_args)
            if makes is None:
                rows = _select(rows, wanted).filter(result)
            else:
                made = dict(zip(makes.names, pa.Table.from_arrays(list(result), schema=makes).columns, strict=True))
                rows = pa.table({name: made[name] if name in made else rows[name] for name in wanted})
        yield rows


def read_blocks(pieces: tuple, skip: int, rows: range, size: int, schema: pa.Schema) -> Iterator[Block]:
    """The blocks that hold `rows`, the first of which comes `skip` rows into `pieces`."""
    if not rows:
        yield Block(0, schema.empty_table())
        return
    blocks = recut(window(read_source_batches(*pieces), skip, len(rows)), size)
    yield from map(Block, rows[::size], blocks)


def window(tables: Iterable[pa.Table], skip: int, take: int) -> Iterator[pa.Table]:
    """`take` rows after the first `skip`. No table is asked for once they have been found."""
    for table in tables if take else ():
        part = table.slice(min(skip, table.num_rows), take)
        skip, take = max(0, skip - table.num_rows), take - part.num_rows
        if part.num_rows:
            yield part
        if not take:
            return


def recut(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """The same rows in tables of `size` rows, and a last one of fewer. Nothing is copied."""
    held: list[pa.Table] = []
    room = size
    for table in tables:
        while table.num_rows >= room:
            yield pa.concat_tables([*held, table.slice(0, room)])
            table, held, room = table.slice(room), [], size
        if table.num_rows:
            held.append(table)
            room -= table.num_rows
    if held:
        yield pa.concat_tables(held)


def _select(rows: pa.Table, columns: Sequence[str]) -> pa.Table:
    return rows.select(columns) if columns else next(_no_columns(rows.num_rows))


def _no_columns(n_rows: int) -> Iterator[pa.Table]:
    """Arrow loses the length of a table without columns, so a column of nulls, which takes no memory, stands in."""
    yield pa.table({"none": pa.nulls(n_rows)})
