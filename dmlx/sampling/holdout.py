"""Holding out a random part of one table.

Both sides are filters on the table, so features and targets cannot come apart.
"""

import math
from collections.abc import Sequence
from itertools import compress
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from dmlx.data.inputs import is_lazy
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError
from dmlx.rules import BOOLEAN, NONE, SEED, number, whole
from dmlx.sampling.arguments import as_splittable, count_rows, strata_roles, table_to_split
from dmlx.sampling.sampling_units import has_few_strata, number_units
from dmlx.sampling.strata import Places, count_strata
from dmlx.sampling.streams import permutation, stream_key, uniforms

TEST_SIZE = whole(1) | number(0, 1, strict=True)
DEFAULT_TEST_SIZE = 0.25


def train_test_split(
    data: Any,
    *others: Any,
    test_size: float | None = None,
    train_size: float | None = None,
    stratify: Any = None,
    groups: Any = None,
    shuffle: bool = True,
    random_state: int | None = 0,
) -> tuple[Any, ...]:
    """Split rows into a training set and a test set, each in the rows' own order.

    Parameters
    ----------
    data : table or array-like
        A lazy table gives lazy tables. Anything else gives parts of its own kind, or Arrow tables.
    *others : array-like
        More in-memory data with the same rows, such as the target, to be split in the same way.
    test_size, train_size : float or int, optional
        A share or a count of the rows or, with `groups`, of the groups. One alone leaves the rest to the other side.
        By default the test set gets a quarter.
    stratify : str, list of str or array-like, optional
        One or more columns, or arrays beside in-memory data. Each combination of values gets the same share, rounded
        up or down at random so that every row has the same chance of being tested.
    groups : str or array-like, optional
        Rows that belong together, and stay on one side.
    shuffle : bool, default True
        Without it, the last rows of each stratum are the test set.
    random_state : int or None, default 0
        None means 0.

    Returns
    -------
    tuple
        The training and the test part of `data`, and then of each of `others`.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(8)], [0, 1] * 4
    >>> X_train, X_test, y_train, y_test = dmlx.train_test_split(X, y, stratify=y)
    >>> len(X_train), sorted(y_test)
    (6, [0, 1])
    """
    (TEST_SIZE | NONE).check("test_size", test_size)
    (TEST_SIZE | NONE).check("train_size", train_size)
    BOOLEAN.check("shuffle", shuffle)
    SEED.check("random_state", random_state)
    if groups is not None and not shuffle:
        raise DmlxError("Groups have no order, so splitting by groups needs shuffle=True.")
    if options := [other for other in others if other is None or np.isscalar(other)]:
        raise DmlxError(f"train_test_split cannot split {options[0]!r}. Give options by name, as in test_size=0.2.")
    data = as_splittable(data, *others, groups)
    others = tuple(as_splittable(other, data) for other in others)
    _check_paired(data, others)

    table, roles = table_to_split(data, **strata_roles(data, stratify, "stratify"), groups=groups)
    groups = roles.pop("groups")
    strata = [str(name) for name in roles.values()]
    size = DEFAULT_TEST_SIZE if test_size is None else test_size
    if train_size is not None:
        size = _size_of_the_rest(table, groups, train_size, test_size)
    marked, column = mark_held_out(table, size, stream_key(random_state, "holdout"), strata, groups, shuffle=shuffle)
    if is_lazy(data):
        return sides_of(marked, column)
    is_test = marked.select(column).to_arrow().column(0).to_numpy()
    return tuple(_take(part, mask) for part in (data, *others) for mask in (~is_test, is_test))


def _check_paired(data: Any, others: Sequence[Any]) -> None:
    if others and any(map(is_lazy, (data, *others))):
        raise DmlxError(
            "With lazy data, train_test_split takes one table. Keep the target in it as a column, so that rows stay "
            'paired: train, test = train_test_split(table), and then model.fit(train, "target").'
        )
    for other in others:
        if count_rows(other) != count_rows(data):
            raise DmlxError(f"Cannot split {count_rows(data):,} rows together with {count_rows(other):,} rows.")


def _size_of_the_rest(table: Table, groups: str | None, train_size: float, test_size: float | None) -> float:
    """Return the size of the test set that goes with `train_size`."""
    units = number_units(table, groups=groups)
    total = int(units.sizes.sum())
    n_training = int(train_size) if isinstance(train_size, Integral) else math.floor(round(train_size * total, 9))
    if not 0 < n_training < total:
        raise ParameterError(
            f"train_size takes {n_training:,} of {total:,}, which leaves one side empty.", "train_size"
        )
    if test_size is not None and _count_of(test_size, total) != total - n_training:
        raise ParameterError(
            "train_size and test_size must add up to the whole table. To use only part of it, split the training set "
            "once more.",
            "train_size",
        )
    n_test = total - n_training
    return n_test if isinstance(train_size, Integral) else (n_test - 0.5) / total  # a share is rounded up


def hold_out(
    table: Table, size: float, key: int, stratify: str | None, groups: str | None, may_take_all: bool = False
) -> tuple[Table, Table]:
    """Return the rest, and `size` of the rows or groups.

    With one `key`, a larger share takes those of a smaller one and more, but for rounding within a stratum.
    """
    strata = [] if stratify is None else [stratify]
    return sides_of(*mark_held_out(table, size, key, strata, groups, may_take_all=may_take_all))


def sides_of(marked: Table, column: str) -> tuple[Table, Table]:
    """Return the rows in which `column` is false and those in which it is true, both without that column."""
    rest, held = (marked.keep_rows(_is, [column], side).drop(column) for side in (False, True))
    return rest, held


def mark_held_out(
    table: Table,
    size: float,
    key: int,
    strata: Sequence[str],
    groups: str | None,
    *,
    shuffle: bool = True,
    may_take_all: bool = False,
) -> tuple[Table, str]:
    """Return `table` with a column that is true for `size` of the rows or groups, and that column's name."""
    strata = list(dict.fromkeys(strata))
    start = float(uniforms(stream_key(key, "rounding"), 0, 1)[0])
    if groups is None and not has_few_strata(table, strata):
        column = table.unused_name("held")
        share = count_to_hold(size, len(table), "rows", may_take_all) / len(table)
        counted = count_strata(table, strata, key)
        return counted.derive((column, pa.bool_()), shuffle, _is_held_among_many, share, start), column

    units = number_units(table, groups=groups, stratify=strata)
    if isinstance(size, Integral) and units.is_pooled:
        raise DmlxError(f"There are too many groups of {groups!r} to count them out. Give test_size as a share.")
    total = int(units.sizes.sum())
    share = count_to_hold(size, total, "rows" if groups is None else "groups", may_take_all) / total
    quotas = _quotas(units.sizes, counts_before(units.sizes, key), share, start)
    arguments = (offsets_of(units.sizes), quotas, key if shuffle else None)
    return units.table.derive([(units.column, pa.bool_())], _is_held, [units.column], *arguments), units.column


def _count_of(size: float, total: int) -> int:
    return int(size) if isinstance(size, Integral) else max(1, math.ceil(round(size * total, 9)))


def count_to_hold(size: float, total: int, what: str, may_take_all: bool) -> int:
    """Return the count that `size` stands for, of `total` rows or groups."""
    if (count := _count_of(size, total)) >= total and not may_take_all:
        raise DmlxError(f"Holding out {count:,} of {total:,} {what} leaves none to train on.")
    return count


def counts_before(sizes: np.ndarray, key: int) -> np.ndarray:
    """Put strata of these sizes in a random order, and return for each the total size of those before it."""
    order = np.argsort(uniforms(stream_key(key, "order of strata"), 0, len(sizes)))
    before = np.empty(len(sizes), np.int64)
    before[order] = offsets_of(sizes[order])[:-1]
    return before


def _quotas(sizes: np.ndarray, n_before: np.ndarray, share: float, start: float) -> np.ndarray:
    """Round each stratum's share by systematic sampling, from a random `start` in (0, 1).

    The strata's shares lie end to end on a line, and each gets the whole numbers that it covers. So a share of 2.3 is
    3 with probability 0.3 and otherwise 2, and the total is exact.
    """
    return (np.floor((n_before + sizes) * share + start) - np.floor(n_before * share + start)).astype(np.int64)


def _is_held_among_many(places: Places, share: float, start: float) -> np.ndarray:
    return places.place >= places.size - _quotas(places.size, places.n_before, share, start)


def _is_held(rows: pa.Table, offsets: np.ndarray, quotas: np.ndarray, key: int | None) -> list[np.ndarray]:
    units = rows.column(0).to_numpy()
    places = units if key is None else shuffled_within(units, offsets, key)
    return [places >= (offsets[1:] - quotas)[np.searchsorted(offsets, units, "right") - 1]]


def shuffled_within(units: np.ndarray, offsets: np.ndarray, key: int) -> np.ndarray:
    """Return where a keyed permutation of each stratum sends `units`. Stratum s starts at ``offsets[s]``."""
    strata = np.searchsorted(offsets, units, "right") - 1
    places = np.empty(len(units), np.int64)
    for stratum, members in pd.Series(strata).groupby(strata).indices.items():
        first = offsets[stratum]
        size = offsets[stratum + 1] - offsets[stratum]
        places[members] = first + permutation(stream_key(key, "stratum", stratum), units[members] - first, size)
    return places


def _is(rows: pa.Table, side: bool) -> np.ndarray:
    return rows.column(0).to_numpy() == side


def _take(data: Any, mask: np.ndarray) -> Any:
    if scipy.sparse.issparse(data):
        return data.tocsr()[mask]
    if isinstance(data, list | tuple | range):
        return list(compress(data, mask))
    if isinstance(data, pa.Table):
        schema = pa.schema([field.with_type(_filterable(field.type)) for field in data.schema], data.schema.metadata)
        return data.cast(schema).filter(mask)
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return data.cast(_filterable(data.type)).filter(mask)
    return data[mask]


def _filterable(kind: pa.DataType) -> pa.DataType:
    """Return a type that Arrow can filter. It cannot filter views, in which Polars keeps text and bytes."""
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind
