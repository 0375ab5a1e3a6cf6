"""The passes that Huber's loss needs beside the solver's: the target's robust centre and scale, and the loss's width.

The mean and the variance follow a single huge target. Centring on such a mean would round all other targets away.
"""

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.dataset import Dataset
from dmlx.data.plan import Block
from dmlx.data.quantiles import middle_values
from dmlx.data.table import Table
from dmlx.optimize.losses import far_target
from dmlx.optimize.objective import chunk_scores
from dmlx.optimize.problem import Design, Problem, Reader, Rows, chunks, read_rows

# 1.345 standard deviations keep 95 % of least squares' efficiency on normal noise, whose median size is 0.6745.
WIDTH_IN_MEDIANS = 1.345 / 0.6745
_SIZES = 2.0 ** np.arange(-30, 10, 1 / 16)  # of residuals, in units of the target's scale


def robust_centre_and_scale(data: Dataset, is_centred: bool) -> tuple[float, float]:
    """Return the target's weighted median, or 0, and the median distance from that of the targets that differ."""
    assert data.target is not None
    target, moments = str(data.roles.target), data.target.moments
    centre = _median(data.table, target, data.roles.weight) if is_centred else 0.0
    if moments.low == moments.high == centre:
        return centre, 1.0
    name = data.table.unused_name("distance")
    table = data.table.derive([(name, pa.float64())], _distances, [target], target, centre)
    return centre, _median(table, name, data.roles.weight)


def _median(table: Table, name: str, weight: str | None) -> float:
    return float(middle_values(table, [Column(name, "numbers")], weight)[name][0])


def _distances(rows: pa.Table, target: str, centre: float) -> list[np.ndarray]:
    distances = np.abs(Column(target, "numbers").numbers(rows).astype(np.float64) - centre)
    return [np.where(distances > 0, distances, np.nan)]


def omitted_loss(data: Dataset, reader: Reader, width: float) -> float:
    """Return the constant that Huber's loss leaves out of the objective. It takes a pass only if a target is far."""
    assert data.target is not None
    moments = data.target.moments
    far = far_target.py_func(width)  # type: ignore[attr-defined]
    if max(moments.high - reader.centre, reader.centre - moments.low) <= far * reader.scale:
        return 0.0
    names = [name for name in (data.roles.target, data.roles.weight) if name is not None]
    sums = data.table.blocks(names).map(_sum_excess, reader, far)
    return width * engine.compute_one(sums.reduce("linear-far-targets", engine.add)) / data.weights.total


def _sum_excess(block: Block, reader: Reader, far: float) -> float:
    _, targets, weights = reader.weighted_rows(block)
    excess = np.maximum(np.abs(targets) - far, 0)
    with np.errstate(over="ignore"):
        return float((excess * weights if len(weights) else excess).sum())


def width_at(point: np.ndarray, data: Dataset, problem: Problem, reader: Reader) -> tuple[float, float]:
    """Return the width that suits the median residual at `point`, and a bound on the largest residual.

    Rows of huge weight are fitted exactly and say nothing of the noise, so where they dominate every row counts once.
    """
    rows = data.blocks().map(read_rows, reader)
    counts = rows.map(_count_residuals, problem.design, point, problem.weight_ratio == 1)
    totals = engine.compute_one(counts.reduce("linear-residuals", engine.add))
    below = np.cumsum(totals)
    largest = np.inf if totals[-1] else _SIZES[np.flatnonzero(totals)[-1]]
    return float(WIDTH_IN_MEDIANS * _SIZES[np.searchsorted(below, below[-1] / 2)]), float(largest)


def _count_residuals(rows: Rows, design: Design, point: np.ndarray, is_weighted: bool) -> np.ndarray:
    """The weight of the rows whose residual rounds up to each of `_SIZES`."""
    counts = np.zeros(len(_SIZES))
    for chunk in chunks(rows, design):
        places = np.searchsorted(_SIZES[:-1], np.abs(chunk_scores(chunk, point)[:, 0] - chunk.targets))
        counts += np.bincount(places, chunk.weights if is_weighted and len(chunk.weights) else None, len(_SIZES))
    return counts
