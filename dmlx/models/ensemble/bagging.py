"""Bagging (Breiman 1996): the average, or the vote, of copies of one model that are each fitted on a resample.

A resample is a weight column: how often each row of the whole table is drawn, where weights act as counts. Tasks make
it from the seed, the row numbers and the weights, so it is never stored or sent. Members are fitted side by side. One
more pass predicts each row by the members that did not draw it, and returns only sums.
"""

from functools import partial
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import log_softmax

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, NoWeightError, Roles
from dmlx.data.output import to_dask_array
from dmlx.data.plan import Block
from dmlx.data.roles import weights_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError
from dmlx.metrics.regression import Errors, errors_of, merge_errors, r_squared
from dmlx.models.base import Classifier, Regressor, Supervised
from dmlx.models.ensemble.base import Ensemble
from dmlx.models.ensemble.foreign import ScikitLearnClassifier, ScikitLearnRegressor
from dmlx.models.ensemble.members import Recipe, fit_concurrently, votes_of
from dmlx.models.pipeline import Chain
from dmlx.models.trees.budget import check_model_size, room_for_model
from dmlx.models.trees.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from dmlx.models.trees.estimator import N_ESTIMATORS
from dmlx.models.trees.resampling import check_max_samples, count_draws, plan_bootstrap
from dmlx.models.trees.training import RowSampler
from dmlx.models.trees.weights import summarise_weights
from dmlx.plots.specs import ChartSpec, Facts
from dmlx.sampling.bootstrap import expected_draws, thinned
from dmlx.sampling.streams import permutation, stream_key

_NEEDS = "oob_score=True and members that leave rows out"


class Bag(NamedTuple):
    """One member's rows and features."""

    number: int
    draws: RowSampler  # without replacement, its rate is the chance that an observation is kept
    with_replacement: bool
    weight: str | None  # the column of the rows' own weights
    features: np.ndarray  # ascending positions

    def resampled_weights(self, block: Block) -> np.ndarray:
        """Return the weight of each of the block's rows in this member. It is 0 for a row that is left out."""
        draws, start, stop = self.draws, block.start, block.start + block.rows.num_rows
        weights = weights_of(block, self.weight)
        key = stream_key(draws.seed, "bootstrap", self.number)
        if weights is not None and draws.rate is not None:
            if not self.with_replacement:
                return thinned(key, start, weights, draws.rate)
            means, draw_weights = expected_draws(weights, draws.rate)
            return draws.counts(self.number, start, stop, means) * draw_weights
        if self.with_replacement:
            counts = draws.counts(self.number, start, stop)
        else:
            counts = permutation(key, np.arange(start, stop), draws.n_rows) < (draws.n_draws or draws.n_rows)
        return counts.astype(np.float64) if weights is None else counts * weights


class _Bagging(Ensemble):
    _rules: ClassVar[dict[str, rules.Rule]] = Ensemble._rules | {
        "n_estimators": N_ESTIMATORS,
        "max_samples": rules.whole(1) | rules.FRACTION | rules.NONE,
        "max_features": rules.whole(1) | rules.FRACTION,
        "bootstrap": rules.BOOLEAN,
        "oob_score": rules.BOOLEAN,
        "n_jobs": rules.N_JOBS,
    }

    n_estimators: int
    max_samples: int | float | None
    max_features: int | float
    bootstrap: bool
    oob_score: bool

    def _fit(self, data: Dataset) -> None:
        n_rows, n_features = len(data.table), len(data.features)
        check_max_samples(self.max_samples, data)
        n_seen = self._n_features_seen(n_features)
        draws = self._plan_draws(data)
        n_draws = draws.n_draws or n_rows
        bags = [self._bag(number, draws, data.roles.weight, n_features, n_seen) for number in range(self.n_estimators)]
        recipe = self._recipe(data, all_features=n_seen == n_features)
        n_held = n_draws if isinstance(recipe.member, ScikitLearnClassifier | ScikitLearnRegressor) else n_rows
        fit = partial(_fit_member, recipe, len(bags), room_for_model())
        members = fit_concurrently(data, recipe, fit, bags, n_held)
        self.estimators_ = [member for member in members if member is not None]
        if not self.estimators_:
            raise DmlxError("Every resample holds only rows of weight 0. Filter those rows out, or raise max_samples.")
        if self.oob_score and (self.bootstrap or draws.rate is not None or n_draws < n_rows):
            self._score_out_of_bag(data, [bag for bag in bags if members[bag.number] is not None])

    def _n_features_seen(self, n_features: int) -> int:
        asked = self.max_features
        if asked > n_features:
            message = f"max_features is {asked:,}, but there are only {n_features:,} features."
            raise ParameterError(message, "max_features")
        return int(asked) if isinstance(asked, Integral) else max(1, round(asked * n_features))

    def _plan_draws(self, data: Dataset) -> RowSampler:
        if self.bootstrap:
            return plan_bootstrap(data, self.max_samples, self.random_state, self.n_estimators)
        n_rows = len(data.table)
        n_draws = min(n_rows, count_draws(self.max_samples, n_rows))
        if self.max_samples is None or data.roles.weight is None or summarise_weights(data).highest <= 1:
            return RowSampler(self.random_state, n_rows, n_draws)  # no row stands for several observations
        n_ordinary, total_weight, _ = summarise_weights(data).ordinary()
        share = count_draws(self.max_samples, n_ordinary, total_weight) / max(n_ordinary, total_weight)
        if share >= 1:
            return RowSampler(self.random_state, n_rows, n_rows)
        return RowSampler(self.random_state, n_rows, min(n_rows, round(share * max(n_rows, total_weight))), rate=share)

    def _bag(self, number: int, draws: RowSampler, weight: str | None, n_features: int, n_seen: int) -> Bag:
        features = permutation(stream_key(self.random_state, "features", number), np.arange(n_seen), n_features)
        return Bag(number, draws, bool(self.bootstrap), weight, np.sort(features))

    def _score_out_of_bag(self, data: Dataset, bags: list[Bag]) -> None:
        model = engine.broadcast("model", self)
        sums = data.blocks().map(_sum_out_of_bag, model, bags, data.roles, not data.is_lazy)
        errors, self.n_never_oob_, predictions = engine.compute_one(sums.reduce("out-of-bag", _merge))
        self.oob_score_ = self._score_of(errors) if errors.truth.weight else np.nan
        lazy = partial(_lazy_out_of_bag, data, self, bags)
        self._keep_per_row("oob", lazy if data.is_lazy else np.concatenate(predictions))

    @property
    def estimators_features_(self) -> list[np.ndarray]:
        """The positions of the features that each member saw."""
        return [np.flatnonzero(np.isin(self.input_columns, member.input_columns)) for member in self.estimators_]

    def _average(self, rows: pa.Table) -> np.ndarray:
        rows, total = self._for_members(rows), self._zeros(rows.num_rows)
        for member in self.estimators_:
            total += self._opinion(member, rows)
        return total / len(self.estimators_)

    def _zeros(self, n_rows: int) -> np.ndarray:
        raise NotImplementedError

    def _opinion(self, member: Any, rows: pa.Table) -> np.ndarray:
        """What one member adds to the average, shaped like `_zeros`."""
        raise NotImplementedError

    def _score_of(self, errors: Errors) -> float:
        raise NotImplementedError

    def report_items(self) -> list[ChartSpec]:
        if not hasattr(self, "oob_score_"):
            return super().report_items()
        score = "accuracy" if isinstance(self, Classifier) else "R²"
        facts = Facts("Out of bag", {score: self.oob_score_, "rows never out of bag": self.n_never_oob_})
        return [*super().report_items(), facts]


def _fit_member(recipe: Recipe, n_members: int, room: int, table: Table, bag: Bag) -> Supervised | None:
    """None if the resample holds only rows of weight 0. All `n_members` like it must fit in `room` bytes."""
    name = table.unused_name("drawn")
    needs = [] if bag.weight is None else [bag.weight]
    drawn = table.derive(
        [(name, pa.float64())], _drawn_weights, needs, bag, per_source_batch=table.source_batch_offsets()
    )
    features, roles = [recipe.features[at] for at in bag.features], recipe.roles._replace(weight=name)
    try:
        member = recipe._replace(features=features, roles=roles).fit(drawn, bag.number)
    except NoWeightError:
        return None
    if trees := getattr(member.final if isinstance(member, Chain) else member, "trees_", None):
        check_model_size(sum(tree.nbytes for tree in trees) // len(trees), n_members * len(trees), room)
    return member


def _drawn_weights(rows: pa.Table, start: int, bag: Bag) -> list[np.ndarray]:
    return [bag.resampled_weights(Block(start, rows))]


def _predict_out_of_bag(block: Block, model: _Bagging, bags: list[Bag]) -> np.ndarray:
    """Each row's average over the members that did not draw it, or NaN."""
    rows, n_rows = model._for_members(block.rows).combine_chunks(), block.rows.num_rows
    totals, n_members = model._zeros(n_rows), np.zeros(n_rows)
    for member, bag in zip(model.estimators_, bags, strict=True):
        held_out = np.flatnonzero(bag.resampled_weights(block) == 0)
        totals[held_out] += model._opinion(member, rows.take(held_out))
        n_members[held_out] += 1
    return (totals.T / np.where(n_members, n_members, np.nan)).T


class _OutOfBag(NamedTuple):
    errors: Errors  # for a classifier, of predicting 1 for a wrong row where 0 is right
    n_never: int
    predictions: list[np.ndarray]  # of each block, if asked for


def _sum_out_of_bag(block: Block, model: _Bagging, bags: list[Bag], roles: Roles, keep_rows: bool) -> _OutOfBag:
    averages = _predict_out_of_bag(block, model, bags)
    is_scored = ~np.isnan(averages if averages.ndim == 1 else averages[:, 0])
    truth, predicted = roles.targets(block)[is_scored], averages[is_scored]
    if isinstance(model, Classifier):
        truth, predicted = np.zeros(len(truth)), model._choose(predicted) != truth
    weights = weights_of(block, roles.sample_weight)
    with np.errstate(over="ignore"):  # a target beyond 1e154 has no finite square
        errors = errors_of(truth, predicted, None if weights is None else weights[is_scored])
    return _OutOfBag(errors, int((~is_scored).sum()), [averages] if keep_rows else [])


def _merge(first: _OutOfBag, second: _OutOfBag) -> _OutOfBag:
    return engine.add(first, second)._replace(errors=merge_errors(first.errors, second.errors))


def _lazy_out_of_bag(data: Dataset, model: _Bagging, bags: list[Bag]) -> Any:
    arrays = data.blocks().map(_predict_out_of_bag, engine.broadcast("model", model), bags)
    return to_dask_array(arrays, len(data.table), len(data.column_names), model._zeros(0), "out-of-bag")


class BaggingClassifier(Classifier, _Bagging):
    """Bagging of any classifier, by default a deep tree. docs/ensembles.md describes the parameters."""

    _rules: ClassVar[dict[str, rules.Rule]] = _Bagging._rules | {
        "voting": rules.one_of("soft", "hard"),
        "class_weight": rules.CLASS_WEIGHT,
    }
    voting: str

    def __init__(
        self,
        estimator: Any = None,
        n_estimators: int = 10,
        *,
        max_samples: int | float | None = None,
        max_features: int | float = 1.0,
        bootstrap: bool = True,
        voting: str = "soft",
        oob_score: bool = True,
        class_weight: Any = None,
        categorical_features: Any = None,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    @property
    def oob_decision_function_(self) -> Any:
        """Each training row's out-of-bag class shares, or NaN. It is a Dask array if the training data was lazy."""
        return self._get_per_row("oob", "oob_decision_function_", _NEEDS)

    def _default_member(self) -> Supervised:
        return DecisionTreeClassifier()

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        return self._average(rows)

    def _logits(self, rows: pa.Table) -> np.ndarray | None:
        """Return the logarithms of the averaged probabilities, up to a constant, without rounding any to 0 or 1."""
        total = np.full((rows.num_rows, len(self.labels_)), -np.inf)
        for member in self.estimators_:
            if not self._averages(member) or (logits := member._logits(rows)) is None:
                return None
            logits = np.column_stack([np.zeros_like(logits), logits]) if logits.ndim == 1 else logits
            places = member._places_in(self.labels_)
            if len(places) == 1:  # a member that was dealt one class is sure of it
                logits = logits[:, :1]
            total[:, places] = np.logaddexp(total[:, places], log_softmax(logits, axis=1))
        return total

    def _choose(self, scores: np.ndarray) -> np.ndarray:
        """Averaged probabilities become a class as a member's own would, as by its threshold."""
        for member in self.estimators_:
            if self._averages(member) and len(member.labels_) == len(self.labels_):
                return member._choose(scores)
        return super()._choose(scores)

    def _averages(self, member: Classifier) -> bool:
        return self.voting == "soft" and member.has_probabilities

    def _zeros(self, n_rows: int) -> np.ndarray:
        return np.zeros((n_rows, len(self.labels_)))

    def _opinion(self, member: Classifier, rows: pa.Table) -> np.ndarray:
        if self._averages(member):
            return member._spread(member._class_scores(rows), self.labels_)
        return votes_of(member, rows, self.labels_)[:, None] == np.arange(len(self.labels_))

    def _score_of(self, errors: Errors) -> float:
        return 1 - errors.mean_absolute


class BaggingRegressor(Regressor, _Bagging):
    """Bagging of any regressor, by default a deep tree. docs/ensembles.md describes the parameters."""

    def __init__(
        self,
        estimator: Any = None,
        n_estimators: int = 10,
        *,
        max_samples: int | float | None = None,
        max_features: int | float = 1.0,
        bootstrap: bool = True,
        oob_score: bool = True,
        categorical_features: Any = None,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    @property
    def oob_prediction_(self) -> Any:
        """Each training row's out-of-bag prediction, or NaN. It is a Dask array if the training data was lazy."""
        return self._get_per_row("oob", "oob_prediction_", _NEEDS)

    def _default_member(self) -> Supervised:
        return DecisionTreeRegressor()

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._average(rows)

    def _zeros(self, n_rows: int) -> np.ndarray:
        return np.zeros(n_rows)

    def _opinion(self, member: Regressor, rows: pa.Table) -> np.ndarray:
        return member._predict(rows)

    def _score_of(self, errors: Errors) -> float:
        with np.errstate(invalid="ignore"):
            return r_squared(errors.squared, errors.truth)
