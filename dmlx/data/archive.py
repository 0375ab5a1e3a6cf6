"""The model file's container: an uncompressed ZIP of ``model.json`` and numbered NumPy arrays.

Reading takes time and memory in proportion to the file's size, whatever its headers claim.
"""

import io
import json
import zipfile
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np

_INDEX = "model.json"
_ITEM_TYPES = {np.dtype(code) for code in "?bBhHiIqQfd"}


def write_archive(handle: IO[bytes], index: Any, arrays: Sequence[np.ndarray | Callable[[], np.ndarray]]) -> None:
    """An array that is given as a function is fetched only when its turn comes."""
    target: Any = _Unseekable(handle)
    with zipfile.ZipFile(target, "w") as archive:
        archive.writestr(_entry(_INDEX), json.dumps(index, allow_nan=False, separators=(",", ":")))
        for number, held in enumerate(arrays):
            array = held() if callable(held) else held
            with archive.open(_entry(_array_name(number)), "w", force_zip64=array.nbytes > 2**30) as member:
                np.lib.format.write_array(member, np.ascontiguousarray(array), allow_pickle=False)


class _Unseekable:
    """ZIP headers differ with whether the target can seek. Hiding that gives the same bytes on any file system."""

    def __init__(self, handle: IO[bytes]) -> None:
        self.write, self.flush = handle.write, handle.flush


def _entry(name: str) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name)  # dated 1980
    info.create_system, info.external_attr = 3, 0o644 << 16
    return info


def _array_name(number: int) -> str:
    return f"arrays/{number}.npy"


class Archive:
    """Reads from `handle`, which must stay open. Each array can be claimed once, so none can be made to fill memory."""

    def __init__(self, handle: IO[bytes]) -> None:
        size, self.handle, self._zip = handle.seek(0, io.SEEK_END), handle, zipfile.ZipFile(handle)
        self._unclaimed = {member.filename: member for member in self._zip.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in self._unclaimed.values()):
            raise ValueError("it is compressed")
        if sum(max(member.file_size, member.compress_size) for member in self._unclaimed.values()) > size:
            raise ValueError("its contents are said to be larger than it is")

    def index(self) -> Any:
        return json.loads(self._zip.read(_INDEX))

    def claim(self, number: int) -> zipfile.ZipInfo:
        if (member := self._unclaimed.pop(_array_name(number), None)) is None:
            raise ValueError(f"array {number!r} is missing, or is used twice")
        return member

    def read(self, member: zipfile.ZipInfo) -> np.ndarray:
        with self._zip.open(member) as content:
            array = np.lib.format.read_array(content, allow_pickle=False)
            if content.read(1):  # reaching the end is also what verifies the checksum
                raise ValueError(f"{member.filename} is longer than its header says")
        if array.dtype not in _ITEM_TYPES:
            raise ValueError(f"{member.filename} holds items of type {array.dtype}")
        return array
