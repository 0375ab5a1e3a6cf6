"""Figures and tables as text and as JSON, the same in the terminal, the report and the run folder."""

import json
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

_MAX_JOINED = 6


def as_text(value: Any) -> str:
    """Return a value as a table shows it. A number gets separators, and decimals to suit its size."""
    if value is None or value is pd.NA:
        return ""
    if isinstance(value, pd.Timestamp):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, np.datetime64):
        return str(value.astype("datetime64[s]")).removesuffix("T00:00:00")
    if isinstance(value, np.timedelta64):
        span = pd.Timedelta(value)
        return str(span.round("s") if abs(span) > pd.Timedelta(seconds=10) else span).removeprefix("0 days ")
    if not is_figure(value):
        return str(value)
    if isinstance(value, Integral):
        return f"{value:,}"
    size = abs(float(value))
    if math.isnan(size):
        return "undefined"
    if size >= 1e12 or 0 < size < 1e-4:
        return f"{value:.3e}"
    n_decimals = 4 if size < 10 else 2 if size < 1000 else 0
    return f"{value:,.{n_decimals}f}"


def as_share(share: float) -> str:
    """Return a share in percent. Below 10 % it has a decimal, and it is never rounded to 0 % or to 100 %."""
    distance = 100 * min(abs(share), abs(1 - share))
    n_decimals = -math.floor(math.log10(distance)) if 1e-6 < distance < 1 else int(abs(share) < 0.1)
    return f"{round(100 * share, n_decimals) + 0.0:.10g} %"


def as_amount(value: float) -> str:
    """Return an approximate number with three significant digits."""
    return f"{float(f'{value:.3g}'):,.12g}"


def as_count(value: float) -> int | float:
    """Return a count or a total, which weights can make a fraction, rounded as far as its size allows."""
    return round(value) if abs(value) >= 100 or abs(value - round(value)) < 1e-6 else float(f"{value:.3g}")


def flattened(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame with its index as columns. An index name that a column has too gets a leading underscore."""
    return frame.rename_axis([f"_{name}" if name in frame else name for name in frame.index.names]).reset_index()


def as_listing(summary: pd.DataFrame) -> pd.DataFrame:
    """Return a result's summary as it is shown."""
    if "undefined" in summary:
        counts = summary["undefined"].fillna(0).astype(int)
        summary = summary.assign(undefined=counts) if counts.any() else summary.drop(columns="undefined")
    table = flattened(summary)
    for name in table.columns[: summary.index.nlevels]:
        table[name] = list(map(as_label, table[name]))
    for name in {"class", "better"} & set(summary):
        table[name] = ["" if pd.isna(label) else str(label) for label in table[name]]
    return table


def as_label(value: Any) -> str:
    """Return a key, such as a year or a category, as text without separators or added decimals."""
    if isinstance(value, tuple):
        return ", ".join(map(as_label, value))
    if pd.isna(value) is True:
        return "(none)"
    if isinstance(value, float) and float(f"{value:.12g}") == value:
        return f"{value:.12g}"
    return str(value)


def joined(names: Iterable[str], word: str = "and") -> str:
    """Return the names as in "a, b and c". Of many, only the first few are given."""
    listed = list(names)
    if len(listed) > _MAX_JOINED:
        listed = [*listed[: _MAX_JOINED - 1], f"{len(listed) - _MAX_JOINED + 1:,} more"]
    *first, last = listed
    return f"{', '.join(first)} {word} {last}" if first else last


def score_table(summaries: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Return the models' summaries as one table."""
    return as_listing(pd.concat(summaries, names=["model", "metric"])).rename(columns={"std": "std between folds"})


def is_figure_column(values: pd.Series) -> bool:
    return any(map(is_figure, values)) and not any(isinstance(value, str) for value in values)


def is_figure(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)


def json_text(content: Any, ensure_ascii: bool = False) -> str:
    """Return results as strict JSON, for the run folder and for ``--json``."""
    return json.dumps(_plain(content), indent=2, ensure_ascii=ensure_ascii, default=str) + "\n"


def _plain(value: Any) -> Any:
    """Return the value in JSON's types. JSON has no NaN or infinity, so an undefined figure becomes None."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = pd.Series([value]).iloc[0]
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_undefined = value is pd.NA or value is pd.NaT or (isinstance(value, float) and not math.isfinite(value))
    return None if is_undefined else value
