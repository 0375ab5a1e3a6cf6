"""The step that decides what becomes of each time column.

One pass sums the target by each calendar part, and by spans of time that have equally many rows. What shows no effect
there is tested again on a sample, against what the other columns leave unexplained. A part is kept if it has an effect,
or if the table has so many rows that a useless part would cost nothing. Trees leave out a column that has no effect at
all, since they would find chance splits among its many values. An id that is an integer is treated as a
time without parts, since ids are often given out in order.
"""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.dataset import Inputs, Roles, load_roles
from dmlx.data.plan import Block
from dmlx.data.profile import edges_of, profile
from dmlx.models.features.calendar import CalendarParts, all_parts, without_parts
from dmlx.models.features.category_sample import SampledCategory
from dmlx.models.features.evidence import ROWS_PER_FREE_LEVEL, LevelSums
from dmlx.models.features.generated import Generator, Kind
from dmlx.models.features.hidden_effects import ResidualSample, by_rows
from dmlx.models.features.request import Addition, FeatureRequest

MIN_ROWS_TO_LEAVE_OUT = 500  # Fewer rows can hide a large effect.

_N_SPANS = 32
_SPANS_PER_PERIOD = 8  # A few long periods show a trend better than many short spans do.
_MAX_LEVELS = _N_SPANS + 1
_SIGNIFICANCE = 0.002


class _TimeColumn(NamedTuple):
    """A time column as several categories: each of its calendar parts, its spans, and its periods."""

    parts: CalendarParts
    edges: np.ndarray  # between the spans

    def codes(self, rows: pa.Table) -> np.ndarray:
        """Return (categories, rows). A missing time has no part, but has a span and a period of its own."""
        source = self.parts.read(rows)
        parts = self.parts.values(source).T
        spans = self.edges.searchsorted(self.parts.sources[0].ordered(rows))
        periods = spans * (_N_SPANS // _SPANS_PER_PERIOD) // (len(self.edges) + 1)
        in_time = np.where(np.isnan(source.numbers[:, 0]), _N_SPANS, [spans, periods])
        return np.vstack([np.nan_to_num(parts, nan=-1).astype(np.intp), in_time])


def add_calendar_parts(inputs: Inputs, fields: list[pa.Field], request: FeatureRequest) -> Addition:
    """Add the useful parts of the time columns among `fields`, and leave out the useless columns."""
    table = inputs.table
    is_linear = request.family == "linear"
    undeclared = (field for field in fields if field.name not in (*request.categorical, *request.monotonic))
    candidates = {field.name: parts for field in undeclared if (parts := all_parts(field, is_linear)) is not None}
    candidates |= {field.name: without_parts(field) for field in fields if field.name in request.ids}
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
    # A forest tries few features in a node, and a linear model's terms for rare classes rest on few rows.
    tolerates_noise = request.family == "boosting" or (is_linear and not has_classes)
    generators: list[Generator] = []
    left_out: dict[str, Kind] = {}
    for name, column, sums in zip(candidates, columns, all_sums, strict=True):
        weights = np.array([level_sums.level_weights(has_classes) for level_sums in sums])
        n_levels = np.count_nonzero(weights, axis=1)
        has_effect = np.array([level_sums.p_value(has_classes) < _SIGNIFICANCE for level_sums in sums])
        is_free = (weights.sum(axis=1) >= ROWS_PER_FREE_LEVEL * n_levels) & tolerates_noise
        is_doubted = (n_levels > 1) & ~has_effect
        if (is_doubted & ~is_free)[:-2].any() or not has_effect.any():
            has_effect[is_doubted] = _hidden_effects(inputs, request, column, is_doubted)
        if not (is_linear or has_effect.any() or weights[-1].sum() < MIN_ROWS_TO_LEAVE_OUT):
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
    is_testable = is_tested.any() and len(inputs.table) >= MIN_ROWS_TO_LEAVE_OUT
    sample = ResidualSample.draw(by_rows(inputs), request, [column.parts.sources[0].name]) if is_testable else None
    if sample is None:
        return [False] * int(is_tested.sum())
    categories = (SampledCategory.of(pa.chunked_array([codes])) for codes in column.codes(sample.rows)[is_tested])
    return [sample.hidden_p_value(category) < _SIGNIFICANCE for category in categories]
