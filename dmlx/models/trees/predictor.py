"""Walking binned rows down frozen trees."""

from collections.abc import Iterable

import numpy as np

from dmlx.intrinsics import choose, prefetch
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
    """Many rows take one step each in turn. No step waits for the one before it, and none has a branch to guess."""
    for start in range(0, len(rows), _WALKERS):
        chunk_rows = rows[start : start + _WALKERS]
        chunk_leaves = leaves[start : start + _WALKERS]
        n_walking = len(chunk_rows)
        for walker in range(n_walking):
            walkers[walker] = walker << 32  # and in the low half its node, the root
            prefetch(bins, chunk_rows[walker] * layout.stride)
        while n_walking:
            n_kept = unsigned(0)
            for i in range(n_walking):
                walker = walkers[i] >> 32
                node = signed(walkers[i] & 0xFFFFFFFF)
                word = chunk_leaves[walker] = tree.nodes[node]
                node = _step(tree, layout, bins, chunk_rows[walker], node, word)
                prefetch(tree.nodes, node)
                walkers[n_kept] = walker << 32 | unsigned(node)
                n_kept += unsigned(unpack(word)[0] != LEAF)
            n_walking = signed(n_kept)


@helper
def _step(tree: Tree, layout: BinLayout, bins: np.ndarray, row: int, node: int, word: int) -> int:
    """Return the next node. For a leaf, the result is meaningless."""
    kind, feature, cut, link = unpack(word)
    bin_ = bin_at(bins, layout, row * layout.stride, feature)
    if kind == CATEGORY_SET:
        right = signed(tree.sets[link])
        goes_right = is_member(tree.sets, link, bin_)
    else:
        right = link
        goes_right = is_past_cut(bin_, cut, kind)
    return choose(goes_right, right, node + 1)


@helper
def add_leaf(tree: Tree, leaf: int, hard: bool, totals: np.ndarray) -> None:
    """Add a leaf's values to one row's totals or, if `hard`, a single vote."""
    _, _, n_entries, first = unpack(leaf)
    totals[tree.outputs[first]] += 1.0 if hard else tree.values[first]
    if not hard:
        for entry in range(first + 1, first + n_entries):
            totals[tree.outputs[entry]] += tree.values[entry]


@kernel(writes=("totals",))
def add_leaves(tree: Tree, leaves: np.ndarray, hard: bool, totals: np.ndarray) -> None:
    for row in range(len(leaves)):
        add_leaf(tree, leaves[row], hard, totals[row])


def sum_trees(trees: Iterable[Tree], layout: BinLayout, bins: np.ndarray, n_outputs: int, hard: bool) -> np.ndarray:
    """Return the trees' outputs, summed in order, as float64 (rows, outputs)."""
    totals = np.zeros((len(bins), n_outputs))
    add_trees(trees, layout, bins, hard, totals)
    return totals


def add_trees(trees: Iterable[Tree], layout: BinLayout, bins: np.ndarray, hard: bool, totals: np.ndarray) -> None:
    """Add the trees' outputs or, if `hard`, their votes to `totals`."""
    rows = np.arange(len(bins))
    for tree in trees:
        add_leaves(tree, find_leaves(tree, layout, bins, rows), hard, totals)


def first_entries(leaves: np.ndarray) -> np.ndarray:
    """Return the index of each leaf's first entry, which is its vote or its only value."""
    return (leaves << 2 >> 34).astype(np.intp)
