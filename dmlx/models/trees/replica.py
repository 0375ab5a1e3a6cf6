"""The binned table of the replicated plan, which each worker joins for itself.

The table is binned in parts, on all the workers. A task that needs the whole table depends on every part, so the
workers fetch from each other at the same time, and only what they lack. The first such task in a process joins the
parts and turns them into views of the result, so that the worker still holds the rows once.
"""

import threading
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from dmlx.engine.process import fork_safe
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.sparse_columns import SparseColumns, find_sparse_columns
from dmlx.models.trees.training import TrainingRows, join_rows

_joining = fork_safe(threading.Lock())


class Replica(NamedTuple):
    """The whole binned table in one process."""

    rows: TrainingRows
    sparse: SparseColumns


class TablePart:
    """Consecutive blocks of the binned table. Their values never change, though their memory does."""

    def __init__(self, blocks: Iterable[TrainingRows]) -> None:
        self.blocks = list(blocks)
        self.replica: Replica | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TablePart, (self.blocks,)

    def __sizeof__(self) -> int:
        return sum(array.nbytes for _, binned, *columns in self.blocks for array in (*binned, *columns))


def replica_of(parts: Sequence[TablePart], layout: BinLayout) -> Replica:
    """Return the table that `parts` make up. A part that has been read back from disk shares its memory again."""
    with _joining:
        replica = next((part.replica for part in parts if part.replica is not None), None)
        if replica is None:
            rows = join_rows(chain.from_iterable(part.blocks for part in parts))
            replica = Replica(rows, find_sparse_columns(rows.binned.bins, layout))
        for part in parts:
            if part.replica is None:
                part.blocks = [replica.rows.between(part.blocks[0].start, part.blocks[-1].stop)]
                part.replica = replica
        return replica
