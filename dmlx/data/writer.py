"""The writer of Parquet folders. Workers write into a hidden folder, and the driver then publishes the files."""

import glob
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from dmlx import engine
from dmlx.data.files import (
    DataFile,
    PathLike,
    details_of,
    is_object_store,
    locate,
    make_folder,
    storage_errors,
)
from dmlx.data.listing import STREAMING_LOG, is_data, refuse_table_formats
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.pieces import gathered
from dmlx.data.plan import FileSet, Plan, block_rows
from dmlx.data.publication import (
    Changes,
    Destination,
    finish_abandoned,
    is_pending,
    list_files,
    publish,
    remove_folder,
    write_stamp,
)
from dmlx.engine import tuning
from dmlx.errors import DmlxError, OutputExistsError, RunError

_STAGING_PREFIX = ".writing-"
_SUMMARIES = ("_metadata", "_common_metadata")  # other readers would look in vain for the files that these list


def to_parquet(plan: Plan, schema: pa.Schema, path: PathLike, overwrite: bool, options: dict[str, Any] | None) -> None:
    """Write the plan's rows to the folder `path`, which afterwards has all of its old rows or all of the new ones."""
    filesystem, folder = locate(path, options)
    destination = Destination.of_folder(filesystem, folder, path)
    staging = f"{destination.folder}/{_STAGING_PREFIX}{uuid.uuid4().hex}"
    with storage_errors("write to", path, filesystem):
        old_files = _files_to_replace(destination, overwrite, plan, schema.names)
        is_new = not filesystem.exists(folder)
        try:
            make_folder(filesystem, staging)
            target = DataFile(filesystem, staging, "")
            pieces = plan.pieces(schema.names)
            tasks = pieces.per_partition("table-write", _write, schema, target)
            written = engine.compute(tasks)
            publish(destination, lambda: _changes(destination, old_files, written))
        except BaseException as error:
            is_overtaken = False
            with suppress(Exception):  # the first error is the one to show
                if not is_pending(destination):
                    # A writer that publishes first removes this one's files, which fails in misleading ways.
                    is_overtaken = isinstance(error, RunError) and _data_files(destination) != old_files
                    remove_folder(filesystem, staging)
                    if is_new and not is_object_store(filesystem):
                        filesystem.rmdir(folder)
            if is_overtaken:
                raise destination.changed_meanwhile() from None
            raise


def check_target(path: PathLike, overwrite: bool, plan: Plan | None = None, columns: Sequence[str] = ()) -> None:
    """Refuse what `to_parquet` would refuse, before any work is done. Without a plan, check only the folder."""
    filesystem, folder = locate(path)
    with storage_errors("write to", path, filesystem):
        _files_to_replace(Destination.of_folder(filesystem, folder, path), overwrite, plan, columns)


def check_outside(destination: Destination, sources: Sequence[FileSet]) -> None:
    """Refuse a folder whose new files would be read as rows of one of the `sources` from then on."""
    protocol, new_file = _resolved(destination.filesystem, f"{destination.folder}/part-00000.parquet")
    places = {(file.filesystem, file.found_under) for source in sources for file in source.files if file.found_under}
    for filesystem, place in places:
        source_protocol, source_path = _resolved(filesystem, place)
        if source_protocol != protocol:
            continue
        links = _linked_folders(source_path) if protocol == LocalFileSystem.protocol else ()
        if any(_is_found(path, source_path) for path in _spellings(new_file, links)):
            raise OutputExistsError(
                f"Refusing to write to {destination.url}: the input data is there, and the new files would become "
                f"part of it. Choose a folder outside {DataFile(filesystem, place, '')}."
            )


def _linked_folders(place: str) -> Iterator[str]:
    """Yield the links to folders that reading the local folder or glob `place` can pass, even if they are empty."""
    folders = [place]
    if not os.path.exists(place):
        parts = place.split("/")
        for depth in range(2, len(parts) + 1):
            folders = [path.rstrip("/") for path in glob.glob("/".join([*parts[:depth], ""]), recursive=True)]
            yield from filter(os.path.islink, folders)
    seen = set()
    while folders:
        folder = folders.pop()
        if os.path.islink(folder):
            yield folder
        if (real := os.path.realpath(folder)) not in seen:
            seen.add(real)
            with suppress(OSError), os.scandir(folder) as entries:
                folders += [entry.path for entry in entries if entry.is_dir() and is_data(f"{entry.name}/part")]


def _spellings(path: str, links: Iterable[str]) -> Iterator[str]:
    """Yield the resolved `path`, and then its name through each of the `links` that leads to it."""
    yield path
    for link in links:
        target = os.path.realpath(link)
        if path.startswith(f"{target}/"):
            yield link + path.removeprefix(target)


def _is_found(path: str, place: str) -> bool:
    """Return whether reading the folder or glob `place` would find the file `path`."""
    if path.startswith(f"{place}/"):
        return is_data(path.removeprefix(f"{place}/"))
    matches = any(re.match(glob_translate(pattern), path) for pattern in (place, f"{place}/**"))
    return matches and is_data(os.path.relpath(path, os.path.commonpath([path, place])))


def _resolved(filesystem: Any, path: str) -> tuple[Any, str]:
    """Return the protocol and path of the storage itself, behind any links and URLs such as ``simplecache::``."""
    if isinstance(filesystem, CachingFileSystem):
        return _resolved(filesystem.fs, path)
    if isinstance(filesystem, DirFileSystem):
        return _resolved(filesystem.fs, f"{filesystem.path}/{path}")
    return filesystem.protocol, os.path.realpath(path) if isinstance(filesystem, LocalFileSystem) else path


def _files_to_replace(
    destination: Destination, overwrite: bool, plan: Plan | None, columns: Sequence[str]
) -> dict[str, Any]:
    """Refuse a destination that must not be written, and return the stamp of each old file to replace."""
    filesystem = destination.filesystem
    url = destination.url
    if not url:  # as from a shell variable that is not set
        raise OutputExistsError("The folder's name is empty. To write to the working folder, name it as '.'.")
    details = details_of(filesystem, destination.folder)
    if details and details["type"] == "file" and (details["size"] or not is_object_store(filesystem)):
        raise OutputExistsError(f"{url} is a file, but a table is written as a folder of files.")
    finish_abandoned(destination)
    listed = list_files(filesystem, destination.folder)
    names = [name for name in listed if not name.startswith(_STAGING_PREFIX)]
    old_files = _data_files(destination, listed)
    if plan is not None:
        _check_inputs(plan, columns, destination, list(old_files))
    if names and not overwrite:
        raise OutputExistsError(f"{url} is not empty. Choose another folder, or ask to overwrite it.")
    refuse_table_formats(url, names)
    if any(f"/{STREAMING_LOG}/" in f"/{name}" for name in names):
        raise OutputExistsError(f"Refusing to overwrite {url}: a Spark stream writes there, and keeps its own log.")
    if other := [name for name in names if is_data(name) and not name.endswith(".parquet")]:
        raise OutputExistsError(f"Refusing to overwrite {url}: {other[0]} is not a Parquet file.")
    return old_files


def _check_inputs(plan: Plan, columns: Sequence[str], destination: Destination, old_names: Sequence[str]) -> None:
    """Refuse to damage the input. A table may replace its own files, unless it has a model's outputs for their rows."""
    filesystem = destination.filesystem
    replaced = {_resolved(filesystem, f"{destination.folder}/{name}") for name in old_names}

    def is_replaced(file: DataFile) -> bool:
        return _resolved(filesystem, file.path) in replaced

    if replaced and any(is_replaced(file) for source in plan.scored_sources for file in source.files):
        raise OutputExistsError(f"Refusing to overwrite {destination.url}: the input data is there.")
    sources = list(plan.scored_sources)
    # The files of a Delta or Iceberg table belong to its log.
    if plan.stored is not None and (
        plan.stored.provenance or not (replaced and any(map(is_replaced, plan.stored.files)))
    ):
        sources.append(plan.stored)
    sources += (source for source in plan.joined_origins if not any(map(is_replaced, source.files)))
    check_outside(destination, sources)
    if plan.scored_unknown and _resembles_input(plan, columns, destination, old_names):
        raise OutputExistsError(
            f"Refusing to overwrite {destination.url}: it seems that the input data is there, since that table has "
            "the input's number of rows and the model's columns. Choose another folder, or remove that table first."
        )


def _resembles_input(plan: Plan, columns: Sequence[str], destination: Destination, old_names: Sequence[str]) -> bool:
    """Return whether the old table looks like the scored one, not like earlier predictions, and would lose columns."""
    names = [name for name in old_names if name.endswith(".parquet")]
    if not names:
        return False
    try:
        old = ParquetSource([DataFile(destination.filesystem, f"{destination.folder}/{name}", name) for name in names])
    except DmlxError:  # a table that cannot be read was not the input
        return False
    old_columns = set(old.schema.names)
    if "prediction" in old_columns or old_columns.issubset(columns):
        return False
    return any(old.n_rows == scored.n_rows and old_columns.issuperset(scored.columns) for scored in plan.scored_unknown)


def _data_files(destination: Destination, listed: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the stamp of each file that a new table would replace."""
    listed = list_files(destination.filesystem, destination.folder) if listed is None else listed
    return {name: write_stamp(details) for name, details in listed.items() if is_data(name) or name in _SUMMARIES}


def _changes(destination: Destination, old_files: dict[str, Any], written: list[tuple[str, int]]) -> Changes:
    """Return what to publish. `written` has each new file and its number of rows. An empty table keeps one file."""
    listed = list_files(destination.filesystem, destination.folder)
    if _data_files(destination, listed) != old_files:
        raise destination.changed_meanwhile()
    paths = [path for path, n_rows in written if n_rows] or [written[0][0]]
    staged = [path.removeprefix(f"{destination.folder}/") for path in paths]
    if not set(staged) <= set(listed):
        raise RunError(f"The workers and this process do not see the same {destination.url}. Write to shared storage.")
    digits = max(5, len(str(len(staged))))
    moves = [(name, f"part-{number:0{digits}}.parquet", listed[name]["size"]) for number, name in enumerate(staged)]
    # Any other writer that began before this moment will be refused, so its files can go.
    top_names = [path.rstrip("/").rpartition("/")[2] for path in destination.filesystem.ls(destination.folder, False)]
    hidden_folders = [name for name in top_names if name.startswith(_STAGING_PREFIX)]
    return Changes(moves, sorted(set(old_files) - {final for _, final, _ in moves}), hidden_folders)


def _write(batches: Iterable[Iterable[pa.Table]], schema: pa.Schema, folder: DataFile) -> tuple[str, int]:
    # A task that is run again never shares a file with its first attempt. The file gets its extension only when it is
    # published, so that no other reader's glob, such as **/*.parquet, finds it.
    path = f"{folder.path}/{uuid.uuid4().hex}"
    n_rows = 0
    with (
        storage_errors("write to", folder, folder.filesystem),
        folder.filesystem.open(path, "wb") as handle,
        pq.ParquetWriter(handle, schema, write_page_checksum=True) as writer,
    ):
        for _, rows in gathered(chain.from_iterable(batches), block_rows(len(schema)), tuning.max_piece_bytes):
            writer.write_table(rows)
            n_rows += rows.num_rows
    return path, n_rows
