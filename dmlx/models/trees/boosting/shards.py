"""Worker code: a shard's binned rows, its scores, and the passes over them.

The state of a shard is its raw scores after the trees so far, which only `add_tree` and `replay_tree` change. A
pass also leaves its gradients, residuals and row partition there for the next pass, but can compute them all again.
Floats are summed a block at a time, so that their sums do not depend on how the blocks are sharded.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Roles
from dmlx.data.plan import Block
from dmlx.data.quantiles import KeyRanges, RangeCells, count_cells, merge_cells
from dmlx.data.sketch import to_keys
from dmlx.models.trees.binning import Binner
from dmlx.models.trees.boosting.histogram import WORD, build_histograms, transpose_bins
from dmlx.models.trees.fixed_point import GradientScales, GradientSums, quantise_gradients
from dmlx.models.trees.layout import BinLayout, join_aligned
from dmlx.models.trees.levelwise import Splits
from dmlx.models.trees.partition import RowPartition, add_by_leaf, apply_splits
from dmlx.models.trees.predictor import find_leaves, first_entries
from dmlx.models.trees.tree import Tree
from dmlx.optimize.losses import BlockTargets, Loss
from dmlx.sampling.bootstrap import thinned
from dmlx.sampling.streams import stream_key, uniforms

_SECONDS_PER_CELL = 3e-10  # roughly what a pass takes for each row and feature
_HISTOGRAM_FAN_IN = 8
_TRAINING, _VALIDATION, _STOPPING = range(3)  # the losses that a round measures


class TreeLimits(NamedTuple):
    max_depth: int
    max_leaves: int
    min_leaf: int  # the fewest rows of a leaf
    min_split: int  # the fewest rows of a node that may split, at least twice `min_leaf`
    n_tried: int  # features per node


class BoostingParams(NamedTuple):
    """Everything that stays the same during a fit."""

    loss: Loss
    layout: BinLayout
    limits: TreeLimits
    baseline: np.ndarray  # float64 (outputs,)
    n_rounds: int
    learning_rate: float
    l2: float
    subsample: float
    patience: int | None
    tol: float
    seed: int
    weight_scale: float  # turns sample weights into fixed point

    @property
    def n_outputs(self) -> int:
        """The number of raw scores of a row, and so of trees in a round."""
        return len(self.baseline)


class BinnedShard(NamedTuple):
    """A shard's rows, which never change. The bins are kept in both orders."""

    bins: np.ndarray  # uint8 (rows, whole words): histograms read whole rows
    columns: np.ndarray  # uint8 (bytes per row, rows): a split reads one feature
    blocks: list[BlockTargets]
    block_rows: list[slice]
    params: BoostingParams


class ShardState(NamedTuple):
    """A shard's scores after `n_trees` trees, and what it remembers of the next tree. Its arrays are never changed."""

    n_trees: int
    scores: tuple[np.ndarray, ...]  # float64 (rows,) for each output
    normaliser: np.ndarray | None  # of the scores at the start of the round
    partition: RowPartition
    gradients: np.ndarray | None = None  # int64 (rows, 2), from `quantise_gradients`
    scales: GradientScales | None = None  # those of `gradients`
    residuals: tuple[np.ndarray, np.ndarray] | None = None  # float64 (rows,), and their int64 weights


# Building shards


def bin_with_targets(block: Block, binner: Binner, roles: Roles, is_held_out: bool) -> tuple[np.ndarray, BlockTargets]:
    """Return a block's bins and targets. They are copies, since a view would keep the raw block alive."""
    target = roles.targets(block).astype(np.float64 if roles.classes is None else np.int16)
    weights = roles.weights(block)
    targets = BlockTargets(block.start, target, None if weights is None else weights.copy(), is_held_out)
    return binner(block.rows), targets


def shard_spec(n_rows: int, params: BoostingParams) -> engine.ShardSpec:
    """Return how to build shards from blocks of bins and targets, and what they cost."""
    # A row has its bins twice and its scores. Its target, weight, gradients and place in the partition take the rest.
    bytes_per_row = 2 * params.layout.stride + 8 * params.n_outputs + 48
    seconds_per_pass = n_rows * (len(params.layout.n_bins) + 8) * _SECONDS_PER_CELL
    return engine.ShardSpec(
        partial(_join_blocks, params), _init_state, n_rows, n_rows * bytes_per_row, seconds_per_pass
    )


def _join_blocks(params: BoostingParams, binned: Iterable[tuple[np.ndarray, BlockTargets]]) -> BinnedShard:
    padding = -params.layout.stride % WORD
    block_bins = []
    blocks = []
    for bins, targets in binned:
        block_bins.append(np.pad(bins, [(0, 0), (0, padding)]) if padding else bins)
        blocks.append(targets)
    block_rows = [slice(*ends) for ends in pairwise(accumulate(map(len, block_bins), initial=0))]
    bins = join_aligned(block_bins)
    del block_bins  # before the second copy is made
    return BinnedShard(bins, transpose_bins(bins, params.layout), blocks, block_rows, params)


def _init_state(shard: BinnedShard) -> ShardState:
    scores = tuple(np.full(len(shard.bins), baseline) for baseline in shard.params.baseline)
    return ShardState(0, scores, _normaliser(shard, scores), RowPartition.at_root(len(shard.bins)))


def _normaliser(shard: BinnedShard, scores: Sequence[np.ndarray]) -> np.ndarray | None:
    by_block: list[Any] = [shard.params.loss.normaliser([score[rows] for score in scores]) for rows in shard.block_rows]
    return None if by_block[0] is None else np.concatenate(by_block)


# Updates


def add_tree(
    shard: BinnedShard, state: ShardState, splits: Splits, leaves: np.ndarray, values: np.ndarray
) -> ShardState:
    """Add the tree that has just been grown. The row partition usually lacks only its last level."""
    partition = _partitioned(shard, state, splits).partition
    return _with_score(shard, state, add_by_leaf(_current_score(state), partition, leaves, values))


def replay_tree(shard: BinnedShard, state: ShardState, tree: Tree) -> ShardState:
    """Add a tree from a checkpoint, by walking the rows down it. The scores are exactly those of `add_tree`."""
    layout = shard.params.layout._replace(stride=shard.bins.shape[1])
    leaves = find_leaves(tree, layout, shard.bins, np.arange(len(shard.bins)))
    return _with_score(shard, state, _current_score(state) + tree.values[first_entries(leaves)])


def _current_score(state: ShardState) -> np.ndarray:
    """Return the scores of the output that the next tree belongs to."""
    return state.scores[state.n_trees % len(state.scores)]


def _with_score(shard: BinnedShard, state: ShardState, score: np.ndarray) -> ShardState:
    output = state.n_trees % len(state.scores)
    scores = (*state.scores[:output], score, *state.scores[output + 1 :])
    is_end_of_round = output + 1 == len(scores)
    normaliser = _normaliser(shard, scores) if is_end_of_round else state.normaliser
    return ShardState(state.n_trees + 1, scores, normaliser, RowPartition.at_root(len(score)))


def _partitioned(shard: BinnedShard, state: ShardState, splits: Splits) -> ShardState:
    return state._replace(partition=apply_splits(state.partition, splits, shard.columns, shard.params.layout))


# Gradients and histograms


def _sampled_blocks(shard: BinnedShard, state: ShardState) -> Iterator[tuple[BlockTargets, slice, np.ndarray | None]]:
    """Yield each training block, its rows in the shard, and their weights in this round's subsample."""
    params = shard.params
    for block, rows in zip(shard.blocks, shard.block_rows, strict=True):
        if block.is_held_out:
            continue
        weights = block.weights
        if params.subsample < 1:
            key = stream_key(params.seed, f"subsample-{state.n_trees // params.n_outputs}", block.first_row)
            if weights is None:
                weights = (uniforms(key, 0, len(block.target)) < params.subsample).astype(np.float64)
            else:
                weights = thinned(key, 0, weights, params.subsample)
        yield block, rows, weights


def _compute_gradients(
    shard: BinnedShard, state: ShardState, loss: Loss, scales: GradientScales
) -> tuple[np.ndarray, list[GradientSums]]:
    """Return the rows' gradients and hessians in fixed point, and the sums of each training block."""
    output = state.n_trees % shard.params.n_outputs
    weights_are_counts = shard.params.limits.min_leaf == 1
    fixed = np.empty((len(shard.bins), 2), np.int64)
    for block, rows in zip(shard.blocks, shard.block_rows, strict=True):
        if block.is_held_out:
            fixed[rows] = 0
    block_sums = []
    for block, rows, weights in _sampled_blocks(shard, state):
        score = state.scores[output][rows]
        if state.normaliser is not None:
            score = score - state.normaliser[rows]
        gradients, hessians = loss.gradients_and_hessians(block, score, output)
        block_sums.append(quantise_gradients(gradients, hessians, weights, scales, fixed[rows], weights_are_counts))
    return fixed, block_sums


def _count_root(
    shard: BinnedShard, state: ShardState, loss: Loss, scales: GradientScales
) -> tuple[tuple[np.ndarray, list[GradientSums]], ShardState]:
    gradients, block_sums = _compute_gradients(shard, state, loss, scales)
    order, ranges = state.partition
    histogram = build_histograms(shard.bins, gradients, order, ranges[:1], shard.params.layout)
    return (histogram, block_sums), state._replace(gradients=gradients, scales=scales)


def _count_nodes(
    shard: BinnedShard, state: ShardState, loss: Loss, scales: GradientScales, splits: Splits, nodes: np.ndarray
) -> tuple[np.ndarray, ShardState]:
    state = _partitioned(shard, state, splits)
    gradients = state.gradients
    if gradients is None or state.scales != scales:
        gradients, _ = _compute_gradients(shard, state, loss, scales)
        state = state._replace(gradients=gradients, scales=scales)
    order, ranges = state.partition
    return build_histograms(shard.bins, gradients, order, ranges[nodes], shard.params.layout), state


# Adding the lists of block sums joins them.
ROOT_HISTOGRAM = engine.Reduction("boost-count", _count_root, fan_in=_HISTOGRAM_FAN_IN)
NODE_HISTOGRAMS = engine.Reduction("boost-count", _count_nodes, fan_in=_HISTOGRAM_FAN_IN)


# Losses


def sum_over_blocks(by_block: np.ndarray) -> np.ndarray:
    """Sum along the first axis. The values are sorted first, because their order depends on the sharding."""
    return np.sort(by_block, axis=0).sum(axis=0)


def _block_losses(shard: BinnedShard, state: ShardState) -> tuple[list[np.ndarray], ShardState]:
    loss = shard.params.loss
    totals = np.zeros((len(shard.blocks), 3, 2))  # for each block and kind of loss, its sum and its weight
    for block, rows, out in zip(shard.blocks, shard.block_rows, totals, strict=True):
        scores = [score[rows] for score in state.scores]
        out[_VALIDATION if block.is_held_out else _TRAINING] = loss.total(block, scores)
        if block.is_held_out:
            clipped = loss.for_stopping(block)
            out[_STOPPING] = out[_VALIDATION] if clipped is block else loss.total(clipped, scores)
    return [totals], state


def _mean_losses(by_shard: list[np.ndarray]) -> list[float]:
    """Return the mean training loss, validation loss and loss for early stopping. Without such rows, one is NaN."""
    totals = sum_over_blocks(np.concatenate(by_shard))
    return [total / weight if weight else np.nan for total, weight in totals.tolist()]


MEAN_LOSSES = engine.Reduction("boost-loss", _block_losses, finalize=_mean_losses)


# Residuals, for the losses whose leaves take quantiles


def _residuals(shard: BinnedShard, state: ShardState) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's residual, and its weight in fixed point. Rows outside the sample have weight 0."""
    if state.residuals:
        return state.residuals
    residuals = np.zeros(len(shard.bins))
    fixed_weights = np.zeros(len(shard.bins), np.int64)
    for block, rows, weights in _sampled_blocks(shard, state):
        residuals[rows] = block.target - state.scores[0][rows]
        fixed_weights[rows] = np.ceil(shard.params.weight_scale * (1 if weights is None else weights))
    return residuals, fixed_weights


def _absolute_residual_cells(shard: BinnedShard, state: ShardState, bounds: KeyRanges) -> tuple[RangeCells, ShardState]:
    residuals, weights = _residuals(shard, state)
    order, ranges = state.partition
    cells = count_cells(bounds, to_keys(np.abs(residuals)), weights * (residuals != 0), order, ranges[:1])
    return cells, state._replace(residuals=(residuals, weights))


def _leaf_residual_cells(
    shard: BinnedShard, state: ShardState, splits: Splits, leaves: np.ndarray, bounds: KeyRanges
) -> tuple[RangeCells, ShardState]:
    state = _partitioned(shard, state, splits)
    residuals, weights = _residuals(shard, state)
    order, ranges = state.partition
    cells = count_cells(bounds, to_keys(residuals), weights, order, ranges[leaves[bounds.groups]])
    return cells, state._replace(residuals=(residuals, weights))


def _huber_sums(
    shard: BinnedShard, state: ShardState, splits: Splits, leaves: np.ndarray, medians: np.ndarray, delta: float
) -> tuple[np.ndarray, ShardState]:
    """Return each leaf's weight, and its weighted sum of clipped distances from its median in units of `delta`."""
    state = _partitioned(shard, state, splits)
    residuals, weights = _residuals(shard, state)
    order, ranges = state.partition
    distances = add_by_leaf(residuals, state.partition, leaves, -medians)
    weighted = np.rint(np.clip(distances, -delta, delta) / delta * weights).astype(np.int64)
    starts, stops = ranges[leaves].T
    running_sums = (np.append(0, np.cumsum(values[order])) for values in (weights, weighted))
    return np.array([running[stops] - running[starts] for running in running_sums]), state


ABSOLUTE_RESIDUAL_CELLS = engine.Reduction("boost-delta", _absolute_residual_cells, merge_cells)
LEAF_RESIDUAL_CELLS = engine.Reduction("boost-quantiles", _leaf_residual_cells, merge_cells)
HUBER_SUMS = engine.Reduction("boost-huber", _huber_sums)
