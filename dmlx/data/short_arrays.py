"""The lazy result of a short job. This module imports `dask.array`, which is slow, so it is loaded on demand."""

from typing import Any

import dask.array as da

from dmlx import engine


class ShortArray(da.Array):
    """A Dask array that `compute` and NumPy evaluate in this process, which is quicker than a cluster's round trip.

    Arrays that are made from it are ordinary ones, and so are computed wherever Dask is set to compute.
    """

    __slots__ = ()

    def compute(self, **options: Any) -> Any:
        """Compute on this process's threads, unless `options` name a scheduler."""
        is_worth_threads = self.npartitions > 1 and not engine.is_part_of_task()
        return super().compute(**{"scheduler": "threads" if is_worth_threads else "sync"} | options)
