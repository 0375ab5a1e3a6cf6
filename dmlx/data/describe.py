"""`Table.describe`: one pass in bounded memory, whatever the columns hold.

A text column keeps the k smallest hashes of its values. Below k values that counts them exactly. Above, the hashes are
spread evenly over 2⁶⁴, so the k-th gives their number with a standard error of 1 / √k.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.data.columns import MISSING_INTEGER, Column, holds
from dmlx.data.free_text import free_text_columns
from dmlx.data.identity import distinct_values, hashes_of
from dmlx.data.moments import Moments, merge_moments, moments_of
from dmlx.data.pieces import fold_pieces
from dmlx.data.plan import Plan
from dmlx.data.schemas import CATEGORICAL, has_mark, is_number_list, nan_to_null
from dmlx.data.text_codes import hash_texts
from dmlx.errors import DmlxError

_HASHES = 65_536


class _ColumnStatistics(NamedTuple):
    missing: int = 0
    moments: Moments = Moments()  # of times in microseconds, with an exact range; of all the elements of lists
    hashes: np.ndarray = np.empty(0, np.uint64)  # ascending
    lengths: frozenset[int] = frozenset()  # of the shortest and the longest list


def describe(plan: Plan, schema: pa.Schema, offsets: Callable[[], np.ndarray]) -> pd.DataFrame:
    """Return a summary of each column of `schema`, as `Table.describe` does. `offsets` is `source_batch_offsets`."""
    described: dict[str, dict] = {field.name: {"type": str(field.type), "kind": "unusable"} for field in schema}
    fields = [field for field in schema if _can_summarise(plan, field)]
    n_rows = 0
    summaries = [_ColumnStatistics()] * len(fields)
    if fields and plan.n_source_batches:
        is_categorical = [has_mark(field, CATEGORICAL) for field in fields]
        partials = plan.pieces([field.name for field in fields]).map(fold_pieces, _summarise, _merge, is_categorical)
        n_rows, summaries = engine.compute_one(partials.reduce("table-describe", _merge))
    for field, summary in zip(fields, summaries, strict=True):
        described[field.name] |= {"missing": summary.missing} | _description(field, summary, n_rows)
    for name in free_text_columns(plan, offsets, fields):
        described[name]["kind"] = "text"
    columns = ["type", "kind", "missing", "levels", "mean", "std", "min", "max"]
    frame = pd.DataFrame(list(described.values()), index=pd.Index(described, name="column"), columns=columns)
    return frame.astype({"missing": "Int64", "levels": "Int64"})


def _can_summarise(plan: Plan, field: pa.Field) -> bool:
    if plan.stored and plan.stored.conflicts:
        try:
            plan.read(range(0), [field.name])
        except DmlxError:
            return False
    return bool(holds(field.type)) or is_number_list(field.type)


def _summarise(rows: pa.Table, is_categorical: list[bool]) -> tuple[int, list[_ColumnStatistics]]:
    summaries = list(map(_summary_of, rows.columns))
    for position, values in enumerate(rows.columns):
        if is_categorical[position] and holds(values.type) not in ("text", None):
            summaries[position] = summaries[position]._replace(hashes=_smallest(hashes_of(distinct_values(values)[0])))
    return rows.num_rows, summaries


def _summary_of(values: pa.ChunkedArray) -> _ColumnStatistics:
    if is_number_list(values.type):
        lengths = frozenset(pc.min_max(pc.list_value_length(values)).as_py().values()) - {None}
        return _summary_of(pc.list_flatten(values))._replace(missing=values.null_count, lengths=lengths)
    column, rows = Column.of(pa.field("value", values.type)), pa.table({"value": values})
    summary = _ColumnStatistics(nan_to_null(values).null_count)
    if column.holds == "numbers":
        return summary._replace(moments=moments_of(column.numbers(rows)))
    if summary.missing == len(values):
        return summary
    if column.holds == "text":
        return summary._replace(hashes=_smallest(hash_texts(values.unique().drop_null().cast(pa.binary()))))
    ticks = column.ordered(rows)
    ticks = ticks[ticks != MISSING_INTEGER]
    moments = moments_of(ticks.astype(np.float64))
    return summary._replace(moments=moments._replace(low=int(ticks.min()), high=int(ticks.max())))


def _smallest(*hashes: np.ndarray) -> np.ndarray:
    ordered = np.sort(np.concatenate(hashes))
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))[:_HASHES].copy()


def _merge(
    earlier: tuple[int, list[_ColumnStatistics]], later: tuple[int, list[_ColumnStatistics]]
) -> tuple[int, list[_ColumnStatistics]]:
    return earlier[0] + later[0], list(map(_merge_summaries, earlier[1], later[1]))


def _merge_summaries(first: _ColumnStatistics, second: _ColumnStatistics) -> _ColumnStatistics:
    return _ColumnStatistics(
        first.missing + second.missing,
        merge_moments(first.moments, second.moments),
        _smallest(first.hashes, second.hashes) if len(second.hashes) else first.hashes,
        first.lengths | second.lengths,
    )


def _description(field: pa.Field, summary: _ColumnStatistics, n_rows: int) -> dict[str, Any]:
    family = holds(field.type)
    hashes = summary.hashes
    if family == "text" or (family and has_mark(field, CATEGORICAL)):
        count = len(hashes) if len(hashes) < _HASHES else round((_HASHES - 1) * 2.0**64 / float(hashes[-1]))
        return {"kind": "categorical", "levels": min(count, n_rows - summary.missing)}
    if family:
        return {"kind": "ordered"} | _figures(summary.moments, family)
    if len(summary.lengths) != 1 or 0 in summary.lengths:
        return {}
    return {"kind": "embedding", "levels": min(summary.lengths)} | _figures(summary.moments, "numbers")


def _figures(moments: Moments, family: str) -> dict[str, Any]:
    if not moments.weight:
        return {}
    mean = moments.mean
    std = moments.variance**0.5
    low, high = moments.low, moments.high
    if family == "numbers":
        return {"mean": mean, "std": std, "min": low, "max": high}
    time: Any = np.datetime64 if family == "timestamps" else np.timedelta64
    ticks = {"mean": min(max(round(mean), low), high), "min": low, "max": high}
    spread = np.timedelta64(min(round(std), -MISSING_INTEGER - 1), "us")
    return {name: time(tick, "us") for name, tick in ticks.items()} | {"std": spread}
