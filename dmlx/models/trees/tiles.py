"""Predicting a tile of 512 rows at once, by testing each node at the top of a tree for all of them.

A tree's *top* is up to 255 of its splits, which is the whole tree in most boosted models. The nodes just below it are
its *exits*, numbered from left to right. Each row starts at exit 0, and the splits are tested in preorder: a row that
is at a split's first exit and goes right moves to the first exit of the right child. An exit's number is one byte, so a
test takes a few vector instructions for 64 rows, and no branch. Rows whose exit is no leaf walk on from there.

A test reads a *plane*, which has a byte for each row of the tile. For a feature of one byte, that is its bin. Category
sets and features of two bytes use a *lookup table*, which gives the outcomes of eight splits as the bits of a byte.
"""

from typing import NamedTuple

import numpy as np

from dmlx import simd
from dmlx.intrinsics import load_uint16
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.layout import BinLayout, empty_aligned
from dmlx.models.trees.predictor import add_leaves, goes_right, right_child, tree_at, walk
from dmlx.models.trees.tree import CATEGORY_SET, LEAF, Tree, unpack

TILE = 512  # rows that are tested at once: eight registers of AVX-512

_load_tile = simd.loader(TILE)
_repeat_in_tile = simd.repeater(TILE)

_MAX_TESTS = 255
_MAX_LOOKUP_BYTES = 2**26
_CACHED_NODES = 2**16  # trees that are walked take all the tiles in groups of about this size, to stay in cache
_BINS, _LOOKUP = range(2)  # the two planes that a feature can have

_TEST = np.dtype(
    [
        ("node", np.uint64),
        ("table", np.int64),  # where its lookup table starts, or -1
        ("plane", np.uint32),
        ("shift", np.uint8),  # these five are arguments of `simd.replace_past_cut`
        ("mask", np.uint8),
        ("cut", np.uint8),
        ("first_exit", np.uint8),
        ("right_exit", np.uint8),
    ],
    align=True,
)
_TOP = np.dtype(
    [
        ("start", np.int64),  # of its tests. Its exits start at this plus the tree's number.
        ("n_tests", np.int64),
        ("is_whole", np.bool_),  # whether all its exits are leaves
        ("output", np.int32),  # if they all add one value to one output, that output, and otherwise -1
    ],
    align=True,
)


class Tops(NamedTuple):
    """The tops of a model's trees."""

    trees: np.ndarray  # _TOP (trees,)
    tests: np.ndarray  # _TEST
    exit_nodes: np.ndarray  # uint32
    exit_values: np.ndarray  # float64: a leaf's first value
    planes: np.ndarray  # int32 (features, 2): the numbers of the feature's planes, or -1
    tables: np.ndarray  # uint8: the lookup tables


class _TileScratch(NamedTuple):
    planes: np.ndarray  # uint8 (tiles, planes * TILE). If the trees are one group, all tiles use the first.
    exits: np.ndarray  # uint8 (TILE,)
    rows: np.ndarray  # int64 (TILE,): 0, 1, 2, ...
    walkers: np.ndarray  # uint64 (TILE,)
    leaves: np.ndarray  # uint64 (TILE,)


def make_tops(addresses: np.ndarray, n_nodes: np.ndarray, layout: BinLayout, max_tests: int = _MAX_TESTS) -> Tops:
    """Return the tops of the trees at `addresses`. They are smaller if their lookup tables would be too large."""
    trees = np.zeros(len(n_nodes), _TOP)
    trees["n_tests"] = np.minimum(n_nodes // 2, max_tests)
    trees["start"] = np.cumsum(trees["n_tests"]) - trees["n_tests"]
    n_tests = int(trees["n_tests"].sum())
    n_exits = n_tests + len(trees)
    planes = np.full((len(layout.n_bins), 2), -1, np.int32)
    no_tables = np.empty(0, np.uint8)
    tops = Tops(trees, np.zeros(n_tests, _TEST), np.zeros(n_exits, np.uint32), np.zeros(n_exits), planes, no_tables)
    pending = np.empty((_MAX_TESTS + 1, 4), np.int64)
    n_table_bytes = _list_tests(addresses, layout, pending, np.zeros((len(planes), 2), np.int64), tops)
    if n_table_bytes > _MAX_LOOKUP_BYTES:
        return make_tops(addresses, n_nodes, layout, max_tests // 4)
    tops = tops._replace(tables=np.zeros(n_table_bytes, np.uint8))
    _fill_tables(addresses, layout, tops)
    return tops


@kernel(writes=("pending", "open_tables", "tops"))
def _list_tests(
    addresses: np.ndarray, layout: BinLayout, pending: np.ndarray, open_tables: np.ndarray, tops: Tops
) -> int:
    """Fill in all of `tops` but the lookup tables, and return their size.

    `open_tables` has the start and the last used bit of each feature's latest table.
    """
    n_planes = 0
    n_table_bytes = 0
    for number in range(len(tops.trees)):
        top = tops.trees[number]
        _choose_top(tree_at(addresses, number), number, pending, tops)
        for index in range(top["start"], top["start"] + top["n_tests"]):
            test = tops.tests[index]
            kind, feature, cut, _ = unpack(test["node"])
            plane = _BINS
            if kind == CATEGORY_SET or layout.mask[feature] > 255 or not kind <= cut <= 255:
                plane = _LOOKUP
                bit = open_tables[feature, 1] << 1 & 255
                if not bit:
                    bit = 1
                    open_tables[feature, 0] = n_table_bytes
                    n_table_bytes += layout.n_bins[feature]
                open_tables[feature, 1] = bit
                test["table"] = open_tables[feature, 0]
                test["mask"] = bit
            else:  # as in `is_past_cut`
                test["table"] = -1
                test["shift"] = kind
                test["mask"] = 255
                test["cut"] = cut - kind
            if tops.planes[feature, plane] < 0:
                tops.planes[feature, plane] = n_planes
                n_planes += 1
            test["plane"] = tops.planes[feature, plane]
    return n_table_bytes


@helper
def _choose_top(tree: Tree, number: int, pending: np.ndarray, tops: Tops) -> None:
    """List a tree's tests and exits. A node shares the tests that are left between its children, by their sizes.

    `pending` is a stack of right children, each with the end of its subtree, its tests and its first exit.
    """
    top = tops.trees[number]
    node = 0
    end = len(tree.nodes)
    n_tests = top["n_tests"]
    exit_ = 0
    n_listed = 0
    n_pending = 0
    top["is_whole"] = True
    top["output"] = tree.outputs[0]
    while True:
        kind, _, n_entries, first_entry = unpack(tree.nodes[node])
        if n_tests and kind != LEAF:
            right = right_child(tree, tree.nodes[node])
            n_left_splits = (right - node - 1) // 2
            n_left_tests = (n_tests - 1) * n_left_splits // max(1, n_left_splits, (end - node) // 2 - 1)
            test = tops.tests[top["start"] + n_listed]
            test["node"] = tree.nodes[node]
            test["first_exit"] = exit_
            test["right_exit"] = exit_ + n_left_tests + 1
            pending[n_pending, 0] = right
            pending[n_pending, 1] = end
            pending[n_pending, 2] = n_tests - 1 - n_left_tests
            pending[n_pending, 3] = exit_ + n_left_tests + 1
            n_listed += 1
            n_pending += 1
            node += 1
            end = right
            n_tests = n_left_tests
            continue
        tops.exit_nodes[top["start"] + number + exit_] = node
        if kind == LEAF:
            tops.exit_values[top["start"] + number + exit_] = tree.values[first_entry]
        else:
            top["is_whole"] = False
        if kind != LEAF or n_entries > 1 or tree.outputs[first_entry] != top["output"]:
            top["output"] = -1
        if not n_pending:
            top["n_tests"] = n_listed
            return
        n_pending -= 1
        node = pending[n_pending, 0]
        end = pending[n_pending, 1]
        n_tests = pending[n_pending, 2]
        exit_ = pending[n_pending, 3]


@kernel(writes=("tops",))
def _fill_tables(addresses: np.ndarray, layout: BinLayout, tops: Tops) -> None:
    for number in range(len(tops.trees)):
        tree = tree_at(addresses, number)
        top = tops.trees[number]
        for index in range(top["start"], top["start"] + top["n_tests"]):
            test = tops.tests[index]
            if test["table"] >= 0:
                table = tops.tables[test["table"] :]
                for bin_ in range(layout.n_bins[unpack(test["node"])[1]]):
                    table[bin_] |= test["mask"] * goes_right(tree, test["node"], signed(bin_))


def add_by_tiles(
    addresses: np.ndarray,
    n_nodes: np.ndarray,
    tops: Tops,
    layout: BinLayout,
    bins: np.ndarray,
    hard: bool,
    totals: np.ndarray,
) -> None:
    """Add the trees' outputs or, if `hard`, their votes to `totals`, in the order of the trees."""
    groups = np.cumsum(n_nodes * ~tops.trees["is_whole"]) // _CACHED_NODES
    group_bounds = np.concatenate([[0], np.flatnonzero(groups[1:] != groups[:-1]) + 1, [len(groups)]])
    n_tiles = 1 if len(group_bounds) == 2 else -(-len(bins) // TILE)
    planes = empty_aligned(n_tiles, (int(tops.planes.max()) + 1) * TILE)
    walkers, leaves = np.empty((2, TILE), np.uint64)
    scratch = _TileScratch(planes, empty_aligned(1, TILE)[0], np.arange(TILE), walkers, leaves)
    _add_tiles(addresses, tops, group_bounds, layout, bins, hard, scratch, totals)


@kernel(writes=("scratch", "totals"))
def _add_tiles(
    addresses: np.ndarray,
    tops: Tops,
    group_bounds: np.ndarray,
    layout: BinLayout,
    bins: np.ndarray,
    hard: bool,
    scratch: _TileScratch,
    totals: np.ndarray,
) -> None:
    for group in range(len(group_bounds) - 1):
        for start in range(0, len(bins), TILE):
            tile_bins = bins[start : start + TILE]
            tile_totals = totals[start : start + TILE]
            planes = scratch.planes[start // TILE % len(scratch.planes)]
            if group == 0:
                _fill_planes(tops.planes, layout, tile_bins, planes)
            for number in range(group_bounds[group], group_bounds[group + 1]):
                top = tops.trees[number]
                tests = tops.tests[top["start"] : top["start"] + top["n_tests"]]
                _find_exits(tests, tops.tables, layout, tile_bins, planes, scratch.exits)
                first_exit = top["start"] + number
                if top["output"] >= 0 and not hard:
                    _add_values(tops.exit_values[first_exit:], scratch.exits, top["output"], tile_totals)
                    continue
                tree = tree_at(addresses, number)
                _find_leaves(tree, top["is_whole"], tops.exit_nodes[first_exit:], layout, tile_bins, scratch)
                add_leaves(tree, scratch.leaves, hard, tile_totals)


@helper
def _fill_planes(numbers: np.ndarray, layout: BinLayout, bins: np.ndarray, planes: np.ndarray) -> None:
    for feature in range(len(numbers)):
        if numbers[feature, _BINS] >= 0:
            plane = planes[numbers[feature, _BINS] * TILE :]
            offset = layout.offset[feature]
            for row in range(len(bins)):
                plane[row] = bins[row, offset]


@helper
def _find_exits(
    tests: np.ndarray, tables: np.ndarray, layout: BinLayout, bins: np.ndarray, planes: np.ndarray, out: np.ndarray
) -> None:
    exits = _repeat_in_tile(np.uint8(0))
    for index in range(len(tests)):
        test = tests[index]
        plane_start = signed(test["plane"]) * TILE
        if test["mask"] == 1:  # the first split of a lookup table
            _look_up(tables[test["table"] :], unpack(test["node"])[1], layout, bins, planes[plane_start:])
        plane = _load_tile(planes, plane_start)
        exits = simd.replace_past_cut(
            exits, test["first_exit"], test["right_exit"], plane, test["shift"], test["mask"], test["cut"]
        )
    simd.store(out, 0, exits)


@helper
def _look_up(table: np.ndarray, feature: int, layout: BinLayout, bins: np.ndarray, plane: np.ndarray) -> None:
    offset = signed(layout.offset[feature])
    mask = signed(layout.mask[feature])
    for row in range(len(bins)):
        plane[row] = table[unsigned(load_uint16(bins, row * layout.stride + offset) & mask)]


@helper
def _add_values(values: np.ndarray, exits: np.ndarray, output: int, totals: np.ndarray) -> None:
    for row in range(len(totals)):
        totals[row, unsigned(output)] += values[exits[row]]


@helper
def _find_leaves(
    tree: Tree, is_whole: bool, exit_nodes: np.ndarray, layout: BinLayout, bins: np.ndarray, scratch: _TileScratch
) -> None:
    """Put the leaf of each row in `scratch.leaves`, given its exit."""
    if is_whole:
        for row in range(len(bins)):
            scratch.leaves[row] = tree.nodes[exit_nodes[scratch.exits[row]]]
        return
    for row in range(len(bins)):
        scratch.walkers[row] = row << 32 | exit_nodes[scratch.exits[row]]
    walk(tree, layout, bins, scratch.rows[: len(bins)], scratch.walkers, scratch.leaves)
