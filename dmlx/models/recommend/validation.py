"""Ratings that a fit sets aside, on which it chooses the settings that the user left open.

A pair of a user and an item is set aside by a hash of its codes, so the order of the rows changes no choice. The
trial fits are dropped, and the model is then fitted on all the rows.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from sklearn.base import clone

from dmlx import engine
from dmlx.data.dataset import Inputs
from dmlx.data.identity import hashes_of
from dmlx.data.inputs import as_table
from dmlx.data.plan import Block
from dmlx.data.table import Table
from dmlx.models.recommend.ids import Ids
from dmlx.models.recommend.ratings import RatingColumns, Ratings, coded_entries

T = TypeVar("T")

_SHARE = 1 / 8
_MIN_ROWS = 60  # set aside, and also left to train on
_MAX_ROWS = 50_000
_MAX_LISTS = 2000
_ODD_CONSTANT = np.uint64(0x9E3779B97F4A7C15)  # which keeps the pairs (a, b) and (b, a) apart
_CLEARLY_WORSE = 1.0005  # times the least error so far


class HeldOutRatings(NamedTuple):
    """A table of explicit ratings in two parts, with codes in place of its ids."""

    training: Table
    rows: pa.Table
    columns: RatingColumns

    @classmethod
    def of(cls, table: Table, columns: RatingColumns, ratings: Ratings) -> "HeldOutRatings | None":
        """Split `table`, whose matrix is `ratings`. Return None if it has too few pairs to choose anything."""
        n_pairs = int(ratings.summary.user_counts.sum())
        if _SHARE * n_pairs < _MIN_ROWS:
            return None
        share = min(_SHARE, _MAX_ROWS / n_pairs)
        ids = engine.broadcast("ratings-ids", (ratings.users, ratings.items))
        fields = [(columns.user, pa.int32()), (columns.item, pa.int32()), (columns.value, pa.float32())]
        coded = table.derive(fields, _coded, columns.names, columns, ids).select(columns.names)
        pair = columns.names[:2]
        repeated = coded.keep_rows(_is_on_side, pair, share, True).to_arrow().to_pandas()
        rows = pa.table(repeated.groupby(pair, as_index=False).mean())
        if not _MIN_ROWS <= len(rows) <= n_pairs - _MIN_ROWS:
            return None
        return cls(coded.keep_rows(_is_on_side, pair, share, False), rows, columns)

    def fit(self, model: Any, **params: Any) -> Any:
        """Return a copy of `model` with other parameters, fitted on the training part."""
        with engine.span("trial"):
            return clone(model).set_params(**params).fit_inputs(Inputs(self.training, self.columns.value))

    def best(self, trials: Iterable[tuple[T, Any]]) -> tuple[T, Any, bool]:
        """Return the best of some (setting, fitted model), and whether it beats its biases by a standard error.

        The settings must go from cautious to bold. No further one is asked for once the error has risen.
        """
        block = Block(0, self.rows)
        truth = self.columns.values(block)
        least = math.inf
        for setting, model in trials:
            errors = (model.predict(self.rows) - truth) ** 2
            if errors.mean() < least:
                least = errors.mean()
                best_setting, best_model, best_errors = setting, model, errors
            elif errors.mean() > _CLEARLY_WORSE * least:
                break
        users = best_model.users_.codes(block, self.columns.user, "user")
        items = best_model.items_.codes(block, self.columns.item, "item")
        gains = (best_model._predict_baseline(users, items) - truth) ** 2 - best_errors
        return best_setting, best_model, _is_clearly_positive(gains, n_errors=1)

    def prefers_popularity(self, model: Any) -> bool:
        """Return whether popular items hold clearly more of some users' well-rated ones than the lists of `model`."""
        is_liked = self.columns.values(Block(0, self.rows)) >= model.baseline_.mean
        liked = self.rows.filter(is_liked)
        users = hashes_of(liked[self.columns.user])
        if not len(users):
            return False
        liked = liked.filter(users <= np.unique(users)[:_MAX_LISTS][-1])
        sums = model.unit_scores(Inputs(as_table(liked), self.columns.value), ["ndcg@10"]).table.to_pandas()
        return _is_clearly_positive((sums["ndcg@10 (popularity) sum"] - sums["ndcg@10 sum"]).to_numpy(), n_errors=3)


def _is_clearly_positive(values: np.ndarray, n_errors: float) -> bool:
    return bool(values.mean() > n_errors * values.std() / math.sqrt(len(values)))


def _coded(rows: pa.Table, columns: RatingColumns, ids: tuple[Ids, Ids]) -> tuple[np.ndarray, ...]:
    return coded_entries(Block(0, rows), columns, ids)


def _is_on_side(rows: pa.Table, share: float, is_held_out: bool) -> np.ndarray:
    users, items = map(hashes_of, rows.columns)
    return (users * _ODD_CONSTANT + items < share * 2.0**64) == is_held_out
