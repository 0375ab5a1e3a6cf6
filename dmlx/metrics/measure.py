"""Several metrics from one pass over blocks of predictions.

Each block gives the summaries that the metrics need, such as a confusion matrix, and a reduction merges them. Only the
scores and small charts reach the driver. If there are too many scores for one task to rank, areas and curves take a
distributed sort for each class: see `threshold_curves`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data import identity
from dmlx.data.columns import holds
from dmlx.data.profile import profile
from dmlx.data.table import Table
from dmlx.engine.reduction import Subtree, combine_partition, finish
from dmlx.engine.sort import range_bounds, sample_positions
from dmlx.errors import DmlxError, unknown
from dmlx.metrics import threshold_curves
from dmlx.metrics.catalogue import (
    INTERVAL_METRICS,
    METRICS,
    Classes,
    Scored,
    counts_of_class,
    is_metric,
    metric_named,
    summary_named,
)
from dmlx.metrics.confusion import Outcomes
from dmlx.metrics.custom import MetricFunction
from dmlx.metrics.regression import Residuals

CURVE_POINTS = 400
_MIN_BLOCKS_PER_THREAD = 3
_MAX_LOCAL_SCORES = 2**22  # rows times classes that one task ranks
_MAX_SHORT_SCORES = 2**24  # the same, for few rows and many classes


class MetricValue(NamedTuple):
    """One score."""

    metric: str
    label: Any  # the class that the score is about, if any
    value: float


class Measurement(NamedTuple):
    """The scores of some predictions, and what their charts need."""

    scores: list[MetricValue]
    confusion: np.ndarray | None
    curves: dict[Any, threshold_curves.CurvePoints]  # by class
    extra_sums: Any  # the result of `ScoringTask.extra_sums`
    trials: np.ndarray  # for each score that is a proportion, the effective number of rows behind it; else NaN
    residuals: Residuals | None = None


@dataclass(frozen=True)
class ScoringTask:
    """What to measure.

    `classes` is None for numeric targets, and `positive` is a position in it. `extras` names the summaries that only
    charts and intervals need. With "confusion" among them, a `Measurement` has its `trials`.
    """

    metrics: tuple[str, ...]
    classes: pa.Array | None = None
    positive: int | None = None
    extras: tuple[str, ...] = ()
    curve_points: int | None = CURVE_POINTS
    extra_sums: threshold_curves.ExtraSums | None = None  # computed for the class that `Classes.shown` names

    @classmethod
    def of(cls, table: Table, target: str | None, metrics: Sequence[str], classes: pa.Array | None) -> "ScoringTask":
        """Return the task for a model that knows `classes`, on a table that may have more."""
        if target is None:
            raise DmlxError("Scoring requires y to be passed, but the target y is None.")
        return cls(tuple(metrics), None if classes is None else merged_classes(classes, classes_of(table, target)))

    @property
    def shape(self) -> Classes:
        """The number of classes, and which of them get curves."""
        size = 0 if self.classes is None else len(self.classes)
        # Unlike the AUC, average precision differs between two classes, so without a positive one each gets its own.
        ranks_both = size == 2 and self.positive is None and any(map(is_average_precision, self.metrics))
        return Classes(size, self.positive, ranks_both)

    @property
    def functions(self) -> list[MetricFunction]:
        """The metrics that are users' functions."""
        return [name for name in self.metrics if isinstance(name, MetricFunction)]

    @property
    def needs_decisions(self) -> bool:
        """Whether a user's scorer may ask for decision values beside the probabilities."""
        return any(function.needs_decisions for function in self.functions)

    def without_functions(self) -> "ScoringTask":
        """Return the task that this module can measure. If no metric would remain, it gets a cheap one."""
        built_in = tuple(name for name in self.metrics if not isinstance(name, MetricFunction))
        return replace(self, metrics=built_in or ("mae" if self.classes is None else "accuracy",))

    @property
    def summaries(self) -> list[str]:
        """The names of the summaries that the task needs."""
        return sorted({metric_named(metric).summary for metric in self.metrics} | set(self.extras))

    @property
    def bytes_per_row(self) -> int:
        """Roughly the size of a row of `Scored`. A block with saturated probabilities holds its scores twice."""
        return 32 + 8 * self.shape.size * (1 + self.needs_decisions)

    def needs_distributed_sort(self, n_rows: int) -> bool:
        """Return whether `measured` must sort the scores, and so reads the predictions more than once."""
        n_scores = n_rows * len(self.shape.ranked)
        # A distributed sort takes several graphs for each class, which are not worth it for a single range of scores.
        has_many_scores = n_scores > (
            _MAX_LOCAL_SCORES if n_rows > engine.tuning.score_range_rows else _MAX_SHORT_SCORES
        )
        is_large = n_rows > engine.tuning.max_local_score_rows or has_many_scores
        return is_large and "score_counts" in self.summaries

    def curve_request(self, code: int) -> threshold_curves.CurveRequest:
        return threshold_curves.CurveRequest(self.curve_points, self.extra_sums if code == self.shape.shown else None)

    @property
    def outputs(self) -> list[tuple[str, int | None]]:
        """The metric of each score, and the class that it is about."""
        return [(name, code) for name in self.metrics for code in self._classes_of(name)]

    def _classes_of(self, name: str) -> Sequence[int | None]:
        if self._is_by_class(name):
            return range(self.shape.size) if self.positive is None else [self.positive]
        return [self.shape.shown] if metric_named(name).summary == "score_counts" and self.shape.size == 2 else [None]

    def _is_by_class(self, name: str) -> bool:
        return metric_named(name).by_class or (self.shape.ranks_both and is_average_precision(name))

    def values(self, summaries: dict[str, Any]) -> np.ndarray:
        """Return the scores on a last axis, given finished summaries."""
        return self._by_output({name: self._value(name, summaries) for name in self.metrics})

    def _value(self, name: str, summaries: dict[str, Any]) -> Any:
        metric = metric_named(name)
        summary = summaries[metric.summary]
        return summary.precision if self._is_by_class(name) and not metric.by_class else metric.value(summary)

    def trials(self, outcomes: Outcomes) -> np.ndarray:
        """Return the weight of the rows behind each score that is a proportion, and NaN for the others."""
        counters = {name: metric_named(name).trials for name in self.metrics}
        return self._by_output({name: count(outcomes) if count else np.nan for name, count in counters.items()})

    def _by_output(self, by_metric: dict[str, Any]) -> np.ndarray:
        is_split = {name: self._is_by_class(name) and np.ndim(by_metric[name]) > 0 for name in self.metrics}
        return np.stack(
            [by_metric[name][..., code] if is_split[name] else by_metric[name] for name, code in self.outputs], -1
        )


def is_average_precision(name: str) -> bool:
    return name.startswith("average_precision") and not isinstance(name, MetricFunction)


def check_metrics(
    metrics: Sequence[str], for_classes: bool, has_probabilities: bool = True, has_intervals: bool = False
) -> None:
    """Raise unless all `metrics` are known, and suit this kind of model."""
    if not metrics:
        raise DmlxError("Name at least one metric.")
    fitting = [name for name, metric in METRICS.items() if metric.is_for_classes == for_classes]
    for name in metrics:
        if isinstance(name, MetricFunction):
            continue
        if not is_metric(name):
            raise unknown("metric", name, fitting)
        if metric_named(name).is_for_classes != for_classes:
            kinds = "regressors, and this is a classifier" if for_classes else "classifiers, and this is a regressor"
            raise DmlxError(f"The metric {name!r} is for {kinds}.")
        if metric_named(name).needs_probabilities and not has_probabilities:
            raise DmlxError(f"The metric {name!r} needs probabilities, which this model does not give.")
        if name in INTERVAL_METRICS and not has_intervals:
            raise DmlxError(f"The metric {name!r} needs prediction intervals. Wrap the model in ConformalRegressor.")


def classes_of(table: Table, column: str) -> pa.Array:
    """Return the sorted labels in `column`."""
    levels = profile(table, {column: "classes"}).columns[0].levels
    assert levels
    return levels.values


def merged_classes(first: pa.Array, second: pa.Array) -> pa.Array:
    """Return the sorted classes of both, which must be of one kind."""
    if holds(first.type) != holds(second.type):
        raise DmlxError(f"The labels are {first.type} on one side and {second.type} on the other.")
    return identity.union(first, second)


def positive_class(classes: pa.Array, pos_label: Any) -> int | None:
    """Return the position of `pos_label`. By default it is true or 1, if the other class is false, 0 or -1."""
    labels = classes.to_pylist()
    if pos_label is None:
        return labels.index(1) if labels in ([0, 1], [-1, 1], [1]) else None
    # A pipeline file can spell bytes, decimals and times only as text.
    if isinstance(pos_label, str) and not isinstance(labels[0], int | float):
        texts = identity.label_texts(classes)
        if pos_label in texts:
            return texts.index(pos_label)
    if (position := identity.position_of(pos_label, classes)) < 0:
        raise DmlxError(f"pos_label is {pos_label!r}, but the classes are {labels}.")
    return position


def seconds_to_measure(n_rows: int, n_columns: int) -> float:
    """Return roughly how long one core takes to compute a score, which may have to sort the rows."""
    return 2e-8 * n_rows * n_columns


def measure(blocks: engine.Blocks, task: ScoringTask) -> engine.Task:
    """Return a task that measures blocks of `Scored` in one pass. For areas and curves, use `measured`."""
    return blocks.map(_summarise, task.summaries, task.shape).reduce("score", _merge, _rank_and_finish, task)


def measure_here(read_block: Callable[[int], Scored], n_blocks: int, task: ScoringTask) -> Measurement:
    """Return what `measure` gives for the blocks that `read_block` returns by their number, with no graph."""
    names = task.summaries

    def summarise(number: int) -> _Partial:
        return _summarise(read_block(number), names, task.shape)

    def combine(numbers: range) -> list[Subtree]:
        return combine_partition(_merge, numbers.start, map, (summarise, numbers))

    if n_blocks < 2 * _MIN_BLOCKS_PER_THREAD:
        return finish(_merge, [combine(range(n_blocks))], _rank_and_finish, (task,))
    with engine.in_this_process():
        n_shares = min(engine.cores(), n_blocks // _MIN_BLOCKS_PER_THREAD)
        shares = engine.split_into_partitions(n_blocks, n_blocks, n_shares)
    return finish(_merge, engine.map_on_threads(combine, shares), _rank_and_finish, (task,))


def measured(blocks: engine.Blocks, task: ScoringTask, n_rows: int) -> Measurement:
    """Return the `Measurement` of blocks of `Scored`, for any number of rows."""
    if not task.needs_distributed_sort(n_rows):
        return engine.compute_one(measure(blocks, task))
    names = [name for name in task.summaries if name != "score_counts"]
    first_pass = blocks.numbered().map(_summarise_and_sample, names, task.shape, engine.tuning.score_range_rows)
    (weights, summaries), samples = engine.compute_one(first_pass.reduce("score", _merge_with_samples))
    _require_weight(weights)
    summaries["score_counts"] = []
    for code, sample in zip(task.shape.ranked, samples.T, strict=True):
        counts = blocks.map(counts_of_class, code)
        bounds = range_bounds(sample[:, None])
        summary = threshold_curves.summarise_blocks(counts, bounds, n_rows, task.curve_request(code))
        summaries["score_counts"].append(summary)
    return _finish((weights, summaries), task)


_Partial = tuple[np.ndarray, dict[str, Any]]  # the sums of the weights and of their squares, and summaries by name


def _summarise(block: Scored, names: list[str], classes: Classes) -> _Partial:
    if block.weights is None:
        weights = np.full(2, float(len(block.truth)))
    else:
        weights = np.array([block.weights.sum(), (block.weights**2).sum()])
    return weights, {name: summary_named(name).of_block(block, classes) for name in names}


def _merge(first: _Partial, second: _Partial) -> _Partial:
    return first[0] + second[0], {
        name: summary_named(name).merge(one, second[1][name]) for name, one in first[1].items()
    }


def _summarise_and_sample(
    numbered: tuple[int, Scored], names: list[str], classes: Classes, range_rows: int
) -> tuple[_Partial, np.ndarray]:
    number, block = numbered
    sample = block.ranking_scores[sample_positions(number, len(block.truth), range_rows)][:, classes.ranked]
    return _summarise(block, names, classes), sample


def _merge_with_samples(first: tuple[_Partial, Any], second: tuple[_Partial, Any]) -> tuple[_Partial, np.ndarray]:
    return _merge(first[0], second[0]), np.concatenate([first[1], second[1]])


def _require_weight(weights: np.ndarray) -> None:
    if not weights[0]:
        raise DmlxError("There is nothing to score: no rows, or only rows of weight 0.")


def _rank_and_finish(total: _Partial, task: ScoringTask) -> Measurement:
    weights, summaries = total
    _require_weight(weights)
    if "score_counts" in summaries:
        pairs = zip(task.shape.ranked, summaries["score_counts"], strict=True)
        curves = [threshold_curves.summarise_counts(counts, task.curve_request(code)) for code, counts in pairs]
        summaries = summaries | {"score_counts": curves}
    return _finish((weights, summaries), task)


def _finish(total: _Partial, task: ScoringTask) -> Measurement:
    (weight, squares), summaries = total
    labels = [] if task.classes is None else task.classes.to_pylist()
    finished = {name: summary_named(name).finish(summary) for name, summary in summaries.items()}
    if "squares" in finished and weight * weight == squares and not finished["squares"][1]:
        finished["squares"][1] = np.nan  # a single row has no spread, and so no R²
    values = zip(task.outputs, task.values(finished).tolist(), strict=True)
    scores = [MetricValue(name, None if code is None else labels[code], value) for (name, code), value in values]
    curve_summaries = summaries.get("score_counts", ())
    curves = {labels[code]: summary.points for code, summary in zip(task.shape.ranked, curve_summaries, strict=False)}
    extra_sums = (
        curve_summaries[task.shape.ranked.index(task.shape.shown)].extra_sums
        if task.extra_sums and curve_summaries
        else None
    )
    if "confusion" not in task.extras:
        return Measurement(scores, None, curves, extra_sums, np.full(len(scores), np.nan), summaries.get("residuals"))
    # Kish's effective sample size: uneven weights hold less evidence than their rows suggest.
    trials = task.trials(finished["confusion"]) * (weight / squares)
    return Measurement(scores, summaries.get("matrix"), curves, extra_sums, trials)
