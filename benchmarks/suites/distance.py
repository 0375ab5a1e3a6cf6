"""k-means and nearest neighbours, from Parquet to results in the caller's process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import dmlx
from benchmarks import workloads
from benchmarks.harness import CORES, Benchmark, Job, Target, as_good_as, faster_than, warm_cluster
from benchmarks.workloads import Split, as_arrays

CLUSTERS, ROUNDS = 32, 20


def kmeans_options(data: Split, is_given: bool) -> dict[str, Any]:
    """Everyone runs all the rounds, from the same centres or from one start of their own default kind."""
    options = {"n_clusters": CLUSTERS, "max_iter": ROUNDS, "tol": 0, "random_state": 0, "n_init": 1}
    return options | ({"init": as_arrays(data.test)[0][:CLUSTERS].copy()} if is_given else {})


def mean_square(data: Split, model: Any) -> float:
    from sklearn.metrics import pairwise_distances_argmin_min

    rows = as_arrays(data.train)[0].astype(np.float64)
    return float(np.mean(pairwise_distances_argmin_min(rows, np.asarray(model.cluster_centers_))[1] ** 2))


@contextmanager
def dmlx_kmeans(data: Split, is_given: bool) -> Iterator[Job]:
    fit = partial(dmlx.KMeans(**kmeans_options(data, is_given)).fit, y="y")
    with warm_cluster(lambda: fit(data.test)):
        yield Job(lambda: fit(data.train), partial(mean_square, data))


@contextmanager
def sklearn_kmeans(data: Split, is_given: bool) -> Iterator[Job]:
    from sklearn.cluster import KMeans

    model = KMeans(**kmeans_options(data, is_given))
    with threadpool_limits(CORES):
        model.fit(as_arrays(data.test)[0][:20_000])
        yield Job(lambda: model.fit(as_arrays(data.train)[0]), partial(mean_square, data))


@contextmanager
def dask_ml_kmeans(data: Split, is_given: bool) -> Iterator[Job]:
    import dask.dataframe as dd
    from dask_ml.cluster import KMeans

    options = kmeans_options(data, is_given)

    def fit(path: Path, **changes: Any) -> Any:
        rows = dd.read_parquet(path).drop(columns="y").to_dask_array(lengths=True).persist()
        return KMeans(**options | changes).fit(rows)

    with warm_cluster(lambda: fit(data.test / "part-0.parquet", max_iter=2)):
        yield Job(lambda: fit(data.train), partial(mean_square, data))


def kmeans(data: Split, is_given: bool) -> Benchmark:
    runs = {"dmlx": dmlx_kmeans, "scikit-learn": sklearn_kmeans, "dask-ml": dask_ml_kmeans}
    inertia = Target("inertia against scikit-learn's", lambda r: r["dmlx"].score / r["scikit-learn"].score, most=1.02)
    return Benchmark(
        f"k = {CLUSTERS}, {ROUNDS} rounds on 1M dense rows, from {'given centres' if is_given else 'its own start'}",
        "Inertia a row",
        {name: partial(run, data, is_given) for name, run in runs.items()},
        [faster_than("scikit-learn", 2), faster_than("dask-ml", 5), inertia],
    )


def accuracy(data: Split, predictions: np.ndarray) -> float:
    return float(np.mean(predictions == as_arrays(data.test)[1]))


@contextmanager
def dmlx_neighbors(data: Split) -> Iterator[Job]:
    def classify(train: Any, test: Any) -> np.ndarray:
        return dmlx.KNeighborsClassifier(5).fit(train, "y").predict(test).compute()

    with warm_cluster(lambda: classify(data.test, dmlx.read_parquet(data.test).filter("y < 2"))):
        yield Job(lambda: classify(data.train, data.test), partial(accuracy, data))


@contextmanager
def sklearn_neighbors(data: Split) -> Iterator[Job]:
    from sklearn.neighbors import KNeighborsClassifier

    model, (rows, labels) = KNeighborsClassifier(5, n_jobs=CORES), as_arrays(data.test)
    with threadpool_limits(CORES):
        model.fit(rows, labels).predict(rows[:500])
        yield Job(lambda: model.fit(*as_arrays(data.train)).predict(as_arrays(data.test)[0]), partial(accuracy, data))


def neighbors(data: Split) -> Benchmark:
    contenders = {"dmlx": partial(dmlx_neighbors, data), "scikit-learn": partial(sklearn_neighbors, data)}
    targets = [faster_than("scikit-learn", 2), as_good_as("scikit-learn", 0.001)]
    return Benchmark("5-NN: fit Fashion-MNIST, and classify its 10,000 test images", "Accuracy", contenders, targets)


@contextmanager
def few_columns_search(library: str) -> Iterator[Job]:
    rows, queries = np.split(np.random.default_rng(0).standard_normal((400_000, 3), np.float32), [300_000])
    model = import_module(library).NearestNeighbors(n_neighbors=5, n_jobs=CORES)
    with threadpool_limits(CORES):
        model.fit(rows[:5000]).kneighbors(queries[:5000])
        yield Job(lambda: model.fit(rows).kneighbors(queries)[0], lambda distances: float(distances.mean()))


def few_columns() -> Benchmark:
    libraries = {"dmlx": "dmlx", "scikit-learn": "sklearn.neighbors", "oneDAL": "sklearnex.neighbors"}
    contenders = {name: partial(few_columns_search, library) for name, library in libraries.items()}
    targets = [faster_than("scikit-learn", 2), faster_than("oneDAL", 2)]
    return Benchmark("5-NN: 100,000 queries among 300,000 × 3, in memory", "Mean distance", contenders, targets)


BENCHMARKS = {
    "kmeans-own-start": lambda: kmeans(workloads.dense(1_000_000), is_given=False),
    "kmeans-given-centres": lambda: kmeans(workloads.dense(1_000_000), is_given=True),
    "neighbors-few-columns": few_columns,
    "neighbors-fashion": lambda: neighbors(workloads.fashion_mnist()),
}
