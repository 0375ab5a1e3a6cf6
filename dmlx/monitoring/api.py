"""``dmlx.drift``, which compares a model's input columns with those that it was trained on."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from dmlx.data.columns import holds
from dmlx.data.inputs import as_table, has_column_names
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.models.inference import feature_table
from dmlx.models.pipeline import as_own
from dmlx.models.predict import fill_prediction_docstring
from dmlx.models.replay import replayed
from dmlx.models.training_record import InputSummary, training_record_of
from dmlx.monitoring.changes import ColumnChange, change_of
from dmlx.monitoring.summaries import request_for, summarise
from dmlx.monitoring.tallies import tally_columns

_MAX_WARNINGS = 20


@fill_prediction_docstring
def drift(model: Any, X: Any, *, reference: Any = None, tables: Mapping[str, Any] | None = None) -> pd.DataFrame:
    """Compare each of a model's input columns in `X` with the same column in training.

    A column has `changed` if the difference is both large and beyond chance. Later times and new ids are no change.
    This costs one pass over `X`, and one over any `reference`.

    Parameters
    ----------
    $model_and_X
    reference : table, optional
        The rows to compare with, such as the training rows. By default, the summary that a run's model keeps of
        those. A model that was fitted in Python has no summary.
    $tables

    Returns
    -------
    DataFrame
        A row for each column, with its `kind`, the shares `missing_before` and `missing_now`, the medians or commonest
        categories `typical_before` and `typical_now`, a `distance` from 0 to 1, whether it has `changed`, and if so
        the `reason` in words.

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> people = pd.DataFrame({"height": [1.5, 1.6, 1.7, 1.8] * 25, "age": [20, 30, 40, 50] * 25})
    >>> model = dmlx.StandardScaler().fit(people)
    >>> in_centimetres = people.assign(height=100 * people["height"])
    >>> dmlx.drift(model, in_centimetres, reference=people)[["typical_before", "typical_now", "changed"]]
           typical_before typical_now  changed
    column
    height            1.6       160.0     True
    age              30.0        30.0    False
    """
    model = as_own(model, "measure the drift of").delegate()
    scorer, table = _input_table(model, X, tables)
    if reference is not None:
        _, reference_table = _input_table(model, reference, tables)
        if not len(reference_table):
            raise DmlxError("The reference has no rows.")
        summaries = summarise(scorer, reference_table)
    elif (record := training_record_of(model)) is not None:
        summaries = record.columns
    else:
        raise DmlxError(
            "This model keeps no summary of its training columns, since it was fitted in Python or by an earlier "
            "version. Give the training rows: dmlx.drift(model, X, reference=TABLE)."
        )
    with table.in_driver_if_short(lambda n_rows, _: 3e-8 * n_rows * len(summaries)):
        return _compare(summaries, table)[0]


def check_inputs(model: Any, table: Table) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows of `drift` that have changed, and `dmlx.unseen_categories`, from one pass over prepared rows."""
    record = training_record_of(model)
    changes, unseen = _compare(record.columns if record else [], feature_table(model, table, True), model)
    return changes[changes["changed"]], unseen


def change_sentences(changes: pd.DataFrame) -> list[str]:
    """Return a warning's text for each changed column or, if they are many, for those that have changed most."""
    shown = changes.nlargest(_MAX_WARNINGS, "distance")
    sentences = [f"Column {name!r} has changed since training. {reason}" for name, reason in shown["reason"].items()]
    n_more = len(changes) - len(shown)
    return sentences + [f"{n_more:,} more columns have changed. --json lists all."] * bool(n_more)


def _input_table(model: Any, X: Any, tables: Mapping[str, Any] | None) -> tuple[Any, Table]:
    """Return the model without its joins, and the table of that model's input columns."""
    model, X, *_ = replayed(model, X, tables)
    return model, feature_table(model, as_table(X), has_column_names(X))


def _compare(summaries: list[InputSummary], table: Table, model: Any = None) -> tuple[pd.DataFrame, pd.DataFrame]:
    names = [summary.name for summary in summaries]
    types = table.schema_of(names).types
    misfits = [
        None if (holds(kind) or "nested values") == summary.holds else kind
        for summary, kind in zip(summaries, types, strict=True)
    ]
    requests = [
        request if kind is None else request._replace(use=None)
        for request, kind in zip(map(request_for, summaries), misfits, strict=True)
    ]
    tallies, unseen = tally_columns(table, requests, model)
    rows = [
        change_of(summary, tally, len(table), kind, len(summaries))
        for summary, tally, kind in zip(summaries, tallies, misfits, strict=True)
    ]
    frame = pd.DataFrame(rows, pd.Index(names, name="column"), list(ColumnChange._fields), object)
    figures = dict.fromkeys(["missing_before", "missing_now", "distance"], float)
    return frame.astype(figures | {"kind": str, "changed": bool, "reason": str}), unseen
