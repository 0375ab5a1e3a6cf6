"""The weights of a blend: the average of several candidates that has the least loss on their out-of-fold outputs.

The weights a are at least 0 and add up to 1. With q the candidates' probabilities of a row's own class, the row's loss
is −log(a·q). With r their residuals, it is (a·r)². Both are convex in a. A small penalty on ‖a‖² pulls the weights
together where the rows are too few to tell the candidates apart.

The workers cache q or r, at 8 bytes a row and candidate, and each step of the solver is one pass over that.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.optimize import minimize

from dmlx import engine
from dmlx.data.dataset import Roles
from dmlx.data.plan import Block
from dmlx.models.ensemble.out_of_fold import FoldedInputs, class_scores, predictions

_MIN_PROBABILITY = 1e-7  # a forest gives exact zeros, and so does a model whose fold lacked the class
_PENALTY_ROWS = 30  # the penalty, as a share of the loss, is this over the number of rows
_MIN_WEIGHT = 0.05  # a smaller one is not worth its model's time
_HOPELESS = 100  # times the least loss; the solver would stumble on a candidate that is so much worse
_MAX_RESIDUAL = 1e30
_DECIMALS = 3
_CLEARLY_WORSE = 2.0  # standard errors


class Truth(NamedTuple):
    """How to read the rows' targets and weights. Dividing by their typical sizes keeps sums of their powers finite."""

    roles: Roles
    target_unit: float
    weight_unit: float


class _BlendRows(NamedTuple):
    values: np.ndarray  # (rows, candidates): probabilities of the true class, or residuals
    weights: np.ndarray
    are_probabilities: bool


class Blender:
    """Some candidates' outputs for the rows that some folds held out.

    Attributes
    ----------
    losses : ndarray of shape (n_candidates,)
        Each candidate's log loss or mean squared error.
    """

    def __init__(self, rows: FoldedInputs, by_fold: Mapping[int, Sequence[Any]], truth: Truth) -> None:
        roles = truth.roles
        n_candidates = len(next(iter(by_fold.values())))
        names = [f"candidate {number}" for number in range(n_candidates)]
        scored = rows.scores(by_fold, names, _values_at_truth, truth)
        names = scored.table.columns[:n_candidates]
        blocks = scored.table.blocks([*names, *([] if roles.weight is None else [roles.weight])])
        blocks = blocks.map(_read_rows, names, truth)
        self._rows = engine.cache(blocks, "blend-rows", 8 * len(scored.table) * (n_candidates + 1))
        total, squares, sums, products = self._rows.aggregate(engine.Reduction("blend-losses", _loss_moments))
        self._total_weight = total
        self._n_effective = total / squares * total
        self.losses = sums / total
        self._covariance = products / total - np.outer(self.losses, self.losses)

    def are_clearly_worse(self) -> np.ndarray:
        """Return whether each candidate's loss exceeds the least by more than chance would explain, row for row."""
        best = int(self.losses.argmin())
        variances = self._covariance.diagonal() + self._covariance[best, best] - 2 * self._covariance[best]
        return self.losses - self.losses[best] > _CLEARLY_WORSE * np.sqrt(np.maximum(variances, 0) / self._n_effective)

    def weights(self) -> np.ndarray:
        """Return each candidate's weight. Those that would be slight are 0, and the others are rounded."""
        weights = self._best_weights(self.losses <= _HOPELESS * self.losses.min())
        is_kept = weights >= min(_MIN_WEIGHT, weights.max())
        return (weights if is_kept.all() else self._best_weights(is_kept)).round(_DECIMALS)

    def loss(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean loss of a blend, and its gradient."""
        loss, gradient = self._rows.aggregate(engine.Reduction("blend-step", _loss_and_gradient), weights)
        return loss / self._total_weight, gradient / self._total_weight

    def _best_weights(self, is_used: np.ndarray) -> np.ndarray:
        scale = self.losses.min() or 1.0
        penalty = _PENALTY_ROWS / self._n_effective
        weights = np.zeros(len(is_used))

        def objective(used: np.ndarray) -> tuple[float, np.ndarray]:
            weights[is_used] = np.maximum(used, 0)
            loss, gradient = self.loss(weights.copy())
            # The logarithm makes the loss relative, whatever its size.
            relative = loss + 1e-12 * scale
            return np.log(relative) + penalty * used @ used, gradient[is_used] / relative + 2 * penalty * used

        start = np.full(is_used.sum(), 1 / is_used.sum())
        adds_up = {"type": "eq", "fun": lambda used: used.sum() - 1, "jac": np.ones_like}
        bounds = [(0, 1)] * len(start)
        solution = minimize(objective, start, jac=True, method="SLSQP", bounds=bounds, constraints=adds_up)
        weights[is_used] = np.maximum(solution.x, 0)
        return weights / weights.sum()


def _values_at_truth(models: Sequence[Any], rows: pa.Table, truth: Truth) -> np.ndarray:
    """Return each model's probability of each row's class, or else its residual, as (rows, models)."""
    roles = truth.roles
    targets = roles.targets(Block(0, rows))
    if roles.classes is None:
        residuals = (predictions(models, rows) - targets[:, None]) / truth.target_unit
        return np.nan_to_num(residuals, nan=_MAX_RESIDUAL).clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)
    places = np.arange(len(rows))
    chances = [class_scores([model], rows, roles.classes)[places, targets] for model in models]
    return np.maximum(np.column_stack(chances), _MIN_PROBABILITY)


def _read_rows(block: Block, names: list[str], truth: Truth) -> _BlendRows:
    values = np.column_stack([block.rows[name].to_numpy() for name in names])
    weights = truth.roles.weights(block)
    weights = np.ones(len(values)) if weights is None else weights / truth.weight_unit
    return _BlendRows(values, weights, truth.roles.classes is not None)


def _loss_moments(rows: _BlendRows) -> tuple[Any, ...]:
    """Return the sums of the weights, of their squares, of the candidates' losses, and of those losses' products."""
    losses = -np.log(rows.values) if rows.are_probabilities else rows.values**2
    return rows.weights.sum(), rows.weights @ rows.weights, rows.weights @ losses, (losses.T * rows.weights) @ losses


def _loss_and_gradient(rows: _BlendRows, weights: np.ndarray) -> tuple[float, np.ndarray]:
    blended = rows.values @ weights
    if rows.are_probabilities:
        return -rows.weights @ np.log(blended), -(rows.weights / blended) @ rows.values
    return rows.weights @ blended**2, 2 * (rows.weights * blended) @ rows.values
