"""What every result of an evaluation has: a `summary` table, exhibits for a report, and a plot."""

from html import escape
from typing import Any

import pandas as pd

from dmlx.errors import DmlxError
from dmlx.plots.specs import Chart, ChartSpec


class Result:
    @property
    def title(self) -> str:
        raise NotImplementedError

    @property
    def summary(self) -> pd.DataFrame:
        raise NotImplementedError

    def report_items(self) -> list[ChartSpec]:
        raise NotImplementedError

    def plot(self) -> Any:
        """A Matplotlib figure of the charts among `report_items`."""
        from dmlx.plots.drawing import draw

        if not (charts := [exhibit for exhibit in self.report_items() if isinstance(exhibit, Chart)]):
            raise DmlxError("This result has nothing to plot. See its summary.")
        return draw(*charts)

    def __repr__(self) -> str:
        return f"{self.title}\n{self.summary.to_string(max_rows=60)}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self.title)}</p>{self.summary.to_html(max_rows=60)}"


def percent(level: float) -> str:
    return f"{100 * level:g} %"
