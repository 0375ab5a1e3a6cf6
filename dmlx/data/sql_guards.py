"""Rewriting an expression before DuckDB evaluates it, so that NaN is null inside it and no value grows without bound.

In DuckDB, 0/0 is NaN, and NaN is greater than every number. Arithmetic passes NaN on just as it passes null on, so a
value is tested only where something else takes it: a comparison, a cast, ``coalesce``, or any other function.
"""

import re
from collections.abc import Sequence

from dmlx.data.sql_syntax import (
    SyntaxTree,
    arguments,
    catalogue,
    children,
    column_names,
    function_name,
    is_lambda,
    sql_of,
    syntax_tree,
)
from dmlx.errors import DmlxError

MOST_REPEATS = 10_000
_MOST_REPEATS_IN_A_LAMBDA = 100  # which itself runs once for each element of a list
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
            self._limit_size(node, name, _MOST_REPEATS_IN_A_LAMBDA if lambda_parameters else MOST_REPEATS)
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
