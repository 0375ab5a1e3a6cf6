"""The totals of each cluster, which the driver keeps up to date from round to round, and the means that they give.

After the first round only the rows that have changed cluster are summed. The other rows' squared distances follow from
their sums: for a move m from the centre c, Σ w |x − c − m|² = Σ w |x − c|² + m · (m Σ w − 2 Σ w (x − c)). Both steps
subtract, so each cluster notes the largest amounts that its totals have held, which set their rounding errors.
"""

from typing import NamedTuple

import numpy as np

from dmlx.jit import kernel, reordering_helper
from dmlx.models.cluster.assignment import COUNT, SQUARES, WEIGHT, squared_move

# A total that has fallen to this share of its peak, as when an outlier leaves a cluster, has lost too many digits.
_MIN_SHARE_OF_PEAK = 2.0**-12
# The move of a tight cluster far from the origin is a small difference of large products, which count as a peak too.
# This share of them lets the squares keep about nine digits.
_SHARE_OF_PRODUCTS = 2.0**-8


class Totals(NamedTuple):
    """The totals of the rows that are nearest to each of `centres`."""

    centres: np.ndarray  # float64 (k, terms)
    values: np.ndarray  # see `assignment.WEIGHT`
    peaks: np.ndarray  # float64 (k, 2): the highest weight and squares since all the rows were summed

    @classmethod
    def of_all_rows(cls, centres: np.ndarray, values: np.ndarray) -> "Totals":
        return cls(centres, values, values.take([WEIGHT, SQUARES], axis=1))

    def with_changes(self, centres: np.ndarray, changes: np.ndarray) -> "Totals | None":
        """Return the totals of new `centres`, given the rows that have changed cluster, or None if digits were lost."""
        new = Totals(centres, np.empty(self.values.shape), np.empty(self.peaks.shape))
        return new if _add_changes(*self, centres, changes, new.values, new.peaks) else None


class Move(NamedTuple):
    """A move of the centres to their rows' means."""

    means: np.ndarray  # a cluster without rows keeps its centre
    inertia: float  # before the move
    square: float  # the sum of the centres' squared moves
    has_moved: bool
    has_empty_cluster: bool

    @classmethod
    def of(cls, centres: np.ndarray, totals: np.ndarray) -> "Move":
        means = np.empty(centres.shape)
        return cls(means, *_fill_means(centres, totals, means))


@kernel(writes=("values", "peaks"))
def _add_changes(
    old_centres: np.ndarray,
    old_values: np.ndarray,
    old_peaks: np.ndarray,
    centres: np.ndarray,
    changes: np.ndarray,
    values: np.ndarray,
    peaks: np.ndarray,
) -> bool:
    """Fill `values` and `peaks`, and return whether the values are still precise."""
    for cluster in range(len(centres)):
        old = old_values[cluster]
        new = values[cluster]
        for column in range(len(new)):
            new[column] = old[column] + changes[cluster, column]
        growth, products = _growth_of_squares(old, old_centres[cluster], centres[cluster])
        squares = old[SQUARES] + growth
        new[SQUARES] = squares + changes[cluster, SQUARES]
        peak_weight = max(old_peaks[cluster, 0], new[WEIGHT])
        peak_squares = max(old_peaks[cluster, 1], new[SQUARES], squares, _SHARE_OF_PRODUCTS * products)
        if not (new[WEIGHT] >= _MIN_SHARE_OF_PEAK * peak_weight and new[SQUARES] >= _MIN_SHARE_OF_PEAK * peak_squares):
            return False
        peaks[cluster, 0] = peak_weight
        peaks[cluster, 1] = peak_squares
    return True


@reordering_helper
def _growth_of_squares(totals: np.ndarray, old_centre: np.ndarray, centre: np.ndarray) -> tuple[float, float]:
    """Return what a move adds to its cluster's squares, and the size of the products that this is a difference of."""
    weight = totals[WEIGHT]
    growth = 0.0
    products = 0.0
    for term in range(len(centre)):
        move = centre[term] - old_centre[term]
        growth += move * (weight * move - 2 * (totals[term] - weight * old_centre[term]))
        products += abs(move * totals[term])
    return growth, products


@kernel(writes=("means",))
def _fill_means(centres: np.ndarray, totals: np.ndarray, means: np.ndarray) -> tuple[float, float, bool, bool]:
    """Fill `means`, and return the other fields of `Move`."""
    inertia = 0.0
    square = 0.0
    has_moved = False
    has_empty_cluster = False
    for cluster in range(len(centres)):
        inertia += totals[cluster, SQUARES]
        weight = totals[cluster, WEIGHT]
        has_rows = totals[cluster, COUNT] > 0 and weight > 0
        has_empty_cluster |= totals[cluster, COUNT] == 0
        for term in range(centres.shape[1]):
            means[cluster, term] = totals[cluster, term] / weight if has_rows else centres[cluster, term]
            has_moved |= means[cluster, term] != centres[cluster, term]
        square += squared_move(means[cluster], centres[cluster])
    return inertia, square, has_moved, has_empty_cluster
