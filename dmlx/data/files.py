"""File systems, and the data files behind a path."""

import errno
import os
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from dmlx.data.streaming_log import STREAMING_LOG, committed_paths, current_batches, paths_in_table
from dmlx.errors import DmlxError, MissingPathError, RunError, remember_credentials, without_credentials

PathLike = str | os.PathLike[str]
Entries = dict[str, dict[str, Any]]  # fsspec's details of each path
T = TypeVar("T")

PUBLISHING_RECORD = "dmlx-unfinished-write"  # a file in a table's top folder while the table is being replaced

_REQUESTS_AT_ONCE = 16
_LOCAL_THREADS = 2  # more would only take the GIL from each other

_RETRY_SECONDS = (0.2, 0.6, 1.8)
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_PASSING_ERRNOS = {errno.EAGAIN, errno.EBUSY, errno.ECONNRESET, errno.EIO, errno.ESTALE, errno.ETIMEDOUT}
# Each storage library has its own classes for these failures, and none of the libraries need be installed.
_PASSING_CLASS = re.compile(
    r"Timeout|BrokenPipe|Connection(Reset|Aborted|Closed|Error$)|Disconnected|IncompleteRead|Payload|ResponseStreaming"
)

_GLOB = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(r"(readme|license|licence|notice)(\.(?!parq).*)?|.*\.(md|txt|json|ya?ml|crc|html|log)", re.I)
_S3_LOGIN = re.compile(r"(s3a?://)([^/:@]+):(.+?)@([\w.-]+(?:/.*)?)", re.DOTALL)
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs"}
_STORAGE_LIBRARIES = {"aiobotocore", "aiohttp", "azure", "botocore", "fsspec", "gcsfs", "google", "pyarrow", "s3fs"}
_STAMPS = ("ETag", "etag", "mtime", "LastModified", "last_modified", "Last-Modified", "created")
_LOG_FOLDERS = ("_delta_log", ".hoodie", STREAMING_LOG)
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
        stamp = next((details[name] for name in _STAMPS if details.get(name) not in (None, "")), None)
        return cls(details["size"], stamp.timestamp() if isinstance(stamp, datetime) else stamp)


@dataclass(frozen=True, repr=False)
class DataFile:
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
    """The fsspec file system of a path or URL, and the path within it."""
    url, options = os.fspath(url), storage_options or {}
    remember_credentials(url, options)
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


def with_retries(request: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Return ``request(*args, **kwargs)``. After a passing storage error, wait and try again, up to three times.

    Timeouts, broken connections, server errors and throttling pass. Missing files and denied access do not.
    The request must be safe to repeat, since one that failed may still have taken effect.
    """
    for seconds in _RETRY_SECONDS:
        try:
            return request(*args, **kwargs)
        except Exception as error:
            if not _is_passing(error):
                raise
        time.sleep(seconds * random.SystemRandom().uniform(0.5, 1.5))  # so that throttled tasks do not return together
    return request(*args, **kwargs)


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, DmlxError | ConnectionRefusedError):
        return False
    if _PASSING_CLASS.search(type(error).__name__):
        return True
    if status := _http_status(error) or _http_status(error.__cause__):
        return status in _PASSING_STATUSES or "RequestTimeout" in str(error.__cause__)  # for which S3 answers 400
    return getattr(error, "errno", None) in _PASSING_ERRNOS


def _http_status(error: BaseException | None) -> int | None:
    """Return the status of the response behind an error of botocore, aiohttp, Azure's SDK or gcsfs."""
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    statuses = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in statuses if isinstance(status, int)), None)


def details_of(filesystem: Any, path: str) -> dict[str, Any] | None:
    """What is at `path` now, if anything. Unlike fsspec's ``exists``, this does not take a refusal for an absence."""

    def request() -> dict[str, Any] | None:
        filesystem.invalidate_cache(path)
        try:
            return filesystem.info(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            # fsspec reports every failure of a web server as a missing file.
            if error.__cause__ is not None and _is_passing(error.__cause__):
                raise error.__cause__ from None
            return None

    return with_retries(request)


def make_folder(filesystem: Any, path: str) -> None:
    """An object store needs no folders, and ``makedirs`` there would create a bucket whose name was mistyped."""
    if not is_object_store(filesystem):
        filesystem.makedirs(path, exist_ok=True)


def is_object_store(filesystem: Any) -> bool:
    protocols = [filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol
    return not _OBJECT_STORES.isdisjoint(protocols)


def concurrently(function: Callable[[Any], T], items: Iterable[Any], is_local: bool = False) -> list[T]:
    """``function(item)`` for each item, from threads that wait for the storage together."""
    pool = ThreadPoolExecutor(_LOCAL_THREADS if is_local else _REQUESTS_AT_ONCE)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def find_files(paths: PathLike | Sequence[PathLike], storage_options: dict[str, Any] | None) -> list[DataFile]:
    """A list's entries in their own order, and each folder or glob in natural order: ``part.2`` before ``part.10``."""
    finder = _FileFinder(storage_options)
    if isinstance(paths, str | os.PathLike):
        return finder.expand(os.fspath(paths))
    if not (entries := [os.fspath(path) for path in paths]):
        raise DmlxError("The list of paths is empty.")
    found = concurrently(finder.expand, entries, "://" not in entries[0])
    # Listed files get the hive keys of the folders that they sit in directly, as they would from a glob.
    return [replace(file, relative=_from_first_key(file.path, file.relative)) for files in found for file in files]


def _from_first_key(path: str, relative: str) -> str:
    folder = path.rpartition(relative)[0]
    return folder.removeprefix(_possible_tops(folder)[-1]) + relative


def _possible_tops(folder: str) -> list[str]:
    """Return `folder`, which ends in a slash, and the parent of each ``key=value`` folder at its end."""
    folders = [folder]
    while key := re.search(r"(?<=/)[^/=]*=[^/]*/$", folders[-1]):
        folders.append(folders[-1][: key.start()])
    return folders


class _FileFinder:
    """Turns paths into files. What lies above a path is looked up once, since the paths of a list mostly share it."""

    def __init__(self, storage_options: dict[str, Any] | None) -> None:
        self._storage_options = storage_options
        self._exists = cache(_is_visible)
        self._logged_paths = cache(_read_streaming_log)

    def expand(self, url: str) -> list[DataFile]:
        filesystem, path = locate(url, self._storage_options)
        with storage_errors("read", url, filesystem):
            details = details_of(filesystem, path)
            if details and not _is_folder_or_marker(filesystem, path, details):
                tops = _possible_tops(path[: path.rfind("/") + 1])
                _refuse_unfinished_writes(filesystem, self._markers_in(filesystem, tops, [PUBLISHING_RECORD]))
                name = without_credentials(filesystem.unstrip_protocol(path)).rpartition("/")[2]
                return [DataFile(filesystem, path, name, _listed_version(filesystem, details))]
            root, pattern = (path.rstrip("/") + "/", "**") if details else _split_glob(path)
            entries = _glob(filesystem, root, pattern.split("/")) if pattern else {}
            # The path may be a partition of a table whose markers lie further up.
            above = self._markers_in(filesystem, _possible_tops(root)[1:], [PUBLISHING_RECORD, *_LOG_FOLDERS])
            markers = [*entries, *above]
            _refuse_unfinished_writes(filesystem, markers)
            if not details and not entries:
                raise MissingPathError(f"No such file or folder: {url}")
            refuse_table_formats(url, [*markers, *_iceberg_metadata(filesystem, root, entries)])
            entries = {name: entry for name, entry in entries.items() if is_data(name.removeprefix(root))}
            for top in _streamed_tables(root, markers):
                entries = self._committed(filesystem, top, root, pattern, entries)
        if not entries:
            raise MissingPathError(f"No Parquet files in {url}")
        files = [
            DataFile(filesystem, name, name.removeprefix(root), _listed_version(filesystem, entry), path)
            for name, entry in entries.items()
        ]
        return sorted(files, key=lambda file: _natural_order(file.relative))

    def _markers_in(self, filesystem: Any, folders: list[str], names: list[str]) -> list[str]:
        """Return those of `names` that lie in `folders`. A web server is not asked, as it may answer to any name."""
        paths = [folder + name for folder in folders for name in names if not _is_web(folder)]
        paths = [path for path in paths if self._exists(filesystem, path)]
        return [path if path.endswith(PUBLISHING_RECORD) else f"{path}/" for path in paths]

    def _committed(self, filesystem: Any, top: str, root: str, pattern: str, entries: Entries) -> Entries:
        """Replace the `entries` below the folder `top` by the files of its streaming log that match `pattern`."""
        listed = {path.removeprefix(top) for path in entries if path.startswith(top)}
        committed = {path: details for path, details in entries.items() if not path.startswith(top)}
        is_selected = _matcher(pattern)
        for relative in sorted(paths_in_table(self._logged_paths(filesystem, top + STREAMING_LOG), listed)):
            path = top + relative
            if path.startswith(root) and is_selected(path.removeprefix(root)):
                # A stream that is still running may have committed the file after the folder was listed.
                if not (details := entries.get(path) or details_of(filesystem, path)):
                    raise MissingPathError(
                        f"{_shown(filesystem, path)} is missing, but Spark's log {STREAMING_LOG} lists it as part of "
                        "the table. Restore it, or name only the partitions that are whole."
                    )
                committed[path] = details
        return committed


def _streamed_tables(root: str, markers: Iterable[str]) -> list[str]:
    """Return the folders that hold a streaming log, but for those that are hidden below `root`."""
    tops = {path.rpartition(f"{STREAMING_LOG}/")[0] for path in markers if f"/{STREAMING_LOG}/" in path}
    return sorted(top for top in tops if root.startswith(top) or is_data(f"{top.removeprefix(root)}part"))


def _read_streaming_log(filesystem: Any, folder: str) -> set[str]:
    log = _shown(filesystem, folder)
    names = [_name_of(entry["name"]) for entry in _list_folder(filesystem, folder)]
    paths = [f"{folder}/{name}" for name in current_batches(names, log)]
    return committed_paths(concurrently(partial(with_retries, filesystem.cat_file), paths), log)


def _refuse_unfinished_writes(filesystem: Any, paths: Iterable[str]) -> None:
    for path in paths:
        if path.endswith(f"/{PUBLISHING_RECORD}"):
            folder = without_credentials(_shown(filesystem, path.rpartition("/")[0]))
            raise DmlxError(
                f"{folder} is being replaced, or its replacement was interrupted, so its files are not one whole "
                f"table. If nothing is writing there, finish the replacement with: dmlx recover {folder}"
            )


def _iceberg_metadata(filesystem: Any, root: str, entries: Entries) -> list[str]:
    """Return the files in ``metadata/`` beside each folder ``data/`` that holds the entries."""
    tops = {_possible_tops(folder)[-1] for folder in {root, *(path[: path.rfind("/") + 1] for path in entries)}}
    folders = [top.removesuffix("data/") + "metadata" for top in tops if top.endswith("/data/")]
    paths = []
    for folder in folders:
        with suppress(FileNotFoundError, PermissionError):  # access may end at the data itself
            paths += [entry["name"] for entry in _list_folder(filesystem, folder)]
    return paths


def _is_visible(filesystem: Any, path: str) -> bool:
    try:
        return details_of(filesystem, path) is not None
    except PermissionError:  # access may end below this path
        return False


def _is_folder_or_marker(filesystem: Any, path: str, details: dict[str, Any]) -> bool:
    """Some programs mark a folder of an object store with an empty object of the same name."""
    if details.get("size") == 0 and details["type"] == "file" and is_object_store(filesystem):
        return any(name.startswith(f"{path}/") for name in with_retries(filesystem.find, path))
    return details["type"] == "directory"


def _listed_version(filesystem: Any, details: dict[str, Any]) -> Version | None:
    """With the listing's version, a file that is replaced before its footer is read counts as changed."""
    is_plain_local = isinstance(filesystem, LocalFileSystem) and not details.get("islink")
    return Version.of(details) if details.get("size") and (is_plain_local or "ETag" in details) else None


def _split_glob(path: str) -> tuple[str, str]:
    """Return the folder above the first wildcard and the pattern below it, which is empty if there is no wildcard."""
    wildcard = _GLOB.search(path.partition("?")[0] if _is_web(path) else path)
    start = path.rfind("/", 0, wildcard.start() if wildcard else None) + 1
    if any("**" in part and part != "**" for part in path[start:].split("/")):
        raise DmlxError(f"In the glob {path}, ** must stand alone between slashes.")
    return path[:start], path[start:] if wildcard else ""


def _matcher(pattern: str) -> Callable[[str], object]:
    """Return a test of whether a path, or a folder above it, matches the glob `pattern`."""
    return re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}").match


def _glob(filesystem: Any, root: str, parts: list[str]) -> Entries:
    """Return the files below `root` that match the glob's `parts` or lie in folders that do, and all markers passed.

    fsspec's own ``glob`` and ``find`` pass over linked folders and those that they cannot list, which loses rows.
    """
    if parts != ["**"] and root and not _is_web(root) and details_of(filesystem, root.rstrip("/") or "/") is None:
        return {}
    entries: Entries = {}
    folders = [root]
    for depth, part in enumerate([*parts, "**"]):
        if part == "**":
            is_selected = _matcher("/".join(parts))
            for below in _for_each_folder(_entries_under, filesystem, folders):
                entries |= {
                    path: details
                    for path, details in below.items()
                    if is_selected(path.removeprefix(root)) or _is_marker(path)
                }
            break
        matches = re.compile(glob_translate(part)).match
        listings = _for_each_folder(_list_folder, filesystem, folders)
        folders = []
        for details in chain.from_iterable(listings):
            path = details["name"].rstrip("/")
            if _name_of(path) in _LOG_FOLDERS:
                entries[f"{path}/"] = details
            elif _is_marker(path):
                entries[path] = details
            elif not matches(_name_of(path)) or _is_hidden(_name_of(path)):
                continue
            elif _is_folder(filesystem, path, details):
                folders.append(path)
            elif depth == len(parts) - 1:
                entries[path] = details
    return entries


def _for_each_folder(function: Callable[[Any, str], T], filesystem: Any, folders: list[str]) -> list[T]:
    if isinstance(filesystem, LocalFileSystem) or len(folders) == 1:
        return [function(filesystem, folder) for folder in folders]
    return concurrently(partial(function, filesystem), folders)


def _entries_under(filesystem: Any, top: str) -> Entries:
    """Return the files at any depth. A hidden folder is not entered, and is given as a path that ends in a slash."""
    if is_object_store(filesystem):  # where one request lists all depths, and raises if it fails
        return with_retries(filesystem.find, top, detail=True)
    entries: Entries = {}
    folders = [top]
    while folders:
        for details in _list_folder(filesystem, folders.pop()):
            path = details["name"].rstrip("/")
            if _is_hidden(_name_of(path)):
                entries[path if details["type"] == "file" else f"{path}/"] = details
            elif _is_folder(filesystem, path, details):
                folders.append(path)
            else:
                entries[path] = details
    return entries


def _list_folder(filesystem: Any, folder: str) -> list[dict[str, Any]]:
    listing = with_retries(filesystem.ls, folder.rstrip("/") + "/" if _is_web(folder) else folder, detail=True)
    return [details for details in listing if details["name"].rstrip("/") != folder.rstrip("/")]


def _is_folder(filesystem: Any, path: str, details: dict[str, Any]) -> bool:
    """Return whether a listed path is a folder or a link to one. A link that would lose or repeat rows is refused."""
    if not details.get("islink") and details["type"] != "link":
        return details["type"] == "directory"
    if not isinstance(filesystem, LocalFileSystem):
        return filesystem.isdir(path)
    if (target := details_of(filesystem, path)) is None and is_data(_name_of(path)):
        raise MissingPathError(f"{path} is a link to {os.readlink(path)}, which does not exist. Repair or remove it.")
    if target is None or target["type"] != "directory":
        return False
    destination = Path(path).resolve()
    if any(folder.resolve().is_relative_to(destination) for folder in Path(path).parents):
        raise DmlxError(f"{path} is a link to {destination}, which leads back to the link itself. Remove it.")
    return True


def _is_marker(path: str) -> bool:
    """Return whether `path` shows that the files around it are not simply a table."""
    return _name_of(path) == PUBLISHING_RECORD or any(f"/{name}/" in path for name in _LOG_FOLDERS)


def _is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def _name_of(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _shown(filesystem: Any, path: str) -> str:
    return repr(DataFile(filesystem, path, ""))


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
    hidden = any(map(_is_hidden, [*folders, name]))
    return name not in ("", PUBLISHING_RECORD) and not hidden and not _NOT_DATA.fullmatch(name)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name == "lost+found"


def _natural_order(path: str) -> list[Any]:
    return [(int(part), part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", path))]
