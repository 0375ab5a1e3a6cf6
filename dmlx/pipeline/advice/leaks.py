"""The test of whether one feature alone gives the target away.

Rows are sorted by the feature, and each is predicted by its nearest other row (leave-one-out 1-NN). The skill is the
share of the loss that this avoids, compared with predicting by a random row. The loss counts wrong classes, or squared
differences in rank. The test finds copies, thresholds, recodings, smooth functions and telling gaps alike. An id has no
skill, since no row predicts itself.

A legitimate feature can have much skill too. So a leak is "certain" only if it also looks like a computed column: it
has no noise, or makes a sharp cut through values that are otherwise smoothly spread. Any other is "suspected".
"""

from itertools import pairwise
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.stats import rankdata

from dmlx.data.columns import Column, codes_in, holds
from dmlx.sampling.streams import stream_key, uniforms

Leak = Literal["certain", "suspected"]

_SKILL = 0.98
_SKILL_WITHOUT_REPEATS = 0.9
_SKILL_OF_A_COPY = 0.999
_MIN_ROWS = 30
_MIN_CHANCE_MISSES = 15
_MAX_BANDS = 50
_MAX_RECODED_LEVELS = 100
_MISSING = -1e305


def gives_away(feature: pa.ChunkedArray, target: pa.ChunkedArray, has_classes: bool, is_id: bool) -> Leak | None:
    """Return the kind of leak if the feature predicts the target almost perfectly, in all rows or where present."""
    keys = _sort_keys(feature)
    truth = _sort_keys(target)
    is_text = holds(feature.type) == "text"
    leak = _leak(keys, truth, has_classes, is_text, is_id)
    is_present = feature.is_valid().to_numpy()
    if leak is None and 0.1 <= is_present.mean() < 1:
        leak = _leak(keys[is_present], truth[is_present], has_classes, is_text, is_id)
    if leak != "certain" and not has_classes:
        leak = _bands_of_target(keys[is_present], truth[is_present]) or leak
    return leak


def marks_a_class(feature: pa.ChunkedArray, target: pa.ChunkedArray) -> bool:
    """Return whether the feature is filled in, or empty, for most of one class and no other, like a refund."""
    keys = _sort_keys(feature)
    truth = _sort_keys(target)
    is_empty = feature.is_null().to_numpy()
    if not is_empty.any() and holds(feature.type) == "numbers":
        is_empty = keys == 0
    for is_marked in (is_empty, ~is_empty):
        classes, counts = np.unique(truth[is_marked], return_counts=True)
        if counts.sum() >= _MIN_ROWS and counts.max() >= 0.998 * counts.sum():
            n_in_class = (truth == classes[counts.argmax()]).sum()
            if n_in_class <= min(2 * counts.max(), 0.6 * len(truth)):
                return True
    return False


def _leak(keys: np.ndarray, truth: np.ndarray, has_classes: bool, is_text: bool, is_id: bool) -> Leak | None:
    truth = truth if has_classes else rankdata(truth)
    skill = _skill(keys, truth, has_classes) or 0
    if skill < _SKILL:
        return None
    if is_text or is_id:
        # With many more levels than the target has values, this is an id whose rows share their target.
        max_levels = len(np.unique(truth)) if is_id else max(_MAX_RECODED_LEVELS, 2 * len(np.unique(truth)))
        is_recoding = len(np.unique(keys)) <= max_levels and (has_classes or skill == 1)
        return "certain" if is_recoding else "suspected"
    # If whole rows are repeated, any precise measurement predicts a row from its duplicate, which is no leak.
    distinct = np.unique(np.column_stack([keys, truth]), axis=0)
    skill_without_repeats = _skill(distinct[:, 0], distinct[:, 1], has_classes)
    if skill_without_repeats is not None and skill_without_repeats < _SKILL_WITHOUT_REPEATS:
        return None
    if not has_classes:
        is_monotone = (np.diff(distinct[:, 1]) >= 0).all() or (np.diff(distinct[:, 1]) <= 0).all()
        return "certain" if skill >= _SKILL_OF_A_COPY or is_monotone else "suspected"
    # A real measurement separates classes as clusters: values are sparser between them, but not by too much.
    sparseness = _sparseness_between(keys, truth)
    return "suspected" if ((sparseness > 2) & (sparseness < 20)).all() else "certain"


def _bands_of_target(keys: np.ndarray, amounts: np.ndarray) -> Leak | None:
    """Return the kind of leak if the feature's few values are bands of the target, such as "cheap" and "dear"."""
    if not 2 <= len(np.unique(keys)) <= _MAX_BANDS or _skill(amounts, keys, has_classes=True) != 1:
        return None
    distinct, first_rows = np.unique(amounts, return_index=True)
    sparseness = _sparseness_between(distinct, keys[first_rows])
    if (sparseness <= 2).mean() > 0.5:
        return "certain"
    return "suspected" if np.isinf(sparseness).any() else None


def _sparseness_between(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return, for each border between labels, how many times sparser the values are there than on its sparser side.

    This is infinite if the values on one side are too few to tell, or all alike.
    """
    groups = sorted((values[labels == label] for label in np.unique(labels)), key=np.median)
    ratios = np.full(len(groups) - 1, np.inf)
    for border, (lower, upper) in enumerate(pairwise(groups)):
        step = min(len(lower), len(upper)) // 4
        joined = np.sort(np.concatenate([lower, upper]))
        below, across, above = np.diff(joined[len(lower) + step * np.array([-3, -1, 1, 3])])
        if below > 0 and above > 0:
            ratios[border] = across / max(below, above)
    return ratios


def _sort_keys(values: pa.ChunkedArray) -> np.ndarray:
    """Return finite float64 that sort like the values. Missing ones lie together, far from the rest."""
    if holds(values.type) == "text":
        return codes_in(values, pc.unique(values.drop_null())).astype(np.float64)
    numbers = Column.of(pa.field("values", values.type)).numbers(pa.table({"values": values})).astype(np.float64)
    return np.nan_to_num(np.clip(numbers, -1e300, 1e300), nan=_MISSING)


def _skill(keys: np.ndarray, truth: np.ndarray, has_classes: bool) -> float | None:
    """Return the skill, or None if there are too few rows, or too few outside the commonest class, to tell."""
    n_rows = len(keys)
    if n_rows < _MIN_ROWS:
        return None
    # Ties are shuffled, or a table that is sorted by its target would make every feature look perfect.
    order = np.lexsort((uniforms(stream_key(0, "leaks"), 0, n_rows), keys))
    gaps = np.diff(keys[order], prepend=-np.inf, append=np.inf)
    truth = truth[order]
    predicted = np.where(gaps[:-1] <= gaps[1:], np.roll(truth, 1), np.roll(truth, -1))
    if not has_classes:
        return 1 - np.mean((predicted - truth) ** 2) / (2 * truth.var()) if truth.var() else None
    counts = np.unique(truth, return_counts=True)[1]
    chance_misses = n_rows - (counts**2).sum() / n_rows
    if chance_misses < _MIN_CHANCE_MISSES:
        return None
    changes = truth[1:] != truth[:-1]
    if changes.sum() == len(counts) - 1 and gaps[1:-1][changes].all():
        return 1.0  # thresholds separate the classes cleanly, and only the rows beside them could miss
    return 1 - (predicted != truth).sum() / chance_misses
