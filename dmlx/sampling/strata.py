"""Finding each row's place in its stratum, when there are too many strata to list them on the driver.

One pass counts the rows of each stratum in each source batch. The counts are shuffled by a hash of the stratum, summed
up, and sent back to their batches, where they stay. Only counts move, so neither many strata nor one huge stratum can
fill a worker. Strata are ordered by their keyed hash, which is a random order that depends on no file or worker.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.groups import key_hashes
from dmlx.data.plan import Block
from dmlx.data.schemas import nan_to_null
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.jit import kernel
from dmlx.sampling.streams import permuted

_BUCKETS_PER_TASK = 4
_BATCHES_PER_TASK = 16
_HASH_OF_MISSING = np.uint64(0x9E3779B97F4A7C15)


class Places(NamedTuple):
    """Where some rows are in their strata. Each field is int64 (rows,)."""

    place: np.ndarray  # in range(size)
    size: np.ndarray  # the rows in the row's stratum
    n_before: np.ndarray  # the rows in all the strata that come before it


class CountedStrata(NamedTuple):
    """A table whose strata, the combinations of values in `columns`, have been counted."""

    table: Table
    columns: list[str]
    key: int
    counts: list[tuple[engine.Task, int]]  # for each source batch, its partition's task and its position in that
    smallest: int  # the rows in the smallest stratum

    def derive(self, field: tuple[str, pa.DataType], shuffle: bool, function: Callable[..., Any], *args: Any) -> Table:
        """Return the table with the new column ``function(the rows' Places, *args)``."""
        arguments = (self.key, shuffle, function, args)
        return self.table.derive([field], _derive_from_places, self.columns, *arguments, per_source_batch=self.counts)


def count_strata(table: Table, columns: Sequence[str], key: int) -> CountedStrata:
    """Count the strata of a table that has rows. A missing value is a level like any other."""
    n_buckets = -(-len(table) // engine.tuning.strata_bucket_rows)
    by_batch = table.source_batches(columns).numbered().map(_count_batch, key, n_buckets)
    bucket_partitions = engine.split_into_partitions(n_buckets, _BUCKETS_PER_TASK)
    buckets = by_batch.shuffle_rows("strata-count", bucket_partitions)
    buckets = buckets.map(_sum_bucket).persist("strata-sum")
    totals = engine.compute(buckets.map(_bucket_totals).per_partition("strata-total"))
    n_rows, smallest = zip(*chain(*totals), strict=True)

    partitions = engine.split_into_partitions(table.plan.n_source_batches, _BATCHES_PER_TASK)
    addressed = buckets.numbered().map(_address_to_batches, engine.broadcast("strata-offsets", offsets_of(n_rows)))
    batches = addressed.shuffle_rows("strata-place", partitions).map(_in_order_of_appearance)
    tasks = batches.persist("strata-place").results
    counts = [
        (task, position)
        for task, partition in zip(tasks, partitions, strict=True)
        for position in range(len(partition))
    ]
    return CountedStrata(table, list(columns), key, counts, min(smallest))


def with_combinations(table: Table, columns: Sequence[str]) -> tuple[Table, str]:
    """Return `table` with a column that holds a number for each combination of values in `columns`, and its name."""
    name = table.unused_name(" and ".join(columns))
    return table.derive([(name, pa.int64())], _combination_numbers, list(dict.fromkeys(columns))), name


def _combination_numbers(rows: pa.Table) -> list[np.ndarray]:
    return [stratum_hashes(rows, 0).view(np.int64)]


def stratum_hashes(rows: pa.Table, key: int) -> np.ndarray:
    """Return a keyed uint64 hash of each row's combination of values."""
    combined = np.full(rows.num_rows, key, np.int64).view(np.uint64)
    for name in rows.column_names:
        is_present = nan_to_null(rows[name]).is_valid().to_numpy(zero_copy_only=False)
        hashes = np.full(rows.num_rows, _HASH_OF_MISSING)
        if is_present.any():
            hashes[is_present] = key_hashes(Block(0, rows.select([name]).filter(is_present)), name, "stratify")
        combined = pd.util.hash_array(combined + hashes)
    return combined


def _count_batch(numbered: tuple[int, pa.Table], key: int, n_buckets: int) -> engine.Addressed:
    """Count each stratum's rows. A stratum's code is its position among the batch's, in order of appearance."""
    batch, rows = numbered
    codes, hashes = pd.factorize(stratum_hashes(rows, key))
    # Buckets are ranges of hashes, so the strata's order does not depend on the number of buckets.
    buckets = ((hashes >> np.uint64(32)) * np.uint64(n_buckets) >> np.uint64(32)).astype(np.intp)
    counts = np.bincount(codes, minlength=len(hashes))
    return engine.Addressed(buckets, (hashes, counts, np.full(len(hashes), batch), np.arange(len(hashes))))


class _StratumCounts(NamedTuple):
    """An entry for each stratum and batch that have rows in common."""

    batch: np.ndarray
    code: np.ndarray
    rank: np.ndarray  # the stratum's rows in earlier batches
    size: np.ndarray
    n_before: np.ndarray  # the rows of the bucket's earlier strata


def _sum_bucket(bucket: tuple[np.ndarray, ...]) -> _StratumCounts:
    order = np.argsort(bucket[0], kind="stable")  # the batches arrive in order, and stay so within a stratum
    hashes, counts, batches, codes = (column[order] for column in bucket)
    running = offsets_of(counts)
    n_before = running[np.searchsorted(hashes, hashes, "left")]
    sizes = running[np.searchsorted(hashes, hashes, "right")] - n_before
    return _StratumCounts(batches, codes, running[:-1] - n_before, sizes, n_before)


def _bucket_totals(sums: _StratumCounts) -> tuple[int, int]:
    """Return the rows in the bucket, and in its smallest stratum."""
    return int((sums.n_before + sums.size).max(initial=0)), int(sums.size.min(initial=np.iinfo(np.int64).max))


def _address_to_batches(numbered: tuple[int, _StratumCounts], bucket_offsets: np.ndarray) -> engine.Addressed:
    bucket, sums = numbered
    return engine.Addressed(sums.batch, (sums.code, sums.rank, sums.size, sums.n_before + bucket_offsets[bucket]))


def _in_order_of_appearance(batch: tuple[np.ndarray, ...]) -> np.ndarray:
    """Return int64 (3, strata in the batch): the rank, size and rows before, by the stratum's code."""
    codes, *columns = batch
    return np.stack(columns)[:, np.argsort(codes)]


def _derive_from_places(
    rows: pa.Table, counts: tuple[list[np.ndarray], int], key: int, shuffle: bool, function: Callable, args: tuple
) -> list[np.ndarray]:
    partition, position = counts
    ranks, sizes, n_before = partition[position]
    hashes = stratum_hashes(rows, key)
    codes = pd.factorize(hashes)[0]
    places = Places(np.empty(len(codes), np.int64), sizes[codes], n_before[codes])
    _fill_places(codes, hashes.view(np.int64), places.size, shuffle, ranks.copy(), places.place)
    return [function(places, *args)]


@kernel(writes=("next_ranks", "places"))
def _fill_places(
    codes: np.ndarray, keys: np.ndarray, sizes: np.ndarray, shuffle: bool, next_ranks: np.ndarray, places: np.ndarray
) -> None:
    for row in range(len(codes)):
        rank = next_ranks[codes[row]]
        next_ranks[codes[row]] += 1
        places[row] = permuted(keys[row], rank, sizes[row]) if shuffle else rank
