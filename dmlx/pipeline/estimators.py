"""From the pipeline file's mappings with a `type` to estimators and splitters, and back."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sklearn.pipeline import Pipeline

from dmlx import names
from dmlx.data.dataset import Inputs
from dmlx.errors import suggestion, unknown
from dmlx.evaluation.trials import DMLX_CV, count_folds, inputs_for_fit
from dmlx.models.base import Classifier, Estimator
from dmlx.models.nesting import work_of
from dmlx.models.pipeline import as_estimator
from dmlx.models.validation_rows import require_folds_in_time
from dmlx.pipeline.document import Place
from dmlx.pipeline.file import PipelineFile
from dmlx.pipeline.schema import PipelineSpec
from dmlx.sampling.folds import Splitter, TimeSeriesSplit

_MODEL_NAME = re.compile(r"\w([\w .+=-]{0,99}[\w+=-])?")
SPLITTERS = [name for name, module in names.PUBLIC.items() if module == Splitter.__module__]


@dataclass(frozen=True)
class ModelBuilder:
    file: PipelineFile
    seen_columns: Sequence[str]  # the features, and the columns that have a role

    def models(self) -> dict[str, Any]:
        """A model with `steps` is a scikit-learn `Pipeline`."""
        models: dict[str, Any] = {}
        for name, spec in self.file.spec.models.items():
            # The name becomes a file's, on file systems that may ignore case.
            if not _MODEL_NAME.fullmatch(name) or name.casefold() in map(str.casefold, models):
                message = "A model's name must be unique, and made of letters, digits, spaces and . + = - _"
                raise self.file.error(("models", name), f"{message}, unlike {name!r}.")
            models[name] = self.model(("models", name), spec.model_dump())
            with self.file.blaming("models", name):
                work_of(models[name]).over_folds(count_folds(self.cv())).check("Cross-validating this model")
        return models

    def cv(self) -> int | Splitter:
        cv = self.file.spec.evaluate.cv
        if _is_spec(cv):
            return self._splitter(("evaluate", "cv"), cv)
        with self.file.blaming("evaluate", "cv"):
            DMLX_CV.check("evaluate.cv", cv)
        return cv

    def model(self, place: Place, spec: Mapping[str, Any]) -> Any:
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
        kind, file = self._kind(place, spec, "model type", list(names.ESTIMATORS)), self.file
        inherited: dict[str, Any] = {"categorical_features": file.spec.data.categorical or None}
        if "scoring" in kind._rules:
            # A search ranks by the run's first metric, and must not look ahead in time if the run does not.
            cv = self.cv()
            inherited |= {"scoring": file.spec.evaluate.first_metric, "pos_label": file.spec.data.pos_label}
            inherited |= {"cv": cv} if isinstance(cv, int | TimeSeriesSplit) else {}
        arguments = self._arguments(place, spec, kind, inherited)
        with file.blaming(*place):
            (estimator := kind(**arguments)).check_params()
            if "cv" in arguments:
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
        given = {key: value for key, value in spec.items() if key != "type"}
        valid = check_keys(self.file, place, given, kind)
        defaults = {
            key: value for key, value in (inherited | {"random_state": self.file.spec.seed}).items() if key in valid
        }
        return defaults | {key: self._value((*place, key), value) for key, value in given.items()}

    def _value(self, place: Place, value: Any) -> Any:
        """A mapping with a `type` is a splitter under the key `cv`, and elsewhere an estimator."""
        if _is_spec(value):
            return self._splitter(place, value) if place[-1] == "cv" else self.model(place, value)
        if isinstance(value, dict):
            return {key: self._value((*place, key), item) for key, item in value.items()}
        return [self._value((*place, at), item) for at, item in enumerate(value)] if isinstance(value, list) else value


def _is_spec(value: Any) -> bool:
    return isinstance(value, dict) and "type" in value


def check_keys(file: PipelineFile, place: Place, given: Mapping[str, Any], function: Any) -> Mapping[str, Any]:
    """The parameters of `function`, once it is known to take all that are `given`."""
    valid = inspect.signature(function).parameters
    for key in given:
        if key not in valid:
            raise file.error((*place, key), f"{function.__name__} has no parameter {key!r}. {suggestion(key, valid)}")
    return valid


def spec_of(value: Any) -> Any:
    """What `ModelBuilder` would make `value` from, with every default written out."""
    if isinstance(value, Pipeline):
        *steps, model = (spec_of(step) for _, step in value.steps)
        return model | {"steps": steps}
    if isinstance(value, Splitter) or hasattr(value, "get_params"):
        params = vars(value) if isinstance(value, Splitter) else value.get_params(deep=False)
        return {"type": type(value).__name__} | spec_of(params)
    if isinstance(value, dict):
        return {key: spec_of(item) for key, item in value.items()}
    return list(map(spec_of, value)) if isinstance(value, list) else value


def summary_of(model: Any) -> str:
    """The model on one line, with the parameters that differ from the defaults."""
    return " ".join(repr(model).split())


class ModelSetup(NamedTuple):
    given: Any  # an estimator, or a scikit-learn `Pipeline`
    inputs: Inputs  # with the time column, if only the splitter needs it
    cv: int | Splitter

    @property
    def model(self) -> Estimator:
        return as_estimator(self.given)

    @property
    def training(self) -> Inputs:
        """What a fit outside the folds gets. With folds in time, a model that holds out rows is told the time."""
        return inputs_for_fit(self.inputs, self.cv, self.model)

    @property
    def training_in_time(self) -> Inputs:
        """As `training`, but with the time for any model: for a diagnostic that holds out rows itself."""
        return inputs_for_fit(self.inputs, self.cv)

    def arguments(self, spec: PipelineSpec) -> dict[str, Any]:
        """The keywords that every evaluating function takes."""
        return {
            "y": self.inputs.target,
            "sample_weight": self.inputs.weight,
            "groups": self.inputs.groups,
            "n_resamples": spec.evaluate.n_resamples,
            "confidence_level": spec.evaluate.confidence_level,
            "random_state": spec.seed,
        }

    def pos_label(self, spec: PipelineSpec) -> Any:
        return spec.data.pos_label if isinstance(self.model.delegate(), Classifier) else None
