"""File systems: opening them, retrying their requests and explaining their errors."""

import errno
import os
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, TypeVar
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dmlx.engine import tuning
from dmlx.errors import DmlxError, RunError, remember_credentials, without_credentials

PathLike = str | os.PathLike[str]
T = TypeVar("T")

PUBLISHING_RECORD = "dmlx-unfinished-write"  # a file in a table's top folder while the table is being replaced
CSV_NAME = re.compile(r"\.(csv|tsv|tab|txt)(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)

_LOCAL_THREADS = 2  # more would only take the GIL from each other
_MIN_LOCAL_ITEMS = 64  # fewer local requests take less time than starting the threads

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_ERRNOS = {errno.EAGAIN, errno.EBUSY, errno.ECONNRESET, errno.EIO, errno.ESTALE, errno.ETIMEDOUT}
# Each storage library has its own classes for these failures, and none of the libraries need be installed.
_TRANSIENT_CLASS = re.compile(
    r"Timeout|BrokenPipe|Connection(Reset|Aborted|Closed|Error$)|Disconnected|IncompleteRead|Payload|ResponseStreaming"
)

_S3_LOGIN = re.compile(r"(s3a?://)([^/:@]+):(.+?)@([\w.-]+(?:/.*)?)", re.DOTALL)
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs"}
_STORAGE_LIBRARIES = {"aiobotocore", "aiohttp", "azure", "botocore", "fsspec", "gcsfs", "google", "pyarrow", "s3fs"}
_STAMPS = ("ETag", "etag", "mtime", "LastModified", "last_modified", "Last-Modified", "created")


class Version(NamedTuple):
    """What the file system says of a file's content, without reading it."""

    size: int
    stamp: object  # an object's ETag, or the time of the last change

    @classmethod
    def of(cls, details: dict[str, Any]) -> "Version":
        """Return the version in fsspec's details of a file."""
        stamp = next((details[name] for name in _STAMPS if details.get(name) not in (None, "")), None)
        return cls(details["size"], stamp.timestamp() if isinstance(stamp, datetime) else stamp)


@dataclass(frozen=True, repr=False)
class DataFile:
    """One file of a table, in an fsspec file system."""

    filesystem: Any
    path: str
    relative: str  # the part of the path that can hold hive keys
    listed: Version | None = None  # only if local or with an ETag: elsewhere a listing may spell times in its own way
    found_under: str | None = None  # the folder or glob that the user named, as a path within the file system

    is_copied: ClassVar[bool] = False  # whether each machine has its own, with its own time of change

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def __repr__(self) -> str:
        return self.path if self.is_local else without_credentials(self.filesystem.unstrip_protocol(self.path))


def locate(url: PathLike, storage_options: dict[str, Any] | None = None) -> tuple[Any, str]:
    """Return the fsspec file system of a path or URL, and the path within it."""
    url = os.fspath(url)
    options = storage_options or {}
    remember_credentials(url, options)
    if login := _S3_LOGIN.fullmatch(url):
        url = login[1] + login[4]
        options = {"key": unquote(login[2]), "secret": unquote(login[3])} | options
    try:
        filesystem, path = fsspec.url_to_fs(url, **options)
    except (ImportError, OSError, TypeError, ValueError) as error:
        protocol = url.partition("://")[0]
        cause = without_credentials(str(error), options)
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


def with_retries(request: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Return ``request(*args, **kwargs)``. After a transient storage error, wait and try again, up to three times.

    Timeouts, broken connections, server errors and throttling are transient. Missing files and denied access are not.
    The request must be safe to repeat, since one that failed may still have taken effect.
    """
    for seconds in tuning.storage_retry_seconds:
        try:
            return request(*args, **kwargs)
        except Exception as error:
            if not _is_transient(error):
                raise
        time.sleep(seconds * random.SystemRandom().uniform(0.5, 1.5))  # so that throttled tasks do not return together
    return request(*args, **kwargs)


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, DmlxError | ConnectionRefusedError):
        return False
    if _TRANSIENT_CLASS.search(type(error).__name__):
        return True
    if status := _http_status(error) or _http_status(error.__cause__):
        return status in _TRANSIENT_STATUSES or "RequestTimeout" in str(error.__cause__)  # for which S3 answers 400
    return getattr(error, "errno", None) in _TRANSIENT_ERRNOS


def _http_status(error: BaseException | None) -> int | None:
    """Return the status of the response behind an error of botocore, aiohttp, Azure's SDK or gcsfs."""
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    statuses = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in statuses if isinstance(status, int)), None)


def details_of(filesystem: Any, path: str) -> dict[str, Any] | None:
    """Return fsspec's details of `path`, or None if it is absent. Unlike ``exists``, this raises on a refusal."""

    def request() -> dict[str, Any] | None:
        filesystem.invalidate_cache(path)
        try:
            return filesystem.info(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            # fsspec reports every failure of a web server as a missing file.
            if error.__cause__ is not None and _is_transient(error.__cause__):
                raise error.__cause__ from None
            return None

    return with_retries(request)


def make_folder(filesystem: Any, path: str) -> None:
    """Create a folder, except on an object store, where ``makedirs`` would create a bucket with a mistyped name."""
    if not is_object_store(filesystem):
        filesystem.makedirs(path, exist_ok=True)


def is_object_store(filesystem: Any) -> bool:
    """Return whether the file system is one like S3, which has no real folders and no rename."""
    protocols = [filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol
    return not _OBJECT_STORES.isdisjoint(protocols)


def concurrently(function: Callable[[Any], T], items: Sequence[Any], is_local: bool = False) -> list[T]:
    """Return ``function(item)`` for each item, from threads that wait for the storage at the same time."""
    if len(items) < (_MIN_LOCAL_ITEMS if is_local else 2):
        return list(map(function, items))
    pool = ThreadPoolExecutor(_LOCAL_THREADS if is_local else tuning.max_storage_requests)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
