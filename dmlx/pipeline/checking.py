"""What ``dmlx check`` says of a prepared pipeline: its plan, and its doubtful features."""

from typing import Any

from dmlx import engine
from dmlx.data.expressions import is_bare_column
from dmlx.data.profile import profile
from dmlx.errors import DmlxError, without_credentials
from dmlx.evaluation.scorer import is_scorable, metrics_for
from dmlx.evaluation.trials import splitter_for
from dmlx.models.base import Classifier, Supervised
from dmlx.models.preprocessing.derive import needed_expressions
from dmlx.pipeline.building import data_paths
from dmlx.pipeline.estimators import spec_of, summary_of
from dmlx.pipeline.preparing import Run, check_rows, reads_features
from dmlx.pipeline.refusals import check_bootstraps, check_models
from dmlx.pipeline.setup import Setup
from dmlx.pipeline.survey import Concern, Target, leaks_in, survey


def plan_of(run: Run) -> dict[str, Any]:
    """This reads no rows."""
    spec = run.file.spec
    return {
        "name": run.file.name,
        "paths": list(map(without_credentials, data_paths(run.file))),
        "stored_rows": run.stored_rows,
        **spec.data.model_dump(include={"filter", "target", "pos_label", "weight", "groups"}),
        "features": run.features,
        "models": {name: _model_plan(run, name, setup) for name, setup in run.models.items()},
        "bootstrap": {
            name: entry.model_dump(include={"statistic", "n_resamples"}) for name, entry in spec.bootstrap.items()
        },
    }


def _model_plan(run: Run, name: str, setup: Setup) -> dict[str, Any]:
    spec, model = run.file.spec, setup.model
    plan: dict[str, Any] = {
        "model": spec_of(setup.given),
        "summary": summary_of(setup.given),
        "cv": None,
        "metrics": [],
    }
    if is_scorable(model):
        splitter = splitter_for(model, setup.cv, setup.inputs.groups is not None, spec.seed)
        plan |= {"cv": spec_of(splitter), "metrics": list(metrics_for(model, spec.evaluate.metrics))}
    return plan | {"diagnostics": list(spec.diagnostics[name].by_kind) if name in spec.diagnostics else []}


def review(run: Run) -> list[Concern]:
    """Raise what a run would before training, and return the doubts about the features that models will read."""
    with engine.span("check rows"):
        check_rows(run)
    check_models(run)
    check_bootstraps(run)
    if not any(reads_features(setup.model) for setup in run.models.values()):
        return []
    with run.file.blaming("data", "features"):
        concerns = survey(run.table, run.features, target := _target_of(run)).concerns
        if unusable := [concern for concern in concerns if concern.kind == "unusable"]:
            raise DmlxError(f"Drop the column {unusable[0].column!r}. {unusable[0].reason}")
    return _after_derived_leaks(run, target, [concern for concern in concerns if not _is_settled(concern, run)])


def _is_settled(concern: Concern, run: Run) -> bool:
    """Every model has accepted its levels by now, and the file may say that a text is meant as categories."""
    is_text = concern.kind in ("numbers as text", "dates as text")
    return concern.kind == "many levels" or (is_text and concern.column in run.file.spec.data.categorical)


def suspected_leaks(run: Run) -> list[Concern]:
    """Return the features that are derived from the target, and those that alone give it away in a sample of rows.

    The run must have passed `check_rows`. The sample is seeded, so the result is the same on any cluster.
    """
    if not any(reads_features(setup.model) for setup in run.models.values()) or (target := _target_of(run)) is None:
        return []
    with run.file.blaming("data", "features"):
        return _after_derived_leaks(run, target, leaks_in(run.table, run.features, target))


def _after_derived_leaks(run: Run, target: Target | None, concerns: list[Concern]) -> list[Concern]:
    """Return a leak for each feature whose expression reads the target, and then the `concerns` of the others."""
    if target is None:
        return concerns
    derive, stored = run.file.spec.data.derive, run.raw_table.columns
    names = {target.name}
    steps, sources = needed_expressions(derive, stored, [target.name])
    if all(map(is_bare_column, steps.values())):  # the target is a stored column under another name
        names.update(sources)
    reason = (
        f"It is derived from the target {target.name!r}, so the model needs the target in order to predict. "
        "Derive it from other columns, or drop it."
    )
    leaks = {}
    for feature in (name for name in run.features if name in derive):
        steps, sources = needed_expressions(derive, stored, [feature])
        if target.name in steps or names.intersection(sources):
            leaks[feature] = Concern(feature, "leak", reason, drop=True)
    return [*leaks.values(), *(concern for concern in concerns if concern.column not in leaks)]


def _target_of(run: Run) -> Target | None:
    name, models = run.file.spec.data.target, [setup.model.delegate() for setup in run.models.values()]
    if name is None or not any(
        isinstance(model, Supervised) or getattr(model, "needs_groups", False) for model in models
    ):
        return None
    has_classes = any(isinstance(model, Classifier) for model in models)
    return Target(name, profile(run.table, {name: "classes"}).columns[0].levels if has_classes else None)
