"""The smoothed mean of the target, and the count, of each level of some categories and combinations of categories.

For a level of weight n, whose standardised targets sum to s, the statistic is s / (n + m), with the smoothing m. A
training row gets n and s from other folds than its own. The mean of the whole table is 0 in every fold, so a level that
no other fold has says nothing of the fold. Both features are rounded, so that a common level has the same in all folds.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.plain_rows import UNSEEN_CODE
from dmlx.data.records import has_form, stored
from dmlx.data.table import Table
from dmlx.jit import helper, kernel, unsigned
from dmlx.models.features.fold_sums import KEY_MODULUS, NO_KEY, codes_of, radix_of
from dmlx.models.features.generated import Generator, SourceValues, arrow_columns
from dmlx.models.features.inner_folds import InnerFolds

_STEPS_PER_DEVIATION = 64
_STEPS_PER_DOUBLING = 2
_NO_FOLDS = np.empty(0, np.int32)


class _Lookup(NamedTuple):
    """How a kernel finds the rows of `CategoryStatistics.statistics`."""

    members: np.ndarray  # int64 (combinations, most members): positions among the sources, and then -1
    radices: np.ndarray  # int64 (sources,)
    starts: np.ndarray
    keys: np.ndarray


@stored
@dataclass(frozen=True)
class CategoryStatistics(Generator):
    """For each combination of one or more sources, a count and the statistics. All are 0 for an unseen level."""

    sources: list[Column]
    names: list[str]
    combinations: list[list[int]]  # positions in `sources`
    starts: np.ndarray  # int64 (combinations + 1,): where each combination's keys start
    keys: np.ndarray  # int64 (levels,), as `keys_of` gives them, and ascending within a combination
    statistics: np.ndarray  # float32 (levels, 1 + outputs)

    description = "target statistics"

    @property
    def origins(self) -> list[tuple[str, ...]]:
        names = [tuple(self.sources[member].name for member in members) for members in self.combinations]
        return [origin for origin in names for _ in range(self.statistics.shape[1])]

    def read(self, rows: pa.Table) -> SourceValues:
        return SourceValues(np.empty((len(rows), 0)), np.column_stack([codes_of(c, rows) for c in self.sources]))

    def values(self, source: SourceValues) -> np.ndarray:
        return self._looked_up(source.codes, self.statistics[:, None], _NO_FOLDS)

    def add_out_of_fold(self, table: Table, folds: InnerFolds, by_fold: np.ndarray) -> Table:
        """Return the training table with the features. `by_fold` has `statistics` as (levels, folds, 1 + outputs)."""
        needs = [*(column.name for column in self.sources), folds.column]
        return table.derive(self.fields, _out_of_fold, needs, engine.broadcast("features", (self, by_fold)), folds)

    def is_sound(self) -> bool:
        n_levels = self.keys.size
        width, rest = divmod(len(self.names), max(1, len(self.combinations)))
        return (
            all(column.levels is not None for column in self.sources)
            and all(members and set(members) <= set(range(len(self.sources))) for members in self.combinations)
            and bool(self.combinations)
            and not rest
            and has_form(self.keys, np.int64, n_levels)
            and has_form(self.statistics, np.float32, n_levels, width)
            and has_form(self.starts, np.int64, len(self.combinations) + 1)
            and bool(((self.starts >= 0) & (self.starts <= n_levels)).all() and (np.diff(self.starts) >= 0).all())
        )

    @cached_property
    def _lookup(self) -> _Lookup:
        members = np.full((len(self.combinations), max(map(len, self.combinations))), -1)
        for row, positions in zip(members, self.combinations, strict=True):
            row[: len(positions)] = positions
        return _Lookup(members, np.array(list(map(radix_of, self.sources))), self.starts, self.keys)

    def _looked_up(self, codes: np.ndarray, by_fold: np.ndarray, folds: np.ndarray) -> np.ndarray:
        features = np.zeros((len(self.names), len(codes)), np.float32)
        _look_up(codes, folds, self._lookup, by_fold, features)
        return features.T


def statistics_of(sums: np.ndarray, smoothing: np.ndarray) -> np.ndarray:
    """Return the features of `sums`, which are (1 + outputs, ...), as float32 (..., 1 + outputs)."""
    features = np.empty((*sums.shape[1:], len(sums)), np.float32)
    features[..., 0] = _rounded(np.log2(1 + sums[0]), _STEPS_PER_DOUBLING)
    for output, rows in enumerate(smoothing, 1):
        features[..., output] = _rounded(sums[output] / (sums[0] + rows), _STEPS_PER_DEVIATION)
    return features


def smoothing_of(sums: np.ndarray, folds: InnerFolds) -> np.ndarray:
    """Return the empirical Bayes smoothing of each output, in rows: the variance within levels over that between."""
    products = (sums * folds.seen_by_fold(sums) / (1 + sums[0].sum(axis=1, keepdims=True))).sum(axis=(1, 2))
    between = products[1:] / (products[0] or 1.0)
    return np.clip(1 / np.maximum(np.abs(between), 1e-9) - 1, 1, 100)


def _rounded(values: np.ndarray, steps: int) -> np.ndarray:
    return np.rint(values * steps) / steps + 0.0  # adding zero turns -0.0 into 0.0


def _out_of_fold(rows: pa.Table, fitted: tuple[CategoryStatistics, np.ndarray], folds: InnerFolds) -> list[pa.Array]:
    generator, by_fold = fitted
    return arrow_columns(generator._looked_up(generator.read(rows).codes, by_fold, folds.of(rows)))


@kernel(writes=("features",))
def _look_up(codes: np.ndarray, folds: np.ndarray, lookup: _Lookup, by_fold: np.ndarray, features: np.ndarray) -> None:
    """Fill `features`, which is (features, rows), where the level is known. Without `folds`, every row is in fold 0."""
    width = by_fold.shape[2]
    for combination in range(len(lookup.members)):
        first = lookup.starts[combination]
        n_levels = lookup.starts[combination + 1] - first
        for row in range(len(codes) if n_levels else 0):
            key = _key(codes, row, lookup, combination)
            level = _search(lookup.keys, first, n_levels, key)
            if lookup.keys[level] == key:
                fold = folds[row] if len(folds) else 0
                for entry in range(width):
                    features[combination * width + entry, row] = by_fold[level, fold, entry]


@helper
def _search(keys: np.ndarray, first: int, n_keys: int, key: int) -> int:
    """Return the only place among `n_keys` ascending keys from `first` on that may hold `key`."""
    if keys[first + n_keys - 1] - keys[first] == n_keys - 1:  # without gaps, as a single column's are
        return unsigned(first + min(max(key - keys[first], 0), n_keys - 1))
    place = unsigned(first)
    while n_keys > 1:
        half = n_keys >> 1
        place += unsigned(half * (keys[place + unsigned(half)] <= key))
        n_keys -= half
    return place


@helper
def _key(codes: np.ndarray, row: int, lookup: _Lookup, combination: int) -> int:
    """Return what `keys_of` does, for one row."""
    key = 0
    for place in range(lookup.members.shape[1]):
        member = lookup.members[combination, place]
        if member < 0:
            break
        if codes[row, member] == UNSEEN_CODE:
            return NO_KEY
        key = (key * lookup.radices[member] + codes[row, member] + 1) % KEY_MODULUS
    return key
