"""A lazy sequence of blocks.

A block is a fixed range of rows, whose bounds depend on the data alone. A partition is the consecutive blocks that one
task handles, and its bounds follow the cluster's size. Results are defined on blocks, so the cluster never changes one.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from dmlx.engine.backends import compute_one, cores, pass_directly, persist, release
from dmlx.engine.graph import Task, broadcast_if_large, stage
from dmlx.engine.passes import Pass, PassConnections
from dmlx.engine.reduction import FAN_IN, Combine, Reduction, combine_partition, finish, join_subtrees
from dmlx.engine.shuffle import Addressed, by_bucket, by_bucket_in_parts, route_rows
from dmlx.engine.storage import Budget, StoredList


class Partition(NamedTuple):
    """Consecutive blocks, numbered from `first`. ``produce(*args)`` yields them inside a task."""

    first: int
    produce: Callable[..., Iterable[Any]]
    args: tuple[Any, ...]


def split_into_partitions(n_blocks: int, max_blocks: int, n_partitions: int | None = None) -> list[range]:
    """Return even ranges of at most `max_blocks` block numbers. Given blocks enough, each core gets equally many.

    With `n_partitions`, there are that many ranges instead, or one for each block.
    """
    n_cores = cores()
    n_partitions = min(n_blocks, n_partitions or n_cores * math.ceil(n_blocks / (max_blocks * n_cores)))
    bounds = (n_blocks * number // n_partitions for number in range(n_partitions + 1))
    return [range(start, stop) for start, stop in pairwise(bounds)]


@dataclass(frozen=True)
class Blocks:
    """At least one block. `map` and `zip` add no tasks: they run inside whichever task consumes the blocks."""

    partitions: list[Partition]
    _connections: PassConnections = field(default_factory=PassConnections, init=False, repr=False, compare=False)

    @property
    def is_persisted(self) -> bool:
        """Whether these are the very blocks that `cache` or `persist` returned."""
        inputs = [args[0] if len(args) == 1 else None for _, _, args in self.partitions]
        return all(isinstance(task, Task) and not task.is_constant and task.held for task in inputs)

    @staticmethod
    def of(blocks: Iterable[Any]) -> "Blocks":
        """Return blocks that are in this process's memory, as one partition."""
        return Blocks([Partition(0, iter, (list(blocks),))])

    def map(self, function: Callable[..., Any], *args: Any) -> "Blocks":
        """Return ``function(block, *args)`` for each block. Tasks among `args` arrive as their results."""
        return Blocks([Partition(first, _mapped, (function, args, *source)) for first, *source in self.partitions])

    def flat_map(self, function: Callable[..., Iterable[Any]], *args: Any) -> "Blocks":
        """Return all that ``function(block, *args)`` yields. These blocks have no numbers, so only a shuffle suits."""
        mapped = self.map(function, *args).partitions
        return Blocks([Partition(first, _flattened, tuple(source)) for first, *source in mapped])

    def zip(self, other: "Blocks") -> "Blocks":
        """Return pairs of blocks. Both sides must derive from the same `Blocks`."""
        if [partition.first for partition in self.partitions] != [partition.first for partition in other.partitions]:
            raise ValueError("Only blocks that are cut into the same partitions can be zipped.")
        pairs = zip(self.partitions, other.partitions, strict=True)
        return Blocks([Partition(left.first, _zipped, (*left[1:], *right[1:])) for left, right in pairs])

    def numbered(self) -> "Blocks":
        """Return each block as the pair of its number and itself."""
        return Blocks([Partition(partition.first, _numbered, tuple(partition)) for partition in self.partitions])

    def by_partition(self, consume: Callable[..., Any], *args: Any) -> "Blocks":
        """Return ``consume(its blocks, *args)`` as one block for each partition.

        The partitions follow the cluster, so the final result must not depend on their bounds.
        """
        return Blocks(
            [
                Partition(number, _as_one_block, (consume, args, partition.produce, partition.args))
                for number, partition in enumerate(self.partitions)
            ]
        )

    def per_partition(self, name: str, consume: Callable[..., Any] = list, *args: Any) -> list[Task]:
        """Return what `by_partition` does, as a task for each partition."""
        make = stage(name)
        return [make(_consumed, consume, args, partition.produce, partition.args) for partition in self.partitions]

    def persist(self, name: str) -> "Blocks":
        """Keep the blocks on the workers for as long as the result, or anything made from it, lives.

        Those beyond the memory budget go to local disk. Unlike `cache`, this does not affect the plans of other fits.
        """
        return self.with_results(persist(self.per_partition(name, StoredList, Budget.current()), in_order=True))

    def with_results(self, tasks: Sequence[Task]) -> "Blocks":
        """Return the same blocks, with the first partitions taken from `tasks`, each of which gives a list."""
        pairs = zip(self.partitions, tasks, strict=False)
        replaced = [Partition(partition.first, iter, (task,)) for partition, task in pairs]
        return Blocks([*replaced, *self.partitions[len(tasks) :]])

    @property
    def results(self) -> list[Task]:
        """The task that holds each partition of blocks that `cache` or `persist` returned.

        A result can be iterated. Unless it comes from `cache` with ``overflow="recompute"``, it can be indexed too.
        """
        return [partition.args[0] for partition in self.partitions]

    def release(self) -> None:
        """Free the memory of blocks that `cache` or `persist` returned, although what was made from them lives on."""
        kept = [partition.args[0] for partition in self.partitions if partition.produce is iter]
        release([task for task in kept if isinstance(task, Task)])

    def replace_partitions(self, partitions: Sequence[Partition]) -> None:
        """Hold the same cached blocks in other `partitions` from now on, and free the present ones."""
        self.release()
        self.partitions[:] = partitions
        self._connections.idle.clear()

    def shuffle_rows(self, name: str, partitions: Sequence[range], in_parts: bool = False) -> "Blocks":
        """Regroup `Addressed` rows: new block b holds the columns of bucket b's rows, in their present order.

        `partitions` are the new ones, as from `split_into_partitions`. The rows wait on the workers, on local disk
        if need be. Cache the result to use it twice. With `in_parts`, a block is an iterator over consecutive parts of
        those columns, so that a bucket may be larger than memory.
        """
        sources = [(partition.produce, partition.args) for partition in self.partitions]
        received = zip(partitions, route_rows(name, sources, partitions, Budget.current()), strict=True)
        regroup = by_bucket_in_parts if in_parts else by_bucket
        return Blocks([Partition(buckets.start, regroup, (*rows, buckets)) for buckets, rows in received])

    def shuffle(self, name: str, n_buckets: int, max_blocks: int = 16) -> "Blocks":
        """Regroup lists of `n_buckets` parts: new block b is the list of every block's part b, in order.

        Parts are never copied, so they should not be views. Where the buckets grow with the blocks, use `shuffle_rows`.
        """
        partitions = split_into_partitions(n_buckets, max_blocks)
        return self.map(_parts_as_rows).shuffle_rows(name, partitions).map(_rows_as_parts)

    def reduce(
        self, name: str, combine: Combine, finalize: Callable[..., Any] | None = None, *args: Any, fan_in: int = FAN_IN
    ) -> Task:
        """Return a task for ``finalize(all the blocks combined, *args)``. `Reduction` describes the arguments."""
        make = stage(name)
        tasks = [make(combine_partition, combine, *partition) for partition in self.partitions]
        make = stage(f"{name}-merge")
        while len(tasks) > fan_in:
            starts = range(0, len(tasks), fan_in)
            tasks = [make(join_subtrees, combine, tasks[start : start + fan_in]) for start in starts]
        return make(finish, combine, tasks, finalize, args)

    def aggregate(self, reduction: Reduction, *args: Any) -> Any:
        """Make one pass over the blocks now, and return the reduction's result. This is the step of an iterative fit.

        Cached partitions are called directly, which spares the pass a round trip through the scheduler. Otherwise, or
        if such a call fails, the pass is a task graph, which recomputes whatever was lost.
        `args` go to `Reduction.chunk` and `Reduction.finalize`. They must be values, not tasks.
        """
        name, chunk, combine, finalize, fan_in, is_exact = reduction
        subtrees = pass_directly(Pass(chunk, args, combine, is_exact), self.partitions, self._connections)
        if subtrees is not None:
            return finish(combine, [subtrees], finalize, args)
        shared = [broadcast_if_large(f"{name}-argument", argument) for argument in args]
        final_args = shared if finalize else []
        return compute_one(self.map(chunk, *shared).reduce(name, combine, finalize, *final_args, fan_in=fan_in))


def _mapped(function: Callable[..., Any], args: tuple, produce: Callable, produce_args: tuple) -> Iterator[Any]:
    return (function(block, *args) for block in produce(*produce_args))


def _flattened(produce: Callable, args: tuple) -> Iterator[Any]:
    return chain.from_iterable(produce(*args))


def _zipped(left: Callable, left_args: tuple, right: Callable, right_args: tuple) -> Iterator[Any]:
    return zip(left(*left_args), right(*right_args), strict=True)


def _consumed(consume: Callable[..., Any], args: tuple, produce: Callable, produce_args: tuple) -> Any:
    return consume(produce(*produce_args), *args)


def _numbered(first: int, produce: Callable, args: tuple) -> Iterator[tuple[int, Any]]:
    return enumerate(produce(*args), first)


def _as_one_block(*call: Any) -> Iterator[Any]:
    yield _consumed(*call)


def _parts_as_rows(parts: list[Any]) -> Addressed:
    return Addressed(np.arange(len(parts)), (np.fromiter(parts, object, len(parts)),))


def _rows_as_parts(columns: tuple[np.ndarray]) -> list[Any]:
    return columns[0].tolist()
