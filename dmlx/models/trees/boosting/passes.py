"""Worker code: the passes over a shard's rows, for histograms, losses and the leaves' values.

Integers are summed in any order. Floats are summed a block at a time and listed by block, so that their sums do not
depend on how the blocks are sharded. Adding such lists joins them.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.quantiles import KeyRanges, RangeCells, count_cells, merge_cells
from dmlx.data.sketch import to_keys
from dmlx.jit import kernel
from dmlx.models.trees.boosting.buffers import Buffer
from dmlx.models.trees.boosting.histogram import NodeRows, build_histograms
from dmlx.models.trees.boosting.packing import (
    GradientSums,
    MeasuringRules,
    Rounding,
    RowDerivatives,
    add_to_leaves,
    measure_rows,
    round_rows,
    sum_blocks,
)
from dmlx.models.trees.boosting.params import BoostingParams
from dmlx.models.trees.boosting.partition import SAMPLED, TreeSplits
from dmlx.models.trees.boosting.shards import (
    BinnedShard,
    ShardState,
    apply_splits,
    find_leaves,
    row_bins,
    training_blocks,
)
from dmlx.models.trees.boosting.transport import NodeHistograms, ReceivedHistograms
from dmlx.optimize.losses import BlockDerivatives, BlockTargets, Loss, Total
from dmlx.sampling.streams import stream_key, uniforms

_HISTOGRAM_FAN_IN = 8
_TRAINING, _VALIDATION, _STOPPING = range(3)  # the losses that a round measures
_ROOT = np.zeros(1, np.int64)


# Gradients and histograms


class RootSums(NamedTuple):
    """What the first pass of a tree gives. Without a rounding, it only measures the gradients."""

    histogram: NodeHistograms | ReceivedHistograms | int  # or 0
    totals: np.ndarray  # int64 (planes,): the cell of all the rows
    gradient_sums: list[np.ndarray]  # the `GradientSums` of each training block
    losses: list[np.ndarray]  # at the start of a round, what `mean_losses` takes


class _Derivatives:
    """Computes the derivatives of one block after another, in the same memory unless the state keeps them."""

    def __init__(self, shard: BinnedShard, state: ShardState, loss: Loss) -> None:
        self._state = state
        self._loss = loss
        self._buffer = None
        if not shard.params.keeps_derivatives:
            self._buffer = Buffer((2, max(len(block.target) for block in shard.blocks)), np.float64)
        self.losses: dict[int, Total] = {}  # by a block's first row, if they came with the derivatives

    def of_output(self, block: BlockTargets, rows: slice, weights: np.ndarray, output: int) -> RowDerivatives:
        state = self._state
        buffer = self._buffer
        room = state.derivatives[:, rows] if buffer is None else buffer.array[:, : len(block.target)]
        out = BlockDerivatives(room[0], room[1])
        if buffer is not None or state.rounding is None:
            total = self._loss.fill_derivatives(block, state.block_scores(rows), output, out)
            if total is not None:
                self.losses[block.first_row] = total
        return RowDerivatives(out.gradients, out.hessians, weights)

    def sketched(
        self, block: BlockTargets, rows: slice, weights: np.ndarray, directions: np.ndarray
    ) -> list[RowDerivatives]:
        """Return the gradients along each of the `directions`, all with the sum of the outputs' hessians."""
        sketch = np.zeros((directions.shape[1] + 1, len(block.target)))
        for output, direction in enumerate(directions):
            _add_to_sketch(self.of_output(block, rows, weights, output), direction, sketch)
        return [RowDerivatives(gradients, sketch[-1], weights) for gradients in sketch[:-1]]


@kernel(writes=("sketch",))
def _add_to_sketch(rows: RowDerivatives, direction: np.ndarray, sketch: np.ndarray) -> None:
    for plane in range(len(sketch)):
        values = rows.gradients if plane < len(direction) else rows.hessians
        factor = direction[plane] if plane < len(direction) else 1.0
        for row in range(len(values)):
            sketch[plane, row] += factor * values[row]


def _sketch_directions(params: BoostingParams, tree: int) -> np.ndarray:
    """Return (outputs, gradients): a random projection that keeps lengths on average, or none for few outputs."""
    shape = (params.outputs_per_tree, params.n_gradients)
    if shape[0] == shape[1]:
        return np.eye(shape[0])
    draws = uniforms(stream_key(params.seed, "sketch", tree), 0, math.prod(shape))
    return np.sign(draws - 0.5).reshape(shape) / math.sqrt(shape[1])


def _pack_rows(shard: BinnedShard, state: ShardState, loss: Loss, rounding: Rounding | None) -> RootSums:
    """Compute the next tree's derivatives, measure them, and round them into `state.words`."""
    params = shard.params
    outputs = params.outputs_of(state.n_trees)
    directions = _sketch_directions(params, state.n_trees) if len(outputs) > 1 else None
    if rounding is not None and len(state.words) != rounding.rows.n_planes:
        state.words = np.empty((rounding.rows.n_planes, shard.columns.n_rows), np.int64)
    state.rounding = None
    derivatives = _Derivatives(shard, state, loss)
    totals = np.zeros(0 if rounding is None else rounding.cells.n_planes, np.int64)
    scale = 0.0 if rounding is None else rounding.gradient_scale
    rules = MeasuringRules(params.limits.min_leaf == 1, loss.has_bounded_gradients, loss.has_log_link)
    blocks = list(training_blocks(shard, state))
    sums = np.empty((len(blocks), len(GradientSums._fields)))
    for (block, rows, weights), block_sums in zip(blocks, sums, strict=True):
        if directions is None:
            measured = derivatives.of_output(block, rows, weights, outputs[0])
            by_gradient = [measured]
        else:
            by_gradient = derivatives.sketched(block, rows, weights, directions)
            measured = by_gradient[0]._replace(gradients=np.max([np.abs(part[0]) for part in by_gradient], axis=0))
        measure_rows(measured, rules, scale, block_sums)
        if rounding is not None:
            for plane, words in enumerate(state.words):
                source = by_gradient[max(0, plane - rounding.rows.gradient_plane)]
                round_rows(source, rounding, plane, words[rows], totals)
    state.rounding = rounding
    is_new_round = rounding is not None and state.n_trees and state.n_trees % params.trees_per_round == 0
    return RootSums(0, totals, [sums], _block_losses(shard, state, derivatives.losses) if is_new_round else [])


def ensure_packed(shard: BinnedShard, state: ShardState, loss: Loss | None, rounding: Rounding) -> None:
    """Pack the rows again if the shard has missed the tree's first pass."""
    if state.rounding != rounding:
        _pack_rows(shard, state, loss or shard.params.loss, rounding)


def _histograms(shard: BinnedShard, state: ShardState, rounding: Rounding, nodes: np.ndarray) -> NodeHistograms:
    rows = NodeRows(state.words, state.partition.order, state.partition.ranges[SAMPLED], nodes.copy())
    return build_histograms(row_bins(shard, state), rows, rounding, shard.params.team)


def _count_root(
    shard: BinnedShard, state: ShardState, loss: Loss | None, rounding: Rounding | None
) -> tuple[RootSums, ShardState]:
    """`loss` is None if it is that of the parameters."""
    sums = _pack_rows(shard, state, loss or shard.params.loss, rounding)
    return sums if rounding is None else sums._replace(histogram=_histograms(shard, state, rounding, _ROOT)), state


def _count_nodes(
    shard: BinnedShard, state: ShardState, loss: Loss | None, rounding: Rounding, splits: TreeSplits, nodes: np.ndarray
) -> tuple[NodeHistograms, ShardState]:
    ensure_packed(shard, state, loss, rounding)
    apply_splits(shard, state, splits)
    return _histograms(shard, state, rounding, nodes), state


def _sum_leaves(
    shard: BinnedShard, state: ShardState, splits: TreeSplits, leaves: np.ndarray, scales: tuple[float, float]
) -> tuple[tuple[np.ndarray, np.ndarray], ShardState]:
    """Return the leaves' sums of the gradients and of the hessians, times their `scales`, and the leaves' weights.

    The sums are int64 (outputs, leaves, 2).
    """
    leaf_weights, _ = _weigh_leaves(shard, state, splits, leaves)
    outputs = shard.params.outputs_of(state.n_trees)
    sums = np.zeros((len(outputs), len(leaves), 2), np.int64)
    derivatives = _Derivatives(shard, state, shard.params.loss)
    for block, rows, weights in training_blocks(shard, state):
        for output, output_sums in zip(outputs, sums, strict=True):
            add_to_leaves(derivatives.of_output(block, rows, weights, output), state.leaves[rows], *scales, output_sums)
    return (sums, leaf_weights), state


def _weigh_leaves(
    shard: BinnedShard, state: ShardState, splits: TreeSplits, leaves: np.ndarray
) -> tuple[np.ndarray, ShardState]:
    """Find each row's leaf, and return the weight of each leaf's sampled rows in fixed point."""
    find_leaves(shard, state, splits, leaves)
    scale = shard.params.weight_scale
    if all(block.weights is None for block in shard.blocks if not block.is_held_out):
        starts, stops = state.partition.ranges[SAMPLED, leaves].T
        return ((stops - starts) * scale).astype(np.int64), state
    totals = np.zeros(len(leaves), np.int64)
    for _, rows, weights in training_blocks(shard, state):
        _add_weights(weights, state.leaves[rows], scale, totals)
    return totals, state


@kernel(writes=("totals",))
def _add_weights(weights: np.ndarray, leaves: np.ndarray, scale: float, totals: np.ndarray) -> None:
    for row in range(len(weights)):
        totals[leaves[row]] += np.int64(np.ceil(weights[row] * scale))


ROOT_HISTOGRAM = engine.Reduction("boost-count", _count_root, fan_in=_HISTOGRAM_FAN_IN)
NODE_HISTOGRAMS = engine.Reduction("boost-count", _count_nodes, fan_in=_HISTOGRAM_FAN_IN)
LEAF_SUMS = engine.Reduction("boost-leaves", _sum_leaves)
LEAF_WEIGHTS = engine.Reduction("boost-leaves", _weigh_leaves)


# Losses


def _block_losses(shard: BinnedShard, state: ShardState, known: dict[int, Total]) -> list[np.ndarray]:
    loss = shard.params.loss
    totals = np.zeros((len(shard.blocks), 3, 2))  # for each block and kind of loss, its sum and its weight
    for block, rows, out in zip(shard.blocks, shard.block_rows, totals, strict=True):
        scores = state.block_scores(rows)
        if block.is_held_out:
            clipped = loss.for_stopping(block)
            out[_VALIDATION] = loss.total(block, scores)
            out[_STOPPING] = out[_VALIDATION] if clipped is block else loss.total(clipped, scores)
        elif len(block.target):
            out[_TRAINING] = known.get(block.first_row) or loss.total(block, scores)
    return [totals]


def _measure_losses(shard: BinnedShard, state: ShardState) -> tuple[list[np.ndarray], ShardState]:
    return _block_losses(shard, state, {}), state


def mean_losses(by_shard: list[np.ndarray]) -> list[float]:
    """Return the mean training loss, validation loss and loss for early stopping. Without such rows, one is NaN."""
    return [total / weight if weight else np.nan for total, weight in sum_blocks(by_shard).tolist()]


LOSSES = engine.Reduction("boost-loss", _measure_losses)


# Residuals, for the losses whose leaves take quantiles


def _residuals(shard: BinnedShard, state: ShardState) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's residual, and its weight in fixed point. Rows outside the sample have weight 0."""
    if state.residuals is None:
        residuals = np.zeros(shard.columns.n_rows)
        fixed_weights = np.zeros(len(residuals), np.int64)
        for block, rows, weights in training_blocks(shard, state):
            np.subtract(block.target, state.scores[0, rows], out=residuals[rows])
            fixed_weights[rows] = np.ceil(shard.params.weight_scale * (weights if len(weights) else 1))
        state.residuals = (residuals, fixed_weights)
    return state.residuals


def _absolute_residual_cells(shard: BinnedShard, state: ShardState, bounds: KeyRanges) -> tuple[RangeCells, ShardState]:
    residuals, weights = _residuals(shard, state)
    root = state.partition.ranges[SAMPLED, :1]
    keys = to_keys(np.abs(residuals))
    return count_cells(bounds, keys, weights * (residuals != 0), state.partition.order, root), state


def _leaf_residual_cells(
    shard: BinnedShard, state: ShardState, splits: TreeSplits, leaves: np.ndarray, bounds: KeyRanges
) -> tuple[RangeCells, ShardState]:
    find_leaves(shard, state, splits, leaves)
    residuals, weights = _residuals(shard, state)
    ranges = state.partition.ranges[SAMPLED, leaves[bounds.groups]]
    return count_cells(bounds, to_keys(residuals), weights, state.partition.order, ranges), state


def _huber_sums(
    shard: BinnedShard, state: ShardState, splits: TreeSplits, leaves: np.ndarray, medians: np.ndarray, delta: float
) -> tuple[np.ndarray, ShardState]:
    """Return (leaves, 2): the weighted sum of clipped distances from the median in units of `delta`, and the weight."""
    find_leaves(shard, state, splits, leaves)
    residuals, weights = _residuals(shard, state)
    distances = np.clip(residuals - medians[state.leaves], -delta, delta) / delta
    sums = np.zeros((len(leaves), 2), np.int64)
    rows = RowDerivatives(distances, np.ones(len(distances)), weights.astype(np.float64))
    add_to_leaves(rows, state.leaves, 1.0, 1.0, sums)
    return sums, state


ABSOLUTE_RESIDUAL_CELLS = engine.Reduction("boost-delta", _absolute_residual_cells, merge_cells)
LEAF_RESIDUAL_CELLS = engine.Reduction("boost-quantiles", _leaf_residual_cells, merge_cells)
HUBER_SUMS = engine.Reduction("boost-huber", _huber_sums)
