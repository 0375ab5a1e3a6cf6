"""Bagging (Breiman 1996): the average, or the vote, of copies of one model that are each fitted on a resample.

A resample is a weight column: how often each row of the whole table is drawn, where weights act as counts. Tasks make
it from the seed, the row numbers and the weights, so it is never stored or sent. Members are fitted concurrently, and
plain trees are grown as a forest is. One more pass predicts each row by the members that did not draw it.
"""

from functools import partial
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import log_softmax

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, NoWeightError, Roles
from dmlx.data.plan import Block
from dmlx.data.roles import weights_of
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError, ParameterError
from dmlx.metrics.regression import squares_of
from dmlx.models.base import Classifier, Regressor, Supervised
from dmlx.models.ensemble.base import DOCSTRING_TEXTS, Ensemble, MemberSpec, fit_members, votes_of
from dmlx.models.foreign.adapter import ForeignModel
from dmlx.models.jobs import reseeded
from dmlx.models.pipeline import Chain
from dmlx.models.trees.budget import check_model_size
from dmlx.models.trees.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from dmlx.models.trees.estimator import N_ESTIMATORS
from dmlx.models.trees.out_of_bag import OutOfBagMixin, OutOfBagScore, mean_predictions
from dmlx.models.trees.plans import grow_forest
from dmlx.models.trees.resampling import check_max_samples, count_draws, plan_bootstrap
from dmlx.models.trees.training import RowSampler
from dmlx.models.trees.weights import summarise_weights
from dmlx.plots.specs import ChartSpec
from dmlx.sampling.bootstrap import expected_draws, thinned
from dmlx.sampling.streams import permutation, stream_key

_NEEDS = "oob_score=True and members that leave rows out"

_fill_docstring = fill_docstring(
    **DOCSTRING_TEXTS,
    resamples="""
        n_estimators : int, default 10
            The number of members, up to 100,000.
        max_samples : int or float, optional
            The draws for each member, as a number or as a fraction of the rows. The default is one draw for each row.
        max_features : int or float, default 1.0
            The features that each member sees, as a number or as a fraction.
        bootstrap : bool, default True
            Draw the rows with replacement.
        """,
    oob_score="""
        oob_score : bool, default True
            Predict each training row by the members that did not draw it, and score that. It costs one more pass.
        """,
    bagging_attributes="""
        estimators_features_ : list of ndarray
            The positions of the features that each member saw.
        n_never_oob_ : int
            The number of rows that every member drew, which `oob_score_` leaves out.
        """,
)


class Bag(NamedTuple):
    """One member's rows and features."""

    number: int
    draws: RowSampler  # without replacement, its rate is the chance that an observation is kept
    with_replacement: bool
    weight: str | None  # the column of the rows' own weights
    features: np.ndarray  # ascending positions

    def resampled_weights(self, block: Block) -> np.ndarray:
        """Return the weight of each of the block's rows in this member. It is 0 for a row that is left out."""
        draws = self.draws
        start = block.start
        stop = start + block.rows.num_rows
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


class _Bagging(OutOfBagMixin, Ensemble):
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
        n_rows = len(data.table)
        n_features = len(data.features)
        check_max_samples(self.max_samples, data)
        n_seen = self._n_features_seen(n_features)
        draws = self._plan_draws(data)
        n_draws = draws.n_draws or n_rows
        bags = [self._bag(number, draws, data.roles.weight, n_features, n_seen) for number in range(self.n_estimators)]
        spec = self._member_spec(data, all_features=n_seen == n_features)
        if self.bootstrap and _are_forest_trees(spec):
            members = _grow_as_forest(spec, data, draws, len(bags))
        else:
            gathers_resample = isinstance(spec.member, ForeignModel)
            fit = partial(_fit_member, spec, len(bags), engine.max_model_bytes())
            members = fit_members(data, spec, fit, bags, n_rows_in_memory=n_draws if gathers_resample else n_rows)
        self.estimators_ = [member for member in members if member is not None]
        if not self.estimators_:
            raise DmlxError("Every resample holds only rows of weight 0. Filter those rows out, or raise max_samples.")
        leaves_rows_out = self.bootstrap or draws.rate is not None or n_draws < n_rows
        if self.oob_score and leaves_rows_out:
            self._score_out_of_bag(data, [bag for bag in bags if members[bag.number] is not None])

    def _n_features_seen(self, n_features: int) -> int:
        requested = self.max_features
        if requested > (n_allowed := max(n_features, len(self.columns_))):  # some columns may be left out
            message = f"max_features is {requested:,}, but there are only {n_allowed:,} features."
            raise ParameterError(message, "max_features")
        if isinstance(requested, Integral):
            return min(int(requested), n_features)
        return max(1, round(requested * n_features))

    def _plan_draws(self, data: Dataset) -> RowSampler:
        """Return how rows are drawn. Without replacement, a row of weight 10 is ten observations to draw from."""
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
        sums = data.blocks().map(_score_block, engine.broadcast("model", self), bags, data.roles, not data.is_lazy)
        score = engine.compute_one(sums.reduce("out-of-bag", OutOfBagScore.merge))
        self._keep_out_of_bag_score(score, data, partial(_predict_blocks, data, self, bags))

    @property
    def estimators_features_(self) -> list[np.ndarray]:
        """The positions of the features that each member saw."""
        names = [column.name for column in self._feature_columns]
        return [np.flatnonzero(self._by_column(np.isin(names, member.input_columns))) for member in self.estimators_]

    def _average(self, rows: pa.Table) -> np.ndarray:
        total = self._zeros(rows.num_rows)
        rows = self._rows_for_members(rows)
        for member in self.estimators_:
            total += self._contribution(member, rows)
        return total / len(self.estimators_)

    def _zeros(self, n_rows: int) -> np.ndarray:
        raise NotImplementedError

    def _contribution(self, member: Any, rows: pa.Table) -> np.ndarray:
        """Return what one member adds to the average, shaped like `_zeros`."""
        raise NotImplementedError

    def report_items(self) -> list[ChartSpec]:
        """Return the charts and tables that a report shows for the fitted model."""
        items = super().report_items()
        return [*items, self._out_of_bag_facts()] if hasattr(self, "oob_score_") else items


def _are_forest_trees(spec: MemberSpec) -> bool:
    """Return whether the members are unweighted trees on all the features, whose rules no resample changes."""
    tree = spec.member
    if type(tree) not in (DecisionTreeClassifier, DecisionTreeRegressor) or not spec.is_binned:
        return False
    params = tree.get_params(deep=False)
    are_counts = all(isinstance(params[name], Integral) for name in ("min_samples_leaf", "min_samples_split"))
    return are_counts and spec.roles.weight is None and params.get("class_weight") is None


def _grow_as_forest(spec: MemberSpec, data: Dataset, draws: RowSampler, n_members: int) -> list[Any]:
    """Return the members, grown from one binned table as a forest's trees are. That spares each a fit of its own."""
    members = [reseeded(spec.member, spec.seed, number) for number in range(n_members)]
    plan, _ = members[0]._prepare(data, n_members, draws)
    seeds = np.array([member.random_state for member in members])
    grown, _ = grow_forest(plan._replace(params=plan.params._replace(own_seeds=seeds)))
    shared = {"columns_": data.columns, "has_names_": spec.has_names, "edges_": members[0].edges_}
    shared |= {} if data.roles.classes is None else {"labels_": data.roles.classes}
    for member, tree in zip(members, grown, strict=True):
        vars(member).update(shared)
        member._keep_trees([tree])
    return members


def _fit_member(spec: MemberSpec, n_members: int, max_bytes: int, table: Table, bag: Bag) -> Supervised | None:
    """Return the member for `bag`, or None if its resample holds only rows of weight 0.

    A member is refused if `n_members` of its size would take more than `max_bytes`.
    """
    name = table.unused_name("drawn")
    needs = [] if bag.weight is None else [bag.weight]
    offsets = table.source_batch_offsets()
    resample = table.derive([(name, pa.float64())], _drawn_weights, needs, bag, per_source_batch=offsets)
    features = [spec.features[position] for position in bag.features]
    try:
        member = spec._replace(features=features).with_roles(weight=name).fit(resample, bag.number)
    except NoWeightError:
        return None
    final = member.final if isinstance(member, Chain) else member
    if trees := getattr(final, "trees_", None):
        check_model_size(sum(tree.nbytes for tree in trees) // len(trees), n_members * len(trees), max_bytes)
    return member


def _drawn_weights(rows: pa.Table, start: int, bag: Bag) -> list[np.ndarray]:
    return [bag.resampled_weights(Block(start, rows))]


def _predict_out_of_bag(block: Block, model: _Bagging, bags: list[Bag]) -> np.ndarray:
    """Return each row's average over the members that did not draw it, or NaN."""
    rows = model._binned_if_shared(block.rows).combine_chunks()
    totals = model._zeros(block.rows.num_rows)
    n_members = np.zeros(block.rows.num_rows)
    for member, bag in zip(model.estimators_, bags, strict=True):
        held_out = np.flatnonzero(bag.resampled_weights(block) == 0)
        totals[held_out] += model._contribution(member, rows.take(held_out))
        n_members[held_out] += 1
    return mean_predictions(totals, n_members)


def _predict_blocks(data: Dataset, model: _Bagging, bags: list[Bag]) -> engine.Blocks:
    return data.blocks().map(_predict_out_of_bag, engine.broadcast("model", model), bags)


def _score_block(block: Block, model: _Bagging, bags: list[Bag], roles: Roles, keep_rows: bool) -> OutOfBagScore:
    means = _predict_out_of_bag(block, model, bags)
    is_scored = ~np.isnan(means if means.ndim == 1 else means[:, 0])
    truth = roles.targets(block)[is_scored]
    predicted = means[is_scored]
    if isinstance(model, Classifier):  # a wrong class is an error of 1, so the squared errors count the wrong rows
        predicted = model._choose(predicted) != truth
        truth = np.zeros(len(truth))
    weights = weights_of(block, roles.sample_weight)
    with np.errstate(over="ignore"):  # a target beyond 1e154 has no finite square
        squares = squares_of(truth, predicted, None if weights is None else weights[is_scored])
    return OutOfBagScore(squares.errors, squares.truth, int((~is_scored).sum()), [means] if keep_rows else [])


@_fill_docstring
class BaggingClassifier(Classifier, _Bagging):
    """Bagging of any classifier: copies are fitted on resamples of the rows, and their predictions are averaged.

    Parameters
    ----------
    estimator : classifier, optional
        The member: a dmlx or scikit-learn classifier, a Pipeline or a search. The default is a fully grown tree.
    $resamples
    voting : {"soft", "hard"}, default "soft"
        Average the members' probabilities, or count their votes. Members without probabilities always vote.
    $oob_score
    $class_weight
    $categorical_features
    $n_jobs
    $random_state

    Attributes
    ----------
    $member_attributes
    $bagging_attributes
    oob_score_ : float
        The out-of-bag accuracy, weighted by `sample_weight`.
    oob_decision_function_ : array of shape (n_rows, n_classes)
        Each training row's out-of-bag class shares, or NaN. It is lazy for lazy data, and is never saved.
    $classes_

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[x] for x in range(20)], ["low"] * 10 + ["high"] * 10
    >>> model = dmlx.BaggingClassifier(n_estimators=5).fit(X, y)
    >>> model.predict([[2], [17]]).tolist()
    ['low', 'high']
    """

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
            logits = member._logits(rows) if self._votes_soft(member) else None
            if logits is None:
                return None
            if logits.ndim == 1:
                logits = np.column_stack([np.zeros_like(logits), logits])
            positions = member._positions_in(self.labels_)
            if len(positions) == 1:  # a member that drew only one class is sure of it
                logits = logits[:, :1]
            total[:, positions] = np.logaddexp(total[:, positions], log_softmax(logits, axis=1))
        return total

    def _choose(self, scores: np.ndarray) -> np.ndarray:
        """Choose from the averaged probabilities as a member does from its own, so that its threshold applies."""
        for member in self.estimators_:
            if self._votes_soft(member) and len(member.labels_) == len(self.labels_):
                return member._choose(scores)
        return super()._choose(scores)

    def _votes_soft(self, member: Classifier) -> bool:
        return self.voting == "soft" and member.has_probabilities

    def _zeros(self, n_rows: int) -> np.ndarray:
        return np.zeros((n_rows, len(self.labels_)))

    def _contribution(self, member: Classifier, rows: pa.Table) -> np.ndarray:
        if self._votes_soft(member):
            return member._for_classes(member._class_scores(rows), self.labels_)
        return votes_of(member, rows, self.labels_)[:, None] == np.arange(len(self.labels_))


@_fill_docstring
class BaggingRegressor(Regressor, _Bagging):
    """Bagging of any regressor: copies are fitted on resamples of the rows, and their predictions are averaged.

    Parameters
    ----------
    estimator : regressor, optional
        The member: a dmlx or scikit-learn regressor, a Pipeline or a search. The default is a fully grown tree.
    $resamples
    $oob_score
    $categorical_features
    $n_jobs
    $random_state

    Attributes
    ----------
    $member_attributes
    $bagging_attributes
    oob_score_ : float
        The out-of-bag R², weighted by `sample_weight`.
    oob_prediction_ : array of shape (n_rows,)
        Each training row's out-of-bag prediction, or NaN. It is lazy for lazy data, and is never saved.

    Examples
    --------
    >>> import dmlx
    >>> X, y = [[x] for x in range(20)], [0.0] * 10 + [5.0] * 10
    >>> model = dmlx.BaggingRegressor(n_estimators=5).fit(X, y)
    >>> model.predict([[2], [17]]).tolist()
    [0.0, 5.0]
    """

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

    def _contribution(self, member: Regressor, rows: pa.Table) -> np.ndarray:
        return member._predict(rows)
