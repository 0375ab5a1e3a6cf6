"""Classical machine learning on partitioned Parquet, as Dask task graphs."""

from typing import Any

from dmlx import names

__version__ = "0.1.0"
__all__ = sorted(names.PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in names.PUBLIC:
        raise AttributeError(f"module 'dmlx' has no attribute {name!r}")
    return names.resolve(name)


def __dir__() -> list[str]:
    return __all__
