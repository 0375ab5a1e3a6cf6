"""Charts as Matplotlib figures. Names and labels are users' text, so none is read as mathematics or as TeX."""

import math
import textwrap
import unicodedata
import warnings
from functools import singledispatch
from io import BytesIO, StringIO
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dmlx.plots.palette import COLOURS, DASHES, colour_at
from dmlx.plots.specs import Bars, Chart, HistogramChart, Intervals, Lines, Matrix, TreeDiagram
from dmlx.text import printable

_INK = "#2b3440"
_FAINT = "#9aa4b1"
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    **dict.fromkeys(["figure.autolayout", "figure.constrained_layout.use"], False),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-5, 7),
    "axes.edgecolor": _FAINT,
    **dict.fromkeys(["xtick.color", "ytick.color"], _FAINT),
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], _INK),
    "svg.hashsalt": "dmlx",
    "svg.fonttype": "none",  # the browser's fonts cover scripts that Matplotlib's does not
}
_MAX_BARS = 20
_MAX_LEGEND_ENTRIES = 24
_MAX_ENTRIES_WITHIN = 4  # a longer legend goes below the chart, where it covers no curve
_LEGEND_ROW_INCHES = 0.19
_MAX_NAMED_CELLS = 30
_MAX_WRITTEN_CELLS = 10
_MAX_INTERVALS = 30
_MAX_HISTOGRAM_BINS = 40
_MAX_NAME_WIDTH = 28
_MAX_LABEL_WIDTH = 42
_BRANCH_WIDTH = 30
_BRANCH_LINES = 3
_CHARACTER_INCHES = 0.088  # inches that a digit takes, and most letters less


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a figure by itself only if pyplot made it."""
        image = BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def draw(*charts: Chart) -> Figure:
    """Return one figure with all the charts, in two columns."""
    n_columns = min(2, len(charts))
    n_rows = -(-len(charts) // 2)
    width, height = np.max([size_of(chart) for chart in charts], axis=0)
    with mpl.rc_context(_STYLE):
        figure = _Figure(figsize=(width * n_columns, (height + 0.4) * n_rows), layout="constrained")
        for place, chart in enumerate(charts, 1):
            axes = figure.add_subplot(n_rows, n_columns, place)
            _draw_on(chart, axes)
            axes.set_title(textwrap.fill(shortened(chart.title, 2 * _MAX_LABEL_WIDTH), _MAX_LABEL_WIDTH + 6))
    return figure


def size_of(chart: Chart) -> tuple[float, float]:
    """Return a chart's width and height in inches, without the title."""
    if isinstance(chart, TreeDiagram):
        ends = [branch for branch in chart.branches if branch.outcome is not None]
        return 0.4 + _tree_width(chart) * _BRANCH_WIDTH * _CHARACTER_INCHES * 0.8, 0.3 + 0.5 * len(ends)
    if isinstance(chart, Intervals | Bars):
        n_rows = min(len(chart.names), _MAX_BARS if isinstance(chart, Bars) else _MAX_INTERVALS)
        return 5.0, 1.0 + min(0.3 * n_rows, 1.2 + 0.16 * n_rows)
    if isinstance(chart, Matrix) and len(chart.names) > _MAX_WRITTEN_CELLS:
        return 5.0, 4.6
    return 5.0, 3.4 + _legend_height(chart)


def _colour(chart: Chart, name: str = "") -> str:
    return colour_at(chart.colours.get(name, chart.colours.get("", 0)))


def _line_styles(chart: Lines) -> dict[str, tuple[str, str]]:
    """Return each curve's colour and dashes. Dashes tell a few curves of one colour apart, or else similar colours."""
    positions = [chart.colours.get(name, chart.colours.get("", place)) for place, name in enumerate(chart.curves)]
    styles = {}
    for place, (name, position) in enumerate(zip(chart.curves, positions, strict=True)):
        if 1 < positions.count(position) <= len(DASHES):
            dashes = positions[:place].count(position)
        else:
            dashes = 0 if "" in chart.colours else 2 * position // len(COLOURS)
        styles[name] = (colour_at(position), DASHES[dashes % len(DASHES)])
    return styles


def _legend_names(chart: Lines) -> list[str]:
    """Return the curves that the legend names. It has none if they look alike, as those of many folds do."""
    styles = {name: style for name, style in _line_styles(chart).items() if name}
    looks_alike = len(styles) > 1 and len(set(styles.values())) == 1
    return [] if looks_alike or len(styles) > _MAX_LEGEND_ENTRIES else list(styles)


def _legend_columns(names: list[str]) -> int:
    return min(4, 72 // (8 + max(map(width_of, _names(names)))))


def _legend_height(chart: Chart) -> float:
    """Return the inches that a legend takes below the chart."""
    names = _legend_names(chart) if isinstance(chart, Lines) else []
    if len(names) <= _MAX_ENTRIES_WITHIN:
        return 0
    return 0.1 + _LEGEND_ROW_INCHES * math.ceil(len(names) / _legend_columns(names))


def to_svg(chart: Chart) -> str:
    """Return the chart as SVG, without its title."""
    text = StringIO()
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=size_of(chart))
        axes = figure.add_axes((0.15, 0.15, 0.8, 0.8))
        _draw_on(chart, axes)
        _set_margins(axes, *size_of(chart), _legend_height(chart))
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return text.getvalue()


def _set_margins(axes: Axes, width: float, height: float, legend_height: float) -> None:
    """Fit the labels by counting characters. Matplotlib's layout draws twice, and cannot measure missing glyphs."""
    if not axes.axison:
        axes.set_position((0.01, 0.01, 0.98, 0.98))
        return
    below, beside = (
        _CHARACTER_INCHES
        * max(map(width_of, axis.get_major_formatter().format_ticks(list(axis.get_majorticklocs()))), default=0)
        for axis in (axes.xaxis, axes.yaxis)
    )
    is_slanted = any(label.get_rotation() for label in axes.get_xticklabels()[:1])
    left = beside + (0.42 if axes.get_ylabel() else 0.2)
    bottom = legend_height + 0.45 + (0.72 * below if is_slanted else 0.1)
    axes.set_position((left / width, bottom / height, 1 - (left + 0.3) / width, 1 - (bottom + 0.18) / height))
    middle = min((left + width - 0.3) / 2, width - _CHARACTER_INCHES * 0.5 * width_of(axes.get_xlabel()))
    axes.xaxis.set_label_coords(middle / width, (legend_height + 0.21) / height, axes.figure.transFigure)
    axes.yaxis.set_label_coords(0.2 / width, (bottom + height) / 2 / height, axes.figure.transFigure)


def _label(axes: Axes, x: str, y: str = "", note: str = "") -> None:
    axes.set(xlabel=shortened(x, _MAX_LABEL_WIDTH) + note, ylabel=shortened(y, _MAX_LABEL_WIDTH))


def _names(names: Any) -> list[str]:
    return [shortened(str(name), _MAX_NAME_WIDTH) for name in names]


def _left_out(n_shown: int, total: int) -> str:
    return f" (top {n_shown} of {total:,})" if n_shown < total else ""


@singledispatch
def _draw_on(chart: Chart, axes: Axes) -> None:
    raise TypeError(f"{type(chart).__name__} is not a chart.")


@_draw_on.register
def _draw_lines(chart: Lines, axes: Axes) -> None:
    if chart.diagonal:
        axes.plot([0, 1], [0, 1], "--", color=_FAINT, linewidth=1)
    if chart.reference is not None:
        axes.axhline(chart.reference, linestyle="--", color=_FAINT, linewidth=1)
    axes.locator_params(nbins=5)
    styles = _line_styles(chart)
    lines = {}
    for name, (x, y, *band) in chart.curves.items():
        kind = np.asarray(x).dtype.kind
        if kind in "OU":
            axes.set_xticks(range(len(x)), [shortened(str(value), 48 // len(x) + 3) for value in x])
            x = np.arange(len(x))
        elif kind == "M":
            _label_dates(axes, np.asarray(x))
        elif kind in "iu":
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        colour, dashes = styles[name]
        marker = "o" if len(x) <= 20 else None
        (lines[name],) = axes.plot(x, y, color=colour, linestyle=dashes, linewidth=1.5, marker=marker, markersize=3)
        if band:
            axes.fill_between(x, *band, color=colour, alpha=0.18, linewidth=0)
    _label(axes, chart.x_label, chart.y_label)
    for axis, is_log in ((axes.xaxis, chart.log_x), (axes.yaxis, chart.log_y)):
        if is_log:
            axes.set(**{f"{axis.axis_name}scale": "log"})
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        if chart.in_percent:
            axis.set_major_formatter(PercentFormatter(1, decimals=0, symbol=" %"))
    if names := _legend_names(chart):
        labels = [f" {name}" for name in _names(names)]  # a leading underscore would hide an entry
        below = {"loc": "upper center", "bbox_to_anchor": (0.44, -0.19), "ncols": _legend_columns(names)}
        options: Any = {"handletextpad": 0.3, "columnspacing": 1} | (below if _legend_height(chart) else {})
        axes.legend([lines[name] for name in names], labels, frameon=False, fontsize=9, labelspacing=0.3, **options)


def _label_dates(axes: Axes, times: np.ndarray) -> None:
    """Put ticks at a few of the times themselves, and write them only as finely as it takes to tell them apart."""
    units = ("D", "m", "s")
    unit: Any = next((unit for unit in units if len(np.unique(times.astype(f"M8[{unit}]"))) == len(times)), "ms")
    ticks = times[:: -(-len(times) // (4 if unit == "D" else 2))]
    axes.set_xticks(ticks, [text.replace("T", " ") for text in np.datetime_as_string(ticks, unit)], size=9)


@_draw_on.register
def _draw_bars(chart: Bars, axes: Axes) -> None:
    shown = np.argsort(-np.abs(chart.values), kind="stable")[:_MAX_BARS]
    shown = shown[np.argsort(chart.values[shown], kind="stable")]
    places = np.arange(len(shown))
    axes.barh(places, chart.values[shown], height=0.7, color=_colour(chart))
    if chart.interval is not None:
        axes.hlines(places, chart.interval[0][shown], chart.interval[1][shown], color=_INK)
    _name_rows(chart, shown, axes)


@_draw_on.register
def _draw_intervals(chart: Intervals, axes: Axes) -> None:
    order = np.arange(len(chart.values)) if chart.is_sorted else np.argsort(-chart.values, kind="stable")
    shown = order[:_MAX_INTERVALS][::-1]
    places = np.arange(len(shown))
    if chart.reference is not None:
        axes.axvline(chart.reference, linestyle="--", color=_FAINT, linewidth=1)
    colours = [_colour(chart, chart.names[position]) for position in shown]
    axes.hlines(places, chart.low[shown], chart.high[shown], linewidth=2.5, color=colours)
    axes.scatter(chart.values[shown], places, 30, colours, zorder=3)
    axes.grid(axis="y", color="#eceff3")
    axes.set_axisbelow(True)
    _name_rows(chart, shown, axes)


def _name_rows(chart: Bars | Intervals, shown: np.ndarray, axes: Axes) -> None:
    axes.set_yticks(range(len(shown)), _names(chart.names[position] for position in shown))
    axes.set_ylim(-0.7, len(shown) - 0.3)
    axes.locator_params(axis="x", nbins=5)
    _label(axes, chart.value_label, note=_left_out(len(shown), len(chart.values)))


@_draw_on.register
def _draw_histogram(chart: HistogramChart, axes: Axes) -> None:
    heights = chart.values
    edges = chart.edges
    if edges is None:
        # Values that differ by rounding alone cannot be cut into bins.
        n_distinct = len(np.unique(np.round(chart.values / (np.abs(chart.values).max(initial=0) or 1), 12)))
        heights, edges = np.histogram(chart.values, max(1, min(_MAX_HISTOGRAM_BINS, n_distinct)))
    axes.stairs(heights, edges, fill=True, color=_colour(chart))
    if chart.band is not None and np.isfinite(chart.band).all():
        axes.axvspan(*chart.band, color=_FAINT, alpha=0.25, linewidth=0, zorder=0)
    if chart.mark is not None and np.isfinite(chart.mark):
        axes.axvline(chart.mark, color=_INK, linewidth=1.2)
    axes.locator_params(nbins=5)
    _label(axes, chart.value_label, chart.count_label)


@_draw_on.register
def _draw_matrix(chart: Matrix, axes: Axes) -> None:
    """Shade each cell by its share of the row, so that a rare class's mistakes show too."""
    size = len(chart.names)
    names = [shortened(name, _MAX_NAME_WIDTH // 2 + 2) for name in chart.names]
    totals = chart.values.sum(axis=1, keepdims=True)
    shares = chart.values / np.where(totals > 0, totals, 1)
    tint = 0.4 + 0.6 * np.array(to_rgba(_colour(chart)))  # light enough for dark text
    shades = LinearSegmentedColormap.from_list("shades", ["white", tuple(tint)])
    axes.imshow(shares, cmap=shades, vmin=0, vmax=1, aspect="auto", interpolation="none")
    _label(axes, chart.column_label, chart.row_label)
    if size <= _MAX_NAMED_CELLS:
        is_small = size > _MAX_WRITTEN_CELLS
        is_crowded = size * max(map(width_of, names)) > 40
        slant = (90 if is_small else 45) * is_crowded
        axes.set_xticks(range(size), names, rotation=slant, ha="right" if slant == 45 else "center")
        axes.set_yticks(range(size), names)
        axes.tick_params(labelsize=7 if is_small else 10)
    if size <= _MAX_WRITTEN_CELLS:
        for (row, column), value in np.ndenumerate(chart.values):
            text = f"{value:,.0f}" if value >= 100 or value % 1 == 0 else f"{value:.3g}"
            axes.text(column, row, text, ha="center", va="center", size=10 if size < 6 else 7)


def _tree_width(chart: TreeDiagram) -> float:
    """Return the diagram's width, with the leaves' texts, in units of one branch."""
    return max(depth + width_of(_outcome(outcome)) / _BRANCH_WIDTH + 0.3 for depth, _, outcome in chart.branches)


def _outcome(text: str | None) -> str:
    return shortened(text or "", 2 * _BRANCH_WIDTH)


@_draw_on.register
def _draw_tree(chart: TreeDiagram, axes: Axes) -> None:
    """Leaves get a row each, from the bottom up, and a branch that forks lies midway between its two."""
    rows: list[float] = []  # of the branches whose parent is still to come
    n_ends = 0
    lines = []
    for depth, condition, outcome in reversed(chart.branches):
        if outcome is None:
            fork = rows.pop(), rows.pop()
            lines.append([(depth, row) for row in fork])
            rows.append(sum(fork) / 2)
        else:
            box = {"boxstyle": "round,pad=0.35", "facecolor": "#f4f6f9", "edgecolor": _colour(chart), "linewidth": 0.7}
            axes.text(depth + 0.02, n_ends, _outcome(outcome), va="center", size=8, bbox=box)
            rows.append(n_ends)
            n_ends += 1
        if depth:
            lines.append([(depth - 1, rows[-1]), (depth, rows[-1])])
            wrapped = textwrap.fill(printable(condition), _BRANCH_WIDTH, max_lines=_BRANCH_LINES, placeholder=" …")
            axes.text(depth - 0.97, rows[-1] + 0.04, wrapped, va="bottom", size=8)
    for line in [*lines, [(0, row) for row in rows]]:
        axes.plot(*zip(*line, strict=True), color=_FAINT, linewidth=1)
    axes.set(xlim=(-0.02, _tree_width(chart)), ylim=(-0.5, n_ends))
    axes.set_axis_off()


def width_of(text: str) -> int:
    """Return the width of `text` in narrow characters. Chinese, Japanese and Korean ones count as two."""
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def shortened(text: str, max_width: int) -> str:
    """Return printable `text`, at most `max_width` wide. The middle is cut, as long names often differ at an end."""
    text = printable(text)
    if width_of(text) <= max_width:
        return text
    cuts = (f"{text[: n - n // 3]}…{text[len(text) - n // 3 :]}" for n in range(min(max_width, len(text)) - 1, 0, -1))
    return next(cut for cut in cuts if width_of(cut) <= max_width)
