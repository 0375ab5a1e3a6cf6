"""Choosing and fitting the generators for a training table. The table remembers them, so several fits do this once."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.dataset import Dataset, Inputs, load_roles, with_class_weights
from dmlx.data.table import Table
from dmlx.models.features.aggregated_rows import is_aggregated
from dmlx.models.features.candidates import find_candidates
from dmlx.models.features.categories import add_category_statistics
from dmlx.models.features.generated import GeneratedFeatures, Generator, Kind
from dmlx.models.features.request import Addition, FeatureRequest
from dmlx.models.features.text import TextTerms, add_text_features
from dmlx.models.features.times import add_calendar_parts

# Each step gets the training rows, and the candidates that are not replaced already.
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

    @property
    def has_text(self) -> bool:
        """Whether some features are made from free text."""
        return any(isinstance(generator, TextTerms) for generator in self.generators)

    @property
    def left_out(self) -> list[str]:
        """The user's columns that are replaced by nothing."""
        read = {column.name for generator in self.generators for column in generator.sources}
        return [name for name in self.replaced if name not in read]

    def without_generators(self, inputs: Inputs) -> "FeaturePlan | None":
        """Return the plan for `inputs` that only leaves out the same columns, if there are any."""
        replaced = {name: self.replaced[name] for name in self.left_out}
        table = inputs.table.select([*(name for name in self.names if name not in replaced), *inputs.role_columns])
        return FeaturePlan([], table, self.names, replaced) if replaced else None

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
    roles = (inputs.target, inputs.weight, inputs.groups, inputs.offset, inputs.in_time, inputs.time, inputs.gap)
    key = ("features", request, tuple(inputs.feature_names), *roles)
    # The plan's table must not refer to the memo that holds it, or the rows would be freed only as a cycle.
    (plan,) = inputs.table.memo.keep(key, lambda: (_plan(inputs, request),))
    return plan


def _plan(inputs: Inputs, request: FeatureRequest) -> FeaturePlan | None:
    fields, ids = find_candidates(inputs, request)
    if not fields:
        return None
    names = inputs.feature_names
    generators: list[Generator] = []
    replaced: dict[str, tuple[Column, Kind]] = {}
    role_columns = inputs.role_columns
    request = request._replace(ids=ids)
    if inputs.weight is not None:
        weights = load_roles(inputs, request.target_use).weights
        request = request._replace(is_aggregated=is_aggregated(inputs.table, names, inputs.weight, weights))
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
        inputs = replace(inputs, table=addition.table, carried=(*inputs.carried, *addition.replaced))
    if not generators and not replaced:
        return None
    made = [name for generator in generators for name in generator.names]
    features = [name for name in names if name not in replaced] + made
    if not features:
        return None
    table = inputs.table.select([*features, *_carried(generators), *role_columns])
    plan = FeaturePlan(generators, table, names, replaced)
    for name in plan.left_out:
        engine.report_note(f"Column {name!r} shows no effect on the target, so the model leaves it out.")
    return plan


def _carried(generators: list[Generator]) -> tuple[str, ...]:
    return tuple(generator.sources[0].name for generator in generators if type(generator) is TextTerms)
