"""A Dask DataFrame as a source of rows.

Dask does not promise the same rows twice: a shuffle gives another order each time, and a task may draw random numbers.
So the first pass keeps each partition as an Arrow table, if the frame fits in memory or its graph has a shuffle. The
latter may spill to disk. The partitions of any other large frame are computed again in each pass.

The first pass also takes a checksum of each column of each partition. A partition that is computed again, for
whatever reason, must match it.
"""

import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.identity import family_of, hashes_of
from dmlx.data.schemas import conform, is_number_list, plain_type, unify
from dmlx.data.sources import Stream, from_pandas, offsets_of, overlaps
from dmlx.errors import DmlxError


class _PartitionSummary(NamedTuple):
    n_rows: int
    schema: pa.Schema
    checksums: dict[str, int]
    is_kept: bool


_Kept = engine.StoredList[Any]  # a `_PartitionSummary`, and the rows or None


class DaskSource:
    """A Dask DataFrame, with the rows that it gave when it was first computed."""

    def __init__(self, frame: Any) -> None:
        computed, has_shuffle = engine.partitions_of("dataframe-partition", frame)
        # Half of the budget is left for the fits that read the frame.
        max_bytes = math.inf if has_shuffle else engine.memory_budget() / 2 / len(computed)
        budget = engine.Budget.current()
        keep = engine.stage("dataframe-keep")
        kept = engine.persist([keep(_keep, part, max_bytes, budget) for part in computed])
        measure = engine.stage("dataframe-measure")
        self._summaries: list[_PartitionSummary] = engine.compute([measure(_summary_of, part) for part in kept])
        kept = engine.exportable("dataframe-rows", kept)
        self._parts = [
            recomputed if not summary.is_kept else part
            for summary, part, recomputed in zip(self._summaries, kept, computed, strict=True)
        ]
        schemas = ((f"partition {number}", summary.schema) for number, summary in enumerate(self._summaries))
        self.schema, conflicts = unify(schemas)
        if conflicts:
            raise DmlxError(next(iter(conflicts.values())))
        self._offsets = offsets_of([summary.n_rows for summary in self._summaries])
        self.n_rows = int(self._offsets[-1])

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        parts = []
        for part, skip, take in overlaps(self._offsets, start, stop):
            expected = [self._summaries[part].checksums.get(name) for name in schema.names]
            parts.append((self._parts[part], expected, skip, take))
        return _read_partitions, (parts, schema)


def _keep(partition: pd.DataFrame, max_bytes: float, budget: engine.Budget) -> _Kept:
    rows = from_pandas(partition)
    summary = _PartitionSummary(rows.num_rows, rows.schema, _checksums(rows), rows.nbytes <= max_bytes)
    return engine.StoredList([summary, rows if summary.is_kept else None], budget)


def _summary_of(kept: _Kept) -> _PartitionSummary:
    return kept[0]


def _read_partitions(parts: list[tuple[Any, list[int | None], int, int]], schema: pa.Schema) -> Iterator[pa.Table]:
    for partition, expected, skip, take in parts:
        if isinstance(partition, pd.DataFrame):
            rows = from_pandas(partition.rename(columns=str).filter(schema.names))
            checksums = _checksums(rows)
        else:
            summary, rows = partition
            checksums = summary.checksums
        if rows is None or [checksums.get(name) for name in schema.names] != expected:
            raise DmlxError(
                "The Dask DataFrame gave other rows, or another order of rows, when it was computed again. "
                "Write it to Parquet first."
            )
        yield conform(rows.slice(skip, take), schema, "the Dask DataFrame")


def _checksums(rows: pa.Table) -> dict[str, int]:
    return {name: _checksum(values) for name, values in zip(rows.column_names, rows.columns, strict=True)}


def _checksum(column: pa.ChunkedArray) -> int:
    """Return a checksum of the values in order, which does not depend on their layout in memory."""
    present = column.drop_null()
    checksum = zlib.crc32(np.packbits(column.is_null().to_numpy()).data, len(column))
    if not len(present):
        return checksum
    kind = plain_type(column.type)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return zlib.crc32(present.to_numpy(), checksum)
    if is_number_list(column.type):
        return checksum ^ _checksum(pa.chunked_array([present.combine_chunks().flatten()]))
    if family_of(kind) is None or isinstance(column.type, pa.BaseExtensionType):
        return zlib.crc32(repr(present.to_pylist()).encode(), checksum)
    return zlib.crc32(hashes_of(present.cast(kind)).data, checksum)
