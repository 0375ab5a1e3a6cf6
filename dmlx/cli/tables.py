"""Laying out a table. In a narrow terminal, text wraps but numbers never do, and further columns follow below."""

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
_MAX_WORD_WIDTH = 32  # a longer one may be broken


class _TextColumn(NamedTuple):
    header: str
    cells: list[str]
    has_figures: bool

    @property
    def full_width(self) -> int:
        return max(1, *map(cell_len, [self.header, *self.cells]))

    @property
    def min_width(self) -> int:
        """The narrowest width that breaks no word, number or short cell."""
        words = [word for text in [self.header, *self.cells] for word in text.split()]
        whole = [cell for cell in self.cells if self.has_figures or cell_len(cell) <= _MAX_WORD_WIDTH // 2]
        return max([1, *(min(_MAX_WORD_WIDTH, cell_len(word)) for word in words), *map(cell_len, whole)])


def lay_out(frame: pd.DataFrame, max_width: int | None, figures: Collection[str]) -> Iterator[Table]:
    """Yield the frame as tables no wider than `max_width`. Without that, there is one table with a line a row."""
    columns = [
        _TextColumn(
            printable(str(name)), list(map(_cell, values.tolist())), is_figure_column(values) or name in figures
        )
        for name, values in frame.items()
    ]
    for part in [columns] if max_width is None else _parts(columns, max_width):
        widths = [column.full_width for column in part] if max_width is None else _widths(part, max_width)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, _GAP - 1, 0, 0))
        for column, width in zip(part, widths, strict=True):
            justify: JustifyMethod = "right" if column.has_figures else "left"
            table.add_column(Text(column.header), width=width, justify=justify, overflow="fold")
        for row in zip(*(column.cells for column in part), strict=True):
            table.add_row(*map(Text, row))
        yield table


def _cell(value: object) -> str:
    return "" if value is pd.NA else printable(as_text(value))


def _total_width(widths: list[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)


def _parts(columns: list[_TextColumn], max_width: int) -> list[list[_TextColumn]]:
    """Split the columns into groups that each fit the width. Every group repeats the columns that name the rows."""
    keys = columns[:1]
    for column in takewhile(lambda column: not column.has_figures, columns[1:]):
        if len(set(zip(*(key.cells for key in keys), strict=True))) < len(column.cells):
            keys.append(column)
    parts = [list(keys)]
    for column in columns[len(keys) :]:
        if len(parts[-1]) > len(keys) and _total_width([one.min_width for one in [*parts[-1], column]]) > max_width:
            parts.append(list(keys))
        parts[-1].append(column)
    return parts


def _widths(columns: list[_TextColumn], max_width: int) -> list[int]:
    """Return the columns' widths. Spare width goes first to the columns that need the least to stop wrapping."""
    widths = [column.min_width for column in columns]
    for index in sorted(range(len(columns)), key=lambda index: columns[index].full_width - widths[index]):
        widths[index] = min(columns[index].full_width, widths[index] + max(0, max_width - _total_width(widths)))
    return widths
