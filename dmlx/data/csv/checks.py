"""Signs in the reader's result that it is not the file's table, and the options that would put that right.

Nothing here parses a file or changes how it is read. A check refuses, and names an option that also turns it off.
"""

import re

from dmlx.data.csv.options import Options, has_given_type
from dmlx.data.csv.reader import Reader, ReadRows
from dmlx.data.sql_syntax import sql_name

_COMPARED_NAMES = 20
_DELIMITERS = ",;\t|"
_NUMBER_TYPE = re.compile(r"INT(EGER)?$|BIGNUM|DOUBLE|FLOAT|DECIMAL")
_GROUPED = r" *-?[1-9]\d{0,2}\.\d{3} *"
_SURELY_FRACTION = r" *-?(\d*\.(\d\d?|\d{4,})|(0?|\d{4,})\.\d{3}) *"
_HAS_DECIMAL_COMMA = r"bool_or(regexp_full_match({0}, '-?[\d.]+,(\d\d?|\d{{4,}})'))"


class MisreadError(Exception):
    """The table that the reader gave is unlikely to be the file's."""

    def __init__(self, message: str, is_about_layout: bool = True) -> None:
        super().__init__(message)
        self.is_about_layout = is_about_layout


def checked_columns(reader: Reader, rows: ReadRows, options: Options) -> list[str]:
    """Refuse rows that were misread, and return their columns but for those with neither a name nor a value."""
    names = list(rows.types)
    if "delim" not in options:
        _check_delimiter(reader, rows)
    _check_years(rows)
    _check_totals(rows, options)
    if names[1:] and set(rows.types.values()) == {"VARCHAR"}:
        _check_repeated_header(rows)
    blank = [] if options.keys() & {"names", "columns"} or options.get("header") is False else _blank(rows, options)
    if options.get("thousands") and "columns" not in options:
        _check_grouping(reader, rows, options["thousands"])
    elif not options.keys() & {"decimal_separator", "thousands"}:
        _check_points(reader, rows, options)
    return [name for name in names if name not in blank]


def _check_delimiter(reader: Reader, rows: ReadRows) -> None:
    """Where the lines differ in their number of fields, the reader picks a delimiter that none of them has."""
    names = list(rows.types)
    advice = "If lines come before the header, give the CSV option skip. Otherwise name the delimiter, with delim."
    if split := [name for name in names if re.search("[;\t]" if names[1:] else f"[{_DELIMITERS}]", name)]:
        raise MisreadError(f"A column would be named {split[0][:80]!r}. {advice}")
    if len(names) == 1:
        others = _DELIMITERS.replace(reader.each_file()[0].delimiter(), "")
        if rows.where(f"avg(regexp_matches({{0}}::VARCHAR, '[{others}]')::INTEGER) >= 0.5", names):
            raise MisreadError(f"It would be the single column {names[0][:80]!r}. {advice}")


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


def _check_totals(rows: ReadRows, options: Options) -> None:
    """A spreadsheet's row of totals would be a huge outlier. Chance hardly ever gives one after ten amounts."""
    numbers = [name for name, kind in rows.types.items() if kind in ("BIGINT", "DOUBLE")]
    numbers = [name for name in numbers if not has_given_type(options, name)]
    halves = rows.where("count_if({0} > 0) > 10 AND abs(2 * max({0})::DOUBLE / sum({0}) - 1) < 1e-9", numbers)
    if totals := rows.where("arg_max_null({0}, rowid) = max({0})", halves):
        raise MisreadError(
            f"Its last row seems to hold totals: in column {totals[0]!r}, it is the sum of the others. Remove that "
            "row. If it is data, give that column's type in the CSV option types.",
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
            "header=true. If there is no header, give header=false. If lines come before the header, give their "
            f"number, as in skip={options.get('skip', 0) + 1 + _first_full_row(rows, filled)}."
        )
    return blank


def _first_full_row(rows: ReadRows, names: list[str]) -> int:
    """Return the position of the first row with values in `names`. Under a title, that row is the header."""
    is_full = " AND ".join(["true", *(f"{sql_name(name)} IS NOT NULL" for name in names[:_COMPARED_NAMES])])
    positions = rows.connection.execute(f"SELECT list_position(list({is_full}), true) FROM (FROM csv LIMIT 100)")
    return (positions.fetchall()[0][0] or 1) - 1


def _number_of_unnamed(name: str) -> int | None:
    """The reader calls a column without a name by its position, as in column07."""
    return int(number[1]) if (number := re.fullmatch(r"column([0-9]+)", name)) else None


def _check_grouping(reader: Reader, rows: ReadRows, thousands: str) -> None:
    """The reader removes a separator of thousands wherever it stands."""
    numbers = [name for name, kind in rows.types.items() if _NUMBER_TYPE.search(kind)]
    separator = f"\\x{{{ord(thousands[0]):x}}}"
    # A separator comes before three digits or, as in India, before two and another separator.
    whole_part = rf" *[-+]?[1-9]\d{{0,2}}({separator}\d\d\d?)*{separator}\d{{3}}"
    grouped = rf"{whole_part}([^\d{separator}][^{separator}]*)?|[^{separator}]*"
    for file in reader.each_file():
        if misplaced := file.first_text(numbers, grouped, is_match=False):
            name, text = misplaced
            raise MisreadError(
                f"Column {name!r} has {text!r}, which does not group its digits as the CSV option thousands says. "
                "Correct that option, or give the column as VARCHAR or DATE in the option types.",
                is_about_layout=False,
            )


def _check_points(reader: Reader, rows: ReadRows, options: Options) -> None:
    """1.200 may mean 1200 in a file that has semicolons or decimal commas, and no sure decimal point."""
    floats = [name for name, kind in rows.types.items() if kind == "DOUBLE"]
    if not floats or "columns" in options:
        return
    texts = [name for name, kind in rows.types.items() if kind == "VARCHAR"]
    has_decimal_commas = rows.where(_HAS_DECIMAL_COMMA, texts, in_head=True)
    for file in reader.each_file():
        if (
            (has_decimal_commas or file.delimiter() == ";")
            and not file.first_text(floats, _SURELY_FRACTION)
            and (grouped := file.first_text(floats, _GROUPED))
        ):
            name, text = grouped
            raise MisreadError(
                f"In column {name!r}, {text} may be a fraction or {text.replace('.', '')}. Give the CSV option "
                "decimal_separator=. for a fraction, or else thousands=. and decimal_separator=,",
                is_about_layout=False,
            )
