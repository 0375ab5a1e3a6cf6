"""A first pipeline for a table and a target: what ``dmlx init`` decides. `draft_text.py` writes it down."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data.columns import holds
from dmlx.data.profile import Levels, profile
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.pipeline.survey import Concern, Survey, Target, numbers_in, sample_of, survey

Task = Literal["classification", "regression"]

_FEWEST_ROWS = 10
_MOST_NUMBERED_CLASSES, _MOST_BOOSTED_CLASSES = 20, 20
_MOST_COEFFICIENTS = 100_000
_MOST_NUMBERS_AS_CATEGORIES = 50
_LARGE_ROWS = 50_000


@dataclass(frozen=True)
class Draft:
    target: Target
    filter: str | None  # which keeps the rows that have a target
    n_unlabelled: int
    casts: dict[str, str]  # an expression for each text column that is read as numbers
    features: list[str]
    dropped: list[Concern]
    survey: Survey

    @property
    def tolerated(self) -> list[Concern]:
        """About features that stay as they are."""
        return [found for found in self.survey.concerns if found.column not in self.casts and found not in self.dropped]

    @property
    def task(self) -> Task:
        return "regression" if self.target.classes is None else "classification"

    @property
    def n_classes(self) -> int:
        return len(self.target.classes.values) if self.target.classes else 0

    @property
    def pos_label(self) -> Any:
        """The rarer of two classes or, if they are as common, the later."""
        if (classes := self.target.classes) is None or self.n_classes != 2:
            return None
        return classes.values[int(classes.weight[1] <= classes.weight[0])].as_py()

    @property
    def rarest(self) -> int:
        """The rows of the rarest class, or all the rows of a regression."""
        return int(self.target.classes.weight.min()) if self.target.classes else self.survey.n_rows

    @property
    def cv(self) -> int | dict[str, Any]:
        n_folds = 3 if self.survey.n_rows > _LARGE_ROWS else 5
        return min(n_folds, self.rarest) if self.rarest > 1 else {"type": "KFold", "n_splits": n_folds}

    @property
    def metrics(self) -> list[str]:
        if self.n_classes == 2:
            return ["roc_auc", "average_precision", "accuracy", "precision", "recall"]
        return ["accuracy", "balanced_accuracy", "f1_macro"] if self.n_classes else ["rmse", "mae", "r2"]

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """Those that suit the table's size. A forest's leaves grow with the rows, which bounds the model's."""
        kind = "Classifier" if self.n_classes else "Regressor"
        leaf = max(1, self.survey.n_rows // (2 * _LARGE_ROWS))
        models: dict[str, dict[str, Any]] = {}
        if self._suits_a_linear_model:
            # A slight penalty keeps rare categories and collinear columns from wild coefficients.
            ridge = {"type": "LinearRegression", "alpha": 0.001}
            models["linear"] = {"type": "LogisticRegression"} if self.n_classes else ridge
        models["forest"] = {"type": f"RandomForest{kind}", "n_estimators": 100, "min_samples_leaf": leaf}
        if self.n_classes <= _MOST_BOOSTED_CLASSES:
            models["boosting"] = {"type": f"GradientBoosting{kind}", "n_estimators": 100, "learning_rate": 0.1}
        return models

    @property
    def _suits_a_linear_model(self) -> bool:
        described = self.survey.description.loc[self.features]
        n_terms = described["levels"].drop(list(self.casts), errors="ignore").fillna(1).sum()
        has_infinity = any(end in (np.inf, -np.inf) for end in [*described["min"].dropna(), *described["max"].dropna()])
        return not has_infinity and n_terms * max(1, self.n_classes) <= _MOST_COEFFICIENTS


def draft(table: Table, target: str, task: Task | None = None) -> Draft:
    """Without a `task`, text, booleans and a few whole numbers are classes, and other numbers are amounts."""
    if holds(kind := table.schema_of([target])[0].type) not in ("text", "numbers"):
        raise DmlxError(f"The target column {target!r} is {kind}. Choose one of text, booleans or numbers.")
    with engine.span("read target"):
        labelled, condition, casts, found = _labelled(table, target, task)
    candidates = [name for name in table.columns if name != target]
    looked = survey(labelled, candidates, found)
    for concern in looked.concerns:
        if concern.can_cast and _can_name(table, concern.column):
            casts[concern.column] = as_number(concern.column)
    dropped = [concern for concern in looked.concerns if concern.column not in casts and not _is_mild(concern, looked)]
    left_out = {concern.column for concern in dropped}
    if not (features := [name for name in candidates if name not in left_out]):
        reasons = "".join(f"\n  {concern.column!r}: {concern.reason}" for concern in dropped[:10])
        raise DmlxError(f"No column is left to predict {target!r} from.{reasons}")
    return Draft(found, condition, len(table) - len(labelled), casts, features, dropped, looked)


def _is_mild(concern: Concern, looked: Survey) -> bool:
    """Numbers that cannot be cast still serve as categories, if they are few."""
    levels = looked.description.at[concern.column, "levels"]
    return concern.kind == "numbers as text" and levels <= _MOST_NUMBERS_AS_CATEGORIES


def _labelled(table: Table, name: str, task: Task | None) -> tuple[Table, str | None, dict[str, str], Target]:
    """The rows that have a target, the filter and the cast that give them, and the target."""
    facts = table.select(name).describe().iloc[0]
    condition = f"{_quoted(name)} IS NOT NULL" if facts["kind"] != "unusable" and facts["missing"] else None
    if facts["min"] == -np.inf or facts["max"] == np.inf:
        condition = f"isfinite({_quoted(name)})"
    labelled = table.filter(condition) if condition else table
    if len(labelled) < _FEWEST_ROWS:
        raise DmlxError(f"A pipeline needs {_FEWEST_ROWS} rows with a value of {name!r}, not {len(labelled)}.")
    values = sample_of(labelled, [name])[name]
    is_text = holds(values.type) == "text"
    numbers = numbers_in(values) if is_text else values
    if (task or _task_for(numbers)) == "classification":
        return labelled, condition, {}, Target(name, _classes(labelled, name))
    if numbers is None:
        raise DmlxError(f"The target column {name!r} holds text that is no number, so it cannot be a regression's.")
    if not is_text:
        return labelled, condition, {}, Target(name, None)
    condition, casts = f"isfinite({as_number(name)})", {name: as_number(name)}
    return table.filter(condition).assign(**casts), condition, casts, Target(name, None)


def _task_for(numbers: pa.ChunkedArray | None) -> Task:
    if numbers is None:
        return "classification"
    distinct = pc.unique(numbers.drop_null()).to_pylist()
    are_few = len(distinct) <= min(_MOST_NUMBERED_CLASSES, max(2, len(numbers) // 5))
    are_whole = all(isinstance(value, int) or (isinstance(value, float) and value.is_integer()) for value in distinct)
    return "classification" if are_few and are_whole else "regression"


def _classes(table: Table, name: str) -> Levels:
    classes = profile(table, {name: "classes"}).columns[0].levels
    assert classes
    if (classes.weight > 1).sum() < 2:
        raise DmlxError(f"The target column {name!r} needs at least two classes that have two rows or more.")
    return classes


def as_number(name: str) -> str:
    """SQL for a text column as numbers, with null where it is none."""
    return f"TRY_CAST({_quoted(name)} AS DOUBLE)"


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def _can_name(table: Table, name: str) -> bool:
    """SQL cannot name some columns, such as one that has a twin in another case."""
    try:
        table.assign(**{name: as_number(name)})
    except DmlxError:
        return False
    return True
