"""Model state that may be too large for any one process: a sequence of parts, each a tuple of arrays.

Small parts live in the model. Large ones stay on the workers or in the model file, and the model holds only the tasks
that make them again. Checksums then turn a source that has changed into an error, so that it never changes an answer.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Literal

import numpy as np

from dmlx import engine
from dmlx.errors import DmlxError

Part = tuple[np.ndarray, ...]

_MAX_SIZE_AFTER_FIT = "16 MiB"  # by default, parts up to this size in all are copied into the model


@dataclass(frozen=True)
class Parts:
    """`count` parts of `width` arrays each, as blocks. `held` lists them if they are in this process."""

    blocks: engine.Blocks
    count: int
    width: int
    held: list[Part] | None = None

    @classmethod
    def of(cls, parts: list[Part]) -> "Parts":
        """Return parts that are in this process's memory."""
        shipped = [engine.broadcast("model-part", [part]) for part in parts]
        partitions = [engine.Partition(number, iter, (task,)) for number, task in enumerate(shipped)]
        return cls(engine.Blocks(partitions), len(parts), len(parts[0]), parts)

    @classmethod
    def computed(
        cls, name: str, blocks: engine.Blocks, n_bytes: float, overflow: Literal["recompute", "spill"] = "recompute"
    ) -> "Parts":
        """Compute the parts in `blocks` now, and cache them. The arguments are those of `engine.cache`."""
        blocks = engine.cache(blocks, name, n_bytes, overflow)
        measured = engine.compute(blocks.map(_measure).per_partition(f"{name}-measure"))
        sizes, widths, _ = zip(*chain.from_iterable(measured), strict=True)
        if engine.fits_in_model(sum(sizes), _MAX_SIZE_AFTER_FIT):
            return cls.of(list(chain.from_iterable(engine.compute(blocks.per_partition(f"{name}-collect")))))
        checked = []
        for (first, produce, args), measures in zip(blocks.partitions, measured, strict=True):
            checksums = tuple(checksum for _, _, checksum in measures)
            checked.append(engine.Partition(first, _verified, (produce, args, checksums)))
        return cls(engine.Blocks(checked), len(sizes), widths[0])

    @classmethod
    def collected_if_small(cls, name: str, blocks: engine.Blocks, max_bytes: float) -> "Parts":
        """Return what `computed` does. Parts that are known to fit in the model take one task graph, not three."""
        if not engine.fits_in_model(int(max_bytes), _MAX_SIZE_AFTER_FIT):
            return cls.computed(name, blocks, max_bytes)
        return cls.of(list(chain.from_iterable(engine.compute(blocks.per_partition(name)))))

    def __iter__(self) -> Iterator[Part]:
        """Bring the parts to this process, one partition at a time."""
        if self.held:
            return iter(self.held)
        return chain.from_iterable(map(engine.compute_one, self.blocks.per_partition("model-part-fetch")))

    def suppliers(self) -> list[Callable[[], np.ndarray]]:
        """Return a function that fetches each array of each part. They must be called once each, in order."""
        return [partial(next, chain.from_iterable(self))] * (self.count * self.width)

    def __sizeof__(self) -> int:
        return sum(map(_size, self.held or ()))


def _size(part: Part) -> int:
    return sum(array.nbytes for array in part)


def _checksum(part: Part) -> tuple[int, ...]:
    return tuple(zlib.crc32(array.ravel().data) for array in part)


def _measure(part: Part) -> tuple[int, int, tuple[int, ...]]:
    return _size(part), len(part), _checksum(part)


def _verified(produce: Callable[..., Iterable[Part]], args: tuple, checksums: tuple) -> Iterator[Part]:
    for part, checksum in zip(produce(*args), checksums, strict=True):
        if _checksum(part) != checksum:
            raise DmlxError("The training rows have changed since the model was fitted on them. Fit it again.")
        yield part
