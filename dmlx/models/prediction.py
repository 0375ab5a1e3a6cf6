"""Applying a fitted model to a table of any kind."""

import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.pipeline import Pipeline

from dmlx import engine
from dmlx.data.embeddings import embeddings_among, expand_embeddings, with_elements_for
from dmlx.data.inputs import as_table, has_column_names, is_lazy
from dmlx.data.output import to_dask_array
from dmlx.data.plan import Block, block_rows
from dmlx.data.table import Table
from dmlx.engine.context import backend
from dmlx.errors import DmlxError, UnseenCategoryWarning, suggestion
from dmlx.models.partition_keys import keys_losing_text, with_keys_for, with_keys_from_path
from dmlx.models.unknown_categories import count_unseen, unseen_sentences

if TYPE_CHECKING:
    from dmlx.models.base import Estimator

_FEWEST_ROWS_A_TASK = 1024


def predict(model: Any, X: Any, keep: str | Sequence[str] = ()) -> Table:
    """A lazy table of the `keep` columns of `X`, `prediction` and, for a classifier, `proba_<class>`, in row order.

    A table has no index, so ``to_pandas()`` numbers its rows from 0. Before assigning the result to a DataFrame `X`
    that has another index, call ``set_axis(X.index)`` on it.
    """
    if isinstance(model, Pipeline):
        from dmlx.models.adapting import as_estimator  # which needs this module

        model = as_estimator(model).delegate()
    if not hasattr(model, "_output_fields"):
        raise DmlxError(f"dmlx.predict needs a fitted dmlx model that predicts, not a {type(model).__name__}.")
    model = model.frozen_copy()  # some models build their own graph, and keep `self` in it
    needed = model.input_columns  # which raises if the model is not fitted
    keep = [keep] if isinstance(keep, str) else list(keep)
    table = with_keys_from_path(as_table(X), keep)
    # A kept key travels under another name, so that it comes out as its folder spells it.
    keys = [name for name in keys_losing_text(table, model.delegate().columns_) if name in keep] if table.stored else []
    aliases = [table.unused_name(f"key {name}") for name in keys]
    carried = [aliases[keys.index(name)] if name in keys else name for name in keep]
    table = feature_table(model, copy_columns(table, keys, aliases), has_column_names(X), keep=carried)
    kept, fields = table.select(carried).columns, model._output_fields()
    if clashes := [name for name, _ in fields if name in kept]:
        raise DmlxError(f"Cannot keep the column {clashes[0]!r}: the predictions have a column of that name.")
    if hasattr(model, "_predicted_table"):  # the model has a graph of its own
        scored = model._predicted_table(table, kept, fields)
    else:
        scored = table.derive(fields, _call_on_rows, needed, engine.broadcast("model", model), "_outputs")
    outputs = copy_columns(scored, aliases, keys).select([*keep, *(name for name, _ in fields)])
    lists = embeddings_among(needed)
    return outputs.as_outputs_for(table, [*lists, *(name for name in needed if not embeddings_among([name]))])


def unseen_categories(model: Any, X: Any) -> pd.DataFrame:
    """A row for each column of `X` with categories that the model has not seen: `rows`, their `share`, and `examples`.

    This costs one pass over the categorical columns.
    """
    from dmlx.models.adapting import as_estimator  # which needs this module

    model = as_estimator(model).delegate()
    return count_unseen(model, feature_table(model, as_table(X), has_column_names(X)))


def feature_table(
    model: "Estimator", table: Table, has_names: bool, ignore: Sequence[str] = (), keep: Sequence[str] = ()
) -> Table:
    """`table` with the model's columns: by name or, if either side is an array, by position among all but `ignore`.

    An embedding gives way to its elements, unless it is in `keep`.
    """
    needed = model.input_columns
    keyed = table if table.stored is None else with_keys_for(table, model.delegate().columns_)
    matched = with_elements_for(keyed, needed, keep)
    if has_names and set(matched.columns).issuperset(needed):
        return matched
    if has_names and model.has_names_:
        raise _lacking(matched, needed, ignore)
    table = expand_embeddings(table, keep=ignore)
    given = [name for name in table.columns if name not in ignore]
    if len(given) != len(needed):
        name = type(model).__name__
        raise DmlxError(f"X has {len(given)} features, but {name} is expecting {len(needed)} features as input.")
    return copy_columns(table, given, needed)


def _lacking(table: Table, needed: list[str], ignore: Sequence[str]) -> DmlxError:
    present = set(table.columns)
    name = next(name for name in needed if name not in present)
    name = next(iter(embeddings_among([name])), name)
    if name in present:
        kind = table.schema.field(name).type
        return DmlxError(f"The model needs lists of numbers in the column {name!r}{table.place_of(name)}, not {kind}.")
    hint = suggestion(name, [other for other in table.columns if other not in ignore])
    return DmlxError(f"The model needs the column {name!r}, which the data{table.place_of()} lacks. {hint}")


def copy_columns(table: Table, sources: list[str], names: list[str]) -> Table:
    """`table` with each of `sources` also under its entry of `names`."""
    if sources == names:
        return table
    return table.derive(zip(names, table.schema_of(sources).types, strict=True), _same_columns, sources)


def per_row(model: "Estimator", method: str, X: Any) -> Any:
    """``model.method(Arrow rows)`` over all of `X`: an array for in-memory `X`, and otherwise a Dask array.

    In-memory rows are scored on this process's cores even if there is a cluster, since the model is here too.
    """
    columns = model.input_columns
    table = feature_table(model, as_table(X), has_column_names(X)).select(columns)
    shipped = engine.broadcast("model", model)
    if is_lazy(X):
        like = getattr(model, method)(table.schema.empty_table())
        arrays = table.blocks(kept_a_row=like.itemsize * math.prod(like.shape[1:])).map(_call_on_block, shipped, method)
        return to_dask_array(arrays, len(table), len(columns), like, "predict")
    with engine.inline():
        rows = table.to_arrow()
    _warn_of_unseen(model, table)
    with engine.in_this_process(), engine.limited_threads(getattr(model, "n_jobs", None)):
        size = min(block_rows(len(columns)), max(_FEWEST_ROWS_A_TASK, -(-len(rows) // engine.cores())))
        make, starts = engine.stage("predict"), range(0, max(1, len(rows)), size)
        return np.concatenate(
            engine.compute([make(_call_on_rows, rows.slice(s, size), shipped, method) for s in starts])
        )


def _warn_of_unseen(model: "Estimator", table: Table) -> None:
    if backend.get() == "inline":  # inside a task, where the rows are only a part of what the user scores
        return
    with engine.inline():
        for sentence in unseen_sentences(count_unseen(model, table)):
            warnings.warn(sentence, UnseenCategoryWarning, stacklevel=4)


def _same_columns(rows: pa.Table) -> list[pa.ChunkedArray]:
    return rows.columns


def _call_on_rows(rows: pa.Table, model: "Estimator", method: str) -> Any:
    return getattr(model, method)(rows)


def _call_on_block(block: Block, model: "Estimator", method: str) -> Any:
    return getattr(model, method)(block.rows)
