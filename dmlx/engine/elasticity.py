"""Keeping a loop's cached rows in step with a cluster that grows.

A direct pass moves whole partitions to the workers that are there. If they are too few to keep new workers busy, the
loop cuts them anew between two steps. It also tells an adaptive cluster how many cores it could use.
"""

import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from typing import Any, Self

from dask.sizeof import sizeof

from dmlx.engine import context
from dmlx.engine.backends import compute_one, cores, current_backend
from dmlx.engine.blocks import Blocks, Partition
from dmlx.engine.caching import cache
from dmlx.engine.passes import split_evenly
from dmlx.engine.shards import Shards
from dmlx.engine.thresholds import tuning

_MIN_SPEED_UP = 1.25  # that makes it worth cutting the rows anew


class Elasticity:
    """The context of a loop over `rows`. The loop calls `adapt` between its steps."""

    def __init__(self, name: str, rows: Any) -> None:
        self._name = name
        self._backend = current_backend()
        is_sharded = isinstance(rows, Shards) and not rows.is_in_this_process
        is_cached = is_sharded or (isinstance(rows, Blocks) and rows.is_persisted)
        self._rows: Blocks | Shards | None = rows if is_cached and self._backend.is_elastic else None
        self._id = uuid.uuid4().hex
        self._checked_at = time.monotonic()
        self._max_cores = 0
        self._last_partition: tuple[int, int] | None = None  # its blocks and bytes

    def __enter__(self) -> Self:
        if self._rows is not None:
            self._backend.request_cores(self._id, len(self._rows.partitions))
        return self

    def __exit__(self, *details: object) -> None:
        if self._rows is not None:
            self._backend.request_cores(self._id, 0)

    def adapt(self) -> None:
        """Cut the rows anew if the cluster has outgrown their partitions. Most calls return at once."""
        rows = self._rows
        if rows is None or time.monotonic() - self._checked_at < tuning.census_seconds:
            return
        n_useful = rows.useful_cores() if isinstance(rows, Shards) else self._useful_cores(rows)
        self._backend.request_cores(self._id, max(n_useful, len(rows.partitions)))
        if (n_cores := cores()) > self._max_cores:
            self._max_cores = n_cores
            if isinstance(rows, Shards):
                self._cut_shards(rows, n_cores)
            else:
                self._cut_blocks(rows, min(n_cores, n_useful))
        self._checked_at = time.monotonic()

    def _cut_shards(self, shards: Shards, n_cores: int) -> None:
        n_shards = shards.best_count()
        if n_shards > len(shards.partitions) and _is_quicker(n_shards, len(shards.partitions), n_cores):
            shards.rebuild(n_shards)

    def _block_counts(self, rows: Blocks) -> list[int]:
        if self._last_partition is None:
            self._last_partition = compute_one(rows.per_partition(f"{self._name}-measure", _measure)[-1])
        firsts = [partition.first for partition in rows.partitions]
        return [*(later - earlier for earlier, later in pairwise(firsts)), self._last_partition[0]]

    def _useful_cores(self, rows: Blocks) -> int:
        return math.ceil(sum(self._block_counts(rows)) / tuning.min_blocks_per_core)

    def _cut_blocks(self, rows: Blocks, n_cores: int) -> None:
        counts = self._block_counts(rows)
        n_old = len(counts)
        for n_parts in range(2, max(counts) + 1):
            n_new = sum(min(n_parts, count) for count in counts)
            if _is_quicker(n_new, n_old, n_cores) and not _is_quicker(n_cores, n_new, n_cores):
                break
        else:
            return
        pieces = [
            Partition(first + part[0], _some_blocks, (produce, args, part[0], part[-1] + 1))
            for (first, produce, args), count in zip(rows.partitions, counts, strict=True)
            for part in split_evenly(range(count), n_parts)
        ]
        assert self._last_partition is not None
        n_bytes = sum(counts) * self._last_partition[1] / self._last_partition[0]
        rows.replace_partitions(cache(Blocks(pieces), f"{self._name}-recut", n_bytes).partitions)
        self._last_partition = None
        context.report_note(f"Plan: the cluster has grown, so the rows are now in {n_new:,} partitions.")


def _is_quicker(n_new: int, n_old: int, n_cores: int) -> bool:
    """Return whether a pass over `n_new` equal partitions is clearly quicker than one over `n_old`."""
    return math.ceil(n_old / n_cores) / n_old > _MIN_SPEED_UP * math.ceil(n_new / n_cores) / n_new


def _measure(blocks: Iterable[Any]) -> tuple[int, int]:
    sizes = list(map(sizeof, blocks))
    return len(sizes), sum(sizes)


def _some_blocks(produce: Callable[..., Iterable[Any]], args: tuple, start: int, stop: int) -> Iterator[Any]:
    return islice(produce(*args), start, stop)
