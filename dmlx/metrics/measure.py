"""Several metrics from one pass over blocks of predictions. Only scores and small exhibits reach the client.

Scores too many for one task to rank take one more pass for each class: see `surveys`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data import identity
from dmlx.data.columns import holds
from dmlx.data.profile import profile
from dmlx.data.table import Table
from dmlx.errors import DmlxError, unknown
from dmlx.metrics import threshold_curves
from dmlx.metrics.catalogue import METRICS, SUMMARIES, Classes, Scored, counts_of_class, is_metric, metric_named
from dmlx.metrics.confusion import Outcomes
from dmlx.metrics.regression import Residuals
from dmlx.sampling.ranges import range_starts, sampled_rows

CURVE_POINTS = 400
_MERGED_ROWS, _MERGED_SCORES = 2**20, 2**22  # up to these, one task ranks all the scores


class MetricValue(NamedTuple):
    metric: str
    label: Any  # the class that the score is about, if any
    value: float


class Measurement(NamedTuple):
    scores: list[MetricValue]
    confusion: np.ndarray | None
    curves: dict[Any, threshold_curves.Sweep]  # by class
    view: Any  # what the task's `view` gave
    trials: np.ndarray  # for each score that is a proportion, the effective number of rows behind it; else NaN
    residuals: Residuals | None = None


@dataclass(frozen=True)
class ScoringTask:
    """What to measure. `classes` is None for numeric targets. `extras` are summaries that are wanted for exhibits."""

    metrics: tuple[str, ...]
    classes: pa.Array | None = None
    positive: int | None = None
    extras: tuple[str, ...] = ()
    curve_points: int | None = CURVE_POINTS
    view: threshold_curves.View | None = None  # a few sums, from the counts of the class that `Classes.shown` names

    @classmethod
    def of(cls, table: Table, target: str | None, metrics: Sequence[str], classes: pa.Array | None) -> "ScoringTask":
        """For a model that knows `classes`, on a table that may hold more."""
        if target is None:
            raise DmlxError("Scoring requires y to be passed, but the target y is None.")
        return cls(tuple(metrics), None if classes is None else merged_classes(classes, classes_of(table, target)))

    @property
    def shape(self) -> Classes:
        size = 0 if self.classes is None else len(self.classes)
        # Unlike the AUC, average precision differs between two classes, so without a positive one each gets its own.
        ranks_both = size == 2 and self.positive is None and any(map(is_average_precision, self.metrics))
        return Classes(size, self.positive, ranks_both)

    @property
    def summaries(self) -> list[str]:
        return sorted({metric_named(metric).summary for metric in self.metrics} | set(self.extras))

    @property
    def bytes_per_row(self) -> int:
        """Of `Scored`. A block with saturated probabilities holds its scores twice."""
        return 32 + 8 * self.shape.size

    def takes_passes(self, n_rows: int) -> bool:
        """Whether `measured` reads the predictions more than once."""
        is_large = n_rows > _MERGED_ROWS or n_rows * len(self.shape.ranked) > _MERGED_SCORES
        return is_large and "score_counts" in self.summaries

    def wanted(self, at: int) -> threshold_curves.CurveRequest:
        return threshold_curves.CurveRequest(self.curve_points, self.view if at == self.shape.shown else None)

    @property
    def outputs(self) -> list[tuple[str, int | None]]:
        """The metric of each score, and the class that it is about."""
        return [(name, at) for name in self.metrics for at in self._classes_of(name)]

    def _classes_of(self, name: str) -> Sequence[int | None]:
        if self._is_by_class(name):
            return range(self.shape.size) if self.positive is None else [self.positive]
        return [self.shape.shown] if metric_named(name).summary == "score_counts" and self.shape.size == 2 else [None]

    def _is_by_class(self, name: str) -> bool:
        return metric_named(name).by_class or (self.shape.ranks_both and is_average_precision(name))

    def values(self, summaries: dict[str, Any]) -> np.ndarray:
        """The scores on a last axis, from finished summaries."""
        return self._by_output({name: self._value(name, summaries) for name in self.metrics})

    def _value(self, name: str, summaries: dict[str, Any]) -> Any:
        metric = metric_named(name)
        summary = summaries[metric.summary]
        return summary.precision if self._is_by_class(name) and not metric.by_class else metric.value(summary)

    def trials(self, outcomes: Outcomes) -> np.ndarray:
        counters = {name: metric_named(name).trials for name in self.metrics}
        return self._by_output({name: count(outcomes) if count else np.nan for name, count in counters.items()})

    def _by_output(self, found: dict[str, Any]) -> np.ndarray:
        is_split = {name: self._is_by_class(name) and np.ndim(found[name]) > 0 for name in self.metrics}
        return np.stack([found[name][..., at] if is_split[name] else found[name] for name, at in self.outputs], -1)


def is_average_precision(name: str) -> bool:
    return name.startswith("average_precision")


def check_metrics(metrics: Sequence[str], for_classes: bool, has_probabilities: bool = True) -> None:
    if not metrics:
        raise DmlxError("Name at least one metric.")
    fitting = [name for name, metric in METRICS.items() if metric.is_for_classes == for_classes]
    for name in metrics:
        if not is_metric(name):
            raise unknown("metric", name, fitting)
        if metric_named(name).is_for_classes != for_classes:
            kinds = "regressors, and this is a classifier" if for_classes else "classifiers, and this is a regressor"
            raise DmlxError(f"The metric {name!r} is for {kinds}.")
        if metric_named(name).needs_probabilities and not has_probabilities:
            raise DmlxError(f"The metric {name!r} needs probabilities, which this model does not give.")


def classes_of(table: Table, column: str) -> pa.Array:
    levels = profile(table, {column: "classes"}).columns[0].levels
    assert levels
    return levels.values


def merged_classes(first: pa.Array, second: pa.Array) -> pa.Array:
    """The sorted classes of both."""
    if holds(first.type) != holds(second.type):
        raise DmlxError(f"The labels are {first.type} on one side and {second.type} on the other.")
    return identity.union(first, second)


def positive_class(classes: pa.Array, pos_label: Any) -> int | None:
    """The position of `pos_label`. Without it, that of true or 1 if the only other class is false, 0 or -1."""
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


def measure(blocks: engine.Blocks, task: ScoringTask) -> engine.Task:
    """A node for the `Measurement` of `blocks` of `Scored`, in one pass. For areas and curves, use `measured`."""
    return blocks.map(_summarise, task.summaries, task.shape).reduce("score", _merge, _survey_and_finish, task)


def measured(blocks: engine.Blocks, task: ScoringTask, n_rows: int) -> Measurement:
    """The `Measurement` of any number of rows."""
    if not task.takes_passes(n_rows):
        return engine.compute_one(measure(blocks, task))
    names = [name for name in task.summaries if name != "score_counts"]
    first = blocks.numbered().map(_summarise_and_sample, names, task.shape, threshold_curves.RANGE_ROWS)
    (weights, summaries), samples = engine.compute_one(first.reduce("score", _merge_with_samples))
    _require_weight(weights)
    summaries["score_counts"] = []
    for at, sample in zip(task.shape.ranked, np.sort(samples, axis=0).T, strict=True):
        counts = blocks.map(counts_of_class, at)
        edges = np.unique(sample[range_starts(len(sample))])
        summaries["score_counts"].append(threshold_curves.survey_in_ranges(counts, edges, n_rows, task.wanted(at)))
    return _finish((weights, summaries), task)


_Partial = tuple[np.ndarray, dict[str, Any]]  # the sums of the weights and of their squares, and summaries by name


def _summarise(block: Scored, names: list[str], classes: Classes) -> _Partial:
    own = block.weights
    weights = np.full(2, float(len(block.truth))) if own is None else np.array([own.sum(), (own**2).sum()])
    return weights, {name: SUMMARIES[name].of_block(block, classes) for name in names}


def _merge(first: _Partial, second: _Partial) -> _Partial:
    return first[0] + second[0], {name: SUMMARIES[name].merge(one, second[1][name]) for name, one in first[1].items()}


def _summarise_and_sample(
    numbered: tuple[int, Scored], names: list[str], classes: Classes, range_rows: int
) -> tuple[_Partial, np.ndarray]:
    number, block = numbered
    sample = block.ranking_scores[sampled_rows(number, len(block.truth), range_rows)][:, classes.ranked]
    return _summarise(block, names, classes), sample


def _merge_with_samples(first: tuple[_Partial, Any], second: tuple[_Partial, Any]) -> tuple[_Partial, np.ndarray]:
    return _merge(first[0], second[0]), np.concatenate([first[1], second[1]])


def _require_weight(weights: np.ndarray) -> None:
    if not weights[0]:
        raise DmlxError("There is nothing to score: no rows, or only rows of weight 0.")


def _survey_and_finish(total: _Partial, task: ScoringTask) -> Measurement:
    weights, summaries = total
    _require_weight(weights)
    if "score_counts" in summaries:
        pairs = zip(task.shape.ranked, summaries["score_counts"], strict=True)
        summaries = summaries | {
            "score_counts": [threshold_curves.survey_alone(own, task.wanted(at)) for at, own in pairs]
        }
    return _finish((weights, summaries), task)


def _finish(total: _Partial, task: ScoringTask) -> Measurement:
    (weight, squares), summaries = total
    labels = [] if task.classes is None else task.classes.to_pylist()
    finished = {name: SUMMARIES[name].finish(summary) for name, summary in summaries.items()}
    if "errors" in finished and weight * weight == squares and not finished["errors"].spread:
        finished["errors"] = finished["errors"]._replace(spread=np.nan)  # a single row has no spread, and so no R²
    values = zip(task.outputs, task.values(finished).tolist(), strict=True)
    scores = [MetricValue(name, None if at is None else labels[at], value) for (name, at), value in values]
    surveyed = summaries.get("score_counts", ())
    curves = {labels[at]: survey.points for at, survey in zip(task.shape.ranked, surveyed, strict=False)}
    view = surveyed[task.shape.ranked.index(task.shape.shown)].view if task.view and surveyed else None
    if "confusion" not in summaries:
        return Measurement(scores, None, curves, view, np.full(len(scores), np.nan), summaries.get("residuals"))
    # Kish's effective sample size: uneven weights hold less evidence than their rows suggest.
    trials = task.trials(finished["confusion"]) * (weight / squares)
    return Measurement(scores, summaries["confusion"].matrix, curves, view, trials)
