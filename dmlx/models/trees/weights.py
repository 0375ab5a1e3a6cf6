"""The sizes of a table's weights, and narrowing gaps between them that integer sums could not span.

One pass over the weight column sums the weights by their binary exponent.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.dataset import Dataset, Inputs, load_roles
from dmlx.data.plan import Block
from dmlx.data.roles import weights_of

_EXPONENTS = np.arange(-1074, 1025)
_GAP_BITS = 10  # weights that are 2**10 times apart are of another order
_FEW = 0.05  # a small share of the rows
_FEW_ROWS = 10
_RANGE_BITS = 32  # the total may be 2**32 times a light row's weight, which leaves that row some bits in every sum


class WeightSummary(NamedTuple):
    """Sums over the positive weights, each written as mantissa × 2**exponent, with one entry for each exponent."""

    n_rows: np.ndarray
    mantissas: np.ndarray
    squared_mantissas: np.ndarray
    lowest: float
    highest: float

    def exponent_at(self, share: float) -> int:
        """Return the place in the arrays of the weight that has `share` of the rows below it."""
        return int(np.searchsorted(np.cumsum(self.n_rows), max(1, int(share * self.n_rows.sum()))))

    def ordinary(self) -> tuple[int, float, float]:
        """Return the number of rows, their total weight and Kish's effective sample size, without the outliers.

        An outlier weighs over a thousand times as much as 95 % of the rows do.
        """
        typical = self.exponent_at(1 - _FEW)
        kept = slice(typical + _GAP_BITS + 1)
        exponents = _EXPONENTS[kept] - _EXPONENTS[typical]
        total = np.ldexp(self.mantissas[kept], exponents).sum()
        squares = np.ldexp(self.squared_mantissas[kept], 2 * exponents).sum()
        return int(self.n_rows[kept].sum()), float(np.ldexp(total, _EXPONENTS[typical])), float(total * total / squares)


def summarise_weights(data: Dataset) -> WeightSummary:
    """Summarise the weights of `data`, which must have some. The table remembers the result."""
    name = data.roles.weight
    assert name is not None

    def scan() -> WeightSummary:
        partials = data.table.blocks([name]).map(_summarise_block, name)
        return engine.compute_one(partials.reduce("tree-weights", _merge))

    return data.table.memo.keep(("weight summary", name), scan)


def _summarise_block(block: Block, name: str) -> WeightSummary:
    weights = weights_of(block, name)
    assert weights is not None
    positive = weights[weights > 0]
    mantissas, exponents = np.frexp(positive)
    sums = [np.bincount(exponents - _EXPONENTS[0], part, len(_EXPONENTS)) for part in (None, mantissas, mantissas**2)]
    return WeightSummary(sums[0], sums[1], sums[2], float(positive.min(initial=np.inf)), float(positive.max(initial=0)))


def _merge(first: WeightSummary, second: WeightSummary) -> WeightSummary:
    lowest = min(first.lowest, second.lowest)
    return engine.add(first, second)._replace(lowest=lowest, highest=max(first.highest, second.highest))


def effective_share(data: Dataset) -> float:
    """Return Kish's effective sample size as a share of the rows. Outliers are left out, if they would decide it."""
    share = _plain_effective_share(data)
    if share >= _FEW:
        return share
    n_rows, _, n_effective = summarise_weights(data).ordinary()
    return n_effective / n_rows


def _plain_effective_share(data: Dataset) -> float:
    """Return 0 if the squares of the weights have overflowed or vanished."""
    weights = data.weights
    return weights.total / weights.squares * weights.total / weights.n_positive if weights.squares else 0.0


def narrow_weight_gaps(data: Dataset, inputs: Inputs, max_bins: int) -> Dataset:
    """Return `data`, with weights that are orders apart brought closer if the lighter rows would be rounded away.

    The heavier rows still outweigh all the lighter ones together, on 2,000 rows by two million times. They therefore
    decide every node that they are in, as before, and the other nodes are fitted at full precision.
    """
    weights = data.weights
    are_small_counts = not weights.n_fractional and weights.total <= 2**_RANGE_BITS
    # An ensemble fits many members, so these save the pass unless their own profile shows outliers.
    shows_outliers = not _plain_effective_share(data) >= max(_FEW, _FEW_ROWS / weights.n_positive)
    is_plain_member = inputs.shared_features is not None and not shows_outliers
    if are_small_counts or is_plain_member:
        return data
    shifts = _shifts(summarise_weights(data))
    if not shifts.any():
        return data
    name = data.table.unused_name("weight")
    old_name = str(data.roles.weight)
    table = data.table.derive([(name, pa.float64())], _shifted_weights, [old_name], old_name, shifts)
    target_use = data.target.use if data.target else None
    profile = load_roles(replace(inputs, table=table, weight=name), target_use, bins=max_bins)  # type: ignore[arg-type]
    target = profile.columns[-1] if data.target else None
    return replace(data, table=table, roles=data.roles._replace(weight=name), target=target, weights=profile.weights)


def _shifts(summary: WeightSummary) -> np.ndarray:
    """Return the power of two by which the weights of each exponent are divided. The median weight stays as it is."""
    present = np.flatnonzero(summary.n_rows)
    gaps = np.diff(present)
    is_wide = (gaps > _GAP_BITS) & (present[:-1] >= summary.exponent_at(_FEW))
    starts = np.append(0, present[1:][is_wide])
    log_totals = np.full(len(_EXPONENTS), -np.inf)
    log_totals[present] = np.log2(summary.mantissas[present]) + _EXPONENTS[present]
    rises = np.diff(np.logaddexp2.reduceat(log_totals, starts))  # from each order's total to the next one's
    allowed_bits = max(4.0, _RANGE_BITS - math.log2(summary.n_rows.sum()))
    steps = np.zeros(len(_EXPONENTS), np.int32)
    if rises.clip(min=0).sum() > allowed_bits:
        steps[starts[1:]] = np.clip(np.ceil(rises - allowed_bits / len(rises)), 0, gaps[is_wide] - 2)
    shifts = np.cumsum(steps, dtype=np.int32)
    return shifts - shifts[summary.exponent_at(0.5)]


def _shifted_weights(rows: pa.Table, name: str, shifts: np.ndarray) -> list[np.ndarray]:
    weights = weights_of(Block(0, rows), name)
    assert weights is not None
    shifted = np.ldexp(weights, -shifts[np.frexp(weights)[1] - _EXPONENTS[0]])
    is_count = (weights % 1 == 0) & (shifted >= 1)
    return [np.where(is_count, np.rint(shifted), shifted)]
