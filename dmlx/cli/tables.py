"""Tables as lines of text. In a narrow terminal, text wraps and figures never do: further columns follow below."""

from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import NamedTuple

import pandas as pd
from rich import box
from rich.cells import cell_len
from rich.console import JustifyMethod
from rich.table import Table
from rich.text import Text

from dmlx.report.text import as_text, is_figure_column
from dmlx.text import printable

_GAP = 2
_WIDEST_WORD = 32  # a longer one may be broken


class _Column(NamedTuple):
    header: str
    cells: list[str]
    has_figures: bool

    @property
    def full_width(self) -> int:
        return max(1, *map(cell_len, [self.header, *self.cells]))

    @property
    def least_width(self) -> int:
        """With a word to a line, if it must be."""
        words = [word for text in [self.header, *self.cells] for word in text.split()]
        whole = [cell for cell in self.cells if self.has_figures or cell_len(cell) <= _WIDEST_WORD // 2]
        return max([1, *(min(_WIDEST_WORD, cell_len(word)) for word in words), *map(cell_len, whole)])


def laid_out(frame: pd.DataFrame, room: int | None, figures: Collection[str]) -> Iterator[Table]:
    """`room` is the terminal's width. Without it, each row is one line."""
    columns = [
        _Column(printable(str(name)), list(map(_cell, values.tolist())), is_figure_column(values) or name in figures)
        for name, values in frame.items()
    ]
    for part in [columns] if room is None else _parts(columns, room):
        widths = [column.full_width for column in part] if room is None else _widths(part, room)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, _GAP - 1, 0, 0))
        for column, width in zip(part, widths, strict=True):
            justify: JustifyMethod = "right" if column.has_figures else "left"
            table.add_column(Text(column.header), width=width, justify=justify, overflow="fold")
        for row in zip(*(column.cells for column in part), strict=True):
            table.add_row(*map(Text, row))
        yield table


def _cell(value: object) -> str:
    return "" if value is pd.NA else printable(as_text(value))


def _total(widths: list[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)


def _parts(columns: list[_Column], room: int) -> list[list[_Column]]:
    """Each part begins with the columns that name the rows."""
    keys = columns[:1]
    for column in takewhile(lambda column: not column.has_figures, columns[1:]):
        if len(set(zip(*(key.cells for key in keys), strict=True))) < len(column.cells):
            keys.append(column)
    parts = [list(keys)]
    for column in columns[len(keys) :]:
        if len(parts[-1]) > len(keys) and _total([one.least_width for one in [*parts[-1], column]]) > room:
            parts.append(list(keys))
        parts[-1].append(column)
    return parts


def _widths(columns: list[_Column], room: int) -> list[int]:
    """What room is left goes first to the columns that need least to stop wrapping."""
    widths = [column.least_width for column in columns]
    for at in sorted(range(len(columns)), key=lambda at: columns[at].full_width - widths[at]):
        widths[at] = min(columns[at].full_width, widths[at] + max(0, room - _total(widths)))
    return widths
