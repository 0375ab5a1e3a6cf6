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
from dmlx.models.features.aggregated_rows import is_aggregated
from dmlx.models.trees.boosting.bins import FeatureTable
from dmlx.models.trees.boosting.params import SKETCH_SIZE
from dmlx.models.trees.weights import summarise_weights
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

_MANY_CLASSES = 4

# The rounds
_USUAL_FEATURES = 32  # a table with more features costs as much as one with more rows
_USUAL_OUTPUTS = 8  # and so does one with more classes
_MAX_ROUNDS = 10_000

# Early stopping
_ROWS_PER_MINORITY_ROW = 10  # a row outside the commonest class tells as much as this many rows of a regression
_OUTLIER_ROWS = 10  # a row of huge weight counts as this many when it is held out
_PATIENT_RATE = 2.5  # the total rate that a fit goes on for without a better loss
_AMPLE_PATIENCE = 25
_PATIENCE_RANGE = (8, 100)
_MIN_AGGREGATED_RATE = 10.0  # the least total rate on aggregated rows, whose trials stop far too early

# The leaves
_ROWS_PER_MIN_LEAF = 10  # a tiny table's leaves may be a tenth of it
_MANY_CLASSES_L2_SHARE = 0.3  # each of many classes has only a share of a row's hessian
_MIN_QUANTILE_LEAF = 20  # a quantile of fewer residuals is biased

# The depth
_MAX_HISTOGRAM_BYTES = 2**27
_MIN_DEPTH = 4
_MAX_LEAF_VALUES = 2**14  # of one tree, which has a value for each leaf and class
_MIN_DEPTH_FOR_CLASSES = 6


class _BySize(NamedTuple):
    """The defaults for one number of rows."""

    n_rows: float
    learning_rate: float
    max_rounds: float
    trial_rate: float  # the learning rate of the trial fits
    n_trials: float
    max_depth: float
    min_samples_leaf: float
    l2_regularization: float
    subsample: float
    max_features: float
    validation_fraction: float


# fmt: off
_BY_SIZE = np.array([
    #       rows        rate   rounds  trials     depth  leaf  λ    subsample  features  held out
    _BySize(300,        0.1,   150,    0.25, 3,   5,     4,    2.5, 0.75,      0.35,     0.2),
    _BySize(800,        0.04,  1200,   0.12, 4,   7,     4,    1.5, 0.85,      0.5,      0.2),
    _BySize(3_000,      0.04,  1500,   0.12, 4,   7,     4,    1.0, 0.85,      0.5,      0.2),
    _BySize(10_000,     0.045, 1500,   0.14, 2,   8,     4,    1.0, 0.85,      0.5,      0.2),
    _BySize(30_000,     0.06,  1500,   0.18, 1,   9,     6,    1.0, 1.0,       0.5,      0.2),
    _BySize(100_000,    0.08,  1200,   0.24, 1,   10,    10,   1.0, 1.0,       0.5,      0.1),
    _BySize(1_000_000,  0.15,  500,    0.4,  1,   10,    20,   1.0, 1.0,       0.5,      0.1),
    _BySize(10_000_000, 0.25,  200,    0.5,  1,   10,    50,   1.0, 1.0,       0.5,      0.1),
])
# fmt: on


def _for_size(n_rows: float) -> _BySize:
    """Interpolate between the listed sizes, on logarithmic scales."""
    logs = np.log(_BY_SIZE)
    return _BySize(*(float(f"{math.exp(np.interp(math.log(n_rows), logs[:, 0], column)):.2g}") for column in logs.T))


def for_many_classes(data: Dataset, n_outputs: int) -> dict[str, Any]:
    """Return what differs from `FOR_GIVEN_ROUNDS` if the classes are many.

    A rare class has hessians near 0 in most leaves. Without λ its steps stay large, and the test loss rises steadily.
    """
    mean_weight = data.weights.total / data.weights.n_positive
    return {"l2_regularization": float(min(1, mean_weight))} if n_outputs >= _MANY_CLASSES else {}


def usual_max_rounds(n_rows: int) -> float:
    """Return the most rounds for a table of this many rows, if it has few features and classes."""
    return _for_size(max(1, n_rows)).max_rounds


class TableDefaults(NamedTuple):
    """The defaults of a fit that chooses its own number of rounds."""

    params: dict[str, Any]  # for each parameter that may be "auto"
    max_total_rate: float  # the most that the learning rates of all rounds add up to
    trial_rate: float
    n_trials: int
    max_weight: float  # that a held-out row counts with in a trial
    min_total_rate: float = 0.0

    @classmethod
    def of(cls, data: Dataset, loss: Loss, n_outputs: int) -> "TableDefaults":
        """The rows set the trees' shape, the work sets the rounds, and the evidence sets the number of trials."""
        n_rows = int(data.weights.n_positive)
        n_dense_features = sum(feature.nonzero_share if feature.is_sparse else 1 for feature in data.features)
        by_rows = _for_size(n_rows)
        by_work = by_rows
        if n_rows > _BY_SIZE[1, 0]:
            by_work = _for_size(n_rows * max(1, n_dense_features / _USUAL_FEATURES, n_outputs / _USUAL_OUTPUTS))
        by_evidence = by_work
        if data.target is not None and (levels := data.target.levels) is not None:
            evidence = _ROWS_PER_MINORITY_ROW * (1 - levels.weight.max() / levels.weight.sum())
            by_evidence = _for_size(max(1, evidence * n_rows)) if evidence < 1 else by_work
        min_leaf = round(by_rows.min_samples_leaf)
        has_aggregated_rows = _has_aggregated_rows(data)
        if has_aggregated_rows:
            min_leaf = 1
        elif loss.leaf_quantile is not None:
            min_leaf = max(min_leaf, _MIN_QUANTILE_LEAF)
        elif not loss.is_logarithmic:
            min_leaf //= 2  # a few extreme targets are best given leaves of their own

        # λ is added to sums of hessians, which grow with the weights and, under a log link, with the target.
        mean_weight, max_weight = _ordinary_weights(data)
        row_hessian = mean_weight * loss.typical_hessian(data)
        if n_outputs > 1:
            row_hessian *= _MANY_CLASSES_L2_SHARE
        params = {
            "learning_rate": by_work.learning_rate,
            "max_depth": round(by_rows.max_depth),
            "min_samples_leaf": max(1, min(min_leaf, n_rows // _ROWS_PER_MIN_LEAF)),
            "l2_regularization": float(f"{by_rows.l2_regularization * row_hessian:.3g}"),
            "subsample": by_rows.subsample,
            "max_features": by_rows.max_features,
            "vary_trees": True,
            "multi_strategy": "multi_output_tree",
            "validation_fraction": by_evidence.validation_fraction,
        }
        max_total_rate = by_work.learning_rate * by_work.max_rounds
        min_total_rate = _MIN_AGGREGATED_RATE if has_aggregated_rows else 0.0
        return cls(params, max_total_rate, by_work.trial_rate, round(by_evidence.n_trials), max_weight, min_total_rate)

    def max_rounds(self, learning_rate: float) -> int:
        """Return the most rounds that a fit at this rate may take."""
        return max(10, round(min(_MAX_ROUNDS, self.max_total_rate / learning_rate)))


def _has_aggregated_rows(data: Dataset) -> bool:
    """Return whether the rows are counts of classes. A numeric target's aggregated rows do not mislead the trials."""
    weight = data.roles.sample_weight
    if weight is None or data.roles.classes is None:
        return False
    return is_aggregated(data.table, [column.name for column in data.columns], weight, data.weights)


def _ordinary_weights(data: Dataset) -> tuple[float, float]:
    """Return the mean weight without outliers, and a limit that keeps those from deciding a validation loss."""
    if data.roles.weight is None:
        return 1.0, math.inf
    n_ordinary, total, _ = summarise_weights(data).ordinary()
    mean = total / n_ordinary
    return mean, math.inf if n_ordinary == data.weights.n_positive else _OUTLIER_ROWS * mean


def patience_for(learning_rate: float, max_rounds: int) -> int:
    """Return how many rounds without a better validation loss end a fit.

    A low rate needs many, since it makes slow progress. So does a high one, whose loss is noisy, if it can afford them.
    """
    return round(np.clip(max(_PATIENT_RATE / learning_rate, min(_AMPLE_PATIENCE, max_rounds / 6)), *_PATIENCE_RANGE))


def affordable_depth(max_depth: int, features: FeatureTable, n_outputs: int) -> int:
    """Lower a default depth until a tree and its histograms are small, despite many classes or many features."""
    max_depth = min(max_depth, max(_MIN_DEPTH_FOR_CLASSES, int(math.log2(_MAX_LEAF_VALUES / n_outputs))))
    histogram_bytes = int(features.n_bins[features.usable].sum()) * 8 * (1 + min(n_outputs, SKETCH_SIZE))
    while max_depth > _MIN_DEPTH and histogram_bytes * 2 ** (max_depth - 2) > _MAX_HISTOGRAM_BYTES:
        max_depth -= 1
    return max_depth
