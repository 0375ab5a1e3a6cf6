"""New labelled rows for a saved model: its input columns, beside a target, weights and groups made as in its run.

The run's steps and derives are repeated, but of its filter only the conditions on the label. The others chose the
training rows, as ``year < 2024`` does, and new rows need not pass them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa
from sklearn.pipeline import Pipeline

from dmlx.data.dataset import Inputs
from dmlx.data.embeddings import with_embeddings
from dmlx.data.schemas import nan_to_null
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.models.base import Estimator
from dmlx.models.inference import copy_columns, feature_table, typed_as_fitted
from dmlx.models.replay import Replay, TableRecipe, replay_of, replayed
from dmlx.models.table_steps import FilterStep
from dmlx.models.training_record import TrainingRecord


class LabelledRows(NamedTuple):
    """A model without its joins, and the rows to score it on."""

    model: Estimator
    inputs: Inputs
    candidates: Table  # before the rows without a label were left out
    conditions: list[str]  # that the scored rows have passed
    stored: list[Table]


def role_columns(record: TrainingRecord | None, given: Mapping[str, str]) -> dict[str, str]:
    """Return the column of each role: the one that is `given`, or else the one that the run had."""
    return {role.role: role.column for role in (record.roles if record else ())} | dict(given)


def labelled_rows(
    model: Estimator,
    record: TrainingRecord | None,
    data: Table,
    tables: Mapping[str, Any],
    given: Mapping[str, str],
    condition: str | None = None,
) -> LabelledRows:
    """Prepare `data` lazily. `given` names columns by role, and the rows of `data` must pass any `condition`."""
    columns = role_columns(record, given)
    recipes: dict[str, TableRecipe] = {
        role.role: role.recipe for role in (record.roles if record else ()) if columns[role.role] == role.column
    }
    label_filter = record.label_filter if record and "target" in recipes else None
    sources = [column for recipe in filter(None, [*recipes.values(), label_filter]) for column in recipe.columns]
    replay = record.replay if record and recipes else None
    data = typed_as_fitted(data, [*model.columns_, *(replay.columns_ if replay else sources)])
    if replay is None and replay_of(model) is None:
        # An export may hold a derived column itself, in place of its sources.
        recipes = {role: recipe for role, recipe in recipes.items() if not _is_stored(columns[role], recipe, data)}
        label_filter = label_filter if "target" in recipes else None
    plain = list(dict.fromkeys(name for role, name in columns.items() if role not in recipes))
    data = data if condition is None else data.filter(condition)
    model, table, kept, stored = _prepared(model, replay, data, tables, plain)
    for role, recipe in recipes.items():
        _require_sources(role, columns[role], recipe, table)
    candidates = table
    conditions = []
    if label_filter is not None:
        table = _applied(label_filter, table)
        conditions = [step.condition for step in label_filter.steps if isinstance(step, FilterStep)]
    aliases = {}
    for role, name in columns.items():
        aliases[role] = table.unused_name(f"{name} ({role})")
        if role in recipes:
            table = _applied(recipes[role], table, name, aliases[role])
        else:
            table = copy_columns(table, table.schema_of([name]).names, [aliases[role]])
    table = copy_columns(table, list(kept.values()), list(kept))
    if "target" in aliases:
        table = table.keep_rows(_has_value, [aliases["target"]])
    table = feature_table(model, table, True, ignore=[*columns.values(), *aliases.values()])
    # A role gets its own name back, for messages, unless the model reads a column of that name.
    is_free = {
        name: name not in model.input_columns and [*columns.values()].count(name) == 1 for name in columns.values()
    }
    names = {role: name if is_free[name] else aliases[role] for role, name in columns.items()}
    table = copy_columns(table, list(aliases.values()), list(names.values()))
    inputs = Inputs(table.select([*model.input_columns, *names.values()]), **names)  # type: ignore[arg-type]
    return LabelledRows(model, inputs, candidates, conditions, stored)


def _prepared(
    model: Estimator,
    replay: Replay | None,
    data: Table,
    tables: Mapping[str, Any],
    keep: list[str],
) -> tuple[Estimator, Table, dict[str, str], list[Table]]:
    """Repeat the joins that the model and its roles need.

    Return the model without its own, the rows, the names that the model's inputs have there if they differ, and the
    stored tables.
    """
    steps = getattr(model, "steps", [("model", model)])
    has_joins = replay_of(model) is not None
    raw = [] if has_joins or replay is None else with_embeddings(model.input_columns, data.columns)
    joining = model if replay is None else Pipeline([("labels", replay), *steps[has_joins:]])
    prepared = replayed(joining, data, tables, list(dict.fromkeys([*raw, *keep])))
    rows = copy_columns(prepared.rows, [prepared.kept[name] for name in keep], keep)
    stored = [table.stored for table in prepared.tables] or [data]
    return prepared.model if has_joins else model, rows, {name: prepared.kept[name] for name in raw}, stored


def _is_stored(name: str, recipe: TableRecipe, table: Table) -> bool:
    return name in table.columns and any(column.name not in table.columns for column in recipe.columns)


def _require_sources(role: str, name: str, recipe: TableRecipe, table: Table) -> None:
    for column in recipe.columns:
        if column.name not in table.columns:
            origin = "" if column.name == name else f", which its run derived from {column.name!r}"
            raise DmlxError(
                f"The model's {role} is {name!r}{origin}, but the data{table.place_of()} has no column "
                f"{column.name!r}. Add it, or name another with --{role}."
            )


def _applied(recipe: TableRecipe, table: Table, made: str | None = None, alias: str = "") -> Table:
    """Apply a recipe, but leave the table's columns as they were. Its column `made` is added as `alias`."""
    touched = {column.name for column in recipe.columns}
    touched.update(name for step in recipe.steps for name in getattr(step, "expressions", ()))
    hidden = {name: table.unused_name(f"before {name}") for name in table.columns if name in touched}
    carried = [hidden.get(name, name) for name in table.columns]
    result = recipe.apply(copy_columns(table, list(hidden), list(hidden.values())), {}, carried).result
    added = [] if made is None else [alias]
    result = result if made is None else copy_columns(result, [made], added)
    return copy_columns(result, list(hidden.values()), list(hidden)).select([*table.columns, *added])


def _has_value(rows: pa.Table) -> pa.ChunkedArray:
    return nan_to_null(rows.column(0)).is_valid()
