"""How many shards a fit has, and which rows each takes.

Shards that fit in memory are few, since each adds to the cost of a step. Otherwise they are small, and each step brings
them from disk in turn: that costs far less than reading and binning the source, and walking it down every tree so far.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise
from typing import Any

import dask.threaded
from dask.utils import format_bytes

from dmlx import engine
from dmlx.engine.backends import LocalBackend, current_backend
from dmlx.engine.caching import Reservation, reserve
from dmlx.errors import DmlxError
from dmlx.models.trees.boosting.messages import Recipe
from dmlx.models.trees.boosting.shards import join_parts
from dmlx.models.trees.boosting.working import Worksite
from dmlx.models.trees.budget import asked_plan

# Seconds, roughly: a step's work for each row and feature, and what spreading adds to a step and for each shard.
_CELL_SECONDS = 3e-10
_THREAD_COSTS, _CLUSTER_COSTS = (5e-4, 1e-4), (4e-3, 1.5e-3)
_HELD_SHARE, _SPILLED_SHARE = 0.25, 0.04  # of a worker's memory, for one shard
_MOST_SHARD_ROWS = 2**30

_Reading = tuple[Callable[..., Iterable[Any]], tuple]  # a function that yields binned blocks, and its arguments


def worksites(binned: Sequence[engine.Blocks], n_rows: int, recipe: Recipe) -> list[engine.Task]:
    """The persisted shards of `binned`."""
    keep, make = reserve(Worksite.size(n_rows, recipe)), engine.stage("boost-shard")
    dealt = _dealt(binned, _n_shards(n_rows, recipe, keep.spills), keep.spills)
    sites = engine.persist([make(_worksite, readings, recipe, keep) for readings in dealt])
    if len(sites) > 1:
        # Dask places a task by counting each worker's tasks, so any others now could put two shards on one worker.
        ready = engine.stage("boost-ready")
        has_rows = engine.compute([ready(bool, site) for site in sites])
        sites = [site for site, is_used in zip(sites, has_rows, strict=True) if is_used]
    plan = "one worker holds all the binned rows" if len(sites) == 1 else f"spread, over {len(sites):,} shards"
    engine.report_note(f"Plan: {plan}.")
    return sites


def step_seconds(n_rows: int, recipe: Recipe) -> float:
    return n_rows * (len(recipe.layout.n_bins) + 8) * _CELL_SECONDS


def _n_shards(n_rows: int, recipe: Recipe, spills: bool) -> int:
    plan, cores, backend = asked_plan(), engine.cores(), current_backend()
    size, memory = Worksite.size(n_rows, recipe), engine.worker_memory()
    if plan == "replicated":
        if size > memory or n_rows > _MOST_SHARD_ROWS:
            raise DmlxError(
                f"dmlx.plan is 'replicated', but {n_rows:,} rows, which take {format_bytes(size)}, are too many for "
                f"one worker of {format_bytes(memory)}. Set it to 'auto'."
            )
        return 1
    fewest = math.ceil(max(size / ((_SPILLED_SHARE if spills else _HELD_SHARE) * memory), n_rows / _MOST_SHARD_ROWS))
    if fewest > cores:
        return cores * math.ceil(fewest / cores)
    if plan == "spread":
        return max(2, cores)
    if isinstance(backend, LocalBackend) and backend.get is not dask.threaded.get:
        return fewest  # a pool of processes would copy the shards for every step
    a_step, a_shard = _THREAD_COSTS if isinstance(backend, LocalBackend) else _CLUSTER_COSTS
    seconds = step_seconds(n_rows, recipe)
    return min(range(fewest, cores + 1), key=lambda n: seconds / n + (n > 1) * (a_step + n * a_shard))


def _dealt(binned: Sequence[engine.Blocks], n_shards: int, spills: bool) -> list[list[_Reading]]:
    """What each shard reads. A shard may get no blocks."""
    n_partitions = max(len(blocks.partitions) for blocks in binned)
    if n_shards == 1 or (spills and n_shards > n_partitions):
        runs = [node for blocks in binned for node in blocks.per_partition("boost-bin")]
        if n_shards == 1:
            return [[(iter, (run,)) for run in runs]]
        n_hands = math.ceil(n_shards / n_partitions)
        return [[(_hand, (run, first, n_hands))] for run in runs for first in range(n_hands)]
    # A shard reads its own rows, so that binned rows never travel.
    n_shards = min(n_shards, n_partitions)
    dealt: list[list[_Reading]] = [[] for _ in range(n_shards)]
    for blocks in binned:
        ends = pairwise(len(blocks.partitions) * shard // n_shards for shard in range(n_shards + 1))
        for own, (start, stop) in zip(dealt, ends, strict=True):
            own += [(run.produce, run.args) for run in blocks.partitions[start:stop]]
    return dealt


def _hand(blocks: list[Any], first: int, n_hands: int) -> list[Any]:
    return blocks[first::n_hands]


def _worksite(readings: list[_Reading], recipe: Recipe, keep: Reservation) -> Worksite | None:
    shard = join_parts(chain.from_iterable(produce(*args) for produce, args in readings), recipe.layout)
    return None if shard is None else Worksite(shard, recipe, keep)
