"""How a model reads a column: as ordered numbers or as category codes, whatever type stores it."""

import math
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.identity import (
    codes_in,
    comparable,
    distinct_values,
    exact_numbers,
    family_of,
    standard_numbers,
)
from dmlx.data.packed import packed_column
from dmlx.data.schemas import (
    LARGEST_EXACT_FLOAT,
    decimals_as_floats,
    is_number_list,
    is_utf8,
    nan_to_null,
    widen_floats,
)
from dmlx.errors import DmlxError

# Only the inputs of a SQL expression can be "nested values": structs, maps and lists.
Holds = Literal["numbers", "text", "timestamps", "durations", "times of day", "nested values"]

MISSING_INTEGER = np.iinfo(np.int64).min
_LARGEST = np.iinfo(np.int64).max
_FLOAT_DIGITS = 15  # float64 keeps apart all decimals of this many digits
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


@lru_cache(maxsize=64)
def holds(kind: pa.DataType) -> Holds | None:
    """Return the family of values that a column of this type has, or None if no model can use it."""
    return cast("Holds | None", family_of(kind))


def unusable(field: pa.Field, place: str = "") -> DmlxError:
    """Return the error for a column whose type no model can use."""
    cause = ", and its lists are empty or differ in length" if is_number_list(field.type) else ""
    return DmlxError(
        f"Column {field.name!r}{place} is {field.type}{cause}. Models use numbers, booleans, text, times, and lists of "
        "numbers of one length. Drop the column, or derive such values from it."
    )


@dataclass(frozen=True)
class Column:
    """One column as a fitted model knows it.

    Numbers are read as floats, and times as whole microseconds. Where that would round some value, `exact` is set, and
    they are read as 64-bit integers and as nanoseconds. `levels` is a categorical column's sorted vocabulary.

    A `wide` column has numbers that int64 cannot hold either, or bytes that are not UTF-8. Its levels are decimals or
    bytes. If floats would merge its ordered values, trees read each as its position among the sorted `ranks`.
    """

    name: str
    holds: Holds
    exact: bool = False
    levels: pa.Array | None = None
    wide: bool = False
    ranks: pa.Array | None = None
    empty: bool = False  # The training rows had no value, so the type that they gave it says nothing.
    by_identity: bool = False  # Models of format 1 round each value before they look it up in `levels`.
    partial: bool = False  # `levels` lacks some of the training values, so another value need not be new.

    @classmethod
    def of(cls, field: pa.Field) -> "Column":
        """Return the column of a field, or refuse its type."""
        if (family := holds(field.type)) is None:
            raise unusable(field)
        return cls(field.name, family)

    @property
    def kind(self) -> Literal["ordered", "categorical"]:
        """Either "ordered" or "categorical"."""
        return "ordered" if self.levels is None else "categorical"

    @property
    def is_integer(self) -> bool:
        """Whether `ordered` gives integers."""
        return self.exact or self.ranks is not None or self.holds != "numbers"

    def ordered(self, rows: pa.Table) -> np.ndarray:
        """Return values that sort like the column's: floats with NaN for missing, or int64 with MISSING_INTEGER."""
        values = self._values(rows)
        if self.holds != "numbers":
            return _ticks(values, 1 if self.exact else 1000)
        if self.ranks is not None:
            return _ranks(values, self.ranks)
        return _integers(values) if self.exact else _floats(values)

    def ordered_value(self, value: int) -> Any:
        """Return the number that an integer from `ordered` stands for."""
        if self.ranks is None:
            return value
        return _as_written(self.ranks[min(int(value), len(self.ranks) - 1)].as_py())

    def numbers(self, rows: pa.Table) -> np.ndarray:
        """Return float32 or float64 values, with NaN for missing. Times are in seconds, since 1970 for timestamps."""
        if self.holds == "numbers":
            return _floats(self._values(rows))
        ticks = self.ordered(rows)
        return np.where(ticks == MISSING_INTEGER, np.nan, ticks / (1e9 if self.exact else 1e6))

    def identities(self, rows: pa.Table) -> pa.ChunkedArray:
        """Return the values in the type that stores them, with null for missing."""
        return comparable(self._values(rows))

    def categories(self, rows: pa.Table) -> pa.Array | pa.ChunkedArray:
        """Return the values as text, float64 or int64, with null for missing. A wide column is not converted."""
        if self.wide:
            return self.identities(rows)
        if self.holds == "text":
            try:
                return self._values(rows).cast(pa.string())
            except pa.ArrowInvalid as error:
                raise DmlxError(f"Column {self.name!r} holds bytes that are not UTF-8 text.") from error
        if self.by_identity and not self.is_integer and self._values(rows).type == pa.float32():
            return widen_floats(self.identities(rows))
        values = self.ordered(rows)
        if self.is_integer:
            return pa.array(values, mask=values == MISSING_INTEGER)
        return pa.array(values.astype(np.float64) + 0.0, from_pandas=True)  # adding zero turns -0.0 into 0.0

    def with_levels(self, distinct: pa.Array) -> "Column":
        """Return the column with these distinct values as its levels, in a type that their storage does not decide."""
        column = replace(self, levels=distinct, by_identity=True)
        if self.holds == "text":
            wide = not is_utf8(distinct)
            return replace(column, levels=distinct.cast(pa.binary() if wide else pa.string()), wide=wide)
        if self.holds == "numbers":
            levels = standard_numbers(distinct)
            return replace(
                column, levels=levels, exact=levels.type == pa.int64(), wide=pa.types.is_decimal(levels.type)
            )
        return column

    def codes(self, rows: pa.Table) -> np.ndarray:
        """Return each value's position in `levels` as int32, with -1 for missing and unseen values."""
        assert self.levels is not None
        if not self.by_identity:
            return np.asarray(pc.index_in(self.categories(rows), value_set=self.levels).fill_null(-1))
        if self.holds in ("text", "numbers"):
            return codes_in(self._values(rows), self.levels)
        time_type = {"timestamps": pa.timestamp, "durations": pa.duration, "times of day": pa.time64}[self.holds]
        return codes_in(self._values(rows), self.levels.cast(time_type("ns" if self.exact else "us")))

    def level_values(self) -> list[Any]:
        """Return the levels as people would write them: 7 rather than 7.0, and times as times."""
        assert self.levels is not None
        if self.holds in ("text", "numbers"):
            return [_as_written(value) for value in self.levels.to_pylist()]
        unit = "ns" if self.exact else "us"
        return self.levels.cast(pa.timestamp(unit) if self.holds == "timestamps" else pa.duration(unit)).to_pylist()

    def would_round(self, rows: pa.Table) -> bool:
        """Return whether floats or microseconds would change some value or, for an `exact` column, int64 would."""
        values = self._values(rows)
        if pa.types.is_decimal(values.type):
            return not (_fits_int64(values) if self.exact else _decimals_fit_floats(values))
        if pa.types.is_integer(values.type) and values.type.bit_width == 64:
            return _largest_magnitude(values) > (_LARGEST if self.exact else LARGEST_EXACT_FLOAT)
        if self.exact or getattr(values.type, "unit", None) != "ns":
            return False
        return bool((values.cast(pa.int64()).drop_null().to_numpy() % 1000).any())

    def _values(self, rows: pa.Table) -> pa.ChunkedArray:
        packed = packed_column(rows, self.name)
        values = rows[self.name] if packed is None else pa.chunked_array([pa.array(packed, from_pandas=True)])
        if holds(values.type) == self.holds and not pa.types.is_null(values.type):
            return values
        # A column with no values has no telling type: pandas makes it float, and Arrow null.
        if self.empty or nan_to_null(values).null_count == len(values):
            kind = {"numbers": pa.float32(), "text": pa.string()}.get(self.holds, pa.duration("us"))
            return pa.chunked_array([pa.nulls(len(values), kind)])
        raise DmlxError(f"Column {self.name!r} held {self.holds} when the model was fitted, but now is {values.type}.")


def _as_written(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else Decimal(format(value, "f").rstrip("0"))
    return value


def _largest_magnitude(values: pa.ChunkedArray) -> int:
    """Return the largest absolute value, rounded up."""
    ends = [end.as_py() or 0 for end in pc.min_max(comparable(values)).values()]
    return max(-math.floor(ends[0]), math.ceil(ends[1]))


def _fits_int64(values: pa.ChunkedArray) -> bool:
    try:
        return _largest_magnitude(values.cast(pa.int64())) <= _LARGEST
    except pa.ArrowInvalid:
        return False


def _decimals_fit_floats(values: pa.ChunkedArray) -> bool:
    """Whether each decimal is the shortest spelling of its float."""
    largest = _largest_magnitude(values)
    if largest > LARGEST_EXACT_FLOAT:
        return False
    if min(values.type.precision, len(str(largest)) + values.type.scale) <= _FLOAT_DIGITS:
        return True
    try:
        return decimals_as_floats(values).cast(pa.string()).cast(values.type).equals(values)
    except pa.ArrowInvalid:
        return False


def _ranks(values: pa.ChunkedArray, ranks: pa.Array) -> np.ndarray:
    """Return how many of `ranks` are less than each value."""
    distinct, rows = distinct_values(values)
    positions = codes_in(distinct, ranks).astype(np.int64)
    if (is_between := positions < 0).any():
        between = np.array(exact_numbers(distinct.filter(is_between)), object)
        positions[is_between] = np.searchsorted(np.array(exact_numbers(ranks), object), between)
    return np.append(positions, MISSING_INTEGER)[rows]


def _floats(values: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_decimal(values.type):
        values = decimals_as_floats(values)
    elif not pa.types.is_floating(values.type):
        values = values.cast(pa.float32() if values.type.bit_width <= 16 else pa.float64(), safe=False)
    return values.to_numpy()


def _integers(values: pa.ChunkedArray) -> np.ndarray:
    """Values beyond int64 saturate, which keeps them beyond every value that an exact column was fitted on."""
    if pa.types.is_integer(values.type) or pa.types.is_decimal(values.type):
        if _fits_int64(values):
            return values.cast(pa.int64()).fill_null(MISSING_INTEGER).to_numpy()
        distinct, rows = distinct_values(values)
        clipped = [min(max(math.ceil(number), -_LARGEST), _LARGEST) for number in distinct.to_pylist()]
        return np.array([*clipped, MISSING_INTEGER], np.int64)[rows]
    floats = np.ceil(_floats(values).astype(np.float64))
    limit = np.nextafter(2.0**63, 0)
    return np.where(np.isnan(floats), float(MISSING_INTEGER), np.clip(floats, -limit, limit)).astype(np.int64)


def _ticks(values: pa.ChunkedArray, tick_nanoseconds: int) -> np.ndarray:
    """Return times as whole ticks. Zones do not matter, since Arrow stores UTC. Values beyond int64 saturate."""
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("ms"))
    elif pa.types.is_time32(values.type):
        values = values.cast(pa.time64("us"))
    unit = _NANOSECONDS[values.type.unit]
    stored = values.cast(pa.int64()).fill_null(MISSING_INTEGER).to_numpy()
    if unit == tick_nanoseconds:
        return stored
    if unit < tick_nanoseconds:
        ticks = stored // (tick_nanoseconds // unit)
    else:
        factor = unit // tick_nanoseconds
        ticks = np.clip(stored, -(_LARGEST // factor), _LARGEST // factor) * factor
    return np.where(stored == MISSING_INTEGER, MISSING_INTEGER, ticks)
