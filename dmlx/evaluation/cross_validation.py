"""Cross-validation. Each fold's model is fitted on a filtered table, so it learns nothing from the held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.dataset import Inputs
from dmlx.data.table import Table
from dmlx.evaluation.scorer import Resampling, Scorer, Scoring
from dmlx.evaluation.scoring import Scores
from dmlx.evaluation.trials import ModelTrial, Options, Validation
from dmlx.models.pipeline import as_estimator, as_given
from dmlx.rules import BOOLEAN, N_JOBS


def cross_validate(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    cv: Any = 5,
    scoring: Scoring = None,
    sample_weight: Any = None,
    groups: Any = None,
    pos_label: Any = None,
    return_estimator: bool = True,
    n_resamples: int = 1000,
    confidence_level: float = 0.95,
    random_state: int | None = 0,
    n_jobs: int | None = None,
) -> "CrossValidation":
    """Fit a copy of `estimator` for each fold, side by side, and score it on the rows that the fold holds out.

    A number for `cv` gives shuffled folds from `random_state`: of whole `groups` if there are any, and otherwise
    stratified for a classifier. `sample_weight` weighs both the fits and the scores. Without `return_estimator` each
    model is dropped once it is scored, which saves memory but leaves no out-of-fold predictions. `n_jobs` limits the
    threads of this process.
    """
    BOOLEAN.check("return_estimator", return_estimator)
    N_JOBS.check("n_jobs", n_jobs)
    resampling = Resampling(n_resamples, confidence_level, random_state)
    inputs = Inputs.of(X, y, sample_weight, groups)
    with engine.limited_threads(n_jobs):
        (result,) = validate_all([estimator], inputs, cv, scoring, pos_label, resampling, return_estimator)
    return replace(result, _index=X.index) if isinstance(X, pd.DataFrame) else result


def validate_all(
    estimators: Sequence[Any],
    inputs: Inputs,
    cv: Any,
    scoring: Scoring,
    pos_label: Any,
    resampling: Resampling,
    keeps_models: bool,
) -> list["CrossValidation"]:
    """On the folds that suit the first of them."""
    models = list(map(as_estimator, estimators))
    trials = [
        ModelTrial(m, Scorer.before_fitting(m, inputs, scoring, pos_label, resampling).with_curves(m)) for m in models
    ]
    validation = Validation.of(models[0], inputs, cv, resampling.random_state)
    outcomes = validation.run(trials, Options(keeps_models))
    return [
        CrossValidation(**vars(found.test), estimators=list(map(as_given, found.models)), _on=validation)
        for found in outcomes
    ]


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation(Scores):
    """What `cross_validate` found. `estimators` holds each fold's model."""

    estimators: list[Any]
    _on: Validation
    _index: pd.Index | None = None  # of the input, if that was a pandas DataFrame

    _value_name = "mean"

    @property
    def n_folds(self) -> int:
        return len(self._on.folds.splits)

    @property
    def folds_description(self) -> str:
        """What kind of folds were used, such as "5 shuffled folds, stratified by class"."""
        return self._on.description

    @property
    def title(self) -> str:
        return f"Cross-validation over {self.n_folds:,} folds{' in time' * self.is_in_time}{self._interval_note}"

    @property
    def predictions(self) -> Table | pd.DataFrame:
        """The input's rows, in order, with `fold` and the columns of `dmlx.predict` from the model that held them out.

        It is a lazy table if the input was lazy, and keeps the index of a pandas DataFrame. An added column's name gets
        a leading underscore if it is taken. Rows that no fold holds out are left out, and of repeated folds it shows
        the first repeat.
        """
        if not self.estimators:
            raise AttributeError("Out-of-fold predictions need return_estimator=True.")
        table, splits, n_repeats = self._on.folds
        classes = self.scorer.task.classes
        models = [as_estimator(model).delegate() for model in self.estimators[: len(splits) // n_repeats]]
        fold = splits[0].column
        if not hasattr(models[0], "_output_fields"):
            raise AttributeError(f"A {type(models[0]).__name__} makes no prediction for a row.")
        table = table.select([*self._on.inputs.table.columns, fold])
        index = self._index
        if splits[0].leaves_rows_untested:
            index = None if index is None else index[_is_held_out(table.select([fold]).to_arrow())]
            table = table.keep_rows(_is_held_out, [fold])
        given = () if classes is None else (classes,)
        fields = [(table.unused_name(name), kind) for name, kind in models[0]._output_fields(*given)]
        needs = list(dict.fromkeys([fold, *(name for model in models for name in model.input_columns)]))
        shipped = [engine.broadcast("model", model) for model in models]
        scored = table.derive([(fold, pa.int32()), *fields], _out_of_fold, needs, shipped, given)
        if self._on.inputs.is_lazy:
            return scored.as_outputs_for(self._on.inputs.table)
        return scored.to_pandas() if index is None else scored.to_pandas().set_axis(index)


def _is_held_out(rows: pa.Table) -> np.ndarray:
    return rows.column(0).to_numpy() >= 0


def _out_of_fold(rows: pa.Table, models: list[Any], classes: tuple[Any, ...]) -> list[Any]:
    folds = rows.column(0).to_numpy()
    by_fold = [model._outputs(rows.filter(folds == fold), *classes) for fold, model in enumerate(models)]
    places = np.argsort(np.argsort(folds, kind="stable"))
    return [folds + 1, *(pa.chunked_array(map(pa.array, parts)).take(places) for parts in zip(*by_fold, strict=True))]
