"""Each row's nearest centre, and the sums that move the centres.

A float32 matrix product scores every centre by |c|² − 2 x·c. The winner is then measured in float64, and so is any
centre that rounding could have put behind it. So the result is exact, and depends on no other row. The product is
written out here, because with few columns BLAS spends more on packing and on storing scores than on arithmetic.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dmlx.data.encoding import NO_TERM, Terms
from dmlx.intrinsics import choose, count_bits, lowest_bit, prefetch
from dmlx.jit import helper, kernel, subroutine, unsigned
from dmlx.models.cluster.simd import (
    LANES,
    least,
    lesser,
    load,
    multiply_add,
    not_above,
    spread,
    standardised,
    store,
    total,
)
from dmlx.models.neighbors.search import LARGEST_ROUGH, SMALLEST_ROUGH

_PANEL, _TILE = 2 * LANES, 32  # the centres that share registers, and the rows that share the cache


@dataclass(frozen=True)
class Narrow:
    """Dense terms kept as the float32 values that they come from, in half the memory. Indexing gives the terms."""

    values: np.ndarray  # float32 (rows, ordered columns), with NaN for missing
    centres: np.ndarray
    factors: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, places: slice | np.ndarray) -> np.ndarray:
        values = self.values[places]
        return np.where(np.isnan(values), 0.0, (values - self.centres) * self.factors)

    def __sizeof__(self) -> int:
        return self.values.nbytes


class Rows(NamedTuple):
    """Encoded rows of positive weight."""

    dense: Any  # float64 (rows, ordered columns); `Narrow` only in the blocks of a fit
    active: np.ndarray  # int32 (rows, categorical columns)
    weights: np.ndarray  # float64 (rows,)
    numbers: np.ndarray  # int64 (rows,), rising: where each row is in the table

    def take(self, places: np.ndarray) -> "Rows":
        return Rows(*(values[places] for values in self))

    def as_centres(self, n_terms: int) -> np.ndarray:
        centres = np.zeros((len(self.dense), n_terms))
        centres[:, : self.dense.shape[1]] = self.dense
        rows, columns = np.nonzero(self.active != NO_TERM)
        centres[rows, self.active[rows, columns]] = 1
        return centres


class Totals(NamedTuple):
    """Of the rows nearest to each centre."""

    sums: np.ndarray  # float64 (centres, terms), weighted
    weights: np.ndarray  # float64 (centres,)
    counts: np.ndarray  # int64 (centres,)
    squares: np.ndarray  # float64 (centres,): weighted squared distances


class _Centres(NamedTuple):
    terms: np.ndarray  # float64 (centres, terms)
    squares: np.ndarray  # float64 (centres,)
    category_squares: np.ndarray  # the part of `squares` that the categorical terms make up


class _Source(NamedTuple):
    """Rows as a kernel takes them. One of `wide` and `narrow` is empty."""

    wide: np.ndarray
    narrow: np.ndarray
    centres: np.ndarray
    factors: np.ndarray
    bytes: np.ndarray  # uint8 (rows, bytes a row): the other one
    active: np.ndarray


class _Scratch(NamedTuple):
    panels: np.ndarray  # float32 (panels, terms + 1, _PANEL): −2 c, and last |c|², which is infinite for padding
    wide: np.ndarray  # float64 (_TILE, ordered columns)
    rough: np.ndarray  # float32 (_TILE, ordered columns)
    scores: np.ndarray  # float32 (_TILE, panels × _PANEL)
    best: np.ndarray  # float32 (_TILE,)


def nearest(rows: Rows | Terms, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(int32 labels, float64 squared distances). Ties go to the first centre."""
    return _assign(Terms(*rows[:2]), np.empty(0), centres, _no_totals(centres[:0]))


def totals_of(rows: Rows, centres: np.ndarray) -> Totals:
    totals = _no_totals(centres)
    _assign(Terms(*rows[:2]), rows.weights, centres, totals)
    return totals


def squared_distances(rows: Rows | Terms, centres: np.ndarray) -> np.ndarray:
    """float64 (rows, centres)."""
    out = np.empty((len(rows.dense), len(centres)))
    _fill_distances(Terms(*rows[:2]), _prepared(centres, rows.dense.shape[1]), out)
    return out


def _no_totals(centres: np.ndarray) -> Totals:
    k = len(centres)
    return Totals(np.zeros(centres.shape), np.zeros(k), np.zeros(k, np.int64), np.zeros(k))


def _prepared(centres: np.ndarray, n_dense: int) -> _Centres:
    return _Centres(centres, np.square(centres).sum(axis=1), np.square(centres[:, n_dense:]).sum(axis=1))


def _assign(rows: Terms, weights: np.ndarray, centres: np.ndarray, totals: Totals) -> tuple[np.ndarray, np.ndarray]:
    (n_rows, n_dense), (k, n_terms) = rows.dense.shape, centres.shape
    labels, squares = np.empty(n_rows, np.int32), np.empty(n_rows)
    padded = np.zeros((-(-k // _PANEL) * _PANEL, n_terms + 1), np.float32)
    with np.errstate(over="ignore"):
        prepared = _prepared(centres, n_dense)
        padded[:k, :-1], padded[:k, -1], padded[k:, -1] = -2 * centres, prepared.squares, np.inf
    panels = _aligned(len(padded) // _PANEL, n_terms + 1, _PANEL)
    panels[:] = padded.reshape(-1, _PANEL, n_terms + 1).transpose(0, 2, 1)
    wide = _aligned(_TILE, 2 * n_dense).view(np.float64)
    scratch = _Scratch(panels, wide, _aligned(_TILE, n_dense), _aligned(_TILE, len(padded)), _aligned(_TILE))
    _assign_rows(_source(*rows), weights, prepared, scratch, labels, squares, totals)
    return labels, squares


def _source(dense: np.ndarray | Narrow, active: np.ndarray) -> _Source:
    if isinstance(dense, Narrow):
        return _Source(
            np.empty((0, 0)), dense.values, dense.centres, dense.factors, dense.values.view(np.uint8), active
        )
    wide = np.ascontiguousarray(dense)
    return _Source(wide, np.empty((0, 0), np.float32), np.empty(0), np.empty(0), wide.view(np.uint8), active)


def _aligned(*shape: int) -> np.ndarray:
    """float32 zeros that start on a cache line."""
    size = math.prod(shape)
    room = np.zeros(size + LANES, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][:size].reshape(shape)


@kernel(writes=("scratch", "labels", "squares", "totals"))
def _assign_rows(
    source: _Source,
    weights: np.ndarray,
    centres: _Centres,
    scratch: _Scratch,
    labels: np.ndarray,
    squares: np.ndarray,
    totals: Totals,
) -> None:
    """Rows are added to `totals` if there are `weights`. Each stage is a loop of its own, so that rows overlap."""
    # No rival is further from the origin than the leader plus twice its distance, which bounds both scores' errors.
    error = 16 * (scratch.rough.shape[1] + source.active.shape[1] + 4) * 2.0**-24
    for start in range(0, len(labels), _TILE):
        own_labels, own_squares = labels[start : start + _TILE], squares[start : start + _TILE]
        rows = _tile(source, start, scratch)
        _score(rows.active, source.bytes[start:], scratch)
        for at in range(len(own_labels)):
            scratch.best[at], own_labels[at] = _leader(scratch.scores[at], len(centres.terms))
        for at in range(len(own_labels)):
            row, label = unsigned(at), unsigned(own_labels[at])
            own_squares[at] = _squared_distance(rows, row, centres, label)
            size = centres.squares[label] + 4 * own_squares[at]
            reach = np.float32(scratch.best[at] + error * size + SMALLEST_ROUGH if size < LARGEST_ROUGH else np.inf)
            if _count_within(scratch.scores[at], reach) > 1:
                own_labels[at], own_squares[at] = _best_within(rows, row, centres, scratch.scores[at], reach)
        for at in range(len(own_labels) if len(weights) else 0):
            _add_row(
                rows, unsigned(at), weights[unsigned(start + at)], own_squares[at], unsigned(own_labels[at]), totals
            )


@helper
def _tile(source: _Source, start: int, scratch: _Scratch) -> Terms:
    """The rows from `start` on. Their dense terms also go into `scratch.rough`."""
    narrow, width = source.narrow[start : start + _TILE], source.narrow.shape[1]
    for first in range(0, width, LANES):
        count = width - first
        centres, factors = load(source.centres, first, count), load(source.factors, first, count)
        for at in range(first, narrow.size, width):
            terms = standardised(load(narrow, at, count), centres, factors)
            store(scratch.wide, at, count, terms)
            store(scratch.rough, at, count, terms)
    wide = source.wide[start : start + _TILE]
    for at in range(0, wide.size, LANES):
        store(scratch.rough, at, wide.size - at, load(wide, at, wide.size - at))
    dense = scratch.wide[: len(narrow)] if width else wide
    return Terms(dense, source.active[start : start + _TILE])


@helper
def _score(active: np.ndarray, onward: np.ndarray, scratch: _Scratch) -> None:
    for panel in range(len(scratch.panels)):
        terms = scratch.panels[panel]
        for row in range(0, len(active), 4):
            if panel == 0:  # the next tile arrives while this one is multiplied
                for at in range(0, 4 * onward.shape[1], 64):
                    prefetch(onward, (_TILE + row) * onward.shape[1] + at)
            _score_four(scratch.rough[row:], terms, scratch.scores[row:], panel * _PANEL)
        for column in range(active.shape[1]):
            for row in range(len(active)):
                if active[row, column] != NO_TERM:
                    sums = _pair(scratch.scores[row], panel * _PANEL)
                    sums = _add_times(sums, np.float32(1), _pair(terms, active[row, column] * _PANEL))
                    _store_pair(scratch.scores[row], panel * _PANEL, sums)


@helper
def _score_four(rough: np.ndarray, terms: np.ndarray, scores: np.ndarray, first: int) -> None:
    a = b = c = d = _pair(terms, (len(terms) - 1) * _PANEL)
    for column in range(rough.shape[1]):
        own = _pair(terms, column * _PANEL)
        a, b = _add_times(a, rough[0, column], own), _add_times(b, rough[1, column], own)
        c, d = _add_times(c, rough[2, column], own), _add_times(d, rough[3, column], own)
    _store_pair(scores[0], first, a)
    _store_pair(scores[1], first, b)
    _store_pair(scores[2], first, c)
    _store_pair(scores[3], first, d)


@helper
def _pair(values: np.ndarray, at: int) -> Any:
    return load(values, at, LANES), load(values, at + LANES, LANES)


@helper
def _store_pair(values: np.ndarray, at: int, pair: Any) -> None:
    store(values, at, LANES, pair[0])
    store(values, at + LANES, LANES, pair[1])


@helper
def _add_times(sums: Any, factor: float, pair: Any) -> Any:
    return multiply_add(spread(factor), pair[0], sums[0]), multiply_add(spread(factor), pair[1], sums[1])


@helper
def _within(scores: np.ndarray, first: int, limit: float) -> int:
    """A bit for each centre of a panel."""
    low, high = _pair(scores, first)
    return not_above(low, limit) | not_above(high, limit) << LANES


@helper
def _leader(scores: np.ndarray, k: int) -> tuple[float, int]:
    """The lowest score, and a centre that has it. If any overflowed, it may be any centre, and its score is NaN."""
    lowest, label = spread(np.float32(np.inf)), 0
    for panel in range(len(scores) // _PANEL):
        low, high = _pair(scores, panel * _PANEL)
        lowest = lesser(low, lesser(high, lowest))
    best = least(lowest)
    for panel in range(len(scores) // _PANEL):
        marks = _within(scores, panel * _PANEL, best)
        label = choose(marks != 0, panel * _PANEL + lowest_bit(marks), label)
    label = min(label, k - 1)
    return scores[unsigned(label)], label


@helper
def _count_within(scores: np.ndarray, reach: float) -> int:
    count = 0
    for panel in range(len(scores) // _PANEL):
        count += count_bits(_within(scores, panel * _PANEL, reach))
    return count


@subroutine
def _best_within(rows: Terms, row: int, centres: _Centres, scores: np.ndarray, reach: float) -> tuple[int, float]:
    label, lowest = 0, np.inf
    for centre in range(len(centres.terms)):
        if not scores[centre] > reach:
            square = _squared_distance(rows, row, centres, centre)
            if square < lowest:
                label, lowest = centre, square
    return label, lowest


@helper
def _squared_distance(rows: Terms, row: int, centres: _Centres, centre: int) -> float:
    dense, terms, sums = rows.dense[row], centres.terms[centre], spread(0.0)
    for at in range(0, len(dense), LANES):
        differences = multiply_add(spread(-1.0), load(terms, at, len(dense) - at), load(dense, at, len(dense) - at))
        sums = multiply_add(differences, differences, sums)
    categories = centres.category_squares[centre]
    for column in range(rows.active.shape[1]):
        if rows.active[row, column] != NO_TERM:
            categories += 1 - 2 * terms[unsigned(rows.active[row, column])]
    return total(sums) + max(categories, 0.0)


@helper
def _add_row(rows: Terms, row: int, weight: float, square: float, label: int, totals: Totals) -> None:
    dense, sums = rows.dense[row], totals.sums[label]
    for at in range(0, len(dense), LANES):
        count = len(dense) - at
        store(sums, at, count, multiply_add(spread(weight), load(dense, at, count), load(sums, at, count)))
    for column in range(rows.active.shape[1]):
        if rows.active[row, column] != NO_TERM:
            sums[unsigned(rows.active[row, column])] += weight
    totals.weights[label] += weight
    totals.counts[label] += 1
    totals.squares[label] += weight * square


@kernel(writes=("out",))
def _fill_distances(rows: Terms, centres: _Centres, out: np.ndarray) -> None:
    for row in range(len(out)):
        for centre in range(out.shape[1]):
            out[row, centre] = _squared_distance(rows, row, centres, centre)
