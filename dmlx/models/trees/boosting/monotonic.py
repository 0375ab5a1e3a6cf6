"""Monotonic constraints in one boosted tree.

Each node has bounds on the steps of the leaves below it. A split on a constrained feature divides its node's range at
the midpoint of the children's steps, so every leaf on one side is at most every leaf on the other. A split that only
sets the missing values apart orders nothing.

The split search scores a cut by the steps that its bounds allow. That only makes the tree a good one, since the leaves'
values come from other sums, or are quantiles. `clip_leaves` then makes the constraint hold for those values.
"""

from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, kernel, signed, subroutine
from dmlx.models.trees.boosting.packing import Packing, gradient_of, hessian_of, regularized_hessian
from dmlx.models.trees.boosting.partition import LEFT, PARENT
from dmlx.models.trees.layout import MISSING_BIN

LOW, HIGH = range(2)  # the columns of an array of bounds


class StepRules(NamedTuple):
    """How packed sums become a node's step. `SearchRules` describes the first three."""

    packing: Packing
    l2: float
    damping: float
    low: float
    high: float


@helper
def bounded_step(hessian_word: int, gradient_word: int, rules: StepRules) -> tuple[float, float]:
    """Return the step within the bounds, and its score −G × step, which is G² / (H + λ) if no bound is reached."""
    gradient = np.float64(gradient_of(gradient_word, rules.packing))
    hessian = regularized_hessian(
        np.float64(hessian_of(hessian_word, rules.packing)), gradient, rules.l2, rules.damping
    )
    step = min(max(-gradient / hessian, rules.low), rules.high)
    return step, -step * gradient


@subroutine
def rescore_cuts(
    running: np.ndarray,
    missing_side: int,
    has_missing: bool,
    totals: np.ndarray,
    direction: int,
    unsplit: float,
    rules: StepRules,
    scores: np.ndarray,
) -> int:
    """Replace the `scores` of a feature's possible cuts by `unsplit` plus their gain under the constraints.

    Return the best, or a negative number if no cut is possible. The other arguments are those of the first scoring.
    """
    hessians = running[rules.packing.hessian_plane]
    gradients = running[rules.packing.gradient_plane]
    total_hessian = totals[rules.packing.hessian_plane]
    total_gradient = totals[rules.packing.gradient_plane]
    _, before = bounded_step(total_hessian, total_gradient, rules)
    best = -1
    for position in range(len(scores)):
        hessian = hessians[position] - missing_side * hessians[0]
        gradient = gradients[position] - missing_side * gradients[0]
        left, left_score = bounded_step(hessian, gradient, rules)
        right, right_score = bounded_step(total_hessian - hessian, total_gradient - gradient, rules)
        is_allowed = (direction * (right - left) >= 0) | (has_missing & (position == 0))
        gain = max(left_score + right_score - before, 0.0) if is_allowed & (left != right) else 0.0
        scores[position] = signed(np.float64(unsplit + gain).view(np.int64)) if scores[position] >= 0 else -1
        best = max(best, scores[position])
    return best


@helper
def direction_of(node: np.void, directions: np.ndarray) -> int:
    """Return the constraint on the order of a node's children. A category has none, whatever its cut stands for."""
    return 0 if node["cut"] == MISSING_BIN else signed(directions[node["feature"]])


@helper
def divide_bounds(bounds: np.ndarray, parent: int, left: int, direction: int, middle: float) -> None:
    """Give the children `left` and `left + 1` their bounds, which under a `direction` meet at `middle`."""
    for child in range(left, left + 2):
        bounds[child, LOW] = bounds[parent, LOW]
        bounds[child, HIGH] = bounds[parent, HIGH]
    if direction:
        bounds[left + (direction < 0), HIGH] = middle
        bounds[left + (direction > 0), LOW] = middle


@helper
def _clipped(value: float, bounds: np.ndarray, node: int) -> float:
    return min(max(value, bounds[node, LOW]), bounds[node, HIGH])


def clip_leaves(
    nodes: np.ndarray,
    splits: np.ndarray,
    directions: np.ndarray,
    leaves: np.ndarray,
    steps: np.ndarray,
    hessians: np.ndarray,
) -> np.ndarray:
    """Return the `steps` of the `leaves`, clipped so that the tree is monotonic. `hessians` has one for each node."""
    node_steps = np.zeros(len(hessians))
    node_steps[leaves] = steps
    bounds = np.tile([-np.inf, np.inf], (len(hessians), 1))
    _fill_bounds(nodes, splits, directions, hessians, node_steps, bounds)
    return np.clip(steps, bounds[leaves, LOW], bounds[leaves, HIGH])


@kernel(writes=("steps", "bounds"))
def _fill_bounds(
    nodes: np.ndarray,
    splits: np.ndarray,
    directions: np.ndarray,
    hessians: np.ndarray,
    steps: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Give each inner node the mean step of its leaves, and then divide the bounds from the root down."""
    for number in range(len(splits) - 1, -1, -1):
        parent = splits[number, PARENT]
        left = splits[number, LEFT]
        if nodes[parent]["left"]:  # it has not been pruned
            steps[parent] = steps[left + 1] + (steps[left] - steps[left + 1]) * (hessians[left] / hessians[parent])
    for number in range(len(splits)):
        parent = splits[number, PARENT]
        left = splits[number, LEFT]
        direction = direction_of(nodes[parent], directions)
        middle = _clipped(steps[left], bounds, parent) / 2 + _clipped(steps[left + 1], bounds, parent) / 2
        is_reversed = direction * (steps[left + 1] - steps[left]) < 0
        divide_bounds(
            bounds, parent, left, direction, _clipped(steps[parent] if is_reversed else middle, bounds, parent)
        )
