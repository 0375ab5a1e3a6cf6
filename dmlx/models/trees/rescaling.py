"""Rounding targets anew in each node, for a table whose targets span more orders than one int64 scale can.

A row's TARGET then holds the bits of its float64 target. Before a node is counted, its rows' VALUE and SQUARE are set
from t = (target − centre) / reach, which lies in [−1, 1]. The centre and the reach follow from the node's lowest and
highest target alone, so every plan and every order of growth rounds alike.
"""

import numpy as np

from dmlx.jit import helper, kernel, signed, subroutine
from dmlx.models.trees.histogram import SQUARE, TARGET, VALUE, WEIGHT, row_of

_MOST_UNITS = 2.0**400  # keeps gains finite


@subroutine
def target_bounds(stats: np.ndarray, samples: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest target of `samples`."""
    low, high = np.inf, -np.inf
    for at in range(len(samples)):
        target = _target_of(stats, row_of(samples[at]))
        low = min(low, target)
        high = max(high, target)
    return low, high


@helper
def _target_of(stats: np.ndarray, row: int) -> float:
    return np.int64(stats[row, TARGET]).view(np.float64)


@helper
def centre_and_reach(low: float, high: float) -> tuple[float, float]:
    """The centre is the point of [low, high] that is nearest to zero, so no distance from it overflows."""
    centre = min(max(0.0, low), high)
    return centre, max(high - centre, centre - low)


@helper
def gain_factor(reach: float, unit: float) -> float:
    """Return what turns a node's gain into units that all nodes share."""
    n_units = min(reach / unit, _MOST_UNITS)
    return n_units * n_units


@subroutine
def rescale(stats: np.ndarray, samples: np.ndarray, low: float, high: float) -> float:
    """Round the targets of `samples` for a node with these bounds, and return its reach."""
    centre, reach = centre_and_reach(low, high)
    for at in range(len(samples)):
        row = row_of(samples[at])
        scaled = (_target_of(stats, row) - centre) / reach if reach else 0.0
        stats[row, VALUE] = signed(np.rint(stats[row, WEIGHT] * scaled))
        stats[row, SQUARE] = signed(np.rint(stats[row, WEIGHT] * scaled * scaled))
    return reach


@kernel(writes=("stats", "measured"))
def rescale_nodes(
    stats: np.ndarray, samples: np.ndarray, nodes: np.ndarray, bounds: np.ndarray, measured: np.ndarray
) -> None:
    """Rescale a shard's rows of `nodes` to `bounds`, float64 (nodes, 2), and put their own bounds in `measured`."""
    for at in range(len(nodes)):
        node_samples = samples[nodes[at]["start"] : nodes[at]["stop"]]
        measured[at, 0], measured[at, 1] = target_bounds(stats, node_samples)
        rescale(stats, node_samples, bounds[at, 0], bounds[at, 1])


@kernel()
def node_scale(low: float, high: float, unit: float) -> tuple[float, float, float]:
    """Return the centre, the reach and the gain factor of a node, for callers outside kernels."""
    centre, reach = centre_and_reach(low, high)
    return centre, reach, gain_factor(reach, unit)
