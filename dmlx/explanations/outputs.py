"""Explanations as a table's columns. Each class here stands in for its model in `prediction_table`."""

import math
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.identity import label_texts
from dmlx.errors import DmlxError
from dmlx.explanations.explainers import explainer_of
from dmlx.explanations.origins import Origins
from dmlx.explanations.tree_shap import TILE_ROWS
from dmlx.metrics.measure import positive_class
from dmlx.models.base import Classifier
from dmlx.models.preprocessing.base import Fields
from dmlx.models.training_record import steps_of, training_record_of

MAX_COLUMNS = 20_000
_MAX_ROWS_AT_ONCE = 8192
_CELLS_AT_ONCE = 2**22  # rows × columns × classes


class Explained:
    """A model whose outputs are its SHAP values. With more than two classes, they are for each row's predicted one."""

    _reads_matrix = False

    def __init__(self, model: Any, pos_label: Any = None) -> None:
        self.input_columns = model.input_columns  # which raises if the model is not fitted
        self._model = model.delegate().frozen_copy()
        self.has_names_ = self._model.has_names_
        origins = Origins.of_inputs(self.input_columns)
        if len(origins.columns) > MAX_COLUMNS:
            raise DmlxError(
                f"An explanation has a value for each row and column, and takes at most {MAX_COLUMNS:,} columns, not "
                f"{len(origins.columns):,}."
            )
        self._columns = origins.columns
        self._explainer = explainer_of(self._model, origins)
        self._n_classes = len(self._model.labels_) if isinstance(self._model, Classifier) else 1
        self._output = explained_class(self._model, pos_label)
        self._team = engine.thread_team()  # even the rows of one source batch can take minutes
        self.seconds_per_row = self._explainer.seconds_per_row  # roughly, on one core

    def __getstate__(self) -> dict[str, Any]:
        """A cluster may have started since this was made, and its workers' threads are for tasks."""
        return vars(self) | {"_team": engine.ThreadTeam()}

    def frozen_copy(self) -> Self:
        return self

    def delegate(self) -> Any:
        return self._model

    def __sizeof__(self) -> int:
        return self._model.__sizeof__()

    def _output_fields(self) -> Fields:
        which = [("explained_class", self._model.labels_.type)] if self._output is None else []
        return [*which, *((name, pa.float64()) for name in ["base_value", *(f"shap_{name}" for name in self._columns)])]

    def _outputs(self, rows: pa.Table) -> list[Any]:
        outputs, bases, values = self._explain(rows)
        return [*([self._model.labels_.take(outputs)] if self._output is None else []), bases, *values]

    def _explain(self, rows: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the output that is explained for each row, its base value, and the values as (columns, rows)."""
        if self._output is None and len(rows):
            outputs = self._model._choose(self._model._class_scores(rows))
        else:
            outputs = np.full(len(rows), self._output or 0)
        bases = np.empty(len(rows))
        values = np.empty((len(self._columns), len(rows)))

        def fill(positions: np.ndarray, output: int) -> None:
            bases[positions], values[:, positions] = self._explainer(rows.take(positions), output)

        step = self._rows_per_job(len(rows))
        jobs = []
        for output in np.unique(outputs).tolist():
            positions = np.flatnonzero(outputs == output)
            jobs += [partial(fill, positions[start : start + step], output) for start in range(0, len(positions), step)]
        self._team.run(jobs)
        return outputs, bases, values

    def _rows_per_job(self, n_rows: int) -> int:
        """Return a whole number of tiles, which keeps the threads busy and bounds the memory of each."""
        for_threads = n_rows / self._team.n_jobs_for(n_rows * self.seconds_per_row)
        for_memory = _CELLS_AT_ONCE / (len(self.input_columns) * self._n_classes)
        return TILE_ROWS * max(1, math.ceil(min(for_threads, for_memory, _MAX_ROWS_AT_ONCE) / TILE_ROWS))


class WithReasons(Explained):
    """A model whose predictions are followed by the `n_reasons` columns with the largest absolute SHAP values."""

    def __init__(self, model: Any, n_reasons: int) -> None:
        super().__init__(model)
        self._n_reasons = min(n_reasons, len(self._columns))

    @property
    def score_words(self) -> str:
        """The score that the reasons are about, for a message."""
        if not isinstance(self._model, Classifier):
            return "the prediction"
        if self._output is None:
            return "the score of the row's predicted class"
        return f"the score of the class {label_texts(self._model.labels_)[self._output]}"

    def _output_fields(self) -> Fields:
        fields = list(self._model._output_fields())
        for rank in range(1, self._n_reasons + 1):
            fields += [(f"reason_{rank}", pa.string()), (f"reason_{rank}_shap", pa.float64())]
        return fields

    def _outputs(self, rows: pa.Table) -> list[Any]:
        _, _, values = self._explain(rows)
        names = pa.array(self._columns, pa.string())
        outputs = list(self._model._outputs(rows))
        for strongest in np.argsort(-np.abs(values), axis=0, stable=True)[: self._n_reasons]:
            sizes = values[strongest, np.arange(len(rows))]
            has_no_effect = sizes == 0
            outputs += [names.take(pa.array(strongest, mask=has_no_effect)), pa.array(sizes, mask=has_no_effect)]
        return outputs


def explained_class(model: Any, pos_label: Any) -> int | None:
    """Return the position of the one class to explain, which is 0 for any other model, or None among several."""
    if not isinstance(model, Classifier):
        if pos_label is not None:
            raise DmlxError(f"pos_label names a class, but a {type(model).__name__} is no classifier.")
        return 0
    if pos_label is not None:
        return positive_class(model.labels_, pos_label)
    if len(model.labels_) != 2:
        return None
    # A threshold knows its positive class, and a run's model remembers the pipeline's.
    record = training_record_of(model)
    known = getattr(steps_of(model)[-1], "pos_label", None)
    known = record.pos_label if known is None and record is not None else known
    return 1 if known is None else positive_class(model.labels_, known)
