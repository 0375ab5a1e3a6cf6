"""Growing one tree over binned rows that are all in memory.

Each node is searched when it is made, and waits in a frontier until it is split. A node's features, and so its split,
depend only on its rows and on its path from the root. The order of growth therefore changes nothing, unless the number
of leaves is limited. Depth first is the fastest, because a subtree's rows stay in cache.
"""

from typing import NamedTuple

import numpy as np

from dmlx import simd
from dmlx.intrinsics import load_uint16, prefetch
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees import histogram as histograms
from dmlx.models.trees.histogram import (
    LOOKAHEAD,
    VALUE,
    WEIGHT,
    BinnedRows,
    Histograms,
    NodeStats,
    is_regression,
    make_sample,
    row_of,
    span_of,
)
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.nodes import NODE, finish_search, keep_if_better, open_children, open_node
from dmlx.models.trees.rescaling import gain_factor, rescale, target_bounds
from dmlx.models.trees.splitting import NO_GAIN, Histogram, SplitRules, best_gain_of_few, best_possible_gain, best_split
from dmlx.models.trees.tree import CATEGORY_SET, MISSING_RIGHT, SET_HEADER, bit_set_words, is_member, is_past_cut
from dmlx.sampling.streams import below, word_at
from dmlx.simd import WIDTH

DEPTH_FIRST, BREADTH_FIRST, BEST_FIRST = range(3)
OUT_OF_SETS = -1

BATCH = 32  # features whose histograms share one pass over a node's rows
_TINY = 6  # a node of so few rows counts one feature at a time, since an early one often has the best possible split
_FIRST_DRAW = 2  # a position in a node's random stream, after the keys of its children


class GrowthRules(NamedTuple):
    split: SplitRules
    n_tried: int  # features a node
    max_depth: int
    max_leaves: int
    order: int
    min_split: int  # the fewest rows of a node that may split, at least twice those of a leaf
    target_unit: float  # if positive, each node rounds its targets anew, and gains are in squares of this


class Workspace(NamedTuple):
    """Everything that growing writes to. One workspace serves any number of trees in turn."""

    samples: np.ndarray  # int64 (rows + 1,): each node owns a range
    spare: np.ndarray  # int64 (rows + 1,)
    nodes: np.ndarray  # NODE
    constants: np.ndarray  # uint64 (nodes, words): a bit for each feature known to be constant in the node
    frontier: np.ndarray  # uint32: a binary heap of nodes
    sets: np.ndarray  # uint32, in the frozen tree's format; entry 0 holds the number in use
    features: np.ndarray  # uint16 (features,): the identity, except during a search
    batch: np.ndarray  # uint16 (BATCH,)
    left: np.ndarray  # int64: see `Histogram.left`
    scores: np.ndarray  # float64 (bins,)
    histograms: Histograms
    stats: np.ndarray  # int64: if nodes round their targets anew, the memory of `BinnedRows.stats`, and otherwise empty


def max_nodes(n_rows: int, rules: GrowthRules) -> int:
    """Return an upper bound on the nodes of a tree."""
    return 2 * min(max(1, n_rows // rules.split.min_leaf), rules.max_leaves, 2 ** min(rules.max_depth, 62))


def allocate_workspace(layout: BinLayout, n_rows: int, n_classes: int, rules: GrowthRules) -> Workspace:
    """Return a workspace for the largest possible tree. Most of it is never touched, and so takes no memory."""
    n_features = len(layout.n_bins)
    n_nodes = max_nodes(n_rows, rules)
    return Workspace(
        samples=np.empty(n_rows + 1, np.int64),
        spare=np.empty(n_rows + 1, np.int64),
        nodes=np.empty(n_nodes, NODE),
        constants=np.empty((n_nodes, -(-n_features // 64)), np.uint64),
        frontier=np.empty(n_nodes, np.uint32),
        sets=np.empty(2**16, np.uint32),
        features=np.arange(n_features, dtype=np.uint16),
        batch=np.empty(BATCH, np.uint16),
        left=np.zeros(2 * (max(n_classes, int(layout.n_bins.max()), 2**_TINY) + WIDTH), np.int64),
        scores=np.empty(layout.n_bins.max()),
        histograms=histograms.allocate_histograms(layout, n_classes, BATCH),
        stats=np.empty((0, 0), np.int64),
    )


@kernel(writes=("samples",))
def draw_samples(rows: BinnedRows, counts: np.ndarray, samples: np.ndarray) -> int:
    """List the rows that are drawn and have weight, and return their number."""
    n_samples = unsigned(0)
    for row in range(len(counts)):
        samples[n_samples] = make_sample(row, rows.classes[row], counts[row])
        has_weight = rows.stats.shape[1] == 0 or rows.stats[row, WEIGHT] > 0
        n_samples += unsigned((counts[row] > 0) & has_weight)
    return signed(n_samples)


@kernel(writes=("space",))
def grow(rows: BinnedRows, layout: BinLayout, n_samples: int, key: int, rules: GrowthRules, space: Workspace) -> int:
    """Grow a tree in `space.nodes` and return their number, or OUT_OF_SETS if `space.sets` is too short."""
    nodes = space.nodes
    n_nodes = 1
    n_searched = 0
    n_waiting = 0
    open_node(nodes[0], key, 0, n_samples, 0)
    for word in range(space.constants.shape[1]):
        space.constants[0, word] = 0
    space.sets[0] = 1
    while True:
        for node in range(n_searched, n_nodes):
            if space.sets[0] + SET_HEADER + bit_set_words(len(space.scores)) > len(space.sets):
                return OUT_OF_SETS
            if _search(rows, layout, node, rules, space):
                n_waiting = push_node(space.frontier, n_waiting, node, nodes, rules.order)
        if n_waiting == 0 or (n_nodes + 1) // 2 >= rules.max_leaves:
            return n_nodes
        _split(rows, layout, pop_node(space.frontier, n_waiting, nodes, rules.order), n_nodes, space)
        n_searched = n_nodes
        n_nodes += 2
        n_waiting -= 1


@helper
def _search(rows: BinnedRows, layout: BinLayout, index: int, rules: GrowthRules, space: Workspace) -> bool:
    """Find a node's best split among its first `n_tried` features that are not constant, and say if it has one."""
    node = space.nodes[index]
    constants = space.constants[index]
    scratch = space.histograms
    samples = space.samples[node["start"] : node["stop"]]
    reach = 0.0
    if rules.target_unit:
        low, high = target_bounds(space.stats, samples)
        reach = rescale(space.stats, samples, low, high)
    totals = histograms.sum_node(rows, samples, scratch)
    node["weight"] = totals.weight
    if must_be_leaf(node, totals, rules):
        return False
    unbeatable = best_possible_gain(scratch.totals, totals, rules.split.criterion)
    if len(samples) <= _TINY and is_regression(rows) and rules.n_tried > 2:
        unbeatable = best_gain_of_few(rows, samples, scratch.totals[VALUE], totals, rules.split.min_leaf, space.left)
    n_drawn = 0
    n_tried = 0
    while n_tried < rules.n_tried and n_drawn < len(space.features) and node["gain"] != unbeatable:
        batch_size = 1 if len(samples) <= _TINY else min(BATCH, rules.n_tried - n_tried)
        n_drawn, n_batch = draw_features(node["key"], n_drawn, batch_size, constants, space.features, space.batch)
        batch = space.batch[:n_batch]
        base = 0
        histograms.add_samples(rows, layout, samples, batch, totals.n_slots, rules.split.min_leaf > 1, scratch)
        for i in range(n_batch):
            feature = space.batch[i]
            if try_feature(node, feature, base, layout, totals, rules.split, unbeatable, space):
                n_tried += 1
            else:
                constants[feature >> 6] |= unsigned(1) << unsigned(feature & 63)
            base += span_of(layout.n_bins[feature])
    _return_features(n_drawn, space.features)
    finish_search(node, layout, space.sets)
    if rules.target_unit and node["gain"] != NO_GAIN:
        node["gain"] *= gain_factor(reach, rules.target_unit)
    return node["gain"] != NO_GAIN


@helper
def must_be_leaf(node: np.void, totals: NodeStats, rules: GrowthRules) -> bool:
    return totals.n_slots < 2 or node["depth"] >= rules.max_depth or totals.n_rows < rules.min_split


@helper
def draw_features(
    key: int, n_drawn: int, batch_size: int, constants: np.ndarray, features: np.ndarray, batch: np.ndarray
) -> tuple[int, int]:
    """Continue the node's Fisher–Yates shuffle until the batch has `batch_size` features not known to be constant."""
    n_batch = 0
    while n_batch < batch_size and n_drawn < len(features):
        here = unsigned(n_drawn)
        other = here + unsigned(below(word_at(key, _FIRST_DRAW + n_drawn), len(features) - n_drawn))
        feature = features[other]
        features[other] = features[here]
        features[here] = feature
        batch[unsigned(n_batch)] = feature
        n_batch += 1 - (signed(constants[feature >> 6] >> unsigned(feature & 63)) & 1)
        n_drawn += 1
    return n_drawn, n_batch


@helper
def _return_features(n_drawn: int, features: np.ndarray) -> None:
    """Undo a partial shuffle. Beyond its first `n_drawn` places, it changed only those of the drawn features."""
    for i in range(n_drawn):
        drawn = features[i]
        home = unsigned(drawn if drawn >= n_drawn else i)
        features[i] = i
        features[home] = home


@helper
def try_feature(
    node: np.void,
    feature: int,
    base: int,
    layout: BinLayout,
    totals: NodeStats,
    rules: SplitRules,
    unbeatable: float,
    space: Workspace,
) -> bool:
    """Keep the feature's split in `node` if it is the best so far, empty its histogram, and say whether it varies."""
    scratch = space.histograms
    occupied = scratch.occupied[: histograms.list_occupied(base, layout.n_bins[feature], scratch)]
    sums = scratch.sums[base * totals.n_slots :]
    counts = scratch.counts[base:]
    if len(occupied) > 1 and node["gain"] != unbeatable:
        histogram = Histogram(occupied, sums, counts, scratch.totals, space.left, space.scores)
        word = word_at(node["key"], -1 - signed(feature)) if rules.random_cuts else 0
        split = best_split(histogram, totals, layout.is_category[feature], rules, word)
        keep_if_better(node, split, feature, histogram, totals, rules.criterion, layout, space.sets)
    histograms.clear(occupied, sums, counts, totals.n_slots)
    return len(occupied) > 1


@helper
def _split(rows: BinnedRows, layout: BinLayout, index: int, left: int, space: Workspace) -> None:
    node = space.nodes[index]
    open_children(space.nodes, index, left, partition_samples(rows, layout, node, space.sets, space))
    for word in range(space.constants.shape[1]):
        space.constants[left, word] = space.constants[left + 1, word] = space.constants[index, word]


@helper
def partition_samples(rows: BinnedRows, layout: BinLayout, node: np.void, sets: np.ndarray, space: Workspace) -> int:
    """Move a node's left samples before its right ones, stably and without branches. Return where those start."""
    samples = space.samples[node["start"] : node["stop"]]
    # Each call is compiled for its own constant arguments.
    if node["kind"] == CATEGORY_SET:
        n_left = _part(rows, layout, node, True, sets, samples, space.spare)
    else:
        n_left = _part(rows, layout, node, False, sets, samples, space.spare)
    n_right = len(samples) - n_left
    if n_right >= WIDTH:
        for moved in range(0, n_right - WIDTH, WIDTH):
            simd.store(samples, n_left + moved, simd.load(space.spare, moved))
        simd.store(samples, len(samples) - WIDTH, simd.load(space.spare, n_right - WIDTH))
    else:
        for moved in range(n_right):
            samples[unsigned(n_left + moved)] = space.spare[moved]
    return node["start"] + n_left


@helper
def _part(
    rows: BinnedRows,
    layout: BinLayout,
    node: np.void,
    is_set: bool,
    sets: np.ndarray,
    samples: np.ndarray,
    spare: np.ndarray,
) -> int:
    """Move the left samples to the front and the right ones to `spare`, and return how many are left."""
    offset = signed(layout.offset[node["feature"]])
    mask = signed(layout.mask[node["feature"]])
    cut = signed(node["cut"])
    kind = signed(node["kind"] == MISSING_RIGHT)
    last = unsigned(len(samples) - 1)
    n_right = unsigned(0)
    for i in range(unsigned(len(samples))):
        prefetch(rows.bins, row_of(samples[min(i + unsigned(LOOKAHEAD), last)]) * layout.stride + offset)
        sample = samples[i]
        bin_ = load_uint16(rows.bins, row_of(sample) * layout.stride + offset) & mask
        samples[i - n_right] = spare[n_right] = sample
        n_right += unsigned(is_member(sets, cut, bin_) if is_set else is_past_cut(bin_, cut, kind))
    return len(samples) - signed(n_right)


@helper
def _goes_first(nodes: np.ndarray, first: int, second: int, order: int) -> bool:
    if order == BEST_FIRST:
        return (nodes[first]["gain"], nodes[first]["key"]) > (nodes[second]["gain"], nodes[second]["key"])
    return first < second


@helper
def push_node(heap: np.ndarray, size: int, node: int, nodes: np.ndarray, order: int) -> int:
    """Add a node to the frontier, and return its new size. Depth first, it is a stack, and otherwise a heap."""
    position = size
    while order != DEPTH_FIRST and position and _goes_first(nodes, node, heap[(position - 1) >> 1], order):
        heap[position] = heap[(position - 1) >> 1]
        position = (position - 1) >> 1
    heap[position] = node
    return size + 1


@helper
def pop_node(heap: np.ndarray, size: int, nodes: np.ndarray, order: int) -> int:
    """Take the next node from a frontier of `size` nodes."""
    moved = heap[size - 1]
    if order == DEPTH_FIRST:
        return moved
    taken = heap[0]
    position = 0
    child = 1
    while child < size - 1:
        child += child + 1 < size - 1 and _goes_first(nodes, heap[child + 1], heap[child], order)
        if not _goes_first(nodes, heap[child], moved, order):
            break
        heap[position] = heap[child]
        position = child
        child = 2 * child + 1
    heap[position] = moved
    return taken
