"""A model's offset: a column that is no feature, and is added to each row's raw score.

Where the score is the prediction itself, the model is fitted to the target less the offset. Under any other link the
column gets a role, and the loss takes it into account.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dmlx import rules
from dmlx.data.columns import Column
from dmlx.data.dataset import Inputs, named_features
from dmlx.data.plain_rows import PlainRows
from dmlx.data.plan import Block
from dmlx.data.profile import profile
from dmlx.data.roles import finite_numbers
from dmlx.errors import DmlxError, ParameterError

_NAME = rules.Rule("a column's name", lambda value: isinstance(value, str), ({"type": "string"},))
OFFSET = _NAME | rules.whole(0) | rules.NONE

_VARIANCE_ROUNDING = 1e-10


def offset_name(offset: str | int, inputs: Inputs) -> str:
    """Return the name of the column that the parameter `offset` gives by name or by position."""
    if offset in inputs.role_columns:
        raise ParameterError(f"The offset column {offset!r} has another role already. Derive a copy of it.", "offset")
    return named_features([offset], inputs.feature_names, "offset")[0]


def refuse_standardised(inputs: Inputs, name: str) -> None:
    """Refuse an offset whose variance is exactly 1, with or without the weights. This costs a pass over the column.

    The scalers in a Pipeline that is fitted by its own `fit` know nothing of the model after them, and the model is
    told nothing of them. Only the values show what has happened.
    """
    if inputs.table.schema_of([name]).types[0] != pa.float64():
        return
    for weight in dict.fromkeys([None, inputs.weight]):
        moments = profile(inputs.table, {name: "ordered"}, weight).columns[0].moments
        if moments.has_fractions and abs(moments.variance - 1) < _VARIANCE_ROUNDING:
            raise ParameterError(
                f"The offset column {name!r} has been standardised: its variance is exactly 1. An offset must keep its "
                f"units, so use dmlx.StandardScaler(passthrough=[{name!r}]).",
                "offset",
            )


def with_offset(inputs: Inputs, name: str, has_identity_link: bool) -> Inputs:
    """Return `inputs` in which the column `name` is the offset, and no feature."""
    if inputs.shared_features is not None:
        inputs = replace(
            inputs, shared_features=[entry for entry in inputs.shared_features if entry.column.name != name]
        )
    if not has_identity_link:
        return replace(inputs, offset=name)
    target = str(inputs.target)
    difference = inputs.table.unused_name(f"{target} - {name}")
    starts = inputs.table.source_batch_offsets()
    table = inputs.table.derive([(difference, pa.float64())], _less_offset, [target, name], per_source_batch=starts)
    is_still_needed = target in (inputs.weight, inputs.groups, inputs.time)
    return replace(inputs, table=table.drop([name] if is_still_needed else [name, target]), target=difference)


def _less_offset(rows: pa.Table, start: int) -> list[np.ndarray]:
    block = Block(start, rows)
    target, offset = rows.column_names
    return [finite_numbers(block, target, "target") - finite_numbers(block, offset, "offset")]


def read_offsets(rows: pa.Table | PlainRows, columns: Sequence[Column], position: int) -> np.ndarray:
    """Return the offsets of rows to predict for, as float64. `position` is that of the offset among `columns`."""
    if isinstance(rows, PlainRows):
        offsets = rows.numbers[:, sum(column.levels is None for column in columns[:position])]
    else:
        offsets = columns[position].numbers(rows)
    if not np.isfinite(offsets).all():
        raise DmlxError(f"The offset column {columns[position].name!r} is missing or infinite in a row to predict for.")
    return offsets.astype(np.float64)
