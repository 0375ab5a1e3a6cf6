"""Driver code: growing the tops of a forest's trees with `levelwise`.

A node's search can take several passes, if features turn out to be constant in it or their histograms are too large for
one pass. If nodes round their targets anew (see `histogram`), a node's first pass only finds the bounds of its targets.
A leaf then needs passes too, since the totals that it inherits are on its parent's scale.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.models.trees.budget import TaskSizes
from dmlx.models.trees.freezing import FrozenTree, freeze
from dmlx.models.trees.grower import BEST_FIRST, draw_samples
from dmlx.models.trees.histogram import TARGET, VALUE, WEIGHT, BinnedRows
from dmlx.models.trees.levelwise import TopTree
from dmlx.models.trees.rescaling import node_scale
from dmlx.models.trees.splitting import NO_GAIN
from dmlx.models.trees.spread.histograms import (
    ROWS,
    HistogramRequest,
    NodeQuery,
    NodeResult,
    Route,
    SplitInfo,
    cell_bytes,
    cell_width,
    count_shard,
    feature_order,
    find_splits,
    merge_histograms,
)
from dmlx.models.trees.training import TreeParams
from dmlx.models.trees.tree import CATEGORY_SET

_MAX_NODES_PER_PASS = 4096
_FAN_IN = 4
_EXTRA_FEATURES = 3  # after meeting constant features, each further pass asks for this many times more than it needs
_SENDING_COST = 4  # sending a row to a task costs about as much as counting it in this many passes
_SPILLING_COST = 3  # and this many times more if the rows go through the disk


@dataclass(slots=True)
class _NodeProgress:
    """How far the search of one node has got."""

    n_to_try: int  # features that are not constant. The node is open while this is positive
    constants: np.ndarray  # uint16: the features known to be constant in it
    position: int = 0  # in its order of features
    n_retries: int = 0  # passes that met constant features
    best: SplitInfo | None = None
    is_subtree: bool = False  # whether a task will finish it
    bounds: tuple[float, float] | None = None  # of its targets, if nodes round them anew and once they are known
    gain_factor: float = 1.0  # from its own scale to that of the whole tree

    def next_features(self, key: int, n_features: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the features for the next pass, and the position that the search would have after each."""
        order = feature_order(key, n_features)
        may_vary = np.ones(n_features, bool)
        may_vary[self.constants] = False
        positions = self.position + np.flatnonzero(may_vary[order[self.position :]])
        chosen = positions[: self.n_to_try * _EXTRA_FEATURES**self.n_retries]
        return order[chosen], np.append(positions[1:], n_features)[: len(chosen)]


class ForestTopTree(TopTree):
    """The top of a forest's tree `number`, with the progress of each node's search."""

    def __init__(self, number: int, params: TreeParams) -> None:
        n_weight_slots = params.n_classes or 1
        super().__init__(params.root_key(number), cell_width(params), n_weight_slots, params.rules.max_leaves)
        self.totals[0, ROWS] = params.bootstrap.n_rows  # an upper bound, until the first pass
        self.progress = [_NodeProgress(params.rules.n_tried, np.empty(0, np.uint16))]
        self.open_nodes = [0]
        self._resample: int | None = number
        self._params = params

    def n_rows(self, node: int) -> int:
        return int(self.totals[node, ROWS])

    def key_and_depth(self, node: int) -> tuple[int, int]:
        return int(self.nodes["key"][node]), int(self.nodes["depth"][node])

    def query(self, node: int) -> NodeQuery:
        progress = self.progress[node]
        return NodeQuery(*self.key_and_depth(node), progress.best.gain if progress.best else NO_GAIN, progress.n_to_try)

    def record(self, node: int, result: NodeResult, position: int) -> None:
        """Take in a pass that searched the node's features up to `position`."""
        rules = self._params.rules
        progress = self.progress[node]
        if not result.totals[ROWS]:
            # The resample has only rows of weight 0. The tree becomes one leaf, with the average of the whole table.
            self._resample = None
            self.nodes["depth"][node] = rules.max_depth
            return
        if rules.target_unit and progress.bounds is None:
            progress.bounds = result.bounds
            _, _, progress.gain_factor = node_scale(*result.bounds, rules.target_unit)
            return
        self.totals[node] = result.totals
        progress.best = result.split or progress.best
        progress.position = position
        progress.n_to_try = result.n_to_try if position < len(self._params.layout.n_bins) else 0
        if len(result.constants):
            progress.constants = np.append(progress.constants, result.constants)
            progress.n_retries += 1
        if progress.best and not progress.n_to_try:
            self._set_split(node, progress.best, progress.gain_factor)

    def _set_split(self, node: int, split: SplitInfo, gain_factor: float) -> None:
        cut = split.cut
        if split.kind == CATEGORY_SET:
            cut = len(self.sets)
            self.sets = np.concatenate([self.sets, split.members])
            self.sets[0] = len(self.sets)
        record = self.nodes[node]
        record["gain"] = split.gain * gain_factor
        record["feature"] = split.feature
        record["kind"] = split.kind
        record["cut"] = cut
        self.left_totals[node] = split.left_totals

    def chosen_children(self) -> list[int]:
        """Return the children of the nodes that split."""
        return [left + side for left in self.nodes["left"][self.chosen].tolist() for side in (0, 1)]

    def subtree_roots(self) -> list[int]:
        return [node for node in self.chosen_children() if self.progress[node].is_subtree]

    def route(self, targets: Sequence[int]) -> Route:
        """Return the splits that lead to `targets`, and no others."""
        parents = np.flatnonzero(self.nodes["left"])
        parent_of = np.zeros(len(self.nodes), np.intp)
        parent_of[self.nodes["left"][parents]] = parent_of[self.nodes["left"][parents] + 1] = parents
        is_ancestor = np.zeros(len(self.nodes), bool)
        level = np.array(targets)
        while len(level):
            level = parent_of[level[level > 0]]
            level = level[~is_ancestor[level]]
            is_ancestor[level] = True
        return Route(self._resample, self.pruned_to(np.flatnonzero(is_ancestor)), np.array(targets))

    def freeze(self) -> FrozenTree:
        """Return the frozen top, with leaves in place of the subtrees."""
        params = self._params
        nodes, sets = self.pruned_to(self.chosen)
        rows, node_of_row = _summary_rows(self.totals[:, :ROWS], params.n_classes)
        if params.rules.target_unit:  # a leaf of one row takes that row's target as its value
            rows.stats[:, TARGET] = np.array(list(map(self._mean_target, range(len(nodes))))).view(np.int64)
        nodes["start"] = np.searchsorted(node_of_row, np.arange(len(nodes)), "left")
        nodes["stop"] = np.searchsorted(node_of_row, np.arange(len(nodes)), "right")
        space = params.to_depth(0).workspace(len(node_of_row))._replace(nodes=nodes, sets=sets)
        nodes["stop"][0] = draw_samples(rows, np.ones(len(node_of_row), np.uint8), space.samples)
        return freeze(rows, params.layout, self.n_chosen_nodes, params.scale, space)

    def preorder_numbers(self) -> dict[int, int]:
        """Return the number that each node has in the frozen top."""
        lefts = self.pruned_to(self.chosen).nodes["left"].tolist()
        numbers: dict[int, int] = {}
        pending = [0]
        while pending:
            node = pending.pop()
            numbers[node] = len(numbers)
            if lefts[node]:
                pending += [lefts[node] + 1, lefts[node]]
        return numbers

    def _mean_target(self, node: int) -> float:
        """Return the mean of a node that rounded its targets anew, or 0 if it was never searched."""
        centre, reach, _ = node_scale(*(self.progress[node].bounds or (0.0, 0.0)), 1.0)
        return centre + reach * float(self.totals[node, VALUE] / self.totals[node, WEIGHT])


def _summary_rows(totals: np.ndarray, n_classes: int) -> tuple[BinnedRows, np.ndarray]:
    """Return rows that add up to the nodes' totals, and each one's node. Leaves are then written as from real rows."""
    if n_classes:
        nodes, classes = np.nonzero(totals)
        stats = totals[nodes, classes, None]
    else:
        nodes = np.arange(len(totals))
        classes = np.zeros(len(totals), np.intp)
        stats = np.pad(totals, [(0, 0), (0, TARGET + 1 - totals.shape[1])])
    return BinnedRows(np.empty((len(nodes), 0), np.uint8), classes.astype(np.uint16), stats), nodes


class ForestNode(NamedTuple):
    tree: ForestTopTree
    number: int  # in the tree's nodes


def routes_to(nodes: Iterable[ForestNode]) -> list[Route]:
    """Return a route for each sequence of nodes that belong to one tree."""
    return [tree.route([node.number for node in group]) for tree, group in groupby(nodes, lambda node: node.tree)]


class _PlannedSearch(NamedTuple):
    """What one pass does for one node."""

    node: ForestNode
    features: np.ndarray
    position: int  # in the node's order of features, after these
    max_cells: int


class ForestStatistics:
    """The `Statistics` of a forest: sparse histograms of class weights or targets, for the features that nodes try."""

    def __init__(self, trees: list[ForestTopTree], shards: engine.Blocks, params: TreeParams, sizes: TaskSizes) -> None:
        self._trees = trees
        self._shards = shards
        self._params = params
        self._sizes = sizes

    def search_open_nodes(self) -> list[ForestTopTree]:
        searches = list(islice(self._plan_searches(), _MAX_NODES_PER_PASS))
        if not searches:
            return []
        nodes = [search.node for search in searches]
        request = HistogramRequest(
            routes=routes_to(nodes),
            features=np.concatenate([search.features for search in searches]),
            ends=np.cumsum([0, *(len(search.features) for search in searches)]),
            max_cells=sum(search.max_cells for search in searches),
            bounds=np.array([tree.progress[node].bounds or (0.0, 0.0) for tree, node in nodes]),
        )
        count = engine.Reduction("tree-count", count_shard, merge_histograms, fan_in=_FAN_IN, is_exact=True)
        histograms = self._shards.aggregate(count, request, self._params)
        results = find_splits(histograms, request, [tree.query(node) for tree, node in nodes], self._params)
        for search, result in zip(searches, results, strict=True):
            search.node.tree.record(search.node.number, result, search.position)
        return list(dict.fromkeys(node.tree for node in nodes))

    def _plan_searches(self) -> Iterator[_PlannedSearch]:
        """Yield open nodes while their histograms fit one pass, which takes at least one feature of one node."""
        n_bins = self._params.layout.n_bins.astype(np.int64)
        max_cells = self._sizes.histogram_bytes // cell_bytes(self._params)
        n_cells = 0
        for tree in self._trees:
            for node in tree.open_nodes:
                features, positions = tree.progress[node].next_features(int(tree.nodes["key"][node]), len(n_bins))
                ends = np.cumsum(np.minimum(n_bins[features], tree.n_rows(node)))
                n_fitting = int(np.searchsorted(ends, max_cells - n_cells, "right"))
                if n_cells and n_fitting < len(features):
                    return
                last = max(1, n_fitting) - 1
                n_cells += int(ends[last])
                yield _PlannedSearch(
                    ForestNode(tree, node), features[: last + 1], int(positions[last]), int(ends[last])
                )

    def open_children(self, tree: ForestTopTree, parents: np.ndarray) -> None:
        for parent in np.repeat(parents, 2).tolist():
            child = len(tree.progress)
            is_open = self._needs_search(tree, child)
            is_subtree = is_open and self._is_cheaper_in_a_task(tree, child)
            n_to_try = self._params.rules.n_tried if is_open and not is_subtree else 0
            tree.progress.append(_NodeProgress(n_to_try, tree.progress[parent].constants, is_subtree=is_subtree))
        tree.open_nodes = [node for node in (0, *tree.chosen_children()) if tree.progress[node].n_to_try]
        if tree.last_split is not None and not self._params.rules.target_unit:
            left = int(tree.nodes["left"][tree.last_split])
            tree.open_nodes = [node for node in tree.open_nodes if node not in (left, left + 1)]

    def _needs_search(self, tree: ForestTopTree, node: int) -> bool:
        rules = self._params.rules
        is_pure = self._params.n_classes and np.count_nonzero(tree.totals[node, :ROWS]) < 2
        is_leaf = is_pure or int(tree.nodes["depth"][node]) >= rules.max_depth or tree.n_rows(node) < rules.min_split
        return not is_leaf or bool(rules.target_unit)

    def _is_cheaper_in_a_task(self, tree: ForestTopTree, node: int) -> bool:
        """Return whether to send the node's rows to a task. For a few last levels, histograms can be smaller."""
        params = self._params
        n_rows = tree.n_rows(node)
        # A limit on the leaves ties all of a tree's nodes together, so no subtree can grow alone.
        if params.rules.order == BEST_FIRST or n_rows > self._sizes.task_rows:
            return False
        n_levels = params.rules.max_depth - int(tree.nodes["depth"][node])
        cost = _SPILLING_COST if self._sizes.spills else 1
        if n_levels > cost * _SENDING_COST:
            return True
        n_cells = (2**n_levels - 1) * params.rules.n_tried * params.layout.n_bins.mean() * len(self._shards.partitions)
        return bool(n_cells * cell_bytes(params) > cost * n_rows * self._sizes.row_bytes)
