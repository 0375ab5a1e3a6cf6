"""The types of a Parquet table's columns, where the files' schemas alone do not settle them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa

from dmlx.data.files import concurrently
from dmlx.data.parquet.footers import ColumnSummary, Footer, summarize_columns
from dmlx.data.parquet.scanning import read_stored_columns
from dmlx.data.schemas import LARGEST_EXACT_FLOAT, exact_type_for, is_number, plain_type, unify
from dmlx.data.sources import offsets_of, overlaps

_INT96_ROWS_SAMPLED = 65_536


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
        if is_number(common := schema.field(name).type):
            stored = [(footer, summary[name]) for footer, summary in summarized if name in summary]
            schema = _with_type(schema, name, _number_type(name, common, stored))
    for name in _int96_with_nanoseconds(footers).difference(conflicts):
        schema = _with_type(schema, name, pa.timestamp("ns", schema.field(name).type.tz))
    return schema, conflicts


def _disputed_columns(footers: Sequence[Footer]) -> set[str]:
    types = defaultdict[str, set[pa.DataType]](set)
    for schema in {id(footer.schema): footer.schema for footer in footers}.values():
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
            if (present := floats[~np.isnan(floats)]).size:
                yield present


def _int96_with_nanoseconds(footers: Sequence[Footer]) -> set[str]:
    """Return the INT96 columns whose first rows have digits below a microsecond, and no year outside 1678-2261.

    INT96 holds the nanoseconds of any year. Arrow's timestamps hold either, and the footers do not say which is needed.
    """
    if not any(footer.int96_columns for footer in footers):
        return set()
    offsets = offsets_of([sum(footer.group_sizes) for footer in footers])
    sampled = [(footers[at], take) for at, _, take in overlaps(offsets, 0, min(offsets[-1], _INT96_ROWS_SAMPLED))]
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
