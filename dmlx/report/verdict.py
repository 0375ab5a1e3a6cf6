"""The answer of a run: which model won, by how much, and how surely.

The leader is the model with the best first score. It wins only if its paired interval against every rival excludes 0.
That needs no correction for the number of rivals: the claim stands or falls with its weakest comparison.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dmlx.evaluation.comparison import Comparison
from dmlx.evaluation.results import percent
from dmlx.evaluation.scoring import Scores
from dmlx.metrics.catalogue import pinball_level
from dmlx.plots.specs import ChartSpec, HistogramChart, Intervals
from dmlx.report.text import as_label, as_text, joined

# A setting improves these scores whatever the data, so they rank models only if there is no other.
_IMPROVED_BY_A_SETTING = {"inertia": "more clusters", "neighbor_distance": "fewer neighbours"}


class Conclusion(NamedTuple):
    """A headline, the sentences that support it, and any charts that go with it."""

    headline: str
    details: Sequence[str] = ()
    report_items: Sequence[ChartSpec] = ()

    @property
    def text(self) -> str:
        return " ".join([self.headline, *self.details])


class Lead(NamedTuple):
    """How far the leader is ahead of one rival. Positive is better, whichever way the metric runs."""

    over: str
    margin: float
    low: float
    high: float
    is_clear: bool
    folds_ahead: int
    resamples_ahead: int
    resamples: int  # in which both scores are defined


@dataclass(frozen=True)
class Standing:
    """The ranking of one or more models that were scored on the same folds and resamples."""

    results: Mapping[str, Scores]
    quantiles: Mapping[str, float] = field(default_factory=dict)  # the level of each model that predicts one

    @cached_property
    def metric(self) -> str:
        """The metric that ranks the models."""
        shared = Comparison(self.results).metrics
        return next((name for name in shared if name not in _IMPROVED_BY_A_SETTING), shared[0])

    @cached_property
    def scores(self) -> pd.DataFrame:
        """`mean`, `low` and `high` by model: the best first, and undefined ones last."""
        rows = [
            [result.estimates[self.metric], *result.summary.reindex(columns=["low", "high"]).loc[self.metric]]
            for result in self.results.values()
        ]
        frame = pd.DataFrame(rows, list(self.results), ["mean", "low", "high"])
        frame = frame.where(np.isfinite(frame))
        return frame.sort_values("mean", ascending=self._sign < 0, kind="stable")

    @property
    def leader(self) -> str:
        return self.scores.index[0]

    @cached_property
    def leads(self) -> list[Lead]:
        """The leader's lead over each rival, starting with the runner-up."""
        return [self._lead_over(rival) for rival in self.scores.index[1:]]

    @property
    def winner(self) -> str | None:
        """The leader, if it is clearly ahead of every rival."""
        is_clear = bool(self.leads) and all(lead.is_clear for lead in self.leads)
        return self.leader if is_clear and not self._classes_disagree else None

    @property
    def _classes_disagree(self) -> bool:
        """Whether the ranking metric is given for each class, and the leader is not the best in all of them."""
        names = self._first.scores_of_metric(self.metric)
        best = self.results[self.leader].estimates[names]
        rivals = (result.estimates.reindex(names) for result in self.results.values())
        return len(names) > 1 and any((self._sign * (rival - best) > 0).any() for rival in rivals)

    def as_data(self) -> dict[str, Any]:
        is_defined = not math.isnan(self.scores["mean"].iloc[0])
        return {
            "models": list(self.scores.index),
            "metric": self.metric,
            "greater_is_better": self._sign > 0,
            "leader": self.leader if is_defined else None,
            "winner": self.winner,
            "leads": [lead._asdict() for lead in self.leads],
        }

    def answer(self) -> Conclusion:
        """Return the ranking in words."""
        mean, low, high = self.scores.iloc[0]
        if math.isnan(mean):
            return Conclusion(f"No answer: {self.metric} is undefined in at least one fold for {joined(self.results)}.")
        score = f"{as_text(mean)} {self._metric_words}"
        caveats = [*self._baseline_caveats(), *self._quantile_caveats()]
        if not self.leads:
            alone = "There is no other model of its kind to compare it with."
            return Conclusion(f"{self.leader} scores {score}.", [*self._interval("Its", low, high), alone, *caveats])
        lead = self.leads[0]
        caveats = [*self._lost_metric_caveats(), *caveats, *self._setting_caveats(), *self._class_caveats()]
        if self.winner is None:
            return Conclusion("No clear winner.", [*self._doubts(score), *caveats], self._charts())
        headline = f"{self.leader} wins, {as_text(lead.margin)} ahead of {lead.over} in {self.metric}."
        # Resamples stay within their periods, so with folds in time their count would overstate the certainty.
        n_folds = len(self._first.assessments)
        in_resamples = f"in {lead.resamples_ahead:,} of {lead.resamples:,} resamples"
        counted = "periods" if self._first.is_in_time else f"folds, and {in_resamples}"
        details = [
            f"It scores {score}, against {as_text(self.scores['mean'].iloc[1])}.",
            *self._interval("The lead's", lead.low, lead.high),
            f"It was ahead in {lead.folds_ahead:,} of {n_folds:,} {counted}."
            if n_folds > 1
            else f"It was ahead {in_resamples}.",
        ]
        others = [other.over for other in self.leads[1:]]
        if others:
            details.append(f"It also clearly beats {joined(others)}.")
        return Conclusion(headline, details + caveats, self._charts())

    def distribution(self) -> list[ChartSpec]:
        """Return a histogram of the lead over the runner-up. Folds in time get none: it would understate the spread."""
        if not self.leads or self._first.is_in_time or not self.leads[0].resamples:
            return []
        lead = self.leads[0]
        title = f"Lead of {self.leader} over {lead.over}, in each resample"
        label = f"lead in {self.metric}"
        return [
            HistogramChart(title, label, "resamples", self._resampled(lead.over), lead.margin, (lead.low, lead.high))
        ]

    @property
    def _first(self) -> Scores:
        return next(iter(self.results.values()))

    @property
    def _sign(self) -> int:
        return 1 if self._first.greater_is_better[self.metric] else -1

    @property
    def _level(self) -> float:
        return self._first.scorer.resampling.confidence_level

    @property
    def _min_resamples(self) -> int:
        """The fewest resamples for an interval. With fewer, its ends would lie beyond the most extreme resamples."""
        return math.ceil(round(2 / (1 - self._level), 6)) - 1

    @property
    def _min_units(self) -> int:
        """The fewest rows or groups for a clear lead. Fewer would too often all favour one model by chance."""
        return math.ceil(math.log2(2 / (1 - self._level)))

    @property
    def _has_too_few_units(self) -> bool:
        first, *other_folds = self._first.assessments
        return not other_folds and first.n_units is not None and first.n_units < self._min_units

    @property
    def _metric_words(self) -> str:
        label = self._first.assessments[0].scores[self._first.names.index(self.metric)].label
        about = "" if label is None or self.metric.endswith("]") else f" for class {label}"
        return f"in {self.metric}{about} ({'higher' if self._sign > 0 else 'lower'} is better)"

    def _resampled(self, rival: str) -> np.ndarray:
        """Return the lead over `rival` in each resample where it is defined."""
        best, other = (self.results[name].distribution[self.metric].to_numpy() for name in (self.leader, rival))
        leads = self._sign * (best - other)
        return leads[np.isfinite(leads)]

    def _lead_over(self, rival: str) -> Lead:
        by_fold = self._sign * (self.results[self.leader].scores - self.results[rival].scores)[self.metric]
        resampled = self._resampled(rival)
        margin = float(by_fold.mean(skipna=False)) + 0.0
        margin = margin if math.isfinite(margin) else math.nan
        interval = self._first.paired_interval(by_fold, pd.Series(resampled))
        low, high = (end + 0.0 for end in interval)  # adding zero turns -0.0 into 0.0
        is_clear = margin > 0 and low > 0 and len(resampled) >= self._min_resamples and not self._has_too_few_units
        folds_ahead = int((by_fold > 0).sum())
        resamples_ahead = int((resampled > 0).sum())
        return Lead(rival, margin, low, high, is_clear, folds_ahead, resamples_ahead, len(resampled))

    def _interval(self, whose: str, low: float, high: float) -> list[str]:
        return [] if math.isnan(low) else [f"{whose} {_interval(self._level, low, high)}."]

    def _doubts(self, score: str) -> list[str]:
        """Return the sentences that say why no model has won."""
        undefined = [lead.over for lead in self.leads if math.isnan(lead.margin)]
        unclear = [lead for lead in self.leads if not lead.is_clear and lead.over not in undefined]
        sentences = [f"{self.leader} scores {score}, which no other model exceeds."]
        lead = unclear[0] if unclear else None
        if lead and lead.resamples < self._min_resamples:
            sentences.append(
                f"It leads {lead.over} by {as_text(lead.margin)}, but {lead.resamples:,} resamples cannot tell that "
                f"from chance: a {percent(self._level)} interval needs n_resamples of {self._min_resamples} or more."
            )
        elif lead and self._has_too_few_units:
            sentences.append(
                f"It leads {lead.over} by {as_text(lead.margin)}, but it takes at least {self._min_units} rows, or "
                "groups if there are any, to tell that from chance."
            )
        elif lead:
            interval = _interval(self._level, lead.low, lead.high)
            sentences.append(f"Its lead of {as_text(lead.margin)} over {lead.over} may be chance: the {interval}.")
        if unclear[1:]:
            sentences.append(f"Nor can it be told from {joined([lead.over for lead in unclear[1:]], 'or')}.")
        beaten = [lead.over for lead in self.leads if lead.is_clear]
        if beaten:
            sentences.append(f"It clearly beats {joined(beaten)}.")
        if undefined:
            sentences.append(f"The score of {joined(undefined)} is undefined, and cannot be compared.")
        return sentences

    def _lost_metric_caveats(self) -> list[str]:
        """Say which rivals clearly beat the leader in other metrics."""
        if self.leads[0].resamples < self._min_resamples or self._has_too_few_units:
            return []
        better = Comparison(self.results).against(self.leader)["better"].dropna()
        losses = better[better != self.leader]
        judges_quantile = self.leader in self.quantiles and pinball_level(self.metric) is not None
        metrics_by_rival: dict[str, list[str]] = {}
        for metric, rival in zip(losses.index.get_level_values("metric"), losses, strict=True):
            # Only a pinball loss says how well a quantile is predicted.
            if metric not in _IMPROVED_BY_A_SETTING and not (judges_quantile and pinball_level(metric) is None):
                metrics_by_rival.setdefault(rival, []).append(metric)
        rivals_by_metrics: dict[str, list[str]] = {}
        for rival, metrics in metrics_by_rival.items():
            rivals_by_metrics.setdefault(joined(metrics), []).append(rival)
        return [
            f"{joined(rivals)} {'is' if len(rivals) == 1 else 'are'} clearly better than {self.leader} in {metrics}."
            for metrics, rivals in rivals_by_metrics.items()
        ]

    def _baseline_caveats(self) -> list[str]:
        """Say which baselines a recommender does not clearly beat. Their scores are named like ``rmse (biases)``."""
        result = self.results[self.leader]
        unbeaten = []
        for name in result.names:
            metric, _, baseline = name.partition(" (")
            if baseline and metric in result.names:
                sign = 1 if result.greater_is_better[metric] else -1
                gains = (sign * (frame[metric] - frame[name]) for frame in (result.scores, result.distribution))
                if result.paired_interval(*gains).low <= 0:
                    unbeaten.append(name)
        return [f"{self.leader} does not clearly beat the simple baseline in {joined(unbeaten)}."] if unbeaten else []

    def _quantile_caveats(self) -> list[str]:
        """Say which models predict a quantile that the ranking metric does not measure."""
        measured = 0.5 if self.metric in ("mae", "neg_mean_absolute_error") else pinball_level(self.metric)
        return [
            f"Note that {name} predicts the {level:g} quantile, which {self.metric} does not measure: use pinball_loss."
            for name, level in self.quantiles.items()
            if level != measured
        ]

    def _class_caveats(self) -> list[str]:
        if len(self._first.scores_of_metric(self.metric)) == 1:
            return []
        return [f"Note that {self.metric} is about one class, and none was chosen: set data.pos_label, or an average."]

    def _setting_caveats(self) -> list[str]:
        setting = _IMPROVED_BY_A_SETTING.get(self.metric)
        if setting is None:
            return []
        return [f"Note that {self.metric} always falls with {setting}, and depends on how the columns are scaled."]

    def _charts(self) -> list[ChartSpec]:
        shown = [Intervals.of(f"Each model's {self.metric}", self.metric, self.scores, "mean")]
        if self.leads[0].resamples:
            leads = pd.DataFrame(self.leads).set_index("over")
            title = f"Lead of {self.leader} over each rival"
            shown.append(
                Intervals.of(title, f"lead in {self.metric}, clear if all above 0", leads, "margin", reference=0)
            )
        return [replace(chart, is_sorted=True) for chart in shown]


def _interval(level: float, low: float, high: float) -> str:
    return f"{percent(level)} interval runs from {as_text(low)} to {as_text(high)}"


def _estimates(name: str, summary: pd.DataFrame, level: float) -> Conclusion:
    rows = summary.dropna(subset="estimate").sort_values("estimate", kind="stable")
    if rows.empty:
        return Conclusion(f"{name} is undefined.")

    def interval(row: int) -> str:
        return _interval(level, rows["low"].iloc[row], rows["high"].iloc[row])

    lowest, highest = (as_text(rows["estimate"].iloc[row]) for row in (0, -1))
    if len(summary) == 1:
        return Conclusion(f"{name} is {lowest}.", [f"Its {interval(0)}."])
    first = as_label(rows.index[0])
    last = as_label(rows.index[-1])
    details = [f"The lowest is for {first}, whose {interval(0)}.", f"The highest is for {last}, whose {interval(-1)}."]
    return Conclusion(f"{name}: {len(rows):,} estimates, from {lowest} to {highest}.", details)


@dataclass(frozen=True)
class Verdict:
    """The conclusions of a whole run: one for each kind of model or, if no model has a score, for each bootstrap."""

    standings: Sequence[Standing]
    bootstraps: Mapping[str, tuple[pd.DataFrame, float]]  # each one's summary and confidence level
    leaking_columns: Sequence[str] = ()  # the features that are suspected of giving the target away
    has_models: bool = True

    @cached_property
    def answers(self) -> list[Conclusion]:
        if not self.standings:
            estimates = [_estimates(name, summary, level) for name, (summary, level) in self.bootstraps.items()]
            if not (estimates or self.has_models):
                return [Conclusion("The table was prepared and saved.", [])]
            return estimates or [Conclusion("No model has a score.", ["They were fitted on all the rows, and saved."])]
        answers = [standing.answer() for standing in self.standings]
        if len(answers) > 1:
            apart = "Models of different kinds are scored differently, so no winner is named across kinds."
            answers[-1] = answers[-1]._replace(details=[*answers[-1].details, apart])
        if self.leaking_columns:
            doubt = f"The scores may be too good, since {joined(map(repr, self.leaking_columns))} may leak the target."
            answers[0] = answers[0]._replace(details=[doubt, *answers[0].details])
        return answers

    @property
    def sentence(self) -> str:
        """A line for each answer."""
        return "\n".join(answer.text for answer in self.answers)

    def as_data(self) -> dict[str, Any]:
        return {"sentence": self.sentence, "standings": [standing.as_data() for standing in self.standings]}
