"""`AutoClassifier` and `AutoRegressor`.

A fit sets some rows aside, and chooses a blend on the others, as `selection` describes. The blend of the folds' models
is scored on the rows that were set aside. Last, its members are fitted on all the rows, as a plain voting ensemble.
"""

import math
import time
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.auto.blend import Truth
from dmlx.auto.portfolio import EFFORTS, SHARED_PARAMETERS, Candidate, TableShape, candidates_for
from dmlx.auto.selection import CandidateOutcome, Member, Selection
from dmlx.data.dataset import Inputs, Roles, feature_uses, load_roles
from dmlx.data.profile import Levels, Profile
from dmlx.data.records import stored
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError
from dmlx.evaluation.bootstrap.intervals import CONFIDENCE_LEVEL
from dmlx.evaluation.scorer import Resampling, Scorer, metrics_for
from dmlx.evaluation.scoring import Scores, evaluate_inputs
from dmlx.evaluation.search import SEARCH_RULES
from dmlx.models.base import Classifier, Regressor, Supervised
from dmlx.models.ensemble.out_of_fold import FoldedInputs, inputs_for_fit
from dmlx.models.ensemble.voting import VotingClassifier, VotingRegressor
from dmlx.models.features.estimator import FEATURE_RULES
from dmlx.models.nesting import Work
from dmlx.models.validation_rows import DMLX_CV, split_for_early_stopping
from dmlx.plots.specs import ChartSpec, Facts, Listing
from dmlx.sampling.sampling_units import number_units
from dmlx.sampling.streams import stream_key

_MIN_ROWS = 10
_MIN_PARTS = 3  # of a class or of the groups: to train on, to compare on and to report on
_LARGE_ROWS = 50_000  # from here on, a smaller share of the rows is enough to score on
_USUAL_MODELS = 5000  # trees and rounds in a blend

_fill_docstring = fill_docstring(
    parameters="""
        effort : {"fast", "default", "best"}, default "default"
            How many candidates are tried, and on how many folds. It fixes the work, so any cluster gives one answer.
        time_limit : float, optional
            Seconds. No further candidate is tried if the fit would then be expected to take longer, but one always is.
        max_candidates : int, optional
            Try only so many candidates. Given a fit's `n_candidates_`, it repeats that fit without the clock.
        cv : int or splitter, optional
            The folds on which the candidates are compared. By default their number follows from `effort` and the table.
            With a `TimeSeriesSplit`, the reported scores are those of the latest rows.
        scoring : str or list of str, optional
            The metrics to report. They do not affect the choice, which goes by the log loss or the squared error.
        """,
    pos_label="""
        pos_label : label, optional
            The positive class in the reported scores, by default true or 1.
        """,
    options="""
        n_resamples : int, default 1000
            The number of bootstrap resamples behind the reported scores' intervals. 0 gives none.
        confidence_level : float, default 0.95
            The level of those intervals.
        categorical_features : list of str or int, optional
            The names or positions of numeric columns whose values are categories.
        text_features : list of str or int, optional
            The columns that hold free text. By default they are recognised from their values.
        generate_features : bool, default True
            Whether the candidates generate features from dates, categories and text.
        """,
    attributes="""
        best_estimator_ : estimator
            The chosen blend, fitted on all the rows: a `VotingClassifier` or a `VotingRegressor`.
        leaderboard_ : DataFrame
            Each candidate's loss and weight, best first, or why it was dropped or skipped.
        held_out_scores_ : DataFrame
            Scores with intervals, on rows that played no part in the choice, from models that did not see them.
        n_held_out_ : int
            The number of those rows.
        n_candidates_ : int
            How many candidates were reached.
        feature_importances_ : ndarray of shape (n_features,)
            The weighted average of the importances of the blend's trees, if it has any.
        """,
)


@stored
class HeldOutScore(NamedTuple):
    """A reported score. The ends of its interval are NaN without resamples."""

    metric: str
    score: float
    low: float
    high: float


class _AutoModel(Supervised):
    _rules: ClassVar[dict[str, rules.Rule]] = FEATURE_RULES | {
        "effort": rules.one_of(*EFFORTS),
        "time_limit": rules.number(0, strict=True) | rules.NONE,
        "max_candidates": rules.whole(1) | rules.NONE,
        "cv": DMLX_CV | rules.NONE,
        "confidence_level": CONFIDENCE_LEVEL,
        "categorical_features": rules.COLUMNS,
        **{name: SEARCH_RULES[name] for name in ("scoring", "n_resamples", "n_jobs", "random_state")},
    }
    _usual_metrics: ClassVar[list[str]]

    effort: str
    time_limit: float | None
    max_candidates: int | None
    cv: Any
    scoring: Any
    n_resamples: int
    confidence_level: float
    categorical_features: Any
    n_jobs: int | None
    random_state: int | None

    best_estimator_: Any
    outcomes_: list[CandidateOutcome]
    blend_loss_: float
    reported_: list[HeldOutScore]
    n_candidates_: int
    n_held_out_: int

    def _vote(self, models: dict[str, Any], weights: list[float] | None = None) -> Any:
        """Return the unfitted ensemble that averages `models`."""
        raise NotImplementedError

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter. No data is needed."""
        super().check_params()
        metrics_for(self, self._metrics)
        for candidate in self._candidates(TableShape(_MIN_ROWS, 1, 2 * isinstance(self, Classifier)))[:1]:
            candidate.model.check_params()  # which knows what the shared parameters allow together

    @property
    def _metrics(self) -> Any:
        return self._usual_metrics if self.scoring is None else self.scoring

    @property
    def _pos_label(self) -> Any:
        return vars(self).get("pos_label")

    @property
    def _resampling(self) -> Resampling:
        return Resampling(self.n_resamples, self.confidence_level, self.random_state)

    def _candidates(self, shape: TableShape) -> list[Candidate]:
        return candidates_for(shape, self.effort, {name: vars(self)[name] for name in SHARED_PARAMETERS})

    def _work(self) -> Work:
        kept = Work(_USUAL_MODELS, _USUAL_MODELS)
        return Work.total([kept, kept.over_folds(self.cv if isinstance(self.cv, int) else 5)])

    def _fit_inputs(self, inputs: Inputs) -> None:
        inputs = inputs_for_fit(inputs, self.cv)
        blend = self._choose_and_score(inputs)
        with engine.span("all rows"):
            self._keep_blend(blend.fit_inputs(inputs))

    def _choose_and_score(self, inputs: Inputs) -> Any:
        """Return the chosen blend, unfitted. The folds' models are freed when this returns."""
        deadline = None if self.time_limit is None else time.monotonic() + self.time_limit
        # These two refuse bad roles, metrics and features now, and with the whole table's row numbers.
        Scorer.before_fitting(self, inputs, self._metrics, self._pos_label, self._resampling)
        feature_uses(inputs, ())
        profile = load_roles(inputs, self._target_use)
        shape, truth = _describe(inputs, profile)
        choosing, reported = self._set_rows_aside(inputs, shape)

        rows, folds = self._folds(choosing, profile.columns[0].levels)
        selection = Selection(self._candidates(shape), rows, folds, truth)
        selection.try_on_first_fold(self.max_candidates, deadline)
        members = selection.blend(shape.n_rows, 2 if shape.n_rows <= EFFORTS[self.effort].max_slowed_rows else 1)

        self.outcomes_ = list(selection.outcomes.values())
        self.blend_loss_ = selection.blend_loss
        self.n_candidates_ = selection.n_tried
        self._keep_scores(self._score_on(reported, members, rows), len(reported.table))
        weights = [member.weight for member in members.values()]
        return self._vote({name: member.for_all_rows for name, member in members.items()}, weights)

    def _set_rows_aside(self, inputs: Inputs, shape: TableShape) -> tuple[Inputs, Inputs]:
        """Return the rows on which to choose, and those for the reported scores. Both leave out rows of weight 0."""
        needs = f"To choose a model and to score it, {type(self).__name__} needs"
        if shape.n_rows < _MIN_ROWS:
            raise DmlxError(f"{needs} {_MIN_ROWS} rows, not {shape.n_rows}.")
        if inputs.groups is not None and not inputs.in_time and (n_groups := _count_groups(inputs)) < _MIN_PARTS:
            raise DmlxError(f"{needs} {_MIN_PARTS} groups, and {inputs.groups!r} has {n_groups}.")
        if shape.n_classes:
            counts = load_roles(replace(inputs, weight=None), "classes").columns[0].levels
            if counts is None or (counts.weight >= _MIN_PARTS).sum() < 2:
                raise DmlxError(f"{needs} two classes of {inputs.target!r} that have {_MIN_PARTS} rows or more.")
        key = stream_key(self.random_state, "reported rows")
        share = 0.15 if shape.n_rows < _LARGE_ROWS else 0.1
        choosing, reported = split_for_early_stopping(inputs, share, key, by_class=shape.n_classes > 0)
        if not len(reported.table):
            raise DmlxError(f"{needs} more rows: those that it set aside had only classes that the others lack.")
        return choosing, reported

    def _folds(self, inputs: Inputs, levels: Levels | None) -> tuple[FoldedInputs, list[int]]:
        """Return the folded rows, and the numbers of the folds to fit on. In time, the latest comes first."""
        n_rows = len(inputs.table)
        cv = self.cv or (5 if n_rows < _LARGE_ROWS else 10)
        if self.cv is None and inputs.groups is not None:
            cv = max(2, min(cv, _count_groups(inputs)))
        rows = FoldedInputs.of(inputs, cv, self.random_state, by_class=levels is not None)
        folds = list(range(len(rows.folds.splits)))[:: -1 if rows.splitter.in_time else 1]
        if self.cv is not None:
            return rows, folds
        # Rare classes hold most of the evidence, so a table counts for at most five times the rows that they have.
        minority_share = 1.0 if levels is None else 1 - levels.weight.max() / levels.weight.sum()
        rows_per_fold = n_rows * min(1, 5 * minority_share) / len(folds)
        return rows, folds[: math.ceil(EFFORTS[self.effort].n_blend_rows / max(1, rows_per_fold))]

    def _score_on(self, reported: Inputs, members: dict[str, Member], rows: FoldedInputs) -> Scores:
        """Score the blend in which each member is the average of its folds' models or, in time, the latest of them."""
        models: dict[str, Any] = {}
        weights = []
        for name, member in members.items():
            used = member.fold_models[:1] if rows.splitter.in_time else member.fold_models
            models |= {f"{name} {number}": model for number, model in enumerate(used)}
            weights += [member.weight] * len(used)
        blend = self._vote(models, weights)
        blend._keep_members(models, rows.inputs)
        resampling = self._resampling
        if _count_groups(reported) < 2:  # every resample would be the same, and the intervals would have no width
            resampling = Resampling(0, self.confidence_level, self.random_state)
        return evaluate_inputs(blend, reported, self._metrics, self._pos_label, resampling)

    def _keep_scores(self, scores: Scores, n_rows: int) -> None:
        summary = scores.summary.reindex(columns=["score", "low", "high"])
        self.reported_ = [HeldOutScore(str(metric), *map(float, values)) for metric, *values in summary.itertuples()]
        self.n_held_out_ = n_rows
        self._keep_per_row("evaluation", lambda: scores)

    def _keep_blend(self, blend: Any) -> None:
        self.best_estimator_ = blend
        self.columns_ = blend.columns_
        self.has_names_ = blend.has_names_
        if isinstance(self, Classifier):
            self.labels_ = blend.labels_

    @property
    def evaluation_(self) -> Scores:
        """The whole result behind `held_out_scores_`, as `dmlx.evaluate` gives it, with its charts. It is not saved."""
        return self._get_per_row("evaluation", "evaluation_", "a fit in this process")

    @property
    def held_out_scores_(self) -> pd.DataFrame:
        """Each reported score with its interval, from rows that played no part in the choice."""
        check_is_fitted(self)
        return pd.DataFrame(self.reported_).set_index("metric")

    @property
    def leaderboard_(self) -> pd.DataFrame:
        """The candidates, by their loss on all the folds and then on the first. These losses are optimistic."""
        check_is_fitted(self)
        frame = pd.DataFrame(self.outcomes_).sort_values(["out_of_fold", "first_fold"], kind="stable")
        loss = self._usual_metrics[0]
        frame = frame[["name", "model", "weight", "out_of_fold", "first_fold", "note"]]
        frame.insert(0, "rank", np.arange(1, len(frame) + 1))
        names = {"name": "candidate", "out_of_fold": loss}
        return frame.rename(columns=names).reset_index(drop=True)

    @property
    def feature_importances_(self) -> np.ndarray:
        """The weighted average of the importances of the blend's members that have any."""
        return self.best_estimator_.feature_importances_

    @property
    def feature_kinds_(self) -> pd.Series:
        """How each feature was used by the first of the blend's members that reads it."""
        check_is_fitted(self)
        return self.best_estimator_.feature_kinds_

    def report_items(self) -> list[ChartSpec]:
        """Return the leaderboard, the held-out scores, and the blend's own tables and charts."""
        facts = {
            "effort": self.effort,
            "candidates reached": f"{self.n_candidates_} of {len(self.outcomes_)}",
            f"the blend's out-of-fold {self._usual_metrics[0]} (optimistic)": self.blend_loss_,
        }
        if self.n_candidates_ < len(self.outcomes_):
            facts["to repeat this choice"] = f"max_candidates={self.n_candidates_}"
        # A loss that was never measured shows as a blank, where NaN would read "undefined".
        leaderboard = self.leaderboard_.astype(dict.fromkeys([self._usual_metrics[0], "first_fold"], "Float64"))
        return [
            Listing("Leaderboard", leaderboard),
            Facts("The choice", facts),
            Listing(f"Scores on {self.n_held_out_:,} held-out rows", self.held_out_scores_.reset_index()),
            *self.best_estimator_.report_items()[1:],
        ]

    def _nanoseconds_per_row(self) -> float:
        return self.best_estimator_._nanoseconds_per_row()

    def _check_state(self) -> None:
        blend = self.best_estimator_
        is_like = type(blend) is type(self._vote({})) and blend.columns_ == self.columns_
        if not is_like or (isinstance(self, Classifier) and not blend.labels_.equals(self.labels_)):
            raise ValueError("its blend does not match its columns or classes")


def _describe(inputs: Inputs, profile: Profile) -> tuple[TableShape, Truth]:
    """Return what the portfolio and the blend need to know of a table, from the profile of its target."""
    target = profile.columns[0]
    n_rows = int(profile.weights.n_positive)
    n_features = len(inputs.feature_names)
    mean_weight = profile.weights.total / n_rows
    roles = Roles(inputs.target, None, inputs.weight, inputs.weight, None)
    if target.levels is not None:
        classes = target.levels.values
        return TableShape(n_rows, n_features, len(classes)), Truth(roles._replace(classes=classes), 1.0, mean_weight)
    deviation = math.sqrt(target.moments.variance) or 1.0
    return TableShape(n_rows, n_features, 0, target.moments.low < 0), Truth(roles, deviation, mean_weight)


def _count_groups(inputs: Inputs) -> int:
    """Return the number of groups or, without any, of rows."""
    return int(number_units(inputs.table, groups=inputs.groups).sizes.sum())


@_fill_docstring
class AutoClassifier(Classifier, _AutoModel):
    """A classifier that chooses itself: a blend of boosting, forests, and linear and kernel models.

    It tries a fixed list of candidates on the same folds, drops the weak ones early, and averages the probabilities of
    the rest with the weights that give the least log loss. The final blend is fitted on all the rows.

    Parameters
    ----------
    $parameters
    $pos_label
    $options
    $n_jobs
    $random_state

    Attributes
    ----------
    $attributes
    classes_ : ndarray of shape (n_classes,)
        The class labels, in ascending order.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(40)], ["low"] * 20 + ["high"] * 20
    >>> model = dmlx.AutoClassifier("fast", cv=2).fit(X, y)
    >>> model.predict([[3], [36]]).tolist(), list(model.held_out_scores_.index)
    (['low', 'high'], ['log_loss', 'accuracy', 'roc_auc'])
    """

    _rules: ClassVar[dict[str, rules.Rule]] = _AutoModel._rules | {"pos_label": SEARCH_RULES["pos_label"]}
    _usual_metrics: ClassVar[list[str]] = ["log_loss", "accuracy", "roc_auc"]

    def __init__(
        self,
        effort: str = "default",
        *,
        time_limit: float | None = None,
        max_candidates: int | None = None,
        cv: Any = None,
        scoring: Any = None,
        pos_label: Any = None,
        n_resamples: int = 1000,
        confidence_level: float = 0.95,
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = True,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def _vote(self, models: dict[str, Any], weights: list[float] | None = None) -> VotingClassifier:
        return VotingClassifier(list(models.items()), voting="soft", weights=weights)

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        return self.best_estimator_._class_scores(rows)


@_fill_docstring
class AutoRegressor(Regressor, _AutoModel):
    """A regressor that chooses itself: a blend of boosting, forests, and linear and kernel models.

    It tries a fixed list of candidates on the same folds, drops the weak ones early, and averages the predictions of
    the rest with the weights that give the least squared error. The final blend is fitted on all the rows.

    Parameters
    ----------
    $parameters
    $options
    $n_jobs
    $random_state

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[row] for row in range(40)], [2.0 * row + 1 for row in range(40)]
    >>> model = dmlx.AutoRegressor("fast", cv=2).fit(X, y)
    >>> model.leaderboard_["candidate"][0]
    'linear'
    """

    _usual_metrics: ClassVar[list[str]] = ["rmse", "mae", "r2"]

    def __init__(
        self,
        effort: str = "default",
        *,
        time_limit: float | None = None,
        max_candidates: int | None = None,
        cv: Any = None,
        scoring: Any = None,
        n_resamples: int = 1000,
        confidence_level: float = 0.95,
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = True,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def _vote(self, models: dict[str, Any], weights: list[float] | None = None) -> VotingRegressor:
        return VotingRegressor(list(models.items()), weights=weights)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self.best_estimator_._predict(rows)
