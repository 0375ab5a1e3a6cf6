"""Lazy calls, and their translation into Dask's task graphs.

`stage` makes `Task` objects, which refer to each other through their arguments. `dask_graph` turns them into a graph in
which every task runs through `run_task`, and so returns its value inside an `AlignedResult`.
"""

import pickle
import socket
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from dask.sizeof import sizeof
from dask.task_spec import Alias, DataNode, TaskRef
from dask.task_spec import Task as DaskTask

from dmlx.engine import _dask_compat
from dmlx.engine.context import backend
from dmlx.engine.pickling import pickle_compactly
from dmlx.engine.process import single_threaded_blas
from dmlx.engine.thresholds import tuning
from dmlx.engine.versions import installation, require_same
from dmlx.engine.worker_setup import set_up_workers
from dmlx.errors import RunError

Key = Any

_ALIGNMENT = 64  # a cache line, which binned rows should not straddle
_MIN_OUT_OF_BAND_BYTES = 2**14  # a smaller buffer is quicker to copy into the pickle than to send apart


@dataclass(eq=False)
class Task:
    """The call ``function(*args)``, to be computed later.

    Tasks among the arguments, also inside lists and plain tuples, arrive as their results. Without a function, the
    task stands for the constant ``args[0]``.

    Functions must be importable, must not change their arguments, and must give the same result when run again.
    """

    key: Key
    function: Callable[..., Any] | None
    args: tuple[Any, ...]
    is_broadcast: bool = False  # many tasks need it, so they should not all run where it happens to be
    # The persisted result, by backend: the value itself, or a future. It is freed with this task.
    held: dict[object, Any] = field(default_factory=dict, repr=False)

    @property
    def is_constant(self) -> bool:
        """Whether the task stands for a value that the driver has."""
        return self.function is None and not isinstance(self, ForeignTask)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "held": {}}


@dataclass(eq=False)
class ForeignTask(Task):
    """One key of a graph that Dask built, such as a DataFrame's partition."""

    graph: Mapping[Key, Any] = field(default_factory=dict, repr=False)


def partitions_of(name: str, frame: Any) -> tuple[list[Task], bool]:
    """Return a task for each partition of a Dask DataFrame, and whether computing them takes a shuffle."""
    partitions = frame.to_delayed()
    graph = dict(partitions[0].__dask_graph__())
    make = stage(name)
    tasks: list[Task] = [ForeignTask(make(None).key, None, (part.key,), graph=graph) for part in partitions]
    return tasks, _dask_compat.has_shuffle(graph)


def stage(name: str, broadcast: bool = False) -> Callable[..., Task]:
    """Return a function that makes tasks, which the dashboard groups as `name`: words of letters, joined by hyphens.

    ``grow = stage("forest-grow"); tasks = [grow(function, binned, tree) for tree in range(10)]``
    """
    # The dashboard ends a name at the first word with a digit. Keys are never reused: a live one returns old results.
    group = f"{name}-0{uuid.uuid4().hex[:15]}"
    numbers = iter(range(2**62))
    return lambda function, *args: Task((group, next(numbers)), function, args, broadcast)


def broadcast(name: str, value: object) -> Task:
    """Return a task for a large argument. It travels once to each worker that needs it, and survives lost workers.

    If `value` has a method ``frozen_copy``, the graph holds that copy. This is for values that their owner may change
    later, such as estimators.
    """
    return stage(name, broadcast=True)(None, value.frozen_copy() if hasattr(value, "frozen_copy") else value)


def broadcast_if_large(name: str, value: Any) -> Any:
    """Return `value` as an argument of many tasks: itself if it is small, and otherwise its `broadcast`."""
    return value if sizeof(value) <= tuning.max_inline_bytes else broadcast(name, value)


def stage_name(task: Task) -> str:
    """Return the name that was given to the `stage` that made `task`."""
    return str(task.key[0] if isinstance(task.key, tuple) else task.key).rpartition("-")[0]


class AlignedResult:
    """A value whose arrays are aligned again after it has been sent to another process or spilled to disk.

    Dask receives arrays at arbitrary addresses, and NumPy sums an unaligned array in another order. Without this
    wrapper, the last bits of a result would depend on where its inputs had been.
    """

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __sizeof__(self) -> int:
        return sizeof(self.value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _load_aligned, (dump_frames(self.value, in_band=protocol < 5),)


class _MissingModule(NamedTuple):
    """Stands for a value that needs a module which a process lacks. Dask would close a worker that fails to load it."""

    reason: str


def _load_aligned(frames: Sequence[Any]) -> AlignedResult:
    try:
        return AlignedResult(load_frames(frames))
    except ImportError as error:
        return AlignedResult(_MissingModule(str(error)))


def dump_frames(value: Any, in_band: bool = False) -> list[Any]:
    """Return the pickle of `value`, followed by the buffers of its large arrays, which are not copied."""
    buffers: list[pickle.PickleBuffer] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        """Return whether to copy the buffer into the pickle, from which Python loads it aligned."""
        if in_band or buffer.raw().nbytes < _MIN_OUT_OF_BAND_BYTES:
            return True
        buffers.append(buffer)
        return False

    # cloudpickle is slower. Only functions and classes that another process cannot import need it.
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        pickled = pickle_compactly(value, is_in_band, importable_only=True)
        if b"__main__" not in pickled and not cloudpickle.list_registry_pickle_by_value():
            return [pickled, *buffers]
    buffers.clear()
    return [pickle_compactly(value, is_in_band), *buffers]


def load_frames(frames: Sequence[Any]) -> Any:
    """Return the value that `dump_frames` was given, with its arrays aligned."""
    return pickle.loads(frames[0], buffers=map(_aligned, frames[1:]))


def empty_buffer(n_bytes: int) -> np.ndarray:
    """Return bytes that start at a cache line, so that `load_frames` need not copy them."""
    padded = np.empty(n_bytes + _ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % _ALIGNMENT
    return padded[start : start + n_bytes]


def _aligned(buffer: Any) -> Any:
    content = np.frombuffer(pickle.PickleBuffer(buffer).raw(), np.uint8)
    if not content.ctypes.data % _ALIGNMENT:
        return buffer
    aligned = empty_buffer(len(content))
    aligned[:] = content
    return aligned


def unwrap(result: Any) -> Any:
    """Return the value of a task's result. The results of Dask's own collections are not wrapped."""
    value = result.value if isinstance(result, AlignedResult) else result
    if isinstance(value, _MissingModule):
        raise RunError(f"The cluster cannot load a function or an estimator: {value.reason}. Install it there too.")
    return value


class _Placeholder(NamedTuple):
    """Where the result of a dependency goes among a task's arguments."""

    position: int


def split_arguments(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Task]]:
    """Return the arguments with a placeholder for each task among them, and those tasks."""
    dependencies: list[Task] = []
    return _with_placeholders(args, dependencies), dependencies


def _with_placeholders(value: Any, dependencies: list[Task]) -> Any:
    if isinstance(value, Task):
        dependencies.append(value)
        return _Placeholder(len(dependencies) - 1)
    if type(value) in (list, tuple):
        return type(value)(_with_placeholders(item, dependencies) for item in value)
    return value


def with_results(value: Any, results: Sequence[Any]) -> Any:
    """Undo `split_arguments`, given the results of its tasks."""
    if isinstance(value, _Placeholder):
        return unwrap(results[value.position])
    if type(value) in (list, tuple):
        return type(value)(with_results(item, results) for item in value)
    return value


def run_task(function: Callable[..., Any], template: tuple[Any, ...], *results: Any) -> AlignedResult:
    """Run a task's function. Whatever that computes in turn, such as a nested fit, runs inline in this thread."""
    with single_threaded_blas(), backend.set_to("inline"):
        return AlignedResult(function(*with_results(template, results)))


def run_task_if_same(expected: str, *arguments: Any) -> AlignedResult:
    """Call `run_task` if this process has the `expected` versions. This also catches a worker that joined late."""
    if (actual := installation()) != expected:
        require_same(expected, {f"a worker of the host {socket.gethostname()}": actual})
    set_up_workers()
    return run_task(*arguments)


def dask_graph(
    tasks: Iterable[Task], known: Callable[[Task], Any], rename: Callable[[Key], Key], for_cluster: bool = False
) -> dict[Key, Any]:
    """Return the Dask graph that computes `tasks`.

    ``known(task)`` returns None for a task that has to be computed. Otherwise it returns a Dask node that replaces the
    task and its ancestors, or ``...`` if the scheduler already has the key. `rename` gives each key's name in the
    graph. With `for_cluster`, each task first checks that its worker has this process's versions.
    """
    body = (run_task_if_same, installation()) if for_cluster else (run_task,)
    graph: dict[Key, Any] = {}
    seen = set()
    pending = list(tasks)
    foreign_graphs = {}
    while pending:
        task = pending.pop()
        if task in seen:
            continue
        seen.add(task)
        key = rename(task.key)
        if (stand_in := known(task)) is not None:
            if stand_in is not ...:
                graph[key] = stand_in
        elif isinstance(task, ForeignTask):
            foreign_graphs[id(task.graph)] = task.graph
            graph[key] = Alias(key, task.args[0])
        elif task.function is None:
            graph[key] = DataNode(key, AlignedResult(task.args[0]))
        else:
            template, dependencies = split_arguments(task.args)
            # Otherwise Dask would run all the tasks that share a broadcast value on the one worker that has it.
            runs_anywhere = bool(dependencies) and all(dependency.is_broadcast for dependency in dependencies)
            references = (TaskRef(rename(dependency.key)) for dependency in dependencies)
            graph[key] = _dask_compat.make_task(
                key, *body, task.function, template, *references, runs_anywhere=runs_anywhere
            )
            pending += dependencies
    for foreign_graph in foreign_graphs.values():
        graph.update(foreign_graph)
    return graph


def export(tasks: Sequence[Task], keys: Sequence[Key]) -> dict[Key, Any]:
    """Return a self-contained graph with `tasks` under `keys`, for a Dask collection that users compute."""
    suffix = uuid.uuid4().hex[:8]

    def rename(key: Key) -> Key:
        return (key[0] + suffix, *key[1:])

    graph = dask_graph(tasks, lambda task: None, rename, for_cluster=True)
    return graph | {
        key: DaskTask(key, unwrap, TaskRef(rename(task.key))) for key, task in zip(keys, tasks, strict=True)
    }
