"""Rows in a few large shards, each with a state that stays on its worker from one pass to the next.

The state only saves work. The driver keeps a log of all updates, so a shard that was lost, and has been read from the
source again, applies the log to a new state and goes on. Otherwise a pass sends only the latest updates.

Shard bounds follow the cluster, so a reduction over shards must be exact: it should add integers, or list its floats
by block.
"""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import partial
from itertools import chain, compress, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from dask.utils import format_bytes

from dmlx.engine import context
from dmlx.engine.backends import compute, cores, current_backend, persist, release, worker_memory
from dmlx.engine.blocks import Blocks, Partition
from dmlx.engine.caching import PlannedUse, plan_use
from dmlx.engine.capacity import requested_plan
from dmlx.engine.graph import Task, stage
from dmlx.engine.reduction import Combine, Reduction, Subtree, add, combine_partition, finish, join_subtrees
from dmlx.engine.shard_state import MissedUpdates, Shard, Update
from dmlx.engine.storage import Budget, StoredList
from dmlx.engine.thresholds import tuning
from dmlx.errors import DmlxError

_BlockSource = tuple[Callable[..., Iterable[Any]], tuple]  # a function that yields blocks, and its arguments
_MIN_WORK_PER_OVERHEAD = 2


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
    may_stay_in_driver : bool, default False
        Whether a single small shard is kept in the driver. That suits a loop which is quick beside a task graph.
    sharding_seconds : float, default 0
        Roughly what having several shards adds to a pass, such as the time to send and merge large partial results.
    """

    join: Callable[[Iterable[Any]], Any]
    init: Callable[[Any], Any]
    n_rows: int
    n_bytes: int
    seconds_per_pass: float
    sharding_seconds: float = 0.0
    may_stay_in_driver: bool = False


class Shards:
    """The driver's handle on the shards. Build it with `cache_shards`."""

    def __init__(self, shards: Sequence[Task] | Sequence[Shard], source: "_ShardSource | None" = None) -> None:
        self._source = source
        self._log: list[Update] = []
        self._hold(shards)

    @staticmethod
    def of(rows: Any, init: Callable[[Any], Any]) -> "Shards":
        """Return a few rows that are in this process's memory, as one shard."""
        return Shards([Shard(rows, init, 0, Budget(sys.maxsize))])

    def _hold(self, shards: Sequence[Task] | Sequence[Shard]) -> None:
        self.shards = shards
        self._blocks = Blocks([Partition(number, iter, ([shard],)) for number, shard in enumerate(shards)])
        self._n_sent = 0

    @property
    def partitions(self) -> list[Partition]:
        """A partition for each shard."""
        return self._blocks.partitions

    @property
    def is_in_this_process(self) -> bool:
        """Whether there is one shard, and a pass over it is a plain call that may work in its arguments."""
        return isinstance(self.shards[0], Shard)

    def useful_cores(self) -> int:
        """Return on how many cores a pass would still be mostly computing."""
        assert self._source is not None
        seconds = self._source.spec.seconds_per_pass
        overhead = current_backend().pass_overhead
        n_cores = 1
        while seconds / (2 * n_cores) > _MIN_WORK_PER_OVERHEAD * overhead(2 * n_cores):
            n_cores *= 2
        return n_cores

    def best_count(self) -> int:
        """Return how many shards suit the present cluster."""
        assert self._source is not None
        return self._source.best_count()

    def rebuild(self, n_shards: int) -> None:
        """Read the rows again as `n_shards` shards, whose states follow from the log."""
        assert self._source is not None
        release([shard for shard in self.shards if isinstance(shard, Task)])
        self._hold(self._source.build(n_shards))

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

    def sum_by_block(self, name: str, chunk: Callable[..., tuple[int, Iterable[Any]]], *args: Any) -> Any:
        """Make one pass now, and `add` the blocks' partial results in the fixed order of `Blocks.aggregate`.

        ``chunk(rows, state, *args)`` gives the number of a shard's first block, and a partial result for each of its
        blocks. It may change the state in place. Each shard adds up its own blocks as far as that order allows.
        """
        return finish(add, [self.aggregate(Reduction(name, _sum_own_blocks, _join_sums), chunk, *args)], None, ())

    def _total(self, reduction: Reduction, first: int, args: tuple) -> Any:
        call_args: tuple[Any, ...] = (reduction.chunk, first, self._log[first:], *args)
        if isinstance(only := self.shards[0], Shard):  # the whole loop runs in the shard's task
            return only.call(*call_args)
        combine = partial(_combine_unless_missed, reduction.combine)
        calling = reduction._replace(chunk=Shard.call, combine=combine, finalize=None, is_exact=True)
        return self._blocks.aggregate(calling, *call_args)


def _sum_own_blocks(rows: Any, state: Any, chunk: Callable[..., Any], *args: Any) -> tuple[list[Subtree], Any]:
    first, partials = chunk(rows, state, *args)
    return combine_partition(add, first, iter, (partials,)), state


def _join_sums(first: list[Subtree], second: list[Subtree]) -> list[Subtree]:
    return join_subtrees(add, [sorted([*first, *second], key=attrgetter("first"))])


def _combine_unless_missed(combine: Combine, earlier: Any, later: Any) -> Any:
    return MissedUpdates if earlier is MissedUpdates or later is MissedUpdates else combine(earlier, later)


def cache_shards(sources: Sequence[Blocks], name: str, spec: ShardSpec) -> Shards:
    """Join the blocks of `sources` into shards, and keep those on the workers.

    Shards that fit in memory are few, since each adds to the cost of a pass. Otherwise they are small, and each pass
    brings them from disk in turn, which costs far less than reading the source and applying every update again.
    """
    source = _ShardSource(sources, name, spec, plan_use(spec.n_bytes))
    n_shards = source.best_count()
    if spec.may_stay_in_driver and n_shards == 1 and source.use.fits and spec.n_bytes <= tuning.max_driver_shard_bytes:
        collect = Reduction(name, _in_a_list)
        return Shards.of(spec.join(chain.from_iterable(blocks.aggregate(collect) for blocks in sources)), spec.init)
    return Shards(source.build(n_shards), source)


def _in_a_list(block: Any) -> list[Any]:
    return [block]


class _ShardSource(NamedTuple):
    tables: Sequence[Blocks]
    name: str
    spec: ShardSpec
    use: PlannedUse

    def best_count(self) -> int:
        return _count_shards(self.spec, spills=not self.use.fits)

    def build(self, n_shards: int) -> list[Task]:
        """Return persisted tasks for at most `n_shards` shards."""
        by_table = [_deal(blocks, self.name, n_shards) for blocks in self.tables]
        make = stage(self.name)
        arguments = (self.spec, self.spec.n_bytes // n_shards, Budget.current())
        shards = [make(_build, list(chain(*sources)), *arguments) for sources in zip(*by_table, strict=True)]
        persist(shards, in_order=True)
        if all(n_shards > len(blocks.partitions) for blocks in self.tables):  # some may have got no block
            wait = stage(f"{self.name}-ready")
            shards = list(compress(shards, compute([wait(bool, shard) for shard in shards])))
        plan = "one worker holds all the encoded rows" if len(shards) == 1 else f"spread, over {len(shards):,} shards"
        context.report_note(f"Plan: {plan}.")
        return shards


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
    max_rows = min(tuning.max_shard_rows, tuning.movable_shard_rows)
    fewest = math.ceil(max(spec.n_bytes / (share * memory), spec.n_rows / max_rows))
    n_cores = cores()
    if fewest > n_cores:
        return n_cores * math.ceil(fewest / n_cores)
    if plan == "spread":
        return max(2, n_cores)
    overhead = current_backend().pass_overhead

    def seconds(n_shards: int) -> float:
        return spec.seconds_per_pass / n_shards + (overhead(n_shards) + spec.sharding_seconds if n_shards > 1 else 0)

    return min(range(fewest, n_cores + 1), key=seconds)


def _deal(blocks: Blocks, name: str, n_shards: int) -> list[list[_BlockSource]]:
    """Return what each shard reads: a range of the partitions, which may start or end inside one.

    A shard reads its whole partitions itself, so that no rows travel, unless that would leave cores idle.
    """
    reads = blocks.per_partition(f"{name}-read", StoredList, Budget.current())
    n_cores = cores()
    reads_itself = n_shards >= n_cores
    bounds = [Fraction(len(reads) * number, n_shards) for number in range(n_shards + 1)]
    if n_shards <= len(reads) and len(reads) % n_cores == n_shards % n_cores == 0:
        # Each core still gets equally many rows, and no partition has to be kept for two shards.
        bounds = [Fraction(math.floor(bound)) for bound in bounds]
    dealt = []
    for start, stop in pairwise(bounds):
        sources: list[_BlockSource] = []
        for number in range(math.floor(start), math.ceil(stop)):
            part = (max(start - number, Fraction(0)), min(stop - number, Fraction(1)))
            _, produce, args = blocks.partitions[number]
            sources.append((produce, args) if reads_itself and part == (0, 1) else (_part_of, (reads[number], *part)))
        dealt.append(sources)
    return dealt


def _part_of(blocks: Sequence[Any], start: Fraction, stop: Fraction) -> Iterable[Any]:
    return map(blocks.__getitem__, range(math.floor(start * len(blocks)), math.floor(stop * len(blocks))))


def _build(sources: list[_BlockSource], spec: ShardSpec, n_bytes: int, budget: Budget) -> Shard | None:
    blocks = chain.from_iterable(produce(*args) for produce, args in sources)
    if (first := next(blocks, None)) is None:
        return None
    return Shard(spec.join(chain([first], blocks)), spec.init, n_bytes, budget)
