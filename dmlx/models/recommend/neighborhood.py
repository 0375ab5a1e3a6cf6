"""User-based and item-based collaborative filtering.

    rating(u, i) = baseline(u, i) + Σ similarity × residual / (Σ similarity + damping)

The sums run over those of i's k nearest items that u has rated, or of u's k nearest users who have rated i. For
implicit feedback the score is Σ similarity × amount.

A fit sends the residuals to every worker once, at 8 bytes a rating, and each task then finds the neighbours of one
shard. If no worker can hold all the residuals, they come in bands of possible neighbours, one after another, which
changes no similarity.

The similarities are a sparse matrix product that keeps only the top k of each row. One row at a time is multiplied into
a dense accumulator, so memory is linear in the number of rows, however popular an item or active a user. The time is
the sum of the columns' squared lengths.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dmlx import engine, rules
from dmlx.docstrings import fill_docstring
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.neighbors.top_k import NO_LABEL, empty_top_k
from dmlx.models.recommend.candidates import Candidates, add_candidate, empty_candidates, merge_candidates
from dmlx.models.recommend.estimator import MAX_LIST_LENGTH, Recommender
from dmlx.models.recommend.lists import Lists
from dmlx.models.recommend.neighbor_scores import (
    Batches,
    ScoreRule,
    add_pair_scores,
    gathered_batches,
    one_batch,
    row_scores,
)
from dmlx.models.recommend.ratings import Biases, Ratings, RatingSummary, ShardedMatrix, even_edges, residuals
from dmlx.models.recommend.seen import SpreadMatrix
from dmlx.models.recommend.sparse import Sparse, from_entries, row_of, stack_rows
from dmlx.models.recommend.texts import RECOMMENDER_TEXTS
from dmlx.models.recommend.validation import HeldOutRatings
from dmlx.plots.specs import ChartSpec, Facts

# An accumulator's cell has the sums over the columns that two rows share. Only `over_shared` needs the last two.
_PRODUCT, _COUNT, _ROW_SQUARES, _OTHER_SQUARES = range(4)
_ROUNDING_NOISE = 1e-9
_BYTES_PER_NEIGHBOR = 32
_SECONDS_PER_PRODUCT = 3e-9
_DAMPINGS = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
_UNTESTED_DAMPING = 1.0  # for a table that is too small to test any

_fill_docstring = fill_docstring(
    similarity="""
        similarity : {"cosine", "pearson"}, default "cosine"
            "cosine" compares whole rows of residuals or amounts. "pearson" is the cosine of the residuals that both
            rows have or, for implicit feedback, the correlation of whole rows. Only positive similarities count.
        shrinkage : float, default 20.0
            A similarity that rests on n shared entries is multiplied by n / (n + `shrinkage`).
        damping : float, optional
            It is added to the sum of the similarities, which pulls ratings with weak neighbours towards the baseline.
            By default a trial fit chooses it on held-out ratings, and `damping_` has the choice.
        """,
    **RECOMMENDER_TEXTS,
)


class _SimilarityIndex(NamedTuple):
    """The rows that can be neighbours, prepared for comparison.

    similarity(a, b) = (a·b − offsets[a] offsets[b]) / √(squares[a] squares[b]) × n / (n + shrinkage)

    n is the number of columns that a and b share. With `over_shared`, the squares are summed over only those.
    """

    transposed: Sparse
    squares: np.ndarray
    offsets: np.ndarray
    shrinkage: float
    over_shared: bool


class _NeighborhoodRecommender(Recommender):
    _rules: ClassVar[dict[str, rules.Rule]] = Recommender._rules | {
        "n_neighbors": rules.whole(1, MAX_LIST_LENGTH),
        "similarity": rules.one_of("cosine", "pearson"),
        "shrinkage": rules.number(0),
        "damping": rules.number(0) | rules.NONE,
    }
    _keeps_values = True
    _is_user_based: ClassVar[bool]
    n_neighbors: int
    similarity: str
    shrinkage: float
    damping: float | None
    damping_: float  # only if `damping` is None
    neighbors_: Sparse

    def __init__(
        self,
        n_neighbors: int = 100,
        *,
        user: str = "user",
        item: str = "item",
        similarity: str = "cosine",
        shrinkage: float = 20.0,
        damping: float | None = None,
        bias_regularization: float = 3.0,
        implicit: bool = False,
        compress_amounts: bool = True,
        min_relevant: float | None = None,
    ) -> None:
        self._set_arguments(locals())

    def _bytes_per_worker(self, n_users: int, n_items: int) -> int:
        n_rows = n_users if self._is_user_based else n_items
        return _BYTES_PER_NEIGHBOR * n_rows * min(self.n_neighbors, n_rows)

    def _seconds_to_learn(self, rows_per_user: np.ndarray, rows_per_item: np.ndarray) -> float:
        column_lengths = rows_per_item if self._is_user_based else rows_per_user
        return _SECONDS_PER_PRODUCT * float(np.square(column_lengths, dtype=np.float64).sum())

    def _choose_settings(self, held_out: Callable[[], HeldOutRatings | None], summary: RatingSummary) -> None:
        """The damping changes no neighbour, so one trial fit serves all. Infinity leaves the baseline alone."""
        if self.damping is not None:
            return
        self.damping_ = _UNTESTED_DAMPING
        if (ratings := held_out()) is not None:
            trial = ratings.fit(self, damping=_UNTESTED_DAMPING)
            damping, _, beats_biases = ratings.best((value, trial.set_params(damping=value)) for value in _DAMPINGS)
            self.damping_ = damping if beats_biases else np.inf

    def _learn(self, ratings: Ratings) -> None:
        user_counts = ratings.summary.user_counts
        baseline = engine.broadcast("biases", self.baseline_)
        if self._is_user_based:
            self.neighbors_ = self._find_neighbors(ratings.by_user, ratings.by_item, user_counts, baseline)
        else:
            by_item = engine.broadcast("biases", self.baseline_.transposed())
            self.neighbors_ = self._find_neighbors(ratings.by_item, ratings.by_user, self.item_counts_, by_item)
        if ratings.matrix is None:
            shards = ratings.by_user._replace(
                tasks=ratings.by_user.map("neighborhood-residuals", _shard_of_residuals, baseline)
            )
            self.seen_ = SpreadMatrix.of(shards, user_counts, len(ratings.items), has_values=True)
        else:
            self.seen_ = residuals(ratings.matrix, 0, self.baseline_)

    def _find_neighbors(
        self, matrix: ShardedMatrix, transposed: ShardedMatrix, counts: np.ndarray, biases: engine.Task
    ) -> Sparse:
        """Return the most similar rows of each row of `matrix`. The rows have `counts` entries."""
        n_rows = len(counts)
        k = min(int(self.n_neighbors), n_rows)
        n_bands = engine.slices_to_fit_worker(int(counts.sum()) * engine.tuning.band_bytes_per_rating)
        join = engine.stage("neighborhood-join", broadcast=True)
        extend = engine.stage("neighborhood-similar")
        wait = engine.stage("neighborhood-band")
        moments = join(np.hstack, matrix.map("neighborhood-moments", _residual_moments, biases))
        lists: list[Any] = [None] * len(matrix.tasks)
        for start, stop in pairwise(even_edges(counts, n_bands)):
            band = transposed.map("neighborhood-residuals", _band_residuals, biases, range(start, stop))
            index = join(_index_of_band, band, moments, self._similarity_options)
            earlier = lists
            shards = zip(matrix.tasks, matrix.edges[:-1], earlier, strict=True)
            lists = [extend(_extend_lists, *shard, biases, index, k) for shard in shards]
            if stop < n_rows:  # the workers must finish one band before they get the next
                engine.compute([wait(len, task) for task in engine.persist(lists)])
                engine.release(earlier if start else [])
        finish = engine.stage("neighborhood-finish")
        return stack_rows(engine.compute([finish(_as_matrix, task, n_rows) for task in lists]))

    def _check_state(self) -> None:
        super()._check_state()
        n_rows = len(self.users_ if self._is_user_based else self.items_)
        if not self.neighbors_.is_sound(n_rows, n_rows):
            raise ValueError("its neighbours do not match its ids")
        if not self._score_rule.damping >= 0:
            raise ValueError("its damping is negative")

    def report_items(self) -> list[ChartSpec]:
        """Return what a report shows: the size of the training data, and the numbers of neighbours."""
        counts = np.diff(self.neighbors_.starts)
        facts = {"mean number": float(counts.mean()), "share with none": float(np.mean(counts == 0))}
        return [*super().report_items(), Facts("Neighbours", facts)]

    @property
    def _similarity_options(self) -> tuple[str, float, bool]:
        return self.similarity, self.shrinkage, self.is_implicit_

    @property
    def _score_rule(self) -> ScoreRule:
        damping = self.damping_ if self.damping is None else self.damping
        return ScoreRule(self._is_user_based, bool(self.is_implicit_), float(damping))

    def _pair_scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = self.baseline_.predict(users, items)
        add_pair_scores(self._batches(self.neighbors_, self._seen), self._score_rule, users, items, scores)
        return scores

    def _row_scorer(self) -> Callable[[np.ndarray], np.ndarray]:
        if self._is_user_based:
            batches = self._batches(self.neighbors_, self._seen)
        else:
            batches = self._batches(self._seen, self.neighbors_.transposed(len(self.items_)))
        return partial(row_scores, batches, self._score_rule, self.baseline_)

    def _batches(self, left: Sparse, right: Sparse) -> Batches:
        """Return how to find the two matrices of some users' scores. Spread ratings take the place of `right`."""
        if self._all_seen is None:
            return partial(one_batch, left, right)
        return partial(gathered_batches, left, self._all_seen)

    def _similar(self, role: str) -> Callable[[np.ndarray, int], Lists]:
        if (role == "user") == self._is_user_based and isinstance(self.seen_, SpreadMatrix):
            return partial(_stored_neighbors, self.neighbors_)
        by_item = self._seen.transposed(len(self.items_))
        matrix, transposed = (self._seen, by_item) if role == "user" else (by_item, self._seen)
        moments = _row_moments(transposed.columns, transposed.values, matrix.n_rows)
        return partial(_most_similar, matrix, 0, _similarity_index(transposed, moments, *self._similarity_options))


@_fill_docstring
class ItemBasedRecommender(_NeighborhoodRecommender):
    """Item-based collaborative filtering: "users who liked this also liked".

    A rating is the baseline plus the mean of the user's residuals on the item's neighbours, weighted by similarity. For
    implicit feedback, the score is the sum of similarity × amount.

    Parameters
    ----------
    n_neighbors : int, default 100
        The number of similar items to keep for each item.
    $id_columns
    $similarity
    $bias_regularization
    $implicit
    $min_relevant

    Attributes
    ----------
    neighbors_ : Sparse
        The similarities that were kept, as a compressed sparse row matrix of shape (n_items, n_items).
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> events = {"user": [1, 1, 2, 3], "item": ["tea", "milk", "tea", "beer"]}
    >>> model = dmlx.ItemBasedRecommender().fit(events)
    >>> model.recommend(2, n=1).to_pandas()["item"].tolist()
    ['milk']
    """

    _is_user_based = False


@_fill_docstring
class UserBasedRecommender(_NeighborhoodRecommender):
    """User-based collaborative filtering: "users like you also liked".

    A rating is the baseline plus the mean of the residuals of the user's neighbours on the item, weighted by
    similarity. For implicit feedback, the score is the sum of similarity × amount.

    Parameters
    ----------
    n_neighbors : int, default 100
        The number of similar users to keep for each user.
    $id_columns
    $similarity
    $bias_regularization
    $implicit
    $min_relevant

    Attributes
    ----------
    neighbors_ : Sparse
        The similarities that were kept, as a compressed sparse row matrix of shape (n_users, n_users).
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> events = {"user": [1, 1, 2, 3], "item": ["tea", "milk", "tea", "beer"]}
    >>> model = dmlx.UserBasedRecommender().fit(events)
    >>> model.recommend(2, n=1).to_pandas()["item"].tolist()
    ['milk']
    """

    _is_user_based = True
    _reads_other_users = True


def _shard_of_residuals(shard: Sparse, first: int, biases: Biases) -> list[Sparse]:
    return [residuals(shard, first, biases)]


def _residual_moments(shard: Sparse, first: int, biases: Biases) -> np.ndarray:
    return _row_moments(shard.row_of_entries(), residuals(shard, first, biases).values, shard.n_rows)


def _band_residuals(shard: Sparse, first: int, biases: Biases, columns: range) -> Sparse:
    """Return the residuals of a shard of the transposed matrix, within a band of its `columns`."""
    whole = residuals(shard, first, biases.transposed())
    if len(columns) == len(biases.users):
        return whole
    kept = np.flatnonzero((whole.columns >= columns.start) & (whole.columns < columns.stop))
    return Sparse(np.searchsorted(kept, whole.starts), whole.columns[kept], whole.values[kept])


def _index_of_band(transposed: list[Sparse], moments: np.ndarray, options: tuple[str, float, bool]) -> _SimilarityIndex:
    return _similarity_index(stack_rows(transposed), moments, *options)


def _extend_lists(
    stored: Sequence[Sparse], first: int, earlier: Lists | None, biases: Biases, index: _SimilarityIndex, k: int
) -> Lists:
    (shard,) = stored
    codes = np.arange(first, first + shard.n_rows, dtype=np.int32)
    return _most_similar(residuals(shard, first, biases), first, index, codes, k, earlier)


def _row_moments(rows: np.ndarray, values: np.ndarray, n_rows: int) -> np.ndarray:
    """Return the sums of each row's entries and of their squares, as a (2, rows) array."""
    moments = np.zeros((2, n_rows))
    _add_moments(rows, values, *moments)
    return moments


def _similarity_index(
    transposed: Sparse, moments: np.ndarray, similarity: str, shrinkage: float, is_implicit: bool
) -> _SimilarityIndex:
    """Return the index of the rows in `transposed`. These may be one band of the rows, but `moments` are of all.

    A missing rating is unknown, so Pearson's correlation skips it. A missing event is a zero, and counts.
    """
    sums, squares = moments
    is_pearson = similarity == "pearson"
    offsets = sums / np.sqrt(transposed.n_rows) if is_pearson and is_implicit else np.zeros(len(sums))
    centred = np.where(squares - offsets**2 > _ROUNDING_NOISE * squares, squares - offsets**2, 0)
    return _SimilarityIndex(transposed, centred, offsets, float(shrinkage), is_pearson and not is_implicit)


def _most_similar(
    matrix: Sparse, first: int, index: _SimilarityIndex, codes: np.ndarray, k: int, earlier: Lists | None = None
) -> Lists:
    """Return the `k` most similar rows of each of the rows `codes`, which `matrix` holds from number `first` on.

    Only positive similarities are listed. `earlier` are the lists from the bands before that of `index`.
    """
    if earlier is None:
        keys, labels = empty_top_k(len(codes), k, limit=0.0)
    else:
        labels = earlier[0].copy()
        keys = -earlier[1]
    cells = np.zeros((len(index.squares), 4 if index.over_shared else 2))
    _fill_most_similar(matrix, first, index, codes, cells, empty_candidates(k), keys, labels)
    return labels, -keys


def _as_matrix(lists: Lists, n_columns: int) -> Sparse:
    """Return the lists as a matrix of similarities. It is built transposed, so that each row ends up sorted."""
    labels, scores = lists
    rows, positions = np.nonzero(labels != NO_LABEL)
    entries = (
        labels[rows, positions].astype(np.int32),
        rows.astype(np.int32),
        scores[rows, positions].astype(np.float32),
    )
    return from_entries(*entries, n_columns).transposed(len(labels))


@kernel(writes=("sums", "squares"))
def _add_moments(rows: np.ndarray, values: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> None:
    for entry in range(len(rows)):
        sums[unsigned(rows[entry])] += values[entry]
        squares[unsigned(rows[entry])] += np.float64(values[entry]) ** 2


@kernel(writes=("cells", "candidates", "keys", "labels"))
def _fill_most_similar(
    matrix: Sparse,
    first: int,
    index: _SimilarityIndex,
    codes: np.ndarray,
    cells: np.ndarray,
    candidates: Candidates,
    keys: np.ndarray,
    labels: np.ndarray,
) -> None:
    for i in range(len(codes)):
        code = codes[i]
        row_keys = keys[i]
        row_labels = labels[i]
        columns, values = row_of(matrix, code - first)
        n_touched = _accumulate(columns, values, index, cells)
        cells[code] = 0  # a row is not its own neighbour
        n_waiting = signed(0)
        # If few cells were touched, it is quicker to visit and clear only those.
        if 2 * n_touched > len(cells):
            for other in range(len(cells)):
                similarity = _similarity(code, other, index, cells[other], row_keys)
                if similarity > _ROUNDING_NOISE:
                    n_waiting = add_candidate(candidates, n_waiting, -similarity, other, row_keys, row_labels)
            cells[:] = 0
        else:
            for column in columns:
                for other in row_of(index.transposed, column)[0]:
                    cell = cells[unsigned(other)]
                    similarity = _similarity(code, unsigned(other), index, cell, row_keys)
                    if similarity > _ROUNDING_NOISE:
                        n_waiting = add_candidate(candidates, n_waiting, -similarity, other, row_keys, row_labels)
                    cell[_COUNT] = cell[_PRODUCT] = 0
                    if index.over_shared:
                        cell[_ROW_SQUARES] = cell[_OTHER_SQUARES] = 0
        merge_candidates(candidates, n_waiting, row_keys, row_labels)


@helper
def _accumulate(columns: np.ndarray, values: np.ndarray, index: _SimilarityIndex, cells: np.ndarray) -> int:
    """Add one row's products with all other rows to `cells`, and return the number of additions."""
    n_touched = 0
    for i in range(len(columns)):
        value = np.float64(values[i])
        others, other_values = row_of(index.transposed, columns[i])
        for entry in range(len(others)):
            cell = cells[unsigned(others[entry])]
            other_value = np.float64(other_values[entry])
            cell[_PRODUCT] += value * other_value
            cell[_COUNT] += 1
            if index.over_shared:
                cell[_ROW_SQUARES] += value * value
                cell[_OTHER_SQUARES] += other_value * other_value
        n_touched += len(others)
    return n_touched


@helper
def _similarity(code: int, other: int, index: _SimilarityIndex, cell: np.ndarray, keys: np.ndarray) -> float:
    """Return the similarity of two rows, or 0 if it is clearly too low to enter the list that has these `keys`."""
    if index.over_shared:
        squares = cell[_ROW_SQUARES] * cell[_OTHER_SQUARES]
    else:
        squares = index.squares[code] * index.squares[other]
    numerator = (cell[_PRODUCT] - index.offsets[code] * index.offsets[other]) * cell[_COUNT]
    shrunk_count = cell[_COUNT] + index.shrinkage
    # This compares the squared similarity with the list's last. Most rows fail it, and so need no root or division.
    threshold = (keys[len(keys) - 1] * shrunk_count) ** 2 * squares * (1 - _ROUNDING_NOISE)
    if numerator * abs(numerator) > threshold and squares > 0:
        return min(numerator / (shrunk_count * np.sqrt(squares)), 1.0)
    return 0.0


def _stored_neighbors(neighbors: Sparse, codes: np.ndarray, n: int) -> Lists:
    """Return lists from the neighbours that the fit kept, for a model whose ratings are not in this process."""
    labels = np.full((len(codes), n), NO_LABEL)
    scores = np.zeros((len(codes), n))
    for i, code in enumerate(codes.tolist()):
        _, others, similarities = neighbors.rows(code, code + 1)
        best = np.argsort(-similarities, kind="stable")[:n]
        labels[i, : len(best)] = others[best]
        scores[i, : len(best)] = similarities[best]
    return labels, scores
