"""Brute-force search for the exact nearest neighbours, at 2 × columns rough operations a pair of rows.

A rough score gives a lower and an upper bound on each key. A query keeps its k lowest upper bounds, and notes each row
whose lower bound is within them. Only the rows that are still within them at the end, which are about k, are measured
in float64. So rounding sets the speed, and cannot change the answer.
"""

from typing import NamedTuple

import numpy as np

from dmlx.intrinsics import lowest_bit
from dmlx.jit import helper, kernel, signed, subroutine, unsigned
from dmlx.models.neighbors.duplicates import possible_neighbors
from dmlx.models.neighbors.lanes import LANES, TILE, load, load_line, splat, splat_line
from dmlx.models.neighbors.points import COSINE, MANHATTAN, Points, clear_list, copy_list, exact_key, insert
from dmlx.models.neighbors.rough_rows import RoughRows, quickest_form
from dmlx.models.neighbors.tiles import (
    ABSOLUTES,
    PAIR_PRODUCTS,
    PRODUCTS,
    as_level_lines,
    empty_lines,
    maximum,
    minimum,
    padded,
    score_rows,
    shared_levels,
)
from dmlx.sampling.streams import permutation
from dmlx.simd import from_integers, multiply, multiply_add, not_above, shifted, store_first, store_line

_CHUNK_ROWS = 64  # whose scores are computed before any is looked at
_LIMITS, _MARGINS, _SCALES, _ONE_HOT_VALUES = range(4)  # the lines of `_QueryScratch.by_query`


def rough_training_rows(rows: Points, metric: int, k: int) -> RoughRows:
    """Return the rows that can be among a query's `k` nearest.

    They are shuffled, since in sorted data nearly every row would be nearer than the last.
    """
    positions = possible_neighbors(rows, k)
    order = positions[permutation(0, np.arange(len(positions)), len(positions))]
    return RoughRows.of(rows, order, metric, quickest_form(rows, metric), 1 if metric == MANHATTAN else -2)


class _QueryScratch(NamedTuple):
    """Working space for one tile of queries. Bounds here leave out the query's own bias."""

    lines: np.ndarray  # the queries' rough terms
    zeros: np.ndarray  # float32 (_CHUNK_ROWS,)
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
    scratch = _QueryScratch(
        empty_lines(rough.terms.shape[1]),
        np.zeros(_CHUNK_ROWS, np.float32),
        empty_lines(_CHUNK_ROWS),
        empty_lines(4),
        np.empty((2, _CHUNK_ROWS), np.int64),
        np.empty((n_lanes, padded(k)), np.float32),
        np.empty(n_lanes, np.int64),
        np.empty((n_lanes, capacity), np.int32),
        np.empty((n_lanes, capacity), np.float32),
        np.empty((n_lanes, 2, padded(k))),
    )
    scratch.lines.fill(0)  # stray bits in spare lanes could be subnormal, which is slow
    scratch.by_query.fill(1)
    level_lines = as_level_lines(queries.active[chosen])
    rough_queries = RoughRows.of(queries, chosen, metric, rough.form, 1)
    _search_tiles(queries, rough_queries, level_lines, rows, rough, metric, scratch, keys, positions)


@kernel(writes=("scratch", "keys", "positions"))
def _search_tiles(
    queries: Points,
    rough_queries: RoughRows,
    level_lines: np.ndarray,
    rows: Points,
    rough: RoughRows,
    metric: int,
    scratch: _QueryScratch,
    keys: np.ndarray,
    positions: np.ndarray,
) -> None:
    k = keys.shape[1]
    for tile in range(len(level_lines)):
        members = rough_queries.positions[tile * TILE : (tile + 1) * TILE]
        _start_tile(queries, rough_queries, tile * TILE, metric, scratch)
        for start in range(0, len(rough.positions), _CHUNK_ROWS):
            n_rows = _score_chunk(level_lines[tile], rows, rough, start, metric, scratch)
            for hit in range(_find_hits(n_rows, len(members), scratch)):
                line = scratch.hits[0, hit]
                mask = scratch.hits[1, hit]
                if start < 8 * k:  # the limits still fall quickly
                    mask &= not_above(load_line(scratch.scores, line), load_line(scratch.by_query, _LIMITS))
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
def _start_tile(queries: Points, rough: RoughRows, first: int, metric: int, scratch: _QueryScratch) -> None:
    store_line(scratch.by_query, _LIMITS, splat_line(np.inf))
    terms = rough.terms[first : first + TILE]
    for column in range(terms.shape[1]):
        for lane in range(len(terms)):
            scratch.lines[column, lane] = terms[lane, column]
    for lane in range(len(terms)):
        scratch.by_query[_MARGINS, lane] = rough.margins[first + lane]
        scratch.by_query[_SCALES, lane] = rough.scales[first + lane]
        if metric == COSINE:
            scratch.by_query[_ONE_HOT_VALUES, lane] = queries.one_hot_values[rough.positions[first + lane]]
        scratch.upper_bounds[lane] = np.inf
        scratch.n_noted[lane] = 0
        clear_list(scratch.nearest[lane])


@helper
def _score_chunk(
    level_lines: np.ndarray, rows: Points, rough: RoughRows, start: int, metric: int, scratch: _QueryScratch
) -> int:
    """Fill `scratch.scores` with the lower bounds of the rows from `start` on, and return their number."""
    terms = rough.terms[start : start + _CHUNK_ROWS]
    if rough.form == PAIR_PRODUCTS:
        score_rows(PAIR_PRODUCTS, scratch.lines, terms, scratch.zeros, scratch.scores)
        for line in range(len(terms)):
            row = unsigned(start + line)
            products = multiply(from_integers(load_line(scratch.scores, line)), load_line(scratch.by_query, _SCALES))
            store_line(scratch.scores, line, multiply_add(products, rough.scales[row], rough.biases[row]))
    elif rough.form == ABSOLUTES:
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
def _find_hits(n_rows: int, n_queries: int, scratch: _QueryScratch) -> int:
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
def _note_row(row: int, score: float, rough: RoughRows, lane: int, k: int, scratch: _QueryScratch) -> None:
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
        store_first(bounds, start, LANES, minimum(shifted(carried, later), old))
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
    scratch: _QueryScratch,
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
