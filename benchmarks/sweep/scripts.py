"""Cases on the command line: ``dmlx run`` or ``dmlx predict``, beside a peer's script in a fresh process.

Run as a module, this is that script. Like ``dmlx run``, it reads the table, cross-validates, fits and saves.
"""

import json
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Job
from benchmarks.sweep.cases import COMMAND_FOLDS
from benchmarks.sweep.jobs import Entry, predictor


def command_job(entry: Entry, limit: float) -> Job:
    """Return a job that raises `subprocess.TimeoutExpired` after `limit` seconds."""
    predicts = entry.case.family == "predict"
    fitted = entry.fit(*entry.loader("train")()) if predicts else None
    arguments, load_model = (_our_command if entry.is_ours else _peer_command)(entry, fitted)

    def run() -> None:
        process = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, timeout=limit)
        if process.returncode:
            raise RuntimeError(process.stderr.strip()[-500:])

    return Job(run, lambda _: entry.score(fitted if predicts else load_model()))


def _our_command(entry: Entry, fitted: Any) -> tuple[list[Any], Any]:
    import dmlx

    folder = entry.folder
    if fitted is not None:
        dmlx.save(fitted, folder / "model.dmlx", overwrite=True)
        arguments = ["predict", folder / "model.dmlx", folder / "batch"]
    else:
        metric = "inertia" if entry.case.model == "kmeans" else "accuracy" if entry.case.shape.classes else "r2"
        pipeline = {
            "data": {"path": "train", "target": "y"},
            "models": {"model": entry.model.as_pipeline_entry()},
            "evaluate": {"cv": COMMAND_FOLDS, "metrics": [metric], "n_resamples": 0},
        }
        (folder / "pipeline.yaml").write_text(json.dumps(pipeline))
        arguments = ["run", folder / "pipeline.yaml"]
    command = ["dmlx", *arguments, "--out", folder / "out", "--overwrite"]
    return command, lambda: dmlx.load(folder / "out" / "models" / "model.dmlx")


def _peer_command(entry: Entry, fitted: Any) -> tuple[list[Any], Any]:
    request = entry.folder / "request.pickle"
    request.write_bytes(pickle.dumps((entry, fitted)))
    return [__name__, request], lambda: pickle.loads((entry.folder / "model.pickle").read_bytes())


def _peer_script(entry: Entry, fitted: Any) -> None:
    if fitted is not None:
        predictions = np.asarray(predictor(entry, fitted)(entry.loader("batch")()[0]))
        columns = predictions.reshape(len(predictions), -1).T
        rows = pa.table({str(number): column for number, column in enumerate(columns)})
        pq.write_table(rows, entry.folder / "predictions.parquet")
        return
    from sklearn.model_selection import cross_val_score

    features, target, _ = entry.loader("train")()
    print(cross_val_score(entry.model.build(), features, target, cv=COMMAND_FOLDS, error_score="raise"))
    (entry.folder / "model.pickle").write_bytes(pickle.dumps(entry.fit(features, target)))


if __name__ == "__main__":
    _peer_script(*pickle.loads(Path(sys.argv[1]).read_bytes()))
