"""Charts as Matplotlib figures. Names and labels are users' text, so none is read as mathematics."""

from functools import singledispatch
from io import BytesIO, StringIO
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dmlx.plots.exhibits import Bars, Chart, Histogram, Intervals, Lines, Matrix

_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "dmlx",
    "svg.fonttype": "none",  # the browser's fonts cover scripts that Matplotlib's does not
}
_MOST_BARS, _MOST_LEGEND_ENTRIES, _MOST_NAMED_CELLS, _MOST_WRITTEN_CELLS, _LONGEST_NAME = 20, 12, 30, 10, 28
_MOST_INTERVALS, _MOST_HISTOGRAM_BINS = 30, 40


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a figure by itself only if pyplot made it."""
        image = BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def draw(*charts: Chart, titled: bool = True) -> Figure:
    """One figure, with the charts two abreast."""
    n_columns, n_rows = min(2, len(charts)), -(-len(charts) // 2)
    height = max(map(_height, charts))
    with mpl.rc_context(_STYLE):
        figure = _Figure(figsize=(5.2 * n_columns, height * n_rows), layout="constrained")
        for place, chart in enumerate(charts, 1):
            axes = figure.add_subplot(n_rows, n_columns, place)
            _draw_on(chart, axes)
            if titled:
                axes.set_title(chart.title, wrap=True)
    return figure


def _height(chart: Chart) -> float:
    """In inches."""
    return 1.4 + 0.2 * min(len(chart.names), _MOST_INTERVALS) if isinstance(chart, Intervals) else 4.0


def to_svg(chart: Chart) -> str:
    """The chart without its title."""
    text = StringIO()
    with mpl.rc_context(_STYLE):
        draw(chart, titled=False).savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def _short(name: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in name)
    return printable if len(printable) <= _LONGEST_NAME else f"{printable[: _LONGEST_NAME - 1]}…"


@singledispatch
def _draw_on(chart: Chart, axes: Axes) -> None:
    raise TypeError(f"{type(chart).__name__} is not a chart.")


@_draw_on.register
def _draw_lines(chart: Lines, axes: Axes) -> None:
    if chart.diagonal:
        axes.plot([0, 1], [0, 1], "--", color="0.7", linewidth=1)
    named = {}
    for name, (x, y, *band) in chart.curves.items():
        (named[name],) = axes.plot(x, y, linewidth=1.4, marker="o" if len(x) <= 20 else None, markersize=3)
        if band:
            axes.fill_between(x, *band, color=named[name].get_color(), alpha=0.2, linewidth=0)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    for axis, is_log in ((axes.xaxis, chart.log_x), (axes.yaxis, chart.log_y)):
        if is_log:
            axes.set(**{f"{axis.axis_name}scale": "log"})
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    named.pop("", None)
    if 0 < len(named) <= _MOST_LEGEND_ENTRIES:
        axes.legend(named.values(), [f" {_short(name)}" for name in named], frameon=False)


@_draw_on.register
def _draw_bars(chart: Bars, axes: Axes) -> None:
    shown = np.argsort(-np.abs(chart.values), kind="stable")[:_MOST_BARS]
    shown = shown[np.argsort(chart.values[shown], kind="stable")]
    places = np.arange(len(shown))
    axes.barh(places, chart.values[shown])
    if chart.interval is not None:
        axes.hlines(places, chart.interval[0][shown], chart.interval[1][shown], color="black")
    axes.set_yticks(places, [_short(chart.names[at]) for at in shown])
    axes.set_xlabel(chart.value_label + _left_out(len(shown), len(chart.values)))


@_draw_on.register
def _draw_intervals(chart: Intervals, axes: Axes) -> None:
    shown = np.argsort(-chart.values, kind="stable")[:_MOST_INTERVALS][::-1]
    places = np.arange(len(shown))
    if chart.reference is not None:
        axes.axvline(chart.reference, linestyle="--", color="0.6", linewidth=1)
    axes.hlines(places, chart.low[shown], chart.high[shown], linewidth=1.6)
    axes.plot(chart.values[shown], places, "o", markersize=4)
    axes.set_yticks(places, [_short(chart.names[at]) for at in shown])
    axes.locator_params(axis="x", nbins=6)
    axes.set(xlabel=chart.value_label + _left_out(len(shown), len(chart.values)), ylim=(-0.7, len(shown) - 0.3))


def _left_out(n_shown: int, total: int) -> str:
    return f" (largest {n_shown} of {total:,})" if n_shown < total else ""


@_draw_on.register
def _draw_histogram(chart: Histogram, axes: Axes) -> None:
    # Values that differ by rounding alone cannot be cut into bins.
    n_distinct = len(np.unique(np.round(chart.values / (np.abs(chart.values).max(initial=0) or 1), 12)))
    axes.hist(chart.values, max(1, min(_MOST_HISTOGRAM_BINS, n_distinct)))
    if chart.band is not None and np.isfinite(chart.band).all():
        axes.axvspan(*chart.band, color="0.5", alpha=0.2, linewidth=0, zorder=0)
    if chart.mark is not None and np.isfinite(chart.mark):
        axes.axvline(chart.mark, color="black", linewidth=1.2)
    axes.locator_params(axis="x", nbins=6)
    axes.set(xlabel=chart.value_label, ylabel=chart.count_label)


@_draw_on.register
def _draw_matrix(chart: Matrix, axes: Axes) -> None:
    size, names = len(chart.names), [_short(name) for name in chart.names]
    axes.imshow(chart.values, cmap="Blues", vmin=0, aspect="auto", interpolation="none")
    axes.set(xlabel=chart.column_label, ylabel=chart.row_label)
    if size <= _MOST_NAMED_CELLS:
        is_crowded = sum(map(len, names)) > 40
        axes.set_xticks(range(size), names, rotation=45 * is_crowded, ha="right" if is_crowded else "center")
        axes.set_yticks(range(size), names)
    if size <= _MOST_WRITTEN_CELLS:
        for (row, column), value in np.ndenumerate(chart.values):
            colour = "white" if value > 0.6 * chart.values.max() else "black"
            text = f"{value:,.0f}" if value >= 100 or value % 1 == 0 else f"{value:.3g}"
            axes.text(column, row, text, ha="center", va="center", color=colour, size=10 if size < 6 else 7)
