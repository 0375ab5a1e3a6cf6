"""Pickling for other processes and for disk. Arrow would pickle each slice together with the whole of its array."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import pyarrow as pa

_MAX_WASTE = 1.25  # a slice is copied if its buffers are more than so many times its size


def pickle_compactly(
    value: Any, is_in_band: Callable[[pickle.PickleBuffer], bool], importable_only: bool = False
) -> bytes:
    """Return the pickle of `value`. With `importable_only` it is quicker, but functions are only named."""
    stream = io.BytesIO()
    kind = _PlainPickler if importable_only else _CloudPickler
    kind(stream, protocol=5, buffer_callback=is_in_band).dump(value)
    return stream.getvalue()


def _reduced_slice(value: Any) -> Any:
    if isinstance(value, pa.Array) and value.get_total_buffer_size() > _MAX_WASTE * value.nbytes:
        return pa.concat_arrays([value]).__reduce__()
    return NotImplemented


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _reduced_slice(value)


class _CloudPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        reduced = _reduced_slice(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced
