"""Memory that is used again from pass to pass. Fresh pages cost more than the histograms that are written to them."""

import math
from collections import deque
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike

from dmlx.models.trees.layout import empty_aligned

_MIN_POOLED_ITEMS = 2**14  # the allocator itself keeps smaller pieces

_pools: "WeakValueDictionary[str, BufferPool]" = WeakValueDictionary()


class BufferPool(deque[np.ndarray]):
    """The idle memory of this process. It is freed when the last fit that refers to the pool ends."""

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_pool, ()


def shared_pool() -> BufferPool:
    pool = _pools.get("shared")
    return _pools.setdefault("shared", BufferPool()) if pool is None else pool


class Buffer:
    """An uninitialised `array`, whose memory goes back to the pool with this object. Keep no view for longer."""

    _pool: BufferPool | None = None

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        n_items = math.prod(shape)
        if n_items < _MIN_POOLED_ITEMS:
            self.array = np.empty(shape, dtype)
            return
        n_bytes = n_items * np.dtype(dtype).itemsize
        self._pool = shared_pool()
        try:
            self._memory = self._pool.pop()
        except IndexError:
            self._memory = np.empty(0, np.uint8)
        if len(self._memory) < n_bytes:
            self._memory = empty_aligned(n_bytes + n_bytes // 2, 1)
        self.array = np.ndarray(shape, dtype, self._memory)

    def __del__(self) -> None:
        if self._pool is not None:
            self._pool.append(self._memory)
