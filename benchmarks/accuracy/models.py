"""Each library's default model with its best fair input, and the measurement of one fit."""

import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas as pd

import dmlx
from benchmarks.accuracy.tables import REGRESSION, RealTable, TrainTest, load
from benchmarks.workloads import ROOT

_WARM_UP_ROWS = 300


class Measurement(NamedTuple):
    error: float  # log loss or RMSE on the test rows
    processor_seconds: float  # of the fit
    wall_seconds: float


def measure(estimator: Any, table: RealTable, rows: TrainTest | None = None, n_threads: int = 1) -> Measurement:
    """Fit `estimator` on the training rows of `table`, and score it on the test rows."""
    rows = rows or load(table)
    with dask.config.set(scheduler="sync" if n_threads == 1 else "threads", num_workers=n_threads):
        processor_start = time.process_time()
        wall_start = time.perf_counter()
        estimator.fit(rows.X_train, rows.y_train)
        seconds = (time.process_time() - processor_start, time.perf_counter() - wall_start)
        return Measurement(error_on_test_rows(estimator, table, rows), *seconds)


def error_on_test_rows(model: Any, table: RealTable, rows: TrainTest) -> float:
    """Return the RMSE, or the log loss on the test rows whose class is among the training rows."""
    if table.task == REGRESSION:
        return float(np.sqrt(np.mean((np.asarray(model.predict(rows.X_test)) - rows.y_test.to_numpy()) ** 2)))
    classes = pd.Index(model.classes_).astype(str).get_indexer(rows.y_test.astype(str))
    chances = np.asarray(model.predict_proba(rows.X_test))[np.arange(len(classes)), classes]
    return float(-np.log(np.maximum(chances[classes >= 0], 1e-15)).mean())


def _with_times_as_numbers(X: pd.DataFrame) -> pd.DataFrame:
    times = [name for name in X if pd.api.types.infer_dtype(X[name]) in ("date", "datetime", "datetime64")]
    epoch = pd.Timestamp(0, tz="UTC")
    return X.assign(**{name: (pd.to_datetime(X[name], utc=True) - epoch).dt.total_seconds() for name in times})


def _catboost(table: RealTable, rows: TrainTest, n_threads: int) -> tuple[Any, TrainTest]:
    from catboost import CatBoostClassifier, CatBoostRegressor

    X_train, X_test = map(_with_times_as_numbers, (rows.X_train, rows.X_test))
    strings = list(X_train.select_dtypes(exclude=["number", "bool"]))
    X_train, X_test = (X.assign(**X[strings].astype("str").fillna("")) for X in (X_train, X_test))
    estimator = (CatBoostRegressor if table.task == REGRESSION else CatBoostClassifier)(
        cat_features=[name for name in strings if name not in table.text_columns],
        text_features=list(table.text_columns) or None,
        thread_count=n_threads,
        verbose=False,
        allow_writing_files=False,
    )
    return estimator, rows._replace(X_train=X_train, X_test=X_test)


def _lightgbm(table: RealTable, rows: TrainTest, n_threads: int) -> tuple[Any, TrainTest]:
    from lightgbm import LGBMClassifier, LGBMRegressor

    X_train, X_test = map(_with_times_as_numbers, (rows.X_train, rows.X_test))
    categories = dict.fromkeys(X_train.select_dtypes(exclude=["number", "bool"]), "category")
    estimator = (LGBMRegressor if table.task == REGRESSION else LGBMClassifier)(n_jobs=n_threads, verbose=-1)
    return estimator, rows._replace(X_train=X_train.astype(categories), X_test=X_test.astype(categories))


PEERS: dict[str, Callable[[RealTable, TrainTest, int], tuple[Any, TrainTest]]] = {
    "catboost": _catboost,
    "lightgbm": _lightgbm,
}
# The names of the classifier and of the regressor.
DMLX_MODELS = {
    "boosting": ("GradientBoostingClassifier", "GradientBoostingRegressor"),
    "auto": ("AutoClassifier", "AutoRegressor"),
    "forest": ("RandomForestClassifier", "RandomForestRegressor"),
    "logistic": ("LogisticRegression", "Ridge"),
}


def measure_peer(name: str, table: RealTable, n_threads: int = 1, recompute: bool = False) -> Measurement:
    """Return a peer's measurement, which is kept in the benchmarks' data folder."""
    path = ROOT / "accuracy" / f"{table.name}.{name}.{n_threads}.json"
    if recompute or not path.exists():
        estimator, rows = PEERS[name](table, load(table), n_threads)
        path.write_text(json.dumps(measure(estimator, table, rows, n_threads)._asdict()))
    return Measurement(**json.loads(path.read_text()))


def measure_dmlx(name: str, table: RealTable, n_threads: int = 1) -> Measurement:
    """Measure a model of dmlx with its defaults. A first fit on a few rows loads the compiled kernels."""
    classifier, regressor = DMLX_MODELS[name]
    make = getattr(dmlx, regressor if table.task == REGRESSION else classifier)
    rows = load(table)
    make().fit(rows.X_train[:_WARM_UP_ROWS], rows.y_train[:_WARM_UP_ROWS])
    return measure(make(), table, rows, n_threads)
