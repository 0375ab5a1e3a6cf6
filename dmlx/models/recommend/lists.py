"""Top-n lists: of items for users, and of similar items or users.

The ids that were asked for are cut into batches, a task each. A task scores a few of its ids at a time against all the
candidates, so its memory does not grow with the batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.inputs import as_table
from dmlx.data.sources import ComputedSource
from dmlx.data.table import Table
from dmlx.jit import kernel, unsigned
from dmlx.models.neighbors.top_k import NO_LABEL, empty_top_k, insert_sorted
from dmlx.models.recommend.ids import UNKNOWN, Ids
from dmlx.models.recommend.sparse import Sparse, row_of

_MAX_SCORES_AT_ONCE = 2**19
_MAX_ENTRIES_PER_TASK = 2**19
_MIN_LISTS_PER_TASK = 256

Lists = tuple[np.ndarray, np.ndarray]  # codes, padded with NO_LABEL, and falling scores, both of shape (lists, n)


@dataclass(frozen=True)
class TopScores:
    """Lists the columns with the highest ``scores(rows)``, leaving out those that a row has in `excluded`."""

    scores: Callable[[np.ndarray], np.ndarray]  # gives a new float64 array of shape (rows, columns)
    tie_order: np.ndarray  # the columns, in the order in which they win ties
    excluded: Sparse | None
    allowed: np.ndarray | None = None  # a mask of the only columns that may be listed

    def __call__(self, rows: np.ndarray, n: int) -> Lists:
        keys, ranks = empty_top_k(len(rows), n)
        rank_of_column = np.empty_like(self.tie_order)
        rank_of_column[self.tie_order] = np.arange(len(self.tie_order))
        batch_size = max(1, _MAX_SCORES_AT_ONCE // len(self.tie_order))
        for start in range(0, len(rows), batch_size):
            batch = slice(start, start + batch_size)
            scores = self.scores(rows[batch])
            if self.allowed is not None:
                scores[:, ~self.allowed] = -np.inf
            if self.excluded is not None:
                _exclude(self.excluded, rows[batch], scores)
            _select_highest(scores, rank_of_column, keys[batch], ranks[batch])
        return np.where(ranks == NO_LABEL, NO_LABEL, self.tie_order[ranks]), -keys


class ListMaker(NamedTuple):
    """Makes lists with `for_known` for the known codes. All unknown ones get the same list, from `fallback_scores`."""

    for_known: Callable[[np.ndarray, int], Lists]
    fallback_scores: np.ndarray
    tie_order: np.ndarray  # of the codes that may be listed

    def __call__(self, codes: np.ndarray, n: int) -> Lists:
        n = min(n, len(self.tie_order))
        is_known = codes != UNKNOWN
        listed = np.empty((len(codes), n), np.int64)
        scores = np.empty((len(codes), n))
        if n:
            listed[is_known], scores[is_known] = self.for_known(codes[is_known], n)
        if not is_known.all():
            fallback = self.tie_order[np.argsort(-self.fallback_scores[self.tie_order], kind="stable")[:n]]
            listed[~is_known] = fallback
            scores[~is_known] = self.fallback_scores[fallback]
        return listed, scores


def by_popularity(counts: np.ndarray) -> np.ndarray:
    """Return the codes by falling count."""
    return np.argsort(-counts, kind="stable")


def same_scores(scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `scores` for each of `rows`."""
    return np.tile(scores, (len(rows), 1))


class ListRequest(NamedTuple):
    """The ids to make lists for, and their codes."""

    ids: pa.Array
    codes: np.ndarray


class ListFormat(NamedTuple):
    """What the lists hold: up to `n` of the ids `listed`, in a table whose two id columns have these `names`."""

    listed: Ids
    n: int
    names: tuple[str, str]

    def schema(self, request: ListRequest) -> pa.Schema:
        types = [request.ids.type, self.listed.values.type, pa.float64(), pa.int32()]
        added = [f"_{name}" if name in self.names else name for name in ("score", "rank")]
        return pa.schema(zip([*self.names, *added], types, strict=True))


def lists_from(maker: ListMaker, request: ListRequest, form: ListFormat) -> Table:
    """Return the lists of a maker that serves every id. A few lists are made in this process."""
    if len(request.ids) <= _MIN_LISTS_PER_TASK:
        return as_table(_list_rows((request, maker), form.listed, form.n, form.schema(request)))
    return lists_on_workers(partial(zip_with_value, maker), request, form)


def lists_on_workers(
    zip_with_makers: Callable[[engine.Blocks], engine.Blocks], request: ListRequest, form: ListFormat
) -> Table:
    """Return lists that the workers make and keep. `zip_with_makers` pairs each `ListRequest` with a `ListMaker`."""
    n_lists = len(request.ids)
    even_size = max(_MIN_LISTS_PER_TASK, math.ceil(n_lists / (4 * engine.cores())))
    size = max(1, min(even_size, _MAX_ENTRIES_PER_TASK // min(form.n, len(form.listed))))
    batches = np.split(np.arange(n_lists), range(size, n_lists, size))
    requests = [ListRequest(request.ids.take(batch), request.codes[batch]) for batch in batches]
    blocks = engine.Blocks([engine.Partition(number, iter, ([batch],)) for number, batch in enumerate(requests)])
    schema = form.schema(request)
    tables = zip_with_makers(blocks).map(_list_rows, engine.broadcast("ids", form.listed), form.n, schema)
    return Table.from_source(ComputedSource(tables.per_partition("recommend", next), schema))


def zip_with_value(value: object, blocks: engine.Blocks) -> engine.Blocks:
    """Pair each block with `value`, which goes to each worker once."""
    return blocks.map(_pair, engine.broadcast("model", value))


def _pair(block: object, value: object) -> tuple[object, object]:
    return block, value


def _list_rows(paired: tuple[ListRequest, ListMaker], ids: Ids, n: int, schema: pa.Schema) -> pa.Table:
    request, maker = paired
    listed, scores = maker(request.codes, n)
    rows, positions = np.nonzero(listed != NO_LABEL)
    columns = [request.ids.take(rows), ids.values.take(listed[rows, positions]), scores[rows, positions], positions + 1]
    return pa.Table.from_arrays(columns, schema=schema)


@kernel(writes=("scores",))
def _exclude(excluded: Sparse, rows: np.ndarray, scores: np.ndarray) -> None:
    for i in range(len(rows)):
        for column in row_of(excluded, rows[i])[0]:
            scores[i, unsigned(column)] = -np.inf


@kernel(writes=("keys", "ranks"))
def _select_highest(scores: np.ndarray, rank_of_column: np.ndarray, keys: np.ndarray, ranks: np.ndarray) -> None:
    for row in range(len(scores)):
        row_scores = scores[row]
        threshold = -np.inf
        for column in range(len(row_scores)):
            if row_scores[column] >= threshold:
                insert_sorted(keys[row], ranks[row], -row_scores[column], rank_of_column[column])
                threshold = -keys[row, -1]
