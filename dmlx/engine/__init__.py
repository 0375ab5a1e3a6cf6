"""Graphs, reductions, progress and clusters. Everything above this package is the same code wherever it runs."""

from dask.sizeof import sizeof
from dask.utils import format_bytes

from dmlx.engine.backends import (
    compute,
    compute_one,
    constants_if_here,
    cores,
    in_this_process,
    inline,
    limited_threads,
    persist,
    release,
    run_concurrently,
    shares_memory,
    worker_memory,
)
from dmlx.engine.blocks import Blocks, Partition, split_into_partitions
from dmlx.engine.caching import cache, exportable, memory_budget
from dmlx.engine.capacity import (
    WorkerCapacity,
    blocks_per_task,
    copies_per_worker,
    fits_in_cache,
    fits_in_model,
    max_model_bytes,
    requested_plan,
    require_on_worker,
    slices_to_fit_worker,
)
from dmlx.engine.checkpoint import (
    Store,
    checkpointed,
    checkpointing,
    resumable,
    without_checkpoints,
)
from dmlx.engine.context import (
    Event,
    Note,
    Point,
    Progress,
    is_part_of_task,
    listening,
    report_note,
    report_point,
    report_rows,
    report_score,
)
from dmlx.engine.disk import prepare_to_write
from dmlx.engine.graph import Task, broadcast, broadcast_if_large, partitions_of, stage
from dmlx.engine.iteration import compute_in_batches, iterate, solve
from dmlx.engine.jobs import JobInput, JobSize, iterate_fits, iterate_jobs, run_jobs
from dmlx.engine.process import single_threaded_blas
from dmlx.engine.reduction import Reduction, add
from dmlx.engine.shards import Shards, ShardSpec, cache_shards
from dmlx.engine.short_jobs import in_driver_if_short, is_kept_in_driver
from dmlx.engine.shuffle import Addressed
from dmlx.engine.spans import listed_as, span
from dmlx.engine.storage import Budget, StoredList
from dmlx.engine.thread_team import ThreadTeam, map_on_threads, thread_team
from dmlx.engine.thresholds import tuning

__all__ = [
    "Addressed",
    "Blocks",
    "Budget",
    "Event",
    "JobInput",
    "JobSize",
    "Note",
    "Partition",
    "Point",
    "Progress",
    "Reduction",
    "ShardSpec",
    "Shards",
    "Store",
    "StoredList",
    "Task",
    "ThreadTeam",
    "WorkerCapacity",
    "add",
    "blocks_per_task",
    "broadcast",
    "broadcast_if_large",
    "cache",
    "cache_shards",
    "checkpointed",
    "checkpointing",
    "compute",
    "compute_in_batches",
    "compute_one",
    "constants_if_here",
    "copies_per_worker",
    "cores",
    "exportable",
    "fits_in_cache",
    "fits_in_model",
    "format_bytes",
    "in_driver_if_short",
    "in_this_process",
    "inline",
    "is_kept_in_driver",
    "is_part_of_task",
    "iterate",
    "iterate_fits",
    "iterate_jobs",
    "limited_threads",
    "listed_as",
    "listening",
    "map_on_threads",
    "max_model_bytes",
    "memory_budget",
    "partitions_of",
    "persist",
    "prepare_to_write",
    "release",
    "report_note",
    "report_point",
    "report_rows",
    "report_score",
    "requested_plan",
    "require_on_worker",
    "resumable",
    "run_concurrently",
    "run_jobs",
    "shares_memory",
    "single_threaded_blas",
    "sizeof",
    "slices_to_fit_worker",
    "solve",
    "span",
    "split_into_partitions",
    "stage",
    "thread_team",
    "tuning",
    "without_checkpoints",
    "worker_memory",
]
