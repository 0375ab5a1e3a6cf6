"""Running a pipeline: its checks, then its bootstraps, then its models, and last the files of the run folder.

Each model is cross-validated and, at the same time, fitted on all the rows and saved. Its diagnostics follow. Every
finished step is checkpointed, so a resumed run skips it.
"""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import pandas as pd
from sklearn.base import clone

from dmlx import engine
from dmlx.errors import RunError, without_credentials
from dmlx.evaluation.cross_validation import CrossValidation
from dmlx.evaluation.results import Result
from dmlx.evaluation.scorer import is_scorable
from dmlx.models.table_steps import match_sentence
from dmlx.pipeline import record
from dmlx.pipeline.advice.survey import Concern
from dmlx.pipeline.analyses import run_bootstrap, run_diagnostic
from dmlx.pipeline.checks import check_models, suspected_leaks
from dmlx.pipeline.findings import ModelOutcome, RunFindings, profile_of
from dmlx.pipeline.folder import RunFolder
from dmlx.pipeline.predictions import out_of_fold_table
from dmlx.pipeline.preparation import Run, check_rows
from dmlx.pipeline.saved_model import model_to_save
from dmlx.pipeline.traits import traits_of
from dmlx.plots.specs import ChartSpec
from dmlx.report.page import render
from dmlx.report.text import joined, json_text

# A model whose steps are short leaves cores idle when it runs alone, so it should not wait for the long ones.
_CONCURRENT_MODELS = 4

ModelStep = Callable[[Run, str, RunFolder], ModelOutcome]


def execute(run: Run, folder: RunFolder, run_model: ModelStep | None = None) -> RunFindings:
    """Do what is not yet done, and write the run's files. `run_model` replaces what is done with each model."""
    started = datetime.now(UTC)
    clock = time.perf_counter()
    with engine.span(run.file.name), engine.listening(folder.log.update):
        if folder.checkpoints:
            engine.report_note(f"Continuing the unfinished run in {folder.name}.")
        check_rows(run)
        folder.log.add(f"The table has {len(run.table):,} rows, and {engine.cores():,} threads compute.")
        inputs = record.inputs_of(run, folder.identity)
        for count in inputs["joins"]:
            engine.report_note(match_sentence(count))
        run = _with_cached_tables(run)
        if run_model is None:  # the checks rehearse the usual steps, such as cross-validation
            check_models(run)
        if run.file.spec.data.save:
            with engine.span("write the prepared table"), run.file.blaming("data", "save"):
                folder.save_table("prepared", run.table)
        leaks = _look_for_leaks(run)
        bootstrap_jobs = [partial(_run_bootstrap, run, name) for name in run.statistics]
        bootstraps = dict(zip(run.statistics, engine.run_concurrently(bootstrap_jobs, at_once=2), strict=True))
        jobs = [partial(run_model or _run_model, run, name, folder) for name in run.models]
        outcomes = dict(zip(run.models, engine.run_concurrently(jobs, _CONCURRENT_MODELS), strict=True))
        profile = profile_of(run)
    findings = RunFindings(run, outcomes, bootstraps, profile, leaks)
    folder.write("metrics.json", json_text(record.metrics_of(findings)))
    seconds = {name: outcome.seconds for name, outcome in outcomes.items()}
    folder.record = {
        "format_version": record.FORMAT_VERSION,
        "started": started.isoformat(timespec="seconds"),
        "pipeline": record.resolved_pipeline(run),
        **inputs,
        "versions": record.versions(),
        "cores": engine.cores(),
        "seconds": {"total": round(time.perf_counter() - clock, 3), "models": seconds},
    }
    folder.write("report.html", render(findings.report(folder.record)))
    return findings


@dataclass(frozen=True, repr=False)
class StoredResult(Result):
    """What a run needs of a result, as plain values that a checkpoint can hold."""

    heading: str
    table: pd.DataFrame
    charts: list[ChartSpec]

    @property
    def title(self) -> str:
        return self.heading

    @property
    def summary(self) -> pd.DataFrame:
        return self.table

    def report_items(self) -> list[ChartSpec]:
        return self.charts


def _checkpointed_result(compute: Callable[[], Result], *name: str) -> Result:
    """Return ``compute()``, or the result that an interrupted run has checkpointed under `name`."""

    def stored() -> StoredResult:
        result = compute()
        return StoredResult(result.title, result.summary, result.report_items())

    return engine.checkpointed(stored, *name)


def _look_for_leaks(run: Run) -> list[Concern]:
    """Return the suspected leaks, and mention them before any training. A failure to look does not end the run."""
    try:
        leaks = suspected_leaks(run)
    except (CancelledError, RunError):
        raise
    except Exception as error:
        engine.report_note(f"The features could not be checked for leaks: {without_credentials(str(error))}")
        return []
    if leaks:
        engine.report_note(f"Suspected leak: {joined(repr(leak.column) for leak in leaks)}. The run goes on.")
    return leaks


def _with_cached_tables(run: Run) -> Run:
    """Cache small tables, so that they are read, filtered and derived once and not in each pass of each fold."""
    tables = dict.fromkeys(setup.inputs.table for setup in run.models.values())
    cached = {table: table.cached(only_if_small=True) for table in tables}
    return replace(
        run, models={name: setup.with_table(cached[setup.inputs.table]) for name, setup in run.models.items()}
    )


def _run_bootstrap(run: Run, name: str) -> Result:
    with engine.span(name):
        return _checkpointed_result(
            partial(run_bootstrap, run.file, name, run.statistics[name], run.table), "bootstrap", name
        )


def _run_model(run: Run, name: str, folder: RunFolder) -> ModelOutcome:
    """Cross-validate, fit, save and diagnose one model."""
    spec = run.file.spec
    setup = run.models[name]
    seconds: dict[str, float] = {}

    def timed(step: str, job: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = job()
        seconds[step] = round(time.perf_counter() - start, 3)
        return result

    def validate() -> CrossValidation | None:
        if not is_scorable(setup.model):
            return None
        predicts = spec.evaluate.predictions is not None and hasattr(setup.model.delegate(), "_output_fields")
        validation = setup.cross_validate(spec, return_estimator=predicts)
        if predicts:
            with engine.span("out-of-fold predictions"):
                folder.save_table(f"predictions/{name}", out_of_fold_table(run, setup, validation))
            validation = replace(validation, estimators=[], _models=())
        for metric, row in validation.summary.iterrows():
            engine.report_score(str(metric), row["mean"], row.get("low"), row.get("high"))
        return validation

    def fit_and_save() -> tuple[Any, ...]:
        with engine.span("all rows"):
            fitted = clone(setup.model).fit_inputs(setup.training)
            best = fitted.delegate()  # differs from `fitted` only for a search
            folder.save_model(f"models/{name}.dmlx", model_to_save(run, setup, best))
            candidates = None if best is fitted else fitted.summary
            return fitted.report_items(), candidates, traits_of(best, setup, spec)

    def diagnose(kind: str) -> Result:
        return _checkpointed_result(partial(run_diagnostic, run.file, name, setup, kind), kind)

    with engine.span(name), engine.resumable("model", name), run.file.blaming("models", name):
        fit = partial(engine.checkpointed, fit_and_save, "all rows")
        jobs = [partial(timed, "cross_validation", validate), partial(timed, "fit", fit)]
        validation, (report_items, candidates, traits) = engine.run_concurrently(jobs)
        diagnostics = {kind: timed(kind, partial(diagnose, kind)) for kind in spec.diagnostics_of(name)}
    return ModelOutcome(validation, report_items, candidates, diagnostics, dict(sorted(seconds.items())), traits)
