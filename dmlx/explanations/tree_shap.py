"""Path-dependent TreeSHAP by quadrature, as kernels over tiles of rows.

For a leaf, player j has a *share* zⱼ, the part of the training weight that follows the path at j's splits, and oⱼ = 1
if the row itself follows all those splits, else 0. The leaf is the product game of `attribution` with aⱼ = oⱼ and
bⱼ = zⱼ, so at the point t the player's factor is F = z (1 − t) + o t.

One walk over the tree serves all its leaves. Going down an edge replaces its player's factor in the product. Coming up
sums the leaves' values times their products, and the player gains that sum times the change in (o − z) / F along the
edge. A row either still follows the player's splits, leaves them at this edge, or has left them before, so each edge
has three constants for each point, and no row needs a division. A row costs a few operations for each node and point.
"""

from typing import NamedTuple

import numpy as np
from numba.core import types

from dmlx import simd
from dmlx.jit import helper, kernel, unsigned
from dmlx.models.trees.predictor import right_child
from dmlx.models.trees.tree import CATEGORY_SET, LEAF, Tree, is_member, is_past_cut, unpack
from dmlx.optimize.lanes import aligned_empty
from dmlx.simd import add, if_equal, multiply, multiply_add, store

TILE_ROWS = 64
MAX_POINTS = 8  # in one walk, which bounds the memory that a level takes
_LANES = 32
_MIN_WEIGHT = 1e-30
_FOLLOWS, _LEAVES = range(2)  # what a row that has followed a player's splits so far does at an edge

_load = simd.loader(_LANES, types.float64)
_repeat = simd.repeater(_LANES, types.float64)


class NodeValues(NamedTuple):
    """What one output of a tree needs for each node."""

    weights: np.ndarray  # float64 (nodes,)
    values: np.ndarray  # float64 (nodes,): a leaf's value, and 1 for the others


class FeatureMap(NamedTuple):
    """For each feature that a node can name: its line in a tile of bins, and its player."""

    lines: np.ndarray  # int64
    players: np.ndarray  # int64


class TreePath(NamedTuple):
    """The path from the root to the current node. Entry k is about the node at depth k, and the edge that enters it."""

    nodes: np.ndarray  # int64 (levels,)
    players: np.ndarray  # int64 (levels,)
    earlier: np.ndarray  # int64 (levels,): the level of the player's previous edge, or 0
    latest: np.ndarray  # int64 (players,): the level of each player's last edge, or 0
    shares: np.ndarray  # float64 (levels,): z
    follows: np.ndarray  # float64 (levels, rows): o
    goes_right: np.ndarray  # float64 (levels, rows)
    ratios: np.ndarray  # float64 (2, points): the current edge's new factor over its old one
    gains: np.ndarray  # float64 (levels, 2, points): the change in (o − z) / F, times the point's weight
    products: np.ndarray  # float64 (levels, points, rows), flat
    sums: np.ndarray  # the same: over the leaves below, of their values times their products

    @classmethod
    def allocate(cls, depth: int, n_players: int) -> "TreePath":
        n_levels = depth + 1
        path = cls(
            nodes=np.zeros(n_levels, np.int64),
            players=np.zeros(n_levels, np.int64),
            earlier=np.zeros(n_levels, np.int64),
            latest=np.zeros(n_players, np.int64),
            shares=np.ones(n_levels),
            follows=aligned_empty((n_levels, TILE_ROWS)),
            goes_right=aligned_empty((n_levels, TILE_ROWS)),
            ratios=np.empty((2, MAX_POINTS)),
            gains=np.empty((n_levels, 2, MAX_POINTS)),
            products=aligned_empty((n_levels * MAX_POINTS * TILE_ROWS,)),
            sums=aligned_empty((n_levels * MAX_POINTS * TILE_ROWS,)),
        )
        path.follows[0] = 1
        return path


@kernel(writes=("nodes",))
def fill_node_values(tree: Tree, output: int, hard: bool, nodes: NodeValues) -> tuple[float, bool]:
    """Return the output's mean over the training weight, and whether any leaf has it. If `hard`, a leaf has a vote."""
    total = 0.0
    has_output = False
    leaf = len(tree.leaf_weights)
    for node in range(len(tree.nodes) - 1, -1, -1):
        kind, _, n_entries, first = unpack(tree.nodes[node])
        if kind != LEAF:
            nodes.weights[node] = nodes.weights[node + 1] + nodes.weights[right_child(tree, tree.nodes[node])]
            nodes.values[node] = 1.0
            continue
        value = 0.0
        for entry in range(first, first + (1 if hard else n_entries)):
            if tree.outputs[entry] == output:
                value += 1.0 if hard else tree.values[entry]
                has_output = True
        leaf -= 1
        nodes.weights[node] = max(np.float64(tree.leaf_weights[leaf]), _MIN_WEIGHT)
        nodes.values[node] = value
        total += nodes.weights[node] * value
    return total / nodes.weights[0], has_output


@kernel(writes=("path", "totals"))
def add_tree_shap(
    tree: Tree,
    nodes: NodeValues,
    features: FeatureMap,
    points: np.ndarray,
    point_weights: np.ndarray,
    bins: np.ndarray,
    path: TreePath,
    totals: np.ndarray,
) -> None:
    """Add these points' part of a tree's SHAP values to `totals`, which is float64 (tiles, players, rows).

    `bins` is uint16 (tiles, lines, rows).
    """
    for index in range(len(points) * TILE_ROWS):
        path.products[index] = 1.0
    for tile in range(len(bins)):
        level = 0  # that of the next node's parent
        for node in range(1, len(tree.nodes)):
            parent = path.nodes[level]
            feature = unpack(tree.nodes[parent])[1]
            if node == parent + 1:
                _route(tree, tree.nodes[parent], bins[tile, features.lines[feature]], path.goes_right[level])
            level += 1
            path.nodes[level] = node
            path.players[level] = features.players[feature]
            is_leaf = unpack(tree.nodes[node])[0] == LEAF
            _go_down(path, level, nodes, points, point_weights, path.sums if is_leaf else path.products)
            # After a leaf, every subtree that ends with it is finished.
            is_finished = is_leaf
            while is_finished and level:
                is_finished = _is_right_child(path, level)
                _go_up(path, level, len(points), totals[tile, path.players[level]])
                level -= 1


@helper
def _is_right_child(path: TreePath, level: int) -> bool:
    return path.nodes[level] != path.nodes[level - 1] + 1


@helper
def _route(tree: Tree, word: int, bins: np.ndarray, goes_right: np.ndarray) -> None:
    """The kind of split is tested outside the loops, so that the usual one is vectorised."""
    kind, _, cut, link = unpack(word)
    if kind == CATEGORY_SET:
        for row in range(len(bins)):
            goes_right[row] = is_member(tree.sets, link, bins[row])
    else:
        for row in range(len(bins)):
            goes_right[row] = is_past_cut(bins[row], cut, kind)


@helper
def _go_down(
    path: TreePath, level: int, nodes: NodeValues, points: np.ndarray, point_weights: np.ndarray, out: np.ndarray
) -> None:
    """Enter the node at `level`, and write its products, times its value, to that level of `out`."""
    node = path.nodes[level]
    value = nodes.values[node]
    earlier = path.earlier[level] = path.latest[path.players[level]]
    path.latest[path.players[level]] = level
    edge_share = nodes.weights[node] / nodes.weights[path.nodes[level - 1]]
    old_share = path.shares[earlier]
    share = path.shares[level] = old_share * edge_share
    n_points = len(points)
    for point in range(n_points):
        t = points[point]
        old_inverse = 1 / (old_share * (1 - t) + t)
        factor = share * (1 - t) + t
        old_gain = (1 - old_share) * old_inverse
        path.ratios[_FOLLOWS, point] = value * factor * old_inverse
        path.ratios[_LEAVES, point] = value * share * (1 - t) * old_inverse
        path.gains[level, _FOLLOWS, point] = point_weights[point] * ((1 - share) / factor - old_gain)
        path.gains[level, _LEAVES, point] = point_weights[point] * (-1 / (1 - t) - old_gain)

    side = 1.0 * _is_right_child(path, level)
    for row in range(0, TILE_ROWS, _LANES):
        followed = _load(path.follows, earlier * TILE_ROWS + row)
        follows = if_equal(_load(path.goes_right, (level - 1) * TILE_ROWS + row), side, followed, 0.0)
        store(path.follows, level * TILE_ROWS + row, follows)
        for point in range(n_points):
            ratio = if_equal(followed, 1.0, path.ratios[_LEAVES, unsigned(point)], value * edge_share)
            ratio = if_equal(follows, 1.0, path.ratios[_FOLLOWS, unsigned(point)], ratio)
            above = _load(path.products, ((level - 1) * n_points + point) * TILE_ROWS + row)
            store(out, (level * n_points + point) * TILE_ROWS + row, multiply(above, ratio))


@helper
def _go_up(path: TreePath, level: int, n_points: int, totals: np.ndarray) -> None:
    """Leave the node at `level`: add its edge's gains to its player's `totals`, and its sums to its parent's."""
    earlier = path.earlier[level]
    path.latest[path.players[level]] = earlier
    gains = path.gains[level]
    is_right = _is_right_child(path, level)
    for row in range(0, TILE_ROWS, _LANES):
        if_follows = _repeat(0.0)
        if_leaves = _repeat(0.0)
        for point in range(n_points):
            sums = _load(path.sums, (level * n_points + point) * TILE_ROWS + row)
            if_follows = multiply_add(sums, gains[_FOLLOWS, unsigned(point)], if_follows)
            if_leaves = multiply_add(sums, gains[_LEAVES, unsigned(point)], if_leaves)
            above = ((level - 1) * n_points + point) * TILE_ROWS + row
            store(path.sums, above, add(_load(path.sums, above), sums) if is_right else sums)
        gained = if_equal(_load(path.follows, earlier * TILE_ROWS + row), 1.0, if_leaves, 0.0)
        gained = if_equal(_load(path.follows, level * TILE_ROWS + row), 1.0, if_follows, gained)
        store(totals, row, add(_load(totals, row), gained))
