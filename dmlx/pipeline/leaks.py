"""Whether one feature alone gives the target away.

Rows are sorted by the feature, and each is predicted by its nearest other row. The skill is the share of a random
row's loss that this avoids: of wrong classes, or of squared differences in rank. It finds copies, thresholds,
recodings, smooth functions and telling gaps alike. An id has no skill, since no row predicts itself.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.stats import rankdata

from dmlx.data.columns import Column, codes_in, holds
from dmlx.sampling.streams import stream_key, uniforms

_SKILL, _SKILL_WITHOUT_REPEATS = 0.98, 0.9
_FEWEST_ROWS, _FEWEST_CHANCE_MISSES = 30, 15


def gives_away(feature: pa.ChunkedArray, target: pa.ChunkedArray, has_classes: bool) -> bool:
    places, truth = _places(feature), _places(target)
    if not has_classes:
        truth = rankdata(truth)
    if (_skill(places, truth, has_classes) or 0) < _SKILL:
        return False
    if holds(feature.type) == "text":
        return True
    # Where whole rows are repeated, any fine measurement finds the twin, and that is no fault of the column.
    distinct = np.unique(np.column_stack([places, truth]), axis=0)
    skill = _skill(distinct[:, 0], distinct[:, 1], has_classes)
    return skill is None or skill >= _SKILL_WITHOUT_REPEATS


def _places(values: pa.ChunkedArray) -> np.ndarray:
    """Finite float64 that sort like the values. Missing ones lie together, far from the rest."""
    if holds(values.type) == "text":
        return codes_in(values, pc.unique(values.drop_null())).astype(np.float64)
    numbers = Column.of(pa.field("values", values.type)).numbers(pa.table({"values": values})).astype(np.float64)
    return np.nan_to_num(np.clip(numbers, -1e300, 1e300), nan=-1e305)


def _skill(places: np.ndarray, truth: np.ndarray, has_classes: bool) -> float | None:
    """None if there are too few rows, or too few outside the commonest class, to tell."""
    if (n_rows := len(places)) < _FEWEST_ROWS:
        return None
    # Ties are shuffled, or a table that is sorted by its target would make every feature look perfect.
    order = np.lexsort((uniforms(stream_key(0, "leaks"), 0, n_rows), places))
    gaps, truth = np.diff(places[order], prepend=-np.inf, append=np.inf), truth[order]
    predicted = np.where(gaps[:-1] <= gaps[1:], np.roll(truth, 1), np.roll(truth, -1))
    if not has_classes:
        return 1 - np.mean((predicted - truth) ** 2) / (2 * truth.var()) if truth.var() else None
    counts = np.unique(truth, return_counts=True)[1]
    if (chance_misses := n_rows - (counts**2).sum() / n_rows) < _FEWEST_CHANCE_MISSES:
        return None
    changes = truth[1:] != truth[:-1]
    if changes.sum() == len(counts) - 1 and gaps[1:-1][changes].all():
        return 1.0  # thresholds part the classes cleanly, and only the rows beside them could miss
    return 1 - (predicted != truth).sum() / chance_misses
