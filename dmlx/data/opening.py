"""Reading ranges of one version of a file.

A reader calls `verify` after it has read and before it passes rows on, so no row of another version gets out. That
costs one ``stat`` locally, and on an object store one request for each round of downloads.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import pyarrow as pa

from dmlx.data.files import DataFile, Version, details_of, storage_errors
from dmlx.errors import RunError

_GAP_BYTES = 2**19  # a request costs as much time as this many unwanted bytes
_REQUEST_BYTES = 2**23


class View(io.RawIOBase):
    """A file for Arrow, whose bytes come from ``read_range(start, stop)``."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range, self._size, self._position = read_range, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, self._position = self._position, self._size if size < 0 else min(self._size, self._position + size)
        return self._read_range(start, self._position)


class LocalFile:
    def __init__(self, file: DataFile, version: Version) -> None:
        self.file, self.version = file, version
        self.handle = pa.OSFile(file.path)  # Arrow reads its own files without the GIL

    def read(self, start: int, stop: int) -> bytes:
        return self.handle.read_at(stop - start, start)

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """The operating system reads ahead by itself."""

    def verify(self) -> None:
        check_version(self.file, self.version)

    def close(self) -> None:
        self.handle.close()


class RemoteFile:
    def __init__(self, file: DataFile, version: Version) -> None:
        self.file, self.version = file, version
        self._fetched: list[tuple[int, bytes]] = []
        self._is_verified = True

    @property
    def handle(self) -> View:
        return View(self.read, self.version.size)

    def read(self, start: int, stop: int) -> bytes:
        for first, content in self._fetched:
            if first <= start and stop <= first + len(content):
                return content[start - first : stop - first]
        return self._download([(start, stop)])[0] if start < stop else b""

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Download, side by side, the ranges that will be read next. They replace those that were fetched before."""
        joined: list[tuple[int, int]] = []
        for start, stop in sorted(ranges):
            is_near = bool(joined) and start - joined[-1][1] < _GAP_BYTES and stop - joined[-1][0] < _REQUEST_BYTES
            joined.append((joined.pop()[0] if is_near else start, stop))
        if not all(any(at <= a and b <= at + len(held) for at, held in self._fetched) for a, b in joined):
            self._fetched = []
            self._fetched = [(start, held) for (start, _), held in zip(joined, self._download(joined), strict=True)]

    def _download(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        self._is_verified = False
        starts, stops = map(list, zip(*ranges, strict=True))
        found: list[Any] = self.file.filesystem.cat_ranges([self.file.path] * len(ranges), starts, stops)
        for failure in (content for content in found if isinstance(content, Exception)):
            raise failure
        # A plain web server ignores the range, and sends everything.
        return [held[a:b] if len(held) > b - a else held for (a, b), held in zip(ranges, found, strict=True)]

    def verify(self) -> None:
        if not self._is_verified:
            check_version(self.file, self.version)
            self._is_verified = True

    def close(self) -> None:
        self._fetched = []


OpenFile = LocalFile | RemoteFile


@contextmanager
def opened(file: DataFile, version: Version) -> Iterator[OpenFile]:
    with storage_errors("read", file, file.filesystem):
        try:
            with closing(LocalFile(file, version) if file.is_local else RemoteFile(file, version)) as handle:
                yield handle
        except Exception:
            check_version(file, version)  # another version fails in any number of ways, which would mislead
            raise


def version_of(file: DataFile) -> Version:
    with storage_errors("read", file, file.filesystem):
        if file.is_local and os.path.exists(file.path):
            status = os.stat(file.path)
            return Version(status.st_size, None if file.is_copied else status.st_mtime_ns)
        if not file.is_local and (details := details_of(file.filesystem, file.path)):
            return Version.of(details)
    raise RunError(f"{file} is gone: it was deleted or moved after it was listed, or this machine cannot see it.")


def check_version(file: DataFile, version: Version) -> None:
    if version_of(file) != version:
        raise changed(file) from None


def changed(file: DataFile) -> RunError:
    copies = " If each machine has its own copy, they must have the same modification time." if file.is_local else ""
    return RunError(f"{file} has changed since the table was opened. Open the table again, or run again.{copies}")
