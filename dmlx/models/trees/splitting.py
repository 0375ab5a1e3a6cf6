"""A forest's best split of one feature, from its histogram.

A sweep moves the occupied bins to the left side one at a time. The first of equal gains wins. Missing values are tried
on the left, alone, and on the right. Categories are swept in the order of their codes, which cannot overfit, unless
their targets differ clearly more than chance explains: only then are they sorted by target.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dmlx import simd
from dmlx.intrinsics import choose, count_bits
from dmlx.jit import helper, signed, subroutine, unsigned
from dmlx.models.trees.histogram import BinnedRows, NodeStats, weight_and_value
from dmlx.models.trees.layout import MISSING_BIN
from dmlx.models.trees.tree import CATEGORY_SET, MISSING_LEFT, MISSING_RIGHT
from dmlx.sampling.streams import below
from dmlx.simd import WIDTH, as_float64, multiply, subtract

GINI, ENTROPY, SQUARED_ERROR = range(3)
NO_MISSING = 4  # the kind of a split that saw no missing value; freezing sends them to the heavier child
NO_GAIN = -1.0

# Categories are sorted by target where the chi-squared statistic between them is large for its df degrees of freedom.
_NOISE = 1.26  # what noise gives for each df in a bootstrap sample, give or take 1.8 × √df in all
_SURE_EVIDENCE = 10.0  # for each df. This is enough, however weak the effect
_SIGNAL, _MARGIN = 1.6, 8.0  # _SIGNAL × df + _MARGIN × √df is enough if the effect is strong
_STRONG_SHARE = 0.03  # of the target's variance, beyond what noise explains


class SplitRules(NamedTuple):
    criterion: int
    min_leaf: int
    random_cuts: bool
    # A node's effective number of observations is rows × row_worth + weight × weight_worth.
    row_worth: float
    weight_worth: float
    square_scale: float  # turns gains into the units of NodeStats.squares


class Histogram(NamedTuple):
    """One feature in one node."""

    occupied: np.ndarray  # uint16: ascending bins, until sorted by target
    sums: np.ndarray  # int64 (bins * slots,). This and `totals` are followed by a spare vector.
    counts: np.ndarray  # uint32 (bins,)
    totals: np.ndarray  # int64 (slots,)
    left: np.ndarray  # int64: scratch for the slots or for two sums a bin, and then a spare vector
    scores: np.ndarray  # float64 (bins,): scratch


class Split(NamedTuple):
    gain: float  # the fall in weight × impurity, or NO_GAIN if no split is allowed
    kind: int
    cut: int  # for CATEGORY_SET, how many of the occupied bins are on one side


@helper
def best_split(histogram: Histogram, node: NodeStats, is_category: bool, rules: SplitRules, word: int) -> Split:
    """Return the best split of a histogram with at least two occupied bins. `word` is random, for random cuts."""
    occupied = histogram.occupied
    last = len(histogram.occupied) - 2
    is_sorted = is_category and last > 0 and _sort_by_target(histogram, node, rules)
    has_missing = not is_sorted and occupied[0] == MISSING_BIN
    low = 0
    high = last
    random_cut = -1
    if rules.random_cuts:
        low, random_cut = _random_cut(occupied, has_missing, is_category, word)
        high = low
    gain = NO_GAIN
    position = 0
    kind = MISSING_LEFT if has_missing else NO_MISSING
    for skipped in range(1 + has_missing):
        sweep_gain, sweep_position = _sweep(histogram, node, rules, skipped, low, high)
        if skipped == 0 or sweep_gain > gain:
            gain = sweep_gain
            position = sweep_position
            kind = MISSING_RIGHT if skipped else kind
    if is_sorted:
        return Split(gain, CATEGORY_SET, position + 1)
    below_gap = signed(occupied[position])
    above_gap = signed(occupied[position + 1])
    cut = random_cut if random_cut >= 0 else (below_gap + above_gap - 1) >> 1
    return Split(gain, kind, MISSING_BIN if below_gap == MISSING_BIN else cut)


@helper
def _sweep(
    histogram: Histogram, node: NodeStats, rules: SplitRules, skipped: int, low: int, high: int
) -> tuple[float, int]:
    """Return the best gain and position in [low, high] that leaves enough rows on each side."""
    first, last = _with_enough_rows(histogram, rules.min_leaf, skipped)
    if node.n_slots == 2 and rules.criterion != ENTROPY:
        return _sweep_pairs(histogram, node, rules, skipped, max(low, first), min(high, last))
    return _sweep_classes(histogram, node, rules, skipped, max(low, first), min(high, last))


@helper
def pair_gain(left_weight: int, left_sum: int, weight: int, total: int) -> float:
    """Return the fall in the sum of squares, times the node's weight. For a 0/1 target it is half that in Gini."""
    imbalance = np.float64(left_sum) * np.float64(weight - left_weight) - np.float64(total - left_sum) * left_weight
    return imbalance * imbalance / (np.float64(left_weight) * np.float64(weight - left_weight))


@helper
def class_gain(left: np.ndarray, left_weight: int, totals: np.ndarray, node: NodeStats, criterion: int) -> float:
    """Return the fall in weight × Gini impurity, times the node's weight, or that in weight × entropy, in nats."""
    weight = np.float64(node.weight)
    right_weight = np.float64(node.weight - left_weight)
    gain = 0.0
    if criterion == GINI:
        squares = simd.repeat(0.0)
        for slot in range(0, node.n_slots, WIDTH):
            lefts = simd.load(left, slot)
            rights = subtract(simd.keep_first(simd.load(totals, slot), node.n_slots - slot, 0), lefts)
            imbalances = subtract(
                multiply(as_float64(lefts), simd.repeat(right_weight)),
                multiply(as_float64(rights), simd.repeat(np.float64(left_weight))),
            )
            squares = simd.add(squares, multiply(imbalances, imbalances))
        return simd.reduce_sum(squares) / (left_weight * right_weight)
    for slot in range(node.n_slots):
        share = totals[slot] / weight
        right = totals[slot] - left[slot]
        gain += _log_likelihood_ratio(left[slot], share * left_weight) + _log_likelihood_ratio(
            right, share * right_weight
        )
    return max(gain, 0.0)


@helper
def _log_likelihood_ratio(observed: int, expected: float) -> float:
    return observed * math.log(observed / expected) if observed else 0.0


@helper
def best_possible_gain(totals: np.ndarray, node: NodeStats, criterion: int) -> float:
    """Return the gain of separating two classes cleanly, which no feature can beat. Otherwise return infinity."""
    if node.n_slots != 2 or criterion != GINI:
        return math.inf
    return pair_gain(totals[1], totals[1], node.weight, totals[1]) * _pair_scale(node, GINI)


@helper
def best_gain_of_few(
    rows: BinnedRows, samples: np.ndarray, total: int, node: NodeStats, min_leaf: int, scratch: np.ndarray
) -> float:
    """Return the gain of the best of all ways to part a few rows of a regression, which no feature can beat."""
    weights = scratch  # of each subset of all the samples but the last, by its bit mask
    values = scratch[len(scratch) // 2 :]
    weights[0] = 0
    values[0] = 0
    best = 0.0
    for i in range(len(samples) - 1):
        weight, value = weight_and_value(rows, samples[i])
        for smaller in range(1 << i):
            subset = smaller | 1 << i
            weights[subset] = weights[smaller] + weight
            values[subset] = values[smaller] + value
            if min_leaf <= count_bits(subset) <= len(samples) - min_leaf:
                best = max(best, pair_gain(weights[subset], values[subset], node.weight, total))
    return best * _pair_scale(node, SQUARED_ERROR)


@helper
def _sweep_pairs(
    histogram: Histogram, node: NodeStats, rules: SplitRules, skipped: int, low: int, high: int
) -> tuple[float, int]:
    """Return the best gain and position in [low, high], for two classes or regression.

    The first `skipped` bins stay on the right. One loop sums up the left sides, and another computes `pair_gain` for
    eight of them at a time.
    """
    occupied = histogram.occupied
    sums = histogram.sums
    weights = histogram.left
    values = histogram.left[len(histogram.left) // 2 :]
    second_is_weight = -signed(rules.criterion == GINI)
    weight = 0
    value = 0
    for position in range(unsigned(skipped), unsigned(high + 1)):
        bin_ = occupied[position]
        weight += sums[2 * bin_] + (sums[2 * bin_ + 1] & second_is_weight)
        value += sums[2 * bin_ + 1]
        weights[position] = weight
        values[position] = value
    best = simd.repeat(NO_GAIN)
    best_starts = simd.repeat(0)
    for start in range(low, high + 1, WIDTH):
        gains = _pair_gains(simd.load(weights, start), simd.load(values, start), node.weight, histogram.totals[1])
        gains = simd.keep_first(gains, high + 1 - start, NO_GAIN)
        best, best_starts = simd.keep_greater(best, best_starts, gains, start)
    gain, best_position = simd.first_greatest(best, best_starts)
    return gain * _pair_scale(node, rules.criterion) if gain >= 0 else NO_GAIN, best_position


@helper
def _pair_gains(left_weights: Any, left_sums: Any, weight: int, total: int) -> Any:
    """Return `pair_gain` for vectors of left sides."""
    right_weights = as_float64(subtract(simd.repeat(weight), left_weights))
    right_sums = as_float64(subtract(simd.repeat(total), left_sums))
    imbalances = subtract(
        multiply(as_float64(left_sums), right_weights), multiply(right_sums, as_float64(left_weights))
    )
    return simd.divide(multiply(imbalances, imbalances), multiply(as_float64(left_weights), right_weights))


@helper
def _pair_scale(node: NodeStats, criterion: int) -> float:
    return (2.0 if criterion == GINI else 1.0) / node.weight


@helper
def _sweep_classes(
    histogram: Histogram, node: NodeStats, rules: SplitRules, skipped: int, low: int, high: int
) -> tuple[float, int]:
    """As `_sweep_pairs`, for any number of classes. A vector holds eight slots."""
    left = histogram.left
    for slot in range(0, node.n_slots, WIDTH):
        simd.store(left, slot, simd.repeat(0))
    best = signed(np.float64(NO_GAIN).view(np.int64))
    best_position = 0
    weight = 0
    for position in range(skipped, high + 1):
        cell = signed(histogram.occupied[unsigned(position)]) * node.n_slots
        cell_weights = simd.repeat(0)
        for slot in range(0, node.n_slots, WIDTH):
            added = simd.keep_first(simd.load(histogram.sums, cell + slot), node.n_slots - slot, 0)
            simd.store(left, slot, simd.add(simd.load(left, slot), added))
            cell_weights = simd.add(cell_weights, added)
        weight += simd.reduce_sum(cell_weights)
        if position >= low:
            # Gains are not negative, so their bits sort as they do, and integers are chosen between without a branch.
            gain = np.float64(class_gain(left, weight, histogram.totals, node, rules.criterion)).view(np.int64)
            best, best_position = choose(gain > best, gain, best), choose(gain > best, position, best_position)
    best_gain = np.int64(best).view(np.float64)
    return best_gain / node.weight if rules.criterion == GINI and best >= 0 else best_gain, best_position


@helper
def _with_enough_rows(histogram: Histogram, min_leaf: int, skipped: int) -> tuple[int, int]:
    """Return the first and the last position of a sweep that leave `min_leaf` rows on each side."""
    occupied = histogram.occupied
    first = skipped
    last = len(occupied) - 2
    if min_leaf > 1:
        n_left = signed(histogram.counts[occupied[unsigned(first)]])
        while n_left < min_leaf and first <= last:
            first += 1
            n_left += histogram.counts[occupied[unsigned(first)]]
        n_right = histogram.counts[occupied[unsigned(last + 1)]] + skipped * histogram.counts[occupied[0]]
        while n_right < min_leaf and first <= last:
            n_right += histogram.counts[occupied[unsigned(last)]]
            last -= 1
    return first, last


@subroutine
def _random_cut(occupied: np.ndarray, has_missing: bool, is_category: bool, word: int) -> tuple[int, int]:
    """Return a position and its cut, drawn uniformly from the bins that the node spans, or from its categories."""
    first = signed(has_missing)
    if is_category or first == len(occupied) - 1:
        return below(word, len(occupied) - 1), -1
    cut = occupied[first] + below(word, signed(occupied[-1]) - occupied[first])
    position = first
    while occupied[position + 1] <= cut:
        position += 1
    return position, cut


@helper
def _sort_by_target(histogram: Histogram, node: NodeStats, rules: SplitRules) -> bool:
    """Sort the occupied categories by their mean target if the evidence is there, and say whether it was."""
    n_observed = node.n_rows * rules.row_worth + node.weight * rules.weight_worth
    degrees = len(histogram.occupied) - 1
    if_strong = max(_SIGNAL * degrees + _MARGIN * math.sqrt(degrees), _NOISE * degrees + _STRONG_SHARE * n_observed)
    needed_share = min(_SURE_EVIDENCE * degrees, if_strong) / n_observed
    return needed_share <= 1 and _sort_if_explained(histogram, node, rules, needed_share)


@subroutine
def _sort_if_explained(histogram: Histogram, node: NodeStats, rules: SplitRules, needed_share: float) -> bool:
    """Sort the categories if they explain `needed_share` of the target's variance, and say whether they do.

    With many classes, the target is the class whose share differs most between the categories.
    """
    between = -1.0
    slot = 1
    for candidate in range(1 if node.n_slots == 2 else 0, node.n_slots):
        candidate_between = _score_categories(histogram, node, rules.criterion, candidate)
        if candidate_between > between:
            between = candidate_between
            slot = candidate
    total = np.float64(histogram.totals[slot])
    if rules.criterion == SQUARED_ERROR:
        scatter = node.squares / rules.square_scale - total * (total / node.weight)
        explained = between >= needed_share * scatter
    else:
        explained = between >= needed_share * total * (1 - total / node.weight)
    if explained:
        _score_categories(histogram, node, rules.criterion, slot)
        _shell_sort(histogram.occupied, histogram.scores)
    return bool(explained)


@helper
def _score_categories(histogram: Histogram, node: NodeStats, criterion: int, slot: int) -> float:
    """Put each category's mean of `slot` into `scores`, and return the sum of squares between the categories."""
    mean = histogram.totals[slot] / node.weight
    between = 0.0
    for i in range(len(histogram.occupied)):
        bin_ = histogram.occupied[i]
        cell = histogram.sums[bin_ * node.n_slots :]
        weight = 0
        for other in range(1 if criterion == SQUARED_ERROR else node.n_slots):
            weight += cell[other]
        histogram.scores[bin_] = cell[slot] / weight
        between += weight * (histogram.scores[bin_] - mean) ** 2
    return between


@helper
def _shell_sort(bins: np.ndarray, scores: np.ndarray) -> None:
    """Sort `bins` by (score, bin), in place."""
    gap = len(bins)
    while gap > 1:
        gap = max(1, gap * 4 // 9)
        for start in range(gap, len(bins)):
            moved = bins[start]
            position = start
            while position >= gap and (scores[bins[position - gap]], bins[position - gap]) > (scores[moved], moved):
                bins[position] = bins[position - gap]
                position -= gap
            bins[position] = moved
