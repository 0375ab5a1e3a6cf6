"""The assignment step of k-means: each row's nearest centre, and the sums that move the centres.

A float32 matrix product gives each centre the rough score |c|² − 2 x·c. The best centre's distance is then computed in
float64, and so is that of any centre which rounding could have put behind it. So the result is exact, and depends on no
other row. The product is written out here, because with few columns BLAS spends more time on packing and on storing
scores than on arithmetic.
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
    load,
    minimum,
    multiply_add,
    not_above,
    reduce_min,
    reduce_sum,
    splat,
    standardised,
    store,
)
from dmlx.models.neighbors.search import LARGEST_ROUGH, SMALLEST_ROUGH

_PANEL = 2 * LANES  # centres whose scores for one row share two vector registers
_TILE = 32  # rows that are scored together, within the processor's cache


@dataclass(frozen=True)
class Float32Terms:
    """Dense terms kept as the float32 values that they come from, in half the memory. Indexing gives the terms."""

    values: np.ndarray  # float32 (rows, ordered columns), with NaN for missing
    centres: np.ndarray
    factors: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, positions: slice | np.ndarray) -> np.ndarray:
        values = self.values[positions]
        return np.where(np.isnan(values), 0.0, (values - self.centres) * self.factors)

    def __sizeof__(self) -> int:
        return self.values.nbytes


class KMeansRows(NamedTuple):
    """Encoded rows of positive weight."""

    dense: Any  # float64 (rows, ordered columns); `Float32Terms` only in the blocks of a fit
    active: np.ndarray  # int32 (rows, categorical columns): the one-hot term that is 1, or NO_TERM
    weights: np.ndarray  # float64 (rows,)
    numbers: np.ndarray  # int64 (rows,), rising: where each row is in the table

    def take(self, positions: np.ndarray) -> "KMeansRows":
        return KMeansRows(*(values[positions] for values in self))

    def append(self, later: "KMeansRows") -> "KMeansRows":
        return KMeansRows(*map(np.concatenate, zip(self, later, strict=True)))

    def as_centres(self, n_terms: int) -> np.ndarray:
        """Return the rows as a dense (rows, terms) matrix."""
        centres = np.zeros((len(self.dense), n_terms))
        centres[:, : self.dense.shape[1]] = self.dense
        rows, columns = np.nonzero(self.active != NO_TERM)
        centres[rows, self.active[rows, columns]] = 1
        return centres


class ClusterTotals(NamedTuple):
    """Sums over the rows that are nearest to each centre."""

    sums: np.ndarray  # float64 (centres, terms), weighted
    weights: np.ndarray  # float64 (centres,)
    counts: np.ndarray  # int64 (centres,)
    squares: np.ndarray  # float64 (centres,): weighted squared distances


class _Centres(NamedTuple):
    terms: np.ndarray  # float64 (centres, terms)
    squares: np.ndarray  # float64 (centres,)
    category_squares: np.ndarray  # the part of `squares` that the categorical terms make up


class _KernelRows(NamedTuple):
    """Rows as a kernel takes them. One of `wide` and `narrow` is empty."""

    wide: np.ndarray  # float64 terms
    narrow: np.ndarray  # this field and the next two are those of `Float32Terms`
    centres: np.ndarray
    factors: np.ndarray
    bytes: np.ndarray  # uint8 (rows, bytes a row): whichever of the two is not empty, for prefetching
    active: np.ndarray


class _AssignmentScratch(NamedTuple):
    panels: np.ndarray  # float32 (panels, terms + 1, _PANEL): −2 c, and last |c|², which is infinite for padding
    wide: np.ndarray  # float64 (_TILE, ordered columns)
    rough: np.ndarray  # float32 (_TILE, ordered columns)
    scores: np.ndarray  # float32 (_TILE, panels × _PANEL)
    best: np.ndarray  # float32 (_TILE,)


def nearest_centres(rows: KMeansRows | Terms, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's int32 label and float64 squared distance. Ties go to the first centre."""
    return _assign(Terms(*rows[:2]), np.empty(0), centres, _zero_totals(centres[:0]))


def cluster_totals(rows: KMeansRows, centres: np.ndarray) -> ClusterTotals:
    """Assign the rows to their nearest centres, and return each cluster's totals."""
    totals = _zero_totals(centres)
    _assign(Terms(*rows[:2]), rows.weights, centres, totals)
    return totals


def squared_distances(rows: KMeansRows | Terms, centres: np.ndarray) -> np.ndarray:
    """Return the float64 (rows, centres) matrix of squared distances."""
    out = np.empty((len(rows.dense), len(centres)))
    _fill_distances(Terms(*rows[:2]), _with_norms(centres, rows.dense.shape[1]), out)
    return out


def _zero_totals(centres: np.ndarray) -> ClusterTotals:
    k = len(centres)
    return ClusterTotals(np.zeros(centres.shape), np.zeros(k), np.zeros(k, np.int64), np.zeros(k))


def _with_norms(centres: np.ndarray, n_dense: int) -> _Centres:
    return _Centres(centres, np.square(centres).sum(axis=1), np.square(centres[:, n_dense:]).sum(axis=1))


def _assign(
    rows: Terms, weights: np.ndarray, centres: np.ndarray, totals: ClusterTotals
) -> tuple[np.ndarray, np.ndarray]:
    n_rows, n_dense = rows.dense.shape
    k, n_terms = centres.shape
    labels = np.empty(n_rows, np.int32)
    squares = np.empty(n_rows)
    padded = np.zeros((math.ceil(k / _PANEL) * _PANEL, n_terms + 1), np.float32)
    with np.errstate(over="ignore"):
        prepared = _with_norms(centres, n_dense)
        padded[:k, :-1] = -2 * centres
        padded[:k, -1] = prepared.squares
        padded[k:, -1] = np.inf
    panels = _aligned_zeros(len(padded) // _PANEL, n_terms + 1, _PANEL)
    panels[:] = padded.reshape(-1, _PANEL, n_terms + 1).transpose(0, 2, 1)
    wide = _aligned_zeros(_TILE, 2 * n_dense).view(np.float64)
    scratch = _AssignmentScratch(
        panels, wide, _aligned_zeros(_TILE, n_dense), _aligned_zeros(_TILE, len(padded)), _aligned_zeros(_TILE)
    )
    _assign_rows(_kernel_rows(*rows), weights, prepared, scratch, labels, squares, totals)
    return labels, squares


def _kernel_rows(dense: np.ndarray | Float32Terms, active: np.ndarray) -> _KernelRows:
    if isinstance(dense, Float32Terms):
        return _KernelRows(
            np.empty((0, 0)), dense.values, dense.centres, dense.factors, dense.values.view(np.uint8), active
        )
    wide = np.ascontiguousarray(dense)
    return _KernelRows(wide, np.empty((0, 0), np.float32), np.empty(0), np.empty(0), wide.view(np.uint8), active)


def _aligned_zeros(*shape: int) -> np.ndarray:
    """Return float32 zeros that start on a cache line."""
    size = math.prod(shape)
    buffer = np.zeros(size + LANES, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size].reshape(shape)


@kernel(writes=("scratch", "labels", "squares", "totals"))
def _assign_rows(
    source: _KernelRows,
    weights: np.ndarray,
    centres: _Centres,
    scratch: _AssignmentScratch,
    labels: np.ndarray,
    squares: np.ndarray,
    totals: ClusterTotals,
) -> None:
    """Fill `labels` and `squares` and, if there are `weights`, add the rows to `totals`.

    Each stage is a separate loop over a tile, so that the processor can work on several rows at once.
    """
    # A centre that may be nearer than the best-scoring one lies within twice that one's distance from it. This bounds
    # the norms of both, and so the rounding errors of their scores.
    error = 16 * (scratch.rough.shape[1] + source.active.shape[1] + 4) * 2.0**-24
    for start in range(0, len(labels), _TILE):
        tile_labels = labels[start : start + _TILE]
        tile_squares = squares[start : start + _TILE]
        rows = _load_tile(source, start, scratch)
        _score_tile(rows.active, source.bytes[start:], scratch)
        for i in range(len(tile_labels)):
            scratch.best[i], tile_labels[i] = _lowest_score(scratch.scores[i], len(centres.terms))
        for i in range(len(tile_labels)):
            row = unsigned(i)
            label = unsigned(tile_labels[i])
            tile_squares[i] = _squared_distance(rows, row, centres, label)
            size = centres.squares[label] + 4 * tile_squares[i]
            limit = np.float32(scratch.best[i] + error * size + SMALLEST_ROUGH if size < LARGEST_ROUGH else np.inf)
            if _count_within(scratch.scores[i], limit) > 1:
                tile_labels[i], tile_squares[i] = _best_within(rows, row, centres, scratch.scores[i], limit)
        for i in range(len(tile_labels) if len(weights) else 0):
            weight = weights[unsigned(start + i)]
            _add_row(rows, unsigned(i), weight, tile_squares[i], unsigned(tile_labels[i]), totals)


@helper
def _load_tile(source: _KernelRows, start: int, scratch: _AssignmentScratch) -> Terms:
    """Return the tile of rows from `start` on. Their dense terms also go into `scratch.rough`."""
    narrow = source.narrow[start : start + _TILE]
    width = source.narrow.shape[1]
    for first in range(0, width, LANES):
        count = width - first
        centres = load(source.centres, first, count)
        factors = load(source.factors, first, count)
        for offset in range(first, narrow.size, width):
            terms = standardised(load(narrow, offset, count), centres, factors)
            store(scratch.wide, offset, count, terms)
            store(scratch.rough, offset, count, terms)
    wide = source.wide[start : start + _TILE]
    for offset in range(0, wide.size, LANES):
        store(scratch.rough, offset, wide.size - offset, load(wide, offset, wide.size - offset))
    dense = scratch.wide[: len(narrow)] if width else wide
    return Terms(dense, source.active[start : start + _TILE])


@helper
def _score_tile(active: np.ndarray, upcoming: np.ndarray, scratch: _AssignmentScratch) -> None:
    """Fill `scratch.scores` with the rough score of each row of the tile against each centre."""
    for panel in range(len(scratch.panels)):
        terms = scratch.panels[panel]
        for row in range(0, len(active), 4):
            if panel == 0:  # the next tile arrives while this one is multiplied
                for offset in range(0, 4 * upcoming.shape[1], 64):
                    prefetch(upcoming, (_TILE + row) * upcoming.shape[1] + offset)
            _score_four_rows(scratch.rough[row:], terms, scratch.scores[row:], panel * _PANEL)
        for column in range(active.shape[1]):
            for row in range(len(active)):
                if active[row, column] != NO_TERM:
                    sums = _load_panel(scratch.scores[row], panel * _PANEL)
                    sums = _add_times(sums, np.float32(1), _load_panel(terms, active[row, column] * _PANEL))
                    _store_panel(scratch.scores[row], panel * _PANEL, sums)


@helper
def _score_four_rows(rough: np.ndarray, terms: np.ndarray, scores: np.ndarray, first: int) -> None:
    a = b = c = d = _load_panel(terms, (len(terms) - 1) * _PANEL)
    for column in range(rough.shape[1]):
        panel_terms = _load_panel(terms, column * _PANEL)
        a = _add_times(a, rough[0, column], panel_terms)
        b = _add_times(b, rough[1, column], panel_terms)
        c = _add_times(c, rough[2, column], panel_terms)
        d = _add_times(d, rough[3, column], panel_terms)
    _store_panel(scores[0], first, a)
    _store_panel(scores[1], first, b)
    _store_panel(scores[2], first, c)
    _store_panel(scores[3], first, d)


@helper
def _load_panel(values: np.ndarray, offset: int) -> Any:
    return load(values, offset, LANES), load(values, offset + LANES, LANES)


@helper
def _store_panel(values: np.ndarray, offset: int, pair: Any) -> None:
    store(values, offset, LANES, pair[0])
    store(values, offset + LANES, LANES, pair[1])


@helper
def _add_times(sums: Any, factor: float, pair: Any) -> Any:
    return multiply_add(splat(factor), pair[0], sums[0]), multiply_add(splat(factor), pair[1], sums[1])


@helper
def _mask_within(scores: np.ndarray, first: int, limit: float) -> int:
    """Return a bit mask of the centres of one panel whose scores are not above `limit`."""
    low, high = _load_panel(scores, first)
    return not_above(low, limit) | not_above(high, limit) << LANES


@helper
def _lowest_score(scores: np.ndarray, k: int) -> tuple[float, int]:
    """Return the lowest score, and a centre that has it. After an overflow it may be any centre, with a NaN score."""
    lowest = splat(np.float32(np.inf))
    label = 0
    for panel in range(len(scores) // _PANEL):
        low, high = _load_panel(scores, panel * _PANEL)
        lowest = minimum(low, minimum(high, lowest))
    best = reduce_min(lowest)
    for panel in range(len(scores) // _PANEL):
        mask = _mask_within(scores, panel * _PANEL, best)
        label = choose(mask != 0, panel * _PANEL + lowest_bit(mask), label)
    label = min(label, k - 1)
    return scores[unsigned(label)], label


@helper
def _count_within(scores: np.ndarray, limit: float) -> int:
    count = 0
    for panel in range(len(scores) // _PANEL):
        count += count_bits(_mask_within(scores, panel * _PANEL, limit))
    return count


@subroutine
def _best_within(rows: Terms, row: int, centres: _Centres, scores: np.ndarray, limit: float) -> tuple[int, float]:
    """Return the nearest of the centres whose scores are not above `limit`, and its exact squared distance."""
    label = 0
    lowest = np.inf
    for centre in range(len(centres.terms)):
        if not scores[centre] > limit:
            square = _squared_distance(rows, row, centres, centre)
            if square < lowest:
                label = centre
                lowest = square
    return label, lowest


@helper
def _squared_distance(rows: Terms, row: int, centres: _Centres, centre: int) -> float:
    dense = rows.dense[row]
    terms = centres.terms[centre]
    sums = splat(0.0)
    for offset in range(0, len(dense), LANES):
        count = len(dense) - offset
        differences = multiply_add(splat(-1.0), load(terms, offset, count), load(dense, offset, count))
        sums = multiply_add(differences, differences, sums)
    # A one-hot term adds c² where the row has 0, and (1 − c)² = c² + 1 − 2c where it has 1.
    categories = centres.category_squares[centre]
    for column in range(rows.active.shape[1]):
        if rows.active[row, column] != NO_TERM:
            categories += 1 - 2 * terms[unsigned(rows.active[row, column])]
    return reduce_sum(sums) + max(categories, 0.0)


@helper
def _add_row(rows: Terms, row: int, weight: float, square: float, label: int, totals: ClusterTotals) -> None:
    dense = rows.dense[row]
    sums = totals.sums[label]
    for offset in range(0, len(dense), LANES):
        count = len(dense) - offset
        store(sums, offset, count, multiply_add(splat(weight), load(dense, offset, count), load(sums, offset, count)))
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
