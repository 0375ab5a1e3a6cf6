"""Random forests: √p features a split and, unless stated, full depth, from Parquet to a model in the caller."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import dask

import dmlx
from benchmarks import workloads
from benchmarks.harness import CORES, Benchmark, Job, Target, as_good_as, faster_than, warm_cluster
from benchmarks.workloads import Split, UnavailableError, as_arrays

PEERS = {"oneDAL": "sklearnex.ensemble", "scikit-learn": "sklearn.ensemble"}
SPREAD_TREES, SPREAD_DEPTH, SPREAD_BINS, SPREAD_FEATURES = 10, 14, 255, 5


@contextmanager
def dmlx_fit(data: Split, n_trees: int, oob: bool = False) -> Iterator[Job]:
    def fit(path: Any, n_estimators: int) -> Any:
        return dmlx.RandomForestClassifier(n_estimators, min_samples_leaf=1, oob_score=oob).fit(path, "y")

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
        model = dmlx.RandomForestClassifier(n_trees, min_samples_leaf=1, oob_score=False)
    else:
        model = import_module(PEERS[library]).RandomForestClassifier(n_trees, n_jobs=CORES, random_state=0)
    features, truth = as_arrays(data.test)
    model.fit(*as_arrays(data.train)).predict_proba(features[:5000])
    yield Job(lambda: model.predict_proba(features), lambda shares: (model.classes_[shares.argmax(1)] == truth).mean())


@contextmanager
def planned_fit(plan: str, data: Split) -> Iterator[Job]:
    """Without out-of-bag analysis, which Spark does not have."""

    def fit(path: Any) -> Any:
        settings = {"max_depth": SPREAD_DEPTH, "max_bins": SPREAD_BINS, "max_features": SPREAD_FEATURES}
        with dask.config.set({"dmlx.plan": plan}):
            return dmlx.RandomForestClassifier(SPREAD_TREES, oob_score=False, **settings).fit(path, "y")

    with warm_cluster(lambda: fit(data.test)):
        yield Job(lambda: fit(data.train), lambda model: model.score(data.test, "y"))


@contextmanager
def local_spark() -> Iterator[Any]:
    """A session on two threads that listens on loopback only, and leaves neither files nor its JVM behind."""
    builder = import_module("pyspark.sql").SparkSession.builder
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        raise UnavailableError("Spark needs Java")
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.memory": "8g",
            "spark.local.dir": scratch,
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.log.level": "ERROR",
        }
        session = builder.master(f"local[{CORES}]").config(map=settings).getOrCreate()
        jvm = session.sparkContext._gateway.proc
        try:
            yield session
        finally:
            session.stop()
            jvm.stdin.close()  # which is how the JVM learns that Python has left
            jvm.wait()


@contextmanager
def spark_fit(data: Split) -> Iterator[Job]:
    """With twice its default memory for histograms, so that it needs fewer passes."""
    with local_spark() as spark:
        forest = import_module("pyspark.ml.classification").RandomForestClassifier(
            labelCol="y",
            numTrees=SPREAD_TREES,
            maxDepth=SPREAD_DEPTH,
            maxBins=SPREAD_BINS,
            featureSubsetStrategy=str(SPREAD_FEATURES),
            maxMemoryInMB=512,
            seed=0,
        )

        def read(path: Any) -> Any:
            rows = spark.read.parquet(str(path))
            names = [name for name in rows.columns if name != "y"]
            assembler = import_module("pyspark.ml.feature").VectorAssembler(inputCols=names, outputCol="features")
            return assembler.transform(rows).select("features", "y")

        def accuracy(model: Any) -> float:
            return model.transform(read(data.test)).selectExpr("avg(int(prediction = y))").first()[0]

        forest.fit(read(data.test).limit(20_000), {forest.maxDepth: 5})
        yield Job(lambda: forest.fit(read(data.train)), accuracy)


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
    contenders = {library: partial(prediction, library, data, n_trees) for library in ("dmlx", *PEERS)}
    targets = [faster_than(peer, 2) for peer in PEERS]
    return Benchmark(f"predict {title} with {n_trees} trees", "Accuracy", contenders, targets)


def memory() -> Benchmark:
    data = workloads.dense(4_000_000)
    contenders = {"dmlx": partial(dmlx_fit, data, 20), "scikit-learn": partial(peer_fit, "scikit-learn", data, 20)}
    share = Target("memory against scikit-learn", lambda r: r["dmlx"].peak_bytes / r["scikit-learn"].peak_bytes, most=1)
    return Benchmark("fit 20 trees on 4M dense rows", "Accuracy", contenders, [share])


def spreading(n_rows: int = 4_000_000) -> Benchmark:
    data, ours, whole, peer = workloads.dense(n_rows), "dmlx, spread", "dmlx, replicated", "Spark MLlib"
    contenders = {
        ours: partial(planned_fit, "spread", data),
        whole: partial(planned_fit, "replicated", data),
        peer: partial(spark_fit, data),
    }
    cost = Target("time against the replicated plan", lambda r: r[ours].seconds / r[whole].seconds, most=3)
    targets = [cost, faster_than(peer, 5, ours), as_good_as(peer, 0.005, ours)]
    title = f"fit {SPREAD_TREES} trees of depth {SPREAD_DEPTH} on {n_rows:,} dense rows"
    return Benchmark(title, "Accuracy", contenders, targets)


BENCHMARKS = {
    "forest-fit-dense": lambda: fitting(
        "1M dense rows", workloads.dense(1_000_000), 20, {"oneDAL": 7, "scikit-learn": 15}
    ),
    "forest-fit-covertype": lambda: fitting("covertype", workloads.covertype(), 100, {"oneDAL": 3}),
    "forest-fit-fashion": lambda: fitting("Fashion-MNIST", workloads.fashion_mnist(), 100, {"oneDAL": 3}),
    "forest-predict-dense": lambda: predicting("500,000 dense rows", workloads.dense(1_000_000), 20),
    "forest-predict-covertype": lambda: predicting("20,000 covertype rows", workloads.covertype(), 100),
    "forest-memory": memory,
    "forest-spread": spreading,
}
