"""Applying a pipeline file's `derive` to new rows: inside a saved model, or in front of one that lacks it."""

from collections.abc import Sequence
from typing import Any

from sklearn.pipeline import Pipeline

from dmlx.data.embeddings import embeddings_among
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.models.adapting import as_estimator, as_given
from dmlx.models.base import Estimator
from dmlx.models.prediction import copy_columns, predict
from dmlx.models.preprocessing.derive import Derive, needed_expressions
from dmlx.pipeline.file import PipelineFile
from dmlx.pipeline.preparing import Run


def for_raw_rows(run: Run, fitted: Estimator) -> Any:
    """Return a run's fitted model behind a `Derive` of the columns that it needs, or as it is if it needs none."""
    raw = run.raw_table
    needed = _with_lists(fitted.input_columns, run.table.columns)
    expressions, sources = needed_expressions(run.file.spec.data.derive, raw.columns, needed)
    if not expressions:
        return fitted
    sources = list(dict.fromkeys([*(name for name in needed if name in sources), *sources]))  # an array's order
    by_products = [name for name in dict.fromkeys([*sources, *expressions]) if name not in needed]
    # A table of constants alone would have no columns, and so no length.
    derive = Derive(expressions, drop=by_products or None).fit(raw.select(sources or raw.columns[:1]))
    model = as_given(fitted)
    steps = model.steps if isinstance(model, Pipeline) else [("model", model)]
    return as_estimator(Pipeline([("data.derive", derive), *steps]))


def _with_lists(columns: Sequence[str], available: Sequence[str]) -> list[str]:
    """Return `columns` with each embedding in place of its elements."""
    present = set(available)
    names = [name if name in present else next(iter(embeddings_among([name])), name) for name in columns]
    return list(dict.fromkeys(names))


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
    features = [] if _holds_derives(file, model) else _with_lists(model.input_columns, [*table.columns, *derive])
    made_to_keep = [name for name in keep if name in derive and name not in table.columns]
    # The derives may replace columns that the model or the user needs as they are, so those wait under other names.
    replaced = [name for name in derive if name in table.columns]
    aliases = [table.unused_name(f"input {at}") for at in range(len(replaced))]
    derived = _with_derived(file, copy_columns(table, replaced, aliases), [*features, *made_to_keep])
    alias_of = dict(zip(replaced, aliases, strict=True))
    restored = [name for name in replaced if name not in features]
    scored = copy_columns(derived, [alias_of[name] for name in restored], restored)
    carried = [alias_of.get(name, name) for name in keep]
    predictions = predict(model, scored, keep=carried)
    outputs = predictions.columns[len(carried) :]
    return copy_columns(predictions, carried, list(keep)).select([*keep, *outputs]), scored


def _holds_derives(file: PipelineFile, model: Estimator) -> bool:
    _, first = getattr(model, "steps_", [("", model)])[0]
    if not isinstance(first, Derive):
        return False
    derive = file.spec.data.derive
    shared = [column for column in first.expressions if column in derive]
    if different := [column for column in shared if first.expressions[column] != derive[column]]:
        raise file.error(
            ("data", "derive", different[0]),
            f"The model derives {different[0]!r} by itself, as {first.expressions[different[0]]!r}, which differs from "
            "this file. Leave out --pipeline, and give it the raw rows.",
        )
    return bool(shared)


def _with_derived(file: PipelineFile, table: Table, needed: Sequence[str]) -> Table:
    """The table may lack the sources of derived columns that are not `needed`."""
    for name, expression in file.spec.data.derive.items():
        try:
            with file.blaming("data", "derive", name):
                table = table.assign(**{name: expression})
        except DmlxError:
            if name in needed:
                raise
            table = table.drop(name) if name in table.columns else table  # no later expression may take it as derived
    return table
