"""A metric's arguments as plain NumPy arrays, which need no table, profile or graph.

`ArrayColumns` reads the common cases: arrays of numbers, and labels that are a short range of whole numbers. It raises
no error of its own. It raises `NeedsTable` for whatever could need one, and the caller then goes through a `Table`.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx.data.identity import codes_in
from dmlx.data.roles import MAX_CLASSES

_MAX_LABEL = 2**24  # every type of number holds the whole numbers up to this


class NeedsTable(Exception):
    """The arrays are unusual or invalid."""


class _Labels(NamedTuple):
    classes: pa.Array  # those that occur, sorted
    offsets: np.ndarray  # of each class from the lowest
    lowest: int


class ArrayColumns:
    """Equally long arrays of numbers, by name."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self.arrays = {name: _plain_array(values) for name, values in columns.items()}
        self.n_rows, *other_lengths = set(map(len, self.arrays.values()))
        if other_lengths or not self.n_rows:
            raise NeedsTable
        self._labels: dict[str, _Labels] = {}
        self._lookups: dict[str, np.ndarray | None] = {}

    def classes(self, name: str) -> pa.Array:
        """Return the sorted labels in a column."""
        values = self.arrays[name]
        lowest = values.min().item()
        highest = values.max().item()
        if not (-_MAX_LABEL < lowest <= highest < min(_MAX_LABEL, lowest + MAX_CLASSES)):
            raise NeedsTable
        if values.dtype.kind == "f" and (np.floor(values) != values).any():
            raise NeedsTable
        lowest = int(lowest)
        offsets = np.arange(int(highest) - lowest + 1)
        if len(offsets) > 2:
            # The first rows mostly show that every class occurs.
            for part in (values[: 32 * len(offsets)], values):
                if (occurs := np.bincount(_offsets_from(part, lowest), minlength=len(offsets)) > 0).all():
                    break
            offsets = offsets[occurs]
        classes = pa.array((offsets + lowest).astype(values.dtype))
        self._labels[name] = _Labels(classes, offsets, lowest)
        return classes

    def codes(self, name: str, rows: slice, classes: pa.Array) -> np.ndarray:
        """Return each row's position in `classes`, which must be the same in every call and include the column's."""
        labels = self._labels[name]
        if name not in self._lookups:
            codes = np.arange(len(classes)) if labels.classes.equals(classes) else codes_in(labels.classes, classes)
            lookup = np.zeros(labels.offsets[-1] + 1, np.int64)
            lookup[labels.offsets] = codes
            self._lookups[name] = None if (codes == labels.offsets).all() else lookup
        offsets = _offsets_from(self.arrays[name][rows], labels.lowest)
        return offsets if (known := self._lookups[name]) is None else known.take(offsets)


class ArrayBlock(NamedTuple):
    """Some rows of `ArrayColumns`."""

    columns: ArrayColumns
    rows: slice

    def numbers(self, name: str, role: str) -> np.ndarray:
        """Return a column of finite floats."""
        values = self.columns.arrays[name][self.rows]
        if values.dtype.kind != "f":
            return values.astype(np.float64)
        if not np.isfinite(values).all():
            raise NeedsTable
        return values

    def codes(self, name: str, classes: pa.Array) -> np.ndarray:
        return self.columns.codes(name, self.rows, classes)

    def weights(self, name: str | None) -> np.ndarray | None:
        if name is None:
            return None
        weights = self.numbers(name, "weight").astype(np.float64, copy=False)
        if weights.min() < 0:
            raise NeedsTable
        return weights


def _plain_array(values: Any) -> np.ndarray:
    if type(values) is pd.Series and isinstance(values.dtype, np.dtype):
        values = values.to_numpy()
    is_flat = type(values) is np.ndarray and values.ndim == 1
    if not (is_flat and values.dtype.char in "?bhilqBHILQfd" and values.dtype.isnative and values.flags.aligned):
        raise NeedsTable
    return values


def _offsets_from(labels: np.ndarray, lowest: int) -> np.ndarray:
    whole = labels.astype(np.int64, copy=False)
    return whole - lowest if lowest else whole
