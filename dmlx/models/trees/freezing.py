"""Turning a grown tree into its frozen form. Everything happens in preorder, so the order of growth leaves no trace."""

from typing import NamedTuple

import numpy as np

from dmlx.errors import DmlxError
from dmlx.jit import helper, kernel, signed
from dmlx.models.trees.grower import Workspace
from dmlx.models.trees.histogram import VALUE, BinnedRows, is_regression, tally
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.rescaling import centre_and_reach, target_bounds
from dmlx.models.trees.splitting import NO_MISSING
from dmlx.models.trees.tree import (
    CATEGORY_SET,
    LEAF,
    MAX_NODES,
    MISSING_LEFT,
    MISSING_RIGHT,
    Tree,
    pack,
    set_length,
    unpack,
)
from dmlx.sampling.streams import word_at

RECENT_LEAVES = 4096


class LeafScale(NamedTuple):
    """A regression leaf's value is ``centre + unit × (sum of VALUE) / (sum of WEIGHT)``."""

    centre: float = 0.0
    unit: float = 1.0
    is_per_node: bool = False  # whether each leaf has a centre and a unit of its own instead: see `rescaling`


class FrozenTree(NamedTuple):
    tree: Tree
    gains: np.ndarray  # float64 (nodes,): 0 for a leaf


def freeze(rows: BinnedRows, layout: BinLayout, n_nodes: int, scale: LeafScale, space: Workspace) -> FrozenTree:
    """The tree in `space`."""
    n_entries = min(int(space.nodes[0]["stop"]), (n_nodes + 1) // 2 * len(space.left)) + len(space.left)
    check_tree_size(n_nodes, n_entries)
    nodes, sets, gains = _in_preorder(space.nodes, n_nodes, space.sets, layout)
    out = Tree(nodes, sets, np.empty(n_entries, np.uint16), np.empty(n_entries))
    n_entries = _write_leaves(rows, scale, space, np.zeros(RECENT_LEAVES, np.uint64), out)
    return FrozenTree(Tree(nodes, sets, out.outputs[:n_entries].copy(), out.values[:n_entries].copy()), gains)


def check_tree_size(n_nodes: int, n_entries: int) -> None:
    if max(n_nodes, n_entries) >= MAX_NODES:
        raise DmlxError(f"A tree can have {MAX_NODES:,} nodes. Set min_samples_leaf, max_depth or max_leaf_nodes.")


def freeze_splits(
    grown: np.ndarray, n_nodes: int, grown_sets: np.ndarray, layout: BinLayout
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The frozen nodes and sets, and each feature's summed gain. A leaf has one entry, its place in `grown`."""
    nodes, sets, gains = _in_preorder(grown, n_nodes, grown_sets, layout)
    return nodes, sets, gains_by_feature(nodes, gains, layout)


def gains_by_feature(nodes: np.ndarray, gains: np.ndarray, layout: BinLayout) -> np.ndarray:
    """The gains of frozen nodes, summed in preorder."""
    return np.bincount(nodes.astype(np.uint16), gains, len(layout.n_bins))


def _in_preorder(
    grown: np.ndarray, n_nodes: int, grown_sets: np.ndarray, layout: BinLayout
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    nodes, sets, gains = np.empty(n_nodes, np.uint64), np.empty(grown_sets[0], np.uint32), np.zeros(n_nodes)
    n_sets = _write_preorder(grown, grown_sets, layout, np.empty((n_nodes, 2), np.int64), nodes, sets, gains)
    return nodes, sets[:n_sets].copy(), gains


@kernel(writes=("pending", "nodes", "sets", "gains"))
def _write_preorder(
    grown: np.ndarray,
    grown_sets: np.ndarray,
    layout: BinLayout,
    pending: np.ndarray,
    nodes: np.ndarray,
    sets: np.ndarray,
    gains: np.ndarray,
) -> int:
    """`pending` is a stack of (right child, the parent's new number). Returns the length of the sets."""
    index, n_pending, n_sets = 0, 0, 0
    for number in range(len(nodes)):
        node = grown[index]
        if node["left"]:
            gains[number] = node["gain"]
            nodes[number], n_sets = _write_split(node, grown, grown_sets, layout, sets, n_sets)
            pending[n_pending, 0], pending[n_pending, 1] = node["left"] + 1, number
            index, n_pending = signed(node["left"]), n_pending + 1
            continue
        nodes[number] = pack(LEAF, 0, 1, index)
        if n_pending:
            n_pending -= 1
            index = pending[n_pending, 0]
            _link_right_child(nodes, sets, pending[n_pending, 1], number + 1)
    return n_sets


@kernel(writes=("space", "recent", "out"))
def _write_leaves(rows: BinnedRows, scale: LeafScale, space: Workspace, recent: np.ndarray, out: Tree) -> int:
    """Give the leaves their entries, and return how many there are."""
    n_entries = 0
    for number in range(len(out.nodes)):
        kind, _, _, index = unpack(out.nodes[number])
        if kind == LEAF:
            node = space.nodes[index]
            n_new = _write_entries(rows, space.samples[node["start"] : node["stop"]], scale, space, out, n_entries)
            out.nodes[number], n_entries = share_entries(out, n_entries, n_new, recent)
    return n_entries


@helper
def _write_split(
    node: np.void, grown: np.ndarray, grown_sets: np.ndarray, layout: BinLayout, sets: np.ndarray, n_sets: int
) -> tuple[int, int]:
    """The node's word, still without its right child, and the new length of `sets`."""
    kind, feature, cut = signed(node["kind"]), node["feature"], signed(node["cut"])
    if kind == CATEGORY_SET:
        length = set_length(grown_sets[cut + 1], layout.n_bins[feature])
        for at in range(length):
            sets[n_sets + at] = grown_sets[cut + at]
        return pack(kind, feature, 0, n_sets), n_sets + length
    if kind == NO_MISSING:
        is_right_heavier = grown[node["left"] + 1]["weight"] > grown[node["left"]]["weight"]
        kind = MISSING_RIGHT if is_right_heavier else MISSING_LEFT
    return pack(kind, feature, cut, 0), n_sets


@helper
def _link_right_child(nodes: np.ndarray, sets: np.ndarray, parent: int, child: int) -> None:
    kind, feature, cut, link = unpack(nodes[parent])
    if kind == CATEGORY_SET:
        sets[link] = child
    else:
        nodes[parent] = pack(kind, feature, cut, child)


@helper
def _write_entries(
    rows: BinnedRows, samples: np.ndarray, scale: LeafScale, space: Workspace, out: Tree, first: int
) -> int:
    """Write a leaf's entries from `first` on, the largest (of equals, the lowest class) in front. Returns how many."""
    scratch = space.histograms
    totals, outputs, values = tally(rows, samples, scratch), out.outputs[first:], out.values[first:]
    if is_regression(rows):
        centre, unit = scale.centre, scale.unit
        if scale.is_per_node:
            low, high = target_bounds(rows.stats, samples)
            centre, unit = centre_and_reach(low, high)
        outputs[0], values[0] = 0, centre + unit * (scratch.totals[VALUE] / totals.weight)
        return 1
    largest = 0
    for slot in range(totals.n_slots):
        outputs[slot], values[slot] = scratch.class_of_slot[slot], scratch.totals[slot] / totals.weight
        largest = slot if scratch.totals[slot] > scratch.totals[largest] else largest
    outputs[0], outputs[largest] = outputs[largest], outputs[0]
    values[0], values[largest] = values[largest], values[0]
    return totals.n_slots


@helper
def share_entries(out: Tree, first: int, n_new: int, recent: np.ndarray) -> tuple[int, int]:
    """The word of the leaf just written, or of a recent one with the same entries, and the entries now in use."""
    digest = 0
    for at in range(first, first + n_new):
        digest = word_at(digest + out.outputs[at], np.float64(out.values[at]).view(np.int64))
    place = digest & (RECENT_LEAVES - 1)
    _, _, n_old, old = unpack(recent[place])
    is_same = n_old == n_new
    for at in range(n_new if is_same else 0):
        is_same &= out.outputs[old + at] == out.outputs[first + at] and out.values[old + at] == out.values[first + at]
    if is_same:
        return recent[place], first
    recent[place] = pack(LEAF, 0, n_new, first)
    return recent[place], first + n_new
