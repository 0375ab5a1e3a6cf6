"""A quick look at the first rows, which finds the columns that planning has to examine.

Those are the columns that are no plain numbers, and integers that may be ids. On a short table the look also rules out
categories of few levels, which spares a small fit all of planning.
"""

import math
from typing import NamedTuple

import pyarrow as pa

from dmlx.data.dataset import Inputs
from dmlx.data.free_text import MIN_TEXT_VALUES
from dmlx.data.matrix_source import packed_among, special_fields
from dmlx.models.features.category_sample import MIN_COMBINED_LEVELS
from dmlx.models.features.request import FeatureRequest
from dmlx.models.features.times import MIN_ROWS_TO_LEAVE_OUT

_FIRST_ROWS = 4096
_MAX_COLUMNS = 256  # A wider table gets no look.
_MAX_IDS = 4  # More columns of unique integers are measurements.


class FeatureCandidates(NamedTuple):
    """The features that may be replaced, left out, or give further ones."""

    fields: list[pa.Field]
    ids: tuple[str, ...] = ()  # those of them that are integers, and do not repeat in the first rows


def find_candidates(inputs: Inputs, request: FeatureRequest) -> FeatureCandidates:
    """Return the candidates among the features. Only trees are harmed by an id that is a number."""
    table = inputs.table
    names = inputs.feature_names
    special = {field.name for field in special_fields(table)}.union(request.categorical, request.text or ())
    fields = list(table.schema_of([name for name in names if name in special])) if special else []
    if len(names) > _MAX_COLUMNS:
        return FeatureCandidates(fields)
    categories = [field.name for field in fields if request.is_category(field)]
    packed = packed_among(table, names)
    unpacked = [] if request.family == "linear" else [name for name in names if name not in packed]
    integers = [field.name for field in table.schema_of(unpacked) if pa.types.is_integer(field.type)]
    integers = [name for name in integers if name not in (*categories, *request.monotonic)]
    counted = list(categories) if len(table) <= _FIRST_ROWS else []
    counted += integers if len(table) >= MIN_ROWS_TO_LEAVE_OUT else []
    if not counted:
        return FeatureCandidates(fields)
    rows = table.select(counted).first_rows(_FIRST_ROWS)
    n_values = {name: len(rows[name].unique()) for name in counted}

    largest = sorted(n_values.get(name, math.inf) for name in categories)[-2:]
    if not request.text and max(largest, default=0) < MIN_TEXT_VALUES and math.prod(largest) < MIN_COMBINED_LEVELS:
        fields = [field for field in fields if field.name not in categories]
    ids = [name for name in integers if n_values.get(name) == len(rows)]
    if len(ids) > _MAX_IDS:
        return FeatureCandidates(fields)
    return FeatureCandidates([*(field for field in fields if field.name not in ids), *table.schema_of(ids)], tuple(ids))
