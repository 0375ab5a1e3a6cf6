"""What `Column` does with Arrow values, done with tensors: text, float64 or int64, each with its stand-in for null."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.columns import MISSING_INTEGER, Column
from dmlx.data.identity import codes_in, widen_floats
from dmlx.errors import DmlxError
from dmlx.export.graph import Graph, Tensor, text
from dmlx.export.signature import NULL_TEXT


class Values(NamedTuple):
    """A tensor of (rows,), which is spelled as `column` reads its values."""

    tensor: Tensor
    column: Column


def tensor_for(column: Column, values: dict[str, Values]) -> Tensor:
    tensor, spelled = values[column.name]
    if column.ranks is not None or (column.wide and column.levels is not None):
        raise DmlxError(f"Column {column.name!r} holds values that no ONNX type can tell apart. Cast it to text first.")
    if (spelled.holds, spelled.exact) != (column.holds, column.exact):
        raise DmlxError(f"The Pipeline's steps disagree on the type of column {column.name!r}. Fit it as a whole.")
    return tensor


def is_missing(graph: Graph, column: Column, values: Tensor) -> Tensor:
    if column.holds == "text":
        return graph.op("Equal", values, text(NULL_TEXT))
    return graph.op("Equal", values, MISSING_INTEGER) if column.is_integer else graph.op("IsNaN", values)


def numbers(graph: Graph, column: Column, values: Tensor) -> Tensor:
    """`Column.numbers`: float64 with NaN for missing, and times in seconds."""
    if not column.is_integer:
        return values
    floats = graph.op("Div", graph.cast(values), 1.0 if column.holds == "numbers" else 1e9 if column.exact else 1e6)
    return graph.op("Where", is_missing(graph, column, values), np.nan, floats)


def level_numbers(graph: Graph, column: Column, values: Tensor) -> Tensor:
    """One more than `Column.codes`, as int64: 0 for missing and unseen values."""
    assert column.levels is not None
    levels = column.levels.to_numpy(zero_copy_only=False)
    if column.holds == "text":
        if NULL_TEXT in levels:
            raise DmlxError(f"Column {column.name!r} has the category {NULL_TEXT}, which in ONNX stands for null.")
        keys = np.append(text(NULL_TEXT), levels)
        return graph.ml_op(
            "LabelEncoder", values, keys_strings=keys, values_int64s=np.arange(len(keys)), default_int64=0
        )
    keys = levels
    if column.by_identity and levels.dtype.kind == "f":
        # A level also matches its other spellings: the float64 of its float32, and that float32's shortest decimal.
        with np.errstate(over="ignore"):
            narrow = levels.astype(np.float32)
        keys = np.unique(np.concatenate([levels, narrow, widen_floats(pa.array(narrow))]))
    numbers = codes_in(pa.array(keys), column.levels).astype(np.int64) + 1
    place = count_below(graph, keys, values)
    is_key = graph.op("Equal", graph.op("Gather", np.append(keys, 0), place), values)
    return graph.op("Where", is_key, graph.op("Gather", np.append(numbers, 0), place), 0)


def count_below(graph: Graph, rising: np.ndarray, values: Tensor) -> Tensor:
    """How many of `rising` are less than each value, as int64: a binary search with its steps written out."""
    n_steps = max(1, len(rising).bit_length())
    padded = np.full(2**n_steps, np.inf if rising.dtype.kind == "f" else np.iinfo(np.int64).max)
    padded[: len(rising)] = rising
    found: Tensor | int = 0
    for step in 2 ** np.arange(n_steps)[::-1]:
        is_past = graph.op("Less", graph.op("Gather", padded[step - 1 :: 2 * step], found), values)
        found = graph.op("Add", graph.op("Mul", found, 2), graph.cast(is_past, np.int64))
    return Tensor(found)
