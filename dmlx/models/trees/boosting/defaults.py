"""What boosting's parameters stand for when they are "auto".

With a given number of rounds they are plain constants. Without one, they follow the table's size: a larger table gets
deeper trees and larger leaves, and a higher rate with fewer rounds, so that its fit stays quick. A tiny table gets few
rounds too, since their number is all that its fit costs. The values were chosen on the tuning half of the accuracy
benchmark, and depend on the data alone.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dmlx.data.dataset import Dataset
from dmlx.models.trees.boosting.bins import FeatureTable
from dmlx.models.trees.boosting.params import SKETCH_SIZE
from dmlx.optimize.losses import Loss

FOR_GIVEN_ROUNDS: dict[str, Any] = {
    "learning_rate": 0.1,
    "max_depth": 6,
    "min_samples_leaf": 20,
    "l2_regularization": 0.0,
    "subsample": 1.0,
    "max_features": None,
    "vary_trees": False,
    "multi_strategy": "one_output_per_tree",
    "validation_fraction": 0.1,
}

_USUAL_FEATURES = 32  # a table with more features costs as much as one with more rows
_USUAL_OUTPUTS = 8  # and so does one with more classes
_MAX_ROUNDS = 10_000
_MAX_SUBSAMPLED_ROWS = 30_000
_MIN_QUANTILE_LEAF = 20  # a quantile of fewer residuals is biased
_MAX_HISTOGRAM_BYTES = 2**27
_MIN_DEPTH = 4


class _BySize(NamedTuple):
    """The defaults for one number of rows."""

    n_rows: float
    learning_rate: float
    max_rounds: float
    trial_rate: float  # the learning rate of the trial fits
    n_trials: float
    max_depth: float
    min_samples_leaf: float


_BY_SIZE = np.array(
    [
        _BySize(300, 0.1, 150, 0.25, 2, 6, 2),
        _BySize(800, 0.04, 1200, 0.12, 4, 7, 2),
        _BySize(3_000, 0.04, 1500, 0.12, 3, 7, 2),
        _BySize(10_000, 0.045, 1500, 0.14, 2, 8, 2),
        _BySize(30_000, 0.06, 1500, 0.18, 1, 9, 5),
        _BySize(100_000, 0.08, 1200, 0.24, 1, 10, 10),
        _BySize(1_000_000, 0.15, 500, 0.4, 1, 10, 20),
        _BySize(10_000_000, 0.25, 200, 0.5, 1, 10, 50),
    ]
)


def _for_size(n_rows: float) -> _BySize:
    """Interpolate between the listed sizes, on logarithmic scales."""
    logs = np.log(_BY_SIZE)
    return _BySize(*(float(f"{math.exp(np.interp(math.log(n_rows), logs[:, 0], column)):.2g}") for column in logs.T))


def usual_max_rounds(n_rows: int) -> float:
    """Return the most rounds for a table of this many rows, if it has few features and classes."""
    return _for_size(max(1, n_rows)).max_rounds


class TableDefaults(NamedTuple):
    """The defaults of a fit that chooses its own number of rounds."""

    params: dict[str, Any]  # for each parameter that may be "auto"
    max_total_rate: float  # the most that the learning rates of all rounds add up to
    trial_rate: float
    n_trials: int

    @classmethod
    def of(cls, data: Dataset, loss: Loss, n_outputs: int) -> "TableDefaults":
        n_rows = int(data.weights.n_positive)
        n_dense_features = sum(feature.nonzero_share if feature.is_sparse else 1 for feature in data.features)
        by_rows = _for_size(n_rows)
        by_work = by_rows
        if n_rows > _BY_SIZE[1, 0]:
            by_work = _for_size(n_rows * max(1, n_dense_features / _USUAL_FEATURES, n_outputs / _USUAL_OUTPUTS))
        min_leaf = round(by_rows.min_samples_leaf) if n_rows >= _MIN_QUANTILE_LEAF else 1
        if loss.leaf_quantile is not None:
            min_leaf = max(min_leaf, min(_MIN_QUANTILE_LEAF, n_rows // 10))

        # λ is added to sums of hessians, which grow with the weights and, under a log link, with the target.
        row_hessian = data.weights.total / n_rows * (math.exp(loss.baseline(data)[0]) if loss.has_log_link else 1)
        params = {
            "learning_rate": by_work.learning_rate,
            "max_depth": round(by_rows.max_depth),
            "min_samples_leaf": min_leaf,
            "l2_regularization": float((1.5 if n_outputs == 1 else 0.4) * row_hessian),
            "subsample": 0.85 if _MIN_QUANTILE_LEAF <= n_rows <= _MAX_SUBSAMPLED_ROWS else 1.0,
            "max_features": 0.5,
            "vary_trees": True,
            "multi_strategy": "multi_output_tree",
            "validation_fraction": 0.2 if n_rows <= _MAX_SUBSAMPLED_ROWS else 0.1,
        }
        return cls(params, by_work.learning_rate * by_work.max_rounds, by_work.trial_rate, round(by_work.n_trials))

    def max_rounds(self, learning_rate: float) -> int:
        """Return the most rounds that a fit at this rate may take."""
        return max(10, round(min(_MAX_ROUNDS, self.max_total_rate / learning_rate)))


def patience_for(learning_rate: float) -> int:
    """Return how many rounds without a better validation loss end a fit at this rate."""
    return max(8, round(min(100, 2.5 / learning_rate)))


def affordable_depth(max_depth: int, features: FeatureTable, n_outputs: int) -> int:
    """Lower a default depth until the histograms that a tree keeps are small, which matters for wide tables."""
    histogram_bytes = int(features.n_bins[features.usable].sum()) * 8 * (1 + min(n_outputs, SKETCH_SIZE))
    while max_depth > _MIN_DEPTH and histogram_bytes * 2 ** (max_depth - 2) > _MAX_HISTOGRAM_BYTES:
        max_depth -= 1
    return max_depth
