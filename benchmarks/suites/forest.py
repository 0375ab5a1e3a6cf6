"""Random forests: full-depth trees, √p features a split, from Parquet to a model in the caller's process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import dmlx
from benchmarks import workloads
from benchmarks.harness import CORES, Benchmark, Job, Target, as_good_as, faster_than, warm_cluster
from benchmarks.workloads import Split, as_arrays

PEERS = {"oneDAL": "sklearnex.ensemble", "scikit-learn": "sklearn.ensemble"}


@contextmanager
def dmlx_fit(data: Split, n_trees: int, oob: bool = False) -> Iterator[Job]:
    def fit(path: Any, n_estimators: int) -> Any:
        return dmlx.RandomForestClassifier(n_estimators, oob_score=oob).fit(path, "y")

    with warm_cluster(lambda: fit(data.test, 6)):
        yield Job(lambda: fit(data.train, n_trees), lambda model: model.score(data.test, "y"))


@contextmanager
def peer_fit(peer: str, data: Split, n_trees: int) -> Iterator[Job]:
    forest = partial(import_module(PEERS[peer]).RandomForestClassifier, n_jobs=CORES, random_state=0)
    forest(2).fit(*(part[:2000] for part in as_arrays(data.test)))
    yield Job(lambda: forest(n_trees).fit(*as_arrays(data.train)), lambda model: model.score(*as_arrays(data.test)))


@contextmanager
def prediction(library: str, data: Split, n_trees: int) -> Iterator[Job]:
    """Both get the same array in memory, and use two threads."""
    if library == "dmlx":
        model = dmlx.RandomForestClassifier(n_trees, oob_score=False)
    else:
        model = import_module(PEERS[library]).RandomForestClassifier(n_trees, n_jobs=CORES, random_state=0)
    features, truth = as_arrays(data.test)
    model.fit(*as_arrays(data.train)).predict_proba(features[:5000])
    yield Job(lambda: model.predict_proba(features), lambda shares: (model.classes_[shares.argmax(1)] == truth).mean())


def fitting(title: str, data: Split, n_trees: int, speed_ups: dict[str, float]) -> Benchmark:
    contenders = {"dmlx": partial(dmlx_fit, data, n_trees), "dmlx with OOB": partial(dmlx_fit, data, n_trees, True)}
    contenders |= {peer: partial(peer_fit, peer, data, n_trees) for peer in speed_ups}
    oob = Target("time with OOB", lambda found: found["dmlx with OOB"].seconds / found["dmlx"].seconds, most=1.25)
    targets = [
        *(faster_than(*pair) for pair in speed_ups.items()),
        *(as_good_as(peer, 0.005) for peer in speed_ups),
        oob,
    ]
    return Benchmark(f"fit {n_trees} trees on {title}", "Accuracy", contenders, targets)


def predicting(title: str, data: Split, n_trees: int) -> Benchmark:
    contenders = {library: partial(prediction, library, data, n_trees) for library in ("dmlx", "scikit-learn")}
    return Benchmark(f"predict {title} with {n_trees} trees", "Accuracy", contenders, [faster_than("scikit-learn", 2)])


def memory() -> Benchmark:
    data = workloads.dense(4_000_000)
    contenders = {"dmlx": partial(dmlx_fit, data, 20), "scikit-learn": partial(peer_fit, "scikit-learn", data, 20)}
    share = Target("memory against scikit-learn", lambda r: r["dmlx"].peak_bytes / r["scikit-learn"].peak_bytes, most=1)
    return Benchmark("fit 20 trees on 4M dense rows", "Accuracy", contenders, [share])


BENCHMARKS = {
    "forest-fit-dense": lambda: fitting(
        "1M dense rows", workloads.dense(1_000_000), 20, {"oneDAL": 3, "scikit-learn": 15}
    ),
    "forest-fit-covertype": lambda: fitting("covertype", workloads.covertype(), 100, {"oneDAL": 2}),
    "forest-fit-fashion": lambda: fitting("Fashion-MNIST", workloads.fashion_mnist(), 100, {"oneDAL": 2}),
    "forest-predict-dense": lambda: predicting("500,000 dense rows", workloads.dense(1_000_000), 20),
    "forest-predict-covertype": lambda: predicting("20,000 covertype rows", workloads.covertype(), 100),
    "forest-memory": memory,
}
