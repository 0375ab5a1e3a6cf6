"""The bytes of one checkpoint entry: the codec's JSON and the arrays' raw bytes, in an archive.

A resumed fit must go on exactly as the first would have. So, unlike a model file, a checkpoint keeps every type as it
is: tuples, NumPy scalars, dtypes, memory order, and all the attributes of an object. It can name any NamedTuple,
dataclass or estimator of dmlx. It has no format version, since only the installation that wrote it may read it.

Reading calls no constructor of a named class: it creates an empty instance and fills in the attributes.
"""

import dataclasses
import datetime
import io
from collections.abc import Callable
from decimal import Decimal
from functools import cache, cached_property
from importlib import import_module
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.pipeline import Pipeline

from dmlx.models.base import Estimator
from dmlx.persistence.archive import Archive, write_archive
from dmlx.persistence.codec import Decoder, Encoder, UnsupportedTypeError


def to_bytes(value: Any) -> bytes:
    """Return the content of a checkpoint file, or raise `UnsupportedTypeError` if it could not be read again."""
    encoder = _CheckpointEncoder()
    try:
        index = encoder.encode(value)
    except RecursionError:
        raise UnsupportedTypeError("A checkpoint cannot hold a value that contains itself.") from None
    content = io.BytesIO()
    write_archive(content, index, buffers=encoder.buffers)
    return content.getvalue()


def from_bytes(content: bytes) -> Any:
    """Return the value that `to_bytes` was given. Damaged content may raise any exception."""
    archive = Archive(io.BytesIO(content))
    return _CheckpointDecoder(archive.read_buffers()).decode(archive.index())


class _CheckpointEncoder(Encoder):
    def __init__(self) -> None:
        # The arrays share one member of the archive, since a member for each would be slow for many small trees.
        self.buffers: list[np.ndarray] = []
        self._n_bytes = 0
        # Holding each value keeps its id from being reused.
        self._seen: dict[int, tuple[Any, dict[str, Any]]] = {}

    def encode_other(self, value: Any) -> Any:
        """Write a value only once, such as the vocabulary that all the members of an ensemble share."""
        if id(value) in self._seen:
            _, entry = self._seen[id(value)]
            return {"same": entry.setdefault("id", id(value))}
        entry = self._encode_new(value)
        self._seen[id(value)] = value, entry
        return entry

    def _encode_new(self, value: Any) -> dict[str, Any]:
        kind = type(value)
        if kind is np.ndarray:
            return self._encode_array(value)
        if kind in _VALUE_TYPES:
            arguments_of, _ = _VALUE_TYPES[kind]
            return {"value": kind.__name__, "arguments": self.encode(list(arguments_of(value)))}
        if isinstance(value, np.generic):
            return {"item": self._encode_array(np.asarray(value))}
        if isinstance(value, np.dtype):
            return {"dtype": self.encode(_dtype_spec(value))}
        if isinstance(value, pa.Array):
            return {"arrow": self.encode_arrow(value)}
        if isinstance(value, type):
            return {"class": _name_of(value)}
        if isinstance(value, tuple):
            return {"tuple": _name_of(kind), "items": [self.encode(item) for item in value]}
        return {"object": _name_of(kind), "attributes": self.encode_fields(_attributes_of(value))}

    def _encode_array(self, array: np.ndarray) -> dict[str, Any]:
        dtype = array.dtype.str if array.dtype.kind in "biuf" else self.encode(array.dtype)
        if array.dtype.hasobject:
            return {"objects": [dtype, array.shape, self.encode(array.ravel().tolist())]}
        order: Any = "F" if array.flags.fnc else "C"  # BLAS may round differently in the other order
        entry = {"array": [dtype, array.shape, order, self._n_bytes]}
        if array.nbytes:
            self.buffers.append(array.ravel(order).view(np.uint8))
            self._n_bytes += array.nbytes
        return entry


class _CheckpointDecoder(Decoder):
    def __init__(self, buffers: bytes) -> None:
        self._buffers = buffers
        self._shared: dict[int, Any] = {}

    def decode_other(self, entry: dict[str, Any]) -> Any:
        if "same" in entry:
            return self._shared[entry["same"]]
        value = self._decode_new(entry)
        if "id" in entry:
            self._shared[entry["id"]] = value
        return value

    def _decode_new(self, entry: dict[str, Any]) -> Any:
        if "array" in entry:
            return self._decode_array(*entry["array"])
        if "objects" in entry:
            return _object_array(*self.decode(entry["objects"]))
        if "value" in entry:
            return _BUILDERS[entry["value"]](*self.decode(entry["arguments"]))
        if "item" in entry:
            return self.decode(entry["item"])[()]
        if "dtype" in entry:
            return np.dtype(self.decode(entry["dtype"]))
        if "arrow" in entry:
            return self.decode(entry["arrow"])
        if "class" in entry:
            return _class_named(entry["class"])
        if "tuple" in entry:
            return tuple.__new__(_class_named(entry["tuple"]), self.decode(entry["items"]))
        return _instance(_class_named(entry["object"]), self.decode_fields(entry["attributes"]))

    def _decode_array(self, dtype_entry: Any, shape: list[int], order: Any, offset: int) -> np.ndarray:
        dtype = np.dtype(self.decode(dtype_entry))
        if dtype.hasobject:
            raise ValueError("it gives raw bytes for an array of objects")
        # The copy is aligned and writable, and lets the other arrays' bytes be freed.
        return np.ndarray(shape, dtype, self._buffers, offset, order=order).copy(order)


@cache
def _class_named(name: str) -> type:
    """Return the class with this dotted name, if it is one that a checkpoint may hold."""
    if name == "sklearn.pipeline.Pipeline":
        return Pipeline
    module, _, class_name = name.rpartition(".")
    if module.startswith("dmlx.") and "__" not in module:  # importing `dmlx.__main__` would run the command
        kind = getattr(import_module(module), class_name, None)
        is_defined_there = isinstance(kind, type) and kind.__module__ == module
        if kind and is_defined_there and (dataclasses.is_dataclass(kind) or issubclass(kind, tuple | Estimator)):
            return kind
    raise UnsupportedTypeError(f"a checkpoint cannot hold {name}")


def _name_of(kind: type) -> str:
    name = f"{kind.__module__}.{kind.__name__}"
    if _class_named(name) is not kind:
        raise UnsupportedTypeError(f"a checkpoint cannot hold {kind!r}")
    return name


def _attributes_of(instance: Any) -> dict[str, Any]:
    """Return what pickle would keep of an instance, without the cached properties, which can be computed again."""
    kind = type(instance)
    if "__slots__" in vars(kind):
        return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    state = instance.__getstate__() or {}
    return {name: value for name, value in state.items() if not isinstance(getattr(kind, name, None), cached_property)}


def _instance(kind: type, attributes: dict[str, Any]) -> Any:
    instance: Any = object.__new__(kind)
    if "__slots__" in vars(kind):
        for field in dataclasses.fields(instance):
            object.__setattr__(instance, field.name, attributes[field.name])
    else:
        vars(instance).update(attributes)
    return instance


def _dtype_spec(dtype: np.dtype) -> Any:
    """Return the argument from which `np.dtype` makes `dtype` again, with the same padding between fields."""
    if dtype.kind == "T":
        raise UnsupportedTypeError(f"a checkpoint cannot hold {dtype}")
    if dtype.fields is None or dtype.names is None:
        return dtype.subdtype or dtype.str
    fields: list[Any] = [dtype.fields[name] for name in dtype.names]
    return {
        "names": list(dtype.names),
        "formats": [field[0] for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


def _object_array(dtype: np.dtype, shape: list[int], items: list[Any]) -> np.ndarray:
    return np.fromiter(items, dtype, len(items)).reshape(shape)


def _frame_arguments(frame: pd.DataFrame) -> tuple[Any, ...]:
    columns = [_items_and_dtype(values) for _, values in frame.items()]
    levels = [_items_and_dtype(frame.index.get_level_values(level)) for level in range(frame.index.nlevels)]
    return list(frame.columns), columns, list(frame.index.names), levels


def _items_and_dtype(values: pd.Series | pd.Index) -> list[Any]:
    return [[None if value is pd.NA else value for value in values.tolist()], str(values.dtype)]


def _frame(names: list[Any], columns: list[list], level_names: list[Any], levels: list[list]) -> pd.DataFrame:
    keys = [pd.Index(items, dtype, name=name) for name, (items, dtype) in zip(level_names, levels, strict=True)]
    series = {position: pd.Series(items, dtype=dtype) for position, (items, dtype) in enumerate(columns)}
    frame = pd.DataFrame(series, pd.RangeIndex(len(keys[0]))).set_axis(names, axis="columns")
    return frame.set_axis(keys[0] if len(keys) == 1 else pd.MultiIndex.from_arrays(keys))


def _timestamp(utc: np.datetime64, zone: datetime.tzinfo | None) -> pd.Timestamp:
    return pd.Timestamp(utc) if zone is None else pd.Timestamp(utc, tz="UTC").tz_convert(zone)


def _constructor_arguments(value: Any) -> tuple[Any, ...]:
    return value.__reduce_ex__(5)[1]


_STANDARD_TYPES = (
    *(set, frozenset, range, Decimal),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
)
# For each type: a function that takes a value apart, and one that builds it again from those arguments.
_VALUE_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    **{kind: (_constructor_arguments, kind) for kind in _STANDARD_TYPES},
    tuple: (list, lambda *items: items),
    bytes: (lambda value: [np.frombuffer(value, np.uint8)], np.ndarray.tobytes),
    bytearray: (lambda value: [bytes(value)], bytearray),
    ZoneInfo: (lambda zone: [zone.key], ZoneInfo),
    pd.DataFrame: (_frame_arguments, _frame),
    pd.Timestamp: (lambda value: [value.to_datetime64(), value.tz], _timestamp),
    pd.Timedelta: (lambda value: [value.to_timedelta64()], pd.Timedelta),
    type(pd.NaT): (lambda _: [], lambda: pd.NaT),
}
_BUILDERS = {kind.__name__: build for kind, (_, build) in _VALUE_TYPES.items()}
