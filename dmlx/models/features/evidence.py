"""Tests of whether the target depends on a category.

For a few levels, these are the chi-squared test and the analysis of variance. For many, the test asks whether a level's
rows in one inner fold predict those in another, which an id of one row, or of one group, never does.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from dmlx.data.dataset import Roles
from dmlx.data.plan import Block
from dmlx.data.profile import Weights
from dmlx.data.weighting import effective_rows
from dmlx.models.features.inner_folds import InnerFolds

# A useless category adds about one row's worth of error for each of its levels, which with this many rows is 0.2 %.
ROWS_PER_FREE_LEVEL = 500


def significance_for(weights: Weights) -> float:
    """Return the p-value above which a category is useless. It is higher for few rows, which can hide an effect."""
    return float(np.clip(10 / effective_rows(weights), 0.002, 0.1))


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


def out_of_fold_p_value(sums: np.ndarray, folds: InnerFolds, total: float, squares: float) -> float:
    """Return the chance that a useless category would seem to predict other folds as well as this one.

    `sums` are `FoldSums.sums` of outputs of mean 0 and variance 1. `total` and `squares` are the sums of all the rows'
    weights and of their squares. Three tests are made for each output, and the result is corrected for their number.
    """
    sums = sums * (total / squares if np.isfinite(squares) and squares else 0.0)  # now a cell's variance is its weight
    weights = sums[0]
    level_weights = weights.sum(axis=1)
    seen_weights = folds.seen_by_fold(weights)
    products = _pair_products(sums)
    square_products = _pair_products(sums[1:] ** 2)
    p_values = []
    for factors in (1 / (1 + level_weights), np.ones(len(weights))):  # all levels alike, and the common ones first
        spreads = factors * np.sqrt(np.maximum(products[0], 0.0))
        if (variance := spreads @ spreads) > 1e-9:
            degrees = spreads.sum() ** 2 / variance  # of the chi-squared distribution with the same two moments
            # Two outliers that share a level by chance also make the observed variance large, which discounts them.
            discounts = np.maximum(1.0, square_products @ factors**2 / variance) ** 0.25
            statistics = degrees + products[1:] @ factors * np.sqrt(degrees / variance) / discounts
            p_values += list(chdtrc(degrees, np.maximum(statistics, 0.0)))
    # The target may also depend on how common a level is.
    counts = np.log1p(seen_weights)
    count_squares = (weights * counts**2).sum()
    if count_squares and (variance := count_squares - (weights * counts).sum() ** 2 * squares / total**2) > 1e-9:
        p_values += list(chdtrc(1, (sums[1:] * counts).sum(axis=(1, 2)) ** 2 / variance))
    return float(min(1.0, min(p_values) * len(p_values))) if p_values else 1.0


def _pair_products(sums: np.ndarray) -> np.ndarray:
    """Return the sum of the products of each fold's entry with every other fold's."""
    return sums.sum(axis=-1) ** 2 - (sums**2).sum(axis=-1)
