"""One type for each column, whatever the files or partitions store."""

from collections import Counter
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dmlx.errors import DmlxError

MOST_COLUMNS = 100_000


def plain_type(stored: pa.DataType) -> pa.DataType:
    """The type without the details of its storage: dictionaries, offset widths and views."""
    if pa.types.is_dictionary(stored):
        return plain_type(stored.value_type)
    if pa.types.is_large_string(stored) or pa.types.is_string_view(stored):
        return pa.string()
    if pa.types.is_large_binary(stored) or pa.types.is_binary_view(stored):
        return pa.binary()
    if is_number_list(stored):
        return pa.list_(plain_type(stored.value_type), getattr(stored, "list_size", -1))
    return pa.float32() if pa.types.is_float16(stored) else stored


def unify(schemas: Iterable[tuple[object, pa.Schema]]) -> tuple[pa.Schema, dict[str, str]]:
    """The union of the schemas' columns, and for each column without a common type the reason, which names two places.

    The first of the widest schemas gives the order, so a column keeps its place although the first file lacks it.
    """
    types: dict[str, tuple[pa.DataType, object]] = {}
    conflicts: dict[str, str] = {}
    previous, order = None, list[str]()
    for where, schema in schemas:
        if previous is not None and schema.equals(previous):
            continue
        previous, order = schema, max(order, schema.names, key=len)
        check_width(len(schema), where)
        check_unique(schema.names, where)
        for field in schema:
            new = plain_type(field.type)
            old, old_where = types.setdefault(field.name, (new, where))
            common = _common_type(old, new)
            if common is None:
                conflicts.setdefault(field.name, f"Column {field.name!r} is {old} in {old_where} but {new} in {where}.")
            elif common != old:
                types[field.name] = common, where
    return pa.schema([(name, types[name][0]) for name in dict.fromkeys([*order, *types])]), conflicts


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    if first == second:
        return first
    both = (first, second)
    if sum(map(pa.types.is_floating, both)) == 1 and all(map(is_number, both)):
        return pa.float64()
    if all(map(is_number_list, both)):
        sizes, element = {getattr(kind, "list_size", -1) for kind in both}, _common_type(*(k.value_type for k in both))
        return element and pa.list_(element, sizes.pop() if len(sizes) == 1 else -1)
    stamps = [kind for kind in both if pa.types.is_timestamp(kind)]
    if stamps and len(stamps) + sum(map(pa.types.is_date, both)) == 2:  # without a zone, a time counts as UTC
        unit = max((kind.unit for kind in stamps), key=["s", "ms", "us", "ns"].index)
        return pa.timestamp(unit, stamps[0].tz if stamps[0].tz == stamps[-1].tz else "UTC")
    try:
        return pa.unify_schemas([pa.schema([("column", kind)]) for kind in both], promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def is_number_list(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and (is_number(kind.value_type) or pa.types.is_boolean(kind.value_type))


def check_width(n_columns: int, where: object) -> None:
    if n_columns > MOST_COLUMNS:
        raise DmlxError(f"There are {n_columns:,} columns in {where}, and the limit is {MOST_COLUMNS:,}.")


def check_unique(names: Sequence[str], where: object) -> None:
    if len(set(names)) < len(names):
        repeated = next(name for name, count in Counter(names).items() if count > 1)
        raise DmlxError(f"Column {repeated!r} appears twice in {where}. Columns match by name, so names must differ.")


def without_pandas_index(schema: pa.Schema) -> pa.Schema:
    """The schema less a stored, unnamed pandas index, which is row bookkeeping and no feature."""
    return pa.schema([field for field in schema if not field.name.startswith(("__index_level_", "__null_dask_index"))])


def conform(rows: pa.Table, schema: pa.Schema, where: object) -> pa.Table:
    """`rows` with exactly the columns and types of `schema`. An absent column is null."""
    if rows.schema.equals(schema):
        return rows.replace_schema_metadata()
    present, columns = set(rows.schema.names), []
    for field in schema:
        column = rows.column(field.name) if field.name in present else None
        if column is None or column.null_count == len(column):
            column = pa.nulls(rows.num_rows, field.type)
        try:
            columns.append(column if column.type == field.type else _cast(column, field.type))
        except pa.ArrowException as error:
            raise DmlxError(f"Column {field.name!r} in {where} cannot be read as {field.type}: {error}") from error
    return pa.Table.from_arrays(columns, schema=schema)


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if pa.types.is_decimal(column.type) and pa.types.is_floating(kind):
        return decimals_as_floats(column)
    return column.cast(kind)


def decimals_as_floats(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Through text, because Arrow's direct cast is not correctly rounded: 0.3 would become 0.30000000000000004."""
    return column.cast(pa.string()).cast(pa.float64())


def is_utf8(values: pa.Array | pa.ChunkedArray) -> bool:
    """Of bytes, and of text too, which Parquet's readers and some of its writers take on trust."""
    try:
        values.cast(pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:
        return False
    return True


def nan_to_null(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """NaN and null both mean missing."""
    return pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column
