"""What a pipeline file may say. docs/pipeline-file.md describes each key."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from dmlx.evaluation.bootstrap.intervals import MAX_RESAMPLES
from dmlx.evaluation.diagnostics import MAX_REPEATS, MAX_ROUNDS

MAX_MODELS = 500
MAX_ESTIMATORS = 5000  # models, their steps and the estimators inside them, together
MAX_STEPS = 100  # of one model or table
MAX_TABLES = 100
MAX_DERIVES = 5000
MAX_PATHS = 10_000
MAX_ENTRIES = 500  # of metrics, of bootstrap statistics, and of the points of a curve


def _as_text(value: Any) -> Any:
    """Return an integer as text, since YAML reads a column called 2020 as a number."""
    return str(value) if type(value) is int else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _as_table(value: Any) -> Any:
    """Return a table's section. A path alone is short for a section with only that key."""
    return {"path": value} if isinstance(value, str | list) else value


def _as_options(value: Any) -> Any:
    """Return a diagnostic's options. A key with nothing after it, or with `true`, asks for the defaults."""
    if value is None or value is True:
        return {}
    return None if value is False else value


Share = Annotated[float, Field(gt=0, lt=1)]
Name = Annotated[str, BeforeValidator(_as_text, str | int)]  # of a column, which may be empty
Names = Annotated[list[Name], BeforeValidator(_as_list, list[Name] | Name)]
DistinctNames = Annotated[Names, AfterValidator(lambda names: list(dict.fromkeys(names)))]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_text, Annotated[str, Field(min_length=1)] | int)]
_Texts = Annotated[list[Text], Field(min_length=1)]
_Paths = Annotated[_Texts, Field(max_length=MAX_PATHS)]
Paths = Annotated[_Paths, BeforeValidator(_as_list, _Paths | Text)]
_Metrics = Annotated[_Texts, Field(max_length=MAX_ENTRIES)]
Metrics = Annotated[_Metrics, BeforeValidator(_as_list, _Metrics | Text)]
Expressions = Annotated[dict[Name, Text], Field(max_length=MAX_DERIVES)]
Points = Annotated[list[Any], Field(max_length=MAX_ENTRIES)]


def _optional(section: type[BaseModel]) -> BeforeValidator:
    return BeforeValidator(_as_options, section | bool | None)


class StrictSection(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, use_attribute_docstrings=True)


class SourceSpec(StrictSection):
    """A stored table."""

    path: Paths
    """A file, folder, glob or URL, a list of them, or sample:NAME. Local paths are relative to this file."""
    format: Literal["parquet", "csv", "delta", "iceberg"] | None = None
    """By default, the table's log or the files' names tell."""
    options: dict[Text, Any] = {}
    """How to read CSV, such as skip, decimal_separator, dateformat or encoding."""
    version: Annotated[int, Field(ge=0)] | str | None = None
    """An earlier state of a Delta or Iceberg table: a version's number, a snapshot's id, a tag or a time."""


class StepSpec(StrictSection):
    """One step. It has one of the keys join, join_history, aggregate, filter, derive, select and drop."""

    join: Text | None = None
    """The name of a table, whose columns are added to the rows that have its key."""
    join_history: Text | None = None
    """The name of a table of events. Each row gets `aggregates` of those before its `time`."""
    aggregate: Expressions | None = None
    """The columns of a table with one row for each value of `by`, each a SQL expression such as sum(price)."""
    filter: Text | None = None
    """A SQL expression that rows must pass."""
    derive: Expressions | None = None
    """New or replaced columns, each a SQL expression, in order."""
    select: Names | None = None
    """The only columns to keep."""
    drop: Names | None = None
    """Columns to leave out."""
    by: Names = []
    """The keys of an aggregate's groups."""
    on: Names | None = None
    """A join's keys, if both tables give them the same names."""
    left_on: Names | None = None
    """The keys of this table."""
    right_on: Names | None = None
    """The keys of the joined table."""
    how: Literal["left", "inner", "semi", "anti"] = "left"
    """A left join keeps every row. Inner and semi joins keep those with a match, and an anti join those without."""
    allow_repeats: bool = False
    """Repeat a row for each of its matches. Otherwise a repeated key in the joined table is an error."""
    suffix: str = "_right"
    """Is added to the name of a joined column if this table has that name too."""
    indicator: Name | None = None
    """The name of a new column that says whether the row found a match."""
    time: Name | None = None
    """The column with each row's time."""
    event_time: Name | None = None
    """The column with each event's time. By default, it has the same name as `time`."""
    window: Any = None
    """How far back a history reaches, such as 90 days, or a list of such windows. By default, without limit."""
    aggregates: Expressions = {}
    """A history's columns, each a SQL expression such as sum(price) or last(price)."""


class TableSpec(SourceSpec):
    """A stored table, and how to prepare it."""

    steps: Annotated[list[StepSpec], Field(max_length=MAX_STEPS)] = []
    """Joins, aggregates and other steps, in order. They come before `filter` and `derive`."""
    filter: Text | None = None
    """A SQL expression that rows must pass."""
    derive: Expressions = {}
    """New or replaced columns, each a SQL expression, in order."""


class Data(TableSpec):
    """The table, and the roles of its columns."""

    save: bool = False
    """Write the prepared table as Parquet, to the folder `prepared` of the run."""
    target: Name | None = None
    """The column to predict."""
    features: Annotated[Names, Field(min_length=1)] | None = None
    """The columns that models see. By default, all that have no role."""
    drop: DistinctNames = []
    """Columns to leave out of the features."""
    categorical: DistinctNames = []
    """Numeric columns whose values are categories, and texts that are no free text."""
    text: DistinctNames | None = None
    """The columns that hold free text. By default, they are recognised from their values."""
    weight: Name | None = None
    """The column that weighs fits and scores."""
    groups: Name | None = None
    """The column that says which rows belong together. Folds and resamples keep them whole."""
    pos_label: bool | int | float | str | None = None
    """The positive class. By default, true or 1."""

    @property
    def roles(self) -> dict[str, str]:
        """The columns that are named as the target, the weight and the groups, by role."""
        roles = {"target": self.target, "weight": self.weight, "groups": self.groups}
        return {role: name for role, name in roles.items() if name is not None}


class Model(StrictSection):
    """Every other key is a parameter of the estimator."""

    model_config = ConfigDict(extra="allow")
    type: Text


class Predictions(StrictSection):
    """Out-of-fold predictions, as Parquet in the run folder."""

    keep: DistinctNames = []
    """Columns to copy beside them, such as an id."""


class Evaluate(StrictSection):
    """Folds, metrics and intervals."""

    cv: Any = 5
    """A number of folds, or a splitter with a `type`."""
    metrics: Metrics | None = None
    """By default, each model's own. The first one ranks the models."""
    n_resamples: Annotated[int, Field(ge=0, le=MAX_RESAMPLES)] = 1000
    """For the intervals. 0 gives none."""
    confidence_level: Share = 0.95
    predictions: Annotated[Predictions | None, _optional(Predictions)] = None
    """Whether to write each model's out-of-fold predictions: true, or a mapping with `keep`."""

    @property
    def first_metric(self) -> str | None:
        return self.metrics[0] if self.metrics else None


class BootstrapEntry(StrictSection):
    """Every other key is an argument of the statistic."""

    model_config = ConfigDict(extra="allow")
    statistic: Text
    by: Names = []
    groups: Text | None = None
    stratify: Names = []
    n_resamples: Annotated[int, Field(ge=2, le=MAX_RESAMPLES)] = 1000
    method: Literal["percentile", "basic", "BCa", "bca"] = "percentile"
    confidence_level: Share = 0.95


class LearningCurve(StrictSection):
    train_sizes: Points | None = None
    metric: Text | None = None


class ValidationCurve(StrictSection):
    param_name: Text
    param_range: Points
    metric: Text | None = None


class BiasVariance(StrictSection):
    test_size: Share | None = None
    n_rounds: Annotated[int, Field(ge=2, le=MAX_ROUNDS)] | None = None


class PermutationImportance(StrictSection):
    n_repeats: Annotated[int, Field(ge=1, le=MAX_REPEATS)] | None = None
    metric: Text | None = None


class Diagnostics(StrictSection):
    learning_curve: Annotated[LearningCurve | None, _optional(LearningCurve)] = None
    validation_curve: Annotated[ValidationCurve | None, _optional(ValidationCurve)] = None
    bias_variance: Annotated[BiasVariance | None, _optional(BiasVariance)] = None
    permutation_importance: Annotated[PermutationImportance | None, _optional(PermutationImportance)] = None

    @property
    def by_kind(self) -> dict[str, dict[str, Any]]:
        """The diagnostics that the file asks for, each with the options that it gives."""
        return self.model_dump(exclude_none=True)


class PipelineSpec(StrictSection):
    """A table, some models, and how to score them."""

    name: Text | None = None
    """The title of the report. By default, the file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The random_state of everything that does not set its own."""
    tables: Annotated[
        dict[Text, Annotated[TableSpec, BeforeValidator(_as_table, TableSpec | Text | _Paths)]],
        Field(max_length=MAX_TABLES),
    ] = {}
    """Further tables by name, which steps can join."""
    data: Data
    models: Annotated[dict[Text, Model], Field(max_length=MAX_MODELS)] = {}
    """Models by name, each with a `type` and its parameters."""
    evaluate: Evaluate = Evaluate()
    diagnostics: dict[Text, Diagnostics] = {}
    """Curves and importances, by the model's name."""
    bootstrap: Annotated[dict[Text, BootstrapEntry], Field(max_length=MAX_ENTRIES)] = {}
    """Statistics of the table with intervals, by name."""

    def diagnostics_of(self, model: str) -> list[str]:
        """Return the kinds of diagnostic that the file asks for on one model."""
        return list(self.diagnostics[model].by_kind) if model in self.diagnostics else []
