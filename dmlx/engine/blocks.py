"""A lazy sequence of blocks, and reductions over it.

Blocks are fixed by the data. A task takes a partition of consecutive blocks, and the partitions follow the cluster's size. Partials
are merged in one binary tree over block numbers however the partitions are cut, so float sums are the same everywhere.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from dmlx.engine.execution import cores, persist, release
from dmlx.engine.graph import Task, stage
from dmlx.engine.shuffle import Addressed, Spill, by_bucket, exchange

_FAN_IN, _FEW_RUNS = 16, 4
Merge = Callable[[Any, Any], Any]


class Partition(NamedTuple):
    """Consecutive blocks, numbered from `first`. ``produce(*args)`` yields them inside a task."""

    first: int
    produce: Callable[..., Iterable[Any]]
    args: tuple[Any, ...]


class Iteration(NamedTuple):
    """One step of an iterative fit: ``advance(every partial(block, state) merged, state)`` is the next state."""

    partial: Callable[[Any, Any], Any]
    merge: Merge
    advance: Callable[[Any, Any], Any]


def split_into_partitions(n_blocks: int, max_blocks: int) -> list[range]:
    """Even partitions of block numbers: a multiple of the cores, if there are blocks enough."""
    n_cores = cores()
    n_partitions = min(n_blocks, n_cores * math.ceil(n_blocks / (max_blocks * n_cores)))
    return [
        range(*ends) for ends in pairwise(n_blocks * partition // n_partitions for partition in range(n_partitions + 1))
    ]


@dataclass(frozen=True)
class Blocks:
    """At least one block. `map` and `zip` add no tasks: they fuse into whichever task consumes the blocks."""

    partitions: list[Partition]

    def map(self, function: Callable[..., Any], *args: Any) -> "Blocks":
        """``function(block, *args)`` for each block. Tasks among `args` arrive as their results."""
        return Blocks(
            [
                Partition(partition.first, _mapped, (function, args, partition.produce, partition.args))
                for partition in self.partitions
            ]
        )

    def zip(self, other: "Blocks") -> "Blocks":
        """Pairs of blocks. Both sides must derive from the same `Blocks`."""
        if [partition.first for partition in self.partitions] != [partition.first for partition in other.partitions]:
            raise ValueError("Only blocks that are cut into the same partitions can be zipped.")
        pairs = zip(self.partitions, other.partitions, strict=True)
        return Blocks([Partition(a.first, _zipped, (a.produce, a.args, b.produce, b.args)) for a, b in pairs])

    def numbered(self) -> "Blocks":
        """(its number, the block) for each."""
        return Blocks([Partition(partition.first, _numbered, tuple(partition)) for partition in self.partitions])

    def by_partition(self, consume: Callable[..., Any], *args: Any) -> "Blocks":
        """One block a partition: ``consume(its blocks, *args)``. Results must not depend on where the partitions are cut."""
        return Blocks(
            [
                Partition(at, _as_one_block, (consume, args, *partition[1:]))
                for at, partition in enumerate(self.partitions)
            ]
        )

    def per_partition(self, name: str, consume: Callable[..., Any] = list, *args: Any) -> list[Task]:
        """One task a partition: ``consume(its blocks, *args)``. Results must not depend on where the partitions are cut."""
        make = stage(name)
        return [make(_consumed, consume, args, partition.produce, partition.args) for partition in self.partitions]

    def persist(self, name: str) -> "Blocks":
        """The same blocks, kept in the workers' memory for as long as the result, or anything made from it, lives."""
        tasks = persist(self.per_partition(name))
        return Blocks(
            [Partition(partition.first, iter, (task,)) for partition, task in zip(self.partitions, tasks, strict=True)]
        )

    def release(self) -> None:
        """Free the memory of blocks that `persist` returned, although what was made from them lives on."""
        release([partition.args[0] for partition in self.partitions])

    def shuffle_rows(self, name: str, partitions: Sequence[range], spill: Spill = None) -> "Blocks":
        """Each block must be `Addressed` rows. New block b is the columns of bucket b's rows, in their present order.

        `partitions` are the new partitions, as from `split_into_partitions`. The rows wait on the workers, which spill them if need be; a
        single process needs `spill`, from `reserve`. Persist the result to use it twice.
        """
        received = exchange(
            name, [(partition.produce, partition.args) for partition in self.partitions], partitions, spill
        )
        return Blocks(
            [Partition(own.start, by_bucket, (*sent, own)) for own, sent in zip(partitions, received, strict=True)]
        )

    def shuffle(self, name: str, n_buckets: int, max_blocks: int = 16) -> "Blocks":
        """Each block must be a list of `n_buckets` parts. New block b is the list of every block's part b, in order.

        Parts are never copied, so they should be no views. Where buckets grow with the blocks, use `shuffle_rows`.
        """
        return (
            self.map(_parts_as_rows)
            .shuffle_rows(name, split_into_partitions(n_buckets, max_blocks))
            .map(_rows_as_parts)
        )

    def reduce(
        self, name: str, merge: Merge, finish: Callable[..., Any] | None = None, *args: Any, fan_in: int = _FAN_IN
    ) -> Task:
        """``finish(all blocks merged, *args)``. ``merge(earlier, later)`` must return a new value.

        A task merges the few partials of each of `fan_in` partitions. Lower that for large partials: it changes no result.
        """
        make = stage(name)
        tasks = [
            make(_reduce_partition, merge, partition.first, partition.produce, partition.args)
            for partition in self.partitions
        ]
        make = stage(f"{name}-merge")
        while len(tasks) > fan_in:
            tasks = [make(_join, merge, tasks[start : start + fan_in]) for start in range(0, len(tasks), fan_in)]
        return make(_finish, merge, tasks, finish, args)

    def iterate(self, name: str, state: Task, iteration: Iteration, n_steps: int) -> Task:
        """The state after `n_steps`, as one graph.

        Among few partitions, each merges all the partials and advances for itself, so a step waits for the scheduler once.
        """
        if len(self.partitions) > _FEW_RUNS:
            for _ in range(n_steps):
                state = self.map(iteration.partial, state).reduce(name, iteration.merge, iteration.advance, state)
            return state
        make, turns = stage(name), list[Any]([(state, None)])
        for _ in range(n_steps):
            turns = [
                make(_take_turn, iteration, turns, partition.first, partition.produce, partition.args)
                for partition in self.partitions
            ]
        return stage(f"{name}-merge")(_advanced, iteration, turns)


def _mapped(function: Callable[..., Any], args: tuple, produce: Callable, produce_args: tuple) -> Iterator[Any]:
    return (function(block, *args) for block in produce(*produce_args))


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


class _Subtree(NamedTuple):
    """The merged partials of `size` blocks, a power of two, starting at a multiple of it."""

    first: int
    size: int
    partial: Any


def _merge_siblings(merge: Merge, subtrees: Iterable[_Subtree]) -> list[_Subtree]:
    stack: list[_Subtree] = []
    for right in subtrees:
        while stack and stack[-1].size == right.size and stack[-1].first % (2 * right.size) == 0:
            left = stack.pop()
            right = _Subtree(left.first, 2 * left.size, merge(left.partial, right.partial))
        stack.append(right)
    return stack


def _reduce_partition(merge: Merge, first: int, produce: Callable, args: tuple) -> list[_Subtree]:
    return _merge_siblings(merge, (_Subtree(at, 1, partial) for at, partial in enumerate(produce(*args), first)))


def _join(merge: Merge, partitions: list[list[_Subtree]]) -> list[_Subtree]:
    return _merge_siblings(merge, chain.from_iterable(partitions))


def _finish(merge: Merge, partitions: list[list[_Subtree]], finish: Callable[..., Any] | None, args: tuple) -> Any:
    *earlier, total = (subtree.partial for subtree in _join(merge, partitions))
    for partial in reversed(earlier):
        total = merge(partial, total)
    return total if finish is None else finish(total, *args)


def _advanced(iteration: Iteration, turns: list[tuple[Any, Any]]) -> Any:
    """A turn is a state, and one partition's subtrees of partials for it, or None before the first step."""
    (state, first), partitions = turns[0], [subtrees for _, subtrees in turns]
    return state if first is None else _finish(iteration.merge, partitions, iteration.advance, (state,))


def _take_turn(iteration: Iteration, turns: list[tuple[Any, Any]], first: int, produce: Callable, args: tuple) -> tuple:
    state = _advanced(iteration, turns)
    return state, _reduce_partition(iteration.merge, first, _mapped, (iteration.partial, (state,), produce, args))


def add(earlier: Any, later: Any) -> Any:
    """The merge of partials that are sums: numbers, arrays, or tuples of them."""
    if isinstance(earlier, tuple):
        return getattr(type(earlier), "_make", tuple)(map(add, earlier, later))
    return earlier + later
