"""Which of a shard's rows are in which node of a tree that grows a level at a time.

Each node has a range of a list of rows, and its children divide that range. There are two forms:

- Boosting grows one tree at a time over all the rows. A shard keeps a `RowPartition`, and applies one level to it in
  each pass. That reads one column of bins for each split.
- A forest's pass serves many trees, each with a resample of its own, so a shard keeps nothing. `route_samples` starts
  from the root, and orders the samples as the depth-first kernel does, whose histogram code then counts them.
"""

from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.grower import Workspace, draw_samples, partition_samples
from dmlx.models.trees.histogram import BinnedRows
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.levelwise import Splits
from dmlx.models.trees.nodes import is_sent_right


class RowPartition(NamedTuple):
    """Node i has the rows ``order[ranges[i, 0] : ranges[i, 1]]``, also after it has been split."""

    order: np.ndarray  # uint32 (rows,)
    ranges: np.ndarray  # int64 (nodes, 2)

    @classmethod
    def at_root(cls, n_rows: int) -> "RowPartition":
        return cls(np.arange(n_rows, dtype=np.uint32), np.array([[0, n_rows]]))


def apply_splits(partition: RowPartition, splits: Splits, columns: np.ndarray, layout: BinLayout) -> RowPartition:
    """Return a partition with a range for every node of `splits`, whose levels must follow one another.

    `columns` are the bins, as uint8 (bytes per row, rows). The given partition is not changed.
    """
    while len(partition.ranges) < len(splits.nodes):
        known_nodes = splits.nodes[: len(partition.ranges)]
        n_nodes = int(known_nodes["left"].max()) + 2
        deeper = RowPartition(np.empty_like(partition.order), np.resize(partition.ranges, (n_nodes, 2)))
        sides = np.empty(layout.n_bins.max(), np.uint8)
        _apply_level(partition.order, known_nodes, splits.sets, columns, layout, sides, deeper)
        partition = deeper
    return partition


@kernel(writes=("sides", "deeper"))
def _apply_level(
    order: np.ndarray,
    nodes: np.ndarray,
    sets: np.ndarray,
    columns: np.ndarray,
    layout: BinLayout,
    sides: np.ndarray,
    deeper: RowPartition,
) -> None:
    for index in range(len(nodes)):
        node = nodes[index]
        start, stop = deeper.ranges[index, 0], deeper.ranges[index, 1]
        rows = order[start:stop]
        out = deeper.order[start:stop]
        left = signed(node["left"])
        if left == 0:
            for i in range(len(rows)):
                out[i] = rows[i]
        elif left >= len(nodes):
            for bin_ in range(layout.n_bins[node["feature"]]):
                sides[bin_] = is_sent_right(signed(bin_), node["kind"], signed(node["cut"]), sets)
            column = columns[layout.offset[node["feature"]] :]
            # Each call is compiled for its own width of bins.
            if layout.mask[node["feature"]] > 255:
                middle = start + _partition_rows(rows, column, True, sides, out)
            else:
                middle = start + _partition_rows(rows, column, False, sides, out)
            deeper.ranges[left, 0], deeper.ranges[left, 1] = start, middle
            deeper.ranges[left + 1, 0], deeper.ranges[left + 1, 1] = middle, stop


@helper
def _partition_rows(rows: np.ndarray, column: np.ndarray, is_wide: bool, sides: np.ndarray, out: np.ndarray) -> int:
    """Fill `out` from both ends, without a branch, and return how many rows went left."""
    n_right = 0
    for i in range(len(rows)):
        row = rows[i]
        side = sides[unsigned(column[0, row] + 256 * column[1, row] if is_wide else signed(column[0, row]))]
        out[unsigned(i - n_right)] = out[unsigned(len(rows) - 1 - n_right)] = row
        n_right += side
    return len(rows) - n_right


def add_by_leaf(scores: np.ndarray, partition: RowPartition, leaves: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `scores` plus the value of each row's leaf."""
    # Writing in random order is slow, so only these short numbers are written that way.
    leaf_of_row = np.empty(len(scores), np.uint8 if len(leaves) <= 256 else np.uint32)
    out = np.empty_like(scores)
    _add_by_leaf(scores, partition.order, partition.ranges[leaves], values, leaf_of_row, out)
    return out


@kernel(writes=("leaf_of_row", "out"))
def _add_by_leaf(
    scores: np.ndarray,
    order: np.ndarray,
    ranges: np.ndarray,
    values: np.ndarray,
    leaf_of_row: np.ndarray,
    out: np.ndarray,
) -> None:
    for leaf in range(len(ranges)):
        rows = order[ranges[leaf, 0] : ranges[leaf, 1]]
        for i in range(len(rows)):
            leaf_of_row[rows[i]] = leaf
    for row in range(len(scores)):
        out[row] = scores[row] + values[leaf_of_row[row]]


def route_samples(
    rows: BinnedRows, counts: np.ndarray, splits: Splits, layout: BinLayout, space: Workspace
) -> np.ndarray:
    """Order the drawn rows by node in `space.samples`, and return the nodes with the start and stop of theirs."""
    nodes = splits.nodes.copy()
    nodes["stop"][0] = draw_samples(rows, counts, space.samples)
    _route_samples(rows, layout, splits.sets, nodes, space)
    return nodes


@kernel(writes=("nodes", "space"))
def _route_samples(rows: BinnedRows, layout: BinLayout, sets: np.ndarray, nodes: np.ndarray, space: Workspace) -> None:
    for index in range(len(nodes)):
        node = nodes[index]
        if node["left"]:
            left = nodes[node["left"]]
            right = nodes[node["left"] + 1]
            left["start"] = node["start"]
            left["stop"] = right["start"] = partition_samples(rows, layout, node, sets, space)
            right["stop"] = node["stop"]
