"""Opening a snapshot of an Iceberg table, whose metadata `pyiceberg` reads. Only import this once it is installed."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io.fsspec import FsspecFileIO, FsspecInputFile
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFileContent, FileFormat
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import StaticTable, Table
from pyiceberg.transforms import IdentityTransform

from dmlx.data.files import DataFile, locate
from dmlx.data.lake.source import FIELD_ID, NO_ROWS, ColumnMatching, LakeFile, LakeSource, refused
from dmlx.data.lake.versions import TableVersion, as_time
from dmlx.data.listing import ICEBERG_METADATA, iceberg_metadata_in, natural_order
from dmlx.errors import DmlxError, MissingPathError, without_credentials


class _FileIO(FsspecFileIO):
    """Reads the metadata through the same file systems as the data, so that one set of options serves both."""

    def __init__(self, storage_options: dict[str, Any] | None) -> None:
        super().__init__({})
        self._storage_options = storage_options

    def new_input(self, location: str) -> FsspecInputFile:
        filesystem, path = locate(location, self._storage_options)
        return FsspecInputFile(path, filesystem)


def iceberg_source(table: Any, version: TableVersion | None, storage_options: dict[str, Any] | None) -> LakeSource:
    """Return one snapshot of a pyiceberg ``Table``, or of the table with this metadata file or folder."""
    name = table.location() if isinstance(table, Table) else os.fspath(table)
    try:
        if isinstance(table, Table):
            storage_options = storage_options or _options_of_catalog(table)
        else:
            table = _static_table(name, storage_options)
        snapshot = table.current_snapshot() if version is None else _snapshot_at(table, version, name)
        # The current snapshot is read with the current columns, and a named one with those that it had.
        scan = table.scan(snapshot_id=None if version is None else snapshot.snapshot_id)
        schema = scan.projection()
        files = [] if snapshot is None else _files(table, snapshot, scan, name, storage_options)
        fields = schema_to_pyarrow(schema)
    except DmlxError:
        raise
    except Exception as error:  # of pyiceberg, of its parsers or of the storage
        cause = f"{error.filename} is missing." if isinstance(error, FileNotFoundError) and error.filename else error
        raise DmlxError(
            without_credentials(f"Cannot read the Iceberg table {name}: {cause}", storage_options)
        ) from None
    provenance = {
        "format": "iceberg",
        "version": snapshot and snapshot.snapshot_id,
        "metadata": without_credentials(table.metadata_location),
    }
    source = LakeSource(name, fields, files, _matching(table), provenance)
    for field in map(schema.find_field, schema.field_ids):
        if field.initial_default is not None:
            raise refused(name, f"an initial default value for the column {field.name!r}")
    return source


def _options_of_catalog(table: Table) -> dict[str, Any] | None:
    """Return the options of s3fs for the endpoint and the credentials that the table's catalog gave it."""
    names = {
        "key": "access-key-id",
        "secret": "secret-access-key",
        "token": "session-token",
        "endpoint_url": "endpoint",
    }
    given = table.io.properties
    options = {option: given[f"s3.{name}"] for option, name in names.items() if f"s3.{name}" in given}
    return options if table.location().startswith("s3") else None


def _static_table(url: str, storage_options: dict[str, Any] | None) -> Table:
    location = url if ICEBERG_METADATA.search(url) else _latest_metadata(url, storage_options)
    io = _FileIO(storage_options)
    metadata = FromInputFile.table_metadata(io.new_input(location))
    return StaticTable(("table",), metadata, location, io, NoopCatalog("none"))


def _latest_metadata(url: str, storage_options: dict[str, Any] | None) -> str:
    """Return the metadata file with the highest number. Only a catalog knows which of two with one number counts."""
    filesystem, root = locate(url, storage_options)
    by_number = defaultdict[int, list[str]](list)
    for path in iceberg_metadata_in(filesystem, root):
        if number := re.match(r"v?(\d+)[-.]", path.rpartition("/")[2]):
            by_number[int(number[1])].append(path)
    if not by_number:
        raise MissingPathError(f"{url} is not an Iceberg table: it has no numbered metadata/*.metadata.json.")
    latest = by_number[max(by_number)]
    if len(latest) > 1 or len(by_number[min(by_number)]) > 1:
        raise DmlxError(
            f"{url} has metadata files with the same number, as after a failed commit or where a table was created "
            "again. Name the metadata file that its catalog lists, or pass the catalog's table to dmlx.read_iceberg."
        )
    return latest[0] if DataFile(filesystem, root, "").is_local else filesystem.unstrip_protocol(latest[0])


def _snapshot_at(table: Table, version: TableVersion, name: str) -> Any:
    if isinstance(version, int):
        snapshot = table.snapshot_by_id(version)
    elif version in table.refs():
        snapshot = table.snapshot_by_name(str(version))
    else:
        snapshot = table.snapshot_as_of_timestamp(int(1000 * as_time(version).timestamp()))
    if snapshot is None:
        latest = ", ".join(str(entry.snapshot_id) for entry in table.history()[-5:]) or "none"
        raise DmlxError(f"{name} has no snapshot for the version {version}. The ids of its latest are: {latest}.")
    return snapshot


def _files(table: Table, snapshot: Any, scan: Any, name: str, storage_options: dict[str, Any] | None) -> list[LakeFile]:
    """Return the data files, the oldest first."""
    order = {}
    for manifest in snapshot.manifests(table.io):
        for entry in manifest.fetch_manifest_entry(table.io):
            _check_file(entry.data_file, name)
            committed = table.snapshot_by_id(entry.snapshot_id)  # tables of format 1 have no sequence numbers
            time = committed.timestamp_ms if committed and table.format_version == 1 else 0
            order[entry.data_file.file_path] = (
                entry.sequence_number or 0,
                time,
                natural_order(entry.data_file.file_path),
            )
    tasks = sorted(scan.plan_files(), key=lambda task: order[task.file.file_path])
    delete_paths = {file.file_path for task in tasks for file in task.delete_files}
    deletes = {path: dict(_deleted_rows(table, path)) for path in delete_paths}
    _, root = locate(table.location(), storage_options)
    columns = {int(field.metadata[FIELD_ID]): field for field in schema_to_pyarrow(scan.projection())}
    specs = table.specs()
    files = []
    for task in tasks:
        url = task.file.file_path
        filesystem, path = locate(url, storage_options)
        positions = [deletes[file.file_path].get(url, NO_ROWS) for file in task.delete_files]
        file = DataFile(filesystem, path, path.rpartition("/")[2], found_under=root.rstrip("/"))
        partition = _partition(task.file, specs[task.file.spec_id], columns)
        files.append(LakeFile(file, partition, np.unique(np.concatenate([NO_ROWS, *positions]))))
    return files


def _check_file(file: Any, name: str) -> None:
    if file.content == DataFileContent.EQUALITY_DELETES:
        raise refused(name, "Iceberg's equality deletes")
    if file.file_format == FileFormat.PUFFIN:
        raise refused(name, "Iceberg's deletion vectors")
    if file.file_format != FileFormat.PARQUET:
        raise refused(name, f"{file.file_format.name} files")
    if file.key_metadata:
        raise refused(name, "Iceberg's encryption")


def _deleted_rows(table: Table, path: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each data file that a file of position deletes names, with the positions."""
    with table.io.new_input(path).open() as handle:
        rows = pq.read_table(handle, columns=["file_path", "pos"])
    by_file = rows.group_by("file_path").aggregate([("pos", "list")])
    for url, positions in zip(by_file["file_path"].to_pylist(), by_file["pos_list"], strict=True):
        yield url, np.asarray(positions.values, np.int64)


def _partition(file: Any, spec: Any, columns: dict[int, pa.Field]) -> dict[str, pa.Scalar]:
    """Return the values of the columns that the file is partitioned by. A transform, such as a month, gives none."""
    values = {}
    for position, part in enumerate(spec.fields):
        column = columns.get(part.source_id)
        if isinstance(part.transform, IdentityTransform) and column is not None and column.type != pa.uuid():
            values[column.name] = pa.scalar(file.partition[position], column.type)
    return values


def _matching(table: Table) -> ColumnMatching:
    """Columns are found by their ids. For files that were added without ids, the table lists each id's names."""
    names: dict[int | None, list[str]] = {}
    mapped = list(table.name_mapping() or ())
    while mapped:
        field = mapped.pop()
        names[field.field_id] = field.names
        mapped += field.fields

    def keys_of(field: pa.Field) -> list[bytes | str]:
        return [field.metadata[FIELD_ID], *names.get(int(field.metadata[FIELD_ID]), ())]

    def stored_key(stored: pa.Field) -> bytes | str:
        key = (stored.metadata or {}).get(FIELD_ID)
        if key is None and not names:
            raise refused(table.location(), "files without field ids, and no name mapping")
        return stored.name if key is None else key

    return ColumnMatching(keys_of, stored_key)
