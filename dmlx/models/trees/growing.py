"""The plan in which tasks grow whole trees.

One pass bins the table, and each worker receives the result once: a byte a feature, or two. A task then grows a few
trees without talking to anyone. A tree's bootstrap counts and random streams follow from the seed and its number.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import dask
import numpy as np
from dask.utils import format_bytes, parse_bytes

from dmlx import engine
from dmlx.engine.memory import available_memory
from dmlx.errors import DmlxError
from dmlx.models.trees.freezing import TargetScale, freeze
from dmlx.models.trees.grower import OUT_OF_SETS, GrowthRules, Workspace, allocate_workspace, draw_samples, grow
from dmlx.models.trees.histogram import BinnedRows
from dmlx.models.trees.layout import Layout
from dmlx.models.trees.predictor import find_leaves, first_entries
from dmlx.models.trees.training import TrainingRows, WholeTable
from dmlx.models.trees.tree import Tree
from dmlx.sampling.bootstrap import Resample, bootstrap_counts
from dmlx.sampling.streams import permutation, stream_key

_VISITS_A_TASK = 3e6  # rows × features tried: about a tenth of a second
_TASKS_A_CORE = 3  # at least, so that the cores finish together


class Bootstrap(NamedTuple):
    """Each tree's resample of the table. With `n_draws` None, every tree takes every row once."""

    seed: int
    n_rows: int
    n_draws: int | None

    def counts(self, tree: int, start: int, stop: int) -> np.ndarray:
        if self.n_draws is None:
            return np.ones(stop - start, np.uint8)
        return bootstrap_counts(
            Resample(stream_key(self.seed, "bootstrap", tree), self.n_rows, self.n_draws), start, stop
        )


class Recipe(NamedTuple):
    """All that a task needs to know to grow any of the trees."""

    layout: Layout
    rules: GrowthRules
    scale: TargetScale
    n_classes: int  # 0 for regression
    bootstrap: Bootstrap
    n_trees: int
    permutes: bool  # whether to measure out-of-bag permutation importance


class Grown(NamedTuple):
    tree: Tree
    gains: np.ndarray  # (features,)
    permutation_losses: np.ndarray | None  # (features,), None if not asked for or no row is out of bag


def grow_trees(whole: engine.Node, recipe: Recipe) -> list[engine.Node]:
    """Nodes that give lists of `Grown`, in the trees' order."""
    visits = recipe.n_trees * (recipe.bootstrap.n_draws or recipe.bootstrap.n_rows) * recipe.rules.n_tried
    fewest = _TASKS_A_CORE * engine.cores() if visits > _VISITS_A_TASK / 10 else 1
    n_tasks = min(recipe.n_trees, max(fewest, math.ceil(visits / _VISITS_A_TASK)))
    make, room = engine.stage("tree-grow", broadcast=True), _room_for_model()
    ends = pairwise(recipe.n_trees * task // n_tasks for task in range(n_tasks + 1))
    return [make(_grow_batch, whole, recipe, range(*pair), room) for pair in ends]


def _room_for_model() -> int:
    """Half of the client's free memory, since a model is copied when it arrives or is sent out."""
    setting = dask.config.get("dmlx.max-model-size", None)
    return available_memory() // 2 if setting is None else parse_bytes(setting)


def _grow_batch(whole: WholeTable, recipe: Recipe, numbers: Sequence[int], room: int) -> list[Grown]:
    rows, grown = whole.rows, []
    space = allocate_workspace(recipe.layout, recipe.bootstrap.n_rows, recipe.n_classes, recipe.rules)
    for number in numbers:
        counts = recipe.bootstrap.counts(number, 0, recipe.bootstrap.n_rows)
        tree, gains = grow_tree(rows.binned, counts, stream_key(recipe.bootstrap.seed, "tree", number), recipe, space)
        if (size := tree.nbytes * recipe.n_trees) > room:
            raise DmlxError(
                f"The {recipe.n_trees:,} trees would take about {format_bytes(size)}, and the client has room for "
                f"{format_bytes(room)}. Raise min_samples_leaf, or lower n_estimators, max_depth, max_leaf_nodes or "
                "max_samples."
            )
        losses = _permutation_losses(tree, number, rows, counts, recipe) if recipe.permutes else None
        grown.append(Grown(tree, gains, losses))
    return grown


def grow_tree(
    rows: BinnedRows, counts: np.ndarray, key: int, recipe: Recipe, space: Workspace
) -> tuple[Tree, np.ndarray]:
    """One frozen tree, and each feature's summed gain."""
    if not (n_samples := draw_samples(rows, counts, space.samples)):
        # The resample holds only rows of weight 0, so all that this tree knows is the table's average.
        return grow_tree(
            rows, np.ones_like(counts), key, recipe._replace(rules=recipe.rules._replace(max_depth=0)), space
        )
    n_nodes = grow(rows, recipe.layout, n_samples, key, recipe.rules, space)
    if n_nodes == OUT_OF_SETS:
        return grow_tree(rows, counts, key, recipe, space._replace(sets=np.empty(16 * len(space.sets), np.uint32)))
    return freeze(rows, recipe.layout, n_nodes, recipe.scale, space)


def _permutation_losses(
    tree: Tree, number: int, rows: TrainingRows, counts: np.ndarray, recipe: Recipe
) -> np.ndarray | None:
    """How much the tree's out-of-bag error rises when each feature is shuffled among all its out-of-bag rows."""
    held_out, layout = np.flatnonzero(counts == 0), recipe.layout
    bins, truth, positions = rows.binned.bins[held_out], rows.truth[held_out], np.arange(len(held_out))
    weights = rows.sample_weight[held_out] if len(rows.sample_weight) else np.ones(len(held_out))
    if not weights.any():
        return None

    def error() -> float:
        entries = first_entries(find_leaves(tree, layout, bins, positions))
        losses = tree.outputs[entries] != truth if recipe.n_classes else (tree.values[entries] - truth) ** 2
        return float(np.average(losses, weights=weights))

    donors = permutation(stream_key(recipe.bootstrap.seed, "importance", number), positions, len(positions))
    baseline, rises = error(), np.zeros(len(layout.offset))
    for feature, (offset, mask) in enumerate(zip(layout.offset, layout.mask, strict=True)):
        column = bins[:, offset : offset + 1 + (mask > 255)]
        original = column.copy()
        column[:] = original[donors]
        rises[feature] = error() - baseline
        column[:] = original
    return rises
