"""A Dask DataFrame as a source of rows.

Dask does not promise the same rows twice: a shuffle gives another order each time, and a task may draw random numbers.
So the first pass keeps each partition as an Arrow table, if the frame fits in memory or its graph has a shuffle. The
latter may spill to disk. The partitions of any other large frame are computed again in each pass.

The first pass also takes a fingerprint of each column of each partition. A partition that is computed again, for
whatever reason, must match it.
"""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.utils import key_split

from dmlx import engine
from dmlx.data.identity import family_of, hashes_of
from dmlx.data.schemas import conform, is_number_list, plain_type, unify
from dmlx.data.sources import Stream, from_pandas, offsets_of, overlaps
from dmlx.engine.backends import LocalBackend, current_backend
from dmlx.engine.caching import Reservation, memory_budget, reserve
from dmlx.engine.graph import ForeignTask
from dmlx.errors import DmlxError

_SHARE_OF_ROOM = 0.5  # A fit needs the rest for its own form of the rows.


class _Summary(NamedTuple):
    n_rows: int
    schema: pa.Schema
    fingerprints: dict[str, int]
    kept_bytes: int | None  # None if the rows were not kept


_Kept = tuple[_Summary, pa.Table | None]


class DaskSource:
    """A Dask DataFrame, with the rows that it gave when it was first computed."""

    def __init__(self, frame: Any) -> None:
        partitions = frame.to_delayed()
        graph = dict(partitions[0].__dask_graph__())
        make = engine.stage("dataframe-partition")
        computed = [ForeignTask(make(None).key, None, (part.key,), graph=graph) for part in partitions]

        is_local = isinstance(current_backend(), LocalBackend)
        has_shuffle = any("shuffle" in key_split(key) for key in graph)
        overflow = Reservation(True, is_local) if has_shuffle else None
        most_bytes = _SHARE_OF_ROOM * memory_budget() / len(partitions)
        keep = engine.stage("dataframe-keep")
        kept = engine.persist([keep(_keep, part, most_bytes, overflow) for part in computed])
        measure = engine.stage("dataframe-measure")
        self._summaries: list[_Summary] = engine.compute([measure(_summary_of, part) for part in kept])
        if is_local:
            # Unlike a persisted result, a constant also goes into the graphs of lazy outputs.
            kept = [engine.broadcast("dataframe-rows", part) for part in engine.compute(kept)]
        self._parts = [
            again if summary.kept_bytes is None else part
            for summary, part, again in zip(self._summaries, kept, computed, strict=True)
        ]
        self._reservation = reserve(sum(min(summary.kept_bytes or 0, most_bytes) for summary in self._summaries))

        schemas = ((f"partition {number}", summary.schema) for number, summary in enumerate(self._summaries))
        self.schema, conflicts = unify(schemas)
        if conflicts:
            raise DmlxError(next(iter(conflicts.values())))
        self._offsets = offsets_of([summary.n_rows for summary in self._summaries])
        self.n_rows = int(self._offsets[-1])

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        parts = []
        for part, skip, take in overlaps(self._offsets, start, stop):
            expected = [self._summaries[part].fingerprints.get(name) for name in schema.names]
            parts.append((self._parts[part], expected, skip, take))
        return _read_partitions, (parts, schema)


def _keep(partition: pd.DataFrame, most_bytes: float, overflow: Reservation | None) -> _Kept:
    rows = from_pandas(partition)
    summary = _Summary(rows.num_rows, rows.schema, _fingerprints(rows), rows.nbytes)
    if rows.nbytes <= most_bytes:
        return summary, rows
    return (summary._replace(kept_bytes=None), None) if overflow is None else (summary, overflow(rows))


def _summary_of(kept: _Kept) -> _Summary:
    return kept[0]


def _read_partitions(parts: list[tuple[Any, list[int | None], int, int]], schema: pa.Schema) -> Iterator[pa.Table]:
    for partition, expected, skip, take in parts:
        if isinstance(partition, pd.DataFrame):
            rows = from_pandas(partition.rename(columns=str).filter(schema.names))
            fingerprints = _fingerprints(rows)
        else:
            summary, rows = partition
            fingerprints = summary.fingerprints
        if rows is None or [fingerprints.get(name) for name in schema.names] != expected:
            raise DmlxError(
                "The Dask DataFrame gave other rows, or another order of rows, when it was computed again. "
                "Write it to Parquet first."
            )
        yield conform(rows.slice(skip, take), schema, "the Dask DataFrame")


def _fingerprints(rows: pa.Table) -> dict[str, int]:
    return {name: _fingerprint(values) for name, values in zip(rows.column_names, rows.columns, strict=True)}


def _fingerprint(column: pa.ChunkedArray) -> int:
    """Return a checksum of the values in order, which does not depend on their layout in memory."""
    present = column.drop_null()
    checksum = zlib.crc32(np.packbits(column.is_null().to_numpy()).data, len(column))
    if not len(present):
        return checksum
    kind = plain_type(column.type)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return zlib.crc32(present.to_numpy(), checksum)
    if is_number_list(column.type):
        return checksum ^ _fingerprint(pa.chunked_array([present.combine_chunks().flatten()]))
    if family_of(kind) is None or isinstance(column.type, pa.BaseExtensionType):
        return zlib.crc32(repr(present.to_pylist()).encode(), checksum)
    return zlib.crc32(hashes_of(present.cast(kind)).data, checksum)
