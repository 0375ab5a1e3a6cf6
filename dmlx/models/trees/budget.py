"""How the workers' memory decides the plan, and the sizes of the spread plan's tasks. Nothing here changes a result."""

from typing import NamedTuple

import dask
from dask.utils import format_bytes, parse_bytes

from dmlx import engine, rules
from dmlx.engine import caching as holding
from dmlx.engine.backends import current_backend
from dmlx.engine.process import available_memory
from dmlx.errors import DmlxError
from dmlx.models.trees.grower import max_nodes
from dmlx.models.trees.training import TreeParams

_SAMPLE_BYTES, _NODE_BYTES = 17, 90  # what growing and freezing touch for a row, and for a node
_STATS_BYTES = 32  # a row's share of the copy in which a tree rounds its targets anew
_CLASS_NODES_A_ROW, _REGRESSION_NODES_A_ROW = 0.5, 2.0  # in a full tree on noisy data
_PEAK = 1.5  # a worker may hold this many times its room for rows, since what it needs to grow trees is counted
_SHARES = 5  # in a thread's room. A task needs about three at once
_LEAST_SHARE, _MOST_SHARD_BYTES, _MOST_HISTOGRAM_BYTES = 2**22, 2**28, 2**26
_FEWEST_SUBTREES, _MOST_WAVES = 4, 4  # for as many rows as the table has
_MOST_TASKS_A_CORE = 8  # in a wave


def asked_plan() -> str:
    """The Dask setting ``dmlx.plan``, for forests and boosting alike."""
    plan = dask.config.get("dmlx.plan", "auto")
    rules.one_of("auto", "replicated", "spread").check("The Dask setting dmlx.plan", plan)
    return plan


class Budget(NamedTuple):
    """The sizes of the spread plan's results."""

    row_bytes: int
    shard_rows: int
    histogram_bytes: int  # what one shard may answer in one pass
    task_rows: int  # what one task may receive to grow subtrees from
    tasks_a_wave: int
    spills: bool  # whether the shards are more than the workers can hold


class Workers(NamedTuple):
    cores: int
    threads: int  # in the smallest worker
    room: int  # bytes of rows that it can hold

    @classmethod
    def present(cls) -> "Workers":
        cores, limits = engine.cores(), current_backend().memory_limits()
        part = min(limits) / sum(limits)
        return cls(cores, max(1, round(cores * part)), int(holding.memory_budget() * part))

    def can_replicate(self, params: TreeParams, row_bytes: int) -> bool:
        """The table exists twice while it is joined or received, and once while each thread grows a tree."""
        n_rows, n_busy = params.bootstrap.n_rows, min(self.threads, params.n_trees)
        table, growing = n_rows * row_bytes, n_busy * _growing_bytes(params, params.bootstrap.n_draws or n_rows)
        return table + max(table, growing) <= _PEAK * max(self.room, _LEAST_SHARE)

    def budget(self, params: TreeParams, row_bytes: int) -> Budget:
        n_rows, share = params.bootstrap.n_rows, max(_LEAST_SHARE, self.room // (_SHARES * self.threads))
        # A subtree's rows exist twice: as they came from the shards, and joined.
        received = share // row_bytes
        fitting = int(received * min(1, 3 * share / (2 * share + _growing_bytes(params, received))))
        # Even where one task could hold a whole tree's rows, there must be subtrees enough for every core.
        task_rows = max(1, min(fitting, n_rows // max(_FEWEST_SUBTREES, self.cores // params.n_trees)))
        # Each wave reads all shards. So it carries a fixed part of the table, even if its rows must wait on disk.
        wave_rows = max(self.cores * share // row_bytes, n_rows // _MOST_WAVES)
        return Budget(
            row_bytes,
            shard_rows=min(share, _MOST_SHARD_BYTES) // (row_bytes + _SAMPLE_BYTES // 2),
            histogram_bytes=min(share // 2, _MOST_HISTOGRAM_BYTES),
            task_rows=task_rows,
            tasks_a_wave=self.cores * min(_MOST_TASKS_A_CORE, max(1, round(wave_rows / (self.cores * task_rows)))),
            spills=n_rows * row_bytes > self.room * self.cores / self.threads,
        )


def _growing_bytes(params: TreeParams, n_rows: int) -> int:
    nodes_a_row = _CLASS_NODES_A_ROW if params.n_classes else _REGRESSION_NODES_A_ROW
    row_bytes = _SAMPLE_BYTES + _STATS_BYTES * bool(params.rules.target_unit)
    return int(row_bytes * n_rows + _NODE_BYTES * min(max_nodes(n_rows, params.rules), nodes_a_row * n_rows))


def room_for_model() -> int:
    """Half of the client's free memory, since a model is copied when it arrives or is sent out. Likewise half of a
    worker's, since out-of-bag analysis and prediction take all the trees to each.
    """
    setting = dask.config.get("dmlx.max-model-size", None)
    return min(available_memory(), engine.worker_memory()) // 2 if setting is None else parse_bytes(setting)


def check_model_size(bytes_a_tree: int, n_trees: int, room: int, is_whole: bool = True) -> None:
    """Refuse a model that would not fit in `room`. Unless `is_whole`, `bytes_a_tree` is the size of part of a tree."""
    if (size := bytes_a_tree * n_trees) > room:
        stated = f"about {format_bytes(size)}" if is_whole else f"at least {format_bytes(size)}, and perhaps far more"
        raise DmlxError(
            f"The {n_trees:,} trees would take {stated}. The client and the workers have room for "
            f"{format_bytes(room)}. Raise min_samples_leaf, or lower n_estimators, max_depth, max_leaf_nodes or "
            "max_samples."
        )
