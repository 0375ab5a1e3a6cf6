"""The contents of ``metrics.json`` and ``run.json``. docs/pipeline-file.md describes both."""

import hashlib
import platform
from importlib.metadata import version
from typing import Any

import pandas as pd

import dmlx
from dmlx.data.table import Table
from dmlx.engine.versions import installation
from dmlx.errors import without_credentials
from dmlx.evaluation.cross_validation import CrossValidation
from dmlx.pipeline.estimators import spec_of
from dmlx.pipeline.findings import RunFindings
from dmlx.pipeline.preparation import Run
from dmlx.pipeline.schema import Data, TableSpec
from dmlx.pipeline.sources import source_paths
from dmlx.pipeline.tables import DATA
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
        "in_use": {name: [part.text for part in parts] for name, parts in findings.in_use.items()},
        "models": {name: _model_metrics(findings, name) for name in findings.outcomes},
        "differences": [row for comparison in findings.comparisons for row in _records(comparison.summary)],
        "bootstrap": {name: _records(result.summary) for name, result in findings.bootstraps.items()},
    }


def _model_metrics(findings: RunFindings, name: str) -> dict[str, Any]:
    outcome = findings.outcomes[name]
    metrics: dict[str, Any] = {"scores": {}}
    if outcome.validation:
        metrics = _validation_metrics(outcome.validation) | findings.usefulness[name].as_data()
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
    spec["tables"] = {name: _section(run, ("tables", name), table) for name, table in file.spec.tables.items()}
    spec["data"] = _section(run, DATA, file.spec.data) | {"features": run.features or None}
    spec["evaluate"] |= {"cv": spec_of(run.cv)}
    if file.spec.evaluate.predictions is None:  # in a file, the key without a value asks for them
        del spec["evaluate"]["predictions"]
    spec["diagnostics"] = {name: asked.by_kind for name, asked in file.spec.diagnostics.items()}
    return spec | {"models": {name: spec_of(setup.given) for name, setup in run.models.items()}}


def _section(run: Run, place: tuple[str, ...], spec: TableSpec) -> dict[str, Any]:
    """Return a table's section with every default, except in its steps, where each kind has keys of its own."""
    return spec.model_dump() | {
        "path": [without_credentials(path) for path in source_paths(run.file, spec, place)],
        "steps": [step.model_dump(exclude_defaults=True) for step in spec.steps],
    }


def without_locations(pipeline: dict[str, Any], run: Run) -> dict[str, Any]:
    """Return a resolved pipeline, of this or an earlier version, without the keys that only say where files are."""

    def section(content: dict[str, Any], kind: type[TableSpec], place: tuple[str, ...]) -> dict[str, Any]:
        is_files = place in tables and tables[place].stored.stored is not None
        return kind.model_validate(content).model_dump(exclude={"path", "format", "version"} if is_files else None)

    tables = run.tables.by_place
    further = {
        name: section(content, TableSpec, ("tables", name)) for name, content in pipeline.get("tables", {}).items()
    }
    return pipeline | {"tables": further, "data": section(pipeline["data"], Data, DATA)}


def fingerprints(run: Run) -> dict[str, str | None]:
    """Return the fingerprint of each stored table, by what a message calls the table."""
    tables = {"data": run.tables.data} | {table_title(name): table for name, table in run.tables.further.items()}
    sources = {title: table.stored.stored for title, table in tables.items()}
    return {title: None if source is None else source.fingerprint() for title, source in sources.items()}


def recorded_fingerprints(recorded: dict[str, Any]) -> dict[str, str | None]:
    """Return `fingerprints` as they were, from the contents of ``run.json``."""
    entries = {table_title(name): entry for name, entry in recorded.get("tables", {}).items()}
    return {title: entry.get("fingerprint") for title, entry in ({"data": recorded["input"]} | entries).items()}


def table_title(name: str) -> str:
    return f"table {name!r}"


def identity_of(run: Run) -> dict[str, Any]:
    """Return all that a run's results depend on. Files count by their fingerprint, whatever path leads to them."""
    pipeline = without_locations(resolved_pipeline(run), run)
    return {
        "pipeline": hashlib.sha256(json_text(pipeline).encode()).hexdigest(),
        **fingerprints(run),
        "version of dmlx": installation(),
    }


def inputs_of(run: Run, identity: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of ``run.json`` about the tables. `identity` has the fingerprints from the run's start."""
    tables = {name: _source(table.stored, identity[table_title(name)]) for name, table in run.tables.further.items()}
    return {
        "input": {"rows": len(run.table)} | _source(run.tables.data.stored, identity["data"]),
        "tables": tables,
        "joins": run.tables.count_matches(run.file),
    }


def _source(table: Table, fingerprint: str | None) -> dict[str, Any]:
    source = table.stored
    files = {} if source is None else {"files": len(source.files), "fingerprint": fingerprint} | source.provenance
    return {"stored_rows": len(table)} | files


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in _LIBRARIES}
    return {"dmlx": dmlx.__version__, "python": platform.python_version()} | libraries
