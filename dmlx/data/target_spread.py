"""How far a regression target's values lie apart, by measures that a few huge values cannot distort."""

from typing import NamedTuple

import numpy as np

from dmlx.data.edges import capped_shares
from dmlx.data.sketch import Sketch, from_keys

_N_STEPS = 16
_ROUNDING = 1e-14  # values that differ by a smaller share than this count as one, unless all do


class TargetSpread(NamedTuple):
    """The centre of a target, its extremes, and the typical differences between its values."""

    centre: float  # the weighted median
    reach: np.ndarray  # float64 (cells,): how far each cell of the sketch extends from the centre
    steps: np.ndarray  # float64, ascending: the distances between 16 quantiles, which are all different values


def target_spread(cells: Sketch) -> TargetSpread:
    """Return the spread of the target that `cells` sketch."""
    low = from_keys(cells.low, False)
    high = from_keys(cells.high, False)
    centre = float(low[np.searchsorted(np.cumsum(cells.weight), cells.weight.sum() / 2)])
    points = low
    if len(low) > _N_STEPS:
        cumulative = np.cumsum(capped_shares(cells.weight, _N_STEPS))
        points = low[np.searchsorted(cumulative[:-1], np.arange(_N_STEPS) + 0.5)]
    with np.errstate(over="ignore"):
        reach = np.maximum(np.abs(low - centre), np.abs(high - centre))
        steps = np.diff(points)
    is_real = steps > _ROUNDING * np.abs(points[1:])
    return TargetSpread(centre, reach, np.sort(steps[is_real if is_real.any() else steps > 0]))
