"""What a pipeline file's `data` section means: the table's features, and what new rows have to go through.

`dmlx.pipeline.tables` builds the table. Its steps and derived columns also have to be applied to new rows: by steps
inside the saved model or, for the derived columns, in front of a model that lacks such a step.
"""

from collections.abc import Sequence
from typing import Any

from sklearn.pipeline import Pipeline

from dmlx.data.embeddings import with_embeddings
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.models.base import Estimator
from dmlx.models.inference import copy_columns
from dmlx.models.pipeline import as_estimator, as_given
from dmlx.models.predict import predict
from dmlx.models.preprocessing.base import Transformer
from dmlx.models.preprocessing.derive import Derive, needed_expressions
from dmlx.models.replay import Replay
from dmlx.models.table_steps import DeriveStep, DropStep
from dmlx.pipeline.file import PipelineFile
from dmlx.pipeline.sources import source_paths
from dmlx.pipeline.tables import PipelineTables


def data_paths(file: PipelineFile) -> list[str]:
    """Return the data's paths. Local ones start at the file's folder or, if from ``--set``, at the working folder."""
    return source_paths(file, file.spec.data, ("data",))


def choose_features(file: PipelineFile, table: Table) -> list[str]:
    """Check every column that the `data` section names, and return the features."""
    data = file.spec.data
    roles = data.roles
    for key, name in roles.items():
        with file.blaming("data", key):
            table.schema_of([name])
    for key in ("features", "drop", "categorical", "text"):
        for position, name in enumerate(getattr(data, key) or ()):
            with file.blaming("data", key, position):
                table.schema_of([name])
                if key != "drop" and name in roles.values():
                    raise DmlxError(
                        f"The column {name!r} is the target, the weight or the groups, so it cannot be a feature."
                    )
    features = [name for name in data.features or table.columns if name not in (*roles.values(), *data.drop)]
    with file.blaming("data", "features"):
        table.schema_of(features)
    for key in ("categorical", "text"):
        if strays := [name for name in getattr(data, key) or () if name not in features]:
            raise file.error(("data", key), f"The {key} column {strays[0]!r} is not among the features.")
    return features


def for_raw_rows(file: PipelineFile, tables: PipelineTables, derived: Table, fitted: Estimator) -> Any:
    """Return a fitted model behind the steps and the derives that it needs, or as it is if it needs none.

    `derived` is the data after all of those.
    """
    data = tables.data
    fitted = _behind_derive("data.derive", file.spec.data.derive, data.result, derived, fitted)
    if not data.steps:
        return fitted
    replay = Replay.needed_for(with_embeddings(fitted.input_columns, data.result.columns), data, tables.further)
    if not all(isinstance(step, DeriveStep | DropStep) for step in replay.data_.steps):
        return _behind("data.steps", replay, fitted)
    # The model needs only its own row, so it can be used and exported like any other.
    for position, (step, before, after) in reversed(list(enumerate(data.steps))):
        if isinstance(step, DeriveStep):
            fitted = _behind_derive(f"data.steps.{position}", step.expressions, before, after, fitted)
    return fitted


def _behind_derive(name: str, derives: dict[str, str], raw: Table, derived: Table, fitted: Estimator) -> Estimator:
    """Return a model behind a `Derive` of the columns that it needs. The `derives` make `derived` out of `raw`."""
    needed = with_embeddings(fitted.input_columns, derived.columns)
    expressions, sources = needed_expressions(derives, raw.columns, needed)
    if not expressions:
        return fitted
    # The model's features keep their order, which matters if it is given an array.
    sources = list(dict.fromkeys([*(name for name in needed if name in sources), *sources]))
    unused = [name for name in dict.fromkeys([*sources, *expressions]) if name not in needed]
    # A table of constants alone would have no columns, and so no length.
    derive = Derive(expressions, drop=unused or None).fit(raw.select(sources or raw.columns[:1]))
    return _behind(name, derive, fitted)


def _behind(name: str, step: Transformer, fitted: Estimator) -> Estimator:
    model = as_given(fitted)
    steps = model.steps if isinstance(model, Pipeline) else [("model", model)]
    return as_estimator(Pipeline([(name, step), *steps]))


def predict_with_file(file: PipelineFile, model: Estimator, table: Table, keep: Sequence[str]) -> tuple[Table, Table]:
    """Score `table`, with those of the file's derives that the model does not hold.

    A kept column has the input's values. One that only the file makes has the derived values.

    Returns
    -------
    predictions : Table
        As from `dmlx.predict`.
    scored : Table
        What the model was given.
    """
    derive = file.spec.data.derive
    features = (
        []
        if _contains_derives(file, model.delegate())
        else with_embeddings(model.input_columns, [*table.columns, *derive])
    )
    made_to_keep = [name for name in keep if name in derive and name not in table.columns]
    # The derives may replace columns that the model or the user needs as they are, so those are copied to aliases.
    replaced = [name for name in derive if name in table.columns]
    aliases = [table.unused_name(f"input {position}") for position in range(len(replaced))]
    derived = _with_derived(file, copy_columns(table, replaced, aliases), [*features, *made_to_keep])
    alias_of = dict(zip(replaced, aliases, strict=True))
    restored = [name for name in replaced if name not in features]
    scored = copy_columns(derived, [alias_of[name] for name in restored], restored)
    carried = [alias_of.get(name, name) for name in keep]
    predictions = predict(model, scored, keep=carried)
    outputs = predictions.columns[len(carried) :]
    return copy_columns(predictions, carried, list(keep)).select([*keep, *outputs]), scored


def _contains_derives(file: PipelineFile, model: Estimator) -> bool:
    """Return whether the model starts with the file's derives, and raise if its expressions differ."""
    first = next(step for name, step in getattr(model, "steps_", [("", model)]) if not name.startswith("data.steps"))
    if not isinstance(first, Derive):
        return False
    derive = file.spec.data.derive
    shared = [column for column in first.expressions if column in derive]
    different = [column for column in shared if first.expressions[column] != derive[column]]
    if different:
        raise file.error(
            ("data", "derive", different[0]),
            f"The model derives {different[0]!r} by itself, as {first.expressions[different[0]]!r}, which differs from "
            "this file. Leave out --pipeline, and give it the raw rows.",
        )
    return bool(shared)


def _with_derived(file: PipelineFile, table: Table, needed: Sequence[str]) -> Table:
    """Add the file's derived columns. Those that are not `needed` are left out if the table lacks their sources."""
    for name, expression in file.spec.data.derive.items():
        try:
            with file.blaming("data", "derive", name):
                table = table.assign(**{name: expression})
        except DmlxError:
            if name in needed:
                raise
            table = table.drop(name) if name in table.columns else table  # no later expression may take it as derived
    return table
