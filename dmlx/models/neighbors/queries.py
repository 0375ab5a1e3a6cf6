"""The graph of a neighbour search: every batch of queries against every run of training parts.

A task keeps k rows for each query of its batch, and the lists are merged up a tree. Batches travel to the training
rows, so a search moves the queries once a worker, and 32 k bytes a query for each run.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.encoding import Terms
from dmlx.data.plan import Block, block_rows
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.models.neighbors.search import Found, Space, merge_found, search
from dmlx.models.parts import Part, Parts

_FEWEST_QUERIES, _MOST_LISTED = 512, 2**18


class Search(NamedTuple):
    """`answer` turns `Found`, whose keys are now distances, into an array with a row for each query."""

    space: Space
    k: int
    answer: Callable[[Found], np.ndarray]


def answered_blocks(table: Table, training: Parts, asked: Search) -> engine.Blocks:
    """(block, its answers) for the blocks of `table`."""
    blocks, size, n_rows = table.blocks(), block_rows(len(table.columns)), len(table)
    batch = _batch_rows(asked.k, -(-n_rows // engine.cores()))
    encode, gather = engine.stage("neighbors-batch", broadcast=True), engine.stage("neighbors-answer")
    ends, runs = [*(run.first for run in blocks.partitions[1:]), max(1, -(-n_rows // size))], []
    for run, end, queries in zip(blocks.partitions, ends, blocks.per_partition("neighbors-read"), strict=True):
        answers = []
        for number in range(run.first, end):
            starts = range(0, max(1, min(size, n_rows - number * size)), batch)
            batches = [encode(_batch_of, queries, number - run.first, start, batch, asked.space) for start in starts]
            answers.append([_search_everywhere(terms, training, asked) for terms in batches])
        runs.append(engine.Partition(run.first, iter, (gather(_with_answers, queries, answers),)))
    return engine.Blocks(runs)


def answers_here(rows: pa.Table, training: Parts, asked: Search) -> np.ndarray:
    """The same answers within one task, through which the training parts stream."""
    if not rows.num_rows:
        return asked.answer(Found(*np.ones((4, 0, asked.k))))
    answers, batch = [], _batch_rows(asked.k, rows.num_rows)
    for start in range(0, rows.num_rows, batch):
        terms = asked.space.terms(rows.slice(start, batch))
        answers.append(_answer(_search_parts(training, terms, asked), asked))
    return np.concatenate(answers)


def _batch_rows(k: int, wanted: int) -> int:
    return max(1, min(_MOST_LISTED // k, max(_FEWEST_QUERIES, wanted)))


def _batch_of(blocks: list[Block], at: int, start: int, length: int, space: Space) -> Terms:
    return space.terms(blocks[at].rows.slice(start, length))


def _search_everywhere(terms: engine.Task, training: Parts, asked: Search) -> engine.Task:
    """Lists merge alike in any grouping, so a task keeps one, and not one for each level of the engine's tree."""
    found = training.blocks.by_partition(_search_parts, terms, asked)
    return found.reduce("neighbors-search", merge_found, _answer, asked)


def _search_parts(parts: Iterable[Part], terms: Terms, asked: Search) -> Found:
    return reduce(merge_found, (search(part, terms, asked.space, asked.k) for part in parts))


def _answer(found: Found, asked: Search) -> np.ndarray:
    if not np.isfinite(found.keys).all():
        raise DmlxError("Some values are so large that distances between rows overflow. Scale their columns down.")
    return asked.answer(found._replace(keys=asked.space.distances(found.keys)))


def _with_answers(blocks: list[Block], answers: list[list[np.ndarray]]) -> list[tuple[Block, Any]]:
    return list(zip(blocks, map(np.concatenate, answers), strict=True))
