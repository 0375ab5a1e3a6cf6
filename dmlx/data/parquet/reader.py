"""Task code that reads rows from Parquet files, in the table's types and in pieces of bounded size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from dmlx.data.parquet.footers import Snapshot, int96_columns_of, reopened
from dmlx.data.parquet.pages import Pages
from dmlx.data.parquet.scan import Scan
from dmlx.data.pieces import cut_before_expansion, fixed_bytes, gathered, side_by_side
from dmlx.data.schemas import SentSchema, conform
from dmlx.engine import tuning
from dmlx.errors import DmlxError, RunError


class FileSlice(NamedTuple):
    """Consecutive rows of one file."""

    snapshot: Snapshot
    skip: int
    take: int
    keys: dict[str, pa.Scalar]  # the hive keys that the file does not store


def read_file_slices(
    file_slices: list[FileSlice], sent: SentSchema, pages: dict[str, Pages] | None, is_kept: bool
) -> Iterator[pa.Table]:
    """Yield the rows of `file_slices`. `pages` are those of the first row group, if reading starts far into it.

    If the rows are to be kept in memory anyway, they are not cut into pieces that would only be copied together again.
    """
    schema = sent.schema
    widths = {field.name: fixed_bytes(field.type) for field in schema}
    variable = [name for name, width in widths.items() if width is None]
    in_nanoseconds = [
        field.name for field in schema if isinstance(field.type, pa.TimestampType) and field.type.unit == "ns"
    ]
    whole_bytes = tuning.max_window_bytes if is_kept else tuning.max_piece_bytes
    for file_slice in file_slices:
        stored_widths = {name: width for name, width in widths.items() if name not in file_slice.keys}
        stored = _read_stored(file_slice, stored_widths, whole_bytes, pages, in_nanoseconds)
        for rows in stored if stored_widths else _placeholder(file_slice.take):
            texts = [name for name in variable if rows.schema.get_field_index(name) >= 0]
            for piece in cut_before_expansion(rows, texts):
                for name, value in file_slice.keys.items():
                    piece = piece.append_column(name, pa.repeat(value, piece.num_rows))
                yield conform(piece, schema, file_slice.snapshot.file)
        pages = None


def read_and_join(*arguments: Any) -> Iterator[pa.Table]:
    """Yield what `read_file_slices` does, with the rows of small files copied together, which each pass would do."""
    parts = gathered(read_file_slices(*arguments), tuning.max_block_rows, tuning.max_piece_bytes)
    return (rows.combine_chunks() for _, rows in parts)


def _placeholder(n_rows: int, size: int = 65_536) -> Iterator[pa.Table]:
    return (pa.table({"": pa.nulls(min(size, n_rows - start))}) for start in range(0, n_rows, size))


def read_stored_columns(
    snapshot: Snapshot, columns: list[str], n_rows: int, int96_unit: str = "us"
) -> Iterator[pa.Table]:
    """Yield the first `n_rows` of one file's numeric or temporal `columns`, in the file's own types."""
    with reopened(snapshot) as (handle, footer):
        yield from Scan(handle, footer, dict.fromkeys(columns, 8), tuning.max_piece_bytes, int96_unit).rows(0, n_rows)
        handle.verify()


def _read_stored(
    file_slice: FileSlice,
    widths: dict[str, float | None],
    whole_bytes: float,
    pages: dict[str, Pages] | None,
    in_nanoseconds: list[str],
) -> Iterator[pa.Table]:
    snapshot, skip, take, _ = file_slice
    n_unread = take
    with reopened(snapshot) as (handle, footer):
        scan = Scan(handle, footer, widths, whole_bytes)
        batches = scan.rows(skip, take, pages) if scan.widths else _placeholder(take)
        int96 = [name for name in int96_columns_of(scan.reader) if name in in_nanoseconds] if in_nanoseconds else []
        if int96:
            fine = Scan(handle, footer, dict.fromkeys(int96, 8), whole_bytes, "ns").rows(skip, take, pages)
            batches = (_with_nanoseconds(rows, len(int96), handle.file) for rows in side_by_side([batches, fine]))
        for rows in batches:
            handle.verify()
            n_unread -= rows.num_rows
            yield rows
        if n_unread:
            raise RunError(f"{handle.file} is damaged: it has fewer rows than its footer says.")


def _with_nanoseconds(rows: pa.Table, n_fine: int, file: object) -> pa.Table:
    """Replace INT96 columns read as microseconds by the last `n_fine` columns, which are the same as nanoseconds."""
    n_coarse = rows.num_columns - n_fine
    coarse = rows.select(range(n_coarse))
    fine = rows.select(range(n_coarse, rows.num_columns))
    for name in fine.column_names:
        microseconds = coarse[name].drop_null().cast(pa.int64()).to_numpy()
        if (fine[name].drop_null().cast(pa.int64()).to_numpy() // 1000 != microseconds).any():
            raise DmlxError(
                f"Column {name!r} holds nanoseconds, but in {file} also a time outside the years 1678 to 2261, and no "
                "type holds both. Write the column again as microseconds, or drop it."
            )
        coarse = coarse.set_column(coarse.schema.get_field_index(name), name, fine[name])
    return coarse
