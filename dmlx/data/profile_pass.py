"""One pass of a profile: how it is cut into tasks, and what each does with a block.

The columns are cut into *groups*, each of which is a reduction over the blocks. That bounds the memory of a wide
table's sketches, since a group's last task keeps only the bin edges, and it gives every core work on a short table.
Within a group, a *batch* of ordered columns is read as one matrix and handled by a few kernel calls.

A column's result depends only on the bounds of the blocks, which are the same however the columns are cut or stored.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data import sketch as sketches
from dmlx.data.column_profile import ColumnProfile, check_classes, count_levels, merge_levels
from dmlx.data.edges import Edges, choose_edges
from dmlx.data.matrices import MatrixReader
from dmlx.data.matrix_source import (
    block_width,
    feature_blocks,
    is_stored_sparse,
    packed_among,
    special_fields,
)
from dmlx.data.moments import ColumnMoments, column_moments, merge_column_moments
from dmlx.data.plan import Block, block_rows
from dmlx.data.roles import finite_numbers, weights_of
from dmlx.data.schemas import LARGEST_EXACT_FLOAT
from dmlx.data.sketch import Sketch, Sketches
from dmlx.data.table import Table
from dmlx.engine import tuning
from dmlx.engine.reduction import FAN_IN

_SKETCH_CELLS_PER_BIN = 32
_MAX_SKETCH_CELLS = 2**18
_MAX_SKETCHED_COLUMNS = 256  # in a group. Their sketches for 255 bins take up to 50 MB.
_BATCH_CELLS = 2**18  # so that a batch stays in the processor's cache
_CACHE_LINE_COLUMNS = 16  # Fewer columns of an array's rows take as long to read as this many.
_MAX_INLINE_COLUMNS = 100  # A group of more is sent to each worker once, not with each task.
_MIN_SHARED_COLUMNS = 256  # Threads share out only the columns of files with this many ...
_MAX_SHARED_CELLS = 2**25  # ... and with no more cells than one task may read.


class Weights(NamedTuple):
    """How many rows have a positive and a fractional weight, and the sums of the weights and of their squares."""

    n_positive: int
    n_fractional: int
    total: float
    squares: float


class Profile(NamedTuple):
    """The result of the pass: the totals of the weights, and a profile of each column."""

    weights: Weights
    columns: list[ColumnProfile]


class Binning(NamedTuple):
    """For how many bins ordered columns are sketched, if any, and whether features keep sketches or only edges."""

    bins: int
    keeps_sketches: bool

    @property
    def capacity(self) -> int:
        """The most cells in a column's sketch."""
        return min(_MAX_SKETCH_CELLS, _SKETCH_CELLS_PER_BIN * max(self.bins, 256))


class _ColumnBatch(NamedTuple):
    """Ordered columns that are read together. Only features that are read as floats share a batch."""

    reader: MatrixReader
    is_response: bool
    is_sparse: bool  # whether they are stored so
    decimals: np.ndarray  # the positions of the columns that floats or microseconds may round at any size
    coarse: Sketch | None  # of an earlier pass. Only the values in its crowded cells are sketched.


class _BatchResult(NamedTuple):
    moments: ColumnMoments
    would_round: np.ndarray  # bool (columns,)
    sketches: Sketches | None = None  # until they are finished
    edges: Edges | None = None
    kept: dict[int, Sketch] | None = None  # the finished sketches that are still needed, by position


class _Group:
    """What the tasks of one group are to do. It is no tuple, so that the engine does not search it for tasks."""

    def __init__(
        self,
        levelled: list[ColumnProfile],
        batches: list[_ColumnBatch],
        weight: str | None,
        binning: Binning,
        n_blocks: int,
    ) -> None:
        self.levelled = levelled
        self.batches = batches
        self.weight = weight
        self.binning = binning
        self.is_one_block = n_blocks <= 1


class _GroupResult(NamedTuple):
    weights: Weights
    levelled: list[ColumnProfile]
    batches: list[_BatchResult]


def scan(table: Table, requests: list[ColumnProfile], weight: str | None, binning: Binning) -> Profile:
    """Return `requests` with what one pass finds. Of one that has a sketch, only the crowded cells are sketched."""
    width = block_width(table, len(requests) + (weight is not None), stays_sparse=True)
    width = max(1, min(width, _MAX_SKETCHED_COLUMNS) if binning.bins else width)
    n_blocks = math.ceil(len(table) / block_rows(width))
    packed = packed_among(table, [request.column.name for request in requests if request.use == "ordered"])
    n_partitions = 1 if _is_shared_by_columns(table, len(requests)) else None
    groups = []
    tasks = []
    for members in _cut_into_groups(table, requests, packed, binning, n_partitions or n_blocks):
        ordered = [request for request in members if request.use in ("ordered", "response")]
        batches = list(_cut_into_batches(table, ordered, packed, binning, block_rows(width)))
        levelled = [request for request in members if request.use in ("categorical", "classes")]
        groups.append(_Group(levelled, batches, weight, binning, n_blocks))
        tasks.append(_reduction(table, members, groups[-1], width, n_partitions))
    results = engine.compute(tasks)
    return Profile(results[0].weights, _by_column(requests, groups, results))


def _is_shared_by_columns(table: Table, n_columns: int) -> bool:
    """Return whether each task takes all the rows. Tasks that shared a short file's rows would each decode it all."""
    is_short_and_wide = n_columns >= _MIN_SHARED_COLUMNS and len(table) * n_columns <= _MAX_SHARED_CELLS
    return is_short_and_wide and table.stored is not None and not table.plan.steps and engine.shares_memory()


def _cut_into_groups(
    table: Table, requests: list[ColumnProfile], packed: frozenset[str], binning: Binning, n_parts: int
) -> list[list[ColumnProfile]]:
    """Return groups of neighbouring columns. Those that have a role come first, so that their errors do too.

    The rows can be shared out in `n_parts`.
    """
    n_worthwhile = len(table) * len(requests) // tuning.min_profile_task_cells
    n_cores = engine.cores()
    # With an odd number of blocks on two cores, say, two groups share the work evenly.
    n_groups = min(n_worthwhile, n_cores // math.gcd(n_parts, n_cores) if n_parts < 3 * n_cores else 1)
    if packed and not binning.bins:
        n_groups = 1  # Picking some of the columns would cost more than summing them all.
    elif binning.bins and not (packed and is_stored_sparse(table)):
        n_groups = max(1, n_groups) * math.ceil(len(requests) / _MAX_SKETCHED_COLUMNS / max(1, n_groups))
    n_groups = max(1, min(n_groups, len(requests)))
    targets = [request for request in requests if request.use in ("classes", "response")]
    ordered = targets + [request for request in requests if request.use in ("ordered", "categorical")]
    return [
        ordered[len(ordered) * group // n_groups : len(ordered) * (group + 1) // n_groups] for group in range(n_groups)
    ]


def _cut_into_batches(
    table: Table, requests: list[ColumnProfile], packed: frozenset[str], binning: Binning, rows_per_block: int
) -> Iterator[_ColumnBatch]:
    by_storage: dict[str, list[ColumnProfile]] = {"alone": [], "plain": [], "packed": []}
    for request in requests:
        column = request.column
        is_alone = request.use == "response" or request.sketch is not None or column.is_integer
        by_storage["alone" if is_alone else "packed" if column.name in packed else "plain"].append(request)
    n_cached = max(1, _BATCH_CELLS // max(1, min(len(table), rows_per_block)))
    is_whole = is_stored_sparse(table) or not binning.bins
    sizes = {
        "alone": 1,
        "plain": n_cached,
        "packed": 1 + len(requests) if is_whole else max(n_cached, _CACHE_LINE_COLUMNS),
    }
    may_round = {
        field.name
        for field in special_fields(table)
        if pa.types.is_decimal(field.type) or pa.types.is_temporal(field.type)
    }
    for storage, members in by_storage.items():
        for first in range(0, len(members), sizes[storage]):
            columns = [request.column for request in members[first : first + sizes[storage]]]
            decimals = np.flatnonzero([column.name in may_round for column in columns] if may_round else [])
            is_sparse = storage == "packed" and is_stored_sparse(table)
            request = members[first]
            yield _ColumnBatch(MatrixReader(columns), request.use == "response", is_sparse, decimals, request.sketch)


def _reduction(
    table: Table, members: list[ColumnProfile], group: _Group, width: int, n_partitions: int | None
) -> engine.Task:
    features = [request.column.name for request in members if request.use == "ordered"]
    others = [request.column.name for request in members if request.use != "ordered"]
    others += [] if group.weight is None else [group.weight]
    # A partial result can contain whole vocabularies. For a long table, each task therefore returns only one, and they
    # are merged in pairs. Sketches are large too, so few are merged at a time.
    is_heavy = any(request.use == "categorical" for request in members) and len(table) > tuning.long_profile_rows
    fan_in = 2 if is_heavy else 4 if group.binning.bins else FAN_IN
    shared = engine.broadcast("profile-columns", group) if len(members) > _MAX_INLINE_COLUMNS else group
    blocks = feature_blocks(
        table, features, others, stays_sparse=True, width=width, aligned=is_heavy, n_partitions=n_partitions
    )
    partials = blocks.map(_profile_block, shared)
    merge = partial(_merge, capacity=group.binning.capacity)
    return partials.reduce("table-profile", merge, _finish_group, shared, fan_in=fan_in)


def _profile_block(block: Block, group: _Group) -> _GroupResult:
    for request in group.levelled:
        if request.use == "classes":
            check_classes(block, request)
    for batch in group.batches:
        if batch.is_response:
            finite_numbers(block, batch.reader.names[0], "target")
    weights = weights_of(block, group.weight)
    if weights is not None and not weights.all():
        block = Block(block.start, block.rows.filter(weights > 0))
        weights = weights[weights > 0]
    n_rows = block.rows.num_rows
    if weights is None:
        totals = Weights(n_rows, 0, float(n_rows), float(n_rows))
    else:
        with np.errstate(over="ignore"):  # The square of a huge weight is infinite.
            squares = float((weights**2).sum())
        totals = Weights(n_rows, int(np.count_nonzero(weights % 1)), float(weights.sum()), squares)
    levelled = [count_levels(block, request, weights) for request in group.levelled]
    # With summable weights, a sketch does not depend on the order of equal values, nor on whether zeros are stored.
    summable = sketches.summable(weights) if weights is not None and group.binning.bins else None
    results = []
    for batch in group.batches:
        result = _profile_batch(block.rows, batch, weights, weights if batch.is_response else summable, group.binning)
        # Edges are chosen as early as possible, while the sketches are still in the processor's cache.
        results.append(_finish_batch(result, batch, group.binning) if group.is_one_block else result)
    return _GroupResult(totals, levelled, results)


def _profile_batch(
    rows: pa.Table, batch: _ColumnBatch, weights: np.ndarray | None, cell_weights: np.ndarray | None, binning: Binning
) -> _BatchResult:
    columns = batch.reader.columns
    matrix = (
        batch.reader.sparse(rows) if batch.is_sparse else batch.reader.dense(rows, order="F" if binning.bins else None)
    )
    moments = column_moments(matrix, weights)
    would_round = np.zeros(len(columns), bool)
    if not batch.is_response:
        would_round[batch.decimals] = True
        for position in np.flatnonzero(would_round | _may_be_rounded(moments)).tolist():
            would_round[position] = not columns[position].wide and columns[position].would_round(rows)
    cells = _sketch_batch(rows, matrix, batch, cell_weights, binning) if binning.bins else None
    return _BatchResult(moments, would_round, cells)


def _may_be_rounded(moments: ColumnMoments) -> np.ndarray:
    return ~moments.has_fractions & (np.maximum(-moments.low, moments.high) >= LARGEST_EXACT_FLOAT)


def _sketch_batch(
    rows: pa.Table, matrix: Any, batch: _ColumnBatch, weights: np.ndarray | None, binning: Binning
) -> Sketches:
    if batch.is_sparse:
        return sketches.sketch_sparse(matrix, weights, binning.capacity)
    column = batch.reader.columns[0]
    values = column.ordered(rows)[None, :] if column.is_integer else matrix.T
    if batch.coarse is not None:
        cells = sketches.crowded(batch.coarse, binning.bins)
        inside = sketches.within(values[0], batch.coarse.low[cells], batch.coarse.high[cells])
        values = values[:, inside]
        weights = None if weights is None else weights[inside]
    return sketches.sketch_columns(values, weights, binning.capacity)


def _merge(first: _GroupResult, second: _GroupResult, capacity: int) -> _GroupResult:
    return _GroupResult(
        engine.add(first.weights, second.weights),
        list(map(merge_levels, first.levelled, second.levelled)),
        [_merge_batch(*pair, capacity) for pair in zip(first.batches, second.batches, strict=True)],
    )


def _merge_batch(first: _BatchResult, second: _BatchResult, capacity: int) -> _BatchResult:
    cells = None
    if first.sketches is not None and second.sketches is not None:
        cells = sketches.merge_column_sketches(first.sketches, second.sketches, capacity)
    moments = merge_column_moments(first.moments, second.moments)
    return _BatchResult(moments, first.would_round | second.would_round, cells)


def _finish_group(total: _GroupResult, group: _Group) -> _GroupResult:
    pairs = zip(total.batches, group.batches, strict=True)
    return total._replace(batches=[_finish_batch(result, batch, group.binning) for result, batch in pairs])


def _finish_batch(result: _BatchResult, batch: _ColumnBatch, binning: Binning) -> _BatchResult:
    """Replace the sketches by edges, but for those that were asked for or that need another pass."""
    cells = result.sketches
    if cells is None:
        return result
    edges = None
    kept: Sequence[int] = range(len(cells.shifts))
    if not (binning.keeps_sketches or batch.is_response or batch.coarse is not None):
        edges = choose_edges(cells, batch.reader.columns[0].is_integer, binning.bins)
        kept = np.flatnonzero(sketches.crowded_columns(cells, binning.bins)).tolist()
    return result._replace(sketches=None, edges=edges, kept={position: cells.column(position) for position in kept})


def _by_column(requests: list[ColumnProfile], groups: list[_Group], results: list[_GroupResult]) -> list[ColumnProfile]:
    n_rows = max(1, results[0].weights.n_positive)
    by_name = {request.column.name: request for request in requests}
    for group, total in zip(groups, results, strict=True):
        by_name.update((entry.column.name, entry) for entry in total.levelled)
        for batch, result in zip(group.batches, total.batches, strict=True):
            names = batch.reader.names
            kept = result.kept or {}
            edges = [None] * len(names) if result.edges is None else result.edges.by_column()
            n_zeros = result.moments.n_zeros * (not batch.reader.columns[0].is_integer)
            shares = ((n_rows - n_zeros) / n_rows).tolist()
            by_column = zip(names, result.moments.by_column(), result.would_round.tolist(), shares, edges, strict=True)
            for position, (name, moments, would_round, share, column_edges) in enumerate(by_column):
                request = by_name[name]
                sketch = kept.get(position)
                has_values = moments.weight > 0
                by_name[name] = ColumnProfile(
                    *request[:3], moments, sketch, would_round, has_values, request.is_declared, share, column_edges
                )
    return list(by_name.values())
