"""Parquet files as a source. Planning reads every footer and nothing else."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.files import DataFile
from dmlx.data.marks import categorical_names, with_categorical
from dmlx.data.memo import Memo
from dmlx.data.parquet.file_types import table_schema
from dmlx.data.parquet.footers import Footer, Snapshot, read_footers, reopened
from dmlx.data.parquet.hive import hive_texts, keys_in, narrowest, parse_leniently
from dmlx.data.parquet.pages import find_pages
from dmlx.data.parquet.scanning import Segment, read_segments
from dmlx.data.schemas import common_type
from dmlx.data.sources import Stream, offsets_of, overlaps
from dmlx.errors import DmlxError

_MOST_CELLS_SKIPPED = 2**22  # decoding these and throwing them away costs less than finding the pages


class ParquetSource:
    """`conflicts` gives the reason for each column that cannot be read. `row_cells` counts lists by their elements."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        self._footers = read_footers(files)
        self.files = [footer.snapshot.file for footer in self._footers]
        self._offsets = offsets_of([sum(footer.group_sizes) for footer in self._footers])
        self.n_rows = self.stored_rows = int(self._offsets[-1])
        stored, self.conflicts = table_schema(self._footers)
        types = dict(zip(stored.names, stored.types, strict=True))
        self.keys: dict[str, pa.Array] = {}  # each hive key's value in each file ...
        self._is_known: dict[str, np.ndarray] = {}  # ... and whether all of the file's rows have that value
        for name, texts in hive_texts([file.relative for file in self.files]).items():
            types[name] = self._add_key(name, texts, types.get(name, pa.null()))
        self.schema = with_categorical(pa.schema(types), categorical_names(stored))
        self.row_cells = len(self.schema) + max(0, *(f.row_cells - len(f.schema) for f in self._footers))
        self._memo = Memo()

    def _add_key(self, name: str, texts: pa.Array, stored: pa.DataType) -> pa.DataType:
        """A key that some files store takes their type. In those files, the stored values count."""
        is_known = np.array([not _stores(footer, name) or name in footer.true_keys for footer in self._footers])
        texts = texts.take(pa.array(np.arange(len(texts)), mask=~is_known))
        try:
            self.keys[name] = narrowest(texts) if pa.types.is_null(stored) else _as_stored(texts, stored)
        except pa.ArrowException as error:
            reason = f"Column {name!r} is {stored} in {self.place_of(name)}, but not in a folder's name: {error}"
            self.conflicts[name] = reason
            return stored
        self._is_known[name] = is_known
        return self.keys[name].type

    @cached_property
    def outer_keys(self) -> dict[str, str | None]:
        """The keys in the path above the table, such as ``month`` for ``lake/month=3``, that all files share.

        They are not columns, since a path such as ``/data/run=5/table`` need not be a partition of anything.
        """
        first, *others = [keys_in(folder) for folder in {_folder_above(file): None for file in self.files}]
        shared = set(first.items()).intersection(*(keys.items() for keys in others))
        return {name: text for name, text in shared if name not in self.schema.names}

    def key_texts(self, name: str) -> pa.Array | None:
        """Return the spellings of a key, inner or outer, in the folders' names, or None if some file stores it too."""
        if name in self.outer_keys:
            return pa.array([self.outer_keys[name]], pa.string())
        if any(_stores(footer, name) for footer in self._footers):
            return None
        return hive_texts([file.relative for file in self.files])[name]

    def where(self, keys: Sequence[str], condition: Callable[[pa.Table], pa.ChunkedArray]) -> "ParquetSource":
        """The same source, less the rows of the files whose `keys` show that none of them meets `condition`."""
        is_met = condition(pa.table({name: self.keys[name] for name in keys})).fill_null(False).to_numpy()
        may_be_met = is_met | ~np.all([self._is_known[name] for name in keys], axis=0)
        narrowed = copy.copy(self)
        narrowed._offsets = offsets_of(np.diff(self._offsets) * may_be_met)
        narrowed.n_rows = int(narrowed._offsets[-1])
        return narrowed

    def fingerprint(self) -> str:
        """A digest of all the files as they were opened: names within the table, sizes, footers, and times or ETags."""
        entries = [(file.relative, *version, digest) for file, version, digest in (f.snapshot for f in self._footers)]
        return hashlib.sha256(repr(entries).encode()).hexdigest()

    def place_of(self, column: str | None) -> str:
        """For messages: the first file that stores `column`, or else all the files."""
        for footer in self._footers:
            if column is not None and _stores(footer, column):
                return str(footer.snapshot.file)
        others = len(self.files) - 1
        return f"{self.files[0]}" + (f" and {others:,} more {'file' if others == 1 else 'files'}" if others else "")

    def probe(self) -> Callable[[], None]:
        """A call to send to a worker. It raises a `RunError` unless that sees the first, middle and last file."""
        chosen = sorted({0, len(self.files) // 2, len(self.files) - 1})
        return partial(_check_files, [self._footers[at].snapshot for at in chosen])

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        if conflicting := [name for name in schema.names if name in self.conflicts]:
            raise DmlxError(self.conflicts[conflicting[0]])
        keys = [name for name in schema.names if name in self.keys]
        parts, segments = list(overlaps(self._offsets, start, stop)), []
        for at, skip, take in parts:
            own = {name: self.keys[name][at] for name in keys if not _stores(self._footers[at], name)}
            segments.append(Segment(self._footers[at].snapshot, skip, take, own))
        in_lists = self.row_cells - len(self.schema)
        row_cells = len(schema) + (in_lists if in_lists and any(map(pa.types.is_nested, schema.types)) else 0)
        pages = self._pages(*parts[0][:2], stop - start, schema, row_cells) if parts else None
        return read_segments, (segments, schema, row_cells, pages)

    def _pages(self, at: int, row: int, n_rows: int, schema: pa.Schema, row_cells: int) -> engine.Task | None:
        """The pages of the row group with file `at`'s `row`, if a task would spend most of its time getting there."""
        footer = self._footers[at]
        group, skip, _ = next(overlaps(offsets_of(footer.group_sizes), row, row + 1))
        if skip <= 2 * n_rows or skip * row_cells <= _MOST_CELLS_SKIPPED:
            return None
        if not (columns := tuple(name for name in schema.names if _stores(footer, name))):
            return None
        node = engine.stage("parquet-pages", broadcast=True)(find_pages, footer.snapshot, group, columns)
        return self._memo.keep((at, group, columns), lambda: engine.persist([node])[0])


def _stores(footer: Footer, name: str) -> bool:
    return footer.schema.get_field_index(name) >= 0


def _folder_above(file: DataFile) -> str:
    """A packaged file has none, so that the place where dmlx is installed does not matter."""
    return "" if file.is_copied else file.path.rpartition(file.relative)[0]


def _as_stored(texts: pa.Array, stored: pa.DataType) -> pa.Array:
    """Return a key's `texts` in the type in which some files store it, or in a wider one if they need that."""
    if texts.null_count == len(texts):
        return pa.nulls(len(texts), stored)
    try:
        return texts.cast(stored)
    except pa.ArrowException:
        values = parse_leniently(texts.to_pylist())
        if values is None or (common := common_type(stored, values.type)) is None:
            raise
        return values.cast(common)


def _check_files(snapshots: list[Snapshot]) -> None:
    for snapshot in snapshots:
        with reopened(snapshot) as (handle, _):
            handle.verify()
