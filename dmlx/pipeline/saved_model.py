"""The model that a run saves: the fitted one, behind the steps that raw rows need, with a record of its training."""

from dataclasses import replace
from typing import Any

from dmlx import engine
from dmlx.data import expressions
from dmlx.data.embeddings import with_embeddings
from dmlx.data.table import Table
from dmlx.models.base import Estimator
from dmlx.models.inference import copy_columns, feature_table
from dmlx.models.replay import PreparedTable, Replay, TableRecipe, needed_recipe, replay_of, without_replay
from dmlx.models.table_steps import DeriveStep, DropStep, FilterStep
from dmlx.models.training_record import Role, TrainingRecord, steps_of
from dmlx.monitoring.summaries import summarise
from dmlx.pipeline.data_section import for_raw_rows
from dmlx.pipeline.estimators import ModelSetup
from dmlx.pipeline.preparation import Run
from dmlx.pipeline.tables import DATA, filter_and_derive

_MAX_SUMMARISED_COLUMNS = 1000


def model_to_save(run: Run, setup: ModelSetup, fitted: Estimator) -> Estimator:
    """Return the model for the run's folder. Summarising its input columns takes one pass, which models share."""
    spec = run.file.spec
    data = run.tables.data
    model = for_raw_rows(run.file, run.tables, run.table, fitted.frozen_copy())
    own_replay = replay_of(model)
    scorer = without_replay(model)
    with engine.span("summarise the columns"):
        inputs = feature_table(scorer, _training_inputs(run, setup, scorer, own_replay is not None), True)
        summaries = summarise(scorer, inputs, _MAX_SUMMARISED_COLUMNS)
    last = PreparedTable(data.result, filter_and_derive(run.file, spec.data, DATA, data.result), {})
    names: dict[Any, str] = {role: name for role, name in spec.data.roles.items() if getattr(setup.inputs, role)}
    roles = [Role(role, name, needed_recipe("", last, {name}, {}, {})) for role, name in names.items()]
    label_filter = _label_filter(last, names["target"], scorer) if "target" in names else None
    recipes = [*(role.recipe for role in roles), *filter(None, [label_filter])]
    replay = None
    if data.steps and recipes:
        sources = [column.name for recipe in recipes for column in recipe.columns]
        outputs = list(dict.fromkeys([*(own_replay.outputs_ if own_replay else ()), *sources]))
        replay = Replay.needed_for(outputs, data, run.tables.further)
    pos_label = setup.pos_label(spec)
    record = TrainingRecord(summaries, roles, pos_label, spec.evaluate.metrics, replay, label_filter)
    steps_of(model)[-1].training_ = record
    return model


def _training_inputs(run: Run, setup: ModelSetup, scorer: Estimator, is_prepared: bool) -> Table:
    """Return the training rows, with the model's input columns as they were before any step replaced them.

    Those are the stored columns or, if the model `is_prepared` by a `Replay`, the ones that the data's steps give.
    """
    data = run.tables.data
    table = data.result if is_prepared else data.stored
    steps = [] if is_prepared else [applied.step for applied in data.steps]
    names = with_embeddings(scorer.input_columns, table.columns)
    replaced = set(run.file.spec.data.derive)
    replaced.update(name for step in steps if isinstance(step, DeriveStep) for name in step.expressions)
    replaced.update(name for step in steps if isinstance(step, DropStep) for name in step.columns)
    if replaced.isdisjoint(names):
        # The model's own table is preferred, since it may be cached.
        return setup.inputs.table if set(scorer.input_columns) <= set(setup.inputs.table.columns) else run.table
    aliases = [table.unused_name(f"input column {name}") for name in names]
    table = copy_columns(table, names, aliases)
    for step in steps:
        table = step.apply(table, {name: other.result for name, other in run.tables.further.items()})
    last_steps = filter_and_derive(run.file, run.file.spec.data, DATA, table)
    return copy_columns(last_steps[-1].after if last_steps else table, aliases, names).select(names)


def _label_filter(last: PreparedTable, target: str, scorer: Estimator) -> TableRecipe | None:
    """Return the conditions of the data's filter that read a column which only the target needs.

    ``status IN ('paid', 'default')`` is one if the target is ``status = 'default'``: other rows have no label yet.
    """
    label_columns = {column.name for column in needed_recipe("", last, {target}, {}, {}).columns}
    label_columns = {target, *label_columns}.difference(scorer.input_columns)
    for position, (step, before, _) in enumerate(last.steps):
        if isinstance(step, FilterStep):
            parts = expressions.conjuncts(expressions.parse(step.condition, before.schema), before.schema)
            reads = {part.text: part.columns for part in parts}
            if conditions := [text for text, columns in reads.items() if label_columns.intersection(columns)]:
                read = {name for text in conditions for name in reads[text]}
                recipe = needed_recipe("", last._replace(steps=last.steps[:position]), read, {}, {})
                return replace(recipe, steps=[*recipe.steps, *map(FilterStep, conditions)])
    return None
