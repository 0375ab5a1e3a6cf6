"""Exact k nearest neighbours, and the classifier and regressor that vote with them.

A fit reads the table twice, to profile it and to encode it. The encoded rows are the model: unless they are few, they
stay on the workers. `queries` has the task graph of a search, and `search` has the work of one task.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, Inputs, Roles
from dmlx.data.encoding import Encoding, Rows, fit_encoding
from dmlx.data.inputs import as_table, has_column_names, is_lazy
from dmlx.data.output import to_dask_array
from dmlx.data.plan import Block, block_rows
from dmlx.data.records import has_form
from dmlx.data.sources import ComputedSource
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.errors import ParameterError
from dmlx.metrics.catalogue import Scored
from dmlx.metrics.measure import ScoringTask
from dmlx.models.base import Classifier, Estimator, Regressor, Supervised, score_block
from dmlx.models.compiled import compiled
from dmlx.models.group_scores import ScoredByRow, UnitMetric, UnitScores, positive_rows
from dmlx.models.inference import feature_table, predict_in_memory
from dmlx.models.neighbors.points import METRICS, MetricSpace, in_narrowest_type
from dmlx.models.neighbors.queries import Answered, NeighborSearch, SearchedRows, Summarize, search_rows, search_table
from dmlx.models.neighbors.search import NeighborLists, TrainingPart, brute_force_nanoseconds
from dmlx.models.parts import Part, Parts
from dmlx.plots.specs import ChartSpec, Facts

_fill_docstring = fill_docstring(
    n_neighbors="""
        n_neighbors : int, default 5
            The number of neighbours. More than a million, or than there are training rows, is an error.
        """,
    weights="""
        weights : {"uniform", "distance"}, default "uniform"
            With "distance", a vote counts 1 / distance, and neighbours at distance 0 alone decide. A sample weight
            multiplies a row's vote, and a row of weight 0 is never a neighbour.
        """,
    distance="""
        metric : {"minkowski", "euclidean", "manhattan", "cosine"}, default "minkowski"
            The distance. A zero vector is at cosine distance 1 from everything.
        p : {1, 2}, default 2
            The power of the Minkowski distance: 1 is Manhattan, and 2 is Euclidean.
        standardize : bool, default False
            Whether to centre each ordered column and scale it to variance 1. Set it unless the columns share a unit.
        """,
    attributes="""
        n_samples_fit_ : int
            The number of training rows of positive weight.
        n_features_in_ : int
            The number of features.
        """,
    notes="""
        The search is exact, and ties go to the lower row number. A missing number counts as
        its column's mean, and a categorical column is one-hot encoded. A saved model contains all the training rows, so
        treat its file as you would the data.
        """,
    queries="""
        X : table
            Rows with the training features.
        """,
)


class _NeighborsBase(Estimator):
    """What the three estimators share. A subclass says in `_summary` what it makes of a query's neighbours."""

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "n_neighbors": rules.whole(1, 10**6),
        "metric": rules.one_of("minkowski", *METRICS),
        "p": rules.Rule(
            "1 or 2", lambda value: rules.number(1, 2).accepts(value) and value in (1, 2), ({"enum": [1, 2]},)
        ),
        "standardize": rules.BOOLEAN,
        "categorical_features": rules.COLUMNS,
        "n_jobs": rules.N_JOBS,
    }
    _reads_matrix = True
    _reads_any_layout = True
    n_neighbors: int
    metric: str
    p: float
    standardize: bool
    n_jobs: int | None
    n_samples_fit_: int
    _precomputed: np.ndarray | None = None  # see `_with_answers`

    def _fit(self, data: Dataset) -> None:
        self.n_samples_fit_ = data.weights.n_positive
        self._check_enough_rows(self.n_neighbors)
        self.encoding_: Encoding = fit_encoding(data.features, self.standardize)
        n_bytes = self.n_samples_fit_ * (self.encoding_.row_bytes(data.table.schema) + 24)
        self.rows_ = Parts.collected_if_small(
            "neighbors-encode", data.blocks().map(_encode, self._space, data.roles), n_bytes
        )
        self._keep_per_row("training", lambda: (data.table, data.is_lazy))

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Find the training rows that are nearest to each query.

        Parameters
        ----------
        X : table, optional
            The queries. Without it they are the training rows, and none is its own neighbour.
        n_neighbors : int, optional
            The number of neighbours, if not the model's.
        return_distance : bool, default True
            If false, only `row_numbers` is returned.

        Returns
        -------
        distances, row_numbers : ndarray or dask.array.Array of shape (n_queries, n_neighbors)
            The neighbours' distances and their positions in the training table, nearest first. They are arrays for
            in-memory `X`, and otherwise Dask arrays.
        """
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        self._rules["n_neighbors"].check("n_neighbors", k)
        if X is None:
            table, lazy = self._get_per_row("training", "kneighbors() without X", "the training table")
            both = self._collect(table, lazy, self._search(k + 1, _distances_and_numbers), _without_self)
        elif self._is_local(X):
            search = self._search(k, _distances_and_numbers)
            both = predict_in_memory(self, partial(search_rows, training=self._training, search=search), X)
        else:
            both = self._collect(self._features(X), is_lazy(X), self._search(k, _distances_and_numbers), _only_answers)
        numbers = both[:, 1].astype(np.int64)
        return (both[:, 0], numbers) if return_distance else numbers

    def report_items(self) -> list[ChartSpec]:
        """Return what a report shows: the model's size and its metric."""
        facts = {"training rows": self.n_samples_fit_, "terms": self.encoding_.n_terms, "metric": self._metric}
        return [Facts("Neighbours", facts | {"neighbours": self.n_neighbors})]

    def _check_state(self) -> None:
        if not self.encoding_.is_sound() or self.rows_.width != len(TrainingPart._fields):
            raise ValueError("its rows or its encoding are malformed")
        # Parts that stay in the file are checked when they are searched.
        held = [TrainingPart(*part) for part in self.rows_.held or ()]
        n_rows = sum(len(part.numbers) for part in held) if held else int(self.n_samples_fit_)
        if n_rows != self.n_samples_fit_ or not all(map(self._is_valid_part, held)):
            raise ValueError("its rows do not match its columns or classes")

    def _is_valid_part(self, part: TrainingPart) -> bool:
        n_rows = len(part.numbers)
        n_targets = n_rows if isinstance(self, Supervised) else 0
        return (
            has_form(part.dense, part.dense.dtype, n_rows, len(self.encoding_.ordered))
            and has_form(part.active, np.int32, n_rows, len(self.encoding_.categorical))
            and has_form(part.numbers, np.int64, n_rows)
            and has_form(part.targets, np.int32 if isinstance(self, Classifier) else np.float64, n_targets)
            and has_form(part.weights, np.float64, n_rows if len(part.weights) else 0)
            and (not isinstance(self, Classifier) or bool(np.isin(part.targets, range(len(self.labels_))).all()))
        )

    def _check_enough_rows(self, k: int) -> None:
        if k > self.n_samples_fit_:
            message = (
                f"n_neighbors needs {k:,} training rows of positive weight, but n_samples={self.n_samples_fit_:,}."
            )
            raise ParameterError(message, "n_neighbors")

    @property
    def _metric(self) -> str:
        """One of `METRICS`. As in scikit-learn, `p` belongs to the Minkowski distance alone."""
        if self.metric != "minkowski":
            return self.metric
        return "manhattan" if self.p == 1 else "euclidean"

    @property
    def _space(self) -> MetricSpace:
        return MetricSpace(self.encoding_, METRICS.index(self._metric), bool(self.standardize))

    @property
    def _training(self) -> SearchedRows:
        return compiled(self, _training_rows, self.rows_, self.encoding_, self._metric, bool(self.standardize))

    def _is_local(self, X: Any) -> bool:
        """Return whether the queries and the training rows are all in this process, so that no graph is needed."""
        check_is_fitted(self)
        return bool(self.rows_.held) and not is_lazy(X)

    def _takes_plain_rows(self) -> bool:
        return self.encoding_.tolerances is None

    def _nanoseconds_per_row(self) -> float:
        return brute_force_nanoseconds(self.n_samples_fit_, len(self.columns_), self.n_neighbors)

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        """This includes a search for a fifth of the rows, as in a fold, since the fit alone only stores them."""
        return 1e-9 * n_rows / 5 * brute_force_nanoseconds(n_rows, n_columns, self.n_neighbors)

    def _seconds_to_predict(self, n_rows: int) -> float:
        return super()._seconds_to_predict(n_rows) if self.rows_.held else math.inf

    def _summary(self) -> Summarize:
        """Return the function that turns neighbour lists into the array that this model predicts from."""
        return _distances_and_numbers

    def _search(self, k: int | None = None, summarize: Summarize | None = None) -> NeighborSearch:
        self.check_params()
        k = int(k or self.n_neighbors)
        self._check_enough_rows(k)
        return NeighborSearch(self._space, k, summarize or self._summary())

    def _features(self, X: Any) -> Table:
        return feature_table(self, as_table(X), has_column_names(X))

    def _answers(self, rows: Rows) -> np.ndarray:
        return search_rows(rows, self._training, self._search()) if self._precomputed is None else self._precomputed

    def _with_answers(self, answers: np.ndarray | None) -> Self:
        """Return a copy without the training rows, whose row-wise methods use `answers` instead of searching."""
        light = copy.copy(self)
        light.__dict__.pop("rows_", None)
        light._precomputed = answers
        return light

    def _collect(self, table: Table, lazy: bool, search: NeighborSearch, finish: Callable, *args: Any) -> Any:
        """Return ``finish(answered block, *args)`` for all of `table`, as one array, or a Dask array if `lazy`."""
        table = table.select(self.input_columns)
        is_all_local = self.rows_.held and not lazy
        if_short = table.in_driver_if_short(lambda n_rows, _: self._seconds_to_predict(n_rows))
        with engine.in_this_process() if is_all_local else if_short, engine.limited_threads(self.n_jobs):
            arrays = search_table(table, self._training, search).map(finish, *args)
            if not lazy:
                return np.concatenate(list(chain.from_iterable(engine.compute(arrays.per_partition("predict")))))
            empty = table.schema.empty_table()
            like = finish((Block(0, empty), search_rows(empty, self._training, search)), *args)
            return to_dask_array(arrays, len(table), len(table.columns), like, "predict")

    def _search_and_call(self, method: str, X: Any) -> Any:
        """Return the result of a row-wise `method` for all of `X`, with the search spread over the workers."""
        if self._is_local(X):
            return predict_in_memory(self, getattr(self, method), X)
        model = self._with_answers(None)
        return self._collect(self._features(X), is_lazy(X), self._search(), _call_with_answers, model, method)

    def _predicted_table(self, table: Table, kept: list[str], fields: list[tuple[str, pa.DataType]]) -> Table:
        """Return the table for `dmlx.predict`."""
        schema = pa.schema([*table.schema_of(kept), *fields])
        table = table.select(list(dict.fromkeys([*self.input_columns, *kept])))
        answered = search_table(table, self._training, self._search())
        outputs = answered.map(_output_rows, self._with_answers(None), kept, schema)
        starts = [partition.first * block_rows(len(table.columns)) for partition in answered.partitions]
        lengths = np.diff([*starts, len(table)]).tolist()
        return Table.from_source(ComputedSource(outputs.per_partition("predict", pa.concat_tables), schema, lengths))


def _training_rows(parts: Parts, encoding: Encoding, metric: str, is_standardized: bool) -> SearchedRows:
    return SearchedRows(parts, MetricSpace(encoding, METRICS.index(metric), is_standardized))


def _encode(block: Block, space: MetricSpace, roles: Roles) -> Part:
    rows, kept, weights = positive_rows(block, roles.weight)
    targets = np.empty(0) if roles.target is None else roles.targets(block)[kept]
    dense, active = space.terms(rows)
    return (
        in_narrowest_type(dense),
        active,
        block.start + kept,
        targets,
        np.empty(0) if roles.weight is None else weights,
    )


def _distances_and_numbers(neighbors: NeighborLists) -> np.ndarray:
    """Return an array of shape (queries, 2, k). Its float64 holds the row numbers exactly."""
    return np.stack([neighbors.keys, neighbors.numbers], axis=1)


def _only_answers(answered: Answered) -> np.ndarray:
    return answered[1]


def _without_self(answered: Answered) -> np.ndarray:
    """Drop each row from its own list or, if earlier copies have crowded it out, the last neighbour."""
    block, pairs = answered
    is_self = pairs[:, 1] == block.start + np.arange(len(pairs))[:, None]
    self_last = np.argsort(is_self, axis=1, kind="stable")
    return np.take_along_axis(pairs, self_last[:, None, :-1], axis=2)


def _call_with_answers(answered: Answered, model: _NeighborsBase, method: str) -> Any:
    block, answers = answered
    return getattr(model._with_answers(answers), method)(block.rows)


def _output_rows(answered: Answered, model: _NeighborsBase, kept: list[str], schema: pa.Schema) -> pa.Table:
    columns = [*answered[0].rows.select(kept).columns, *_call_with_answers(answered, model, "_outputs")]
    return pa.Table.from_arrays(columns, schema=schema)


@_fill_docstring
class NearestNeighbors(_NeighborsBase, ScoredByRow):
    """Exact search for the training rows that are nearest to a query.

    $notes

    Parameters
    ----------
    $n_neighbors
    $distance
    $categorical_features
    $n_jobs

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> model = dmlx.NearestNeighbors(2).fit([[0.0], [1.0], [5.0]])
    >>> model.kneighbors([[4.0]])
    (array([[1., 3.]]), array([[2, 1]]))
    """

    default_metrics = ("neighbor_distance",)
    _metrics = (UnitMetric("neighbor_distance", "distance", "weight", greater_is_better=False),)

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        metric: str = "minkowski",
        p: float = 2,
        standardize: bool = False,
        categorical_features: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self._set_arguments(locals())

    @_fill_docstring
    def fit(self, X: Any, y: Any = None) -> Self:
        """Encode and keep all the rows of `X`.

        Parameters
        ----------
        $X
        y : str or array-like, optional
            It is not used, except that a column which it names is no feature.

        Returns
        -------
        self
        """
        return self.fit_inputs(Inputs.of(X, y, packs_floats=True))

    def _load(self, inputs: Inputs) -> Dataset:
        return self._without_target(super()._load(inputs))

    def unit_scores(self, inputs: Inputs, metrics: Sequence[str]) -> UnitScores:
        """Return each row's mean distance to its neighbours."""
        chosen = self._chosen(metrics)
        answered = search_table(self._scored_table(inputs), self._training, self._search())
        schema = pa.schema([("distance", pa.float64()), ("weight", pa.float64())])
        rows = answered.map(_mean_distances, inputs.weight)
        return UnitScores(Table.from_blocks("neighbors-score", rows, schema), chosen, {})

    def _output_fields(self, classes: pa.Array | None = None) -> list[tuple[str, pa.DataType]]:
        kinds = {"neighbor": pa.int64(), "distance": pa.float64()}
        return [(f"{name}_{rank}", kind) for name, kind in kinds.items() for rank in range(1, self.n_neighbors + 1)]

    def _outputs(self, rows: pa.Table, classes: pa.Array | None = None) -> list[Any]:
        pairs = self._answers(rows)
        return [*pairs[:, 1].T.astype(np.int64), *pairs[:, 0].T]


def _mean_distances(answered: Answered, weight: str | None) -> pa.Table:
    block, pairs = answered
    _, kept, weights = positive_rows(block, weight)
    return pa.table({"distance": weights * pairs[kept, 0].mean(axis=1), "weight": weights})


class _KNeighborsPredictor(_NeighborsBase, Supervised):
    _rules: ClassVar[dict[str, rules.Rule]] = _NeighborsBase._rules | {"weights": rules.one_of("uniform", "distance")}
    _packs_floats = True
    weights: str

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str = "uniform",
        metric: str = "minkowski",
        p: float = 2,
        standardize: bool = False,
        categorical_features: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self._set_arguments(locals())

    @_fill_docstring
    def predict(self, X: Any) -> Any:
        """Predict each row's target from its neighbours.

        Parameters
        ----------
        $queries

        Returns
        -------
        ndarray or dask.array.Array of shape (n_rows,)
            An array for in-memory `X`, and otherwise a Dask array.
        """
        return self._search_and_call("_predict", X)

    def scored_blocks(self, inputs: Inputs, task: ScoringTask) -> engine.Blocks:
        """Return lazy blocks of the predictions for `inputs`, beside the true targets."""
        table, roles = self._table_to_score(inputs, task)
        return search_table(table, self._training, self._search()).map(_scored, self._with_answers(None), roles)


def _scored(answered: Answered, model: _KNeighborsPredictor, roles: Roles) -> Scored:
    block, answers = answered
    return score_block(block, model._with_answers(answers), roles)


def _votes(neighbors: NeighborLists, weights: str) -> np.ndarray:
    """Return each neighbour's vote. By distance, neighbours at distance 0 leave nothing for the others."""
    if weights == "uniform":
        return neighbors.weights
    distances = neighbors.keys
    closeness = np.divide(distances[:, :1], distances, out=np.ones_like(distances), where=distances > 0)
    return neighbors.weights * closeness


def _class_shares(neighbors: NeighborLists, weights: str, n_classes: int) -> np.ndarray:
    n_queries = len(neighbors.keys)
    cells = neighbors.targets.astype(np.intp, copy=False) + n_classes * np.arange(n_queries)[:, None]
    totals = np.bincount(cells.ravel(), _votes(neighbors, weights).ravel(), n_queries * n_classes).reshape(
        n_queries, n_classes
    )
    return totals / totals.sum(axis=1, keepdims=True)


def _mean_target(neighbors: NeighborLists, weights: str) -> np.ndarray:
    votes = _votes(neighbors, weights)
    return (votes * neighbors.targets).sum(axis=1) / votes.sum(axis=1)


@_fill_docstring
class KNeighborsClassifier(_KNeighborsPredictor, Classifier):
    """A classifier that takes the vote of the nearest training rows. A tied vote goes to the first class.

    $notes

    Parameters
    ----------
    $n_neighbors
    $weights
    $distance
    $categorical_features
    $n_jobs

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted classes.
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> model = dmlx.KNeighborsClassifier(3).fit([[0], [1], [2], [8], [9]], ["a", "a", "a", "b", "b"])
    >>> model.predict([[1], [7]]).tolist()
    ['a', 'b']
    """

    @_fill_docstring
    def predict_proba(self, X: Any) -> Any:
        """Return each class's share of the neighbours' votes.

        Parameters
        ----------
        $queries

        Returns
        -------
        ndarray or dask.array.Array of shape (n_rows, n_classes)
            A column for each of `classes_`. It is an array for in-memory `X`, and otherwise a Dask array.
        """
        return self._search_and_call("_class_scores", X)

    def _summary(self) -> Summarize:
        return partial(_class_shares, weights=self.weights, n_classes=len(self.labels_))

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        return self._answers(rows)


@_fill_docstring
class KNeighborsRegressor(_KNeighborsPredictor, Regressor):
    """A regressor that predicts the mean target of the nearest training rows.

    $notes

    Parameters
    ----------
    $n_neighbors
    $weights
    $distance
    $categorical_features
    $n_jobs

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> model = dmlx.KNeighborsRegressor(2).fit([[0], [1], [9]], [10.0, 20.0, 90.0])
    >>> model.predict([[2]])
    array([15.])
    """

    def _summary(self) -> Summarize:
        return partial(_mean_target, weights=self.weights)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._answers(rows)
