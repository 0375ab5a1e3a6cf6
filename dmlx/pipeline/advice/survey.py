"""The survey of a table for columns that would spoil a model: ids, numbers and dates as text, and leaks of the target.

One pass describes every column exactly, and another draws a seeded sample of bounded size from all the rows. The sample
only raises suspicions: a text's spelling, and that an id never repeats, are then verified on all the rows. Only
summaries and the sample reach the client.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.stats import rankdata

from dmlx import engine
from dmlx.data import identifiers, spellings
from dmlx.data.columns import Column, codes_in, holds
from dmlx.data.plan import Block
from dmlx.data.profile import Levels
from dmlx.data.roles import class_codes
from dmlx.data.schemas import CATEGORICAL, has_mark, nan_to_null
from dmlx.data.sql_syntax import sql_name
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.pipeline.advice import leaks
from dmlx.sampling.streams import stream_key, uniforms

Kind = Literal["unusable", "constant", "id", "numbers as text", "dates as text", "leak"]

_MIN_SAMPLE_ROWS = 1000
_MAX_SAMPLE_CELLS = 2**22
_ROWS_PER_CLASS = 200  # so that a rare class shows in the sample
_MAX_TEXT_LENGTH = 200
_MIN_ID_ROWS = 20
_ID_SHARE = 0.9  # a column is an id if its distinct values number at least this share of the rows
_ESTIMATE_MARGIN = 0.98  # five standard errors of an estimated number of levels
_MAX_CLASSES_COMPARED = 10
_MAX_BANDS = 10  # such as "1", "2" and "3+", which serve well as categories


class Alternative(NamedTuple):
    """A derive that only the user can choose."""

    meaning: str
    derive: str


class Concern(NamedTuple):
    """A problem with one column, and what to do about it."""

    column: str
    kind: Kind
    reason: str  # a sentence about the column, without its name
    can_cast: bool = False  # whether the column is text that `derive` reads as numbers or dates without loss
    drop: bool = False  # whether a model is better off without the column
    derive: str | None = None  # SQL for what should replace the column
    alternatives: tuple[Alternative, ...] = ()


class Target(NamedTuple):
    name: str
    classes: Levels | None  # None if it is an amount


@dataclass(frozen=True)
class TableSurvey:
    """What `survey` learned about a table."""

    n_rows: int
    description: pd.DataFrame  # as from `Table.describe`
    concerns: list[Concern]  # in the order of the columns, one at most for each
    sample: pa.Table  # of the flat columns, with those that can be cast as numbers or dates


def survey(
    table: Table, features: Sequence[str], target: Target | None = None, stored: Table | None = None
) -> TableSurvey:
    """Describe the features and judge each. The target must have no missing value.

    `stored` is the table before its rows without a target were left out. A model may be asked to score those, so a
    conversion has to read them too.
    """
    with table.decoded_once(list(dict.fromkeys([*features, *([target.name] if target else [])]))):
        with engine.span("describe columns"):
            description = table.select(features).describe()
        usable = description.index[description["kind"].isin(["ordered", "categorical", "text"])].tolist()
        with engine.span("sample rows"):
            sample = _SurveySample(sample_of(table, usable, target), target)
    with engine.span("verify on all rows"):
        proposals = {name: sample.spellings_of(name) for name in usable}
        proposed = {name: candidates for name, candidates in proposals.items() if candidates}
        trials = spellings.try_on_all_rows(table if stored is None else stored, proposed)
        levels = description["levels"].dropna().to_dict()
        uncounted = [name for name in usable if name not in levels]
        levels |= _count_distinct(table, [name for name in uncounted if _needs_count(table, name, sample.rows[name])])
        checker = _ColumnChecker(table, sample, trials, levels)
        all_concerns = (
            checker.concern(name, facts) for name, facts in description.to_dict("index").items() if len(table)
        )
        concerns = [concern for concern in all_concerns if concern]
    columns = {name: sample.rows[name] for name in usable}
    for name in (concern.column for concern in concerns if concern.can_cast):
        columns[name] = trials[name].fitting[0].read(columns[name])
    return TableSurvey(len(table), description, concerns, pa.table(columns))


def leaks_in(table: Table, features: Sequence[str], target: Target) -> list[Concern]:
    """Return only the features that may give the target away. This takes one pass, for the sample."""
    flat = [field.name for field in table.schema_of(features) if holds(field.type)]
    with engine.span("look for leaks"):
        sample = _SurveySample(sample_of(table, flat, target), target)
    concerns = (sample.leak(name, sample.spellings_of(name)) for name in flat)
    return [concern for concern in concerns if concern]


def sample_of(table: Table, columns: Sequence[str], target: Target | None = None) -> pa.Table:
    """Return a seeded sample of the rows, in their order. A wide table gives fewer, and long texts are cut short."""
    names = [*columns, target.name] if target else list(columns)
    if not names:
        return pa.table({})
    size = min(engine.tuning.survey_sample_rows, max(_MIN_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // len(names)))
    rates = np.array([size / max(1, len(table))])
    if target and target.classes:
        counts = target.classes.weight
        rates = np.maximum(rates, min(_ROWS_PER_CLASS, size / len(counts)) / counts)
    rows = table.schema_of(names).empty_table()
    if len(table):
        offsets = engine.broadcast_if_large("table-offsets", table.source_batch_offsets())
        drawn = table.plan.pieces(names).numbered().map(_draw_from_batch, offsets, rates, target)
        rows = engine.compute_one(drawn.reduce("table-sample", _joined))
    return pa.Table.from_arrays([_decoded(values) for values in rows.columns], rows.column_names)


def _draw_from_batch(
    batch: tuple[int, Iterable[pa.Table]], offsets: np.ndarray, rates: np.ndarray, target: Target | None
) -> pa.Table:
    """Worker code: sample a numbered source batch, one piece at a time."""
    number, pieces = batch
    start = int(offsets[number])
    samples = []
    for rows in pieces:
        samples.append(_draw(Block(start, rows), rates, target))
        start += rows.num_rows
    return _joined(*samples)


def _draw(block: Block, rates: np.ndarray, target: Target | None) -> pa.Table:
    """Sample consecutive rows. `rates` has a sampling rate for each class, or one for all the rows."""
    rows = block.rows
    if target and target.classes:
        rates = rates[class_codes(block, target.name, target.classes.values)]
    rows = rows.filter(uniforms(stream_key(0, "survey"), block.start, block.start + rows.num_rows) < rates)
    return pa.Table.from_arrays([_shortened(values) for values in rows.columns], rows.column_names)


def _shortened(values: pa.ChunkedArray) -> pa.ChunkedArray:
    if holds(values.type) != "text":
        return nan_to_null(values)
    if pa.types.is_string(values.type):
        return pc.utf8_slice_codeunits(values, 0, _MAX_TEXT_LENGTH)
    return pc.binary_slice(values.cast(pa.binary()), 0, _MAX_TEXT_LENGTH)


def _joined(*samples: pa.Table) -> pa.Table:
    return pa.concat_tables(samples).combine_chunks()


def _decoded(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return bytes as text if they are valid UTF-8, since some writers store text that way."""
    try:
        return values.cast(pa.string()) if pa.types.is_binary(values.type) else values
    except pa.ArrowInvalid:
        return values


def numbers_of(values: pa.ChunkedArray) -> np.ndarray:
    """Return numbers or times as float64, with NaN for missing."""
    return Column.of(pa.field("values", values.type)).numbers(pa.table({"values": values})).astype(np.float64)


def _needs_count(table: Table, name: str, values: pa.ChunkedArray) -> bool:
    return has_mark(table.schema.field(name), CATEGORICAL) or _may_number_rows(name, values, len(table))


def _may_number_rows(name: str, values: pa.ChunkedArray, n_rows: int) -> bool:
    """Return whether the sample holds whole numbers that look like an id of rows."""
    present = values.drop_null()
    if holds(values.type) != "numbers" or len(present) < _MIN_ID_ROWS:
        return False
    numbers = numbers_of(present)
    if not identifiers.are_whole(numbers) or identifiers.are_times(name, numbers):
        return False
    n_distinct = pc.count_distinct(present).as_py()
    if identifiers.is_named_as_id(name):
        return n_distinct >= _ID_SHARE * len(present)
    return n_distinct == len(present) and identifiers.are_serial(numbers, n_rows)


def _count_distinct(table: Table, names: list[str]) -> dict[str, int]:
    """Return the number of distinct values in each numeric column. `Table.describe` counts them only for text."""
    if not names:
        return {}
    texts = table.derive([(name, pa.string()) for name in names], _as_texts, names).select(names)
    return texts.describe()["levels"].to_dict()


def _as_texts(rows: pa.Table) -> list[pa.ChunkedArray]:
    return [nan_to_null(values).cast(pa.string()) for values in rows.columns]


@dataclass(frozen=True)
class _SurveySample:
    """The sampled rows, and the tests that need only them."""

    rows: pa.Table
    target: Target | None

    @cached_property
    def outcomes(self) -> np.ndarray | None:
        """The target as (rows, outputs): an amount's ranks, or indicators of the commonest classes."""
        if self.target is None:
            return None
        values = self.rows[self.target.name]
        if self.target.classes is None:
            return rankdata(numbers_of(values))[:, None]
        codes = codes_in(values, values.unique())
        commonest = np.argsort(-np.bincount(codes), stable=True)[:_MAX_CLASSES_COMPARED]
        return (codes[:, None] == commonest).astype(np.float64)

    def spellings_of(self, name: str) -> list[spellings.Spelling]:
        return spellings.propose(self.rows[name]) if pa.types.is_string(self.rows[name].type) else []

    def holds_codes(self, name: str, spelling: spellings.Spelling) -> bool:
        numbers = numbers_of(spelling.read(self.rows[name]))
        is_read = ~np.isnan(numbers)
        return identifiers.are_codes(name, numbers[is_read], None if self.outcomes is None else self.outcomes[is_read])

    def leak(self, name: str, proposed: list[spellings.Spelling]) -> Concern | None:
        if self.target is None:
            return None
        values = self.rows[name]
        if pa.types.is_string(values.type):
            values = proposed[0].read(values) if proposed else spellings.without_missing_marks(values)
        truth = self.rows[self.target.name]
        has_classes = self.target.classes is not None
        is_id = identifiers.is_named_as_entity(name) and 2 * pc.count_distinct(values).as_py() <= len(values)
        leak = leaks.gives_away(values, truth, has_classes, is_id)
        sign = f"alone, it predicts {self.target.name!r} almost perfectly."
        if leak == "certain":
            return Concern(name, "leak", f"It gives the target away: {sign}", drop=True)
        if leak is None:
            if not has_classes or not leaks.marks_a_class(values, truth):
                return None
            sign = f"it is filled in, or left empty, for one class of {self.target.name!r} only."
        advice = "Drop it unless it is known when you predict."
        if leak and is_id:
            advice = "Its rows share their target, so to score new ids, make it data.groups."
        return Concern(name, "leak", f"It may give the target away: {sign} {advice}")


@dataclass(frozen=True)
class _ColumnChecker:
    """Decides each column's concern from its description, the sample and the trials on all the rows."""

    table: Table
    sample: _SurveySample
    trials: dict[str, spellings.SpellingTrial]  # of the texts that may be numbers or dates
    levels: dict[str, int]  # in all the rows: of each text, and of the numbers that may number the rows

    def concern(self, name: str, facts: dict) -> Concern | None:
        """Return the column's most important concern, if any. `facts` is its row of the description."""
        if facts["kind"] == "unusable":
            is_flat = holds(self.table.schema.field(name).type)
            cause = "its type differs between files" if is_flat else f"it is {facts['type']}"
            return Concern(name, "unusable", f"No model can read it: {cause}.", drop=True)
        if facts["kind"] == "embedding":
            return None
        n_present = len(self.table) - facts["missing"]
        if not n_present:
            return Concern(name, "constant", "It has no values.", drop=True)
        has_one_value = facts["levels"] == 1 or (facts["levels"] is None and facts["min"] == facts["max"])
        if has_one_value and not facts["missing"]:
            return Concern(name, "constant", "It has the same value in every row.", drop=True)
        concern = self._of_text(name) if facts["kind"] == "text" else self._of_values(name, n_present)
        leak = self.sample.leak(name, list(self.trials[name].unread) if name in self.trials else [])
        if leak is None or (concern and concern.drop and concern.kind == "id"):
            return concern
        if concern is None or leak.drop:
            return leak
        return concern._replace(kind="leak", reason=f"{leak.reason} {concern.reason}")

    def _of_values(self, name: str, n_present: int) -> Concern | None:
        """Return the concern that follows from the column's own values, as opposed to a leak."""
        if not self._is_categorical(name):
            return self._of_row_numbers(name, self.sample.rows[name], n_present) if name in self.levels else None
        as_text = self._of_text(name)
        if as_text and as_text.can_cast:
            numbers = self.trials[name].fitting[0].read(self.sample.rows[name])
            may_number_rows = _may_number_rows(name, numbers, len(self.table))
            return (self._of_row_numbers(name, numbers, n_present) if may_number_rows else None) or as_text
        as_categories = self._of_categories(name, n_present)
        if as_text and as_categories:
            return as_text._replace(
                drop=True, reason=f"{as_text.reason} As categories, it has too many values to be of use."
            )
        return as_text or as_categories

    def _of_text(self, name: str) -> Concern | None:
        """Return the concern of a text column that holds amounts or dates."""
        trial = self.trials.get(name)
        if trial is None:
            return None
        field = self.table.schema.field(name)
        texts = self.sample.rows[name]
        likeliest = next(iter(trial.fitting or trial.unread))
        values = likeliest.read(texts)
        if likeliest.holds == "numbers":
            max_categories = 2 if trial.fitting else _MAX_BANDS
            n_levels = self.levels[name] - len(trial.missing_marks)
            is_category = has_mark(field, CATEGORICAL) or n_levels <= max_categories
            if is_category or trial.has_codes or self.sample.holds_codes(name, likeliest):
                return None
        elif likeliest.is_all_digits and identifiers.is_named_as_code(name):
            return None
        kind: Kind = "numbers as text" if likeliest.holds == "numbers" else "dates as text"
        opening = f"It holds {kind}, such as {texts.filter(values.is_valid())[0].as_py()!r}"
        options = [Alternative(spelling.order, spelling.sql(field, trial.missing_marks)) for spelling in trial.fitting]
        if not options:
            lenient = Alternative("makes all such text missing", f"TRY({likeliest.sql(field, ())})")
            stray = str(trial.unread[likeliest])[:_MAX_TEXT_LENGTH]
            reason = f"{opening}, but also {stray!r}, which is not written that way."
            return Concern(name, kind, reason, alternatives=(lenient,))
        if len(options) > 1:
            orders = " or ".join(option.meaning for option in options)
            reason = f"{opening}, whose order of day and month is ambiguous: every row reads as {orders}."
            return Concern(name, kind, reason, alternatives=tuple(options))
        if not self._can_derive(name, options[0].derive):
            return Concern(name, kind, f"{opening}, but SQL cannot name it. Rename it in the table.")
        marks = ", ".join(map(repr, sorted(trial.missing_marks)))
        reason = f"{opening}, and a model takes text for categories."
        if marks:
            reason += f" It marks gaps with {marks}."
        return Concern(name, kind, reason, can_cast=True, derive=options[0].derive)

    def _of_categories(self, name: str, n_present: int) -> Concern | None:
        n_levels = self.levels.get(name, 0)
        if n_present >= _MIN_ID_ROWS and n_levels >= _ID_SHARE * n_present:
            return self._as_id(name, "It looks like an id: nearly every row has its own value.")
        return None

    def _is_categorical(self, name: str) -> bool:
        field = self.table.schema.field(name)
        return holds(field.type) == "text" or has_mark(field, CATEGORICAL)

    def _of_row_numbers(self, name: str, values: pa.ChunkedArray, n_present: int) -> Concern | None:
        """Return a concern if the numbers hardly repeat, unless they predict the target and lack an id's name."""
        is_named = identifiers.is_named_as_id(name)
        if self.levels[name] < (_ID_SHARE if is_named else _ESTIMATE_MARGIN) * n_present:
            return None
        deciles = 10 * rankdata(np.nan_to_num(numbers_of(values), nan=-np.inf), "min") // (len(values) + 1)
        if not is_named and identifiers.explains_target(deciles, self.sample.outcomes):
            return None
        return self._as_id(name, "It looks like an id: its whole numbers hardly ever repeat.")

    def _as_id(self, name: str, reason: str) -> Concern:
        """Return the concern of an id. It is dropped, unless whether it is missing predicts the target."""
        is_missing = self.sample.rows[name].is_null().to_numpy()
        derive = f"{sql_name(name)} IS NULL"
        if identifiers.explains_target(is_missing, self.sample.outcomes) and self._can_derive(name, derive):
            return Concern(name, "id", f"{reason} Only whether it is missing bears on the target.", derive=derive)
        return Concern(name, "id", reason, drop=True)

    def _can_derive(self, name: str, expression: str) -> bool:
        """Return whether the SQL works. It cannot name some columns, such as two that differ only in case."""
        try:
            self.table.assign(**{name: expression})
        except DmlxError:
            return False
        return True
