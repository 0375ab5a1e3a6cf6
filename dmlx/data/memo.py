"""The results that a table remembers, such as its profile, so that several fits compute them only once."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class Memo:
    """Computes each result once, even if concurrent fits ask for it at the same time. A copy starts empty.

    With `keeps_last_shared`, the latest result of `share`, such as a binned table, stays alive between fits.
    """

    def __init__(self, *, keeps_last_shared: bool = False) -> None:
        self._keeps_last_shared = keeps_last_shared
        self._kept: dict[Hashable, Any] = {}
        self._shared: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._locks: defaultdict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def keep(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the result for `key`, and remember it for as long as the memo lives. It should be small."""
        return self._get(self._kept, key, make)

    def share(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the result for `key`, and remember it only while it is in use. It may occupy the workers' memory."""
        result = self._get(self._shared, key, make)
        if self._keeps_last_shared:
            self._last_shared = result
        return result

    def _get(self, store: MutableMapping[Hashable, Any], key: Hashable, make: Callable[[], T]) -> T:
        with self._locks[os.getpid(), key]:  # a forked child must not wait for a thread of its parent
            result = store.get(key)
            if result is None:
                result = store[key] = make()
            return result

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()


class Deferred(Generic[T]):
    """The call ``function(*args)``, which the driver makes once, when its result is first needed."""

    def __init__(self, function: Callable[..., T], *args: Any) -> None:
        self.function = function
        self.args = args
        self._memo = Memo()

    def __call__(self) -> T:
        return self._memo.keep("result", lambda: self.function(*self.args))
