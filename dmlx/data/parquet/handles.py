"""Open files, local or remote, that read byte ranges of one version of their content.

A reader calls `verify` after it has read and before it passes rows on, so no row of another version gets out. That
costs one ``stat`` locally, and on an object store one request for each round of downloads.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager

import pyarrow as pa

from dmlx.data.files import DataFile, Version, details_of, storage_errors, with_retries
from dmlx.errors import RunError

_GAP_BYTES = 2**19  # a request costs as much time as this many unwanted bytes
_REQUEST_BYTES = 2**23


class View(io.RawIOBase):
    """A file for Arrow, whose bytes come from ``read_range(start, stop)``."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = self._size if size < 0 else min(self._size, start + size)
        return self._read_range(start, self._position)


class LocalFile:
    """An open file on a local disk. It has the same methods as `RemoteFile`."""

    def __init__(self, file: DataFile, version: Version) -> None:
        self.file = file
        self.version = version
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
    """An open file in remote storage, which is read by range requests."""

    def __init__(self, file: DataFile, version: Version) -> None:
        self.file = file
        self.version = version
        self._fetched: list[tuple[int, bytes]] = []
        self._is_verified = True

    @property
    def handle(self) -> View:
        return View(self.read, self.version.size)

    def read(self, start: int, stop: int) -> bytes:
        """Return the bytes [start, stop), and download them unless `fetch` has."""
        fetched = self._from_fetched(start, stop)
        if fetched is not None:
            return bytes(fetched)
        return self._download([(start, stop)])[0] if start < stop else b""

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Download concurrently the ranges that will be read next. They replace those that were fetched before."""
        joined: list[tuple[int, int]] = []
        for start, stop in sorted(ranges):
            is_near = bool(joined) and start - joined[-1][1] < _GAP_BYTES and stop - joined[-1][0] < _REQUEST_BYTES
            joined.append((joined.pop()[0] if is_near else start, stop))
        if any(self._from_fetched(start, stop) is None for start, stop in joined):
            self._fetched = []  # free the old bytes before the new ones arrive
            self._fetched = list(zip([start for start, _ in joined], self._download(joined), strict=True))

    def _from_fetched(self, start: int, stop: int) -> memoryview | None:
        for first, content in self._fetched:
            if first <= start and stop <= first + len(content):
                return memoryview(content)[start - first : stop - first]
        return None

    def _download(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        self._is_verified = False
        contents: dict[tuple[int, int], bytes] = {}
        with_retries(self._download_missing, ranges, contents)
        return [contents[byte_range] for byte_range in ranges]

    def _download_missing(self, ranges: list[tuple[int, int]], contents: dict[tuple[int, int], bytes]) -> None:
        """Add to `contents` the ranges that it lacks. If one fails, those that arrived are still added."""
        missing = [byte_range for byte_range in ranges if byte_range not in contents]
        starts, stops = map(list, zip(*missing, strict=True))
        answers = self.file.filesystem.cat_ranges([self.file.path] * len(missing), starts, stops)
        failures = []
        for (start, stop), answer in zip(missing, answers, strict=True):
            if isinstance(answer, Exception):
                failures.append(answer)
            elif len(answer) == self.version.size:  # a plain web server ignores the range, and sends everything
                contents[start, stop] = answer[start:stop]
            elif len(answer) == max(0, min(stop, self.version.size) - start):
                contents[start, stop] = answer
            else:
                check_version(self.file, self.version)
                failures.append(ConnectionError(f"{len(answer):,} bytes arrived, in place of {stop - start:,}"))
        if failures:
            raise failures[0]

    def verify(self) -> None:
        """Raise an error if the file has changed, unless nothing was downloaded since the last check."""
        if not self._is_verified:
            check_version(self.file, self.version)
            self._is_verified = True

    def close(self) -> None:
        self._fetched = []


OpenFile = LocalFile | RemoteFile


@contextmanager
def opened(file: DataFile, version: Version) -> Iterator[OpenFile]:
    """Open a file. If reading it fails because it is no longer `version`, the error says so."""
    with storage_errors("read", file, file.filesystem):
        try:
            with closing(LocalFile(file, version) if file.is_local else RemoteFile(file, version)) as handle:
                yield handle
        except Exception:
            check_version(file, version)  # another version fails in any number of ways, which would mislead
            raise


def version_of(file: DataFile) -> Version:
    """Return the file's version. If the storage gives no size, as some web servers do, this reads the whole file."""
    version = _stated_version(file)
    if version.size or file.is_local:
        return version
    with storage_errors("read", file, file.filesystem):
        return version._replace(size=with_retries(_count_bytes, file))


def _stated_version(file: DataFile) -> Version:
    with storage_errors("read", file, file.filesystem):
        if details := details_of(file.filesystem, file.path):
            version = Version.of(details)
            return version._replace(stamp=None) if file.is_copied else version
    raise RunError(f"{file} is gone: it was deleted or moved after it was listed, or this machine cannot see it.")


def _count_bytes(file: DataFile) -> int:
    with file.filesystem.open(file.path, "rb") as handle:
        return sum(map(len, iter(lambda: handle.read(_REQUEST_BYTES), b"")))


def check_version(file: DataFile, version: Version) -> None:
    """Raise an error unless the file is still `version`."""
    stated = _stated_version(file)
    is_size_known = bool(stated.size) or file.is_local
    if stated.stamp != version.stamp or (is_size_known and stated.size != version.size):
        raise changed(file) from None


def changed(file: DataFile) -> RunError:
    """Return the error for a file that has changed since its table was opened."""
    copies = " If each machine has its own copy, they must have the same modification time." if file.is_local else ""
    return RunError(f"{file} has changed since the table was opened. Open the table again, or run again.{copies}")
