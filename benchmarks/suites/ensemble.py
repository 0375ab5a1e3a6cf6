"""Ensembles of trees, from Parquet to a model in the caller's process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pandas as pd
import pyarrow.parquet as pq
from joblib.externals.loky import get_reusable_executor
from sklearn import ensemble

import dmlx
from benchmarks import workloads
from benchmarks.harness import CORES, Benchmark, Job, as_good_as, faster_than, warm_cluster
from benchmarks.workloads import Split, as_arrays


@contextmanager
def dmlx_fit(name: str, params: dict[str, Any], data: Split) -> Iterator[Job]:
    kind = getattr(dmlx, name)
    with warm_cluster(lambda: kind(**params | {"n_estimators": 4}).fit(data.test, "y")):
        yield Job(lambda: kind(**params).fit(data.train, "y"), lambda model: model.score(data.test, "y"))


@contextmanager
def peer_fit(name: str, params: dict[str, Any], data: Split) -> Iterator[Job]:
    model = getattr(ensemble, name)(**params, random_state=0)
    if "n_jobs" in model.get_params():
        model.set_params(n_jobs=CORES)
    model.fit(*(part[:2000] for part in as_arrays(data.test)))
    yield Job(lambda: model.fit(*as_arrays(data.train)), lambda fitted: fitted.score(*as_arrays(data.test)))
    get_reusable_executor().shutdown()  # or this process would wait five minutes for its idle workers


def adult(coded: bool) -> Split:
    """With `coded`, categories are integer codes: scikit-learn's trees take those faster than one-hot columns."""

    def part(name: str) -> Any:
        rows = pq.read_table(workloads.reference("adult") / f"{name}.parquet").rename_columns({"income": "y"})
        if coded:
            both = pd.read_parquet(workloads.reference("adult")).rename(columns={"income": "y"})
            for column in both.select_dtypes(exclude="number"):
                codes = pd.Index(sorted(both[column].dropna().unique())).get_indexer(rows[column].to_pandas())
                rows = rows.set_column(rows.column_names.index(column), column, [codes])
        return [rows]

    stem = "adult-coded" if coded else "adult-raw"
    return Split(*(workloads.cached(f"{stem}-{name}", partial(part, name)) for name in ("train", "test")))


def fitting(title: str, name: str, params: dict[str, Any], ours: Split, theirs: Split | None = None) -> Benchmark:
    contenders = {
        "dmlx": partial(dmlx_fit, name, params, ours),
        "scikit-learn": partial(peer_fit, name, params, theirs or ours),
    }
    return Benchmark(title, "Accuracy", contenders, [faster_than("scikit-learn", 1), as_good_as("scikit-learn", 0.01)])


BENCHMARKS = {
    "adaboost-adult": lambda: fitting("boost 50 stumps on adult", "AdaBoostClassifier", {}, adult(False), adult(True)),
    "adaboost-dense": lambda: fitting(
        "boost 20 stumps on 1M dense rows", "AdaBoostClassifier", {"n_estimators": 20}, workloads.dense(1_000_000)
    ),
    "bagging-covertype": lambda: fitting(
        "bag 30 deep trees on covertype",
        "BaggingClassifier",
        {"n_estimators": 30, "oob_score": True},
        workloads.covertype(),
    ),
}
