"""Areas, curves and other views of the scores of one class, exactly, one range of scores at a time.

A range needs only the totals of the ranges around it, and what it gives adds up. Few scores are a single range. Of
many, a sample sets the edges of ranges with about 260,000 rows each, and one shuffle moves 10 to 24 bytes for each
distinct score of each block. The edges follow from the rows alone, so the sums are the same on any cluster.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.engine.caching import reserve
from dmlx.metrics import roc

RANGE_ROWS = 2**18
_RANGES_A_TASK = 4

View = Callable[[roc.ScoreCounts, roc.Place], Any]  # gives sums


class Wanted(NamedTuple):
    curve_points: int | None
    view: View | None


class Survey(NamedTuple):
    """Of one range, or of several neighbours."""

    sums: np.ndarray  # as from `roc.area_sums`
    points: roc.Sweep
    view: Any


def survey_alone(counts: roc.ScoreCounts, wanted: Wanted) -> Survey:
    return _survey(counts, _places([counts.totals])[0], wanted)


def survey_in_ranges(counts: engine.Blocks, edges: np.ndarray, n_rows: int, wanted: Wanted) -> Survey:
    """From blocks of `ScoreCounts`. Each range but the first starts at one of `edges`."""
    runs, spill = engine.split_into_partitions(len(edges) + 1, _RANGES_A_TASK), reserve(n_rows * roc.BYTES_A_SCORE)
    dealt = counts.map(_deal, engine.broadcast("score-edges", edges))
    ranges = dealt.shuffle_rows("score", runs, spill).map(roc.pooled_counts).map(spill).persist("score-sort")
    places = ranges.map(_totals).reduce("score-totals", engine.add, _places)
    return engine.compute_one(ranges.numbered().map(_survey_at, places, wanted).reduce("score-ranges", _join))


def _deal(counts: roc.ScoreCounts, edges: np.ndarray) -> engine.Addressed:
    sizes = np.diff(np.searchsorted(counts.scores, edges), prepend=0, append=len(counts.scores))
    ranges = np.repeat(np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes))), sizes)
    return engine.Addressed(ranges, (counts.scores, _narrowed(counts.positive), _narrowed(counts.negative)))


def _narrowed(weights: np.ndarray) -> np.ndarray:
    """Unweighted rows mostly have counts that fit a byte, and NumPy widens those as it joins or sums them."""
    if weights.max(initial=0) > np.iinfo(np.uint8).max:
        return weights
    return narrow if ((narrow := weights.astype(np.uint8)) == weights).all() else weights


def _totals(counts: roc.ScoreCounts) -> list[np.ndarray]:
    return [counts.totals]


def _places(totals: list[np.ndarray]) -> list[roc.Place]:
    below, above = (np.cumsum([np.zeros(3), *own], axis=0) for own in (totals, totals[::-1]))
    return [roc.Place(*around, above[-1]) for around in zip(below[:-1], above[-2::-1], strict=True)]


def _survey_at(numbered: tuple[int, roc.ScoreCounts], places: list[roc.Place], wanted: Wanted) -> Survey:
    number, counts = numbered
    return _survey(roc.ScoreCounts(*(np.asarray(own, np.float64) for own in counts)), places[number], wanted)


def _survey(counts: roc.ScoreCounts, place: roc.Place, wanted: Wanted) -> Survey:
    sums = roc.area_sums(counts.positive, counts.negative, place.above)
    return Survey(
        sums, roc.sweep(counts, place, wanted.curve_points), wanted.view(counts, place) if wanted.view else ()
    )


def _join(lower: Survey, higher: Survey) -> Survey:
    points = roc.Sweep(*map(np.concatenate, zip(higher.points, lower.points, strict=True)))
    return Survey(lower.sums + higher.sums, points, engine.add(lower.view, higher.view))
