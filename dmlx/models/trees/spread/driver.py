"""The client's part: which nodes share a pass, which go to a task, and which subtrees share a wave."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.models.trees.budget import Budget, check_model_size, room_for_model
from dmlx.models.trees.freezing import FrozenTree
from dmlx.models.trees.grower import BEST_FIRST
from dmlx.models.trees.spread import counting
from dmlx.models.trees.spread.counting import Request, cell_bytes
from dmlx.models.trees.spread.crown import Branch, Crown
from dmlx.models.trees.spread.grafting import graft
from dmlx.models.trees.spread.routing import Route
from dmlx.models.trees.spread.searching import search
from dmlx.models.trees.spread.subtrees import Root, grow_wave
from dmlx.models.trees.training import GrownTree, TreeParams

_TREES_AT_ONCE = 32  # enough for counting to outweigh reading a spilled shard
_MOST_NODES_A_PASS = 4096
_FAN_IN = 4
_LEVELS_A_SHIPMENT = 4  # sending a row to a task costs about as much as counting it in so many passes
_BY_DISK = 3  # and so many times more if the shards and the parcels are spilled


class _Node(NamedTuple):
    crown: Crown
    branch: Branch


class _Ask(NamedTuple):
    node: _Node
    features: np.ndarray
    n_passed: int  # how far in its order of features that takes the node
    most_cells: int


def grow_spread(shards: engine.Blocks, params: TreeParams, budget: Budget, numbers: range) -> Iterator[list[GrownTree]]:
    """The trees `numbers`, in order, as they are finished. `shards` are persisted `TrainingRows`, one to a run."""
    room = room_for_model()
    for start in range(0, len(numbers), _TREES_AT_ONCE):
        crowns = [Crown(number, params) for number in numbers[start : start + _TREES_AT_ONCE]]
        while asks := list(islice(_next_asks(crowns, params, budget), _MOST_NODES_A_PASS)):
            _take_pass(shards, asks, params, budget)
        yield from _finish(shards, crowns, params, budget, room)


def _next_asks(crowns: list[Crown], params: TreeParams, budget: Budget) -> Iterator[_Ask]:
    """Waiting nodes, as far as their histograms fit the budget. A pass takes at least one feature of one node."""
    n_bins, most_cells, n_cells = params.layout.n_bins.astype(np.int64), budget.histogram_bytes // cell_bytes(params), 0
    for crown in crowns:
        for branch in crown.waiting:
            features, progress = branch.next_features(len(n_bins))
            ends = np.cumsum(np.minimum(n_bins[features], branch.n_rows))
            n_fitting = int(np.searchsorted(ends, most_cells - n_cells, "right"))
            if n_cells and n_fitting < len(features):
                return
            last = max(1, n_fitting) - 1
            n_cells += int(ends[last])
            yield _Ask(_Node(crown, branch), features[: last + 1], int(progress[last]), int(ends[last]))


def _routes(nodes: Iterable[_Node]) -> list[Route]:
    return [crown.route([node.branch for node in own]) for crown, own in groupby(nodes, lambda node: node.crown)]


def _take_pass(shards: engine.Blocks, asks: list[_Ask], params: TreeParams, budget: Budget) -> None:
    nodes, features = [ask.node for ask in asks], [ask.features for ask in asks]
    ends, most_cells = np.cumsum([0, *map(len, features)]), sum(ask.most_cells for ask in asks)
    bounds = np.array([node.branch.bounds or (0.0, 0.0) for node in nodes])
    asked = Request(_routes(nodes), np.concatenate(features), ends, most_cells, bounds)
    request = engine.broadcast("tree-request", asked)
    questions, counts = [node.branch.question for node in nodes], shards.map(counting.count, request, params)
    answers = counts.reduce("tree-count", counting.merge, search, request, questions, params, fan_in=_FAN_IN)
    for ask, answer in zip(asks, engine.compute_one(answers), strict=True):
        ask.node.crown.learn(ask.node.branch, answer, ask.n_passed)
        for child in ask.node.branch.children:
            if child.n_wanted and _is_for_a_task(child, params, budget, len(shards.partitions)):
                child.is_subtree, child.n_wanted = True, 0
    for crown in dict.fromkeys(node.crown for node in nodes):
        crown.survey()


def _is_for_a_task(branch: Branch, params: TreeParams, budget: Budget, n_shards: int) -> bool:
    """A limit on the leaves ties all of a tree's nodes together. A few last levels can be cheaper as histograms."""
    rules, n_levels = params.rules, params.rules.max_depth - branch.depth
    if rules.order == BEST_FIRST or branch.n_rows > budget.task_rows:
        return False
    cost = _BY_DISK if budget.spills else 1
    if n_levels > cost * _LEVELS_A_SHIPMENT:
        return True
    n_cells = (2**n_levels - 1) * rules.n_tried * params.layout.n_bins.mean() * n_shards
    return bool(n_cells * cell_bytes(params) > cost * branch.n_rows * budget.row_bytes)


def _finish(
    shards: engine.Blocks, crowns: list[Crown], params: TreeParams, budget: Budget, room: int
) -> Iterator[list[GrownTree]]:
    """Grow the subtrees in the trees' order, so that the client holds few in pieces."""
    subtrees = {crown: crown.subtrees() for crown in crowns}
    tasks = _deal_to_tasks((_Node(crown, own) for crown in crowns for own in subtrees[crown]), budget.task_rows)
    arrived: dict[Branch, FrozenTree] = {}
    while subtrees:
        if wave := list(islice(tasks, budget.tasks_a_wave)):
            arrived |= _take_wave(shards, wave, params, budget)
        finished = []
        for crown, own in list(subtrees.items()):
            pieces = {branch: arrived[branch] for branch in own if branch in arrived}
            if len(pieces) < len(own):
                n_bytes = sum(piece.tree.nodes.nbytes for piece in pieces.values())
                check_model_size(n_bytes, params.n_trees, room, is_whole=False)
                break
            top, numbers = crown.freeze()
            whole = graft(top, {numbers[branch]: arrived.pop(branch) for branch in subtrees.pop(crown)}, params.layout)
            check_model_size(whole.tree.nbytes, params.n_trees, room)
            finished.append(GrownTree.of(whole, params.layout))
        if finished:
            yield finished


def _deal_to_tasks(nodes: Iterable[_Node], most_rows: int) -> Iterator[list[_Node]]:
    task, n_rows = list[_Node](), 0
    for node in nodes:
        if n_rows + node.branch.n_rows > most_rows:
            yield task
            task, n_rows = [], 0
        task.append(node)
        n_rows += node.branch.n_rows
    if task:
        yield task


def _take_wave(
    shards: engine.Blocks, tasks: Sequence[list[_Node]], params: TreeParams, budget: Budget
) -> dict[Branch, FrozenTree]:
    nodes = [node for task in tasks for node in task]
    roots = [[Root(node.branch.key, node.branch.depth) for node in task] for task in tasks]
    n_bytes = budget.row_bytes * sum(node.branch.n_rows for node in nodes)
    grown = grow_wave(shards, _routes(nodes), roots, params, n_bytes)
    return {node.branch: frozen for node, frozen in zip(nodes, grown, strict=True)}
