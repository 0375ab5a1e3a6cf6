"""Keys: their names, the type in which two columns of them are compared, and the form in which tasks handle them.

In a task, the keys are the columns key0, key1, ..., and each is *encoded* as int64 or as bytes. Two keys are then the
same value, as `dmlx.data.identity` defines that, exactly if their encodings are equal.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from dmlx.data.identity import comparable, distinct_values, exactly_as, family_of, label_texts
from dmlx.data.schemas import common_type, is_number
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError


class KeyNames(NamedTuple):
    """The key columns of the two tables of a join."""

    left: list[str]
    right: list[str]


class Keys(NamedTuple):
    """A table's key columns, and the type that each is compared in."""

    names: Sequence[str]
    types: Sequence[pa.DataType]

    @property
    def encoded_names(self) -> list[str]:
        """The names of the encoded keys. Without keys there is a constant one, so that all rows form one group."""
        return [f"key{position}" for position in range(max(1, len(self.names)))]

    def encode(self, rows: pa.Table) -> dict[str, pa.Array]:
        """Return the encoded keys of `rows`, by name. A value that its type cannot hold becomes null."""
        columns = [_encoded(rows[name], kind) for name, kind in zip(self.names, self.types, strict=True)]
        return dict(zip(self.encoded_names, columns or [pa.repeat(0, len(rows))], strict=True))

    def decode(self, rows: pa.Table) -> list[pa.Array]:
        """Undo `encode`."""
        columns = zip(self.encoded_names, self.types, strict=False)
        return [_decoded(rows[name].combine_chunks(), kind) for name, kind in columns]

    def describe(self, row: pa.Table) -> str:
        """Return the key of one encoded row for a message, such as "shop = 'a' and day = 3"."""
        texts = []
        for name, value in zip(self.names, self.decode(row), strict=True):
            [text] = label_texts(value)
            texts.append(f"{name} = {repr(text[:100]) if family_of(value.type) == 'text' else text}")
        return " and ".join(texts)


def as_names(columns: Any, parameter: str) -> list[str]:
    """Return a parameter that is None, a column's name or several names as a list."""
    names = [] if columns is None else list(columns) if isinstance(columns, list | tuple) else [columns]
    if not all(isinstance(name, str) for name in names):
        raise ParameterError(f"{parameter} must be a column's name or a list of names, not {columns!r}.", parameter)
    return names


def key_names(on: Any, left_on: Any, right_on: Any) -> KeyNames:
    """Return the key columns that a join's three parameters name."""
    if left_on is None and right_on is None:
        return KeyNames(as_names(on, "on"), as_names(on, "on"))
    if on is not None:
        raise ParameterError("Give either on, or left_on and right_on.", "on")
    names = KeyNames(as_names(left_on, "left_on"), as_names(right_on, "right_on"))
    if len(names.left) != len(names.right):
        raise ParameterError(
            f"left_on and right_on must name equally many columns, not {len(names.left)} and {len(names.right)}.",
            "left_on" if names.left else "right_on",
        )
    return names


def own_keys(fields: pa.Schema) -> Keys:
    """Return the columns `fields` as keys of their own types."""
    for field in fields:
        if family_of(field.type) is None:
            raise DmlxError(f"Column {field.name!r} is {field.type}, which cannot be a key.")
    return Keys(fields.names, fields.types)


def fields_of(table: Table, names: list[str], side: str, parameter: str) -> pa.Schema:
    """Return the columns that a join's `parameter` names in its left or right table."""
    try:
        return table.schema_of(names)
    except DmlxError as error:
        raise ParameterError(f"In the join's {side} table: {error}", parameter) from error


def matching_keys(left_table: Table, right_table: Table, names: KeyNames) -> tuple[Keys, Keys]:
    """Return the key columns of a join's two tables, with the types that they are compared in."""
    left = fields_of(left_table, names.left, "left", "left_on")
    right = fields_of(right_table, names.right, "right", "right_on")
    types = [_compared_type(*pair) for pair in zip(left, right, strict=True)]
    return own_keys(left)._replace(types=types), own_keys(right)._replace(types=types)


def _compared_type(left: pa.Field, right: pa.Field) -> pa.DataType:
    """Return a type that holds every value that is on both sides, and that Arrow can convert to quickly."""
    kinds = [kind for kind in (right.type, left.type) if not pa.types.is_null(kind)] or [pa.int64()]
    if len(set(map(family_of, kinds))) > 1:
        raise ParameterError(
            f"The key {left.name!r} is {left.type} on the left, and {right.name!r} is {right.type} on the right, so no "
            "row can match. Convert one of them first, such as with CAST(key AS VARCHAR).",
            "left_on",
        )
    if len(set(kinds)) == 1:
        return kinds[0]
    if family_of(kinds[0]) == "text":
        return pa.binary()
    integers = list(filter(pa.types.is_integer, kinds))
    if integers:
        return pa.uint64() if integers == [pa.uint64()] else pa.int64()
    numbers = list(filter(is_number, kinds))
    if len(numbers) == 2 and (common := common_type(*numbers)) is not None:
        return common
    return (numbers or kinds)[0]


def _encoded(column: pa.ChunkedArray, kind: pa.DataType) -> pa.Array:
    values = comparable(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
    if values.null_count == len(values):
        values = pa.nulls(len(values), pa.int64() if pa.types.is_null(kind) else kind)
    elif values.type != kind and pa.types.is_signed_integer(values.type) and kind == pa.int64():
        values = values.cast(kind)
    elif values.type != kind:
        distinct, positions = distinct_values(values)
        values = pa.concat_arrays([exactly_as(distinct, kind), pa.nulls(1, kind)]).take(positions)
    if pa.types.is_decimal(kind):
        return values.cast(pa.string()).view(pa.binary())
    if family_of(kind) == "text":
        return values.cast(pa.binary())
    return values.view(_integer_type(values.type)).cast(pa.int64())


def _decoded(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_null(kind):
        return pa.nulls(len(values))
    if pa.types.is_decimal(kind) or pa.types.is_string(kind):
        return values.view(pa.string()).cast(kind)
    return values.cast(kind) if family_of(kind) == "text" else values.cast(_integer_type(kind)).view(kind)


def _integer_type(kind: pa.DataType) -> pa.DataType:
    """Return the type that reads the bits of `kind` as a whole number."""
    return kind if pa.types.is_boolean(kind) else pa.type_for_alias(f"int{kind.bit_width}")


def joined_names(left_columns: Sequence[str], right_columns: Sequence[str], suffix: str) -> dict[str, str]:
    """Return the name in a join's result of each of `right_columns`."""
    if not isinstance(suffix, str):
        raise ParameterError(f"suffix must be text, not {suffix!r}.", "suffix")
    left_names = set(left_columns)
    taken = left_names.union(right_columns)
    for name in right_columns:
        if name in left_names and name + suffix in taken:
            raise ParameterError(
                f"Both tables have the column {name!r}, and the name {name + suffix!r} is taken too. "
                "Drop one of them, or give another suffix.",
                "suffix",
            )
    return {name: name + suffix if name in left_names else name for name in right_columns}
