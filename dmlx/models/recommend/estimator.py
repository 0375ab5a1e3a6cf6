"""The base class of the recommenders: their input, the fallback for unknown ids, their lists and their scoring.

A subclass implements `_learn`, and then works only on the codes of known users and items. Beyond eight million rows,
what the users have seen is a `SpreadMatrix`. See `spread` for the tasks of such a model.
"""

import math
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
from dmlx.data.inputs import is_lazy
from dmlx.data.output import to_dask_array
from dmlx.data.plan import Block
from dmlx.data.profile import ColumnProfile, Weights
from dmlx.data.records import has_form
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError, ParameterError, suggestion
from dmlx.models.group_scores import ScoredByUnit, UnitScores
from dmlx.models.inference import feature_table, per_row
from dmlx.models.predict import predict
from dmlx.models.recommend import scoring, spread
from dmlx.models.recommend.ids import UNKNOWN, Ids
from dmlx.models.recommend.lists import (
    ListFormat,
    ListMaker,
    ListRequest,
    Lists,
    TopScores,
    by_popularity,
    lists_from,
    lists_on_workers,
    same_scores,
    zip_with_value,
)
from dmlx.models.recommend.ratings import (
    USE_LARGER_WORKERS,
    Biases,
    RatingColumns,
    Ratings,
    RatingSummary,
    find_ids,
    fit_biases,
    load_ratings,
    ratings_of_blocks,
    read_if_small,
    zero_biases,
)
from dmlx.models.recommend.requests import allowed_items, list_request
from dmlx.models.recommend.seen import SpreadMatrix, StoredRows
from dmlx.models.recommend.sparse import Sparse
from dmlx.models.recommend.texts import RECOMMENDER_TEXTS
from dmlx.models.recommend.validation import HeldOutRatings
from dmlx.plots.specs import ChartSpec, Facts

MAX_LIST_LENGTH = 10_000_000  # of recommendations or neighbours
_COLUMN_NAME = rules.Rule("a column name", lambda value: isinstance(value, str))
_NOTHING_SEEN = Sparse(np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32))


class Recommender(ScoredByUnit):
    """What the recommenders share."""

    _encodes_rows = False
    _rules: ClassVar[dict[str, rules.Rule]] = {
        "user": _COLUMN_NAME,
        "item": _COLUMN_NAME,
        "implicit": rules.BOOLEAN,
        "compress_amounts": rules.BOOLEAN,
        "bias_regularization": rules.number(0),
        "min_relevant": rules.Rule("a number", rules.number(-1e300).accepts) | rules.NONE,
    }
    default_metrics = ("precision@10", "recall@10", "ndcg@10")
    unit = "user"
    _keeps_values: ClassVar[bool]  # whether scores are computed from the values in `seen_`
    _reads_other_users: ClassVar[bool] = False  # whether a user's scores need other users' rows of `seen_`
    _all_seen: StoredRows | None = None  # those rows, in a task's copy of a model with a `SpreadMatrix`
    user: str
    item: str
    implicit: bool
    compress_amounts: bool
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
        """Predict the rating, or for implicit feedback a score, of each (user, item) row.

        Parameters
        ----------
        X : table
            Rows with the user column and the item column. An unknown id gets the baseline or the item's popularity.

        Returns
        -------
        ndarray or dask.array.Array of shape (n_rows,)
            An array for in-memory `X`, and otherwise a Dask array. Ratings lie within the range seen in training.
        """
        if not self._is_spread:
            return per_row(self, "_predict", X)
        if not self._keeps_values:
            return per_row(self._with_seen(), "_predict", X)
        scored = predict(self, X)
        if not is_lazy(X):
            return scored.to_arrow().column(0).to_numpy()
        return to_dask_array(scored.blocks().map(_first_column), len(scored), 1, np.empty(0), "predict")

    @fill_docstring(**RECOMMENDER_TEXTS)
    def recommend(self, users: Any = None, n: int = 10, *, items: Any = None, exclude_seen: bool = True) -> Table:
        """Return the best items for each user. Ties go to the more popular item.

        Parameters
        ----------
        users : id, sequence of ids or table, optional
            The users, or a table with the user column. The default is all known users.
        $n
        items : id, sequence of ids or table, optional
            The only items that may be listed, such as those in stock. Those that the model does not know are skipped.
        exclude_seen : bool, default True
            Whether to leave out the items that the user had in the training data.

        Returns
        -------
        Table
            The user column, the item column, score and rank. The scores are not clipped to the range of the ratings.
        """
        check_is_fitted(self)
        rules.BOOLEAN.check("exclude_seen", exclude_seen)
        allowed = None if items is None else allowed_items(items, self.items_, self.item)
        model = self.frozen_copy()  # the lists may be computed again after a later fit
        if self._is_spread:
            make_maker = methodcaller("_list_maker", exclude_seen, allowed)
            make_lists = partial(
                lists_on_workers, partial(spread.zip_with_models, model, make_maker, attrgetter("codes"))
            )
        else:
            make_lists = partial(lists_from, model._list_maker(exclude_seen, allowed))
        return self._lists(make_lists, "user", users, ListFormat(self.items_, n, (self.user, self.item)))

    @fill_docstring(**RECOMMENDER_TEXTS)
    def similar_items(self, items: Any = None, n: int = 10) -> Table:
        """Return the items that are most like each item. An unknown item gets the most popular ones, with score 0.

        Parameters
        ----------
        items : id, sequence of ids or table, optional
            The items, or a table with the item column. The default is all known items.
        $n

        Returns
        -------
        Table
            The item column, the same name after ``similar_``, score and rank.
        """
        check_is_fitted(self)
        similar = self.frozen_copy()._similar("item")
        maker = ListMaker(similar, np.zeros(len(self.items_)), by_popularity(self.item_counts_))
        form = ListFormat(self.items_, n, (self.item, f"similar_{self.item}"))
        return self._lists(partial(lists_from, maker), "item", items, form)

    @fill_docstring(**RECOMMENDER_TEXTS)
    def similar_users(self, users: Any = None, n: int = 10) -> Table:
        """Return the users who are most like each user. An unknown user gets the most active ones, with score 0.

        Parameters
        ----------
        users : id, sequence of ids or table, optional
            The users, or a table with the user column. The default is all known users.
        $n

        Returns
        -------
        Table
            The user column, the same name after ``similar_``, score and rank.
        """
        check_is_fitted(self)
        similar = self.frozen_copy()._similar("user")
        maker = ListMaker(similar, np.zeros(len(self.users_)), by_popularity(np.diff(self.seen_.starts)))
        form = ListFormat(self.users_, n, (self.user, f"similar_{self.user}"))
        return self._lists(partial(lists_from, maker), "user", users, form)

    @property
    def user_ids_(self) -> np.ndarray:
        """The known users, sorted. They give the order of the rows of every attribute by user."""
        return self.users_.values.to_numpy(zero_copy_only=False)

    @property
    def item_ids_(self) -> np.ndarray:
        """The known items, sorted. They give the order of the rows of every attribute by item."""
        return self.items_.values.to_numpy(zero_copy_only=False)

    def check_params(self) -> None:
        """Raise a `ParameterError` for the first bad parameter. No data is needed."""
        super().check_params()
        if self.user == self.item:
            raise ParameterError(f"user and item both name the column {self.item!r}.", "item")

    def check_metrics(self, metrics: Sequence[Any]) -> None:
        """Raise a `DmlxError` for a metric that this model cannot give. No data is needed."""
        for name in metrics:
            scoring.check_metric(name)
            if self.implicit and name in scoring.ERROR_METRICS:
                raise _needs_ratings(name)

    def check_roles(self, inputs: Inputs) -> None:
        """Raise what `fit` would for a bad id or rating. This takes one pass."""
        find_ids(inputs.table, self._columns(inputs))

    def unit_scores(self, inputs: Inputs, metrics: Sequence[str]) -> UnitScores:
        """Return each held-out user's sums for `metrics`, for the model and for its baseline."""
        check_is_fitted(self)
        self.check_metrics(metrics)
        error_metrics = [name for name in metrics if name in scoring.ERROR_METRICS]
        if error_metrics and (self.is_implicit_ or not inputs.target):
            raise _needs_ratings(error_metrics[0])
        table = feature_table(self, inputs.table, inputs.has_names, ignore=[inputs.target] if inputs.target else [])
        columns = self._columns(Inputs(table, inputs.target, inputs.weight))._replace(is_implicit=self.is_implicit_)
        for_scoring = methodcaller("_for_scoring", with_lists=len(error_metrics) < len(metrics))
        groups = grouped_blocks(table, columns.user, columns.names, "user", singly=self._is_spread)
        if self._is_spread:
            paired = spread.zip_groups(self, for_scoring, groups, columns.user)
        else:
            paired = zip_with_value(for_scoring(self.frozen_copy()), groups)
        return scoring.score_by_user(paired, columns, list(dict.fromkeys(metrics)))

    def report_items(self) -> list[ChartSpec]:
        """Return what a report shows: the size of the training data."""
        n_pairs = int(self.seen_.starts[-1])
        facts: dict[str, Any] = {
            "feedback": "implicit" if self.is_implicit_ else "explicit",
            "users": len(self.users_),
            "items": len(self.items_),
            "distinct pairs": n_pairs,
            "density": n_pairs / (len(self.users_) * len(self.items_)),
        }
        return [Facts("Training data", facts)]

    # What each recommender implements

    def _bytes_per_worker(self, n_users: int, n_items: int) -> int:
        """Return roughly how much memory each worker needs for the subclass's state."""
        raise NotImplementedError

    def _seconds_to_predict(self, n_rows: int) -> float:
        """Scoring ranks all the items for each user, and may need ratings that the workers hold."""
        return math.inf

    def _seconds_to_learn(self, rows_per_user: np.ndarray, rows_per_item: np.ndarray) -> float:
        """Return roughly how long `_learn` takes on one core."""
        raise NotImplementedError

    def _choose_settings(self, held_out: Callable[[], HeldOutRatings | None], summary: RatingSummary) -> None:
        """Settle what the parameters leave open.

        ``held_out()`` splits the table, or gives None if it is small or holds no explicit ratings.
        """
        raise NotImplementedError

    def _learn(self, ratings: Ratings) -> None:
        """Set the subclass's state, and `seen_`."""
        raise NotImplementedError

    def _pair_scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the score of each pair of a known user and a known item."""
        raise NotImplementedError

    def _row_scorer(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from some users to their `_pair_scores` with every item."""
        raise NotImplementedError

    def _similar(self, role: str) -> Callable[[np.ndarray, int], Lists]:
        """Return a function that lists the n most similar others of some known "user" or "item" codes."""
        raise NotImplementedError

    # Fitting

    def _columns(self, inputs: Inputs) -> RatingColumns:
        if inputs.weight is not None:
            raise DmlxError(f"{type(self).__name__} takes no sample weights. For amounts of use, pass implicit=True.")
        if self.min_relevant is not None and inputs.target is None:
            raise ParameterError("min_relevant needs a column of ratings or amounts.", "min_relevant")
        available = [name for name in inputs.table.columns if name != inputs.target]
        for role, name in (("user", self.user), ("item", self.item)):
            if name not in available:
                hint = f"Name the {role} column with {role}=. {suggestion(name, available)}"
                raise ParameterError(f"The data has no column {name!r} of {role}s. {hint}", role)
        return RatingColumns(self.user, self.item, inputs.target, bool(self.implicit) or inputs.target is None)

    def _load(self, inputs: Inputs) -> Dataset:
        """Skip the profile. Ids need none, and may have more levels than a feature may."""
        fields = inputs.table.schema_of(self._columns(inputs).names[:2])
        n_rows = len(inputs.table)
        ids = [ColumnProfile(Column(field.name, holds(field.type) or "text"), "categorical") for field in fields]
        roles = Roles(inputs.target, None, None, None, None)
        return Dataset(inputs.table, roles, ids, None, Weights(n_rows, 0, n_rows, n_rows), inputs.is_lazy)

    def _fit(self, data: Dataset) -> None:
        columns = self._columns(Inputs(data.table, data.roles.target))
        blocks = read_if_small(data.table, columns)
        ids = find_ids(data.table, columns, blocks)
        (users, rows_per_user), (items, rows_per_item) = ids
        subject = f"The model holds {len(users):,} users and {len(items):,} items"
        engine.require_on_worker(self._bytes_per_worker(len(users), len(items)), subject, USE_LARGER_WORKERS)
        seconds = math.inf if blocks is None else self._seconds_to_learn(rows_per_user, rows_per_item)
        with engine.in_driver_if_short(lambda: seconds):
            if blocks is not None and engine.shares_memory():
                ratings = ratings_of_blocks(blocks, columns, ids)
            else:
                ratings = load_ratings(data.table, columns, ids, len(data.table) <= engine.tuning.max_collected_ratings)
            self.is_implicit_ = columns.is_implicit
            split = partial(HeldOutRatings.of, data.table, columns, ratings)
            self._choose_settings(lambda: None if columns.is_implicit else split(), ratings.summary)
            self._fit_ratings(ratings)

    def _fit_ratings(self, ratings: Ratings) -> None:
        self.users_ = ratings.users
        self.items_ = ratings.items
        self.item_counts_ = ratings.summary.item_counts
        self.rating_range_ = ratings.summary.range
        self.baseline_ = zero_biases(ratings) if self.is_implicit_ else fit_biases(ratings, self.bias_regularization)
        self._learn(ratings.compressed() if self.is_implicit_ and self.compress_amounts else ratings)
        # The parts of a spread matrix descend from the shards, and would keep them in memory.
        engine.release([*ratings.by_user.tasks, *ratings.by_item.tasks])

    def _check_state(self) -> None:
        n_users = len(self.users_)
        n_items = len(self.items_)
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

    # What the users have seen

    @property
    def _is_spread(self) -> bool:
        return isinstance(getattr(self, "seen_", None), SpreadMatrix)

    @property
    def _seen(self) -> Sparse:
        return self.seen_.collected if isinstance(self.seen_, SpreadMatrix) else self.seen_

    def _with_seen(self, seen: Sparse = _NOTHING_SEEN) -> Self:
        model = copy(self)
        model.seen_ = seen
        return model

    # Predicting

    @available_if(attrgetter("_is_spread"))
    def _predicted_table(self, table: Table, kept: list[str], fields: list[tuple[str, pa.DataType]]) -> Table:
        """Return the table for `dmlx.predict`. The rows are shuffled to their users' ratings, and the scores back."""
        if not self._keeps_values or not len(table):
            return predict(self._with_seen(), table, kept)
        return with_placed(table, pa.schema(fields), spread.pair_scores(self, table)).select([*kept, fields[0][0]])

    def _predict(self, rows: pa.Table) -> np.ndarray:
        block = Block(0, rows)
        user, item = self.input_columns
        return self._predict_codes(self.users_.codes(block, user, "user"), self.items_.codes(block, item, "item"))

    def _predict_codes(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = self._fallback(users, items)
        is_known = (users != UNKNOWN) & (items != UNKNOWN)
        scores[is_known] = self._pair_scores(users[is_known], items[is_known])
        return scores if self.is_implicit_ else scores.clip(*self.rating_range_)

    def _predict_baseline(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        return self.baseline_.predict(users, items).clip(*self.rating_range_)

    def _fallback(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the baseline or, for implicit feedback, the share of the users who have the item."""
        return self._popularity(items) if self.is_implicit_ else self.baseline_.predict(users, items)

    def _popularity(self, items: np.ndarray) -> np.ndarray:
        return np.where(items == UNKNOWN, 0, self.item_counts_[items]) / len(self.users_)

    def _output_fields(self, classes: pa.Array | None = None) -> list[tuple[str, pa.DataType]]:
        return [("prediction", pa.float64())]

    def _outputs(self, rows: pa.Table, classes: pa.Array | None = None) -> list[Any]:
        return [self._predict(rows)]

    # Lists

    @property
    def _lists_by_rating(self) -> bool:
        return not self.is_implicit_

    def _list_maker(self, exclude_seen: bool = True, allowed: np.ndarray | None = None) -> ListMaker:
        items = np.arange(len(self.items_))
        tie_order = by_popularity(self.item_counts_)
        best = TopScores(self._row_scorer(), tie_order, self._seen if exclude_seen else None, allowed)
        unknown = np.full_like(items, UNKNOWN)
        fallback = self._fallback(unknown, items) if self._lists_by_rating else self._popularity(items)
        return ListMaker(best, fallback, tie_order if allowed is None else tie_order[allowed[tie_order]])

    def _popularity_list_maker(self) -> ListMaker:
        counts = self.item_counts_.astype(np.float64)
        tie_order = by_popularity(self.item_counts_)
        return ListMaker(TopScores(partial(same_scores, counts), tie_order, self._seen), counts, tie_order)

    def _for_scoring(self, with_lists: bool) -> scoring.ModelAndBaseline:
        makers = (self._list_maker(), self._popularity_list_maker()) if with_lists else ()
        predictors = self._predict_codes, self._predict_baseline
        return scoring.ModelAndBaseline(self.users_, self.items_, self._seen, predictors, makers, self.min_relevant)

    def _lists(
        self, make_lists: Callable[[ListRequest, ListFormat], Table], role: str, given: Any, form: ListFormat
    ) -> Table:
        """Return the lists for the ids that the caller has `given`."""
        rules.whole(1, MAX_LIST_LENGTH).check("n", form.n)
        known = self.users_ if role == "user" else self.items_
        request, table = list_request(given, known, getattr(self, role), role)
        with engine.span(type(self).__name__):
            lists = make_lists(request, form._replace(n=int(form.n)))
        return lists if table is None else lists.as_outputs_for(table)


def _needs_ratings(metric: str) -> DmlxError:
    return DmlxError(f"{metric} needs explicit ratings, in training and in the scored rows. Use ndcg@10 or the like.")


def _first_column(block: Block) -> np.ndarray:
    return block.rows.column(0).to_numpy()
