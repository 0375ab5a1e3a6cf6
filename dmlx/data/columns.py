"""How a model reads a column: as ordered numbers or as category codes, whatever type stores it."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.schemas import decimals_as_floats, is_number, is_number_list, nan_to_null
from dmlx.errors import DmlxError

# Only the inputs of a SQL expression can be "nested values": structs, maps and lists.
Holds = Literal["numbers", "text", "timestamps", "durations", "times of day", "nested values"]

MISSING_INTEGER = np.iinfo(np.int64).min
_LARGEST = np.iinfo(np.int64).max
_FLOAT_EXACT = 2**53
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def holds(kind: pa.DataType) -> Holds | None:
    """What a column of this type holds, or None if no model can use it."""
    if is_number(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return "numbers"
    if pa.types.is_string(kind) or pa.types.is_binary(kind):
        return "text"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "timestamps"
    if pa.types.is_duration(kind):
        return "durations"
    return "times of day" if pa.types.is_time(kind) else None


def unusable(field: pa.Field, place: str = "") -> DmlxError:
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
    """

    name: str
    holds: Holds
    exact: bool = False
    levels: pa.Array | None = None

    @classmethod
    def of(cls, field: pa.Field) -> "Column":
        if (held := holds(field.type)) is None:
            raise unusable(field)
        return cls(field.name, held)

    @property
    def kind(self) -> str:
        return "ordered" if self.levels is None else "categorical"

    @property
    def is_integer(self) -> bool:
        """Whether `ordered` gives integers."""
        return self.exact or self.holds != "numbers"

    def ordered(self, rows: pa.Table) -> np.ndarray:
        """Values that sort like the column's: floats with NaN for missing, or int64 with MISSING_INTEGER."""
        values = self._values(rows)
        if self.holds != "numbers":
            return _ticks(values, 1 if self.exact else 1000)
        return _integers(values) if self.exact else _floats(values)

    def numbers(self, rows: pa.Table) -> np.ndarray:
        """Floats of 32 or 64 bits, with NaN for missing. Times are in seconds, since 1970 for timestamps."""
        if self.holds == "numbers":
            return _floats(self._values(rows))
        ticks = self.ordered(rows)
        return np.where(ticks == MISSING_INTEGER, np.nan, ticks / (1e9 if self.exact else 1e6))

    def categories(self, rows: pa.Table) -> pa.Array | pa.ChunkedArray:
        """The values as the vocabulary spells them: text, float64 or int64, with null for missing."""
        if self.holds != "text":
            values = self.ordered(rows)
            if self.is_integer:
                return pa.array(values, mask=values == MISSING_INTEGER)
            return pa.array(values.astype(np.float64) + 0.0, from_pandas=True)  # adding zero turns -0.0 into 0.0
        try:
            return self._values(rows).cast(pa.string())
        except pa.ArrowInvalid as error:
            raise DmlxError(f"Column {self.name!r} holds bytes that are not UTF-8 text.") from error

    def codes(self, rows: pa.Table) -> np.ndarray:
        """Positions in `levels` as int32, with -1 for missing and unseen values."""
        return codes_in(self.categories(rows), self.levels)

    def level_values(self) -> list[Any]:
        """The levels as people would write them: 7 rather than 7.0, and times as times."""
        assert self.levels is not None
        if self.holds in ("text", "numbers"):
            values = self.levels.to_pylist()
            return [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
        unit = "ns" if self.exact else "us"
        return self.levels.cast(pa.timestamp(unit) if self.holds == "timestamps" else pa.duration(unit)).to_pylist()

    def would_round(self, rows: pa.Table) -> bool:
        """Whether these rows need `exact`."""
        values = self._values(rows)
        if pa.types.is_integer(values.type) and values.type.bit_width == 64:
            # Unsigned values beyond int64, such as hashes, are better rounded than saturated.
            return _FLOAT_EXACT < max(abs(end.as_py() or 0) for end in pc.min_max(values).values()) <= _LARGEST
        if getattr(values.type, "unit", None) != "ns":
            return False
        return bool((values.cast(pa.int64()).drop_null().to_numpy() % 1000).any())

    def _values(self, rows: pa.Table) -> pa.ChunkedArray:
        values = rows[self.name]
        if holds(values.type) == self.holds and not pa.types.is_null(values.type):
            return values
        # A column with no values has no telling type: pandas makes it float, and Arrow null.
        if nan_to_null(values).null_count == len(values):
            kind = {"numbers": pa.float32(), "text": pa.string()}.get(self.holds, pa.duration("us"))
            return pa.chunked_array([pa.nulls(len(values), kind)])
        raise DmlxError(f"Column {self.name!r} held {self.holds} when the model was fitted, but now is {values.type}.")


def codes_in(values: pa.Array | pa.ChunkedArray, levels: pa.Array) -> np.ndarray:
    return np.asarray(pc.index_in(values, value_set=levels).fill_null(-1))


def _floats(values: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_decimal(values.type):
        values = decimals_as_floats(values)
    elif not pa.types.is_floating(values.type):
        values = values.cast(pa.float32() if values.type.bit_width <= 16 else pa.float64(), safe=False)
    return values.to_numpy()


def _integers(values: pa.ChunkedArray) -> np.ndarray:
    """Values beyond int64 saturate."""
    if pa.types.is_integer(values.type):
        if values.type == pa.uint64():
            values = pc.min_element_wise(values, pa.scalar(_LARGEST, pa.uint64()), skip_nulls=False)
        return values.cast(pa.int64()).fill_null(MISSING_INTEGER).to_numpy()
    floats = np.ceil(_floats(values).astype(np.float64))
    limit = np.nextafter(2.0**63, 0)
    return np.where(np.isnan(floats), float(MISSING_INTEGER), np.clip(floats, -limit, limit)).astype(np.int64)


def _ticks(values: pa.ChunkedArray, tick_nanoseconds: int) -> np.ndarray:
    """Times as whole ticks. Zones do not matter, since Arrow stores UTC. Values beyond int64 saturate."""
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
