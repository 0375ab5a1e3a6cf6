"""The first step of a model whose rows were prepared by joins or aggregates, which repeats those on fresh tables.

It keeps the tables' names, the columns that it needs of each, and their steps. The caller gives the tables themselves,
so a model never opens a path of its own accord. Steps that only choose the training rows are not kept: every row that
is left after the last aggregate gets a prediction, whether or not it has a label.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import pyarrow as pa
from sklearn.pipeline import Pipeline

from dmlx import rules
from dmlx.data.columns import Column, holds
from dmlx.data.formats import open_table
from dmlx.data.inputs import as_table
from dmlx.data.records import stored
from dmlx.data.schemas import check_unique
from dmlx.data.table import Table
from dmlx.errors import DmlxError, suggestion
from dmlx.models.inference import copy_columns, typed_as_fitted
from dmlx.models.pipeline import as_estimator
from dmlx.models.preprocessing.base import Transformer
from dmlx.models.table_steps import AggregateStep, AppliedStep, TableStep
from dmlx.plots.specs import ChartSpec, Facts


class PreparedTable(NamedTuple):
    """A stored table and the steps that were applied to it."""

    stored: Table
    steps: list[AppliedStep]
    csv_options: dict[str, Any]

    @property
    def result(self) -> Table:
        """The table after its steps."""
        return self.steps[-1].after if self.steps else self.stored


@stored
@dataclass(frozen=True)
class TableRecipe:
    """What a model needs of one stored table."""

    name: str
    columns: list[Column]
    # A history goes by the calendar if a side has dates, so fresh times are given the form that they had in training.
    dates: list[str]  # the columns that held dates
    zones: dict[str, str | None]  # for each column that held timestamps
    csv_options: dict[str, Any]
    steps: list[TableStep]

    def open(self, source: Any) -> Table:
        """Return `source` as a table. A CSV file is read with the options that it had in training."""
        is_path = isinstance(source, str | os.PathLike)
        return open_table(source, default_options=self.csv_options) if is_path else as_table(source)

    def apply(self, table: Table, tables: Mapping[str, PreparedTable], carried: Sequence[str] = ()) -> PreparedTable:
        """Apply the steps to a fresh `table`, of which the columns `carried` also stay."""
        table = first = self._checked(typed_as_fitted(table, self.columns), carried)
        results = {name: other.result for name, other in tables.items()}
        applied = []
        for step in self.steps:
            applied.append(AppliedStep(step, table, step.apply(table, results)))
            table = applied[-1].after
        return PreparedTable(first, applied, self.csv_options)

    def _checked(self, table: Table, carried: Sequence[str]) -> Table:
        where = f"the table {self.name!r}{table.place_of()}" if self.name else f"the data{table.place_of()}"
        for column in self.columns:
            if column.name not in table.columns:
                hint = suggestion(column.name, [name for name in table.columns if name not in carried])
                raise DmlxError(f"The model needs the column {column.name!r}, which {where} lacks. {hint}")
            kind = table.schema.field(column.name).type
            if not (column.empty or pa.types.is_null(kind) or (holds(kind) or "nested values") == column.holds):
                raise DmlxError(
                    f"Column {column.name!r} of {where} held {column.holds} when the model was fitted, but is {kind}."
                )
            if (fitted := self._fitted_time_type(column.name, kind, where)) != kind:
                table = table.derive([(column.name, fitted)], _converted, [column.name], fitted)
        return table.select([*(column.name for column in self.columns), *carried])

    def _fitted_time_type(self, name: str, kind: pa.DataType, where: str) -> pa.DataType:
        """Return the type to convert a fresh column to. pandas makes timestamps of dates, and CSV loses a zone."""
        if name in self.dates and pa.types.is_timestamp(kind):
            return pa.date32()
        if name not in self.zones or pa.types.is_null(kind):
            return kind
        fitted = self.zones[name]
        fresh = getattr(kind, "tz", None)
        if (fitted is None) != (fresh is None) and (fitted or fresh) != "UTC":
            had, has = (f"the time zone {zone}" if zone else "no time zone" for zone in (fitted, fresh))
            raise DmlxError(f"Column {name!r} of {where} had {had} when the model was fitted, but has {has}.")
        return pa.timestamp(getattr(kind, "unit", "us"), fitted)


def _converted(rows: pa.Table, kind: pa.DataType) -> list[pa.ChunkedArray]:
    return [rows.column(0).cast(kind, safe=False)]


class Replay(Transformer):
    """Prepares a model's rows from the data and from further tables. Only ``dmlx run`` makes one.

    Attributes
    ----------
    data_ : TableRecipe
        For the rows to score.
    tables_ : list of TableRecipe
        For the further tables. Each can join those before it.
    """

    _rules: ClassVar[dict[str, rules.Rule]] = {}
    data_: TableRecipe
    tables_: list[TableRecipe]
    outputs_: list[str]

    @classmethod
    def needed_for(cls, columns: Collection[str], data: PreparedTable, tables: Mapping[str, PreparedTable]) -> Self:
        """Return the step that makes just the `columns` of the prepared `data`, which joins the `tables`."""
        results = {name: table.result for name, table in tables.items()}
        needs = defaultdict[str, set[str]](set)
        replay = cls()
        replay.data_ = needed_recipe("", data, set(columns), results, needs)
        replay.tables_ = []
        for name in reversed(list(tables)):
            if name in needs:
                replay.tables_.insert(0, needed_recipe(name, tables[name], needs[name], results, needs))
        replay.columns_ = replay.data_.columns
        replay.has_names_ = True
        replay.outputs_ = list(columns)
        return replay

    @property
    def made_columns(self) -> list[str]:
        return self.outputs_

    def further_tables(self, sources: Mapping[str, Any]) -> dict[str, PreparedTable]:
        """Open the `sources` of the further tables, and apply their steps."""
        if missing := [recipe.name for recipe in self.tables_ if recipe.name not in sources]:
            raise DmlxError(
                f"The model also needs the table{'s' * (len(missing) > 1)} {', '.join(map(repr, missing))}. Give "
                f"--table {missing[0]}=PATH or, in Python, dmlx.predict(model, X, tables={{{missing[0]!r}: ...}})."
            )
        tables: dict[str, PreparedTable] = {}
        for recipe in self.tables_:
            tables[recipe.name] = recipe.apply(recipe.open(sources[recipe.name]), tables)
        return tables

    def refuse(self) -> NoReturn:
        """Raise the error for a call that would give this step only one table, or one block of it."""
        tables = ", ".join(f"{recipe.name!r}: ..." for recipe in self.tables_)
        argument = f", tables={{{tables}}}" if tables else ""
        raise DmlxError(
            f"This model joins or aggregates its rows first. Call dmlx.predict(model, X{argument}), or use model[1:] "
            "on rows that are prepared already."
        )

    def transform_table(self, table: Table, has_names: bool = True, ignore: Sequence[str] = ()) -> Table:
        self.refuse()

    def fit_inputs(self, inputs: Any) -> Self:
        self.refuse()

    def __sklearn_clone__(self) -> Self:
        self.refuse()  # a copy would have lost the steps

    def report_items(self) -> list[ChartSpec]:
        items: list[ChartSpec] = []
        for recipe in [*self.tables_, self.data_]:
            facts = {"columns": ", ".join(column.name for column in recipe.columns)}
            facts |= {f"CSV option {key}": str(value) for key, value in recipe.csv_options.items()}
            facts |= {f"step {number}": str(step) for number, step in enumerate(recipe.steps, 1)}
            items.append(Facts(f"The table {recipe.name}" if recipe.name else "The data", facts))
        return items

    def _check_state(self) -> None:
        names: list[str] = []
        for recipe in [*self.tables_, self.data_]:
            if any(getattr(step, "table", None) not in [None, *names] for step in recipe.steps):
                raise ValueError("it joins a table that it does not describe")
            names.append(recipe.name)
        if self.columns_ != self.data_.columns or not all(isinstance(name, str) for name in self.outputs_):
            raise ValueError("its steps do not match its columns")


class Replayed(NamedTuple):
    """A model without its `Replay`, and the rows that this has prepared for it."""

    model: Any
    rows: Any
    kept: dict[str, str]  # for each column to keep, its name in `rows`
    tables: list[PreparedTable]  # the data comes last

    def with_kept_names(self, predictions: Table) -> Table:
        """Return predictions that start with the `kept` columns, with those under the names that the user gave."""
        carried = list(self.kept.values())
        renamed = copy_columns(predictions, carried, list(self.kept))
        return renamed.select([*self.kept, *predictions.columns[len(carried) :]])

    def match_counts(self) -> list[dict[str, Any]]:
        """Count the rows without a match in each join."""
        return [step.match_count() for table in self.tables for step in table.steps if step.joined_table is not None]


def replay_of(model: Any) -> Replay | None:
    """Return the step with which a model or a Pipeline joins or aggregates its rows, if it has one."""
    return next((step for _, step in getattr(model, "steps", ())[:1] if isinstance(step, Replay)), None)


def without_replay(model: Any) -> Any:
    """Return the model that takes rows which are prepared already."""
    return model if replay_of(model) is None else as_estimator(Pipeline(model.steps[1:]))


def replayed(
    model: Any,
    X: Any,
    tables: Mapping[str, Any] | None,
    keep: str | Sequence[str] = (),
    made_later: Collection[str] = (),
) -> Replayed:
    """Prepare the rows of `X` lazily, as `model` records. Without a `Replay`, both stay as they are.

    A column in `keep` has the values that `X` gives it, unless only the steps make it or the rows are aggregated. It
    may also be one of `made_later`, which the caller adds to the rows.
    """
    keep = [keep] if isinstance(keep, str) else list(keep)
    check_unique(keep, "the selection")
    kept = {name: name for name in keep}
    if (replay := replay_of(model)) is None:
        return Replayed(model, X, kept, [])
    if not isinstance(tables, Mapping | None):
        raise DmlxError(f"tables must map each table's name to its data, and cannot be a {type(tables).__name__}.")
    further = replay.further_tables(tables or {})
    table = typed_as_fitted(replay.data_.open(X), replay.columns_)
    keepable = [] if any(isinstance(step, AggregateStep) for step in replay.data_.steps) else table.columns
    aliases = {name: table.unused_name(f"input column {name}") for name in keep if name in keepable}
    carried = list(aliases.values())
    data = replay.data_.apply(copy_columns(table, list(aliases), carried), further, carried)
    keepable = list(dict.fromkeys([*keepable, *data.result.drop(carried).columns, *made_later]))
    if unknown := [name for name in keep if name not in keepable]:
        raise DmlxError(f"Cannot keep {unknown[0]!r}, which the model's rows lack. {suggestion(unknown[0], keepable)}")
    return Replayed(without_replay(model), data.result, kept | aliases, [*further.values(), data])


def needed_recipe(
    name: str, table: PreparedTable, columns: set[str], results: Mapping[str, Table], needs: dict[str, set[str]]
) -> TableRecipe:
    """Go backwards through a table's steps, and keep what `columns` need. Add to `needs` what those join."""
    steps: list[TableStep] = []
    chooses_rows = bool(name)  # which rows a further table has changes the features
    for applied in reversed(table.steps):
        step, columns, other_columns = applied.step.needed_part(columns, applied.before, results, chooses_rows)
        chooses_rows |= isinstance(step, AggregateStep)
        if step is not None:
            steps.insert(0, step)
            if applied.joined_table is not None:
                needs[applied.joined_table].update(other_columns)
    schema = table.stored.schema
    fields = [field for field in schema if field.name in columns] or [schema[0]]  # rows need a column to be counted
    described = [
        Column(field.name, holds(field.type) or "nested values", empty=pa.types.is_null(field.type)) for field in fields
    ]
    dates = [field.name for field in fields if pa.types.is_date(field.type)]
    zones = {field.name: field.type.tz for field in fields if pa.types.is_timestamp(field.type)}
    options = dict(table.csv_options)
    types = options.pop("types", None)
    if isinstance(types, dict) and not columns.isdisjoint(types):  # a fresh file may lack the others, such as a target
        options["types"] = {key: kind for key, kind in types.items() if key in columns}
    return TableRecipe(name, described, dates, zones, options, steps)
