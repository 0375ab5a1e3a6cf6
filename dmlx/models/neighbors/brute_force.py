"""Brute-force search for the exact nearest neighbours, at 2 × columns float32 operations a pair of rows.

A rough score gives a lower and an upper bound on each key. A query keeps its k lowest upper bounds, and notes each row
whose lower bound is within them. Only the rows that are still within them at the end, which are about k, are measured
in float64. So rounding sets the speed, and cannot change the answer.
"""

from typing import NamedTuple

import numpy as np

from dmlx.data.encoding import NO_TERM
from dmlx.intrinsics import lowest_bit
from dmlx.jit import helper, kernel, signed, subroutine, unsigned
from dmlx.models.neighbors.points import COSINE, MANHATTAN, Points, clear_list, copy_list, exact_key, insert
from dmlx.models.neighbors.simd import (
    LANES,
    TILE,
    absolute,
    add,
    load,
    load_line,
    multiply,
    multiply_add,
    not_above,
    reduce_sum,
    shifted,
    splat,
    splat_line,
    store,
    store_line,
)
from dmlx.models.neighbors.tiles import (
    ABSOLUTES,
    LARGEST_ROUGH,
    PRODUCTS,
    SMALLEST_ROUGH,
    Tile,
    as_level_lines,
    empty_lines,
    fill_tile,
    load_terms,
    maximum,
    minimum,
    padded,
    prefetch_row,
    rounding_slack,
    score_rows,
    shared_levels,
)
from dmlx.sampling.streams import permutation

_CHUNK_ROWS = 64  # whose scores are computed before any is looked at
_LIMITS, _MARGINS, _ONE_HOT_VALUES = range(3)  # the lines of `_Scratch.by_query`


class RoughRows(NamedTuple):
    """The training rows in float32. They are shuffled, since in sorted data nearly every row would beat the last."""

    positions: np.ndarray  # int64 (rows,): where each row was before
    terms: np.ndarray  # float32 (rows, ordered columns), times −2 unless the metric is Manhattan
    biases: np.ndarray  # float32 (rows,): the row's own part of a lower bound
    margins: np.ndarray  # float32 (rows,): its part of the distance from a lower bound to an upper one

    @classmethod
    def of(cls, rows: Points, metric: int) -> "RoughRows":
        n_rows = len(rows.active)
        terms = np.empty((n_rows, len(rows.matrix.factors)), np.float32)
        rough = cls(permutation(0, np.arange(n_rows), n_rows), terms, *np.empty((2, n_rows), np.float32))
        _fill_rough_rows(rows, metric, rough)
        return rough


class _Scratch(NamedTuple):
    """Working space for one tile of queries. Bounds here leave out the query's own bias."""

    lines: np.ndarray  # this and the next are those of a `Tile`
    square: np.ndarray
    scores: np.ndarray  # a line for each row of a chunk
    by_query: np.ndarray
    hits: np.ndarray  # int64 (2, _CHUNK_ROWS): rows of the chunk, and a mask of the queries that may want each
    upper_bounds: np.ndarray  # float32 (queries, k rounded up to LANES), rising
    n_noted: np.ndarray  # int64 (queries,)
    noted_rows: np.ndarray  # int32 (queries, capacity)
    noted_scores: np.ndarray  # float32 (queries, capacity)
    nearest: np.ndarray  # float64 (queries, 2, k rounded up to LANES)


def search_all_rows(
    queries: Points,
    chosen: np.ndarray,
    rows: Points,
    rough: RoughRows,
    metric: int,
    keys: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Fill the rows `chosen` of `keys` and `positions`, both (queries, k), with those queries' nearest rows."""
    k = keys.shape[1]
    n_lanes = min(TILE, len(chosen))
    capacity = 4 * k + 64
    scratch = _Scratch(
        *Tile.empty(len(rows.matrix.factors)),
        empty_lines(_CHUNK_ROWS),
        empty_lines(3),
        np.empty((2, _CHUNK_ROWS), np.int64),
        np.empty((n_lanes, padded(k)), np.float32),
        np.empty(n_lanes, np.int64),
        np.empty((n_lanes, capacity), np.int32),
        np.empty((n_lanes, capacity), np.float32),
        np.empty((n_lanes, 2, padded(k))),
    )
    level_lines = as_level_lines(queries.active[chosen])
    _search_tiles(queries, chosen.astype(np.int32), level_lines, rows, rough, metric, scratch, keys, positions)


@kernel(writes=("rough",))
def _fill_rough_rows(rows: Points, metric: int, rough: RoughRows) -> None:
    width = len(rows.matrix.factors)
    for i in range(len(rough.positions)):
        row = rough.positions[i]
        prefetch_row(rows.matrix, rough.positions[min(i + 8, len(rough.positions) - 1)], min(width, 64))
        for column in range(0, width, LANES):
            terms = multiply(load_terms(rows.matrix, row, column), 1.0 if metric == MANHATTAN else -2.0)
            store(rough.terms[i], column, width - column, terms)
        rough.biases[i], rough.margins[i] = _bias_and_margin(rows, row, metric)
        if not rough.margins[i] < np.inf:
            rough.terms[i] = 0


@helper
def _bias_and_margin(points: Points, row: int, metric: int) -> tuple[float, float]:
    """Return a row's parts of the bounds. One that is too large for float32 gets bounds that rule nothing out."""
    n_levels = 0
    for term in points.active[row]:
        n_levels += term != NO_TERM
    sizes = splat(0.0)
    for column in range(0, len(points.matrix.factors), LANES):
        terms = load_terms(points.matrix, row, column)
        sizes = add(sizes, absolute(terms)) if metric == MANHATTAN else multiply_add(terms, terms, sizes)
    size = 1.0 if metric == COSINE else reduce_sum(sizes) + n_levels
    if not size < LARGEST_ROUGH:
        return -np.inf, np.inf
    error = size * rounding_slack(len(points.matrix.factors) + points.active.shape[1]) + SMALLEST_ROUGH
    return (n_levels if metric == MANHATTAN else size) - error, 2 * error


@kernel(writes=("chosen", "scratch", "keys", "positions"))
def _search_tiles(
    queries: Points,
    chosen: np.ndarray,
    level_lines: np.ndarray,
    rows: Points,
    rough: RoughRows,
    metric: int,
    scratch: _Scratch,
    keys: np.ndarray,
    positions: np.ndarray,
) -> None:
    k = keys.shape[1]
    for tile in range(len(level_lines)):
        members = chosen[tile * TILE : (tile + 1) * TILE]
        _start_tile(queries, members, metric, scratch)
        for start in range(0, len(rough.positions), _CHUNK_ROWS):
            n_rows = _score_chunk(level_lines[tile], rows, rough, start, metric, scratch)
            for hit in range(_find_hits(n_rows, len(members), scratch)):
                line = scratch.hits[0, hit]
                mask = scratch.hits[1, hit]
                while mask:
                    lane = unsigned(lowest_bit(mask))
                    mask &= mask - 1
                    _note_row(start + line, scratch.scores[unsigned(line), lane], rough, lane, k, scratch)
                    if scratch.n_noted[lane] == scratch.noted_rows.shape[1]:
                        _review_notes(queries, members[lane], rows, rough, metric, signed(lane), 2 * k, scratch)
        for member in range(len(members)):
            _review_notes(queries, members[member], rows, rough, metric, member, signed(0), scratch)
            copy_list(scratch.nearest[member], keys[members[member]], positions[members[member]])


@helper
def _start_tile(queries: Points, members: np.ndarray, metric: int, scratch: _Scratch) -> None:
    fill_tile(queries.matrix, members, scratch.lines, scratch.square)
    store_line(scratch.by_query, _LIMITS, splat_line(np.inf))
    store_line(scratch.by_query, _ONE_HOT_VALUES, splat_line(1))
    for lane in range(len(members)):
        scratch.by_query[_MARGINS, lane] = _bias_and_margin(queries, members[lane], metric)[1]
        if metric == COSINE:
            scratch.by_query[_ONE_HOT_VALUES, lane] = queries.one_hot_values[members[lane]]
        scratch.upper_bounds[lane] = np.inf
        scratch.n_noted[lane] = 0
        clear_list(scratch.nearest[lane])


@helper
def _score_chunk(
    level_lines: np.ndarray, rows: Points, rough: RoughRows, start: int, metric: int, scratch: _Scratch
) -> int:
    """Fill `scratch.scores` with the lower bounds of the rows from `start` on, and return their number."""
    terms = rough.terms[start : start + _CHUNK_ROWS]
    if metric == MANHATTAN:
        score_rows(ABSOLUTES, scratch.lines, terms, rough.biases[start:], scratch.scores)
    else:
        score_rows(PRODUCTS, scratch.lines, terms, rough.biases[start:], scratch.scores)
    for line in range(len(terms) if len(level_lines) else 0):
        row = unsigned(rough.positions[start + line])
        factors = multiply(
            load_line(scratch.by_query, _ONE_HOT_VALUES), -2 * (rows.one_hot_values[row] if metric == COSINE else 1.0)
        )
        shared = shared_levels(level_lines, rows.active[row])
        store_line(scratch.scores, line, multiply_add(shared, factors, load_line(scratch.scores, line)))
    return len(terms)


@helper
def _find_hits(n_rows: int, n_queries: int, scratch: _Scratch) -> int:
    """List the chunk's rows that are within some query's limit, and return their number."""
    limits = load_line(scratch.by_query, _LIMITS)
    used_lanes = signed(~unsigned(0) >> unsigned(64 - n_queries))
    n_hits = 0
    for line in range(n_rows):
        mask = not_above(load_line(scratch.scores, line), limits) & used_lanes
        scratch.hits[0, unsigned(n_hits)] = line
        scratch.hits[1, unsigned(n_hits)] = mask
        n_hits += mask != 0
    return n_hits


@helper
def _note_row(row: int, score: float, rough: RoughRows, lane: int, k: int, scratch: _Scratch) -> None:
    """Note a row for one query, and lower that query's limit to its k-th upper bound."""
    n_noted = unsigned(scratch.n_noted[lane])
    scratch.noted_rows[lane, n_noted] = row
    scratch.noted_scores[lane, n_noted] = score
    scratch.n_noted[lane] += 1
    bound = score + (rough.margins[unsigned(row)] + scratch.by_query[_MARGINS, lane])
    bound = bound if bound < np.inf else np.float32(np.inf)  # NaN too
    bounds = scratch.upper_bounds[lane]
    carried = splat(bound)
    for start in range(0, len(bounds), LANES):
        old = load(bounds, start, LANES)
        later = maximum(old, bound)
        store(bounds, start, LANES, minimum(shifted(carried, later), old))
        carried = later
    scratch.by_query[_LIMITS, lane] = bounds[unsigned(k - 1)]


@subroutine
def _review_notes(
    queries: Points,
    query: int,
    rows: Points,
    rough: RoughRows,
    metric: int,
    lane: int,
    max_kept: int,
    scratch: _Scratch,
) -> None:
    """Drop a query's noted rows that are beyond its limit. If more than `max_kept` are left, measure those."""
    noted_rows = scratch.noted_rows[lane]
    noted_scores = scratch.noted_scores[lane]
    limit = scratch.by_query[_LIMITS, lane]
    n_kept = 0
    for i in range(scratch.n_noted[lane]):
        score = noted_scores[i]
        noted_rows[unsigned(n_kept)] = noted_rows[i]
        noted_scores[unsigned(n_kept)] = score
        n_kept += not score > limit
    if n_kept > max_kept:
        for i in range(n_kept):
            position = rough.positions[unsigned(noted_rows[i])]
            insert(scratch.nearest[lane], exact_key(queries, signed(query), rows, position, metric), position)
        n_kept = 0
    scratch.n_noted[lane] = n_kept
