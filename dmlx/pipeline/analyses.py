"""The pipeline file's `bootstrap` and `diagnostics` sections: checking them, and running them."""

from collections.abc import Mapping
from typing import Any

from sklearn.base import clone

import dmlx
from dmlx import engine, stats
from dmlx.data.table import Table
from dmlx.errors import DmlxError, unknown
from dmlx.evaluation.bootstrap.statistic import Statistic
from dmlx.evaluation.curves import check_sizes, varied
from dmlx.evaluation.diagnostics import decompose_loss
from dmlx.evaluation.results import Result
from dmlx.evaluation.scorer import Resampling, metrics_for
from dmlx.models.base import Classifier, Supervised
from dmlx.pipeline.estimators import ModelBuilder, ModelSetup, check_keys
from dmlx.pipeline.file import PipelineFile
from dmlx.sampling.holdout import DEFAULT_TEST_SIZE, hold_out
from dmlx.sampling.streams import stream_key
from dmlx.sampling.time_folds import TimeSeriesSplit


def build_statistics(
    builder: ModelBuilder, table: Table, features: list[str], models: Mapping[str, ModelSetup]
) -> dict[str, Statistic]:
    """Return the statistic of each entry under `bootstrap`, checked against the table's columns."""
    file = builder.file
    statistics = {}
    for name, spec in file.spec.bootstrap.items():
        place = ("bootstrap", name)
        arguments = dict(spec.model_extra or {})
        with file.blaming(*place, "statistic"):
            if spec.statistic not in stats.__all__:
                raise unknown("statistic", spec.statistic, stats.__all__)
        function = getattr(stats, spec.statistic)
        valid = check_keys(file, place, arguments, function)
        if function is stats.coefficients and "model" in arguments:
            roles = file.spec.data.roles
            non_features = [*spec.by, *spec.stratify, spec.groups, arguments.get("y")]
            defaults = {
                "y": roles.get("target"),
                "sample_weight": roles.get("weight"),
                "features": [column for column in features if column not in non_features],
            }
            arguments = defaults | arguments
            with file.blaming(*place, "model"):
                if not isinstance(arguments["model"], str) or arguments["model"] not in models:
                    raise unknown("model", arguments["model"], models)
            arguments["model"] = models[arguments["model"]].given
        for key, parameter in valid.items():
            if parameter.default is parameter.empty and arguments.get(key) is None:
                raise file.error(place, f"The key {key!r} is missing in {name!r}, and {spec.statistic} needs it.")
        groups = [spec.groups] if spec.groups else []
        for key, columns in (("by", spec.by), ("stratify", spec.stratify), ("groups", groups)):
            with file.blaming(*place, key):
                table.schema_of(columns)
        with file.blaming(*place):
            statistics[name] = function(**arguments)
            statistics[name].check(table)
    return statistics


def run_bootstrap(file: PipelineFile, name: str, statistic: Statistic, table: Table) -> Result:
    """Compute the bootstrap that the file calls `name`."""
    spec = file.spec.bootstrap[name]
    options = spec.model_dump(include={"by", "stratify", "n_resamples", "method", "confidence_level"})
    groups = spec.groups or file.spec.data.groups
    with file.blaming("bootstrap", name):
        return dmlx.bootstrap(table, statistic, groups=groups, random_state=file.spec.seed, **options)


def check_diagnostics(file: PipelineFile, models: Mapping[str, ModelSetup]) -> None:
    """Raise if a diagnostic names an unknown model, or has options that do not suit its model."""
    for name, asked in file.spec.diagnostics.items():
        with file.blaming("diagnostics", name):
            if name not in models:
                raise unknown("model", name, models)
            metrics_for(models[name].model, None)
        for kind, options in asked.by_kind.items():
            with file.blaming("diagnostics", name, kind):
                _check_diagnostic(models[name], kind, options)


def _check_diagnostic(setup: ModelSetup, kind: str, options: dict[str, Any]) -> None:
    if kind == "learning_curve" and "train_sizes" in options:
        check_sizes(options["train_sizes"])
    elif kind == "validation_curve":
        varied(setup.given, options["param_name"], options["param_range"])
    elif kind == "bias_variance" and not isinstance(setup.model.delegate(), Supervised):
        raise DmlxError("bias_variance needs a classifier or a regressor.")
    if "metric" in options:
        metrics_for(setup.model, options["metric"])


def run_diagnostic(file: PipelineFile, name: str, setup: ModelSetup, kind: str) -> Result:
    """Compute one kind of diagnostic for the model that the file calls `name`."""
    spec = file.spec
    options = spec.diagnostics[name].by_kind[kind]
    arguments = setup.arguments(spec)
    with file.blaming("diagnostics", name, kind):
        if kind == "bias_variance":
            resampling = Resampling(spec.evaluate.n_resamples, spec.evaluate.confidence_level, spec.seed)
            return decompose_loss(setup.model, setup.training_in_time, resampling, **options)
        metric = options.pop("metric", spec.evaluate.first_metric)
        arguments |= {"scoring": metric, "pos_label": setup.pos_label(spec)}
        if kind != "permutation_importance":
            return getattr(dmlx, kind)(setup.given, setup.inputs.table, cv=setup.cv, **arguments, **options)
        train, test = _held_out(setup, spec.seed)
        with engine.span("fit for importance"):
            fitted = clone(setup.model).fit_inputs(setup.with_table(train).training)
        return dmlx.permutation_importance(fitted, test, **arguments, **options)


def _held_out(setup: ModelSetup, seed: int) -> tuple[Table, Table]:
    """Return training and test rows. With folds in time they are the last fold's, and the former keep the time."""
    inputs = setup.inputs
    if not isinstance(setup.cv, TimeSeriesSplit):
        classes = inputs.target if inputs.groups is None and isinstance(setup.model.delegate(), Classifier) else None
        return hold_out(inputs.table, DEFAULT_TEST_SIZE, stream_key(seed, "holdout"), classes, inputs.groups)
    table, folds, _ = setup.cv.folds(inputs.table, inputs.target)
    *_, last = folds
    return last._replace(hidden=tuple(last.columns)).train(table), last.test(table)
