"""The shuffle: every row goes to the task that takes its bucket, and a bucket's rows keep their order.

A source task cuts its rows into parcels, and a small task for each parcel hands it on alone. Up to 32 runs send to each
other directly. More pass their rows through relays, as in a butterfly: a stage moves all rows once, in at most 33 tasks
a run, and multiplies the runs that can be reached by up to 32. Every result knows its size, so Dask can spill it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from dask.sizeof import sizeof

from dmlx.engine.graph import Task, stage

_MOST_LANES = 32
_FEW_PARCELS = 16

Columns = tuple[Any, ...]  # Arrow tables, and arrays whose first axis runs over the rows


class Addressed(NamedTuple):
    """Rows, and the bucket that each goes to."""

    buckets: np.ndarray
    columns: Columns


@dataclass(frozen=True)
class _Parcel:
    rows: Addressed

    @cached_property
    def nbytes(self) -> int:
        return self.rows.buckets.nbytes + sum(map(_size, self.rows.columns))

    def __sizeof__(self) -> int:
        return self.nbytes


@dataclass(frozen=True)
class _MapOutput:
    """Dask would size a list by a sample of its items, and one parcel may hold nearly all the rows."""

    parcels: list[_Parcel]

    def __sizeof__(self) -> int:
        return sum(parcel.nbytes for parcel in self.parcels)


Source = tuple[Callable[..., Iterable[Addressed]], tuple[Any, ...]]  # a function that yields rows, and its arguments
Spill = Callable[[Any], Any] | None


def exchange(name: str, sources: Sequence[Source], targets: Sequence[range], spill: Spill) -> list[Source]:
    """For each target, which is a run of buckets, how a task gets its rows, which `by_bucket` parts."""
    n_lanes = _count_lanes(len(sources), len(targets))
    # Neighbouring targets take different lanes, so that sorted rows do not all meet in one relay.
    firsts, make = np.array([target.start for target in targets] + [targets[-1].stop]), stage(f"{name}-split")
    outboxes = [make(_split, produce, args, firsts, n_lanes, spill) for produce, args in sources]
    # A stage each: Dask takes many tasks with few inputs for roots, and runs them away from those inputs.
    picks = [stage(f"{name}-send") for _ in range(n_lanes)]
    lanes = [[pick(_pick, outbox, lane) for outbox in outboxes] for lane, pick in enumerate(picks)]
    sent = _all_sent(name, lanes) if len(sources) * n_lanes > _FEW_PARCELS else None
    if n_lanes == len(targets):
        return [(_unpacked, (parcels, sent)) for parcels in lanes]
    received: list[Any] = [None] * len(targets)
    for lane, parcels in enumerate(lanes):
        relays = [(_unpacked, (parcels[at : at + n_lanes], sent)) for at in range(0, len(parcels), n_lanes)]
        received[lane::n_lanes] = exchange(name, relays, targets[lane::n_lanes], spill)
    return received


def by_bucket(produce: Callable[..., Iterable[Addressed]], args: tuple, buckets: range) -> Iterator[Columns]:
    """The columns of each of a target's buckets. Only one bucket is copied at a time."""
    parcels = list(produce(*args))
    members = [_members(rows.buckets - buckets.start, len(buckets)) for rows in parcels]
    for own in zip(*members, strict=True):
        yield _joined([_taken(rows.columns, places) for rows, places in zip(parcels, own, strict=True)])


def _count_lanes(n_sources: int, n_targets: int) -> int:
    fewer = min(n_sources, n_targets)
    if fewer <= _MOST_LANES:
        return n_targets
    return math.ceil(fewer ** (1 / math.ceil(math.log(fewer, _MOST_LANES))))


def _all_sent(name: str, lanes: list[list[Task]]) -> Task:
    """Dask would pick target by target, and read a spilled outbox back for each. A task that needs all of one outbox's
    parcels makes it pick them at once.
    """
    make = stage(f"{name}-sent")
    return stage(f"{name}-wait")(len, [make(len, parcels) for parcels in zip(*lanes, strict=True)])


def _split(
    produce: Callable[..., Iterable[Addressed]], args: tuple, firsts: np.ndarray, n_lanes: int, spill: Spill
) -> _MapOutput:
    lane_of = np.repeat(np.arange(-1, len(firsts) - 1) % n_lanes, np.diff(firsts, prepend=0))
    lane_of, bucket_type = lane_of.astype(np.min_scalar_type(n_lanes)), np.min_scalar_type(firsts[-1])
    lanes: list[list[Columns]] = [[] for _ in range(n_lanes)]
    for buckets, columns in produce(*args):
        whole = (buckets.astype(bucket_type, copy=False), *map(_in_one_piece, columns))
        for pieces, places in zip(lanes, _members(lane_of[buckets], n_lanes), strict=True):
            pieces.append(_taken(whole, places))
    joined = (_joined(lanes.pop(0)) for _ in range(n_lanes))  # each lane's pieces are freed before the next is copied
    return _MapOutput([_Parcel(Addressed(own[0], own[1:])) for own in (map(spill, joined) if spill else joined)])


def _pick(outbox: _MapOutput, lane: int) -> _Parcel:
    return outbox.parcels[lane]


def _unpacked(parcels: list[_Parcel], sent: int | None) -> Iterator[Addressed]:
    return (parcel.rows for parcel in parcels)


def _members(codes: np.ndarray, n_codes: int) -> Sequence[np.ndarray | slice]:
    """The places of each code, ascending."""
    codes = codes.astype(np.min_scalar_type(n_codes), copy=False)
    if (codes[1:] >= codes[:-1]).all():
        starts = np.searchsorted(codes, np.arange(n_codes + 1, dtype=codes.dtype)).tolist()
        return [slice(*ends) for ends in pairwise(starts)]
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes, minlength=n_codes))[:-1])


def _taken(columns: Columns, places: np.ndarray | slice) -> Columns:
    return tuple(_rows_at(column, places) for column in columns)


def _rows_at(column: Any, places: np.ndarray | slice) -> Any:
    """A slice of an array is a view, which `_joined` copies. It would not copy a lone slice of a table."""
    if not isinstance(places, slice):
        return column.take(places) if isinstance(column, pa.Table) else column.take(places, axis=0)
    if isinstance(column, pa.Table) and places.stop - places.start < len(column):
        return column.take(np.arange(places.start, places.stop))
    return column[places]


def _joined(pieces: list[Columns]) -> Columns:
    return tuple(
        pa.concat_tables(own).combine_chunks() if isinstance(own[0], pa.Table) else np.concatenate(own)
        for own in zip(*pieces, strict=True)
    )


def _in_one_piece(column: Any) -> Any:
    return column.combine_chunks() if isinstance(column, pa.Table) else column


def _size(column: Any) -> int:
    if isinstance(column, pa.Table):
        return column.get_total_buffer_size()
    return column.nbytes + (sum(map(sizeof, column)) if column.dtype == object else 0)
