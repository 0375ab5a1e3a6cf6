"""Exact weighted medians of columns that no process holds.

A pass sketches each column within the range that is known to hold its median, which narrows that range some
thousandfold. A column of few distinct values takes one pass, most others two, and none more than six.
"""

from collections.abc import Sequence

import numpy as np

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.plan import Block
from dmlx.data.roles import weights_of
from dmlx.data.sketch import MISSING_KEY, Sketch, from_keys, merge_sketches, sketch_of, to_keys
from dmlx.data.table import Table

_CELLS = 2**14
_TIE = 1e-14  # a share of the weight that is only rounding

Ranges = list[tuple[Column, int, int]]  # each column with its least and its greatest candidate key


def middle_values(table: Table, columns: Sequence[Column], weight: str | None) -> dict[str, np.ndarray]:
    """The lower and the upper median of each column, as `Column.ordered` reads it. Each column must have a value."""
    pending: Ranges = [(column, MISSING_KEY + 1, np.iinfo(np.int64).max) for column in columns]
    found: dict[str, np.ndarray] = {}
    wanted: dict[str, float] = {}  # the weight from the start of the range to the middle
    while pending:
        names = [*(column.name for column, _, _ in pending), *([] if weight is None else [weight])]
        partials = table.blocks(names).map(_sketch_ranges, pending, weight)
        sketches, narrower = engine.compute_one(partials.reduce("median-sketch", _merge)), []
        for (column, _, _), sketch in zip(pending, sketches, strict=True):
            below = np.cumsum(sketch.weight)
            half, slack = wanted.get(column.name, below[-1] / 2), _TIE * below[-1]
            lower, upper = np.minimum(np.searchsorted(below, [half - slack, half + slack]), len(below) - 1)
            if lower < upper or sketch.low[lower] == sketch.high[lower]:
                found[column.name] = from_keys(np.array([sketch.high[lower], sketch.low[upper]]), column.is_integer)
            else:
                wanted[column.name] = half - (below[lower - 1] if lower else 0.0)
                narrower.append((column, int(sketch.low[lower]), int(sketch.high[lower])))
        pending = narrower
    return found


def _sketch_ranges(block: Block, ranges: Ranges, weight: str | None) -> list[Sketch]:
    weights, sketches = weights_of(block, weight), []
    for column, low, high in ranges:
        keys = to_keys(column.ordered(block.rows))
        inside = (keys >= low) & (keys <= high) & (True if weights is None else weights > 0)
        sketches.append(sketch_of(keys[inside], None if weights is None else weights[inside], _CELLS))
    return sketches


def _merge(earlier: list[Sketch], later: list[Sketch]) -> list[Sketch]:
    return [merge_sketches(*pair, _CELLS) for pair in zip(earlier, later, strict=True)]
