"""Things to show, as plain values. Models and results make them, and reports and `plot` methods draw them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Lines:
    """Curves by name, each (x, y) or, with a band around it, (x, y, low, high). The name "" gets no legend entry."""

    title: str
    x_label: str
    y_label: str
    curves: Mapping[str, tuple[Any, ...]]
    diagonal: bool = False  # a dashed line from (0, 0) to (1, 1)
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class Bars:
    """One value a name, drawn from the largest down, with an optional interval."""

    title: str
    value_label: str
    names: Sequence[str]
    values: np.ndarray
    interval: tuple[np.ndarray, np.ndarray] | None = None


@dataclass(frozen=True)
class Matrix:
    """A square of counts with the same names on both sides."""

    title: str
    row_label: str
    column_label: str
    names: Sequence[str]
    values: np.ndarray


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


Chart = Lines | Bars | Matrix
Exhibit = Chart | Facts | Listing
