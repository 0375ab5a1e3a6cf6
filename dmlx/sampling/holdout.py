"""Holding out part of one table. Both sides are filters on it, so features and targets cannot come apart."""

import math
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx.data.inputs import is_lazy, with_roles
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.rules import BOOLEAN, SEED, number, whole
from dmlx.sampling.streams import permutation, stream_key
from dmlx.sampling.units import number_units

TEST_SIZE = whole(1) | number(0, 1, strict=True)


def train_test_split(
    data: Any,
    *others: Any,
    test_size: float = 0.25,
    stratify: Any = None,
    groups: Any = None,
    shuffle: bool = True,
    random_state: int = 0,
) -> tuple[Any, Any]:
    """(train, test), each in the rows' own order: tables for lazy `data`, and otherwise of the same kind as `data`.

    `test_size` is a share or a count of the rows or, with `groups`, of the groups, which stay whole. `stratify` gives
    each of its values the same share. Without `shuffle`, the last rows are the test set.
    """
    if others:
        raise DmlxError(
            "train_test_split takes one table. Keep the target in it as a column, so that rows stay paired."
        )
    TEST_SIZE.check("test_size", test_size)
    BOOLEAN.check("shuffle", shuffle)
    SEED.check("random_state", random_state)
    if groups is not None and not shuffle:
        raise DmlxError("Groups have no order, so splitting by groups needs shuffle=True.")
    table, roles = with_roles(data, stratify=stratify, groups=groups)
    key = stream_key(random_state, "holdout") if shuffle else None
    if is_lazy(data):
        return hold_out(table, test_size, key, roles["stratify"], roles["groups"])
    marked, column = _mark(table, test_size, key, roles["stratify"], roles["groups"])
    is_test = marked.select(column).to_arrow().column(0).to_numpy()
    return _take(data, ~is_test), _take(data, is_test)


def hold_out(
    table: Table, size: float, key: int | None, stratify: str | None, groups: str | None, may_take_all: bool = False
) -> tuple[Table, Table]:
    """(the rest, `size` of the units). With one `key`, a larger share takes the units of a smaller one and more."""
    marked, column = _mark(table, size, key, stratify, groups, may_take_all)
    rest, held = (marked.keep_rows(_is, [column], side).select(table.columns) for side in (False, True))
    return rest, held


def _mark(
    table: Table, size: float, key: int | None, stratify: str | None, groups: str | None, may_take_all: bool = False
) -> tuple[Table, str]:
    units = number_units(table, groups=groups, stratify=[] if stratify is None else [stratify])
    total, what = int(units.sizes.sum()), "rows" if groups is None else "groups"
    if isinstance(size, Integral) and units.is_pooled:
        raise DmlxError(f"There are too many groups of {groups!r} to count them out. Give test_size as a share.")
    n_held = int(size) if isinstance(size, Integral) else math.ceil(round(size * total, 9))
    if n_held >= total and not may_take_all:
        raise DmlxError(f"Holding out {n_held:,} of {total:,} {what} leaves none to train on.")
    # Each stratum gets its share rounded down, and the largest remainders get the spare units.
    exact = units.sizes * (n_held / total)
    quotas = np.floor(exact).astype(np.int64)
    quotas[np.argsort(quotas - exact, kind="stable")[: n_held - quotas.sum()]] += 1
    column = units.column
    return units.table.derive([(column, pa.bool_())], _is_held, [column], offsets_of(units.sizes), quotas, key), column


def _is_held(rows: pa.Table, offsets: np.ndarray, quotas: np.ndarray, key: int | None) -> list[np.ndarray]:
    units = rows.column(0).to_numpy()
    places = units if key is None else shuffled_within(units, offsets, key)
    return [places >= (offsets[1:] - quotas)[np.searchsorted(offsets, units, "right") - 1]]


def shuffled_within(units: np.ndarray, offsets: np.ndarray, key: int) -> np.ndarray:
    """Where a keyed permutation of each stratum sends `units`. Stratum s has [offsets[s], offsets[s + 1])."""
    strata, places = np.searchsorted(offsets, units, "right") - 1, np.empty(len(units), np.int64)
    for stratum, members in pd.Series(strata).groupby(strata).indices.items():
        first, size = offsets[stratum], offsets[stratum + 1] - offsets[stratum]
        places[members] = first + permutation(stream_key(key, "stratum", stratum), units[members] - first, size)
    return places


def _is(rows: pa.Table, wanted: bool) -> np.ndarray:
    return rows.column(0).to_numpy() == wanted


def _take(data: Any, mask: np.ndarray) -> Any:
    if isinstance(data, pd.DataFrame):
        return data[mask]
    return pa.table(data).filter(mask) if hasattr(data, "__arrow_c_stream__") else np.asarray(data)[mask]
