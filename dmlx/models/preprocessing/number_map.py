"""Scaling and filling many columns of numbers at once, in the order in which they lie in memory."""

from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.jit import helper, kernel

_CELLS_PER_CALL = 2**19


class NumberMap(NamedTuple):
    """Each column becomes (value − centre) / scale, or its fill where it is missing. All are float64 (columns,)."""

    centres: np.ndarray
    scales: np.ndarray
    fills: np.ndarray

    def apply(self, numbers: np.ndarray) -> np.ndarray:
        """Return the float64 results for a matrix of numbers. They are in Fortran order if `numbers` is."""
        is_by_column = numbers.flags.f_contiguous
        lines = numbers.T if is_by_column else numbers
        out = np.empty(lines.shape)
        size = max(1, _CELLS_PER_CALL // max(1, lines.shape[1]))

        def fill(start: int) -> None:
            part = slice(start, start + size)
            values = np.require(lines[part], np.result_type(np.float32, lines.dtype), ["C", "A"])
            _map_lines(values, self, start if is_by_column else -1, out[part])

        if len(out) <= size:
            fill(0)
        else:
            engine.map_on_threads(fill, range(0, len(out), size))
        return out.T if is_by_column else out


@kernel(writes=("out",))
def _map_lines(lines: np.ndarray, numbers: NumberMap, first_column: int, out: np.ndarray) -> None:
    """The `lines` are the columns from `first_column` on or, if that is negative, whole rows."""
    for line in range(len(out)):
        if first_column < 0:
            for column in range(out.shape[1]):
                out[line, column] = _mapped(
                    lines[line, column], numbers.centres[column], numbers.scales[column], numbers.fills[column]
                )
        else:
            centre = numbers.centres[first_column + line]
            scale = numbers.scales[first_column + line]
            fill = numbers.fills[first_column + line]
            for row in range(out.shape[1]):
                out[line, row] = _mapped(lines[line, row], centre, scale, fill)


@helper
def _mapped(value: float, centre: float, scale: float, fill: float) -> float:
    scaled = (value - centre) / scale
    return scaled if value == value else fill
