"""Cross-validation. Each fold's model is fitted on a filtered table, so it learns nothing from the held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import clone

from dmlx import engine
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.metrics.functions import confusion_frame
from dmlx.metrics.measure import Measurement, Task, check_metrics, measure, positive_class
from dmlx.models.base import Classifier, Supervised
from dmlx.models.dataset import Inputs
from dmlx.models.jobs import run_jobs
from dmlx.plots.exhibits import Exhibit, Lines, Matrix
from dmlx.rules import BOOLEAN
from dmlx.sampling.folds import Folds, KFold, StratifiedKFold

_MOST_CURVES = 10


def default_metrics(estimator: Supervised) -> list[str]:
    return ["accuracy", "roc_auc"] if isinstance(estimator, Classifier) else ["rmse", "mae", "r2"]


def cross_validate(
    estimator: Supervised,
    X: Any,
    y: Any,
    *,
    cv: int | KFold = 5,
    scoring: str | Sequence[str] | None = None,
    sample_weight: Any = None,
    pos_label: Any = None,
    return_estimator: bool = True,
    random_state: int = 0,
) -> "CrossValidation":
    """Fit a copy of `estimator` for each fold, side by side, and score it on the rows that the fold holds out.

    A number for `cv` gives shuffled folds from `random_state`, stratified for a classifier. `sample_weight` weighs both
    the fits and the scores. Without `return_estimator` each model is dropped once it is scored, which saves memory but
    leaves no out-of-fold predictions.
    """
    if not isinstance(estimator, Supervised):
        raise DmlxError(f"cross_validate needs a dmlx classifier or regressor, not a {type(estimator).__name__}.")
    estimator.check_params()
    BOOLEAN.check("return_estimator", return_estimator)
    inputs = Inputs.of(X, y, sample_weight)
    task = _task(estimator, inputs, scoring, pos_label)
    folds = _splitter(cv, estimator, random_state).folds(inputs.table, inputs.target)
    roles = (inputs.target, inputs.weight, inputs.has_names)
    jobs = [_Job(clone(estimator), folds.column, fold, roles, task, return_estimator) for fold in range(folds.n_folds)]
    models, measurements = zip(*run_jobs("fold-fit", folds.table, _fit_and_score, jobs), strict=True)
    return CrossValidation(task, list(measurements), list(models) if return_estimator else [], folds, inputs)


def _task(estimator: Supervised, inputs: Inputs, scoring: str | Sequence[str] | None, pos_label: Any) -> Task:
    """Check all that can be checked before a fit, on the whole table, so that messages count its rows."""
    metrics = default_metrics(estimator) if scoring is None else [scoring] if isinstance(scoring, str) else scoring
    is_classifier = isinstance(estimator, Classifier)
    check_metrics(metrics, is_classifier, getattr(estimator, "has_probabilities", False))
    task = Task(tuple(dict.fromkeys(metrics)), estimator.check_roles(inputs))
    if task.classes is not None:
        return replace(task, positive=positive_class(task.classes, pos_label), extras=("confusion", "score_counts"))
    if pos_label is not None:
        raise DmlxError("pos_label names a class, but this model is a regressor.")
    return task


def _splitter(cv: int | KFold, estimator: Supervised, seed: int) -> KFold:
    if isinstance(cv, KFold):
        return cv
    if not isinstance(cv, Integral):
        raise DmlxError(f"cv must be a number of folds or one of dmlx's splitters, not {cv!r}.")
    return (StratifiedKFold if isinstance(estimator, Classifier) else KFold)(int(cv), random_state=seed)


class _Job(NamedTuple):
    model: Supervised
    fold_column: str
    fold: int
    roles: tuple[str | None, str | None, bool]
    task: Task
    keeps_model: bool


def _fit_and_score(table: Table, job: _Job) -> tuple[Supervised | None, Measurement]:
    (target, weight, has_names), folds = job.roles, Folds(table, job.fold_column, job.fold + 1)
    with engine.span(f"fold {job.fold + 1}"):
        train = Inputs(folds.train(job.fold), target, weight, has_names=has_names)
        model = clone(job.model).fit_inputs(train)
        scored = model.scored_blocks(replace(train, table=folds.test(job.fold)), job.task)
        return model if job.keeps_model else None, engine.compute_one(measure(scored, job.task))


@dataclass(frozen=True, repr=False)
class CrossValidation:
    """What `cross_validate` found. `estimators` holds each fold's model."""

    task: Task
    measurements: list[Measurement]
    estimators: list[Supervised]
    _folds: Folds
    _inputs: Inputs

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each fold, and a column for each row of `summary`."""
        values = [[score.value for score in measurement.scores] for measurement in self.measurements]
        return pd.DataFrame(values, pd.RangeIndex(1, len(values) + 1, name="fold"), self._score_names())

    @property
    def summary(self) -> pd.DataFrame:
        """Each score's mean over the folds, its standard deviation between them, and the class that it is about."""
        scores, labels = self.scores, [score.label for score in self.measurements[0].scores]
        summary = pd.DataFrame({"mean": scores.mean(skipna=False), "std": scores.std(skipna=False)})
        if self.task.classes is not None:
            summary.insert(0, "class", pd.Series(labels, summary.index, object))
        return summary.rename_axis("metric")

    def _score_names(self) -> list[str]:
        """A metric that is given for each class appears as ``f1[label]``."""
        scores = self.measurements[0].scores
        metrics = [score.metric for score in scores]
        return [f"{s.metric}[{s.label}]" if metrics.count(s.metric) > 1 else s.metric for s in scores]

    @property
    def confusion_matrix(self) -> pd.DataFrame:
        """The folds' matrices added up, with actual classes as rows."""
        if self.task.classes is None:
            raise AttributeError("Only classifiers have a confusion matrix.")
        total = np.sum([found.confusion for found in self.measurements if found.confusion is not None], axis=0)
        return confusion_frame(total, self.task.classes.to_pylist(), self._inputs.weight is not None)

    @property
    def predictions(self) -> Table | pd.DataFrame:
        """The input's rows, in order, with `fold` and the columns of `dmlx.predict` from the model that held them out.

        It is a lazy table if the input was lazy. An added column's name gets a leading underscore if it is taken.
        """
        if not self.estimators:
            raise AttributeError("Out-of-fold predictions need return_estimator=True.")
        (table, fold, _), classes = self._folds, self.task.classes
        fields = [(table.unused_name(name), kind) for name, kind in self.estimators[0]._output_fields(classes)]
        models = [engine.constant("model", model) for model in self.estimators]
        needs = [fold, *self.estimators[0].input_columns]
        scored = table.derive([(fold, pa.int32()), *fields], _out_of_fold, needs, models, classes)
        return scored if self._inputs.is_lazy else scored.to_pandas()

    def exhibits(self) -> list[Exhibit]:
        if self.task.classes is None:
            return []
        matrix = self.confusion_matrix
        names = list(map(str, matrix.index))
        return [Matrix("Confusion matrix, all folds", "actual", "predicted", names, matrix.to_numpy()), self._roc()]

    def _roc(self) -> Lines:
        """Curves are never pooled, since the folds' models score on different scales."""
        first = self.measurements[0].curves
        if len(first) == 1:
            (label,) = first
            title = f"ROC curve of class {label}"
            curves = {
                f"fold {n}": found.curves[label][:2] for n, found in enumerate(self.measurements[:_MOST_CURVES], 1)
            }
        else:
            title = "ROC curves in fold 1, each class against the rest"
            curves = {str(label): curve[:2] for label, curve in list(first.items())[:_MOST_CURVES]}
            title += f" (first {len(curves)} of {len(first)})" if len(curves) < len(first) else ""
        return Lines(title, "false positive rate", "true positive rate", curves, diagonal=True)

    def __repr__(self) -> str:
        return f"Cross-validation, {len(self.measurements)} folds\n{self.summary}"

    def _repr_html_(self) -> str:
        return f"<p>Cross-validation, {len(self.measurements)} folds</p>{self.summary.to_html()}"


def _out_of_fold(rows: pa.Table, models: list[Supervised], classes: pa.Array | None) -> list[Any]:
    folds = rows.column(0).to_numpy()
    by_fold = [model._outputs(rows.filter(folds == fold), classes) for fold, model in enumerate(models)]
    places = np.argsort(np.argsort(folds, kind="stable"))
    return [folds + 1, *(pa.chunked_array(map(pa.array, parts)).take(places) for parts in zip(*by_fold, strict=True))]
