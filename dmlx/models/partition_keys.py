"""Hive keys as a fitted model needs them.

A key's type is inferred from the folders that are read together. So ``zip=7`` alone is a number although beside
``zip=007`` it was text, ``month=01`` is text although ``month=10`` was a number, and the folder ``lake/month=3`` has no
column ``month`` at all. A model knows which columns it needs and what they held, which settles each of these.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.columns import Column, holds
from dmlx.data.parquet.hive import narrowest, parse_leniently
from dmlx.data.table import Table
from dmlx.errors import DmlxError


def with_keys_from_path(table: Table, names: Sequence[str]) -> Table:
    """Return `table` with those of `names` that it lacks and that its own path gives as ``key=value``."""
    if (source := table.stored) is None:
        return table
    present = {*table.columns, *_derived_columns(table)}
    for name in dict.fromkeys(names):
        if name not in present and name in source.outer_keys:
            value = narrowest(pa.array([source.outer_keys[name]], pa.string()))[0]
            table = table.derive([(name, value.type)], _repeated, [], value)
    return table


def with_keys_for(table: Table, columns: Sequence[Column]) -> Table:
    """Return `table` with each of a model's `columns` that is a hive key, holding what it held in training."""
    if (source := table.stored) is None:
        return table
    derived = _derived_columns(table)
    table = with_keys_from_path(table, [column.name for column in columns])
    keys = {*source.keys, *source.outer_keys}.intersection(table.columns) - derived
    for column in columns:
        if column.name not in keys or holds(table.schema.field(column.name).type) == column.holds:
            continue
        if (texts := source.key_texts(column.name)) is not None:
            table = _with_key_converted(table, column, texts)
        elif column.holds == "text":  # the files store the key, as a number or a date
            table = table.derive([(column.name, pa.string())], _as_text, [column.name])
    return table


def keys_losing_text(table: Table, columns: Sequence[Column]) -> list[str]:
    """Return the keys that `with_keys_for` may turn from text into other values, as it turns ``007`` into 7."""
    if (source := table.stored) is None:
        return []
    keys = {*source.keys, *source.outer_keys}.intersection(table.columns)
    text_keys = {name for name in keys if holds(table.schema.field(name).type) == "text"}
    return [column.name for column in columns if column.name in text_keys and column.holds != "text"]


def _derived_columns(table: Table) -> set[str]:
    """Return the columns that a step has added or replaced. They no longer hold the folders' values."""
    steps = [step for step in table.plan.steps if step.function is not _repeated]
    names = {name for step in steps if step.makes is not None for name in step.makes.names}
    origin = getattr(table.plan.source, "origin", None)
    return names | _derived_columns(origin) if isinstance(origin, Table) else names


def _with_key_converted(table: Table, column: Column, texts: pa.Array) -> Table:
    """No two of a key's `texts` were given the same value, so each value leads back to its folder's own spelling."""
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


def _looked_up(rows: pa.Table, inferred: pa.Array, converted: pa.Array, held: str) -> list[pa.ChunkedArray]:
    values = rows.column(0)
    positions = pc.index_in(values, inferred.cast(values.type))
    if len(unusable := values.filter(positions.is_null()).drop_null()):
        name = rows.column_names[0]
        raise DmlxError(f"Column {name!r} held {held} when the model was fitted, but a folder is {name}={unusable[0]}.")
    return [converted.take(positions)]


def _repeated(rows: pa.Table, value: pa.Scalar) -> list[pa.Array]:
    return [pa.repeat(value, rows.num_rows)]


def _as_text(rows: pa.Table) -> list[pa.ChunkedArray]:
    return [rows.column(0).cast(pa.string())]
