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
_FLATTERED = {"inertia": "more clusters", "neighbor_distance": "fewer neighbours"}


class Conclusion(NamedTuple):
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
    """One or more models that were scored on the same folds and resamples."""

    results: Mapping[str, Scores]
    quantiles: Mapping[str, float] = field(default_factory=dict)  # the level of each model that predicts one

    @cached_property
    def metric(self) -> str:
        shared = Comparison(self.results).metrics
        return next((name for name in shared if name not in _FLATTERED), shared[0])

    @cached_property
    def scores(self) -> pd.DataFrame:
        """`mean`, `low` and `high` by model: the best first, and undefined ones last."""
        rows = [
            [found.estimates[self.metric], *found.summary.reindex(columns=["low", "high"]).loc[self.metric]]
            for found in self.results.values()
        ]
        frame = pd.DataFrame(rows, list(self.results), ["mean", "low", "high"])
        frame = frame.where(np.isfinite(frame))
        return frame.sort_values("mean", ascending=self._sign < 0, kind="stable")

    @property
    def leader(self) -> str:
        return self.scores.index[0]

    @cached_property
    def leads(self) -> list[Lead]:
        """The runner-up comes first."""
        return [self._lead_over(rival) for rival in self.scores.index[1:]]

    @property
    def winner(self) -> str | None:
        is_clear = bool(self.leads) and all(lead.is_clear for lead in self.leads)
        return self.leader if is_clear and not self._classes_disagree else None

    @property
    def _classes_disagree(self) -> bool:
        """Whether the ranking metric is given for each class, and the leader is not the best in all of them."""
        names = self._first.scores_of_metric(self.metric)
        own = self.results[self.leader].estimates[names]
        rivals = (found.estimates.reindex(names) for found in self.results.values())
        return len(names) > 1 and any((self._sign * (rival - own) > 0).any() for rival in rivals)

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
        mean, low, high = self.scores.iloc[0]
        if math.isnan(mean):
            return Conclusion(f"No answer: {self.metric} is undefined in at least one fold for {joined(self.results)}.")
        score = f"{as_text(mean)} {self._metric_words}"
        caveats = [*self._baselines(), *self._misjudged_quantiles()]
        if not self.leads:
            alone = "There is no other model of its kind to compare it with."
            return Conclusion(f"{self.leader} scores {score}.", [*self._interval("Its", low, high), alone, *caveats])
        lead, caveats = self.leads[0], [*self._exceptions(), *caveats, *self._flattery(), *self._one_class()]
        if self.winner is None:
            return Conclusion("No clear winner.", [*self._doubts(score), *caveats], self._charts())
        headline = f"{self.leader} wins, {as_text(lead.margin)} ahead of {lead.over} in {self.metric}."
        # Resamples stay within their periods, so with folds in time their count would overstate the certainty.
        in_resamples = f"and in {lead.resamples_ahead:,} of {lead.resamples:,} resamples"
        counted = "periods" if self._first.is_in_time else f"folds, {in_resamples}"
        details = [
            f"It scores {score}, against {as_text(self.scores['mean'].iloc[1])}.",
            *self._interval("The lead's", lead.low, lead.high),
            f"It was ahead in {lead.folds_ahead:,} of {len(self._first.assessments):,} {counted}.",
        ]
        if others := [other.over for other in self.leads[1:]]:
            details.append(f"It also clearly beats {joined(others)}.")
        return Conclusion(headline, details + caveats, self._charts())

    def distribution(self) -> list[ChartSpec]:
        """Of the lead over the runner-up. With folds in time, the resamples show too little of its variation."""
        if not self.leads or self._first.is_in_time or not (lead := self.leads[0]).resamples:
            return []
        title, label = f"Lead of {self.leader} over {lead.over}, in each resample", f"lead in {self.metric}"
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
    def _fewest_resamples(self) -> int:
        """With fewer, an interval's ends lie beyond the most extreme resamples, and it comes out too narrow."""
        return math.ceil(round(2 / (1 - self._level), 6)) - 1

    @property
    def _metric_words(self) -> str:
        label = self._first.assessments[0].scores[self._first.names.index(self.metric)].label
        about = "" if label is None or self.metric.endswith("]") else f" for class {label}"
        return f"in {self.metric}{about} ({'higher' if self._sign > 0 else 'lower'} is better)"

    def _resampled(self, rival: str) -> np.ndarray:
        own, other = (self.results[name].distribution[self.metric].to_numpy() for name in (self.leader, rival))
        return (leads := self._sign * (own - other))[np.isfinite(leads)]

    def _lead_over(self, rival: str) -> Lead:
        by_fold = self._sign * (self.results[self.leader].scores - self.results[rival].scores)[self.metric]
        margin, resampled = float(by_fold.mean(skipna=False)) + 0.0, self._resampled(rival)
        margin = margin if math.isfinite(margin) else math.nan
        interval = self._first.paired_interval(by_fold, pd.Series(resampled))
        low, high = (end + 0.0 for end in interval)  # adding zero turns -0.0 into 0.0
        is_clear = margin > 0 and low > 0 and len(resampled) >= self._fewest_resamples
        n_ahead = int((by_fold > 0).sum()), int((resampled > 0).sum())
        return Lead(rival, margin, low, high, is_clear, *n_ahead, len(resampled))

    def _interval(self, whose: str, low: float, high: float) -> list[str]:
        return [] if math.isnan(low) else [f"{whose} {_interval(self._level, low, high)}."]

    def _doubts(self, score: str) -> list[str]:
        undefined = [lead.over for lead in self.leads if math.isnan(lead.margin)]
        unclear = [lead for lead in self.leads if not lead.is_clear and lead.over not in undefined]
        said = [f"{self.leader} scores {score}, which no other model exceeds."]
        if unclear and (lead := unclear[0]).resamples < self._fewest_resamples:
            said.append(
                f"It leads {lead.over} by {as_text(lead.margin)}, but {lead.resamples:,} resamples cannot tell that "
                f"from chance: a {percent(self._level)} interval needs n_resamples of {self._fewest_resamples} or more."
            )
        elif unclear:
            interval = _interval(self._level, lead.low, lead.high)
            said.append(f"Its lead of {as_text(lead.margin)} over {lead.over} may be chance: the {interval}.")
        if unclear[1:]:
            said.append(f"Nor can it be told from {joined([lead.over for lead in unclear[1:]], 'or')}.")
        if beaten := [lead.over for lead in self.leads if lead.is_clear]:
            said.append(f"It clearly beats {joined(beaten)}.")
        if undefined:
            said.append(f"The score of {joined(undefined)} is undefined, and cannot be compared.")
        return said

    def _exceptions(self) -> list[str]:
        """The other metrics in which the leader is clearly beaten."""
        if self.leads[0].resamples < self._fewest_resamples:
            return []
        better = Comparison(self.results).against(self.leader)["better"].dropna()
        lost = [name for name in better[better != self.leader].index.unique("metric") if name not in _FLATTERED]
        if self.leader in self.quantiles and pinball_level(self.metric) is not None:
            lost = [name for name in lost if pinball_level(name) is not None]  # the others do not judge a quantile
        return [f"Another model is clearly better than {self.leader} in {joined(lost)}."] if lost else []

    def _baselines(self) -> list[str]:
        """A recommender's scores have baselines beside them, named like ``rmse (biases)``, from the same resamples."""
        found, unbeaten = self.results[self.leader], []
        for name in found.names:
            metric, _, baseline = name.partition(" (")
            if baseline and metric in found.names:
                sign = 1 if found.greater_is_better[metric] else -1
                gains = (sign * (frame[metric] - frame[name]) for frame in (found.scores, found.distribution))
                if found.paired_interval(*gains).low <= 0:
                    unbeaten.append(name)
        return [f"{self.leader} does not clearly beat the simple baseline in {joined(unbeaten)}."] if unbeaten else []

    def _misjudged_quantiles(self) -> list[str]:
        """Say which models predict a quantile that the ranking metric does not measure."""
        measured = 0.5 if self.metric in ("mae", "neg_mean_absolute_error") else pinball_level(self.metric)
        return [
            f"Note that {name} predicts the {level:g} quantile, which {self.metric} does not measure: use pinball_loss."
            for name, level in self.quantiles.items()
            if level != measured
        ]

    def _one_class(self) -> list[str]:
        if len(self._first.scores_of_metric(self.metric)) == 1:
            return []
        return [f"Note that {self.metric} is about one class, and none was chosen: set data.pos_label, or an average."]

    def _flattery(self) -> list[str]:
        if (setting := _FLATTERED.get(self.metric)) is None:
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

    def interval(at: int) -> str:
        return _interval(level, rows["low"].iloc[at], rows["high"].iloc[at])

    lowest, highest = (as_text(rows["estimate"].iloc[at]) for at in (0, -1))
    if len(summary) == 1:
        return Conclusion(f"{name} is {lowest}.", [f"Its {interval(0)}."])
    first, last = as_label(rows.index[0]), as_label(rows.index[-1])
    details = [f"The lowest is for {first}, whose {interval(0)}.", f"The highest is for {last}, whose {interval(-1)}."]
    return Conclusion(f"{name}: {len(rows):,} estimates, from {lowest} to {highest}.", details)


@dataclass(frozen=True)
class Verdict:
    """Bootstraps are the answer only if no model has a score."""

    standings: Sequence[Standing]
    bootstraps: Mapping[str, tuple[pd.DataFrame, float]]  # each one's summary and confidence level
    leaking_columns: Sequence[str] = ()  # the features that are suspected of giving the target away

    @cached_property
    def answers(self) -> list[Conclusion]:
        if not self.standings:
            estimates = [_estimates(name, *found) for name, found in self.bootstraps.items()]
            return estimates or [Conclusion("No model has a score.", ["They were fitted on all the rows, and saved."])]
        found = [standing.answer() for standing in self.standings]
        if len(found) > 1:
            apart = "Models of different kinds are scored differently, so no winner is named across kinds."
            found[-1] = found[-1]._replace(details=[*found[-1].details, apart])
        if self.leaking_columns:
            doubt = f"The scores may be too good, since {joined(map(repr, self.leaking_columns))} may leak the target."
            found[0] = found[0]._replace(details=[doubt, *found[0].details])
        return found

    @property
    def sentence(self) -> str:
        """A line for each answer."""
        return "\n".join(answer.text for answer in self.answers)

    def as_data(self) -> dict[str, Any]:
        return {"sentence": self.sentence, "standings": [standing.as_data() for standing in self.standings]}
