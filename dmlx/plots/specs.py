"""Charts and tables as plain values. Models and results make them, and reports and `plot` methods draw them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Coloured:
    """A chart whose curves or rows can have fixed colours, as positions in the palette. "" stands for the rest."""

    colours: Mapping[str, int] = field(default_factory=dict, kw_only=True)


@dataclass(frozen=True)
class Lines(Coloured):
    """Curves by name, each (x, y) or, with a band around it, (x, y, low, high). The name "" gets no legend entry."""

    title: str
    x_label: str
    y_label: str
    curves: Mapping[str, tuple[Any, ...]]
    diagonal: bool = False  # a dashed line from (0, 0) to (1, 1)
    log_x: bool = False
    log_y: bool = False
    reference: float | None = None  # a dashed line at this height
    in_percent: bool = False  # whether both axes show shares as percentages


@dataclass(frozen=True)
class Bars(Coloured):
    """A value for each name, drawn from the largest down, with an optional interval."""

    title: str
    value_label: str
    names: Sequence[str]
    values: np.ndarray
    interval: tuple[np.ndarray, np.ndarray] | None = None


@dataclass(frozen=True)
class Intervals(Coloured):
    """An estimate and its interval for each name, drawn from the largest down, perhaps beside a line at `reference`."""

    title: str
    value_label: str
    names: Sequence[str]
    values: np.ndarray
    low: np.ndarray
    high: np.ndarray
    reference: float | None = None
    is_sorted: bool = False  # if so, they are drawn in the order given

    @classmethod
    def of(cls, title: str, label: str, rows: pd.DataFrame, column: str, reference: float | None = None) -> "Intervals":
        """Return the chart of a frame that has `column`, "low" and "high", and names in its index."""
        names = [", ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in rows.index]
        values, low, high = rows[[column, "low", "high"]].to_numpy(np.float64).T
        return cls(title, label, names, values, low, high, reference)


@dataclass(frozen=True)
class HistogramChart(Coloured):
    """How finite `values` are spread, perhaps with a line at `mark` and a shaded `band`.

    With `edges`, the values have been counted already, and `values` holds the height of each bin.
    """

    title: str
    value_label: str
    count_label: str
    values: np.ndarray
    mark: float | None = None
    band: tuple[float, float] | None = None
    edges: np.ndarray | None = None


@dataclass(frozen=True)
class Matrix(Coloured):
    """A square of counts with the same names on both sides."""

    title: str
    row_label: str
    column_label: str
    names: Sequence[str]
    values: np.ndarray


class DiagramBranch(NamedTuple):
    """One branch of a `TreeDiagram`."""

    depth: int  # 1 just below the root, and 0 if the root is a leaf
    condition: str
    outcome: str | None  # None if two more branches follow


@dataclass(frozen=True)
class TreeDiagram(Coloured):
    """A binary tree's branches, in preorder."""

    title: str
    branches: Sequence[DiagramBranch]


@dataclass(frozen=True)
class Facts:
    """A few named figures."""

    title: str
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Listing:
    """A small table. Its index is not shown."""

    title: str
    frame: pd.DataFrame


Chart = Lines | Bars | Intervals | HistogramChart | Matrix | TreeDiagram
ChartSpec = Chart | Facts | Listing
