"""Graphs, reductions, progress and clusters. Everything above this package is the same code wherever it runs."""

from dmlx.engine.blocks import Blocks, Iteration, Partition, add, split_into_partitions
from dmlx.engine.checkpoint import (
    Checkpoint,
    Store,
    checkpointed,
    checkpointing,
    is_checkpointing,
    journal,
    resumable,
    without_checkpoints,
)
from dmlx.engine.concurrency import run_concurrently
from dmlx.engine.context import Event, Note, Point, Progress, listening, report_note, report_point, span
from dmlx.engine.execution import (
    compute,
    compute_one,
    cores,
    in_this_process,
    inline,
    limited_threads,
    persist,
    worker_memory,
)
from dmlx.engine.graph import Task, broadcast, stage
from dmlx.engine.shuffle import Addressed

__all__ = [
    "Addressed",
    "Blocks",
    "Checkpoint",
    "Event",
    "Iteration",
    "Note",
    "Partition",
    "Point",
    "Progress",
    "Store",
    "Task",
    "add",
    "broadcast",
    "checkpointed",
    "checkpointing",
    "compute",
    "compute_one",
    "cores",
    "in_this_process",
    "inline",
    "is_checkpointing",
    "journal",
    "limited_threads",
    "listening",
    "persist",
    "report_note",
    "report_point",
    "resumable",
    "run_concurrently",
    "span",
    "split_into_partitions",
    "stage",
    "without_checkpoints",
    "worker_memory",
]
