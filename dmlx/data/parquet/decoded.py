"""Rows of Parquet files that are decoded once, and kept for the passes of a fit.

The rows are kept in *tiles*, each of which is some columns of a range of rows, and is decoded by one task. Threads can
share the work in any way, so they cut between row groups, and between columns if the row groups are few. On a cluster,
a tile is what one task of a pass reads, since sending decoded rows to another worker costs more than decoding them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.pieces import cache_pieces, kept_tables, side_by_side, variable_columns
from dmlx.data.sources import Names, Stream, selected, window
from dmlx.engine import tuning

_MAX_IMBALANCE = 1.25  # of the longest range of rows over the mean, beyond which the columns are shared out too

Tile = tuple[Callable[..., Any], tuple[Any, ...]]  # the arguments of `kept_tables`


class DecodedRows:
    """Cached tiles: one for each of `ranges` and each of `column_groups`, in that order."""

    def __init__(self, ranges: Sequence[range], column_groups: Sequence[pa.Schema], tiles: engine.Blocks) -> None:
        self.tiles = tiles
        self.n_users = 0
        self._ranges = ranges
        self._n_groups = len(column_groups)
        self._group_of = {name: number for number, group in enumerate(column_groups) for name in group.names}
        self._can_join_ranges = engine.shares_memory()

    @classmethod
    def compute(
        cls, read: Callable[..., Stream], ranges: Sequence[range], column_groups: Sequence[pa.Schema], n_bytes: float
    ) -> "DecodedRows | None":
        """Decode the tiles with ``read(start, stop, schema)``. Return None if they prove to be far above `n_bytes`."""
        streams = [read(rows.start, rows.stop, group) for rows in ranges for group in column_groups]
        pieces = engine.Blocks([engine.Partition(number, *stream) for number, stream in enumerate(streams)])
        tiles = cache_pieces(pieces, "parquet-decode", n_bytes, is_guess=any(map(variable_columns, column_groups)))
        return None if tiles is None else cls(ranges, column_groups, tiles)

    def has(self, columns: Sequence[str]) -> bool:
        """Return whether all of `columns` are kept."""
        return all(map(self._group_of.__contains__, columns))

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream | None:
        """Return what `Source.stream` does, or None if it is better to read the files."""
        if not self.has(schema.names):
            return None
        numbered = list(enumerate(self._ranges))
        chosen = [(number, rows) for number, rows in numbered if rows.start <= start and stop <= rows.stop][:1]
        if not chosen and self._can_join_ranges:
            chosen = [(number, rows) for number, rows in numbered if rows.start < stop and start < rows.stop]
        if not chosen:
            return None
        groups = sorted(set(map(self._group_of.__getitem__, schema.names)))
        parts = []
        for number, rows in chosen:
            tiles = [tuple(self.tiles.partitions[number * self._n_groups + group][1:]) for group in groups]
            first = max(start, rows.start)
            parts.append((tiles, first - rows.start, min(stop, rows.stop) - first))
        return _read_tiles, (parts, Names(schema.names))


def tiles_for_threads(
    group_offsets: np.ndarray, schema: pa.Schema, value_bytes: Sequence[float]
) -> tuple[list[range], list[pa.Schema]]:
    """Return ranges of whole row groups, and groups of columns, whose tiles give each thread about the same work."""
    n_cores = engine.cores()
    n_rows = int(group_offsets[-1])
    n_tiles = n_cores * math.ceil(n_rows * sum(value_bytes) / (n_cores * tuning.max_window_bytes))
    cuts = group_offsets[_nearest_cuts(group_offsets, n_tiles)].tolist()
    ranges = [range(start, stop) for start, stop in pairwise(cuts)]
    largest_share = max(map(len, ranges)) * n_tiles / n_rows
    if largest_share <= _MAX_IMBALANCE:
        return ranges, [schema]
    n_groups = n_cores * math.ceil(largest_share / n_cores)
    column_offsets = np.cumsum([0, *np.maximum(value_bytes, 1)])
    fields = list(schema)
    return ranges, [pa.schema(fields[start:stop]) for start, stop in pairwise(_nearest_cuts(column_offsets, n_groups))]


def _nearest_cuts(offsets: np.ndarray, n_parts: int) -> list[int]:
    """Return the positions among ascending `offsets` that come nearest to cutting their span into equal parts."""
    positions = np.interp(np.linspace(0, offsets[-1], n_parts + 1), offsets, np.arange(len(offsets)))
    return np.unique(np.round(positions).astype(np.int64)).tolist()


def _read_tiles(parts: list[tuple[list[Tile], int, int]], names: Names) -> Iterator[pa.Table]:
    needed = set(names)
    for tiles, skip, take in parts:
        streams = []
        for produce, args in tiles:
            tables = kept_tables(produce, args)
            stored = tables[0].schema.names
            kept = [position for position, name in enumerate(stored) if name in needed]
            narrowed = tables if len(kept) == len(stored) else [rows.select(kept) for rows in tables]
            streams.append(window(narrowed, skip, take))
        for rows in side_by_side(streams):
            yield selected(rows, names)
