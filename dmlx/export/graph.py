"""The building blocks of an ONNX graph.

`Graph` adds one operator at a time. The functions below it do with tensors what `Column` does with Arrow values. A
column's tensor is text, float64 or int64, and each of those types has a stand-in for null.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import pyarrow as pa
from numpy.typing import DTypeLike
from onnx import AttributeProto, helper, numpy_helper

import dmlx
from dmlx.data.columns import MISSING_INTEGER, Column
from dmlx.data.identity import codes_in, widen_floats
from dmlx.errors import DmlxError
from dmlx.export.signature import NULL_TEXT

Tensor = str  # its name

_ML = "ai.onnx.ml"
_OPSETS = {"": 19, _ML: 3}
_IR_VERSION = 9
_LIST_TYPES = {"i": AttributeProto.INTS, "f": AttributeProto.FLOATS, "O": AttributeProto.STRINGS}


class Graph:
    """An ONNX model under construction. Declare the inputs first, since a name that is taken gets a suffix."""

    def __init__(self, name: str) -> None:
        opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
        self.model = onnx.ModelProto(
            ir_version=_IR_VERSION, opset_import=opsets, producer_name="dmlx", producer_version=dmlx.__version__
        )
        self._graph = self.model.graph
        self._names: set[str] = set()
        self._graph.name = name

    def input(self, name: str, dtype: DTypeLike, width: int | None, description: str) -> Tensor:
        name = self._unused(name)
        self._graph.input.append(_declaration(name, dtype, width, description))
        return name

    def output(self, name: str, values: Tensor, dtype: DTypeLike, width: int | None, description: str) -> None:
        name = self._unused(name)
        self._graph.node.add(op_type="Identity", input=[values], output=[name])
        self._graph.output.append(_declaration(name, dtype, width, description))

    def op(self, kind: str, *operands: Any, **attributes: Any) -> Tensor:
        """Add an operator and return its output. Operands that are not tensors become float64 or int64 constants."""
        inputs = [operand if isinstance(operand, Tensor) else self._constant(operand) for operand in operands]
        node = self._graph.node.add(op_type=kind, input=inputs, output=[self._unused(f"{kind}_{len(self._names)}")])
        node.attribute.extend(_attribute(name, value) for name, value in attributes.items())
        return node.output[0]

    def ml_op(self, kind: str, *operands: Any, **attributes: Any) -> Tensor:
        """Add an operator from ONNX's domain for classical machine learning."""
        result = self.op(kind, *operands, **attributes)
        self._graph.node[-1].domain = _ML
        return result

    def cast(self, values: Tensor, dtype: DTypeLike = np.float64) -> Tensor:
        return self.op("Cast", values, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def stack(self, columns: Sequence[Tensor]) -> Tensor:
        """Return a tensor of (rows, columns), from tensors of (rows,)."""
        return self.op("Concat", *(self.op("Unsqueeze", column, [1]) for column in columns), axis=1)

    def take(self, matrix: Tensor, columns: Any) -> Tensor:
        """Return ``matrix[:, columns]``."""
        return self.op("Gather", matrix, columns, axis=1)

    def _constant(self, value: Any) -> Tensor:
        name = self._unused(f"constant_{len(self._names)}")
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _unused(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def text(value: str) -> np.ndarray:
    """Return a text constant. A plain string would be taken for the name of a tensor."""
    return np.array(value, object)


def _declaration(name: str, dtype: DTypeLike, width: int | None, description: str) -> onnx.ValueInfoProto:
    shape: list[str | int] = ["rows"] if width is None else ["rows", width]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape, description)


def _attribute(name: str, value: Any) -> AttributeProto:
    """Return an attribute. ONNX makes a list of floats float32, so float64 needs a name ending in ``_as_tensor``."""
    if name.endswith("_as_tensor"):
        return helper.make_attribute(name, numpy_helper.from_array(value))
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, value.tolist(), attr_type=_LIST_TYPES[value.dtype.kind])
    return helper.make_attribute(name, value)


class Values(NamedTuple):
    """A tensor of (rows,), and the column that says what its values mean."""

    tensor: Tensor
    column: Column


def tensor_for(column: Column, values: dict[str, Values]) -> Tensor:
    """Return the tensor of `column`, or raise if no tensor can stand for it."""
    tensor, given = values[column.name]
    if column.ranks is not None or (column.wide and column.levels is not None):
        raise DmlxError(f"Column {column.name!r} holds values that no ONNX type can tell apart. Cast it to text first.")
    if (given.holds, given.exact) != (column.holds, column.exact):
        raise DmlxError(f"The Pipeline's steps disagree on the type of column {column.name!r}. Fit it as a whole.")
    return tensor


def is_missing(graph: Graph, column: Column, values: Tensor) -> Tensor:
    if column.holds == "text":
        return graph.op("Equal", values, text(NULL_TEXT))
    return graph.op("Equal", values, MISSING_INTEGER) if column.is_integer else graph.op("IsNaN", values)


def numbers(graph: Graph, column: Column, values: Tensor) -> Tensor:
    """Return what `Column.numbers` does: float64 with NaN for missing, and times in seconds."""
    if not column.is_integer:
        return values
    ticks_per_second = 1e9 if column.exact else 1e6
    floats = graph.op("Div", graph.cast(values), 1.0 if column.holds == "numbers" else ticks_per_second)
    return graph.op("Where", is_missing(graph, column, values), np.nan, floats)


def level_numbers(graph: Graph, column: Column, values: Tensor) -> Tensor:
    """Return one more than `Column.codes`, as int64, so that missing and unseen values are 0."""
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


def count_below(graph: Graph, edges: np.ndarray, values: Tensor) -> Tensor:
    """Return how many of the sorted `edges` are less than each value, as int64, by an unrolled binary search."""
    n_steps = max(1, len(edges).bit_length())
    padded = np.full(2**n_steps, np.inf if edges.dtype.kind == "f" else np.iinfo(np.int64).max)
    padded[: len(edges)] = edges
    count: Tensor | int = 0
    for step in 2 ** np.arange(n_steps)[::-1]:
        is_past = graph.op("Less", graph.op("Gather", padded[step - 1 :: 2 * step], count), values)
        count = graph.op("Add", graph.op("Mul", count, 2), graph.cast(is_past, np.int64))
    return Tensor(count)
