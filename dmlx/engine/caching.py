"""The cache of blocks that a fit visits many times, and the memory budget. No choice made here changes a result."""

import mmap
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary, finalize, ref

import dask
from dask.utils import format_bytes, parse_bytes

from dmlx.engine import context
from dmlx.engine.backends import LocalBackend, compute, cores, current_backend, persist
from dmlx.engine.blocks import Blocks
from dmlx.engine.graph import Task, broadcast
from dmlx.engine.process import after_fork, fork_safe
from dmlx.engine.thresholds import tuning
from dmlx.errors import DmlxError

T = TypeVar("T")
Overflow = Literal["recompute", "spill"]

_RESERVE = 600e6  # bytes of a worker that Python, the libraries and a running task take
_SHARE, _LEAST_SHARE = 0.5, 0.05  # of the rest, and of the whole
_ALIGNMENT = 64

_lock = fork_safe(threading.RLock())
_claims: WeakKeyDictionary[object, float] = WeakKeyDictionary()  # bytes, so that concurrent fits share the budget


def memory_budget() -> int:
    """Bytes of rows that the workers can still hold, together. The Dask setting dmlx.memory-for-rows sets the total."""
    if (setting := dask.config.get("dmlx.memory-for-rows", None)) is None:
        total = sum(max(_SHARE * (own - _RESERVE), _LEAST_SHARE * own) for own in current_backend().memory_limits())
    else:
        total = parse_bytes(setting)
    with _lock:
        return max(0, int(total - sum(_claims.values())))


def cache(blocks: Blocks, name: str, n_bytes: float, overflow: Overflow = "recompute") -> Blocks:
    """Keep blocks on the workers for many passes, within the memory budget.

    Parameters
    ----------
    blocks : Blocks
        The blocks to keep. Those of a lost worker are computed again.
    name : str
        The name of their tasks on the dashboard: words of letters, joined by hyphens.
    n_bytes : float
        Roughly the size of all the blocks.
    overflow : {"recompute", "spill"}, default "recompute"
        What happens to blocks beyond the budget: each pass computes them again, or they go to local disk. Spill blocks
        that are costly to compute, such as the result of a shuffle.

    Returns
    -------
    Blocks
        The same blocks. Their memory is freed when this object, and all that was made from it, is dropped.
    """
    if overflow == "spill":
        return blocks.map(reserve(n_bytes)).persist(name)
    tasks = blocks.per_partition(name)
    n_partitions = len(tasks)
    with _lock:
        if n_bytes > (free := memory_budget()):
            n_cores = cores()  # each core should hold as many, or those that read would keep the others waiting
            tasks = tasks[: int(n_partitions * free / n_bytes) // n_cores * n_cores]
        for task in tasks:
            claim = task.held["claim"] = Reservation(spills=False, is_local=False)  # `release` drops it with the result
            _claims[claim] = n_bytes / n_partitions
    if len(tasks) < n_partitions:
        held = f"{len(tasks) / n_partitions:.0%} of {format_bytes(int(n_bytes))}"
        context.report_note(f"Plan: the workers hold {held}, and each pass reads the rest again.")
    return blocks.with_results(persist(tasks))


@dataclass(frozen=True, eq=False)
class Reservation:
    """Dask's workers spill by themselves. A single process does not, so there a call moves arrays to mapped files."""

    spills: bool
    is_local: bool

    def __call__(self, value: T) -> T:
        return _mapped(value) if self.spills and self.is_local else value


def reserve(n_bytes: float) -> Reservation:
    """Reserve `n_bytes` of the memory budget until the returned object is freed.

    This is for results that `cache` does not see, such as rows in a shuffle. Tasks pass those through the reservation.
    """
    with _lock:
        keep = Reservation(n_bytes > (free := memory_budget()), isinstance(current_backend(), LocalBackend))
        _claims[keep] = min(n_bytes, free)
    if keep.spills:
        context.report_note(f"Plan: {format_bytes(int(n_bytes))} may not fit in memory, and can spill to disk.")
    return keep


@dataclass(frozen=True)
class Allowance:
    """The memory that each of several results may take, where only the task that computes one learns its size."""

    max_bytes: float
    spill: Reservation | None

    @classmethod
    def for_results(cls, n_results: int, overflow: Overflow) -> "Allowance":
        """Share out half of the free memory budget. The fit that reads the results needs the rest for its own cache."""
        spill = Reservation(True, isinstance(current_backend(), LocalBackend)) if overflow == "spill" else None
        return cls(memory_budget() / 2 / n_results, spill)

    def keep(self, value: T, n_bytes: int) -> T | None:
        """Return, inside a task, the value to keep. It is None if the value is too large and must be recomputed."""
        if n_bytes <= self.max_bytes:
            return value
        return None if self.spill is None else self.spill(value)

    def reserve(self, sizes: Iterable[int]) -> Reservation:
        """Reserve the memory of the results that were kept, given their sizes."""
        return reserve(sum(min(size, self.max_bytes) for size in sizes))


def exportable(name: str, tasks: Sequence[Task]) -> list[Task]:
    """Return persisted tasks in a form that the graph of a lazy output, such as a Dask array, does not compute again.

    Such a graph cannot refer to results that were persisted in this process, so they become constants.
    """
    if isinstance(current_backend(), LocalBackend):
        return [broadcast(name, result) for result in compute(tasks)]
    return list(tasks)


def spill_folder() -> str:
    """Return the folder for what does not fit in memory, in this process and in the workers that it starts."""
    return dask.config.get("temporary-directory", None) or tempfile.gettempdir()


def _mapped(value: T) -> T:
    """A copy whose arrays are read-only views of a file, which the system pages in and out."""
    buffers: list[pickle.PickleBuffer] = []
    outline = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    contents = [buffer.raw() for buffer in buffers]
    *starts, size = accumulate((-(-len(own) // _ALIGNMENT) * _ALIGNMENT for own in contents), initial=0)
    try:
        with _lock:
            segment = _Segment.with_room(size)
            views = [segment.stored(segment.used + start, own) for start, own in zip(starts, contents, strict=True)]
            segment.used += size
    except OSError as error:
        raise DmlxError(
            f"The rows do not fit in memory, and cannot be written to disk, in {spill_folder()}: {error}. "
            "Name a folder with more space in the Dask setting temporary-directory."
        ) from error
    return pickle.loads(outline, buffers=views)


class _Segment(mmap.mmap):
    """A sparse file without a name, which lasts as long as a view of it. Values share it, as it takes descriptors."""

    used: int
    file: Any
    _latest: Callable[[], "_Segment | None"] = staticmethod(lambda: None)

    @classmethod
    def with_room(cls, size: int) -> "_Segment":
        segment = cls._latest()
        if segment is None or segment.used + size > len(segment):
            file = tempfile.TemporaryFile(buffering=0, dir=spill_folder())  # noqa: SIM115
            file.truncate(max(size, tuning.spill_file_bytes))
            segment = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            segment.used, segment.file, cls._latest = 0, file, ref(segment)
            finalize(segment, file.close)
        return segment

    def stored(self, start: int, content: memoryview) -> memoryview:
        """Written through the file, since a full disk would end a process that wrote through the map."""
        self.file.seek(start)
        n_written = 0
        while n_written < len(content):
            n_written += self.file.write(content[n_written:])
        return memoryview(self)[start : start + len(content)]

    @classmethod
    def forget_latest(cls) -> None:
        cls._latest = staticmethod(lambda: None)


after_fork(_Segment.forget_latest)  # or parent and child would write to the same place in one file
