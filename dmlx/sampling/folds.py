"""Splitters. A fold is a filter on a column that is computed from row numbers, so no index is ever stored."""

import heapq
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.inputs import is_lazy
from dmlx.data.plan import Block
from dmlx.data.profile import TooManyLevelsError, profile
from dmlx.data.roles import class_codes
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError
from dmlx.jit import kernel, unsigned
from dmlx.rules import BOOLEAN, SEED, whole
from dmlx.sampling.arguments import as_splittable, count_rows, strata_roles, table_to_split
from dmlx.sampling.holdout import counts_before
from dmlx.sampling.sampling_units import number_units
from dmlx.sampling.strata import Places, count_strata, with_combinations
from dmlx.sampling.streams import permutation, stream_key, uniforms

MAX_FOLDS = 1000
MAX_LEFT_OUT = 10_000
# The values in a column of sides, where 0 means neither.
IN_TRAINING = 1
IN_TEST = 2


# The descriptions of the parameters that the splitters share.
_with_parameters = fill_docstring(
    n_splits="""
        n_splits : int, default 5
            The number of folds, from 2 to 1,000.
        """,
    n_repeats="""
        n_repeats : int, default 10
            The number of shuffles. There may be at most 1,000 folds in all.
        """,
    shuffle="""
        shuffle : bool, default True
            Whether rows go to the folds at random. Otherwise they go in their order, as scikit-learn's do by default.
        """,
)


class FoldPeriod(NamedTuple):
    """The first and the last time on each side of a fold in time, and its numbers of rows."""

    train_start: Any
    train_end: Any
    test_start: Any
    test_end: Any
    train_rows: int
    test_rows: int


class Fold(NamedTuple):
    """One fold of a table whose `column` holds the number of the fold in which each row is held out."""

    column: str
    fold: int
    hidden: tuple[str, ...]  # columns that no model sees
    training: tuple[str, int, int] | None = None  # in time: a column, and its [start, stop) in the training rows
    sides: str | None = None  # for folds of any other form: a column with a byte for each fold, which then decides
    period: FoldPeriod | None = None

    @property
    def leaves_rows_untested(self) -> bool:
        """Whether `column` may hold -1, for rows that no fold holds out."""
        return self.training is not None or self.sides is not None

    @property
    def columns(self) -> list[str]:
        """The columns that `holds_out` and `trains_on` read."""
        return [self.sides or self.column, *(self.training[:1] if self.training else ())]

    def holds_out(self, rows: pa.Table) -> np.ndarray:
        """Return a mask of the test rows."""
        return rows[self.column].to_numpy() == self.fold if self.sides is None else self._side_of(rows) == IN_TEST

    def trains_on(self, rows: pa.Table) -> np.ndarray:
        """Return a mask of the training rows."""
        if self.sides is not None:
            return self._side_of(rows) == IN_TRAINING
        if self.training is None:
            return ~self.holds_out(rows)
        column, start, stop = self.training
        periods = rows[column].to_numpy()
        return (start <= periods) & (periods < stop)

    def _side_of(self, rows: pa.Table) -> np.ndarray:
        sides = rows[self.sides].combine_chunks()
        n_folds = sides.type.byte_width
        stored = np.frombuffer(sides.buffers()[1] or b"", np.uint8)
        return stored[sides.offset * n_folds + self.fold :: n_folds][: len(sides)]

    def train(self, table: Table) -> Table:
        return table.keep_rows(self.trains_on, self.columns).drop(self.hidden)

    def test(self, table: Table) -> Table:
        return table.keep_rows(self.holds_out, self.columns).drop(self.hidden)


class Folds(NamedTuple):
    """`table` has a column of fold numbers for each repeat. `splits` lists the folds, repeat by repeat."""

    table: Table
    splits: list[Fold]
    n_repeats: int = 1

    @classmethod
    def of(cls, table: Table, column: str, n_folds: int) -> "Folds":
        return cls(table, [Fold(column, fold, (column,)) for fold in range(n_folds)])


class Splitter:
    """The base of the splitters. A subclass adds a column of fold numbers to a table, in `folds` or `_folds`."""

    n_splits: int
    in_time = False  # whether every fold trains only on rows that are earlier than its test rows
    gap: Any = 0  # in time: the rows or the duration between a fold's training rows and its test rows
    _reads_target = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    @property
    def hidden(self) -> tuple[str, ...]:
        """Columns that are there only for the splitter."""
        return ()

    def describe(self, groups: str | None = None) -> str:
        """Return the kind of folds in words, such as "5 shuffled folds". `groups` is the column of groups."""
        return f"folds from {type(self).__name__}"

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds. The arguments are those of `split`, and only `LeaveOneOut` needs `X`."""
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Any, Any]]:
        """Yield the training rows and the test rows of each fold.

        Parameters
        ----------
        X : table or array-like
            The rows to split.
        y : str, list of str or array-like, optional
            The classes, for a stratified splitter. With several columns, each combination of their values is a class.
        groups : str or array-like, optional
            Says which rows belong together, for `GroupKFold`.

        Returns
        -------
        iterator of (train, test)
            Tables if `X` is lazy, and arrays of row positions if it is in memory.
        """
        X = as_splittable(X, y, groups)
        reads_columns = getattr(self, "column", None) is not None
        targets = strata_roles(X, y, "y") if self._reads_target or isinstance(y, str) else {}
        table, roles = table_to_split(X, reads_columns, **targets, groups=groups)
        target = roles.get("y")
        if len(targets) > 1:
            table, target = with_combinations(table, [str(roles[role]) for role in targets])
        table, splits, _ = self.folds(table, target, roles["groups"])
        if len(targets) > 1:
            table = table.drop(str(target))
        if is_lazy(X):
            return ((split.train(table), split.test(table)) for split in splits)
        rows = table.select(sorted({name for split in splits for name in split.columns})).to_arrow()
        return ((np.flatnonzero(split.trains_on(rows)), np.flatnonzero(split.holds_out(rows))) for split in splits)

    def folds(self, table: Table, y: str | None, groups: str | None = None) -> Folds:
        """Return `table` with its folds. `y` and `groups` are column names."""
        if groups is not None:
            raise DmlxError(f"{type(self).__name__} would put rows of one group on both sides. Use GroupKFold.")
        return self._folds(table, y)

    def _folds(self, table: Table, y: str | None) -> Folds:
        raise NotImplementedError


@_with_parameters
class KFold(Splitter):
    """Split rows into folds whose sizes differ by at most one row.

    Parameters
    ----------
    $n_splits
    $shuffle
    $random_state

    Examples
    --------
    >>> import dmlx
    >>> [test.tolist() for train, test in dmlx.KFold(2, shuffle=False).split(range(4))]
    [[0, 1], [2, 3]]
    """

    def __init__(self, n_splits: int = 5, *, shuffle: bool = True, random_state: int | None = 0) -> None:
        whole(2, MAX_FOLDS).check("n_splits", n_splits)
        BOOLEAN.check("shuffle", shuffle)
        SEED.check("random_state", random_state)
        self.n_splits = n_splits
        self.shuffle = shuffle
        self.random_state = random_state

    def describe(self, groups: str | None = None) -> str:
        kind = "shuffled folds" if self.shuffle else "folds in row order"
        return f"{self.n_splits:,} {kind}{', stratified by class' if self._reads_target else ''}"

    def _folds(self, table: Table, y: str | None) -> Folds:
        if len(table) < self.n_splits:
            raise DmlxError(f"Cannot make {self.n_splits} folds from {len(table)} rows.")
        return _assign_rows(table, self.n_splits, self._seed, None, table.source_batch_offsets()[:, None])

    @property
    def _seed(self) -> int | None:
        """The seed of the shuffle, or None if there is no shuffle."""
        return (self.random_state or 0) if self.shuffle else None


@_with_parameters
class StratifiedKFold(KFold):
    """Split rows into folds in which each class's count differs by at most one row.

    The seed picks the folds that get a class's spare rows. A class with fewer rows than folds is an error.

    Parameters
    ----------
    $n_splits
    $shuffle
    $random_state

    Examples
    --------
    >>> import dmlx
    >>> folds = dmlx.StratifiedKFold(2, shuffle=False).split(range(4), [0, 0, 1, 1])
    >>> [test.tolist() for train, test in folds]
    [[0, 2], [1, 3]]
    """

    _reads_target = True

    def _folds(self, table: Table, y: str | None) -> Folds:
        if y is None:
            raise DmlxError("StratifiedKFold needs y, the column of classes.")
        try:
            levels = profile(table, {y: "classes"}).columns[0].levels
        except TooManyLevelsError:
            return self._folds_of_many_classes(table, y)
        assert levels
        if not len(table):
            raise DmlxError("The table has no rows.")
        if (count := int(levels.weight.min())) < self.n_splits:
            raise self._too_rare(f"Class {levels.values[int(levels.weight.argmin())].as_py()!r} of {y!r}", count)
        counts = table.per_source_batch("fold-count", _count_classes, [y], levels.values)
        ranks = np.cumsum([np.zeros_like(counts[0]), *counts], axis=0)
        return _assign_rows(table, self.n_splits, self._seed, (y, levels.values), ranks)

    def _folds_of_many_classes(self, table: Table, y: str) -> Folds:
        counted = count_strata(table, [y], stream_key(self._seed, "folds"))
        if counted.smallest < self.n_splits:
            raise self._too_rare(f"A class of {y!r}", counted.smallest)
        column = table.unused_name("fold")
        arguments = (self.n_splits, _first_spare_fold(self._seed, self.n_splits))
        numbered = counted.derive((column, pa.int32()), bool(self.shuffle), _fold_numbers_among_many, *arguments)
        return Folds.of(numbered, column, self.n_splits)

    def _too_rare(self, subject: str, count: int) -> DmlxError:
        return DmlxError(
            f"{subject} has {count} {'row' if count == 1 else 'rows'}, too few for {self.n_splits} stratified folds. "
            "Use fewer folds, or KFold, or merge or drop the rare classes."
        )


@_with_parameters
class RepeatedKFold(Splitter):
    """Repeat `KFold`, each time with another shuffle.

    Parameters
    ----------
    $n_splits
    $n_repeats
    $random_state

    Examples
    --------
    >>> import dmlx
    >>> [len(test) for train, test in dmlx.RepeatedKFold(2, n_repeats=2).split(range(6))]
    [3, 3, 3, 3]
    """

    _single = KFold

    def __init__(self, n_splits: int = 5, n_repeats: int = 10, *, random_state: int | None = 0) -> None:
        self._single(n_splits, random_state=random_state)
        whole(1, MAX_FOLDS // n_splits).check("n_repeats", n_repeats)
        self.n_splits = n_splits
        self.n_repeats = n_repeats
        self.random_state = random_state

    def describe(self, groups: str | None = None) -> str:
        return f"{self._single(self.n_splits).describe()}, repeated {self.n_repeats:,} times"

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits * self.n_repeats

    def _folds(self, table: Table, y: str | None) -> Folds:
        splits: list[Fold] = []
        for repeat in range(self.n_repeats):
            seed = stream_key(self.random_state, "repeats", repeat) % 2**63
            table, more, _ = self._single(self.n_splits, random_state=seed).folds(table, y)
            splits += more
        hidden = tuple(dict.fromkeys(split.column for split in splits))
        return Folds(table, [split._replace(hidden=hidden) for split in splits], self.n_repeats)


@_with_parameters
class RepeatedStratifiedKFold(RepeatedKFold):
    """Repeat `StratifiedKFold`, each time with another shuffle.

    Parameters
    ----------
    $n_splits
    $n_repeats
    $random_state

    Examples
    --------
    >>> import dmlx
    >>> folds = dmlx.RepeatedStratifiedKFold(2, n_repeats=2).split(range(4), [0, 0, 1, 1])
    >>> [len(test) for train, test in folds]
    [2, 2, 2, 2]
    """

    _single = StratifiedKFold
    _reads_target = True


class LeaveOneOut(Splitter):
    """Make a fold for each row, of at most 10,000. Cross-validation scores all their predictions together.

    Examples
    --------
    >>> import dmlx
    >>> [test.tolist() for train, test in dmlx.LeaveOneOut().split(range(3))]
    [[0], [1], [2]]
    """

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return count_rows(as_splittable(X, y))

    def describe(self, groups: str | None = None) -> str:
        return "one fold for each row"

    def _folds(self, table: Table, y: str | None) -> Folds:
        if not 2 <= len(table) <= MAX_LEFT_OUT:
            raise DmlxError(
                f"LeaveOneOut fits a model for each row, and takes 2 to {MAX_LEFT_OUT:,} rows, not {len(table):,}. "
                "Use KFold or RepeatedKFold."
            )
        return _assign_rows(table, len(table), None, None, table.source_batch_offsets()[:, None])


@_with_parameters
class GroupKFold(Splitter):
    """Split rows into folds that keep each group whole.

    The largest groups go first, each to the fold with the fewest rows so far.

    Parameters
    ----------
    $n_splits
    shuffle : bool, default True
        Whether the seed disturbs the order in which the groups go.
    $random_state

    Examples
    --------
    >>> import dmlx
    >>> folds = dmlx.GroupKFold(2).split(range(4), groups=["a", "b", "a", "b"])
    >>> sorted(test.tolist() for train, test in folds)
    [[0, 2], [1, 3]]
    """

    def __init__(self, n_splits: int = 5, *, shuffle: bool = True, random_state: int | None = 0) -> None:
        KFold(n_splits, shuffle=shuffle, random_state=random_state)
        self.n_splits = n_splits
        self.shuffle = shuffle
        self.random_state = random_state

    def describe(self, groups: str | None = None) -> str:
        return f"{self.n_splits:,} folds of whole groups{'' if groups is None else f' of {groups!r}'}"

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
        numbers = engine.broadcast("fold-numbers", self._assign_groups(units.group_rows))
        column = table.unused_name("fold")
        numbered = units.table.derive([(column, pa.int32())], _look_up, [units.column], numbers)
        return Folds.of(numbered.drop(units.column), column, self.n_splits)

    def _assign_groups(self, sizes: np.ndarray) -> np.ndarray:
        """Return each group's fold. The largest go first, each to the fold with the fewest rows so far."""
        # A random factor below 2 on each size lets the seed matter even when no two groups are equally large.
        factors = 1 + uniforms(stream_key(self.random_state, "folds"), 0, len(sizes)) if self.shuffle else 1
        order = np.argsort(-sizes * factors, kind="stable")
        numbers = np.empty(len(sizes), np.int32)
        loads = [(0.0, fold) for fold in range(self.n_splits)]
        for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            load, numbers[group] = loads[0]
            heapq.heapreplace(loads, (load + size, loads[0][1]))
        return numbers


def _look_up(rows: pa.Table, numbers: np.ndarray) -> list[np.ndarray]:
    return [numbers[rows.column(0).to_numpy()]]


def _assign_rows(
    table: Table, n_folds: int, seed: int | None, strata: tuple[str, pa.Array] | None, ranks: np.ndarray
) -> Folds:
    """Return folds of almost equal size, within each stratum. `strata` is a column and its classes.

    ``ranks[batch, stratum]`` counts the stratum's rows before a source batch, and its last row counts them all.
    """
    sizes = ranks[-1]
    spare_folds = offsets_of(sizes)[:-1]
    if strata and seed is not None:
        spare_folds = counts_before(sizes, seed) + _first_spare_fold(seed, n_folds)
    column = table.unused_name("fold")
    needs = [strata[0]] if strata else []
    args = (strata, sizes, spare_folds, n_folds, seed)
    return Folds.of(
        table.derive([(column, pa.int32())], _fold_numbers, needs, *args, per_source_batch=ranks), column, n_folds
    )


def _first_spare_fold(seed: int | None, n_folds: int) -> int:
    """Return the fold that gets the first spare row. The rest follow in turn, stratum after stratum."""
    return 0 if seed is None else stream_key(seed, "spare rows") % n_folds


def _fold_numbers_among_many(places: Places, n_folds: int, first_spare_fold: int) -> np.ndarray:
    """Return each row's fold. From the fold with a stratum's first spare row on, the larger come first."""
    smaller, n_larger = np.divmod(places.size, n_folds)
    offsets = np.maximum(places.place // (smaller + 1), (places.place - n_larger) // smaller)
    return ((offsets + places.n_before + first_spare_fold) % n_folds).astype(np.int32)


def _count_classes(rows: pa.Table, classes: pa.Array) -> np.ndarray:
    return np.bincount(class_codes(Block(0, rows), rows.column_names[0], classes), minlength=len(classes))


def _fold_numbers(
    rows: pa.Table,
    ranks: list[int],
    strata: tuple[str, pa.Array] | None,
    sizes: np.ndarray,
    spare_folds: np.ndarray,
    n_folds: int,
    seed: int | None,
) -> list[np.ndarray]:
    codes = class_codes(Block(0, rows), *strata) if strata else np.zeros(rows.num_rows, np.int32)
    by_stratum = np.argsort(codes.astype(np.int16), kind="stable")
    members = np.split(by_stratum, np.cumsum(np.bincount(codes, minlength=len(sizes)))[:-1])
    numbers = np.empty(rows.num_rows, np.int32)
    for stratum, (positions, rank, size) in enumerate(zip(members, ranks, sizes, strict=True)):
        places = rank + np.arange(len(positions))
        if seed is not None:
            places = permutation(stream_key(seed, "folds", stratum), places, size)
        # A stratum's spare rows go to its entry of `spare_folds` and the folds after that.
        fold_sizes = size // n_folds + ((np.arange(n_folds) - spare_folds[stratum]) % n_folds < size % n_folds)
        _find_folds(offsets_of(fold_sizes), places, positions, numbers)
    return [numbers]


@kernel(writes=("numbers",))
def _find_folds(starts: np.ndarray, places: np.ndarray, positions: np.ndarray, numbers: np.ndarray) -> None:
    """Find the fold that each place lies in. Folds are almost equal, so a guess by proportion beats a search."""
    last = len(starts) - 2
    scale = (len(starts) - 1) / starts[len(starts) - 1]
    for i in range(len(places)):
        fold = min(last, int(places[i] * scale))
        while places[i] < starts[unsigned(fold)]:
            fold -= 1
        while places[i] >= starts[unsigned(fold + 1)]:
            fold += 1
        numbers[unsigned(positions[i])] = fold
