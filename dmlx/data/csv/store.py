"""The folder that keeps converted CSV files, so that each is converted once.

A conversion's key is a digest of the files' content and the options, so a changed file is never served stale. The note
``KEY.json`` names the Parquet file, and is written again at each use. Every conversion writes a file of a new name, so
two processes that convert at once never replace a file that the other is reading.
"""

import hashlib
import json
import os
import re
import stat
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
from fsspec.implementations.local import LocalFileSystem
from platformdirs import user_cache_path

import dmlx
from dmlx.data.csv.conversion import convert
from dmlx.data.csv.options import Options
from dmlx.data.files import DataFile, details_of, locate, make_folder, storage_errors, with_retries
from dmlx.data.parquet.handles import check_version, version_of
from dmlx.data.parquet.hive import keys_in
from dmlx.data.publication import whole_file

FOLDER_VARIABLE = "DMLX_CSV_DIR"
_KEPT_SECONDS = 7 * 86_400  # after the last use
_SCRATCH_SECONDS = 86_400  # no conversion takes so long
_ENTRY = re.compile(r"(csv-[0-9a-f]{40})[.-].*")


class Conversion(NamedTuple):
    """CSV files as Parquet."""

    file: DataFile
    contents: list[Any]  # a digest and the hive keys of each CSV file
    fingerprint: str  # of those and the options
    n_empty_rows: int  # which were left out


def converted(files: Sequence[DataFile], options: Options, name: str) -> Conversion:
    """Return the conversion of `files`, and make it if the folder lacks it. `name` stands for them in messages."""
    versions = [version_of(file) for file in files]
    contents = [(_content_digest(file), keys_in(file.relative)) for file in files]
    fingerprint = hashlib.sha256(repr((contents, options)).encode()).hexdigest()
    key = "csv-" + hashlib.sha256(f"{fingerprint} {dmlx.__version__} {duckdb.__version__}".encode()).hexdigest()[:40]
    url = os.environ.get(FOLDER_VARIABLE) or _own_folder()
    filesystem, folder = locate(url)
    with storage_errors(f"keep the converted {name} (set {FOLDER_VARIABLE} for another folder) in", url, filesystem):
        note = _note_in(filesystem, folder, key)
        if note is None:
            is_local = isinstance(filesystem, LocalFileSystem)
            scratch = Path(folder) if is_local else _own_folder()
            scratch.mkdir(0o777 if is_local and os.environ.get(FOLDER_VARIABLE) else 0o700, parents=True, exist_ok=True)
            make_folder(filesystem, folder)
            with tempfile.TemporaryDirectory(prefix=f"{key}-", dir=scratch) as private:
                target = Path(private, "rows.parquet")
                note = {"file": f"{key}-{uuid.uuid4().hex}.parquet", "empty": convert(files, options, name, target)}
                for file, version in zip(files, versions, strict=True):
                    check_version(file, version)
                target.chmod(_shared_mode(files))
                (filesystem.mv if is_local else filesystem.put_file)(str(target), f"{folder}/{note['file']}")
        with whole_file(filesystem, f"{folder}/{key}.json") as handle:
            handle.write(json.dumps(note).encode())
    with suppress(OSError):  # another process may be doing the same
        _remove_unused(filesystem, folder)
    parquet = DataFile(filesystem, f"{folder}/{note['file']}", note["file"])
    return Conversion(parquet, contents, fingerprint, note["empty"])


def _own_folder() -> Path:
    return Path(os.environ.get("DMLX_CACHE_DIR") or user_cache_path("dmlx"), "csv")


def _content_digest(file: DataFile) -> object:
    """An object store's ETag saves a download. A time of change is not trusted, since copies can keep it."""
    with storage_errors("read", file, file.filesystem):
        details = details_of(file.filesystem, file.path) or {}
        if etag := details.get("ETag") or details.get("etag"):
            return str(file), etag, details["size"]
        digest = hashlib.sha256()
        with file.filesystem.open(file.path, "rb") as handle:
            while chunk := handle.read(2**22):
                digest.update(chunk)
        return digest.hexdigest()


def _note_in(filesystem: Any, folder: str, key: str) -> dict[str, Any] | None:
    """Return the note of an earlier conversion, if its file is still there."""
    with suppress(FileNotFoundError, KeyError, TypeError, ValueError):
        note = json.loads(with_retries(filesystem.cat_file, f"{folder}/{key}.json"))
        if re.fullmatch(rf"{key}-\w+\.parquet", note["file"]) and details_of(filesystem, f"{folder}/{note['file']}"):
            return {"file": note["file"], "empty": int(note["empty"])}
    return None


def _shared_mode(files: Sequence[DataFile]) -> int:
    """Return permissions that let others read the conversion only if they may read all of `files`."""
    mode = 0o044
    for file in files:
        mode &= stat.S_IMODE(os.stat(file.path).st_mode) if file.is_local else 0
    return 0o600 | mode


def _remove_unused(filesystem: Any, folder: str) -> None:
    """Remove the conversions that nobody has opened for a week, and what killed ones left. Other files stay."""
    entries = defaultdict[str, list[str]](list)
    for path in filesystem.ls(folder, detail=False):
        if not (entry := _ENTRY.fullmatch(path.rpartition("/")[2])):
            continue
        if path.endswith((".json", ".parquet")):
            entries[entry[1]].append(path)
        elif _age(filesystem, path) > _SCRATCH_SECONDS:
            filesystem.rm(path, recursive=True)
    for paths in entries.values():
        if all(_age(filesystem, path) > _KEPT_SECONDS for path in paths):
            filesystem.rm(paths)


def _age(filesystem: Any, path: str) -> float:
    return time.time() - filesystem.modified(path).timestamp()
