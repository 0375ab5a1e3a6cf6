"""``dask scheduler --preload dmlx.engine.board`` gives a scheduler the run registry and its page from the start."""

from dmlx.cluster.registry import dask_setup

__all__ = ["dask_setup"]
