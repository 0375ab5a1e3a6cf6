"""Training and validation scores against the number of rows, or against one parameter.

Two poor scores that lie close together mean underfitting. A wide gap means overfitting, which more rows may close.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dmlx import engine, rules
from dmlx.data.dataset import Inputs
from dmlx.errors import ParameterError
from dmlx.evaluation.candidates import MAX_CANDIDATES, check_name, with_params
from dmlx.evaluation.results import Result
from dmlx.evaluation.scorer import Resampling, Scorer, Scoring, shared_metrics, with_evaluation_parameters
from dmlx.evaluation.scoring import Scores
from dmlx.evaluation.trials import FoldRunner, ModelTrial, Options, TrialResult, in_driver_if_short
from dmlx.models.pipeline import as_estimator
from dmlx.plots.specs import ChartSpec, Lines

_WIDE_RANGE = 50  # from this ratio of the largest value to the smallest, the axis is logarithmic
_MAX_CHARTS = 4
_MAX_SIZES = 1000


@with_evaluation_parameters
def learning_curve(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    train_sizes: Sequence[float] = (0.1, 0.325, 0.55, 0.775, 1.0),
    cv: Any = 5,
    scoring: Scoring = None,
    sample_weight: Any = None,
    groups: Any = None,
    pos_label: Any = None,
    n_resamples: int = 1000,
    confidence_level: float = 0.95,
    random_state: int | None = 0,
    n_jobs: int | None = None,
) -> "ScoreCurve":
    """Cross-validate on growing random parts of each fold's training rows.

    A part keeps the classes' proportions, or whole `groups`. The rows that are scored are the same for every size.

    Parameters
    ----------
    $estimator
    $X
    $y
    train_sizes : list of float or int, default (0.1, 0.325, 0.55, 0.775, 1.0)
        Up to 1,000 sizes: shares of the training rows, or counts of the first fold's.
    $cv
    $first_scoring
    $sample_weight
    $groups
    $pos_label
    $n_resamples
    $confidence_level
    $random_state
    $n_jobs

    Returns
    -------
    ScoreCurve
        Has the training and validation scores in `summary`, and `plot`.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(20)], [2.0 * row + 1 for row in range(20)]
    >>> dmlx.learning_curve(dmlx.LinearRegression(), X, y, train_sizes=[0.5, 1.0], cv=2).values
    [5, 10]
    """
    check_sizes(train_sizes)
    rules.N_JOBS.check("n_jobs", n_jobs)
    model = as_estimator(estimator)
    inputs = Inputs.of(X, y, sample_weight, groups)
    resampling = Resampling(n_resamples, confidence_level, random_state)
    scorer = Scorer.before_fitting(model, inputs, _first_or_named({"the model": model}, scoring), pos_label, resampling)
    placement = in_driver_if_short([model] * len(train_sizes), inputs, cv, n_resamples)
    with engine.span("learning curve"), engine.limited_threads(n_jobs), placement:
        validation = FoldRunner.of(model, inputs, cv, random_state)
        trials = [ModelTrial(model, scorer, share) for share in _shares(train_sizes, validation)]
        outcomes = validation.run(trials, Options(scores_training=True))
    return ScoreCurve.of(
        "Learning curve", "training rows", [round(outcome.n_training_rows) for outcome in outcomes], outcomes
    )


def check_sizes(train_sizes: Any) -> None:
    """Raise unless `train_sizes` is a list of shares or counts."""
    if not isinstance(train_sizes, list | tuple | np.ndarray) or not len(train_sizes):
        raise ParameterError(f"train_sizes must be a list of shares or counts, not {train_sizes!r}.", "train_sizes")
    _check_length(train_sizes, "train_sizes", _MAX_SIZES)
    for size in train_sizes:
        (rules.FRACTION | rules.whole(1)).check("train_sizes", size)


def _check_length(values: Sequence[Any] | np.ndarray, argument: str, max_length: int) -> None:
    if len(values[: max_length + 1]) > max_length:  # the length of a huge range overflows
        raise ParameterError(f"{argument} has more than {max_length:,} values.", argument)


def _shares(sizes: Sequence[float], validation: FoldRunner) -> list[float]:
    """Return `sizes` as ascending shares. A count is taken as a share of the first fold's training rows."""
    if all(map(rules.FRACTION.accepts, sizes)):
        return sorted(set(sizes))
    table, splits, _ = validation.folds
    n_rows = len(splits[0].train(table))
    if max(sizes) > n_rows:
        raise ParameterError(f"train_sizes has {max(sizes):,}, but a fold trains on {n_rows:,} rows.", "train_sizes")
    return sorted({size if rules.FRACTION.accepts(size) else size / n_rows for size in sizes})


@with_evaluation_parameters
def validation_curve(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    param_name: str,
    param_range: Sequence[Any],
    cv: Any = 5,
    scoring: Scoring = None,
    sample_weight: Any = None,
    groups: Any = None,
    pos_label: Any = None,
    n_resamples: int = 1000,
    confidence_level: float = 0.95,
    random_state: int | None = 0,
    n_jobs: int | None = None,
) -> "ScoreCurve":
    """Cross-validate with one parameter set to each of several values.

    Parameters
    ----------
    $estimator
    $X
    $y
    param_name : str
        The parameter to vary.
    param_range : list
        Its values, at most 10,000.
    $cv
    $first_scoring
    $sample_weight
    $groups
    $pos_label
    $n_resamples
    $confidence_level
    $random_state
    $n_jobs

    Returns
    -------
    ScoreCurve
        Has the training and validation scores in `summary`, and `plot`.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(20)], [2.0 * row + 1 for row in range(20)]
    >>> tree = dmlx.DecisionTreeRegressor()
    >>> curve = dmlx.validation_curve(tree, X, y, param_name="max_depth", param_range=[1, 3], cv=2)
    >>> curve.summary["training"].is_monotonic_decreasing
    True
    """
    rules.N_JOBS.check("n_jobs", n_jobs)
    models = varied(estimator, param_name, param_range)
    inputs = Inputs.of(X, y, sample_weight, groups)
    resampling = Resampling(n_resamples, confidence_level, random_state)
    described = [f"the model with {param_name}={value!r}" for value in param_range]
    scoring = _first_or_named(dict(zip(described, models, strict=True)), scoring)
    trials = [
        ModelTrial(model, Scorer.before_fitting(model, inputs, scoring, pos_label, resampling)) for model in models
    ]
    placement = in_driver_if_short(models, inputs, cv, n_resamples)
    with engine.span("validation curve"), engine.limited_threads(n_jobs), placement:
        outcomes = FoldRunner.of(models[0], inputs, cv, random_state).run(trials, Options(scores_training=True))
    return ScoreCurve.of("Validation curve", param_name, list(param_range), outcomes)


def varied(estimator: Any, name: str, values: Any) -> list[Any]:
    """Return a checked copy of `estimator` for each of `values` of the parameter `name`."""
    as_estimator(estimator)
    check_name(estimator, name, "param_name")
    if not isinstance(values, list | tuple | range | np.ndarray) or not len(values[:1]):
        raise ParameterError(f"param_range must be a list of values, not {values!r}.", "param_range")
    _check_length(values, "param_range", MAX_CANDIDATES)
    models = [with_params(estimator, {name: value}) for value in values]
    for model in models:
        model.check_params()
    return models


def _first_or_named(models: dict[str, Any], scoring: Scoring) -> Scoring:
    metrics = shared_metrics(models, scoring)
    return metrics[:1] if scoring is None else metrics


@dataclass(frozen=True, repr=False, eq=False)
class ScoreCurve(Result):
    """The result of `learning_curve` or `validation_curve`.

    Attributes
    ----------
    summary : DataFrame
        The `training` and the `validation` score for each value and metric, with the latter's interval.
    values : list
        The numbers of training rows, or the parameter's values.
    training, validation : list of Scores
        For each value, the scores on the rows that were trained on, and on those that were held out.
    kind, axis : str
        The curve's title, and what `values` are.
    """

    kind: str
    axis: str
    values: list[Any]
    training: list[Scores]
    validation: list[Scores]

    @classmethod
    def of(cls, kind: str, axis: str, values: list[Any], outcomes: list[TrialResult]) -> "ScoreCurve":
        return cls(
            kind,
            axis,
            values,
            [outcome.training for outcome in outcomes if outcome.training],
            [outcome.test for outcome in outcomes if outcome.test],
        )

    @property
    def title(self) -> str:
        return self.kind

    @property
    def summary(self) -> pd.DataFrame:
        """A row for each value and metric. The interval and the spread between folds are the validation score's."""
        frames = []
        for value, training, validation in zip(self.values, self.training, self.validation, strict=True):
            frame = validation.summary.drop(columns="class", errors="ignore").rename(columns={"score": "validation"})
            frame.insert(0, "training", training.estimates)
            frame.insert(0, self.axis, pd.Series([value] * len(frame), frame.index, object))
            frames.append(frame.reset_index())
        return pd.concat(frames).set_index([self.axis, "metric"])

    def report_items(self) -> list[ChartSpec]:
        is_numeric = all(isinstance(value, Real) and not isinstance(value, bool) for value in self.values)
        x = np.array(self.values if is_numeric else list(map(str, self.values)))
        order = np.argsort(x) if is_numeric else np.arange(len(x))
        log_x = is_numeric and bool(0 < _WIDE_RANGE * x.min() <= x.max())
        charts: list[ChartSpec] = []
        for metric, rows in list(self.summary.groupby(level="metric", sort=False))[:_MAX_CHARTS]:
            training, *validation = rows.filter(["training", "validation", "low", "high"]).to_numpy()[order].T
            curves = {"training": (x[order], training), "validation": (x[order], *validation)}
            charts.append(Lines(f"{self.kind}: {metric}", self.axis, str(metric), curves, log_x=log_x))
        return charts
