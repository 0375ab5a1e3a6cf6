"""The estimators and splitters of a pipeline file.

`ModelBuilder` makes them from the file's mappings that have a `type`, and `spec_of` turns them back into mappings.
`ModelSetup` holds one model of a run with the columns and the folds that it gets.
"""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sklearn.pipeline import Pipeline

from dmlx import names
from dmlx.data.dataset import Inputs
from dmlx.data.table import Table
from dmlx.errors import suggestion, unknown
from dmlx.evaluation.cross_validation import CrossValidation, cross_validate
from dmlx.evaluation.trials import count_folds
from dmlx.models.base import Classifier, Estimator
from dmlx.models.ensemble.out_of_fold import inputs_for_fit
from dmlx.models.nesting import work_of
from dmlx.models.pipeline import as_estimator
from dmlx.models.validation_rows import DMLX_CV, require_folds_in_time
from dmlx.pipeline.file import PipelineFile, Place
from dmlx.pipeline.schema import PipelineSpec
from dmlx.sampling.folds import Splitter
from dmlx.sampling.time_folds import TimeSeriesSplit

_MODEL_NAME = re.compile(r"\w([\w .+=-]{0,99}[\w+=-])?")
SPLITTERS = list(names.SPLITTERS)


@dataclass(frozen=True)
class ModelBuilder:
    """Builds the file's estimators and splitters. An error names the line of the parameter at fault."""

    file: PipelineFile
    seen_columns: Sequence[str]  # the features, and the columns that have a role

    def models(self) -> dict[str, Any]:
        """Return the file's models by name."""
        models: dict[str, Any] = {}
        for name, spec in self.file.spec.models.items():
            # The name becomes a file name, and some file systems ignore case.
            if not _MODEL_NAME.fullmatch(name) or name.casefold() in map(str.casefold, models):
                message = "A model's name must be unique, and made of letters, digits, spaces and . + = - _"
                raise self.file.error(("models", name), f"{message}, unlike {name!r}.")
            models[name] = self.model(("models", name), spec.model_dump())
            with self.file.blaming("models", name):
                work_of(models[name]).over_folds(count_folds(self.cv())).check("Cross-validating this model")
        return models

    def cv(self) -> int | Splitter:
        """Return the run's number of folds, or its splitter."""
        cv = self.file.spec.evaluate.cv
        if _is_spec(cv):
            return self._splitter(("evaluate", "cv"), cv)
        with self.file.blaming("evaluate", "cv"):
            DMLX_CV.check("evaluate.cv", cv)
        return cv

    def model(self, place: Place, spec: Mapping[str, Any]) -> Any:
        """Return the estimator that `spec` describes, as a scikit-learn `Pipeline` if it has `steps`."""
        steps = spec.get("steps") or []
        if not isinstance(steps, list) or not all(map(_is_spec, steps)):
            raise self.file.error((*place, "steps"), "steps must be a list of transformers, each with a type.")
        chain: dict[str, Any] = {}
        for position, step in enumerate(steps):
            transformer = self._estimator((*place, "steps", position), step)
            name = step["type"].lower()
            chain[f"{name}-{position + 1}" if name in chain else name] = transformer
        model = self._estimator(place, {key: value for key, value in spec.items() if key != "steps"})
        if not chain:
            return model
        if model.delegate() is not model:
            raise self.file.error(
                (*place, "steps"), "Put the steps inside the search's estimator, to be fitted with it."
            )
        pipeline = Pipeline([*chain.items(), ("model", model)])
        with self.file.blaming(*place, "steps"):
            as_estimator(pipeline).check_params()
        return pipeline

    def _estimator(self, place: Place, spec: Mapping[str, Any]) -> Any:
        file = self.file
        kind = self._kind(place, spec, "model type", list(names.ESTIMATORS))
        inherited: dict[str, Any] = {
            "categorical_features": file.spec.data.categorical or None,
            "text_features": file.spec.data.text if spec.get("generate_features", True) else None,
            "pos_label": file.spec.data.pos_label,
        }
        if "scoring" in kind._rules:
            # A search ranks by the run's first metric, and must not look ahead in time if the run does not.
            cv = self.cv()
            if isinstance(cv, TimeSeriesSplit) and cv.has_lengths:
                cv = cv.n_splits  # those lengths may not fit inside a fold, and a number of folds inherits the gap
            if kind._rules["scoring"].accepts(file.spec.evaluate.first_metric):  # an AUC cannot choose a threshold
                inherited["scoring"] = file.spec.evaluate.first_metric
            inherited |= {"cv": cv} if isinstance(cv, int | TimeSeriesSplit) and "refit" in kind._rules else {}
        arguments = self._arguments(place, spec, kind, inherited)
        with file.blaming(*place):
            estimator = kind(**arguments)
            estimator.check_params()
            if arguments.get("cv") is not None and not isinstance(arguments["cv"], float):  # a share to hold out
                DMLX_CV.check("cv", arguments["cv"])
            if isinstance(arguments.get("cv"), Splitter) and isinstance(self.cv(), TimeSeriesSplit):
                require_folds_in_time(arguments["cv"])
        return estimator

    def _splitter(self, place: Place, spec: Mapping[str, Any]) -> Splitter:
        kind = self._kind(place, spec, "splitter", SPLITTERS)
        arguments = self._arguments(place, spec, kind, {"as_feature": spec.get("column") in self.seen_columns})
        with self.file.blaming(*place):
            return kind(**arguments)

    def _kind(self, place: Place, spec: Mapping[str, Any], what: str, valid: list[str]) -> Any:
        with self.file.blaming(*place, "type"):
            if spec["type"] not in valid:
                raise unknown(what, spec["type"], valid)
        return names.resolve(spec["type"])

    def _arguments(
        self, place: Place, spec: Mapping[str, Any], kind: type, inherited: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the constructor's arguments: those in `spec`, and else the `inherited` ones that `kind` takes."""
        given = {key: value for key, value in spec.items() if key != "type"}
        valid = check_keys(self.file, place, given, kind)
        inherited = inherited | {"random_state": self.file.spec.seed}
        defaults = {key: value for key, value in inherited.items() if key in valid}
        return defaults | {key: self._value((*place, key), value) for key, value in given.items()}

    def _value(self, place: Place, value: Any) -> Any:
        """Return a parameter's value. A mapping with a `type` is a splitter under `cv`, and elsewhere an estimator."""
        if place[-1] == "estimators" and isinstance(value, dict):  # an ensemble's members, by name
            return [(name, self._value((*place, name), member)) for name, member in value.items()]
        if _is_spec(value):
            return self._splitter(place, value) if place[-1] == "cv" else self.model(place, value)
        if isinstance(value, dict):
            return {key: self._value((*place, key), item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value((*place, position), item) for position, item in enumerate(value)]
        return value


def _is_spec(value: Any) -> bool:
    return isinstance(value, dict) and "type" in value


def check_keys(file: PipelineFile, place: Place, given: Mapping[str, Any], function: Any) -> Mapping[str, Any]:
    """Raise unless `function` takes every key in `given`, and return its parameters."""
    valid = inspect.signature(function).parameters
    for key in given:
        if key not in valid:
            raise file.error((*place, key), f"{function.__name__} has no parameter {key!r}. {suggestion(key, valid)}")
    return valid


def spec_of(value: Any) -> Any:
    """Return the mapping from which `ModelBuilder` would make `value`, with every default written out."""
    if isinstance(value, Pipeline):
        *steps, model = (spec_of(step) for _, step in value.steps)
        return model | {"steps": steps}
    if isinstance(value, Splitter) or hasattr(value, "get_params"):
        params = vars(value) if isinstance(value, Splitter) else value.get_params(deep=False)
        members = {"estimators": dict(params["estimators"])} if params.get("estimators") else {}
        return {"type": type(value).__name__} | spec_of(params | members)
    if isinstance(value, dict):
        return {key: spec_of(item) for key, item in value.items()}
    return list(map(spec_of, value)) if isinstance(value, list) else value


def summary_of(model: Any) -> str:
    """Return the model on one line, with the parameters that differ from the defaults."""
    return " ".join(repr(model).split())


class ModelSetup(NamedTuple):
    """One model of a run, with the columns and the folds that it gets."""

    given: Any  # an estimator, or a scikit-learn `Pipeline`
    inputs: Inputs  # with the time column, if only the splitter needs it
    cv: int | Splitter

    @property
    def model(self) -> Estimator:
        return as_estimator(self.given)

    @property
    def training(self) -> Inputs:
        """The inputs of a fit outside the folds. With folds in time, a model that holds out rows also gets the time."""
        return inputs_for_fit(self.inputs, self.cv, self.model)

    @property
    def training_in_time(self) -> Inputs:
        """The same inputs, but with the time for any model. A diagnostic that holds out rows itself needs these."""
        return inputs_for_fit(self.inputs, self.cv)

    def with_table(self, table: Table) -> "ModelSetup":
        """Return the same setup on another table that has the same columns."""
        return self._replace(inputs=replace(self.inputs, table=table))

    def arguments(self, spec: PipelineSpec) -> dict[str, Any]:
        """Return the keyword arguments that every evaluation function takes."""
        return {
            "y": self.inputs.target,
            "sample_weight": self.inputs.weight,
            "groups": self.inputs.groups,
            "n_resamples": spec.evaluate.n_resamples,
            "confidence_level": spec.evaluate.confidence_level,
            "random_state": spec.seed,
        }

    def cross_validate(self, spec: PipelineSpec, **options: Any) -> CrossValidation:
        """Cross-validate the model as the file's `evaluate` section says."""
        options |= {"scoring": spec.evaluate.metrics, "pos_label": self.pos_label(spec), **self.arguments(spec)}
        return cross_validate(self.model, self.inputs.table, cv=self.cv, **options)

    def pos_label(self, spec: PipelineSpec) -> Any:
        return spec.data.pos_label if isinstance(self.model.delegate(), Classifier) else None
