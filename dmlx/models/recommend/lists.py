"""Top-n lists: of items for users, and of similar items or users. A task scores a few rows at a time against all."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.inputs import as_table
from dmlx.data.plan import Block
from dmlx.data.sources import ComputedSource
from dmlx.data.table import Table
from dmlx.jit import kernel, unsigned
from dmlx.models.neighbors.top_k import NO_LABEL, empty_top_k, insert_sorted
from dmlx.models.recommend.ids import UNKNOWN, Ids
from dmlx.models.recommend.sparse import Sparse, row_of

_CELLS_AT_ONCE, _MOST_LISTED_A_TASK, _FEWEST_A_TASK = 2**19, 2**19, 256

Lists = tuple[np.ndarray, np.ndarray]  # (rows, n): codes, padded with NO_LABEL, and falling scores


@dataclass(frozen=True)
class TopScores:
    """The columns with the highest `scores(rows)`, but for those that a row has in `excluded`."""

    scores: Callable[[np.ndarray], np.ndarray]  # codes -> a new float64 (codes, columns)
    preference: np.ndarray  # the columns, in the order in which they win ties
    excluded: Sparse | None

    def __call__(self, rows: np.ndarray, n: int) -> Lists:
        keys, ranks = empty_top_k(len(rows), n)
        rank_of, size = np.empty_like(self.preference), max(1, _CELLS_AT_ONCE // len(self.preference))
        rank_of[self.preference] = np.arange(len(rank_of))
        for band in (slice(start, start + size) for start in range(0, len(rows), size)):
            scores = self.scores(rows[band])
            if self.excluded is not None:
                _exclude(self.excluded, rows[band], scores)
            _select(scores, rank_of, keys[band], ranks[band])
        return np.where(ranks == NO_LABEL, NO_LABEL, self.preference[ranks]), -keys


class Lister(NamedTuple):
    """Lists by `best` for known codes. All unknown ones get the same, from the `fallback` scores."""

    best: Callable[[np.ndarray, int], Lists]
    fallback: np.ndarray
    preference: np.ndarray

    def __call__(self, codes: np.ndarray, n: int) -> Lists:
        n, is_known = min(n, len(self.fallback)), codes != UNKNOWN
        listed, scores = np.empty((len(codes), n), np.int64), np.empty((len(codes), n))
        listed[is_known], scores[is_known] = self.best(codes[is_known], n)
        if not is_known.all():
            common = self.preference[np.argsort(-self.fallback[self.preference], kind="stable")[:n]]
            listed[~is_known], scores[~is_known] = common, self.fallback[common]
        return listed, scores


def by_popularity(counts: np.ndarray) -> np.ndarray:
    return np.argsort(-counts, kind="stable")


def same_scores(scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.tile(scores, (len(rows), 1))


class Request(NamedTuple):
    """Ids to make lists for."""

    ids: pa.Array
    codes: np.ndarray


def list_table(
    request: Request, pair: Callable[[engine.Blocks], engine.Blocks], listed: Ids, n: int, names: tuple[str, str]
) -> Table:
    """The lists are made on the workers, and stay there. `pair` puts a `Lister` beside each block, a `Request`."""
    n_asked, schema = len(request.ids), _schema(request, listed, names)
    even = max(_FEWEST_A_TASK, -(-n_asked // (4 * engine.cores())))
    size = max(1, min(even, _MOST_LISTED_A_TASK // min(n, len(listed))))
    batches = np.split(np.arange(n_asked), range(size, n_asked, size))
    requests = [Request(request.ids.take(batch), request.codes[batch]) for batch in batches]
    blocks = pair(engine.Blocks([engine.Partition(at, iter, ([own],)) for at, own in enumerate(requests)]))
    parts = blocks.map(_list_rows, engine.broadcast("ids", listed), n, schema).per_partition("recommend", next)
    return Table.from_source(ComputedSource(parts, schema))


def list_with(request: Request, lister: Lister, listed: Ids, n: int, names: tuple[str, str]) -> Table:
    """As `list_table`, where one `Lister` serves all. A few lists are made in this process."""
    if len(request.ids) <= _FEWEST_A_TASK:
        return as_table(_list_rows((request, lister), listed, n, _schema(request, listed, names)))
    return list_table(request, partial(beside_shared, lister), listed, n, names)


def beside_shared(value: object, blocks: engine.Blocks) -> engine.Blocks:
    """(block, value) for each."""
    return blocks.map(_pair, engine.broadcast("model", value))


def _pair(block: object, value: object) -> tuple[object, object]:
    return block, value


def _schema(request: Request, listed: Ids, names: tuple[str, str]) -> pa.Schema:
    types = [request.ids.type, listed.values.type, pa.float64(), pa.int32()]
    return pa.schema(zip([*names, "score", "rank"], types, strict=True))


def codes_of(ids: Ids, asked: pa.Array, role: str) -> np.ndarray:
    return ids.codes(Block(0, pa.table({role: asked})), role, role)


def _list_rows(paired: tuple[Request, Lister], ids: Ids, n: int, schema: pa.Schema) -> pa.Table:
    (asked, codes), lister = paired
    listed, scores = lister(codes, n)
    rows, places = np.nonzero(listed != NO_LABEL)
    columns = [asked.take(rows), ids.values.take(listed[rows, places]), scores[rows, places], places + 1]
    return pa.Table.from_arrays(columns, schema=schema)


@kernel(writes=("scores",))
def _exclude(excluded: Sparse, rows: np.ndarray, scores: np.ndarray) -> None:
    for at in range(len(rows)):
        for column in row_of(excluded, rows[at])[0]:
            scores[at, unsigned(column)] = -np.inf


@kernel(writes=("keys", "ranks"))
def _select(scores: np.ndarray, rank_of: np.ndarray, keys: np.ndarray, ranks: np.ndarray) -> None:
    for row in range(len(scores)):
        own, least = scores[row], -np.inf
        for column in range(len(own)):
            if own[column] >= least:
                insert_sorted(keys[row], ranks[row], -own[column], rank_of[column])
                least = -keys[row, -1]
