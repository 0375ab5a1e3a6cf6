"""Keeping the engine usable in a forked child, which inherits its parent's locks and pools but none of its threads."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import dask.config
import dask.threaded
from dask.tokenize import tokenize_lock

Lock = TypeVar("Lock", bound=Any)


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in every child that this process forks. Windows has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def fork_safe(lock: Lock) -> Lock:
    """Return `lock`, which will start out free in a forked child, whichever thread holds it in the parent."""
    after_fork(lambda: lock._at_fork_reinit())  # as the standard library does for its own locks
    return lock


# Computing takes these locks of Dask's, which does not reset them itself.
fork_safe(dask.config.config_lock)
fork_safe(dask.threaded.pools_lock)
fork_safe(tokenize_lock)
