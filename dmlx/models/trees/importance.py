"""Out-of-bag permutation importance: how much a tree's error rises when a feature's values come from other rows.

In a table of one block, a feature is shuffled among the tree's out-of-bag rows. In a larger one, each block draws the
new values, without replacement, from one block's worth of rows sampled from the whole table. So the order of the rows
does not matter, and only that sample travels. It costs one prediction per feature, tree and out-of-bag row.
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

_TASKS_PER_CORE = 3


class ErrorIncreases(NamedTuple):
    """Sums over each tree's out-of-bag rows."""

    losses: np.ndarray  # (trees, features): the weighted rise in loss
    weights: np.ndarray  # (trees,)

    def mean_and_spread(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation of the rise in error, over the trees that left out any weight."""
        is_measured = self.weights > 0
        if not is_measured.any():
            return np.full(self.losses.shape[1], np.nan), np.full(self.losses.shape[1], np.nan)
        increases = self.losses[is_measured] / self.weights[is_measured, None]
        return increases.mean(axis=0), increases.std(axis=0)


def analyse(blocks: engine.Blocks, params: TreeParams, block_rows: int, batches: list[engine.Task]) -> engine.Task:
    """Return a task for the `ErrorIncreases` of `blocks`. If partitions are few, tasks divide the trees too."""
    donors = _sample_rows(blocks, params, block_rows) if params.bootstrap.n_rows > block_rows else None
    n_groups = min(params.n_trees, math.ceil(_TASKS_PER_CORE * engine.cores() / len(blocks.partitions)))
    ends = [params.n_trees * group // n_groups for group in range(n_groups + 1)]
    groups = [
        blocks.map(_block_increases, batches, numbers, donors, params).reduce("tree-importance", engine.add)
        for numbers in map(range, ends, ends[1:])
    ]
    return engine.stage("tree-importance-join")(_stacked, groups)


def _sample_rows(blocks: engine.Blocks, params: TreeParams, n_rows: int) -> engine.Task:
    """Return a task for the bins of `n_rows` random rows of the table, which supply the shuffled values."""
    rows = permutation(stream_key(params.bootstrap.seed, "donors"), np.arange(n_rows), params.bootstrap.n_rows)
    chosen = engine.broadcast("tree-donor-rows", np.sort(rows))
    partitions = blocks.map(_chosen_bins, chosen).per_partition("tree-donors")
    return engine.stage("tree-donors-join", broadcast=True)(_concatenated, partitions)


def _chosen_bins(rows: TrainingRows, chosen: np.ndarray) -> np.ndarray:
    first, last = np.searchsorted(chosen, [rows.start, rows.stop])
    return rows.binned.bins[chosen[first:last] - rows.start]


def _concatenated(partitions: list[list[np.ndarray]]) -> np.ndarray:
    return np.concatenate(list(chain.from_iterable(partitions)))


def _stacked(groups: list[ErrorIncreases]) -> ErrorIncreases:
    return ErrorIncreases(*map(np.concatenate, zip(*groups, strict=True)))


def _block_increases(
    rows: TrainingRows, batches: list[list[GrownTree]], numbers: range, donors: np.ndarray | None, params: TreeParams
) -> ErrorIncreases:
    trees = trees_of(batches)
    return _stacked([_tree_increases(rows, trees[number], number, donors, params) for number in numbers])


def _tree_increases(
    rows: TrainingRows, tree: Tree, number: int, donors: np.ndarray | None, params: TreeParams
) -> ErrorIncreases:
    held_out = np.flatnonzero(params.bootstrap.counts_of(number, rows) == 0)
    layout = params.layout
    bins = rows.binned.bins[held_out]
    truth = rows.truth[held_out]
    positions = np.arange(len(held_out))
    weights = rows.sample_weight[held_out] if len(rows.sample_weight) else np.ones(len(held_out))

    def loss() -> float:
        entries = first_entries(find_leaves(tree, layout, bins, positions))
        with np.errstate(over="ignore", invalid="ignore"):  # a target beyond 1e154 has no finite square
            losses = tree.outputs[entries] != truth if params.n_classes else (tree.values[entries] - truth) ** 2
            return float((losses * weights).sum())

    donors = bins if donors is None else donors
    key = stream_key(params.bootstrap.seed, "importance", number) ^ rows.start
    replacements = donors[permutation(key, positions, len(donors))]
    baseline = loss()
    increases = []
    for offset, mask in zip(layout.offset, layout.mask, strict=True):
        feature_bytes = np.s_[:, offset : offset + 1 + (mask > 255)]
        original = bins[feature_bytes].copy()
        bins[feature_bytes] = replacements[feature_bytes]
        increases.append(loss() - baseline)
        bins[feature_bytes] = original
    return ErrorIncreases(np.array([increases]), np.array([weights.sum()]))
