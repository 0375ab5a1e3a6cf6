"""Numbers and dates that are written as text: their common spellings, and the SQL that reads each.

A sample proposes spellings for a column, and one pass tries them on all its rows. The SQL is strict: it turns the
column's marks for a missing value into null, and fails on any other text that it cannot read.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data import expressions
from dmlx.data.pieces import fold_pieces
from dmlx.data.sql_syntax import sql_name
from dmlx.data.table import Table

_MIN_SHARE_READ = 0.9
_MAX_MARKS = 16

_MISSING_MARK = (
    r"(?i)^ *(|#?n/?a|n\.a\.|nan|nat|<na>|null|\\n|nil|none|missing|unknown|not available|\?|-+|\.|0000-00-00[ 0:]*) *$"
)
# A cast would lose a postcode's zeros, a telephone number's plus, or a long id's last digits.
_CODE = r"^ *(0\d+|\+\d{9,}|-?\d{16,}) *$"
_PLAIN_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_UNITS = "$€£¥₹%"

_ISO_DATE = r"\d{4}-\d\d?-\d\d?"
_ISO_TIME = r"[T ]\d\d?:\d\d(:\d\d(\.\d+)?)?"
_ISO_ZONE = r"(Z| UTC|[-+]\d\d(:?\d\d)?)"
_NAMED_MONTH_DATES = ["%d %b %Y", "%d-%b-%Y", "%d/%b/%Y", "%d%b%Y", "%b %d, %Y", "%b %d %Y", "%b-%d-%Y", "%Y-%b-%d"]
_WEEKDAY_DATES = ["%a, %d %b %Y", "%a %d %b %Y", "%a, %b %d, %Y", "%a %b %d %Y", "%A, %B %d, %Y", "%A, %d %B %Y"]
_MONTHS = ["%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%b-%Y"]
_CLOCKS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%I:%M%p", "%H:%M:%S %z", "%H:%M:%S%z"]
_WHOLE_TIMESTAMPS = [
    "%Y%m%d%H%M%S",
    "%Y%m%dT%H%M%S",
    "%Y%m%dT%H%M%SZ",
    "%Y-%m-%d %H:%M:%S %z",
    "%Y-%m-%d %I:%M:%S %p",
    "%Y-%m-%d %I:%M %p",
    "%a %b %d %H:%M:%S %Y",
    "%a %b %d %H:%M:%S %z %Y",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%d/%b/%Y:%H:%M:%S %z",
    "%d%b%Y:%H:%M:%S",
]
_FIELD_PATTERNS = {
    **dict.fromkeys("dmHI", r"\d\d?"),
    **dict.fromkeys("MSy", r"\d\d"),
    **dict.fromkeys("ab", "[A-Za-z]{3}"),
    **dict.fromkeys("AB", "[A-Za-z]{3,9}"),
    "Y": r"\d{4}",
    "f": r"\d{1,6}",
    "p": "[AaPp][Mm]",
    "z": r"[-+]\d\d(:?\d\d)?",
}


class Spelling(NamedTuple):
    """One way to write numbers or dates."""

    holds: Literal["numbers", "dates"]
    pattern: str  # a regular expression for a whole text
    template: str  # SQL that reads such a text, which stands in it as {}
    order: str = ""  # such as "day first", if the same texts could be read in another order

    @property
    def is_all_digits(self) -> bool:
        """Whether these are dates such as 20240131, which could also be codes."""
        return "%Y%m%d" in self.template

    def read(self, texts: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return the texts' values, with null for those that are not spelt this way."""
        matching = pc.if_else(_matches(texts, self.pattern), texts, None)
        values = _lenient_expression(self.template)(pa.table({"text": matching}))
        return pc.if_else(pc.is_finite(values), values, None) if self.holds == "numbers" else values

    def sql(self, column: pa.Field, missing_marks: Iterable[str]) -> str:
        """Return the expression that reads `column`."""
        source = sql_name(column.name) if pa.types.is_string(column.type) else f"decode({sql_name(column.name)})"
        for mark in sorted(missing_marks):
            source = f"NULLIF({source}, '{mark}')"
        return self.template.replace("{}", source)


class SpellingTrial(NamedTuple):
    """How some spellings fared on all the rows of a column."""

    unread: dict[Spelling, str | None]  # for each spelling, the first text that it cannot read
    missing_marks: frozenset[str]
    has_codes: bool

    @property
    def fitting(self) -> list[Spelling]:
        """The simplest spelling that reads every row, or one for each order of day and month that does."""
        by_order: dict[str, Spelling] = {}
        for spelling, text in self.unread.items():
            if text is None:
                by_order.setdefault(spelling.order, spelling)
        return list(by_order.values())


def without_missing_marks(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the texts with null in place of blanks and of marks such as "N/A"."""
    return pc.if_else(pc.match_substring_regex(texts, _MISSING_MARK), None, texts)


def has_codes(texts: pa.ChunkedArray) -> bool:
    """Return whether some text is digits that a number would not preserve."""
    return _share(pc.match_substring_regex(texts, _CODE)) > 0


def propose(texts: pa.ChunkedArray) -> list[Spelling]:
    """Return the spellings to try on a column, the likeliest first, or none unless they read most of these texts."""
    written = without_missing_marks(texts).drop_null()
    if _share(pc.match_substring_regex(written, r"\d")) < _MIN_SHARE_READ:
        return []
    distinct = pa.chunked_array([written.unique()])
    for spellings in (_date_spellings(distinct), _number_spellings(distinct)):
        read = {
            spelling: distinct.filter(spelling.read(distinct).is_valid())
            for spelling in spellings
            if _share(_matches(distinct, spelling.pattern))
        }
        readable = pa.chunked_array([chunk for texts in read.values() for chunk in texts.chunks], pa.string())
        if _share(pc.is_in(written, readable)) >= _MIN_SHARE_READ:
            ranked = sorted((spelling for spelling in read if len(read[spelling])), key=lambda key: -len(read[key]))
            return [_with_fitted_century(spelling, read[spelling]) for spelling in ranked]
    return []


def _with_fitted_century(spelling: Spelling, texts: pa.ChunkedArray) -> Spelling:
    """Return the spelling with the change of century at the widest gap between the two-digit years.

    `strptime` reads 69 as 1969 and 68 as 2068, which would put some dates of birth in the future.
    """
    if "%y" not in spelling.template or _share(pc.match_substring_regex(texts, r"(^|[^-+\d]|\w-)\d{4}")):
        return spelling
    years = np.unique(pc.year(spelling.read(texts)))
    gaps = np.diff(years, append=years[0] + 100)
    widest = gaps.argmax()
    if gaps[widest] <= 2 * gaps[-1]:
        return spelling
    latest = years[widest] + gaps[widest] // 2
    date = spelling.template
    return spelling._replace(template=f"{date} - to_years(CASE WHEN year({date}) > {latest} THEN 100 ELSE 0 END)")


def try_on_all_rows(table: Table, proposed: Mapping[str, Sequence[Spelling]]) -> dict[str, SpellingTrial]:
    """Try the spellings that are proposed for each column, in one pass."""
    if not proposed:
        return {}
    trials = table.plan.pieces(list(proposed)).map(fold_pieces, _try_on_piece, _merge, proposed)
    return engine.compute_one(trials.reduce("table-spellings", _merge))


def _try_on_piece(rows: pa.Table, proposed: Mapping[str, Sequence[Spelling]]) -> dict[str, SpellingTrial]:
    """Worker code: try the proposed spellings on the distinct texts of one piece."""
    trials = {}
    for name, spellings in proposed.items():
        distinct = rows[name].unique().drop_null()
        if not pa.types.is_string(distinct.type):
            distinct = pa.array([value.decode(errors="replace") for value in distinct.to_pylist()], pa.string())
        texts = pa.chunked_array([distinct])
        is_mark = pc.match_substring_regex(texts, _MISSING_MARK)
        written = texts.filter(pc.invert(is_mark))
        unread = {spelling: _first(written.filter(spelling.read(written).is_null())) for spelling in spellings}
        marks = frozenset(texts.filter(is_mark).to_pylist())
        trials[name] = _with_few_marks(SpellingTrial(unread, marks, has_codes(written)))
    return trials


def _merge(earlier: dict[str, SpellingTrial], later: dict[str, SpellingTrial]) -> dict[str, SpellingTrial]:
    merged = {}
    for name, first in earlier.items():
        second = later[name]
        unread = {key: second.unread[key] if text is None else text for key, text in first.unread.items()}
        trial = SpellingTrial(unread, first.missing_marks | second.missing_marks, first.has_codes or second.has_codes)
        merged[name] = _with_few_marks(trial)
    return merged


def _with_few_marks(trial: SpellingTrial) -> SpellingTrial:
    """Limit the marks for a missing value, since the SQL names each. A further mark counts as unread text."""
    marks = sorted(trial.missing_marks)
    if len(marks) <= _MAX_MARKS:
        return trial
    unread: dict[Spelling, str | None] = dict.fromkeys(trial.unread, marks[_MAX_MARKS])
    return SpellingTrial(unread, frozenset(marks[: _MAX_MARKS + 1]), trial.has_codes)


def _number_spellings(texts: pa.ChunkedArray) -> Iterator[Spelling]:
    """Yield plain numbers, and those with grouped digits, a decimal comma, or a currency or per cent sign."""
    points_group_digits = _points_group_digits(texts)
    if not points_group_digits:
        yield Spelling("numbers", _PLAIN_NUMBER, "CAST({} AS DOUBLE)")
    source = "{}"
    unit = max(_UNITS, key=lambda sign: _share(pc.match_substring(texts, sign)))
    if _share(pc.match_substring(texts, unit)):
        source = f"replace({source}, '{unit}', '')"
        if not points_group_digits:
            yield Spelling("numbers", _with_unit(_PLAIN_NUMBER, unit), f"CAST({source} AS DOUBLE)")
    # \pZ is any space, such as the no-break one of a French spreadsheet.
    for separator, point in ((",", "."), (".", ","), (" ", ","), (" ", "."), (r"\pZ", ","), (r"\pZ", ".")):
        if points_group_digits and point == ".":
            continue
        pattern = rf"[-+]?([1-9]\d{{0,2}}([{separator}]\d{{3}})+|\d+)([{point}]\d+)?"
        # Only a separator before three digits goes, so that the cast fails on one in any other place.
        digits = rf"regexp_replace({source}, '[{separator}](\d\d\d)', '\1', 'g')"
        digits = digits if point == "." else f"replace({digits}, ',', '.')"
        yield Spelling("numbers", pattern if source == "{}" else _with_unit(pattern, unit), f"CAST({digits} AS DOUBLE)")


def _points_group_digits(texts: pa.ChunkedArray) -> bool:
    """Return whether these are like 950 and 1.200. Fractions would all have a point, or vary in their digits."""
    digits = pc.replace_substring_regex(texts, f"[-+ {_UNITS}]", "")
    n_grouped, n_hundreds, n_small = (
        pc.sum(_matches(digits, pattern)).as_py() for pattern in (r"[1-9]\d{0,2}(\.\d{3})+", r"[1-9]\d\d", r"\d\d?")
    )
    return bool(n_grouped and n_hundreds) and n_grouped + n_hundreds + n_small == len(texts)


def _with_unit(number: str, unit: str) -> str:
    return f"(-?[{unit}] ?)?{number}( ?[{unit}])?"


def _date_spellings(texts: pa.ChunkedArray) -> Iterator[Spelling]:
    yield Spelling("dates", _ISO_DATE, "CAST({} AS DATE)")
    yield Spelling("dates", f"{_ISO_DATE}({_ISO_TIME})?", "CAST({} AS TIMESTAMP)")
    yield Spelling("dates", f"{_ISO_DATE}({_ISO_TIME}{_ISO_ZONE}?)?", "CAST({} AS TIMESTAMPTZ)")
    for month in _MONTHS:
        yield _by_formats(_variants(month))
    for timestamp in _WHOLE_TIMESTAMPS:
        yield _by_formats([timestamp])
    for order, formats in _date_formats(texts):
        yield _by_formats(formats, order)
        if not _share(_matches(texts, f"({_pattern_of(formats)}),? .+")):
            continue
        endings = [
            f"{gap}{clock}"
            for gap in (" ", ", ")
            for clock in _CLOCKS
            if _share(_matches(texts, f".+[^,]{_pattern_of([gap + clock])}"))
        ]
        # Spreadsheets leave out the time at midnight.
        yield _by_formats([date + ending for ending in [*endings, ""] for date in formats], order)


def _date_formats(texts: pa.ChunkedArray) -> Iterator[tuple[str, list[str]]]:
    """Yield each spelling of a day as `strptime` formats, with the order of its fields if that is ambiguous."""
    yield "", ["%Y%m%d"]
    for date in _NAMED_MONTH_DATES + _WEEKDAY_DATES:
        yield "", _variants(date)
    for gap in "/-.":
        yield "", [f"%Y{gap}%m{gap}%d"]
        yield "month first", _variants(f"%m{gap}%d{gap}%Y")
        yield "day first", _variants(f"%d{gap}%m{gap}%Y")
        if _could_start_with_short_year(texts, gap):
            yield "year first", [f"%y{gap}%m{gap}%d"]


def _variants(date: str) -> list[str]:
    """Return the format with short and long years and months. %y comes first, since %Y reads 20 as the year 20."""
    has_short_year = "%d" in date and date.endswith("%Y")
    by_year = [date.replace("%Y", "%y"), date] if has_short_year else [date]
    return list(dict.fromkeys(variant for short in by_year for variant in (short, short.replace("%b", "%B"))))


def _could_start_with_short_year(texts: pa.ChunkedArray, gap: str) -> bool:
    """Return whether texts like 24/01/15 may start with the year. A table rarely has more years than days."""
    fields = pc.extract_regex(texts, rf"^ *(?P<first>\d\d)[{gap}]\d\d[{gap}](?P<last>\d\d)(?:[ ,]|$)").drop_null()
    n_first, n_last = (pc.count_distinct(field).as_py() for field in fields.flatten())
    return n_first < n_last


def _by_formats(formats: list[str], order: str = "") -> Spelling:
    listed = ", ".join(f"'{date_format}'" for date_format in formats)
    template = f"strptime({{}}, {listed if len(formats) == 1 else f'[{listed}]'})"
    has_time = any("%M" in date_format for date_format in formats)
    return Spelling("dates", _pattern_of(formats), template if has_time else f"CAST({template} AS DATE)", order)


def _pattern_of(formats: Sequence[str]) -> str:
    """Return a regular expression for the formats. It is stricter than `strptime` where digits could be a code."""
    patterns = []
    for date_format in formats:
        fields = dict(_FIELD_PATTERNS)
        if "%m%d" in date_format or "%d" not in date_format or ".%y" in date_format:
            fields |= {**dict.fromkeys("dm", r"\d\d"), "Y": r"(19|20)\d\d"}
        if "%H%M" in date_format:
            fields["H"] = r"\d\d"
        parts = re.split("%(.)", date_format)  # literal text and the letters of fields, in turn
        parts[::2] = [literal.replace(".", r"\.") for literal in parts[::2]]
        parts[1::2] = [fields[letter] for letter in parts[1::2]]
        patterns.append("".join(parts))
    return "|".join(patterns)


@lru_cache(maxsize=256)
def _lenient_expression(template: str) -> expressions.Expression:
    return expressions.parse(f"TRY({template.replace('{}', 'text')})", pa.schema([("text", pa.string())]))


def _matches(texts: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(texts, f"^ *({pattern}) *$")


def _share(flags: pa.ChunkedArray) -> float:
    return pc.mean(flags).as_py() or 0.0


def _first(texts: pa.ChunkedArray) -> str | None:
    return texts[0].as_py() if len(texts) else None
