"""The task graph of a neighbour search: every batch of queries against every partition of the training rows.

A task keeps k rows for each query of its batch, and the lists are merged up a tree. The batches travel to the training
rows, so a search sends the queries once to each worker, and gets back 32 × k bytes a query from each partition.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.encoding import Rows, Terms
from dmlx.data.plan import Block, block_rows
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.models.neighbors.points import MetricSpace
from dmlx.models.neighbors.search import Index, NeighborLists, index_cells, indexes_of, merge_neighbors
from dmlx.models.parts import Parts

_MIN_BATCH_QUERIES = 512
_MAX_BATCH_NEIGHBORS = 2**20  # queries × k

Answered = tuple[Block, np.ndarray]  # a block of queries, and a row of results for each
Summarize = Callable[[NeighborLists], np.ndarray]


class NeighborSearch(NamedTuple):
    """A search for `k` neighbours. `summarize` turns the lists, whose keys are then distances, into a row a query."""

    space: MetricSpace
    k: int
    summarize: Summarize


class SearchedRows:
    """A model's rows, as searches take them. If they are few and in this process, their indexes are kept."""

    def __init__(self, parts: Parts, space: MetricSpace) -> None:
        self._parts = parts
        self._space = space
        is_small = parts.held and sum(map(index_cells, parts.held)) <= engine.tuning.max_kept_index_cells
        self._kept = list(indexes_of(parts, space)) if is_small else None

    def __iter__(self) -> Iterator[Index]:
        """Bring the indexes to this process, one at a time."""
        return iter(self._kept or indexes_of(self._parts, self._space))

    def by_partition(self) -> engine.Blocks:
        """Return blocks that are each an iterable of a partition's indexes."""
        if self._kept:
            return engine.Blocks([engine.Partition(0, iter, ([engine.broadcast("model-part", self._kept)],))])
        return self._parts.blocks.by_partition(indexes_of, self._space)


def search_table(table: Table, training: SearchedRows, search: NeighborSearch) -> engine.Blocks:
    """Return lazy `Answered` blocks for the queries in `table`."""
    blocks = table.blocks()
    n_rows = len(table)
    rows_per_block = block_rows(len(table.columns))
    indexes = training.by_partition()
    batch_size = _batch_size(search.k, math.ceil(n_rows / math.ceil(engine.cores() / len(indexes.partitions))))
    encode = engine.stage("neighbors-batch", broadcast=True)
    gather = engine.stage("neighbors-answer")
    firsts = [partition.first for partition in blocks.partitions]
    stops = [*firsts[1:], max(1, math.ceil(n_rows / rows_per_block))]
    partitions = []
    for first, stop, queries in zip(firsts, stops, blocks.per_partition("neighbors-read"), strict=True):
        answers = []
        for number in range(first, stop):
            n_queries = min(rows_per_block, n_rows - number * rows_per_block)
            batches = [
                encode(_encode_batch, queries, number - first, start, batch_size, search.space)
                for start in range(0, max(1, n_queries), batch_size)
            ]
            answers.append([_search_all_partitions(batch, indexes, search) for batch in batches])
        partitions.append(engine.Partition(first, iter, (gather(_with_answers, queries, answers),)))
    return engine.Blocks(partitions)


def search_rows(rows: Rows, training: SearchedRows, search: NeighborSearch) -> np.ndarray:
    """Return the same answers as `search_table`, within one task, through which the training parts stream."""
    if not len(rows):
        return search.summarize(NeighborLists(*np.ones((4, 0, search.k))))
    batch_size = _batch_size(search.k, len(rows))
    answers = []
    for start in range(0, len(rows), batch_size):
        batch = search.space.terms(rows.slice(start, batch_size))
        answers.append(_summarize(_search_indexes(training, batch, search), search))
    return np.concatenate(answers)


def _batch_size(k: int, preferred: int) -> int:
    return max(1, min(_MAX_BATCH_NEIGHBORS // k, max(_MIN_BATCH_QUERIES, preferred)))


def _encode_batch(blocks: list[Block], position: int, start: int, length: int, space: MetricSpace) -> Terms:
    return space.terms(blocks[position].rows.slice(start, length))


def _search_all_partitions(batch: engine.Task, indexes: engine.Blocks, search: NeighborSearch) -> engine.Task:
    # The lists merge to the same result in any grouping. So a task can keep one running list for its whole partition,
    # instead of one for each level of the engine's tree over the blocks.
    lists = indexes.map(_search_indexes, batch, search)
    return lists.reduce("neighbors-search", merge_neighbors, _summarize, search)


def _search_indexes(indexes: Iterable[Index], batch: Terms, search: NeighborSearch) -> NeighborLists:
    return reduce(merge_neighbors, (index.search(batch, search.k) for index in indexes))


def _summarize(neighbors: NeighborLists, search: NeighborSearch) -> np.ndarray:
    if not np.isfinite(neighbors.keys).all():
        raise DmlxError("Some values are so large that distances between rows overflow. Scale their columns down.")
    return search.summarize(neighbors._replace(keys=search.space.distances(neighbors.keys)))


def _with_answers(blocks: list[Block], answers: list[list[np.ndarray]]) -> list[Answered]:
    return list(zip(blocks, map(np.concatenate, answers), strict=True))
