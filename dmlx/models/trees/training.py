"""What a task needs to grow a forest's trees, the rows and the parameters, and growing one tree from them.

Rows are bins and class codes, with weights and targets in fixed point. A tree's bootstrap counts and random streams
follow from the seed and the tree's number, so they are never sent to a task.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dmlx.data.dataset import Roles
from dmlx.data.plan import Block
from dmlx.data.roles import weights_of
from dmlx.jit import kernel
from dmlx.models.trees.binning import Binner
from dmlx.models.trees.fixed_point import TOTAL_BITS, RowScales
from dmlx.models.trees.freezing import FrozenTree, LeafScale, freeze, gains_by_feature
from dmlx.models.trees.grower import OUT_OF_SETS, GrowthRules, Workspace, allocate_workspace, draw_samples, grow
from dmlx.models.trees.histogram import SQUARE, TARGET, VALUE, WEIGHT, BinnedRows
from dmlx.models.trees.layout import BinLayout, join_aligned
from dmlx.models.trees.sparse_columns import SparseColumns
from dmlx.models.trees.tree import Tree, as_leaf_shares
from dmlx.sampling.bootstrap import Resample, bootstrap_counts, expected_draws, poisson_counts
from dmlx.sampling.streams import stream_key

_MIN_WEIGHT = 2**12


class TrainingRows(NamedTuple):
    """Consecutive rows of the training set, from row `start`."""

    start: int
    binned: BinnedRows
    truth: np.ndarray  # class codes or float64 targets
    sample_weight: np.ndarray  # float64, or empty for none
    draw_means: np.ndarray  # float32: each row's expected draws, or empty unless rows are drawn by weight

    def between(self, start: int, stop: int) -> "TrainingRows":
        part = slice(start - self.start, stop - self.start)
        binned = BinnedRows(*(array[part] for array in self.binned))
        return TrainingRows(start, binned, self.truth[part], self.sample_weight[part], self.draw_means[part])

    @property
    def stop(self) -> int:
        return self.start + len(self.truth)


def bytes_per_row(layout: BinLayout, roles: Roles, scales: RowScales) -> int:
    """Return the size of one row of `TrainingRows`."""
    target_and_stats = 42 if roles.classes is None else 6 + 8 * (roles.weight is not None)
    return layout.stride + target_and_stats + 8 * (roles.sample_weight is not None) + 4 * (scales.rate is not None)


def join_rows(parts: Iterable[TrainingRows]) -> TrainingRows:
    starts, binned, *columns = zip(*parts, strict=True)
    return TrainingRows(starts[0], join_binned(binned), *map(np.concatenate, columns))


def join_binned(parts: Iterable[BinnedRows]) -> BinnedRows:
    bins, classes, stats = zip(*parts, strict=True)
    return BinnedRows(join_aligned(bins), np.concatenate(classes), np.concatenate(stats))


def bin_block(block: Block, binner: Binner, roles: Roles, scales: RowScales) -> TrainingRows:
    """Return a block of the dataset as the kernels take it."""
    truth = roles.targets(block)
    weights = roles.weights(block)
    n_rows = block.rows.num_rows
    draw_means = np.empty(0, np.float32)
    sample_weights = weights_of(block, roles.sample_weight)
    if weights is not None and scales.rate is not None:
        if sample_weights is not None and scales.is_by_sample_weight:
            class_weights = weights / np.where(sample_weights > 0, sample_weights, 1.0)
            draw_means, weights = expected_draws(sample_weights, scales.rate)
            # A class that is hardly ever drawn has a huge weight, which must not overflow the sums when it is.
            weights = np.minimum(weights * class_weights, 2.0**TOTAL_BITS / scales.weight)
        else:
            draw_means, weights = expected_draws(weights, scales.rate)
    if roles.classes is None:
        classes = np.zeros(n_rows, np.uint16)
        stats = _regression_stats(truth, weights, scales)
    else:
        classes = np.maximum(truth, 0).astype(np.uint16)
        stats = np.empty((n_rows, 0), np.int64) if weights is None else _fixed_weights(weights, scales)[:, None]
    binned = BinnedRows(binner(block.rows), classes, stats)
    return TrainingRows(
        block.start, binned, truth, np.empty(0) if sample_weights is None else sample_weights, draw_means
    )


def _fixed_weights(weights: np.ndarray, scales: RowScales) -> np.ndarray:
    """Return weights in fixed point. A positive one never rounds to so little that its target would round to 0."""
    return np.maximum(np.rint(weights * scales.weight), _MIN_WEIGHT * (weights > 0)).astype(np.int64)


def _regression_stats(targets: np.ndarray, weights: np.ndarray | None, scales: RowScales) -> np.ndarray:
    """Return each row's WEIGHT, VALUE, SQUARE and TARGET."""
    fixed = _fixed_weights(np.ones(len(targets)) if weights is None else weights, scales)
    if scales.target_unit:
        unset = np.zeros_like(fixed)
        return np.column_stack([fixed, unset, unset, (targets + 0.0).view(np.int64)])  # adding zero turns -0.0 into 0.0
    stats = np.empty((len(targets), 4), np.int64)
    factors = (scales.weight, scales.mean_weight, scales.centre, scales.target, scales.square)
    _round_targets(targets.astype(np.float64, copy=False), fixed, *map(float, factors), stats)
    return stats


@kernel(writes=("stats",))
def _round_targets(
    targets: np.ndarray,
    fixed_weights: np.ndarray,
    weight_scale: float,
    mean_weight: float,
    centre: float,
    target_scale: float,
    square_scale: float,
    stats: np.ndarray,
) -> None:
    for row in range(len(stats)):
        weight = fixed_weights[row] / weight_scale * mean_weight
        rounded = np.rint((targets[row] - centre) * target_scale) if weight > 0 else 0.0
        square = rounded * rounded * square_scale
        stats[row, WEIGHT] = fixed_weights[row]
        stats[row, VALUE] = np.rint(weight * rounded)
        # Rounding before a whole-number weight is applied keeps it equal to repeated rows.
        stats[row, SQUARE] = np.rint(weight * (np.rint(square) if weight == np.floor(weight) else square))
        stats[row, TARGET] = rounded


class RowSampler(NamedTuple):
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


class TreeParams(NamedTuple):
    """Everything that a task needs to know to grow any of a forest's trees."""

    layout: BinLayout
    rules: GrowthRules
    scale: LeafScale
    n_classes: int  # 0 for regression
    bootstrap: RowSampler
    n_trees: int
    own_seeds: np.ndarray | None = None  # for bagged trees, each of which is a model with a seed of its own

    def root_key(self, tree: int) -> int:
        if self.own_seeds is not None:
            return stream_key(int(self.own_seeds[tree]), "tree", 0)
        return stream_key(self.bootstrap.seed, "tree", tree)

    def to_depth(self, max_depth: int) -> "TreeParams":
        return self._replace(rules=self.rules._replace(max_depth=max_depth))

    def workspace(self, n_rows: int, sparse: SparseColumns | None = None) -> Workspace:
        space = allocate_workspace(self.layout, n_rows, self.n_classes, self.rules)
        if sparse is None or not len(sparse.rows):
            return space
        positions = np.zeros(n_rows, np.uint32)
        return space._replace(histograms=space.histograms._replace(sparse=sparse, positions=positions))


class GrownTree(NamedTuple):
    """A finished tree, with the gain of each feature."""

    tree: Tree
    gains: np.ndarray  # (features,)

    @classmethod
    def of(cls, frozen: FrozenTree, layout: BinLayout) -> "GrownTree":
        tree = frozen.tree._replace(leaf_weights=as_leaf_shares(frozen.tree.leaf_weights))
        return cls(tree, gains_by_feature(tree.nodes, frozen.gains, layout))


def trees_of(batches: list[list[GrownTree]]) -> list[Tree]:
    return [grown.tree for batch in batches for grown in batch]


def grow_tree(rows: BinnedRows, counts: np.ndarray, key: int, params: TreeParams, space: Workspace) -> FrozenTree:
    """Return the tree, or subtree, whose root has `key` and takes each row `counts` times."""
    if not (n_samples := draw_samples(rows, counts, space.samples)):
        # The resample holds only rows of weight 0, so all that this tree knows is the table's average.
        return grow_tree(rows, np.ones_like(counts), key, params.to_depth(0), space)
    if params.rules.target_unit:
        rows = rows._replace(stats=rows.stats.copy())  # other trees share the original
        space = space._replace(stats=rows.stats)
    n_nodes = grow(rows, params.layout, n_samples, key, params.rules, space)
    if n_nodes == OUT_OF_SETS:
        return grow_tree(rows, counts, key, params, space._replace(sets=np.empty(16 * len(space.sets), np.uint32)))
    return freeze(rows, params.layout, n_nodes, params.scale, space)
