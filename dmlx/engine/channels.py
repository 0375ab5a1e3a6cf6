"""Blocking messages over a connection that Dask has opened, with Dask's addresses and TLS settings.

A message is a list of buffers. Dask's event loop and protocol would add about a millisecond to each pass, so the thread
that makes the passes takes a TCP connection's socket over. Any other kind of connection stays with the event loop.
"""

import asyncio
import multiprocessing.connection
import socket
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from distributed.comm import Comm

from dmlx.engine import _dask_compat
from dmlx.engine.graph import empty_buffer

POLL_SECONDS = 0.2

# It is called every `POLL_SECONDS` of a wait, and raises to end that. The channel is then of no further use.
Check = Callable[[], None]


class Channel(Protocol):
    """One end of a connection, for one thread. A connection that is lost raises `OSError`."""

    def send(self, frames: Sequence[Any], check: Check) -> None:
        """Send a message."""

    def receive(self, check: Check) -> list[Any]:
        """Return the next message."""

    def is_abandoned(self) -> bool:
        """Return whether the other end has closed. Ask only while that end waits for an answer."""

    def close(self) -> None:
        """Close this end. Any thread may call this."""


def take_over(comm: Comm) -> Channel:
    """Return a channel for a connection on which no message is under way. Call this on its event loop, at both ends."""
    connection = _dask_compat.detach_socket(comm)
    return _LoopChannel(comm) if connection is None else _SocketChannel(connection)


class _SocketChannel:
    """A message is the number of its buffers, their sizes, and their bytes."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.settimeout(POLL_SECONDS)

    def send(self, frames: Sequence[Any], check: Check) -> None:
        first, *others = (memoryview(frame).cast("B") for frame in frames)
        header = np.array([len(frames), len(first), *map(len, others)], "<u8").tobytes()
        for frame in (memoryview(header + first), *others):
            _transfer(self._socket.send, frame, check)

    def receive(self, check: Check) -> list[Any]:
        n_frames = int.from_bytes(self._fill(bytearray(8), check), "little")
        sizes = np.frombuffer(self._fill(bytearray(8 * n_frames), check), "<u8").tolist()
        return [self._fill(bytearray(sizes[0]), check), *(self._fill(empty_buffer(size), check) for size in sizes[1:])]

    def _fill(self, buffer: Any, check: Check) -> Any:
        _transfer(self._socket.recv_into, memoryview(buffer), check)
        return buffer

    def is_abandoned(self) -> bool:
        return bool(multiprocessing.connection.wait([self._socket], 0))

    def close(self) -> None:
        self._socket.close()


def _transfer(move: Callable[[memoryview], int], remaining: memoryview, check: Check) -> None:
    """Call `move`, which sends or receives some bytes and returns their number, until none remain."""
    while remaining:
        try:
            n_bytes = move(remaining)
        except TimeoutError:
            check()
            continue
        if not n_bytes:
            raise ConnectionResetError("The other end has closed the connection.")
        remaining = remaining[n_bytes:]


class _LoopChannel:
    """For connections without a socket, such as those to workers in the client's process."""

    def __init__(self, comm: Comm) -> None:
        self._comm = comm
        self._loop = asyncio.get_running_loop()

    def send(self, frames: Sequence[Any], check: Check) -> None:
        self._run(self._comm.write(_dask_compat.as_raw_payload(frames)), check)

    def receive(self, check: Check) -> list[Any]:
        return _dask_compat.frames_of(self._run(self._comm.read(), check))

    def _run(self, coroutine: Coroutine[Any, Any, Any], check: Check) -> Any:
        work = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            while not wait([work], POLL_SECONDS).done:
                check()
            return work.result()
        finally:
            work.cancel()

    def is_abandoned(self) -> bool:
        return self._comm.closed()

    def close(self) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._comm.abort)
