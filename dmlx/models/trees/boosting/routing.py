"""Which rows of a shard are in which node of a growing tree."""

from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.nodes import is_sent_right


class Splits(NamedTuple):
    """A tree that grows a level at a time."""

    nodes: np.ndarray  # NODE
    sets: np.ndarray  # uint32
    level_starts: tuple[int, ...]  # each level's first node, and last the number of nodes

    @property
    def depth(self) -> int:
        return len(self.level_starts) - 2


class Placement(NamedTuple):
    """A node has the rows ``order[start:stop]``, and keeps them when it is split."""

    order: np.ndarray  # uint32 (rows,)
    ranges: np.ndarray  # int64 (nodes, 2)
    depth: int


def at_the_root(n_rows: int) -> Placement:
    return Placement(np.arange(n_rows, dtype=np.uint32), np.array([[0, n_rows]]), 0)


def follow(placement: Placement, splits: Splits, columns: np.ndarray, layout: BinLayout) -> Placement:
    """Send the rows down to the last level of `splits`."""
    for depth in range(placement.depth + 1, splits.depth + 1):
        ranges = np.resize(placement.ranges, (splits.level_starts[depth + 1], 2))
        moved, sides = Placement(np.empty_like(placement.order), ranges, depth), np.empty(layout.n_bins.max(), np.uint8)
        _descend(placement.order, splits.nodes[: len(placement.ranges)], splits.sets, columns, layout, sides, moved)
        placement = moved
    return placement


@kernel(writes=("sides", "moved"))
def _descend(
    order: np.ndarray,
    nodes: np.ndarray,
    sets: np.ndarray,
    columns: np.ndarray,
    layout: BinLayout,
    sides: np.ndarray,
    moved: Placement,
) -> None:
    for index in range(len(nodes)):
        node, start, stop = nodes[index], moved.ranges[index, 0], moved.ranges[index, 1]
        rows, out, left = order[start:stop], moved.order[start:stop], signed(node["left"])
        if left == 0:
            for at in range(len(rows)):
                out[at] = rows[at]
        elif left >= len(nodes):
            for bin_ in range(layout.n_bins[node["feature"]]):
                sides[bin_] = is_sent_right(signed(bin_), node["kind"], signed(node["cut"]), sets)
            column = columns[layout.offset[node["feature"]] :]
            if layout.mask[node["feature"]] > 255:
                middle = start + _part(rows, column, True, sides, out)
            else:
                middle = start + _part(rows, column, False, sides, out)
            moved.ranges[left, 0], moved.ranges[left, 1] = start, middle
            moved.ranges[left + 1, 0], moved.ranges[left + 1, 1] = middle, stop


@helper
def _part(rows: np.ndarray, column: np.ndarray, is_wide: bool, sides: np.ndarray, out: np.ndarray) -> int:
    """Fill `out` from both ends, without a branch, and return how many rows went left."""
    n_right = 0
    for at in range(len(rows)):
        row = rows[at]
        side = sides[unsigned(column[0, row] + 256 * column[1, row] if is_wide else signed(column[0, row]))]
        out[unsigned(at - n_right)] = out[unsigned(len(rows) - 1 - n_right)] = row
        n_right += side
    return len(rows) - n_right


def add_by_leaf(scores: np.ndarray, placement: Placement, leaves: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`scores` plus the value of each row's leaf. Only the leaves' short numbers are written out of order."""
    numbers, out = np.empty(len(scores), np.uint8 if len(leaves) <= 256 else np.uint32), np.empty_like(scores)
    _add_by_leaf(scores, placement.order, placement.ranges[leaves], values, numbers, out)
    return out


@kernel(writes=("numbers", "out"))
def _add_by_leaf(
    scores: np.ndarray, order: np.ndarray, ranges: np.ndarray, values: np.ndarray, numbers: np.ndarray, out: np.ndarray
) -> None:
    for leaf in range(len(ranges)):
        rows = order[ranges[leaf, 0] : ranges[leaf, 1]]
        for at in range(len(rows)):
            numbers[rows[at]] = leaf
    for row in range(len(scores)):
        out[row] = scores[row] + values[numbers[row]]
