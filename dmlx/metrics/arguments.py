"""A metric's arguments, arrays or column names, as blocks of predictions."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.identity import array_of, exactly_as, family_of, position_of
from dmlx.data.inputs import is_lazy, with_roles
from dmlx.data.plan import Block
from dmlx.data.roles import class_codes, finite_numbers, weights_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.metrics.catalogue import Scored, metric_named
from dmlx.metrics.class_columns import match_columns
from dmlx.metrics.measure import (
    Measurement,
    ScoringTask,
    classes_of,
    is_average_precision,
    measured,
    positive_class,
    union,
)


class Numbers:
    """A metric function's arguments as columns of one table."""

    def __init__(self, truth: Any, outputs: Any, weight: Any, data: Any, labels: Any = None) -> None:
        given = _split_columns(outputs, data)
        columns = {f"prediction{at or ''}": column for at, column in enumerate(given)}
        if data is None and any(
            isinstance(v, str) or (is_lazy(v) and not isinstance(v, list | tuple)) for v in (truth, outputs)
        ):
            raise DmlxError("Pass in-memory arrays, or column names together with data=.")
        base = pa.table({"none": pa.nulls(len(truth))}) if data is None else data
        self.table, names = with_roles(base, y_true=truth, sample_weight=weight, **columns)
        self.is_lazy, self.labels = is_lazy(base), labels
        self.truth, self.weight = str(names["y_true"]), names["sample_weight"]
        self.outputs = [str(names[role]) for role in columns]
        self.given_names = _given_names(outputs, given)

    def value(self, metric: str, pos_label: Any = None) -> float:
        return self.measure(metric, pos_label)[0].scores[0].value

    def measure(self, metric: str, pos_label: Any = None, has_positive: bool = True) -> tuple[Measurement, ScoringTask]:
        task = self.task(metric, pos_label, has_positive)
        return self.run(task), task

    def run(self, task: ScoringTask) -> Measurement:
        with self._computing():
            return measured(self.blocks(task), task, len(self.table))

    def task(self, metric: str, pos_label: Any = None, has_positive: bool = True) -> ScoringTask:
        with self._computing():
            if not len(self.table):
                raise DmlxError("There is nothing to score: no rows.")
            classes = self._classes(self.table)
        if classes is None or not has_positive:
            return ScoringTask((metric,), classes)
        return ScoringTask((metric,), classes, self._positive(metric, classes, pos_label))

    def blocks(self, task: ScoringTask, units: str | None = None) -> engine.Blocks:
        names = dict.fromkeys(name for name in (self.truth, *self.outputs, self.weight, units) if name is not None)
        args = (self.truth, self._outputs_by_class(task), self.weight, task)
        return self.table.blocks(list(names), kept_a_row=task.bytes_a_row).map(_with_units, self._scored, units, *args)

    def _computing(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_lazy else engine.in_this_process()

    def _classes(self, table: Table) -> pa.Array | None:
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
    def _scored(block: Block, truth: str, outputs: list[str], weight: str | None, task: ScoringTask) -> Scored:
        actual, predicted = finite_numbers(block, truth, "target"), finite_numbers(block, outputs[0], "prediction")
        return Scored(actual, predicted, None, weights_of(block, weight))


class Labels(Numbers):
    def _classes(self, table: Table) -> pa.Array:
        self._expect_columns(1)
        return _with_both_of_two(union(classes_of(table, self.truth), classes_of(table, self.outputs[0])))

    @staticmethod
    def _scored(block: Block, truth: str, outputs: list[str], weight: str | None, task: ScoringTask) -> Scored:
        actual, predicted = (class_codes(block, name, task.classes) for name in (truth, outputs[0]))
        return Scored(actual, predicted, None, weights_of(block, weight))


class Scores(Numbers):
    """A column of scores for each class or, of two classes, for one of them."""

    positions: list[int] | None = None  # the class of each column, if their names tell it

    def _classes(self, table: Table) -> pa.Array:
        classes = classes_of(table, self.truth)
        classes = _with_both_of_two(classes if self.labels is None else union(classes, array_of(list(self.labels))))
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
        """Of two classes, one may have no column."""
        unnamed = [task.shape.shown] if len(self.outputs) < task.shape.size else range(task.shape.size)
        positions = unnamed if self.positions is None else self.positions
        by_class = dict(zip(positions, self.outputs, strict=True))
        return [by_class.get(at) for at in range(task.shape.size)]

    @classmethod
    def _scored(cls, block: Block, truth: str, outputs: list[str], weight: str | None, task: ScoringTask) -> Scored:
        columns = [cls._column(block, name) for name in outputs if name is not None]
        if None in outputs:
            columns.insert(0 if outputs[0] is None else 1, 1 - columns[0])
        scores, actual = np.array(columns), class_codes(block, truth, task.classes)
        predicted = (scores[1] > scores[0]).astype(np.int32) if len(scores) == 2 else scores.argmax(axis=0)
        return Scored(actual, predicted, scores.T, weights_of(block, weight))

    @staticmethod
    def _column(block: Block, name: str) -> np.ndarray:
        return finite_numbers(block, name, "score")


class Probabilities(Scores):
    @staticmethod
    def _column(block: Block, name: str) -> np.ndarray:
        values = finite_numbers(block, name, "probability")
        if ((values < 0) | (values > 1 + 1e-9)).any():
            raise DmlxError(f"The probability column {name!r} has values outside [0, 1].")
        return values


def _with_both_of_two(classes: pa.Array) -> pa.Array:
    """Labels that are all false or all true, or all 0 or all 1, are still a two-class problem."""
    if classes.to_pylist() not in ([0], [1]):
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


def arguments_for(metric: str) -> type[Numbers]:
    """How the predictions for `metric` are read."""
    kinds = {"errors": Numbers, "signed_errors": Numbers, "confusion": Labels, "score_counts": Scores}
    return kinds.get(metric_named(metric).summary, Probabilities)


def _with_units(block: Block, read: Any, units: str | None, *args: Any) -> Scored:
    scored = read(block, *args)
    return scored if units is None else scored._replace(units=block.rows[units].to_numpy())
