"""Pointing out the columns of a CSV file that arrived as text, but hold numbers or dates."""

import warnings
from collections.abc import Collection

import pyarrow as pa

from dmlx import engine
from dmlx.data import spellings
from dmlx.data.csv.source import CsvSource
from dmlx.data.table import Table

_SAMPLE_ROWS = 500
_MAX_COLUMNS = 200
_OPTIONS = {"numbers": "decimal_separator, thousands or nullstr", "dates": "dateformat, timestampformat or nullstr"}


def warn_of_texts(table: Table, columns: Collection[str]) -> None:
    """Warn of those `columns` of a stored CSV `table` whose first rows are numbers or dates in some usual spelling."""
    source = table.stored
    if not isinstance(source, CsvSource):
        return
    texts = [field.name for field in table.schema if field.type == pa.string() and field.name in columns]
    texts = [name for name in texts if not source.has_given_type(name)][:_MAX_COLUMNS]
    if not texts:
        return
    with engine.inline():
        rows = table.select(texts).first_rows(_SAMPLE_ROWS)
    for name in texts:
        proposed = spellings.propose(rows[name])
        if proposed and (proposed[0].holds == "dates" or not spellings.has_codes(rows[name])):
            kind = proposed[0].holds
            warnings.warn(
                f"Column {name!r} in {source.place_of(name)} seems to hold {kind}, but was read as text, since not all "
                f"its values are plain {kind}. Say how they are written with the CSV option {_OPTIONS[kind]}, or "
                "derive the column as `dmlx init` would. If it is text, say so with the option types.",
                stacklevel=3,
            )
