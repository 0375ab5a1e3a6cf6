"""Results that a table remembers."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class Memo:
    """Computes each result once, even when fits that run side by side ask at the same time. A copy starts empty."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}
        self._shared: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._locks: defaultdict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def keep(self, key: Hashable, make: Callable[[], T]) -> T:
        """For small results: they live as long as the memo."""
        return self._get(self._kept, key, make)

    def share(self, key: Hashable, make: Callable[[], T]) -> T:
        """For results that hold workers' memory: they live only as long as someone uses them."""
        return self._get(self._shared, key, make)

    def _get(self, store: MutableMapping[Hashable, Any], key: Hashable, make: Callable[[], T]) -> T:
        with self._locks[os.getpid(), key]:  # a forked child must not wait for a thread of its parent
            result = store.get(key)
            if result is None:
                result = store[key] = make()
            return result

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()


class HoldingMemo(Memo):
    """Keeps the last shared result, such as a binned table, alive between one model's fit and the next's."""

    def share(self, key: Hashable, make: Callable[[], T]) -> T:
        self._latest = result = super().share(key, make)
        return result
