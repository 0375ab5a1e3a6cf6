"""The top of a tree, which the client grows from the answers of histogram passes.

With a limit on the leaves, the leaf with the largest gain splits first. Asking about one split a pass would be slow, so
a pass serves every node that could still be among the best. What proves unneeded is dropped.

If nodes round their targets anew (see `rescaling`), a node's first pass only finds the bounds of its targets. A leaf
then needs passes too, since the totals that it inherits are on its parent's scale.
"""

import heapq
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from dmlx.models.trees.freezing import FrozenTree, freeze
from dmlx.models.trees.grower import draw_samples
from dmlx.models.trees.histogram import TARGET, VALUE, WEIGHT, BinnedRows
from dmlx.models.trees.nodes import NODE
from dmlx.models.trees.rescaling import node_scale
from dmlx.models.trees.splitting import NO_GAIN
from dmlx.models.trees.spread.counting import ROWS
from dmlx.models.trees.spread.routing import Route
from dmlx.models.trees.spread.searching import Answer, Fork, Question, order_features
from dmlx.models.trees.training import TreeParams
from dmlx.models.trees.tree import CATEGORY_SET

_MORE_FEATURES = 3  # each further pass of a search asks for so many times more than it needs, as some will be constant


@dataclass(eq=False, slots=True)
class Branch:
    key: int
    depth: int
    parent: "Branch | None"
    totals: np.ndarray  # as in a cell. Until its first pass, the root has only a bound on its rows
    n_wanted: int  # features that are not constant; 0 once no more passes are needed
    constants: np.ndarray  # uint16: features known to be constant here
    n_passed: int = 0  # how far in its order of features the search has got
    n_passes: int = 0
    fork: Fork | None = None  # the best so far
    children: tuple["Branch", ...] = ()
    is_subtree: bool = False  # whether a task finishes it
    bounds: tuple[float, float] | None = None  # of its targets, if nodes round them anew and once they are known
    gain_factor: float = 1.0  # from its own scale to that of the whole tree

    @property
    def gain(self) -> float:
        return self.fork.gain * self.gain_factor if self.fork else NO_GAIN

    @property
    def n_rows(self) -> int:
        return int(self.totals[ROWS])

    @property
    def question(self) -> Question:
        return Question(self.key, self.depth, self.fork.gain if self.fork else NO_GAIN, self.n_wanted)

    def next_features(self, n_features: int) -> tuple[np.ndarray, np.ndarray]:
        """The features for its next pass, and after each, how far in the order the search would then be."""
        order, may_vary = order_features(self.key, n_features), np.ones(n_features, bool)
        may_vary[self.constants] = False
        places = self.n_passed + np.flatnonzero(may_vary[order[self.n_passed :]])
        chosen = places[: self.n_wanted * _MORE_FEATURES**self.n_passes]
        return order[chosen], np.append(places[1:], n_features)[: len(chosen)]


class Crown:
    """`forks` are the nodes that split, and `waiting` those that need a pass. Both are set by `survey`."""

    def __init__(self, number: int, params: TreeParams) -> None:
        self.number, self.params, self.is_resampled = number, params, True
        most_rows, no_constants = np.array([params.bootstrap.n_rows]), np.empty(0, np.uint16)
        self.root = Branch(params.root_key(number), 0, None, most_rows, params.rules.n_tried, no_constants)
        self.forks, self.waiting = list[Branch](), [self.root]

    def learn(self, branch: Branch, answer: Answer, n_passed: int) -> None:
        """Take in a pass that got `n_passed` far in the branch's features. If the search is over, open its children."""
        if not answer.totals[ROWS]:
            # The resample holds only rows of weight 0, so all that this tree knows is the table's average.
            self.is_resampled, branch.depth = False, self.params.rules.max_depth
            return
        if self.params.rules.target_unit and branch.bounds is None:
            branch.bounds = answer.bounds
            _, _, branch.gain_factor = node_scale(*answer.bounds, self.params.rules.target_unit)
            return
        branch.totals, branch.fork, branch.n_passed = answer.totals, answer.fork or branch.fork, n_passed
        branch.n_wanted = answer.n_wanted if n_passed < len(self.params.layout.n_bins) else 0
        if len(answer.constants):
            branch.constants, branch.n_passes = np.append(branch.constants, answer.constants), branch.n_passes + 1
        if branch.fork and not branch.n_wanted:
            sides = zip(branch.fork.keys, (branch.totals - branch.fork.right, branch.fork.right), strict=True)
            branch.children = tuple(self._child(branch, key, totals) for key, totals in sides)

    def _child(self, parent: Branch, key: int, totals: np.ndarray) -> Branch:
        """One that is plainly a leaf needs no pass."""
        rules, depth = self.params.rules, parent.depth + 1
        is_pure = self.params.n_classes and np.count_nonzero(totals[:ROWS]) < 2
        is_leaf = is_pure or depth >= rules.max_depth or totals[ROWS] < rules.min_split
        n_wanted = 0 if is_leaf and not rules.target_unit else rules.n_tried
        return Branch(key, depth, parent, totals, n_wanted, parent.constants)

    def survey(self) -> None:
        """Split as the local kernel would, taking for leaves the nodes whose search is not over."""
        self.forks, self.waiting, frontier = [], [], list[tuple[float, int, Branch]]()
        reached: Iterable[Branch] = [self.root]
        while len(self.forks) + 1 < self.params.rules.max_leaves:
            for branch in reached:
                if branch.n_wanted:
                    self.waiting.append(branch)
                elif branch.fork:
                    heapq.heappush(frontier, (-branch.gain, -branch.key, branch))
            if not frontier:
                return
            self.forks.append(heapq.heappop(frontier)[-1])
            reached = self.forks[-1].children
        if self.params.rules.target_unit:
            self.waiting += [branch for branch in reached if not branch.n_passed]

    def subtrees(self) -> list[Branch]:
        return [child for fork in self.forks for child in fork.children if child.is_subtree]

    def route(self, targets: Collection[Branch]) -> Route:
        ancestors = set[Branch]()
        for target in targets:
            branch = target.parent
            while branch and branch not in ancestors:
                ancestors.add(branch)
                branch = branch.parent
        nodes, sets, places = self._as_nodes(ancestors)
        number = self.number if self.is_resampled else None
        return Route(number, nodes, sets, np.array([places[target] for target in targets]))

    def _as_nodes(self, forks: set[Branch]) -> tuple[np.ndarray, np.ndarray, dict[Branch, int]]:
        """The root and the children of `forks` as the local kernel keeps them, and each one's place, in preorder."""
        nodes, sets, places = np.zeros(2 * len(forks) + 1, NODE), [np.zeros(1, np.uint32)], {}
        splits, pending = nodes[["gain", "left", "cut", "feature", "kind"]], [(self.root, 0)]
        left, n_sets = 1, 1
        while pending:
            branch, places[branch] = pending.pop()
            if branch in forks and (fork := branch.fork):
                cut = n_sets if fork.kind == CATEGORY_SET else fork.cut
                splits[places[branch]] = branch.gain, left, cut, fork.feature, fork.kind
                sets.append(fork.members)
                pending += [(branch.children[1], left + 1), (branch.children[0], left)]
                left, n_sets = left + 2, n_sets + len(fork.members)
        sets[0][0] = n_sets
        return nodes, np.concatenate(sets), places

    def freeze(self) -> tuple[FrozenTree, dict[Branch, int]]:
        """The crown, with leaves in place of the subtrees, and each node's number in it."""
        params, (nodes, sets, places) = self.params, self._as_nodes(set(self.forks))
        totals = np.empty((len(nodes), len(self.root.totals) - 1), np.int64)
        totals[list(places.values())] = [branch.totals[:ROWS] for branch in places]
        nodes["weight"] = totals.sum(axis=1) if params.n_classes else totals[:, WEIGHT]
        rows, owners = _stand_ins(totals, params.n_classes)
        if params.rules.target_unit:  # a leaf of one row takes that row's target as its value
            values = np.array([_mean_target(branch) for branch in places])
            rows.stats[list(places.values()), TARGET] = values.view(np.int64)
        nodes["start"], nodes["stop"] = (np.searchsorted(owners, np.arange(len(nodes)), s) for s in ("left", "right"))
        space = params.to_depth(0).workspace(len(owners))._replace(nodes=nodes, sets=sets)
        nodes["stop"][0] = draw_samples(rows, np.ones(len(owners), np.uint8), space.samples)
        numbers = {branch: number for number, branch in enumerate(places)}
        return freeze(rows, params.layout, len(nodes), params.scale, space), numbers


def _mean_target(branch: Branch) -> float:
    """Return the mean of a node that rounded its targets anew, or 0 for the root of a subtree."""
    centre, reach, _ = node_scale(*(branch.bounds or (0.0, 0.0)), 1.0)
    return centre + reach * float(branch.totals[VALUE] / branch.totals[WEIGHT])


def _stand_ins(totals: np.ndarray, n_classes: int) -> tuple[BinnedRows, np.ndarray]:
    """Rows that add up to the nodes' totals, so that leaves are written as from real rows, and each one's node."""
    if n_classes:
        owners, classes = np.nonzero(totals)
        stats = totals[owners, classes, None]
    else:
        owners, classes = np.arange(len(totals)), np.zeros(len(totals), np.intp)
        stats = np.pad(totals, [(0, 0), (0, TARGET + 1 - totals.shape[1])])
    return BinnedRows(np.empty((len(owners), 0), np.uint8), classes.astype(np.uint16), stats), owners
