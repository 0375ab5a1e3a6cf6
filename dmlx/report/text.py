"""Figures and tables as text, the same in the terminal and in the report."""

import math
from numbers import Integral, Real
from typing import Any

import pandas as pd


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    if isinstance(value, Integral):
        return f"{value:,}"
    size = abs(float(value))
    if math.isnan(size):
        return "undefined"
    if size >= 1e12 or 0 < size < 1e-4:
        return f"{value:.3e}"
    return f"{value:,.{4 if size < 10 else 2 if size < 1000 else 0}f}"


def score_table(summaries: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """The models' summaries as one table."""
    table = pd.concat(summaries, names=["model", "metric"]).reset_index()
    if "class" in table:
        table["class"] = ["" if pd.isna(label) else str(label) for label in table["class"]]
    return table.rename(columns={"std": "std between folds"})


def is_figure_column(values: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)
