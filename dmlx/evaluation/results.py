"""The base class of the results of an evaluation."""

from html import escape
from typing import Any

import pandas as pd

from dmlx.errors import DmlxError
from dmlx.plots.specs import Chart, ChartSpec


class Result:
    """A result with a `summary` table, charts and tables for a report, and a plot."""

    @property
    def title(self) -> str:
        """What the result is, in one line."""
        raise NotImplementedError

    @property
    def summary(self) -> pd.DataFrame:
        """The main figures."""
        raise NotImplementedError

    def report_items(self) -> list[ChartSpec]:
        """Return the charts and tables that a report shows beside the summary."""
        raise NotImplementedError

    def plot(self) -> Any:
        """Return a Matplotlib figure of the charts among `report_items`."""
        from dmlx.plots.drawing import draw

        charts = [item for item in self.report_items() if isinstance(item, Chart)]
        if not charts:
            raise DmlxError("This result has nothing to plot. See its summary.")
        return draw(*charts)

    def __repr__(self) -> str:
        return f"{self.title}\n{self.summary.to_string(max_rows=60)}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self.title)}</p>{self.summary.to_html(max_rows=60)}"


def percent(level: float) -> str:
    """Return a share as text, such as "95 %"."""
    return f"{100 * level:g} %"
