"""The files behind data that another library reads, so that predictions can be kept out of them."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from dmlx.data.files import DataFile
from dmlx.data.listing import is_data
from dmlx.engine import _dask_compat


class ForeignFiles(NamedTuple):
    """The files that one read of another library covers."""

    files: Sequence[DataFile]


class UnknownOrigin(NamedTuple):
    """What is known of scored rows whose files are not known, such as those of a pandas DataFrame."""

    n_rows: int
    columns: Sequence[str]  # those that the model reads


def note_origins(frame: Any, origins: tuple[Any, ...]) -> None:
    """Let `origins_of` find `origins` behind the Dask DataFrame `frame`, and behind those that are made from it."""
    _dask_compat.attach_notes(frame, origins)


def origins_of(data: Any) -> tuple[Any, ...]:
    """Return the sets of files that a Dask DataFrame or an Arrow dataset reads, as far as it tells."""
    if _dask_compat.is_collection(data):
        return (*_dask_compat.notes_of(data), *_files_read_by_dask(data))
    if hasattr(type(data), "files") and hasattr(type(data), "filesystem"):
        return tuple(_arrow_files(data.filesystem, data.files))
    return ()


def _files_read_by_dask(frame: Any) -> Iterator[ForeignFiles]:
    for filesystem, paths, named_path in _dask_compat.parquet_reads(frame):
        if isinstance(filesystem, AbstractFileSystem):
            place = filesystem._strip_protocol(named_path) if isinstance(named_path, str | os.PathLike) else None
            yield ForeignFiles([DataFile(filesystem, path, "", found_under=place) for path in paths])
        else:
            yield from _arrow_files(filesystem, paths)


def _arrow_files(filesystem: Any, paths: Sequence[str]) -> Iterator[ForeignFiles]:
    if paths and getattr(filesystem, "type_name", None) == "local":
        paths = [os.path.abspath(path) for path in paths]
        local, place = LocalFileSystem(), _folder_of(paths)
        yield ForeignFiles([DataFile(local, path, "", found_under=place) for path in paths])


def _folder_of(paths: Sequence[str]) -> str | None:
    """Arrow forgets which folder it was given. Return the one that holds `paths` and no other data, if any does."""
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    for folder in (re.sub(r"(/[^/=]*=[^/]*)+$", "", common), common):
        with suppress(OSError):
            read = {path.removeprefix(f"{folder}/").partition("/")[0] for path in paths}
            if all(name in read for name in os.listdir(folder) if is_data(name)):
                return folder
    return None
