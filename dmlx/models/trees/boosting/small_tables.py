"""Growing a whole tree in one kernel, for a table so small that a level takes less time than the Python around it.

The loop is that of `TreeGrower`, over the same kernels, so the tree is the same. It needs the only shard to be in the
grower's own process, since it works in the arrays of both.
"""

import numpy as np

from dmlx import engine
from dmlx.jit import as_subroutine, kernel
from dmlx.models.trees.boosting import frontier, histogram, partition
from dmlx.models.trees.boosting.bins import Columns, FeatureTable, RowBins
from dmlx.models.trees.boosting.buffers import Buffer
from dmlx.models.trees.boosting.frontier import GrowingTree, KeptHistograms, TreeRules
from dmlx.models.trees.boosting.histogram import NodeRows
from dmlx.models.trees.boosting.packing import Rounding
from dmlx.models.trees.boosting.partition import SAMPLED, PartitionArrays
from dmlx.models.trees.boosting.passes import ensure_packed
from dmlx.models.trees.boosting.shards import BinnedShard, ShardState, row_bins
from dmlx.models.trees.boosting.splitting import SearchScratch
from dmlx.models.trees.boosting.transport import NodeHistograms
from dmlx.optimize.losses import Loss

Workspace = tuple[GrowingTree, KeptHistograms, SearchScratch]

_search_nodes = as_subroutine(frontier.search_nodes)
_split_best = as_subroutine(frontier.split_best)
_apply_splits = as_subroutine(partition.apply_new_splits)
_count_nodes = as_subroutine(histogram.count_nodes)


def _grow_tree(
    shard: BinnedShard,
    state: ShardState,
    loss: Loss | None,
    rounding: Rounding,
    root: NodeHistograms,
    rules: TreeRules,
    space: Workspace,
) -> tuple[tuple[int, int], ShardState]:
    """Grow the tree whose root is open in `space`. Return how many splits were made, and how many it keeps."""
    ensure_packed(shard, state, loss, rounding)
    tree, kept, _ = space
    bins = row_bins(shard, state)
    level = Buffer(kept.sums.shape, np.int64)
    cells = Buffer((bins.n_scratch_cells,), np.int64)
    with state.partition.prepared_for(len(tree.split_table), shard.params.features) as arrays:
        sources = (bins, shard.columns, shard.params.features)
        n_splits, n_chosen = _grow(*sources, rules, state.words, arrays, root.sums, level.array, cells.array, space)
    state.partition.n_splits = n_splits
    return (n_splits, n_chosen), state


@kernel(writes=("words", "arrays", "root", "level", "cells", "space"))
def _grow(
    bins: RowBins,
    columns: Columns,
    table: FeatureTable,
    rules: TreeRules,
    words: np.ndarray,
    arrays: PartitionArrays,
    root: np.ndarray,
    level: np.ndarray,
    cells: np.ndarray,
    space: Workspace,
) -> tuple[int, int]:
    tree, kept, scratch = space
    histograms = root
    n_applied = 0
    while True:
        _search_nodes(histograms, 0, 1, rules, tree, kept, scratch)
        n_splits, n_wanted, n_chosen = _split_best(n_applied, rules, tree)
        _apply_splits(tree.split_table[n_applied:n_splits], tree.sets, columns, table, arrays)
        n_applied = n_splits
        if not n_wanted:
            return n_splits, n_chosen
        histograms = level[:n_wanted]
        rows = NodeRows(words, arrays.order, arrays.ranges[SAMPLED], tree.wanted[:n_wanted])
        _count_nodes(bins, 0, 1, rules.search.packing, rows, cells, histograms)


WHOLE_TREE = engine.Reduction("boost-tree", _grow_tree)
