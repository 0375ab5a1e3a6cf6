"""What a model would do in use, in words for a reader who decides whether to use it and is no data scientist."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dmlx.evaluation.gains import gains_of, positive_position
from dmlx.evaluation.scoring import Scores
from dmlx.explanations.drivers import Driver, Drivers
from dmlx.metrics.regression import error_quantiles
from dmlx.plots.specs import Lines, Listing
from dmlx.report.outcomes import DecisionRule, ThresholdOutcomes
from dmlx.report.text import as_amount, as_share, joined
from dmlx.report.verdict import Conclusion

_HEADLINE_TOP = 0.1
_LISTED_TOPS = [0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0]
_ERROR_LEVELS = (0.5, 0.9)
_DRIVERS_IN_WORDS = 3
_MIN_SHARE_IN_WORDS = 0.05

# The scores of rankers and recommenders in words, and how the figure in each is written.
_SCORE_SENTENCES = {
    "precision@": ("Of the top {k} for a {unit}, {} are relevant", as_share),
    "recall@": ("The top {k} for a {unit} hold {} of the relevant items", as_share),
    "ndcg@": ("The top {k} for a {unit} are worth {} of the best possible {k}", as_share),
    "ndcg": ("The list for a {unit} is worth {} of the best possible order", as_share),
    "mae": ("A predicted rating is off by {} on average", as_amount),
    "rmse": ("A predicted rating is typically off by {}", as_amount),
}
_BASELINES = {"popularity": "a list of the most popular items", "biases": "a guess from user and item averages"}


class ModelTraits(NamedTuple):
    """What the report says of the model that was fitted on all the rows."""

    rule: DecisionRule | None = None
    drivers: Drivers | None = None
    cluster_shares: Sequence[float] = ()
    unit: str | None = None  # what a list is made for: "user" or "query"


@dataclass(frozen=True)
class Usefulness:
    """The figures and the words for the model called `name`."""

    name: str
    target: str
    scores: Scores
    traits: ModelTraits

    @cached_property
    def gains(self) -> pd.DataFrame | None:
        return gains_of(self.scores)

    @cached_property
    def outcomes(self) -> ThresholdOutcomes | None:
        return ThresholdOutcomes.of(self.name, self.scores, self.traits.rule)

    @cached_property
    def _errors(self) -> list[float]:
        """The size that half of a regressor's errors stay within, and the same for nine in ten."""
        return error_quantiles([part.residuals for part in self.scores.measurements if part.residuals], _ERROR_LEVELS)

    @property
    def _classes(self) -> list[Any] | None:
        classes = self.scores.scorer.task.classes
        return None if classes is None else classes.to_pylist()

    @property
    def _positive(self) -> str | None:
        """What makes a row a positive, such as "churn is yes"."""
        position = positive_position(self.scores)
        return None if self._classes is None or position is None else f"{self.target} is {self._classes[position]}"

    def as_data(self) -> dict[str, Any]:
        """Return the figures that apply to this model."""
        data: dict[str, Any] = {}
        if self.gains is not None:
            data["gains"] = self.gains.reset_index().to_dict("records")
        if self.outcomes is not None:
            data["threshold"] = self.outcomes.as_data()
        if self._errors:
            data["absolute_error"] = dict(zip(("median", "percentile_90"), self._errors, strict=True))
        if self.traits.cluster_shares:
            data["cluster_shares"] = list(self.traits.cluster_shares)
        if self.traits.drivers is not None:
            data["drivers"] = self.traits.drivers
        return data

    def conclusions(self) -> list[Conclusion]:
        """Return all that applies to this model."""
        threshold = None if self.outcomes is None else self.outcomes.conclusion(self.target)
        parts = [self._of_classes(), self._of_errors(), self._of_gains(), threshold, self._of_lists()]
        return [part for part in [*parts, self._of_clusters(), self._of_drivers()] if part is not None]

    def _of_gains(self) -> Conclusion | None:
        gains = self.gains
        if gains is None:
            return None
        top = gains.loc[_HEADLINE_TOP]
        rows = f"The top {as_share(_HEADLINE_TOP)} of rows"
        if self._positive is not None:
            whole = "the positives"
            means = gains["mean"].map(as_share)
            mean_name = "of them positive"
            details = [
                f"A positive is a row where {self._positive}, and the top rows are those that {self.name} finds most "
                f"likely to be one. Of them, {means[_HEADLINE_TOP]} are positives, against {means[1.0]} of all rows."
            ]
        else:
            whole = f"the total {self.target}"
            means = gains["mean"].map(as_amount)
            mean_name = "their mean"
            details = [
                f"The top rows are those for which {self.name} predicts the most. Their actual {self.target} averages "
                f"about {means[_HEADLINE_TOP]}, against {means[1.0]} in all rows."
            ]
        if np.isnan(top["captured"]):
            return None if self._positive else Conclusion(f"{rows} average about {means[_HEADLINE_TOP]}.", details)
        lowest, highest = map(as_share, top[["lowest_fold", "highest_fold"]])
        if lowest != highest:
            tests = f"{len(self.scores.assessments):,} {'periods' if self.scores.is_in_time else 'separate tests'}"
            details.append(f"In the {tests}, the top rows held from {lowest} to {highest} of {whole}.")
        shares = gains.reset_index()[["top", "captured", "lowest_fold", "highest_fold"]].to_numpy()
        curve = tuple(np.vstack([np.zeros(4), shares]).T)
        chart = Lines(
            "Gains curve. The dashed line picks rows at random",
            "top rows, as a share of all",
            f"share of {whole}",
            {"": curve},
            diagonal=True,
            in_percent=True,
        )
        columns = {"top rows": gains.index.map(as_share), "hold": gains["captured"].map(as_share), mean_name: means}
        table = Listing(f"The share of {whole} in the top rows", pd.DataFrame(columns).loc[_LISTED_TOPS])
        return Conclusion(f"{rows} hold {as_share(top['captured'])} of {whole}.", details, [chart, table])

    def _of_classes(self) -> Conclusion | None:
        """Say how often a classifier of more than two classes is right, and what it confuses most."""
        classes = self._classes
        if classes is None or len(classes) <= 2:
            return None
        matrix = self.scores.confusion_matrix.to_numpy(np.float64)
        shares = matrix / matrix.sum()
        details = [f"Always answering the commonest class would be right for {as_share(shares.sum(axis=1).max())}."]
        mistakes = shares - np.diag(shares.diagonal())
        if mistakes.any():
            actual, predicted = divmod(int(mistakes.argmax()), len(classes))
            details.append(
                f"Its commonest mistake is to answer {classes[predicted]} where {self.target} is {classes[actual]}, "
                f"which it does in {as_share(mistakes.max())} of all rows."
            )
        return Conclusion(f"{self.name} gives the right class for {as_share(shares.trace())} of the rows.", details)

    def _of_errors(self) -> Conclusion | None:
        if not self._errors:
            return None
        half, most = map(as_amount, self._errors)
        details = [f"Nine in ten are within {most}."]
        estimates = self.scores.estimates
        if "coverage" in estimates:
            details.append(
                f"Its prediction intervals hold the actual value in {as_share(estimates['coverage'])} of rows."
            )
        if "interval_width" in estimates:
            details.append(f"An interval is {as_amount(estimates['interval_width'])} wide on average.")
        return Conclusion(f"Half of the predictions are within {half} of the actual {self.target}.", details)

    def _of_lists(self) -> Conclusion | None:
        """Put the scores of a ranker or a recommender into words, each beside its baseline's."""
        estimates = self.scores.estimates.dropna()
        sentences = []
        for metric, estimate in estimates.items() if self.traits.unit else ():
            stem, at, k = str(metric).partition("@")
            if stem + at in _SCORE_SENTENCES and " " not in k:
                template, written = _SCORE_SENTENCES[stem + at]
                sentence = template.format(written(estimate), k=k, unit=self.traits.unit)
                for baseline, description in _BASELINES.items():
                    if f"{metric} ({baseline})" in estimates:
                        sentence += f", against {written(estimates[f'{metric} ({baseline})'])} for {description}"
                sentences.append(f"{sentence}.")
        return Conclusion(sentences[0], sentences[1:]) if sentences else None

    def _of_clusters(self) -> Conclusion | None:
        shares = self.traits.cluster_shares
        if len(shares) < 2:
            return None
        sizes = f"The largest holds {as_share(max(shares))} of the rows, and the smallest {as_share(min(shares))}."
        centres = "The table of centres, in the model's details below, shows how they differ."
        return Conclusion(f"{self.name} divides the rows into {len(shares):,} clusters.", [sizes, centres])

    def _of_drivers(self) -> Conclusion | None:
        drivers = self.traits.drivers
        if drivers is None or not drivers.columns:
            return None
        if self._classes is None:
            outcome = "an item's score" if self.traits.unit else f"the predicted {self.target}"
        else:
            outcome = f"the chance that {self._positive}"
        first, *others = drivers.columns[:_DRIVERS_IN_WORDS]
        strongest = [first, *(driver for driver in others if driver.share >= _MIN_SHARE_IN_WORDS)]
        details = [
            *_direction_in_words(first, outcome),
            f"Influence is a column's share of what moves the predictions, measured on {drivers.n_rows:,} rows.",
            "It shows what the model has learned, and not that changing the column would change the outcome.",
        ]
        rows = [
            (column, as_share(share), *(end or ("no clear pattern" if direction else None) for end in ends))
            for column, share, direction, *ends in drivers.columns
        ]
        frame = pd.DataFrame(rows, columns=["column", "influence", "raised by", "lowered by"], dtype=object)
        frame = frame.dropna(axis="columns", how="all")
        title = "The strongest drivers" + (f" of {outcome}" if len(frame.columns) > 2 else "")
        names = joined(driver.column for driver in strongest)
        return Conclusion(f"{self.name} relies most on {names}.", details, [Listing(title, frame)])


def _direction_in_words(driver: Driver, outcome: str) -> list[str]:
    if driver.direction in ("up", "down"):
        return [f"As {driver.column} rises, {outcome} {'rises' if driver.direction == 'up' else 'falls'}."]
    ends = [
        f"{end} where {driver.column} is {values}"
        for end, values in (("highest", driver.raised_by), ("lowest", driver.lowered_by))
        if values
    ]
    return [f"{outcome[0].upper()}{outcome[1:]} is {', and '.join(ends)}."] if ends else []
