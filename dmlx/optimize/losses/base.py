"""The base class of the losses, and the arrays that its methods take."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from dmlx.data.dataset import Dataset
from dmlx.data.profile import ColumnProfile
from dmlx.optimize.losses.formulas import (
    MAX_EXPONENT,
    SOFTMAX,
)


class BlockTargets(NamedTuple):
    """All that a loss needs to know of one block's rows, beside their scores."""

    first_row: int  # in the table
    target: np.ndarray  # int16 class codes, or float64
    weights: np.ndarray | None
    is_held_out: bool  # whether the rows only serve for early stopping
    query_starts: np.ndarray | None = None  # for ranking
    ideal_dcg: np.ndarray | None = None  # of each query
    folds: np.ndarray | None = None  # int16: each row's fold, for boosting's trial fits
    offsets: np.ndarray | None = None  # what each row's score starts from, beside the baseline


class BlockScores(NamedTuple):
    """The raw scores of one block's rows."""

    by_output: np.ndarray  # float64 (outputs, rows)
    normalisers: np.ndarray  # if the outputs are coupled, what `fill_normalisers` gave at the start of the round

    @property
    def first(self) -> np.ndarray:
        return self.by_output[0]


class BlockDerivatives(NamedTuple):
    """Room for each row's unweighted first and second derivative by one output's score."""

    gradients: np.ndarray
    hessians: np.ndarray


Total = tuple[float, float]  # the weighted sum of some rows' losses, and the sum of their weights


class CompiledLoss(NamedTuple):
    """A `Loss` in the form that kernels take."""

    kind: int
    n_scores: int
    curvature: float
    width: float = 0.0  # where Huber's loss turns linear, or how far the hinge's corner is rounded
    power: float = 0.0  # of a Tweedie loss

    @property
    def n_coupled(self) -> int:
        """The number of scores that share a block of the Hessian."""
        return self.n_scores if self.kind == SOFTMAX else 1


@dataclass(frozen=True)
class Loss:
    """The base of all losses."""

    name: ClassVar[str]  # of what `loss_per_row` returns, as charts show it
    # Whether the scores are logarithms. A hessian can then be almost 0, so a Newton step needs a bound.
    is_logarithmic: ClassVar[bool] = False
    has_log_link: ClassVar[bool] = False  # whether a prediction is the exponential of its score, in ONNX too
    has_bounded_gradients: ClassVar[bool] = False  # whether no row's gradient can dwarf those of the rest
    has_normalisers: ClassVar[bool] = False  # whether a row's outputs are coupled
    is_costly: ClassVar[bool] = False  # whether boosting should keep the derivatives rather than compute them twice
    kind: ClassVar[int]  # selects the formula in `score_loss`
    curvature: ClassVar[float] = 1.0  # the largest second derivative, which sets the scale of a gradient step

    def compiled(self, n_scores: int = 1) -> CompiledLoss:
        """Return the loss as the linear solvers take it."""
        return CompiledLoss(self.kind, n_scores, self.curvature)

    def baseline(self, data: Dataset) -> np.ndarray:
        """Return the best constant score of each output. Any offsets are added to it."""
        raise NotImplementedError

    def check_target(self, target: ColumnProfile) -> None:
        """Refuse a target outside the loss's domain."""

    def typical_hessian(self, data: Dataset) -> float:
        """Return how a row's hessian grows with the target's units."""
        return 1.0

    def fill_derivatives(
        self, block: BlockTargets, scores: BlockScores, output: int, out: BlockDerivatives
    ) -> Total | None:
        """Write the derivatives by one output's score to `out`. A loss may also return its `total`, to save work."""
        raise NotImplementedError

    def loss_per_row(self, target: np.ndarray, scores: BlockScores) -> np.ndarray:
        """Return each row's unweighted loss."""
        raise NotImplementedError

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        """Return predictions or class probabilities, given scores of shape (rows, outputs)."""
        return np.exp(np.minimum(scores[:, 0], MAX_EXPONENT)) if self.has_log_link else scores[:, 0]

    def total(self, block: BlockTargets, scores: BlockScores) -> Total:
        """Return the weighted sum of the block's losses, and the sum of its weights."""
        losses = self.loss_per_row(block.target, scores)
        if block.weights is None:
            return float(losses.sum()), len(losses)
        weighted = np.where(block.weights > 0, losses, 0) * block.weights
        return float(weighted.sum()), float(block.weights.sum())

    def fill_normalisers(self, scores: BlockScores) -> None:
        """Write what the derivatives need to know of all of a row's scores, if the loss `has_normalisers`."""
        raise NotImplementedError

    @property
    def leaf_quantile(self) -> float | None:
        """The quantile of its residuals that a leaf takes, if the loss has no curvature for a Newton step."""
        return None

    def suited_to(self, data: Dataset) -> "Loss":
        """Return the loss with whatever it needs to know of the training set."""
        return self

    def for_stopping(self, block: BlockTargets) -> BlockTargets:
        """Return held-out rows as early stopping scores them."""
        return block
