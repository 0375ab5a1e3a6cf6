"""Searching nodes from merged histograms, by the same steps as the local kernel.

A search may take several passes: when features turn out to be constant, or when their histograms are too large for one.
So it starts from the best gain so far, and says how many features it still wants.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.grower import GrowthRules, Workspace, draw_features, must_be_leaf, open_children, try_feature
from dmlx.models.trees.histogram import WEIGHT, Histograms, NodeStats
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.nodes import NODE, is_sent_right, open_node, settle
from dmlx.models.trees.splitting import SQUARED_ERROR, best_possible_gain
from dmlx.models.trees.spread.counting import ROWS, Counts, Request, add_cell
from dmlx.models.trees.training import TreeParams


class Question(NamedTuple):
    """Where a node's search stands."""

    key: int
    depth: int
    gain: float
    n_wanted: int  # features that are not constant


class Fork(NamedTuple):
    """A split, with the fields that it has in a NODE."""

    gain: float
    feature: int
    kind: int
    cut: int
    members: np.ndarray  # uint32: its category set, or empty
    keys: tuple[int, int]  # of the children
    right: np.ndarray  # the right child's totals


class Answer(NamedTuple):
    totals: np.ndarray
    n_wanted: int  # 0 if the search is over
    constants: np.ndarray  # uint16: the features that turned out so
    fork: Fork | None  # if it gains more than the question's
    bounds: tuple[float, float]  # the lowest and highest target, if nodes round their targets anew


class _Findings(NamedTuple):
    is_constant: np.ndarray  # bool, for each of the features searched
    right: np.ndarray


def order_features(key: int, n_features: int) -> np.ndarray:
    """All the features, in the order in which the node with `key` tries them."""
    order, no_constants = np.arange(n_features, dtype=np.uint16), np.zeros(-(-n_features // 64), np.uint64)
    _shuffle(key, no_constants, order, np.empty_like(order))
    return order


@kernel(writes=("features", "batch"))
def _shuffle(key: int, constants: np.ndarray, features: np.ndarray, batch: np.ndarray) -> None:
    draw_features(key, 0, len(features), constants, features, batch)


def search(counts: Counts, request: Request, questions: Sequence[Question], params: TreeParams) -> list[Answer]:
    space, answers = params.workspace(1)._replace(nodes=np.zeros(3, NODE)), []
    space.histograms.class_of_slot[:2] = 0, 1  # regression's two slots never move
    for node, (question, first) in enumerate(zip(questions, request.ends.tolist(), strict=False)):
        features, totals = request.features[first : request.ends[node + 1]], np.array(counts.totals[node])
        found = _Findings(np.zeros(len(features), bool), np.zeros_like(totals))
        n_wanted = _search(counts, node, first, features, question, params.layout, params.rules, space, found)
        fork = _fork_of(space, found.right) if space.nodes["gain"][0] > question.gain else None
        answers.append(Answer(totals, n_wanted, features[found.is_constant], fork, tuple(counts.bounds[node].tolist())))
    return answers


def _fork_of(space: Workspace, right: np.ndarray) -> Fork:
    gain, feature, kind, cut = space.nodes[["gain", "feature", "kind", "cut"]][0].item()
    left_key, right_key = space.nodes["key"][1:].tolist()
    return Fork(gain, feature, kind, cut, space.sets[1 : space.sets[0]].copy(), (left_key, right_key), right)


@kernel(writes=("space", "found"))
def _search(
    counts: Counts,
    index: int,
    first: int,
    features: np.ndarray,
    question: Question,
    layout: BinLayout,
    rules: GrowthRules,
    space: Workspace,
    found: _Findings,
) -> int:
    """Search node `index`, whose histograms are those from `first` on, into `space.nodes`. Returns `n_wanted`."""
    node, scratch, n_wanted, best = space.nodes[0], space.histograms, question.n_wanted, -1
    open_node(node, question.key, 0, 0, question.depth)
    node["gain"], space.sets[0] = question.gain, 1
    totals = _load_totals(counts, index, rules.split.criterion == SQUARED_ERROR, scratch)
    if must_be_leaf(node, totals, rules):
        return 0
    unbeatable = best_possible_gain(scratch.totals, totals, rules.split.criterion)
    for at in range(len(features)):
        if n_wanted == 0 or node["gain"] == unbeatable:
            break
        before = node["gain"]
        _load_cells(counts, first + at, totals.n_slots, scratch)
        varies = try_feature(node, features[at], 0, layout, totals, rules.split, unbeatable, space)
        found.is_constant[at], n_wanted = not varies, n_wanted - varies
        best = first + at if node["gain"] > before else best
    if best >= 0:
        settle(node, layout, space.sets)
        open_children(space.nodes, 0, 1, 0)
        for cell in range(counts.ends[best], counts.ends[best + 1]):
            if is_sent_right(signed(counts.bins[cell]), node["kind"], signed(node["cut"]), space.sets):
                add_cell(counts.cells[cell], found.right)
    return 0 if node["gain"] == unbeatable else n_wanted


@helper
def _load_totals(counts: Counts, index: int, is_regression: bool, scratch: Histograms) -> NodeStats:
    """What `tally` gives for the node's rows: only the classes that occur get a slot."""
    totals, n_slots, weight = counts.totals[index], 0, 0
    if is_regression:
        scratch.totals[0], scratch.totals[1] = totals[0], totals[1]
        n_slots, weight = 1 + (counts.low[index] != counts.high[index]), totals[WEIGHT]
    else:
        for class_ in range(len(totals) - 1):
            scratch.class_of_slot[n_slots], scratch.totals[n_slots] = class_, totals[class_]
            n_slots, weight = n_slots + (totals[class_] > 0), weight + totals[class_]
    return NodeStats(totals[ROWS], weight, n_slots, counts.squares[index])


@helper
def _load_cells(counts: Counts, histogram: int, n_slots: int, scratch: Histograms) -> None:
    for at in range(counts.ends[histogram], counts.ends[histogram + 1]):
        bin_, cell = counts.bins[unsigned(at)], counts.cells[unsigned(at)]
        scratch.marks[bin_], scratch.counts[bin_] = 1, cell[ROWS]
        for slot in range(n_slots):
            scratch.sums[unsigned(bin_ * n_slots + slot)] = cell[scratch.class_of_slot[slot]]
