"""SQL expressions over one row's columns, evaluated by DuckDB on Arrow data."""

import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import duckdb
import pyarrow as pa

from dmlx.data.schemas import decimals_as_floats, nan_to_null, plain_type
from dmlx.errors import DmlxError, unknown

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,
}
_REFUSED_SYNTAX = {"SUBQUERY": "a subquery", "WINDOW": "a window", "STAR": "a star", "PARAMETER": "a parameter"}
_CLOCK_WORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
# (name, number of arguments or None for any) of functions that DuckDB's catalogue does not give away.
_REFUSED_FUNCTIONS = {("unnest", None), ("unlist", None), ("getvariable", None), ("in_search_path", None), ("age", 1)}
_threads = threading.local()


@dataclass(frozen=True)
class Expression:
    """A checked expression. `columns` are those that it reads, spelt as the table spells them."""

    text: str
    columns: tuple[str, ...]
    type: pa.DataType

    def __call__(self, rows: pa.Table) -> pa.ChunkedArray:
        return _evaluate(self.text, rows).cast(self.type)


def parse(text: str, schema: pa.Schema) -> Expression:
    """Check `text` against `schema`, and refuse anything that the row alone does not fix."""
    if not isinstance(text, str):
        raise DmlxError(f"An expression must be SQL text, not {text!r}.")
    tree = _syntax_tree(text)
    columns = tuple(dict.fromkeys(_resolve(name, schema, text) for name in _column_names(tree, frozenset())))
    if reason := _beyond_the_row(tree):
        raise _not_by_row(text, reason)
    no_rows = pa.schema([schema.field(name) for name in columns] or [("none", pa.null())]).empty_table()
    return Expression(text, columns, _evaluate(text, no_rows).type)


def conjuncts(expression: Expression, schema: pa.Schema) -> list[Expression]:
    """The conditions that `expression` joins with AND, or else itself."""
    statement = _statement(expression.text)
    query = statement["statements"][0]["node"]
    if query["select_list"][0]["type"] != "CONJUNCTION_AND":
        return [expression]
    found = []
    for child in query["select_list"][0]["children"]:
        query["select_list"] = [child]
        text = _connection().execute("SELECT json_deserialize_sql(?)", [json.dumps(statement)]).fetchall()[0][0]
        found += conjuncts(parse(text.removeprefix("SELECT "), schema), schema)
    return found


def _not_by_row(text: str, reason: str) -> DmlxError:
    return DmlxError(f"The expression {text!r} uses {reason}, but its value must follow from one row alone.")


def _connection() -> duckdb.DuckDBPyConnection:
    """This thread's connection: a new one costs as much as twenty blocks."""
    if not hasattr(_threads, "connection"):
        _threads.connection = duckdb.connect(config=_SETTINGS)
        _threads.connection.execute("SET TimeZone = 'UTC'; SET lock_configuration = true").fetchall()
    return _threads.connection


def _evaluate(text: str, rows: pa.Table) -> pa.ChunkedArray:
    widened = pa.Table.from_arrays([_widened(column) for column in rows.columns], rows.column_names)
    try:
        result = _connection().from_arrow(widened).select(duckdb.SQLExpression(text)).to_arrow_table().column(0)
    except duckdb.Error as error:
        raise DmlxError(f"The expression {text!r} failed: {str(error).splitlines()[0]}") from error
    if pa.types.is_decimal(result.type):
        return decimals_as_floats(result)
    return nan_to_null(result.cast(plain_type(result.type)))


def _widened(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """In DuckDB, ``int8 * int8`` overflows and NaN is greater than any number."""
    if pa.types.is_integer(column.type) and column.type.bit_width < 64:
        return column.cast(pa.int64())
    return nan_to_null(column)


def _statement(text: str) -> dict[str, Any]:
    return json.loads(_connection().execute("SELECT json_serialize_sql(?)", [f"SELECT {text}"]).fetchall()[0][0])


def _syntax_tree(text: str) -> dict[str, Any]:
    parsed = _statement(text)
    if parsed["error"]:
        raise DmlxError(f"The expression {text!r} is not valid SQL: {parsed['error_message'].splitlines()[0]}")
    query = parsed["statements"][0]["node"]
    clauses = ("modifiers", "where_clause", "group_expressions", "having", "qualify", "sample")
    is_bare = query.get("from_table", {}).get("type") == "EMPTY" and not any(map(query.get, clauses))
    if len(parsed["statements"]) != 1 or not is_bare or len(query["select_list"]) != 1:
        raise DmlxError(f"{text!r} must be one SQL expression, such as \"distance > 500 AND origin = 'JFK'\".")
    return query["select_list"][0]


def _children(node: Any) -> Iterator[dict[str, Any]]:
    """The nearest expressions below `node`."""
    for value in node.values() if isinstance(node, dict) else node:
        if isinstance(value, dict) and "class" in value:
            yield value
        elif isinstance(value, dict | list):
            yield from _children(value)


def _column_names(node: dict[str, Any], bound: frozenset[str]) -> Iterator[str]:
    if node["class"] == "COLUMN_REF":
        yield from set(node["column_names"][:1]) - bound
    elif node["class"] == "LAMBDA" and node.get("syntax_type") == "LAMBDA_KEYWORD":
        yield from _column_names(node["expr"], bound | set(_column_names(node["lhs"], frozenset())))
    elif node["class"] not in _REFUSED_SYNTAX:
        for child in _children(node):
            yield from _column_names(child, bound)


def _resolve(name: str, schema: pa.Schema, text: str) -> str:
    matches = [column for column in schema.names if column.lower() == name.lower()]
    if len(matches) > 1:
        raise DmlxError(f"The expression {text!r} is ambiguous: SQL cannot tell {matches[0]!r} from {matches[1]!r}.")
    if not matches and name.lower() in _CLOCK_WORDS:
        raise _not_by_row(text, name)
    if not matches:
        raise DmlxError(f"In the expression {text!r}: {unknown('column', name, schema.names)}")
    return matches[0]


def _beyond_the_row(node: dict[str, Any]) -> str | None:
    """The first part of the expression that depends on other rows, the clock or chance."""
    if node["class"] in _REFUSED_SYNTAX:
        return _REFUSED_SYNTAX[node["class"]]
    if node["class"] == "FUNCTION" and not _is_by_row(node["function_name"].lower(), len(node["arguments"])):
        return f"{node['function_name']}()"
    if node["class"] == "COLUMN_REF" and node["column_names"][0].lower() in _CLOCK_WORDS:
        return node["column_names"][0]
    return next(filter(None, map(_beyond_the_row, _children(node))), None)


def _is_by_row(name: str, n_arguments: int) -> bool:
    refused, macros = _catalogue()
    if name in refused or name.startswith("current_") or {(name, None), (name, n_arguments)} & _REFUSED_FUNCTIONS:
        return False
    return not any(_beyond_the_row(_syntax_tree(body)) for body in macros.get(name, ()))


@cache
def _catalogue() -> tuple[set[str], dict[str, list[str]]]:
    """The names of aggregates and of functions of the clock or of chance, and each macro's bodies."""
    refused, macros = set(), dict[str, list[str]]()
    query = "SELECT function_name, function_type, stability, len(parameters), macro_definition FROM duckdb_functions()"
    for name, kind, stability, n_parameters, body in _connection().execute(query).fetchall():
        reads_the_clock = stability == "CONSISTENT_WITHIN_QUERY" and not n_parameters
        if kind == "aggregate" or reads_the_clock or (stability == "VOLATILE" and name != "error"):
            refused.add(name)
        elif kind == "macro" and f"{name}(" not in body:
            macros.setdefault(name, []).append(body)
    return refused, macros
