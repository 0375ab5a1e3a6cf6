"""Growing a forest's trees a level at a time, over rows that are spread across workers.

The driver holds each tree's nodes, as a `TopTree`, and never a row. A step makes one pass over the rows, which sums
histograms for the open nodes and finds their best splits. The best nodes then get children, which the next pass serves.
What the histograms hold and how they are searched is up to the `Statistics`: see `spread`.

With a limit on the leaves, the result is the tree that best-first growth gives. One split a pass would be slow, so a
step splits every node that would be split if it had no better descendants. Splits that later lose out are pruned.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from dmlx.jit import helper, kernel, signed
from dmlx.models.trees.grower import BEST_FIRST, pop_node, push_node
from dmlx.models.trees.nodes import NODE, open_children
from dmlx.models.trees.splitting import NO_GAIN, NO_MISSING
from dmlx.models.trees.tree import MISSING_LEFT, MISSING_RIGHT


class Splits(NamedTuple):
    """What a worker needs to send its rows down a growing tree."""

    nodes: np.ndarray  # NODE, each after its parent
    sets: np.ndarray  # uint32: the category sets, as described in `nodes`


class TopTree:
    """The levels of a tree that have been grown from histograms so far.

    Parameters
    ----------
    key : int
        The root's random key.
    n_slots : int
        The number of integer sums that describe a set of rows. The last one counts the rows.
    n_weight_slots : int
        How many of the first sums add up to the rows' weight.
    max_leaves : int
        The limit on the leaves.

    Attributes
    ----------
    nodes : ndarray of NODE
        The nodes in the order of their creation. One gets its split and its gain when its search is complete.
    sets : ndarray of uint32
        The category sets of those splits.
    totals, left_totals : ndarray of int64, of shape (nodes, n_slots)
        The sums over each node's rows, and over those that its split sends left.
    chosen : ndarray of int
        The nodes that split, as far as the gains are known, in ascending order.
    last_split : int or None
        The node whose split reaches the limit on the leaves, if one does. Its children can never split.
    """

    def __init__(self, key: int, n_slots: int, n_weight_slots: int, max_leaves: int) -> None:
        self.nodes = np.zeros(1, NODE)
        self.nodes["key"] = key
        self.nodes["gain"] = NO_GAIN
        self.sets = np.ones(1, np.uint32)
        self.totals = np.zeros((1, n_slots), np.int64)
        self.left_totals = np.zeros((1, n_slots), np.int64)
        self.chosen = np.empty(0, np.intp)
        self.last_split: int | None = None
        self._n_weight_slots = n_weight_slots
        self._max_leaves = max_leaves

    @property
    def splits(self) -> Splits:
        return Splits(self.nodes, self.sets)

    @property
    def n_chosen_nodes(self) -> int:
        """The number of nodes in the tree that has only the chosen splits."""
        return 2 * len(self.chosen) + 1

    def pruned_to(self, parents: np.ndarray) -> Splits:
        """Return a copy in which only `parents` have children. Every node keeps its index."""
        nodes = self.nodes.copy()
        nodes["left"] = 0
        nodes["left"][parents] = self.nodes["left"][parents]
        return Splits(nodes, self.sets)

    def split_best(self) -> np.ndarray:
        """Choose the nodes that split. Return those that had no children, whose new ones are now the last nodes."""
        self.chosen = self._choose_best_first()
        parents = self.chosen[self.nodes["left"][self.chosen] == 0]
        if len(parents):
            n_old = len(self.nodes)
            n_nodes = n_old + 2 * len(parents)
            self.nodes = _extended(self.nodes, n_nodes)
            self.totals = _extended(self.totals, n_nodes)
            self.left_totals = _extended(self.left_totals, n_nodes)
            _add_children(parents, n_old, self.left_totals, self._n_weight_slots, self.nodes, self.totals)
        return parents

    def _choose_best_first(self) -> np.ndarray:
        splittable = np.flatnonzero(self.nodes["gain"] != NO_GAIN)
        if len(splittable) + 1 < self._max_leaves:
            return splittable
        chosen = np.empty(self._max_leaves, np.int64)
        n_chosen = _list_best_first(self.nodes, self._max_leaves, np.empty(self._max_leaves + 1, np.int64), chosen)
        self.last_split = int(chosen[n_chosen - 1])
        return np.sort(chosen[:n_chosen])


@helper
def list_best_first(nodes: np.ndarray, max_leaves: int, heap: np.ndarray, chosen: np.ndarray) -> int:
    """List the nodes that best-first growth would split, as far as the gains are known, and return their number."""
    heap[0] = 0
    n_waiting = signed(nodes[0]["gain"] != NO_GAIN)
    n_chosen = 0
    while n_waiting and n_chosen + 1 < max_leaves:
        node = chosen[n_chosen] = pop_node(heap, n_waiting, nodes, BEST_FIRST)
        n_waiting -= 1
        n_chosen += 1
        left = signed(nodes[node]["left"])
        for child in range(left, left + 2 if left else 0):
            if nodes[child]["gain"] != NO_GAIN:
                n_waiting = push_node(heap, n_waiting, child, nodes, BEST_FIRST)
    return n_chosen


@kernel(writes=("heap", "chosen"))
def _list_best_first(nodes: np.ndarray, max_leaves: int, heap: np.ndarray, chosen: np.ndarray) -> int:
    return list_best_first(nodes, max_leaves, heap, chosen)


def _extended(array: np.ndarray, length: int) -> np.ndarray:
    extended = np.zeros((length, *array.shape[1:]), array.dtype)
    extended[: len(array)] = array
    return extended


@kernel(writes=("nodes", "totals"))
def _add_children(
    parents: np.ndarray, first: int, left_totals: np.ndarray, n_weight_slots: int, nodes: np.ndarray, totals: np.ndarray
) -> None:
    for i in range(len(parents)):
        parent = parents[i]
        left = first + 2 * i
        right = left + 1
        open_children(nodes, parent, left, 0)
        for slot in range(totals.shape[1]):
            totals[left, slot] = left_totals[parent, slot]
            totals[right, slot] = totals[parent, slot] - left_totals[parent, slot]
        if nodes[parent]["kind"] == NO_MISSING:
            right_excess = 0
            for slot in range(n_weight_slots):
                right_excess += totals[right, slot] - totals[left, slot]
            nodes[parent]["kind"] = MISSING_RIGHT if right_excess > 0 else MISSING_LEFT


TopTreeT = TypeVar("TopTreeT", bound=TopTree)


class Statistics(Protocol[TopTreeT]):
    """How one kind of model finds splits. It knows the trees that it grows, and which of their nodes are open."""

    def search_open_nodes(self) -> Sequence[TopTreeT]:
        """Make a pass, write the splits that it finds into their nodes, and return the trees that it served.

        If no node is open, make no pass and return nothing.
        """

    def open_children(self, tree: TopTreeT, parents: np.ndarray) -> None:
        """Decide which new children of `parents` need a search. `parents` may be empty."""


def grow_levelwise(statistics: Statistics[TopTreeT]) -> None:
    """Grow the trees of `statistics` until none has an open node."""
    while trees := statistics.search_open_nodes():
        for tree in trees:
            statistics.open_children(tree, tree.split_best())
