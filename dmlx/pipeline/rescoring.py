"""What ``dmlx evaluate`` does: saved models are scored on the same new rows and the same resamples of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from dmlx import engine
from dmlx.data.identity import label_texts
from dmlx.data.table import Table
from dmlx.errors import DmlxError, unknown
from dmlx.evaluation.comparison import Comparison, require_one_kind
from dmlx.evaluation.scorer import Resampling, is_scorable, shared_metrics
from dmlx.evaluation.scoring import Scores, evaluate_inputs
from dmlx.models.base import Classifier, Estimator, Supervised
from dmlx.models.replay import replay_of
from dmlx.models.training_record import TrainingRecord, training_record_of
from dmlx.monitoring.labels import LabelledRows, labelled_rows, role_columns
from dmlx.plots.specs import Listing
from dmlx.report.text import as_listing, flattened, score_table
from dmlx.report.verdict import Standing


def csv_options_of(models: Iterable[Estimator]) -> dict[str, Any] | None:
    """Return the CSV options of the first model that has steps to repeat."""
    for model in models:
        record = training_record_of(model)
        if replay := (record and record.replay) or replay_of(model):
            return replay.data_.csv_options
    return None


def prepare(
    models: Mapping[str, Estimator],
    data: Table,
    tables: Mapping[str, Any],
    given: Mapping[str, str],
    condition: str | None,
    metrics: Sequence[str] | None,
    pos_label: str | None,
) -> "Rescoring":
    """Make every check that needs no rows. What is not given comes from the first model that a run has saved."""
    for name, model in models.items():
        if not is_scorable(model):
            raise DmlxError(f"The model {name!r} predicts nothing, so it has no score.")
    require_one_kind(models)
    records = {name: record for name, model in models.items() if (record := training_record_of(model))}
    first = next(iter(records.values()), None)
    _require_same_roles(records, given)
    columns = role_columns(first, given)
    model = next(iter(models.values()))
    if isinstance(model, Supervised) and "target" not in columns:
        raise DmlxError(
            "Name the column with the labels by --target. Only a model that a run of this version has saved "
            "remembers its target."
        )
    scoring = shared_metrics(
        {repr(name): model for name, model in models.items()}, metrics or (first.metrics if first else None)
    )
    positive = (first and first.pos_label) if pos_label is None else _class_named(pos_label, model)
    rows = {
        name: labelled_rows(model, records.get(name, first), data, tables, given, condition)
        for name, model in models.items()
    }
    return Rescoring(rows, columns, scoring, positive)


def _require_same_roles(records: Mapping[str, TrainingRecord], given: Mapping[str, str]) -> None:
    """Refuse models whose runs differ in what they would be scored against, unless an option settles that."""
    for role in ("target", "weight", "groups"):
        by_definition = {_definition(role, record, given): name for name, record in records.items()}
        if len(by_definition) > 1:
            (one, first), (other, second), *_ = by_definition.items()
            raise DmlxError(
                f"The models' runs differ in their {role}: {first!r} had {one}, and {second!r} had {other}. "
                f"Name a column of the data by --{role}."
            )


def _definition(role: str, record: TrainingRecord, given: Mapping[str, str]) -> str:
    """Return a role's column and its derives in words."""
    column = role_columns(record, given).get(role)
    steps = [
        step for entry in record.roles if (entry.role, entry.column) == (role, column) for step in entry.recipe.steps
    ]
    return "none" if column is None else " ".join([repr(column), *(f"({step})" for step in steps)])


def _class_named(text: str, model: Estimator) -> Any:
    if not isinstance(model, Classifier):
        raise DmlxError("--pos-label names a class, but this model is no classifier.")
    classes = dict(zip(label_texts(model.labels_), model.labels_.to_pylist(), strict=True))
    for spelling in (text, text.capitalize() if text in ("true", "false") else f"{text}.0"):
        if spelling in classes:
            return classes[spelling]
    raise unknown("class", text, classes)


@dataclass(frozen=True)
class Rescoring:
    """Models with their lazy rows, and what to measure."""

    rows: dict[str, LabelledRows]
    columns: dict[str, str]  # by role
    metrics: Sequence[str]
    pos_label: Any

    @property
    def first(self) -> LabelledRows:
        return next(iter(self.rows.values()))

    @property
    def stored(self) -> list[Table]:
        """The stored tables that scoring reads, once for each model."""
        return [table for rows in self.rows.values() for table in rows.stored]

    def score(self, resampling: Resampling) -> "Rescored":
        """Score each model. Resamples follow from the rows alone, so all the models get the same."""
        sizes = {len(rows.inputs.table): name for name, rows in self.rows.items()}
        if len(sizes) > 1:
            (n_rows, first), (n_other_rows, second), *_ = sizes.items()
            raise DmlxError(
                f"The models cannot be compared, since their runs choose different rows: {n_rows:,} for {first!r}, "
                f"and {n_other_rows:,} for {second!r}. Choose the rows by --filter."
            )
        [n_rows] = sizes
        n_candidates = len(self.first.candidates)
        if n_candidates and not n_rows:
            passing = "".join(f" and passes {condition}" for condition in self.first.conditions)
            raise DmlxError(f"There is nothing to score: no row has a label in {self.columns['target']!r}{passing}.")
        jobs = [
            partial(evaluate_inputs, rows.model, rows.inputs, self.metrics, self.pos_label, resampling)
            for rows in self.rows.values()
        ]
        results = dict(zip(self.rows, engine.run_concurrently(jobs), strict=True))
        return Rescored(results, self.columns, n_rows, n_candidates - n_rows, self.first.conditions)


@dataclass(frozen=True)
class Rescored:
    """The scores of saved models on new rows."""

    results: dict[str, Scores]
    columns: dict[str, str]  # by role
    n_rows: int
    n_unlabelled: int
    conditions: list[str]

    @cached_property
    def standing(self) -> Standing:
        return Standing(self.results)

    @cached_property
    def is_last_better(self) -> bool | None:
        """Whether the last model clearly beats the first in the metric that ranks. It is None for a single model."""
        first, *others = self.results
        if not others:
            return None
        return Standing({name: self.results[name] for name in (first, others[-1])}).winner == others[-1]

    @property
    def decision(self) -> str:
        first, *_, last = self.results
        verb = "is" if self.is_last_better else "is not"
        return f"{last} {verb} clearly better than {first} in {self.standing.metric}."

    @property
    def subject(self) -> str:
        """Which rows were scored against what."""
        roles = "".join(f", {role} {column!r}" for role, column in self.columns.items())
        sentence = f"Scored {self.n_rows:,} {'row' if self.n_rows == 1 else 'rows'}{roles}."
        if not self.n_unlabelled:
            return sentence
        failing = f" or fail {' AND '.join(self.conditions)}" if self.conditions else ""
        return f"{sentence} Left out: {self.n_unlabelled:,} that have no label{failing}."

    def tables(self) -> list[Listing]:
        """Return the scores, and each later model's paired difference from the first."""
        first = next(iter(self.results))
        shown = [Listing(self.results[first].title, score_table(self._summaries))]
        if len(self.results) > 1:
            differences = Comparison(self.results).against(first).droplevel("against")
            shown.append(Listing(f"Difference from the first model ({first})", as_listing(differences)))
        return shown

    def as_data(self) -> dict[str, Any]:
        """Return what ``--json`` prints."""
        first, *others = self.results
        differences = flattened(Comparison(self.results).against(first)).to_dict("records") if others else []
        return {
            "rows": self.n_rows,
            "unlabelled_rows": self.n_unlabelled,
            **{role: self.columns.get(role) for role in ("target", "weight", "groups")},
            "models": {name: {"scores": summary.to_dict("index")} for name, summary in self._summaries.items()},
            "differences": differences,
            "verdict": {"sentence": self.standing.answer().text, "standings": [self.standing.as_data()]},
            "last_is_better": self.is_last_better,
        }

    @property
    def _summaries(self) -> dict[str, Any]:
        return {name: result.summary for name, result in self.results.items()}
