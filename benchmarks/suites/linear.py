"""Logistic regression on the dense workload, from Parquet to a model in the caller's process."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

import dmlx
from benchmarks import workloads
from benchmarks.harness import Benchmark, Job, Target, faster_than, warm_cluster
from benchmarks.workloads import Split, as_arrays
from dmlx import engine

FIVE_EPOCHS = {"solver": "parallel_sgd", "max_iter": 5, "tol": 0}
FLOAT32_BYTES_A_ROW = 28 * 4
WARM_UP_ROWS = 5000  # few, so that what a fit allocates does not count as idle memory


def log_loss(data: Split, model: Any) -> float:
    features, truth = as_arrays(data.test)
    scores = features @ np.ravel(model.coef_).astype(np.float64) + np.ravel(model.intercept_)[0]
    return float(np.logaddexp(0, np.where(truth, -scores, scores)).mean())


def fit_dmlx(path: Path, options: dict[str, Any]) -> Any:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return dmlx.LogisticRegression(**options).fit(path, "y")


def load_kernels(path: Path, options: dict[str, Any]) -> None:
    with engine.inline():
        fit_dmlx(path, options)


@contextmanager
def dmlx_fit(data: Split, options: dict[str, Any]) -> Iterator[Job]:
    small = workloads.dense(WARM_UP_ROWS).train
    with warm_cluster(partial(fit_dmlx, small, options)) as client:
        client.run(load_kernels, small, options)
        yield Job(partial(fit_dmlx, data.train, options), partial(log_loss, data))


@contextmanager
def sklearn_fit(data: Split, model: Any) -> Iterator[Job]:
    model.fit(*as_arrays(workloads.dense(WARM_UP_ROWS).train))
    yield Job(lambda: model.fit(*as_arrays(data.train)), partial(log_loss, data))


def fit_dask_ml(path: Path) -> Any:
    import dask
    import dask.dataframe as dd
    from dask_ml.linear_model import LogisticRegression

    frame = dd.read_parquet(path).persist()
    arrays = (part.to_dask_array(lengths=True) for part in (frame.drop(columns="y"), frame["y"]))
    return LogisticRegression(solver="lbfgs").fit(*dask.persist(*arrays))


@contextmanager
def dask_ml_fit(data: Split) -> Iterator[Job]:
    with warm_cluster(partial(fit_dask_ml, workloads.dense(WARM_UP_ROWS).train)):
        yield Job(partial(fit_dask_ml, data.train), partial(log_loss, data))


def loss_against(peer: str, within: float) -> Target:
    return Target(f"log loss less {peer}'s", lambda found: found["dmlx"].score - found[peer].score, most=within)


def memory(n_rows: int) -> Target:
    def figure(found: dict[str, Any]) -> float:
        return (found["dmlx"].peak_bytes - found["dmlx"].idle_bytes) / (n_rows * FLOAT32_BYTES_A_ROW)

    return Target("peak memory above idle, against the float32 data", figure, most=2)


def stochastic(n_rows: int) -> Benchmark:
    data = workloads.dense(n_rows)
    peer = linear_model.SGDClassifier(loss="log_loss", max_iter=5, tol=None, random_state=0)
    contenders = {"dmlx": partial(dmlx_fit, data, FIVE_EPOCHS), "scikit-learn": partial(sklearn_fit, data, peer)}
    targets = [faster_than("scikit-learn", 3), loss_against("scikit-learn", 0), memory(n_rows)]
    return Benchmark(f"five epochs of SGD on {n_rows:,} dense rows", "Test log loss", contenders, targets)


def exact(n_rows: int) -> Benchmark:
    data = workloads.dense(n_rows)
    contenders = {
        "dmlx": partial(dmlx_fit, data, {}),
        "scikit-learn": partial(sklearn_fit, data, linear_model.LogisticRegression()),
        "dask-ml": partial(dask_ml_fit, data),
    }
    targets = [faster_than("dask-ml", 3), faster_than("scikit-learn", 1), loss_against("scikit-learn", 1e-5)]
    title = f"logistic regression on {n_rows:,} dense rows: the default solver against L-BFGS"
    return Benchmark(title, "Test log loss", contenders, [*targets, memory(n_rows)])


BENCHMARKS = {
    "linear-sgd-small": partial(stochastic, 1_000_000),
    "linear-sgd-large": partial(stochastic, 10_000_000),
    "linear-exact-small": partial(exact, 1_000_000),
    "linear-exact-large": partial(exact, 10_000_000),
}
