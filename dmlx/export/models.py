"""A model's whole graph: its inputs, any transformers, its scores, and from those its outputs."""

import json
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
import pyarrow as pa

from dmlx.data.columns import Column
from dmlx.data.identity import label_texts
from dmlx.decisions.base import Wrapper
from dmlx.decisions.calibration import CalibratedClassifierCV
from dmlx.decisions.conformal import ConformalRegressor
from dmlx.decisions.thresholds import ThresholdClassifier
from dmlx.errors import DmlxError
from dmlx.export.decisions import calibrated, chosen_by_threshold, with_interval
from dmlx.export.derive import derived
from dmlx.export.features import level_keys, with_generated
from dmlx.export.graph import Graph, Tensor, Values, is_missing, level_numbers, numbers, tensor_for, text
from dmlx.export.signature import inputs_of, steps_of
from dmlx.export.trees import summed_trees
from dmlx.models.base import Classifier, Estimator
from dmlx.models.linear.estimator import LinearModel
from dmlx.models.pipeline import Chain
from dmlx.models.preprocessing.base import Transformer
from dmlx.models.preprocessing.derive import Derive
from dmlx.models.preprocessing.target_encoder import TargetEncoder
from dmlx.models.preprocessing.transformers import OneHotEncoder, SimpleImputer, StandardScaler
from dmlx.models.transformed_target import TransformedTargetRegressor
from dmlx.models.trees.estimator import TreeModel


def convert(model: Any) -> onnx.ModelProto:
    """Return the ONNX graph of a model that `exportable` has accepted."""
    graph = Graph(type(steps_of(model)[-1]).__name__)
    outputs = _outputs(graph, model, _raw_columns(graph, model))
    if isinstance(model, Classifier):
        _classify(graph, model.final if isinstance(model, Chain) else model, outputs)
    else:
        for position, (name, _) in enumerate(model._output_fields()):
            graph.output(name, graph.take(outputs, position), np.float64, None, "float64")
    return graph.model


def _outputs(graph: Graph, model: Any, values: dict[str, Values]) -> Tensor:
    """Return float64 (rows, outputs): a classifier's score for each class, or a prediction and any interval."""
    if isinstance(model, Chain):
        for _, step in model.steps_[:-1]:
            values = _named_for(step, values)
            values = derived(graph, step, values) if isinstance(step, Derive) else _transformed(graph, step, values)
        return _outputs(graph, model.final, values)
    values = _named_for(model, values)
    if isinstance(model, TransformedTargetRegressor):
        return _inverted(graph, model.inverse_name, _outputs(graph, model.regressor_, values))
    if isinstance(model, Wrapper):
        return _wrapped(graph, model, _outputs(graph, model.estimator_, values), values)
    scores = _scores(graph, model, with_generated(graph, model, values))
    if (position := model._offset_position) is not None:
        offset = model.columns_[position]
        scores = graph.op("Add", scores, graph.stack([numbers(graph, offset, tensor_for(offset, values))]))
    if not isinstance(model, Classifier):
        return graph.op("Exp", scores) if model._has_log_link else scores
    if isinstance(model, TreeModel):
        return scores
    is_binary = len(model.labels_) == 2
    scores = graph.op("Concat", graph.op("Neg", scores), scores, axis=1) if is_binary else scores
    return graph.op("Sigmoid" if is_binary else "Softmax", scores) if model.has_probabilities else scores


def _named_for(step: Estimator, values: dict[str, Values]) -> dict[str, Values]:
    """Return `values` under the step's names, if it takes its columns by position."""
    return values if step.has_names_ else dict(zip(step.input_columns, values.values(), strict=True))


def _inverted(graph: Graph, name: str | None, amounts: Tensor) -> Tensor:
    if name is None:
        return amounts
    amounts = graph.op("Mul", amounts, amounts) if name == "square" else graph.op("Exp", amounts)
    return graph.op("Sub", amounts, 1.0) if name == "expm1" else amounts


def _wrapped(graph: Graph, model: Wrapper, inner: Tensor, values: dict[str, Values]) -> Tensor:
    """Return a wrapper's outputs, given those of its inner model. A threshold changes none."""
    if not isinstance(model, ConformalRegressor):
        return calibrated(graph, model, inner) if isinstance(model, CalibratedClassifierCV) else inner
    predicted = graph.take(inner, 0)
    if model.scale_model_ is None:
        return with_interval(graph, model, predicted, 1.0)
    scales = _outputs(graph, model.scale_model_, values | {model.prediction_name_: _floats(predicted)})
    return with_interval(graph, model, predicted, graph.take(scales, 0))


def _raw_columns(graph: Graph, model: Estimator) -> dict[str, Values]:
    inputs = inputs_of(model)
    values = {}
    for entry in inputs:
        graph.input(entry.name, entry.dtype, len(entry.columns) if entry.is_matrix else None, entry.description)
    for entry in inputs:
        for position, column in enumerate(entry.columns):
            values[column.name] = Values(graph.take(entry.name, position) if entry.is_matrix else entry.name, column)
    return {name: values[name] for name in model.input_columns}


def _scores(graph: Graph, model: Any, values: dict[str, Values]) -> Tensor:
    """Return float64 (rows, scores). For a tree or forest these are already its predictions or probabilities."""
    if isinstance(model, LinearModel):
        return _linear_scores(graph, model, values)
    if isinstance(model, TreeModel):
        sums = summed_trees(graph, model, values, getattr(model, "_votes_hard", False))
        return graph.op("Div", sums, float(len(model.trees_)))
    return graph.op("Add", summed_trees(graph, model, values), model.baseline_)


def _linear_scores(graph: Graph, model: LinearModel, values: dict[str, Values]) -> Tensor:
    """Return the linear scores. A missing number counts as its column's centre, and an unseen level as typical."""
    encoding = model.encoding_
    parts = []
    dense, *by_level, typical = np.split(encoding.with_typical_effects(model.weights_)[:, 1:].T, encoding.first_terms)
    if encoding.ordered:
        raw = graph.stack([numbers(graph, column, tensor_for(column, values)) for column in encoding.ordered])
        terms = graph.op("Mul", graph.op("Sub", raw, encoding.centres), 1 / encoding.scales)
        parts.append(graph.op("MatMul", graph.op("Where", graph.op("IsNaN", raw), 0.0, terms), dense))
    for position, (column, weights) in enumerate(zip(encoding.categorical, by_level, strict=True)):
        tensor = tensor_for(column, values)
        levels = level_numbers(graph, column, tensor)
        effects = np.pad(weights, ((1, 1), (0, 0)))  # of an unseen level, of each level, and of a missing one
        if encoding.missing_shares is not None:  # in a model of format 1, an unseen level adds nothing
            effects[0] = typical[position]
            if encoding.missing_shares[position]:
                levels = graph.op("Where", is_missing(graph, column, tensor), len(effects) - 1, levels)
        parts.append(graph.op("Gather", effects, levels))
    return graph.op("Add", reduce(partial(graph.op, "Add"), parts), model.weights_[:, 0])


def _classify(graph: Graph, model: Classifier, scores: Tensor) -> None:
    """Add a classifier's outputs: the class, and the probabilities or scores."""
    labels = model.labels_
    if not (pa.types.is_integer(labels.type) or labels.type in (pa.bool_(), pa.float32(), pa.float64())):
        labels = pa.array(label_texts(labels))
    classes = labels.to_numpy(zero_copy_only=False)
    if isinstance(model, ThresholdClassifier):
        chosen = chosen_by_threshold(graph, model, scores)
    elif len(labels) == 2 and hasattr(model, "threshold"):
        chosen = graph.cast(graph.op("Greater", graph.take(scores, 1), float(model.threshold)), np.int64)
    else:
        chosen = graph.op("ArgMax", scores, axis=1, keepdims=0)
    graph.output("prediction", graph.op("Gather", classes, chosen), classes.dtype, None, "the class")
    name = "probabilities" if model.has_probabilities else "scores"
    graph.output(name, scores, np.float64, len(classes), "float64, a column for each class")
    graph.model.metadata_props.add(key="classes", value=json.dumps(labels.to_pylist(), ensure_ascii=False))


def _transformed(graph: Graph, step: Transformer, values: dict[str, Values]) -> dict[str, Values]:
    """Return the columns after a transformer, in which each changed column is replaced by its outputs."""
    changes = {StandardScaler: _scaled, OneHotEncoder: _one_hot, SimpleImputer: _imputed, TargetEncoder: _encoded}
    change: Any = changes[type(step)]
    made = {}
    for number, column in enumerate(step._changed):
        names = [column.name + suffix for suffix in step._suffixes(column)]
        outputs = change(graph, step, number, column, tensor_for(column, values))
        made[column.name] = dict(zip(names, outputs, strict=True))
    given = list(values)
    available = values | {name: output for outputs in made.values() for name, output in outputs.items()}
    return {given[position] + suffix: available[given[position] + suffix] for position, suffix in step._layout(given)}


def _floats(tensor: Tensor) -> Values:
    return Values(tensor, Column(tensor, "numbers"))


def _scaled(graph: Graph, step: StandardScaler, number: int, column: Column, values: Tensor) -> list[Values]:
    centred = graph.op("Sub", numbers(graph, column, values), step.mean_[number] * step.with_mean)
    return [_floats(graph.op("Div", centred, step.scale_[number]))]


def _one_hot(graph: Graph, step: OneHotEncoder, number: int, column: Column, values: Tensor) -> list[Values]:
    if step.handle_unknown == "error":
        raise DmlxError("An ONNX graph cannot refuse a row, so OneHotEncoder needs handle_unknown='ignore'.")
    levels = level_numbers(graph, column, values)
    return [_floats(graph.cast(graph.op("Equal", levels, level + 1))) for level in step._kept_levels(column)]


def _encoded(graph: Graph, step: TargetEncoder, number: int, column: Column, values: Tensor) -> list[Values]:
    keys = level_keys(graph, column, values)  # that of an unseen level is -1, which takes the last entry
    return [_floats(graph.op("Gather", encodings, keys)) for encodings in step.tables_[number].T]


def _imputed(graph: Graph, step: SimpleImputer, number: int, column: Column, values: Tensor) -> list[Values]:
    if column.wide:
        raise DmlxError(f"SimpleImputer fills the column {column.name!r}, whose values no ONNX tensor holds exactly.")
    fill: Any = step.fills_[number]
    constant = text(fill) if column.holds == "text" else np.int64(fill) if column.is_integer else np.float64(fill)
    is_null = is_missing(graph, column, values)
    filled = Values(graph.op("Where", is_null, constant, values), column)
    return [filled, _floats(graph.cast(is_null))] if column.name in step.flagged_ else [filled]
