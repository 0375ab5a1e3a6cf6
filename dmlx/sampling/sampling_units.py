"""Numbering the units that a resample or a split draws: rows, or whole groups of rows, within strata.

A unit's number is a derived column. Each stratum's units are consecutive, so the number alone tells the stratum. Rows
are numbered in order, which costs a counting pass if there are strata. Groups are numbered by a hash of their key, in
one pass. If there are too many to list, those whose hashes start alike are pooled into one unit, to bound memory.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.groups import Groups, grouped_blocks, key_hashes
from dmlx.data.plan import Block
from dmlx.data.profile import TooManyLevelsError, profile
from dmlx.data.sketch import Sketch, merge_sketches, sketch_of
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.jit import kernel, unsigned

_HASH_BITS = 48


class SplitGroupError(DmlxError):
    """A group has rows in several strata."""


class Units(NamedTuple):
    """`table` with one more column, `column`, that holds the number of each row's unit. A cell is a value of `by`."""

    table: Table
    column: str
    sizes: np.ndarray  # int64 (strata,): units in each, at least one
    cells: np.ndarray  # int64 (strata,), ascending: the cell that each belongs to
    labels: list[tuple[Any, ...]]  # for each cell, its values of `by`
    group_rows: np.ndarray | None = None  # float64 (units,), if they are groups
    is_pooled: bool = False


def number_units(
    table: Table, *, groups: str | None = None, stratify: Sequence[str] = (), by: Sequence[str] = ()
) -> Units:
    """Number the rows of `table`, or its `groups`, stratum by stratum.

    The strata are the combinations of `by` and `stratify` that occur. A missing value is a level like any other.
    """
    if not len(table):
        raise DmlxError("The table has no rows.")
    strata = _strata_columns(table, list(dict.fromkeys([*by, *stratify])))
    shape = _shape_of(strata)
    if not _are_few(shape):
        names = " and ".join(repr(column.name) for column in strata)
        limit = engine.tuning.max_listed_strata
        raise DmlxError(f"The values of {names} make more than {limit:,} groups. Round or merge them first.")
    name = table.unused_name("unit")
    sketch = None
    if groups is None:
        numbered, sizes = _number_rows(table, name, strata, math.prod(shape))
    else:
        numbered, sketch = _number_groups(table, name, strata, groups)
        sizes = np.bincount(sketch.low >> _HASH_BITS)
    present = np.flatnonzero(sizes)
    codes, cells = np.unique(present // math.prod(shape[len(by) :]), return_inverse=True)
    units = Units(numbered, name, sizes[present], cells, _labels(table, strata[: len(by)], shape[: len(by)], codes))
    if sketch is None:
        return units
    is_pooled = bool((sketch.low < sketch.high).any())
    if stratify and (
        _repeats_a_group(sketch, np.repeat(cells, units.sizes))
        or (is_pooled and _has_split_group(table, str(groups), strata, math.prod(shape[len(by) :])))
    ):
        raise SplitGroupError(
            f"A group of {groups!r} has rows in more than one stratum, so it cannot stay whole. "
            "Stratify by a column that is constant within each group, or do not stratify."
        )
    return units._replace(group_rows=sketch.weight, is_pooled=is_pooled)


def has_few_strata(table: Table, names: list[str]) -> bool:
    """Return whether `number_units` can stratify by these columns. It then reuses the pass that this takes."""
    try:
        return _are_few(_shape_of(_strata_columns(table, names)))
    except TooManyLevelsError:
        return False


def _shape_of(strata: list[Column]) -> tuple[int, ...]:
    """Return each column's number of levels, with one more for missing values."""
    return tuple(len(column.levels or ()) + 1 for column in strata)


def _are_few(shape: tuple[int, ...]) -> bool:
    n_strata = math.prod(size - 1 or 1 for size in shape)  # not counting missing values
    return n_strata <= engine.tuning.max_listed_strata and math.prod(shape) <= 2 ** (63 - _HASH_BITS)


def _strata_columns(table: Table, names: list[str]) -> list[Column]:
    return [entry.column for entry in profile(table, dict.fromkeys(names, "categorical")).columns] if names else []


def _labels(table: Table, columns: list[Column], shape: tuple[int, ...], codes: np.ndarray) -> list[tuple[Any, ...]]:
    if not columns:
        return [()]
    labels = []
    for column, places in zip(columns, np.unravel_index(codes, shape), strict=True):
        values = column.level_values()
        if pa.types.is_boolean(table.schema.field(column.name).type):
            values = list(map(bool, values))
        labels.append([values[place] if place < len(values) else None for place in places])
    return list(zip(*labels, strict=True))


def _stratum_codes(rows: pa.Table, strata: list[Column]) -> np.ndarray:
    codes = np.zeros(rows.num_rows, np.int64)
    for column in strata:
        size = len(column.levels or ()) + 1
        codes = codes * size + column.codes(rows) % size  # missing values come last
    return codes


def _number_rows(table: Table, name: str, strata: list[Column], n_codes: int) -> tuple[Table, np.ndarray]:
    needs = [column.name for column in strata]
    if strata:
        counts = table.per_source_batch("unit-count", _count_strata, needs, strata, n_codes)
        before = np.cumsum([np.zeros(n_codes, np.int64), *counts], axis=0)
    else:
        before = table.source_batch_offsets()[:, None]
    firsts = list(before + offsets_of(before[-1])[:-1])
    return table.derive([(name, pa.int64())], _row_units, needs, strata, per_source_batch=firsts), before[-1]


def _count_strata(rows: pa.Table, strata: list[Column], n_codes: int) -> np.ndarray:
    return np.bincount(_stratum_codes(rows, strata), minlength=n_codes)


def _row_units(rows: pa.Table, firsts: np.ndarray, strata: list[Column]) -> list[np.ndarray]:
    if not strata:
        return [np.arange(firsts[0], firsts[0] + rows.num_rows)]
    return [numbered_within(_stratum_codes(rows, strata), firsts)]


def numbered_within(strata: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Number each stratum's rows in order, starting from its entry of `firsts`."""
    numbers = np.empty(len(strata), np.int64)
    _number(strata.astype(np.int64, copy=False), np.array(firsts, np.int64), numbers)
    return numbers


@kernel(writes=("next_numbers", "numbers"))
def _number(strata: np.ndarray, next_numbers: np.ndarray, numbers: np.ndarray) -> None:
    for row in range(len(numbers)):
        numbers[row] = next_numbers[unsigned(strata[row])]
        next_numbers[unsigned(strata[row])] += 1


def _number_groups(table: Table, name: str, strata: list[Column], groups: str) -> tuple[Table, Sketch]:
    needs = list(dict.fromkeys([groups, *(column.name for column in strata)]))
    capacity = engine.tuning.max_listed_groups
    sketches = table.blocks(needs).map(_sketch_groups, groups, strata, capacity)
    sketch = engine.compute_one(sketches.reduce("unit-count", partial(merge_sketches, capacity=capacity)))
    lowest = engine.broadcast("unit-keys", sketch.low)
    return table.derive([(name, pa.int64())], _group_units, needs, groups, strata, lowest), sketch


def _group_keys(block: Block, groups: str, strata: list[Column]) -> np.ndarray:
    hashes = (key_hashes(block, groups) >> np.uint64(64 - _HASH_BITS)).astype(np.int64)
    return _stratum_codes(block.rows, strata) << _HASH_BITS | hashes


def _sketch_groups(block: Block, groups: str, strata: list[Column], capacity: int) -> Sketch:
    return sketch_of(_group_keys(block, groups, strata), None, capacity)


def _group_units(rows: pa.Table, groups: str, strata: list[Column], lowest: np.ndarray) -> list[np.ndarray]:
    return [np.searchsorted(lowest, _group_keys(Block(0, rows), groups, strata), "right") - 1]


def _repeats_a_group(sketch: Sketch, cells: np.ndarray) -> bool:
    keys = cells << _HASH_BITS | sketch.low & (2**_HASH_BITS - 1)
    return len(np.unique(keys)) < len(keys)


def _has_split_group(table: Table, groups: str, strata: list[Column], strata_per_cell: int) -> bool:
    """Return whether a group spans strata. A sketch of pooled groups lists only some, so this shuffles the rows."""
    blocks = grouped_blocks(table, groups, [column.name for column in strata])
    return engine.compute_one(blocks.map(_mixes_strata, strata, strata_per_cell).reduce("unit-check", max))


def _mixes_strata(groups: Groups, strata: list[Column], strata_per_cell: int) -> bool:
    numbers = np.repeat(np.arange(len(groups.starts) - 1), np.diff(groups.starts))
    codes = _stratum_codes(groups.rows, strata)
    pairs = pd.DataFrame({"group": numbers, "cell": codes // strata_per_cell, "stratum": codes}).drop_duplicates()
    return bool(pairs.duplicated(["group", "cell"]).any())
