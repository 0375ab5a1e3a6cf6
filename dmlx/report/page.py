"""The report as one HTML file that needs no network and runs no script. Charts are images, so hold no markup."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

import dmlx
from dmlx.plots.drawing import size_of, to_svg, width_of
from dmlx.plots.palette import NEUTRAL, colour_at, in_colour
from dmlx.plots.specs import Chart, ChartSpec
from dmlx.report.text import as_text, is_figure, is_figure_column
from dmlx.report.verdict import Conclusion
from dmlx.text import printable

_MAX_ROWS = 200
_HALF_PAGE = 54  # characters
_PIXELS_PER_INCH = 96


class Scoreboard(NamedTuple):
    """A table of scores. Each cell is a text and a remark. The first row and the first column are headings."""

    title: str
    grid: Sequence[Sequence[tuple[str, str]]]
    meanings: Mapping[str, str]


class Code(NamedTuple):
    title: str
    text: str


class Section(NamedTuple):
    title: str
    note: str
    report_items: Sequence[ChartSpec | Scoreboard | Code]
    conclusions: Sequence[Conclusion] = ()  # they come before the items
    colour: int | None = None  # the position in the palette of the model that it is about
    is_folded: bool = False  # whether the items are shown only on a click, and in print


class Report(NamedTuple):
    title: str
    subject: str
    answers: Sequence[Conclusion]
    sections: Sequence[Section]
    warnings: Sequence[Conclusion] = ()  # they come before the answers


def render(report: Report) -> str:
    """Return the report as HTML, from the template ``page.html``."""
    environment = Environment(loader=PackageLoader("dmlx.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "text": _text,
        "lines": _lines,
        "image": _image,
        "column_kinds": _column_kinds,
        "kind": _kind,
        "colour": colour_at,
    }
    environment.tests |= {"figure": is_figure, "wide": _is_wide}
    return environment.get_template("page.html").render(report=report, max_rows=_MAX_ROWS, version=dmlx.__version__)


def _text(value: Any) -> str:
    text = printable(as_text(value))
    return text.replace("T", " ") if isinstance(value, np.datetime64) else text  # which lets a time wrap


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _kind(item: object) -> str:
    return "Chart" if isinstance(item, Chart) else type(item).__name__


def _column_kinds(frame: pd.DataFrame) -> list[str]:
    return ["figure" if is_figure_column(values) else "text" for _, values in frame.items()]


def _is_wide(frame: pd.DataFrame) -> bool:
    columns = ([str(name), *values] for name, values in frame.head(_MAX_ROWS).items())
    return sum(2 + max(width_of(_text(value)) for value in column) for column in columns) > _HALF_PAGE


def _image(chart: Chart, colour: int | None) -> dict[str, Any]:
    chart = in_colour(chart, NEUTRAL if colour is None else colour)
    width, height = (round(inches * _PIXELS_PER_INCH) for inches in size_of(chart))
    source = f"data:image/svg+xml;base64,{b64encode(to_svg(chart).encode()).decode()}"
    return {"alt": _text(chart.title), "width": width, "height": height, "src": source}
