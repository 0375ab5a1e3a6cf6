"""Out-of-bag analysis: each row is predicted by the trees that did not draw it.

A task takes a block of rows and all the trees, in order, and returns sums. RowSampler counts are generated again, never
stored. Scores use the sample weights but not the class weights. Rows that no tree left out count for nothing.

Strength and correlation follow Breiman (2001), from hard votes. A row's margin is the share of votes for its class
less the largest share for another, its rival. Strength s is the mean margin. A tree whose votes are right with
probability p₁ and for the rival with probability p₂ has a raw margin of variance p₁ + p₂ − (p₁ − p₂)², and the
correlation is var(margin) / mean(sd of raw margin)².
"""

from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.moments import Moments, merge_moments
from dmlx.jit import kernel, signed, unsigned
from dmlx.metrics.regression import r_squared
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.predictor import add_leaf, find_leaves
from dmlx.models.trees.training import GrownTree, RowSampler, TrainingRows, trees_of
from dmlx.models.trees.tree import Tree, unpack

_RIGHT, _RIVAL, _HELD_OUT = range(3)


class Voting(NamedTuple):
    layout: BinLayout
    bootstrap: RowSampler
    n_classes: int  # 0 for regression
    hard: bool


class OutOfBag(NamedTuple):
    """Sums over rows."""

    loss_steps: np.ndarray  # (trees,): how each tree changes the summed loss
    weight_steps: np.ndarray  # (trees,): the weight of the rows that it is the first to leave out
    loss: float
    n_never: int
    spread: Moments  # of the margins, or for regression of the targets
    votes: np.ndarray  # (trees, 3): the weight of each tree's right votes, votes for the rival, and all votes
    predictions: list[np.ndarray]  # of each block, if asked for

    @property
    def errors(self) -> np.ndarray:
        """The error rate or mean squared error of the first 1, 2, ... trees."""
        with np.errstate(invalid="ignore"):
            return np.maximum(0, np.cumsum(self.loss_steps)) / np.cumsum(self.weight_steps)

    def score(self, is_classifier: bool) -> float:
        if not self.spread.weight:
            return np.nan
        with np.errstate(invalid="ignore"):  # a target beyond 1e154 has no finite square
            return 1 - self.loss / self.spread.weight if is_classifier else r_squared(self.loss, self.spread)

    def strength_and_correlation(self) -> tuple[float, float]:
        if not self.spread.weight:
            return np.nan, np.nan
        right, rival, held_out = self.votes[self.votes[:, _HELD_OUT] > 0].T
        p1, p2 = right / held_out, rival / held_out
        deviation = float(np.sqrt(np.maximum(0, p1 + p2 - (p1 - p2) ** 2)).mean())
        return self.spread.mean, self.spread.variance / deviation**2 if deviation else np.nan


def analyse(blocks: engine.Blocks, voting: Voting, keep_rows: bool, batches: list[engine.Task]) -> engine.Task:
    """A node for the `OutOfBag` of `blocks` of `TrainingRows`."""
    return blocks.map(_analyse_block, batches, voting, keep_rows).reduce("tree-out-of-bag", _merge)


def predict_block(rows: TrainingRows, trees: list[Tree], voting: Voting) -> np.ndarray:
    """Out-of-bag class shares or values, with NaN for rows that no tree left out."""
    return _analyse(rows, trees, voting, keep_rows=True).predictions[0]


def _merge(first: OutOfBag, second: OutOfBag) -> OutOfBag:
    return engine.add(first, second)._replace(spread=merge_moments(first.spread, second.spread))


def _analyse_block(rows: TrainingRows, batches: list[list[GrownTree]], voting: Voting, keep_rows: bool) -> OutOfBag:
    return _analyse(rows, trees_of(batches), voting, keep_rows)


class _Running(NamedTuple):
    """Each row's state as trees are added."""

    truth: np.ndarray  # float64 (rows,): a class code or a target
    weights: np.ndarray  # float64 (rows,)
    totals: np.ndarray  # float64 (rows, outputs)
    votes: np.ndarray  # int32 (rows, classes)
    n_trees: np.ndarray  # int32 (rows,)
    loss: np.ndarray  # float64 (rows,)


def _analyse(rows: TrainingRows, trees: list[Tree], voting: Voting, keep_rows: bool) -> OutOfBag:
    n_rows, n_classes = len(rows.truth), voting.n_classes
    weights = rows.sample_weight if len(rows.sample_weight) else np.ones(n_rows)
    state = _Running(
        truth=rows.truth.astype(np.float64),
        weights=np.array(weights),
        totals=np.zeros((n_rows, max(1, n_classes))),
        votes=np.zeros((n_rows, n_classes), np.int32),
        n_trees=np.zeros(n_rows, np.int32),
        loss=np.zeros(n_rows),
    )
    steps, ballots = np.zeros((len(trees), 2)), []
    for number, tree in enumerate(trees):
        held_out = np.flatnonzero(voting.bootstrap.counts_of(number, rows) == 0)
        leaves, choices = (
            find_leaves(tree, voting.layout, rows.binned.bins, held_out),
            np.empty(len(held_out), np.uint16),
        )
        steps[number] = _add_tree(tree, held_out, leaves, voting.hard, state, choices)
        if n_classes:
            ballots.append((held_out.astype(np.uint16), choices))  # a block has at most 2**16 rows
    counted = (state.n_trees > 0) & (weights > 0)
    values, votes = _margins(state, ballots) if n_classes else (state.truth, np.zeros((0, 3)))
    predictions = []
    if keep_rows:
        means = state.totals / np.where(state.n_trees, state.n_trees, np.nan)[:, None]
        predictions.append(means if n_classes else means[:, 0])
    loss, n_never = float((weights * state.loss).sum()), int((state.n_trees == 0).sum())
    spread = _moments_in_fixed_order(values[counted], weights[counted])
    return OutOfBag(steps[:, 0], steps[:, 1], loss, n_never, spread, votes, predictions)


def _moments_in_fixed_order(values: np.ndarray, weights: np.ndarray) -> Moments:
    """Like `moments_of`, whose sums are vectorised and so differ in their last bits between processors."""
    if not len(values):
        return Moments()
    with np.errstate(over="ignore"):
        weight = float(weights.sum())
        mean = float((weights * values).sum()) / weight
        squares = float((weights * (values - mean) ** 2).sum())
    return Moments(weight, mean, squares, float(values.min()), float(values.max()))


@kernel(writes=("state", "choices"))
def _add_tree(
    tree: Tree, held_out: np.ndarray, leaves: np.ndarray, hard: bool, state: _Running, choices: np.ndarray
) -> tuple[float, float]:
    """Add one tree's predictions. Returns the change in summed loss, and the weight of the rows that are new."""
    loss_step, weight_step = 0.0, 0.0
    for at in range(len(held_out)):
        row = unsigned(held_out[at])
        totals = state.totals[row]
        add_leaf(tree, leaves[at], hard, totals)
        state.n_trees[row] += 1
        if state.votes.shape[1]:
            choices[at] = tree.outputs[unpack(leaves[at])[3]]
            state.votes[row, choices[at]] += 1
            truth, is_beaten = max(0, signed(state.truth[row])), False
            for other in range(len(totals)):
                is_beaten |= (totals[other] > totals[truth]) | ((totals[other] == totals[truth]) & (other < truth))
            loss = 1.0 if is_beaten else 0.0
        else:
            loss = (totals[0] / state.n_trees[row] - state.truth[row]) ** 2 if state.weights[row] else 0.0
        loss_step += state.weights[row] * (loss - state.loss[row])
        weight_step += state.weights[row] * (state.n_trees[row] == 1)
        state.loss[row] = loss
    return loss_step, weight_step


def _margins(state: _Running, ballots: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's margin, and each tree's votes as in `OutOfBag`."""
    rows, truth = np.arange(len(state.truth)), np.maximum(0, state.truth).astype(np.intp)
    right = state.votes[rows, truth]
    state.votes[rows, truth] = -1
    rival = state.votes.argmax(axis=1)
    margins = (right - state.votes[rows, rival]) / np.maximum(1, state.n_trees)
    return margins, np.array([_count_votes(*ballot, truth, rival, state.weights) for ballot in ballots])


@kernel()
def _count_votes(
    held_out: np.ndarray, choices: np.ndarray, truth: np.ndarray, rival: np.ndarray, weights: np.ndarray
) -> tuple[float, float, float]:
    right, for_rival, total = 0.0, 0.0, 0.0
    for at in range(len(held_out)):
        row = held_out[at]
        right += weights[row] * (choices[at] == truth[row])
        for_rival += weights[row] * (choices[at] == rival[row])
        total += weights[row]
    return right, for_rival, total
