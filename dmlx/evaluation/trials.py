"""Fitting and scoring many models on the same folds: what cross-validation, searches and curves all do.

A job is one fold and a batch of models. Its models run concurrently on one training table, so they share its rows, its
profile and its bins. Only a few jobs run at a time, and a model is dropped once it is scored unless it is asked for.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from dmlx import engine
from dmlx.data.dataset import Inputs
from dmlx.data.memo import Memo
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError, RunError
from dmlx.evaluation.scorer import Assessment, Scorer, seconds_to_resample
from dmlx.evaluation.scoring import Scores
from dmlx.metrics.catalogue import Scored
from dmlx.models.base import Classifier, Estimator, Supervised
from dmlx.models.ensemble.out_of_fold import CONCURRENT_MODELS, FoldSides, naming_rows
from dmlx.models.jobs import run_jobs
from dmlx.models.nesting import holds_out_rows, work_of
from dmlx.models.validation_rows import CV, DMLX_CV, shuffled_folds, splitter_within
from dmlx.optimize.path import SolutionPath
from dmlx.sampling.folds import Folds, LeaveOneOut, Splitter
from dmlx.sampling.holdout import hold_out
from dmlx.sampling.streams import stream_key

_MODELS_PER_JOB = 16
_SECONDS_PER_TRIAL = 3e-3  # the fixed cost of fitting and scoring on one fold
_OUT_OF_BAG_OPTIONS = ("oob_score", "oob_importance")  # they change no prediction, so a dropped model skips them


class ModelTrial(NamedTuple):
    """A model to fit and score on every fold."""

    model: Estimator
    scorer: Scorer
    share: float = 1.0  # of each fold's training rows


class Options(NamedTuple):
    """What to keep of each trial, and whether its failure is recorded instead of raised."""

    keeps_models: bool = False
    scores_training: bool = False
    survives_failure: bool = False


class TrialResult(NamedTuple):
    """The result of one trial over all the folds. One that failed in any fold has only its `error`."""

    test: Scores | None = None
    training: Scores | None = None
    models: Sequence[Estimator] = ()
    n_training_rows: float = 0.0  # in the mean fold
    error: str | None = None


class FoldRunner(NamedTuple):
    """A table that is cut into folds."""

    inputs: Inputs
    folds: Folds
    is_pooled: bool  # whether folds are single rows, whose predictions are scored together
    splitter: Splitter

    @classmethod
    def of(cls, model: Estimator, inputs: Inputs, cv: Any, seed: int | None) -> "FoldRunner":
        """Cut `inputs` into the folds that `cv` means for this model."""
        CV.check("cv", cv)
        splitter = splitter_within(inputs, cv, seed, by_class=isinstance(model.delegate(), Classifier))
        is_pooled = isinstance(splitter, LeaveOneOut)
        if is_pooled and not isinstance(model.delegate(), Supervised):
            raise ParameterError("LeaveOneOut is for classifiers and regressors. Use KFold or GroupKFold.", "cv")
        return cls(inputs, splitter.folds(inputs.table, inputs.target, inputs.groups), is_pooled, splitter)

    @property
    def description(self) -> str:
        """The kind of folds in words, such as "5 shuffled folds"."""
        return self.splitter.describe(self.inputs.groups)

    def run(self, trials: Sequence[ModelTrial], options: Options) -> list[TrialResult]:
        """Fit and score every trial on every fold, and return a result for each trial."""
        splits = self.folds.splits
        work = reduce(engine.add, (work_of(trial.model) for trial in trials))
        work.over_folds(len(splits)).check("This cross-validation")
        scorer = trials[0].scorer
        n_scores = len(scorer.task.metrics if scorer.task.classes is None else scorer.task.outputs)
        scorer.resampling.check_size(len(trials) * (1 if self.is_pooled else len(splits)) * n_scores)
        sides = FoldSides.of_each(self.inputs, self.folds, self.splitter)
        batches = [tuple(trials[start : start + _MODELS_PER_JOB]) for start in range(0, len(trials), _MODELS_PER_JOB)]
        jobs = [_Job(batch, fold, options, self.is_pooled) for batch in batches for fold in sides]
        unpacked = self.inputs.role_columns if all(trial.model._reads_matrix for trial in trials) else None
        results = run_jobs(
            "fold-fit",
            self.folds.table,
            _run_job,
            jobs,
            checkpoint=not options.keeps_models,
            caches=True,
            unpacked=unpacked,
        )
        # Each job gave a fit for each of its trials. Regroup them as each trial's fits over the folds.
        by_trial: list[Sequence[_Fit]] = []
        for start in range(0, len(results), len(splits)):
            by_trial += zip(*results[start : start + len(splits)], strict=True)
        return [self._trial_result(trial.scorer, fits) for trial, fits in zip(trials, by_trial, strict=True)]

    def _trial_result(self, scorer: Scorer, fits: Sequence["_Fit"]) -> TrialResult:
        if errors := [fit.error for fit in fits if fit.error is not None]:
            return TrialResult(error=errors[0])
        scores = partial(
            Scores,
            scorer,
            n_repeats=self.folds.n_repeats,
            is_weighted=self.inputs.weight is not None,
            is_in_time=self.splitter.in_time,
        )
        tests = [fit.test for fit in fits]
        trainings = [fit.training for fit in fits if fit.training]
        return TrialResult(
            scores([_pool(scorer, tests)] if self.is_pooled else tests),
            scores(trainings) if trainings else None,
            [fit.model for fit in fits if fit.model is not None],
            float(np.mean([fit.n_rows for fit in fits])),
        )


def splitter_for(model: Estimator, cv: int | Splitter, has_groups: bool, seed: int | None) -> Splitter:
    """Return the splitter that `cv` means. A number gives shuffled folds: by group if any, else by class."""
    DMLX_CV.check("cv", cv)
    if isinstance(cv, Splitter):
        return cv
    return shuffled_folds(cv, seed, has_groups=has_groups, by_class=isinstance(model.delegate(), Classifier))


def seconds_to_validate(models: Sequence[Estimator], cv: Any, n_resamples: int, n_rows: int, n_columns: int) -> float:
    """Return roughly how long one core takes to cross-validate all of `models`, or infinity if that is unknown."""
    if not DMLX_CV.accepts(cv):
        return math.inf
    for model in models:
        model.check_params()
    n_folds = n_rows if isinstance(cv, LeaveOneOut) else count_folds(cv)
    seconds_per_fold = sum(_SECONDS_PER_TRIAL + model._seconds_to_fit(n_rows, n_columns) for model in models)
    return max(1, n_folds) * seconds_per_fold + len(models) * seconds_to_resample(n_rows, n_resamples)


def in_driver_if_short(
    models: Sequence[Estimator], inputs: Inputs, cv: Any, n_resamples: int
) -> AbstractContextManager[None]:
    """Return the context in which to cross-validate `models`. See `engine.in_driver_if_short`."""
    has_classes = any(isinstance(model.delegate(), Classifier) for model in models)
    return inputs.in_driver_if_short(partial(seconds_to_validate, models, cv, n_resamples), has_classes=has_classes)


def count_folds(cv: Any) -> int:
    """Return the number of folds, or 1 where that depends on the data."""
    if isinstance(cv, Integral):
        return int(cv)
    return cv.get_n_splits() if isinstance(cv, Splitter) and not isinstance(cv, LeaveOneOut) else 1


class _Job(NamedTuple):
    """One fold and a batch of trials."""

    trials: tuple[ModelTrial, ...]
    fold: FoldSides
    options: Options
    is_pooled: bool


class _Fit(NamedTuple):
    """The result of one trial on one fold."""

    test: Any = None  # an `Assessment` or, if folds are pooled, `Scored`
    training: Assessment | None = None
    model: Estimator | None = None
    n_rows: int = 0
    error: str | None = None


def _run_job(table: Table, job: _Job) -> list[_Fit]:
    """Fit and score a job's trials. This runs on the driver or, for a small table, inside one task."""
    with engine.span(f"fold {job.fold.number + 1}"):
        train, test = job.fold.train_and_test(table, any(holds_out_rows(trial.model) for trial in job.trials))
        if len(job.trials) > 1:
            if train.table.plan.steps:
                train, test = (replace(side, table=side.table.cached(only_if_small=True)) for side in (train, test))
            train.table.memo = Memo(keeps_last_shared=True)
        paths = _paths(job.trials)
        fits = engine.run_concurrently([partial(_follow, path, train, test, job) for path in paths], CONCURRENT_MODELS)
        by_number = dict(zip(chain.from_iterable(paths), chain.from_iterable(fits), strict=True))
        return [by_number[number] for number in range(len(job.trials))]


def _paths(trials: Sequence[ModelTrial]) -> list[list[int]]:
    """Return the trials' numbers, in lists whose fits can each continue from the one before. Most are alone."""
    paths = defaultdict[str | int, list[tuple[float, int]]](list)
    for number, trial in enumerate(trials):
        name, position = (trial.share == 1 and trial.model._path_position()) or (number, 0.0)
        paths[name].append((position, number))
    return [[number for _, number in sorted(path)] for path in paths.values()]


def _follow(path: list[int], train: Inputs, test: Inputs, job: _Job) -> list[_Fit]:
    train = replace(train, path=SolutionPath()) if len(path) > 1 else train
    return [_attempt(job.trials[number], train, test, job) for number in path]


def _attempt(trial: ModelTrial, train: Inputs, test: Inputs, job: _Job) -> _Fit:
    try:
        return _fit_and_score(trial, train, test, job)
    except (CancelledError, RunError):
        raise
    except Exception as error:
        if not job.options.survives_failure:
            raise
        return _Fit(error=str(error) if isinstance(error, DmlxError) else f"{type(error).__name__}: {error}")


def _fit_and_score(trial: ModelTrial, train: Inputs, test: Inputs, job: _Job) -> _Fit:
    scorer = trial.scorer
    model = clone(trial.model)
    if not job.options.keeps_models:
        model.set_params(**{name: False for name in _OUT_OF_BAG_OPTIONS if name in model.get_params(deep=False)})
    part = f"{trial.share * 100:.3g}% of " if trial.share < 1 else ""
    with naming_rows(f"{part}the training rows of fold {job.fold.number + 1}"):
        if trial.share < 1:
            key = stream_key(scorer.resampling.random_state, "training-share", job.fold.number)
            classes = train.target if scorer.task.classes is not None and train.groups is None else None
            train = replace(train, table=hold_out(train.table, trial.share, key, classes, train.groups, True)[1])
        model.fit_inputs(train)
        scores_training = job.options.scores_training
        training = scorer.without_intervals().assess(model, train.without_time()) if scores_training else None
    with naming_rows(f"the test rows of fold {job.fold.number + 1}"):
        if job.is_pooled:
            ((scored,),) = engine.compute(model.delegate().scored_blocks(test, scorer.task).per_partition("predict"))
        else:
            scored = scorer.assess(model, test, job.fold.number)
            if len(job.trials) == 1:
                engine.report_score(scored.scores[0].metric, scored.scores[0].value)
    return _Fit(scored, training, model if job.options.keeps_models else None, len(train.table))


def _pool(scorer: Scorer, rows: list[Scored]) -> Assessment:
    """Score the predictions of all the single-row folds together."""
    pooled = Scored.joined(rows)._replace(units=np.arange(len(rows)))
    return scorer.assess_list([pooled], scorer.resampling.draws(len(rows)))
