"""What defines the trees of a fit under either plan, and growing one of them from rows in memory.

A tree's bootstrap counts and random streams follow from the seed and its number, so no task needs to be sent them.
"""

from typing import NamedTuple

import numpy as np

from dmlx.models.trees.freezing import Frozen, TargetScale, freeze, gains_by_feature
from dmlx.models.trees.grower import OUT_OF_SETS, GrowthRules, Workspace, allocate_workspace, draw_samples, grow
from dmlx.models.trees.histogram import BinnedRows
from dmlx.models.trees.layout import Layout
from dmlx.models.trees.training import TrainingRows
from dmlx.models.trees.tree import Tree
from dmlx.sampling.bootstrap import Resample, bootstrap_counts
from dmlx.sampling.streams import stream_key
from dmlx.sampling.weighted import poisson_counts


class Bootstrap(NamedTuple):
    """Each tree's resample of the table. With `n_draws` None, every tree takes every row once."""

    seed: int
    n_rows: int
    n_draws: int | None  # with a `rate`, only a guide to how many distinct rows are drawn
    rate: float | None = None  # the expected draws for each unit of weight, or None to draw rows evenly
    attempts: bytes = b""  # for each tree, how many empty resamples it passes over
    is_by_sample_weight: bool = False  # whether `rate` is for the sample weights alone, without the class weights

    def counts(self, tree: int, start: int, stop: int, means: np.ndarray | None = None) -> np.ndarray:
        """Return how often the rows [start, stop) are drawn. With a `rate`, `means` are their `expected_draws`."""
        if self.n_draws is None:
            return np.ones(stop - start, np.uint8)
        if self.rate is None:
            resample = Resample(stream_key(self.seed, "bootstrap", tree), self.n_rows, self.n_draws)
            return bootstrap_counts(resample, start, stop)
        assert means is not None
        attempt = self.attempts[tree] if self.attempts else 0
        return poisson_counts(stream_key(self.seed, f"weighted bootstrap {attempt}", tree), start, means)

    def counts_of(self, tree: int, rows: TrainingRows) -> np.ndarray:
        return self.counts(tree, rows.start, rows.stop, rows.draw_means)


class Recipe(NamedTuple):
    """All that a task needs to know to grow any of the trees."""

    layout: Layout
    rules: GrowthRules
    scale: TargetScale
    n_classes: int  # 0 for regression
    bootstrap: Bootstrap
    n_trees: int

    def root_key(self, tree: int) -> int:
        return stream_key(self.bootstrap.seed, "tree", tree)

    def to_depth(self, max_depth: int) -> "Recipe":
        return self._replace(rules=self.rules._replace(max_depth=max_depth))

    def workspace(self, n_rows: int) -> Workspace:
        return allocate_workspace(self.layout, n_rows, self.n_classes, self.rules)


class Grown(NamedTuple):
    tree: Tree
    gains: np.ndarray  # (features,)

    @classmethod
    def of(cls, frozen: Frozen, layout: Layout) -> "Grown":
        return cls(frozen.tree, gains_by_feature(frozen.tree.nodes, frozen.gains, layout))


def trees_of(batches: list[list[Grown]]) -> list[Tree]:
    return [grown.tree for batch in batches for grown in batch]


def grow_tree(rows: BinnedRows, counts: np.ndarray, key: int, recipe: Recipe, space: Workspace) -> Frozen:
    """The tree, or subtree, whose root has `key` and takes each row `counts` times."""
    if not (n_samples := draw_samples(rows, counts, space.samples)):
        # The resample holds only rows of weight 0, so all that this tree knows is the table's average.
        return grow_tree(rows, np.ones_like(counts), key, recipe.to_depth(0), space)
    if recipe.rules.target_unit:
        rows = rows._replace(stats=rows.stats.copy())  # other trees share the original
        space = space._replace(stats=rows.stats)
    n_nodes = grow(rows, recipe.layout, n_samples, key, recipe.rules, space)
    if n_nodes == OUT_OF_SETS:
        return grow_tree(rows, counts, key, recipe, space._replace(sets=np.empty(16 * len(space.sets), np.uint32)))
    return freeze(rows, recipe.layout, n_nodes, recipe.scale, space)
