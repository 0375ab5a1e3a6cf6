"""Choosing parameters by cross-validation. Candidates and folds run concurrently, as `trials` describes.

The best of many noisy scores is too good on average, so `best_score_` is optimistic. For a fair figure, pass the search
itself to `cross_validate`: each outer fold then runs a search of its own.
"""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.dataset import Inputs
from dmlx.docstrings import fill_docstring
from dmlx.engine import dry_run
from dmlx.errors import DmlxError, ParameterError
from dmlx.evaluation import candidates
from dmlx.evaluation.bootstrap.intervals import MAX_RESAMPLES
from dmlx.evaluation.scorer import Resampling, Scorer, predicted_quantile, shared_metrics
from dmlx.evaluation.scoring import Scores
from dmlx.evaluation.search_results import cv_results
from dmlx.evaluation.trials import (
    FoldRunner,
    ModelTrial,
    Options,
    TrialResult,
    count_folds,
    in_driver_if_short,
    seconds_to_validate,
)
from dmlx.metrics.catalogue import PINBALL_LOSSES, pinball_level
from dmlx.metrics.custom import MetricFunction
from dmlx.models.base import Estimator, Regressor
from dmlx.models.ensemble.out_of_fold import inputs_for_fit
from dmlx.models.foreign.adapter import ForeignModel
from dmlx.models.foreign.libraries import unfitted_copy
from dmlx.models.nesting import Work, work_of
from dmlx.models.pipeline import as_estimator, as_given
from dmlx.models.validation_rows import CV
from dmlx.plots.specs import ChartSpec, Facts, Listing

_MAX_LISTED = 20
_TEXT = rules.Rule("a metric's name", lambda value: isinstance(value, str))
_FUNCTION = rules.Rule("function", callable, ())
_SEVERAL = rules.Rule("a list or dict of them", lambda value: isinstance(value, list | tuple | Mapping))
SEARCH_RULES = {
    "estimator": rules.Rule("an estimator", lambda value: hasattr(value, "get_params")),
    "scoring": _TEXT | _FUNCTION | _SEVERAL | rules.NONE,
    "cv": CV,
    "refit": rules.BOOLEAN | _TEXT,
    "pos_label": rules.Rule("a class", np.isscalar) | rules.NONE,
    "n_resamples": rules.whole(0, MAX_RESAMPLES),
    "n_jobs": rules.N_JOBS,
    "random_state": rules.SEED,
}


# The descriptions that the searches share.
SEARCH_TEXTS = {
    "estimator": """
        estimator : estimator
            The model or Pipeline whose parameters are searched. It may be another library's.
        """,
    "param_grid": """
        param_grid : dict or list of dict, optional
            A list of values for each parameter. There may be at most 10,000 combinations. By default, the parameters
            that matter most in the model's default search space.
        """,
    "param_distributions": """
        param_distributions : dict or list of dict, optional
            For each parameter a list of values, a SciPy distribution, or ``{"uniform": [low, high]}``, and likewise
            "loguniform" and "randint". Both ends are included. By default, the model's default search space.
        """,
    "search_options": """
        scoring : str, callable, list or dict, optional
            The metrics. The first ranks the candidates, unless `refit` names another. By default it is the one that the
            model's `score` gives, or the pinball loss for quantile models. Losses are minimised.
        cv : int, splitter or list of (train, test), default 5
            The folds, as in `cross_validate`.
        refit : bool or str, default True
            Whether to fit the best candidate on all the rows. A metric's name also says to rank by that metric.
        pos_label : label, optional
            The positive class, by default true or 1.
        n_resamples : int, default 200
            The number of bootstrap resamples behind each candidate's interval. 0 gives no intervals.
        """,
    "search_attributes": """
        cv_results_ : dict
            Each candidate's parameters, scores, intervals, rank and error, under scikit-learn's keys.
        summary : DataFrame
            The candidates, best first.
        metric_ : str
            The metric that ranked them.
        best_index_ : int
            The best candidate's position in `cv_results_`.
        best_params_ : dict
            Its parameters.
        best_score_ : float
            Its mean score over the folds. This is optimistic, since it was chosen for being the best.
        best_estimator_ : estimator
            That candidate, fitted on all the rows. It exists only with `refit`.
        """,
}
with_search_parameters = fill_docstring(**SEARCH_TEXTS)


def _offers(method: str) -> Any:
    return available_if(lambda search: hasattr(search.delegate(), method))


class Search(Estimator):
    """The base of the searches. A fitted one takes any attribute that it lacks from `best_estimator_`."""

    estimator: Any
    scoring: Any
    cv: Any
    refit: bool | str
    pos_label: Any
    n_resamples: int
    n_jobs: int | None
    random_state: int

    def _candidates(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _count_candidates(self) -> int:
        """Return the most candidates that there can be, without building them."""
        raise NotImplementedError

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        valid = [model for model in self._models_or_errors(self._candidates()) if not isinstance(model, str)]
        return seconds_to_validate(valid, self.cv, self.n_resamples, n_rows, n_columns)

    def _seconds_to_predict(self, n_rows: int) -> float:
        return self.delegate()._seconds_to_predict(n_rows)

    def _work(self) -> Work:
        """Estimate the work as if every candidate were as large as `estimator`."""
        one_fit = work_of(self.estimator)
        trials = one_fit.over_folds(self._count_candidates() * count_folds(self.cv))
        return Work(one_fit.n_kept, trials.n_fitted + one_fit.n_fitted, trials.n_fold_fits + one_fit.n_fold_fits)

    def check_params(self) -> None:
        """Raise if a parameter is invalid, if every candidate is, or if the search would be too large."""
        super().check_params()
        as_estimator(self.estimator)
        self._check_nested_searches()
        self._work().check(f"This {type(self).__name__}")
        settings = self._candidates()
        try:
            metrics = self._metrics_of(self.scoring)
        except DmlxError as error:
            raise ParameterError(str(error), "scoring") from error
        if self._ranked_by not in metrics:
            raise ParameterError(f"refit is {self.refit!r}, which is not among the metrics {list(metrics)}.", "refit")
        self._models_or_errors(settings)

    def _check_nested_searches(self) -> None:
        """Counting the work reads the parameters of the searches inside `estimator`, so they must be well formed."""
        for nested in self.get_params().values():
            if isinstance(nested, Search):
                Estimator.check_params(nested)

    @property
    def _metrics(self) -> tuple[str, ...]:
        return self._metrics_of(self.scoring)

    def _metrics_of(self, scoring: Any) -> tuple[str, ...]:
        """Return the metrics. They depend on the candidates, whose parameters can make them predict a quantile."""
        model = as_estimator(self.estimator)
        models = self._models_by_loss()
        if scoring is None and any(predicted_quantile(candidate) is not None for candidate in models.values()):
            return shared_metrics(models, None)[:1]
        return shared_metrics(models, getattr(model.delegate(), "_default_score", None) if scoring is None else scoring)

    def _models_by_loss(self) -> dict[str, Estimator]:
        model = as_estimator(self.estimator)
        is_regressor = isinstance(model.delegate(), Regressor)
        return (candidates.by_loss(self.estimator, self._candidates()) if is_regressor else {}) or {"estimator": model}

    def _models_or_errors(self, settings: list[dict[str, Any]]) -> list[Estimator | str]:
        """Return each candidate's model, or the reason why its parameters are refused."""
        metrics = self._metrics
        models: list[Estimator | str] = []
        work = Work(0, 0, 0)
        for params in settings:
            model = candidates.configured(self.estimator, params, metrics)
            models.append(model)
            if not isinstance(model, str):  # its own parameters may make it larger than `estimator`
                work = engine.add(work, work_of(model).over_folds(count_folds(self.cv)))
                work.check(f"The first {len(models):,} of the {len(settings):,} candidates")
        if all(isinstance(entry, str) for entry in models):
            raise ParameterError(f"Every candidate is refused. The first, {settings[0]}: {models[0]}")
        return models

    @with_search_parameters
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Cross-validate every candidate and, with `refit`, fit the best one on all the rows.

        Parameters
        ----------
        $X
        $y
        $sample_weight
        $groups

        Returns
        -------
        self
            The fitted search.
        """
        return self.fit_inputs(Inputs.of(X, y, sample_weight, groups))

    def fit_inputs(self, inputs: Inputs) -> Self:
        """Do the work of `fit`, on inputs that are parsed already."""
        self.check_params()
        settings = self._candidates()
        models = self._models_or_errors(settings)
        valid = [model for model in models if not isinstance(model, str)]
        placement = in_driver_if_short(valid, inputs, self.cv, self.n_resamples)
        with engine.span(type(self).__name__), engine.limited_threads(self.n_jobs), placement:
            scorer, validation = self._prepare(valid, inputs)
            state = self._search(settings, scorer, validation)
            if self.refit:
                best = candidates.with_params(self.estimator, state["best_params_"])
                state["best_estimator_"] = as_given(best.fit_inputs(inputs_for_fit(inputs, validation.splitter, best)))
                state["_adapter"] = best if isinstance(best, ForeignModel) else None
        self._take_state(state)
        return self

    def _prepare(self, valid: list[Estimator], inputs: Inputs) -> tuple[Scorer, FoldRunner]:
        """Return the scorer and the folds that all the candidates share."""
        resampling = Resampling(self.n_resamples, random_state=self.random_state)
        scorer = Scorer.before_fitting(valid[0], inputs, self._metrics, self.pos_label, resampling)
        if len(scorer.task.classes or ()) and len(self._rankable(scorer)) != 1:
            raise ParameterError(
                f"A search needs one score to rank by, and {self._ranked_by!r} is given for each class. "
                "Name the class with pos_label, or use an average such as f1_macro.",
                "scoring",
            )
        validation = FoldRunner.of(valid[0], inputs, self.cv, self.random_state)
        if self.refit:
            refits = (
                partial(clone(model).fit_inputs, inputs_for_fit(inputs, validation.splitter, model)) for model in valid
            )
            dry_run.require_any(refits)
        return scorer, validation

    def _search(self, settings: list[dict[str, Any]], scorer: Scorer, validation: FoldRunner) -> dict[str, Any]:
        """Try the candidates, and return the fitted attributes."""
        return self._rank(settings, self._try(settings, scorer, validation))

    def _try(
        self, settings: list[dict[str, Any]], scorer: Scorer, validation: FoldRunner, share: float = 1.0
    ) -> list[TrialResult]:
        """Return each candidate's outcome, when it is fitted on `share` of each fold's training rows."""
        models = self._models_or_errors(settings)
        trials = [ModelTrial(model, scorer, share) for model in models if not isinstance(model, str)]
        outcomes = iter(validation.run(trials, Options(survives_failure=True)))
        return [TrialResult(error=model) if isinstance(model, str) else next(outcomes) for model in models]

    def _ranking_name(self, scores: Scores) -> str:
        return self._ranked_by if self._ranked_by in scores.names else scores.names[0]

    def _rankable(self, scorer: Scorer) -> list[tuple[str, int | None]]:
        return [output for output in scorer.task.outputs if output[0] == self._ranked_by]

    @property
    def _ranked_by(self) -> str:
        if not isinstance(self.refit, str):
            return self._metrics[0]
        functions: dict[str, str] = {name: name for name in self._metrics if isinstance(name, MetricFunction)}
        if self.refit in functions:
            return functions[self.refit]
        # A pinball loss that names no level has that of the candidates.
        return self._metrics_of(self.refit)[0] if self.refit in PINBALL_LOSSES else self.refit

    def _predicted_quantile(self) -> float | None:
        """Tell `predicted_quantile` what the search aims at, so that an outer cross-validation judges it alike."""
        scoring = self.refit if isinstance(self.refit, str) else self.scoring
        metric = scoring[0] if isinstance(scoring, list | tuple) and scoring else scoring
        if isinstance(metric, str) and (level := pinball_level(metric)) is not None:
            return level
        if metric is None or (isinstance(metric, str) and metric in PINBALL_LOSSES):
            with suppress(ValueError, TypeError, AttributeError):  # `check_params` says what is wrong
                levels = (predicted_quantile(model) for model in self._models_by_loss().values())
                return next((level for level in levels if level is not None), None if metric is None else 0.5)
        return predicted_quantile(self.delegate())

    def _rank(self, settings: list[dict[str, Any]], outcomes: list[TrialResult], rounds: Any = 0) -> dict[str, Any]:
        """Return the fitted attributes, and warn of the candidates that failed. Those of later `rounds` rank first."""
        failures = [
            f"{params}: {outcome.error}" for params, outcome in zip(settings, outcomes, strict=True) if outcome.error
        ]
        if not (scored := [outcome.test for outcome in outcomes if outcome.test]):
            raise DmlxError(f"Every candidate failed. The first, {failures[0]}")
        if failures:
            message = f"{len(failures)} of {len(settings)} candidates failed, and are ranked last.\n"
            warnings.warn(message + "\n".join(failures[:_MAX_LISTED]), FitFailedWarning, stacklevel=5)
        metric = self._ranking_name(scored[0])
        results = cv_results(settings, outcomes, scored[-1], metric, rounds)
        best = int(np.argmin(results["rank_test_score"]))
        score = float(results["mean_test_score"][best])
        if not np.isfinite(score):
            raise DmlxError(
                f"Every candidate's {metric} is undefined in some fold. Use fewer folds, or another metric."
            )
        return {
            "cv_results_": results,
            "metric_": metric,
            "best_index_": best,
            "best_params_": settings[best],
            "best_score_": score,
        }

    @property
    def summary(self) -> pd.DataFrame:
        """The candidates, best first. The first one's score is optimistic, since it was chosen for being the best."""
        check_is_fitted(self)
        results = self.cv_results_
        params = {name.removeprefix("param_"): values for name, values in results.items() if name.startswith("param_")}
        statistics = {self.metric_: results["mean_test_score"]}
        statistics |= {
            name: results[key] for name in ("low", "high", "std") if (key := f"{name}_test_score") in results
        }
        notes = ["" if error is None else f"failed: {error}" for error in results["error"]]
        for candidate in np.flatnonzero(~np.isfinite(results["mean_test_score"])):
            notes[candidate] = notes[candidate] or "its score is undefined in some fold"
        notes[self.best_index_] = "chosen; its score is optimistic"
        rounds = {name: results[name] for name in ("iter", "n_resources") if name in results}
        frame = pd.DataFrame({"rank": results["rank_test_score"], **rounds, **params, **statistics, "note": notes})
        return frame.sort_values("rank", kind="stable").rename_axis("candidate")

    def report_items(self) -> list[ChartSpec]:
        """Return the chosen parameters, the best candidates, and the best model's charts and tables."""
        chosen = {name: "None" if value is None else value for name, value in self.best_params_.items()}
        chosen |= {f"{self.metric_} in the search (optimistic)": self.best_score_}
        title = f"Candidates ({min(len(self.summary), _MAX_LISTED)} best of {len(self.summary):,})"
        model_items = self._best().report_items() if self.refit else []
        return [
            Facts("Chosen by the search", chosen),
            Listing(title, self.summary.head(_MAX_LISTED).replace({None: "None"})),
            *model_items,
        ]

    def delegate(self) -> Estimator:
        """Return the model that the search stands for: the best one or, before a fit, a copy of `estimator`."""
        if "best_estimator_" in vars(self) and vars(self).get("_adapter"):
            return self._adapter
        return as_estimator(
            self.best_estimator_ if "best_estimator_" in vars(self) else unfitted_copy(self.estimator)
        ).delegate()

    def _best(self) -> Any:
        if "best_estimator_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} has no best model: fit it, with refit=True.")
        return self.delegate()

    @property
    def input_columns(self) -> list[str]:
        return self._best().input_columns

    @_offers("predict")
    def predict(self, X: Any) -> Any:
        """Return the best model's predictions for `X`."""
        return self._best().predict(X)

    @_offers("predict_proba")
    def predict_proba(self, X: Any) -> Any:
        """Return the best model's class probabilities for `X`."""
        return self._best().predict_proba(X)

    @_offers("decision_function")
    def decision_function(self, X: Any) -> Any:
        """Return the best model's decision values for `X`."""
        return self._best().decision_function(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> float:
        """Return the best model's score by the metric that chose it. The arguments are as in `fit`."""
        model = self._best()
        inputs = Inputs.to_score(X, y, sample_weight, groups)
        scorer = Scorer.after_fitting(model, inputs, self._ranked_by, self.pos_label, Resampling(0))
        return scorer.assess(model, inputs).scores[0].value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        best = self._best()
        is_the_librarys = isinstance(best, ForeignModel) and not name.startswith("_") and not hasattr(best, name)
        return getattr(self.best_estimator_ if is_the_librarys else best, name)

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.delegate())


class GridOfCandidates(Search):
    """A search whose candidates are all the combinations in `param_grid`."""

    param_grid: Any

    def _candidates(self) -> list[dict[str, Any]]:
        return candidates.from_grid(self.estimator, self.param_grid)

    def _count_candidates(self) -> int:
        return candidates.count_grid(self.estimator, self.param_grid)


@with_search_parameters
class GridSearchCV(GridOfCandidates):
    """Choose parameters by cross-validating every combination of the given values.

    A fitted search predicts as its best model does. A candidate that fails is ranked last, with a warning.

    Parameters
    ----------
    $estimator
    $param_grid
    $search_options
    $n_jobs
    $random_state

    Attributes
    ----------
    $search_attributes

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(20)], [2.0 * row + 1 for row in range(20)]
    >>> search = dmlx.GridSearchCV(dmlx.DecisionTreeRegressor(), {"max_depth": [1, 3]}, cv=2)
    >>> search.fit(X, y).best_params_
    {'max_depth': 3}
    """

    _rules: ClassVar[dict[str, rules.Rule]] = SEARCH_RULES | {"param_grid": candidates.GRID}

    def __init__(
        self,
        estimator: Any = None,
        param_grid: Mapping[str, Any] | list[Mapping[str, Any]] | None = None,
        *,
        scoring: Any = None,
        cv: Any = 5,
        refit: bool | str = True,
        pos_label: Any = None,
        n_resamples: int = 200,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())


@with_search_parameters
class RandomizedSearchCV(Search):
    """Choose parameters by cross-validating random draws of them.

    A fitted search predicts as its best model does. A candidate that fails is ranked last, with a warning.

    Parameters
    ----------
    $estimator
    $param_distributions
    n_iter : int, default 10
        The number of candidates. If every parameter has a list, none is drawn twice, so there may be fewer.
    $search_options
    $n_jobs
    $random_state

    Attributes
    ----------
    $search_attributes

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(20)], [2.0 * row + 1 for row in range(20)]
    >>> depths = {"max_depth": {"randint": [1, 5]}}
    >>> search = dmlx.RandomizedSearchCV(dmlx.DecisionTreeRegressor(), depths, n_iter=3, cv=2)
    >>> len(search.fit(X, y).summary)
    3
    """

    _rules: ClassVar[dict[str, rules.Rule]] = SEARCH_RULES | {
        "param_distributions": candidates.DISTRIBUTIONS,
        "n_iter": rules.whole(1, candidates.MAX_CANDIDATES),
    }
    param_distributions: Any
    n_iter: int

    def __init__(
        self,
        estimator: Any = None,
        param_distributions: Mapping[str, Any] | list[Mapping[str, Any]] | None = None,
        *,
        n_iter: int = 10,
        scoring: Any = None,
        cv: Any = 5,
        refit: bool | str = True,
        pos_label: Any = None,
        n_resamples: int = 200,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def _candidates(self) -> list[dict[str, Any]]:
        return candidates.from_distributions(self.estimator, self.param_distributions, self.n_iter, self.random_state)

    def _count_candidates(self) -> int:
        return int(self.n_iter)
