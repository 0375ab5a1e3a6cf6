"""One pass over the partitions that a process holds. Each of its threads takes a share, and merges as it goes."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from functools import reduce
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from dmlx.engine import context
from dmlx.engine.graph import unwrap, with_results
from dmlx.engine.process import single_threaded_blas
from dmlx.engine.reduction import Combine, Subtree, combine_partition, join_subtrees

T = TypeVar("T")


class Pass(NamedTuple):
    """What to compute of each block, and how to combine that. `Reduction` describes the fields."""

    chunk: Callable[..., Any]
    args: tuple[Any, ...]
    combine: Combine
    is_exact: bool

    def merge(self, partials: Iterable[list[Subtree]]) -> list[Subtree]:
        """Combine the results of some partitions, in any order, as far as that cannot change the pass's result."""
        subtrees = chain.from_iterable(partials)
        if self.is_exact:
            return [Subtree(0, 1, reduce(self.combine, (subtree.partial for subtree in subtrees)))]
        return join_subtrees(self.combine, [sorted(subtrees, key=attrgetter("first"))])


class HeldPartition(NamedTuple):
    """A `Partition` whose tasks have been computed. Its arguments have placeholders for those `inputs`."""

    first: int
    produce: Callable[..., Iterable[Any]]
    template: tuple[Any, ...]
    inputs: Sequence[Any]  # the results, or on the way to a worker their keys

    def read_ahead(self) -> None:
        """Have the system start to read the inputs that are on disk."""
        for value in map(unwrap, self.inputs):
            if hasattr(value, "read_ahead"):
                value.read_ahead()


class PassConnections:
    """What a backend keeps from one direct pass over some partitions to the next. A copy starts empty."""

    def __init__(self) -> None:
        self.idle: list[Any] = []  # each serves one pass at a time
        self.retry_time = 0.0  # after a failure, passes are graphs until then

    def __reduce__(self) -> tuple[Any, ...]:
        return PassConnections, ()


def split_evenly(items: Sequence[T], max_parts: int) -> list[Sequence[T]]:
    """Return at most `max_parts` consecutive parts of `items`, none of them empty."""
    n_parts = min(max_parts, len(items))
    bounds = (len(items) * number // max(1, n_parts) for number in range(n_parts + 1))
    return [items[start:stop] for start, stop in pairwise(bounds)]


def run_share(step: Pass, share: Sequence[HeldPartition], is_stopped: Callable[[], bool]) -> list[Subtree]:
    """Make the pass over some partitions in the calling thread. Between two of them it can be stopped."""

    def partials(partition: HeldPartition) -> Iterable[Any]:
        blocks = partition.produce(*with_results(partition.template, partition.inputs))
        return (step.chunk(block, *step.args) for block in blocks)

    subtrees: list[Subtree] = []
    with single_threaded_blas(), context.backend.set_to("inline"):
        for partition, following in zip(share, [*share[1:], share[0]], strict=True):
            if subtrees and is_stopped():
                raise CancelledError
            if following is not partition:
                following.read_ahead()
            subtrees = step.merge([subtrees, combine_partition(step.combine, partition.first, partials, (partition,))])
    return subtrees
