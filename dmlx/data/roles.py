"""Readers of the columns that have a role: weights, class labels and numeric targets. They refuse bad values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.columns import Column, holds
from dmlx.data.identity import codes_in, comparable
from dmlx.data.plan import Block
from dmlx.errors import DmlxError

MAX_CLASSES = 2000


def weights_of(block: Block, name: str | None) -> np.ndarray | None:
    """Return the block's weights, which are finite float64 of at least 0, or None if there is no weight column."""
    if name is None:
        return None
    weights = finite_numbers(block, name, "weight")
    if (weights < 0).any():
        row = int(np.argmax(weights < 0))
        raise DmlxError(f"The weight column {name!r} is negative in row {block.start + row:,}: {weights[row]:g}.")
    return weights


def finite_numbers(block: Block, name: str, role: str) -> np.ndarray:
    """Return a column as float64. A missing or infinite value is an error that names the column's `role`."""
    kind = block.rows[name].type
    if holds(kind) != "numbers":
        raise DmlxError(f"The {role} column {name!r} must hold numbers, but it is {kind}.")
    values = Column(name, "numbers").numbers(block.rows).astype(np.float64, copy=False)
    finite = np.isfinite(values)
    if not finite.all():
        row = int(np.argmin(finite))
        if np.isnan(values[row]):
            raise _missing(role, name, block.start + row)
        raise DmlxError(f"The {role} column {name!r} is infinite in row {block.start + row:,}.")
    return values


def labels_of(block: Block, name: str, role: str = "target") -> pa.ChunkedArray:
    """Return a column of labels or ids in its stored type. A missing value is an error."""
    labels = block.rows[name]
    if pa.types.is_floating(labels.type):
        finite_numbers(block, name, role)
        return pc.add(labels, pa.scalar(0.0, labels.type))  # adding zero turns -0.0 into 0.0
    if labels.null_count:
        raise _missing(role, name, block.start + pc.index(labels.is_null(), True).as_py())
    return comparable(labels)


def class_codes(block: Block, name: str, classes: pa.Array) -> np.ndarray:
    """Return each row's position in `classes` as int32, or -1 if its label is not among them."""
    labels = labels_of(block, name)
    if holds(labels.type) != holds(classes.type) and len(labels):
        raise DmlxError(f"The target column {name!r} is {labels.type}, but the classes are {classes.type}.")
    return codes_in(labels, classes)


def _missing(role: str, name: str, row: int) -> DmlxError:
    return DmlxError(
        f"The {role} column {name!r} is missing (null or NaN) in row {row:,}. "
        f'Filter such rows out, with: "{name}" IS NOT NULL'
    )
