"""Worker code for one pass of a forest: each shard's histograms of many nodes, their merge, and the search for splits.

Only occupied bins are listed, so a category of thousands of levels costs no more cells than its node has rows. A cell,
like a node's totals, holds the weight of each class, or the weight and the weighted target, and last the distinct rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees import histogram as histograms
from dmlx.models.trees.grower import BATCH, GrowthRules, Workspace, draw_features, must_be_leaf, try_feature
from dmlx.models.trees.histogram import (
    TARGET,
    WEIGHT,
    BinnedRows,
    Histograms,
    NodeStats,
    is_regression,
    row_of,
    span_of,
)
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.levelwise import Splits
from dmlx.models.trees.nodes import NODE, finish_search, is_sent_right, open_node
from dmlx.models.trees.partition import route_samples
from dmlx.models.trees.rescaling import rescale_nodes
from dmlx.models.trees.splitting import SQUARED_ERROR, best_possible_gain
from dmlx.models.trees.training import TrainingRows, TreeParams

ROWS = -1  # the slot of a cell that counts its rows
_NO_BIN = 2**62  # after all real bins


class Route(NamedTuple):
    """The splits that lead to some nodes of one tree."""

    resample: int | None  # the number of the tree, or None to take every row once
    splits: Splits
    targets: np.ndarray  # int64: the indices of those nodes

    def follow(self, shard: TrainingRows, params: TreeParams, space: Workspace) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets, as nodes with ranges of `space.samples`, and each row's bootstrap count."""
        if self.resample is None:
            counts = np.ones(len(shard.truth), np.uint8)
        else:
            counts = params.bootstrap.counts_of(self.resample, shard)
        nodes = route_samples(shard.binned, counts, self.splits, params.layout, space)
        return nodes[self.targets], counts


class HistogramRequest(NamedTuple):
    """Node i, counting through the routes' targets, needs the histograms of `features[ends[i] : ends[i + 1]]`."""

    routes: Sequence[Route]
    features: np.ndarray  # uint16
    ends: np.ndarray  # int64 (nodes + 1,)
    max_cells: int
    bounds: np.ndarray  # float64 (nodes, 2): if nodes round their targets anew, each one's lowest and highest


class SparseHistograms(NamedTuple):
    """The sums for a request. Histogram h has the cells from `ends[h]` to `ends[h + 1]`, by ascending bin."""

    totals: np.ndarray  # int64 (nodes, width)
    squares: np.ndarray  # int64 (nodes,): for regression, the sum of SQUARE
    low: np.ndarray  # int64 (nodes,): for regression, equal to `high` only if all the node's targets are equal
    high: np.ndarray
    ends: np.ndarray  # int64 (histograms + 1,)
    bins: np.ndarray  # uint16 (cells,)
    cells: np.ndarray  # int64 (cells, width)
    bounds: np.ndarray  # float64 (nodes, 2): as in the request, but of the rows that were counted


def cell_width(params: TreeParams) -> int:
    return max(2, params.n_classes) + 1


def cell_bytes(params: TreeParams) -> int:
    return 8 * cell_width(params) + 2


def count_shard(shard: TrainingRows, request: HistogramRequest, params: TreeParams) -> SparseHistograms:
    """Return the histograms that `request` asks for, over the rows of one shard."""
    rows = shard.binned
    if params.rules.target_unit:
        rows = rows._replace(stats=rows.stats.copy())  # other tasks share the original
    n_nodes = len(request.ends) - 1
    width = cell_width(params)
    first = 0
    out = SparseHistograms(
        totals=np.zeros((n_nodes, width), np.int64),
        squares=np.zeros(n_nodes, np.int64),
        low=np.full(n_nodes, np.iinfo(np.int64).max),
        high=np.full(n_nodes, np.iinfo(np.int64).min),
        ends=np.zeros(len(request.features) + 1, np.int64),
        bins=np.empty(request.max_cells, np.uint16),
        cells=np.zeros((request.max_cells, width), np.int64),
        bounds=np.zeros((n_nodes, 2)),
    )
    space = params.to_depth(0).workspace(len(rows.bins))
    space.histograms.class_of_slot[:2] = 0, 1  # regression's two slots never move
    for route in request.routes:
        targets, _ = route.follow(shard, params, space)
        if params.rules.target_unit:
            rescale_nodes(rows.stats, space.samples, targets, request.bounds[first:], out.bounds[first:])
        _count(rows, params.layout, targets, first, request.features, request.ends, space, out)
        first += len(targets)
    return _trimmed(out)


def _trimmed(counts: SparseHistograms) -> SparseHistograms:
    """Drop the unused cells. This copies, since Dask would take a view for smaller than what it keeps alive."""
    if (n_cells := counts.ends[-1]) == len(counts.bins):
        return counts
    return counts._replace(bins=counts.bins[:n_cells].copy(), cells=counts.cells[:n_cells].copy())


@kernel(writes=("space", "out"))
def _count(
    rows: BinnedRows,
    layout: BinLayout,
    targets: np.ndarray,
    first: int,
    features: np.ndarray,
    ends: np.ndarray,
    space: Workspace,
    out: SparseHistograms,
) -> None:
    """Count the request's nodes from number `first` on, which are `targets`."""
    scratch = space.histograms
    for node in range(first, first + len(targets)):
        samples = space.samples[targets[node - first]["start"] : targets[node - first]["stop"]]
        n_slots = _write_totals(rows, samples, node, scratch, out) if len(samples) else 0
        for start in range(ends[node], ends[node + 1], BATCH):
            batch = features[start : min(start + BATCH, ends[node + 1])]
            base = 0
            histograms.add_samples(rows, layout, samples, batch, n_slots, True, scratch)
            for i in range(len(batch)):
                _write_cells(base, layout.n_bins[batch[i]], n_slots, start + i, scratch, out)
                base += span_of(layout.n_bins[batch[i]])


@helper
def _write_totals(rows: BinnedRows, samples: np.ndarray, node: int, scratch: Histograms, out: SparseHistograms) -> int:
    """Write a node's totals, and return the slots that a cell has in `scratch`."""
    totals = histograms.sum_node(rows, samples, scratch)
    n_slots = totals.n_slots
    if is_regression(rows):
        target = rows.stats[row_of(samples[0]), TARGET]
        n_slots = 2
        out.low[node] = target - (totals.n_slots > 1)
        out.high[node] = target
        out.squares[node] = totals.squares
    for slot in range(n_slots):
        out.totals[node, scratch.class_of_slot[slot]] = scratch.totals[slot]
    out.totals[node, ROWS] = len(samples)
    return n_slots


@helper
def _write_cells(
    base: int, n_bins: int, n_slots: int, histogram: int, scratch: Histograms, out: SparseHistograms
) -> None:
    """Move one feature's histogram out of `scratch`."""
    occupied = scratch.occupied[: histograms.list_occupied(base, n_bins, scratch)]
    first = out.ends[histogram]
    sums = scratch.sums[base * n_slots :]
    counts = scratch.counts[base:]
    for i in range(len(occupied)):
        bin_ = occupied[i]
        cell = out.cells[unsigned(first + i)]
        out.bins[unsigned(first + i)], cell[ROWS] = bin_, counts[bin_]
        for slot in range(n_slots):
            cell[scratch.class_of_slot[slot]] = sums[unsigned(bin_ * n_slots + slot)]
    out.ends[histogram + 1] = first + len(occupied)
    histograms.clear(occupied, sums, counts, n_slots)


def merge_histograms(first: SparseHistograms, second: SparseHistograms) -> SparseHistograms:
    """Return the sum of two shards' histograms."""
    ends = np.zeros_like(first.ends)
    _count_union(first, second, ends)
    out = SparseHistograms(
        first.totals + second.totals,
        first.squares + second.squares,
        np.minimum(first.low, second.low),
        np.maximum(first.high, second.high),
        ends,
        np.empty(ends[-1], np.uint16),
        np.zeros((ends[-1], first.cells.shape[1]), np.int64),
        np.column_stack([np.minimum(first.bounds, second.bounds)[:, 0], np.maximum(first.bounds, second.bounds)[:, 1]]),
    )
    _add_cells(first, second, out)
    return out


@helper
def _bin_or_end(counts: SparseHistograms, cell: int, histogram: int) -> int:
    return counts.bins[unsigned(cell)] if cell < counts.ends[histogram + 1] else _NO_BIN


@kernel(writes=("ends",))
def _count_union(first: SparseHistograms, second: SparseHistograms, ends: np.ndarray) -> None:
    first_cell = 0
    second_cell = 0
    n_cells = 0
    for histogram in range(len(ends) - 1):
        while first_cell < first.ends[histogram + 1] or second_cell < second.ends[histogram + 1]:
            first_bin = _bin_or_end(first, first_cell, histogram)
            second_bin = _bin_or_end(second, second_cell, histogram)
            first_cell = first_cell + (first_bin <= second_bin)
            second_cell = second_cell + (second_bin <= first_bin)
            n_cells = n_cells + 1
        ends[histogram + 1] = n_cells


@kernel(writes=("out",))
def _add_cells(first: SparseHistograms, second: SparseHistograms, out: SparseHistograms) -> None:
    first_cell = 0
    second_cell = 0
    for histogram in range(len(out.ends) - 1):
        for cell in range(out.ends[histogram], out.ends[histogram + 1]):
            first_bin = _bin_or_end(first, first_cell, histogram)
            second_bin = _bin_or_end(second, second_cell, histogram)
            out.bins[cell] = min(first_bin, second_bin)
            if first_bin <= second_bin:
                _add_cell(first.cells[first_cell], out.cells[cell])
            if second_bin <= first_bin:
                _add_cell(second.cells[second_cell], out.cells[cell])
            first_cell = first_cell + (first_bin <= second_bin)
            second_cell = second_cell + (second_bin <= first_bin)


@helper
def _add_cell(cell: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(cell)):
        total[i] += cell[i]


class NodeQuery(NamedTuple):
    """Where a node's search stands. It can take several passes, so it starts from the best gain so far."""

    key: int
    depth: int
    gain: float
    n_to_try: int  # further features that are not constant


class SplitInfo(NamedTuple):
    """A split, with the fields that it has in a NODE."""

    gain: float
    feature: int
    kind: int
    cut: int
    members: np.ndarray  # uint32: its category set, or empty
    left_totals: np.ndarray


class NodeResult(NamedTuple):
    """What one pass learned about a node."""

    totals: np.ndarray
    n_to_try: int  # 0 if the search is over
    constants: np.ndarray  # uint16: the features that turned out to be constant
    split: SplitInfo | None  # if it gains more than the query's
    bounds: tuple[float, float]  # the lowest and highest target, if nodes round their targets anew


class _SearchOutput(NamedTuple):
    is_constant: np.ndarray  # bool, for each of the features searched
    left_totals: np.ndarray


def feature_order(key: int, n_features: int) -> np.ndarray:
    """Return all the features, in the order in which the node with `key` tries them."""
    order = np.arange(n_features, dtype=np.uint16)
    no_constants = np.zeros(-(-n_features // 64), np.uint64)
    _shuffle(key, no_constants, order, np.empty_like(order))
    return order


@kernel(writes=("features", "batch"))
def _shuffle(key: int, constants: np.ndarray, features: np.ndarray, batch: np.ndarray) -> None:
    draw_features(key, 0, len(features), constants, features, batch)


def find_splits(
    merged: SparseHistograms, request: HistogramRequest, queries: Sequence[NodeQuery], params: TreeParams
) -> list[NodeResult]:
    """Search each node of `request` in the merged histograms, by the same steps as the depth-first kernel."""
    space = params.workspace(1)._replace(nodes=np.zeros(1, NODE))
    space.histograms.class_of_slot[:2] = 0, 1  # regression's two slots never move
    results = []
    for node, (query, first) in enumerate(zip(queries, request.ends.tolist(), strict=False)):
        features = request.features[first : request.ends[node + 1]]
        totals = np.array(merged.totals[node])
        out = _SearchOutput(np.zeros(len(features), bool), np.zeros_like(totals))
        n_to_try = _search(merged, node, first, features, query, params.layout, params.rules, space, out)
        gain, feature, kind, cut = space.nodes[["gain", "feature", "kind", "cut"]][0].item()
        members = space.sets[1 : space.sets[0]].copy()
        split = SplitInfo(gain, feature, kind, cut, members, out.left_totals) if gain > query.gain else None
        bounds = tuple(merged.bounds[node].tolist())
        results.append(NodeResult(totals, n_to_try, features[out.is_constant], split, bounds))
    return results


@kernel(writes=("space", "out"))
def _search(
    counts: SparseHistograms,
    index: int,
    first: int,
    features: np.ndarray,
    query: NodeQuery,
    layout: BinLayout,
    rules: GrowthRules,
    space: Workspace,
    out: _SearchOutput,
) -> int:
    """Search node `index`, whose histograms start at number `first`, into `space.nodes`. Return the new `n_to_try`."""
    node = space.nodes[0]
    scratch = space.histograms
    n_to_try = query.n_to_try
    best = -1
    open_node(node, query.key, 0, 0, query.depth)
    node["gain"] = query.gain
    space.sets[0] = 1
    totals = _load_totals(counts, index, rules.split.criterion == SQUARED_ERROR, scratch)
    if must_be_leaf(node, totals, rules):
        return 0
    unbeatable = best_possible_gain(scratch.totals, totals, rules.split.criterion)
    for i in range(len(features)):
        if n_to_try == 0 or node["gain"] == unbeatable:
            break
        before = node["gain"]
        _load_cells(counts, first + i, totals.n_slots, scratch)
        varies = try_feature(node, features[i], 0, layout, totals, rules.split, unbeatable, space)
        out.is_constant[i] = not varies
        n_to_try = n_to_try - varies
        best = first + i if node["gain"] > before else best
    if best >= 0:
        finish_search(node, layout, space.sets)
        for cell in range(counts.ends[best], counts.ends[best + 1]):
            if not is_sent_right(signed(counts.bins[cell]), node["kind"], signed(node["cut"]), space.sets):
                _add_cell(counts.cells[cell], out.left_totals)
    return 0 if node["gain"] == unbeatable else n_to_try


@helper
def _load_totals(counts: SparseHistograms, index: int, is_regression: bool, scratch: Histograms) -> NodeStats:
    """Return what `sum_node` gives for the node's rows: only the classes that occur get a slot."""
    totals = counts.totals[index]
    n_slots = 0
    weight = 0
    if is_regression:
        scratch.totals[0], scratch.totals[1] = totals[0], totals[1]
        n_slots = 1 + (counts.low[index] != counts.high[index])
        weight = totals[WEIGHT]
    else:
        for class_ in range(len(totals) - 1):
            scratch.class_of_slot[n_slots], scratch.totals[n_slots] = class_, totals[class_]
            n_slots = n_slots + (totals[class_] > 0)
            weight = weight + totals[class_]
    return NodeStats(totals[ROWS], weight, n_slots, counts.squares[index])


@helper
def _load_cells(counts: SparseHistograms, histogram: int, n_slots: int, scratch: Histograms) -> None:
    for i in range(counts.ends[histogram], counts.ends[histogram + 1]):
        bin_ = counts.bins[unsigned(i)]
        cell = counts.cells[unsigned(i)]
        scratch.marks[bin_], scratch.counts[bin_] = 1, cell[ROWS]
        for slot in range(n_slots):
            scratch.sums[unsigned(bin_ * n_slots + slot)] = cell[scratch.class_of_slot[slot]]
