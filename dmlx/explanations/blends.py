"""Explainers that are made of others: weighted averages, offsets, changes of scale, and Pipelines.

Shapley values are linear, so those of an average are the average of its members'. A blend averages predictions or
probabilities, though, and a member's exact values may be logarithms or log-odds. They are then multiplied by the slope
of the straight line from the member's base value to the row's score. The results add up exactly, but only approximate
the Shapley values on the new scale.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.special import exprel

from dmlx.explanations.attribution import Attribution, Explainer
from dmlx.explanations.origins import Players
from dmlx.models.features.estimator import GeneratingModel
from dmlx.models.pipeline import Chain


@dataclass(frozen=True)
class Average:
    """A weighted average. A member of a classifier need not know all the classes."""

    members: list[Explainer]
    weights: np.ndarray
    outputs: list[list[int]]  # for each member, the average's output that each of its own adds to
    n_columns: int

    @property
    def seconds_per_row(self) -> float:
        return sum(member.seconds_per_row for member in self.members)

    def __call__(self, rows: pa.Table, output: int) -> Attribution:
        base = 0.0
        values = np.zeros((self.n_columns, len(rows)))
        for member, weight, outputs in zip(self.members, self.weights, self.outputs, strict=True):
            if weight and output in outputs:
                part = member(rows, outputs.index(output))
                base += weight * part.base
                values += weight * part.values
        return Attribution(base, values)


@dataclass(frozen=True)
class _OnOther:
    inner: Explainer

    @property
    def seconds_per_row(self) -> float:
        return self.inner.seconds_per_row


@dataclass(frozen=True)
class AfterSteps(_OnOther):
    """The explainer of a Pipeline's final model, which reads the rows that its other steps give."""

    chain: Chain

    def __call__(self, rows: pa.Table, output: int) -> Attribution:
        return self.inner(self.chain._final_rows(rows), output)


@dataclass(frozen=True)
class OnFeatures(_OnOther):
    """The explainer of members that read the features which their ensemble generates."""

    model: GeneratingModel

    def __call__(self, rows: pa.Table, output: int) -> Attribution:
        return self.inner(self.model._feature_rows(rows), output)


@dataclass(frozen=True)
class WithOffset(_OnOther):
    """A raw score to which a column is added. That column's value is the offset itself."""

    model: GeneratingModel
    offset: Players

    def __call__(self, rows: pa.Table, output: int) -> Attribution:
        base, values = self.inner(rows, output)
        return Attribution(base, values + self.offset.by_column(self.model._offsets(rows)[None]))


class TwoSided(_OnOther):
    """The scores of two classes, given one score that favours the second."""

    def __call__(self, rows: pa.Table, output: int) -> Attribution:
        base, values = self.inner(rows, 0)
        return Attribution(base, values) if output else Attribution(-base, 0.0 - values)


class Exponential(_OnOther):
    """A prediction, given its logarithm."""

    def __call__(self, rows: pa.Table, output: int) -> Attribution:
        logs = self.inner(rows, output)
        return Attribution(np.exp(logs.base), logs.values * _slope_of_exp(logs.scores, logs.base))


@dataclass(frozen=True)
class Probabilities(_OnOther):
    """A class's probability, given the log-odds of the second of two classes, or else scores for the softmax.

    With p the row's probabilities and q those of the base values, pₖ − qₖ = Σ (pₖ q_c − qₖ p_c) over the classes c.
    The logarithms of those two products differ by the sum of the columns' values for k, less those for c.
    """

    n_classes: int

    @property
    def seconds_per_row(self) -> float:
        return self.inner.seconds_per_row * (1 if self.n_classes == 2 else self.n_classes)

    def __call__(self, rows: pa.Table, output: int) -> Attribution:
        if self.n_classes == 2:
            log_odds = self.inner(rows, 0)
            classes = [Attribution(0.0, np.zeros_like(log_odds.values)), log_odds]
        else:
            classes = [self.inner(rows, position) for position in range(self.n_classes)]
        log_p = _log_softmax(np.array([part.scores for part in classes]))
        log_q = _log_softmax(np.array([part.base for part in classes]))
        values = np.zeros_like(classes[0].values)
        for other, part in enumerate(classes):
            slope = _slope_of_exp(log_p[output] + log_q[other], log_q[output] + log_p[other])
            values += slope * (classes[output].values - part.values)
        return Attribution(np.exp(log_q[output]), values)


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    """The classes are along the first axis. Unlike SciPy's, this adds them in one order for any number of rows."""
    return scores - np.logaddexp.reduce(scores)


def _slope_of_exp(first: np.ndarray, second: np.ndarray | float) -> np.ndarray:
    """Return (exp(first) − exp(second)) / (first − second), also where they are equal."""
    return np.exp(np.maximum(first, second)) * exprel(-np.abs(first - second))
