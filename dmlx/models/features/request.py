"""What a model asks of the steps that fit generators, and what each step gives back."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from dmlx.data.columns import Column, holds
from dmlx.data.dataset import Inputs, Roles, TargetUse, load_roles
from dmlx.data.profile import default_use
from dmlx.data.table import Table
from dmlx.models.features.generated import Generator, Kind

# "trees" are single trees and forests, which useless features harm more than they harm boosting.
Family = Literal["boosting", "trees", "linear"]


class FeatureRequest(NamedTuple):
    """The model for which features are made. Models with equal requests share the features of a table."""

    family: Family
    target_use: TargetUse
    categorical: tuple[str, ...]  # the columns that the user declared so
    text: tuple[str, ...] | None  # the same, or None to recognise free text from its values
    seed: int
    class_weight: str | tuple[tuple[Any, float], ...] | None = None  # a mapping is given as its items
    is_aggregated: bool = False  # whether a row stands for several that are alike. Planning finds this out.
    ids: tuple[str, ...] = ()  # the integer columns that may be ids. Planning finds these too.
    monotonic: tuple[str, ...] = ()  # the columns with a monotonic constraint, from which nothing may be generated

    def is_category(self, field: pa.Field) -> bool:
        """Return whether the column is read as categories, unless it is free text."""
        return bool(holds(field.type)) and (field.name in self.categorical or default_use(field) != "ordered")

    def roles(self, inputs: Inputs) -> Roles:
        """Return how a task reads the target and the sample weights. The first call profiles and checks the target."""
        levels = load_roles(inputs, self.target_use).columns[0].levels
        classes = None if levels is None else levels.values
        return Roles(inputs.target, classes, inputs.weight, inputs.weight, inputs.groups, inputs.in_time, inputs.time)


class Addition(NamedTuple):
    """The result of one step."""

    generators: list[Generator]
    # The training rows with the new features. Where those depend on the target, no row's own target has been used.
    table: Table
    replaced: dict[str, Kind]  # the user's columns that the model must not read directly, and what they hold
    columns: Sequence[Column] = ()  # how to read those of them that no generator reads
