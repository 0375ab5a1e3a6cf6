"""How results and constants travel between processes, and to and from a worker's disk."""

import pickle
from typing import Any

import cloudpickle
import numpy as np
from dask.sizeof import sizeof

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
