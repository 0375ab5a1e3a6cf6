"""Lazy calls, and their translation into Dask tasks."""

import pickle
import socket
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from dask.sizeof import sizeof
from dask.task_spec import Alias, DataNode, TaskRef
from dask.task_spec import Task as DaskTask

from dmlx.engine import _dask_compat
from dmlx.engine.context import backend
from dmlx.engine.process import single_threaded_blas
from dmlx.engine.thresholds import tuning
from dmlx.engine.versions import installation, require_same

Key = Any


@dataclass(eq=False)
class Task:
    """``function(*args)``, to be computed later. Tasks among the arguments, also inside lists and plain tuples, arrive
    as their results. Without a function, the task stands for the constant ``args[0]``.

    Functions must be importable, must not change their arguments, and must give the same result when run again.
    """

    key: Key
    function: Callable[..., Any] | None
    args: tuple[Any, ...]
    is_broadcast: bool = False  # many tasks need it, so they should not all run where it happens to be
    # What each backend keeps of the result while this task lives: the value, or a future.
    held: dict[object, Any] = field(default_factory=dict, repr=False)

    @property
    def is_constant(self) -> bool:
        """Whether the task stands for a value that the driver has."""
        return self.function is None and not isinstance(self, ForeignTask)

    def split_arguments(self) -> tuple[tuple[Any, ...], list["Task"]]:
        """Return the arguments with a placeholder for each task among them, and those tasks."""
        dependencies: list[Task] = []
        return _hollow(self.args, dependencies), dependencies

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
    """A maker of tasks that the dashboard groups as `name`, which must be words of letters joined by hyphens.

    ``grow = stage("forest-grow"); tasks = [grow(function, binned, tree) for tree in range(10)]``
    """
    # The dashboard ends a name at the first word with a digit. Keys are never reused: a live one returns old results.
    group, numbers = f"{name}-0{uuid.uuid4().hex[:15]}", iter(range(2**62))
    return lambda function, *args: Task((group, next(numbers)), function, args, broadcast)


def broadcast(name: str, value: object) -> Task:
    """A large argument. It travels to each worker once, however many tasks use it, and it outlives lost workers.

    A value that its owner may change later, such as an estimator, has a method ``frozen_copy``.
    The graph holds that copy.
    """
    return stage(name, broadcast=True)(None, value.frozen_copy() if hasattr(value, "frozen_copy") else value)


def broadcast_if_large(name: str, value: Any) -> Any:
    """Return `value` as an argument of many tasks: itself if it is small, and otherwise its `broadcast`."""
    return value if sizeof(value) <= tuning.max_inline_bytes else broadcast(name, value)


def stage_name(task: Task) -> str:
    return str(task.key[0] if isinstance(task.key, tuple) else task.key).rpartition("-")[0]


_ALIGNMENT = 64  # a cache line, which binned rows should not straddle
_LEAST_APART = 2**14  # bytes: a smaller buffer is quicker to copy than to send as a frame of its own


class AlignedResult:
    """Dask receives arrays at arbitrary addresses, and NumPy sums an unaligned array in another order. The arrays in a
    parcel arrive aligned, so no result depends on where it has been.
    """

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __sizeof__(self) -> int:
        return sizeof(self.value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        buffers: list[pickle.PickleBuffer] = []

        def is_copied(buffer: pickle.PickleBuffer) -> bool:
            """Into the pickle, from which Python gives it back aligned."""
            if protocol < 5 or buffer.raw().nbytes < _LEAST_APART:
                return True
            buffers.append(buffer)
            return False

        return _received, (cloudpickle.dumps(self.value, protocol=5, buffer_callback=is_copied), buffers)


def _received(pickled: bytes, buffers: list[Any]) -> AlignedResult:
    return AlignedResult(pickle.loads(pickled, buffers=map(_aligned, buffers)))


def _aligned(buffer: Any) -> Any:
    content = np.frombuffer(pickle.PickleBuffer(buffer).raw(), np.uint8)
    if not content.ctypes.data % _ALIGNMENT:
        return buffer
    room = np.empty(len(content) + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    (own := room[start : start + len(content)])[:] = content
    return own


def unwrap(result: Any) -> Any:
    """The results of Dask's own collections come in no parcel."""
    return result.value if isinstance(result, AlignedResult) else result


class _Slot(NamedTuple):
    """Where the result of a dependency goes among a task's arguments."""

    position: int


def _hollow(value: Any, dependencies: list[Task]) -> Any:
    if isinstance(value, Task):
        dependencies.append(value)
        return _Slot(len(dependencies) - 1)
    if type(value) in (list, tuple):
        return type(value)(_hollow(item, dependencies) for item in value)
    return value


def _fill(value: Any, results: Sequence[Any]) -> Any:
    if isinstance(value, _Slot):
        return unwrap(results[value.position])
    if type(value) in (list, tuple):
        return type(value)(_fill(item, results) for item in value)
    return value


def run_task(function: Callable[..., Any], template: tuple[Any, ...], *results: Any) -> AlignedResult:
    """The body of every task. A fit that starts inside one stays inside it."""
    with single_threaded_blas(), backend.set_to("inline"):
        return AlignedResult(function(*_fill(template, results)))


def run_task_if_same(expected: str, *arguments: Any) -> AlignedResult:
    """The body of a task that may go to a worker. Even one that has just joined gives no result with other versions."""
    if (actual := installation()) != expected:
        require_same(expected, {f"a worker of the host {socket.gethostname()}": actual})
    return run_task(*arguments)


def dask_graph(
    tasks: Iterable[Task], known: Callable[[Task], Any], rename: Callable[[Key], Key], for_cluster: bool = False
) -> dict[Key, Any]:
    """The Dask graph behind `tasks`.

    `known(task)` gives None for a task that has to be computed. Otherwise it gives a task that stands in for the task
    and its ancestors, or ``...`` if the scheduler already has the key. With `for_cluster`, each task first checks that
    its worker has this process's versions.
    """
    body = (run_task_if_same, installation()) if for_cluster else (run_task,)
    graph: dict[Key, Any] = {}
    seen, pending, foreign = set(), list(tasks), {}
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
            foreign[id(task.graph)] = task.graph
            graph[key] = Alias(key, task.args[0])
        elif task.function is None:
            graph[key] = DataNode(key, AlignedResult(task.args[0]))
        else:
            template, dependencies = task.split_arguments()
            # Otherwise Dask would run all the tasks that share a broadcast value on the one worker that has it.
            runs_anywhere = bool(dependencies) and all(dependency.is_broadcast for dependency in dependencies)
            references = (TaskRef(rename(dependency.key)) for dependency in dependencies)
            graph[key] = _dask_compat.make_task(
                key, *body, task.function, template, *references, runs_anywhere=runs_anywhere
            )
            pending += dependencies
    for foreign_graph in foreign.values():
        graph.update(foreign_graph)
    return graph


def export(tasks: Sequence[Task], keys: Sequence[Key]) -> dict[Key, Any]:
    """A self-contained graph that gives `tasks` as `keys`, for a Dask collection that users compute themselves."""
    suffix = uuid.uuid4().hex[:8]

    def rename(key: Key) -> Key:
        return (key[0] + suffix, *key[1:])

    graph = dask_graph(tasks, lambda task: None, rename, for_cluster=True)
    return graph | {
        key: DaskTask(key, unwrap, TaskRef(rename(task.key))) for key, task in zip(keys, tasks, strict=True)
    }
