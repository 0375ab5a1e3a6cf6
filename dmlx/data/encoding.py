"""Raw columns as terms, for models that do arithmetic on features.

An ordered column is one dense term: (value − centre) / scale, with missing values at the mean. A categorical column is
a term for each level, of which a row has one. That stays a code, so 4,000 levels cost four bytes a row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from dmlx.data.columns import Column
from dmlx.data.profile import ColumnProfile
from dmlx.data.records import has_form, stored
from dmlx.errors import DmlxError
from dmlx.jit import kernel

NO_TERM = -1
_ROWS_AT_ONCE = 256
_ROUNDINGS_IN_A_CONSTANT = 8  # the widest range of a constant column, in multiples of its values' rounding
# What a subtraction of larger numbers leaves of their rounding: a range between these bounds, with so few bits.
_MIN_RESIDUE = 2.0**-64
_MAX_RESIDUE = 2.0**-24
_RESIDUE_BITS = 8


class Terms(NamedTuple):
    """Encoded rows."""

    dense: np.ndarray  # (rows, ordered columns), C-contiguous: the first terms
    active: np.ndarray  # int32 (rows, categorical columns): the number of the term that is 1, or NO_TERM


@stored
@dataclass(frozen=True)
class Encoding:
    """How raw columns become terms. Calling it encodes rows.

    A missing or unseen category has no term. Dense terms are always centred, which keeps large offsets harmless.
    """

    ordered: list[Column]
    categorical: list[Column]
    centres: np.ndarray  # float64 (ordered,)
    scales: np.ndarray  # float64 (ordered,)
    # float64 (ordered,), or None for zeros. In a column that is constant up to rounding, a value this near to the
    # centre is read as the centre.
    tolerances: np.ndarray | None = None
    # The share of the training weight that each level has, float64 (levels,), and that the missing values of each
    # column have, float64 (categorical,). Only the models that use `typical_terms` keep them.
    level_shares: np.ndarray | None = None
    missing_shares: np.ndarray | None = None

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
        """Return whether the fields, perhaps from a file, agree with each other."""
        agree = all(has_form(field, np.float64, len(self.ordered)) for field in (self.centres, self.scales))
        if self.tolerances is not None:
            agree &= has_form(self.tolerances, np.float64, len(self.ordered))
        if self.level_shares is not None or self.missing_shares is not None:
            agree &= has_form(self.level_shares, np.float64, self.n_terms - len(self.ordered))
            agree &= has_form(self.missing_shares, np.float64, len(self.categorical))
        return agree and bool((self.scales > 0).all())

    def shares_by_column(self) -> list[np.ndarray]:
        """Return `level_shares` as an array for each categorical column, or an empty list if there are none."""
        if self.level_shares is None:
            return []
        return [self.level_shares[start:stop] for start, stop in pairwise(self.first_terms - len(self.ordered))]

    def typical_terms(self, rows: pa.Table) -> Terms:
        """Return the terms of `rows`, with the term ``n_terms + c`` for the typical level of categorical column c.

        That stands for any level, and for a missing value, that no training row had.
        """
        terms = self(rows)
        if self.level_shares is None or self.missing_shares is None:
            return terms
        for index, (column, shares) in enumerate(zip(self.categorical, self.shares_by_column(), strict=True)):
            active = terms.active[:, index]
            is_new = active == NO_TERM
            if self.missing_shares[index] and is_new.any():
                is_new &= np.asarray(column.identities(rows).is_valid())
            if not shares.all():  # an ensemble's member also knows the levels that only other members saw
                is_new |= np.isin(active, self.first_terms[index] + np.flatnonzero(shares == 0))
            active[is_new] = self.n_terms + index
        return terms

    def with_typical_effects(self, weights: np.ndarray) -> np.ndarray:
        """Extend `weights`, (scores, 1 + terms), for `typical_terms`: by each column's mean effect over the rows."""
        effects = [
            (weights[:, 1 + first : 1 + first + len(shares)] * shares).sum(axis=1)
            for first, shares in zip(self.first_terms, self.shares_by_column(), strict=False)
        ]
        return np.column_stack([weights, *effects])

    def __call__(self, rows: pa.Table, dtype: DTypeLike = np.float64) -> Terms:
        dense = np.empty((rows.num_rows, len(self.ordered)), dtype)
        infinite = _standardise(self.values(rows), self.centres, 1 / self.scales, dense) if self.ordered else -1
        if infinite >= 0:
            raise _infinite(self.ordered[infinite])
        return Terms(dense, self.active(rows))

    def values(self, rows: pa.Table) -> np.ndarray:
        """Return the ordered columns unscaled: floats of 32 or 64 bits, (columns, rows), with NaN for missing."""
        values = np.empty((len(self.ordered), rows.num_rows), np.float32)
        for index, column in enumerate(self.ordered):
            numbers = column.numbers(rows)
            if numbers.itemsize > values.itemsize:
                narrow = values
                values = np.empty(narrow.shape)
                values[:index] = narrow[:index]
            values[index] = numbers
        if self.tolerances is not None:
            for index in np.flatnonzero(self.tolerances).tolist():
                values[index] = without_rounding(values[index], self.centres[index], self.tolerances[index])
        return values

    def is_narrow(self, schema: pa.Schema) -> bool:
        """Return whether there are `values`, and they have 32 bits, for a table with this schema."""
        return bool(self.ordered) and self.values(schema.empty_table()).itemsize == 4

    def row_bytes(self, schema: pa.Schema) -> int:
        """Return the bytes that `values` and `active` take for a row of a table with this schema."""
        return (4 if self.is_narrow(schema) else 8) * len(self.ordered) + 4 * len(self.categorical)

    def active(self, rows: pa.Table) -> np.ndarray:
        """Return `Terms.active` alone."""
        active = np.empty((rows.num_rows, len(self.categorical)), np.int32)
        for index, (column, first) in enumerate(zip(self.categorical, self.first_terms, strict=False)):
            codes = column.codes(rows)
            active[:, index] = np.where(codes < 0, NO_TERM, codes + first)
        return active


def fit_encoding(features: Sequence[ColumnProfile], standardize: bool) -> Encoding:
    """Return the encoding of profiled columns.

    With `standardize`, each dense term that varies has a weighted variance of 1, missing values aside.
    """
    ordered = [feature for feature in features if feature.column.levels is None]
    for feature in ordered:
        if feature.moments.has_infinity:
            raise _infinite(feature.column)
        if not math.isfinite(feature.moments.variance):
            raise DmlxError(f"Column {feature.column.name!r} holds values too large to square. Rescale it.")
    scales = [(variance_of(feature) ** 0.5 if standardize else 0) or 1.0 for feature in ordered]
    tolerances = np.array([_tolerance(feature) for feature in ordered])
    return Encoding(
        [feature.column for feature in ordered],
        [feature.column for feature in features if feature.column.levels is not None],
        np.array([_centre(feature) for feature in ordered]),
        np.array(scales),
        tolerances if tolerances.any() else None,
    )


def precision_of(feature: ColumnProfile) -> float:
    """Return the share of its size by which rounding may have moved a value of an ordered column, as it is read."""
    return feature.moments.precision if variance_of(feature) and not feature.column.is_integer else 0.0


def variance_of(feature: ColumnProfile) -> float:
    """Return an ordered column's weighted variance, which is 0 if the column is constant up to rounding."""
    return 0.0 if _tolerance(feature) else feature.moments.variance


def without_rounding(values: np.ndarray, centre: float, tolerance: float) -> np.ndarray:
    """Return `values` with `centre` in place of those that are within `tolerance` of it."""
    return np.where(np.abs(values - centre) <= tolerance, centre, values)


def _tolerance(feature: ColumnProfile) -> float:
    """Return how far rounding can move the values of a column that varies by no more than that, and otherwise 0."""
    low = feature.moments.low
    high = feature.moments.high
    tolerance = _ROUNDINGS_IN_A_CONSTANT * feature.moments.precision * max(-low, high)
    if _is_residue(feature):
        tolerance = max(tolerance, _ROUNDINGS_IN_A_CONSTANT * (high - low))
    return tolerance if 0 < high - low <= tolerance and not feature.column.is_integer else 0.0


def _is_residue(feature: ColumnProfile) -> bool:
    """Return whether a column varies as ``gross - net - tax`` does, by the rounding of numbers that have cancelled.

    Its range is then a small multiple of their last place. Real values in small units use all of their bits.
    """
    span = feature.moments.high - feature.moments.low
    is_float32 = feature.moments.precision >= np.finfo(np.float32).eps
    if is_float32 or not _MIN_RESIDUE <= span < _MAX_RESIDUE:
        return False
    mantissa, _ = math.frexp(span)
    return math.ldexp(mantissa, _RESIDUE_BITS).is_integer()


def _centre(feature: ColumnProfile) -> float:
    """Return the mean, or for a constant one of its values, since its mean can be off by a rounding error."""
    return feature.moments.mean if variance_of(feature) or not feature.moments.weight else feature.moments.low


def _infinite(column: Column) -> DmlxError:
    return DmlxError(f"Column {column.name!r} holds infinity, which this model cannot use. Filter or replace it.")


@kernel(writes=("dense",))
def _standardise(values: np.ndarray, centres: np.ndarray, factors: np.ndarray, dense: np.ndarray) -> int:
    """Transpose `values`, (columns, rows), into `dense`. Return a column that holds infinity, or -1."""
    infinite = -1
    for start in range(0, len(dense), _ROWS_AT_ONCE):
        out = dense[start : start + _ROWS_AT_ONCE]
        for column in range(len(values)):
            source = values[column, start:]
            centre = centres[column]
            factor = factors[column]
            n_infinite = 0
            for row in range(len(out)):
                n_infinite += abs(source[row]) == np.inf
                out[row, column] = (source[row] - centre) * factor if source[row] == source[row] else 0.0
            infinite = column if n_infinite else infinite
    return infinite
