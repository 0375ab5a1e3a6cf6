"""Scores with intervals: of one fitted model on one table, or averaged over folds."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from dmlx import engine
from dmlx.data.dataset import Inputs
from dmlx.evaluation.bootstrap.intervals import Interval, across_periods, percentile, wilson_if_extreme
from dmlx.evaluation.results import Result, percent
from dmlx.evaluation.scorer import (
    Assessment,
    Resampling,
    Scorer,
    Scoring,
    seconds_to_resample,
    with_evaluation_parameters,
    with_own_groups,
)
from dmlx.metrics import threshold_curves
from dmlx.metrics.catalogue import is_metric, metric_named
from dmlx.metrics.functions import confusion_frame
from dmlx.metrics.measure import Measurement
from dmlx.metrics.regression import residual_charts
from dmlx.models.pipeline import as_fitted
from dmlx.plots.specs import ChartSpec, Facts, Lines, Listing, Matrix

_MAX_CURVES = 10


@with_evaluation_parameters
def evaluate(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    scoring: Scoring = None,
    sample_weight: Any = None,
    groups: Any = None,
    pos_label: Any = None,
    n_resamples: int = 1000,
    confidence_level: float = 0.95,
    random_state: int | None = 0,
) -> "Scores":
    """Score a fitted model, with a bootstrap interval for each score.

    The intervals come from resampling the rows of `X`, or else whole `groups`. They do not cover refitting.

    Parameters
    ----------
    $model
    $X
    $y
    $scoring
    $sample_weight
    $groups
    $pos_label
    $n_resamples
    $confidence_level
    $random_state

    Returns
    -------
    Scores
        Has `summary`, `estimates` and `plot`, and for a classifier `confusion_matrix`.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(20)], [2.0 * row + 1 for row in range(20)]
    >>> model = dmlx.LinearRegression().fit(X[:15], y[:15])
    >>> dmlx.evaluate(model, X[15:], y[15:], scoring="mae").summary.round(2)
            score  low  high
    metric
    mae       0.0  0.0   0.0
    """
    resampling = Resampling(n_resamples, confidence_level, random_state)
    return evaluate_inputs(model, Inputs.to_score(X, y, sample_weight, groups), scoring, pos_label, resampling)


def evaluate_inputs(model: Any, inputs: Inputs, scoring: Scoring, pos_label: Any, resampling: Resampling) -> "Scores":
    """Do the work of `evaluate`."""
    model = as_fitted(model, inputs)

    def seconds(n_rows: int, n_columns: int) -> float:
        return model._seconds_to_predict(n_rows) + seconds_to_resample(n_rows, resampling.n_resamples)

    with engine.span("evaluate"), inputs.table.in_driver_if_short(seconds):
        scorer = Scorer.after_fitting(model, inputs, scoring, pos_label, resampling).with_curves(model)
        return Scores(scorer, [scorer.assess(model, with_own_groups(model, inputs))], 1, inputs.weight is not None)


@dataclass(frozen=True, repr=False, eq=False)
class Scores(Result):
    """The result of `evaluate`: scores with intervals, on one table or averaged over folds.

    Attributes
    ----------
    summary : DataFrame
        A row for each score, with its interval from `low` to `high`.
    estimates : Series
        The scores alone.
    scores, distribution : DataFrame
        The scores in each fold, and in each resample.
    counts : dict
        What the model counted while it was scored, such as unknown users.
    confusion_matrix : DataFrame
        For a classifier: the rows of each actual and predicted class.
    calibration, by_threshold : Calibration, DataFrame
        For probabilities of two classes: the calibration curve of `shown_class`, and its scores by threshold.
    assessments : list of Assessment
        The raw results, one for each fold of each of `n_repeats` repeats.
    """

    scorer: Scorer
    assessments: list[Assessment]
    n_repeats: int
    is_weighted: bool
    is_in_time: bool = field(default=False, kw_only=True)  # whether the folds are successive periods

    _value_name = "score"

    @property
    def title(self) -> str:
        return f"Scores{self._interval_note}"

    @property
    def _interval_note(self) -> str:
        resampling = self.scorer.resampling
        return f", with {percent(resampling.confidence_level)} intervals" if resampling.n_resamples else ""

    @property
    def names(self) -> list[str]:
        """The name of each score. A metric that is given for each class appears as ``f1[label]``."""
        scores = self.assessments[0].scores
        times = Counter(score.metric for score in scores)
        return [f"{score.metric}[{score.label}]" if times[score.metric] > 1 else score.metric for score in scores]

    def scores_of_metric(self, name: str) -> list[str]:
        """Return the `names` that come from the same metric as `name`: one, or one for each class."""
        metrics = dict(zip(self.names, (score.metric for score in self.assessments[0].scores), strict=True))
        return [other for other, metric in metrics.items() if metric == metrics[name]]

    @property
    def greater_is_better(self) -> pd.Series:
        """Whether a higher value is better, for each score."""
        return pd.Series(self.assessments[0].greater_is_better, self.names)

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each fold, and a column for each row of `summary`."""
        return pd.DataFrame(self._by_fold, pd.RangeIndex(1, len(self.assessments) + 1, name="fold"), self.names)

    @property
    def _by_fold(self) -> np.ndarray:
        values = [[score.value for score in assessment.scores] for assessment in self.assessments]
        return np.array(values, np.float64, order="F")

    @property
    def estimates(self) -> pd.Series:
        """Each score's mean over the folds."""
        return pd.Series(self._means, self.names)

    @property
    def _means(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._by_fold.mean(axis=0)

    @property
    def distribution(self) -> pd.DataFrame:
        """The scores in each resample. Every fold is resampled within itself, and the folds are averaged."""
        return pd.DataFrame(self._resampled, columns=self.names)

    @property
    def _resampled(self) -> np.ndarray:
        resampled = np.array([assessment.resampled for assessment in self.assessments])
        if self.n_repeats == 1:
            return resampled.mean(axis=0)
        # Repeats score the same rows again, so they add no evidence: each resample varies as one repeat does.
        repeats = np.split(resampled - self._by_fold[:, None], self.n_repeats)
        resamples = np.arange(resampled.shape[1])
        return np.mean(repeats, axis=1)[resamples % self.n_repeats, resamples] + self._means

    @property
    def _statistics(self) -> dict[str, np.ndarray]:
        """The mean of each score and, where they exist, the ends of its interval and its deviation between folds."""
        statistics = {"mean": self._means}
        if len(resampled := self._resampled):
            statistics["low"], statistics["high"] = np.array(self._intervals(resampled)).T
        if len(self.assessments) > 1:
            with np.errstate(all="ignore"):
                statistics["std"] = self._by_fold.std(axis=0, ddof=1)
        return statistics

    @property
    def summary(self) -> pd.DataFrame:
        """Each score with its interval, the class that it is about, and its standard deviation between folds.

        If a score is undefined in some resamples, the column `undefined` counts them, and the interval is of the rest.
        """
        summary = pd.DataFrame(self._statistics, pd.Index(self.names, name="metric"))
        summary = summary.rename(columns={"mean": self._value_name})
        if (undefined := (~np.isfinite(self._resampled)).sum(axis=0)).any():
            summary["undefined"] = undefined
        if self.scorer.task.classes is not None:
            summary.insert(
                0, "class", pd.Series([score.label for score in self.assessments[0].scores], summary.index, object)
            )
        return summary

    def _intervals(self, resampled: np.ndarray) -> list[Interval]:
        level = self.scorer.resampling.confidence_level
        trials = np.sum([assessment.trials for assessment in self.assessments], axis=0) / self.n_repeats
        by_fold = self._by_fold
        intervals = []
        for position, estimate in enumerate(self._means.tolist()):
            interval = wilson_if_extreme(percentile(resampled[:, position], level), estimate, trials[position], level)
            if self.is_in_time:
                widened = across_periods(interval, by_fold[:, position], level)
                interval = Interval(*np.clip(widened, *self._bounds(position, interval)).tolist())
            intervals.append(interval)
        return intervals

    def _bounds(self, position: int, within: Interval) -> tuple[float, float]:
        """Return the lowest and the highest value that the score at `position` can take."""
        first = self.assessments[0]
        name = first.scores[position].metric
        if is_metric(name):
            return metric_named(name).bounds
        # The others are sums over queries, users or rows: losses, or shares of which only a silhouette can be negative.
        is_share = first.greater_is_better[position] and within.high <= 1
        return -1.0 if name == "silhouette" else min(0.0, within.low), 1.0 if is_share else np.inf

    def paired_interval(self, by_fold: pd.Series, resampled: pd.Series) -> Interval:
        """Return the interval of a difference between two scores that share these folds and resamples.

        Parameters
        ----------
        by_fold, resampled : Series
            The difference of two columns of `scores`, and that of the same columns of `distribution`.

        Returns
        -------
        Interval
            Both ends are NaN if the difference is undefined in any fold.
        """
        if not np.isfinite(by_fold).all():
            return Interval(np.nan, np.nan)
        level = self.scorer.resampling.confidence_level
        within = percentile(resampled.to_numpy(), level)
        return across_periods(within, by_fold.to_numpy(), level) if self.is_in_time else within

    @property
    def counts(self) -> dict[str, int]:
        """What the model counted while it was scored, such as unknown users, added up over the folds."""
        names = dict.fromkeys(name for assessment in self.assessments for name in assessment.counts)
        return {name: sum(assessment.counts.get(name, 0) for assessment in self.assessments) for name in names}

    @property
    def measurements(self) -> list[Measurement]:
        """Each fold's curves and sketches. A ranker, a recommender or a clustering has none."""
        return [assessment.measurement for assessment in self.assessments if assessment.measurement]

    @property
    def confusion_matrix(self) -> pd.DataFrame:
        """The folds' matrices added up, with actual classes as rows."""
        if (classes := self.scorer.task.classes) is None:
            raise AttributeError("Only classifiers have a confusion matrix.")
        total = np.sum(
            [measurement.confusion for measurement in self.measurements if measurement.confusion is not None], axis=0
        )
        return confusion_frame(total, classes.to_pylist(), self.is_weighted)

    @property
    def calibration(self) -> threshold_curves.Calibration:
        """The share of positives and the mean probability, in each tenth of [0, 1] that has rows."""
        return threshold_curves.calibration(self._extra_sums(0))

    @property
    def by_threshold(self) -> pd.DataFrame:
        """The scores that other thresholds on the probability would give. The columns' name says of which class."""
        frame = threshold_curves.threshold_frame(self._extra_sums(1), threshold_curves.THRESHOLDS)
        return frame.rename_axis(columns=f"class {self.shown_class}")

    @property
    def shown_class(self) -> Any:
        """Of two classes, the one that `calibration` and `by_threshold` are about: the positive, or else the second."""
        task = self.scorer.task
        return task.classes[task.shape.shown].as_py() if task.classes is not None and task.shape.size == 2 else None

    def _extra_sums(self, part: int) -> np.ndarray:
        if self.scorer.task.extra_sums is None:
            raise AttributeError("This needs a classifier that gives probabilities for two classes.")
        return np.sum([measurement.extra_sums[part] for measurement in self.measurements], axis=0)

    def report_items(self) -> list[ChartSpec]:
        of_folds = ", all folds" if len(self.assessments) > 1 else ""
        if self.scorer.task.classes is None:
            charts = residual_charts(
                [measurement.residuals for measurement in self.measurements if measurement.residuals], of_folds
            )
            return [*charts, *([Facts(f"Counted while scoring{of_folds}", self.counts)] if self.counts else [])]
        matrix = self.confusion_matrix
        names = list(map(str, matrix.index))
        shown = [
            Matrix(f"Confusion matrix{of_folds}", "actual", "predicted", names, matrix.to_numpy()),
            *self._curves(),
        ]
        if self.scorer.task.extra_sums is None:
            return [*shown]
        label = self.shown_class
        shares, means = self.calibration
        return [
            *shown,
            Lines(f"Calibration of class {label}", "mean probability", "share of rows", {"": (means, shares)}, True),
            Listing(f"Scores of class {label} by threshold", self.by_threshold.reset_index()),
        ]

    def _curves(self) -> list[Any]:
        """Return the ROC and precision-recall charts. Folds are not pooled, as their models' scales differ."""
        first = self.measurements[0].curves
        n_folds = len(self.assessments)
        if len(first) == 1:
            (label,) = first
            folds = enumerate(self.measurements[:_MAX_CURVES], 1)
            about = f" of class {label}"
            sweeps = {f"fold {fold}" * (n_folds > 1): measurement.curves[label] for fold, measurement in folds}
        else:
            sweeps = {str(label): sweep for label, sweep in list(first.items())[:_MAX_CURVES]}
            about = f"s{' in fold 1' * (n_folds > 1)}, each class against the rest"
            about += f" (first {len(sweeps)} of {len(first)})" if len(sweeps) < len(first) else ""
        rocs = {name: sweep.roc()[:2] for name, sweep in sweeps.items()}
        precisions = {name: sweep.precision_recall()[1::-1] for name, sweep in sweeps.items()}
        return [
            Lines(f"ROC curve{about}", "false positive rate", "true positive rate", rocs, diagonal=True),
            Lines(f"Precision-recall curve{about}", "recall", "precision", precisions),
        ]
