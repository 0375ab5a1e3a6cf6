"""What a pipeline file may say. docs/pipeline-file.md describes each key."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from dmlx.sampling.folds import MOST_FOLDS


def _as_text(value: Any) -> Any:
    """YAML reads a column called 2020 as a number."""
    return str(value) if type(value) is int else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Text = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Data(Section):
    path: Annotated[Texts, Field(min_length=1)]
    filter: Text | None = None
    derive: dict[Text, Text] = {}
    target: Text
    features: Annotated[Texts, Field(min_length=1)] | None = None
    drop: Texts = []
    categorical: Texts = []
    weight: Text | None = None
    pos_label: bool | int | float | str | None = None


class Model(Section):
    """Every other key is a parameter of the estimator."""

    model_config = ConfigDict(extra="allow")
    type: Text


class Evaluate(Section):
    cv: Annotated[int, Field(ge=2, le=MOST_FOLDS)] = 5
    metrics: Annotated[Texts, Field(min_length=1)] | None = None


class Pipeline(Section):
    name: Text | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    data: Data
    models: Annotated[dict[Text, Model], Field(min_length=1)]
    evaluate: Evaluate = Evaluate()
