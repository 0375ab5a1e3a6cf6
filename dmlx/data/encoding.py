"""Raw columns as terms, for models that do arithmetic on features.

An ordered column is one dense term: (value − centre) / scale, with missing values at the mean. A categorical column is
a term for each level, of which a row has one. That stays a code, so 4,000 levels cost four bytes a row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from dmlx.data.columns import Column
from dmlx.data.matrices import MatrixReader
from dmlx.data.plain_rows import PlainRows
from dmlx.data.profile import ColumnProfile
from dmlx.data.records import has_form, stored
from dmlx.errors import DmlxError
from dmlx.jit import helper, kernel, unsigned

Rows: TypeAlias = pa.Table | PlainRows

NO_TERM = -1
_ROWS_AT_ONCE = 64
_ROUNDINGS_IN_A_CONSTANT = 8  # the widest range of a constant column, in multiples of its values' rounding
# What a subtraction of larger numbers leaves of their rounding: a range between these bounds, with so few bits.
_MIN_RESIDUE = 2.0**-64
_MAX_RESIDUE = 2.0**-24
_RESIDUE_BITS = 8
_MAX_TOLERANCE = _ROUNDINGS_IN_A_CONSTANT * 2.0**-23  # as a share of the values' size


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

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties, so that equal encodings have equal pickles."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def reader(self) -> MatrixReader:
        """The reader of the ordered columns."""
        return MatrixReader(self.ordered)

    def select(self, positions: np.ndarray) -> "Encoding":
        """Return the encoding of only the ordered columns at these positions."""
        ordered = [self.ordered[position] for position in positions.tolist()]
        tolerances = None if self.tolerances is None else self.tolerances[positions]
        return Encoding(ordered, [], self.centres[positions], self.scales[positions], tolerances)

    @cached_property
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

    def typical_terms(self, rows: Rows) -> Terms:
        """Return the terms of `rows`, with the levels of `typical_active`."""
        return Terms(self.dense(rows), self.typical_active(rows))

    def typical_active(self, rows: Rows) -> np.ndarray:
        """Return `active`, with the term ``n_terms + c`` for the typical level of categorical column c.

        That stands for any level, and for a missing value, that no training row had.
        """
        if self.missing_shares is None or not self.categorical:
            return self.active(rows)
        codes = self._codes(rows)
        terms, offsets = self._typical_terms_by_code
        if isinstance(rows, PlainRows):  # whose codes tell missing from unseen already
            return terms[codes + offsets]
        for index in np.flatnonzero(self.missing_shares).tolist():
            if (has_no_level := codes[:, index] < 0).any():
                codes[:, index] -= has_no_level & np.asarray(self.categorical[index].identities(rows).is_valid())
        return terms[codes + offsets]

    @cached_property
    def _typical_terms_by_code(self) -> tuple[np.ndarray, np.ndarray]:
        """The term of each code of each column, and where its code 0 is. -1 is missing, and -2 unseen."""
        assert self.missing_shares is not None
        terms = []
        for index, shares in enumerate(self.shares_by_column()):
            typical = self.n_terms + index
            # An ensemble's member also knows the levels that only other members saw.
            levels = np.where(shares > 0, self.first_terms[index] + np.arange(len(shares)), typical)
            terms.append(np.concatenate([[typical, NO_TERM if self.missing_shares[index] else typical], levels]))
        return np.concatenate(terms).astype(np.int32), np.cumsum([2, *map(len, terms[:-1])])

    def with_typical_effects(self, weights: np.ndarray) -> np.ndarray:
        """Extend `weights`, (scores, 1 + terms), for `typical_terms`: by each column's mean effect over the rows."""
        effects = [
            (weights[:, 1 + first : 1 + first + len(shares)] * shares).sum(axis=1)
            for first, shares in zip(self.first_terms, self.shares_by_column(), strict=False)
        ]
        return np.column_stack([weights, *effects]) if effects else weights

    def __call__(self, rows: Rows, dtype: DTypeLike = np.float64) -> Terms:
        return Terms(self.dense(rows, dtype), self.active(rows))

    def dense(self, rows: Rows, dtype: DTypeLike = np.float64) -> np.ndarray:
        """Return `Terms.dense` alone."""
        values = self.matrix(rows)
        dense = np.empty(values.shape, dtype)
        is_by_row = values.flags.c_contiguous
        if _standardise(values if is_by_row else values.T, is_by_row, self.centres, 1 / self.scales, dense):
            self.refuse_infinity(np.isinf(values).any(axis=0))
        return dense

    def refuse_infinity(self, is_infinite: Any) -> None:
        """Raise an error that names the first ordered column that is marked as holding infinity, if there is one."""
        if is_infinite.any():
            raise _infinite(self.ordered[int(is_infinite.argmax())])

    def matrix(self, rows: Rows, order: Literal["C", "F"] | None = None) -> np.ndarray:
        """Return the ordered columns unscaled, as `MatrixReader.dense` does. The result must not be changed."""
        is_plain = isinstance(rows, PlainRows)
        values = np.asarray(rows.numbers, order=order) if is_plain else self.reader.dense(rows, order=order)
        if self.tolerances is not None:
            values = np.array(values)
            for index in np.flatnonzero(self.tolerances).tolist():
                values[:, index] = without_rounding(values[:, index], self.centres[index], self.tolerances[index])
        return values

    def is_narrow(self, schema: pa.Schema) -> bool:
        """Return whether there are ordered columns, and their `matrix` has 32 bits, for a table with this schema."""
        return bool(self.ordered) and self.reader.dtype(schema).itemsize == 4

    def row_bytes(self, schema: pa.Schema) -> int:
        """Return the bytes that `matrix` and `active` take for a row of a table with this schema."""
        return (4 if self.is_narrow(schema) else 8) * len(self.ordered) + 4 * len(self.categorical)

    def active(self, rows: Rows) -> np.ndarray:
        """Return `Terms.active` alone."""
        codes = self._codes(rows)
        if not codes.size:
            return codes
        # Whole rows of firsts spare NumPy a loop for each short row.
        terms = np.tile(self.first_terms[:-1].astype(np.int32), (len(codes), 1))
        terms += codes
        if codes.min() < 0:
            terms[codes < 0] = NO_TERM
        return terms

    def _codes(self, rows: Rows) -> np.ndarray:
        if isinstance(rows, PlainRows):
            return rows.codes if self.categorical else rows.codes[:, :0]
        codes = np.empty((rows.num_rows, len(self.categorical)), np.int32)
        for index, column in enumerate(self.categorical):
            codes[:, index] = column.codes(rows)
        return codes


def fit_encoding(features: Sequence[ColumnProfile], standardize: bool) -> Encoding:
    """Return the encoding of profiled columns.

    With `standardize`, each dense term that varies has a weighted variance of 1, missing values aside.
    """
    ordered = [feature for feature in features if feature.column.levels is None]
    tolerances = np.array([_tolerance(feature) for feature in ordered])
    weights = np.array([feature.moments.weight for feature in ordered])
    means = np.array([feature.moments.mean for feature in ordered], np.float64)
    lows = np.array([feature.moments.low for feature in ordered], np.float64)
    highs = np.array([feature.moments.high for feature in ordered])
    variances = np.array([feature.moments.variance for feature in ordered])
    is_infinite = (lows == -np.inf) | (highs == np.inf)
    for position in np.flatnonzero(is_infinite | ~np.isfinite(variances)).tolist():
        column = ordered[position].column
        too_large = DmlxError(f"Column {column.name!r} holds values too large to square. Rescale it.")
        raise _infinite(column) if is_infinite[position] else too_large
    varies = (variances > 0) & (tolerances == 0)
    # A constant is centred on one of its values, since its mean can be off by a rounding error.
    centres = np.where(varies | (weights == 0), means, lows)
    return Encoding(
        [feature.column for feature in ordered],
        [feature.column for feature in features if feature.column.levels is not None],
        centres,
        np.where(varies & standardize, np.sqrt(variances), 1.0),
        tolerances if tolerances.any() else None,
    )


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
    if high - low >= _MAX_RESIDUE and high - low > _MAX_TOLERANCE * (abs(low) + abs(high)):
        return 0.0  # as for nearly all columns, of which there may be 100,000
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


def _infinite(column: Column) -> DmlxError:
    return DmlxError(f"Column {column.name!r} holds infinity, which this model cannot use. Filter or replace it.")


@kernel(writes=("dense",))
def _standardise(
    values: np.ndarray, is_by_row: bool, centres: np.ndarray, factors: np.ndarray, dense: np.ndarray
) -> bool:
    """Fill `dense` from `values`, which are (columns, rows) unless `is_by_row`. Return whether any is infinite."""
    n_infinite = 0
    if is_by_row:
        for row in range(len(dense)):
            source = values[row]
            out = dense[row]
            for column in range(len(out)):
                n_infinite += abs(source[column]) == np.inf
                out[column] = _term(source[column], centres[column], factors[column])
        return n_infinite > 0
    for start in range(0, len(dense), _ROWS_AT_ONCE):
        for column in range(len(values)):
            source = values[column, start : start + _ROWS_AT_ONCE]
            centre = centres[column]
            factor = factors[column]
            for row in range(len(source)):
                n_infinite += abs(source[row]) == np.inf
                dense[unsigned(start + row), unsigned(column)] = _term(source[row], centre, factor)
    return n_infinite > 0


@helper
def _term(value: float, centre: float, factor: float) -> float:
    return (value - centre) * factor if value == value else 0.0
