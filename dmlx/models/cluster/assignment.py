"""The assignment step of k-means: each row's nearest centre, and the sums that move the centres.

A float32 product gives a lower bound on a row's distance to each centre, with an allowance for rounding. If that leaves
more than one centre in question, float64 distances decide. So a label is exact, and depends on no other row.

Each row also gets a *gap*: a lower bound on how much further its second centre is than its first. When the centres
move, the gap shrinks by at most the move of the row's own centre plus the longest move of another (Hamerly, 2010).
While it stays positive the label cannot change, and the row is not even read.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dmlx.data.encoding import NO_TERM
from dmlx.jit import helper, kernel, read_only, reordering_helper, subroutine, unsigned
from dmlx.models.cluster.rows import KMeansRows, squared_distance
from dmlx.models.neighbors.lanes import LANES, TILE, load, load_line, splat, splat_line, transpose
from dmlx.models.neighbors.tiles import (
    LARGEST_ROUGH,
    PRODUCTS,
    SMALLEST_ROUGH,
    RawTerms,
    empty_lines,
    fill_tile,
    load_terms,
    maximum,
    minimum,
    padded,
    rounding_slack,
    score_rows,
    squared_norms,
)
from dmlx.simd import add, if_less, multiply, multiply_add, square_root, store_first, store_line, subtract

# An array of totals has a row for each cluster: the weighted sums of its rows' terms, and then these three columns.
WEIGHT = -3
COUNT = -2
SQUARES = -1  # the weighted sum of the rows' squared distances to the centre
NO_TOTALS = np.empty((0, 0))

_SHRINK = np.float32(1 - 2.0**-20)  # keeps a lower bound one, in spite of rounding
_LABEL, _GAP, _LIMIT, _LEVELS = range(4)  # the lines of `ReassignScratch.results`
_NO_SQUARES = np.empty(0)


class Centres(NamedTuple):
    """Centres as the kernels take them."""

    terms: np.ndarray  # float64 (centres, terms)
    level_squares: np.ndarray  # float64 (centres,): the squared norms of the categorical terms
    rough: np.ndarray  # float32 (centres, ordered columns): −2 c
    rough_levels: np.ndarray  # float32 (categorical terms, centres rounded up to LANES): −2 c
    biases: np.ndarray  # float32 (centres,): |c|², less the allowance for rounding
    drifts: np.ndarray  # float32 (centres,): how far the gaps of a centre's rows have shrunk since the earlier centres

    @classmethod
    def of(cls, terms: np.ndarray, n_dense: int, n_categorical: int, earlier: np.ndarray | None = None) -> "Centres":
        k, n_terms = terms.shape
        rough = np.empty((k, n_dense), np.float32)
        rough_levels = np.zeros((n_terms - n_dense, padded(k)), np.float32)
        derived = (np.empty(k), rough, rough_levels, np.empty(k, np.float32), np.empty(k, np.float32))
        _prepare(terms, terms if earlier is None else earlier, n_categorical, *derived)
        return read_only(cls(terms, *derived))


class Assignment(NamedTuple):
    """Each row's nearest centre and gap. With a gap of 0, the label may be any centre."""

    labels: np.ndarray  # int32 (rows,)
    gaps: np.ndarray  # float32 (rows,)

    @classmethod
    def unknown(cls, n_rows: int) -> "Assignment":
        return cls(np.zeros(n_rows, np.int32), np.zeros(n_rows, np.float32))


class ReassignScratch(NamedTuple):
    """Working space for `reassign`."""

    lines: np.ndarray  # this and the next are those of a `Tile`
    square: np.ndarray
    scores: np.ndarray  # a line for each centre
    level_scores: np.ndarray  # LANES lines
    results: np.ndarray
    pending: np.ndarray  # int32 (rows,): the positions of the rows whose gaps have closed

    @classmethod
    def empty(cls, max_rows: int, n_dense: int, k: int) -> "ReassignScratch":
        n_lines = padded(n_dense)
        lines = empty_lines(3 * LANES + n_lines + padded(k))  # small fits spend more on allocating than on rows
        return cls(
            lines[3 * LANES : 3 * LANES + n_lines],
            lines.reshape(-1, LANES)[:LANES],
            lines[3 * LANES + n_lines :],
            lines[LANES : 2 * LANES],
            lines[2 * LANES : 3 * LANES],
            np.empty(max_rows, np.int32),
        )


def reassign(
    rows: KMeansRows, centres: Centres, assignment: Assignment, scratch: ReassignScratch, changes: np.ndarray
) -> bool:
    """Bring `assignment` from the earlier centres up to these. Return whether some row was too large for float32.

    Unless `changes` is `NO_TOTALS`, each row whose label changes is moved between those `zero_totals`, in order.
    """
    return _reassign(rows.matrix, rows.active, rows.weights, centres, *assignment, scratch, changes)


def nearest_centres(rows: KMeansRows, centres: Centres) -> tuple[np.ndarray, bool]:
    """Return each row's int32 label, and whether some row was too large for float32. Ties go to the first centre."""
    assignment = Assignment.unknown(rows.n_rows)
    scratch = ReassignScratch.empty(rows.n_rows, len(rows.centres), len(centres.terms))
    return assignment.labels, reassign(rows, centres, assignment, scratch, NO_TOTALS)


def zero_totals(centres: Centres) -> np.ndarray:
    """Return the totals of no rows, padded for the kernels: whole aligned vectors are far quicker to add to."""
    k, n_terms = centres.terms.shape
    width = padded(n_terms) + LANES // 2
    totals = empty_lines(math.ceil(2 * k * width / TILE)).ravel().view(np.float64)[: k * width].reshape(k, width)
    totals.fill(0)
    return totals


def without_padding(totals: np.ndarray, centres: Centres) -> np.ndarray:
    """Return `zero_totals`, once rows have been added to them, as an ordinary array of totals."""
    return np.concatenate([totals[:, : centres.terms.shape[1]], totals[:, WEIGHT:]], axis=1)


def cluster_totals(rows: KMeansRows, centres: Centres, labels: np.ndarray) -> np.ndarray:
    """Return the totals of the rows that have each label."""
    totals = zero_totals(centres)
    _measure_rows(rows.matrix, rows.active, rows.weights, centres, labels, totals, _NO_SQUARES)
    return without_padding(totals, centres)


def label_squares(rows: KMeansRows, centres: Centres, labels: np.ndarray) -> np.ndarray:
    """Return each row's float64 squared distance to the centre that its label names."""
    squares = np.empty(rows.n_rows)
    _measure_rows(rows.matrix, rows.active, rows.weights, centres, labels, NO_TOTALS, squares)
    return squares


@kernel(writes=("level_squares", "rough", "rough_levels", "biases", "drifts"))
def _prepare(
    terms: np.ndarray,
    earlier: np.ndarray,
    n_categorical: int,
    level_squares: np.ndarray,
    rough: np.ndarray,
    rough_levels: np.ndarray,
    biases: np.ndarray,
    drifts: np.ndarray,
) -> None:
    """Fill the fields of `Centres`."""
    n_dense = rough.shape[1]
    longest = second_longest = np.float32(0)
    for centre in range(len(terms)):
        level_squares[centre] = _squared_norm(terms[centre, n_dense:])
        square = _squared_norm(terms[centre])
        is_small = square < LARGEST_ROUGH  # any other centre is never ruled out
        biases[centre] = square * (1 - rounding_slack(n_dense + n_categorical)) if is_small else -np.inf
        for term in range(n_dense):
            rough[centre, term] = -2 * terms[centre, term] if is_small else 0
        for level in range(len(rough_levels)):
            rough_levels[level, centre] = -2 * terms[centre, unsigned(n_dense + level)] if is_small else 0
        drifts[centre] = np.sqrt(squared_move(terms[centre], earlier[centre]))
        second_longest = max(second_longest, min(longest, drifts[centre]))
        longest = max(longest, drifts[centre])
    for centre in range(len(terms)):
        other = second_longest if drifts[centre] == longest else longest
        drifts[centre] = (drifts[centre] + other) / _SHRINK + SMALLEST_ROUGH


@reordering_helper
def _squared_norm(terms: np.ndarray) -> float:
    square = 0.0
    for term in range(len(terms)):
        square += terms[term] * terms[term]
    return square


@reordering_helper
def squared_move(centre: np.ndarray, earlier: np.ndarray) -> float:
    """Return the squared distance between two places of a centre."""
    square = 0.0
    for term in range(len(centre)):
        square += (centre[term] - earlier[term]) ** 2
    return square


@kernel(writes=("labels", "gaps", "scratch", "changes"))
def _reassign(
    matrix: RawTerms,
    active: np.ndarray,
    weights: np.ndarray,
    centres: Centres,
    labels: np.ndarray,
    gaps: np.ndarray,
    scratch: ReassignScratch,
    changes: np.ndarray,
) -> bool:
    pending = scratch.pending[: _shrink_gaps(centres.drifts, labels, gaps, scratch.pending)]
    has_large_row = False
    for start in range(0, len(pending), TILE):
        positions = pending[start : start + TILE]
        fill_tile(matrix, pending[start:], scratch.lines, scratch.square)
        score_rows(PRODUCTS, scratch.lines, centres.rough, centres.biases, scratch.scores)
        sizes = squared_norms(scratch.lines, len(matrix.centres))
        if active.shape[1]:
            _add_level_scores(active, positions, centres, scratch)
            sizes = add(sizes, load_line(scratch.results, _LEVELS))
        _rank_scores(
            scratch.scores[: len(centres.terms)], sizes, len(matrix.centres) + active.shape[1], scratch.results
        )
        for lane in range(len(positions)):
            row = unsigned(positions[lane])
            label = np.int32(scratch.results[_LABEL, lane])
            gaps[row] = scratch.results[_GAP, lane]
            if not gaps[row] > 0:
                limit = scratch.results[_LIMIT, lane]
                has_large_row |= not limit < np.inf
                label = _nearest_within(matrix, active, positions[lane], centres, scratch.scores, lane, limit)
            if len(changes) and label != labels[row]:
                _move_row(matrix, active, weights, positions[lane], centres, labels[row], label, changes)
            labels[row] = label
    return has_large_row


@helper
def _shrink_gaps(drifts: np.ndarray, labels: np.ndarray, gaps: np.ndarray, pending: np.ndarray) -> int:
    """Allow for the centres' moves, list the rows whose gaps have closed in `pending`, and return their number."""
    n_pending = 0
    for row in range(len(labels)):
        gap = (gaps[row] - drifts[np.uint32(labels[row])]) * _SHRINK
        gaps[row] = gap
        pending[unsigned(n_pending)] = row
        n_pending += not gap > 0
    return n_pending


@helper
def _add_level_scores(active: np.ndarray, positions: np.ndarray, centres: Centres, scratch: ReassignScratch) -> None:
    """Add the categorical terms' products to a tile's scores, and put their squared norms in the line `_LEVELS`."""
    n_dense = centres.rough.shape[1]
    for first_centre in range(0, len(centres.terms), LANES):
        for first_lane in range(0, TILE, LANES):
            for lane in range(LANES):
                sums = splat(np.float32(0))
                n_levels = 0
                for term in active[unsigned(positions[min(first_lane + lane, len(positions) - 1)])]:
                    if term != NO_TERM:
                        sums = add(sums, load(centres.rough_levels[unsigned(term - n_dense)], first_centre, LANES))
                        n_levels += 1
                store_first(scratch.square, lane * LANES, LANES, sums)
                scratch.results[_LEVELS, first_lane + lane] = n_levels
            transpose(scratch.level_scores, first_lane, scratch.square)
        for line in range(min(LANES, len(centres.terms) - first_centre)):
            scores = add(load_line(scratch.scores, first_centre + line), load_line(scratch.level_scores, line))
            store_line(scratch.scores, first_centre + line, scores)


@helper
def _rank_scores(scores: np.ndarray, sizes: Any, n_columns: int, results: np.ndarray) -> None:
    """Give each row of a tile its best label, its gap, and a limit on the score of its nearest centre.

    `sizes` are the rows' squared norms. The gap is NaN or not positive where rounding could have misled.
    """
    best = second = splat_line(np.inf)
    labels = splat_line(0)
    for centre in range(len(scores)):
        line = load_line(scores, centre)
        second = minimum(maximum(line, best), second)
        labels = if_less(line, best, centre, labels)
        best = minimum(line, best)
    slack = rounding_slack(n_columns)
    offsets = multiply_add(sizes, 1 - slack, -SMALLEST_ROUGH)  # a score plus this is a lower bound on a square
    # The bound is at most 2 slack (|x|² + |c|²) too low, and |c|² is at most 2 |x|² + 2 |x − c|².
    upper = multiply(
        add(add(best, offsets), multiply_add(sizes, 7 * slack, 4 * SMALLEST_ROUGH)), 1 / max(1 - 5 * slack, 0.0)
    )
    upper = if_less(sizes, LARGEST_ROUGH, if_less(0, upper, upper, np.inf), np.inf)
    lower = add(second, offsets)
    store_line(results, _LABEL, labels)
    store_line(results, _GAP, subtract(multiply(square_root(lower), _SHRINK), square_root(upper)))
    store_line(results, _LIMIT, subtract(upper, offsets))


@subroutine
def _nearest_within(
    matrix: RawTerms, active: np.ndarray, row: int, centres: Centres, scores: np.ndarray, lane: int, limit: float
) -> np.int32:
    """Return the nearest of the centres whose scores in a lane are not above `limit`."""
    label = 0
    lowest = np.inf
    for centre in range(len(centres.terms)):
        if not scores[centre, unsigned(lane)] > limit:
            square = squared_distance(matrix, active, row, centres.terms[centre], centres.level_squares[centre])
            if square < lowest:
                label = centre
                lowest = square
    return np.int32(label)


@subroutine
def _move_row(
    matrix: RawTerms,
    active: np.ndarray,
    weights: np.ndarray,
    row: int,
    centres: Centres,
    source: int,
    target: int,
    totals: np.ndarray,
) -> None:
    weight = weights[row] if len(weights) else 1.0
    for label, sign in ((source, -1.0), (target, 1.0)):
        square = squared_distance(matrix, active, row, centres.terms[label], centres.level_squares[label])
        _add_row(matrix, active, row, sign * weight, sign, square, totals[label])


@helper
def _add_row(
    matrix: RawTerms, active: np.ndarray, row: int, weight: float, count: float, square: float, totals: np.ndarray
) -> None:
    for column in range(0, len(matrix.centres), LANES):
        store_first(
            totals, column, LANES, multiply_add(load_terms(matrix, row, column), weight, load(totals, column, LANES))
        )
    for column in range(active.shape[1]):
        if active[unsigned(row), column] != NO_TERM:
            totals[unsigned(active[unsigned(row), column])] += weight
    totals[unsigned(len(totals) + WEIGHT)] += weight
    totals[unsigned(len(totals) + COUNT)] += count
    totals[unsigned(len(totals) + SQUARES)] += weight * square


@kernel(writes=("totals", "squares"))
def _measure_rows(
    matrix: RawTerms,
    active: np.ndarray,
    weights: np.ndarray,
    centres: Centres,
    labels: np.ndarray,
    totals: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Add the rows to `totals` or, if there are none, fill `squares`."""
    for row in range(len(labels)):
        label = unsigned(labels[row])
        square = squared_distance(matrix, active, row, centres.terms[label], centres.level_squares[label])
        if len(totals):
            _add_row(matrix, active, row, weights[row] if len(weights) else 1.0, 1.0, square, totals[label])
        else:
            squares[row] = square
