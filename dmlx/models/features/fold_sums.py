"""Sums of the target for each level of a category, or of a combination of categories, in each inner fold.

One reduction makes them. A partial result lists only the occupied cells, and beyond a limit keeps its heaviest levels.
Blocks are combined in a fixed order, so even then the result depends on the data alone.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.column_profile import heaviest
from dmlx.data.columns import Column
from dmlx.data.dataset import Inputs, Roles, load_roles
from dmlx.data.plain_rows import UNSEEN_CODE
from dmlx.data.plan import Block
from dmlx.data.table import Table
from dmlx.models.features.inner_folds import InnerFolds
from dmlx.models.features.request import FeatureRequest
from dmlx.sampling.streams import stream_key, uniforms

KEY_MODULUS = 2**40 - 87  # a prime. Combinations with more possible values than this share keys, very rarely.
NO_KEY = -1
MAX_KEPT_LEVELS = 2**22

_MAX_OUTPUTS = 10


class Outputs(NamedTuple):
    """The numbers that are summed for a row: its class's row of `by_class`, or powers of its standardised target."""

    roles: Roles
    by_class: np.ndarray | None  # (classes, outputs)
    centre: float = 0.0
    scale: float = 1.0
    n_powers: int = 1

    @property
    def n_outputs(self) -> int:
        return self.n_powers if self.by_class is None else self.by_class.shape[1]

    def of(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights, and the outputs as (outputs, rows)."""
        targets = self.roles.targets(block)
        weights = self.roles.weights(block)
        weights = np.ones(len(targets)) if weights is None else weights
        if self.by_class is not None:
            return weights, self.by_class.T.take(targets, axis=1)
        standardised = (np.where(weights > 0, targets, self.centre) - self.centre) / self.scale
        return weights, np.array([standardised**power for power in range(1, self.n_powers + 1)])


def outputs_for(inputs: Inputs, request: FeatureRequest) -> Outputs:
    """Return outputs of mean 0 and variance 1. Many classes each get some random numbers, which bounds the cost."""
    roles = request.roles(inputs)
    target = load_roles(inputs, request.target_use).columns[0]
    if target.levels is None:
        deviation = target.moments.variance**0.5
        if not 0 < deviation < np.inf:  # the squares of huge or tiny targets are out of range
            deviation = (target.moments.high / 4 - target.moments.low / 4) or 1.0
        return Outputs(roles, None, target.moments.mean, deviation)
    shares = target.levels.weight / target.levels.weight.sum()
    if len(shares) > _MAX_OUTPUTS:
        by_class = uniforms(stream_key(request.seed, "class codes"), 0, len(shares) * _MAX_OUTPUTS)
        by_class = by_class.reshape(-1, _MAX_OUTPUTS)
    else:
        by_class = np.eye(len(shares))[:, int(len(shares) == 2) :]
    centred = by_class - shares @ by_class
    return Outputs(roles, centred / np.maximum(np.sqrt(shares @ centred**2), 1e-12))


class FoldSums(NamedTuple):
    """The sums of one category or combination."""

    keys: np.ndarray  # int64 (levels,), ascending
    sums: np.ndarray  # (1 + outputs, levels, folds): of the weights, and of each output times the weights


class _Cells(NamedTuple):
    cells: np.ndarray  # int64: a key times the number of folds, plus a fold
    sums: np.ndarray  # (1 + outputs, cells)


def codes_of(column: Column, rows: pa.Table) -> np.ndarray:
    """Return `Column.codes`, but with the code of `PlainRows` for a value that is not missing and not a level."""
    codes = column.codes(rows)
    is_unlisted = codes < 0
    if not is_unlisted.any():
        return codes
    return np.where(is_unlisted & np.asarray(column.identities(rows).is_valid()), np.int32(UNSEEN_CODE), codes)


def keys_of(columns: Sequence[Column], codes: Sequence[np.ndarray]) -> np.ndarray:
    """Return a number for each row's combination of `codes`, where missing is a level. An unseen value gives none."""
    keys = np.zeros(len(codes[0]), np.int64)
    for column, values in zip(columns, codes, strict=True):
        keys = (keys * radix_of(column) + (values + 1)) % KEY_MODULUS
    keys[np.logical_or.reduce([values == UNSEEN_CODE for values in codes])] = NO_KEY
    return keys


def radix_of(column: Column) -> int:
    """Return the number of a column's levels, with the missing one."""
    return len(column.levels or ()) + 1


def sum_by_code(codes: np.ndarray, amounts: np.ndarray, n_codes: int) -> np.ndarray:
    """Return the sums of `amounts`, which are (amounts, rows), for each code, as (amounts, codes)."""
    return np.array([np.bincount(codes, line, n_codes) for line in amounts], np.float64)


def sum_by_fold(
    table: Table, folds: InnerFolds, outputs: Outputs, combinations: list[list[Column]], max_levels: list[int]
) -> list[FoldSums]:
    """Return the sums of each combination of columns, for at most its entry of `max_levels` levels."""
    columns = {column.name: column for combination in combinations for column in combination}
    members = [[column.name for column in combination] for combination in combinations]
    roles = [name for name in (outputs.roles.target, outputs.roles.weight) if name is not None]
    blocks = table.blocks(list(dict.fromkeys([*columns, *roles, folds.column])), aligned=True)
    shared = engine.broadcast("levels", columns)
    merge = partial(_merge, n_folds=folds.n_folds, max_levels=max_levels)
    partials = blocks.map(_sum_block, shared, members, folds, outputs)
    return engine.compute_one(partials.reduce("category-sums", merge, _finish, folds.n_folds, fan_in=2))


def _sum_block(
    block: Block, columns: dict[str, Column], members: list[list[str]], folds: InnerFolds, outputs: Outputs
) -> list[_Cells]:
    weights, values = outputs.of(block)
    amounts = np.vstack([weights, weights * values])
    codes = {name: codes_of(column, block.rows) for name, column in columns.items()}
    results = []
    for names in members:
        keys = keys_of([columns[name] for name in names], [codes[name] for name in names])
        is_counted = (keys != NO_KEY) & (weights > 0)
        counted = slice(None) if is_counted.all() else is_counted
        results.append(_summed((keys * folds.n_folds + folds.of(block.rows))[counted], amounts[:, counted]))
    return results


def _summed(cells: np.ndarray, amounts: np.ndarray) -> _Cells:
    positions, distinct = pd.factorize(cells)
    return _Cells(distinct, sum_by_code(positions, amounts, len(distinct)))


def _merge(earlier: list[_Cells], later: list[_Cells], n_folds: int, max_levels: list[int]) -> list[_Cells]:
    merged = []
    for first, second, limit in zip(earlier, later, max_levels, strict=True):
        cells, sums = _summed(np.append(first.cells, second.cells), np.hstack([first.sums, second.sums]))
        if len(cells) > limit:
            levels, _ = pd.factorize(cells // n_folds)
            is_kept = heaviest(np.bincount(levels, sums[0]), limit)[levels]
            cells, sums = cells[is_kept], sums[:, is_kept]
        merged.append(_Cells(cells, sums))
    return merged


def _finish(totals: list[_Cells], n_folds: int) -> list[FoldSums]:
    results = []
    for cells, sums in totals:
        keys, levels = np.unique(cells // n_folds, return_inverse=True)
        dense = np.zeros((len(sums), len(keys), n_folds))
        dense[:, levels, cells % n_folds] = sums
        results.append(FoldSums(keys, dense))
    return results
