"""What a classifier's threshold does on held-out rows: how many it flags, catches and misses, and what that gains."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from dmlx.evaluation.gains import positive_position
from dmlx.evaluation.scoring import Scores
from dmlx.plots.specs import Facts
from dmlx.report.text import as_amount, as_count, as_share
from dmlx.report.verdict import Conclusion

_DEFAULT_THRESHOLD = 0.5
_THRESHOLD_ADVICE = (
    "A lower threshold catches more, with more false alarms. TunedThresholdClassifierCV chooses one from what each "
    "outcome gains or costs."
)


class DecisionRule(NamedTuple):
    """A threshold that a model was given, or has chosen."""

    threshold: float
    positive: int  # the position of the class that it flags
    is_probability: bool = True  # of the score that meets the threshold
    tuned_for: str | None = None  # a metric's name
    gains: tuple[float, ...] | None = None  # in the order of `OutcomeCounts`


class OutcomeCounts(NamedTuple):
    """The rows, or their weights, with each of the four outcomes."""

    true_positives: float
    false_positives: float
    false_negatives: float
    true_negatives: float

    @classmethod
    def of(cls, caught: float, flagged: float, positives: float, rows: float) -> Self:
        return cls(caught, flagged - caught, positives - caught, rows - positives - flagged + caught)

    @property
    def flagged(self) -> float:
        return self.true_positives + self.false_positives

    @property
    def positives(self) -> float:
        return self.true_positives + self.false_negatives


@dataclass(frozen=True)
class ThresholdOutcomes:
    """The outcomes of the model called `name`. Without a `rule`, they are those of its own `predict`."""

    name: str
    scores: Scores
    positive: int
    rule: DecisionRule | None

    @classmethod
    def of(cls, name: str, scores: Scores, rule: DecisionRule | None) -> Self | None:
        """Return None unless the model is a classifier with a positive class."""
        positive = positive_position(scores) if rule is None else rule.positive
        return None if positive is None else cls(name, scores, positive, rule)

    @property
    def counts(self) -> OutcomeCounts:
        """The outcomes in all the folds, averaged over any repeats."""
        matrix = self.scores.confusion_matrix.to_numpy() / self.scores.n_repeats
        position = self.positive
        sums = (matrix[position, position], matrix[:, position].sum(), matrix[position].sum(), matrix.sum())
        return OutcomeCounts.of(*map(float, sums))

    @property
    def _label(self) -> Any:
        return self.scores.confusion_matrix.index.tolist()[self.positive]

    @property
    def _default_counts(self) -> OutcomeCounts | None:
        """The outcomes at a probability of one half, if scoring has measured them for this class."""
        if self.scores.scorer.task.extra_sums is None or self.positive != positive_position(self.scores):
            return None
        flagged, recall = self.scores.by_threshold.loc[_DEFAULT_THRESHOLD, ["flagged", "recall"]]
        counts = self.counts
        return OutcomeCounts.of(recall * counts.positives, flagged * sum(counts), counts.positives, sum(counts))

    @property
    def _threshold(self) -> float | None:
        """None if the model decides in another way, such as by a vote."""
        if self.rule is not None:
            return self.rule.threshold
        default = self._default_counts
        is_default = default is not None and np.allclose(default, self.counts, rtol=0, atol=1e-9 * sum(default))
        return _DEFAULT_THRESHOLD if is_default else None

    def _gains(self) -> dict[str, float]:
        """Return the total gain of this threshold and of the alternatives, if gains were given."""
        if self.rule is None or self.rule.gains is None:
            return {}
        positives = self.counts.positives
        rows = sum(self.counts)
        choices = {
            "this_threshold": self.counts,
            "default_threshold": self._default_counts,
            "flagging_no_row": OutcomeCounts.of(0, 0, positives, rows),
            "flagging_every_row": OutcomeCounts.of(positives, rows, positives, rows),
        }
        gains = np.array(self.rule.gains)
        return {choice: math.fsum(gains * counts) for choice, counts in choices.items() if counts is not None}

    def as_data(self) -> dict[str, Any]:
        counts = self.counts
        data = {"class": self._label, "threshold": self._threshold, "rows": sum(counts), "flagged": counts.flagged}
        return data | counts._asdict() | {"gain": self._gains() or None}

    def conclusion(self, target: str) -> Conclusion:
        counts = self.counts
        rows = sum(counts)
        if not counts.flagged:
            result = "flags no row, and so catches none of the positives"
        else:
            caught = as_share(counts.true_positives / counts.positives) if counts.positives else "none"
            result = f"flags {as_share(counts.flagged / rows)} of the rows, and catches {caught} of the positives"
        details = [self._rule_sentence(target)]
        if counts.flagged:
            details.append(
                f"Of the flagged rows, {as_share(counts.false_positives / counts.flagged)} are false alarms."
            )
        details += [_THRESHOLD_ADVICE] if self.rule is None and self._threshold is not None else self._comparison()
        facts = {
            "rows flagged": counts.flagged,
            "positives caught": counts.true_positives,
            "false alarms": counts.false_positives,
            "positives missed": counts.false_negatives,
            "negatives left alone": counts.true_negatives,
        }
        total = f"{as_count(rows):,}"
        among = f"held-out rows of weight {total}" if self.scores.is_weighted else f"{total} held-out rows"
        tables = [Facts(f"Among {among}", {name: as_count(count) for name, count in facts.items()})]
        if gains := self._gains():
            named = {choice.replace("_", " "): as_count(gain) for choice, gain in gains.items()}
            tables.append(Facts("The total gain on those rows", named))
        return Conclusion(f"{self.name} {result}.", details, tables)

    def _rule_sentence(self, target: str) -> str:
        threshold = self._threshold
        positive = f"{target} is {self._label}"
        if threshold is None:
            return f"It flags a row if it predicts that {positive}."
        if self.rule is None:
            return f"It flags a row if the chance that {positive} passes {as_share(threshold)}, the default threshold."
        aim = "the highest gain" if self.rule.gains else f"the best {self.rule.tuned_for}"
        if math.isinf(threshold):
            reason = f", which gives {aim}" if self.rule.tuned_for else ""
            return f"The saved model flags {'no' if threshold > 0 else 'every'} row{reason}."
        if self.rule.is_probability:
            condition = f"the chance that {positive} reaches {100 * threshold:.{3 if threshold < 0.99 else 6}g} %"
        else:
            condition = f"its score for {self._label} reaches {as_amount(threshold)}"
        if self.rule.tuned_for is None:
            return f"It flags a row if {condition}, which is its threshold."
        return (
            f"The saved model flags a row if {condition}, a threshold that it chose for {aim}. In the tests below, "
            "each threshold was chosen without the rows that it was tested on, so the saved model may flag more or "
            "fewer rows than these figures say."
        )

    def _comparison(self) -> list[str]:
        """Return what the default threshold would do instead, and what this one gains."""
        sentences = []
        default = self._default_counts
        rows = sum(self.counts)
        if self.rule is not None and default is not None and default.positives:
            sentences.append(
                f"The default threshold of {as_share(_DEFAULT_THRESHOLD)} would flag "
                f"{as_share(default.flagged / rows)} and catch {as_share(default.true_positives / default.positives)}."
            )
        if gains := self._gains():
            gain = gains.pop("this_threshold")
            rival = max(gains, key=gains.__getitem__)
            lead = gain - gains[rival]
            against = f"{as_count(abs(lead)):,} {'more' if lead > 0 else 'less'} than" if lead else "the same as"
            sentences.append(
                f"With the gains and costs that were given, the total gain is {as_count(gain):,}, or "
                f"{as_amount(gain / rows)} for each row. That is {against} with "
                f"{rival.replace('default', 'the default').replace('_', ' ')}, the best simple alternative."
            )
        return sentences
