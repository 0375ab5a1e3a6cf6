"""Gradient boosting: 100 rounds of depth 6 at rate 0.1 over 255 bins, from Parquet to the caller's model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import dask
import dask.dataframe as dd
import pandas as pd
from sklearn.metrics import roc_auc_score

import dmlx
from benchmarks import workloads
from benchmarks.harness import CORES, Benchmark, Job, Target, as_good_as, faster_than, warm_cluster
from benchmarks.workloads import Split, as_arrays

ROUNDS = 100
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


BENCHMARKS = {
    "boosting-threads": lambda: fitting(1_000_000, on_cluster=False, speed_up=2.5),
    "boosting-cluster": lambda: fitting(5_000_000, on_cluster=True, speed_up=1.2),
}
