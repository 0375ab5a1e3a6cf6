"""Choosing the rows that a fit holds out for itself, so that they are as new to it as a fold's test rows will be."""

from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sklearn import model_selection

from dmlx.data.dataset import Inputs, load_roles
from dmlx.data.plan import Block
from dmlx.data.roles import class_codes, weights_of
from dmlx.data.table import Table
from dmlx.errors import ParameterError
from dmlx.rules import Rule, whole
from dmlx.sampling.folds import MAX_FOLDS, GroupKFold, KFold, LeaveOneOut, Splitter, StratifiedKFold
from dmlx.sampling.given_folds import GivenFolds, gives_positions
from dmlx.sampling.holdout import mark_held_out, sides_of
from dmlx.sampling.sampling_units import SplitGroupError
from dmlx.sampling.time_folds import InnerTimeSplit, TimeSeriesSplit, mark_latest
from dmlx.sampling.timeline import timeline_of

DMLX_CV = whole(2, MAX_FOLDS) | Rule("one of dmlx's splitters", lambda value: isinstance(value, Splitter))
CV = DMLX_CV | Rule("a scikit-learn splitter, or pairs of training and test row positions", gives_positions, ())


def shuffled_folds(n_splits: int, seed: int | None, *, has_groups: bool, by_class: bool) -> Splitter:
    """Return the splitter that a number of folds stands for. It keeps groups whole, or else stratifies `by_class`."""
    if has_groups:
        return GroupKFold(int(n_splits), random_state=seed)
    return (StratifiedKFold if by_class else KFold)(int(n_splits), random_state=seed)


def splitter_within(inputs: Inputs, cv: Any, seed: int | None, *, by_class: bool) -> Splitter:
    """Return the splitter that `cv` stands for on `inputs`. Inside folds in time, its folds must be in time too."""
    if isinstance(cv, Integral):
        n_times = timeline_of(inputs.table, inputs.time).n_times if inputs.in_time else 0
        if n_times < 2:  # rows of one time cannot look ahead
            return shuffled_folds(int(cv), seed, has_groups=inputs.groups is not None, by_class=by_class)
        in_time = InnerTimeSplit(int(cv), column=inputs.time, gap=inputs.gap)
        in_time.n_splits = min(int(cv), n_times - 1)  # an early fold may span only a few times
        return in_time
    if isinstance(cv, TimeSeriesSplit):
        inherited: dict[str, Any] = {
            "column": inputs.time if cv.column is None else cv.column,
            "gap": cv.gap or inputs.gap,
        }
        return type(cv)(**vars(cv) | inherited) if inputs.in_time else cv
    if isinstance(cv, model_selection.LeaveOneOut):
        cv = LeaveOneOut()
    splitter = cv if isinstance(cv, Splitter) else GivenFolds(cv, inputs.table, inputs.target, inputs.groups)
    if inputs.in_time:
        require_folds_in_time(splitter)
    if inputs.time is not None and isinstance(splitter, GivenFolds) and not _is_sorted(inputs.table, inputs.time):
        raise ParameterError(
            "The enclosing folds are in time by a column, but this cv goes by the rows' order, which is another. "
            "Give the search a number of folds, or dmlx.TimeSeriesSplit.",
            "cv",
        )
    return splitter


def _is_sorted(table: Table, time: str) -> bool:
    times = table.select(time).to_arrow().column(0)
    return pc.all(pc.less_equal(times[:-1], times[1:])).as_py()


def require_folds_in_time(splitter: Splitter) -> None:
    """Refuse a search's splitter that would look ahead, inside folds in time."""
    if not splitter.in_time:
        raise ParameterError(
            f"Inside folds in time, a search with {splitter.describe()} would train on later rows than it scores. "
            "Give the search a number of folds, or a TimeSeriesSplit.",
            "cv",
        )


def split_for_validation(inputs: Inputs, size: float, key: int, *, by_class: bool) -> tuple[Inputs, Inputs]:
    """Return the rows to train on, and `size` of the rows or groups to validate on.

    Inside folds in time those are the latest rows. Otherwise they are drawn at random: whole groups if there are any,
    and with `by_class` the same share of each class, where no group has two classes.
    """
    return _as_inputs(inputs, *_mark(inputs, size, key, by_class))


def split_for_early_stopping(inputs: Inputs, size: float, key: int, *, by_class: bool) -> tuple[Inputs, Inputs]:
    """Split as `split_for_validation` does, but leave out rows of weight 0 and keep every class in training.

    A resample is a column of weights, so a row that it draws several times stays on one side.
    """
    whole = load_roles(inputs, "classes" if by_class else "response")
    if whole.weights.n_positive < len(inputs.table):
        inputs = replace(inputs, table=inputs.table.keep_rows(_has_weight, [str(inputs.weight)]))
    marked, column = _mark(inputs, size, key, by_class)
    training, validation = _as_inputs(inputs, marked, column)
    if (levels := whole.columns[0].levels) is None:
        return training, validation
    trained = load_roles(training, "classes").columns[0].levels
    assert trained
    if len(trained.values) == len(levels.values):
        return training, validation
    return _as_inputs(inputs, _release_unseen_classes(inputs, marked, column, trained.values), column)


def with_known_classes(validation: Inputs, training: Inputs) -> Inputs:
    """Return `validation` without the rows of any class that `training` lacks."""
    trained, validated = (load_roles(side, "classes").columns[0].levels for side in (training, validation))
    assert trained and validated
    if pc.all(pc.is_in(validated.values, trained.values)).as_py():
        return validation
    return replace(validation, table=validation.table.keep_rows(_is_seen, [str(validation.target)], trained.values))


def _is_seen(rows: pa.Table, trained: pa.Array) -> np.ndarray:
    return ~_is_unseen(rows, trained)


def _mark(inputs: Inputs, size: float, key: int, by_class: bool) -> tuple[Table, str]:
    """Return the table with a column that is true for the rows to validate on, and that column's name."""
    if inputs.in_time and timeline_of(inputs.table, inputs.time).n_times > 1:
        return mark_latest(inputs.table, size, inputs.time, inputs.gap)
    if by_class:
        with suppress(SplitGroupError):
            return mark_held_out(inputs.table, size, key, [str(inputs.target)], inputs.groups)
    return mark_held_out(inputs.table, size, key, [], inputs.groups)


def _as_inputs(inputs: Inputs, marked: Table, column: str) -> tuple[Inputs, Inputs]:
    training, validation = sides_of(marked, column)
    return replace(inputs, table=training), replace(inputs, table=validation).without_time()


def _has_weight(rows: pa.Table) -> np.ndarray:
    weights = weights_of(Block(0, rows), rows.column_names[0])
    assert weights is not None
    return weights > 0


def _release_unseen_classes(inputs: Inputs, marked: Table, column: str, trained: pa.Array) -> Table:
    """Give the rows of the classes that training lacks back to it, with the rest of their groups."""
    target = str(inputs.target)
    unit = target if inputs.groups is None or inputs.in_time else inputs.groups
    unseen = marked.keep_rows(_is_unseen, [target], trained).per_source_batch("unseen-classes", _distinct, [unit])
    return marked.derive([(column, pa.bool_())], _stays_held_out, [column, unit], pa.concat_arrays(unseen).unique())


def _is_unseen(rows: pa.Table, trained: pa.Array) -> np.ndarray:
    return class_codes(Block(0, rows), rows.column_names[0], trained) < 0


def _distinct(rows: pa.Table) -> pa.Array:
    return rows.column(0).unique()


def _stays_held_out(rows: pa.Table, released: pa.Array) -> list[pa.ChunkedArray]:
    return [pc.and_not(rows.column(0), pc.is_in(rows.column(1), value_set=released))]
