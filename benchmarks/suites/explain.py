"""SHAP values of boosted trees, against LightGBM's own and against Woodelf on LightGBM's model.

Each library explains its own model of the same size. The score is the largest gap between the values' sum and the raw
score, and Woodelf, which gives no base value, is measured from its first row.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd

import dmlx
from benchmarks.harness import Benchmark, Job, Target, faster_than
from benchmarks.suites.prediction import SHALLOW, fitted, generated

ROWS = 100_000
LIGHTGBM_ROWS = 10_000  # Its time is in proportion to the rows, and all of them would take minutes.


@contextmanager
def ours() -> Iterator[Job]:
    model = fitted("dmlx", SHALLOW)
    rows, _ = generated(SHALLOW, ROWS, 1)
    dmlx.explain(model, rows[:100]).to_pandas()
    yield Job(lambda: dmlx.explain(model, rows).to_pandas(), partial(largest_gap, model.decision_function(rows)))


@contextmanager
def lightgbm() -> Iterator[Job]:
    model = fitted("LightGBM", SHALLOW)
    rows, _ = generated(SHALLOW, LIGHTGBM_ROWS, 1)
    yield Job(lambda: model.predict(rows, pred_contrib=True), partial(largest_gap, model.predict(rows, raw_score=True)))


@contextmanager
def woodelf() -> Iterator[Job]:
    model = fitted("LightGBM", SHALLOW)
    rows = pd.DataFrame(generated(SHALLOW, ROWS, 1)[0], columns=model.feature_name_)
    explainer = import_module("woodelf").WoodelfExplainer(model.booster_)
    scores = model.predict(rows, raw_score=True)
    yield Job(
        lambda: explainer.shap_values(rows, verbose=False),
        lambda values: largest_gap(scores - scores[0] + values[0].sum(), values),
    )


def largest_gap(scores: np.ndarray, values: np.ndarray) -> float:
    return float(np.abs(np.sum(values, axis=1) - scores).max())


def shap_values() -> Benchmark:
    contenders = {"dmlx": ours, "LightGBM": lightgbm, "Woodelf": woodelf}
    by_row = Target(
        "speed against LightGBM, for each row",
        lambda results: results["LightGBM"].seconds / LIGHTGBM_ROWS / (results["dmlx"].seconds / ROWS),
        least=10,
    )
    adds_up = Target("largest gap", lambda results: results["dmlx"].score, most=1e-9)
    title = f"explain {ROWS:,} rows (LightGBM {LIGHTGBM_ROWS:,}) with {SHALLOW.words}"
    return Benchmark(title, "largest gap", contenders, [by_row, faster_than("Woodelf", 1), adds_up])


BENCHMARKS = {"explain-trees": shap_values}
