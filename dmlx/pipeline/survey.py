"""A look over a table for columns that would spoil a model: ids, numbers stored as text, and leaks of the target.

One pass describes every column exactly, and another draws a seeded sample of bounded size from all the rows. Only the
description and the sample reach the client.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data.columns import Column, holds
from dmlx.data.plan import Block
from dmlx.data.profile import Levels
from dmlx.data.roles import class_codes
from dmlx.data.schemas import nan_to_null
from dmlx.data.table import Table
from dmlx.models.trees.layout import MOST_BINS
from dmlx.pipeline.leaks import gives_away
from dmlx.sampling.streams import stream_key, uniforms

Kind = Literal["unusable", "constant", "id", "numbers as text", "leak"]

SAMPLE_ROWS, _FEWEST_SAMPLE_ROWS, _SAMPLE_CELLS = 20_000, 1000, 2**22
_ROWS_A_CLASS = 200  # so that a rare class shows in the sample
_LONGEST_TEXT = 200
_FEWEST_ID_ROWS = 20

_ID_NAME = re.compile(r"(?i:(?:^|[\W_])(?:id|uuid|guid|key)$)|[a-z]Id$|ID$")
_BLANK = r"(?i)^(|na|n/a|nan|null|none|\?|-+|\.)$"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_FORMATTED = r"^[-+]?[$€£]?\d+([,. ]\d{3})*([,.]\d+)? ?[%€]?$"
_CODE = r"^(0\d+|\+?\d{16,})$"  # a cast would lose a postcode's zeros, or a long id's last digits


class Concern(NamedTuple):
    column: str
    kind: Kind
    reason: str  # a sentence about the column, without its name
    can_cast: bool = False  # whether the column is text that a cast to numbers would lose nothing of


class Target(NamedTuple):
    name: str
    classes: Levels | None  # None if it is an amount


@dataclass(frozen=True)
class Survey:
    n_rows: int
    description: pd.DataFrame  # as from `Table.describe`
    concerns: list[Concern]  # in the order of the columns, one at most for each


def survey(table: Table, features: Sequence[str], target: Target | None = None) -> Survey:
    """The target must have no missing value."""
    with engine.span("describe columns"):
        description = table.select(features).describe()
    usable = [name for name in features if description.at[name, "kind"] in ("ordered", "categorical")]
    with engine.span("sample rows"):
        rows = sample_of(table, usable, target)
    judge = _Judge(table.schema, len(table), rows, target)
    found = (judge.concern(name, facts) for name, facts in description.to_dict("index").items())
    return Survey(len(table), description, [concern for concern in found if concern] if len(table) else [])


def leaks_in(table: Table, features: Sequence[str], target: Target) -> list[Concern]:
    """Return only the features that give the target away. This takes one pass, for the sample."""
    flat = [field.name for field in table.schema_of(features) if holds(field.type)]
    with engine.span("look for leaks"):
        rows = sample_of(table, flat, target)
    judge = _Judge(table.schema, len(table), rows, target)
    return [concern for name in flat if (concern := judge.leak(name))]


def sample_of(table: Table, columns: Sequence[str], target: Target | None = None) -> pa.Table:
    """About `SAMPLE_ROWS` rows, or fewer of a wide table, in their order. Long texts are cut short."""
    if not (names := [*columns, *([target.name] if target else [])]):
        return pa.table({})
    size = min(SAMPLE_ROWS, max(_FEWEST_SAMPLE_ROWS, _SAMPLE_CELLS // len(names)))
    rates = np.array([size / max(1, len(table))])
    if target and target.classes:
        counts = target.classes.weight
        rates = np.maximum(rates, min(_ROWS_A_CLASS, size / len(counts)) / counts)
    drawn = table.blocks(names).map(_draw, rates, target)
    return engine.compute_one(drawn.reduce("table-sample", _joined))


def _draw(block: Block, rates: np.ndarray, target: Target | None) -> pa.Table:
    rows = block.rows
    if target and target.classes:
        rates = rates[class_codes(block, target.name, target.classes.values)]
    rows = rows.filter(uniforms(stream_key(0, "survey"), block.start, block.start + rows.num_rows) < rates)
    return pa.Table.from_arrays([_shortened(values) for values in rows.columns], rows.column_names)


def _shortened(values: pa.ChunkedArray) -> pa.ChunkedArray:
    if holds(values.type) != "text":
        return nan_to_null(values)
    return pc.utf8_slice_codeunits(values.cast(pa.string()), 0, _LONGEST_TEXT)


def _joined(earlier: pa.Table, later: pa.Table) -> pa.Table:
    return pa.concat_tables([earlier, later]).combine_chunks()


def numbers_in(texts: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """The texts as numbers, if each is a plain number or a mark for a missing one, such as "n/a"."""
    written = _written(texts)
    if not len(written) or _share(written, _NUMBER) < 1 or _share(written, _CODE):
        return None
    trimmed = pc.utf8_trim(texts, " ")
    numbers = pc.if_else(pc.match_substring_regex(trimmed, _NUMBER), trimmed, None)
    return pc.utf8_ltrim(numbers, "+").cast(pa.float64())


def _written(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    trimmed = pc.utf8_trim(texts.drop_null(), " ")
    return trimmed.filter(pc.invert(pc.match_substring_regex(trimmed, _BLANK)))


def _share(texts: pa.ChunkedArray, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(texts, pattern)).as_py() or 0.0


@dataclass(frozen=True)
class _Judge:
    schema: pa.Schema
    n_rows: int
    rows: pa.Table  # the sample
    target: Target | None

    def concern(self, name: str, facts: dict) -> Concern | None:
        """`facts` is the column's row of the description."""
        if facts["kind"] == "unusable":
            flat = "its type differs between files, or its bytes are not UTF-8 text"
            cause = flat if holds(self.schema.field(name).type) else f"it is {facts['type']}"
            return Concern(name, "unusable", f"No model can read it: {cause}.")
        if facts["kind"] == "embedding":
            return None
        if facts["missing"] == self.n_rows:
            return Concern(name, "constant", "It has no values.")
        if not facts["missing"] and (
            facts["levels"] == 1 or (facts["levels"] is None and facts["min"] == facts["max"])
        ):
            return Concern(name, "constant", "It has the same value in every row.")
        values = self.rows[name]
        numbers = numbers_in(values) if pa.types.is_string(values.type) else None
        if numbers is not None:
            values = numbers
        elif formatted := self._formatted_numbers(name, values):
            return self._leak(name, values) or formatted
        found = self._id(name, values, facts) or self._leak(name, values)
        if found is None and numbers is not None and pc.count_distinct(numbers).as_py() > 2:
            example = _written(self.rows[name])[0].as_py()
            reason = f"It holds numbers as text, such as {example!r}, and a model takes text for categories."
            return Concern(name, "numbers as text", reason, can_cast=True)
        return found

    def _formatted_numbers(self, name: str, values: pa.ChunkedArray) -> Concern | None:
        if not pa.types.is_string(values.type) or pc.count_distinct(written := _written(values)).as_py() <= 2:
            return None
        if _share(written, f"{_NUMBER}|{_FORMATTED}") < 0.95 or _share(written, _CODE):
            return None
        odd = written.filter(pc.invert(pc.match_substring_regex(written, _NUMBER)))[0].as_py()
        return Concern(name, "numbers as text", f"It holds numbers as text, but a plain cast cannot read {odd!r}.")

    def _id(self, name: str, values: pa.ChunkedArray, facts: dict) -> Concern | None:
        is_text, present = pa.types.is_string(values.type), values.drop_null()
        if is_text and facts["levels"] > MOST_BINS:
            return Concern(name, "id", f"It looks like an id: it has more than {MOST_BINS:,} different values.")
        if len(present) < _FEWEST_ID_ROWS or holds(values.type) not in ("text", "numbers"):
            return None
        numbers = None if is_text else Column(name, "numbers").numbers(pa.table({name: present})).astype(np.float64)
        if numbers is not None and not (np.isfinite(numbers) & (numbers == np.rint(numbers))).all():
            return None
        n_distinct, is_named = pc.count_distinct(present).as_py(), bool(_ID_NAME.search(name))
        if is_text and facts["levels"] >= 0.9 * (self.n_rows - facts["missing"]):
            return Concern(name, "id", "It looks like an id or free text: nearly every row has its own value.")
        if numbers is not None and n_distinct == len(present) and (is_named or self._are_serial(numbers)):
            return Concern(name, "id", "It looks like an id: its whole numbers do not repeat.")
        if is_named and n_distinct >= max(100, 0.05 * len(present)):
            reason = "It looks like an id that rows share. If such rows belong together, make it data.groups."
            return Concern(name, "id", reason)
        return None

    def _are_serial(self, numbers: np.ndarray) -> bool:
        """Whether distinct whole numbers are too tightly packed, too orderly or too large to be measurements."""
        span, count = np.ptp(numbers) + 1, len(numbers)
        chance_repeats = count**2 / (2 * span)
        is_dense = chance_repeats >= 10 or (count >= 100 and span <= 2 * self.n_rows)
        is_ascending = count >= 1000 and (np.diff(numbers) > 0).all()
        return bool(is_dense or is_ascending or np.median(np.abs(numbers)) > 2**53)

    def leak(self, name: str) -> Concern | None:
        values = self.rows[name]
        numbers = numbers_in(values) if pa.types.is_string(values.type) else None
        return self._leak(name, values if numbers is None else numbers)

    def _leak(self, name: str, values: pa.ChunkedArray) -> Concern | None:
        if self.target is None or not gives_away(values, self.rows[self.target.name], self.target.classes is not None):
            return None
        return Concern(
            name, "leak", f"It gives the target away: alone, it predicts {self.target.name!r} almost perfectly."
        )
