"""A pipeline file's stored tables and their steps. Everything here is lazy, but for `PipelineTables.count_matches`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dmlx.data.plan import FileSet
from dmlx.data.relational.keys import key_names
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError, suggestion
from dmlx.models.replay import PreparedTable
from dmlx.models.table_steps import (
    AggregateStep,
    AppliedStep,
    DeriveStep,
    DropStep,
    FilterStep,
    HistoryStep,
    JoinStep,
    TableStep,
)
from dmlx.pipeline.file import PipelineFile, Place
from dmlx.pipeline.schema import StepSpec, TableSpec
from dmlx.pipeline.sources import open_source

DATA = ("data",)

_KEYS = ("on", "left_on", "right_on")
# For each kind of step, the further keys that it may have
_OPTIONS = {
    "join": (*_KEYS, "how", "allow_repeats", "suffix", "indicator"),
    "join_history": (*_KEYS, "time", "event_time", "window", "aggregates"),
    "aggregate": ("by",),
    **dict.fromkeys(("filter", "derive", "select", "drop"), ()),
}


@dataclass(frozen=True)
class PipelineTables:
    """The data after its `steps` but before its filter and derives, and the further tables after all of theirs."""

    data: PreparedTable
    further: dict[str, PreparedTable]

    @property
    def by_place(self) -> dict[tuple[str, ...], PreparedTable]:
        """All the tables, in the order in which they are built, by the keys that lead to each in the file."""
        return {("tables", name): table for name, table in self.further.items()} | {DATA: self.data}

    @property
    def files(self) -> list[FileSet]:
        """The files of all the stored tables."""
        return [files for table in self.by_place.values() for files in table.stored.plan.origins]

    def count_matches(self, file: PipelineFile) -> list[dict[str, Any]]:
        """Compute each join and aggregate in turn, so that an error has its line. Return each join's count of rows."""
        counts = []
        for place, table in self.by_place.items():
            for position, applied in enumerate(table.steps):
                with file.blaming(*place, "steps", position):
                    if applied.joined_table is not None:
                        counts.append({"at": ".".join([*place, "steps", str(position)])} | applied.match_count())
                    elif isinstance(applied.step, AggregateStep):
                        len(applied.after)
        return counts


def build_tables(file: PipelineFile) -> PipelineTables:
    """Open the stored tables, and check and apply their steps."""
    further: dict[str, PreparedTable] = {}
    for name, spec in file.spec.tables.items():
        table = _with_steps(file, spec, ("tables", name), further)
        further[name] = table._replace(
            steps=[*table.steps, *filter_and_derive(file, spec, ("tables", name), table.result)]
        )
    return PipelineTables(_with_steps(file, file.spec.data, DATA, further), further)


def filter_and_derive(file: PipelineFile, spec: TableSpec, place: Place, table: Table) -> list[AppliedStep]:
    """Apply the keys `filter` and `derive` of the section at `place` to `table`."""
    steps: dict[str, TableStep] = {"derive": DeriveStep(spec.derive)} if spec.derive else {}
    if spec.filter is not None:
        # The filter comes first, so that it can guard the expressions, unless it names a column that they add.
        added = {name.lower() for name in spec.derive} - {name.lower() for name in table.columns}
        choice = {"filter": FilterStep(spec.filter)}
        steps = {**steps, **choice} if added and not _can_filter(table, spec.filter) else {**choice, **steps}
    applied = []
    for key, step in steps.items():
        with file.blaming(*place, key):
            applied.append(AppliedStep(step, table, step.apply(table, {})))
        table = applied[-1].after
    return applied


def _can_filter(table: Table, condition: str) -> bool:
    try:
        table.filter(condition)
    except DmlxError:
        return False
    return True


def _with_steps(
    file: PipelineFile, spec: TableSpec, place: tuple[str, ...], earlier: Mapping[str, PreparedTable]
) -> PreparedTable:
    prepared = PreparedTable(open_source(file, spec, place), [], spec.options)
    results = {name: table.result for name, table in earlier.items()}
    for position, entry in enumerate(spec.steps):
        step_place: Place = (*place, "steps", position)
        table = prepared.result
        with file.blaming(*step_place):
            kind = _kind_of(entry)
        with _blaming_step(file, step_place, kind, entry):
            if kind in ("join", "join_history"):
                _check_name(getattr(entry, kind), kind, list(results), list(file.spec.tables))
            step = _step_of(kind, entry, table)
            prepared.steps.append(AppliedStep(step, table, step.apply(table, results)))
    return prepared


@contextmanager
def _blaming_step(file: PipelineFile, place: Place, kind: str, entry: StepSpec) -> Iterator[None]:
    """Give an error the line of the step's expression or key that is at fault."""
    try:
        yield
    except DmlxError as error:
        parameter = error.parameter if isinstance(error, ParameterError) else kind
        parameter = "on" if parameter in _KEYS and entry.on is not None else parameter
        expressions_key = "aggregates" if kind == "join_history" else kind
        is_expression = file.document.has((*place, expressions_key, parameter))
        with file.blaming(*place, *([expressions_key] if is_expression else []), parameter):
            raise


def _kind_of(entry: StepSpec) -> str:
    given = list(entry.model_dump(exclude_defaults=True))
    kinds = [key for key in given if key in _OPTIONS]
    if len(kinds) != 1:
        has = f"this one has {' and '.join(kinds)}. Start each with a dash" if kinds else "this one has none"
        raise DmlxError(f"A step has one of the keys {', '.join(_OPTIONS)}, but {has}.")
    [kind] = kinds
    for key in given:
        if key != kind and key not in _OPTIONS[kind]:
            takes = ", ".join(_OPTIONS[kind]) or "no other key"
            raise ParameterError(f"A step of {kind} has no use for {key!r}. It takes {takes}.", key)
    return kind


def _check_name(name: str, kind: str, earlier: list[str], all_names: list[str]) -> None:
    if name in earlier:
        return
    if name in all_names:
        raise ParameterError(
            f"A table can join only those that are above it under 'tables', and {name!r} is not.", kind
        )
    if name == "data":
        advice = "To join the data with its own history, give its path another name there."
    else:
        advice = suggestion(name, earlier) if earlier else ""
    raise ParameterError(f"There is no table {name!r} under 'tables'. {advice}".strip(), kind)


def _step_of(kind: str, entry: StepSpec, table: Table) -> TableStep:
    value = getattr(entry, kind)
    keys = key_names(entry.on, entry.left_on, entry.right_on)
    if kind == "join":
        return JoinStep(value, *keys, entry.how, entry.allow_repeats, entry.suffix, entry.indicator)
    if kind == "join_history":
        if entry.time is None:
            raise DmlxError("The key 'time' is missing. It names the column with each row's time.")
        event_time = entry.time if entry.event_time is None else entry.event_time
        return HistoryStep(value, *keys, entry.time, event_time, entry.window, entry.aggregates)
    if kind == "aggregate":
        return AggregateStep(entry.by, value)
    if kind in ("select", "drop"):
        named = set(table.schema_of(value).names)
        dropped = [name for name in table.columns if (name in named) == (kind == "drop")]
        if len(dropped) == len(table.columns):
            raise DmlxError("This would leave no column.")
        return DropStep(dropped)
    return FilterStep(value) if kind == "filter" else DeriveStep(value)
