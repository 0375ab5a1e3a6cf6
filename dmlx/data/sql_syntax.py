"""DuckDB's syntax trees: parsing and writing SQL, checking that an expression needs only its row, and guarding it.

Nothing here evaluates an expression, so these checks are safe on text from a model file.
"""

import json
import os
import re
import sys
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import duckdb

from dmlx.errors import DmlxError

SyntaxTree = dict[str, Any]

MEMORY_LIMIT = "256MiB"  # for the values of the 2,048 rows that DuckDB works on at a time
SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,
    "async_threads": 0,  # a forked child would inherit the pool without its threads, and crash
    "memory_limit": MEMORY_LIMIT,
    "temp_directory": "",
}
_REFUSED_SYNTAX = {"SUBQUERY": "a subquery", "WINDOW": "a window", "STAR": "a star", "PARAMETER": "a parameter"}
_CLOCK_WORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
# (name, number of arguments or None for any) of functions that DuckDB's catalogue does not give away.
_REFUSED_FUNCTIONS = {("unnest", None), ("unlist", None), ("getvariable", None), ("in_search_path", None), ("age", 1)}
_RECURSION_LIMIT = 8000  # DuckDB allows 1,000 levels, and each takes several frames here
_MAX_JSON_DEPTH = 200  # DuckDB reads 256 levels
_MAX_QUOTE_LENGTH = 200
_threads = threading.local()


class Catalogue(NamedTuple):
    """What DuckDB says of its functions."""

    refused: set[str]  # aggregates, and functions of the clock or of chance
    macros: dict[str, list[str]]  # each macro's bodies
    may_return_floats: set[str]
    aggregates: set[str]


def connection() -> duckdb.DuckDBPyConnection:
    """Return this thread's connection, which can reach no file. A new one costs as much as twenty blocks."""
    if not hasattr(_threads, "connection"):
        _threads.connection = _locked_connection(SETTINGS)
    return _threads.connection


def spilling_connection(max_bytes: int, folder: str) -> duckdb.DuckDBPyConnection:
    """Return a connection of this thread that spills beyond `max_bytes` into `folder`, and reaches no other file."""
    opened = vars(_threads).setdefault("spilling", {})
    if (max_bytes, folder) not in opened:
        own_folder = os.path.join(folder, f"dmlx-sql-{uuid.uuid4().hex}")  # DuckDB makes it only if it needs it
        settings = SETTINGS | {"memory_limit": f"{max_bytes}B", "temp_directory": own_folder}
        opened[max_bytes, folder] = _locked_connection(settings)
    return opened[max_bytes, folder]


def _locked_connection(settings: dict[str, Any]) -> duckdb.DuckDBPyConnection:
    opened = duckdb.connect(config=settings)
    opened.execute("SET TimeZone = 'UTC'; SET enable_external_access = false; SET lock_configuration = true")
    opened.fetchall()
    return opened


def sql_name(name: str) -> str:
    """Return a column's name as SQL."""
    return '"{}"'.format(name.replace('"', '""'))


def quoted(text: str) -> str:
    """Return an expression as messages show it, without the middle of a long one."""
    half = _MAX_QUOTE_LENGTH // 2
    return repr(text if len(text) <= _MAX_QUOTE_LENGTH else f"{text[:half]} ... {text[-half:]}")


@contextmanager
def deep_recursion(text: str) -> Iterator[None]:
    """Let the block walk the tree of `text`. A sum of n columns is n levels deep, which Python's default forbids."""
    # The limit is never lowered again, since another thread may be deep in a tree.
    if len(text) > _MAX_QUOTE_LENGTH and sys.getrecursionlimit() < _RECURSION_LIMIT:
        sys.setrecursionlimit(_RECURSION_LIMIT)
    try:
        yield
    except RecursionError:
        raise DmlxError(f"The expression {quoted(text)} is nested too deeply. Derive its parts first.") from None


def syntax_tree(text: str) -> SyntaxTree:
    """Return the tree of one SQL expression, and refuse any other SQL."""
    parsed = _statement(text)
    if parsed["error"]:
        raise DmlxError(f"The expression {quoted(text)} is not valid SQL: {parsed['error_message'].splitlines()[0]}")
    query = parsed["statements"][0]["node"]
    clauses = ("modifiers", "where_clause", "group_expressions", "having", "qualify", "sample")
    is_bare = query.get("from_table", {}).get("type") == "EMPTY" and not any(map(query.get, clauses))
    if len(parsed["statements"]) != 1 or not is_bare or len(query["select_list"]) != 1:
        raise DmlxError(f"{quoted(text)} must be one SQL expression, such as \"distance > 500 AND origin = 'JFK'\".")
    return query["select_list"][0]


def sql_of(tree: SyntaxTree) -> str:
    """Return the SQL of an expression's tree. DuckDB takes only shallow trees, so deep branches are written apart."""
    branches: dict[str, str] = {}

    def upper_part(value: Any, depth: int) -> Any:
        if isinstance(value, list):
            return [upper_part(item, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        if depth > _MAX_JSON_DEPTH and value.get("class") in ("FUNCTION", "OPERATOR", "CASE", "CAST", "CONJUNCTION"):
            placeholder = f"branch_{uuid.uuid4().hex}"
            branches[placeholder] = sql_of(value | {"alias": ""})
            return syntax_tree(placeholder) | {"alias": value["alias"]}
        return {key: upper_part(item, depth + 1) for key, item in value.items()}

    statement = _statement("NULL")
    statement["statements"][0]["node"]["select_list"] = [upper_part(tree, 0)]
    text = connection().execute("SELECT json_deserialize_sql(?)", [json.dumps(statement)]).fetchall()[0][0]
    for placeholder, branch in branches.items():
        text = text.replace(placeholder, branch)
    return text.removeprefix("SELECT ")


def _statement(text: str) -> dict[str, Any]:
    return json.loads(connection().execute("SELECT json_serialize_sql(?)", [f"SELECT {text}"]).fetchall()[0][0])


def children(node: Any) -> Iterator[SyntaxTree]:
    """Yield the nearest expressions below `node`."""
    for value in node.values() if isinstance(node, dict) else node:
        if isinstance(value, dict) and "class" in value:
            yield value
        elif isinstance(value, dict | list):
            yield from children(value)


def arguments(call: SyntaxTree) -> list[SyntaxTree]:
    """Return the arguments of a function or of an arithmetic operator."""
    return [argument["expression"] for argument in call["arguments"]]


def function_name(node: SyntaxTree) -> str | None:
    """Return the lower-case name of the function or arithmetic operator that `node` calls, if it calls one."""
    return node["function_name"].lower() if node["class"] == "FUNCTION" else None


def is_lambda(node: SyntaxTree) -> bool:
    """Return whether `node` is ``lambda x: ...``. JSON's operator ``->`` has the same class."""
    return node["class"] == "LAMBDA" and node.get("syntax_type") == "LAMBDA_KEYWORD"


def column_names(tree: SyntaxTree) -> list[str]:
    """Return the names of the columns that an expression reads, as it spells them."""
    if tree["class"] == "COLUMN_REF":
        return tree["column_names"][:1]
    if is_lambda(tree):
        parameters = column_names(tree["lhs"])
        return [name for name in column_names(tree["expr"]) if name not in parameters]
    return list(dict.fromkeys([name for child in children(tree) for name in column_names(child)]))


def check_needs_only_its_row(tree: SyntaxTree, text: str) -> None:
    """Refuse an expression that depends on other rows, the clock or chance."""
    if reason := _beyond_the_row(tree):
        raise DmlxError(f"The expression {quoted(text)} uses {reason}, but its value must follow from one row alone.")


def _beyond_the_row(node: SyntaxTree) -> str | None:
    if node["class"] in _REFUSED_SYNTAX:
        return _REFUSED_SYNTAX[node["class"]]
    if (name := function_name(node)) and not _is_by_row(name, len(node["arguments"])):
        return f"{node['function_name']}()"
    if node["class"] == "COLUMN_REF" and node["column_names"][0].lower() in _CLOCK_WORDS:
        return node["column_names"][0]
    for child in children(node):
        if reason := _beyond_the_row(child):
            return reason
    return None


def _is_by_row(name: str, n_arguments: int) -> bool:
    is_listed = {(name, None), (name, n_arguments)} & _REFUSED_FUNCTIONS
    if name in catalogue().refused or name.startswith("current_") or is_listed:
        return False
    return not any(_beyond_the_row(syntax_tree(body)) for body in catalogue().macros.get(name, ()))


@cache
def catalogue() -> Catalogue:
    """Read DuckDB's list of its functions."""
    functions = Catalogue(set(), {}, set(), set())
    columns = "function_name, function_type, stability, len(parameters), macro_definition, return_type"
    listed = connection().execute(f"SELECT {columns} FROM duckdb_functions()").fetchall()
    for name, kind, stability, n_parameters, body, return_type in listed:
        reads_the_clock = stability == "CONSISTENT_WITHIN_QUERY" and not n_parameters
        if kind == "aggregate" or reads_the_clock or (stability == "VOLATILE" and name != "error"):
            functions.refused.add(name)
        elif kind == "macro" and f"{name}(" not in body:
            functions.macros.setdefault(name, []).append(body)
        if kind == "aggregate":
            functions.aggregates.add(name)
        is_generic = kind == "macro" or return_type in ("ANY", "T", "V")
        if is_generic or return_type in ("DOUBLE", "FLOAT"):
            functions.may_return_floats.add(name)
    return functions


# Guards: an expression is rewritten before DuckDB evaluates it, so that NaN is null inside it and no value grows
# without bound. In DuckDB, 0/0 is NaN, and NaN is greater than every number. Arithmetic passes NaN on just as it passes
# null on, so a value is tested only where something else takes it: a comparison, a cast or any other function.

MAX_REPEATS = 10_000
_MAX_REPEATS_IN_LAMBDA = 100  # which itself runs once for each element of a list
_TOO_LARGE = "{}() is asked for a size above {:,}, which is the limit"

_PASS_NAN_ON = {"+", "-", "*", "/", "%", "abs", "exp", "ln", "log", "log2", "log10", "sqrt"}
_ANSWER_FOR_NULL = {"isnan": "true", "isfinite": "false"}
_FLOAT_TYPES = {"DOUBLE", "FLOAT", "FLOAT4", "FLOAT8", "REAL"}
# The list names the value, which nested tests would otherwise compute an exponential number of times.
_NAN_TO_NULL = """list_transform([$1], lambda dmlx_value: CASE
    WHEN typeof(dmlx_value) IN ('DOUBLE', 'FLOAT') AND isnan(TRY_CAST(dmlx_value AS DOUBLE)) THEN NULL
    ELSE dmlx_value END)[1]"""

# DuckDB's memory limit stops most growth, but these functions can allocate or run for long before it does.
_SIZED_BY_SECOND_ARGUMENT = {"repeat", "lpad", "rpad", "list_resize", "array_resize", "bitstring"}
_SERIES_LENGTHS = {
    1: "$1",
    2: "$2 - $1",
    3: """coalesce(
        TRY_CAST($2 - $1 AS DOUBLE) / TRY_CAST($3 AS DOUBLE),
        epoch(TRY_CAST($2 - $1 AS INTERVAL)) / epoch(TRY_CAST($3 AS INTERVAL)),
        TRY_CAST($2 - $1 AS DOUBLE) * 86400 / epoch(TRY_CAST($3 AS INTERVAL)))""",  # of numbers, times and dates
}
_HUGE_WIDTH = {"printf": re.compile(r"%[-+ #,.\d]*(\d{5}|\*)"), "format": re.compile(r"\{[^{}]*:[^{}]*(\d{5}|\{)")}


def guarded_sql(tree: SyntaxTree) -> tuple[str | None, list[str]]:
    """Rewrite `tree` in place.

    Returns
    -------
    sql : str or None
        The expression to evaluate, or None if the original needs no guard.
    constant_checks : list of str
        Expressions that read no column, and fail if a size is too large. They can be evaluated before any row is read.
    """
    rewriter = _Rewriter()
    rewriter.visit(tree, passes_nan_on=True, lambda_parameters=())
    return sql_of(tree) if rewriter.has_changed else None, rewriter.constant_checks


class _Rewriter:
    """Walks a syntax tree, and adds the guards against NaN and against huge values."""

    def __init__(self) -> None:
        self.has_changed = False
        self.constant_checks: list[str] = []

    def visit(self, node: SyntaxTree, passes_nan_on: bool, lambda_parameters: Sequence[str]) -> None:
        """Rewrite `node` and all below it. `passes_nan_on` says whether its parent treats NaN like null."""
        if is_lambda(node):
            self.visit(node["expr"], False, [*lambda_parameters, *column_names(node["lhs"])])
            return
        name = function_name(node)
        may_be_nan = _may_be_nan(node, lambda_parameters)
        for child in children(node):
            self.visit(child, name in _PASS_NAN_ON, lambda_parameters)
        if name is not None:
            self._limit_size(node, name, _MAX_REPEATS_IN_LAMBDA if lambda_parameters else MAX_REPEATS)
        if name in _ANSWER_FOR_NULL:
            self._replace(node, f"coalesce($1, {_ANSWER_FOR_NULL[name]})", dict(node))
        elif may_be_nan and not passes_nan_on:
            self._replace(node, _NAN_TO_NULL, dict(node))

    def _limit_size(self, call: SyntaxTree, name: str, limit: int) -> None:
        given = arguments(call)
        message = _TOO_LARGE.format(name, limit)
        if name in _HUGE_WIDTH and given and _HUGE_WIDTH[name].search(given[0].get("literal", {}).get("text", "")):
            raise DmlxError(f"{name}() needs widths that are written out, and have at most four digits")
        if name in _SIZED_BY_SECOND_ARGUMENT and len(given) > 1:
            size = _filled("$2", given)
        elif name in ("range", "generate_series") and len(given) in _SERIES_LENGTHS:
            size = _filled(_SERIES_LENGTHS[len(given)], given)
        else:
            return
        check = f"CASE WHEN TRY_CAST($1 AS DOUBLE) > {limit} THEN error('{message}') ELSE $2 END"
        if column_names(size):
            self._replace(call, check, size, dict(call))
        else:
            self.constant_checks.append(sql_of(_filled(check, [size, size])))

    def _replace(self, node: SyntaxTree, template: str, *values: SyntaxTree) -> None:
        replacement = _filled(template, values) | {"alias": node.get("alias", "")}
        node.clear()
        node.update(replacement)
        self.has_changed = True


def _filled(template: str, values: Sequence[SyntaxTree]) -> SyntaxTree:
    """Return the tree of `template`, with ``$1``, ``$2``, ... replaced by `values`."""
    tree = syntax_tree(template)
    pending = [tree]
    while pending:
        node = pending.pop()
        if node["class"] == "PARAMETER":
            value = values[int(node["identifier"]) - 1]
            node.clear()
            node.update(value | {"alias": ""})
        else:
            pending.extend(children(node))
    return tree


def _may_be_nan(node: SyntaxTree, lambda_parameters: Sequence[str]) -> bool:
    """A whole column has lost its NaNs already, but the elements of lists and the fields of structs have not."""
    if node["class"] == "COLUMN_REF":
        return len(node["column_names"]) > 1 or node["column_names"][0] in lambda_parameters
    if node["class"] == "CAST":
        is_written_out = node["child"]["class"] == "CONSTANT"  # so that x <> 'nan'::DOUBLE keeps the numbers
        return not is_written_out and node["type_expr"].get("type_name", "").upper() in _FLOAT_TYPES
    return node["type"] in ("ARRAY_EXTRACT", "STRUCT_EXTRACT") or function_name(node) in catalogue().may_return_floats
