"""Graphs, reductions, progress and clusters. Everything above this package is the same code wherever it runs."""

from dmlx.engine.blocks import Blocks, Iteration, Run, add, cut_into_runs
from dmlx.engine.context import Event, Note, Point, Progress, listening, report_note, report_point, span
from dmlx.engine.exchange import Addressed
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
from dmlx.engine.graph import Node, constant, stage
from dmlx.engine.parallel import side_by_side
from dmlx.engine.resuming import (
    Journal,
    Store,
    is_journalling,
    journal,
    journalling,
    remembered,
    resumable,
    unjournalled,
)

__all__ = [
    "Addressed",
    "Blocks",
    "Event",
    "Iteration",
    "Journal",
    "Node",
    "Note",
    "Point",
    "Progress",
    "Run",
    "Store",
    "add",
    "compute",
    "compute_one",
    "constant",
    "cores",
    "cut_into_runs",
    "in_this_process",
    "inline",
    "is_journalling",
    "journal",
    "journalling",
    "limited_threads",
    "listening",
    "persist",
    "remembered",
    "report_note",
    "report_point",
    "resumable",
    "side_by_side",
    "span",
    "stage",
    "unjournalled",
    "worker_memory",
]
