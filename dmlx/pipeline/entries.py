"""A checkpoint's bytes: a checksum and a pickle.

The pickle can name only dmlx's records and estimators and a few builders of plain values, so it cannot run code.
"""

import dataclasses
import io
import pickle
import zlib
from importlib import import_module
from types import BuiltinFunctionType, FunctionType
from typing import Any
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow as pa

from dmlx.errors import DmlxError
from dmlx.models.base import Estimator


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            if not _is_allowed(value.__module__, value.__qualname__):
                raise pickle.PicklingError(f"a checkpoint cannot hold {value!r}")
        elif isinstance(value, pd.DataFrame):
            columns = [_column(values) for _, values in value.items()]
            levels = [_column(value.index.get_level_values(level)) for level in range(value.index.nlevels)]
            return _frame, (list(value.columns), columns, list(value.index.names), levels)
        elif isinstance(value, pa.Array):
            sink = io.BytesIO()
            with pa.ipc.new_stream(sink, pa.schema([("", value.type)])) as stream:
                stream.write_batch(pa.record_batch([value], [""]))
            return _arrow, (sink.getvalue(),)
        return (ZoneInfo, (value.key,)) if isinstance(value, ZoneInfo) else NotImplemented


def _column(values: pd.Series | pd.Index) -> tuple[list[Any], str]:
    return [None if value is pd.NA else value for value in values.tolist()], str(values.dtype)


def _frame(names: list[Any], columns: list[tuple], level_names: list[Any], levels: list[tuple]) -> pd.DataFrame:
    keys = [pd.Index(values, kind, name=name) for name, (values, kind) in zip(level_names, levels, strict=True)]
    series = {at: pd.Series(values, dtype=kind) for at, (values, kind) in enumerate(columns)}
    frame = pd.DataFrame(series, pd.RangeIndex(len(keys[0]))).set_axis(names, axis="columns")
    return frame.set_axis(keys[0] if len(keys) == 1 else pd.MultiIndex.from_arrays(keys))


def _arrow(stream: bytes) -> pa.Array:
    return pa.ipc.open_stream(stream).read_next_batch().column(0)


_BUILDERS = {
    __name__: ("_frame", "_arrow"),
    "builtins": ("range",),
    "datetime": ("date", "datetime", "time", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "numpy": ("dtype", "ndarray"),
    "numpy._core.multiarray": ("_reconstruct", "scalar"),
    "numpy._core.numeric": ("_frombuffer",),
    "pandas._libs.tslibs.nattype": ("_nat_unpickle",),
    "pandas._libs.tslibs.timedeltas": ("_timedelta_unpickle",),
    "pandas._libs.tslibs.timestamps": ("_unpickle_timestamp",),
    "sklearn.pipeline": ("Pipeline",),
    "zoneinfo": ("ZoneInfo",),
}


def _is_allowed(module: str | None, name: str) -> bool:
    if module is None or not module.startswith("dmlx.") or module == __name__ or "__" in module:
        return name in _BUILDERS.get(module or "", ())
    found: Any = getattr(import_module(module), name, None)
    is_own = isinstance(found, type) and found.__module__ == module
    return is_own and (dataclasses.is_dataclass(found) or issubclass(found, tuple | Estimator))


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _is_allowed(module, name):
            raise pickle.UnpicklingError(f"a checkpoint cannot hold {module}.{name}")
        return super().find_class(module, name)


def encode(entry: Any) -> bytes:
    _Writer(sink := io.BytesIO(), protocol=5).dump(entry)
    return zlib.crc32(sink.getbuffer()).to_bytes(4) + sink.getbuffer()


def decode(content: bytes, path: str) -> Any:
    try:
        if zlib.crc32(memoryview(content)[4:]).to_bytes(4) != content[:4]:
            raise pickle.UnpicklingError("its checksum is wrong")
        (stream := io.BytesIO(content)).seek(4)
        return _Reader(stream).load()
    except (pickle.UnpicklingError, ImportError, AttributeError) as error:
        raise DmlxError(f"The checkpoint {path} is damaged ({error}). Start again with --overwrite.") from error
