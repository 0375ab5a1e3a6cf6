"""A frozen tree: flat arrays with the nodes in preorder, so that a node's left child is the next node.

A node is one 64-bit word: feature (16 bits), cut (16), link (30) and kind (2), from the lowest bit up.

- MISSING_LEFT, MISSING_RIGHT: bins up to `cut` go left. `link` is the right child.
- CATEGORY_SET: `link` points into `sets`, at [right child, n, members]. The members go right, and all else, missing
  included, goes left. They are n ascending bins or, if n is 0, a bit set over the feature's bins, whichever is shorter.
- LEAF: it adds `values[i]` to output `outputs[i]`, for `cut` entries from `link` on. The first holds the largest value.
  Equal leaves share their entries.

`leaf_weights` has each leaf's share of the tree's training weight, in preorder. Only explanations read it.
"""

from typing import Any, NamedTuple

import numpy as np

from dmlx.data.records import stored
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.layout import BinLayout

MISSING_LEFT, MISSING_RIGHT, CATEGORY_SET, LEAF = range(4)
MAX_NODES = 2**30
SET_HEADER = 2


@stored
class Tree(NamedTuple):
    nodes: np.ndarray  # uint64
    sets: np.ndarray  # uint32
    outputs: np.ndarray  # uint16
    values: np.ndarray  # float64
    leaf_weights: np.ndarray = np.empty(0, np.float32)  # empty in the files of earlier versions

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    @property
    def n_leaves(self) -> int:
        return (len(self.nodes) + 1) // 2


@helper
def pack(kind: int, feature: int, cut: int, link: int) -> int:
    return unsigned(feature) | unsigned(cut) << 16 | unsigned(link) << 32 | unsigned(kind) << 62


@helper
def unpack(node: int) -> tuple[int, ...]:
    """Return a node's kind, feature, cut and link."""
    word = signed(node)
    return (word >> 62) & 3, word & 0xFFFF, (word >> 16) & 0xFFFF, (word >> 32) & (MAX_NODES - 1)


def fields_of(nodes: Any) -> tuple[Any, ...]:
    """Do what `unpack` does outside kernels, for one word or an array of them."""
    words = nodes.view(np.int64)
    return (words >> 62) & 3, words & 0xFFFF, (words >> 16) & 0xFFFF, (words >> 32) & (MAX_NODES - 1)


@helper
def is_past_cut(bin_: int, cut: int, kind: int) -> bool:
    """Return whether a bin goes right. For MISSING_RIGHT, subtracting 1 wraps the missing bin to the largest."""
    return ((bin_ - kind) & 0xFFFF) > cut - kind


@helper
def is_member(sets: np.ndarray, link: int, bin_: int) -> bool:
    """Return whether the category set at `link` has this bin."""
    first = link + SET_HEADER
    n = signed(sets[link + 1])
    if n == 0:
        return (sets[first + (bin_ >> 5)] >> (bin_ & 31)) & 1 == 1
    while n > 1:
        first += (n >> 1) * (sets[first + (n >> 1)] <= bin_)
        n -= n >> 1
    return sets[first] == bin_


@helper
def bit_set_words(n_bins: int) -> int:
    return (n_bins + 31) // 32


@helper
def set_length(n_listed: int, n_bins: int) -> int:
    return SET_HEADER + (signed(n_listed) if n_listed else bit_set_words(n_bins))


def renumbered(tree: Tree, features: np.ndarray, used: np.ndarray) -> Tree:
    """Return `tree` with each node's entry of `features` as its position among the ascending `used` features."""
    return tree._replace(nodes=tree.nodes >> 16 << 16 | np.searchsorted(used, features).astype(np.uint64))


def as_leaf_shares(weights: np.ndarray) -> np.ndarray:
    """Return the leaves' weights, in any unit, as `Tree.leaf_weights`."""
    return (weights / (weights.sum(dtype=np.float64) or np.float64(1))).astype(np.float32)


def depth_of(tree: Tree) -> int:
    return _depth(tree, np.zeros(len(tree.nodes), np.int32))


@kernel(writes=("depths",))
def _depth(tree: Tree, depths: np.ndarray) -> int:
    deepest = 0
    for i in range(len(tree.nodes)):
        kind, _, _, link = unpack(tree.nodes[i])
        deepest = max(deepest, depths[i])
        if kind != LEAF:
            depths[i + 1] = depths[tree.sets[link] if kind == CATEGORY_SET else link] = depths[i] + 1
    return deepest


def is_sound(tree: Tree, layout: BinLayout, n_outputs: int) -> bool:
    """Return whether every walk down `tree` stays within its arrays and ends at a leaf. Kernels check no bounds."""
    if [(array.dtype.str[1:], array.ndim) for array in tree] != [(kind, 1) for kind in ("u8", "u4", "u2", "f8", "f4")]:
        return False
    if len(tree.leaf_weights) not in (0, tree.n_leaves) or not (np.abs(tree.leaf_weights - 0.5) <= 0.5).all():
        return False
    if not len(tree.nodes) or len(tree.outputs) != len(tree.values) or (tree.outputs >= n_outputs).any():
        return False
    kind, feature, cut, link = fields_of(tree.nodes)
    is_leaf = kind == LEAF
    is_set = kind == CATEGORY_SET
    if (feature >= len(layout.n_bins)).any() or (link[is_set] + SET_HEADER > len(tree.sets)).any():
        return False
    listed = tree.sets[link[is_set] + 1]
    words = (layout.n_bins[feature[is_set]] + 31) // 32
    right = link.copy()
    right[is_set] = tree.sets[link[is_set]]
    return bool(
        (link[is_set] + SET_HEADER + np.where(listed, listed, words) <= len(tree.sets)).all()
        and ((cut > 0) & (link + cut <= len(tree.values)))[is_leaf].all()
        and ((np.arange(len(right)) + 1 < right) & (right < len(right)))[~is_leaf].all()
        and np.isfinite(tree.values).all()
        # Each node but the root has one parent. Shared children would make a listing of the paths endless.
        and (np.bincount(np.append(np.flatnonzero(~is_leaf) + 1, right[~is_leaf]), minlength=len(right))[1:] == 1).all()
    )
