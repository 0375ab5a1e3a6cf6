"""A model's trees as one TreeEnsembleRegressor, in which every test is ``value <= threshold`` in float64.

A column of floats is tested as it is. Categories, times and large integers are binned first, since float64 would round
the last two. A split on a set of categories becomes a chain of tests, one at each end of each range of adjacent
members. The tests of a chain share the split's two subtrees.

The operator rounds its sums to float32. So a leaf's value is given in two parts: a whole number of a common unit, whose
sum is exact, and the remainder.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.sources import offsets_of
from dmlx.errors import DmlxError
from dmlx.export.graph import Graph, Tensor, Values, count_below, is_missing, level_numbers, tensor_for
from dmlx.models.trees.estimator import BinnedModel
from dmlx.models.trees.tree import CATEGORY_SET, LEAF, MISSING_RIGHT, SET_HEADER, Tree, bit_set_words, unpack

_GROUP = 32  # a longer chain is cut into groups, each behind a test that can skip it
_EXACT_BITS = 23  # one less than float32 has, which leaves room for the rounding of each tree's value
_BYTES_PER_NODE = 40
_BYTES_PER_ENTRY = 18


class _Nodes(NamedTuple):
    """One tree. ONNX Runtime lets nodes share a child only through their true branches."""

    is_leaf: np.ndarray
    features: np.ndarray
    bins: np.ndarray  # the last for which the test is true
    is_true_for_missing: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray


class _Entries(NamedTuple):
    """What one tree's leaves add to the outputs."""

    nodes: np.ndarray
    outputs: np.ndarray
    values: np.ndarray


def summed_trees(graph: Graph, model: BinnedModel, values: dict[str, Values], hard: bool = False) -> Tensor:
    """Return float64 (rows, outputs): the sums of the leaves' values or, if `hard`, of their votes."""
    binner = model._binner
    n_bins = binner.layout.n_bins.astype(np.int64)
    n_outputs = model._n_outputs
    max_sum = sum(np.abs(tree.values).max() + hard for tree in model.trees_)
    unit = math.ldexp(1, math.frexp(max_sum)[1] - _EXACT_BITS)
    trees = []
    leaves = []
    n_bytes = 0
    for tree in model.trees_:
        nodes, places = _nodes_of(tree, n_bins)
        trees.append(nodes)
        leaves.append(_in_two_parts(_entries_of(tree, places, hard), unit, n_outputs))
        n_bytes += _BYTES_PER_NODE * len(nodes.bins) + _BYTES_PER_ENTRY * len(leaves[-1].nodes)
        if n_bytes > engine.tuning.max_onnx_bytes:
            raise DmlxError("An ONNX file holds at most 2 GB, and these trees need more. Fit fewer or smaller trees.")
    pairs = list(zip(binner.columns, binner.edges, strict=True))
    features = graph.stack([_feature(graph, column, edges, tensor_for(column, values)) for column, edges in pairs])
    thresholds = [_thresholds(column, edges, n) for (column, edges), n in zip(pairs, n_bins, strict=True)]
    parts = graph.cast(_ensemble(graph, features, thresholds, trees, leaves, 2 * n_outputs))
    whole, rest = (graph.take(parts, first + np.arange(n_outputs)) for first in (0, n_outputs))
    return graph.op("Mul", graph.op("Add", whole, rest), unit)


def _is_binned(column: Column) -> bool:
    return column.levels is not None or column.is_integer


def _feature(graph: Graph, column: Column, edges: np.ndarray, values: Tensor) -> Tensor:
    """Return the float64 value that the trees test, with NaN for missing and unseen values."""
    if not _is_binned(column):
        return values
    if column.levels is None:
        bins = graph.op("Add", count_below(graph, edges, values), 1)
        is_null = is_missing(graph, column, values)
    else:
        bins = level_numbers(graph, column, values)
        is_null = graph.op("Equal", bins, 0)
    return graph.op("Where", is_null, np.nan, graph.cast(bins))


def _thresholds(column: Column, edges: np.ndarray, n_bins: int) -> np.ndarray:
    """Return the largest value of `_feature` in each bin. The missing bin gets NaN, so no number falls in it."""
    return np.arange(n_bins, dtype=np.float64) if _is_binned(column) else np.concatenate([[np.nan], edges, [np.inf]])


def _ensemble(
    graph: Graph,
    features: Tensor,
    thresholds: list[np.ndarray],
    trees: list[_Nodes],
    leaves: list[_Entries],
    width: int,
) -> Tensor:
    nodes = _Nodes(*map(np.concatenate, zip(*trees, strict=True)))
    entries = _Entries(*map(np.concatenate, zip(*leaves, strict=True)))
    tree_of_node, node_ids = _owners_and_positions([len(tree.bins) for tree in trees])
    first_bins = offsets_of(list(map(len, thresholds)))
    return graph.ml_op(
        "TreeEnsembleRegressor",
        features,
        n_targets=width,
        nodes_treeids=tree_of_node,
        nodes_nodeids=node_ids,
        nodes_modes=np.array([b"BRANCH_LEQ", b"LEAF"], object)[nodes.is_leaf.astype(int)],
        nodes_featureids=nodes.features,
        nodes_values_as_tensor=np.concatenate(thresholds)[first_bins[nodes.features] + nodes.bins],
        nodes_missing_value_tracks_true=nodes.is_true_for_missing.astype(int),
        nodes_truenodeids=np.where(nodes.is_leaf, 0, nodes.if_true),
        nodes_falsenodeids=np.where(nodes.is_leaf, 0, nodes.if_false),
        target_treeids=_owners_and_positions([len(tree_entries.nodes) for tree_entries in leaves])[0],
        target_nodeids=entries.nodes,
        target_ids=entries.outputs,
        target_weights=entries.values,
    )


def _owners_and_positions(lengths: np.ndarray | list[int]) -> tuple[np.ndarray, np.ndarray]:
    """For lists of these lengths laid end to end, return each item's list and its position in that list."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return owners, np.arange(len(owners)) - offsets_of(lengths)[owners]


def _nodes_of(tree: Tree, n_bins: np.ndarray) -> tuple[_Nodes, np.ndarray]:
    """Return a tree's ONNX nodes, and the first ONNX node of each of its nodes.

    The preorder is kept, so the node after a chain of tests is the root of its left subtree.
    """
    kinds, features, cuts, links = unpack.py_func(tree.nodes)  # type: ignore[attr-defined]
    sets = np.flatnonzero(kinds == CATEGORY_SET)
    rights = np.where(kinds == LEAF, 0, links)
    rights[sets] = tree.sets[links[sets]]
    owners, ends = _ends_of_ranges(*_members(tree, links[sets], n_bins[features[sets]]))
    n_tests = np.bincount(owners, minlength=len(sets))
    sizes = np.ones(len(kinds), np.int64)  # the number of ONNX nodes that each node becomes
    n_skips = np.maximum(n_tests - 1, 0) // _GROUP
    sizes[sets] = np.maximum(n_tests + 2 * n_skips, 1)
    places = offsets_of(sizes)
    fields = kinds == LEAF, features, np.minimum(cuts, n_bins[features] - 1), kinds != MISSING_RIGHT, places[1:]
    nodes = _Nodes(*(np.repeat(field, sizes) for field in (*fields, places[rights])))

    # A group that can be skipped takes two more nodes: the test before it, and after it a leaf that nothing reaches.
    groups, within = np.divmod(_owners_and_positions(n_tests)[1], _GROUP)
    can_skip = groups < n_skips[owners]
    tests = places[sets[owners]] + groups * (_GROUP + 2) + can_skip + within
    nodes.if_true[tests[1::2]] = nodes.if_false[tests[1::2]]  # the second end of each range leads to the right
    nodes.bins[tests] = ends
    nodes.if_false[tests] = tests + 1
    lasts = tests[can_skip & (within == _GROUP - 1)]
    skips = lasts - _GROUP
    nodes.bins[skips] = nodes.bins[lasts]
    nodes.if_true[skips] = skips + 1
    nodes.if_false[skips] = lasts + 2
    nodes.is_leaf[lasts + 1] = True
    return nodes, places[:-1]


def _members(tree: Tree, links: np.ndarray, n_bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (set, bin) for all the members of the sets at `links`, in that order."""
    n_listed = tree.sets[links + 1].astype(np.int64)
    listed, places = _owners_and_positions(n_listed)
    packed, words = _owners_and_positions(np.where(n_listed, 0, bit_set_words.py_func(n_bins)))  # type: ignore[attr-defined]
    word_values = tree.sets[links[packed] + SET_HEADER + words]
    word_numbers, bits = np.nonzero(word_values[:, None] >> np.arange(32, dtype=np.uint32) & 1)
    owners = np.concatenate([listed, packed[word_numbers]])
    bins = np.concatenate([tree.sets[links[listed] + SET_HEADER + places], 32 * words[word_numbers] + bits])
    order = np.argsort(owners, stable=True)
    return owners[order], np.clip(bins, 1, n_bins[owners] - 1)[order]


def _ends_of_ranges(owners: np.ndarray, bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (set, bin) twice for each range of adjacent members: the bin before it, and its last bin."""
    starts = (np.diff(bins, prepend=0) != 1) | (np.diff(owners, prepend=-1) != 0)
    return np.repeat(owners[starts], 2), np.column_stack([bins[starts] - 1, bins[np.roll(starts, -1)]]).ravel()


def _entries_of(tree: Tree, places: np.ndarray, hard: bool) -> _Entries:
    kinds, _, counts, firsts = unpack.py_func(tree.nodes)  # type: ignore[attr-defined]
    nodes, within = _owners_and_positions((kinds == LEAF) * (1 if hard else counts))
    entries = firsts[nodes] + within
    values = np.ones(len(nodes)) if hard else tree.values[entries]
    return _Entries(places[nodes], tree.outputs[entries].astype(np.int64), values)


def _in_two_parts(entries: _Entries, unit: float, n_outputs: int) -> _Entries:
    """Split each value into whole units, for the entry's output, and a remainder, for the output `n_outputs` later."""
    whole = np.round(entries.values / unit)
    parts = np.column_stack([whole, entries.values / unit - whole])
    kept, is_rest = np.nonzero((parts != 0) | [True, False])
    return _Entries(entries.nodes[kept], entries.outputs[kept] + n_outputs * is_rest, parts[kept, is_rest])
