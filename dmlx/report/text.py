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


def flattened(frame: pd.DataFrame) -> pd.DataFrame:
    """With the index as columns. A user's column that is named like one of the others gets a leading underscore."""
    return frame.rename_axis([f"_{name}" if name in frame else name for name in frame.index.names]).reset_index()


def as_listing(summary: pd.DataFrame) -> pd.DataFrame:
    """A result's summary, as it is shown."""
    if "undefined" in summary:
        counts = summary["undefined"].fillna(0).astype(int)
        summary = summary.assign(undefined=counts) if counts.any() else summary.drop(columns="undefined")
    table = flattened(summary)
    for name in table.columns[: summary.index.nlevels]:
        table[name] = ["(none)" if pd.isna(label) is True else _label(label) for label in table[name]]
    for name in {"class", "better"} & set(summary):
        table[name] = ["" if pd.isna(label) else str(label) for label in table[name]]
    return table


def _label(value: Any) -> str:
    """A year or a level is no amount, so it gets neither separators nor decimals."""
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def score_table(summaries: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """The models' summaries as one table."""
    return as_listing(pd.concat(summaries, names=["model", "metric"])).rename(columns={"std": "std between folds"})


def is_figure_column(values: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)
