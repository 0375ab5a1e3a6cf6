"""Resuming a solver whose course follows from the results of its passes.

The journal keeps those results. A resumed solver starts from the beginning, and gets them without reading a row.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

from dask.sizeof import sizeof

from dmlx.engine.checkpoint import journal

T = TypeVar("T")
_MOST_BYTES = 2**28  # later results are not kept, and a resumed fit computes them again


class Replay:
    """Call it with each pass, in the same order in every run. A result must not be None."""

    def __init__(self, name: str) -> None:
        self._journal = journal(name)
        self._earlier = chain.from_iterable(self._journal.entries)
        self._unwritten: list[Any] = []
        self._n_bytes = 0

    def __call__(self, compute: Callable[..., T], *args: Any) -> T:
        earlier = next(self._earlier, None)
        result = compute(*args) if earlier is None else earlier
        if self._journal.is_on:
            self._n_bytes += sizeof(result)
            if earlier is None and self._n_bytes <= _MOST_BYTES:
                self._unwritten.append(result)
        if self._unwritten and self._journal.is_due:
            self._journal.append(self._unwritten)
            self._unwritten = []
        return result
