"""What a fit needs to know of its row weights beyond the profile. Ordinary weights need no further pass."""

import math
from dataclasses import replace

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.encoding import Encoding
from dmlx.data.plan import Block
from dmlx.data.profile import Weights
from dmlx.data.roles import weights_of

# Weights count as uneven once the effective number of rows is below this share of the rows.
_EVEN_SHARE = 0.3
# A few rows dominate once the effective number is below both this number and this share of the rows.
_FEW_ROWS = 100
_DOMINANT_SHARE = 0.1
_MIN_ORDINARY_RATIO = 1e-3
# The profile's sums of fractional weights can differ by this share through rounding alone.
_SUM_ROUNDING = 1e-10


def effective_rows(weights: Weights) -> float:
    """Return Kish's effective number of rows, (Σ w)² / Σ w². If the squares have all vanished, every row counts."""
    return weights.total / weights.squares * weights.total if weights.squares else weights.n_positive


def has_dominant_rows(weights: Weights) -> bool:
    """Return whether a handful of rows, and a small share of all, hold most of the weight."""
    return effective_rows(weights) < min(_FEW_ROWS, _DOMINANT_SHARE * weights.n_positive)


def typical_weight_ratio(data: Dataset) -> float:
    """Return 1, unless a few huge weights dominate. Then return the weights' geometric mean over their mean.

    That is roughly the share of the total weight that all the other rows have together.
    """
    weights = data.weights
    if effective_rows(weights) > _EVEN_SHARE * weights.n_positive or not data.roles.weight:
        return 1.0
    sums = data.table.blocks([data.roles.weight]).map(_sum_log_weights, data.roles.weight)
    mean_log = engine.compute_one(sums.reduce("weights-typical", engine.add)) / weights.n_positive
    ratio = math.exp(mean_log) * weights.n_positive / weights.total
    return ratio if ratio < _MIN_ORDINARY_RATIO else 1.0


def _sum_log_weights(block: Block, name: str) -> float:
    weights = weights_of(block, name)
    assert weights is not None
    return float(np.log(weights[weights > 0]).sum())


def with_level_shares(encoding: Encoding, data: Dataset, recount: bool = False) -> Encoding:
    """Return `encoding` with the share of the weight that each level has, which defines a column's typical level.

    With `recount`, one pass over the categorical columns replaces the profile. An ensemble's member needs that, since
    its profile is the ensemble's. So do huge weights, beside which the profile loses the rows that lack a level.
    """
    if not encoding.categorical:
        return encoding
    total = data.weights.total
    if recount:
        names = [column.name for column in encoding.categorical] + ([data.roles.weight] if data.roles.weight else [])
        sums = data.table.blocks(names).map(_sum_level_weights, engine.broadcast("levels", encoding), data.roles.weight)
        levels, missing = engine.compute_one(sums.reduce("weights-levels", engine.add))
    else:
        by_column = [feature.levels.weight for feature in data.features if feature.levels is not None]
        levels = np.concatenate(by_column)
        missing = np.array([total - weights.sum() for weights in by_column])
        missing[missing <= (_SUM_ROUNDING * total if data.weights.n_fractional else 0)] = 0
    return replace(encoding, level_shares=levels / total, missing_shares=missing / total)


def _sum_level_weights(block: Block, encoding: Encoding, name: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight of each level, and for each column the weight of the rows that have no level."""
    weights = weights_of(block, name)
    by_column = [
        np.bincount(column.codes(block.rows) + 1, weights, len(column.levels or ()) + 1).astype(np.float64)
        for column in encoding.categorical
    ]
    return np.concatenate([sums[1:] for sums in by_column]), np.array([sums[0] for sums in by_column])
