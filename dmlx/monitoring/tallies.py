"""One pass in bounded memory that counts what each column holds, for a training table and for new rows alike.

It merges the profile's partial results: a sketch for an ordered column, and the heaviest levels for a categorical one.
Rows are not weighted. The counts are integers and blocks are fixed, so the result is the same on any cluster.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.column_profile import ColumnProfile, count_levels, merge_levels
from dmlx.data.columns import Column
from dmlx.data.plan import Block
from dmlx.data.schemas import nan_to_null
from dmlx.data.sketch import Sketch, from_keys, merge_sketches, sketch_of
from dmlx.data.table import Table
from dmlx.models import unknown_categories
from dmlx.models.inference import copy_columns

_SKETCH_CELLS = 512
_MAX_LEVELS = 1024
_LARGEST = 1e300  # Infinite values count as this, so that sums and differences stay finite.


class TallyRequest(NamedTuple):
    """What to count of a column, beside its missing values."""

    column: Column
    use: str | None  # "ordered" or "categorical"
    cuts: Sequence[float] = ()


class Tally(NamedTuple):
    """What the pass has counted of one column."""

    n_missing: int
    sketch: Sketch | None = None
    n_up_to_cuts: Any = 0  # int64 (cuts,)
    has_fractions: bool = False
    profile: ColumnProfile | None = None  # with the levels

    @property
    def cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lowest value, the highest value and the number of rows of each of the sketch's cells."""
        assert self.sketch is not None
        return from_keys(self.sketch.low, False), from_keys(self.sketch.high, False), self.sketch.weight

    @property
    def levels(self) -> tuple[pa.Array, np.ndarray]:
        """The heaviest levels and their numbers of rows, with the commonest first."""
        assert self.profile and self.profile.levels
        values, counts = self.profile.levels
        order = np.argsort(-counts, kind="stable")
        return values.take(order), counts[order]

    def quantile(self, level: float) -> float:
        """Return a quantile of a column that has values. It is exact if they are few, and else within a cell."""
        low, high, counts = self.cells
        cumulative = counts.cumsum()
        cell = np.searchsorted(cumulative, level * cumulative[-1])
        share_above = (cumulative[cell] - level * cumulative[-1]) / counts[cell]
        value = high[cell] - share_above * (high[cell] - low[cell])
        return float(value if self.has_fractions else np.rint(value))


def tally_columns(table: Table, requests: list[TallyRequest], model: Any = None) -> tuple[list[Tally], pd.DataFrame]:
    """Return each request's tally and, from the same pass, the categories that `model` has not seen."""
    names = [request.column.name for request in requests]
    derives, categorical = ([], []) if model is None else unknown_categories.vocabularies(model)
    # The derives may replace or drop the input columns.
    aliases = [table.unused_name(f"input column {name}") for name in names] if derives else names
    table = copy_columns(table, names, aliases)
    for derive in derives:
        table = derive.transform_table(table)
    tallies: list[Tally] = []
    unseen = []
    if read := list(dict.fromkeys([*aliases, *(column.name for column in categorical)])):
        plan = engine.broadcast("summary-columns", _TalliedColumns(requests, aliases, categorical))
        partials = table.blocks(read).map(_tally_block, plan)
        tallies, unseen = engine.compute_one(partials.reduce("column-summary", _merge, fan_in=4))
    return tallies, unknown_categories.unseen_frame(categorical, unseen, table)


class _TalliedColumns:
    """What each task counts. It is no tuple, so that the engine does not search it for tasks."""

    def __init__(self, requests: list[TallyRequest], aliases: list[str], categorical: list[Column]) -> None:
        self.requests = requests
        self.aliases = aliases
        self.categorical = categorical


def _tally_block(block: Block, columns: _TalliedColumns) -> tuple[list[Tally], list[Any]]:
    tallies = [
        _tally(pa.table({request.column.name: block.rows[alias]}), request)
        for request, alias in zip(columns.requests, columns.aliases, strict=True)
    ]
    return tallies, unknown_categories.count_in_rows(block.rows, columns.categorical)


def _tally(rows: pa.Table, request: TallyRequest) -> Tally:
    if request.use == "ordered":
        values = request.column.numbers(rows)
        values = np.clip(np.sort(values[~np.isnan(values)]).astype(np.float64, copy=False), -_LARGEST, _LARGEST)
        n_up_to_cuts = np.searchsorted(values, request.cuts, "right")
        has_fractions = bool((values != np.rint(values)).any())
        return Tally(len(rows) - len(values), sketch_of(values, None, _SKETCH_CELLS), n_up_to_cuts, has_fractions)
    n_missing = nan_to_null(rows.column(0)).null_count
    if request.use is None:
        return Tally(n_missing)
    profile = ColumnProfile(request.column, "categorical", max_levels=_MAX_LEVELS)
    return Tally(n_missing, profile=count_levels(Block(0, rows), profile, None))


def _merge(
    earlier: tuple[list[Tally], list[Any]], later: tuple[list[Tally], list[Any]]
) -> tuple[list[Tally], list[Any]]:
    return list(map(_merge_tallies, earlier[0], later[0])), unknown_categories.merge_counts(earlier[1], later[1])


def _merge_tallies(first: Tally, second: Tally) -> Tally:
    return Tally(
        first.n_missing + second.n_missing,
        merge_sketches(first.sketch, second.sketch, _SKETCH_CELLS) if first.sketch and second.sketch else None,
        first.n_up_to_cuts + second.n_up_to_cuts,
        first.has_fractions or second.has_fractions,
        merge_levels(first.profile, second.profile) if first.profile and second.profile else None,
    )
