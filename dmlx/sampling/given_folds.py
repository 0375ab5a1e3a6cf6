"""Folds that are given as row positions: by one of scikit-learn's splitters, or as a list of (train, test) pairs.

The positions are in the driver's memory, so their number is limited. They become a column with one byte for each fold,
which says on which side of it the row is. From there on, a fold is a filter like any other.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from sklearn import model_selection

from dmlx import engine
from dmlx.data.plan import Block
from dmlx.data.roles import labels_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError
from dmlx.sampling.folds import IN_TEST, IN_TRAINING, MAX_FOLDS, Fold, Folds, Splitter

MAX_CELLS = 200_000_000  # rows times folds


def gives_positions(cv: Any) -> bool:
    """Return whether `cv` is a splitter in scikit-learn's style, or could be an iterable of (train, test) pairs."""
    if isinstance(cv, Splitter | str | bytes | Mapping | type):
        return False
    if isinstance(cv, list | tuple):
        return len(cv) > 0 and _is_pair(cv[0])
    return hasattr(cv, "split") or isinstance(cv, Iterable)


def _is_pair(fold: Any) -> bool:
    return isinstance(fold, tuple | list | np.ndarray) and len(fold) == 2


class GivenFolds(Splitter):
    """The folds that `cv` gives for one table. Both sides keep the table's order, whatever the positions' order."""

    def __init__(self, cv: Any, table: Table, y: str | None, groups: str | None) -> None:
        max_rows = engine.tuning.max_given_fold_rows
        if len(table) > max_rows:
            raise _refusal(f"takes at most {max_rows:,} rows, and the table has {len(table):,}")
        self.origin = f"from {type(cv).__name__}" if hasattr(cv, "split") else "given as row positions"
        group_values = None if groups is None else _values_of(table, groups, "group")
        self.sides = _train_and_test(_pairs_of(cv, table, y, group_values), len(table))  # uint8 (folds, rows)
        self.n_splits = len(self.sides)
        self.in_time = self.n_splits > 1 and all(map(_tests_later_rows, self.sides))
        self.gap = cv.gap if isinstance(cv, model_selection.TimeSeriesSplit) else 0
        if group_values is not None and not self.in_time:
            _require_whole_groups(self.sides, pd.factorize(group_values)[0], str(groups))

    def describe(self, groups: str | None = None) -> str:
        in_time = " in time by row order," if self.in_time else ""
        return f"{self.n_splits:,} {'fold' if self.n_splits == 1 else 'folds'}{in_time} {self.origin}"

    def folds(self, table: Table, y: str | None, groups: str | None = None) -> Folds:
        n_repeats = self._count_repeats()
        column = table.unused_name("fold")
        sides_column = table.unused_name("sides")
        fields = [(column, pa.int32()), (sides_column, pa.binary(self.n_splits))]
        arguments = (engine.broadcast("fold-sides", self.sides), self.n_splits // n_repeats)
        table = table.derive(fields, _fold_columns, [], *arguments, per_source_batch=table.source_batch_offsets())
        splits = [Fold(column, fold, (column, sides_column), sides=sides_column) for fold in range(self.n_splits)]
        return Folds(table, splits, n_repeats)

    @property
    def is_partition(self) -> bool:
        """Whether each row is tested in one fold, and trained on in all the others."""
        return bool(self.sides.all() and ((self.sides == IN_TEST).sum(axis=0) == 1).all())

    def _count_repeats(self) -> int:
        """Return the fewest equal series of folds within which no row is tested twice.

        Testing a row again adds no evidence, so intervals must be as wide as those of one such series.
        """
        is_tested = self.sides == IN_TEST
        divisors = (n for n in range(1, self.n_splits + 1) if self.n_splits % n == 0)
        return next(n for n in divisors if all(part.sum(0, np.uint16).max() <= 1 for part in np.split(is_tested, n)))


def _refusal(limit: str) -> ParameterError:
    return ParameterError(
        f"A scikit-learn splitter or a list of folds holds row positions in memory, so cv {limit}. "
        "Use one of dmlx's splitters, such as dmlx.KFold, which store no positions.",
        "cv",
    )


def _values_of(table: Table, name: str, role: str) -> np.ndarray:
    """Return a column for scikit-learn. Values that it cannot take, such as bytes, give way to their ranks."""
    values = labels_of(Block(0, table.select(name).to_arrow()), name, role)
    if pa.types.is_primitive(values.type) or pa.types.is_string(values.type):
        return values.to_numpy()
    return pc.rank(values, tiebreaker="dense").to_numpy().astype(np.int64)


def _pairs_of(cv: Any, table: Table, y: str | None, groups: np.ndarray | None) -> Iterable[Any]:
    if not hasattr(cv, "split"):
        yield from cv
        return
    splitter = copy.deepcopy(cv)  # a RandomState in it would otherwise give other folds each time
    if getattr(splitter, "random_state", 0) is None:
        splitter.random_state = 0
    # scikit-learn's own splitters only count the rows of X, and warn of groups that they do not use.
    is_builtin = type(cv).__module__.startswith(model_selection.__name__)
    uses_groups = not is_builtin or "Group" in type(cv).__name__
    X = np.empty((len(table), 0)) if is_builtin else _as_frame(table, y)
    targets = None if y is None else _values_of(table, y, "target")
    try:
        yield from splitter.split(X, targets, groups if uses_groups else None)
    except ValueError as error:
        raise ParameterError(f"{type(cv).__name__} cannot split the table: {error}", "cv") from error


def _as_frame(table: Table, y: str | None) -> pd.DataFrame:
    if (n_cells := len(table) * len(table.columns)) > MAX_CELLS:
        raise _refusal(f"can show a custom splitter at most {MAX_CELLS:,} values, and the table has {n_cells:,}")
    return table.drop([] if y is None else [y]).to_pandas()


def _train_and_test(pairs: Iterable[Any], n_rows: int) -> np.ndarray:
    max_folds = min(MAX_FOLDS, MAX_CELLS // max(1, n_rows))
    folds = []
    for number, pair in enumerate(pairs, 1):
        if number > max_folds:
            raise _refusal(f"may give at most {max_folds:,} folds of {n_rows:,} rows")
        if not _is_pair(pair):
            raise ParameterError(f"Fold {number} of cv must be a pair of training and test row positions.", "cv")
        in_training = _mask_of(pair[0], n_rows, f"training rows of fold {number}")
        in_test = _mask_of(pair[1], n_rows, f"test rows of fold {number}")
        if (in_training & in_test).any():
            row = int(np.argmax(in_training & in_test))
            raise ParameterError(f"Fold {number} of cv both trains and tests on row {row:,}.", "cv")
        folds.append(in_training * np.uint8(IN_TRAINING) + in_test * np.uint8(IN_TEST))
    if not folds:
        raise ParameterError("cv gives no folds. A generator can be used only once, so give a list instead.", "cv")
    return np.stack(folds)


def _mask_of(given: Any, n_rows: int, side: str) -> np.ndarray:
    """Return the mask of the rows that `given` selects: positions, a mask or a slice."""
    try:
        positions = np.arange(n_rows)[given if isinstance(given, slice) else np.asarray(given)]
    except (IndexError, ValueError) as error:
        message = f"In cv, the {side} must be one or more positions among the table's {n_rows:,} rows ({error})."
        raise ParameterError(message, "cv") from error
    if positions.ndim != 1 or not len(positions):
        raise ParameterError(f"In cv, the {side} must be a list of one or more positions.", "cv")
    mask = np.zeros(n_rows, bool)
    mask[positions] = True
    if np.count_nonzero(mask) < len(positions):
        raise ParameterError(f"In cv, the {side} name a row twice. Use sample_weight to repeat rows.", "cv")
    return mask


def _tests_later_rows(sides: np.ndarray) -> bool:
    first_tested = np.argmax(sides == IN_TEST)
    return not (sides[first_tested:] == IN_TRAINING).any()


def _require_whole_groups(folds: np.ndarray, codes: np.ndarray, groups: str) -> None:
    for number, sides in enumerate(folds, 1):
        is_trained_on = np.zeros(codes.max() + 1, bool)
        is_trained_on[codes[sides == IN_TRAINING]] = True
        if is_trained_on[codes[sides == IN_TEST]].any():
            raise DmlxError(f"Fold {number} of cv puts rows of one group of {groups!r} on both sides. Use GroupKFold.")


def _fold_columns(rows: pa.Table, first: int, folds: np.ndarray, folds_per_repeat: int) -> list[Any]:
    """Return the fold of the first repeat that tests each row, or -1, and each row's sides."""
    sides = np.ascontiguousarray(folds[:, first : first + rows.num_rows].T)
    is_tested = sides[:, :folds_per_repeat] == IN_TEST
    numbers = np.where(is_tested.any(axis=1), is_tested.argmax(axis=1), -1).astype(np.int32)
    return [numbers, pa.Array.from_buffers(pa.binary(len(folds)), len(sides), [None, pa.py_buffer(sides.reshape(-1))])]
