"""Which of a shard's rows are in which node of the tree that is growing.

Each node has a range of one list of rows, and its children divide that range in place, in ascending order. The rows
outside the round's sample are in ranges of their own, so histograms never visit them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.boosting.bins import SPARSE, TWO_BYTES, Columns, FeatureTable
from dmlx.models.trees.boosting.buffers import Buffer
from dmlx.models.trees.nodes import is_sent_right
from dmlx.models.trees.tree import CATEGORY_SET, LEAF, Tree, fields_of

SAMPLED, UNSAMPLED = range(2)
PARENT, LEFT, RIGHT, FEATURE, KIND, CUT = range(6)


class TreeSplits(NamedTuple):
    """What a shard needs to send its rows down a tree. A growing tree only ever adds to them."""

    table: np.ndarray  # int32 (splits, 6): PARENT to CUT, with each split after that of its parent
    sets: np.ndarray  # uint32: the category sets, at which CUT may point

    @classmethod
    def of_tree(cls, tree: Tree, features: np.ndarray) -> tuple["TreeSplits", np.ndarray]:
        """Return a frozen tree's splits, and its leaves in their order. `features` has each node's feature."""
        kinds, _, cuts, links = fields_of(tree.nodes)
        is_set = kinds == CATEGORY_SET
        rights = links.copy()
        rights[is_set] = tree.sets[links[is_set]]
        nodes = np.arange(len(kinds))
        table = np.column_stack([nodes, nodes + 1, rights, features, kinds, np.where(is_set, links, cuts)])
        return cls(table[kinds != LEAF].astype(np.int32), tree.sets), nodes[kinds == LEAF]


class PartitionArrays(NamedTuple):
    order: np.ndarray
    ranges: np.ndarray
    spare: np.ndarray  # uint32 (rows,): scratch
    sides: np.ndarray  # uint8: scratch, for the side of each bin and then for a mark on each row


class RowPartition:
    """The rows of each node, after the first `n_splits` splits of a tree.

    Node i has the sampled rows ``order[ranges[SAMPLED, i, 0] : ranges[SAMPLED, i, 1]]``, also after it has been split.
    """

    def __init__(self, n_rows: int) -> None:
        self.order = np.empty(n_rows, np.uint32)
        self.ranges = np.zeros((2, 1, 2), np.int64)
        self.n_splits = 0

    def restart(self, is_sampled: np.ndarray) -> None:
        """Put all the rows in the root. An empty `is_sampled` means that they are all in the sample."""
        self.n_splits = 0
        _list_rows(is_sampled, self.order, self.ranges)

    def apply(self, splits: TreeSplits, columns: Columns, features: FeatureTable) -> None:
        """Apply those of `splits` that are new."""
        if len(splits.table) > self.n_splits:
            with self.prepared_for(len(splits.table), features) as arrays:
                apply_new_splits(splits.table[self.n_splits :], splits.sets, columns, features, arrays)
            self.n_splits = len(splits.table)

    @contextmanager
    def prepared_for(self, n_splits: int, features: FeatureTable) -> Iterator[PartitionArrays]:
        """Lend out what `apply_new_splits` needs to bring the tree to `n_splits` splits."""
        if 2 * n_splits + 1 > self.ranges.shape[1]:
            self.ranges = np.pad(self.ranges, [(0, 0), (0, 2 * n_splits), (0, 0)])
        engine.prepare_to_write(self.order)
        spare = Buffer(self.order.shape, np.uint32)
        sides = Buffer((features.max_bins + len(self.order),), np.uint8)
        yield PartitionArrays(self.order, self.ranges, spare.array, sides.array)

    def number_rows(self, leaves: np.ndarray, numbers: np.ndarray) -> None:
        """Write to `numbers` the position of each row's node in `leaves`."""
        _number_rows(self.order, self.ranges, leaves, numbers)


@kernel(writes=("order", "ranges"))
def _list_rows(is_sampled: np.ndarray, order: np.ndarray, ranges: np.ndarray) -> None:
    n_sampled = len(order)
    if len(is_sampled):
        # Both ends are written each time, which needs no branch. The unsampled rows fill the list from its end.
        n_sampled = 0
        for row in range(len(order)):
            order[unsigned(n_sampled)] = order[unsigned(len(order) - 1 - row + n_sampled)] = row
            n_sampled += is_sampled[row]
    else:
        for row in range(len(order)):
            order[row] = row
    ranges[SAMPLED, 0, 0] = 0
    ranges[SAMPLED, 0, 1] = ranges[UNSAMPLED, 0, 0] = n_sampled
    ranges[UNSAMPLED, 0, 1] = len(order)


@kernel(writes=("arrays",))
def apply_new_splits(
    splits: np.ndarray, sets: np.ndarray, columns: Columns, features: FeatureTable, arrays: PartitionArrays
) -> None:
    """Divide the ranges of the nodes that `splits` are for."""
    order, ranges, spare, sides = arrays
    marks = sides[len(sides) - len(order) :]
    for row in range(len(marks) if len(columns.sparse_rows) else 0):
        marks[row] = 0
    for split in splits:
        feature = split[FEATURE]
        storage = features.storage[feature]
        column = features.column[feature]
        for bin_ in range(features.n_bins[feature]):
            sides[bin_] = is_sent_right(bin_, signed(split[KIND]), signed(split[CUT]), sets)
        if storage == SPARSE:
            # The marks serve as a column of two bins: 0 for the rows that go with the zeros, and 1 for the others.
            zero_side = sides[features.zero_bin[feature]]
            for entry in range(columns.sparse_starts[column], columns.sparse_starts[column + 1]):
                marks[columns.sparse_rows[entry]] = sides[columns.sparse_bins[entry]] ^ zero_side
            sides[0] = zero_side
            sides[1] = 1 - zero_side
        if storage != TWO_BYTES:
            _split_ranges(split, marks if storage == SPARSE else columns.one_byte[column], sides, spare, order, ranges)
        else:
            _split_ranges(split, columns.two_bytes[column], sides, spare, order, ranges)
        if storage == SPARSE:
            for entry in range(columns.sparse_starts[column], columns.sparse_starts[column + 1]):
                marks[columns.sparse_rows[entry]] = 0


@helper
def _split_ranges(
    split: np.ndarray, bins: np.ndarray, sides: np.ndarray, spare: np.ndarray, order: np.ndarray, ranges: np.ndarray
) -> None:
    for part in ranges:
        start = part[split[PARENT], 0]
        stop = part[split[PARENT], 1]
        part[split[LEFT], 0] = start
        part[split[LEFT], 1] = part[split[RIGHT], 0] = start + _partition_rows(order[start:stop], bins, sides, spare)
        part[split[RIGHT], 1] = stop


@helper
def _partition_rows(rows: np.ndarray, bins: np.ndarray, sides: np.ndarray, spare: np.ndarray) -> int:
    """Move the rows that go left to the front, without a branch, and return their number."""
    n_right = 0
    for i in range(len(rows)):
        row = rows[i]
        side = sides[bins[row]]
        rows[unsigned(i - n_right)] = spare[unsigned(n_right)] = row
        n_right += side
    rights = rows[len(rows) - n_right :]
    for i in range(len(rights)):
        rights[i] = spare[i]
    return len(rows) - n_right


@kernel(writes=("numbers",))
def _number_rows(order: np.ndarray, ranges: np.ndarray, leaves: np.ndarray, numbers: np.ndarray) -> None:
    for number in range(len(leaves)):
        for part in ranges:
            rows = order[part[leaves[number], 0] : part[leaves[number], 1]]
            for i in range(len(rows)):
                numbers[rows[i]] = number
