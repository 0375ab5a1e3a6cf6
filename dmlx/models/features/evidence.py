"""A test of whether the target depends on a category: chi-squared for classes, and analysis of variance for numbers."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from dmlx.data.dataset import Roles
from dmlx.data.plan import Block


class LevelSums(NamedTuple):
    """Weighted sums of the target for each level of a category. `engine.add` combines those of two blocks."""

    sums: np.ndarray  # (levels, classes), or for a numeric target (levels, 3): Σ w, Σ w y and Σ w y²
    n_rows: int  # of positive weight, with any level

    @classmethod
    def of(cls, block: Block, roles: Roles, codes: np.ndarray, n_levels: int, centre: float) -> "LevelSums":
        """Sum a block's rows, but for those whose code is negative. A numeric target is taken less `centre`."""
        weights = roles.weights(block)
        weights = np.ones(len(codes)) if weights is None else weights
        is_counted = (codes >= 0) & (weights > 0)
        codes = codes[is_counted]
        weights = weights[is_counted]
        targets = roles.targets(block)[is_counted]
        if roles.classes is None:
            sums = np.column_stack([np.bincount(codes, weights * (targets - centre) ** k, n_levels) for k in range(3)])
        else:
            n_classes = len(roles.classes)
            sums = np.bincount(codes * n_classes + targets, weights, n_levels * n_classes).reshape(-1, n_classes)
        return cls(sums.astype(np.float64), len(codes))

    def level_weights(self, has_classes: bool) -> np.ndarray:
        """Return each level's weight. Weights act as counts, but are scaled up if the mean row has less than 1."""
        weights = self.sums.sum(axis=1) if has_classes else self.sums[:, 0]
        return weights * max(1.0, self.n_rows / (weights.sum() or 1.0))

    def p_value(self, has_classes: bool) -> float:
        """Return the chance that the levels' targets would differ this much if the category said nothing."""
        weights = self.level_weights(has_classes)
        sums = self.sums[weights > 0]
        if len(sums) < 2:
            return 1.0
        if has_classes:
            shares = sums[:, sums.any(axis=0)] / sums.sum()
            expected = np.outer(shares.sum(axis=1), shares.sum(axis=0))
            explained = ((shares - expected) ** 2 / expected).sum()
            degrees = (len(shares) - 1) * (shares.shape[1] - 1)
        else:
            shares, firsts, seconds = (sums / sums[:, 0].sum()).T
            variance = seconds.sum() - firsts.sum() ** 2
            explained = ((firsts**2 / shares).sum() - firsts.sum() ** 2) / variance if variance > 0 else 0.0
            degrees = len(shares) - 1
        return float(chdtrc(degrees, max(0.0, explained) * weights.sum())) if degrees else 1.0
