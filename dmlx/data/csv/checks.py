"""Signs that the reader took a file for another table than it holds, and the options that would put that right.

Nothing here changes how a file is read. A check refuses, and the option that its message names also turns it off.
"""

import csv
import re
from collections import Counter
from itertools import islice
from pathlib import Path

import duckdb

from dmlx.data.csv.options import Options
from dmlx.data.sql_syntax import sql_name
from dmlx.errors import DmlxError

_DELIMITERS = ",;\t|"
_HEAD_CHARACTERS = 2**18
_HEAD_ROWS = 200
_FIELD = r"""(?:^|[;\t|]|{})"? *-?({}) *"?(?=[;\t|]|{}|$)"""
_GROUPED = r"[1-9]\d{0,2}\.\d{3}"
_SURELY_FRACTION = r"\d*\.(?:\d\d?|\d{4,})|(?:0?|\d{4,})\.\d{3}"


class MisreadError(Exception):
    """The table that the reader gave is unlikely to be the file's."""

    def __init__(self, message: str, is_about_layout: bool = True) -> None:
        super().__init__(message)
        self.is_about_layout = is_about_layout


def checked_columns(rows: duckdb.DuckDBPyRelation, options: Options) -> list[duckdb.Expression]:
    """Refuse rows that were misread, and return their columns but for those with neither a name nor a value."""
    _check_delimiter(rows, options)
    _check_years(rows)
    if rows.columns[1:] and all(kind == "VARCHAR" for kind in rows.types):
        _check_repeated_header(rows)
    blank = [] if options.keys() & {"names", "columns"} or options.get("header") is False else _blank(rows, options)
    return [duckdb.SQLExpression(sql_name(name)) for name in rows.columns if name not in blank]


def _check_delimiter(rows: duckdb.DuckDBPyRelation, options: Options) -> None:
    """Where the lines differ in their number of fields, the reader picks a delimiter that none of them has."""
    if "delim" in options:
        return
    if split := [name for name in rows.columns if re.search("[;\t]" if rows.columns[1:] else f"[{_DELIMITERS}]", name)]:
        raise MisreadError(f"A column would be named {split[0][:80]!r}. Name the delimiter with the CSV option delim.")
    if rows.types == ["VARCHAR"] and len(
        rows.filter(f"regexp_matches({sql_name(rows.columns[0])}, '[{_DELIMITERS}]')")
    ):
        raise MisreadError("It would be a single column. If that is right, name the delimiter with the option delim.")


def _check_years(rows: duckdb.DuckDBPyRelation) -> None:
    """The reader takes 01-02-03 for a day of the year 1."""
    for name, kind in zip(rows.columns, rows.types, strict=True):
        if str(kind).startswith(("DATE", "TIMESTAMP")):
            # 0001-01-01 is a usual mark for an unknown date.
            early = rows.filter(f"year({sql_name(name)}) < 100 AND CAST({sql_name(name)} AS DATE) <> DATE '0001-01-01'")
            if len(early):
                raise MisreadError(
                    f"Column {name!r} has dates whose year has two digits, so the order of their parts is not known. "
                    "Give it with a CSV option such as dateformat=%d-%m-%y, or timestampformat if they have times. "
                    "If they are codes, give the column as VARCHAR in the option types.",
                    is_about_layout=False,
                )


def _check_repeated_header(rows: duckdb.DuckDBPyRelation) -> None:
    for name in rows.columns[:_HEAD_ROWS]:
        rows = rows.filter(duckdb.SQLExpression(sql_name(name)) == duckdb.ConstantExpression(name))
    if len(rows):
        raise MisreadError("The header appears again among the rows. Remove it there, or give the parts as files.")


def _blank(rows: duckdb.DuckDBPyRelation, options: Options) -> list[str]:
    """Return the columns with neither a name nor a value. pandas and R leave only the first without a name."""
    unnamed = [name for position, name in enumerate(rows.columns) if re.fullmatch(f"column0*{position}", name)]
    counts = rows.aggregate(", ".join(f"count({sql_name(name)})" for name in unnamed)).fetchall()[0] if unnamed else ()
    blank = [name for name, count in zip(unnamed, counts, strict=True) if not count]
    filled = [name for name in unnamed if name not in blank]
    named = [name for name in rows.columns if name not in unnamed]
    is_index = filled == rows.columns[:1] and len(named) > 0
    has_amounts = any(re.fullmatch(r"-?\d+\.\d+", name) for name in named)
    is_doubtful = has_amounts or (filled and not is_index)
    if len(blank) == len(rows.columns) or (is_doubtful and "header" not in options):
        raise MisreadError(
            "Its first line does not seem to name all the columns. If that line is the header, give the CSV option "
            "header=true. If there is no header, give header=false. If lines come before the header, give skip."
        )
    return blank


def check_points(path: Path, options: Options, name: str) -> None:
    """Refuse a file in which 1.200 may mean 1200: it has semicolons or decimal commas, and no sure decimal point."""
    if options.keys() & {"decimal_separator", "thousands", "all_varchar"}:
        return
    head = _head(path, options)
    has_semicolons = options.get("delim", _likeliest_delimiter(head)) == ";"
    comma = "(?!)" if has_semicolons else ","

    def field(pattern: str) -> re.Match[str] | None:
        return re.search(_FIELD.format(comma, pattern, comma), head, re.MULTILINE)

    has_decimal_commas = re.search(r'(?:,"|\t)-?[\d.]+,(?:\d\d?|\d{4,})(?:"|\t|$)', head, re.MULTILINE)
    if (has_semicolons or has_decimal_commas) and (grouped := field(_GROUPED)) and not field(_SURELY_FRACTION):
        line = options.get("skip", 0) + head.count("\n", 0, grouped.end()) + 1
        raise DmlxError(
            f"In line {line:,} of {name}, {grouped[1]} may be a fraction or {grouped[1].replace('.', '')}. Give the "
            "CSV option decimal_separator=. for a fraction, or else thousands=. and decimal_separator=,"
        )


def layout_fault(path: Path, options: Options) -> str | None:
    """Describe the line that made the reading fail, if it is a title or has another number of fields than most."""
    n_skipped = options.get("skip", 0)
    delimiter = str(options.get("delim") or _likeliest_delimiter(_head(path, options))).replace("\\t", "\t")
    with path.open(encoding="utf-8", newline="") as text:
        try:
            reader = csv.reader(islice(text, n_skipped, None), delimiter=delimiter, quotechar=options.get("quote", '"'))
            lines = ((n_skipped + reader.line_num, fields) for fields in reader)
            head = list(islice(lines, _HEAD_ROWS))
            widths = Counter(len(fields) for _, fields in reversed(head) if len(fields) > 1)
            width = max(widths, key=widths.__getitem__, default=1)
            full = (line for line, fields in head if len(fields) == width and 2 * sum(map(bool, fields)) > width)
            header = next(full, 0)
            if header > head[0][0] and 2 * sum(map(bool, head[0][1])) <= max(2, width):
                return f"The header seems to be line {header}. If so, give the CSV option skip={header - 1}."
            for part in (head, lines):
                for line, fields in part:
                    if fields and len(fields) != width:
                        return (
                            f"Most lines have {width} fields, but line {line:,} has {len(fields)}. Correct it, or give "
                            "a CSV option: skip for lines above the header, delim, quote or escape for another way of "
                            "writing fields, or null_padding=true to fill short lines with missing values."
                        )
        except (csv.Error, IndexError, TypeError, ValueError):  # Python's reader takes fewer dialects than DuckDB's
            pass
    return None


def _head(path: Path, options: Options) -> str:
    """Return the first whole lines after those that are skipped."""
    with path.open(encoding="utf-8") as text:
        return "".join(text.readlines(_HEAD_CHARACTERS)[options.get("skip", 0) :])


def _likeliest_delimiter(head: str) -> str:
    """Return the delimiter that most lines have. Of two that all have, the comma is likelier to be within fields."""
    lines = head.split("\n", _HEAD_ROWS)[:_HEAD_ROWS]
    return max("\t;,|", key=lambda delimiter: sum(delimiter in line for line in lines))
