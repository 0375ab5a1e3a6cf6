"""Reading a metric function's arguments, which are arrays or column names, as blocks of predictions.

There is a class for each kind of prediction: numbers, labels, scores and probabilities. Columns of scores that are
called ``proba_<label>``, as `dmlx.predict` writes them, are matched to their classes by name.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from decimal import Decimal
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.identity import array_of, codes_in, exactly_as, family_of, label_texts, position_of, union
from dmlx.data.inputs import is_lazy, with_roles
from dmlx.data.plan import Block, block_rows
from dmlx.data.roles import class_codes, finite_numbers, weights_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.metrics.array_columns import ArrayBlock, ArrayColumns, NeedsTable
from dmlx.metrics.catalogue import Scored, metric_named
from dmlx.metrics.measure import (
    Measurement,
    ScoringTask,
    classes_of,
    is_average_precision,
    measure_here,
    measured,
    merged_classes,
    positive_class,
    seconds_to_measure,
)


class _TableBlock(NamedTuple):
    """A table's block, with the methods of `ArrayBlock`."""

    block: Block

    def numbers(self, name: str, role: str) -> np.ndarray:
        return finite_numbers(self.block, name, role)

    def codes(self, name: str, classes: pa.Array) -> np.ndarray:
        return class_codes(self.block, name, classes)

    def weights(self, name: str | None) -> np.ndarray | None:
        return weights_of(self.block, name)


_Rows = _TableBlock | ArrayBlock


class NumericArguments:
    """A metric function's arguments, as plain arrays or else as columns of one table. The predictions are numbers."""

    def __init__(self, truth: Any, outputs: Any, weight: Any, data: Any, labels: Any = None) -> None:
        given = _split_columns(outputs, data)
        self._data = data
        self._roles = {"y_true": truth} | ({} if weight is None else {"sample_weight": weight})
        self._output_roles = [f"prediction{position or ''}" for position in range(len(given))]
        self._roles.update(zip(self._output_roles, given, strict=True))
        self._arrays: ArrayColumns | None = None
        self.is_lazy = False
        self.labels = labels
        self.given_names = _given_names(outputs, given)
        if data is None:
            with suppress(NeedsTable):
                self._arrays = ArrayColumns(self._roles)
        if self._arrays is not None:
            self._set_names({role: role for role in self._roles})
        elif data is None and (_needs_data(truth) or _needs_data(outputs)):
            raise DmlxError("Pass in-memory arrays, or column names together with data=.")
        else:
            self._use_table()

    def _use_table(self) -> None:
        self._arrays = None
        if hasattr(self, "table"):
            return
        base = pa.table({"none": pa.nulls(len(self._roles["y_true"]))}) if self._data is None else self._data
        self.table, names = with_roles(base, **self._roles)
        self.is_lazy = is_lazy(base)
        self._set_names(names)

    def _set_names(self, names: Mapping[str, str | None]) -> None:
        self.truth = str(names["y_true"])
        self.weight = names.get("sample_weight")
        self.outputs = [str(names[role]) for role in self._output_roles]

    def value(self, metric: str, pos_label: Any = None) -> float:
        return self.measure(metric, pos_label)[0].scores[0].value

    def measure(self, metric: str, pos_label: Any = None, has_positive: bool = True) -> tuple[Measurement, ScoringTask]:
        task = self.task(metric, pos_label, has_positive)
        return self.run(task), task

    def run(self, task: ScoringTask) -> Measurement:
        if self._arrays is not None:
            if not task.needs_distributed_sort(self._arrays.n_rows):
                with suppress(NeedsTable):
                    return self._run_on_arrays(self._arrays, task)
            self._use_table()
        with self._computing():
            return measured(self.blocks(task), task, len(self.table))

    def _run_on_arrays(self, arrays: ArrayColumns, task: ScoringTask) -> Measurement:
        size = block_rows(len(self._roles))
        args: tuple[Any, ...] = (self.truth, self._outputs_by_class(task), self.weight, task)

        def read_block(number: int) -> Scored:
            return self._scored(ArrayBlock(arrays, slice(number * size, (number + 1) * size)), *args)

        return measure_here(read_block, math.ceil(arrays.n_rows / size), task)

    def task(self, metric: str, pos_label: Any = None, has_positive: bool = True) -> ScoringTask:
        """Return the task for `metric`, with no curves. For classes, this reads the labels."""
        if self._arrays is None:
            self._hold_if_short()
        classes = self._classes()
        positive = None if classes is None or not has_positive else self._positive(metric, classes, pos_label)
        return ScoringTask((metric,), classes, positive, curve_points=0)

    def _hold_if_short(self) -> None:
        """Refuse a table of no rows. Read one block of plain numbers as arrays, which spares further passes."""
        with self._computing():
            if not (n_rows := len(self.table)):
                raise DmlxError("There is nothing to score: no rows.")
            if n_rows <= block_rows(len(self._roles)) and all(map(_is_plain, self._selected.schema.types)):
                rows = self._selected.to_arrow()
                if not any(column.null_count for column in rows.columns):
                    self._arrays = ArrayColumns({name: rows[name].to_numpy() for name in rows.column_names})

    @property
    def _selected(self) -> Table:
        names = dict.fromkeys(name for name in (self.truth, *self.outputs, self.weight) if name is not None)
        return self.table.select(list(names))

    def blocks(self, task: ScoringTask, units: str | None = None) -> engine.Blocks:
        """Return blocks of `Scored` of the table. `units` names a column of sampling units, for the bootstrap."""
        names = dict.fromkeys(name for name in (self.truth, *self.outputs, self.weight, units) if name is not None)
        args = (self.truth, self._outputs_by_class(task), self.weight, task)
        return self.table.blocks(list(names), kept_bytes_per_row=task.bytes_per_row).map(
            _with_units, self._scored, units, *args
        )

    def _computing(self) -> AbstractContextManager[None]:
        return self._selected.in_driver_if_short(seconds_to_measure) if self.is_lazy else engine.in_this_process()

    def _classes_in(self, column: str) -> pa.Array:
        if self._arrays is not None:
            with suppress(NeedsTable):
                return self._arrays.classes(column)
            self._use_table()
        with self._computing():
            return classes_of(self.table, column)

    def _classes(self) -> pa.Array | None:
        self._expect_columns(1)
        return None

    def _positive(self, metric: str, classes: pa.Array, pos_label: Any) -> int | None:
        return positive_class(classes, pos_label)

    def _outputs_by_class(self, task: ScoringTask) -> Sequence[str | None]:
        return self.outputs

    def _expect_columns(self, *allowed: int) -> None:
        if len(self.outputs) not in allowed:
            raise DmlxError(f"Expected {allowed[0]} column(s) of predictions, but got {len(self.outputs)}.")

    @staticmethod
    def _scored(block: _Rows, truth: str, outputs: list[str], weight: str | None, task: ScoringTask) -> Scored:
        actual = block.numbers(truth, "target")
        predicted = block.numbers(outputs[0], "prediction")
        return Scored(actual, predicted, None, block.weights(weight))


class LabelArguments(NumericArguments):
    """The predictions are classes."""

    def _classes(self) -> pa.Array:
        self._expect_columns(1)
        actual = self._classes_in(self.truth)
        predicted = self._classes_in(self.outputs[0])
        return _with_both_binary_classes(actual if actual.equals(predicted) else merged_classes(actual, predicted))

    @staticmethod
    def _scored(block: _Rows, truth: str, outputs: list[str], weight: str | None, task: ScoringTask) -> Scored:
        actual, predicted = (block.codes(name, task.classes) for name in (truth, outputs[0]))
        return Scored(actual, predicted, None, block.weights(weight))


class ScoreArguments(NumericArguments):
    """The predictions are a column of scores for each class or, with two classes, for one of them."""

    positions: list[int] | None = None  # the class of each column, if their names tell it

    def _classes(self) -> pa.Array:
        classes = self._classes_in(self.truth)
        classes = _with_both_binary_classes(
            classes if self.labels is None else merged_classes(classes, array_of(list(self.labels)))
        )
        classes, self.positions = match_columns(self.given_names, classes)
        self._expect_columns(len(classes), *([1] if len(classes) == 2 else []))
        return classes

    def _positive(self, metric: str, classes: pa.Array, pos_label: Any) -> int | None:
        """Without `pos_label`, take the class that a lone column names, or follow scikit-learn for numeric labels."""
        is_lone = len(self.outputs) == 1
        if pos_label is None and is_lone and self.positions is not None:
            return self.positions[0]
        positive = positive_class(classes, pos_label)
        if positive is not None or len(classes) != 2:
            return positive
        if is_average_precision(metric):
            if (one := position_of(1, classes)) >= 0:
                return one
        elif not is_lone or family_of(classes.type) == "numbers":
            return None  # a lone column is about the greater label
        raise DmlxError(
            f"The classes are {classes.to_pylist()}, and nothing says which is the positive one. "
            "Name it with pos_label, or pass the one column of scores that is called proba_<class>."
        )

    def _outputs_by_class(self, task: ScoringTask) -> Sequence[str | None]:
        """Return each class's column. One of two classes may have None."""
        unnamed = [task.shape.shown] if len(self.outputs) < task.shape.size else range(task.shape.size)
        positions = unnamed if self.positions is None else self.positions
        by_class = dict(zip(positions, self.outputs, strict=True))
        return [by_class.get(position) for position in range(task.shape.size)]

    @classmethod
    def _scored(cls, block: _Rows, truth: str, outputs: list[str], weight: str | None, task: ScoringTask) -> Scored:
        columns = [cls._column(block, name) for name in outputs if name is not None]
        if None in outputs:
            columns.insert(0 if outputs[0] is None else 1, 1 - columns[0])
        scores = np.array(columns)
        actual = block.codes(truth, task.classes)
        predicted = (scores[1] > scores[0]).astype(np.int32) if len(scores) == 2 else scores.argmax(axis=0)
        return Scored(actual, predicted, scores.T, block.weights(weight))

    @staticmethod
    def _column(block: _Rows, name: str) -> np.ndarray:
        return block.numbers(name, "score").astype(np.float64, copy=False)


class ProbabilityArguments(ScoreArguments):
    """The predictions are scores between 0 and 1."""

    @staticmethod
    def _column(block: _Rows, name: str) -> np.ndarray:
        values = block.numbers(name, "probability").astype(np.float64, copy=False)
        if values.min(initial=0) < 0 or values.max(initial=0) > 1 + 1e-9:
            raise DmlxError(f"The probability column {name!r} has values outside [0, 1].")
        return values


def _is_plain(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_boolean(kind) or kind in (pa.float32(), pa.float64())


def _needs_data(argument: Any) -> bool:
    """Return whether `argument` is a column's name or is lazy. A list of strings holds labels here, not paths."""
    return isinstance(argument, str) or (is_lazy(argument) and not isinstance(argument, list | tuple))


def _with_both_binary_classes(classes: pa.Array) -> pa.Array:
    """Labels that are all false or all true, or all 0 or all 1, are still a two-class problem."""
    if len(classes) > 1 or classes.to_pylist() not in ([0], [1]):
        return classes
    return exactly_as(pa.array([0, 1]), classes.type).drop_null()


def _split_columns(outputs: Any, data: Any) -> Sequence[Any]:
    if data is not None and isinstance(outputs, list | tuple) and all(isinstance(name, str) for name in outputs):
        return outputs
    return list(np.asarray(outputs).T) if not hasattr(outputs, "dask") and np.ndim(outputs) == 2 else [outputs]


def _given_names(outputs: Any, columns: Sequence[Any]) -> list[Any]:
    """Return the name under which the user knows each column of predictions, or None."""
    if isinstance(outputs, pa.Table):
        return outputs.column_names
    if hasattr(outputs, "columns"):
        return list(outputs.columns)
    return [column if isinstance(column, str) else getattr(column, "name", None) for column in columns]


def arguments_for(metric: str) -> type[NumericArguments]:
    """Return the class that reads the predictions for `metric`."""
    if not metric_named(metric).is_for_classes:
        return NumericArguments
    kinds = {"confusion": LabelArguments, "score_counts": ScoreArguments}
    return kinds.get(metric_named(metric).summary, ProbabilityArguments)


def _with_units(block: Block, read: Any, units: str | None, *args: Any) -> Scored:
    scored = read(_TableBlock(block), *args)
    return scored if units is None else scored._replace(units=block.rows[units].to_numpy())


_NAME = re.compile(r"_*proba_(.*)", re.DOTALL)  # a name that is taken gets leading underscores
_NUMBER = re.compile(r"-?\d{1,76}(\.\d{1,76})?")
_BOOLEANS = {"False": 0, "false": 0, "True": 1, "true": 1}


def match_columns(names: Sequence[Any], classes: pa.Array) -> tuple[pa.Array, list[int] | None]:
    """Return the classes, and the position among them of the class that each column of scores is about.

    The classes gain those that have a column but no row. The positions are None if the `names` do not tell them.
    """
    if not any(isinstance(name, str) for name in names):
        return classes, None
    known = {text: position for position, text in enumerate(label_texts(classes))}
    labels = [_label_in(name, classes, known) for name in names]
    named = [label for label in labels if label is not None]
    if len(named) == len(names):
        extended = reduce(union, named, classes)
        positions = [int(codes_in(label, extended)[0]) for label in named]
        if len(set(positions)) == len(names) and len(extended) == max(2, len(names)):
            return extended, positions
    for position, (name, label) in enumerate(zip(names, labels, strict=True)):
        if len(names) > 1 and label is not None and codes_in(label, classes)[0] not in (-1, position):
            raise DmlxError(
                f"The column {name!r} names a class, but the columns of scores do not match the {len(classes):,} "
                "classes one to one. Give one column for each class, all called proba_<class> or all in sorted order."
            )
    return classes, None


def _label_in(name: Any, classes: pa.Array, known: dict[str, int]) -> pa.Array | None:
    """Return the label that a column's name holds, as an array of one value in the type of `classes`."""
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if not match:
        return None
    text = match[1]
    if text in known:
        return classes.slice(known[text], 1)
    value = text
    if family_of(classes.type) == "numbers":
        # The model may have learnt 1.0 or True where these labels are 1.
        value = Decimal(text) if _NUMBER.fullmatch(text) else _BOOLEANS.get(text, text)
    label = exactly_as(array_of([value]), classes.type)
    return None if label.null_count else label
