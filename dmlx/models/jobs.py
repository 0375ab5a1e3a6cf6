"""Many fits on one table, described as jobs. `dmlx.engine.jobs` decides where they run."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from sklearn.base import clone

from dmlx import engine
from dmlx.data.inputs import as_table
from dmlx.data.matrix_source import (
    feature_blocks,
    is_unnamed_matrix,
    matrix_table,
    packable_floats,
    packed_among,
    with_floats_packed,
    with_packed,
)
from dmlx.data.memo import Memo
from dmlx.data.output import concatenate
from dmlx.data.packed import MATRIX
from dmlx.data.table import Table
from dmlx.sampling.streams import stream_key

T = TypeVar("T")


def reseeded(model: Any, seed: int | None, number: int) -> Any:
    """Return an unfitted copy of `model` for fit `number`, with a new seed at every depth."""
    names = (name for name in model.get_params() if name.rpartition("__")[2] == "random_state")
    seeds = {name: stream_key(seed, name, number) % 2**32 for name in names}  # scikit-learn takes seeds of 32 bits
    return clone(model).set_params(**seeds)


def is_small(table: Table) -> bool:
    """Return whether a fit on `table` would spend longer on round trips to a cluster than on its work."""
    return _size_of(table).is_small


def run_jobs(
    name: str,
    table: Table,
    function: Callable[[Table, Any], T],
    jobs: Sequence[Any],
    *,
    checkpoint: bool = False,
    caches: bool = False,
    unpacked: Collection[str] | None = None,
) -> list[T]:
    """Return ``function(table, job)`` for each job. `engine.run_jobs` describes the arguments.

    With `caches`, several jobs in the driver share one copy of the table if that takes little of the memory.
    If the jobs read features as a matrix, `unpacked` names the other columns, such as the target.
    """
    data = job_input(table)
    if caches and len(jobs) > 1 and len(table) * len(table.columns) <= engine.tuning.max_cached_fold_cells:
        data = data._replace(cache=partial(_shared_copy, unpacked=unpacked))
    return engine.run_jobs(name, function, data, jobs, _size_of(table), checkpoint=checkpoint)


def _shared_copy(table: Table, unpacked: Collection[str] | None) -> Table:
    """Return the table for many jobs. In one process a wide one becomes a matrix, which has no cost for each column."""
    can_pack = unpacked is not None and engine.shares_memory() and not packed_among(table, table.columns)
    names = packable_floats(table.schema, unpacked or ()) if can_pack else []
    if len(names) < engine.tuning.min_packed_job_columns or len(names) < len(table.schema) / 2:
        return table.cached(only_if_small=True)
    return _unpack((with_floats_packed(table.to_arrow(), names), table.schema))


def job_input(table: Table, *, cache: bool = False) -> engine.JobInput:
    """Return `table` as the input of jobs. With `cache`, jobs that do not run inside tasks get `Table.cached`."""
    return engine.JobInput(table, _gather, _unpack, Table.cached if cache else None)


def held_if_small(part: Table, whole: Table) -> Table:
    """Return `part`, which is some rows of `whole`. Inside a small job it is read once, so no pass filters it again."""
    if not (engine.is_part_of_task() and is_small(whole)):
        return part
    rows = with_packed(part, part.columns, []).to_arrow()
    return _unpack((rows, part.schema)) if MATRIX not in rows.column_names or is_unnamed_matrix(part) else part


def _size_of(table: Table) -> engine.JobSize:
    return engine.JobSize(len(table), len(table.columns))


def _gather(table: Table) -> engine.Task:
    parts = feature_blocks(table, table.columns, []).per_partition("table-read", concatenate)
    return engine.stage("table-join", broadcast=True)(_join, parts, table.schema)


def _join(parts: list[pa.Table], schema: pa.Schema) -> tuple[pa.Table, pa.Schema]:
    return pa.concat_tables(parts), schema


def _unpack(gathered: tuple[pa.Table, pa.Schema]) -> Table:
    rows, schema = gathered
    table = matrix_table(rows, schema) if MATRIX in rows.column_names else as_table(rows)
    return Table(table.plan, schema, Memo())  # only the schema has the columns' marks
