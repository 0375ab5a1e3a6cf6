"""Input in the style of `scipy.stats.bootstrap`: a sequence of samples, and a function of one array for each."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx.data.inputs import is_lazy, one_column
from dmlx.data.packed import array_names
from dmlx.data.sources import offsets_of
from dmlx.errors import DmlxError

SAMPLE_NUMBER = "sample"
_ARRAYS = (np.ndarray, pd.Series, pa.Array, pa.ChunkedArray)


def is_samples(data: Any) -> bool:
    """Return whether `data` is a sequence of samples rather than a table.

    A tuple of sequences always is. A list holds the rows of a table, unless it is a single sequence, or sequences of
    different lengths, or a few long arrays.
    """
    if not isinstance(data, list | tuple) or not data:
        return False
    if not all(isinstance(entry, (list, tuple, range, *_ARRAYS)) for entry in data):
        return False
    lengths = set(map(len, data))
    is_few_arrays = all(isinstance(entry, _ARRAYS) for entry in data) and len(data) < min(lengths)
    return isinstance(data, tuple) or len(data) == 1 or len(lengths) > 1 or is_few_arrays


def as_rows(data: Any) -> Any:
    """Return a lone column as a table: under its own name if it has one, and otherwise as x0."""
    if isinstance(data, pd.Series):
        return data.to_frame()
    is_list = isinstance(data, list | tuple | range) and not is_lazy(data)
    if is_list and all(value is None or pd.api.types.is_scalar(value) for value in data[:1]):
        return paired_table([data])
    return paired_table([data]) if isinstance(data, _ARRAYS) and getattr(data, "ndim", 1) == 1 else data


def paired_table(samples: Sequence[Any]) -> pa.Table:
    """Return paired samples as the columns x0, x1, ... of one table."""
    columns = _columns(samples)
    lengths = {len(column) for column in columns}
    if len(lengths) > 1:
        raise DmlxError(
            f"Paired samples must be equally long, but these have {min(lengths):,} to {max(lengths):,} values."
        )
    return pa.table(columns, array_names(len(columns)))


def stacked_table(samples: Sequence[Any]) -> pa.Table:
    """Return independent samples as one table, in which each has its own column and its own rows.

    In the rows of other samples a column repeats a value of its own, since nulls would turn integers into floats.
    """
    columns = _columns(samples)
    sizes = list(map(len, columns))
    rows = np.arange(sum(sizes))
    padded = [
        column.take(np.clip(rows - start, 0, len(column) - 1))
        for column, start in zip(columns, offsets_of(sizes), strict=False)
    ]
    numbers = np.repeat(np.arange(len(sizes)), sizes)
    return pa.table([*padded, numbers], [*array_names(len(sizes)), SAMPLE_NUMBER])


def _columns(samples: Sequence[Any]) -> list[pa.ChunkedArray]:
    columns = [one_column(sample, f"Sample {number}") for number, sample in enumerate(samples, 1)]
    if not all(map(len, columns)):
        raise DmlxError("A sample has no values.")
    return columns


def as_frame_function(function: Callable[..., Any], n_samples: int) -> Callable[[pd.DataFrame], Any]:
    """Turn a function of `n_samples` arrays into one of a table from `paired_table` or `stacked_table`."""
    options = {"axis": -1} if _requires_axis(function) else {}
    names = array_names(n_samples)

    @wraps(function, assigned=("__name__",), updated=())
    def statistic(rows: pd.DataFrame) -> Any:
        samples = [rows[name].to_numpy() for name in names]
        if SAMPLE_NUMBER in rows:
            numbers = rows[SAMPLE_NUMBER].to_numpy()
            samples = [values[numbers == number] for number, values in enumerate(samples)]
        return function(*samples, **options)

    return statistic


def _requires_axis(function: Callable[..., Any]) -> bool:
    """Return whether `function` is one of SciPy's vectorised statistics, to which it passes `axis`."""
    try:
        axis = inspect.signature(function).parameters.get("axis")
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    return axis is not None and axis.default is axis.empty
