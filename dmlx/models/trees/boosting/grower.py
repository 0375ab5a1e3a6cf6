"""Fitting one boosted tree: the gradients, the splits and the leaves' values.

This code runs in the driver or, with one shard, on that shard's worker. Each ``shards.aggregate`` is one pass over the
rows.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.quantiles import find_quantiles
from dmlx.data.sketch import from_keys
from dmlx.jit import kernel
from dmlx.models.trees.boosting import passes
from dmlx.models.trees.boosting.bins import TreeFeatures
from dmlx.models.trees.boosting.buffers import shared_pool
from dmlx.models.trees.boosting.costs import SECONDS_PER_SEARCHED_CELL
from dmlx.models.trees.boosting.frontier import (
    GrowingTree,
    KeptHistograms,
    TreeRules,
    count_slots,
    open_root,
    search_nodes,
    split_best,
)
from dmlx.models.trees.boosting.monotonic import clip_leaves
from dmlx.models.trees.boosting.packing import SUM_BITS, GradientSums, Rounding, hessian_of, regularized_hessian
from dmlx.models.trees.boosting.params import BoostingParams
from dmlx.models.trees.boosting.partition import TreeSplits
from dmlx.models.trees.boosting.small_tables import WHOLE_TREE
from dmlx.models.trees.boosting.splitting import SearchRules, SearchScratch
from dmlx.models.trees.boosting.transport import NodeHistograms, ReceivedHistograms
from dmlx.models.trees.fixed_point import scale_for
from dmlx.models.trees.freezing import freeze_splits
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.tree import LEAF, Tree, as_leaf_shares, pack, unpack
from dmlx.optimize.losses import Huber, Loss
from dmlx.sampling.streams import stream_key

# Categories are sorted by their steps if the chi-squared statistic between them is this many times what noise gives.
SORTING_EVIDENCE = 2.0
PRIOR_ROWS = 30.0  # in that order, a category is pulled towards its node as if by this many rows

# Where scores are logarithms, a Newton step is at most this long before the learning rate, and after it.
_MAX_STEP = 10.0
_MAX_SHRUNK_STEP = 2.0

_MAX_UNROUNDED_BINS = 2**15  # rows × features; so small a table gains no time from narrow rows
_MAX_EXPLAINED = 0.99  # of the gradients' squares. Beyond this, what the deep splits see is close to the rounding


class BoostedTree(NamedTuple):
    """A fitted tree, and what the next tree of its output expects from it."""

    tree: Tree
    features: np.ndarray  # int32 (nodes,): in full, which the tree's 16 bits may not hold
    gains: np.ndarray  # float64 (nodes,): 0 for a leaf
    rounding: Rounding  # the best for its gradients
    last_gain: float  # the least gain of a split if the tree reached its limit on the leaves, and otherwise 0


class Root(NamedTuple):
    """What the driver knows after a tree's first pass. The gradients themselves stay on the shards."""

    loss: Loss | None  # Huber's loss with this tree's delta. None stands for the loss of the parameters
    rounding: Rounding
    sums: GradientSums
    histogram: NodeHistograms | ReceivedHistograms
    totals: np.ndarray
    losses: list[np.ndarray]  # at the start of a round, those after the round before


class TreeGrower:
    """Fits one tree after another over the same shards, in the same memory."""

    def __init__(self, shards: engine.Shards, layout: BinLayout, params: BoostingParams) -> None:
        self._shards = shards
        self._layout = layout
        self._params = params
        self._all_features = None if params.samples_features else params.features_of(0)
        self._pool = shared_pool()  # which lasts as long as something refers to it
        self._team = params.team if shards.is_in_this_process else engine.thread_team(in_driver=True)
        self._n_planes = 0

    def count_root(self, previous: BoostedTree | None) -> Root:
        """Have the shards compute their gradients and hessians, and count the root's histogram.

        The rounding of the `previous` tree is a guess. If it does not suit the sums, the pass is repeated.
        """
        loss = None
        if isinstance(huber := self._params.loss, Huber):
            keys, _ = find_quantiles(huber.alpha, 1, partial(self._shards.aggregate, passes.ABSOLUTE_RESIDUAL_CELLS))
            loss = replace(huber, delta=float(from_keys(keys, False)[0]) or 1.0)
        rounding = previous.rounding if previous else None
        is_guess = True
        while True:
            histogram, totals, block_sums, losses = self._shards.aggregate(passes.ROOT_HISTOGRAM, loss, rounding)
            sums = GradientSums.of_blocks(block_sums)
            if rounding is not None and (not is_guess or rounding.suits(sums)):
                return Root(loss, rounding, sums, histogram, totals, losses)
            rounding = self._best_rounding(sums)
            is_guess = False

    def _best_rounding(self, sums: GradientSums, is_dominated: bool = False) -> Rounding:
        params = self._params
        may_be_narrow = params.n_gradients == 1 and sums.n_repeats * params.features_per_tree > _MAX_UNROUNDED_BINS
        return Rounding.best_for(sums, params.n_gradients, may_be_narrow and not is_dominated)

    def fit_tree(self, number: int, root: Root, previous: BoostedTree | None) -> BoostedTree:
        """Fit the model's tree `number`."""
        params = self._params
        _, _, gradient_scale, hessian_scale = root.rounding
        likely_gain = previous.last_gain * gradient_scale * (gradient_scale / hessian_scale) if previous else math.inf
        splits, n_chosen = self._grow(number, root, likely_gain)

        nodes, sets, gains, features = freeze_splits(self._tree.nodes, 2 * n_chosen + 1, self._tree.sets, self._layout)
        outputs = params.outputs_of(number)
        leaves = np.empty(n_chosen + 1, np.int64)
        _number_leaves(len(outputs), nodes, leaves)
        steps, leaf_weights = self._leaf_steps(splits, leaves, root)
        if len(params.constraints.directions):
            steps = self._monotonic_steps(splits, leaves, steps, root)
        values = params.learning_rate * steps
        leaf_outputs = np.empty((len(leaves), len(outputs)), np.uint16)
        leaf_outputs[:] = outputs

        # A few huge effects leave the others too few bits, which shows when a tree explains nearly everything.
        explained = float(gains.sum()) * root.sums.hessians * hessian_scale
        is_dominated = explained > _MAX_EXPLAINED * root.sums.squares * root.sums.n_observed
        rounding = self._best_rounding(root.sums, is_dominated and not params.loss.has_bounded_gradients)
        gains = gains / gradient_scale * (hessian_scale / gradient_scale)
        is_cut_off = params.limits.is_best_first and len(leaves) == params.limits.max_leaves
        last_gain = float(gains[gains > 0].min(initial=math.inf)) if is_cut_off else 0.0
        tree = Tree(nodes, sets, leaf_outputs.reshape(-1), values, as_leaf_shares(leaf_weights))
        return BoostedTree(tree, features, gains, rounding, last_gain)

    def _grow(self, number: int, root: Root, likely_gain: float) -> tuple[TreeSplits, int]:
        """Grow the tree in `self._tree`. Return all the splits that were made, and how many of them it keeps."""
        params = self._params
        features = self._all_features or params.features_of(number)
        kept = self._make_room(root.rounding.cells.n_planes, features)
        limits, n_cuts = params.shape_of(number)
        rules = TreeRules(features, limits, self._search_rules(root, n_cuts), likely_gain, params.constraints)
        tree = self._tree
        open_root(stream_key(params.seed, "tree", number), root.totals, tree)
        if params.is_small and self._shards.is_in_this_process:
            space = (tree, kept, self._scratch[0])
            n_splits, n_chosen = self._shards.aggregate(
                WHOLE_TREE, root.loss, root.rounding, root.histogram, rules, space
            )
            return tree.splits(n_splits), n_chosen
        histograms = root.histogram
        n_splits = 0
        while True:
            self._search(histograms, rules, kept)
            n_splits, n_wanted, n_chosen = split_best(n_splits, rules, tree)
            splits = tree.splits(n_splits)
            if not n_wanted:
                return splits, n_chosen
            wanted = tree.wanted[:n_wanted]
            del histograms  # so that the pass can use its memory
            histograms = self._shards.aggregate(passes.NODE_HISTOGRAMS, root.loss, root.rounding, splits, wanted)

    def _make_room(self, n_planes: int, features: TreeFeatures) -> KeptHistograms:
        """Return room for a tree's histograms. Only a tree with other planes than the last allocates anything."""
        params = self._params
        n_slots = count_slots(params.limits)
        n_jobs = self._team.n_jobs_for(math.inf)
        if n_planes != self._n_planes:
            n_bins = params.features.n_bins
            max_categories = int(n_bins[params.features.is_category].max(initial=0))
            self._n_planes = n_planes
            self._tree = GrowingTree.allocate(
                params.limits, n_planes, max_categories, params.constraints.groups.shape[1]
            )
            sizes = (params.features.max_bins, n_planes, params.features_per_tree)
            self._scratch = [SearchScratch.allocate(*sizes) for _ in range(n_jobs)]
            self._kept_sums = np.empty(n_slots * n_planes * params.max_cells, np.int64)
            self._kept_marks = np.empty((n_slots + n_jobs) * params.features_per_tree, bool)
        sums = np.ndarray((n_slots, n_planes, features.n_cells), np.int64, self._kept_sums)
        return KeptHistograms(sums, np.ndarray((n_slots + n_jobs, len(features.numbers)), bool, self._kept_marks))

    def _search_rules(self, root: Root, n_cuts: int) -> SearchRules:
        params = self._params
        _, packing, gradient_scale, hessian_scale = root.rounding
        hessian = max(1.0, root.sums.hessians * hessian_scale)
        return SearchRules(
            packing=packing,
            min_leaf=params.limits.min_leaf,
            n_tried=params.features_per_node,
            n_cuts=n_cuts,
            l2=params.l2 * hessian_scale,
            damping=hessian_scale / gradient_scale / self._max_step,
            noise=SORTING_EVIDENCE * root.sums.squares / hessian,
            prior=PRIOR_ROWS * hessian / max(1.0, root.sums.n_observed),
        )

    @property
    def _max_step(self) -> float:
        params = self._params
        return min(_MAX_STEP, _MAX_SHRUNK_STEP / params.learning_rate) if params.loss.is_logarithmic else math.inf

    def _search(self, counted: NodeHistograms | ReceivedHistograms, rules: TreeRules, kept: KeptHistograms) -> None:
        total = counted.allocate() if isinstance(counted, ReceivedHistograms) else counted
        n_jobs = min(len(total.sums), self._team.n_jobs_for(2 * total.sums.size * SECONDS_PER_SEARCHED_CELL))

        def search_share(job: int) -> None:
            if isinstance(counted, ReceivedHistograms):
                counted.expand_share(job, n_jobs, total)
            search_nodes(total.sums, job, n_jobs, rules, self._tree, kept, self._scratch[job])

        self._team.run([partial(search_share, job) for job in range(n_jobs)])

    def _leaf_steps(self, splits: TreeSplits, leaves: np.ndarray, root: Root) -> tuple[np.ndarray, np.ndarray]:
        """Return the leaves' values before the learning rate, as Newton steps or quantiles, and their weights."""
        loss = root.loss or self._params.loss
        if loss.leaf_quantile is None:
            return self._newton_steps(splits, leaves, root.sums)
        return self._quantile_steps(splits, leaves, loss), self._shards.aggregate(passes.LEAF_WEIGHTS, splits, leaves)

    def _monotonic_steps(self, splits: TreeSplits, leaves: np.ndarray, steps: np.ndarray, root: Root) -> np.ndarray:
        packing = root.rounding.cells
        words = self._tree.totals[: 2 * len(splits.table) + 1, packing.hessian_plane]
        hessians = hessian_of.py_func(words, packing)  # type: ignore[attr-defined]
        return clip_leaves(self._tree.nodes, splits.table, self._params.constraints.directions, leaves, steps, hessians)

    def _quantile_steps(self, splits: TreeSplits, leaves: np.ndarray, loss: Loss) -> np.ndarray:
        assert loss.leaf_quantile is not None
        count = partial(self._shards.aggregate, passes.LEAF_RESIDUAL_CELLS, splits, leaves)
        keys, _ = find_quantiles(loss.leaf_quantile, len(leaves), count)
        quantiles = from_keys(keys, False)
        if not isinstance(loss, Huber):
            return quantiles
        # Friedman's single step from the median towards the minimum of Huber's loss.
        distances, weights = self._shards.aggregate(passes.HUBER_SUMS, splits, leaves, quantiles, loss.delta).T
        return quantiles + loss.delta * (distances / np.maximum(weights, 1))

    def _newton_steps(
        self, splits: TreeSplits, leaves: np.ndarray, sums: GradientSums
    ) -> tuple[np.ndarray, np.ndarray]:
        params = self._params
        if params.outputs_per_tree == 1:
            scales = (scale_for(sums.gradients, SUM_BITS), scale_for(sums.hessians, SUM_BITS))
        else:
            scales = (params.weight_scale, params.weight_scale)  # no derivative of the softmax loss exceeds 1
        leaf_sums, leaf_weights = self._shards.aggregate(passes.LEAF_SUMS, splits, leaves, scales)
        steps = np.empty((len(leaves), params.outputs_per_tree))
        _fill_newton_steps(leaf_sums, *scales, params.l2, self._max_step, steps)
        return steps.reshape(-1), leaf_weights


@kernel(writes=("nodes", "leaves"))
def _number_leaves(n_outputs: int, nodes: np.ndarray, leaves: np.ndarray) -> None:
    """Give the frozen leaves their entries in preorder, and list in `leaves` which grown node each one was."""
    n_leaves = 0
    for position in range(len(nodes)):
        kind, _, _, grown = unpack(nodes[position])
        if kind == LEAF:
            leaves[n_leaves] = grown
            nodes[position] = pack(LEAF, 0, n_outputs, n_leaves * n_outputs)
            n_leaves += 1


@kernel(writes=("steps",))
def _fill_newton_steps(
    sums: np.ndarray, gradient_scale: float, hessian_scale: float, l2: float, max_step: float, steps: np.ndarray
) -> None:
    for leaf in range(len(steps)):
        for output in range(len(sums)):
            gradient = sums[output, leaf, 0] / gradient_scale
            hessian = max(1, sums[output, leaf, 1]) / hessian_scale
            steps[leaf, output] = (0.0 - gradient) / regularized_hessian(hessian, gradient, l2, 1 / max_step)
