"""What ``dmlx init`` decides for a table and a target: the task, the features, the models and the folds.

`draft` makes the decisions from a survey of the table, and `draft_text` writes them as a pipeline file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data import identifiers
from dmlx.data.columns import holds
from dmlx.data.identity import label_texts
from dmlx.data.profile import Levels, profile
from dmlx.data.schemas import CATEGORICAL, has_mark
from dmlx.data.spellings import propose, try_on_all_rows
from dmlx.data.sql_syntax import sql_name
from dmlx.data.table import Table
from dmlx.errors import DmlxError, RunError
from dmlx.pipeline.advice.survey import Concern, TableSurvey, Target, numbers_of, sample_of, survey

_ORIGIN_WORDS = {"birth", "birthday", "birthdate", "born", "dob", "built", "founded", "model", "renovated"}
_MIN_TIMES = 3
_MIN_GROUPS = 10
_MIN_UNNAMED_GROUPS = 100
_ID_TEXT = r"^[\w-]*([A-Za-z][\w-]*\d|\d[\w-]*[A-Za-z])[\w-]*$"


class Offer(NamedTuple):
    """A setting that the file suggests in a comment, since only the user knows whether it fits the question."""

    key: str  # as for --set
    value: Any
    reason: str


class Offers(NamedTuple):
    time: Offer | None
    groups: Offer | None
    categorical: Offer | None

    @property
    def made(self) -> list[Offer]:
        return [offer for offer in self if offer]


def offers_for(survey: TableSurvey, features: Sequence[str], n_folds: int) -> Offers:
    """Offer folds in time, folds of whole groups, and categories for the numbers that are codes."""
    flags = {concern.column for concern in survey.concerns if concern.kind == "id"}
    names = set(survey.sample.column_names) - flags
    columns = {name: survey.sample[name] for name in features if name in names}
    return Offers(_time(survey, columns, n_folds), _groups(survey, columns), _categorical(survey, columns))


def _time(survey: TableSurvey, columns: dict[str, pa.ChunkedArray], n_folds: int) -> Offer | None:
    """Offer folds in time, if some column holds times."""
    times = [name for name, values in columns.items() if _holds_times(name, values)]
    if not times:
        return None

    def drawbacks(name: str) -> tuple[float, ...]:
        is_origin = bool(_ORIGIN_WORDS.intersection(identifiers.words_of(name)))
        is_number = holds(columns[name].type) == "numbers"
        # Of several years, the latest is the likeliest to be when the row was recorded.
        earliness = -numbers_of(columns[name].drop_null()).mean() if is_number else 0.0
        return is_origin, _has_gaps(survey, name), is_number, earliness

    name = min(times, key=drawbacks)
    splitter = {"type": "TimeSeriesSplit", "column": name, "n_splits": min(n_folds, _n_distinct(columns[name]) - 1)}
    reason = (
        f"The table has a time, {name!r}. Shuffled folds train on later rows than they score, so if the model will "
        "predict the future, use folds in time instead."
    )
    return Offer("evaluate.cv", splitter, reason + _remarks(survey, name, times))


def _holds_times(name: str, values: pa.ChunkedArray) -> bool:
    """Return whether the column may say when a row was recorded. A year of birth or construction does not."""
    if holds(values.type) == "numbers" and not _ORIGIN_WORDS.intersection(identifiers.words_of(name)):
        return identifiers.are_times(name, numbers_of(values.drop_null())) and _n_distinct(values) >= _MIN_TIMES
    return holds(values.type) == "timestamps" and _n_distinct(values) >= _MIN_TIMES


def _groups(survey: TableSurvey, columns: dict[str, pa.ChunkedArray]) -> Offer | None:
    """Offer folds of whole groups, if some feature is an id that repeats."""
    ids = [name for name, values in columns.items() if _holds_ids(name, values)]
    if not ids or len(columns) < 2:
        return None

    def drawbacks(name: str) -> tuple[int, ...]:
        is_unnamed = not identifiers.is_named_as_entity(name)
        return (
            is_unnamed,
            not identifiers.is_named_as_subject(name),
            _has_gaps(survey, name),
            -_n_distinct(columns[name]),
        )

    name = min(ids, key=drawbacks)
    reason = (
        f"The id {name!r} repeats, and is a feature. If the model will meet only new ids, make it the groups instead, "
        "with a number of folds as evaluate.cv, so that each id's rows stay in one fold."
    )
    return Offer("data.groups", name, reason + _remarks(survey, name, ids))


def _holds_ids(name: str, values: pa.ChunkedArray) -> bool:
    if identifiers.is_named_as_entity(name):
        return (holds(values.type) == "text" or _holds_whole_numbers(values)) and _n_distinct(values) >= _MIN_GROUPS
    if not pa.types.is_string(values.type) or _n_distinct(values) < _MIN_UNNAMED_GROUPS:
        return False
    return not identifiers.is_named_as_code(name) and pc.mean(pc.match_substring_regex(values, _ID_TEXT)).as_py() > 0.9


def _categorical(survey: TableSurvey, columns: dict[str, pa.ChunkedArray]) -> Offer | None:
    """Offer to treat as categories the numeric features that are named like codes."""
    codes = [
        name
        for name, values in columns.items()
        if identifiers.is_named_as_code(name)
        and survey.description.at[name, "kind"] == "ordered"
        and _holds_whole_numbers(values)
        and _n_distinct(values) > 2
    ]
    if not codes:
        return None
    reason = f"Models take {', '.join(map(repr, codes))} for amounts. If their order means nothing, try categories."
    return Offer("data.categorical", codes, reason)


def _remarks(survey: TableSurvey, name: str, candidates: list[str]) -> str:
    remarks = f" First filter the rows by {sql_name(name)} IS NOT NULL." if _has_gaps(survey, name) else ""
    others = [repr(other) for other in candidates if other != name]
    if others:
        remarks += f" Other such columns: {', '.join(others[:5])}."
    return remarks


def _has_gaps(survey: TableSurvey, name: str) -> bool:
    return bool(survey.description.at[name, "missing"] or survey.sample[name].null_count)


def _holds_whole_numbers(values: pa.ChunkedArray) -> bool:
    return holds(values.type) == "numbers" and identifiers.are_whole(numbers_of(values.drop_null()))


def _n_distinct(values: pa.ChunkedArray) -> int:
    return pc.count_distinct(values).as_py()


ProblemType = Literal["classification", "regression"]

_MIN_ROWS = 10
_MAX_NUMBERED_CLASSES = 20
_MAX_BOOSTED_CLASSES = 20
_MAX_COEFFICIENTS = 1_000_000
_LARGE_ROWS = 50_000
_LARGEST_TO_SQUARE = 1e150


@dataclass(frozen=True)
class Draft:
    """A first pipeline for a table."""

    target: Target
    filter: str | None  # which keeps the rows that have a target
    n_unlabelled: int
    derives: dict[str, str]  # an expression for each column that is replaced
    features: list[str]
    survey: TableSurvey

    @property
    def dropped(self) -> list[Concern]:
        return [concern for concern in self.survey.concerns if concern.drop]

    @property
    def derived(self) -> list[Concern]:
        return [concern for concern in self.survey.concerns if concern.derive]

    @property
    def tolerated(self) -> list[Concern]:
        """The concerns about features that stay as they are."""
        return [concern for concern in self.survey.concerns if not concern.drop and not concern.derive]

    @cached_property
    def offers(self) -> Offers:
        return offers_for(self.survey, self.features, self._n_folds)

    @property
    def task(self) -> ProblemType:
        return "regression" if self.target.classes is None else "classification"

    @property
    def n_classes(self) -> int:
        return len(self.target.classes.values) if self.target.classes else 0

    @property
    def pos_label(self) -> Any:
        """The rarer of two classes or, if they are equally common, the later one."""
        classes = self.target.classes
        if classes is None or self.n_classes != 2:
            return None
        rarer = int(classes.weight[1] <= classes.weight[0])
        label = classes.values[rarer].as_py()
        if isinstance(label, Decimal) and label == int(label):
            return int(label)
        return label if isinstance(label, int | float | str) else label_texts(classes.values)[rarer]

    @property
    def rarest(self) -> int:
        """The number of rows in the rarest class, or in the whole table for a regression."""
        return int(self.target.classes.weight.min()) if self.target.classes else self.survey.n_rows

    @property
    def _n_folds(self) -> int:
        return 3 if self.survey.n_rows > _LARGE_ROWS else 5

    @property
    def cv(self) -> int | dict[str, Any]:
        n_folds = self._n_folds
        return min(n_folds, self.rarest) if self.rarest > 1 else {"type": "KFold", "n_splits": n_folds}

    @property
    def metrics(self) -> list[str]:
        if self.n_classes == 2:
            return ["roc_auc", "average_precision", "accuracy", "precision", "recall"]
        return ["accuracy", "balanced_accuracy", "f1_macro"] if self.n_classes else ["rmse", "mae", "r2"]

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """The models that suit the table's size. A forest's leaves grow with the rows, which bounds its size."""
        kind = "Classifier" if self.n_classes else "Regressor"
        leaf = max(1, self.survey.n_rows // (2 * _LARGE_ROWS))
        models: dict[str, dict[str, Any]] = {}
        if self._suits_a_linear_model:
            # A slight penalty keeps rare categories and collinear columns from wild coefficients.
            ridge = {"type": "LinearRegression", "alpha": 0.001}
            models["linear"] = {"type": "LogisticRegression"} if self.n_classes else ridge
        models["forest"] = {"type": f"RandomForest{kind}", "n_estimators": 100, "min_samples_leaf": leaf}
        if self.n_classes <= _MAX_BOOSTED_CLASSES:
            models["boosting"] = {"type": f"GradientBoosting{kind}"}
        return models

    @property
    def _levels(self) -> dict[str, int]:
        """The number of levels of each categorical feature."""
        described = self.survey.description.loc[[name for name in self.features if name not in self.derives]]
        return described.loc[described["kind"] == "categorical", "levels"].dropna().to_dict()

    @property
    def _suits_a_linear_model(self) -> bool:
        described = self.survey.description.loc[self.features]
        ends = [end for end in [*described["min"], *described["max"]] if isinstance(end, float)]
        n_terms = len(self.features) + sum(self._levels.values())
        n_scores = self.n_classes if self.n_classes > 2 else 1
        return not any(abs(end) > _LARGEST_TO_SQUARE for end in ends) and n_terms * n_scores <= _MAX_COEFFICIENTS


def draft(table: Table, target: str, task: ProblemType | None = None) -> Draft:
    """Draft a pipeline. Without a `task`, text, booleans and a few whole numbers are taken as classes."""
    kind = table.schema_of([target])[0].type
    if holds(kind) not in ("text", "numbers"):
        raise DmlxError(f"The target column {target!r} is {kind}. Choose one of text, booleans or numbers.")
    with engine.span("read target"):
        labelled, condition, derives, target_info = _labelled(table, target, task)
    candidates = [name for name in table.columns if name != target]
    surveyed = survey(labelled, candidates, target_info, stored=table)
    derives |= {concern.column: concern.derive for concern in surveyed.concerns if concern.derive}
    dropped = {concern.column: concern.reason for concern in surveyed.concerns if concern.drop}
    features = [name for name in candidates if name not in dropped]
    if not features:
        reasons = "".join(f"\n  {name!r}: {reason}" for name, reason in list(dropped.items())[:10])
        raise DmlxError(f"No column is left to predict {target!r} from.{reasons}")
    return Draft(target_info, condition, len(table) - len(labelled), derives, features, surveyed)


def _labelled(table: Table, name: str, task: ProblemType | None) -> tuple[Table, str | None, dict[str, str], Target]:
    """Return the rows that have a target, the filter and the derive that give them, and the target."""
    facts = table.select(name).describe().iloc[0]
    condition = f"{sql_name(name)} IS NOT NULL" if facts["kind"] != "unusable" and facts["missing"] else None
    if facts["min"] == -np.inf or facts["max"] == np.inf:
        condition = f"isfinite({sql_name(name)})"
    labelled = table.filter(condition) if condition else table
    if len(labelled) < _MIN_ROWS:
        raise DmlxError(f"A pipeline needs {_MIN_ROWS} rows with a value of {name!r}, not {len(labelled)}.")
    field = table.schema.field(name)
    if holds(field.type) == "numbers":
        is_declared = has_mark(field, CATEGORICAL)
        has_classes = task == "classification" if task else is_declared or _are_numbered_classes(labelled, name)
        return labelled, condition, {}, Target(name, _classes(labelled, name) if has_classes else None)
    derive = None if task == "classification" else _as_amounts(labelled, name, task)
    if derive is None:
        return labelled, condition, {}, Target(name, _classes(labelled, name))
    condition = f"{derive} IS NOT NULL"
    return table.filter(condition).assign(**{name: derive}), condition, {name: derive}, Target(name, None)


def _are_numbered_classes(table: Table, name: str) -> bool:
    """Return whether the target has a few whole values. The sample is tested first, and then all the rows."""
    if not _are_few_and_whole(numbers_of(sample_of(table, [name])[name])):
        return False
    try:
        classes = profile(table, {name: "classes"}).columns[0].levels
    except RunError:
        raise
    except DmlxError:
        return False
    return classes is not None and len(classes.values) <= _MAX_NUMBERED_CLASSES


def _are_few_and_whole(numbers: np.ndarray) -> bool:
    distinct = np.unique(numbers)
    return len(distinct) <= min(_MAX_NUMBERED_CLASSES, max(2, len(numbers) // 5)) and identifiers.are_whole(distinct)


def _as_amounts(table: Table, name: str, task: ProblemType | None) -> str | None:
    """Return SQL that reads a text target as numbers, or None if it holds classes."""
    texts = sample_of(table, [name])[name]
    spellings = propose(texts) if pa.types.is_string(texts.type) else []
    proposed = [spelling for spelling in spellings if spelling.holds == "numbers"]
    if not proposed:
        if task:
            raise DmlxError(f"The target column {name!r} holds text that is no number, so it cannot be a regression's.")
        return None
    trial = try_on_all_rows(table, {name: proposed})[name]
    numbers = numbers_of(proposed[0].read(texts).drop_null())
    if not task and (trial.has_codes or _are_few_and_whole(numbers) or identifiers.are_codes(name, numbers, None)):
        return None
    if not trial.fitting:
        raise DmlxError(
            f"The target column {name!r} holds numbers as text, but also {trial.unread[proposed[0]]!r}, which is no "
            "number. Correct such rows, or pass --task classification."
        )
    return trial.fitting[0].sql(table.schema.field(name), trial.missing_marks)


def _classes(table: Table, name: str) -> Levels:
    classes = profile(table, {name: "classes"}).columns[0].levels
    assert classes
    if (classes.weight > 1).sum() < 2:
        raise DmlxError(f"The target column {name!r} needs at least two classes that have two rows or more.")
    return classes
