"""Turning a grown tree into a `Tree`, and grafting subtrees onto the top of one.

Everything happens in preorder, so the order of growth leaves no trace in the bytes.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dmlx.errors import DmlxError
from dmlx.jit import helper, kernel, signed
from dmlx.models.trees.grower import Workspace
from dmlx.models.trees.histogram import VALUE, BinnedRows, is_regression, sum_node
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
    fields_of,
    pack,
    set_length,
    unpack,
)
from dmlx.sampling.streams import word_at

_RECENT_LEAVES = 4096  # entries in the hash table through which equal leaves share their values
_SETS, _ENTRIES = range(2)  # positions in `used`, while grafting


class LeafScale(NamedTuple):
    """A regression leaf's value is ``centre + unit × (sum of VALUE) / (sum of WEIGHT)``."""

    centre: float = 0.0
    unit: float = 1.0
    is_per_node: bool = False  # whether each leaf has a centre and a unit of its own instead: see `rescaling`


class FrozenTree(NamedTuple):
    tree: Tree  # whose leaf weights are still in the units of the rows' weights
    gains: np.ndarray  # float64 (nodes,): 0 for a leaf


def freeze(rows: BinnedRows, layout: BinLayout, n_nodes: int, scale: LeafScale, space: Workspace) -> FrozenTree:
    """Return the tree in `space`, whose leaves take their values from their samples."""
    n_slots = len(space.histograms.class_totals)
    n_entries = min(int(space.nodes[0]["stop"]), (n_nodes + 1) // 2 * n_slots) + n_slots
    _check_tree_size(n_nodes, n_entries)
    nodes, sets, gains, _ = freeze_splits(space.nodes, n_nodes, space.sets, layout)
    out = _empty_tree(nodes, sets, n_entries)
    n_entries = _write_leaves(rows, scale, space, np.zeros(_RECENT_LEAVES, np.uint64), out)
    return FrozenTree(_trimmed(out, n_entries), gains)


def _empty_tree(nodes: np.ndarray, sets: np.ndarray, n_entries: int) -> Tree:
    """Return a tree with room for its leaves."""
    leaf_weights = np.empty((len(nodes) + 1) // 2, np.float32)
    return Tree(nodes, sets, np.empty(n_entries, np.uint16), np.empty(n_entries), leaf_weights)


def _trimmed(tree: Tree, n_entries: int) -> Tree:
    return tree._replace(outputs=tree.outputs[:n_entries].copy(), values=tree.values[:n_entries].copy())


def _check_tree_size(n_nodes: int, n_entries: int) -> None:
    if max(n_nodes, n_entries) >= MAX_NODES:
        raise DmlxError(f"A tree can have {MAX_NODES:,} nodes. Set min_samples_leaf, max_depth or max_leaf_nodes.")


def gains_by_feature(nodes: np.ndarray, gains: np.ndarray, layout: BinLayout) -> np.ndarray:
    """Return each feature's total gain, summed in preorder."""
    return np.bincount(nodes.astype(np.uint16), gains, len(layout.n_bins))


def freeze_splits(
    grown: np.ndarray, n_nodes: int, grown_sets: np.ndarray, layout: BinLayout
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the frozen nodes and sets, and each node's gain and feature. A leaf's one entry is its index in `grown`.

    A node's word keeps only the low 16 bits of its feature.
    """
    nodes = np.empty(n_nodes, np.uint64)
    sets = np.empty(grown_sets[0], np.uint32)
    gains = np.zeros(n_nodes)
    features = np.zeros(n_nodes, np.int32)
    pending = np.empty((n_nodes, 2), np.int64)
    n_sets = _write_preorder(grown, grown_sets, layout, pending, nodes, sets, gains, features)
    return nodes, sets[:n_sets].copy(), gains, features


@kernel(writes=("pending", "nodes", "sets", "gains", "features"))
def _write_preorder(
    grown: np.ndarray,
    grown_sets: np.ndarray,
    layout: BinLayout,
    pending: np.ndarray,
    nodes: np.ndarray,
    sets: np.ndarray,
    gains: np.ndarray,
    features: np.ndarray,
) -> int:
    """Write the nodes, and return the length of the sets. `pending` is a stack of (right child, parent's number)."""
    index = 0
    n_pending = 0
    n_sets = 0
    for number in range(len(nodes)):
        node = grown[index]
        if node["left"]:
            gains[number] = node["gain"]
            features[number] = node["feature"]
            nodes[number], n_sets = _write_split(node, grown, grown_sets, layout, sets, n_sets)
            pending[n_pending, 0] = node["left"] + 1
            pending[n_pending, 1] = number
            index = signed(node["left"])
            n_pending += 1
            continue
        nodes[number] = pack(LEAF, 0, 1, index)
        if n_pending:
            n_pending -= 1
            index = pending[n_pending, 0]
            _link_right_child(nodes, sets, pending[n_pending, 1], number + 1)
    return n_sets


@kernel(writes=("space", "recent", "out"))
def _write_leaves(rows: BinnedRows, scale: LeafScale, space: Workspace, recent: np.ndarray, out: Tree) -> int:
    """Give the leaves their entries and weights, and return how many entries there are."""
    n_entries = 0
    n_leaves = 0
    for number in range(len(out.nodes)):
        kind, _, _, index = unpack(out.nodes[number])
        if kind == LEAF:
            node = space.nodes[index]
            samples = space.samples[node["start"] : node["stop"]]
            n_new, out.leaf_weights[n_leaves] = _write_entries(rows, samples, scale, space, out, n_entries)
            n_leaves += 1
            out.nodes[number], n_entries = _share_entries(out, n_entries, n_new, recent)
    return n_entries


@helper
def _write_split(
    node: np.void, grown: np.ndarray, grown_sets: np.ndarray, layout: BinLayout, sets: np.ndarray, n_sets: int
) -> tuple[int, int]:
    """Return the node's word, still without its right child, and the new length of `sets`."""
    kind = signed(node["kind"])
    feature = node["feature"]
    cut = signed(node["cut"])
    if kind == CATEGORY_SET:
        length = set_length(grown_sets[cut + 1], layout.n_bins[feature])
        for i in range(length):
            sets[n_sets + i] = grown_sets[cut + i]
        return pack(kind, feature & 0xFFFF, 0, n_sets), n_sets + length
    if kind == NO_MISSING:
        is_right_heavier = grown[node["left"] + 1]["weight"] > grown[node["left"]]["weight"]
        kind = MISSING_RIGHT if is_right_heavier else MISSING_LEFT
    return pack(kind, feature & 0xFFFF, cut, 0), n_sets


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
) -> tuple[int, int]:
    """Write a leaf's entries from `first` on, and return their number and the leaf's weight.

    The largest entry, and of equals that of the lowest class, is in front.
    """
    scratch = space.histograms
    totals = sum_node(rows, samples, scratch)
    outputs = out.outputs[first:]
    values = out.values[first:]
    if is_regression(rows):
        centre = scale.centre
        unit = scale.unit
        if scale.is_per_node:
            low, high = target_bounds(rows.stats, samples)
            centre, unit = centre_and_reach(low, high)
        outputs[0], values[0] = 0, centre + unit * (scratch.totals[VALUE] / totals.weight)
        return 1, totals.weight
    largest = 0
    for slot in range(totals.n_slots):
        outputs[slot], values[slot] = scratch.class_of_slot[slot], scratch.totals[slot] / totals.weight
        largest = slot if scratch.totals[slot] > scratch.totals[largest] else largest
    outputs[0], outputs[largest] = outputs[largest], outputs[0]
    values[0], values[largest] = values[largest], values[0]
    return totals.n_slots, totals.weight


@helper
def _share_entries(out: Tree, first: int, n_new: int, recent: np.ndarray) -> tuple[int, int]:
    """Return the word of the leaf just written, or of a recent equal one, and the number of entries now in use."""
    digest = 0
    for i in range(first, first + n_new):
        digest = word_at(digest + out.outputs[i], np.float64(out.values[i]).view(np.int64))
    place = digest & (_RECENT_LEAVES - 1)
    _, _, n_old, old = unpack(recent[place])
    is_same = n_old == n_new
    for i in range(n_new if is_same else 0):
        is_same &= out.outputs[old + i] == out.outputs[first + i] and out.values[old + i] == out.values[first + i]
    if is_same:
        return recent[place], first
    recent[place] = pack(LEAF, 0, n_new, first)
    return recent[place], first + n_new


def graft(top: FrozenTree, subtrees: Mapping[int, FrozenTree], layout: BinLayout) -> FrozenTree:
    """Replace the numbered leaves of `top` by subtrees. The bytes are those of freezing the whole tree at once."""
    trees = [frozen.tree for frozen in (top, *subtrees.values())]
    sizes = np.ones(len(top.gains), np.int64)  # how many nodes each node of the top becomes
    sizes[list(subtrees)] = [len(subtree.gains) for subtree in subtrees.values()]
    numbers = np.cumsum(sizes) - sizes
    n_nodes = int(sizes.sum())
    n_entries = sum(map(_count_entries, trees))
    _check_tree_size(n_nodes, n_entries)
    sets = np.empty(sum(len(tree.sets) for tree in trees), np.uint32)
    out = _empty_tree(np.empty(n_nodes, np.uint64), sets, n_entries)
    recent = np.zeros(_RECENT_LEAVES, np.uint64)
    used = np.zeros(2, np.int64)
    gains = np.empty(n_nodes)
    gains[numbers] = top.gains
    start = 0
    for leaf in sorted(subtrees):
        subtree_numbers = np.arange(numbers[leaf], numbers[leaf] + sizes[leaf])
        _copy_nodes(top.tree, start, leaf, numbers, layout, recent, used, out)
        _copy_nodes(subtrees[leaf].tree, 0, len(subtree_numbers), subtree_numbers, layout, recent, used, out)
        gains[subtree_numbers] = subtrees[leaf].gains
        start = leaf + 1
    _copy_nodes(top.tree, start, len(sizes), numbers, layout, recent, used, out)
    top_leaves = np.flatnonzero(fields_of(top.tree.nodes)[0] == LEAF).tolist()
    weights = [
        subtrees[leaf].tree.leaf_weights if leaf in subtrees else weight
        for leaf, weight in zip(top_leaves, top.tree.leaf_weights[:, None], strict=True)
    ]
    np.concatenate(weights, out=out.leaf_weights)
    return FrozenTree(_trimmed(out, used[_ENTRIES]), gains)


@kernel()
def _count_entries(tree: Tree) -> int:
    """Return the entries that the leaves would have if none shared theirs."""
    total = 0
    for i in range(len(tree.nodes)):
        kind, _, cut, _ = unpack(tree.nodes[i])
        total += cut * (kind == LEAF)
    return total


@kernel(writes=("recent", "used", "out"))
def _copy_nodes(
    tree: Tree,
    start: int,
    stop: int,
    numbers: np.ndarray,
    layout: BinLayout,
    recent: np.ndarray,
    used: np.ndarray,
    out: Tree,
) -> None:
    """Give a range of nodes their new `numbers` in `out`, and add their sets and entries after the `used` ones."""
    for i in range(start, stop):
        kind, feature, cut, link = unpack(tree.nodes[i])
        if kind == LEAF:
            first = used[_ENTRIES]
            for entry in range(cut):
                out.outputs[first + entry] = tree.outputs[link + entry]
                out.values[first + entry] = tree.values[link + entry]
            out.nodes[numbers[i]], used[_ENTRIES] = _share_entries(out, first, cut, recent)
        elif kind == CATEGORY_SET:
            first = used[_SETS]
            length = set_length(tree.sets[link + 1], layout.n_bins[feature])
            for word in range(length):
                out.sets[first + word] = tree.sets[link + word]
            out.sets[first] = numbers[tree.sets[link]]
            out.nodes[numbers[i]] = pack(kind, feature, cut, first)
            used[_SETS] = first + length
        else:
            out.nodes[numbers[i]] = pack(kind, feature, cut, numbers[link])
