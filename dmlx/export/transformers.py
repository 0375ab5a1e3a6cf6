"""A Pipeline's transformers, as operators on its columns."""

from typing import Any

import numpy as np

from dmlx.data.columns import Column
from dmlx.errors import DmlxError
from dmlx.export.columns import Values, is_missing, level_numbers, numbers, tensor_for
from dmlx.export.graph import Graph, Tensor, text
from dmlx.models.preprocessing.base import Transformer
from dmlx.models.preprocessing.transformers import OneHotEncoder, SimpleImputer, StandardScaler


def transformed(graph: Graph, step: Transformer, values: dict[str, Values]) -> dict[str, Values]:
    """Each changed column gives way to what it becomes."""
    change: Any = {StandardScaler: _scaled, OneHotEncoder: _one_hot, SimpleImputer: _imputed}[type(step)]
    made = {}
    for number, column in enumerate(step._changed):
        names = [column.name + suffix for suffix in step._suffixes(column)]
        made[column.name] = dict(
            zip(names, change(graph, step, number, column, tensor_for(column, values)), strict=True)
        )
    given = list(values)
    available = values | {name: own for outputs in made.values() for name, own in outputs.items()}
    return {given[at] + suffix: available[given[at] + suffix] for at, suffix in step._layout(given)}


def _floats(tensor: Tensor) -> Values:
    return Values(tensor, Column(tensor, "numbers"))


def _scaled(graph: Graph, step: StandardScaler, number: int, column: Column, values: Tensor) -> list[Values]:
    centred = graph.op("Sub", numbers(graph, column, values), step.mean_[number] * step.with_mean)
    return [_floats(graph.op("Div", centred, step.scale_[number]))]


def _one_hot(graph: Graph, step: OneHotEncoder, number: int, column: Column, values: Tensor) -> list[Values]:
    if step.handle_unknown == "error":
        raise DmlxError("An ONNX graph cannot refuse a row, so OneHotEncoder needs handle_unknown='ignore'.")
    found = level_numbers(graph, column, values)
    return [_floats(graph.cast(graph.op("Equal", found, level + 1))) for level in step._kept_levels(column)]


def _imputed(graph: Graph, step: SimpleImputer, number: int, column: Column, values: Tensor) -> list[Values]:
    if column.wide:
        raise DmlxError(f"SimpleImputer fills the column {column.name!r}, whose values no ONNX tensor holds exactly.")
    fill: Any = step.fills_[number]
    constant = text(fill) if column.holds == "text" else np.int64(fill) if column.is_integer else np.float64(fill)
    is_gap = is_missing(graph, column, values)
    filled = Values(graph.op("Where", is_gap, constant, values), column)
    return [filled, _floats(graph.cast(is_gap))] if column.name in step.flagged_ else [filled]
