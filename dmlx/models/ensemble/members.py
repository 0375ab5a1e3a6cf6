"""Fitting an ensemble's members, and reading their votes.

A member is an ordinary fit on the ensemble's table, with a weight or target column of its own. It takes the ensemble's
profile of the features, and so profiles only its target. Trees that see every feature also take the ensemble's bins:
the source is read and binned once, and they are fitted on that one column.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.dataset import BINS, Dataset, Inputs, Roles
from dmlx.data.profile import ColumnProfile
from dmlx.data.table import Table
from dmlx.models.base import Classifier, Supervised
from dmlx.models.jobs import MOST_AT_ONCE, is_small, reseeded, run_jobs
from dmlx.models.nesting import holds_out_rows
from dmlx.models.trees.binning import Binner, fit_binner
from dmlx.models.trees.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from dmlx.models.trees.estimator import TreeModel

# Roughly what a fit holds: for each row, and for each of its features as a bin or as a number, copies included.
_BYTES_A_ROW, _BYTES_A_BIN, _BYTES_A_NUMBER = 100, 3, 16
_USABLE_MEMORY = 0.5
_TASKS_A_CORE = 4


class Recipe(NamedTuple):
    """All that is needed to fit any of the members, wherever that happens."""

    member: Supervised
    features: list[ColumnProfile]
    roles: Roles
    has_names: bool
    is_binned: bool
    seed: int

    @property
    def is_one_tree(self) -> bool:
        """One task grows such a member, so graphs of its own would gain it nothing."""
        return isinstance(self.member, DecisionTreeClassifier | DecisionTreeRegressor)

    def fit(self, table: Table, number: int) -> Any:
        """Member `number`, fitted on a table that is like `training_table`. A search gives its best model."""
        member = reseeded(self.member, self.seed, number)
        inputs = Inputs(
            table.select(self.columns),
            self.roles.target,
            self.roles.weight,
            self.roles.groups,
            has_names=self.has_names,
            shared_features=self.features,
            is_binned=self.is_binned,
            in_time=self.roles.in_time,
            time=self.roles.time,
        )
        member.fit_inputs(inputs)
        return copy.copy(member.delegate())  # without its per-row results, which would keep the table alive

    @property
    def columns(self) -> list[str]:
        features = [BINS] if self.is_binned else [feature.column.name for feature in self.features]
        with_role = (self.roles.target, self.roles.weight, self.roles.groups, self.roles.time)
        return features + [name for name in dict.fromkeys(with_role) if name is not None]

    def training_table(self, data: Dataset) -> Table:
        """The lazy table of the columns that members need."""
        table = data.table
        if self.is_binned:
            binner, names = fit_binner(self.features, self.member.max_bins), [column.name for column in data.columns]
            fields = [(BINS, pa.binary(binner.layout.stride))]
            table = table.derive(fields, as_bins, names, engine.broadcast("tree-edges", binner))
        return table.select(self.columns)

    def fits_at_once(self, n_rows: int) -> int:
        """How many members of `n_rows` rows a worker has room for. If none, a member spreads its own rows."""
        row_bytes = _BYTES_A_ROW + len(self.features) * (_BYTES_A_BIN if self.is_binned else _BYTES_A_NUMBER)
        return min(MOST_AT_ONCE, int(_USABLE_MEMORY * engine.worker_memory() / (n_rows * row_bytes)))


def recipe_for(member: Supervised, data: Dataset, has_names: bool, seed: int, all_features: bool) -> Recipe:
    is_binned = all_features and isinstance(member, TreeModel) and BINS not in data.column_names
    roles = data.roles if holds_out_rows(member) else data.roles._replace(groups=None, in_time=False, time=None)
    return Recipe(member, data.features, roles, has_names, is_binned, seed)


def as_bins(rows: pa.Table, binner: Binner) -> list[pa.Array]:
    bins = binner(rows)
    return [pa.Array.from_buffers(pa.binary(bins.shape[1]), len(bins), [None, pa.py_buffer(bins.reshape(-1))])]


def fit_concurrently(
    data: Dataset, recipe: Recipe, fit: Callable[[Table, Any], Any], jobs: Sequence[Any], n_rows_held: int
) -> list[Any]:
    """``fit(the training table, job)`` for each job, where a fit holds `n_rows_held` rows in memory."""
    table, at_once = recipe.training_table(data), recipe.fits_at_once(n_rows_held)
    in_tasks = is_small(data.table) or (recipe.is_one_tree and at_once >= min(engine.cores(), MOST_AT_ONCE))
    at_once, journal = max(1, at_once), engine.journal("ensemble-members")
    members = [member for entry in journal.entries for member in entry]
    # A wave ends with idle cores, so there are several only if the journal needs a moment to be written.
    wave = (_TASKS_A_CORE * engine.cores() if in_tasks else at_once) if journal.is_on else len(jobs)
    n_written, n_left = len(members), len(jobs) - len(members)
    is_read_often = n_left > wave if in_tasks else recipe.is_binned and n_left > 0
    if is_read_often:
        table = table.cached()
    while waiting := jobs[len(members) : len(members) + wave]:
        members += run_jobs("member-fit", table, fit, waiting, in_tasks=in_tasks, at_once=at_once)
        if journal.is_due:
            journal.append(members[n_written:])
            n_written = len(members)
    return members


def votes_of(member: Classifier, rows: pa.Table, classes: pa.Array) -> np.ndarray:
    """The class that `member` predicts for each row, as a position in `classes`, which may hold more than it saw."""
    chosen = member._choose(member._class_scores(rows))
    return chosen if member.labels_.equals(classes) else member._places_in(classes)[chosen]
