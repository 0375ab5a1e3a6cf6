"""Facts about a column that its type cannot express. They are kept in the metadata of its field in a table's schema."""

import pyarrow as pa

# The user declared the column categorical, with pandas' ``category`` type.
CATEGORICAL = b"dmlx.categorical"
# The target was computed from this column, so it must not be a feature.
ROLE_SOURCE = b"dmlx.role_source"


def has_mark(field: pa.Field, mark: bytes) -> bool:
    return mark in (field.metadata or {})


def with_mark(field: pa.Field, mark: bytes) -> pa.Field:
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
