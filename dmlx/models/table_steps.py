"""The steps that prepare a table from stored ones, as plain values that a pipeline file gives and a model file keeps.

A step names other tables, and never their paths. It can be applied to lazy tables, and it can be cut down to the part
that some of its result's columns need. A model keeps only those parts, so scoring needs no label and no unused table.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dmlx.data.expressions import columns_read
from dmlx.data.records import stored
from dmlx.data.relational.calls import Aggregates, unused_prefix
from dmlx.data.relational.keys import joined_names
from dmlx.data.relational.times import window_endings
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.inference import copy_columns
from dmlx.models.preprocessing.derive import needed_expressions

Tables = Mapping[str, Table]


class NeededPart(NamedTuple):
    """What remains of a step if only some columns of its result are needed."""

    step: "TableStep | None"
    columns: set[str]  # that are needed of the table before it
    other_columns: Collection[str] = ()  # that are needed of the table that it joins


# Each step has these methods:
#
# apply(table, tables)
#     Return the step's lazy result. `tables` are the other tables, by name.
# needed_part(columns, table, tables, chooses_rows)
#     Return its `NeededPart` for the result's `columns`, given what it was applied to. Without `chooses_rows`, a row
#     that it would leave out stays.


@stored
@dataclass(frozen=True)
class FilterStep:
    """`Table.filter`."""

    condition: str

    def apply(self, table: Table, tables: Tables) -> Table:
        return table.filter(self.condition)

    def needed_part(self, columns: set[str], table: Table, tables: Tables, chooses_rows: bool) -> NeededPart:
        if not chooses_rows:
            return NeededPart(None, columns)
        return NeededPart(self, columns.union(columns_read(self.condition, table.columns)))

    def __str__(self) -> str:
        return f"filter {self.condition}"


@stored
@dataclass(frozen=True)
class DeriveStep:
    """`Table.assign`."""

    expressions: dict[str, str]

    def apply(self, table: Table, tables: Tables) -> Table:
        for name, text in self.expressions.items():
            try:
                table = table.assign(**{name: text})
            except DmlxError as error:
                raise ParameterError(str(error), name) from error
        return table

    def needed_part(self, columns: set[str], table: Table, tables: Tables, chooses_rows: bool) -> NeededPart:
        expressions, sources = needed_expressions(self.expressions, table.columns, columns)
        return NeededPart(DeriveStep(expressions) if expressions else None, set(sources))

    def __str__(self) -> str:
        return f"derive {_assignments(self.expressions)}"


@stored
@dataclass(frozen=True)
class DropStep:
    """Leaves out those of `columns` that the table has."""

    columns: list[str]

    def apply(self, table: Table, tables: Tables) -> Table:
        return table.drop(list(set(self.columns).intersection(table.columns)))

    def needed_part(self, columns: set[str], table: Table, tables: Tables, chooses_rows: bool) -> NeededPart:
        return NeededPart(self, columns)  # a later step may make a column of the same name

    def __str__(self) -> str:
        return f"drop {', '.join(self.columns)}"


@stored
@dataclass(frozen=True)
class AggregateStep:
    """`Table.aggregate`."""

    by: list[str]
    aggregates: dict[str, str]

    def apply(self, table: Table, tables: Tables) -> Table:
        from dmlx.data.relational.aggregate import aggregate  # unlike the method, it takes any names

        return aggregate(table, self.by, self.aggregates)

    def needed_part(self, columns: set[str], table: Table, tables: Tables, chooses_rows: bool) -> NeededPart:
        texts = {name: text for name, text in self.aggregates.items() if name in columns or not self.by}
        aggregates = Aggregates(texts, table.schema, table.schema_of(self.by), unused_prefix(table.columns))
        return NeededPart(AggregateStep(self.by, texts), {*self.by, *aggregates.columns})

    def __str__(self) -> str:
        return f"aggregate{_keys(' by', self.by, self.by)}: {_assignments(self.aggregates)}".removesuffix(": ")


@stored
@dataclass(frozen=True)
class JoinStep:
    """`Table.join` with the table called `table`."""

    table: str
    left_on: list[str]
    right_on: list[str]
    how: str = "left"
    allow_repeats: bool = False
    suffix: str = "_right"
    indicator: str | None = None
    names: dict[str, str] | None = None  # the only right columns to add, each with its name in the result

    def apply(self, table: Table, tables: Tables) -> Table:
        other = tables[self.table]
        if self.names is not None:
            new_names = list(self.names.values())
            other = copy_columns(other, list(self.names), new_names).select([*self.right_on, *new_names])
        options = {name: getattr(self, name) for name in ("how", "allow_repeats", "suffix", "indicator")}
        return table.join(other, left_on=self.left_on, right_on=self.right_on, **options)

    def needed_part(self, columns: set[str], table: Table, tables: Tables, chooses_rows: bool) -> NeededPart:
        only_filters = self.how in ("semi", "anti")
        added = [] if only_filters else [name for name in tables[self.table].columns if name not in self.right_on]
        names = {old: new for old, new in joined_names(table.columns, added, self.suffix).items() if new in columns}
        indicator = self.indicator if self.indicator in columns else None
        changes_rows = self.how != "left" or self.allow_repeats
        if not (names or indicator or (changes_rows and chooses_rows)):
            return NeededPart(None, columns)
        step = replace(self, names=names, indicator=indicator)
        if not chooses_rows and not only_filters:
            step = replace(step, how="left")
        return NeededPart(step, columns - {*names.values(), indicator} | {*self.left_on}, [*self.right_on, *names])

    def __str__(self) -> str:
        return f"{self.how} join with {self.table}{_keys(' on', self.left_on, self.right_on)}"


@stored
@dataclass(frozen=True)
class HistoryStep:
    """`Table.join_history` with the table called `table`."""

    table: str
    left_on: list[str]
    right_on: list[str]
    time: str
    event_time: str
    window: Any
    aggregates: dict[str, str]

    def apply(self, table: Table, tables: Tables) -> Table:
        from dmlx.data.relational.history import join_history  # unlike the method, it takes any names
        from dmlx.data.relational.keys import key_names

        keys = key_names(None, self.left_on, self.right_on)
        return join_history(table, tables[self.table], keys, self.time, self.event_time, self.window, self.aggregates)

    def needed_part(self, columns: set[str], table: Table, tables: Tables, chooses_rows: bool) -> NeededPart:
        outputs = {name + ending: name for name in self.aggregates for ending in window_endings(self.window)}
        texts = {name: self.aggregates[name] for output, name in outputs.items() if output in columns}
        if not texts:
            return NeededPart(None, columns)
        events = tables[self.table]
        aggregates = Aggregates(texts, events.schema, table.schema, unused_prefix([*table.columns, *events.columns]))
        own_columns = columns.difference(outputs).union(self.left_on, [self.time], aggregates.outer_columns)
        return NeededPart(
            replace(self, aggregates=texts), own_columns, [*self.right_on, self.event_time, *aggregates.columns]
        )

    def __str__(self) -> str:
        windows = self.window if isinstance(self.window, list) else [self.window]
        within = "" if self.window is None else f" within {' and '.join(str(entry or 'all time') for entry in windows)}"
        keys = _keys(" on", self.left_on, self.right_on)
        return f"history of {self.table}{keys}{within} before {self.time}: {_assignments(self.aggregates)}"


TableStep = FilterStep | DeriveStep | DropStep | AggregateStep | JoinStep | HistoryStep


class AppliedStep(NamedTuple):
    """A step, with the lazy tables before and after it."""

    step: TableStep
    before: Table
    after: Table

    @property
    def joined_table(self) -> str | None:
        """The name of the table that the step joins, if it joins one."""
        return getattr(self.step, "table", None)

    def match_count(self) -> dict[str, Any]:
        """Count a join's rows without a match. This is its row of `Table.join_summary`, with the table's name."""
        return {"table": self.joined_table} | self.after.plan.joins[-1]()


def match_sentence(count: Mapping[str, Any]) -> str:
    """Return the result of `AppliedStep.match_count` in words."""
    missing = "no match in" if count["step"] == "join" else "an empty history of"
    share = f"{count['unmatched_share']:.1%}" if not 0 < count["unmatched_share"] < 0.001 else "under 0.1%"
    return f"{count['unmatched']:,} of {count['rows']:,} rows ({share}) have {missing} {count['table']}."


def _assignments(texts: Mapping[str, str]) -> str:
    return ", ".join(f"{name} = {text}" for name, text in texts.items())


def _keys(word: str, left: list[str], right: list[str]) -> str:
    pairs = [first if first == second else f"{first} = {second}" for first, second in zip(left, right, strict=False)]
    return f"{word} {', '.join(pairs)}" if pairs else ""
