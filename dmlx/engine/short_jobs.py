"""Short jobs, which stay in the driver.

A task graph costs 10 to 20 ms on a cluster, and a fit computes several. A job that one core finishes in about that time
therefore runs on the driver's own threads, and a chain of its tasks in the calling thread. This never changes a result,
so an estimate only has to be right within a factor of a few.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from dmlx.engine import context
from dmlx.engine.backends import current_backend, in_this_process, is_inline, shares_memory
from dmlx.engine.capacity import requested_plan
from dmlx.engine.thresholds import tuning


def is_kept_in_driver() -> bool:
    """Return whether the caller is within a job that `in_driver_if_short` has kept from any cluster."""
    return context.is_short.get() and tuning.short_jobs_leave_cluster


@contextmanager
def in_driver_if_short(estimate_seconds: Callable[[], float]) -> Iterator[None]:
    """Compute the block in this process, even if there is a cluster, if it is shorter than its graphs' overhead.

    `estimate_seconds` gives the whole block's time on one core, or infinity if that is unknown or the workers hold its
    inputs. One of several concurrent jobs, such as the folds of a long search, is never short: together they are long.
    """
    is_decided = context.is_short.get() or context.is_concurrent.get() or context.is_part_of_task()
    if is_decided or requested_plan() == "spread" or estimate_seconds() > tuning.max_short_job_seconds:
        yield
        return
    with (
        context.is_short.set_to(True),
        in_this_process() if tuning.short_jobs_leave_cluster else nullcontext(),
        context.settled_backend.set_to(current_backend() if shares_memory() and not is_inline() else None),
    ):
        yield
