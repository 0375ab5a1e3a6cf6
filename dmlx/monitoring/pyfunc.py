"""The loader module of a model that is logged to MLflow. Logged models name this module, so it must not move.

MLflow hands on a DataFrame, in which JSON has left times as text. The predictions are those of `dmlx.predict`.
"""

import datetime
from typing import Any

import pandas as pd
import pyarrow as pa

import dmlx
from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.embeddings import embeddings_among
from dmlx.errors import DmlxError
from dmlx.models.pipeline import as_estimator
from dmlx.models.replay import without_replay


class ServedModel:
    """A saved model behind MLflow's interface. One that joins tables takes rows that are prepared already."""

    def __init__(self, path: str) -> None:
        self.model = without_replay(as_estimator(dmlx.load(path)))

    def predict(self, rows: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return the columns that ``dmlx predict`` writes, with the index of `rows`."""
        times = {
            column.name: _parsed_times(rows[column.name], column)
            for column in self.model.columns_
            if column.holds in ("timestamps", "durations", "times of day") and column.name in rows
        }
        # Nothing else shows that a column of nulls stands for lists.
        no_lists = pa.nulls(len(rows), pa.list_(pa.float64()))
        lists = {
            name: no_lists
            for name in embeddings_among(self.model.input_columns)
            if name in rows and rows[name].isna().all()
        }
        columns = dict(rows.items()) | times | lists
        with engine.in_this_process():
            return dmlx.predict(self.model, columns).to_pandas().set_axis(rows.index)


def _parsed_times(values: pd.Series, column: Column) -> Any:
    """Read ISO 8601 text. A timestamp with an offset becomes UTC, as it would be in Parquet."""
    if pd.api.types.infer_dtype(values) != "string":
        return values
    try:
        if column.holds == "timestamps":
            return pd.to_datetime(values, format="ISO8601", utc=True).dt.tz_localize(None)
        if column.holds == "durations":
            return pd.to_timedelta(values)
        return pa.array([None if pd.isna(text) else datetime.time.fromisoformat(text) for text in values])
    except ValueError as error:
        raise DmlxError(f"Column {column.name!r} takes {column.holds} in ISO 8601: {error}") from None


def _load_pyfunc(path: str) -> ServedModel:
    """MLflow calls this with the path of the model file."""
    return ServedModel(path)
