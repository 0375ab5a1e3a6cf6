"""Opening a snapshot of a Delta table, whose log `deltalake` reads."""

import os
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from dmlx.data.files import DataFile, details_of, locate, storage_errors
from dmlx.data.lake.source import FIELD_ID, NO_ROWS, ColumnMatching, LakeFile, LakeSource, library, refused
from dmlx.data.lake.versions import TableVersion, as_time
from dmlx.errors import DmlxError, MissingPathError, without_credentials

_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
_MAX_READER_VERSION = 3
_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_COLUMN_ID = b"delta.columnMapping.id"
# deltalake's names for the options of s3fs.
_S3_OPTIONS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "anon": "aws_skip_signature",
}


def delta_source(table: Any, version: TableVersion | None, storage_options: dict[str, Any] | None) -> LakeSource:
    """Return one snapshot of the table at a path, or of a ``deltalake.DeltaTable``, which has its own version."""
    deltalake = library("deltalake", "Delta")
    if isinstance(table, deltalake.DeltaTable):
        version = table.version() if version is None else version
        table = unquote(table.table_uri)
    url = os.fspath(table)
    filesystem, root = locate(url, storage_options)
    root = root.rstrip("/")
    with storage_errors("read", url, filesystem):
        if details_of(filesystem, f"{root}/_delta_log") is None:
            raise MissingPathError(f"{url} is not a Delta table: it has no folder _delta_log.")
    try:
        snapshot = _snapshot(deltalake, DataFile(filesystem, root, ""), version)
        _check_protocol(url, snapshot.protocol())
        schema = pa.schema(snapshot.schema().to_arrow())
        files = _files(snapshot, filesystem, root)
        mode = snapshot.metadata().configuration.get("delta.columnMapping.mode", "none")
    except DmlxError:
        raise
    except Exception as error:  # besides its own errors, deltalake raises plain ones
        at = "" if version is None else f" at version {version}"
        raise DmlxError(
            without_credentials(f"Cannot read the Delta table {url}{at}: {error}", storage_options)
        ) from None
    return LakeSource(url, schema, files, _matching(mode), {"format": "delta", "version": snapshot.version()})


def _snapshot(deltalake: Any, root: DataFile, version: TableVersion | None) -> Any:
    options = dict(root.filesystem.storage_options)
    options |= options.pop("client_kwargs", {})
    options = {_S3_OPTIONS.get(name, name): str(value) for name, value in options.items() if type(value) in (str, bool)}
    if options.get("aws_endpoint_url", os.environ.get("AWS_ENDPOINT_URL", "")).startswith("http://"):
        options["aws_allow_http"] = "true"
    url = root.path if root.is_local else root.filesystem.unstrip_protocol(root.path)
    number = version if isinstance(version, int) else None
    snapshot = deltalake.DeltaTable(url, number, None if root.is_local else options)
    if version is not None and number is None:
        time = as_time(version)
        snapshot.load_as_version(time)
        # Given a time before the first commit, deltalake returns that commit.
        commit = f"{root.path}/_delta_log/{snapshot.version():020}.json"
        if root.filesystem.modified(commit).timestamp() >= time.timestamp() + 0.001:
            raise DmlxError(f"{root} has no version from {time} or earlier.")
    return snapshot


def _check_protocol(url: str, protocol: Any) -> None:
    if protocol.min_reader_version > _MAX_READER_VERSION:
        raise refused(url, f"version {protocol.min_reader_version} of Delta's reader protocol")
    if others := sorted(set(protocol.reader_features or ()) - _READER_FEATURES):
        raise refused(url, f"the Delta feature {others[0]}")


def _files(snapshot: Any, filesystem: Any, root: str) -> list[LakeFile]:
    """Return the data files, the oldest first. The log's own order changes when a checkpoint is written."""
    actions = pa.table(snapshot.get_add_actions())
    if not actions.num_rows:
        return []
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    has_vectors = "deletion_vector" in actions.column_names
    deleted = _deleted_rows(snapshot, filesystem) if has_vectors else {}
    files = []
    for number, logged in enumerate(map(unquote, actions["path"].to_pylist())):
        is_absolute = logged.startswith(("/", "file:")) or "://" in logged  # as in a shallow clone
        path = filesystem._strip_protocol(logged) if is_absolute else f"{root}/{logged}"
        partition = dict(actions["partition"][number]) if "partition" in actions.column_names else {}
        vector = actions["deletion_vector"][number].as_py() if has_vectors else None
        positions = deleted.get(_real(filesystem, path), NO_ROWS)
        if len(positions) != (vector["cardinality"] if vector else 0):
            raise DmlxError(f"The deletion vector of {path} does not have as many rows as the table's log says.")
        file = DataFile(filesystem, path, path.rpartition("/")[2], found_under=root)
        files.append(LakeFile(file, partition, positions))
    return files


def _deleted_rows(snapshot: Any, filesystem: Any) -> dict[str, np.ndarray]:
    """Return the positions of the deleted rows in each file that has a deletion vector."""
    deleted = {}
    for batch in pa.RecordBatchReader.from_stream(snapshot.deletion_vectors()):
        for url, is_present in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            path = _real(filesystem, filesystem._strip_protocol(unquote(url)))
            deleted[path] = np.flatnonzero(~np.asarray(is_present.values))
    return deleted


def _real(filesystem: Any, path: str) -> str:
    """deltalake resolves the links in a local path."""
    return os.path.realpath(path) if DataFile(filesystem, path, "").is_local else path


def _matching(mode: str) -> ColumnMatching:
    """Return how columns are found in the files under a mode of column mapping. Delta ignores the case of names."""
    if mode == "id":
        return ColumnMatching(lambda field: [field.metadata[_COLUMN_ID]], _stored_id)
    if mode == "name":
        return ColumnMatching(lambda field: [field.metadata[_PHYSICAL_NAME].decode()], lambda stored: stored.name)
    return ColumnMatching(lambda field: [field.name.lower()], lambda stored: stored.name.lower())


def _stored_id(stored: pa.Field) -> bytes:
    if FIELD_ID not in (stored.metadata or {}):
        raise DmlxError(f"The Delta table maps columns by id, but a data file gives its column {stored.name!r} none.")
    return stored.metadata[FIELD_ID]
