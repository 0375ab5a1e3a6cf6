"""Growing a tree a level at a time, from merged histograms.

Only the smaller of two children is counted, and the other is their parent less that. With a limit on the leaves, the
result is the tree that growing best first would give: a level splits the nodes that such a tree would split if they had
no better descendants, and the splits that later turn out not to belong are dropped.
"""

import heapq
from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.boosting.routing import Splits
from dmlx.models.trees.freezing import freeze_splits
from dmlx.models.trees.histogram import VALUE, WEIGHT, NodeStats
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.nodes import NODE, is_sent_right, keep_if_better, open_node, settle
from dmlx.models.trees.predictor import first_entries
from dmlx.models.trees.splitting import (
    NEWTON_SLOTS,
    NO_GAIN,
    NO_MISSING,
    ROWS,
    SQUARED_ERROR,
    Histogram,
    Newton,
    SplitRules,
    best_split,
    regularized_hessian,
)
from dmlx.models.trees.tree import LEAF, MISSING_LEFT, MISSING_RIGHT, SET_HEADER, Tree, pack
from dmlx.sampling.streams import permuted, word_at


class Limits(NamedTuple):
    max_depth: int
    max_leaves: int
    min_leaf: int
    n_tried: int  # features a node
    min_split: int = 2  # the fewest rows of a node that may split


class Growth(NamedTuple):
    """A tree that waits for the histograms of `wanted`. It is complete when it wants none."""

    splits: Splits
    totals: np.ndarray  # int64 (nodes, NEWTON_SLOTS)
    left_totals: np.ndarray  # the same, for the left side of each node's best split
    wanted: np.ndarray  # int64
    parents: list[np.ndarray]  # the histograms of their parents


class Frozen(NamedTuple):
    tree: Tree  # its values and outputs are still 0
    leaves: np.ndarray  # in the tree's order, as nodes of the growth
    gains: np.ndarray  # (features,), in fixed point


class _Scratch(NamedTuple):
    first_cells: np.ndarray  # int64 (features,): where each starts in a histogram
    occupied: np.ndarray  # uint16 (bins,)
    left: np.ndarray  # int64 (NEWTON_SLOTS,)
    scores: np.ndarray  # float64 (bins,)


def init_root(key: int) -> Growth:
    nodes, totals = np.zeros(1, NODE), np.zeros((1, NEWTON_SLOTS), np.int64)
    nodes["key"], nodes["gain"] = key, NO_GAIN
    return Growth(Splits(nodes, np.ones(1, np.uint32), (0, 1)), totals, totals, np.zeros(1, np.int64), [])


def grow_level(growth: Growth, counted: np.ndarray, layout: BinLayout, limits: Limits, newton: Newton) -> Growth:
    """Search the last level, given the histograms that `growth` wanted, and add the next."""
    old, wanted = growth.splits, growth.wanted
    nodes, totals, left_totals = old.nodes.copy(), growth.totals, growth.left_totals.copy()
    batches = [(wanted, counted)]
    if growth.parents:
        rest = np.empty_like(counted)
        for parent, own, out in zip(growth.parents, counted, rest, strict=True):
            np.subtract(parent, own, out=out)
        batches.append((((wanted - 1) ^ 1) + 1, rest))
    else:
        totals = counted[:, : NEWTON_SLOTS * layout.n_bins[0]].reshape(1, -1, NEWTON_SLOTS).sum(axis=1)
    n_bins, cells = int(layout.n_bins.max()), NEWTON_SLOTS * layout.n_bins.astype(np.int64)
    sets = np.append(old.sets, np.zeros(2 * len(wanted) * (SET_HEADER + 1 + n_bins // 32), np.uint32))
    scratch = _Scratch(np.cumsum(cells) - cells, np.empty(n_bins + 1, np.uint16), totals[0].copy(), np.empty(n_bins))
    for indices, sums in batches:
        _search(indices, sums, totals, layout, limits, newton, scratch, nodes, sets, left_totals)
    histograms = {index: own for indices, sums in batches for index, own in zip(indices.tolist(), sums, strict=True)}
    searched = Growth(Splits(nodes, sets[: sets[0]], old.level_starts), totals, left_totals, wanted[:0], [])
    return _add_children(searched, histograms, limits)


def _add_children(growth: Growth, histograms: dict[int, np.ndarray], limits: Limits) -> Growth:
    nodes, sets, level_starts = growth.splits
    parents = _best_first(nodes, limits.max_leaves)
    if not len(parents := parents[parents >= level_starts[-2]]):
        return growth
    n_old, n_nodes = len(nodes), len(nodes) + 2 * len(parents)
    nodes, totals = np.zeros(n_nodes, NODE), np.resize(growth.totals, (n_nodes, NEWTON_SLOTS))
    nodes[:n_old] = growth.splits.nodes
    _open_children(parents, growth.left_totals, n_old, nodes, totals)
    n_rows = totals[n_old:, ROWS].reshape(-1, 2)
    can_split = (n_rows.max(axis=1) >= max(limits.min_split, 2 * limits.min_leaf)) & (
        len(level_starts) - 1 < limits.max_depth
    )
    return Growth(
        Splits(nodes, sets, (*level_starts, n_nodes)),
        totals,
        np.resize(growth.left_totals, totals.shape),
        (np.arange(n_old, n_nodes, 2) + n_rows.argmin(axis=1))[can_split],
        [histograms[parent] for parent in parents[can_split].tolist()],
    )


def _best_first(nodes: np.ndarray, max_leaves: int) -> np.ndarray:
    """The nodes that growing best first would split, as far as their gains are known, in ascending order."""
    if len(splittable := np.flatnonzero(nodes["gain"] > 0)) < max_leaves:
        return splittable
    losses, keys, lefts = (-nodes["gain"]).tolist(), nodes["key"].tolist(), nodes["left"].tolist()
    frontier, chosen = [(losses[0], keys[0], 0)], list[int]()
    while frontier and len(chosen) + 1 < max_leaves:
        chosen.append(index := heapq.heappop(frontier)[2])
        for child in (lefts[index], lefts[index] + 1) if lefts[index] else ():
            if losses[child] < 0:
                heapq.heappush(frontier, (losses[child], keys[child], child))
    return np.sort(chosen)


@kernel(writes=("nodes", "totals"))
def _open_children(
    parents: np.ndarray, left_totals: np.ndarray, first: int, nodes: np.ndarray, totals: np.ndarray
) -> None:
    for at in range(len(parents)):
        parent, left, node = parents[at], first + 2 * at, nodes[parents[at]]
        node["left"] = left
        for side in range(2):
            open_node(nodes[left + side], word_at(node["key"], side), 0, 0, node["depth"] + 1)
        for slot in range(NEWTON_SLOTS):
            totals[left, slot] = left_totals[parent, slot]
            totals[left + 1, slot] = totals[parent, slot] - left_totals[parent, slot]
        # Rows outside the sample follow this split too, so it needs its rule for missing values now.
        if node["kind"] == NO_MISSING:
            node["kind"] = MISSING_RIGHT if totals[left + 1, WEIGHT] > totals[left, WEIGHT] else MISSING_LEFT


@kernel(writes=("scratch", "nodes", "sets", "left_totals"))
def _search(
    indices: np.ndarray,
    histograms: np.ndarray,
    totals: np.ndarray,
    layout: BinLayout,
    limits: Limits,
    newton: Newton,
    scratch: _Scratch,
    nodes: np.ndarray,
    sets: np.ndarray,
    left_totals: np.ndarray,
) -> None:
    """Find each node's best split among the first `n_tried` features that vary in it, in an order of its own."""
    rules, n_features = SplitRules(SQUARED_ERROR, limits.min_leaf, False, 0.0, 0.0, 0.0), len(layout.n_bins)
    for at in range(len(indices)):
        node, own, n_tried = nodes[indices[at]], totals[indices[at]], 0
        tally = NodeStats(own[ROWS], own[WEIGHT], NEWTON_SLOTS, 0)
        for place in range(n_features if tally.n_rows >= max(limits.min_split, 2 * limits.min_leaf) else 0):
            feature = permuted(word_at(node["key"], 2), place, n_features)
            sums = histograms[at, scratch.first_cells[feature] :]
            occupied = scratch.occupied[: _list_occupied(sums, layout.n_bins[feature], scratch.occupied)]
            if len(occupied) > 1:
                histogram = Histogram(occupied, sums, sums, own, scratch.left, scratch.scores)
                split = best_split(histogram, tally, layout.is_category[feature], rules, 0, newton)
                keep_if_better(node, split, feature, histogram, tally, SQUARED_ERROR, layout, sets)
                n_tried += 1
                if n_tried == limits.n_tried:
                    break
        settle(node, layout, sets)
        if node["gain"] != NO_GAIN:
            sums = histograms[at, scratch.first_cells[node["feature"]] :]
            _add_left_side(node, sums, layout.n_bins[node["feature"]], sets, left_totals[indices[at]])


@helper
def _list_occupied(sums: np.ndarray, n_bins: int, occupied: np.ndarray) -> int:
    n_occupied = unsigned(0)
    for bin_ in range(signed(n_bins)):
        occupied[n_occupied] = bin_
        n_occupied += unsigned(sums[unsigned(NEWTON_SLOTS * bin_ + ROWS)] > 0)
    return signed(n_occupied)


@helper
def _add_left_side(node: np.void, sums: np.ndarray, n_bins: int, sets: np.ndarray, left: np.ndarray) -> None:
    for slot in range(NEWTON_SLOTS):
        left[slot] = 0
    for bin_ in range(signed(n_bins)):
        if not is_sent_right(bin_, node["kind"], signed(node["cut"]), sets):
            for slot in range(NEWTON_SLOTS):
                left[slot] += sums[NEWTON_SLOTS * bin_ + slot]


def freeze_growth(growth: Growth, layout: BinLayout, max_leaves: int) -> Frozen:
    grown, kept = growth.splits.nodes.copy(), _best_first(growth.splits.nodes, max_leaves)
    grown["left"] = 0
    grown["left"][kept] = growth.splits.nodes["left"][kept]
    nodes, sets, gains = freeze_splits(grown, 2 * len(kept) + 1, growth.splits.sets, layout)
    places = np.flatnonzero(nodes >> 62 == LEAF)
    leaves = first_entries(nodes[places])
    _number_leaves(places, nodes)
    return Frozen(Tree(nodes, sets, np.zeros(len(leaves), np.uint16), np.zeros(len(leaves))), leaves, gains)


@kernel(writes=("nodes",))
def _number_leaves(places: np.ndarray, nodes: np.ndarray) -> None:
    for leaf in range(len(places)):
        nodes[places[leaf]] = pack(LEAF, 0, 1, leaf)


def newton_steps(totals: np.ndarray, newton: Newton) -> np.ndarray:
    """The step of each node with these `totals`, in fixed point."""
    steps = np.zeros(len(totals))
    _newton_steps(totals, newton, steps)
    return steps


@kernel(writes=("steps",))
def _newton_steps(totals: np.ndarray, newton: Newton, steps: np.ndarray) -> None:
    for at in range(len(totals)):
        if totals[at, VALUE]:
            steps[at] = -totals[at, VALUE] / regularized_hessian(totals[at, WEIGHT], totals[at, VALUE], newton)
