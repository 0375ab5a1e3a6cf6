"""Scores with intervals: of one fitted model on one table, or averaged over folds."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from dmlx import engine
from dmlx.data.dataset import Inputs
from dmlx.evaluation.bootstrap.intervals import Interval, across_periods, percentile, wilson_if_extreme
from dmlx.evaluation.results import Result, percent
from dmlx.evaluation.scorer import Assessment, Resampling, Scorer, Scoring, with_own_groups
from dmlx.metrics import threshold_curves
from dmlx.metrics.catalogue import is_metric, metric_named
from dmlx.metrics.functions import confusion_frame
from dmlx.metrics.measure import Measurement
from dmlx.metrics.regression import residual_charts
from dmlx.models.pipeline import as_estimator
from dmlx.plots.specs import ChartSpec, Facts, Lines, Listing, Matrix

_MAX_CURVES = 10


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
    """Score a fitted model on `X`. Each score's interval comes from resampling the rows, or else whole `groups`."""
    resampling = Resampling(n_resamples, confidence_level, random_state)
    return evaluate_inputs(model, Inputs.to_score(X, y, sample_weight, groups), scoring, pos_label, resampling)


def evaluate_inputs(model: Any, inputs: Inputs, scoring: Scoring, pos_label: Any, resampling: Resampling) -> "Scores":
    check_is_fitted(model := as_estimator(model))
    with engine.span("evaluate"):
        scorer = Scorer.after_fitting(model, inputs, scoring, pos_label, resampling).with_curves(model)
        return Scores(scorer, [scorer.assess(model, with_own_groups(model, inputs))], 1, inputs.weight is not None)


@dataclass(frozen=True, repr=False, eq=False)
class Scores(Result):
    """The mean of `assessments`: one, or one for each fold of each repeat."""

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
        """A metric that is given for each class appears as ``f1[label]``."""
        scores = self.assessments[0].scores
        times = Counter(score.metric for score in scores)
        return [f"{s.metric}[{s.label}]" if times[s.metric] > 1 else s.metric for s in scores]

    def scores_of_metric(self, name: str) -> list[str]:
        """Return the `names` that come from the same metric as `name`: one, or one for each class."""
        metrics = dict(zip(self.names, (score.metric for score in self.assessments[0].scores), strict=True))
        return [other for other, metric in metrics.items() if metric == metrics[name]]

    @property
    def greater_is_better(self) -> pd.Series:
        return pd.Series(self.assessments[0].greater_is_better, self.names)

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each fold, and a column for each row of `summary`."""
        values = [[score.value for score in assessment.scores] for assessment in self.assessments]
        return pd.DataFrame(values, pd.RangeIndex(1, len(values) + 1, name="fold"), self.names)

    @property
    def estimates(self) -> pd.Series:
        return self.scores.mean(skipna=False)

    @property
    def distribution(self) -> pd.DataFrame:
        """The scores in each resample. Every fold is resampled within itself, and the folds are averaged."""
        resampled = np.array([assessment.resampled for assessment in self.assessments])
        if self.n_repeats == 1:
            return pd.DataFrame(resampled.mean(axis=0), columns=self.names)
        # Repeats score the same rows again, so they add no evidence: each resample varies as one repeat does.
        repeats = np.split(resampled - self.scores.to_numpy()[:, None], self.n_repeats)
        turns = np.arange(resampled.shape[1])
        return (
            pd.DataFrame(np.mean(repeats, axis=1)[turns % self.n_repeats, turns], columns=self.names) + self.estimates
        )

    @property
    def summary(self) -> pd.DataFrame:
        """Each score with its interval, the class that it is about, and its standard deviation between folds.

        If a score is undefined in some resamples, the column `undefined` counts them, and the interval is of the rest.
        """
        summary = self.estimates.to_frame(self._value_name).rename_axis("metric")
        distribution = self.distribution
        if len(distribution):
            summary[["low", "high"]] = self._intervals(distribution)
        if len(self.assessments) > 1:
            summary["std"] = self.scores.std(skipna=False)
        if (undefined := (~np.isfinite(distribution)).sum()).any():
            summary["undefined"] = undefined
        if self.scorer.task.classes is not None:
            summary.insert(0, "class", pd.Series([s.label for s in self.assessments[0].scores], summary.index, object))
        return summary

    def _intervals(self, distribution: pd.DataFrame) -> list[Interval]:
        level = self.scorer.resampling.confidence_level
        trials = np.sum([assessment.trials for assessment in self.assessments], axis=0) / self.n_repeats
        by_fold = self.scores.to_numpy()
        resampled = distribution.to_numpy()
        intervals = []
        for at, estimate in enumerate(self.estimates):
            interval = wilson_if_extreme(percentile(resampled[:, at], level), estimate, trials[at], level)
            if self.is_in_time:
                widened = across_periods(interval, by_fold[:, at], level)
                interval = Interval(*np.clip(widened, *self._bounds(at, interval)).tolist())
            intervals.append(interval)
        return intervals

    def _bounds(self, at: int, within: Interval) -> tuple[float, float]:
        """Return the lowest and the highest value that the score at position `at` can take."""
        first = self.assessments[0]
        name = first.scores[at].metric
        if is_metric(name):
            return metric_named(name).bounds
        # The others are sums over queries, users or rows: losses, or shares of which only a silhouette can be negative.
        is_share = first.greater_is_better[at] and within.high <= 1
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
    def _measurements(self) -> list[Measurement]:
        return [assessment.measurement for assessment in self.assessments if assessment.measurement]

    @property
    def confusion_matrix(self) -> pd.DataFrame:
        """The folds' matrices added up, with actual classes as rows."""
        if (classes := self.scorer.task.classes) is None:
            raise AttributeError("Only classifiers have a confusion matrix.")
        total = np.sum([found.confusion for found in self._measurements if found.confusion is not None], axis=0)
        return confusion_frame(total, classes.to_pylist(), self.is_weighted)

    @property
    def calibration(self) -> threshold_curves.Calibration:
        """The share of positives and the mean probability, in each tenth of [0, 1] that has rows."""
        return threshold_curves.calibration(self._view(0))

    @property
    def by_threshold(self) -> pd.DataFrame:
        """The scores that other thresholds on the probability would give. The columns' name says of which class."""
        frame = threshold_curves.threshold_frame(self._view(1), threshold_curves.THRESHOLDS)
        return frame.rename_axis(columns=f"class {self.shown_class}")

    @property
    def shown_class(self) -> Any:
        """Of two classes, the one that `calibration` and `by_threshold` are about: the positive, or else the second."""
        task = self.scorer.task
        return task.classes[task.shape.shown].as_py() if task.classes is not None and task.shape.size == 2 else None

    def _view(self, part: int) -> np.ndarray:
        if self.scorer.task.view is None:
            raise AttributeError("This needs a classifier that gives probabilities for two classes.")
        return np.sum([found.view[part] for found in self._measurements], axis=0)

    def report_items(self) -> list[ChartSpec]:
        of_folds = ", all folds" if len(self.assessments) > 1 else ""
        if self.scorer.task.classes is None:
            charts = residual_charts([found.residuals for found in self._measurements if found.residuals], of_folds)
            return [*charts, *([Facts(f"Counted while scoring{of_folds}", self.counts)] if self.counts else [])]
        matrix = self.confusion_matrix
        names = list(map(str, matrix.index))
        shown = [
            Matrix(f"Confusion matrix{of_folds}", "actual", "predicted", names, matrix.to_numpy()),
            *self._curves(),
        ]
        if self.scorer.task.view is None:
            return [*shown]
        label = self.shown_class
        shares, means = self.calibration
        return [
            *shown,
            Lines(f"Calibration of class {label}", "mean probability", "share of rows", {"": (means, shares)}, True),
            Listing(f"Scores of class {label} by threshold", self.by_threshold.reset_index()),
        ]

    def _curves(self) -> list[Any]:
        """Curves are never pooled, since the folds' models score on different scales."""
        first = self._measurements[0].curves
        n_folds = len(self.assessments)
        if len(first) == 1:
            (label,) = first
            folds = enumerate(self._measurements[:_MAX_CURVES], 1)
            about = f" of class {label}"
            sweeps = {f"fold {n}" * (n_folds > 1): m.curves[label] for n, m in folds}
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
