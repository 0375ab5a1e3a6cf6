"""AdaBoost's rounds: SAMME (Zhu, Zou, Rosset and Hastie 2009) and R2 (Drucker 1997) are one recurrence.

A member gives each row a loss L in [0, 1]: 1 if its class is wrong, or its error as a share of the largest. With e the
weighted mean loss and K the number of classes (2 for regression), the member's vote is
α = rate · (log((1 − e) / e) + log(K − 1)), and each weight is multiplied by exp(−α(1 − L)). Weights are then scaled
back to their first total, so that a member's penalty means what it does outside the ensemble.

Each block's weights stay on the workers. Beyond the member's own fit, a round predicts every row once, by that member
alone, and takes two round trips. Rounds run in stints, and a stint makes its first weights from the table and the
earlier members. So a lost worker goes back no further than its stint's start. Stints double in length, which keeps
that a small part of the work, up to a limit, which bounds the scheduler's memory.
"""

import math
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.dataset import Dataset, Roles
from dmlx.data.plan import Block
from dmlx.data.table import Table
from dmlx.engine.caching import reserve
from dmlx.models.ensemble.draws import deal, weighted_counts
from dmlx.models.ensemble.members import Recipe, votes_of
from dmlx.models.jobs import is_small, run_jobs
from dmlx.sampling.streams import stream_key

Ending = Literal["n_estimators", "perfect member", "useless member", "vanished weights"]

_FIRST_STINT, _SHORTEST_STINT, _LONGEST_STINT = 64, 16, 256
_RESULTS_A_STINT = 4096  # rounds times runs, whose lineage the scheduler keeps
_KEPT_BYTES = 24  # a row's weight, its error and its next weight
_MOST_ROWS_IN_A_TASK = 500_000  # up to which a tree's round trips would cost more than sharing its passes saves
_ROUNDING = 1e-12  # reweighting leaves the last member at chance, and it must not pass for better by a rounding error


class Settings(NamedTuple):
    recipe: Recipe
    learning_rate: float
    loss: str
    n_draws: int | None  # None to fit on the weights
    total_weight: float


class Round(NamedTuple):
    member: Any
    error: float
    vote: float
    largest: float  # the row error that counts as a loss of 1
    scale: float  # what brought the weights before this round to their first total


def boost(data: Dataset, settings: Settings, n_rounds: int) -> tuple[list[Round], Ending]:
    """At least one round, and why there are no more."""
    recipe, n_rows = settings.recipe, len(data.table)
    is_quick_tree = recipe.is_one_tree and n_rows <= _MOST_ROWS_IN_A_TASK and recipe.fits_at_once(n_rows) > 0
    in_tasks, record = is_small(data.table) or is_quick_tree, _Record()
    rounds, table = list(record.earlier), recipe.training_table(data).cached()
    longest = min(_LONGEST_STINT, max(_SHORTEST_STINT, _RESULTS_A_STINT // len(table.blocks().partitions)))
    while len(rounds) < n_rounds:
        stop = min(n_rounds, len(rounds) + min(longest, max(_FIRST_STINT, len(rounds))))
        stint = partial(_run_stint, settings, rounds, None if in_tasks else record)
        [(added, ending)] = run_jobs("adaboost-rounds", table, stint, [stop], in_tasks=in_tasks)
        rounds = [*rounds, *added]
        if ending:
            return rounds, ending
        record(rounds)
    return rounds, "n_estimators"


class _Record:
    """Takes the rounds so far, for the journal and for those who listen."""

    def __init__(self) -> None:
        self._journal = engine.journal("adaboost-rounds")
        self.earlier: list[Round] = [done for entry in self._journal.entries for done in entry]
        self._n_written, self._n_reported = len(self.earlier), 0

    def __call__(self, rounds: list[Round]) -> None:
        if len(rounds) > self._n_written and self._journal.is_due:
            self._journal.append(rounds[self._n_written :])
            self._n_written = len(rounds)
        for number, done in enumerate(rounds[self._n_reported :], self._n_reported + 1):
            engine.report_point("member's error", number, done.error)
        self._n_reported = len(rounds)


def _run_stint(
    settings: Settings, earlier: list[Round], record: _Record | None, table: Table, stop: int
) -> tuple[list[Round], Ending | None]:
    """The rounds that follow `earlier`, up to number `stop`. The pieces of `table` must be its blocks."""
    roles, blocks, rounds = settings.recipe.roles, table.blocks(), list(earlier)
    n_classes = 2 if roles.classes is None else len(roles.classes)
    keep, members = reserve(_KEPT_BYTES * len(table)), engine.broadcast("model", earlier)
    weights = _Kept("adaboost-weights", blocks.map(_replay, members, roles, settings.loss).map(keep))
    for number in range(len(earlier), stop):
        total, block_totals = engine.compute_one(weights.blocks.map(_totals).reduce("adaboost-total", engine.add))
        weights.release_inputs()
        if not total or math.isinf(scale := settings.total_weight / total):
            return rounds[len(earlier) :], "vanished weights"
        member = _fit_member(settings, table, number, weights, scale, block_totals)
        errors = _Kept("adaboost-errors", blocks.map(_row_errors, engine.broadcast("model", member), roles).map(keep))
        pairs = weights.blocks.zip(errors.blocks)
        largest, loss = _measure(pairs, roles, settings.loss)
        if (error := loss / total) == 0:
            outvoting = 1 + sum(entry.vote for entry in rounds)  # stands in for an infinite vote
            return [*rounds[len(earlier) :], Round(member, error, outvoting, largest, scale)], "perfect member"
        if error >= 1 - 1 / n_classes - _ROUNDING:
            return rounds[len(earlier) :] if rounds else [Round(member, error, 1.0, largest, scale)], "useless member"
        vote = settings.learning_rate * (math.log1p(-error) - math.log(error) + math.log(n_classes - 1))
        rounds.append(Round(member, error, vote, largest, scale))
        if record:
            record(rounds)
        if number + 1 < stop:
            updated = pairs.map(_reweigh, rounds[-1]._replace(member=None), settings.loss)
            weights = _Kept("adaboost-weights", updated.map(keep), inputs=(weights, errors))
    return rounds[len(earlier) :], None


class _Kept:
    """An array for each block, kept on the workers."""

    def __init__(self, name: str, arrays: engine.Blocks, inputs: tuple["_Kept", ...] = ()) -> None:
        self.blocks, self._inputs = arrays.persist(name), inputs

    def release_inputs(self) -> None:
        """Once these arrays exist, free those that they were made from. The graph would keep them alive."""
        for kept in self._inputs:
            kept.blocks.release()
        self._inputs = ()

    def by_block(self, n_blocks: int) -> list[tuple[engine.Task, int]]:
        """For each block, the node of its run and its place in that."""
        ends = [*(run.first for run in self.blocks.partitions[1:]), n_blocks]
        runs = zip(self.blocks.partitions, ends, strict=True)
        return [(run.args[0], at) for run, end in runs for at in range(end - run.first)]


def _fit_member(
    settings: Settings, table: Table, number: int, weights: _Kept, scale: float, totals: list[float]
) -> Any:
    recipe, name = settings.recipe, table.unused_name("boosted")
    fields, places = [(name, pa.float64())], weights.by_block(len(totals))
    if settings.n_draws is None:
        weighted = table.derive(fields, _scaled, [], scale, per_source_batch=places)
    else:
        dealt = deal(stream_key(recipe.seed, "deal", number), settings.n_draws, np.array(totals))
        keys = [stream_key(recipe.seed, f"draws of block {block}", number) for block in range(len(totals))]
        weighted = table.derive(
            fields, _drawn, [], per_source_batch=list(zip(places, keys, dealt.tolist(), strict=True))
        )
    with engine.without_checkpoints():  # a journal's place would be a digest of every earlier round's weights
        return recipe._replace(roles=recipe.roles._replace(weight=name)).fit(weighted, number)


def _scaled(_: pa.Table, place: tuple[list[np.ndarray], int], scale: float) -> list[np.ndarray]:
    run, at = place
    return [run[at] * scale]


def _drawn(_: pa.Table, share: tuple[tuple[list[np.ndarray], int], int, int]) -> list[np.ndarray]:
    (run, at), key, n_draws = share
    return [weighted_counts(key, n_draws, run[at])]


def _measure(pairs: engine.Blocks, roles: Roles, loss: str) -> tuple[float, float]:
    """The error that counts as a loss of 1, and the weighted sum of the losses."""
    if roles.classes is not None:
        return 1.0, engine.compute_one(pairs.map(_summed_loss, 1.0, loss).reduce("adaboost-loss", engine.add))
    largest = pairs.map(_largest_error).reduce("adaboost-largest", max)
    found = engine.compute([largest, pairs.map(_summed_loss, largest, loss).reduce("adaboost-loss", engine.add)])
    return found[0], found[1]


def _totals(weights: np.ndarray) -> tuple[float, list[float]]:
    total = float(weights.sum())
    return total, [total]


def _row_errors(block: Block, member: Any, roles: Roles) -> np.ndarray:
    if roles.classes is None:
        return np.abs(member._predict(block.rows) - roles.targets(block))
    return votes_of(member, block.rows, roles.classes) != roles.targets(block)


def _largest_error(pair: tuple[np.ndarray, np.ndarray]) -> float:
    weights, errors = pair
    return float(errors.max(initial=0, where=weights > 0))


def _losses(errors: np.ndarray, largest: float, loss: str) -> np.ndarray:
    shares = np.minimum(errors, largest) / (largest or 1.0)  # only a row of weight 0 can exceed the largest
    if loss == "exponential":
        return -np.expm1(-shares)
    return shares * shares if loss == "square" else shares


def _summed_loss(pair: tuple[np.ndarray, np.ndarray], largest: float, loss: str) -> float:
    weights, errors = pair
    return float((weights * _losses(errors, largest, loss)).sum())


def _reweigh(pair: tuple[np.ndarray, np.ndarray], done: Round, loss: str) -> np.ndarray:
    weights, errors = pair
    return weights * done.scale * np.exp(done.vote * (_losses(errors, done.largest, loss) - 1))


def _replay(block: Block, rounds: list[Round], roles: Roles, loss: str) -> np.ndarray:
    own = roles.weights(block)
    weights = np.ones(block.rows.num_rows) if own is None else own
    for done in rounds:
        weights = _reweigh((weights, _row_errors(block, done.member, roles)), done, loss)
    return weights
