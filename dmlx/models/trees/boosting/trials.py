"""Choosing the number of rounds by trial fits, so that the final fit can use all the rows.

A trial holds out one fold and stops early, at a higher learning rate than the final fit's, which makes it about a third
as long. The mean of the trials' best rounds is then carried over to the final rate, since what matters is
the *total rate*, the product of the rate and the rounds. Folds keep groups whole. Inside folds in time, there is one
trial, which holds out the latest rows.

The rows are binned once and cached, and each fit builds its shards from that cache.
"""

import math
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Dataset, Inputs
from dmlx.models.features.inner_folds import with_inner_folds
from dmlx.models.trees.boosting.bins import BlockBins
from dmlx.models.trees.boosting.defaults import TableDefaults, patience_for
from dmlx.models.trees.boosting.params import BoostingParams
from dmlx.models.trees.boosting.rounds import BinnedTables, run_rounds
from dmlx.optimize.losses import BlockTargets
from dmlx.sampling.time_folds import with_latest_period
from dmlx.sampling.timeline import timeline_of

_MIN_ROWS = 40  # a smaller table has too few rows to validate on
_ROUNDS_WITHOUT_TRIALS = 100
_MAX_FOLDS = 1000
_EARLIER, _GAP, _LATEST = range(3)  # the folds in time
_WANTED_SHARE = 0.5  # of the most rounds. A default rate is lowered until the final fit has this many
_MAX_LOWERING = 3
_STRETCH = 1.15  # more rows and a lower rate both move the best point later

BinnedBlock = tuple[BlockBins, BlockTargets]


class TrialFolds(NamedTuple):
    """The folds that the rows of the binned blocks are in."""

    n_folds: int
    in_time: bool

    def to_hold_out(self, binned: engine.Blocks, n_trials: int) -> list[int]:
        """Return up to `n_trials` folds, those nearest to an even share of the rows. This takes a pass."""
        sizes = binned.aggregate(engine.Reduction("boost-folds", _count_rows), self.n_folds)
        if sizes.sum() < _MIN_ROWS:
            return []
        if self.in_time:
            return [_LATEST] if sizes[_EARLIER] and sizes[_LATEST] else []
        usable = np.flatnonzero((sizes > 0) & (sizes < sizes.sum()))
        unevenness = np.abs(np.log(sizes[usable] / sizes.mean()))
        return usable[np.argsort(unevenness, kind="stable")[:n_trials]].tolist()

    def sides(self, binned: engine.Blocks, fold: int, max_weight: float) -> list[engine.Blocks]:
        """Return the training blocks and the held-out blocks of the trial that holds out `fold`."""
        is_held_out = np.arange(self.n_folds) == fold
        is_training = np.arange(self.n_folds) == _EARLIER if self.in_time else ~is_held_out
        return [
            binned.map(_rows_of_folds, is_training, False, math.inf),
            binned.map(_rows_of_folds, is_held_out, True, max_weight),
        ]


def with_trial_folds(data: Dataset, share: float, seed: int | None) -> tuple[Dataset, TrialFolds]:
    """Return `data` with the role of folds, each of which has about this `share` of the rows."""
    roles = data.roles
    if roles.in_time and timeline_of(data.table, roles.time).n_times > 1:
        table, column = with_latest_period(data.table, share, roles.time, roles.gap)
        folds = TrialFolds(_LATEST + 1, in_time=True)
    else:
        n_folds = max(2, round(min(_MAX_FOLDS, 1 / share)))
        table, inner = with_inner_folds(Inputs(data.table, groups=roles.groups), n_folds, seed)
        column = inner.column
        folds = TrialFolds(n_folds, in_time=False)
    return replace(data, table=table, roles=roles._replace(fold=column)), folds


def _count_rows(block: BinnedBlock, n_folds: int) -> np.ndarray:
    """Return how many rows with weight each fold has."""
    _, targets = block
    assert targets.folds is not None
    return np.bincount(targets.folds if targets.weights is None else targets.folds[targets.weights > 0], None, n_folds)


def _rows_of_folds(block: BinnedBlock, is_wanted: np.ndarray, is_held_out: bool, max_weight: float) -> BinnedBlock:
    bins, targets = block
    is_kept = is_wanted[targets.folds]
    rows = np.flatnonzero(is_kept)
    weights = None if targets.weights is None else np.minimum(targets.weights[rows], max_weight)
    kept = BlockTargets(targets.first_row, targets.target[rows], weights, is_held_out)
    if targets.offsets is not None:
        kept = kept._replace(offsets=targets.offsets[rows])
    if targets.query_starts is not None and targets.ideal_dcg is not None:
        is_query_kept = is_kept[targets.query_starts[:-1]]
        starts = np.append(0, np.cumsum(np.diff(targets.query_starts)[is_query_kept]))
        kept = kept._replace(query_starts=starts, ideal_dcg=targets.ideal_dcg[is_query_kept])
    sparse = None if bins.sparse is None else bins.sparse[rows]
    return BlockBins(bins.one_byte.take(rows, axis=1), bins.two_bytes.take(rows, axis=1), sparse), kept


def choose_rounds(
    rows: BinnedTables, folds: TrialFolds, params: BoostingParams, defaults: TableDefaults, may_lower_rate: bool
) -> tuple[BoostingParams, np.ndarray]:
    """Return `params` with the final fit's rounds and rate, and the trials' mean loss at each corresponding round.

    A fit that needs few rounds can afford a lower rate, which averages over more trees.
    """
    (binned,) = rows.tables
    trial_rate = max(params.learning_rate, defaults.trial_rate)
    step = _STRETCH * trial_rate  # the final fit's total rate for each round of a trial
    max_rounds = math.ceil(params.n_rounds * params.learning_rate / step)
    patience = patience_for(trial_rate, max_rounds)
    trial_params = params._replace(learning_rate=trial_rate, n_rounds=max_rounds, patience=patience)

    best_rounds = []
    curves = []
    for trial, fold in enumerate(folds.to_hold_out(binned, defaults.n_trials), 1):
        rounds = run_rounds(rows._replace(tables=folds.sides(binned, fold, defaults.max_weight)), trial_params, trial)
        if not math.isfinite(rounds[0].validation_loss):  # a ranker's fold may have no relevant row
            continue
        best_rounds.append(rounds[-1].stopping.best_round)
        curves.append([result.validation_loss for result in rounds])
        if best_rounds == [max_rounds]:
            break  # the limit decides, and not the noise that further trials would reduce
    if not curves:
        return params._replace(n_rounds=min(params.n_rounds, _ROUNDS_WITHOUT_TRIALS)), np.array([])

    total_rate = max(step * fmean(best_rounds), defaults.min_total_rate)
    rate = params.learning_rate
    if may_lower_rate:
        rate = float(f"{np.clip(total_rate / (_WANTED_SHARE * params.n_rounds), rate / _MAX_LOWERING, rate):.2g}")
    n_rounds = min(params.n_rounds, round(total_rate / rate))

    losses = _mean_curve(curves)
    final_rounds = step / rate * (np.arange(len(losses)) + 1)
    n_shown = min(params.n_rounds, max(n_rounds, round(final_rounds[-1])))
    history = np.interp(np.arange(n_shown) + 1, final_rounds, losses)
    return params._replace(n_rounds=n_rounds, learning_rate=rate), history


def _mean_curve(curves: list[list[float]]) -> np.ndarray:
    """Return the trials' mean loss after each round. A trial that has stopped keeps its last loss."""
    n_rounds = max(map(len, curves))
    return np.mean([curve + curve[-1:] * (n_rounds - len(curve)) for curve in curves], axis=0)
