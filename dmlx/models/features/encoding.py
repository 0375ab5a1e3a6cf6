"""Raw columns as terms, for models that do arithmetic on features.

An ordered column is one dense term: (value − centre) / scale, with missing values at the mean. A categorical column is
a term for each level, of which a row has one. That stays a code, so 4,000 levels cost four bytes a row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from dmlx.data.columns import Column
from dmlx.data.profile import ColumnProfile
from dmlx.errors import DmlxError
from dmlx.jit import kernel
from dmlx.models.records import has_form, stored

NO_TERM = -1
_ROWS_AT_ONCE = 256


class Terms(NamedTuple):
    dense: np.ndarray  # (rows, ordered columns), C-contiguous: the first terms
    active: np.ndarray  # int32 (rows, categorical columns): the number of the term that is 1, or NO_TERM


@stored
@dataclass(frozen=True)
class Encoding:
    """A missing or unseen category has no term. Dense terms are always centred, which keeps large offsets harmless."""

    ordered: list[Column]
    categorical: list[Column]
    centres: np.ndarray  # float64 (ordered,)
    scales: np.ndarray  # float64 (ordered,)

    @property
    def first_terms(self) -> np.ndarray:
        """The number of each categorical column's first term, and last the number of all terms."""
        return np.cumsum([len(self.ordered), *(len(column.levels or ()) for column in self.categorical)])

    @property
    def n_terms(self) -> int:
        return int(self.first_terms[-1])

    @property
    def term_names(self) -> list[str]:
        levels = [f"{column.name}={level}" for column in self.categorical for level in column.level_values()]
        return [*(column.name for column in self.ordered), *levels]

    def is_sound(self) -> bool:
        """Whether the fields, perhaps from a file, agree with each other."""
        is_alike = all(has_form(own, np.float64, len(self.ordered)) for own in (self.centres, self.scales))
        return is_alike and bool((self.scales > 0).all())

    def __call__(self, rows: pa.Table, dtype: DTypeLike = np.float64) -> Terms:
        dense = np.empty((rows.num_rows, len(self.ordered)), dtype)
        if self.ordered and (infinite := _standardise(self.values(rows), self.centres, 1 / self.scales, dense)) >= 0:
            raise _infinite(self.ordered[infinite])
        return Terms(dense, self.active(rows))

    def values(self, rows: pa.Table) -> np.ndarray:
        """The ordered columns as they are: floats of 32 or 64 bits, (columns, rows), with NaN for missing."""
        values = np.empty((len(self.ordered), rows.num_rows), np.float32)
        for at, column in enumerate(self.ordered):
            if (numbers := column.numbers(rows)).itemsize > values.itemsize:
                values, narrow = np.empty(values.shape), values
                values[:at] = narrow[:at]
            values[at] = numbers
        return values

    def is_narrow(self, schema: pa.Schema) -> bool:
        """Whether there are `values`, and they have 32 bits, for a table with this schema."""
        return bool(self.ordered) and self.values(schema.empty_table()).itemsize == 4

    def row_bytes(self, schema: pa.Schema) -> int:
        """What `values` and `active` take for a row of a table with this schema."""
        return (4 if self.is_narrow(schema) else 8) * len(self.ordered) + 4 * len(self.categorical)

    def active(self, rows: pa.Table) -> np.ndarray:
        """`Terms.active` alone."""
        active = np.empty((rows.num_rows, len(self.categorical)), np.int32)
        for at, (column, first) in enumerate(zip(self.categorical, self.first_terms, strict=False)):
            codes = column.codes(rows)
            active[:, at] = np.where(codes < 0, NO_TERM, codes + first)
        return active


def fit_encoding(features: Sequence[ColumnProfile], standardize: bool) -> Encoding:
    """With `standardize`, each dense term that varies has a weighted variance of 1, missing values aside."""
    ordered = [feature for feature in features if feature.column.levels is None]
    for feature in ordered:
        if feature.moments.has_infinity:
            raise _infinite(feature.column)
        if not math.isfinite(feature.moments.variance):
            raise DmlxError(f"Column {feature.column.name!r} holds values too large to square. Rescale it.")
    # The mean of a constant can be off by a rounding error, which would not centre it at exactly 0.
    centres = [m.low if m.low == m.high else m.mean for m in (feature.moments for feature in ordered)]
    scales = [(feature.moments.variance**0.5 if standardize else 0) or 1.0 for feature in ordered]
    categorical = [feature.column for feature in features if feature.column.levels is not None]
    return Encoding([feature.column for feature in ordered], categorical, np.array(centres), np.array(scales))


def _infinite(column: Column) -> DmlxError:
    return DmlxError(f"Column {column.name!r} holds infinity, which this model cannot use. Filter or replace it.")


@kernel(writes=("dense",))
def _standardise(values: np.ndarray, centres: np.ndarray, factors: np.ndarray, dense: np.ndarray) -> int:
    """Transpose `values`, (columns, rows), into `dense`. Returns a column that holds infinity, or -1."""
    infinite = -1
    for start in range(0, len(dense), _ROWS_AT_ONCE):
        out = dense[start : start + _ROWS_AT_ONCE]
        for column in range(len(values)):
            own, centre, factor, n_infinite = values[column, start:], centres[column], factors[column], 0
            for row in range(len(out)):
                n_infinite += abs(own[row]) == np.inf
                out[row, column] = (own[row] - centre) * factor if own[row] == own[row] else 0.0
            infinite = column if n_infinite else infinite
    return infinite
