"""Walking binned rows down frozen trees."""

from collections.abc import Sequence

import numpy as np

from dmlx.intrinsics import array_at, choose, prefetch
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.layout import BinLayout, bin_at
from dmlx.models.trees.tree import CATEGORY_SET, LEAF, Tree, is_member, is_past_cut, unpack

_WALKERS = 256


def find_leaves(tree: Tree, layout: BinLayout, bins: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the leaf, as its node word, that each of `rows` (int64) of `bins` reaches."""
    leaves = np.empty(len(rows), np.uint64)
    _walk(tree, layout, bins, rows, np.empty(_WALKERS, np.uint64), leaves)
    return leaves


@kernel(writes=("walkers", "leaves"))
def _walk(
    tree: Tree, layout: BinLayout, bins: np.ndarray, rows: np.ndarray, walkers: np.ndarray, leaves: np.ndarray
) -> None:
    for start in range(0, len(rows), _WALKERS):
        chunk_rows = rows[start : start + _WALKERS]
        for walker in range(len(chunk_rows)):
            walkers[walker] = walker << 32  # at the root
            prefetch(bins, chunk_rows[walker] * layout.stride)
        walk(tree, layout, bins, chunk_rows, walkers, leaves[start : start + _WALKERS])


@helper
def walk(
    tree: Tree, layout: BinLayout, bins: np.ndarray, rows: np.ndarray, walkers: np.ndarray, leaves: np.ndarray
) -> None:
    """Find the leaves of `rows`. A walker has its position among them in its high half, and its node in the low one.

    The rows take one step each in turn. No step waits for the one before it, and none has a branch to guess.
    """
    # The first call is compiled without category sets, and with each feature's number as its offset.
    if not len(tree.sets) and layout.offset[-1] == len(layout.offset) - 1 and layout.mask[-1] == 255:
        _walk_in_turn(tree, layout, True, bins, rows, walkers, leaves)
    else:
        _walk_in_turn(tree, layout, False, bins, rows, walkers, leaves)


@helper
def _walk_in_turn(
    tree: Tree,
    layout: BinLayout,
    is_simple: bool,
    bins: np.ndarray,
    rows: np.ndarray,
    walkers: np.ndarray,
    leaves: np.ndarray,
) -> None:
    n_walking = len(rows)
    while n_walking:
        n_kept = unsigned(0)
        for i in range(n_walking):
            walker = walkers[i] >> 32
            node = signed(walkers[i] & 0xFFFFFFFF)
            word = leaves[walker] = tree.nodes[node]
            kind, feature, cut, link = unpack(word)
            if is_simple:
                bin_ = bins[unsigned(rows[walker]), feature]
                node = choose(is_past_cut(bin_, cut, kind), link, node + 1)
            else:
                node = _step(tree, layout, bins, rows[walker], node, word)
            prefetch(tree.nodes, node)
            walkers[n_kept] = walker << 32 | unsigned(node)
            n_kept += unsigned(kind != LEAF)
        n_walking = signed(n_kept)


@helper
def _step(tree: Tree, layout: BinLayout, bins: np.ndarray, row: int, node: int, word: int) -> int:
    """Return the next node. For a leaf, the result is meaningless."""
    bin_ = bin_at(bins, layout, row * layout.stride, unpack(word)[1])
    return choose(goes_right(tree, word, bin_), right_child(tree, word), node + 1)


@helper
def goes_right(tree: Tree, word: int, bin_: int) -> bool:
    kind, _, cut, link = unpack(word)
    return is_member(tree.sets, link, bin_) if kind == CATEGORY_SET else is_past_cut(bin_, cut, kind)


@helper
def right_child(tree: Tree, word: int) -> int:
    kind, _, _, link = unpack(word)
    return signed(tree.sets[link]) if kind == CATEGORY_SET else link


@helper
def add_leaf(tree: Tree, leaf: int, hard: bool, totals: np.ndarray) -> None:
    """Add a leaf's values to one row's totals or, if `hard`, a single vote."""
    _, _, n_entries, first = unpack(leaf)
    totals[tree.outputs[first]] += 1.0 if hard else tree.values[first]
    if not hard:
        for entry in range(unsigned(first + 1), unsigned(first + n_entries)):
            totals[tree.outputs[entry]] += tree.values[entry]


def add_tree_outputs(tree: Tree, layout: BinLayout, bins: np.ndarray, totals: np.ndarray) -> None:
    """Add one tree's outputs to `totals`. For many trees, `CompiledTrees` is faster."""
    _add_leaves(tree, find_leaves(tree, layout, bins, np.arange(len(bins))), totals)


@kernel(writes=("totals",))
def _add_leaves(tree: Tree, leaves: np.ndarray, totals: np.ndarray) -> None:
    add_leaves(tree, leaves, False, totals)


@helper
def add_leaves(tree: Tree, leaves: np.ndarray, hard: bool, totals: np.ndarray) -> None:
    """Add the values or, if `hard`, the vote of each row's leaf to its totals."""
    if hard:
        for row in range(len(totals)):
            add_leaf(tree, leaves[row], True, totals[row])
    else:
        for row in range(len(totals)):
            add_leaf(tree, leaves[row], False, totals[row])


def addresses_of(trees: Sequence[Tree]) -> np.ndarray:
    """Return the address and the length of each of the trees' contiguous arrays, as int64 (trees, 5, 2).

    This lets one kernel take any number of trees without copying them. The caller must keep the arrays alive.
    """
    return np.array([[(array.ctypes.data, len(array)) for array in tree] for tree in trees], np.int64)


@helper
def tree_at(addresses: np.ndarray, number: int) -> Tree:
    places = addresses[number]
    return Tree(
        array_at(places[0, 0], places[0, 1], np.uint64),
        array_at(places[1, 0], places[1, 1], np.uint32),
        array_at(places[2, 0], places[2, 1], np.uint16),
        array_at(places[3, 0], places[3, 1], np.float64),
        array_at(places[4, 0], places[4, 1], np.float32),
    )


@kernel(writes=("totals",))
def add_row_by_row(addresses: np.ndarray, layout: BinLayout, bins: np.ndarray, hard: bool, totals: np.ndarray) -> None:
    """Add the trees' outputs or, if `hard`, their votes to `totals`. This is the fastest way for a few rows."""
    for number in range(len(addresses)):
        tree = tree_at(addresses, number)
        for row in range(len(bins)):
            node = 0
            word = tree.nodes[0]
            while unpack(word)[0] != LEAF:
                node = _step(tree, layout, bins, row, node, word)
                word = tree.nodes[unsigned(node)]
            add_leaf(tree, word, hard, totals[row])


def first_entries(leaves: np.ndarray) -> np.ndarray:
    """Return the index of each leaf's first entry, which is its vote or its only value."""
    return (leaves << 2 >> 34).astype(np.intp)
