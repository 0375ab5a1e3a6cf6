"""The parser of aggregate expressions, such as ``sum(price * units) / count(*)``.

An expression is taken apart into three layers. The *inputs* are the arguments, filters and sort keys of its aggregate
functions. The *calls* apply those functions to inputs. The *output* computes the column from the calls' results. Inputs
and outputs are ordinary row expressions, which `dmlx.data.expressions` checks and guards. The SQL of a call is written
here from a known function's name and generated column names, so no other text of the user's reaches DuckDB.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import duckdb
import pyarrow as pa

from dmlx.data import expressions, sql_syntax
from dmlx.data.expressions import Expression
from dmlx.data.schemas import nan_to_null
from dmlx.data.sql_syntax import SyntaxTree, quoted, sql_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError

_ALIASES = {
    "arbitrary": "first",
    "mean": "avg",
    "countif": "count_if",
    "variance": "var_samp",
    "stddev": "stddev_samp",
    "argmin": "arg_min",
    "min_by": "arg_min",
    "argmax": "arg_max",
    "max_by": "arg_max",
    "array_agg": "list",
    "group_concat": "string_agg",
    "listagg": "string_agg",
    "quantile": "quantile_disc",
    "count_star": "count",
}
_AGGREGATE_MACROS = {"geomean", "geometric_mean", "wavg", "weighted_avg"}
_REFUSED = {"reservoir_quantile", "combine_aggr"}  # the first is random, and the second reads raw states
_TAKE_NUMBERS = {"avg", "var_samp", "var_pop", "stddev_samp", "stddev_pop"}  # and here booleans too, as 0 and 1
_GIVE_AN_INPUT = {"min", "max", "first", "last", "any_value", "arg_min", "arg_max", "mode"}


@dataclass(frozen=True)
class Call:
    """One call of an aggregate function. It refers to inputs by their generated names."""

    function: str
    arguments: tuple[str, ...]  # each is an input, or the SQL of a constant
    condition: str | None = None  # the input that its FILTER tests
    is_distinct: bool = False
    order: tuple[str, ...] = ()  # the terms of its ORDER BY

    @property
    def sql(self) -> str:
        """The call as SQL."""
        distinct = "DISTINCT " if self.is_distinct else ""
        order = f" ORDER BY {', '.join(self.order)}" if self.order else ""
        condition = f" FILTER (WHERE {self.condition})" if self.condition else ""
        return f'"{self.function}"({distinct}{", ".join(self.arguments)}{order}){condition}'


@dataclass(frozen=True)
class _RowValue:
    """A column as it is, or an expression."""

    field: pa.Field
    expression: Expression | None

    @property
    def columns(self) -> Sequence[str]:
        return [self.field.name] if self.expression is None else self.expression.columns

    def __call__(self, rows: pa.Table) -> pa.ChunkedArray:
        if self.expression is None:
            return nan_to_null(rows[self.field.name].cast(self.field.type))
        return self.expression(rows.select(self.columns) if self.columns else pa.table({"none": pa.nulls(len(rows))}))


class Aggregates:
    """Checked aggregate expressions over the columns `schema`, by the names of their outputs.

    Outside its aggregate functions, an expression may read the columns `outer`. The result of call i is named
    ``f"{prefix}{i}"``, and no other column may start with `prefix`.

    Attributes
    ----------
    calls : dict of Call to pyarrow.Field
        Each distinct call, and the column of its results.
    texts : dict of Call to str
        The first of the user's expressions that has each call.
    """

    def __init__(self, texts: Mapping[str, Any], schema: pa.Schema, outer: pa.Schema, prefix: str) -> None:
        self.calls: dict[Call, pa.Field] = {}
        self.texts: dict[Call, str] = {}
        self._inputs: dict[str, _RowValue] = {}
        self._outputs: dict[str, _RowValue] = {}
        self._prefix = prefix
        for name, text in texts.items():
            try:
                self._outputs[name] = self._parse_output(text, schema, outer)
            except DmlxError as error:
                raise ParameterError(f"In the aggregate {name!r}: {error}", name) from error

    @property
    def columns(self) -> list[str]:
        """The columns that the inputs read."""
        return list(dict.fromkeys(name for entry in self._inputs.values() for name in entry.columns))

    @property
    def outer_columns(self) -> list[str]:
        """The columns that are read outside the aggregate functions."""
        names = (name for entry in self._outputs.values() for name in entry.columns)
        return [name for name in dict.fromkeys(names) if not name.startswith(self._prefix)]

    @property
    def input_schema(self) -> pa.Schema:
        """The generated names and the types of the inputs."""
        return pa.schema(entry.field.with_name(name) for name, entry in self._inputs.items())

    def inputs_of(self, rows: pa.Table) -> dict[str, pa.ChunkedArray]:
        """Compute the inputs from rows that have `columns`."""
        return {name: entry(rows) for name, entry in self._inputs.items()}

    def with_outputs(self, table: Table, result_suffix: str = "", output_suffix: str = "") -> Table:
        """Return `table`, which has the calls' results, with the outputs. The suffixes end the names of each."""
        for name, output in self._outputs.items():
            needs = [column + result_suffix * column.startswith(self._prefix) for column in output.columns]
            table = table.derive([output.field.with_name(name + output_suffix)], _output_column, needs, output)
        return table

    def _parse_output(self, text: Any, schema: pa.Schema, outer: pa.Schema) -> _RowValue:
        if not isinstance(text, str):
            raise DmlxError(f'An aggregate must be SQL text, such as "sum(price)", not {text!r}.')
        with sql_syntax.deep_recursion(text):
            tree = sql_syntax.syntax_tree(text)
            if not self._replace_calls(tree, text, schema):
                raise DmlxError(f"The expression {quoted(text)} has no aggregate function, such as sum() or last().")
            known = {name.lower() for name in outer.names}
            for name in sql_syntax.column_names(tree):
                if name.lower() not in known and name in schema.names:
                    raise DmlxError(
                        f"The expression {quoted(text)} uses the column {name!r} outside an aggregate function."
                    )
            return _parse_input(tree, pa.schema([*outer, *self.calls.values()]))

    def _replace_calls(self, node: SyntaxTree, text: str, schema: pa.Schema) -> int:
        """Replace each call in `node` by the column of its results, and return their number."""
        name = sql_syntax.function_name(node)
        if name not in sql_syntax.catalogue().aggregates and name not in _AGGREGATE_MACROS:
            return sum(self._replace_calls(child, text, schema) for child in sql_syntax.children(node))
        if name in _REFUSED or node["export_state"] or any(argument["name"] for argument in node["arguments"]):
            raise DmlxError(f"The expression {quoted(text)} uses {name}() in a way that is not supported.")
        call = self._parse_call(node, _ALIASES.get(name, name), schema)
        if call not in self.calls:
            self.calls[call] = self._result_field(call, text).with_name(f"{self._prefix}{len(self.calls)}")
            self.texts[call] = text
        node.clear()
        node.update(sql_syntax.syntax_tree(f'"{self.calls[call].name}"'))
        return 1

    def _parse_call(self, node: SyntaxTree, function: str, schema: pa.Schema) -> Call:
        arguments = []
        for position, argument in enumerate(sql_syntax.arguments(node)):
            if position and not sql_syntax.column_names(argument):  # DuckDB needs a quantile's fraction as a constant
                arguments.append(expressions.parse(sql_of(argument), schema).guarded_text)
            else:
                arguments.append(self._input_name(argument, schema))
        if function in _TAKE_NUMBERS and arguments and self._inputs[arguments[0]].field.type == pa.bool_():
            as_number = sql_syntax.syntax_tree(f"CAST(({sql_of(sql_syntax.arguments(node)[0])}) AS BIGINT)")
            arguments[0] = self._input_name(as_number, schema)
        order = []
        for term in node["order_bys"]["orders"]:
            direction = " DESC" if term["type"] == "DESCENDING" else ""
            nulls = " NULLS FIRST" if "FIRST" in term["null_order"] else ""
            order.append(self._input_name(term["expression"], schema) + direction + nulls)
        condition = node["filter"] and self._input_name(node["filter"], schema)
        if condition and not pa.types.is_boolean(kind := self._inputs[condition].field.type):
            raise DmlxError(f"The filter {quoted(sql_of(node['filter']))} gives {kind}, not true or false.")
        return Call(function, tuple(arguments), condition, node["distinct"], tuple(order))

    def _input_name(self, tree: SyntaxTree, schema: pa.Schema) -> str:
        entry = _parse_input(tree, schema)
        name = next((name for name, other in self._inputs.items() if other == entry), f"input{len(self._inputs)}")
        self._inputs[name] = entry
        return name

    def _result_field(self, call: Call, text: str) -> pa.Field:
        inputs = self.input_schema
        no_rows = expressions.to_duckdb(inputs.append(pa.field("none", pa.null())).empty_table())
        try:
            relation = sql_syntax.connection().from_arrow(no_rows).aggregate(call.sql)
            is_whole = str(relation.types[0]) == "HUGEINT"
            stored = relation.limit(0).to_arrow_table().schema.types[0]
        except duckdb.Error as error:
            raise DmlxError(f"The expression {quoted(text)} failed: {str(error).splitlines()[0]}") from error
        if call.function in _GIVE_AN_INPUT and len(call.arguments) == 1 + call.function.startswith("arg_"):
            return inputs.field(call.arguments[0])
        return pa.field("", pa.int64() if is_whole else expressions.result_type(stored, pa.schema([])))


def _parse_input(tree: SyntaxTree, schema: pa.Schema) -> _RowValue:
    text = sql_of(tree)
    [column, *_] = [*expressions.columns_read(text, schema.names), None]
    if expressions.is_bare_column(text):
        field = schema.field(column)
        return _RowValue(field.with_type(pa.float64()) if pa.types.is_null(field.type) else field, None)
    expression = expressions.parse(text, schema)
    if pa.types.is_null(expression.type):
        expression = replace(expression, type=pa.float64())
    return _RowValue(pa.field("", expression.type), expression)


def _output_column(rows: pa.Table, output: _RowValue) -> list[pa.ChunkedArray]:
    return [output(rows.rename_columns(list(output.columns)))]


def unused_prefix(names: Iterable[str]) -> str:
    """Return a start for the names of temporary columns, which none of `names` has."""
    n_marks = max((len(name) - len(name.lstrip("#")) for name in names), default=0)
    return "#" * (n_marks + 1)
