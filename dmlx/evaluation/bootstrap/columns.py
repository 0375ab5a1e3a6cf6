"""Statistics of numeric columns. As in SQL, a row in which one of them is missing takes no part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.columns import Column, holds
from dmlx.data.identity import array_of, position_of
from dmlx.data.plan import Block
from dmlx.data.profile import profile
from dmlx.data.roles import weights_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError, suggestion
from dmlx.evaluation.bootstrap.draws import Draws
from dmlx.evaluation.bootstrap.rank_statistics import walk_quantiles
from dmlx.evaluation.bootstrap.ranks import BYTES_A_ROW, Ranked, resampled_ranks
from dmlx.evaluation.bootstrap.statistic import Design, Replicates, Statistic
from dmlx.evaluation.bootstrap.sums import Tallies, Tally, centred_squares, resampled_sums


def _require_numbers(table: Table, names: Sequence[str]) -> None:
    for field in table.schema_of(list(dict.fromkeys(names))):
        if holds(field.type) != "numbers":
            raise DmlxError(f"The column {field.name!r} must hold numbers, but it is {field.type}.")


def _numbers(block: Block, name: str) -> np.ndarray:
    values = Column(name, "numbers").numbers(block.rows).astype(np.float64, copy=False)
    if (infinite := np.isinf(values)).any():
        raise DmlxError(f"The column {name!r} is infinite in row {block.start + int(infinite.argmax()):,}.")
    return values


@dataclass(frozen=True, repr=False)
class OfSums(Statistic):
    """``finish(*sums of terms(weights, *columns))``. A row with a gap has weight 0 and values of 0."""

    name: str
    columns: Sequence[str]
    terms: Callable[..., Sequence[np.ndarray]]
    finish: Callable[..., np.ndarray]
    weight: str | None = None
    is_anchored: bool = False  # as in `Tally`
    needs_single_groups: bool = False

    @property
    def _needs(self) -> list[str]:
        return list(dict.fromkeys(name for name in (*self.columns, self.weight) if name is not None))

    def check(self, table: Table) -> None:
        _require_numbers(table, self._needs)

    def replicates(self, table: Table, unit: str, draws: Draws, design: Design) -> Replicates:
        blocks = table.blocks([*self._needs, unit])
        (sums,) = engine.compute_one(resampled_sums(blocks.map(self._tally, unit), draws))
        with np.errstate(invalid="ignore", divide="ignore"):
            values = self.finish(*np.moveaxis(sums, -1, 0))
        is_share = self.finish is mean_of and pa.types.is_boolean(table.schema.field(self.columns[0]).type)
        return Replicates([self.name], values, sums[0, ..., 0] if is_share and self.weight is None else None)

    def _tally(self, block: Block, unit: str) -> Tallies:
        units, values = block.rows[unit].to_numpy(), np.array([_numbers(block, name) for name in self.columns])
        has_gap, own = np.isnan(values).any(axis=0), weights_of(block, self.weight)
        values[:, has_gap] = 0.0
        terms = self.terms(~has_gap * (1.0 if own is None else own), *values)
        return Tallies(units, [Tally(terms, is_anchored=self.is_anchored)])


def first_moments(weights: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    return [weights, *(weights * column for column in values)]


def second_moments(weights: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    """Return the columns from which an anchored `Tally` makes first and second moments."""
    return [weights, *values]


def mean_of(weight: np.ndarray, total: np.ndarray) -> np.ndarray:
    return total / weight


def sum_of(weight: np.ndarray, total: np.ndarray) -> np.ndarray:
    return total


def ratio_of(weight: np.ndarray, above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / below


def spread_of(count: np.ndarray, total: np.ndarray, squares: np.ndarray, ddof: int, power: float) -> np.ndarray:
    return (centred_squares(count, total, squares) / np.where(count > ddof, count - ddof, np.nan)) ** power


def correlation_of(*sums: np.ndarray) -> np.ndarray:
    weight, x, y, xx, xy, yy = sums
    scale = np.sqrt(centred_squares(weight, x, xx)) * np.sqrt(centred_squares(weight, y, yy))
    return np.clip((xy - x * y / weight) / np.where(scale > 0, scale, np.nan), -1, 1)


@dataclass(frozen=True, repr=False)
class DifferenceOfMeans(Statistic):
    column: str
    between: str
    levels: tuple[Any, Any] | None

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"difference of mean({self.column}) by {self.between}"

    def check(self, table: Table) -> None:
        _require_numbers(table, [self.column])
        table.schema_of([self.between])

    def replicates(self, table: Table, unit: str, draws: Draws, design: Design) -> Replicates:
        between = profile(table, {self.between: "categorical"}).columns[0].column
        codes = self._codes(between.level_values())
        side = table.unused_name("side")
        table = table.derive([(side, pa.float64())], _sides, [self.between], between, codes)
        shown = bool if pa.types.is_boolean(table.schema.field(self.between).type) else str
        first, second = (shown(between.level_values()[code]) for code in codes)
        name = f"mean({self.column}), {self.between} {first} less {second}"
        return OfSums(name, [self.column, side], _by_side, _difference_of).replicates(table, unit, draws, design)

    def _codes(self, present: list[Any]) -> tuple[int, int]:
        if self.levels is None:
            if len(present) != 2:
                raise DmlxError(
                    f"{self.between!r} has {len(present):,} values. Name the two to compare: first, second."
                )
            return 1, 0
        first, second = (position_of(level, array_of(present)) for level in self.levels)
        for level, code in zip(self.levels, (first, second), strict=True):
            if code < 0:
                raise DmlxError(f"{self.between!r} is never {level!r}. {suggestion(level, map(str, present))}")
        return first, second


def _sides(rows: pa.Table, between: Column, codes: tuple[int, int]) -> list[np.ndarray]:
    found = between.codes(rows)
    return [np.select([found == codes[0], found == codes[1]], [1.0, 0.0], np.nan)]


def _by_side(weights: np.ndarray, values: np.ndarray, is_first: np.ndarray) -> list[np.ndarray]:
    return [*first_moments(weights * is_first, values), *first_moments(weights * (1 - is_first), values)]


def _difference_of(*sums: np.ndarray) -> np.ndarray:
    return mean_of(*sums[:2]) - mean_of(*sums[2:])


@dataclass(frozen=True, repr=False)
class Quantiles(Statistic):
    name: str
    column: str
    shares: dict[str, float]  # by the name of each result, ascending

    @property
    def n_results(self) -> int:  # type: ignore[override]
        return len(self.shares)

    def check(self, table: Table) -> None:
        _require_numbers(table, [self.column])

    def replicates(self, table: Table, unit: str, draws: Draws, design: Design) -> Replicates:
        blocks = table.blocks([self.column, unit], kept_a_row=BYTES_A_ROW).map(_ranked, self.column, unit)
        walk = partial(walk_quantiles, shares=list(self.shares.values()))
        return Replicates(list(self.shares), resampled_ranks(blocks, draws, walk, len(table))[:, :, 0])


def _ranked(block: Block, column: str, unit: str) -> Ranked:
    values = _numbers(block, column)[None]
    return Ranked(block.rows[unit].to_numpy(), values, values)
