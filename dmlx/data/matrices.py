"""A block's numeric columns as one matrix, dense or sparse."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from dmlx.data.columns import Column


class MatrixReader:
    """Reads ordered columns of a block as `Column.numbers` does, but all at once."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = list(columns)

    def dtype(self, schema: pa.Schema) -> np.dtype:
        """Return float32 if that holds every value of these columns' types, and otherwise float64."""
        rows = schema.empty_table()
        return np.result_type(np.float32, *{column.numbers(rows).dtype for column in self.columns})

    def dense(
        self, rows: pa.Table, dtype: DTypeLike | None = None, order: Literal["C", "F"] | None = None
    ) -> np.ndarray:
        """Return floats of shape (rows, columns), with NaN for missing. They may be a view that must not be changed."""
        values = np.empty((len(self.columns), rows.num_rows), dtype or self.dtype(rows.schema))
        for index, column in enumerate(self.columns):
            values[index] = column.numbers(rows)
        return np.asarray(values.T, order=order)

    def sparse(self, rows: pa.Table, format: Literal["csr", "csc"] = "csr") -> Any:
        """Return a SciPy array with sorted indices and no stored zeros. A missing value is a stored NaN."""
        from scipy import sparse

        return sparse.csc_array(self.dense(rows)).asformat(format)
