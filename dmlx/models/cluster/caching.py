"""Encoding a table for k-means, and keeping it in shards.

A block is cut into pieces if the table has few blocks and a round is much work, so that more cores can share it. Sums
are taken by piece, so the pieces' bounds depend on the data and the parameters alone.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.encoding import Encoding, Rows
from dmlx.data.plan import Block
from dmlx.jit import read_only
from dmlx.models.cluster.rows import NO_WEIGHTS, KMeansRows, Piece
from dmlx.models.cluster.shard import empty_state
from dmlx.models.group_scores import positive_rows

_STATE_BYTES = 8  # for each row and start: a label and a gap
_WEIGHT_BYTES = 16  # a weight and a position
_MIN_PIECES = 8
_MIN_PIECE_SECONDS = 2e-4


def encode(rows: Rows, encoding: Encoding, weights: np.ndarray = NO_WEIGHTS) -> KMeansRows:
    """Return the encoded rows. They are not checked for infinity."""
    return KMeansRows(encoding.matrix(rows, "C"), encoding.active(rows), weights, encoding.centres, 1 / encoding.scales)


def as_piece(block: Block, encoding: Encoding, weight: str | None, number: int = 0) -> Piece:
    """Return a block's rows of positive weight."""
    if weight is None:
        return Piece(number, block.start, None, read_only(encode(block.rows, encoding)))
    rows, kept, weights = positive_rows(block, weight)
    return Piece(
        number, block.start, None if len(kept) == block.rows.num_rows else kept, encode(rows, encoding, weights)
    )


def cache_rows(data: Dataset, encoding: Encoding, n_clusters: int, sizes: list[int]) -> engine.Shards:
    """Return shards that are lists of pieces, for starts whose numbers of clusters are `sizes`."""
    n_rows = len(data.table)
    n_columns = len(data.features)
    # A piece's length follows `n_clusters` alone, so that further starts do not change the first one's result.
    n_pieces = min(_MIN_PIECES, n_rows * _seconds_per_row(n_columns, n_clusters) / _MIN_PIECE_SECONDS)
    piece_rows = min(data.block_rows, 2 ** math.ceil(math.log2(max(1, n_rows / n_pieces))))
    arguments = (encoding, data.roles.weight, piece_rows)
    blocks = data.blocks()
    pieces = [
        engine.Partition(first, _pieces, (produce, args, *arguments)) for first, produce, args in blocks.partitions
    ]
    row_bytes = encoding.row_bytes(data.table.schema) + _STATE_BYTES * len(sizes)
    row_bytes += 0 if data.roles.weight is None else _WEIGHT_BYTES
    seconds = n_rows * sum(_seconds_per_row(n_columns, k) for k in sizes)
    spec = engine.ShardSpec(
        list, empty_state, n_rows, data.weights.n_positive * row_bytes, seconds, may_stay_in_driver=True
    )
    return engine.cache_shards([engine.Blocks(pieces)], "kmeans-encode", spec)


def _seconds_per_row(n_columns: int, k: int) -> float:
    """Return roughly what a round costs, if it has to look at half the rows."""
    return 1e-9 * (3 + 0.2 * n_columns + 0.005 * k * (n_columns + 6))


def _pieces(
    produce: Callable[..., Iterable[Block]], args: tuple, encoding: Encoding, weight: str | None, piece_rows: int
) -> Iterator[Piece]:
    for start, rows in produce(*args):
        for offset in range(0, rows.num_rows, piece_rows):
            part = rows if piece_rows >= rows.num_rows else rows.slice(offset, piece_rows)
            yield as_piece(Block(start + offset, part), encoding, weight, (start + offset) // piece_rows)
