"""Columns that are stored in folder names, as in ``year=2020/month=7/``."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from urllib.parse import unquote_to_bytes

import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.schemas import MAX_DECIMAL128_DIGITS

_NULL = "__HIVE_DEFAULT_PARTITION__"
_SQL_NULL = "NULL"  # as older DuckDB spells it. Among text, it is text.

# The spellings that programs give to values. Others, such as 007, +44, 1e5 and the version 3.10 beside 3.9, are codes.
_WHOLE = r"(0|[1-9][0-9]*)"
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_FLOAT = re.compile(
    rf"-?({_WHOLE}(\.0|\.[0-9]*[1-9])?|[1-9](\.[0-9]+e[-+]?|e[-+])[0-9]{{1,3}}|inf|infinity|nan)", re.IGNORECASE
)
_DECIMAL = re.compile(rf"-?{_WHOLE}(\.[0-9]+|(\.[0-9]+)?E-[0-9]{{1,2}})")
_BOOLEAN = re.compile(r"true|false", re.IGNORECASE)
_CLOCK = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?"
_TIMESTAMP = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9]{2}.*)?")
_ANY_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,3})?", re.IGNORECASE)


def hive_texts(relative_paths: Sequence[str]) -> dict[str, pa.Array]:
    """Return each key's value in each file, as text."""
    keys = [keys_in(path) for path in relative_paths]
    names = dict.fromkeys(name for file_keys in keys for name in file_keys)
    return {name: pa.array([file_keys.get(name) for file_keys in keys], pa.string()) for name in names}


def keys_in(path: str) -> dict[str, str | None]:
    """Return the keys and values in the folder names of one path."""
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {_unescaped(name): None if value == _NULL else _unescaped(value) for name, value in pairs}


def _unescaped(text: str) -> str:
    """Bytes that are not UTF-8 become escapes such as ``\\xe9``, so that keys which differ in them stay different."""
    return unquote_to_bytes(text.encode(errors="surrogateescape")).decode(errors="backslashreplace")


def narrowest(texts: pa.Array) -> pa.Array:
    """Return the keys in the narrowest type that loses nothing. ``007`` and ``7`` differ, so they stay text."""
    spellings = [text for text in texts.unique().to_pylist() if text not in (None, _SQL_NULL)]
    if not spellings and texts.null_count < len(texts):
        return texts
    values = _parse(spellings)
    if values is None or len(values.unique()) < len(spellings):
        return texts
    return values.take(pc.index_in(texts, pa.array(spellings, pa.string())))


def parse_leniently(texts: Sequence[str | None]) -> pa.Array | None:
    """Return keys that are known not to be text as values of one type, or None if they have no such type.

    Unlike in `narrowest`, ``01`` is a number here, and two spellings may give one value.
    """
    texts = [None if text == _SQL_NULL else text for text in texts]
    spellings = list({text: None for text in texts if text is not None})
    values = _parse(spellings)
    if values is None:
        values = _parse([_usual_spelling(text) for text in spellings])
    if values is None:
        return None
    return values.take(pc.index_in(pa.array(texts, pa.string()), pa.array(spellings, pa.string())))


def _usual_spelling(text: str) -> str:
    if _ANY_NUMBER.fullmatch(text):
        number = Decimal(text)
        is_integer = number == number.to_integral_value() and -(2**63) <= number < 2**64
        return str(int(number)) if is_integer else repr(float(number))
    return f"{text}:00" if re.fullmatch(r"[0-9-]{10}[ T][0-9]{2}", text) else text


def _parse(spellings: list[str]) -> pa.Array | None:
    """Return the values, if all are spelt as a program would write values of one type."""

    def all_match(pattern: re.Pattern[str] | str) -> bool:
        return all(re.fullmatch(pattern, text) for text in spellings)

    if all_match(_INTEGER):
        return _cast_to_first(spellings, [pa.int64(), pa.uint64()])
    if all_match(_FLOAT) and all(map(_fits_a_float, spellings)):
        return pa.array([float(text) + 0.0 for text in spellings])  # adding zero turns -0.0 into 0.0
    if all_match(_DECIMAL):
        return _decimals(spellings)
    if all_match(_BOOLEAN):
        return pa.array([text.lower() == "true" for text in spellings])
    if all_match(_TIMESTAMP):
        timestamps = [pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("us", "ns")]
        return _cast_to_first(spellings, [pa.date32(), *timestamps])
    if all_match(_CLOCK):
        times = _cast_to_first([f"1970-01-01 {text}" for text in spellings], [pa.timestamp("us"), pa.timestamp("ns")])
        return None if times is None else times.cast(pa.time64(times.type.unit))
    return None


def _fits_a_float(text: str) -> bool:
    number = Decimal(text)
    return number.is_nan() or number == Decimal(repr(float(text)))


def _decimals(spellings: list[str]) -> pa.Array | None:
    """All the values of a decimal column are written with the same number of places."""
    numbers = [Decimal(text) for text in spellings]
    scales = {-int(number.as_tuple().exponent) for number in numbers}
    if len(scales) > 1:
        return None
    scale = scales.pop()
    precision = max(18, scale, *(len(number.as_tuple().digits) for number in numbers))
    return pa.array(numbers, pa.decimal128(precision, scale)) if precision <= MAX_DECIMAL128_DIGITS else None


def _cast_to_first(spellings: list[str], types: list[pa.DataType]) -> pa.Array | None:
    for kind in types:
        with suppress(pa.ArrowInvalid):
            return pa.array(spellings, pa.string()).cast(kind)
    return None
