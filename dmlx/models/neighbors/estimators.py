"""Exact k nearest neighbours, and the classifier and regressor that vote with them.

A fit reads the table twice, to profile it and to encode it. The encoded rows are the model: unless they are few, they
stay on the workers. `queries` has the graph of a search, and `search` the work of one task.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, Inputs, Roles
from dmlx.data.encoding import Encoding, fit_encoding
from dmlx.data.inputs import as_table, has_column_names, is_lazy
from dmlx.data.output import to_dask_array
from dmlx.data.plan import Block, block_rows
from dmlx.data.records import has_form
from dmlx.data.sources import ComputedSource
from dmlx.data.table import Table
from dmlx.errors import ParameterError
from dmlx.metrics.catalogue import Scored
from dmlx.metrics.measure import ScoringTask
from dmlx.models.base import Classifier, Estimator, Regressor, Supervised, score_block
from dmlx.models.group_scores import ScoredByRow, UnitMetric, UnitScores, positive_rows
from dmlx.models.inference import feature_table
from dmlx.models.neighbors.queries import Search, answered_blocks, answers_here
from dmlx.models.neighbors.search import METRICS, Found, Reference, Space
from dmlx.models.parts import Part, Parts
from dmlx.plots.specs import ChartSpec, Facts


class _Neighbors(Estimator):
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
    n_neighbors: int
    metric: str
    p: float
    standardize: bool
    n_jobs: int | None
    n_samples_fit_: int
    _given: np.ndarray | None = None  # see `_knowing`

    def _fit(self, data: Dataset) -> None:
        self.n_samples_fit_ = data.weights.n_positive
        self._check_enough_rows(self.n_neighbors)
        self.encoding_: Encoding = fit_encoding(data.features, self.standardize)
        n_bytes = len(data.table) * (4 * len(data.features) + 24)
        self.rows_ = Parts.computed("neighbors-encode", data.blocks().map(_encode, self._space, data.roles), n_bytes)
        self._keep_per_row("training", lambda: (data.table, data.is_lazy))

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """(distances, row numbers in the training table), each (rows, neighbours) and nearest first.

        They are arrays for in-memory `X`, and otherwise Dask arrays. Without `X` the queries are the training rows,
        and none is its own neighbour.
        """
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        self._rules["n_neighbors"].check("n_neighbors", k)
        if X is None:
            table, lazy = self._get_per_row("training", "kneighbors() without X", "the training table")
            both = self._collect(table, lazy, self._search(k + 1, _pairs), _without_self)
        else:
            both = self._collect(self._features(X), is_lazy(X), self._search(k, _pairs), _answers_alone)
        numbers = both[:, 1].astype(np.int64)
        return (both[:, 0], numbers) if return_distance else numbers

    def report_items(self) -> list[ChartSpec]:
        facts = {"training rows": self.n_samples_fit_, "terms": self.encoding_.n_terms, "metric": self._metric}
        return [Facts("Neighbours", facts | {"neighbours": self.n_neighbors})]

    def _check_state(self) -> None:
        if not self.encoding_.is_sound() or self.rows_.width != len(Reference._fields):
            raise ValueError("its rows or its encoding are malformed")
        held = [Reference(*part) for part in self.rows_.held or ()]  # `search` checks the shapes of the others
        n_rows = sum(len(part.numbers) for part in held) if held else int(self.n_samples_fit_)
        if n_rows != self.n_samples_fit_ or not all(map(self._is_sound, held)):
            raise ValueError("its rows do not match its columns or classes")

    def _is_sound(self, part: Reference) -> bool:
        n_rows, is_classifier = len(part.numbers), isinstance(self, Classifier)
        return (
            has_form(part.dense, part.dense.dtype, n_rows, len(self.encoding_.ordered))
            and has_form(part.active, np.int32, n_rows, len(self.encoding_.categorical))
            and has_form(part.numbers, np.int64, n_rows)
            and has_form(part.targets, np.int32 if is_classifier else np.float64, n_rows * isinstance(self, Supervised))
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
    def _space(self) -> Space:
        return Space(self.encoding_, METRICS.index(self._metric), bool(self.standardize))

    def _answer(self) -> Callable[[Found], np.ndarray]:
        """How neighbours become the array that this model's predictions are made of."""
        return _pairs

    def _search(self, k: int | None = None, answer: Callable[[Found], np.ndarray] | None = None) -> Search:
        self.check_params()
        self._check_enough_rows(k := int(k or self.n_neighbors))
        return Search(self._space, k, answer or self._answer())

    def _features(self, X: Any) -> Table:
        return feature_table(self, as_table(X), has_column_names(X))

    def _answers(self, rows: pa.Table) -> np.ndarray:
        return answers_here(rows, self.rows_, self._search()) if self._given is None else self._given

    def _knowing(self, answers: np.ndarray | None) -> Self:
        """A copy without the training rows, for which a graph has done the search."""
        light = copy.copy(self)
        light.__dict__.pop("rows_", None)
        light._given = answers
        return light

    def _collect(self, table: Table, lazy: bool, asked: Search, finish: Callable[..., np.ndarray], *args: Any) -> Any:
        table = table.select(self.input_columns)
        with (
            engine.in_this_process() if self.rows_.held and not lazy else nullcontext(),
            engine.limited_threads(self.n_jobs),
        ):
            arrays = answered_blocks(table, self.rows_, asked).map(finish, *args)
            if not lazy:
                return np.concatenate(
                    [array for run in engine.compute(arrays.per_partition("predict")) for array in run]
                )
        empty = table.schema.empty_table()
        like = finish((Block(0, empty), answers_here(empty, self.rows_, asked)), *args)
        return to_dask_array(arrays, len(table), len(table.columns), like, "predict")

    def _per_row_by_graph(self, method: str, X: Any) -> Any:
        return self._collect(self._features(X), is_lazy(X), self._search(), _call, self._knowing(None), method)

    def _predicted_table(self, table: Table, kept: list[str], fields: list[tuple[str, pa.DataType]]) -> Table:
        """What `dmlx.predict` gives."""
        schema = pa.schema([*table.schema_of(kept), *fields])
        table = table.select(list(dict.fromkeys([*self.input_columns, *kept])))
        answered = answered_blocks(table, self.rows_, self._search())
        parts = answered.map(_output_rows, self._knowing(None), kept, schema).per_partition("predict", pa.concat_tables)
        starts = [run.first * block_rows(len(table.columns)) for run in answered.partitions]
        return Table.from_source(ComputedSource(parts, schema, np.diff([*starts, len(table)]).tolist()))


def _encode(block: Block, space: Space, roles: Roles) -> Part:
    rows, kept, weights = positive_rows(block, roles.weight)
    targets = np.empty(0) if roles.target is None else roles.targets(block)[kept]
    return (*space.terms(rows), block.start + kept, targets, np.empty(0) if roles.weight is None else weights)


def _pairs(found: Found) -> np.ndarray:
    """(queries, 2, k): distances, then row numbers, which float64 holds exactly."""
    return np.stack([found.keys, found.numbers], axis=1)


def _answers_alone(answered: tuple[Block, np.ndarray]) -> np.ndarray:
    return answered[1]


def _without_self(answered: tuple[Block, np.ndarray]) -> np.ndarray:
    """Drop each row from its own list or, if earlier copies have crowded it out, the last neighbour."""
    block, pairs = answered
    is_self = pairs[:, 1] == block.start + np.arange(len(pairs))[:, None]
    return np.take_along_axis(pairs, np.argsort(is_self, axis=1, kind="stable")[:, None, :-1], axis=2)


def _call(answered: tuple[Block, np.ndarray], model: _Neighbors, method: str) -> Any:
    return getattr(model._knowing(answered[1]), method)(answered[0].rows)


def _output_rows(answered: tuple[Block, np.ndarray], model: _Neighbors, kept: list[str], schema: pa.Schema) -> pa.Table:
    columns = [*answered[0].rows.select(kept).columns, *_call(answered, model, "_outputs")]
    return pa.Table.from_arrays(columns, schema=schema)


class NearestNeighbors(_Neighbors, ScoredByRow):
    """Finds the training rows nearest to a query, exactly. docs/neighbors.md describes the parameters."""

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

    def fit(self, X: Any, y: Any = None) -> Self:
        """`y` is not used, except that a column which it names is no feature."""
        return self.fit_inputs(Inputs.of(X, y))

    def _load(self, inputs: Inputs) -> Dataset:
        return self._without_target(super()._load(inputs))

    def unit_scores(self, inputs: Inputs, metrics: Sequence[str]) -> UnitScores:
        """Each row's mean distance to its neighbours."""
        chosen = self._chosen(metrics)
        answered = answered_blocks(self._scored_table(inputs), self.rows_, self._search())
        schema = pa.schema([("distance", pa.float64()), ("weight", pa.float64())])
        rows = answered.map(_mean_distances, inputs.weight)
        return UnitScores(Table.from_blocks("neighbors-score", rows, schema), chosen, {})

    def _output_fields(self, classes: pa.Array | None = None) -> list[tuple[str, pa.DataType]]:
        kinds = {"neighbor": pa.int64(), "distance": pa.float64()}
        return [(f"{name}_{rank}", kind) for name, kind in kinds.items() for rank in range(1, self.n_neighbors + 1)]

    def _outputs(self, rows: pa.Table, classes: pa.Array | None = None) -> list[Any]:
        pairs = self._answers(rows)
        return [*pairs[:, 1].T.astype(np.int64), *pairs[:, 0].T]


def _mean_distances(answered: tuple[Block, np.ndarray], weight: str | None) -> pa.Table:
    _, kept, weights = positive_rows(answered[0], weight)
    return pa.table({"distance": weights * answered[1][kept, 0].mean(axis=1), "weight": weights})


class _Voting(_Neighbors, Supervised):
    _rules: ClassVar[dict[str, rules.Rule]] = _Neighbors._rules | {"weights": rules.one_of("uniform", "distance")}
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

    def predict(self, X: Any) -> Any:
        """An array for in-memory `X`, and otherwise a Dask array."""
        return self._per_row_by_graph("_predict", X)

    def scored_blocks(self, inputs: Inputs, task: ScoringTask) -> engine.Blocks:
        table, roles = self._table_to_score(inputs, task)
        return answered_blocks(table, self.rows_, self._search()).map(_scored, self._knowing(None), roles)


def _scored(answered: tuple[Block, np.ndarray], model: _Voting, roles: Roles) -> Scored:
    return score_block(answered[0], model._knowing(answered[1]), roles)


def _votes(found: Found, weights: str) -> np.ndarray:
    """Each neighbour's weight. By distance, those at distance 0 leave nothing for the others."""
    if weights == "uniform":
        return found.weights
    return found.weights * np.divide(found.keys[:, :1], found.keys, out=np.ones_like(found.keys), where=found.keys > 0)


def _class_shares(found: Found, weights: str, n_classes: int) -> np.ndarray:
    totals = np.zeros((len(found.keys), n_classes))
    for codes, votes in zip(found.targets.T.astype(np.intp), _votes(found, weights).T, strict=True):
        totals[np.arange(len(totals)), codes] += votes
    return totals / totals.sum(axis=1, keepdims=True)


def _mean_target(found: Found, weights: str) -> np.ndarray:
    votes = _votes(found, weights)
    return (votes * found.targets).sum(axis=1) / votes.sum(axis=1)


class KNeighborsClassifier(_Voting, Classifier):
    """The vote of the nearest training rows. docs/neighbors.md describes the parameters."""

    def predict_proba(self, X: Any) -> Any:
        """A column for each of `classes_`: an array for in-memory `X`, and otherwise a Dask array."""
        return self._per_row_by_graph("_class_scores", X)

    def _answer(self) -> Callable[[Found], np.ndarray]:
        return partial(_class_shares, weights=self.weights, n_classes=len(self.labels_))

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        return self._answers(rows)


class KNeighborsRegressor(_Voting, Regressor):
    """The mean target of the nearest training rows. docs/neighbors.md describes the parameters."""

    def _answer(self) -> Callable[[Found], np.ndarray]:
        return partial(_mean_target, weights=self.weights)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._answers(rows)
