"""The checks that read rows but train nothing, for ``dmlx check`` and for the start of ``dmlx run``.

No model's errors are listed here. A dry run executes each step's own code, and stops each fit where it would start to
train. Doubtful features, such as ids and leaks, come from the survey in `advice`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from sklearn.base import clone

from dmlx import engine
from dmlx.data.expressions import is_bare_column
from dmlx.data.inputs import as_table
from dmlx.data.profile import profile
from dmlx.data.table import Table
from dmlx.engine import dry_run
from dmlx.errors import DmlxError, without_credentials
from dmlx.evaluation.scorer import is_scorable, metrics_for
from dmlx.evaluation.trials import splitter_for
from dmlx.models.base import Classifier, Supervised
from dmlx.models.ensemble.base import Ensemble
from dmlx.models.jobs import is_small
from dmlx.models.preprocessing.base import Transformer
from dmlx.models.preprocessing.derive import needed_expressions
from dmlx.pipeline.advice.survey import Concern, Target, leaks_in, survey
from dmlx.pipeline.analyses import run_bootstrap, run_diagnostic
from dmlx.pipeline.data_section import data_paths
from dmlx.pipeline.estimators import ModelSetup, spec_of, summary_of
from dmlx.pipeline.preparation import Run, check_rows, reads_features
from dmlx.pipeline.sources import source_paths
from dmlx.pipeline.target_lineage import features_from_target

_FROM_STEPS = (
    "The steps compute it from the target {!r}, so a row's own target can reach it. Use join_history, which sees only "
    "earlier rows, or drop it."
)


def plan_of(run: Run) -> dict[str, Any]:
    """Return what the run will do, as plain values. This reads no rows."""
    spec = run.file.spec
    return {
        "name": run.file.name,
        "paths": list(map(without_credentials, data_paths(run.file))),
        "stored_rows": run.stored_rows,
        "tables": {name: _table_plan(run, name) for name in spec.tables},
        "steps": [str(applied.step) for applied in run.tables.data.steps],
        **spec.data.model_dump(include={"filter", "target", "pos_label", "weight", "groups"}),
        "features": run.features,
        "models": {name: _model_plan(run, name, setup) for name, setup in run.models.items()},
        "bootstrap": {
            name: entry.model_dump(include={"statistic", "n_resamples"}) for name, entry in spec.bootstrap.items()
        },
    }


def _table_plan(run: Run, name: str) -> dict[str, Any]:
    table = run.tables.further[name]
    paths = source_paths(run.file, run.file.spec.tables[name], ("tables", name))
    steps = [str(applied.step) for applied in table.steps]
    return {"paths": list(map(without_credentials, paths)), "stored_rows": len(table.stored), "steps": steps}


def _model_plan(run: Run, name: str, setup: ModelSetup) -> dict[str, Any]:
    spec = run.file.spec
    model = setup.model
    plan: dict[str, Any] = {
        "model": spec_of(setup.given),
        "summary": summary_of(setup.given),
        "cv": None,
        "metrics": [],
    }
    if is_scorable(model):
        splitter = splitter_for(model, setup.cv, setup.inputs.groups is not None, spec.seed)
        plan |= {"cv": spec_of(splitter), "metrics": list(metrics_for(model, spec.evaluate.metrics))}
    return plan | {"diagnostics": spec.diagnostics_of(name)}


def review(run: Run) -> list[Concern]:
    """Raise what a run would before training, and return the doubts about the features that models will read."""
    with engine.span("check rows"):
        check_rows(run)
    check_models(run)
    check_bootstraps(run)
    if not any(reads_features(setup.model) for setup in run.models.values()):
        return []
    with run.file.blaming("data", "features"):
        target = _target_of(run)
        concerns = survey(run.table, run.features, target).concerns
        unusable = [concern for concern in concerns if concern.kind == "unusable"]
        if unusable:
            raise DmlxError(f"Drop the column {unusable[0].column!r}. {unusable[0].reason}")
    return _with_derived_leaks(run, target, [concern for concern in concerns if not _is_settled(concern, run)])


def _is_settled(concern: Concern, run: Run) -> bool:
    """Return whether the concern is moot, since the text's kind is declared."""
    if concern.kind == "id" and concern.column in (run.file.spec.data.text or ()):
        return True
    is_text = concern.kind in ("numbers as text", "dates as text")
    return is_text and concern.column in run.file.spec.data.categorical


def suspected_leaks(run: Run) -> list[Concern]:
    """Return the features that are derived from the target, and those that alone give it away in a sample of rows.

    The run must have passed `check_rows`. The sample is seeded, so the result is the same on any cluster.
    """
    if not any(reads_features(setup.model) for setup in run.models.values()):
        return []
    target = _target_of(run)
    if target is None:
        return []
    with run.file.blaming("data", "features"):
        return _with_derived_leaks(run, target, leaks_in(run.table, run.features, target))


def _with_derived_leaks(run: Run, target: Target | None, concerns: list[Concern]) -> list[Concern]:
    """Return a leak for each feature whose expression reads the target, and then the `concerns` of the others."""
    if target is None:
        return concerns
    derive = run.file.spec.data.derive
    stored = run.tables.data.result.columns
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
    for feature in features_from_target(run, names):
        leaks.setdefault(feature, Concern(feature, "leak", _FROM_STEPS.format(target.name), drop=True))
    return [*leaks.values(), *(concern for concern in concerns if concern.column not in leaks)]


def _target_of(run: Run) -> Target | None:
    """Return the target with its classes, or None if no model predicts it."""
    name = run.file.spec.data.target
    models = [setup.model.delegate() for setup in run.models.values()]
    is_predicted = any(isinstance(model, Supervised) or getattr(model, "needs_groups", False) for model in models)
    if name is None or not is_predicted:
        return None
    has_classes = any(isinstance(model, Classifier) for model in models)
    return Target(name, profile(run.table, {name: "classes"}).columns[0].levels if has_classes else None)


# In a small table one fold may lack a class, or have too few rows. In a large one, the first fold stands for all.
_SMALL_TABLE_FOLDS = 10


def check_models(run: Run) -> None:
    """Raise what any model's fit, cross-validation or diagnostics would raise before it trains.

    The run must have passed `check_rows`. A table remembers its profile, so a later fit on the same table object does
    not make that pass again.
    """
    with engine.span("check models"):
        collected: dict[Table, Table] = {}
        for name, setup in run.models.items():
            table = setup.inputs.table
            if is_small(table):
                # Here the round trips to a cluster would cost more than the work.
                if table not in collected:
                    collected[table] = as_table(pa.Table.from_arrays(table.to_arrow().columns, schema=table.schema))
                setup = setup.with_table(collected[table])
            with engine.inline() if table in collected else nullcontext(), run.file.blaming("models", name):
                for step in _steps(run, name, setup):
                    _dry_run(step, _SMALL_TABLE_FOLDS if table in collected else 1)


def _steps(run: Run, name: str, setup: ModelSetup) -> list[Callable[[], Any]]:
    """Return a function for each step that a run takes with one model."""
    spec = run.file.spec
    steps: list[Callable[[], Any]] = [partial(clone(setup.model).fit_inputs, setup.training)]
    if is_scorable(setup.model):
        steps.append(partial(setup.cross_validate, spec))
    return steps + [partial(run_diagnostic, run.file, name, setup, kind) for kind in spec.diagnostics_of(name)]


def check_bootstraps(run: Run) -> None:
    """Raise what the bootstraps would. A run needs no such check, since it does them before it trains any model.

    Most of their refusals come from the rows, so they are computed: on a large table with only two resamples.
    """
    file = run.file
    if not is_small(run.table):
        brief = {name: entry.model_copy(update={"n_resamples": 2}) for name, entry in file.spec.bootstrap.items()}
        file = replace(file, spec=file.spec.model_copy(update={"bootstrap": brief}))
    for name, statistic in run.statistics.items():
        with engine.span(f"check {name}"):
            _dry_run(partial(run_bootstrap, file, name, statistic, run.table), 1)


def _dry_run(step: Callable[[], Any], n_folds: int) -> None:
    """Run a step up to its training. Transformers are fitted for the next step, and ensembles reach their members."""
    with engine.without_checkpoints(), dry_run.stopping_before_training((Transformer, Ensemble), n_folds):
        step()
