"""Model state that may be too large for any one process: a sequence of parts, each a tuple of arrays.

Small parts live in the model. Large ones stay on the workers or in the model file, and the model holds only the way to
make them again. Checksums then make sure that a source which has changed is an error, never another answer.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import dask
import numpy as np
from dask.utils import parse_bytes

from dmlx import engine
from dmlx.engine.caching import cache
from dmlx.errors import DmlxError

Part = tuple[np.ndarray, ...]

_KEPT_AT_FIT = "16 MiB"  # by default, up to this much is copied to the client at a fit


@dataclass(frozen=True)
class Parts:
    blocks: engine.Blocks
    count: int
    width: int  # arrays in a part
    held: list[Part] | None = None  # if this object holds them itself

    @classmethod
    def of(cls, parts: list[Part]) -> "Parts":
        runs = [engine.Partition(at, iter, (engine.broadcast("model-part", [part]),)) for at, part in enumerate(parts)]
        return cls(engine.Blocks(runs), len(parts), len(parts[0]), parts)

    @classmethod
    def computed(cls, name: str, blocks: engine.Blocks, n_bytes: float) -> "Parts":
        """The parts in `blocks`, of about `n_bytes` in all. They are computed now, and held as far as they fit."""
        blocks = cache(blocks, name, n_bytes)
        runs = engine.compute(blocks.map(_measure).per_partition(f"{name}-measure"))
        sizes, widths, checksums = zip(*chain.from_iterable(runs), strict=True)
        if sum(sizes) <= max_bytes_in_model(_KEPT_AT_FIT):
            return cls.of(list(chain.from_iterable(engine.compute(blocks.per_partition(f"{name}-collect")))))
        checked = [
            engine.Partition(
                run.first, _unchanged, (run.produce, run.args, checksums[run.first : run.first + len(own)])
            )
            for run, own in zip(blocks.partitions, runs, strict=True)
        ]
        return cls(engine.Blocks(checked), len(sizes), widths[0])

    def __iter__(self) -> Iterator[Part]:
        """The parts in this process, one run at a time."""
        if self.held:
            return iter(self.held)
        return chain.from_iterable(map(engine.compute_one, self.blocks.per_partition("model-part-fetch")))

    def suppliers(self) -> list[Callable[[], np.ndarray]]:
        """A function for each array of each part. They must be called once each, in order."""
        return [partial(next, chain.from_iterable(self))] * (self.count * self.width)

    def __sizeof__(self) -> int:
        return sum(map(_size, self.held or ()))


def max_bytes_in_model(default: str) -> int:
    """Return the size up to which a model holds its parts itself: the Dask setting, or else `default`."""
    return parse_bytes(dask.config.get("dmlx.rows-kept-in-model", default))


def _size(part: Part) -> int:
    return sum(array.nbytes for array in part)


def _checksum(part: Part) -> tuple[int, ...]:
    return tuple(zlib.crc32(array.ravel().data) for array in part)


def _measure(part: Part) -> tuple[int, int, tuple[int, ...]]:
    return _size(part), len(part), _checksum(part)


def _unchanged(produce: Callable[..., Iterable[Part]], args: tuple, checksums: tuple) -> Iterator[Part]:
    for part, checksum in zip(produce(*args), checksums, strict=True):
        if _checksum(part) != checksum:
            raise DmlxError("The training rows have changed since the model was fitted on them. Fit it again.")
        yield part
