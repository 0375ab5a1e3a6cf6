"""A `Derive` step's SQL as ONNX operators.

Numbers, booleans and times are all float64 here, with NaN for null and times in microseconds. DuckDB says which type
each operation has, and results are rounded as that type would round them, so that rows take the same paths in trees.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data import expressions as sql
from dmlx.data.columns import MISSING_INTEGER, Column, Holds
from dmlx.data.sql_syntax import (
    SyntaxTree,
    arguments,
    children,
    column_names,
    deep_recursion,
    function_name,
    quoted,
    sql_of,
    syntax_tree,
)
from dmlx.errors import DmlxError
from dmlx.export.graph import Graph, Tensor, Values, is_missing, text
from dmlx.export.signature import NULL_TEXT
from dmlx.models.preprocessing.derive import Derive

_MICROSECONDS_PER_DAY = 86_400e6
_UNIT_TOLERANCE = 1e-4  # of a decimal's last digit
_TIMES = ("timestamps", "durations")
_SQL_TYPES = {
    "int64": "BIGINT",
    "float": "FLOAT",
    "double": "DOUBLE",
    "bool": "BOOLEAN",
    "string": "VARCHAR",
    "date32": "DATE",
    "timestamp[us]": "TIMESTAMP",
    "duration[us]": "INTERVAL",
}
_BINARY = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div"}
_UNARY = {
    "+": "Identity",
    "-": "Neg",
    "abs": "Abs",
    "ceil": "Ceil",
    "ceiling": "Ceil",
    "exp": "Exp",
    "floor": "Floor",
    "ln": "Log",
    "sqrt": "Sqrt",
}
_LOG_BASES = {"log": 10, "log10": 10, "log2": 2}
_COMPARISONS = {  # the operator, and whether to negate it
    "COMPARE_EQUAL": ("Equal", False),
    "COMPARE_NOTEQUAL": ("Equal", True),
    "COMPARE_LESSTHAN": ("Less", False),
    "COMPARE_GREATERTHANOREQUALTO": ("Less", True),
    "COMPARE_GREATERTHAN": ("Greater", False),
    "COMPARE_LESSTHANOREQUALTO": ("Greater", True),
}


class _Operand(NamedTuple):
    """A value of a DuckDB type: a tensor, or else the SQL of a constant, whose type depends on its use."""

    type: str
    tensor: Tensor | None = None
    constant: str | None = None

    @property
    def stand_in(self) -> str:
        """SQL of the same type, from which DuckDB can tell an operation's type."""
        return f"CAST(NULL AS {self.type})" if self.constant is None else self.constant


class _UnsupportedError(Exception):
    """A part of an expression has no ONNX equivalent. The message names that part."""


def derived(graph: Graph, step: Derive, values: dict[str, Values]) -> dict[str, Values]:
    """Return `values` with the step's columns added or replaced, and without those that it drops."""
    values = dict(values)
    converter = _Converter(graph, next(iter(values.values())).tensor)
    for name, expression in step.expressions.items():
        try:
            for source in sql.columns_read(expression, list(dict.fromkeys([*step.input_types_, *values]))):
                if source.lower() not in converter.columns:
                    converter.read(source, values.get(source), step.input_types_[source])
            with deep_recursion(expression):
                values[name] = converter.assign(name, syntax_tree(expression))
        except _UnsupportedError as error:
            raise DmlxError(
                f"The derived column {name!r} cannot be exported to ONNX: {quoted(expression)} uses {error}. "
                "Arithmetic, casts, comparisons, CASE, COALESCE and the common functions of numbers can be."
            ) from None
    return {name: column for name, column in values.items() if name not in (step.drop or ())}


def _holds(sql_type: str) -> Holds:
    if sql_type == "VARCHAR":
        return "text"
    if sql_type == "DATE" or sql_type.startswith("TIMESTAMP"):
        return "timestamps"
    if sql_type == "INTERVAL":
        return "durations"
    if re.fullmatch(r'U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|BOOLEAN|DECIMAL\(.*\)|"?NULL"?', sql_type):
        return "numbers"
    raise _UnsupportedError(f"the type {sql_type}")


def _is_integer(sql_type: str) -> bool:
    return sql_type.endswith(("INT", "INTEGER"))


def _decimal_factor(sql_type: str) -> float | None:
    """Return 100 for a decimal with two digits after the point, and None for a type that is no decimal."""
    decimal = re.fullmatch(r"DECIMAL\(\d+, ?(\d+)\)", sql_type)
    return 10.0 ** int(decimal[1]) if decimal else None


class _Converter:
    """Translates DuckDB's syntax trees into operators of `graph`, and tracks each value's SQL type."""

    def __init__(self, graph: Graph, any_column: Tensor) -> None:
        self.graph = graph
        self.op = graph.op
        self.any_column = any_column  # gives a constant result its length
        self.columns: dict[str, _Operand] = {}  # by their names in lower case

    def read(self, name: str, given: Values | None, alias: str) -> None:
        """Make an input column available to the expressions."""
        if given is None or given.column.holds not in ("numbers", "text", *_TIMES):
            raise _UnsupportedError(f"{name!r}, a column of lists, structs or times of day")
        tensor, column = given
        if column.exact or column.wide:
            raise _UnsupportedError(f"{name!r}, whose values float64 would round")
        if column.holds in _TIMES:
            tensor = self.op("Where", is_missing(self.graph, column, tensor), np.nan, self.graph.cast(tensor))
        sql_type = _SQL_TYPES.get(alias, "VARCHAR" if column.holds == "text" else "DOUBLE")
        if alias.startswith("decimal"):
            sql_type = alias.upper().replace(" ", "")
        is_float32 = sql_type == "FLOAT"
        self.columns[name.lower()] = self.rounded(tensor, sql_type) if is_float32 else _Operand(sql_type, tensor)

    def assign(self, name: str, tree: SyntaxTree) -> Values:
        """Compute a column, and return it as models read it."""
        result = self.convert(tree)
        column = Column(name, _holds(result.type))
        tensor = self.op("Expand", self.as_type(result, result.type), self.op("Shape", self.any_column))
        stored_type = result.type
        if stored_type.startswith("DECIMAL"):
            stored_type = "DOUBLE"
        elif _is_integer(stored_type):
            stored_type = "BIGINT"
        self.columns[name.lower()] = _Operand(stored_type, tensor)
        if column.holds in _TIMES:
            tensor = self.op("Where", self.op("IsNaN", tensor), MISSING_INTEGER, self.graph.cast(tensor, np.int64))
        return Values(tensor, column)

    def convert(self, node: SyntaxTree) -> _Operand:
        """Translate one node of a syntax tree, with all its children."""
        if not column_names(node):
            constant = sql_of(node | {"alias": ""})
            return _Operand(sql.duckdb_type(constant), constant=constant)
        if node["class"] == "COLUMN_REF":
            return self.columns[node["column_names"][0].lower()]
        if node["class"] == "CAST":
            return self.cast(node)
        if name := function_name(node):
            return self.call(name, [self.convert(argument) for argument in arguments(node)])
        if node["class"] not in ("BETWEEN", "CASE", "COMPARISON", "CONJUNCTION", "OPERATOR"):
            raise _UnsupportedError(f"a {node['class'].lower()}")
        return self.operator(node["type"], [self.convert(child) for child in children(node)])

    def operator(self, kind: str, operands: list[_Operand]) -> _Operand:
        """Translate a comparison or a logical operator, which DuckDB's syntax tree calls `kind`."""
        if kind in _COMPARISONS:
            return self.compare(kind, operands)
        if kind == "CASE_EXPR":
            return self.case(operands[:-1:2], [*operands[1::2], operands[-1]])
        if kind == "OPERATOR_COALESCE":
            return self.case([self.operator("OPERATOR_IS_NOT_NULL", [each]) for each in operands[:-1]], operands)
        if kind in ("CONJUNCTION_AND", "CONJUNCTION_OR"):
            return self.junction(operands, decisive=float(kind == "CONJUNCTION_OR"))
        if kind == "OPERATOR_NOT":
            return _Operand("BOOLEAN", self.op("Sub", 1.0, self.as_type(operands[0], "BOOLEAN")))
        if kind == "OPERATOR_IS_NULL":
            return self.boolean(self.is_null(self.as_type(operands[0], operands[0].type), operands[0].type))
        if kind == "COMPARE_BETWEEN":
            value, low, high = operands
            ends = (
                self.compare("COMPARE_GREATERTHANOREQUALTO", [value, low]),
                self.compare("COMPARE_LESSTHANOREQUALTO", [value, high]),
            )
            return self.junction(ends, decisive=0.0)
        if kind == "COMPARE_IN":
            return self.junction([self.compare("COMPARE_EQUAL", [operands[0], each]) for each in operands[1:]], 1.0)
        if kind == "COMPARE_NOT_DISTINCT_FROM":
            are_null = self.junction([self.operator("OPERATOR_IS_NULL", [each]) for each in operands], decisive=0.0)
            return self.operator("OPERATOR_COALESCE", [self.compare("COMPARE_EQUAL", operands), are_null])
        if kind == "COMPARE_DISTINCT_FROM":
            return self.operator("OPERATOR_NOT", [self.operator("COMPARE_NOT_DISTINCT_FROM", operands)])
        if "_NOT_" in kind:
            return self.operator("OPERATOR_NOT", [self.operator(kind.replace("_NOT_", "_"), operands)])
        raise _UnsupportedError(kind.removeprefix("OPERATOR_").replace("_", " ").lower())

    def call(self, name: str, operands: list[_Operand]) -> _Operand:
        """Translate a call of a function or an arithmetic operator."""
        if name == "if":
            return self.case(operands[:1], operands[1:])
        if name == "ifnull":
            return self.operator("OPERATOR_COALESCE", operands)
        if name == "nullif":
            null = _Operand('"NULL"', constant="NULL")
            return self.case([self.compare("COMPARE_EQUAL", operands)], [null, operands[0]])
        if name == "isnan":
            return self.operator("OPERATOR_IS_NULL", operands)
        if name in ("least", "greatest"):
            comparison = "COMPARE_LESSTHAN" if name == "least" else "COMPARE_GREATERTHAN"
            return reduce(partial(self.extreme, comparison), operands)
        compute = self.arithmetic(name, len(operands))
        result_type = sql.duckdb_type(f'"{name}"({", ".join(operand.stand_in for operand in operands)})')
        kinds = {_holds(operand.type) for operand in operands if operand.constant is None or operand.type != "VARCHAR"}
        if name == "-" and kinds == {"timestamps"} and len(operands) == 2:
            difference = compute(*(self.as_type(operand, "TIMESTAMP") for operand in operands))
            unit = 1.0 if result_type == "INTERVAL" else _MICROSECONDS_PER_DAY
            return _Operand(result_type, self.op("Div", difference, unit))
        if kinds != {"numbers"}:
            raise _UnsupportedError(f"{name} on {' and '.join(sorted(kinds))}")
        tensors = [self.as_type(operand, "FLOAT" if result_type == "FLOAT" else "DOUBLE") for operand in operands]
        if factor := _decimal_factor(result_type):
            if name in ("%", "mod"):  # in float64, 0.3 % 0.1 is nearly 0.1
                units = compute(*(self.in_units(tensor, factor) for tensor in tensors))
            else:
                units = self.in_units(compute(*tensors), factor)
            return _Operand(result_type, self.op("Div", units, factor))
        result = compute(*tensors)
        if name == "//" and _is_integer(result_type):
            result = self.op("Sub", result, self.op("Mod", result, 1.0, fmod=1))
        return self.rounded(result, result_type)

    def arithmetic(self, name: str, n_operands: int) -> Callable[..., Tensor]:
        """Return the function of float64 tensors that the SQL function or operator `name` computes."""
        op = self.op
        if n_operands == 1 and name in _UNARY:
            return partial(op, _UNARY[name])
        if n_operands == 1 and name in _LOG_BASES:
            return lambda value: op("Div", op("Log", value), np.log(_LOG_BASES[name]))
        if n_operands == 1 and name == "round":
            return self.round_half_away
        if n_operands == 1 and name == "sign":
            return lambda value: op("Where", op("IsNaN", value), np.nan, op("Sign", value))
        if n_operands == 2 and (name in _BINARY or name == "//"):
            return partial(op, _BINARY.get(name, "Div"))
        if n_operands == 2 and name in ("%", "mod"):
            return partial(op, "Mod", fmod=1)
        if n_operands == 2 and name in ("pow", "power", "**", "^"):
            # Pow alone would make 1 of a null base or exponent, if the other is 0 or 1.
            return lambda base, power: op(
                "Where", op("Or", op("IsNaN", base), op("IsNaN", power)), np.nan, op("Pow", base, power)
            )
        raise _UnsupportedError(f"{name}()" if name.isidentifier() else f"the operator {name}")

    def cast(self, node: SyntaxTree) -> _Operand:
        operand = self.convert(node["child"])
        target = sql.duckdb_type(sql_of(node | {"child": syntax_tree("NULL"), "alias": ""}))
        if node["try_cast"] and operand.type != target and (operand.type == "VARCHAR" or target != "DOUBLE"):
            raise _UnsupportedError(f"TRY_CAST from {operand.type} to {target}")
        return _Operand(target, self.as_type(operand, target))

    def as_type(self, operand: _Operand, target: str) -> Tensor:
        """Return the tensor of an operand that is cast to the type `target`."""
        if operand.tensor is None:
            return self.constant(f"CAST({operand.constant} AS {target})", target)
        tensor = operand.tensor
        if operand.type == target:
            return tensor
        if operand.type == "VARCHAR" and target in ("DOUBLE", "FLOAT"):
            numbers = self.graph.cast(self.op("Where", self.is_null(tensor, "VARCHAR"), text("NaN"), tensor))
            return self.as_type(_Operand("DOUBLE", numbers), target)
        if _holds(operand.type) != _holds(target) or target in ("DATE", "TIMESTAMP_S", "TIMESTAMP_MS"):
            raise _UnsupportedError(f"a cast from {operand.type} to {target}")
        if target == "BOOLEAN":
            is_null = self.op("IsNaN", tensor)
            is_true = self.op("Not", self.op("Equal", tensor, 0.0))
            return self.op("Where", is_null, np.nan, self.graph.cast(is_true))
        if _is_integer(target):  # DuckDB rounds a float's ties to the even number, and a decimal's away from zero
            return self.round_half_away(tensor) if operand.type.startswith("DECIMAL") else self.op("Round", tensor)
        return str(self.rounded(tensor, target).tensor)

    def constant(self, expression: str, sql_type: str) -> Tensor:
        column = Column("value", _holds(sql_type))
        rows = pa.table({"value": sql.parse(expression, pa.schema([]))(pa.table({"none": [None]}))})
        if column.holds == "text":
            return self.op("Identity", text(column.categories(rows).fill_null(NULL_TEXT)[0].as_py()))
        value = column.ordered(rows)[0]
        if _is_integer(sql_type) and abs(value) >= 2**53:
            raise _UnsupportedError("a whole number that float64 would round")
        return self.op("Identity", np.nan if value == MISSING_INTEGER and column.is_integer else float(value))

    def rounded(self, tensor: Tensor, sql_type: str) -> _Operand:
        """Round float64 values to those that the type `sql_type` can hold."""
        if sql_type == "FLOAT":
            tensor = self.graph.cast(self.graph.cast(tensor, np.float32))
        elif factor := _decimal_factor(sql_type):
            tensor = self.op("Div", self.round_half_away(self.op("Mul", tensor, factor)), factor)
        return _Operand(sql_type, tensor)

    def in_units(self, tensor: Tensor, factor: float) -> Tensor:
        """Return a decimal in units of its last digit, without float64's error. Digits beyond those are kept."""
        units = self.op("Mul", tensor, factor)
        whole = self.op("Round", units)
        is_whole = self.op("Less", self.op("Abs", self.op("Sub", units, whole)), _UNIT_TOLERANCE)
        return self.op("Where", is_whole, whole, units)

    def round_half_away(self, tensor: Tensor) -> Tensor:
        is_tie = self.op("Equal", self.op("Abs", self.op("Mod", tensor, 1.0, fmod=1)), 0.5)
        away = self.op("Add", tensor, self.op("Mul", self.op("Sign", tensor), 0.5))
        return self.op("Where", is_tie, away, self.op("Round", tensor))

    def in_common_type(self, operands: Sequence[_Operand]) -> tuple[str, list[Tensor]]:
        common = sql.duckdb_type(f"coalesce({', '.join(operand.stand_in for operand in operands)})")
        target = "DOUBLE" if _decimal_factor(common) else common  # the common type rounds no operand
        return common, [self.as_type(operand, target) for operand in operands]

    def is_null(self, tensor: Tensor, sql_type: str) -> Tensor:
        return self.op("Equal", tensor, text(NULL_TEXT)) if sql_type == "VARCHAR" else self.op("IsNaN", tensor)

    def boolean(self, is_true: Tensor, is_null: Tensor | None = None) -> _Operand:
        numbers = self.graph.cast(is_true)
        return _Operand("BOOLEAN", numbers if is_null is None else self.op("Where", is_null, np.nan, numbers))

    def compare(self, kind: str, operands: Sequence[_Operand]) -> _Operand:
        operator, is_negated = _COMPARISONS[kind]
        common, tensors = self.in_common_type(operands)
        if common == "VARCHAR" and operator != "Equal":
            raise _UnsupportedError("the order of texts")
        is_true = self.op(operator, *tensors)
        is_null = self.op("Or", *(self.is_null(tensor, common) for tensor in tensors))
        return self.boolean(self.op("Not", is_true) if is_negated else is_true, is_null)

    def junction(self, operands: Sequence[_Operand], decisive: float) -> _Operand:
        """Return AND, which any 0 decides, or OR, which any 1 decides. If undecided, a null operand makes it null."""
        tensors = [self.as_type(operand, "BOOLEAN") for operand in operands]
        is_decided = reduce(partial(self.op, "Or"), [self.op("Equal", tensor, decisive) for tensor in tensors])
        has_null = reduce(partial(self.op, "Or"), [self.op("IsNaN", tensor) for tensor in tensors])
        otherwise = self.op("Where", has_null, np.nan, 1 - decisive)
        return _Operand("BOOLEAN", self.op("Where", is_decided, decisive, otherwise))

    def case(self, conditions: Sequence[_Operand], results: Sequence[_Operand]) -> _Operand:
        """Take the result of the first true condition, or else the last result."""
        common, (*tensors, chosen) = self.in_common_type(results)
        for condition, tensor in zip(conditions[::-1], tensors[::-1], strict=True):
            chosen = self.op("Where", self.op("Equal", self.as_type(condition, "BOOLEAN"), 1.0), tensor, chosen)
        return _Operand(common, chosen)

    def extreme(self, comparison: str, first: _Operand, second: _Operand) -> _Operand:
        """Return the ``least`` or ``greatest`` of two operands, skipping a null."""
        conditions = [self.compare(comparison, [first, second]), self.operator("OPERATOR_IS_NULL", [second])]
        return self.case(conditions, [first, first, second])
