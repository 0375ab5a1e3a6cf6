"""File systems, and the data files behind a path."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, TypeVar
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dmlx.errors import DmlxError, MissingPathError, RunError, without_credentials

PathLike = str | os.PathLike[str]
T = TypeVar("T")

_REQUESTS_AT_ONCE = 16
_LOCAL_THREADS = 2  # more would only take the GIL from each other

_GLOB = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(r"(readme|license|licence|notice)(\.(?!parq).*)?|.*\.(md|txt|json|ya?ml|crc|html|log)", re.I)
_S3_LOGIN = re.compile(r"(s3a?://)([^/:@]+):([^@]+)@(.*)", re.DOTALL)
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs"}
_STORAGE_LIBRARIES = {"aiobotocore", "aiohttp", "azure", "botocore", "fsspec", "gcsfs", "google", "pyarrow", "s3fs"}
_STAMPS = ("ETag", "etag", "mtime", "LastModified", "last_modified", "Last-Modified", "created")
_TABLE_FORMATS = {
    "a Delta": re.compile(r"(^|/)_delta_log/"),
    "an Iceberg": re.compile(r"\.metadata\.json(\.gz)?$"),
    "a Hudi": re.compile(r"(^|/)\.hoodie/"),
}


class Version(NamedTuple):
    """What the file system says of a file's content, without reading it."""

    size: int
    stamp: object  # an object's ETag, or the time of the last change

    @classmethod
    def of(cls, details: dict[str, Any]) -> "Version":
        stamp = next((details[name] for name in _STAMPS if details.get(name)), None)
        return cls(details["size"], stamp.timestamp() if isinstance(stamp, datetime) else stamp)


@dataclass(frozen=True, repr=False)
class DataFile:
    filesystem: Any
    path: str
    relative: str  # the part of the path that can hold hive keys
    listed: Version | None = None  # only with an ETag: listings and single answers may spell times differently

    is_copied: ClassVar[bool] = False  # whether each machine has its own, with its own time of change

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def __repr__(self) -> str:
        return self.path if self.is_local else without_credentials(self.filesystem.unstrip_protocol(self.path))


def locate(url: PathLike, storage_options: dict[str, Any] | None = None) -> tuple[Any, str]:
    """The fsspec file system of a path or URL, and the path within it."""
    url, options = os.fspath(url), storage_options or {}
    if login := _S3_LOGIN.fullmatch(url):
        url, options = login[1] + login[4], {"key": unquote(login[2]), "secret": unquote(login[3])} | options
    try:
        filesystem, path = fsspec.url_to_fs(url, **options)
    except (ImportError, OSError, TypeError, ValueError) as error:
        protocol, cause = url.partition("://")[0], without_credentials(str(error), options)
        if isinstance(error, ImportError) and protocol in ("s3", "s3a"):
            cause = "they need s3fs, here and on every worker. Install dmlx's s3 extra, or run: pip install s3fs"
        raise DmlxError(f"Cannot open {protocol}:// paths: {cause}") from None
    filesystem.invalidate_cache()  # fsspec shares file systems, and they remember listings for ever
    return filesystem, path


@contextmanager
def storage_errors(action: str, url: object, filesystem: Any) -> Iterator[None]:
    """Explain a failure of the storage. The original error is dropped, since it may quote credentials."""
    try:
        yield
    except Exception as error:
        is_storage = isinstance(error, OSError) or type(error).__module__.partition(".")[0] in _STORAGE_LIBRARIES
        if isinstance(error, DmlxError) or not is_storage:
            raise
        message = f"Cannot {action} {url}: {str(error) or type(error).__name__}"
        raise RunError(without_credentials(message, filesystem.storage_options)) from None


def details_of(filesystem: Any, path: str) -> dict[str, Any] | None:
    """What is at `path` now, if anything. Unlike fsspec's ``exists``, this does not take a refusal for an absence."""
    filesystem.invalidate_cache(path)
    try:
        return filesystem.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def make_folder(filesystem: Any, path: str) -> None:
    """An object store needs no folders, and ``makedirs`` there would create a bucket whose name was mistyped."""
    protocols = [filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol
    if _OBJECT_STORES.isdisjoint(protocols):
        filesystem.makedirs(path, exist_ok=True)


def concurrently(function: Callable[[Any], T], items: Iterable[Any], is_local: bool = False) -> list[T]:
    """``function(item)`` for each item, from threads that wait for the storage together."""
    pool = ThreadPoolExecutor(_LOCAL_THREADS if is_local else _REQUESTS_AT_ONCE)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def find_files(paths: PathLike | Sequence[PathLike], storage_options: dict[str, Any] | None) -> list[DataFile]:
    """A list's entries in their own order, and each folder or glob in natural order: ``part.2`` before ``part.10``."""
    if isinstance(paths, str | os.PathLike):
        return _expand(os.fspath(paths), storage_options)
    if not (entries := [os.fspath(path) for path in paths]):
        raise DmlxError("The list of paths is empty.")
    found = concurrently(lambda entry: _expand(entry, storage_options), entries, "://" not in entries[0])
    # Listed files get the hive keys of the folders that they sit in directly, as they would from a glob.
    return [replace(file, relative=_from_first_key(file.path, file.relative)) for files in found for file in files]


def _from_first_key(path: str, relative: str) -> str:
    folder = path.rpartition(relative)[0]
    return folder.removeprefix(_above_keys(folder)) + relative


def _above_keys(folder: str) -> str:
    """`folder`, which ends in a slash, less the ``key=value`` folders at its end."""
    return re.sub(r"(?<=/)([^/=]*=[^/]*/)+$", "", folder)


def _expand(url: str, storage_options: dict[str, Any] | None) -> list[DataFile]:
    filesystem, path = locate(url, storage_options)
    with storage_errors("read", url, filesystem):
        details = details_of(filesystem, path)
        if details and details["type"] != "directory":
            name = without_credentials(filesystem.unstrip_protocol(path)).rpartition("/")[2]
            return [_data_file(filesystem, path, name, details)]
        root, found = (path.rstrip("/") + "/", _files_under(filesystem, path)) if details else _glob(filesystem, path)
        if not details and not found:
            raise MissingPathError(f"No such file or folder: {url}")
        refuse_table_formats(url, [*found, *_logs_above(filesystem, root)])
    files = [
        _data_file(filesystem, name, name.removeprefix(root), entry)
        for name, entry in found.items()
        if is_data(name.removeprefix(root))
    ]
    if not files:
        raise MissingPathError(f"No Parquet files in {url}")
    return sorted(files, key=lambda file: _natural_order(file.relative))


def _data_file(filesystem: Any, path: str, relative: str, details: dict[str, Any]) -> DataFile:
    return DataFile(filesystem, path, relative, Version.of(details) if "ETag" in details else None)


def _glob(filesystem: Any, pattern: str) -> tuple[str, dict[str, Any]]:
    """The folder above the first wildcard, and the details of the files that match or are in folders that do."""
    if not (wildcard := _GLOB.search(pattern)):
        return pattern, {}
    found: dict[str, Any] = {}
    for match, details in filesystem.glob(pattern, detail=True).items():
        found |= _files_under(filesystem, match) if _is_folder(filesystem, match, details) else {match: details}
    return pattern[: pattern.rfind("/", 0, wildcard.start()) + 1], found


def _files_under(filesystem: Any, folder: str) -> dict[str, Any]:
    """A listing does not enter linked folders, and leaving them out would lose rows without a word."""
    found: dict[str, Any] = {}
    for path, details in filesystem.find(folder, detail=True).items():
        is_linked_folder = details.get("islink") and filesystem.isdir(path)
        found |= _files_under(filesystem, path) if is_linked_folder else {path: details}
    return found


def _is_folder(filesystem: Any, path: str, details: dict[str, Any]) -> bool:
    return details["type"] == "directory" or (bool(details.get("islink")) and filesystem.isdir(path))


def _logs_above(filesystem: Any, folder: str) -> list[str]:
    """A table format's own files, which a glob, a partition's folder or Iceberg's ``data/`` would leave out."""
    top, found = _above_keys(folder), []
    with suppress(OSError):  # access may end at the folder itself
        found += [f"{top}{name}/" for name in ("_delta_log", ".hoodie") if filesystem.isdir(top + name)]
        if top.endswith("/data/"):
            found += filesystem.ls(top.removesuffix("data/") + "metadata", detail=False)
    return found


def refuse_table_formats(url: PathLike, paths: Sequence[str]) -> None:
    for kind, marker in _TABLE_FORMATS.items():
        if any(map(marker.search, paths)):
            raise DmlxError(
                f"{url} is {kind} table, or part of one. Its files include deleted rows, and only its log tells which. "
                "Export it to a plain Parquet folder."
            )


def is_data(relative_path: str) -> bool:
    """False for writers' markers, hidden files and notes. ``_year=2020/`` is a hive key, not a marker."""
    *folders, name = relative_path.split("/")
    hidden = any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in [*folders, name])
    return bool(name) and not hidden and not _NOT_DATA.fullmatch(name)


def _natural_order(path: str) -> list[Any]:
    return [(int(part), part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", path))]
