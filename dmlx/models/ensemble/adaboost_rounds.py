"""AdaBoost's rounds: SAMME (Zhu, Zou, Rosset and Hastie 2009) and R2 (Drucker 1997) are one recurrence.

A member gives each row a loss L in [0, 1]: 1 if its class is wrong, or its error as a share of the largest. With e the
weighted mean loss and K the number of classes (2 for regression), the member's vote is
α = rate · (log((1 − e) / e) + log(K − 1)), and each weight is multiplied by exp(−α(1 − L)). Weights are then scaled
back to their first total, so that a member's penalty means what it does outside the ensemble.

Each block's weights stay on the workers. Beyond the member's own fit, a round predicts every row once, by that member
alone, and takes two round trips. Each round's weights are computed from the last round's, so the tasks form a chain.
Now and then the engine cuts it by starting the loop anew, which computes the weights from the table and the members.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.stats import binom

from dmlx import engine
from dmlx.data.dataset import Dataset, Roles
from dmlx.data.plan import Block
from dmlx.data.table import Table
from dmlx.jit import kernel, unsigned
from dmlx.models.ensemble.base import MemberSpec, votes_of
from dmlx.models.jobs import job_input
from dmlx.sampling.streams import stream_key, uniforms, unit, word_at

StopReason = Literal["n_estimators", "perfect member", "useless member", "vanished weights"]
_WeightsAndErrors = tuple[np.ndarray, np.ndarray]  # of a block's rows

_TOLERANCE = 1e-12  # reweighting leaves the last member at chance, and it must not pass for better by a rounding error


class AdaBoostParams(NamedTuple):
    """What stays the same in every round."""

    spec: MemberSpec
    n_rounds: int
    learning_rate: float
    loss: str
    n_draws: int | None  # of each member's resample, or None to fit the members on the weights
    total_weight: float


class AdaBoostRound(NamedTuple):
    """The result of one round."""

    member: Any = None  # None if the round only found that the fit must stop
    error: float = 0.0  # e
    vote: float = 0.0  # α
    max_row_error: float = 1.0  # the row error that counts as a loss of 1
    scale: float = 1.0  # the factor that brought the weights before this round to their first total
    stop_reason: StopReason | None = None


def fit_rounds(data: Dataset, params: AdaBoostParams) -> tuple[list[AdaBoostRound], StopReason]:
    """Return the rounds that gave a member, of which there is at least one, and the reason why there are no more."""
    table = params.spec.training_table(data)
    rounds = engine.iterate_fits(
        "adaboost-rounds",
        _boost,
        job_input(table, cache=True),
        params.spec.job_size(data, len(table)),
        params,
        total=params.n_rounds,
        chained_tasks=len(table.blocks().partitions),
    )
    return [result for result in rounds if result.member is not None], rounds[-1].stop_reason or "n_estimators"


def _boost(table: Table, finished: list[AdaBoostRound], params: AdaBoostParams) -> Iterator[AdaBoostRound]:
    """Yield the rounds that follow the `finished` ones. The source batches of `table` must be its blocks."""
    if finished and finished[-1].stop_reason:
        return
    rounds = list(finished)
    roles = params.spec.roles
    blocks = table.blocks()
    next_weights = blocks.map(_weights_after, engine.broadcast("model", finished), roles, params.loss)
    previous_arrays: list[engine.Blocks] = []
    for number in range(len(finished), params.n_rounds):
        weights = next_weights.persist("adaboost-weights")
        total, block_totals = weights.aggregate(engine.Reduction("adaboost-total", _sum_weights))
        for arrays in previous_arrays:  # which the graph would keep alive
            arrays.release()
        scale = params.total_weight / total if total else math.inf
        if math.isinf(scale):
            yield AdaBoostRound(stop_reason="vanished weights")
            return

        member = _fit_member(params, table, number, weights, scale, block_totals)
        errors = blocks.map(_row_errors, engine.broadcast("model", member), roles)
        errors = errors.persist("adaboost-errors")
        max_row_error, loss = _measure_loss(weights.zip(errors), roles, params.loss)
        result = _with_vote(AdaBoostRound(member, loss / total, 0.0, max_row_error, scale), rounds, params)
        if result.member is not None:
            engine.report_point("member's error", number + 1, result.error)
        yield result
        if result.stop_reason:
            return

        rounds.append(result)
        next_weights = weights.zip(errors).map(_update_weights, result._replace(member=None), params.loss)
        previous_arrays = [weights, errors]


def _with_vote(result: AdaBoostRound, earlier: list[AdaBoostRound], params: AdaBoostParams) -> AdaBoostRound:
    """Return `result` with the vote that its error earns, and with a reason to stop if there is one."""
    classes = params.spec.roles.classes
    n_classes = 2 if classes is None else len(classes)
    if result.error == 0:
        # The vote would be infinite. One that outweighs all the others gives the same predictions.
        return result._replace(vote=1 + sum(other.vote for other in earlier), stop_reason="perfect member")
    if result.error >= 1 - 1 / n_classes - _TOLERANCE:
        # Such a member is kept only if the ensemble would otherwise be empty.
        return result._replace(member=None if earlier else result.member, vote=1.0, stop_reason="useless member")
    log_odds = math.log1p(-result.error) - math.log(result.error)
    return result._replace(vote=params.learning_rate * (log_odds + math.log(n_classes - 1)))


def _fit_member(
    params: AdaBoostParams, table: Table, number: int, weights: engine.Blocks, scale: float, block_totals: list[float]
) -> Any:
    """Return member `number`, fitted with a weight column that holds either the weights or a resample's counts."""
    seed = params.spec.seed
    name = table.unused_name("boosted")
    fields = [(name, pa.float64())]
    locations = _block_locations(weights, len(block_totals))
    if params.n_draws is None:
        weighted = table.derive(fields, _scaled_weights, [], scale, per_source_batch=locations)
    else:
        n_draws = draws_per_block(stream_key(seed, "deal", number), params.n_draws, np.array(block_totals))
        keys = [stream_key(seed, f"draws of block {block}", number) for block in range(len(block_totals))]
        block_draws = list(zip(locations, keys, n_draws.tolist(), strict=True))
        weighted = table.derive(fields, _resample_counts, [], per_source_batch=block_draws)
    return params.spec.with_roles(weight=name).fit(weighted, number)


def _block_locations(arrays: engine.Blocks, n_blocks: int) -> list[tuple[engine.Task, int]]:
    """Return, for each block of the persisted `arrays`, the task of its partition and its position in that."""
    stops = [*(partition.first for partition in arrays.partitions[1:]), n_blocks]
    return [
        (partition.args[0], position)
        for partition, stop in zip(arrays.partitions, stops, strict=True)
        for position in range(stop - partition.first)
    ]


def _scaled_weights(_: pa.Table, location: tuple[list[np.ndarray], int], scale: float) -> list[np.ndarray]:
    partition, position = location
    return [partition[position] * scale]


def _resample_counts(_: pa.Table, block_draws: tuple[tuple[list[np.ndarray], int], int, int]) -> list[np.ndarray]:
    (partition, position), key, n_draws = block_draws
    return [weighted_counts(key, n_draws, partition[position])]


def _measure_loss(pairs: engine.Blocks, roles: Roles, loss: str) -> tuple[float, float]:
    """Return the row error that counts as a loss of 1, and the weighted sum of the losses."""
    if roles.classes is not None:
        return 1.0, pairs.aggregate(engine.Reduction("adaboost-loss", _sum_losses), 1.0, loss)
    # The second pass needs the result of the first. As one graph they take one round trip.
    max_task = pairs.map(_max_row_error).reduce("adaboost-largest", max)
    sum_task = pairs.map(_sum_losses, max_task, loss).reduce("adaboost-loss", engine.add)
    max_row_error, total = engine.compute([max_task, sum_task])
    return max_row_error, total


def _sum_weights(weights: np.ndarray) -> tuple[float, list[float]]:
    """Return the block's total twice. Over all blocks the first adds up, and the second becomes a list."""
    total = float(weights.sum())
    return total, [total]


def _row_errors(block: Block, member: Any, roles: Roles) -> np.ndarray:
    if roles.classes is None:
        return np.abs(member._predict(block.rows) - roles.targets(block))
    return votes_of(member, block.rows, roles.classes) != roles.targets(block)


def _max_row_error(pair: _WeightsAndErrors) -> float:
    weights, errors = pair
    return float(errors.max(initial=0, where=weights > 0))


def _row_losses(errors: np.ndarray, max_row_error: float, loss: str) -> np.ndarray:
    shares = np.minimum(errors, max_row_error) / (max_row_error or 1.0)  # only a row of weight 0 can exceed the maximum
    if loss == "exponential":
        return -np.expm1(-shares)
    return shares * shares if loss == "square" else shares


def _sum_losses(pair: _WeightsAndErrors, max_row_error: float, loss: str) -> float:
    weights, errors = pair
    return float((weights * _row_losses(errors, max_row_error, loss)).sum())


def _update_weights(pair: _WeightsAndErrors, result: AdaBoostRound, loss: str) -> np.ndarray:
    weights, errors = pair
    return weights * result.scale * np.exp(result.vote * (_row_losses(errors, result.max_row_error, loss) - 1))


def _weights_after(block: Block, rounds: list[AdaBoostRound], roles: Roles, loss: str) -> np.ndarray:
    """Return the block's weights after `rounds`, starting from the table's own."""
    weights = roles.weights(block)
    if weights is None:
        weights = np.ones(block.rows.num_rows)
    for result in rounds:
        weights = _update_weights((weights, _row_errors(block, result.member, roles)), result, loss)
    return weights


def draws_per_block(key: int, n_draws: int, totals: np.ndarray) -> np.ndarray:
    """Return how many of `n_draws` draws with replacement land in each block, given the blocks' total weights.

    The draws are split down a binary tree of keyed binomials, which is exactly multinomial. Each block then places its
    own draws with `weighted_counts`, so the driver sees only one number for each block.
    """
    n_leaves = 1 << (len(totals) - 1).bit_length()
    padded = np.pad(totals, (0, n_leaves - len(totals)))
    draws = np.array([n_draws])
    while len(draws) < n_leaves:
        left, right = padded.reshape(len(draws), 2, -1).sum(axis=2).T
        left_share = left / np.where(left > 0, left + right, 1)
        to_left = binom.ppf(uniforms(key, len(draws), 2 * len(draws)), draws, left_share).astype(np.int64)
        draws = np.column_stack([to_left, draws - to_left]).ravel()
    return draws[: len(totals)]


def weighted_counts(key: int, n_draws: int, weights: np.ndarray) -> np.ndarray:
    """Return how often each row is drawn in `n_draws` draws by weight, as float64. A row of weight 0 never is."""
    counts = np.zeros(len(weights))
    if n_draws:
        _count_draws(key, int(n_draws), np.cumsum(weights / weights.max()), counts)
    return counts


@kernel(writes=("counts",))
def _count_draws(key: int, n_draws: int, cumulative: np.ndarray, counts: np.ndarray) -> None:
    for draw in range(n_draws):
        point = unit(word_at(key, draw)) * cumulative[-1]  # above 0, and at most the total
        # A binary search without branches, for the first row whose cumulative weight reaches the point.
        first = 0
        n_left = len(cumulative)
        while n_left > 1:
            half = n_left >> 1
            first += half * (cumulative[unsigned(first + half - 1)] < point)
            n_left -= half
        counts[first] += 1
