"""Arrow's extension types, such as UUIDs and pandas' periods, as the plain types that hold the same values."""

import numpy as np

# Importing this registers pandas' types with Arrow. Until then, Arrow reads a stored period as a bare number.
import pandas.core.arrays.arrow.extension_types  # noqa: F401
import pyarrow as pa

_PERIOD, _INTERVAL, _UUID, _BOOL8 = "pandas.period", "pandas.interval", "arrow.uuid", "arrow.bool8"
_PLAIN_TYPES = {_PERIOD: pa.timestamp("us"), _INTERVAL: pa.string(), _UUID: pa.string(), _BOOL8: pa.bool_()}
_UUID_DASH_POSITIONS = [8, 12, 16, 20]


def unwrapped_type(extension: pa.BaseExtensionType) -> pa.DataType:
    """Return the type of the values that `unwrapped` gives."""
    return _PLAIN_TYPES.get(extension.extension_name, extension.storage_type)


def unwrapped(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a period as the time at which it starts, an interval or a UUID as text, and anything else as stored."""
    return pa.chunked_array([_unwrapped_chunk(chunk) for chunk in column.chunks], unwrapped_type(column.type))


def _unwrapped_chunk(values: pa.ExtensionArray) -> pa.Array:
    name = values.type.extension_name
    if name == _UUID:
        return _uuid_texts(values.storage)
    if name == _PERIOD:
        periods = values.type.to_pandas_dtype().__from_arrow__(values)
        return pa.array(periods.to_timestamp().as_unit("us"), from_pandas=True)
    if name == _INTERVAL:
        return _interval_texts(values)
    return values.storage.cast(unwrapped_type(values.type))


def _uuid_texts(stored: pa.FixedSizeBinaryArray) -> pa.Array:
    content = stored.buffers()[1].slice(16 * stored.offset, 16 * len(stored)).to_pybytes() if len(stored) else b""
    digits = np.frombuffer(content.hex().encode(), np.uint8).reshape(-1, 32)
    characters = np.ascontiguousarray(np.insert(digits, _UUID_DASH_POSITIONS, ord("-"), axis=1))
    texts = pa.array(characters.view("S36").ravel(), pa.binary(), mask=np.asarray(stored.is_null()))
    return texts.cast(pa.string())


def _interval_texts(values: pa.ExtensionArray) -> pa.Array:
    """Missing intervals are set aside first, since beside them pandas would spell whole numbers as floats."""
    is_present = np.asarray(values.storage.flatten()[0].is_valid())
    present = values.filter(is_present)
    codes, intervals = values.type.to_pandas_dtype().__from_arrow__(present).factorize()
    positions = np.zeros(len(values), np.int64)
    positions[is_present] = codes
    return pa.array(list(map(str, intervals)), pa.string()).take(pa.array(positions, mask=~is_present))
