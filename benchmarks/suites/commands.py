"""Whole commands, from the start of their process to its end: imports, the cluster, compiling and the report count.

The memory figures leave out the commands' own processes.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa

import dmlx
from benchmarks import workloads
from benchmarks.harness import Benchmark, Job, Target, as_good_as, at_commit, faster_than

MAIN_JOB = Path(__file__).parents[2] / "pipelines" / "flights.yaml"
SMALL_ROWS = 5000

# The main job's models, folds and metrics, without its intervals, saved models and report
SCIKIT_LEARN_SCRIPT = """
import sys
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

rows = pd.read_parquet(sys.argv[1]).dropna(subset="arr_delay")
categories = ["carrier", "origin", "dest"]
X = rows[["month", "day", "sched_dep_time", "sched_arr_time", "distance", *categories]]
X = X.astype(dict.fromkeys(categories, "category"))
y = rows["arr_delay"] > 15
codes = X.apply(lambda column: column.cat.codes if column.name in categories else column)
encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), categories), remainder=StandardScaler())
scoring = ["roc_auc", "accuracy", "precision", "recall", "f1", "neg_log_loss"]
folds = StratifiedKFold(5, shuffle=True, random_state=0)
best = 0
for model, features in [
    (RandomForestClassifier(min_samples_leaf=5, n_jobs=-1), codes),
    (HistGradientBoostingClassifier(max_depth=6, max_leaf_nodes=None, early_stopping=False), X),
    (make_pipeline(encoder, LogisticRegression()), X),
]:
    best = max(best, cross_validate(model, features, y, cv=folds, scoring=scoring)["test_roc_auc"].mean())
    model.fit(features, y)
print(best)
"""


def python(*arguments: str | Path, **variables: str) -> str:
    """Run Python in a new process, and return what it prints."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, check=True, capture_output=True, text=True).stdout


def run_main_job(folder: str, *options: str, **variables: str) -> str:
    return python(
        "-m", "dmlx", "run", MAIN_JOB, "--out", f"{folder}/run", "--overwrite", "--json", *options, **variables
    )


def best_auc(printed: str) -> float:
    return max(model["scores"]["roc_auc"]["mean"] for model in json.loads(printed)["models"].values())


def small_flights() -> Path:
    def rows() -> Iterator[pa.Table]:
        flights = dmlx.read_parquet("sample:flights").to_pandas()
        yield pa.Table.from_pandas(flights.sample(SMALL_ROWS, random_state=0), preserve_index=False)

    return workloads.cached(f"flights-{SMALL_ROWS}", rows)


@contextmanager
def running(is_compiled: bool, *options: str) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        if is_compiled:
            run_main_job(folder, *options)
        variables = {} if is_compiled else {"DMLX_CACHE_DIR": f"{folder}/kernels"}
        yield Job(partial(run_main_job, folder, *options, **variables), best_auc)


def main_job(is_compiled: bool) -> Benchmark:
    contender = partial(running, is_compiled)
    title = f"`dmlx run pipelines/flights.yaml`, with {'compiled kernels' if is_compiled else 'an empty cache'}"
    contenders = {"dmlx": contender, "the release": at_commit(contender)}
    return Benchmark(title, "Best AUC", contenders, [faster_than("the release", 2), as_good_as("the release", 0.005)])


@contextmanager
def scikit_learn_script(data: Path) -> Iterator[Job]:
    python("-c", SCIKIT_LEARN_SCRIPT, data)
    yield Job(partial(python, "-c", SCIKIT_LEARN_SCRIPT, data), float)


def small_job() -> Benchmark:
    data = small_flights()
    contender = partial(running, True, "--set", f"data.path={data}")
    contenders = {
        "dmlx": contender,
        "the release": at_commit(contender),
        "scikit-learn": partial(scikit_learn_script, data),
    }
    title = f"the main job on {SMALL_ROWS:,} rows, beside a script"
    return Benchmark(title, "Best AUC", contenders, [faster_than("scikit-learn", 0.8)])


@contextmanager
def predicting(data: Path) -> Iterator[Job]:
    """The model is the main job's forest, trained on all the flights."""
    with tempfile.TemporaryDirectory() as folder:
        run_main_job(folder, "--set", "evaluate.cv=2")
        arguments = ("predict", f"{folder}/run/models/forest.dmlx", data, "--out", f"{folder}/scored")
        predict = partial(python, "-m", "dmlx", *arguments, "--overwrite", "--json")
        predict()
        yield Job(predict, lambda printed: json.loads(printed)["rows"])


def small_prediction() -> Benchmark:
    contender = partial(predicting, small_flights())
    seconds = Target("seconds", lambda found: found["dmlx"].seconds, most=2)
    contenders = {"dmlx": contender, "the release": at_commit(contender)}
    return Benchmark(
        f"`dmlx predict` on {SMALL_ROWS:,} rows, with the main job's forest", "Rows", contenders, [seconds]
    )


BENCHMARKS = {
    "command-run-compiled": partial(main_job, is_compiled=True),
    "command-run-first": partial(main_job, is_compiled=False),
    "command-run-small": small_job,
    "command-predict": small_prediction,
}
