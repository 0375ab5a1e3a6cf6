"""Applying a fitted model to a table of any kind: finding the model's columns in it, and predicting block by block.

Hive keys need care, because a key's type is inferred from the folders that are read together. So ``zip=7`` alone is a
number although beside ``zip=007`` it was text, ``month=01`` is text although ``month=10`` was a number, and the folder
``lake/month=3`` has no column ``month`` at all. A model knows which columns it needs and what they held, which settles
each of these cases.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data.columns import Column, holds
from dmlx.data.embeddings import embeddings_among, expand_embeddings, with_elements_for
from dmlx.data.formats import with_kinds
from dmlx.data.inputs import as_table, has_column_names, is_lazy
from dmlx.data.matrix_source import feature_blocks, has_sparse_columns, is_unnamed_matrix, sparse_width, with_packed
from dmlx.data.output import concatenate, to_dask_array
from dmlx.data.packed import MATRIX, array_names, is_sparse, matrix_rows
from dmlx.data.parquet.hive import narrowest, parse_leniently
from dmlx.data.plain_rows import PlainReader, PlainRows
from dmlx.data.plan import Block, CachedSource, Plan, block_rows
from dmlx.data.sources import MemorySource
from dmlx.data.table import Table
from dmlx.errors import DmlxError, UnseenCategoryWarning, suggestion
from dmlx.models.compiled import compiled
from dmlx.models.unknown_categories import (
    count_unseen,
    unseen_sentences,
    unseen_sentences_for,
    unseen_sentences_of_plain,
)

_MIN_ROWS_PER_THREAD = 256
_MIN_NANOSECONDS_PER_THREAD = 200_000


class FittedModel(Protocol):
    """What this module needs of a `models.base.Estimator`, which is built on it."""

    columns_: list[Column]
    has_names_: bool
    _reads_matrix: ClassVar[bool]
    _stays_sparse: ClassVar[bool]
    _reads_any_layout: ClassVar[bool]

    @property
    def input_columns(self) -> list[str]: ...

    def delegate(self) -> "FittedModel": ...

    def _takes_plain_rows(self) -> bool: ...

    def _nanoseconds_per_row(self) -> float: ...

    def _seconds_to_predict(self, n_rows: int) -> float: ...


def prediction_table(model: Any, X: Any, keep: str | Sequence[str] = ()) -> Table:
    """Return what `dmlx.predict` does, for a model that is not a scikit-learn Pipeline."""
    if not hasattr(model, "_output_fields"):
        raise DmlxError(f"dmlx.predict needs a fitted dmlx model that predicts, not a {type(model).__name__}.")
    model = model.frozen_copy()  # some models build their own graph, and keep `self` in it
    needed = model.input_columns  # which raises if the model is not fitted
    keep = [keep] if isinstance(keep, str) else list(keep)
    table = _with_keys_from_path(as_table(X), keep)
    # A kept hive key travels under another name, so that it comes out as its folder spells it.
    keys = (
        [name for name in _keys_losing_text(table, model.delegate().columns_) if name in keep] if table.stored else []
    )
    aliases = [table.unused_name(f"key {name}") for name in keys]
    carried = [aliases[keys.index(name)] if name in keys else name for name in keep]
    table = feature_table(model, copy_columns(table, keys, aliases), has_column_names(X), keep=carried)
    kept = table.select(carried).columns
    fields = model._output_fields()
    if clashes := [name for name, _ in fields if name in kept]:
        raise DmlxError(f"Cannot keep the column {clashes[0]!r}: the predictions have a column of that name.")
    if hasattr(model, "_predicted_table"):  # the model has a graph of its own
        scored = model._predicted_table(table, kept, fields)
    else:
        # Steps drop the names of packed columns, so only an array's, which need none, stay packed.
        stays_packed = model._reads_matrix and is_unnamed_matrix(table)
        features = with_packed(table, needed, kept) if stays_packed else table
        needs = features.columns if stays_packed else needed
        scored = features.derive(fields, _call_on_rows, needs, engine.broadcast("model", model), "_outputs")
    outputs = copy_columns(scored, aliases, keys).select([*keep, *(name for name, _ in fields)])
    scalars = [name for name in needed if not embeddings_among([name])]
    return outputs.as_outputs_for(table, [*embeddings_among(needed), *scalars])


def feature_table(
    model: FittedModel, table: Table, has_names: bool, ignore: Sequence[str] = (), keep: Sequence[str] = ()
) -> Table:
    """Return `table` with the columns that the model needs, under the model's names for them.

    Columns are matched by name. If the table or the training data was an array, they are matched by position among all
    the columns but `ignore`. An embedding is replaced by its elements, unless it is in `keep`.
    """
    needed = model.input_columns
    keyed = table if table.stored is None else typed_as_fitted(table, model.delegate().columns_)
    matched = with_elements_for(keyed, needed, keep)
    if has_names and set(matched.columns).issuperset(needed):
        return matched
    if has_names and model.has_names_:
        raise _missing_column_error(matched, needed, ignore)
    table = expand_embeddings(table, keep=ignore)
    given = [name for name in table.columns if name not in ignore]
    if len(given) != len(needed):
        name = type(model).__name__
        raise DmlxError(f"X has {len(given)} features, but {name} is expecting {len(needed)} features as input.")
    return copy_columns(table, given, needed)


def typed_as_fitted(table: Table, columns: Sequence[Column]) -> Table:
    """Return `table` with the CSV columns and hive keys among a model's `columns` read as they were in training."""
    kinds = {column.name: column.holds for column in columns if not column.empty}
    return _with_keys_for(with_kinds(table, kinds), columns)


def _missing_column_error(table: Table, needed: list[str], ignore: Sequence[str]) -> DmlxError:
    present = set(table.columns)
    name = next(name for name in needed if name not in present)
    name = next(iter(embeddings_among([name])), name)
    if name in present:
        kind = table.schema.field(name).type
        return DmlxError(f"The model needs lists of numbers in the column {name!r}{table.place_of(name)}, not {kind}.")
    hint = suggestion(name, [other for other in table.columns if other not in ignore])
    return DmlxError(f"The model needs the column {name!r}, which the data{table.place_of()} lacks. {hint}")


def copy_columns(table: Table, sources: list[str], names: list[str]) -> Table:
    """Return `table` with each of `sources` also under its entry of `names`."""
    if sources == names:
        return table
    return table.derive(zip(names, table.schema_of(sources).types, strict=True), _same_columns, sources)


def per_row(model: FittedModel, method: str, X: Any) -> Any:
    """Return ``model.method(Arrow rows)`` over all of `X`: an array for in-memory `X`, and otherwise a Dask array.

    In-memory rows need no graph. They are scored on this process's cores even if there is a cluster, since the model is
    here too. Lazy ones are scored by the same method, a block at a time.
    """
    predict = getattr(model, method)
    if (plain := _plain_rows(model, X)) is not None:
        return _predict_plain_rows(model, predict, plain)
    if is_lazy(X):
        return _lazily(model, method, X)
    if not model._reads_matrix and has_sparse_columns(X):
        return _densified_by_block(model, method, X)
    return _predict_arrow_rows(model, predict, X)


def predict_in_memory(model: FittedModel, predict: Callable[[Any], np.ndarray], X: Any) -> np.ndarray:
    """Return what `per_row` does for in-memory `X`, with any function of the model's rows."""
    plain = _plain_rows(model, X)
    return _predict_arrow_rows(model, predict, X) if plain is None else _predict_plain_rows(model, predict, plain)


def _predict_plain_rows(model: FittedModel, predict: Callable[[Any], np.ndarray], plain: PlainRows) -> np.ndarray:
    if plain.unseen and not engine.is_part_of_task():
        _warn_of_unseen(unseen_sentences_of_plain(plain, model.columns_))
    if len(plain) < _MIN_ROWS_PER_THREAD:
        return predict(plain.slice(0, len(plain)))
    return _joined(_map_pieces(predict, plain, model))


def _predict_arrow_rows(model: FittedModel, predict: Callable[[Any], np.ndarray], X: Any) -> np.ndarray:
    rows = feature_rows(model, X)
    if not engine.is_part_of_task():  # where the counts would be of one block only
        _warn_of_unseen(unseen_sentences_for(model, rows, partial(_map_pieces, model=model)))
    with engine.single_threaded_blas():
        return _joined(_map_pieces(predict, rows, model))


def _warn_of_unseen(sentences: list[str]) -> None:
    """Warn at the line that called the model's public method, which called `per_row`."""
    for sentence in sentences:
        warnings.warn(sentence, UnseenCategoryWarning, stacklevel=5)


def feature_rows(model: FittedModel, X: Any) -> pa.Table:
    """Return the model's columns of in-memory `X`. A sparse matrix stays packed if the model can read it so."""
    if not (model._reads_matrix and has_sparse_columns(X)):
        columns = model.input_columns
        return rows_in_memory(feature_table(model, as_table(X), has_column_names(X)).select(columns))
    if is_sparse(X) and hasattr(model, "columns_") and X.shape[1:] == (len(model.columns_),):
        return matrix_rows(X, compiled(model, _names_unless_positions, model.columns_))
    columns = model.input_columns
    table = feature_table(model, as_table(X), has_column_names(X))
    with engine.inline():
        blocks = feature_blocks(table, columns, [], stays_sparse=True)
        return pa.concat_tables(engine.compute(blocks.per_partition("table-read", concatenate)))


def _names_unless_positions(columns: list[Column]) -> list[str] | None:
    names = [column.name for column in columns]
    return None if names == array_names(len(names)) else names


def _densified_by_block(model: FittedModel, method: str, X: Any) -> np.ndarray:
    columns = model.input_columns
    table = feature_table(model, as_table(X), has_column_names(X)).select(columns)
    with engine.in_this_process(), engine.limited_threads(getattr(model, "n_jobs", None)):
        if not engine.is_part_of_task():
            _warn_of_unseen(unseen_sentences(count_unseen(model, table)))
        results = table.blocks().map(_call_on_block, engine.broadcast("model", model), method)
        return np.concatenate([result for part in engine.compute(results.per_partition("predict")) for result in part])


def rows_in_memory(table: Table) -> pa.Table:
    """Return the rows of a table that was made from in-memory data, without leaving this thread."""
    if type(table.plan.source) is MemorySource and not table.plan.steps and table.columns:
        return table.plan.source.rows.select(table.columns)
    with engine.inline():
        return table.to_arrow()


def _plain_rows(model: FittedModel, X: Any) -> PlainRows | None:
    if not hasattr(model, "columns_") or not model._takes_plain_rows():
        return None
    return compiled(model, PlainReader, model.columns_, model._reads_any_layout).read(X)


def _lazily(model: FittedModel, method: str, X: Any) -> Any:
    columns = model.input_columns
    table = feature_table(model, as_table(X), has_column_names(X)).select(columns)
    empty_result = getattr(model, method)(table.schema.empty_table())
    bytes_per_row = empty_result.itemsize * math.prod(empty_result.shape[1:])
    with table.in_driver_if_short(lambda n_rows, _: model._seconds_to_predict(n_rows)):
        blocks = table.blocks(kept_bytes_per_row=bytes_per_row)
        arrays = blocks.map(_call_on_block, engine.broadcast("model", model), method)
        return to_dask_array(arrays, len(table), len(columns), empty_result, "predict")


def _map_pieces(function: Callable[[Any], Any], rows: pa.Table | PlainRows, model: FittedModel) -> list[Any]:
    """Return `function` of consecutive pieces of `rows`, on several threads if the rows are worth that."""
    n_rows = len(rows)
    stays_sparse = model._stays_sparse and isinstance(rows, pa.Table) and MATRIX in rows.column_names
    max_rows = block_rows(sparse_width(len(model.columns_)) if stays_sparse else len(model.columns_))
    min_rows = max(_MIN_ROWS_PER_THREAD, _MIN_NANOSECONDS_PER_THREAD / model._nanoseconds_per_row())
    if n_rows < min(max_rows, 2 * min_rows):
        with engine.inline():
            return [function(rows.slice(0, n_rows))]
    with engine.in_this_process(), engine.limited_threads(getattr(model, "n_jobs", None)):
        n_threads = max(1, min(engine.cores(), int(n_rows / min_rows)))
        size = math.ceil(n_rows / (n_threads * math.ceil(n_rows / (n_threads * max_rows))))
        return engine.map_on_threads(lambda start: function(rows.slice(start, size)), range(0, n_rows, size))


def _joined(results: list[np.ndarray]) -> np.ndarray:
    """Return an array of its own. A single result that is one already is not copied."""
    is_own = len(results) == 1 and results[0].flags.owndata and results[0].flags.c_contiguous
    return results[0] if is_own else np.concatenate(results)


def _same_columns(rows: pa.Table) -> list[pa.ChunkedArray]:
    return rows.columns


def _call_on_rows(rows: pa.Table, model: FittedModel, method: str) -> Any:
    return getattr(model, method)(rows)


def _call_on_block(block: Block, model: FittedModel, method: str) -> Any:
    return getattr(model, method)(block.rows)


def _with_keys_from_path(table: Table, names: Sequence[str]) -> Table:
    """Return `table` with those of `names` that it lacks and that its own path gives as ``key=value``."""
    if (source := table.stored) is None:
        return table
    present = {*table.columns, *_derived_columns(table.plan)}
    for name in dict.fromkeys(names):
        if name not in present and name in source.outer_keys:
            value = narrowest(pa.array([source.outer_keys[name]], pa.string()))[0]
            table = table.derive([(name, value.type)], _repeated, [], value)
    return table


def _with_keys_for(table: Table, columns: Sequence[Column]) -> Table:
    """Return `table` with each of a model's `columns` that is a hive key, with the type that it had in training."""
    if (source := table.stored) is None:
        return table
    derived = _derived_columns(table.plan)
    table = _with_keys_from_path(table, [column.name for column in columns])
    keys = {*source.keys, *source.outer_keys}.intersection(table.columns) - derived
    for column in columns:
        if column.name not in keys or holds(table.schema.field(column.name).type) == column.holds:
            continue
        if (texts := source.key_texts(column.name)) is not None:
            table = _with_key_converted(table, column, texts)
        elif column.holds == "text":  # the files store the key, as a number or a date
            table = table.derive([(column.name, pa.string())], _as_text, [column.name])
    return table


def _keys_losing_text(table: Table, columns: Sequence[Column]) -> list[str]:
    """Return the keys that `_with_keys_for` may turn from text into other values, as it turns ``007`` into 7."""
    if (source := table.stored) is None:
        return []
    keys = {*source.keys, *source.outer_keys}.intersection(table.columns)
    text_keys = {name for name in keys if holds(table.schema.field(name).type) == "text"}
    return [column.name for column in columns if column.name in text_keys and column.holds != "text"]


def _derived_columns(plan: Plan) -> set[str]:
    """Return the columns that a step has added or replaced. They no longer hold the folders' values."""
    steps = [step for step in plan.steps if step.function is not _repeated]
    names = {name for step in steps if step.makes is not None for name in step.makes.names}
    return names | _derived_columns(plan.source.plan) if isinstance(plan.source, CachedSource) else names


def _with_key_converted(table: Table, column: Column, texts: pa.Array) -> Table:
    """Return `table` with the key `column` parsed anew from the folders' `texts`.

    No two texts were given the same inferred value, so each value leads back to its folder's spelling.
    """
    texts = texts.unique().drop_null()
    inferred = narrowest(texts)
    converted = texts
    if column.holds != "text":
        # A folder that the model cannot use is an error only if its rows are scored.
        is_usable = pa.array([_can_hold(text, column) for text in texts.to_pylist()], pa.bool_())
        inferred = inferred.filter(is_usable)
        converted = parse_leniently(texts.filter(is_usable).to_pylist())
        if converted is None or not len(converted):
            return table
    return table.derive([(column.name, converted.type)], _looked_up, [column.name], inferred, converted, column.holds)


def _can_hold(text: str, column: Column) -> bool:
    value = parse_leniently([text])
    return value is not None and (value.null_count == 1 or holds(value.type) == column.holds)


def _looked_up(rows: pa.Table, inferred: pa.Array, converted: pa.Array, fitted_kind: str) -> list[pa.ChunkedArray]:
    values = rows.column(0)
    positions = pc.index_in(values, inferred.cast(values.type))
    unusable = values.filter(positions.is_null()).drop_null()
    if len(unusable):
        name = rows.column_names[0]
        raise DmlxError(
            f"Column {name!r} held {fitted_kind} when the model was fitted, but a folder is {name}={unusable[0]}."
        )
    return [converted.take(positions)]


def _repeated(rows: pa.Table, value: pa.Scalar) -> list[pa.Array]:
    return [pa.repeat(value, rows.num_rows)]


def _as_text(rows: pa.Table) -> list[pa.ChunkedArray]:
    return [rows.column(0).cast(pa.string())]
