"""The files behind data that another library reads, so that predictions can be kept out of them."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem

from dmlx.data.files import DataFile
from dmlx.data.listing import is_data

_NOTE = "_dmlx_origins"


class ForeignFiles(NamedTuple):
    files: Sequence[DataFile]


class UnknownOrigin(NamedTuple):
    """What can be said of scored rows whose files are not known, such as those of a pandas DataFrame."""

    n_rows: int
    columns: Sequence[str]  # those that the model reads


def note_origins(frame: Any, origins: tuple[Any, ...]) -> None:
    """Let `origins_of` find `origins` behind the Dask DataFrame `frame`, and behind those that are made from it."""
    vars(frame.expr)[_NOTE] = origins


def origins_of(data: Any) -> tuple[Any, ...]:
    """Return the sets of files that a Dask DataFrame or an Arrow dataset reads, as far as it tells."""
    if hasattr(type(data), "__dask_graph__"):
        return tuple(origin for step in data.expr.walk() for origin in _read_by(step))
    if hasattr(type(data), "files") and hasattr(type(data), "filesystem"):
        return tuple(_arrow_files(data.filesystem, data.files))
    return ()


def _read_by(step: Any) -> Iterator[Any]:
    yield from vars(step).get(_NOTE, ())
    if not type(step).__name__.startswith("ReadParquet"):
        return
    found = getattr(step, "_dataset_info", {})  # which is private to Dask, so any part may be missing
    if "all_files" in found:
        yield from _arrow_files(getattr(step, "fs", None), [file.path for file in found["all_files"]])
    elif (filesystem := found.get("fs")) is not None:
        place = filesystem._strip_protocol(step.path) if isinstance(step.path, str | os.PathLike) else None
        paths = getattr(found.get("ds"), "files", ())
        yield ForeignFiles([DataFile(filesystem, path, "", found_under=place) for path in paths])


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
