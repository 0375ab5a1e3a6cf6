"""Running a pipeline: each model is cross-validated, and beside that fitted on all the rows and saved."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sklearn.base import clone

import dmlx
from dmlx import engine
from dmlx.data.table import Table
from dmlx.evaluation.cross_validation import CrossValidation
from dmlx.metrics.measure import check_metrics, positive_class
from dmlx.models.base import Classifier
from dmlx.models.dataset import Inputs
from dmlx.pipeline import record
from dmlx.pipeline.building import build_models, build_table, choose_features
from dmlx.pipeline.file import PipelineFile, read_pipeline
from dmlx.pipeline.folder import RECORD, files_in, write_json
from dmlx.plots.exhibits import Exhibit
from dmlx.report.page import Report, Section, render


@dataclass(frozen=True)
class Run:
    """A pipeline that has passed every check that needs no rows."""

    file: PipelineFile
    table: Table  # the features, and the columns that have a role
    features: list[str]
    models: dict[str, Any]


class _Outcome(NamedTuple):
    validation: CrossValidation
    exhibits: list[Exhibit]
    seconds: dict[str, float]


def prepare(path: Path) -> Run:
    file = read_pipeline(path)
    models, data = build_models(file), file.spec.data
    for model in models.values():
        for position, metric in enumerate(file.spec.evaluate.metrics or ()):
            with file.blaming("evaluate", "metrics", position):
                check_metrics([metric], isinstance(model, Classifier), getattr(model, "has_probabilities", False))
    table = build_table(file)
    features = choose_features(file, table)
    roles = dict.fromkeys(name for name in (data.target, data.weight) if name is not None)
    return Run(file, table.select([*features, *roles]), features, models)


def execute(run: Run, folder: Path) -> dict[str, CrossValidation]:
    """Write the run's files into the empty `folder`, and return each model's scores."""
    started, clock = datetime.now(UTC), time.perf_counter()
    with engine.span(run.file.name):
        _check_rows(run)
        source = record.input_of(run.table)
        jobs = [partial(_run_model, run, name, folder / "models" / f"{name}.dmlx") for name in run.models]
        outcomes = dict(zip(run.models, engine.side_by_side(jobs, at_once=2), strict=True))
    results = {name: outcome.validation for name, outcome in outcomes.items()}
    write_json(folder / "metrics.json", record.metrics_of(run.file.name, results))
    (folder / "report.html").write_text(render(_report(run, outcomes)), encoding="utf-8")
    seconds = {name: outcome.seconds for name, outcome in outcomes.items()}
    run_record = {
        "format_version": record.FORMAT_VERSION,
        "started": started.isoformat(timespec="seconds"),
        "pipeline": record.resolved_pipeline(run.file, run.features, run.models),
        "input": source,
        "versions": record.versions(),
        "cores": engine.cores(),
        "seconds": {"total": round(time.perf_counter() - clock, 3), "models": seconds},
        "files": files_in(folder),
    }
    write_json(folder / RECORD, run_record)
    return results


def _check_rows(run: Run) -> None:
    """The checks that read the target and the weights. They all come before any model is trained."""
    file, data = run.file, run.file.spec.data
    with file.blaming("data", "filter" if data.filter and run.table.plan.source.n_rows else "path"):
        if not len(run.table):
            raise dmlx.DmlxError("The table has no rows." if data.filter is None else "No rows are left by the filter.")
    for model in run.models.values():
        with file.blaming("data", "target"):
            classes = model.check_roles(Inputs(run.table, data.target))
        with file.blaming("data", "weight"):
            model.check_roles(Inputs(run.table, data.target, data.weight))
        if classes is not None:
            with file.blaming("data", "pos_label"):
                positive_class(classes, data.pos_label)
            with file.blaming("evaluate", "cv"):
                dmlx.StratifiedKFold(file.spec.evaluate.cv).folds(run.table, data.target)


def _run_model(run: Run, name: str, path: Path) -> _Outcome:
    spec, model = run.file.spec, run.models[name]

    def validate() -> CrossValidation:
        return dmlx.cross_validate(
            model,
            run.table,
            spec.data.target,
            cv=spec.evaluate.cv,
            scoring=spec.evaluate.metrics,
            sample_weight=spec.data.weight,
            pos_label=spec.data.pos_label,
            return_estimator=False,
            random_state=spec.seed,
        )

    def fit_and_save() -> list[Exhibit]:
        with engine.span("all rows"):
            fitted = clone(model).fit(run.table, spec.data.target, spec.data.weight)
            dmlx.save(fitted, path)
        return fitted.exhibits()

    with engine.span(name), run.file.blaming("models", name):
        jobs = [partial(_timed, validate), partial(_timed, fit_and_save)]
        (validation, validating), (exhibits, fitting) = engine.side_by_side(jobs)
    return _Outcome(validation, exhibits, {"cross_validation": validating, "fit": fitting})


def _timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return job(), round(time.perf_counter() - start, 3)


def _report(run: Run, outcomes: dict[str, _Outcome]) -> Report:
    spec = run.file.spec
    lead = (
        f"Predicting {spec.data.target} from {len(run.features):,} features of {len(run.table):,} rows. "
        f"Scores are means over {spec.evaluate.cv} folds, each scored by a model that did not see it."
    )
    sections = [
        Section(name, " ".join(repr(run.models[name]).split()), [*outcome.validation.exhibits(), *outcome.exhibits])
        for name, outcome in outcomes.items()
    ]
    return Report(
        run.file.name, lead, {name: outcome.validation.summary for name, outcome in outcomes.items()}, sections
    )
