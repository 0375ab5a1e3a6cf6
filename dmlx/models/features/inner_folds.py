"""The folds within a training table, by which a feature that is learned from the target never sees its own row.

A row's fold is a keyed hash of its number or of its group, so it costs no pass. Inside folds in time, the folds are
consecutive spans of time, and each learns only from those that end before it, and before any gap.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.dataset import Inputs
from dmlx.data.groups import key_hashes
from dmlx.data.plan import Block
from dmlx.data.table import Table
from dmlx.sampling.streams import stream_key, uniforms
from dmlx.sampling.time_folds import before_gap
from dmlx.sampling.timeline import timeline_of


class InnerFolds(NamedTuple):
    """Says which rows a training row may learn from. A fold may be empty, or have nothing to learn from."""

    column: str  # int32, from 0 to n_folds - 1
    n_folds: int
    is_forward: bool  # whether a fold learns only from those before it, and not from all the others
    n_skipped: int = 0  # how many of the folds just before it reach into the gap of the enclosing folds

    @property
    def learns_from(self) -> np.ndarray:
        """bool (folds, folds): whether the rows of fold i may learn from those of fold j."""
        if self.is_forward:
            return np.tri(self.n_folds, k=-1 - self.n_skipped, dtype=bool)
        return ~np.eye(self.n_folds, dtype=bool)

    def seen_by_fold(self, sums: np.ndarray) -> np.ndarray:
        """Return the total that each fold may learn from, given `sums` whose last axis has each fold's own."""
        return (sums.reshape(-1, self.n_folds) @ self.learns_from.T.astype(np.float64)).reshape(sums.shape)

    def of(self, rows: pa.Table) -> np.ndarray:
        """Return the fold of each row."""
        return rows[self.column].to_numpy()


def with_inner_folds(inputs: Inputs, n_folds: int, seed: int | None) -> tuple[Table, InnerFolds]:
    """Return the table of `inputs` with a column of folds. There are fewer folds if there are fewer different times."""
    table = inputs.table
    name = table.unused_name("inner fold")
    field = [(name, pa.int32())]
    timeline = timeline_of(table, inputs.time) if inputs.in_time else None
    if timeline is not None and (n_spans := min(n_folds, timeline.n_times)) > 1:
        starts = timeline.starts_near(len(table) * np.arange(1, n_spans) // n_spans)
        n_in_gaps = np.arange(1, n_spans) - starts.searchsorted(before_gap(timeline, starts, inputs.gap), "right")
        n_skipped = min(int(n_in_gaps.max()), n_spans - 2)  # the last fold always has one to learn from
        return timeline.with_periods(name, starts), InnerFolds(name, n_spans, True, n_skipped)
    key = stream_key(seed, "inner folds")
    if inputs.groups is None:
        table = table.derive(field, _by_row, [], key, n_folds, per_source_batch=table.source_batch_offsets())
    else:
        table = table.derive(field, _by_group, [inputs.groups], key, n_folds)
    return table, InnerFolds(name, n_folds, False)


def _by_row(rows: pa.Table, first: int, key: int, n_folds: int) -> list[np.ndarray]:
    return [(uniforms(key, first, first + rows.num_rows) * n_folds).astype(np.int32)]


def _by_group(rows: pa.Table, key: int, n_folds: int) -> list[np.ndarray]:
    hashes = key_hashes(Block(0, rows), rows.column_names[0]) * np.uint64(key % 2**64 | 1)
    return [((hashes >> np.uint64(32)) % np.uint64(n_folds)).astype(np.int32)]
