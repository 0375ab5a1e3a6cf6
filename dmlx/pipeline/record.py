"""The contents of ``metrics.json`` and ``run.json``. docs/pipeline-file.md describes both."""

import hashlib
import platform
from importlib.metadata import version
from typing import Any

import pandas as pd

import dmlx
from dmlx.engine.versions import installation
from dmlx.errors import without_credentials
from dmlx.evaluation.cross_validation import CrossValidation
from dmlx.pipeline.data_section import data_paths
from dmlx.pipeline.estimators import spec_of
from dmlx.pipeline.findings import ModelOutcome, RunFindings
from dmlx.pipeline.preparation import Run
from dmlx.report.text import flattened, json_text

FORMAT_VERSION = 1
_LIBRARIES = ("dask", "distributed", "duckdb", "numba", "numpy", "pandas", "pyarrow", "scikit-learn", "scipy")


def metrics_of(findings: RunFindings) -> dict[str, Any]:
    """Return the contents of ``metrics.json``."""
    return {
        "format_version": FORMAT_VERSION,
        "name": findings.run.file.name,
        "suspected_leaks": [{"column": leak.column, "reason": leak.reason} for leak in findings.leaks],
        "verdict": findings.verdict.as_data(),
        "models": {name: _model_metrics(outcome) for name, outcome in findings.outcomes.items()},
        "differences": [row for comparison in findings.comparisons for row in _records(comparison.summary)],
        "bootstrap": {name: _records(result.summary) for name, result in findings.bootstraps.items()},
    }


def _model_metrics(outcome: ModelOutcome) -> dict[str, Any]:
    metrics = _validation_metrics(outcome.validation) if outcome.validation else {"scores": {}}
    if outcome.candidates is not None:
        metrics["candidates"] = _records(outcome.candidates)
    return metrics | {kind: _records(result.summary) for kind, result in outcome.diagnostics.items()}


def _validation_metrics(result: CrossValidation) -> dict[str, Any]:
    defaults = dict.fromkeys(("mean", "low", "high"))  # a run without resamples has no intervals
    by_fold = result.scores
    rows = result.summary.to_dict("index")
    scores = {metric: defaults | row | {"folds": by_fold[metric].tolist()} for metric, row in rows.items()}
    metrics: dict[str, Any] = {"scores": scores}
    metrics["folds"] = {"description": result.folds_description, "in_time": result.is_in_time}
    if (periods := result.periods) is not None:
        times = periods.select_dtypes(exclude="number").columns  # pandas writes midnights as dates
        metrics["folds"]["periods"] = _records(periods.astype(dict.fromkeys(times, str)))
    if result.counts:
        metrics["counts"] = result.counts
    if result.scorer.task.classes is not None:
        matrix = result.confusion_matrix
        metrics["confusion_matrix"] = {"classes": matrix.index.tolist(), "counts": matrix.to_numpy()}
    return metrics


def _records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    return flattened(frame).to_dict("records")


def resolved_pipeline(run: Run) -> dict[str, Any]:
    """Return the pipeline with every model's defaults written out. It is itself a valid pipeline file."""
    file = run.file
    spec = file.spec.model_copy(update={"name": file.name}).model_dump()
    spec["data"] |= {
        "path": [without_credentials(path) for path in data_paths(file)],
        "features": run.features or None,
    }
    spec["evaluate"] |= {"cv": spec_of(run.cv)}
    if file.spec.evaluate.predictions is None:  # in a file, the key without a value asks for them
        del spec["evaluate"]["predictions"]
    spec["diagnostics"] = {name: asked.by_kind for name, asked in file.spec.diagnostics.items()}
    return spec | {"models": {name: spec_of(setup.given) for name, setup in run.models.items()}}


def identity_of(run: Run) -> dict[str, Any]:
    """Return all that a run's results depend on. Files count by their fingerprint, whatever path leads to them."""
    pipeline = resolved_pipeline(run)
    source = run.table.stored
    if source is not None:
        for key in ("path", "format", "version"):
            del pipeline["data"][key]
    return {
        "pipeline": hashlib.sha256(json_text(pipeline).encode()).hexdigest(),
        "data": None if source is None else source.fingerprint(),
        "version of dmlx": installation(),
    }


def input_of(run: Run, fingerprint: str | None) -> dict[str, Any]:
    """Return the `input` entry of ``run.json``."""
    counts = {"rows": len(run.table), "stored_rows": run.stored_rows}
    source = run.table.stored
    return (
        counts
        if source is None
        else counts | {"files": len(source.files), "fingerprint": fingerprint} | source.provenance
    )


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in _LIBRARIES}
    return {"dmlx": dmlx.__version__, "python": platform.python_version()} | libraries
