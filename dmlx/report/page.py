"""One HTML file that needs no network and runs no script. Charts are images, so no text in them can be markup."""

from base64 import b64encode
from typing import NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

import dmlx
from dmlx.plots.drawing import to_svg
from dmlx.plots.exhibits import Chart, Exhibit
from dmlx.report.text import as_text, is_figure_column, score_table


class Section(NamedTuple):
    title: str
    note: str
    exhibits: list[Exhibit]


class Report(NamedTuple):
    title: str
    lead: str
    summaries: dict[str, pd.DataFrame]
    sections: list[Section]


def render(report: Report) -> str:
    environment = Environment(loader=PackageLoader("dmlx.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"as_text": as_text, "as_image": _as_image, "column_kinds": _column_kinds}
    environment.tests |= {"chart": lambda exhibit: isinstance(exhibit, Chart)}
    template = environment.get_template("page.html")
    scores = score_table(report.summaries) if report.summaries else None
    return template.render(report=report, scores=scores, version=dmlx.__version__)


def _column_kinds(frame: pd.DataFrame) -> list[str]:
    return ["figure" if is_figure_column(values) else "text" for _, values in frame.items()]


def _as_image(chart: Chart) -> str:
    return f"data:image/svg+xml;base64,{b64encode(to_svg(chart).encode()).decode()}"
