"""One snapshot of a Delta or Iceberg table as a source.

The format's library reads the log, in the driver only. It gives the table's columns, and a list of Parquet files with
their partition values and deleted rows. Tasks read those files as any others, and then apply the three.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.files import DataFile
from dmlx.data.parquet.footers import read_footers
from dmlx.data.parquet.pages import Pages
from dmlx.data.parquet.reader import FileSlice, read_file_slices
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.schemas import SentSchema, conform, plain_type, unify, without_pandas_index
from dmlx.data.sources import Stream, offsets_of, overlaps
from dmlx.errors import DmlxError, RunError, without_credentials

FIELD_ID = b"PARQUET:field_id"
NO_ROWS = np.empty(0, np.int64)


class LakeFile(NamedTuple):
    """A data file of a snapshot."""

    file: DataFile
    partition: dict[str, pa.Scalar]  # the columns that have one value in all its rows, by the table's names
    deleted: np.ndarray  # the positions of its deleted rows, sorted and distinct


class ColumnMatching(NamedTuple):
    """How the table's columns are found in a file, which may have been written before they were renamed."""

    keys_of: Callable[[pa.Field], Sequence[Hashable]]  # the keys under which a field of the table may be stored
    stored_key: Callable[[pa.Field], Hashable]


class _FileColumns(NamedTuple):
    """Some columns of one file, as it stores them and as the table calls them and their parts."""

    stored: SentSchema
    renamed: SentSchema


class LakeSource(ParquetSource):
    """The rows of one snapshot. `name` is the table's path, and `provenance` says which snapshot this is."""

    def __init__(
        self,
        name: str,
        schema: pa.Schema,
        files: Sequence[LakeFile],
        matching: ColumnMatching,
        provenance: dict[str, Any],
    ) -> None:
        self._name = without_credentials(name)
        self._lake_files = list(files)
        footers = read_footers([entry.file for entry in files]) if files else []
        if len(footers) < len(files):
            raise RunError(f"{name} is damaged: a data file that its log lists has no bytes.")
        self.schema, self.conflicts = unify([(name, without_pandas_index(schema))])
        # Files with one schema share its object.
        stored_schemas = {id(footer.schema): footer.schema for footer in footers}
        matches = {key: _matches(schema, stored, matching) for key, stored in stored_schemas.items()}
        self._matches = [matches[id(footer.schema)] for footer in footers]
        group_sizes = []
        variable_bytes = []
        for entry, footer, columns in zip(files, footers, self._matches, strict=True):
            bounds = offsets_of(footer.group_sizes)
            group_sizes.append(tuple(np.diff(bounds - np.searchsorted(entry.deleted, bounds)).tolist()))
            sizes = footer.variable_bytes
            variable_bytes.append({name: sizes[old.name] for name, (old, _) in columns.items() if old.name in sizes})
        self._set_files(footers, group_sizes, variable_bytes)
        self.provenance = provenance
        for column in dict.fromkeys(column for entry in files for column in entry.partition):
            kind = self.schema.field(column).type
            values = [entry.partition[column].cast(kind) if column in entry.partition else None for entry in files]
            self.keys[column] = pa.array(values, kind)
            self._is_known[column] = np.array([column in entry.partition for entry in files])

    @cached_property
    def outer_keys(self) -> dict[str, str | None]:
        """The log gives all the columns, so the folders' names say nothing."""
        return {}

    def key_texts(self, name: str) -> None:
        return None

    def fingerprint(self) -> str:
        """Return a digest of the snapshot: its version, its columns and its files' footers."""
        entries = [self.provenance["version"], self.schema.names, list(map(str, self.schema.types)), self.stored_rows]
        entries += [(footer.snapshot.file.relative, footer.snapshot.digest) for footer in self._footers]
        return hashlib.sha256(repr(entries).encode()).hexdigest()

    def place_of(self, column: str | None) -> str:
        return self._name

    def _read(self, start: int, stop: int, schema: pa.Schema, is_kept: bool = False) -> Stream:
        parts: list[tuple[Any, ...]] = []
        pages = None
        shared: dict[tuple[int, tuple[str, ...]], _FileColumns] = {}
        partitions = [name for name in schema.names if name in self.keys]
        for number, skip, take in overlaps(self._offsets, start, stop):
            constants = {name: self.keys[name][number] for name in partitions if self._is_known[name][number]}
            key = id(self._matches[number]), tuple(constants)
            if key not in shared:
                shared[key] = _columns_of(
                    self._matches[number], (name for name in schema.names if name not in constants)
                )
            deleted = self._lake_files[number].deleted
            first, last = _stored_positions(deleted, [skip, skip + take - 1])
            within = deleted[np.searchsorted(deleted, first) : np.searchsorted(deleted, last)] - first
            if not parts:
                pages = self._pages(number, first, stop - start, shared[key].stored.schema)
            file_slice = FileSlice(self._footers[number].snapshot, first, last + 1 - first, {})
            parts.append((file_slice, shared[key], constants, within))
        return _read_parts, (parts, SentSchema(schema), pages, is_kept)


def library(name: str, kind: str) -> Any:
    """Import the library that reads the log of a `kind` table."""
    try:
        return import_module(name)
    except ImportError:
        raise DmlxError(
            f"{kind} tables need {name}. Install dmlx's {kind.lower()} extra, or run: pip install {name}"
        ) from None


def refused(name: str, feature: str) -> DmlxError:
    """Return the error for a table that cannot be read faithfully."""
    return DmlxError(f"{name} uses {feature}, which dmlx does not read. Rewrite the table without, or export it.")


def _matches(
    fields: Iterable[pa.Field], stored_fields: Iterable[pa.Field], matching: ColumnMatching
) -> dict[str, tuple[pa.Field, pa.Field]]:
    """Return for each of `fields` that is stored the stored field, and the same with the table's names."""
    by_key = {matching.stored_key(stored): stored for stored in stored_fields}
    matches = {}
    for field in fields:
        stored = next((by_key[key] for key in matching.keys_of(field) if key in by_key), None)
        if stored is not None:
            renamed = _renamed(plain_type(stored.type), field.type, matching)
            matches[field.name] = pa.field(stored.name, plain_type(stored.type)), pa.field(field.name, renamed)
    return matches


def _renamed(stored: pa.DataType, kind: pa.DataType, matching: ColumnMatching) -> pa.DataType:
    """Return the `stored` type with the names that the parts of its structs have in `kind`."""
    if pa.types.is_struct(stored) and pa.types.is_struct(kind):
        fields = {key: field for field in kind for key in matching.keys_of(field)}
        parts = []
        for position, part in enumerate(stored):
            if (field := fields.get(matching.stored_key(part))) is None:
                parts.append(part.with_name(f"dropped field {position}"))
            else:
                parts.append(part.with_name(field.name).with_type(_renamed(part.type, field.type, matching)))
        return pa.struct(parts)
    if pa.types.is_map(stored) and pa.types.is_map(kind):
        keys = _renamed(stored.key_type, kind.key_type, matching)
        return pa.map_(keys, _renamed(stored.item_type, kind.item_type, matching))
    if (pa.types.is_list(stored) or pa.types.is_large_list(stored)) and hasattr(kind, "value_type"):
        make = pa.list_ if pa.types.is_list(stored) else pa.large_list
        return make(stored.value_field.with_type(_renamed(stored.value_type, kind.value_type, matching)))
    return stored


def _columns_of(matches: dict[str, tuple[pa.Field, pa.Field]], names: Iterable[str]) -> _FileColumns:
    pairs = [matches[name] for name in names if name in matches]
    stored = pa.schema([field for field, _ in pairs])
    return _FileColumns(SentSchema(stored), SentSchema(pa.schema([field for _, field in pairs])))


def _stored_positions(deleted: np.ndarray, rows: list[int]) -> list[int]:
    """Return the positions in a file of `rows`, which are numbered without the `deleted` ones."""
    n_kept_before = deleted - np.arange(len(deleted))
    return (rows + np.searchsorted(n_kept_before, rows, "right")).tolist()


def _read_parts(
    parts: list[tuple[FileSlice, _FileColumns, dict[str, pa.Scalar], np.ndarray]],
    sent: SentSchema,
    pages: dict[str, Pages] | None,
    is_kept: bool,
) -> Iterator[pa.Table]:
    """Worker code: yield each slice's rows that are not deleted, with the table's columns."""
    for file_slice, (stored, renamed), constants, deleted in parts:
        if not stored.schema.names:  # a column that no file has still gives the number of rows
            stored = renamed = SentSchema(pa.schema([("", pa.null())]))
        start = 0
        for rows in read_file_slices([file_slice], stored, pages, is_kept):
            low, high = np.searchsorted(deleted, [start, start + rows.num_rows])
            is_present = np.ones(rows.num_rows, bool)
            is_present[deleted[low:high] - start] = False
            start += rows.num_rows
            rows = rows.filter(is_present) if low < high else rows
            columns = {
                field.name: _as_field(column, field, sent.schema)
                for column, field in zip(rows.columns, renamed.schema, strict=True)
            }
            columns |= {name: pa.repeat(value, rows.num_rows) for name, value in constants.items()}
            if rows.num_rows:
                yield conform(pa.table(columns), sent.schema, file_slice.snapshot.file)
        pages = None


def _as_field(column: pa.ChunkedArray, field: pa.Field, schema: pa.Schema) -> pa.ChunkedArray:
    """Give a struct's parts their new names. A float that the table has widened keeps its exact value."""
    if field.type == pa.float32():
        return column.cast(schema.field(field.name).type)
    if column.type == field.type:
        return column
    return pa.chunked_array([chunk.view(field.type) for chunk in column.chunks], field.type)
