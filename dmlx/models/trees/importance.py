"""Out-of-bag permutation importance: how much a tree's error rises when a feature's values come from other rows.

In a table of one block, a feature is shuffled among the tree's out-of-bag rows. In a larger one, each block draws the
new values, without replacement, from one block's worth of rows sampled from the whole table. So the order of the rows
does not matter, and only that sample travels. It costs one prediction a feature, tree and out-of-bag row.
"""

import math
from itertools import chain
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.models.trees.predictor import find_leaves, first_entries
from dmlx.models.trees.training import GrownTree, TrainingRows, TreeParams, trees_of
from dmlx.models.trees.tree import Tree
from dmlx.sampling.streams import permutation, stream_key

_TASKS_A_CORE = 3


class Rises(NamedTuple):
    """Sums over each tree's out-of-bag rows."""

    losses: np.ndarray  # (trees, features): the weighted rise in loss
    weights: np.ndarray  # (trees,)

    def mean_and_spread(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the rise in error, over the trees that left out any weight."""
        if not (is_measured := self.weights > 0).any():
            return np.full(self.losses.shape[1], np.nan), np.full(self.losses.shape[1], np.nan)
        rises = self.losses[is_measured] / self.weights[is_measured, None]
        return rises.mean(axis=0), rises.std(axis=0)


def analyse(blocks: engine.Blocks, params: TreeParams, block_rows: int, batches: list[engine.Task]) -> engine.Task:
    """A node for the `Rises` of `blocks` of `TrainingRows`. Where runs are few, tasks divide the trees too."""
    donors = _sample_rows(blocks, params, block_rows) if params.bootstrap.n_rows > block_rows else None
    n_groups = min(params.n_trees, math.ceil(_TASKS_A_CORE * engine.cores() / len(blocks.partitions)))
    ends = [params.n_trees * group // n_groups for group in range(n_groups + 1)]
    groups = [
        blocks.map(_block_rises, batches, numbers, donors, params).reduce("tree-importance", engine.add)
        for numbers in map(range, ends, ends[1:])
    ]
    return engine.stage("tree-importance-join")(_stacked, groups)


def _sample_rows(blocks: engine.Blocks, params: TreeParams, n_rows: int) -> engine.Task:
    rows = permutation(stream_key(params.bootstrap.seed, "donors"), np.arange(n_rows), params.bootstrap.n_rows)
    runs = blocks.map(_chosen_bins, engine.broadcast("tree-donor-rows", np.sort(rows))).per_partition("tree-donors")
    return engine.stage("tree-donors-join", broadcast=True)(_concatenated, runs)


def _chosen_bins(rows: TrainingRows, chosen: np.ndarray) -> np.ndarray:
    first, last = np.searchsorted(chosen, [rows.start, rows.stop])
    return rows.binned.bins[chosen[first:last] - rows.start]


def _concatenated(runs: list[list[np.ndarray]]) -> np.ndarray:
    return np.concatenate(list(chain.from_iterable(runs)))


def _stacked(groups: list[Rises]) -> Rises:
    return Rises(*map(np.concatenate, zip(*groups, strict=True)))


def _block_rises(
    rows: TrainingRows, batches: list[list[GrownTree]], numbers: range, donors: np.ndarray | None, params: TreeParams
) -> Rises:
    trees = trees_of(batches)
    return _stacked([_tree_rises(rows, trees[number], number, donors, params) for number in numbers])


def _tree_rises(rows: TrainingRows, tree: Tree, number: int, donors: np.ndarray | None, params: TreeParams) -> Rises:
    held_out, layout = np.flatnonzero(params.bootstrap.counts_of(number, rows) == 0), params.layout
    bins, truth, positions = rows.binned.bins[held_out], rows.truth[held_out], np.arange(len(held_out))
    weights = rows.sample_weight[held_out] if len(rows.sample_weight) else np.ones(len(held_out))

    def loss() -> float:
        entries = first_entries(find_leaves(tree, layout, bins, positions))
        with np.errstate(over="ignore", invalid="ignore"):  # a target beyond 1e154 has no finite square
            losses = tree.outputs[entries] != truth if params.n_classes else (tree.values[entries] - truth) ** 2
            return float((losses * weights).sum())

    donors = bins if donors is None else donors
    key = stream_key(params.bootstrap.seed, "importance", number) ^ rows.start
    replacements, baseline, rises = donors[permutation(key, positions, len(donors))], loss(), []
    for offset, mask in zip(layout.offset, layout.mask, strict=True):
        own = np.s_[:, offset : offset + 1 + (mask > 255)]
        original = bins[own].copy()
        bins[own] = replacements[own]
        rises.append(loss() - baseline)
        bins[own] = original
    return Rises(np.array([rises]), np.array([weights.sum()]))
