"""The page ``/dmlx`` of the scheduler's dashboard. It is rendered on the scheduler, and fetches itself every second."""

import secrets
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import distributed
import jinja2
from tornado import web

from dmlx.cluster import steps
from dmlx.cluster.status import ACTIVE, CurveStatus, RunStatus
from dmlx.engine import _dask_compat
from dmlx.engine.connection import PAGE
from dmlx.text import printable

_ENDED_IN_FULL = 3  # older runs that have ended get one line each

# The size of a chart's plotting area
_WIDTH = 300
_HEIGHT = 110


class _CurveChart(NamedTuple):
    title: str
    lines: list[tuple[str, str, float]]  # label, SVG points, last value
    steps: tuple[int, int]  # the least and the greatest
    values: tuple[float, float]


def serve_page(scheduler: distributed.Scheduler, statuses: Callable[[], list[RunStatus]]) -> None:
    """Add the page to the scheduler's dashboard."""
    _dask_compat.add_dashboard_page(scheduler, PAGE, _PageHandler, {"statuses": statuses})


class _PageHandler(web.RequestHandler):
    def initialize(self, statuses: Callable[[], list[RunStatus]]) -> None:
        self._statuses = statuses

    def get(self) -> None:
        runs = self._statuses()
        nonce = secrets.token_hex()
        ended = [run["id"] for run in runs if run["state"] not in ACTIVE]
        brief = set(ended[_ENDED_IN_FULL:]) - set(self.get_arguments("run"))
        runs.sort(key=lambda run: run["state"] not in ACTIVE)
        policy = f"default-src 'self'; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'"
        self.set_header("Content-Security-Policy", policy)
        self.write(_template().render(runs=runs, brief=brief, nonce=nonce))


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, finalize=_visible, trim_blocks=True, lstrip_blocks=True)
    environment.globals |= {"charts": _charts, "texts": steps, "width": _WIDTH, "height": _HEIGHT}
    return environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))


def _visible(value: object) -> object:
    """Escape the control characters in a text of the page, so that none can hide or reorder the others."""
    return "\n".join(map(printable, value.split("\n"))) if isinstance(value, str) else value


def _charts(curves: list[CurveStatus]) -> list[_CurveChart]:
    """Return a chart for each model and measure, with a line for each fold."""
    groups = defaultdict(list)
    for curve in curves:
        groups[": ".join([*curve["path"][:1], curve["name"]])].append(curve)
    return [_chart(title, group) for title, group in groups.items()]


def _chart(title: str, curves: list[CurveStatus]) -> _CurveChart:
    numbers, values = zip(*(point for curve in curves for point in curve["points"]), strict=True)
    first, last = min(numbers), max(numbers)
    low, high = min(values), max(values)

    def svg_point(step: int, value: float) -> str:
        x = _WIDTH * (step - first) / (last - first or 1)
        y = _HEIGHT * (high - value) / (high - low or 1)
        return f"{x:.1f},{y:.1f}"

    lines = []
    for curve in curves:
        if points := curve["points"]:
            # A line of one point would not show, so the first comes twice.
            polyline = " ".join(svg_point(*point) for point in [points[0], *points])
            lines.append((", ".join(curve["path"][1:]), polyline, points[-1][1]))
    return _CurveChart(title, lines, (first, last), (low, high))
