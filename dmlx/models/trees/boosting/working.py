"""A shard's side of a step: catching up with the request, and answering it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmlx.data.sketch import to_keys
from dmlx.engine.caching import Reservation
from dmlx.models.trees.boosting.counting import count_nodes
from dmlx.models.trees.boosting.fixed_point import GradientScales, GradientSums, quantise
from dmlx.models.trees.boosting.messages import (
    Answer,
    CountNodes,
    Counts,
    FindDelta,
    FindLeafQuantiles,
    Recipe,
    Request,
    ShiftLeaves,
    Shifts,
)
from dmlx.models.trees.boosting.routing import Placement, add_by_leaf, at_the_root, follow
from dmlx.models.trees.boosting.shards import Shard
from dmlx.models.trees.predictor import find_leaves, first_entries
from dmlx.models.trees.tree import Tree
from dmlx.optimize.losses import BlockTargets, Huber, Loss
from dmlx.sampling.bootstrap import thinned
from dmlx.sampling.streams import stream_key, uniforms


@dataclass(frozen=True, eq=False)
class State:
    """What a shard has worked out while tree `number` grows. No step changes the arrays of an earlier state."""

    number: int
    scores: tuple[np.ndarray, ...]  # float64 (rows,) for each output
    normaliser: np.ndarray | None  # of the scores as they were when the round began
    placement: Placement
    pairs: np.ndarray | None = None
    scales: GradientScales | None = None  # those of `pairs`
    residuals: tuple[np.ndarray, np.ndarray] | None = None  # float64, and their int64 weights


class Worksite:
    """A shard, which remembers its latest state. That only saves work: any request can be answered without it.

    As a task's result, the state would cost every step more tasks, and would chain each step to all before it.
    """

    def __init__(self, shard: Shard, recipe: Recipe, keep: Reservation) -> None:
        self.shard, self.recipe, self.keep = keep(shard), recipe, keep
        self.latest: State | None = None

    @staticmethod
    def size(n_rows: int, recipe: Recipe) -> int:
        """Bytes, roughly: the bins twice, the scores, and the targets, weights, pairs and order."""
        return n_rows * (2 * recipe.layout.stride + 8 * recipe.n_outputs + 48)

    def __sizeof__(self) -> int:
        return self.size(len(self.shard.bins), self.recipe)

    def answer(self, request: Request, trees: Sequence[Tree]) -> Answer:
        """`trees` are all that came before the request's."""
        shard, recipe = self.shard, self.recipe
        state = _catch_up(shard, self.latest, request, trees, recipe)
        self.latest = state = replace(
            state, placement=follow(state.placement, request.splits, shard.columns, recipe.layout)
        )
        answer: Answer
        if isinstance(request.question, CountNodes):
            state, answer = _count(shard, state, request, request.question.nodes, recipe)
        else:
            residuals = state.residuals or _residuals(shard, state, recipe)
            state, answer = (
                replace(state, residuals=residuals),
                _describe_residuals(*residuals, state.placement, request),
            )
        self.latest = self.keep(state)
        return answer


def _catch_up(shard: Shard, state: State | None, request: Request, trees: Sequence[Tree], recipe: Recipe) -> State:
    """A state of the request's tree. However it gets there, it adds the same numbers in the same order."""
    if state is None or (state.number, state.placement.depth) > (request.number, request.splits.depth):
        scores = tuple(np.full(len(shard.bins), start) for start in recipe.baseline)
        state = State(0, scores, _normaliser(shard, scores, request.loss), at_the_root(len(shard.bins)))
    while state.number < request.number:
        score = state.scores[state.number % recipe.n_outputs]
        if request.previous and state.number + 1 == request.number:
            splits, leaves, values = request.previous
            score = add_by_leaf(score, follow(state.placement, splits, shard.columns, recipe.layout), leaves, values)
        else:
            tree, layout = trees[state.number], recipe.layout._replace(stride=shard.bins.shape[1])
            score = score + tree.values[first_entries(find_leaves(tree, layout, shard.bins, np.arange(len(score))))]
        state = _next_tree(shard, state, score, request.loss)
    return state


def _next_tree(shard: Shard, state: State, score: np.ndarray, loss: Loss) -> State:
    output = state.number % len(state.scores)
    scores = (*state.scores[:output], score, *state.scores[output + 1 :])
    normaliser = _normaliser(shard, scores, loss) if output + 1 == len(scores) else state.normaliser
    return State(state.number + 1, scores, normaliser, at_the_root(len(score)))


def _normaliser(shard: Shard, scores: Sequence[np.ndarray], loss: Loss) -> np.ndarray | None:
    parts: list[Any] = [loss.normaliser([score[place] for score in scores]) for place in shard.places]
    return None if parts[0] is None else np.concatenate(parts)


def _training_parts(
    shard: Shard, number: int, recipe: Recipe
) -> Iterator[tuple[BlockTargets, slice, np.ndarray | None]]:
    """Each with its rows, and their weights in the round of tree `number`."""
    for part, place in zip(shard.parts, shard.places, strict=True):
        if part.is_held_out:
            continue
        weights = part.weights
        if recipe.subsample < 1:
            key = stream_key(recipe.seed, f"subsample-{number // recipe.n_outputs}", part.first_row)
            if weights is None:
                weights = (uniforms(key, 0, len(part.target)) < recipe.subsample).astype(np.float64)
            else:
                weights = thinned(key, 0, weights, recipe.subsample)
        yield part, place, weights


def _count(shard: Shard, state: State, request: Request, nodes: np.ndarray, recipe: Recipe) -> tuple[State, Counts]:
    sizes, losses = np.empty((0, len(GradientSums._fields))), np.empty((0, 3, 2))
    is_root = len(request.splits.nodes) == 1
    if len(nodes) and (is_root or state.scales != request.scales):
        pairs, found = _pairs(shard, state, request, recipe)
        state, sizes = replace(state, pairs=pairs, scales=request.scales), found if is_root else sizes
    if is_root and state.number and state.number % recipe.n_outputs == 0:
        losses = _losses(shard, state, request.loss)
    if not len(nodes):
        return state, Counts(np.empty(0), sizes, losses)
    assert state.pairs is not None
    order, ranges, _ = state.placement
    return state, Counts(count_nodes(shard, state.pairs, order, ranges[nodes], recipe.layout), sizes, losses)


def _pairs(shard: Shard, state: State, request: Request, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    output, sizes = state.number % recipe.n_outputs, []
    pairs = np.empty((len(shard.bins), 2), np.int64)
    for part, place in zip(shard.parts, shard.places, strict=True):
        if part.is_held_out:
            pairs[place] = 0
    for part, place, weights in _training_parts(shard, state.number, recipe):
        score = state.scores[output][place]
        slopes = request.loss.gradients_and_hessians(
            part, score if state.normaliser is None else score - state.normaliser[place], output
        )
        sizes.append(quantise(*slopes, weights, request.scales, pairs[place], are_counts=recipe.limits.min_leaf == 1))
    return pairs, np.reshape(sizes, (-1, len(GradientSums._fields)))


def _losses(shard: Shard, state: State, loss: Loss) -> np.ndarray:
    losses = np.zeros((len(shard.parts), 3, 2))
    for part, place, out in zip(shard.parts, shard.places, losses, strict=True):
        scores = [score[place] for score in state.scores]
        out[int(part.is_held_out)] = loss.total(part, scores)
        if part.is_held_out:
            judged = loss.for_stopping(part)
            out[2] = out[1] if judged is part else loss.total(judged, scores)
    return losses


def _residuals(shard: Shard, state: State, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    residuals, fixed = np.zeros(len(shard.bins)), np.zeros(len(shard.bins), np.int64)
    for part, place, weights in _training_parts(shard, state.number, recipe):
        residuals[place] = part.target - state.scores[0][place]
        fixed[place] = np.ceil(recipe.weight_scale * (1 if weights is None else weights))
    return residuals, fixed


def _describe_residuals(residuals: np.ndarray, weights: np.ndarray, placement: Placement, request: Request) -> Answer:
    question, (order, ranges, _) = request.question, placement
    if isinstance(question, FindDelta):
        return question.brackets.buckets(to_keys(np.abs(residuals)), weights * (residuals != 0), order, ranges)
    if isinstance(question, FindLeafQuantiles):
        return question.brackets.buckets(to_keys(residuals), weights, order, ranges[question.leaves])
    assert isinstance(question, ShiftLeaves) and isinstance(request.loss, Huber)
    delta, centred = request.loss.delta, add_by_leaf(residuals, placement, question.leaves, -question.medians)
    shifts = np.rint(np.clip(centred, -delta, delta) / delta * weights).astype(np.int64)
    sums = [np.append(0, np.cumsum(values[order]))[ranges[question.leaves]] for values in (weights, shifts)]
    return Shifts(np.hstack([np.diff(ends) for ends in sums]))
