"""Out-of-bag scores of forests and bagging: each row is predicted by the members that did not draw it.

A task takes a block of rows and all the members, in order, and returns sums. Bootstrap counts are generated again,
never stored. Scores use the sample weights but not the class weights. Rows that no member left out count for nothing.

`OutOfBagScore` and `OutOfBagMixin` serve any members. The rest of the module fills that score for a forest, with
kernels that also give the error after each tree, and the forest's strength and correlation.

Strength and correlation follow Breiman (2001), from hard votes. A row's margin is the share of votes for its class
minus the largest share for another, its rival. Strength s is the mean margin. A tree whose votes are right with
probability p₁ and for the rival with probability p₂ has a raw margin of variance p₁ + p₂ − (p₁ − p₂)², and the
correlation is var(margin) / mean(sd of raw margin)².
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.moments import Moments, merge_moments, moments_of
from dmlx.data.output import to_dask_array
from dmlx.jit import kernel, signed, unsigned
from dmlx.metrics.regression import r_squared
from dmlx.models.base import Classifier, Supervised
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.predictor import add_leaf, find_leaves
from dmlx.models.trees.training import GrownTree, RowSampler, TrainingRows, trees_of
from dmlx.models.trees.tree import Tree, unpack
from dmlx.plots.specs import Facts

_HELD_OUT = 2  # the column of `ForestOutOfBag.votes` that counts all of a tree's votes


class OutOfBagScore(NamedTuple):
    """Weighted sums over the rows that some member left out."""

    loss: float  # the weight of the wrong rows, or the sum of squared errors
    moments: Moments  # of the targets. A classifier's score uses only their weight
    n_never: int  # the rows that every member drew
    predictions: list[np.ndarray]  # of each block, if the fit keeps them

    def merge(self, later: "OutOfBagScore") -> "OutOfBagScore":
        """Return the sums over the rows of both."""
        return engine.add(self, later)._replace(moments=merge_moments(self.moments, later.moments))

    def value(self, is_classifier: bool) -> float:
        """Return the accuracy or the R², or NaN if no row with weight was left out."""
        if not self.moments.weight:
            return np.nan
        with np.errstate(invalid="ignore"):  # a target beyond 1e154 has no finite square
            return 1 - self.loss / self.moments.weight if is_classifier else r_squared(self.loss, self.moments)


def mean_predictions(totals: np.ndarray, n_members: np.ndarray) -> np.ndarray:
    """Return each row's `totals`, a number or a vector, divided by its `n_members`. With no members it is NaN."""
    return (totals.T / np.where(n_members, n_members, np.nan)).T


class OutOfBagMixin(Supervised):
    """The fitted attributes that come from an `OutOfBagScore`."""

    oob_score_: float
    n_never_oob_: int

    def _keep_out_of_bag_score(
        self, score: OutOfBagScore, data: Dataset, predict_blocks: Callable[[], engine.Blocks]
    ) -> None:
        """Keep the score and each row's prediction. For lazy data, `predict_blocks` makes those when they are read."""
        is_classifier = isinstance(self, Classifier)
        self.oob_score_ = score.value(is_classifier)
        self.n_never_oob_ = score.n_never
        if data.is_lazy:
            self._keep_per_row("oob", partial(_lazy_predictions, data, predict_blocks))
        else:
            self._keep_per_row("oob", np.concatenate(score.predictions))

    def _out_of_bag_facts(self, more: dict[str, Any] | None = None) -> Facts:
        """Return the report's table of the score and any `more` figures."""
        name = "accuracy" if isinstance(self, Classifier) else "R²"
        return Facts("Out of bag", {name: self.oob_score_, **(more or {}), "rows never out of bag": self.n_never_oob_})


def _lazy_predictions(data: Dataset, predict_blocks: Callable[[], engine.Blocks]) -> Any:
    classes = data.roles.classes
    like = np.empty(0 if classes is None else (0, len(classes)))
    return to_dask_array(predict_blocks(), len(data.table), len(data.column_names), like, "out-of-bag")


class ForestVoting(NamedTuple):
    """How a forest's trees drew their rows, and how they vote."""

    layout: BinLayout
    bootstrap: RowSampler
    n_classes: int  # 0 for regression
    hard: bool  # whether a tree votes for one class, instead of giving its leaf's class shares


class ForestOutOfBag(NamedTuple):
    """A forest's score, and further sums over the same rows."""

    score: OutOfBagScore  # for a classifier, its moments are those of the margins
    loss_steps: np.ndarray  # (trees,): how each tree changes the summed loss
    weight_steps: np.ndarray  # (trees,): the weight of the rows that it is the first to leave out
    votes: np.ndarray  # (trees, 3): the weight of each tree's right votes, votes for the rival, and all votes

    def merge(self, later: "ForestOutOfBag") -> "ForestOutOfBag":
        """Return the sums over the rows of both."""
        return ForestOutOfBag(self.score.merge(later.score), *engine.add(self[1:], later[1:]))

    @property
    def errors(self) -> np.ndarray:
        """The error rate or mean squared error of the first 1, 2, ... trees."""
        with np.errstate(invalid="ignore"):
            return np.maximum(0, np.cumsum(self.loss_steps)) / np.cumsum(self.weight_steps)

    def strength_and_correlation(self) -> tuple[float, float]:
        """Return Breiman's two figures for a classifier, as the module's docstring defines them."""
        margins = self.score.moments
        if not margins.weight:
            return np.nan, np.nan
        right, rival, held_out = self.votes[self.votes[:, _HELD_OUT] > 0].T
        p1 = right / held_out
        p2 = rival / held_out
        deviation = float(np.sqrt(np.maximum(0, p1 + p2 - (p1 - p2) ** 2)).mean())
        return margins.mean, margins.variance / deviation**2 if deviation else np.nan


def analyse(blocks: engine.Blocks, voting: ForestVoting, keep_rows: bool, batches: list[engine.Task]) -> engine.Task:
    """Return a task for the `ForestOutOfBag` of `blocks` of `TrainingRows`."""
    return blocks.map(_analyse_block, batches, voting, keep_rows).reduce("tree-out-of-bag", ForestOutOfBag.merge)


def predict_block(rows: TrainingRows, trees: list[Tree], voting: ForestVoting) -> np.ndarray:
    """Return the out-of-bag class shares or values, with NaN for rows that no tree left out."""
    return _analyse(rows, trees, voting, keep_rows=True).score.predictions[0]


def _analyse_block(
    rows: TrainingRows, batches: list[list[GrownTree]], voting: ForestVoting, keep_rows: bool
) -> ForestOutOfBag:
    return _analyse(rows, trees_of(batches), voting, keep_rows)


class _RowState(NamedTuple):
    """Each row's state as trees are added."""

    truth: np.ndarray  # float64 (rows,): a class code or a target
    weights: np.ndarray  # float64 (rows,)
    totals: np.ndarray  # float64 (rows, outputs)
    votes: np.ndarray  # int32 (rows, classes)
    n_trees: np.ndarray  # int32 (rows,)
    loss: np.ndarray  # float64 (rows,)


def _analyse(rows: TrainingRows, trees: list[Tree], voting: ForestVoting, keep_rows: bool) -> ForestOutOfBag:
    n_rows = len(rows.truth)
    n_classes = voting.n_classes
    weights = rows.sample_weight if len(rows.sample_weight) else np.ones(n_rows)
    state = _RowState(
        truth=rows.truth.astype(np.float64),
        weights=np.array(weights),
        totals=np.zeros((n_rows, max(1, n_classes))),
        votes=np.zeros((n_rows, n_classes), np.int32),
        n_trees=np.zeros(n_rows, np.int32),
        loss=np.zeros(n_rows),
    )
    steps = np.zeros((len(trees), 2))
    tree_votes = []  # for each tree, the rows that it left out and the class that it chose for each
    for number, tree in enumerate(trees):
        held_out = np.flatnonzero(voting.bootstrap.counts_of(number, rows) == 0)
        leaves = find_leaves(tree, voting.layout, rows.binned.bins, held_out)
        choices = np.empty(len(held_out), np.uint16)
        steps[number] = _add_tree(tree, held_out, leaves, voting.hard, state, choices)
        if n_classes:
            tree_votes.append((held_out.astype(np.uint16), choices))  # a block has at most 2**16 rows
    counted = (state.n_trees > 0) & (weights > 0)
    values, votes = _margins(state, tree_votes) if n_classes else (state.truth, np.zeros((0, 3)))
    predictions = []
    if keep_rows:
        means = mean_predictions(state.totals, state.n_trees)
        predictions.append(means if n_classes else means[:, 0])
    score = OutOfBagScore(
        loss=float((weights * state.loss).sum()),
        moments=moments_of(values[counted], weights[counted]),
        n_never=int((state.n_trees == 0).sum()),
        predictions=predictions,
    )
    return ForestOutOfBag(score, steps[:, 0], steps[:, 1], votes)


@kernel(writes=("state", "choices"))
def _add_tree(
    tree: Tree, held_out: np.ndarray, leaves: np.ndarray, hard: bool, state: _RowState, choices: np.ndarray
) -> tuple[float, float]:
    """Add one tree's predictions. Return the change in summed loss, and the weight of the rows that are new."""
    loss_step = 0.0
    weight_step = 0.0
    for index in range(len(held_out)):
        row = unsigned(held_out[index])
        totals = state.totals[row]
        add_leaf(tree, leaves[index], hard, totals)
        state.n_trees[row] += 1
        if state.votes.shape[1]:
            choices[index] = tree.outputs[unpack(leaves[index])[3]]
            state.votes[row, choices[index]] += 1
            truth = max(0, signed(state.truth[row]))
            is_beaten = False  # by a class with a larger total, or by an earlier one with the same
            for other in range(len(totals)):
                is_beaten |= (totals[other] > totals[truth]) | ((totals[other] == totals[truth]) & (other < truth))
            loss = 1.0 if is_beaten else 0.0
        else:
            loss = (totals[0] / state.n_trees[row] - state.truth[row]) ** 2 if state.weights[row] else 0.0
        loss_step += state.weights[row] * (loss - state.loss[row])
        weight_step += state.weights[row] * (state.n_trees[row] == 1)
        state.loss[row] = loss
    return loss_step, weight_step


def _margins(state: _RowState, tree_votes: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's margin, and each tree's votes as in `ForestOutOfBag`."""
    rows = np.arange(len(state.truth))
    truth = np.maximum(0, state.truth).astype(np.intp)
    right = state.votes[rows, truth]
    state.votes[rows, truth] = -1
    rival = state.votes.argmax(axis=1)
    margins = (right - state.votes[rows, rival]) / np.maximum(1, state.n_trees)
    counts = [_count_votes(held_out, choices, truth, rival, state.weights) for held_out, choices in tree_votes]
    return margins, np.array(counts)


@kernel()
def _count_votes(
    held_out: np.ndarray, choices: np.ndarray, truth: np.ndarray, rival: np.ndarray, weights: np.ndarray
) -> tuple[float, float, float]:
    """Return the weight of one tree's right votes, of its votes for the rival, and of all its votes."""
    right = 0.0
    for_rival = 0.0
    total = 0.0
    for index in range(len(held_out)):
        row = held_out[index]
        right += weights[row] * (choices[index] == truth[row])
        for_rival += weights[row] * (choices[index] == rival[row])
        total += weights[row]
    return right, for_rival, total
