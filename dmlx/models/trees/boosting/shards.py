"""The binned rows that one task works on, from the first round to the last."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from dmlx.data.dataset import Roles
from dmlx.data.plan import Block
from dmlx.jit import kernel
from dmlx.models.trees.binning import Binner
from dmlx.models.trees.layout import BinLayout, join_aligned
from dmlx.optimize.losses import BlockTargets

WORD = 8  # bytes
_ROWS_AT_ONCE = 512


class Shard(NamedTuple):
    bins: np.ndarray  # uint8 (rows, whole words): histograms read whole rows
    columns: np.ndarray  # uint8 (bytes, rows): a split reads one feature, which this keeps in cache
    parts: list[BlockTargets]
    places: list[slice]  # the parts' rows


def bin_part(block: Block, binner: Binner, roles: Roles, is_held_out: bool) -> tuple[np.ndarray, BlockTargets]:
    target = roles.targets(block).astype(np.float64 if roles.classes is None else np.int16)
    weights = roles.weights(block)
    # Copies, since a view would keep the raw block alive.
    return binner(block.rows), BlockTargets(
        block.start, target, None if weights is None else weights.copy(), is_held_out
    )


def join_parts(binned: Iterable[tuple[np.ndarray, BlockTargets]], layout: BinLayout) -> Shard | None:
    """None if there are no parts."""
    padding, blocks, parts = -layout.stride % WORD, [], []
    for bins, part in binned:
        blocks.append(np.pad(bins, [(0, 0), (0, padding)]) if padding else bins)
        parts.append(part)
    if not parts:
        return None
    places = [slice(*ends) for ends in pairwise(accumulate(map(len, blocks), initial=0))]
    bins = join_aligned(blocks)
    del blocks
    columns = np.empty((bytes_in_use(layout), len(bins)), np.uint8)
    _transpose(bins, columns)
    return Shard(bins, columns, parts, places)


def bytes_in_use(layout: BinLayout) -> int:
    return int(layout.offset[-1]) + 1 + int(layout.mask[-1] > 255)


@kernel(writes=("columns",))
def _transpose(bins: np.ndarray, columns: np.ndarray) -> None:
    for start in range(0, len(bins), _ROWS_AT_ONCE):
        rows = bins[start : start + _ROWS_AT_ONCE]
        for byte in range(len(columns)):
            column = columns[byte, start:]
            for row in range(len(rows)):
                column[row] = rows[row, byte]
