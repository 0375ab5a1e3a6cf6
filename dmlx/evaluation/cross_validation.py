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
from dmlx.evaluation.bootstrap.intervals import percentile
from dmlx.evaluation.scorer import Resampling, Scorer, Scoring, with_evaluation_parameters
from dmlx.evaluation.scoring import Scores
from dmlx.evaluation.trials import FoldRunner, ModelTrial, Options, in_driver_if_short
from dmlx.models.ensemble.out_of_fold import with_out_of_fold
from dmlx.models.pipeline import as_estimator, as_given
from dmlx.plots.specs import ChartSpec, Lines, Listing
from dmlx.rules import BOOLEAN, N_JOBS


@with_evaluation_parameters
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
    """Fit a copy of `estimator` for each fold, and score it on the rows that the fold holds out.

    The folds run concurrently. `sample_weight` applies to both the fits and the scores.

    Parameters
    ----------
    $estimator
    $X
    $y
    $cv
    $scoring
    $sample_weight
    $groups
    $pos_label
    return_estimator : bool, default True
        Whether to keep each fold's model. Dropping them saves memory, but leaves no out-of-fold predictions.
    $n_resamples
    $confidence_level
    $random_state
    $n_jobs

    Returns
    -------
    CrossValidation
        Has what `evaluate` gives, averaged over the folds, and `estimators` and `predictions`.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(20)], [2.0 * row + 1 for row in range(20)]
    >>> dmlx.cross_validate(dmlx.LinearRegression(), X, y, cv=2).scores["r2"].round(2).tolist()
    [1.0, 1.0]
    """
    BOOLEAN.check("return_estimator", return_estimator)
    N_JOBS.check("n_jobs", n_jobs)
    resampling = Resampling(n_resamples, confidence_level, random_state)
    inputs = Inputs.of(X, y, sample_weight, groups)
    with engine.limited_threads(n_jobs), engine.listed_as("cross-validation"):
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
    """Cross-validate `estimators`, all on the folds that suit the first of them."""
    models = list(map(as_estimator, estimators))
    with in_driver_if_short(models, inputs, cv, resampling.n_resamples):
        trials = [
            ModelTrial(model, Scorer.before_fitting(model, inputs, scoring, pos_label, resampling).with_curves(model))
            for model in models
        ]
        validation = FoldRunner.of(models[0], inputs, cv, resampling.random_state)
        outcomes = validation.run(trials, Options(keeps_models))
    return [
        CrossValidation(
            **vars(outcome.test),
            estimators=list(map(as_given, outcome.models)),
            _models=outcome.models,
            _validation=validation,
        )
        for outcome in outcomes
    ]


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation(Scores):
    """The result of `cross_validate`. It has all the attributes of `Scores` too.

    Attributes
    ----------
    estimators : list
        Each fold's fitted model, unless `return_estimator` was false.
    predictions : Table or DataFrame
        Each row's prediction by the model that held it out.
    n_folds : int
        The number of folds, over all repeats.
    folds_description : str
        The kind of folds, in words.
    periods : DataFrame or None
        With `dmlx.TimeSeriesSplit`: each fold's first and last training and test times, and its numbers of rows.
    """

    estimators: list[Any]
    _models: Sequence[Any]  # the same, as dmlx's estimators
    _validation: FoldRunner
    _index: pd.Index | None = None  # of the input, if that was a pandas DataFrame

    _value_name = "mean"

    @property
    def n_folds(self) -> int:
        """The number of folds, over all repeats."""
        return len(self._validation.folds.splits)

    @property
    def folds_description(self) -> str:
        """What kind of folds were used, such as "5 shuffled folds, stratified by class"."""
        return self._validation.description

    @property
    def periods(self) -> pd.DataFrame | None:
        """Each fold's first and last training and test times, and its numbers of rows. Other folds give None."""
        periods = [split.period for split in self._validation.folds.splits]
        return None if periods[0] is None else pd.DataFrame(periods, self.scores.index)

    def report_items(self) -> list[ChartSpec]:
        periods = self.periods
        if periods is None:
            return super().report_items()
        metric = self.names[0]
        starts = periods["test_start"]
        if isinstance(starts.dtype, pd.DatetimeTZDtype):
            starts = starts.dt.tz_localize(None)  # the axis shows the column's own clock
        curve = [starts.to_numpy(), self.scores[metric].to_numpy()]
        if self.scorer.resampling.n_resamples:
            level = self.scorer.resampling.confidence_level
            curve += list(np.array([percentile(fold.resampled[:, 0], level) for fold in self.assessments]).T)
        time = getattr(self._validation.splitter, "column", None) or "row"
        chart = Lines(f"{metric} of each fold", f"first {time} of the test period", metric, {"": tuple(curve)})
        by_fold = periods.assign(**{metric: self.scores[metric]}).reset_index()
        return [chart, *super().report_items(), Listing("Folds in time", by_fold)]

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
        table, splits, n_repeats = self._validation.folds
        classes = self.scorer.task.classes
        models = [model.delegate() for model in self._models[: len(splits) // n_repeats]]
        fold = splits[0].column
        if not hasattr(models[0], "_output_fields"):
            raise AttributeError(f"A {type(models[0]).__name__} makes no prediction for a row.")
        table = table.select([*self._validation.inputs.table.columns, fold])
        index = self._index
        if splits[0].leaves_rows_untested and index is not None:
            index = index[table.select([fold]).to_arrow().column(0).to_numpy() >= 0]
        given = () if classes is None else (classes,)
        fields = [(table.unused_name(name), kind) for name, kind in models[0]._output_fields(*given)]
        by_fold = {number: [model] for number, model in enumerate(models)}
        scored = with_out_of_fold(table, splits[: len(models)], by_fold, [(fold, pa.int32()), *fields], _outputs, given)
        if self._validation.inputs.is_lazy:
            return scored.as_outputs_for(self._validation.inputs.table)
        return scored.to_pandas() if index is None else scored.to_pandas().set_axis(index)


def _outputs(models: list[Any], rows: pa.Table, classes: tuple[Any, ...]) -> list[Any]:
    """Return the rows' fold, counted from 1, and the outputs of that fold's model."""
    return [rows.column(0).to_numpy() + 1, *models[0]._outputs(rows, *classes)]
