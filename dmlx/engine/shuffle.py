"""The shuffle: every row goes to the partition that takes its bucket, and a bucket's rows keep their order.

A map task splits the rows of one source partition into chunks, one for each output. A small task for each chunk then
selects it, so that only that chunk travels to its target. With up to 32 sources or up to 32 targets, there is an output
for each target. Otherwise the rows pass through several stages, as in Dask's task-based shuffle. Each stage moves all
rows once, takes at most 33 tasks for each partition, and multiplies the number of reachable targets by up to 32.

The chunks count against the memory budget, and those beyond it wait on local disk. A map task that gets many rows
stores each chunk in several parts, so that it never holds them all.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.engine.graph import Task, stage
from dmlx.engine.storage import Budget, Stored, StoredList, size_of
from dmlx.engine.thresholds import tuning

_MAX_CHUNKS_WITHOUT_BARRIER = 16

Columns = tuple[Any, ...]  # Arrow tables, and arrays whose first axis runs over the rows


class Addressed(NamedTuple):
    """Rows, and the bucket that each goes to."""

    buckets: np.ndarray
    columns: Columns


Source = tuple[Callable[..., Iterable[Addressed]], tuple[Any, ...]]  # a function that yields rows, and its arguments


def route_rows(name: str, sources: Sequence[Source], targets: Sequence[range], budget: Budget) -> list[Source]:
    """Build the shuffle's tasks, and return for each target a source that yields its rows.

    A target is a range of buckets. `by_bucket` groups the rows that it receives.
    """
    n_outputs = _count_outputs(len(sources), len(targets))
    bounds = np.array([target.start for target in targets] + [targets[-1].stop])
    make_split = stage(f"{name}-split")
    map_outputs = [make_split(_split, produce, args, bounds, n_outputs, budget) for produce, args in sources]

    chunks_by_output = []
    for output in range(n_outputs):
        # Each output needs a stage of its own. Dask takes a large group of tasks with few inputs for root tasks, and
        # runs those away from their inputs.
        make_send = stage(f"{name}-send")
        chunks_by_output.append([make_send(_select_chunk, map_output, output, n_outputs) for map_output in map_outputs])
    needs_barrier = len(sources) * n_outputs > _MAX_CHUNKS_WITHOUT_BARRIER
    barrier = _barrier(name, chunks_by_output) if needs_barrier else None
    if n_outputs == len(targets):
        return [(_rows_of, (chunks, barrier)) for chunks in chunks_by_output]

    # Output i holds the rows of every n_outputs-th target from i on. A further stage routes them among those targets.
    routed: list[Any] = [None] * len(targets)
    for output, chunks in enumerate(chunks_by_output):
        starts = range(0, len(chunks), n_outputs)
        next_sources = [(_rows_of, (chunks[start : start + n_outputs], barrier)) for start in starts]
        routed[output::n_outputs] = route_rows(name, next_sources, targets[output::n_outputs], budget)
    return routed


def by_bucket(produce: Callable[..., Iterable[Addressed]], args: tuple, buckets: range) -> Iterator[Columns]:
    """Yield the columns of each of a target's buckets. Only one bucket is copied at a time."""
    chunks = list(produce(*args))
    indices_by_chunk = [_group_indices(chunk.buckets - buckets.start, len(buckets)) for chunk in chunks]
    for bucket_indices in zip(*indices_by_chunk, strict=True):
        pairs = zip(chunks, bucket_indices, strict=True)
        yield _concatenate([_take(chunk.columns, indices) for chunk, indices in pairs])


def by_bucket_in_parts(
    produce: Callable[..., Iterable[Addressed]], args: tuple, buckets: range
) -> Iterator[Iterator[Columns]]:
    """Yield for each of a target's buckets an iterator over its rows, in at least one part. A bucket need not fit."""
    return (_parts_of(produce(*args), bucket) for bucket in buckets)


def _parts_of(chunks: Iterable[Addressed], bucket: int) -> Iterator[Columns]:
    for buckets, columns in chunks:
        indices = np.flatnonzero(buckets == bucket)
        yield columns if len(indices) == len(buckets) else _take(columns, indices)


def _count_outputs(n_sources: int, n_targets: int) -> int:
    """Return into how many chunks a map task splits its rows. Several stages share the fan-out evenly."""
    n_fewer = min(n_sources, n_targets)
    if n_fewer <= tuning.max_shuffle_fan_out:
        return n_targets
    n_stages = math.ceil(math.log(n_fewer, tuning.max_shuffle_fan_out))
    return math.ceil(n_fewer ** (1 / n_stages))


def _barrier(name: str, chunks_by_output: list[list[Task]]) -> Task:
    """Return a task that finishes once every chunk is selected.

    Dask would otherwise work target by target, and read each spilled map output back once for every target. A task
    that needs all the chunks of one map output makes Dask select them together.
    """
    make = stage(f"{name}-sent")
    return stage(f"{name}-wait")(len, [make(len, chunks) for chunks in zip(*chunks_by_output, strict=True)])


def _split(
    produce: Callable[..., Iterable[Addressed]], args: tuple, bounds: np.ndarray, n_outputs: int, budget: Budget
) -> StoredList[Addressed]:
    """The map task. Target t has the buckets from ``bounds[t]`` up to ``bounds[t + 1]``."""
    # Neighbouring targets use different outputs, so that sorted rows do not all meet in one task of the next stage.
    target_of_bucket = np.repeat(np.arange(-1, len(bounds) - 1), np.diff(bounds, prepend=0))
    output_of_bucket = (target_of_bucket % n_outputs).astype(np.min_scalar_type(n_outputs))
    bucket_type = np.min_scalar_type(bounds[-1])

    parts_by_output: list[list[Columns]] = [[] for _ in range(n_outputs)]
    stored: StoredList[Addressed] = StoredList((), budget)

    def store_parts() -> None:
        # Popping frees one output's parts before the next is copied.
        for _ in range(n_outputs):
            columns = _concatenate(parts_by_output.pop(0))
            parts_by_output.append([])
            stored.items.append(Stored(Addressed(columns[0], columns[1:]), budget))

    n_bytes = 0
    for buckets, columns in produce(*args):
        if n_bytes > tuning.max_task_bytes:
            store_parts()
            n_bytes = 0
        block = (buckets.astype(bucket_type, copy=False), *map(_contiguous, columns))
        n_bytes += size_of(block)
        for parts, indices in zip(parts_by_output, _group_indices(output_of_bucket[buckets], n_outputs), strict=True):
            parts.append(_take(block, indices))
    store_parts()
    return stored


def _select_chunk(map_output: StoredList[Addressed], output: int, n_outputs: int) -> StoredList[Addressed]:
    chunk = copy(map_output)
    chunk.items = map_output.items[output::n_outputs]
    return chunk


def _rows_of(chunks: list[StoredList[Addressed]], barrier: int | None) -> Iterator[Addressed]:
    """Yield the chunks' rows. `barrier` is there only to make the task wait."""
    for chunk in chunks:
        chunk.read_ahead()
    return chain.from_iterable(chunks)


def _group_indices(codes: np.ndarray, n_codes: int) -> Sequence[np.ndarray | slice]:
    """Return the ascending positions of each code. If the codes are sorted, the positions are slices."""
    codes = codes.astype(np.min_scalar_type(n_codes), copy=False)
    if (codes[1:] >= codes[:-1]).all():
        starts = np.searchsorted(codes, np.arange(n_codes + 1, dtype=codes.dtype)).tolist()
        return [slice(*ends) for ends in pairwise(starts)]
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes, minlength=n_codes))[:-1])


def _take(columns: Columns, indices: np.ndarray | slice) -> Columns:
    return tuple(_take_rows(column, indices) for column in columns)


def _take_rows(column: Any, indices: np.ndarray | slice) -> Any:
    if not isinstance(indices, slice):
        return column.take(indices) if isinstance(column, pa.Table) else column.take(indices, axis=0)
    # A slice keeps its whole parent alive. `_concatenate` copies an array's slice, but not a table's only slice.
    if isinstance(column, pa.Table) and indices.stop - indices.start < len(column):
        return column.take(np.arange(indices.start, indices.stop))
    return column[indices]


def _concatenate(parts: list[Columns]) -> Columns:
    return tuple(
        pa.concat_tables(same).combine_chunks() if isinstance(same[0], pa.Table) else np.concatenate(same)
        for same in zip(*parts, strict=True)
    )


def _contiguous(column: Any) -> Any:
    return column.combine_chunks() if isinstance(column, pa.Table) else column
