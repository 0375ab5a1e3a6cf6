"""Values on local disk. Each is written once, and its arrays are mapped into memory only while they are in use.

A value is pickled, and each of its large arrays goes to an *extent*: a range of a large sparse file that has no name.
Loading copies no array, since the arrays are views of the file. Mapped pages count towards the size by which Dask
pauses and kills a worker, so an extent is unmapped as soon as the last view from one load is dropped. The system still
caches its pages for as long as it has memory to spare.
"""

import mmap
import os
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary, finalize, ref

import numpy as np
import psutil

from dmlx.engine.pickling import pickle_compactly
from dmlx.engine.process import fork_safe
from dmlx.engine.thresholds import tuning

_MIN_MAPPED_BYTES = 2**15  # a smaller array is quicker to copy out of the pickle than to map
_HUGE_PAGE_BYTES = 2**21  # one fault can map this much, so it can reach as far into a neighbouring extent
_READ_AHEAD_STEP = 2**18  # Linux cuts a longer request down to the size of one request to the device
_MADV_POPULATE_WRITE = 23
_IS_LINUX = sys.platform == "linux"

_lock = fork_safe(threading.RLock())


class DiskCopy:
    """A value that has been written to files in `folder`. Writing raises an `OSError` if the disk is full.

    An array that was loaded from another copy is not written again. The two copies then share its extent.
    """

    def __init__(self, value: Any, folder: str) -> None:
        buffers: list[memoryview] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _MIN_MAPPED_BYTES:
                return True
            buffers.append(buffer.raw())
            return False

        pickled = pickle_compactly(value, is_in_band)
        self._pickled = pickled if len(pickled) < mmap.PAGESIZE else _Extent.holding(memoryview(pickled), folder)
        self._extents = [_Extent.holding(buffer, folder) for buffer in buffers]
        buffers.clear()

    def load(self, writable: bool = False) -> Any:
        """Return the value. With `writable`, changes to its large arrays go to the file, but those to others do not."""
        pickled = self._pickled if isinstance(self._pickled, bytes) else self._pickled.view(writable=False)
        return pickle.loads(pickled, buffers=[extent.view(writable) for extent in self._extents])

    def read_ahead(self) -> None:
        """Have the system start to read the value from the device, without waiting for it."""
        for extent in (self._pickled, *self._extents):
            if isinstance(extent, _Extent):
                extent.read_ahead()


def prepare_to_write(array: np.ndarray) -> None:
    """Announce that most of a contiguous array in a shard's state is about to be read and then changed in place.

    This does nothing to an array in memory. One on disk is mapped for writing in a single step, which is about ten
    times as fast as a fault for each page that was first mapped for reading.
    """
    if not (_IS_LINUX and _File.by_address and array.flags.c_contiguous and array.size):
        return
    address = array.__array_interface__["data"][0]
    for reference in _File.by_address.valuerefs():
        if (file := reference()) is not None and 0 <= (offset := address - file.address) < len(file.map):
            lead = offset % mmap.PAGESIZE
            with suppress(OSError):  # before Linux 5.14
                file.map.madvise(_MADV_POPULATE_WRITE, offset - lead, lead + array.nbytes)


def free_disk_bytes(folder: str) -> int:
    """Return the free space of a folder. It counts as 0 if the folder is missing, or keeps its files in memory."""
    try:
        return 0 if _is_in_memory(folder) else shutil.disk_usage(folder).free
    except OSError:
        return 0


@lru_cache(maxsize=8)
def _is_in_memory(folder: str) -> bool:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    return next((mounts[parent] for parent in (path, *path.parents) if parent in mounts), None) in ("tmpfs", "ramfs")


class _File:
    """A sparse file without a name, which lasts as long as one of its extents. They share it to save descriptors."""

    _latest: ClassVar[Callable[[], "_File | None"]] = staticmethod(lambda: None)
    by_address: ClassVar[WeakValueDictionary[int, "_File"]] = WeakValueDictionary()
    n_forks: ClassVar[int] = 0

    def __init__(self, folder: str, n_bytes: int) -> None:
        self.folder = folder
        self.n_used = 0
        self._n_earlier_forks = _File.n_forks
        self.handle = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        finalize(self, self.handle.close)
        self.handle.truncate(n_bytes)
        self.map = mmap.mmap(self.handle.fileno(), 0)
        self.address = _address_of(self.map)
        _File.by_address[self.address] = self

    @property
    def is_shared(self) -> bool:
        """Whether a forked process may have the file too. Neither may then add to it, or free a part of it."""
        return self._n_earlier_forks != _File.n_forks

    @classmethod
    def allocate(cls, n_bytes: int, folder: str) -> tuple["_File", int]:
        """Return a file with room for `n_bytes`, and the offset that is now set aside for them."""
        alignment = _HUGE_PAGE_BYTES if n_bytes >= _HUGE_PAGE_BYTES else mmap.PAGESIZE
        file = cls._latest()
        is_usable = file is not None and file.folder == folder and not file.is_shared
        if file is None or not is_usable or _round_up(file.n_used, alignment) + n_bytes > len(file.map):
            file = cls(folder, _round_up(max(n_bytes, tuning.spill_file_bytes), mmap.PAGESIZE))
            cls._latest = ref(file)
        start = _round_up(file.n_used, alignment)
        file.n_used = start + n_bytes
        return file, start

    @classmethod
    def count_fork(cls) -> None:
        cls.n_forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_File.count_fork)


class _Extent:
    """The range of a file that holds one buffer. Its space is freed with it."""

    _by_address: ClassVar[WeakValueDictionary[int, "_Extent"]] = WeakValueDictionary()

    def __init__(self, file: _File, start: int, n_bytes: int) -> None:
        self.file = file
        self.start = start
        self.n_bytes = n_bytes
        finalize(self, _free_space, file, start, n_bytes).atexit = False

    @classmethod
    def holding(cls, content: memoryview, folder: str) -> "_Extent":
        """Return the extent that `content` is a view of, or else write it to a new one."""
        extent = cls._by_address.get(_address_of(content))
        if extent is not None and extent.n_bytes == len(content):
            return extent
        with _lock:
            extent = cls(*_File.allocate(len(content), folder), len(content))
            # A full disk would end a process that wrote through the map.
            extent.file.handle.seek(extent.start)
            n_written = 0
            while n_written < len(content):
                n_written += extent.file.handle.write(content[n_written:])
            cls._by_address[extent.file.address + extent.start] = extent
        return extent

    def view(self, writable: bool) -> memoryview:
        """Return the content, which is unmapped again when all that was made from this view has been dropped."""
        content = np.frombuffer(self.file.map, np.uint8, self.n_bytes, self.start)
        content.flags.writeable = writable
        finalize(content, self._unmap).atexit = False
        return content.data

    def _unmap(self) -> None:
        """Drop the pages from this process. They stay in the file, so another thread that is using them is unharmed."""
        if hasattr(mmap, "MADV_DONTNEED"):
            start = self.start - self.start % _HUGE_PAGE_BYTES
            stop = _round_up(self.start + self.n_bytes, _HUGE_PAGE_BYTES)
            self.file.map.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def read_ahead(self) -> None:
        if not _IS_LINUX:
            if hasattr(mmap, "MADV_WILLNEED"):
                self.file.map.madvise(mmap.MADV_WILLNEED, self.start, self.n_bytes)
        elif not self._is_cached():
            stop = self.start + self.n_bytes
            for start in range(self.start, stop, _READ_AHEAD_STEP):
                n_bytes = min(_READ_AHEAD_STEP, stop - start)
                os.posix_fadvise(self.file.handle.fileno(), start, n_bytes, os.POSIX_FADV_WILLNEED)

    def _is_cached(self) -> bool:
        """Return whether the byte in the middle can be read without waiting for the device."""
        try:
            middle = self.start + self.n_bytes // 2
            return bool(os.preadv(self.file.handle.fileno(), [bytearray(1)], middle, os.RWF_NOWAIT))
        except (OSError, AttributeError):  # the second if Python was built for an older Linux
            return False


def _free_space(file: _File, start: int, n_bytes: int) -> None:
    """Cut an extent out of its file. Where that cannot be done, the space is freed with the whole file."""
    if _IS_LINUX and not file.is_shared:
        with suppress(OSError):
            file.map.madvise(mmap.MADV_REMOVE, start, _round_up(n_bytes, mmap.PAGESIZE))


def _address_of(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]


def _round_up(n_bytes: int, unit: int) -> int:
    return -(-n_bytes // unit) * unit
