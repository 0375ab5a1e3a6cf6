"""What the workers of dmlx's own local cluster run as they start."""

import signal
from typing import Any


def dask_setup(worker: Any) -> None:
    """Ctrl-C reaches every process in the terminal. The client alone should act on it, and then close the workers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
