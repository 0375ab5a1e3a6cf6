"""What a profile says of one column, and how the levels of categories and classes are counted and merged."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.columns import Column
from dmlx.data.identity import distinct_values, small_integers
from dmlx.data.moments import Moments
from dmlx.data.plan import Block
from dmlx.data.roles import MAX_CLASSES, labels_of
from dmlx.data.sketch import Sketch
from dmlx.errors import DmlxError

MAX_LEVELS = 1_000_000
MAX_VOCABULARY_BYTES = 2**26
_MAX_SPARSE_SHARE = 0.1

# "classes" and "response" are the targets of classifiers and regressors, in which nothing may be missing.
Use = Literal["ordered", "categorical", "classes", "response"]


class TooManyLevelsError(DmlxError):
    """A column has more different values than a profile keeps."""


class Levels(NamedTuple):
    """The categories or classes of a column, and the total weight of each one's rows."""

    values: pa.Array  # distinct, and in a finished profile sorted
    weight: np.ndarray  # float64 (levels,)


class ColumnProfile(NamedTuple):
    """Categories and classes have `levels`. Others have `moments` and, for bins, `edges` or a `sketch`."""

    column: Column
    use: Use
    levels: Levels | None = None
    moments: Moments = Moments()
    sketch: Sketch | None = None
    would_round: bool = False
    has_values: bool = False
    is_declared: bool = False  # whether the user declared the column categorical
    nonzero_share: float = 1.0  # of the rows of positive weight; a missing value counts as not zero
    edges: np.ndarray | None = None
    max_levels: int = 0  # If this is set, a category keeps its heaviest levels, and is never refused for having more.

    @property
    def is_sparse(self) -> bool:
        """Whether the column is ordered and mostly zeros."""
        return self.nonzero_share <= _MAX_SPARSE_SHARE


def check_classes(block: Block, request: ColumnProfile) -> None:
    """Refuse labels that are missing or that look like the target of a regression."""
    name = request.column.name
    labels = labels_of(block, name)
    if not pa.types.is_floating(labels.type) or request.is_declared:
        return
    numbers = labels.to_numpy()
    is_whole = numbers == np.floor(numbers)
    if not is_whole.all():
        raise DmlxError(
            f"Unknown label type: continuous. The target column {name!r} holds {labels[int(np.argmin(is_whole))]}, "
            "which is no class. Use a regressor, or derive classes from the column."
        )


def count_levels(block: Block, request: ColumnProfile, weights: np.ndarray | None) -> ColumnProfile:
    """Return `request` with the levels that its column has in `block`."""
    column = request.column
    if request.use == "classes":
        values = labels_of(block, column.name)
    elif column.holds in ("numbers", "text"):
        values = column.identities(block.rows)
    else:
        values = column.categories(block.rows)
        request = request._replace(would_round=not column.wide and column.would_round(block.rows))
    if (small := small_integers(values)) is not None:
        positions, candidates = small
        totals = np.bincount(positions, weights)
        distinct = candidates.filter(totals > 0)
        totals = totals[totals > 0]
    else:
        distinct, positions = distinct_values(values)
        totals = np.bincount(positions, weights, len(distinct))[: len(distinct)]
    return _within_limits(
        request._replace(levels=Levels(distinct, totals.astype(np.float64)), has_values=len(distinct) > 0)
    )


def merge_levels(first: ColumnProfile, second: ColumnProfile) -> ColumnProfile:
    """Combine two results of `count_levels` for one column."""
    assert first.levels and second.levels
    merged = first._replace(
        column=second.column if second.column.partial else first.column,
        levels=_union(first.levels, second.levels),
        would_round=first.would_round or second.would_round,
        has_values=first.has_values or second.has_values,
    )
    return _within_limits(merged)


def heaviest(weights: np.ndarray, limit: int) -> np.ndarray:
    """Return a mask of at most `limit` of the largest `weights`. Among equal ones, the last are taken."""
    is_kept = np.ones(len(weights), bool)
    is_kept[np.argsort(weights, kind="stable")[: max(0, len(weights) - limit)]] = False
    return is_kept


def _union(first: Levels, second: Levels) -> Levels:
    places = np.asarray(pc.index_in(second.values, value_set=first.values).fill_null(-1))
    is_new = places < 0
    new = second.values.filter(is_new)
    weight = np.concatenate([first.weight, second.weight[is_new]])
    weight[places[~is_new]] += second.weight[~is_new]
    return Levels(pa.concat_arrays([first.values, new]) if len(new) else first.values, weight)


def _within_limits(entry: ColumnProfile) -> ColumnProfile:
    assert entry.levels
    values, weight = entry.levels
    if not entry.max_levels:
        _check_levels(entry, values)
        return entry
    while len(values) > entry.max_levels or values.nbytes > MAX_VOCABULARY_BYTES:
        is_kept = heaviest(weight, min(entry.max_levels, len(values) * MAX_VOCABULARY_BYTES // (values.nbytes + 1)))
        values = values.filter(is_kept)
        weight = weight[is_kept]
        entry = entry._replace(column=replace(entry.column, partial=True), levels=Levels(values, weight))
    return entry


def _check_levels(request: ColumnProfile, distinct: pa.Array) -> None:
    name = request.column.name
    count = len(distinct)
    if request.use == "classes" and count > MAX_CLASSES:
        raise TooManyLevelsError(
            f"The target column {name!r} has more than {MAX_CLASSES:,} classes. Is this a regression?"
        )
    if count > MAX_LEVELS:
        raise TooManyLevelsError(
            f"Column {name!r} has more than {MAX_LEVELS:,} different values. If it is an id, drop it."
        )
    if distinct.nbytes > MAX_VOCABULARY_BYTES:
        raise TooManyLevelsError(
            f"Column {name!r} has more than {MAX_VOCABULARY_BYTES >> 20} MiB of different values. "
            "If it is free text, name it in text_features of a tree or a linear model. If it is an id, drop it."
        )
