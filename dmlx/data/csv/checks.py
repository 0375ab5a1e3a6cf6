"""Signs that the reader took a file for another table than it holds, and the options that would put that right.

Nothing here changes how a file is read. A check refuses, and the option that its message names also turns it off.
"""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress, islice
from pathlib import Path
from typing import Any

import duckdb

from dmlx.data.csv.options import Options
from dmlx.data.sql_syntax import sql_name
from dmlx.errors import DmlxError

_COMPARED_NAMES = 20
_HEAD_CHARACTERS = 2**18
_HEAD_ROWS = 200
_FIELD = r"""(?:^|[;\t|]|{})"? *-?({}) *"?(?=[;\t|]|{}|$)"""
_NUMBER_TYPE = re.compile(r"INT(EGER)?$|BIGNUM|DOUBLE|FLOAT|DECIMAL")
_GROUPED = r"[1-9]\d{0,2}\.\d{3}"
_SURELY_FRACTION = r"\d*\.(?:\d\d?|\d{4,})|(?:0?|\d{4,})\.\d{3}"


class MisreadError(Exception):
    """The table that the reader gave is unlikely to be the file's."""

    def __init__(self, message: str, is_about_layout: bool = True) -> None:
        super().__init__(message)
        self.is_about_layout = is_about_layout


class ReadRows:
    """The table ``csv`` of a connection. Each question about all its columns is one query, since they may be many."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.connection = connection
        self.types: dict[str, str] = {row[0]: row[1] for row in connection.execute("DESCRIBE csv").fetchall()}

    def where(self, condition: str, names: Sequence[str]) -> list[str]:
        """Return those of `names` that meet an aggregate `condition`, in which the column stands as {0}."""
        conditions = ", ".join(condition.format(sql_name(name)) for name in names)
        return (
            list(compress(names, self.connection.execute(f"SELECT {conditions} FROM csv").fetchall()[0]))
            if names
            else []
        )


def checked_columns(rows: ReadRows, options: Options, copies: Sequence[Path]) -> list[str]:
    """Refuse rows that were misread, and return their columns but for those with neither a name nor a value."""
    names = list(rows.types)
    if "delim" not in options:
        _check_delimiter(names, options, copies)
    _check_years(rows)
    if names[1:] and set(rows.types.values()) == {"VARCHAR"}:
        _check_repeated_header(rows)
    blank = [] if options.keys() & {"names", "columns"} or options.get("header") is False else _blank(rows, options)
    return [name for name in names if name not in blank]


def _check_delimiter(names: list[str], options: Options, copies: Sequence[Path]) -> None:
    """Where the lines differ in their number of fields, the reader picks a delimiter that none of them has."""
    if split := [name for name in names if re.search("[;\t]" if names[1:] else "[,;\t|]", name)]:
        raise MisreadError(f"A column would be named {split[0][:80]!r}. Name the delimiter with the CSV option delim.")
    if len(names) == 1 and any(layout_fault(copy, options) for copy in copies):
        raise MisreadError("It would be a single column. If that is right, name the delimiter with the option delim.")


def _check_years(rows: ReadRows) -> None:
    """The reader takes 01-02-03 for a day of the year 1. But 0001-01-01 is a usual mark for an unknown date."""
    dates = [name for name, kind in rows.types.items() if kind.startswith(("DATE", "TIMESTAMP"))]
    if early := rows.where("bool_or({0} >= DATE '0001-01-02' AND {0} < DATE '0100-01-01')", dates):
        raise MisreadError(
            f"Column {early[0]!r} has dates whose year has two digits, so the order of their parts is not known. Give "
            "it with a CSV option such as dateformat=%d-%m-%y, or timestampformat if they have times. If they are "
            "codes, give the column as VARCHAR in the option types.",
            is_about_layout=False,
        )


def _check_repeated_header(rows: ReadRows) -> None:
    names = list(rows.types)[:_COMPARED_NAMES]
    is_header = " AND ".join(f"{sql_name(name)} = ?" for name in names)
    if rows.connection.execute(f"SELECT 1 FROM csv WHERE {is_header} LIMIT 1", names).fetchall():
        raise MisreadError("The header appears again among the rows. Remove it there, or give the parts as files.")


def _blank(rows: ReadRows, options: Options) -> list[str]:
    """Return the columns with neither a name nor a value. pandas and R leave only the first without a name."""
    names = list(rows.types)
    unnamed = [name for position, name in enumerate(names) if _number_of_unnamed(name) == position]
    blank = rows.where("count({0}) = 0", unnamed)
    filled = [name for name in unnamed if name not in blank]
    is_index = filled == names[:1] and len(unnamed) < len(names)
    has_amounts = any(re.fullmatch(r"-?\d+\.\d+", name) for name in names)
    is_doubtful = has_amounts or (filled and not is_index)
    if len(blank) == len(names) or (is_doubtful and "header" not in options):
        raise MisreadError(
            "Its first line does not seem to name all the columns. If that line is the header, give the CSV option "
            "header=true. If there is no header, give header=false. If lines come before the header, give skip."
        )
    return blank


def _number_of_unnamed(name: str) -> int | None:
    """The reader calls a column without a name by its position, as in column07."""
    return int(number[1]) if (number := re.fullmatch(r"column([0-9]+)", name)) else None


def check_grouping(rows: ReadRows, options: Options, texts: str, values: list[Any]) -> None:
    """Refuse numbers with a misplaced separator of thousands, which the reader removes wherever it stands.

    `texts` is SQL for the same rows as text, and `values` are bound in it.
    """
    numbers = [name for name, kind in rows.types.items() if _NUMBER_TYPE.search(kind)]
    if not numbers:
        return
    separator = f"\\x{{{ord(options['thousands'][0]):x}}}"
    # A separator comes before three digits or, as in India, before two and another separator.
    whole_part = rf" *[-+]?[1-9]\d{{0,2}}({separator}\d\d\d?)*{separator}\d{{3}}"
    grouped = rf"{whole_part}([^\d{separator}][^{separator}]*)?|[^{separator}]*"
    firsts = ", ".join(
        f"min({name}) FILTER (NOT regexp_full_match({name}, '{grouped}'))" for name in map(sql_name, numbers)
    )
    misplaced = rows.connection.execute(f"SELECT {firsts} FROM {texts}", values).fetchall()[0]
    for name, text in zip(numbers, misplaced, strict=True):
        if text is not None:
            raise MisreadError(
                f"Column {name!r} has {text!r}, which does not group its digits as the CSV option thousands says. "
                "Correct that option, or give the column as VARCHAR or DATE in the option types.",
                is_about_layout=False,
            )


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
            widths = Counter(len(fields) for _, fields in head if fields)
            width = max(widths, key=lambda n_fields: (widths[n_fields], n_fields))
            if width == 1:
                return None
            if (header := _header_line(head, width)) > head[0][0]:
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


def _header_line(head: list[tuple[int, list[str]]], width: int) -> int:
    """Return the first line of `width` fields that is mostly filled, or 0 if it has a number and so is no header."""
    n_filled = {line: sum(map(bool, fields[1:])) for line, fields in head if len(fields) == width}
    most = max(n_filled.values())
    line, fields = next((entry for entry in head if 2 * n_filled.get(entry[0], 0) > most), head[0])
    return 0 if any(re.fullmatch(r"[-\d.,]+", field) for field in fields) else line


def _head(path: Path, options: Options) -> str:
    """Return the first whole lines after those that are skipped."""
    with path.open(encoding="utf-8") as text:
        return "".join(text.readlines(_HEAD_CHARACTERS)[options.get("skip", 0) :])


def _likeliest_delimiter(head: str) -> str:
    """Return the delimiter that most lines have. Of two that all have, the comma is likelier to be within fields."""
    lines = head.split("\n", _HEAD_ROWS)[:_HEAD_ROWS]
    return max("\t;,|", key=lambda delimiter: sum(delimiter in line for line in lines))
