"""Comparing models on the same folds and the same resamples, so that what the rows share cancels in a difference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from dmlx import engine
from dmlx.data.dataset import Inputs
from dmlx.errors import DmlxError, unknown
from dmlx.evaluation.bootstrap.intervals import MAX_RESAMPLES
from dmlx.evaluation.cross_validation import validate_all
from dmlx.evaluation.results import Result, percent
from dmlx.evaluation.scorer import Resampling, Scoring, shared_metrics, with_evaluation_parameters
from dmlx.evaluation.scoring import Scores, evaluate_inputs
from dmlx.models.base import Classifier, Estimator
from dmlx.models.group_scores import ScoredByUnit
from dmlx.models.pipeline import as_estimator
from dmlx.plots.specs import ChartSpec, Intervals
from dmlx.rules import N_JOBS, whole

_MAX_CHARTS = 4


@with_evaluation_parameters
def compare(
    models: Mapping[str, Any] | Sequence[Any],
    X: Any,
    y: Any = None,
    *,
    cv: Any = 5,
    scoring: Scoring = None,
    sample_weight: Any = None,
    groups: Any = None,
    pos_label: Any = None,
    n_resamples: int = 1000,
    confidence_level: float = 0.95,
    random_state: int | None = 0,
    n_jobs: int | None = None,
) -> "Comparison":
    """Cross-validate several models, and give the difference of each pair with its interval.

    All models get the same folds and resamples, so a difference is usually much surer than the separate intervals
    suggest. Models that predict different quantiles, or a quantile and a mean, need `scoring`.

    Parameters
    ----------
    models : list or dict of estimators
        Two or more models of one kind. A dict gives their names.
    $X
    $y
    cv : int, splitter, list of (train, test) or "prefit", default 5
        The folds, as in `cross_validate`. With "prefit" the models are fitted already, and are scored on all of `X`.
    $scoring
    $sample_weight
    $groups
    $pos_label
    $required_resamples
    $confidence_level
    $random_state
    $n_jobs

    Returns
    -------
    Comparison
        Has `summary`, `best`, `against` and each model's own `results`.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(20)], [2.0 * row + 1 for row in range(20)]
    >>> models = {"line": dmlx.LinearRegression(), "stump": dmlx.DecisionTreeRegressor(max_depth=1)}
    >>> dmlx.compare(models, X, y, cv=2).best
    'line'
    """
    given = _by_name(models)
    named = {name: as_estimator(model) for name, model in given.items()}
    require_one_kind(named)
    whole(1, MAX_RESAMPLES).check("n_resamples", n_resamples)
    N_JOBS.check("n_jobs", n_jobs)
    resampling = Resampling(n_resamples, confidence_level, random_state)
    inputs = Inputs.of(X, y, sample_weight, groups)
    scoring = shared_metrics({repr(name): model for name, model in named.items()}, scoring)
    results: Sequence[Scores]
    with engine.limited_threads(n_jobs):
        if isinstance(cv, str) and cv == "prefit":
            jobs = [partial(evaluate_inputs, model, inputs, scoring, pos_label, resampling) for model in given.values()]
            results = engine.run_concurrently(jobs)
        else:
            results = validate_all(list(named.values()), inputs, cv, scoring, pos_label, resampling, keeps_models=False)
    return Comparison(dict(zip(named, results, strict=True)))


def _by_name(models: Any) -> dict[str, Any]:
    if not isinstance(models, Mapping | list | tuple) or len(models) < 2:
        raise DmlxError("compare needs two or more models, in a list or in a mapping by name.")
    if isinstance(models, Mapping):
        return dict(models)
    names = [type(model).__name__ for model in models]
    unique = [f"{name} {number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
    return dict(zip(unique, models, strict=True))


def require_one_kind(models: Mapping[str, Estimator]) -> None:
    """Refuse models that cannot be compared, such as a classifier and a regressor."""
    kinds = {kind_of(model): name for name, model in models.items()}
    if len(kinds) > 1:
        (one, first), (other, second), *_ = kinds.items()
        raise DmlxError(f"Cannot compare {first!r}, which is {one}, with {second!r}, which is {other}.")


def kind_of(model: Estimator) -> str:
    """Return the model's kind in words. Only models of one kind can share folds and resamples."""
    model = model.delegate()
    if isinstance(model, ScoredByUnit):
        return f"scored by {model.unit}"
    return "a classifier" if isinstance(model, Classifier) else "a regressor"


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Result):
    """The result of `compare`.

    Attributes
    ----------
    summary : DataFrame
        For each pair of models and each metric, the `difference`, its interval, and the model that is clearly `better`.
    best : str or None
        The model with the best first score.
    results : dict of Scores
        Each model's own result, by name.
    scores : DataFrame
        Their summaries, one after another.
    metrics : list of str
        The scores that are compared.
    """

    results: Mapping[str, Scores]

    @property
    def _first(self) -> Scores:
        return next(iter(self.results.values()))

    @property
    def title(self) -> str:
        return f"Paired differences, with {percent(self._first.scorer.resampling.confidence_level)} intervals"

    @property
    def metrics(self) -> list[str]:
        """The scores that every model has, without the baselines, which no model changes."""
        asked = self._first.scorer.task.metrics
        named = zip(self._first.names, self._first.assessments[0].scores, strict=True)
        shared = [
            (name, score) for name, score in named if all(name in result.names for result in self.results.values())
        ]
        return [name for name, score in shared if score.metric in asked] or [name for name, _ in shared]

    @property
    def scores(self) -> pd.DataFrame:
        """The models' own summaries, one after another."""
        return pd.concat({name: result.summary for name, result in self.results.items()}, names=["model", "metric"])

    @property
    def best(self) -> str | None:
        """The model with the best first score, whether or not its lead is clear.

        It is None if that score is undefined for every model, or is given for each class and the classes disagree.
        """
        first = self._first.scores_of_metric(self.metrics[0])
        leaders = {self._best_in(name) for name in first if name in self.metrics}
        return leaders.pop() if len(leaders) == 1 else None

    def _best_in(self, metric: str) -> str | None:
        sign = 1 if self._first.greater_is_better[metric] else -1
        scores = {name: sign * result.estimates[metric] for name, result in self.results.items()}
        defined = [name for name, score in scores.items() if np.isfinite(score)]
        return max(defined, key=scores.__getitem__, default=None)

    @property
    def summary(self) -> pd.DataFrame:
        """For each pair and metric, `model` minus `against`. `better` names one only if the interval excludes 0."""
        return self._differences(list(combinations(self.results, 2)))

    def against(self, name: str) -> pd.DataFrame:
        """Return a table like `summary`, of each other model minus the one called `name`."""
        if name not in self.results:
            raise unknown("model", name, self.results)
        return self._differences([(other, name) for other in self.results if other != name])

    def _differences(self, pairs: list[tuple[str, str]]) -> pd.DataFrame:
        frames = {pair: self._difference(*pair) for pair in pairs}
        frame = pd.concat(frames, names=["model", "against", "metric"])
        return frame if frame["undefined"].any() else frame.drop(columns="undefined")

    def _difference(self, name: str, against: str) -> pd.DataFrame:
        first = self.results[name]
        second = self.results[against]
        metrics = self.metrics
        by_fold = (first.scores - second.scores)[metrics]
        resampled = (first.distribution - second.distribution)[metrics]
        frame = by_fold.mean(skipna=False).to_frame("difference")
        frame[["low", "high"]] = [first.paired_interval(by_fold[metric], resampled[metric]) for metric in metrics]
        if len(by_fold) > 1:
            frame["std"] = by_fold.std(skipna=False)
        is_ahead = (frame["low"] > 0) == first.greater_is_better[metrics]
        is_clear = (frame["low"] > 0) | (frame["high"] < 0)
        frame["better"] = pd.Series(np.where(is_ahead, name, against), metrics, object).where(is_clear, None)
        return frame.assign(undefined=(~np.isfinite(resampled)).sum())

    def report_items(self) -> list[ChartSpec]:
        best = next(iter(self.results)) if self.best is None else self.best
        differences = self.against(best)
        return [
            Intervals.of(f"{metric} against {best}", f"difference in {metric}", rows.droplevel([1, 2]), "difference", 0)
            for metric, rows in list(differences.groupby(level="metric", sort=False))[:_MAX_CHARTS]
        ]
