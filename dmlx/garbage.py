"""Pausing Python's garbage collector. This module uses only the standard library, so it can surround any import."""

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
