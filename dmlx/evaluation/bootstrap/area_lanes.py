"""The areas under one class's curves for many replicates at once, with a vector lane for each replicate.

This needs each row's counts side by side, which pays if several classes share them. The arithmetic is that of the scan
of one replicate in `rank_statistics`, step for step, so the size of a batch never changes a result.
"""

from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, kernel


class Lanes(NamedTuple):
    """Running sums, each float64 (replicates,)."""

    area: np.ndarray  # twice the area
    precision: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray
    true_before: np.ndarray  # this and the next are those before the present tie
    false_before: np.ndarray


@kernel(writes=("sums",))
def scan_lanes(
    counts: np.ndarray,
    positions: np.ndarray,
    values: np.ndarray,
    ends_tie: np.ndarray,
    with_precision: bool,
    sums: Lanes,
) -> None:
    """Add sorted rows to `sums`. `counts` is (window, replicates), and the values are negative for negative rows."""
    for row in range(len(positions)):
        totals = sums.true_positives if values[row] > 0 else sums.false_positives
        row_counts = counts[positions[row]]
        weight = abs(values[row])
        for lane in range(len(totals)):
            totals[lane] += row_counts[lane] * weight
        if ends_tie[row]:
            _end_tie(sums, with_precision)


@helper
def _end_tie(sums: Lanes, with_precision: bool) -> None:
    area, precision, true_positives, false_positives, true_before, false_before = sums
    for lane in range(len(area)):
        area[lane] += (false_positives[lane] - false_before[lane]) * (true_positives[lane] + true_before[lane])
    for lane in range(len(area) if with_precision else 0):
        hits = true_positives[lane]
        gain = (hits - true_before[lane]) * hits / (hits + false_positives[lane])
        precision[lane] += gain if hits > 0 else 0.0
    for lane in range(len(area)):
        true_before[lane] = true_positives[lane]
    for lane in range(len(area)):
        false_before[lane] = false_positives[lane]
