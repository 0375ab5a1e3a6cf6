"""Fitting one boosted tree: the gradients, the splits and the leaves' values.

This code runs in the driver or, with one shard, on that shard's worker. Each ``shards.aggregate`` is one pass over the
rows. Of two children, only the smaller gets a histogram from the rows. The other's is their parent's minus that one.
In a histogram, the slot `WEIGHT` holds the hessians and the slot `VALUE` the gradients.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.quantiles import find_quantiles
from dmlx.data.sketch import from_keys
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.boosting import shards as passes
from dmlx.models.trees.boosting.shards import BoostingParams, TreeLimits
from dmlx.models.trees.fixed_point import GradientScales, GradientSums
from dmlx.models.trees.freezing import freeze_splits
from dmlx.models.trees.histogram import VALUE, WEIGHT, NodeStats
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.levelwise import Splits, TopTree, grow_levelwise, sibling
from dmlx.models.trees.nodes import finish_search, is_sent_right, keep_if_better
from dmlx.models.trees.predictor import first_entries
from dmlx.models.trees.splitting import (
    NEWTON_SLOTS,
    NO_GAIN,
    ROWS,
    SQUARED_ERROR,
    Histogram,
    NewtonRules,
    SplitRules,
    best_split,
    regularized_hessian,
)
from dmlx.models.trees.tree import LEAF, SET_HEADER, Tree, pack
from dmlx.optimize.losses import Huber, Loss
from dmlx.sampling.streams import permuted, stream_key, word_at

# Categories are sorted by their steps if the chi-squared statistic between them is this many times what noise gives.
SORTING_EVIDENCE = 2.0
PRIOR_ROWS = 30.0  # in that order, a category is pulled towards its node as if by this many rows

# Where scores are logarithms, a Newton step is at most this long before the learning rate, and after it.
_MAX_STEP = 10.0
_MAX_SHRUNK_STEP = 2.0

_FEATURE_ORDER = 2  # a position in a node's random stream, after the keys of its children


class GradientSummary(NamedTuple):
    """What the driver knows of one tree's gradients. The gradients themselves stay on the shards."""

    loss: Loss  # for Huber's loss, with this tree's delta
    scales: GradientScales
    newton: NewtonRules
    root_histogram: np.ndarray  # int64 (1, NEWTON_SLOTS × all bins)


class BoostedTree(NamedTuple):
    tree: Tree
    gains: np.ndarray  # float64 (features,)
    scales: GradientScales  # those of its gradients


class TreeUpdate(NamedTuple):
    """The arguments of `add_tree`."""

    splits: Splits
    leaves: np.ndarray  # indices into the nodes of `splits`
    values: np.ndarray


def compute_gradients(shards: engine.Shards, scales: GradientScales, params: BoostingParams) -> GradientSummary:
    """Have the shards compute their gradients and hessians, and build the root's histogram.

    `scales` are a guess. If the sums show that they could overflow or would waste bits, the pass is repeated.
    """
    loss = params.loss
    if isinstance(loss, Huber):
        keys, _ = find_quantiles(loss.alpha, 1, partial(shards.aggregate, passes.ABSOLUTE_RESIDUAL_CELLS))
        loss = replace(loss, delta=float(from_keys(keys, False)[0]) or 1.0)
    while True:
        histogram, block_sums = shards.aggregate(passes.ROOT_HISTOGRAM, loss, scales)
        by_block = np.array(block_sums)
        sums = GradientSums._make([*passes.sum_over_blocks(by_block[:, :-1]).tolist(), float(by_block[:, -1].max())])
        suitable = scales.suited_to(sums)
        if suitable == scales:
            return GradientSummary(loss, scales, _newton_rules(sums, scales, params), histogram)
        scales = suitable


def _newton_rules(sums: GradientSums, scales: GradientScales, params: BoostingParams) -> NewtonRules:
    """Return the rules of one tree, in the units of its fixed-point sums."""
    hessian = max(1.0, sums.hessians * scales.hessian)
    max_step = min(_MAX_STEP, _MAX_SHRUNK_STEP / params.learning_rate) if params.loss.is_logarithmic else np.inf
    return NewtonRules(
        l2=params.l2 * scales.hessian,
        damping=scales.hessian / scales.gradient / max_step,
        noise=SORTING_EVIDENCE * sums.squares / hessian,
        prior=PRIOR_ROWS * hessian / max(1.0, sums.rows),
    )


def fit_tree(
    shards: engine.Shards, gradients: GradientSummary, number: int, params: BoostingParams
) -> tuple[BoostedTree, TreeUpdate]:
    """Fit the model's tree `number`. Return it for the model, and as the shards will add it to their scores."""
    key = stream_key(params.seed, "tree", number)
    top = TopTree(key, NEWTON_SLOTS, n_weight_slots=1, max_leaves=params.limits.max_leaves, larger_key_first=False)
    grow_levelwise(_GradientStatistics(top, shards, gradients, params))

    pruned = top.pruned_to(top.chosen)
    nodes, sets, gains = freeze_splits(pruned.nodes, top.n_chosen_nodes, pruned.sets, params.layout)
    positions = np.flatnonzero(nodes >> 62 == LEAF)
    leaves = first_entries(nodes[positions])
    _number_leaves(positions, nodes)

    values = params.learning_rate * _leaf_steps(shards, top, leaves, gradients)
    outputs = np.full(len(values), number % params.n_outputs, np.uint16)
    scales = gradients.scales
    gains = gains / scales.gradient * (scales.hessian / scales.gradient)
    return BoostedTree(Tree(nodes, sets, outputs, values), gains, scales), TreeUpdate(top.splits, leaves, values)


@kernel(writes=("nodes",))
def _number_leaves(positions: np.ndarray, nodes: np.ndarray) -> None:
    for leaf in range(len(positions)):
        nodes[positions[leaf]] = pack(LEAF, 0, 1, leaf)


def _leaf_steps(shards: engine.Shards, top: TopTree, leaves: np.ndarray, gradients: GradientSummary) -> np.ndarray:
    """Return each leaf's value before the learning rate: a Newton step, or a quantile of its residuals."""
    loss = gradients.loss
    if loss.leaf_quantile is None:
        steps = np.zeros(len(leaves))
        _newton_steps(top.totals[leaves], gradients.newton, steps)
        return steps * (gradients.scales.hessian / gradients.scales.gradient)
    count = partial(shards.aggregate, passes.LEAF_RESIDUAL_CELLS, top.splits, leaves)
    keys, _ = find_quantiles(loss.leaf_quantile, len(leaves), count)
    quantiles = from_keys(keys, False)
    if not isinstance(loss, Huber):
        return quantiles
    # Friedman's single step from the median towards the minimum of Huber's loss.
    weights, distances = shards.aggregate(passes.HUBER_SUMS, top.splits, leaves, quantiles, loss.delta)
    return quantiles + loss.delta * (distances / np.maximum(weights, 1))


@kernel(writes=("steps",))
def _newton_steps(totals: np.ndarray, newton: NewtonRules, steps: np.ndarray) -> None:
    for i in range(len(totals)):
        if totals[i, VALUE]:
            steps[i] = -totals[i, VALUE] / regularized_hessian(totals[i, WEIGHT], totals[i, VALUE], newton)


class _SearchScratch(NamedTuple):
    first_cells: np.ndarray  # int64 (features,): where each feature starts in a histogram
    occupied: np.ndarray  # uint16 (bins + 1,)
    left: np.ndarray  # int64 (NEWTON_SLOTS,)
    scores: np.ndarray  # float64 (bins,)


class _GradientStatistics:
    """The `Statistics` of boosting: dense histograms of hessians, gradients and rows, over all the features."""

    def __init__(
        self, tree: TopTree, shards: engine.Shards, gradients: GradientSummary, params: BoostingParams
    ) -> None:
        self._tree = tree
        self._shards = shards
        self._gradients = gradients
        self._params = params
        self._is_root_searched = False
        self._histograms: dict[int, np.ndarray] = {}  # of the latest level's nodes
        self._smaller_children = np.empty(0, np.int64)  # of the pairs of open nodes
        self._parent_histograms: list[np.ndarray] = []  # one for each such pair
        n_cells = NEWTON_SLOTS * params.layout.n_bins.astype(np.int64)
        max_bins = int(params.layout.n_bins.max())
        self._max_set_length = SET_HEADER + 1 + max_bins // 32
        self._scratch = _SearchScratch(
            first_cells=np.cumsum(n_cells) - n_cells,
            occupied=np.empty(max_bins + 1, np.uint16),
            left=np.empty(NEWTON_SLOTS, np.int64),
            scores=np.empty(max_bins),
        )

    def search_open_nodes(self) -> list[TopTree]:
        if not self._is_root_searched:
            self._search_root()
        elif len(self._smaller_children):
            self._search_children()
        else:
            return []
        return [self._tree]

    def _search_root(self) -> None:
        histogram = self._gradients.root_histogram
        first_feature = histogram[0, : NEWTON_SLOTS * self._params.layout.n_bins[0]]
        self._tree.totals[0] = first_feature.reshape(-1, NEWTON_SLOTS).sum(axis=0)
        self._is_root_searched = True
        self._search(np.zeros(1, np.int64), histogram)

    def _search_children(self) -> None:
        loss, scales, _, _ = self._gradients
        smaller = self._shards.aggregate(
            passes.NODE_HISTOGRAMS, loss, scales, self._tree.splits, self._smaller_children
        )
        larger = np.empty_like(smaller)
        for parent, child, out in zip(self._parent_histograms, smaller, larger, strict=True):
            np.subtract(parent, child, out=out)
        self._search(self._smaller_children, smaller)
        self._search(sibling(self._smaller_children), larger)

    def _search(self, nodes: np.ndarray, histograms: np.ndarray) -> None:
        tree = self._tree
        sets = np.concatenate([tree.sets, np.zeros(len(nodes) * self._max_set_length, np.uint32)])
        rules = (self._params.layout, self._params.limits, self._gradients.newton)
        _find_splits(nodes, histograms, tree.totals, *rules, self._scratch, tree.nodes, sets, tree.left_totals)
        tree.sets = sets[: sets[0]].copy()
        self._histograms.update(zip(nodes.tolist(), histograms, strict=True))

    def open_children(self, tree: TopTree, parents: np.ndarray) -> None:
        limits = self._params.limits
        first_child = len(tree.nodes) - 2 * len(parents)
        n_rows = tree.totals[first_child:, ROWS].reshape(-1, 2)
        is_open = (n_rows.max(axis=1) >= limits.min_split) & (int(tree.nodes["depth"][-1]) < limits.max_depth)
        self._smaller_children = (np.arange(first_child, len(tree.nodes), 2) + n_rows.argmin(axis=1))[is_open]
        self._parent_histograms = [self._histograms[parent] for parent in parents[is_open].tolist()]
        self._histograms = {}


@kernel(writes=("scratch", "nodes", "sets", "left_totals"))
def _find_splits(
    indices: np.ndarray,
    histograms: np.ndarray,
    totals: np.ndarray,
    layout: BinLayout,
    limits: TreeLimits,
    newton: NewtonRules,
    scratch: _SearchScratch,
    nodes: np.ndarray,
    sets: np.ndarray,
    left_totals: np.ndarray,
) -> None:
    """Find each node's best split among the first `n_tried` features that vary in it, in a random order of its own."""
    rules = SplitRules(SQUARED_ERROR, limits.min_leaf, False, 0.0, 0.0, 0.0)
    n_features = len(layout.n_bins)
    for i in range(len(indices)):
        node = nodes[indices[i]]
        node_totals = totals[indices[i]]
        stats = NodeStats(node_totals[ROWS], node_totals[WEIGHT], NEWTON_SLOTS, 0)
        n_tried = 0
        for position in range(n_features if stats.n_rows >= limits.min_split else 0):
            feature = permuted(word_at(node["key"], _FEATURE_ORDER), position, n_features)
            sums = histograms[i, scratch.first_cells[feature] :]
            occupied = scratch.occupied[: _list_occupied(sums, layout.n_bins[feature], scratch.occupied)]
            if len(occupied) > 1:
                histogram = Histogram(occupied, sums, sums, node_totals, scratch.left, scratch.scores)
                split = best_split(histogram, stats, layout.is_category[feature], rules, 0, newton)
                keep_if_better(node, split, feature, histogram, stats, SQUARED_ERROR, layout, sets)
                n_tried += 1
                if n_tried == limits.n_tried:
                    break
        finish_search(node, layout, sets)
        if node["gain"] != NO_GAIN:
            sums = histograms[i, scratch.first_cells[node["feature"]] :]
            _sum_left_side(node, sums, layout.n_bins[node["feature"]], sets, left_totals[indices[i]])


@helper
def _list_occupied(sums: np.ndarray, n_bins: int, occupied: np.ndarray) -> int:
    n_occupied = unsigned(0)
    for bin_ in range(signed(n_bins)):
        occupied[n_occupied] = bin_
        n_occupied += unsigned(sums[unsigned(NEWTON_SLOTS * bin_ + ROWS)] > 0)
    return signed(n_occupied)


@helper
def _sum_left_side(node: np.void, sums: np.ndarray, n_bins: int, sets: np.ndarray, left: np.ndarray) -> None:
    for slot in range(NEWTON_SLOTS):
        left[slot] = 0
    for bin_ in range(signed(n_bins)):
        if not is_sent_right(bin_, node["kind"], signed(node["cut"]), sets):
            for slot in range(NEWTON_SLOTS):
                left[slot] += sums[NEWTON_SLOTS * bin_ + slot]
