"""The rows of the stochastic solvers, in buckets that each look like a random sample of the table.

A bucket is what one replica steps through in one round. It is cached once, as float32, and never moves again. The first
try makes buckets of consecutive rows, which costs no traffic. One pass then compares their means. If the buckets differ
by more than chance, as when the rows are sorted by class or time, a seeded shuffle spreads every block over all of
them. A small table is always shuffled, within one task. Each choice follows from the data alone.

Under uneven weights a heavy row is kept several times, with a share of its weight each time, as if it had been
repeated. That at most doubles the rows.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.plan import Block
from dmlx.data.profile import Weights
from dmlx.data.roles import weights_of
from dmlx.data.weighting import effective_rows
from dmlx.jit import kernel, unsigned
from dmlx.optimize.problem import Problem
from dmlx.optimize.rows import ProblemRows, RowReader, SparseTerms, empty_tiles, fill_tiles, taken
from dmlx.sampling.streams import below, stream_key, word_at

# A bucket holds this many cells times the root of the rows, so that both the buckets and their parts stay few.
_BUCKET_SCALE = 2**12
# Small workers can hold a bucket of this many cells. Buckets only grow beyond it once there are so many of them.
_MAX_BUCKET_CELLS = 2**23
_MAX_CAPPED_BUCKETS = 512
_MIN_BLOCKS_PER_BUCKET = 3  # so that buckets of whole blocks are nearly equal

_MAX_UNEVENNESS = 2.0  # the rows over their effective number, above which heavy rows are visited repeatedly
_MAX_VISITS = 16  # to one row in an epoch

_COMPARED_ROWS = 4096  # of a bucket's dense terms
_MAX_COMPARED_TARGET = 4.0  # in units of its scale, so that an outlier hides no drift
# A term's χ² over b random buckets is about b. It exceeds this multiple of b, plus this margin, almost never.
_CHI_SQUARED_PER_BUCKET = 2.0
_CHI_SQUARED_MARGIN = 80.0


class SGDRows(NamedTuple):
    """Encoded rows, stored row by row since SGD visits them in a random order."""

    dense: np.ndarray  # float32 (rows, dense columns): the terms themselves
    sparse: SparseTerms
    targets: np.ndarray
    weights: np.ndarray  # empty if all are 1

    def take(self, chosen: np.ndarray) -> "SGDRows":
        """Return a copy of the `chosen` rows."""
        dense = self.dense.take(chosen, axis=0)
        return SGDRows(dense, self.sparse.take(chosen), self.targets[chosen], taken(self.weights, chosen))


class Bucket(NamedTuple):
    number: int
    rows: SGDRows


class _BucketEncoder(NamedTuple):
    """How a task turns a block into `SGDRows`."""

    reader: RowReader
    shifts: np.ndarray
    visit_weight: float | None  # the weight to aim for, if heavy rows get several visits
    seed: int | None


def plan_visits(data: Dataset) -> tuple[Weights, float | None]:
    """Return the weights of an epoch's visits to rows, and the weight to aim for if heavy rows get several visits."""
    weights = data.weights
    if weights.n_positive <= _MAX_UNEVENNESS * effective_rows(weights):
        return weights, None
    visit_weight = weights.total / weights.n_positive
    name = str(data.roles.weight)
    reduction = engine.Reduction("sgd-visits", _sum_visits)
    n_visits, squares = data.table.blocks([name]).aggregate(reduction, name, visit_weight)
    return weights._replace(n_positive=n_visits, squares=squares), visit_weight


def _n_visits(weights: np.ndarray, visit_weight: float) -> np.ndarray:
    return np.clip(np.round(weights / visit_weight), 1, _MAX_VISITS).astype(np.intp)


def _sum_visits(block: Block, name: str, visit_weight: float) -> tuple[int, float]:
    """Return the number of visits to the block's rows, and the sum of the squares of those visits' weights."""
    weights = weights_of(block, name)
    assert weights is not None
    weights = weights[weights > 0]
    n_visits = _n_visits(weights, visit_weight)
    return int(n_visits.sum()), float((np.square(weights) / n_visits).sum())


def cache_buckets(
    problem: Problem,
    data: Dataset,
    reader: RowReader,
    n_replicas: int,
    visits: tuple[Weights, float | None],
    seed: int | None,
) -> engine.Blocks:
    """Return the cached `Bucket`s: one in each partition or, for a small table, all in one. `visits` is as planned."""
    weights, visit_weight = visits
    n_rows = len(data.table)
    encoder = engine.broadcast("sgd-encoder", _BucketEncoder(reader, problem.design.shifts, visit_weight, seed))
    n_bytes = weights.n_positive * problem.row_bytes(4)
    if n_rows * problem.terms_per_row <= engine.tuning.sgd_task_cells:
        (partition,) = data.blocks(n_partitions=1).map(_deal, encoder, n_replicas).partitions
        buckets = engine.Blocks([engine.Partition(0, _buckets_of_parts, partition[1:])])
        return engine.cache(buckets.numbered().map(Bucket._make), "sgd-bucket", n_bytes)

    n_buckets = n_replicas * _n_rounds(weights.n_positive, problem.terms_per_row, n_replicas)
    size = data.block_rows
    while size > 1 and n_rows < _MIN_BLOCKS_PER_BUCKET * n_buckets * size:
        size //= 2
    blocks = data.blocks(rows_per_block=size, n_partitions=n_buckets)
    in_order = blocks.map(_encode, encoder).by_partition(_joined)
    cached = engine.cache(in_order.numbered().map(Bucket._make), "sgd-bucket", n_bytes)
    if len(cached.partitions) == n_buckets and _are_alike(cached, problem.n_terms, reader.roles.classes is None):
        return cached

    cached.release()
    engine.report_note("Plan: the rows are not in a random order, so SGD shuffles them.")
    # A task holds all the parts of its partition until they are grouped by bucket.
    kept_bytes = 0 if engine.fits_in_cache(n_bytes) else math.ceil(problem.row_bytes(4))
    parts = data.blocks(kept_bytes_per_row=kept_bytes).map(_deal, encoder, n_buckets)
    shuffled_buckets = parts.shuffle("sgd-shuffle", n_buckets, max_blocks=1).map(_joined)
    return engine.cache(shuffled_buckets.numbered().map(Bucket._make), "sgd-bucket", n_bytes, overflow="spill")


def _n_rounds(n_rows: int, terms_per_row: int, n_replicas: int) -> int:
    """Return the number of rounds in an epoch. It follows from the table alone, never from the workers' memory."""
    min_buckets = min(_MAX_CAPPED_BUCKETS, n_rows * terms_per_row / _MAX_BUCKET_CELLS)
    # A round has a fixed cost, so a bucket is no smaller than a small table.
    balanced = terms_per_row * min(math.sqrt(n_rows) / _BUCKET_SCALE, n_rows / engine.tuning.sgd_task_cells)
    return max(round(min(balanced, _MAX_CAPPED_BUCKETS) / n_replicas), math.ceil(min_buckets / n_replicas))


def _encode(block: Block, encoder: _BucketEncoder) -> SGDRows:
    """Return the block's rows that have weight. One that gets several visits is repeated."""
    reader = encoder.reader
    rows, targets, weights = reader.weighted_rows(block)
    dense = reader.dense_encoding.dense(rows, np.float32)
    if encoder.shifts.any():
        np.add(dense, encoder.shifts, out=dense, casting="same_kind")
    encoded = SGDRows(dense, reader.sparse_terms(rows), targets, weights)
    if encoder.visit_weight is None or not len(weights):
        return encoded
    n_visits = _n_visits(weights, encoder.visit_weight)
    return encoded._replace(weights=weights / n_visits).take(np.repeat(np.arange(len(weights)), n_visits))


def _deal(block: Block, encoder: _BucketEncoder, n_buckets: int) -> list[SGDRows]:
    """Return a random part of the block for each bucket."""
    rows = _encode(block, encoder)
    order = shuffled(stream_key(encoder.seed, "sgd shares", block.start), len(rows.targets)).astype(np.intp)
    return [rows.take(order[bucket::n_buckets]) for bucket in range(n_buckets)]


def _buckets_of_parts(produce: Callable[..., Iterable[list[SGDRows]]], args: tuple) -> Iterator[SGDRows]:
    return map(_joined, zip(*produce(*args), strict=True))


def _joined(parts: Iterable[SGDRows]) -> SGDRows:
    dense, sparse, targets, weights = zip(*parts, strict=True)
    return SGDRows(np.concatenate(dense), SparseTerms.joined(sparse), np.concatenate(targets), np.concatenate(weights))


def shuffled(key: int, n: int) -> np.ndarray:
    """Return range(n) in a keyed random order."""
    order = np.empty(n, np.uint32)
    _shuffle(key, order)
    return order


@kernel(writes=("order",))
def _shuffle(key: int, order: np.ndarray) -> None:
    for index in range(len(order)):
        other = unsigned(below(word_at(key, index), index + 1))
        order[index] = order[other]
        order[other] = index


class _BucketSums(NamedTuple):
    """Sums for an analysis of variance of each term, of its size, and of its product with the target: (3, terms)."""

    n_rows: np.ndarray
    sums: np.ndarray
    squares: np.ndarray
    squared_means: np.ndarray  # each bucket's, times its rows


def _are_alike(buckets: engine.Blocks, n_terms: int, clips_target: bool) -> bool:
    """Return whether no term, nor its size, nor its relation to the target, differs between buckets beyond chance."""
    if len(buckets.partitions) == 1:
        return True
    total: _BucketSums = buckets.aggregate(engine.Reduction("sgd-compare", _bucket_sums), n_terms, clips_target)
    squared_mean = total.sums**2 / np.maximum(total.n_rows, 1)
    between = total.squared_means - squared_mean
    variances = (total.squares - squared_mean + 1e-9 * total.squares) / np.maximum(total.n_rows, 1)
    limit = _CHI_SQUARED_PER_BUCKET * len(buckets.partitions) + _CHI_SQUARED_MARGIN
    return bool((between <= limit * variances).all())


def _bucket_sums(bucket: Bucket, n_terms: int, clips_target: bool) -> _BucketSums:
    dense, sparse, targets, weights = bucket.rows
    targets = np.clip(targets, -_MAX_COMPARED_TARGET, _MAX_COMPARED_TARGET) if clips_target else targets
    weights = weights if len(weights) else np.ones(len(targets))
    stride = max(1, len(targets) // _COMPARED_ROWS, dense.size // (64 * _COMPARED_ROWS))
    sample = dense[::stride] * weights[::stride, None]
    n_dense = 1 + dense.shape[1]
    n_rows = np.full((3, n_terms), float(len(targets)))
    n_rows[:, 1:n_dense] = len(sample)
    sums = np.zeros((3, n_terms))
    squares = np.zeros((3, n_terms))
    for index, values in enumerate((weights, weights * np.abs(targets), weights * targets)):
        sums[index, 0] = values.sum()
        squares[index, 0] = values @ values
    for index, values in enumerate((sample, np.abs(sample), sample * targets[::stride, None])):
        sums[index, 1:n_dense] = values.sum(axis=0)
        squares[index, 1:n_dense] = np.einsum("ij,ij->j", values, values)
    if len(sparse.terms):
        sizes = np.diff(sparse.starts)
        entries = np.repeat(weights, sizes) * (np.abs(sparse.values) if len(sparse.values) else 1.0)
        for index, values in enumerate((entries, entries * np.repeat(targets, sizes))):
            sums[index + 1] += np.bincount(sparse.terms, values, n_terms)
            squares[index + 1] += np.bincount(sparse.terms, values * values, n_terms)
    return _BucketSums(n_rows, sums, squares, sums**2 / np.maximum(n_rows, 1))


def as_problem_rows(bucket: Bucket) -> ProblemRows:
    """Return a bucket as an `Objective` takes it, for a design that leaves the dense terms as they are."""
    dense, sparse, targets, weights = bucket.rows
    tiles = empty_tiles(len(dense), dense.shape[1], np.float32)
    fill_tiles(dense, True, tiles)
    return ProblemRows(tiles, sparse, targets, weights)
