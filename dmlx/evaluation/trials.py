"""Fitting and scoring many models on the same folds: what cross-validation, searches and curves all do.

A job is one fold and a batch of models. Its models run side by side on one training table, so they share its rows, its
profile and its bins. Only a few jobs run at a time, and a model is dropped once it is scored unless it is asked for.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from dmlx import engine
from dmlx.data.memo import HoldingMemo
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError, RunError
from dmlx.evaluation.scorer import Assessment, Scorer
from dmlx.evaluation.scoring import Scores
from dmlx.metrics.catalogue import Scored
from dmlx.models.base import Classifier, Estimator, Supervised
from dmlx.models.dataset import Inputs
from dmlx.models.jobs import run_jobs
from dmlx.rules import Rule, whole
from dmlx.sampling.folds import MOST_FOLDS, Folds, GroupKFold, KFold, LeaveOneOut, Split, Splitter, StratifiedKFold
from dmlx.sampling.holdout import hold_out
from dmlx.sampling.streams import stream_key

CV = whole(2, MOST_FOLDS) | Rule("one of dmlx's splitters", lambda value: isinstance(value, Splitter))

_MODELS_A_JOB, _MODELS_AT_ONCE = 16, 3
_ANALYSES = ("oob_score", "oob_importance")  # they change no prediction, so a model that is dropped skips them


class Trial(NamedTuple):
    model: Estimator
    scorer: Scorer
    share: float = 1.0  # of each fold's training rows


class Options(NamedTuple):
    keeps_models: bool = False
    scores_training: bool = False
    survives_failure: bool = False


class Outcome(NamedTuple):
    """One trial, over all folds. One that failed in any fold has only its `error`."""

    test: Scores | None = None
    training: Scores | None = None
    models: Sequence[Estimator] = ()
    n_training_rows: float = 0.0  # in the mean fold
    error: str | None = None


class Validation(NamedTuple):
    """A table that is cut into folds."""

    inputs: Inputs
    folds: Folds
    is_pooled: bool  # whether folds are single rows, whose predictions are scored together

    @classmethod
    def of(cls, model: Estimator, inputs: Inputs, cv: Any, seed: int) -> "Validation":
        splitter = splitter_for(model, cv, inputs.groups is not None, seed)
        is_pooled = isinstance(splitter, LeaveOneOut)
        if is_pooled and not isinstance(model.delegate(), Supervised):
            raise ParameterError("LeaveOneOut is for classifiers and regressors. Use KFold or GroupKFold.", "cv")
        return cls(inputs, splitter.folds(inputs.table, inputs.target, inputs.groups), is_pooled)

    def run(self, trials: Sequence[Trial], options: Options) -> list[Outcome]:
        inputs, splits = self.inputs, self.folds.splits
        roles = partial(
            Inputs, target=inputs.target, weight=inputs.weight, groups=inputs.groups, has_names=inputs.has_names
        )
        batches = [tuple(trials[start : start + _MODELS_A_JOB]) for start in range(0, len(trials), _MODELS_A_JOB)]
        jobs = [_Job(batch, n, s, roles, options, self.is_pooled) for batch in batches for n, s in enumerate(splits)]
        done = run_jobs("fold-fit", self.folds.table, _run_job, jobs, remembers=not options.keeps_models)
        by_batch = (zip(*done[start : start + len(splits)], strict=True) for start in range(0, len(done), len(splits)))
        by_trial = (fits for batch in by_batch for fits in batch)
        return [self._outcome(trial.scorer, fits) for trial, fits in zip(trials, by_trial, strict=True)]

    def _outcome(self, scorer: Scorer, fits: Sequence["_Fit"]) -> Outcome:
        if errors := [fit.error for fit in fits if fit.error is not None]:
            return Outcome(error=errors[0])
        scores = partial(Scores, scorer, n_repeats=self.folds.n_repeats, is_weighted=self.inputs.weight is not None)
        tests, trainings = [fit.test for fit in fits], [fit.training for fit in fits if fit.training]
        return Outcome(
            scores([_pool(scorer, tests)] if self.is_pooled else tests),
            scores(trainings) if trainings else None,
            [fit.model for fit in fits if fit.model is not None],
            float(np.mean([fit.n_rows for fit in fits])),
        )


def splitter_for(model: Estimator, cv: Any, has_groups: bool, seed: int) -> Splitter:
    """A number gives shuffled folds: of groups if there are any, else stratified for a classifier."""
    CV.check("cv", cv)
    if not isinstance(cv, Integral):
        return cv
    kind = GroupKFold if has_groups else StratifiedKFold if isinstance(model.delegate(), Classifier) else KFold
    return kind(int(cv), random_state=seed)


class _Job(NamedTuple):
    trials: tuple[Trial, ...]
    number: int
    split: Split
    roles: Callable[[Table], Inputs]
    options: Options
    is_pooled: bool


class _Fit(NamedTuple):
    test: Any = None  # an `Assessment` or, if folds are pooled, `Scored`
    training: Assessment | None = None
    model: Estimator | None = None
    n_rows: int = 0
    error: str | None = None


def _run_job(table: Table, job: _Job) -> list[_Fit]:
    with engine.span(f"fold {job.number + 1}"):
        sides = job.split.train(table), job.split.test(table)
        if len(job.trials) > 1:
            sides = sides[0].held_if_small(), sides[1].held_if_small()
            sides[0].memo = HoldingMemo()
        return engine.side_by_side([partial(_attempt, trial, *sides, job) for trial in job.trials], _MODELS_AT_ONCE)


def _attempt(trial: Trial, train: Table, test: Table, job: _Job) -> _Fit:
    try:
        return _fit_and_score(trial, job.roles(train), job.roles(test), job)
    except (CancelledError, RunError):
        raise
    except Exception as error:
        if not job.options.survives_failure:
            raise
        return _Fit(error=str(error) if isinstance(error, DmlxError) else f"{type(error).__name__}: {error}")


def _fit_and_score(trial: Trial, train: Inputs, test: Inputs, job: _Job) -> _Fit:
    scorer = trial.scorer
    if trial.share < 1:
        key = stream_key(scorer.resampling.random_state, "training-share", job.number)
        classes = train.target if scorer.task.classes is not None and train.groups is None else None
        train = job.roles(hold_out(train.table, trial.share, key, classes, train.groups, may_take_all=True)[1])
    model = clone(trial.model)
    if not job.options.keeps_models:
        model.set_params(**{name: False for name in _ANALYSES if name in model.get_params(deep=False)})
    model.fit_inputs(train)
    if job.is_pooled:
        ((scored,),) = engine.compute(model.delegate().scored_blocks(test, scorer.task).per_run("predict"))
    else:
        scored = scorer.assess(model, test, job.number)
    training = scorer.without_intervals().assess(model, train) if job.options.scores_training else None
    return _Fit(scored, training, model if job.options.keeps_models else None, len(train.table))


def _pool(scorer: Scorer, rows: list[Scored]) -> Assessment:
    fields: list[Any] = [None if parts[0] is None else np.concatenate(parts) for parts in zip(*rows, strict=True)]
    pooled = engine.constant("predictions", [Scored(*fields)._replace(units=np.arange(len(rows)))])
    blocks = engine.Blocks([engine.Run(0, iter, (pooled,))])
    return scorer.assess_blocks(blocks, len(rows), scorer.resampling.draws(len(rows)))
