"""How Numba kernels are compiled and cached.

A `kernel` is called from Python, and a `helper` only from compiled code. Neither can allocate, so callers pass in the
outputs and any scratch space. This turns off Numba's reference counting, which makes array views and NamedTuples of
arrays free to pass around.

A kernel is compiled on its first call and cached on disk. The cache's key covers the kernel's file and every dmlx file
that it imports, so an edit to any of them compiles the kernel again.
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

# These are called with a kernel's name when it is compiled, but not when it is loaded from the cache.
compile_listeners: list[Callable[[str], None]] = []

# For each folder that cannot hold the cache, the reason. Kernels still work, but the next process compiles them again.
cache_failures: dict[Path, str] = {}

# Casts for compiled code. With an unsigned index, Numba skips its check for a negative one.
signed = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)

_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_REORDERING = {"reassoc", "contract"}
_IMPORT = re.compile(r"^from dmlx\.([\w.]+) import ([\w, ]*)", re.MULTILINE)
_PACKAGE = Path(__file__).parent
_CACHE_ERRORS = (OSError, EOFError, pickle.UnpicklingError)  # a full or unreadable folder, or a truncated file

_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A child that was forked during a compilation would inherit LLVM's locks and half-built state, so a fork waits.
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` into each of its callers. Its float arithmetic keeps the order in which it is written.

    ``fastmath=False`` must be explicit. Numba would otherwise take the setting of whichever caller it compiles first,
    and a model's last bits would depend on what had been compiled before.
    """
    return numba.njit(forceinline=True, no_cpython_wrapper=True, fastmath=False, **_OPTIONS)(function)


def reordering_helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` like a `helper`, but its float sums may be vectorised, as with `reorder_sums`."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, fastmath=_REORDERING, **_OPTIONS)(function)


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
                        dispatcher = _dispatcher(function, reorder_sums)
            return dispatcher(*(arg if out else _read_only(arg) for arg, out in zip(args, is_written, strict=True)))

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
    """Return a Numba dispatcher that compiles under a file lock, so that a machine compiles each kernel once."""
    fastmath = _REORDERING if reorder_sums else False
    dispatcher = numba.njit(nogil=True, fastmath=fastmath, **_OPTIONS)(function)
    folder = _cache_folder(Path(inspect.getfile(function)))
    is_cached = folder is not None and _enable_caching(dispatcher, folder)
    compile_or_load = dispatcher.compile

    def compile_once(signature: Any) -> Any:
        with _compiling, event.install_listener("numba:compile", _CompileListener(dispatcher)):
            if folder is not None and is_cached:
                try:
                    with FileLock(folder / f"{function.__name__}.lock"):
                        return compile_or_load(signature)
                except _CACHE_ERRORS as error:
                    _disable_caching(dispatcher, folder, error)
            return compile_or_load(signature)  # this does not compile again if only the saving failed

    dispatcher.compile = compile_once
    return dispatcher


def _enable_caching(dispatcher: Any, folder: Path) -> bool:
    """Cache the dispatcher's kernel in `folder`, and return whether that is possible."""
    # Numba reads its global cache folder at this moment only.
    previous = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    with suppress(RuntimeError):  # no folder at all can be written
        dispatcher.enable_caching()
    numba.config.CACHE_DIR = previous
    # If Numba cannot write there, it takes a folder of its own, where it would miss edits to callees.
    if not Path(dispatcher.stats.cache_path or "").is_relative_to(folder):
        _disable_caching(dispatcher, folder, "it cannot be written")
        return False
    return True


def _disable_caching(dispatcher: Any, folder: Path, cause: object) -> None:
    """Stop caching a kernel and delete its index, which may be damaged or point to an older kernel."""
    cache_failures[folder.parent] = str(cause)
    dispatcher._cache.disable()
    with suppress(OSError):
        for index in folder.glob(f"*/*.{dispatcher.__name__}-*.nbi"):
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


@cache
def _cache_folder(source: Path) -> Path | None:
    """Return a folder keyed by `source` and all that it imports from dmlx, since Numba misses edits to callees."""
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
    """Return `source` and the dmlx files that it imports, directly or through others."""
    sources = set()
    pending = [source]
    while pending:
        path = pending.pop()
        if path not in sources and path.is_file():
            sources.add(path)
            for module, names in _IMPORT.findall(path.read_text(encoding="utf-8")):
                base = _PACKAGE.joinpath(*module.split("."))
                pending += [base.with_suffix(".py"), *(base / f"{name.strip()}.py" for name in names.split(","))]
    return sources
