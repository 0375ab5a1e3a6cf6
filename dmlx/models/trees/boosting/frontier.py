"""The nodes of the boosted tree that is growing: searching the new ones, and choosing which to split next.

Of two children, only the smaller gets a histogram from the rows. The other's is their parent's minus that one, and
takes its place. All the arrays are allocated once and serve every tree.

With a limit on the leaves, the result is exactly the tree that best-first growth gives. One split a pass would be slow,
so a step makes all the splits that are likely to be kept, and any that lose out later are pruned.
"""

from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, kernel, signed
from dmlx.models.trees.boosting.bins import TreeFeatures
from dmlx.models.trees.boosting.constraints import Constraints
from dmlx.models.trees.boosting.monotonic import HIGH, LOW, StepRules, bounded_step, direction_of, divide_bounds
from dmlx.models.trees.boosting.packing import count_of
from dmlx.models.trees.boosting.params import TreeLimits
from dmlx.models.trees.boosting.partition import CUT, FEATURE, KIND, LEFT, PARENT, RIGHT, TreeSplits
from dmlx.models.trees.boosting.splitting import SearchRules, SearchScratch, search_node
from dmlx.models.trees.levelwise import list_best_first
from dmlx.models.trees.nodes import WIDE_NODE, open_children, open_node
from dmlx.models.trees.splitting import NO_GAIN
from dmlx.models.trees.tree import CATEGORY_SET, SET_HEADER, set_length

_NO_SLOT = -1
_MIN_SPLITS_PER_STEP = 4
_SURE_SHARE = 3  # a step makes at least the best third of the splits that are waiting


class GrowingTree(NamedTuple):
    """Split i of `split_table` has made the nodes 2i + 1 and 2i + 2."""

    nodes: np.ndarray  # WIDE_NODE
    totals: np.ndarray  # int64 (nodes, planes): the cell of each node's rows
    left_totals: np.ndarray  # and that of the rows which its split sends left
    slots: np.ndarray  # int64 (nodes,): where a node that may yet split keeps its histogram
    found_sets: np.ndarray  # uint32 (nodes, words): the category set of each node's split
    split_table: np.ndarray  # int32 (splits, 6), as in `TreeSplits`
    sets: np.ndarray  # uint32: the sets of those splits, as described in `nodes`
    wanted: np.ndarray  # int64: the smaller children, whose histograms the next pass must count
    chosen: np.ndarray  # int64: the nodes that split as far as the gains are known, in best-first order
    heap: np.ndarray  # int64: scratch
    is_slot_used: np.ndarray  # bool (slots,): scratch
    bounds: np.ndarray  # float64 (nodes, 2): on each node's step, under monotonic constraints
    groups: np.ndarray  # int64 (nodes, words): the interaction groups that hold all the features on each node's path

    @classmethod
    def allocate(cls, limits: TreeLimits, n_planes: int, max_categories: int, n_group_words: int) -> "GrowingTree":
        max_splits = limits.max_leaves * (4 if limits.is_best_first else 1)
        n_nodes = 2 * max_splits + 1
        set_words = SET_HEADER + 1 + max_categories // 32
        return cls(
            nodes=np.zeros(n_nodes, WIDE_NODE),
            totals=np.empty((n_nodes, n_planes), np.int64),
            left_totals=np.empty((n_nodes, n_planes), np.int64),
            slots=np.empty(n_nodes, np.int64),
            found_sets=np.zeros((n_nodes, set_words), np.uint32),
            split_table=np.empty((max_splits, 6), np.int32),
            sets=np.empty(1 + max_splits * set_words, np.uint32),
            wanted=np.empty(limits.max_leaves, np.int64),
            chosen=np.empty(limits.max_leaves, np.int64),
            heap=np.empty(limits.max_leaves + 1, np.int64),
            is_slot_used=np.empty(count_slots(limits), bool),
            bounds=np.full((n_nodes, 2), [-np.inf, np.inf]),
            groups=np.full((n_nodes, n_group_words), -1, np.int64),
        )

    def splits(self, n_splits: int) -> TreeSplits:
        return TreeSplits(self.split_table[:n_splits], self.sets[: self.sets[0]])


def count_slots(limits: TreeLimits) -> int:
    """Return how many histograms a tree may have to keep at once. The deepest nodes that are searched need none."""
    by_leaves = 2 * limits.max_leaves if limits.is_best_first else limits.max_leaves // 2
    return max(1, min(by_leaves, 2 ** min(max(0, limits.max_depth - 2), 62)))


class TreeRules(NamedTuple):
    """What stays the same while one tree grows."""

    features: TreeFeatures
    limits: TreeLimits
    search: SearchRules
    likely_gain: float  # under a limit on the leaves, a split that gains this much is likely to be kept
    constraints: Constraints


class KeptHistograms(NamedTuple):
    """The last slot of `is_exhausted` for each job is scratch space."""

    sums: np.ndarray  # int64 (slots, planes, cells)
    is_exhausted: np.ndarray  # bool (slots + jobs, features), as in `search_node`


@kernel(writes=("histograms", "tree", "kept", "scratch"))
def search_nodes(
    histograms: np.ndarray,
    job: int,
    n_jobs: int,
    rules: TreeRules,
    tree: GrowingTree,
    kept: KeptHistograms,
    scratch: SearchScratch,
) -> None:
    """Search this job's share of the `wanted` nodes, whose `histograms` have been counted, and their siblings."""
    for index in range(job, len(histograms), n_jobs):
        smaller = tree.wanted[index]
        larger = sibling(smaller) if smaller else smaller
        slot = tree.slots[smaller]
        is_exhausted = kept.is_exhausted[len(kept.sums) + job if slot == _NO_SLOT else slot]
        for feature in range(len(is_exhausted)):
            is_exhausted[feature] = kept.is_exhausted[tree.slots[larger], feature] if smaller else False
        counted = histograms[index].reshape(-1)
        if smaller:
            parent = kept.sums[tree.slots[larger]].reshape(-1)
            for cell in range(len(counted)):
                parent[cell] -= counted[cell]
        if slot != _NO_SLOT:
            copy = kept.sums[slot].reshape(-1)
            for cell in range(len(counted)):
                copy[cell] = counted[cell]

        for node in range(min(smaller, larger), max(smaller, larger) + 1):
            if count_of(tree.totals[node, 0], rules.search.packing) >= rules.limits.min_split:
                sums = histograms[index] if node == smaller else kept.sums[tree.slots[larger]]
                marks = is_exhausted if node == smaller else kept.is_exhausted[tree.slots[larger]]
                if tree.groups.shape[1]:
                    _mark_forbidden(tree.groups[node], rules, marks)
                monotony = (rules.constraints.directions, _step_rules(rules, tree, node))
                results = (tree.nodes[node], tree.left_totals[node], tree.found_sets[node])
                search_node(sums, tree.totals[node], marks, rules.features, rules.search, monotony, scratch, *results)


@helper
def _step_rules(rules: TreeRules, tree: GrowingTree, node: int) -> StepRules:
    search = rules.search
    return StepRules(search.packing, search.l2, search.damping, tree.bounds[node, LOW], tree.bounds[node, HIGH])


@helper
def _mark_forbidden(groups: np.ndarray, rules: TreeRules, is_exhausted: np.ndarray) -> None:
    """Mark the features that are in none of a node's interaction `groups`."""
    for index in range(len(is_exhausted)):
        common = 0
        for word in range(0 if is_exhausted[index] else len(groups)):
            common |= groups[word] & rules.constraints.groups[rules.features.numbers[index], word]
        is_exhausted[index] = common == 0


@helper
def _pass_on_constraints(rules: TreeRules, tree: GrowingTree, parent: int, left: int) -> None:
    """Give a node's new children their interaction groups and their bounds."""
    node = tree.nodes[parent]
    for word in range(tree.groups.shape[1]):
        common = tree.groups[parent, word] & rules.constraints.groups[node["feature"], word]
        tree.groups[left, word] = tree.groups[left + 1, word] = common
    if len(rules.constraints.directions):
        packing = rules.search.packing
        step_rules = _step_rules(rules, tree, parent)
        middle = 0.0
        for child in range(left, left + 2):
            totals = tree.totals[child]
            step, _ = bounded_step(totals[packing.hessian_plane], totals[packing.gradient_plane], step_rules)
            middle += step / 2
        divide_bounds(tree.bounds, parent, left, direction_of(node, rules.constraints.directions), middle)


@kernel(writes=("tree",))
def open_root(key: int, totals: np.ndarray, tree: GrowingTree) -> None:
    open_node(tree.nodes[0], key, 0, 0, 0)
    for plane in range(len(totals)):
        tree.totals[0, plane] = totals[plane]
    tree.slots[0] = tree.wanted[0] = 0
    tree.sets[0] = 1


@kernel(writes=("tree",))
def split_best(n_splits: int, rules: TreeRules, tree: GrowingTree) -> tuple[int, int, int]:
    """Split nodes until some children need histograms. Return the numbers of splits, of `wanted` and of `chosen`.

    If nothing is wanted, the tree is finished and pruned.
    """
    limits = rules.limits
    packing = rules.search.packing
    while True:
        n_chosen = list_best_first(tree.nodes, limits.max_leaves, tree.heap, tree.chosen)
        n_waiting = _mark_used_slots(tree, n_chosen)
        if n_waiting == 0:
            _prune(tree, n_splits, n_chosen)
            return n_splits, 0, n_chosen
        # The first that waits is sure to be kept. Making only that one bounds the splits that are wasted.
        has_room = not limits.is_best_first or n_splits < 2 * limits.max_leaves
        n_sure = max(_MIN_SPLITS_PER_STEP, n_waiting // _SURE_SHARE) if has_room else 1
        n_wanted = 0
        free_slot = 0
        for position in range(n_chosen):
            parent = tree.chosen[position]
            is_likely = not limits.is_best_first or tree.nodes[parent]["gain"] >= rules.likely_gain
            if tree.nodes[parent]["left"] or not (n_sure > 0 or (is_likely and has_room)):
                continue
            n_sure -= 1
            left = _add_split(tree, parent, n_splits)
            _pass_on_constraints(rules, tree, parent, left)
            n_splits += 1
            smaller = left + (count_of(tree.totals[left + 1, 0], packing) < count_of(tree.totals[left, 0], packing))
            larger = sibling(smaller)
            depth = signed(tree.nodes[left]["depth"])
            is_last = position + 2 == limits.max_leaves
            if is_last or depth >= limits.max_depth or count_of(tree.totals[larger, 0], packing) < limits.min_split:
                continue
            tree.wanted[n_wanted] = smaller
            n_wanted += 1
            tree.slots[larger] = tree.slots[parent]
            if depth + 1 < limits.max_depth and count_of(tree.totals[smaller, 0], packing) >= limits.min_split:
                while tree.is_slot_used[free_slot]:
                    free_slot += 1
                tree.slots[smaller] = free_slot
                free_slot += 1
        if n_wanted:
            return n_splits, n_wanted, n_chosen


@helper
def sibling(node: int) -> int:
    """Return the other child of a node's parent."""
    return ((node - 1) ^ 1) + 1


@helper
def _mark_used_slots(tree: GrowingTree, n_chosen: int) -> int:
    """Mark the slots of the chosen nodes that have no children yet, and return their number.

    A node that is not chosen never will be, since new nodes can only come before it.
    """
    for slot in range(len(tree.is_slot_used)):
        tree.is_slot_used[slot] = False
    n_waiting = 0
    for node in tree.chosen[:n_chosen]:
        if not tree.nodes[node]["left"]:
            n_waiting += 1
            if tree.slots[node] != _NO_SLOT:
                tree.is_slot_used[tree.slots[node]] = True
    return n_waiting


@helper
def _add_split(tree: GrowingTree, parent: int, number: int) -> int:
    """Give a node its children, and return the left one."""
    left = 2 * number + 1
    node = tree.nodes[parent]
    open_children(tree.nodes, parent, left, 0)
    tree.slots[left] = tree.slots[left + 1] = _NO_SLOT
    for plane in range(tree.totals.shape[1]):
        tree.totals[left, plane] = tree.left_totals[parent, plane]
        tree.totals[left + 1, plane] = tree.totals[parent, plane] - tree.left_totals[parent, plane]
    if node["kind"] == CATEGORY_SET:
        found = tree.found_sets[parent]
        length = set_length(found[1], signed(node["cut"]))  # until now, the cut has been the feature's number of bins
        node["cut"] = tree.sets[0]
        for word in range(length):
            tree.sets[node["cut"] + word] = found[word]
        tree.sets[0] += length
    split = tree.split_table[number]
    split[PARENT] = parent
    split[LEFT] = left
    split[RIGHT] = left + 1
    split[FEATURE] = node["feature"]
    split[KIND] = node["kind"]
    split[CUT] = node["cut"]
    return left


@helper
def _prune(tree: GrowingTree, n_splits: int, n_chosen: int) -> None:
    """Make leaves of the nodes that were split but are not chosen."""
    for node in tree.chosen[:n_chosen]:
        tree.slots[node] = len(tree.is_slot_used)  # no slot has this number, so it marks the chosen nodes
    for split in tree.split_table[:n_splits]:
        if tree.slots[split[PARENT]] != len(tree.is_slot_used):
            tree.nodes[split[PARENT]]["left"] = 0
            tree.nodes[split[PARENT]]["gain"] = NO_GAIN
