"""Rows in a few large shards, each with a state that stays on its worker from one pass to the next.

The state only saves work. The driver keeps a log of all updates, so a shard that was lost, and has been read from the
source again, applies the log to a new state and goes on. Otherwise a pass sends only the latest updates.

Shard bounds follow the cluster, so a reduction over shards must be exact: it should add integers, or list its floats
by block.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

from dask.utils import format_bytes

from dmlx.engine import context
from dmlx.engine.backends import compute, cores, current_backend, persist, worker_memory
from dmlx.engine.blocks import Blocks, Partition
from dmlx.engine.caching import plan_use, tie_to_results
from dmlx.engine.capacity import requested_plan
from dmlx.engine.graph import Task, stage
from dmlx.engine.reduction import Combine, Reduction
from dmlx.engine.shard_state import MissedUpdates, Shard, Update
from dmlx.engine.storage import Budget
from dmlx.engine.thresholds import tuning
from dmlx.errors import DmlxError

_BlockSource = tuple[Callable[..., Iterable[Any]], tuple]  # a function that yields blocks, and its arguments


class ShardSpec(NamedTuple):
    """How to build shards, and what they cost.

    Attributes
    ----------
    join : callable
        ``join(blocks)`` gives a shard's rows from an iterable of at least one block.
    init : callable
        ``init(rows)`` gives the state before any update.
    n_rows : int
        The rows of all the shards together.
    n_bytes : int
        The size of all their rows and states.
    seconds_per_pass : float
        Roughly how long a pass over all the rows takes on one core.
    """

    join: Callable[[Iterable[Any]], Any]
    init: Callable[[Any], Any]
    n_rows: int
    n_bytes: int
    seconds_per_pass: float


class Shards:
    """The driver's handle on the shards. Build it with `cache_shards`."""

    def __init__(self, shards: Sequence[Task] | Sequence[Shard]) -> None:
        self.shards = shards
        self._blocks = Blocks([Partition(number, iter, ([shard],)) for number, shard in enumerate(shards)])
        self._log: list[Update] = []
        self._n_sent = 0

    def update(self, function: Callable[..., Any], *args: Any) -> None:
        """Replace each state by ``function(rows, state, *args)``, at the start of the next pass.

        A shard knows an update only by its position in the log. So a resumed fit must give updates of the same effect,
        in the same order.
        """
        self._log.append((function, args))

    def aggregate(self, reduction: Reduction, *args: Any) -> Any:
        """Make one pass now. ``reduction.chunk(rows, state, *args)`` gives the pair of a partial result and a state.

        That state may remember work for later passes. No pass may rely on it, since a rebuilt shard lacks it.
        Updates and passes may change the state's arrays in place, but a pass may be run twice, and its partial result
        must not share memory with the state.
        """
        total = self._total(reduction, self._n_sent, args)
        if total is MissedUpdates:
            total = self._total(reduction, 0, args)
        self._n_sent = len(self._log)
        return total if reduction.finalize is None else reduction.finalize(total, *args)

    def _total(self, reduction: Reduction, first: int, args: tuple) -> Any:
        call_args: tuple[Any, ...] = (reduction.chunk, first, self._log[first:], *args)
        if isinstance(only := self.shards[0], Shard):  # the whole loop runs in the shard's task
            return only.call(*call_args)
        combine = partial(_combine_unless_missed, reduction.combine)
        return self._blocks.aggregate(
            Reduction(reduction.name, Shard.call, combine, None, reduction.fan_in), *call_args
        )


def _combine_unless_missed(combine: Combine, earlier: Any, later: Any) -> Any:
    return MissedUpdates if earlier is MissedUpdates or later is MissedUpdates else combine(earlier, later)


def cache_shards(sources: Sequence[Blocks], name: str, spec: ShardSpec) -> Shards:
    """Join the blocks of `sources` into shards, and keep those on the workers.

    Shards that fit in memory are few, since each adds to the cost of a pass. Otherwise they are small, and each pass
    brings them from disk in turn, which costs far less than reading the source and applying every update again.
    """
    use = plan_use(spec.n_bytes)
    budget = Budget.current()
    dealt = _deal(sources, name, _count_shards(spec, not use.fits), not use.fits)
    make = stage(name)
    shards = persist([make(_build, blocks, spec, spec.n_bytes // len(dealt), budget) for blocks in dealt])
    tie_to_results(use, shards)
    if len(shards) > 1:
        # Wait for the shards, and drop the empty ones. Dask places a task by counting each worker's tasks, so
        # submitting other tasks now could put two shards on one worker.
        wait = stage(f"{name}-ready")
        has_rows = compute([wait(bool, shard) for shard in shards])
        shards = [shard for shard, is_used in zip(shards, has_rows, strict=True) if is_used]
    plan = "one worker holds all the binned rows" if len(shards) == 1 else f"spread, over {len(shards):,} shards"
    context.report_note(f"Plan: {plan}.")
    return Shards(shards)


def _count_shards(spec: ShardSpec, spills: bool) -> int:
    plan = requested_plan()
    memory = worker_memory()
    if plan == "replicated":
        if spec.n_bytes > memory or spec.n_rows > tuning.max_shard_rows:
            raise DmlxError(
                f"dmlx.plan is 'replicated', but {spec.n_rows:,} rows, which take {format_bytes(spec.n_bytes)}, are "
                f"too many for one worker of {format_bytes(memory)}. Set it to 'auto'."
            )
        return 1
    share = tuning.spilled_shard_memory_share if spills else tuning.shard_memory_share
    fewest = math.ceil(max(spec.n_bytes / (share * memory), spec.n_rows / tuning.max_shard_rows))
    n_cores = cores()
    if fewest > n_cores:
        return n_cores * math.ceil(fewest / n_cores)
    if plan == "spread":
        return max(2, n_cores)
    overhead = current_backend().pass_overhead
    return min(range(fewest, n_cores + 1), key=lambda n: spec.seconds_per_pass / n + (overhead(n) if n > 1 else 0))


def _deal(sources: Sequence[Blocks], name: str, n_shards: int, spills: bool) -> list[list[_BlockSource]]:
    """Return what each shard reads. A shard may get no blocks."""
    n_partitions = max(len(blocks.partitions) for blocks in sources)
    if n_shards == 1 or (spills and n_shards > n_partitions):
        tasks = [task for blocks in sources for task in blocks.per_partition(f"{name}-read")]
        if n_shards == 1:
            return [[(iter, (task,)) for task in tasks]]
        stride = math.ceil(n_shards / n_partitions)
        return [[(_every_nth, (task, first, stride))] for task in tasks for first in range(stride)]
    # Each shard reads its own partitions, so that no rows travel between workers.
    n_shards = min(n_shards, n_partitions)
    dealt: list[list[_BlockSource]] = [[] for _ in range(n_shards)]
    for blocks in sources:
        bounds = pairwise(len(blocks.partitions) * number // n_shards for number in range(n_shards + 1))
        for shard_sources, (start, stop) in zip(dealt, bounds, strict=True):
            shard_sources += [(partition.produce, partition.args) for partition in blocks.partitions[start:stop]]
    return dealt


def _every_nth(blocks: list[Any], first: int, stride: int) -> list[Any]:
    return blocks[first::stride]


def _build(sources: list[_BlockSource], spec: ShardSpec, n_bytes: int, budget: Budget) -> Shard | None:
    blocks = chain.from_iterable(produce(*args) for produce, args in sources)
    if (first := next(blocks, None)) is None:
        return None
    return Shard(spec.join(chain([first], blocks)), spec.init, n_bytes, budget)
