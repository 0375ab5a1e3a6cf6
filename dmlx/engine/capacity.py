"""What the workers have room for. An algorithm states its sizes, and these functions compare them with the cluster."""

import math
from typing import Literal, NamedTuple

import dask
from dask.utils import parse_bytes

from dmlx import rules
from dmlx.engine.backends import cores, current_backend, worker_memory
from dmlx.engine.caching import memory_budget
from dmlx.engine.process import available_memory
from dmlx.engine.thresholds import tuning
from dmlx.errors import CapacityError

_CHUNKS_PER_THREAD = 5
_PEAK_FACTOR = 1.5  # the cache budget leaves memory for scratch space, so a peak that counts it may be larger


def requested_plan() -> Literal["auto", "replicated", "spread"]:
    """Return the Dask setting ``dmlx.plan``, which can force one worker to hold all the rows, or forbid it."""
    plan = dask.config.get("dmlx.plan", "auto")
    rules.one_of("auto", "replicated", "spread").check("The Dask setting dmlx.plan", plan)
    return plan


def fits_in_cache(n_bytes: float) -> bool:
    """Return whether the workers together can still hold `n_bytes` more in memory."""
    return n_bytes <= memory_budget()


def copies_per_worker(n_bytes: float) -> int:
    """Return how many times the memory of the smallest worker holds `n_bytes`, which may be 0."""
    return math.floor(worker_memory() / max(1, n_bytes))


def slices_to_fit_worker(n_bytes: int) -> int:
    """Return into how many slices to cut `n_bytes`, so that each is smaller than the smallest worker's memory."""
    return 1 + n_bytes // worker_memory()


def blocks_per_task(block_bytes: int) -> int:
    """Return how many blocks of this size one task may have in memory at once, which is at least 1."""
    return max(1, tuning.max_task_bytes // max(1, block_bytes))


def require_on_worker(n_bytes: float, subject: str, advice: str) -> None:
    """Refuse work that needs `n_bytes` in each worker, if the smallest has less. The message starts with `subject`."""
    if n_bytes > (memory := worker_memory()):
        sizes = f"{n_bytes / 1e9:.1f} GB in each worker, but the smallest has {memory / 1e9:.1f} GB"
        raise CapacityError(f"{subject}: {sizes}. {advice}")


def max_model_bytes() -> int:
    """Return the size of the largest model, unless the Dask setting ``dmlx.max-model-size`` gives another.

    A model is copied when it arrives or is sent out, so it may take half of the driver's free memory. Prediction takes
    it to each worker, so it may take half of a worker's.
    """
    setting = dask.config.get("dmlx.max-model-size", None)
    return min(available_memory(), worker_memory()) // 2 if setting is None else parse_bytes(setting)


def fits_in_model(n_bytes: float, default_limit: str) -> bool:
    """Return whether a model may keep `n_bytes` of training rows in the driver, instead of on the workers or in a file.

    The limit is the Dask setting ``dmlx.rows-kept-in-model``, or else `default_limit`, such as "16 MiB".
    """
    return n_bytes <= parse_bytes(dask.config.get("dmlx.rows-kept-in-model", default_limit))


class WorkerCapacity(NamedTuple):
    """The cluster's cores, and its smallest worker's threads, part of the cache budget and memory."""

    cores: int
    threads: int
    cache_bytes: int
    memory_bytes: int

    @classmethod
    def current(cls) -> "WorkerCapacity":
        """Return the capacity of the present workers."""
        n_cores = cores()
        limits = current_backend().memory_limits()
        share = min(limits) / sum(limits)
        return cls(n_cores, max(1, round(n_cores * share)), int(memory_budget() * share), min(limits))

    @property
    def chunk_bytes(self) -> int:
        """A safe size for one input or result of a task, if each thread runs a task that holds about three."""
        # The budget leaves room for tasks, even where it is small or used up.
        per_worker = max(self.cache_bytes // _CHUNKS_PER_THREAD, int(tuning.chunk_memory_share * self.memory_bytes))
        return max(tuning.min_chunk_bytes, per_worker // self.threads)

    def allows_peak(self, n_bytes: float) -> bool:
        """Return whether every worker can afford a peak of `n_bytes`, which counts scratch space as well as rows."""
        return n_bytes <= _PEAK_FACTOR * max(self.cache_bytes, tuning.min_chunk_bytes)

    def would_spill(self, n_bytes: float) -> bool:
        """Return whether `n_bytes`, spread evenly over the cores, are more than the smallest worker can cache."""
        return n_bytes > self.cache_bytes * self.cores / self.threads
