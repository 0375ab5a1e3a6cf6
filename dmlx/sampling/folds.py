"""Splitters. A fold is a filter on a column that is computed from row numbers, so no index is ever stored."""

import heapq
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.inputs import is_lazy, with_roles
from dmlx.data.plan import Block
from dmlx.data.profile import profile
from dmlx.data.roles import class_codes
from dmlx.data.sketch import to_keys
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.jit import kernel, unsigned
from dmlx.rules import BOOLEAN, NONE, SEED, Rule, whole
from dmlx.sampling.streams import permutation, stream_key, uniforms
from dmlx.sampling.units import number_units

MOST_FOLDS = 1000
MOST_LEFT_OUT = 10_000
_TIME_BINS = 4096


class Split(NamedTuple):
    """One fold of a table whose `column` holds the number of the fold in which each row is held out."""

    column: str
    fold: int
    hidden: tuple[str, ...]  # columns that no model sees
    is_forward: bool = False  # whether only the rows of earlier folds are trained on

    def holds_out(self, rows: pa.Table) -> np.ndarray:
        return rows[self.column].to_numpy() == self.fold

    def trains_on(self, rows: pa.Table) -> np.ndarray:
        return rows[self.column].to_numpy() < self.fold if self.is_forward else ~self.holds_out(rows)

    def train(self, table: Table) -> Table:
        return table.keep_rows(self.trains_on, [self.column]).drop(self.hidden)

    def test(self, table: Table) -> Table:
        return table.keep_rows(self.holds_out, [self.column]).drop(self.hidden)


class Folds(NamedTuple):
    """`table` has a column of fold numbers for each repeat. `splits` lists the folds, repeat by repeat."""

    table: Table
    splits: list[Split]
    n_repeats: int = 1

    @classmethod
    def of(cls, table: Table, column: str, n_folds: int) -> "Folds":
        return cls(table, [Split(column, fold, (column,)) for fold in range(n_folds)])


class Splitter:
    n_splits: int

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    @property
    def hidden(self) -> tuple[str, ...]:
        """Columns that are there only for the splitter."""
        return ()

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Any, Any]]:
        """(train, test) for each fold: tables for lazy `X`, and row positions for in-memory `X`."""
        table, roles = with_roles(X, y=y, groups=groups)
        table, splits, _ = self.folds(table, roles["y"], roles["groups"])
        if is_lazy(X):
            return ((split.train(table), split.test(table)) for split in splits)
        rows = table.select(sorted({split.column for split in splits})).to_arrow()
        return ((np.flatnonzero(split.trains_on(rows)), np.flatnonzero(split.holds_out(rows))) for split in splits)

    def folds(self, table: Table, y: str | None, groups: str | None = None) -> Folds:
        if groups is not None:
            raise DmlxError(f"{type(self).__name__} would put rows of one group on both sides. Use GroupKFold.")
        return self._folds(table, y)

    def _folds(self, table: Table, y: str | None) -> Folds:
        raise NotImplementedError


class KFold(Splitter):
    """`n_splits` folds whose sizes differ by at most one row. Without `shuffle`, each is a run of consecutive rows."""

    def __init__(self, n_splits: int = 5, *, shuffle: bool = True, random_state: int = 0) -> None:
        whole(2, MOST_FOLDS).check("n_splits", n_splits)
        BOOLEAN.check("shuffle", shuffle)
        SEED.check("random_state", random_state)
        self.n_splits, self.shuffle, self.random_state = n_splits, shuffle, random_state

    def _folds(self, table: Table, y: str | None) -> Folds:
        if len(table) < self.n_splits:
            raise DmlxError(f"Cannot make {self.n_splits} folds from {len(table)} rows.")
        return _deal_rows(table, self.n_splits, self._seed, None, table.piece_offsets()[:, None])

    @property
    def _seed(self) -> int | None:
        return self.random_state if self.shuffle else None


class StratifiedKFold(KFold):
    """Folds in which each class's count, too, differs by at most one row."""

    def _folds(self, table: Table, y: str | None) -> Folds:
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
        ranks = np.cumsum([np.zeros_like(counts[0]), *counts], axis=0)
        return _deal_rows(table, self.n_splits, self._seed, (y, levels.values), ranks)


class RepeatedKFold(Splitter):
    """`KFold`, `n_repeats` times, each with another shuffle."""

    _single = KFold

    def __init__(self, n_splits: int = 5, n_repeats: int = 10, *, random_state: int = 0) -> None:
        self._single(n_splits, random_state=random_state)
        whole(1, MOST_FOLDS // n_splits).check("n_repeats", n_repeats)
        self.n_splits, self.n_repeats, self.random_state = n_splits, n_repeats, random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits * self.n_repeats

    def _folds(self, table: Table, y: str | None) -> Folds:
        splits: list[Split] = []
        for repeat in range(self.n_repeats):
            seed = stream_key(self.random_state, "repeats", repeat) % 2**63
            table, more, _ = self._single(self.n_splits, random_state=seed).folds(table, y)
            splits += more
        hidden = tuple(dict.fromkeys(split.column for split in splits))
        return Folds(table, [split._replace(hidden=hidden) for split in splits], self.n_repeats)


class RepeatedStratifiedKFold(RepeatedKFold):
    """`StratifiedKFold`, `n_repeats` times, each with another shuffle."""

    _single = StratifiedKFold


class LeaveOneOut(Splitter):
    """A fold for each row, of at most 10,000."""

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return len(with_roles(X)[0])

    def _folds(self, table: Table, y: str | None) -> Folds:
        if not 2 <= len(table) <= MOST_LEFT_OUT:
            raise DmlxError(
                f"LeaveOneOut fits a model for each row, and takes 2 to {MOST_LEFT_OUT:,} rows, not {len(table):,}. "
                "Use KFold or RepeatedKFold."
            )
        return _deal_rows(table, len(table), None, None, table.piece_offsets()[:, None])


class GroupKFold(Splitter):
    """Folds that keep each group whole. The largest groups go first, each to the fold with the fewest rows so far."""

    def __init__(self, n_splits: int = 5, *, random_state: int = 0) -> None:
        KFold(n_splits, random_state=random_state)
        self.n_splits, self.random_state = n_splits, random_state

    def folds(self, table: Table, y: str | None, groups: str | None = None) -> Folds:
        if groups is None:
            raise DmlxError("GroupKFold needs groups, the column that says which rows belong together.")
        units = number_units(table, groups=groups)
        assert units.group_rows is not None
        if (count := len(units.group_rows)) < self.n_splits:
            raise DmlxError(
                f"The column {groups!r} has {count} {'group' if count == 1 else 'groups'}, too few for "
                f"{self.n_splits} folds. Use fewer folds."
            )
        numbers, column = engine.constant("fold-numbers", self._deal(units.group_rows)), table.unused_name("fold")
        numbered = units.table.derive([(column, pa.int32())], _look_up, [units.column], numbers)
        return Folds.of(numbered.drop(units.column), column, self.n_splits)

    def _deal(self, sizes: np.ndarray) -> np.ndarray:
        # A random factor below 2 on each size lets the seed matter even when no two groups are equally large.
        order = np.argsort(-sizes * (1 + uniforms(stream_key(self.random_state, "folds"), 0, len(sizes))))
        numbers, loads = np.empty(len(sizes), np.int32), [(0.0, fold) for fold in range(self.n_splits)]
        for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            load, numbers[group] = loads[0]
            heapq.heapreplace(loads, (load + size, loads[0][1]))
        return numbers


class TimeSeriesSplit(Splitter):
    """Time is cut into `n_splits` + 1 spans of about equally many rows. Each but the first is a test set for a model
    of all earlier ones. Time is `column`, whose equal values are never parted, or else the order of the rows.

    Without `as_feature`, the models do not see `column`.
    """

    def __init__(self, n_splits: int = 5, *, column: str | None = None, as_feature: bool = True) -> None:
        whole(2, MOST_FOLDS).check("n_splits", n_splits)
        (Rule("a column name", lambda value: isinstance(value, str)) | NONE).check("column", column)
        BOOLEAN.check("as_feature", as_feature)
        self.n_splits, self.column, self.as_feature = n_splits, column, as_feature

    @property
    def hidden(self) -> tuple[str, ...]:
        return () if self.as_feature or self.column is None else (self.column,)

    def folds(self, table: Table, y: str | None, groups: str | None = None) -> Folds:
        if len(table) <= self.n_splits:
            raise DmlxError(f"Cannot make {self.n_splits} folds in time from {len(table)} rows.")
        starts = len(table) - len(table) // (self.n_splits + 1) * np.arange(self.n_splits, 0, -1)
        name = table.unused_name("fold")
        if self.column is None:
            table = table.derive([(name, pa.int32())], _span_by_row, [], starts, per_piece=table.piece_offsets())
        else:
            table = table.derive([(name, pa.int32())], _span_by_time, [self.column], *self._cuts(table, starts))
        return Folds(table, [Split(name, fold, (name, *self.hidden), True) for fold in range(self.n_splits)])

    def _cuts(self, table: Table, starts: np.ndarray) -> tuple[Column, np.ndarray]:
        """The column, and the key of the first time in each test set."""
        name = str(self.column)
        if Column.of(table.schema_of([name])[0]).holds == "text":
            raise DmlxError(f"The time column {name!r} is text. Cast it to a date, a timestamp or a number.")
        found = profile(table, {name: "ordered"}, bins=_TIME_BINS).columns[0]
        assert found.sketch
        if missing := len(table) - round(found.sketch.weight.sum()):
            raise DmlxError(f"The time column {name!r} is missing in {missing:,} rows. Filter them out.")
        if (n_times := len(found.sketch.low)) <= self.n_splits:
            raise DmlxError(
                f"The time column {name!r} has {n_times} different values, too few for {self.n_splits} folds."
            )
        middles, steps = np.cumsum(found.sketch.weight) - found.sketch.weight / 2, np.arange(1, self.n_splits + 1)
        # However uneven the times are, every span gets at least one.
        spare = np.clip(np.searchsorted(middles, starts) - steps, 0, n_times - 1 - self.n_splits)
        return found.column, found.sketch.low[np.maximum.accumulate(spare) + steps]


def _span_by_row(rows: pa.Table, first: int, starts: np.ndarray) -> list[np.ndarray]:
    return [np.searchsorted(starts, first + np.arange(rows.num_rows), "right").astype(np.int32) - 1]


def _span_by_time(rows: pa.Table, column: Column, cuts: np.ndarray) -> list[np.ndarray]:
    return [np.searchsorted(cuts, to_keys(column.ordered(rows)), "right").astype(np.int32) - 1]


def _look_up(rows: pa.Table, numbers: np.ndarray) -> list[np.ndarray]:
    return [numbers[rows.column(0).to_numpy()]]


def _deal_rows(
    table: Table, n_folds: int, seed: int | None, strata: tuple[str, pa.Array] | None, ranks: np.ndarray
) -> Folds:
    """`ranks[piece, stratum]` counts the stratum's rows before the piece, and its last row counts them all."""
    column, needs, args = table.unused_name("fold"), [strata[0]] if strata else [], (strata, ranks[-1], n_folds, seed)
    return Folds.of(table.derive([(column, pa.int32())], _fold_numbers, needs, *args, per_piece=ranks), column, n_folds)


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
        _find_folds(offsets_of(fold_sizes), places, positions, numbers)
        before += size
    return [numbers]


@kernel(writes=("numbers",))
def _find_folds(starts: np.ndarray, places: np.ndarray, positions: np.ndarray, numbers: np.ndarray) -> None:
    """Folds are almost equally large, so a guess by proportion is seldom off, and far quicker than a search."""
    last, scale = len(starts) - 2, (len(starts) - 1) / starts[len(starts) - 1]
    for at in range(len(places)):
        fold = min(last, int(places[at] * scale))
        while places[at] < starts[unsigned(fold)]:
            fold -= 1
        while places[at] >= starts[unsigned(fold + 1)]:
            fold += 1
        numbers[unsigned(positions[at])] = fold
