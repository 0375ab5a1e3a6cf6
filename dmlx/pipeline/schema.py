"""What a pipeline file may say. docs/pipeline-file.md describes each key."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from dmlx.evaluation.decomposition import MOST_ROUNDS
from dmlx.evaluation.importance import MOST_REPEATS
from dmlx.evaluation.resampling.intervals import MOST_RESAMPLES


def _as_text(value: Any) -> Any:
    """YAML reads a column called 2020 as a number."""
    return str(value) if type(value) is int else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _as_options(value: Any) -> Any:
    """A key with nothing after it, or with `true`, asks for the defaults."""
    return None if value is False else {} if value is None or value is True else value


Share = Annotated[float, Field(gt=0, lt=1)]
Text = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Data(Section):
    path: Annotated[Texts, Field(min_length=1)]
    filter: Text | None = None
    derive: dict[Text, Text] = {}
    target: Text | None = None
    features: Annotated[Texts, Field(min_length=1)] | None = None
    drop: Texts = []
    categorical: Texts = []
    weight: Text | None = None
    groups: Text | None = None
    pos_label: bool | int | float | str | None = None

    @property
    def roles(self) -> dict[str, str]:
        return {key: name for key in ("target", "weight", "groups") if (name := getattr(self, key)) is not None}


class Model(Section):
    """Every other key is a parameter of the estimator."""

    model_config = ConfigDict(extra="allow")
    type: Text


class Evaluate(Section):
    cv: Any = 5  # a number of folds, or a splitter with a `type`
    metrics: Annotated[Texts, Field(min_length=1)] | None = None
    n_resamples: Annotated[int, Field(ge=0, le=MOST_RESAMPLES)] = 1000
    confidence_level: Share = 0.95

    @property
    def first_metric(self) -> str | None:
        return self.metrics[0] if self.metrics else None


class Bootstrap(Section):
    """Every other key is an argument of the statistic."""

    model_config = ConfigDict(extra="allow")
    statistic: Text
    by: Texts = []
    groups: Text | None = None
    stratify: Texts = []
    n_resamples: Annotated[int, Field(ge=2, le=MOST_RESAMPLES)] = 1000
    method: Literal["percentile", "basic", "BCa", "bca"] = "percentile"
    confidence_level: Share = 0.95


class LearningCurve(Section):
    train_sizes: list[Any] | None = None
    metric: Text | None = None


class ValidationCurve(Section):
    param_name: Text
    param_range: list[Any]
    metric: Text | None = None


class BiasVariance(Section):
    test_size: Share | None = None
    n_rounds: Annotated[int, Field(ge=2, le=MOST_ROUNDS)] | None = None


class PermutationImportance(Section):
    n_repeats: Annotated[int, Field(ge=1, le=MOST_REPEATS)] | None = None
    metric: Text | None = None


class Diagnostics(Section):
    learning_curve: Annotated[LearningCurve | None, BeforeValidator(_as_options)] = None
    validation_curve: Annotated[ValidationCurve | None, BeforeValidator(_as_options)] = None
    bias_variance: Annotated[BiasVariance | None, BeforeValidator(_as_options)] = None
    permutation_importance: Annotated[PermutationImportance | None, BeforeValidator(_as_options)] = None

    @property
    def by_kind(self) -> dict[str, dict[str, Any]]:
        """Those that are asked for, each with the options that are given."""
        return self.model_dump(exclude_none=True)


class Pipeline(Section):
    name: Text | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    data: Data
    models: dict[Text, Model] = {}
    evaluate: Evaluate = Evaluate()
    diagnostics: dict[Text, Diagnostics] = {}
    bootstrap: dict[Text, Bootstrap] = {}
