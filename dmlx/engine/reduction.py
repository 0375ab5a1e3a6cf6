"""Reductions, and the fixed order in which their partial results are combined.

Partial results are combined in one binary tree over the block numbers. A task combines the complete subtrees among its
own blocks, and later tasks join those. So a floating-point sum is the same however the blocks are partitioned.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

Combine = Callable[[Any, Any], Any]

FAN_IN = 16


def add(earlier: Any, later: Any) -> Any:
    """Combine partial results that are sums: numbers, arrays, or tuples of them."""
    if isinstance(earlier, tuple):
        return getattr(type(earlier), "_make", tuple)(map(add, earlier, later))
    return earlier + later


class Reduction(NamedTuple):
    """How one pass turns blocks into a single result. The functions must be importable and change no argument.

    Attributes
    ----------
    name : str
        The name of the pass on the dashboard: words of letters, joined by hyphens.
    chunk : callable
        ``chunk(block, *args)`` gives a block's partial result. It must cope with a block of no rows.
    combine : callable, default `add`
        ``combine(earlier, later)`` gives the partial result of both.
    finalize : callable, optional
        ``finalize(total, *args)`` gives the result. Without it, the result is the total.
    fan_in : int, default 16
        The most partitions whose results one merging task holds at once. Lower it for large results.
    is_exact : bool, default False
        Whether partial results may be combined in any order, as integer sums may. Fewer of them then travel.
    """

    name: str
    chunk: Callable[..., Any]
    combine: Combine = add
    finalize: Callable[..., Any] | None = None
    fan_in: int = FAN_IN
    is_exact: bool = False


class Subtree(NamedTuple):
    """The combined result of `size` blocks. `size` is a power of two, and `first` is a multiple of it."""

    first: int
    size: int
    partial: Any


def combine_partition(combine: Combine, first: int, produce: Callable[..., Iterable], args: tuple) -> list[Subtree]:
    """Combine the partial results that ``produce(*args)`` yields for the blocks from number `first` on."""
    leaves = (Subtree(number, 1, partial) for number, partial in enumerate(produce(*args), first))
    return _combine_siblings(combine, leaves)


def join_subtrees(combine: Combine, partitions: list[list[Subtree]]) -> list[Subtree]:
    """Combine the subtrees of consecutive partitions, as far as they are complete."""
    return _combine_siblings(combine, chain.from_iterable(partitions))


def finish(combine: Combine, partitions: list[list[Subtree]], finalize: Callable[..., Any] | None, args: tuple) -> Any:
    """Return the result, given the subtrees of all the partitions."""
    *earlier, total = (subtree.partial for subtree in join_subtrees(combine, partitions))
    for partial in reversed(earlier):
        total = combine(partial, total)
    return total if finalize is None else finalize(total, *args)


def _combine_siblings(combine: Combine, subtrees: Iterable[Subtree]) -> list[Subtree]:
    stack: list[Subtree] = []
    for right in subtrees:
        while stack and _are_siblings(stack[-1], right):
            left = stack.pop()
            right = Subtree(left.first, 2 * left.size, combine(left.partial, right.partial))
        stack.append(right)
    return stack


def _are_siblings(left: Subtree, right: Subtree) -> bool:
    return left.size == right.size == right.first - left.first and left.first % (2 * left.size) == 0
