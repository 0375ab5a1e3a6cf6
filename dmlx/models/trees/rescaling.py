"""Rounding the targets of a regression anew in each node.

If the targets span more orders of magnitude than one int64 scale can, each node rounds its targets anew. A row's TARGET
then holds the bits of its float64 target. Before a node is counted, `rescale` sets its rows' VALUE and SQUARE from
t = (target − centre) / reach, which lies in [−1, 1]. The centre and the reach follow from the node's lowest and highest
target alone, so every plan and every order of growth rounds alike.
"""

import numpy as np

from dmlx.jit import helper, kernel, signed, subroutine
from dmlx.models.trees.histogram import SQUARE, TARGET, VALUE, WEIGHT, row_of

_MAX_UNITS = 2.0**400  # keeps gains finite


@subroutine
def target_bounds(stats: np.ndarray, samples: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest target of `samples`."""
    low = np.inf
    high = -np.inf
    for i in range(len(samples)):
        target = _target_of(stats, row_of(samples[i]))
        low = min(low, target)
        high = max(high, target)
    return low, high


@helper
def _target_of(stats: np.ndarray, row: int) -> float:
    return np.int64(stats[row, TARGET]).view(np.float64)


@helper
def centre_and_reach(low: float, high: float) -> tuple[float, float]:
    """Return the point of [low, high] nearest to zero, from which no distance overflows, and the largest distance."""
    centre = min(max(0.0, low), high)
    return centre, max(high - centre, centre - low)


@helper
def gain_factor(reach: float, unit: float) -> float:
    """Return what turns a node's gain into units that all nodes share."""
    n_units = min(reach / unit, _MAX_UNITS)
    return n_units * n_units


@subroutine
def rescale(stats: np.ndarray, samples: np.ndarray, low: float, high: float) -> float:
    """Round the targets of `samples` for a node with these bounds, and return its reach."""
    centre, reach = centre_and_reach(low, high)
    for i in range(len(samples)):
        row = row_of(samples[i])
        scaled = (_target_of(stats, row) - centre) / reach if reach else 0.0
        stats[row, VALUE] = signed(np.rint(stats[row, WEIGHT] * scaled))
        stats[row, SQUARE] = signed(np.rint(stats[row, WEIGHT] * scaled * scaled))
    return reach


@kernel(writes=("stats", "measured"))
def rescale_nodes(
    stats: np.ndarray, samples: np.ndarray, nodes: np.ndarray, bounds: np.ndarray, measured: np.ndarray
) -> None:
    """Rescale a shard's rows of `nodes` to `bounds`, float64 (nodes, 2), and put their own bounds in `measured`."""
    for i in range(len(nodes)):
        node_samples = samples[nodes[i]["start"] : nodes[i]["stop"]]
        measured[i, 0], measured[i, 1] = target_bounds(stats, node_samples)
        rescale(stats, node_samples, bounds[i, 0], bounds[i, 1])


@kernel()
def node_scale(low: float, high: float, unit: float) -> tuple[float, float, float]:
    """Return the centre, the reach and the gain factor of a node, for callers outside kernels."""
    centre, reach = centre_and_reach(low, high)
    return centre, reach, gain_factor(reach, unit)
