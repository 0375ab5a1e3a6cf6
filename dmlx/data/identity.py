"""When two ids, levels, groups or labels are the same value, whatever types store them.

Numbers are the same if they are written the same in full: 7, 7.0 and the decimal 7.00 are one value, and 2**63 and
2**63 + 1 are two. A float that is not whole stands for its shortest decimal spelling, so 0.1 is one value as a float32,
a float64 and a decimal. Text is the same as its UTF-8 bytes. Times are the same if they are the same instant.

Conversions between types run on distinct values only. Those that Arrow cannot do exactly go through Python.
"""

from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.schemas import LARGEST_EXACT_FLOAT, is_number, is_utf8, nan_to_null, widen_floats
from dmlx.data.text_codes import encode_texts, is_long_text, text_positions
from dmlx.errors import DmlxError

Values: TypeAlias = pa.Array | pa.ChunkedArray

_MAX_DIGITS = 76  # of a decimal256
_MAX_CANDIDATES = 2048
_ROWS_PER_CANDIDATE = 4
_MAX_HASHED_LEVELS = 2**16


def family_of(kind: pa.DataType) -> str | None:
    """Return the group of types whose values can equal those of `kind`, or None if they cannot be ids."""
    if is_number(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return "numbers"
    if pa.types.is_string(kind) or is_bytes(kind):
        return "text"
    if pa.types.is_dictionary(kind):  # as a block holds very long texts
        return family_of(kind.value_type)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "timestamps"
    if pa.types.is_duration(kind):
        return "durations"
    return "times of day" if pa.types.is_time(kind) else None


def is_bytes(kind: pa.DataType) -> bool:
    """Return whether `kind` is a binary type."""
    return pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind)


def comparable(values: Values) -> Values:
    """Return the same values in a form that Arrow can hash and sort: NaN becomes null, and -0.0 becomes 0.0."""
    kind = values.type
    if pa.types.is_floating(kind):
        return nan_to_null(pc.add(values, pa.scalar(0.0, kind)))
    if pa.types.is_decimal(kind) and kind.scale < 0:
        return values.cast(pa.decimal256(min(_MAX_DIGITS, kind.precision - kind.scale), 0))
    return values


def distinct_values(values: Values) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values that are not missing, and each row's position among them.

    A missing row gets the position after the last value.
    """
    values = comparable(values)
    if pa.types.is_dictionary(values.type):
        encoded = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        used, positions = distinct_values(encoded.indices)
        return encoded.dictionary.take(used), positions
    if pa.types.is_null(values.type):
        values = values.cast(pa.float64())
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if isinstance(values, pa.Array) and is_long_text(values):
        distinct, codes = encode_texts(values)
        return distinct, np.where(codes < 0, np.int32(len(distinct)), codes) if values.null_count else codes
    encoded = pc.dictionary_encode(values)
    return encoded.dictionary, encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()


def small_integers(values: Values) -> tuple[np.ndarray, pa.Array] | None:
    """Return each row's position among a short range of whole numbers, and that range, if all the values are in one.

    Counting and looking up such values, as most class labels are, needs no hash table.
    """
    kind = values.type
    is_number_type = pa.types.is_integer(kind) or pa.types.is_boolean(kind) or kind in (pa.float32(), pa.float64())
    if len(values) < _ROWS_PER_CANDIDATE * _MAX_CANDIDATES or values.null_count or not is_number_type:
        return None
    numbers = np.asarray(values)
    low = numbers.min().item()
    high = numbers.max().item()
    if not (high - low < _MAX_CANDIDATES and -(2**24) < low <= high < 2**24):
        return None
    offsets = numbers.astype(np.intp, copy=False)
    if pa.types.is_floating(kind) and (offsets != numbers).any():
        return None
    candidates = np.arange(int(low), int(high) + 1).astype(numbers.dtype)
    return offsets - int(low) if low else offsets, pa.array(candidates)


def codes_in(values: Values, levels: pa.Array) -> np.ndarray:
    """Return each value's position in `levels` as int32, or -1 if it is missing or absent. The types may differ."""
    if (small := small_integers(values)) is not None:
        offsets, candidates = small
        return codes_in(candidates, levels).take(offsets)
    values = comparable(values)
    if values.type == levels.type and not pa.types.is_floating(values.type):
        return _positions(values, levels)
    distinct, rows = distinct_values(values)
    levels = _widened(comparable(levels))
    codes = _positions(exactly_as(distinct, levels.type), levels)
    if pa.types.is_floating(distinct.type) and pa.types.is_floating(levels.type) and (codes < 0).any():
        codes = np.where(codes < 0, _positions_as_float32(distinct, levels), codes)
    return np.append(codes, np.int32(-1))[rows]


def position_of(value: Any, levels: pa.Array) -> int:
    """Return the position in `levels` of one Python, NumPy or pandas value, or -1."""
    try:
        return int(codes_in(array_of([value]), levels)[0])
    except (pa.ArrowException, TypeError, ValueError):
        return -1


def union(first: pa.Array, second: pa.Array) -> pa.Array:
    """Return the sorted distinct values of both arrays, in a type that holds them all exactly."""
    first, second = comparable(first), comparable(second)
    for kind in _common_types(first, second):
        both = pa.concat_arrays([exactly_as(first, kind), exactly_as(second, kind)])
        if both.null_count == first.null_count + second.null_count:
            return both.unique().sort()
    raise DmlxError(f"The labels are {first.type} on one side and {second.type} on the other, and no type holds both.")


def exactly_as(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Convert `values` to the type `kind`. A value that it cannot hold exactly becomes null."""
    if values.type == kind:
        return values
    family = family_of(kind)
    if family is None or family != family_of(values.type):
        return pa.nulls(len(values), kind)
    if family == "numbers":
        return _numbers_as(_widened(values), kind)
    if family == "text":
        return _texts_as(values.cast(pa.binary()), kind)
    times = values.cast(_without_zone(values.type))
    converted = times.cast(_without_zone(kind), safe=False)
    is_exact = pc.equal(converted.cast(times.type, safe=False), times)
    return pc.if_else(is_exact, converted, None).cast(kind)


def standard_numbers(values: pa.Array) -> pa.Array:
    """Return numbers in the first of float64, int64 and decimal256 that keeps them apart.

    For integers and decimals, that type follows from the values alone. int64's minimum counts as too large for int64,
    since arrays use it for missing values.
    """
    if pa.types.is_floating(values.type):
        return _widened(values)
    if not pa.types.is_decimal(values.type):
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.float64())
    numbers = exact_numbers(values)
    largest = max(map(abs, map(Fraction, numbers)), default=0)
    for kind, limit in ((pa.float64(), LARGEST_EXACT_FLOAT), (pa.int64(), 2**63 - 1)):
        if largest <= limit and not (converted := exactly_as(values, kind)).null_count:
            return converted
    return exactly_as(values, pa.decimal256(_MAX_DIGITS, _scale_of(numbers)))


def exact_numbers(values: pa.Array) -> list[Any]:
    """Return numbers as Python's int or Decimal, which compare exactly with each other. Nulls become None."""
    return [_exact_number(value) for value in _widened(values).to_pylist()]


def hashes_of(values: Values) -> np.ndarray:
    """Return uint64 hashes that are the same in every process, and for equal values of any type. No nulls allowed."""
    family = family_of(values.type)
    if pa.types.is_integer(values.type):
        return pd.util.hash_array(values.to_numpy().astype(np.int64))
    distinct, rows = distinct_values(values)
    if family == "text":
        hashes = pd.util.hash_array(distinct.cast(pa.binary()).to_numpy(zero_copy_only=False), categorize=False)
    elif pa.types.is_decimal(distinct.type):
        hashes = _decimal_hashes(distinct)
    elif family == "numbers":
        hashes = _float_hashes(_widened(distinct).cast(pa.float64()).to_numpy())
    else:
        hashes = _time_hashes(distinct)
    return hashes[rows]


def label_texts(labels: pa.Array) -> list[str]:
    """Return a different text for each label. If some bytes are not UTF-8, all are written in hexadecimal."""
    if is_bytes(labels.type):
        is_text = is_utf8(labels)
        return [label.decode() if is_text else f"0x{label.hex()}" for label in labels.to_pylist()]
    return [format(label, "f") if isinstance(label, Decimal) else str(label) for label in labels.to_pylist()]


def array_of(values: Any) -> Values:
    """Convert Python, NumPy or pandas values to Arrow without rounding or truncating any. NaN becomes null."""
    if isinstance(values, list) and values and all(isinstance(value, np.datetime64) for value in values):
        values = np.array(values)  # Arrow reads NumPy's dates only from an array.
    elif isinstance(values, np.ndarray) and values.dtype.kind in "SU":
        values = values.astype(object)  # Arrow would cut each value at its first zero byte.
    elif isinstance(values, np.ndarray) and not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.char in "fd" and len(values):
        # NumPy finds a NaN several times as fast as Arrow does, and a minimum is NaN if any value is.
        return pa.array(values, from_pandas=bool(np.isnan(values.min())))
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, OverflowError):
        if not all(isinstance(value, int | float | Decimal | np.number) or pd.isna(value) is True for value in values):
            raise
        return _large_numbers(values)
    is_objects = isinstance(values, list) or getattr(values, "dtype", None) == np.dtype(object)
    if is_objects and pa.types.is_timestamp(array.type) and any(getattr(time, "nanosecond", 0) > 0 for time in values):
        return pa.array(values, pa.timestamp("ns", array.type.tz), from_pandas=True)
    if is_objects and pa.types.is_duration(array.type) and any(getattr(time, "nanoseconds", 0) > 0 for time in values):
        return pa.array(values, pa.duration("ns"), from_pandas=True)
    if is_objects and pa.types.is_date(array.type) and {datetime, pd.Timestamp}.intersection(map(type, values)):
        return array_of([pd.Timestamp(time) for time in values])  # After a date, Arrow would drop the times of day.
    return array


def to_ipc(values: pa.Array) -> np.ndarray:
    """Return the values as a uint8 array in Arrow's IPC format, which keeps any type as it is."""
    sink = pa.BufferOutputStream()
    batch = pa.record_batch([pa.concat_arrays([values])], ["id"])  # A slice would bring bytes of its neighbours.
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return np.frombuffer(sink.getvalue().to_pybytes(), np.uint8)


def from_ipc(stream: np.ndarray) -> pa.Array:
    """Read and validate what `to_ipc` wrote."""
    rows = pa.ipc.open_stream(stream.tobytes()).read_all()
    rows.validate(full=True)
    return rows.column(0).combine_chunks()


def _large_numbers(values: Any) -> pa.Array:
    """Convert Python numbers that neither int64 nor float64 holds."""
    plain = (value.item() if isinstance(value, np.generic) else value for value in values)
    numbers = [None if pd.isna(value) else _exact_number(value) for value in plain]
    for kind in (pa.int64(), pa.uint64(), pa.decimal256(_MAX_DIGITS, _scale_of(numbers))):
        converted = [_number_as(number, kind) for number in numbers]
        if converted.count(None) == numbers.count(None):
            return pa.array(converted, kind)
    raise pa.ArrowInvalid(f"its numbers need more than {_MAX_DIGITS} digits")


def _without_zone(kind: pa.DataType) -> pa.DataType:
    """Arrow stores a zoned time in UTC, but takes its local date when it casts."""
    return pa.timestamp(kind.unit) if pa.types.is_timestamp(kind) else kind


def _widened(values: pa.Array) -> pa.Array:
    return widen_floats(values) if values.type == pa.float32() else values


def _positions(values: Values, levels: pa.Array) -> np.ndarray:
    if len(levels) > _MAX_HASHED_LEVELS and len(levels) > 2 * len(values) and values.type == levels.type:
        # A hash table of the few values is far smaller, and quicker to make, than one of all the levels.
        distinct, rows = distinct_values(values)
        places = _positions(levels, distinct)
        found = np.flatnonzero(places >= 0)
        positions = np.full(len(distinct) + 1, -1, np.int32)
        positions[places[found]] = found
        return positions[rows]
    if is_long_text(values) and values.type == levels.type:
        return text_positions(values, levels)
    return np.asarray(pc.index_in(values, value_set=levels, skip_nulls=True).fill_null(-1))


def _positions_as_float32(values: pa.Array, levels: pa.Array) -> np.ndarray:
    """Match fractions of which one side has been rounded to float32, and perhaps cast to float64 again."""
    if values.type == pa.float32():
        is_fraction = pc.not_equal(pc.floor(levels), levels)
        return _positions(values, pc.if_else(is_fraction, levels, None).cast(pa.float32(), safe=False))
    return _positions(_without_float32_error(values), _without_float32_error(levels))


def _without_float32_error(values: pa.Array) -> pa.Array:
    """Turn 0.10000000149011612, which is the float32 0.1 as a float64, into 0.1."""
    narrow = values.cast(pa.float32(), safe=False)
    is_float32 = pc.equal(narrow.cast(pa.float64()), values)
    return pc.coalesce(widen_floats(pc.if_else(is_float32, narrow, None)), values)


def _common_types(first: pa.Array, second: pa.Array) -> list[pa.DataType]:
    """Return the types that might hold both arrays, best first."""
    given = [first.type, second.type]
    family = family_of(first.type)
    if first.type == second.type or family != family_of(second.type):
        return given[:1]
    if family != "numbers":
        return [*given, pa.binary(), pa.timestamp("us")]
    usual = pa.float64() if any(map(pa.types.is_floating, given)) else pa.int64()
    preferred = [first.type, usual] if pa.types.is_decimal(first.type) else [usual, first.type]
    scale = _scale_of(exact_numbers(first) + exact_numbers(second))
    return [*preferred, second.type, pa.uint64(), pa.decimal256(_MAX_DIGITS, scale)]


def _exact_number(value: Any) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() else Decimal(repr(value))
    return value


def _scale_of(numbers: list[Any]) -> int:
    """Return the most digits that one of the numbers needs after the decimal point."""
    fractions = (format(number, "f").partition(".")[2] for number in numbers if isinstance(number, Decimal))
    return min(_MAX_DIGITS, max((len(digits.rstrip("0")) for digits in fractions), default=0))


def _numbers_as(values: pa.Array, kind: pa.DataType) -> pa.Array:
    is_checked_by_arrow = (pa.types.is_integer(kind) or kind == pa.float64()) and not pa.types.is_decimal(values.type)
    if is_checked_by_arrow:
        with suppress(pa.ArrowInvalid):
            return values.cast(kind)
    return pa.array([_number_as(number, kind) for number in exact_numbers(values)], kind)


def _number_as(number: Any, kind: pa.DataType) -> Any:
    """Return the Python value that stores an int or Decimal in the type `kind`, or None if that would change it."""
    if number is None:
        return None
    if pa.types.is_floating(kind):
        with np.errstate(over="ignore"):
            rounded = float(np.dtype(kind.to_pandas_dtype()).type(float(number)))
        return rounded if _exact_number(rounded) == number else None
    if isinstance(number, Decimal) and not number.is_finite():
        return None
    if pa.types.is_decimal(kind):
        digits = Fraction(number) * Fraction(10) ** kind.scale
        fits = digits.denominator == 1 and abs(digits) < 10**kind.precision
        return Decimal(f"{digits}e{-kind.scale}") if fits else None
    if pa.types.is_boolean(kind):
        return bool(number) if number in (0, 1) else None
    if not pa.types.is_integer(kind) or number != int(number):
        return None
    limits = np.iinfo(kind.to_pandas_dtype())
    return int(number) if limits.min <= number <= limits.max else None


def _texts_as(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_fixed_size_binary(kind):
        values = pc.if_else(pc.equal(pc.binary_length(values), kind.byte_width), values, None)
    elif pa.types.is_string(kind) and not is_utf8(values):
        values = pa.array([_decoded(value) for value in values.to_pylist()], pa.string())
    return values.cast(kind)


def _decoded(value: bytes | None) -> str | None:
    try:
        return None if value is None else value.decode()
    except UnicodeDecodeError:
        return None


def _float_hashes(floats: np.ndarray) -> np.ndarray:
    """A whole number hashes as its 64-bit integer does, and any other float by its bits."""
    is_whole = (floats == np.floor(floats)) & (floats >= -(2.0**63)) & (floats < 2.0**64)
    wrapped = np.where(floats < 2.0**63, floats, floats - 2.0**64)
    integers = np.where(is_whole, wrapped, 0).astype(np.int64)
    return pd.util.hash_array(np.where(is_whole, integers, floats.view(np.int64)))


def _decimal_hashes(values: pa.Array) -> np.ndarray:
    """A decimal hashes as the integer or float that equals it, and otherwise by its digits."""
    with suppress(pa.ArrowInvalid):
        return hashes_of(values.cast(pa.int64()))
    ratios = ["{}/{}".format(*number.as_integer_ratio()) for number in values.to_pylist()]
    hashes = pd.util.hash_array(np.array(ratios, object), categorize=False)
    for kind in (pa.float64(), pa.uint64(), pa.int64()):
        converted = exactly_as(values, kind)
        hashes[np.asarray(converted.is_valid())] = hashes_of(converted.drop_null())
    return hashes


def _time_hashes(values: pa.Array) -> np.ndarray:
    """A time hashes by its whole microseconds, and by the nanoseconds that remain."""
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("ms"))
    elif pa.types.is_time32(values.type):
        values = values.cast(pa.time64("us"))
    ticks = values.cast(pa.int64()).to_numpy()
    if values.type.unit != "ns":
        return pd.util.hash_array(ticks * {"s": 10**6, "ms": 10**3, "us": 1}[values.type.unit])
    microseconds, nanoseconds = np.divmod(ticks, 1000)
    hashes = pd.util.hash_array(microseconds)
    return np.where(nanoseconds == 0, hashes, pd.util.hash_array(hashes + nanoseconds.astype(np.uint64)))
