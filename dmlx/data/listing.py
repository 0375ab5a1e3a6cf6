"""Finding the data files behind a path, a folder or a glob, so that no row is lost or read twice."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from dmlx.data.files import (
    PUBLISHING_RECORD,
    DataFile,
    PathLike,
    Version,
    concurrently,
    details_of,
    is_object_store,
    locate,
    storage_errors,
    with_retries,
)
from dmlx.errors import DmlxError, MissingPathError, without_credentials

Entries = dict[str, dict[str, Any]]  # fsspec's details of each path
T = TypeVar("T")

STREAMING_LOG = "_spark_metadata"
_GLOB = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(r"(readme|license|licence|notice)(\.(?!parq).*)?|.*\.(md|txt|json|ya?ml|crc|html|log)", re.I)
_LOG_FOLDERS = ("_delta_log", ".hoodie", STREAMING_LOG)
ICEBERG_METADATA = re.compile(r"\.metadata\.json(\.gz)?$")
_TABLE_FORMATS = {
    "a Delta": re.compile(r"(^|/)_delta_log/"),
    "an Iceberg": ICEBERG_METADATA,
    "a Hudi": re.compile(r"(^|/)\.hoodie/"),
}
_ADVICE = {
    "a Delta": "To read it, give its top folder alone to dmlx.read_delta, to a command or to data.path.",
    "an Iceberg": "To read it, give its top folder alone to dmlx.read_iceberg, to a command or to data.path.",
}


def table_format_of(url: str, storage_options: dict[str, Any] | None) -> str | None:
    """Return "delta" or "iceberg" if `url` is the top folder of such a table, or an Iceberg metadata file."""
    if ICEBERG_METADATA.search(url):
        return "iceberg"
    filesystem, path = locate(url, storage_options)
    with storage_errors("read", url, filesystem):
        if _is_web(path) or (_GLOB.search(path) and not _is_visible(filesystem, path)):
            return None
        if _is_visible(filesystem, f"{path.rstrip('/')}/_delta_log"):
            return "delta"
        return "iceberg" if iceberg_metadata_in(filesystem, path) else None


def iceberg_metadata_in(filesystem: Any, top: str) -> list[str]:
    """Return the metadata files of the Iceberg table whose folder is `top`, or none if it is no such table."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # access may end at the data itself
        listing = _list_folder(filesystem, f"{top.rstrip('/')}/metadata")
        return [entry["name"] for entry in listing if ICEBERG_METADATA.search(entry["name"])]
    return []


def find_files(
    paths: PathLike | Sequence[PathLike], storage_options: dict[str, Any] | None, format: str | None = None
) -> list[DataFile]:
    """Return the data files. A list keeps its order, and a folder or glob has ``part.2`` before ``part.10``."""
    finder = _FileFinder(storage_options, {"csv": "CSV", "parquet": "Parquet"}.get(format or "", "Parquet or CSV"))
    if isinstance(paths, str | os.PathLike):
        return finder.expand(os.fspath(paths))
    entries = [os.fspath(path) for path in paths]
    if not entries:
        raise DmlxError("The list of paths is empty.")
    file_lists = concurrently(finder.expand, entries, "://" not in entries[0])
    # Listed files get the hive keys of the folders that they sit in directly, as they would from a glob.
    return [replace(file, relative=_from_first_key(file.path, file.relative)) for files in file_lists for file in files]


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

    def __init__(self, storage_options: dict[str, Any] | None, kind: str) -> None:
        self._storage_options = storage_options
        self._kind = kind  # of the files, for messages
        self._exists = cache(_is_visible)
        self._logged_paths = cache(_read_streaming_log)

    def expand(self, url: str) -> list[DataFile]:
        """Return the files of one file name, folder or glob."""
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
            raise MissingPathError(f"No {self._kind} files in {url}")
        files = [
            DataFile(filesystem, name, name.removeprefix(root), _listed_version(filesystem, entry), path)
            for name, entry in entries.items()
        ]
        return sorted(files, key=lambda file: natural_order(file.relative))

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
                details = entries.get(path) or details_of(filesystem, path)
                if not details:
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
    tables = [top.removesuffix("data/") for top in tops if top.endswith("/data/")]
    return [path for table in tables for path in iceberg_metadata_in(filesystem, table)]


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
    target = details_of(filesystem, path)
    if target is None and is_data(_name_of(path)):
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
    """Refuse a Delta, Iceberg or Hudi table, if one of `paths` shows that `url` is one."""
    for kind, marker in _TABLE_FORMATS.items():
        if any(map(marker.search, paths)):
            raise DmlxError(
                f"{url} is {kind} table, or part of one. Its files include deleted rows, and only its log tells which. "
                + _ADVICE.get(kind, "Export it to a plain Parquet folder.")
            )


def is_data(relative_path: str) -> bool:
    """Return false for writers' markers, hidden files and notes. ``_year=2020/`` is a hive key, not a marker."""
    *folders, name = relative_path.split("/")
    hidden = any(map(_is_hidden, [*folders, name]))
    return name not in ("", PUBLISHING_RECORD) and not hidden and not _NOT_DATA.fullmatch(name)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name == "lost+found"


def natural_order(path: str) -> list[Any]:
    """Return a key that sorts the numbers within paths by their values."""
    parts = re.split(r"([0-9]+)", path)  # the numbers are at the odd positions
    return [(int(part), part) if position % 2 else part for position, part in enumerate(parts)]


# Spark's streaming file sink keeps a log in ``_spark_metadata/``, and the table is the files that this log lists. The
# folder also has the files of failed batches, which repeat rows. The log has one file for each batch, named by the
# batch's number. Now and then Spark writes ``N.compact`` instead, which also lists the files of all earlier batches.

_BATCH_NAME = re.compile(r"([0-9]+)(\.compact)?")


def current_batches(names: Iterable[str], log: object) -> list[str]:
    """Return the names of the log's files that count, in order: the last compacted batch and all later ones."""
    batches = {int(match[1]): match[0] for match in map(_BATCH_NAME.fullmatch, sorted(names)) if match}
    first = max((number for number, name in batches.items() if name.endswith(".compact")), default=0)
    numbers = sorted(number for number in batches if number >= first)
    for expected, number in enumerate(numbers, first):
        if number != expected:
            raise DmlxError(f"Spark's log {log} lacks batch {expected}, so the table's files are not known.")
    return [batches[number] for number in numbers]


def committed_paths(batches: Iterable[bytes], log: object) -> set[str]:
    """Return the paths that the batches add and do not delete again, as they were where Spark wrote them."""
    paths: set[str] = set()
    for content in batches:
        try:
            version, *lines = content.decode().splitlines()
            if version != "v1":
                raise ValueError(f"its version is {version[:20]!r}, not 'v1'")
            for entry in map(json.loads, filter(None, lines)):
                if entry.get("action") == "delete":
                    paths.discard(unquote(entry["path"]))
                elif not entry.get("isDir"):
                    paths.add(unquote(entry["path"]))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DmlxError(f"Cannot read Spark's log {log}, which says which files are the table: {error}") from None
    return paths


def paths_in_table(logged_paths: Collection[str], listed_paths: Collection[str]) -> set[str]:
    """Return `logged_paths` relative to the table's folder, which may have been moved or copied since.

    All of a table's files lie equally deep, under one ``key=value`` folder for each key. Since the table's own folder
    may have such a name too, `listed_paths`, which are relative to it, settle the depth.
    """
    for depth in sorted({path.count("/") for path in listed_paths}, reverse=True):
        endings = {"/".join(path.split("/")[-depth - 1 :]) for path in logged_paths}
        if not endings.isdisjoint(listed_paths):
            return endings
    return {re.sub(r"^.*?/(?=([^/=]*=[^/]*/)*[^/]*$)", "", path) for path in logged_paths}
