"""Names for work that stay the same from one process and cluster to the next."""

import hashlib
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator

from dmlx import engine
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.sources import ComputedSource
from dmlx.data.table import Table


def digest_of(identity: object) -> str:
    return _Digester({}).of(identity)


class _Digester(cloudpickle.Pickler):
    """Hashes a value by what it means: without the names of tasks, and whatever the sharing among its parts."""

    def __init__(self, nodes: dict[engine.Task, str]) -> None:
        self._hash, self._nodes = hashlib.sha256(), nodes
        self.write = self._hash.update
        super().__init__(self)
        self.fast = True

    def of(self, value: object) -> str:
        self.dump(value)
        return self._hash.hexdigest()[:20]

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, engine.Task):
            if value not in self._nodes:
                self._nodes[value] = _Digester(self._nodes).of((value.function, value.args))
            return self._nodes[value]
        if isinstance(value, Table):
            return [value.plan, value.schema]
        if isinstance(value, BaseEstimator) and "n_jobs" in vars(value):  # the number of threads changes no result
            return [type(value), {name: part for name, part in vars(value).items() if name != "n_jobs"}]
        if isinstance(value, ParquetSource):
            return "the run's data"  # which a resumed run has checked
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
        if isinstance(value, pa.Array):
            return [value.type, value.to_pylist()]
        # Held rows are cut to suit the cluster, so they go by where they came from.
        return [value.origin] if isinstance(value, ComputedSource) and value.origin is not None else None
