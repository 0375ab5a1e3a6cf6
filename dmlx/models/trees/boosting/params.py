"""What stays the same during a boosting fit."""

from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.models.trees.boosting.bins import FeatureTable, TreeFeatures, select_features
from dmlx.models.trees.boosting.constraints import Constraints
from dmlx.models.trees.layout import MAX_BINS
from dmlx.optimize.losses import Loss
from dmlx.sampling.streams import stream_key

SKETCH_SIZE = 4  # the gradients from which a tree for many classes finds its splits

# Varied trees take these in turn: a depth relative to the usual one, and about how many cuts of a feature a node tries.
_VARIETIES = ((0, MAX_BINS), (1, 2), (-2, MAX_BINS), (0, MAX_BINS), (0, 1), (1, MAX_BINS))
_FIRST_DEPTH = 5
_DEEPEST_USUAL = 12
_RATE_PER_LEVEL = 4.0  # the usual depth grows by one each time that the rounds' learning rates add up to this


class TreeLimits(NamedTuple):
    max_depth: int
    max_leaves: int  # at most what the depth and the rows allow
    min_leaf: int  # the fewest rows of a leaf
    min_split: int  # the fewest rows of a node that may split, at least twice `min_leaf`
    is_best_first: bool  # whether a tree could have more than `max_leaves`


class BoostingParams(NamedTuple):
    """The loss, the features and the estimator's parameters, as the driver and the shards use them."""

    loss: Loss
    features: FeatureTable
    limits: TreeLimits
    baseline: np.ndarray  # float64 (outputs,)
    n_rounds: int
    trees_per_round: int  # one for each output, or one for them all
    features_per_tree: int
    features_per_node: int
    learning_rate: float
    l2: float
    subsample: float
    varies_trees: bool
    patience: int | None
    tol: float
    seed: int
    weight_scale: float  # turns sample weights into fixed point
    team: engine.ThreadTeam
    constraints: Constraints
    is_small: bool = False  # whether to grow trees as `small_tables` does, which changes no result

    @property
    def outputs_per_tree(self) -> int:
        return len(self.baseline) // self.trees_per_round

    @property
    def n_gradients(self) -> int:
        """The number of gradients in a histogram's cell."""
        return min(self.outputs_per_tree, SKETCH_SIZE)

    @property
    def keeps_derivatives(self) -> bool:
        """Whether the shards keep a tree's derivatives for its leaves, rather than compute them again."""
        return self.loss.is_costly or (self.is_small and self.outputs_per_tree == 1)

    @property
    def samples_features(self) -> bool:
        return self.features_per_tree < len(self.features.n_bins)

    @property
    def max_cells(self) -> int:
        """The most cells that one histogram can have."""
        return int(np.sort(self.features.n_bins[self.features.usable])[-self.features_per_tree :].sum())

    def outputs_of(self, tree: int) -> range:
        """Return the outputs whose scores the model's tree of this number adds to."""
        first = tree % self.trees_per_round
        return range(first, first + self.outputs_per_tree)

    def shape_of(self, tree: int) -> tuple[TreeLimits, int]:
        """Return the limits of the model's tree of this number, and how many cuts of a feature its nodes try.

        Trees of several kinds make different errors, which partly cancel. Depth comes late, when simple effects have
        been fitted, so a table that has only those stops before its trees are deep.
        """
        if not self.varies_trees:
            return self.limits, MAX_BINS
        round_ = tree // self.trees_per_round
        extra_depth, n_cuts = _VARIETIES[round_ % len(_VARIETIES)]
        n_levels = min(self.limits.max_depth - 1, _DEEPEST_USUAL) - _FIRST_DEPTH
        usual_depth = _FIRST_DEPTH + int(max(0, min(n_levels, round_ * self.learning_rate / _RATE_PER_LEVEL)))
        return self.limits._replace(max_depth=min(self.limits.max_depth, usual_depth + extra_depth)), n_cuts

    def features_of(self, tree: int) -> TreeFeatures:
        return select_features(self.features, self.features_per_tree, stream_key(self.seed, "tree-features", tree))
