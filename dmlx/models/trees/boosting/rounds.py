"""Boosting's loop over rounds, with early stopping, and the shards that it runs on."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dmlx import engine
from dmlx.models.trees.boosting.bins import FeatureTable
from dmlx.models.trees.boosting.costs import binned_row_bytes, estimate_costs
from dmlx.models.trees.boosting.grower import BoostedTree, TreeGrower
from dmlx.models.trees.boosting.packing import require_finite
from dmlx.models.trees.boosting.params import BoostingParams
from dmlx.models.trees.boosting.passes import LOSSES, mean_losses
from dmlx.models.trees.boosting.shards import add_tree, shard_spec
from dmlx.models.trees.layout import BinLayout

_TARGET_BYTES = 20  # of a row's target, weight and fold


class _EarlyStopping(NamedTuple):
    """The rounds so far, and the best of them by the loss on held-out rows."""

    n_rounds: int = 0
    best_round: int = 0  # counted from 1
    best_loss: float = math.inf

    def after_round(self, loss: float, params: BoostingParams) -> "_EarlyStopping":
        n_rounds = self.n_rounds + 1
        if params.patience is None or n_rounds == 1 or loss < self.best_loss * (1 - params.tol):
            return _EarlyStopping(n_rounds, n_rounds, loss)
        return self._replace(n_rounds=n_rounds)

    def is_done(self, params: BoostingParams) -> bool:
        return self.n_rounds == params.n_rounds or self.n_rounds - self.best_round == params.patience


class BoostingRound(NamedTuple):
    """The result of one round. A fit can continue from a list of these."""

    trees: list[BoostedTree]  # one for each output, or one for them all
    training_loss: float
    validation_loss: float  # NaN without validation rows
    stopping: _EarlyStopping


def boost(
    shards: engine.Shards, finished: list[BoostingRound], layout: BinLayout, params: BoostingParams, trial: int
) -> Iterator[BoostingRound]:
    """Yield the rounds after the `finished` ones. `trial` is the number of a trial fit, or 0 for the final fit."""
    trees = [fitted for earlier in finished for fitted in earlier.trees]
    for fitted in trees:
        shards.update(add_tree, fitted.tree, fitted.features)
    stopping = finished[-1].stopping if finished else _EarlyStopping()
    grower = TreeGrower(shards, layout, params)
    root = None

    while not stopping.is_done(params):
        for _ in range(params.trees_per_round):
            previous = _most_alike(trees, params)
            trees.append(grower.fit_tree(len(trees), root or grower.count_root(previous), previous))
            shards.update(add_tree, trees[-1].tree, trees[-1].features)
            root = None

        # The first pass of the next round also measures the losses of this one.
        if stopping.n_rounds + 1 < params.n_rounds:
            root = grower.count_root(_most_alike(trees, params))
        training_loss, validation_loss, stopping_loss = mean_losses(root.losses if root else shards.aggregate(LOSSES))
        require_finite(training_loss)
        stopping = stopping.after_round(stopping_loss, params)

        if not trial:
            engine.report_point("training loss", stopping.n_rounds, training_loss)
        if not math.isnan(validation_loss):
            curve = f"validation loss of trial {trial}" if trial else "validation loss"
            engine.report_point(curve, stopping.n_rounds, validation_loss)
        yield BoostingRound(trees[-params.trees_per_round :], training_loss, validation_loss, stopping)


def _most_alike(trees: list[BoostedTree], params: BoostingParams) -> BoostedTree | None:
    """Return the last tree of the next tree's output or, in the first round, the tree before."""
    if len(trees) >= params.trees_per_round:
        return trees[-params.trees_per_round]
    return trees[-1] if trees else None


class BinnedTables(NamedTuple):
    """The rows of one fit, as blocks of bins and targets."""

    tables: list[engine.Blocks]  # the training rows, and then any held-out rows
    n_rows: int  # of them all
    sparse_per_row: float  # how many values of sparse features an average row has
    layout: BinLayout

    def cached(self, features: FeatureTable) -> "BinnedTables":
        """Return the same training rows, kept on the workers for several fits."""
        (blocks,) = self.tables
        n_bytes = self.n_rows * (binned_row_bytes(features, self.sparse_per_row) + _TARGET_BYTES)
        return self._replace(tables=[engine.cache(blocks, "boost-bins", n_bytes)])


def run_rounds(rows: BinnedTables, params: BoostingParams, trial: int = 0) -> list[BoostingRound]:
    """Join `rows` into shards, and boost until the last round or until early stopping ends the fit."""
    costs = estimate_costs(rows.n_rows, rows.sparse_per_row, params)
    params = params._replace(is_small=costs.over_rows + costs.searching < engine.tuning.max_small_level_seconds)
    shards = engine.cache_shards(rows.tables, "boost-shard", shard_spec(rows.n_rows, costs, params))
    name = "boost-trial" if trial else "boost-rounds"
    return engine.iterate(name, boost, shards, rows.layout, params, trial, total=params.n_rounds)
