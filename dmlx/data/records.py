"""The small value types that a model file may hold. A file can name only these and the public estimators."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from dmlx.data.columns import Column

T = TypeVar("T", bound=type)

RECORDS: dict[str, type] = {"Column": Column}


def stored(record: T) -> T:
    """Let a NamedTuple or dataclass be part of a model's state. Its name and fields become part of the file format."""
    RECORDS[record.__name__] = record
    return record


def has_form(array: Any, dtype: DTypeLike, *shape: int) -> bool:
    """For `_check_state`: whether `array` has this type and shape, and holds no NaN or infinity."""
    is_alike = isinstance(array, np.ndarray) and array.dtype == dtype and array.shape == shape
    return is_alike and bool(np.isfinite(array).all())
