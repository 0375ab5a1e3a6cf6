"""Parquet files as a source. Planning reads every footer and nothing else."""

import copy
import hashlib
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.files import DataFile, concurrently
from dmlx.data.memo import Memo
from dmlx.data.parquet.decoded import DecodedRows, tiles_for_threads
from dmlx.data.parquet.footers import ColumnSummary, Footer, Snapshot, read_footers, reopened, summarize_columns
from dmlx.data.parquet.hive import hive_texts, keys_in, narrowest, parse_leniently
from dmlx.data.parquet.pages import find_pages, is_worth_seeking
from dmlx.data.parquet.reader import FileSlice, read_and_join, read_file_slices, read_stored_columns
from dmlx.data.pieces import value_sizes, variable_columns
from dmlx.data.schemas import (
    LARGEST_EXACT_FLOAT,
    SentSchema,
    categorical_names,
    common_type,
    exact_type_for,
    is_number,
    plain_type,
    unify,
    with_categorical,
)
from dmlx.data.sources import Stream, offsets_of, overlaps
from dmlx.engine import tuning
from dmlx.errors import DmlxError

_NARROW_COLUMNS = 128
_LONG_VALUE_BYTES = 8192
_SMALL_FILE_ROWS = 8192
_QUICK_CODECS = ("UNCOMPRESSED", "SNAPPY", "LZ4")
_ROOM_FOR_ENCODING = 4  # times the decoded rows' size: for them, for the fit's own encoding of them, and to spare


class ParquetSource:
    """The rows of Parquet files, with their hive keys as columns.

    `conflicts` has an error message for each column that cannot be read. `value_bytes` has roughly the mean size
    of each text or list column's values, and `max_batch_rows` is how many rows of those a task can hold anywhere.
    Where the files stand for a table of another format, `provenance` has that format and its version.
    """

    def __init__(self, files: Sequence[DataFile]) -> None:
        footers = read_footers(files)
        self._set_files(
            footers, [footer.group_sizes for footer in footers], [footer.variable_bytes for footer in footers]
        )
        self.schema, self.conflicts = table_schema(footers)
        if texts_by_key := hive_texts([file.relative for file in self.files]):
            types = dict(zip(self.schema.names, self.schema.types, strict=True))
            for name, texts in texts_by_key.items():
                types[name] = self._add_key(name, texts, types.get(name, pa.null()))
            self.schema = with_categorical(pa.schema(types), categorical_names(self.schema))

    def _set_files(
        self, footers: list[Footer], group_sizes: list[tuple[int, ...]], variable_bytes: list[dict[str, int]]
    ) -> None:
        """Number the rows, given how many each row group contributes, and each file's bytes of texts and lists."""
        self._footers = footers
        self._group_sizes = group_sizes
        self.files = [footer.snapshot.file for footer in footers]
        self.provenance: dict[str, Any] = {}
        self._offsets = offsets_of(list(map(sum, group_sizes)))
        self.n_rows = self.stored_rows = int(self._offsets[-1])
        self.keys: dict[str, pa.Array] = {}  # each hive key's value in each file ...
        self._is_known: dict[str, np.ndarray] = {}  # ... and whether all of the file's rows have that value
        totals = Counter[str]()
        for sizes in variable_bytes:
            totals.update(sizes)
        self.value_bytes = {name: n_bytes / max(1, self.n_rows) for name, n_bytes in totals.items()}
        file_bytes = [sum(sizes.values()) for sizes in variable_bytes]
        self.max_batch_rows = _rows_within(self._offsets, offsets_of(file_bytes), tuning.max_source_batch_bytes)
        self._decoded = _DecodedSets()
        self._memo = Memo()

    def _add_key(self, name: str, texts: pa.Array, stored: pa.DataType) -> pa.DataType:
        """Record a hive key's values, and return its type. If some files store the key too, their type and values
        count.
        """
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
        """Return the source without the files whose `keys` show that none of their rows meets `condition`."""
        is_met = condition(pa.table({name: self.keys[name] for name in keys})).fill_null(False).to_numpy()
        may_be_met = is_met | ~np.all([self._is_known[name] for name in keys], axis=0)
        narrowed = copy.copy(self)
        narrowed._offsets = offsets_of(np.diff(self._offsets) * may_be_met)
        narrowed.n_rows = int(narrowed._offsets[-1])
        narrowed._decoded = _DecodedSets()
        return narrowed

    def fingerprint(self) -> str:
        """Return a digest of the files as they were opened: relative names, sizes, footers, and times or ETags."""
        entries = [(file.relative, *version, digest) for file, version, digest in (f.snapshot for f in self._footers)]
        return hashlib.sha256(repr(entries).encode()).hexdigest()

    def place_of(self, column: str | None) -> str:
        """Return, for a message, the first file that stores `column`, or else all the files."""
        if column is not None:
            for footer in self._footers:
                if _stores(footer, column):
                    return str(footer.snapshot.file)
        others = len(self.files) - 1
        return f"{self.files[0]}" + (f" and {others:,} more {'file' if others == 1 else 'files'}" if others else "")

    def probe(self) -> Callable[[], None]:
        """Return a call for a worker, which raises a `RunError` unless it sees the first, middle and last file."""
        n_files = len(self._footers)
        chosen = sorted({0, n_files // 2, n_files - 1}) if n_files else []
        return partial(_check_files, [self._footers[number].snapshot for number in chosen])

    @contextmanager
    def decoded_once(self, schema: pa.Schema, ranges_of_tasks: Callable[[], list[range]]) -> Iterator[None]:
        """Keep the columns of `schema` decoded within the ``with`` block, if that saves time and there is room.

        `ranges_of_tasks` gives the rows that each task of a pass will read. Concurrent fits share the decoded rows.
        """
        with self._decoded.lock:
            shared = (decoded for decoded in self._decoded.sets if decoded.has(schema.names))
            decoded = next(shared, None) or self._decode(schema, ranges_of_tasks)
            if decoded:
                self._decoded.sets = [decoded, *(other for other in self._decoded.sets if other is not decoded)]
                decoded.n_users += 1
        try:
            yield
        finally:
            if decoded:
                self._decoded.leave(decoded)

    def _decode(self, schema: pa.Schema, ranges_of_tasks: Callable[[], list[range]]) -> DecodedRows | None:
        value_bytes = value_sizes(schema, self.value_bytes)
        n_bytes = self.n_rows * sum(value_bytes)
        if n_bytes < tuning.min_decoded_bytes or not self.conflicts.keys().isdisjoint(schema.names):
            return None
        if n_bytes > tuning.max_quickly_decoded_bytes and self._is_quick_to_decode(schema, value_bytes):
            return None
        if not engine.fits_in_cache(_ROOM_FOR_ENCODING * n_bytes):
            return None
        if engine.shares_memory():
            has_rows = np.diff(self._offsets) > 0
            sizes = [size for groups in compress(self._group_sizes, has_rows) for size in groups if size]
            ranges, column_groups = tiles_for_threads(offsets_of(sizes), schema, value_bytes)
        else:
            ranges = list(filter(None, ranges_of_tasks()))
            column_groups = [schema]
        return (
            DecodedRows.compute(partial(self._read, is_kept=True), ranges, column_groups, n_bytes) if ranges else None
        )

    def _is_quick_to_decode(self, schema: pa.Schema, value_bytes: list[float]) -> bool:
        """Return whether a pass decodes the rows about as fast as it could write them to new memory.

        That holds for long values, and for lightly compressed numbers. Tasks that share a large row group of a wide
        table are slower, since each decodes a whole page of every column.
        """
        if max(value_bytes) >= _LONG_VALUE_BYTES:
            return self.files[0].is_local
        first = self._footers[0]
        group_bytes = max(first.group_sizes, default=0) * sum(value_bytes)
        is_streamed = len(schema) <= _NARROW_COLUMNS or group_bytes <= tuning.max_window_bytes // 2
        return is_streamed and self.files[0].is_local and first.codec in _QUICK_CODECS and not variable_columns(schema)

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        streams = (decoded.stream(start, stop, schema) for decoded in self._decoded.sets if start < stop)
        return next(filter(None, streams), None) or self._read(start, stop, schema)

    def _read(self, start: int, stop: int, schema: pa.Schema, is_kept: bool = False) -> Stream:
        if conflicting := [name for name in schema.names if name in self.conflicts]:
            raise DmlxError(self.conflicts[conflicting[0]])
        keys = [name for name in schema.names if name in self.keys]
        parts = list(overlaps(self._offsets, start, stop))
        file_slices = []
        for number, skip, take in parts:
            key_values = {name: self.keys[name][number] for name in keys if not _stores(self._footers[number], name)}
            file_slices.append(FileSlice(self._footers[number].snapshot, skip, take, key_values))
        pages = self._pages(*parts[0][:2], stop - start, schema) if parts else None
        has_small_files = is_kept and len(parts) > 1 and stop - start < len(parts) * _SMALL_FILE_ROWS
        return read_and_join if has_small_files else read_file_slices, (file_slices, SentSchema(schema), pages, is_kept)

    def _pages(self, number: int, row: int, n_rows: int, schema: pa.Schema) -> engine.Task | None:
        """Return a task for the pages of the row group with `row` of file `number`, if skipping to that row is slow."""
        footer = self._footers[number]
        group, skip, _ = next(overlaps(offsets_of(footer.group_sizes), row, row + 1))
        if not skip or not is_worth_seeking(skip, n_rows, sum(value_sizes(schema, self.value_bytes)), len(schema)):
            return None
        columns = tuple(name for name in schema.names if _stores(footer, name))
        if not columns:
            return None
        task = engine.stage("parquet-pages", broadcast=True)(find_pages, footer.snapshot, group, columns)
        return self._memo.keep((number, group, columns), lambda: engine.persist([task])[0])


class _DecodedSets:
    """The decoded rows that the running fits of one source use. A copy starts empty."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.sets: list[DecodedRows] = []  # replaced and never changed, so that it can be read without the lock

    def leave(self, decoded: DecodedRows) -> None:
        """End one fit's use of `decoded`, and free its memory if that was the last."""
        with self.lock:
            decoded.n_users -= 1
            if not decoded.n_users:
                self.sets = [other for other in self.sets if other is not decoded]
                decoded.tiles.release()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _DecodedSets, ()


def _rows_within(row_offsets: np.ndarray, byte_offsets: np.ndarray, max_bytes: int) -> int:
    """Return a number of rows of which no consecutive run exceeds `max_bytes`, given where each file starts."""
    n_rows = tuning.max_block_rows
    while n_rows > 1 and byte_offsets[-1] > max_bytes:
        starts = np.concatenate([row_offsets, row_offsets - n_rows])  # the largest run starts or ends with a file
        low, high = np.interp([starts, starts + n_rows], row_offsets, byte_offsets)
        if (high - low).max() <= max_bytes:
            break
        n_rows //= 2
    return n_rows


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


# The types of the columns, where the files' schemas alone do not settle them


def table_schema(footers: Sequence[Footer]) -> tuple[pa.Schema, dict[str, str]]:
    """Return one schema for all the files, and for each column without a common type the reason."""
    # An empty file's types are often guesses, so they count only where no file has rows.
    footers = [footer for footer in footers if any(footer.group_sizes)] or footers[:1]
    disputed = _disputed_columns(footers)
    summaries: list[dict[str, ColumnSummary]] = [{}] * len(footers)
    if disputed:
        is_local = footers[0].snapshot.file.is_local
        summaries = concurrently(lambda footer: summarize_columns(footer.snapshot, disputed), footers, is_local)
    summarized = list(zip(footers, summaries, strict=True))
    schema, conflicts = unify(
        (footer.snapshot.file, _without_guesses(footer.schema, summary)) for footer, summary in summarized
    )
    for name in disputed.difference(conflicts):
        common = schema.field(name).type
        if is_number(common):
            stored = [(footer, summary[name]) for footer, summary in summarized if name in summary]
            schema = _with_type(schema, name, _number_type(name, common, stored))
    for name in _int96_with_nanoseconds(footers).difference(conflicts):
        schema = _with_type(schema, name, pa.timestamp("ns", schema.field(name).type.tz))
    return schema, conflicts


def _disputed_columns(footers: Sequence[Footer]) -> set[str]:
    schemas = {id(footer.schema): footer.schema for footer in footers}.values()
    types = defaultdict[str, set[pa.DataType]](set)
    for schema in schemas if len(schemas) > 1 else ():
        for field in schema:
            types[field.name].add(plain_type(field.type))
    return {name for name, stored_types in types.items() if len(stored_types - {pa.null()}) > 1}


def _without_guesses(schema: pa.Schema, summaries: dict[str, ColumnSummary]) -> pa.Schema:
    """Where the files disagree on a column's type, those in which it has no values get no say."""
    for name, summary in summaries.items():
        if summary.is_blank:
            schema = _with_type(schema, name, pa.null())
    return schema


def _with_type(schema: pa.Schema, name: str, kind: pa.DataType) -> pa.Schema:
    return schema.set(schema.get_field_index(name), schema.field(name).with_type(kind))


def _number_type(name: str, common: pa.DataType, stored: list[tuple[Footer, ColumnSummary]]) -> pa.DataType:
    """Return a type that holds all of a column's numbers exactly, given the ranges in the files' statistics.

    The `common` type of the schemas may be float64, which would merge large ids, or a needlessly wide decimal.
    """
    float_files: list[Footer] = []
    exact_types: list[pa.DataType] = []
    bounds: list[int | Decimal] = []
    for footer, summary in stored:
        kind = plain_type(footer.schema.field(name).type)
        if summary.is_blank or pa.types.is_null(kind):
            continue
        if pa.types.is_floating(kind):
            float_files.append(footer)
        elif summary.bounds is None:
            return common
        else:
            exact_types.append(kind)
            bounds += summary.bounds
    if not float_files:
        is_needlessly_wide = pa.types.is_decimal256(common) or all(map(pa.types.is_integer, exact_types))
        if pa.types.is_decimal(common) and is_needlessly_wide and bounds:
            return exact_type_for(min(bounds), max(bounds), common.scale) or common
        return common
    if all(-LARGEST_EXACT_FLOAT < bound < LARGEST_EXACT_FLOAT for bound in bounds):
        return common
    # pandas stores integers as floats wherever one is missing. Only the floats themselves can show that.
    scale: int | None = max(getattr(kind, "scale", 0) for kind in exact_types)
    for floats in _stored_floats(float_files, name):
        if not np.isfinite(floats).all():
            return common
        bounds += [Decimal(floats.min()), Decimal(floats.max())]
        if (floats != np.floor(floats)).any():
            scale = None
    return exact_type_for(min(bounds), max(bounds), scale) or common


def _stored_floats(footers: list[Footer], name: str) -> Iterator[np.ndarray]:
    for footer in footers:
        for rows in read_stored_columns(footer.snapshot, [name], sum(footer.group_sizes)):
            floats = rows[name].cast(pa.float64()).to_numpy()
            present = floats[~np.isnan(floats)]
            if present.size:
                yield present


def _int96_with_nanoseconds(footers: Sequence[Footer]) -> set[str]:
    """Return the INT96 columns whose first rows have digits below a microsecond, and no year outside 1678-2261.

    INT96 holds the nanoseconds of any year. Arrow's timestamps hold either, and the footers do not say which is needed.
    """
    if not any(footer.int96_columns for footer in footers):
        return set()
    offsets = offsets_of([sum(footer.group_sizes) for footer in footers])
    sampled = [
        (footers[number], take) for number, _, take in overlaps(offsets, 0, min(offsets[-1], tuning.int96_sample_rows))
    ]
    samples = concurrently(lambda entry: _sample_int96(*entry), sampled, footers[0].snapshot.file.is_local)
    fine_columns = set[str]().union(*(fine for fine, _ in samples))
    return fine_columns.difference(*(far for _, far in samples))


def _sample_int96(footer: Footer, n_rows: int) -> tuple[set[str], set[str]]:
    """Return the INT96 columns that have digits below a microsecond, and those that have a far year."""
    fine_columns: set[str] = set()
    far_columns: set[str] = set()
    if not (names := list(footer.int96_columns)):
        return fine_columns, far_columns
    coarse = pa.concat_tables(read_stored_columns(footer.snapshot, names, n_rows))
    fine = pa.concat_tables(read_stored_columns(footer.snapshot, names, n_rows, int96_unit="ns"))
    for name in names:
        microseconds = coarse[name].drop_null().cast(pa.int64()).to_numpy()
        nanoseconds = fine[name].drop_null().cast(pa.int64()).to_numpy()
        if (nanoseconds // 1000 != microseconds).any():
            far_columns.add(name)
        elif (nanoseconds % 1000).any():
            fine_columns.add(name)
    return fine_columns, far_columns
