"""Pausing Python's garbage collector. This module uses only the standard library, so it can surround any import."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """Look for no reference cycles while the block runs.

    Importing and compiling make many objects that stay alive. Searching them again and again takes up to a quarter of
    the time, and frees little.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Pause the collector for a command's imports. If `claim_process` was called, it never searches their objects."""
    with collection_paused():
        yield
        if gc.get_freeze_count():
            gc.freeze()


def claim_process() -> None:
    """Declare that this process runs one command and ends, so that its modules' objects need never be collected."""
    gc.freeze()
    atexit.register(gc.freeze)  # Python would search everything several more times as it ends
