"""What the splitting functions accept. Of in-memory data they mostly need only the number of rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from dmlx.data.inputs import as_table, in_memory_rows, is_lazy, rows_to_pair, with_roles
from dmlx.data.table import Table

_ARRAYS = (
    np.ndarray,
    range,
    pd.DataFrame,
    pd.Series,
    pd.Index,
    pd.api.extensions.ExtensionArray,
    pa.Array,
    pa.ChunkedArray,
)


def is_indexable(data: Any) -> bool:
    """Return whether `data` is an array, a sparse matrix, a pandas object, or a list of anything but paths."""
    if isinstance(data, list | tuple):
        return not is_lazy(data)
    return isinstance(data, _ARRAYS) or scipy.sparse.issparse(data)


def count_rows(data: Any) -> int:
    """Return the number of rows in anything that can be split."""
    return data.shape[0] if scipy.sparse.issparse(data) else len(data if is_indexable(data) else as_table(data))


def as_splittable(data: Any, *others: Any) -> Any:
    """Return `data` as it is if it is lazy or indexable, and otherwise as an Arrow table.

    A list of strings names files, unless there are arrays among `others`. Then it holds a text for each row.
    """
    has_arrays = any(other is not None and not isinstance(other, str) for other in others)
    if not is_lazy(data) and not is_indexable(data):
        return rows_to_pair(data) if has_arrays else in_memory_rows(data)
    return np.array(data, object) if has_arrays and isinstance(data, list | tuple) and is_lazy(data) else data


def table_to_split(data: Any, reads_columns: bool = False, **roles: Any) -> tuple[Table, dict[str, str | None]]:
    """Return what `with_roles` does. If no column of in-memory `data` is read, it may have any shape and type."""
    if is_indexable(data) and not reads_columns and not any(isinstance(role, str) for role in roles.values()):
        data = pa.table({"row": np.zeros(count_rows(data), bool)})
    return with_roles(data, **roles)


def strata_roles(data: Any, stratify: Any, role: str) -> dict[str, Any]:
    """Return a column's name or an array for each column of strata. The first has the key `role`."""
    if stratify is None or (isinstance(stratify, list | tuple) and not stratify):
        return {}
    if isinstance(stratify, pd.DataFrame):
        columns = [values for _, values in stratify.items()]
    elif isinstance(stratify, np.ndarray) and stratify.ndim == 2:
        columns = list(stratify.T)
    else:
        columns = list(stratify) if _names_columns(data, stratify) else [stratify]
    return {role if position == 0 else f"{role}[{position}]": column for position, column in enumerate(columns)}


def _names_columns(data: Any, stratify: Any) -> bool:
    """Return whether `stratify` lists column names. A list of strings could also hold a label for each row."""
    if not isinstance(stratify, list | tuple) or not all(isinstance(entry, str) for entry in stratify):
        return False
    if is_lazy(data):
        return True
    columns = data.column_names if isinstance(data, pa.Table) else getattr(data, "columns", ())
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        columns = data[0]
    return len(set(stratify)) == len(stratify) and any(entry in columns for entry in stratify)
