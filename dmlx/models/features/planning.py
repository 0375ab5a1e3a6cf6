"""Choosing and fitting the generators for a training table. The table remembers them, so several fits do this once."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from dmlx.data.columns import Column
from dmlx.data.dataset import Dataset, Inputs, with_class_weights
from dmlx.data.matrix_source import special_fields
from dmlx.data.table import Table
from dmlx.models.features.categories import add_category_statistics
from dmlx.models.features.generated import GeneratedFeatures, Generator, Kind
from dmlx.models.features.request import Addition, FeatureRequest
from dmlx.models.features.text import TextTerms, add_text_features
from dmlx.models.features.times import add_calendar_parts

# Each step gets the training rows, and the user's features that are neither plain numbers nor replaced already.
_STEPS: list[Callable[[Inputs, list[pa.Field], FeatureRequest], Addition]] = [
    add_text_features,
    add_calendar_parts,
    add_category_statistics,
]


class FeaturePlan(NamedTuple):
    """The generators for a training table, and that table with their features and without the columns they replace."""

    generators: list[Generator]
    table: Table
    names: list[str]  # of the user's features
    replaced: dict[str, tuple[Column, Kind]]

    @property
    def carried(self) -> tuple[str, ...]:
        """The text columns that stay in `table` although they are no features, since a linear model reads them."""
        return _carried(self.generators)

    def with_offset(self, name: str, names: list[str]) -> "FeaturePlan":
        """Return the plan for the user's columns `names`, of which one is the offset."""
        return self._replace(names=names, replaced=self.replaced | {name: (Column(name, "numbers"), "offset")})

    def result(self, data: Dataset) -> tuple[list[Column], GeneratedFeatures]:
        """Return the user's columns and the model's record of its features, once `table` has been profiled."""
        sources = {column.name: column for generator in self.generators for column in generator.sources}
        known = {name: (sources.get(name, column), kind) for name, (column, kind) in self.replaced.items()}
        known |= {column.name: (column, column.kind) for column in data.columns}
        columns, kinds = zip(*map(known.__getitem__, self.names), strict=True)
        return list(columns), GeneratedFeatures(self.generators, data.columns, list(kinds))


def plan_features(inputs: Inputs, request: FeatureRequest) -> FeaturePlan | None:
    """Return the plan for `inputs`, or None if the model is to read the user's columns as they are."""
    names = inputs.feature_names
    special = {field.name for field in special_fields(inputs.table)}.union(request.categorical, request.text or ())
    if not special or not (candidates := [name for name in names if name in special]):
        return None
    roles = (inputs.target, inputs.weight, inputs.groups, inputs.offset, inputs.in_time, inputs.time)
    key = ("features", request, tuple(names), *roles)
    # The plan's table must not refer to the memo that holds it, or the rows would be freed only as a cycle.
    (plan,) = inputs.table.memo.keep(key, lambda: (_plan(inputs, candidates, request),))
    return plan


def _plan(inputs: Inputs, candidates: list[str], request: FeatureRequest) -> FeaturePlan | None:
    names = inputs.feature_names
    fields = list(inputs.table.schema_of(candidates))
    generators: list[Generator] = []
    replaced: dict[str, tuple[Column, Kind]] = {}
    role_columns = inputs.role_columns
    inputs = replace(inputs, shared_features=None)
    if (class_weight := request.class_weight) is not None:
        inputs, _ = with_class_weights(inputs, class_weight if isinstance(class_weight, str) else dict(class_weight))
        inputs = replace(inputs, carried=tuple(role_columns))  # so that the sample weights are no feature
    for step in _STEPS:
        addition = step(inputs, [field for field in fields if field.name not in replaced], request)
        generators += addition.generators
        columns = {column.name: column for column in addition.columns}
        for name, kind in addition.replaced.items():
            replaced[name] = (columns.get(name) or Column.of(inputs.table.schema.field(name)), kind)
        inputs = replace(inputs, table=addition.table)
    if not generators and not replaced:
        return None
    made = [name for generator in generators for name in generator.names]
    features = [name for name in names if name not in replaced] + made
    if not features:
        return None
    return FeaturePlan(
        generators, inputs.table.select([*features, *_carried(generators), *role_columns]), names, replaced
    )


def _carried(generators: list[Generator]) -> tuple[str, ...]:
    return tuple(generator.sources[0].name for generator in generators if type(generator) is TextTerms)
