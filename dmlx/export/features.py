"""A model's generated features as ONNX operators. Each function here mirrors a generator's `values`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dmlx.data.columns import Column
from dmlx.errors import DmlxError
from dmlx.export.graph import Graph, Tensor, Values, count_below, numbers, tensor_for
from dmlx.models.features import calendar
from dmlx.models.features.estimator import GeneratingModel


def with_generated(graph: Graph, model: GeneratingModel, values: dict[str, Values]) -> dict[str, Values]:
    """Return the user's columns, and the features that `model` generates from them."""
    made = {}
    for generator in () if model._generated is None else model.generated_.generators:
        if type(generator) not in _CONVERTERS:
            raise DmlxError(
                f"ONNX cannot compute the {generator.description} of column {generator.sources[0].name!r}. "
                "Leave the column out, or fit the model with generate_features=False."
            )
        tensors = _CONVERTERS[type(generator)](graph, generator, values)
        for name, tensor in zip(generator.names, tensors, strict=True):
            made[name] = Values(tensor, Column(name, "numbers"))
    return values | made


def _calendar_parts(graph: Graph, generator: calendar.CalendarParts, values: dict[str, Values]) -> list[Tensor]:
    (column,) = generator.sources
    given = values[column.name].column  # whose unit may be finer
    seconds = graph.op("Floor", numbers(graph, given, tensor_for(given, values)))
    is_known = graph.op("Less", graph.op("Abs", seconds), calendar.MAX_SECONDS)
    offsets = graph.op("Gather", generator.offsets, count_below(graph, generator.changes - 0.5, seconds))
    local = graph.cast(graph.op("Where", is_known, graph.op("Add", seconds, offsets), 0.0), np.int64)
    time_of_day = graph.op("Mod", local, calendar.DAY)
    days = graph.op("Div", graph.op("Sub", local, time_of_day), calendar.DAY)
    tensors = []
    for part in generator.parts:
        if part == "hour":
            whole = graph.op("Div", time_of_day, calendar.HOUR)
        elif part == "weekday":
            whole = graph.op("Mod", graph.op("Add", days, calendar.THURSDAY), 7)
        else:
            whole = graph.op("Gather", calendar.by_day_of_cycle(part), graph.op("Mod", days, calendar.CYCLE_DAYS))
        tensors.append(graph.op("Where", is_known, graph.cast(whole), np.nan))
    return tensors


# Each returns a float64 tensor for each of the generator's features.
_CONVERTERS: dict[type, Callable[[Graph, Any, dict[str, Values]], list[Tensor]]] = {
    calendar.CalendarParts: _calendar_parts,
}
