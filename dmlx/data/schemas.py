"""Column types: one plain type for each column, whatever the files or partitions store, and exact casts to it.

A *mark* is a fact about a column that its type cannot express. It is kept in the metadata of the column's field.
Arrow's extension types, such as UUIDs and pandas' periods, are read as the plain types that have the same values.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import compress
from typing import Any

import numpy as np

# Importing this registers pandas' types with Arrow. Until then, Arrow reads a stored period as a bare number.
import pandas.core.arrays.arrow.extension_types  # noqa: F401
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.errors import DmlxError

MAX_COLUMNS = 100_000
LARGEST_EXACT_FLOAT = 2**53  # beyond it, float64 skips whole numbers
MAX_DECIMAL128_DIGITS = 38
_MAX_DECIMAL_DIGITS = 76

# Marks. CATEGORICAL says that the user gave the column pandas' ``category`` type. ROLE_SOURCE says that the target was
# computed from the column, which therefore must not be a feature.
CATEGORICAL = b"dmlx.categorical"
ROLE_SOURCE = b"dmlx.role_source"

_PERIOD = "pandas.period"
_INTERVAL = "pandas.interval"
_UUID = "arrow.uuid"
_PLAIN_TYPES = {_PERIOD: pa.timestamp("us"), _INTERVAL: pa.string(), _UUID: pa.string(), "arrow.bool8": pa.bool_()}
_UUID_DASH_POSITIONS = [8, 12, 16, 20]
_USUAL_TYPES = {pa.type_for_alias(name).id for name in ("bool", "int32", "int64", "float32", "float64", "string")}


class SentSchema:
    """A schema as a task's argument. Arrow would pickle it a field at a time, which is slow for a wide table."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema

    def __reduce__(self) -> tuple[Any, ...]:
        if any(field.type.num_fields for field in self.schema):  # Arrow's binary format limits the depth of nesting
            return SentSchema, (self.schema,)
        return _received_schema, (self.schema.serialize().to_pybytes(),)


def _received_schema(serialized: bytes) -> SentSchema:
    return SentSchema(pa.ipc.read_schema(pa.py_buffer(serialized)))


def plain_type(stored: pa.DataType) -> pa.DataType:
    """Return the type without the details of its storage: dictionaries, extension types, offset widths and views."""
    if pa.types.is_primitive(stored):
        return pa.float32() if pa.types.is_float16(stored) else stored
    if isinstance(stored, pa.BaseExtensionType):
        return plain_type(unwrapped_type(stored))
    if pa.types.is_decimal(stored):
        return _decimal_type(stored.precision, stored.scale)
    if pa.types.is_dictionary(stored):
        return plain_type(stored.value_type)
    if pa.types.is_large_string(stored) or pa.types.is_string_view(stored):
        return pa.string()
    if pa.types.is_large_binary(stored) or pa.types.is_binary_view(stored):
        return pa.binary()
    if is_number_list(stored):
        return pa.list_(plain_type(stored.value_type), getattr(stored, "list_size", -1))
    return stored


def unify(schemas: Iterable[tuple[object, pa.Schema]]) -> tuple[pa.Schema, dict[str, str]]:
    """Return the union of the schemas' columns, and an error message for each column that has no common type.

    The first of the widest schemas gives the order, so a column keeps its place although the first file lacks it.
    """
    schemas = list(schemas)
    where, first = schemas[0] if schemas else (None, None)
    if first is not None and all(schema is first for _, schema in schemas) and _is_plain(first):
        check_width(len(first), where)
        check_unique(first.names, where)
        return first, {}
    types: dict[str, tuple[pa.DataType, object]] = {}
    conflicts: dict[str, str] = {}
    categorical: set[str] = set()
    uuids: dict[str, object] = {}
    previous = None
    order: list[str] = []
    for where, schema in schemas:
        if schema is previous:
            continue
        categorical |= categorical_names(schema)
        if previous is not None and schema.equals(previous):
            continue
        previous = schema
        order = max(order, schema.names, key=len)
        check_width(len(schema), where)
        check_unique(schema.names, where)
        for field in schema:
            new = plain_type(field.type)
            old, old_where = types.setdefault(field.name, (new, where))
            if isinstance(field.type, pa.UuidType):
                uuids.setdefault(field.name, where)
            if old is new:
                continue
            common = common_type(old, new)
            if common is None:
                conflicts.setdefault(field.name, f"Column {field.name!r} is {old} in {old_where} but {new} in {where}.")
            elif common != old:
                types[field.name] = common, where
    for name, where in uuids.items():
        kind, other = types[name]
        if kind != pa.string():  # one id would be text in some rows and 16 bytes in others
            conflicts.setdefault(name, f"Column {name!r} is uuid in {where} but {kind} in {other}.")
    unified = pa.schema((name, types[name][0]) for name in dict.fromkeys([*order, *types]))
    return with_categorical(unified, categorical), conflicts


def _is_plain(schema: pa.Schema) -> bool:
    """Say whether the columns are nullable, unmarked and of the usual types, so that `unify` would change nothing."""
    return schema.metadata is None and all(
        field.type.id in _USUAL_TYPES and field.nullable and field.metadata is None for field in schema
    )


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Return a type that holds the values of two plain types, or None if there is none."""
    if first == second:
        return first
    both = (first, second)
    if all(map(is_number, both)):
        return _common_number_type(first, second)
    if all(map(is_number_list, both)):
        sizes = {getattr(kind, "list_size", -1) for kind in both}
        element = common_type(first.value_type, second.value_type)
        return element and pa.list_(element, sizes.pop() if len(sizes) == 1 else -1)
    stamps = [kind for kind in both if pa.types.is_timestamp(kind)]
    if stamps and len(stamps) + sum(map(pa.types.is_date, both)) == 2:  # without a zone, a time counts as UTC
        unit = max((kind.unit for kind in stamps), key=["s", "ms", "us", "ns"].index)
        return pa.timestamp(unit, stamps[0].tz if stamps[0].tz == stamps[-1].tz else "UTC")
    try:
        return pa.unify_schemas([pa.schema([("column", kind)]) for kind in both], promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def _common_number_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    both = (first, second)
    if any(map(pa.types.is_floating, both)):
        return pa.float64()
    if all(map(pa.types.is_integer, both)):
        dtype = np.promote_types(first.to_pandas_dtype(), second.to_pandas_dtype())
        if dtype.kind != "f":  # as it is for uint64 with a signed type
            return pa.from_numpy_dtype(dtype)
    scale = max(getattr(kind, "scale", 0) for kind in both)
    return _decimal_type(max(map(_whole_digits, both)) + scale, scale)


def _whole_digits(kind: pa.DataType) -> int:
    """Return how many digits an integer or decimal type has before the point."""
    return kind.precision - kind.scale if pa.types.is_decimal(kind) else len(str(np.iinfo(kind.to_pandas_dtype()).max))


def _decimal_type(precision: int, scale: int) -> pa.DataType | None:
    if precision > _MAX_DECIMAL_DIGITS:
        return None
    return pa.decimal128(precision, scale) if precision <= MAX_DECIMAL128_DIGITS else pa.decimal256(precision, scale)


def exact_type_for(low: int | Decimal, high: int | Decimal, scale: int | None) -> pa.DataType | None:
    """Return an integer or decimal type for the numbers from `low` to `high`, or None if 38 digits are too few.

    `scale` is the number of decimal places. If it is None, there are as many as fit.
    """
    if scale == 0 and low >= -(2**63) and high < 2**63:
        return pa.int64()
    if scale == 0 and low >= 0 and high < 2**64:
        return pa.uint64()
    spare_digits = MAX_DECIMAL128_DIGITS - len(str(max(-int(low), int(high))))
    scale = max(1, spare_digits) if scale is None else scale
    return pa.decimal128(MAX_DECIMAL128_DIGITS, scale) if scale <= spare_digits else None


def is_number(kind: pa.DataType) -> bool:
    """Return whether `kind` is an integer, float or decimal type."""
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def is_number_list(kind: pa.DataType) -> bool:
    """Return whether `kind` is a list of numbers or booleans, as an embedding is."""
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and (is_number(kind.value_type) or pa.types.is_boolean(kind.value_type))


def check_width(n_columns: int, where: object) -> None:
    """Refuse a table with too many columns. `where` names it in the message."""
    if n_columns > MAX_COLUMNS:
        raise DmlxError(f"There are {n_columns:,} columns in {where}, and the limit is {MAX_COLUMNS:,}.")


def check_unique(names: Sequence[str], where: object) -> None:
    """Refuse a repeated column name. `where` names the table in the message."""
    if len(set(names)) < len(names):
        repeated = next(name for name, count in Counter(names).items() if count > 1)
        raise DmlxError(f"Column {repeated!r} appears twice in {where}. Columns match by name, so names must differ.")


def without_pandas_index(schema: pa.Schema) -> pa.Schema:
    """Return the schema without a stored, unnamed pandas index, which must not become a feature."""
    is_kept = [not name.startswith(("__index_level_", "__null_dask_index")) for name in schema.names]
    return schema.remove_metadata() if all(is_kept) else pa.schema(compress(schema, is_kept))


def conform(rows: pa.Table, schema: pa.Schema, where: object) -> pa.Table:
    """Return `rows` with exactly the columns and types of `schema`. An absent column becomes null."""
    if rows.schema.equals(schema):
        return rows.replace_schema_metadata()
    present = set(rows.schema.names)
    columns = []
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
    """Return the same values as another type. Raise `pa.ArrowInvalid` if that would merge different ids."""
    stored = column.type
    if isinstance(stored, pa.BaseExtensionType):
        return _cast(unwrapped(column), kind)
    if pa.types.is_dictionary(stored):
        # Arrow cannot take from the string views that Polars uses, so the dictionary is converted first.
        plain = plain_type(stored.value_type)
        decoded = []
        for chunk in column.chunks:
            decoded += _cast(pa.chunked_array([chunk.dictionary]), plain).take(chunk.indices).chunks
        return _cast(pa.chunked_array(decoded, plain), kind)
    if stored == kind or not (is_number(stored) and is_number(kind)) or kind == pa.float32():
        return column.cast(kind)
    if pa.types.is_floating(stored):
        floats = widen_floats(column)
        if pa.types.is_decimal(kind):
            return _floats_as_decimals(floats, kind)
        return floats if pa.types.is_floating(kind) else nan_to_null(floats).cast(kind)
    if pa.types.is_decimal(stored) and pa.types.is_floating(kind):
        floats = decimals_as_floats(column)
        if (pc.max(pc.abs(floats)).as_py() or 0) >= LARGEST_EXACT_FLOAT:
            raise pa.ArrowInvalid("floats cannot tell apart numbers beyond 2**53")
        return floats
    if pa.types.is_integer(stored) and pa.types.is_decimal(kind):
        # From an integer, Arrow demands digits for any value of its type. From a decimal, it looks at the values.
        column = column.cast(pa.decimal128(_whole_digits(stored), 0))
    return column.cast(kind)


def widen_floats(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return floats as float64, each as the number that it was meant to be: the float32 nearest to 0.1 becomes 0.1.

    Whole numbers stay exact, and different values stay different.
    """
    if column.type == pa.float64():
        return column
    narrow = column.cast(pa.float32())
    exact = narrow.cast(pa.float64())
    return pc.if_else(pc.equal(exact, pc.floor(exact)), exact, narrow.cast(pa.string()).cast(pa.float64()))


def _floats_as_decimals(floats: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Arrow's own cast would turn 0.1 into 0.100000000000000006, which is another value than the decimal 0.1."""
    distinct = nan_to_null(floats).drop_null().unique()
    numbers = [Decimal(value if value.is_integer() else repr(value)) for value in distinct.to_pylist()]
    return pa.array(numbers, kind).take(pc.index_in(floats, distinct))


def decimals_as_floats(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert decimals by way of text. Arrow's direct cast would turn 0.3 into 0.30000000000000004."""
    return column.cast(pa.string()).cast(pa.float64())


def is_utf8(values: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether bytes or text are valid UTF-8. Parquet's readers and some writers do not check text."""
    try:
        values.cast(pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:
        return False
    return True


def nan_to_null(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replace NaN by null, since both mean missing."""
    return pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column


# Marks


def has_mark(field: pa.Field, mark: bytes) -> bool:
    """Return whether the column has `mark`."""
    return mark in (field.metadata or {})


def with_mark(field: pa.Field, mark: bytes) -> pa.Field:
    """Return the field with `mark` added."""
    return field.with_metadata({**(field.metadata or {}), mark: b"true"})


def categorical_names(schema: pa.Schema) -> set[str]:
    """Return the columns that are marked as categorical, or that pandas stored from its ``category`` type."""
    names = {field.name for field in schema if has_mark(field, CATEGORICAL)}
    try:
        stored = (schema.pandas_metadata or {}).get("columns", [])
        return names | {
            str(column.get("field_name", column.get("name")))
            for column in stored
            if column.get("pandas_type") == "categorical"
        }
    except (ValueError, TypeError, AttributeError):  # Damaged pandas metadata does not make the rows unreadable.
        return names


def with_categorical(schema: pa.Schema, names: set[str]) -> pa.Schema:
    """Return `schema` with the columns in `names` marked as categorical."""
    if not names:
        return schema
    return pa.schema([with_mark(field, CATEGORICAL) if field.name in names else field for field in schema])


# Extension types


def unwrapped_type(extension: pa.BaseExtensionType) -> pa.DataType:
    """Return the type of the values that `unwrapped` gives."""
    return _PLAIN_TYPES.get(extension.extension_name, extension.storage_type)


def unwrapped(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a period as the time at which it starts, an interval or a UUID as text, and anything else as stored."""
    return pa.chunked_array([_unwrapped_chunk(chunk) for chunk in column.chunks], unwrapped_type(column.type))


def _unwrapped_chunk(values: pa.ExtensionArray) -> pa.Array:
    name = values.type.extension_name
    if name == _UUID:
        return _uuid_texts(values.storage)
    if name == _PERIOD:
        periods = values.type.to_pandas_dtype().__from_arrow__(values)
        return pa.array(periods.to_timestamp().as_unit("us"), from_pandas=True)
    if name == _INTERVAL:
        return _interval_texts(values)
    return values.storage.cast(unwrapped_type(values.type))


def _uuid_texts(stored: pa.FixedSizeBinaryArray) -> pa.Array:
    content = stored.buffers()[1].slice(16 * stored.offset, 16 * len(stored)).to_pybytes() if len(stored) else b""
    digits = np.frombuffer(content.hex().encode(), np.uint8).reshape(-1, 32)
    characters = np.ascontiguousarray(np.insert(digits, _UUID_DASH_POSITIONS, ord("-"), axis=1))
    texts = pa.array(characters.view("S36").ravel(), pa.binary(), mask=np.asarray(stored.is_null()))
    return texts.cast(pa.string())


def _interval_texts(values: pa.ExtensionArray) -> pa.Array:
    """Missing intervals are set aside first, since beside them pandas would spell whole numbers as floats."""
    is_present = np.asarray(values.storage.flatten()[0].is_valid())
    present = values.filter(is_present)
    codes, intervals = values.type.to_pandas_dtype().__from_arrow__(present).factorize()
    positions = np.zeros(len(values), np.int64)
    positions[is_present] = codes
    return pa.array(list(map(str, intervals)), pa.string()).take(pa.array(positions, mask=~is_present))
