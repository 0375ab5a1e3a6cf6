"""One pass that learns what models need to know about columns: vocabularies, scales and value sketches.

Everything is weighted, and rows of weight 0 count for nothing. A column is read again only if the first pass shows that
floats would round it, or that a tight cluster hides in one cell of its sketch.
"""

from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data import sketch as sketches
from dmlx.data.columns import Column
from dmlx.data.identity import distinct_values, hashes_of, standard_numbers
from dmlx.data.moments import Moments, merge_moments, moments_of
from dmlx.data.plan import Block
from dmlx.data.roles import MAX_CLASSES, finite_numbers, labels_of, weights_of
from dmlx.data.schemas import CATEGORICAL, decimals_as_floats, has_mark
from dmlx.data.sketch import Sketch
from dmlx.data.table import Table
from dmlx.engine import tuning
from dmlx.engine.reduction import FAN_IN
from dmlx.errors import DmlxError

MAX_LEVELS = 1_000_000
MAX_VOCABULARY_BYTES = 2**26
_MAX_SPARSE_SHARE = 0.1
_SKETCH_CELLS_PER_BIN = 32
_MAX_SKETCH_CELLS = 2**18

# "classes" and "response" are the targets of classifiers and regressors, in which nothing may be missing.
Use = Literal["ordered", "categorical", "classes", "response"]


class TooManyLevelsError(DmlxError):
    """A column has more different values than a profile keeps."""


class Levels(NamedTuple):
    """The categories or classes of a column, and the total weight of each one's rows."""

    values: pa.Array  # distinct, and in a finished profile sorted
    weight: np.ndarray  # float64 (levels,)


class ColumnProfile(NamedTuple):
    """Categories and classes have `levels`. Other columns have `moments`, and a `sketch` if bins were asked for."""

    column: Column
    use: Use
    levels: Levels | None = None
    moments: Moments = Moments()
    sketch: Sketch | None = None
    would_round: bool = False
    has_values: bool = False
    is_declared: bool = False  # whether the user declared the column categorical
    nonzero_share: float = 1.0  # of the rows of positive weight; a missing value counts as not zero
    n_zeros: int = 0

    @property
    def is_sparse(self) -> bool:
        """Whether the column is ordered and mostly zeros."""
        return self.nonzero_share <= _MAX_SPARSE_SHARE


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


def default_use(field: pa.Field) -> Use:
    """Return how a model uses a feature unless it is told otherwise."""
    return "categorical" if Column.of(field).holds == "text" or has_mark(field, CATEGORICAL) else "ordered"


def profile(table: Table, uses: dict[str, Use], weight: str | None = None, bins: int = 0) -> Profile:
    """Return the profiles of the columns in `uses`, in that order, with sketches fine enough for `bins` bins."""
    key = ("profile", tuple(uses.items()), weight, bins)
    return table.memo.keep(key, lambda: _profile(table, uses, weight, bins))


def _profile(table: Table, uses: dict[str, Use], weight: str | None, bins: int) -> Profile:
    requests = [
        ColumnProfile(Column.of(field), uses[field.name], is_declared=has_mark(field, CATEGORICAL))
        for field in table.schema_of(list(uses))
    ]
    first_pass = _scan(table, requests, weight, bins)
    by_name = {entry.column.name: entry for entry in first_pass.columns}
    # Columns that floats would round are read again, as integers.
    rounded = [entry for entry in first_pass.columns if entry.would_round]
    if rounded:
        exact = [ColumnProfile(replace(entry.column, exact=True), entry.use) for entry in rounded]
        for as_floats, as_integers in zip(rounded, _scan(table, exact, weight, bins).columns, strict=True):
            entry = _wide_profile(table, as_floats, weight, bins) if as_integers.would_round else as_integers
            by_name[entry.column.name] = entry
    # Each further pass looks inside the sketch cells that hide too many values.
    while coarse := [
        entry for entry in by_name.values() if entry.sketch and sketches.crowded(entry.sketch, bins).any()
    ]:
        for entry, detail in zip(coarse, _scan(table, coarse, weight, bins).columns, strict=True):
            assert entry.sketch and detail.sketch
            finer = sketches.refined(entry.sketch, sketches.crowded(entry.sketch, bins), detail.sketch)
            by_name[entry.column.name] = entry._replace(sketch=finer)
    n_rows = max(1, first_pass.weights.n_positive)
    entries = [entry._replace(nonzero_share=1 - entry.n_zeros / n_rows) for entry in by_name.values()]
    return first_pass._replace(columns=[_with_vocabulary(entry) for entry in entries])


def _with_vocabulary(entry: ColumnProfile) -> ColumnProfile:
    column = replace(entry.column, empty=not entry.has_values)
    if not entry.levels:
        return entry._replace(column=column)
    order = pc.sort_indices(entry.levels.values).to_numpy()
    values = entry.levels.values.take(order)
    column = column.with_levels(values) if entry.use == "categorical" else replace(column, levels=values)
    return entry._replace(column=column, levels=Levels(column.levels, entry.levels.weight[order]))


def _wide_profile(table: Table, as_floats: ColumnProfile, weight: str | None, bins: int) -> ColumnProfile:
    """Profile ordered numbers that neither float64 nor int64 holds. Bins use ranks if floats would merge values."""
    column = replace(as_floats.column, wide=True)
    if bins:
        blocks = table.blocks(list(dict.fromkeys(name for name in (column.name, weight) if name is not None)))
        samples = blocks.map(_sample_block, column, weight)
        ranks = standard_numbers(engine.compute_one(samples.reduce("table-profile", _merge_samples)).sort())
        if len(decimals_as_floats(ranks).unique()) < len(ranks):
            return _scan(table, [ColumnProfile(replace(column, ranks=ranks), "ordered")], weight, bins).columns[0]
    return as_floats._replace(column=column)


def _sample_block(block: Block, column: Column, weight: str | None) -> pa.Array:
    weights = weights_of(block, weight)
    values = column.identities(block.rows)
    return _merge_samples(distinct_values(values if weights is None else values.filter(weights > 0))[0])


def _merge_samples(*samples: pa.Array) -> pa.Array:
    """Keep the distinct values with the smallest hashes, a sample that does not depend on the order of the rows."""
    distinct = pa.concat_arrays(samples).unique()
    return (
        distinct
        if len(distinct) <= tuning.max_ranks
        else distinct.take(np.argsort(hashes_of(distinct))[: tuning.max_ranks])
    )


def _scan(table: Table, requests: list[ColumnProfile], weight: str | None, bins: int) -> Profile:
    """Make one pass. For a request that already has a sketch, sketch only the values in its crowded cells."""
    names = dict.fromkeys([*(request.column.name for request in requests), *([] if weight is None else [weight])])
    # A partial result can contain whole vocabularies. For a long table, each task therefore returns only one, and they
    # are merged in pairs. With sketches, a partition's partial results take about 15 MB, so few are merged at a time.
    has_vocabularies = any(request.use == "categorical" for request in requests)
    is_heavy = has_vocabularies and len(table) > tuning.long_profile_rows
    partials = table.blocks(list(names), aligned=is_heavy).map(_profile_block, requests, weight, bins)
    fan_in = 2 if is_heavy else 4 if bins else FAN_IN
    return engine.compute_one(partials.reduce("table-profile", partial(_merge, bins=bins), fan_in=fan_in))


def _capacity(bins: int) -> int:
    return min(_MAX_SKETCH_CELLS, _SKETCH_CELLS_PER_BIN * max(bins, 256))


def _profile_block(block: Block, requests: list[ColumnProfile], weight: str | None, bins: int) -> Profile:
    for request in requests:
        if request.use == "classes":
            _check_classes(block, request)
        elif request.use == "response":
            finite_numbers(block, request.column.name, "target")
    weights = weights_of(block, weight)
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
    return Profile(totals, [_profile_column(block, request, weights, bins) for request in requests])


def _check_classes(block: Block, request: ColumnProfile) -> None:
    name = request.column.name
    labels = labels_of(block, name)
    if not pa.types.is_floating(labels.type) or request.is_declared:
        return
    is_whole = labels.to_numpy() % 1 == 0
    if not is_whole.all():
        raise DmlxError(
            f"Unknown label type: continuous. The target column {name!r} holds {labels[int(np.argmin(is_whole))]}, "
            "which is no class. Use a regressor, or derive classes from the column."
        )


def _profile_column(block: Block, request: ColumnProfile, weights: np.ndarray | None, bins: int) -> ColumnProfile:
    column = request.column
    rows = block.rows
    if request.use == "classes":
        return _with_levels(request, labels_of(block, column.name), weights)
    if request.use == "categorical" and column.holds in ("numbers", "text"):
        return _with_levels(request, column.identities(rows), weights)
    result = request._replace(would_round=request.use != "response" and not column.wide and column.would_round(rows))
    if request.use == "categorical":
        return _with_levels(result, column.categories(rows), weights)
    numbers = column.numbers(rows)
    moments = moments_of(numbers, weights)
    result = result._replace(moments=moments, has_values=bool(moments.weight or not np.isnan(numbers).all()))
    if not column.is_integer:
        result = result._replace(n_zeros=len(numbers) - np.count_nonzero(numbers))
    if not bins:
        return result
    values = column.ordered(rows) if column.is_integer else numbers
    if request.sketch:
        cells = sketches.crowded(request.sketch, bins)
        inside = sketches.within(values, request.sketch.low[cells], request.sketch.high[cells])
        values = values[inside]
        weights = None if weights is None else weights[inside]
    return result._replace(sketch=sketches.sketch_of(values, weights, _capacity(bins)))


def _with_levels(
    request: ColumnProfile, values: pa.Array | pa.ChunkedArray, weights: np.ndarray | None
) -> ColumnProfile:
    distinct, positions = distinct_values(values)
    _check_levels(request, distinct)
    totals = np.bincount(positions, weights, len(distinct))[: len(distinct)]
    return request._replace(levels=Levels(distinct, totals.astype(np.float64)), has_values=len(distinct) > 0)


def _merge_levels(first: Levels, second: Levels, request: ColumnProfile) -> Levels:
    places = np.asarray(pc.index_in(second.values, value_set=first.values).fill_null(-1))
    is_new = places < 0
    new = second.values.filter(is_new)
    _check_levels(request, first.values, new)
    weight = np.concatenate([first.weight, second.weight[is_new]])
    weight[places[~is_new]] += second.weight[~is_new]
    return Levels(pa.concat_arrays([first.values, new]) if len(new) else first.values, weight)


def _check_levels(request: ColumnProfile, *distinct: pa.Array) -> None:
    name = request.column.name
    count = sum(map(len, distinct))
    if request.use == "classes" and count > MAX_CLASSES:
        raise TooManyLevelsError(
            f"The target column {name!r} has more than {MAX_CLASSES:,} classes. Is this a regression?"
        )
    if count > MAX_LEVELS:
        raise TooManyLevelsError(
            f"Column {name!r} has more than {MAX_LEVELS:,} different values. If it is an id, drop it."
        )
    if sum(part.nbytes for part in distinct) > MAX_VOCABULARY_BYTES:
        raise TooManyLevelsError(
            f"Column {name!r} has more than {MAX_VOCABULARY_BYTES >> 20} MiB of different values. "
            "If it is an id or free text, drop it."
        )


def _merge(first: Profile, second: Profile, bins: int) -> Profile:
    columns = [_merge_column(*pair, bins) for pair in zip(first.columns, second.columns, strict=True)]
    return Profile(engine.add(first.weights, second.weights), columns)


def _merge_column(first: ColumnProfile, second: ColumnProfile, bins: int) -> ColumnProfile:
    merged = first._replace(
        moments=merge_moments(first.moments, second.moments),
        would_round=first.would_round or second.would_round,
        has_values=first.has_values or second.has_values,
        n_zeros=first.n_zeros + second.n_zeros,
    )
    if first.levels and second.levels:
        return merged._replace(levels=_merge_levels(first.levels, second.levels, first))
    if first.sketch and second.sketch:
        return merged._replace(sketch=sketches.merge_sketches(first.sketch, second.sketch, _capacity(bins)))
    return merged
