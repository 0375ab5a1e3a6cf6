"""Finding the data files behind a path."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import fsspec

from dmlx.errors import DmlxError, MissingPathError

PathLike = str | os.PathLike[str]

_GLOB = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(r"(readme|license|licence|notice)(\.(?!parq).*)?|.*\.(md|txt|json|ya?ml|crc|html|log)", re.I)


class DataFile(NamedTuple):
    filesystem: Any
    path: str
    relative: str  # the part of the path that can hold hive keys


def locate(url: PathLike, storage_options: dict[str, Any] | None = None) -> tuple[Any, str]:
    """The fsspec file system of a path or URL, and the path within it."""
    try:
        return fsspec.url_to_fs(os.fspath(url), **storage_options or {})
    except (ImportError, ValueError) as error:
        raise DmlxError(f"Cannot open {os.fspath(url).partition('://')[0]}:// paths: {error}") from error


def find_files(paths: PathLike | Sequence[PathLike], storage_options: dict[str, Any] | None) -> list[DataFile]:
    """A list's entries in their own order, and each folder or glob in natural order: ``part.2`` before ``part.10``."""
    is_single = isinstance(paths, str | os.PathLike)
    entries = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not entries:
        raise DmlxError("The list of paths is empty.")
    files = [file for entry in entries for file in _expand(os.fspath(entry), storage_options)]
    if is_single:
        return files
    # Listed files get the hive keys of the folders that they sit in directly, as they would from a glob.
    return [file._replace(relative=_from_first_key(file.path, file.relative)) for file in files]


def _from_first_key(path: str, relative: str) -> str:
    folders = path.removesuffix(relative).split("/")[:-1]
    while folders and "=" in folders[-1]:
        relative = f"{folders.pop()}/{relative}"
    return relative


def _expand(url: str, storage_options: dict[str, Any] | None) -> list[DataFile]:
    filesystem, path = locate(url, storage_options)
    if filesystem.isfile(path):
        return [DataFile(filesystem, path, path.rpartition("/")[2])]
    if filesystem.isdir(path):
        root, found = path.rstrip("/") + "/", _files_under(filesystem, path)
    elif (wildcard := _GLOB.search(path)) and (matches := filesystem.glob(path, detail=True)):
        root, found = path[: path.rfind("/", 0, wildcard.start()) + 1], set[str]()
        for match, details in matches.items():
            found |= _files_under(filesystem, match) if details["type"] == "directory" else {match}
    else:
        raise MissingPathError(f"No such file or folder: {url}")
    files = [DataFile(filesystem, name, name.removeprefix(root)) for name in found]
    _refuse_table_formats(url, files)
    if not (files := [file for file in files if is_data(file.relative)]):
        raise MissingPathError(f"No Parquet files in {url}")
    return sorted(files, key=lambda file: _natural_order(file.relative))


def _files_under(filesystem: Any, folder: str) -> set[str]:
    """A listing does not enter linked folders, and leaving them out would lose rows without a word."""
    found: set[str] = set()
    for path, details in filesystem.find(folder, detail=True).items():
        is_linked_folder = details.get("islink") and filesystem.isdir(path)
        found |= _files_under(filesystem, path) if is_linked_folder else {path}
    return found


def _refuse_table_formats(url: str, files: list[DataFile]) -> None:
    for file in files:
        if "_delta_log/" in file.relative or file.relative.endswith(".metadata.json"):
            kind = "a Delta" if "_delta_log/" in file.relative else "an Iceberg"
            raise DmlxError(f"{url} is {kind} table. Its files include deleted rows: export it to plain Parquet first.")


def is_data(relative_path: str) -> bool:
    """False for writers' markers, hidden files and notes. ``_year=2020/`` is a hive key, not a marker."""
    *folders, name = relative_path.split("/")
    hidden = any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in [*folders, name])
    return not hidden and not _NOT_DATA.fullmatch(name)


def _natural_order(path: str) -> tuple[list[Any], str]:
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", path))], path
