"""Running a pipeline: each model is cross-validated, and beside that fitted on all the rows and saved."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from sklearn.base import clone

import dmlx
from dmlx import engine
from dmlx.evaluation.cross_validation import CrossValidation
from dmlx.evaluation.results import Result
from dmlx.evaluation.scorer import is_scorable
from dmlx.pipeline import record
from dmlx.pipeline.analyses import run_bootstrap, run_diagnostic
from dmlx.pipeline.findings import Findings, Outcome
from dmlx.pipeline.folder import RECORD, files_in, write_json
from dmlx.pipeline.preparing import Run, check_rows
from dmlx.report.page import render


def execute(run: Run, folder: Path) -> Findings:
    """Write the run's files into the empty `folder`."""
    started, clock = datetime.now(UTC), time.perf_counter()
    with engine.span(run.file.name):
        check_rows(run)
        source, run = record.input_of(run.table), _with_held_tables(run)
        bootstraps = engine.side_by_side([partial(_run_bootstrap, run, name) for name in run.statistics], at_once=2)
        jobs = [partial(_run_model, run, name, folder / "models" / f"{name}.dmlx") for name in run.models]
        outcomes = dict(zip(run.models, engine.side_by_side(jobs, at_once=2), strict=True))
    findings = Findings(run, outcomes, dict(zip(run.statistics, bootstraps, strict=True)))
    write_json(folder / "metrics.json", record.metrics_of(findings))
    (folder / "report.html").write_text(render(findings.report()), encoding="utf-8")
    seconds = {name: outcome.seconds for name, outcome in outcomes.items()}
    run_record = {
        "format_version": record.FORMAT_VERSION,
        "started": started.isoformat(timespec="seconds"),
        "pipeline": record.resolved_pipeline(run),
        "input": source,
        "versions": record.versions(),
        "cores": engine.cores(),
        "seconds": {"total": round(time.perf_counter() - clock, 3), "models": seconds},
        "files": files_in(folder),
    }
    write_json(folder / RECORD, run_record)
    return findings


def _with_held_tables(run: Run) -> Run:
    """Every fold of every model makes several passes, so a small table is read, filtered and derived only once."""
    held = {table: table.held_if_small() for table in dict.fromkeys(s.inputs.table for s in run.models.values())}
    inputs = {name: replace(setup.inputs, table=held[setup.inputs.table]) for name, setup in run.models.items()}
    return replace(run, models={name: setup._replace(inputs=inputs[name]) for name, setup in run.models.items()})


def _run_bootstrap(run: Run, name: str) -> Result:
    with engine.span(name):
        return run_bootstrap(run.file, name, run.statistics[name], run.table)


def _run_model(run: Run, name: str, path: Path) -> Outcome:
    spec, setup, seconds = run.file.spec, run.models[name], dict[str, float]()

    def timed(step: str, job: Callable[[], Any]) -> Any:
        start, result = time.perf_counter(), job()
        seconds[step] = round(time.perf_counter() - start, 3)
        return result

    def validate() -> CrossValidation | None:
        if not is_scorable(setup.model):
            return None
        options = {"scoring": spec.evaluate.metrics, "pos_label": setup.pos_label(spec), **setup.arguments(spec)}
        return dmlx.cross_validate(setup.model, setup.inputs.table, cv=setup.cv, return_estimator=False, **options)

    def fit_and_save() -> tuple[Any, ...]:
        with engine.span("all rows"):
            fitted = clone(setup.model).fit_inputs(setup.training)
            dmlx.save(fitted.delegate(), path)
            return fitted.exhibits(), None if fitted.delegate() is fitted else fitted.summary

    with engine.span(name), run.file.blaming("models", name):
        jobs = [partial(timed, "cross_validation", validate), partial(timed, "fit", fit_and_save)]
        validation, (exhibits, candidates) = engine.side_by_side(jobs)
        kinds = spec.diagnostics[name].by_kind if name in spec.diagnostics else {}
        diagnostics = {kind: timed(kind, partial(run_diagnostic, run.file, name, setup, kind)) for kind in kinds}
    return Outcome(validation, exhibits, candidates, diagnostics, dict(sorted(seconds.items())))
