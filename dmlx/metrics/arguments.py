"""A metric's arguments, arrays or column names, as blocks of predictions."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.inputs import is_lazy, with_roles
from dmlx.data.plan import Block
from dmlx.data.roles import class_codes, finite_numbers, weights_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.metrics.catalogue import Scored, metric_named
from dmlx.metrics.measure import Measurement, Task, classes_of, measured, positive_class, union


class Numbers:
    """A metric function's arguments as columns of one table."""

    def __init__(self, truth: Any, outputs: Any, weight: Any, data: Any, labels: Any = None) -> None:
        columns = {f"prediction{at or ''}": column for at, column in enumerate(_split_columns(outputs, data))}
        if data is None and any(
            isinstance(v, str) or (is_lazy(v) and not isinstance(v, list | tuple)) for v in (truth, outputs)
        ):
            raise DmlxError("Pass in-memory arrays, or column names together with data=.")
        base = pa.table({"none": pa.nulls(len(truth))}) if data is None else data
        self.table, names = with_roles(base, y_true=truth, sample_weight=weight, **columns)
        self.is_lazy, self.labels = is_lazy(base), labels
        self.truth, self.weight = str(names["y_true"]), names["sample_weight"]
        self.outputs = [str(names[role]) for role in columns]

    def value(self, metric: str, pos_label: Any = None) -> float:
        return self.measure(metric, pos_label)[0].scores[0].value

    def measure(
        self, metric: str, pos_label: Any = None, has_positive: bool = True, **options: Any
    ) -> tuple[Measurement, Task]:
        with nullcontext() if self.is_lazy else engine.in_this_process():
            task = self.task(metric, pos_label, has_positive, **options)
            return measured(self.blocks(task), task, len(self.table)), task

    def task(self, metric: str, pos_label: Any = None, has_positive: bool = True, **options: Any) -> Task:
        if not len(self.table):
            raise DmlxError("There is nothing to score: no rows.")
        task = Task((metric,), self._classes(self.table), **options)
        if task.classes is None or not has_positive:
            return task
        return replace(task, positive=positive_class(task.classes, pos_label))

    def blocks(self, task: Task, units: str | None = None) -> engine.Blocks:
        names = dict.fromkeys(name for name in (self.truth, *self.outputs, self.weight, units) if name is not None)
        args = (self.truth, self.outputs, self.weight, task)
        return self.table.blocks(list(names), kept_a_row=task.bytes_a_row).map(_with_units, self._scored, units, *args)

    def _classes(self, table: Table) -> pa.Array | None:
        self._expect_columns(1)
        return None

    def _expect_columns(self, *allowed: int) -> None:
        if len(self.outputs) not in allowed:
            raise DmlxError(f"Expected {allowed[0]} column(s) of predictions, but got {len(self.outputs)}.")

    @staticmethod
    def _scored(block: Block, truth: str, outputs: list[str], weight: str | None, task: Task) -> Scored:
        actual, predicted = finite_numbers(block, truth, "target"), finite_numbers(block, outputs[0], "prediction")
        return Scored(actual, predicted, None, weights_of(block, weight))


class Labels(Numbers):
    def _classes(self, table: Table) -> pa.Array:
        self._expect_columns(1)
        return _with_both_of_two(union(classes_of(table, self.truth), classes_of(table, self.outputs[0])))

    @staticmethod
    def _scored(block: Block, truth: str, outputs: list[str], weight: str | None, task: Task) -> Scored:
        actual, predicted = (class_codes(block, name, task.classes) for name in (truth, outputs[0]))
        return Scored(actual, predicted, None, weights_of(block, weight))


class Scores(Numbers):
    def _classes(self, table: Table) -> pa.Array:
        classes = classes_of(table, self.truth)
        classes = _with_both_of_two(classes if self.labels is None else union(classes, pa.array(self.labels)))
        self._expect_columns(len(classes), *([1] if len(classes) == 2 else []))
        return classes

    @classmethod
    def _scored(cls, block: Block, truth: str, outputs: list[str], weight: str | None, task: Task) -> Scored:
        columns = [cls._column(block, name) for name in outputs]
        if len(columns) < task.shape.size:
            columns.insert(1 - task.shape.ranked[0], 1 - columns[0])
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
    return pa.array([0, 1]).cast(classes.type) if classes.to_pylist() in ([0], [1]) else classes


def _split_columns(outputs: Any, data: Any) -> Sequence[Any]:
    if data is not None and isinstance(outputs, list | tuple) and all(isinstance(name, str) for name in outputs):
        return outputs
    return list(np.asarray(outputs).T) if not hasattr(outputs, "dask") and np.ndim(outputs) == 2 else [outputs]


def arguments_for(metric: str) -> type[Numbers]:
    """How the predictions for `metric` are read."""
    kinds = {"errors": Numbers, "signed_errors": Numbers, "confusion": Labels, "score_counts": Scores}
    return kinds.get(metric_named(metric).summary, Probabilities)


def _with_units(block: Block, read: Any, units: str | None, *args: Any) -> Scored:
    scored = read(block, *args)
    return scored if units is None else scored._replace(units=block.rows[units].to_numpy())
