"""One pass that learns what models need to know about columns: vocabularies, scales and bin edges.

Everything is weighted, and rows of weight 0 count for nothing. A column is read again only if the first pass shows that
floats would round it, or that a tight cluster hides in one cell of its sketch.
`dmlx.data.profile_pass` makes each pass.
"""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data import sketch as sketches
from dmlx.data.column_profile import MAX_LEVELS, MAX_VOCABULARY_BYTES, ColumnProfile, Levels, TooManyLevelsError, Use
from dmlx.data.columns import Column, holds, unusable
from dmlx.data.edges import choose_edges
from dmlx.data.identity import distinct_values, hashes_of, standard_numbers
from dmlx.data.matrix_source import packed_among, special_fields
from dmlx.data.plan import Block
from dmlx.data.profile_pass import Binning, Profile, Weights, scan
from dmlx.data.roles import weights_of
from dmlx.data.schemas import CATEGORICAL, decimals_as_floats, has_mark
from dmlx.data.table import Table
from dmlx.engine import tuning
from dmlx.garbage import collection_paused

__all__ = [
    "MAX_LEVELS",
    "MAX_VOCABULARY_BYTES",
    "ColumnProfile",
    "Levels",
    "Profile",
    "TooManyLevelsError",
    "Use",
    "Weights",
    "default_use",
    "edges_of",
    "profile",
]

_SECONDS_PER_CELL = 3e-9
_SECONDS_PER_SKETCHED_CELL = 2e-8
_MANY_COLUMNS = 5000  # whose profiles are so many objects that the garbage collector would slow their making


def default_use(field: pa.Field) -> Use:
    """Return how a model uses a feature unless it is told otherwise."""
    if (family := holds(field.type)) is None:
        raise unusable(field)
    return "categorical" if family == "text" or has_mark(field, CATEGORICAL) else "ordered"


def profile(
    table: Table,
    uses: dict[str, Use],
    weight: str | None = None,
    bins: int = 0,
    keeps_sketches: bool = True,
    max_levels: int = 0,
) -> Profile:
    """Return the profiles of the columns in `uses`, in that order, with sketches fine enough for `bins` bins.

    Without `keeps_sketches`, an "ordered" column gets the edges of its bins instead, which take far less memory.
    With `max_levels`, a category that has too many levels keeps the heaviest, and its column is marked as `partial`.
    """
    binning = Binning(int(bins), keeps_sketches or not bins)
    key = ("profile", tuple(uses), tuple(uses.values()), weight, binning, max_levels)
    seconds_per_row = len(uses) * (_SECONDS_PER_SKETCHED_CELL if bins else _SECONDS_PER_CELL)

    def compute() -> Profile:
        with table.in_driver_if_short(lambda n_rows, _: n_rows * seconds_per_row):
            return _profile(table, uses, weight, binning, max_levels)

    with collection_paused() if len(uses) > _MANY_COLUMNS else nullcontext():
        return table.memo.keep(key, compute)


def edges_of(feature: ColumnProfile, max_bins: int) -> np.ndarray:
    """Return the edges between the bins of a column. A profile that has edges must have been made for `max_bins`."""
    if feature.sketch is not None:
        return choose_edges(sketches.Sketches.of(feature.sketch), feature.column.is_integer, max_bins).values
    return np.empty(0) if feature.edges is None else feature.edges


def _profile(table: Table, uses: dict[str, Use], weight: str | None, binning: Binning, max_levels: int) -> Profile:
    plain = packed_among(table, list(uses)) or set(table.columns) - {field.name for field in special_fields(table)}
    fields = iter(table.schema_of([name for name in uses if name not in plain]))
    requests = [
        ColumnProfile(Column(name, "numbers"), use) if name in plain else _request(next(fields), use)
        for name, use in uses.items()
    ]
    if max_levels:
        requests = [request._replace(max_levels=max_levels) for request in requests]
    first_pass = scan(table, requests, weight, binning)
    by_name = dict(zip(uses, first_pass.columns, strict=True))
    # Columns that floats would round are read again, as integers.
    rounded = [entry for entry in first_pass.columns if entry.would_round]
    if rounded:
        exact = [
            ColumnProfile(replace(entry.column, exact=True), entry.use, max_levels=max_levels) for entry in rounded
        ]
        for as_floats, as_integers in zip(rounded, scan(table, exact, weight, binning).columns, strict=True):
            entry = _wide_profile(table, as_floats, weight, binning) if as_integers.would_round else as_integers
            by_name[entry.column.name] = entry
    # Each further pass looks inside the sketch cells that hide too many values.
    bins = binning.bins
    while coarse := [
        entry for entry in by_name.values() if entry.sketch and sketches.crowded(entry.sketch, bins).any()
    ]:
        for entry, detail in zip(coarse, scan(table, coarse, weight, binning).columns, strict=True):
            assert entry.sketch and detail.sketch
            finer = sketches.refined(entry.sketch, sketches.crowded(entry.sketch, bins), detail.sketch)
            by_name[entry.column.name] = entry._replace(sketch=finer, edges=None)
    return first_pass._replace(columns=[_with_vocabulary(entry) for entry in by_name.values()])


def _request(field: pa.Field, use: Use) -> ColumnProfile:
    return ColumnProfile(Column.of(field), use, is_declared=has_mark(field, CATEGORICAL))


def _with_vocabulary(entry: ColumnProfile) -> ColumnProfile:
    column = entry.column if entry.has_values else replace(entry.column, empty=True)
    if not entry.levels:
        return entry if entry.has_values else entry._replace(column=column)
    order = pc.sort_indices(entry.levels.values).to_numpy()
    values = entry.levels.values.take(order)
    column = column.with_levels(values) if entry.use == "categorical" else replace(column, levels=values)
    return entry._replace(column=column, levels=Levels(column.levels, entry.levels.weight[order]))


def _wide_profile(table: Table, as_floats: ColumnProfile, weight: str | None, binning: Binning) -> ColumnProfile:
    """Profile ordered numbers that neither float64 nor int64 holds. Bins use ranks if floats would merge values."""
    column = replace(as_floats.column, wide=True)
    if binning.bins:
        blocks = table.blocks(list(dict.fromkeys(name for name in (column.name, weight) if name is not None)))
        samples = blocks.map(_sample_block, column, weight)
        ranks = standard_numbers(engine.compute_one(samples.reduce("table-profile", _merge_samples)).sort())
        if len(decimals_as_floats(ranks).unique()) < len(ranks):
            return scan(table, [ColumnProfile(replace(column, ranks=ranks), "ordered")], weight, binning).columns[0]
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
