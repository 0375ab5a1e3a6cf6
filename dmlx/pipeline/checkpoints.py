"""A run's checkpoints, as files in a folder.

The engine names the place of each checkpoint with digests of the work that it belongs to. This module computes those
digests, which are the same in any process and on any cluster, and keeps each entry in a file of its own.
"""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
from fsspec import AbstractFileSystem
from sklearn.base import BaseEstimator

from dmlx import engine
from dmlx.data.files import storage_errors
from dmlx.data.memo import Deferred
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.plan import CachedSource
from dmlx.data.publication import remove_folder, whole_file
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.persistence.checkpoint_file import from_bytes, to_bytes
from dmlx.persistence.codec import UnsupportedTypeError

_SUFFIX = ".entry"


class Checkpoints:
    """An `engine.Store` in the folder `root`. It calls `before_writing` before each write, which may raise."""

    def __init__(self, filesystem: AbstractFileSystem, root: str, before_writing: Callable[[], None]) -> None:
        self._filesystem = filesystem
        self._root = root
        self._before_writing = before_writing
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
        return digest_of(identity)

    def read(self, place: str) -> list[Any]:
        with self._lock:
            entries = sorted(self._entries.get(place, ()))
        paths = [self._path(place, entry) for entry in entries if entry[0] == entries[-1][0]]
        with self._storage_errors():
            return [_decode(self._filesystem.cat_file(path), path) for path in paths]

    def write(self, place: str, entry: Any, replaces: bool) -> bool:
        try:
            content = to_bytes(entry)
        except UnsupportedTypeError:
            return False
        with self._lock, self._storage_errors():
            self._before_writing()
            earlier = self._entries[place]
            first, last = max(earlier, default=(0, -1))
            new = (last + 1 if replaces else first, last + 1)
            write_whole(self._filesystem, self._path(place, new), content)
            self._entries[place] = [new] if replaces else [*earlier, new]
            for old in earlier if replaces else ():
                self._filesystem.rm_file(self._path(place, old))
        return True

    def clear(self, place: str) -> None:
        with self._lock, self._storage_errors():
            inner_places = [inner for inner in self._entries if inner.startswith(place)]
            for inner in inner_places:
                del self._entries[inner]
            if inner_places:
                remove_folder(self._filesystem, f"{self._root}/{place}")

    def _storage_errors(self) -> AbstractContextManager[None]:
        return storage_errors("use the checkpoints in", self._root, self._filesystem)

    def _path(self, place: str, entry: tuple[int, int]) -> str:
        return f"{self._root}/{place}{entry[0]}-{entry[1]}{_SUFFIX}"


def _decode(content: bytes, path: str) -> Any:
    try:
        return from_bytes(content)
    except MemoryError:
        raise
    except Exception as error:  # ZIP, JSON, NumPy and Arrow each have their own ways to fail
        raise DmlxError(f"The checkpoint {path} is damaged ({error}). Start again with --overwrite.") from error


def write_whole(filesystem: AbstractFileSystem, path: str, content: bytes) -> None:
    """Write a file so that it is whole or absent if the process is killed."""
    with storage_errors("write", path, filesystem), whole_file(filesystem, path) as handle:
        handle.write(content)


def digest_of(identity: object) -> str:
    """Return a short hash of a value, such as an estimator's parameters with a table's plan."""
    return _Digester({}).of(identity)


class _Digester(cloudpickle.Pickler):
    """Hashes a value's pickle, in which `persistent_id` replaces all that may differ between two runs of one job."""

    def __init__(self, task_digests: dict[engine.Task | Deferred, str]) -> None:
        self._hash = hashlib.sha256()
        self._task_digests = task_digests
        self.write = self._hash.update
        super().__init__(self)
        self.fast = True  # no memo, so it does not matter which parts are the same object

    def of(self, value: object) -> str:
        self.dump(value)
        return self._hash.hexdigest()[:20]

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, engine.Task | Deferred):
            if value not in self._task_digests:
                self._task_digests[value] = _Digester(self._task_digests).of((value.function, value.args))
            return self._task_digests[value]
        if isinstance(value, Table):
            return [value.plan, value.schema]
        if isinstance(value, BaseEstimator) and "n_jobs" in vars(value):  # the number of threads changes no result
            return [type(value), {name: part for name, part in vars(value).items() if name != "n_jobs"}]
        if isinstance(value, ParquetSource):
            return "the run's data"  # which a resumed run has checked
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
        if isinstance(value, pa.Array):
            return [value.type, value.to_pylist()]
        # Cached rows are partitioned to suit the cluster, so they go by the plan that they came from.
        return [value.plan, value.schema] if isinstance(value, CachedSource) else None
