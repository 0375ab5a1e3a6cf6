"""SQL expressions over one row's columns, evaluated by DuckDB on Arrow data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from dmlx.data import sql_syntax
from dmlx.data.schemas import decimals_as_floats, nan_to_null, plain_type
from dmlx.data.sql_syntax import connection, deep_recursion, guarded_sql, quoted, syntax_tree
from dmlx.errors import DmlxError, unknown

_INPUT_BYTES_AT_ONCE = 2**25  # so that long texts stay within DuckDB's memory limit
_ROWS_AT_ONCE = 2048  # of a result that could be large
_MAX_RESULT_BYTES = 2**28  # for one source batch, on top of four times its input
_FLOAT_DIGITS = 15
_REAL_FUNCTIONS = (
    *("+", "-", "*", "/", "%", "**", "^", "abs", "ceil", "cos", "exp", "floor", "ln", "log", "log2", "log10", "pow"),
    *("power", "round", "sign", "sin", "sqrt", "greatest", "least", "if", "ifnull", "nullif", "isnan"),
)
_NUMBER_TYPE = re.compile(r"\w*INT\w*(?<!INTERVAL)|DOUBLE|FLOAT\d?|REAL|DECIMAL|NUMERIC|BOOL(EAN)?", re.IGNORECASE)
_MICROSECONDS_PER_DAY = 86_400 * 10**6
_INTERVAL = np.dtype([("months", np.int32), ("days", np.int32), ("nanoseconds", np.int64)])  # Arrow's layout


@dataclass(frozen=True)
class Expression:
    """A checked expression. `columns` are those that it reads, spelt as the table spells them."""

    text: str
    guarded_text: str  # what DuckDB evaluates
    columns: tuple[str, ...]
    type: pa.DataType

    def __call__(self, rows: pa.Table) -> pa.ChunkedArray:
        rows_at_once = max(1, rows.num_rows * _INPUT_BYTES_AT_ONCE // max(1, rows.nbytes))
        max_bytes = _MAX_RESULT_BYTES + 4 * rows.nbytes
        has_fixed_width = pa.types.is_primitive(self.type)
        parts = []
        n_bytes = 0
        try:
            for start in range(0, rows.num_rows, rows_at_once):
                relation = _relation(self.guarded_text, rows.slice(start, rows_at_once))
                for batch in relation.to_arrow_reader(rows_at_once if has_fixed_width else _ROWS_AT_ONCE):
                    n_bytes += batch.nbytes
                    if n_bytes > max_bytes:
                        raise _too_large(self.text)
                    parts += from_duckdb(pa.chunked_array(batch.columns), self.type, self.text).chunks
        except (duckdb.Error, OSError) as error:  # Arrow's reader turns DuckDB's errors into OSError
            raise _failed(self.text, error) from error
        return pa.chunked_array(parts, self.type)


class _Syntax(NamedTuple):
    column_names: list[str]
    guarded_text: str
    constant_checks: list[str]
    is_bare_column: bool
    is_real_arithmetic: bool


def columns_read(text: str, available: Sequence[str]) -> list[str]:
    """Return those of the `available` columns that an expression reads. SQL ignores the case of their names."""
    by_lower_case: dict[str, list[str]] = {}
    for name in available:
        by_lower_case.setdefault(name.lower(), []).append(name)
    columns = []
    for name in check_syntax(text):
        matches = by_lower_case.get(name.lower(), [])
        if not matches:
            raise DmlxError(f"In the expression {quoted(text)}: {unknown('column', name, available)}")
        if len(matches) > 1:
            raise DmlxError(
                f"The expression {quoted(text)} is ambiguous: SQL cannot tell {matches[0]!r} from {matches[1]!r}."
            )
        columns.append(matches[0])
    return list(dict.fromkeys(columns))


def check_syntax(text: str) -> list[str]:
    """Refuse anything but one expression that follows from its row alone, and return the column names in it.

    Nothing is evaluated.
    """
    if not isinstance(text, str):
        raise DmlxError(f"An expression must be SQL text, not {text!r}.")
    return _syntax(text).column_names


def parse(text: str, schema: pa.Schema) -> Expression:
    """Check `text` against `schema`, and find the type of its result."""
    return _bound(text, pa.schema([schema.field(name) for name in columns_read(text, schema.names)]))


def is_bare_column(text: str) -> bool:
    """Return whether a checked expression only names a column."""
    return _syntax(text).is_bare_column


def conjuncts(expression: Expression, schema: pa.Schema) -> list[Expression]:
    """Return the conditions that `expression` joins with AND, or else the expression itself."""
    with deep_recursion(expression.text):
        tree = syntax_tree(expression.text)
        if tree["type"] != "CONJUNCTION_AND":
            return [expression]
        parts = [parse(sql_syntax.sql_of(child), schema) for child in tree["children"]]
    return [condition for part in parts for condition in conjuncts(part, schema)]


def is_real_arithmetic(text: str) -> bool:
    """Return whether a checked expression treats integers like equal floats, which ``//`` and ``||`` do not."""
    return _syntax(text).is_real_arithmetic


def duckdb_type(text: str) -> str:
    """Return the name of the type of an expression that reads no column, such as ``DECIMAL(21,1)``."""
    try:
        return str(_relation(text, pa.table({"none": [None]})).types[0])
    except duckdb.Error as error:
        raise _failed(text, error) from error


@lru_cache(maxsize=4096)
def _syntax(text: str) -> _Syntax:
    with deep_recursion(text):
        tree = syntax_tree(text)
        sql_syntax.check_needs_only_its_row(tree, text)
        names = sql_syntax.column_names(tree)
        is_real = _is_real_arithmetic(tree)
        is_bare = len(tree.get("column_names", ())) == 1
        try:
            guarded_text, constant_checks = guarded_sql(tree)
        except (DmlxError, duckdb.Error) as error:
            raise _failed(text, error) from error
    return _Syntax(names, guarded_text or text, constant_checks, is_bare, is_real)


def _is_real_arithmetic(node: sql_syntax.SyntaxTree) -> bool:
    if node["class"] == "CAST":
        is_real = bool(_NUMBER_TYPE.fullmatch(node["type_expr"].get("type_name", "")))
    else:
        is_real = node["type"] != "ARRAY_EXTRACT" and sql_syntax.function_name(node) in (None, *_REAL_FUNCTIONS)
    return is_real and all(map(_is_real_arithmetic, sql_syntax.children(node)))


@lru_cache(maxsize=4096)
def _bound(text: str, inputs: pa.Schema) -> Expression:
    """Bind an expression to its input types. A model with derived columns does so for each block, hence the cache."""
    syntax = _syntax(text)
    try:
        for check in syntax.constant_checks:
            _relation(check, pa.table({"none": [None]})).fetchall()
        # The user's own text gives the type, so that an error quotes none of the guards.
        stored_type = _relation(text, _no_rows(inputs)).limit(0).to_arrow_table().schema.types[0]
    except duckdb.Error as error:
        raise _failed(text, error) from error
    return Expression(text, syntax.guarded_text, tuple(inputs.names), result_type(stored_type, inputs))


def _no_rows(schema: pa.Schema) -> pa.Table:
    return pa.schema(list(schema) or [("none", pa.null())]).empty_table()


def _relation(text: str, rows: pa.Table) -> duckdb.DuckDBPyRelation:
    return connection().from_arrow(to_duckdb(rows)).select(duckdb.SQLExpression(text))


def _failed(text: str, error: Exception) -> DmlxError:
    reason = str(error).splitlines()[0]
    return (
        _too_large(text) if "Out of Memory" in reason else DmlxError(f"The expression {quoted(text)} failed: {reason}")
    )


def _too_large(text: str) -> DmlxError:
    return DmlxError(
        f"The expression {quoted(text)} makes values that are too large: "
        f"those of one block of rows may take {sql_syntax.MEMORY_LIMIT}."
    )


def result_type(stored: pa.DataType, inputs: pa.Schema) -> pa.DataType:
    """Return the type that a table gives to a result which DuckDB returns as `stored`."""
    if pa.types.is_decimal(stored):
        # Whole numbers that pass through, and that a float would round, are ids.
        is_id = stored in inputs.types and stored.scale == 0 and stored.precision > _FLOAT_DIGITS
        return stored if is_id else pa.float64()
    return pa.duration("us") if pa.types.is_interval(stored) else plain_type(stored)


def to_duckdb(rows: pa.Table) -> pa.Table:
    """Return `rows` in the types that DuckDB should compute with."""
    return pa.Table.from_arrays([_column_to_duckdb(column) for column in rows.columns], rows.column_names)


def _column_to_duckdb(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """Widen integers and replace NaN, since in DuckDB ``int8 * int8`` overflows and NaN exceeds every number."""
    if pa.types.is_integer(column.type) and column.type.bit_width < 64:
        return column.cast(pa.int64())
    return _durations_as_intervals(column) if pa.types.is_duration(column.type) else nan_to_null(column)


def from_duckdb(result: pa.ChunkedArray, kind: pa.DataType, text: str) -> pa.ChunkedArray:
    """Return what DuckDB gave for the expression `text` as the type `kind`."""
    if pa.types.is_interval(result.type):
        return pa.chunked_array([_intervals_as_durations(result.combine_chunks(), text)]).cast(kind)
    if pa.types.is_decimal(result.type) and pa.types.is_floating(kind):
        return decimals_as_floats(result)
    return nan_to_null(result.cast(kind))


def _durations_as_intervals(durations: pa.ChunkedArray) -> pa.Array:
    """Count whole days apart, as a difference of timestamps does. Otherwise ``day(duration)`` would always be 0."""
    microseconds = durations.cast(pa.duration("us"), safe=False).cast(pa.int64()).fill_null(0).to_numpy()
    within_day = np.fmod(microseconds, _MICROSECONDS_PER_DAY)
    fields = np.zeros(len(durations), _INTERVAL)
    fields["days"] = (microseconds - within_day) // _MICROSECONDS_PER_DAY
    fields["nanoseconds"] = within_day * 1000
    is_valid = np.packbits(durations.is_valid().to_numpy(), bitorder="little")
    buffers = [pa.py_buffer(is_valid), pa.py_buffer(fields.view(np.uint8))]
    return pa.Array.from_buffers(pa.month_day_nano_interval(), len(durations), buffers)


def _intervals_as_durations(intervals: pa.Array, text: str) -> pa.Array:
    fields = np.frombuffer(intervals.buffers()[1], _INTERVAL, len(intervals), intervals.offset * _INTERVAL.itemsize)
    is_null = intervals.is_null().to_numpy(zero_copy_only=False)
    if fields["months"][~is_null].any():
        raise DmlxError(
            f"The expression {quoted(text)} gives an interval with months, which have no fixed length. "
            "Subtract the two times, or count with date_diff('month', start, stop)."
        )
    microseconds = fields["days"].astype(np.int64) * _MICROSECONDS_PER_DAY + fields["nanoseconds"] // 1000
    return pa.array(microseconds, pa.duration("us"), mask=is_null)
