"""The leading side of a step: from the shards' merged answer to the next request.

A tree goes through: for Huber's loss, the search for delta; the root, which also brings the losses of the round before;
its levels; and for losses without curvature, the search for the leaves' values.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dmlx.models.trees.boosting.fixed_point import GradientScales, GradientSums, require_finite
from dmlx.models.trees.boosting.levels import Frozen, Growth, freeze_growth, grow_level, init_root, newton_steps
from dmlx.models.trees.boosting.messages import (
    CountNodes,
    Counts,
    FindDelta,
    FindLeafQuantiles,
    Finished,
    Question,
    Recipe,
    Request,
    ShiftLeaves,
    Shifts,
)
from dmlx.models.trees.boosting.quantiles import Brackets, Buckets
from dmlx.models.trees.splitting import Newton
from dmlx.models.trees.tree import Tree
from dmlx.optimize.losses import Huber, Loss
from dmlx.sampling.streams import stream_key

# Categories are sorted by their steps where the chi-squared statistic between them is this many times what noise gives.
SORTING_EVIDENCE = 2.0
PRIOR_ROWS = 30.0  # in that order, a category is pulled towards its node as if by this many rows

# On a logarithmic scale, the most that a Newton step can be before and after the learning rate.
_LONGEST_STEP, _LONGEST_MOVE = 10.0, 2.0


class Fitted(NamedTuple):
    tree: Tree
    gains: np.ndarray  # (features,)


class Progress(NamedTuple):
    request: Request
    growth: Growth
    scales: tuple[GradientScales | None, ...]  # those that last suited each output
    newton: Newton = Newton(0.0, 0.0, 0.0, 0.0)  # for this tree, once its root is counted
    frozen: Frozen | None = None  # this tree, once it is complete
    trees: tuple[Fitted, ...] = ()  # since the client last took them
    history: tuple[tuple[float, float], ...] = ()  # each round's mean training and held-out loss
    best_round: int = 1  # counted from 1
    is_done: bool = False
    best_loss: float = np.inf  # the held-out loss of the best round, as early stopping judges it


def begin(loss: Loss, recipe: Recipe) -> Progress:
    growth = init_root(0)
    blank = Request(0, None, growth.splits, loss, GradientScales(), CountNodes(growth.wanted))
    return _open_tree(Progress(blank, growth, (None,) * recipe.n_outputs), 0, None, recipe)


def rewound(progress: Progress, recipe: Recipe) -> Progress:
    """The progress at the start of the present tree, which holds no histograms and leads to the same trees."""
    return _open_tree(progress._replace(frozen=None), progress.request.number, None, recipe)


def lead(answer: Any, progress: Progress, recipe: Recipe) -> Progress:
    question = progress.request.question
    if isinstance(question, FindDelta):
        return _narrow_delta(answer, question, progress)
    if isinstance(question, FindLeafQuantiles):
        return _narrow_leaves(answer, question, progress, recipe)
    if isinstance(question, ShiftLeaves):
        return _shift_leaves(answer, question, progress, recipe)
    if len(progress.growth.splits.nodes) == 1:
        return _take_root(answer, progress, recipe)
    return _take_level(answer, progress, recipe)


def _ask(progress: Progress, question: Question, **changes: Any) -> Progress:
    request = progress.request._replace(previous=None, splits=progress.growth.splits, question=question)
    return progress._replace(request=request._replace(**changes))


def _open_tree(progress: Progress, number: int, previous: Finished | None, recipe: Recipe) -> Progress:
    growth, loss = init_root(stream_key(recipe.seed, "tree", number)), progress.request.loss
    question: Question = CountNodes(growth.wanted)
    if number == recipe.n_rounds * recipe.n_outputs:
        question = CountNodes(growth.wanted[:0])  # for the last round's losses
    elif isinstance(loss, Huber):
        question = FindDelta(Brackets.around_all(loss.alpha, 1))
    scales = progress.scales[number % recipe.n_outputs] or progress.request.scales
    return _ask(progress._replace(growth=growth), question, number=number, previous=previous, scales=scales)


def _narrow_delta(buckets: Buckets, question: FindDelta, progress: Progress) -> Progress:
    brackets, loss = question.brackets.narrowed(buckets), progress.request.loss
    if (found := brackets.quantiles) is None:
        return _ask(progress, FindDelta(brackets))
    assert isinstance(loss, Huber)
    return _ask(progress, CountNodes(progress.growth.wanted), loss=replace(loss, delta=float(found[0]) or 1.0))


def _take_root(counts: Counts, progress: Progress, recipe: Recipe) -> Progress:
    request = progress.request
    n_rounds, output = divmod(request.number, recipe.n_outputs)
    if n_rounds > len(progress.history):
        progress = _record_round(counts.losses, progress, recipe)
    if progress.is_done:
        return progress
    sizes = GradientSums._make([*_sum_parts(counts.sizes[:, :-1]).tolist(), float(counts.sizes[:, -1].max())])
    if (scales := request.scales.suited_to(sizes)) != request.scales:
        return _ask(progress, request.question, scales=scales)
    kept = (*progress.scales[:output], scales, *progress.scales[output + 1 :])
    newton = _newton(sizes, request, recipe)
    return _take_level(counts, progress._replace(scales=kept, newton=newton), recipe)


def _sum_parts(by_part: np.ndarray) -> np.ndarray:
    """Sorted first, because the order of the parts depends on the plan."""
    return np.sort(by_part, axis=0).sum(axis=0)


def _record_round(losses: np.ndarray, progress: Progress, recipe: Recipe) -> Progress:
    training, held_out, judged = (total / weight if weight else np.nan for total, weight in _sum_parts(losses).tolist())
    require_finite(training)
    history, best = (*progress.history, (training, held_out)), progress.best_round
    if recipe.patience is None or len(history) == 1 or judged < progress.best_loss * (1 - recipe.tol):
        best = len(history)
        progress = progress._replace(best_loss=judged)
    is_done = len(history) == recipe.n_rounds or len(history) - best == recipe.patience
    return progress._replace(history=history, best_round=best, is_done=is_done)


def _newton(sizes: GradientSums, request: Request, recipe: Recipe) -> Newton:
    """The rules of this tree, in the units of its fixed-point sums."""
    scales, hessian = request.scales, max(1.0, sizes.hessians * request.scales.hessian)
    longest = min(_LONGEST_STEP, _LONGEST_MOVE / recipe.learning_rate) if request.loss.is_logarithmic else np.inf
    return Newton(
        l2=recipe.l2 * scales.hessian,
        damping=scales.hessian / scales.gradient / longest,
        noise=SORTING_EVIDENCE * sizes.squares / hessian,
        prior=PRIOR_ROWS * hessian / max(1.0, sizes.rows),
    )


def _take_level(counts: Counts, progress: Progress, recipe: Recipe) -> Progress:
    growth = grow_level(progress.growth, counts.histograms, recipe.layout, recipe.limits, progress.newton)
    progress, request = progress._replace(growth=growth), progress.request
    if len(growth.wanted):
        return _ask(progress, CountNodes(growth.wanted))
    frozen = freeze_growth(growth, recipe.layout, recipe.limits.max_leaves)
    progress = progress._replace(frozen=frozen)
    if (level := request.loss.leaf_quantile) is not None:
        return _ask(progress, FindLeafQuantiles(frozen.leaves, Brackets.around_all(level, len(frozen.leaves))))
    steps = newton_steps(growth.totals[frozen.leaves], progress.newton)
    return _close_tree(steps * (request.scales.hessian / request.scales.gradient), progress, recipe)


def _narrow_leaves(buckets: Buckets, question: FindLeafQuantiles, progress: Progress, recipe: Recipe) -> Progress:
    brackets = question.brackets.narrowed(buckets)
    if (found := brackets.quantiles) is None:
        return _ask(progress, question._replace(brackets=brackets))
    if isinstance(progress.request.loss, Huber):
        return _ask(progress, ShiftLeaves(question.leaves, found))
    return _close_tree(found, progress, recipe)


def _shift_leaves(shifts: Shifts, question: ShiftLeaves, progress: Progress, recipe: Recipe) -> Progress:
    """Friedman's one step from the median towards the minimum of Huber's loss."""
    (weights, sums), loss = shifts.sums.T, progress.request.loss
    assert isinstance(loss, Huber)
    return _close_tree(question.medians + loss.delta * (sums / np.maximum(weights, 1)), progress, recipe)


def _close_tree(steps: np.ndarray, progress: Progress, recipe: Recipe) -> Progress:
    assert progress.frozen
    (tree, leaves, gains), request = progress.frozen, progress.request
    values, scales = recipe.learning_rate * steps, request.scales
    tree = tree._replace(values=values, outputs=np.full(len(values), request.number % recipe.n_outputs, np.uint16))
    fitted = Fitted(tree, gains / scales.gradient * (scales.hessian / scales.gradient))
    finished = Finished(progress.growth.splits, leaves, values)
    return _open_tree(progress._replace(trees=(*progress.trees, fitted)), request.number + 1, finished, recipe)
