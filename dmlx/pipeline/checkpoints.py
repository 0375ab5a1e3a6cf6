"""The journals of a run, as files in a folder.

An entry is a checksum and a pickle. The pickle can name only dmlx's records and estimators and a few builders of
arrays, so it cannot run code.
"""

import dataclasses
import hashlib
import io
import pickle
import threading
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from types import BuiltinFunctionType, FunctionType
from typing import Any
from zoneinfo import ZoneInfo

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
from fsspec import AbstractFileSystem

from dmlx import engine
from dmlx.data.parquet import ParquetSource
from dmlx.data.sources import ComputedSource
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.models.base import Estimator

_SUFFIX = ".entry"


class Checkpoints:
    """An `engine.Store`. `before_writing` may refuse by raising."""

    def __init__(self, filesystem: AbstractFileSystem, root: str, before_writing: Callable[[], None]) -> None:
        self._filesystem, self._root, self._before_writing = filesystem, root, before_writing
        self._lock = threading.Lock()
        # An entry's file is "PLACE/FIRST-NUMBER.entry": it supersedes the entries with a number below FIRST.
        self._entries: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for path in filesystem.find(root):
            place, _, name = path.removeprefix(f"{root}/").rpartition("/")
            if name.endswith(_SUFFIX):
                first, number = map(int, name.removesuffix(_SUFFIX).split("-"))
                self._entries[f"{place}/"].append((first, number))

    def __bool__(self) -> bool:
        return any(self._entries.values())

    def digest(self, identity: object) -> str:
        return _Digester({}).of(identity)

    def read(self, place: str) -> list[Any]:
        with self._lock:
            entries = sorted(self._entries.get(place, ()))
        paths = [self._path(place, entry) for entry in entries if entry[0] == entries[-1][0]]
        return [_decode(self._filesystem.cat_file(path), path) for path in paths]

    def write(self, place: str, entry: Any, replaces: bool) -> bool:
        try:
            content = _encode(entry)
        except pickle.PicklingError:
            return False
        self._before_writing()
        with self._lock:
            earlier = self._entries[place]
            first, last = max(earlier, default=(0, -1))
            new = (last + 1 if replaces else first, last + 1)
            write_whole(self._filesystem, self._path(place, new), content)
            self._entries[place] = [new] if replaces else [*earlier, new]
            for old in earlier if replaces else ():
                self._filesystem.rm_file(self._path(place, old))
        return True

    def clear(self, place: str) -> None:
        with self._lock:
            if [self._entries.pop(inner) for inner in list(self._entries) if inner.startswith(place)]:
                self._filesystem.rm(f"{self._root}/{place}", recursive=True)

    def _path(self, place: str, entry: tuple[int, int]) -> str:
        return f"{self._root}/{place}{entry[0]}-{entry[1]}{_SUFFIX}"


def write_whole(filesystem: AbstractFileSystem, path: str, content: bytes) -> None:
    """A kill leaves the file whole or absent."""
    folder = path.rpartition("/")[0]
    filesystem.makedirs(folder, exist_ok=True)
    filesystem.pipe_file(partial := f"{folder}/.{uuid.uuid4().hex}", content)
    filesystem.mv(partial, path)


class _Digester(cloudpickle.Pickler):
    """Hashes a value by what it means: without the names of tasks, and whatever the sharing among its parts."""

    def __init__(self, nodes: dict[engine.Node, str]) -> None:
        self._hash, self._nodes = hashlib.sha256(), nodes
        self.write = self._hash.update
        super().__init__(self)
        self.fast = True

    def of(self, value: object) -> str:
        self.dump(value)
        return self._hash.hexdigest()[:20]

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, engine.Node):
            if value not in self._nodes:
                self._nodes[value] = _Digester(self._nodes).of((value.function, value.args))
            return self._nodes[value]
        if isinstance(value, Table):
            return [value.plan, value.schema]
        if isinstance(value, ParquetSource):
            return "the run's data"  # which a resumed run has checked
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
        if isinstance(value, pa.Array):
            return [value.type, value.to_pylist()]
        # Held rows are cut to suit the cluster, so they go by where they came from.
        return [value.origin] if isinstance(value, ComputedSource) and value.origin is not None else None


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


def _encode(entry: Any) -> bytes:
    _Writer(sink := io.BytesIO(), protocol=5).dump(entry)
    return zlib.crc32(sink.getbuffer()).to_bytes(4) + sink.getbuffer()


def _decode(content: bytes, path: str) -> Any:
    try:
        if zlib.crc32(memoryview(content)[4:]).to_bytes(4) != content[:4]:
            raise pickle.UnpicklingError("its checksum is wrong")
        (stream := io.BytesIO(content)).seek(4)
        return _Reader(stream).load()
    except (pickle.UnpicklingError, ImportError, AttributeError) as error:
        raise DmlxError(f"The checkpoint {path} is damaged ({error}). Start again with --overwrite.") from error
