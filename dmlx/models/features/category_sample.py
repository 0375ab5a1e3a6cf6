"""A keyed sample of the training rows, and the search in it for useful combinations of categories.

The search is a forward selection. A combination is chosen if its out-of-fold target statistic improves a least-squares
fit to the statistics of the single columns and of the combinations before it. All of it runs in the driver.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.identity import distinct_values
from dmlx.data.pieces import without_dictionaries
from dmlx.data.plan import Block
from dmlx.data.table import Table
from dmlx.models.features.evidence import out_of_fold_p_value
from dmlx.models.features.fold_sums import Outputs, sum_by_code
from dmlx.models.features.inner_folds import InnerFolds
from dmlx.sampling.streams import stream_key, uniforms

Combination = tuple[str, ...]

MAX_SAMPLED_ROWS = 2**15
MAX_SEARCHED_OUTPUTS = 3
MIN_COMBINED_LEVELS = 256  # Trees find a smaller combination by themselves.

_MAX_CELLS = 2**22
_MAX_SEARCHED_COLUMNS = 12
_MAX_MEMBERS = 4
_MAX_COMBINATIONS = 8
_MAX_EXTENDED = 3  # of the best combinations of one size, which are tried with each further column
_MIN_GAIN = 0.01  # as a share of the squared error
_MIN_GAIN_IN_ROWS = 40  # A useless statistic gains about two rows' squared error.


class SampledCategory(NamedTuple):
    """A category or combination in the sample. Missing is a level."""

    codes: np.ndarray
    n_levels: int

    @classmethod
    def of(cls, values: pa.ChunkedArray) -> "SampledCategory":
        distinct, codes = distinct_values(values)
        return cls(codes.astype(np.int64), len(distinct) + bool((codes == len(distinct)).any()))

    def combined_with(self, other: "SampledCategory") -> "SampledCategory":
        codes, distinct = pd.factorize(self.codes * other.n_levels + other.codes)
        return SampledCategory(codes, len(distinct))

    def most_levels_in(self, n_rows: int) -> float:
        """Return an upper estimate of the levels in all the rows, from those that the sample has once (Good, 1953)."""
        n_single = np.count_nonzero(np.bincount(self.codes) == 1)
        return self.n_levels + n_single * (n_rows / len(self.codes) - 1)


def sample_rows(
    table: Table, columns: Sequence[str], weight: str | None, seed: int, max_rows: int = MAX_SAMPLED_ROWS
) -> pa.Table:
    """Return `columns` of a sample of the rows of positive weight. Very many columns get fewer rows."""
    share = min(max_rows, _MAX_CELLS / len(columns)) / len(table)
    blocks = table.blocks(list(dict.fromkeys(columns))).map(_sample_block, share, weight, stream_key(seed, "sample"))
    return pa.concat_tables(itertools.chain(*engine.compute(blocks.per_partition("category-sample"))))


def _sample_block(block: Block, share: float, weight: str | None, key: int) -> pa.Table:
    is_taken = uniforms(key, block.start, block.start + len(block.rows)) < share
    if weight is not None:
        is_taken &= Column(weight, "numbers").numbers(block.rows) > 0
    return without_dictionaries(block.rows.take(np.flatnonzero(is_taken)))


class CategorySample:
    """The sampled rows' categories, folds, weights and outputs."""

    def __init__(self, rows: pa.Table, names: Sequence[str], folds: InnerFolds, outputs: Outputs) -> None:
        self.categories = {name: SampledCategory.of(rows[name]) for name in names}
        self._folds = folds
        self._fold_of_row = folds.of(rows)
        weights, outputs_by_row = outputs.of(Block(0, rows))
        self._weights = weights / weights.mean()
        self._outputs = self._standardised(outputs_by_row)

    @cached_property
    def can_test(self) -> bool:
        """Whether one fold could predict another. It cannot if a few rows, or one fold, have nearly all the weight."""
        by_fold = np.bincount(self._fold_of_row, self._weights)
        return bool(by_fold.max() < 0.99 * by_fold.sum() and (self._weights**2).mean() < 100)

    def p_value(self, name: str) -> float:
        """Return the chance that a useless column would seem to predict the target as well as this one."""
        return self._p_value(self.categories[name], self._outputs)

    def useful_combinations(self) -> list[Combination]:
        """Return the combinations of two or more columns that the forward selection chooses."""
        n_levels = {name: category.n_levels for name, category in self.categories.items()}
        repeating = [name for name, count in n_levels.items() if 1 < count < 0.9 * len(self._weights)]
        names = sorted(repeating, key=lambda name: -n_levels[name])[:_MAX_SEARCHED_COLUMNS]
        pairs: Iterable[Combination] = itertools.combinations(names, 2)
        candidates = [pair for pair in pairs if math.prod(map(n_levels.__getitem__, pair)) >= MIN_COMBINED_LEVELS]
        if not candidates:
            return []
        root_weights = np.sqrt(self._weights)
        singles = np.stack([self._statistics(self.categories[name]) for name in names], axis=1)
        bases = [orthonormal(np.vstack([root_weights, lines])) for lines in singles]
        residuals = np.array([without(basis, y * root_weights) for basis, y in zip(bases, self._outputs, strict=False)])
        min_gain = max(_MIN_GAIN, _MIN_GAIN_IN_ROWS / len(root_weights))
        known: dict[Combination, SampledCategory] = {(name,): self.categories[name] for name in names}
        chosen: list[Combination] = []
        while candidates:
            known |= {members: known[members[:-1]].combined_with(known[members[-1:]]) for members in candidates}
            statistics = np.stack([self._statistics(known[members]) for members in candidates], axis=1)
            statistics = np.array(list(map(without, bases, statistics)))  # (outputs, candidates, rows)
            gains = _gains(statistics, residuals)
            extended = [candidates[best] for best in np.argsort(-gains, kind="stable") if gains[best] > min_gain]
            n_allowed = len(chosen) + (_MAX_COMBINATIONS - len(chosen) + 1) // 2  # the rest is for larger ones
            while gains.max() > min_gain and len(chosen) < n_allowed:
                chosen.append(candidates[gains.argmax()])
                for position, direction in enumerate(map(orthonormal, statistics[:, gains.argmax(), None].copy())):
                    bases[position] = np.vstack([bases[position], direction])
                    statistics[position] = without(direction, statistics[position])
                    residuals[position] = without(direction, residuals[position])
                gains = _gains(statistics, residuals)
            candidates = _with_one_more(extended[:_MAX_EXTENDED], names)
        return chosen

    def _standardised(self, lines: np.ndarray) -> np.ndarray:
        lines = lines / np.abs(lines).max(axis=1, keepdims=True, initial=1e-300)  # so that no square overflows
        centred = lines - np.average(lines, axis=1, weights=self._weights, keepdims=True)
        deviations = np.sqrt(np.average(centred**2, axis=1, weights=self._weights, keepdims=True))
        return centred / np.where(deviations > 1e-12, deviations, np.inf)

    def _sums(self, category: SampledCategory, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's cell, and the sums in the form of `FoldSums.sums`."""
        n_folds = self._folds.n_folds
        cells = category.codes * n_folds + self._fold_of_row
        sums = sum_by_code(cells, np.vstack([self._weights, outputs * self._weights]), category.n_levels * n_folds)
        return cells, sums.reshape(len(sums), -1, n_folds)

    def _p_value(self, category: SampledCategory, outputs: np.ndarray) -> float:
        _, sums = self._sums(category, outputs)
        return out_of_fold_p_value(sums, self._folds, self._weights.sum(), (self._weights**2).sum())

    def _statistics(self, category: SampledCategory) -> np.ndarray:
        """Return the out-of-fold statistics times the root of the weights, as (outputs, rows)."""
        cells, sums = self._sums(category, self._outputs[:MAX_SEARCHED_OUTPUTS])
        seen = self._folds.seen_by_fold(sums).reshape(len(sums), -1)
        return (seen[1:] / (seen[0] + 1)).take(cells, axis=1) * np.sqrt(self._weights)


def _with_one_more(combinations: list[Combination], names: list[str]) -> list[Combination]:
    """Return the different combinations that add one of `names` to one of `combinations`."""
    larger = [(*members, name) for members in combinations for name in names if name not in members]
    return list({frozenset(members): members for members in larger if len(members) <= _MAX_MEMBERS}.values())


def orthonormal(lines: np.ndarray) -> np.ndarray:
    """Return orthonormal rows that span the same space as the rows of `lines`."""
    squares, directions = np.linalg.eigh(lines @ lines.T)
    is_kept = squares > 1e-9 * lines.shape[1]
    return (directions[:, is_kept] / np.sqrt(squares[is_kept])).T @ lines


def without(basis: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Return what a least-squares fit on the orthonormal `basis` leaves of each of `lines`."""
    return lines - lines @ basis.T @ basis


def _gains(statistics: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return the share of the squared residuals that each candidate would remove."""
    floor = 1e-9 * residuals.shape[1]
    removed = np.einsum("ocr,or->oc", statistics, residuals) ** 2
    removed /= np.einsum("ocr,ocr->oc", statistics, statistics) + floor
    return removed.sum(axis=0) / ((residuals**2).sum() + floor)
