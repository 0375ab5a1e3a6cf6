"""The step that decides what becomes of each time column.

One pass sums the target by each calendar part, and by spans of time that have equally many rows. What shows no effect
there is tested again on a sample, against what the other columns leave unexplained. A part is kept if it has an effect,
or if the table has so many rows that a useless part would cost nothing. Trees leave out a column that has no effect at
all, since they would find chance splits among its many values.
"""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.columns import Column, holds
from dmlx.data.dataset import Inputs, Roles, load_roles
from dmlx.data.plan import Block
from dmlx.data.profile import default_use, edges_of, profile
from dmlx.models.features.calendar import CalendarParts, all_parts
from dmlx.models.features.category_sample import MAX_CONDITIONS, CategorySample, sample_rows
from dmlx.models.features.evidence import ROWS_PER_FREE_LEVEL, LevelSums
from dmlx.models.features.fold_sums import outputs_for
from dmlx.models.features.generated import Generator, Kind
from dmlx.models.features.inner_folds import with_inner_folds
from dmlx.models.features.request import Addition, FeatureRequest

_N_SPANS = 32
_SPANS_PER_PERIOD = 8  # A few long periods show a trend better than many short spans do.
_MAX_LEVELS = _N_SPANS + 1
_SIGNIFICANCE = 0.004
_MIN_ROWS_TO_LEAVE_OUT = 500  # Fewer rows can hide a large effect.


class _TimeColumn(NamedTuple):
    """A time column as several categories: each of its calendar parts, its spans, and its periods."""

    parts: CalendarParts
    edges: np.ndarray  # between the spans

    def codes(self, rows: pa.Table) -> np.ndarray:
        """Return (categories, rows). A missing time has no part, but has a span and a period of its own."""
        parts = self.parts.values(self.parts.read(rows)).T
        spans = self.edges.searchsorted(self.parts.sources[0].ordered(rows))
        periods = spans * (_N_SPANS // _SPANS_PER_PERIOD) // (len(self.edges) + 1)
        in_time = np.where(np.isnan(parts[0]), _N_SPANS, [spans, periods])
        return np.vstack([np.nan_to_num(parts, nan=-1).astype(np.intp), in_time])


def add_calendar_parts(inputs: Inputs, fields: list[pa.Field], request: FeatureRequest) -> Addition:
    """Add the useful parts of the time columns among `fields`, and leave out the useless columns."""
    table = inputs.table
    is_linear = request.family == "linear"
    undeclared = (field for field in fields if field.name not in (*request.categorical, *request.monotonic))
    candidates = {field.name: parts for field in undeclared if (parts := all_parts(field, is_linear)) is not None}
    if not candidates:
        return Addition([], table, {})
    profiles = profile(table, dict.fromkeys(candidates, "ordered"), inputs.weight, _N_SPANS, keeps_sketches=False)
    columns = [
        _TimeColumn(replace(parts, sources=[entry.column]), edges_of(entry, _N_SPANS))
        for parts, entry in zip(candidates.values(), profiles.columns, strict=True)
    ]
    roles = request.roles(inputs)
    centre = load_roles(inputs, request.target_use).columns[0].moments.mean
    summing = engine.Reduction("calendar-sums", _sum_by_codes)
    all_sums = table.blocks([*candidates, *inputs.role_columns]).aggregate(summing, columns, roles, centre)

    has_classes = roles.classes is not None
    generators: list[Generator] = []
    left_out: dict[str, Kind] = {}
    for name, column, sums in zip(candidates, columns, all_sums, strict=True):
        weights = np.array([level_sums.level_weights(has_classes) for level_sums in sums])
        n_levels = np.count_nonzero(weights, axis=1)
        has_effect = np.array([level_sums.p_value(has_classes) < _SIGNIFICANCE for level_sums in sums])
        # A forest tries few features in a node, so a useless one costs it accuracy on any number of rows.
        is_free = (weights.sum(axis=1) >= ROWS_PER_FREE_LEVEL * n_levels) & (request.family != "trees")
        is_doubted = (n_levels > 1) & ~has_effect
        if (is_doubted & ~is_free)[:-2].any() or not has_effect.any():
            has_effect[is_doubted] = _hidden_effects(inputs, request, column, is_doubted)
        if not (is_linear or has_effect.any() or weights[-1].sum() < _MIN_ROWS_TO_LEAVE_OUT):
            left_out[name] = "ordered"
        elif useful := list(compress(column.parts.parts, (n_levels > 1) & (has_effect | is_free))):
            names = [table.unused_name(f"{name} ({part})") for part in useful]
            generators.append(replace(column.parts, names=names, parts=useful))
            table = generators[-1].add_to_table(table)
    return Addition(generators, table, left_out)


def _sum_by_codes(block: Block, columns: list[_TimeColumn], roles: Roles, centre: float) -> tuple[tuple, ...]:
    return tuple(
        tuple(LevelSums.of(block, roles, codes, _MAX_LEVELS, centre) for codes in column.codes(block.rows))
        for column in columns
    )


def _hidden_effects(inputs: Inputs, request: FeatureRequest, column: _TimeColumn, is_tested: np.ndarray) -> list[bool]:
    """Return whether each tested category of `column` has an effect once the other columns are accounted for."""
    name = column.parts.sources[0].name
    others = inputs.table.schema_of([other for other in inputs.feature_names if other != name][:MAX_CONDITIONS])
    usable = [field for field in others if holds(field.type)]
    if not usable or not is_tested.any() or len(inputs.table) < _MIN_ROWS_TO_LEAVE_OUT:
        return [False] * int(is_tested.sum())
    categories = [
        field.name for field in usable if field.name in request.categorical or default_use(field) != "ordered"
    ]
    table, folds = with_inner_folds(replace(inputs, in_time=False, groups=None), 5, request.seed)
    needs = [name, *(field.name for field in usable), *inputs.role_columns, folds.column]
    rows = sample_rows(table, len(needs), inputs.weight, request.seed, needs)
    if len(rows) < _MIN_ROWS_TO_LEAVE_OUT:
        return [False] * int(is_tested.sum())
    numbers = [Column.of(field).numbers(rows).astype(np.float64) for field in usable if field.name not in categories]
    tested = [table.unused_name(f"category {number}") for number in np.flatnonzero(is_tested)]
    for tested_name, codes in zip(tested, column.codes(rows)[is_tested], strict=True):
        rows = rows.append_column(tested_name, [codes])
    sample = CategorySample(rows, [*categories, *tested], folds, outputs_for(inputs, request))
    return [p_value < _SIGNIFICANCE for p_value in sample.conditional_p_values(tested, numbers)]
