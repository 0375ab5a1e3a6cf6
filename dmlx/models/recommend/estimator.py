"""What the recommenders share: their input, the fallback for unknown ids, lists, and scoring.

A recommender implements `_learn`, and then works on codes of known users and items alone. Past eight
million rows, what the users have seen is a `SpreadMatrix`. A task then works with a copy of the model that has only the
rows of its own users.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.columns import Column, holds
from dmlx.data.dataset import Dataset, Inputs, Roles
from dmlx.data.groups import grouped_blocks, with_placed
from dmlx.data.inputs import as_table, has_column_names, is_lazy, one_column
from dmlx.data.output import to_dask_array
from dmlx.data.plan import Block
from dmlx.data.profile import ColumnProfile, Weights
from dmlx.data.records import has_form
from dmlx.data.schemas import conform, plain_type
from dmlx.data.table import Table
from dmlx.engine.backends import release
from dmlx.errors import DmlxError, ParameterError, suggestion
from dmlx.models.group_scores import ScoredByUnit, UnitScores
from dmlx.models.inference import feature_table, per_row
from dmlx.models.predict import predict
from dmlx.models.recommend import scoring, seen
from dmlx.models.recommend.ids import UNKNOWN, Ids
from dmlx.models.recommend.lists import (
    Lister,
    Lists,
    Request,
    TopScores,
    beside_shared,
    by_popularity,
    codes_of,
    list_table,
    list_with,
    same_scores,
)
from dmlx.models.recommend.ratings import (
    BYTES_TO_COLLECT,
    Biases,
    Columns,
    Ratings,
    find_ids,
    fit_biases,
    load_ratings,
    no_biases,
    require_room,
)
from dmlx.models.recommend.seen import SpreadMatrix
from dmlx.models.recommend.sparse import Sparse
from dmlx.plots.specs import ChartSpec, Facts

MOST_LISTED = 10_000_000  # entries in one list of recommendations or neighbours
_NAME = rules.Rule("a column name", lambda value: isinstance(value, str))
_MOST_COLLECTED = 2**23  # rows. It decides the form of the saved model, so it cannot follow the cluster
_NOTHING = Sparse(np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32))


class Recommender(ScoredByUnit):
    _rules: ClassVar[dict[str, rules.Rule]] = {
        "user": _NAME,
        "item": _NAME,
        "implicit": rules.BOOLEAN,
        "bias_regularization": rules.number(0),
        "min_relevant": rules.Rule("a number", rules.number(-1e300).accepts) | rules.NONE,
    }
    default_metrics = ("precision@10", "recall@10", "ndcg@10")
    unit = "user"
    _keeps_values: ClassVar[bool]  # whether scores are computed from `seen_`
    _can_spread: ClassVar[bool] = True  # whether they need no more of it than the user's own row
    user: str
    item: str
    implicit: bool
    bias_regularization: float
    min_relevant: float | None

    users_: Ids
    items_: Ids
    seen_: Sparse | SpreadMatrix  # (users, items)
    rating_range_: tuple[float, float]
    baseline_: Biases  # all zero for implicit feedback

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the recommender on all the rows of `X`.

        Parameters
        ----------
        X : table
            Anything that `dmlx.as_table` takes, with the user column and the item column.
        y : str or array-like, optional
            The ratings: the name of a column of `X`, or an array beside in-memory `X`. Without it, each row is one
            event.
        sample_weight : None
            Weights are refused. Pass amounts of use as `y`, with ``implicit=True``.
        groups : str or array-like, optional
            Says which rows belong together. A recommender holds out no rows, so the groups do not change it.

        Returns
        -------
        self
        """
        return self.fit_inputs(Inputs.of(X, y, sample_weight, groups))

    def predict(self, X: Any) -> Any:
        """The rating, or for implicit feedback a score, of each (user, item) row. It is a Dask array for lazy `X`."""
        if not self._is_spread:
            return per_row(self, "_predict", X)
        if not self._keeps_values:
            return per_row(self._having_seen(), "_predict", X)
        scored = predict(self, X)
        if not is_lazy(X):
            return scored.to_arrow().column(0).to_numpy()
        return to_dask_array(scored.blocks().map(seen.only_column), len(scored), 1, np.empty(0), "predict")

    def recommend(self, users: Any = None, n: int = 10, *, exclude_seen: bool = True) -> Table:
        """The `n` best items for each of `users`, or for all known users: columns user, item, score and rank.

        `users` is one id, a sequence of them, or a table with the user column.
        """
        check_is_fitted(self)
        rules.BOOLEAN.check("exclude_seen", exclude_seen)
        model = self.frozen_copy()  # The lists may be computed again after a later fit.
        if not self._is_spread:
            return self._lists(list_with, model._recommender(exclude_seen), users, "user", self.items_, n, "item")
        pair = partial(model._beside, methodcaller("_recommender", exclude_seen), attrgetter("codes"))
        return self._lists(list_table, pair, users, "user", self.items_, n, "item")

    def similar_items(self, items: Any = None, n: int = 10) -> Table:
        """The `n` items most like each of `items`, or each known item: columns item, similar_item, score and rank."""
        check_is_fitted(self)
        lister = Lister(
            self.frozen_copy()._similar("item"), np.zeros(len(self.items_)), by_popularity(self.item_counts_)
        )
        return self._lists(list_with, lister, items, "item", self.items_, n, "similar_item")

    def similar_users(self, users: Any = None, n: int = 10) -> Table:
        """The `n` users most like each of `users`, or each known user: columns user, similar_user, score and rank."""
        check_is_fitted(self)
        similar = self.frozen_copy()._similar("user")
        lister = Lister(similar, np.zeros(len(self.users_)), by_popularity(np.diff(self.seen_.starts)))
        return self._lists(list_with, lister, users, "user", self.users_, n, "similar_user")

    @property
    def user_ids_(self) -> np.ndarray:
        """The known users, sorted: the rows of every attribute by user."""
        return self.users_.values.to_numpy(zero_copy_only=False)

    @property
    def item_ids_(self) -> np.ndarray:
        """The known items, sorted: the rows of every attribute by item."""
        return self.items_.values.to_numpy(zero_copy_only=False)

    def check_params(self) -> None:
        super().check_params()
        if self.user == self.item:
            raise ParameterError(f"user and item both name the column {self.item!r}.", "item")

    def check_metrics(self, metrics: Sequence[Any]) -> None:
        for name in metrics:
            scoring.check_metric(name)
            if self.implicit and name in scoring.ERRORS:
                raise _needs_ratings(name)

    def check_roles(self, inputs: Inputs) -> None:
        find_ids(inputs.table, self._columns(inputs))

    def unit_scores(self, inputs: Inputs, metrics: Sequence[str]) -> UnitScores:
        check_is_fitted(self)
        self.check_metrics(metrics)
        if (errors := [name for name in metrics if name in scoring.ERRORS]) and (
            self.is_implicit_ or not inputs.target
        ):
            raise _needs_ratings(errors[0])
        table = feature_table(self, inputs.table, inputs.has_names, ignore=[inputs.target] if inputs.target else [])
        columns = self._columns(Inputs(table, inputs.target, inputs.weight))._replace(is_implicit=self.is_implicit_)
        judge = methodcaller("_judged", len(errors) < len(metrics))
        groups = grouped_blocks(table, columns.user, columns.names, "user", singly=self._is_spread)
        if self._is_spread:
            users = engine.broadcast("ids", self.users_)
            paired = self._beside(judge, seen.users_of, groups.persist("recommend-rows"), users, columns.user)
        else:
            paired = beside_shared(judge(self.frozen_copy()), groups)
        return scoring.score_by_user(paired, columns, list(dict.fromkeys(metrics)))

    def report_items(self) -> list[ChartSpec]:
        n_users, n_items, n_pairs = len(self.users_), len(self.items_), int(self.seen_.starts[-1])
        facts = {"feedback": "implicit" if self.is_implicit_ else "explicit", "users": n_users, "items": n_items}
        sizes = {"distinct pairs": n_pairs, "density": n_pairs / (n_users * n_items)}
        return [Facts("Training data", facts | sizes)]

    # What each recommender adds.

    def _bytes_held(self, n_users: int, n_items: int) -> int:
        """About what each worker needs for the model's own state."""
        raise NotImplementedError

    def _learn(self, ratings: Ratings) -> None:
        """Set the model's own state, and `seen_`."""
        raise NotImplementedError

    def _pair_scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _row_scores(self) -> Callable[[np.ndarray], np.ndarray]:
        """A function from users to their `_pair_scores` with every item."""
        raise NotImplementedError

    def _similar(self, role: str) -> Callable[[np.ndarray, int], Lists]:
        raise NotImplementedError

    # Fitting.

    def _columns(self, inputs: Inputs) -> Columns:
        if inputs.weight is not None:
            raise DmlxError(f"{type(self).__name__} takes no sample weights. For amounts of use, pass implicit=True.")
        if self.min_relevant is not None and inputs.target is None:
            raise ParameterError("min_relevant needs a column of ratings or amounts.", "min_relevant")
        offered = [name for name in inputs.table.columns if name != inputs.target]
        for role, name in (("user", self.user), ("item", self.item)):
            if name not in offered:
                hint = f"Name the {role} column with {role}=. {suggestion(name, offered)}"
                raise ParameterError(f"The data has no column {name!r} of {role}s. {hint}", role)
        return Columns(self.user, self.item, inputs.target, bool(self.implicit) or inputs.target is None)

    def _load(self, inputs: Inputs) -> Dataset:
        """Ids need no profile, and may have more levels than a feature may."""
        fields, n = inputs.table.schema_of(self._columns(inputs).names[:2]), len(inputs.table)
        ids = [ColumnProfile(Column(field.name, holds(field.type) or "text"), "categorical") for field in fields]
        roles = Roles(inputs.target, None, None, None, None)
        return Dataset(inputs.table, roles, ids, None, Weights(n, 0, n, n), inputs.is_lazy)

    def _fit(self, data: Dataset) -> None:
        columns = self._columns(Inputs(data.table, data.roles.target))
        if not self._can_spread:
            subject = f"A {type(self).__name__} holds all {len(data.table):,} ratings"
            require_room(BYTES_TO_COLLECT * len(data.table), subject, ", or ALSRecommender or ItemBasedRecommender")
        ids = find_ids(data.table, columns)
        n_users, n_items = (len(own) for own, _ in ids)
        require_room(self._bytes_held(n_users, n_items), f"The model holds {n_users:,} users and {n_items:,} items")
        ratings = load_ratings(data.table, columns, ids, not self._can_spread or len(data.table) <= _MOST_COLLECTED)
        self.users_, self.items_, self.is_implicit_ = ratings.users, ratings.items, columns.is_implicit
        self.item_counts_, self.rating_range_ = ratings.item_counts, ratings.range
        self.baseline_ = no_biases(ratings) if self.is_implicit_ else fit_biases(ratings, self.bias_regularization)
        self._learn(ratings)
        release([*ratings.by_user.nodes, *ratings.by_item.nodes])  # the parts of a spread matrix would keep them

    def _check_state(self) -> None:
        n_users, n_items = len(self.users_), len(self.items_)
        if not (
            (len(self.columns_), len(self.rating_range_), type(self.is_implicit_)) == (2, 2, bool)
            and self.users_.is_sound()
            and self.items_.is_sound()
            and has_form(self.baseline_.users, np.float64, n_users)
            and has_form(self.baseline_.items, np.float64, n_items)
            and has_form(self.item_counts_, np.int64, n_items)
            and self.seen_.is_sound(n_users, n_items, self._keeps_values)
        ):
            raise ValueError("its ratings do not match its ids")

    # What the users have seen.

    @property
    def _is_spread(self) -> bool:
        return isinstance(getattr(self, "seen_", None), SpreadMatrix)

    @property
    def _seen(self) -> Sparse:
        return self.seen_.whole if isinstance(self.seen_, SpreadMatrix) else self.seen_

    def _having_seen(self, seen: Sparse = _NOTHING) -> Self:
        (model := copy(self)).seen_ = seen
        return model

    def _beside(self, make: Callable, users_of: Callable, blocks: engine.Blocks, *args: Any) -> engine.Blocks:
        """(block, ``make(a model that has the rows of users_of(block, *args))``) for each."""
        assert isinstance(self.seen_, SpreadMatrix)
        model = engine.broadcast("model", self._having_seen())
        return self.seen_.beside(blocks, users_of, *args).map(_made, make, model)

    # Predicting.

    @available_if(attrgetter("_is_spread"))
    def _predicted_table(self, table: Table, kept: list[str], fields: list[tuple[str, pa.DataType]]) -> Table:
        """For `dmlx.predict`. The rows go to their users' ratings, and the scores come back."""
        if not self._keeps_values or not len(table):
            return predict(self._having_seen(), table, kept)
        ids, names = engine.broadcast("ids", (self.users_, self.items_)), ["user", "item"]
        coded = table.derive([(name, pa.int32()) for name in names], seen.coded, self.input_columns, ids)
        groups = grouped_blocks(coded, "user", names, singly=True).persist("recommend-rows")
        scores = self._beside(attrgetter("_predict_codes"), seen.coded_users, groups).map(seen.scored)
        return with_placed(table, pa.schema(fields), scores).select([*kept, fields[0][0]])

    def _predict(self, rows: pa.Table) -> np.ndarray:
        block, (user, item) = Block(0, rows), self.input_columns
        return self._predict_codes(self.users_.codes(block, user, "user"), self.items_.codes(block, item, "item"))

    def _predict_codes(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores, is_known = self._fallback(users, items), (users != UNKNOWN) & (items != UNKNOWN)
        scores[is_known] = self._pair_scores(users[is_known], items[is_known])
        return scores if self.is_implicit_ else scores.clip(*self.rating_range_)

    def _predict_baseline(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        return self.baseline_.predict(users, items).clip(*self.rating_range_)

    def _fallback(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The biases or, for implicit feedback, the share of users who have the item."""
        if self.is_implicit_:
            return np.where(items == UNKNOWN, 0, self.item_counts_[items]) / len(self.users_)
        return self.baseline_.predict(users, items)

    def _output_fields(self, classes: pa.Array | None = None) -> list[tuple[str, pa.DataType]]:
        return [("prediction", pa.float64())]

    def _outputs(self, rows: pa.Table, classes: pa.Array | None = None) -> list[Any]:
        return [self._predict(rows)]

    def _recommender(self, exclude_seen: bool = True) -> Lister:
        items, preference = np.arange(len(self.items_)), by_popularity(self.item_counts_)
        best = TopScores(self._row_scores(), preference, self._seen if exclude_seen else None)
        return Lister(best, self._fallback(np.full_like(items, UNKNOWN), items), preference)

    def _judged(self, with_lists: bool) -> scoring.Judged:
        listers = (self._recommender(), self._popular()) if with_lists else ()
        predictors = self._predict_codes, self._predict_baseline
        return scoring.Judged(self.users_, self.items_, self._seen, predictors, listers, self.min_relevant)

    def _popular(self) -> Lister:
        counts, preference = self.item_counts_.astype(np.float64), by_popularity(self.item_counts_)
        return Lister(TopScores(partial(same_scores, counts), preference, self._seen), counts, preference)

    def _lists(
        self, make: Callable[..., Table], lister: Any, asked: Any, role: str, listed: Ids, n: int, listed_name: str
    ) -> Table:
        rules.whole(1, MOST_LISTED).check("n", n)
        known = self.users_ if role == "user" else self.items_
        asked = as_table(asked) if _is_table(asked) else asked
        ids = known.values if asked is None else _as_ids(asked, getattr(self, role), role, known.values.type)
        with engine.span(type(self).__name__):
            lists = make(Request(ids, codes_of(known, ids, role)), lister, listed, int(n), (role, listed_name))
        return lists.as_outputs_for(asked) if isinstance(asked, Table) else lists


def _made(paired: tuple[Any, Sparse], make: Callable[[Recommender], Any], model: Recommender) -> tuple[Any, Any]:
    return paired[0], make(model._having_seen(paired[1]))


def _is_table(asked: Any) -> bool:
    """A text or a sequence is taken for ids, never for paths."""
    if isinstance(asked, str | list | tuple) or getattr(asked, "ndim", 2) != 2:
        return False
    return not isinstance(asked, pa.ChunkedArray) and not hasattr(type(asked), "to_frame") and has_column_names(asked)


def _as_ids(asked: Any, column: str, role: str, kind: pa.DataType) -> pa.Array:
    """One id, a sequence of ids, or a table's distinct ids in the order in which they first come."""
    if isinstance(asked, Table):
        runs = engine.compute(asked.blocks([column]).per_partition("recommend-ids", _distinct, column))
        return pa.chunked_array(runs).unique()
    if not hasattr(asked, "__len__") or isinstance(asked, str | bytes):
        asked = [asked]
    values = one_column(sorted(asked) if isinstance(asked, set) else asked, f"{role}s")
    if not len(values):
        return pa.array([], kind)
    schema = pa.schema([(role, plain_type(values.type))])
    return conform(pa.table({role: values}), schema, f"the {role}s")[role].combine_chunks()


def _distinct(blocks: Any, column: str) -> pa.Array:
    return pa.chunked_array([block.rows[column].unique() for block in blocks]).unique()


def _needs_ratings(metric: str) -> DmlxError:
    return DmlxError(f"{metric} needs explicit ratings, in training and in the scored rows. Use ndcg@10 or the like.")
