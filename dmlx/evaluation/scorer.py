"""Scoring one fitted model on one table, and on bootstrap resamples of it.

The model predicts once. Its predictions stay on the workers, one pass gives the exact scores, and another the scores of
every resample. Resamples depend on the seed, the fold and the rows alone, so different models get the same ones.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.pipeline import Pipeline

from dmlx import engine, rules
from dmlx.data.dataset import Inputs
from dmlx.data.plan import Block
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError, ParameterError
from dmlx.evaluation.bootstrap.draws import Draws
from dmlx.evaluation.bootstrap.intervals import CONFIDENCE_LEVEL, MAX_RESAMPLES
from dmlx.evaluation.bootstrap.scores import sorted_scores, summed_scores
from dmlx.evaluation.bootstrap.sums import MAX_SUMS, SummandBlock, Summands, resampled_sums
from dmlx.evaluation.custom_scores import function_scores
from dmlx.metrics import threshold_curves
from dmlx.metrics.catalogue import INTERVAL_METRICS, PINBALL_LOSSES, Scored, is_metric, metric_named, pinball_name
from dmlx.metrics.custom import MetricFunction, named_metrics
from dmlx.metrics.measure import (
    Measurement,
    MetricValue,
    ScoringTask,
    check_metrics,
    measure_here,
    measured,
    positive_class,
)
from dmlx.models.base import Classifier, Estimator, Supervised
from dmlx.models.group_scores import ScoredByUnit, UnitMetric, UnitScores
from dmlx.models.inference import copy_columns
from dmlx.models.pipeline import Chain
from dmlx.rules import number
from dmlx.sampling.sampling_units import number_units
from dmlx.sampling.streams import stream_key

Scoring = str | Callable[..., Any] | Sequence[Any] | Mapping[str, Any] | None

_MAX_SORTED_SCORES = 2**21  # rows times curves; with more, the resamples of an area always use binned scores
_AREA_TOLERANCE = (
    0.01  # with fewer, they do if binning moves the area by at most this share of its distance from 0 or 1
)
_MIN_THRESHOLDS = 32
_CALIBRATION_BINS = 10
MAX_RESAMPLED_SCORES = 2**28


# The descriptions of the parameters that the evaluation functions share.
with_evaluation_parameters = fill_docstring(
    estimator="""
        estimator : estimator
            A dmlx model, a Pipeline, a search, or a classifier or regressor of scikit-learn or a library like it.
            Copies of it are fitted.
        """,
    model="""
        model : estimator
            A fitted dmlx model, Pipeline or search, or a fitted model of scikit-learn or a library like it.
        """,
    y="""
        y : str or array-like, optional
            The target: the name of a column of `X`, or an array beside in-memory `X`. Clusterings, and recommenders on
            bare events, need none.
        """,
    cv="""
        cv : int, splitter or list of (train, test), default 5
            A splitter of dmlx or scikit-learn, pairs of row positions, or a number of shuffled folds. Those keep
            `groups` whole if there are any, and are otherwise stratified for a classifier.
        """,
    scoring="""
        scoring : str, callable, list or dict, optional
            The metrics: names such as "roc_auc", functions ``f(y_true, y_pred)`` or scikit-learn's scorers. By default
            they are accuracy and ROC AUC for a classifier, and RMSE, MAE and R² for a regressor, after the pinball loss
            if it predicts a quantile, and before coverage and width if it has intervals.
        """,
    first_scoring="""
        scoring : str, callable, list or dict, optional
            The metrics, as in `evaluate`. The default is the first of those that `evaluate` gives.
        """,
    pos_label="""
        pos_label : label, optional
            The positive class, by default true or 1. Without one, metrics such as precision are given for each class.
        """,
    n_resamples="""
        n_resamples : int, default 1000
            The number of bootstrap resamples of the scored rows behind each interval. 0 gives no intervals.
        """,
    required_resamples="""
        n_resamples : int, default 1000
            The number of bootstrap resamples of the scored rows behind each interval, at least 1.
        """,
    confidence_level="""
        confidence_level : float, default 0.95
            The level of the intervals.
        """,
)


@dataclass(frozen=True)
class Resampling:
    """How intervals are made. With no resamples there are none."""

    n_resamples: int = 1000
    confidence_level: float = 0.95
    random_state: int | None = 0

    def __post_init__(self) -> None:
        rules.whole(0, MAX_RESAMPLES).check("n_resamples", self.n_resamples)
        CONFIDENCE_LEVEL.check("confidence_level", self.confidence_level)
        rules.SEED.check("random_state", self.random_state)

    def check_size(self, n_scores: int) -> None:
        """Raise if the resamples of `n_scores`, counted over all models, folds and repeats, are too many to keep."""
        if n_scores * int(self.n_resamples) > MAX_RESAMPLED_SCORES:
            raise ParameterError(
                f"n_resamples is {self.n_resamples:,} for each of {n_scores:,} scores (metrics times folds, models or "
                f"repeats), and the limit is {MAX_RESAMPLED_SCORES:,} in all. Ask for fewer.",
                "n_resamples",
            )

    def draws(self, n_units: int, fold: int = 0) -> Draws:
        """Return the resamples of one fold's `n_units` rows or groups."""
        key = stream_key(self.random_state, "intervals", fold)
        return Draws(key, int(self.n_resamples), np.array([n_units]), np.zeros(1, np.int64))


class Assessment(NamedTuple):
    """One model's scores on one table, and on each resample of it."""

    scores: list[MetricValue]
    greater_is_better: list[bool]
    resampled: np.ndarray  # (resamples, scores)
    trials: np.ndarray  # as in `Measurement`
    counts: Mapping[str, int]
    measurement: Measurement | None = None
    n_units: int | None = None  # the rows, groups, queries or users that were resampled


def seconds_to_resample(n_rows: int, n_resamples: int) -> float:
    """Return roughly how long one core takes to score so many predictions, with intervals."""
    return 1e-9 * n_rows * (50 + 3 * n_resamples)


def is_scorable(model: Estimator) -> bool:
    """Return whether `model` has any score."""
    return isinstance(model.delegate(), Supervised | ScoredByUnit)


def metrics_for(model: Estimator, scoring: Scoring) -> tuple[str, ...]:
    """Return the metrics that `scoring` names, or the model's default ones. No data is needed.

    A quantile model's first is the pinball loss. A pinball loss that names no level gets the model's own, or else
    0.5.
    """
    return _metrics_at(predicted_quantile(model), [model], scoring)


def shared_metrics(models: Mapping[str, Estimator], scoring: Scoring) -> tuple[str, ...]:
    """Return the metrics by which `models`, all of one kind, can be ranked against each other.

    Models that predict different things have no usual metric in common, so `scoring` must then name one. The keys of
    `models` describe them in that message.
    """
    by_level = {predicted_quantile(model): name for name, model in models.items()}
    levels = [level for level in by_level if level is not None]
    named = scoring if isinstance(scoring, list | tuple) else [scoring]
    lacks_level = any(map(_lacks_level, named))
    if (scoring is None and len(by_level) > 1) or (lacks_level and len(levels) > 1):
        first, second, *_ = (
            f"{name} predicts {'no quantile' if level is None else f'the {level:g} quantile'}"
            for level, name in by_level.items()
        )
        raise ParameterError(
            f"The models have no score in common: {first}, and {second}. "
            f"Name the one to rank them by, such as scoring={pinball_name(levels[0])!r}.",
            "scoring",
        )
    return _metrics_at(levels[0] if levels else None, list(models.values()), scoring)


def _lacks_level(metric: Any) -> bool:
    return isinstance(metric, str) and not isinstance(metric, MetricFunction) and metric in PINBALL_LOSSES


def _metrics_at(level: float | None, models: Sequence[Estimator], scoring: Scoring) -> tuple[str, ...]:
    model = models[0]
    if not is_scorable(model):
        raise DmlxError(f"A {type(model).__name__} predicts nothing, so it has no score.")
    model = model.delegate()
    is_built_in = bool if isinstance(model, ScoredByUnit) else is_metric  # such a model checks every name itself
    named = None if scoring is None else named_metrics(scoring, getattr(model, "has_probabilities", False), is_built_in)
    if isinstance(model, ScoredByUnit):
        metrics = model.default_metrics if named is None else named
        if not metrics:
            raise DmlxError("Name at least one metric.")
        if any(isinstance(name, MetricFunction) for name in metrics):
            raise DmlxError(f"A {type(model).__name__} is scored by {model.unit}, and takes no function as a metric.")
        model.check_metrics(metrics)
    else:
        is_classifier = isinstance(model, Classifier)
        has_intervals = all(getattr(each.delegate(), "has_intervals", False) for each in models)
        if named is None:
            named = ["accuracy", "roc_auc"] if is_classifier else ["rmse", "mae", "r2"]
            named = named if level is None else ["pinball_loss", *named]
            named += INTERVAL_METRICS if has_intervals else ()
        check_metrics(named, is_classifier, getattr(model, "has_probabilities", False), has_intervals)
        level = 0.5 if level is None else level
        metrics = [pinball_name(level, name) if _lacks_level(name) else name for name in named]
    return tuple(dict.fromkeys(metrics))


def with_own_groups(model: Estimator, inputs: Inputs) -> Inputs:
    """Return `inputs`, with a copy of the groups' column as the groups if the model reads that column too."""
    if inputs.groups is None or inputs.groups not in model.input_columns:
        return inputs
    copy = inputs.table.unused_name("groups")
    return replace(inputs, table=copy_columns(inputs.table, [inputs.groups], [copy]), groups=copy)


@dataclass(frozen=True)
class Scorer:
    """What to measure, and how to resample it."""

    task: ScoringTask
    resampling: Resampling

    @classmethod
    def before_fitting(
        cls, model: Estimator, inputs: Inputs, scoring: Scoring, pos_label: Any, resampling: Resampling
    ) -> "Scorer":
        """Return a scorer for an unfitted model. It checks the whole table, so messages give true row numbers."""
        model.check_params()
        metrics = metrics_for(model, scoring)
        scored = model.delegate()
        assert isinstance(scored, Supervised | ScoredByUnit)
        return cls._of(ScoringTask(metrics, scored.check_roles(inputs)), pos_label, resampling)

    @classmethod
    def after_fitting(
        cls, model: Estimator, inputs: Inputs, scoring: Scoring, pos_label: Any, resampling: Resampling
    ) -> "Scorer":
        """Return a scorer for a fitted model. `inputs` may have classes that the model has not seen."""
        metrics = metrics_for(model, scoring)
        scored = model.delegate()
        if not len(inputs.table):
            raise DmlxError("There is nothing to score: no rows.")
        if isinstance(scored, ScoredByUnit):
            return cls._of(ScoringTask(metrics), pos_label, resampling)
        classes = scored.labels_ if isinstance(scored, Classifier) else None
        return cls._of(ScoringTask.of(inputs.table, inputs.target, metrics, classes), pos_label, resampling)

    @classmethod
    def _of(cls, task: ScoringTask, pos_label: Any, resampling: Resampling) -> "Scorer":
        if task.classes is not None:
            task = replace(task, positive=positive_class(task.classes, pos_label), extras=("confusion",))
        elif pos_label is not None:
            raise DmlxError("pos_label names a class, but this model is no classifier.")
        return cls(task, resampling)

    def with_curves(self, model: Estimator) -> "Scorer":
        """Return a scorer that also measures what the charts show."""
        if self.task.classes is None:
            return replace(self, task=replace(self.task, extras=("residuals",)))
        is_calibrated = self.task.shape.size == 2 and getattr(model.delegate(), "has_probabilities", False)
        extra_sums = partial(_probability_sums, positive=self.task.shape.shown) if is_calibrated else None
        return replace(
            self, task=replace(self.task, extras=("confusion", "matrix", "score_counts"), extra_sums=extra_sums)
        )

    def without_intervals(self) -> "Scorer":
        return replace(self, resampling=replace(self.resampling, n_resamples=0))

    def assess(self, model: Estimator, inputs: Inputs, fold: int = 0) -> Assessment:
        """Score a fitted model on `inputs`. Each `fold` has its own resamples."""
        model = model.delegate()
        if isinstance(model, ScoredByUnit):
            return assess_units(model.unit_scores(inputs, self.task.metrics), self.resampling, fold)
        assert isinstance(model, Supervised)
        numbered, draws = self.with_units(inputs, fold)
        return self.assess_blocks(model.scored_blocks(numbered, self.task), len(inputs.table), draws)

    def with_units(self, inputs: Inputs, fold: int = 0) -> tuple[Inputs, Draws]:
        """Return `inputs` with the numbers of the sampling units as their groups, and the resamples of those."""
        if inputs.groups is None and not self.resampling.n_resamples and (n_rows := len(inputs.table)):
            return inputs, self.resampling.draws(n_rows, fold)  # nothing is drawn, so the rows need no numbers
        units = number_units(inputs.table, groups=inputs.groups)
        table = units.table.drop([] if inputs.groups in (None, inputs.target, inputs.weight) else [str(inputs.groups)])
        return replace(inputs, table=table, groups=units.column), self.resampling.draws(int(units.sizes[0]), fold)

    def assess_blocks(self, blocks: engine.Blocks, n_rows: int, draws: Draws) -> Assessment:
        """Score blocks of `Scored` that have units."""
        if draws.n_resamples or self.task.functions or self.task.needs_distributed_sort(n_rows):
            blocks = engine.cache(blocks, "predict", n_rows * self.task.bytes_per_row, overflow="spill")
        built_in = replace(self, task=self.task.without_functions())
        assessment = built_in._assessment(measured(blocks, built_in.task, n_rows), blocks, n_rows, draws)
        return self._with_functions(assessment, blocks, n_rows, draws) if self.task.functions else assessment

    def _with_functions(self, built_in: Assessment, blocks: engine.Blocks, n_rows: int, draws: Draws) -> Assessment:
        """Add the scores of users' functions to the others, in the order in which the metrics were named."""
        results = function_scores(blocks, self.task, n_rows, draws)
        added = [
            MetricValue(name, None, result.value) for name, result in zip(self.task.functions, results, strict=True)
        ]
        scores = [*built_in.scores, *added]
        greater = [*built_in.greater_is_better, *(result.greater_is_better for result in results)]
        resampled = np.column_stack([built_in.resampled, *(result.resampled for result in results)])
        trials = np.append(built_in.trials, np.full(len(added), np.nan))
        identities = [(type(score.metric), score.metric) for score in scores]
        order = [n for name in self.task.metrics for n, each in enumerate(identities) if each == (type(name), name)]
        return built_in._replace(
            scores=[scores[position] for position in order],
            greater_is_better=[greater[position] for position in order],
            resampled=resampled[:, order],
            trials=trials[order],
        )

    def assess_list(self, scored: list[Scored], draws: Draws) -> Assessment:
        """Do the same for blocks that are in this process."""
        blocks = engine.Blocks([engine.Partition(0, iter, (engine.broadcast("predictions", scored),))])
        n_rows = sum(len(block.truth) for block in scored)
        if self.task.functions or self.task.needs_distributed_sort(n_rows):
            return self.assess_blocks(blocks, n_rows, draws)
        return self._assessment(measure_here(scored.__getitem__, len(scored), self.task), blocks, n_rows, draws)

    def _assessment(self, measurement: Measurement, blocks: engine.Blocks, n_rows: int, draws: Draws) -> Assessment:
        resampled = (
            self._resample(blocks, n_rows, draws, measurement)
            if draws.n_resamples
            else np.empty((0, len(measurement.scores)))
        )
        greater = [metric_named(score.metric).greater_is_better for score in measurement.scores]
        n_units = int(draws.sizes[0])
        trials = np.minimum(measurement.trials, n_units)
        return Assessment(measurement.scores, greater, resampled, trials, {}, measurement, n_units)

    def _resample(self, blocks: engine.Blocks, n_rows: int, draws: Draws, measurement: Measurement) -> np.ndarray:
        """Return the scores of each resample, as (resamples, scores)."""
        task = self.task
        is_area = np.array([_is_area(score.metric) for score in measurement.scores])
        if not is_area.any():
            return summed_scores(blocks, task, draws, [])[1:, 0]
        thresholds = self._bin_thresholds(measurement, n_rows, draws)
        if thresholds is not None:
            replicates = summed_scores(blocks, task, draws, thresholds)[:, 0]
            # Rows between two thresholds count as tied, which shifts the sample and its resamples alike.
            binning_errors = [score.value for score in measurement.scores] - replicates[0]
            return np.where(is_area, np.clip(replicates + binning_errors, 0, 1), replicates)[1:]
        resampled = np.empty((draws.n_resamples, len(is_area)))
        area_task = replace(task, metrics=tuple(filter(_is_area, task.metrics)))
        resampled[:, is_area] = sorted_scores(blocks, area_task, draws, n_rows, is_paired=True)[1:, 0]
        if others := tuple(name for name in task.metrics if not _is_area(name)):
            resampled[:, ~is_area] = summed_scores(blocks, replace(task, metrics=others), draws, [])[1:, 0]
        return resampled

    def _bin_thresholds(self, measurement: Measurement, n_rows: int, draws: Draws) -> list[np.ndarray] | None:
        """Return ascending thresholds for each ranked class, or None to sort the rows, which is exact but slower."""
        n_curves = len(measurement.curves)
        n_scores = n_rows * n_curves
        max_thresholds = MAX_SUMS // (8 * n_curves * draws.n_replicates)
        if n_scores <= engine.tuning.max_always_sorted_scores or max_thresholds < _MIN_THRESHOLDS:
            return None
        curves = [curve.thinned(max_thresholds) for curve in measurement.curves.values()]
        areas = threshold_curves.Areas(*np.stack([curve.areas() for curve in curves], axis=-1))
        area_scores = [score for score in measurement.scores if _is_area(score.metric)]
        task = replace(self.task, metrics=tuple(dict.fromkeys(score.metric for score in area_scores)))
        exact = np.array([score.value for score in area_scores])
        errors = np.abs(task.values({"score_counts": areas}) - exact)
        is_close = (errors <= _AREA_TOLERANCE * np.minimum(exact, 1 - exact)).all()
        return [curve.thresholds[:0:-1] for curve in curves] if is_close or n_scores > _MAX_SORTED_SCORES else None


def _is_area(metric: str) -> bool:
    return metric_named(metric).summary == "score_counts"


def _probability_sums(
    counts: threshold_curves.ScoreCounts, context: threshold_curves.RangeContext, positive: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums behind the calibration curve, and those behind the scores by threshold."""
    counts = counts._replace(scores=np.clip(counts.scores, 0, 1))  # saturated probabilities are ranked beyond these
    by_threshold = threshold_curves.threshold_cells(counts, context, threshold_curves.THRESHOLDS, positive)
    return threshold_curves.calibration_sums(counts, context, _CALIBRATION_BINS), by_threshold


def assess_units(unit_scores: UnitScores, resampling: Resampling, fold: int = 0) -> Assessment:
    """Score a ranker, a recommender or a clustering, whose scores are ratios of sums over queries, users or rows."""
    if not (n_units := len(unit_scores.table)):
        raise DmlxError("There is nothing to score: no rows.")
    names = list(
        dict.fromkeys(
            name
            for metric in unit_scores.metrics
            for name in (metric.numerator, metric.denominator)
            if name is not None
        )
    )
    blocks = unit_scores.table.blocks(names).map(_unit_summands)
    (sums,) = engine.compute_one(resampled_sums(blocks, resampling.draws(n_units, fold)))
    totals = dict(zip(names, sums[:, 0, 0].T, strict=True))
    values = np.column_stack([_unit_values(metric, totals) for metric in unit_scores.metrics])
    scores = [
        MetricValue(metric.name, None, value)
        for metric, value in zip(unit_scores.metrics, values[0].tolist(), strict=True)
    ]
    # A mean over units that is exactly 0 or 1 in every resample is taken for a proportion, unless it is an error.
    is_share = [metric.denominator is not None and metric.greater_is_better for metric in unit_scores.metrics]
    trials = np.where(is_share & (np.abs(values - values[0]) < 1e-12).all(axis=0), n_units, np.nan)
    greater = [metric.greater_is_better for metric in unit_scores.metrics]
    return Assessment(scores, greater, values[1:], trials, unit_scores.counts, n_units=n_units)


def _unit_summands(block: Block) -> SummandBlock:
    units = np.arange(block.start, block.start + block.rows.num_rows)
    return SummandBlock(units, [Summands([column.to_numpy() for column in block.rows.columns])])


def _unit_values(metric: UnitMetric, totals: dict[str, np.ndarray]) -> np.ndarray:
    denominator = 1.0 if metric.denominator is None else totals[metric.denominator]
    values = totals[metric.numerator] / np.where(denominator != 0, denominator, np.nan)
    return np.sqrt(values) if metric.root else values


def predicted_quantile(model: Any) -> float | None:
    """Return the level of the quantile that `model` is fitted to predict, or None if it predicts something else.

    A Pipeline predicts what its last step does, and an ensemble what its members do, which may be scikit-learn's.
    A class can give its own answer in a method `_predicted_quantile`, as a search does.
    """
    if hasattr(type(model), "_predicted_quantile"):
        return model._predicted_quantile()
    if isinstance(model, Chain):
        return predicted_quantile(model.final)
    if isinstance(model, Pipeline):
        return predicted_quantile(model.steps[-1][1])
    params = model.get_params(deep=False) if hasattr(model, "get_params") else {}
    if (inner := params.get("estimator", params.get("regressor"))) is not None:
        return predicted_quantile(inner)
    if hasattr(type(model), "_members"):  # a stack's final model decides, and a vote's members must agree
        deciding = [params["final_estimator"]] if "final_estimator" in params else model._members.values()
        levels = set(map(predicted_quantile, deciding))
        return levels.pop() if len(levels) == 1 else None
    if "quantile" in (params.get("loss"), params.get("objective")):
        level = params.get("quantile", params.get("alpha"))
    else:
        level = params["quantile"] if type(model).__name__ == "QuantileRegressor" else None
    # A level that is not valid is reported by the model's own checks.
    return float(level) if level is not None and number(0, 1).accepts(level) else None
