"""How much memory this process can still use."""

from functools import cache

import psutil


def available_memory() -> int:
    """Bytes free on the machine, or within the container's limit if that is less."""
    return min(psutil.virtual_memory().available, _limit() - psutil.Process().memory_info().rss)


@cache
def _limit() -> int:
    from distributed.system import memory_limit

    return memory_limit()
