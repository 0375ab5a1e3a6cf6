"""Worker code: a shard's rows, its scores, and how a tree is added to them.

The state of a shard is its raw scores after the trees so far, which only `add_tree` changes. A pass also leaves there
what it worked out for the next tree, but any pass can work all that out again.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Roles
from dmlx.data.plan import Block
from dmlx.jit import kernel, read_only, unsigned
from dmlx.models.trees.boosting.bins import (
    BlockBins,
    ColumnBinner,
    Columns,
    RowBins,
    arrange_by_row,
)
from dmlx.models.trees.boosting.buffers import shared_pool
from dmlx.models.trees.boosting.costs import FitCosts
from dmlx.models.trees.boosting.packing import Rounding
from dmlx.models.trees.boosting.params import BoostingParams
from dmlx.models.trees.boosting.partition import RowPartition, TreeSplits
from dmlx.models.trees.tree import Tree
from dmlx.optimize.losses import BlockScores, BlockTargets
from dmlx.sampling.bootstrap import thinned
from dmlx.sampling.streams import stream_key, uniforms


class BinnedShard(NamedTuple):
    """A shard's rows, which never change."""

    columns: Columns
    row_bins: RowBins | None  # unless each tree has features of its own
    blocks: list[BlockTargets]
    block_rows: list[slice]
    params: BoostingParams


class ShardState:
    """A shard's scores after `n_trees` trees, and what it remembers of the next tree. It is changed in place."""

    def __init__(self, shard: BinnedShard) -> None:
        params = shard.params
        n_rows = shard.columns.n_rows
        self.n_trees = 0
        self.scores = np.repeat(params.baseline[:, None], n_rows, axis=1)  # float64 (outputs, rows)
        for block, rows in zip(shard.blocks, shard.block_rows, strict=True):
            if block.offsets is not None:
                self.scores[0, rows] += block.offsets
        self.normalisers = np.empty(n_rows if params.loss.has_normalisers else 0)  # from the start of the round
        _update_normalisers(shard, self)

        self.sampled_round = -1  # the round of the next two, which are empty if they are not needed
        self.weights = np.empty(n_rows if params.subsample < 1 else 0)
        has_unsampled = params.subsample < 1 or any(b.is_held_out or b.weights is not None for b in shard.blocks)
        self.is_sampled = np.zeros(n_rows if has_unsampled else 0, np.uint8)

        self.partition = RowPartition(n_rows)
        self.words = np.empty((0, n_rows), np.int64)  # the packed rows
        self.derivatives = np.empty((2, n_rows if params.keeps_derivatives else 0))
        self.leaves: np.ndarray = np.empty(n_rows, np.uint16 if params.limits.max_leaves <= 2**16 else np.uint32)
        self._pool = shared_pool()  # which lasts as long as something refers to it
        self.forget()

    def forget(self) -> None:
        """Drop all that is known of the next tree."""
        self.is_started = False  # whether the sample and `partition` are that tree's
        self.rounding: Rounding | None = None  # that of `words`, if they and any `derivatives` are that tree's
        self.has_leaves = False
        self.row_bins: RowBins | None = None
        self.residuals: tuple[np.ndarray, np.ndarray] | None = None  # float64 (rows,), and their int64 weights

    def block_scores(self, rows: slice) -> BlockScores:
        return BlockScores(self.scores[:, rows], self.normalisers[rows])


def bin_with_targets(
    block: Block, binner: ColumnBinner, roles: Roles, is_held_out: bool
) -> tuple[BlockBins, BlockTargets]:
    """Return a block's bins and targets. They are copies, since a view would keep the raw block alive."""
    target = roles.targets(block).astype(np.float64 if roles.classes is None else np.int16)
    weights = roles.weights(block)
    targets = BlockTargets(block.start, target, None if weights is None else weights.copy(), is_held_out)
    offsets = None if roles.offset is None else roles.offsets(block).copy()
    return binner(block.rows), targets._replace(folds=roles.folds(block.rows), offsets=offsets)


def shard_spec(n_rows: int, costs: FitCosts, params: BoostingParams) -> engine.ShardSpec:
    """Return how to build shards from blocks of bins and targets, and what they cost."""
    join = partial(_join_blocks, params)
    return engine.ShardSpec(join, ShardState, n_rows, costs.n_bytes, costs.over_rows, sharding_seconds=costs.sharding)


def _join_blocks(params: BoostingParams, binned: Iterable[tuple[BlockBins, BlockTargets]]) -> BinnedShard:
    block_bins, blocks = zip(*binned, strict=True)
    columns = read_only(Columns.joined(block_bins))
    del block_bins  # before the copy by row is made
    block_rows = [slice(*ends) for ends in pairwise(accumulate((len(block.target) for block in blocks), initial=0))]
    row_bins = None if params.samples_features else arrange_by_row(columns, params.features, params.features_of(0))
    return BinnedShard(columns, row_bins, list(blocks), block_rows, params)


def start_tree(shard: BinnedShard, state: ShardState) -> None:
    """Draw the round's sample and put all the rows in the root, unless that has been done for the next tree."""
    if state.is_started:
        return
    params = shard.params
    round_ = state.n_trees // params.trees_per_round if params.subsample < 1 else 0
    if len(state.is_sampled) and round_ != state.sampled_round:
        for block, rows in zip(shard.blocks, shard.block_rows, strict=True):
            if not block.is_held_out:
                weights = block.weights
                if params.subsample < 1:
                    weights = state.weights[rows] = _subsample(block, round_, params)
                state.is_sampled[rows] = True if weights is None else weights > 0
        state.sampled_round = round_
    state.partition.restart(state.is_sampled)
    state.is_started = True


def _subsample(block: BlockTargets, round_: int, params: BoostingParams) -> np.ndarray:
    key = stream_key(params.seed, f"subsample-{round_}", block.first_row)
    if block.weights is None:
        return uniforms(key, 0, len(block.target)) < params.subsample
    return thinned(key, 0, block.weights, params.subsample)


def training_blocks(shard: BinnedShard, state: ShardState) -> Iterator[tuple[BlockTargets, slice, np.ndarray]]:
    """Yield each training block, its rows in the shard, and their weights in the round's sample, or none for ones."""
    start_tree(shard, state)
    for block, rows in zip(shard.blocks, shard.block_rows, strict=True):
        if not block.is_held_out:
            is_as_given = block.weights is not None and shard.params.subsample == 1
            yield block, rows, block.weights if is_as_given else state.weights[rows]  # type: ignore[misc]


def row_bins(shard: BinnedShard, state: ShardState) -> RowBins:
    """Return the bins that the next tree's histograms are counted from."""
    bins = shard.row_bins or state.row_bins
    if bins is None:
        params = shard.params
        bins = state.row_bins = arrange_by_row(shard.columns, params.features, params.features_of(state.n_trees))
    return bins


def apply_splits(shard: BinnedShard, state: ShardState, splits: TreeSplits) -> None:
    start_tree(shard, state)
    state.partition.apply(splits, shard.columns, shard.params.features)


def find_leaves(shard: BinnedShard, state: ShardState, splits: TreeSplits, leaves: np.ndarray) -> None:
    """Set `state.leaves` to the position of each row's node in `leaves`, which are the finished tree's in preorder."""
    apply_splits(shard, state, splits)
    if not state.has_leaves:
        state.partition.number_rows(leaves, state.leaves)
        state.has_leaves = True


def add_tree(shard: BinnedShard, state: ShardState, tree: Tree, features: np.ndarray) -> ShardState:
    """Add a tree's values to the scores. The rows' leaves are known, unless the shard is new or was lost."""
    params = shard.params
    if not state.has_leaves:
        state.partition.restart(np.empty(0, np.uint8))
        state.is_started = True
        find_leaves(shard, state, *TreeSplits.of_tree(tree, features))
    outputs = params.outputs_of(state.n_trees)
    scores = state.scores[outputs.start : outputs.stop]
    engine.prepare_to_write(scores)
    _add_values(state.leaves, tree.values, scores)
    state.n_trees += 1
    state.forget()
    if state.n_trees % params.trees_per_round == 0:
        _update_normalisers(shard, state)
    return state


@kernel(writes=("scores",))
def _add_values(leaves: np.ndarray, values: np.ndarray, scores: np.ndarray) -> None:
    """`values` has an entry for each of the outputs in `scores`, leaf by leaf."""
    for output in range(len(scores)):
        for row in range(len(leaves)):
            scores[output, row] += values[unsigned(leaves[row] * len(scores) + output)]


def _update_normalisers(shard: BinnedShard, state: ShardState) -> None:
    for rows in shard.block_rows if len(state.normalisers) else ():
        shard.params.loss.fill_normalisers(state.block_scores(rows))
