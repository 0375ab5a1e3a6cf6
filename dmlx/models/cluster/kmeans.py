"""The k-means estimator.

A fit reads the table twice, to profile it and to encode it. The encoded rows are cached, at 4 or 8 bytes a number.
`seeding` finds the starting centres, and `lloyd` improves them. All starts, for every k of the elbow plot, share each
pass over the rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import ClusterMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, Inputs
from dmlx.data.encoding import Encoding, Rows, fit_encoding
from dmlx.data.inputs import as_table, has_column_names, is_lazy
from dmlx.data.records import has_form
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.cluster import seeding
from dmlx.models.cluster.assignment import COUNT, WEIGHT, Centres, label_squares, nearest_centres
from dmlx.models.cluster.caching import cache_rows, encode
from dmlx.models.cluster.lloyd import Clustering, StoppingRule, count_rounds, kmeans_steps
from dmlx.models.cluster.rows import CentrePanels, KMeansRows, Piece, distances
from dmlx.models.cluster.samples import (
    SampleAndDistinctRows,
    merge_samples,
    silhouettes,
)
from dmlx.models.cluster.scores import UNIT_COLUMNS, FitScores, piece_inertia, row_scores, sample_piece, scored_piece
from dmlx.models.cluster.shard import State, labels_by_piece
from dmlx.models.compiled import compiled
from dmlx.models.group_scores import ScoredByRow, UnitMetric, UnitScores
from dmlx.models.inference import feature_table, per_row
from dmlx.plots.specs import ChartSpec, Facts, Lines, Listing
from dmlx.sampling.streams import stream_key

_MAX_CLUSTERS_LISTED = 30
_MAX_COLUMNS_LISTED = 8
# These three limits count all the starts together.
_MAX_STARTS = 2000
_MAX_CENTRES = 10**6
_MAX_CENTRE_CELLS = 2**28
_RANDOM_STARTS = 10  # for n_init="auto", as in scikit-learn
_N_CLUSTERS = rules.whole(1, _MAX_CENTRES)


def _is_matrix(value: Any) -> bool:
    try:
        centres = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        return False
    return isinstance(value, list | tuple | np.ndarray) and centres.ndim == 2 and bool(np.isfinite(centres).all())


def _is_list_of_sizes(value: Any) -> bool:
    return (
        isinstance(value, list | tuple | np.ndarray)
        and 0 < len(value) <= _MAX_STARTS
        and all(map(_N_CLUSTERS.accepts, value))
    )


@fill_docstring()
class KMeans(ClusterMixin, TransformerMixin, ScoredByRow, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """k-means clustering, by Lloyd's algorithm over all the rows.

    Numbers are used as they are, and times as seconds. A missing number counts as its column's mean. A categorical
    column is one-hot encoded. The columns of this encoding are called terms.

    Parameters
    ----------
    n_clusters : int, default 8
        The number of clusters. More than the table has distinct rows is an error.
    init : {"k-means||", "k-means++", "random"} or array-like of shape (n_clusters, n_terms), default "k-means||"
        The starting centres. "k-means||" and "k-means++" both mean k-means++ on a sample that stands for all the rows.
        "random" draws rows by weight. A matrix
        is laid out like `cluster_centers_`.
    n_init : int or "auto", default 1
        The number of starts, of which the one with the least inertia is kept. They share each pass over the rows.
        "auto" means 10 for ``init="random"``, and otherwise 1.
    max_iter : int, default 300
        The most rounds that a start takes.
    tol : float, default 1e-4
        A start ends when its centres' squared moves sum to at most this share of the terms' mean variance.
    standardize : bool, default False
        Whether to scale each ordered column to variance 1. Set it unless the columns share a unit.
    $categorical_features
    elbow : list of int, optional
        Further numbers of clusters to fit in the same passes, for `elbow_` and `plot_elbow`.
    silhouette_size : int, default 1000
        The number of rows sampled for silhouettes, up to 20,000. The cost grows as its square.
    $random_state

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_terms)
        The centres, in the columns' own units.
    term_names_ : list of str
        The names of the columns of `cluster_centers_`.
    labels_ : ndarray or dask.array.Array of shape (n_rows,)
        Each training row's cluster. It is not saved.
    cluster_sizes_, cluster_weights_ : ndarray of shape (n_clusters,)
        Each cluster's number of rows of positive weight, and their total weight.
    inertia_ : float
        The weighted sum of the rows' squared distances to their centres, after any standardising.
    inertia_curve_ : ndarray
        The inertia of the starting centres, and after each move.
    n_iter_ : int
        The number of rounds that the best start took.
    silhouette_ : float
        The mean silhouette within the sample. It is NaN if the sample lies in one cluster. It is computed when it is
        first needed.
    elbow_ : DataFrame
        The inertia and the silhouette for `n_clusters` and for each number in `elbow`.

    Examples
    --------
    >>> import dmlx
    >>> model = dmlx.KMeans(2).fit([[0.0], [1.0], [10.0], [11.0]])
    >>> sorted(model.cluster_centers_.tolist())
    [[0.5], [10.5]]
    >>> model.inertia_
    1.0
    """

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "n_clusters": _N_CLUSTERS,
        "init": rules.one_of("k-means||", "k-means++", "random") | rules.Rule("a matrix of finite centres", _is_matrix),
        "n_init": rules.whole(1, _MAX_STARTS) | rules.one_of("auto"),
        "max_iter": rules.whole(1),
        "tol": rules.number(0),
        "standardize": rules.BOOLEAN,
        "categorical_features": rules.COLUMNS,
        "elbow": rules.Rule(
            f"a list of at most {_MAX_STARTS:,} numbers of clusters, each up to {_MAX_CENTRES:,}", _is_list_of_sizes
        )
        | rules.NONE,
        "silhouette_size": rules.whole(2, 20_000),
        "random_state": rules.SEED,
    }
    _reads_matrix = True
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
        """Raise a `ParameterError` for a bad parameter, or for parameters that conflict. No data is needed."""
        super().check_params()
        if not isinstance(self.init, str):
            if len(self.init) != self.n_clusters:
                raise ParameterError(f"init has {len(self.init)} centres, but n_clusters is {self.n_clusters}.", "init")
            for name, is_set in (("n_init", self._n_starts > 1), ("elbow", self.elbow is not None)):
                if is_set:
                    raise ParameterError(f"{name} asks for several starts, but init gives the only one.", name)
        n_starts = self._n_starts * len(self._sizes)
        n_centres = self._n_starts * sum(self._sizes)
        if n_starts > _MAX_STARTS or n_centres > _MAX_CENTRES:
            raise ParameterError(
                f"n_init, n_clusters and elbow ask for {n_starts:,} starts with {n_centres:,} centres in all. "
                f"The limits are {_MAX_STARTS:,} and {_MAX_CENTRES:,}.",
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
        """The numbers of clusters to fit, in rising order."""
        return sorted({int(self.n_clusters), *map(int, () if self.elbow is None else self.elbow)})

    @fill_docstring()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster all the rows of `X`.

        Parameters
        ----------
        $X
        y : str or array-like, optional
            It is not used, except that a column which it names is no feature.
        $sample_weight

        Returns
        -------
        self
        """
        return self.fit_inputs(Inputs.of(X, y, sample_weight, packs_floats=True))

    def _fit(self, data: Dataset) -> None:
        self.target_name_ = data.roles.target
        data = self._without_target(data)
        n_rows = data.weights.n_positive
        self.encoding_: Encoding = fit_encoding(data.features, self.standardize)
        self._check_sizes(n_rows)
        shards = cache_rows(data, self.encoding_, int(self.n_clusters), self._sizes * self._n_starts)
        sample = self._sample_and_check_distinct(shards, n_rows)
        stopping = StoppingRule(self.max_iter, self.tol * _mean_variance(data, self.encoding_))
        reported_start = self._sizes.index(self.n_clusters) * self._n_starts
        (clusterings,) = engine.iterate(
            "kmeans-round",
            kmeans_steps,
            shards,
            self._initializer(n_rows),
            stopping,
            reported_start,
            total=self.max_iter,
            count=count_rounds,
            keep_all=False,
        )
        self._set_labels(data, shards, self._set_results(clusterings, sample))

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        n_rounds = min(self.max_iter, 30)
        nanoseconds_per_row = sum(10 + n_columns * (0.3 + 0.02 * k) for k in self._sizes)
        return 1e-9 * self._n_starts * n_rounds * n_rows * nanoseconds_per_row

    def _check_sizes(self, n_rows: int) -> None:
        """Refuse what the profile rules out, before the rows are read again."""
        n_terms = self.encoding_.n_terms
        if self._sizes[-1] > n_rows:
            raise self._too_few_rows(f"{n_rows:,} rows", n_rows)
        n_columns = n_terms if isinstance(self.init, str) else np.shape(self.init)[1]
        if n_columns != n_terms:
            raise ParameterError(f"init has {n_columns} columns, but the features make {n_terms} terms.", "init")
        n_centres = self._n_starts * sum(self._sizes)
        if n_centres * n_terms > _MAX_CENTRE_CELLS:
            raise ParameterError(
                f"n_clusters, n_init and elbow ask for {n_centres:,} centres of {n_terms:,} terms each, which is over "
                f"{_MAX_CENTRE_CELLS:,} numbers. Ask for fewer, or drop the columns that have the most levels.",
                "n_clusters",
            )

    def _too_few_rows(self, available: str, n_rows: int) -> ParameterError:
        k = self._sizes[-1]
        name = "n_clusters" if k == self.n_clusters else "elbow"
        counts = f"only {available} of positive weight (n_samples={n_rows:,})"
        return ParameterError(f"{name} asks for {k:,} clusters, but the table has {counts}.", name)

    def _sample_and_check_distinct(self, shards: engine.Shards, n_rows: int) -> KMeansRows:
        """Return the sample for silhouettes, and refuse a table with fewer distinct rows than clusters."""
        k = self._sizes[-1]
        reduction = engine.Reduction("kmeans-sample", _sample_shard, SampleAndDistinctRows.merge)
        sample, distinct, _ = shards.aggregate(reduction, k, *self._sample_size_and_key, n_rows)
        if len(distinct) < k:
            raise self._too_few_rows(f"{len(distinct):,} distinct rows", n_rows)
        return sample.rows

    @property
    def _sample_size_and_key(self) -> tuple[int, int]:
        return int(self.silhouette_size), stream_key(self.random_state, "silhouette")

    def _initializer(self, n_rows: int) -> Callable[[engine.Shards], list[np.ndarray]]:
        """Return the function that gives the starting centres: `_n_starts` sets for each of `_sizes` in turn."""
        encoding = self.encoding_
        if not isinstance(self.init, str):
            centres = np.array(self.init, np.float64, order="C")
            n_dense = len(encoding.ordered)
            centres[:, :n_dense] = (centres[:, :n_dense] - encoding.centres) * (1 / encoding.scales)
            return partial(seeding.given_centres, centres=centres)
        keys = [stream_key(self.random_state, "kmeans", attempt) for attempt in range(self._n_starts)]
        starts = [seeding.Start(k, key) for k in self._sizes for key in keys]
        if self.init == "random":
            return partial(seeding.random_centres, starts=starts, n_terms=encoding.n_terms, n_rows=n_rows)
        shape = (n_rows, len(self.columns_))
        return partial(seeding.sampled_centres, starts=starts, n_terms=encoding.n_terms, shape=shape)

    def _set_results(self, clusterings: list[Clustering], sample: KMeansRows) -> int:
        """Keep the best start for each number of clusters, and return the number of the one for `n_clusters`."""
        best: dict[int, int] = {}
        for start in sorted(range(len(clusterings)), key=lambda start: clusterings[start].inertia):
            best.setdefault(self._sizes[start // self._n_starts], start)
        chosen = clusterings[best[self.n_clusters]]
        assert chosen.totals
        self.encoded_centers_ = chosen.centres
        self.n_iter_ = chosen.n_iter
        self.cluster_sizes_ = chosen.totals.values[:, COUNT].astype(np.int64)
        self.cluster_weights_ = chosen.totals.values[:, WEIGHT].copy()
        self.inertia_ = chosen.inertia
        self.inertia_curve_ = np.array(chosen.inertias)
        self._scores = FitScores(sample, {k: clusterings[best[k]] for k in self._sizes}, int(self.n_clusters))
        return best[self.n_clusters]

    def _set_labels(self, data: Dataset, shards: engine.Shards, start: int) -> None:
        if data.is_lazy:
            self._keep_per_row("labels", partial(self.predict, data.table.select(self.input_columns)))
        elif data.weights.n_positive == len(data.table):
            labels = shards.sum_by_block("kmeans-labels", labels_by_piece, start, self.encoded_centers_)
            self._keep_per_row("labels", np.concatenate(labels))
        else:
            with engine.inline():
                rows = data.table.select(self.input_columns).to_arrow()
            self._keep_per_row("labels", self.predict(rows))

    def __getattr__(self, name: str) -> Any:
        """Compute the silhouettes on first use, since on a small table they cost more than the fit."""
        if name in ("silhouette_", "elbow_scores_") and "_scores" in vars(self):
            return self._scores.attributes[name]
        return super().__getattribute__(name)

    def fitted_state(self) -> dict[str, Any]:
        """Return the attributes that are saved, the silhouettes among them."""
        scores = self._scores.attributes if "_scores" in vars(self) else {}
        return dict(sorted((super().fitted_state() | scores).items()))

    def __getstate__(self) -> dict[str, Any]:
        """Keep the silhouettes, and not the training rows that they come from."""
        state = {name: value for name, value in super().__getstate__().items() if name != "_scores"}
        return state | self.fitted_state()

    def _check_state(self) -> None:
        is_sound = has_form(self.encoded_centers_, np.float64, self.n_clusters, self.encoding_.n_terms)
        if not is_sound or not self.encoding_.is_sound():
            raise ValueError("its centres do not match its columns")

    @property
    def cluster_centers_(self) -> np.ndarray:
        """The (clusters, terms) centres, in the columns' own units. A level's term is its share of the cluster."""
        centres = self.encoded_centers_.copy()
        n_dense = len(self.encoding_.ordered)
        centres[:, :n_dense] = centres[:, :n_dense] * self.encoding_.scales + self.encoding_.centres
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
        """Plot a score against the number of clusters. The model must have been fitted with `elbow`.

        Parameters
        ----------
        score : {"inertia", "silhouette"}, default "inertia"
            The score to plot.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from dmlx.plots.drawing import draw

        check_is_fitted(self)
        rules.one_of("inertia", "silhouette").check("score", score)
        if len(self.elbow_scores_) < 2:
            raise DmlxError("An elbow plot needs several numbers of clusters. Fit with, say, elbow=[2, 4, 8, 16].")
        return draw(self._elbow_chart(score))

    def _elbow_chart(self, score: str) -> Lines:
        curve = self.elbow_[score]
        return Lines(f"{score.capitalize()} by k", "clusters", score, {"": (curve.index.to_numpy(), curve.to_numpy())})

    def report_items(self) -> list[ChartSpec]:
        """Return what a report shows: the scores, the largest clusters, the inertia by round and any elbow plots."""
        facts = {"inertia": self.inertia_, "sampled silhouette": self.silhouette_, "rounds": self.n_iter_}
        curve = {"": (np.arange(len(self.inertia_curve_)), self.inertia_curve_)}
        items: list[ChartSpec] = [Facts("Clustering", facts), self._listing()]
        items.append(Lines("Inertia by round", "round", "inertia", curve))
        if len(self.elbow_scores_) > 1:
            items += [self._elbow_chart("inertia"), self._elbow_chart("silhouette")]
        return items

    def _listing(self) -> Listing:
        """Return the largest clusters, in the terms in which the centres differ most."""
        largest = np.argsort(-self.cluster_sizes_, kind="stable")[:_MAX_CLUSTERS_LISTED]
        terms = np.sort(np.argsort(-self.encoded_centers_.var(axis=0), kind="stable")[:_MAX_COLUMNS_LISTED])
        centres = pd.DataFrame(self.cluster_centers_[largest][:, terms], columns=np.array(self.term_names_)[terms])
        sizes = pd.DataFrame({"cluster": largest, "rows": self.cluster_sizes_[largest]})
        return Listing("Centres", pd.concat([sizes, centres], axis=1))

    def predict(self, X: Any) -> Any:
        """Return each row's nearest centre. Ties go to the first.

        Parameters
        ----------
        X : table
            Rows with the training features.

        Returns
        -------
        ndarray or dask.array.Array of shape (n_rows,)
            An array for in-memory `X`, and otherwise a Dask array.
        """
        return per_row(self, "_predict", X)

    def transform(self, X: Any) -> Any:
        """Return each row's distance to each centre.

        Parameters
        ----------
        X : table
            Rows with the training features.

        Returns
        -------
        Table, DataFrame or ndarray of shape (n_rows, n_clusters)
            A `Table` for lazy `X`, a DataFrame for a DataFrame, and otherwise an array. A table or DataFrame keeps the
            column that was named as `y` at the fit, if it has it.
        """
        names = self.get_feature_names_out().tolist()
        if is_lazy(X):
            table = feature_table(self, as_table(X), has_column_names(X))
            kept = [name for name in table.columns if name == self.target_name_]
            fields = [(name, pa.float64()) for name in names]
            table = table.derive(fields, _distance_columns, self.input_columns, engine.broadcast("model", self))
            return table.select([*names, *kept])
        distances = per_row(self, "_distances", X)
        if not isinstance(X, pd.DataFrame):
            return distances
        kept = [name for name in X.columns if name == self.target_name_]
        return pd.DataFrame(distances, X.index, names).assign(**{name: X[name].array for name in kept})

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns of `transform`. They do not depend on `input_features`."""
        check_is_fitted(self)
        return np.array([f"kmeans{number}" for number in range(len(self.encoded_centers_))], object)

    @fill_docstring()
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return minus the inertia of `X`, so that greater is better.

        Parameters
        ----------
        X : table
            Rows with the training features.
        y : str or array-like, optional
            It is not used, except that a column which it names is no feature.
        $sample_weight

        Returns
        -------
        float
        """
        blocks = self._encoded(Inputs.to_score(X, y, sample_weight))
        return -blocks.aggregate(engine.Reduction("kmeans-score", piece_inertia), self._centres)

    def unit_scores(self, inputs: Inputs, metrics: Sequence[str]) -> UnitScores:
        """Return each row's squared distance to its centre and, for a sample of the rows, its silhouette among them."""
        chosen = self._chosen(metrics)
        blocks = self._encoded(inputs)
        numbers = np.empty(0, np.int64)
        values = np.empty(0)
        if "silhouette" in metrics:
            draw = engine.Reduction("kmeans-sample", sample_piece, merge_samples)
            sample = blocks.aggregate(draw, *self._sample_size_and_key)
            values = silhouettes(sample.rows, self.encoded_centers_)
            is_defined = ~np.isnan(values)
            numbers = sample.numbers[is_defined]
            values = values[is_defined]
        rows = blocks.map(row_scores, engine.broadcast("kmeans-centres", self._centres), numbers, values)
        schema = pa.schema([(name, pa.float64()) for name in UNIT_COLUMNS])
        return UnitScores(Table.from_blocks("kmeans-score", rows, schema), chosen, {})

    def _encoded(self, inputs: Inputs) -> engine.Blocks:
        return self._scored_table(inputs).blocks().map(scored_piece, self.encoding_, inputs.weight)

    @property
    def _centres(self) -> Centres:
        encoding = self.encoding_
        return compiled(self, Centres.of, self.encoded_centers_, len(encoding.ordered), len(encoding.categorical))

    def _takes_plain_rows(self) -> bool:
        return self.encoding_.tolerances is None

    def _nanoseconds_per_row(self) -> float:
        return 5 + len(self.columns_) * (0.3 + 0.01 * len(self.encoded_centers_))

    def _labels(self, rows: KMeansRows) -> np.ndarray:
        labels, has_large_row = nearest_centres(rows, self._centres)
        if has_large_row:
            self.encoding_.refuse_infinity(rows.is_infinite)
        return labels

    def _predict(self, rows: Rows) -> np.ndarray:
        return self._labels(encode(rows, self.encoding_))

    def _distances(self, rows: Rows) -> np.ndarray:
        encoded = encode(rows, self.encoding_)
        result = distances(encoded, compiled(self, CentrePanels.of, self.encoded_centers_, len(encoded.centres)))
        if not np.isfinite(result[:, 0]).all():
            self.encoding_.refuse_infinity(encoded.is_infinite)
        return result

    def _output_fields(self, classes: pa.Array | None = None) -> list[tuple[str, pa.DataType]]:
        return [("prediction", pa.int32()), ("distance", pa.float64())]

    def _outputs(self, rows: pa.Table, classes: pa.Array | None = None) -> list[Any]:
        encoded = encode(rows, self.encoding_)
        labels = self._labels(encoded)
        return [labels, np.sqrt(label_squares(encoded, self._centres, labels))]


def _mean_variance(data: Dataset, encoding: Encoding) -> float:
    """Return the mean variance of the terms, which is the scale of `tol`."""
    ordered = np.array([feature.moments.variance for feature in data.features if feature.levels is None])
    if encoding.tolerances is not None:
        ordered[encoding.tolerances > 0] = 0
    shares = [feature.levels.weight / data.weights.total for feature in data.features if feature.levels is not None]
    total = np.sum(ordered / encoding.scales**2) + sum(np.sum(share * (1 - share)) for share in shares)
    return float(total) / max(1, encoding.n_terms)


def _sample_shard(
    pieces: list[Piece], state: State, k: int, size: int, key: int, n_rows: int
) -> tuple[SampleAndDistinctRows, State]:
    return SampleAndDistinctRows.of(pieces, k, size, key, n_rows), state


def _distance_columns(rows: pa.Table, model: KMeans) -> list[np.ndarray]:
    return list(model._distances(rows).T)
