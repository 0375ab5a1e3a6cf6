"""The sweep's chart: each case's ratio on a logarithmic axis, with a row for each family."""

import statistics
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benchmarks.sweep.cases import FAMILIES
from benchmarks.sweep.results import LEAST_RATIO, Outcome, by_family, ratios_of

# For each interface: its marker, its colour and its offset within a row.
_STYLES = {"threads": ("o", "#0072b2", -0.17), "cluster": ("s", "#e69f00", 0.0), "command": ("^", "#009e73", 0.17)}


def write_chart(outcomes: list[Outcome], path: Path) -> None:
    families = by_family([outcome for outcome in outcomes if outcome.ratio])
    rows = {name: row for row, name in enumerate(families)}
    figure = Figure(figsize=(8, 1.4 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for interface, (marker, colour, offset) in _STYLES.items():
        shown = [outcome for outcome in outcomes if outcome.ratio and outcome.case.interface == interface]
        heights = [rows[outcome.case.family] + offset for outcome in shown]
        axes.scatter(ratios_of(shown), heights, 20, colour, marker=marker, alpha=0.8, linewidths=0, label=interface)
    means = [statistics.geometric_mean(ratios_of(group)) for group in families.values()]
    axes.scatter(means, rows.values(), 220, "black", marker="|", label="geometric mean")
    targets = [FAMILIES[name].target for name in families]
    tops = [row - 0.5 for row in rows.values()]
    axes.vlines(targets, tops, [top + 1 for top in tops], "grey", "dotted", label="target")
    axes.axvline(LEAST_RATIO, color="grey", linewidth=1)
    axes.set(xscale="log", xlabel="The fastest peer's time over dmlx's", ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(list(rows.values()), list(rows))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "sweep"}):  # the same results give the same file
        figure.savefig(path, metadata={"Date": None})
