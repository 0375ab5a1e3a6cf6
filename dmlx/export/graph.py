"""Writing an ONNX graph one operator at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import AttributeProto, helper, numpy_helper

import dmlx

Tensor = str  # its name

_ML = "ai.onnx.ml"
_OPSETS, _IR_VERSION = {"": 19, _ML: 3}, 9
_LIST_TYPES = {"i": AttributeProto.INTS, "f": AttributeProto.FLOATS, "O": AttributeProto.STRINGS}


class Graph:
    """Declare the inputs first: they keep their names, and everything else gives way."""

    def __init__(self, name: str) -> None:
        opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
        self.model = onnx.ModelProto(
            ir_version=_IR_VERSION, opset_import=opsets, producer_name="dmlx", producer_version=dmlx.__version__
        )
        self._graph, self._names = self.model.graph, set[str]()
        self._graph.name = name

    def input(self, name: str, dtype: DTypeLike, width: int | None, description: str) -> Tensor:
        self._graph.input.append(_declaration(name := self._unused(name), dtype, width, description))
        return name

    def output(self, name: str, values: Tensor, dtype: DTypeLike, width: int | None, description: str) -> None:
        self._graph.node.add(op_type="Identity", input=[values], output=[name := self._unused(name)])
        self._graph.output.append(_declaration(name, dtype, width, description))

    def op(self, kind: str, *operands: Any, **attributes: Any) -> Tensor:
        """An operand that is no `Tensor` is a constant: a Python float is float64, and an int is int64."""
        inputs = [operand if isinstance(operand, Tensor) else self._constant(operand) for operand in operands]
        node = self._graph.node.add(op_type=kind, input=inputs, output=[self._unused(f"{kind}_{len(self._names)}")])
        node.attribute.extend(_attribute(name, value) for name, value in attributes.items())
        return node.output[0]

    def ml_op(self, kind: str, *operands: Any, **attributes: Any) -> Tensor:
        """An operator of the domain for classical machine learning."""
        result = self.op(kind, *operands, **attributes)
        self._graph.node[-1].domain = _ML
        return result

    def cast(self, values: Tensor, dtype: DTypeLike = np.float64) -> Tensor:
        return self.op("Cast", values, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def stack(self, columns: Sequence[Tensor]) -> Tensor:
        """(rows, columns), from tensors of (rows,)."""
        return self.op("Concat", *(self.op("Unsqueeze", column, [1]) for column in columns), axis=1)

    def take(self, matrix: Tensor, columns: Any) -> Tensor:
        """``matrix[:, columns]``"""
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
    """A text constant, as opposed to the name of a tensor."""
    return np.array(value, object)


def _declaration(name: str, dtype: DTypeLike, width: int | None, description: str) -> onnx.ValueInfoProto:
    shape: list[str | int] = ["rows"] if width is None else ["rows", width]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape, description)


def _attribute(name: str, value: Any) -> AttributeProto:
    """A list of floats is float32. To keep float64, an operator has attributes whose names end in ``_as_tensor``."""
    if name.endswith("_as_tensor"):
        return helper.make_attribute(name, numpy_helper.from_array(value))
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, value.tolist(), attr_type=_LIST_TYPES[value.dtype.kind])
    return helper.make_attribute(name, value)
