"""The step behind `Table.map_batches`: a user's function of a batch of rows, with checks of what it returns."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx.data import output
from dmlx.data.schemas import check_unique, conform, plain_type
from dmlx.errors import DmlxError, ParameterError
from dmlx.rules import BOOLEAN, Rule, one_of

_PYTHON_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}
_WHERE = "the result of map_batches' function"


class PythonStep(NamedTuple):
    """A user's function, and what it has promised to return."""

    function: Callable[[Any], Any]
    schema: pa.Schema
    batch_format: str
    drops_rows: bool

    @classmethod
    def of(cls, function: Any, schema: Any, batch_format: str, drops_rows: bool) -> "PythonStep":
        """Return the step for the arguments of `Table.map_batches`, or refuse them."""
        Rule("a function", callable).check("function", function)
        one_of("pandas", "pyarrow").check("batch_format", batch_format)
        BOOLEAN.check("drops_rows", drops_rows)
        try:
            pairs = schema.items() if isinstance(schema, Mapping | pd.Series) else schema
            fields = list(map(_field, pairs))
        except (TypeError, ValueError, LookupError) as error:
            message = f'schema must be a pyarrow schema, or types by name such as {{"total": "float64"}}: {error}'
            raise ParameterError(message, "schema") from error
        if not fields:
            raise ParameterError("schema must have at least one column.", "schema")
        check_unique([field.name for field in fields], "schema")
        plain = pa.schema(field.with_type(plain_type(field.type)).with_nullable(True) for field in fields)
        return cls(function, plain, batch_format, drops_rows)

    def result(self, rows: pa.Table) -> pa.Table:
        """Return the function's result for one batch, with exactly the columns and types of `schema`."""
        if not rows.num_rows:
            return self.schema.empty_table()
        result = _as_arrow(self.function(output.to_pandas(rows) if self.batch_format == "pandas" else rows))
        check_unique(result.column_names, _WHERE)
        if differing := sorted(set(result.column_names) ^ set(self.schema.names)):
            side = "its schema" if differing[0] in self.schema.names else _WHERE
            raise DmlxError(f"Column {differing[0]!r} is only in {side}. The two must have the same columns.")
        if result.num_rows > rows.num_rows or (result.num_rows < rows.num_rows and not self.drops_rows):
            advice = "It cannot add rows." if result.num_rows > rows.num_rows else "To allow that, set drops_rows=True."
            raise DmlxError(f"map_batches' function returned {result.num_rows:,} rows for {rows.num_rows:,}. {advice}")
        return conform(result, self.schema, _WHERE)


def mapped_columns(rows: pa.Table, first_row: int, step: PythonStep) -> list[Any]:
    """Return the step's columns, padded with nulls to the batch's length, and last a mask of the rows that it made."""
    try:
        result = step.result(rows)
    except Exception as error:
        error.add_note(f"This happened in map_batches, in rows {first_row:,} to {first_row + rows.num_rows - 1:,}.")
        raise
    n_dropped = rows.num_rows - result.num_rows
    columns = [
        pa.chunked_array([*column.chunks, pa.nulls(n_dropped, column.type)]) if n_dropped else column
        for column in result.columns
    ]
    return [*columns, np.arange(rows.num_rows) < result.num_rows]


def is_made(rows: pa.Table) -> np.ndarray:
    """Return the mask from `mapped_columns`."""
    return rows.column(0).to_numpy()


def _field(entry: Any) -> pa.Field:
    if isinstance(entry, str):
        raise TypeError(f"{entry!r} has no type")
    return entry if isinstance(entry, pa.Field) else pa.field(entry[0], _type(entry[1]))


def _type(kind: Any) -> pa.DataType:
    if isinstance(kind, pa.DataType):
        return kind
    if kind in _PYTHON_TYPES:
        return _PYTHON_TYPES[kind]
    if isinstance(kind, str):
        with suppress(ValueError):  # it may be pandas' name
            return pa.type_for_alias(kind)
    converted = pa.array(pd.Series([], dtype=kind)).type
    if pa.types.is_null(plain_type(converted)):
        raise TypeError(f"{kind} does not say what its values are")
    return converted


def _as_arrow(result: Any) -> pa.Table:
    if not isinstance(result, pd.DataFrame | pa.Table | pa.RecordBatch | Mapping):
        kind = type(result).__name__
        raise DmlxError(f"map_batches' function must return a DataFrame, an Arrow table or a dict, not a {kind}.")
    try:
        if isinstance(result, pd.DataFrame):
            return pa.Table.from_pandas(result, preserve_index=False, nthreads=1)
        return pa.table(result)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise DmlxError(f"Cannot read {_WHERE} as a table: {error}") from error
