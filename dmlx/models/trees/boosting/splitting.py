"""The best split of a node, from its histogram. The gain is the rise in the sum of G² / (H + λ).

For each feature, one loop makes running sums over the occupied bins, and a vectorised one scores every cut. The first
of equal gains wins. Missing values are tried on the left, alone, and on the right. Categories are taken in the order of
their codes, which cannot overfit, unless their steps differ clearly more than chance explains: only then are they
sorted.
"""

from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, signed, subroutine, unsigned
from dmlx.models.trees.boosting.bins import TreeFeatures
from dmlx.models.trees.boosting.monotonic import StepRules, rescore_cuts
from dmlx.models.trees.boosting.packing import Packing, count_of, gradient_of, hessian_of, regularized_hessian
from dmlx.models.trees.layout import MISSING_BIN
from dmlx.models.trees.nodes import write_members
from dmlx.models.trees.tree import CATEGORY_SET, MISSING_LEFT, MISSING_RIGHT
from dmlx.sampling.streams import below, word_at

_FIRST_DRAW = 2  # a position in a node's random stream, after the keys of its children
_ROUNDING = 1e-14  # the share of a float64 that a few operations can spoil
_NO_CUT = -1  # the score of a cut that leaves too few rows on one side
_VECTOR = 8  # running sums are padded to a multiple of this
_RADIX = 256


class SearchRules(NamedTuple):
    """How one tree's nodes are searched. The floats are in the units of its packed sums."""

    packing: Packing
    min_leaf: int
    n_tried: int  # features a node
    n_cuts: int  # of a feature. If it has more, only evenly spaced ones from a random start are tried
    l2: float  # a node's step is −G / (H + l2)
    damping: float  # except that H + l2 counts as at least damping × |G|, which bounds the step
    noise: float  # what chance alone adds to the gain for each category
    prior: float  # the hessian that pulls a category towards its node when they are sorted


class SearchScratch(NamedTuple):
    """The first three have one item for the best feature so far and one for the next, which take turns."""

    running: np.ndarray  # int64 (2, planes, bins): the sums up to each occupied bin
    scores: np.ndarray  # int64 (2, 2, bins): the bits of each cut's score, with missing values on the left or right
    bins: np.ndarray  # uint16 (2, bins): the occupied bins, if they are sorted
    keys: np.ndarray  # int64 (2, bins), for sorting
    buckets: np.ndarray  # int64 (_RADIX,)
    undrawn: np.ndarray  # uint32 (features,): those that a node has yet to draw are at the end

    @classmethod
    def allocate(cls, max_bins: int, n_planes: int, n_features: int) -> "SearchScratch":
        length = _VECTOR * (max_bins // _VECTOR + 2)
        running = np.empty((2, n_planes, length), np.int64)
        scores = np.empty((2, 2, length), np.int64)
        bins = np.empty((2, length), np.uint16)
        keys = np.empty((2, length), np.int64)
        return cls(running, scores, bins, keys, np.empty(_RADIX, np.int64), np.empty(n_features, np.uint32))


class _FeatureCut(NamedTuple):
    """The best cut of one feature."""

    score: int  # the bits of the children's G² / (H + λ). Those of a float that is not negative sort as it does
    feature: int  # its position among the tree's
    n_occupied: int
    is_sorted: bool
    missing_side: int  # 0 for the left, or if there are none


@subroutine
def search_node(
    sums: np.ndarray,
    totals: np.ndarray,
    is_exhausted: np.ndarray,
    features: TreeFeatures,
    rules: SearchRules,
    monotony: tuple[np.ndarray, StepRules],
    scratch: SearchScratch,
    node: np.void,
    left_totals: np.ndarray,
    category_set: np.ndarray,
) -> None:
    """Give `node` its best split among the first `n_tried` features that can split it, in a random order of its own.

    A feature that can split neither the node nor anything below it is marked in `is_exhausted`, and then skipped.
    `monotony` has the features' directions, which are empty without such constraints, and the node's bounds.
    """
    n_features = len(features.numbers)
    best = _FeatureCut(_NO_CUT, 0, 0, False, 0)
    turn = 0
    n_tried = 0
    is_sampled = rules.n_tried < n_features
    undrawn = scratch.undrawn[:n_features]
    for position in range(n_features if is_sampled else 0):
        undrawn[position] = position
    for position in range(n_features):
        index = _draw(node["key"], position, undrawn) if is_sampled else position
        if is_exhausted[index]:
            continue
        random_word = word_at(node["key"], _FIRST_DRAW + n_features + index)
        candidate = _best_cut(sums, totals, index, features, rules, monotony, scratch, turn, random_word)
        if candidate.score == _NO_CUT:
            is_exhausted[index] = candidate.n_occupied < 2 or not features.is_category[index]
            continue
        if candidate.score > best.score:
            best = candidate
            turn = 1 - turn
        n_tried += 1
        if n_tried == rules.n_tried:
            break

    unsplit = _unsplit_score(totals, rules)
    gain = np.int64(best.score).view(np.float64) - unsplit
    if best.score != _NO_CUT and gain > _ROUNDING * unsplit:
        node["gain"] = gain
        node["feature"] = features.numbers[best.feature]
        _write_split(best, sums, totals, features, rules.packing, scratch, 1 - turn, node, left_totals, category_set)


@helper
def _draw(key: int, n_drawn: int, undrawn: np.ndarray) -> int:
    """Take one step of a Fisher-Yates shuffle."""
    place = n_drawn + below(word_at(key, _FIRST_DRAW + n_drawn), len(undrawn) - n_drawn)
    drawn = signed(undrawn[place])
    undrawn[place] = undrawn[n_drawn]
    return drawn


@helper
def _unsplit_score(totals: np.ndarray, rules: SearchRules) -> float:
    packing = rules.packing
    gradient = np.float64(gradient_of(totals[packing.gradient_plane], packing))
    hessian = np.float64(hessian_of(totals[packing.hessian_plane], packing))
    squares = gradient * gradient
    for plane in range(packing.gradient_plane + 1, packing.n_planes):
        squares += np.float64(totals[plane]) ** 2
    return squares / regularized_hessian(hessian, gradient, rules.l2, rules.damping)


@helper
def _best_cut(
    sums: np.ndarray,
    totals: np.ndarray,
    index: int,
    features: TreeFeatures,
    rules: SearchRules,
    monotony: tuple[np.ndarray, StepRules],
    scratch: SearchScratch,
    turn: int,
    random_word: int,
) -> _FeatureCut:
    first = features.first_cells[index]
    n_bins = features.first_cells[index + 1] - first
    packing = rules.packing
    if features.zero_bin[index] >= 0:
        zero_cell = first + features.zero_bin[index]
        _complete_zero_cell(sums, first, n_bins, zero_cell, totals)
        if count_of(totals[0] - sums[0, zero_cell], packing) < rules.min_leaf:
            return _FeatureCut(_NO_CUT, index, 0, False, 0)

    running = scratch.running[turn]
    n_occupied = 0
    if features.is_category[index]:
        n_occupied = _sort_categories(sums, first, n_bins, totals, rules, scratch, scratch.bins[turn], running)
    is_sorted = n_occupied > 0
    if not is_sorted:
        n_occupied = _accumulate(sums, first, n_bins, running)
    for plane in range(packing.n_planes):
        padding = running[plane, n_occupied:]
        for position in range(_VECTOR):
            padding[position] = totals[plane]

    score = _NO_CUT
    missing_side = 0
    directions, step_rules = monotony
    has_missing = not is_sorted and sums[0, first + MISSING_BIN] != 0
    for side in range(1 + has_missing):
        scores = scratch.scores[turn, side, : (n_occupied + _VECTOR - 2) & -_VECTOR]
        # Each call is compiled for its own case.
        if packing.n_planes > packing.gradient_plane + 1:
            side_score = _score_cuts(running, side, totals, True, rules, scores)
        else:
            side_score = _score_cuts(running, side, totals, False, rules, scores)
        if len(directions):
            direction = signed(directions[features.numbers[index]])
            unsplit = _unsplit_score(totals, rules)
            side_score = rescore_cuts(running, side, has_missing, totals, direction, unsplit, step_rules, scores)
        if side_score != _NO_CUT and n_occupied - 1 > rules.n_cuts:
            step = (n_occupied - 2) // rules.n_cuts + 1
            side_score = _best_of_spaced(scores[: n_occupied - 1], step, random_word)  # the rest is padding
        if side_score > score:
            score = side_score
            missing_side = side
    return _FeatureCut(score, index, n_occupied, is_sorted, missing_side)


@helper
def _best_of_spaced(scores: np.ndarray, step: int, random_word: int) -> int:
    """Return the best of every `step`-th score. It is at least 0, since the feature can still split other nodes."""
    best = 0
    for position in range(below(random_word, step), len(scores), step):
        best = max(best, scores[position])
    return best


@helper
def _complete_zero_cell(sums: np.ndarray, first: int, n_bins: int, zero_cell: int, totals: np.ndarray) -> None:
    """Add to the cell of a sparse feature's zeros whatever its cells lack of the node's totals."""
    for plane in range(len(totals)):
        cells = sums[plane, first : first + n_bins]
        lacking = totals[plane]
        for bin_ in range(len(cells)):
            lacking -= cells[bin_]
        sums[plane, zero_cell] += lacking


@helper
def _accumulate(sums: np.ndarray, first: int, n_bins: int, running: np.ndarray) -> int:
    """Write the running sums over the occupied bins, and return how many there are."""
    counts = sums[0, first : first + n_bins]
    n_occupied = unsigned(0)
    for plane in range(len(running)):
        cells = sums[plane, first:]
        out = running[plane]
        total = 0
        n_occupied = unsigned(0)
        for bin_ in range(len(counts)):
            total += cells[bin_]
            is_occupied = counts[bin_] != 0
            out[n_occupied] = total
            n_occupied += unsigned(is_occupied)
    return signed(n_occupied)


@helper
def _score_cuts(
    running: np.ndarray,
    missing_side: int,
    totals: np.ndarray,
    has_further_gradients: bool,
    rules: SearchRules,
    scores: np.ndarray,
) -> int:
    """Score the cut after each occupied bin, and return the best score. On side 1, the first bin stays on the right."""
    packing = rules.packing
    counts = running[0]
    hessians = running[packing.hessian_plane]
    gradients = running[packing.gradient_plane]
    moved_count = missing_side * counts[0]
    moved_hessian = missing_side * hessians[0]
    moved_gradient = missing_side * gradients[0]
    most_rows = count_of(totals[0], packing) - rules.min_leaf
    total_hessian = hessian_of(totals[packing.hessian_plane], packing)
    total_gradient = gradient_of(totals[packing.gradient_plane], packing)
    best = _NO_CUT
    for position in range(len(scores)):
        n_rows = count_of(counts[position] - moved_count, packing)
        hessian = hessian_of(hessians[position] - moved_hessian, packing)
        gradient = gradient_of(gradients[position] - moved_gradient, packing)
        left_gradient = np.float64(gradient)
        right_gradient = np.float64(total_gradient - gradient)
        left = regularized_hessian(np.float64(hessian), left_gradient, rules.l2, rules.damping)
        right = regularized_hessian(np.float64(total_hessian - hessian), right_gradient, rules.l2, rules.damping)
        left_squares = left_gradient * left_gradient
        right_squares = right_gradient * right_gradient
        if has_further_gradients:
            for plane in range(packing.gradient_plane + 1, packing.n_planes):
                further = running[plane, position] - missing_side * running[plane, 0]
                left_squares += np.float64(further) ** 2
                right_squares += np.float64(totals[plane] - further) ** 2
        score = signed(np.float64((left_squares * right + right_squares * left) / (left * right)).view(np.int64))
        score = score if (n_rows >= rules.min_leaf) & (n_rows <= most_rows) else _NO_CUT
        scores[position] = score
        best = max(best, score)
    return best


@subroutine
def _sort_categories(
    sums: np.ndarray,
    first: int,
    n_bins: int,
    totals: np.ndarray,
    rules: SearchRules,
    scratch: SearchScratch,
    bins: np.ndarray,
    running: np.ndarray,
) -> int:
    """If the evidence is there, list the occupied categories by their steps, with their running sums.

    Return their number, or else 0. Of several gradients, the one that differs most between them gives the order.
    """
    packing = rules.packing
    counts = sums[0, first : first + n_bins]
    n_occupied = 0
    for bin_ in range(len(counts)):
        bins[unsigned(n_occupied)] = bin_
        n_occupied += counts[bin_] != 0

    hessians = sums[packing.hessian_plane, first:]
    total_hessian = hessian_of(totals[packing.hessian_plane], packing)
    keys = scratch.keys[0, :n_occupied]
    spare_keys = scratch.keys[1, :n_occupied]
    largest_spread = -1.0
    for plane in range(packing.gradient_plane, packing.n_planes):
        mean = gradient_of(totals[plane], packing) / total_hessian
        spread = _write_sort_keys(hessians, sums[plane, first:], bins, mean, rules, spare_keys)
        if spread > largest_spread:
            largest_spread = spread
            keys, spare_keys = spare_keys, keys
    if n_occupied < 3 or largest_spread < rules.noise * (n_occupied - 1):
        return 0

    _radix_sort(keys, spare_keys, scratch.buckets)
    for plane in range(packing.n_planes):
        cells = sums[plane, first:]
        total = 0
        for position in range(len(keys)):
            bins[position] = spare_keys[position]
            total += cells[bins[position]]
            running[plane, position] = total
    return n_occupied


@helper
def _write_sort_keys(
    hessians: np.ndarray, gradients: np.ndarray, bins: np.ndarray, mean: float, rules: SearchRules, keys: np.ndarray
) -> float:
    """Give each category a key by its step, and return the gain of a leaf for each. Rare ones go to the middle."""
    spread = 0.0
    for position in range(len(keys)):
        hessian = np.float64(hessian_of(hessians[bins[position]], rules.packing))
        excess = gradient_of(gradients[bins[position]], rules.packing) - mean * hessian
        spread += excess * excess / hessian
        keys[position] = _sort_key(excess / (hessian + rules.prior)) << 16 | bins[position]
    return spread


@helper
def _sort_key(value: float) -> int:
    """Return 24 bits that sort as the value does, to four or five digits."""
    bits = signed(np.float32(value).view(np.int32))
    return ((bits ^ (bits >> 31 | 1 << 31)) & 0xFFFFFFFF) >> 8


@helper
def _radix_sort(keys: np.ndarray, spare: np.ndarray, buckets: np.ndarray) -> None:
    """Sort by bits 16 to 39, keeping the order of ties. After three passes, the result is in `spare`."""
    for shift in range(16, 40, 8):
        for digit in range(_RADIX):
            buckets[digit] = 0
        for key in keys:
            buckets[unsigned(key >> shift & _RADIX - 1)] += 1
        start = 0
        for digit in range(_RADIX):
            start, buckets[digit] = start + buckets[digit], start
        for key in keys:
            bucket = unsigned(key >> shift & _RADIX - 1)
            spare[unsigned(buckets[bucket])] = key
            buckets[bucket] += 1
        keys, spare = spare, keys


@helper
def _write_split(
    best: _FeatureCut,
    sums: np.ndarray,
    totals: np.ndarray,
    features: TreeFeatures,
    packing: Packing,
    scratch: SearchScratch,
    turn: int,
    node: np.void,
    left_totals: np.ndarray,
    category_set: np.ndarray,
) -> None:
    """Write the kind and the cut of the best candidate, and the sums of the rows that it sends left."""
    position = 0
    while scratch.scores[turn, best.missing_side, position] != best.score:
        position += 1
    running = scratch.running[turn]
    for plane in range(packing.n_planes):
        left_totals[plane] = running[plane, position] - best.missing_side * running[plane, 0]
    hessian_word = left_totals[packing.hessian_plane]
    is_left_heavier = 2 * hessian_of(hessian_word, packing) >= hessian_of(totals[packing.hessian_plane], packing)
    counts = sums[0, features.first_cells[best.feature] : features.first_cells[best.feature + 1]]
    has_missing = counts[MISSING_BIN] != 0

    if best.is_sorted:
        # The members go right. They are the side without missing values or, if there are none, the lighter side.
        first_bins = scratch.bins[turn, : position + 1]
        is_first_left = is_left_heavier and not has_missing
        for bin_ in first_bins:
            is_first_left |= bin_ == MISSING_BIN
        members = scratch.bins[turn, position + 1 : best.n_occupied] if is_first_left else first_bins
        write_members(members, len(counts), category_set)
        for plane in range(0 if is_first_left else packing.n_planes):
            left_totals[plane] = totals[plane] - left_totals[plane]
        node["kind"] = CATEGORY_SET
        node["cut"] = len(counts)  # which gives the length of the set
        return

    below_gap, above_gap = _occupied_pair(counts, position)
    node["cut"] = MISSING_BIN if below_gap == MISSING_BIN else (below_gap + above_gap - 1) >> 1
    goes_left = best.missing_side == 0 if has_missing else is_left_heavier
    node["kind"] = MISSING_LEFT if goes_left else MISSING_RIGHT


@helper
def _occupied_pair(counts: np.ndarray, position: int) -> tuple[int, int]:
    """Return the occupied bin at `position` among the occupied ones, and the next."""
    lower = -1
    while position >= 0:
        lower += 1
        position -= counts[lower] != 0
    upper = lower + 1
    while counts[upper] == 0:
        upper += 1
    return lower, upper
