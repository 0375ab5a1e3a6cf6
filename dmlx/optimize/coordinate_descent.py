"""The lasso on a Gram matrix or a Hessian. It runs in the caller, and needs no rows.

Coordinate descent finds which terms are not 0, and a linear solve finds their values however they correlate.
"""

import numpy as np

from dmlx.jit import kernel
from dmlx.optimize.linear_algebra import Cholesky

_MIN_SWEEPS = 10
_TERMS_PER_SWEEP = 4  # a sweep for every so many terms costs about as much as a few linear solves
_SETTLED = 1e-12  # sweeps end when one gains this share of what they have gained together
_MAX_ACTIVE_SETS = 200
_JITTER = 1e-12


def solve_lasso(hessian: np.ndarray, gradient: np.ndarray, start: np.ndarray, l1: np.ndarray) -> np.ndarray:
    """Return the minimum of the quadratic model at `start` plus the L1 penalty. `hessian` is changed."""
    np.fill_diagonal(hessian, hessian.diagonal() * (1 + _JITTER))
    n_sweeps = max(_MIN_SWEEPS, len(start) // _TERMS_PER_SWEEP)
    point = start.copy()
    previous_signs = np.empty(0)
    for _ in range(_MAX_ACTIVE_SETS):
        _descend_coordinates(hessian, l1, n_sweeps, gradient + hessian @ (point - start), point)
        signs = np.sign(point) * (l1 > 0)
        if np.array_equal(signs, previous_signs):
            break
        while len(free := np.flatnonzero((signs != 0) | (l1 == 0))):
            subgradient = gradient + hessian @ (point - start) + l1 * signs
            point[free], has_arrived = _step_within_signs(
                hessian[np.ix_(free, free)], subgradient[free], point[free], signs[free]
            )
            signs[point == 0] = 0
            if has_arrived:
                break
        previous_signs = signs
    return point


def _step_within_signs(
    hessian: np.ndarray, subgradient: np.ndarray, point: np.ndarray, signs: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Step towards the minimum without changing a sign. Return the point, and whether no term had to stop at 0."""
    step = -Cholesky(hessian).solve(subgradient)
    to_zero = np.divide(-point, step, out=np.full(len(point), np.inf), where=step * signs < 0)
    if to_zero.min() > 1:
        return point + step, True
    # Going as far as the first zero always gains. Stopping each term at its own zero may gain more.
    moves = [np.where(to_zero <= share, -point, share * step) for share in (to_zero.min(), 1.0)]
    return point + min(moves, key=lambda move: move @ (subgradient + hessian @ move / 2)), False


@kernel(writes=("gradient", "point"))
def _descend_coordinates(
    hessian: np.ndarray, l1: np.ndarray, n_sweeps: int, gradient: np.ndarray, point: np.ndarray
) -> None:
    total_gain = 0.0
    for _ in range(n_sweeps):
        gain = 0.0
        for term in range(len(point)):
            hessian_row = hessian[term]
            unpenalised = hessian_row[term] * point[term] - gradient[term]
            best = (unpenalised - min(max(unpenalised, -l1[term]), l1[term])) / hessian_row[term]
            change = best - point[term]
            point[term] = best
            if change != 0:
                gain += hessian_row[term] * change * change
                for other in range(len(point)):
                    gradient[other] += change * hessian_row[other]
        total_gain += gain
        if gain <= _SETTLED * total_gain:
            break
