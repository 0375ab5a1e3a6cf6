"""Which models can be exported, and what their graphs take. A tensor has no nulls, so each type has a stand-in."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from dmlx.data.columns import MISSING_INTEGER, Column
from dmlx.data.embeddings import element_names, embeddings_among
from dmlx.decisions.base import Wrapper
from dmlx.errors import DmlxError
from dmlx.models.base import Estimator, Supervised
from dmlx.models.linear.estimator import LinearModel
from dmlx.models.pipeline import Chain, as_own
from dmlx.models.preprocessing.base import Transformer
from dmlx.models.replay import replay_of
from dmlx.models.table_steps import DeriveStep, DropStep, FilterStep
from dmlx.models.transformed_target import TransformedTargetRegressor
from dmlx.models.trees.estimator import BinnedModel

NULL_TEXT = "<dmlx:null>"
_ORIGINS = {"timestamps": " since 1970-01-01 UTC", "times of day": " since midnight"}


class Input(NamedTuple):
    """A tensor of (rows,) or, for an embedding or an array, of (rows, columns)."""

    name: str
    columns: list[Column]
    is_matrix: bool = False

    @property
    def dtype(self) -> np.dtype:
        first = self.columns[0]
        return np.dtype(object if first.holds == "text" else np.int64 if first.is_integer else np.float64)

    @property
    def description(self) -> str:
        first = self.columns[0]
        if first.holds == "text":
            return f"text; null is {NULL_TEXT}"
        if not first.is_integer:
            width = f" × {len(self.columns)}" if self.is_matrix else ""
            return f"float64{width}; null is NaN"
        unit = "" if first.holds == "numbers" else f" {'nano' if first.exact else 'micro'}seconds"
        return f"int64{unit}{_ORIGINS.get(first.holds, '')}; null is {MISSING_INTEGER}"

    def array(self, rows: pa.Table) -> np.ndarray:
        first = self.columns[0]
        if first.holds == "text":
            return first.categories(rows).fill_null(NULL_TEXT).to_numpy(zero_copy_only=False)
        values = [column.ordered(rows).astype(self.dtype) for column in self.columns]
        return np.column_stack(values) if self.is_matrix else values[0]


def exportable(model: Any) -> Estimator:
    """Return the estimator that predicts for `model`, or raise if it cannot be exported."""
    estimator = as_own(model, "export")
    check_is_fitted(estimator)
    estimator = estimator.delegate()
    check_is_fitted(estimator)
    if (replay := replay_of(estimator)) is not None:
        step = next(step for step in replay.data_.steps if not isinstance(step, DeriveStep | DropStep | FilterStep))
        raise DmlxError(
            f"The model cannot be exported to ONNX, which scores each row alone, because of its step: {step}. "
            "In Python, dmlx.to_onnx(model[1:]) exports the part that takes prepared rows."
        )
    final = steps_of(estimator)[-1]
    if not isinstance(final, Supervised) or not isinstance(final, BinnedModel | LinearModel):
        raise DmlxError(
            f"A {type(final).__name__} cannot be exported to ONNX. Decision trees, random forests, extra trees, "
            "gradient boosting, the linear models and LinearSVC can, also at the end of a Pipeline."
        )
    return estimator


def steps_of(model: Estimator) -> list[Any]:
    """Return any transformers, and last the innermost model."""
    *transformers, final = [step for _, step in model.steps_] if isinstance(model, Chain) else [model]
    if isinstance(final, TransformedTargetRegressor):
        return [*transformers, *steps_of(final.regressor_)]
    return [*transformers, *(steps_of(final.estimator_) if isinstance(final, Wrapper) else [final])]


def inputs_of(model: Estimator) -> list[Input]:
    """Return the graph's inputs. Each column has the type that the first step to read its values expects."""
    read: dict[str, Column] = {}
    for position, step in enumerate(steps_of(model)):
        if step.has_names_ or position == 0:
            step_columns = step._changed if isinstance(step, Transformer) else step.columns_
            read = {column.name: column for column in step_columns} | read
    columns = {column.name: read.get(column.name, column) for column in model.columns_}
    if "" in columns:
        raise DmlxError("One of the model's columns has an empty name, which an ONNX input cannot have.")
    inputs = {name: Input(name, [column]) for name, column in columns.items()}
    for name, elements in _matrices(model).items():
        if name not in columns and all(inputs[element].dtype == np.float64 for element in elements):
            inputs |= dict.fromkeys(elements, Input(name, [columns[element] for element in elements], is_matrix=True))
    return list({entry.name: entry for entry in inputs.values()}.values())


def _matrices(model: Estimator) -> dict[str, list[str]]:
    if not model.has_names_:
        return {"X": model.input_columns}
    return {name: element_names(name, n) for name, n in embeddings_among(model.input_columns).items() if n}
