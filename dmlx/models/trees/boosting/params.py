"""What stays the same during a boosting fit."""

from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.models.trees.boosting.bins import FeatureTable, TreeFeatures, select_features
from dmlx.optimize.losses import Loss
from dmlx.sampling.streams import stream_key

SKETCH_SIZE = 4  # the gradients from which a tree for many classes finds its splits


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
    patience: int | None
    tol: float
    seed: int
    weight_scale: float  # turns sample weights into fixed point
    team: engine.ThreadTeam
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

    def features_of(self, tree: int) -> TreeFeatures:
        return select_features(self.features, self.features_per_tree, stream_key(self.seed, "tree-features", tree))
