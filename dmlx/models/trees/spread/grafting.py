"""Joining subtrees to a crown. The result is, byte for byte, what freezing the whole tree at once would give."""

from collections.abc import Mapping

import numpy as np

from dmlx.jit import kernel
from dmlx.models.trees.freezing import RECENT_LEAVES, FrozenTree, check_tree_size, share_entries
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.tree import CATEGORY_SET, LEAF, Tree, pack, set_length, unpack

_SETS, _ENTRIES = range(2)


def graft(crown: FrozenTree, subtrees: Mapping[int, FrozenTree], layout: BinLayout) -> FrozenTree:
    """`subtrees` replace the crown's leaves with those numbers."""
    sizes, trees = np.ones(len(crown.gains), np.int64), [own.tree for own in (crown, *subtrees.values())]
    sizes[list(subtrees)] = [len(own.gains) for own in subtrees.values()]
    n_nodes, n_entries, numbers = int(sizes.sum()), sum(map(_count_entries, trees)), np.cumsum(sizes) - sizes
    check_tree_size(n_nodes, n_entries)
    sets = np.empty(sum(len(tree.sets) for tree in trees), np.uint32)
    out = Tree(np.empty(n_nodes, np.uint64), sets, np.empty(n_entries, np.uint16), np.empty(n_entries))
    gains, recent, used = np.empty(n_nodes), np.zeros(RECENT_LEAVES, np.uint64), np.zeros(2, np.int64)
    gains[numbers], start = crown.gains, 0
    for leaf in sorted(subtrees):
        own = np.arange(numbers[leaf], numbers[leaf] + sizes[leaf])
        _copy_nodes(crown.tree, start, leaf, numbers, layout, recent, used, out)
        _copy_nodes(subtrees[leaf].tree, 0, len(own), own, layout, recent, used, out)
        gains[own], start = subtrees[leaf].gains, leaf + 1
    _copy_nodes(crown.tree, start, len(sizes), numbers, layout, recent, used, out)
    outputs, values = out.outputs[: used[_ENTRIES]].copy(), out.values[: used[_ENTRIES]].copy()
    return FrozenTree(out._replace(outputs=outputs, values=values), gains)


@kernel()
def _count_entries(tree: Tree) -> int:
    """As if no leaves shared theirs."""
    total = 0
    for at in range(len(tree.nodes)):
        kind, _, cut, _ = unpack(tree.nodes[at])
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
    for at in range(start, stop):
        kind, feature, cut, link = unpack(tree.nodes[at])
        if kind == LEAF:
            first = used[_ENTRIES]
            for entry in range(cut):
                out.outputs[first + entry] = tree.outputs[link + entry]
                out.values[first + entry] = tree.values[link + entry]
            out.nodes[numbers[at]], used[_ENTRIES] = share_entries(out, first, cut, recent)
        elif kind == CATEGORY_SET:
            first, length = used[_SETS], set_length(tree.sets[link + 1], layout.n_bins[feature])
            for word in range(length):
                out.sets[first + word] = tree.sets[link + word]
            out.sets[first] = numbers[tree.sets[link]]
            out.nodes[numbers[at]], used[_SETS] = pack(kind, feature, cut, first), first + length
        else:
            out.nodes[numbers[at]] = pack(kind, feature, cut, numbers[link])
