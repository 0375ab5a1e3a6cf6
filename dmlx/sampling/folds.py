"""Splitters. A fold is a filter on a column that is computed from row numbers, so no index is ever stored."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.inputs import is_lazy, with_roles
from dmlx.data.plan import Block
from dmlx.data.profile import profile
from dmlx.data.roles import class_codes
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.rules import BOOLEAN, SEED, whole
from dmlx.sampling.streams import permutation, stream_key

MOST_FOLDS = 1000


class Folds(NamedTuple):
    """`table` with one more column, `column`, that holds the number of the fold in which each row is held out."""

    table: Table
    column: str
    n_folds: int

    def train(self, fold: int) -> Table:
        return self.table.keep_rows(_in_fold, [self.column], fold, False).drop(self.column)

    def test(self, fold: int) -> Table:
        return self.table.keep_rows(_in_fold, [self.column], fold, True).drop(self.column)


def _in_fold(rows: pa.Table, fold: int, wanted: bool) -> np.ndarray:
    return (rows.column(0).to_numpy() == fold) == wanted


class KFold:
    """`n_splits` folds whose sizes differ by at most one row. Without `shuffle`, each is a run of consecutive rows."""

    def __init__(self, n_splits: int = 5, *, shuffle: bool = True, random_state: int = 0) -> None:
        whole(2, MOST_FOLDS).check("n_splits", n_splits)
        BOOLEAN.check("shuffle", shuffle)
        SEED.check("random_state", random_state)
        self.n_splits, self.shuffle, self.random_state = n_splits, shuffle, random_state

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Any, Any]]:
        """(train, test) for each fold: tables for lazy `X`, and row positions for in-memory `X`."""
        if groups is not None:
            raise DmlxError(f"{type(self).__name__} would put rows of one group on both sides, so it takes no groups.")
        table, roles = with_roles(X, y=y)
        folds = self.folds(table, roles["y"])
        if is_lazy(X):
            return ((folds.train(fold), folds.test(fold)) for fold in range(folds.n_folds))
        numbers = folds.table.select(folds.column).to_arrow().column(0).to_numpy()
        return ((np.flatnonzero(numbers != fold), np.flatnonzero(numbers == fold)) for fold in range(folds.n_folds))

    def folds(self, table: Table, y: str | None) -> Folds:
        if len(table) < self.n_splits:
            raise DmlxError(f"Cannot make {self.n_splits} folds from {len(table)} rows.")
        return self._assign(table, None, table.piece_offsets()[:, None])

    def _assign(self, table: Table, strata: tuple[str, pa.Array] | None, ranks: np.ndarray) -> Folds:
        """`ranks[piece, stratum]` counts the stratum's rows before the piece, and its last row counts them all."""
        column, seed = table.unused_name("fold"), self.random_state if self.shuffle else None
        args = (strata, ranks[-1], self.n_splits, seed)
        needs = [strata[0]] if strata else []
        numbered = table.derive([(column, pa.int32())], _fold_numbers, needs, *args, per_piece=ranks)
        return Folds(numbered, column, self.n_splits)


class StratifiedKFold(KFold):
    """Folds in which each class's count, too, differs by at most one row."""

    def folds(self, table: Table, y: str | None) -> Folds:
        if y is None:
            raise DmlxError("StratifiedKFold needs y, the column of classes.")
        levels = profile(table, {y: "classes"}).columns[0].levels
        assert levels
        if not len(table):
            raise DmlxError("The table has no rows.")
        if (count := int(levels.weight.min())) < self.n_splits:
            raise DmlxError(
                f"Class {levels.values[int(levels.weight.argmin())].as_py()!r} of {y!r} has {count} "
                f"{'row' if count == 1 else 'rows'}, too few for {self.n_splits} stratified folds. "
                "Use fewer folds, or KFold, or merge or drop the rare classes."
            )
        counts = table.per_piece("fold-count", _count_classes, [y], levels.values)
        return self._assign(table, (y, levels.values), np.cumsum([np.zeros_like(counts[0]), *counts], axis=0))


def _count_classes(rows: pa.Table, classes: pa.Array) -> np.ndarray:
    return np.bincount(class_codes(Block(0, rows), rows.column_names[0], classes), minlength=len(classes))


def _fold_numbers(
    rows: pa.Table,
    ranks: list[int],
    strata: tuple[str, pa.Array] | None,
    sizes: np.ndarray,
    n_folds: int,
    seed: int | None,
) -> list[np.ndarray]:
    codes = class_codes(Block(0, rows), *strata) if strata else np.zeros(rows.num_rows, np.int32)
    by_stratum = np.argsort(codes.astype(np.int16), kind="stable")
    members = np.split(by_stratum, np.cumsum(np.bincount(codes, minlength=len(sizes)))[:-1])
    numbers, before = np.empty(rows.num_rows, np.int32), 0
    for stratum, (positions, rank, size) in enumerate(zip(members, ranks, sizes, strict=True)):
        places = rank + np.arange(len(positions))
        if seed is not None:
            places = permutation(stream_key(seed, "folds", stratum), places, size)
        # Each stratum's spare rows go to the folds after those that took the last stratum's.
        fold_sizes = size // n_folds + ((np.arange(n_folds) - before) % n_folds < size % n_folds)
        numbers[positions] = np.searchsorted(np.cumsum(fold_sizes), places, "right")
        before += size
    return [numbers]
