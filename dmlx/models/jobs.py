"""Running many fits on one table. The plan never changes a result, so the cheaper one is taken."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from dmlx import engine
from dmlx.data.inputs import as_table
from dmlx.data.output import concatenate
from dmlx.data.table import Table

_SMALL_CELLS = 100_000
_TASKS_A_CORE = 8


def run_jobs(name: str, table: Table, function: Callable[[Table, Any], Any], jobs: Sequence[Any]) -> list[Any]:
    """``function(table, job)`` for each job. `function` must be importable, and its results small enough to collect.

    On a small table a fit's round trips would cost more than its work, so whole jobs run inside tasks. On a large one,
    each job makes graphs of its own, and several overlap their waits.
    """
    if len(jobs) == 1 or len(table) * len(table.columns) > _SMALL_CELLS:
        return engine.side_by_side([partial(function, table, job) for job in jobs])
    parts, make = table.blocks().per_run("table-read", concatenate), engine.stage(name)
    batches = engine.cut_into_runs(len(jobs), most_per_run=max(1, len(jobs) // (_TASKS_A_CORE * engine.cores())))
    nodes = [make(_run_batch, parts, function, tuple(jobs[at] for at in batch)) for batch in batches]
    return [result for results in engine.compute(nodes) for result in results]


def _run_batch(parts: list[pa.Table], function: Callable[[Table, Any], Any], jobs: Sequence[Any]) -> list[Any]:
    table = as_table(pa.concat_tables(parts))
    return [function(table, job) for job in jobs]
