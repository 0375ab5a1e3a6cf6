"""k-means.

A fit reads the table twice, to profile it and to encode it. The workers hold the encoded rows that fit, at 4 or 8
bytes a number, and each pass reads the others again. `seeding` finds the starts and `lloyd` runs them.
All starts, for every k of the elbow plot, share each pass.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import ClusterMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, Inputs
from dmlx.data.encoding import Encoding, fit_encoding, variance_of
from dmlx.data.inputs import as_table, has_column_names, is_lazy
from dmlx.data.plan import Block
from dmlx.data.records import has_form
from dmlx.data.table import Table
from dmlx.engine.caching import cache, memory_budget
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.cluster import seeding
from dmlx.models.cluster.assignment import Narrow, Rows, nearest, squared_distances, totals_of
from dmlx.models.cluster.lloyd import Clustering, rounds
from dmlx.models.cluster.samples import Picked, draw, mean_silhouette, merge_picked, silhouettes
from dmlx.models.group_scores import ScoredByRow, UnitMetric, UnitScores, positive_rows
from dmlx.models.inference import feature_table, per_row
from dmlx.plots.specs import ChartSpec, Facts, Lines, Listing
from dmlx.sampling.streams import stream_key

_MOST_CLUSTERS_LISTED, _MOST_COLUMNS_LISTED = 30, 8
_OTHER_ROW_BYTES = 16  # a weight and a row number
_MOST_STARTS, _MOST_CENTRES, _MOST_CENTRE_CELLS = 2000, 10**6, 2**28  # of all the starts together
_RANDOM_STARTS = 10  # for n_init="auto", as in scikit-learn
_N_CLUSTERS = rules.whole(1, _MOST_CENTRES)
_UNIT_COLUMNS = ("square", "weight", "silhouette", "sampled")


def _is_matrix(value: Any) -> bool:
    try:
        centres = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        return False
    return isinstance(value, list | tuple | np.ndarray) and centres.ndim == 2 and bool(np.isfinite(centres).all())


def _is_list_of_sizes(value: Any) -> bool:
    return (
        isinstance(value, list | tuple | np.ndarray)
        and 0 < len(value) <= _MOST_STARTS
        and all(map(_N_CLUSTERS.accepts, value))
    )


class KMeans(ClusterMixin, TransformerMixin, ScoredByRow, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Lloyd's k-means over all rows. docs/clustering.md describes the parameters and attributes."""

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "n_clusters": _N_CLUSTERS,
        "init": rules.one_of("k-means||", "k-means++", "random") | rules.Rule("a matrix of finite centres", _is_matrix),
        "n_init": rules.whole(1, _MOST_STARTS) | rules.one_of("auto"),
        "max_iter": rules.whole(1),
        "tol": rules.number(0),
        "standardize": rules.BOOLEAN,
        "categorical_features": rules.COLUMNS,
        "elbow": rules.Rule(
            f"a list of at most {_MOST_STARTS:,} numbers of clusters, each up to {_MOST_CENTRES:,}", _is_list_of_sizes
        )
        | rules.NONE,
        "silhouette_size": rules.whole(2, 20_000),
        "random_state": rules.SEED,
    }
    default_metrics = ("inertia", "silhouette")
    _metrics = (
        UnitMetric("inertia", "square", "weight", greater_is_better=False),
        UnitMetric("silhouette", "silhouette", "sampled"),
    )
    n_clusters: int
    init: Any
    n_init: int | str
    max_iter: int
    tol: float
    standardize: bool
    elbow: Sequence[int] | None
    silhouette_size: int
    random_state: int | None

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means||",
        n_init: int | str = 1,
        max_iter: int = 300,
        tol: float = 1e-4,
        standardize: bool = False,
        categorical_features: Any = None,
        elbow: Sequence[int] | None = None,
        silhouette_size: int = 1000,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def check_params(self) -> None:
        super().check_params()
        if not isinstance(self.init, str):
            if len(self.init) != self.n_clusters:
                raise ParameterError(f"init has {len(self.init)} centres, but n_clusters is {self.n_clusters}.", "init")
            for name, is_set in (("n_init", self._n_starts > 1), ("elbow", self.elbow is not None)):
                if is_set:
                    raise ParameterError(f"{name} asks for several starts, but init gives the only one.", name)
        n_starts, n_centres = self._n_starts * len(self._sizes), self._n_starts * sum(self._sizes)
        if n_starts > _MOST_STARTS or n_centres > _MOST_CENTRES:
            raise ParameterError(
                f"n_init, n_clusters and elbow ask for {n_starts:,} starts with {n_centres:,} centres in all. "
                f"The limits are {_MOST_STARTS:,} and {_MOST_CENTRES:,}.",
                "n_init" if self._n_starts > 1 else "elbow",
            )

    @property
    def _n_starts(self) -> int:
        """The number of starts for each number of clusters."""
        if isinstance(self.n_init, str):
            return _RANDOM_STARTS if isinstance(self.init, str) and self.init == "random" else 1
        return int(self.n_init)

    @property
    def _sizes(self) -> list[int]:
        return sorted({int(self.n_clusters), *map(int, () if self.elbow is None else self.elbow)})

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """`y` is not used, except that a column which it names is no feature."""
        return self.fit_inputs(Inputs.of(X, y, sample_weight))

    def _fit(self, data: Dataset) -> None:
        self.target_name_, data = data.roles.target, self._without_target(data)
        self.encoding_: Encoding = fit_encoding(data.features, self.standardize)
        self._check_sizes(data.weights.n_positive)
        sizes = self._sizes
        n_bytes = data.weights.n_positive * (self.encoding_.row_bytes(data.table.schema) + _OTHER_ROW_BYTES)
        spare = (memory_budget() - n_bytes) / data.weights.n_positive
        encode = _encode_narrow if self.encoding_.is_narrow(data.table.schema) else _encode
        blocks = cache(data.blocks().map(encode, self.encoding_, data.roles.weight), "kmeans-encode", n_bytes)
        sample = self._survey(blocks, sizes[-1], data.weights.n_positive)
        results = self._run(blocks, partial(self._starts, blocks, sizes, spare), _mean_variance(data, self.encoding_))
        best = {k: min((r for r in results if len(r.centres) == k), key=lambda r: r.inertia) for k in sizes}
        self._keep(best, sample)
        features = data.table.select(self.input_columns)
        if data.is_lazy:
            self._keep_per_row("labels", partial(self.predict, features))
        else:
            with engine.inline():
                rows = features.to_arrow()
            self._keep_per_row("labels", self.predict(rows))

    def _check_sizes(self, n_rows: int) -> None:
        """Refuse what the profile rules out, before the rows are read again."""
        n_terms = self.encoding_.n_terms
        if self._sizes[-1] > n_rows:
            raise self._too_few_rows(f"{n_rows:,} rows", n_rows)
        if not isinstance(self.init, str) and (n_columns := np.shape(self.init)[1]) != n_terms:
            raise ParameterError(f"init has {n_columns} columns, but the features make {n_terms} terms.", "init")
        if (n_centres := self._n_starts * sum(self._sizes)) * n_terms > _MOST_CENTRE_CELLS:
            raise ParameterError(
                f"n_clusters, n_init and elbow ask for {n_centres:,} centres of {n_terms:,} terms each, which is over "
                f"{_MOST_CENTRE_CELLS:,} numbers. Ask for fewer, or drop the columns that have the most levels.",
                "n_clusters",
            )

    def _too_few_rows(self, available: str, n_rows: int) -> ParameterError:
        k = self._sizes[-1]
        name = "n_clusters" if k == self.n_clusters else "elbow"
        counts = f"only {available} of positive weight (n_samples={n_rows:,})"
        return ParameterError(f"{name} asks for {k:,} clusters, but the table has {counts}.", name)

    def _survey(self, blocks: engine.Blocks, k: int, n_rows: int) -> Rows:
        """Make sure of `k` distinct rows, and draw the sample for silhouettes."""
        found = engine.compute_one(blocks.map(_survey, k, *self._sampling).reduce("kmeans-survey", _merge_surveys))
        if len(found.distinct) < k:
            raise self._too_few_rows(f"{len(found.distinct):,} distinct rows", n_rows)
        return found.sample.rows

    def _run(self, blocks: engine.Blocks, starts: Callable[[], list[np.ndarray]], variance: float) -> list[Clustering]:
        journal, n_reported = engine.journal("kmeans-rounds"), 0
        begun = journal.entries[-1] if journal.entries else list(map(Clustering, starts()))
        for results in rounds(blocks, begun, self.max_iter, self.tol * variance):
            if journal.is_due:
                journal.replace(results)
            inertias = next(result.inertias for result in results if len(result.centres) == self.n_clusters)
            for number, inertia in enumerate(inertias[n_reported:], n_reported):
                engine.report_point("inertia", number, inertia)
            n_reported = len(inertias)
        return results

    @property
    def _sampling(self) -> tuple[int, int]:
        return int(self.silhouette_size), stream_key(self.random_state, "silhouette")

    def _starts(self, blocks: engine.Blocks, sizes: list[int], spare: float) -> list[np.ndarray]:
        """The workers have room for `spare` more bytes a row."""
        encoding = self.encoding_
        if isinstance(self.init, str):
            keys = [stream_key(self.random_state, "kmeans", attempt) for attempt in range(self._n_starts)]
            starts = [seeding.Start(k, key) for k in sizes for key in keys]
            if self.init == "random":
                return seeding.random_rows(blocks, starts, encoding.n_terms)
            remembers = seeding.NEAREST_BYTES * len(starts) <= spare
            return seeding.kmeans_parallel(blocks, starts, encoding.n_terms, remembers)
        centres, n_dense = np.array(self.init, np.float64, order="C"), len(encoding.ordered)
        centres[:, :n_dense] = (centres[:, :n_dense] - encoding.centres) * (1 / encoding.scales)
        return [centres]

    def _keep(self, best: dict[int, Clustering], sample: Rows) -> None:
        chosen = best[self.n_clusters]
        assert chosen.totals
        scores = {k: mean_silhouette(sample, result.centres) for k, result in best.items()}
        self.encoded_centers_, self.n_iter_ = chosen.centres, chosen.n_iter
        self.cluster_sizes_, self.cluster_weights_ = chosen.totals.counts, chosen.totals.weights
        self.inertia_, self.inertia_curve_ = chosen.inertia, np.array(chosen.inertias)
        self.silhouette_ = scores[self.n_clusters]
        self.elbow_scores_ = np.array([(k, result.inertia, scores[k]) for k, result in best.items()])

    def _check_state(self) -> None:
        is_sound = has_form(self.encoded_centers_, np.float64, self.n_clusters, self.encoding_.n_terms)
        if not is_sound or not self.encoding_.is_sound():
            raise ValueError("its centres do not match its columns")

    @property
    def cluster_centers_(self) -> np.ndarray:
        """(clusters, terms), in the columns' own units. A level's term is its share of the cluster."""
        centres, encoding = self.encoded_centers_.copy(), self.encoding_
        centres[:, : len(encoding.ordered)] = centres[:, : len(encoding.ordered)] * encoding.scales + encoding.centres
        return centres

    @property
    def term_names_(self) -> list[str]:
        """The columns of `cluster_centers_`: the ordered features, then the levels of the categorical ones."""
        return self.encoding_.term_names

    @property
    def labels_(self) -> Any:
        """Each training row's cluster. It is a Dask array if the training data was lazy."""
        return self._get_per_row("labels", "labels_", "the training table")

    @property
    def elbow_(self) -> pd.DataFrame:
        """The inertia and the silhouette for `n_clusters` and for each number in `elbow`."""
        frame = pd.DataFrame(self.elbow_scores_, columns=["n_clusters", "inertia", "silhouette"])
        return frame.astype({"n_clusters": int}).set_index("n_clusters")

    def plot_elbow(self, score: str = "inertia") -> Any:
        """A Matplotlib figure of the "inertia" or the "silhouette" against the number of clusters."""
        from dmlx.plots.drawing import draw as draw_chart

        check_is_fitted(self)
        rules.one_of("inertia", "silhouette").check("score", score)
        if len(self.elbow_scores_) < 2:
            raise DmlxError("An elbow plot needs several numbers of clusters. Fit with, say, elbow=[2, 4, 8, 16].")
        return draw_chart(self._elbow_chart(score))

    def _elbow_chart(self, score: str) -> Lines:
        curve = self.elbow_[score]
        return Lines(f"{score.capitalize()} by k", "clusters", score, {"": (curve.index.to_numpy(), curve.to_numpy())})

    def report_items(self) -> list[ChartSpec]:
        facts = {"inertia": self.inertia_, "sampled silhouette": self.silhouette_, "rounds": self.n_iter_}
        curve = {"": (np.arange(len(self.inertia_curve_)), self.inertia_curve_)}
        shown = [Facts("Clustering", facts), self._listing(), Lines("Inertia by round", "round", "inertia", curve)]
        return [*shown, *(map(self._elbow_chart, self.elbow_) if len(self.elbow_scores_) > 1 else ())]  # type: ignore[list-item]

    def _listing(self) -> Listing:
        """The largest clusters, and the terms in which the centres differ most."""
        largest = np.argsort(-self.cluster_sizes_, kind="stable")[:_MOST_CLUSTERS_LISTED]
        terms = np.sort(np.argsort(-self.encoded_centers_.var(axis=0), kind="stable")[:_MOST_COLUMNS_LISTED])
        centres = pd.DataFrame(self.cluster_centers_[largest][:, terms], columns=np.array(self.term_names_)[terms])
        sizes = pd.DataFrame({"cluster": largest, "rows": self.cluster_sizes_[largest]})
        return Listing("Centres", pd.concat([sizes, centres], axis=1))

    def predict(self, X: Any) -> Any:
        """Each row's nearest centre: an array for in-memory `X`, and otherwise a Dask array."""
        return per_row(self, "_predict", X)

    def transform(self, X: Any) -> Any:
        """The distance to each centre: a `Table` for lazy `X`, a DataFrame for a DataFrame, and otherwise an array.

        A table or DataFrame keeps the column that was named as `y` at the fit, if it has it.
        """
        names = self.get_feature_names_out().tolist()
        if is_lazy(X):
            table, fields = feature_table(self, as_table(X), has_column_names(X)), [(n, pa.float64()) for n in names]
            kept = [name for name in table.columns if name == self.target_name_]
            table = table.derive(fields, _distance_columns, self.input_columns, engine.broadcast("model", self))
            return table.select([*names, *kept])
        distances = per_row(self, "_distances", X)
        if not isinstance(X, pd.DataFrame):
            return distances
        kept = [name for name in X.columns if name == self.target_name_]
        return pd.DataFrame(distances, X.index, names).assign(**{name: X[name].array for name in kept})

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns of `transform`, which follow from no input's name."""
        check_is_fitted(self)
        return np.array([f"kmeans{number}" for number in range(len(self.encoded_centers_))], object)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of `X`."""
        blocks = self._encoded(Inputs.to_score(X, y, sample_weight))
        totals = blocks.map(totals_of, engine.broadcast("kmeans-centres", self.encoded_centers_))
        return -float(engine.compute_one(totals.reduce("kmeans-score", engine.add)).squares.sum())

    def unit_scores(self, inputs: Inputs, metrics: Sequence[str]) -> UnitScores:
        """Each row's squared distance to its centre and, for a sample of the rows, its silhouette among them."""
        chosen, blocks = self._chosen(metrics), self._encoded(inputs)
        numbers, values = np.empty(0, np.int64), np.empty(0)
        if "silhouette" in metrics:
            sample = engine.compute_one(
                blocks.map(draw, 1.0, *self._sampling).reduce("kmeans-sample", merge_picked)
            ).rows
            values = silhouettes(sample, self.encoded_centers_)
            numbers, values = sample.numbers[~np.isnan(values)], values[~np.isnan(values)]
        rows = blocks.map(_unit_rows, engine.broadcast("kmeans-centres", self.encoded_centers_), numbers, values)
        schema = pa.schema([(name, pa.float64()) for name in _UNIT_COLUMNS])
        return UnitScores(Table.from_blocks("kmeans-score", rows, schema), chosen, {})

    def _encoded(self, inputs: Inputs) -> engine.Blocks:
        return self._scored_table(inputs).blocks().map(_encode, self.encoding_, inputs.weight)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return nearest(self.encoding_(rows), self.encoded_centers_)[0]

    def _distances(self, rows: pa.Table) -> np.ndarray:
        return np.sqrt(squared_distances(self.encoding_(rows), self.encoded_centers_))

    def _output_fields(self, classes: pa.Array | None = None) -> list[tuple[str, pa.DataType]]:
        return [("prediction", pa.int32()), ("distance", pa.float64())]

    def _outputs(self, rows: pa.Table, classes: pa.Array | None = None) -> list[Any]:
        labels, squares = nearest(self.encoding_(rows), self.encoded_centers_)
        return [labels, np.sqrt(squares)]


def _mean_variance(data: Dataset, encoding: Encoding) -> float:
    """Over the terms. It is the scale of `tol`."""
    ordered = [variance_of(feature) for feature in data.features if feature.levels is None]
    shares = [feature.levels.weight / data.weights.total for feature in data.features if feature.levels is not None]
    total = np.sum(ordered / encoding.scales**2) + sum(np.sum(own * (1 - own)) for own in shares)
    return float(total) / max(1, encoding.n_terms)


def _encode(block: Block, encoding: Encoding, weight: str | None) -> Rows:
    rows, kept, weights = positive_rows(block, weight)
    return Rows(*encoding(rows), weights, block.start + kept)


def _encode_narrow(block: Block, encoding: Encoding, weight: str | None) -> Rows:
    """For the rows of a fit, whose profile has shown that they are finite."""
    rows, kept, weights = positive_rows(block, weight)
    if not rows.num_rows:
        return _encode(block, encoding, weight)
    dense = Narrow(np.ascontiguousarray(encoding.values(rows).T), encoding.centres, 1 / encoding.scales)
    return Rows(dense, encoding.active(rows), weights, block.start + kept)


class _Survey(NamedTuple):
    k: int
    distinct: np.ndarray  # at most k rows
    sample: Picked


def _survey(rows: Rows, k: int, sample_size: int, key: int) -> _Survey:
    # The first few rows nearly always settle it.
    for stop in (2 * k, 64 * k, len(rows.dense)):
        distinct = _distinct(np.hstack([rows.dense[:stop], rows.active[:stop]]), k)
        if len(distinct) == k:
            break
    return _Survey(k, distinct, draw(rows, 1.0, sample_size, key))


def _merge_surveys(earlier: _Survey, later: _Survey) -> _Survey:
    distinct = _distinct(np.vstack([earlier.distinct, later.distinct]), earlier.k)
    return _Survey(earlier.k, distinct, merge_picked(earlier.sample, later.sample))


def _distinct(values: np.ndarray, most: int) -> np.ndarray:
    as_bytes = np.ascontiguousarray(values + 0.0).view(f"V{8 * values.shape[1]}")  # adding zero turns -0.0 into 0.0
    return values[np.unique(as_bytes, return_index=True)[1][:most]]


def _distance_columns(rows: pa.Table, model: KMeans) -> list[np.ndarray]:
    return list(model._distances(rows).T)


def _unit_rows(rows: Rows, centres: np.ndarray, numbers: np.ndarray, values: np.ndarray) -> pa.Table:
    _, here, there = np.intersect1d(rows.numbers, numbers, assume_unique=True, return_indices=True)
    sampled, scores = np.zeros((2, len(rows.weights)))
    sampled[here], scores[here] = rows.weights[here], values[there]
    columns = [rows.weights * nearest(rows, centres)[1], rows.weights, sampled * scores, sampled]
    return pa.table(columns, names=_UNIT_COLUMNS)
