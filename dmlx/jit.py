"""How Numba kernels are compiled and cached.

A `kernel` is called from Python, and a `helper` only from compiled code. Neither can allocate, so callers pass in the
outputs and any scratch space. This turns off Numba's reference counting, which makes array views and NamedTuples of
arrays free to pass around.

A kernel is compiled on its first call and cached on disk. The cache's key covers the kernel's code and all the helpers
and constants that it reaches, and the fields of its NamedTuples, so only a change to one of those compiles it again.
"""

import hashlib
import inspect
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import EnumType
from functools import cache, wraps
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from filelock import FileLock
from numba.core import event
from platformdirs import user_cache_path

from dmlx import _numba_compat
from dmlx.garbage import collection_paused

# These are called with a kernel's name when it is compiled, but not when it is loaded from the cache.
compile_listeners: list[Callable[[str], None]] = []

# For each folder that cannot hold the cache, the reason. Kernels still work, but the next process compiles them again.
cache_failures: dict[Path, str] = {}

# Casts for compiled code. With an unsigned index, Numba skips its check for a negative one.
signed = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)

_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_REORDERING = {"reassoc", "contract"}
_NUMBERS = frozenset({int, float, bool})
_LIBRARIES = {"numba", "numpy", "llvmlite", *sys.stdlib_module_names}
# The variables that change the code that Numba generates for the same processor
_NUMBA_VARIABLES = ("NUMBA_OPT", "NUMBA_BOUNDSCHECK", "NUMBA_LOOP_VECTORIZE", "NUMBA_SLP_VECTORIZE", "NUMBA_DEBUGINFO")
# A full or unreadable folder, a truncated file, or one that names a class of another version
_CACHE_ERRORS = (OSError, EOFError, pickle.UnpicklingError, ImportError, AttributeError)

_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A child that was forked during a compilation would inherit LLVM's locks and half-built state, so a fork waits.
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


@contextmanager
def notifying(listener: Callable[[str], None]) -> Iterator[None]:
    """Keep `listener` among the `compile_listeners` while the block runs."""
    compile_listeners.append(listener)
    try:
        yield
    finally:
        compile_listeners.remove(listener)


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` into each of its callers. Its float arithmetic keeps the order in which it is written.

    ``fastmath=False`` must be explicit. Numba would otherwise take the setting of whichever caller it compiles first,
    and a model's last bits would depend on what had been compiled before.
    """
    return _inlined(function, fastmath=False)


def reordering_helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` like a `helper`, but its float sums may be vectorised, as with `reorder_sums`."""
    return _inlined(function, fastmath=_REORDERING)


def _inlined(function: Callable[..., Any], fastmath: bool | set[str]) -> Callable[..., Any]:
    dispatcher = numba.njit(forceinline=True, no_cpython_wrapper=True, fastmath=fastmath, **_OPTIONS)(function)
    return _numba_compat.share_among_constants(dispatcher)


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` like a `helper`, but do not inline it. Large or rarely used code compiles faster so."""
    return numba.njit(no_cpython_wrapper=True, fastmath=False, **_OPTIONS)(function)


def kernel(*, writes: tuple[str, ...] = (), reorder_sums: bool = False) -> Callable[[Callable], Callable[..., Any]]:
    """Return a decorator that compiles a function. The result is a plain function, which runs without the GIL.

    Arrays in the arguments named by `writes` must be C-contiguous. All others are passed as read-only C-contiguous
    views, so layout and flags never make a new signature. `reorder_sums` lets float sums be vectorised: their order is
    then fixed by the processor type and the array's length. NaN keeps its meaning either way.
    """

    def decorate(function: Callable) -> Callable[..., Any]:
        is_written = [name in writes for name in inspect.signature(function).parameters]
        dispatcher: Any = None

        @wraps(function)
        def call(*args: Any) -> Any:
            nonlocal dispatcher
            if dispatcher is None:
                with _compiling:
                    if dispatcher is None:  # another thread may have been first
                        created = _dispatcher(function, reorder_sums)
                        dispatcher = _numba_compat.convert_arguments(created, as_compiled, needs_copy)
            return dispatcher(*args)

        def as_compiled(args: Sequence[Any]) -> list[Any]:
            return [arg if out else read_only(arg) for arg, out in zip(args, is_written, strict=True)]

        def needs_copy(args: Sequence[Any]) -> bool:
            return not all(out or _is_contiguous(arg) for arg, out in zip(args, is_written, strict=True))

        return call

    return decorate


def as_subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `kernel` in the form that other kernels can call."""
    return subroutine(inspect.unwrap(function))


def read_only(value: Any) -> Any:
    """Return an array, or a tuple of them, as kernels read it: read-only, and copied unless it is C-contiguous."""
    if isinstance(value, np.ndarray):
        flags = value.flags
        if not flags.writeable and flags.c_contiguous and value.ndim:
            return value
        view = np.ascontiguousarray(value).view()
        view.setflags(False)  # type: ignore[call-arg]  # twice as quick as setting `flags.writeable`
        return view
    if isinstance(value, tuple) and not _has_only_numbers(type(value)):
        return tuple.__new__(type(value), [item if type(item) in _NUMBERS else read_only(item) for item in value])
    return value


def _is_contiguous(value: Any) -> bool:
    """Say whether `read_only` would change nothing but the flags of the arrays in `value`."""
    if isinstance(value, np.ndarray):
        return value.flags.c_contiguous and value.ndim > 0
    return not isinstance(value, tuple) or all(map(_is_contiguous, value))


@cache
def _has_only_numbers(kind: Any) -> bool:
    """Say whether a type is a number, or a NamedTuple whose fields are annotated as such types."""
    fields = getattr(kind, "__annotations__", None) if hasattr(kind, "_fields") else None
    return all(map(_has_only_numbers, fields.values())) if fields else kind in _NUMBERS


def _dispatcher(function: Callable, reorder_sums: bool) -> Any:
    """Return a Numba dispatcher that compiles under a file lock, so that a machine compiles each kernel once."""
    fastmath = _REORDERING if reorder_sums else False
    dispatcher = numba.njit(nogil=True, fastmath=fastmath, **_OPTIONS)(function)
    settings = [(name, os.environ[name]) for name in _NUMBA_VARIABLES if name in os.environ]
    description = [numba.__version__, np.__version__, *settings, *_describe(dispatcher, set())]
    compile_with_numba = dispatcher.compile

    def compile_or_load(signature: Any, folder: Path | None) -> Any:
        with (
            _compiling,
            event.install_listener("numba:compile", _CompileListener(dispatcher)),
            _numba_compat.generating_only_kernels(dispatcher),
            collection_paused(),
        ):
            _numba_compat.cache_in(dispatcher, folder)
            return compile_with_numba(signature)

    def compile_once(signature: Any) -> Any:
        folder = _cache_folder(function.__name__, [*description, *_describe_named_tuples(signature)])
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # While this thread waits for another process, the other threads can compile other kernels.
            with FileLock(folder / "lock"):
                return compile_or_load(signature, folder)
        except _CACHE_ERRORS as error:
            _give_up_cache(folder, error)
        return compile_or_load(signature, None)  # this does not compile again if only the saving failed

    dispatcher.compile = compile_once
    return dispatcher


def _cache_folder(name: str, description: list[Any]) -> Path:
    root = Path(os.environ.get("DMLX_CACHE_DIR") or user_cache_path("dmlx"))
    return root / f"{name}-{hashlib.sha256(repr(description).encode()).hexdigest()[:16]}"


def _describe_named_tuples(argument_types: Iterable[Any]) -> Iterator[Any]:
    """Yield the names and fields of the NamedTuples among Numba's types.

    Numba's own index goes by the class's name alone. It would miss that two fields have changed places, and could not
    be read once a class has moved.
    """
    for kind in argument_types:
        if isinstance(kind, numba.types.BaseNamedTuple):
            yield from _describe(kind.instance_class, set())
        if isinstance(kind, numba.types.BaseTuple):
            yield from _describe_named_tuples(kind.types)


def _describe(value: Any, visited: set[int]) -> Iterator[Any]:
    """Yield plain values that stand for `value` and for all that its code reaches, but not for its place in a file."""
    if isinstance(value, tuple | list):
        yield len(value)
        yield from getattr(value, "_fields", ())
        for item in value:
            yield from _describe(item, visited)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        yield from _describe(value.co_consts, visited)
    elif isinstance(value, np.ndarray | np.generic):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, EnumType):
        yield repr(value.__members__)
    elif isinstance(value, type):
        yield value.__module__, value.__qualname__, getattr(value, "_fields", None)
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, set | frozenset):
        yield sorted(value)
    elif isinstance(value, FunctionType):
        yield value.__module__, value.__qualname__
        if id(value) not in visited and not _is_library(value.__module__):
            visited.add(id(value))
            yield from _describe([value.__code__, value.__defaults__, *_referenced_values(value)], visited)
    elif hasattr(value, "__wrapped__"):  # a helper or an intrinsic
        yield from _describe([value.__wrapped__, sorted(getattr(value, "targetoptions", {}).items())], visited)
    else:
        yield str(value)


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


def _referenced_values(function: FunctionType) -> list[Any]:
    """Return the values that a function can name: in its closure, its module, and the modules that it names."""
    codes = [function.__code__]
    for code in codes:
        codes += (constant for constant in code.co_consts if isinstance(constant, CodeType))
    names = sorted({name for code in codes for name in code.co_names})
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    searched = set()
    for value in values:  # which grows, so that `package.module.name` is found too
        if isinstance(value, ModuleType) and value not in searched and not _is_library(value.__name__):
            searched.add(value)
            values += [vars(value)[name] for name in names if name in vars(value)]
    return [*values, *(cell.cell_contents for cell in function.__closure__ or ())]


def _give_up_cache(folder: Path, cause: object) -> None:
    """Note why a kernel's cache failed, and delete its index, which may be damaged or point to an older kernel."""
    cache_failures[folder.parent] = str(cause)
    with suppress(OSError):
        for index in folder.glob("*.nbi"):
            index.unlink()


class _CompileListener(event.Listener):
    """Calls `compile_listeners` when Numba starts to compile one kernel."""

    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"] is self.dispatcher:
            for listener in compile_listeners:
                listener(self.dispatcher.__name__)

    def on_end(self, ended: Any) -> None:
        """Do nothing. Numba requires this method."""
