"""The two plans for growing a forest. They give the same trees, so a fit can resume under the other one.

- "replicated": one pass bins the table, and each worker joins the parts, as `replica` explains. A task then grows
  a few whole trees without any communication. This plan is taken if a worker can hold the binned table.
- "spread": the rows stay in shards, and the trees grow from histograms of those. See `spread`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import NamedTuple

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.plan import block_rows
from dmlx.models.trees.binning import Binner
from dmlx.models.trees.budget import TaskSizes, check_model_size, choose_task_sizes, replicated_bytes
from dmlx.models.trees.fixed_point import RowScales
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.levelwise import grow_levelwise
from dmlx.models.trees.replica import TablePart, replica_of
from dmlx.models.trees.spread.subtrees import finish_trees
from dmlx.models.trees.spread.top_trees import ForestStatistics, ForestTopTree
from dmlx.models.trees.training import (
    GrownTree,
    TrainingRows,
    TreeParams,
    bin_block,
    bytes_per_row,
    grow_tree,
    join_rows,
)

_MIN_TASKS_PER_CORE = 3  # that grow trees, so that the cores finish together
_MAX_PARTITIONS_PER_CORE = 16  # in a pass over the replicated table


@dataclass(frozen=True)
class _ShardedTable:
    shards: engine.Blocks  # cached, with one `TrainingRows` for each partition
    first_blocks: list[int]  # the number of each shard's first block of the dataset


@dataclass(frozen=True)
class _ReplicatedTable:
    parts: list[engine.Task]  # persisted, and each gives a `TablePart`


class ForestPlan(NamedTuple):
    """A binned table on the workers, and how to grow trees on it."""

    params: TreeParams
    table: _ReplicatedTable | _ShardedTable
    sizes: TaskSizes
    block_rows: int

    @property
    def blocks(self) -> engine.Blocks:
        """The binned table as `TrainingRows`, cut exactly like the dataset's own blocks."""
        size = self.block_rows
        if isinstance(self.table, _ShardedTable):
            shards = zip(self.table.first_blocks, self.table.shards.partitions, strict=True)
            return engine.Blocks(
                [engine.Partition(first, _cut_shard, (shard.produce, shard.args, size)) for first, shard in shards]
            )
        n_blocks = math.ceil(self.params.bootstrap.n_rows / size)
        max_blocks = math.ceil(n_blocks / (_MAX_PARTITIONS_PER_CORE * engine.cores()))
        ranges = engine.split_into_partitions(n_blocks, max_blocks)
        whole = (self.table.parts, self.params.layout)
        return engine.Blocks([engine.Partition(blocks.start, _cut_whole, (*whole, blocks, size)) for blocks in ranges])


def _cut_shard(produce: Callable[..., Iterable[TrainingRows]], args: tuple, size: int) -> Iterator[TrainingRows]:
    for shard in produce(*args):
        yield from (shard.between(start, start + size) for start in range(shard.start, shard.stop, size))


def _cut_whole(parts: list[TablePart], layout: BinLayout, blocks: range, size: int) -> Iterator[TrainingRows]:
    whole = replica_of(parts, layout).rows
    return (whole.between(block * size, (block + 1) * size) for block in blocks)


def make_plan(data: Dataset, binner: Binner, scales: RowScales, max_bins: int, params: TreeParams) -> ForestPlan:
    """Choose the plan, and start binning the table. Concurrent fits on the same rows and columns share the result."""
    row_bytes = bytes_per_row(binner.layout, data.roles, scales)
    n_bytes = len(data.table) * row_bytes
    requested = engine.requested_plan()
    capacity = engine.WorkerCapacity.current()
    can_replicate = capacity.allows_peak(replicated_bytes(params, row_bytes, capacity.threads))
    is_spread = requested == "spread" or (requested == "auto" and not can_replicate)
    sizes = choose_task_sizes(params, row_bytes, capacity)
    rows_per_block = block_rows(len(data.column_names))

    def bin_table() -> _ReplicatedTable | _ShardedTable:
        blocks = data.blocks(max_blocks=max(1, sizes.shard_rows // rows_per_block) if is_spread else None)
        binned = blocks.map(bin_block, engine.broadcast("tree-edges", binner), data.roles, scales)
        return _shard(binned, n_bytes) if is_spread else _replicate(binned)

    roles = data.roles._replace(classes=data.roles.classes is None)
    identity = ("binned", tuple(map(id, data.features)), roles, max_bins, scales, is_spread)
    table = data.table.memo.share(identity, bin_table)
    contents = f"{engine.format_bytes(n_bytes)} of binned rows"
    if isinstance(table, _ShardedTable):
        engine.report_note(f"Plan: spread, with {contents} in {len(table.first_blocks):,} shard(s).")
    else:
        engine.report_note(f"Plan: replicated, with all {contents} on each worker.")
    return ForestPlan(params, table, sizes, rows_per_block)


def _shard(binned: engine.Blocks, n_bytes: int) -> _ShardedTable:
    shards = engine.cache(binned.by_partition(join_rows), "tree-shard", n_bytes, overflow="spill")
    # Dask places a task by counting each worker's tasks, so other tasks now could make the shards land unevenly.
    engine.compute(shards.per_partition("tree-ready", bool))
    return _ShardedTable(shards, [partition.first for partition in binned.partitions])


def _replicate(binned: engine.Blocks) -> _ReplicatedTable:
    parts = [replace(part, is_broadcast=True) for part in binned.per_partition("tree-bin", TablePart)]
    return _ReplicatedTable(engine.persist(parts))


def grow_one_tree(plan: ForestPlan) -> list[GrownTree]:
    """Return the only tree of `plan`, which leaves nothing to checkpoint."""
    if isinstance(plan.table, _ShardedTable):
        return list(chain.from_iterable(_grow_spread(plan, plan.table.shards, range(1))))
    return engine.compute_one(*_growing_tasks(plan.table, plan.params, range(1)))


def grow_forest(plan: ForestPlan) -> tuple[list[GrownTree], list[engine.Task]]:
    """Return all the trees, and tasks that give them in lists, for passes such as the out-of-bag analysis.

    Trees that whole tasks have grown are still on the workers, so those passes need not send them out again.
    """
    tasks: list[engine.Task] = []
    batches = engine.iterate("trees", _grow_batches, plan, tasks, total=plan.params.n_trees, count=_count_trees)
    trees = list(chain.from_iterable(batches))
    return trees, tasks or [engine.broadcast("tree-model", trees)]


def _count_trees(batches: list[list[GrownTree]]) -> int:
    return sum(map(len, batches))


def _grow_batches(
    plan: ForestPlan, finished: list[list[GrownTree]], tasks: list[engine.Task]
) -> Iterator[list[GrownTree]]:
    """Yield the trees after the `finished` ones, in batches. The replicated plan also fills `tasks` with all trees."""
    numbers = range(_count_trees(finished), plan.params.n_trees)
    if isinstance(plan.table, _ShardedTable):
        yield from _grow_spread(plan, plan.table.shards, numbers)
    elif numbers:
        growing = _growing_tasks(plan.table, plan.params, numbers)
        earlier = [engine.broadcast("tree-model", list(chain.from_iterable(finished)))] if finished else []
        tasks[:] = earlier + growing
        for results in engine.compute_in_batches(growing):
            yield list(chain.from_iterable(results))


def _grow_spread(plan: ForestPlan, shards: engine.Blocks, numbers: range) -> Iterator[list[GrownTree]]:
    max_model_bytes = engine.max_model_bytes()
    n_at_once = engine.tuning.trees_per_pass
    for start in range(0, len(numbers), n_at_once):
        tops = [ForestTopTree(number, plan.params) for number in numbers[start : start + n_at_once]]
        grow_levelwise(ForestStatistics(tops, shards, plan.params, plan.sizes))
        yield from finish_trees(tops, shards, plan.params, plan.sizes, max_model_bytes)


def _growing_tasks(table: _ReplicatedTable, params: TreeParams, numbers: range) -> list[engine.Task]:
    """Return tasks that give the trees `numbers` as lists of `GrownTree`, in order."""
    n_visits = len(numbers) * (params.bootstrap.n_draws or params.bootstrap.n_rows) * params.rules.n_tried
    visits_per_task = engine.tuning.tree_visits_per_task
    min_tasks = _MIN_TASKS_PER_CORE * engine.cores() if n_visits > visits_per_task / 10 else 1
    n_tasks = min(len(numbers), max(min_tasks, math.ceil(n_visits / visits_per_task)))
    make = engine.stage("tree-grow", broadcast=True)
    max_model_bytes = engine.max_model_bytes()
    bounds = pairwise(len(numbers) * task // n_tasks for task in range(n_tasks + 1))
    return [
        make(_grow_whole_trees, table.parts, params, numbers[start:stop], max_model_bytes) for start, stop in bounds
    ]


def _grow_whole_trees(
    parts: list[TablePart], params: TreeParams, numbers: Sequence[int], max_model_bytes: int
) -> list[GrownTree]:
    whole, sparse = replica_of(parts, params.layout)
    space = params.workspace(params.bootstrap.n_rows, sparse)
    trees = []
    for number in numbers:
        counts = params.bootstrap.counts_of(number, whole)
        frozen = grow_tree(whole.binned, counts, params.root_key(number), params, space)
        check_model_size(frozen.tree.nbytes, params.n_trees, max_model_bytes)
        trees.append(GrownTree.of(frozen, params.layout))
    return trees
