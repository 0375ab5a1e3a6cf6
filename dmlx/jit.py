"""How Numba kernels are compiled and cached.

A `kernel` is called from Python and a `helper` only from compiled code. Neither can allocate: callers pass outputs and
scratch space in. That spares all reference counting, so a NamedTuple of arrays costs nothing to hand to a helper.
"""

import hashlib
import inspect
import os
import pickle
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from filelock import FileLock
from numba.core import event
from platformdirs import user_cache_path

# Called with a kernel's name when it has to be compiled, as opposed to loaded from the cache.
compile_listeners: list[Callable[[str], None]] = []

# Why compiled kernels could not be cached, by folder. They still work, but the next process compiles them again.
cache_failures: dict[Path, str] = {}

# Casts for compiled code. An unsigned index spares Numba's check for a negative one.
signed = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)

_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_REORDERING = {"reassoc", "contract"}
_IMPORT = re.compile(r"^from dmlx\.([\w.]+) import ([\w, ]*)", re.MULTILINE)
_PACKAGE = Path(__file__).parent
_CACHE_ERRORS = (OSError, EOFError, pickle.UnpicklingError)  # of a full or unreadable folder, or a file cut short

_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A child that was forked amid a compilation would inherit LLVM's locks and half-built state, so a fork waits.
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` into each of its callers. Its float arithmetic keeps the order in which it is written.

    That has to be stated. Numba would otherwise take the setting of whichever caller it compiles first, and a model's
    last bits would depend on what the process, or the kernel cache, had fitted before.
    """
    return numba.njit(forceinline=True, no_cpython_wrapper=True, fastmath=False, **_OPTIONS)(function)


def reordering_helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `helper`, but its float sums may be vectorised, as in a `kernel` with `reorder_sums`."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, fastmath=_REORDERING, **_OPTIONS)(function)


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `helper`, but left as a call: for large or rarely taken paths, which inlining only makes slow to compile."""
    return numba.njit(no_cpython_wrapper=True, fastmath=False, **_OPTIONS)(function)


def kernel(*, writes: tuple[str, ...] = (), reorder_sums: bool = False) -> Callable[[Callable], Callable[..., Any]]:
    """Make a plain function that runs compiled code without the GIL.

    Arrays in the arguments named by `writes` must be C-contiguous. All others are passed as read-only C-contiguous
    views, so layout and flags never make a new signature. `reorder_sums` lets float sums be vectorised: their order is
    then fixed by the processor type and the array's length. NaN keeps its meaning either way.
    """

    def decorate(function: Callable) -> Callable[..., Any]:
        written = [name in writes for name in inspect.signature(function).parameters]
        compiled: list[Any] = []

        @wraps(function)
        def call(*args: Any) -> Any:
            if not compiled:
                with _compiling:
                    compiled.append(compiled[0] if compiled else _dispatcher(function, reorder_sums))
            return compiled[0](*(arg if out else _read_only(arg) for arg, out in zip(args, written, strict=True)))

        return call

    return decorate


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        view = np.ascontiguousarray(value).view()
        view.flags.writeable = False
        return view
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_read_only, value))
    return value


def _dispatcher(function: Callable, reorder_sums: bool) -> Any:
    """A Numba dispatcher that compiles under a lock, so that workers on one machine compile each kernel once."""
    fastmath = _REORDERING if reorder_sums else False
    dispatcher = numba.njit(nogil=True, fastmath=fastmath, **_OPTIONS)(function)
    folder = _cache_folder(Path(inspect.getfile(function)))
    is_cached = folder is not None and _enable_caching(dispatcher, folder)
    compile_or_load = dispatcher.compile

    def compile_once(signature: Any) -> Any:
        with _compiling, event.install_listener("numba:compile", _Announcer(dispatcher)):
            if folder is not None and is_cached:
                try:
                    with FileLock(folder / f"{function.__name__}.lock"):
                        return compile_or_load(signature)
                except _CACHE_ERRORS as error:
                    _give_up_caching(dispatcher, folder, error)
            return compile_or_load(signature)  # which compiles nothing again if only the saving failed

    dispatcher.compile = compile_once
    return dispatcher


def _enable_caching(dispatcher: Any, folder: Path) -> bool:
    """Cache the dispatcher's kernel in `folder`, and return whether that is possible."""
    # Numba reads its global cache folder at this moment only.
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    with suppress(RuntimeError):  # no folder at all can be written
        dispatcher.enable_caching()
    numba.config.CACHE_DIR = previous
    # If Numba cannot write there, it takes a folder of its own, where it would miss edits to callees.
    if not Path(dispatcher.stats.cache_path or "").is_relative_to(folder):
        _give_up_caching(dispatcher, folder, "it cannot be written")
        return False
    return True


def _give_up_caching(dispatcher: Any, folder: Path, cause: object) -> None:
    """The kernel's index goes too: it may be damaged, or name a file that still holds an older kernel."""
    cache_failures[folder.parent] = str(cause)
    dispatcher._cache.disable()
    with suppress(OSError):
        for index in folder.glob(f"*/*.{dispatcher.__name__}-*.nbi"):
            index.unlink()


class _Announcer(event.Listener):
    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"] is self.dispatcher:
            for listener in compile_listeners:
                listener(self.dispatcher.__name__)

    def on_end(self, ended: Any) -> None:
        """Only the start is news."""


@cache
def _cache_folder(source: Path) -> Path | None:
    """A folder keyed by `source` and all that it imports from dmlx, since Numba misses edits to callees."""
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(_imported_sources(source)):
        digest.update(path.read_bytes())
    root = Path(os.environ.get("DMLX_CACHE_DIR") or user_cache_path("dmlx"))
    folder = root / f"{source.stem}-{digest.hexdigest()[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cache_failures[root] = str(error)
        return None
    return folder


def _imported_sources(source: Path) -> set[Path]:
    found, pending = set(), [source]
    while pending:
        path = pending.pop()
        if path not in found and path.is_file():
            found.add(path)
            for module, names in _IMPORT.findall(path.read_text(encoding="utf-8")):
                base = _PACKAGE.joinpath(*module.split("."))
                pending += [base.with_suffix(".py"), *(base / f"{name.strip()}.py" for name in names.split(","))]
    return found
