"""The container of model files and checkpoints: an uncompressed ZIP of one JSON document and the arrays' bytes.

A model file has a numbered NumPy file for each array, and a checkpoint has one member for all of them. ZIP keeps a
checksum of each member. Reading takes time and memory in proportion to the file's size, whatever its headers claim.
"""

import io
import json
import zipfile
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np

_INDEX = "model.json"
_BUFFERS = "buffers.bin"
_ITEM_TYPES = {np.dtype(code) for code in "?bBhHiIqQfd"}


def write_archive(
    handle: IO[bytes],
    index: Any,
    arrays: Sequence[np.ndarray | Callable[[], np.ndarray]] = (),
    buffers: Sequence[np.ndarray] | None = None,
) -> None:
    """Write the JSON document `index`, a member for each of `arrays`, and the uint8 `buffers` end to end in another.

    An array that is given as a function is fetched only when its turn comes.
    """
    target: Any = _Unseekable(handle)
    with zipfile.ZipFile(target, "w") as archive:
        archive.writestr(_entry(_INDEX), json.dumps(index, allow_nan=False, separators=(",", ":")))
        for number, source in enumerate(arrays):
            array = source() if callable(source) else source
            with archive.open(_entry(_array_name(number)), "w", force_zip64=array.nbytes > 2**30) as member:
                np.lib.format.write_array(member, np.ascontiguousarray(array), allow_pickle=False)
        if buffers is not None:
            with archive.open(_entry(_BUFFERS), "w", force_zip64=True) as member:
                member.writelines(buffer.data for buffer in buffers)


class _Unseekable:
    """ZIP headers differ with whether the target can seek. Hiding that gives the same bytes on any file system."""

    def __init__(self, handle: IO[bytes]) -> None:
        self.write = handle.write
        self.flush = handle.flush


def _entry(name: str) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name)  # dated 1980
    info.create_system = 3  # Unix, on any system
    info.external_attr = 0o644 << 16
    return info


def _array_name(number: int) -> str:
    return f"arrays/{number}.npy"


class Archive:
    """Reads an archive from `handle`, which must stay open."""

    def __init__(self, handle: IO[bytes]) -> None:
        size = handle.seek(0, io.SEEK_END)
        self.handle = handle
        self._zip = zipfile.ZipFile(handle)
        self._unclaimed = {member.filename: member for member in self._zip.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in self._unclaimed.values()):
            raise ValueError("it is compressed")
        if sum(max(member.file_size, member.compress_size) for member in self._unclaimed.values()) > size:
            raise ValueError("its contents are said to be larger than it is")

    def index(self) -> Any:
        """Return the JSON document."""
        return json.loads(self._zip.read(_INDEX))

    def read_buffers(self) -> bytes:
        """Return the bytes of all the buffers, and verify their checksum."""
        return self._zip.read(_BUFFERS)

    def claim(self, number: int) -> zipfile.ZipInfo:
        """Return an array's member. Each can be claimed only once, so a small file cannot fill memory with copies."""
        member = self._unclaimed.pop(_array_name(number), None)
        if member is None:
            raise ValueError(f"array {number!r} is missing, or is used twice")
        return member

    def read(self, member: zipfile.ZipInfo) -> np.ndarray:
        """Return the array in a claimed member, and verify its checksum."""
        with self._zip.open(member) as content:
            array = np.lib.format.read_array(content, allow_pickle=False)
            if content.read(1):  # reaching the end is also what verifies the checksum
                raise ValueError(f"{member.filename} is longer than its header says")
        if array.dtype not in _ITEM_TYPES:
            raise ValueError(f"{member.filename} holds items of type {array.dtype}")
        return array
