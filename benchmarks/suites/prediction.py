"""Prediction from memory with boosted trees: batches against XGBoost, and single rows against LightGBM.

Each library predicts with its own model of the same size. Forests are in `forest`.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import dmlx
from benchmarks import workloads
from benchmarks.harness import CORES, Benchmark, Job, Target, faster_than

TRAINING_ROWS = 100_000
BATCH_ROWS = 500_000
CALLS = 20_000


class Shape(NamedTuple):
    words: str
    n_rounds: int = 300
    max_depth: int | None = 6
    max_leaves: int | None = None
    n_classes: int = 2
    missing_share: float = 0.0
    levels: tuple[int, ...] = ()  # of each categorical column


SHALLOW = Shape("300 trees of depth 6")
CATEGORIES = Shape("300 trees of depth 6 with categories", levels=(5, 30, 200, 2000))
SHAPES = {
    "shallow": SHALLOW,
    "missing": Shape("300 trees of depth 6, a fifth of the values missing", missing_share=0.2),
    "categories": CATEGORIES,
    "classes": Shape("30 rounds of 20 classes", n_rounds=30, n_classes=20),
    "leaf-wise": Shape("100 trees of 255 leaves", n_rounds=100, max_depth=None, max_leaves=255),
    "deep": Shape("100 trees of depth 12", n_rounds=100, max_depth=12),
}


def generated(shape: Shape, n_rows: int, seed: int) -> tuple[Any, np.ndarray]:
    """Dense rows as an array or, with categories, as a DataFrame, and their classes."""
    random = np.random.default_rng(seed)
    frame = workloads.dense_rows(n_rows, seed).to_pandas()
    label = frame.pop("y").to_numpy()
    if shape.n_classes > 2:
        label = pd.qcut(frame["x3"] + frame["x5"] + label, shape.n_classes, labels=False).to_numpy()
    for number, n_levels in enumerate(shape.levels):
        codes = pd.qcut(frame[f"x{number}"], n_levels, labels=False).to_numpy() * 7919 % n_levels
        frame[f"x{number}"] = pd.Categorical.from_codes(codes, [f"level {code}" for code in range(n_levels)])
    if shape.levels:
        return frame, label
    return np.where(random.random(frame.shape) < shape.missing_share, np.nan, frame).copy(order="C"), label


def fitted(library: str, shape: Shape) -> Any:
    if library == "dmlx":
        limits = {"max_depth": shape.max_depth, "max_leaf_nodes": shape.max_leaves, "min_samples_leaf": 5}
        model = dmlx.GradientBoostingClassifier(shape.n_rounds, **limits)
    elif library == "XGBoost":
        model = import_module("xgboost").XGBClassifier(
            n_estimators=shape.n_rounds,
            learning_rate=0.1,
            max_depth=shape.max_depth or 0,
            max_leaves=shape.max_leaves or 0,
            grow_policy="lossguide" if shape.max_leaves else "depthwise",
            enable_categorical=True,
            n_jobs=CORES,
        )
    else:
        limits = {"max_depth": shape.max_depth, "num_leaves": 2 ** (shape.max_depth or 0), "min_child_samples": 5}
        model = import_module("lightgbm").LGBMClassifier(n_estimators=shape.n_rounds, verbose=-1, **limits)
    return model.fit(*generated(shape, TRAINING_ROWS, 0))


@contextmanager
def batch(library: str, shape: Shape) -> Iterator[Job]:
    model = fitted(library, shape)
    features, truth = generated(shape, BATCH_ROWS, 1)
    model.predict_proba(features[:5000])
    yield Job(lambda: model.predict_proba(features), lambda shares: (shares.argmax(axis=1) == truth).mean())


@contextmanager
def single_rows(library: str, shape: Shape) -> Iterator[Job]:
    """The score is the microseconds of a call. A row with categories is a dict of strings and floats."""
    model = fitted(library, shape)
    features, _ = generated(shape, CALLS, 1)
    rows = features.to_dict("records") if shape.levels else list(features[:, None])
    predict = model.predict_proba if library == "dmlx" else partial(model.booster_.predict, num_threads=1)
    predict(rows[0])
    yield Job(partial(microseconds_per_call, predict, rows), float)


def microseconds_per_call(predict: Callable[[Any], Any], rows: list[Any]) -> float:
    start = time.perf_counter()
    for row in rows:
        predict(row)
    return 1e6 * (time.perf_counter() - start) / len(rows)


def batches(shape: Shape) -> Benchmark:
    contenders = {library: partial(batch, library, shape) for library in ("dmlx", "XGBoost")}
    title = f"predict {BATCH_ROWS:,} rows with {shape.words}"
    return Benchmark(title, "accuracy", contenders, [faster_than("XGBoost", 2)])


def rows_of_an_array() -> Benchmark:
    contenders = {library: partial(single_rows, library, SHALLOW) for library in ("dmlx", "LightGBM")}
    title = f"predict {CALLS:,} rows of an array one at a time, with {SHALLOW.words}"
    return Benchmark(title, "µs a row", contenders, [faster_than("LightGBM", 1)])


def dicts() -> Benchmark:
    target = Target("µs a row", lambda results: results["dmlx"].score, most=100)
    title = f"predict {CALLS:,} dicts one at a time, with {CATEGORIES.words}"
    return Benchmark(title, "µs a row", {"dmlx": partial(single_rows, "dmlx", CATEGORIES)}, [target])


BENCHMARKS = {f"predict-batch-{name}": partial(batches, shape) for name, shape in SHAPES.items()} | {
    "predict-row-array": rows_of_an_array,
    "predict-row-dict": dicts,
}
