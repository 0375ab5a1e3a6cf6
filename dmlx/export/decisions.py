"""The operators that thresholds, calibration and prediction intervals add to their inner model's outputs."""

import numpy as np

from dmlx.decisions.calibration import CalibratedClassifierCV
from dmlx.decisions.conformal import ConformalRegressor
from dmlx.decisions.held_out_scores import LEAST_PROBABILITY
from dmlx.decisions.thresholds import ThresholdClassifier
from dmlx.export.graph import Graph, Tensor, count_below


def chosen_by_threshold(graph: Graph, model: ThresholdClassifier, scores: Tensor) -> Tensor:
    """Return each row's class as an int64 position, given the scores of both classes."""
    positive = model._positive
    responses = graph.take(scores, positive)
    if model._response_kind == "margin":
        responses = graph.op("Div", graph.op("Sub", responses, graph.take(scores, 1 - positive)), 2.0)
    elif model._response_kind == "log odds":
        responses = _log_odds(graph, responses)
    return graph.op("Where", graph.op("Less", responses, model.threshold_), 1 - positive, positive)


def calibrated(graph: Graph, model: CalibratedClassifierCV, scores: Tensor) -> Tensor:
    """Return the probabilities as (rows, classes), given the inner model's scores."""
    responses = graph.take(scores, model._codes)
    if model.response_ == "log odds":
        responses = _log_odds(graph, responses)
    elif model.response_ == "log probability":
        responses = graph.op("Log", graph.op("Max", responses, LEAST_PROBABILITY))
    if model.method_ == "temperature":
        return graph.op("Softmax", graph.op("Mul", responses, model.calibrators_[0]))
    if model.method_ == "sigmoid":
        slopes, intercepts = np.transpose(model.calibrators_)
        mapped = graph.op("Sigmoid", graph.op("Add", graph.op("Mul", responses, slopes), intercepts))
    else:
        knots = enumerate(model.calibrators_)
        mapped = graph.stack([_interpolated(graph, graph.take(responses, column), *pair) for column, pair in knots])
    n_classes = len(model.labels_)
    if n_classes == 2:
        return graph.op("Concat", graph.op("Sub", 1.0, mapped), mapped, axis=1)
    totals = graph.op("ReduceSum", mapped, [1])
    return graph.op("Where", graph.op("Greater", totals, 0.0), graph.op("Div", mapped, totals), 1 / n_classes)


def with_interval(graph: Graph, model: ConformalRegressor, predicted: Tensor, scales: Tensor | float) -> Tensor:
    """Return (rows, 3): the prediction, and the low and the high end of its interval."""
    half_widths = graph.op("Mul", scales, model.quantile_)
    low = graph.op("Max", graph.op("Sub", predicted, half_widths), graph.op("Min", predicted, model.lowest_))
    return graph.stack([predicted, low, graph.op("Add", predicted, half_widths)])


def _log_odds(graph: Graph, probabilities: Tensor) -> Tensor:
    clipped = graph.op("Min", graph.op("Max", probabilities, LEAST_PROBABILITY), 1 - LEAST_PROBABILITY)
    return graph.op("Log", graph.op("Div", clipped, graph.op("Sub", 1.0, clipped)))


def _interpolated(graph: Graph, values: Tensor, knots: np.ndarray, heights: np.ndarray) -> Tensor:
    """Return what `numpy.interp` does. Segment i ends at knot i, and the first and the last one are flat."""
    segment = count_below(graph, knots, values)
    slopes = np.pad(np.diff(heights) / np.diff(knots), 1)
    ends = graph.op("Gather", np.append(knots, knots[-1]), segment)
    rises = graph.op("Mul", graph.op("Gather", slopes, segment), graph.op("Sub", values, ends))
    return graph.op("Max", graph.op("Add", graph.op("Gather", np.append(heights, heights[-1]), segment), rises), 0.0)
