"""Gradient boosting: 100 rounds of depth 6 at rate 0.1 over 255 bins, from Parquet to the caller's model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.metrics import log_loss, roc_auc_score

import dmlx
from benchmarks import workloads
from benchmarks.harness import CORES, Benchmark, Job, Target, as_good_as, faster_than, warm_cluster
from benchmarks.workloads import Split, as_arrays

ROUNDS = 100
_ROWS_A_FILE = 10_000
SHARED = {"max_depth": 6, "learning_rate": 0.1}
# For each peer: its class in one process, its class on Dask, and what else it needs to grow the same trees.
PEERS = {
    "LightGBM": ("lightgbm.LGBMClassifier", "lightgbm.DaskLGBMClassifier", {"num_leaves": 64, "verbose": -1}),
    "XGBoost": ("xgboost.XGBClassifier", "xgboost.dask.DaskXGBClassifier", {"tree_method": "hist", "max_bin": 255}),
}


def _auc(data: Split, model: Any) -> float:
    features, truth = as_arrays(data.test)
    return roc_auc_score(truth, model.predict_proba(features)[:, 1])


def _read_file(path: Any) -> pd.DataFrame:
    return pd.read_parquet(path)


def _peer(path: str, options: dict[str, Any], n_rounds: int, n_threads: int) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)(n_estimators=n_rounds, n_jobs=n_threads, **SHARED, **options)


@contextmanager
def dmlx_fit(data: Split, on_cluster: bool) -> Iterator[Job]:
    def fit(path: Any, n_rounds: int) -> Any:
        return dmlx.GradientBoostingClassifier(n_rounds, **SHARED).fit(path, "y")

    def warm_up() -> None:
        with dask.config.set({"dmlx.plan": "spread"}):  # so that every worker takes part
            fit(data.test, 2)

    with warm_cluster(warm_up) if on_cluster else dask.config.set(scheduler="threads", num_workers=CORES):
        warm_up()
        yield Job(lambda: fit(data.train, ROUNDS), partial(_auc, data))


@contextmanager
def peer_on_threads(peer: str, data: Split) -> Iterator[Job]:
    path, _, options = PEERS[peer]
    _peer(path, options, 2, CORES).fit(*(part[:5000] for part in as_arrays(data.test)))
    yield Job(lambda: _peer(path, options, ROUNDS, CORES).fit(*as_arrays(data.train)), partial(_auc, data))


@contextmanager
def peer_on_dask(peer: str, data: Split) -> Iterator[Job]:
    _, path, options = PEERS[peer]

    def fit(folder: Any, n_rounds: int) -> Any:
        # dd.read_parquet would merge files by the columns selected, and so cut the features and the target differently.
        frame = dd.from_map(_read_file, sorted(folder.glob("*.parquet")))
        return _peer(path, options, n_rounds, 1).fit(frame.drop(columns="y"), frame["y"])

    def score(model: Any) -> float:
        features, truth = as_arrays(data.test)
        if peer == "LightGBM":
            return roc_auc_score(truth, model.booster_.predict(features))
        return roc_auc_score(truth, model.get_booster().inplace_predict(features))

    with warm_cluster(lambda: fit(data.test, 2)):
        yield Job(lambda: fit(data.train, ROUNDS), score)


def _less_memory_than(peer: str) -> Target:
    return Target(f"memory against {peer}", lambda found: found["dmlx"].peak_bytes / found[peer].peak_bytes, most=1)


def fitting(n_rows: int, on_cluster: bool, speed_up: float) -> Benchmark:
    data, contender = workloads.dense(n_rows), peer_on_dask if on_cluster else peer_on_threads
    contenders = {"dmlx": partial(dmlx_fit, data, on_cluster)} | {
        peer: partial(contender, peer, data) for peer in PEERS
    }
    targets = [target for peer in PEERS for target in (faster_than(peer, speed_up), as_good_as(peer, 0.005))]
    targets += map(_less_memory_than, PEERS if on_cluster else ())
    where = "two worker processes" if on_cluster else "two threads"
    return Benchmark(f"boost {ROUNDS} rounds on {n_rows:,} dense rows, on {where}", "AUC", contenders, targets)


def _generated(n_rows: int, n_columns: int, density: float = 1.0, n_classes: int = 2) -> Split:
    """Return normal features, and classes that follow a noisy linear function of them."""
    effects = np.random.default_rng(0).standard_normal((n_columns, n_classes)) / np.arange(1, n_columns + 1)[:, None]

    def rows(seed: int) -> pa.Table:
        rng = np.random.default_rng(seed)
        values = rng.standard_normal((_ROWS_A_FILE, n_columns), np.float32)
        values[rng.random(values.shape) >= density] = 0
        labels = (values @ effects / np.sqrt(density) + rng.gumbel(size=(_ROWS_A_FILE, n_classes))).argmax(axis=1)
        return pa.table({f"x{number}": column for number, column in enumerate(values.T)} | {"y": labels})

    name = f"boosting-{n_rows}-{n_columns}-{density}-{n_classes}"
    train = workloads.cached(name, lambda: map(rows, range(2, 2 + n_rows // _ROWS_A_FILE)))
    return Split(train, workloads.cached(f"{name}-test", lambda: [rows(1)]))


@contextmanager
def _on_threads(peer_options: dict[str, Any] | None, options: dict[str, Any], data: Split) -> Iterator[Job]:
    def fit(folder: Any, n_rounds: int) -> Any:
        if peer_options is None:
            return dmlx.GradientBoostingClassifier(n_rounds, **options).fit(folder, "y")
        path, _, defaults = PEERS["LightGBM"]
        return _peer(path, defaults, n_rounds, CORES).set_params(**peer_options).fit(*as_arrays(folder))

    def score(model: Any) -> float:
        features, truth = as_arrays(data.test)
        return -log_loss(truth, model.predict_proba(features))

    with dask.config.set(scheduler="threads", num_workers=CORES):
        fit(data.train, 1)
        yield Job(lambda: fit(data.train, ROUNDS), score)


def beside_lightgbm(title: str, data: Split, options: dict[str, Any], peer_options: dict[str, Any]) -> Benchmark:
    contenders = {
        "dmlx": partial(_on_threads, None, options, data),
        "LightGBM": partial(_on_threads, peer_options, {}, data),
    }
    targets = [faster_than("LightGBM", 2), as_good_as("LightGBM", 0.01)]
    return Benchmark(f"boost {ROUNDS} rounds on two threads: {title}", "−log loss", contenders, targets)


BENCHMARKS = {
    "boosting-threads": lambda: fitting(1_000_000, on_cluster=False, speed_up=2.5),
    "boosting-cluster": lambda: fitting(5_000_000, on_cluster=True, speed_up=2.2),
    "boosting-255-leaves": lambda: beside_lightgbm(
        "255 leaves on 1,000,000 dense rows",
        workloads.dense(1_000_000),
        {"max_depth": None, "max_leaf_nodes": 255},
        {"max_depth": -1, "num_leaves": 255},
    ),
    "boosting-small": lambda: beside_lightgbm("5,000 dense rows", workloads.dense(5000), {}, {}),
    "boosting-wide": lambda: beside_lightgbm("20,000 × 1,000", _generated(20_000, 1000), {}, {}),
    "boosting-column-sample": lambda: beside_lightgbm(
        "a tenth of 1,000 columns a tree",
        _generated(50_000, 1000),
        {"max_features_per_tree": 0.1},
        {"colsample_bytree": 0.1},
    ),
    "boosting-sparse": lambda: beside_lightgbm(
        "1,000 columns that are 99 % zeros", _generated(100_000, 1000, density=0.01), {}, {}
    ),
    "boosting-classes": lambda: beside_lightgbm("20 classes", _generated(50_000, 40, n_classes=20), {}, {}),
}
