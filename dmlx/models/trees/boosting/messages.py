"""What passes between the shards and the step that leads them."""

from typing import NamedTuple

import numpy as np

from dmlx.models.trees.boosting.fixed_point import GradientScales
from dmlx.models.trees.boosting.levels import Limits
from dmlx.models.trees.boosting.quantiles import Brackets, Buckets
from dmlx.models.trees.boosting.routing import Splits
from dmlx.models.trees.layout import BinLayout
from dmlx.optimize.losses import Loss


class Recipe(NamedTuple):
    """All that stays the same during a fit. Trees are numbered from 0, a round having one for each output."""

    layout: BinLayout
    limits: Limits
    baseline: np.ndarray  # float64 (outputs,)
    n_rounds: int
    learning_rate: float
    l2: float
    subsample: float
    patience: int | None
    tol: float
    seed: int
    weight_scale: float  # turns sample weights into fixed point

    @property
    def n_outputs(self) -> int:
        return len(self.baseline)


class Counts(NamedTuple):
    histograms: np.ndarray
    # Only for a root, and with a row for each part:
    sizes: np.ndarray  # float64 (parts, the fields of GradientSums)
    losses: (
        np.ndarray
    )  # float64 (parts, 3, 2): training, held out or as judged for stopping; loss or weight. Once a round

    def merged(self, other: "Counts") -> "Counts":
        sizes, losses = np.concatenate([self.sizes, other.sizes]), np.concatenate([self.losses, other.losses])
        return Counts(self.histograms + other.histograms, sizes, losses)


class Shifts(NamedTuple):
    sums: np.ndarray  # int64 (leaves, 2): weights, and weights × clipped residuals / delta

    def merged(self, other: "Shifts") -> "Shifts":
        return Shifts(self.sums + other.sums)


class CountNodes(NamedTuple):
    """Asks for `Counts`."""

    nodes: np.ndarray


class FindDelta(NamedTuple):
    """Asks for the `Buckets` of all absolute residuals."""

    brackets: Brackets


class FindLeafQuantiles(NamedTuple):
    """Asks for the `Buckets` of each leaf's residuals."""

    leaves: np.ndarray
    brackets: Brackets


class ShiftLeaves(NamedTuple):
    """Asks for the `Shifts` of Huber's loss from each leaf's median."""

    leaves: np.ndarray
    medians: np.ndarray


Question = CountNodes | FindDelta | FindLeafQuantiles | ShiftLeaves
Answer = Counts | Buckets | Shifts


class Finished(NamedTuple):
    splits: Splits
    leaves: np.ndarray
    values: np.ndarray


class Request(NamedTuple):
    """With the trees before it, this is enough for a shard to answer, whichever other requests it has seen."""

    number: int  # of the tree
    previous: Finished | None  # the tree before, in the first request for this one
    splits: Splits
    loss: Loss
    scales: GradientScales
    question: Question
