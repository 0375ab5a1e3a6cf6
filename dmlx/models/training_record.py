"""What a run's model remembers of its training table: a summary of each input column, and how it was scored.

The record is the attribute `training_` of the model or of a Pipeline's last step, so another fit discards it. No
prediction uses it. `dmlx.monitoring` fills and reads it.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import pyarrow as pa

from dmlx.data.columns import Holds, holds
from dmlx.data.records import stored
from dmlx.models.replay import Replay, TableRecipe
from dmlx.models.table_steps import DeriveStep, FilterStep

SummaryKind = Literal["numbers", "categories", "time", "id", "text", "other"]


@stored
@dataclass(frozen=True)
class InputSummary:
    """The distribution of one column, as the counts of a few bins. Ids and free text have no bins.

    With `cuts`, bin i has the values in (cuts[i - 1], cuts[i]]. With `levels`, each has a bin, and the last bin has all
    other values.
    """

    name: str
    holds: Holds
    kind: SummaryKind
    n_rows: int
    n_missing: int
    counts: list[int] = field(default_factory=list)
    cuts: list[float] | None = None  # ascending; times are in seconds
    levels: pa.Array | None = None  # the commonest first
    median: float | None = None

    def is_sound(self) -> bool:
        """Return whether the fields agree with each other."""
        if not 0 <= self.n_missing <= self.n_rows < 2**63 or not math.isfinite(self.median or 0):
            return False
        bins = self.levels if self.cuts is None else self.cuts
        if bins is None:
            return not self.counts
        if self.levels is not None:
            is_usable = self.cuts is None and not self.levels.null_count and holds(self.levels.type) == self.holds
        else:
            is_ascending = all(low < high for low, high in pairwise([-math.inf, *bins, math.inf]))
            is_usable = is_ascending and self.holds not in ("text", "nested values")
        has_all_bins = len(bins) > 0 and len(self.counts) == len(bins) + 1
        return is_usable and has_all_bins and min(self.counts) >= 0 and sum(self.counts) == self.n_rows - self.n_missing


@stored
@dataclass(frozen=True)
class Role:
    """A column with a role, and the derives that make it from the rows that the data's `steps` give."""

    role: Literal["target", "weight", "groups"]
    column: str
    recipe: TableRecipe


@stored
@dataclass(frozen=True)
class TrainingRecord:
    """What monitoring needs to know of the run that fitted a model."""

    columns: list[InputSummary]
    roles: list[Role]
    pos_label: bool | int | float | str | None
    metrics: list[str] | None  # the first one ranks
    replay: Replay | None  # the data's steps, for the roles and for what the model's own `Replay` makes
    label_filter: TableRecipe | None  # the part of the run's filter that says which rows have a label

    def is_sound(self) -> bool:
        """Return whether the summaries are sound, and the recipes need no other table."""
        recipes = [*(role.recipe for role in self.roles), *filter(None, [self.label_filter])]
        is_row_wise = all(isinstance(step, DeriveStep | FilterStep) for recipe in recipes for step in recipe.steps)
        has_distinct_names = len({summary.name for summary in self.columns}) == len(self.columns)
        return is_row_wise and has_distinct_names and all(summary.is_sound() for summary in self.columns)


def steps_of(model: Any) -> list[Any]:
    """Return the fitted steps of a Pipeline or a chain, or else the model alone."""
    return [step for _, step in getattr(model, "steps_", None) or getattr(model, "steps", [("", model)])]


def training_record_of(model: Any) -> TrainingRecord | None:
    """Return the record of a model that a run has saved. Other models have none."""
    return vars(steps_of(model)[-1]).get("training_")
