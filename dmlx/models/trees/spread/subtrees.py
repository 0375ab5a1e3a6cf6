"""Finishing trees below their tops.

Subtrees grow in batches of bounded size. In a batch, each shard packs its rows of some nodes, a shuffle takes them to
one task for every few nodes, and that task grows those subtrees depth first. The driver grafts them onto the tops.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.models.trees.budget import TaskSizes, check_model_size
from dmlx.models.trees.freezing import FrozenTree, graft
from dmlx.models.trees.histogram import MAX_ROWS, BinnedRows
from dmlx.models.trees.spread.histograms import Route
from dmlx.models.trees.spread.top_trees import ForestNode, ForestTopTree, routes_to
from dmlx.models.trees.training import GrownTree, TrainingRows, TreeParams, grow_tree, join_binned


def finish_trees(
    tops: list[ForestTopTree], shards: engine.Blocks, params: TreeParams, sizes: TaskSizes, max_model_bytes: int
) -> Iterator[list[GrownTree]]:
    """Yield the whole trees in order, as soon as their subtrees are grown. The driver thus holds few in parts."""
    unfinished = {top: [ForestNode(top, root) for root in top.subtree_roots()] for top in tops}
    tasks = _group_into_tasks([root for roots in unfinished.values() for root in roots], sizes.task_rows)
    subtrees: dict[ForestNode, FrozenTree] = {}
    while unfinished:
        if batch := list(islice(tasks, sizes.tasks_per_batch)):
            subtrees |= _grow_batch(batch, shards, params, sizes)
        finished = []
        for top, roots in list(unfinished.items()):
            if not all(root in subtrees for root in roots):
                n_bytes = sum(subtrees[root].tree.nodes.nbytes for root in roots if root in subtrees)
                check_model_size(n_bytes, params.n_trees, max_model_bytes, is_whole=False)
                break
            numbers = top.preorder_numbers()
            by_number = {numbers[root.number]: subtrees.pop(root) for root in unfinished.pop(top)}
            whole = graft(top.freeze(), by_number, params.layout)
            check_model_size(whole.tree.nbytes, params.n_trees, max_model_bytes)
            finished.append(GrownTree.of(whole, params.layout))
        if finished:
            yield finished


def _group_into_tasks(roots: Iterable[ForestNode], max_rows: int) -> Iterator[list[ForestNode]]:
    task: list[ForestNode] = []
    n_task_rows = 0
    for root in roots:
        n_rows = root.tree.n_rows(root.number)
        if n_task_rows + n_rows > max_rows:
            yield task
            task = []
            n_task_rows = 0
        task.append(root)
        n_task_rows += n_rows
    if task:
        yield task


def _grow_batch(
    batch: Sequence[list[ForestNode]], shards: engine.Blocks, params: TreeParams, sizes: TaskSizes
) -> dict[ForestNode, FrozenTree]:
    """Grow the subtrees of `batch`, which lists the roots of each task."""
    roots = [root for task_roots in batch for root in task_roots]
    packed = shards.map(_pack_rows, engine.broadcast("tree-routes", routes_to(roots)), list(map(len, batch)), params)
    received = packed.shuffle("tree-rows", len(batch), max_blocks=1)
    make = engine.stage("tree-subtrees")
    tasks = []
    for partition, task_roots in zip(received.partitions, batch, strict=True):
        keys_and_depths = [tree.key_and_depth(node) for tree, node in task_roots]
        tasks.append(make(_grow_subtrees, partition.produce, partition.args, keys_and_depths, params))
    subtrees = [subtree for task_subtrees in engine.compute(tasks) for subtree in task_subtrees]
    return dict(zip(roots, subtrees, strict=True))


class _SubtreeRows(NamedTuple):
    """One shard's rows of one subtree, with their bootstrap counts."""

    rows: BinnedRows
    counts: np.ndarray


@dataclass(frozen=True)
class _TaskRows:
    """What one shard sends to one task. Dask would size a plain list by a sample of its items."""

    subtrees: list[_SubtreeRows]

    def __sizeof__(self) -> int:
        return sum(array.nbytes for rows, counts in self.subtrees for array in (*rows, counts))


def _pack_rows(
    shard: TrainingRows, routes: Sequence[Route], subtrees_per_task: list[int], params: TreeParams
) -> list[_TaskRows]:
    space = params.to_depth(0).workspace(len(shard.binned.bins))
    subtrees = []
    for route in routes:
        targets, counts = route.follow(shard, params, space)
        for start, stop in targets[["start", "stop"]].tolist():
            rows = space.samples[start:stop] & MAX_ROWS
            binned = BinnedRows(*(array.take(rows, axis=0) for array in shard.binned))
            subtrees.append(_SubtreeRows(binned, counts.take(rows)))
    remaining = iter(subtrees)
    return [_TaskRows(list(islice(remaining, n_subtrees))) for n_subtrees in subtrees_per_task]


def _grow_subtrees(
    produce: Callable[..., Iterable[list[_TaskRows]]], args: tuple, roots: Sequence[tuple[int, int]], params: TreeParams
) -> list[FrozenTree]:
    (received,) = produce(*args)
    by_shard = (task_rows.subtrees for task_rows in received)
    return [_grow_subtree(key, depth, parts, params) for (key, depth), *parts in zip(roots, *by_shard, strict=True)]


def _grow_subtree(key: int, depth: int, parts: list[_SubtreeRows], params: TreeParams) -> FrozenTree:
    rows = join_binned(part.rows for part in parts)
    counts = np.concatenate([part.counts for part in parts])
    params = params.to_depth(params.rules.max_depth - depth)
    return grow_tree(rows, counts, key, params, params.workspace(len(counts)))
