"""Running many fits on one table. The plan never changes a result, so the cheaper one is taken."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from sklearn.base import clone

from dmlx import engine
from dmlx.data.inputs import as_table
from dmlx.data.memo import Memo
from dmlx.data.output import concatenate
from dmlx.data.table import Table
from dmlx.engine import dry_run
from dmlx.sampling.streams import stream_key

_SMALL_CELLS = 100_000
_TASKS_A_CORE = 8
MOST_AT_ONCE = 8


def reseeded(model: Any, seed: int | None, number: int) -> Any:
    """An unfitted copy for fit `number`, with its own seed at every depth. scikit-learn takes seeds of 32 bits."""
    names = (name for name in model.get_params() if name.rpartition("__")[2] == "random_state")
    return clone(model).set_params(**{name: stream_key(seed, name, number) % 2**32 for name in names})


def is_small(table: Table) -> bool:
    """Whether a fit's round trips would cost more than its work."""
    return len(table) * len(table.columns) <= _SMALL_CELLS


def run_jobs(
    name: str,
    table: Table,
    function: Callable[[Table, Any], Any],
    jobs: Sequence[Any],
    *,
    in_tasks: bool | None = None,
    at_once: int = MOST_AT_ONCE,
    remembers: bool = False,
) -> list[Any]:
    """``function(table, job)`` for each job. `function` must be importable, and its results small enough to collect.

    With `in_tasks`, each worker gets the whole table and whole jobs run inside tasks: the default for several jobs on a
    small table. Otherwise each job makes graphs of its own, and `at_once` of them overlap their waits. With
    `remembers`, a resumed run skips the jobs that had finished.
    """
    if dry_run.is_on():
        return dry_run.try_first(partial(function, table, job) for job in jobs)

    def finished(compute: Callable[[], Any], work: Any) -> Callable[[], Any]:
        return partial(engine.checkpointed, compute, table, function, work) if remembers else compute

    if not (len(jobs) > 1 and is_small(table) if in_tasks is None else in_tasks):
        return engine.run_concurrently([finished(partial(function, table, job), job) for job in jobs], at_once)
    parts = table.blocks().per_partition("table-read", concatenate)
    rows, make = engine.stage("table-join", broadcast=True)(pa.concat_tables, parts), engine.stage(name)
    batches = engine.split_into_partitions(len(jobs), max_blocks=max(1, len(jobs) // (_TASKS_A_CORE * engine.cores())))
    shared = engine.broadcast("job", function)  # a partial may hold much
    schema = engine.broadcast("table-schema", table.schema)
    nodes = [make(_run_batch, rows, schema, shared, tuple(jobs[at] for at in batch)) for batch in batches]
    if not (remembers and engine.is_checkpointing()):
        return [result for results in engine.compute(nodes) for result in results]
    # Each batch is kept as it ends.
    engine.persist([rows])
    steps = [finished(partial(engine.compute_one, node), node.args[-1]) for node in nodes]
    return [result for results in engine.run_concurrently(steps, 2 * engine.cores()) for result in results]


def _run_batch(
    rows: pa.Table, schema: pa.Schema, function: Callable[[Table, Any], Any], jobs: Sequence[Any]
) -> list[Any]:
    table = Table(as_table(rows).plan, schema, Memo())  # only the schema has the columns' marks
    return [function(table, job) for job in jobs]
