"""The memory that growing a forest takes, and from it the plan and the sizes of tasks. No size changes a result."""

from typing import NamedTuple

from dmlx import engine
from dmlx.errors import CapacityError
from dmlx.models.trees.grower import max_nodes
from dmlx.models.trees.training import TreeParams

_SAMPLE_BYTES = 17  # what growing and freezing touch for a row
_NODE_BYTES = 90  # and for a node
_STATS_BYTES = 32  # a row's part of the copy in which a tree rounds its targets anew
_CLASS_NODES_PER_ROW = 0.5  # in a full tree on noisy data
_REGRESSION_NODES_PER_ROW = 2.0
_MAX_SHARD_BYTES = 2**28
_MIN_SUBTREES = 4  # for as many rows as the table has
_MAX_BATCHES = 4  # likewise
_MAX_TASKS_PER_CORE = 8  # in a batch of subtrees


def replicated_bytes(params: TreeParams, row_bytes: int, n_threads: int) -> int:
    """Return the peak memory of a worker that holds the whole binned table.

    The table exists twice while it is joined or received, and once while each thread grows a tree.
    """
    n_rows = params.bootstrap.n_rows
    table_bytes = n_rows * row_bytes
    growing_bytes = min(n_threads, params.n_trees) * _growing_bytes(params, params.bootstrap.n_draws or n_rows)
    return table_bytes + max(table_bytes, growing_bytes)


def _growing_bytes(params: TreeParams, n_rows: int) -> int:
    nodes_per_row = _CLASS_NODES_PER_ROW if params.n_classes else _REGRESSION_NODES_PER_ROW
    row_bytes = _SAMPLE_BYTES + _STATS_BYTES * bool(params.rules.target_unit)
    return int(row_bytes * n_rows + _NODE_BYTES * min(max_nodes(n_rows, params.rules), nodes_per_row * n_rows))


class TaskSizes(NamedTuple):
    """The sizes of the spread plan's tasks."""

    row_bytes: int
    shard_rows: int
    histogram_bytes: int  # what one shard may return in one pass
    task_rows: int  # what one task may receive to grow subtrees from
    tasks_per_batch: int
    spills: bool  # whether the shards are more than the workers can hold


def choose_task_sizes(params: TreeParams, row_bytes: int, capacity: engine.WorkerCapacity) -> TaskSizes:
    """Return sizes that keep each task's inputs and results to about `capacity.chunk_bytes`."""
    tuning = engine.tuning
    n_rows = params.bootstrap.n_rows
    chunk_bytes = capacity.chunk_bytes
    # A task may take three chunks. A subtree's rows exist twice, as received and as joined, beside the growing tree.
    chunk_rows = chunk_bytes // row_bytes
    fitting_rows = int(chunk_rows * min(1, 3 * chunk_bytes / (2 * chunk_bytes + _growing_bytes(params, chunk_rows))))
    # Even if one task could hold a whole tree's rows, there must be enough subtrees for every core.
    task_rows = max(1, min(fitting_rows, n_rows // max(_MIN_SUBTREES, capacity.cores // params.n_trees)))
    # Each batch reads all the shards. So it carries a fixed part of the table, even if its rows must wait on disk.
    batch_rows = max(capacity.cores * chunk_bytes // row_bytes, n_rows // _MAX_BATCHES)
    tasks_per_core = min(_MAX_TASKS_PER_CORE, max(1, round(batch_rows / (capacity.cores * task_rows))))
    shard_rows = min(chunk_bytes, _MAX_SHARD_BYTES) // (row_bytes + _SAMPLE_BYTES // 2)
    return TaskSizes(
        row_bytes,
        shard_rows=tuning.forest_shard_rows or shard_rows,
        histogram_bytes=min(chunk_bytes // 2, tuning.max_histogram_bytes),
        task_rows=tuning.subtree_task_rows or task_rows,
        tasks_per_batch=tuning.subtree_tasks_per_batch or capacity.cores * tasks_per_core,
        spills=capacity.would_spill(n_rows * row_bytes),
    )


def check_model_size(bytes_per_tree: int, n_trees: int, limit: int, is_whole: bool = True) -> None:
    """Refuse a model of more than `limit` bytes. Unless `is_whole`, `bytes_per_tree` covers only part of a tree."""
    n_bytes = bytes_per_tree * n_trees
    if n_bytes > limit:
        size = engine.format_bytes(n_bytes)
        estimate = f"about {size}" if is_whole else f"at least {size}, and perhaps far more"
        raise CapacityError(
            f"The {n_trees:,} trees would take {estimate}. The client and the workers have room for "
            f"{engine.format_bytes(limit)}. Raise min_samples_leaf, or lower n_estimators, max_depth, max_leaf_nodes "
            "or max_samples."
        )
