"""Gradients and hessians as integers, packed together with a count of rows into as few words as possible.

No order of addition changes a sum of integers, so a tree is the same however its rows are sharded. Adding two packed
words adds all their fields at once, and an array holds each word of its items in a *plane* of its own.

Usually a row is one word, in which a gradient of average size is about a hundred units or more. The rounding is
stochastic, and keyed by the value: it is unbiased, and a whole-number weight still equals repeating the row. A
histogram cell is one word too if the table has fewer than 65,536 rows, and otherwise two or three. Where some rows
would be lost beside much larger ones, rows are as wide as those cells, and nothing is rounded that matters. Only splits
are chosen from packed sums. A leaf's value always comes from sums of 61 bits.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx.errors import DmlxError
from dmlx.jit import helper, kernel, reordering_helper, signed, unsigned
from dmlx.models.trees.fixed_point import scale_for

SUM_BITS = 61  # of a sum that has a word to itself

_MAX_REPEATS = 256  # the largest whole weight that is applied after rounding
_NARROW_COUNT_BITS = 16  # cells are one word if their count takes at most this
_SHARED_COUNT_BITS = 26  # a longer count leaves the hessian too little of its word
_MEAN_BITS = 7  # of an average row's fields, where cells are wider than rows
_LARGEST_ROW = 2**20  # in units, so that no row can overflow a field that is below its guard bit
_MAX_SPREAD_BITS = 10  # narrow rows suit gradients of which nearly all are within 2**10 of their mean size
_MAX_ROW_SHARE = 1 / 16  # of all gradients. One outlier also shifts the baseline, and so swamps the other rows
_SLACK_BITS = 8  # that wide cells may leave unused
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Packing(NamedTuple):
    """Where the fields lie. The count is lowest in plane 0, and the signed gradient is highest in its plane.

    Any planes after the gradient's hold further gradients, one each.
    """

    count_bits: int
    hessian_plane: int
    hessian_shift: int
    hessian_bits: int
    gradient_plane: int
    gradient_shift: int
    n_planes: int

    @classmethod
    def narrow(cls, count_bits: int) -> "Packing":
        hessian_bits = (64 - count_bits) // 2
        return cls(count_bits, 0, count_bits, hessian_bits, 0, count_bits + hessian_bits, 1)

    @classmethod
    def wide(cls, count_bits: int, n_gradients: int, spread_bits: float = 0.0) -> "Packing":
        """Return a packing in which the hessian shares the count's word, unless small rows would then have no bits."""
        average_hessian_bits = 63 - 2 * count_bits
        if count_bits <= _SHARED_COUNT_BITS and spread_bits < average_hessian_bits:
            return cls(count_bits, 0, count_bits, 63 - count_bits, 1, 0, 1 + n_gradients)
        return cls(count_bits, 1, 0, SUM_BITS, 2, 0, 2 + n_gradients)

    @property
    def gradient_bits(self) -> int:
        """The bits of the gradient's magnitude."""
        return min(SUM_BITS, 63 - self.gradient_shift)


NARROW_ROWS = Packing.narrow(_NARROW_COUNT_BITS)
# Sums of such rows must be moved to wider cells once the sum of their `magnitudes` has one of these bits.
GUARD_BITS = 1 << 15 | 1 << 39 | 1 << 62


@helper
def count_of(first_word: int, packing: Packing) -> int:
    return first_word & ((1 << packing.count_bits) - 1)


@helper
def hessian_of(word: int, packing: Packing) -> int:
    """Return the hessian, given the word of `hessian_plane`."""
    return (word >> packing.hessian_shift) & ((1 << packing.hessian_bits) - 1)


@helper
def gradient_of(word: int, packing: Packing) -> int:
    """Return the gradient, given the word of `gradient_plane`."""
    return word >> packing.gradient_shift


@helper
def regularized_hessian(hessian: float, gradient: float, l2: float, damping: float) -> float:
    """Return H + λ, floored so that the leaf value −G / (H + λ) stays bounded."""
    return max(hessian + l2, damping * abs(gradient))


@helper
def pack_word(count: int, hessian: int, gradient: int, plane: int, packing: Packing) -> int:
    """Return one plane's word. Masks stand for branches, so that a loop over this is vectorised."""
    word = count & -signed(plane == 0)
    word += (hessian << packing.hessian_shift) & -signed(plane == packing.hessian_plane)
    return word + ((gradient << packing.gradient_shift) & -signed(plane >= packing.gradient_plane))


@helper
def widened(word: int, plane: int, cells: Packing) -> int:
    """Return one plane of the cell that equals a word of `NARROW_ROWS`."""
    count = count_of(word, NARROW_ROWS)
    return pack_word(count, hessian_of(word, NARROW_ROWS), gradient_of(word, NARROW_ROWS), plane, cells)


@helper
def magnitudes(word: int) -> int:
    """Return a word of `NARROW_ROWS` with its gradient's size in place of the gradient, give or take one."""
    return word ^ (word >> 63 << NARROW_ROWS.gradient_shift)


class GradientSums(NamedTuple):
    """What decides how one tree's weighted gradients are rounded. A row counts as often as it is repeated.

    A row's *size* is its weight times its gradient's magnitude, or its weight alone if the loss bounds its gradients.
    Under a log link, the hessians are rates, which differ more than the gradients do, and the larger of the two counts.
    """

    gradients: float  # the sum of their magnitudes
    hessians: float
    squares: float  # the variance that chance gives the sum of the gradients, in fixed point
    n_repeats: float
    n_observed: float  # the same, but with larger whole weights too, if those are counts
    sizes: float
    n_sizes: float  # that are not 0
    exponents: float  # the sum of their binary exponents
    squared_exponents: float
    largest_gradient: float
    largest_hessian: float

    @classmethod
    def of_blocks(cls, by_shard: list[np.ndarray]) -> "GradientSums":
        """Combine the sums of each shard's blocks, whose order does not matter."""
        largest = [max(value for blocks in by_shard for value in blocks[:, field].tolist()) for field in (-2, -1)]
        sums = cls(*sum_blocks(by_shard).tolist()[:-2], *largest)
        require_finite(sums.gradients + sums.hessians)
        return sums

    @property
    def spread_bits(self) -> float:
        """How far small rows are below the mean size. Those are three standard deviations down in exponent."""
        if not self.sizes:
            return 0.0
        mean = self.exponents / self.n_sizes
        deviation = math.sqrt(max(0.0, self.squared_exponents / self.n_sizes - mean**2))
        return math.log2(self.sizes) - math.log2(self.n_sizes) - (mean - 3 * deviation)

    @property
    def is_uneven(self) -> bool:
        """Whether some rows dwarf others."""
        return self.spread_bits > _MAX_SPREAD_BITS or self.largest_gradient > _MAX_ROW_SHARE * self.gradients


def sum_blocks(by_shard: list[np.ndarray]) -> np.ndarray:
    """Add the floats of all the shards' blocks. They are sorted first, since their order follows the sharding."""
    by_block = by_shard[0] if len(by_shard) == 1 else np.concatenate(by_shard)
    return by_block[0] if len(by_block) == 1 else np.sort(by_block, axis=0).sum(axis=0)


def require_finite(total: float) -> None:
    if not math.isfinite(total):
        raise DmlxError("The loss overflowed. Lower learning_rate, or scale the target or the weights down.")


class Rounding(NamedTuple):
    """How one tree's rows become integers. The scales are powers of two."""

    rows: Packing
    cells: Packing  # of histograms
    gradient_scale: float
    hessian_scale: float

    @classmethod
    def best_for(cls, sums: GradientSums, n_gradients: int, may_be_narrow: bool) -> "Rounding":
        """Return the narrowest rounding that suits `sums`, with room for the next tree's to be twice as large."""
        n_rows = max(1.0, sums.n_repeats)
        count_bits = int(n_rows).bit_length()
        wide = Packing.wide(count_bits, n_gradients, sums.spread_bits)
        if count_bits <= _NARROW_COUNT_BITS:
            narrow = cls._filling(Packing.narrow(count_bits), sums, spare_bits=1)
        else:
            scales = (scale_for(total / n_rows, _MEAN_BITS) for total in (sums.gradients, sums.hessians))
            narrow = cls(NARROW_ROWS, wide, *scales)
        return narrow if may_be_narrow and narrow.suits(sums) else cls._filling(wide, sums, spare_bits=2)

    @classmethod
    def _filling(cls, packing: Packing, sums: GradientSums, spare_bits: int) -> "Rounding":
        gradient_scale = scale_for(sums.gradients, packing.gradient_bits - spare_bits)
        return cls(packing, packing, gradient_scale, scale_for(sums.hessians, packing.hessian_bits - spare_bits))

    @property
    def is_widened(self) -> bool:
        """Whether the cells are wider than the rows."""
        return self.rows.n_planes < self.cells.n_planes

    def suits(self, sums: GradientSums) -> bool:
        """Say whether rows with these sums can overflow no field, and keep enough of their bits."""
        cells = self.cells
        is_narrow = self.rows.n_planes == 1
        if sums.n_repeats >= 2**cells.count_bits or (is_narrow and sums.is_uneven):
            return False
        fields = [
            (self.gradient_scale, sums.gradients, sums.largest_gradient, cells.gradient_bits),
            (self.hessian_scale, sums.hessians, sums.largest_hessian, cells.hessian_bits),
        ]
        for scale, total, largest, bits in fields:
            if total * scale + sums.n_repeats >= 2**bits or (self.is_widened and largest * scale > _LARGEST_ROW):
                return False
            if self.is_widened:
                enough = sums.n_repeats * 2 ** (_MEAN_BITS - 2)
            else:
                enough = 2 ** (bits - (3 if is_narrow else _SLACK_BITS))
            if total * scale < enough and scale < scale_for(total, bits - 2):  # a scale has an upper limit too
                return False
        return True


class MeasuringRules(NamedTuple):
    """What `GradientSums` needs to know of the fit."""

    are_counts: bool  # whether a large whole weight is that many observations, rather than one
    has_bounded_gradients: bool
    has_log_link: bool


class RowDerivatives(NamedTuple):
    """One block's unweighted derivatives."""

    gradients: np.ndarray
    hessians: np.ndarray
    weights: np.ndarray  # empty if they are all 1


@helper
def _repeats_and_share(weight: float) -> tuple[float, float]:
    """Return two factors of a weight. A small whole one is applied after rounding, so that it equals repeated rows."""
    is_repeated = (weight == np.floor(weight)) & (weight <= _MAX_REPEATS)
    return weight if is_repeated else 1.0, 1.0 if is_repeated else weight


@kernel(writes=("sums",), reorder_sums=True)
def measure_rows(rows: RowDerivatives, rules: MeasuringRules, scale: float, sums: np.ndarray) -> None:
    """Write the rows' `GradientSums`."""
    # Each call is compiled for its own case.
    if len(rows.weights):
        _measure(rows, True, rules, scale, sums)
    else:
        _measure(rows, False, rules, scale, sums)


@reordering_helper
def _measure(rows: RowDerivatives, is_weighted: bool, rules: MeasuringRules, scale: float, sums: np.ndarray) -> None:
    gradients = hessians = squares = n_repeats = n_observed = 0.0
    sizes = n_sizes = exponents = squared_exponents = 0.0
    largest_gradient = largest_hessian = 0  # as bits, which sort as the floats do and can be vectorised
    for row in range(len(rows.gradients)):
        weight = rows.weights[row] if is_weighted else 1.0
        repeats, share = _repeats_and_share(weight)
        gradient = share * abs(rows.gradients[row])
        hessian = share * rows.hessians[row]
        gradient = gradient if weight > 0 else 0.0
        hessian = hessian if weight > 0 else 0.0
        observed = share if rules.are_counts & (weight == np.floor(weight)) else 1.0  # in each repeat
        gradients += repeats * gradient
        hessians += repeats * hessian
        squares += repeats * (gradient * scale) * (gradient * scale) / observed
        n_repeats += repeats
        n_observed += repeats * observed
        largest_gradient = max(largest_gradient, _bits(repeats * gradient))
        largest_hessian = max(largest_hessian, _bits(repeats * hessian))

        size = hessian if rules.has_log_link & (hessian > gradient) else gradient
        size = share if rules.has_bounded_gradients else size
        counted = repeats if size > 0 else 0.0
        exponent = np.float64(np.int32((_bits(size) >> 52) - 1023))
        sizes += counted * size
        n_sizes += counted
        exponents += counted * exponent
        squared_exponents += counted * exponent * exponent
    totals = (gradients, hessians, squares, n_repeats, n_observed, sizes, n_sizes, exponents, squared_exponents)
    for field in range(len(totals)):
        sums[field] = totals[field]
    sums[len(totals)] = np.int64(largest_gradient).view(np.float64)
    sums[len(totals) + 1] = np.int64(largest_hessian).view(np.float64)


@helper
def _bits(value: float) -> int:
    return signed(np.float64(value).view(np.int64))


@kernel(writes=("words", "totals"))
def round_rows(rows: RowDerivatives, rounding: Rounding, plane: int, words: np.ndarray, totals: np.ndarray) -> None:
    """Write one plane of the packed rows, and add them to `totals`, which is one cell. A hessian is at least 1."""
    if len(rows.weights):
        count, hessian, gradient = _round(rows, True, rounding, plane, words)
    else:
        count, hessian, gradient = _round(rows, False, rounding, plane, words)
    for cell_plane in range(plane, len(totals) if rounding.rows.n_planes == 1 else plane + 1):
        totals[cell_plane] += pack_word(count, hessian, gradient, cell_plane, rounding.cells)


@helper
def _round(
    rows: RowDerivatives, is_weighted: bool, rounding: Rounding, plane: int, words: np.ndarray
) -> tuple[int, int, int]:
    counts = hessians = gradients = 0
    for row in range(len(words)):
        weight = rows.weights[row] if is_weighted else 1.0
        repeats, share = _repeats_and_share(weight)
        gradient = share * rows.gradients[row] * rounding.gradient_scale
        hessian = share * rows.hessians[row] * rounding.hessian_scale
        threshold = _threshold(gradient)
        fixed_gradient = signed(repeats * np.floor(gradient + threshold) if weight > 0 else 0.0)
        fixed_hessian = signed(repeats * max(np.floor(hessian + threshold), 1.0) if weight > 0 else 0.0)
        words[row] = pack_word(signed(weight > 0), fixed_hessian, fixed_gradient, plane, rounding.rows)
        counts += signed(weight > 0)
        hessians += fixed_hessian
        gradients += fixed_gradient
    return counts, hessians, gradients


@helper
def _threshold(value: float) -> float:
    """Return a number in [0, 1) that looks random. Neither the last bits of `value` nor its scale change it."""
    leading_digits = unsigned((_bits(value) + (1 << 27)) >> 28 & 0xFFFFFF)
    return np.float64(np.int32(leading_digits * _MIXER >> unsigned(44))) * 2.0**-20


@kernel(writes=("sums",))
def add_to_leaves(
    rows: RowDerivatives, leaves: np.ndarray, gradient_scale: float, hessian_scale: float, sums: np.ndarray
) -> None:
    """Add each row's gradient and hessian, at full precision, to those of its leaf in the int64 (leaves, 2) `sums`."""
    for row in range(len(leaves)):
        weight = rows.weights[row] if len(rows.weights) else 1.0
        gradient = weight * rows.gradients[row] * gradient_scale
        hessian = weight * rows.hessians[row] * hessian_scale
        sums[leaves[row], 0] += signed(gradient if weight > 0 else 0.0)
        sums[leaves[row], 1] += signed(hessian if weight > 0 else 0.0)
