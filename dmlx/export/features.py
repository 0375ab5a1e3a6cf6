"""A model's generated features as ONNX operators. Each function here mirrors a generator's `values`."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from dmlx.data.columns import Column
from dmlx.errors import DmlxError
from dmlx.export.graph import Graph, Tensor, Values, count_below, is_missing, level_numbers, numbers, tensor_for
from dmlx.models.features import calendar
from dmlx.models.features.estimator import GeneratingModel
from dmlx.models.features.fold_sums import KEY_MODULUS, NO_KEY, radix_of
from dmlx.models.features.target_statistics import CategoryStatistics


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


def level_keys(graph: Graph, column: Column, values: Tensor) -> Tensor:
    """Return what `keys_of` does for one column."""
    levels = level_numbers(graph, column, values)
    is_known = graph.op("Or", graph.op("Greater", levels, 0), is_missing(graph, column, values))
    return graph.op("Where", is_known, levels, NO_KEY)


def _category_statistics(graph: Graph, generator: CategoryStatistics, values: dict[str, Values]) -> list[Tensor]:
    single_keys = [level_keys(graph, column, tensor_for(column, values)) for column in generator.sources]
    tensors = []
    for members, (start, stop) in zip(generator.combinations, pairwise(generator.starts), strict=True):
        key = single_keys[members[0]]
        for member in members[1:]:
            combined = graph.op("Add", graph.op("Mul", key, radix_of(generator.sources[member])), single_keys[member])
            is_unseen = graph.op("Less", graph.op("Min", key, single_keys[member]), 0)
            key = graph.op("Where", is_unseen, NO_KEY, graph.op("Mod", combined, KEY_MODULUS))
        keys = generator.keys[start:stop]
        place = count_below(graph, keys, key)
        level = graph.op(
            "Where", graph.op("Equal", graph.op("Gather", np.append(keys, 0), place), key), place, len(keys)
        )
        found = graph.cast(graph.op("Gather", np.pad(generator.statistics[start:stop], ((0, 1), (0, 0))), level))
        tensors += [graph.take(found, entry) for entry in range(generator.statistics.shape[1])]
    return tensors


# Each returns a float64 tensor for each of the generator's features.
_CONVERTERS: dict[type, Callable[[Graph, Any, dict[str, Values]], list[Tensor]]] = {
    calendar.CalendarParts: _calendar_parts,
    CategoryStatistics: _category_statistics,
}
