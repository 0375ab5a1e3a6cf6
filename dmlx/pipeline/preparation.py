"""From a pipeline file to a `Run`: its table, models and statistics, checked before any model is trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dmlx.data.csv.doubts import warn_of_texts
from dmlx.data.dataset import Inputs, feature_uses
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.evaluation.bootstrap.statistic import Statistic
from dmlx.evaluation.scorer import is_scorable, metrics_for
from dmlx.evaluation.trials import FoldRunner
from dmlx.metrics.measure import positive_class
from dmlx.models.base import Estimator, Supervised
from dmlx.models.group_scores import ScoredByUnit
from dmlx.models.nesting import offset_columns
from dmlx.models.pipeline import as_estimator
from dmlx.pipeline.analyses import build_statistics, check_diagnostics
from dmlx.pipeline.data_section import choose_features
from dmlx.pipeline.estimators import ModelBuilder, ModelSetup
from dmlx.pipeline.file import PipelineFile, read_pipeline
from dmlx.pipeline.tables import DATA, PipelineTables, build_tables, filter_and_derive
from dmlx.sampling.folds import Splitter

_COLUMN_PARAMETERS = ("user", "item")


@dataclass(frozen=True)
class Run:
    """A pipeline that has passed every check that needs no rows."""

    file: PipelineFile
    tables: PipelineTables
    table: Table  # with every column
    features: list[str]
    cv: int | Splitter
    models: dict[str, ModelSetup]
    statistics: dict[str, Statistic]

    @property
    def stored_rows(self) -> int:
        """The number of rows before any step or filter, including those in files that a filter skips."""
        return len(self.tables.data.stored)


def prepare(path: Path, settings: Sequence[str] | None = None) -> Run:
    """Read a pipeline file, and return its run. `settings` are the ``KEY=VALUE`` of ``--set``."""
    return prepare_file(read_pipeline(path, settings))


def prepare_file(file: PipelineFile) -> Run:
    """Build the run's table, models and statistics, and make every check that needs no rows."""
    if not (file.spec.models or file.spec.bootstrap or file.spec.data.save):
        raise file.error(("models",), "There is nothing to run: the file needs 'models', or 'bootstrap'.")
    tables = build_tables(file)
    last_steps = filter_and_derive(file, file.spec.data, DATA, tables.data.result)
    table = last_steps[-1].after if last_steps else tables.data.result
    features = choose_features(file, table)
    data = file.spec.data
    for stored, steps, _ in tables.by_place.values():
        derived = [name for step, *_ in [*steps, *last_steps] for name in getattr(step, "expressions", ())]
        warn_of_texts(stored, {*features, data.target or ""} - {*derived, *data.categorical})
    builder = ModelBuilder(file, [*features, *file.spec.data.roles.values()])
    cv = builder.cv()
    time_column = getattr(cv, "column", None)
    if time_column is not None:
        with file.blaming("evaluate", "cv", "column"):
            table.schema_of([time_column])
    if file.spec.evaluate.predictions:
        with file.blaming("evaluate", "predictions", "keep"):
            table.schema_of(file.spec.evaluate.predictions.keep)
    models = {}
    selections: dict[tuple[str, ...], Table] = {}
    for name, given in builder.models().items():
        model = as_estimator(given)
        _check_model(file, name, model)
        roles = _roles_for(file, model)
        columns = _columns_for(file, name, model, table, [*features, *roles.values(), *getattr(cv, "hidden", ())])
        # Models that get one table object share its profile and its bins.
        models[name] = ModelSetup(given, Inputs(selections.setdefault(columns, table.select(columns)), **roles), cv)
        if reads_features(model):
            with file.blaming("data", "features"):
                feature_uses(models[name].training, ())
    check_diagnostics(file, models)
    return Run(file, tables, table, features, cv, models, build_statistics(builder, table, features, models))


def reads_features(model: Estimator) -> bool:
    """Return whether the model reads the features. A recommender reads only the columns that its parameters name."""
    return not any(key.rpartition("__")[2] in _COLUMN_PARAMETERS for key in model.get_params())


def _check_model(file: PipelineFile, name: str, model: Estimator) -> None:
    if isinstance(model.delegate(), Supervised) and file.spec.data.target is None:
        raise file.error(("data",), f"The key 'target' is missing in 'data', and the model {name!r} needs one.")
    if getattr(model.delegate(), "needs_groups", False) and file.spec.data.groups is None:
        raise file.error(("data",), f"The key 'groups' is missing in 'data', and the model {name!r} needs one.")
    if getattr(model, "refit", True) is False:
        raise file.error(("models", name, "refit"), "A run scores and saves a search's best model, so it must refit.")
    if not is_scorable(model):
        return
    for position, metric in enumerate(file.spec.evaluate.metrics or ()):
        with file.blaming("evaluate", "metrics", position):
            metrics_for(model, metric)


def _roles_for(file: PipelineFile, model: Estimator) -> dict[str, Any]:
    takes_target = getattr(model.delegate(), "takes_target", True)
    return {key: name for key, name in file.spec.data.roles.items() if takes_target or key != "target"}


def _columns_for(file: PipelineFile, name: str, model: Estimator, table: Table, usual: list[str]) -> tuple[str, ...]:
    """Return the `usual` columns and those that the model's parameters name, such as a recommender's user."""
    named = list(getattr(getattr(model, "cv", None), "hidden", ())) + offset_columns(model, table.columns)
    for key, column in model.get_params().items():
        if key.rpartition("__")[2] in _COLUMN_PARAMETERS:
            with file.blaming("models", name, *key.split("__")):
                named += table.schema_of([column]).names
    with file.blaming("models", name):
        return tuple(table.schema_of(list(dict.fromkeys([*usual, *named]))).names)


def check_rows(run: Run) -> None:
    """Raise if the table is empty, or if its target, weights or groups do not suit a model or the folds."""
    file = run.file
    data = file.spec.data
    run.tables.count_matches(file)
    if data.steps and run.stored_rows and not len(run.tables.data.result):
        position = next(position for position, step in enumerate(run.tables.data.steps) if not len(step.after))
        raise file.error(("data", "steps", position), "No rows are left by this step.")
    with file.blaming("data", "filter" if data.filter and run.stored_rows else "path"):
        if not len(run.table):
            raise DmlxError("The table has no rows." if data.filter is None else "No rows are left by the filter.")
    for setup in run.models.values():
        model = setup.model.delegate()
        inputs = setup.inputs
        if not isinstance(model, Supervised | ScoredByUnit):
            continue
        with file.blaming("data", "target"):
            classes = model.check_roles(Inputs(inputs.table, inputs.target, groups=inputs.groups))
        with file.blaming("data", "weight"):
            model.check_roles(inputs)
        if classes is not None:
            with file.blaming("data", "pos_label"):
                positive_class(classes, data.pos_label)
        with file.blaming("evaluate", "cv"):
            FoldRunner.of(model, inputs, setup.cv, file.spec.seed)
