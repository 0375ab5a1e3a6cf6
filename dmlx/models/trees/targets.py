"""How far a regression target's values lie apart, from its sketch."""

from typing import NamedTuple

import numpy as np

from dmlx.data.sketch import Sketch, from_keys
from dmlx.models.trees.binning import capped_shares

_N_STEPS = 16
_ROUNDING = 1e-14  # values that differ by a smaller share than this count as one, unless all do


class TargetSpread(NamedTuple):
    centre: float  # the weighted median
    reach: np.ndarray  # float64 (cells,): how far each cell of the sketch extends from the centre
    steps: np.ndarray  # float64, ascending: the distances between 16 quantiles, of which no value takes two


def target_spread(cells: Sketch) -> TargetSpread:
    low, high = from_keys(cells.low, False), from_keys(cells.high, False)
    centre = float(low[np.searchsorted(np.cumsum(cells.weight), cells.weight.sum() / 2)])
    points = low
    if len(low) > _N_STEPS:
        reached = np.cumsum(capped_shares(cells.weight, _N_STEPS))
        points = low[np.searchsorted(reached[:-1], np.arange(_N_STEPS) + 0.5)]
    with np.errstate(over="ignore"):
        reach = np.maximum(np.abs(low - centre), np.abs(high - centre))
        steps = np.diff(points)
    is_real = steps > _ROUNDING * np.abs(points[1:])
    return TargetSpread(centre, reach, np.sort(steps[is_real if is_real.any() else steps > 0]))
